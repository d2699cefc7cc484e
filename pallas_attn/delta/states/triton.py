"""The scan on Pallas's Triton back end. One program carries some columns of one head's state."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_attn.common.arrays import ceil_div
from pallas_attn.common.dispatch import Backend
from pallas_attn.common.triton import Ref, Schedule, block, launch, load_rows, store_rows
from pallas_attn.delta.states.chunk import Inputs, write, write_gradient
from pallas_attn.delta.states.passes import Config, Results


def _kernel(config: Config, operands: tuple[Inputs, Ref], results: Results) -> None:
    inputs, d_states = operands
    time, chunks, reverse = inputs.k.shape[1], inputs.across.shape[1], d_states is not None
    columns, head, row = block(pl.program_id(0), config.columns), pl.program_id(1), pl.program_id(2)
    is_whole = config.chunk % config.rows == 0 and time % config.chunk == 0

    def advance(index: jax.Array, state: jax.Array) -> jax.Array:
        index = chunks - 1 - index if reverse else index
        rounded = config.dot.round(state)
        results.history[row, index, head, :, columns] = rounded

        def add_rows(part: Any, total: jax.Array) -> jax.Array:
            start = index * config.chunk + part * config.rows
            tokens, end = pl.ds(start, config.rows), jnp.minimum((index + 1) * config.chunk, time)
            valid = None if is_whole else start + lax.iota(jnp.int32, config.rows) < end
            k, w = (load_rows(ref.at[row, tokens, head], valid) for ref in inputs[:2])
            u = load_rows(inputs.u.at[row, tokens, head, columns], valid)
            to_end = load_rows(inputs.to_end.at[row, tokens, head], valid)
            tile, added = (write_gradient if reverse else write)(config.dot, k, w, u, to_end, rounded)
            store_rows(results.tiles.at[row, tokens, head, columns], tile, valid)
            return total + added

        total = inputs.across[row, index, head] * state
        if reverse:
            total += d_states[row, index, head, :, columns].astype(jnp.float32)
        return lax.fori_loop(0, ceil_div(config.chunk, config.rows), add_rows, total)

    initial = inputs.state[row, head, :, columns]
    results.final[row, head, :, columns] = lax.fori_loop(0, chunks, advance, initial)


def scan(inputs: Inputs, d_states: jax.Array | None, results: Results, config: Config, backend: Backend) -> Results:
    batch, heads, _, value_dim = inputs.state.shape
    kernel, grid = functools.partial(_kernel, config), (value_dim // config.columns, heads, batch)
    return launch(kernel, "delta_states", (inputs, d_states), results, grid, Schedule(), backend)
