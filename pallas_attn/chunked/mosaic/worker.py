"""Shares the chunks of all rows and heads among the warpgroups of a solve, which needs no order among them."""

import jax
import jax.numpy as jnp
from jax import lax

from pallas_attn.core.arrays import unravel
from pallas_attn.gpu.mosaic.launch import share_of


class Worker:
    """The calling warpgroup, which takes one chunk in each of its `steps`."""

    def __init__(self, batch: int, heads: int, chunks: int, blocks: int, warpgroups: int) -> None:
        self._sizes = chunks, batch, heads
        self._items = batch * chunks * heads
        self._index = lax.axis_index("warpgroup") * blocks + lax.axis_index("block")
        self._workers = blocks * warpgroups
        self.steps = share_of(self._items, self._index, self._workers)

    def place_of(self, step: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """The row, the chunk and the head. The first chunks come last, so that the scan finds them in L2."""
        item = jnp.maximum(self._items - 1 - (self._index + step * self._workers), 0)
        chunk, row, head = unravel(item, *self._sizes)
        return row, chunk, head
