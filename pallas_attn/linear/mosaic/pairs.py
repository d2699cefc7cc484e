"""Which states are stored for `group_gradients.py`, which needs each chunk's S and dS'.

Those states are most of the bytes that a training step moves. So a sequence's chunks are taken in pairs, and each scan
stores only the state with which it enters a pair: the first chunk's S, and the second chunk's dS'. The gradient kernel
finds the other two with one product each. A sequence's last chunk may have no partner, and then has both its states.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_attn.chunked.mosaic.schedule import Sequence


class Pair(NamedTuple):
    """A chunk's place in its pair."""

    number: jax.Array  # of the pair, in `ChunkStates`
    is_second: jax.Array
    has_partner: jax.Array
    partner: jax.Array  # the other chunk, or else this one

    @staticmethod
    def of(sequence: Sequence | None, chunk: jax.Array, chunks: int) -> "Pair":
        """`sequence` is None outside a ragged batch, and `chunks` is the count in a row."""
        if sequence is None:
            number, first, end = jnp.int32(0), jnp.int32(0), jnp.int32(chunks)
        else:
            number, first, end = sequence.number, sequence.first_chunk, sequence.end_chunk
        is_second = lax.rem(chunk - first, 2) == 1
        has_partner = is_second | (chunk + 1 < end)
        partner = jnp.where(is_second, chunk - 1, jnp.where(has_partner, chunk + 1, chunk))
        # Each earlier sequence is given room for one more chunk, in case its count is odd.
        return Pair(lax.div(first + number, 2) + lax.div(chunk - first, 2), is_second, has_partner, partner)

    def is_stored(self, *, reverse: bool) -> jax.Array:
        """Whether a scan enters the pair at this chunk."""
        return self.is_second | ~self.has_partner if reverse else ~self.is_second
