"""The forward kernel.

A worker starts two products together, the next tile's Q K^T and the last tile's P V. It takes the softmax of the new
scores while the second product runs.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_attn.common.arrays import reciprocal, resize
from pallas_attn.common.mosaic import idioms
from pallas_attn.common.mosaic.idioms import PER_ROW, WIDTH, Ref, transposed
from pallas_attn.softmax.mosaic import frame
from pallas_attn.softmax.mosaic.frame import Worker
from pallas_attn.softmax.tile import EMPTY, Options, Running, spread
from pallas_attn.softmax.work import Work


def _attend(options: Options, worker: Worker, results: tuple[Ref, Running]) -> None:
    job, (out_ref, running_refs), (keys, values) = worker.job, results, worker.job.buffers.rings
    logits, can_store = options.logits, not options.backend.interpret  # the interpreter cannot set an accumulator

    def weigh(products: jax.Array, step: jax.Array, running: Running) -> tuple[jax.Array, jax.Array, Running]:
        keys.release(step)
        weighed = lax.optimization_barrier(logits.advance(worker.hide(logits.scores(products)[0], step), running))
        # Here, this wait also keeps ptxas from putting the wait for P V ahead of the softmax.
        pl.when(step + 1 < job.steps)(lambda: keys.wait(step + 1))
        return weighed

    def advance(step: jax.Array, carry: tuple[jax.Array, jax.Array, Running]) -> tuple[jax.Array, jax.Array, Running]:
        (out, weights, running), k, v = carry, keys.tile(step), values.take(step - 1)

        def multiply(products: Ref, total: Ref) -> tuple[jax.Array, Any]:
            if can_store:
                total[...] = out
            plgpu.wgmma(products, worker.own()[0], transposed(k))
            plgpu.wgmma(total, weights, v)
            weighed = weigh(idioms.finished(products, pending=1), step, running)
            return idioms.finished(total) if can_store else idioms.finished(total) + out, weighed

        out, (weights, rescale, running) = idioms.with_accumulators(multiply, job.columns, out.shape[1])
        values.release(step - 1)
        return out * spread(rescale, out), weights.astype(out_ref.dtype), running

    initial = EMPTY if job.arrays.initial is None else (ref[job.row, job.head] for ref in job.arrays.initial)
    starts, first = (jnp.full(WIDTH, value, jnp.float32) for value in initial), jnp.int32(0)
    running = Running(*(plgpu.layout_cast(vector, PER_ROW) for vector in starts))
    weights, _, running = weigh(idioms.product(worker.own()[0], transposed(keys.take(first))), first, running)
    carry = idioms.zeros(out_ref.shape[3]), weights.astype(out_ref.dtype), running
    out, weights, running = lax.fori_loop(1, job.steps, advance, carry)
    out = idioms.add_products(out, (weights, values.take(job.steps - 1)))
    values.release(job.steps - 1)

    buffer = worker.own()[0] if job.buffers.out is None else job.buffers.out.at[worker.index]
    worker.store(out_ref, buffer, out * spread(reciprocal(running.total), out))
    for ref, vector in zip(running_refs, running, strict=True):
        idioms.store_plain(ref.at[job.row, job.head, worker.tokens], vector)


def attend(work: Work, initial: Running | None, options: Options) -> tuple[jax.Array, Running]:
    queries, (key_dim, value_dim) = work.pairs[2], (array.shape[3] for array in work.other)
    columns = 2 * WIDTH if max(key_dim, value_dim) <= 128 else WIDTH
    arrays, run = frame.arrays_of(work, columns)._replace(initial=initial), functools.partial(_attend, options)
    results = arrays.work.forward_results(frame.own_tile(work))
    out, running = frame.launch(run, "softmax_forward", arrays, results, columns, options.backend, results[0].shape[3])
    return resize(out, {1: queries, 3: value_dim}), Running(*(vector[..., :queries] for vector in running))
