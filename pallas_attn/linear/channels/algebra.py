"""Linear attention with a gate for each key channel, on one chunk of one head. `xla` and `triton` run these functions.

Row c of the state, and entry c of the key sum z, decay by exp(g[c]). The decays go into the operands, level by level,
as `chunked/levels.py` explains. With the decays of `chunked/decay.py`, but for each channel:

    X  = exp(span g) * (Q where the token reads, else K)
    P  = scale * (diag(Q K^T) + sum over the levels of (meets, below the diagonal) * (X X^T))
    O  = (scale * from_start * Q) S + P V       divisor = (scale * from_start * Q) z + the row sums of P
    S' = across * S + (to_end * K)^T V          z' = across * z + the column sums of to_end * K
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from pallas_attn.chunked.levels import FROM_START, TO_END, Decays, GateGradient, Level, level_count
from pallas_attn.core.arrays import indices, keep
from pallas_attn.core.matmul import Matmul
from pallas_attn.linear.algebra import Products, elu_plus_one


class Tokens(NamedTuple):
    """A chunk in float32. It may hold only some of the key channels."""

    q: jax.Array  # [C, K]
    k: jax.Array
    g: jax.Array  # [C, K], from `finite_gates`


class Prepared(NamedTuple):
    """All of a chunk that depends on neither the values nor the state."""

    q_read: jax.Array  # scale * from_start * Q
    k_write: jax.Array  # to_end * K
    across: jax.Array  # [K]
    scores: jax.Array  # P, or the part of it that comes from some channels


def mapped(tokens: Tokens, real: jax.Array | None) -> Tokens:
    """With elu+1 applied. Padding stays 0."""
    return tokens._replace(q=keep(real, elu_plus_one(tokens.q)), k=keep(real, elu_plus_one(tokens.k)))


def prepare(dot: Matmul, decays: Decays, tokens: Tokens, scale: float) -> Prepared:
    """The results are not rounded."""
    chunk, channels = tokens.k.shape
    i, j = indices(chunk, chunk)

    def add_level(number: jax.Array, pairs: jax.Array) -> jax.Array:
        level = Level(number, chunk)
        x = dot.round(decays(level.span) * jnp.where(level.reads(channels), tokens.q, tokens.k))
        # meets * (X X^T)
        return jnp.where(level.meets, dot(x, x.T), pairs)

    q_read = scale * decays(FROM_START) * tokens.q
    k_write = decays(TO_END) * tokens.k
    # Every other pair meets at some level, which overwrites it.
    own = jnp.broadcast_to(jnp.sum(tokens.q * tokens.k, 1)[:, None], (chunk, chunk))
    pairs = lax.fori_loop(0, level_count(chunk), add_level, own)
    return Prepared(q_read, k_write, jnp.exp(tokens.g.sum(0)), keep(i >= j, scale * pairs))


def outputs(dot: Matmul, prepared: Prepared, v: Float[Array, "C V"], state: Float[Array, "K V"]) -> Float[Array, "C V"]:
    # O = q_read S + P V
    return dot(prepared.q_read, state) + dot(prepared.scores, v)


def next_state(
    dot: Matmul, prepared: Prepared, v: Float[Array, "C V"], state: Float[Array, "K V"]
) -> Float[Array, "K V"]:
    # S' = across * S + k_write^T V
    return prepared.across[:, None] * state + dot(prepared.k_write.T, v)


def divisors(prepared: Prepared, k_sum: Float[Array, " K"]) -> Float[Array, " C"]:
    return jnp.sum(prepared.q_read * k_sum[None, :], 1) + prepared.scores.sum(1)


def next_key_sum(prepared: Prepared, k_sum: Float[Array, " K"]) -> Float[Array, " K"]:
    return prepared.across * k_sum + prepared.k_write.sum(0)


def chunk_backward(
    dot: Matmul, prepared: Prepared, d_out: Float[Array, "C V"], d_state: Float[Array, "K V"]
) -> tuple[Float[Array, "C V"], Float[Array, "K V"]]:
    """dV and dS from dO and dS'."""
    # dV = k_write dS' + P^T dO
    dv = dot(prepared.k_write, d_state) + dot(prepared.scores.T, d_out)
    # dS = across * dS' + q_read^T dO
    return dv, prepared.across[:, None] * d_state + dot(prepared.q_read.T, d_out)


class Gradients(NamedTuple):
    dq: jax.Array
    dk: jax.Array
    dg: jax.Array


def chunk_gradients(
    dot: Matmul, decays: Decays, gate_gradient: GateGradient, tokens: Tokens, products: Products, scale: float
) -> Gradients:
    """The gradients of the key channels that `tokens` holds."""
    chunk, channels = tokens.k.shape
    i, j = indices(chunk, chunk)
    own = scale * keep(i == j, products.d_out_v).sum(1)[:, None]
    # dP, mirrored, so that one product serves both the readers and the writers
    below = dot.round(keep(i > j, scale * products.d_out_v))
    d_pairs = below + below.T

    dq = scale * decays(FROM_START) * products.d_out_state
    dk = decays(TO_END) * products.v_d_state
    # dg = span^T dlog(decay), summed over from_start, to_end and across
    dg = gate_gradient(FROM_START, tokens.q * dq) + gate_gradient(TO_END, tokens.k * dk)
    dg += (jnp.exp(tokens.g.sum(0)) * products.state_d_state)[None, :]

    def add_level(number: jax.Array, sums: Gradients) -> Gradients:
        level = Level(number, chunk)
        factor = decays(level.span)
        read = keep(level.reads(channels), factor)
        write = factor - read
        x = read * tokens.q + write * tokens.k
        # dX = (meets * (dP + dP^T)) X
        dx = dot(keep(level.meets, d_pairs), x)
        # dg += span^T (X * dX)
        return Gradients(sums.dq + read * dx, sums.dk + write * dx, sums.dg + gate_gradient(level.span, x * dx))

    return lax.fori_loop(0, level_count(chunk), add_level, Gradients(dq + own * tokens.k, dk + own * tokens.q, dg))
