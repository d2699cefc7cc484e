"""The loops of the recurrences in plain JAX: over tokens for `reference`, and over chunks for `xla`.

Both take one row of the batch. `step(state, item) -> (state, out)`, and `states` has a leading axis of documents.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_attn.common.arrays import chunked, keep, unchunked
from pallas_attn.common.segments import CHUNK
from pallas_attn.common.sharding import varying_like

Step = Callable[[Any, Any], tuple[Any, jax.Array]]


def _select(condition: jax.Array, chosen: Any, other: Any) -> Any:
    return jax.tree.map(lambda left, right: jnp.where(condition, left, right), chosen, other)


def _at(tree: Any, index: Any) -> Any:
    return jax.tree.map(lambda array: array[index], tree)


def scan_tokens(
    step: Step, states: Any, tokens: Any, segment_ids: jax.Array | None, per_document: bool
) -> tuple[jax.Array, Any]:
    """The definition of packing: padding is skipped, and a change of id starts afresh."""
    time, count = len(jax.tree.leaves(tokens)[0]), len(jax.tree.leaves(states)[0])
    ids = jnp.ones(time, jnp.int32) if segment_ids is None else segment_ids

    def advance(carry: Any, item: Any) -> tuple[Any, jax.Array]:
        (states, document, last_id), (token, this_id) = carry, item
        real = this_id != 0
        begins = real & (last_id != 0) & (this_id != last_id)
        if per_document:
            document += begins.astype(jnp.int32)
            before = _at(states, document)
        else:
            before = jax.tree.map(lambda state: keep(~begins, state[0]), states)
        after, out = step(before, jax.tree.map(lambda array: keep(real, array), token))
        after = _select(real, after, before)
        if per_document:
            states = jax.tree.map(lambda old, new: old.at[document].set(new, mode="drop"), states, after)
        else:
            states = _at(after, None)
        out = keep(real, keep(document < count, out, jnp.nan))
        return (states, document, jnp.where(real, this_id, last_id)), out

    # Checkpointed blocks of tokens: the gradient then holds a state for each block, not for each token.
    blocks = jax.tree.map(lambda array: chunked(array, min(CHUNK, time)), (tokens, ids))
    advance_block = jax.checkpoint(lambda carry, block: lax.scan(advance, carry, block))
    start = varying_like((states, jnp.int32(0), jnp.zeros((), ids.dtype)), tokens)
    (states, _, _), out = lax.scan(advance_block, start, blocks)
    return unchunked(out, time), states


def scan_chunks(step: Step, states: Any, chunks: Any, bounds: jax.Array | None) -> tuple[jax.Array, Any]:
    """Runs the chunks in order, those within `bounds[n : n + 2]` from state n."""
    step, states = jax.checkpoint(step), varying_like(states, chunks)
    if bounds is None:
        state, out = lax.scan(step, _at(states, 0), chunks)
        return out, _at(state, None)

    def advance(state: Any, item: Any) -> tuple[Any, Any]:
        chunk, opens, initial = item
        state, out = step(_select(opens, initial, state), chunk)
        return state, (out, state)

    start = CHUNK * jnp.arange(len(jax.tree.leaves(chunks)[0]), dtype=jnp.int32)
    owner = jnp.searchsorted(bounds[1:], start, side="right")
    _, (out, after) = lax.scan(advance, _at(states, 0), (chunks, start == bounds[owner], _at(states, owner)))
    is_empty, finals = bounds[1:] == bounds[:-1], _at(after, bounds[1:] // CHUNK - 1)
    return out, jax.vmap(_select)(is_empty, states, finals)


def firsts(begin: jax.Array, size: int = CHUNK) -> jax.Array:
    """`Documents.begin` as [..., chunks, size], counted from each chunk's start."""
    begin = chunked(begin, size, axis=begin.ndim - 1, mode="edge")
    return begin - size * jnp.arange(begin.shape[-2], dtype=jnp.int32).reshape(*[1] * (begin.ndim - 2), -1, 1)
