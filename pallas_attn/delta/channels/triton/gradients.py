"""The chunk-parallel kernel for dq, dk, dg and dbeta. A program finds dZ, and then takes a few channels at a time."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_attn.chunked.triton import Chunk
from pallas_attn.chunked.ut_transform import beta_gradient
from pallas_attn.core.arrays import keep, shape_of, sum_groups
from pallas_attn.delta.algebra import Gradients
from pallas_attn.delta.channels import algebra
from pallas_attn.delta.channels.algebra import PairGradients, StateProducts
from pallas_attn.delta.channels.triton.config import Config
from pallas_attn.delta.channels.triton.tokens import TokenRefs
from pallas_attn.gpu.refs import Ref, block
from pallas_attn.gpu.triton.launch import Schedule, launch


class Operands(NamedTuple):
    tokens: TokenRefs
    v_new: Ref
    dv: Ref
    d_out: Ref
    states: Ref  # S, entering each chunk
    d_states: Ref  # dS', leaving each chunk


class _Results(NamedTuple):
    dq: Ref  # [batch, time, heads, K], as are dk and dg
    dk: Ref
    dg: Ref
    d_beta: Ref  # head-major


def _pair_gradients(config: Config, operands: Operands, chunk: Chunk, head: jax.Array) -> PairGradients:
    dot = config.dot

    def add_products(value_block: jax.Array, sums: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        v_new_d_out, dv_v_new = sums
        columns = block(value_block, config.gradient_values)
        v_new = chunk.load(operands.v_new, head, columns)
        dv = chunk.load(operands.dv, head, columns)
        d_out = chunk.load(operands.d_out, head, columns)
        # W dO^T and dV W^T
        return v_new_d_out + dot(v_new, d_out.T), dv_v_new + dot(dv, v_new.T)

    zeros = jnp.zeros((config.chunk, config.chunk), jnp.float32)
    value_blocks = operands.dv.shape[3] // config.gradient_values
    v_new_d_out, dv_v_new = lax.fori_loop(0, value_blocks, add_products, (zeros, zeros))
    return algebra.pair_gradients(dot, v_new_d_out, dv_v_new, config.scale)


def _state_products(
    config: Config, operands: Operands, chunk: Chunk, head: jax.Array, index: jax.Array, keys: pl.Slice
) -> StateProducts:
    dot = config.dot

    def add_products(value_block: jax.Array, sums: StateProducts) -> StateProducts:
        columns = block(value_block, config.gradient_values)
        v_new = chunk.load(operands.v_new, head, columns)
        dv = chunk.load(operands.dv, head, columns)
        d_out = chunk.load(operands.d_out, head, columns)
        state = operands.states[chunk.row, head, index, keys, columns]
        d_state = operands.d_states[chunk.row, head, index, keys, columns]
        return StateProducts(
            d_out_state=sums.d_out_state + dot(d_out, state.T),  # dO S^T
            dv_state=sums.dv_state + dot(dv, state.T),  # dV S^T
            v_new_d_state=sums.v_new_d_state + dot(v_new, d_state.T),  # W dS'^T
            state_d_state=sums.state_d_state + jnp.sum(state.astype(jnp.float32) * d_state.astype(jnp.float32), 1),
        )

    tile = jnp.zeros((config.chunk, config.gradient_keys), jnp.float32)
    zeros = StateProducts(tile, tile, tile, jnp.zeros(config.gradient_keys, jnp.float32))
    return lax.fori_loop(0, operands.dv.shape[3] // config.gradient_values, add_products, zeros)


def _kernel(config: Config, operands: Operands, results: _Results) -> None:
    _, time, _, key_dim = operands.tokens.k.shape
    head, index, row = map(pl.program_id, range(3))
    chunk = Chunk(operands.tokens.packing, row, index, config.chunk, time)
    pairs = _pair_gradients(config, operands, chunk, head)

    def add_channels(key_block: jax.Array, by_write: jax.Array) -> jax.Array:
        keys = block(key_block, config.gradient_keys)
        products = _state_products(config, operands, chunk, head, index, keys)
        tokens = operands.tokens.load(chunk, head, keys)
        found = algebra.channel_gradients(config.dot, config.spans, tokens, pairs, products, config.scale)
        chunk.store(results.dq, head, keys, found.dq)
        chunk.store(results.dk, head, keys, found.dk)
        chunk.store(results.dg, head, keys, keep(chunk.real, found.dg))
        return by_write + found.by_write

    by_write = lax.fori_loop(0, key_dim // config.gradient_keys, add_channels, jnp.zeros(config.chunk, jnp.float32))
    beta = operands.tokens.beta[chunk.of_head(head)]
    results.d_beta[chunk.of_head(head)] = beta_gradient(beta, pairs.dv_dot_v_new, by_write)


def gradients(operands: Operands, config: Config) -> Gradients:
    tokens = operands.tokens
    batch, time, key_heads, _ = tokens.k.shape
    _, heads, whole_time = tokens.beta.shape
    tiles = jax.ShapeDtypeStruct(tokens.g.shape, tokens.k.dtype)
    wanted = _Results(dq=tiles, dk=tiles, dg=shape_of(tokens.g), d_beta=shape_of(tokens.beta))
    kernel = functools.partial(_kernel, config)
    grid = heads, whole_time // config.chunk, batch
    results = launch(kernel, "channels_gradients", operands, wanted, grid, Schedule(), config.backend)
    d_beta = results.d_beta.swapaxes(1, 2)[:, :time]
    return Gradients(sum_groups(results.dq, key_heads), sum_groups(results.dk, key_heads), results.dg, d_beta)
