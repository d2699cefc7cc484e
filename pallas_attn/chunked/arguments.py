"""Checks the keywords that put several sequences in a recurrence's row.

They are `segment_ids` and `max_segments`, or else `cu_seqlens` with `slots` and `has_initial_state`.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_attn.chunked import ragged
from pallas_attn.core import checks, pools
from pallas_attn.core.collectives import SequenceAxis
from pallas_attn.core.sequences import checked_cu_seqlens


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PackedCall:
    """A call's checked packing keywords. It has `segment_ids` or `sequences`, or neither."""

    segment_ids: jax.Array | None
    sequences: ragged.RaggedBatch | None  # of `cu_seqlens`
    batch: int = dataclasses.field(metadata={"static": True})
    # How many sequences of a row have a state of their own. None is one state a row, or none at all.
    max_segments: int | None = dataclasses.field(metadata={"static": True})
    pool: int | None = dataclasses.field(default=None, metadata={"static": True})  # its rows, if there are slots

    def checked_state(self, name: str, value: object, **axes: int) -> jax.Array:
        """An initial state as the implementations take it, [batch, documents or pool, ...]."""
        if self.sequences is None:
            return checks.states(name, value, self.batch, self.max_segments, **axes)
        rows = {"sequences": self.sequences.count} if self.pool is None else {"pool": self.pool}
        return checks.float32(name, value, **rows, **axes)[None]

    def ids(self, time: int, sequence_axis: SequenceAxis | None) -> jax.Array | None:
        """The segment ids of this device's tokens, by either kind of keyword."""
        return self.segment_ids if self.sequences is None else self.sequences.segment_ids(places(time, sequence_axis))


def places(time: int, sequence_axis: SequenceAxis | None) -> jax.Array:
    """Where this device's tokens lie in the whole row, from whose start `cu_seqlens` counts."""
    own = jnp.arange(time, dtype=jnp.int32)
    return own if sequence_axis is None else own + lax.axis_index(sequence_axis) * time


def checked_packing(
    segment_ids: object,
    max_segments: object,
    cu_seqlens: object,
    slots: object,
    has_initial_state: object,
    *,
    batch: int,
    time: int,
    initial_state: object,
    return_state: bool,
    sequence_axis: SequenceAxis | None,
) -> PackedCall:
    if slots is None and has_initial_state is not None:
        raise ValueError("has_initial_state needs slots; without a pool, put zeros in initial_state")
    if cu_seqlens is None:
        if slots is not None:
            raise ValueError("slots needs cu_seqlens, to tell the sequences apart; join the rows along time")
        ids, max_segments = checks.packing(segment_ids, max_segments, batch, time)
        return PackedCall(ids, None, batch, max_segments)
    total_length = time if sequence_axis is None else time * lax.axis_size(sequence_axis)
    boundaries = checked_cu_seqlens(cu_seqlens, batch, total_length, segment_ids=segment_ids, max_segments=max_segments)
    count = len(boundaries) - 1
    pool = None
    if slots is not None:
        pool = _pool_size(initial_state)
        slots = pools.checked_slots("slots", _as_array(slots), count, pool)
    if has_initial_state is not None:
        has_initial_state = checks.shaped("has_initial_state", _as_array(has_initial_state), sequences=count)
        if has_initial_state.dtype != bool:
            raise TypeError(f"has_initial_state must hold booleans, got {has_initial_state.dtype}; compare it with 0")
    sequences = ragged.from_boundaries(boundaries, slots, has_initial_state, time=total_length, pool=pool)
    return PackedCall(None, sequences, batch, count if return_state or initial_state is not None else None, pool)


def _as_array(value: object) -> object:
    if not isinstance(value, list | tuple):
        return value
    return jnp.asarray(value) if checks.is_traced(value) else np.asarray(value)


def _pool_size(initial_state: object) -> int:
    arrays = jax.tree.leaves(initial_state)
    shape = checks.as_array("initial_state", arrays[0]).shape if arrays else ()
    if not shape or not shape[0]:
        raise ValueError("slots needs an initial_state with at least one row, which is the pool that they index")
    return shape[0]
