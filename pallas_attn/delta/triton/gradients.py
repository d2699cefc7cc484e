"""The chunk-parallel kernel for dq, dk, dg and dbeta. A program takes some columns of q and k, and sums over V."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_attn.chunked.triton.chunk import Chunk, Packing
from pallas_attn.core.arrays import sum_groups
from pallas_attn.delta import algebra
from pallas_attn.delta.algebra import Gradients, Products
from pallas_attn.delta.triton.config import Config
from pallas_attn.gpu.refs import Ref, block
from pallas_attn.gpu.triton.launch import launch


class Operands(NamedTuple):
    q: Ref
    k: Ref
    v_new: Ref
    dv: Ref
    d_out: Ref
    states: Ref  # S, entering each chunk
    d_states: Ref  # dS', leaving each chunk
    g: Ref  # head-major, as is beta
    beta: Ref
    packing: Packing


class _Results(NamedTuple):
    dq: Ref  # [batch, time, heads, K]
    dk: Ref
    dg: Ref  # [key blocks, batch, heads, time]: each block of K has a share
    d_beta: Ref


def _kernel(config: Config, operands: Operands, results: _Results) -> None:
    dot = config.dot
    _, time, heads, value_dim = operands.dv.shape
    _, _, key_heads, key_dim = operands.k.shape
    key_blocks = key_dim // config.gradient_keys
    head = lax.div(pl.program_id(0), key_blocks)
    key_block = lax.rem(pl.program_id(0), key_blocks)
    index = pl.program_id(1)
    row = pl.program_id(2)
    keys = block(key_block, config.gradient_keys)
    chunk = Chunk(operands.packing, row, index, config.chunk, time)

    def add_products(value_block: jax.Array, sums: Products) -> Products:
        columns = block(value_block, config.gradient_values)
        v_new = chunk.load(operands.v_new, head, columns)
        dv = chunk.load(operands.dv, head, columns)
        d_out = chunk.load(operands.d_out, head, columns)
        state = operands.states[row, head, index, keys, columns]
        d_state = operands.d_states[row, head, index, keys, columns]
        return Products(
            d_out_state=sums.d_out_state + dot(d_out, state.T),  # dO S^T
            dv_state=sums.dv_state + dot(dv, state.T),  # dV S^T
            v_new_d_state=sums.v_new_d_state + dot(v_new, d_state.T),  # W dS'^T
            d_out_v_new=sums.d_out_v_new + dot(d_out, v_new.T),  # dO W^T
            dv_v_new=sums.dv_v_new + dot(dv, v_new.T),  # dV W^T
            state_d_state=sums.state_d_state + jnp.sum(state.astype(jnp.float32) * d_state.astype(jnp.float32)),
        )

    by_channel = jnp.zeros((config.chunk, config.gradient_keys), jnp.float32)
    by_token = jnp.zeros((config.chunk, config.chunk), jnp.float32)
    zeros = Products(by_channel, by_channel, by_channel, by_token, by_token, jnp.zeros((), jnp.float32))
    products = lax.fori_loop(0, value_dim // config.gradient_values, add_products, zeros)
    q = chunk.load(operands.q, lax.div(head, heads // key_heads), keys)
    k = chunk.load(operands.k, lax.div(head, heads // key_heads), keys)
    beta = operands.beta[chunk.of_head(head)]
    decay = chunk.decay(operands.g, head, dot)
    found = algebra.chunk_gradients(dot, q, k, beta, decay, products, config.scale, share=1 / key_blocks)
    chunk.store(results.dq, head, keys, found.dq)
    chunk.store(results.dk, head, keys, found.dk)
    results.dg[key_block, *chunk.of_head(head)] = found.dg
    results.d_beta[key_block, *chunk.of_head(head)] = found.d_beta


def gradients(operands: Operands, config: Config) -> Gradients:
    batch, time, key_heads, key_dim = operands.k.shape
    _, heads, whole_time = operands.g.shape
    key_blocks = key_dim // config.gradient_keys
    tiles = jax.ShapeDtypeStruct((batch, time, heads, key_dim), operands.k.dtype)
    shares = jax.ShapeDtypeStruct((key_blocks, batch, heads, whole_time), jnp.float32)
    wanted = _Results(tiles, tiles, shares, shares)
    kernel = functools.partial(_kernel, config)
    grid = heads * key_blocks, whole_time // config.chunk, batch
    results = launch(kernel, "delta_gradients", operands, wanted, grid, config.gradient, config.backend)
    dg, d_beta = (share.sum(0).swapaxes(1, 2)[:, :time] for share in (results.dg, results.d_beta))
    return Gradients(sum_groups(results.dq, key_heads), sum_groups(results.dk, key_heads), dg, d_beta)
