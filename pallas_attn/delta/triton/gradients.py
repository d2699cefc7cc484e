"""The chunk-parallel kernel for dq, dk, dg and dbeta. A program takes some columns of q and k, and sums over V."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_attn.common.arrays import sum_groups
from pallas_attn.common.triton import Marks, Ref, Window, block, launch
from pallas_attn.delta import chunk as algebra
from pallas_attn.delta.chunk import Products
from pallas_attn.delta.triton.config import Config


class Operands(NamedTuple):
    q: Ref
    k: Ref
    residuals: Ref
    dv: Ref
    d_out: Ref
    states: Ref  # S, entering each chunk
    d_states: Ref  # dS', leaving each chunk
    g: Ref  # head-major, as is beta
    beta: Ref
    marks: Marks


def _kernel(config: Config, operands: Operands, results: tuple[Ref, Ref, Ref, Ref]) -> None:
    dot, size, width = config.dot, config.chunk, config.gradient_keys
    time, heads, value_dim = operands.dv.shape[1:]
    key_blocks = operands.k.shape[3] // width
    head, key_block = lax.div(pl.program_id(0), key_blocks), lax.rem(pl.program_id(0), key_blocks)
    index, row, keys = pl.program_id(1), pl.program_id(2), block(key_block, width)
    window = Window(operands.marks, row, index, size, time)

    def add_products(value_block: jax.Array, sums: Products) -> Products:
        columns = block(value_block, config.gradient_values)
        residuals, dv, d_out = (window.load(ref, head, columns) for ref in operands[2:5])
        state, d_state = (ref[row, head, index, keys, columns] for ref in operands[5:7])
        return Products(
            sums.out_state + dot(d_out, state.T),
            sums.value_state + dot(dv, state.T),
            sums.residual_state + dot(residuals, d_state.T),
            sums.out_residual + dot(d_out, residuals.T),
            sums.value_residual + dot(dv, residuals.T),
            sums.state_state + jnp.sum(state.astype(jnp.float32) * d_state.astype(jnp.float32)),
        )

    shapes = [(size, width)] * 3 + [(size, size)] * 2 + [()]
    zeros = Products(*(jnp.zeros(shape, jnp.float32) for shape in shapes))
    products = lax.fori_loop(0, value_dim // config.gradient_values, add_products, zeros)
    q, k = (window.load(ref, lax.div(head, heads // ref.shape[2]), keys) for ref in operands[:2])
    beta, decay = operands.beta[window.of_head(head)], window.decay(operands.g, head)
    gradients = algebra.gradients(dot, q, k, beta, decay, products, config.scale, share=1 / key_blocks)
    for ref, tile in zip(results[:2], gradients[:2], strict=True):
        window.store(ref, head, keys, tile)
    for ref, vector in zip(results[2:], gradients[2:], strict=True):
        ref[key_block, *window.of_head(head)] = vector


def gradients(operands: Operands, config: Config) -> tuple[jax.Array, jax.Array, jax.Array, jax.Array]:
    batch, time, key_heads, key_dim = operands.k.shape
    _, heads, whole_time = operands.g.shape
    key_blocks = key_dim // config.gradient_keys
    tiles = jax.ShapeDtypeStruct((batch, time, heads, key_dim), operands.k.dtype)
    shares = jax.ShapeDtypeStruct((key_blocks, batch, heads, whole_time), jnp.float32)
    kernel = functools.partial(_kernel, config)
    grid = (heads * key_blocks, whole_time // config.chunk, batch)
    results = tiles, tiles, shares, shares
    dq, dk, *gates = launch(kernel, "delta_gradients", operands, results, grid, config.gradient, config.backend)
    dg, d_beta = (share.sum(0).swapaxes(1, 2)[:, :time] for share in gates)
    return sum_groups(dq, key_heads), sum_groups(dk, key_heads), dg, d_beta
