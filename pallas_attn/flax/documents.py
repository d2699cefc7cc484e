"""Which document each of a call's tokens is in, where it stands, and whether it follows on from a cache."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_attn.chunked.packing import end_ids, resets
from pallas_attn.core import collectives
from pallas_attn.core.arrays import keep


class Places(NamedTuple):
    """Where each token stands. Both fields are [batch, time]."""

    documents: jax.Array | None  # numbered from 1, so that no id comes back; 0 is padding, and None is one document
    positions: jax.Array  # within the document, counting only the call's own tokens


def places_of(x: jax.Array, segment_ids: jax.Array | None, sequence_axis: str | None, has_window: bool) -> Places:
    batch, time, *_ = x.shape
    start = 0 if sequence_axis is None else lax.axis_index(sequence_axis) * time
    if segment_ids is None:
        return Places(None, jnp.broadcast_to(start + jnp.arange(time, dtype=jnp.int32), (batch, time)))
    ids = segment_ids if sequence_axis is None else collectives.gathered(segment_ids, sequence_axis)
    real = ids != 0
    begins = resets(ids)
    counted = jnp.cumsum(real, 1, dtype=jnp.int32)
    if has_window:  # the op's window counts padding, so positions do too, from the first real token
        counted = jnp.cumsum(counted > 0, 1, dtype=jnp.int32)
    whole_row = Places(
        documents=keep(real, 1 + jnp.cumsum(begins, 1, dtype=jnp.int32), 0),
        positions=counted - lax.cummax(keep(begins, counted, 1), 1),
    )
    return jax.tree.map(lambda array: lax.dynamic_slice_in_dim(array, start, time, axis=1), whole_row)


def ids_of_accepted(last_id: jax.Array, counts: jax.Array, time: int) -> jax.Array:
    """[batch, time]: ids under which each row's first tokens go on with its document, and the rest are padding."""
    is_accepted = jnp.arange(time, dtype=jnp.int32)[None] < counts[:, None]
    return jnp.where(is_accepted, follow_id(last_id, None).last_id[:, None], 0)


class Continuation(NamedTuple):
    """How a call follows on from a cache. Both fields are [batch]."""

    goes_on: jax.Array  # whether the row's first document is the one in its cache
    last_id: jax.Array  # the row's id after this call


def _follow(last_id: jax.Array, first: jax.Array, last: jax.Array) -> Continuation:
    """`first` and `last` are the ids of a call's first and last real token, or 0 if it has none."""
    goes_on = (first == 0) | (last_id == 0) | (first == last_id)
    return Continuation(goes_on=goes_on, last_id=jnp.where(last == 0, last_id, last))


def follow_id(last_id: jax.Array, segment_id: jax.Array | None) -> Continuation:
    """For one token. With no id it goes on with the cache's document, which in an empty cache has the id 1."""
    if segment_id is None:
        return Continuation(goes_on=jnp.ones_like(last_id, bool), last_id=jnp.where(last_id == 0, 1, last_id))
    return _follow(last_id, segment_id, segment_id)


def follow_ids(last_id: jax.Array, segment_ids: jax.Array | None, sequence_axis: str | None) -> Continuation:
    if segment_ids is None:
        return follow_id(last_id, None)
    if segment_ids.shape[1] == 1 and sequence_axis is None:
        return follow_id(last_id, segment_ids[:, 0])
    first, last = end_ids(segment_ids)
    if sequence_axis is not None:
        first, last = end_ids(collectives.gathered(jnp.stack([first, last], 1), sequence_axis))
    return _follow(last_id, first, last)
