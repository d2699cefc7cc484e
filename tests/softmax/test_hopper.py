"""Masks, ragged batches and wide heads at the sizes where the Hopper kernels take each of their paths."""

import numpy as np
import pytest

import pallas_attn as pa
from tests.softmax.problems import problem
from tests.support.running import assert_matches, on, over, widened

pytestmark = pytest.mark.mosaic
attention = pa.flash_attention


@over("mosaic")
def test_two_consumers_share_the_columns_of_a_wide_head(implementation):
    inputs = problem(70, 45, key_dim=264, value_dim=320)
    assert_matches(implementation, attention, inputs, causal=True, kv_lengths=np.int32([43]))


@over("mosaic")
def test_a_ragged_batch_trains(implementation):
    inputs = problem(150, key_dim=16)
    assert_matches(implementation, attention, inputs, cu_seqlens=np.int32([0, 70, 70, 141]), causal=True)


@over("mosaic")
def test_a_prompt_and_a_single_token_on_caches(implementation):
    inputs = problem(1, 140, batch=2, key_dim=16) | {"q": problem(70, key_dim=16)["q"]}
    options = {"cu_seqlens": np.int32([0, 1, 67]), "kv_lengths": np.int32([135, 100]), "causal": True}
    want = attention(**widened(inputs), **options, implementation="reference")
    inputs["v"][1, 100:] = np.nan
    pa.testing.assert_close(on(implementation, attention, **options)(**inputs), want)
