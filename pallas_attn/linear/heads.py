"""Maps a recurrence in plain JAX over the batch and the heads, with no copy of an array that several heads share."""

from collections.abc import Callable

import jax
from jax import lax

from pallas_attn.chunked.packing import Documents
from pallas_attn.core.arrays import chunked
from pallas_attn.linear.algebra import Inputs, State


def over_heads(
    one_state: Callable[[State, Inputs, Documents], tuple[jax.Array, State]],
    states: State,
    tokens: Inputs,
    documents: Documents,
) -> tuple[jax.Array, State]:
    """`one_state` takes one head of k, v and g, and all the heads of q that read its state, as [time, group, K]."""
    key_heads = tokens.k.shape[2]

    def by_key_head(x: jax.Array) -> jax.Array:
        return chunked(x, x.shape[2] // key_heads, axis=2)

    q, v, g, states = jax.tree.map(by_key_head, (tokens.q, tokens.v, tokens.g, states))

    def one_key_head(
        q: jax.Array, k: jax.Array, v: jax.Array, g: jax.Array | None, states: State, documents: Documents
    ) -> tuple[jax.Array, State]:
        def one_value_head(v: jax.Array, g: jax.Array | None, states: State) -> tuple[jax.Array, State]:
            return one_state(states, Inputs(q, k, v, g, None), documents)

        return jax.vmap(one_value_head, in_axes=1, out_axes=1)(v, g, states)

    one_row = jax.vmap(one_key_head, in_axes=(1, 1, 1, 1, 1, None), out_axes=1)
    out, states = jax.vmap(one_row)(q, tokens.k, v, g, states, documents)
    return lax.collapse(out, 2, 5).astype(v.dtype), jax.tree.map(lambda x: lax.collapse(x, 2, 4), states)
