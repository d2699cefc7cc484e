"""Linear attention's scan on Hopper: its steps for the serial kernel of `common.mosaic.scan`.

A carrier's tiles are [64 values, tokens], so a token's vector scales a column.
"""

import functools
import itertools
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_attn.common.arrays import reciprocal, resize, round_up
from pallas_attn.common.mosaic import idioms, recurrence
from pallas_attn.common.mosaic import scan as frame
from pallas_attn.common.mosaic.gates import marks_of, visible
from pallas_attn.common.mosaic.idioms import (
    WIDTH,
    Ref,
    block,
    finished,
    load_tile,
    load_vector,
    per_column,
    per_row,
    transposed,
)
from pallas_attn.common.mosaic.recurrence import Carrier, Recurrence, Scorer, Shape, Spans, Stage, read_state
from pallas_attn.common.segments import CHUNK, Documents
from pallas_attn.linear.chunk import elu_plus_one, elu_slope
from pallas_attn.linear.scan import Operands, Results, Row, Scan, Sums, size_of


def padded_dim(head_dim: int) -> int:
    return round_up(head_dim, WIDTH)


def chunk_size(scan: Scan, tiles: jax.Array) -> int:
    return CHUNK


def _blocks(ref: Ref) -> list[Ref]:
    """An operand in tiles of 64 columns."""
    return [] if ref is None else [ref.at[:, block(index)] for index in range(ref.shape[1] // WIDTH)]


def _pair_scores(scan: Scan, stage: Stage) -> jax.Array:
    table = stage.table
    scores = idioms.product(stage.queries, transposed(stage.keys))
    if scan.sums is Sums.EXTRA:
        scores += per_row(table.at[Row.READER_EXTRA]) * per_column(table.at[Row.WRITER_EXTRA])
    scores *= per_row(table.at[Row.READER_SCALE]) * per_column(table.at[Row.WRITER_SCALE])
    if scan.decays:
        scores *= jnp.exp(per_row(table.at[Row.SUMMED]) - per_column(table.at[Row.SUMMED]))
    return jnp.where(visible(stage.marks, readers_in_rows=not scan.reverse, strictly=scan.strict), scores, 0.0)


def _store_sums(sums: Ref, held: jax.Array, stage: Stage, weighted: jax.Array) -> None:
    """Four threads share each entry, so a `commit_smem` must stand between loading `held` and this."""
    idioms.store_plain(sums, stage.table[Row.ACROSS, 0] * held + weighted.sum(1))


def _scores(scan: Scan, stage: Stage, scorer: Scorer) -> jax.Array | None:
    """P. When the scan divides, the scorer also carries the key sum, and notes the divisors' reciprocals."""
    scores = None if stage.queries is None or stage.keys is None else _pair_scores(scan, stage)
    if scan.sums is not Sums.DIVISOR:
        return scores
    if stage.queries is not None:
        reads = (load_tile(tile) * per_column(scorer.sums.at[n]) for n, tile in enumerate(_blocks(stage.queries)))
        divisors = sum(tile.sum(1) for tile in reads) * load_vector(stage.table.at[Row.READ])
        divisors = divisors if scores is None else divisors + scores.sum(1)
        idioms.store_plain(scorer.notes, reciprocal(divisors))
    held = [load_vector(scorer.sums.at[n]) for n, _ in enumerate(_blocks(stage.keys))]
    plgpu.commit_smem()
    for n, tile in enumerate(_blocks(stage.keys)):
        weighted = load_tile(transposed(tile)) * per_column(stage.table.at[Row.WRITE])
        _store_sums(scorer.sums.at[n], held[n], stage, weighted)
    return scores


def _read(scan: Scan, state: jax.Array, stage: Stage, carrier: Carrier) -> jax.Array:
    def read(reads: Ref) -> jax.Array:
        read_state(state, carrier, (reads, stage.queries), parts=idioms.two_parts if scan.precise else None)
        return finished(reads)

    carried = idioms.with_accumulators(read, CHUNK)
    if scan.sums is Sums.EXTRA:
        carried += per_row(carrier.vector) * per_column(stage.table.at[Row.READER_EXTRA])
    return carried * per_column(stage.table.at[Row.READ])


def _emit(scan: Scan, has_slopes: bool, out: jax.Array, stage: Stage, carrier: Carrier) -> None:
    if scan.sums is Sums.DIVISOR:
        carrier.scores()
        out *= per_column(carrier.vector)
    if has_slopes:
        out *= elu_slope(load_tile(transposed(stage.second)))
    carrier.emit(*idioms.two_parts(out, stage.values.dtype) if scan.precise else [out])


def _add_scored(out: Ref, values: list[Any], carrier: Carrier) -> None:
    """Starts `out += P V`, for both as sums of terms. The product of two remainders is too small to matter."""
    for left, right in list(itertools.product(values, carrier.scores()))[:3]:
        plgpu.wgmma(out, left, transposed(right))


def _step(scan: Scan, has_slopes: bool, state: jax.Array, stage: Stage, carrier: Carrier) -> jax.Array:
    emit = functools.partial(_emit, scan, has_slopes, stage=stage, carrier=carrier)
    carried = [] if stage.queries is None else [_read(scan, state, stage, carrier)]
    if stage.keys is None:
        emit(carried[0])
        return state

    def terms(tile: jax.Array) -> list[jax.Array]:
        return idioms.two_parts(tile, stage.keys.dtype) if scan.precise else [tile.astype(stage.keys.dtype)]

    # A wgmma of 256 columns needs more registers than four warpgroups are launched with.
    width = 2 * WIDTH if state.shape[1] == 4 * WIDTH else state.shape[1]
    state *= stage.table[Row.ACROSS, 0]
    halves = [state[:, start : start + width] for start in range(0, state.shape[1], width)]

    def write(*accumulators: Ref) -> None:
        # O = read * Q S + P V. Values that are not mapped go straight from shared memory, to spare registers.
        is_mapped = "values" in scan.mapped
        if carried and not is_mapped:
            _add_scored(accumulators[-1], [transposed(stage.values)], carrier)
        values = load_tile(transposed(stage.values))
        values = elu_plus_one(values) if is_mapped else values
        if carried and is_mapped:
            _add_scored(accumulators[-1], terms(values), carrier)
        # S' = across * S + K^T (write * V)
        values *= per_column(stage.table.at[Row.WRITE])
        is_exact = not (is_mapped or scan.decays or scan.reverse)  # the weights are then 0 or 1
        products = list(itertools.product(terms(values)[: 1 if is_exact else 2], range(len(halves))))
        for term, half in products:
            plgpu.wgmma(accumulators[half], term, stage.keys.at[:, block(half, width)])
        if scan.sums is Sums.EXTRA:
            held = load_vector(carrier.vector)
            plgpu.commit_smem()
            _store_sums(carrier.vector, held, stage, values * per_column(stage.table.at[Row.WRITER_EXTRA]))
        if carried:
            emit(finished(accumulators[-1], pending=len(products)))
        else:
            carrier.emit()

    return jnp.concatenate(idioms.updating(write, *halves, *carried)[: len(halves)], 1)


def scan(scan: Scan, operands: Operands, table: jax.Array, documents: Documents, wanted: Results) -> Results:
    shape = Shape(*size_of(documents, wanted))
    readers, writers, values, slopes = jax.tree.map(idioms.whole_tiles, operands[:4])
    out, remainder = jax.tree.map(lambda tiles: jax.eval_shape(idioms.whole_tiles, tiles), wanted[:2])
    has_scores = scan.sums is Sums.DIVISOR or not (readers is None or writers is None)
    steps = Recurrence(
        scan.name,
        functools.partial(_step, scan, slopes is not None),
        functools.partial(_scores, scan) if has_scores else None,
        precise_scores=scan.precise,
        reverse=scan.reverse,
        feature_map=elu_plus_one if "readers" in scan.mapped else None,
        sums_follow_values=scan.sums is Sums.EXTRA,
        widest_paired_state=128 if scan.precise or scan.mapped or scan.sums else 256,
    )
    arrays = Stage(readers, writers, values, table=table, marks=marks_of(documents), second=slopes)
    limits = None if documents.bounds is None else frame.limits_of(documents.bounds, shape.heads)
    results = recurrence.Results(out, final=wanted.state, sums=wanted.sums, second=remainder, notes=wanted.reciprocals)
    results = frame.scan(steps, arrays, Spans(limits, operands.state, operands.sums), shape, results, scan.backend)
    out, remainder = jax.tree.map(
        lambda tiles: resize(tiles, {1: wanted.out.shape[1]}), (results.tiles, results.second)
    )
    return Results(out, remainder, results.notes, results.final, results.sums)
