"""The step in plain JAX, which XLA fuses into a few passes over the state."""

import operator

import jax
import jax.numpy as jnp

from pallas_attn.delta_step.algebra import Options, Pool, Tokens, read, write
from pallas_attn.delta_step.pool import in_slots


def run(tokens: Tokens, pool: Pool, options: Options) -> tuple[jax.Array, jax.Array]:
    def one_head(state: jax.Array, tokens: Tokens, commit: jax.Array | None) -> tuple[jax.Array, jax.Array]:
        kept = state
        outs = []
        for number in range(len(tokens.v)):
            token = jax.tree.map(operator.itemgetter(number), tokens)
            state = write(options, state, token)
            outs.append(read(options, state, token))
            kept = state if commit is None else jnp.where(number < commit, state, kept)
        return kept, jnp.stack(outs)

    def step(states: jax.Array) -> tuple[jax.Array, jax.Array]:
        group = tokens.v.shape[2] // tokens.k.shape[2]
        # Widened first, as the gradient of a repeat is a sum.
        q, k = (jnp.repeat(x.astype(jnp.float32), group, 2) for x in (tokens.q, tokens.k))
        repeated = tokens._replace(q=q, k=k)
        one_row = jax.vmap(one_head, in_axes=(0, 1, None), out_axes=(0, 1))
        states, out = jax.vmap(one_row)(states, repeated, pool.commit)
        return out.astype(tokens.v.dtype), states

    return in_slots(step, pool)
