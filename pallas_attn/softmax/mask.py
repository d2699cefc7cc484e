"""Which keys each query sees, for every implementation.

A kernel keeps a tile of one side's tokens resident, and streams the other side's past it (see `work.py`). Causality,
windows, lengths and `key_range` restrict each resident token to one range of streamed tokens, and packing further to
those with its own segment id. That is a `VisibleRange`. From it follows each resident tile's `KeyTileRange`: the
streamed tiles to visit (see `tiles.py`). Kernels read only these two, and know nothing of the options that made them.

A *sequence* is a row of the batch. In a ragged batch it is a run of the one row's queries, and its keys are either the
same run of k or, if the call has `kv_lengths`, a cache of its own.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int

from pallas_attn.core.arrays import keep, resize, round_up
from pallas_attn.core.sequences import Sequences, are_sound
from pallas_attn.gpu.refs import Index, Ref

_ENDLESS = 2**30  # further than any sequence reaches, yet safe to add in int32


@dataclasses.dataclass(frozen=True)
class Band:
    """A query at `position` sees the keys from `position - left` to `position + right`. None is no limit."""

    left: int | None = None
    right: int | None = None
    # The first query stands at the first key, as in `jax.nn`. Otherwise the last one stands at the last key.
    top_left: bool = False

    def extent(self, tokens: int) -> int | None:
        """At most how many tokens of the other side this many consecutive tokens see together. None is no limit."""
        return None if self.left is None or self.right is None else self.left + self.right + tokens


class SegmentIds(NamedTuple):
    queries: Int[Array, "batch queries"]
    keys: Int[Array, "batch keys"]


class KeyRange(NamedTuple):
    """Each query sees only the keys in [start, stop)."""

    start: Int[Array, "batch queries"]
    stop: Int[Array, "batch queries"]


class Layout(NamedTuple):
    """The traced part of a mask. A field is None where it would hide nothing."""

    kv_lengths: Int[Array, " batch"] | None = None
    segment_ids: SegmentIds | None = None
    mask: Bool[Array, "#batch #heads #queries #keys"] | None = None
    # Where the first query stands, if these queries and keys are parts of a longer sequence.
    first_position: Int[Array, ""] | None = None
    page_table: Int[Array, "batch pages"] | None = None  # if k and v are pools: see `paging.py`
    key_range: KeyRange | None = None
    cu_seqlens: Int[Array, " sequences+1"] | None = None  # lengths and pages then have a row for each sequence


class VisibleRange(NamedTuple):
    """Each resident token sees the streamed tokens in [start, stop) that have its id. All are [batch, tokens]."""

    start: Ref
    stop: Ref  # equal to start for padding
    resident_ids: Ref  # the two are None without packing
    streamed_ids: Ref
    # The queries that see a key under `key_range` need not be consecutive. So with the keys resident, the streamed
    # queries bring their own ranges. In any other call these two are None.
    streamed_start: Ref = None
    streamed_stop: Ref = None

    def map(self, resident: Callable[[Ref], Ref], streamed: Callable[[Ref], Ref] | None = None) -> "VisibleRange":
        """Applies one function to the resident tokens' fields, and the other, if given, to the streamed tokens'."""
        functions = [resident] * 3 + [streamed] * 3
        return VisibleRange(*(x if x is None or f is None else f(x) for f, x in zip(functions, self, strict=True)))

    def repeated(self, times: int) -> "VisibleRange":
        return self.map(lambda vector: jnp.tile(vector, (1, times)))

    def padded(self, resident_tile: int, streamed_tile: int) -> "VisibleRange":
        """Pads the fields to whole tiles. The added tokens see nothing, and nothing sees them."""
        return self.map(
            resident=lambda vector: resize(vector, {1: round_up(vector.shape[1], resident_tile)}),
            streamed=lambda vector: resize(vector, {1: round_up(vector.shape[1], streamed_tile)}),
        )

    def contains(self, streamed: Int[Array, "..."], resident: Int[Array, "..."] | None = None) -> Bool[Array, "..."]:
        """The mask of a tile, given its tokens' indices, with which the fields must broadcast.

        The resident indices are needed only beside `streamed_start`.
        """
        inside = (streamed >= self.start) & (streamed < self.stop)
        if self.streamed_start is not None:
            inside &= (resident >= self.streamed_start) & (resident < self.streamed_stop)
        return inside if self.resident_ids is None else inside & (self.resident_ids == self.streamed_ids)


class Spans(NamedTuple):
    """A run of tokens for each sequence."""

    start: Int[Array, " sequences"]
    stop: Int[Array, " sequences"]


class Mask:
    """Everything that hides a key from a query: the static `Band` and the traced `Layout`."""

    def __init__(self, band: Band, layout: Layout, batch: Any, queries: int, keys: int) -> None:
        self.band = band
        self.layout = layout
        self.batch = batch  # an int, or a symbol under `jax.export`
        self.queries = queries
        self.keys = keys

    @staticmethod
    def between(q: jax.Array, k: jax.Array, band: Band, layout: Layout) -> "Mask":
        return Mask(band, layout, q.shape[0], q.shape[1], count_keys(k, layout.page_table))

    @property
    def is_ragged(self) -> bool:
        return self.layout.cu_seqlens is not None

    @property
    def keys_are_ragged(self) -> bool:
        """Whether the sequences' keys lie end to end in one row, as their queries do."""
        return self.is_ragged and self.layout.kv_lengths is None

    @property
    def needs_tables(self) -> bool:
        """Whether kernels need more than a `Geometry`, the lengths and the sequences' boundaries."""
        layout = self.layout
        return any(x is not None for x in (layout.segment_ids, layout.first_position, layout.key_range, layout.mask))

    # The sequences

    @functools.cached_property
    def _is_sound(self) -> Bool[Array, ""]:
        assert self.layout.cu_seqlens is not None
        return are_sound(self.layout.cu_seqlens, self.queries)

    @functools.cached_property
    def query_spans(self) -> Spans:
        """In a ragged batch. If its boundaries are not sound, the first sequence gets all tokens, and is not valid."""
        assert self.layout.cu_seqlens is not None
        stop = keep(self._is_sound, self.layout.cu_seqlens[1:], self.queries)
        return Spans(jnp.pad(stop[:-1], (1, 0)), stop)

    @functools.cached_property
    def sequence_of_queries(self) -> Int[Array, "1 queries"]:
        """In a ragged batch. Padding counts as one more sequence."""
        boundaries = jnp.pad(self.query_spans.stop, 1, constant_values=(0, self.queries))
        return Sequences.of(boundaries, self.queries).numbers[None]

    def _for_queries(self, of_sequences: jax.Array) -> jax.Array:
        """From an entry for each sequence to [batch, #queries]."""
        if not self.is_ragged:
            return of_sequences[:, None]
        return of_sequences.at[self.sequence_of_queries].get(mode="clip", wrap_negative_indices=False)

    @property
    def valid_rows(self) -> Bool[Array, " sequences"] | None:
        """False where a length lies outside the cache, or the boundaries are not sound. Such a sequence gives NaN."""
        lengths = self.layout.kv_lengths
        is_valid = None if lengths is None else is_valid_length(lengths, self.keys)
        if not self.is_ragged:
            return is_valid
        is_sound = jnp.broadcast_to(self._is_sound, self.query_spans.stop.shape)
        return is_sound if is_valid is None else is_sound & is_valid

    @property
    def valid_queries(self) -> Bool[Array, "#batch #queries"] | None:
        """`valid_rows`, for each query."""
        if (is_valid := self.valid_rows) is None:
            return None
        return self._for_queries(jnp.append(is_valid, True) if self.is_ragged else is_valid)

    @functools.cached_property
    def key_spans(self) -> Spans:
        """The keys that each sequence may read. With pages, those before all that its queries see may be freed."""
        if self.keys_are_ragged:
            return self.query_spans
        stop = self._lengths
        start = jnp.zeros_like(stop)
        if self.layout.page_table is None:
            return Spans(start, stop)
        if self.band.left is not None:
            queries = self.query_spans.stop - self.query_spans.start if self.is_ragged else self.queries
            start = jnp.maximum(stop - queries - min(self.band.left, self.keys), 0)
        if (key_range := self.layout.key_range) is not None:
            starts = keep(key_range.start < key_range.stop, key_range.start, _ENDLESS)
            if self.is_ragged:
                is_own = self.sequence_of_queries == _count(len(stop)).T
                starts = jnp.where(is_own, starts, _ENDLESS)
            start = jnp.clip(starts.min(1), start, stop)
        return Spans(start, stop)

    @property
    def _lengths(self) -> Int[Array, " sequences"]:
        if self.layout.kv_lengths is None:
            return jnp.full(self.batch, self.keys, jnp.int32)
        lengths = jnp.clip(self.layout.kv_lengths, 0, self.keys)
        return keep(self.query_spans.start < self.query_spans.stop, lengths, 0) if self.is_ragged else lengths

    # The tokens

    @property
    def real_queries(self) -> Bool[Array, "batch queries"] | None:
        ids = self.layout.segment_ids
        if not self.is_ragged:
            return None if ids is None else ids.queries != 0
        inside = _count(self.queries) < self.query_spans.stop[-1]
        return inside if ids is None else inside & (ids.queries != 0)

    @property
    def real_keys(self) -> Bool[Array, "rows keys"] | None:
        """False for padding, and outside `key_spans`. There k and v may hold anything."""
        ids = self.layout.segment_ids
        if self.keys_are_ragged:
            inside = _count(self.keys) < self.query_spans.stop[-1]
        elif self.layout.kv_lengths is None and ids is None:
            return None
        else:
            inside = self.overlaps_reach(_count(self.keys), _count(self.keys) + 1)
        return inside if ids is None else inside & (ids.keys != 0)

    @property
    def reach(self) -> int | None:
        """With pages and a window, how many of a row's last keys its queries see. Earlier pages may have been freed."""
        if self.layout.page_table is None or self.band.left is None or self.is_ragged:
            return None
        return min(self.band.left + self.queries, self.keys)

    @property
    def extent(self) -> int | None:
        """`Band.extent` of the queries. If the last one stands at the last key, none of them sees past that."""
        ends_at_last_key = not self.band.top_left and self.layout.first_position is None
        return (dataclasses.replace(self.band, right=0) if ends_at_last_key else self.band).extent(self.queries)

    def overlaps_reach(self, starts: Int[Array, "1 runs"], stops: Int[Array, "1 runs"]) -> Bool[Array, "rows runs"]:
        """Whether each run of keys has one that its sequence may read."""
        first, length = (edge[:, None] for edge in self.key_spans)
        return (starts < length) & (stops > first) & (first < length)

    @property
    def _first_position(self) -> Int[Array, " sequences"]:
        """Where the row's query 0 stands among each sequence's keys."""
        lengths = self.key_spans.stop
        if self.layout.first_position is not None:
            return jnp.full(self.batch, self.layout.first_position)
        if self.is_ragged:
            return lengths - self.query_spans.stop
        return jnp.zeros_like(lengths) if self.band.top_left else lengths - self.queries

    def from_queries(self) -> VisibleRange:
        """The keys that each query sees."""
        position = _count(self.queries) + self._for_queries(self._first_position)
        first, length = map(self._for_queries, self.key_spans)
        start, stop = range_around(position, self.band.left, self.band.right, first, length, self.real_queries)
        if (key_range := self.layout.key_range) is not None:
            start, stop = (jnp.clip(edge, start, stop) for edge in (key_range.start, jnp.maximum(*key_range)))
        query_ids, key_ids = self.layout.segment_ids or (None, None)
        return VisibleRange(start, stop, query_ids, key_ids)

    def from_keys(self) -> VisibleRange:
        """The queries that see each key."""
        for_keys = self._for_queries if self.keys_are_ragged else lambda of_sequences: of_sequences[:, None]
        facing_query = _count(self.keys) - for_keys(self._first_position)
        first, end = map(for_keys, self.query_spans) if self.is_ragged else (0, self.queries)
        start, stop = range_around(facing_query, self.band.right, self.band.left, first, end, self.real_keys)
        query_ids, key_ids = self.layout.segment_ids or (None, None)
        of_queries = (jnp.clip(edge, 0, self.keys) for edge in self.layout.key_range or ())
        return VisibleRange(start, stop, key_ids, query_ids, *of_queries)


def count_keys(k: Ref, page_table: Ref) -> int:
    """How many keys a row has room for."""
    return k.shape[1] * (1 if page_table is None else page_table.shape[1])


def is_valid_length(lengths: Int[Array, "*batch"], keys: int) -> Bool[Array, "*batch"]:
    return (lengths >= 0) & (lengths <= keys)


def _count(size: int) -> jax.Array:
    """0, 1, ... as [1, size]."""
    return jnp.arange(size, dtype=jnp.int32)[None]


def range_around(
    centre: Int[Array, "*tokens"],
    before: int | None,
    after: int | None,
    first: Index,
    end: Index,
    real: Bool[Array, "*tokens"] | None = None,
) -> tuple[Int[Array, "*tokens"], Int[Array, "*tokens"]]:
    """The start and the stop of the tokens from `before` to `after` around each centre, within [first, end)."""
    before, after = (_ENDLESS if side is None else min(side, _ENDLESS) for side in (before, after))
    start = jnp.clip(centre - before, first, end)
    stop = jnp.clip(centre + after + 1, first, end)
    return start, stop if real is None else jnp.where(real, stop, start)


class KeyTileRange(NamedTuple):
    """A resident tile sees only the streamed tiles [start, stop).

    Those in [full_start, full_stop) are *full*: wholly visible, so they need no mask. The others are *partial*. The
    streamed tiles hold keys, except in the dK/dV kernels, which work on the transposed problem.
    """

    start: jax.Array
    full_start: jax.Array
    full_stop: jax.Array
    stop: jax.Array


@dataclasses.dataclass(frozen=True)
class Geometry:
    """The static part of a mask, from the resident side.

    Unless the call `needs_tables`, a kernel needs only this and its row's length to find what is visible. That saves
    the launches which would write its ranges as tables.
    """

    band: Band
    resident: int  # how many tokens each side has
    streamed: int

    @property
    def extent(self) -> int | None:
        return self.band.extent(self.resident)

    def mirrored(self) -> "Geometry":
        """The same mask with the other side resident."""
        return Geometry(Band(self.band.right, self.band.left, self.band.top_left), self.streamed, self.resident)

    def range_of(
        self, token: jax.Array, length: jax.Array | int, is_real: jax.Array | None = None
    ) -> tuple[jax.Array, jax.Array]:
        """The start and the stop of what a resident token sees among `length` streamed ones."""
        position = token if self.band.top_left else token + (length - self.resident)
        return range_around(position, self.band.left, self.band.right, 0, length, is_real)

    def tile_range_of(
        self, first: jax.Array, last: jax.Array, length: jax.Array | int, streamed_tile: int
    ) -> KeyTileRange:
        """The tiles that the resident tokens from `first` to `last` see. An empty range is all zeros."""
        first_start, first_stop = self.range_of(first, length)
        last_start, last_stop = self.range_of(last, length)
        start = lax.div(first_start, streamed_tile)
        stop = lax.div(last_stop + (streamed_tile - 1), streamed_tile)
        full_start = lax.div(last_start + (streamed_tile - 1), streamed_tile)
        full_stop = jnp.maximum(lax.div(first_stop, streamed_tile), full_start)
        edges = start, full_start, full_stop, stop
        return KeyTileRange(*(jnp.where(first_start < last_stop, edge, 0) for edge in edges))
