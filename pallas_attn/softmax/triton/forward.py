"""The forward kernel in Triton, after FlashAttention-2 (Dao, arXiv:2307.08691), and the merge for split-K.

One program keeps a tile of one head's Q in registers, and takes the visible tiles of K and V in turn:

    S = Q K^T        P = exp(S - row_max)        O = O * rescale + P V        out = O / row_sum

In decoding, several programs share a query's keys (see `decoding.py`). Each such split s gives a normalised output O_s
and its row's state, and a second kernel merges them. A sink counts as a split with O = 0.

    row_max = max_s row_max_s        w_s = row_sum_s exp(row_max_s - row_max)        out = sum_s w_s O_s / sum_s w_s
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_attn.core.arrays import ceil_div, power_of_two, reciprocal
from pallas_attn.gpu.refs import Index, Ref, block
from pallas_attn.gpu.triton import idioms
from pallas_attn.gpu.triton.compilers import takes_own_back_end
from pallas_attn.gpu.triton.launch import TritonConfig, launch
from pallas_attn.softmax.algebra import EMPTY, LOWEST, Logits, Options, SoftmaxState, spread, with_remainder
from pallas_attn.softmax.decoding import SplitResults
from pallas_attn.softmax.triton.program import ConfigTable, Program, Strips, choose_config, launch_jobs
from pallas_attn.softmax.work import ForwardResults, Work

_CONFIGS: ConfigTable = {
    (2, 64): ((64, 64, 4, 3), (128, 64, 4, 3)),
    (2, 128): ((128, 64, 8, 3), (128, 32, 4, 3)),
    (2, 256): ((128, 64, 8, 2), (64, 64, 4, 2)),
    (2, 512): ((32, 32, 8, 2), (16, 16, 8, 1)),
    (4, 64): ((128, 32, 8, 2), (64, 32, 4, 2)),
    (4, 128): ((64, 64, 4, 1), (32, 32, 4, 1)),
    (4, 256): ((16, 32, 8, 1), (16, 16, 4, 1)),
}
_THROUGH_JAX_TRITON: ConfigTable = {**_CONFIGS, (4, 128): ((128, 64, 8, 1), (32, 32, 4, 1))}
_ON_MMA = {128: (128, 32, 4, 3)}
_MERGE_TILE = 4096  # how many values a program of the merge holds: its splits times its columns


def _scale_rows(tile: Strips, factors: jax.Array) -> Strips:
    return [strip * spread(factors, strip) for strip in tile]


def _attend(program: Program, initial: SoftmaxState | None, results: ForwardResults) -> None:
    work, config, coords = program.work, program.config, program.coords
    out_ref, remainder_ref, state_refs = results
    key_head = lax.div(coords.head, work.group)
    queries = program.load_resident()

    def step(is_partial: bool, tokens: pl.Slice, carry: tuple[Strips, SoftmaxState]) -> tuple[Strips, SoftmaxState]:
        out, state = carry
        keys = program.load_streamed(key_head, tokens, is_partial)
        scores, _ = program.scores(queries, keys, coords.head, tokens, is_partial)
        weights, rescale, state = config.logits.next_weights(scores, state)
        if work.saves_remainder:
            weights = config.round(weights)
        state = state.with_weights(weights)
        # O = O * rescale + P V
        return config.add_product(_scale_rows(out, rescale), weights, keys.do_or_v), state

    starts = EMPTY if initial is None else (ref[coords.sequence, coords.head] for ref in initial)
    state = SoftmaxState(*(jnp.full(config.resident, value, jnp.float32) for value in starts))
    out, state = program.over_tiles(step, (program.zeros(out_ref), state))
    out = _scale_rows(out, reciprocal(state.row_sum))
    if work.saves_remainder:
        terms = [with_remainder(strip, out_ref.dtype, in_xla=config.interpret) for strip in out]
        out = [high for high, _ in terms]
        program.store_result(remainder_ref, [remainder for _, remainder in terms])
    program.store_result(out_ref, out)
    for ref, vector in zip(state_refs, state, strict=True):
        program.store_vector(ref, vector)


def attend(work: Work, initial: SoftmaxState | None, options: Options) -> ForwardResults:
    table = _CONFIGS if takes_own_back_end(options.backend) else _THROUGH_JAX_TRITON
    config = choose_config(table, work, options, _ON_MMA)
    results = work.forward_results(config.resident)
    return launch_jobs(_attend, "softmax_forward", work, initial, results, config, options.backend)


def _merge_kernel(logits: Logits, at_once: int, splits: SplitResults, results: tuple[Ref, SoftmaxState]) -> None:
    """One program merges a strip of one query's value columns. It loads `at_once` splits in each step."""
    out_ref, state_refs = results
    strip = _strip_width(splits, at_once)
    coords = splits.coords_of(pl.program_id(0), strip)
    values = block(coords.strip, strip)
    is_value = idioms.inside(values, out_ref.shape[3])

    def add(step: Index, carry: tuple[jax.Array, SoftmaxState]) -> tuple[jax.Array, SoftmaxState]:
        out, state = carry
        some = pl.ds(coords.first_split + step * at_once, at_once)
        is_split = idioms.inside(some, coords.first_split + coords.splits)
        at = splits.state_at(coords, some)
        row_maxes = idioms.load(splits.states.row_max.at[at], mask=is_split, other=LOWEST)
        row_sums = idioms.load_rows(splits.states.row_sum.at[at], is_split)
        view = splits.outs.at[*splits.out_at(coords, some), values]
        outs = idioms.load(view, mask=is_split[:, None] & is_value[None]).astype(jnp.float32)

        row_max = jnp.maximum(row_maxes.max(), state.row_max)
        weights = row_sums * logits.weights(row_maxes, row_max)
        rescale = logits.weights(state.row_max, row_max)
        out = out * rescale + (weights[:, None] * outs).sum(0)
        return out, SoftmaxState(row_max, state.row_sum * rescale + weights.sum())

    @pl.when(coords.is_wanted)
    def _() -> None:
        start = jnp.zeros(strip, jnp.float32), splits.initial_state(coords, logits)
        out, state = lax.fori_loop(0, (coords.splits + at_once - 1) // at_once, add, start)
        out = (out * reciprocal(state.row_sum)).astype(out_ref.dtype)
        idioms.store(out_ref.at[coords.row, coords.query, coords.head, values], out, mask=is_value)

        @pl.when(coords.strip == 0)
        def _() -> None:
            for ref, value in zip(state_refs, state, strict=True):
                ref[coords.row, coords.head, coords.query] = value


def _strip_width(splits: SplitResults, at_once: int) -> int:
    return min(power_of_two(splits.outs.shape[3]), max(16, _MERGE_TILE // at_once))


def merge(splits: SplitResults, options: Options) -> tuple[jax.Array, SoftmaxState]:
    at_once = power_of_two(ceil_div(splits.splits.most, splits.splits.rows), least=1 if splits.splits.is_even else 8)
    strip = _strip_width(splits, at_once)
    return launch(
        functools.partial(_merge_kernel, options.logits, at_once),
        name="softmax_merge",
        inputs=splits,
        outputs=splits.results(),
        grid=(splits.blocks(strip),),
        config=TritonConfig(warps=4 if at_once * strip > _MERGE_TILE // 4 else 1),
        backend=options.backend,
        aliases={leaf: leaf for leaf in range(len(jax.tree.leaves(splits.into)))},
    )
