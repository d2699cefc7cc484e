"""The forward kernel on Hopper, after FlashAttention-3 (Shah et al., arXiv:2407.08608).

A block keeps a tile of Q in shared memory, and takes the tiles j of K and V in turn:

    S_j = Q K_j^T        P_j = exp(S_j - row_max)        O = O * rescale + P_j V_j        out = O / row_sum

The tensor cores bound its speed, provided that they never wait for the exponentials. So each consumer computes one
tile's softmax while the previous tile's P V runs, and the consumers also fill each other's gaps. In decoding there are
few queries, and the bound is the time to read K and V.

    warpgroup      registers     work
    consumers, 2   232           64 queries each: both products and the softmax, with O in registers
           or 3    160           the same, at head dims up to 64
    producer       40, or 32     copies K and V by TMA into two rings of 2 to 4 slots

    barrier                      who arrives                              who waits
    keys.loaded, values.loaded   the producer's copies                    the consumers
    keys.released                each consumer, once S_j is done          the producer
    values.released              each consumer, once P_j V_j is done      the producer
    resident_loaded              a consumer's copy of Q                   that consumer

Step j of a consumer:

    1. Wait for V_{j-1}. The previous step has already waited for K_j.
    2. Start S_j = Q K_j^T, and rescale O while it runs.
    3. Start O += P_{j-1} V_{j-1}. In training, add the rounded P_{j-1} to row_sum.
    4. Wait for S_j alone, and release K_j.
    5. While the second product runs, mask S_j and compute P_j, the rescale factors and the rows' new state.
    6. Wait for K_{j+1}. After the job's last S, start to load the next job's Q instead.
    7. Wait for O, and release V_{j-1}.

The first step has no P V, and the last P V follows the loop. In training the kernel also stores the remainder of O's
rounding (see `pivot.py`). `pipeline.py` has the producer and the buffers.
"""

import functools
import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_attn.core.arrays import LOG2_E, reciprocal, resize, round_up
from pallas_attn.gpu.mosaic import idioms, tma
from pallas_attn.gpu.mosaic.gather import any_column, in_any_row_of_warp
from pallas_attn.gpu.mosaic.idioms import PER_ROW, WIDTH
from pallas_attn.gpu.mosaic.launch import Role, fits, launch, take_roles
from pallas_attn.gpu.refs import Ref
from pallas_attn.softmax.algebra import EMPTY, Options, SoftmaxState, rounded, spread
from pallas_attn.softmax.mosaic import panels, pipeline
from pallas_attn.softmax.mosaic.panels import Panels
from pallas_attn.softmax.mosaic.pipeline import Buffers, Consumer, Staging, TiledWork, wait_for_tile
from pallas_attn.softmax.mosaic.scheduler import TileScheduler, count_blocks, schedule_tiles
from pallas_attn.softmax.work import ForwardResults, Work

_LARGEST_FUSED = 256.0  # up to this exponent, its rounding changes a weight by at most 1e-5

_Softmax = tuple[jax.Array, jax.Array, SoftmaxState]  # P, the rescale factors and the new state


class _Carry(NamedTuple):
    out: jax.Array  # O, before the last rescale and without the last P V
    weights: jax.Array  # the last P, rounded
    rescale: jax.Array
    state: SoftmaxState


def _next_weights(options: Options, scores: jax.Array, state: SoftmaxState) -> _Softmax:
    """`Logits.next_weights`, with one fused multiply-add for each score in place of a subtraction and a product.

    Rounding row_max * factor would spoil the exponents of a row with huge scores, so such a row still subtracts first.
    """
    factor = options.logits.unit * LOG2_E
    row_max = jnp.maximum(state.row_max, scores.max(1))
    rescale = options.logits.weights(state.row_max, row_max)
    is_huge = jnp.abs(row_max * factor) > _LARGEST_FUSED
    scores = lax.cond(
        in_any_row_of_warp(is_huge, options.backend),
        lambda scores: scores - spread(jnp.where(is_huge, row_max, 0.0), scores),
        lambda scores: scores,
        scores,
    )
    weights = jnp.exp2(scores * factor - spread(jnp.where(is_huge, 0.0, row_max * factor), scores))
    return weights, rescale, SoftmaxState(row_max, state.row_sum * rescale)


def _rescaled(options: Options, out: jax.Array, rescale: jax.Array) -> jax.Array:
    """Late in a long row the maximum seldom changes, and a warp in which none has changed skips the work."""
    has_changed = in_any_row_of_warp(rescale != 1, options.backend)
    return lax.cond(has_changed, lambda out: out * spread(rescale, out), lambda out: out, out)


def _holds_half_of_q(work: Work) -> bool:
    """With heads of 256, in one panel, that is as much of Q as the registers have room for."""
    return work.head_dims == (4 * WIDTH, 4 * WIDTH) and not (tma.is_ragged(work.q) or tma.is_ragged(work.k))


class _Steps:
    """One consumer's work on one job: the first tile, each further one, and the end."""

    def __init__(self, options: Options, consumer: Consumer) -> None:
        self.options = options
        self.consumer = consumer
        self.job = job = consumer.job
        self.keys, self.values, _ = job.buffers.rings
        # In training, row_sum adds up the rounded P. Like O, it then lags one step behind.
        self.sums_rounded = job.work.saves_remainder
        self.sums_by_product = job.tiled.ones is not None
        # A product whose Q is in registers reads only K from shared memory.
        self.held: list[jax.Array] = []
        q, k = consumer.resident().q_or_k, self.keys.slots
        self.holds_all_of_q = len(q) == len(k) and WIDTH < max(job.work.head_dims) <= 2 * WIDTH
        if self.holds_all_of_q:
            self.held = [plgpu.load(panel, layout=idioms.TILE) for panel in q]
            consumer.prefetch_next_tile()
        elif _holds_half_of_q(job.work):
            self.held = [plgpu.load(panels.strips(q, 2 * WIDTH)[0], layout=idioms.TILE)]

    def _start_scores(self, products: Ref, k: Panels) -> None:
        q = self.held if self.holds_all_of_q else self.consumer.resident().q_or_k
        if self.held and not self.holds_all_of_q:
            q, k = [*self.held, panels.strips(q, 2 * WIDTH)[1]], panels.strips(k, 2 * WIDTH)
        # S_j = Q K_j^T
        panels.add_transposed_product(products, q, k)

    def _softmax(self, products: jax.Array, step: jax.Array, state: SoftmaxState) -> _Softmax:
        self.keys.release(step)
        scores, _ = self.options.logits.scores(products)
        weights, rescale, state = _next_weights(self.options, self.consumer.apply_mask(scores, step), state)
        state = state if self.sums_rounded else state.with_weights(weights)
        result = lax.optimization_barrier((weights, rescale, state))
        # Waiting for K at this point also stops ptxas from moving the wait for P V ahead of the softmax.
        after_last = (lambda: None) if self.holds_all_of_q else self.consumer.prefetch_next_tile
        lax.cond(step + 1 < self.job.steps, lambda: self.keys.wait(step + 1), after_last)
        return result

    def first(self, state: SoftmaxState, out_ref: Ref) -> _Carry:
        """Computes the first tile's P."""
        step = jnp.int32(0)

        def multiply(products: Ref) -> jax.Array:
            self._start_scores(products, wait_for_tile(self.keys, step))
            return idioms.finished(products)

        weights, rescale, state = self._softmax(idioms.with_accumulators(multiply, self.job.columns), step, state)
        return _Carry(self.consumer.zeros_for(out_ref), weights.astype(out_ref.dtype), rescale, state)

    def advance(self, step: jax.Array, carry: _Carry) -> _Carry:
        """Step j of the timeline above."""
        consumer, backend = self.consumer, self.options.backend
        k = tma.tiled(self.keys.operand(step))
        previous_v = consumer.own_columns(wait_for_tile(self.values, step - 1))

        def multiply(products: Ref, total: Ref, row_sums: Ref = None) -> tuple[jax.Array, _Softmax]:
            self._start_scores(products, k)
            out = _rescaled(self.options, lax.optimization_barrier(carry.out), carry.rescale)
            if not backend.interpret:  # which cannot set an accumulator
                total[...] = out
            # O = O * rescale + P_{j-1} V_{j-1}
            pending = panels.add_product(total, carry.weights, previous_v)
            state = carry.state
            if self.sums_by_product:
                # row_sum += P_{j-1} 1
                pending += consumer.add_row_sums(row_sums, carry.weights)
            elif self.sums_rounded:
                state = lax.optimization_barrier(state.with_weights(carry.weights))
            weights, rescale, state = self._softmax(idioms.finished(products, pending), step, state)
            out = idioms.finished(total) + out if backend.interpret else idioms.finished(total)
            if self.sums_by_product:
                added = any_column(idioms.finished(row_sums), backend)
                state = state._replace(row_sum=state.row_sum + rescale * added)
            return out, (weights, rescale, state)

        widths = [self.job.columns, carry.out.shape[1]] + [pipeline.SUM_COLUMNS] * self.sums_by_product
        out, (weights, rescale, state) = idioms.with_accumulators(multiply, *widths)
        self.values.release(step - 1)
        return _Carry(out, weights.astype(carry.weights.dtype), rescale, state)

    def last(self, carry: _Carry) -> tuple[jax.Array, SoftmaxState]:
        """Adds the last product, and normalises O."""
        out, weights, rescale, state = carry
        last_v = self.consumer.own_columns(wait_for_tile(self.values, self.job.steps - 1))

        def add(total: Ref) -> None:
            # O = O * rescale + P V
            panels.add_product(total, weights, last_v)

        if self.sums_rounded:
            state = state.with_weights(weights)
        (out,) = idioms.updating(add, out * spread(rescale, out))
        self.values.release(self.job.steps - 1)
        return out * spread(reciprocal(state.row_sum), out), state


def _consume(options: Options, initial: SoftmaxState | None, results: ForwardResults, consumer: Consumer) -> None:
    job = consumer.job
    out_ref, remainder_ref, state_refs = results
    consumer.wait_for_resident()
    steps = _Steps(options, consumer)
    starts = EMPTY if initial is None else (ref[job.coords.sequence, job.head] for ref in initial)
    state = SoftmaxState(*(plgpu.layout_cast(jnp.full(WIDTH, value, jnp.float32), PER_ROW) for value in starts))
    out, state = steps.last(lax.fori_loop(1, job.steps, steps.advance, steps.first(state, out_ref)))

    _store_out(consumer, out_ref, out)
    if job.work.saves_remainder:
        remainder = out - rounded(out, out_ref.dtype, in_xla=options.backend.interpret).astype(jnp.float32)
        if job.buffers.staging.remainder is None:
            _store_out(consumer, remainder_ref, remainder)
        else:
            consumer.store(remainder_ref, job.buffers.staging.remainder, remainder)
    consumer.store_vectors(state_refs, state)


def _store_out(consumer: Consumer, out_ref: Ref, out: jax.Array) -> None:
    """Stores O in strips of columns as wide as its staging buffer, which is usually all of it."""
    if consumer.stores_directly:
        return consumer.store_directly(out_ref, out)
    buffers = consumer.job.buffers.staging.out or consumer.job.buffers.resident.q_or_k
    width = sum(panel.shape[-1] for panel in tma.tiled(buffers))
    for first in range(0, out.shape[1], width):
        # TMA may still be reading the buffer, for the previous strip or the previous job.
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        consumer.store(out_ref, buffers, out[:, first : first + width], first)


def _kernel(
    options: Options,
    inputs: tuple[TiledWork, SoftmaxState | None, TileScheduler | None],
    results: ForwardResults,
    buffers: Buffers,
) -> None:
    tiled, initial, scheduler = inputs
    consumers = buffers.resident_loaded.shape[0]
    consumer_registers, producer_registers = (160, 32) if consumers == 3 else (232, 40)
    if _holds_half_of_q(tiled.work):
        consumer_registers, producer_registers = 240, 24
    for_each_job = functools.partial(pipeline.for_each_job, tiled, scheduler, buffers)
    consume = functools.partial(_consume, options, initial, results)
    take_roles(
        *pipeline.consumer_roles(
            for_each_job, consume, tiled.work, tiled.work.head_dims[1], consumers, consumer_registers, options.backend
        ),
        Role(lambda: for_each_job(pipeline.produce), producer_registers),
    )


def _tile_sizes(work: Work) -> tuple[int, int]:
    """The queries in a resident tile, and the keys in a streamed one."""
    key_dim, value_dim = work.head_dims
    if pipeline.has_wide_heads(work):
        return WIDTH, WIDTH // 2
    # Narrow heads spend most of their time in the softmax, and leave registers for a third consumer to hide it.
    consumers = 3 if max(key_dim, value_dim) <= WIDTH else 2
    rows = min(round_up(work.resident_tokens, WIDTH), consumers * WIDTH)
    return rows, 2 * WIDTH if key_dim <= 192 and value_dim <= 128 else WIDTH


def _staging_choices(q: Ref, results: ForwardResults, consumers: int, *, is_persistent: bool) -> list[Staging]:
    """The largest buffers come first. O can reuse Q's buffer, unless the next job's Q is loading into it."""
    out = results.out
    whole = round_up(out.shape[3], WIDTH)
    widths = [width for width in range(whole, 0, -WIDTH) if whole % width == 0]
    choices = [Staging(panels.allocate(out, consumers, WIDTH, width=width)) for width in widths]
    if out.shape[3] == q.shape[3] and not is_persistent:
        choices = [Staging()]
    if results.remainder is None:
        return choices
    return [choices[0]._replace(remainder=panels.allocate(out, consumers, WIDTH)), *choices]


def attend(work: Work, initial: SoftmaxState | None, options: Options) -> ForwardResults:
    backend = options.backend
    rows, columns = _tile_sizes(work)
    consumers = rows // WIDTH
    is_wide = pipeline.has_wide_heads(work)
    readers = len(pipeline.split_columns(work.head_dims[1])) if is_wide else consumers
    cluster = pipeline.cluster_size(work, backend)
    scheduler = None if is_wide else schedule_tiles(work, rows, columns, backend.device.cores, cluster)
    tiled = pipeline.tiled_work(work, rows, columns, backend)
    if work.saves_remainder and max(work.head_dims) <= 2 * WIDTH:
        tiled = pipeline.with_ones(tiled, columns)
    results = tiled.work.forward_results(rows)
    stagings = _staging_choices(tiled.work.q, results, consumers, is_persistent=scheduler is not None)
    if is_wide or work.is_ragged:
        stagings = [Staging()]
    choices_for = functools.partial(
        pipeline.buffer_choices, tiled, columns, consumers=consumers, readers=readers, cluster=cluster
    )
    choices = choices_for(stagings=stagings)
    if work.saves_remainder:  # a buffer for the remainder saves more time than deeper rings do
        choices = itertools.chain(choices_for(stagings=stagings[:1]), choices)
    out, remainder, state = launch(
        functools.partial(_kernel, options),
        name="softmax_forward",
        inputs=(tiled, initial, scheduler),
        outputs=results,
        buffers=next(filter(fits, choices)),
        blocks=count_blocks(tiled.work, rows, scheduler, cluster),
        warpgroups=readers + 1,
        backend=backend,
        cluster=cluster,
    )
    shape = {1: work.resident_tokens, 3: work.head_dims[1]}
    return ForwardResults(resize(out, shape), None if remainder is None else resize(remainder, shape), state)
