"""The kernel for dk and dv of wide heads, whose two sums do not fit the registers of one warpgroup.

Two warpgroups share a tile of 64 keys. Each takes two of the four products, so none is taken twice:

    value warpgroup    S^T = K Q^T       P^T = exp(S^T - lse)           dV += P^T dO
                                          | through shared memory
    key warpgroup      dP^T = V dO^T     dS^T = P^T (dP^T - delta)      dK += dS^T Q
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
from pallas_attn.softmax.mosaic.pipeline import DELTA, LSE, Block, Consumer, Operands, take


class _Buffers(NamedTuple):
    pipeline: pipeline.Buffers
    weights: Ring[Ref]  # P^T in float32, times the soft cap's slope


def _sum_dv(logits: Logits, job: Block, handed: Ring[Ref], result: Ref) -> None:
    consumer = Consumer(job)
    rings = job.buffers.rings
    statistics = rings.statistics
    assert statistics is not None

    def add_tile(step: jax.Array, dv: jax.Array) -> jax.Array:
        q = take(rings.q_or_k, step)
        # S^T = K Q^T
        scores, slope = logits.scores(panels.transposed_product(consumer.resident().q_or_k, q))
        rings.q_or_k.release(step)
        lse = idioms.per_column(take(statistics, step).at[LSE])
        weights = logits.weights(consumer.hide(scores, step), lse)
        handed.wait_for_release(step - handed.depth)
        handed.at(step)[...] = weights if slope is None else weights * slope
        plgpu.barrier_arrive(handed.barrier(step))
        d_out = take(rings.do_or_v, step)

        def add(total: Ref) -> None:
            # dV += P^T dO
            panels.add_product(total, weights.astype(job.work.q.dtype), d_out)
            plgpu.commit_smem()
            statistics.release(step)

        (dv,) = idioms.updating(add, dv)
        rings.do_or_v.release(step)
        return dv

    dv = lax.fori_loop(0, job.steps, add_tile, pipeline.zeros_for(result))
    # The last release also says that the other warpgroup is done with V, through whose buffer dV leaves.
    handed.drain(job.steps, handed.depth)
    _, factor = logits.gradient_factors(None)
    consumer.store_gradient(result, job.buffers.resident.do_or_v, dv * factor)


def _sum_dk(logits: Logits, job: Block, handed: Ring[Ref], result: Ref) -> None:
    consumer = Consumer(job, joins_first=True)
    rings = job.buffers.rings
    statistics = rings.statistics
    assert statistics is not None
    loss_scale = job.work.loss_scale_at(job.place)

    def add_tile(step: jax.Array, dk: jax.Array) -> jax.Array:
        d_out = take(rings.do_or_v, step)
        # dP^T = V dO^T
        d_weights = panels.transposed_product(consumer.resident().do_or_v, d_out)
        rings.do_or_v.release(step)
        delta = idioms.per_column(take(statistics, step).at[DELTA])
        weights = idioms.load_tile(take(handed, step))
        d_scores = score_gradients(weights, d_weights, delta, None, loss_scale)
        q = take(rings.q_or_k, step)

        def add(total: Ref) -> None:
            # dK += dS^T Q
            panels.add_product(total, d_scores.astype(job.work.q.dtype), q)
            plgpu.commit_smem()
            handed.release(step)
            statistics.release(step)

        (dk,) = idioms.updating(add, dk)
        rings.q_or_k.release(step)
        return dk

    dk = lax.fori_loop(0, job.steps, add_tile, pipeline.zeros_for(result))
    factor, _ = logits.gradient_factors(loss_scale)
    consumer.store_gradient(result, job.buffers.resident.q_or_k, dk * factor)


def _kernel(logits: Logits, operands: Operands, results: tuple[Ref, Ref], buffers: _Buffers) -> None:
    job = Block(operands, buffers.pipeline)
    dk, dv = results
    take_roles(
        Role(lambda: _sum_dv(logits, job, buffers.weights, dv), 232),
        Role(lambda: _sum_dk(logits, job, buffers.weights, dk), 232),
        Role(lambda: pipeline.produce(job), 40),
    )


def run(operands: Operands, results: tuple[Ref, Ref], options: Options) -> tuple[jax.Array, jax.Array]:
    """For operands in tiles of 64 keys and 64 queries."""
    transforms = plgpu.TilingTransform((8, 32)), plgpu.SwizzleTransform(128)  # type: ignore[abstract]
    weights = ring_of(plgpu.SMEM((1, WIDTH, WIDTH), jnp.float32, transforms=transforms), copies=1, consumers=1)
    choices = pipeline.buffer_choices(operands, consumers=1, readers=2, columns=WIDTH, out=None)
    buffers = next(filter(fits, (_Buffers(choice, weights) for choice in choices)))
    kernel = functools.partial(_kernel, options.logits)
    blocks = operands.work.blocks(WIDTH)
    return launch(kernel, "softmax_key_gradients", operands, results, buffers, blocks, 3, options.backend)
