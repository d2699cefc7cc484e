"""The producer-consumer pipeline that feeds the forward kernel and the three backward kernels.

All four keep a tile of one side resident in shared memory, and stream the other side past it (see `work.py`). They
differ in what their consumers compute, which is in their own files. This file has what they share, in this order:

    inputs and buffers   the arrays as TMA needs them, and a block's shared memory and barriers
    jobs                 one resident tile of one head each, which `scheduler.py` has assigned to the blocks
    the producer         one warpgroup, which copies each streamed array by TMA into a ring of buffers
    a consumer           one warpgroup, which loads 64 resident tokens, masks their scores and stores their results

    barrier               who arrives                             who waits
    ring.loaded[slot]     the producer's TMA copies               each consumer, before it reads the slot
    ring.released[slot]   each consumer, after its last read      the producer, before it refills the slot
    resident_loaded[i]    consumer i's own TMA copies             consumer i, at the start of a job
    ones_loaded           the producer's copy of `with_ones`      each consumer, before its first job
    loaded_with_padding   TMA copies of a tile that has padding   the producer, which zeroes the padding and then
                                                                  arrives on ring.loaded itself
    free_in_cluster       both producers of a cluster             both, before they multicast a tile into the slot
"""

import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_attn.core.arrays import Tree, chunked, keep, resize, round_up
from pallas_attn.core.backend import Backend
from pallas_attn.gpu.mosaic import idioms, tma
from pallas_attn.gpu.mosaic.gather import scatter_rows
from pallas_attn.gpu.mosaic.idioms import PER_ROW, WIDTH, block
from pallas_attn.gpu.mosaic.launch import Role
from pallas_attn.gpu.mosaic.ring import Ring, ring_of
from pallas_attn.gpu.refs import Index, Ref
from pallas_attn.softmax.algebra import spread
from pallas_attn.softmax.mosaic import masking, panels
from pallas_attn.softmax.mosaic.panels import Panels
from pallas_attn.softmax.mosaic.scheduler import TileScheduler
from pallas_attn.softmax.work import Side, TileCoords, Work

# Inputs and buffers

SUM_COLUMNS = 8  # see `with_ones`
WIDEST_SUM = 256  # the most columns of one accumulator that a consumer's registers hold
LSE, DELTA = range(2)  # their order in `TiledWork.streamed_statistics`


class TiledWork(NamedTuple):
    """A `Work` in the form that the pipeline reads."""

    work: Work
    has_padding: Ref  # [batch, streamed tiles]: which tiles hold padding. It is None unless the call is packed.
    mask_words: Ref  # a dense mask, as `masking.pack` gives it
    streamed_statistics: Ref = None  # [batch, heads, streamed tiles, 2 * columns], if the queries are streamed
    ones: Ref = None  # [8, columns], if the kernel sums rows by a product: see `with_ones`


def tiled_work(work: Work, rows: int, columns: int, backend: Backend) -> TiledWork:
    """Prepares the arrays for resident tiles of `rows` tokens and streamed tiles of `columns` tokens."""
    real = has_padding = None
    if work.real_streamed is not None:
        real = resize(work.real_streamed.astype(jnp.int32), {1: round_up(work.real_streamed.shape[1], columns)})
        has_padding = chunked(~work.real_streamed, columns, axis=1).any(2).astype(jnp.int32)
    resident, streamed = jax.tree.map(lambda array: tma.operand(array, backend), (work.resident, work.streamed))
    words = classes = None
    if work.mask is not None:
        words, classes = masking.pack(work.mask, rows, columns, work.keys_are_resident)
    work = work.in_tiles(rows, columns, classes)
    work = dataclasses.replace(work, resident=resident, streamed=streamed, real_streamed=real, mask=None)
    if (given := work.delta_inputs) is not None:
        out, remainder = tma.operand(given.out, backend), tma.operand(given.remainder, backend)
        work = dataclasses.replace(work, delta_inputs=given._replace(out=out, remainder=remainder))
    if not work.keys_are_resident:
        return TiledWork(work, has_padding, words)
    # The lse and delta stream with their queries. Interleaved by tile, they need only one copy for each step.
    assert work.statistics is not None
    vectors = [chunked(vector, columns, axis=2) for vector in (work.statistics.lse, work.statistics.delta)]
    return TiledWork(dataclasses.replace(work, statistics=None), has_padding, words, jnp.concatenate(vectors, 3))


def has_wide_heads(work: Work) -> bool:
    """Whether shared memory holds only 64 resident tokens, beside streamed tiles of 32."""
    return max(work.head_dims) > WIDEST_SUM


def split_columns(dim: int) -> list[range]:
    """The columns of a result that each consumer sums, when they all share 64 resident tokens of wide heads."""
    width = round_up(dim, WIDTH)
    middle = round_up(width // 2, WIDTH)
    return [range(width)] if width <= WIDEST_SUM else [range(middle), range(middle, width)]


def with_ones(tiled: TiledWork, columns: int) -> TiledWork:
    """Lets the consumers sum the rows of a 16-bit tile by a product with 8 columns of ones, the narrowest wgmma.

    Otherwise each entry takes two instructions, to unpack it and to add it.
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
    free_in_cluster: Ref  # a barrier for each slot of K and of V, or None: see `cluster_size`

    @property
    def cluster(self) -> int:
        return 1 if self.free_in_cluster is None else 2


def _run_length(work: Work, columns: int) -> int:
    """How many tokens of a streamed tile are sure to be contiguous in memory. Each such run takes one TMA copy."""
    return columns if work.pages is None else math.gcd(work.k.shape[1], columns)


def cluster_size(work: Work, backend: Backend) -> int:
    """Two blocks that take the same queries of two heads in a group stream the same keys, and can share their loads.

    That halves the reads from L2. Long kernels run at the GPU's power limit, where that saves time. The short
    jobs of packed rows lose more by waiting for each other, and the interpreter has no multicast.
    """
    is_packed = work.is_ragged or work.real_streamed is not None
    if work.keys_are_resident or work.group % 2 or is_packed or backend.interpret:
        return 1
    has_whole_tiles = work.pages is None and not any(map(tma.is_ragged, work.streamed))
    return 2 if has_whole_tiles and not has_wide_heads(work) and (work.mask is None or work.mask.shape[1] == 1) else 1


def buffer_choices(
    tiled: TiledWork, columns: int, *, consumers: int, readers: int, cluster: int = 1, stagings: Sequence[Staging] = ()
) -> Iterator[Buffers]:
    """The possible buffers, from the deepest rings to the shallowest. A kernel takes the first that fits.

    `readers` warpgroups read each ring, and `consumers` of them have resident tokens of their own. `stagings` has
    the forward kernel's choices, the best first.
    """
    work = tiled.work
    swizzled = math.gcd(columns, WIDTH)
    resident = jax.tree.map(lambda array: panels.allocate(array, consumers, WIDTH, swizzled=swizzled), work.resident)
    has_padding = work.real_streamed is not None or work.has_real_ranges
    runs = columns // _run_length(work, columns)

    def ring_for(array: Ref, depth: int) -> Ring[Panels]:
        slots = panels.allocate(array, depth, columns, swizzled=swizzled)
        return ring_of(slots, copies=len(slots) * runs, consumers=readers)

    def barrier_for(ring: Ring[Panels], *, clears: bool) -> Ref:
        return plgpu.Barrier(num_arrivals=len(ring.slots) * runs) if has_padding and clears else None

    in_cluster = functools.partial(plgpu.ClusterBarrier, collective_axes=(tma.CLUSTER,))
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
            free_in_cluster=None if cluster == 1 else in_cluster(num_barriers=2 * first_depth),
        )


# Jobs


class PersistentTile(NamedTuple):
    """The position of a job in the list of a persistent block."""

    job: jax.Array
    next_job: jax.Array  # -1 after the last job
    first_step: jax.Array  # the number of steps in the block's earlier jobs, which gives the rings' current slots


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
        self.streamed_row = self.coords.streamed_row
        self.head = self.coords.head
        self.tile_range = self.work.tile_range_at(self.coords, self.consumers * WIDTH, self.columns)
        # An empty range takes one fully masked tile, so that every loop can assume at least one step.
        self.tiles = jnp.maximum(self.tile_range.stop - self.tile_range.start, 1)
        self.steps = self.tiles * self.work.streamed_heads

    def coords_of(self, job: jax.Array) -> TileCoords:
        if self.buffers.cluster > 1:
            job = self.buffers.cluster * job + lax.axis_index(tma.CLUSTER)
        return self.work.coords_of(job, self.consumers * WIDTH)

    def when_first(self, action: Callable[[], None]) -> None:
        """Calls `action` if this is the block's first job."""
        pl.when(True if self.persistent is None else self.persistent.first_step == 0)(action)

    def when_last(self, action: Callable[[], None]) -> None:
        pl.when(True if self.persistent is None else self.persistent.next_job < 0)(action)

    def position(self, step: jax.Array) -> jax.Array:
        """The step's place in the tile range."""
        return self.tile_range.start + (step if self.work.streamed_heads == 1 else lax.rem(step, self.tiles))

    def streamed_tile(self, step: jax.Array) -> jax.Array:
        return self.work.streamed_tile_at(self.coords, self.position(step))

    def heads(self, step: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The step's query head, and its streamed head."""
        return self.work.heads_of(self.head, lax.div(step, self.tiles))

    def leaves_real_range(self, tile: jax.Array) -> jax.Array:
        """Whether a streamed tile has tokens past the row's length, or of another sequence."""
        start, stop = self.work.real_range(self.coords)
        return (start > tile * self.columns) | (stop < (tile + 1) * self.columns)


def for_each_job(
    tiled: TiledWork, scheduler: TileScheduler | None, buffers: Buffers, body: Callable[[Job], None]
) -> None:
    """The outer loop of every warpgroup."""
    own, busy = lax.axis_index("block"), tiled.work.busy_blocks(buffers.resident_loaded.shape[0] * WIDTH)
    busy = busy // buffers.cluster if isinstance(busy, int) else lax.div(busy, buffers.cluster)
    if scheduler is None:
        pl.when(isinstance(busy, int) or own < busy)(lambda: body(Job(tiled, buffers)))
        return

    def if_busy(job: jax.Array) -> jax.Array:
        """A block's jobs have rising indices, so its first spare one ends its list."""
        return job if isinstance(busy, int) else jnp.where(job < busy, job, -1)

    def run_job(carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        index, first_step = carry
        next_job = if_busy(scheduler.next_jobs[index])
        job = Job(tiled, buffers, PersistentTile(index, next_job, first_step))
        body(job)
        return next_job, first_step + job.steps

    lax.while_loop(lambda carry: carry[0] >= 0, run_job, (if_busy(scheduler.first_jobs[own]), jnp.int32(0)))


# The producer


def _locate_runs(job: Job, tile: jax.Array) -> list[tuple[jax.Array, jax.Array]]:
    """Where each contiguous run of a streamed tile starts: (row, token), or (page, offset) in a pool."""
    first = tile * job.columns
    if job.work.pages is None:
        return [(job.streamed_row, first)]
    starts = range(0, job.columns, _run_length(job.work, job.columns))
    return [job.work.pages.locate(job.work.k, job.streamed_row, first + start) for start in starts]


def _clear_padding(job: Job, slot: Panels, tile: jax.Array) -> None:
    """Zeroes a tile's padding. It may hold NaN, which a product would spread even at a weight of 0."""
    swizzled = math.gcd(job.columns, WIDTH)
    shape = swizzled, swizzled
    layout = plgpu.Layout.SMEM_GMEM_COPY(shape, job.work.q.dtype, swizzle=2 * swizzled)

    @pl.loop(0, job.columns // swizzled)
    def _(part: jax.Array) -> None:
        tokens = pl.ds(tile * job.columns + part * swizzled, swizzled)
        conditions = []
        if job.work.real_streamed is not None:
            view = job.work.real_streamed.at[job.streamed_row, tokens]
            flags = plgpu.load(view, layout=layout.reduce(1), optimized=False)
            conditions += [plgpu.layout_cast(lax.broadcast_in_dim(flags, shape, [0]), layout) > 0]
        if job.work.has_real_ranges:
            rows = plgpu.broadcasted_iota(jnp.int32, shape, 0, layout=layout)
            start, stop = job.work.real_range(job.coords)
            conditions += [rows >= start - tokens.start, rows < stop - tokens.start]
        is_real = functools.reduce(operator.and_, conditions)
        for strip in panels.strips(tma.tiled(slot), swizzled):
            view = strip.at[block(part, swizzled)]
            values = plgpu.load(view, layout=layout)
            view[...] = jnp.where(is_real, values, jnp.zeros_like(values))


def _fill_slot(job: Job, ring: Ring[Panels], runs: list[tma.Tile], step: jax.Array, with_padding: Ref) -> None:
    """Waits until the step's slot is free, and copies the tile into it. `with_padding` is a barrier or None."""
    ring.wait_for_release(step - ring.depth)
    if job.buffers.cluster > 1:
        free = job.buffers.free_in_cluster.at[2 * ring.slot(step) + int(ring is job.buffers.rings.do_or_v)]
        plgpu.barrier_arrive(free)
        plgpu.barrier_wait(free)
        runs = [dataclasses.replace(run, is_multicast=True) for run in runs]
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
        return
    conditions = [job.leaves_real_range(tile)] if job.work.has_real_ranges else []
    if job.tiled.has_padding is not None:
        conditions.append(job.tiled.has_padding[job.streamed_row, tile] != 0)
    lax.cond(functools.reduce(operator.or_, conditions), fetch_and_clear, fetch)


def _fill_statistics(job: Job, ring: Ring[Ref], head: jax.Array, step: jax.Array) -> None:
    """`_fill_slot` for the lse and delta. In a ragged batch, those of other sequences become 0, as they may be NaN."""
    ring.wait_for_release(step - ring.depth)
    tile = job.streamed_tile(step)
    statistics = job.tiled.streamed_statistics.at[job.streamed_row, head, tile]

    def fetch() -> None:
        plgpu.copy_gmem_to_smem(statistics, ring.at(step), ring.barrier(step))

    def fetch_and_clear() -> None:
        start, stop = job.work.real_range(job.coords)
        for part in range(2 * job.columns // WIDTH):
            entries = part * WIDTH + plgpu.broadcasted_iota(jnp.int32, (WIDTH,), 0, layout=PER_ROW)
            tokens = tile * job.columns + (entries & (job.columns - 1))
            values = idioms.load_vector(statistics.at[block(part)])
            idioms.store_plain(ring.at(step).at[block(part)], keep((tokens >= start) & (tokens < stop), values))
        plgpu.commit_smem()
        plgpu.barrier_arrive(ring.barrier(step))

    if job.work.is_ragged:
        lax.cond(job.leaves_real_range(tile), fetch_and_clear, fetch)
    else:
        fetch()


def produce(job: Job) -> None:
    """Streams the job's tiles into the rings, as far ahead of the consumers as the rings are deep."""
    rings = job.buffers.rings
    if job.tiled.ones is not None:
        job.when_first(lambda: plgpu.copy_gmem_to_smem(job.tiled.ones, job.buffers.ones.at[0], job.buffers.ones_loaded))

    @pl.loop(0, job.steps)
    def _(step: jax.Array) -> None:
        tile = job.streamed_tile(step)
        _, head = job.heads(step)
        starts = _locate_runs(job, tile)
        streams = zip((rings.q_or_k, rings.do_or_v), job.work.streamed, job.buffers.loaded_with_padding, strict=True)
        for ring, array, with_padding in streams:
            _fill_slot(job, ring, [tma.Tile(array, row, token, head) for row, token in starts], step, with_padding)
        if rings.statistics is not None:
            _fill_statistics(job, rings.statistics, head, step)

    @job.when_last
    def _() -> None:
        for ring in rings.present:
            ring.drain(job.steps, ring.depth)


# A consumer


def wait_for_tile(ring: Ring[Ref], step: jax.Array) -> Ref:
    """Waits until the step's tile has arrived, and returns it as an operand for wgmma."""
    ring.wait(step)
    return tma.tiled(ring.operand(step))


def statistic(statistics: Ref, which: int) -> jax.Array:
    """A tile that holds the `LSE` or the `DELTA` of each streamed query all along its column."""
    return idioms.per_column(statistics.at[block(which, statistics.shape[0] // 2)])


class Consumer:
    """One warpgroup's 64 resident tokens. They are in shared memory once `wait_for_resident` has returned.

    Usually each consumer has tokens of its own. Otherwise `loads` says whether this is the one that loads the tokens
    which they all share. It may then sum only some `columns` of its result.
    """

    def __init__(self, job: Job, backend: Backend, *, loads: bool = True, columns: range | None = None) -> None:
        self.job = job
        self.backend = backend
        self.loads = loads
        self.columns = columns
        self.index: Index = lax.axis_index("warpgroup") if job.consumers > 1 else 0
        self.tokens = block(job.coords.tile * job.consumers + self.index)
        if loads:
            job.when_first(lambda: self._load(job.coords))
        self.visible = job.work.visible_at(
            job.coords,
            read=lambda ref: idioms.load_vector(ref.at[job.row, self.tokens]),
            indices=self.token_indices,
        )

    def zeros_for(self, result: Ref) -> jax.Array:
        """The initial value of the accumulator for this array."""
        return idioms.zeros(round_up(result.shape[3], WIDTH) if self.columns is None else len(self.columns))

    def own_columns(self, tile: Panels) -> Panels:
        """The columns of a streamed tile that the accumulator needs."""
        return tile if self.columns is None else panels.columns_of(tile, self.columns)

    def own_columns_of(self, matrix: Ref) -> Ref:
        """The same columns of a matrix in global memory, as far as it has them."""
        if self.columns is None:
            return matrix
        return matrix.at[:, self.columns.start : min(self.columns.stop, matrix.shape[1])]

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
        position = job.position(step)

        def masked(scores: jax.Array) -> jax.Array:
            tile = job.streamed_tile(step)
            first = tile * job.columns
            # In split-K, the one tile that an empty range takes may be visible, but it belongs to another split.
            stop = jnp.where(job.tile_range.start < job.tile_range.stop, self.visible.stop, 0)
            words = masking.of_range(self.visible.start - first, stop - first, job.columns)
            if job.tiled.mask_words is not None:
                head, _ = job.heads(step)
                words &= masking.load(job.tiled.mask_words, job.row, head, tile, self.tokens.start)
            return self._hide_by_streamed_tokens(masking.hide(scores, words), tile)

        is_full = (position >= job.tile_range.full_start) & (position < job.tile_range.full_stop)
        return lax.cond(is_full, lambda scores: scores, masked, scores)

    def _hide_by_streamed_tokens(self, scores: jax.Array, tile: jax.Array) -> jax.Array:
        """Applies the streamed tokens' segment ids, and the ranges of streamed queries."""
        job, visible = self.job, self.visible

        def of_columns(ref: Ref) -> jax.Array:
            return idioms.per_column(ref.at[job.streamed_row, block(tile, job.columns)])

        def compare_ids(scores: jax.Array) -> jax.Array:
            is_own = of_columns(visible.streamed_ids) == idioms.spread(visible.resident_ids, job.columns)
            return jnp.where(is_own, scores, -jnp.inf)

        if visible.streamed_start is not None:
            keys = idioms.spread(self.token_indices(), job.columns)
            scores = jnp.where(keys >= of_columns(visible.streamed_start), scores, -jnp.inf)
            scores = jnp.where(keys < of_columns(visible.streamed_stop), scores, -jnp.inf)
        if visible.streamed_ids is None:
            return scores
        return lax.cond(job.work.compares_ids(job.coords), compare_ids, lambda scores: scores, scores)

    def store(self, result: Ref, buffers: Panels, tile: jax.Array, first_column: int = 0) -> None:
        """Writes the resident tokens' rows of `result` by TMA, staged in this consumer's part of `buffers`."""
        row, head = self.job.coords.result_at
        plgpu.commit_smem()
        panels.write(tma.tiled(self._own(buffers)), idioms.narrow(tile, result.dtype))
        plgpu.commit_smem()
        panels.store(tma.Tile(result, row, self.tokens.start, head, first_column), self._own(buffers))

    @property
    def stores_directly(self) -> bool:
        """TMA stores whole tiles from a buffer. Wide heads have no room for one, and ragged jobs share tiles."""
        return self.columns is not None or self.job.work.is_ragged

    def _own_tokens(self) -> jax.Array:
        """The resident tokens' indices, with -1 for those whose results this job may not store."""
        tokens = self.token_indices()
        start, stop = self.job.work.own_range(self.job.coords)
        return jnp.where((tokens >= start) & (tokens < stop), tokens, -1)

    def store_directly(self, result: Ref, tile: jax.Array) -> None:
        """Writes the resident tokens' rows of `result` straight from registers."""
        row, head = self.job.coords.result_at
        matrix = self.own_columns_of(result.at[row, :, head])
        scatter_rows(matrix, self._own_tokens(), idioms.narrow(tile, result.dtype), self.backend)

    def store_vectors(self, results: Tree, vectors: Tree) -> None:
        """Writes a value for each resident query, into [batch, heads, queries] arrays of whole tiles."""
        if not self.loads:
            return
        for result, vector in zip(jax.tree.leaves(results), jax.tree.leaves(vectors), strict=True):
            of_head = result.at[self.job.coords.result_at]
            if self.job.work.is_ragged:
                scatter_rows(of_head, self._own_tokens(), vector, self.backend)
            else:
                idioms.store_plain(of_head.at[self.tokens], vector)

    def store_gradient(self, result: Ref, buffers: Panels, gradient: jax.Array) -> None:
        """Like `store`. A float32 result is a partial sum in whole tiles, and is written straight from registers."""
        # Resident padding is not zeroed on loading. A NaN in it affects only its own row, which is zeroed here.
        is_real = spread(self.visible.start, gradient) < spread(self.visible.stop, gradient)
        gradient = jnp.where(is_real, gradient, 0.0)
        if result.dtype == jnp.float32 or self.stores_directly:
            self.store_directly(result, gradient)
        else:
            self.store(result, buffers, gradient)


def consumer_roles(
    for_each: Callable[[Callable[[Job], None]], None],
    consume: Callable[[Consumer], None],
    work: Work,
    dim: int,
    consumers: int,
    registers: int,
    backend: Backend,
) -> list[Role]:
    """The warpgroups that run `consume` for each job, to sum a result of `dim` columns."""

    def role(warpgroups: int, loads: bool = True, columns: range | None = None) -> Role:
        def run(job: Job) -> None:
            consume(Consumer(job, backend, loads=loads, columns=columns))

        return Role(lambda: for_each(run), registers, warpgroups)

    if not has_wide_heads(work):
        return [role(consumers)]
    return [role(1, loads=columns.start == 0, columns=columns) for columns in split_columns(dim)]
