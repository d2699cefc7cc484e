"""The frame of a serial kernel, which carries a state through a head's chunks. An op supplies the algebra.

Each carrier warpgroup holds 64 value columns of the state in registers, transposed to [64, K]. All that depends on
the state is then wgmma's left operand, and never passes through shared memory. One more warpgroup, the feeder,
runs ahead of them: it loads each chunk, builds its scores P, and stores the tile that a carrier left over its values.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_attn.common.arrays import ceil_div
from pallas_attn.common.dispatch import Backend
from pallas_attn.common.mosaic import idioms
from pallas_attn.common.mosaic.gates import zero_padding
from pallas_attn.common.mosaic.idioms import TILE, WIDTH, Ref, block, transposed
from pallas_attn.common.segments import CHUNK


class Stage(NamedTuple):
    """One chunk's operands: whole arrays outside the kernel, a slot of shared memory in a step. Any but the keys
    may be None. An array with fewer heads than the scan is shared by groups of them."""

    queries: Ref  # [batch, time, heads, K]
    keys: Ref
    values: Ref  # [batch, time, heads, V]; a carrier gets its own 64 columns
    inverse: Ref  # [batch, heads, chunks, CHUNK, CHUNK]
    table: Ref  # [batch, heads, chunks, rows, CHUNK], float32
    marks: Ref  # [batch, chunks, Mark, CHUNK], float32


class Spans(NamedTuple):
    """The stretches of chunks that run side by side, each from its own state."""

    limits: Ref = None  # [batch, spans, heads, 2]: the first chunk and the end. None is the whole row.
    initial: Ref = None  # [batch, spans, heads, K, V], float32. None is zeros.


class Results(NamedTuple):
    """Each may be left out, by giving None for its shape."""

    tiles: Ref  # [batch, time, heads, V]: what each step leaves in place of its values
    history: Ref  # [batch, heads, chunks, V, K]: the rounded state that enters each step, transposed
    final: Ref  # [batch, spans, heads, K, V], float32


class Carrier(NamedTuple):
    """What a step can ask of the frame."""

    scores: Callable[[], Ref]  # waits for P
    history: Ref  # where to leave the rounded state, if it is kept
    emit: Callable[[jax.Array], None]  # takes the [64 values, CHUNK] result, after the step's last ordinary read


@dataclasses.dataclass(frozen=True)
class Recurrence:
    """An op's algebra."""

    name: str
    step: Callable[[jax.Array, Stage, Carrier], jax.Array]  # the next state
    scores: Callable[[Stage], jax.Array] | None = None  # P, in float32
    reverse: bool = False


class _Buffers(NamedTuple):
    stages: Stage
    scores: Ref
    history: Ref
    loaded: Ref
    scored: Ref
    released: Ref


class _Job(NamedTuple):
    """One block's share of the work."""

    row: jax.Array
    span: jax.Array
    head: jax.Array
    part: jax.Array  # of V
    first: Any  # chunk
    steps: Any
    direction: int
    heads: int
    carriers: int

    def chunk(self, step: jax.Array) -> jax.Array:
        return self.first + self.direction * step

    def head_of(self, heads: int) -> jax.Array:
        return lax.div(self.head, self.heads // heads)

    def columns(self, carrier: Any) -> pl.Slice:
        return block(self.part * self.carriers + carrier)

    def tokens(self, ref: Ref, step: jax.Array, columns: Any = slice(None)) -> Ref:
        return ref.at[self.row, block(self.chunk(step)), self.head_of(ref.shape[2]), columns]

    def of_chunk(self, ref: Ref, step: jax.Array) -> Ref:
        return ref.at[self.row, self.head_of(ref.shape[1]), self.chunk(step)]


def _slot(buffers: _Buffers, step: jax.Array) -> tuple[jax.Array, Stage]:
    slot = lax.rem(step, buffers.stages.keys.shape[0])
    return slot, Stage(*(None if ref is None else ref.at[slot] for ref in buffers.stages))


def _load(job: _Job, arrays: Stage, buffers: _Buffers, step: jax.Array) -> None:
    slot, stage = _slot(buffers, step)
    load = functools.partial(plgpu.copy_gmem_to_smem, barrier=buffers.loaded.at[slot])
    for name, view in ("keys", job.tokens), ("queries", job.tokens), ("inverse", job.of_chunk), ("table", job.of_chunk):
        if (array := getattr(arrays, name)) is not None:
            load(view(array, step), getattr(stage, name))
    if arrays.marks is not None:
        load(arrays.marks.at[job.row, job.chunk(step)], stage.marks)
    if arrays.values is not None:
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)  # the slot's last result has left
        for carrier in range(job.carriers):
            load(job.tokens(arrays.values, step, job.columns(carrier)), stage.values.at[carrier])


def _feed(recurrence: Recurrence, job: _Job, arrays: Stage, tiles: Ref, buffers: _Buffers) -> None:
    ahead = buffers.stages.keys.shape[0] - 1

    def prepare(step: jax.Array) -> None:
        slot, stage = _slot(buffers, step)
        plgpu.barrier_wait(buffers.loaded.at[slot])
        if stage.marks is not None:
            values = [] if stage.values is None else [stage.values.at[index] for index in range(job.carriers)]
            zero_padding(stage.marks, *(ref for ref in (stage.queries, stage.keys, *values) if ref is not None))
        if recurrence.scores is not None:
            buffers.scores[lax.rem(step, 2)] = idioms.narrow(recurrence.scores(stage), buffers.scores.dtype)
        plgpu.commit_smem()
        plgpu.barrier_arrive(buffers.scored.at[slot])

    def retire(step: jax.Array) -> None:
        slot, stage = _slot(buffers, step)
        plgpu.barrier_wait(buffers.released.at[slot])
        for carrier in range(job.carriers) if tiles is not None else ():
            plgpu.copy_smem_to_gmem(stage.values.at[carrier], job.tokens(tiles, step, job.columns(carrier)))

    @pl.loop(-ahead, job.steps + 1)
    def _(step: jax.Array) -> None:
        pl.when((step >= 0) & (step < job.steps))(lambda: prepare(step))
        pl.when(step > 0)(lambda: retire(step - 1))
        pl.when(step + ahead < job.steps)(lambda: _load(job, arrays, buffers, step + ahead))


def _carry(recurrence: Recurrence, job: _Job, initial: Ref, results: Results, buffers: _Buffers) -> None:
    carrier = lax.axis_index("warpgroup")
    history = None if results.history is None else buffers.history.at[carrier]
    # Packed tiles are cleared of padding along with P. Otherwise a step can start before P is ready.
    waits_at_start = buffers.stages.marks is not None or recurrence.scores is None

    def advance(step: jax.Array, state: jax.Array) -> jax.Array:
        slot, stage = _slot(buffers, step)
        stage = stage if stage.values is None else stage._replace(values=stage.values.at[carrier])

        def scores() -> Ref:
            if not waits_at_start:
                plgpu.barrier_wait(buffers.scored.at[slot])
            return buffers.scores.at[lax.rem(step, 2)]

        def emit(tile: jax.Array) -> None:
            if results.tiles is not None:
                transposed(stage.values)[...] = tile.astype(stage.values.dtype)
            plgpu.commit_smem()

        if history is not None:
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        plgpu.barrier_wait((buffers.scored if waits_at_start else buffers.loaded).at[slot])
        state = recurrence.step(state, stage, Carrier(scores, history, emit))
        plgpu.barrier_arrive(buffers.released.at[slot])
        if history is not None:
            plgpu.copy_smem_to_gmem(history, job.of_chunk(results.history, step).at[job.columns(carrier)])
        return state

    def state_view(ref: Ref) -> Ref:
        return transposed(ref.at[job.row, job.span, job.head_of(ref.shape[2]), :, job.columns(carrier)])

    if initial is None:
        state = idioms.zeros(buffers.stages.keys.shape[-1])
    else:
        state = plgpu.load(state_view(initial), layout=plgpu.Layout.WGMMA_TRANSPOSED, optimized=False)
    state = lax.fori_loop(0, job.steps, advance, plgpu.layout_cast(state, TILE))
    if results.final is not None:
        idioms.store_plain(state_view(results.final), plgpu.layout_cast(state, plgpu.Layout.WGMMA_TRANSPOSED))


class Shape(NamedTuple):
    """A scan's size."""

    batch: int
    spans: int
    heads: int
    value_dim: int


def _kernel(
    recurrence: Recurrence, shape: Shape, carriers: int, inputs: tuple[Stage, Spans], results: Results, buffers: _Buffers
) -> None:
    arrays, spans = inputs
    parts = shape.value_dim // (carriers * WIDTH)  # neighbours in the grid, so that they share q and k in L2
    row, span, head, part = idioms.unravel(lax.axis_index("block"), *shape[:3], parts)
    start, stop = 0, ceil_div(arrays.keys.shape[1], CHUNK)
    if spans.limits is not None:
        start, stop = (spans.limits[row, span, head, end] for end in range(2))
    first, direction = (stop - 1, -1) if recurrence.reverse else (start, 1)
    job = _Job(row, span, head, part, first, stop - start, direction, shape.heads, carriers)
    idioms.take_roles(
        idioms.Role(functools.partial(_carry, recurrence, job, spans.initial, results, buffers), 208, carriers),
        idioms.Role(functools.partial(_feed, recurrence, job, arrays, results.tiles, buffers), 88),
    )


def _buffers(recurrence: Recurrence, arrays: Stage, results: Results, carriers: int, stages: int) -> _Buffers:
    dtype, key_dim = arrays.keys.dtype, arrays.keys.shape[3]
    shapes = Stage(
        *[idioms.tiles((stages, CHUNK, key_dim), dtype)] * 2,
        values=idioms.tiles((stages, carriers, CHUNK, WIDTH), dtype),
        inverse=idioms.tiles((stages, CHUNK, CHUNK), dtype),
        table=None if arrays.table is None else idioms.vectors(stages, arrays.table.shape[3]),
        marks=None if arrays.marks is None else idioms.vectors(stages, arrays.marks.shape[2]),
    )
    copies = len(jax.tree.leaves(arrays)) + (0 if arrays.values is None else carriers - 1)
    return _Buffers(
        Stage(*(None if array is None else shape for array, shape in zip(arrays, shapes, strict=True))),
        scores=None if recurrence.scores is None else idioms.tiles((2, CHUNK, CHUNK), dtype),
        history=None if results.history is None else idioms.tiles((carriers, WIDTH, key_dim), dtype),
        loaded=plgpu.Barrier(num_arrivals=copies, num_barriers=stages),
        scored=plgpu.Barrier(num_barriers=stages),
        released=plgpu.Barrier(num_arrivals=carriers, num_barriers=stages),
    )


def _fits(buffers: _Buffers) -> bool:
    arrays = [buffer for buffer in (*buffers.stages, buffers.scores, buffers.history) if buffer is not None]
    size = sum(math.prod(array.shape) * jnp.dtype(array.dtype).itemsize for array in arrays)
    return size <= idioms.SHARED_BYTES - 1024  # the rest holds the barriers and the alignment


def scan(
    recurrence: Recurrence, arrays: Stage, spans: Spans, shape: Shape, results: Results, backend: Backend
) -> Results:
    """Runs a recurrence. `results` holds the `jax.ShapeDtypeStruct` of each result that is wanted."""
    slices = math.prod(shape) // WIDTH
    # Two carriers share one load of q and k and keep the tensor cores busier, once every SM has work anyway.
    is_paired = slices > backend.device.cores and shape.value_dim % (2 * WIDTH) == 0 and arrays.keys.shape[3] <= 128
    carriers = 2 if is_paired else 1
    buffers = next(filter(_fits, (_buffers(recurrence, arrays, results, carriers, stages) for stages in (4, 3, 2))))
    kernel = functools.partial(_kernel, recurrence, shape, carriers)
    inputs, blocks = (arrays, spans), slices // carriers
    return idioms.launch(kernel, recurrence.name, inputs, results, buffers, blocks, carriers + 1, backend)


def read_state(state: jax.Array, history: Ref, *reads: tuple[Ref, Ref]) -> None:
    """Starts `accumulator += S^T tile^T` for each (accumulator, tile), and leaves the rounded state in `history`."""
    key_dim = state.shape[1]
    width = key_dim if key_dim <= 128 else WIDTH  # a wider state leaves no registers for a rounded copy of it all
    for start in range(0, key_dim, width):
        if start:
            plgpu.wgmma_wait(0)
        rounded, columns = state[:, start : start + width].astype(reads[0][1].dtype), pl.ds(start, width)
        for accumulator, tile in reads:
            plgpu.wgmma(accumulator, rounded, transposed(tile.at[:, columns]))
        if history is not None:
            history[:, columns] = rounded
