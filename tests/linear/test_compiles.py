"""Every config compiles to machine code for every GPU, with none present."""

import re

import jax
import pytest

import pallas_attn as pa
from tests.linear.problems import NORMALISED, shapes
from tests.support.compiling import (
    TARGETS,
    assert_mosaic_compiles_cleanly,
    compile_for,
    compile_for_hopper,
    needs_mosaic,
    with_gradients,
)

pytestmark = pytest.mark.compiles


def training(implementation, inputs, **options):
    """Forward and backward, as (function, *args). With a decay come packing and the final state."""
    ids = jax.ShapeDtypeStruct(inputs["g"].shape[:2], "int32") if "g" in inputs else None
    options |= {"implementation": implementation, "return_state": "g" in inputs}
    return (with_gradients(lambda inputs, ids: pa.linear_attention(**inputs, segment_ids=ids, **options)), inputs, ids)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        ((1000, 8, 16, 128, 128), {}),
        ((1000, 8, 16, 256, 128, "float16"), {}),
        ((1000, 8, 16, 128, 32, "bfloat16", True), NORMALISED),
        ((1000, 8, 16, 256, 32, "float32"), {}),
        ((1000, 8, 16, 32, 256, "float16", True), {}),
        ((1, 8, 16, 128, 128), {}),
    ],
    ids=str,
)
@pytest.mark.triton
def test_triton(target, sizes, options):
    compile_for(target, "triton", *training("triton", shapes(8, *sizes), **options))


@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        ((4, 4096, 32, 32, 128, 128), NORMALISED),
        ((1, 65536, 4, 4, 128, 128), {}),
        ((4, 1001, 16, 32, 192, 64, "bfloat16", True), NORMALISED),
        ((4, 1000, 32, 32, 128, 128), NORMALISED | {"causal": False}),
        ((4, 1000, 32, 32, 128, 128, "float16", True), {}),
    ],
    ids=str,
)
@needs_mosaic
def test_mosaic(capfd, monkeypatch, sizes, options):
    assert_mosaic_compiles_cleanly(capfd, monkeypatch, *training("mosaic", shapes(*sizes), **options))


@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        ((4, 4096, 32, 32, 128, 128, "bfloat16", True), {}),
        ((4, 4099, 32, 32, 96, 112, "bfloat16", True), {}),
        ((4, 1001, 32, 32, 80, 48), NORMALISED),
        ((1, 20001, 2, 2, 16, 144, "bfloat16", True), NORMALISED),
    ],
    ids=str,
)
@needs_mosaic
@pytest.mark.whole_program
def test_only_mosaics_kernels_touch_a_token_array(capfd, monkeypatch, sizes, options):
    inputs = shapes(*sizes)
    program = with_gradients(lambda inputs: pa.linear_attention(**inputs, **options, implementation="mosaic"))
    (module,) = assert_mosaic_compiles_cleanly(capfd, monkeypatch, program, inputs).hlo_modules()
    fusions, entry = module.to_string().split("\nENTRY")
    assert not re.findall(r" = bf16\[.*", fusions)
    in_bfloat16 = set(re.findall(r" = bf16\[\S* ([\w-]+)\(", entry))
    assert "parameter" in in_bfloat16
    assert in_bfloat16 <= {"parameter", "custom-call", "get-tuple-element", "bitcast"}


@pytest.mark.parametrize("implementation", ["triton", pytest.param("mosaic", marks=needs_mosaic)])
@pytest.mark.whole_program
def test_no_state_is_stored_for_each_chunk(capfd, monkeypatch, implementation):
    program = training(implementation, shapes(8, 4096, 32, 32, 256, 256, "float16"))
    compiled = compile_for_hopper(capfd, monkeypatch, implementation, *program)
    assert compiled.get_compiled_memory_stats().temp_size_in_bytes < 2**30


@needs_mosaic
def test_mosaic_is_given_no_slice_that_is_not_aligned():
    """A token is 128 bytes here, and Mosaic refuses to run on an address that is not a multiple of 256."""

    def run(x, buffer):
        out = pa.linear_attention(*[x[:, 71:87]] * 3, implementation="mosaic")
        return jax.lax.dynamic_update_slice_in_dim(buffer, out, 33, axis=1)

    x = jax.ShapeDtypeStruct((1, 150, 1, 64), "bfloat16")
    (module,) = compile_for(90, "mosaic", run, x, x, donate_argnums=1).hlo_modules()
    assert "dynamic_slice_fusion" not in module.to_string()
