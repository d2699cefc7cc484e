"""Linear attention on one chunk of one head. `xla` and `triton` run these functions; `mosaic` follows them.

Token by token, with S the [K, V] state and z the key sum:

    S = exp(g) S + k v^T        z = exp(g) z + k        out = scale q^T S,  or  q^T S / q.z

With the decays of `common.gates`, D = between, and S the state that enters the chunk:

    O  = scale * from_start * Q S + P V,     P = scale * (Q K^T) * D
    S' = across * S + K^T (to_end * V)

The backward pass is this same scan three more times, with other arrays in the places of Q, K and V. So here those
places are called readers, writers and values.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp

from pallas_attn.common.dispatch import Backend
from pallas_attn.common.matmul import Matmul


class Inputs(NamedTuple):
    """A call's differentiable arrays, or their gradients."""

    q: jax.Array  # [batch, queries, heads, K]
    k: jax.Array  # [batch, time, key heads, K]
    v: jax.Array  # [batch, time, key heads, V]
    g: jax.Array | None  # [batch, time, key heads], float32
    states: jax.Array | None  # [batch, documents, key heads, K, V], float32; None is zeros
    sums: jax.Array | None  # [batch, documents, key heads, K], float32; given exactly if the call normalises


@dataclasses.dataclass(frozen=True)
class Options:
    """A call's static arguments."""

    backend: Backend
    scale: float
    causal: bool
    elu: bool
    normalize: bool
    return_state: bool
    max_segments: int | None


def elu_plus_one(x: jax.Array) -> jax.Array:
    """In float32, and not as elu(x) + 1, which cancels to 0 from x = -8 on in bfloat16."""
    x = x.astype(jnp.float32)
    return jnp.where(x >= 0, x + 1, jnp.exp(jnp.minimum(x, 0.0)))


def elu_slope(x: jax.Array) -> jax.Array:
    return jnp.exp(jnp.minimum(x.astype(jnp.float32), 0.0))


class Weights(NamedTuple):
    """What multiplies each path through a chunk: its decay, and any scales of the tokens at its ends."""

    read: jax.Array  # from the entering state to a reader
    pairs: jax.Array  # from a writer to a reader; 0 where it is hidden
    write: jax.Array  # from a writer to the leaving state
    across: jax.Array


def scores(dot: Matmul, weights: Weights, readers: jax.Array, writers: jax.Array) -> jax.Array:
    """P."""
    return dot(readers, writers.T) * weights.pairs


def read(dot: Matmul, weights: Weights, readers: jax.Array, state: jax.Array) -> jax.Array:
    """The part of O that comes from the entering state."""
    return weights.read[:, None] * dot(readers, state)


def write(dot: Matmul, weights: Weights, writers: jax.Array, values: jax.Array, state: jax.Array) -> jax.Array:
    """S'."""
    return weights.across * state + dot(writers.T, weights.write[:, None] * values.astype(jnp.float32))


def read_sums(weights: Weights, readers: jax.Array, sums: jax.Array) -> jax.Array:
    """`read` for the key sum, which is one more column of the state whose values are all 1."""
    return weights.read * jnp.sum(readers.astype(jnp.float32) * sums[None, :], 1)


def write_sums(weights: Weights, tile: jax.Array, sums: jax.Array) -> jax.Array:
    """`write` for the key sum."""
    return weights.across * sums + jnp.sum(weights.write[:, None] * tile.astype(jnp.float32), 0)
