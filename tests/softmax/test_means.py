"""Gradients when q, k and v have a mean, as the biases of their projections give them."""

import jax
import numpy as np
import pytest

import pallas_attn as pa
from pallas_attn.core import sharding
from pallas_attn.softmax import passes
from pallas_attn.testing.draws import Draw
from pallas_attn.testing.properties import assert_results_close
from pallas_attn.testing.trained import float32_dq_limit
from tests.sharding.problems import mesh_of
from tests.softmax.problems import problem, tiled_implementations
from tests.support.running import ON_GPU, assert_matches, cotangents_for, differentiate, ids_from, on, over, widened

attention = pa.flash_attention


def with_means(inputs, along=1.0, **sizes):
    """Adds `size * N(0, 1)`, one vector for each head, to the named arrays. `along` multiplies it for each key."""
    draw = Draw(7)
    for name, size in sizes.items():
        array = inputs[name]
        mean = size * draw.normal(*array.shape[2:]) * np.float32(1.0 if name == "q" else along).reshape(-1, 1, 1)
        inputs = inputs | {name: (widened(array) + mean).astype(array.dtype)}
    return inputs


@tiled_implementations
def test_each_document_has_its_own_means(implementation):
    ids = ids_from([(1, 50), (2, 41), (0, 5), (3, 40)])
    inputs = with_means(problem(136, key_dim=16), np.float32([0, 1, -1, 0.3])[ids[0]], k=20, v=8)
    inputs["sinks"] = np.float32([1])
    assert_matches(implementation, attention, inputs, causal=True, segment_ids=ids, return_lse=True)


@over("triton", "mosaic on a GPU")
def test_means_that_drift_under_a_soft_cap_in_float16(implementation):
    """Most queries attend to a stretch of keys far from their own position, whose mean is far from its mean."""
    inputs = with_means(problem(70, 200, key_dim=16, dtype="float16"), np.sin(np.arange(200) / 25), k=20, v=4)
    assert_matches(implementation, attention, inputs, soft_cap=200.0)


@over("triton")
def test_few_queries_on_many_keys_with_sinks(implementation):
    inputs = with_means(problem(3, 7001 if ON_GPU else 701, heads=2, key_dim=16), k=4, v=4)
    assert_matches(implementation, attention, inputs | {"sinks": np.float32([1, 8])}, causal=True)


@over("triton")
def test_a_mask_that_hides_each_querys_own_key_and_a_bias(implementation):
    inputs = with_means(problem(66, key_dim=16), np.where(np.arange(66) % 2, 1, -1), k=20, v=20)
    mask = (np.arange(66)[:, None] + np.arange(66)) % 2 == 1
    assert_matches(implementation, attention, inputs | {"bias": Draw().normal(66, 66)}, mask=mask)


@pytest.mark.gpu
@over("xla", "mosaic")
def test_means_on_every_input(implementation):
    inputs = with_means(problem(700, 1001, heads=4, key_heads=2, key_dim=200), q=2, k=20, v=4)
    assert_matches(implementation, attention, inputs, causal=True, window=600)


@over("triton")
def test_an_error_in_a_long_rows_output_is_measured_and_corrected(implementation, monkeypatch):
    """The interpreter does not truncate as the tensor cores do, so the saved output is spoilt here."""
    with_remainder = passes.with_remainder
    monkeypatch.setitem(passes._LONG_ROW, "bfloat16", 256)
    monkeypatch.setattr(
        passes, "with_remainder", lambda out, *args, **kwargs: with_remainder(0.998 * out, *args, **kwargs)
    )
    assert_matches(implementation, attention, with_means(problem(5, 300, key_dim=16), k=4, v=4))


@pytest.mark.gpu
def test_the_default_trains_with_means_in_very_long_rows(monkeypatch):
    monkeypatch.setattr(sharding, "may_be_split_by_xla", lambda arrays: False)
    inputs = with_means(problem(128, 65536, key_dim=128), k=4, v=4)
    want = differentiate(on("reference", attention), widened(inputs))
    assert_results_close(differentiate(attention, inputs), want, "bfloat16")


@pytest.mark.parametrize(
    "implementation",
    ["xla", pytest.param("triton", marks=pytest.mark.triton), pytest.param("mosaic", marks=pytest.mark.gpu)],
)
def test_a_ring(implementation):
    devices = min(2, jax.device_count())
    inputs = with_means(problem(144, key_dim=16), k=20, v=4) | {"sinks": np.float32([1])}
    options = {"causal": True, "return_lse": True}
    over_time = jax.P(None, "time")
    ring = jax.shard_map(
        lambda inputs: on(implementation, attention, sequence_axis="time", **options)(**inputs),
        mesh=mesh_of(jax.sharding.AxisType.Auto, jax.devices(), time=devices),
        in_specs=(dict.fromkeys("qkv", over_time) | {"sinks": jax.P()},),
        out_specs=over_time,
        check_vma=ON_GPU or implementation == "xla",
    )
    want = differentiate(on("reference", attention, **options), widened(inputs))
    assert_results_close(differentiate(lambda **inputs: ring(inputs), inputs), want, "bfloat16")


@over("reference", "xla", "triton")
def test_float32s_dq_against_float64(implementation):
    keys, scale = 300, 0.05
    inputs = with_means(problem(keys, heads=1, key_dim=16, value_dim=64, dtype="float32"), q=1, k=4, v=4)
    out, gradients = differentiate(on(implementation, attention, scale=scale), inputs)
    q, k, v, d_out = (np.float64(x[0, :, 0]) for x in (inputs["q"], inputs["k"], inputs["v"], cotangents_for(out)))
    weights = np.exp(scale * q @ k.T)
    weights /= weights.sum(1, keepdims=True)
    d_weights = d_out @ v.T
    dq = scale * (weights * (d_weights - (weights * d_weights).sum(1, keepdims=True))) @ k
    pa.testing.assert_close(gradients["q"][0, :, 0], dq, limit=float32_dq_limit(keys))
