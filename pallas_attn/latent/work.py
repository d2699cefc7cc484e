"""How the kernels of both languages divide a call among the SMs, and how they merge the pieces.

A sequence's folded rows are cut into *query tiles*, and each must visit some tiles of keys. Sequences differ widely in
length, so no fixed number of splits keeps all SMs busy. Instead the visits are laid end to end and cut into equal
shares, as in stream-K matrix products:

    query tile     |      0      |1|  2  |              3               |
    share          |    0    |    1    |    2    |    3    |    4    |5 |
    split          |    0    | 1 |2| 3 |4|   5   |    6    |    7    |8 |

Where a share meets a query tile there is a *split*, whose number is the sum of theirs. So no two splits have one
number, a query tile's splits are consecutive, and the running sum of the visits is the only table. A share belongs to
a *team* of blocks, each of which takes some of a query tile's rows. They read the same keys at the same time, so that
all but one of them find those in L2.

Each split gives a normalised output O_s and its rows' softmax state. A second kernel merges them, in a fixed order:

    row_max = max_s row_max_s        w_s = row_sum_s exp(row_max_s - row_max)        out = sum_s w_s O_s / sum_s w_s

The methods of `Work` read single entries of its fields. So they run on refs in a kernel, and on arrays in XLA.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_attn.core.arrays import Tree, ceil_div, keep, reciprocal
from pallas_attn.core.autodiff import InferenceOnly, splittable, without_gradient
from pallas_attn.core.sequences import are_sound
from pallas_attn.gpu.refs import Index, Ref
from pallas_attn.latent.algebra import Inputs, Layout, Options
from pallas_attn.softmax.algebra import Logits, SoftmaxState
from pallas_attn.softmax.mask import count_keys, is_valid_length
from pallas_attn.softmax.paging import Pages

_SPLIT_OVERHEAD = 64  # Starting and finishing a query tile takes as long as reading this many keys.
_SMALLEST_SHARE = 192  # in keys; smaller shares would cost the merge more than they save
_LARGEST_TEAM = 4  # With this many blocks on each key, memory is no longer the bound.
_MOST_COMPARED = 1024  # Up to this many query tiles, a masked sum of all pairs is faster than `cumsum`'s launches.
_MOST_MERGED_AT_ONCE = 8


@dataclasses.dataclass(frozen=True)
class Tiling:
    """The sizes that a kernel chooses."""

    rows: int  # the folded rows of one block
    keys: int  # in a tile of keys
    team: int  # how many blocks share a query tile
    teams: int
    alignment: int  # A sequence's first query tile starts at a multiple of this many rows, so it may hold others' rows.

    @staticmethod
    def of(
        rows: int, *, most_rows: int, fitted: Callable[[int], int], keys: int, blocks: int, alignment: int = 1
    ) -> "Tiling":
        """For sequences of about this many rows. `fitted` rounds a block's rows up to what the kernel can take."""
        team = min(ceil_div(rows, most_rows), _LARGEST_TEAM)
        return Tiling(fitted(min(ceil_div(rows, team), most_rows)), keys, team, max(blocks // team, 1), alignment)

    @property
    def tile_rows(self) -> int:
        return self.team * self.rows


def typical_rows(inputs: Inputs, layout: Layout, alignment: int = 1) -> int:
    """The rows that a query tile should hold: a whole sequence's, and those before them that its alignment adds.

    In a ragged batch most sequences have one token, if there are nearly as many sequences as tokens.
    """
    _, queries, heads, _ = inputs.q.shape
    if layout.cu_seqlens is None:
        return queries * heads + alignment - math.gcd(queries * heads, alignment)
    return max(queries // (len(layout.cu_seqlens) - 1), 1) * heads + alignment - math.gcd(heads, alignment)


class QueryTile(NamedTuple):
    """Some folded rows of one sequence, and the keys that they see. All fields are scalars."""

    first_row: jax.Array
    cache_row: jax.Array  # of the latents, or of the page table
    key_start: jax.Array  # The sequence's keys. Any others may hold NaN.
    key_stop: jax.Array
    token_stop: jax.Array  # where the sequence's queries end
    first_key_tile: jax.Array
    key_tiles: jax.Array  # 0 if none of the rows sees a key


class Split(NamedTuple):
    """One block's rows of a query tile, and the tiles of keys that it visits for them."""

    tile: QueryTile
    first_row: jax.Array
    first_key_tile: jax.Array
    steps: jax.Array
    first_result: jax.Array  # the row of `Partials` that its first row writes


class Partials(NamedTuple):
    """The results of all splits, each of which has a query tile's number of rows."""

    outs: Ref  # [1, splits * rows, 1, V]
    states: SoftmaxState  # each [splits * team, rows of a block]


def _count_up_to(value: jax.Array, ascending: Ref) -> jax.Array:
    """How many entries are at most `value`, by a binary search."""
    size = ascending.shape[0]
    count = 0 * value
    for bit in reversed(range(size.bit_length())):
        more = count + 2**bit
        count = jnp.where((more <= size) & (ascending[jnp.minimum(more, size) - 1] <= value), more, count)
    return count


def _running_sum(counts: jax.Array) -> jax.Array:
    if len(counts) > _MOST_COMPARED:
        return jnp.cumsum(counts, dtype=jnp.int32)
    index = jnp.arange(len(counts), dtype=jnp.int32)
    return keep(index[None] <= index[:, None], counts[None], 0).sum(1, dtype=jnp.int32)


def _ceil_div(count: jax.Array, size: Index) -> jax.Array:
    return lax.div(count + (size - 1), size)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class Work:
    """The arguments of both kernels. q and the latents have the four axes of softmax's tokens, with one head."""

    q: Ref  # [1, folded rows, 1, D]
    latents: Ref  # [rows, keys, 1, D], or a pool
    kv_lengths: Ref
    pages: Pages | None
    boundaries: Ref = None  # a ragged batch's; all 0 in place of unsound ones
    is_sound: Ref = None  # [1]: whether the boundaries were
    tile_ends: Ref = None  # [sequences]: in a ragged batch, the running sum of the sequences' query tiles
    visit_ends: Ref = None  # [query tiles]: the running sum of their visits, each tile's overhead included
    tiling: Tiling = dataclasses.field(metadata={"static": True})
    queries: int = dataclasses.field(metadata={"static": True})
    heads: int = dataclasses.field(metadata={"static": True})
    keys: int = dataclasses.field(metadata={"static": True})  # how many a row has room for
    causal: bool = dataclasses.field(metadata={"static": True})

    @staticmethod
    def of(inputs: Inputs, layout: Layout, options: Options, tiling: Tiling) -> "Work":
        batch, queries, heads, dim = inputs.q.shape
        work = Work(
            q=inputs.q.reshape(1, -1, 1, dim),
            latents=inputs.latents[:, :, None],
            kv_lengths=layout.kv_lengths,
            pages=None if layout.page_table is None else Pages(layout.page_table, None),
            tiling=tiling,
            queries=queries,
            heads=heads,
            keys=count_keys(inputs.latents, layout.page_table),
            causal=options.causal,
        )
        if layout.cu_seqlens is None:
            tiles = batch * work._tiles_in_a_row
        else:
            is_sound = are_sound(layout.cu_seqlens, queries)
            boundaries = keep(is_sound, layout.cu_seqlens, 0)
            rows = boundaries[1:] * heads - work._aligned(boundaries[:-1] * heads)
            counts = keep(jnp.diff(boundaries) > 0, _ceil_div(rows, tiling.tile_rows), 0)
            tile_ends = _running_sum(counts)
            work = dataclasses.replace(work, boundaries=boundaries, tile_ends=tile_ends)
            work = dataclasses.replace(work, is_sound=is_sound[None].astype(jnp.int32))
            slack = tiling.alignment - 1 + tiling.tile_rows - 1  # at the two ends of a sequence
            tiles = (queries * heads + min(len(counts), queries) * slack) // tiling.tile_rows
        key_tiles = work.query_tile(jnp.arange(tiles, dtype=jnp.int32)).key_tiles
        visits = keep(key_tiles > 0, key_tiles + ceil_div(_SPLIT_OVERHEAD, tiling.keys), 0)
        return dataclasses.replace(work, visit_ends=_running_sum(visits))

    # Sequences and their query tiles

    def _aligned(self, row: jax.Array) -> jax.Array:
        return lax.div(row, self.tiling.alignment) * self.tiling.alignment

    @property
    def _tiles_in_a_row(self) -> int:
        rows = self.queries * self.heads
        return ceil_div(rows + self.tiling.alignment - math.gcd(rows, self.tiling.alignment), self.tiling.tile_rows)

    def _first_tile_of(self, sequence: jax.Array) -> jax.Array:
        if self.boundaries is None:
            return sequence * self._tiles_in_a_row
        return jnp.where(sequence > 0, self.tile_ends[jnp.maximum(sequence - 1, 0)], 0)

    def _tokens_of(self, sequence: jax.Array) -> tuple[jax.Array, jax.Array]:
        if self.boundaries is None:
            return sequence * self.queries, (sequence + 1) * self.queries
        return self.boundaries[sequence], self.boundaries[sequence + 1]

    def query_tile(self, index: jax.Array) -> QueryTile:
        """A ragged batch has as many query tiles as any boundaries could need. The spare ones see no key."""
        if self.boundaries is None:
            sequence = lax.div(index, self._tiles_in_a_row)
        else:
            sequence = jnp.minimum(_count_up_to(index, self.tile_ends), self.tile_ends.shape[0] - 1)
        return self._tile_of(sequence, index - self._first_tile_of(sequence))

    def _tile_of(self, sequence: jax.Array, number: jax.Array) -> QueryTile:
        token_start, token_stop = self._tokens_of(sequence)
        zero = 0 * sequence
        if self.kv_lengths is not None:
            length = self.kv_lengths[sequence]
            cache_row, key_start, key_stop = sequence, zero, jnp.where(is_valid_length(length, self.keys), length, 0)
        elif self.boundaries is not None:
            cache_row, key_start, key_stop = zero, token_start, token_stop
        else:
            cache_row, key_start, key_stop = sequence, zero, zero + self.keys
        first_row = self._aligned(token_start * self.heads) + number * self.tiling.tile_rows
        first_key_tile = lax.div(key_start, self.tiling.keys)
        tile = QueryTile(first_row, cache_row, key_start, key_stop, token_stop, first_key_tile, zero)
        last_stop = self.stop_of(tile, first_row + (self.tiling.tile_rows - 1))
        sees = (token_start < token_stop) & (first_row < token_stop * self.heads) & (key_start < last_stop)
        return tile._replace(key_tiles=jnp.where(sees, _ceil_div(last_stop, self.tiling.keys) - first_key_tile, 0))

    def stop_of(self, tile: QueryTile, rows: jax.Array) -> jax.Array:
        """Where the keys end that these folded rows see. With a causal mask, the last query stands at the last key."""
        if not self.causal:
            return tile.key_stop + 0 * rows
        return jnp.minimum(lax.div(rows, self.heads) + (tile.key_stop - tile.token_stop + 1), tile.key_stop)

    def locate(self, tile: QueryTile, keys: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The coordinates of these keys in the first two axes of the latents."""
        return (tile.cache_row, keys) if self.pages is None else self.pages.locate(self.latents, tile.cache_row, keys)

    @property
    def run_length(self) -> int:
        """How many keys of a tile are sure to be contiguous in memory."""
        is_in_one_page = self.pages is None or self.pages.table.shape[1] == 1
        return self.tiling.keys if is_in_one_page else math.gcd(self.latents.shape[1], self.tiling.keys)

    # Shares and splits

    @property
    def _query_tiles(self) -> int:
        return self.visit_ends.shape[0]

    @property
    def _teams(self) -> int:
        """No more than can have work."""
        most_visits = self._query_tiles * ceil_div(self.keys + _SPLIT_OVERHEAD, self.tiling.keys)
        return min(self.tiling.teams, ceil_div(most_visits, ceil_div(_SMALLEST_SHARE, self.tiling.keys)))

    @property
    def blocks(self) -> int:
        return self._teams * self.tiling.team

    def _share(self) -> jax.Array:
        """How many visits each team makes."""
        even_share = _ceil_div(self.visit_ends[self._query_tiles - 1], self._teams)
        return jnp.maximum(even_share, ceil_div(_SMALLEST_SHARE, self.tiling.keys))

    def over_splits(self, block: jax.Array, body: Callable[[Split, Tree], Tree], carry: Tree) -> Tree:
        """Calls `body(split, carry)` on each of a block's splits, none of which is empty."""
        team, member = lax.div(block, self.tiling.team), lax.rem(block, self.tiling.team)
        share = self._share()
        start, stop = team * share, (team + 1) * share

        def visit(index: jax.Array, carry: Tree) -> Tree:
            tile = self.query_tile(index)
            first_visit = self.visit_ends[index] - tile.key_tiles
            skipped = jnp.maximum(start - first_visit, 0)
            split = Split(
                tile,
                first_row=tile.first_row + member * self.tiling.rows,
                first_key_tile=tile.first_key_tile + skipped,
                steps=jnp.minimum(stop - first_visit, tile.key_tiles) - skipped,
                first_result=((team + index) * self.tiling.team + member) * self.tiling.rows,
            )
            return lax.cond(split.steps > 0, functools.partial(body, split), lambda carry: carry, carry)

        last = _count_up_to(jnp.minimum(stop, self.visit_ends[self._query_tiles - 1]) - 1, self.visit_ends)
        return lax.fori_loop(_count_up_to(start, self.visit_ends), last + 1, visit, carry)

    def partials(self, value_columns: int, state_rows: int) -> Partials:
        """The first kernel's results. It may write more columns than V, and more states than a block has rows."""
        blocks = (self._teams + self._query_tiles - 1) * self.tiling.team
        vectors = jax.ShapeDtypeStruct((blocks, state_rows), jnp.float32)
        outs = jax.ShapeDtypeStruct((1, blocks * self.tiling.rows, 1, value_columns), self.q.dtype)
        return Partials(outs, SoftmaxState(vectors, vectors))

    # The merge

    def _results_of(self, row: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """A folded row's first row of `Partials`, how many splits it has, and whether its call is valid."""
        token = lax.div(row, self.heads)
        if self.boundaries is None:
            sequence, is_real, is_valid = lax.div(token, self.queries), token >= 0, token >= 0
        else:
            sequences = self.tile_ends.shape[0]
            sequence = jnp.minimum(_count_up_to(token, self.boundaries), sequences) - 1
            is_real, is_valid = token < self.boundaries[sequences], self.is_sound[0] != 0
        if self.kv_lengths is not None:
            is_valid &= ~is_real | is_valid_length(self.kv_lengths[sequence], self.keys)
        token_start, _ = self._tokens_of(sequence)
        number = lax.div(row - self._aligned(token_start * self.heads), self.tiling.tile_rows)
        tile = self._tile_of(sequence, number)
        index = jnp.minimum(self._first_tile_of(sequence) + number, self._query_tiles - 1)
        share, visit_end = self._share(), self.visit_ends[index]
        first_team, last_team = lax.div(visit_end - tile.key_tiles, share), lax.div(visit_end - 1, share)
        count = jnp.where(is_real & (tile.key_tiles > 0), last_team - first_team + 1, 0)
        return (first_team + index) * self.tiling.tile_rows + row - tile.first_row, count, is_valid

    def merged(
        self,
        row: jax.Array,
        logits: Logits,
        states: SoftmaxState,
        load: Callable[[jax.Array], jax.Array],
        zeros: jax.Array,
    ) -> tuple[jax.Array, SoftmaxState]:
        """One folded row's output and state. `load` gives a row of `Partials.outs`, in the layout of `zeros`.

        Its time is the latency of the loads, so each step of the loop starts those of several splits together.
        """
        first, count, is_valid = self._results_of(row)
        at_once = min(self._teams // self._query_tiles + 2, _MOST_MERGED_AT_ONCE)

        def add_splits(step: jax.Array, carry: tuple[jax.Array, SoftmaxState]) -> tuple[jax.Array, SoftmaxState]:
            out, state = carry
            splits = [step * at_once + offset for offset in range(at_once)]
            places = [first + jnp.minimum(split, count - 1) * self.tiling.tile_rows for split in splits]
            in_blocks = [(lax.div(place, self.tiling.rows), lax.rem(place, self.tiling.rows)) for place in places]
            parts = [SoftmaxState(*(ref[place] for ref in states)) for place in in_blocks]
            outs = [load(place) for place in places]

            row_max = functools.reduce(jnp.maximum, (part.row_max for part in parts), state.row_max)
            rescale = logits.weights(state.row_max, row_max)
            out, row_sum = out * rescale, state.row_sum * rescale
            for split, part, part_out in zip(splits, parts, outs, strict=True):
                weight = jnp.where(split < count, part.row_sum * logits.weights(part.row_max, row_max), 0.0)
                out, row_sum = out + weight * part_out.astype(jnp.float32), row_sum + weight
            return out, SoftmaxState(row_max, row_sum)

        empty = logits.state_of_sinks(jnp.float32(-jnp.inf), is_valid)
        out, state = lax.fori_loop(0, _ceil_div(count, at_once), add_splits, (zeros, empty))
        return out * reciprocal(state.row_sum), state


Launches = Callable[[Inputs, Layout, Options], tuple[jax.Array, SoftmaxState]]  # to [rows, V or more], and [rows]


def run_kernels(launches: Launches, inputs: Inputs, layout: Layout, options: Options) -> tuple[jax.Array, jax.Array]:
    """The output and the lse. On an automatic mesh, XLA may split the heads, and the rows of a batch."""

    def on_shards(inputs: Inputs, layout: Layout, options: Options) -> tuple[jax.Array, jax.Array]:
        shape = inputs.q.shape[:3]
        out, state = launches(inputs, layout, options)
        return out[:, : options.value_dim].reshape(*shape, -1), options.logits.lse(state).reshape(shape)

    rows = "batch" if layout.cu_seqlens is None else "sequences"
    tokens = f"{rows} time heads"
    of_inputs = Inputs._make([tokens, rows if layout.page_table is None else "pages"])
    kernel = InferenceOnly("latent_attention", "flash_attention")
    return without_gradient(kernel, splittable(on_shards, (of_inputs, rows), tokens), options, inputs, layout)
