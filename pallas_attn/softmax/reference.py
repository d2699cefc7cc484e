"""The definition of softmax attention: dense, in float32."""

import jax
import jax.numpy as jnp
from jax import lax

from pallas_attn.common.arrays import keep
from pallas_attn.softmax.mask import Layout, Mask, Sight, visible
from pallas_attn.softmax.tile import Inputs, Options


def _dense(mask: Mask) -> jax.Array:
    *own, key_ids = mask.from_queries()
    columns = None if key_ids is None else key_ids[:, None, None]
    sight = Sight._make([*jax.tree.map(lambda rows: rows[:, None, :, None], own), columns])
    seen = visible(sight, jnp.arange(mask.keys, dtype=jnp.int32)[None, None, None])
    return seen if mask.layout.dense is None else seen & mask.layout.dense


def run(inputs: Inputs, layout: Layout, options: Options) -> tuple[jax.Array, jax.Array]:
    q, k, v, bias, sinks = jax.tree.map(lambda array: array.astype(jnp.float32), inputs)
    mask, (batch, queries, heads, _) = Mask.between(q, k, options.band, layout), q.shape
    q = keep(mask.real_queries, q)
    k, v = (jnp.repeat(keep(mask.real_keys, x), heads // x.shape[2], 2) for x in (k, v))

    logits = options.logits.scale * jnp.einsum("bqhd,bkhd->bhqk", q, k, precision="highest")
    if (cap := options.logits.soft_cap) is not None:
        logits = cap * jnp.tanh(logits / cap)
    logits = jnp.where(_dense(mask), logits if bias is None else logits + bias, -jnp.inf)
    if sinks is not None:
        logits = jnp.concatenate([logits, jnp.broadcast_to(sinks[None, :, None, None], (batch, heads, queries, 1))], 3)

    top = lax.stop_gradient(logits.max(3))
    is_filled = top != -jnp.inf
    weights = jnp.exp(logits - keep(is_filled, top)[..., None])
    total = keep(is_filled, weights.sum(3), 1.0)
    out = jnp.einsum("bhqk,bkhd->bqhd", (weights / total[..., None])[..., : mask.keys], v, precision="highest")
    out, lse = keep(mask.real_queries, out).astype(inputs.v.dtype), (top + jnp.log(total)).swapaxes(1, 2)
    return keep(mask.valid_rows, out, jnp.nan), keep(mask.valid_rows, lse, jnp.nan)
