"""Gates of every strength: what they forget, and the gradient that trains their rate."""

import dataclasses

import numpy as np
import pytest

import pallas_attn as pa
from pallas_attn.core import dispatch
from pallas_attn.linear import split
from tests.linear.problems import NORMALISED, problem
from tests.support.running import (
    HARD_GATES,
    ON_GPU,
    Draw,
    assert_matches,
    assert_rates_match,
    differentiate,
    ids_from,
    on,
    over,
    widened,
    with_hard_gates,
)

attention = pa.linear_attention


def hard_problem(time, **sizes):
    sizes = {"key_heads": HARD_GATES, "heads": HARD_GATES} | sizes
    return with_hard_gates(problem(time, gated=True, **sizes))


@over("xla", "triton", "mosaic on a GPU")
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_the_rates_gradient(implementation, dtype):
    time, dim = (4096, 64) if ON_GPU else (1024, 16)
    assert_rates_match(implementation, attention, hard_problem(time, key_dim=dim, value_dim=dim, dtype=dtype))


@over("xla", "triton", "mosaic on a GPU")
def test_the_rates_gradient_with_every_option(monkeypatch, implementation):
    monkeypatch.setattr(split, "count_parts", lambda *_: 3)
    time, heads, value_dim = (600, 2 * HARD_GATES, 96) if ON_GPU else (150, HARD_GATES, 40)
    inputs = hard_problem(time, heads=heads, key_dim=24, value_dim=value_dim, states=(), sums=True)
    inputs["v"] = (1 + widened(inputs["v"])).astype(inputs["v"].dtype)
    ids = ids_from([(1, 100), (0, 7), (2, time - 107)])
    assert_rates_match(implementation, attention, inputs, segment_ids=ids, return_state=True, **NORMALISED)


@over("xla", "triton")
def test_strong_gates_cost_their_neighbours_no_bits_in_float32(implementation):
    inputs = problem(128, key_dim=16, value_dim=16, dtype="float32", gated=True)
    inputs["g"][:, ::5] = -np.inf
    assert_matches(implementation, attention, inputs)


@pytest.mark.mosaic
def test_two_state_warpgroups_give_the_gates_gradient(monkeypatch):
    small = dataclasses.replace(dispatch.current_device(), cores=1)
    monkeypatch.setattr(dispatch, "current_device", lambda *_: small)
    assert_rates_match("mosaic", attention, problem(200, key_dim=128, value_dim=128, gated=True), scale=3.0)


@over("reference", "xla", "triton", "mosaic")
def test_minus_infinity_forgets_exactly(implementation):
    """The second query meets only the first key, and normalising would magnify any trace of it."""
    rows = {"q": [[1, 0], [1, 0]], "k": [[1, 0], [0, 1]], "v": [[7], [1]]}
    inputs = {name: np.array(x, np.float32)[None, :, None].astype("bfloat16") for name, x in rows.items()}
    inputs["g"] = np.float32([[[0], [-np.inf]]])
    out, gradients = differentiate(on(implementation, attention, normalize=True), inputs)
    np.testing.assert_array_equal(widened(out).ravel(), [7, 0])
    np.testing.assert_array_equal(gradients["g"], 0)


@over("xla", "triton", "mosaic on a GPU")
def test_a_huge_state_leaves_no_trace_after_minus_infinity(implementation):
    inputs = problem(130, gated=True, states=())
    inputs["g"][:, 70] = -np.inf
    op = on(implementation, attention, return_state=True)
    out, state = op(**inputs)
    huge_out, huge_state = op(**inputs | {"initial_state": pa.LinearState(1e30 * inputs["initial_state"].kv)})
    np.testing.assert_array_equal(huge_out[:, 70:], out[:, 70:])
    np.testing.assert_array_equal(huge_state.kv, state.kv)


@over("mosaic")
def test_dg_has_the_bits_of_float16(implementation):
    inputs = problem(17, heads=2, key_heads=2, key_dim=16, value_dim=16, dtype="float16")
    inputs["g"] = Draw().gates(1, 17, 2)
    got, want = assert_matches(implementation, pa.linear_attention, inputs, feature_map="elu+1")
    pa.testing.assert_close(got[1]["g"], want[1]["g"], limit=1e-3)
