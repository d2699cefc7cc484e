"""What the Mosaic kernels share: a block's two roles, and the buffers between them.

    producer     streams tiles by TMA, each array through a ring of its own
    consumers    one to three; each keeps 64 resident tokens in shared memory, and their sums in registers

The producer clears the padding in a tile before any consumer sees it. A block has one job, or with a `Schedule`
several in turn, through which its rings run on.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_attn.core.arrays import chunked, resize, round_up
from pallas_attn.core.backend import Backend
from pallas_attn.gpu.mosaic import idioms, tma
from pallas_attn.gpu.mosaic.idioms import PER_ROW, TILE, WIDTH, block
from pallas_attn.gpu.mosaic.launch import Role, fits, launch, take_roles
from pallas_attn.gpu.mosaic.ring import Ring, ring_of
from pallas_attn.gpu.refs import Index, Ref
from pallas_attn.softmax.algebra import SoftmaxState, spread
from pallas_attn.softmax.mosaic import panels
from pallas_attn.softmax.mosaic.panels import Panels
from pallas_attn.softmax.mosaic.schedule import Schedule
from pallas_attn.softmax.work import Place, Side, Work

Results = TypeVar("Results")

LSE, DELTA = range(2)  # their order in `Operands.streamed_statistics`


class Operands(NamedTuple):
    work: Work
    spans: Ref
    has_padding: Ref  # for each streamed tile of a packed call, or else None
    streamed_statistics: Ref = None  # [batch, heads, tiles, 2, tile]: the lse and delta of queries that stream
    initial: SoftmaxState | None = None
    schedule: Schedule | None = None  # None gives each job a block of its own


class Rings(NamedTuple):
    q_or_k: Ring[Panels]
    do_or_v: Ring[Panels]
    statistics: Ring[Ref] | None

    @property
    def present(self) -> list[Ring[Ref]]:
        return [ring for ring in self if ring is not None]


class Buffers(NamedTuple):
    """One block's shared memory and barriers."""

    resident: Side  # the panels of a tile for each consumer
    out: Panels | None  # for the output or a strip of it, unless it can leave through q's buffer
    rings: Rings
    resident_loaded: Ref
    loaded_with_padding: Side  # where a tile arrives that the producer has yet to clear


def _resumed(buffers: Buffers, first_step: jax.Array) -> Buffers:
    def resume(ring: Ring[Ref]) -> Ring[Ref]:
        return ring._replace(first_step=first_step)

    return buffers._replace(rings=jax.tree.map(resume, buffers.rings, is_leaf=lambda node: isinstance(node, Ring)))


def take(ring: Ring[Ref], step: jax.Array) -> Ref:
    """The step's tile, once it has arrived."""
    ring.wait(step)
    return tma.tiled(ring.operand(step))


class Sequel(NamedTuple):
    """Where a job stands among those of a persistent block."""

    job: jax.Array
    next_job: jax.Array  # -1 after the last
    first_step: jax.Array  # how many steps the jobs before it took


class Block:
    """One job of a block: a resident tile. Its steps run over the span, once for each streamed head."""

    def __init__(self, operands: Operands, buffers: Buffers, sequel: Sequel | None = None) -> None:
        self.operands = operands
        self.work = operands.work
        self.sequel = sequel
        self.buffers = buffers if sequel is None else _resumed(buffers, sequel.first_step)
        self.consumers = buffers.resident_loaded.shape[0]
        self.columns = tma.tiled(buffers.rings.q_or_k.slots[0]).shape[1]  # the tokens in a streamed tile
        self.place = self.place_of(lax.axis_index("block") if sequel is None else sequel.job)
        self.row = self.place.row
        self.head = self.place.head
        self.span = self.work.span_at(self.place, operands.spans, self.consumers * WIDTH, self.columns)
        # An empty span takes one hidden tile, so that no loop has to allow for none.
        self.tiles = jnp.maximum(self.span.stop - self.span.start, 1)
        self.steps = self.tiles * self.work.streamed_heads

    def place_of(self, job: jax.Array) -> Place:
        return self.work.place_of(job, self.consumers * WIDTH)

    def when_first(self, action: Callable[[], None]) -> None:
        """Acts if this is the block's first job."""
        pl.when(True if self.sequel is None else self.sequel.first_step == 0)(action)

    def when_last(self, action: Callable[[], None]) -> None:
        pl.when(True if self.sequel is None else self.sequel.next_job < 0)(action)

    def streamed_tile(self, step: jax.Array) -> jax.Array:
        return self.span.start + (step if self.work.streamed_heads == 1 else lax.rem(step, self.tiles))

    def real_range(self) -> tuple[Index, jax.Array]:
        """The streamed tokens that are not padding, in a call that has lengths and is not packed."""
        length = self.work.streamed_lengths[self.row]
        pages = self.work.pages
        return 0 if pages is None or pages.reach is None else length - pages.reach, length


def _run_length(work: Work, columns: int) -> int:
    """How many tokens of a streamed tile are sure to follow each other in memory. Each such run takes one copy."""
    return columns if work.pages is None else math.gcd(work.k.shape[1], columns)


def _locate_runs(job: Block, tile: jax.Array) -> list[tuple[jax.Array, jax.Array]]:
    """Where each run of a streamed tile starts, along the first two axes of the streamed arrays."""
    first = tile * job.columns
    if job.work.pages is None:
        return [(job.row, first)]
    starts = range(0, job.columns, _run_length(job.work, job.columns))
    return [job.work.pages.locate(job.work.k, job.row, first + start) for start in starts]


def _clear_padding(job: Block, slot: Panels, tile: jax.Array) -> None:
    """Padding may hold NaN, which wgmma would spread even at a weight of 0."""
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


def _fetch(job: Block, ring: Ring[Panels], runs: list[tma.Tile], step: jax.Array, with_padding: Ref) -> None:
    """Fills the step's slot, once the consumers have released it. Given a barrier for that, it clears any padding."""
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
    elif job.operands.has_padding is not None:
        lax.cond(job.operands.has_padding[job.row, tile] != 0, fetch_and_clear, fetch)
    else:
        start, stop = job.real_range()
        lax.cond((start > tile * job.columns) | (stop < (tile + 1) * job.columns), fetch_and_clear, fetch)


def produce(job: Block) -> None:
    rings = job.buffers.rings

    @pl.loop(0, job.steps)
    def _(step: jax.Array) -> None:
        tile = job.streamed_tile(step)
        _, head = job.work.heads_of(job.head, lax.div(step, job.tiles))
        starts = _locate_runs(job, tile)
        streams = zip((rings.q_or_k, rings.do_or_v), job.work.streamed, job.buffers.loaded_with_padding, strict=True)
        for ring, array, with_padding in streams:
            _fetch(job, ring, [tma.Tile(array, row, token, head) for row, token in starts], step, with_padding)
        if rings.statistics is not None:
            rings.statistics.wait_for_release(step - rings.statistics.depth)
            statistics = job.operands.streamed_statistics.at[job.row, head, tile]
            plgpu.copy_gmem_to_smem(statistics, rings.statistics.at(step), rings.statistics.barrier(step))

    @job.when_last
    def _() -> None:
        for ring in rings.present:
            ring.drain(job.steps, ring.depth)


class Consumer:
    """A warpgroup with its resident tokens, which it has loaded once it is made.

    One that `joins_first` has none of its own, and works on those of the first warpgroup.
    """

    def __init__(self, job: Block, *, joins_first: bool = False) -> None:
        self.job = job
        self.index: Index = 0 if joins_first else lax.axis_index("warpgroup")
        self.tokens = block(job.place.tile * job.consumers + self.index)
        if not joins_first:
            job.when_first(lambda: self._load(job.place))
        self.visible = job.work.visible_at(
            job.place,
            read=lambda ref: idioms.load_vector(ref.at[job.row, self.tokens]),
            indices=lambda: self.tokens.start + plgpu.broadcasted_iota(jnp.int32, (WIDTH,), 0, layout=PER_ROW),
        )
        plgpu.barrier_wait(job.buffers.resident_loaded.at[self.index])

    def _load(self, place: Place) -> None:
        job = self.job
        row, head = place.resident_at
        first_token = (place.tile * job.consumers + self.index) * WIDTH
        loaded = job.buffers.resident_loaded.at[self.index]
        for array, buffers in zip(job.work.resident.present, job.buffers.resident.present, strict=True):
            panels.load(tma.Tile(array, row, first_token, head), self._own(buffers), loaded)

    def load_next_job(self) -> None:
        """Starts to replace the resident tokens, whose last product must have finished."""
        sequel = self.job.sequel
        if sequel is None:
            return

        @pl.when(sequel.next_job >= 0)
        def _() -> None:
            plgpu.commit_smem()
            self._load(self.job.place_of(sequel.next_job))

    def _own(self, buffers: Panels) -> Panels:
        return [buffer.at[self.index] for buffer in buffers]

    def resident(self) -> Side:
        return idioms.select_buffers(tma.tiled(self.job.buffers.resident), self.index)

    def hide(self, scores: jax.Array, step: jax.Array) -> jax.Array:
        """The scores with -inf where they are hidden, which is only ever in a partial tile."""
        job = self.job
        tile = job.streamed_tile(step)

        def masked(scores: jax.Array) -> jax.Array:
            # An empty split's tile belongs to another split.
            stop = jnp.minimum(self.visible.stop, job.span.stop * job.columns)
            # Counted from the tile's start, each entry's column is the same in every step.
            visible = self.visible._replace(
                start=self.visible.start - tile * job.columns, stop=stop - tile * job.columns
            )
            if visible.streamed_ids is not None:
                ids = idioms.per_column(visible.streamed_ids.at[job.row, block(tile, job.columns)])
                visible = visible._replace(streamed_ids=ids)
            visible = visible.map(lambda vector: idioms.spread(vector, job.columns))
            return jnp.where(visible.contains(idioms.fresh_columns(job.columns)), scores, -jnp.inf)

        is_full = (tile >= job.span.full_start) & (tile < job.span.full_stop)
        return lax.cond(is_full, lambda scores: scores, masked, scores)

    def store(self, result: Ref, buffers: Panels, tile: jax.Array, first_column: int = 0) -> None:
        """Writes the resident tokens' rows of `result`, by way of its share of buffers that are no longer needed."""
        row, head = self.job.place.result_at
        plgpu.commit_smem()
        panels.write(tma.tiled(self._own(buffers)), idioms.narrow(tile, result.dtype))
        plgpu.commit_smem()
        panels.store(tma.Tile(result, row, self.tokens.start, head, first_column), self._own(buffers))

    def store_gradient(self, result: Ref, buffers: Panels, gradient: jax.Array) -> None:
        """A float32 result is a part of a sum. It has whole tiles, and is written straight from the registers."""
        # A padded token's NaN has stayed in its own row.
        is_real = spread(self.visible.start, gradient) < spread(self.visible.stop, gradient)
        gradient = jnp.where(is_real, gradient, 0.0)
        if result.dtype == jnp.float32:
            idioms.store_plain(result.at[self.job.row, self.tokens, self.job.head], gradient)
        else:
            self.store(result, buffers, gradient)


def zeros_for(result: Ref) -> jax.Array:
    """Where a consumer's sum for this array starts."""
    return idioms.zeros(round_up(result.shape[3], WIDTH))


def _each_job(operands: Operands, buffers: Buffers, act: Callable[[Block], None]) -> None:
    schedule = operands.schedule
    if schedule is None:
        act(Block(operands, buffers))
        return
    own = lax.axis_index("block")

    def run_job(count: jax.Array, carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        index, first_step = carry
        next_job = schedule.jobs[own, count + 1]
        job = Block(operands, buffers, Sequel(index, next_job, first_step))
        act(job)
        return next_job, first_step + job.steps

    lax.fori_loop(0, schedule.counts[own], run_job, (own, jnp.int32(0)))


def _registers(work: Work, consumers: int) -> tuple[int, int]:
    """Of each thread of a consumer, and of the producer. With the keys resident, a consumer holds two sums."""
    if consumers == 3:
        return 160, 32
    return (240, 24) if work.keys_are_resident else (232, 40)


def _kernel(
    consume: Callable[[Consumer, Results], None], operands: Operands, results: Results, buffers: Buffers
) -> None:
    consumers = buffers.resident_loaded.shape[0]
    consumer_registers, producer_registers = _registers(operands.work, consumers)
    each_job = functools.partial(_each_job, operands, buffers)
    take_roles(
        Role(lambda: each_job(lambda job: consume(Consumer(job), results)), consumer_registers, warpgroups=consumers),
        Role(lambda: each_job(produce), producer_registers),
    )


def _out_choices(operands: Operands, consumers: int, out: Ref) -> list[Panels | None]:
    """From the widest buffers for the output to the narrowest. A persistent block needs q's for its next job."""
    if out is None or (out.shape[3] == operands.work.q.shape[3] and operands.schedule is None):
        return [None]
    whole = round_up(out.shape[3], WIDTH)
    widths = [width for width in range(whole, 0, -WIDTH) if whole % width == 0]
    return [panels.allocate(out, consumers, WIDTH, width=width) for width in widths]


def buffer_choices(operands: Operands, consumers: int, readers: int, columns: int, out: Ref) -> Iterator[Buffers]:
    """From the deepest rings to the shallowest. `readers` warpgroups read each ring, and `consumers` of them have
    resident tokens of their own.

    The backward pass may make do with one slot in its second ring. The forward pass would deadlock: it waits for
    the next keys while it still holds the last values.
    """
    work = operands.work
    resident = jax.tree.map(lambda array: panels.allocate(array, consumers, WIDTH), work.resident)
    has_padding = work.real_streamed is not None or work.streamed_lengths is not None
    runs = columns // _run_length(work, columns)

    def ring_for(array: Ref, depth: int) -> Ring[Panels]:
        slots = panels.allocate(array, depth, columns)
        return ring_of(slots, copies=len(slots) * runs, consumers=readers)

    def barrier_for(ring: Ring[Panels], *, clears: bool) -> Ref:
        return plgpu.Barrier(num_arrivals=len(ring.slots) * runs) if has_padding and clears else None

    depths = [(4, 4), (3, 3), (2, 2)] + ([(2, 1)] if work.is_backward else [])
    outs = _out_choices(operands, consumers, out)
    for (first_depth, second_depth), out_buffers in itertools.product(depths, outs):
        first = ring_for(work.streamed.q_or_k, first_depth)
        second = ring_for(work.streamed.do_or_v, second_depth)
        statistics = None
        if operands.streamed_statistics is not None:
            slots = plgpu.SMEM((first_depth, *operands.streamed_statistics.shape[3:]), jnp.float32)
            statistics = ring_of(slots, copies=1, consumers=readers)
        yield Buffers(
            resident=resident,
            out=out_buffers,
            rings=Rings(first, second, statistics),
            resident_loaded=plgpu.Barrier(num_arrivals=sum(map(len, resident.present)), num_barriers=consumers),
            # In the forward pass a key reaches only its own scores, which are masked.
            loaded_with_padding=Side(barrier_for(first, clears=work.is_backward), barrier_for(second, clears=True)),
        )


def resident_tile(work: Work) -> int:
    """The forward pass of narrow heads is mostly softmax, and has the registers for a third consumer to hide it."""
    is_light = not work.is_backward and max(work.head_dims) <= WIDTH
    return min(round_up(work.resident_tokens, WIDTH), (3 if is_light else 2) * WIDTH)


def operands_of(work: Work, columns: int, backend: Backend, rows: int | None = None) -> Operands:
    """`columns` is the number of tokens in a streamed tile, and `rows` that in an unusual resident one."""
    rows = rows or resident_tile(work)
    real = has_padding = None
    if work.real_streamed is not None:
        real = resize(work.real_streamed.astype(jnp.int32), {1: round_up(work.real_streamed.shape[1], columns)})
        has_padding = chunked(~work.real_streamed, columns, axis=1).any(2).astype(jnp.int32)
    resident, streamed = jax.tree.map(lambda array: tma.operand(array, backend), (work.resident, work.streamed))
    tiled = dataclasses.replace(work.in_tiles(rows, columns), resident=resident, streamed=streamed, real_streamed=real)
    return Operands(tiled, work.spans(rows, columns), has_padding)


def run(
    consume: Callable[[Consumer, Results], None],
    name: str,
    operands: Operands,
    results: Results,
    columns: int,
    backend: Backend,
    out: Ref = None,
) -> Results:
    """Runs `consume(consumer, result_refs)` on each consumer of each block. `out` is the forward pass's output."""
    rows = resident_tile(operands.work)
    consumers = rows // WIDTH
    buffers = next(filter(fits, buffer_choices(operands, consumers, consumers, columns, out)))
    kernel = functools.partial(_kernel, consume)
    blocks = operands.work.blocks(rows) if operands.schedule is None else len(operands.schedule.counts)
    return launch(kernel, name, operands, results, buffers, blocks, consumers + 1, backend)
