"""The serial kernel: one program carries some columns of one head's state through the chunks."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_attn.common.matmul import Matmul
from pallas_attn.common.triton import Marks, Ref, Window, block, launch
from pallas_attn.delta import chunk as algebra
from pallas_attn.delta.chunk import Solved
from pallas_attn.delta.triton.config import Config

# (dot, solved, q, k, values, state, scale) -> (the tile to store, the next state)
Step = Callable[[Matmul, Solved, jax.Array, jax.Array, jax.Array, jax.Array, float], tuple[jax.Array, jax.Array]]


def recompute(
    dot: Matmul, solved: Solved, q: jax.Array, k: jax.Array, v: jax.Array, state: jax.Array, scale: float
) -> tuple[jax.Array, jax.Array]:
    """W and S': the forward recurrence as the backward pass needs it."""
    residuals = algebra.residuals(dot, solved, k, v, state)
    return residuals, algebra.next_state(dot, solved, k, residuals, state)


class Operands(NamedTuple):
    q: Ref
    k: Ref
    values: Ref  # v, or dO in reverse
    solved: Solved
    marks: Marks
    initial: Ref  # None is zeros


class Results(NamedTuple):
    tiles: Ref  # O, W or dV
    history: Ref  # [batch, heads, chunks, K, V]: the state that enters each step
    final: Ref


def _kernel(step: Step, reverse: bool, config: Config, operands: Operands, results: Results) -> None:
    q, k, values, solved, marks, initial = operands
    time, heads = values.shape[1:3]
    columns, head = block(pl.program_id(0), config.scan_values), pl.program_id(1)
    row, document, start, stop = marks.span(pl.program_id(2), config.chunk, time)
    key_head = lax.div(head, heads // k.shape[2])

    def advance(index: jax.Array, state: jax.Array) -> jax.Array:
        index = start + stop - 1 - index if reverse else index
        window = Window(marks, row, index, config.chunk, time)
        if results.history is not None:
            results.history[row, head, index, :, columns] = config.dot.round(state)
        chunk = Solved(*(ref[row, head, index] for ref in solved))
        tiles = window.load(q, key_head), window.load(k, key_head), window.load(values, head, columns)
        tile, state = step(config.dot, chunk, *tiles, state, config.scale)
        window.store(results.tiles, head, columns, tile)
        return state

    if initial is None:
        state = jnp.zeros((k.shape[3], config.scan_values), jnp.float32)
    else:
        state = initial[row, document, head, :, columns]
    state = lax.fori_loop(start, stop, advance, state)
    if results.final is not None:
        results.final[row, document, head, :, columns] = state


def scan(step: Step, operands: Operands, config: Config, *, history: bool, final: bool) -> Results:
    """Runs `chunk.advance` or `recompute` over the chunks, or `chunk.retreat` over them in reverse."""
    values, spans = operands.values, operands.marks.spans
    batch, _, heads, value_dim = values.shape
    state = operands.k.shape[3], value_dim
    chunks = operands.solved.across.shape[2]
    results = Results(
        jax.ShapeDtypeStruct(values.shape, values.dtype),
        jax.ShapeDtypeStruct((batch, heads, chunks, *state), values.dtype) if history else None,
        jax.ShapeDtypeStruct((batch, spans, heads, *state), jnp.float32) if final else None,
    )
    kernel = functools.partial(_kernel, step, step is algebra.retreat, config)
    grid = value_dim // config.scan_values, heads, batch * spans
    return launch(kernel, f"delta_{step.__name__}", operands, results, grid, config.scan, config.backend)
