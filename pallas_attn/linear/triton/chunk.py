"""What linear attention's two Triton kernels share: their products, and one chunk's tokens and factors.

A tile's sides are powers of two. Masks hide what lies past a head dim or past a sequence, so no array is padded.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.typing import DTypeLike

from pallas_attn.chunked.decay import log_between
from pallas_attn.chunked.packing import starts_in_chunk
from pallas_attn.core.arrays import LOG2_E, indices, keep, power_of_two
from pallas_attn.core.matmul import Matmul, float32_matmul, kernel_matmul, unless_too_deep
from pallas_attn.gpu.refs import Index, Ref
from pallas_attn.gpu.triton import idioms
from pallas_attn.gpu.triton.idioms import both, load, store
from pallas_attn.gpu.triton.launch import TritonConfig
from pallas_attn.linear.algebra import HI_LO, Weights
from pallas_attn.linear.scan import Factor, Layout, Scan, begin_of, has_factor

Sums = TypeVar("Sums")


@dataclasses.dataclass(frozen=True)
class Config:
    chunk: int  # tokens
    columns: int  # of the values, that one program holds
    triton: TritonConfig
    depth: int  # the columns that a product sums over at a time: all of K in a scan, and some of V for the gradients


def matmul(scan: Scan, dtype: DTypeLike) -> Matmul:
    if not scan.precise:
        return kernel_matmul(scan.backend, dtype)
    return HI_LO if dtype == jnp.bfloat16 else float32_matmul(scan.backend, dtype, precise=True)


def accumulate(count: int, add: Callable[[Index, Sums], Sums], sums: Sums) -> Sums:
    """`fori_loop`, but a single turn is no loop. Triton prefetches only in the innermost loop."""
    return add(0, sums) if count == 1 else lax.fori_loop(0, count, add, sums)


class Head(NamedTuple):
    """One of `count` heads. An array with fewer heads is shared by groups of them."""

    index: jax.Array  # type: ignore[assignment]
    count: int  # type: ignore[assignment]

    def among(self, heads: int) -> jax.Array:
        return lax.div(self.index, self.count // heads)

    def leads_group(self, heads: int) -> jax.Array:
        """Whether it is the first of those that share an array's head, and so the one that stores to it."""
        return lax.rem(self.index, self.count // heads) == 0

    def member(self, member: Index, group: int) -> "Head":
        """One of the `group` heads that share this one."""
        return Head(self.index * group + member, self.count * group)


class Columns(NamedTuple):
    """A tile's columns of a head dim."""

    start: Index
    size: int
    dim: int

    @staticmethod
    def all_of(dim: int) -> "Columns":
        return Columns(0, power_of_two(dim), dim)

    @staticmethod
    def block(index: Index, size: int, dim: int) -> "Columns":
        return Columns(index * size, size, dim)

    def at(self, offset: Index = 0) -> pl.Slice:
        """The start is no Python int. Pallas refuses that if the slice passes the end, and in x64 mode widens it."""
        return pl.ds(self.start + offset + jnp.int32(0), self.size)

    @property
    def inside(self) -> jax.Array | None:
        return None if self.dim % self.size == 0 else self.start + lax.iota(jnp.int32, self.size) < self.dim


def tile_mask(rows: jax.Array | None, columns: jax.Array | None) -> jax.Array | None:
    return both(None if rows is None else rows[:, None], None if columns is None else columns[None, :])


class PerToken(NamedTuple):
    """The small arrays that describe each token."""

    factors: Ref  # from `chunk_factors`; None if every weight is 1
    real: Ref  # [batch, time], 0 at padding
    first: Ref  # [batch, chunks, tokens]: where the token's document began, counted from the chunk's start

    @staticmethod
    def of(scan: Scan, factors: jax.Array, layout: Layout) -> "PerToken":
        begin = begin_of(layout)
        return PerToken(
            factors if scan.decays_state or scan.scales_queries or scan.scales_keys else None,
            None if layout.real is None else layout.real.astype(jnp.int32),
            None if begin is None else starts_in_chunk(begin, factors.shape[4]),
        )


class Place(NamedTuple):
    """Where a chunk lies."""

    row: jax.Array
    index: jax.Array  # type: ignore[assignment]  # in the arrays that have an axis of chunks
    first_token: jax.Array
    length: jax.Array  # how many tokens there are from the first to the end of the sequence
    is_whole: bool  # whether it is known while tracing that those fill the chunk


class Chunk:
    """One chunk of one row. Padding, and tokens past the end of the sequence, load as 0."""

    def __init__(self, scan: Scan, config: Config, dtype: DTypeLike, per_token: PerToken, place: Place) -> None:
        self.scan = scan
        self.dtype = dtype
        self.dot = matmul(scan, dtype)
        if not idioms.has_wgmma(scan.backend) or config.columns < 64:  # wgmma takes 64 rows
            self.dot = unless_too_deep(self.dot, config.depth)
        self.size = config.chunk
        self.per_token = per_token
        self.row, self.index = place.row, place.index
        self.tokens = pl.ds(place.first_token, self.size)
        self._inside = lax.iota(jnp.int32, self.size) < place.length
        self.inside = self.real = None if place.is_whole else self._inside
        if per_token.real is not None:
            self.real = load(per_token.real.at[self.row, self.tokens], self.inside) != 0

    def load(self, ref: Ref, head: Head, columns: Columns) -> jax.Array:
        view = ref.at[self.row, self.tokens, head.among(ref.shape[2]), columns.at()]
        return load(view, tile_mask(self.real, columns.inside))

    def store(self, ref: Ref, head: Head, columns: Columns, tile: jax.Array) -> None:
        view = ref.at[self.row, self.tokens, head.among(ref.shape[2]), columns.at()]
        tile = tile if self.per_token.real is None else keep(self.real, tile.astype(ref.dtype))
        store(view, tile, tile_mask(self.inside, columns.inside))

    def transposed(self, tile: jax.Array) -> jax.Array:
        """For a left operand. The interpreter's XLA would fold it into a bfloat16 product that it then cannot run."""
        return lax.optimization_barrier(tile.T) if self.scan.backend.interpret else tile.T

    def exp(self, x: jax.Array) -> jax.Array:
        is_exact = self.scan.backend.interpret or self.dtype == jnp.float32
        return jnp.exp(x) if is_exact else idioms.flushed_exp2(x * LOG2_E)

    def elu_plus_one(self, tile: jax.Array) -> jax.Array:
        """`algebra.elu_plus_one` in fewer instructions, for it is a large part of a step."""
        tile = tile.astype(jnp.float32)
        return jnp.where(tile > 0, tile + 1, self.exp(tile))

    def elu_slope(self, tile: jax.Array) -> jax.Array:
        tile = tile.astype(jnp.float32)
        return jnp.where(tile > 0, 1.0, self.exp(tile))

    def features(self, tile: jax.Array, columns: Columns) -> jax.Array:
        """elu+1 of a tile, whose masked entries stay 0.

        A whole chunk is masked too. Triton would otherwise move the map behind the load of a product's right operand,
        which on mma.sync every warp repeats.
        """
        is_inside = tile_mask(both(self.real, self._inside), columns.inside)
        assert is_inside is not None
        return jnp.where(is_inside, self.elu_plus_one(tile), 0.0)

    def factor(self, which: Factor, head: Head, token: int | slice = slice(None)) -> jax.Array:
        factors = self.per_token.factors
        return factors[self.row, head.among(factors.shape[1]), self.index, which, token]

    def weights(self, head: Head) -> Weights:
        """Only the weights that are not constant are loaded. Padding needs none, as its tiles are 0."""
        scan = self.scan
        query, key, decay_chunk = jnp.full(self.size, scan.scale, jnp.float32), None, jnp.float32(1)
        if scan.decays_state or scan.scales_queries:
            query = self.factor(Factor.QUERY_WEIGHT, head)
        if scan.decays_state or scan.scales_keys:
            key = self.factor(Factor.KEY_WEIGHT, head)
        if scan.decays_state:
            decay_chunk = self.factor(Factor.DECAY_CHUNK, head, 0)
        return Weights(query, self._pair_weights(head), key, decay_chunk)

    def _pair_weights(self, head: Head) -> jax.Array:
        """scale * D, times the scales of each pair's query and key. It is 0 where the query does not see the key."""
        scan, (factors, _, first) = self.scan, self.per_token
        query, key = indices(self.size, self.size)
        later, earlier = (key, query) if scan.reverse else (query, key)
        visible = later >= earlier
        if first is not None:
            visible &= earlier >= jnp.expand_dims(first[self.row, self.index], 0 if scan.reverse else 1)
        weights = jnp.full((self.size, self.size), scan.scale, jnp.float32)
        if scan.scales_queries:
            weights *= self.factor(Factor.QUERY_SCALE, head)[:, None]
        if scan.scales_keys:
            weights *= self.factor(Factor.KEY_SCALE, head)[None, :]
        if scan.has_gates and has_factor(factors, Factor.GATES):
            logs = log_between(self.factor(Factor.GATES, head))
            weights *= jnp.exp(logs.T if scan.reverse else logs)
        elif scan.has_gates:
            gate_sum = self.factor(Factor.GATE_SUM, head)
            weights *= self.exp(gate_sum[:, None] - gate_sum[None, :])
        return keep(visible, weights)
