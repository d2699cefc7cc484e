"""The convolution from a state of zeros, as a sum of shifted copies, which XLA fuses."""

import functools

import jax
import jax.numpy as jnp

from pallas_attn.common.arrays import keep
from pallas_attn.common.segments import Documents
from pallas_attn.conv.taps import Inputs, Options, activate


@functools.partial(jax.checkpoint, static_argnums=2)  # else the backward pass keeps each copy in float32
def run(inputs: Inputs, documents: Documents, options: Options) -> jax.Array:
    (x, weight, bias), time = inputs, inputs.x.shape[1]
    x, summed = keep(documents.real, x).astype(jnp.float32), bias[None, None]
    for lag in range(min(len(weight), time)):
        source = jnp.arange(time, dtype=jnp.int32)[None] - lag
        earlier = jnp.pad(x[:, : time - lag], ((0, 0), (lag, 0), (0, 0)))
        summed += weight[None, None, -1 - lag] * keep(
            None if documents.begin is None else source >= documents.begin, earlier
        )
    return keep(documents.real, activate(options, summed)).astype(inputs.x.dtype)
