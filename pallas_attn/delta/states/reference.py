"""The chunk recurrence's definition: each token adds its own outer product, in float32."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_attn.common.arrays import chunked, unchunked
from pallas_attn.delta.states.chunk import Inputs, Options


@jax.checkpoint
def _advance(state: jax.Array, chunk: Any) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
    def add_token(total: jax.Array, token: Any) -> tuple[jax.Array, jax.Array]:
        k, w, u, to_end = (x.astype(jnp.float32) for x in token)
        v_new = u - jnp.sum(w[..., None] * state, -2)
        return total + k[..., None] * (to_end[..., None] * v_new)[..., None, :], v_new

    tokens, across = chunk
    next_state, v_new = lax.scan(add_token, across[..., None, None] * state, tokens)
    return next_state, (state, v_new)


def run(inputs: Inputs, options: Options) -> tuple[jax.Array, jax.Array, jax.Array]:
    tokens = tuple(chunked(x.swapaxes(0, 1), options.chunk_size) for x in inputs[:4])
    final, (states, v_new) = lax.scan(_advance, inputs.state, (tokens, inputs.across.swapaxes(0, 1)))
    v_new, dtype = unchunked(v_new, inputs.k.shape[1]), inputs.k.dtype
    return states.swapaxes(0, 1).astype(dtype), v_new.swapaxes(0, 1).astype(dtype), final
