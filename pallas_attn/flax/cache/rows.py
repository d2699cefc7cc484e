"""Empties and copies whole rows of any layer's cache."""

from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np

from pallas_attn.core import checks, pools
from pallas_attn.core.arrays import Tree, keep, keep_or_nan
from pallas_attn.decode import clear
from pallas_attn.decode.algebra import ANY_ID, SPOILED, continuation
from pallas_attn.decode.dispatch import with_derivatives_of
from pallas_attn.flax.calls import Cache, Context
from pallas_attn.flax.key_cache import keeps_tokens

# What a bad fork leaves in its target. Floats become NaN.
_SPOILED_FIELDS = {"length": SPOILED, "last_id": ANY_ID, "is_token": False}


def checked_rows(name: str, rows: object, pool: int, **axes: int | None) -> jax.Array:
    checked = checks.integer(name, rows, **axes)
    if isinstance(rows, np.ndarray) and rows.max() >= pool:
        raise ValueError(f"{name} must lie below the pool's size, {pool}, or be negative, got {rows}")
    return checked


def recurrent_state(cache: Cache) -> dict[str, jax.Array]:
    """The fields that sum up a row's tokens in a fixed size. A KV cache has none."""
    if keeps_tokens(cache):
        return {}
    return {name: array for name, array in _fields(cache).items() if name != "last_id"}


def reset(cache: Cache, slots: jax.Array) -> Cache:
    """Zeroes these rows. A KV cache keeps its keys and values, which a length of 0 hides, and its page table."""
    names = [*recurrent_state(cache), *_SPOILED_FIELDS]
    return replaced(cache, _zeroed({name: array for name, array in _fields(cache).items() if name in names}, slots))


def _zeroed(pool: Tree, slots: jax.Array) -> Tree:
    """Zeroes these rows in place. Unlike a select, it does not pass over the other rows."""
    zeros = jax.tree.map(lambda array: jnp.zeros((slots.shape[0], *array.shape[1:]), array.dtype), pool)
    return pools.put_rows(pool, slots, zeros)


def clear_new_documents(pool: jax.Array, continues: jax.Array, context: Context) -> jax.Array:
    """Zeroes the state of each of a call's rows that does not continue its cached document."""

    def plain(arrays: tuple[jax.Array, jax.Array]) -> jax.Array:
        pool, continues = arrays
        if context.slots is None:  # The call reads every row anyway, and a scatter would exchange indices on a mesh.
            return keep(continues, pool)
        return _zeroed(pool, keep(~continues, context.slots, -1))

    backend = context.decode_backend
    if backend is None or context.slots is not None:
        return plain((pool, continues))
    return with_derivatives_of(plain, lambda arrays: clear.run(*arrays, backend), (pool, continues))


def opened(cache: Cache, context: Context) -> tuple[Cache, Context]:
    """Marks the rows of a ragged call as holding a document, and notes in the context which of them already did."""
    assert context.sequences is not None
    continues, last_id = continuation(pools.take_rows(cache.last_id, context.slots), None, None)
    cache = replaced(cache, {"last_id": pools.put_rows(cache.last_id, context.slots, last_id)})
    return cache, context._replace(sequences=context.sequences._replace(has_initial_state=continues))


def valid_pairs(sources: jax.Array, targets: jax.Array, pool: int) -> tuple[jax.Array, jax.Array]:
    """A fork's targets, with -1 for each skipped pair, and whether each pair names its rows as it should."""
    targets = keep(sources >= 0, targets, -1)
    return targets, (sources < pool) & pools.are_valid(targets, pool)


def copy(cache: Cache, sources: jax.Array, targets: jax.Array, is_valid: jax.Array, but: tuple[str, ...] = ()) -> Cache:
    """Copies the fields that are not in `but`. All sources are read before any target is written."""

    def copied(name: str, array: jax.Array) -> jax.Array:
        rows = pools.take_rows(array, sources)
        rows = keep(is_valid, rows, _SPOILED_FIELDS[name]) if name in _SPOILED_FIELDS else keep_or_nan(is_valid, rows)
        return pools.put_rows(array, targets, rows)

    return replaced(cache, {name: copied(name, array) for name, array in _fields(cache).items() if name not in but})


def _fields(cache: Any) -> dict[str, jax.Array]:
    return {name: array for name, array in cache._asdict().items() if array is not None}


def replaced(cache: Cache, fields: dict[str, jax.Array]) -> Cache:
    return cast(Any, cache)._replace(**fields)
