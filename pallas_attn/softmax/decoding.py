"""The forward pass for few queries, whose cost is reading the cache.

A group's query heads become rows of one tile, so that they share one read of their keys. The keys that a row of the
batch sees are split evenly into parts, which run side by side and are merged.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax

from pallas_attn.common.arrays import ceil_div, chunked, keep, round_up
from pallas_attn.softmax.mask import Band, Sight
from pallas_attn.softmax.merge import merge
from pallas_attn.softmax.tile import Options, Running
from pallas_attn.softmax.work import Work, kernels_of

MOST_ROWS = 64
_ALIGNMENT = 128  # keys: a multiple of every kernel's tile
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


def _split(sight: Sight, parts: int) -> tuple[jax.Array, jax.Array]:
    """Each part's start and stop: [parts, batch, rows]."""
    sees = sight.start < sight.stop
    stop = keep(sees, sight.stop, 0).max(1, keepdims=True)
    start = jnp.where(sees, sight.start, stop).min(1, keepdims=True) // _ALIGNMENT * _ALIGNMENT
    size = round_up(ceil_div(stop - start, parts), _ALIGNMENT)
    first = start[None] + size[None] * jnp.arange(parts, dtype=jnp.int32)[:, None, None]
    last = first + size[None]
    return jnp.clip(sight.start[None], first, last), jnp.clip(sight.stop[None], first, last)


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

    sight = Sight._make([*jax.tree.map(lambda rows: jnp.tile(rows, (1, group)), work.sight[:3]), work.sight.other_ids])
    dense, bias = jax.tree.map(fold, (work.dense, work.bias))
    work = dataclasses.replace(work, own=(fold(q.swapaxes(1, 2)).swapaxes(1, 2),), dense=dense, bias=bias)
    nothing = options.logits.initial(None, None, batch, key_heads)

    def attend_to_part(start: jax.Array, stop: jax.Array) -> tuple[jax.Array, Running]:
        part = dataclasses.replace(work, sight=sight._replace(start=start, stop=stop))
        out, running = kernels.attend(part, nothing, options)
        return jax.tree.map(unfold, (out.swapaxes(1, 2), running))

    parts = count_parts(k, options.band, options.backend.device.cores * kernels.DECODING_BLOCKS)
    outs, running = jax.vmap(attend_to_part)(*_split(sight, parts))
    out, running = merge(options.logits, outs, running, Running(*(x[..., None] for x in initial)))
    return out.swapaxes(1, 2), running
