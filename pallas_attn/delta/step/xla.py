"""The step in plain JAX, which XLA fuses into a few passes over the state."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from pallas_attn.delta.step.token import Options, Tokens, read, write


def run(tokens: Tokens, state: jax.Array, options: Options) -> tuple[jax.Array, jax.Array]:
    def advance(state: jax.Array, token: Tokens) -> tuple[jax.Array, jax.Array]:
        state = write(options, state, token)
        return state, read(options, state, token)

    q, k = (jnp.repeat(x, state.shape[1] // x.shape[2], 2) for x in (tokens.q, tokens.k))
    of_head = functools.partial(lax.scan, advance, unroll=True)
    state, out = jax.vmap(jax.vmap(of_head, (0, 1), (0, 1)))(state, tokens._replace(q=q, k=k))
    return out.astype(tokens.v.dtype), state
