"""`pallas_attn.testing.assert_close`."""

import jax.numpy as jnp
import numpy as np
import pytest

from pallas_attn.testing import assert_close
from tests.support.running import Draw

WANT = Draw().normal(4, 10_000, 8)


@pytest.mark.parametrize(("dtype", "limit"), [("bfloat16", 1e-2), ("float16", 2e-3), ("float32", 2e-5)])
def test_the_limit_follows_the_dtype(dtype, limit):
    assert_close(WANT * (1 + 0.9 * limit), WANT, dtype=dtype)
    with pytest.raises(AssertionError, match=f"relative RMS error .*limit {limit:.1e}"):
        assert_close(WANT * (1 + 1.1 * limit), WANT, dtype=dtype)


def test_the_default_dtype_is_the_least_precise():
    rounded = WANT.astype(jnp.bfloat16)
    assert_close(rounded, WANT)
    with pytest.raises(AssertionError):
        assert_close(rounded.astype(np.float32), WANT)


def test_one_lost_row_is_found_and_named():
    got = WANT.copy()
    got[2, 77] = 0
    with pytest.raises(AssertionError, match=r"\['out'\]: .*worst row, at \(2, 77\)"):
        assert_close({"out": got}, {"out": WANT}, dtype="bfloat16")


def test_values_that_are_not_finite():
    assert_close(np.float32([1, -np.inf]), np.float32([1, -np.inf]))
    for got, want in (np.nan, np.nan), (np.inf, -np.inf), (1, np.inf), (np.nan, 1):
        with pytest.raises(AssertionError, match=r"not finite, first at \(1,\)"):
            assert_close(np.float32([1, got]), np.float32([1, want]))


def test_zeros_must_be_met_exactly():
    assert_close(np.zeros(3), np.zeros(3))
    with pytest.raises(AssertionError):
        assert_close(np.full(3, 1e-30), np.zeros(3))


def test_shapes_and_structures_must_agree():
    with pytest.raises(AssertionError, match="shape"):
        assert_close(WANT[:1], WANT)
    with pytest.raises(AssertionError, match="structure"):
        assert_close((WANT,), WANT)


def test_a_limit_and_a_dtype_exclude_each_other():
    with pytest.raises(ValueError, match="not both"):
        assert_close(WANT, WANT, dtype="float16", limit=1.0)
