"""The two scans: the serial kernels that carry the state S forwards, and its gradient dS backwards.

They are the chunkwise recurrence of Kimi Delta Attention (arXiv:2510.26692), as `kda/algebra.py` derives it. With the
results of `solve.py`, whose k_read is negated, one chunk's step is:

    forward                                         backward
    V_new = T (V + k_read S)                        dV = T^T (k_write dS' + P^T dO)
    O     = q_read S + P V_new                      dS = decay_chunk * dS' + q_read^T dO + k_read^T dV
    S'    = decay_chunk * S + k_write^T V_new

Each row of V_new is a token's v - k^T S. GLA has no T and no k_read, so its V_new is V. The kernels hold all of this
transposed: a tile is [64 value columns, tokens], and the state is [64 value columns, K]. Whatever depends on the state
is then wgmma's left operand, and stays in registers.

Speed: with enough heads to fill the GPU, both scans are bound by memory bandwidth, as each chunk reads three tiles of
k's size and two of 64 x 64 from the solve. With few heads, they are bound by the latency of a step's chain of wgmmas.

    warpgroup      role
    0, or 0 and 1  state: each holds 64 value columns of one head's state, and computes the steps
    the last       producer: loads chunks into a ring of 2 to 4 stages by TMA, and stores O or dV from it

    barrier        arrives                      waits
    ring.loaded    TMA, with a stage's arrays   the state warpgroups
    ring.released  each state warpgroup         the producer

One step, on the pipeline of `chunked/mosaic/pipeline.py`:

    1. A state warpgroup rounds its state to bfloat16. In training it also stores that, for the gradient kernel.
    2. It waits for the stage, and loads V or dO into registers.
    3. It runs the products above.
    4. It writes O or dV over V or dO, and releases the stage. The forward scan of a training call stores V_new.
    5. The producer stores O or dV, and refills the stage with a later chunk.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_attn.chunked.mosaic import pipeline
from pallas_attn.chunked.mosaic.decay import ChunkMask, with_padding_filled
from pallas_attn.chunked.mosaic.pipeline import Copy, Job, Loads, Shape
from pallas_attn.chunked.mosaic.schedule import Schedule
from pallas_attn.chunked.packing import CHUNK
from pallas_attn.core.backend import Backend
from pallas_attn.gpu.mosaic import idioms, tma
from pallas_attn.gpu.mosaic.idioms import WIDTH, add_products, per_column, transposed
from pallas_attn.gpu.mosaic.launch import fits, launch_in_place
from pallas_attn.gpu.mosaic.ring import Ring, ring_of
from pallas_attn.gpu.refs import Ref
from pallas_attn.kda.mosaic.solve import Solved

Inputs = TypeVar("Inputs")
Outputs = TypeVar("Outputs")
Advance = Callable[[jax.Array], jax.Array]  # runs a job's steps from a state


class Stage(NamedTuple):
    """What a scan reads: whole arrays in global memory, or one chunk of each in a stage of the ring."""

    solved: Solved  # without `gates` and `per_token`
    values: Ref  # [batch, time, heads, V]: v or dO. In a stage, O or dV overwrites them.
    packing: Ref  # None if nothing is packed

    @property
    def key_dim(self) -> int:
        return self.solved.k_write.shape[-1]


class ScanResults(NamedTuple):
    """What a scan stores along the way. A field is None if it is not wanted."""

    tiles: Ref = None  # [batch, time, heads, V]: O or dV
    v_new: Ref = None  # `pipeline.unpacked_like` the values
    states: Ref = None  # [batch, heads, chunks, V, K]: the rounded state that enters each step, transposed


class _StepResults(NamedTuple):
    state: jax.Array
    tile: jax.Array | None  # O or dV
    v_new: jax.Array | None = None


class Scan(NamedTuple):
    """Which step a launch runs."""

    name: str
    step: Callable[[Solved, jax.Array, jax.Array, jax.Array], _StepResults]  # (chunk, values, state, rounded state)
    reverse: bool


# One chunk's step


def _decayed(state: jax.Array, solved: Solved) -> jax.Array:
    strips = [per_column(solved.decay_chunk.at[strip]) for strip in range(solved.decay_chunk.shape[0])]
    return state * jnp.concatenate(strips, 1)


def _new_values(solved: Solved, v: jax.Array, rounded: jax.Array) -> jax.Array:
    if solved.inverse is None:
        return v
    # V_new = T (V + k_read S)
    errors = add_products(v.astype(jnp.float32), (rounded, transposed(solved.k_read)))
    return idioms.product(errors.astype(v.dtype), transposed(solved.inverse)).astype(v.dtype)


def _state_step(solved: Solved, v: jax.Array, state: jax.Array, rounded: jax.Array) -> _StepResults:
    # S' = decay_chunk * S + k_write^T V_new
    return _StepResults(add_products(_decayed(state, solved), (_new_values(solved, v, rounded), solved.k_write)), None)


def _output_step(solved: Solved, v: jax.Array, state: jax.Array, rounded: jax.Array) -> _StepResults:
    v_new = _new_values(solved, v, rounded)

    def write(out: Ref, state: Ref) -> None:
        # O = q_read S + P V_new
        plgpu.wgmma(out, rounded, transposed(solved.q_read))
        plgpu.wgmma(out, v_new, solved.scores)
        # S' = decay_chunk * S + k_write^T V_new
        plgpu.wgmma(state, v_new, solved.k_write)

    out, state = idioms.updating(write, idioms.zeros(CHUNK), _decayed(state, solved))
    return _StepResults(state, out, v_new)


def _gradient_step(solved: Solved, d_out: jax.Array, d_state: jax.Array, rounded: jax.Array) -> _StepResults:
    # dV = T^T (k_write dS' + P^T dO)
    dv = add_products(idioms.zeros(CHUNK), (rounded, transposed(solved.k_write)), (d_out, transposed(solved.scores)))
    dv = dv.astype(d_out.dtype)
    reads = [(d_out, solved.q_read)]
    if solved.inverse is not None:
        dv = idioms.product(dv, solved.inverse).astype(d_out.dtype)
        reads.append((dv, solved.k_read))
    # dS = decay_chunk * dS' + q_read^T dO + k_read^T dV
    return _StepResults(add_products(_decayed(d_state, solved), *reads), dv)


OUTPUTS = Scan("channels_outputs", _output_step, reverse=False)
STATES = Scan("channels_maps", _state_step, reverse=False)  # It reads neither q_read nor P.
STATE_GRADIENTS = Scan("channels_state_gradients", _gradient_step, reverse=True)


# The warpgroups and the launch


class _Buffers(NamedTuple):
    ring: Ring[Stage]
    v_new: Ref  # TMA stores each state warpgroup's V_new from here
    state: Ref  # and its rounded state from here


def _producer(job: Job, arrays: Stage, results: ScanResults, ring: Ring[Stage]) -> None:
    def loads(step: jax.Array, stage: Stage) -> Loads:
        pairs = zip(arrays.solved, stage.solved, strict=True)
        early = [Copy(job.of_chunk(array, step), buffer) for array, buffer in pairs if array is not None]
        early += pipeline.packing_copies(job, step, arrays.packing, stage.packing)
        return Loads(early, late=pipeline.value_copies(job, step, arrays.values, stage.values))

    def store_results(step: jax.Array, stage: Stage) -> None:
        pipeline.store_all(pipeline.value_copies(job, step, results.tiles, stage.values))

    pipeline.produce(job, ring, loads, store_results)


def _advance(scan: Scan, job: Job, results: ScanResults, buffers: _Buffers, state: jax.Array) -> jax.Array:
    """A state warpgroup's loop over its job's chunks."""
    ring = buffers.ring
    warpgroup = lax.axis_index("warpgroup")
    columns = job.columns(warpgroup)

    def advance(step: jax.Array, state: jax.Array) -> jax.Array:
        solved, all_values, packing = tma.tiled(ring.operand(step))
        place = transposed(all_values.at[warpgroup])
        rounded = state.astype(place.dtype)
        if results.states is not None:
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)  # TMA has finished reading the last step's results
            buffers.state[warpgroup] = rounded
            plgpu.commit_smem()
            plgpu.copy_smem_to_gmem(buffers.state.at[warpgroup], job.of_chunk(results.states, step).at[columns])
        ring.wait(step)
        values = plgpu.load(place, layout=idioms.TILE)
        if packing is not None:
            values = jnp.where(per_column(packing.at[ChunkMask.REAL]) > 0, values, jnp.zeros_like(values))
        stepped = scan.step(solved, values, state, rounded)
        if results.tiles is not None:
            assert stepped.tile is not None
            tile = stepped.tile
            if job.sequence is not None:
                tile = with_padding_filled(tile, packing, is_gradient=scan.reverse)
            place[...] = tile.astype(place.dtype)
        if results.v_new is not None:
            transposed(tma.tiled(buffers.v_new).at[warpgroup])[...] = stepped.v_new
        plgpu.commit_smem()
        ring.release(step)
        if results.v_new is not None:
            job.unpacked_tokens(results.v_new, step, columns.start).store(buffers.v_new.at[warpgroup])
        return stepped.state

    return lax.fori_loop(0, job.steps, advance, state)


def _buffers(arrays: Stage, results: ScanResults, state_warpgroups: int, depth: int) -> _Buffers:
    def slots_for(array: jax.Array) -> Ref:
        shape = depth, *array.shape[3:]
        return plgpu.SMEM(shape, array.dtype) if array.dtype == jnp.float32 else idioms.tiles(shape, array.dtype)

    values = tma.buffer_for(arrays.values, depth, state_warpgroups, CHUNK, WIDTH)
    packing = None if arrays.packing is None else idioms.vectors(depth, len(ChunkMask))
    copies = len(jax.tree.leaves((arrays.solved, arrays.packing))) + state_warpgroups
    state = idioms.tiles((state_warpgroups, WIDTH, arrays.key_dim), arrays.values.dtype)
    return _Buffers(
        ring_of(
            Stage(jax.tree.map(slots_for, arrays.solved), values, packing), copies=copies, consumers=state_warpgroups
        ),
        v_new=None if results.v_new is None else tma.buffer_for(arrays.values, state_warpgroups, CHUNK, WIDTH),
        state=None if results.states is None else state,
    )


def launch_scan(
    scan: Scan,
    shape: Shape,
    arrays: Stage,
    schedule: Schedule | None,
    wanted: ScanResults,
    role: Callable[[Job, Advance, Inputs, tuple[ScanResults, Outputs]], None],
    inputs: Inputs,
    outputs: Outputs,
    backend: Backend,
) -> tuple[ScanResults, Outputs]:
    """Runs a scan over the jobs of a schedule, or else over equal parts of each row.

    Each state warpgroup runs `role`, which gets an initial state, calls `Advance` on it, and stores what it needs.
    `inputs` and `outputs` are for its own use.
    """
    state_warpgroups = pipeline.count_state_warpgroups(shape, backend.device.cores)

    def kernel(
        given: tuple[Stage, Schedule | None, Inputs], outputs: tuple[ScanResults, Outputs], buffers: _Buffers
    ) -> None:
        (arrays, schedule, inputs), (results, _) = given, outputs
        job = Job(shape, state_warpgroups, schedule, chunks=arrays.solved.k_write.shape[2], reverse=scan.reverse)
        pipeline.run_roles(
            job,
            state=lambda: role(job, functools.partial(_advance, scan, job, results, buffers), inputs, outputs),
            score=None,
            producer=lambda: _producer(job, arrays, results, buffers.ring),
        )

    sizes = arrays._replace(values=pipeline.for_buffers(arrays.values, schedule, backend))
    buffers = next(filter(fits, (_buffers(sizes, wanted, state_warpgroups, depth) for depth in pipeline.DEPTHS)))
    blocks = shape.slices // state_warpgroups
    given = arrays, schedule, inputs
    return launch_in_place(kernel, scan.name, given, (wanted, outputs), buffers, blocks, state_warpgroups + 1, backend)


def scan_from(
    scan: Scan,
    shape: Shape,
    arrays: Stage,
    schedule: Schedule | None,
    wanted: ScanResults,
    ends: pipeline.Ends,
    backend: Backend,
) -> tuple[ScanResults, jax.Array | None]:
    """Runs each span from its initial state."""

    def role(job: Job, advance: Advance, initial: Ref, outputs: tuple[ScanResults, Ref]) -> None:
        _, final = outputs
        state = pipeline.initial_state(job, final if ends.is_in_place else initial, arrays.key_dim)
        pipeline.store_final_state(job, final, advance(state))

    return launch_scan(scan, shape, arrays, schedule, wanted, role, ends.initial, ends.final, backend)
