"""The forward kernel.

A consumer starts two products together, the next tile's Q K^T and the last tile's P V. It takes the softmax of the new
scores while the second product runs. After a job's last Q K^T it starts to load the next job's queries.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_attn.core.arrays import reciprocal, resize, round_up
from pallas_attn.gpu.mosaic import idioms, tma
from pallas_attn.gpu.mosaic.idioms import PER_ROW, WIDTH
from pallas_attn.gpu.refs import Ref
from pallas_attn.softmax.algebra import EMPTY, Options, SoftmaxState, spread
from pallas_attn.softmax.mosaic import panels, pipeline, schedule
from pallas_attn.softmax.mosaic.pipeline import Consumer, take
from pallas_attn.softmax.work import Work

_Softmax = tuple[jax.Array, jax.Array, SoftmaxState]  # P, rescale and the new state
_Carry = tuple[jax.Array, jax.Array, SoftmaxState]  # O, the last tile's P, which O still lacks, and the state


def _store_out(consumer: Consumer, out_ref: Ref, out: jax.Array) -> None:
    """Strip by strip, if shared memory had no room for all of it."""
    buffers = consumer.job.buffers.out or consumer.job.buffers.resident.q_or_k
    width = sum(panel.shape[-1] for panel in tma.tiled(buffers))
    for first in range(0, out.shape[1], width):
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)  # for the strip before, which may be the last job's
        consumer.store(out_ref, buffers, out[:, first : first + width], first)


def _attend(options: Options, consumer: Consumer, results: tuple[Ref, SoftmaxState]) -> None:
    job = consumer.job
    out_ref, state_refs = results
    keys = job.buffers.rings.q_or_k
    values = job.buffers.rings.do_or_v
    first = jnp.int32(0)
    can_set_accumulator = not options.backend.interpret

    def softmax(products: jax.Array, step: jax.Array, state: SoftmaxState) -> _Softmax:
        keys.release(step)
        scores, _ = options.logits.scores(products)
        result = lax.optimization_barrier(options.logits.online_softmax(consumer.hide(scores, step), state))
        # Here, this wait also keeps ptxas from putting the wait for P V ahead of the softmax.
        lax.cond(step + 1 < job.steps, lambda: keys.wait(step + 1), consumer.load_next_job)
        return result

    def first_products(products: Ref) -> jax.Array:
        # S = Q K^T, for the first tile
        panels.add_transposed_product(products, consumer.resident().q_or_k, take(keys, first))
        return idioms.finished(products)

    def advance(step: jax.Array, carry: _Carry) -> _Carry:
        out, last_weights, state = carry
        k = tma.tiled(keys.operand(step))
        last_v = take(values, step - 1)

        def multiply(products: Ref, total: Ref) -> tuple[jax.Array, _Softmax]:
            if can_set_accumulator:
                total[...] = out
            # S = Q K^T
            panels.add_transposed_product(products, consumer.resident().q_or_k, k)
            # O += P V, for the last tile
            pending = panels.add_product(total, last_weights, last_v)
            result = softmax(idioms.finished(products, pending), step, state)
            return idioms.finished(total) if can_set_accumulator else idioms.finished(total) + out, result

        out, (weights, rescale, state) = idioms.with_accumulators(multiply, job.columns, out.shape[1])
        values.release(step - 1)
        return out * spread(rescale, out), weights.astype(out_ref.dtype), state

    initial = job.operands.initial
    starts = EMPTY if initial is None else (ref[job.row, job.head] for ref in initial)
    state = SoftmaxState(*(plgpu.layout_cast(jnp.full(WIDTH, value, jnp.float32), PER_ROW) for value in starts))
    weights, _, state = softmax(idioms.with_accumulators(first_products, job.columns), first, state)
    carry = idioms.zeros(round_up(out_ref.shape[3], WIDTH)), weights.astype(out_ref.dtype), state
    out, weights, state = lax.fori_loop(1, job.steps, advance, carry)
    last_v = take(values, job.steps - 1)

    def add_last(total: Ref) -> None:
        # O += P V, for the last tile
        panels.add_product(total, weights, last_v)

    (out,) = idioms.updating(add_last, out)
    values.release(job.steps - 1)

    _store_out(consumer, out_ref, out * spread(reciprocal(state.row_sum), out))
    for ref, vector in zip(state_refs, state, strict=True):
        idioms.store_plain(ref.at[*job.place.result_at, consumer.tokens], vector)


def attend(work: Work, initial: SoftmaxState | None, options: Options) -> tuple[jax.Array, SoftmaxState]:
    queries = work.resident_tokens
    key_dim, value_dim = work.head_dims
    rows = pipeline.resident_tile(work)
    columns = 2 * WIDTH if key_dim <= 192 and value_dim <= 128 else WIDTH
    shares = schedule.share_jobs(work, rows, columns, options.backend.device.cores)
    operands = pipeline.operands_of(work, columns, options.backend)._replace(initial=initial, schedule=shares)
    out, state = operands.work.forward_results(rows)
    consume = functools.partial(_attend, options)
    out, state = pipeline.run(consume, "softmax_forward", operands, (out, state), columns, options.backend, out)
    return resize(out, {1: queries, 3: value_dim}), state
