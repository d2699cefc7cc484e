"""Linear attention's scan on Pallas's Triton back end. One program carries some columns of one head's state."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_attn.common.arrays import indices, keep, power_of_two, reciprocal
from pallas_attn.common.matmul import Matmul, matmul_for
from pallas_attn.common.segments import Documents
from pallas_attn.common.triton import Marks, Ref, Schedule, Window, block, has_large_shared_memory, launch, store_if
from pallas_attn.linear import chunk as algebra
from pallas_attn.linear.chunk import Weights
from pallas_attn.linear.scan import DECODING, Operands, Results, Row, Scan, Sums, size_of


@dataclasses.dataclass(frozen=True)
class Config:
    dot: Matmul
    chunk: int
    columns: int  # of the state, for one program
    schedule: Schedule


def padded_dim(head_dim: int) -> int:
    return power_of_two(head_dim)


def choose(scan: Scan, tiles: jax.Array) -> Config:
    """`tiles` are the readers or the writers."""
    dot, width = matmul_for(scan.backend, tiles.dtype, wide=scan.precise), tiles.shape[3]
    if tiles.shape[1] <= DECODING:  # many small programs, to keep the state's loads in flight
        return Config(dot, DECODING, 32, Schedule())
    if dot.dtype == jnp.float32 or scan.precise:
        return Config(dot, 32 if width <= 128 else 16, 32, Schedule(8))
    is_roomy = has_large_shared_memory(scan.backend)
    return Config(dot, 64, 64 if is_roomy or width <= 128 else 32, Schedule(4, stages=2 if is_roomy else 1))


def chunk_size(scan: Scan, tiles: jax.Array) -> int:
    return choose(scan, tiles).chunk


def _pairs(scan: Scan, row: Any, window: Window) -> jax.Array:
    reader, writer = indices(*row(Row.READ).shape * 2)
    later, earlier = (writer, reader) if scan.reverse else (reader, writer)
    seen = later > earlier if scan.strict else later >= earlier
    if (first := window.marks.first) is not None:
        seen &= earlier >= jnp.expand_dims(first[window.row, window.tokens], 0 if scan.reverse else 1)
    pairs = row(Row.READER_SCALE)[:, None] * row(Row.WRITER_SCALE)[None, :]
    if scan.decays:
        pairs *= jnp.exp(row(Row.SUMMED)[:, None] - row(Row.SUMMED)[None, :])
    return keep(seen, pairs)


def _step(scan: Scan, dot: Matmul, weights: Weights, row: Any, tiles: Operands) -> Results:
    """One chunk, whose state and sums are those in `tiles`. The output is left in float32."""
    readers, writers, values, slopes, state, sums = tiles
    results = Results(state=state, sums=sums)
    if readers is not None:
        out, reciprocals = algebra.read(dot, weights, readers, state), None
        if writers is not None:
            scores = algebra.scores(dot, weights, readers, writers)
            if scan.sums is Sums.EXTRA:
                scores += row(Row.READER_EXTRA)[:, None] * row(Row.WRITER_EXTRA)[None, :] * weights.pairs
            out += dot(scores, values)
        if scan.sums is Sums.EXTRA:
            out += (weights.read * row(Row.READER_EXTRA))[:, None] * sums[None, :]
        elif scan.sums is Sums.DIVISOR:
            divisor = algebra.read_sums(weights, readers, sums)
            reciprocals = reciprocal(divisor if writers is None else divisor + scores.sum(1))
            out *= reciprocals[:, None]
        results = results._replace(
            out=out if slopes is None else out * algebra.elu_slope(slopes), reciprocals=reciprocals
        )
    if writers is None:
        return results
    if scan.sums is Sums.EXTRA:
        sums = algebra.write_sums(weights._replace(write=weights.write * row(Row.WRITER_EXTRA)), values, sums)
    elif scan.sums is Sums.DIVISOR:
        sums = algebra.write_sums(weights, writers, sums)
    if not scan.weighs_writes:  # the values then reach the tensor cores without passing through registers
        return results._replace(state=state + dot(writers.T, values), sums=sums)
    return results._replace(state=algebra.write(dot, weights, writers, values, state), sums=sums)


def _kernel(scan: Scan, config: Config, heads: int, inputs: tuple[Operands, Ref, Marks], results: Results) -> None:
    operands, table, marks = inputs
    _, time, _, width = jax.tree.leaves(operands[:2])[0].shape
    part, head = pl.program_id(0), pl.program_id(1)
    row, span, start, stop = marks.span(pl.program_id(2), config.chunk, time)
    columns = block(part, config.columns)
    sum_columns = columns if scan.sums is Sums.EXTRA else slice(None)

    def head_of(count: int) -> jax.Array:
        return lax.div(head, heads // count)

    def advance(index: jax.Array, carry: tuple[jax.Array, Any]) -> tuple[jax.Array, Any]:
        index = start + stop - 1 - index if scan.reverse else index
        window = Window(marks, row, index, config.chunk, time)

        def load(name: str, columns: Any) -> jax.Array | None:
            if (ref := getattr(operands, name)) is None:
                return None
            tile = window.load(ref, head_of(ref.shape[2]), columns)
            return config.dot.round(algebra.elu_plus_one(tile)) if name in scan.mapped else tile

        def of_table(which: Row, place: Any = slice(None)) -> jax.Array:
            return table[row, head_of(table.shape[1]), index, which, place]

        weights = Weights(
            of_table(Row.READ), _pairs(scan, of_table, window), of_table(Row.WRITE), of_table(Row.ACROSS, 0)
        )
        tiles = (
            load("readers", slice(None)),
            load("writers", slice(None)),
            load("values", columns),
            load("slopes", columns),
        )
        stepped = _step(scan, config.dot, weights, of_table, Operands(*tiles, *carry))
        if results.out is not None:
            window.store(results.out, head, columns, stepped.out)
        if results.remainder is not None:
            rounded = stepped.out.astype(results.out.dtype).astype(jnp.float32)
            window.store(results.remainder, head, columns, stepped.out - rounded)
        if results.reciprocals is not None:
            store_if(part == 0, results.reciprocals.at[row, head, index], stepped.reciprocals)
        return stepped.state, stepped.sums

    state, sums = jnp.zeros((width, config.columns), jnp.float32), None
    if operands.state is not None:
        state = operands.state[row, span, head_of(operands.state.shape[2]), :, columns]
    if operands.sums is not None:
        sums = operands.sums[row, span, head_of(operands.sums.shape[2]), sum_columns]
    state, sums = lax.fori_loop(start, stop, advance, (state, sums))
    for ref, value, place in ((results.state, state, (slice(None), columns)), (results.sums, sums, (sum_columns,))):
        if ref is not None:
            is_first = (lax.rem(head, heads // ref.shape[2]) == 0) & ((part == 0) | (place[-1] is columns))
            store_if(is_first, ref.at[row, span, head_of(ref.shape[2]), *place], value)


def scan(scan: Scan, operands: Operands, table: jax.Array, documents: Documents, wanted: Results) -> Results:
    batch, spans, heads, value_dim = size_of(documents, wanted)
    config = choose(scan, jax.tree.leaves(operands[:2])[0])
    config = dataclasses.replace(config, columns=min(config.columns, value_dim))
    kernel = functools.partial(_kernel, scan, config, heads)
    inputs = (operands, table, Marks.of(documents, config.chunk))
    grid = value_dim // config.columns, heads, batch * spans
    return launch(kernel, scan.name, inputs, wanted, grid, config.schedule, scan.backend)
