"""Linear attention's definition: a scan over tokens in float32, with no matmul to round."""

from typing import Any

import jax
import jax.numpy as jnp

from pallas_attn.common.arrays import keep
from pallas_attn.common.scans import scan_tokens
from pallas_attn.linear.chunk import Inputs, Options, elu_plus_one


def run(inputs: Inputs, segment_ids: jax.Array | None, options: Options) -> tuple[jax.Array, Any]:
    group = inputs.q.shape[2] // inputs.k.shape[2]

    def features(x: jax.Array) -> jax.Array:
        return elu_plus_one(x) if options.elu else x.astype(jnp.float32)

    def read(state: Any, q: jax.Array) -> jax.Array:
        kv, k_sum = jax.tree.map(lambda x: jnp.repeat(x, group, 0), state)
        q = options.scale * features(q)
        out = jnp.sum(q[:, :, None] * kv, 1)
        if k_sum is None:
            return out
        divisor = jnp.sum(q * k_sum, 1)
        return keep(divisor != 0, out / keep(divisor != 0, divisor, 1.0)[:, None])

    def step(state: Any, token: Any) -> tuple[Any, jax.Array]:
        (kv, k_sum), (q, k, v, g) = state, token
        k, decay = features(k), jnp.ones(len(k), jnp.float32) if g is None else jnp.exp(g)
        kv = decay[:, None, None] * kv + k[:, :, None] * v.astype(jnp.float32)[:, None, :]
        state = kv, None if k_sum is None else decay[:, None] * k_sum + k
        return state, jnp.float32(0) if q is None else read(state, q)

    def row(inputs: Inputs, ids: jax.Array | None) -> tuple[jax.Array, Any]:
        tokens = inputs.q if options.causal else None, *inputs[1:4]
        out, states = scan_tokens(step, inputs[4:], tokens, ids, options.max_segments is not None)
        if not options.causal:
            last = jax.tree.map(lambda x: x[0], states)
            out = jax.lax.map(jax.checkpoint(lambda q: read(last, q)), inputs.q)
        return out, states

    out, states = jax.vmap(row)(inputs, segment_ids)
    return out.astype(inputs.v.dtype), states
