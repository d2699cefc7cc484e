"""The chunk-parallel kernel for dq, dk, dg and dbeta. A program takes some key channels, and sums over V."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_attn.chunked.triton.channels import Channels, Config
from pallas_attn.core.arrays import keep, shape_of, sum_groups, unravel
from pallas_attn.delta.algebra import Gradients
from pallas_attn.delta.channels import algebra
from pallas_attn.delta.channels.algebra import Products
from pallas_attn.gpu.refs import Ref, block
from pallas_attn.gpu.triton.launch import launch


class Operands(NamedTuple):
    channels: Channels
    beta: Ref  # head-major
    v_new: Ref
    dv: Ref
    d_out: Ref
    states: Ref  # S, entering each chunk
    d_states: Ref  # dS', leaving each chunk


class _Results(NamedTuple):
    dq: Ref  # [batch, time, heads, K], as are dk and dg
    dk: Ref
    dg: Ref
    d_beta: Ref  # [key blocks, batch, heads, time]: each block of K has a share


def _kernel(config: Config, scale: float, operands: Operands, results: _Results) -> None:
    dot = config.dot
    key_blocks = config.key_dim // config.gradient_keys
    head, key_block = unravel(pl.program_id(0), config.heads, key_blocks)
    index = pl.program_id(1)
    row = pl.program_id(2)
    keys = block(key_block, config.gradient_keys)
    chunk = operands.channels.chunk(config, row, index)

    def add_products(value_block: jax.Array, sums: Products) -> Products:
        columns = block(value_block, config.gradient_values)
        v_new, dv, d_out = (chunk.load(ref, head, columns) for ref in (operands.v_new, operands.dv, operands.d_out))
        state, d_state = (ref[row, head, index, keys, columns] for ref in (operands.states, operands.d_states))
        return Products(
            d_out_state=sums.d_out_state + dot(d_out, state.T),  # dO S^T
            dv_state=sums.dv_state + dot(dv, state.T),  # dV S^T
            v_new_d_state=sums.v_new_d_state + dot(v_new, d_state.T),  # W dS'^T
            v_new_d_out=sums.v_new_d_out + dot(v_new, d_out.T),  # W dO^T
            dv_v_new=sums.dv_v_new + dot(dv, v_new.T),  # dV W^T
            state_d_state=sums.state_d_state + jnp.sum(state.astype(jnp.float32) * d_state.astype(jnp.float32), 1),
        )

    by_channel = jnp.zeros((config.chunk, config.gradient_keys), jnp.float32)
    by_token = jnp.zeros((config.chunk, config.chunk), jnp.float32)
    zeros = Products(
        by_channel, by_channel, by_channel, by_token, by_token, jnp.zeros(config.gradient_keys, jnp.float32)
    )
    products = lax.fori_loop(0, operands.dv.shape[3] // config.gradient_values, add_products, zeros)
    tokens = algebra.Tokens(*operands.channels.load(config, chunk, head, keys), operands.beta[chunk.of_head(head)])
    spans = operands.channels.spans(config)
    found = algebra.chunk_gradients(
        dot, spans.decays(tokens.g), spans.gate_gradient, tokens, products, scale, share=1 / key_blocks
    )
    chunk.store(results.dq, head, keys, found.dq)
    chunk.store(results.dk, head, keys, found.dk)
    chunk.store(results.dg, head, keys, keep(chunk.real, found.dg))
    results.d_beta[key_block, *chunk.of_head(head)] = found.d_beta


def gradients(operands: Operands, config: Config, scale: float) -> Gradients:
    k, g = operands.channels.k, operands.channels.g
    batch, time, key_heads, _ = k.shape
    key_blocks = config.key_dim // config.gradient_keys
    tiles = jax.ShapeDtypeStruct(g.shape, k.dtype)
    shares = jax.ShapeDtypeStruct((key_blocks, *operands.beta.shape), jnp.float32)
    wanted = _Results(dq=tiles, dk=tiles, dg=shape_of(g), d_beta=shares)
    kernel = functools.partial(_kernel, config, scale)
    grid = config.heads * key_blocks, operands.states.shape[2], batch
    results = launch(kernel, "channels_gradients", operands, wanted, grid, config.gradient, config.backend)
    d_beta = results.d_beta.sum(0).swapaxes(1, 2)[:, :time]
    return Gradients(sum_groups(results.dq, key_heads), sum_groups(results.dk, key_heads), results.dg, d_beta)
