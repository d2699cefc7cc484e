"""The convolution on a ragged batch, in plain JAX: the two ends of each sequence, which are all that meets its state.

With `held = taps - 1`, only a sequence's first `held` tokens see its initial state. We call those its head. Every later
token sees its own sequence alone, and so needs no mask. The final state is the sequence's last `held` inputs.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from pallas_attn.chunked.packing import Documents
from pallas_attn.conv.algebra import Inputs, Options, shifted_sum
from pallas_attn.core.arrays import keep, keep_or_nan, take_along_time
from pallas_attn.core.pools import put_rows, take_rows
from pallas_attn.core.sequences import Sequences

States = Float[Array, "sequences held channels"]


class Ends(NamedTuple):
    """The places of each sequence's first and last `held` tokens, [sequences, held]. Those that it lacks are `time`."""

    head: jax.Array
    tail: jax.Array
    lengths: jax.Array  # [sequences, 1]

    @staticmethod
    def of(sequences: Sequences, held: int) -> "Ends":
        time = len(sequences.offsets)
        starts, lengths = sequences.boundaries[:-1, None], sequences.lengths[:, None]
        first = jnp.arange(held, dtype=jnp.int32)[None]
        last = lengths - held + first
        return Ends(keep(first < lengths, starts + first, time), keep(last >= 0, starts + last, time), lengths)


def take_tokens(x: Float[Array, "1 time channels"], places: jax.Array) -> States:
    return x.at[0, places].get(mode="fill", fill_value=0)


def convolve_ends(ends: Ends, options: Options, head: Inputs, tail: States, initial: States) -> tuple[States, States]:
    """The outputs of each sequence's head, and its final state. `head.x` and `tail` are the inputs at `ends`."""
    held = initial.shape[1]
    joined = head._replace(x=jnp.concatenate([initial.astype(tail.dtype), head.x], 1))
    y = shifted_sum(joined, Documents(), options)[:, held:]
    # A sequence shorter than `held` keeps the newest inputs of its initial state.
    in_initial = ends.lengths + jnp.arange(held, dtype=jnp.int32)[None]
    kept = take_along_time(initial, in_initial)
    return y, jnp.where((in_initial < held)[..., None], kept, tail.astype(initial.dtype))


def as_documents(sequences: Sequences) -> Documents:
    places = jnp.arange(len(sequences.offsets), dtype=jnp.int32)
    return Documents(real=sequences.is_real[None], begin=(places - sequences.offsets)[None])


def initial_states(pool: jax.Array | None, sequences: Sequences) -> States | None:
    return None if pool is None else keep(sequences.has_initial_state, take_rows(pool, sequences.slots))


def in_slots(
    convolve: Callable[[States | None], tuple[jax.Array, States | None]], pool: jax.Array | None, sequences: Sequences
) -> tuple[jax.Array, jax.Array | None]:
    """Runs `convolve(initial) -> (y, final)` on states that are gathered from the pool, and scatters them back."""
    y, final = convolve(initial_states(pool, sequences))
    return keep_or_nan(sequences.is_sound[None], y), put_rows(pool, sequences.slots, final)
