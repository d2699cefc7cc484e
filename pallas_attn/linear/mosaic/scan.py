"""Linear attention's scan on Hopper. It computes the output, dv, and without a gate dq and dk.

For each chunk of 64 tokens, with S the state that enters it:

    P  = scale * (Q K^T) * D
    O  = scale * decay_from_start * Q S + P V
    S' = decay_chunk * S + K^T (decay_to_end * V)

This is the chunkwise form of Yang et al., "Gated Linear Attention Transformers with Hardware-Efficient Training",
arXiv:2312.06635, with one gate for each head as in Mamba-2 (Dao and Gu, arXiv:2405.21060). `linear/passes.py` says
which arrays are Q, K and V in each pass.

Memory bounds its speed. With heads of 128, a chunk moves 64 KiB for 6.3 MFLOP, which is 96 FLOP a byte where an H100
could do about 260. So each array is read once, the state never leaves the registers, and TMA runs 2 to 4 chunks ahead.

    warpgroup       work                                                 waits on            arrives on
    producer        loads each chunk by TMA, and stores its results      released            loaded
    score           P, which does not depend on S; z and 1 / q.z         loaded, released    scored
    state, 1 or 2   64 value columns of S each, in registers; O and S'   loaded, scored      released

Where heads of 64 value columns share Q and K, as in Mamba-2, the two state warpgroups take a head each. Q and K are
then loaded once for both, and the score warpgroup makes both heads' P from one Q K^T.

A stage with padding or a feature map is first rewritten in place. Whoever does that arrives on `prepared`, and the
consumers wait on that in place of `loaded`. The score warpgroup clears padding, and the state warpgroups apply elu+1.

One step:

1. The producer's copies of Q, K, V and the chunk's factors land in a stage of the ring: `loaded`.
2. The score warpgroup computes Q K^T, decays and masks it, and stores P in shared memory: `scored`.
3. Meanwhile each state warpgroup rounds S and computes Q S. The scan for dv under a gate also stores the rounded S.
4. It waits for P, and issues the wgmma for O += P V and then the one for S'.
5. While the wgmma for S' runs, it writes O over V in the stage. When that wgmma is done: `released`.
6. The producer stores O by TMA, and refills the stage.

A state warpgroup computes every product transposed, so that S^T is wgmma's left operand, which may stay in registers.
Its tiles are [64 value columns, tokens], and a factor for each token scales a column. The formulas above the products
are written untransposed. `pipeline.py` has the buffers, the producer and the loops around the two steps in this file.
"""

import functools
import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_attn.chunked.mosaic.decay import visible
from pallas_attn.chunked.mosaic.pipeline import Shape, count_state_warpgroups, state_blocks
from pallas_attn.chunked.packing import CHUNK
from pallas_attn.gpu.mosaic import idioms
from pallas_attn.gpu.mosaic.idioms import (
    WIDTH,
    block,
    finished,
    load_tile,
    load_vector,
    per_column,
    per_row,
    spread,
    transposed,
)
from pallas_attn.gpu.refs import Ref
from pallas_attn.linear import algebra
from pallas_attn.linear.mosaic import pipeline
from pallas_attn.linear.mosaic.pairs import Pair
from pallas_attn.linear.mosaic.pipeline import Block, Layout, Own, Stage, StateStep, strips, warpgroup
from pallas_attn.linear.scan import ChunkStates, Factor, Normalizer, Scan, ScanInputs, ScanOutputs, has_factor

# The block's size and its own buffers


class _Buffers(NamedTuple):
    """What the scan for dv needs under a gate."""

    delta: Ref  # [stages, state warpgroups, tokens], for `Normalizer.FOR_DV`
    staging: Ref  # [state warpgroups, 64, columns]: dS' on its way to global memory


def is_plain(scan: Scan) -> bool:
    """Whether a state warpgroup's step needs no registers for hi/lo operands, the feature map or the normaliser."""
    return not (scan.precise or scan.elu_on_keys or scan.elu_on_values or scan.normalizer)


def _count_state_warpgroups(scan: Scan, shape: Shape, width: int, outputs: ScanOutputs) -> int:
    """Two state warpgroups have fewer registers each, which hold a state wider than 128 only in a plain step."""
    can_pair = width <= 2 * WIDTH or (is_plain(scan) and outputs.chunk_states is None)
    return count_state_warpgroups(shape, scan.backend.device.cores) if can_pair else 1


def _pairs_heads(scan: Scan, shape: Shape, arrays: ScanInputs) -> bool:
    """With only 64 value columns in a head, two heads that share the queries and keys can fill a block."""
    if arrays.queries is None or arrays.keys is None or not is_plain(scan) or scan.rescales_state:
        return False
    _, _, key_heads, width = arrays.keys.shape
    are_shared = arrays.queries.shape[2] == key_heads and shape.heads % (2 * key_heads) == 0
    has_work = shape.slices > scan.backend.device.cores
    return are_shared and has_work and shape.value_dim == WIDTH and width <= 2 * WIDTH and not scan.rescales_scores


def _rounded_at_once(scan: Scan, width: int) -> int:
    """How many of the state's columns have a 16-bit copy in registers at one time."""
    return width if width <= 2 * WIDTH and not scan.precise else WIDTH


def _own_buffers(layout: Layout, d_states: ChunkStates | None) -> _Buffers:
    scan, _, outputs, warpgroups, depth, _ = layout
    staging = warpgroups, WIDTH, _rounded_at_once(scan, layout.width)
    return _Buffers(
        delta=idioms.vectors(depth, warpgroups) if scan.normalizer is Normalizer.FOR_DV else None,
        staging=None if outputs.chunk_states is None else idioms.tiles(staging, layout.dtype),
    )


# The key sum z, which lives in shared memory


def store_k_sum(k_sum: Ref, old: jax.Array, stage: Stage, weighted_keys: jax.Array) -> None:
    """z' = decay_chunk * z + the sum of the weighted keys, for one strip.

    Four threads load each entry of z, so the caller must put a `commit_smem` between its load of `old` and this.
    """
    idioms.store_plain(k_sum, stage.factors[Factor.DECAY_CHUNK, 0] * old + weighted_keys.sum(1))


def _add_keys_to_k_sum(stage: Stage, k_sum: list[Ref], delta: Ref = None) -> None:
    """Updates each strip of z. Given the delta that was just stored, it updates dz, whose terms are -delta q."""
    old = [load_vector(strip) for strip in k_sum]
    plgpu.commit_smem()
    weights = per_column(stage.factors.at[Factor.KEY_WEIGHT])
    if delta is not None:
        weights *= -per_column(delta)
    for index, tile in enumerate(strips(stage.keys)):
        store_k_sum(k_sum[index], old[index], stage, load_tile(transposed(tile)) * weights)


# The score warpgroup


def compute_scores(scan: Scan, stage: Stage) -> jax.Array:
    # P = scale * (Q K^T) * D
    return weighted_scores(scan, stage.factors, stage.packing, idioms.product(stage.queries, transposed(stage.keys)))


def weighted_scores(scan: Scan, factors: Ref, packing: Ref, scores: jax.Array) -> jax.Array:
    """From Q K^T to one head's P."""
    if scan.normalizer is Normalizer.FOR_DQ_DK and not scan.computes_delta:
        scores += per_row(factors.at[Factor.QUERY_EXTRA]) * per_column(factors.at[Factor.KEY_EXTRA])
    if has_factor(factors, Factor.KEY_SCALE):
        scores *= scan.scale * per_row(factors.at[Factor.QUERY_SCALE]) * per_column(factors.at[Factor.KEY_SCALE])
    else:
        scores *= scan.scale
    if scan.has_gates:
        scores *= jnp.exp(per_row(factors.at[Factor.GATE_SUM]) - per_column(factors.at[Factor.GATE_SUM]))
    return jnp.where(visible(packing, readers_in_rows=not scan.reverse), scores, 0.0)


def rescale_scores(this: Block[Own], step: jax.Array, scores: jax.Array, *, by_row: bool) -> jax.Array:
    """Brings P into float16's range, and stores its descales. A P that is also used transposed needs a single one."""
    descales = this.buffers.output_scales.at[this.buffers.ring.slot(step)]
    descale = algebra.float16_descale(jnp.abs(scores).sum(1), algebra.MIN_SCORE_DESCALE)
    if not by_row:  # the rows lie in four warps, so their maximum passes through shared memory
        idioms.store_plain(descales, descale)
        plgpu.commit_smem()
        descale = per_column(descales).max(1)
        plgpu.commit_smem()
    idioms.store_plain(descales, descale)
    return scores * spread(1 / descale)


def _reciprocals(stage: Stage, scores: jax.Array | None, k_sum: list[Ref]) -> jax.Array:
    """1 / divisor for each query, where divisor = scale * decay_from_start * Q z + rowsum(P)."""
    terms = (load_tile(tile) * per_column(strip) for tile, strip in zip(strips(stage.queries), k_sum, strict=True))
    divisors = sum(tile.sum(1) for tile in terms) * load_vector(stage.factors.at[Factor.QUERY_WEIGHT])
    return algebra.reciprocal(divisors if scores is None else divisors + scores.sum(1))


def _score_both_heads(this: Block[_Buffers], step: jax.Array, stage: Stage) -> None:
    """For a block whose two state warpgroups have a head each. Those share Q K^T, but not their decays."""
    query_key = idioms.product(stage.queries, transposed(stage.keys))
    for head, buffer in enumerate(pipeline.free_score_tiles(this, step)):
        scores = weighted_scores(this.scan, stage.factors.at[head], stage.packing, query_key)
        buffer[...] = idioms.narrow(scores, buffer.dtype)
    pipeline.signal_scored(this, step)


def _score_step(this: Block[_Buffers], step: jax.Array, stage: Stage) -> None:
    scan, buffers = this.scan, this.buffers
    if this.pairs_heads:
        _score_both_heads(this, step, stage)
        return
    scores = compute_scores(scan, stage) if stage.has_scores else None
    if scan.normalizer is Normalizer.FORWARD:
        k_sum = [buffer for buffer, _ in this.k_sum_strips()]
        if stage.queries is not None:
            idioms.store_plain(buffers.output_scales.at[buffers.ring.slot(step)], _reciprocals(stage, scores, k_sum))
        if stage.keys is not None:
            _add_keys_to_k_sum(stage, k_sum)
    if scores is not None:
        if scan.rescales_scores:
            scores = rescale_scores(this, step, scores, by_row=True)
        pipeline.store_scores(this, step, scores)
    pipeline.signal_scored(this, step)


# A state warpgroup


def read_state(
    step: StateStep[Own],
    state: jax.Array,
    staging: Ref = None,
    d_states: ChunkStates | None = None,
    is_stored: jax.Array | bool = True,
) -> jax.Array:
    """The inter-chunk part of the output. Given `d_states`, it also stores the rounded state there, by `staging`."""
    scan, queries, factors = step.scan, step.stage.queries, step.stage.factors
    rounding_descale = descale = step.rounding_descale(state)
    if descale is not None and step.descale is not None:
        descale = jnp.maximum(descale * step.descale, algebra.MIN_DESCALE)
    if d_states is not None and descale is not None:
        idioms.store_plain(d_states.descale, descale)

    def store(columns: pl.Slice, rounded: jax.Array) -> None:
        assert d_states is not None
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)  # the last copy must have left the staging buffer
        plgpu.commit_smem()
        staging[...] = rounded
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(staging, d_states.kv.at[:, columns])

    def multiply(total: Ref) -> jax.Array:
        for columns, part in state_blocks(state, _rounded_at_once(scan, state.shape[1])):
            rescaled = part if rounding_descale is None else part * spread(1 / rounding_descale, part.shape[1])
            operands = step.operands(rescaled, hi_lo=scan.precise_read)
            if d_states is not None:
                pl.when(is_stored)(functools.partial(store, columns, operands[0]))
            for operand in operands:
                # Q S
                plgpu.wgmma(total, operand, transposed(queries.at[:, columns]))
        return finished(total)

    out = idioms.with_accumulators(multiply, CHUNK)
    if descale is not None:
        out *= spread(descale)
    if scan.normalizer is Normalizer.FOR_DQ_DK and not scan.computes_delta:
        out += per_row(step.k_sum) * per_column(factors.at[Factor.QUERY_EXTRA])
    return out * per_column(factors.at[Factor.QUERY_WEIGHT])


def scaled_like_scores(step: StateStep[Own], tile: jax.Array) -> jax.Array:
    """Divides a tile by P's descale, if P has one, so that a product with P can be accumulated onto it."""
    if not step.scan.rescales_scores:
        return tile
    step.wait_for_scores()
    return tile * (1 / per_column(step.output_scales))


def paired_with_scores(step: StateStep[Own], operands: list[jax.Array | Ref]) -> list[tuple[jax.Array | Ref, Ref]]:
    """The pairs that make up a product with P. In a precise scan they are hi hi, hi lo and lo hi."""
    return list(itertools.product(operands, step.wait_for_scores()[: 1 + step.scan.precise]))[:3]


def _issue_value_products(step: StateStep[Own], states: tuple[Ref, ...], out: Ref, weights: jax.Array | None) -> int:
    """Issues the wgmmas for O += P V and then for S', and returns the number of those for S'."""
    scan, stage = step.scan, step.stage

    def add_intra_chunk(operands: list[jax.Array | Ref]) -> None:
        for operand, scores in paired_with_scores(step, operands):
            # O += P V
            plgpu.wgmma(out, operand, transposed(scores))

    def add_to_k_sum(weighted: jax.Array) -> None:
        old = load_vector(step.k_sum)
        plgpu.commit_smem()
        store_k_sum(step.k_sum, old, stage, weighted * per_column(stage.factors.at[Factor.KEY_EXTRA]))

    if out is not None and not scan.elu_on_values:  # wgmma reads V from shared memory, which spares registers
        add_intra_chunk([transposed(stage.tiles.values)])
    values = step.load_features(stage.tiles.values)
    if out is not None and scan.elu_on_values:
        add_intra_chunk(step.operands(values))
    # With a 256-wide state and dk live, only one hi/lo copy of V fits in registers. Wait for the wgmma, then reload V.
    reloads_values = scan.has_gates and scan.normalizer is Normalizer.FOR_DQ_DK and len(states) > 1
    if reloads_values:
        plgpu.wgmma_wait(0)
        plgpu.commit_smem()
        values = step.load_features(stage.tiles.values) * per_column(stage.factors.at[Factor.KEY_WEIGHT])
        add_to_k_sum(values)
    elif weights is not None:
        values *= weights
    if step.next_descale is not None:
        values *= spread(1 / step.next_descale)
    has_no_lo = not (scan.elu_on_values or scan.has_gates or scan.reverse)  # 16-bit values, times weights of 0 or 1
    operands = step.operands(values)[: 1 if has_no_lo else 2]
    for operand, (index, state) in itertools.product(operands, enumerate(states)):
        # S' = decay_chunk * S + K^T (decay_to_end * V)
        plgpu.wgmma(state, operand, stage.keys.at[:, block(index, state.shape[1])])
    if scan.normalizer is Normalizer.FOR_DQ_DK and not reloads_values:
        # This row cancels against the state, so it must sum the same rounded values as the state does.
        add_to_k_sum(values if scan.precise else operands[0].astype(jnp.float32))
    return len(operands) * len(states)


def _store_output(step: StateStep[Own], out: jax.Array, dk: jax.Array | None) -> None:
    scan, tiles = step.scan, step.stage.tiles
    if scan.normalizer is Normalizer.FORWARD or (scan.rescales_scores and step.stage.has_scores):
        step.wait_for_scores()
        out *= per_column(step.output_scales)
    if scan.elu_on_values:
        out *= algebra.elu_slope(load_tile(transposed(tiles.primal)))
    if step.block.outputs.out_lo is not None:
        step.store_outputs(*idioms.two_parts(out, tiles.values.dtype))
    else:
        step.store_outputs(*pipeline.present(out, dk))


def finish_chunk(
    step: StateStep[Own], state: jax.Array, inter_chunk: jax.Array | None, dk: jax.Array | None = None
) -> jax.Array:
    """Steps 4 and 5: adds P V to the result of `read_state`, stores that output and any dk, and returns S'."""
    scan, factors = step.scan, step.stage.factors
    if step.stage.keys is None:
        assert inter_chunk is not None
        _store_output(step, inter_chunk, dk)
        return state

    decay_chunk = factors[Factor.DECAY_CHUNK, 0]
    # The features of padding are not 0, so they need their weights of 0.
    needs_weights = scan.decays_state or scan.scales_keys or scan.elu_on_keys or scan.elu_on_values
    weights = per_column(factors.at[Factor.KEY_WEIGHT]) if needs_weights else None
    if step.descale is not None and step.next_descale is not None:
        state *= spread(decay_chunk / step.next_descale * step.descale, state.shape[1])
    elif scan.decays_state:
        state *= decay_chunk
    # A wgmma of 256 columns needs more registers than a block of four warpgroups is launched with, so it is halved.
    width = 2 * WIDTH if state.shape[1] == 4 * WIDTH else state.shape[1]
    states = [state[:, start : start + width] for start in range(0, state.shape[1], width)]
    outs = [] if inter_chunk is None else [scaled_like_scores(step, inter_chunk)]

    def accumulate(*accumulators: Ref) -> None:
        out = accumulators[-1] if outs else None
        pending = _issue_value_products(step, accumulators[: len(states)], out, weights)
        if out is None:
            step.store_outputs()
        else:
            _store_output(step, finished(out, pending), dk)

    return jnp.concatenate(idioms.updating(accumulate, *states, *outs)[: len(states)], 1)


def _delta_from_saved_output(step: StateStep[_Buffers]) -> None:
    """In the scan for dv, stores this warpgroup's partial sum of delta = dO . out, and updates its dz with it."""
    this, tiles = step.block, step.stage.tiles
    job, outputs = this.job, this.outputs
    delta = (load_tile(tiles.values) * (load_tile(tiles.saved_out) + load_tile(tiles.saved_out_lo))).sum(1)
    if outputs.delta is not None:
        idioms.store_plain(job.of_chunk(outputs.delta, step.index).at[this.column_block], delta)
    if this.scan.normalizer is not Normalizer.FOR_DV:
        return
    pieces = this.k_sum_strips()
    if outputs.chunk_states is not None:
        for buffer, columns in pieces:
            idioms.store_plain(
                this.of_chunk_states(outputs.chunk_states.k_sum, step.index).at[columns], load_vector(buffer)
            )
    own_delta = this.buffers.own.delta.at[this.buffers.ring.slot(step.index), warpgroup()]
    idioms.store_plain(own_delta, delta)
    _add_keys_to_k_sum(step.stage, [buffer for buffer, _ in pieces], own_delta)


def _read_and_store_state(step: StateStep[_Buffers], state: jax.Array, d_states: ChunkStates) -> jax.Array:
    """`read_state` in a scan whose state a gradient kernel needs: dS' under a gate, and S for a group of heads."""
    this = step.block
    rows = block(this.column_block)
    staging = idioms.select_buffers(this.buffers.own.staging, warpgroup())
    if this.scan.pairs_chunks:
        job = this.job
        pair = Pair.of(job.chunk(step.index), chunks=this.inputs.arrays.factors.shape[2])
        destination = ChunkStates(d_states.kv.at[job.row, pair.number, job.head_of(d_states.kv.shape[2]), rows])
        return read_state(step, state, staging, destination, pair.is_stored(reverse=this.scan.reverse))
    descale = None if d_states.descale is None else this.of_chunk_states(d_states.descale, step.index).at[rows]
    return read_state(
        step, state, staging, ChunkStates(this.of_chunk_states(d_states.kv, step.index).at[rows], descale)
    )


def _state_step(step: StateStep[_Buffers], state: jax.Array) -> jax.Array:
    if step.stage.tiles.saved_out is not None:
        _delta_from_saved_output(step)
    if step.stage.queries is None:
        inter_chunk = None
    elif (d_states := step.block.outputs.chunk_states) is not None:
        inter_chunk = _read_and_store_state(step, state, d_states)
    else:
        inter_chunk = read_state(step, state)
    return finish_chunk(step, state, inter_chunk)


KERNEL = pipeline.Kernel(_count_state_warpgroups, _own_buffers, _score_step, _state_step, pairs_heads=_pairs_heads)
