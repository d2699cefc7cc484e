"""`cu_seqlens` on both recurrences: each sequence equals itself alone, from its own state."""

import functools
import itertools

import chex
import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import pallas_attn as pa
from pallas_attn.core.arrays import keep
from pallas_attn.testing.draws import Draw
from tests.sharding.problems import mesh_of
from tests.support.running import differentiate, on, over, widened

OPS = {
    "delta": functools.partial(pa.gated_delta_rule, qk_l2norm=True),
    "linear": functools.partial(pa.linear_attention, feature_map="elu+1", normalize=True),
    "kda": functools.partial(pa.gated_delta_rule, qk_l2norm=True),
    "gla": pa.linear_attention,
}
each_op = pytest.mark.parametrize("name", ["delta", "linear"])
EMPTY_SECOND = [0, 20, 20, 40]


def problem(name, time, sequences, dtype="float32", dim=16):
    draw = Draw()
    tokens = {key: draw.normal(1, time, 2, dim).astype(jnp.dtype(dtype)) for key in "qkv"}
    tokens["g"] = draw.gates(1, time, 2, *[dim] * (name in ("kda", "gla")))
    state = draw.normal(sequences, 2, dim, dim)
    if name in ("delta", "kda"):
        return tokens | {"beta": draw.sigmoid(1, time, 2)}, state
    return tokens, pa.LinearState(state, draw.sigmoid(sequences, 2, dim) if name == "linear" else None)


def one_by_one(name, boundaries, initial_state, **tokens):
    """Each sequence is a row of its own, in which the others' tokens are padding."""
    place = jnp.arange(tokens["q"].shape[1])[None]
    ids = ((boundaries[:-1, None] <= place) & (place < boundaries[1:, None])).astype(jnp.int32)
    rows = {key: jnp.repeat(x, len(ids), 0) for key, x in tokens.items()}
    out, final = OPS[name](
        **rows, initial_state=initial_state, segment_ids=ids, return_state=True, implementation="reference"
    )
    return out.sum(0, keepdims=True), final


@pytest.mark.parametrize("name", ["delta", "linear", "kda"])
@over("triton", "mosaic")
def test_an_empty_sequence_keeps_its_state_and_its_gradient(name, implementation):
    dtype = "bfloat16" if implementation == "mosaic" else "float32"
    tokens, state = problem(name, 44, 3, dtype)
    inputs = tokens | {"initial_state": state}
    got = differentiate(on(implementation, OPS[name], cu_seqlens=EMPTY_SECOND, return_state=True), inputs)
    wide = jax.tree.map(lambda x: x.astype(np.float32), inputs)
    want = differentiate(functools.partial(one_by_one, name, np.int32(EMPTY_SECOND)), wide)
    pa.testing.assert_close(got, want, limit=2e-2 if implementation == "mosaic" else None)
    (_, final), _ = got
    jax.tree.map(lambda after, before: np.testing.assert_array_equal(after[1], before[1]), final, state)


@each_op
def test_any_traced_boundaries(name):
    tokens, state = problem(name, 80, 5)
    got = jax.jit(lambda cu: OPS[name](**tokens, initial_state=state, cu_seqlens=cu, return_state=True))
    want = jax.jit(lambda cu: one_by_one(name, cu, state, **tokens))

    @hypothesis.settings(max_examples=60)
    @hypothesis.given(st.lists(st.sampled_from([0, 0, 0, 1, 15, 64, 65]), min_size=5, max_size=5))
    def check(lengths):
        boundaries = np.minimum(np.int32([0, *itertools.accumulate(lengths)]), 80)
        pa.testing.assert_close(got(boundaries), want(boundaries))

    check()
    limits = np.iinfo(np.int32)
    for bad in [1, 2, 3, 4, 5, 6], [0, 9, 8, 9, 9, 9], [0, 1, 2, 3, 4, 81], [0, limits.max, limits.min, -1, 0, 5]:
        assert all(np.isnan(leaf).all() for leaf in jax.tree.leaves(got(np.int32(bad))))


def from_pool(name, boundaries, slots, has_initial_state, pool, **tokens):
    """What a call on a pool must give. It is differentiable, and its slots are not traced."""
    used = slots >= 0
    rows = jax.tree.map(lambda x: keep(used & has_initial_state, jnp.asarray(x)[slots]), pool)
    out, final = one_by_one(name, boundaries, rows, **tokens)
    is_used = np.append(used, False)[np.searchsorted(boundaries[1:], np.arange(out.shape[1]), side="right")]
    return keep(is_used[None], out), jax.tree.map(lambda x, y: jnp.asarray(x).at[slots[used]].set(y[used]), pool, final)


@each_op
@over("xla", "triton", "mosaic on a GPU")
def test_a_pool_and_its_gradient(name, implementation):
    """A sequence is empty, one is skipped, and one starts from zeros although its row holds NaN."""
    dtype = "bfloat16" if implementation == "mosaic" else "float32"
    tokens, pool = problem(name, 100, 6, dtype)
    jax.tree.leaves(pool)[0][1] = np.nan
    layout = {
        "cu_seqlens": np.int32([0, 1, 1, 70, 75, 90]),
        "slots": np.int32([4, 0, 2, -1, 1]),
        "has_initial_state": np.array([True, True, True, True, False]),
    }
    inputs = tokens | {"initial_state": pool}
    op = on(implementation, OPS[name], **layout, return_state=True)
    wide = jax.tree.map(lambda x: x.astype(np.float32), inputs)
    want = differentiate(lambda initial_state, **x: from_pool(name, *layout.values(), initial_state, **x), wide)
    got = differentiate(op, inputs), jax.jit(op)(**inputs)
    pa.testing.assert_close(got, (want, want[0]), limit=2e-2 if implementation == "mosaic" else None)


@pytest.mark.parametrize("name", ["delta", "kda", "gla"])
@over("triton", "mosaic")
def test_a_nan_stays_in_its_sequence_among_prompts_and_single_tokens(name, implementation):
    """With heads of 64, the Hopper kernels take a single token as a step, without a chunk."""
    tokens, pool = problem(name, 80, 5, "bfloat16", dim=64)
    boundaries, slots = np.int32([0, 1, 4, 70, 71]), np.int32([4, 0, 2, 1])
    want_out, want_pool = from_pool(name, boundaries, slots, True, pool, **widened(tokens))
    tokens["v"][:, 3] = tokens["k"][:, 71:] = np.nan
    op = on(implementation, OPS[name], cu_seqlens=boundaries, slots=slots, return_state=True)
    out, after = widened(op(**tokens, initial_state=pool))
    assert np.isnan(out[:, 3]).all()
    others = np.r_[0, 4:80]
    pa.testing.assert_close(out[:, others], want_out[:, others], dtype="bfloat16")
    pa.testing.assert_close(*jax.tree.map(lambda x: x[1:], (after, want_pool)), dtype="bfloat16")


@each_op
@over("xla", "triton", "mosaic on a GPU")
def test_bad_traced_slots_or_boundaries_change_no_state(name, implementation):
    tokens, pool = problem(name, 40, 4, "bfloat16" if implementation == "mosaic" else "float32")
    op = jax.jit(functools.partial(on(implementation, OPS[name], return_state=True), **tokens, initial_state=pool))
    boundaries = np.int32([0, 5, 10, 20, 30])
    want_out, want_pool = op(cu_seqlens=boundaries, slots=np.int32([-1, 3, -1, -1]))
    out, after = op(cu_seqlens=boundaries, slots=np.int32([1, 3, 4, 1]))
    is_bad = (np.arange(40) < 5) | ((np.arange(40) >= 10) & (np.arange(40) < 30))
    np.testing.assert_array_equal(np.float32(out), np.float32(keep(~is_bad[None], want_out, np.nan)))
    chex.assert_trees_all_equal(after, want_pool)
    chex.assert_trees_all_equal(*jax.tree.map(lambda x: x[:3], (after, pool)))
    out, after = op(cu_seqlens=np.int32([0, 5, 4, 20, 41]), slots=np.int32([0, 1, 2, 3]))
    assert np.isnan(np.float32(out)).all()
    chex.assert_trees_all_equal(after, pool)


@each_op
def test_without_states_the_tokens_stay_in_place(name):
    tokens, _ = problem(name, 40, 3)
    ids = pa.segment_ids_from_cu_seqlens(EMPTY_SECOND, 40)
    np.testing.assert_array_equal(OPS[name](**tokens, cu_seqlens=EMPTY_SECOND), OPS[name](**tokens, segment_ids=ids))
    _, final = jax.eval_shape(lambda: OPS[name](**tokens, cu_seqlens=EMPTY_SECOND, return_state=True))
    assert jax.tree.leaves(final)[0].shape == (3, 2, 16, 16)


@pytest.mark.parametrize("split", ["time", "heads"])
def test_on_a_mesh(split):
    tokens, state = problem("delta", 40, 5)
    boundaries, slots = np.int32([0, 0, 25, 25, 38]), np.int32([2, 4, -1, 0])
    want = from_pool("delta", boundaries, slots, True, state, **tokens)

    def run(tokens, state, boundaries, **options):
        options |= {"cu_seqlens": boundaries, "slots": slots}
        return OPS["delta"](**tokens, initial_state=state, return_state=True, **options)

    with jax.set_mesh(mesh_of(devices=jax.devices("cpu"), x=2)):
        specs = (P(None, "x"), P(), P()) if split == "time" else (P(None, None, "x"), P(None, "x"), P())
        if split == "time":
            run = jax.shard_map(functools.partial(run, sequence_axis="x"), in_specs=specs, out_specs=specs[:2])
        got = jax.jit(run)(*jax.device_put((tokens, state, boundaries), specs))
    pa.testing.assert_close(got, want)


@each_op
@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"cu_seqlens": [0, 30, 20, 40]}, ValueError, "cu_seqlens must start at 0, never fall"),
        ({"cu_seqlens": jnp.int32([0, 1, 2, 41])}, ValueError, "end within total_length=40"),
        ({"cu_seqlens": [0]}, ValueError, "at least two boundaries"),
        ({"cu_seqlens": [0, 40]}, ValueError, r"initial_state.* must have shape \[sequences=1,"),
        ({"cu_seqlens": [EMPTY_SECOND]}, ValueError, r"cu_seqlens must have shape \[boundaries\]"),
        ({"cu_seqlens": [0.0, 40.0]}, TypeError, "cu_seqlens must hold integers"),
        ({"segment_ids": np.ones((1, 40), np.int32)}, ValueError, "takes the place of segment_ids"),
        ({"max_segments": 3}, ValueError, "takes the place of max_segments"),
        ({"slots": [0, 1]}, ValueError, r"slots must have shape \[batch=3\]"),
        ({"slots": [0, 1, 1]}, ValueError, "slots must differ and lie below the pool's size, 3"),
        ({"slots": [0, 1, 2], "cu_seqlens": None}, ValueError, "slots needs cu_seqlens"),
        ({"slots": [0, 1, 2], "initial_state": None}, ValueError, "slots needs an initial_state"),
        ({"has_initial_state": [True] * 3}, ValueError, "has_initial_state needs slots"),
        ({"slots": [0, 1, 2], "has_initial_state": [1, 0, 1]}, TypeError, "has_initial_state must hold booleans"),
    ],
)
def test_bad_input(name, change, error, message):
    tokens, state = problem(name, 40, 3)
    with pytest.raises(error, match=message):
        OPS[name](**tokens | {"initial_state": state, "cu_seqlens": EMPTY_SECOND} | change)


def test_it_needs_one_causal_row():
    x = np.ones((2, 40, 1, 16), np.float32)
    with pytest.raises(ValueError, match="cu_seqlens needs a batch of 1, got 2"):
        pa.linear_attention(x, x, x, cu_seqlens=EMPTY_SECOND)
    with pytest.raises(ValueError, match="cu_seqlens needs causal=True"):
        pa.linear_attention(x[:1], x[:1], x[:1], cu_seqlens=EMPTY_SECOND, causal=False)
