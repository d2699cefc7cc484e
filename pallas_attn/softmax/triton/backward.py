"""The backward kernels in Triton, after FlashAttention-2 (Dao, arXiv:2307.08691). They recompute P from the lse:

    S = Q K^T        P = exp(S - lse)        dP = dO V^T        dS = P (dP - delta)
    dQ = dS K        dK = dS^T Q             dV = P^T dO        dbias = dS

The dQ kernel keeps Q and dO, and streams K and V. It also computes delta = dO . O - dlse, and corrects dQ for a mean
in the keys as `pivot.py` explains. The dK/dV kernel keeps K and V, streams Q and dO of each head in the group, and
holds S, P, dP and dS transposed. Each gradient is thus summed by one program, so it needs no atomics and has the same
bits on every run.

The bias has a kernel of its own, which sums dS over the axes along which the bias broadcasts. One program owns a tile
of the result and loops over those axes, so nothing larger than the bias is ever stored.
"""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_attn.core.arrays import ceil_div, keep, shape_of, unchunked, unravel
from pallas_attn.gpu.refs import Ref, block
from pallas_attn.gpu.triton import idioms
from pallas_attn.gpu.triton.launch import launch
from pallas_attn.softmax import pivot
from pallas_attn.softmax.algebra import Options, delta_of, in_float32, score_gradients
from pallas_attn.softmax.pivot import PivotState, RowSums
from pallas_attn.softmax.triton.program import (
    Config,
    ConfigTable,
    Program,
    Strips,
    choose_config,
    launch_jobs,
    logits_view,
    tiled_work,
)
from pallas_attn.softmax.work import QueryGradients, Work

_CONFIGS: ConfigTable = {
    (2, 64): ((64, 64, 4, 3), (128, 32, 8, 2)),
    (2, 128): ((128, 64, 8, 2), (64, 32, 4, 2)),
    (2, 256): ((64, 32, 4, 2), (64, 32, 4, 2)),
    (2, 512): ((16, 32, 8, 1), (16, 16, 8, 1)),
    (4, 64): ((128, 32, 8, 2), (32, 32, 4, 1)),
    (4, 128): ((128, 32, 8, 1), (16, 32, 4, 1)),
    (4, 256): ((16, 32, 8, 1), (16, 16, 4, 1)),
}
_QUERIES_ON_MMA = {128: (128, 32, 4, 2), 256: (64, 32, 4, 3)}
_KEYS_ON_MMA = {128: (64, 64, 4, 2), 256: (64, 64, 8, 2)}

_KeyGradients = tuple[Ref, Ref]  # dK and dV. A launch skips the one that is None.


# The dQ kernel


def _sum_dq(program: Program, _: None, results: QueryGradients) -> None:
    work, config, coords = program.work, program.config, program.coords
    logits = config.logits
    key_head = lax.div(coords.head, work.group)
    own = coords.row, coords.head, program.tokens
    queries = program.load_resident()
    loss_scale = work.loss_scale_at(coords)
    lse, lse_remainder, scaled_delta = program.resident_statistics()
    if (given := work.delta_inputs) is not None:
        out, remainder = jax.tree.map(program.load_like_resident, (given.out, given.remainder))
        # delta = dO . O - dlse. `delta_of` subtracts its last argument, so each strip gets the negated sum so far.
        delta = -given.d_lse[own]
        for index, d_out in enumerate(queries.do_or_v):
            delta = delta_of(in_float32(out[index], None if remainder is None else remainder[index]), d_out, -delta)
        if given.correction is not None:
            delta += given.correction[own]
        program.store_vector(results.delta, delta)
        scaled_delta = (delta if loss_scale is None else delta * loss_scale)[:, None]

    def step(is_partial: bool, tokens: pl.Slice, carry: tuple[Strips, PivotState]) -> tuple[Strips, PivotState]:
        dq, pivots = carry
        keys = program.load_streamed(key_head, tokens, is_partial)
        scores, slope = program.scores(queries, keys, coords.head, tokens, is_partial)
        weights = logits.weights(scores, lse, lse_remainder)
        # dP = dO V^T
        d_weights = config.dot.of_rows(queries.do_or_v, keys.do_or_v)
        d_scores = score_gradients(weights, d_weights, scaled_delta, None, loss_scale)
        rounded = config.round(d_scores if slope is None else d_scores * slope)
        # dQ += dS K
        dq = config.add_product(dq, rounded, keys.q_or_k)

        sums = RowSums(rounded.sum(1)) if slope is None else pivot.capped_sums(weights, d_scores, slope, rounded)
        columns = lax.broadcasted_iota(jnp.int32, rounded.shape, 1)
        largest = jnp.abs(pivot.with_column(pivot.without_column(rounded), columns)).max(1)
        return dq, pivot.update(pivots, sums, largest, jnp.asarray(tokens.start))

    start = program.zeros(results.dq), pivot.initial_state(jnp.zeros(config.resident, jnp.float32), logits)
    dq, pivots = program.over_tiles(step, start)
    factor = logits.gradient_factors(loss_scale)[0]
    dq, pivots = [strip * factor for strip in dq], pivot.unscaled(pivots, logits, loss_scale)
    if results.pivots is not None:
        for ref, vector in zip(jax.tree.leaves(results.pivots), jax.tree.leaves(pivots), strict=True):
            program.store_vector(ref, vector)
    if given is not None:
        sink_weights = None if given.sink_weights is None else given.sink_weights[own]
        excess = logits.scale * pivot.excess(pivots.sums, delta, given.d_lse[own], sink_weights)
        excess = jnp.where(pivots.key >= 0, excess, 0.0)[:, None]
        k_pivot = program.gather_keys(key_head, pivots.key)
        # dQ -= excess k_pivot
        dq = [strip - excess * key.astype(jnp.float32) for strip, key in zip(dq, k_pivot, strict=True)]
    program.store_result(results.dq, dq)


def query_gradients(work: Work, options: Options) -> QueryGradients:
    config = choose_config(_CONFIGS, work, options, _QUERIES_ON_MMA)
    results = work.query_gradients(work.q.shape, config.resident, options.logits)
    return launch_jobs(_sum_dq, "softmax_query_gradients", work, None, results, config, options.backend)


# The dK/dV kernel


def _sum_dk_and_dv(program: Program, _: None, results: _KeyGradients) -> None:
    work, config, coords = program.work, program.config, program.coords
    keys = program.load_resident()
    loss_scale = work.loss_scale_at(coords)

    def add_head(member: jax.Array, sums: _KeyGradients) -> _KeyGradients:
        head, _ = work.heads_of(coords.head, member)

        def step(is_partial: bool, tokens: pl.Slice, sums: _KeyGradients) -> _KeyGradients:
            dk, dv = sums
            queries = program.load_streamed(head, tokens, is_partial)
            statistics = program.streamed_statistics(head, tokens, is_partial)
            scores, slope = program.scores(keys, queries, head, tokens, is_partial)
            weights = config.logits.weights(scores, statistics.lse, statistics.lse_remainder)
            if dv is not None:
                # dV += P^T dO
                dv = config.add_product(dv, weights, queries.do_or_v)
            if dk is not None:
                # dP^T = V dO^T
                d_weights = config.dot.of_rows(keys.do_or_v, queries.do_or_v)
                d_scores = score_gradients(weights, d_weights, statistics.delta, slope, loss_scale)
                # dK += dS^T Q
                dk = config.add_product(dk, d_scores, queries.q_or_k)
            return dk, dv

        return program.over_tiles(step, sums)

    sums = lax.fori_loop(0, work.streamed_heads, add_head, jax.tree.map(program.zeros, results))
    for ref, total, factor in zip(results, sums, config.logits.gradient_factors(loss_scale), strict=True):
        if ref is not None:
            # In a ragged batch a tile counts as full even if some of its keys lie past their cache's length.
            is_seen = program.visible.start < program.visible.stop if work.is_ragged else None
            program.store_result(ref, [keep(is_seen, strip * factor) for strip in total])


def _widest_paired(config: Config) -> int:
    """Above this head dim, dK and dV do not fit in registers together, and take a launch each."""
    return 256 if config.schedule.warps == 8 and config.dot.dtype != jnp.float32 else 128


def key_gradients(work: Work, options: Options) -> tuple[jax.Array, jax.Array]:
    config = choose_config(_CONFIGS, work, options, _KEYS_ON_MMA)

    def launch_for(wanted: _KeyGradients) -> _KeyGradients:
        return launch_jobs(_sum_dk_and_dv, "softmax_key_gradients", work, None, wanted, config, options.backend)

    k, v = map(shape_of, work.resident)
    if max(work.head_dims) <= _widest_paired(config):
        return launch_for((k, v))
    (dk, _), (_, dv) = launch_for((k, None)), launch_for((None, v))
    return dk, dv


# The bias's gradient


def _count_tiles(config: Config, shape: tuple[int, ...]) -> list[int]:
    batch, heads, queries, keys = shape
    return [batch, heads, ceil_div(queries, config.resident), ceil_div(keys, config.streamed)]


def _logits_shape(config: Config, work: Work) -> tuple[int, int, int, int]:
    """In a ragged batch each job counts as a row that has one tile of queries."""
    batch, heads, queries, keys = work.logits_shape
    if work.ragged is None:
        return batch, heads, queries, keys
    return work.ragged.most_jobs(queries, config.resident), heads, config.resident, keys


def _bias_kernel(config: Config, work: Work, result: Ref) -> None:
    kept = _count_tiles(config, result.shape)
    every = _count_tiles(config, _logits_shape(config, work))
    summed = [whole // part for whole, part in zip(every, kept, strict=True)]
    coords = unravel(pl.program_id(0), *kept)

    def add_tile(step: jax.Array, total: jax.Array) -> jax.Array:
        row, head, query_tile, key_tile = map(jnp.add, coords, unravel(step, *summed))
        program = Program(work, config, work.coords_at(row, head, row if work.is_ragged else query_tile))
        tokens = block(key_tile, config.streamed)

        def add() -> jax.Array:
            queries = program.load_resident()
            keys = program.load_streamed(lax.div(head, work.group), tokens, is_partial=True)
            statistics = program.resident_statistics()
            scores, _ = program.scores(queries, keys, head, tokens, is_partial=True)
            weights = config.logits.weights(scores, statistics.lse, statistics.lse_remainder)
            # dP = dO V^T
            d_weights = config.dot.of_rows(queries.do_or_v, keys.do_or_v)
            return total + score_gradients(weights, d_weights, statistics.delta, slope=None)

        is_visible = (key_tile >= program.tile_range.start) & (key_tile < program.tile_range.stop)
        return lax.cond(is_visible, add, lambda: total)

    total = lax.fori_loop(0, math.prod(summed), add_tile, jnp.zeros((config.resident, config.streamed), jnp.float32))
    for axis in (0, 1):
        if result.shape[2 + axis] == 1:
            total = jnp.expand_dims(total.sum(axis), axis)
    row, head, query_tile, key_tile = coords
    view, exists = logits_view(result, row, head, block(query_tile, config.resident), block(key_tile, config.streamed))
    idioms.store(view, total, mask=exists)


def bias_gradient(work: Work, options: Options) -> jax.Array:
    config = choose_config(_CONFIGS, work, options, _QUERIES_ON_MMA)
    bias = work.bias
    batch, heads, queries, keys = _logits_shape(config, work)
    result = shape_of(bias)
    if 1 in bias.shape[2:]:  # a small bias has too few tiles to fill the GPU, so XLA finishes its sums
        lengths = (1, keys) if bias.shape[2] == 1 else (queries, bias.shape[3])
        result = jax.ShapeDtypeStruct((batch, heads, *lengths), jnp.float32)
    elif work.is_ragged:
        result = jax.ShapeDtypeStruct((batch, bias.shape[1], queries, keys), jnp.float32)
    # Every tile of the result has a program, so this kernel needs ranges of tiles and no lists.
    tiled = dataclasses.replace(tiled_work(dataclasses.replace(work, mask=None), config), mask=work.mask)
    sums: Ref = launch(
        functools.partial(_bias_kernel, config),
        name="softmax_bias_gradient",
        inputs=tiled,
        outputs=result,
        grid=(math.prod(_count_tiles(config, result.shape)),),
        config=config.schedule,
        backend=options.backend,
    )
    if tiled.ragged is not None and tiled.ragged.jobs is not None and bias.shape[2] > 1:
        # The jobs of one tile own different queries, so the order of this sum changes no bit.
        of_tiles = jax.ops.segment_sum(sums, tiled.ragged.jobs.tile, ceil_div(bias.shape[2], config.resident))
        sums = unchunked(of_tiles.swapaxes(0, 1), bias.shape[2], axis=1)[None]
    return sums.sum([axis for axis in range(4) if bias.shape[axis] == 1], keepdims=True).astype(bias.dtype)
