"""The convolution's definition: a scan over tokens in float32, which holds the last inputs."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_attn.common.arrays import keep
from pallas_attn.common.sharding import varying_like
from pallas_attn.conv.taps import Inputs, Options


def run(
    inputs: Inputs, state: jax.Array, segment_ids: jax.Array | None, options: Options
) -> tuple[jax.Array, jax.Array]:
    def step(carry: Any, token: Any) -> tuple[Any, jax.Array]:
        (held, final, last_id), (x, this_id) = carry, token
        real, has_begun = this_id != 0, last_id != 0
        window = jnp.concatenate([keep(~(real & has_begun & (this_id != last_id)), held), keep(real, x)[None]])
        summed = (window * inputs.weight).sum(0) + inputs.bias
        held, final = jnp.where(real | has_begun, window[1:], held), jnp.where(real, window[1:], final)
        return (held, final, jnp.where(real, this_id, last_id)), keep(
            real, jax.nn.silu(summed) if options.silu else summed
        )

    def row(x: jax.Array, state: jax.Array, ids: jax.Array) -> tuple[jax.Array, jax.Array]:
        (_, final, _), y = lax.scan(step, varying_like((state, state, jnp.zeros_like(ids[0])), x), (x, ids))
        return y, final

    ids = jnp.ones(inputs.x.shape[:2], jnp.int32) if segment_ids is None else segment_ids
    y, final = jax.vmap(row)(inputs.x.astype(jnp.float32), state.astype(jnp.float32), ids)
    return y.astype(inputs.x.dtype), final.astype(inputs.x.dtype)
