"""The dK kernel and the dV kernel on Hopper for head dims over 256.

The formulas are those of `backward.py`. At a head dim of 512, dK and dV of 64 keys would fill all the registers of an
SM. So each has a launch of its own, in which two consumers share the keys and sum half of the columns each. Both
consumers compute all of P^T, because K, V and three tiles of 32 queries leave no shared memory in which to pass it on.
The bandwidth of shared memory bounds the speed, as a wgmma of 32 columns reads all of K or V for half the usual work.

    warpgroup      registers   in the dV kernel                 in the dK kernel
    consumers, 2   240         S^T, P^T and half of dV          dP^T, S^T, dS^T and half of dK
    producer       24          streams Q, dO, lse and delta     the same

    barrier           who arrives                                         who waits
    ring.loaded       the producer's copies of one streamed array         both consumers
    ring.released     each consumer, after its last product on the slot   the producer
    resident_loaded   the first consumer's copies of K and V              both consumers

dO may have only one slot, so each step releases it as long as possible before it needs the next one:

       dV kernel                                   dK kernel
    1. Wait for Q, and run S^T = K Q^T.            Wait for dO, run dP^T = V dO^T, and release dO.
    2. Release Q, and compute P^T.                 Wait for Q, and run S^T = K Q^T.
    3. Wait for dO, and run dV += P^T dO.          Compute P^T and dS^T, and run dK += dS^T Q.
    4. Release the statistics and dO.              Release the statistics and Q.
"""

import jax
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_attn.gpu.mosaic import idioms
from pallas_attn.gpu.mosaic.ring import Ring
from pallas_attn.gpu.refs import Ref
from pallas_attn.softmax.algebra import Logits, score_gradients
from pallas_attn.softmax.mosaic import panels
from pallas_attn.softmax.mosaic.panels import Panels
from pallas_attn.softmax.mosaic.pipeline import DELTA, LSE, Consumer, statistic, wait_for_tile


def _statistics_ring(consumer: Consumer) -> Ring[Ref]:
    ring = consumer.job.buffers.rings.statistics
    assert ring is not None
    return ring


def _add_product(consumer: Consumer, step: jax.Array, total: jax.Array, left: jax.Array, right: Panels) -> jax.Array:
    """`total + left right` on the consumer's columns. The step's statistics are released while the product runs."""

    def add(accumulator: Ref) -> None:
        panels.add_product(accumulator, left.astype(consumer.job.work.q.dtype), consumer.own_columns(right))
        plgpu.commit_smem()
        _statistics_ring(consumer).release(step)

    return idioms.updating(add, total)[0]


def sum_dv(logits: Logits, consumer: Consumer, result: Ref) -> None:
    job = consumer.job
    rings = job.buffers.rings
    consumer.wait_for_resident()

    def add_tile(step: jax.Array, dv: jax.Array) -> jax.Array:
        q = wait_for_tile(rings.q_or_k, step)
        # S^T = K Q^T
        scores, _ = logits.scores(panels.transposed_product(consumer.resident().q_or_k, q))
        rings.q_or_k.release(step)
        lse = statistic(wait_for_tile(_statistics_ring(consumer), step), LSE)
        weights = logits.weights(consumer.apply_mask(scores, step), lse)
        # dV += P^T dO
        dv = _add_product(consumer, step, dv, weights, wait_for_tile(rings.do_or_v, step))
        rings.do_or_v.release(step)
        return dv

    dv = lax.fori_loop(0, job.steps, add_tile, consumer.zeros_for(result))
    _, factor = logits.gradient_factors(None)
    consumer.store_gradient(result, job.buffers.resident.do_or_v, dv * factor)


def sum_dk(logits: Logits, consumer: Consumer, result: Ref) -> None:
    job = consumer.job
    rings = job.buffers.rings
    consumer.wait_for_resident()
    loss_scale = job.work.loss_scale_at(job.coords)

    def add_tile(step: jax.Array, dk: jax.Array) -> jax.Array:
        k, v = consumer.resident()
        # dP^T = V dO^T
        d_weights = panels.transposed_product(v, wait_for_tile(rings.do_or_v, step))
        rings.do_or_v.release(step)
        q = wait_for_tile(rings.q_or_k, step)
        # S^T = K Q^T
        scores, slope = logits.scores(panels.transposed_product(k, q))
        statistics = wait_for_tile(_statistics_ring(consumer), step)
        weights = logits.weights(consumer.apply_mask(scores, step), statistic(statistics, LSE))
        d_scores = score_gradients(weights, d_weights, statistic(statistics, DELTA), slope, loss_scale)
        # dK += dS^T Q
        dk = _add_product(consumer, step, dk, d_scores, q)
        rings.q_or_k.release(step)
        return dk

    dk = lax.fori_loop(0, job.steps, add_tile, consumer.zeros_for(result))
    factor, _ = logits.gradient_factors(loss_scale)
    consumer.store_gradient(result, job.buffers.resident.q_or_k, dk * factor)
