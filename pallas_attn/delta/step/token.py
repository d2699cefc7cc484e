"""One token on some columns of one head's state. There is no matmul, so all of it is exact float32."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp

from pallas_attn.common.arrays import power_of_two
from pallas_attn.common.dispatch import Backend
from pallas_attn.delta.chunk import l2norm


class Tokens(NamedTuple):
    q: jax.Array
    k: jax.Array
    v: jax.Array
    g: jax.Array
    beta: jax.Array


@dataclasses.dataclass(frozen=True)
class Options:
    backend: Backend
    scale: float
    l2norm: bool


def _column(options: Options, x: jax.Array) -> jax.Array:
    return (l2norm(x) if options.l2norm else x.astype(jnp.float32))[:, None]


def write(options: Options, state: jax.Array, token: Tokens) -> jax.Array:
    k = _column(options, token.k)
    state = jnp.where(token.g == -jnp.inf, 0.0, jnp.exp(token.g) * state)  # a select forgets a NaN too
    return state + k * (token.beta * (token.v.astype(jnp.float32) - jnp.sum(k * state, 0)))[None]


def read(options: Options, state: jax.Array, token: Tokens) -> jax.Array:
    return options.scale * jnp.sum(_column(options, token.q) * state, 0)


def tile_of(state: jax.Array) -> tuple[int, int]:
    """A kernel's rows and columns of the state: up to 64 values for each of 128 threads."""
    rows = power_of_two(state.shape[2])
    return rows, min(power_of_two(state.shape[3]), 8192 // rows)
