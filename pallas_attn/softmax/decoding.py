"""The forward pass for few queries, whose cost is reading the cache: split-K, as in Flash-Decoding.

A group's query heads become rows of one tile, so that they share one read of their keys. The keys that a row of the
batch sees are shared evenly among the splits, which run side by side and are merged.

A short cache is read in the time of a few launches, so there are only two. The second merges, which would take XLA
up to four.
"""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from pallas_attn.core.arrays import ceil_div, chunked, unravel
from pallas_attn.gpu.refs import Ref
from pallas_attn.softmax.algebra import Options, SoftmaxState
from pallas_attn.softmax.mask import Band, Mask, Span, VisibleRange, spans
from pallas_attn.softmax.work import Kernels, Place, Side, Splits, Work

MOST_ROWS = 64
_SMALLEST_SPLIT = 64 * 256  # keys times their dim: one of Mosaic's tiles
_LONG_WAVE = 8  # such tiles for each block


def has_few_rows(q: jax.Array, k: jax.Array) -> bool:
    """Whether all the queries of a key head fit one tile, or there is only one for each head."""
    return q.shape[1] == 1 or q.shape[1] * (q.shape[2] // k.shape[2]) <= MOST_ROWS


def count_splits(keys_shape: tuple[int, ...], band: Band, blocks: int) -> int:
    """Enough splits for the blocks that fill the GPU.

    A batch of long rows gets twice as many, as the rows may differ in length. Short rows would lose more by a second
    wave of blocks than they could gain.
    """
    batch, keys, key_heads, key_dim = keys_shape
    if band.left is not None and band.right is not None:
        keys = min(keys, band.left + band.right + MOST_ROWS)
    most = keys * max(key_dim, 64) // _SMALLEST_SPLIT
    is_long = most * batch * key_heads >= _LONG_WAVE * blocks
    waves = 2 if batch > 1 and is_long else 1
    return max(1, min(waves * blocks // (batch * key_heads), most))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class _Decoding(Work):
    """Its q is [batch * key_heads, group * queries, 1, K], and its results have such a part for each split.

    All of a row's queries share one span.
    """

    splits: int = dataclasses.field(metadata={"static": True})

    @property
    def queries(self) -> int:
        return self.geometry.resident

    @property
    def group(self) -> int:
        return 1

    @property
    def logits_shape(self) -> tuple[int, int, int, int]:
        return self.splits * self.q.shape[0], 1, self.resident_tokens, self.keys_shape[1]

    def blocks(self, resident_tile: int) -> int:
        return self.splits * super().blocks(resident_tile)

    def place_of(self, block: jax.Array, resident_tile: int) -> Place:
        """Neighbouring blocks read the same keys' other heads, which lie next to theirs."""
        batch, _, key_heads, _ = self.keys_shape
        tiles = ceil_div(self.resident_tokens, resident_tile)
        split, row, head, tile = unravel(block, self.splits, batch, key_heads, tiles)
        folded = row * key_heads + head
        zero = 0 * row  # the interpreter's masked accesses take no Python int
        return Place(row, head, tile, (folded, zero), (split * (batch * key_heads) + folded, zero), split)

    @property
    def has_static_spans(self) -> bool:
        return False  # the splits already fill the GPU evenly

    def spans(self, resident_tile: int, streamed_tile: int) -> jax.Array | None:
        return None if self.visible is None else spans(self.visible, self.queries, streamed_tile)

    def span_at(self, place: Place, table: Ref, resident_tile: int, streamed_tile: int) -> Span:
        """The split's share of the span. An empty one is all zeros."""
        whole = super().span_at(place._replace(tile=0 * place.tile), table, self.queries, streamed_tile)
        size = lax.div(whole.stop - whole.start + (self.splits - 1), self.splits)
        first = whole.start + size * place.split
        return Span(*(jnp.where(first < whole.stop, jnp.clip(edge, first, first + size), 0) for edge in whole))

    def visible_at(
        self, place: Place, read: Callable[[Ref], jax.Array], indices: Callable[[], jax.Array]
    ) -> VisibleRange:
        if self.visible is not None:
            return self.visible.map(read)
        rows = indices()
        is_real = rows < self.resident_tokens
        start, stop = self.geometry.range_of(lax.rem(rows, self.queries), self.length_at(place), is_real)
        return VisibleRange(start, stop, None, None)

    def in_tiles(self, resident_tile: int, streamed_tile: int) -> "_Decoding":
        if self.visible is None:
            return self
        visible = self.visible.repeated(self.resident_tokens // self.queries)
        return dataclasses.replace(self, visible=visible.padded(resident_tile, streamed_tile))


def attend(
    kernels: Kernels, work: Work, mask: Mask, sinks: jax.Array | None, options: Options
) -> tuple[jax.Array, SoftmaxState]:
    batch, heads, queries, _ = work.logits_shape
    splits = count_splits(work.keys_shape, options.band, options.backend.device.cores * kernels.blocks_per_core)

    def fold(array: jax.Array) -> jax.Array:
        """[batch, heads, queries, ...] -> [batch, key_heads, group * queries, ...]"""
        if array.shape[1:3] == (1, 1):
            return array
        array = jnp.broadcast_to(array, (len(array), heads, queries, *array.shape[3:]))
        return lax.collapse(chunked(array, work.group, axis=1), 2, 4)

    folded = _Decoding(
        resident=Side(lax.collapse(fold(work.q.swapaxes(1, 2)), 0, 2)[:, :, None]),
        streamed=work.streamed,
        geometry=work.geometry,
        visible=work.visible,
        streamed_lengths=work.streamed_lengths,
        real_streamed=work.real_streamed,
        mask=jax.tree.map(fold, work.mask),
        bias=jax.tree.map(fold, work.bias),
        pages=work.pages,
        splits=splits,
    )
    outs, states = kernels.attend(folded, None, options)
    leading = splits, batch, work.k.shape[2]
    results = Splits(
        outs=outs.reshape(*leading, work.group * queries, -1),
        states=jax.tree.map(lambda vector: vector.reshape(*leading, -1), states),
        sinks=sinks,
        kv_lengths=mask.layout.kv_lengths,
        queries=queries,
        keys=mask.keys,
    )
    return kernels.merge(results, options)
