"""The producer-consumer pipeline that feeds the forward kernel and the three backward kernels.

All four keep a tile of one side resident in shared memory, and stream the other side past it (see `work.py`). They
differ in what their consumers compute, which is in their own files. This file has what they share, in this order:

    the tile scheduler   assigns jobs to persistent blocks. A job is one resident tile of one head.
    inputs and buffers   the arrays as TMA needs them, and a block's shared memory and barriers
    the producer         one warpgroup, which copies each streamed array by TMA into a ring of buffers
    a consumer           one warpgroup, which loads 64 resident tokens, masks their scores and stores their results

    barrier               who arrives                             who waits
    ring.loaded[slot]     the producer's TMA copies               each consumer, before it reads the slot
    ring.released[slot]   each consumer, after its last read      the producer, before it refills the slot
    resident_loaded[i]    consumer i's own TMA copies             consumer i, at the start of a job
    ones_loaded           the producer's copy of `with_ones`      each consumer, before its first job
    loaded_with_padding   TMA copies of a tile that has padding   the producer, which zeroes the padding and then
                                                                  arrives on ring.loaded itself
"""

import dataclasses
import heapq
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_attn.core.arrays import chunked, resize, round_up
from pallas_attn.core.backend import Backend
from pallas_attn.gpu.mosaic import idioms, tma
from pallas_attn.gpu.mosaic.idioms import PER_ROW, TILE, WIDTH, block
from pallas_attn.gpu.mosaic.ring import Ring, ring_of
from pallas_attn.gpu.refs import Index, Ref
from pallas_attn.softmax.algebra import spread
from pallas_attn.softmax.mask import Geometry
from pallas_attn.softmax.mosaic import panels
from pallas_attn.softmax.mosaic.panels import Panels
from pallas_attn.softmax.work import Side, TileCoords, Work

# The tile scheduler

_JOB_OVERHEAD = 96  # starting and finishing a job takes as long as streaming this many tokens


class TileScheduler(NamedTuple):
    """The jobs of each persistent block, in the order in which it runs them."""

    jobs: Ref  # [blocks, most jobs + 1], with -1 after each block's last job
    counts: Ref  # [blocks]


class PersistentTile(NamedTuple):
    """The position of a job in the list of a persistent block."""

    job: jax.Array
    next_job: jax.Array  # -1 after the last job
    first_step: jax.Array  # the number of steps in the block's earlier jobs, which gives the rings' current slots


def _count_streamed_tiles(geometry: Geometry, rows: int, columns: int) -> np.ndarray:
    """How many tiles stream past each resident tile. This is the length of `Geometry.tile_range_of`, in NumPy."""
    band = geometry.band
    length = geometry.streamed
    endless = geometry.resident + length
    left, right = (endless if side is None else min(side, endless) for side in (band.left, band.right))
    position = np.arange(0, geometry.resident, rows) + (0 if band.top_left else length - geometry.resident)
    start = np.clip(position - left, 0, length) // columns
    stop = -(-np.clip(position + rows + right, 0, length) // columns)
    return np.maximum(stop - start, 1)


def schedule_tiles(work: Work, rows: int, columns: int, blocks: int) -> TileScheduler | None:
    """Assigns the jobs to `blocks` persistent blocks, or returns None if each job should get a block of its own.

    A new block leaves the tensor cores idle until its first tiles arrive, whereas a persistent block loads them while
    it finishes the previous job. But the GPU then no longer balances the load, and under a causal mask no round-robin
    order is even for all shapes. So this function simulates the GPU's scheduler at trace time: each job in turn goes
    to the block with the least work so far. That needs each job's length, which only a static mask gives.
    """
    if not work.has_static_ranges or work.blocks(rows) <= blocks:
        return None
    steps = _count_streamed_tiles(work.geometry, rows, columns)[work.tiles_in_order(rows)] * work.streamed_heads
    costs = steps * columns + _JOB_OVERHEAD
    loads = [(0, index) for index in range(blocks)]
    shares: list[list[int]] = [[] for _ in range(blocks)]
    for job, cost in enumerate(costs.tolist()):
        load, index = loads[0]
        shares[index].append(job)
        heapq.heapreplace(loads, (load + cost, index))
    counts = [len(share) for share in shares]
    jobs = [share + [-1] * (max(counts) + 1 - len(share)) for share in shares]
    return TileScheduler(jnp.asarray(np.array(jobs, np.int32)), jnp.asarray(np.array(counts, np.int32)))


def count_blocks(work: Work, rows: int, scheduler: TileScheduler | None) -> int:
    return work.blocks(rows) if scheduler is None else len(scheduler.counts)


# Inputs and buffers

SUM_COLUMNS = 8  # see `with_ones`
LSE, DELTA = range(2)  # their order in `TiledWork.streamed_statistics`


class TiledWork(NamedTuple):
    """A `Work` in the form that the pipeline reads."""

    work: Work
    has_padding: Ref  # [batch, streamed tiles]: which tiles hold padding. It is None unless the call is packed.
    streamed_statistics: Ref = None  # [batch, heads, streamed tiles, 2, columns], if the queries are streamed
    ones: Ref = None  # [8, columns], if the kernel sums rows by a product: see `with_ones`


def tiled_work(work: Work, rows: int, columns: int, backend: Backend) -> TiledWork:
    """Prepares the arrays for resident tiles of `rows` tokens and streamed tiles of `columns` tokens."""
    real = has_padding = None
    if work.real_streamed is not None:
        real = resize(work.real_streamed.astype(jnp.int32), {1: round_up(work.real_streamed.shape[1], columns)})
        has_padding = chunked(~work.real_streamed, columns, axis=1).any(2).astype(jnp.int32)
    resident, streamed = jax.tree.map(lambda array: tma.operand(array, backend), (work.resident, work.streamed))
    work = dataclasses.replace(work.in_tiles(rows, columns), resident=resident, streamed=streamed, real_streamed=real)
    if (given := work.delta_inputs) is not None:
        out, remainder = tma.operand(given.out, backend), tma.operand(given.remainder, backend)
        work = dataclasses.replace(work, delta_inputs=given._replace(out=out, remainder=remainder))
    if not work.keys_are_resident:
        return TiledWork(work, has_padding)
    # The lse and delta stream with their queries. Interleaved by tile, they need only one copy for each step.
    assert work.statistics is not None
    vectors = [chunked(vector, columns, axis=2) for vector in (work.statistics.lse, work.statistics.delta)]
    return TiledWork(dataclasses.replace(work, statistics=None), has_padding, jnp.stack(vectors, 3))


def with_ones(tiled: TiledWork, columns: int) -> TiledWork:
    """Lets the consumers sum the rows of a 16-bit tile by a product with 8 columns of ones, the narrowest wgmma.

    Otherwise each entry takes two instructions, to unpack it and to add it. That is still the cheaper way for wide
    heads, where the tensor cores are the bottleneck.
    """
    return tiled._replace(ones=jnp.ones((SUM_COLUMNS, columns), tiled.work.q.dtype))


class Rings(NamedTuple):
    """One ring of buffers for each streamed array."""

    q_or_k: Ring[Panels]
    do_or_v: Ring[Panels]
    statistics: Ring[Ref] | None

    @property
    def present(self) -> list[Ring[Ref]]:
        return [ring for ring in self if ring is not None]


class Staging(NamedTuple):
    """The buffers through which TMA stores the forward pass's results."""

    out: Panels | None = None  # None reuses Q's buffer
    remainder: Panels | None = None  # None reuses O's buffer, once TMA has read O from it


class Buffers(NamedTuple):
    """One block's shared memory and barriers."""

    resident: Side  # each consumer's 64 tokens
    staging: Staging
    rings: Rings
    resident_loaded: Ref
    loaded_with_padding: Side  # a barrier for each streamed array whose padding must be zeroed
    ones: Ref
    ones_loaded: Ref


def _run_length(work: Work, columns: int) -> int:
    """How many tokens of a streamed tile are sure to be contiguous in memory. Each such run takes one TMA copy."""
    return columns if work.pages is None else math.gcd(work.k.shape[1], columns)


def buffer_choices(
    tiled: TiledWork, columns: int, *, consumers: int, readers: int, stagings: Sequence[Staging] = ()
) -> Iterator[Buffers]:
    """The possible buffers, from the deepest rings to the shallowest. A kernel takes the first that fits.

    `readers` warpgroups read each ring, and `consumers` of them have resident tokens of their own. `stagings` has
    the forward kernel's choices, the best first.
    """
    work = tiled.work
    resident = jax.tree.map(lambda array: panels.allocate(array, consumers, WIDTH), work.resident)
    has_padding = work.real_streamed is not None or work.streamed_lengths is not None
    runs = columns // _run_length(work, columns)

    def ring_for(array: Ref, depth: int) -> Ring[Panels]:
        slots = panels.allocate(array, depth, columns)
        return ring_of(slots, copies=len(slots) * runs, consumers=readers)

    def barrier_for(ring: Ring[Panels], *, clears: bool) -> Ref:
        return plgpu.Barrier(num_arrivals=len(ring.slots) * runs) if has_padding and clears else None

    # With one slot for V the forward kernel would deadlock, as it waits for the next K while it still holds a V.
    depths = [(4, 4), (3, 3), (2, 2)] + ([(2, 1)] if work.is_backward else [])
    for (first_depth, second_depth), staging in itertools.product(depths, stagings or [Staging()]):
        first = ring_for(work.streamed.q_or_k, first_depth)
        second = ring_for(work.streamed.do_or_v, second_depth)
        statistics = None
        if tiled.streamed_statistics is not None:
            slots = plgpu.SMEM((first_depth, *tiled.streamed_statistics.shape[3:]), jnp.float32)
            statistics = ring_of(slots, copies=1, consumers=readers)
        yield Buffers(
            resident=resident,
            staging=staging,
            rings=Rings(first, second, statistics),
            resident_loaded=plgpu.Barrier(num_arrivals=sum(map(len, resident.present)), num_barriers=consumers),
            # The forward kernel need not zero K's padding, as a key affects only its own scores, which are masked.
            loaded_with_padding=Side(barrier_for(first, clears=work.is_backward), barrier_for(second, clears=True)),
            ones=None if tiled.ones is None else idioms.tiles((1, *tiled.ones.shape), tiled.ones.dtype),
            ones_loaded=None if tiled.ones is None else plgpu.Barrier(num_arrivals=1),
        )


# Jobs


def _rings_from_step(buffers: Buffers, first_step: jax.Array) -> Buffers:
    """A persistent block's rings carry on from one job to the next, while each job counts its steps from 0."""

    def resume(ring: Ring[Ref]) -> Ring[Ref]:
        return ring._replace(first_step=first_step)

    return buffers._replace(rings=jax.tree.map(resume, buffers.rings, is_leaf=lambda node: isinstance(node, Ring)))


class Job:
    """One resident tile of one head. Each step takes one tile of its range, and the range repeats for each streamed
    head."""

    def __init__(self, tiled: TiledWork, buffers: Buffers, persistent: PersistentTile | None = None) -> None:
        self.tiled = tiled
        self.work = tiled.work
        self.persistent = persistent
        self.buffers = buffers if persistent is None else _rings_from_step(buffers, persistent.first_step)
        self.consumers = buffers.resident_loaded.shape[0]
        self.columns = tma.tiled(buffers.rings.q_or_k.slots[0]).shape[1]  # the tokens in a streamed tile
        self.coords = self.coords_of(lax.axis_index("block") if persistent is None else persistent.job)
        self.row = self.coords.row
        self.head = self.coords.head
        self.tile_range = self.work.tile_range_at(self.coords, self.consumers * WIDTH, self.columns)
        # An empty range takes one fully masked tile, so that every loop can assume at least one step.
        self.tiles = jnp.maximum(self.tile_range.stop - self.tile_range.start, 1)
        self.steps = self.tiles * self.work.streamed_heads

    def coords_of(self, job: jax.Array) -> TileCoords:
        return self.work.coords_of(job, self.consumers * WIDTH)

    def when_first(self, action: Callable[[], None]) -> None:
        """Calls `action` if this is the block's first job."""
        pl.when(True if self.persistent is None else self.persistent.first_step == 0)(action)

    def when_last(self, action: Callable[[], None]) -> None:
        pl.when(True if self.persistent is None else self.persistent.next_job < 0)(action)

    def streamed_tile(self, step: jax.Array) -> jax.Array:
        return self.tile_range.start + (step if self.work.streamed_heads == 1 else lax.rem(step, self.tiles))

    def real_range(self) -> tuple[Index, jax.Array]:
        """The start and the stop of the streamed tokens that are not padding, in a call with lengths and no packing."""
        length = self.work.streamed_lengths[self.row]
        pages = self.work.pages
        return 0 if pages is None or pages.reach is None else length - pages.reach, length


def for_each_job(
    tiled: TiledWork, scheduler: TileScheduler | None, buffers: Buffers, body: Callable[[Job], None]
) -> None:
    """The outer loop of every warpgroup."""
    if scheduler is None:
        busy = tiled.work.busy_blocks(buffers.resident_loaded.shape[0] * WIDTH)
        pl.when(isinstance(busy, int) or lax.axis_index("block") < busy)(lambda: body(Job(tiled, buffers)))
        return
    own = lax.axis_index("block")

    def run_job(count: jax.Array, carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        index, first_step = carry
        next_job = scheduler.jobs[own, count + 1]
        job = Job(tiled, buffers, PersistentTile(index, next_job, first_step))
        body(job)
        return next_job, first_step + job.steps

    lax.fori_loop(0, scheduler.counts[own], run_job, (own, jnp.int32(0)))


# The producer


def _locate_runs(job: Job, tile: jax.Array) -> list[tuple[jax.Array, jax.Array]]:
    """Where each contiguous run of a streamed tile starts: (row, token), or (page, offset) in a pool."""
    first = tile * job.columns
    if job.work.pages is None:
        return [(job.row, first)]
    starts = range(0, job.columns, _run_length(job.work, job.columns))
    return [job.work.pages.locate(job.work.k, job.row, first + start) for start in starts]


def _clear_padding(job: Job, slot: Panels, tile: jax.Array) -> None:
    """Zeroes a tile's padding. It may hold NaN, which a product would spread even at a weight of 0."""
    parts = job.columns // WIDTH
    for part in range(parts):
        tokens = block(tile * parts + part)
        for strip in panels.strips(tma.tiled(slot)):
            if job.work.real_streamed is not None:
                is_real = idioms.per_row(job.work.real_streamed.at[job.row, tokens]) > 0
            else:
                rows, _ = idioms.indices()
                start, stop = job.real_range()
                is_real = (rows >= start - tokens.start) & (rows < stop - tokens.start)
            view = strip.at[block(part)]
            values = plgpu.load(view, layout=TILE)
            view[...] = jnp.where(is_real, values, jnp.zeros_like(values))


def _fill_slot(job: Job, ring: Ring[Panels], runs: list[tma.Tile], step: jax.Array, with_padding: Ref) -> None:
    """Waits until the step's slot is free, and copies the tile into it. `with_padding` is a barrier or None."""
    ring.wait_for_release(step - ring.depth)
    slot = ring.at(step)
    loaded = ring.barrier(step)
    tile = job.streamed_tile(step)

    def fetch() -> None:
        panels.load_runs(runs, slot, loaded)

    def fetch_and_clear() -> None:
        panels.load_runs(runs, slot, with_padding)
        plgpu.barrier_wait(with_padding)
        _clear_padding(job, slot, tile)
        plgpu.commit_smem()
        for _ in range(len(slot) * len(runs)):
            plgpu.barrier_arrive(loaded)

    if with_padding is None:
        fetch()
    elif job.tiled.has_padding is not None:
        lax.cond(job.tiled.has_padding[job.row, tile] != 0, fetch_and_clear, fetch)
    else:
        start, stop = job.real_range()
        lax.cond((start > tile * job.columns) | (stop < (tile + 1) * job.columns), fetch_and_clear, fetch)


def produce(job: Job) -> None:
    """Streams the job's tiles into the rings, as far ahead of the consumers as the rings are deep."""
    rings = job.buffers.rings
    if job.tiled.ones is not None:
        job.when_first(lambda: plgpu.copy_gmem_to_smem(job.tiled.ones, job.buffers.ones.at[0], job.buffers.ones_loaded))

    @pl.loop(0, job.steps)
    def _(step: jax.Array) -> None:
        tile = job.streamed_tile(step)
        _, head = job.work.heads_of(job.head, lax.div(step, job.tiles))
        starts = _locate_runs(job, tile)
        streams = zip((rings.q_or_k, rings.do_or_v), job.work.streamed, job.buffers.loaded_with_padding, strict=True)
        for ring, array, with_padding in streams:
            _fill_slot(job, ring, [tma.Tile(array, row, token, head) for row, token in starts], step, with_padding)
        if rings.statistics is not None:
            rings.statistics.wait_for_release(step - rings.statistics.depth)
            statistics = job.tiled.streamed_statistics.at[job.row, head, tile]
            plgpu.copy_gmem_to_smem(statistics, rings.statistics.at(step), rings.statistics.barrier(step))

    @job.when_last
    def _() -> None:
        for ring in rings.present:
            ring.drain(job.steps, ring.depth)


# A consumer


def wait_for_tile(ring: Ring[Ref], step: jax.Array) -> Ref:
    """Waits until the step's tile has arrived, and returns it as an operand for wgmma."""
    ring.wait(step)
    return tma.tiled(ring.operand(step))


def zeros_for(result: Ref) -> jax.Array:
    """The initial value of a consumer's accumulator for this array."""
    return idioms.zeros(round_up(result.shape[3], WIDTH))


class Consumer:
    """One warpgroup's 64 resident tokens. They are in shared memory once `wait_for_resident` has returned.

    With `shares_tokens`, the warpgroup loads nothing and reads the first consumer's tokens.
    """

    def __init__(self, job: Job, *, shares_tokens: bool = False) -> None:
        self.job = job
        self.index: Index = 0 if shares_tokens else lax.axis_index("warpgroup")
        self.tokens = block(job.coords.tile * job.consumers + self.index)
        if not shares_tokens:
            job.when_first(lambda: self._load(job.coords))
        self.visible = job.work.visible_at(
            job.coords,
            read=lambda ref: idioms.load_vector(ref.at[job.row, self.tokens]),
            indices=self.token_indices,
        )

    def token_indices(self) -> jax.Array:
        return self.tokens.start + plgpu.broadcasted_iota(jnp.int32, (WIDTH,), 0, layout=PER_ROW)

    def wait_for_resident(self) -> None:
        plgpu.barrier_wait(self.job.buffers.resident_loaded.at[self.index])
        if self.job.tiled.ones is not None:
            self.job.when_first(lambda: plgpu.barrier_wait(self.job.buffers.ones_loaded))

    def add_row_sums(self, total: Ref, tile: jax.Array) -> int:
        """Starts to add each row's sum to every column of `total`, and returns how many wgmmas that takes."""
        plgpu.wgmma(total, tile, idioms.transposed(idioms.select_buffers(self.job.buffers.ones, 0)))
        return 1

    def _load(self, coords: TileCoords) -> None:
        job = self.job
        row, head = coords.resident_at
        first_token = (coords.tile * job.consumers + self.index) * WIDTH
        loaded = job.buffers.resident_loaded.at[self.index]
        for array, buffers in zip(job.work.resident.present, job.buffers.resident.present, strict=True):
            panels.load(tma.Tile(array, row, first_token, head), self._own(buffers), loaded)

    def prefetch_next_tile(self) -> None:
        """Starts to load the next job's resident tokens. Every wgmma that reads the current ones must have finished."""
        persistent = self.job.persistent
        if persistent is None:
            return

        @pl.when(persistent.next_job >= 0)
        def _() -> None:
            plgpu.commit_smem()
            self._load(self.job.coords_of(persistent.next_job))

    def _own(self, buffers: Panels) -> Panels:
        return [buffer.at[self.index] for buffer in buffers]

    def resident(self) -> Side:
        return idioms.select_buffers(tma.tiled(self.job.buffers.resident), self.index)

    def apply_mask(self, scores: jax.Array, step: jax.Array) -> jax.Array:
        """Sets the hidden scores to -inf. A full tile has none, and skips the work."""
        job = self.job
        tile = job.streamed_tile(step)

        def masked(scores: jax.Array) -> jax.Array:
            # In split-K, the one tile that an empty range takes may be visible, but it belongs to another split.
            stop = jnp.minimum(self.visible.stop, job.tile_range.stop * job.columns)
            # The bounds are made relative to the tile, so that the column indices are constants.
            visible = self.visible._replace(
                start=self.visible.start - tile * job.columns, stop=stop - tile * job.columns
            )
            if visible.streamed_ids is not None:
                ids = idioms.per_column(visible.streamed_ids.at[job.row, block(tile, job.columns)])
                visible = visible._replace(streamed_ids=ids)
            visible = visible.map(lambda vector: idioms.spread(vector, job.columns))
            return jnp.where(visible.contains(idioms.fresh_columns(job.columns)), scores, -jnp.inf)

        is_full = (tile >= job.tile_range.full_start) & (tile < job.tile_range.full_stop)
        return lax.cond(is_full, lambda scores: scores, masked, scores)

    def store(self, result: Ref, buffers: Panels, tile: jax.Array, first_column: int = 0) -> None:
        """Writes the resident tokens' rows of `result` by TMA, staged in this consumer's part of `buffers`."""
        row, head = self.job.coords.result_at
        plgpu.commit_smem()
        panels.write(tma.tiled(self._own(buffers)), idioms.narrow(tile, result.dtype))
        plgpu.commit_smem()
        panels.store(tma.Tile(result, row, self.tokens.start, head, first_column), self._own(buffers))

    def store_gradient(self, result: Ref, buffers: Panels, gradient: jax.Array) -> None:
        """Like `store`. A float32 result is a partial sum in whole tiles, and is written straight from registers."""
        # Resident padding is not zeroed on loading. A NaN in it affects only its own row, which is zeroed here.
        is_real = spread(self.visible.start, gradient) < spread(self.visible.stop, gradient)
        gradient = jnp.where(is_real, gradient, 0.0)
        if result.dtype == jnp.float32:
            idioms.store_plain(result.at[self.job.row, self.tokens, self.job.head], gradient)
        else:
            self.store(result, buffers, gradient)
