"""Linear attention's definition: a scan over tokens in float32, with no matmul to round."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from pallas_attn.chunked.scans import scan_tokens
from pallas_attn.linear.algebra import Inputs, Options, State, elu_plus_one, normalized, state_or_zeros


class _Token(NamedTuple):
    q: jax.Array | None  # None if the queries read only after the last key
    k: jax.Array
    v: jax.Array
    g: jax.Array | None


def run(inputs: Inputs, segment_ids: jax.Array | None, options: Options) -> tuple[jax.Array, State]:
    def repeated(x: jax.Array, heads: int = inputs.heads) -> jax.Array:
        return jnp.repeat(x, heads // len(x), 0)

    def features(x: jax.Array) -> jax.Array:
        return elu_plus_one(x) if options.elu else x.astype(jnp.float32)

    def read(state: State, q: jax.Array) -> jax.Array:
        kv, k_sum = jax.tree.map(repeated, state)
        q = options.scale * repeated(features(q))
        out = jnp.sum(q[:, :, None] * kv, 1)
        return out if k_sum is None else normalized(out, jnp.sum(q * k_sum, 1))

    def step(state: State, token: _Token) -> tuple[State, jax.Array]:
        assert state.kv is not None
        k = repeated(features(token.k), len(token.v))
        decay = jnp.ones(len(k), jnp.float32) if token.g is None else jnp.exp(token.g)
        decay = decay.reshape(len(k), -1)  # one for all channels, or one for each
        kv = decay[:, :, None] * state.kv + k[:, :, None] * token.v.astype(jnp.float32)[:, None, :]
        state = State(kv, None if state.k_sum is None else decay * state.k_sum + k)
        return state, jnp.float32(0) if token.q is None else read(state, token.q)

    def row(states: State, inputs: Inputs, ids: jax.Array | None) -> tuple[jax.Array, State]:
        tokens = _Token(inputs.q if options.causal else None, inputs.k, inputs.v, inputs.g)
        out, states = scan_tokens(step, states, tokens, ids, per_document=options.max_segments is not None)
        if not options.causal:
            last = jax.tree.map(lambda x: x[0], states)
            out = jax.lax.map(jax.checkpoint(lambda q: read(last, q)), inputs.q)
        return out, states

    out, states = jax.vmap(row)(state_or_zeros(inputs, options), inputs, segment_ids)
    return out.astype(inputs.v.dtype), states
