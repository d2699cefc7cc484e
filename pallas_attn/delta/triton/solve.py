"""The chunk-parallel kernel that builds each chunk's T, P and decays."""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_attn.common.matmul import matmul_for
from pallas_attn.common.triton import Marks, Ref, Schedule, Window, launch
from pallas_attn.delta import chunk as algebra
from pallas_attn.delta.chunk import Solved
from pallas_attn.delta.triton.config import Config


def _kernel(config: Config, inputs: tuple[Ref, Ref, Ref, Ref, Marks], results: Solved) -> None:
    q, k, g, beta, marks = inputs
    head, index, row = map(pl.program_id, range(3))
    window = Window(marks, row, index, config.chunk, k.shape[1])
    q, k = (window.load(ref, lax.div(head, g.shape[1] // ref.shape[2])) for ref in (q, k))
    # bfloat16 operands in the inverse would double the output's error.
    inverse_dot = config.dot if k.dtype == jnp.float32 else matmul_for(config.backend, jnp.float16)
    solved = algebra.solve(
        q, k, beta[window.of_head(head)], window.decay(g, head), config.scale, config.dot, inverse_dot
    )
    for ref, value in zip(results, solved, strict=True):
        ref[row, head, index] = value


def solve(q: jax.Array, k: jax.Array, g: jax.Array, beta: jax.Array, marks: Marks, config: Config) -> Solved:
    """`g` and `beta` are head-major. Each result has the leading axes [batch, heads, chunks]."""
    batch, heads, chunks = places = *g.shape[:2], g.shape[2] // config.chunk
    tile = jax.ShapeDtypeStruct((*places, config.chunk, config.chunk), k.dtype)
    vector = jax.ShapeDtypeStruct((*places, config.chunk), jnp.float32)
    results = tile, tile, vector, vector, jax.ShapeDtypeStruct(places, jnp.float32)
    kernel, grid = functools.partial(_kernel, config), (heads, chunks, batch)
    return Solved(*launch(kernel, "delta_solve", (q, k, g, beta, marks), results, grid, Schedule(), config.backend))
