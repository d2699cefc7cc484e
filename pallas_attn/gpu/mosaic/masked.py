"""Moves 64 consecutive rows of an array between global memory and registers, of which only the first may exist.

These are for gates, which TMA cannot take: one head's scalar gates are strided, and a tile of float32 gates has no room
in shared memory. Pallas has no masked access on Hopper, so they are written in Mosaic's own operations.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, memref, vector

from pallas_attn.core.arrays import round_up
from pallas_attn.core.backend import Backend
from pallas_attn.gpu.mosaic.gather import READ_ONLY
from pallas_attn.gpu.mosaic.idioms import PER_ROW, TILE, WIDTH
from pallas_attn.gpu.refs import Index, Ref

_STRIP = 8  # In wgmma's layout, a thread has two adjacent columns of every 8, in two rows that are 8 apart.
_SCALAR = plgpu.Layout.WG_SPLAT(())


def load_rows(array: Ref, start: Index, backend: Backend) -> jax.Array:
    """64 rows of a float32 vector or matrix, from `start` on. A row past the end reads the last one.

    A matrix has a multiple of 8 columns, and is padded with zeros to a multiple of 64.
    """
    length, *columns = array.shape
    shape = WIDTH, *(round_up(size, WIDTH) for size in columns)
    if backend.interpret:
        rows = array[...][jnp.minimum(start + jnp.arange(WIDTH), length - 1)]
        return jnp.pad(rows, [(0, wanted - size) for wanted, size in zip(shape, rows.shape, strict=True)])
    layout = TILE if columns else PER_ROW

    @plgpu.inline_mgpu(
        arg_types=(READ_ONLY, _SCALAR), return_type=plgpu.ShapeDtypeStruct(shape, jnp.dtype(jnp.float32), layout=layout)
    )
    def load(context: mgpu.LaunchContext, ref: ir.Value, start: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        kind = ir.VectorType.get((2 if columns else 1,), ir.F32Type.get())
        registers = np.empty(layout.to_mgpu().registers_shape(shape), object)
        by_strip = registers.reshape(-1, 2)
        by_strip.fill(vector.broadcast(kind, mgpu.c(0.0, ir.F32Type.get())))
        for half, own in enumerate(_own_rows()):
            row = arith.minsi(arith.addi(start.registers.item(), own), _int32(length - 1))
            first = utils.memref_ptr(mgpu.memref_slice(ref, _index(row)))
            if columns:
                first = utils.getelementptr(first, [_own_column()], ir.F32Type.get())
            for strip in range(columns[0] // _STRIP if columns else 1):
                by_strip[strip, half] = llvm.load(kind, utils.getelementptr(first, [strip * _STRIP], ir.F32Type.get()))
        return mgpu.FragmentedArray(_registers=registers, _layout=layout.to_mgpu(), _is_signed=None)

    return load(array, jnp.int32(start))


def store_rows(array: Ref, start: Index, count: Index, values: jax.Array, backend: Backend) -> None:
    """`array[start : start + count] = values[:count]`, for a vector."""
    if backend.interpret:
        pl.loop(0, count)(lambda row: array.__setitem__(start + row, values[row]))
        return

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), _SCALAR, _SCALAR, PER_ROW))
    def store(context: mgpu.LaunchContext, ref: ir.Value, *arguments: mgpu.FragmentedArray) -> None:
        start, count, values = arguments
        for row, register in zip(_own_rows(), values.registers.flat, strict=True):
            with utils.when(arith.andi(_is_below(row, count), _is_below(_own_column(), 1))):
                memref.store(vector.extract(register, [], [0]), ref, [_index(arith.addi(start.registers.item(), row))])

    store(array, jnp.int32(start), jnp.int32(count), plgpu.layout_cast(values, PER_ROW))


def store_transposed(array: Ref, start: Index, count: Index, column: Index, tile: jax.Array, backend: Backend) -> None:
    """`array[start : start + count, column : column + 64] = tile.T[:count]`, as far as the array has such columns."""
    if backend.interpret:

        def store_row(first: int, row: jax.Array) -> None:
            size = min(WIDTH, array.shape[1] - first)
            array[start + row, pl.ds(first, size)] = lax.dynamic_index_in_dim(tile, row, 1, keepdims=False)[:size]

        for first in range(0, array.shape[1], WIDTH):
            pl.loop(0, jnp.where(column == first, count, 0))(functools.partial(store_row, first))
        return

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), _SCALAR, _SCALAR, _SCALAR, TILE))
    def store(context: mgpu.LaunchContext, ref: ir.Value, *arguments: mgpu.FragmentedArray) -> None:
        start, count, column, tile = arguments
        (stride, _), _ = ir.MemRefType(ref.type).get_strides_and_offset()
        first_row = utils.memref_ptr(mgpu.memref_slice(ref, _index(arith.addi(start.registers.item(), _own_column()))))
        for half, own in enumerate(_own_rows()):
            place = arith.addi(column.registers.item(), own)
            first = utils.getelementptr(first_row, [place], tile.mlir_dtype)
            limit = arith.subi(count.registers.item(), _own_column())
            limit = arith.select(_is_below(place, array.shape[1]), limit, _int32(0))
            for strip, pair in enumerate(tile.registers.reshape(-1, 2)[:, half]):
                for index in range(2):
                    offset = strip * _STRIP + index
                    with utils.when(_is_below(_int32(offset), limit)):
                        address = utils.getelementptr(first, [offset * stride], tile.mlir_dtype)
                        llvm.store(vector.extract(pair, [], [index]), address)

    store(array, jnp.int32(start), jnp.int32(count), jnp.int32(column), plgpu.layout_cast(tile, TILE))


def _int32(value: int) -> ir.Value:
    return mgpu.c(value, ir.IntegerType.get_signless(32))


def _index(value: ir.Value) -> ir.Value:
    return arith.index_cast(ir.IndexType.get(), value)


def _is_below(value: ir.Value, limit: ir.Value | mgpu.FragmentedArray | int) -> ir.Value:
    if isinstance(limit, mgpu.FragmentedArray):
        limit = limit.registers.item()
    return arith.cmpi(arith.CmpIPredicate.slt, value, _int32(limit) if isinstance(limit, int) else limit)


def _bits(shift: int, mask: int) -> ir.Value:
    """Some bits of the thread's index."""
    return arith.andi(arith.shrui(mgpu.thread_idx(), _int32(shift)), _int32(mask))


def _own_rows() -> list[ir.Value]:
    """A warp has 16 rows of a tile, and four adjacent threads share two of those."""
    first = arith.addi(arith.muli(_bits(5, 3), _int32(16)), _bits(2, 7))
    return [first, arith.addi(first, _int32(_STRIP))]


def _own_column() -> ir.Value:
    """The thread's first column in each strip."""
    return arith.muli(_bits(0, 3), _int32(2))
