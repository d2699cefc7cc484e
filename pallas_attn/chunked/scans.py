"""The loops of the recurrences in plain JAX: over tokens for `reference`, and over chunks for `xla`.

Both take one row of the batch. `step(state, item) -> (state, out)`, and `states` has a leading axis of documents.
"""

from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from pallas_attn.chunked.packing import CHUNK
from pallas_attn.core.arrays import Tree, chunked, keep, keep_or_nan, unchunked
from pallas_attn.core.collectives import varying_like
from pallas_attn.core.sharding import searchsorted

State = TypeVar("State")
Item = TypeVar("Item")


def _select(condition: jax.Array, chosen: Tree, other: Tree) -> Tree:
    return jax.tree.map(lambda left, right: jnp.where(condition, left, right), chosen, other)


def _at(tree: Tree, index: jax.Array | int | None) -> Tree:
    return jax.tree.map(lambda array: array[index], tree)


def _length(tree: object) -> int:
    return len(jax.tree.leaves(tree)[0])


class _Progress(NamedTuple, Generic[State]):
    states: State
    document: jax.Array  # the index of the state in use
    last_id: jax.Array  # of the last real token, or 0 before the first


def scan_tokens(
    step: Callable[[State, Item], tuple[State, jax.Array]],
    states: State,
    tokens: Item,
    segment_ids: jax.Array | None,
    per_document: bool,
) -> tuple[jax.Array, State]:
    """The definition of packing: padding is skipped, and a change of id starts afresh."""
    time = _length(tokens)
    ids = jnp.ones(time, jnp.int32) if segment_ids is None else segment_ids

    def advance(progress: _Progress[State], item: tuple[Item, jax.Array]) -> tuple[_Progress[State], jax.Array]:
        states, document, last_id = progress
        token, this_id = item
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
        out = keep_or_nan(~real | (document < _length(states)), keep(real, out))
        return _Progress(states, document, jnp.where(real, this_id, last_id)), out

    # Checkpointed blocks of tokens: the gradient then holds a state for each block, not for each token.
    blocks = jax.tree.map(lambda array: chunked(array, min(CHUNK, time)), (tokens, ids))
    advance_block = jax.checkpoint(lambda progress, block: lax.scan(advance, progress, block))
    start = varying_like(_Progress(states, jnp.int32(0), jnp.zeros((), ids.dtype)), tokens)
    end, out = lax.scan(advance_block, start, blocks)
    return unchunked(out, time), end.states


def scan_chunks(
    step: Callable[[State, Item], tuple[State, jax.Array]], states: State, chunks: Item, bounds: jax.Array | None
) -> tuple[jax.Array, State]:
    """Runs the chunks in order, those within `bounds[n : n + 2]` from state n."""
    step = jax.checkpoint(step)
    states = varying_like(states, chunks)
    if bounds is None:
        state, out = lax.scan(step, _at(states, 0), chunks)
        return out, _at(state, None)

    def advance(state: State, item: tuple[Item, jax.Array, State]) -> tuple[State, tuple[jax.Array, State]]:
        chunk, starts_document, initial = item
        state, out = step(_select(starts_document, initial, state), chunk)
        return state, (out, state)

    start = CHUNK * jnp.arange(_length(chunks), dtype=jnp.int32)
    document = searchsorted(bounds[1:], start, side="right")
    items = chunks, start == bounds[document], _at(states, document)
    state = _at(states, 0)
    after_each_chunk: State
    _, (out, after_each_chunk) = lax.scan(advance, state, items)
    is_empty = bounds[1:] == bounds[:-1]
    finals = _at(after_each_chunk, bounds[1:] // CHUNK - 1)
    return out, jax.vmap(_select)(is_empty, states, finals)
