"""A chunk's gates and documents inside a kernel. `common.gates` defines the decays; logs here are base 2."""

import enum
import operator
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_attn.common.arrays import LOG2_E, chunked, unchunked
from pallas_attn.common.mosaic import idioms
from pallas_attn.common.mosaic.idioms import (
    Ref,
    indices,
    load_vector,
    per_column,
    per_row,
    triangle,
)
from pallas_attn.common.scans import firsts
from pallas_attn.common.segments import CHUNK, Documents


class Mark(enum.IntEnum):
    """The rows of a packed chunk's marks."""

    FIRST = 0  # where in the chunk the token's document began: negative if earlier
    REAL = 1  # 0 at padding
    PADDED = 2  # the chunk's count of padding, in every place


def marks_of(documents: Documents) -> jax.Array | None:
    """[batch, chunks, Mark, CHUNK], or None if nothing is packed."""
    if documents.real is None:
        return None
    real = chunked(documents.real, CHUNK, axis=1)
    first = jnp.full(real.shape, -1) if documents.begin is None else firsts(documents.begin)
    padded = jnp.broadcast_to(jnp.sum(~real, -1, keepdims=True), real.shape)
    return jnp.stack([row.astype(jnp.float32) for row in (first, real, padded)], 2)


def by_chunk(*gates: jax.Array) -> jax.Array:
    """Several [batch, time, heads] -> [batch, heads, chunks, gates, CHUNK], which TMA can fetch."""
    return jnp.stack([chunked(gate.swapaxes(1, 2), CHUNK, axis=2) for gate in gates], 3)


def by_token(gates: jax.Array, time: int) -> list[jax.Array]:
    """The inverse of `by_chunk`."""
    return [unchunked(gate, time, axis=2).swapaxes(1, 2) for gate in jnp.unstack(gates, axis=3)]


def summed_log2(g: Ref) -> jax.Array:
    """G, for each row."""
    return jnp.where(triangle(operator.ge), per_column(g), 0.0).sum(1) * LOG2_E


def zero_padding(marks: Ref, *buffers: Ref) -> None:
    """Clears the padded rows of some tiles."""

    @pl.when(marks[Mark.PADDED, 0] > 0)
    def _() -> None:
        for buffer in buffers:
            idioms.keep_rows(marks.at[Mark.REAL], buffer)
        plgpu.commit_smem()


def visible(marks: Ref | None, *, readers_in_rows: bool = True, strictly: bool = False) -> jax.Array:
    """Whether a reading token sees a writing one. Padding reads nothing."""
    order = operator.gt if strictly else operator.ge
    seen = triangle(order if readers_in_rows else lambda writer, reader: order(reader, writer))
    if marks is None:
        return seen
    per_reader, writer = (per_row, indices()[1]) if readers_in_rows else (per_column, indices()[0])
    first = jnp.where(per_reader(marks.at[Mark.REAL]) > 0, per_reader(marks.at[Mark.FIRST]), float(CHUNK))
    return seen & (writer >= first.astype(jnp.int32))


def hidden_as_zero(tile: jax.Array, marks: Ref, *, strictly: bool = False) -> jax.Array:
    """Clears what is not `visible`, and padding's columns. Most chunks are one document, and skip that work."""

    def apart(tile: jax.Array) -> jax.Array:
        return jnp.where(visible(marks) & (per_column(marks.at[Mark.REAL]) > 0), tile, 0.0)

    tile = jnp.where(visible(None, strictly=strictly), tile, 0.0)
    if marks is None:
        return tile
    is_one_document = (marks[Mark.FIRST, CHUNK - 1] <= 0) & (marks[Mark.PADDED, 0] == 0)
    return lax.cond(is_one_document, lambda tile: tile, apart, tile)


class Decay(NamedTuple):
    """One chunk's decays, from its G in shared memory."""

    summed: Ref
    marks: Ref | None

    def between(self, *, readers_in_rows: bool = True) -> jax.Array:
        """Right only where `visible`. Elsewhere it may overflow, so select after multiplying."""
        difference = per_row(self.summed) - per_column(self.summed)
        return jnp.exp2(difference if readers_in_rows else -difference)

    def from_start(self) -> jax.Array:
        decay = jnp.exp2(load_vector(self.summed))
        return decay if self.marks is None else jnp.where(load_vector(self.marks.at[Mark.FIRST]) < 0, decay, 0.0)

    def to_end(self) -> jax.Array:
        decay = jnp.exp2(self.summed[CHUNK - 1] - load_vector(self.summed))
        if self.marks is None:
            return decay
        return jnp.where(load_vector(self.marks.at[Mark.FIRST]) == self.marks[Mark.FIRST, CHUNK - 1], decay, 0.0)

    def across(self) -> jax.Array:
        decay = jnp.exp2(self.summed[CHUNK - 1])
        return decay if self.marks is None else jnp.where(self.marks[Mark.FIRST, CHUNK - 1] < 0, decay, 0.0)
