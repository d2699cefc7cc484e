"""The recurrence between chunks on Triton: one serial kernel, which scans forwards for S and in reverse for dS.

`algebra.py` relates these formulas to the DeltaNet papers. For each chunk:

    forward                                                 backward
    v_new = u - w S                                         du = dv_new + decay_to_end * (k dS')
    S'    = decay_chunk * S + k^T (decay_to_end * v_new)    dS = decay_chunk * dS' - w^T du + the cotangent of S

The columns of S are independent, so each program carries some columns of one head's state in registers. The other
gradients need no scan, and XLA computes them for all chunks at once.
"""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_attn.core.arrays import ceil_div, chunked, power_of_two, resize, shape_of, unchunked
from pallas_attn.core.autodiff import PassAxes, Passes, run_kernels
from pallas_attn.core.matmul import Matmul, float32_matmul, kernel_matmul, unless_too_deep
from pallas_attn.delta_states.algebra import Inputs, Options, Outputs, Tokens, write, write_gradient
from pallas_attn.gpu.refs import Ref, block
from pallas_attn.gpu.triton.idioms import has_wgmma, inside, load_rows, store_rows
from pallas_attn.gpu.triton.launch import TritonConfig, launch

_LEAST_UNIT = 2.0**-100  # keeps the division finite for a column of zeros


class _RescalingMatmul(Matmul):
    """A float16 product whose right operand, if it is float32, may lie outside the range of float16.

    That is so for cotangents under a loss scale, for tiny ones, and for values that a positive gate has grown. Each
    column is divided by a unit that puts its largest entry at 2^15, and the product is multiplied by it again.
    """

    def __call__(self, left: jax.Array, right: jax.Array) -> jax.Array:
        if right.dtype == self.dtype:
            return super().__call__(left, right)
        unit = jnp.maximum(jnp.abs(right).max(0) * 2.0**-15, _LEAST_UNIT)
        return super().__call__(left, right * (1 / unit)[None]) * unit[None]


@dataclasses.dataclass(frozen=True)
class _Tiling:
    dot: Matmul
    chunk: int
    rows: int  # tokens of a chunk taken at a time, so that any chunk fits shared memory
    columns: int  # columns of the state that one program carries


class _ScanResults(NamedTuple):
    history: Ref  # the state that enters each step: S, or dS' in reverse
    tiles: Ref  # v_new, or du in reverse
    final: Ref


class _Residuals(NamedTuple):
    states: jax.Array
    v_new: jax.Array


def _kernel(tiling: _Tiling, operands: tuple[Inputs, Ref], results: _ScanResults) -> None:
    inputs, d_states = operands
    time = inputs.k.shape[1]
    chunks = inputs.decay_chunk.shape[1]
    reverse = d_states is not None
    is_whole = tiling.chunk % tiling.rows == 0 and time % tiling.chunk == 0
    columns = block(pl.program_id(0), tiling.columns)
    head = pl.program_id(1)
    row = pl.program_id(2)

    def one_chunk(step: jax.Array, state: jax.Array) -> jax.Array:
        index = chunks - 1 - step if reverse else step
        rounded = state.astype(results.history.dtype)
        results.history[row, index, head, :, columns] = rounded

        def add_rows(part: jax.Array, total: jax.Array) -> jax.Array:
            rows = pl.ds(index * tiling.chunk + part * tiling.rows, tiling.rows)
            end = jnp.minimum((index + 1) * tiling.chunk, time)
            valid = None if is_whole else inside(rows, end)
            tokens = Tokens(
                k=load_rows(inputs.k.at[row, rows, head], valid),
                w=load_rows(inputs.w.at[row, rows, head], valid),
                u=load_rows(inputs.u.at[row, rows, head, columns], valid),
                decay_to_end=load_rows(inputs.decay_to_end.at[row, rows, head], valid),
            )
            tile, added = (write_gradient if reverse else write)(tiling.dot, tokens, rounded)
            store_rows(results.tiles.at[row, rows, head, columns], tile, valid)
            return total + added

        total = inputs.decay_chunk[row, index, head] * state
        if reverse:
            total += d_states[row, index, head, :, columns].astype(jnp.float32)
        return lax.fori_loop(0, ceil_div(tiling.chunk, tiling.rows), add_rows, total)

    initial = inputs.state[row, head, :, columns]
    results.final[row, head, :, columns] = lax.fori_loop(0, chunks, one_chunk, initial)


def _tiling_for(inputs: Inputs, options: Options) -> _Tiling:
    _, _, key_dim, value_dim = inputs.state.shape
    is_narrow = inputs.k.dtype.itemsize == 2
    rows = min(power_of_two(options.chunk_size), 64 if is_narrow else 16)
    columns = min(value_dim, 64 if is_narrow and key_dim <= 128 else 32)
    dot = kernel_matmul(options.backend, inputs.k.dtype)
    if not has_wgmma(options.backend):
        dot = unless_too_deep(dot, key_dim)
        columns = 16 if not is_narrow and key_dim > 128 else columns  # more would spill over 1 KiB
    if dot.dtype == jnp.float16:
        dot = _RescalingMatmul(dot.dtype, dot.precision)
    return _Tiling(dot, options.chunk_size, rows, columns)


def _scan(inputs: Inputs, d_states: jax.Array | None, options: Options) -> _ScanResults:
    """Scans forwards, or in reverse if it is given `d_states`, the cotangent of each chunk's S.

    In reverse, `inputs.u` and `inputs.state` hold the cotangents of v_new and of the final state.
    """
    # dS' and du go into further products, and float16 would lose them where the final gradients still fit.
    dtype = jnp.float32 if d_states is not None and inputs.k.dtype == jnp.float16 else inputs.k.dtype
    results = _ScanResults(
        history=jax.ShapeDtypeStruct((*inputs.decay_chunk.shape, *inputs.state.shape[2:]), dtype),
        tiles=jax.ShapeDtypeStruct(inputs.u.shape, dtype),
        final=shape_of(inputs.state),
    )
    tiling = _tiling_for(inputs, options)
    batch, heads, _, value_dim = inputs.state.shape
    grid = (value_dim // tiling.columns, heads, batch)
    kernel = functools.partial(_kernel, tiling)
    return launch(kernel, "delta_states", (inputs, d_states), results, grid, TritonConfig(), options.backend)


def _forward(inputs: Inputs, layout: None, options: Options) -> tuple[Outputs, _Residuals]:
    found = _scan(inputs, None, options)
    return Outputs(found.history, found.tiles, found.final), _Residuals(found.history, found.tiles)


def _backward(inputs: Inputs, layout: None, residuals: _Residuals, cotangents: Outputs, options: Options) -> Inputs:
    """The kernel gives dS' and du. The rest are products within each chunk, which XLA runs all at once."""
    found = _scan(inputs._replace(u=cotangents.v_new, state=cotangents.final_state), cotangents.states, options)
    d_next = found.history
    du = found.tiles
    dtype = inputs.k.dtype
    dot = (float32_matmul if du.dtype == jnp.float32 else kernel_matmul)(options.backend, dtype)

    def times_state(tiles: jax.Array, states: jax.Array) -> jax.Array:
        tiles = chunked(dot.round(tiles), options.chunk_size, axis=1)
        product = jnp.einsum(
            "bcthv,bchkv->bcthk", tiles, dot.round(states), precision=dot.precision, preferred_element_type=jnp.float32
        )
        return unchunked(product, inputs.k.shape[1], axis=1)

    # d(decay_to_end * k) = v_new dS'^T
    d_scaled_k = times_state(residuals.v_new, d_next)
    # dw = -du S^T
    d_w = -times_state(du, residuals.states)
    return Inputs(
        k=(inputs.decay_to_end[..., None] * d_scaled_k).astype(dtype),
        w=d_w.astype(dtype),
        u=du.astype(dtype),
        decay_to_end=jnp.sum(inputs.k.astype(jnp.float32) * d_scaled_k, -1),
        decay_chunk=jnp.sum(residuals.states.astype(jnp.float32) * d_next.astype(jnp.float32), (-2, -1)),
        state=found.final,
    )


_AXES = PassAxes(
    inputs=Inputs._make([*["batch time heads"] * 4, "batch chunks heads", "batch heads"]),
    outputs=Outputs._make(["batch chunks heads", "batch time heads", "batch heads"]),
)


def run(inputs: Inputs, options: Options) -> Outputs:
    """Pads the head dims to powers of two, as the sides of Triton's tiles must be."""
    _, _, key_dim, value_dim = inputs.state.shape
    rows = power_of_two(key_dim)
    columns = power_of_two(value_dim)
    padded = inputs._replace(
        k=resize(inputs.k, {3: rows}),
        w=resize(inputs.w, {3: rows}),
        u=resize(inputs.u, {3: columns}),
        state=resize(inputs.state, {2: rows, 3: columns}),
    )
    outputs = run_kernels(Passes(_forward, _backward, axes=_AXES), padded, None, options)
    return Outputs(
        states=resize(outputs.states, {3: key_dim, 4: value_dim}),
        v_new=resize(outputs.v_new, {3: value_dim}),
        final_state=resize(outputs.final_state, {2: key_dim, 3: value_dim}),
    )
