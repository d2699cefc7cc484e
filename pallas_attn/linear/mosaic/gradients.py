"""The gradient kernel of gated linear attention on Hopper: the scan for dq, extended to compute dk and dg too.

The gate is that of Mamba-2 (Dao and Gu, "Transformers are SSMs", arXiv:2405.21060), one for each head. The kernel
carries S^T forward through the chunks, and reads each chunk's dS', which the scan for dv stored.
With dP for the gradient of Q K^T:

    dP = scale * (dO V^T) * D
    dQ = dQ_inter + dP K          dQ_inter = scale * decay_from_start * dO S^T
    dK = dK_inter + dP^T Q        dK_inter = decay_to_end * V dS'^T

    dg_t = sum over j < t <= i of (dP * Q K^T)[i, j]        the pairs of tokens that gate t lies between
         + sum over i >= t of q_i . dQ_inter_i              the queries that read the entering state through it
         + sum over j < t of k_j . dK_inter_j               the keys that reach the leaving state through it
         + decay_chunk * sum(S * dS')                       the state that passes through the whole chunk

The scan's queries are dO here, its keys v, its values k and its primal q. The letters in this file's formulas are
the caller's arrays. Memory bounds its speed: with heads of 128 it moves six token arrays, and dS' is as large as two.

    warpgroup       work                                             waits on                          arrives on
    producer        loads dO, v, k and q by TMA; stores dq and dk    released                          loaded
    score           dP, and the first sum of dg                      loaded, released                  scored
    state, 1 or 2   64 columns of K of S^T each; dq, dk, and the     loaded, d_state_loaded, scored    released
                    other sums of dg; loads its own part of dS'

One step:

1. The producer's copies land in a stage of the ring: `loaded`. Padding is cleared as in `scan.py`.
2. The score warpgroup computes dP and Q K^T, and stores dP: `scored`. It then sums the pairs' part of dg.
3. Meanwhile each state warpgroup waits for its dS', computes dK_inter and sum(S * dS'), and starts the next load.
4. It waits for dP, and completes dK.
5. It computes dQ and S' as `scan.py` computes O and S', and writes dQ and dK over k and q in the stage.
6. It stores its partial sum of dg: `released`. The producer stores dq and dk by TMA, and XLA adds the partial sums.
"""

import functools
import operator
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_attn.chunked.mosaic.pipeline import DEPTHS, Copy, Job, Shape, count_state_warpgroups, state_blocks
from pallas_attn.chunked.packing import CHUNK
from pallas_attn.gpu.mosaic import idioms
from pallas_attn.gpu.mosaic.idioms import WIDTH, block, finished, load_tile, load_vector, per_column, spread, transposed
from pallas_attn.gpu.refs import Index, Ref
from pallas_attn.linear import algebra
from pallas_attn.linear.mosaic import pipeline
from pallas_attn.linear.mosaic.pipeline import Block, Layout, Stage, StateStep, features, present, warpgroup
from pallas_attn.linear.mosaic.scan import (
    compute_scores,
    finish_chunk,
    is_plain,
    paired_with_scores,
    read_state,
    rescale_scores,
    scaled_like_scores,
)
from pallas_attn.linear.scan import ChunkStates, Factor, Scan, ScanOutputs

# The block's size and its own buffers


class _Buffers(NamedTuple):
    """Each has an entry for each state warpgroup."""

    d_state: ChunkStates  # its 64 columns of dS'
    d_state_loaded: Ref  # a barrier
    scratch: Ref  # a tile for terms of dg, in bfloat16 for its range; one more follows for the score warpgroup
    token_terms: Ref  # two vectors: q . dQ_inter for each query, and k . dK_inter for each key


def _count_state_warpgroups(scan: Scan, shape: Shape, width: int, outputs: ScanOutputs) -> int:
    """Two state warpgroups have fewer registers each, which hold dk beside the state only in a plain, narrow step."""
    # float16's descales take a few more, and ptxas would then serialise the wgmmas.
    can_pair = is_plain(scan) and width <= 2 * WIDTH and not scan.rescales_update
    return count_state_warpgroups(shape, scan.backend.device.cores) if can_pair else 1


def _own_buffers(layout: Layout, d_states: ChunkStates | None) -> _Buffers:
    assert d_states is not None
    warpgroups = layout.warpgroups
    d_state = ChunkStates(
        idioms.tiles((warpgroups, layout.width, WIDTH), layout.dtype),
        descale=None if d_states.descale is None else plgpu.SMEM((warpgroups, layout.width), jnp.float32),
        k_sum=None if d_states.k_sum is None else idioms.vectors(warpgroups),
    )
    return _Buffers(
        d_state,
        d_state_loaded=plgpu.Barrier(num_arrivals=len(present(*d_states)), num_barriers=warpgroups),
        scratch=idioms.tiles((warpgroups + 1, CHUNK, CHUNK), jnp.bfloat16),
        token_terms=idioms.vectors(warpgroups, 2),
    )


def _own_scratch(this: Block[_Buffers]) -> Ref:
    return idioms.select_buffers(this.buffers.own.scratch, warpgroup())


def fill(scratch: Ref, tile: jax.Array) -> None:
    """Overwrites the scratch tile once all four warps have read it, and makes the new one visible to them."""
    plgpu.commit_smem()
    scratch[...] = tile.astype(scratch.dtype)
    plgpu.commit_smem()


def _in_bfloat16(tile: jax.Array, dtype: jnp.dtype) -> list[jax.Array]:
    """The tiles that stand for terms of dg in the scratch. float16 inputs need the bits of two."""
    return algebra.split_hi_lo(tile) if dtype == jnp.float16 else [tile]


def _store_partial_dg(this: Block[_Buffers], step: jax.Array, dg: jax.Array) -> None:
    place = this.job.part * (this.job.state_warpgroups + 1) + warpgroup()
    idioms.store_plain(this.job.of_chunk(this.outputs.dg, step).at[place], dg)


# The score warpgroup


def _zeros_after(d_scores: jax.Array, job: Job) -> jax.Array:
    """The zeros from which Q K^T is accumulated. Where registers are short, they depend on dP.

    Beside two state warpgroups, the score warpgroup has no room for two accumulators. Left free, ptxas may finish dP
    while Q K^T runs, run out of registers, and serialise every wgmma.
    """
    return d_scores * 0.0 if job.state_warpgroups == 2 else idioms.zeros(CHUNK)


def _add_query_key_products(total: jax.Array, scan: Scan, stage: Stage, first_column: Index, scratch: Ref) -> jax.Array:
    """Adds Q K^T over the block's columns of K. The features of k pass through `scratch` on their way to wgmma."""
    warpgroups = range(stage.tiles.values.shape[0])
    pairs = [(stage.tiles.primal.at[index], stage.tiles.values.at[index]) for index in warpgroups]
    if not scan.elu_on_values:
        return idioms.add_products(total, *((q, transposed(k)) for q, k in pairs))
    for index, (q, k) in enumerate(pairs):
        first = first_column + index * WIDTH
        for k_part in _in_bfloat16(features(scan, load_tile(k), first, axis=1), k.dtype):
            fill(scratch, k_part)
            for q_part in _in_bfloat16(features(scan, load_tile(q), first, axis=1), q.dtype):
                total = idioms.add_products(total, (idioms.narrow(q_part, scratch.dtype), transposed(scratch)))
    return total


def later_pairs(by_pair: Ref) -> jax.Array:
    """Gate t lies between the pairs j < t <= i. So the pairs' part of its dg is the sum of this over j < t."""
    is_later = idioms.narrow(jnp.where(idioms.triangle(operator.le), 1.0, 0.0), by_pair.dtype)
    # later[t, j] = sum over i >= t of by_pair[i, j]
    return idioms.product(is_later, by_pair)


def _score_step(this: Block[_Buffers], step: jax.Array, stage: Stage) -> None:
    # dP = scale * (dO V^T) * D
    d_scores = compute_scores(this.scan, stage)
    first_column, scratch = this.job.columns(0).start, _own_scratch(this)
    query_key = _add_query_key_products(_zeros_after(d_scores, this.job), this.scan, stage, first_column, scratch)
    # dlog(D) = dP * (Q K^T)
    hi, *rest = _in_bfloat16(d_scores * query_key, stage.keys.dtype)
    fill(scratch, hi)
    if this.scan.rescales_scores:
        d_scores = rescale_scores(this, step, d_scores, by_row=False)
    pipeline.store_scores(this, step, d_scores)
    pipeline.signal_scored(this, step)
    later = later_pairs(_own_scratch(this))
    for lo in rest:
        fill(scratch, lo)
        later += later_pairs(_own_scratch(this))
    _store_partial_dg(this, step, jnp.where(idioms.triangle(operator.gt), later, 0.0).sum(1))


# A state warpgroup


def _own_d_state(this: Block[_Buffers]) -> ChunkStates:
    return idioms.select_buffers(this.buffers.own.d_state, warpgroup())


def _load_d_state(this: Block[_Buffers], step: jax.Array) -> None:
    """Starts the copy of this warpgroup's columns of dS'. It has one buffer, so it stays out of the ring."""
    assert this.inputs.d_states is not None
    columns = block(this.column_block)
    places = ChunkStates(kv=(slice(None), columns), descale=slice(None), k_sum=columns)
    copies = zip(this.inputs.d_states, places, _own_d_state(this), strict=True)

    @pl.when(step < this.job.steps)
    def _() -> None:
        for array, place, buffer in copies:
            if array is not None:
                copy = Copy(this.of_chunk_states(array, step).at[place], buffer)
                copy.load(this.buffers.own.d_state_loaded.at[warpgroup()])


def _use_d_state(step: StateStep[_Buffers], state: jax.Array, d_state: ChunkStates) -> tuple[jax.Array, jax.Array]:
    """Returns dK_inter, and decay_chunk * sum(S * dS') for each of the warpgroup's columns of K."""
    factors = step.stage.factors
    # A float16 dS' has a descale for each column of V. The product sums over V, so all are brought to the largest.
    descale = None if d_state.descale is None else per_column(d_state.descale).max(1)

    def multiply(total: Ref) -> tuple[jax.Array, jax.Array]:
        by_state = []
        for columns, part in state_blocks(state, WIDTH):
            rounded = plgpu.load(transposed(d_state.kv.at[columns]), layout=idioms.TILE)
            widened = rounded.astype(jnp.float32)
            if descale is not None:
                widened *= per_column(d_state.descale.at[columns]) * spread(1 / descale)
                rounded = widened.astype(rounded.dtype)
            by_state.append((part * widened).sum(1))
            # V dS'^T
            plgpu.wgmma(total, rounded, transposed(step.stage.keys.at[:, columns]))
        return finished(total), functools.reduce(operator.add, by_state)

    dk, by_state = idioms.with_accumulators(multiply, CHUNK)
    if step.descale is not None:
        by_state *= step.descale
    if descale is not None:
        dk *= spread(descale)
        by_state *= descale
    if d_state.k_sum is not None:  # z is one more column of S, in which v is 1
        d_k_sum = load_vector(d_state.k_sum)
        dk += spread(d_k_sum)
        by_state += d_k_sum * load_vector(step.k_sum)
    scale = step.scan.scale
    dk_inter = dk * (scale * per_column(factors.at[Factor.KEY_WEIGHT]))
    return dk_inter, by_state * (scale * factors[Factor.DECAY_CHUNK, 0])


def _store_token_sums(step: StateStep[_Buffers], terms: jax.Array, scratch: Ref, sums: Ref) -> None:
    """Sums each token's terms. They lie in a column, which spans four warps, so the tile is transposed in `scratch`."""

    def sum_of(part: jax.Array) -> jax.Array:
        fill(scratch, part)
        return load_tile(transposed(scratch)).sum(1)

    parts = _in_bfloat16(terms, step.stage.keys.dtype)
    idioms.store_plain(sums, functools.reduce(operator.add, map(sum_of, parts)))


def _key_gradient(step: StateStep[_Buffers], dk_inter: jax.Array) -> jax.Array:
    """Step 4. dk is rounded at once, as it must stay in registers while dq is computed."""
    scan, tiles = step.scan, step.stage.tiles
    q = step.operands(step.load_features(tiles.primal)) if scan.elu_on_values else [transposed(tiles.primal)]
    # dK = dK_inter + dP^T Q
    dk = idioms.add_products(scaled_like_scores(step, dk_inter), *paired_with_scores(step, q))
    if scan.rescales_scores:
        dk *= per_column(step.output_scales)
    if scan.elu_on_values:
        dk *= algebra.elu_slope(load_tile(transposed(tiles.values)))
    return lax.optimization_barrier(dk.astype(tiles.values.dtype))


def _state_step(step: StateStep[_Buffers], state: jax.Array) -> jax.Array:
    this, tiles = step.block, step.stage.tiles
    scratch = _own_scratch(this)
    by_query, by_key = (this.buffers.own.token_terms.at[warpgroup(), index] for index in range(2))

    plgpu.barrier_wait(this.buffers.own.d_state_loaded.at[warpgroup()])
    dk_inter, by_state = _use_d_state(step, state, _own_d_state(this))
    plgpu.commit_smem()
    _load_d_state(this, step.index + 1)
    # dlog(decay_to_end) = k . dK_inter
    _store_token_sums(step, dk_inter * step.load_features(tiles.values), scratch, by_key)
    dk = _key_gradient(step, dk_inter)

    dq_inter = read_state(step, state)
    # The state's term is in every gate's sum, and so is the last query's, so the two are stored together.
    last = jnp.where(idioms.fresh_columns(CHUNK) == CHUNK - 1, spread(by_state), 0.0)
    # dlog(decay_from_start) = q . dQ_inter
    _store_token_sums(step, dq_inter * step.load_features(tiles.primal) + last, scratch, by_query)
    state = finish_chunk(step, state, dq_inter, dk)

    # dg_t = sum over i >= t of by_query[i] + sum over j < t of by_key[j]
    dg = jnp.where(idioms.triangle(operator.le), per_column(by_query), per_column(by_key)).sum(1)
    _store_partial_dg(this, step.index, dg)
    return state


KERNEL = pipeline.Kernel(
    _count_state_warpgroups,
    _own_buffers,
    _score_step,
    _state_step,
    before_first_step=lambda this: _load_d_state(this, jnp.int32(0)),
    depths=(*DEPTHS, 1),  # beside a 256-wide dS', a precise scan has room for only one stage
)
