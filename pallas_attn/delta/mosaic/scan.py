"""The delta rule's scans on Hopper, which carry the state, or its gradient, through a sequence's chunks in order.

One kernel runs any of three steps. They follow `forward` and `reverse` in `chunked/steps.py` (Yang, Kautz
and Hatamizadeh, "Gated Delta Networks", arXiv:2412.06464), with T from `solve.py` and P = scale * (Q K^T) * D beta:

    outputs           V_new = T (V - decay_from_start * K S)
                      O     = scale * decay_from_start * Q S + P V_new
                      S'    = decay_chunk * S + K^T (decay_to_end * beta * V_new)
    states            the same without O, for `split.py`
    state_gradients   dV    = T^T (decay_to_end * beta * K dS' + P^T dO), from the last chunk to the first
                      dS    = decay_chunk * dS' + Q^T (scale * decay_from_start * dO) - K^T (decay_from_start * dV)

With enough heads to fill the GPU, a scan is bound by memory bandwidth. With fewer, it is bound by the latency of the
three dependent products from S to S'. So the state stays in registers, transposed to [64 values, K], where it is
wgmma's left operand. Every tile that depends on it is [64 values, tokens], and a token's scale multiplies a column.
The formulas in the comments are not transposed.

    warpgroup       work                                            waits for             arrives on
    state, 1 or 2   the step, each for 64 columns of V              loaded or cleared,    released
                                                                    scored
    score           zeroes padding, and computes P                  loaded, released      cleared, scored
    producer        loads a ring of 2 to 4 stages by TMA, and       released              loaded, through TMA
                    stores the results that are left in them

Each barrier exists once for each stage. One step of `outputs`, while the other warpgroups work on later chunks:

    1. Wait for the stage. Round S to 16 bits, start K S and Q S, and store the rounded S if a checkpoint is due.
    2. When K S is done, form the residual V - decay_from_start * K S, and start its product with T.
    3. While that runs, scale Q S and decay S in registers. They become the accumulators of O and S'.
    4. Wait for `scored`. Start P V_new into O, and K^T (decay_to_end * beta * V_new) into S'.
    5. When O is done, write it over V in the stage. When S' is done, release the stage to the producer.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_attn.chunked.mosaic import pipeline
from pallas_attn.chunked.mosaic.decay import ChunkMask, visible, with_padding_filled, zero_padding
from pallas_attn.chunked.mosaic.pipeline import Copy, Job, Loads, Shape
from pallas_attn.chunked.mosaic.schedule import Schedule
from pallas_attn.chunked.packing import CHUNK
from pallas_attn.core.arrays import ceil_div, round_up
from pallas_attn.core.backend import Backend
from pallas_attn.delta.algebra import Options
from pallas_attn.delta.mosaic.solve import INVERSE_SHAPE, QUADRANT, Scale, inverse_buffers, without_zeros
from pallas_attn.gpu.mosaic import idioms, tma
from pallas_attn.gpu.mosaic.idioms import WIDTH, block, finished, load_vector, per_column, transposed
from pallas_attn.gpu.mosaic.launch import fits, launch_in_place
from pallas_attn.gpu.mosaic.ring import Ring, ring_of
from pallas_attn.gpu.refs import Index, Ref

_SCORE_SLOTS = 2
_INVERSE_WGMMAS = 3  # a product with T takes one for each stored quadrant
Result = TypeVar("Result")
ExtraInputs = TypeVar("ExtraInputs")
ExtraOutputs = TypeVar("ExtraOutputs")


class Stage(NamedTuple):
    """A scan's inputs: whole arrays in global memory, or one chunk of them in a stage of the ring."""

    q: Ref  # [batch, time, key heads, K]; None for a scan with no scores
    k: Ref
    values: Ref  # [batch, time, heads, V]: v or dO; None is zeros. A step leaves its result in their place.
    inverse: Ref  # T: [batch, heads, chunks, *INVERSE_SHAPE]
    scales: Ref  # [batch, heads, chunks, Scale, CHUNK]
    packing: Ref  # None if nothing is packed

    @property
    def key_dim(self) -> int:
        """K, rounded up to whole tiles as the state has it."""
        return round_up(self.k.shape[-1], WIDTH)


class Results(NamedTuple):
    """What a scan stores along the way. A field is None if it is not wanted."""

    values: Ref = None  # O or dV: [batch, time, heads, V]
    v_new: Ref = None  # `pipeline.unpacked_like` the values
    states: Ref = None  # the rounded state that enters each step, transposed: [batch, heads, chunks, V, K]
    checkpoints: Ref = None  # the same at checkpoints only: [batch, heads, checkpoints, V, K]


class Advance(NamedTuple):
    """A state warpgroup's loop over its job's chunks."""

    scan: "Scan"
    job: Job
    results: Results
    buffers: "Buffers"

    def __call__(self, state: jax.Array, watch: Callable[[jax.Array, jax.Array], None] | None = None) -> jax.Array:
        """Runs the steps from `state`. `watch` sees the state after each number of steps, from 0 on."""
        ring = self.buffers.ring
        ready = ring.loaded if self.buffers.cleared is None else self.buffers.cleared

        def run_step(index: jax.Array, state: jax.Array) -> jax.Array:
            plgpu.barrier_wait(ready.at[ring.slot(index)])
            state = self.scan.step(state, Step(*self, index))
            ring.release(index)
            if watch is not None:  # With this branch at the start of a step, ptxas serialises the step's first wgmmas.
                watch(index + 1, state)
            return state

        if watch is not None:
            watch(jnp.int32(0), state)
        return lax.fori_loop(0, self.job.steps, run_step, state)


class Plan(NamedTuple):
    """What a launch adds to a block's loop over its chunks."""

    # What each state warpgroup runs. It gets an initial state, calls `Advance` on it, and stores what it needs.
    role: Callable[[Advance], None]
    # Called by the score warpgroup with each step's index and stage, before it arrives on `scored`.
    watch_stage: Callable[[jax.Array, Stage], None] | None = None


class Scan(NamedTuple):
    """Which of the three steps a launch runs, and how."""

    name: str
    step: Callable[[jax.Array, "Step"], jax.Array]  # from a state to the next
    scores: Callable[[Stage], jax.Array] | None = None  # computes P
    reverse: bool = False
    checkpoint_interval: int = 1  # in chunks
    scratch_vectors: int = 0  # how many vectors of shared memory the `Plan` needs for each state warpgroup


class Buffers(NamedTuple):
    ring: Ring[Stage]
    scores: Ref
    staging: Ref  # for V_new and the rounded states, on their way out
    scratch: Ref  # vectors for the `Plan` to use
    cleared: Ref  # barriers: the stage's padding is 0, and its T is there; None if `loaded` already means that
    scored: Ref  # barriers: the stage's P is in `scores`


class Step:
    """A state warpgroup's loads and stores in one step. `stage.values` holds only that warpgroup's columns."""

    def __init__(self, scan: Scan, job: Job, results: Results, buffers: Buffers, index: jax.Array) -> None:
        self._scan = scan
        self._job = job
        self._results = results
        self._buffers = buffers
        self.index = index
        self._warpgroup = lax.axis_index("warpgroup")
        stage = tma.tiled(buffers.ring.at(index))
        self.stage = stage._replace(values=None if stage.values is None else stage.values.at[self._warpgroup])

    @property
    def is_paired(self) -> bool:
        return self._job.state_warpgroups == 2

    @functools.cached_property
    def scores(self) -> Ref:
        """P. The first use waits for the score warpgroup."""
        if _has_score_warpgroup(self.stage):
            plgpu.barrier_wait(self._buffers.scored.at[self._buffers.ring.slot(self.index)])
        slots = self._buffers.scores
        return None if slots is None else slots.at[lax.rem(self.index, slots.shape[0])]

    def read_state(self, state: jax.Array, *reads: tuple[Ref, Ref]) -> jax.Array:
        """Starts `accumulator += S^T X^T` for each (accumulator, X), and stores the rounded state if it is wanted.

        It returns the rounded state, or above a K of 128 its last columns.
        """
        key_dim = state.shape[1]
        for columns, part in pipeline.state_blocks(state, key_dim if key_dim <= 128 else WIDTH):
            rounded = part.astype(self.stage.k.dtype)
            for accumulator, tile in reads:
                plgpu.wgmma(accumulator, rounded, transposed(tile.at[:, columns]))
            if self._results.states is not None:
                self._store_state(self._job.of_chunk(self._results.states, self.index), rounded, columns)
            if self._results.checkpoints is not None:
                self._checkpoint(rounded, columns)
        return rounded

    def _store_state(self, destination: Ref, rounded: jax.Array, columns: pl.Slice) -> None:
        """Stages some columns of the state, and after the last of them starts the store to global memory."""
        staging = tma.tiled(self._buffers.staging).at[self._warpgroup]
        first = columns.start // WIDTH
        count = rounded.shape[1] // WIDTH
        if first == 0:
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)  # TMA has read what was staged before
        for index in range(count):
            staging[first + index] = rounded[:, index * WIDTH : (index + 1) * WIDTH]
        if first + count == staging.shape[0]:
            plgpu.commit_smem()
            rows = self._job.columns(self._warpgroup)
            for strip in range(first + count):
                plgpu.copy_smem_to_gmem(staging.at[strip], destination.at[rows, block(strip)])

    def _checkpoint(self, rounded: jax.Array, columns: pl.Slice) -> None:
        job = self._job
        chunk = job.chunk(self.index)
        interval = self._scan.checkpoint_interval
        is_due = lax.rem(chunk, interval) == 0
        if job.sequence is not None:
            is_due |= self.index == 0
        index = checkpoint_index(chunk, interval, 0 if job.sequence is None else job.sequence.number)
        destination = self._results.checkpoints.at[job.row, job.head, index]
        pl.when(is_due)(lambda: self._store_state(destination, rounded, columns))

    def stage_v_new(self, v_new: jax.Array) -> None:
        """Writes the rounded V_new to shared memory, from where `emit` stores it."""
        if self._results.v_new is not None:
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)
            transposed(tma.tiled(self._buffers.staging).at[self._warpgroup, 0])[...] = v_new

    def emit(self, tile: jax.Array) -> None:
        """Writes the step's result over the stage's values. It follows the last load from the stage."""
        _ = self.scores  # the score warpgroup must be done with the stage too
        if self._job.sequence is not None:
            tile = with_padding_filled(tile, self.stage.packing, is_gradient=self._scan.reverse)
        if self._results.values is not None:
            transposed(self.stage.values)[...] = tile.astype(self.stage.values.dtype)
        plgpu.commit_smem()
        if self._results.v_new is not None:
            columns = self._job.columns(self._warpgroup)
            place = self._job.unpacked_tokens(self._results.v_new, self.index, columns.start)
            place.store(self._buffers.staging.at[self._warpgroup, 0])


# Checkpoints
#
# Given V_new, the next state needs no T. So the forward pass keeps the state only at every fourth or eighth chunk, and
# the gradient kernel recomputes those between with one product each. Each sequence of a ragged batch also
# starts with a checkpoint, which adds 1 to the index of every later one.


def choose_checkpoint_interval(batch: int, heads: int, chunks: int, cores: int) -> int:
    """The chunks from one checkpoint to the next.

    8 moves fewer bytes than 4. But the gradient kernel gives each SM whole intervals, so 8 is chosen only where the
    coarser split adds at most 5% to the busiest SM's work.
    """
    chunks_per_sm = ceil_div(batch * heads * chunks, cores)
    return 8 if round_up(chunks_per_sm, 8) <= 1.05 * round_up(chunks_per_sm, 4) else 4


def count_checkpoints(chunks: int, interval: int, schedule: Schedule | None) -> int:
    """How many checkpoints each row and head has."""
    return ceil_div(chunks, interval) + (0 if schedule is None else schedule.jobs - 1)


def checkpoint_index(chunk: jax.Array, interval: int, sequence: Index) -> jax.Array:
    """The index of the latest checkpoint at or before a chunk."""
    return lax.div(chunk, interval) + sequence


# The three steps


def _times_inverse(
    inverse: Ref, tile: jax.Array, meanwhile: Callable[[], Result], *, transpose: bool = False
) -> tuple[jax.Array, Result]:
    """T X or T^T X, and the result of `meanwhile`, which runs while the tensor cores work."""
    t11, t00, t10 = (without_zeros(inverse).at[block(index, QUADRANT)] for index in range(3))
    x0, x1 = tile[:, :QUADRANT], tile[:, QUADRANT:]
    if transpose:
        # [T00^T X0 + T10^T X1; T11^T X1]
        sums = [[(x0, t00), (x1, t10)], [(x1, t11)]]
    else:
        # [T00 X0; T10 X0 + T11 X1]
        sums = [[(x0, transposed(t00))], [(x0, transposed(t10)), (x1, transposed(t11))]]

    def body(*halves: Ref) -> tuple[jax.Array, Result]:
        for half, pairs in zip(halves, sums, strict=True):
            for left, right in pairs:
                plgpu.wgmma(half, left, right)
        other = meanwhile()
        return jnp.concatenate([finished(half) for half in halves], 1), other

    return idioms.with_accumulators(body, QUADRANT, QUADRANT)


def _scores(options: Options, stage: Stage) -> jax.Array:
    # P = scale * (Q K^T) * D beta
    scores = idioms.product(stage.q, transposed(stage.k))
    log2_decay = load_vector(stage.scales.at[Scale.LOG2_DECAY])
    column_scale = options.scale * per_column(stage.scales.at[Scale.BETA])
    if options.l2norm:  # 1 / |q| is added to D's exponent, which saves a multiplication for each entry
        log2_decay += jnp.log2(load_vector(stage.scales.at[Scale.QUERY_NORM]))
        column_scale *= per_column(stage.scales.at[Scale.KEY_NORM])
    decay = jnp.exp2(idioms.spread(log2_decay) - per_column(stage.scales.at[Scale.LOG2_DECAY]))
    return jnp.where(visible(stage.packing), scores * column_scale * decay, 0.0)


def _scaled(tile: jax.Array, stage: Stage, scale: Scale) -> jax.Array:
    return tile * per_column(stage.scales.at[scale])


def _decayed(state: jax.Array, stage: Stage) -> jax.Array:
    return state * stage.scales[Scale.DECAY_CHUNK, 0]


def _values(stage: Stage) -> jax.Array:
    return idioms.zeros(CHUNK) if stage.values is None else idioms.load_tile(transposed(stage.values))


def _read_together(state: jax.Array, step: Step) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The decayed S, the scaled Q S and V_new, with the least latency: Q S runs beside the other two products."""
    stage = step.stage

    def read(key_reads: Ref, query_reads: Ref) -> tuple[jax.Array, jax.Array, jax.Array]:
        # K S and Q S
        step.read_state(state, (key_reads, stage.k), (query_reads, stage.q))
        residual = _residual(stage, finished(key_reads, pending=1))
        if state.shape[1] > 192:  # with a 256-wide state, the registers cannot hold Q S in flight beside T's product
            plgpu.wgmma_wait(0)
        return _new_values(stage, state, residual, lambda: finished(query_reads, pending=_INVERSE_WGMMAS))

    return idioms.with_accumulators(read, CHUNK, CHUNK)


def _read_in_turn(state: jax.Array, step: Step) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The same in 40 registers fewer, for a block with two state warpgroups, which hide each other's waits."""
    stage = step.stage

    def read_keys(key_reads: Ref) -> tuple[jax.Array, jax.Array]:
        # K S
        rounded = step.read_state(state, (key_reads, stage.k))
        return rounded, _residual(stage, finished(key_reads))

    rounded, residual = idioms.with_accumulators(read_keys, CHUNK)
    # Q S
    query_reads = idioms.product(rounded, transposed(stage.q))
    return _new_values(stage, state, residual, lambda: query_reads)


def _residual(stage: Stage, key_reads: jax.Array) -> jax.Array:
    # V - decay_from_start * K S
    return (_values(stage) - _scaled(key_reads, stage, Scale.READ_KEY)).astype(stage.k.dtype)


def _new_values(
    stage: Stage, state: jax.Array, residual: jax.Array, query_reads: Callable[[], jax.Array]
) -> tuple[jax.Array, jax.Array, jax.Array]:
    def meanwhile() -> tuple[jax.Array, jax.Array]:
        from_state = _scaled(query_reads(), stage, Scale.READ_QUERY)
        return _decayed(state, stage), from_state

    # V_new = T (V - decay_from_start * K S)
    v_new, (decayed, from_state) = _times_inverse(stage.inverse, residual, meanwhile)
    return decayed, from_state, v_new


def _output_step(state: jax.Array, step: Step) -> jax.Array:
    stage = step.stage
    dtype = stage.k.dtype
    state, from_state, v_new = (_read_in_turn if step.is_paired else _read_together)(state, step)

    def write(out: Ref, state: Ref) -> None:
        rounded = v_new.astype(dtype)
        # O = scale * decay_from_start * Q S + P V_new
        plgpu.wgmma(out, rounded, transposed(step.scores))
        # S' = decay_chunk * S + K^T (decay_to_end * beta * V_new)
        plgpu.wgmma(state, _scaled(v_new, stage, Scale.WRITE).astype(dtype), stage.k)
        step.stage_v_new(rounded)
        step.emit(finished(out, pending=1))

    _, state = idioms.updating(write, from_state, state)
    return state


def _state_step(state: jax.Array, step: Step) -> jax.Array:
    stage = step.stage
    dtype = stage.k.dtype

    def read(key_reads: Ref) -> jax.Array:
        # K S
        step.read_state(state, (key_reads, stage.k))
        return _residual(stage, finished(key_reads))

    residual = idioms.with_accumulators(read, CHUNK)
    # V_new = T (V - decay_from_start * K S)
    v_new, state = _times_inverse(stage.inverse, residual, lambda: _decayed(state, stage))

    def write(state: Ref) -> None:
        # S' = decay_chunk * S + K^T (decay_to_end * beta * V_new)
        plgpu.wgmma(state, _scaled(v_new, stage, Scale.WRITE).astype(dtype), stage.k)
        step.emit(v_new)

    (state,) = idioms.updating(write, state)
    return state


def _gradient_step(d_state: jax.Array, step: Step) -> jax.Array:
    stage = step.stage
    dtype = stage.k.dtype

    def read(key_reads: Ref, from_outputs: Ref) -> tuple[jax.Array, jax.Array]:
        # dV_new = decay_to_end * beta * K dS' + P^T dO
        step.read_state(d_state, (key_reads, stage.k))
        plgpu.wgmma(from_outputs, transposed(stage.values), step.scores)
        d_out = _scaled(_values(stage), stage, Scale.READ_QUERY).astype(dtype)
        return d_out, _scaled(finished(key_reads, pending=1), stage, Scale.WRITE) + finished(from_outputs)

    d_out, d_v_new = idioms.with_accumulators(read, CHUNK, CHUNK)
    d_v_new = d_v_new.astype(dtype)
    # dV = T^T dV_new
    dv, d_state = _times_inverse(stage.inverse, d_v_new, lambda: _decayed(d_state, stage), transpose=True)

    def write(d_state: Ref) -> None:
        # dS = decay_chunk * dS' + Q^T (scale * decay_from_start * dO) - K^T (decay_from_start * dV)
        plgpu.wgmma(d_state, d_out, stage.q)
        plgpu.wgmma(d_state, _scaled(-dv, stage, Scale.READ_KEY).astype(dtype), stage.k)
        step.emit(dv)

    (d_state,) = idioms.updating(write, d_state)
    return d_state


def outputs(options: Options) -> Scan:
    """The forward pass, whose result is O."""
    return Scan("delta_outputs", _output_step, functools.partial(_scores, options))


def states(name: str) -> Scan:
    """The forward pass for its final state alone. It reads no queries."""
    return Scan(name, _state_step)


def state_gradients(options: Options) -> Scan:
    """The reverse scan, whose state is dS, whose values are dO and whose result is dV."""
    return Scan("delta_state_gradients", _gradient_step, functools.partial(_scores, options), reverse=True)


# The warpgroups


def _has_score_warpgroup(stage: Stage) -> bool:
    """A scan without queries needs one only to zero the padding."""
    return stage.q is not None or stage.packing is not None


def _producer(job: Job, arrays: Stage, results: Results, buffers: Buffers) -> None:
    def loads(step: jax.Array, stage: Stage) -> Loads:
        early = [
            *pipeline.token_copies(job, step, arrays.k, stage.k),
            *pipeline.token_copies(job, step, arrays.q, stage.q),
            Copy(job.of_chunk(arrays.inverse, step), stage.inverse),
            *pipeline.packing_copies(job, step, arrays.packing, stage.packing),
        ]
        values = pipeline.value_copies(job, step, arrays.values, stage.values)
        return Loads(early, late=[*values, Copy(job.of_chunk(arrays.scales, step), stage.scales)])

    def store_results(step: jax.Array, stage: Stage) -> None:
        pipeline.store_all(pipeline.value_copies(job, step, results.values, stage.values))

    pipeline.produce(job, buffers.ring, loads, store_results)


def _score_warpgroup(scan: Scan, job: Job, plan: Plan, buffers: Buffers) -> None:
    ring = buffers.ring
    # P's slot is free once the step that last used it is released. In a ring of two, the load has waited for that.
    waits_for_slot = scan.scores is not None and ring.depth > _SCORE_SLOTS

    @pl.loop(0, job.steps)
    def _(step: jax.Array) -> None:
        stage = tma.tiled(ring.at(step))
        ring.wait(step)
        if stage.packing is not None:
            values = [] if stage.values is None else [stage.values.at[n] for n in range(job.state_warpgroups)]
            zero_padding(stage.packing, *jax.tree.leaves((stage.q, stage.k), idioms.is_ref), *values)
            plgpu.barrier_arrive(buffers.cleared.at[ring.slot(step)])
        if scan.scores is not None:
            scores = idioms.narrow(scan.scores(stage), stage.k.dtype)
            if waits_for_slot:
                ring.wait_for_release(step - _SCORE_SLOTS)
            buffers.scores[lax.rem(step, _SCORE_SLOTS)] = scores
        if plan.watch_stage is not None:
            plan.watch_stage(step, stage)
        plgpu.commit_smem()
        plgpu.barrier_arrive(buffers.scored.at[ring.slot(step)])

    if waits_for_slot:
        ring.drain(job.steps, _SCORE_SLOTS)


# The launch


def buffers_for(
    scan: Scan, arrays: Stage, results: Results, state_warpgroups: int, depth: int, *, solves: bool = False
) -> Buffers:
    """A kernel that `solves` writes T and the scales to the stages, and loads the values on other barriers."""
    key_dim = arrays.key_dim
    dtype = arrays.k.dtype

    def tiles_for(tokens: Ref | None, *shape: int) -> Ref:
        return None if tokens is None else tma.buffer_for(tokens, *shape)

    slots = Stage(
        q=tiles_for(arrays.q, depth, CHUNK, key_dim),
        k=tiles_for(arrays.k, depth, CHUNK, key_dim),
        values=tiles_for(arrays.values, depth, state_warpgroups, CHUNK, WIDTH),
        inverse=inverse_buffers(depth, dtype) if solves else idioms.tiles((depth, *INVERSE_SHAPE), dtype, QUADRANT),
        scales=idioms.vectors(depth, arrays.scales.shape[3]),
        packing=None if arrays.packing is None else idioms.vectors(depth, len(ChunkMask)),
    )
    copies = sum(tma.arrivals(tokens, CHUNK, key_dim) for tokens in (arrays.q, arrays.k))
    copies += arrays.packing is not None
    # A solving kernel's producer arrives once for the gates. Any other loads the values, T and the scales.
    copies += 1 if solves else state_warpgroups * tma.arrivals(arrays.values, CHUNK, WIDTH) + 2
    stores_states = results.states is not None or results.checkpoints is not None
    return Buffers(
        ring_of(slots, copies=copies, consumers=state_warpgroups),
        scores=None if arrays.q is None else idioms.tiles((1 if solves else _SCORE_SLOTS, CHUNK, CHUNK), dtype),
        staging=tiles_for(arrays.values, state_warpgroups, key_dim // WIDTH, CHUNK, WIDTH) if stores_states else None,
        scratch=idioms.vectors(state_warpgroups, scan.scratch_vectors) if scan.scratch_vectors else None,
        cleared=plgpu.Barrier(num_barriers=depth) if solves or arrays.packing is not None else None,
        scored=plgpu.Barrier(num_barriers=depth),
    )


def launch_scan(
    scan: Scan,
    shape: Shape,
    arrays: Stage,
    schedule: Schedule | None,
    results: Results,
    plan: Callable[[Job, ExtraInputs, ExtraOutputs, Ref], Plan],
    extra_inputs: ExtraInputs,
    extra_outputs: ExtraOutputs,
    backend: Backend,
) -> tuple[Results, ExtraOutputs]:
    """Runs a scan over the jobs of a schedule, or else over equal parts of each row.

    Each block first calls `plan` with its job, which `plan` may shorten, and with the refs of the extra inputs, the
    extra outputs and the scratch vectors. `results` and `extra_outputs` are as `launch_in_place` takes them.
    """
    can_pair = arrays.key_dim <= 128  # two warpgroups do not have the registers for a wider state each
    state_warpgroups = pipeline.count_state_warpgroups(shape, backend.device.cores) if can_pair else 1

    def kernel(
        inputs: tuple[Stage, Schedule | None, ExtraInputs], outputs: tuple[Results, ExtraOutputs], buffers: Buffers
    ) -> None:
        arrays, schedule, extra_inputs = inputs
        results, extra_outputs = outputs
        job = Job(shape, state_warpgroups, schedule, chunks=arrays.scales.shape[2], reverse=scan.reverse)
        planned = plan(job, extra_inputs, extra_outputs, buffers.scratch)
        pipeline.run_roles(
            job,
            state=lambda: planned.role(Advance(scan, job, results, buffers)),
            score=(lambda: _score_warpgroup(scan, job, planned, buffers)) if _has_score_warpgroup(arrays) else None,
            producer=lambda: _producer(job, arrays, results, buffers),
        )

    q, k, values = pipeline.for_buffers((arrays.q, arrays.k, arrays.values), schedule, backend)
    sizes = arrays._replace(q=q, k=k, values=values)
    choices = (buffers_for(scan, sizes, results, state_warpgroups, depth) for depth in pipeline.DEPTHS)
    buffers = next(filter(fits, choices))
    blocks = shape.slices // state_warpgroups
    warpgroups = state_warpgroups + _has_score_warpgroup(arrays) + 1
    inputs, outputs = (arrays, schedule, extra_inputs), (results, extra_outputs)
    return launch_in_place(kernel, scan.name, inputs, outputs, buffers, blocks, warpgroups, backend)


def scan_from(
    scan: Scan,
    shape: Shape,
    arrays: Stage,
    schedule: Schedule | None,
    results: Results,
    ends: pipeline.Ends,
    backend: Backend,
) -> tuple[Results, jax.Array | None]:
    """Runs each row or job from its initial state."""

    def plan(job: Job, initial: Ref, final: Ref, _: None) -> Plan:
        def role(advance: Advance) -> None:
            state = pipeline.initial_state(job, final if ends.is_in_place else initial, arrays.key_dim)
            pipeline.store_final_state(job, final, advance(state))

        return Plan(role)

    return launch_scan(scan, shape, arrays, schedule, results, plan, ends.initial, ends.final, backend)
