"""Splits a long sequence with few heads into parts that are scanned in parallel.

Every recurrence here is linear in its state, so a part changes the state as S -> M S + B, with M of [K, K]. The reverse
scan changes dS in the same way. `delta/mosaic/split.py` uses this algebra on Hopper.

    kernel     computes
    maps       B, by scanning each part from a state of 0, and M, by scanning it from the identity with values of 0
    chain      the state that enters each part, by composing the maps of the parts before it
    the scan   all parts at once, each from that state
    rescan     a head again, unsplit, if the check below fails; otherwise it exits at once

With one gate a head, the solve stores a bound on the norm of each chunk's M: a token multiplies the state by
exp(g) (I - beta k k^T), whose norm is at most exp(g) max(1, |1 - beta |k|^2|). A part's tail is its fewest last chunks
over which these bounds multiply to almost 0. If it has a tail, M is taken as 0, and B is scanned over the tail alone.
That leaves out what remains of S_tail, the state that enters the tail:

    |what is left out|  <=  |S_tail| * the tail's bound        for each column of the state

The gates alone cannot show that this is small, because S_tail may be huge, or the tail may write nothing. So the main
scan stores the sizes of S_tail and of the part's final state, and the last kernel checks that the bound lies below
half of that state's rounding error. It also checks that the state is finite, as M may overflow where S does not.
"""

import functools
import math
import operator
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.typing import DTypeLike

from pallas_attn.chunked.steps import KeyBlocks
from pallas_attn.chunked.triton import configs
from pallas_attn.chunked.triton.configs import Config
from pallas_attn.chunked.triton.layout import Span, load_tile, store_tile
from pallas_attn.chunked.triton.program import Algebra
from pallas_attn.chunked.triton.scan import Scan, ScanInputs, Scanner, ScanResults
from pallas_attn.core.arrays import ceil_div, keep, power_of_two
from pallas_attn.core.matmul import float32_matmul
from pallas_attn.gpu.refs import Index, Ref, block
from pallas_attn.gpu.triton.idioms import count, store
from pallas_attn.gpu.triton.launch import launch

# How much larger than a part's final state S_tail can be before the check fails. More would make the tails longer.
_HEADROOM = 256
_LONGEST_TAIL = 256  # chunks
# M's scan starts from this multiple of the identity, which keeps its small entries from underflowing in float16.
_IDENTITY = 256.0


class _Tails(NamedTuple):
    """[batch, heads, parts]. Parts are numbered in the scan's order."""

    start: Ref  # the part's step at which its tail starts, or 0 if it has none
    bound: Ref  # 0 if it has no tail
    has_matrix: Ref  # 0 if M is taken as 0


class _Maps(NamedTuple):
    matrices: Ref  # [batch, parts, heads, K, columns]: B, and then M from a whole block of columns on
    tails: _Tails


def _part(scanner: Scanner, row: jax.Array, part: jax.Array) -> tuple[Span, jax.Array, jax.Array]:
    """The whole row's span, and the steps [start, stop) of one part."""
    span, length = scanner.inputs.tokens.layout.span(row, 0), scanner.algebra.config.part_chunks
    return span, part * length, jnp.minimum((part + 1) * length, span.stop)


def _row_and_part(parts: int) -> tuple[jax.Array, jax.Array]:
    return lax.div(pl.program_id(2), parts), lax.rem(pl.program_id(2), parts)


def _tolerance(config: Config) -> float:
    """Half of the relative error of rounding the state, as every step does.

    The check takes 1-norms, which cannot overflow as squares can, and which exceed 2-norms by up to sqrt(K).
    """
    return float(jnp.finfo(config.dot.dtype).eps) / 4 / math.sqrt(config.key_dim)


# The maps


def _find_tail(scanner: Scanner, span: Span, start: jax.Array, stop: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The tail's first step, which is `start` if there is no tail, and its bound."""
    config, log_bound = scanner.algebra.config, getattr(scanner.inputs.solved, "log_bound", None)
    if log_bound is None:
        return start, jnp.float32(0)
    size = power_of_two(min(config.part_chunks, _LONGEST_TAIL))
    step = stop - 1 - lax.iota(jnp.int32, size)
    chunk = jnp.maximum(step, start)
    logs = jnp.cumsum(log_bound[span.row, scanner.head, span.stop - 1 - chunk if scanner.which.is_reversed else chunk])
    is_enough = (step > start) & (logs < math.log(_tolerance(config) / _HEADROOM))  # false for a NaN
    first = keep(is_enough, step, -1).max()
    return jnp.maximum(first, start), keep(is_enough & (step == first), jnp.exp(logs)).sum()


def _maps(which: Scan, algebra: Algebra, inputs: ScanInputs) -> _Maps:
    """Nothing follows the last part, so it needs no map. The first starts from the true state, so it needs no M."""
    config, batch = algebra.config, len(inputs.values)
    tiles, parts = configs.scan(config), config.parts - 1
    value_blocks, key_blocks = (ceil_div(dim, tiles.values) for dim in (config.value_dim, config.key_dim))

    def kernel(inputs: ScanInputs, results: _Maps) -> None:
        scanner = Scanner(which, algebra, inputs, ScanResults())
        row, part = _row_and_part(parts)
        span, start, stop = _part(scanner, row, part)
        tail_start, bound = _find_tail(scanner, span, start, stop)
        has_matrix = (tail_start == start) & (part > 0)
        finds_offset = pl.program_id(0) < value_blocks
        tails = _Tails(tail_start - start, bound, has_matrix.astype(jnp.int32))
        for ref, value in zip(results.tails, tails, strict=True):
            is_first = pl.program_id(0) == 0
            store(ref.at[row, scanner.head, part], value, is_first)

        @pl.when(finds_offset | has_matrix)
        def scan_part() -> None:
            def with_identity(keys: pl.Slice, tile: jax.Array) -> jax.Array:
                column = count(scanner.columns) - value_blocks * tiles.values
                return jnp.where(column[:, None] == count(keys)[None, :], _IDENTITY, tile)

            state = scanner.load_state(inputs.initial, row, 0, where=finds_offset & (tail_start == 0))
            state = tuple(map(with_identity, scanner.keys, state))
            state = scanner.run(span, tail_start, stop, state, has_values=finds_offset)
            scanner.store_state(results.matrices, row, part, state)

    def each_part(dtype: DTypeLike) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((batch, config.heads, parts), dtype)

    shape = batch, parts, config.heads, config.key_dim, value_blocks * tiles.values + config.key_dim
    tails = _Tails(each_part(jnp.int32), each_part(jnp.float32), each_part(jnp.int32))
    wanted = _Maps(jax.ShapeDtypeStruct(shape, jnp.float32), tails)
    grid = value_blocks + key_blocks, config.heads, batch * parts
    return launch(kernel, f"{algebra.name}_maps", inputs, wanted, grid, tiles.launch, config.backend)


# The chain


def _chain(algebra: Algebra, initial: jax.Array | None, maps: _Maps, dtype: jnp.dtype) -> jax.Array:
    """[batch, parts, heads, K, V]: the state that enters each part. A program finds some columns of one of them."""
    config, batch = algebra.config, len(maps.matrices)
    tiles, dot = configs.chain(config), float32_matmul(config.backend, dtype, precise=True)
    blocks = configs.key_blocks(config.key_dim, tiles.keys)
    matrix_start = maps.matrices.shape[4] - config.key_dim

    def kernel(inputs: tuple[Ref, _Maps], entering: Ref) -> None:
        initial, (matrices, tails) = inputs
        columns, head = block(pl.program_id(0), tiles.values), pl.program_id(1)
        row, part = _row_and_part(config.parts)

        def load_state(ref: Ref, number: Index, where: jax.Array | None = None) -> KeyBlocks:
            return tuple(load_tile(ref, row, number, head, keys, columns, where=where).T for keys in blocks)

        def apply_map(number: jax.Array, state: KeyBlocks) -> KeyBlocks:
            def rows_of_matrix(rows: pl.Slice) -> KeyBlocks:
                shifted = (pl.ds(matrix_start + keys.start, keys.size) for keys in blocks)
                return tuple(load_tile(matrices, row, number, head, rows, keys) for keys in shifted)

            # S' = M S + B
            products = (dot.of_rows(state, rows_of_matrix(rows)) * (1 / _IDENTITY) for rows in blocks)
            return tuple(map(operator.add, products, load_state(matrices, number)))

        # Nothing matters before the nearest earlier part whose M is 0.
        earlier = pl.ds(0, power_of_two(config.parts))
        restarts = (load_tile(tails.has_matrix, row, head, earlier) == 0) & (count(earlier) < part)
        nearest = keep(restarts, count(earlier), 0).max()
        state = load_state(matrices, nearest, where=part > 0)
        if initial is not None:
            state = tuple(map(operator.add, state, load_state(initial, 0, where=part == 0)))
        for keys, tile in zip(blocks, lax.fori_loop(nearest + 1, part, apply_map, state), strict=True):
            store_tile(entering, row, part, head, keys, columns, tile=tile.T)

    wanted: Ref = jax.ShapeDtypeStruct(
        (batch, config.parts, config.heads, config.key_dim, config.value_dim), jnp.float32
    )
    grid = ceil_div(config.value_dim, tiles.values), config.heads, batch * config.parts
    return launch(kernel, f"{algebra.name}_chain", (initial, maps), wanted, grid, tiles.launch, config.backend)


# The scan of all parts, and its check


def _scan_parts(
    which: Scan, algebra: Algebra, inputs: ScanInputs, tails: _Tails | None, wanted: ScanResults
) -> tuple[ScanResults, jax.Array | None]:
    """`inputs.initial` holds each part's state. Given `tails`, it also stores the sizes that the check needs.

    Those are [batch, heads, 2, parts, V]: the 1-norm of each column of S_tail, and of the part's final state.
    """
    config, batch = algebra.config, len(inputs.values)
    tiles = configs.scan(config)

    def kernel(operands: tuple[ScanInputs, _Tails | None], outputs: tuple[ScanResults, Ref]) -> None:
        (inputs, tails), (results, sizes) = operands, outputs
        scanner = Scanner(which, algebra, inputs, results)
        row, part = _row_and_part(config.parts)
        span, start, stop = _part(scanner, row, part)
        state = scanner.load_state(inputs.initial, row, part)
        if tails is None:
            scanner.run(span, start, stop, state)
            return
        is_last = part == config.parts - 1
        tail_start = start + jnp.where(is_last, 0, tails.start[row, scanner.head, jnp.minimum(part, config.parts - 2)])

        def run_to_tail_or_end(is_tail: jax.Array, state: KeyBlocks) -> KeyBlocks:
            first, last = jnp.where(is_tail == 1, tail_start, start), jnp.where(is_tail == 1, stop, tail_start)
            state = scanner.run(span, first, last, state)
            norms = functools.reduce(operator.add, (jnp.abs(tile).sum(1) for tile in state))
            store_tile(sizes, row, scanner.head, is_tail, part, scanner.columns, tile=norms)
            return state

        scanner.store_state(results.final, row, 0, lax.fori_loop(0, 2, run_to_tail_or_end, state), where=is_last)

    sizes = jax.ShapeDtypeStruct((batch, config.heads, 2, config.parts, config.value_dim), jnp.float32)
    outputs: Ref = wanted, None if tails is None else sizes
    grid = ceil_div(config.value_dim, tiles.values), config.heads, batch * config.parts
    return launch(kernel, f"{algebra.name}_{which.name}", (inputs, tails), outputs, grid, tiles.launch, config.backend)


def _passes_check(scanner: Scanner, row: jax.Array, bounds: Ref, sizes: Ref) -> jax.Array:
    config, rows = scanner.algebra.config, 16

    def count_faults(number: jax.Array, faults: jax.Array) -> jax.Array:
        parts = block(number, rows)
        of_tail, of_end = (load_tile(sizes, row, scanner.head, end, parts, scanner.columns) for end in range(2))
        bound = load_tile(bounds, row, scanner.head, parts, where=count(parts) < config.parts - 1)
        is_sound = (bound[:, None] * of_tail <= _tolerance(config) * of_end) & (of_end < jnp.inf)  # false for a NaN
        return faults + (~is_sound).astype(jnp.int32).sum(1).sum()

    return lax.fori_loop(0, ceil_div(config.parts, rows), count_faults, jnp.int32(0)) == 0


def _rescan(
    which: Scan, algebra: Algebra, inputs: ScanInputs, found: tuple[ScanResults, Ref], bounds: Ref, sizes: Ref
) -> tuple[ScanResults, Ref]:
    """`found` holds the scan's results and the parts' states. Those of columns that fail the check are overwritten."""
    config = algebra.config
    tiles = configs.scan(config)

    def kernel(operands: tuple[object, ScanInputs, Ref, Ref], outputs: tuple[ScanResults, Ref]) -> None:
        (_, inputs, bounds, sizes), (results, entering) = operands, outputs
        scanner, row = Scanner(which, algebra, inputs, results), pl.program_id(2)

        def run_part(part: jax.Array, state: KeyBlocks) -> KeyBlocks:
            scanner.store_state(entering, row, part, state)
            return scanner.run(*_part(scanner, row, part), state)

        @pl.when(~_passes_check(scanner, row, bounds, sizes))
        def rescan() -> None:
            state = lax.fori_loop(0, config.parts, run_part, scanner.load_state(inputs.initial, row, 0))
            scanner.store_state(results.final, row, 0, state)

    aliases = {leaf: leaf for leaf in range(len(jax.tree.leaves(found)))}
    grid = ceil_div(config.value_dim, tiles.values), config.heads, len(inputs.values)
    operands = found, inputs, bounds, sizes
    return launch(kernel, f"{algebra.name}_rescan", operands, found, grid, tiles.launch, config.backend, aliases)


def scan(which: Scan, algebra: Algebra, inputs: ScanInputs, wanted: ScanResults) -> tuple[ScanResults, jax.Array]:
    """What `scan.scan` gives, and the state that enters each part."""
    maps = _maps(which, algebra, inputs)
    entering = _chain(algebra, inputs.initial, maps, inputs.values.dtype)
    results, sizes = _scan_parts(which, algebra, inputs._replace(initial=entering), maps.tails, wanted)
    return _rescan(which, algebra, inputs, (results, entering), maps.tails.bound, sizes)


def scan_again(which: Scan, algebra: Algebra, inputs: ScanInputs, wanted: ScanResults) -> ScanResults:
    """For parts whose states an earlier `scan` has found, which are `inputs.initial`."""
    results, _ = _scan_parts(which, algebra, inputs, None, wanted)
    return results
