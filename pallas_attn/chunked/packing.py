"""Packed documents: from `segment_ids` to what the chunked recurrences need.

With one state a row, the tokens stay in place, and a mask resets the state where a document begins. With a state for
each document (`max_segments`), the tokens are copied so that each document starts a chunk and has a scan of its own.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int

from pallas_attn.core import checks
from pallas_attn.core.arrays import Tree, chunked, keep_or_nan, round_up, take_along_time
from pallas_attn.core.sequences import checked_boundaries
from pallas_attn.core.sharding import searchsorted

State = TypeVar("State")

CHUNK = 64  # tokens in a chunk; a kernel may use a divisor of it


def segment_ids_from_cu_seqlens(
    cu_seqlens: Int[Array, " boundaries"] | Sequence[int], total_length: int
) -> Int[Array, "1 total_length"]:
    """Turns cumulative document lengths, `[0, end of the first, end of the second, ...]`, into segment ids.

    Document `n` gets the id `n + 1`, and tokens past the last boundary get 0, which is padding.
    Boundaries that are not traced are checked: they start at 0, never fall and end within `total_length`.
    An empty document leaves no trace in the ids, so for a state for each, pass `cu_seqlens` to the op itself.
    """
    total_length = checks.count("total_length", total_length)
    return ids_at(checked_boundaries(cu_seqlens, total_length), jnp.arange(total_length, dtype=jnp.int32))


def ids_at(boundaries: Int[Array, " boundaries"], places: Int[Array, " time"]) -> Int[Array, "1 time"]:
    """The segment ids of the tokens at these places."""
    ids = searchsorted(boundaries, places, side="right")
    return jnp.where(ids < len(boundaries), ids, 0).astype(jnp.int32)[None]


class Documents(NamedTuple):
    """How a batch's rows divide into documents. A field is None if the call has no use for it."""

    # False at padding.
    real: Bool[Array, "batch time"] | None = None
    # Where the state was last reset, at or before each token; -1 until the row's second document.
    begin: Int[Array, "batch time"] | None = None
    # Tokens [bounds[n], bounds[n + 1]) run from state n. All are multiples of CHUNK.
    bounds: Int[Array, "batch states+1"] | None = None

    @property
    def spans(self) -> int:
        """How many states a row has."""
        return 1 if self.bounds is None else self.bounds.shape[1] - 1


def resets(segment_ids: Int[Array, "batch time"]) -> Bool[Array, "batch time"]:
    """True where a real token's id differs from that of the real token before it."""
    real = segment_ids != 0
    position = jnp.arange(segment_ids.shape[1], dtype=jnp.int32)
    latest = lax.cummax(jnp.where(real, position, -1), axis=1)
    previous = jnp.pad(latest[:, :-1], ((0, 0), (1, 0)), constant_values=-1)
    previous_id = jnp.take_along_axis(segment_ids, jnp.maximum(previous, 0), 1, mode="promise_in_bounds")
    return real & (previous >= 0) & (segment_ids != previous_id)


def end_ids(segment_ids: Int[Array, "batch time"]) -> tuple[Int[Array, " batch"], Int[Array, " batch"]]:
    """The ids of each row's first and last real token, or 0 if it has none."""
    real = segment_ids != 0
    places = jnp.stack([real.argmax(1), real.shape[1] - 1 - real[:, ::-1].argmax(1)], 1)
    first, last = take_along_time(segment_ids, places).T
    return first, last


def in_place(segment_ids: jax.Array) -> Documents:
    """The documents where they lie, with one state a row."""
    position = jnp.arange(segment_ids.shape[1], dtype=jnp.int32)
    return Documents(segment_ids != 0, lax.cummax(jnp.where(resets(segment_ids), position, -1), axis=1))


def has_several_documents(segment_ids: Int[Array, "batch time"]) -> Bool[Array, " batch"]:
    """It reads this off `in_place`, which the implementations compute anyway, and so launches nothing more."""
    begin = in_place(segment_ids).begin
    assert begin is not None
    return begin[:, -1] >= 0


def starts_in_chunk(begin: Int[Array, "*batch time"], size: int = CHUNK) -> Int[Array, "*batch chunks size"]:
    """`Documents.begin`, counted from each chunk's start: negative where a token's document began earlier."""
    begin = chunked(begin, size, axis=begin.ndim - 1, mode="edge")
    chunk_starts = size * jnp.arange(begin.shape[-2], dtype=jnp.int32)
    return begin - lax.broadcast_in_dim(chunk_starts, begin.shape, [begin.ndim - 2])


def _alignment(count: int, real: jax.Array, document: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """For one row: where each token goes, where each place's token comes from, and the documents' bounds.

    Padding and empty places get distinct indices out of range.
    """
    time = len(real)
    places = (time + (CHUNK - 1) * min(count, time)) // CHUNK * CHUNK
    token = jnp.arange(time, dtype=jnp.int32)
    place = jnp.arange(places, dtype=jnp.int32)
    lengths = jnp.zeros(count, jnp.int32).at[document].add(real.astype(jnp.int32), mode="drop")
    bounds = jnp.pad(jnp.cumsum(round_up(lengths, CHUNK)), (1, 0))
    gaps = bounds - jnp.pad(jnp.cumsum(lengths), (1, 0))
    destination = jnp.cumsum(real, dtype=jnp.int32) - 1 + gaps[jnp.minimum(document, count)]
    destination = jnp.where(real & (document < count), destination, places + token)
    source = (time + place).at[destination].set(token, mode="drop", unique_indices=True)
    return destination, source, bounds.at[-1].set(places)  # the last document runs on over the empty places


@jax.vmap
def _take(array: jax.Array, index: jax.Array) -> jax.Array:
    """Each row's tokens at these places, and zeros for a place out of range."""
    return array.at[index].get(mode="fill", fill_value=0, unique_indices=True)


def over_documents(
    recurrence: Callable[[Tree, Documents], tuple[jax.Array, State]],
    tokens: Tree,
    segment_ids: jax.Array | None,
    max_segments: int | None,
) -> tuple[jax.Array, State]:
    """Runs `recurrence(tokens, documents) -> (out, states)` on a pytree of [batch, time, ...] arrays.

    With a state for each document, the tokens are moved so that each document starts a chunk. Documents past
    `max_segments` have no state to start from: their output is NaN.
    """
    if segment_ids is None:
        return recurrence(tokens, Documents())
    if max_segments is None:
        return recurrence(tokens, in_place(segment_ids))
    real = segment_ids != 0
    document = jnp.cumsum(resets(segment_ids), 1, dtype=jnp.int32)
    destination, source, bounds = jax.vmap(functools.partial(_alignment, max_segments))(real, document)
    aligned = jax.tree.map(lambda array: _take(array, source), tokens)
    out, states = recurrence(aligned, Documents(real=source < real.shape[1], bounds=bounds))
    return keep_or_nan(~real | (document < max_segments), _take(out, destination)), states
