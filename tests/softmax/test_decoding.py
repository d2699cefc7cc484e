"""Few queries on a long cache, whose keys are split among blocks."""

import chex
import jax
import numpy as np
import pytest

import pallas_attn as pa
from pallas_attn.softmax import decoding
from pallas_attn.softmax.mask import Band
from tests.softmax.problems import problem, shapes, tiled_implementations, tiled_implementations_quickly
from tests.support.running import Draw, assert_matches, ids_from, on, over, widened

attention = pa.flash_attention


@tiled_implementations
def test_splits_of_a_cache_with_dead_slots(implementation):
    inputs, lengths = problem(3, 800, batch=2, heads=4) | {"sinks": Draw().normal(4)}, np.int32([700, 2])
    assert decoding.count_splits(inputs["k"].shape, Band(), blocks=132) == 3
    options = {"causal": True, "window": 600, "kv_lengths": lengths, "return_lse": True}
    want = attention(**widened(inputs), **options, implementation="reference")
    for name in "kv":
        inputs[name][np.arange(800) >= lengths[:, None]] = np.nan
    pa.testing.assert_close(on(implementation, attention, **options)(**inputs), want)


@tiled_implementations_quickly
def test_what_lies_past_a_length_changes_no_bit(implementation):
    inputs, lengths = problem(1, 128, batch=4, heads=2), np.int32([1, 33, 64, 127])
    results = []
    for filling in 0, np.nan:
        for name in "kv":
            inputs[name][np.arange(128) >= lengths[:, None]] = filling
        results.append(assert_matches(implementation, attention, inputs, kv_lengths=lengths)[0])
    chex.assert_trees_all_equal(*results)


@over("triton")
@pytest.mark.parametrize("shape", [(2, 1, 1, 600), (6, 2, 600)], ids=str)
def test_a_dense_mask_and_bias_fold_with_the_heads(implementation, shape):
    draw, ids = Draw(1), (ids_from([(1, 1), (2, 1)], [(0, 1), (2, 1)]), ids_from(*[[(1, 290), (2, 310)]] * 2))
    inputs = problem(2, 600, batch=2, heads=6, key_heads=2, key_dim=16, dtype="float32") | {"bias": draw.normal(*shape)}
    assert_matches(implementation, attention, inputs, mask=draw.normal(*shape) < 1, segment_ids=ids)


@over("triton", "mosaic on a GPU")
@pytest.mark.parametrize(
    ("queries", "options"),
    [
        (4, {"local_window_size": (2, 700)}),
        (1, {"is_causal": True, "key_value_seq_lengths": np.int32([0, 5])}),
        (5, {"query_seq_lengths": np.int32([5, 2])}),
    ],
    ids=["window", "lengths", "packed"],
)
def test_few_queries_at_the_start_of_their_keys(implementation, queries, options):
    inputs = problem(queries, 801, batch=2, heads=6, key_heads=2, key_dim=80, value_dim=48).values()
    want = pa.dot_product_attention(*widened(list(inputs)), **options, implementation="reference")
    pa.testing.assert_close(on(implementation, pa.dot_product_attention, **options)(*inputs), want)


@over("triton", "mosaic on a GPU")
def test_more_heads_in_a_group_than_a_tile_has_rows(implementation):
    inputs = problem(1, 600, heads=136, key_dim=16) | {"sinks": Draw().normal(136)}
    options = {"kv_lengths": np.int32([599]), "return_lse": True}
    want = attention(**widened(inputs), **options, implementation="reference")
    pa.testing.assert_close(on(implementation, attention, **options)(**inputs), want)


@over("reference", "xla", "triton", "mosaic on a GPU")
@pytest.mark.parametrize("queries", [1, 70])
def test_a_traced_length_outside_the_cache_gives_nan(implementation, queries):
    run = jax.jit(on(implementation, attention, return_lse=True))
    for result in run(**problem(queries, 80, batch=3), kv_lengths=np.int32([81, 80, -1])):
        assert np.isnan(widened(result)[::2]).all() and np.isfinite(widened(result)[1]).all()


@tiled_implementations_quickly
def test_growing_lengths_compile_once(implementation, caplog):
    inputs = jax.device_put(problem(1, 40))
    run = on(implementation, attention, causal=True)
    first = run(**inputs, kv_lengths=np.int32([1]))
    chex.assert_trees_all_equal(first, inputs["v"][:, :1])
    with jax.log_compiles():
        for length in range(2, 22):
            run(**inputs, kv_lengths=np.int32([length]))
    assert "Compiling" not in caplog.text


def test_rows_get_splits_in_proportion_to_their_lengths():
    lengths = np.int32([1024] * 20 + [32768, 0] + [1024] * 42)
    splits = decoding.Splits.by_length(jax.device_put(lengths), extra=32, shortest=512, is_wanted=None)
    counts = np.diff(splits.stops, prepend=0)
    assert counts.min() == 1 and counts.sum() <= splits.most
    assert (lengths / counts).max() <= lengths.sum() / 32
    np.testing.assert_array_equal(splits.row_of[: counts.sum()], np.repeat(np.arange(64), counts))


@tiled_implementations_quickly
@pytest.mark.parametrize(("batch", "queries"), [(3, 1), (3, 70), (1, 70)], ids=["decoding", "chunks", "one chunk"])
def test_long_caches_of_different_lengths(implementation, batch, queries, monkeypatch):
    for name, value in {"_LONG_SPLIT": 0, "_SMALLEST_SPLIT": 64 * 16, "_PREFILL_OVERHEAD": 16, "_WAVES": 1}.items():
        monkeypatch.setattr(decoding, name, value)
    inputs = problem(queries, 700, batch=batch, heads=2, key_dim=16) | {"sinks": Draw().normal(2)}
    options = {"causal": True, "kv_lengths": np.int32([690, 0, 75][:batch]), "return_lse": True}
    want = attention(**widened(inputs), **options, implementation="reference")
    pa.testing.assert_close(on(implementation, attention, **options)(**inputs), want)


def test_the_splits_follow_the_window_and_not_the_capacity():
    cache = shapes(1, 1, 131072, 16, 2, 256)["k"].shape
    assert decoding.count_splits(cache, Band(None, 0), blocks=132) == 66
    assert decoding.count_splits(cache, Band(1023, 0), blocks=132) == 16
