"""The gated delta rule's definition: a scan over tokens in float32, with no matmul to round."""

import jax
import jax.numpy as jnp

from pallas_attn.common.scans import scan_tokens
from pallas_attn.delta.chunk import Inputs, Options, l2norm


def run(inputs: Inputs, segment_ids: jax.Array | None, options: Options) -> tuple[jax.Array, jax.Array]:
    group = inputs.v.shape[2] // inputs.k.shape[2]

    def step(state: jax.Array, token: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array]:
        q, k, v, g, beta = (x.astype(jnp.float32) for x in token)
        q, k = (jnp.repeat(l2norm(x) if options.l2norm else x, group, 0)[:, :, None] for x in (q, k))
        state = jnp.exp(g)[:, None, None] * state
        residual = v - jnp.sum(k * state, 1)
        state += k * (beta[:, None] * residual)[:, None, :]
        return state, options.scale * jnp.sum(q * state, 1)

    def row(inputs: Inputs, ids: jax.Array | None) -> tuple[jax.Array, jax.Array]:
        return scan_tokens(step, inputs.states, inputs[:5], ids, options.max_segments is not None)

    out, states = jax.vmap(row)(inputs, segment_ids)
    return out.astype(inputs.v.dtype), states
