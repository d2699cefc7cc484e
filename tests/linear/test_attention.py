"""Linear attention's options, on each implementation, against the token scan."""

import dataclasses
import functools
import math
from unittest import mock

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_attn as pa
from pallas_attn.core import dispatch
from pallas_attn.linear import split
from pallas_attn.testing.properties import assert_results_close
from tests.linear.problems import NORMALISED, chunked_implementations, problem, with_shared_keys
from tests.support.running import (
    assert_matches,
    cotangents_for,
    differentiate,
    ids_from,
    in_pieces,
    on,
    over,
)

attention = pa.linear_attention


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("normalize", [False, True])
def test_reference_is_the_formula(causal, normalize):
    inputs = problem(7, queries=5, key_heads=2, heads=4, key_dim=3, value_dim=2, dtype="float32", gated=causal)
    q, k, v = (np.repeat(inputs[name][0], 4 // inputs[name].shape[2], 1).astype(np.float64) for name in "qkv")
    weights = 3**-0.5 * np.einsum("ihd,jhd->hij", *(np.where(x > 0, x + 1, np.exp(x)) for x in (q, k)))
    if causal:
        summed = np.repeat(inputs["g"][0], 2, 1).cumsum(0).T
        weights *= np.tril(np.exp(summed[:, 2:, None] - summed[:, None]), 2)
    want = np.einsum("hij,jhd->ihd", weights / weights.sum(2, keepdims=True) if normalize else weights, v)
    got = attention(**inputs, causal=causal, feature_map="elu+1", normalize=normalize, implementation="reference")
    pa.testing.assert_close(got, want[None])


@over("xla", "triton", "mosaic on a GPU")
@pytest.mark.parametrize(
    "sizes",
    [
        {"time": 1, "heads": 2},
        {"time": 128, "key_dim": 128, "value_dim": 32, "dtype": "float16"},
        {"time": 70, "batch": 2, "key_dim": 32, "value_dim": 96},
        {"time": 66, "queries": 9, "key_dim": 256, "value_dim": 64},
        {"time": 130, "key_heads": 2, "heads": 4, "gated": True},
    ],
    ids=str,
)
def test_plain(implementation, sizes):
    inputs = problem(**sizes, states=())
    ((out, state), _), _ = assert_matches(implementation, attention, inputs, return_state=True)
    chex.assert_trees_all_equal_shapes_and_dtypes(state, inputs["initial_state"])
    assert out.dtype == inputs["v"].dtype


@chunked_implementations
@pytest.mark.parametrize(
    ("sizes", "causal"),
    [
        ({"time": 100, "heads": 2, "key_dim": 96, "value_dim": 40}, True),
        pytest.param({"time": 70, "gated": True}, True, marks=pytest.mark.gpu),  # test_packing.py has it with documents
        ({"time": 70, "queries": 90, "heads": 2}, False),
        ({"time": 70, "key_dim": 136}, True),  # too wide for the scan for dq to find dO.out
    ],
    ids=str,
)
def test_normalised(implementation, sizes, causal):
    inputs = problem(**sizes, states=(), sums=True)
    assert_matches(implementation, attention, inputs, causal=causal, return_state=True, **NORMALISED)


@over("xla", "triton")
@pytest.mark.parametrize("causal", [True, False])
def test_normalised_in_float32(implementation, causal):
    inputs = problem(64, key_dim=8, value_dim=8, dtype="float32")
    assert_matches(implementation, attention, inputs, causal=causal, **NORMALISED)


@over("xla", "triton")
def test_a_decay_in_float32(implementation):
    inputs = problem(200, key_dim=256, value_dim=16, dtype="float32", gated=True, states=())
    assert_matches(implementation, attention, inputs, feature_map="elu+1", scale=0.5, return_state=True)


@chunked_implementations
def test_a_callable_map_may_widen_the_head(implementation):
    def both_signs(x):
        return jnp.concatenate([jax.nn.relu(x), jax.nn.relu(-x)], -1)

    inputs = problem(20, key_dim=32)
    assert_matches(implementation, attention, inputs, feature_map=both_signs, causal=False)
    mapped = inputs | {name: both_signs(inputs[name]) for name in "qk"}
    op = on("reference", attention)
    pa.testing.assert_close(op(**inputs, feature_map=both_signs), op(**mapped, scale=32**-0.5), limit=0)


@over("xla", "triton")
def test_none_is_zeros(implementation):
    inputs = problem(70, gated=True, states=())
    zeros = jax.tree.map(np.zeros_like, {name: inputs.pop(name) for name in ("g", "initial_state")})
    op = on(implementation, attention, return_state=True)
    assert_results_close(differentiate(op, inputs | zeros), differentiate(op, inputs), "bfloat16")


@over("xla", "triton", "mosaic on a GPU")
@pytest.mark.parametrize("gated", [False, True])
def test_a_scale_of_zero_leaves_the_state_its_gradient(implementation, gated):
    assert_matches(implementation, attention, problem(70, gated=gated, states=()), scale=0.0, return_state=True)


@chunked_implementations
def test_a_loss_on_the_final_state_alone(implementation):
    inputs = problem(70, gated=True, states=())
    cotangents = np.zeros(inputs["v"].shape, np.float32), cotangents_for(inputs["initial_state"])
    assert_matches(implementation, attention, inputs, cotangents=cotangents, return_state=True)


@over("triton", "mosaic on a GPU")
def test_handing_the_state_over_equals_one_call(implementation):
    op = on(implementation, attention, return_state=True, **NORMALISED)
    inputs = problem(150, states=(), sums=True)
    want = differentiate(on("reference", attention, return_state=True, **NORMALISED), inputs)
    assert_results_close(differentiate(in_pieces(op), inputs), want, "bfloat16")


@over("triton", "mosaic")
@pytest.mark.parametrize("kind", ["packed", "non-causal"])
def test_a_split_sequence(monkeypatch, implementation, kind):
    counted = []
    monkeypatch.setattr(split, "count_parts", lambda *_: counted.append(3) or 3)
    inputs = problem(131, gated=kind == "packed", states=(), sums=True)
    options = {"segment_ids": ids_from([(1, 129), (2, 2)])} if kind == "packed" else {"causal": False}
    assert_matches(implementation, attention, inputs, return_state=True, **NORMALISED, **options)
    assert counted


@pytest.mark.mosaic
@pytest.mark.parametrize(("dim", "options"), [(256, {}), (128, NORMALISED)])
def test_two_state_warpgroups(monkeypatch, dim, options):
    small = dataclasses.replace(dispatch.current_device(), cores=1)
    monkeypatch.setattr(dispatch, "current_device", lambda *_: small)
    assert_matches("mosaic", attention, problem(200, key_dim=dim, value_dim=128), **options)


@pytest.mark.mosaic
def test_two_heads_in_a_block_and_their_groups_gradients(monkeypatch):
    small = dataclasses.replace(dispatch.current_device(), cores=1)
    monkeypatch.setattr(dispatch, "current_device", lambda *_: small)
    inputs = with_shared_keys(problem(70, key_heads=4, heads=4, key_dim=128, gated=True, states=()), 1)
    ids = ids_from([(1, 30), (0, 3), (2, 37)])
    for name in "qkv":
        inputs[name][ids == 0] = np.nan
    assert_matches("mosaic", attention, inputs, segment_ids=ids, return_state=True)


@pytest.mark.mosaic
@pytest.mark.parametrize(("time", "parts", "dim"), [(192, 1, 40), (384, 2, 64)])
def test_a_group_stores_one_state_for_each_pair_of_chunks(monkeypatch, time, parts, dim):
    """The last chunk has no partner, or the second part starts within a pair. Weak gates let a wrong state show."""
    monkeypatch.setattr(split, "count_parts", lambda *_: parts)
    inputs = with_shared_keys(problem(time, key_heads=4, heads=4, key_dim=dim, value_dim=dim, gated=True, states=()), 1)
    inputs["g"] /= 8
    assert_matches("mosaic", attention, inputs, return_state=True)
    _, pull = jax.eval_shape(lambda: jax.vjp(lambda arrays: on("mosaic", attention)(**arrays), inputs))
    assert (1, math.ceil(time / 128), 4, 64, 64) in [array.shape for array in jax.tree.leaves(pull)]


@pytest.mark.mosaic
def test_a_group_in_a_ragged_batch():
    inputs = with_shared_keys(problem(140, key_heads=3, heads=3, gated=True, states=(3,)), 1)
    inputs["initial_state"] = pa.LinearState(inputs["initial_state"].kv[0], None)
    assert_matches("mosaic", attention, inputs, return_state=True, cu_seqlens=np.int32([0, 5, 5, 135]))


@pytest.mark.mosaic
@pytest.mark.parametrize("time", [75, 128], ids=["each chunk's state", "pairs of chunks"])
@pytest.mark.parametrize("heads", [1, 2])
def test_the_groups_gradients_on_a_shard_of_few_heads(monkeypatch, heads, time):
    """On an automatic mesh, the whole group's size chooses that kernel."""
    from pallas_attn.linear.mosaic import group_gradients

    monkeypatch.setattr(group_gradients, "_FEWEST_HEADS", 1)
    launch = mock.Mock(wraps=group_gradients.launch_gradients)
    monkeypatch.setattr(group_gradients, "launch_gradients", launch)
    inputs = with_shared_keys(problem(time, key_heads=heads, heads=heads, gated=True), 1)
    assert_matches("mosaic", attention, inputs)
    assert launch.called


@pytest.mark.newest_jax
@over("triton", "mosaic on a GPU")
def test_a_state_that_vmap_does_not_map_has_its_gradient_once(implementation):
    inputs = problem(20, dtype="bfloat16")
    inputs["q"] = np.stack([inputs["q"], -inputs["q"], inputs["k"]])

    def mapped(implementation, q, k, v):
        return jax.vmap(lambda q: on(implementation, attention, causal=False, return_state=True)(q=q, k=k, v=v))(q)

    got, want = (differentiate(functools.partial(mapped, name), inputs) for name in (implementation, "reference"))
    assert_results_close(got, want, "bfloat16")


@over("xla", "triton", "mosaic on a GPU")
def test_vmap_and_checkpoint(implementation):
    inputs = problem(20, gated=True)
    inputs["q"] = np.stack([inputs["q"], -inputs["q"]])

    def transformed(name):
        op = jax.checkpoint(lambda inputs: on(name, attention)(**inputs))
        return lambda q, **rest: jax.vmap(lambda q: op(rest | {"q": q}))(q)

    assert_results_close(
        *(differentiate(transformed(name), inputs) for name in (implementation, "reference")), "bfloat16"
    )


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"q": np.ones((1, 9, 1, 4), np.float32)}, ValueError, "at least as many keys as queries, got 8 keys and 9"),
        ({"causal": False, "g": np.zeros((1, 8, 1), np.float32)}, ValueError, "g needs causal=True"),
        ({"causal": False, "segment_ids": np.ones((1, 8), np.int32)}, ValueError, "segment_ids needs causal=True"),
        ({"feature_map": "relu"}, ValueError, "feature_map must be None, 'elu\\+1' or a callable"),
        ({"feature_map": jnp.sum}, ValueError, "feature_map's result must have shape"),
        ({"initial_state": np.zeros((1, 1, 4, 4), np.float32)}, TypeError, "must be a LinearState"),
        ({"normalize": True}, ValueError, "k_sum is None, and normalize=True needs it"),
        ({"initial_state": pa.LinearState(np.zeros((1, 1, 4, 4)), np.zeros((1, 1, 4)))}, ValueError, "k_sum is given"),
    ],
)
def test_bad_input(change, error, message):
    with pytest.raises(error, match=message):
        attention(**problem(8, key_dim=4, value_dim=4, dtype="float32", states=()) | change)
