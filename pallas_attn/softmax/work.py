"""The arguments of a softmax kernel in either language, and the part of them that each block computes.

Every kernel keeps one tile of one side *resident*, in registers or shared memory, and *streams* the tiles of the other
side past it:

    kernel      resident   streamed                              result
    forward     Q          K, V                                  out
    dQ          Q, dO      K, V                                  dQ
    dK and dV   K, V       Q and dO, of each head in the group   dK, dV

Each tile of a result is therefore summed by one block, and no kernel needs atomics. `decoding.py` divides a tile's keys
among several blocks, and `ragged.py` a tile's resident tokens.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_attn.core.arrays import ceil_div, chunked, keep, resize, round_up, shape_of, unravel
from pallas_attn.gpu.refs import Index, Ref
from pallas_attn.softmax import tiles
from pallas_attn.softmax.algebra import Logits, SoftmaxState, Statistics
from pallas_attn.softmax.mask import Geometry, KeyTileRange, VisibleRange, count_keys
from pallas_attn.softmax.paging import Pages
from pallas_attn.softmax.pivot import PivotState, initial_state
from pallas_attn.softmax.ragged import Ragged

_HEADS_TOGETHER = 8
_MOST_UNORDERED = 8  # with so few tiles in a row, sorting them would take longer than it saves


class Side(NamedTuple):
    """The queries' side, (Q, dO), or the keys' side, (K, V). The first fields multiply to S, and the second to dP."""

    q_or_k: Ref
    do_or_v: Ref = None  # None for the queries in the forward pass

    @property
    def present(self) -> list[Ref]:
        return [array for array in self if array is not None]


class ForwardResults(NamedTuple):
    """What the forward kernel writes, and the backward pass reads."""

    out: Ref
    remainder: Ref  # what rounding took off `out`, if `Work.saves_remainder`
    state: SoftmaxState  # [batch, heads, queries]


class DeltaInputs(NamedTuple):
    """What the dq kernel needs in order to compute delta, and the excess of `pivot.py`."""

    out: Ref
    remainder: Ref  # None in float32
    d_lse: Ref  # [batch, heads, queries]
    sink_weights: Ref  # the same shape: each query's P for its sink, or None without sinks
    correction: Ref = None  # the same shape: is added to delta, in a call whose rows are long enough to need that


class QueryGradients(NamedTuple):
    """What the dq kernel writes. The vectors are [batch, heads, queries].

    If it `computes_delta`, it writes the finished dq and delta. Otherwise its keys are one shard of a ring, and only
    the sum over all shards can be corrected. It then writes dS K in float32, and the rows' `PivotState`. It
    also writes that state if it is given a correction for delta.
    """

    dq: Ref
    delta: Ref = None
    pivots: PivotState | None = None


class TileCoords(NamedTuple):
    """Which resident tile a block computes."""

    row: jax.Array  # of the resident side
    head: jax.Array
    tile: jax.Array
    # The tile's indices along the batch and head axes of the resident arrays, and of the results. Both are (row, head),
    # except in decoding and with `Work.head_splits`.
    resident_at: tuple[jax.Array, jax.Array]
    result_at: tuple[jax.Array, jax.Array]
    # These two are `row` too, except in a ragged batch.
    streamed_row: jax.Array
    sequence: jax.Array
    job: Index = 0  # in a ragged batch
    split: Index = 0  # in split-K: the block's share of the keys, and the number of shares
    splits: Index = 1

    @staticmethod
    def of(row: jax.Array, head: jax.Array, tile: jax.Array) -> "TileCoords":
        return TileCoords(row, head, tile, (row, head), (row, head), streamed_row=row, sequence=row)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class Work:
    """The arguments of one kernel: arrays outside it, and refs inside."""

    resident: Side
    streamed: Side
    geometry: Geometry = dataclasses.field(metadata={"static": True})
    visible: VisibleRange | None  # None if the kernel can compute it from `geometry` and `streamed_lengths`
    # The streamed side may hold NaN past each row's length, and where a token is not real. Either may be None.
    streamed_lengths: Ref = None
    real_streamed: Ref = None
    mask: Ref = None  # the dense mask and the bias have queries in their rows, whichever side is resident
    bias: Ref = None
    pages: Pages | None = None  # if the streamed keys and values are pools, in the forward pass
    statistics: Statistics | None = None  # [batch, heads, queries], in the backward pass
    delta_inputs: DeltaInputs | None = None  # for a dq kernel that computes delta
    loss_scales: Ref = None  # [batch, key_heads], in the backward pass of float16
    ragged: Ragged | None = None  # takes the place of `streamed_lengths`
    # `in_tiles` makes these tables, where they are needed. In a ragged batch, jobs stand in place of resident tiles.
    tile_ranges: Ref = None  # [batch, #heads, resident tiles, 4]
    split_ids: Ref = None  # [batch, resident tiles], in a packed call: see `compares_ids`
    tile_lists: Ref = None  # [batch, #heads, resident tiles, streamed tiles]: see `tiles.py`
    order: Ref = None  # [batch, #heads, resident tiles]: the tiles, from the longest to the shortest
    # Whether the forward pass keeps 16 bits of the output, for the backward pass's delta: see `pivot.py`.
    saves_remainder: bool = dataclasses.field(default=False, metadata={"static": True})
    keys_are_resident: bool = dataclasses.field(default=False, metadata={"static": True})
    # With the keys resident, a group's query heads may be split among this many blocks. Each head split then counts
    # as a resident head, and writes partial sums of its own.
    head_splits: int = dataclasses.field(default=1, metadata={"static": True})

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
    def computes_delta(self) -> bool:
        return self.delta_inputs is not None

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
        return self.resident.q_or_k.shape[2] * self.head_splits

    @property
    def streamed_heads(self) -> int:
        """How many heads stream past one resident head."""
        return self.group // self.head_splits if self.keys_are_resident else 1

    def heads_of(self, resident_head: jax.Array, member: Index) -> tuple[jax.Array, jax.Array]:
        """The query head and the streamed head, for one of a resident head's `streamed_heads`."""
        if self.keys_are_resident:
            head = resident_head * self.streamed_heads + member
            return head, head
        return resident_head, lax.div(resident_head, self.group)

    @property
    def is_ragged(self) -> bool:
        return self.ragged is not None

    # Which block computes what

    def blocks(self, resident_tile: int) -> int:
        """How many blocks there are at most."""
        batch, tokens, _, _ = self.resident.q_or_k.shape
        jobs = batch * ceil_div(tokens, resident_tile)
        return self.resident_heads * (jobs if self.ragged is None else self.ragged.most_jobs(tokens, resident_tile))

    def busy_blocks(self, resident_tile: int) -> Index:
        """How many blocks have work, which a kernel may have to read from a table. The others must do nothing."""
        if self.ragged is None or self.ragged.jobs is None:
            return self.blocks(resident_tile)
        return self.resident_heads * self.ragged.jobs.count[0]

    def coords_of(self, block: jax.Array, resident_tile: int) -> TileCoords:
        """The tile of the block with this index. Blocks start in the order of their indices.

        The longest tiles come first, so that short ones fill the GPU at the end. Without a table of their `order`,
        they are taken to be those of a causal mask. That order runs over a few heads at a time: enough to balance the
        load, and few enough that their streamed arrays stay in L2.
        """
        batch, tokens, _, _ = self.resident.q_or_k.shape
        heads = self.resident_heads
        count: Index = ceil_div(tokens, resident_tile)
        if self.ragged is not None and self.ragged.jobs is not None:
            batch, count = 1, jnp.maximum(self.ragged.jobs.count[0], 1)
        together = math.gcd(batch * heads, _HEADS_TOGETHER)
        turn, member = lax.div(block, together), lax.rem(block, together)
        row, head = unravel(lax.div(turn, count) * together + member, batch, heads)
        tile = lax.rem(turn, count)
        if self.order is not None:
            tile = self.order[row, head if self.order.shape[1] > 1 else 0, tile]
        elif not self.keys_are_resident:
            tile = count - 1 - tile
        return self.coords_at(row, head, tile)

    def coords_at(self, row: jax.Array, head: jax.Array, tile: jax.Array) -> TileCoords:
        """In a ragged batch, `tile` is the index of a job."""
        coords = TileCoords.of(row, head, tile)
        if self.ragged is not None and self.ragged.jobs is not None:
            sequence = self.ragged.jobs.sequence[tile]
            row, streamed_row = self.ragged.rows_of(sequence)
            coords = TileCoords.of(row, head, self.ragged.jobs.tile[tile])
            coords = coords._replace(streamed_row=streamed_row, sequence=sequence, job=tile)
        return coords._replace(resident_at=(row, lax.div(head, self.head_splits))) if self.head_splits > 1 else coords

    def tiles_in_order(self, resident_tile: int) -> np.ndarray:
        """`coords_of(block).tile` for every block, in NumPy at trace time."""
        batch, tokens, _, _ = self.resident.q_or_k.shape
        heads = self.resident_heads
        count = ceil_div(tokens, resident_tile)
        tile = np.arange(self.blocks(resident_tile)) // math.gcd(batch * heads, _HEADS_TOGETHER) % count
        return tile if self.keys_are_resident else count - 1 - tile

    def loss_scale_at(self, coords: TileCoords) -> jax.Array | None:
        if self.loss_scales is None:
            return None
        key_head = lax.div(coords.head, self.head_splits if self.keys_are_resident else self.group)
        return self.loss_scales[0 if self.is_ragged else coords.row, key_head]

    # What a block sees

    @property
    def has_static_ranges(self) -> bool:
        """Whether each block's `KeyTileRange` is known at trace time."""
        return self.visible is None and not self.has_real_ranges

    def length_at(self, coords: TileCoords) -> Index:
        """How many streamed tokens the row has, outside a ragged batch."""
        most = self.geometry.streamed
        return most if self.streamed_lengths is None else jnp.clip(self.streamed_lengths[coords.row], 0, most)

    def own_range(self, coords: TileCoords) -> tuple[Index, Index]:
        """The start and the stop of the resident tokens whose results the block may store."""
        if self.ragged is None:
            return 0, self.resident_tokens
        span = self.ragged.span_of(coords.sequence)
        return span.own_start, span.own_stop

    @property
    def has_real_ranges(self) -> bool:
        """Whether `real_range` may leave out any token."""
        return self.streamed_lengths is not None or self.is_ragged

    def real_range(self, coords: TileCoords) -> tuple[Index, Index]:
        """The start and the stop of the streamed tokens that the block may read. The others may hold NaN."""
        if self.ragged is not None:
            span = self.ragged.span_of(coords.sequence)
            return span.streamed_start, span.streamed_stop
        length = self.length_at(coords)
        if self.pages is not None and self.pages.first_keys is not None:
            return self.pages.first_keys[coords.row], length
        return 0 if self.pages is None or self.pages.reach is None else length - self.pages.reach, length

    def _in_tables(self, coords: TileCoords) -> tuple[Index, Index, Index]:
        head = coords.head if self.tile_ranges.shape[1] > 1 else 0
        return (0, head, coords.job) if self.is_ragged else (coords.row, head, coords.tile)

    def tile_range_at(self, coords: TileCoords, resident_tile: int, streamed_tile: int) -> KeyTileRange:
        """The positions that the block visits. `streamed_tile_at` gives their tiles."""
        if self.tile_ranges is not None:
            return KeyTileRange(*(self.tile_ranges[*self._in_tables(coords), field] for field in range(4)))
        first = coords.tile * resident_tile
        last = jnp.minimum(first + resident_tile, self.geometry.resident) - 1
        return self.geometry.tile_range_of(first, last, self.length_at(coords), streamed_tile)

    def compares_ids(self, coords: TileCoords) -> jax.Array | bool:
        """Whether partial tiles need the segment ids. If each id is one run of tokens, the ranges say it all."""
        if self.split_ids is None:
            return self.visible is not None and self.visible.resident_ids is not None
        return self.split_ids[coords.row, jnp.minimum(coords.tile, self.split_ids.shape[1] - 1)] != 0

    def streamed_tile_at(self, coords: TileCoords, position: jax.Array) -> jax.Array:
        if self.tile_lists is None:
            return position
        position = jnp.minimum(position, self.tile_lists.shape[3] - 1)
        return self.tile_lists[*self._in_tables(coords), position] & tiles.TILE_BITS

    def visible_at(
        self, coords: TileCoords, read: Callable[[Ref], jax.Array], indices: Callable[[], jax.Array]
    ) -> VisibleRange:
        """What a block's resident tokens see. `read` loads their entries of a [batch, tokens] ref, and `indices`
        returns their indices."""
        span = None if self.ragged is None else self.ragged.span_of(coords.sequence)
        if self.visible is not None:
            visible = self.visible.map(read)
            if span is None:
                return visible
            return visible._replace(stop=jnp.where(span.owns(indices()), visible.stop, visible.start))
        tokens = indices()
        if span is not None:
            return VisibleRange(*span.range_of(tokens, self.geometry.band), None, None)
        start, stop = self.geometry.range_of(tokens, self.length_at(coords), is_real=tokens < self.geometry.resident)
        return VisibleRange(start, stop, None, None)

    # Outside the kernel

    def in_tiles(self, resident_tile: int, streamed_tile: int, mask_classes: jax.Array | None = None) -> Self:
        """Pads the vectors to whole tiles of these sizes, and adds the tables that the kernel needs.

        A caller that has read the dense mask already passes its tiles' classes, [..., resident tiles, streamed tiles].
        """
        queries = round_up(self.q.shape[1], streamed_tile if self.keys_are_resident else resident_tile)

        def padded(array: jax.Array) -> jax.Array:
            return resize(array, {2: queries}) if array.ndim == 3 else array

        statistics, delta_inputs = jax.tree.map(padded, (self.statistics, self.delta_inputs))
        work = dataclasses.replace(self, statistics=statistics, delta_inputs=delta_inputs)
        if self.ragged is not None:
            work = dataclasses.replace(work, ragged=self.ragged.with_jobs(self.resident_tokens, resident_tile))
        elif self.visible is None:
            return work
        work = work._with_tile_tables(resident_tile, streamed_tile, mask_classes)._with_order()
        visible = None if work.visible is None else work.visible.padded(resident_tile, streamed_tile)
        return dataclasses.replace(work, visible=visible)

    def _with_tile_tables(self, resident_tile: int, streamed_tile: int, mask_classes: jax.Array | None) -> Self:
        others = self._classes_beyond_ranges(resident_tile, streamed_tile, mask_classes)
        return self._with_ranges(resident_tile, streamed_tile)._with_lists(others, streamed_tile)

    def _with_ranges(self, resident_tile: int, streamed_tile: int) -> Self:
        work = self
        if self.ragged is not None:
            ranges = self.ragged.tile_ranges(self.geometry.band, self.visible, resident_tile, streamed_tile)[None]
        else:
            assert self.visible is not None
            tokens = tiles.token_ranges(self.visible, self.geometry.extent)
            ranges = tiles.ranges_of_tiles(tokens, resident_tile, streamed_tile)
            if self.visible.resident_ids is not None:
                is_split = chunked(tokens.full_stop < tokens.stop, resident_tile, axis=1).any(2)
                visible = self.visible._replace(start=tokens.start, stop=tokens.stop)
                work = dataclasses.replace(self, visible=visible, split_ids=is_split.astype(jnp.int32))
        return dataclasses.replace(work, tile_ranges=ranges[:, None])

    def _with_lists(self, others: list[jax.Array], streamed_tile: int) -> Self:
        if not others:
            return self
        if self.ragged is not None and self.ragged.jobs is not None:
            others = [classes.take(self.ragged.jobs.tile, axis=2, mode="clip") for classes in others]
        of_ranges = tiles.classes_of_ranges(self.tile_ranges, ceil_div(self.geometry.streamed, streamed_tile))
        classes = functools.reduce(tiles.intersection, others, of_ranges)
        # The lists grow with the square of the length, so they must not outgrow the arrays that the call was given.
        if classes.size > max(self.k.size // 8, 0 if self.mask is None else self.mask.size):
            return dataclasses.replace(self, tile_ranges=tiles.enclosing_ranges(classes))
        ranges, lists = tiles.tile_lists(classes)
        return dataclasses.replace(self, tile_ranges=ranges, tile_lists=lists)

    def _classes_beyond_ranges(self, resident_tile: int, streamed_tile: int, of_mask: Ref) -> list[jax.Array]:
        """[#batch, #heads, #resident tiles, #streamed tiles], for each mask that is no range of streamed tokens."""
        if of_mask is None and self.mask is not None and self.keys_are_resident:
            of_mask = tiles.classes_of_mask(self.mask, streamed_tile, resident_tile).mT
        elif of_mask is None and self.mask is not None:
            of_mask = tiles.classes_of_mask(self.mask, resident_tile, streamed_tile)
        found = [] if of_mask is None else [tiles.joined(of_mask, self.streamed_heads, axis=1)]
        if self.visible is not None and self.visible.streamed_start is not None:
            of_queries = VisibleRange(self.visible.streamed_start, self.visible.streamed_stop, None, None)
            ranges = tiles.tile_ranges(of_queries, streamed_tile, resident_tile)
            found.append(tiles.classes_of_ranges(ranges[:, None], ceil_div(self.resident_tokens, resident_tile)).mT)
        return found

    def _with_order(self) -> Self:
        sizes = self.tile_ranges[..., 3] - self.tile_ranges[..., 0]
        if self.ragged is not None and self.ragged.jobs is not None:  # the spare jobs come last
            is_busy = lax.broadcasted_iota(jnp.int32, sizes.shape, 2) < self.ragged.jobs.count[0]
            sizes = keep(is_busy, sizes, -1)
        elif sizes.shape[2] <= _MOST_UNORDERED:
            return self
        return dataclasses.replace(self, order=tiles.longest_first(sizes))

    def _query_vectors(self, resident_tile: int) -> Ref:
        batch, heads, queries, _ = self.logits_shape
        return jax.ShapeDtypeStruct((batch, heads, round_up(queries, resident_tile)), jnp.float32)

    def forward_results(self, resident_tile: int) -> ForwardResults:
        """The shapes of the forward kernel's results."""
        batch, heads, queries, _ = self.logits_shape
        out = jax.ShapeDtypeStruct((batch, queries, heads, self.streamed.do_or_v.shape[3]), self.q.dtype)
        vectors = self._query_vectors(resident_tile)
        return ForwardResults(out, out if self.saves_remainder else None, SoftmaxState(vectors, vectors))

    def query_gradients(self, dq_shape: tuple[int, ...], resident_tile: int, logits: Logits) -> QueryGradients:
        """The shapes of the dq kernel's results."""
        vectors = self._query_vectors(resident_tile)
        pivots = jax.tree.map(shape_of, jax.eval_shape(lambda zeros: initial_state(zeros, logits), vectors))
        if self.delta_inputs is None:
            return QueryGradients(jax.ShapeDtypeStruct(dq_shape, jnp.float32), pivots=pivots)
        dq = jax.ShapeDtypeStruct(dq_shape, self.q.dtype)
        return QueryGradients(dq, vectors, None if self.delta_inputs.correction is None else pivots)
