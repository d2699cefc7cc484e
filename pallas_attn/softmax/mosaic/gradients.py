"""The backward kernel, for either side. Each gradient is summed by one worker, so none needs atomics.

A worker keeps (q, dO) and streams (k, v), or keeps (k, v) and streams (q, dO): either way the first pair's product
gives P, and the second pair's gives dP. Both are wgmma's left operand afterwards, straight from registers.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_attn.common.arrays import chunked, resize, round_up
from pallas_attn.common.mosaic import idioms
from pallas_attn.common.mosaic.idioms import WIDTH, Ref, transposed
from pallas_attn.softmax.mosaic import frame
from pallas_attn.softmax.mosaic.frame import Worker
from pallas_attn.softmax.tile import Logits, Options, score_gradients, spread
from pallas_attn.softmax.work import Gradients, Work


def _step(logits: Logits, worker: Worker, of_rows: Any, step: jax.Array, sums: Gradients) -> Gradients:
    """`of_rows` holds the queries' top and delta if they are own. Otherwise those stream through a third ring."""
    job, own, rings = worker.job, worker.own(), worker.job.buffers.rings
    other = [ring.take(step) for ring in rings]

    def statistic(index: int) -> jax.Array:
        return idioms.spread(of_rows[index], job.columns) if of_rows else idioms.per_column(other[2].at[index])

    def left_operands(*products: Ref) -> Gradients:
        for accumulator, left, right in zip(products, own, other, strict=False):
            plgpu.wgmma(accumulator, left, transposed(right))
        scores, slope = logits.scores(idioms.finished(products[0], pending=len(products) - 1))
        weights = logits.weights(worker.hide(scores, step), statistic(0))
        if sums.first is None:
            return Gradients(None, weights)
        d_weights = idioms.finished(products[1])
        if sums.second is None:
            rings[1].release(step)
        d_scores = score_gradients(weights, d_weights, statistic(1), slope)
        return Gradients(d_scores, None if sums.second is None else weights)

    lefts = idioms.with_accumulators(left_operands, *[job.columns] * (1 if sums.first is None else 2))
    pairs = [(left.astype(right.dtype), right) for left, right in zip(lefts, other, strict=False) if left is not None]

    def add(*totals: Ref) -> None:
        for total, (left, right) in zip(totals, pairs, strict=True):
            plgpu.wgmma(total, left, right)
        if not of_rows:
            plgpu.commit_smem()
            rings[2].release(step)

    totals, structure = jax.tree.flatten(sums)
    totals = idioms.updating(add, *totals)
    for ring in rings[: 1 if sums.second is None else 2]:
        ring.release(step)
    return jax.tree.unflatten(structure, totals)


def _sum_gradients(logits: Logits, worker: Worker, results: Gradients) -> None:
    job = worker.job
    top_and_delta = jax.tree.leaves(job.work.statistics, idioms.is_ref)
    of_rows = [idioms.load_vector(ref.at[job.row, job.head, worker.tokens]) for ref in top_and_delta]
    sums = Gradients(*(None if ref is None else idioms.zeros(ref.shape[3]) for ref in results))
    sums = lax.fori_loop(0, job.steps, functools.partial(_step, logits, worker, of_rows), sums)
    start, stop, _ = worker.rows
    for result, buffer, total, factor in zip(results, worker.own(), sums, (logits.scale, 1.0), strict=True):
        if result is not None:  # a padded token's NaN has stayed in its own row
            worker.store(result, buffer, jnp.where(spread(start, total) < spread(stop, total), total * factor, 0.0))


def gradients(work: Work, wanted: Gradients, options: Options) -> Gradients:
    # Wide tiles read less shared memory for each product, where the registers have room for them.
    widths = [round_up(array.shape[3], WIDTH) for array in work.own]
    sums = sum(width for width, gradient in zip(widths, wanted, strict=True) if gradient is not None)
    columns = 2 * WIDTH if max(sums, *widths) <= 128 and options.logits.soft_cap is None else WIDTH
    arrays = frame.arrays_of(work, columns)
    if work.own_are_keys:
        top_and_delta = jax.tree.leaves(work.statistics)
        vectors = jnp.stack([chunked(vector, columns, axis=2) for vector in top_and_delta], 3)
        arrays = arrays._replace(work=dataclasses.replace(arrays.work, statistics=None), vectors=vectors)
    results = jax.tree.map(lambda gradient: jax.eval_shape(frame.padded, gradient), wanted)
    run = functools.partial(_sum_gradients, options.logits)
    found = frame.launch(run, work.gradient_kernel_name, arrays, results, columns, options.backend)
    return jax.tree.map(lambda got, want: resize(got, {1: want.shape[1], 3: want.shape[3]}), found, wanted)
