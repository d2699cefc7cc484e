"""The gated delta rule on one chunk of one head. `xla` and `triton` run these functions, and `mosaic` follows them.

The rule is that of Yang, Kautz and Hatamizadeh, "Gated Delta Networks: Improving Mamba2 with Delta Rule",
arXiv:2412.06464. Its chunkwise form comes from Yang et al., "Parallelizing Linear Transformers with the Delta Rule
over Sequence Length", arXiv:2406.06484. Token by token, with S the [K, V] state:

    S = exp(g) S        v_new = v - k^T S        S += beta k v_new^T        out = scale q^T S

`v_new` is the part of a token's value that the state did not predict, before beta scales it. V_new stacks a chunk's.
Given V_new, this is linear attention with the keys `beta k`. Within a chunk each row of V_new depends linearly on
those before it, so one triangular inverse, the UT transform, gives them all. With S the state that enters the chunk,
and the decays of `chunked/decay.py` (`decay_from_start` is the papers' gamma, and D is `between`):

    T     = D * (I + strict(K K^T) beta)^-1
    V_new = T (V - decay_from_start * K S)
    O     = scale * decay_from_start * Q S + P V_new,     P = scale * (Q K^T) * D beta
    S'    = decay_chunk * S + K^T (decay_to_end * beta * V_new)

`*` is elementwise, and a vector on its left scales rows; a `beta` on the right scales columns. `strict` keeps what
lies below the diagonal.

The papers' WY form multiplies T in before the scan, and includes beta:

    U = beta * T V        W = beta * T (decay_from_start * K)        U - W S = beta * V_new

We never form U and W, as that would write two more arrays of the size of v and k to memory. Leaving beta out of
V_new keeps dbeta computable where beta is 0.

This file solves a chunk and differentiates it. `chunked/steps.py` takes the last three formulas' step.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from pallas_attn.chunked.decay import Decay, gate_gradient_of_tokens
from pallas_attn.chunked.recurrence import CommonOptions
from pallas_attn.chunked.steps import KeyBlocks, PairProducts, ScaledRows, StateProducts, Step
from pallas_attn.chunked.ut_transform import (
    Gradients,
    Norms,
    beta_gradient,
    dithered,
    invert_unit_lower,
    unit_rows,
)
from pallas_attn.core.arrays import indices, keep
from pallas_attn.core.collectives import varying_like
from pallas_attn.core.matmul import Matmul


class Inputs(NamedTuple):
    """A call's differentiable arrays, or their gradients."""

    q: jax.Array  # [batch, time, key heads, K]
    k: jax.Array
    v: jax.Array  # [batch, time, heads, V]
    g: jax.Array  # like beta, or [batch, time, heads, K] for KDA
    beta: jax.Array  # [batch, time, heads], float32
    initial_state: jax.Array | None  # [batch, documents, heads, K, V], float32; None is zeros


@dataclasses.dataclass(frozen=True)
class Options(CommonOptions):
    """A call's static arguments."""

    l2norm: bool


def state_or_zeros(inputs: Inputs, options: Options) -> jax.Array:
    if inputs.initial_state is not None:
        return inputs.initial_state
    batch, _, heads, value_dim = inputs.v.shape
    zeros = jnp.zeros((batch, options.max_segments or 1, heads, inputs.k.shape[3], value_dim), jnp.float32)
    return varying_like(zeros, inputs)


def with_l2norm_applied(inputs: Inputs, real: jax.Array | None, options: Options) -> tuple[Inputs, Options]:
    """The same call with q and k normalised already, for kernels that do not apply l2norm themselves."""
    if not options.l2norm:
        return inputs, options
    q, k = (unit_rows(x, real) for x in (inputs.q, inputs.k))
    return inputs._replace(q=q, k=k), dataclasses.replace(options, l2norm=False)


# The solve


class Scales(NamedTuple):
    """Each token's factors. They include those of l2norm, so the kernels multiply q and k as they lie in memory."""

    q_read: jax.Array  # scale * decay_from_start
    k_read: jax.Array  # decay_from_start
    k_to_end: jax.Array  # decay_to_end
    k_write: jax.Array  # decay_to_end * beta


class Solved(NamedTuple):
    """All of a chunk that depends on neither the values nor the state."""

    inverse: jax.Array | None  # T
    scores: jax.Array  # P
    scales: Scales
    decay_chunk: jax.Array

    def step(self, q: KeyBlocks, k: KeyBlocks) -> Step:
        q_read, k_read, _, k_write = self.scales
        operands = ScaledRows(q, q_read), ScaledRows(k, k_read), ScaledRows(k, k_write)
        return Step(*operands, (self.decay_chunk,) * len(k), self.inverse, self.scores)


def _normalised(norms: Norms | None, qk: jax.Array, kk: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Applies l2norm's factors to the rows and columns of Q K^T and K K^T, or of their gradients."""
    if norms is None:
        return qk, kk
    return qk * norms.q[:, None] * norms.k[None, :], kk * norms.k[:, None] * norms.k[None, :]


def solve_scores(
    dot: Matmul, qk: Float[Array, "C C"], beta: Float[Array, " C"], decay: Decay, norms: Norms | None, scale: float
) -> Solved:
    """All of `Solved` but T, from Q K^T."""
    q_norm, k_norm = (1.0, 1.0) if norms is None else norms
    # P = scale * (Q K^T) * D beta
    scores = qk * decay.between * (scale * beta * k_norm)[None, :]
    scores = dot.round(scores if norms is None else scores * norms.q[:, None])
    from_start, k_to_end = decay.decay_from_start, decay.decay_to_end * k_norm
    scales = Scales(scale * q_norm * from_start, k_norm * from_start, k_to_end, k_to_end * beta)
    return Solved(None, scores, scales, decay.decay_chunk)


def solve_inverse(
    dot: Matmul,
    inverse_dot: Matmul,
    kk: Float[Array, "C C"],
    beta: Float[Array, " C"],
    decay: Decay,
    norms: Norms | None,
) -> Float[Array, "C C"]:
    """T, from K K^T.

    D is applied after the inverse, which is the same, as D[i, j] = gamma_i / gamma_j is a similarity transform. So no
    decay, however strong, can take the inverse's operands out of float16's range.
    """
    i, j = indices(*kk.shape)
    weighted = kk * -beta[None, :] if norms is None else kk * norms.k[:, None] * (-beta * norms.k)[None, :]
    # T = D * (I + strict(K K^T) beta)^-1
    lower = invert_unit_lower(keep(decay.visible & (i > j), weighted), inverse_dot)
    return dot.round(jnp.where(i == j, 1.0, dithered(lower * decay.between, i, dot.dtype)))


def log_bound(k_squares: Float[Array, " C"], beta: Float[Array, " C"], decay: Decay) -> Float[Array, ""]:
    """An upper bound on the log of the norm of the chunk's map of the state, from each token's |k|^2.

    A token multiplies the state by exp(g) (I - beta k k^T), and log max(1, x) is at most max(0, x - 1).
    """
    total = jnp.sum(decay.g + jnp.maximum(jnp.abs(1 - beta * k_squares) - 1, 0.0))
    return total if decay.first_last is None else jnp.where(decay.first_last < 0, total, -jnp.inf)


# The gradients of q, k, g and beta. With V_new and dV known, these are the gradients of linear attention with two sets
# of readers: the queries, whose cotangent is dO, and the keys, which read just before their own write and whose
# cotangent is -dV. The factors of l2norm count as constants here.


class PairGradients(NamedTuple):
    d_qk: jax.Array  # d(Q K^T)
    d_kk: jax.Array  # d(K K^T)


class PairTerms(NamedTuple):
    """[C]: what the pairs of tokens within a chunk give to dg and dbeta."""

    spanning: jax.Array  # the first sum of `decay.gate_gradient`
    by_write: jax.Array  # dbeta, from the later tokens that read the write
    dv_dot_v_new: jax.Array


class TokenTerms(NamedTuple):
    """What passes through the states and gives to dg and dbeta, as in `decay.gate_gradient`."""

    by_reader: jax.Array  # [C]
    by_writer: jax.Array  # [C], without beta, which may be 0
    by_state: jax.Array  # [K], without decay_chunk


def pair_gradients(
    qk: Float[Array, "C C"],
    kk: Float[Array, "C C"],
    beta: Float[Array, " C"],
    decay: Decay,
    norms: Norms | None,
    products: PairProducts,
    scale: float,
    sum_later_rows: Callable[[jax.Array], jax.Array],
) -> tuple[PairGradients, PairTerms]:
    """Row t of `sum_later_rows(x)` is the sum of the rows of x from t on."""
    assert products.dv_v_new is not None
    i, j = indices(*kk.shape)
    between = decay.between
    by_query, by_key = _normalised(
        norms, scale * products.d_out_v_new * between, keep(i > j, -products.dv_v_new * between)
    )
    # dlog(D) / beta = by_query * (Q K^T) + by_key * (K K^T). Entry [t, j] sums the readers of write j from token t on.
    later = sum_later_rows(by_query * qk + by_key * kk)
    terms = PairTerms(
        spanning=keep(i > j, later * beta[None, :]).sum(1),
        by_write=keep(i == j, later).sum(1),
        dv_dot_v_new=keep(i == j, products.dv_v_new).sum(1),
    )
    return PairGradients(by_query * beta[None, :], by_key * beta[None, :]), terms


def token_gradients(
    q: Float[Array, "C K"], k: Float[Array, "C K"], beta: Float[Array, " C"], scales: Scales, products: StateProducts
) -> tuple[Gradients, TokenTerms]:
    """What passes through S and S', for some of the key channels."""
    assert products.dv_state is not None
    q, k = q.astype(jnp.float32), k.astype(jnp.float32)
    # dQ = scale * decay_from_start * dO S^T
    dq = scales.q_read[:, None] * products.d_out_state
    # dK = -decay_from_start * dV S^T + beta * decay_to_end * V_new dS'^T
    dk_read = -scales.k_read[:, None] * products.dv_state
    dk_write = scales.k_to_end[:, None] * products.v_new_d_state
    terms = TokenTerms(jnp.sum(dq * q + dk_read * k, 1), jnp.sum(dk_write * k, 1), products.state_d_state)
    return Gradients(dq, dk_read + beta[:, None] * dk_write), terms


def with_pair_gradients(
    dot: Matmul, q: Float[Array, "C K"], k: Float[Array, "C K"], sums: Gradients, pairs: PairGradients
) -> Gradients:
    """Adds what passes through Q K^T and K K^T. A group of heads shares those, so this runs once on their sums."""
    d_qk, d_kk = pairs
    # dQ += d(Q K^T) K        dK += d(Q K^T)^T Q + (d(K K^T)^T + d(K K^T)) K
    return Gradients(sums.dq + dot(d_qk, k), sums.dk + dot(d_qk.T, q) + dot(d_kk.T, k) + dot(d_kk, k))


def gate_gradients(
    beta: Float[Array, " C"], decay_chunk: Float[Array, ""], pairs: PairTerms, tokens: TokenTerms
) -> tuple[Float[Array, " C"], Float[Array, " C"]]:
    """dg and dbeta, from the terms of all key channels."""
    dg = pairs.spanning + gate_gradient_of_tokens(tokens.by_reader, beta * tokens.by_writer)
    d_beta = beta_gradient(beta, pairs.dv_dot_v_new, tokens.by_writer + pairs.by_write)
    return dg + decay_chunk * tokens.by_state.sum(), d_beta
