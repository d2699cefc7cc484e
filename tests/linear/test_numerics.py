"""Ranges and cancellations on which linear attention goes wrong."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_attn as pa
from pallas_attn.testing.properties import assert_results_close
from tests.linear.problems import NORMALISED, chunked_implementations, problem
from tests.support.compiling import targeting
from tests.support.running import (
    ON_GPU,
    Draw,
    assert_each_heads_gate_gradient,
    assert_matches,
    differentiate,
    on,
    over,
    strong_gates,
    widened,
    with_gates,
)

attention = pa.linear_attention


def shifted(inputs, name, mean, spread=1):
    inputs[name] = (mean + spread * widened(inputs[name])).astype(inputs[name].dtype)


@over("xla", "triton", "mosaic on a GPU")
@strong_gates
def test_strong_decay(implementation, gates):
    assert_matches(implementation, attention, with_gates(problem(128, gated=True), gates))


@chunked_implementations
def test_each_heads_gate_gradient_survives_strong_decay(implementation):
    inputs = problem(256 if ON_GPU else 128, key_heads=3, heads=3, gated=True, states=())
    inputs["g"] += np.float32([-5, -10, -20])
    assert_each_heads_gate_gradient(inputs, *assert_matches(implementation, attention, inputs, return_state=True))


@over("xla", "triton")
@pytest.mark.parametrize(("time", "mean"), [(1024, 0), (16384, 10)])
def test_a_normalised_state_outgrows_float16(implementation, time, mean):
    inputs = problem(time, key_dim=128, value_dim=128 if ON_GPU else 16, dtype="float16")
    shifted(inputs, "v", mean)
    if mean:
        got, want = (on(name, attention, **NORMALISED)(**inputs) for name in (implementation, "reference"))
        pa.testing.assert_close(got, want)
    else:
        assert_matches(implementation, attention, inputs, **NORMALISED)


@pytest.mark.triton
def test_mosaic_leaves_normalised_float16_to_triton():
    with targeting(90):
        explanation = pa.explain(attention, **problem(80, dtype="float16"), **NORMALISED)
    assert explanation.chosen == "triton"
    assert "float16 lacks the range" in explanation.declined["mosaic"]


def assert_each_head_matches(implementation, inputs, **options):
    """Two problems share one call, as the interpreters' time goes into compiling."""
    results = assert_matches(implementation, attention, inputs, **options)
    for head in range(2):
        assert_results_close(*jax.tree.map(lambda x, head=head: np.asarray(x)[:, :, head], results), "bfloat16")


@chunked_implementations
def test_values_with_a_mean_and_small_keys_do_not_spoil_dq(implementation):
    """Small keys' features are all near 1, and dq comes from the small differences between them."""
    inputs = problem(4096 if ON_GPU else 512, key_heads=2, heads=2)
    shifted(inputs, "v", np.float32([[1], [0]]))
    shifted(inputs, "k", 0, spread=np.float32([[1], [0.08]]))
    assert_each_head_matches(implementation, inputs, **NORMALISED)


@over("triton", "mosaic on a GPU")
@pytest.mark.parametrize(("name", "mean", "spread"), [("v", 1, 1), ("k", 0, 0.08), ("k", -8, 0.5)])
def test_normalised_inference_needs_fewer_bits(implementation, name, mean, spread):
    inputs = problem(4096 if ON_GPU else 512)
    shifted(inputs, name, mean, spread)
    got, want = (on(chosen, attention, **NORMALISED)(**inputs) for chosen in (implementation, "reference"))
    pa.testing.assert_close(got, want)


@over("triton", "mosaic on a GPU")
def test_casts_inside_jit_do_not_spoil_what_cancels(implementation):
    inputs = problem(512, dtype="float32", gated=True)
    inputs["v"] += 4
    cotangent = Draw(3).normal(*inputs["v"].shape)

    def in_bfloat16(name, rounding):
        op = on(name, attention, **NORMALISED)
        return lambda g, **tokens: op(**jax.tree.map(rounding, tokens), g=g)

    got = differentiate(in_bfloat16(implementation, lambda x: x.astype(jnp.bfloat16)), inputs, cotangent)
    want = differentiate(in_bfloat16("reference", lambda x: jax.lax.reduce_precision(x, 8, 7)), inputs, cotangent)
    assert_results_close(got, want, "bfloat16")


@chunked_implementations
def test_the_feature_map_at_its_extremes(implementation):
    """One head's entries are near -8, and the other's are 0 and 100."""
    inputs = problem(70, key_heads=2, heads=2)
    for name in "qk":
        x = widened(inputs[name])
        inputs[name][:] = np.stack([x[:, :, 0] / 2 - 8, 100 * (x[:, :, 1] > 0)], 2)
    # Without the divisor, which would hide a wrong size, and whose gradient is ill-conditioned here.
    assert_each_head_matches(implementation, inputs, feature_map="elu+1")


@over("reference", "xla", "triton")
def test_the_feature_maps_slope_at_0_is_1(implementation):
    inputs = {name: np.full((1, 1, 1, 1), value, np.float32) for name, value in zip("qkv", (0, 0, 1), strict=True)}
    _, gradients = differentiate(on(implementation, attention, feature_map="elu+1"), inputs, inputs["v"])
    pa.testing.assert_close(gradients, dict.fromkeys("qkv", inputs["v"]))


@over("reference", "xla", "triton", "mosaic")
def test_the_mean_of_ones_is_one(implementation):
    inputs = problem(8, key_heads=8, heads=8)
    inputs["v"][:] = 1
    pa.testing.assert_close(on(implementation, attention, **NORMALISED)(**inputs), inputs["v"])


@over("reference", "xla", "triton", "mosaic")
def test_a_zero_divisor_gives_zero(implementation):
    inputs = {name: abs(x) for name, x in problem(8).items()}
    inputs["q"][:, 3] = inputs["k"][:, 0] = 0
    out, gradients = differentiate(on(implementation, attention, normalize=True), inputs)
    np.testing.assert_array_equal(np.asarray(out).any((0, 2, 3)), ~np.isin(np.arange(8), [0, 3]))
    assert all(np.isfinite(x).all() for x in widened(gradients).values())


@over("reference", "xla", "triton", "mosaic on a GPU")
@pytest.mark.parametrize("mean", [-25, -38])
def test_tiny_features_have_the_gradients_of_larger_ones(implementation, mean):
    """Below 0 the map is exp, and the divisor cancels a shift of q or k."""
    inputs = problem(70)
    for name in "qk":
        shifted(inputs, name, mean)
    larger = widened(inputs)
    larger |= {name: larger[name] - mean - 8 for name in "qk"}
    got = differentiate(on(implementation, attention, **NORMALISED), inputs)
    assert_results_close(got, differentiate(on("reference", attention, **NORMALISED), larger), "bfloat16")


@over("triton", "mosaic")
@pytest.mark.parametrize(
    ("gated", "causal"),
    [(True, True), *(pytest.param(False, causal, marks=pytest.mark.gpu) for causal in (True, False))],
)
def test_scaled_float16_cotangents(implementation, gated, causal):
    """dO.v and the state's gradient pass 65504 many times over, and every true gradient fits."""
    inputs = problem(128, key_heads=2, heads=2, dtype="float16", gated=gated)
    spreads = {"q": [1, 2**-9], "k": [2**-9, 2**-9], "v": [2**-9, 1]}  # one head for each of the two
    for name, spread in spreads.items():
        shifted(inputs, name, 0, np.float32(spread)[:, None])
    cotangent = np.float32(2**15) * np.sign(Draw(3).normal(*inputs["v"].shape))
    assert_matches(implementation, attention, inputs, cotangents=cotangent, causal=causal, scale=2.0)
