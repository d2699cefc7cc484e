"""The delta rule's options, on each implementation, against the token scan."""

import chex
import jax
import numpy as np
import pytest

import pallas_attn as pa
from pallas_attn.testing.properties import assert_results_close
from tests.delta.problems import chunked_implementations, problem
from tests.support.running import (
    assert_matches,
    cotangents_for,
    differentiate,
    in_pieces,
    on,
    over,
)

rule = pa.gated_delta_rule


def test_reference_is_the_formula():
    inputs = problem(5, key_heads=2, heads=4, key_dim=3, value_dim=2, dtype="float32", states=())
    q, k, v, g, beta, state = (x[0].astype(np.float64) for x in inputs.values())
    out = np.zeros_like(v)
    for token, head in np.ndindex(v.shape[:2]):
        key = k[token, head // 2]
        state[head] *= np.exp(g[token, head])
        state[head] += beta[token, head] * np.outer(key, v[token, head] - key @ state[head])
        out[token, head] = 3**-0.5 * q[token, head // 2] @ state[head]
    pa.testing.assert_close(rule(**inputs, return_state=True, implementation="reference"), (out[None], state[None]))


@over("xla", "triton", "mosaic on a GPU")
@pytest.mark.parametrize(
    "sizes",
    [
        {"time": 1},
        {"time": 128, "dtype": "float16"},
        {"time": 65, "batch": 2, "key_dim": 24, "value_dim": 40},
        {"time": 70, "key_heads": 2, "heads": 4},
        pytest.param({"time": 20, "heads": 6}, marks=pytest.mark.gpu),
        pytest.param({"time": 72, "key_dim": 128, "value_dim": 128}, marks=pytest.mark.gpu),
    ],
    ids=str,
)
def test_shapes(implementation, sizes):
    inputs = problem(**sizes, states=())
    ((out, state), _), _ = assert_matches(implementation, rule, inputs, return_state=True)
    chex.assert_trees_all_equal_shapes_and_dtypes((out, state), (inputs["v"], inputs["initial_state"]))


@over("triton", "mosaic")
@pytest.mark.parametrize(("key_dim", "value_dim"), [(256, 64), (160, 96), pytest.param(64, 256, marks=pytest.mark.gpu)])
def test_heads_wider_than_a_kernels_tiles(implementation, key_dim, value_dim):
    test_shapes(implementation, {"time": 66, "key_dim": key_dim, "value_dim": value_dim})


@over("xla", "triton")
@pytest.mark.parametrize(
    ("key_dim", "precision"),  # a CPU has one precision
    [(64, None), (256, "high"), pytest.param(32, jax.lax.Precision.HIGHEST, marks=pytest.mark.gpu)],
)
def test_float32(implementation, key_dim, precision):
    inputs = problem(100, heads=2, key_dim=key_dim, value_dim=48, dtype="float32", states=())
    assert_matches(implementation, rule, inputs, return_state=True, precision=precision)


@over("xla", "triton", "mosaic on a GPU")
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_l2norm_of_raw_and_zero_rows(implementation, dtype):
    inputs = problem(80, heads=2, dtype=dtype)
    for name, size in ("q", 8), ("k", 8), ("v", 1):
        inputs[name] = (size * inputs[name].astype(np.float32)).astype(dtype)
        inputs[name][:, :10] = 0
    assert_matches(implementation, rule, inputs, qk_l2norm=True, scale=0.3)


@over("xla", "triton", "mosaic on a GPU")
def test_none_is_zeros(implementation):
    inputs = problem(70, states=())
    zeros = {name: np.zeros_like(inputs.pop(name)) for name in ("g", "initial_state")}
    op = on(implementation, rule, return_state=True)
    without, (outputs, gradients) = differentiate(op, inputs), differentiate(op, inputs | zeros)
    assert_results_close((outputs, gradients), without, "float32")


@chunked_implementations
def test_a_loss_on_the_final_state_alone(implementation):
    inputs = problem(70, states=())
    cotangents = np.zeros(inputs["v"].shape, np.float32), cotangents_for(inputs["initial_state"])
    (_, gradients), _ = assert_matches(implementation, rule, inputs, cotangents=cotangents, return_state=True)
    assert not np.asarray(gradients["q"]).any()


@over("triton", "mosaic on a GPU")
def test_handing_the_state_over_equals_one_call(implementation):
    inputs = problem(150, states=())
    want = differentiate(on("reference", rule, return_state=True), inputs)
    assert_results_close(
        differentiate(in_pieces(on(implementation, rule, return_state=True)), inputs), want, "bfloat16"
    )
