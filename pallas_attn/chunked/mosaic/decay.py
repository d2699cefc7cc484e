"""A chunk's decays and document masks inside a Hopper kernel.

`chunked.decay` defines the decays from G = cumsum(g). Here G is in base 2, because the GPU's exponential is `exp2`.
"""

import enum
import operator
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_attn.chunked.packing import CHUNK, Documents, starts_in_chunk
from pallas_attn.core.arrays import LOG2_E, chunked
from pallas_attn.gpu.mosaic import idioms
from pallas_attn.gpu.mosaic.idioms import indices, load_vector, per_column, per_row, triangle
from pallas_attn.gpu.refs import Ref


class ChunkMask(enum.IntEnum):
    """The vectors that describe a packed chunk's documents."""

    FIRST = 0  # where in the chunk the token's document began, or negative if it began in an earlier chunk
    REAL = 1  # 1, or 0 at padding. A token whose output must be NaN is padding with NaN here, so test for `> 0`.
    PADDED = 2  # how many of the chunk's tokens are padding, the same for every token


def packing_of(documents: Documents) -> jax.Array | None:
    """Every chunk's `ChunkMask` vectors, [batch, chunks, ChunkMask, CHUNK], or None if nothing is packed."""
    if documents.real is None:
        return None
    real = chunked(documents.real, CHUNK, axis=1)
    first = jnp.full(real.shape, -1) if documents.begin is None else starts_in_chunk(documents.begin)
    return stacked_masks(first, real, padded=jnp.sum(~real, -1, keepdims=True))


def stacked_masks(first: jax.Array, real: jax.Array, padded: jax.Array) -> jax.Array:
    """Each vector broadcasts to `real`, which is [..., CHUNK]."""
    return jnp.stack([jnp.broadcast_to(row, real.shape).astype(jnp.float32) for row in (first, real, padded)], -2)


def with_padding_filled(tile: jax.Array, packing: Ref, *, is_gradient: bool) -> jax.Array:
    """A scan's result in a ragged batch, with tokens in columns. A token that does not run gets its `REAL`, or 0."""
    real = per_column(packing.at[ChunkMask.REAL])
    return jnp.where(real > 0, tile, 0.0 if is_gradient else real.astype(tile.dtype))


def summed_log2(g: Ref) -> jax.Array:
    """G = cumsum(g) in base 2, with one value for each row of a tile.

    A warp holds 16 rows. It adds the earlier blocks of 16 gates whole, and needs a triangular mask only for its own.
    """
    (row, column), warp = indices(16), idioms.fresh_warps(16)
    blocks = [per_column(g.at[idioms.block(index, 16)]) for index in range(CHUNK // 16)]
    earlier = sum(jnp.where(warp > index, 1.0, 0.0) * gates for index, gates in enumerate(blocks[:-1]))
    own = sum(jnp.where(warp == index, 1.0, 0.0) * gates for index, gates in enumerate(blocks))
    return (earlier + jnp.where(row & 15 >= column, own, 0.0)).sum(1) * LOG2_E


def zero_padding(packing: Ref, *buffers: Ref) -> None:
    """Zeroes the padding's rows of tiles in shared memory, as they may hold NaN."""

    @pl.when(packing[ChunkMask.PADDED, 0] > 0)
    def _() -> None:
        for buffer in buffers:
            idioms.keep_rows(packing.at[ChunkMask.REAL], buffer)
        plgpu.commit_smem()


def visible(packing: Ref | None, *, readers_in_rows: bool = True, strictly: bool = False) -> jax.Array:
    """The causal mask within documents: whether token i reads what token j wrote. Padding reads nothing."""
    order = operator.gt if strictly else operator.ge
    seen = triangle(order if readers_in_rows else lambda writer, reader: order(reader, writer))
    if packing is None:
        return seen
    per_reader, writer = (per_row, idioms.fresh_columns(CHUNK)) if readers_in_rows else (per_column, indices()[0])
    is_real = per_reader(packing.at[ChunkMask.REAL]) > 0
    first = jnp.where(is_real, per_reader(packing.at[ChunkMask.FIRST]), float(CHUNK))
    return seen & (writer >= first.astype(jnp.int32))


class Decay(NamedTuple):
    """One chunk's decays. Each is 0 where a document begins between its two ends."""

    summed: Ref  # G in base 2, in shared memory
    packing: Ref | None

    def between(self, *, readers_in_rows: bool = True) -> jax.Array:
        """D, without its mask. Where a pair is not `visible` it may be infinite, so mask the product with `where`."""
        rows, columns = per_row(self.summed), per_column(self.summed)
        return jnp.exp2(rows - columns if readers_in_rows else columns - rows)

    def decay_from_start(self) -> jax.Array:
        decay = jnp.exp2(load_vector(self.summed))
        if self.packing is None:
            return decay
        return jnp.where(load_vector(self.packing.at[ChunkMask.FIRST]) < 0, decay, 0.0)

    def decay_to_end(self) -> jax.Array:
        decay = jnp.exp2(self.summed[CHUNK - 1] - load_vector(self.summed))
        if self.packing is None:
            return decay
        first = self.packing.at[ChunkMask.FIRST]
        return jnp.where(load_vector(first) == first[CHUNK - 1], decay, 0.0)

    def decay_chunk(self) -> jax.Array:
        decay = jnp.exp2(self.summed[CHUNK - 1])
        if self.packing is None:
            return decay
        return jnp.where(self.packing[ChunkMask.FIRST, CHUNK - 1] < 0, decay, 0.0)
