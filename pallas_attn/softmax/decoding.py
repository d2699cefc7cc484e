"""The forward pass for few queries, whose cost is reading the cache.

A group's query heads become rows of one tile, so that they share one read of their keys. The keys that a row of the
batch sees are split evenly into parts, which run side by side and are merged.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax

from pallas_attn.common.arrays import chunked
from pallas_attn.softmax.mask import Band
from pallas_attn.softmax.merge import merge
from pallas_attn.softmax.tile import Options, Running
from pallas_attn.softmax.work import Work, kernels_of

MOST_ROWS = 64
_SHORTEST_PART = 256


def has_few_rows(q: jax.Array, k: jax.Array) -> bool:
    """Whether all the queries of a key head fit one tile, or there is only one for each head."""
    return q.shape[1] == 1 or q.shape[1] * (q.shape[2] // k.shape[2]) <= MOST_ROWS


def count_parts(k: jax.Array, band: Band, places: int) -> int:
    """Enough parts to fill the GPU's places for blocks; twice over for a batch, whose rows may differ in length."""
    batch, keys, key_heads, _ = k.shape
    if band.left is not None and band.right is not None:
        keys = min(keys, band.left + band.right + MOST_ROWS)
    return max(1, min(min(batch, 2) * places // (batch * key_heads), keys // _SHORTEST_PART))


def attend(work: Work, initial: Running, options: Options) -> tuple[jax.Array, Running]:
    (q,), k, kernels = work.own, work.other[0], kernels_of(options)
    (batch, queries, heads, _), key_heads = q.shape, k.shape[2]
    group = heads // key_heads

    def fold(array: jax.Array) -> jax.Array:
        """[batch, heads, queries, ...] -> [batch, key_heads, group * queries, ...]"""
        if array.shape[1:3] == (1, 1):
            return array
        array = jnp.broadcast_to(array, (len(array), heads, queries, *array.shape[3:]))
        return lax.collapse(chunked(array, group, axis=1), 2, 4)

    def unfold(array: jax.Array) -> jax.Array:
        return array.reshape(batch, heads, queries, *array.shape[3:])

    sight = work.sight if queries == 1 else work.sight.repeated(group)
    dense, bias = jax.tree.map(fold, (work.dense, work.bias))
    parts = count_parts(k, options.band, options.backend.device.cores * kernels.DECODING_BLOCKS)
    own = (fold(q.swapaxes(1, 2)).swapaxes(1, 2),)
    work = dataclasses.replace(work, own=own, sight=sight, dense=dense, bias=bias, parts=parts)

    def attend_to_part(part: jax.Array) -> tuple[jax.Array, Running]:
        out, running = kernels.attend(dataclasses.replace(work, part=part), None, options)
        return jax.tree.map(unfold, (out.swapaxes(1, 2), running))

    outs, running = jax.vmap(attend_to_part)(jnp.arange(parts, dtype=jnp.int32))
    out, running = merge(options.logits, outs, running, Running(*(x[..., None] for x in initial)))
    return out.swapaxes(1, 2), running
