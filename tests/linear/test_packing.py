"""Packed documents, padding, and a state for each document."""

import pytest

import pallas_attn as pa
from tests.linear.problems import NORMALISED, chunked_implementations, problem
from tests.support.packing import IDS, assert_any_packing_matches, assert_padding_changes_nothing
from tests.support.running import assert_matches, ids_from, on, over

attention = pa.linear_attention


@over("xla", "triton", "mosaic on a GPU")
def test_one_state_a_row(implementation):
    inputs = problem(IDS.shape[1], queries=130, gated=True, states=())
    assert_matches(implementation, attention, inputs, segment_ids=IDS, return_state=True)


@chunked_implementations
def test_a_state_for_each_document(implementation):
    ids = ids_from([(1, 66), (0, 2), (2, 4)])
    inputs = problem(72, gated=True, states=(3,), sums=True)
    assert_matches(implementation, attention, inputs, segment_ids=ids, max_segments=3, return_state=True, **NORMALISED)


@over("reference", "xla", "triton", "mosaic")
@pytest.mark.parametrize("gated", [pytest.param(False, marks=pytest.mark.gpu), True])
def test_padding_changes_nothing_even_if_it_is_nan(implementation, gated):
    op = on(implementation, attention, return_state=True, **NORMALISED)
    assert_padding_changes_nothing(op, problem(70, gated=gated, states=(), sums=True))


@over("xla", "triton")
@pytest.mark.parametrize("max_segments", [None, 8])
def test_any_packing(implementation, max_segments):
    states = (max_segments,) if max_segments else ()
    inputs = problem(160, key_dim=16, value_dim=16, dtype="float32", gated=True, states=states, sums=True)
    assert_any_packing_matches(implementation, attention, inputs, max_segments=max_segments, **NORMALISED)
