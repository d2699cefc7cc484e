"""The forward pass for few queries on many keys: split-K, as in Flash-Decoding.

Such a call has too few tiles of queries to fill the GPU. So each row's visible keys are divided among *splits*, which
the ordinary forward kernel computes in parallel, and a second kernel merges their results. Rows of different lengths
get splits in proportion to those lengths. The order of every sum follows from the inputs alone.

In decoding the cost is reading the cache. So the query heads of a group are also *folded* into the rows of one tile,
where they share each load of their keys. A short cache is read in the time of a few launches, which is why the merge
is a kernel: XLA would take up to four.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_attn.core.arrays import ceil_div, chunked, keep, unravel
from pallas_attn.gpu.refs import Index, Ref
from pallas_attn.softmax.algebra import Logits, SoftmaxState, in_float32
from pallas_attn.softmax.mask import Band, KeyTileRange, Mask, VisibleRange, is_valid_length
from pallas_attn.softmax.ragged import running_sum
from pallas_attn.softmax.tiles import joined
from pallas_attn.softmax.work import ForwardResults, Side, TileCoords, Work

MOST_ROWS = 64
_SMALLEST_SPLIT = 64 * 256  # keys times their dim: one of Mosaic's tiles
_LONG_SPLIT = 16  # of those tiles. Up to this length, uneven rows lose less time than a table of splits would take.
_WAVES = 2  # of blocks, if the rows may differ in length
_FINE_WAVES = 4  # the same if the rows alone fill more than one wave, where a long split could start last
_PREFILL_TILE = 128  # about how many queries a block takes, if they are not folded
_PREFILL_OVERHEAD = 768  # such a block's start, stores and merge take as long as streaming this many keys
_MOST_PREFILL_SPLITS = 16
_KEY_UNIT = 64  # lengths are summed in this unit, which keeps their total within int32


# How many splits each row gets


def has_few_rows(q: jax.Array, k: jax.Array) -> bool:
    """Whether all the queries of a key head fit one tile, or there is only one for each head."""
    return q.shape[1] == 1 or q.shape[1] * (q.shape[2] // k.shape[2]) <= MOST_ROWS


def _most_visible(keys: int, band: Band, queries: int) -> int:
    return min(keys, band.extent(queries) or keys)


def count_splits(keys_shape: tuple[int, ...], band: Band, blocks: int) -> int:
    """Enough splits of each row for the blocks that fill the GPU, in decoding."""
    batch, keys, key_heads, key_dim = keys_shape
    most = _most_visible(keys, band, MOST_ROWS) * max(key_dim, 64) // _SMALLEST_SPLIT
    return max(1, min(blocks // (batch * key_heads), most))


def _count_prefill_splits(blocks: int, keys: int, cores: int) -> int:
    """The number for which the waves of blocks end soonest. Splitting must save a tenth of the time."""

    def time(splits: int) -> float:
        return ceil_div(blocks * splits, cores) * (keys / splits + _PREFILL_OVERHEAD)

    best = min(range(1, _MOST_PREFILL_SPLITS + 1), key=time)
    return best if time(best) < 0.9 * time(1) else 1


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Splits:
    """The splits of all rows, numbered row by row. Without the two tables, every row has equally many."""

    most: int = dataclasses.field(metadata={"static": True})
    rows: int = dataclasses.field(metadata={"static": True})
    stops: Ref = None  # [rows]: the number after each row's last split
    row_of: Ref = None  # [most]

    @staticmethod
    def even(rows: int, each: int) -> "Splits":
        return Splits(rows * each, rows)

    @staticmethod
    def by_length(lengths: jax.Array, extra: int, shortest: int, is_wanted: jax.Array | None) -> "Splits":
        """One split for each row, and one more wherever the running sum of the lengths passes a multiple of a step.

        The step is the total over `extra`, or `shortest` if that is more. No split is then longer than it.
        """
        rows = len(lengths)
        ones = jnp.ones_like(lengths) if is_wanted is None else is_wanted.astype(jnp.int32)
        counts, ends = running_sum(jnp.stack([ones, ones * ceil_div(lengths, _KEY_UNIT)]))
        step = jnp.maximum(ends[-1] // (extra + 1) + 1, ceil_div(shortest, _KEY_UNIT))
        stops = counts + lax.div(ends, step)
        split = jnp.arange(rows + extra, dtype=jnp.int32)
        return Splits(rows + extra, rows, stops, (stops[None, :-1] <= split[:, None]).sum(1, dtype=jnp.int32))

    @property
    def is_even(self) -> bool:
        return self.stops is None

    @property
    def count(self) -> Index:
        return self.most if self.stops is None else self.stops[self.rows - 1]

    def row_at(self, split: jax.Array) -> jax.Array:
        return lax.div(split, self.most // self.rows) if self.stops is None else self.row_of[split]

    def of_row(self, row: jax.Array) -> tuple[jax.Array, Index]:
        """The row's first split, and how many it has."""
        if self.stops is None:
            each = self.most // self.rows
            return row * each, each
        first = jnp.where(row > 0, self.stops[jnp.maximum(row - 1, 0)], 0)
        return first, self.stops[row] - first


def _visible_keys(mask: Mask) -> jax.Array | None:
    """How many keys lie between each row's first and last visible one. None if that is the same for all rows."""
    if mask.layout.key_range is not None:
        start, stop, *_ = mask.from_queries()
        last = keep(start < stop, stop, 0).max(1)
        return last - jnp.where(start < stop, start, last[:, None]).min(1)
    lengths = mask.layout.kv_lengths
    return None if lengths is None else jnp.clip(lengths, 0, min(mask.keys, mask.extent or mask.keys))


def decoding_splits(work: Work, mask: Mask, blocks: int, is_wanted: jax.Array | None = None) -> Splits:
    """`blocks` fill the GPU. A row that is not wanted may get no split."""
    _, keys, key_heads, key_dim = work.keys_shape
    each = count_splits(work.keys_shape, mask.band, blocks)
    smallest = _SMALLEST_SPLIT // max(key_dim, 64)
    is_long = min(keys, mask.extent or keys) > each * smallest * _LONG_SPLIT
    if mask.batch == 1 or not is_long or (lengths := _visible_keys(mask)) is None:
        return Splits.even(mask.batch, each)
    of_wave = max(blocks // key_heads, 1)
    extra = _WAVES * of_wave - mask.batch if mask.batch <= of_wave else _FINE_WAVES * of_wave
    return Splits.by_length(lengths, extra, 4 * smallest, is_wanted)


def prefill_splits(work: Work, mask: Mask, cores: int) -> Splits | None:
    """None if the tiles of queries alone share the work well."""
    batch, queries, heads, _ = work.q.shape
    keys = _most_visible(mask.keys, mask.band, queries)
    if keys < 4 * max(queries, _PREFILL_OVERHEAD):
        return None
    of_row = heads * ceil_div(queries, _PREFILL_TILE)
    if batch > 1 and of_row < cores and (lengths := _visible_keys(mask)) is not None:
        return Splits.by_length(lengths, ceil_div(_WAVES * cores, of_row), 4 * _PREFILL_OVERHEAD, None)
    each = _count_prefill_splits(batch * of_row, keys, cores)
    return Splits.even(batch, each) if each > 1 else None


# The forward kernel's arguments


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class _SplitWork(Work):
    """The results have a row for each split, in place of one for each row of the batch."""

    splits: Splits

    @property
    def logits_shape(self) -> tuple[int, int, int, int]:
        _, *others = super().logits_shape
        return self.splits.most, *others  # type: ignore[return-value]

    @property
    def has_static_ranges(self) -> bool:
        return False  # the splits already fill the GPU evenly

    def _blocks_of_split(self, resident_tile: int) -> tuple[int, int]:
        """The heads, and the tiles of each."""
        return self.q.shape[2], ceil_div(self.resident_tokens, resident_tile)

    def blocks(self, resident_tile: int) -> int:
        if self.is_ragged:
            return self.splits.most * super().blocks(resident_tile)
        heads, tiles = self._blocks_of_split(resident_tile)
        return self.splits.most * heads * tiles

    def busy_blocks(self, resident_tile: int) -> Index:
        if self.is_ragged:
            return self.splits.most * super().busy_blocks(resident_tile)
        heads, tiles = self._blocks_of_split(resident_tile)
        return self.splits.count * (heads * tiles)

    def coords_of(self, block: jax.Array, resident_tile: int) -> TileCoords:
        """Consecutive blocks take consecutive heads, whose keys are the same or are adjacent in memory."""
        if self.is_ragged:
            split = lax.rem(block, self.splits.most)
            coords = super().coords_of(lax.div(block, self.splits.most), resident_tile)
        else:
            heads, tiles = self._blocks_of_split(resident_tile)
            split, tile, head = unravel(block, self.splits.most, tiles, heads)
            coords = TileCoords.of(self.splits.row_at(split), head, tile)
        first, count = self.splits.of_row(coords.row)
        return coords._replace(result_at=(split, coords.head), split=split - first, splits=count)

    def tile_range_at(self, coords: TileCoords, resident_tile: int, streamed_tile: int) -> KeyTileRange:
        """The split's share of the tiles. An empty range is all zeros."""
        whole = super().tile_range_at(coords, resident_tile, streamed_tile)
        size = lax.div(whole.stop - whole.start + (coords.splits - 1), coords.splits)
        first = whole.start + size * coords.split
        edges = (jnp.where(first < whole.stop, jnp.clip(edge, first, first + size), 0) for edge in whole)
        return KeyTileRange(*edges)

    def _with_order(self) -> "_SplitWork":
        return super()._with_order() if self.is_ragged else self


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class _FoldedWork(_SplitWork):
    """q is [batch * key_heads, group * queries, 1, K], and the results have `key_heads` such rows for each split.

    All the queries of a key head share one tile range.
    """

    query_rows: Ref = None  # [batch]: which row of q each row takes, if not its own

    @property
    def queries(self) -> int:
        return self.geometry.resident

    @property
    def group(self) -> int:
        return 1

    @property
    def logits_shape(self) -> tuple[int, int, int, int]:
        _, keys, key_heads, _ = self.keys_shape
        return self.splits.most * key_heads, 1, self.resident_tokens, keys

    def _blocks_of_split(self, resident_tile: int) -> tuple[int, int]:
        return self.k.shape[2], ceil_div(self.resident_tokens, resident_tile)

    def coords_of(self, block: jax.Array, resident_tile: int) -> TileCoords:
        coords = super().coords_of(block, resident_tile)
        split, head = coords.result_at
        key_heads = self.k.shape[2]
        row = coords.row if self.query_rows is None else jnp.maximum(self.query_rows[coords.row], 0)
        zero = 0 * row  # the interpreter's masked accesses take no Python int
        return coords._replace(resident_at=(row * key_heads + head, zero), result_at=(split * key_heads + head, zero))

    def tile_range_at(self, coords: TileCoords, resident_tile: int, streamed_tile: int) -> KeyTileRange:
        return super().tile_range_at(coords._replace(tile=0 * coords.tile), self.queries, streamed_tile)

    def streamed_tile_at(self, coords: TileCoords, position: jax.Array) -> jax.Array:
        return super().streamed_tile_at(coords._replace(tile=0 * coords.tile), position)

    def visible_at(
        self, coords: TileCoords, read: Callable[[Ref], jax.Array], indices: Callable[[], jax.Array]
    ) -> VisibleRange:
        if self.visible is not None:
            return self.visible.map(read)
        rows = indices()
        is_real = rows < self.resident_tokens
        start, stop = self.geometry.range_of(lax.rem(rows, self.queries), self.length_at(coords), is_real)
        return VisibleRange(start, stop, None, None)

    def in_tiles(self, resident_tile: int, streamed_tile: int, mask_classes: jax.Array | None = None) -> "_FoldedWork":
        if self.visible is None:
            return self
        if mask_classes is not None:  # All resident tiles share one table.
            mask_classes = joined(mask_classes, mask_classes.shape[2], axis=2)
        work = self._with_tile_tables(self.resident_tokens, streamed_tile, mask_classes)
        assert work.visible is not None
        visible = work.visible.repeated(self.resident_tokens // self.queries).padded(resident_tile, streamed_tile)
        return dataclasses.replace(work, visible=visible)


def _fields_of(work: Work) -> dict[str, Ref]:
    return {field.name: getattr(work, field.name) for field in dataclasses.fields(work)}


def split_work(work: Work, splits: Splits) -> Work:
    return _SplitWork(**_fields_of(work), splits=splits)


def folded_work(work: Work, splits: Splits, query_rows: jax.Array | None = None) -> Work:
    """`split_work`, with each group's heads folded."""
    _, queries, heads, _ = work.q.shape

    def fold(array: jax.Array) -> jax.Array:
        """[batch, heads, queries, ...] -> [batch, key_heads, group * queries, ...]"""
        if array.shape[1:3] == (1, 1):
            return array
        array = jnp.broadcast_to(array, (len(array), heads, queries, *array.shape[3:]))
        return lax.collapse(chunked(array, work.group, axis=1), 2, 4)

    q = lax.collapse(chunked(work.q.swapaxes(1, 2), work.group, axis=1), 2, 4)
    mask, bias = jax.tree.map(fold, (work.mask, work.bias))
    work = dataclasses.replace(work, resident=Side(lax.collapse(q, 0, 2)[:, :, None]), mask=mask, bias=bias)
    return _FoldedWork(**_fields_of(work), splits=splits, query_rows=query_rows)


# The merge kernel's arguments


class MergeCoords(NamedTuple):
    """What one block of the merge computes: a strip of the value columns of one query of one head."""

    row: jax.Array  # the place in the merged results
    query: jax.Array
    head: jax.Array
    strip: jax.Array
    first_split: jax.Array
    splits: Index
    is_wanted: jax.Array | bool  # if not, the block must store nothing
    source: tuple[jax.Array, jax.Array]  # the row and the query of the call that was split


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class SplitResults:
    """Each split's output and softmax state, and what else the kernel that merges them reads."""

    # In the single tokens' merge: the results of the other sequences, which the kernel updates in place.
    into: tuple[Ref, SoftmaxState] | None = None
    query_rows: Ref = None  # [batch], beside `into`: each row's token there, or -1
    outs: Ref  # [splits, queries, heads, V], or if folded [splits, key_heads, group * queries, V]
    states: SoftmaxState  # [splits, heads, queries] or [splits, key_heads, group * queries], padded to whole tiles
    splits: Splits
    sinks: Ref
    kv_lengths: Ref  # [batch, #queries]. Only their validity counts.
    queries: int = dataclasses.field(metadata={"static": True})
    keys: int = dataclasses.field(metadata={"static": True})
    is_folded: bool = dataclasses.field(metadata={"static": True})

    @property
    def _heads(self) -> int:
        return self.outs.shape[1] * self.outs.shape[2] // self.queries

    def blocks(self, strip: int) -> int:
        return self.splits.rows * self.queries * self._heads * ceil_div(self.outs.shape[3], strip)

    def coords_of(self, block: jax.Array, strip: int) -> MergeCoords:
        strips = ceil_div(self.outs.shape[3], strip)
        row, query, head, index = unravel(block, self.splits.rows, self.queries, self._heads, strips)
        coords = MergeCoords(row, query, head, index, *self.splits.of_row(row), True, source=(row, query))
        if self.query_rows is None:
            return coords
        token = self.query_rows[row]
        return coords._replace(row=0 * row, query=jnp.maximum(token, 0), is_wanted=token >= 0)

    def state_at(self, coords: MergeCoords, split: Ref) -> tuple[Ref, jax.Array, jax.Array]:
        """The query's index in `states`, for a split or a slice of them. `split` counts from the first of all rows."""
        _, query = coords.source
        if not self.is_folded:
            return split, coords.head, query
        group = self._heads // self.outs.shape[1]
        return split, lax.div(coords.head, group), lax.rem(coords.head, group) * self.queries + query

    def out_at(self, coords: MergeCoords, split: Ref) -> tuple[Ref, jax.Array, jax.Array]:
        """The same in `outs`."""
        _, head, query = self.state_at(coords, split)
        return (split, head, query) if self.is_folded else (split, query, head)

    def initial_state(self, coords: MergeCoords, logits: Logits) -> SoftmaxState:
        sink = jnp.float32(-jnp.inf) if self.sinks is None else self.sinks[coords.head]
        if self.kv_lengths is None:
            return logits.state_of_sinks(sink, None)
        row, query = coords.source
        length = self.kv_lengths[row, query if self.kv_lengths.shape[1] > 1 else 0]
        return logits.state_of_sinks(sink, is_valid_length(length, self.keys))

    def results(self) -> tuple[Ref, SoftmaxState]:
        if self.into is not None:
            return jax.tree.map(lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype), self.into)
        batch = self.splits.rows
        vectors = jax.ShapeDtypeStruct((batch, self._heads, self.queries), jnp.float32)
        out = jax.ShapeDtypeStruct((batch, self.queries, self._heads, self.outs.shape[3]), self.outs.dtype)
        return out, SoftmaxState(vectors, vectors)


def split_results(work: Work, results: ForwardResults, mask: Mask, sinks: jax.Array | None) -> SplitResults:
    """The merge kernel's arguments, from the forward kernel's results on a `split_work` or a `folded_work`."""
    assert isinstance(work, _SplitWork)
    outs, remainders, states = results
    if remainders is not None:  # the merge then reads and writes float32
        outs = in_float32(outs, remainders)
    if is_folded := isinstance(work, _FoldedWork):
        leading = work.splits.most, work.k.shape[2]
        outs = outs.reshape(*leading, work.resident_tokens, -1)
        states = jax.tree.map(lambda vector: vector.reshape(*leading, -1), states)
    lengths = mask.layout.kv_lengths
    if mask.is_ragged:
        lengths = jnp.where(mask.valid_queries, jnp.int32(0), -1)  # type: ignore[arg-type]
    return SplitResults(
        outs=outs,
        states=states,
        splits=work.splits,
        sinks=sinks,
        kv_lengths=None if lengths is None else lengths.reshape(mask.batch, -1),
        queries=mask.queries,
        keys=mask.keys,
        is_folded=is_folded,
    )
