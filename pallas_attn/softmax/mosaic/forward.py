"""The forward kernel.

A worker starts two products together, the next tile's Q K^T and the last tile's P V, and then takes the softmax of
the new scores. Two workers take turns at the products, so that one's softmax runs while the other's products do.
"""

import functools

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
from pallas_attn.softmax.tile import Logits, Options, Running, spread
from pallas_attn.softmax.work import Work


def _wait_for_turn(worker: Worker) -> None:
    if worker.job.workers == 2:
        plgpu.barrier_wait(worker.job.buffers.turns.at[worker.index])


def _pass_turn(worker: Worker) -> None:
    if worker.job.workers == 2:
        plgpu.barrier_arrive(worker.job.buffers.turns.at[1 - worker.index])


def _attend(logits: Logits, worker: Worker, results: tuple[Ref, Running]) -> None:
    job, (out_ref, running_refs), (keys, values) = worker.job, results, worker.job.buffers.rings

    def weigh(products: jax.Array, step: jax.Array, running: Running) -> tuple[jax.Array, jax.Array, Running]:
        keys.release(step)
        weights, rescale, running = logits.advance(worker.hide(logits.scores(products)[0], step), running)
        return weights.astype(out_ref.dtype), rescale, running

    def advance(step: jax.Array, carry: tuple[jax.Array, jax.Array, Running]) -> tuple[jax.Array, jax.Array, Running]:
        (out, weights, running), k, v = carry, keys.take(step), values.take(step - 1)

        def multiply(products: Ref) -> tuple[jax.Array, jax.Array]:
            def start_both(total: Ref) -> None:
                plgpu.wgmma(products, worker.own()[0], transposed(k))
                plgpu.wgmma(total, weights, v)
                _pass_turn(worker)

            _wait_for_turn(worker)
            return idioms.updating(start_both, out)[0], idioms.finished(products)

        out, products = idioms.with_accumulators(multiply, job.columns)
        values.release(step - 1)
        weights, rescale, running = weigh(products, step, running)
        return out * spread(rescale, out), weights, running

    starts = (jnp.full(WIDTH, ref[job.row, job.head]) for ref in job.arrays.initial)
    running, first = Running(*(plgpu.layout_cast(vector, PER_ROW) for vector in starts)), jnp.int32(0)
    pl.when(worker.index == 1)(lambda: _pass_turn(worker))
    weights, _, running = weigh(idioms.product(worker.own()[0], transposed(keys.take(first))), first, running)
    out, weights, running = lax.fori_loop(1, job.steps, advance, (idioms.zeros(out_ref.shape[3]), weights, running))
    pl.when(worker.index == 0)(lambda: _wait_for_turn(worker))  # the second worker's last pass
    out = idioms.add_products(out, (weights, values.take(job.steps - 1)))
    values.release(job.steps - 1)

    buffer = worker.own()[0] if job.buffers.out is None else job.buffers.out.at[worker.index]
    worker.store(out_ref, buffer, out * spread(reciprocal(running.total), out))
    for ref, vector in zip(running_refs, running, strict=True):
        idioms.store_plain(ref.at[job.row, job.head, worker.tokens], vector)


def attend(work: Work, initial: Running, options: Options) -> tuple[jax.Array, Running]:
    queries, (key_dim, value_dim) = work.pairs[2], (array.shape[3] for array in work.other)
    columns = 2 * WIDTH if max(key_dim, value_dim) <= 128 else WIDTH
    arrays, run = frame.arrays_of(work, columns)._replace(initial=initial), functools.partial(_attend, options.logits)
    results = arrays.work.forward_results(frame.own_tile(work))
    out, running = frame.launch(run, "softmax_forward", arrays, results, columns, options.backend, results[0].shape[3])
    return resize(out, {1: queries, 3: value_dim}), Running(*(vector[..., :queries] for vector in running))
