"""One step of the chunk recurrence, for one head. `g` is summed already, and is used as given.

v_new = u - w S
S'    = across * S + k^T (to_end * v_new),     across = exp(g_last), to_end = exp(g_last - g)
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp

from pallas_attn.common.dispatch import Backend
from pallas_attn.common.matmul import Matmul


class Inputs(NamedTuple):
    """A call's arrays, or their gradients."""

    k: jax.Array  # [batch, time, heads, K]
    w: jax.Array
    u: jax.Array  # [batch, time, heads, V]
    to_end: jax.Array  # [batch, time, heads], float32
    across: jax.Array  # [batch, chunks, heads], float32
    state: jax.Array  # [batch, heads, K, V], float32


@dataclasses.dataclass(frozen=True)
class Options:
    """A call's static arguments."""

    backend: Backend
    chunk_size: int


def decays(g: jax.Array, size: int) -> tuple[jax.Array, jax.Array]:
    """`to_end` and `across`. A ragged chunk's last gate is that of its last real token."""
    time = g.shape[1]
    token = jnp.arange(time, dtype=jnp.int32)
    last = jnp.minimum(token // size * size + size - 1, time - 1)
    g_last = g[:, last[::size]]
    exponent = jnp.repeat(g_last, size, 1)[:, :time] - g
    # The last token's exponent is a constant 0: as g_last - g_last it would add two gradients that cancel.
    return jnp.exp(jnp.where((token == last)[None, :, None], 0.0, exponent)), jnp.exp(g_last)


def write(
    dot: Matmul, k: jax.Array, w: jax.Array, u: jax.Array, to_end: jax.Array, state: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """v_new for some tokens of a chunk, and what they add to S'."""
    v_new = u.astype(jnp.float32) - dot(w, state)
    return v_new, dot(k.T, to_end[:, None] * v_new)


def write_gradient(
    dot: Matmul, k: jax.Array, w: jax.Array, d_v_new: jax.Array, to_end: jax.Array, d_state: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """du for some tokens of a chunk, and what they add to dS, given dS'."""
    du = d_v_new.astype(jnp.float32) + to_end[:, None] * dot(k, d_state)
    return du, dot(w.T, -du)
