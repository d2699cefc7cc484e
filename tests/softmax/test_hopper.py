"""Masks, ragged batches and wide heads at the sizes where the Hopper kernels take each of their paths."""

import numpy as np
import pytest

import pallas_attn as pa
from tests.softmax.problems import problem
from tests.support.running import assert_matches, over

pytestmark = pytest.mark.mosaic
attention = pa.flash_attention


@over("mosaic")
def test_two_consumers_share_the_columns_of_a_wide_head(implementation):
    inputs = problem(70, 45, key_dim=264, value_dim=320)
    assert_matches(implementation, attention, inputs, causal=True, kv_lengths=np.int32([43]))
