"""The kernels around a decoded token, against the plain JAX that they stand for."""

import functools
import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_attn as pa
from pallas_attn.core.backend import Compiler
from pallas_attn.decode import clear, gated_norm, projections
from pallas_attn.decode.dispatch import backend_for
from pallas_attn.testing.properties import pull_back
from tests.flax.layers import Attention, GatedDeltaNet, cache_for, layer_of, nnx, shaken, tokens
from tests.support.compiling import compile_for, compile_lowered, lower_for, needs_jax_triton, targeting
from tests.support.running import ON_GPU, Draw, widened
from tests.support.sizes import size_of

pytestmark = [pytest.mark.flax, pytest.mark.triton]
ON_TRITON = {"implementation": "triton", "interpret": not ON_GPU}
# For each step, a row that goes on and overflows, one that pauses, and one that starts new documents.
IDS = np.int32([[1, 0, 1], [1, 2, 1], [1, 0, 3], [1, 2, 0], [1, 2, 4], [1, 2, 4]])[..., None]


@pytest.fixture(autouse=True)
def exact_projections():
    with jax.default_matmul_precision("highest"):
        yield


@functools.partial(jax.jit, donate_argnums=2)
def step(layer, x, cache, ids=None, **positions):
    return layer(x, ids, cache=cache, **positions)


def kernels_of(function, *args):
    return set(re.findall(r"name=layer_(\w+)", str(jax.make_jaxpr(function)(*args))))


@pytest.mark.parametrize(
    ("kind", "dtype", "packed", "kernels"),
    [
        ("delta", "float32", True, {"convolutions"}),
        ("delta", "float16", False, {"convolutions", "projections"}),
        ("normalised", "float32", True, {"clear"}),
        ("softmax", "float16", False, {"append", "projections"}),
        ("windowed", "float32", True, {"append"}),
        ("elaborate", "float32", True, {"append"}),
    ],
)
def test_each_step_equals_plain_jax(kind, dtype, packed, kernels):
    fast, plain = (shaken(layer_of(kind, dtype=dtype, **choice)) for choice in (ON_TRITON, {"implementation": "xla"}))
    x = tokens(3, len(IDS))
    caches = [cache_for(layer, 3, capacity=5) for layer in (fast, plain)]
    assert kernels_of(step, fast, x[:, :1], caches[0]) == kernels
    assert kernels_of(step, plain, x[:, :1], caches[1]) == set()
    for time, ids in enumerate(IDS):
        positions = {"positions": 7 * ids + time} if kind == "elaborate" else {}
        got, want = (
            step(layer, x[:, [time]], cache, ids if packed else None, **positions)
            for layer, cache in zip((fast, plain), caches, strict=True)
        )
        caches = got[1], want[1]
        chex.assert_trees_all_equal_shapes_and_dtypes(got, want)
        np.testing.assert_array_equal(np.isnan(got[0]), np.isnan(want[0]))
        pa.testing.assert_close(*jax.tree.map(np.nan_to_num, widened((got, want))), dtype=dtype)
    assert np.isnan(got[0][0]).all() == (kind not in ("delta", "normalised"))


@pytest.mark.parametrize(
    ("rows", "features", "columns"), [(1, 700, (8500, 3)), (37, 130, (40, 17, 100)), (64, 64, (16,))]
)
def test_projections_of_ragged_sizes(rows, features, columns):
    draw = Draw()
    x = draw.normal(rows, features).astype(jnp.bfloat16)
    matrices = [draw.normal(features, count).astype(jnp.bfloat16) for count in columns]
    got = projections.run(x, matrices, backend_for(x, matrices, None, interpret=not ON_GPU))
    pa.testing.assert_close(got, [widened(x) @ widened(matrix) for matrix in matrices])


def test_only_the_rows_of_new_documents_are_cleared():
    states = Draw().normal(3, 5, 6700)  # Two programs share each row, and its last store is masked.
    continues = np.array([True, False, True])
    got = clear.run(states, continues, backend_for(states, (), None, interpret=not ON_GPU))
    np.testing.assert_array_equal(got, np.where(continues[:, None, None], states, 0))


@pytest.mark.compiles
@pytest.mark.parametrize("target", [80])
@pytest.mark.parametrize("implementation", ["triton", pytest.param("jax_triton", marks=needs_jax_triton)])
def test_clearing_compiles(target, implementation):
    def run(states, continues):
        return clear.run(states, continues, backend_for(states, (), Compiler(implementation), interpret=False))

    compile_for(target, implementation, run, np.zeros((3, 5, 6700), np.float32), np.zeros(3, bool))


def test_a_decoded_token_of_attention_has_a_gradient():
    def gradients(layer):
        def loss(layer, x):
            _, cache = layer(x[:, :3], cache=cache_for(layer, 2))
            return jnp.square(layer(x[:, 3:], cache=cache)[0].astype("float32")).sum()

        return jax.tree.leaves(jax.jit(jax.grad(loss, (0, 1)))(shaken(layer), tokens(2, 4)))

    got = gradients(layer_of("softmax", dtype="float16", **ON_TRITON))
    pa.testing.assert_close(got, gradients(layer_of("softmax", implementation="xla")), limit=1e-2)


@pytest.mark.parametrize(("silu", "dim", "dtype"), [(True, 24, "float32"), (False, 128, "bfloat16")])
def test_the_gated_norms_gradients(silu, dim, dtype):
    """The rows fill more than one program, and one gate is so low that its exponential overflows."""
    draw = Draw()
    x, gate, d_y = (draw.normal(2, 100, 3, dim).astype(jnp.dtype(dtype)) for _ in range(3))
    gate[0, 0, 0, 0] = -200
    inputs = gated_norm.Inputs(x, gate, draw.normal(dim))
    options = gated_norm.Options(backend_for(x, (), None, interpret=not ON_GPU), 1e-2, silu)

    def plain(inputs):
        norm = jax.lax.rsqrt(jnp.square(inputs.x).mean(3, keepdims=True) + 1e-2)
        return inputs.x * norm * inputs.scale * (jax.nn.silu if silu else jax.nn.sigmoid)(inputs.gate)

    got = jax.jit(lambda inputs: pull_back(lambda inputs: gated_norm.run(inputs, options), inputs, d_y))(inputs)
    want = jax.jit(lambda inputs: pull_back(plain, inputs, widened(d_y)))(widened(inputs))
    pa.testing.assert_close(got, want, dtype=dtype)


def qwen3_next_token(kind, batch=1, param_dtype="bfloat16", implementation=None):
    """The shapes of a layer, of one token and of a cache."""
    options = {"dtype": "bfloat16", "param_dtype": param_dtype, "implementation": implementation}
    if kind == "delta":
        layer = jax.eval_shape(lambda: GatedDeltaNet(32, 2048, 4096, None, 16, **options, rngs=nnx.Rngs(0)))
    else:
        options |= {"rope_dim": 64, "normalize_qk": True, "use_output_gate": True}
        layer = jax.eval_shape(lambda: Attention(16, 2048, 4096, None, 2, **options, rngs=nnx.Rngs(0)))
    x = jax.ShapeDtypeStruct((batch, 1, 2048), "bfloat16")
    return layer, x, jax.eval_shape(lambda: cache_for(layer, batch, 2048))


def compile_for_hopper(function, *args):
    return compile_lowered(90, lower_for(90, function, *args, donate_argnums=2))


def decode(layer, x, cache):
    return layer(x, cache=cache)


@pytest.mark.parametrize(("kind", "kernel"), [("delta", "convolutions"), ("softmax", "append")])
def test_a_gpu_takes_the_kernels_by_default(kind, kernel):
    with targeting(80):
        assert kernels_of(decode, *qwen3_next_token(kind)) == {kernel, "projections"}


@pytest.mark.compiles
@pytest.mark.parametrize("target", [80, 120])
@pytest.mark.parametrize("implementation", [None, pytest.param("jax_triton", marks=needs_jax_triton)])
@pytest.mark.parametrize(("kind", "batch", "param_dtype"), [("delta", 64, "float32"), ("softmax", 1, "bfloat16")])
def test_the_kernels_compile(target, implementation, kind, batch, param_dtype):
    compile_for(target, implementation or "triton", decode, *qwen3_next_token(kind, batch, param_dtype, implementation))


@pytest.mark.compiles
@pytest.mark.parametrize("kind", ["delta", "softmax"])
@pytest.mark.whole_program
def test_a_token_takes_twelve_launches_at_most(kind):
    compiled = compile_for_hopper(decode, *qwen3_next_token(kind))
    program = compiled.hlo_modules()[0].to_string()
    launches = re.findall(r" (?:fusion|custom-call|copy)\(", program[program.index("\nENTRY") :])
    assert 4 <= len(launches) < 12  # which leaves one for a residual connection


@pytest.mark.compiles
def test_a_list_of_donated_caches_is_never_copied():
    def through_all(layers, x, caches):
        next_caches = []
        for layer, cache in zip(layers, caches, strict=True):
            x, cache = layer(x, cache=cache)
            next_caches.append(cache)
        return x, next_caches

    layers, (x, *_), caches = zip(*(qwen3_next_token(kind, batch=8) for kind in ("delta", "softmax") * 2), strict=True)
    memory = compile_for_hopper(through_all, layers, x, list(caches)).get_compiled_memory_stats()
    assert memory.alias_size_in_bytes == size_of(caches)
    assert memory.temp_size_in_bytes < min(map(size_of, caches)) / 4


@pytest.mark.parametrize(
    ("kind", "field", "message"),
    [
        ("delta", "values", r"cache.values must have shape \[batch=2, taps=3, heads=4, V=8\], got \[2, 2, 4, 8\]"),
        ("softmax", "values", r"cache.values must have shape \[batch=2, keys=40, key_heads=2, V=8\]"),
        ("softmax", "is_token", r"cache.is_token must have shape \[batch=2, keys=40\]"),
    ],
)
def test_a_misshapen_cache_never_reaches_a_kernel(kind, field, message):
    layer = layer_of(kind, **ON_TRITON)
    cache = cache_for(layer, 2)
    with pytest.raises(ValueError, match=message):
        layer(tokens(2, 1), cache=cache._replace(**{field: getattr(cache, field)[:, 1:]}))


@pytest.mark.parametrize("kind", ["delta", "softmax"])
def test_the_kernels_under_vmap_and_x64(kind):
    def run(**choice):
        layer = layer_of(kind, dtype="float16", **choice)
        cache = cache_for(layer, 2, capacity=8)
        return widened(jax.jit(jax.vmap(lambda x: layer(x, cache=cache)))(tokens(2, 3).swapaxes(0, 1)[:, :, None]))

    want = run(implementation="xla")
    with jax.enable_x64():
        pa.testing.assert_close(run(**ON_TRITON), want, dtype="float16")
