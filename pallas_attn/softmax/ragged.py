"""The jobs of a ragged batch, whose sequences lie end to end in one row.

Nothing is copied, and the tiles stay where they lie. A *job* is the part of one resident tile that belongs to one
sequence, so a tile that holds a boundary is visited once for each of its sequences. With tiles of 4 tokens:

    tokens      a a a a | a b b c | c c . .
    jobs        a         a b c     c .

A job loads the other sequences' tokens as zeros and stores only its own, so a NaN cannot cross a boundary. Padding is
one more sequence, which sees nothing. The number of jobs is traced, and at most that of the tiles and sequences.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_attn.core.arrays import ceil_div, keep
from pallas_attn.gpu.refs import Index, Ref
from pallas_attn.softmax import tiles
from pallas_attn.softmax.mask import Band, Mask, VisibleRange, range_around


class Span(NamedTuple):
    """Where one sequence lies on both sides."""

    own_start: jax.Array  # the resident tokens whose results it writes
    own_stop: jax.Array
    resident_stop: jax.Array  # where its real ones end, which in a cache is before `own_stop`
    streamed_start: jax.Array
    streamed_stop: jax.Array

    def owns(self, tokens: jax.Array) -> jax.Array:
        return (tokens >= self.own_start) & (tokens < self.own_stop)

    def range_of(self, tokens: jax.Array, band: Band) -> tuple[jax.Array, jax.Array]:
        """What resident tokens see under the band. The last tokens of both sides stand at one position."""
        position = tokens + (self.streamed_stop - self.resident_stop)
        is_real = (tokens >= self.own_start) & (tokens < self.resident_stop)
        return range_around(position, band.left, band.right, self.streamed_start, self.streamed_stop, is_real)


class Jobs(NamedTuple):
    sequence: Ref  # [most jobs]
    tile: Ref
    count: Ref  # [1]. The jobs from there on are spare, and have the padding's sequence.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Ragged:
    """A ragged batch as a kernel sees it. On a side with caches, each sequence has a row of its own."""

    spans: Ref  # [sequences + 1, 5]: each sequence's `Span`, and last the padding's
    resident_has_caches: bool = dataclasses.field(metadata={"static": True})
    streamed_has_caches: bool = dataclasses.field(metadata={"static": True})
    jobs: Jobs | None = None  # `with_jobs` adds them

    @staticmethod
    def of_queries(mask: Mask, *, skips_single_tokens: bool = False) -> "Ragged":
        """With the queries resident. Sequences of one token may be left to `decoding.py`."""
        start, stop = mask.query_spans
        own_stop = jnp.where(stop - start == 1, start, stop) if skips_single_tokens else stop
        spans = _with_padding(Span(start, own_stop, stop, *mask.key_spans), stop[-1], mask.queries)
        return Ragged(spans, resident_has_caches=False, streamed_has_caches=not mask.keys_are_ragged)

    @staticmethod
    def of_keys(mask: Mask) -> "Ragged":
        start, stop = mask.key_spans
        if mask.keys_are_ragged:
            spans = _with_padding(Span(start, stop, stop, *mask.query_spans), stop[-1], mask.keys)
        else:
            spans = _with_padding(Span(start, jnp.full_like(stop, mask.keys), stop, *mask.query_spans), 0, 0)
        return Ragged(spans, resident_has_caches=not mask.keys_are_ragged, streamed_has_caches=False)

    @property
    def sequences(self) -> int:
        return self.spans.shape[0] - 1

    def span_of(self, sequence: jax.Array) -> Span:
        return Span(*(self.spans[sequence, field] for field in range(len(Span._fields))))

    def rows_of(self, sequence: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The sequence's row in the resident and in the streamed arrays."""
        cache, first = jnp.minimum(sequence, self.sequences - 1), 0 * sequence
        return cache if self.resident_has_caches else first, cache if self.streamed_has_caches else first

    def most_jobs(self, tokens: int, resident_tile: int) -> int:
        count = ceil_div(tokens, resident_tile)
        return count * self.sequences if self.resident_has_caches else min(count + self.sequences, tokens)

    def with_jobs(self, tokens: int, resident_tile: int) -> "Ragged":
        """Each job finds its sequence by comparisons and sums, which XLA fuses into fewer launches than a scan."""
        start, stop, *_ = self.spans.T
        first_tile = start // resident_tile
        counts = keep(start < stop, ceil_div(stop, resident_tile) - first_tile, 0)
        stops = running_sum(counts)
        job = jnp.arange(self.most_jobs(tokens, resident_tile), dtype=jnp.int32)
        sequence = (stops[None, :-1] <= job[:, None]).sum(1, dtype=jnp.int32)
        tile = job + (first_tile + counts - stops)[sequence]
        tile = keep(job < stops[-1], tile, 0)
        return dataclasses.replace(self, jobs=Jobs(sequence, tile, stops[-1:]))

    def tile_ranges(
        self, band: Band, visible: VisibleRange | None, resident_tile: int, streamed_tile: int
    ) -> jax.Array:
        """[most jobs, 4]: each job's `KeyTileRange`. With segment ids, all its tiles are partial."""
        assert self.jobs is not None
        span = Span(*self.spans[self.jobs.sequence].T[..., None])
        first = self.jobs.tile[:, None] * resident_tile
        # Under a band alone, the first and the last token tell the whole range.
        offsets = jnp.int32([0, resident_tile - 1]) if visible is None else lax.iota(jnp.int32, resident_tile)
        tokens = jnp.clip(first + offsets[None], span.own_start, span.own_stop - 1)
        if visible is None:
            start, stop = span.range_of(jnp.clip(tokens, first, span.resident_stop - 1), band)
        else:
            row, _ = self.rows_of(self.jobs.sequence)
            start, stop = (edge.at[row[:, None], tokens].get(mode="clip") for edge in (visible.start, visible.stop))
        stop = jnp.where(first < jnp.minimum(span.own_stop, span.resident_stop), stop, start)
        if visible is None:  # a token that sees nothing may stand beside one that does
            edges = start[:, 0] // streamed_tile, ceil_div(start[:, 1], streamed_tile), stop[:, 0] // streamed_tile
            end = ceil_div(stop[:, 1], streamed_tile)
            full_start = jnp.minimum(edges[1], end)
            ranges = jnp.stack([edges[0], full_start, jnp.maximum(edges[2], full_start), end], -1)
            return keep(start[:, 0] < stop[:, 1], ranges, 0)
        ranges = tiles.tile_ranges(VisibleRange(start, stop, None, None), resident_tile, streamed_tile)[:, 0]
        return ranges if visible.resident_ids is None else ranges[:, (0, 0, 0, 3)]


def running_sum(counts: jax.Array) -> jax.Array:
    """`cumsum` along the last axis, as one sum that XLA can fuse with what comes before it."""
    index = jnp.arange(counts.shape[-1], dtype=jnp.int32)
    is_before = jnp.expand_dims(index[None] <= index[:, None], range(counts.ndim - 1))
    return jnp.where(is_before, counts[..., None, :], 0).sum(-1, dtype=jnp.int32)


def _with_padding(spans: Span, start: Index, stop: int) -> jax.Array:
    padding = jnp.stack([jnp.asarray(edge, jnp.int32) for edge in (start, stop, stop, 0, 0)])
    return jnp.concatenate([jnp.stack(spans, 1), padding[None]])
