"""A ragged batch: sequences that lie end to end in a row, each with a state of its own.

`cu_seqlens` and `max_segments` both become a `RaggedBatch` table, which kernels read beside the tokens where those lie.
The table also says what to output where nothing runs, so no pass over a token array or a state is left to XLA.
"""

import enum
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int

from pallas_attn.chunked.packing import CHUNK, resets
from pallas_attn.core import pools
from pallas_attn.core.arrays import Tree, ceil_div, keep, keep_or_nan, take_along_time
from pallas_attn.core.sequences import are_sound
from pallas_attn.core.sharding import searchsorted


class Status(enum.IntEnum):
    """What a call does with a sequence. One that does not run has gradients of 0, and touches no row of a pool."""

    FROM_STATE = 0  # it runs from its initial state, which is zeros if the call has none
    FROM_ZEROS = 1  # it runs from zeros, and must not read its row of the pool
    SKIPPED = 2  # its output is 0
    INVALID = 3  # its output is NaN, and so is its final state unless the states are a pool


class RaggedBatch(NamedTuple):
    """A row's N sequences and then its tail, which never runs. Every token lies in exactly one of these N + 1.

    The values are safe to index with, whatever the caller passed.
    """

    # Sequence n is the tokens [bounds[n], bounds[n + 1]). They start at 0, never fall, and end at the row's length.
    bounds: Int[Array, "batch N+2"]
    status: Int[Array, "batch N+1"]
    # Each sequence's row in the pool of states, or -1 if it does not run, as an empty one then does not.
    # If None, sequence n has state n.
    slots: Int[Array, "batch N"] | None = None
    # False at padding, which `segment_ids` may put anywhere. Its output and its gradients are 0, whatever the status.
    real: Bool[Array, "batch time"] | None = None

    @property
    def count(self) -> int:  # type: ignore[override]
        """N."""
        return self.status.shape[1] - 1

    @property
    def runs(self) -> Bool[Array, "batch N+1"]:
        return self.status < Status.SKIPPED

    def of_tokens(self, places: Int[Array, " time"]) -> Int[Array, "batch time"]:
        """The sequence of the token at each of these places."""
        ends = self.bounds[:, 1:-1]
        return jax.vmap(lambda ends: searchsorted(ends, places, side="right"))(ends)

    def segment_ids(self, places: Int[Array, " time"]) -> Int[Array, "batch time"]:
        """n + 1 for the tokens of sequence n, and 0 for those that do not run."""
        sequence = self.of_tokens(places)
        return keep(self.real, keep(take_along_time(self.runs, sequence), sequence + 1, 0), 0)


def unused_output(status: jax.Array) -> jax.Array:
    """The float32 output of a sequence that does not run, which is 0 or NaN."""
    return keep_or_nan(status != Status.INVALID, jnp.zeros_like(status, jnp.float32))


@jax.jit(static_argnames=("time", "pool"))
def from_boundaries(
    boundaries: jax.Array, slots: jax.Array | None, has_initial_state: jax.Array | None, *, time: int, pool: int | None
) -> RaggedBatch:
    """The table of `cu_seqlens`. If the boundaries are bad, the tail takes all tokens and everything is invalid."""
    is_valid = are_sound(boundaries, time)
    status = jnp.full(len(boundaries) - 1, Status.FROM_STATE.value, jnp.int32)
    if has_initial_state is not None:
        status = keep(has_initial_state, status, Status.FROM_ZEROS.value)
    if slots is not None:
        assert pool is not None
        slots = keep(jnp.diff(boundaries) > 0, slots, -1)
        status = keep(slots >= 0, status, Status.SKIPPED.value)
        status = keep(pools.are_valid(slots, pool), status, Status.INVALID.value)
    status = keep(is_valid, jnp.pad(status, (0, 1), constant_values=Status.SKIPPED.value), Status.INVALID.value)
    bounds = jnp.pad(keep(is_valid, boundaries, 0), (0, 1), constant_values=time)
    if slots is not None:
        slots = keep(status[:-1] < Status.SKIPPED, slots, -1)[None]
    return RaggedBatch(bounds[None], status[None], slots)


def from_segment_ids(segment_ids: jax.Array, max_segments: int) -> RaggedBatch:
    """The table of `max_segments`. The tail holds any further documents, and the padding after the last token."""
    batch, time = segment_ids.shape
    real = segment_ids != 0
    end = keep(real, jnp.arange(1, time + 1, dtype=jnp.int32)[None], 0).max(1, keepdims=True)
    document = jnp.cumsum(resets(segment_ids), 1, dtype=jnp.int32)
    starts = jax.vmap(searchsorted, (0, None))(document, jnp.arange(max_segments + 1, dtype=jnp.int32))
    bounds = jnp.pad(jnp.minimum(starts.astype(jnp.int32), end), ((0, 0), (0, 1)), constant_values=time)
    status = jnp.full((batch, max_segments + 1), Status.FROM_STATE.value, jnp.int32).at[:, -1].set(Status.INVALID.value)
    return RaggedBatch(bounds, status, real=real)


def _kept_sharding(states: jax.Array) -> jax.sharding.NamedSharding | None:
    sharding = jax.typeof(states).sharding
    return sharding if sharding.mesh.explicit_axes else None


def take_states(states: Tree, rows: jax.Array) -> Tree:
    """These rows of each [1, rows, ...] array, and zeros for a row of -1."""

    def take(array: jax.Array) -> jax.Array:
        sharding = _kept_sharding(array)
        return array.at[:, rows].get(mode="fill", fill_value=0, wrap_negative_indices=False, out_sharding=sharding)

    return jax.tree.map(take, states)


def initial_states(states: Tree, sequences: RaggedBatch) -> Tree:
    """A copy of each sequence's initial state, if `states` is a pool. The barrier is as in `pools.take_rows`."""
    if sequences.slots is None:
        return states
    rows = keep(sequences.status[0, :-1] == Status.FROM_STATE, sequences.slots[0], -1)
    return lax.optimization_barrier(take_states(states, rows))


def with_final_states(pool: Any, sequences: RaggedBatch, finals: Tree) -> Tree:
    """The pool with the final state of each sequence that ran in its slot."""
    assert sequences.slots is not None
    slots = sequences.slots[0]

    def put(array: jax.Array, own: jax.Array) -> jax.Array:
        return array.at[:, slots].set(own, mode="drop", wrap_negative_indices=False, out_sharding=_kept_sharding(array))

    return jax.tree.map(put, pool, finals)


class Chunks(NamedTuple):
    """The chunks of a ragged row, where each sequence, and the tail, starts a chunk at its own first token.

    Their number is the most that any boundaries could need. The chunks left over come last, and have no tokens.
    """

    first: Int[Array, "batch N+2"]  # sequence n has the chunks [first[n], first[n + 1])
    sequence: Int[Array, "batch chunks"]  # N for the tail's chunks and for those left over
    start: Int[Array, "batch chunks"]  # the chunk's first token
    length: Int[Array, "batch chunks"]  # how many tokens of its sequence it holds


def count_chunks(time: int, sequences: int, size: int = CHUNK) -> int:
    """Each sequence that has tokens, and the tail, may end in a chunk of one token."""
    return (time + (size - 1) * min(sequences + 1, time)) // size


def chunks_of(sequences: RaggedBatch, time: int, size: int = CHUNK) -> Chunks:
    bounds = sequences.bounds
    first = jnp.pad(jnp.cumsum(ceil_div(jnp.diff(bounds), size), 1), ((0, 0), (1, 0)))
    chunk = jnp.arange(count_chunks(time, sequences.count, size), dtype=jnp.int32)
    sequence = jax.vmap(lambda ends: searchsorted(ends, chunk, side="right"))(first[:, 1:-1])
    start = take_along_time(bounds, sequence) + (chunk[None] - take_along_time(first, sequence)) * size
    start = jnp.minimum(start, time)
    return Chunks(first, sequence, start, jnp.minimum(take_along_time(bounds, sequence + 1) - start, size))
