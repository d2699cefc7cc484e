"""The scan for dq of normalised linear attention on Hopper, which computes delta = dO . out from its own result.

The normalised output of Katharopoulos et al., "Transformers are RNNs", arXiv:2006.16236, is out = r S^T q, where
r = 1 / q.z, and S and z are the state and the key sum that the query sees. Its gradient is

    u = r S dO        delta = dO . out = q . u        dq = u - delta r z

So a block that holds all of K needs no saved output. The two terms of dq nearly cancel wherever v has a mean, and
taking delta from u itself makes their rounding errors cancel too. u is a linear attention with dO as the queries, v as
the keys and k as the values, and with M the chunk's causal mask:

    P = r * (dO V^T) * M        U = r * dO S^T + P K        S'^T = S^T + V^T K        Z = z + M K

One error is left. The forward pass computed r from rounded features, so r q.Z misses 1 by up to 2e-4, and dq is off by
that fraction of delta. This matters for a document's first tokens, whose few keys do not average the rounding out. So
there the kernel first subtracts an estimate of delta from every dO . v: their mean over the keys that the query sees
in its chunk. That leaves dq the same, and takes the mean of v out of the delta that remains to be found.

It runs for calls without a gate and with head dims up to 128. It moves five token arrays where `scan.py` moves four,
and its hi/lo operands more than double the products, so it is near the limits of both memory and the tensor cores.

    warpgroup       work                                          waits on                      arrives on
    producer        loads dO, v, k and q by TMA, and stores dq    released                      loaded
    score           elu+1 of q; P as hi and lo; M                 loaded, released              scored
    state, 1 or 2   64 columns of K of S^T and z each; U and dq   loaded, scored, delta_ready   delta_ready, released

One step:

1. The producer's copies land in a stage of the ring: `loaded`. Padding is cleared as in `scan.py`.
2. The score warpgroup applies elu+1 to q in place, and stores P, M and the estimate of delta: `scored`.
3. Meanwhile each state warpgroup computes dO S^T and updates z. It then waits for P, adds P K, and issues S'.
4. It stores its partial sum of q . u in shared memory: `delta_ready`.
5. It computes M K while the other state warpgroup catches up, and then adds the partial sums to get delta.
6. It writes dq over k in the stage: `released`. The producer stores dq by TMA.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_attn.chunked.mosaic.decay import visible
from pallas_attn.chunked.mosaic.pipeline import Shape
from pallas_attn.chunked.packing import CHUNK
from pallas_attn.gpu.mosaic import idioms
from pallas_attn.gpu.mosaic.idioms import WIDTH, load_tile, load_vector, per_column, spread, transposed
from pallas_attn.gpu.refs import Ref
from pallas_attn.linear import algebra
from pallas_attn.linear.mosaic import pipeline
from pallas_attn.linear.mosaic.pipeline import Block, Layout, Stage, StateStep, warpgroup
from pallas_attn.linear.mosaic.scan import compute_scores, paired_with_scores, read_state, store_k_sum
from pallas_attn.linear.scan import ChunkStates, Factor, Scan, ScanOutputs

MAX_HEAD_DIM = 2 * WIDTH  # two state warpgroups cover this K, and their registers hold a precise state of this V

# The block's size and its own buffers


class _Buffers(NamedTuple):
    delta: Ref  # [stages, state warpgroups, tokens]: the partial sums
    delta_ready: Ref  # a barrier for each stage: every state warpgroup has stored its partial sum
    estimate: Ref  # [stages, tokens]: the part of delta that P no longer holds


def _count_state_warpgroups(scan: Scan, shape: Shape, width: int, outputs: ScanOutputs) -> int:
    """One block must hold all of K, which is this scan's value dim."""
    return shape.value_dim // WIDTH


def _own_buffers(layout: Layout, d_states: ChunkStates | None) -> _Buffers:
    delta_ready = plgpu.Barrier(num_arrivals=layout.warpgroups, num_barriers=layout.depth)
    return _Buffers(idioms.vectors(layout.depth, layout.warpgroups), delta_ready, idioms.vectors(layout.depth))


# The score warpgroup


def _mask(stage: Stage) -> jax.Array:
    """M, which is 1 where a query sees a key that is not padding."""
    return jnp.where(visible(stage.packing), per_column(stage.factors.at[Factor.KEY_SCALE]), 0.0)


def _without_row_means(scores: jax.Array, stage: Stage, estimate: Ref) -> jax.Array:
    """Subtracts from P the mean of each row's visible entries, and stores that mean without its factor r."""
    plgpu.commit_smem()  # here and below, keeps the compiler from holding all of M in registers beside P
    means = scores.sum(1) / jnp.maximum(_mask(stage).sum(1), 1.0)
    idioms.store_plain(estimate, means * algebra.reciprocal(load_vector(stage.factors.at[Factor.QUERY_SCALE])))
    plgpu.commit_smem()
    return scores - spread(means) * _mask(stage)


def _with_no_estimate(scores: jax.Array, estimate: Ref) -> jax.Array:
    idioms.store_plain(estimate, plgpu.layout_cast(jnp.zeros(CHUNK, jnp.float32), idioms.PER_ROW))
    return scores


def _score_step(this: Block[_Buffers], step: jax.Array, stage: Stage) -> None:
    if this.scan.elu_on_values:  # the features of q are rounded to 16 bits, as they were for the forward divisors
        for index in range(this.job.state_warpgroups):
            pipeline.apply_elu_in_place(this.scan, stage.tiles.primal.at[index], index * WIDTH)
    if stage.has_scores:
        # P = r * (dO V^T) * M
        scores = compute_scores(this.scan, stage)
        estimate = this.buffers.own.estimate.at[this.buffers.ring.slot(step)]
        centre = functools.partial(_without_row_means, stage=stage, estimate=estimate)
        if stage.packing is None:  # a document then begins only in the first chunk
            scores = lax.cond(step == 0, centre, functools.partial(_with_no_estimate, estimate=estimate), scores)
        else:
            scores = centre(scores)
        *_, mask_buffer = pipeline.store_scores(this, step, scores)
        plgpu.commit_smem()  # keeps the compiler from building M while P still fills the registers
        mask_buffer[...] = idioms.narrow(_mask(stage), mask_buffer.dtype)
    pipeline.signal_scored(this, step)


# A state warpgroup


def _store_partial_delta(step: StateStep[_Buffers], u: jax.Array) -> jax.Array:
    """Step 4: stores q . u over this warpgroup's columns, and returns the slope of elu+1 at q.

    A token's terms lie in a column of the tile, which spans four warps. So they are written as hi and lo into the
    buffers of k and q, which are no longer needed, and loaded again transposed.
    """
    this, tiles = step.block, step.stage.tiles
    step.wait_for_scores()  # the score warpgroup has applied elu+1 to q
    plgpu.commit_smem()
    q = plgpu.load(transposed(tiles.primal), layout=idioms.TILE)
    for buffer, terms in zip((tiles.values, tiles.primal), step.operands(q.astype(jnp.float32) * u), strict=True):
        transposed(buffer)[...] = terms
    plgpu.commit_smem()
    partial = (load_tile(tiles.values) + load_tile(tiles.primal)).sum(1)
    idioms.store_plain(this.buffers.own.delta.at[step.slot, warpgroup()], partial)
    plgpu.commit_smem()
    plgpu.barrier_arrive(this.buffers.own.delta_ready.at[step.slot])
    if step.stage.has_scores:  # the scan for dk needs the whole delta
        partial += load_vector(this.buffers.own.estimate.at[step.slot]) * (1 / this.job.state_warpgroups)
    idioms.store_plain(this.job.of_chunk(this.outputs.delta, step.index).at[this.column_block], partial)
    return lax.optimization_barrier(jnp.minimum(q, 1))  # below 1, elu+1 is exp(x), which is its own slope


def _store_dq(
    step: StateStep[_Buffers], u: jax.Array, slopes: jax.Array, z: jax.Array, own_keys: jax.Array | None
) -> None:
    """Steps 5 and 6. `z` sums the keys of earlier chunks, and `own_keys` is M K, those that a query sees in its own."""
    buffers, factors = step.block.buffers.own, step.stage.factors
    plgpu.barrier_wait(buffers.delta_ready.at[step.slot])
    partials = (per_column(buffers.delta.at[step.slot, index]) for index in range(step.block.job.state_warpgroups))
    delta = functools.reduce(jnp.add, partials)
    # dq = u - delta r (z + M K)
    dq = u - delta * per_column(factors.at[Factor.QUERY_WEIGHT]) * spread(z)
    if own_keys is not None:
        dq -= delta * per_column(factors.at[Factor.QUERY_SCALE]) * own_keys
    step.store_outputs(dq * slopes.astype(jnp.float32) if step.scan.elu_on_values else dq)


def _state_step(step: StateStep[_Buffers], state: jax.Array) -> jax.Array:
    scan, stage = step.scan, step.stage
    # U = r * dO S^T
    inter_chunk = read_state(step, state)
    z = load_vector(step.k_sum)
    if stage.keys is None:  # a non-causal call only reads the state
        _store_dq(step, inter_chunk, _store_partial_delta(step, inter_chunk), z, None)
        return state

    count = 2 if scan.elu_on_values else 1  # without a feature map k is in bfloat16 already, and has no lo
    plgpu.commit_smem()
    k = step.load_features(stage.tiles.values)
    weighted_k = k * per_column(stage.factors.at[Factor.KEY_WEIGHT])
    store_k_sum(step.k_sum, z, stage, weighted_k)
    operands = step.operands(weighted_k)[:count]
    # S'^T = S^T + V^T K
    state_products = [(operand, stage.keys) for operand in operands]
    if scan.decays_state:
        # A document that ends inside the chunk has weights of 0 in S', yet its own queries still see its keys. So the
        # state is updated first, and then the registers of the weighted keys are reused for the plain ones.
        state = idioms.add_products(state * stage.factors[Factor.DECAY_CHUNK, 0], *state_products)
        operands = step.operands(k)[:count]
    # U += P K
    u = idioms.add_products(inter_chunk, *((x, transposed(p)) for x, p in paired_with_scores(step, operands)))
    # P lacks the estimate of delta, so the keys of earlier chunks must lose it too.
    estimate = per_column(step.block.buffers.own.estimate.at[step.slot])
    u -= estimate * per_column(stage.factors.at[Factor.QUERY_WEIGHT]) * spread(z)

    def finish() -> None:
        slopes = _store_partial_delta(step, u)
        # M K
        own_keys = idioms.add_products(
            idioms.zeros(CHUNK), *((operand, transposed(step.wait_for_scores()[2])) for operand in operands)
        )
        _store_dq(step, u, slopes, z, own_keys)

    def update_state_and_finish(state: Ref) -> None:
        for left, right in state_products:
            plgpu.wgmma(state, left, right)
        finish()

    if scan.decays_state:
        finish()
        return state
    return idioms.updating(update_state_and_finish, state)[0]


KERNEL = pipeline.Kernel(_count_state_warpgroups, _own_buffers, _score_step, _state_step)
