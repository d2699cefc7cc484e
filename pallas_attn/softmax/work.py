"""What the kernels of either language are asked to do, and how their blocks divide it.

A block keeps one tile of one side resident, and streams the other side's tiles past it. The queries are resident for
the output and for dq, and the keys for dk and dv. Each result is then summed by one block, so none needs atomics.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_attn.core.arrays import ceil_div, resize, round_up, unravel
from pallas_attn.gpu.refs import Index, Ref
from pallas_attn.softmax.algebra import Logits, Options, SoftmaxState, Statistics
from pallas_attn.softmax.mask import Geometry, Span, VisibleRange, count_keys, is_valid_length, spans
from pallas_attn.softmax.paging import Pages

_HEADS_TOGETHER = 8


class Side(NamedTuple):
    """The queries' side, (q, dO), or the keys', (k, v). The two first fields give S, and the two second ones dP."""

    q_or_k: Ref
    do_or_v: Ref = None  # the queries have none in the forward pass

    @property
    def present(self) -> list[Ref]:
        return [array for array in self if array is not None]


class Place(NamedTuple):
    """What one block works on."""

    row: jax.Array  # of the batch
    head: jax.Array  # of the resident side
    tile: jax.Array  # of the resident side
    # The indices along the batch and the heads of the resident arrays and of the results. They are (row, head),
    # except in decoding and for the parts of a group. Only decoding has a split.
    resident_at: tuple[jax.Array, jax.Array]
    result_at: tuple[jax.Array, jax.Array]
    split: Index = 0

    @staticmethod
    def of(row: jax.Array, head: jax.Array, tile: jax.Array) -> "Place":
        return Place(row, head, tile, resident_at=(row, head), result_at=(row, head))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class Work:
    """The operands of one kernel."""

    resident: Side
    streamed: Side
    geometry: Geometry = dataclasses.field(metadata={"static": True})
    visible: VisibleRange | None  # None if `geometry` and `streamed_lengths` tell it
    # The streamed side may hold NaN past each row's length, and where a token is not real. Either may be None.
    streamed_lengths: Ref = None
    real_streamed: Ref = None
    mask: Ref = None  # the dense mask and the bias have queries in their rows, whichever side is resident
    bias: Ref = None
    pages: Pages | None = None  # if the streamed keys and values are pools, in the forward pass
    statistics: Statistics | None = None  # [batch, heads, queries], in the backward pass
    loss_scales: Ref = None  # [batch, key_heads], in the backward pass of float16
    keys_are_resident: bool = dataclasses.field(default=False, metadata={"static": True})
    # With the keys resident, a group's query heads may be shared among several blocks. Each such part of a group
    # then counts as a resident head, with results of its own.
    parts: int = dataclasses.field(default=1, metadata={"static": True})

    @property
    def q(self) -> Ref:
        return (self.streamed if self.keys_are_resident else self.resident).q_or_k

    @property
    def k(self) -> Ref:
        return (self.resident if self.keys_are_resident else self.streamed).q_or_k

    @property
    def keys_shape(self) -> tuple[int, int, int, int]:
        """[batch, keys, key_heads, K], even if k is a pool."""
        batch, keys, key_heads, key_dim = self.k.shape
        if self.pages is None:
            return batch, keys, key_heads, key_dim
        return self.pages.table.shape[0], count_keys(self.k, self.pages.table), key_heads, key_dim

    @property
    def is_backward(self) -> bool:
        return self.resident.do_or_v is not None

    @property
    def resident_tokens(self) -> int:
        return self.resident.q_or_k.shape[1]

    @property
    def head_dims(self) -> tuple[int, int]:
        """K and V."""
        return self.streamed.q_or_k.shape[3], self.streamed.do_or_v.shape[3]

    @property
    def logits_shape(self) -> tuple[int, int, int, int]:
        batch, queries, heads, _ = self.q.shape
        return batch, heads, queries, self.keys_shape[1]

    @property
    def group(self) -> int:
        """How many query heads share a key head."""
        return self.q.shape[2] // self.k.shape[2]

    @property
    def resident_heads(self) -> int:
        return self.resident.q_or_k.shape[2] * self.parts

    @property
    def streamed_heads(self) -> int:
        """How many heads stream past one resident head."""
        return self.group // self.parts if self.keys_are_resident else 1

    def heads_of(self, resident_head: jax.Array, member: Index) -> tuple[jax.Array, jax.Array]:
        """The query head and the streamed head, for one of a resident head's `streamed_heads`."""
        if self.keys_are_resident:
            head = resident_head * self.streamed_heads + member
            return head, head
        return resident_head, lax.div(resident_head, self.group)

    def blocks(self, resident_tile: int) -> int:
        batch, tokens, _, _ = self.resident.q_or_k.shape
        return batch * self.resident_heads * ceil_div(tokens, resident_tile)

    def place_of(self, block: jax.Array, resident_tile: int) -> Place:
        """Under a causal mask the longest tiles start first, so that short ones fill the end.

        A few heads run together: enough to keep that order effective, and few enough that their blocks share the
        streamed side in L2.
        """
        batch, tokens, _, _ = self.resident.q_or_k.shape
        heads = self.resident_heads
        tiles = ceil_div(tokens, resident_tile)
        together = math.gcd(batch * heads, _HEADS_TOGETHER)
        section, tile, member = unravel(block, batch * heads // together, tiles, together)
        row, head = unravel(section * together + member, batch, heads)
        if self.keys_are_resident:
            return Place(row, head, tile, resident_at=(row, lax.div(head, self.parts)), result_at=(row, head))
        return Place.of(row, head, tiles - 1 - tile)

    def tiles_in_order(self, resident_tile: int) -> np.ndarray:
        """The tile of each block's `place_of`, while tracing."""
        batch, tokens, _, _ = self.resident.q_or_k.shape
        heads = self.resident_heads
        tiles = ceil_div(tokens, resident_tile)
        tile = np.arange(self.blocks(resident_tile)) // math.gcd(batch * heads, _HEADS_TOGETHER) % tiles
        return tile if self.keys_are_resident else tiles - 1 - tile

    def loss_scale_at(self, place: Place) -> jax.Array | None:
        if self.loss_scales is None:
            return None
        key_head = lax.div(place.head, self.parts if self.keys_are_resident else self.group)
        return self.loss_scales[place.row, key_head]

    def spans(self, resident_tile: int, streamed_tile: int) -> jax.Array | None:
        """The table for `span_at`."""
        return None if self.visible is None else spans(self.visible, resident_tile, streamed_tile)

    @property
    def has_static_spans(self) -> bool:
        """Whether each block's span is known while tracing."""
        return self.visible is None and self.streamed_lengths is None

    def length_at(self, place: Place) -> Index:
        """How many streamed tokens the row has."""
        most = self.geometry.streamed
        return most if self.streamed_lengths is None else jnp.clip(self.streamed_lengths[place.row], 0, most)

    def span_at(self, place: Place, table: Ref, resident_tile: int, streamed_tile: int) -> Span:
        if table is not None:
            return Span(*(table[place.row, place.tile, field] for field in range(4)))
        first = place.tile * resident_tile
        last = jnp.minimum(first + resident_tile, self.geometry.resident) - 1
        return self.geometry.span_of(first, last, self.length_at(place), streamed_tile)

    def visible_at(
        self, place: Place, read: Callable[[Ref], jax.Array], indices: Callable[[], jax.Array]
    ) -> VisibleRange:
        """Of a block's resident tokens. `read` loads those from a [batch, tokens] ref, and `indices` numbers them."""
        if self.visible is not None:
            return self.visible.map(read)
        tokens = indices()
        start, stop = self.geometry.range_of(tokens, self.length_at(place), is_real=tokens < self.geometry.resident)
        return VisibleRange(start, stop, None, None)

    def in_tiles(self, resident_tile: int, streamed_tile: int) -> Self:
        """With its vectors padded to whole tiles."""
        queries = round_up(self.q.shape[1], streamed_tile if self.keys_are_resident else resident_tile)
        statistics = jax.tree.map(lambda vector: resize(vector, {2: queries}), self.statistics)
        visible = None if self.visible is None else self.visible.padded(resident_tile, streamed_tile)
        return dataclasses.replace(self, visible=visible, statistics=statistics)

    def forward_results(self, resident_tile: int) -> tuple[Ref, SoftmaxState]:
        batch, heads, queries, _ = self.logits_shape
        v = self.streamed.do_or_v
        vectors = jax.ShapeDtypeStruct((batch, heads, round_up(queries, resident_tile)), jnp.float32)
        return jax.ShapeDtypeStruct((batch, queries, heads, v.shape[3]), v.dtype), SoftmaxState(vectors, vectors)


class MergePlace(NamedTuple):
    """What one block of the merge works on: a strip of the values of one query of one head."""

    row: jax.Array
    query: jax.Array
    head: jax.Array
    strip: jax.Array
    folded_at: tuple[jax.Array, jax.Array, jax.Array]  # where each split holds that query


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Splits:
    """The operands of the kernel that merges split-K's results."""

    outs: Ref  # [splits, batch, key_heads, group * queries, V]
    states: SoftmaxState  # the same without V, and padded to whole tiles of queries
    sinks: Ref
    kv_lengths: Ref
    queries: int = dataclasses.field(metadata={"static": True})
    keys: int = dataclasses.field(metadata={"static": True})

    def blocks(self, strip: int) -> int:
        _, batch, key_heads, rows, value_dim = self.outs.shape
        return batch * key_heads * rows * ceil_div(value_dim, strip)

    def place_of(self, block: jax.Array, strip: int) -> MergePlace:
        _, batch, key_heads, rows, value_dim = self.outs.shape
        row, key_head, folded, index = unravel(block, batch, key_heads, rows, ceil_div(value_dim, strip))
        head = key_head * (rows // self.queries) + lax.div(folded, self.queries)
        return MergePlace(row, lax.rem(folded, self.queries), head, index, (row, key_head, folded))

    def initial_state(self, place: MergePlace, logits: Logits) -> SoftmaxState:
        sink = jnp.float32(-jnp.inf) if self.sinks is None else self.sinks[place.head]
        is_valid = None if self.kv_lengths is None else is_valid_length(self.kv_lengths[place.row], self.keys)
        return logits.state_of_sinks(sink, is_valid)

    def results(self) -> tuple[Ref, SoftmaxState]:
        _, batch, key_heads, rows, value_dim = self.outs.shape
        heads = key_heads * rows // self.queries
        vectors = jax.ShapeDtypeStruct((batch, heads, self.queries), jnp.float32)
        out = jax.ShapeDtypeStruct((batch, self.queries, heads, value_dim), self.outs.dtype)
        return out, SoftmaxState(vectors, vectors)


@dataclasses.dataclass(frozen=True)
class Kernels:
    """What one kernel language supplies. `passes.py` builds the op from it."""

    # From the initial state, [batch, heads] or None for `EMPTY`, to `Work.forward_results`.
    attend: Callable[[Work, SoftmaxState | None, Options], tuple[jax.Array, SoftmaxState]]
    merge: Callable[[Splits, Options], tuple[jax.Array, SoftmaxState]]
    query_gradients: Callable[[Work, Options], jax.Array]  # dq, with the queries resident
    key_gradients: Callable[[Work, Options], tuple[jax.Array, jax.Array]]  # dk and dv, with the keys resident
    # None if the implementation declines a bias.
    bias_gradient: Callable[[Work, Options], jax.Array] | None
    # How many blocks split-K should give each SM.
    blocks_per_core: int
