"""Softmax attention tile by tile, in plain JAX. Both loops are checkpointed, so memory is linear in the length."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_attn.common.arrays import ceil_div, chunked, in_any_example, keep, reciprocal, unchunked
from pallas_attn.common.matmul import Matmul, matmul_for
from pallas_attn.common.sharding import varying_like
from pallas_attn.softmax.mask import Layout, Mask, Sight, Span, spans, visible
from pallas_attn.softmax.tile import Inputs, Logits, Options, Running, spread

_LARGEST_TILE = 512


def _tile_size(length: int) -> int:
    return ceil_div(length, ceil_div(length, _LARGEST_TILE))


def _tiles(arrays: Any, size: int, axis: int) -> Any:
    """Each array's tiles along `axis`, on a new first axis."""
    return jax.tree.map(lambda array: jnp.moveaxis(chunked(array, size, axis), axis, 0), arrays)


def _pair_tiles(arrays: Any, size: int, count: int, axis: int) -> Any:
    """`_tiles` of a mask and a bias, whose axis may be one that broadcasts."""

    def tiles(array: jax.Array) -> jax.Array:
        return jnp.broadcast_to(array, (count, *array.shape)) if array.shape[axis] == 1 else _tiles(array, size, axis)

    return jax.tree.map(tiles, arrays)


def _step(logits: Logits, dot: Matmul, k: jax.Array, v: jax.Array, of_head: Any) -> tuple[jax.Array, Running]:
    q, seen, bias, (out, running) = of_head
    scores, _ = logits.scores(dot(q, k.T), bias)
    weights, rescale, running = logits.advance(keep(seen, scores, -jnp.inf), running, is_differentiated=True)
    return out * spread(rescale, out) + dot(weights, v), running


def _attend(options: Options, dot: Matmul, initial: Running, keys: Any, queries: Any) -> tuple[jax.Array, jax.Array]:
    """One tile of queries, [batch, heads, rows, K], on all tiles of keys."""
    (q, sight, span, pairs), (key_tiles, _, key_heads, columns, value_dim) = queries, keys[1].shape
    rows, span = q.shape[:3], Span(*span.T)
    step = jax.vmap(jax.vmap(jax.vmap(functools.partial(_step, options.logits, dot), (None, None, 0))))

    def visit(carry: Any, index: jax.Array, k: jax.Array, v: jax.Array, key_ids: Any, pairs: Any) -> Any:
        dense, bias = jax.tree.map(lambda array: jnp.broadcast_to(array, (*rows, columns)), pairs)
        own = jax.tree.map(lambda array: array[:, None, :, None], sight)
        other = index * columns + jnp.arange(columns, dtype=jnp.int32)[None, None, None]
        seen = visible(own._replace(other_ids=None if key_ids is None else key_ids[:, None, None]), other)
        seen = jnp.broadcast_to(seen, (*rows, columns)) if dense is None else seen & dense
        grouped = jax.tree.map(lambda array: chunked(array, rows[1] // key_heads, axis=1), (q, seen, bias, carry))
        return jax.tree.map(lambda array: lax.collapse(array, 1, 3), step(k, v, grouped))

    @jax.checkpoint
    def advance(carry: Any, tile: Any) -> tuple[Any, None]:
        is_seen = ((tile[0] >= span.start) & (tile[0] < span.stop)).any()
        return lax.cond(in_any_example(is_seen), lambda: visit(carry, *tile), lambda: carry), None

    running = Running(*(jnp.broadcast_to(x[..., None], rows) for x in initial))
    tiles = jnp.arange(key_tiles, dtype=jnp.int32), *keys, _pair_tiles(pairs, columns, key_tiles, axis=3)
    (out, running), _ = lax.scan(advance, varying_like((jnp.zeros((*rows, value_dim), jnp.float32), running), q), tiles)
    return (out * reciprocal(running.total)[..., None]).astype(q.dtype), options.logits.lse(running)


def run(inputs: Inputs, layout: Layout, options: Options) -> tuple[jax.Array, jax.Array]:
    mask = Mask.between(inputs.q, inputs.k, options.band, layout)
    sight, rows, columns = mask.from_queries(), _tile_size(mask.queries), _tile_size(mask.keys)
    q = _tiles(keep(mask.real_queries, inputs.q).swapaxes(1, 2), rows, axis=2)
    k, v = (_tiles(keep(mask.real_keys, x).swapaxes(1, 2), columns, axis=2) for x in (inputs.k, inputs.v))
    queries = (
        q,
        _tiles(Sight(sight.start, sight.stop, sight.own_ids, None), rows, axis=1),
        spans(sight, rows, columns).swapaxes(0, 1),
        _pair_tiles((layout.dense, inputs.bias), rows, len(q), axis=2),
    )
    initial = options.logits.initial(inputs.sinks, mask.valid_rows, mask.batch, inputs.q.shape[2])
    keys, dot = (k, v, _tiles(sight.other_ids, columns, axis=1)), matmul_for(options.backend, q.dtype)
    results = lax.map(jax.checkpoint(functools.partial(_attend, options, dot, initial, keys)), queries)
    out, lse = (unchunked(jnp.moveaxis(x, (0, 3), (1, 2)), mask.queries, axis=1) for x in results)
    return keep(mask.real_queries, out), lse
