"""The chunk recurrence on Pallas's Triton back end: one serial kernel, run forwards for S and in reverse for dS."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_attn.common.arrays import ceil_div, chunked, power_of_two, unchunked
from pallas_attn.common.matmul import Matmul, matmul_for
from pallas_attn.common.triton import Ref, Schedule, block, launch, load_rows, store_rows
from pallas_attn.delta.states.chunk import Inputs, Options, write, write_gradient


@dataclasses.dataclass(frozen=True)
class Config:
    dot: Matmul
    chunk: int
    rows: int  # tokens of a chunk taken at a time, so that any chunk fits shared memory
    columns: int  # columns of the state that one program carries


def _choose(inputs: Inputs, options: Options) -> Config:
    key_dim, value_dim = inputs.state.shape[2:]
    is_narrow = inputs.k.dtype.itemsize == 2
    rows = min(power_of_two(options.chunk_size), 64 if is_narrow else 16)
    columns = min(value_dim, 64 if is_narrow and key_dim <= 128 else 32)
    return Config(matmul_for(options.backend, inputs.k.dtype), options.chunk_size, rows, columns)


class Results(NamedTuple):
    history: Ref  # the state that enters each step: S, or dS' in reverse
    tiles: Ref  # v_new, or du in reverse
    final: Ref


def _kernel(config: Config, operands: tuple[Inputs, Ref], results: Results) -> None:
    """In reverse, `u` and `state` hold the cotangents of v_new and of the final state, and `d_states` those of S."""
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


def _scan(inputs: Inputs, d_states: jax.Array | None, options: Options) -> Results:
    config, dtype = _choose(inputs, options), inputs.k.dtype
    batch, heads, key_dim, value_dim = inputs.state.shape
    results = Results(
        jax.ShapeDtypeStruct((*inputs.across.shape, key_dim, value_dim), dtype),
        jax.ShapeDtypeStruct(inputs.u.shape, dtype),
        jax.ShapeDtypeStruct(inputs.state.shape, jnp.float32),
    )
    kernel, grid = functools.partial(_kernel, config), (value_dim // config.columns, heads, batch)
    return launch(kernel, "delta_states", (inputs, d_states), results, grid, Schedule(), options.backend)


def forward(inputs: Inputs, layout: None, options: Options) -> tuple[Any, Any]:
    states, v_new, final = _scan(inputs, None, options)
    return (states, v_new, final), (states, v_new)


def backward(inputs: Inputs, layout: None, residuals: Any, cotangents: Any, options: Options) -> Inputs:
    """The kernel gives dS' and du. The rest are products within each chunk, which XLA runs all at once."""
    (states, v_new), (d_states, d_v_new, d_final) = residuals, cotangents
    d_next, du, d_initial = _scan(inputs._replace(u=d_v_new, state=d_final), d_states, options)
    precision = matmul_for(options.backend, inputs.k.dtype).precision

    def times_state(tiles: jax.Array, states: jax.Array) -> jax.Array:
        tiles = chunked(tiles, options.chunk_size, axis=1)
        product = jnp.einsum(
            "bcthv,bchkv->bcthk", tiles, states, precision=precision, preferred_element_type=jnp.float32
        )
        return unchunked(product, inputs.k.shape[1], axis=1)

    written = times_state(v_new, d_next)
    return Inputs(
        k=(inputs.to_end[..., None] * written).astype(du.dtype),
        w=-times_state(du, states).astype(du.dtype),
        u=du,
        to_end=jnp.sum(inputs.k.astype(jnp.float32) * written, -1),
        across=jnp.sum(states.astype(jnp.float32) * d_next.astype(jnp.float32), (-2, -1)),
        state=d_initial,
    )
