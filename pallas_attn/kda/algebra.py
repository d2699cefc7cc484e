"""KDA and GLA on one chunk of one head. `xla` and `triton` run these functions, and `mosaic` follows them.

Kimi Delta Attention (KDA; "Kimi Linear: An Expressive, Efficient Attention Architecture", arXiv:2510.26692) is the
gated delta rule of `delta/algebra.py` with a gate for each key channel: row c of the state decays by exp(g[c]).
Gated linear attention (GLA; Yang et al., arXiv:2312.06635) has the same gate, and writes each value as it is:

    KDA:  S = diag(exp(g)) S      v_new = v - k^T S      S += beta k v_new^T      out = scale q^T S
    GLA:  S = diag(exp(g)) S      v_new = v              S += k v_new^T           out = scale q^T S

The decay between two tokens now lies inside the sum over channels, so it cannot multiply Q K^T afterwards. It goes
into the operands instead, in the log2(C) levels that `levels.py` explains. At each level, half of the tokens are
readers and the other half writers, and one product gives both the decayed K K^T and the decayed Q K^T:

    F  = exp(span g)        Y = F * K        X = F * (Q for a reader, K for a writer)
    Z  = diag(Q K^T) + sum over the levels of meets * (Y X^T)

Below its diagonal, Z[i, j] is the decayed k_i . k_j. On and above it, Z[i, j] is the decayed q_j . k_i. With the
decays of `chunked/decay.py`, which here have an entry for each channel (`decay_from_start` is the papers' gamma):

    T     = (I + strict(Z) beta)^-1
    V_new = T (V - (decay_from_start * K) S)
    O     = (scale * decay_from_start * Q) S + P V_new,     P = scale * (Z^T on and below the diagonal) beta
    S'    = decay_chunk * S + (beta * decay_to_end * K)^T V_new

GLA is the case `beta = None`. Its keys never read the state, so it has no T, V_new = V, and beta drops out as 1.

This file solves a chunk and differentiates it. `chunked/steps.py` takes the last three formulas' step.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from pallas_attn.chunked.steps import PairProducts, ScaledRows, StateProducts, Step
from pallas_attn.chunked.ut_transform import Gradients, dithered
from pallas_attn.core.arrays import indices, keep, transposed_last
from pallas_attn.core.matmul import Matmul
from pallas_attn.kda.levels import DECAY_FROM_START, DECAY_TO_END, Decays, GateGradient, Level, level_count


class Inputs(NamedTuple):
    """A call's differentiable arrays, or their gradients. Groups of the output's heads may share q, k, v or g."""

    q: jax.Array  # [batch, time, heads, K]
    k: jax.Array
    v: jax.Array  # [batch, time, heads, V]
    g: jax.Array  # [batch, time, heads of v, K], float32
    beta: jax.Array | None  # [batch, time, heads], float32; None for GLA
    initial_state: jax.Array | None  # [batch, documents, heads, K, V], float32; None is zeros

    @property
    def heads(self) -> int:
        """The output's."""
        return max(self.q.shape[2], self.v.shape[2])


class FeatureMap(NamedTuple):
    """An elementwise function that a kernel applies to q and k."""

    apply: Callable[[jax.Array], jax.Array]
    slope: Callable[[jax.Array], jax.Array]
    padding: float  # an input that it maps to 0


class Tokens(NamedTuple):
    """A chunk in float32. It may hold only some of the key channels."""

    q: jax.Array  # [C, K]
    k: jax.Array
    g: jax.Array  # [C, K], from `finite_gates`
    beta: jax.Array | None  # [C]


# The solve: all of a chunk that depends on neither the values nor the state.


class Decayed(NamedTuple):
    """The operands that multiply the state. Each key channel's are computed on their own."""

    q_read: jax.Array  # scale * decay_from_start * Q
    k_read: jax.Array | None  # decay_from_start * K; None for GLA
    k_write: jax.Array  # beta * decay_to_end * K
    decay_chunk: jax.Array  # [K]


class Solved(NamedTuple):
    decayed: Decayed
    inverse: jax.Array | None  # T; None for GLA
    scores: jax.Array  # P


def decayed(dot: Matmul, tokens: Tokens, decays: Decays, scale: float) -> Decayed:
    decay_from_start = decays(DECAY_FROM_START)
    decay_to_end = decays(DECAY_TO_END)
    beta = tokens.beta
    return Decayed(
        q_read=dot.round(scale * decay_from_start * tokens.q),
        k_read=None if beta is None else dot.round(decay_from_start * tokens.k),
        k_write=dot.round((decay_to_end if beta is None else beta[:, None] * decay_to_end) * tokens.k),
        decay_chunk=jnp.exp(tokens.g.sum(0)),
    )


def own_pairs(tokens: Tokens) -> Float[Array, "C C"]:
    """Z's diagonal: a token reads its own write undecayed."""
    i, j = indices(len(tokens.k), len(tokens.k))
    return jnp.where(i == j, jnp.sum(tokens.q * tokens.k, 1)[:, None], 0.0)


def add_level_pairs(
    dot: Matmul, tokens: Tokens, decays: Decays, number: jax.Array, pairs: Float[Array, "C C"]
) -> Float[Array, "C C"]:
    """Adds one level to Z. GLA needs no K K^T, so it takes Y = X, which saves an operand and makes Z symmetric."""
    chunk, channels = tokens.k.shape
    level = Level(number, chunk)
    factor = decays(level.span)
    x = dot.round(factor * jnp.where(level.reads(channels), tokens.q, tokens.k))
    y = x if tokens.beta is None else factor * tokens.k
    # The mask comes after the sum, so that Z is the product's accumulator.
    # Z += meets * (Y X^T)
    return jnp.where(level.meets, pairs + dot(y, transposed_last(x)), pairs)


def inverse(
    dot: Matmul, invert: Callable[[jax.Array], jax.Array], pairs: Float[Array, "C C"], beta: Float[Array, " C"]
) -> Float[Array, "C C"]:
    """T, from Z. `invert` is `invert_unit_lower`, at a precision of the caller's choice."""
    i, j = indices(*pairs.shape)
    # T = (I + strict(Z) beta)^-1
    lower = invert(keep(i > j, pairs * -beta[None, :]))
    return dot.round(jnp.where(i == j, 1.0, dithered(lower, i, dot.dtype)))


def scores(
    dot: Matmul, pairs: Float[Array, "C C"], beta: Float[Array, " C"] | None, scale: float
) -> Float[Array, "C C"]:
    """P, from Z."""
    i, j = indices(*pairs.shape)
    # P = scale * (Z^T on and below the diagonal) beta
    return dot.round(keep(i >= j, scale * pairs if beta is None else pairs.T * (scale * beta)[None, :]))


def step(blocks: Sequence[Decayed], inverse: jax.Array | None, scores: jax.Array) -> Step:
    """The operands of a scan's step, from blocks of key channels."""
    q_read, k_read, k_write, decay_chunk = zip(*blocks, strict=True)
    reads = None if inverse is None else ScaledRows(k_read)
    decays = tuple(decay[None, :] for decay in decay_chunk)
    return Step(ScaledRows(q_read), reads, ScaledRows(k_write), decays, inverse, scores)


# The gradients of q, k, g and beta. Once V_new and dV are known, the keys are just a second set of readers, whose
# cotangent is -dV.


class PairGradients(NamedTuple):
    """dZ, without the writer's beta."""

    off_diagonal: jax.Array  # [C, C]
    diagonal: jax.Array  # [C]


def pair_gradients(products: PairProducts, scale: float) -> tuple[PairGradients, Float[Array, " C"] | None]:
    """dZ, and `dV . V_new` for KDA's dbeta. GLA's Z is symmetric, so it takes dZ + dZ^T."""
    i, j = indices(*products.d_out_v_new.shape)
    by_query, by_key = scale * products.d_out_v_new, products.dv_v_new
    # dZ = scale * V_new dO^T on and above the diagonal, and -dV V_new^T below it
    off_diagonal = jnp.where(i < j, by_query.T, by_query if by_key is None else -by_key)
    d_pairs = PairGradients(off_diagonal, keep(i == j, by_query).sum(1))
    return d_pairs, None if by_key is None else keep(i == j, by_key).sum(1)


class _KdaSums(NamedTuple):
    dq: jax.Array
    dk: jax.Array
    dg: jax.Array
    by_write: jax.Array  # [C]: k . (the part of dk from where the key writes), without beta, which may be 0


def kda_gradients(
    dot: Matmul,
    decays: Decays,
    gate_gradient: GateGradient,
    tokens: Tokens,
    products: StateProducts,
    d_pairs: PairGradients,
    scale: float,
) -> Gradients:
    """dq, dk and dg of some key channels, and their term of the `by_write` of `ut_transform.beta_gradient`."""
    assert tokens.beta is not None and products.dv_state is not None
    chunk, channels = tokens.k.shape
    beta, d_own = tokens.beta[:, None], d_pairs.diagonal[:, None]

    # The terms that pass through S and S'.
    decay_from_start = decays(DECAY_FROM_START)
    decay_to_end = decays(DECAY_TO_END)
    dq = scale * decay_from_start * products.d_out_state
    dk_read = -decay_from_start * products.dv_state
    dk_write = decay_to_end * products.v_new_d_state
    # dg = span^T dlog(decay), summed over decay_from_start, decay_to_end and decay_chunk
    dg = gate_gradient(DECAY_FROM_START, tokens.q * dq + tokens.k * dk_read)
    dg += gate_gradient(DECAY_TO_END, beta * tokens.k * dk_write)
    dg += (jnp.exp(tokens.g.sum(0)) * products.state_d_state)[None, :]
    # The terms of each token's pair with itself.
    dk_write += d_own * tokens.q
    start = _KdaSums(dq + d_own * beta * tokens.k, dk_read + beta * dk_write, dg, jnp.sum(tokens.k * dk_write, 1))
    transposed = d_pairs.off_diagonal.T

    def add_level(number: jax.Array, sums: _KdaSums) -> _KdaSums:
        level = Level(number, chunk)
        factor = decays(level.span)
        reads = level.reads(channels)
        y = factor * jnp.where(level.reads(1), 1.0, beta) * tokens.k
        x = jnp.where(reads, factor * tokens.q, y)
        # dX = (meets * dZ)^T Y
        dx = dot(keep(level.meets, transposed), y)
        # dY = (meets * dZ) X
        dy = dot(keep(level.meets, d_pairs.off_diagonal), x)
        d_write = keep(~reads, factor * (dx + dy))
        return _KdaSums(
            dq=sums.dq + keep(reads, factor * dx),
            dk=sums.dk + jnp.where(reads, factor * dy, beta * d_write),
            # dg += span^T (X * dX + Y * dY)
            dg=sums.dg + gate_gradient(level.span, x * dx + y * dy),
            by_write=sums.by_write + jnp.sum(tokens.k * d_write, 1),
        )

    # The terms of the chunk's other pairs. Unrolled, the levels would not fit the registers.
    return Gradients(*lax.fori_loop(0, level_count(chunk), add_level, start))


def gla_gradients(
    dot: Matmul,
    decays: Decays,
    gate_gradient: GateGradient,
    tokens: Tokens,
    products: StateProducts,
    d_pairs: PairGradients,
    scale: float,
) -> Gradients:
    """The same for Y = X, where one product at each level serves both the readers and the writers."""
    chunk, channels = tokens.k.shape
    d_own = d_pairs.diagonal[:, None]
    dq = scale * decays(DECAY_FROM_START) * products.d_out_state
    dk = decays(DECAY_TO_END) * products.v_new_d_state
    # dg = span^T dlog(decay), summed over decay_from_start, decay_to_end and decay_chunk
    dg = gate_gradient(DECAY_FROM_START, tokens.q * dq) + gate_gradient(DECAY_TO_END, tokens.k * dk)
    dg += (jnp.exp(tokens.g.sum(0)) * products.state_d_state)[None, :]

    def add_level(number: jax.Array, sums: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        dq, dk, dg = sums
        level = Level(number, chunk)
        factor = decays(level.span)
        read = keep(level.reads(channels), factor)
        write = factor - read
        x = read * tokens.q + write * tokens.k
        # dX = (meets * (dZ + dZ^T)) X
        dx = dot(keep(level.meets, d_pairs.off_diagonal), x)
        # dg += span^T (X * dX)
        return dq + read * dx, dk + write * dx, dg + gate_gradient(level.span, x * dx)

    start = dq + d_own * tokens.k, dk + d_own * tokens.q, dg
    return Gradients(*lax.fori_loop(0, level_count(chunk), add_level, start))
