"""Inverts a chunk's unit lower triangle on one warpgroup, as `ut_transform.invert_unit_lower` does.

That is block Gauss-Jordan elimination in six levels, each A += off_diagonal_blocks(A) A. The operands are float16,
because bfloat16 would double the error of the rule's output.

A warp holds 16 rows of a tile, so a chunk is 4 x 4 blocks of 16 x 16. Products with blocks of zeros are left out:

    1. Levels 0 to 3 invert the four diagonal blocks, which are stacked as one 64 x 16 tile.
    2. One product multiplies each block row by the inverse of its diagonal block.
    3. Level 4 merges the blocks into two of 32 x 32, and level 5 merges those.

Each product needs the one before, so their latency bounds the speed. In steps 1 and 2 a warp needs only its own rows,
and multiplies them in its registers. Only the two levels of step 3 pass through shared memory and wgmma.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_attn.chunked.packing import CHUNK
from pallas_attn.chunked.ut_transform import off_diagonal_blocks
from pallas_attn.core.backend import Backend
from pallas_attn.gpu.mosaic import idioms
from pallas_attn.gpu.mosaic.warp_product import add_warp_products
from pallas_attn.gpu.refs import Ref

_BLOCK = 16
_BLOCKS = CHUNK // _BLOCK
_LEFT = CHUNK - _BLOCK  # the columns that have blocks below the diagonal
_HALF = CHUNK // 2

_ones_where = functools.partial(idioms.ones_where, dtype=jnp.float16)


def buffers_for(warpgroups: int) -> Ref:
    """Shared memory for the first columns of A, as the right operand of levels 4 and 5."""
    return idioms.tiles((warpgroups, CHUNK, _LEFT), jnp.float16, columns=_BLOCK)


def _block_column(tile: jax.Array, index: int) -> jax.Array:
    return tile[:, index * _BLOCK : (index + 1) * _BLOCK]


def _invert_diagonal_blocks(
    rounded: jax.Array, block_row: jax.Array, backend: Backend, rebuilds_masks: bool
) -> jax.Array:
    """The inverses of the four diagonal blocks, minus the identity, stacked as a 64 x 16 tile."""
    diagonal_blocks = (_block_column(rounded, index) * _ones_where(block_row == index) for index in range(_BLOCKS))
    own = functools.reduce(jnp.add, diagonal_blocks)
    stack = own.astype(jnp.float32)
    row, column = idioms.indices(_BLOCK)
    if rebuilds_masks:
        column = idioms.fresh_columns(_BLOCK)
    for level in range(_BLOCK.bit_length() - 1):
        if level:
            own = stack.astype(jnp.float16)
        merging = own * _ones_where(off_diagonal_blocks(row & (_BLOCK - 1), column, level))
        # A += off_diagonal_blocks(A) A, in each block
        stack = add_warp_products(stack, merging, own, backend)
    return stack


def _as_operand(tile: jax.Array, buffer: Ref) -> jax.Array:
    """Rounds a tile, and writes it to shared memory for all four warps."""
    rounded = tile.astype(jnp.float16)
    buffer[:, : tile.shape[1]] = rounded
    plgpu.commit_smem()
    return rounded


def invert_unit_lower(
    lower: jax.Array,
    buffer: Ref,
    backend: Backend,
    after_first_barrier: Callable[[], None] = lambda: None,
    *,
    rebuilds_masks: bool = False,
) -> jax.Array:
    """(I - lower)^-1 - I, for a strictly lower triangle. The warps must meet at a barrier between two calls.

    `after_first_barrier` is called once all four warps have entered, so it may overwrite what they read before.
    `rebuilds_masks` recomputes the masks in every call, for a kernel that has no registers to keep them in.
    """
    rounded = lax.optimization_barrier(idioms.narrow(lower, jnp.float16))
    block_row = idioms.fresh_warps(_BLOCK) if rebuilds_masks else idioms.indices(_BLOCK)[0] >> 4
    stack = _invert_diagonal_blocks(rounded, block_row, backend, rebuilds_masks)
    # A = (I + E) L, where E holds the stack on its diagonal. In the diagonal blocks that is E again.
    left = rounded[:, :_LEFT]
    left = add_warp_products(left.astype(jnp.float32), stack.astype(jnp.float16), left, backend)
    last = jnp.where(block_row == _BLOCKS - 1, stack, 0.0)

    operand = _as_operand(left, buffer)
    after_first_barrier()
    # A[1] += A[1, 0] A[0] and A[3] += A[3, 2] A[2], by blocks
    merges = []
    for index in 0, 2:
        below_diagonal = _block_column(operand, index) * _ones_where(block_row == index + 1)
        merges.append((below_diagonal, buffer.at[idioms.block(index, _BLOCK)]))
    left = idioms.add_products(left, *merges)

    plgpu.commit_smem()  # every warp's product has read the buffer
    operand = _as_operand(left[:, :_HALF], buffer)
    lower_left = operand * jnp.concatenate([_ones_where(block_row >= _BLOCKS // 2)] * 2, 1)
    # A[1] += A[1, 0] A[0], by halves
    first = idioms.add_products(left[:, :_HALF], (lower_left, buffer.at[pl.ds(0, _HALF), pl.ds(0, _HALF)]))
    return jnp.concatenate([first, left[:, _HALF:], last], 1)
