"""Which states are stored for `group_gradients.py`, which needs each chunk's S and dS'.

Those states are most of the bytes that a training step moves. So a row's chunks are taken in pairs, and each scan
stores only the state with which it enters a pair: the first chunk's S, and the second chunk's dS'. The gradient kernel
finds the other two with one product each. A row's last chunk may have no partner, and then has both its states.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

MAX_VALUE_DIM = 64  # With wider values, the products cost more time than the bytes save.


class Pair(NamedTuple):
    """A chunk's place in its pair."""

    number: jax.Array  # of the pair, in `ChunkStates`
    is_second: jax.Array
    has_partner: jax.Array
    partner: jax.Array  # the other chunk, or else this one

    @staticmethod
    def of(chunk: jax.Array, chunks: int) -> "Pair":
        is_second = lax.rem(chunk, 2) == 1
        partner = jnp.where(is_second, chunk - 1, jnp.minimum(chunk + 1, chunks - 1))
        return Pair(lax.div(chunk, 2), is_second, partner != chunk, partner)

    def is_stored(self, *, reverse: bool) -> jax.Array:
        """Whether a scan enters the pair at this chunk."""
        return self.is_second | ~self.has_partner if reverse else ~self.is_second
