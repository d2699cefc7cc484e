"""The one scan that linear attention's kernels run: what a back end is given, and what it returns."""

import dataclasses
import enum
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from pallas_attn.common.arrays import chunked, keep
from pallas_attn.common.dispatch import Backend
from pallas_attn.common.gates import Decay
from pallas_attn.common.scans import firsts
from pallas_attn.common.segments import Documents

DECODING = 16  # up to this many tokens, a call costs what it takes to read and write the state


class Sums(enum.Enum):
    """Where the key sum stands in the state, as one more line of it."""

    # One more column, whose values are all 1. What a reader gets from it divides the reader's output.
    DIVISOR = enum.auto()
    # One more row: the scan is on the transposed state, and readers and writers have one more entry each.
    EXTRA = enum.auto()


@dataclasses.dataclass(frozen=True)
class Scan:
    """A scan's static arguments."""

    name: str
    backend: Backend
    mapped: tuple[str, ...] = ()  # what elu+1 is applied to: "readers" and "writers", or "values"
    sums: Sums | None = None
    decays: bool = False
    weighs_writes: bool = True  # if not, ACROSS and all of WRITE are 1
    reverse: bool = False
    strict: bool = False  # a token does not read its own write
    precise: bool = False  # products keep 16 bits of each operand; on Triton, float32's range too


class Operands(NamedTuple):
    """Token arrays are [batch, time, heads, dim]. Those with fewer heads are shared by groups of the others."""

    readers: Any  # None only writes the state
    writers: Any  # None only reads it
    values: Any
    slopes: Any = None  # the output is multiplied by elu+1's slope at these
    state: Any = None  # [batch, spans, heads, the readers' dim, the values' dim]; None is zeros
    sums: Any = None  # [batch, spans, heads, K]


class Results(NamedTuple):
    """As an argument, the `jax.ShapeDtypeStruct` of each result that is wanted."""

    out: Any = None
    remainder: Any = None  # what rounding took off `out`
    reciprocals: Any = None  # of the divisors: [batch, heads, chunks, chunk size]
    state: Any = None  # with fewer heads than the scan, that of each group's first
    sums: Any = None


class Side(NamedTuple):
    """The factors of the readers or of the writers: numbers, or arrays of [batch, time, heads or 1]."""

    scale: Any = 1.0
    extra: Any = 1.0  # their entry in the line of `Sums.EXTRA`


class Row(enum.IntEnum):
    """The rows of a chunk's table. READ, WRITE and ACROSS are those of `chunk.Weights`."""

    READ = 0
    WRITE = 1
    ACROSS = 2
    SUMMED = 3  # G, negated in reverse, so that a pair's decay is exp(reader's - writer's)
    READER_SCALE = 4
    WRITER_SCALE = 5
    READER_EXTRA = 6
    WRITER_EXTRA = 7


def make_table(
    scan: Scan,
    g: jax.Array | None,
    readers: Side,
    writers: Side,
    documents: Documents,
    shape: tuple[int, int],
    size: int,
) -> jax.Array:
    """[batch, heads or 1, chunks, Row, size] for `shape`, (batch, time). Padding has scales of 0."""
    columns = [jnp.asarray(x, jnp.float32) for x in (0.0 if g is None else g, *readers, *writers)]
    heads = max(x.shape[2] if x.ndim else 1 for x in columns)

    def by_chunk(x: jax.Array) -> jax.Array:
        x = jnp.repeat(x, heads // x.shape[2], 2) if x.ndim else x
        return chunked(keep(documents.real, jnp.broadcast_to(x, (*shape, heads))).swapaxes(1, 2), size, axis=2)

    def rows(first: jax.Array | None, g: jax.Array, *factors: jax.Array) -> jax.Array:
        reader_scale, reader_extra, writer_scale, writer_extra = factors
        decay = Decay.of_sums(jnp.cumsum(g) if scan.decays else g, first)
        read, write = (decay.to_end, decay.from_start) if scan.reverse else (decay.from_start, decay.to_end)
        weights = read * reader_scale, write * writer_scale, jnp.full(size, decay.across)
        summed = -decay.summed if scan.reverse else decay.summed
        return jnp.stack([*weights, summed, reader_scale, writer_scale, reader_extra, writer_extra])

    first = None if documents.begin is None else firsts(documents.begin, size)
    return jax.vmap(jax.vmap(jax.vmap(rows), in_axes=(None, *[0] * len(columns))))(first, *map(by_chunk, columns))


def size_of(documents: Documents, wanted: Results) -> tuple[int, int, int, int]:
    """A scan's batch, spans, heads and value dim."""
    result = wanted.state if wanted.out is None else wanted.out
    return result.shape[0], documents.spans, result.shape[2], result.shape[-1]
