"""One chunk's step of the delta rule, KDA and GLA, forwards and in reverse. `xla` and `triton` run these functions.

`delta/algebra.py` and `kda/algebra.py` derive them. With the decays and beta folded into Q and K, all three
recurrences take the same step, from the state S that enters a chunk to the S' that leaves it:

    forward                                         reverse
    V_new = T (V - k_read S)                        dV = T^T (k_write dS' + P^T dO)
    O     = q_read S + P V_new                      dS = decay_chunk * dS' + q_read^T dO - k_read^T dV
    S'    = decay_chunk * S + k_write^T V_new

GLA has no T and no k_read, so its V_new is V.

The code computes the transposes of these formulas: the state is [V, K], and a tile of values is [V, C]. The result of
each product is then the left operand of the next, which tensor cores take from registers. Untransposed, every
intermediate would pass through shared memory.
"""

import operator
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp

from pallas_attn.core.matmul import Matmul

# An array cut along its last axis, K. A kernel chooses the blocks' widths, and plain JAX has a single block.
KeyBlocks: TypeAlias = tuple[jax.Array, ...]


class ScaledRows(NamedTuple):
    """The [C, K] matrix `scale * blocks`. A scale for each token is cheaper to apply to the other operand."""

    blocks: KeyBlocks
    scale: jax.Array | None = None


class Step(NamedTuple):
    """All of a chunk that depends on neither the values nor the state."""

    q_read: ScaledRows
    k_read: ScaledRows | None
    k_write: ScaledRows
    decay_chunk: KeyBlocks  # each is a scalar, or [1, keys] if every key channel has its own gate
    inverse: jax.Array | None  # T
    scores: jax.Array  # P


class Stepped(NamedTuple):
    state: KeyBlocks  # S', or dS in reverse
    tile: jax.Array | None = None  # O, or dV in reverse
    v_new: jax.Array | None = None


def _read(dot: Matmul, state: KeyBlocks, rows: ScaledRows) -> jax.Array:
    """(rows S)^T."""
    product = dot.of_rows(state, rows.blocks)
    return product if rows.scale is None else rows.scale[None, :] * product


def _add(dot: Matmul, state: KeyBlocks, rows: ScaledRows, values: jax.Array) -> KeyBlocks:
    """(S + rows^T values)^T."""
    values = dot.round(values if rows.scale is None else rows.scale[None, :] * values.astype(jnp.float32))
    return tuple(old + dot(values, block) for old, block in zip(state, rows.blocks, strict=True))


def _decayed(step: Step, state: KeyBlocks) -> KeyBlocks:
    return tuple(map(operator.mul, step.decay_chunk, state))


def write(dot: Matmul, step: Step, v_new: jax.Array, state: KeyBlocks) -> Stepped:
    """S', from a V_new that is known."""
    # S' = decay_chunk * S + k_write^T V_new
    return Stepped(_add(dot, _decayed(step, state), step.k_write, v_new))


def forward(dot: Matmul, step: Step, v: jax.Array, state: KeyBlocks) -> Stepped:
    """S', O and V_new."""
    v_new = v
    if step.inverse is not None and step.k_read is not None:
        # V_new = T (V - k_read S)
        v_new = dot(v.astype(jnp.float32) - _read(dot, state, step.k_read), step.inverse.T)
    # O = q_read S + P V_new
    out = _read(dot, state, step.q_read) + dot(v_new, step.scores.T)
    return Stepped(write(dot, step, v_new, state).state, out, v_new)


def reverse(dot: Matmul, step: Step, d_out: jax.Array, d_state: KeyBlocks) -> Stepped:
    """dS and dV, from dO and dS'. They need neither V nor S."""
    # dV = T^T (k_write dS' + P^T dO)
    dv = _read(dot, d_state, step.k_write) + dot(d_out, step.scores)
    if step.inverse is not None:
        dv = dot(dv, step.inverse)
    # dS = decay_chunk * dS' + q_read^T dO - k_read^T dV
    d_state = _add(dot, _decayed(step, d_state), step.q_read, d_out)
    return Stepped(d_state if step.k_read is None else _add(dot, d_state, step.k_read, -dv), dv)


# With V_new and dV known, the chunks are independent, and every other gradient is made of these sums over V.


class PairProducts(NamedTuple):
    """[C, C]: for the pairs of tokens within a chunk. GLA's keys read nothing, so it has no product with dV."""

    d_out_v_new: jax.Array  # dO V_new^T
    dv_v_new: jax.Array | None  # dV V_new^T


class StateProducts(NamedTuple):
    """For what passes through the states."""

    d_out_state: jax.Array  # [C, K]: dO S^T
    dv_state: jax.Array | None  # dV S^T
    v_new_d_state: jax.Array  # V_new dS'^T
    state_d_state: jax.Array  # [K]: the sum over V of S * dS'


def pair_products(dot: Matmul, v_new: jax.Array, dv: jax.Array | None, d_out: jax.Array) -> PairProducts:
    """The tiles are [C, V], as they lie in memory."""
    return PairProducts(dot(d_out, v_new.T), None if dv is None else dot(dv, v_new.T))


def state_products(
    dot: Matmul, v_new: jax.Array, dv: jax.Array | None, d_out: jax.Array, state: jax.Array, d_state: jax.Array
) -> StateProducts:
    """The tiles are [C, V], and the states [V, K]."""
    state_d_state = jnp.sum(state.astype(jnp.float32) * d_state.astype(jnp.float32), 0)
    return StateProducts(dot(d_out, state), None if dv is None else dot(dv, state), dot(v_new, d_state), state_d_state)
