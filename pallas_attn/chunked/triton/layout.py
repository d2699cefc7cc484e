"""Where a Triton kernel finds a chunk's tokens, and how it loads and stores them with no padded copy.

A row is cut into chunks from its first token. In a ragged batch, each sequence is cut from its own first token, so no
chunk holds two sequences and a NaN cannot pass between them. Whatever lies past a sequence's end or a head dim is
masked: it loads as 0, and is not stored.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_attn.chunked.packing import Documents
from pallas_attn.chunked.ragged import Chunks, RaggedBatch, Status, chunks_of
from pallas_attn.core.arrays import ceil_div, indices, keep
from pallas_attn.gpu.refs import Index, Ref
from pallas_attn.gpu.triton import idioms

# Masked tiles


def _within(entries: pl.Slice, size: int) -> jax.Array | None:
    """None if they always lie within the axis. A traced start is a multiple of the slice's size."""
    fits = entries.start + entries.size <= size if isinstance(entries.start, int) else size % entries.size == 0
    return None if fits else idioms.inside(entries, size)


def _tile_mask(masks: list[jax.Array | None], where: jax.Array | None, shape: tuple[int, ...]) -> jax.Array | None:
    """From a mask for each axis of a vector or a matrix, and a scalar one."""
    spread = [None if mask is None else lax.broadcast_in_dim(mask, shape, [axis]) for axis, mask in enumerate(masks)]
    return idioms.both(*spread, None if where is None else jnp.broadcast_to(where, shape))


def _in_int32(at: Index | pl.Slice) -> jax.Array | pl.Slice:
    """The interpreter's masked accesses take no Python int."""
    return pl.ds(jnp.int32(at.start), at.size) if isinstance(at, pl.Slice) else jnp.int32(at)


def _masked_view(
    ref: Ref, index: tuple[Index | pl.Slice, ...], where: jax.Array | None
) -> tuple[Ref, jax.Array | None]:
    view = ref.at[*map(_in_int32, index)]
    masks = [_within(at, size) for at, size in zip(index, ref.shape, strict=True) if isinstance(at, pl.Slice)]
    return view, _tile_mask(masks, where, view.shape)


def load_tile(ref: Ref, *index: Index | pl.Slice, where: jax.Array | None = None) -> jax.Array:
    """`ref[index]`, with 0 where a slice passes the end of its axis, and everywhere if `where` is false."""
    view, mask = _masked_view(ref, index, where)
    return idioms.load(view, mask=mask)


def store_tile(ref: Ref, *index: Index | pl.Slice, tile: jax.Array, where: jax.Array | None = None) -> None:
    view, mask = _masked_view(ref, index, where)
    idioms.store(view, tile, mask)


# Chunks


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Layout:
    """A call's packing, as a kernel's operand. A field is None if the call has no use for it."""

    real: Ref  # [batch, time], 0 at padding
    begin: Ref  # `Documents.begin`
    sequences: RaggedBatch | None  # of a ragged batch
    table: Chunks | None
    time: int = dataclasses.field(metadata={"static": True})
    size: int = dataclasses.field(metadata={"static": True})  # tokens in a chunk

    @staticmethod
    def of(packing: Documents | RaggedBatch, time: int, size: int) -> "Layout":
        real = None if packing.real is None else packing.real.astype(jnp.int32)
        if isinstance(packing, RaggedBatch):
            return Layout(real, None, packing._replace(real=None), chunks_of(packing, time, size), time, size)
        assert packing.bounds is None
        return Layout(real, packing.begin, None, None, time, size)

    @property
    def chunks(self) -> int:
        """How many a row has. In a ragged batch, the last ones may be left over."""
        return ceil_div(self.time, self.size) if self.table is None else self.table.start.shape[1]

    @property
    def spans(self) -> int:
        """How many a row has: a ragged batch has one for each sequence, and one for its tail."""
        return 1 if self.sequences is None else self.sequences.count + 1

    def chunk(self, row: jax.Array, index: jax.Array) -> "Chunk":
        """For a kernel that takes all chunks in parallel."""
        if self.sequences is None or self.table is None:
            return self.span(row, 0).chunk(index)
        runs = self.sequences.status[row, self.table.sequence[row, index]] < Status.SKIPPED.value
        return Chunk(self, row, index, self.table.start[row, index], self.table.length[row, index], runs)

    def span(self, row: jax.Array, number: Index) -> "Span":
        if self.sequences is None or self.table is None:
            return Span(self, row, number, first=0, stop=self.chunks, start=0, end=self.time, status=None)
        first, stop = (self.table.first[row, number + side] for side in range(2))
        start, end = (self.sequences.bounds[row, number + side] for side in range(2))
        return Span(self, row, number, first, stop, start, end, self.sequences.status[row, number])


class Span(NamedTuple):
    """The chunks [first, stop) of a row, which hold the tokens [start, end) and are scanned from one state."""

    layout: Layout
    row: jax.Array
    number: Index
    first: Index
    stop: Index
    start: Index
    end: Index
    status: jax.Array | None  # in a ragged batch

    def chunk(self, index: jax.Array) -> "Chunk":
        size = self.layout.size
        start = self.start + (index - self.first) * size
        is_whole = self.status is None and self.layout.time % size == 0
        return Chunk(self.layout, self.row, index, start, None if is_whole else self.end - start)


class Chunk:
    """One chunk of one row. Its arrays are [batch, time, heads] or [batch, time, heads, dim]."""

    def __init__(
        self,
        layout: Layout,
        row: jax.Array,
        index: jax.Array,
        start: jax.Array,
        length: jax.Array | None,
        runs: jax.Array | None = None,
    ) -> None:
        """`length` counts the tokens of its sequence from `start` on, and is None if every chunk is whole."""
        self.layout, self.row, self.index, self.start, self.length, self.runs = layout, row, index, start, length, runs
        self.tokens = pl.ds(start, layout.size)
        self.inside = None if length is None else lax.iota(jnp.int32, layout.size) < length
        is_token = None if layout.real is None else idioms.load_rows(layout.real.at[row, self.tokens], self.inside) != 0
        self._has_padding = is_token is not None or runs is not None
        # False at padding, past the sequence's end, and all through a sequence that does not run.
        self.real = idioms.both(self.inside if is_token is None else is_token, runs)

    def _view(
        self, ref: Ref, head: Index, columns: pl.Slice | None, rows: jax.Array | None, where: jax.Array | None = None
    ) -> tuple[Ref, jax.Array | None]:
        if columns is None:
            view = ref.at[self.row, self.tokens, head]
            return view, _tile_mask([rows], where, view.shape)
        view = ref.at[self.row, self.tokens, head, _in_int32(columns)]
        return view, _tile_mask([rows, _within(columns, ref.shape[3])], where, view.shape)

    def load(
        self,
        ref: Ref,
        head: Index,
        columns: pl.Slice | None = None,
        *,
        where: jax.Array | None = None,
        other: float = 0,
    ) -> jax.Array:
        """The real tokens' entries, and `other` in place of the rest, whatever lies there."""
        view, mask = self._view(ref, head, columns, self.real, where)
        return idioms.load(view, mask=mask, other=other)

    def load_transposed(self, ref: Ref, head: Index, columns: pl.Slice, where: jax.Array | None = None) -> jax.Array:
        """`load(...).T`. In a loop, Triton prefetches this into shared memory, and the other into registers."""
        column, token = indices(int(columns.size), self.layout.size)
        view = ref.at[self.row, self.start + token, head, columns.start + column]
        mask = _tile_mask([_within(columns, ref.shape[3]), self.real], where, column.shape)
        return idioms.load(view, mask=mask)

    def store(self, ref: Ref, head: Index, columns: pl.Slice | None, tile: jax.Array) -> None:
        """Tokens that are not real get 0, even if their entries are NaN."""
        view, mask = self._view(ref, head, columns, self.inside)
        idioms.store(view, keep(self.real if self._has_padding else None, tile.astype(ref.dtype)), mask=mask)

    def document_starts(self) -> tuple[jax.Array | None, jax.Array | None]:
        """`Decay.first` and `Decay.first_last`: where each token's document began, and the last token's."""
        begin = self.layout.begin
        if begin is None:
            return None, None
        last = jnp.minimum(self.start + self.layout.size, self.layout.time) - 1
        first = idioms.load_rows(begin.at[self.row, self.tokens], self.inside)
        return first - self.start, begin[self.row, last] - self.start
