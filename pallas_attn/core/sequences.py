"""A ragged batch: one row of tokens, in which sequence `n` is the tokens from `cu_seqlens[n]` to `cu_seqlens[n + 1]`.

Any sequence may be empty, and the tokens after the last boundary are padding.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from pallas_attn.core import checks, pools
from pallas_attn.core.arrays import keep, resize
from pallas_attn.core.sharding import searchsorted


def checked_boundaries(cu_seqlens: object, total_length: int) -> jax.Array:
    """The boundaries as int32. Those that are not traced must start at 0, never fall and end within the tokens."""
    is_traced = checks.is_traced(cu_seqlens)
    if isinstance(cu_seqlens, list | tuple):
        cu_seqlens = jnp.asarray(cu_seqlens) if is_traced else np.asarray(cu_seqlens)
    boundaries = checks.integer("cu_seqlens", cu_seqlens, boundaries=None)
    if not is_traced:
        known = np.asarray(cu_seqlens, np.int64)
        if known[0] != 0 or (np.diff(known) < 0).any() or known[-1] > total_length:
            raise ValueError(
                f"cu_seqlens must start at 0, never fall and end within total_length={total_length}, got {known}"
            )
    return boundaries


def checked_cu_seqlens(cu_seqlens: object, batch: int, total_length: int, **replaced: object) -> jax.Array:
    """A call's `cu_seqlens`. `replaced` holds the call's other ways to pack sequences, which must all be None."""
    for name, value in replaced.items():
        if value is not None:
            raise ValueError(f"cu_seqlens takes the place of {name}; pass only one of them")
    if batch != 1:
        raise ValueError(f"cu_seqlens needs a batch of 1, got {batch}; join the rows along time, or pass segment_ids")
    boundaries = checked_boundaries(cu_seqlens, total_length)
    if len(boundaries) < 2:
        raise ValueError("cu_seqlens must hold at least two boundaries, [0, end of the first sequence, ...], got one")
    return boundaries


def are_sound(boundaries: Int[Array, " sequences+1"], total_length: int) -> Bool[Array, ""]:
    """What `checked_boundaries` asks of known boundaries, for traced ones."""
    limits = jnp.append(boundaries[1:], jnp.int32(total_length))
    is_first = jnp.arange(len(boundaries), dtype=jnp.int32) == 0
    return ((boundaries <= limits) & (~is_first | (boundaries == 0))).all()


class Sequences(NamedTuple):
    """Where each sequence and each token of a ragged batch stands. Whatever was passed, all of it is in range."""

    boundaries: Int[Array, " sequences+1"]  # all 0 in place of unsound ones
    slots: Int[Array, " sequences"] | None  # distinct rows of a pool, or -1 for a sequence that must touch no row
    numbers: Int[Array, " time"]  # each token's sequence; padding has the last one's
    offsets: Int[Array, " time"]  # within that sequence; -1 for padding, and for a sequence whose slot is -1
    is_sound: Bool[Array, " time"]  # False where bad boundaries or a bad slot call for an output of NaN
    has_initial_state: Bool[Array, " sequences"] | None = None  # False starts from zeros, whatever the row holds

    @staticmethod
    def of(boundaries: jax.Array, time: int, slots: jax.Array | None = None, pool: int = 0) -> "Sequences":
        """`pool` is the number of rows that `slots` may name. An empty sequence's slot does not count."""
        is_sound = are_sound(boundaries, time)
        boundaries = keep(is_sound, boundaries, 0)
        places = jnp.arange(time, dtype=jnp.int32)
        numbers = searchsorted(boundaries[1:-1], places, side="right")
        is_real = places < boundaries[-1]
        is_sound = jnp.broadcast_to(is_sound, (time,))
        if slots is not None:
            slots = keep(jnp.diff(boundaries) > 0, slots, -1)
            has_row = pools.are_valid(slots, pool)
            slots = keep(has_row & (slots >= 0), slots, -1)
            is_sound &= ~is_real | _at(has_row, numbers)
            is_real &= _at(slots, numbers) >= 0
        return Sequences(boundaries, slots, numbers, keep(is_real, places - _at(boundaries, numbers), -1), is_sound)

    @staticmethod
    def whole(time: int) -> "Sequences":
        """One sequence that has all the tokens."""
        places = jnp.arange(time, dtype=jnp.int32)
        return Sequences(jnp.array([0, time], jnp.int32), None, jnp.zeros_like(places), places, jnp.ones(time, bool))

    def padded(self, time: int) -> "Sequences":
        """The same sequences in a row of more tokens."""
        numbers, is_sound = (resize(array, {0: time}, mode="edge") for array in (self.numbers, self.is_sound))
        offsets = jnp.pad(self.offsets, (0, time - len(self.offsets)), constant_values=-1)
        return self._replace(numbers=numbers, offsets=offsets, is_sound=is_sound)

    @property
    def lengths(self) -> Int[Array, " sequences"]:
        """0 for a sequence whose slot is -1."""
        return keep(None if self.slots is None else self.slots >= 0, jnp.diff(self.boundaries), 0)

    @property
    def is_real(self) -> Bool[Array, " time"]:
        return self.offsets >= 0

    def for_tokens(self, array: jax.Array) -> jax.Array:
        """From an entry for each sequence to an entry for each token."""
        return _at(array, self.numbers)


def _at(array: jax.Array, numbers: jax.Array) -> jax.Array:
    return array.at[numbers].get(mode="promise_in_bounds", wrap_negative_indices=False)
