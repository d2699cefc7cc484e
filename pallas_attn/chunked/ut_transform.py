"""The delta rule's UT transform, and what else is the same for a gate for each head and for each key channel."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from pallas_attn.core.arrays import indices, keep
from pallas_attn.core.matmul import Matmul

L2NORM_EPSILON = 1e-6


def off_diagonal_blocks(row: jax.Array, column: jax.Array, level: int) -> jax.Array:
    """Where a diagonal block of 2**level rows meets the columns of the block that it merges with."""
    return (row >> level) ^ 1 == column >> level


def invert_unit_lower(lower: Float[Array, "C C"], dot: Matmul) -> Float[Array, "C C"]:
    """(I - lower)^-1 - I for a strictly lower triangle, by block Gauss-Jordan elimination in place.

    Before a level, the diagonal blocks of 2**level rows are inverted and all else is multiplied through by them.
    One product merges the blocks in pairs. Every entry stays an entry of some smaller such inverse, so it stays
    bounded; the powers in (I + L)(I + L^2)... do not, and cancel badly when keys are alike.
    """
    i, j = indices(*lower.shape)
    # The sum starts from what the products see. Else alike keys leave the same rounding error in every entry.
    lower = dot.round(lower).astype(jnp.float32)
    for level in range(len(lower).bit_length() - 1):
        # A += off_diagonal_blocks(A) A
        lower += dot(keep(off_diagonal_blocks(i, j, level), lower), lower)
    return lower


def dithered(inverse: jax.Array, row: jax.Array, dtype: DTypeLike) -> jax.Array:
    """T, ready to be stored as `dtype`. For bfloat16 it is rounded at a threshold that differs from row to row.

    Repeated keys give T equal entries all along a diagonal. Rounded alike, their errors would add up over the
    chunk, to 64 times one of them.
    """
    if dtype != jnp.bfloat16:
        return inverse
    bits = jnp.minimum(lax.bitcast_convert_type(inverse, jnp.int32), 0x7FC00000)  # a NaN must not carry into the sign
    threshold = (row * 40503) & 0xFFFF  # steps of 2^16 over the golden ratio fill the range evenly
    return lax.bitcast_convert_type((bits + threshold) & -0x10000, jnp.float32)


def beta_gradient(beta: jax.Array, dv_dot_v_new: jax.Array, by_write: jax.Array) -> jax.Array:
    """dbeta, from `dV . W = beta * dbeta`, or from the sum over all that reads the token's write.

    The first is the more exact, as the terms of the second cancel when keys are alike.
    """
    return jnp.where(jnp.abs(beta) < 0.125, by_write, dv_dot_v_new / beta)
