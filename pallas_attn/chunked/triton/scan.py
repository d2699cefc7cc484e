"""The serial kernel, which carries a state through the chunks of a sequence.

This is the chunkwise form of Yang et al., "Parallelizing Linear Transformers with the Delta Rule over Sequence
Length", arXiv:2406.06484. One kernel runs any of the three steps of `chunked/steps.py`:

    scan              step                                          reads      stores
    outputs           V_new = T (V - k_read S)                      V          O, and V_new for the backward pass
                      O  = q_read S + P V_new
                      S' = decay_chunk * S + k_write^T V_new
    states            only the last of these                        V_new      each chunk's S
    state_gradients   dV = T^T (k_write dS' + P^T dO)               dO         dV, and each chunk's dS'
                      dS = decay_chunk * dS' + q_read^T dO - k_read^T dV

The state's value columns never mix, so each program keeps some of one head's in registers, transposed. Triton's
pipeline loads the next chunks' operands into shared memory meanwhile.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_attn.chunked import steps
from pallas_attn.chunked.ragged import Status, unused_output
from pallas_attn.chunked.steps import KeyBlocks, Step, Stepped
from pallas_attn.chunked.triton import configs
from pallas_attn.chunked.triton.layout import Span, load_tile, store_tile
from pallas_attn.chunked.triton.program import Algebra, Program, Tokens
from pallas_attn.core.arrays import ceil_div, indices, shape_of
from pallas_attn.core.matmul import Matmul
from pallas_attn.gpu.refs import Index, Ref, block
from pallas_attn.gpu.triton.launch import launch


class Scan(NamedTuple):
    name: str
    step: Callable[[Matmul, Step, jax.Array, KeyBlocks], Stepped]
    is_reversed: bool = False


OUTPUTS = Scan("outputs", steps.forward)
STATES = Scan("states", steps.write)
STATE_GRADIENTS = Scan("state_gradients", steps.reverse, is_reversed=True)


class ScanInputs(NamedTuple):
    initial: Ref  # [batch, states, heads, K, V], float32; None is zeros
    values: Ref  # V, V_new or dO
    tokens: Tokens
    solved: Any


class ScanResults(NamedTuple):
    """A result that is None is not stored."""

    final: Ref = None  # like `ScanInputs.initial`
    tiles: Ref = None  # [batch, time, heads, V]: O or dV
    v_new: Ref = None
    states: Ref = None  # [batch, heads, chunks, V, K]: the state that enters each step, rounded


class Scanner:
    """One program's columns of one head's state. The grid is [blocks of columns, heads, ...]."""

    def __init__(self, which: Scan, algebra: Algebra, inputs: ScanInputs, results: ScanResults) -> None:
        self.which, self.algebra, self.inputs, self.results = which, algebra, inputs, results
        tiles = configs.scan(algebra.config)
        self.columns = block(pl.program_id(0), tiles.values)
        self.head = pl.program_id(1)
        self.keys = configs.key_blocks(algebra.config.key_dim, tiles.keys)

    def load_state(self, ref: Ref, row: jax.Array, number: Index, where: jax.Array | None = None) -> KeyBlocks:
        """From [batch, states, heads, K, V]. It is zeros if `ref` is None or `where` is false."""
        if ref is None:
            return tuple(jnp.zeros((self.columns.size, keys.size), jnp.float32) for keys in self.keys)
        return tuple(load_tile(ref, row, number, self.head, keys, self.columns, where=where).T for keys in self.keys)

    def store_state(
        self, ref: Ref, row: jax.Array, number: Index, state: KeyBlocks, where: jax.Array | None = None
    ) -> None:
        if ref is not None:
            for keys, tile in zip(self.keys, state, strict=True):
                store_tile(ref, row, number, self.head, keys, self.columns, tile=tile.T, where=where)

    def program(self, span: Span, step: jax.Array) -> Program:
        """A span's steps count from 0, in the scan's order."""
        index = span.stop - 1 - step if self.which.is_reversed else span.first + step
        return Program(self.algebra.config, self.inputs.tokens, self.inputs.solved, span.chunk(index), self.head)

    def run(
        self, span: Span, start: Index, stop: Index, state: KeyBlocks, has_values: jax.Array | None = None
    ) -> KeyBlocks:
        """Takes the steps [start, stop). Where `has_values` is false, the values are zeros."""
        results = self.results

        def take_step(step: jax.Array, state: KeyBlocks) -> KeyBlocks:
            program = self.program(span, step)
            # A store has barriers, and operands that were loaded before one would wait in registers, and spill.
            if results.states is not None:
                for keys, tile in zip(self.keys, state, strict=True):
                    store_tile(results.states, *program.place, self.columns, keys, tile=tile)
            source = self.inputs.values
            values = program.chunk.load_transposed(source, program.head_in(source), self.columns, has_values)
            operands = self.algebra.step(program, self.keys)
            if self.which is OUTPUTS and operands.inverse is not None and program.config.is_16_bit:
                # V = I V. Triton prefetches only the operands of products, and V would not be one.
                values = program.config.dot(values, jnp.equal(*indices(*operands.inverse.shape)).astype(jnp.float32))
            stepped = self.which.step(program.config.dot, operands, values, state)
            for ref, transposed in (results.tiles, stepped.tile), (results.v_new, stepped.v_new):
                if ref is not None and transposed is not None:
                    program.store(ref, self.columns, transposed.astype(ref.dtype).T)
            return stepped.state

        return lax.fori_loop(start, stop, take_step, state)


def _scan_row(scanner: Scanner, span: Span) -> None:
    state = scanner.load_state(scanner.inputs.initial, span.row, 0)
    scanner.store_state(scanner.results.final, span.row, 0, scanner.run(span, 0, span.stop, state))


def _scan_sequence(scanner: Scanner, span: Span) -> None:
    """One sequence of a ragged batch, or its tail. `ragged.Status` says what becomes of one that does not run."""
    sequences, results, is_reversed = span.layout.sequences, scanner.results, scanner.which.is_reversed
    assert sequences is not None and span.status is not None
    runs = span.status < Status.SKIPPED.value
    starts_from_state = span.status == Status.FROM_STATE.value
    unused = jnp.float32(0) if is_reversed else unused_output(span.status)
    number = jnp.minimum(span.number, sequences.count - 1)
    place = number if sequences.slots is None else jnp.maximum(sequences.slots[span.row, number], 0)
    count = span.stop - span.first

    state = scanner.load_state(scanner.inputs.initial, span.row, place, runs if is_reversed else starts_from_state)
    state = scanner.run(span, 0, jnp.where(runs, count, 0), state)
    state = tuple(jnp.where(starts_from_state if is_reversed else runs, tile, unused) for tile in state)
    has_state = jnp.less(span.number, sequences.count) if sequences.slots is None else runs
    scanner.store_state(results.final, span.row, place, state, has_state)

    if results.tiles is not None:

        @pl.loop(0, jnp.where(runs, 0, count))
        def fill(step: jax.Array) -> None:
            tile = jnp.full((span.layout.size, scanner.columns.size), unused)
            scanner.program(span, step).store(results.tiles, scanner.columns, tile)


def wanted_results(
    algebra: Algebra,
    inputs: ScanInputs,
    *,
    final: bool = False,
    tiles: bool = False,
    v_new: bool = False,
    states: bool = False,
) -> ScanResults:
    """The shapes of the results that are asked for."""
    config, layout = algebra.config, inputs.tokens.layout
    batch, time, _, value_dim = inputs.values.shape
    like_v = jax.ShapeDtypeStruct((batch, time, config.heads, value_dim), inputs.values.dtype)
    each_chunk = jax.ShapeDtypeStruct((batch, config.heads, layout.chunks, value_dim, config.key_dim), config.dot.dtype)
    count = 1 if layout.sequences is None else layout.sequences.count
    fresh = jax.ShapeDtypeStruct((batch, count, config.heads, config.key_dim, value_dim), jnp.float32)
    shapes = fresh if inputs.initial is None else shape_of(inputs.initial), like_v, like_v, each_chunk
    is_wanted = final, tiles, v_new, states
    return ScanResults._make(shape if wanted else None for shape, wanted in zip(shapes, is_wanted, strict=True))


def scan(which: Scan, algebra: Algebra, inputs: ScanInputs, wanted: ScanResults) -> ScanResults:
    """One program takes a whole row or sequence. A pool of states is updated in place."""
    config, layout = algebra.config, inputs.tokens.layout
    tiles = configs.scan(config)

    def kernel(inputs: ScanInputs, results: ScanResults) -> None:
        row, number = lax.div(pl.program_id(2), layout.spans), lax.rem(pl.program_id(2), layout.spans)
        scan_span = _scan_row if layout.sequences is None else _scan_sequence
        scan_span(Scanner(which, algebra, inputs, results), inputs.tokens.layout.span(row, number))

    is_pool = layout.sequences is not None and layout.sequences.slots is not None
    aliases = {0: 0} if is_pool and wanted.final is not None else None
    grid = ceil_div(config.value_dim, tiles.values), config.heads, len(inputs.values) * layout.spans
    return launch(kernel, f"{algebra.name}_{which.name}", inputs, wanted, grid, tiles.launch, config.backend, aliases)
