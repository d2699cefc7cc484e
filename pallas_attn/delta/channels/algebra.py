"""The delta rule with a gate for each key channel, on one chunk of one head. `xla` and `triton` run these functions.

The rule is Kimi Delta Attention's: that of `delta/algebra.py`, with row c of the state decaying by exp(g[c]). The
decay of a pair of tokens now lies inside the sum over channels, so it goes into the operands, level by level, as
`chunked/levels.py` explains. One product at each level serves both the keys and the queries:

    F  = exp(span g)        Y = F * K        X = F * (Q where the token reads, else K)
    Z  = diag(Q K^T) + sum over the levels of meets * (Y X^T)

Below its diagonal, Z holds the decayed k_i . k_j. On and above it, it holds the decayed q_j . k_i. With `from_start`,
`to_end` and `across` as in `chunked/decay.py`, but for each channel:

    T  = (I + strict(Z) beta)^-1
    W  = T (V - (from_start * K) S)
    O  = (scale * from_start * Q) S + P W,     P = scale * (Z^T on and below the diagonal) beta
    S' = across * S + (beta * to_end * K)^T W
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from pallas_attn.chunked.levels import Decays, Level, SpanSums, level_count
from pallas_attn.chunked.ut_transform import dithered, invert_unit_lower
from pallas_attn.core.arrays import indices, keep
from pallas_attn.core.matmul import Matmul


class Tokens(NamedTuple):
    """A chunk in float32. It may hold only some of the key channels."""

    q: jax.Array  # [C, K]
    k: jax.Array
    g: jax.Array  # [C, K], from `finite_gates`
    beta: jax.Array  # [C]


class Decayed(NamedTuple):
    """What meets the state. Each key channel stands alone."""

    q_read: jax.Array  # scale * from_start * Q
    k_read: jax.Array  # from_start * K
    k_write: jax.Array  # beta * to_end * K
    across: jax.Array  # [K]


class Solved(NamedTuple):
    """All of a chunk that depends on neither the values nor the state."""

    decayed: Decayed
    inverse: jax.Array  # T
    scores: jax.Array  # P


def decayed(dot: Matmul, tokens: Tokens, decays: Decays, scale: float) -> Decayed:
    token, gate = indices(len(tokens.k), len(tokens.k))
    from_start = decays(gate <= token)
    to_end = decays(gate > token)
    return Decayed(
        q_read=dot.round(scale * from_start * tokens.q),
        k_read=dot.round(from_start * tokens.k),
        k_write=dot.round(tokens.beta[:, None] * to_end * tokens.k),
        across=jnp.exp(tokens.g.sum(0)),
    )


def own_pairs(tokens: Tokens) -> Float[Array, "C C"]:
    """Z's diagonal: a token reads its own write undecayed."""
    i, j = indices(len(tokens.k), len(tokens.k))
    return jnp.where(i == j, jnp.sum(tokens.q * tokens.k, 1)[:, None], 0.0)


def level_pairs(dot: Matmul, tokens: Tokens, decays: Decays, number: jax.Array) -> Float[Array, "C C"]:
    """One level's part of Z."""
    chunk, channels = tokens.k.shape
    level = Level(number, chunk)
    factor = decays(level.spans(*indices(chunk, chunk)))
    x = factor * jnp.where(level.reads(channels), tokens.q, tokens.k)
    # meets * (Y X^T)
    return keep(level.meets, dot(factor * tokens.k, dot.round(x).T))


def inverse_and_scores(
    dot: Matmul, inverse_dot: Matmul, pairs: Float[Array, "C C"], beta: Float[Array, " C"], scale: float
) -> tuple[Float[Array, "C C"], Float[Array, "C C"]]:
    """T and P, from Z."""
    i, j = indices(*pairs.shape)
    # T = (I + strict(Z) beta)^-1
    lower = invert_unit_lower(keep(i > j, pairs * -beta[None, :]), inverse_dot)
    inverse = jnp.where(i == j, 1.0, dithered(lower, i, dot.dtype))
    scores = keep(i >= j, pairs.T * (scale * beta)[None, :])
    return dot.round(inverse), dot.round(scores)


def chunk_new_values(
    dot: Matmul, solved: Solved, v: Float[Array, "C V"], state: Float[Array, "K V"]
) -> tuple[Float[Array, "C V"], Float[Array, "K V"]]:
    """W and S'."""
    # W = T (V - k_read S)
    v_new = dot(solved.inverse, v.astype(jnp.float32) - dot(solved.decayed.k_read, state))
    # S' = across * S + k_write^T W
    return v_new, solved.decayed.across[:, None] * state + dot(solved.decayed.k_write.T, v_new)


def chunk_forward(
    dot: Matmul, solved: Solved, v: Float[Array, "C V"], state: Float[Array, "K V"]
) -> tuple[Float[Array, "C V"], Float[Array, "K V"]]:
    """O and S'."""
    v_new, next_state = chunk_new_values(dot, solved, v, state)
    # O = q_read S + P W
    return dot(solved.decayed.q_read, state) + dot(solved.scores, v_new), next_state


def chunk_backward(
    dot: Matmul, solved: Solved, d_out: Float[Array, "C V"], d_state: Float[Array, "K V"]
) -> tuple[Float[Array, "C V"], Float[Array, "K V"]]:
    """dV and dS from dO and dS'. It needs neither V nor S."""
    # dV = T^T (k_write dS' + P^T dO)
    dv = dot(solved.inverse.T, dot(solved.decayed.k_write, d_state) + dot(solved.scores.T, d_out))
    # dS = across * dS' + q_read^T dO - k_read^T dV
    d_state = solved.decayed.across[:, None] * d_state + dot(solved.decayed.q_read.T, d_out)
    return dv, d_state + dot(solved.decayed.k_read.T, -dv)


class PairGradients(NamedTuple):
    """What the gradients of all key channels share."""

    d_pairs: jax.Array  # dZ off the diagonal, without the writer's beta
    own: jax.Array  # [C]: its diagonal, scale * dO . W
    dv_dot_v_new: jax.Array  # [C]


def pair_gradients(
    dot: Matmul, v_new_d_out: Float[Array, "C C"], dv_v_new: Float[Array, "C C"], scale: float
) -> PairGradients:
    """From W dO^T and dV W^T. The keys are readers too, whose cotangent is -dV."""
    i, j = indices(*dv_v_new.shape)
    return PairGradients(
        d_pairs=dot.round(jnp.where(i < j, scale * v_new_d_out, -dv_v_new)),
        own=scale * keep(i == j, v_new_d_out).sum(1),
        dv_dot_v_new=keep(i == j, dv_v_new).sum(1),
    )


class StateProducts(NamedTuple):
    """The sums over V that hold a state."""

    d_out_state: jax.Array  # dO S^T
    dv_state: jax.Array  # dV S^T
    v_new_d_state: jax.Array  # W dS'^T
    state_d_state: jax.Array  # [K]: the row sums of S * dS'


class _Sums(NamedTuple):
    dq: jax.Array
    dk_read: jax.Array
    dk_write: jax.Array  # without beta, which may be 0
    dg: jax.Array


def _through_states(tokens: Tokens, decays: Decays, spans: SpanSums, products: StateProducts, scale: float) -> _Sums:
    row, column = indices(len(tokens.k), len(tokens.k))
    from_start = decays(column <= row)
    to_end = decays(column > row)
    dq = scale * from_start * products.d_out_state
    dk_read = -from_start * products.dv_state
    dk_write = to_end * products.v_new_d_state
    # dg = span^T dlog(decay), summed over from_start, to_end and across
    dg = spans.gate_gradient(row <= column, tokens.q * dq + tokens.k * dk_read)
    dg += spans.gate_gradient(row > column, tokens.beta[:, None] * tokens.k * dk_write)
    dg += (jnp.exp(tokens.g.sum(0)) * products.state_d_state)[None, :]
    return _Sums(dq, dk_read, dk_write, dg)


class ChannelGradients(NamedTuple):
    dq: jax.Array
    dk: jax.Array
    dg: jax.Array
    by_write: jax.Array  # [C]: these channels' part of the sum that `beta_gradient` takes


def channel_gradients(
    dot: Matmul, spans: SpanSums, tokens: Tokens, pairs: PairGradients, products: StateProducts, scale: float
) -> ChannelGradients:
    """The gradients of the key channels that `tokens` holds."""
    chunk, channels = tokens.k.shape
    beta = tokens.beta[:, None]
    decays = spans.decays(tokens.g)

    def add_level(number: jax.Array, sums: _Sums) -> _Sums:
        level = Level(number, chunk)
        row, column = indices(chunk, chunk)
        reads = level.reads(channels)
        factor = decays(level.spans(token=row, gate=column))
        weighted = jnp.where(reads, factor, beta * factor)
        x = weighted * jnp.where(reads, tokens.q, tokens.k)
        y = weighted * tokens.k
        d_pairs = keep(level.meets, pairs.d_pairs)
        # dX = (meets * dZ)^T Y
        dx = dot(d_pairs.T, y)
        # dY = (meets * dZ) X
        dy = dot(d_pairs, x)
        return _Sums(
            dq=sums.dq + keep(reads, factor * dx),
            dk_read=sums.dk_read + keep(reads, factor * dy),
            dk_write=sums.dk_write + keep(~reads, factor * (dx + dy)),
            # dg += span^T (X * dX + Y * dY)
            dg=sums.dg + spans.gate_gradient(level.spans(token=column, gate=row), x * dx + y * dy),
        )

    # A loop, as the unrolled levels would not fit the registers.
    sums = lax.fori_loop(0, level_count(chunk), add_level, _through_states(tokens, decays, spans, products, scale))
    own = pairs.own[:, None]
    dk_write = sums.dk_write + own * tokens.q
    return ChannelGradients(
        dq=sums.dq + own * beta * tokens.k,
        dk=sums.dk_read + beta * dk_write,
        dg=sums.dg,
        by_write=jnp.sum(tokens.k * dk_write, 1),
    )
