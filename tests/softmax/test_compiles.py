"""Every config compiles to machine code for every GPU, with none present."""

import functools
import importlib
import re

import jax
import pytest

import pallas_attn as pa
from pallas_attn.core.backend import Backend, Compiler
from pallas_attn.core.device import current_device
from pallas_attn.softmax import passes
from pallas_attn.softmax.algebra import Inputs, Logits, Options, SoftmaxState
from pallas_attn.softmax.mask import Band, Layout
from tests.softmax.problems import shapes
from tests.support.compiling import (
    TARGETS,
    assert_mosaic_compiles_cleanly,
    compile_for,
    compile_for_hopper,
    launches_in,
    needs_mosaic,
    with_gradients,
)

pytestmark = pytest.mark.compiles


def training(implementation, inputs, *, packed=False, **options):
    """Forward and backward, as (function, *args)."""
    ids = jax.ShapeDtypeStruct(inputs["k"].shape[:2], "int32") if packed else None
    options |= {"implementation": implementation, "causal": True}
    return with_gradients(lambda inputs, ids: pa.flash_attention(**inputs, segment_ids=ids, **options)), inputs, ids


def decoding(implementation, inputs):
    def run(inputs, lengths):
        return pa.flash_attention(**inputs, kv_lengths=lengths, implementation=implementation)

    return run, inputs, jax.ShapeDtypeStruct(inputs["k"].shape[:1], "int32")


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("key_dim", [64, 128, 256])
@pytest.mark.triton
def test_triton(target, dtype, key_dim):
    compile_for(target, "triton", *training("triton", shapes(2, 1000, 1000, 4, 2, key_dim, dtype=dtype), packed=True))


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.triton
def test_triton_with_a_bias_and_decoding(target):
    inputs = shapes(2, 1000, 1000, 4, 2, 200, dtype="float16") | {"bias": jax.ShapeDtypeStruct((1000, 1000), "float32")}
    compile_for(target, "triton", *training("triton", inputs, soft_cap=30.0))
    compile_for(target, "triton", *decoding("triton", shapes(8, 1, 32768, 32, 8, 128)))


def uneven(implementation, kind):
    """A training call with a mask or with key ranges, or a server's step on pages, as (function, *args)."""
    integers = functools.partial(jax.ShapeDtypeStruct, dtype="int32")
    op = functools.partial(pa.flash_attention, implementation=implementation)
    if kind == "ragged":
        pool = shapes(4096, 1, 16, 8, 2, 128, dtype="float8_e4m3fn" if implementation == "triton" else "bfloat16")["k"]
        inputs = {"q": shapes(1, 700, 1, 8, 2, 128)["q"], "k": pool, "v": pool, "cu_seqlens": integers((33,))}
        inputs |= {"page_table": integers((32, 128)), "kv_lengths": integers((32,))}
        return lambda inputs: op(**inputs, causal=True), inputs
    layout = {"mask": jax.ShapeDtypeStruct((2000, 2000), bool), "key_range": (integers((2, 2000)),) * 2}[kind]
    program = with_gradients(lambda inputs, layout: op(**inputs, **{kind: layout}, return_max_logit=kind == "mask"))
    return program, shapes(2, 2000, 2000, 16, 4, 128), layout


@pytest.mark.parametrize("target", [80, 86])
@pytest.mark.parametrize("kind", ["ragged", "mask", "key_range"])
@pytest.mark.triton
def test_triton_on_uneven_work(target, kind):
    compile_for(target, "triton", *uneven("triton", kind))


@pytest.mark.parametrize("target", [80, 86])
@pytest.mark.triton
def test_triton_with_wide_heads_in_fp8(target):
    cache = shapes(2, 1, 2000, 4, 2, 256, dtype="float8_e4m3fn")["k"]
    compile_for(target, "triton", *decoding("triton", shapes(2, 700, 2000, 4, 2, 256) | {"k": cache, "v": cache}))


@pytest.mark.parametrize("target", [80, 86, 90])
@pytest.mark.triton
def test_triton_with_heads_of_512(target):
    compile_for(target, "triton", *training("triton", shapes(1, 1000, 1000, 4, 2, 512)))


@pytest.mark.parametrize("kind", ["ragged", "mask", "key_range"])
@needs_mosaic
def test_mosaic_on_uneven_work(capfd, monkeypatch, kind):
    assert_mosaic_compiles_cleanly(capfd, monkeypatch, *uneven("mosaic", kind))


@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        ((1, 1000, 1000, 4, 2, 512), {}),
        ((4, 4096, 4096, 32, 32, 64), {}),
        ((2, 8192, 8192, 32, 8, 128), {"packed": True}),
        ((2, 1001, 1001, 16, 2, 256, 128, "float16"), {"packed": True, "soft_cap": 30.0}),
    ],
    ids=str,
)
@needs_mosaic
def test_mosaic(capfd, monkeypatch, sizes, options):
    assert_mosaic_compiles_cleanly(capfd, monkeypatch, *training("mosaic", shapes(*sizes), **options))


@pytest.mark.parametrize(
    ("sizes", "options"),
    [((2, 1001, 1001, 4, 2, 80), {"packed": True}), ((1, 333, 1001, 2, 1, 192, 48), {})],
    ids=str,
)
@needs_mosaic
@pytest.mark.whole_program
def test_mosaic_copies_no_token_array(capfd, monkeypatch, sizes, options):
    compiled = assert_mosaic_compiles_cleanly(capfd, monkeypatch, *training("mosaic", shapes(*sizes), **options))
    assert {kind for results, kind in launches_in(compiled) if re.search(r"bf16\[\d+,\d+,", results)} == {"custom-call"}


@pytest.mark.parametrize("implementation", [pytest.param("mosaic", marks=needs_mosaic), "triton"])
@pytest.mark.parametrize(("sizes", "launches"), [((2, 1, 2048, 32, 8, 128), 2), ((3, 4, 9001, 8, 2, 80), 3)], ids=str)
@pytest.mark.whole_program
def test_decoding_takes_few_launches(implementation, sizes, launches):
    """Several queries take one more, which puts each head's together."""
    inputs = shapes(*sizes) | {"sinks": jax.ShapeDtypeStruct(sizes[3:4], "float32")}
    assert len(launches_in(compile_for(90, implementation, *decoding(implementation, inputs)))) == launches


@needs_mosaic
@pytest.mark.whole_program
def test_mosaic_decoding_copies_no_cache(capfd, monkeypatch):
    program = decoding("mosaic", shapes(1, 1, 131072, 16, 2, 256))
    compiled = assert_mosaic_compiles_cleanly(capfd, monkeypatch, *program)
    assert compiled.get_compiled_memory_stats().temp_size_in_bytes < 2**23
    assert len(launches_in(compiled)) == 2


@pytest.mark.parametrize("implementation", [pytest.param("mosaic", marks=needs_mosaic), "triton"])
@pytest.mark.parametrize(("queries", "page_size", "key_dim"), [(1, 16, 128), (300, 48, 80)])
@pytest.mark.whole_program
def test_paging_copies_no_pool(capfd, monkeypatch, implementation, queries, page_size, key_dim):
    pool = shapes(8192, 1, page_size, 8, 2, key_dim)["k"]
    inputs = {"q": shapes(4, queries, 1, 8, 2, key_dim)["q"], "k": pool, "v": pool}
    inputs |= {"page_table": jax.ShapeDtypeStruct((4, 512), "int32"), "kv_lengths": jax.ShapeDtypeStruct((4,), "int32")}

    def run(inputs):
        return pa.flash_attention(**inputs, causal=True, window=4096, implementation=implementation)

    compiled = compile_for_hopper(capfd, monkeypatch, implementation, run, inputs)
    # A chunk's splits each have a float32 output. A copy of the keys and values in the window would be 10 MiB.
    assert compiled.get_compiled_memory_stats().temp_size_in_bytes < (2**21 if queries == 1 else 2**23)


@needs_mosaic
@pytest.mark.whole_program
def test_a_long_sequence_trains_in_linear_memory(capfd, monkeypatch):
    program = training("mosaic", shapes(1, 131072, 131072, 16, 2, 256))
    compiled = assert_mosaic_compiles_cleanly(capfd, monkeypatch, *program)
    assert compiled.get_compiled_memory_stats().temp_size_in_bytes < 2**30 + 2**27  # the output's remainder is 2**30


@pytest.mark.parametrize("implementation", [pytest.param("mosaic", marks=needs_mosaic), "triton"])
def test_the_backward_kernels_of_a_ring(capfd, monkeypatch, implementation):
    """Its dq kernel is given delta, and writes float32 sums."""
    kernels = importlib.import_module(f"pallas_attn.softmax.{implementation}.passes").KERNELS
    q, k, v = shapes(1, 300, 300, 2, 1, 80, dtype="float16").values()
    vector = jax.ShapeDtypeStruct((1, 2, 300), "float32")

    def run(shard, position, vector):
        backend = Backend(implementation, Compiler(implementation), current_device(()), False, jax.lax.Precision.HIGH)
        options = Options(backend, Band(None, 0), Logits(0.125, 30.0, is_biased=False))
        layout, state = Layout(first_position=position), SoftmaxState(vector, vector)
        return passes.backward_of_shard(kernels, shard, layout, state, shard.q, vector, options)[0]

    compile_for_hopper(
        capfd, monkeypatch, implementation, run, Inputs(q, k, v), jax.ShapeDtypeStruct((), "int32"), vector
    )
