"""The dK/dV kernel on Hopper for wide heads, whose two accumulators do not fit one warpgroup's registers.

The formulas are those of `backward.py`. Two warpgroups share a tile of 64 keys and take two of the four products each,
so that none is computed twice. The tensor cores bound the speed, and each warpgroup's products hide the other's
elementwise work.

    warpgroup   registers   work
    dV          232         S^T = K Q^T       P^T = exp(S^T - lse)        dV += P^T dO
    dK          232         dP^T = V dO^T     dS^T = P^T (dP^T - delta)   dK += dS^T Q
    producer    40          streams Q, dO, lse and delta, 64 queries at a time

    barrier             who arrives                                           who waits
    ring.loaded         the producer's copies of one streamed array           both warpgroups
    ring.released       each warpgroup, after its last use of the slot        the producer
    exchange.loaded     the dV warpgroup, once P^T is in shared memory        the dK warpgroup
    exchange.released   the dK warpgroup, once it has read P^T                the dV warpgroup
    resident_loaded     the dV warpgroup's copies of K and V                  both warpgroups

One step:

       dV warpgroup                                       dK warpgroup
    1. Wait for Q, run S^T, and release Q.                Wait for dO, run dP^T, and release dO.
    2. Mask S^T, and compute P^T.
    3. Write P^T to the exchange buffer.                  Wait for P^T.
    4. Wait for dO, and start dV += P^T dO.               Compute dS^T.
    5. Release the statistics, and then dO.               Wait for Q, and start dK += dS^T Q.
    6.                                                    Release P^T and the statistics, and then Q.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_attn.gpu.mosaic import idioms
from pallas_attn.gpu.mosaic.idioms import WIDTH
from pallas_attn.gpu.mosaic.launch import Role, fits, launch, take_roles
from pallas_attn.gpu.mosaic.ring import Ring, ring_of
from pallas_attn.gpu.refs import Ref
from pallas_attn.softmax.algebra import Logits, Options, score_gradients
from pallas_attn.softmax.mosaic import panels, pipeline
from pallas_attn.softmax.mosaic.pipeline import DELTA, LSE, Consumer, TiledWork, statistic, wait_for_tile
from pallas_attn.softmax.work import Work


class _Buffers(NamedTuple):
    pipeline: pipeline.Buffers
    exchange: Ring[Ref]  # one slot for P^T in float32, which includes the soft cap's slope


def _sum_dv(logits: Logits, consumer: Consumer, exchange: Ring[Ref], result: Ref) -> None:
    job = consumer.job
    consumer.wait_for_resident()
    rings = job.buffers.rings
    statistics = rings.statistics
    assert statistics is not None

    def add_tile(step: jax.Array, dv: jax.Array) -> jax.Array:
        q = wait_for_tile(rings.q_or_k, step)
        # S^T = K Q^T
        scores, slope = logits.scores(panels.transposed_product(consumer.resident().q_or_k, q))
        rings.q_or_k.release(step)
        lse = statistic(wait_for_tile(statistics, step), LSE)
        weights = logits.weights(consumer.apply_mask(scores, step), lse)
        exchange.wait_for_release(step - exchange.depth)
        exchange.at(step)[...] = weights if slope is None else weights * slope
        plgpu.barrier_arrive(exchange.barrier(step))
        d_out = wait_for_tile(rings.do_or_v, step)

        def add(total: Ref) -> None:
            # dV += P^T dO
            panels.add_product(total, weights.astype(job.work.q.dtype), d_out)
            plgpu.commit_smem()
            statistics.release(step)

        (dv,) = idioms.updating(add, dv)
        rings.do_or_v.release(step)
        return dv

    dv = lax.fori_loop(0, job.steps, add_tile, consumer.zeros_for(result))
    # dV is staged in V's buffer. The dK warpgroup's last release shows that it has finished reading V.
    exchange.drain(job.steps, exchange.depth)
    _, factor = logits.gradient_factors(None)
    consumer.store_gradient(result, job.buffers.resident.do_or_v, dv * factor)


def _sum_dk(logits: Logits, consumer: Consumer, exchange: Ring[Ref], result: Ref) -> None:
    job = consumer.job
    consumer.wait_for_resident()
    rings = job.buffers.rings
    statistics = rings.statistics
    assert statistics is not None
    loss_scale = job.work.loss_scale_at(job.coords)

    def add_tile(step: jax.Array, dk: jax.Array) -> jax.Array:
        d_out = wait_for_tile(rings.do_or_v, step)
        # dP^T = V dO^T
        d_weights = panels.transposed_product(consumer.resident().do_or_v, d_out)
        rings.do_or_v.release(step)
        delta = statistic(wait_for_tile(statistics, step), DELTA)
        weights = idioms.load_tile(wait_for_tile(exchange, step))
        d_scores = score_gradients(weights, d_weights, delta, None, loss_scale)
        q = wait_for_tile(rings.q_or_k, step)

        def add(total: Ref) -> None:
            # dK += dS^T Q
            panels.add_product(total, d_scores.astype(job.work.q.dtype), q)
            plgpu.commit_smem()
            exchange.release(step)
            statistics.release(step)

        (dk,) = idioms.updating(add, dk)
        rings.q_or_k.release(step)
        return dk

    dk = lax.fori_loop(0, job.steps, add_tile, consumer.zeros_for(result))
    factor, _ = logits.gradient_factors(loss_scale)
    consumer.store_gradient(result, job.buffers.resident.q_or_k, dk * factor)


def _kernel(options: Options, tiled: TiledWork, results: tuple[Ref, Ref], buffers: _Buffers) -> None:
    logits, backend = options.logits, options.backend
    with_job = functools.partial(pipeline.for_each_job, tiled, None, buffers.pipeline)
    dk, dv = results
    take_roles(
        Role(lambda: with_job(lambda job: _sum_dv(logits, Consumer(job, backend), buffers.exchange, dv)), 232),
        Role(
            lambda: with_job(lambda job: _sum_dk(logits, Consumer(job, backend, loads=False), buffers.exchange, dk)),
            232,
        ),
        Role(lambda: with_job(pipeline.produce), 40),
    )


def key_gradients(work: Work, results: tuple[Ref, Ref], options: Options) -> tuple[jax.Array, jax.Array]:
    tiled = pipeline.tiled_work(work, WIDTH, WIDTH, options.backend)
    transforms = plgpu.TilingTransform((8, 32)), plgpu.SwizzleTransform(128)  # type: ignore[abstract]
    exchange = ring_of(plgpu.SMEM((1, WIDTH, WIDTH), jnp.float32, transforms=transforms), copies=1, consumers=1)
    choices = pipeline.buffer_choices(tiled, WIDTH, consumers=1, readers=2)
    return launch(
        functools.partial(_kernel, options),
        name="softmax_key_gradients",
        inputs=tiled,
        outputs=results,
        buffers=next(filter(fits, (_Buffers(choice, exchange) for choice in choices))),
        blocks=tiled.work.blocks(WIDTH),
        warpgroups=3,
        backend=options.backend,
    )
