"""The chunk-parallel kernel that sums the gates and builds each chunk's T."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_attn.common.gates import Decay
from pallas_attn.common.matmul import matmul_for
from pallas_attn.common.triton import Marks, Ref, Schedule, Window, head_major, launch
from pallas_attn.delta import chunk as algebra
from pallas_attn.delta.chunk import Chunk
from pallas_attn.delta.triton.config import Config


class Solved(NamedTuple):
    """What the later kernels read beside q, k and v. All are [batch, heads, time in whole chunks, ...]."""

    inverse: Ref  # T
    summed: Ref  # G
    beta: Ref

    def chunk(self, window: Window, head: jax.Array, k: jax.Array, config: Config) -> Chunk:
        return Chunk(k, window.of_head(self.beta, head)[...], window.decay(self.summed, head), config.dot)


def _kernel(config: Config, inputs: tuple[Ref, Ref, Ref, Marks], outputs: tuple[Ref, Ref]) -> None:
    (k, g, beta, marks), (inverse, summed) = inputs, outputs
    head, index, row = map(pl.program_id, range(3))
    window = Window(marks, row, index, config.chunk, k.shape[1])
    gates = window.of_head(g, head)[...]
    decay = Decay(jnp.cumsum(gates), jnp.sum(gates), window.first())
    keys = window.load(k, lax.div(head, g.shape[1] // k.shape[2]))
    # bfloat16 operands in the inverse would double the output's error.
    inverse_dot = config.dot if k.dtype == jnp.float32 else matmul_for(config.backend, jnp.float16)
    solved = algebra.solve(Chunk(keys, window.of_head(beta, head)[...], decay, config.dot), inverse_dot)
    window.of_head(inverse, head)[...] = solved.astype(inverse.dtype)
    window.of_head(summed, head)[...] = decay.summed


def solve(k: jax.Array, g: jax.Array, beta: jax.Array, marks: Marks, config: Config) -> Solved:
    g, beta = head_major(g, config.chunk), head_major(beta, config.chunk)
    batch, heads, time = g.shape
    outputs = jax.ShapeDtypeStruct((*g.shape, config.chunk), k.dtype), jax.ShapeDtypeStruct(g.shape, g.dtype)
    kernel, grid = functools.partial(_kernel, config), (heads, time // config.chunk, batch)
    inverse, summed = launch(kernel, "delta_solve", (k, g, beta, marks), outputs, grid, Schedule(), config.backend)
    return Solved(inverse, summed, beta)
