"""Packed documents, padding, and a state for each document."""

import chex
import jax
import numpy as np
import pytest

import pallas_attn as pa
from tests.delta.problems import problem
from tests.support.packing import IDS, assert_any_packing_matches, assert_padding_changes_nothing
from tests.support.running import assert_matches, ids_from, on, over

rule = pa.gated_delta_rule


def test_reference_runs_each_document_alone():
    inputs = problem(IDS.shape[1], key_dim=4, value_dim=4, dtype="float32", states=(5,))
    states = inputs.pop("initial_state")
    op = on("reference", rule, return_state=True)
    out, finals = op(**inputs, segment_ids=IDS, initial_state=states, max_segments=5)
    shared_out, shared_final = op(**inputs, segment_ids=IDS, initial_state=states[:, 0])
    for index, tokens in enumerate([np.r_[3:23, 25:64], np.r_[64:65], np.r_[65:115], np.r_[115:135]]):
        alone = {name: x[:, tokens] for name, x in inputs.items()}
        pa.testing.assert_close((out[:, tokens], finals[:, index]), op(**alone, initial_state=states[:, index]))
        want_out, want_final = op(**alone, initial_state=states[:, 0] * (index == 0))
        pa.testing.assert_close(shared_out[:, tokens], want_out)
    pa.testing.assert_close(shared_final, want_final)
    chex.assert_trees_all_equal(finals[:, 4], states[:, 4])


@over("xla", "triton", "mosaic on a GPU")
def test_one_state_a_row(implementation):
    inputs = problem(IDS.shape[1], heads=2, states=())
    assert_matches(implementation, rule, inputs, segment_ids=IDS, return_state=True, qk_l2norm=True)


@over("xla", "triton", "mosaic on a GPU")
def test_a_state_for_each_document(implementation):
    ids = ids_from([(1, 66), (0, 2), (2, 4)], [(0, 72)])
    inputs = problem(72, batch=2, states=(2,))
    assert_matches(implementation, rule, inputs, segment_ids=ids, max_segments=2, return_state=True)


@over("reference", "xla", "triton", "mosaic")
def test_padding_changes_nothing_even_if_it_is_nan(implementation):
    assert_padding_changes_nothing(on(implementation, rule, return_state=True, qk_l2norm=True), problem(70, states=()))


@over("reference", "xla", "triton", "mosaic")
def test_documents_past_max_segments_are_nan(implementation):
    ids = ids_from([(1, 5), (2, 5), (3, 4), (0, 2)])
    out = np.asarray(on(implementation, rule)(**problem(16), segment_ids=ids, max_segments=2), np.float32)
    np.testing.assert_array_equal(np.isnan(out).all((2, 3)), ids == 3)
    assert np.isfinite(out[ids != 3]).all()


@over("xla", "triton")
@pytest.mark.parametrize("max_segments", [None, 8])
def test_any_packing(implementation, max_segments):
    inputs = problem(160, key_dim=16, value_dim=16, dtype="float32", states=(8,) if max_segments else ())
    assert_any_packing_matches(implementation, rule, inputs, max_segments=max_segments)


def test_segment_ids_from_cu_seqlens():
    want = [[1, 1, 3, 3, 3, 0, 0]]
    np.testing.assert_array_equal(pa.segment_ids_from_cu_seqlens([0, 2, 2, 5], 7), want)
    traced = jax.jit(pa.segment_ids_from_cu_seqlens, static_argnums=1)
    np.testing.assert_array_equal(traced(np.int32([0, 2, 2, 5]), 7), want)


@pytest.mark.parametrize("boundaries", [[1, 4], [0, 4, 3], [0, 8]])
def test_bad_cu_seqlens(boundaries):
    with pytest.raises(ValueError, match="cu_seqlens must start at 0"):
        pa.segment_ids_from_cu_seqlens(np.int32(boundaries), 7)
