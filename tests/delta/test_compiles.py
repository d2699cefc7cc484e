"""Every config compiles to machine code for every GPU, with none present."""

import functools
import re

import jax
import pytest

import pallas_attn as pa
from tests.delta.problems import shapes
from tests.support.compiling import (
    TARGETS,
    assert_mosaic_compiles_cleanly,
    compile_for,
    compile_for_hopper,
    launches_in,
    needs_mosaic,
    with_gradients,
)
from tests.support.sizes import residual_bytes

pytestmark = pytest.mark.compiles
MIB = 2**20


def training(implementation, inputs, full, **options):
    """Forward and backward, as (function, *args). `full` adds l2norm, packing and the final state."""
    options = {"qk_l2norm": full, "return_state": full, "implementation": implementation} | options
    ids = jax.ShapeDtypeStruct(inputs["g"].shape[:2], "int32") if full else None
    return (with_gradients(lambda inputs, ids: pa.gated_delta_rule(**inputs, segment_ids=ids, **options)), inputs, ids)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    ("batch", "dim", "dtype"),
    [(1, 128, "float16"), (32, 128, "bfloat16"), (1, 256, "bfloat16"), (1, 128, "float32"), (1, 256, "float32")],
)
@pytest.mark.triton
def test_triton(target, batch, dim, dtype):
    inputs = shapes(batch, 1000, 2, 4, dim, dim, dtype, state=True)
    compile_for(target, "triton", *training("triton", inputs, full=True))


@pytest.mark.parametrize(("target", "precision"), [(86, "default"), (86, "highest")])
@pytest.mark.triton
def test_triton_precisions(target, precision):
    inputs = shapes(1, 128, 1, 1, 128, 64, "float32")
    compile_for(target, "triton", *training("triton", inputs, False, precision=precision))


@pytest.mark.parametrize("full", [False, True])
@pytest.mark.triton
def test_triton_backward_of_a_real_layer_on_blackwell(full):
    inputs = shapes(1, 8192, 32, 32, 128, 128, state=full)
    compile_for(100, "triton", *training("triton", inputs, full, qk_l2norm=True))


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(("dtype", "chunk_size"), [("bfloat16", 64), ("float32", 256)])
@pytest.mark.triton
def test_states(target, dtype, chunk_size):
    tokens = shapes(1, 8192, 36, 36, 256, 256, dtype)
    op = functools.partial(pa.gated_delta_states, chunk_size=chunk_size, implementation="triton")
    compile_for(target, "triton", with_gradients(lambda inputs: op(*inputs)), [tokens[name] for name in "kqvg"])


@pytest.mark.parametrize(
    ("sizes", "full"),
    [
        ((4, 4096, 16, 32, 128, 128), True),
        ((1, 8192, 36, 36, 256, 256), False),
        ((8, 1000, 80, 80, 64, 128, "float16"), False),
        ((1, 77, 1, 8, 192, 64), True),
    ],
    ids=str,
)
@needs_mosaic
def test_mosaic(capfd, monkeypatch, sizes, full):
    assert_mosaic_compiles_cleanly(capfd, monkeypatch, *training("mosaic", shapes(*sizes, state=full), full))


@pytest.mark.parametrize("implementation", ["triton", pytest.param("mosaic", marks=needs_mosaic)])
@pytest.mark.whole_program
def test_memory_is_small_and_linear_in_time(capfd, monkeypatch, implementation):
    length = 4  # the limits are for 8192 tokens
    inputs = shapes(1, 8192 * length, 32, 32, 128, 128)
    op = functools.partial(pa.gated_delta_rule, implementation=implementation)
    # q, k and v are 192 MiB together. Both keep v_new and the solve's results, so that nothing is solved twice.
    kept, temporaries = (144, 700) if implementation == "triton" else (72, 320)
    assert residual_bytes(op, inputs) <= kept * MIB * length
    checkpointed = with_gradients(jax.checkpoint(lambda inputs: op(**inputs)))
    memory = compile_for_hopper(capfd, monkeypatch, implementation, checkpointed, inputs).get_compiled_memory_stats()
    assert 0 < memory.temp_size_in_bytes <= temporaries * MIB * length


@pytest.mark.parametrize(
    ("sizes", "full"), [((3, 1001, 16, 48, 96, 192), True), ((2, 4099, 32, 32, 48, 80), False)], ids=str
)
@needs_mosaic
@pytest.mark.whole_program
def test_mosaic_copies_no_token_array(capfd, monkeypatch, sizes, full):
    program = training("mosaic", shapes(*sizes, state=full), full)
    launches = launches_in(assert_mosaic_compiles_cleanly(capfd, monkeypatch, *program))
    assert {kind for results, kind in launches if "bf16" in results} == {"custom-call"}


@needs_mosaic
@pytest.mark.whole_program
def test_a_split_sequence_trains_in_few_launches(capfd, monkeypatch):
    program = training("mosaic", shapes(1, 32768, 2, 8, 128, 128), full=False)
    assert 9 <= len(launches_in(assert_mosaic_compiles_cleanly(capfd, monkeypatch, *program))) <= 16


@pytest.mark.parametrize("implementation", ["triton", pytest.param("mosaic", marks=needs_mosaic)])
@pytest.mark.parametrize("gate", [(), (128,)], ids=["heads", "channels"])
@pytest.mark.whole_program
def test_a_ragged_batch_copies_no_token_array_or_state(implementation, gate):
    inputs = shapes(1, 16384, 16, 32, 128, 128) | {"g": jax.ShapeDtypeStruct((1, 16384, 32, *gate), "float32")}
    inputs |= {"cu_seqlens": jax.ShapeDtypeStruct((49,), "int32"), "slots": jax.ShapeDtypeStruct((48,), "int32")}
    options = {"qk_l2norm": True, "return_state": True, "implementation": implementation}

    def run(pool, inputs):
        return pa.gated_delta_rule(**inputs, initial_state=pool, **options)

    pool = jax.ShapeDtypeStruct((256, 32, 128, 128), "float32")
    compiled = compile_for(90, implementation, run, pool, inputs, donate_argnums=0)
    assert {kind for results, kind in launches_in(compiled) if re.search(r"16384,|128,128]", results)} == {
        "custom-call"
    }
