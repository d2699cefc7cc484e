"""What the delta rule and KDA share: the UT transform, l2norm, and the gradient of beta."""

import functools
import operator
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from pallas_attn.core.arrays import indices, keep
from pallas_attn.core.matmul import Matmul

L2NORM_EPSILON = 1e-6


class Gradients(NamedTuple):
    """The gradients that follow from the scans' results. dV and dS come from the reverse scan itself."""

    dq: jax.Array
    dk: jax.Array
    dg: jax.Array | None = None
    d_beta: jax.Array | None = None  # None for GLA


def l2norm(x: Float[Array, "*rows K"]) -> Float[Array, "*rows K"]:
    x = x.astype(jnp.float32)
    return x * lax.rsqrt(jnp.sum(x * x, -1, keepdims=True) + L2NORM_EPSILON)


def sum_of_squares(blocks: Sequence[jax.Array]) -> jax.Array:
    """Of each row of a matrix that is given as blocks of columns."""
    return functools.reduce(operator.add, (jnp.square(block.astype(jnp.float32)).sum(1) for block in blocks))


class Norms(NamedTuple):
    """The factors by which l2norm scales the rows of Q and of K."""

    q: jax.Array
    k: jax.Array

    @staticmethod
    def of(q: Sequence[jax.Array], k: Sequence[jax.Array]) -> "Norms":
        return Norms.of_squares(sum_of_squares(q), sum_of_squares(k))

    @staticmethod
    def of_squares(q: jax.Array, k: jax.Array) -> "Norms":
        return Norms(lax.rsqrt(q + L2NORM_EPSILON), lax.rsqrt(k + L2NORM_EPSILON))


def unit_rows(x: Float[Array, "*rows K"], real: jax.Array | None) -> Float[Array, "*rows K"]:
    """`l2norm` in x's own dtype, for kernels that do not apply it themselves. Padding becomes 0."""
    return l2norm(keep(real, x)).astype(x.dtype)


def off_diagonal_blocks(row: jax.Array, column: jax.Array, level: int) -> jax.Array:
    """Where a diagonal block of 2**level rows meets the columns of the block that it merges with."""
    return (row >> level) ^ 1 == column >> level


def invert_unit_lower(lower: Float[Array, "C C"], dot: Matmul) -> Float[Array, "C C"]:
    """(I - lower)^-1 - I for a strictly lower triangle, by block Gauss-Jordan elimination in place.

    When a level starts, the diagonal blocks of 2**level rows are inverted already, and the entries below them have
    been multiplied by those inverses. One product then merges the blocks in pairs. Every intermediate entry is an
    entry of the inverse of some submatrix, so it stays bounded. In the usual product (I + L)(I + L^2)(I + L^4)...,
    the powers of L grow and then cancel badly when keys are alike.
    """
    i, j = indices(*lower.shape)
    # The sum starts from the rounded operand. Otherwise alike keys would leave the same rounding error in every entry.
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
    """dbeta, from `dV . V_new = beta * dbeta`, or for a small beta from `by_write`.

    `by_write` sums over everything that reads the token's write. It needs no division, but its terms cancel when
    keys are alike, so it is the less exact.
    """
    return jnp.where(jnp.abs(beta) < 0.125, by_write, dv_dot_v_new / beta)
