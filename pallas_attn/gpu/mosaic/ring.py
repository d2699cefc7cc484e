"""The ring of buffers between a producer warpgroup, which fills slots by TMA, and its consumers.

    producer    wait_for_release(step - depth), then copies into at(step) that arrive on barrier(step)
    consumers   wait(step), read at(step), release(step)

Pallas has such pipelines of its own. Ours are made by hand because its interpreter cannot run those with outputs, and
reports a race in those without, and the interpreter is how these kernels are tested without a GPU.
"""

from typing import Generic, NamedTuple, TypeVar

import jax
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_attn.gpu.mosaic import idioms
from pallas_attn.gpu.refs import Index, Ref

Slot = TypeVar("Slot")  # one buffer, or a record of several


class Ring(NamedTuple, Generic[Slot]):
    slots: Slot  # each buffer's first axis counts the slots
    loaded: Ref
    released: Ref
    first_step: jax.Array | None = None  # how many steps earlier jobs have taken, if each job counts from 0

    @property
    def depth(self) -> int:
        return self.loaded.shape[0]

    def _overall(self, step: jax.Array) -> jax.Array:
        return step if self.first_step is None else self.first_step + step

    def slot(self, step: jax.Array) -> jax.Array:
        return lax.rem(self._overall(step), self.depth)

    def at(self, step: jax.Array) -> Slot:
        """The step's buffers."""
        return jax.tree.map(lambda ref: ref.at[self.slot(step)], self.slots, is_leaf=idioms.is_ref)

    def operand(self, step: jax.Array) -> Slot:
        """`at` for a consumer that is short of registers: see `idioms.select_buffers`."""
        return idioms.select_buffers(self.slots, self.slot(step))

    def barrier(self, step: jax.Array) -> Ref:
        """Where the producer's copies arrive."""
        return self.loaded.at[self.slot(step)]

    def wait(self, step: jax.Array) -> None:
        plgpu.barrier_wait(self.barrier(step))

    def release(self, step: jax.Array) -> None:
        plgpu.barrier_arrive(self.released.at[self.slot(step)])

    def wait_for_release(self, step: jax.Array) -> None:
        """Returns at once for a step before the first."""
        pl.when(self._overall(step) >= 0)(lambda: plgpu.barrier_wait(self.released.at[self.slot(step)]))

    def drain(self, steps: Index, pending: int) -> None:
        """Waits for the last `pending` releases, as whoever waits on a barrier must see each of its phases."""
        pl.loop(steps - pending, steps)(self.wait_for_release)


def ring_of(slots: Slot, *, copies: int, consumers: int) -> Ring[Slot]:
    """A ring to allocate. A slot is full after `copies` arrivals, and free after `consumers` releases."""
    first = jax.tree.leaves(slots)[0]
    depth = (first.refs[0] if isinstance(first, idioms.RefUnion) else first).shape[0]
    loaded = plgpu.Barrier(num_arrivals=copies, num_barriers=depth)
    released = plgpu.Barrier(num_arrivals=consumers, num_barriers=depth)
    return Ring(slots, loaded, released)
