"""The gradient kernel's producer, which loads every operand, and stores dq and dk summed over a group of heads."""

import jax
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_attn.chunked.packing import CHUNK
from pallas_attn.delta.mosaic import checkpoints
from pallas_attn.delta.mosaic.gradients.schedule import Arrays, Buffers, Job, Results, Schedule
from pallas_attn.gpu.mosaic import tma
from pallas_attn.gpu.mosaic.idioms import WIDTH, block
from pallas_attn.gpu.refs import Ref


def _checkpoint(schedule: Schedule, arrays: Arrays, job: Job) -> Ref:
    document = 0 if arrays.documents is None else arrays.documents[job.row, job.chunk]
    return arrays.checkpoints.at[job.row, job.head, checkpoints.index_of(job.chunk, schedule.interval, document)]


def _load_slice(schedule: Schedule, arrays: Arrays, buffers: Buffers, job: Job, index: int) -> None:
    ring = buffers.slices
    step = job.step * schedule.slices + index
    stage = ring.at(step)
    keys = block(job.key_block, schedule.key_columns)
    # This also shows that the last chunk is done with this slice of the state, as the ring is no deeper than it.
    ring.wait_for_release(step - ring.depth)

    @pl.when(schedule.has_checkpoint(arrays.documents, job.row, job.chunk))
    def _() -> None:
        checkpoint = _checkpoint(schedule, arrays, job).at[block(index), keys]
        plgpu.copy_gmem_to_smem(checkpoint, buffers.state.at[index], buffers.state_ready.at[index])

    slices = arrays.slices
    for tokens, buffer in (slices.v_new, stage.v_new), (slices.dv, stage.dv), (slices.d_out, stage.d_out):
        tma.Tile(tokens, job.row, job.chunk * CHUNK, job.head, index * WIDTH).load(buffer, ring.barrier(step))
    d_state = slices.d_states.at[job.row, job.head, job.chunk, block(index), keys]
    plgpu.copy_gmem_to_smem(d_state, stage.d_states, ring.barrier(step))


def _load_head(schedule: Schedule, arrays: Arrays, buffers: Buffers, job: Job) -> None:
    head = arrays.head
    stage = buffers.heads.at(job.step)
    loaded = buffers.heads.barrier(job.step)
    key_head = lax.div(job.group, schedule.groups // head.k.shape[2])
    for tokens, buffer in (head.q, stage.q), (head.k, stage.k):
        tile = tma.Tile(tokens, job.row, job.chunk * CHUNK, key_head, job.key_block * schedule.key_columns)
        tile.load(buffer, loaded)
    plgpu.copy_gmem_to_smem(head.scales.at[job.row, job.head, job.chunk], stage.scales, loaded)
    if head.packing is not None:
        plgpu.copy_gmem_to_smem(head.packing.at[job.row, job.chunk], stage.packing, loaded)


def _store_gradients(schedule: Schedule, results: Results, buffers: Buffers, semaphores: Ref, job: Job) -> None:
    """A group's first block stores its dq and dk, and the others add theirs by TMA.

    A semaphore hands the turn on, so the order of the sum and its bits are fixed. Two blocks swap places with each
    step, so that neither runs ahead and what they share stays in L2. More would spend the step waiting for each other.
    """
    stage = buffers.heads.at(job.step)
    members = schedule.members

    def store(reduction: tma.Reduction) -> None:
        for result, buffer in (results.dq, stage.q), (results.dk, stage.k):
            tile = tma.Tile(result, job.row, job.chunk * CHUNK, job.group, job.key_block * schedule.key_columns)
            tile.store(buffer, reduction)

    buffers.heads.wait_for_release(job.step)
    if members == 1:
        store(None)
    else:
        own = lax.axis_index("block")
        turn = lax.rem(job.member + job.step, 2) if members == 2 else job.member

        def add() -> None:
            plgpu.semaphore_wait(semaphores.at[own], memory_scope="gpu")
            store("add")

        lax.cond(turn == 0, lambda: store(None), add)

        @pl.when(turn < members - 1)
        def _() -> None:
            plgpu.wait_smem_to_gmem(0)
            following = own - job.member + lax.rem(job.member + 1, members)
            plgpu.semaphore_signal(semaphores.at[following], memory_scope="gpu")

    plgpu.wait_smem_to_gmem(0, wait_read_only=True)


def produce(schedule: Schedule, arrays: Arrays, results: Results, buffers: Buffers) -> None:
    steps = schedule.steps()
    semaphores = None
    if schedule.members > 1:
        semaphores = pl.get_global(plgpu.SemaphoreType.REGULAR((schedule.workers * schedule.members,)))

    def load_slices(step: jax.Array, indices: range) -> None:
        @pl.when(step < steps)
        def _() -> None:
            job = schedule.job(step)
            for index in indices:
                _load_slice(schedule, arrays, buffers, job, index)

    # A step's dq and dk leave only when the slot of their head is needed again. Any sooner, and the wait for the
    # group's other blocks would hold up the next step's slices.
    lag = buffers.heads.depth

    @pl.loop(0, steps + lag)
    def _(step: jax.Array) -> None:
        load_slices(step, range(buffers.slices.depth))
        pl.when(step >= lag)(lambda: _store_gradients(schedule, results, buffers, semaphores, schedule.job(step - lag)))
        pl.when(step < steps)(lambda: _load_head(schedule, arrays, buffers, schedule.job(step)))
        load_slices(step, range(buffers.slices.depth, schedule.slices))

    buffers.slices.drain(steps * schedule.slices, buffers.slices.depth)
