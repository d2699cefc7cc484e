"""Where a Hopper kernel finds its chunks, and in a ragged batch its sequences.

In a ragged batch each sequence starts a chunk at its own first token, so its results do not depend on where it lies.
TMA reads 64 tokens from there. In a sequence's last chunk, those past its end are padding: they are cleared in shared
memory, and not stored. What the kernels keep for each chunk is numbered along the row, sequence after sequence.

A scan has a job for each sequence, and takes the longest first so that no SM is left to finish one alone. The tail is
a job too. A job that does not run is all padding, and so writes its zeros or NaNs as any other writes its results.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_attn.chunked.mosaic.decay import ChunkMask, packing_of, stacked_masks
from pallas_attn.chunked.packing import CHUNK, Documents
from pallas_attn.chunked.ragged import RaggedBatch, Status, count_chunks, unused_output
from pallas_attn.core.arrays import ceil_div, keep, round_up
from pallas_attn.core.backend import Backend
from pallas_attn.core.sharding import searchsorted
from pallas_attn.gpu.mosaic import idioms, masked, tma
from pallas_attn.gpu.mosaic.idioms import PER_ROW, WIDTH
from pallas_attn.gpu.refs import Index, Ref

# Up to this many sequences, comparing each with all others takes two launches, where sorts and searches take ten.
_FEW_SEQUENCES = 512
_CHUNK_STEP = 8  # the count of chunks is a multiple of every checkpoint interval


class Sequence(NamedTuple):
    """One row of `Schedule.table`."""

    number: jax.Array
    start: jax.Array  # its first token
    stop: jax.Array
    status: jax.Array
    slot: jax.Array  # the row of its initial and its final state, or -1 if it has none
    first_chunk: jax.Array
    end_chunk: jax.Array

    @property
    def is_single_token(self) -> jax.Array:
        """Whether it has a token but no chunk, and so is left to `single_token.py`."""
        return (self.stop > self.start) & (self.end_chunk == self.first_chunk)


class Schedule(NamedTuple):
    """A ragged batch as the kernels read it. It has room for as many chunks as any boundaries could need."""

    table: Ref  # [batch, chunks + jobs, Sequence]: the sequence of each chunk, and then that of each job
    packing: Ref  # [batch, chunks, ChunkMask, CHUNK]

    @property
    def chunks(self) -> int:
        return self.packing.shape[1]

    @property
    def jobs(self) -> int:
        return self.table.shape[1] - self.chunks

    def of_chunk(self, row: Index, chunk: Index) -> Sequence:
        """The chunks left over come last. They belong to the tail, but lie past its `end_chunk`."""
        return Sequence._make(self.table[row, chunk, field] for field in range(len(Sequence._fields)))

    def of_job(self, row: Index, job: Index) -> Sequence:
        return self.of_chunk(row, self.chunks + job)

    def chunks_in_use(self) -> Index:
        """In a batch of several rows, which may differ, it is all of them."""
        return self.of_chunk(0, self.chunks - 1).end_chunk if self.table.shape[0] == 1 else self.chunks


def laid_out(
    documents: Documents | RaggedBatch, time: int, *, steps_single_tokens: bool
) -> tuple[jax.Array | None, Schedule | None]:
    """Any call's chunk masks, which are None if nothing is packed, and its schedule if it is a ragged batch."""
    if isinstance(documents, Documents):
        return packing_of(documents), None
    schedule = schedule_of(documents, time, steps_single_tokens=steps_single_tokens)
    return schedule.packing, schedule


def schedule_of(sequences: RaggedBatch, time: int, *, steps_single_tokens: bool) -> Schedule:
    """With `steps_single_tokens`, a sequence of one token has no chunk."""
    chunks = round_up(count_chunks(time, sequences.count), _CHUNK_STEP)

    def of_row(sequences: RaggedBatch) -> Schedule:
        lengths = jnp.diff(sequences.bounds)
        counts = ceil_div(lengths, CHUNK)
        if steps_single_tokens:
            counts = keep(lengths > 1, counts, 0)
        table = _table(sequences, counts, chunks)
        return Schedule(table, _packing(Sequence._make(table[:chunks, :, None].swapaxes(0, 1)), sequences.real))

    return jax.vmap(of_row)(sequences)


def _table(sequences: RaggedBatch, counts: jax.Array, chunks: int) -> jax.Array:
    """For one row, whose sequences have these counts of chunks."""
    bounds, jobs = sequences.bounds, len(counts)
    number = jnp.arange(jobs, dtype=jnp.int32)
    slots = jnp.pad(number[:-1] if sequences.slots is None else sequences.slots, (0, 1), constant_values=-1)

    def rows(first: jax.Array, end: jax.Array) -> jax.Array:
        return jnp.stack(Sequence(number, bounds[:-1], bounds[1:], sequences.status, slots, first, end), 1)

    if jobs > _FEW_SEQUENCES:
        ends = jnp.cumsum(counts)
        of_chunks = searchsorted(ends[:-1], jnp.arange(chunks, dtype=jnp.int32), side="right")
        return rows(ends - counts, ends)[jnp.concatenate([of_chunks, jnp.argsort(-counts)])]

    is_earlier = number[None] < number[:, None]
    runs_earlier = jnp.where(counts[None] == counts[:, None], is_earlier, counts[None] > counts[:, None])
    before, up_to = (keep(mask, counts[None], 0) for mask in (is_earlier, ~is_earlier.T))
    first, end, rank = jnp.stack([before, up_to, runs_earlier.astype(jnp.int32)]).sum(2, dtype=jnp.int32)
    place = jnp.arange(chunks + jobs, dtype=jnp.int32)[:, None]
    is_own = (first[None] <= place) & (place < keep(number < jobs - 1, end, chunks)[None])
    is_own |= place == chunks + rank[None]
    return jnp.where(is_own[:, None], rows(first, end).T[None], 0).sum(2, dtype=jnp.int32)


def _packing(sequence: Sequence, real: jax.Array | None) -> jax.Array:
    """The `ChunkMask` of one row's chunks. Each field of `sequence` is [chunks, 1]."""
    chunk = jnp.arange(len(sequence.start), dtype=jnp.int32)[:, None]
    start = sequence.start + (chunk - sequence.first_chunk) * CHUNK
    token = start + jnp.arange(CHUNK, dtype=jnp.int32)[None]
    is_real = token < sequence.stop
    count = jnp.clip(sequence.stop - start, 0, CHUNK)
    if real is not None:
        is_real &= real.at[token].get(mode="clip")
        count = is_real.sum(1, keepdims=True)
    runs = sequence.status < Status.SKIPPED
    real = keep(is_real, jnp.where(runs, 1.0, unused_output(sequence.status)))
    return stacked_masks(first=jnp.int32(-1), real=real, padded=CHUNK - keep(runs, count, 0))


class Chunk(NamedTuple):
    """Where a chunk's tokens lie in arrays of [batch, time, heads, ...]."""

    row: Index
    number: Index
    start: Index
    length: jax.Array | None  # how many are its sequence's, in a ragged batch

    @staticmethod
    def at(schedule: Schedule | None, row: Index, number: Index) -> "Chunk":
        return Chunk.of(None if schedule is None else schedule.of_chunk(row, number), row, number)

    @staticmethod
    def of(sequence: Sequence | None, row: Index, number: Index) -> "Chunk":
        if sequence is None:
            return Chunk(row, number, number * CHUNK, None)
        start = sequence.start + (number - sequence.first_chunk) * CHUNK
        return Chunk(row, number, start, jnp.clip(sequence.stop - start, 0, CHUNK))

    @property
    def unpacked(self) -> "Chunk":
        """The same chunk in an array that only kernels read, where every chunk has 64 rows of its own."""
        return Chunk.of(None, self.row, self.number)

    def tile(self, tokens: Ref, head: Index, first_column: Index = 0) -> tma.Tile:
        return tma.Tile(tokens, self.row, self.start, head, first_column, self.length)

    def is_whole(self, gates: Ref) -> bool:
        """Whether every chunk is whole tiles of this array."""
        return self.length is None and all(size % WIDTH == 0 for size in (gates.shape[1], *gates.shape[3:]))

    def rows_in(self, gates: Ref) -> Index:
        """How many rows of a [batch, time, ...] array the chunk has."""
        return jnp.minimum(gates.shape[1] - self.start, CHUNK) if self.length is None else self.length

    def load(self, gates: Ref, head: Index, backend: Backend) -> jax.Array:
        """One head's gates, as a vector or a tile. At padding they may be anything."""
        if not self.is_whole(gates):
            return masked.load_rows(gates.at[self.row, :, head], self.start, backend)
        view = gates.at[self.row, idioms.block(self.number), head]
        return (
            idioms.load_vector(view) if len(view.shape) == 1 else plgpu.load(view, layout=idioms.TILE, optimized=False)
        )

    def store(self, gates: Ref, head: Index, values: jax.Array, backend: Backend) -> None:
        """Stores one head's vector in [batch, time, heads]."""
        if self.is_whole(gates):
            idioms.store_plain(gates.at[self.row, idioms.block(self.number), head], values)
        else:
            masked.store_rows(gates.at[self.row, :, head], self.start, self.rows_in(gates), values, backend)


class Gates(NamedTuple):
    """A chunk's gates on their way into registers. Nothing may use them until other work has hidden the loads."""

    g: jax.Array
    beta: jax.Array | None
    real: jax.Array | None  # above 0, but not at padding. None if the chunk can have no padding.

    @staticmethod
    def load(chunk: Chunk, head: jax.Array, g: Ref, beta: Ref, packing: Ref, backend: Backend) -> "Gates":
        """`head` is that of `g`. Where there is a beta, that is its head too."""
        real = None
        if packing is not None:
            real = idioms.load_vector(packing.at[chunk.row, chunk.number, ChunkMask.REAL])
        elif g.shape[1] % CHUNK:
            real = (chunk.rows_in(g) - plgpu.broadcasted_iota(jnp.int32, (CHUNK,), 0, layout=PER_ROW)).astype(
                jnp.float32
            )
        return Gates(chunk.load(g, head, backend), None if beta is None else chunk.load(beta, head, backend), real)

    def without_padding(self) -> tuple[jax.Array, jax.Array | None]:
        """g and beta, which are 0 at padding."""
        if self.real is None:
            return self.g, self.beta
        real = self.real if self.g.ndim == 1 else idioms.spread(self.real, self.g.shape[1])
        return jnp.where(real > 0, self.g, 0.0), None if self.beta is None else jnp.where(self.real > 0, self.beta, 0.0)
