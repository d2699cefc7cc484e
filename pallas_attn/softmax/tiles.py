"""Tables that tell a kernel which tiles to visit, which of those need a mask, and in what order to start its jobs.

For a resident tile, each streamed tile is *hidden*, *partial* or *full*. Under causality, windows, lengths and packing
the visible ones form a range, a `KeyTileRange`. A dense mask may leave any set of tiles visible, so it needs a list of
them, like FlexAttention's block mask. A `KeyTileRange` then counts positions in that list.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Int

from pallas_attn.core.arrays import ceil_div, chunked, keep, power_of_two
from pallas_attn.softmax.mask import KeyTileRange, VisibleRange

_HASH_TABLES = 4  # see `_look_up_ids`
_MOST_COMPARED = 16  # up to this many resident ids, comparing each with every streamed id is faster than hashing
_STRIP = 32  # see `classes_of_mask`

# A tile's class has a bit for each thing that it may hold. The bitwise or of two classes is that of both tiles.
SOME_VISIBLE, SOME_HIDDEN = 1, 2
_FULL, _PARTIAL = SOME_VISIBLE, SOME_VISIBLE | SOME_HIDDEN
TILE_BITS = 2**28 - 1  # of an entry in a list. The bits above them sort the list.


# Ranges of tiles


def _buckets_of(ids: Int[Array, " tokens"], buckets: int) -> Int[Array, "tables tokens"]:
    """Independent hashes of each id, below `buckets`, which is a power of two. Every bit of the id affects them."""
    tables = jnp.arange(_HASH_TABLES, dtype=jnp.uint32)[:, None]
    bits = ids.astype(jnp.uint32)[None] + tables * jnp.uint32(0x9E3779B9)
    for odd_factor in 0x85EBCA6B, 0xC2B2AE35:
        bits = (bits ^ (bits >> 16)) * jnp.uint32(odd_factor)
    return (bits >> (33 - buckets.bit_length())).astype(jnp.int32)


def _look_up_ids(resident_ids: Int[Array, " resident"], streamed_ids: Int[Array, " streamed"]) -> KeyTileRange:
    """`_range_of_each_id` in time linear in the length, whatever the ids' values.

    Sorting the ids would take several more launches, so they are looked up in hash tables. Ids that share a bucket get
    the union of their ranges, which is correct but slow. So, as in a Bloom filter, there are several tables, and an id
    takes the intersection of its ranges in all of them.
    """
    size = len(streamed_ids)
    index = jnp.arange(size, dtype=jnp.int32)
    buckets = power_of_two(2 * size + 1)
    tables = jnp.arange(_HASH_TABLES, dtype=jnp.int32)[:, None]
    starts_run = (streamed_ids != jnp.roll(streamed_ids, 1)) | (index == 0)
    ends_run = jnp.roll(starts_run, -1)
    # The tokens inside a run would only contend for its bucket, so they are dropped.
    bucket = keep((starts_run | ends_run)[None], _buckets_of(streamed_ids, buckets), buckets)
    # A bucket keeps the minimum of each: its first token, the end of its first run, and the tokens after its last.
    candidates = jnp.stack([index, keep(ends_run, index + 1, size), size - 1 - index], 1)
    table = jnp.full((_HASH_TABLES, buckets, 3), size, jnp.int32).at[tables, bucket].min(candidates[None], mode="drop")
    first, run_stop, after_last = table[tables, _buckets_of(resident_ids, buckets)].max(0).T
    is_own_run = streamed_ids[jnp.minimum(first, size - 1)] == resident_ids
    return KeyTileRange(start=first, full_start=first, full_stop=keep(is_own_run, run_stop, 0), stop=size - after_last)


def _compare_ids(resident_ids: Int[Array, " resident"], streamed_ids: Int[Array, " streamed"]) -> KeyTileRange:
    """`_range_of_each_id` for few resident ids."""
    size = len(streamed_ids)
    index = jnp.arange(size, dtype=jnp.int32)[None]
    is_own = resident_ids[:, None] == streamed_ids[None]
    first = keep(is_own, index, size).min(1)
    run_stop = keep(~is_own & (index > first[:, None]), index, size).min(1)
    return KeyTileRange(start=first, full_start=first, full_stop=run_stop, stop=keep(is_own, index + 1, 0).max(1))


def _range_of_each_id(visible: VisibleRange, extent: int | None) -> KeyTileRange:
    """For each resident token of one row of the batch, the range from its id's first streamed token to its last.

    It counts tokens, not tiles, and the id's first run of tokens is the full part. Only the `extent` streamed ids from
    the first visible one are read, so that a window's cost does not grow with the cache behind it.
    """
    find = _compare_ids if len(visible.resident_ids) <= _MOST_COMPARED else _look_up_ids
    if extent is None or extent >= len(visible.streamed_ids):
        return find(visible.resident_ids, visible.streamed_ids)
    offset = jnp.minimum(visible.start.min(), len(visible.streamed_ids) - extent)
    found = find(visible.resident_ids, lax.dynamic_slice_in_dim(visible.streamed_ids, offset, extent))
    return KeyTileRange(*(edge + offset for edge in found))


def token_ranges(visible: VisibleRange, extent: int | None = None) -> KeyTileRange:
    """Each resident token's range, counted in tokens. It ends at the last streamed token that has the same id.

    `extent` is `Band.extent` of all the resident tokens.
    """
    if visible.resident_ids is None:
        return KeyTileRange(start=visible.start, full_start=visible.start, full_stop=visible.stop, stop=visible.stop)
    of_id = jax.vmap(lambda row: _range_of_each_id(row, extent))(visible)
    start = jnp.maximum(visible.start, of_id.start)
    stop = jnp.maximum(jnp.minimum(visible.stop, of_id.stop), start)
    return KeyTileRange(start, start, jnp.clip(of_id.full_stop, start, stop), stop)


def tile_ranges(
    visible: VisibleRange, resident_tile: int, streamed_tile: int, extent: int | None = None
) -> Int[Array, "batch resident_tiles 4"]:
    """Each resident tile's `KeyTileRange`, so that kernels skip the hidden tiles and mask only the partial ones."""
    return ranges_of_tiles(token_ranges(visible, extent), resident_tile, streamed_tile)


def ranges_of_tiles(
    tokens: KeyTileRange, resident_tile: int, streamed_tile: int
) -> Int[Array, "batch resident_tiles 4"]:
    tiles = KeyTileRange(*(chunked(edge, min(resident_tile, edge.shape[1]), axis=1, mode="edge") for edge in tokens))
    sees = tiles.start < tiles.stop
    stop = ceil_div(keep(sees, tiles.stop, 0).max(2), streamed_tile)
    start = jnp.minimum(keep(sees, tiles.start, jnp.iinfo(jnp.int32).max).min(2) // streamed_tile, stop)
    full_start = jnp.clip(ceil_div(tiles.full_start.max(2), streamed_tile), start, stop)
    full_stop = jnp.clip(tiles.full_stop.min(2) // streamed_tile, full_start, stop)
    return jnp.stack([start, full_start, full_stop, stop], -1)


# Lists of tiles


def class_of(some_visible: jax.Array, all_visible: jax.Array) -> jax.Array:
    return jnp.where(all_visible, _FULL, jnp.where(some_visible, _PARTIAL, SOME_HIDDEN)).astype(jnp.uint8)


def joined(classes: jax.Array, size: int, axis: int) -> jax.Array:
    """The class of each run of `size` entries along an axis. An axis that broadcasts is left as it is."""
    runs = chunked(classes, min(size, classes.shape[axis]), axis)
    return lax.reduce(runs, np.uint8(0), lax.bitwise_or, [axis + 1])


def classes_of_mask(
    mask: Bool[Array, "#batch #heads #queries #keys"], query_tile: int, key_tile: int
) -> Int[Array, "#batch #heads #query_tiles #key_tiles"]:
    """The first step is the only one that reads the whole mask. It is the same for all kernels, so XLA runs it once."""
    strip = query_tile if query_tile % _STRIP else _STRIP
    rows = chunked(jnp.where(mask, np.uint8(SOME_VISIBLE), np.uint8(SOME_HIDDEN)), min(strip, mask.shape[2]), axis=2)
    # XLA's reduction over an axis of bytes takes three times as long as this elementwise form.
    strips = lax.optimization_barrier(functools.reduce(jnp.bitwise_or, jnp.unstack(rows, axis=3)))
    return joined(joined(strips, query_tile // strip, axis=2), key_tile, axis=3)


def classes_of_ranges(ranges: Int[Array, "*rows 4"], tiles: int) -> Int[Array, "*rows tiles"]:
    start, full_start, full_stop, stop = jnp.unstack(ranges[..., None], axis=-2)
    tile = lax.broadcasted_iota(jnp.int32, (*ranges.shape[:-1], tiles), ranges.ndim - 1)
    return class_of((tile >= start) & (tile < stop), (tile >= full_start) & (tile < full_stop))


def intersection(classes: jax.Array, others: jax.Array) -> jax.Array:
    """The classes under two masks together. A tile that is partial in both stays partial."""
    return (classes & others & SOME_VISIBLE) | ((classes | others) & SOME_HIDDEN)


def tile_lists(classes: Int[Array, "*rows tiles"]) -> tuple[Int[Array, "*rows 4"], Int[Array, "*rows tiles"]]:
    """Each row's list, with the full tiles first and then the partial ones, and its range of positions in that list."""
    is_full, is_visible = classes == _FULL, classes & SOME_VISIBLE != 0
    rank = (~is_full).astype(jnp.int32) + (~is_visible).astype(jnp.int32)
    tile = lax.broadcasted_iota(jnp.int32, classes.shape, classes.ndim - 1)
    full, visible = (flags.sum(-1, dtype=jnp.int32) for flags in (is_full, is_visible))
    lists = lax.sort(rank * (TILE_BITS + 1) + tile, is_stable=False)
    return jnp.stack([jnp.zeros_like(full), jnp.zeros_like(full), full, visible], -1), lists


def enclosing_ranges(classes: Int[Array, "*rows tiles"]) -> Int[Array, "*rows 4"]:
    """In place of a list that would be too large: the range from the first visible tile to the last."""
    tile = lax.broadcasted_iota(jnp.int32, classes.shape, classes.ndim - 1)

    def ends(flags: jax.Array) -> tuple[jax.Array, jax.Array]:
        stop = keep(flags, tile + 1, 0).max(-1)
        return jnp.minimum(keep(flags, tile, TILE_BITS).min(-1), stop), stop

    start, stop = ends(classes & SOME_VISIBLE != 0)
    full_start, full_stop = ends(classes == _FULL)
    has_no_gap = (classes == _FULL).sum(-1, dtype=jnp.int32) == full_stop - full_start
    full_start, full_stop = (jnp.maximum(keep(has_no_gap, edge, 0), start) for edge in (full_start, full_stop))
    return jnp.stack([start, full_start, full_stop, stop], -1)


def longest_first(sizes: Int[Array, "*rows jobs"]) -> Int[Array, "*rows jobs"]:
    """The order in which to start jobs of these sizes, so that the short ones fill the GPU at the end."""
    jobs = lax.broadcasted_iota(jnp.int32, sizes.shape, sizes.ndim - 1)
    _, order = lax.sort((-sizes, jobs), num_keys=2, is_stable=False)
    return order
