"""What the Mosaic kernels share: a block's two roles, and the buffers between them.

    loader      streams the other side's tiles, each array through a ring of its own
    workers     one to three; each keeps 64 own tokens in shared memory and their sums in registers

A tile that holds padding is cleared by the loader before any worker sees it.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_attn.common.arrays import chunked, resize, round_up
from pallas_attn.common.dispatch import Backend
from pallas_attn.common.mosaic import idioms
from pallas_attn.common.mosaic.idioms import WIDTH, Ref, Role, block
from pallas_attn.softmax.mask import Sight, Span, visible
from pallas_attn.softmax.work import Work


class Arrays(NamedTuple):
    work: Work
    spans: Ref
    has_padding: Ref  # for each tile of the other side; None if padding only trails
    vectors: Ref  # [batch, heads, tiles, vectors, tile]: streamed beside the other side's tokens, or None
    initial: Any


class Ring(NamedTuple):
    slots: Ref
    loaded: Ref
    released: Ref

    def slot(self, step: jax.Array) -> jax.Array:
        return lax.rem(step, self.slots.shape[0])

    def wait(self, step: jax.Array) -> None:
        plgpu.barrier_wait(self.loaded.at[self.slot(step)])

    def tile(self, step: jax.Array) -> Ref:
        return idioms.select_buffers(self.slots, self.slot(step))

    def take(self, step: jax.Array) -> Ref:
        self.wait(step)
        return self.tile(step)

    def release(self, step: jax.Array) -> None:
        plgpu.barrier_arrive(self.released.at[self.slot(step)])

    def wait_for_release(self, step: jax.Array) -> None:
        pl.when(step >= 0)(lambda: plgpu.barrier_wait(self.released.at[self.slot(step)]))


class Buffers(NamedTuple):
    own: list[Ref]
    out: Ref  # only for a result whose width no own buffer has
    rings: list[Ring]
    own_loaded: Ref
    uncleared: Ref


class Job:
    """One block's share of the work. Its steps run over the span, once for each of the other side's heads."""

    def __init__(self, arrays: Arrays, buffers: Buffers) -> None:
        self.arrays, self.work, self.buffers = arrays, arrays.work, buffers
        self.workers, self.columns = buffers.own[0].shape[0], buffers.rings[0].slots.shape[1]
        self.row, self.head, self.tile = self.work.place_of(lax.axis_index("block"), self.workers * WIDTH)
        self.span = Span(*(arrays.spans[self.row, self.tile, field] for field in range(4)))
        # An empty span takes one hidden tile, so that no loop has to allow for none.
        self.tiles = jnp.maximum(self.span.stop - self.span.start, 1)
        self.steps = self.tiles * self.work.other_heads_each

    def other_tile(self, step: jax.Array) -> jax.Array:
        return self.span.start + (step if self.work.other_heads_each == 1 else lax.rem(step, self.tiles))


def _fetch(job: Job, ring: Ring, source: Ref, step: jax.Array, *, holds_tokens: bool) -> None:
    ring.wait_for_release(step - ring.slots.shape[0])
    slot, loaded, tile = ring.slots.at[ring.slot(step)], ring.loaded.at[ring.slot(step)], job.other_tile(step)

    def fetch_and_clear() -> None:
        plgpu.copy_gmem_to_smem(source, slot, job.buffers.uncleared)
        plgpu.barrier_wait(job.buffers.uncleared)
        for strip in range(job.columns // WIDTH):
            real = job.work.other_real.at[job.row, block(tile * (job.columns // WIDTH) + strip)]
            idioms.keep_rows(real, slot.at[block(strip)])
        plgpu.commit_smem()
        plgpu.barrier_arrive(loaded)

    fetch = functools.partial(plgpu.copy_gmem_to_smem, source, slot, loaded)
    if not holds_tokens or job.work.other_real is None:
        fetch()
    elif job.arrays.has_padding is None:
        lax.cond(job.work.other_real[job.row, (tile + 1) * job.columns - 1] == 0, fetch_and_clear, fetch)
    else:
        lax.cond(job.arrays.has_padding[job.row, tile] != 0, fetch_and_clear, fetch)


def _load(job: Job) -> None:
    @pl.loop(0, job.steps)
    def _(step: jax.Array) -> None:
        tile, (_, head) = job.other_tile(step), job.work.heads_of(job.head, lax.div(step, job.tiles))
        for ring, array in zip(job.buffers.rings, job.work.other, strict=False):
            _fetch(job, ring, array.at[job.row, block(tile, job.columns), head], step, holds_tokens=True)
        if job.arrays.vectors is not None:
            _fetch(job, job.buffers.rings[2], job.arrays.vectors.at[job.row, head, tile], step, holds_tokens=False)

    for ring in job.buffers.rings:  # a waiter must see each of a barrier's phases
        pl.loop(job.steps - ring.slots.shape[0], job.steps)(ring.wait_for_release)


class Worker:
    """A warpgroup with its own tokens, which it has loaded once it is made."""

    def __init__(self, job: Job) -> None:
        self.job, self.index = job, lax.axis_index("warpgroup")
        self.tokens, loaded = block(job.tile * job.workers + self.index), job.buffers.own_loaded.at[self.index]
        for array, buffer in zip(job.work.own, job.buffers.own, strict=True):
            plgpu.copy_gmem_to_smem(array.at[job.row, self.tokens, job.head], buffer.at[self.index], loaded)
        self.rows = jax.tree.map(lambda ref: idioms.load_vector(ref.at[job.row, self.tokens]), job.work.sight[:3])
        plgpu.barrier_wait(loaded)

    def own(self) -> list[Ref]:
        return idioms.select_buffers(self.job.buffers.own, self.index)

    def hide(self, scores: jax.Array, step: jax.Array) -> jax.Array:
        """The scores with -inf where they are hidden, which is only ever in a tile at an edge."""
        job, tile = self.job, self.job.other_tile(step)

        def masked(scores: jax.Array) -> jax.Array:
            start, stop, ids = self.rows
            stop = jnp.minimum(stop, job.span.stop * job.columns)  # an empty part's tile belongs to another
            # Counted from the tile's start, so that each entry's column is the same in every step.
            rows = start - tile * job.columns, stop - tile * job.columns, ids
            other_ids = jax.tree.map(
                lambda ref: idioms.per_column(ref.at[job.row, block(tile, job.columns)]), job.work.sight.other_ids
            )
            sight = Sight._make([*jax.tree.map(lambda vector: idioms.spread(vector, job.columns), rows), other_ids])
            return jnp.where(visible(sight, idioms.fresh_columns(job.columns)), scores, -jnp.inf)

        is_clear = (tile >= job.span.clear_start) & (tile < job.span.clear_stop)
        return lax.cond(is_clear, lambda scores: scores, masked, scores)

    def store(self, result: Ref, buffer: Ref, tile: jax.Array) -> None:
        plgpu.commit_smem()
        buffer[...] = idioms.narrow(tile, buffer.dtype)
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(buffer, result.at[self.job.row, self.tokens, self.job.head])


def _kernel(run: Callable[[Worker, Any], None], arrays: Arrays, results: Any, buffers: Buffers) -> None:
    job = Job(arrays, buffers)
    working, loading = (160, 32) if job.workers == 3 else (232, 40)  # registers
    idioms.take_roles(Role(lambda: run(Worker(job), results), working, job.workers), Role(lambda: _load(job), loading))


def _choices(arrays: Arrays, workers: int, columns: int, out_width: int | None) -> Iterator[Buffers]:
    """From the deepest rings to the shallowest.

    The backward pass may make do with one slot in its second ring. The forward pass would deadlock: it waits for
    the next keys while it still holds the last values.
    """
    dtype, own_widths = arrays.work.own[0].dtype, [array.shape[3] for array in arrays.work.own]

    def ring(slots: Any) -> Ring:
        count = slots.shape[0]
        return Ring(slots, plgpu.Barrier(num_barriers=count), plgpu.Barrier(num_arrivals=workers, num_barriers=count))

    for depths in (4, 4), (3, 3), (2, 2), *[(2, 1)] * (len(own_widths) == 2):
        pairs = zip(depths, arrays.work.other, strict=True)
        rings = [ring(idioms.tiles((depth, columns, array.shape[3]), dtype)) for depth, array in pairs]
        if arrays.vectors is not None:
            rings.append(ring(plgpu.SMEM((depths[0], *arrays.vectors.shape[3:]), jnp.float32)))
        yield Buffers(
            own=[idioms.tiles((workers, WIDTH, width), dtype) for width in own_widths],
            out=None if out_width in (None, own_widths[0]) else idioms.tiles((workers, WIDTH, out_width), dtype),
            rings=rings,
            own_loaded=plgpu.Barrier(num_arrivals=len(own_widths), num_barriers=workers),
            uncleared=plgpu.Barrier(),
        )


def padded(tokens: jax.Array) -> jax.Array:
    return resize(idioms.whole_tiles(tokens), {3: round_up(tokens.shape[3], WIDTH)})


def own_tile(work: Work) -> int:
    """The forward pass of narrow heads is mostly softmax, and has the registers for a third worker to hide it."""
    is_light = len(work.own) == 1 and max(array.shape[3] for array in work.other) <= WIDTH
    return min(round_up(work.own[0].shape[1], WIDTH), (3 if is_light else 2) * WIDTH)


def arrays_of(work: Work, columns: int) -> Arrays:
    tiled, real, has_padding = work.in_tiles(own_tile(work), columns), None, None
    if work.other_real is not None:
        real = resize(work.other_real.astype(jnp.int32), {1: round_up(work.other_real.shape[1], columns)})
    if work.other_real is not None and work.sight.other_ids is not None:
        has_padding = chunked(~work.other_real, columns, axis=1).any(2).astype(jnp.int32)
    own, other = jax.tree.map(padded, (work.own, work.other))
    tiled = dataclasses.replace(tiled, own=own, other=other, other_real=real)
    return Arrays(tiled, work.spans(own_tile(work), columns), has_padding, vectors=None, initial=None)


def launch(
    run: Callable[[Worker, Any], None],
    name: str,
    arrays: Arrays,
    results: Any,
    columns: int,
    backend: Backend,
    out_width: int | None = None,
) -> Any:
    """Runs `run(worker, result_refs)` on each worker of each block. `columns` is the other side's tile."""
    rows = own_tile(arrays.work)
    buffers = next(filter(idioms.fits, _choices(arrays, rows // WIDTH, columns, out_width)))
    kernel, blocks = functools.partial(_kernel, run), arrays.work.blocks(rows)
    return idioms.launch(kernel, name, arrays, results, buffers, blocks, rows // WIDTH + 1, backend)
