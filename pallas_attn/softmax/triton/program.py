"""What the Triton kernels share: the choice of tile sizes, and one program's loads, masks and loop over tiles.

A program keeps a tile of one side resident, and streams the other side past it (see `work.py`).

A tile of one head is a list of strips of its columns. With mma.sync, Triton gives each warp whole rows only if a
product's result is at least as tall as it is wide. Otherwise P passes through shared memory, and each row's sum crosses
the warps. So a head above 128 is cut into square strips there. Any other tile is one strip.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_attn.core.arrays import Tree, ceil_div, keep, power_of_two
from pallas_attn.core.backend import Backend
from pallas_attn.core.matmul import Matmul, kernel_matmul
from pallas_attn.gpu.refs import Index, Ref, block
from pallas_attn.gpu.triton import idioms
from pallas_attn.gpu.triton.float8 import from_e4m3
from pallas_attn.gpu.triton.idioms import flushed_exp2, has_large_shared_memory
from pallas_attn.gpu.triton.launch import TritonConfig, launch
from pallas_attn.softmax.algebra import Logits, Options, Statistics
from pallas_attn.softmax.work import Side, TileCoords, Work

_PRESETS = lax.DotAlgorithmPreset
_WARP_ROWS = 16  # the rows of one mma.sync

Extra = TypeVar("Extra")
Results = TypeVar("Results")

Strips = list[jax.Array]
Sizes = tuple[int, int, int, int]  # resident tokens, streamed tokens, warps, stages
# The key is (bytes of an element, head dim). The value is for a GPU with large shared memory, and for any other.
ConfigTable = dict[tuple[int, int], tuple[Sizes, Sizes]]


@dataclasses.dataclass(frozen=True)
class Config:
    dot: Matmul
    logits: Logits
    resident: int  # the tokens in a program's resident tile
    streamed: int  # the tokens in each streamed tile
    strip: int  # the most columns in a strip
    schedule: TritonConfig
    interpret: bool

    def strips_of(self, ref: Ref) -> list[pl.Slice]:
        """The strips' columns. Each is as wide as a power of two, so the last may pass the head dim."""
        width = min(self.strip, power_of_two(ref.shape[3]))
        return [pl.ds(number * width, width) for number in range(ceil_div(ref.shape[3], width))]

    def add_product(self, total: Strips, left: jax.Array, right: Strips) -> Strips:
        return [part + self.dot(left, strip) for part, strip in zip(total, right, strict=True)]

    def round(self, tile: jax.Array) -> jax.Array:
        """The tile in float32, but rounded to as many bits as a product keeps of it.

        Adding a large multiple of itself pushes a value's low bits out, in two multiply-adds. A cast to 16 bits and
        back would be compiled to one slow conversion for each entry, which competes with the exponentials.
        """
        if self.dot.dtype == jnp.float32:
            return tile
        large = tile * 2.0 ** (jnp.finfo(jnp.float32).nmant - jnp.finfo(self.dot.dtype).nmant)
        return (large + tile) - large


def choose_config(table: ConfigTable, work: Work, options: Options, on_mma: Mapping[int, Sizes]) -> Config:
    """`on_mma` has the 16-bit sizes for mma.sync, by head dim. Above 128, they need sm_80's shared memory."""
    backend = options.backend
    dtype = work.q.dtype
    head_dim = power_of_two(max(work.head_dims), least=64)
    roomy, tight = table[dtype.itemsize, head_dim]
    is_tight = not has_large_shared_memory(backend) or (dtype.itemsize == 4 and backend.device.capability == 80)
    sizes = tight if is_tight else roomy
    is_on_mma = dtype.itemsize == 2 and not idioms.has_wgmma(backend)
    if is_on_mma and (head_dim <= 128 or not is_tight):
        sizes = on_mma.get(head_dim, sizes)
    resident, streamed, warps, stages = sizes
    if is_on_mma and head_dim > 128 and work.k.dtype.itemsize == 1:  # keys in FP8 are widened in registers
        streamed = min(streamed, 32)
    if work.bias is not None or work.mask is not None:  # their tiles need shared memory too
        most_streamed = 16 if is_tight and head_dim > 128 else 32
        resident, streamed, warps, stages = min(resident, 64), min(streamed, most_streamed), 4, min(stages, 2)
    if dtype.itemsize == 4 and backend.precision is lax.Precision.HIGHEST:  # no tensor cores, so many registers
        resident, streamed, warps, stages = 16, 16, 4, 1
    if power_of_two(work.resident_tokens) < resident:
        resident, warps = power_of_two(work.resident_tokens), 4

    logits = options.logits if backend.interpret else dataclasses.replace(options.logits, exp2=flushed_exp2)
    dot = kernel_matmul(backend, dtype)
    if dot.precision is _PRESETS.TF32_TF32_F32_X3 and not is_tight:
        # Six bfloat16 products are as exact as three TF32 ones. Their operands are smaller and need no transposed copy.
        dot = Matmul(dtype, _PRESETS.BF16_BF16_F32_X6)
    strip = resident if is_on_mma and head_dim > 128 and resident >= _WARP_ROWS * warps else head_dim
    return Config(dot, logits, resident, streamed, strip, TritonConfig(warps, stages), backend.interpret)


def tiled_work(work: Work, config: Config) -> Work:
    """Prepares the arrays for a launch. Loads are masked by the segment ids, so `real_streamed` is not needed."""
    # Triton has no type for e4m3 before sm_89, so the kernels take its bits.
    streamed = jax.tree.map(lambda x: x.view(jnp.uint8) if x.dtype.itemsize == 1 else x, work.streamed)
    return dataclasses.replace(work.in_tiles(config.resident, config.streamed), streamed=streamed, real_streamed=None)


def _count_programs(work: Work, config: Config, backend: Backend) -> int:
    """A ragged batch may have far fewer jobs than it has room for, and even an idle program takes time. So it gets a
    program for each tile, and those take the further jobs in turn."""
    blocks = work.blocks(config.resident)
    if not work.is_ragged:
        return blocks
    return min(blocks, max(dataclasses.replace(work, ragged=None).blocks(config.resident), 4 * backend.device.cores))


def _strip_mask(ref: Ref, columns: pl.Slice, valid: jax.Array | None) -> jax.Array | None:
    mask = None if valid is None else valid[:, None]
    if columns.start + columns.size <= ref.shape[3]:
        return mask
    exists = lax.iota(jnp.int32, int(columns.size))[None] < ref.shape[3] - columns.start
    return exists if mask is None else mask & exists


def _head_view(
    row: jax.Array, tokens: pl.Slice, head: jax.Array, valid: jax.Array | None, ref: Ref, columns: pl.Slice
) -> tuple[Ref, jax.Array | None]:
    """A strip of one head, and the mask of its entries that exist and are valid."""
    traced = pl.ds(0 * row + columns.start, columns.size)  # Pallas refuses a static slice past the end
    return ref.at[row, tokens, head, traced], _strip_mask(ref, columns, valid)


def _pool_view(
    pages: jax.Array, offsets: jax.Array, head: jax.Array, valid: jax.Array | None, pool: Ref, columns: pl.Slice
) -> tuple[Ref, jax.Array | None]:
    """`_head_view` for tokens that each have a page and an offset."""
    # The interpreter's masked load takes no slice beside vectors of indices.
    indices = idioms.count(columns)[None]
    return pool.at[pages[:, None], offsets[:, None], head, indices], _strip_mask(pool, columns, valid)


def logits_view(ref: Ref, row: jax.Array, head: jax.Array, queries: pl.Slice, keys: pl.Slice) -> tuple[Ref, jax.Array]:
    """A tile of a mask or a bias, and which of its entries exist. An axis that broadcasts keeps its size of 1."""
    zero = 0 * row  # the interpreter's masked accesses take no Python int
    batch_size, head_count, query_count, key_count = ref.shape
    row = zero if batch_size == 1 else row
    head = zero if head_count == 1 else head
    queries = pl.ds(zero, 1) if query_count == 1 else queries
    keys = pl.ds(zero, 1) if key_count == 1 else keys
    exists = idioms.inside(queries, query_count)[:, None] & idioms.inside(keys, key_count)[None]
    return ref.at[row, head, queries, keys], exists


def launch_jobs(
    body: Callable[["Program", Extra, Results], None],
    name: str,
    work: Work,
    extra: Extra,
    results: Results,
    config: Config,
    backend: Backend,
) -> Results:
    """Runs `body(program, extra_refs, result_refs)` for each resident tile."""
    programs = _count_programs(work, config, backend)

    def kernel(inputs: tuple[Work, Extra], results: Results) -> None:
        work, extra = inputs
        own = pl.program_id(0)
        busy = work.busy_blocks(config.resident)

        def run(turn: Index, _: None) -> None:
            body(Program(work, config, work.coords_of(own + turn * programs, config.resident)), extra, results)

        if isinstance(busy, int):
            run(0, None)
        else:
            lax.fori_loop(0, lax.div(busy - own + (programs - 1), programs), run, None)

    return launch(kernel, name, (tiled_work(work, config), extra), results, (programs,), config.schedule, backend)


class Program:
    """One resident tile of one sequence. Padding and other sequences load as 0, whatever the array holds there."""

    def __init__(self, work: Work, config: Config, coords: TileCoords) -> None:
        self.work = work
        self.config = config
        self.coords = coords
        self.row = coords.streamed_row
        self.tokens = block(coords.tile, config.resident)
        self.visible = self.work.visible_at(
            coords, read=lambda ref: ref[coords.row, self.tokens], indices=lambda: idioms.count(self.tokens)
        )
        self.tile_range = self.work.tile_range_at(coords, config.resident, config.streamed)
        sees = self.visible.start < self.visible.stop
        self.last_stop = keep(sees, self.visible.stop, 0).max()
        self.first_start = jnp.where(sees, self.visible.start, self.last_stop).min()

    def _load(self, view: Callable[[Ref, pl.Slice], tuple[Ref, jax.Array | None]], ref: Ref) -> Strips:
        strips = (idioms.load(*view(ref, columns)) for columns in self.config.strips_of(ref))
        dtype, interpret = self.config.dot.dtype, self.config.interpret
        return [from_e4m3(x, dtype, interpret=interpret) if x.dtype == jnp.uint8 else x for x in strips]

    def load_like_resident(self, ref: Ref) -> Strips:
        row, head = self.coords.resident_at
        sees = self.visible.start < self.visible.stop
        return self._load(functools.partial(_head_view, row, self.tokens, head, sees), ref)

    def load_resident(self) -> Side:
        return jax.tree.map(self.load_like_resident, self.work.resident)

    def gather_keys(self, key_head: jax.Array, keys: jax.Array) -> Strips:
        """One key for each resident query, or zeros where its index is negative."""
        rows = jnp.broadcast_to(self.row, keys.shape)
        return self._load(functools.partial(_pool_view, rows, jnp.maximum(keys, 0), key_head, keys >= 0), self.work.k)

    def _is_own(self) -> jax.Array:
        start, stop = self.work.own_range(self.coords)
        inside = idioms.inside(self.tokens, stop)
        return inside & (idioms.count(self.tokens) >= start) if self.work.is_ragged else inside

    def store_result(self, ref: Ref, tile: Strips) -> None:
        row, head = self.coords.result_at
        for columns, strip in zip(self.config.strips_of(ref), tile, strict=True):
            view, mask = _head_view(row, self.tokens, head, self._is_own(), ref, columns)
            idioms.store(view, strip, mask)

    def store_vector(self, ref: Ref, vector: jax.Array) -> None:
        """Stores a value for each resident query, in a [batch, heads, queries] array of whole tiles."""
        mask = self._is_own() if self.work.is_ragged else None
        idioms.store(ref.at[*self.coords.result_at, self.tokens], vector, mask=mask)

    def zeros(self, ref: Ref) -> Strips:
        """The initial value of an accumulator for the resident tile of `ref`."""
        return [jnp.zeros((self.config.resident, columns.size), jnp.float32) for columns in self.config.strips_of(ref)]

    def _may_read(self, tokens: pl.Slice) -> jax.Array:
        """Which tokens of a partial tile are safe to read. Freed pages and other sequences may lie before them."""
        valid = idioms.inside(tokens, self.last_stop)
        if self.work.pages is not None or self.work.is_ragged:
            valid &= idioms.count(tokens) >= self.first_start
        if self.visible.streamed_ids is not None:
            valid &= self.visible.streamed_ids[self.row, tokens] != 0
        return valid

    def load_streamed(self, head: jax.Array, tokens: pl.Slice, is_partial: bool) -> Side:
        valid = self._may_read(tokens) if is_partial else None
        pages = self.work.pages
        if pages is None:
            view = functools.partial(_head_view, self.row, tokens, head, valid)
        elif self.work.k.shape[1] % self.config.streamed == 0:  # the tile lies in one page, and needs no gather
            page, offset = pages.locate(self.work.k, self.row, jnp.asarray(tokens.start))
            view = functools.partial(_head_view, page, pl.ds(offset, self.config.streamed), head, valid)
        else:
            places = pages.locate(self.work.k, self.row, idioms.count(tokens))
            view = functools.partial(_pool_view, *places, head, valid)
        return Side(*(self._load(view, ref) for ref in self.work.streamed))

    def _load_like_scores(self, ref: Ref, head: jax.Array, tokens: pl.Slice) -> jax.Array | None:
        if ref is None:
            return None
        if self.work.keys_are_resident:
            return idioms.load(*logits_view(ref, self.coords.row, head, tokens, self.tokens)).T
        return idioms.load(*logits_view(ref, self.coords.row, head, self.tokens, tokens))

    def scores(
        self, resident: Side, streamed: Side, head: jax.Array, tokens: pl.Slice, is_partial: bool
    ) -> tuple[jax.Array, jax.Array | None]:
        """A query head's masked scores, with the resident tokens in the rows, and the soft cap's slope."""
        bias = self._load_like_scores(self.work.bias, head, tokens)
        # S = Q K^T, or S^T = K Q^T
        scores, slope = self.config.logits.scores(self.config.dot.of_rows(resident.q_or_k, streamed.q_or_k), bias)
        if not is_partial:
            return scores, slope
        visible = self.visible.map(lambda vector: vector[:, None], lambda ref: ref[self.row, tokens][None])
        is_seen = visible.contains(idioms.count(tokens)[None], idioms.count(self.tokens)[:, None])
        mask = self._load_like_scores(self.work.mask, head, tokens)
        return keep(is_seen if mask is None else is_seen & mask, scores, -jnp.inf), slope

    def resident_statistics(self) -> Statistics:
        """The lse and delta of the resident queries, shaped to broadcast with the scores."""
        valid = self._is_own() if self.work.is_ragged else None
        at = self.coords.row, self.coords.head, self.tokens
        return jax.tree.map(lambda ref: idioms.load_rows(ref.at[at], valid)[:, None], self.work.statistics)

    def streamed_statistics(self, head: jax.Array, queries: pl.Slice, is_partial: bool) -> Statistics:
        """The same for streamed queries."""
        valid = self._may_read(queries) if self.work.is_ragged and is_partial else None
        at = self.row, head, queries
        return jax.tree.map(lambda ref: idioms.load_rows(ref.at[at], valid)[None], self.work.statistics)

    def over_tiles(self, step: Callable[[bool, pl.Slice, Tree], Tree], carry: Tree) -> Tree:
        """Calls `step(is_partial, tokens, carry)` on each full streamed tile, and then on each partial one."""
        tile_range = self.tile_range
        full_tiles = tile_range.full_stop - tile_range.full_start

        def visit(is_partial: bool, index: jax.Array, carry: Tree) -> Tree:
            if is_partial:  # partial tiles lie on both sides of the full ones, so the index skips those
                index = jnp.where(index < tile_range.full_start, index, index + full_tiles)
            return step(is_partial, block(self.work.streamed_tile_at(self.coords, index), self.config.streamed), carry)

        carry = lax.fori_loop(tile_range.full_start, tile_range.full_stop, functools.partial(visit, False), carry)
        return lax.fori_loop(tile_range.start, tile_range.stop - full_tiles, functools.partial(visit, True), carry)
