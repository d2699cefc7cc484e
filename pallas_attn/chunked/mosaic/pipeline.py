"""What the recurrences' Hopper kernels share: which chunks a block takes, and the producer that loads them.

In a scan, a block carries 64 or 128 value columns of one head's state through its chunks, with these warpgroups:

    producer            loads each chunk into a ring of stages by TMA, and stores the results that are left in them
    score warpgroup     computes the chunk's scores P, which do not depend on the state
    state warpgroups    one or two; each holds 64 value columns of the state in registers, transposed to [64, K]

wgmma can take only its left operand from registers. With the state transposed, every tile that depends on it is a left
operand, and never passes through shared memory.

`Job` is one block's share of a scan, and `Worker` one warpgroup's share of a solve.
"""

import dataclasses
import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_attn.chunked.mosaic.schedule import Chunk, Schedule, Sequence
from pallas_attn.chunked.packing import CHUNK
from pallas_attn.chunked.ragged import Status, unused_output
from pallas_attn.core.arrays import Tree, round_up, unravel
from pallas_attn.core.backend import Backend
from pallas_attn.core.sharding import expected_share
from pallas_attn.gpu.mosaic import idioms, tma
from pallas_attn.gpu.mosaic.idioms import TILE, WIDTH, block, transposed
from pallas_attn.gpu.mosaic.launch import Role, share_of, take_roles
from pallas_attn.gpu.mosaic.ring import Ring, Slot
from pallas_attn.gpu.refs import Index, Ref

DEPTHS = 4, 3, 2  # of the ring: a kernel takes the first that fits shared memory
# The register layout for loading and storing a state. A thread's pairs are neighbours in the [K, V] array in memory.
_STORED_STATE = plgpu.Layout.WGMMA_TRANSPOSED


class Shape(NamedTuple):
    """A scan's size. A span is a run of chunks with its own initial state: a document, or a part of a split row."""

    batch: int
    spans: int
    heads: int
    value_dim: int

    @property
    def slices(self) -> int:
        """How many independent sets of 64 value columns there are."""
        return math.prod(self) // WIDTH

    def state(self, key_dim: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((self.batch, self.spans, self.heads, key_dim, self.value_dim), jnp.float32)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Workload:
    """What the counts of parts and of checkpoints are chosen for.

    They shape the residuals, which are fixed before XLA splits a call over an automatic mesh. So they cannot go by the
    size of a device's shard.
    """

    heads: int  # of all rows, on one device

    @staticmethod
    def expected(heads: int, arrays: object) -> "Workload":
        return Workload(expected_share(heads, arrays))


class Ends(NamedTuple):
    """A scan's initial and final states, [batch, spans or pool, heads, K, V], as `launch_in_place` takes them."""

    initial: Ref  # None is zeros, or else the pool in `final`
    final: Ref  # None if it is not wanted, and an array if it is a pool to update in place

    @staticmethod
    def of(initial: jax.Array | None, final: jax.ShapeDtypeStruct | None, *, is_pool: bool = False) -> "Ends":
        return Ends(None, initial) if is_pool and final is not None else Ends(initial, final)

    @property
    def is_in_place(self) -> bool:
        return isinstance(self.final, jax.Array)


def ragged_state_dims(k: jax.Array, v: jax.Array) -> tuple[int, int]:
    """The K and V of a ragged batch's states. A warpgroup loads 8 rows of a state at a time, and all its 64 columns."""
    return round_up(k.shape[3], 8), round_up(v.shape[3], WIDTH)


def count_state_warpgroups(shape: Shape, cores: int) -> int:
    """Two warpgroups share one load of q and k, but halve the blocks. So they are used only if every SM has work."""
    return 2 if shape.value_dim % (2 * WIDTH) == 0 and shape.slices > cores else 1


def limits_of(bounds: jax.Array, heads: int) -> jax.Array:
    """From `Documents.bounds` to [batch, spans, heads, 2]: each span's first chunk and its end."""
    edges = bounds // CHUNK
    return jnp.repeat(jnp.stack([edges[:, :-1], edges[:, 1:]], -1)[:, :, None], heads, 2)


def unpacked_like(tokens: jax.Array, schedule: Schedule | None) -> jax.ShapeDtypeStruct:
    """The shape of a token array that only kernels read. In a ragged batch, each chunk has 64 rows of its own there."""
    batch, time, heads, dim = tokens.shape
    return jax.ShapeDtypeStruct(
        (batch, time if schedule is None else schedule.chunks * CHUNK, heads, dim), tokens.dtype
    )


def for_buffers(tokens: Tree, schedule: Schedule | None, backend: Backend) -> Tree:
    """Token arrays as `tma.buffer_for` and `tma.arrivals` must see them. A ragged batch's tiles start at any token."""
    return tokens if schedule is None else jax.tree.map(lambda array: tma.unaligned(array, backend), tokens)


class Job:
    """One block's share of a scan. An array with fewer heads than the scan is shared by groups of them.

    With a `Schedule` as `limits`, the spans are its jobs. With None, they are equal parts of the row.
    """

    def __init__(
        self, shape: Shape, state_warpgroups: int, limits: Schedule | Ref | None, chunks: int, reverse: bool
    ) -> None:
        self.heads = shape.heads
        self.state_warpgroups = state_warpgroups
        self.reverse = reverse
        self.sequence: Sequence | None = None  # of a ragged batch
        # A head's parts of V are neighbours in the grid, so that they share q and k in L2.
        parts = shape.value_dim // (state_warpgroups * WIDTH)
        place = unravel(lax.axis_index("block"), shape.spans, shape.batch, shape.heads, parts)
        self.span, self.row, self.head, self.part = place
        start: Index
        stop: Index
        if isinstance(limits, Schedule):
            self.sequence = limits.of_job(self.row, self.span)
            self.span, start, stop = self.sequence.number, self.sequence.first_chunk, self.sequence.end_chunk
        elif limits is not None:
            start, stop = (limits[self.row, self.span, self.head, end] for end in (0, 1))
        elif shape.spans > 1:
            start, stop = (lax.div((self.span + end) * chunks, shape.spans) for end in (0, 1))
        else:
            start, stop = 0, chunks
        self.start: Index = start
        self.steps: Index = stop - start

    def keep_last(self, steps: jax.Array) -> None:
        """Shortens the job to its last `steps` steps, in the order of the scan."""
        if not self.reverse:
            self.start += self.steps - steps
        self.steps = steps

    def chunk(self, step: jax.Array) -> jax.Array:
        return self.start + (self.steps - 1 - step if self.reverse else step)

    def head_of(self, heads: int) -> jax.Array:
        return lax.div(self.head, self.heads // heads)

    def value_block(self, warpgroup: Index) -> jax.Array:
        """Which 64 columns of V a state warpgroup holds."""
        return self.part * self.state_warpgroups + warpgroup

    def columns(self, warpgroup: Index) -> pl.Slice:
        """The columns of V that a state warpgroup holds."""
        return block(self.value_block(warpgroup))

    def tokens(self, ref: Ref, step: jax.Array, first_column: Index = 0) -> tma.Tile:
        """A step's tile of [batch, time, heads, dim]."""
        return Chunk.of(self.sequence, self.row, self.chunk(step)).tile(ref, self.head_of(ref.shape[2]), first_column)

    def unpacked_tokens(self, ref: Ref, step: jax.Array, first_column: Index = 0) -> tma.Tile:
        """The same in an array that only kernels read, whose shape `unpacked_like` gives."""
        return Chunk.of(None, self.row, self.chunk(step)).tile(ref, self.head_of(ref.shape[2]), first_column)

    def of_chunk(self, ref: Ref, step: jax.Array) -> Ref:
        """A step's entry of [batch, heads, chunks, ...]."""
        return ref.at[self.row, self.head_of(ref.shape[1]), self.chunk(step)]

    def of_span(self, ref: Ref) -> Ref:
        """The job's entry of [batch, spans or pool, heads, ...]."""
        return ref.at[self.row, self.span if self.sequence is None else self.sequence.slot, self.head_of(ref.shape[2])]

    def leads_group(self, ref: Ref) -> jax.Array:
        """Whether this head is the one of its group that stores to [batch, spans, heads, ...]."""
        return lax.rem(self.head, self.heads // ref.shape[2]) == 0


class Copy(NamedTuple):
    """A transfer by TMA, in either direction."""

    array: Ref | tma.Tile
    buffer: Ref

    def load(self, barrier: Ref) -> None:
        if isinstance(self.array, tma.Tile):
            self.array.load(self.buffer, barrier)
        else:
            plgpu.copy_gmem_to_smem(self.array, self.buffer, barrier)

    def store(self) -> None:
        if isinstance(self.array, tma.Tile):
            self.array.store(self.buffer)
        else:
            plgpu.copy_smem_to_gmem(self.buffer, self.array)


def token_copies(job: Job, step: jax.Array, array: Ref | None, buffer: Ref) -> list[Copy]:
    """The copy of a step's tile of q or k. Here and below, an array that is None has no copies."""
    return [] if array is None else [Copy(job.tokens(array, step), buffer)]


def value_copies(job: Job, step: jax.Array, array: Ref | None, buffer: Ref) -> list[Copy]:
    """The copies of a step's values, one for each state warpgroup's columns."""
    warpgroups = range(0 if array is None else job.state_warpgroups)
    return [Copy(job.tokens(array, step, job.columns(n).start), buffer.at[n]) for n in warpgroups]


def packing_copies(job: Job, step: jax.Array, array: Ref | None, buffer: Ref) -> list[Copy]:
    return [] if array is None else [Copy(array.at[job.row, job.chunk(step)], buffer)]


def store_all(copies: Iterable[Copy]) -> None:
    for copy in copies:
        copy.store()


class Loads(NamedTuple):
    """The copies that fill one stage."""

    early: list[Copy]
    late: list[Copy]  # these may overwrite the stage's previous results, so they wait until TMA has read those


def produce(
    job: Job,
    ring: Ring[Slot],
    loads: Callable[[jax.Array, Slot], Loads],
    store_results: Callable[[jax.Array, Slot], None],
) -> None:
    """The producer's loop. Once a stage is released, it stores that stage's results and loads the next chunk into it.

    Each callback takes a step and its stage.
    """

    def retire(step: jax.Array) -> None:
        plgpu.barrier_wait(ring.released.at[ring.slot(step)])
        store_results(step, ring.at(step))

    def fetch(step: jax.Array) -> None:
        early, late = loads(step, ring.at(step))
        for copy in early:
            copy.load(ring.barrier(step))
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        for copy in late:
            copy.load(ring.barrier(step))

    @pl.loop(0, job.steps + ring.depth)
    def _(step: jax.Array) -> None:
        pl.when(step >= ring.depth)(lambda: retire(step - ring.depth))
        pl.when(step < job.steps)(lambda: fetch(step))


def widened(tile: jax.Array, columns: int) -> jax.Array:
    """A float32 tile, padded with zeros."""
    return tile if tile.shape[1] == columns else jnp.concatenate([tile, idioms.zeros(columns - tile.shape[1])], 1)


def load_state(view: Ref) -> jax.Array:
    """Some columns of a state in memory, [K, 64], transposed."""
    state = plgpu.layout_cast(plgpu.load(transposed(view), layout=_STORED_STATE, optimized=False), TILE)
    # Adding zeros removes `shard_map`'s varying type, which would not match the type that the scan's loop carries.
    return idioms.zeros(view.shape[0]) + state


def store_state(view: Ref, state: jax.Array) -> None:
    idioms.store_plain(transposed(view), plgpu.layout_cast(state[:, : view.shape[0]], _STORED_STATE))


def initial_state(job: Job, initial: Ref | None, key_dim: int) -> jax.Array:
    """This state warpgroup's columns of [batch, spans or pool, heads, K, V], with K padded. None is zeros."""
    if initial is None:
        return idioms.zeros(key_dim)

    def load() -> jax.Array:
        return widened(load_state(job.of_span(initial).at[:, job.columns(lax.axis_index("warpgroup"))]), key_dim)

    if job.sequence is None:
        return load()
    return lax.cond(job.sequence.status == Status.FROM_STATE, load, lambda: idioms.zeros(key_dim))


def store_final_state(job: Job, final: Ref | None, state: jax.Array) -> None:
    if final is None:
        return
    stores = job.leads_group(final)
    if job.sequence is not None:
        stores &= job.sequence.slot >= 0
        state += 0.0 if job.reverse else unused_output(job.sequence.status)
    pl.when(stores)(lambda: store_state(job.of_span(final).at[:, job.columns(lax.axis_index("warpgroup"))], state))


def state_blocks(state: jax.Array, width: int) -> Iterable[tuple[pl.Slice, jax.Array]]:
    """Yields the state's columns, `width` at a time.

    It waits for the caller's wgmmas between blocks, so that only one block's 16-bit copy takes registers.
    """
    for start in range(0, state.shape[1], width):
        if start:
            plgpu.wgmma_wait(0)
        yield pl.ds(start, width), state[:, start : start + width]


def run_roles(
    job: Job, state: Callable[[], None], score: Callable[[], None] | None, producer: Callable[[], None]
) -> None:
    """Gives each warpgroup its role and its registers. `score` is None for a scan without a score warpgroup."""
    for_state, for_score, for_producer = (208, 72, 24) if job.state_warpgroups == 2 else (256, 168, 72)
    scoring = [] if score is None else [Role(score, for_score)]
    roles = Role(state, for_state, job.state_warpgroups), *scoring, Role(producer, for_producer)
    pl.when(job.sequence is None or ~job.sequence.is_single_token)(lambda: take_roles(*roles))


class Worker:
    """A warpgroup of a solve kernel. Chunks need no order there, so each warpgroup takes one in each of its `steps`."""

    def __init__(
        self, batch: int, heads: int, chunks: int, blocks: int, warpgroups: int, schedule: Schedule | None
    ) -> None:
        self._schedule = schedule
        self._sizes = chunks, batch, heads
        self._items = batch * heads * (chunks if schedule is None else schedule.chunks_in_use())
        self._index = lax.axis_index("warpgroup") * blocks + lax.axis_index("block")
        self._workers = blocks * warpgroups
        self.steps = share_of(self._items, self._index, self._workers)

    def place_of(self, step: jax.Array) -> tuple[Chunk, jax.Array]:
        """The chunk and the head. The first chunks are solved last, so that the scan finds them in L2."""
        item = jnp.maximum(self._items - 1 - (self._index + step * self._workers), 0)
        chunk, row, head = unravel(item, *self._sizes)
        return Chunk.at(self._schedule, row, chunk), head
