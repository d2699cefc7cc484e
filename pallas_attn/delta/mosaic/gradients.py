"""The delta rule's gradient kernel on Hopper: dq, dk, dg and dbeta, once the reverse scan has found dV and dS'.

It follows the gradients of `delta/algebra.py` (Yang, Kautz and Hatamizadeh, "Gated Delta Networks",
arXiv:2412.06464). Given V_new and dV, these are the gradients of linear attention, and need neither V nor T:

    d(Q K^T) = scale * (dO V_new^T) * D beta              d(K K^T) = -strict(dV V_new^T) * D beta
    dQ = scale * decay_from_start * dO S^T + d(Q K^T) K
    dK = decay_to_end * beta * V_new dS'^T - decay_from_start * dV S^T + d(Q K^T)^T Q + (d(K K^T) + d(K K^T)^T) K

dg sums the gradients of the log decays, as in `chunked.decay.gate_gradient`. dbeta is `ut_transform.beta_gradient`.

The kernel is close to both the memory bandwidth and the rate of instruction issue. Its blocks are persistent. Each
takes the chunks from one checkpoint to the next with S in shared memory, and recomputes S from chunk to chunk. The
first products all sum over V, which is streamed in slices of 64 columns. One warpgroup does not have the registers for
all their accumulators, so three share them. Both rings, `slices` and `heads`, have `loaded` and `released` barriers.

    warpgroup   sums over V              results      waits for                     arrives on
    pairs       V_new dO^T, V_new dV^T   dg, dbeta    terms_ready                   weights_ready, head_cleared
    queries     dO S^T, sum(S * dS')     dQ, next S   state_ready, weights_ready    terms_ready, state_ready
    keys        dV S^T, V_new dS'^T      dK           state_ready, weights_ready    terms_ready
    producer    loads by TMA, and stores dQ and dK    released                      loaded, state_ready

Each consumer also waits for `loaded` (for packed q and k, `head_cleared`), arrives on `released`, and meets the other
two at `operands_read`. One step of a block is one chunk:

    1. For each slice of V, the producer loads V_new, dV, dO and dS', and S if the chunk has a checkpoint. Each consumer
       adds its two products and releases the slice.
    2. `pairs` masks and decays its sums, and writes the weights d(Q K^T) and d(K K^T) to shared memory.
    3. Meanwhile `queries` and `keys` write their terms of dg to shared memory, and `queries` advances S.
    4. `queries` and `keys` multiply the weights by K and Q, while `pairs` sums dg and dbeta and stores them.
    5. When all three have read q and k, dQ and dK overwrite them, and the producer stores those.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_attn.chunked.mosaic.decay import ChunkMask, Decay, visible, zero_padding
from pallas_attn.chunked.mosaic.pipeline import for_buffers
from pallas_attn.chunked.mosaic.schedule import Chunk, Schedule
from pallas_attn.chunked.packing import CHUNK
from pallas_attn.chunked.ut_transform import beta_gradient
from pallas_attn.core.arrays import ceil_div, sum_groups, unravel
from pallas_attn.core.backend import Backend
from pallas_attn.delta.algebra import Gradients, Options
from pallas_attn.delta.mosaic.scan import checkpoint_index
from pallas_attn.delta.mosaic.solve import Scale
from pallas_attn.gpu.mosaic import idioms, tma
from pallas_attn.gpu.mosaic.idioms import (
    WIDTH,
    block,
    finished,
    load_vector,
    narrow,
    per_column,
    per_row,
    select_buffers,
    spread,
    store_plain,
    transposed,
)
from pallas_attn.gpu.mosaic.launch import Role, fits, launch, share_of, take_roles
from pallas_attn.gpu.mosaic.ring import Ring, ring_of
from pallas_attn.gpu.mosaic.widen import load_as_float32
from pallas_attn.gpu.refs import Index, Ref

# Heads that share q and k add their dq and dk in global memory, which rounds the sum to 16 bits each time. So at most
# this many do, and XLA adds the sums of a larger group in float32.
MOST_SUMMED_HEADS = 4
_CONSUMERS = 3


class Slices(NamedTuple):
    """The arrays that are streamed 64 columns of V at a time, or one stage of them."""

    v_new: Ref
    dv: Ref
    d_out: Ref
    d_states: Ref  # dS'^T: [batch, heads, chunks, V, K]


class Head(NamedTuple):
    """The arrays that are loaded once for each chunk and head, or one stage of them."""

    q: Ref
    k: Ref
    scales: Ref
    packing: Ref


class Arrays(NamedTuple):
    """The kernel's inputs."""

    slices: Slices
    head: Head
    checkpoints: Ref  # S^T: [batch, heads, checkpoints, V, K]
    schedule: Schedule | None


class Results(NamedTuple):
    dq: Ref  # [batch, time, groups, K]
    dk: Ref
    dg: Ref  # [key blocks, batch, time, heads]: each block of K writes a partial sum
    d_beta: Ref


class GateTerms(NamedTuple):
    """The terms of dg that `queries` and `keys` hand to `pairs`. Each is the gradient of a log decay."""

    query_reads: Ref  # of decay_from_start, through Q S
    key_reads: Ref  # of decay_from_start, through K S
    writes: Ref  # of decay_to_end, without its factor beta
    states: Ref  # of decay_chunk, once its 64 entries are summed


class Buffers(NamedTuple):
    slices: Ring[Slices]
    heads: Ring[Head]
    state: Ref  # S^T: [slices, 64, key columns]
    query_weights: Ref  # the gradient of K Q^T
    key_weights: Ref  # the gradient of K K^T
    pair_logs: Ref  # the gradient of log D^T
    gate_terms: Ref  # the `GateTerms` of each slot of `heads`
    # Barriers
    state_ready: Ref  # a slice of S is loaded or recomputed
    head_cleared: Ref  # the padding of q and k is 0
    weights_ready: Ref
    terms_ready: Ref
    operands_read: Ref  # q, k and the weights may be overwritten


class Job(NamedTuple):
    """One step of a block: a chunk of a head, for some columns of K."""

    step: jax.Array
    row: jax.Array
    chunk: jax.Array
    group: jax.Array
    member: jax.Array
    key_block: jax.Array
    head: jax.Array


@dataclasses.dataclass(frozen=True)
class TileScheduler:
    """Which chunks each persistent block takes.

    A work item is the chunks between two checkpoints, for one block of K and one group of `members` heads that share
    q and k. A worker is `members` neighbouring blocks, one for each of those heads. The workers take the items round
    robin in the order of time, so a worker's only short items, those at the end of a sequence, are its last.
    """

    options: Options
    batch: int
    chunks: int
    interval: int  # the chunks from one checkpoint to the next
    groups: int
    members: int
    key_blocks: int
    key_columns: int
    slices: int  # of V

    @property
    def _sequences(self) -> int:
        return self.batch * self.groups * self.key_blocks

    @property
    def _intervals(self) -> int:
        return ceil_div(self.chunks, self.interval)

    @property
    def workers(self) -> int:
        return min(self.options.backend.device.cores // self.members, self._sequences * self._intervals)

    def _worker(self) -> jax.Array:
        return lax.div(lax.axis_index("block"), self.members)

    def _items(self, intervals: Index) -> jax.Array:
        """How many of this worker's items lie in the first intervals."""
        return share_of(intervals * self._sequences, self._worker(), self.workers)

    def steps(self, schedule: Schedule | None) -> jax.Array:
        if schedule is not None:  # It has whole intervals.
            return self._items(lax.div(schedule.chunks_in_use() + (self.interval - 1), self.interval)) * self.interval
        whole = self._items(self.chunks // self.interval)
        return whole * self.interval + (self._items(self._intervals) - whole) * (self.chunks % self.interval)

    def job(self, step: jax.Array) -> Job:
        turn, offset = lax.div(step, self.interval), lax.rem(step, self.interval)
        if short := self.chunks % self.interval:
            whole = self._items(self.chunks // self.interval)
            beyond = step - whole * self.interval
            turn = jnp.where(beyond < 0, turn, whole + lax.div(beyond, short))
            offset = jnp.where(beyond < 0, offset, lax.rem(beyond, short))
        item = self._worker() + turn * self.workers
        interval_index, row, group, key_block = unravel(item, self._intervals, self.batch, self.groups, self.key_blocks)
        member = lax.rem(lax.axis_index("block"), self.members)
        chunk = interval_index * self.interval + offset
        return Job(step, row, chunk, group, member, key_block, group * self.members + member)

    def has_checkpoint(self, schedule: Schedule | None, row: jax.Array, chunk: jax.Array) -> jax.Array:
        """Whether a chunk's state is loaded and so need not be recomputed. It is true past the last chunk too."""
        is_loaded = (lax.rem(chunk, self.interval) == 0) | (chunk == self.chunks)
        if schedule is None:
            return is_loaded
        return is_loaded | (schedule.of_chunk(row, jnp.minimum(chunk, self.chunks - 1)).first_chunk == chunk)


# The three consumers. `_pairs`, `_queries` and `_keys` each run one step.


def _slice_step(scheduler: TileScheduler, job: Job, index: int) -> jax.Array:
    return job.step * scheduler.slices + index


def _wait_for_state(buffers: Buffers, index: int) -> Ref:
    plgpu.barrier_wait(buffers.state_ready.at[index])
    return select_buffers(buffers.state, index)


def _sum_over_values(
    scheduler: TileScheduler,
    buffers: Buffers,
    job: Job,
    operands: Callable[[Slices, int], list[tuple[Ref, Ref]]],
    *columns: int,
) -> list[jax.Array]:
    """Sums products over the slices of V. `operands` gives a slice's (left, right) pair for each accumulator."""

    def when_loaded(index: int) -> list[tuple[Ref, Ref]]:
        step = _slice_step(scheduler, job, index)
        pairs = operands(buffers.slices.operand(step), index)
        buffers.slices.wait(step)
        return pairs

    # With no wait between their creation and their first wgmma, the accumulators need not be zeroed.
    first = when_loaded(0)

    def body(*accumulators: Ref) -> list[jax.Array]:
        for index in range(scheduler.slices):
            pairs = when_loaded(index) if index else first
            for accumulator, (left, right) in zip(accumulators, pairs, strict=True):
                plgpu.wgmma(accumulator, left, right)
            plgpu.wgmma_wait(0)
            buffers.slices.release(_slice_step(scheduler, job, index))
        return [finished(accumulator) for accumulator in accumulators]

    return idioms.with_accumulators(body, *columns)


def _wait_for_head(buffers: Buffers, job: Job) -> None:
    ready = buffers.heads.loaded if buffers.heads.slots.packing is None else buffers.head_cleared
    plgpu.barrier_wait(ready.at[buffers.heads.slot(job.step)])


def _gate_terms(buffers: Buffers, job: Job) -> GateTerms:
    vectors = buffers.gate_terms.at[buffers.heads.slot(job.step)]
    return GateTerms(*(vectors.at[index] for index in range(len(GateTerms._fields))))


def _release_head(buffers: Buffers, job: Job) -> None:
    plgpu.commit_smem()
    buffers.heads.release(job.step)


def _times_key_norm(scheduler: TileScheduler, scales: Ref, vector: jax.Array) -> jax.Array:
    return vector * load_vector(scales.at[Scale.KEY_NORM]) if scheduler.options.l2norm else vector


def _of_real(packing: Ref | None, vector: jax.Array) -> jax.Array:
    return vector if packing is None else jnp.where(load_vector(packing.at[ChunkMask.REAL]) > 0, vector, 0.0)


def _strictly_lower_ones() -> jax.Array:
    """The matrix with ones below its diagonal.

    It is built from blocks of 16 x 16, which takes half the instructions of a comparison for each entry.
    """
    ones_where = functools.partial(idioms.ones_where, dtype=jnp.bfloat16)
    (row, column), warp = idioms.indices(16), idioms.fresh_warps(16)
    on_diagonal = ones_where(row & 15 > column)
    return jnp.concatenate([on_diagonal * ones_where(warp == n) + ones_where(warp > n) for n in range(CHUNK // 16)], 1)


def _pairs(scheduler: TileScheduler, arrays: Arrays, results: Results, buffers: Buffers, job: Job) -> None:
    """The weights, dg and dbeta. Tiles are transposed here: the writing token j is the row, the reader i the column."""
    q, k, scales, packing = buffers.heads.operand(job.step)
    if packing is not None:
        buffers.heads.wait(job.step)
        zero_padding(packing, q, k)
        plgpu.barrier_arrive(buffers.head_cleared.at[buffers.heads.slot(job.step)])

    def products(stage: Slices, index: int) -> list[tuple[Ref, Ref]]:
        # V_new dO^T and V_new dV^T
        return [(stage.v_new, transposed(stage.d_out)), (stage.v_new, transposed(stage.dv))]

    by_query, by_key = _sum_over_values(scheduler, buffers, job, products, CHUNK, CHUNK)
    dv_dot_v_new = idioms.diagonal(by_key) / scheduler.key_blocks
    if packing is None:
        buffers.heads.wait(job.step)

    query_scale: jax.Array | float = scheduler.options.scale
    key_scale: jax.Array | float = -1.0
    if scheduler.options.l2norm:
        query_scale *= per_column(scales.at[Scale.QUERY_NORM])
        key_scale *= per_column(scales.at[Scale.KEY_NORM])
    decay = Decay(scales.at[Scale.LOG2_DECAY], packing).between(readers_in_rows=False)
    by_query = jnp.where(visible(packing, readers_in_rows=False), by_query * query_scale * decay, 0.0)
    by_key = jnp.where(visible(packing, readers_in_rows=False, strictly=True), by_key * key_scale * decay, 0.0)
    row_scale = spread(_times_key_norm(scheduler, scales, load_vector(scales.at[Scale.BETA])))
    # The other consumers must have read the previous step's weights.
    pl.when(job.step > 0)(lambda: plgpu.barrier_wait(buffers.operands_read))
    buffers.query_weights[0] = narrow(by_query * row_scale, k.dtype)
    buffers.key_weights[0] = narrow(by_key * row_scale, k.dtype)
    plgpu.commit_smem()
    plgpu.barrier_arrive(buffers.weights_ready)

    # dlog(D^T) / beta = by_query * (K Q^T) + by_key * (K K^T)
    by_pair = by_query * idioms.product(k, transposed(q))
    by_pair += by_key * idioms.product(k, transposed(k))
    plgpu.barrier_wait(buffers.terms_ready)
    plgpu.barrier_arrive(buffers.operands_read)
    by_write = _times_key_norm(scheduler, scales, by_pair.sum(1))
    pair_logs = select_buffers(buffers.pair_logs, 0)
    pair_logs[...] = (by_pair * row_scale).astype(jnp.bfloat16)
    plgpu.commit_smem()
    # `chunked.decay.gate_gradient`, with t in rows. This product sums dlog(D^T) over j < t, and nothing cancels.
    before = idioms.product(_strictly_lower_ones(), pair_logs)
    terms = _gate_terms(buffers, job)
    from_t_on = before + (per_column(terms.query_reads) + per_column(terms.key_reads))
    before_t = per_column(terms.writes) * per_column(scales.at[Scale.BETA])
    dg = jnp.where(idioms.triangle(operator.le), from_t_on, before_t).sum(1) + per_column(terms.states).sum(1)
    d_beta = beta_gradient(load_vector(scales.at[Scale.BETA]), dv_dot_v_new, by_write + load_vector(terms.writes))
    chunk = Chunk.at(arrays.schedule, job.row, job.chunk)
    for result, gradient in (results.dg, dg), (results.d_beta, d_beta):
        chunk.store(result.at[job.key_block], job.head, _of_real(packing, gradient), scheduler.options.backend)
    _release_head(buffers, job)


def _hand_over(
    scheduler: TileScheduler, buffers: Buffers, job: Job, gradient: jax.Array, x: Ref, scales: Ref, norm: Scale
) -> None:
    """Writes dq or dk over `x`, which is q or k in shared memory, for the producer to store."""
    if scheduler.options.l2norm:
        # l2norm's gradient removes the component along x. `gradient` already includes the factor 1 / |x|.
        tile = load_as_float32(x, scheduler.options.backend)
        along = (gradient * tile).sum(1) * jnp.square(load_vector(scales.at[norm]))
        gradient -= spread(along, gradient.shape[1]) * tile
    plgpu.barrier_arrive(buffers.operands_read)
    rounded = gradient.astype(x.dtype)
    plgpu.barrier_wait(buffers.operands_read)
    x[...] = rounded
    _release_head(buffers, job)


def _advance_state(buffers: Buffers, head: Head, v_new: dict[int, jax.Array], backend: Backend) -> None:
    """Recomputes some slices of S for the next chunk, in place. `v_new` has V_new^T for each."""
    dtype = head.k.dtype
    write = per_column(head.scales.at[Scale.WRITE]).astype(dtype)
    written = {index: tile * write for index, tile in v_new.items()}
    decay_chunk = head.scales[Scale.DECAY_CHUNK, 0]
    for index, left in written.items():
        for strip in range(head.k.shape[1] // WIDTH):
            state = buffers.state.at[index, :, block(strip)]
            decayed = load_as_float32(state, backend) * decay_chunk
            # S' = decay_chunk * S + K^T (decay_to_end * beta * V_new)
            state[...] = idioms.add_products(decayed, (left, head.k.at[:, block(strip)])).astype(dtype)
    plgpu.commit_smem()
    for index in written:
        plgpu.barrier_arrive(buffers.state_ready.at[index])


def _queries(scheduler: TileScheduler, arrays: Arrays, results: Results, buffers: Buffers, job: Job) -> None:
    """dQ and the next S. It reads as many slices as the ring holds, and advances those while the next ones load."""
    ring = buffers.slices
    columns = scheduler.key_columns
    head = buffers.heads.operand(job.step)
    advances = ~scheduler.has_checkpoint(arrays.schedule, job.row, job.chunk + 1)

    def read_slices(indices: range, dq: Ref, state_products: Ref) -> tuple[dict[int, jax.Array], jax.Array]:
        v_new = {}
        for index in indices:
            step = _slice_step(scheduler, job, index)
            stage = ring.operand(step)
            state = _wait_for_state(buffers, index)
            ring.wait(step)
            # dO S^T, and S^T dS' for its trace
            plgpu.wgmma(dq, stage.d_out, state)
            plgpu.wgmma(state_products, state, transposed(stage.d_states))
            v_new[index] = plgpu.load(transposed(stage.v_new), layout=idioms.TILE)
            plgpu.commit_smem()
            plgpu.wgmma_wait(0)
            ring.release(step)
        return v_new, idioms.diagonal(finished(state_products))

    def advance(v_new: dict[int, jax.Array]) -> None:
        for index in v_new:  # `keys` must be done with the old state too
            ring.wait_for_release(_slice_step(scheduler, job, index))
        pl.when(advances)(lambda: _advance_state(buffers, head, v_new, scheduler.options.backend))

    def read_all(dq: Ref) -> tuple[jax.Array, jax.Array, dict[int, jax.Array]]:
        traces = []
        for first in range(0, scheduler.slices, ring.depth):
            indices = range(first, min(first + ring.depth, scheduler.slices))
            v_new, trace = idioms.with_accumulators(functools.partial(read_slices, indices, dq), WIDTH)
            traces.append(trace)
            if first == 0:
                _wait_for_head(buffers, job)
            if indices.stop < scheduler.slices:
                advance(v_new)
        return finished(dq), functools.reduce(jnp.add, traces), v_new

    dq, trace, last_v_new = idioms.with_accumulators(read_all, columns)
    q, k, scales, packing = head
    dq *= per_row(scales.at[Scale.READ_QUERY], columns)
    if packing is not None:
        dq = jnp.where(per_row(packing.at[ChunkMask.REAL], columns) > 0, dq, 0.0)  # dO may be NaN at padding
    terms = _gate_terms(buffers, job)
    store_plain(terms.query_reads, (dq * load_as_float32(q, scheduler.options.backend)).sum(1))
    store_plain(terms.states, trace * scales[Scale.DECAY_CHUNK, 0])
    plgpu.barrier_arrive(buffers.terms_ready)
    advance(last_v_new)  # while `pairs` builds the weights
    plgpu.barrier_wait(buffers.weights_ready)
    # dQ += d(Q K^T) K
    dq = idioms.add_products(dq, (transposed(select_buffers(buffers.query_weights, 0)), k))
    _hand_over(scheduler, buffers, job, dq, q, scales, Scale.QUERY_NORM)


def _keys(scheduler: TileScheduler, arrays: Arrays, results: Results, buffers: Buffers, job: Job) -> None:
    """dK."""
    columns = scheduler.key_columns

    def products(stage: Slices, index: int) -> list[tuple[Ref, Ref]]:
        # dV S^T and V_new dS'^T
        return [(stage.dv, _wait_for_state(buffers, index)), (stage.v_new, stage.d_states)]

    read, written = _sum_over_values(scheduler, buffers, job, products, columns, columns)
    _wait_for_head(buffers, job)
    q, k, scales, packing = buffers.heads.operand(job.step)
    keys = load_as_float32(k, scheduler.options.backend)
    read_scale = -load_vector(scales.at[Scale.READ_KEY])
    write_scale = _times_key_norm(scheduler, scales, Decay(scales.at[Scale.LOG2_DECAY], packing).decay_to_end())
    terms = _gate_terms(buffers, job)
    # Past a sequence's end, dV is another sequence's.
    store_plain(terms.key_reads, _of_real(packing, (read * keys).sum(1) * read_scale))
    store_plain(terms.writes, (written * keys).sum(1) * write_scale)
    plgpu.barrier_arrive(buffers.terms_ready)
    dk = read * spread(read_scale, columns) + written * per_row(scales.at[Scale.WRITE], columns)
    plgpu.barrier_wait(buffers.weights_ready)
    query_weights, key_weights = select_buffers((buffers.query_weights, buffers.key_weights), 0)
    # dK += d(K Q^T) Q + (d(K K^T) + d(K K^T)^T) K
    dk = idioms.add_products(dk, (query_weights, q), (key_weights, k), (transposed(key_weights), k))
    _hand_over(scheduler, buffers, job, dk, k, scales, Scale.KEY_NORM)


# The producer


def _checkpoint(scheduler: TileScheduler, arrays: Arrays, job: Job) -> Ref:
    sequence = 0 if arrays.schedule is None else arrays.schedule.of_chunk(job.row, job.chunk).number
    return arrays.checkpoints.at[job.row, job.head, checkpoint_index(job.chunk, scheduler.interval, sequence)]


def _load_slice(scheduler: TileScheduler, arrays: Arrays, buffers: Buffers, job: Job, index: int) -> None:
    ring = buffers.slices
    step = job.step * scheduler.slices + index
    stage = ring.at(step)
    keys = block(job.key_block, scheduler.key_columns)
    chunk = Chunk.at(arrays.schedule, job.row, job.chunk)
    # The ring has no more stages than S has slices, so after this wait the previous chunk is done with this slice of S.
    ring.wait_for_release(step - ring.depth)

    @pl.when(scheduler.has_checkpoint(arrays.schedule, job.row, job.chunk))
    def _() -> None:
        checkpoint = _checkpoint(scheduler, arrays, job).at[block(index), keys]
        plgpu.copy_gmem_to_smem(checkpoint, buffers.state.at[index], buffers.state_ready.at[index])

    slices = arrays.slices
    chunk.unpacked.tile(slices.v_new, job.head, index * WIDTH).load(stage.v_new, ring.barrier(step))
    for tokens, buffer in (slices.dv, stage.dv), (slices.d_out, stage.d_out):
        chunk.tile(tokens, job.head, index * WIDTH).load(buffer, ring.barrier(step))
    d_state = slices.d_states.at[job.row, job.head, job.chunk, block(index), keys]
    plgpu.copy_gmem_to_smem(d_state, stage.d_states, ring.barrier(step))


def _load_head(scheduler: TileScheduler, arrays: Arrays, buffers: Buffers, job: Job) -> None:
    head = arrays.head
    stage = buffers.heads.at(job.step)
    loaded = buffers.heads.barrier(job.step)
    chunk = Chunk.at(arrays.schedule, job.row, job.chunk)
    key_head = lax.div(job.group, scheduler.groups // head.k.shape[2])
    for tokens, buffer in (head.q, stage.q), (head.k, stage.k):
        chunk.tile(tokens, key_head, job.key_block * scheduler.key_columns).load(buffer, loaded)
    plgpu.copy_gmem_to_smem(head.scales.at[job.row, job.head, job.chunk], stage.scales, loaded)
    if head.packing is not None:
        plgpu.copy_gmem_to_smem(head.packing.at[job.row, job.chunk], stage.packing, loaded)


def _store_gradients(
    scheduler: TileScheduler, arrays: Arrays, results: Results, buffers: Buffers, semaphores: Ref, job: Job
) -> None:
    """A group's first block stores its dq and dk, and the others add theirs by TMA.

    Semaphores fix the order of the additions, so every run gives the same bits. In a group of two, the blocks go first
    in alternate steps. Then neither runs ahead, and the q, k and sums that they share stay in L2. In a larger group,
    such a rotation would cost more in waiting than it saves, and so would a limit on the first block's lead.

    A block waits only for its own group, so no wait hangs if all blocks get an SM. `TileScheduler.workers` launches no
    more blocks than the GPU has SMs. If the process gets fewer, as under MPS, two are enough as long as blocks start in
    the order of the grid, which NVIDIA's GPUs do but CUDA does not promise. Launching pairs as clusters would promise
    it for them, but makes this kernel 5% to 8% slower.
    """
    stage = buffers.heads.at(job.step)
    members = scheduler.members
    chunk = Chunk.at(arrays.schedule, job.row, job.chunk)

    def store(reduction: tma.Reduction) -> None:
        for result, buffer in (results.dq, stage.q), (results.dk, stage.k):
            chunk.tile(result, job.group, job.key_block * scheduler.key_columns).store(buffer, reduction)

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


def _producer(scheduler: TileScheduler, arrays: Arrays, results: Results, buffers: Buffers) -> None:
    steps = scheduler.steps(arrays.schedule)
    semaphores = None
    if scheduler.members > 1:
        semaphores = pl.get_global(plgpu.SemaphoreType.REGULAR((scheduler.workers * scheduler.members,)))

    def load_slices(step: jax.Array, indices: range) -> None:
        @pl.when(step < steps)
        def _() -> None:
            job = scheduler.job(step)
            for index in indices:
                _load_slice(scheduler, arrays, buffers, job, index)

    # A step's dq and dk are stored only when their stage is needed again. If they were stored sooner, the wait for the
    # group's other blocks would delay the loads of the next step's slices.
    lag = buffers.heads.depth

    @pl.loop(0, steps + lag)
    def _(step: jax.Array) -> None:
        load_slices(step, range(buffers.slices.depth))
        pl.when(step >= lag)(
            lambda: _store_gradients(scheduler, arrays, results, buffers, semaphores, scheduler.job(step - lag))
        )
        pl.when(step < steps)(lambda: _load_head(scheduler, arrays, buffers, scheduler.job(step)))
        load_slices(step, range(buffers.slices.depth, scheduler.slices))

    buffers.slices.drain(steps * scheduler.slices, buffers.slices.depth)


# The launch


def _kernel(scheduler: TileScheduler, arrays: Arrays, results: Results, buffers: Buffers) -> None:
    def run(consumer: Callable[[TileScheduler, Arrays, Results, Buffers, Job], None]) -> None:
        @pl.loop(0, scheduler.steps(arrays.schedule))
        def _(step: jax.Array) -> None:
            consumer(scheduler, arrays, results, tma.tiled(buffers), scheduler.job(step))

    def run_pairs() -> None:
        run(_pairs)
        # `_pairs` waits one step late, so the last phase is left. A ragged batch may leave a block with no step at all.
        pl.when(scheduler.steps(arrays.schedule) > 0)(lambda: plgpu.barrier_wait(buffers.operands_read))

    # With 64 columns of K, the accumulators of `queries` and `keys` are half as wide, and those of `pairs` are not.
    is_narrow = scheduler.key_columns == WIDTH
    take_roles(
        Role(run_pairs, registers=184 if is_narrow else 152),
        Role(functools.partial(run, _queries), registers=152 if is_narrow else 168),
        Role(functools.partial(run, _keys), registers=136 if is_narrow else 160),
        Role(functools.partial(_producer, scheduler, arrays, results, buffers), registers=40 if is_narrow else 32),
    )


def _buffers(arrays: Arrays, scheduler: TileScheduler, head_depth: int) -> Buffers:
    columns = scheduler.key_columns
    k, dv = for_buffers((arrays.head.k, arrays.slices.dv), arrays.schedule, scheduler.options.backend)
    depth = min(scheduler.slices, 2)
    values = tma.buffer_for(dv, depth, CHUNK, WIDTH)
    slices = Slices(values, values, values, d_states=idioms.tiles((depth, WIDTH, columns), k.dtype))
    tokens = tma.buffer_for(k, head_depth, CHUNK, columns)
    packing = None if arrays.head.packing is None else idioms.vectors(head_depth, len(ChunkMask))
    head = Head(tokens, tokens, idioms.vectors(head_depth, arrays.head.scales.shape[3]), packing)
    head_copies = 2 * tma.arrivals(k, CHUNK, columns) + 1 + (packing is not None)
    weights = idioms.tiles((1, CHUNK, CHUNK), k.dtype)
    return Buffers(
        slices=ring_of(slices, copies=len(Slices._fields), consumers=_CONSUMERS),
        heads=ring_of(head, copies=head_copies, consumers=_CONSUMERS),
        state=idioms.tiles((scheduler.slices, WIDTH, columns), k.dtype),
        query_weights=weights,
        key_weights=weights,
        pair_logs=idioms.tiles((1, CHUNK, CHUNK), jnp.bfloat16),  # float16 could not hold a strong decay
        gate_terms=idioms.vectors(head_depth, len(GateTerms._fields)),
        state_ready=plgpu.Barrier(num_barriers=scheduler.slices),
        head_cleared=plgpu.Barrier(num_barriers=head_depth),
        weights_ready=plgpu.Barrier(),
        terms_ready=plgpu.Barrier(num_arrivals=2),
        operands_read=plgpu.Barrier(num_arrivals=_CONSUMERS),
    )


def key_columns(key_dim: int) -> int:
    """How many columns of K one job takes. `key_dim` is a multiple of 64."""
    return 2 * WIDTH if key_dim % (2 * WIDTH) == 0 else WIDTH


def gradients(arrays: Arrays, checkpoint_interval: int, options: Options) -> Gradients:
    """Launches the kernel."""
    k = arrays.head.k
    batch, time, key_heads, _ = k.shape
    _, heads, chunks, value_dim, key_dim = arrays.slices.d_states.shape
    # The interpreter has neither semaphores nor TMA's sums.
    most = 1 if options.backend.interpret else min(MOST_SUMMED_HEADS, options.backend.device.cores)
    members = max(count for count in range(1, most + 1) if heads // key_heads % count == 0)
    columns = key_columns(key_dim)
    scheduler = TileScheduler(
        options,
        batch,
        chunks,
        interval=checkpoint_interval,
        groups=heads // members,
        members=members,
        key_blocks=key_dim // columns,
        key_columns=columns,
        slices=value_dim // WIDTH,
    )
    tokens = jax.ShapeDtypeStruct((batch, time, scheduler.groups, k.shape[3]), k.dtype)
    gates = jax.ShapeDtypeStruct((scheduler.key_blocks, batch, time, heads), jnp.float32)
    buffers = next(filter(fits, (_buffers(arrays, scheduler, head_depth) for head_depth in (2, 1))))

    def run(arrays: Arrays) -> Results:
        kernel = functools.partial(_kernel, scheduler)
        wanted = Results(tokens, tokens, gates, gates)
        blocks = scheduler.workers * members
        return launch(kernel, "delta_gradients", arrays, wanted, buffers, blocks, _CONSUMERS + 1, options.backend)

    # Under Pallas's own `vmap`, the examples would share one set of semaphores.
    results = (run if members == 1 else jax.custom_batching.sequential_vmap(run))(arrays)
    dq, dk = sum_groups(results.dq, key_heads), sum_groups(results.dk, key_heads)
    return Gradients(dq, dk, results.dg.sum(0), results.d_beta.sum(0))
