"""The chunk-parallel kernel for dq, dk and dg. A program takes some key channels, and sums over V."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_attn.chunked.triton.channels import Channels, Config
from pallas_attn.core.arrays import keep, unravel
from pallas_attn.gpu.refs import Ref, block
from pallas_attn.gpu.triton.launch import launch
from pallas_attn.linear.algebra import Options, Products, elu_slope
from pallas_attn.linear.channels import algebra
from pallas_attn.linear.channels.algebra import Gradients, Tokens


class Operands(NamedTuple):
    channels: Channels
    v: Ref
    d_out: Ref
    states: Ref  # S, entering each chunk
    d_states: Ref  # dS', leaving each chunk


def _kernel(config: Config, options: Options, operands: Operands, results: Gradients) -> None:
    dot, channels = config.dot, operands.channels
    head, key_block = unravel(pl.program_id(0), config.heads, config.key_dim // config.gradient_keys)
    index = pl.program_id(1)
    row = pl.program_id(2)
    keys = block(key_block, config.gradient_keys)
    chunk = channels.chunk(config, row, index)

    def add_products(value_block: jax.Array, sums: Products) -> Products:
        columns = block(value_block, config.gradient_values)
        v, d_out = (chunk.load_shared(ref, head, config.heads, columns) for ref in (operands.v, operands.d_out))
        state, d_state = (ref[row, head, index, keys, columns] for ref in (operands.states, operands.d_states))
        return Products(
            d_out_state=sums.d_out_state + dot(d_out, state.T),  # dO S^T
            v_d_state=sums.v_d_state + dot(v, d_state.T),  # V dS'^T
            d_out_v=sums.d_out_v + dot(d_out, v.T),  # dO V^T
            state_d_state=sums.state_d_state + jnp.sum(state.astype(jnp.float32) * d_state.astype(jnp.float32), 1),
        )

    by_channel = jnp.zeros((config.chunk, config.gradient_keys), jnp.float32)
    by_token = jnp.zeros((config.chunk, config.chunk), jnp.float32)
    zeros = Products(by_channel, by_channel, by_token, jnp.zeros(config.gradient_keys, jnp.float32))
    products = lax.fori_loop(0, operands.v.shape[3] // config.gradient_values, add_products, zeros)
    given = Tokens(*channels.load(config, chunk, head, keys))
    tokens = algebra.mapped(given, chunk.real) if options.elu else given
    spans = channels.spans(config)
    found = algebra.chunk_gradients(dot, spans.decays(tokens.g), spans.gate_gradient, tokens, products, options.scale)
    chunk.store(results.dq, head, keys, found.dq * elu_slope(given.q) if options.elu else found.dq)
    chunk.store(results.dk, head, keys, found.dk * elu_slope(given.k) if options.elu else found.dk)
    chunk.store(results.dg, head, keys, keep(chunk.real, found.dg))


def gradients(operands: Operands, config: Config, options: Options) -> Gradients:
    """Each head of the output gives its own."""
    k = operands.channels.k
    batch, time, _, _ = k.shape
    shape = batch, time, config.heads, config.key_dim
    tiles: Ref = jax.ShapeDtypeStruct(shape, k.dtype)
    gates: Ref = jax.ShapeDtypeStruct(shape, jnp.float32)
    wanted = Gradients(dq=tiles, dk=tiles, dg=gates)
    kernel = functools.partial(_kernel, config, options)
    grid = config.heads * config.key_dim // config.gradient_keys, operands.states.shape[2], batch
    return launch(kernel, "gla_gradients", operands, wanted, grid, config.gradient, config.backend)
