"""Copies tiles of token arrays, [batch, time, heads, dim], between memory and wgmma's layout, at any time and dim.

wgmma reads shared memory in tiles of 8 x 64, and Pallas copies into those only from an array of whole tiles. But one
such tile lies in memory just as its rows do. So a ragged array is copied one tile at a time, through a view of the
buffer that is not tiled. TMA then reads zeros past the array's edges, and writes nothing there.

JAX does not promise that two views of a buffer agree, so the GPU tests and the self-check hold ragged shapes.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Literal

import jax
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_attn.core.arrays import Tree, resize, round_up
from pallas_attn.core.backend import Backend
from pallas_attn.gpu.mosaic import idioms
from pallas_attn.gpu.mosaic.idioms import WIDTH
from pallas_attn.gpu.refs import Index, Ref

Reduction = Literal["add"] | None

CLUSTER = "cluster"  # the name of the axis along which a cluster's blocks lie

_TILE_ROWS = 8
_WARPS = 4  # in a warpgroup
_DIM_STEP = 8  # TMA's strides are multiples of 16 bytes


def operand(tokens: jax.Array, backend: Backend) -> jax.Array:
    """A token array as a kernel takes it, which on a GPU is unchanged if its dim is a multiple of 8.

    The interpreter has no second view of a buffer, and needs whole tiles.
    """
    _, time, _, dim = tokens.shape
    if backend.interpret:
        return resize(tokens, {1: round_up(time, _TILE_ROWS), 3: round_up(dim, WIDTH)})
    return resize(tokens, {3: round_up(dim, _DIM_STEP)})


def result(tokens: jax.Array, like: jax.Array) -> jax.Array:
    """Undoes `operand` for a result with the time and the dim of `like`."""
    return resize(tokens, {1: like.shape[1], 3: like.shape[3]})


def is_ragged(tokens: Ref) -> bool:
    _, time, _, dim = tokens.shape
    return time % _TILE_ROWS != 0 or dim % WIDTH != 0


def unaligned(tokens: Ref, backend: Backend) -> Ref:
    """Stands for a token array in `buffer_for` and `arrivals`, if its tiles may start at any token."""
    batch, time, heads, dim = tokens.shape
    return jax.ShapeDtypeStruct((batch, time if backend.interpret else 1, heads, dim), tokens.dtype)


def buffer_for(tokens: Ref, *shape: int, swizzled: int = WIDTH) -> Ref:
    """Shared memory, [..., rows, columns], for tiles of an array or of another with the same time and dim.

    In the kernel, TMA takes it as it comes, and all else takes `tiled(buffer)`. `swizzled` is the columns of one
    swizzle. With fewer than 64, a ragged array's buffer must be just that wide.
    """
    tiles = idioms.tiles(shape, tokens.dtype, swizzled)
    if not is_ragged(tokens):
        return tiles
    *leading, rows, columns = shape
    swizzle = plgpu.SwizzleTransform(2 * swizzled)  # type: ignore[abstract]
    if columns > WIDTH:  # else the tiles follow each other, as the rows of one strip do
        shape = *leading, rows // _TILE_ROWS, columns // WIDTH, _TILE_ROWS, WIDTH
    return idioms.RefUnion(tiles, plgpu.SMEM(shape, tokens.dtype, transforms=(swizzle,)))


@dataclasses.dataclass(frozen=True)
class Views:
    """A buffer for ragged tiles inside a kernel. Like a ref's, its leading axes are indexed through `at`."""

    tiled: Ref
    untiled: Ref

    @property
    def at(self) -> "Views":
        return self

    def __getitem__(self, index: Index | tuple[Index, ...]) -> "Views":
        return Views(self.tiled.at[index], self.untiled.at[index])


def tiled(buffers: Tree) -> Tree:
    """A pytree of buffers in the layout that wgmma and ordinary loads take."""
    return jax.tree.map(lambda ref: ref.tiled if isinstance(ref, Views) else ref, buffers, is_leaf=idioms.is_ref)


def arrivals(tokens: Ref | None, rows: int, columns: int) -> int:
    """How often `Tile.load` arrives on its barrier for a tile of this size. An array that is absent has no load."""
    if tokens is None:
        return 0
    return rows // _TILE_ROWS * (columns // WIDTH) if is_ragged(tokens) and columns > WIDTH else 1


@dataclasses.dataclass(frozen=True)
class Tile:
    """A tile of one head, as large as the buffer that it is copied from or to."""

    tokens: Ref
    row: Index
    first_token: Index
    head: Index
    first_column: Index = 0
    rows: jax.Array | None = None  # how many a store writes, if not all
    is_multicast: bool = False  # whether all blocks of the cluster load it, each a part for all of them

    def _view(self, first_row: Index, rows: int, first_column: int, columns: int) -> Ref:
        zero = 0 * self.row  # Pallas refuses a slice that passes the end if its start is a constant
        tokens = pl.ds(zero + self.first_token + first_row, rows)
        return self.tokens.at[self.row, tokens, self.head, pl.ds(zero + self.first_column + first_column, columns)]

    def _each_piece(self, buffer: Ref, copy: Callable[[Ref, Ref], None]) -> None:
        """Calls `copy(view of the array, view of the buffer)`."""
        rows, columns = tiled(buffer).shape
        if not isinstance(buffer, Views):
            place = self.row, pl.ds(self.first_token, rows), self.head, pl.ds(self.first_column, columns)
            copy(self.tokens.at[place], buffer)
            return

        if columns <= WIDTH:
            copy(self._view(0, rows, 0, columns), buffer.untiled)
            return

        # One warp would take longer to start all these copies than they take to run.
        @plgpu.warp_map
        def _(warp: jax.Array) -> None:
            for first in range(0, rows // _TILE_ROWS, _WARPS):
                for strip in range(columns // WIDTH):
                    piece = self._view((first + warp) * _TILE_ROWS, _TILE_ROWS, strip * WIDTH, WIDTH)
                    copy(piece, buffer.untiled.at[first + warp, strip])

    def _first_rows(self, buffer: Ref, copy: Callable[[Ref, Ref], None]) -> None:
        """`_each_piece` for the first `rows`. A box of TMA has a fixed size, so they go 8 at a time and then singly."""
        assert self.rows is not None
        columns = tiled(buffer).shape[1]

        def copy_rows(first: jax.Array, count: int) -> None:
            for strip in range(columns // WIDTH):
                if not isinstance(buffer, Views):  # in the interpreter
                    piece = buffer.at[pl.ds(first, count), idioms.block(strip)]
                elif columns == WIDTH:
                    piece = buffer.untiled.at[pl.ds(first, count)]
                else:
                    piece = buffer.untiled.at[
                        lax.div(first, _TILE_ROWS), strip, pl.ds(lax.rem(first, _TILE_ROWS), count)
                    ]
                copy(self._view(first, count, strip * WIDTH, WIDTH), piece)

        whole = lax.div(self.rows, _TILE_ROWS)
        pl.loop(0, whole)(lambda index: copy_rows(index * _TILE_ROWS, _TILE_ROWS))
        pl.loop(whole * _TILE_ROWS, self.rows)(lambda first: copy_rows(first, 1))

    def load(self, buffer: Ref, barrier: Ref) -> None:
        copy = functools.partial(plgpu.copy_gmem_to_smem, collective_axes=CLUSTER if self.is_multicast else None)
        self._each_piece(buffer, lambda array, buffer: copy(array, buffer, barrier))

    def store(self, buffer: Ref, reduction: Reduction = None) -> None:
        def copy(array: Ref, buffer: Ref) -> None:
            plgpu.copy_smem_to_gmem(buffer, array, commit_group=False, reduction_op=reduction)

        if self.rows is None:
            self._each_piece(buffer, copy)
        else:
            is_whole = self.rows == tiled(buffer).shape[0]
            lax.cond(is_whole, lambda: self._each_piece(buffer, copy), lambda: self._first_rows(buffer, copy))
        plgpu.commit_smem_to_gmem_group()
