"""Which tokens each device of a ring holds, and which keys it meets in each step.

In the tokens' natural order a causal mask gives the first device almost no work and the last one twice the mean. So a
causal call first puts its tokens in *zigzag* order: the row is cut into 2n parts for n devices, and device i takes the
parts i and 2n - 1 - i. On 4 devices:

    device                     0      1      2      3
    natural order            0, 1   2, 3   4, 5   6, 7
    zigzag order             0, 7   1, 6   2, 5   3, 4

Both of a device's parts of queries see the early part of an earlier device's keys, and its late part of queries sees
both parts of a later device's keys. So in every step, every device computes two of the four pairs of parts. In the
first step, on its own keys, it computes one whole pair and two triangles.

Each device of the zigzag holds one even part, which was some device's first half, and one odd part, which was a second
half. These are its parts 0 and 1 here, whichever is earlier in the row, so that reordering is one `ppermute` for each.
"""

import dataclasses
from typing import Self

import jax
import jax.numpy as jnp
from jax import lax

from pallas_attn.core.arrays import ceil_div
from pallas_attn.core.collectives import SequenceAxis, permuted
from pallas_attn.gpu.refs import Index
from pallas_attn.softmax.mask import Band, SegmentIds


@dataclasses.dataclass(frozen=True)
class Schedule:
    """In the step at `distance`, a device holds the keys of the one that many places before it in the ring."""

    devices: int
    queries: int  # on each device
    keys: int
    distances: range
    is_zigzag: bool

    @classmethod
    def of(cls, band: Band, devices: int, queries: int, keys: int) -> Self:
        """A window of up to half the row keeps the natural order, in which it needs only the nearest devices' keys.

        The busiest device then has no more work than it would have in zigzag order.
        """
        sees_far_back = band.left is None or 2 * band.left >= devices * keys
        is_zigzag = band.right == 0 and sees_far_back and min(devices, queries, keys) > 1
        distances = range(devices)
        if not is_zigzag and band.left is not None and band.right is not None and queries == keys:
            nearest = range(-ceil_div(band.right, keys), ceil_div(band.left, keys) + 1)
            distances = nearest if nearest.stop - nearest.start < devices else distances
        return cls(devices, queries, keys, distances, is_zigzag)

    @property
    def parts(self) -> int:
        """How many parts of the row each device holds."""
        return 2 if self.is_zigzag else 1

    def part_length(self, length: int) -> int:
        """The two halves of an odd length overlap by one token, so that they have one shape and as many tiles."""
        return ceil_div(length, self.parts)

    def _origin(self, device: Index, part: Index) -> Index:
        """The device that holds this device's part in the natural order."""
        if not self.is_zigzag:
            return device
        is_late = (device + part) % 2
        return (device + is_late * (2 * self.devices - 1 - 2 * device)) // 2

    def _start(self, device: Index, part: Index, length: int) -> Index:
        """Where a device's part begins in the row."""
        return self._origin(device, part) * length + part * (length - self.part_length(length))

    def first_position(self, device: Index, distance: Index, query_part: Index, key_part: Index) -> Index:
        """`Layout.first_position` for one part of a device's queries, and one of the keys that it holds in a step."""
        first_query = self._start(device, query_part, self.queries) + self.devices * (self.keys - self.queries)
        return first_query - self.first_key(device, distance, key_part)

    def first_key(self, device: Index, distance: Index, key_part: Index) -> Index:
        """Where a part of the keys that a device holds in a step begins in the row."""
        return self._start((device - distance) % self.devices, key_part, self.keys)

    def to_zigzag(self, array: jax.Array, axis: SequenceAxis) -> jax.Array:
        """From [batch, time, ...] in the natural order to [batch * 2, part length, ...].

        A row's two parts are neighbours, so that a batch which XLA has split over other mesh axes stays split.
        """
        return self._sent(self._halves(array), axis)

    def ids_to_zigzag(self, ids: SegmentIds | None, batch: int, axis: SequenceAxis) -> SegmentIds | None:
        """`to_zigzag` for the ids. A token that is in both halves becomes padding in the second."""
        if ids is None:
            if self.queries % 2 == self.keys % 2 == 0:
                return None
            ids = SegmentIds(jnp.ones((batch, self.queries), jnp.int32), jnp.ones((batch, self.keys), jnp.int32))

        def sent(ids: jax.Array) -> jax.Array:
            first, second = self._halves(ids)
            return self._sent([first, second.at[:, : ids.shape[1] % 2].set(0)], axis)

        return SegmentIds(sent(ids.queries), sent(ids.keys))

    def from_zigzag(self, array: jax.Array, axis: SequenceAxis) -> jax.Array:
        """The inverse of `to_zigzag`, for an array with an entry for each query."""
        first, second = (
            permuted(half, axis, [(device, origin) for origin, device in self._moves(part)])
            for part, half in enumerate(jnp.unstack(array.reshape(-1, 2, *array.shape[1:]), axis=1))
        )
        return jnp.concatenate([first, second[:, self.queries % 2 :]], axis=1)

    def _halves(self, array: jax.Array) -> list[jax.Array]:
        length = self.part_length(array.shape[1])
        return [lax.slice_in_dim(array, 0, length, axis=1), lax.slice_in_dim(array, -length, None, axis=1)]

    def _moves(self, part: int) -> list[tuple[int, int]]:
        return [(int(self._origin(device, part)), device) for device in range(self.devices)]

    def _sent(self, halves: list[jax.Array], axis: SequenceAxis) -> jax.Array:
        parts = [permuted(half, axis, self._moves(part)) for part, half in enumerate(halves)]
        return lax.collapse(jnp.stack(parts, 1), 0, 2)
