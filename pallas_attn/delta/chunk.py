"""The gated delta rule on one chunk of one head. `xla` and `triton` run these functions; `mosaic` follows them.

Token by token, with S the [K, V] state:

    S = exp(g) S        w = v - k^T S        S += beta k w^T        out = scale q^T S

`w` is the token's residual: the part of its value that the state did not predict. Given the residuals, this is
linear attention with keys `beta k` and values `w`. Within a chunk each residual depends linearly on those before
it, so one triangular inverse gives them all. With the decays of `common.gates`, D = between, and S the state
that enters the chunk:

    T  = D * (I + strict(K K^T) beta)^-1
    W  = T (V - from_start * K S)
    O  = scale * from_start * Q S + P W,     P = scale * (Q K^T) * D beta
    S' = across * S + K^T (to_end * beta * W)

`*` is elementwise, and a vector on its left scales rows; a `beta` on the right scales columns.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from pallas_attn.common.arrays import indices, keep
from pallas_attn.common.dispatch import Backend
from pallas_attn.common.gates import Decay, gate_gradient
from pallas_attn.common.matmul import Matmul

L2NORM_EPSILON = 1e-6


class Inputs(NamedTuple):
    """A call's differentiable arrays, or their gradients."""

    q: jax.Array  # [batch, time, key heads, K]
    k: jax.Array
    v: jax.Array  # [batch, time, heads, V]
    g: jax.Array  # [batch, time, heads], float32
    beta: jax.Array
    states: jax.Array | None  # [batch, documents, heads, K, V], float32; None is zeros


@dataclasses.dataclass(frozen=True)
class Options:
    """A call's static arguments."""

    backend: Backend
    scale: float
    l2norm: bool
    return_state: bool
    max_segments: int | None


def l2norm(x: jax.Array) -> jax.Array:
    x = x.astype(jnp.float32)
    return x * lax.rsqrt(jnp.sum(x * x, -1, keepdims=True) + L2NORM_EPSILON)


class Solved(NamedTuple):
    """All of a chunk that depends on neither the values nor the state."""

    inverse: jax.Array  # T
    scores: jax.Array  # P
    from_start: jax.Array
    write: jax.Array  # to_end * beta
    across: jax.Array


def neighbours(row: jax.Array, column: jax.Array, level: int) -> jax.Array:
    """Where a diagonal block of 2**level rows meets the columns of the block that it merges with."""
    return (row >> level) ^ 1 == column >> level


def close_paths(paths: jax.Array, dot: Matmul) -> jax.Array:
    """(I - paths)^-1 - I for a strictly lower triangle, by block Gauss-Jordan elimination in place.

    Before a level, the diagonal blocks of 2**level rows are inverted and all else is multiplied through by them.
    One product merges the blocks in pairs. Every entry stays a sum over all paths through some set of tokens, so
    it stays bounded; the powers in (I + L)(I + L^2)... do not, and cancel badly when keys are alike.
    """
    i, j = indices(*paths.shape)
    # The sum starts from what the products see. Else alike keys leave the same rounding error in every entry.
    paths = dot.round(paths).astype(jnp.float32)
    for level in range(len(paths).bit_length() - 1):
        paths += dot(keep(neighbours(i, j, level), paths), paths)
    return paths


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


def solve(
    q: jax.Array, k: jax.Array, beta: jax.Array, decay: Decay, scale: float, dot: Matmul, inverse_dot: Matmul
) -> Solved:
    """The decay is a similarity transform, so it stays out of the inverse and of that one's range."""
    i, j = indices(len(k), len(k))
    paths = close_paths(keep(decay.visible & (i > j), dot(k, k.T) * -beta[None, :]), inverse_dot)
    inverse = jnp.where(i == j, 1.0, dithered(paths * decay.between, i, dot.dtype))
    scores = dot(q, k.T) * decay.between * (scale * beta)[None, :]
    return Solved(dot.round(inverse), dot.round(scores), decay.from_start, decay.to_end * beta, decay.across)


def residuals(dot: Matmul, solved: Solved, k: jax.Array, v: jax.Array, state: jax.Array) -> jax.Array:
    """W."""
    return dot(solved.inverse, v.astype(jnp.float32) - solved.from_start[:, None] * dot(k, state))


def next_state(dot: Matmul, solved: Solved, k: jax.Array, residuals: jax.Array, state: jax.Array) -> jax.Array:
    """S'."""
    return solved.across * state + dot(k.T, solved.write[:, None] * residuals)


def advance(
    dot: Matmul, solved: Solved, q: jax.Array, k: jax.Array, v: jax.Array, state: jax.Array, scale: float
) -> tuple[jax.Array, jax.Array]:
    """O and S'."""
    written = residuals(dot, solved, k, v, state)
    out = (scale * solved.from_start)[:, None] * dot(q, state) + dot(solved.scores, written)
    return out, next_state(dot, solved, k, written, state)


def retreat(
    dot: Matmul, solved: Solved, q: jax.Array, k: jax.Array, d_out: jax.Array, d_state: jax.Array, scale: float
) -> tuple[jax.Array, jax.Array]:
    """dV and dS from dO and dS'. It needs neither V nor S.

    dV = T^T (to_end * beta * K dS' + P^T dO)
    dS = across * dS' + Q^T (scale * from_start * dO) - K^T (from_start * dV)
    """
    dv = dot(solved.inverse.T, solved.write[:, None] * dot(k, d_state) + dot(solved.scores.T, d_out))
    from_start = solved.from_start[:, None]
    d_state = solved.across * d_state + dot(q.T, scale * from_start * d_out.astype(jnp.float32))
    return dv, d_state + dot(k.T, -from_start * dv)


class Products(NamedTuple):
    """The sums over V that the other gradients are made of."""

    out_state: jax.Array  # dO S^T
    value_state: jax.Array  # dV S^T
    residual_state: jax.Array  # W dS'^T
    out_residual: jax.Array  # dO W^T
    value_residual: jax.Array  # dV W^T
    state_state: jax.Array  # sum(S * dS')


def gradients(
    dot: Matmul,
    q: jax.Array,
    k: jax.Array,
    beta: jax.Array,
    decay: Decay,
    products: Products,
    scale: float,
    share: float,
) -> tuple[jax.Array, jax.Array, jax.Array, jax.Array]:
    """dQ, dK, dg and dbeta. Given a `share` of the columns of Q and K, it returns their part of dg and dbeta.

    With W and dV known, these are the gradients of linear attention with two sets of readers: the queries, whose
    cotangent is dO, and the keys, which read just before their own write and whose cotangent is -dV.
    """
    i, j = indices(len(k), len(k))
    by_query = scale * products.out_residual * decay.between
    by_key = keep(i > j, -products.value_residual * decay.between)
    by_pair = by_query * dot(q, k.T) + by_key * dot(k, k.T)

    dq = (scale * decay.from_start)[:, None] * products.out_state
    dk_read = -decay.from_start[:, None] * products.value_state
    dk_write = decay.to_end[:, None] * products.residual_state  # without beta, which may be 0
    by_reader = jnp.sum(dq * q.astype(jnp.float32) + dk_read * k.astype(jnp.float32), 1)
    by_writer = jnp.sum(dk_write * k.astype(jnp.float32), 1)
    dg = gate_gradient(by_pair * beta[None, :], by_reader, beta * by_writer, decay.across * products.state_state)

    d_qk, d_kk = dot.round(by_query * beta[None, :]), dot.round(by_key * beta[None, :])
    dk = dk_read + beta[:, None] * dk_write + dot(d_qk.T, q) + dot(d_kk.T, k) + dot(d_kk, k)
    own = share * keep(i == j, products.value_residual).sum(1)
    return dq + dot(d_qk, k), dk, dg, beta_gradient(beta, own, by_writer + by_pair.sum(0))


def beta_gradient(beta: jax.Array, own: jax.Array, by_write: jax.Array) -> jax.Array:
    """dbeta, from `own = dV . W` or from the sum over all that reads the token's write.

    The first is beta * dbeta, and is the more exact: the terms of the second cancel when keys are alike.
    """
    return jnp.where(jnp.abs(beta) < 0.125, by_write, own / beta)
