"""Real sizes, which only a GPU can run."""

import chex
import numpy as np
import pytest

import pallas_attn as pa
from tests.delta.problems import problem
from tests.support.running import assert_matches, differentiate, ids_from, on, over
from tests.support.sizes import assert_repeatable

pytestmark = pytest.mark.gpu
rule = pa.gated_delta_rule


@over("triton", "mosaic")
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("dim", [64, 128, 256])
def test_every_config_matches_and_repeats(implementation, dim, dtype):
    inputs = problem(1000, batch=3, key_heads=12, heads=24, key_dim=dim, value_dim=dim, dtype=dtype, states=())
    assert_matches(implementation, rule, inputs, return_state=True)
    assert_repeatable(on(implementation, rule, return_state=True), inputs)


@pytest.mark.parametrize("dim", [64, 128, 256])
def test_float32_matches_and_repeats(dim):
    inputs = problem(1000, heads=4, key_dim=dim, value_dim=dim, dtype="float32")
    assert_matches("triton", rule, inputs)
    assert_repeatable(on("triton", rule), inputs)


@over("triton", "mosaic")
@pytest.mark.parametrize("decay", [0, 1])
def test_a_long_packed_sequence_with_few_heads(implementation, decay):
    inputs = problem(16384, heads=4, key_dim=128, value_dim=128, states=())
    inputs["g"] *= np.float32([0, 0.01, 1, 10]) * decay
    ids = ids_from([(1, 9000), (0, 100), (2, 7000), (3, 284)])
    options = {"segment_ids": ids, "qk_l2norm": True, "return_state": True}
    assert_matches(implementation, rule, inputs, **options)
    assert_repeatable(on(implementation, rule, **options), inputs)


def test_the_default_is_a_kernel():
    inputs = problem(256)
    chosen = pa.explain(rule, **inputs).chosen
    assert chosen in ("mosaic", "triton")
    chex.assert_trees_all_equal(differentiate(rule, inputs), differentiate(on(chosen, rule), inputs))


def test_one_tf32_product_is_an_option():
    inputs = problem(256, dtype="float32")
    got, want = on("triton", rule, precision="default")(**inputs), on("reference", rule)(**inputs)
    pa.testing.assert_close(got, want, limit=4e-3)
    with pytest.raises(AssertionError):
        pa.testing.assert_close(got, want)
