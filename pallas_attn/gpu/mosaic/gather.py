"""Moves any 64 rows of a matrix between global memory and registers, and takes single values from a tile.

Pallas has no gather or scatter on Hopper, where TMA copies only boxes. So these are written in Mosaic's own operations,
through `inline_mgpu`.

In wgmma's layout four adjacent threads share a row, and each holds one 32-bit word of every 8 columns. Loading single
words would take four times the requests, so each thread loads 8 whole columns and the four then exchange words.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, vector

from pallas_attn.core.arrays import round_up
from pallas_attn.core.backend import Backend
from pallas_attn.gpu.mosaic.idioms import PER_ROW, TILE, WIDTH
from pallas_attn.gpu.refs import Ref

_THREADS_PER_ROW = 4
_VECTOR = 8  # the 16-bit columns in one load of 16 bytes
# jax 0.12 added the flag, and refuses a kernel that may write to its inputs.
READ_ONLY = plgpu.RefType(write=False) if hasattr(plgpu.RefType, "write") else plgpu.RefType()


def gather_rows(matrix: Ref, rows: jax.Array, backend: Backend, *, in_order: bool = True) -> jax.Array:
    """`matrix[rows]`, padded with zeros to a multiple of 64 columns. An index out of range reads the nearest row.

    `matrix` has a 16-bit dtype and a multiple of 8 columns. Without `in_order` the exchange is skipped, which permutes
    the columns. The permutation is always the same, so it does not affect the dot products of two such tiles' rows.
    """
    length, dim = matrix.shape
    shape = WIDTH, round_up(dim, WIDTH)
    rows = jnp.clip(rows, 0, length - 1)
    if backend.interpret:
        return jnp.pad(matrix[...][rows], [(0, 0), (0, shape[1] - dim)])

    result = plgpu.ShapeDtypeStruct(shape, matrix.dtype, layout=TILE)

    @plgpu.inline_mgpu(arg_types=(READ_ONLY, PER_ROW), return_type=result)
    def gather(context: mgpu.LaunchContext, ref: ir.Value, rows: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        pair = ir.VectorType.get((2,), ir.MemRefType(ref.type).element_type)
        registers = np.empty((shape[1] // _VECTOR, 2), object)  # a thread has a word in each strip of its two rows
        for half, row in enumerate(rows.registers.flat):
            index = arith.index_cast(ir.IndexType.get(), vector.extract(row, [], [0]))
            start = utils.memref_ptr(mgpu.memref_slice(ref, index))
            for strip in range(0, len(registers), _THREADS_PER_ROW):
                words = _load_strip(start, strip, dim // _VECTOR)
                for offset, word in enumerate(_transposed(words) if in_order else words):
                    registers[strip + offset, half] = utils.bitcast(word, pair)
        registers = registers.reshape(mgpu.WGMMA_LAYOUT.registers_shape(shape))
        return mgpu.FragmentedArray(_registers=registers, _layout=mgpu.WGMMA_LAYOUT, _is_signed=None)

    return gather(matrix, rows)


def scatter_rows(array: Ref, rows: jax.Array, values: jax.Array, backend: Backend) -> None:
    """`array[rows] = values`, for a tile or a vector of 64 rows. A negative index is skipped.

    The other rows must exist. A matrix has a multiple of 8 columns. The tile's columns past those are dropped.
    """
    if backend.interpret:
        values = values[:, : array.shape[1]] if values.ndim == 2 else values

        @pl.loop(0, WIDTH)
        def _(index: jax.Array) -> None:
            @pl.when(rows[index] >= 0)
            def _() -> None:
                array[rows[index]] = values[index]

        return
    is_tile = values.ndim == 2

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), PER_ROW, TILE if is_tile else PER_ROW))
    def scatter(
        context: mgpu.LaunchContext, ref: ir.Value, rows: mgpu.FragmentedArray, values: mgpu.FragmentedArray
    ) -> None:
        registers = values.registers.reshape(-1, 2)  # a thread has a register in each strip of its two rows
        for half, register in enumerate(rows.registers.flat):
            row = vector.extract(register, [], [0])
            is_stored = arith.cmpi(arith.CmpIPredicate.sge, row, _int32(0))
            start = utils.memref_ptr(mgpu.memref_slice(ref, arith.index_cast(ir.IndexType.get(), row)))
            if is_tile:
                _store_row(start, list(registers[:, half]), array.shape[1] // _VECTOR, is_stored)
            else:
                with utils.when(arith.andi(is_stored, arith.cmpi(arith.CmpIPredicate.eq, _place_in_row(), _int32(0)))):
                    llvm.store(registers[0, half], start)

    scatter(array, rows, plgpu.layout_cast(values, TILE if is_tile else PER_ROW))


def in_any_row_of_warp(condition: jax.Array, backend: Backend) -> jax.Array:
    """Whether a vector is true in any of the warp's 16 rows. The result is a scalar, but it differs between warps.

    So a branch on it may hold no wgmma and no barrier, and must not change the rows in which the vector is false.
    """
    if backend.interpret:
        return condition.any()
    scalar = plgpu.ShapeDtypeStruct((), jnp.dtype(jnp.int32), layout=plgpu.Layout.WG_SPLAT(()))

    @plgpu.inline_mgpu(arg_types=(PER_ROW,), return_type=scalar)
    def vote(context: mgpu.LaunchContext, flags: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        either = arith.ori(*(vector.extract(register, [], [0]) for register in flags.registers.flat))
        is_set = arith.cmpi(arith.CmpIPredicate.ne, either, _int32(0))
        in_any = llvm.inline_asm(is_set.type, [is_set], "vote.sync.any.pred $0, $1, -1;", "=b,b", has_side_effects=True)
        return mgpu.FragmentedArray.splat(arith.extui(either.type, in_any), (), is_signed=True)

    return vote(condition.astype(jnp.int32)) != 0


def any_column(tile: jax.Array, backend: Backend) -> jax.Array:
    """One value from each row of a float32 tile whose 8 columns are equal.

    Each thread takes one that it holds already, where a reduction over the row would shuffle between threads.
    """
    if backend.interpret:
        return tile.max(1)

    @plgpu.inline_mgpu(arg_types=(TILE,), return_type=plgpu.ShapeDtypeStruct((WIDTH,), tile.dtype, layout=PER_ROW))
    def take(context: mgpu.LaunchContext, tile: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        registers = np.empty(mgpu.WGMMA_ROW_LAYOUT.registers_shape((WIDTH,)), object)
        for half, pair in enumerate(tile.registers.flat):
            registers.flat[half] = utils.vector_slice(pair, slice(0, 1))
        return mgpu.FragmentedArray(_registers=registers, _layout=mgpu.WGMMA_ROW_LAYOUT, _is_signed=None)

    return take(plgpu.layout_cast(tile, TILE))


def _int32(value: int) -> ir.Value:
    return mgpu.c(value, ir.IntegerType.get_signless(32))


def _place_in_row() -> ir.Value:
    return arith.andi(mgpu.thread_idx(), _int32(_THREADS_PER_ROW - 1))


def _load_strip(row: ir.Value, first: int, strips: int) -> list[ir.Value]:
    """Thread t of a row's four loads strip `first + t`, as four words. They are zeros if the row has no such strip."""
    zero = _int32(0)
    if first >= strips:
        return [zero] * _THREADS_PER_ROW
    strip = arith.addi(_int32(first), _place_in_row())
    is_whole = first + _THREADS_PER_ROW <= strips
    words_type = ir.VectorType.get((4,), zero.type)
    address = utils.getelementptr(row, [strip if is_whole else arith.minsi(strip, _int32(strips - 1))], words_type)
    loaded = llvm.load(words_type, address)
    words = [vector.extract(loaded, [], [index]) for index in range(4)]
    exists = arith.cmpi(arith.CmpIPredicate.slt, strip, _int32(strips))
    return words if is_whole else [arith.select(exists, word, zero) for word in words]


def _store_row(row: ir.Value, pairs: list[ir.Value], strips: int, is_stored: ir.Value) -> None:
    """Stores the first `strips` strips of a row, given the thread's pair of columns in each."""
    if utils.bitwidth(pairs[0].type) == 64:  # in float32, the four threads' pairs already fill a sector of 32 bytes
        with utils.when(is_stored):
            for strip, pair in enumerate(pairs[:strips]):
                place = arith.addi(_int32(strip * _THREADS_PER_ROW), _place_in_row())
                llvm.store(pair, utils.getelementptr(row, [place], pair.type))
        return
    word_type = ir.IntegerType.get_signless(32)
    words_type = ir.VectorType.get((4,), word_type)
    firsts = range(0, strips, _THREADS_PER_ROW)
    words = [utils.bitcast(pair, word_type) for pair in pairs]
    exchanged = [_transposed(words[first : first + _THREADS_PER_ROW]) for first in firsts]
    with utils.when(is_stored):
        for first, own in zip(firsts, exchanged, strict=True):
            strip = arith.addi(_int32(first), _place_in_row())
            with utils.when(arith.cmpi(arith.CmpIPredicate.slt, strip, _int32(strips))):
                llvm.store(vector.from_elements(words_type, own), utils.getelementptr(row, [strip], words_type))


def _transposed(words: list[ir.Value]) -> list[ir.Value]:
    """Word j of thread t becomes word t of thread j, by swapping first bit 0 and then bit 1 of j and t."""
    words = list(words)
    for bit in 1, 2:
        has_bit = arith.cmpi(arith.CmpIPredicate.ne, arith.andi(mgpu.thread_idx(), _int32(bit)), _int32(0))
        for low in 0, 3 - bit:
            high = low + bit
            received = utils.shfl_bfly(arith.select(has_bit, words[low], words[high]), bit)
            words[low] = arith.select(has_bit, received, words[low])
            words[high] = arith.select(has_bit, words[high], received)
    return words
