"""Huge positions and rates, odd dtypes, x64 mode and `jax.debug_nans`."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_attn as pa
from pallas_attn.decode import algebra
from tests.flax.layers import Attention, cache_for, layer_of, nnx, shaken, tokens
from tests.flax.requests import call, speculate
from tests.flax.test_serving import POOLS, exact_projections, serving_shapes, with_own_pages  # noqa: F401
from tests.support.running import ON_GPU

pytestmark = pytest.mark.flax


def test_ropes_angles_are_exact_at_any_position():
    frequencies = np.array([1.0, 0.3, 1e-4, 7.5, -0.2])
    positions = np.int32([0, 1, 4097, 2**22 + 1, 2**24 + 1, 2**31 - 1, -(2**31)])[:, None]
    steps = jax.tree.map(lambda vector: vector[None], algebra.phase_steps(algebra.Rope(tuple(frequencies))))
    cos, sin = algebra.cos_and_sin(jnp.asarray(positions), steps, amplitude=1.0)
    np.testing.assert_allclose(
        (cos, sin), (np.cos(positions * frequencies), np.sin(positions * frequencies)), atol=4e-6
    )


@pytest.mark.parametrize(
    "implementation",
    ["xla", pytest.param("triton", marks=pytest.mark.triton), pytest.param("jax_triton", marks=pytest.mark.gpu)],
)
def test_a_ring_is_as_exact_at_any_length_as_at_0(implementation):
    """Each row has seen only padding so far. Some cross the lengths at which the count and the frequencies change."""
    layer = shaken(
        layer_of("windowed", implementation=implementation, interpret=implementation == "triton" and not ON_GPU)
    )
    steps_back_at = 2**29 + algebra.cycle_of(7)
    starts = np.int32([0, 2**22, 2**24, 2**29 - 5, steps_back_at - 2, steps_back_at - 6, 2**31 - 2])
    rows = len(starts)
    cache = layer.init_cache(rows, 7)._replace(length=starts, last_id=np.ones(rows, np.int32))
    x = np.repeat(tokens(1, 13), rows, 0)
    pieces = []
    for start, stop in (0, 1), (1, 5), (5, 6), (6, 7), (7, 11), (11, 12), (12, 13):
        if stop - start == 1:
            y, cache = call(layer, x[:, start:stop], None, cache, None)
        else:
            y, cache = speculate(layer, x[:, start:stop], np.full(rows, 4, np.int32), cache, None)
        pieces.append(y)
    for y in np.concatenate(pieces, 1)[1:]:
        pa.testing.assert_close(y, np.concatenate(pieces, 1)[0], limit=3e-5 if ON_GPU else 3e-6)
    assert cache.length[:4].tolist() == (starts[:4] + 13).tolist() and (cache.length > 0).all()


def test_a_spoiled_or_overflowed_row_never_counts_its_way_back():
    layer = layer_of("softmax")
    cache = layer.init_cache(2, 4)._replace(length=np.int32([-1, 2**31 - 1]), last_id=np.int32([1, 1]))
    y, cache = call(layer, tokens(2, 1), None, cache, None)
    assert np.isnan(y).all() and cache.length[0] < -(2**29) and cache.length[1] > 2**29


def test_positions_past_int32_are_not_clipped():
    layer = layer_of("softmax")
    positions = np.uint32([0, 2**31])
    with pytest.raises(ValueError, match="positions must fit int32"):
        layer(tokens(1, 2), positions=positions)
    assert np.isnan(jax.jit(lambda positions: layer(tokens(1, 2), positions=positions))(positions)[0, 1]).all()


@pytest.mark.parametrize(
    ("kind", "options"), [("delta", {}), ("mamba", {}), ("kimi", {}), ("kimi", {"gate_lower_bound": -5})]
)
def test_any_rate_gives_finite_gradients(kind, options):
    layer = layer_of(kind, **options)
    layer.log_rate.set_value(jnp.float32([90, 90, -200, 1e4]))
    layer.decay_bias.set_value(layer.decay_bias[...].at[1].set(-120.0))
    value, gradients = jax.jit(jax.value_and_grad(lambda layer: layer(tokens(1, 9)).sum()))(layer)
    assert np.isfinite(value) and all(np.isfinite(gradient).all() for gradient in jax.tree.leaves(gradients))
    assert abs(gradients.log_rate[...][0]) < 1e-6


def test_a_huge_rate_times_a_tiny_step_is_their_product():
    from pallas_attn.flax.delta_layer import softplus_log_decay

    log_rate, logits = np.float32([[90, 90, 2], [-91, -120, 0.5]])
    want = -np.exp(np.float64(log_rate)) * np.logaddexp(0, np.float64(logits))
    np.testing.assert_allclose(softplus_log_decay(log_rate, logits), want, rtol=1e-5)


@pytest.mark.parametrize("dtype", ["int8", "float8_e5m2", "float64", bool, "bfloat"])
def test_a_cache_refuses_a_dtype_that_it_cannot_decode_in(dtype):
    softmax, delta = layer_of("softmax"), layer_of("delta")
    for make in (
        lambda: softmax.init_cache(1, 8, dtype=dtype),
        lambda: softmax.init_paged_cache(1, 8, pages=1, page_size=8, dtype=dtype),
        lambda: delta.init_cache(1, dtype=dtype),
    ):
        with pytest.raises(TypeError, match=r"dtype must be bfloat16, float16.* float32.*, got '?(int8|float|bool|bf)"):
            make()
    with pytest.raises(TypeError, match="bfloat16, float16 or float32, got float8_e4m3fn"):
        delta.init_cache(1, dtype="float8_e4m3fn")


@pytest.mark.parametrize(("kind", "field"), [("delta", "keys"), ("softmax", "values"), ("softmax", "length")])
def test_a_cache_that_was_cast_to_int8_is_refused(kind, field):
    layer = layer_of(kind)
    cache = cache_for(layer, 1)
    with pytest.raises(TypeError, match=rf"cache\.{field} must be .* got int8"):
        layer(tokens(1, 1), cache=cache._replace(**{field: getattr(cache, field).astype("int8")}))


def every_call(layer, pool, x):
    slots = np.int32([2, -1])
    pool = layer.reset(pool, slots)
    _, pool = layer(x, np.int32([[0, 3, 4, 4], [1] * 4]), cache=pool, slots=slots)
    pool = layer.fork(pool, slots, np.int32([0, 1]))
    _, pool = layer(x[:, :1], np.int32([[4], [0]]), cache=pool, slots=np.int32([0, 2]))
    return layer.accept(layer.draft(x, pool, slots=slots)[1], np.int32([1, 0]))


@pytest.mark.parametrize("name", ["delta", "mamba", "linear", "ring", "wide_paged_ring"])
def test_a_cache_keeps_its_dtypes_in_x64_mode(name):
    with jax.enable_x64():
        layer, pool = serving_shapes(name, rows=3)
        wide = {field: jnp.int64 for field in ("page_table", "length", "last_id") if field in pool._fields}
        pool = pool._replace(**{field: jax.ShapeDtypeStruct(getattr(pool, field).shape, jnp.int64) for field in wide})

        def scanned(pool):
            return jax.lax.scan(lambda pool, x: (every_call(layer, pool, x), None), pool, tokens(2, 4)[None])[0]

        chex.assert_trees_all_equal_shapes_and_dtypes(jax.eval_shape(scanned, pool), pool)


@pytest.mark.parametrize("name", ["linear", "wide_ring", "wide_paged_ring"])
def test_no_sound_call_makes_a_nan_outside_jit(name):
    kind, capacity, page_size = POOLS[name]
    layer = layer_of(kind)
    if page_size is None:
        pool = cache_for(layer, 3, capacity)
    else:
        pool = layer.init_paged_cache(3, capacity, pages=2, page_size=page_size)
        pool = pool._replace(page_table=pool.page_table.at[::2, 0].set(jnp.int32([0, 1])))
    with jax.debug_nans():
        pool = every_call(layer, pool, tokens(2, 4))
    assert pool.last_id.tolist() == [4, 0, 4]


@pytest.mark.parametrize("is_paged", [False, True])
def test_a_ring_of_many_windows_decodes_across_its_wrap(is_paged):
    layer = Attention(2, 16, num_kv_heads=1, window=3, use_sinks=True, rngs=nnx.Rngs(0))
    x = jax.random.normal(jax.random.key(0), (2, 60, 16))
    cache = layer.init_cache(3, 56)
    if is_paged:
        cache = layer.init_paged_cache(3, 56, pages=21, page_size=8)
        cache = cache._replace(page_table=jnp.arange(21)[::-1].reshape(3, 7))
    step = jax.jit(lambda x, cache: layer(x, cache=cache, slots=jnp.array([2, 0])))
    outs = []
    for chunk in jnp.split(x, [1, 2, *range(55, 60)], axis=1):
        out, cache = step(chunk, cache)
        outs.append(out)
    pa.testing.assert_close(jnp.concatenate(outs, 1), jax.jit(lambda x: layer(x))(x))
    spoiled, _ = step(x[:, :1], cache._replace(length=cache.length.at[2].set(algebra.SPOILED)))
    assert jnp.isnan(spoiled[0]).all() and jnp.isfinite(spoiled[1]).all()


@pytest.mark.parametrize("time", [1, 4])
def test_a_calls_work_follows_the_window_and_not_the_capacity(time):
    layer = Attention(1, 16, window=64, implementation="xla", rngs=nnx.Rngs(0))

    def flops(capacity):
        step = jax.jit(lambda x, cache: layer(x, cache=cache), donate_argnums=1)
        cache = jax.eval_shape(lambda: layer.init_cache(1, capacity))
        return step.lower(jnp.ones((1, time, 16)), cache).compile().cost_analysis()["flops"]

    assert flops(163840) < 1.1 * flops(2048)
