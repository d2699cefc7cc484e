"""The backward kernels on Hopper: one for dQ, and one for dK and dV.

Both recompute P from the lse, as in FlashAttention-2 (Dao, arXiv:2307.08691):

    S = Q K^T        P = exp(S - lse)        dP = dO V^T        dS = P (dP - delta)
    dQ = dS K        dK = dS^T Q             dV = P^T dO

Computing S and dP twice makes seven products, where one kernel that adds dQ by atomics would need five. In return each
gradient is summed by one block, and has the same bits on every run. The tensor cores bound both kernels' speed. A
consumer's products depend on each other, so it is mostly the other consumer that hides its elementwise work.

    warpgroup      in the dQ kernel                            in the dK/dV kernel
    consumers, 2   64 queries each, with Q and dO resident     64 keys each, with K and V resident
                   and dQ in 232 registers                     and both dK and dV in 240 registers
    producer       streams K and V, in 40 registers            streams Q, dO, lse and delta, in 24 registers

    barrier           who arrives                                         who waits
    ring.loaded       the producer's copies of one streamed array         the consumers
    ring.released     each consumer, after its last product on the slot   the producer
    resident_loaded   a consumer's copies of its resident tokens          that consumer

The dQ kernel starts a job by computing delta = dO . O - dlse, while its resident tokens load. It ends the job by
correcting dQ for a mean in the keys, as `pivot.py` explains. One step in between:

    1. Wait for K and V. Start S = Q K^T, and then dP = dO V^T.
    2. Wait for S. While dP runs, mask S and compute P.
    3. Wait for dP, release V, and compute dS.
    4. Start dQ += dS K. While it runs, add up the rows of dS and find their largest entries.
    5. Wait for dQ, and release K.

The dK/dV kernel holds S, P, dP and dS transposed. P^T and dS^T are then left operands, which wgmma reads straight from
registers. One step:

    1. Wait for Q, and run S^T = K Q^T.
    2. Wait for the lse and delta. Mask S^T and compute P^T.
    3. Wait for dO. Start dP^T = V dO^T, and then dV += P^T dO.
    4. Wait for dP^T. While dV runs, compute dS^T.
    5. Run dK += dS^T Q, and release the three slots.

`pipeline.py` has the producer and the buffers. Heads too wide for this kernel's registers take `wide_keys.py`.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_attn.core.arrays import Tree, chunked, round_up, shape_of
from pallas_attn.core.backend import Backend
from pallas_attn.gpu.mosaic import idioms, tma
from pallas_attn.gpu.mosaic.gather import any_column, gather_rows
from pallas_attn.gpu.mosaic.idioms import PER_ROW, WIDTH
from pallas_attn.gpu.mosaic.launch import Role, fits, launch, take_roles
from pallas_attn.gpu.refs import Ref
from pallas_attn.softmax import pivot
from pallas_attn.softmax.algebra import Logits, Options, delta_of, in_float32, rounded, score_gradients, spread
from pallas_attn.softmax.mosaic import panels, pipeline, wide_heads, wide_keys
from pallas_attn.softmax.mosaic.pipeline import (
    DELTA,
    LSE,
    Buffers,
    Consumer,
    Job,
    TiledWork,
    statistic,
    wait_for_tile,
)
from pallas_attn.softmax.mosaic.scheduler import TileScheduler, count_blocks, schedule_tiles
from pallas_attn.softmax.pivot import PivotState, RowSums
from pallas_attn.softmax.work import DeltaInputs, QueryGradients, Work

Results = TypeVar("Results")

# The most columns of dK and dV together that fit a warpgroup's registers. A soft cap also needs room for its slope.
_WIDEST_SUMS = 320
_WIDEST_SUMS_WITH_CAP = 256
# The fewest queries that a head split may stream. Below that, summing the splits costs more than they save.
_SMALLEST_HEAD_SPLIT = 1024


# The dQ kernel


def _is_narrow(work: Work) -> bool:
    """Whether the elementwise work takes longer than the products."""
    return max(work.head_dims) <= WIDTH


def _beside_wgmma(job: Job, update: Callable[[Tree], Tree], values: Tree) -> Tree:
    """`update(values)`, computed after the wgmmas before it have started and before the next wait for them.

    Within one basic block, ptxas would put its instructions between those wgmmas or after the wait, and the tensor
    cores would idle meanwhile. So it stands in a branch that is always taken.
    """
    return lax.cond(lax.optimization_barrier(job.row) >= 0, update, lambda values: values, values)


def _compute_delta(consumer: Consumer, given: DeltaInputs, d_lse: jax.Array, backend: Backend) -> jax.Array:
    """Reads straight into registers, as shared memory has no room for O and its remainder.

    The wait for the resident tokens stands between the loads and their use, so that all are in flight together.
    """
    job = consumer.job
    matrices = [array.at[job.row, :, job.head] for array in (given.out, given.remainder, job.work.resident.do_or_v)]
    dim = given.out.shape[3]
    delta = -d_lse
    for first in range(0, dim, pipeline.WIDEST_SUM):
        parts = (matrix.at[:, first : min(first + pipeline.WIDEST_SUM, dim)] for matrix in matrices)
        tiles = [gather_rows(part, consumer.token_indices(), backend, in_order=False) for part in parts]
        if first == 0:
            consumer.wait_for_resident()
        out, remainder, d_out = lax.optimization_barrier(tiles)
        delta = delta_of(in_float32(out, remainder), d_out, -delta)
    # The dO of padding may be NaN.
    return jnp.where(consumer.visible.start < consumer.visible.stop, delta, -d_lse)


def _largest_with_column(d_scores: jax.Array) -> jax.Array:
    """Each row's largest magnitude, roughly, with that entry's column as in `pivot.with_column`.

    The strips of 8 columns are reduced first, as 16-bit integers, so that each instruction takes two entries. An
    entry's sign is cleared, and its four lowest bits are replaced by the index of its strip.
    """
    bits = lax.bitcast_convert_type(d_scores, jnp.int16)
    magnitude, strip_index = jnp.int16(0x7FF0), jnp.int16(0xF)
    strips = [bits[:, 8 * strip : 8 * strip + 8] & magnitude | jnp.int16(strip) for strip in range(bits.shape[1] // 8)]
    largest = functools.reduce(jnp.maximum, strips)
    _, column_in_strip = idioms.indices(8)
    columns = 8 * (largest & strip_index).astype(jnp.int32) + column_in_strip
    values = lax.bitcast_convert_type(largest & magnitude, d_scores.dtype).astype(jnp.float32)
    return pivot.with_column(values, columns).max(1)


def _add_to_dq(
    options: Options,
    consumer: Consumer,
    statistics: tuple[jax.Array, jax.Array, jax.Array | None],
    step: jax.Array,
    carry: tuple[jax.Array, PivotState],
) -> tuple[jax.Array, PivotState]:
    """One step: adds the terms of one tile of keys. `statistics` holds the lse, delta and the loss scale."""
    job = consumer.job
    logits = options.logits
    rings = job.buffers.rings
    lse, delta, loss_scale = statistics
    dq, pivots = carry
    interpret = options.backend.interpret
    q, d_out = consumer.resident()
    k = wait_for_tile(rings.q_or_k, step)
    v = wait_for_tile(rings.do_or_v, step)
    # Wide heads leave V one slot. With dP first, the producer can refill it sooner.
    dp_first = max(job.work.head_dims) > 2 * WIDTH

    def compute_d_scores(products: Ref, d_weights: Ref) -> tuple[jax.Array, RowSums | None]:
        if dp_first:
            # dP = dO V^T
            panels.add_transposed_product(d_weights, d_out, v)
            # S = Q K^T
            pending = panels.add_transposed_product(products, q, k)
            d_weights = idioms.finished(d_weights, pending)
            rings.do_or_v.release(step)
            pending = 0
        else:
            # S = Q K^T
            panels.add_transposed_product(products, q, k)
            # dP = dO V^T
            pending = panels.add_transposed_product(d_weights, d_out, v)
        scores, slope = logits.scores(idioms.finished(products, pending))
        scores = consumer.apply_mask(scores, step)

        def exponentiate(scores: jax.Array) -> jax.Array:
            return logits.weights(scores, idioms.spread(lse, job.columns))

        # For wide heads with no cap, the other consumer's products hide the exponentials, and a branch only costs time.
        is_exposed = _is_narrow(job.work) or slope is not None
        weights = _beside_wgmma(job, exponentiate, scores) if is_exposed else exponentiate(scores)
        if not dp_first:
            d_weights = idioms.finished(d_weights)
            rings.do_or_v.release(step)
        exact = score_gradients(weights, d_weights, idioms.spread(delta, job.columns), None, loss_scale)
        d_scores = rounded(exact if slope is None else exact * slope, job.work.q.dtype, in_xla=interpret)
        return d_scores, None if slope is None else pivot.capped_sums(weights, exact, slope, d_scores)

    d_scores, capped_sums = idioms.with_accumulators(compute_d_scores, job.columns, job.columns)

    def add(total: Ref, row_sums: Ref = None) -> tuple[jax.Array, PivotState]:
        if not interpret:  # which cannot set an accumulator
            total[...] = dq
        if row_sums is not None:
            # sum(dS) = dS 1
            consumer.add_row_sums(row_sums, d_scores)
        # dQ += dS K
        panels.add_product(total, d_scores, consumer.own_columns(k))

        def update(pivots: PivotState) -> PivotState:
            sums = capped_sums or RowSums(d_scores.astype(jnp.float32).sum(1))
            if row_sums is not None:  # which are added once they are done
                sums = RowSums(jnp.zeros_like(pivots.largest))
            return pivot.update(pivots, sums, _largest_with_column(d_scores), job.streamed_tile(step) * job.columns)

        updated = _beside_wgmma(job, update, pivots)
        summed = idioms.finished(total) + dq if interpret else idioms.finished(total)
        if row_sums is not None:
            added = any_column(idioms.finished(row_sums), options.backend)
            updated = updated._replace(sums=RowSums(updated.sums.d_scores + added))
        return summed, updated

    carry = idioms.with_accumulators(add, dq.shape[1], *[pipeline.SUM_COLUMNS] * (job.tiled.ones is not None))
    rings.q_or_k.release(step)
    return carry


def _sum_dq(options: Options, consumer: Consumer, results: QueryGradients) -> None:
    job = consumer.job
    logits = options.logits
    own = job.row, job.head, consumer.tokens
    statistics = job.work.statistics
    assert statistics is not None
    lse = idioms.load_vector(statistics.lse.at[own])
    loss_scale = job.work.loss_scale_at(job.coords)
    if (given := job.work.delta_inputs) is None:
        scaled_delta = idioms.load_vector(statistics.delta.at[own])
        consumer.wait_for_resident()
    else:
        d_lse = idioms.load_vector(given.d_lse.at[own])
        delta = _compute_delta(consumer, given, d_lse, options.backend)
        if given.correction is not None:
            delta += idioms.load_vector(given.correction.at[own])
        consumer.store_vectors(results.delta, delta)
        scaled_delta = delta if loss_scale is None else delta * loss_scale

    add_tile = functools.partial(_add_to_dq, options, consumer, (lse, scaled_delta, loss_scale))
    pivots = pivot.initial_state(jnp.zeros(WIDTH, jnp.float32), logits)
    pivots = jax.tree.map(lambda vector: plgpu.layout_cast(vector, PER_ROW), pivots)
    dq, pivots = lax.fori_loop(0, job.steps, add_tile, (consumer.zeros_for(results.dq), pivots))

    factor, _ = logits.gradient_factors(loss_scale)
    dq, pivots = dq * factor, pivot.unscaled(pivots, logits, loss_scale)
    if results.pivots is not None:
        consumer.store_vectors(results.pivots, pivots)
    if given is not None:
        keys = consumer.own_columns_of(job.work.k.at[job.streamed_row, :, lax.div(job.head, job.work.group)])
        # A row with no pivot reads the first key, which may be padding.
        pivot_keys = gather_rows(keys, pivots.key, options.backend).astype(jnp.float32)
        sink_weights = None if given.sink_weights is None else idioms.load_vector(given.sink_weights.at[own])
        excess = logits.scale * pivot.excess(pivots.sums, delta, d_lse, sink_weights)
        # dQ -= excess k_pivot
        dq = jnp.where(spread(pivots.key, dq) >= 0, dq - spread(excess, dq) * pivot_keys, dq)
    consumer.store_gradient(results.dq, job.buffers.resident.q_or_k, dq)
    _prefetch_next_tile(consumer)


# The dK/dV kernel


def _add_to_dk_and_dv(
    logits: Logits, consumer: Consumer, loss_scale: jax.Array | None, step: jax.Array, sums: tuple[jax.Array, ...]
) -> tuple[jax.Array, ...]:
    """One step: adds the terms of one tile of queries to `sums`, which is (dK, dV)."""
    job = consumer.job
    rings = job.buffers.rings
    assert rings.statistics is not None
    statistics_ring = rings.statistics
    dtype = job.work.q.dtype
    k, v = consumer.resident()
    q = wait_for_tile(rings.q_or_k, step)
    # S^T = K Q^T
    scores, slope = logits.scores(panels.transposed_product(k, q))
    statistics = wait_for_tile(statistics_ring, step)
    weights = logits.weights(consumer.apply_mask(scores, step), statistic(statistics, LSE))
    rounded_weights = lax.optimization_barrier(weights.astype(dtype))
    if sum(total.shape[1] for total in sums) > 256 or job.columns > WIDTH:
        # P^T in float32 does not fit in registers beside dP^T, so dS^T is computed from the rounded copy.
        weights = rounded_weights
    d_out = wait_for_tile(rings.do_or_v, step)

    def add(dk: Ref, dv: Ref) -> None:
        def start_dp_and_dv(d_weights: Ref) -> jax.Array:
            # dP^T = V dO^T
            panels.add_transposed_product(d_weights, v, d_out)
            # dV += P^T dO
            pending = panels.add_product(dv, rounded_weights, d_out)
            return idioms.finished(d_weights, pending)

        d_weights = idioms.with_accumulators(start_dp_and_dv, job.columns)
        delta = statistic(statistics, DELTA)
        d_scores = score_gradients(weights.astype(jnp.float32), d_weights, delta, slope, loss_scale)
        # dK += dS^T Q
        panels.add_product(dk, d_scores.astype(dtype), q)
        plgpu.commit_smem()
        statistics_ring.release(step)

    sums = idioms.updating(add, *sums)
    rings.q_or_k.release(step)
    rings.do_or_v.release(step)
    return sums


def _sum_dk_and_dv(logits: Logits, consumer: Consumer, results: tuple[Ref, Ref]) -> None:
    job = consumer.job
    consumer.wait_for_resident()
    loss_scale = job.work.loss_scale_at(job.coords)
    add_tile = functools.partial(_add_to_dk_and_dv, logits, consumer, loss_scale)
    sums = lax.fori_loop(0, job.steps, add_tile, tuple(map(consumer.zeros_for, results)))
    factors = logits.gradient_factors(loss_scale)
    for result, buffers, total, factor in zip(results, job.buffers.resident, sums, factors, strict=True):
        consumer.store_gradient(result, buffers, total * factor)
    _prefetch_next_tile(consumer)


def _prefetch_next_tile(consumer: Consumer) -> None:
    """The gradients are staged in the resident tokens' buffers, so TMA must have read them before the next load."""
    plgpu.wait_smem_to_gmem(0, wait_read_only=True)
    consumer.prefetch_next_tile()


# Roles and launches


def _kernel(
    consume: Callable[[Consumer, Results], None],
    dim: int,
    options: Options,
    inputs: tuple[TiledWork, TileScheduler | None],
    results: Results,
    buffers: Buffers,
) -> None:
    tiled, scheduler = inputs
    consumers = buffers.resident_loaded.shape[0]
    # A soft cap's slope is one more tile in the consumers' registers.
    is_crowded = tiled.work.keys_are_resident or options.logits.soft_cap is not None
    consumer_registers, producer_registers = (240, 24) if is_crowded else (232, 40)
    for_each_job = functools.partial(pipeline.for_each_job, tiled, scheduler, buffers)
    take_roles(
        *pipeline.consumer_roles(
            for_each_job,
            lambda consumer: consume(consumer, results),
            tiled.work,
            dim,
            consumers,
            consumer_registers,
            options.backend,
        ),
        Role(lambda: for_each_job(pipeline.produce), producer_registers),
    )


def _resident_rows(work: Work) -> int:
    return WIDTH if pipeline.has_wide_heads(work) else min(round_up(work.resident_tokens, WIDTH), 2 * WIDTH)


def _launch(
    consume: Callable[[Consumer, Results], None], work: Work, results: Results, dim: int, columns: int, options: Options
) -> Results:
    """Runs `consume(consumer, result_refs)` for each job. `columns` is the number of tokens in a streamed tile."""
    backend = options.backend
    rows = _resident_rows(work)
    consumers = rows // WIDTH
    tiled = pipeline.tiled_work(work, rows, columns, backend)
    if not work.keys_are_resident and options.logits.soft_cap is None and max(work.head_dims) <= 4 * WIDTH:
        tiled = pipeline.with_ones(tiled, columns)
    is_wide = pipeline.has_wide_heads(work)
    readers = len(pipeline.split_columns(dim)) if is_wide else consumers
    cluster = pipeline.cluster_size(work, backend)
    scheduler = None if is_wide else schedule_tiles(work, rows, columns, backend.device.cores, cluster)
    choices = pipeline.buffer_choices(tiled, columns, consumers=consumers, readers=readers, cluster=cluster)
    return launch(
        functools.partial(_kernel, consume, dim, options),
        name="softmax_key_gradients" if work.keys_are_resident else "softmax_query_gradients",
        inputs=(tiled, scheduler),
        outputs=results,
        buffers=next(filter(fits, choices)),
        blocks=count_blocks(tiled.work, rows, scheduler, cluster),
        warpgroups=readers + 1,
        backend=backend,
        cluster=cluster,
    )


def _result_like(array: jax.Array, options: Options) -> Ref:
    return jax.eval_shape(lambda array: tma.operand(array, options.backend), shape_of(array))


def _whole_tiles(shape: tuple[int, ...], rows: int) -> tuple[int, ...]:
    """The shape of a float32 result, which is stored without TMA and so without clipping at its edges."""
    batch, tokens, heads, dim = shape
    return batch, round_up(tokens, rows), heads, round_up(dim, WIDTH)


def query_gradients(work: Work, options: Options) -> QueryGradients:
    # With wider tiles of keys, Q and dO are read from shared memory less often. But they need more registers.
    columns = 2 * WIDTH if max(work.head_dims) <= 128 and options.logits.soft_cap is None else WIDTH
    columns = WIDTH // 2 if pipeline.has_wide_heads(work) else columns
    rows = _resident_rows(work)
    shape = _result_like(work.q, options).shape if work.computes_delta else _whole_tiles(work.q.shape, rows)
    results = work.query_gradients(shape, rows, options.logits)
    results = _launch(functools.partial(_sum_dq, options), work, results, work.head_dims[0], columns, options)
    return results._replace(dq=tma.result(results.dq, work.q))


def _count_head_splits(work: Work, rows: int, cores: int) -> int:
    """Among how many blocks to split a group's query heads, if the tiles of keys alone are too few to fill the GPU."""
    band = work.geometry.band
    queries = work.geometry.streamed
    if band.left is not None and band.right is not None:
        queries = min(queries, band.left + band.right + rows)
    divisors = [splits for splits in range(2, work.group + 1) if work.group % splits == 0]
    chosen = 1
    for splits in divisors:
        if work.blocks(rows) * chosen < 2 * cores and queries * work.group // splits >= _SMALLEST_HEAD_SPLIT:
            chosen = splits
    return chosen


def _launch_for_keys(work: Work, results: tuple[Ref, Ref], is_wide: bool, options: Options) -> tuple[Ref, Ref]:
    if pipeline.has_wide_heads(work):
        dk, dv = (
            _launch(functools.partial(consume, options.logits), work, result, result.shape[3], WIDTH // 2, options)
            for consume, result in zip((wide_heads.sum_dk, wide_heads.sum_dv), results, strict=True)
        )
        return dk, dv
    if is_wide:
        return wide_keys.key_gradients(work, results, options)
    columns = 2 * WIDTH if max(work.head_dims) <= WIDTH and options.logits.soft_cap is None else WIDTH
    return _launch(functools.partial(_sum_dk_and_dv, options.logits), work, results, 0, columns, options)


def key_gradients(work: Work, options: Options) -> tuple[jax.Array, jax.Array]:
    k, v = work.resident
    sums = sum(round_up(head_dim, WIDTH) for head_dim in work.head_dims)
    is_wide = sums > (_WIDEST_SUMS if options.logits.soft_cap is None else _WIDEST_SUMS_WITH_CAP)
    rows = WIDTH if is_wide else _resident_rows(work)
    splits = _count_head_splits(work, rows, options.backend.device.cores)
    if splits == 1:
        results = _result_like(k, options), _result_like(v, options)
        dk, dv = _launch_for_keys(work, results, is_wide, options)
        return tma.result(dk, k), tma.result(dv, v)

    # Each head split writes its own float32 sums, and XLA adds them.
    def sums_for(array: jax.Array) -> Ref:
        batch, keys, key_heads, dim = array.shape
        return jax.ShapeDtypeStruct(_whole_tiles((batch, keys, key_heads * splits, dim), rows), jnp.float32)

    def total(partial_sums: jax.Array, like: jax.Array) -> jax.Array:
        return tma.result(chunked(partial_sums, splits, axis=2).sum(3), like).astype(like.dtype)

    work = dataclasses.replace(work, head_splits=splits)
    dk, dv = _launch_for_keys(work, (sums_for(k), sums_for(v)), is_wide, options)
    return total(dk, k), total(dv, v)
