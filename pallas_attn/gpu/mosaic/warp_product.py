"""A matrix product within each warp, on registers alone.

wgmma reads its right operand from shared memory, so a chain of small products pays for a store, a fence and a barrier
in every link. The older instruction mma.sync takes both operands from one warp's registers. Its left operand and its
result lie there as wgmma's do, and `movmatrix` turns each block of 8 x 8 into a part of its right operand.

Pallas offers neither instruction on wgmma's layout, so this is written in Mosaic's own operations.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm, vector

from pallas_attn.core.arrays import chunked
from pallas_attn.core.backend import Backend
from pallas_attn.gpu.mosaic.idioms import TILE

ROWS = 16  # of a tile, that one warp holds

_TRANSPOSE = "movmatrix.sync.aligned.m8n8.trans.b16 $0, $1;"
_MULTIPLY = "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {$0,$1,$2,$3},{$4,$5,$6,$7},{$8,$9},{$10,$11,$12,$13};"


def add_warp_products(total: jax.Array, left: jax.Array, right: jax.Array, backend: Backend) -> jax.Array:
    """total + left right, for each 16 rows of the three tiles. `left` is [64, 16], and both operands are float16."""
    if backend.interpret:
        blocks = (chunked(tile.astype(jnp.float32), ROWS) for tile in (left, right))
        return total + jnp.matmul(*blocks, precision="highest").reshape(total.shape)

    result = plgpu.ShapeDtypeStruct(total.shape, total.dtype, layout=TILE)

    @plgpu.inline_mgpu(arg_types=(TILE,) * 3, return_type=result)
    def multiply(context: mgpu.LaunchContext, *tiles: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        # Each tile's registers are [strip of 8 columns, upper or lower 8 rows], and each holds two adjacent columns.
        totals, lefts, rights = (tile.registers.reshape(-1, 2) for tile in tiles)
        registers = np.empty_like(totals)
        for strip in range(len(totals)):
            registers[strip] = _add_strip(totals[strip], lefts, rights[strip])
        return mgpu.FragmentedArray(
            _registers=registers.reshape(tiles[0].registers.shape), _layout=tiles[0].layout, _is_signed=None
        )

    return multiply(*(plgpu.layout_cast(tile, TILE) for tile in (total, left, right)))


def _add_strip(total: np.ndarray, left: np.ndarray, right: np.ndarray) -> list[ir.Value]:
    """One mma.sync, which gives 8 columns of the result."""
    word, float32 = ir.IntegerType.get_signless(32), ir.F32Type.get()
    # All threads of the warp must run these together, so the compiler may not move them into a branch.
    instruction = functools.partial(llvm.inline_asm, has_side_effects=True)
    operands = [utils.bitcast(pair, word) for pair in left.flat]
    operands += [instruction(word, [utils.bitcast(pair, word)], _TRANSPOSE, "=r,r") for pair in right]
    operands += [vector.extract(pair, [], [index]) for pair in total for index in range(2)]
    constraints = ",".join(["=f"] * 4 + ["r"] * 6 + ["f"] * 4)
    sums = instruction(llvm.StructType.get_literal([float32] * 4), operands, _MULTIPLY, constraints)
    entries = [llvm.extractvalue(float32, sums, [index]) for index in range(4)]
    return [vector.from_elements(total[0].type, pair) for pair in (entries[:2], entries[2:])]
