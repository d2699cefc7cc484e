"""`cu_seqlens` on both recurrences: each sequence equals itself alone, from its own state."""

import functools
import itertools

import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import pallas_attn as pa
from pallas_attn.testing.draws import Draw
from tests.sharding.problems import mesh_of
from tests.support.running import differentiate, on, over

OPS = {
    "delta": functools.partial(pa.gated_delta_rule, qk_l2norm=True),
    "linear": functools.partial(pa.linear_attention, feature_map="elu+1", normalize=True),
}
each_op = pytest.mark.parametrize("name", OPS)
EMPTY_SECOND = [0, 20, 20, 40]


def problem(name, time, sequences, dtype="float32"):
    draw = Draw()
    tokens = {key: draw.normal(1, time, 2, 16).astype(jnp.dtype(dtype)) for key in "qkv"}
    tokens["g"] = draw.gates(1, time, 2)
    state = draw.normal(sequences, 2, 16, 16)
    if name == "delta":
        return tokens | {"beta": draw.sigmoid(1, time, 2)}, state
    return tokens, pa.LinearState(state, draw.sigmoid(sequences, 2, 16))


def one_by_one(name, boundaries, initial_state, **tokens):
    """Each sequence is a row of its own, in which the others' tokens are padding."""
    place = jnp.arange(tokens["q"].shape[1])[None]
    ids = ((boundaries[:-1, None] <= place) & (place < boundaries[1:, None])).astype(jnp.int32)
    rows = {key: jnp.repeat(x, len(ids), 0) for key, x in tokens.items()}
    out, final = OPS[name](
        **rows, initial_state=initial_state, segment_ids=ids, return_state=True, implementation="reference"
    )
    return out.sum(0, keepdims=True), final


@each_op
@over("triton", "mosaic on a GPU")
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


@each_op
def test_without_states_the_tokens_stay_in_place(name):
    tokens, _ = problem(name, 40, 3)
    ids = pa.segment_ids_from_cu_seqlens(EMPTY_SECOND, 40)
    np.testing.assert_array_equal(OPS[name](**tokens, cu_seqlens=EMPTY_SECOND), OPS[name](**tokens, segment_ids=ids))
    _, final = jax.eval_shape(lambda: OPS[name](**tokens, cu_seqlens=EMPTY_SECOND, return_state=True))
    assert jax.tree.leaves(final)[0].shape == (3, 2, 16, 16)


@pytest.mark.parametrize("split", ["time", "heads"])
def test_on_a_mesh(split):
    tokens, state = problem("delta", 40, 4)
    boundaries = np.int32([0, 0, 25, 25, 38])
    want = one_by_one("delta", boundaries, state, **tokens)

    def run(tokens, state, boundaries, **options):
        return OPS["delta"](**tokens, initial_state=state, cu_seqlens=boundaries, return_state=True, **options)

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
