"""Checks of packing that every recurrence must pass."""

import chex
import hypothesis
import hypothesis.strategies as st
import jax
import numpy as np

import pallas_attn as pa
from tests.support.running import cotangents_for, gradient_function, ids_from, on

# Padding leads, interrupts and trails; a document begins on a chunk's first token; an id comes back.
IDS = ids_from([(0, 3), (7, 20), (0, 2), (7, 39), (2, 1), (7, 50), (3, 20), (0, 5)])


def assert_padding_changes_nothing(op, inputs):
    """With NaN in all padding, cotangents too, 70 tokens give the same bits, and 0 at the padding."""
    ids = ids_from([(0, 3), (1, 20), (0, 2), (1, 30), (2, 10), (0, 5)])
    padding, tokens = ids == 0, [name for name in inputs if name != "initial_state"]
    run = gradient_function(lambda **inputs: op(**inputs, segment_ids=ids))
    cotangents = cotangents_for((inputs["v"], inputs["initial_state"]))
    clean = jax.block_until_ready(run(inputs, cotangents))
    for array in [*(inputs[name] for name in tokens), cotangents[0]]:
        array[padding] = np.nan
    (out, _), gradients = dirty = run(inputs, cotangents)
    chex.assert_tree_all_finite(dirty)
    chex.assert_trees_all_equal(dirty, clean)
    assert not any(np.asarray(x)[padding].any() for x in (out, *(gradients[name] for name in tokens)))


def assert_any_packing_matches(implementation, op, inputs, **options):
    """Outputs and states of 160 float32 tokens, under seeded packings of up to 7 runs."""
    got, want = (jax.jit(on(name, op, return_state=True, **options)) for name in (implementation, "reference"))

    @hypothesis.settings(max_examples=30)
    @hypothesis.given(st.lists(st.tuples(st.integers(0, 3), st.sampled_from([1, 2, 31, 63, 64, 65])), max_size=7))
    def check(runs):
        ids = ids_from([*runs, (0, 160)])[:, :160]
        pa.testing.assert_close(got(**inputs, segment_ids=ids), want(**inputs, segment_ids=ids))

    check()
