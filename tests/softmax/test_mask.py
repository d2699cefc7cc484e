"""The mask against its definition, written out pair by pair, and the tile ranges that let kernels skip tiles."""

import itertools

import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_attn as pa
from pallas_attn.softmax import tiles
from pallas_attn.softmax.mask import Band, Geometry, Layout, Mask, SegmentIds
from pallas_attn.softmax.tiles import tile_ranges
from tests.support.running import ids_from

QUERIES, KEYS = 21, 27
runs = st.lists(st.tuples(st.sampled_from([0, 1, 2, 33, -5]), st.integers(1, 14)), max_size=5)
sides = st.none() | st.integers(0, 30) | st.just(2**40)
compiled_tile_ranges = jax.jit(tile_ranges, static_argnums=(1, 2))


def by_definition(band, length, query_ids, key_ids):
    seen = np.zeros((QUERIES, KEYS), bool)
    for i, j in itertools.product(range(QUERIES), range(length)):
        position = i if band.top_left else i + length - QUERIES
        is_near = (band.left is None or j >= position - band.left) and (
            band.right is None or j <= position + band.right
        )
        seen[i, j] = is_near and query_ids[i] == key_ids[j] != 0
    return seen


def assert_ranges_hold(table, seen):
    """For resident tiles of 4 and streamed tiles of 2."""
    for tile, (start, full_start, full_stop, stop) in enumerate(np.asarray(table)):
        rows = seen[4 * tile : 4 * tile + 4]
        assert 0 <= start <= full_start <= full_stop <= stop <= (seen.shape[1] + 1) // 2
        assert rows[:, 2 * start : 2 * stop].sum() == rows.sum()
        assert rows[:, 2 * full_start : 2 * full_stop].sum() == len(rows) * 2 * (full_stop - full_start)


@hypothesis.settings(max_examples=60)
@hypothesis.given(st.builds(Band, sides, sides, st.booleans()), st.integers(0, KEYS), runs, runs)
def test_both_sides_see_the_definition_and_tile_ranges_hold_it(band, length, query_runs, key_runs):
    query_ids, key_ids = (ids_from([*x, (1, size)])[:, :size] for x, size in ((query_runs, QUERIES), (key_runs, KEYS)))
    mask = Mask(band, jax.device_put(Layout(np.int32([length]), SegmentIds(query_ids, key_ids))), 1, QUERIES, KEYS)
    wanted = by_definition(band, length, query_ids[0], key_ids[0])
    for visible, want in (mask.from_queries(), wanted), (mask.from_keys(), wanted.T):
        np.testing.assert_array_equal(visible.map(jnp.transpose).contains(jnp.arange(want.shape[1])), want)
        assert_ranges_hold(compiled_tile_ranges(visible, 4, 2)[0], want)


@pytest.mark.parametrize("queries", [5, QUERIES], ids=["compared", "hashed"])
def test_tile_ranges_hold_within_a_window_and_where_hashes_collide(queries, monkeypatch):
    buckets_of = tiles._buckets_of
    monkeypatch.setattr(tiles, "_buckets_of", lambda ids, buckets: buckets_of(ids, 2))
    random = np.random.default_rng(0)
    ids = np.repeat(random.integers(-2, 9, (200, 2, 16), np.int32), 4, axis=2)
    layout = Layout(random.integers(0, 65, 200, np.int32), SegmentIds(ids[:, 0, :queries], ids[:, 1]))

    @jax.jit
    def seen_and_ranges(layout):
        mask = Mask(Band(11, None), layout, 200, queries, 64)
        assert mask.extent == 11 + queries
        visible = mask.from_queries()
        dense = visible.map(lambda rows: rows[:, :, None], lambda columns: columns[:, None])
        return dense.contains(jnp.arange(64)[None, None]), tile_ranges(visible, 4, 2, mask.extent)

    for seen, table in zip(*jax.device_get(seen_and_ranges(layout)), strict=True):
        assert_ranges_hold(table, seen)


def test_the_tiles_that_are_visited_do_not_depend_on_the_ids_values():
    documents = np.arange(20480, dtype=np.int32) // 20 + 1
    scattered = np.random.default_rng(0).integers(-(2**31), 2**31, 1025, np.int32)[documents]
    ids = np.stack([documents, documents * 1024, documents << 20, -documents * 65537, scattered])
    find = jax.jit(lambda ids: tile_ranges(Mask(Band(), Layout(None, ids), 5, 20480, 20480).from_queries(), 128, 128))
    tables = np.asarray(find(SegmentIds(ids, ids)))
    assert (tables[0, :, 3] - tables[0, :, 0]).max() == 3
    np.testing.assert_array_equal(tables, np.broadcast_to(tables[0], tables.shape))


@hypothesis.settings(max_examples=30)
@hypothesis.given(st.builds(Band, sides, sides, st.booleans()), st.integers(0, KEYS))
def test_the_geometry_gives_what_the_tables_would(band, length):
    of_queries = Geometry(band, QUERIES, KEYS)
    ids = np.ones(KEYS)
    for geometry, streamed, want in [
        (of_queries, length, by_definition(band, length, ids, ids)),
        (of_queries.mirrored(), QUERIES, by_definition(band, KEYS, ids, ids).T),
    ]:
        tokens = jnp.arange(geometry.resident)
        start, stop = np.asarray(geometry.range_of(tokens, streamed))[..., None]
        columns = np.arange(geometry.streamed)
        np.testing.assert_array_equal((columns >= start) & (columns < stop), want)
        last = jnp.minimum(tokens[::4] + 3, geometry.resident - 1)
        assert_ranges_hold(np.stack(geometry.tile_range_of(tokens[::4], last, streamed, 2), 1), want)


def test_tile_ranges_skip_what_a_window_a_length_or_packing_hides():
    def last_range(band, **layout):
        return compiled_tile_ranges(Mask(band, Layout(**layout), 1, 1024, 1024).from_queries(), 128, 128)[
            0, -1
        ].tolist()

    assert last_range(Band(None, 0)) == [0, 0, 7, 8]
    assert last_range(Band(255, 0)) == [5, 6, 7, 8]
    assert last_range(Band(), kv_lengths=jnp.int32([300])) == [0, 0, 2, 3]
    ids = jax.device_put(ids_from([(900, 200), (3, 400), (77, 424)]))
    assert last_range(Band(), segment_ids=SegmentIds(ids, ids)) == [4, 5, 8, 8]


def test_what_the_options_mean():
    """With equal logits and one-hot values, the output shows which keys each query sees."""

    def seen(queries, **options):
        q, v = np.zeros((1, queries, 1, 5), np.float32), np.eye(5, dtype=np.float32)[None, :, None]
        out = pa.flash_attention(q, v, v, implementation="reference", **options)
        return ["".join("x" if weight > 0 else "." for weight in row) for row in np.asarray(out)[0, :, 0]]

    assert seen(2, causal=True) == ["xxxx.", "xxxxx"]
    assert seen(3, window=2) == [".xxxx", "..xxx", "...xx"]
    assert seen(3, window=2, causal=True) == [".xx..", "..xx.", "...xx"]
    assert seen(3, window=(0, 1)) == ["..xx.", "...xx", "....x"]
    assert seen(3, causal=True, kv_lengths=np.int32([2])) == [".....", "x....", "xx..."]
    assert seen(2, segment_ids=(np.int32([[4, 0]]), np.int32([[4, 0, 2, 4, 4]]))) == ["x..xx", "....."]
