"""Finds each token's document and position in a packed row, and whether a call continues a cached document."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_attn.chunked.packing import end_ids, resets
from pallas_attn.core import collectives
from pallas_attn.core.arrays import keep
from pallas_attn.core.collectives import SequenceAxis
from pallas_attn.core.sequences import Sequences
from pallas_attn.decode.algebra import Continuation, continuation


class TokenLayout(NamedTuple):
    """Both fields are [batch, time]."""

    # Documents are numbered from 1, so an id that comes back gets a new number. 0 is padding, and None is one document.
    documents: jax.Array | None
    positions: jax.Array  # within the document, counting only the call's own tokens


def document_numbers(segment_ids: jax.Array) -> jax.Array:
    return keep(segment_ids != 0, 1 + jnp.cumsum(resets(segment_ids), 1, dtype=jnp.int32), 0)


def layout_of(
    x: jax.Array, segment_ids: jax.Array | None, sequence_axis: SequenceAxis | None, has_window: bool
) -> TokenLayout:
    batch, time, *_ = x.shape
    start = 0 if sequence_axis is None else lax.axis_index(sequence_axis) * time
    if segment_ids is None:
        return TokenLayout(None, jnp.broadcast_to(start + jnp.arange(time, dtype=jnp.int32), (batch, time)))
    ids = segment_ids if sequence_axis is None else collectives.gathered(segment_ids, sequence_axis)
    real = ids != 0
    begins = resets(ids)
    counted = jnp.cumsum(real, 1, dtype=jnp.int32)
    if has_window:  # The op's window counts padding, so the positions count it too, from the first real token on.
        counted = jnp.cumsum(counted > 0, 1, dtype=jnp.int32)
    whole_row = TokenLayout(
        documents=document_numbers(ids),
        positions=counted - lax.cummax(keep(begins, counted, 1), 1),
    )
    return jax.tree.map(lambda array: lax.dynamic_slice_in_dim(array, start, time, axis=1), whole_row)


def ragged_layout(sequences: Sequences) -> TokenLayout:
    return TokenLayout(keep(sequences.is_real, sequences.numbers + 1, 0)[None], jnp.maximum(sequences.offsets, 0)[None])


def continuation_of(
    cached_id: jax.Array, segment_ids: jax.Array | None, sequence_axis: SequenceAxis | None
) -> Continuation:
    """Whether each row of a call continues the document that has the id `cached_id`, and the row's id afterwards."""
    if segment_ids is None:
        return continuation(cached_id, None, None)
    if segment_ids.shape[1] == 1 and sequence_axis is None:
        only_id = segment_ids[:, 0]
        return continuation(cached_id, only_id, only_id)
    first, last = end_ids(segment_ids)
    if sequence_axis is not None:
        first, last = end_ids(collectives.gathered(jnp.stack([first, last], 1), sequence_axis))
    return continuation(cached_id, first, last)


def ids_of_accepted(cached_id: jax.Array, counts: jax.Array, time: int) -> jax.Array:
    """Segment ids with which each row's first `counts` tokens continue its document, and the others are padding."""
    is_accepted = jnp.arange(time, dtype=jnp.int32)[None] < counts[:, None]
    return jnp.where(is_accepted, continuation(cached_id, None, None).last_id[:, None], 0)
