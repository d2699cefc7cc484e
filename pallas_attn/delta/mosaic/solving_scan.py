"""The delta rule's forward pass on Hopper in one kernel: the scan of `scan.py`, which solves its own chunks.

With a head for every SM, memory bounds the scan, and leaves about half of an SM's instruction slots free. The solve of
`solve.py` needs no more than those, and no array that the scan does not load anyway, apart from the gates. So here one
warpgroup solves each chunk, a step ahead of the state. T and the scales then reach the state warpgroups through shared
memory, and are stored only for a backward pass. The formulas and their paper are in those two files.

The solver's chain of products bounds the speed. So the state warpgroups take over P, which they compute in turns, and
the producer takes over the gates.

    warpgroup   registers   work                                    waits for                   arrives on
    state, 2    184         `scan.outputs`, each for 64 columns     cleared, scored, released   scored, released
    solver      120         the other scales and T                  loaded, values_loaded       cleared
    producer    24          loads, sums the gates, and stores       released                    loaded, values_loaded

One step:

    1. The producer loads the chunk's gates into registers, and waits for a free stage. It starts the loads of q and k,
       and writes the sum of the gates and beta into the stage: `loaded`. The values follow on `values_loaded`.
    2. The solver writes the other scales and T, as `solve.py` does. It needs no values, so it waits for them last, and
       zeroes the padding: `cleared`.
    3. One state warpgroup computes P, and stores it once both have released the previous step: `scored`.
    4. Both run the step of `scan.py`. The one that did not compute P is then ahead, and computes the next.

A ragged batch keeps the two kernels, as its tables would not fit these registers.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_attn.chunked.mosaic import inverse, pipeline
from pallas_attn.chunked.mosaic.decay import zero_padding
from pallas_attn.chunked.mosaic.pipeline import Copy, Job, Shape
from pallas_attn.chunked.mosaic.schedule import Chunk, Gates
from pallas_attn.core.arrays import round_up
from pallas_attn.delta.algebra import Options
from pallas_attn.delta.mosaic import scan, solve
from pallas_attn.delta.mosaic.scan import Advance, Results, Scan, Stage, Step
from pallas_attn.delta.mosaic.solve import Tokens
from pallas_attn.gpu.mosaic import idioms, tma
from pallas_attn.gpu.mosaic.idioms import WIDTH
from pallas_attn.gpu.mosaic.launch import Role, launch, take_roles
from pallas_attn.gpu.refs import Ref

_STATE_WARPGROUPS = 2
_DEPTH = 3  # of the ring: one stage loads, one is solved and one is scanned
_LEAST_BUSY = 0.9  # of the SMs. The solve's own kernel spreads over all of them, however few the heads are.
_LEAST_TOKENS = 2048  # in a row, as nothing hides the solve of its first chunk


def is_faster(shape: Shape, tokens: Tokens, options: Options, is_differentiated: bool) -> bool:
    """Whether to take this kernel in place of the two. One block must hold a head's whole state.

    A solver that also masks documents falls behind the scan, unless the scan stores for a backward pass too.
    """
    _, time, _, key_dim = tokens.k.shape
    blocks = shape.slices // _STATE_WARPGROUPS
    fits_block = key_dim <= 2 * WIDTH and shape.value_dim == _STATE_WARPGROUPS * WIDTH
    fills_gpu = time >= _LEAST_TOKENS and blocks >= _LEAST_BUSY * round_up(blocks, options.backend.device.cores)
    return fits_block and fills_gpu and (is_differentiated or tokens.packing is None)


class _Inputs(NamedTuple):
    tokens: Tokens
    v: Ref
    initial: Ref


class _Outputs(NamedTuple):
    results: Results
    solved: Ref  # a `Solved`, or None unless the call is differentiated
    final: Ref


class _Buffers(NamedTuple):
    scan: scan.Buffers
    gates: Ref  # g and beta
    inverting: Ref
    values_loaded: Ref


def _producer(options: Options, job: Job, inputs: _Inputs, outputs: _Outputs, buffers: _Buffers) -> None:
    ring, arrays = buffers.scan.ring, inputs.tokens

    def store_results(step: jax.Array) -> None:
        stage = ring.at(step)
        pipeline.store_all(pipeline.value_copies(job, step, outputs.results.values, stage.values))
        if outputs.solved is not None:
            Copy(job.of_chunk(outputs.solved.inverse, step), solve.without_zeros(stage.inverse)).store()
            Copy(job.of_chunk(outputs.solved.scales, step), stage.scales).store()

    def load(step: jax.Array, gates: Gates) -> None:
        stage = ring.at(step)
        for copy in (
            *pipeline.token_copies(job, step, arrays.k, stage.k),
            *pipeline.token_copies(job, step, arrays.q, stage.q),
            *pipeline.packing_copies(job, step, arrays.packing, stage.packing),
        ):
            copy.load(ring.barrier(step))
        g, beta = buffers.gates.at[0], buffers.gates.at[1]
        solve.store_gates(gates, g, beta)
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)  # TMA has read the stage's previous results
        for copy in pipeline.value_copies(job, step, inputs.v, stage.values):
            copy.load(buffers.values_loaded.at[ring.slot(step)])
        plgpu.commit_smem()
        solve.start_scales(g, beta, stage.scales)
        plgpu.commit_smem()
        plgpu.barrier_arrive(ring.barrier(step))

    # This is the loop of `pipeline.produce`, but the gates start loading before the wait, which hides their latency.
    @pl.loop(0, job.steps + ring.depth)
    def _(step: jax.Array) -> None:
        chunk = Chunk.of(None, job.row, job.chunk(jnp.minimum(step, job.steps - 1)))
        gates = Gates.load(chunk, job.head, arrays.g, arrays.beta, arrays.packing, options.backend)
        ring.wait_for_release(step - ring.depth)
        pl.when(step >= ring.depth)(lambda: store_results(step - ring.depth))
        pl.when(step < job.steps)(lambda: load(step, gates))


def _solver(options: Options, job: Job, buffers: _Buffers) -> None:
    ring = buffers.scan.ring

    @pl.loop(0, job.steps)
    def _(step: jax.Array) -> None:
        stage = tma.tiled(ring.at(step))
        ring.wait(step)
        if stage.packing is not None:
            zero_padding(stage.packing, stage.q, stage.k)
        lower, _ = solve.lower_triangle(options, stage.q, stage.k, stage.packing, stage.scales)
        inverting = idioms.select_buffers(buffers.inverting, 0)
        lower = inverse.invert_unit_lower(lower, inverting, options.backend, rebuilds_masks=stage.packing is not None)
        solve.stage_inverse(lower, stage.scales, stage.inverse)
        plgpu.barrier_wait(buffers.values_loaded.at[ring.slot(step)])
        if stage.packing is not None:
            zero_padding(stage.packing, *(stage.values.at[n] for n in range(_STATE_WARPGROUPS)))
        plgpu.barrier_arrive(buffers.scan.cleared.at[ring.slot(step)])


def _scoring_in_turns(forward: Scan, buffers: scan.Buffers) -> Scan:
    """The scan with step 3 before each of its steps."""
    ring = buffers.ring

    def score(step: Step) -> None:
        assert forward.scores is not None
        scores = idioms.narrow(forward.scores(step.stage), step.stage.k.dtype)
        ring.wait_for_release(step.index - 1)
        buffers.scores[0] = scores
        plgpu.commit_smem()
        plgpu.barrier_arrive(buffers.scored.at[ring.slot(step.index)])

    def advance(state: jax.Array, step: Step) -> jax.Array:
        has_turn = lax.rem(step.index, _STATE_WARPGROUPS) == lax.axis_index("warpgroup")
        # Whoever waits on a barrier must see each of its phases.
        lax.cond(has_turn, lambda: score(step), lambda: ring.wait_for_release(step.index - 1))
        return forward.step(state, step)

    return forward._replace(step=advance)


def solve_and_scan(
    forward: Scan, shape: Shape, tokens: Tokens, v: jax.Array, wanted: Results, ends: pipeline.Ends, options: Options
) -> _Outputs:
    """What `solve.solve` and `scan.scan_from` give together on whole rows. T and the scales come with checkpoints."""
    solved = solve.results_for(tokens, None, options)._replace(log_decay_chunk=None)

    def kernel(inputs: _Inputs, outputs: _Outputs, buffers: _Buffers) -> None:
        job = Job(shape, _STATE_WARPGROUPS, None, chunks=solved.scales.shape[2], reverse=False)

        def scan_state() -> None:
            state = pipeline.initial_state(job, inputs.initial, round_up(tokens.k.shape[3], WIDTH))
            advance = Advance(_scoring_in_turns(forward, buffers.scan), job, outputs.results, buffers.scan)
            pipeline.store_final_state(job, outputs.final, advance(state))
            buffers.scan.ring.drain(job.steps, 1)

        take_roles(
            Role(scan_state, 184, _STATE_WARPGROUPS),
            Role(functools.partial(_solver, options, job, buffers), 120),
            Role(functools.partial(_producer, options, job, inputs, outputs, buffers), 24),
        )

    sizes = Stage(tokens.q, tokens.k, v, solved.inverse, solved.scales, tokens.packing)
    of_scan = scan.buffers_for(forward, sizes, wanted, _STATE_WARPGROUPS, _DEPTH, solves=True)
    values_loaded = plgpu.Barrier(num_arrivals=_STATE_WARPGROUPS, num_barriers=_DEPTH)
    buffers = _Buffers(of_scan, idioms.vectors(2), inverse.buffers_for(1), values_loaded)
    inputs = _Inputs(tokens, v, ends.initial)
    outputs = _Outputs(wanted, None if wanted.checkpoints is None else solved, ends.final)
    blocks = shape.slices // _STATE_WARPGROUPS
    return launch(kernel, "delta_solved_outputs", inputs, outputs, buffers, blocks, 4, options.backend)
