"""The forward and the backward pass, over either kernel: one serial scan, forwards for S and in reverse for dS."""

import dataclasses
import importlib
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from pallas_attn.common.arrays import chunked, power_of_two, unchunked
from pallas_attn.common.matmul import Matmul, matmul_for
from pallas_attn.delta.states.chunk import Inputs, Options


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
    history: Any  # the state that enters each step: S, or dS' in reverse
    tiles: Any  # v_new, or du in reverse
    final: Any


def _scan(inputs: Inputs, d_states: jax.Array | None, options: Options) -> Results:
    """In reverse, `u` and `state` hold the cotangents of v_new and of the final state, and `d_states` those of S."""
    results = Results(
        jax.ShapeDtypeStruct((*inputs.across.shape, *inputs.state.shape[2:]), inputs.k.dtype),
        jax.ShapeDtypeStruct(inputs.u.shape, inputs.k.dtype),
        jax.ShapeDtypeStruct(inputs.state.shape, jnp.float32),
    )
    kernel = importlib.import_module(f"pallas_attn.delta.states.{options.backend.name}")
    return kernel.scan(inputs, d_states, results, _choose(inputs, options), options.backend)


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
