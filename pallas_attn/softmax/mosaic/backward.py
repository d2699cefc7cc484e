"""The backward kernels: one for dq, and one for dk and dv.

With the keys resident, a kernel holds S, P, dP and dS transposed. On either side P and dS are then wgmma's left
operands, which it takes straight from registers.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_attn.core.arrays import chunked, round_up, shape_of
from pallas_attn.gpu.mosaic import idioms, tma
from pallas_attn.gpu.mosaic.idioms import WIDTH
from pallas_attn.gpu.refs import Ref
from pallas_attn.softmax.algebra import Logits, Options, score_gradients
from pallas_attn.softmax.mosaic import panels, pipeline, schedule, wide_keys
from pallas_attn.softmax.mosaic.pipeline import DELTA, LSE, Consumer, Operands, take
from pallas_attn.softmax.work import Work

# The most columns of dk and dv together that a warpgroup's registers hold. A soft cap needs room for its slope.
_WIDEST_SUMS = 320
_WIDEST_SUMS_WITH_CAP = 256
_SMALLEST_PART = 1024  # streamed queries; a smaller one would save less than the launches that sum the parts take


def _move_on(consumer: Consumer) -> None:
    """The gradients leave through the resident tokens' buffers, so the next job's tokens have to wait for that."""
    plgpu.wait_smem_to_gmem(0, wait_read_only=True)
    consumer.load_next_job()


def _sum_dq(logits: Logits, consumer: Consumer, result: Ref) -> None:
    job = consumer.job
    rings = job.buffers.rings
    statistics = job.work.statistics
    assert statistics is not None
    lse = idioms.load_vector(statistics.lse.at[job.row, job.head, consumer.tokens])
    delta = idioms.load_vector(statistics.delta.at[job.row, job.head, consumer.tokens])
    loss_scale = job.work.loss_scale_at(job.place)

    def add_tile(step: jax.Array, dq: jax.Array) -> jax.Array:
        q, d_out = consumer.resident()
        k = take(rings.q_or_k, step)
        v = take(rings.do_or_v, step)

        def find_d_scores(products: Ref, d_weights: Ref) -> jax.Array:
            # S = Q K^T
            panels.add_transposed_product(products, q, k)
            # dP = dO V^T
            pending = panels.add_transposed_product(d_weights, d_out, v)
            scores, slope = logits.scores(idioms.finished(products, pending))
            weights = logits.weights(consumer.hide(scores, step), idioms.spread(lse, job.columns))
            d_weights = idioms.finished(d_weights)
            rings.do_or_v.release(step)
            return score_gradients(weights, d_weights, idioms.spread(delta, job.columns), slope, loss_scale)

        d_scores = idioms.with_accumulators(find_d_scores, job.columns, job.columns).astype(result.dtype)

        def add(total: Ref) -> None:
            # dQ += dS K
            panels.add_product(total, d_scores, k)

        (dq,) = idioms.updating(add, dq)
        rings.q_or_k.release(step)
        return dq

    dq = lax.fori_loop(0, job.steps, add_tile, pipeline.zeros_for(result))
    factor, _ = logits.gradient_factors(loss_scale)
    consumer.store_gradient(result, job.buffers.resident.q_or_k, dq * factor)
    _move_on(consumer)


def _add_to_dk_and_dv(
    logits: Logits, consumer: Consumer, loss_scale: jax.Array | None, step: jax.Array, sums: tuple[jax.Array, ...]
) -> tuple[jax.Array, ...]:
    """Adds one tile of queries."""
    job = consumer.job
    rings = job.buffers.rings
    assert rings.statistics is not None
    statistics_ring = rings.statistics
    dtype = job.work.q.dtype
    k, v = consumer.resident()
    q = take(rings.q_or_k, step)
    # S^T = K Q^T
    scores, slope = logits.scores(panels.transposed_product(k, q))
    statistics = take(statistics_ring, step)
    weights = logits.weights(consumer.hide(scores, step), idioms.per_column(statistics.at[LSE]))
    rounded_weights = lax.optimization_barrier(weights.astype(dtype))
    if sum(total.shape[1] for total in sums) > 256 or job.columns > WIDTH:
        # There are no registers to keep P in float32 beside dP.
        weights = rounded_weights
    d_out = take(rings.do_or_v, step)

    def add(dk: Ref, dv: Ref) -> None:
        def beside_dv(d_weights: Ref) -> jax.Array:
            # dP^T = V dO^T
            panels.add_transposed_product(d_weights, v, d_out)
            # dV += P^T dO
            pending = panels.add_product(dv, rounded_weights, d_out)
            return idioms.finished(d_weights, pending)

        d_weights = idioms.with_accumulators(beside_dv, job.columns)
        delta = idioms.per_column(statistics.at[DELTA])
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
    loss_scale = job.work.loss_scale_at(job.place)
    add_tile = functools.partial(_add_to_dk_and_dv, logits, consumer, loss_scale)
    sums = lax.fori_loop(0, job.steps, add_tile, tuple(map(pipeline.zeros_for, results)))
    factors = logits.gradient_factors(loss_scale)
    for result, buffers, total, factor in zip(results, job.buffers.resident, sums, factors, strict=True):
        consumer.store_gradient(result, buffers, total * factor)
    _move_on(consumer)


def _with_schedule(operands: Operands, work: Work, columns: int, options: Options) -> Operands:
    rows = pipeline.resident_tile(work)
    return operands._replace(schedule=schedule.share_jobs(work, rows, columns, options.backend.device.cores))


def query_gradients(work: Work, options: Options) -> jax.Array:
    # Wide tiles read less shared memory for each product, where the registers have room for them.
    columns = 2 * WIDTH if max(work.head_dims) <= 128 and options.logits.soft_cap is None else WIDTH
    operands = _with_schedule(pipeline.operands_of(work, columns, options.backend), work, columns, options)
    consume = functools.partial(_sum_dq, options.logits)
    result: Ref = shape_of(operands.work.q)
    dq = pipeline.run(consume, "softmax_query_gradients", operands, result, columns, options.backend)
    return tma.result(dq, work.q)


def _streaming_statistics(operands: Operands, columns: int) -> Operands:
    """With the lse and delta laid out so that one copy brings both for a tile of queries."""
    statistics = operands.work.statistics
    assert statistics is not None
    vectors = [chunked(vector, columns, axis=2) for vector in (statistics.lse, statistics.delta)]
    work = dataclasses.replace(operands.work, statistics=None)
    return operands._replace(work=work, streamed_statistics=jnp.stack(vectors, 3))


def _count_parts(work: Work, rows: int, cores: int) -> int:
    """Among how many blocks to share the query heads of a group, where the keys alone make too few to fill the GPU."""
    band = work.geometry.band
    queries = work.geometry.streamed
    if band.left is not None and band.right is not None:
        queries = min(queries, band.left + band.right + rows)
    divisors = [parts for parts in range(2, work.group + 1) if work.group % parts == 0]
    chosen = 1
    for parts in divisors:
        if work.blocks(rows) * chosen < 2 * cores and queries * work.group // parts >= _SMALLEST_PART:
            chosen = parts
    return chosen


def _run_for_keys(work: Work, results: tuple[Ref, Ref], is_wide: bool, options: Options) -> tuple[Ref, Ref]:
    backend = options.backend
    if is_wide:
        operands = pipeline.operands_of(work, WIDTH, backend, rows=WIDTH)
        return wide_keys.run(_streaming_statistics(operands, WIDTH), results, options)
    columns = 2 * WIDTH if max(work.head_dims) <= WIDTH and options.logits.soft_cap is None else WIDTH
    operands = _with_schedule(pipeline.operands_of(work, columns, backend), work, columns, options)
    operands = _streaming_statistics(operands, columns)
    consume = functools.partial(_sum_dk_and_dv, options.logits)
    return pipeline.run(consume, "softmax_key_gradients", operands, results, columns, backend)


def key_gradients(work: Work, options: Options) -> tuple[jax.Array, jax.Array]:
    k, v = work.resident
    sums = sum(round_up(head_dim, WIDTH) for head_dim in work.head_dims)
    is_wide = sums > (_WIDEST_SUMS if options.logits.soft_cap is None else _WIDEST_SUMS_WITH_CAP)
    rows = WIDTH if is_wide else pipeline.resident_tile(work)
    parts = _count_parts(work, rows, options.backend.device.cores)
    if parts == 1:
        results = shape_of(tma.operand(k, options.backend)), shape_of(tma.operand(v, options.backend))
        dk, dv = _run_for_keys(work, results, is_wide, options)
        return tma.result(dk, k), tma.result(dv, v)

    def sums_for(array: jax.Array) -> Ref:
        batch, keys, key_heads, dim = array.shape
        return jax.ShapeDtypeStruct((batch, round_up(keys, rows), key_heads * parts, round_up(dim, WIDTH)), jnp.float32)

    def total(of_parts: jax.Array, like: jax.Array) -> jax.Array:
        return tma.result(chunked(of_parts, parts, axis=2).sum(3), like).astype(like.dtype)

    dk, dv = _run_for_keys(dataclasses.replace(work, parts=parts), (sums_for(k), sums_for(v)), is_wide, options)
    return total(dk, k), total(dv, v)
