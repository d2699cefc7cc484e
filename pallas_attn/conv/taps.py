"""What the convolution's implementations share. `y[t] = activation(bias + sum of weight[-1 - lag] x[t - lag])`."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp

from pallas_attn.common.dispatch import Backend


class Inputs(NamedTuple):
    x: jax.Array  # [batch, time, channels]
    weight: jax.Array  # [taps, channels], float32
    bias: jax.Array  # [channels], float32


@dataclasses.dataclass(frozen=True)
class Options:
    backend: Backend
    silu: bool
    return_state: bool


def _sigmoid(x: jax.Array) -> jax.Array:
    return 1 / (1 + jnp.exp(jnp.minimum(-x, 80.0)))


def activate(options: Options, summed: jax.Array) -> jax.Array:
    return summed * _sigmoid(summed) if options.silu else summed


def activation_gradient(options: Options, summed: jax.Array, d_y: jax.Array) -> jax.Array:
    if not options.silu:
        return d_y
    sigmoid = _sigmoid(summed)
    return d_y * sigmoid * (1 + summed * (1 - sigmoid))
