"""Which keys each query sees, for every implementation.

Causality, windows and lengths leave each token one interval of the other side's tokens, and packing keeps the equal
ids within it. Kernels read those intervals as data, so they know nothing of the options that made them.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from pallas_attn.common.arrays import ceil_div, chunked, keep, power_of_two, resize, round_up

_ENDLESS = 2**30  # further than any sequence reaches, yet safe to add in int32


@dataclasses.dataclass(frozen=True)
class Band:
    """A query at `position` sees the keys from `position - left` to `position + right`. None is no limit."""

    left: int | None = None
    right: int | None = None
    # The first query stands at the first key, as in `jax.nn`. Otherwise the last one stands at the last key.
    top_left: bool = False


class Layout(NamedTuple):
    """The traced part of a mask. A field is None where it would hide nothing."""

    lengths: Int[Array, " batch"] | None = None
    query_ids: Int[Array, "batch queries"] | None = None
    key_ids: Int[Array, "batch keys"] | None = None
    dense: Bool[Array, "#batch #heads #queries #keys"] | None = None
    # Where the first query stands, if these queries and keys are parts of a longer sequence.
    first_position: Int[Array, ""] | None = None


class Sight(NamedTuple):
    """What one side's own tokens see of the other side: the tokens in [start, stop) that have the same id."""

    start: Int[Array, "batch own"]
    stop: Int[Array, "batch own"]  # equal to start for padding
    own_ids: Int[Array, "batch own"] | None
    other_ids: Int[Array, "batch other"] | None

    def repeated(self, times: int) -> "Sight":
        return Sight._make([*jax.tree.map(lambda rows: jnp.tile(rows, (1, times)), self[:3]), self.other_ids])

    def padded(self, own_tile: int, other_tile: int) -> "Sight":
        """In whole tiles. The added tokens see nothing, and nothing sees them."""
        pairs = zip(self, (own_tile, own_tile, own_tile, other_tile), strict=True)
        return Sight._make(x if x is None else resize(x, {1: round_up(x.shape[1], tile)}) for x, tile in pairs)


def visible(sight: Sight, other: jax.Array) -> jax.Array:
    """The mask of a tile. `other` counts the other side's tokens, and broadcasts with the fields of `sight`."""
    seen = (other >= sight.start) & (other < sight.stop)
    return seen if sight.own_ids is None else seen & (sight.own_ids == sight.other_ids)


@dataclasses.dataclass(frozen=True)
class Mask:
    band: Band
    layout: Layout
    batch: int
    queries: int
    keys: int

    @staticmethod
    def between(q: jax.Array, k: jax.Array, band: Band, layout: Layout) -> "Mask":
        return Mask(band, layout, q.shape[0], q.shape[1], k.shape[1])

    @property
    def valid_rows(self) -> Bool[Array, " batch"] | None:
        """False where a length lies outside the cache. Such a row of the batch gives NaN."""
        lengths = self.layout.lengths
        return None if lengths is None else (lengths >= 0) & (lengths <= self.keys)

    @property
    def real_queries(self) -> Bool[Array, "batch queries"] | None:
        return None if self.layout.query_ids is None else self.layout.query_ids != 0

    @property
    def real_keys(self) -> Bool[Array, "batch keys"] | None:
        """False at padding and past the length, where the arrays may hold anything."""
        if self.layout.lengths is None and self.layout.key_ids is None:
            return None
        inside = _count(self.keys) < self._lengths
        return inside if self.layout.key_ids is None else inside & (self.layout.key_ids != 0)

    @property
    def _lengths(self) -> Int[Array, "batch 1"]:
        if self.layout.lengths is None:
            return jnp.full((self.batch, 1), self.keys, jnp.int32)
        return jnp.clip(self.layout.lengths, 0, self.keys)[:, None]

    @property
    def _first_position(self) -> Int[Array, "batch 1"]:
        if self.layout.first_position is not None:
            return jnp.full((self.batch, 1), self.layout.first_position)
        return jnp.zeros_like(self._lengths) if self.band.top_left else self._lengths - self.queries

    def _interval(self, centre: jax.Array, reach: tuple[Any, Any], end: Any, real: Any) -> tuple[Any, Any]:
        before, after = (_ENDLESS if side is None else min(side, _ENDLESS) for side in reach)
        start, stop = jnp.clip(centre - before, 0, end), jnp.clip(centre + after + 1, 0, end)
        return start, stop if real is None else jnp.where(real, stop, start)

    def from_queries(self) -> Sight:
        position, reach = _count(self.queries) + self._first_position, (self.band.left, self.band.right)
        interval = self._interval(position, reach, self._lengths, self.real_queries)
        return Sight(*interval, self.layout.query_ids, self.layout.key_ids)

    def from_keys(self) -> Sight:
        facing_query, reach = _count(self.keys) - self._first_position, (self.band.right, self.band.left)
        interval = self._interval(facing_query, reach, self.queries, self.real_keys)
        return Sight(*interval, self.layout.key_ids, self.layout.query_ids)


def _count(size: int) -> Int[Array, "1 size"]:
    return jnp.arange(size, dtype=jnp.int32)[None]


class Span(NamedTuple):
    """A tile of own tokens sees only the other side's tiles [start, stop), and all of the clear ones among them."""

    start: Any
    clear_start: Any
    clear_stop: Any
    stop: Any


@jax.vmap
def _span_of_each_id(own_ids: jax.Array, other_ids: jax.Array) -> Span:
    """In tokens: from an id's first token to its last, of which its first run is clear.

    Ids are found through a table of their low bits. Two that collide only get a wider span.
    """
    size, index = len(other_ids), _count(len(other_ids))[0]
    buckets = power_of_two(size + 1)
    starts_run = (other_ids != jnp.roll(other_ids, 1)) | (index == 0)
    ends_run = jnp.roll(starts_run, -1)
    bucket = keep(starts_run | ends_run, other_ids & (buckets - 1), buckets)  # the rest would only contend for it
    candidates = jnp.stack([index, keep(ends_run, index + 1, size), size - 1 - index], 1)
    table = jnp.full((buckets, 3), size, jnp.int32).at[bucket].min(candidates, mode="drop")
    first, run_stop, after_last = table[own_ids & (buckets - 1)].T
    is_own_run = other_ids[jnp.minimum(first, size - 1)] == own_ids
    return Span(first, first, keep(is_own_run, run_stop, 0), size - after_last)


def spans(sight: Sight, own_tile: int, other_tile: int) -> Int[Array, "batch own_tiles 4"]:
    """The `Span` of each tile, so that kernels skip hidden tiles, and mask only those at an edge."""
    span = Span(sight.start, sight.start, sight.stop, sight.stop)
    if sight.own_ids is not None and sight.other_ids is not None:
        of_id = _span_of_each_id(sight.own_ids, sight.other_ids)
        span = Span(*map(jnp.maximum, span[:2], of_id[:2]), *map(jnp.minimum, span[2:], of_id[2:]))
    span = Span(*(chunked(edge, min(own_tile, edge.shape[1]), axis=1, mode="edge") for edge in span))
    sees = span.start < span.stop
    stop = ceil_div(keep(sees, span.stop, 0).max(2), other_tile)
    start = jnp.minimum(keep(sees, span.start, jnp.iinfo(jnp.int32).max).min(2) // other_tile, stop)
    clear_start = jnp.clip(ceil_div(span.clear_start.max(2), other_tile), start, stop)
    clear_stop = jnp.clip(span.clear_stop.min(2) // other_tile, clear_start, stop)
    return jnp.stack([start, clear_start, clear_stop, stop], -1)
