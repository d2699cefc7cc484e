"""Multiplies a few rows by several matrices in one launch: Y = X W for each W.

Reading the matrices is almost the whole cost of decoding. XLA needs one or two launches for each matrix, and treats a
single row as a slow reduction. Here each program streams one strip of columns of one matrix through the tensor cores.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_attn.core.arrays import ceil_div, power_of_two
from pallas_attn.core.autodiff import splittable
from pallas_attn.core.automatic import summed
from pallas_attn.core.backend import Backend
from pallas_attn.core.matmul import Matmul
from pallas_attn.gpu.refs import Ref, block
from pallas_attn.gpu.triton.idioms import has_large_shared_memory, inside, load, store
from pallas_attn.gpu.triton.launch import TritonConfig, launch


class _Config(NamedTuple):
    width: int  # of a strip
    depth: int  # how many of a strip's rows one step reads
    schedule: TritonConfig


def _config_for(rows: int, columns: int, itemsize: int, backend: Backend) -> _Config:
    """Takes the widest strips that occupy nearly every SM. A narrow strip reads more rows a step, to hide latency."""
    cores = backend.device.cores
    width = next((width for width in (64, 32) if columns // width >= 0.95 * cores), 16)
    stage_bytes = (40 if has_large_shared_memory(backend) else 20) * 1024
    depth = next(depth for depth in (512, 256, 128, 64, 32) if depth * (itemsize * width + 2 * rows) <= stage_bytes)
    shares_sm = width == 64 and columns > width * cores  # Two programs must then fit an SM's shared memory.
    return _Config(width, min(depth, 8192 // width), TritonConfig(warps=4, stages=3 if shares_sm else 4))


def _strip(config: _Config, strip: jax.Array, x: Ref, matrix: Ref, product: Ref) -> None:
    rows = block(0 * strip, power_of_two(x.shape[0]))  # Pallas refuses a static slice that reaches past the end.
    columns = block(strip, config.width)
    real_rows = inside(rows, x.shape[0])[:, None]
    real_columns = inside(columns, matrix.shape[1])[None]

    def step(index: jax.Array, total: jax.Array) -> jax.Array:
        features = block(index, config.depth)
        real_features = inside(features, x.shape[1])
        left = load(x.at[rows, features], mask=real_rows & real_features[None])
        right = load(matrix.at[features, columns], mask=real_features[:, None] & real_columns)
        # Y += X W
        return total + Matmul(x.dtype, lax.Precision.DEFAULT)(left, right)

    zeros = jnp.zeros((rows.size, config.width), jnp.float32)
    total = lax.fori_loop(0, ceil_div(x.shape[1], config.depth), step, zeros)
    store(product.at[rows, columns], total.astype(product.dtype), mask=real_rows & real_columns)


def _kernel(config: _Config, inputs: tuple[Ref, list[Ref]], products: list[Ref]) -> None:
    x, matrices = inputs
    strip = pl.program_id(0)
    for matrix, product in zip(matrices, products, strict=True):
        strips = ceil_div(matrix.shape[1], config.width)
        pl.when((strip >= 0) & (strip < strips))(functools.partial(_strip, config, strip, x, matrix, product))
        strip -= strips


def _launch(matrices: list[jax.Array], x: jax.Array, backend: Backend) -> list[jax.Array]:
    rows = x.shape[0]
    columns = [matrix.shape[1] for matrix in matrices]
    itemsize = max(matrix.dtype.itemsize for matrix in matrices)
    config = _config_for(power_of_two(rows), sum(columns), itemsize, backend)
    products: list[Ref] = [jax.ShapeDtypeStruct((rows, count), x.dtype) for count in columns]
    grid = (sum(ceil_div(count, config.width) for count in columns),)
    kernel = functools.partial(_kernel, config)
    return launch(kernel, "layer_projections", (x, matrices), products, grid, config.schedule, backend)


# The jit lets a model trace the kernel once, and not once for each layer.
@functools.partial(jax.jit, static_argnums=2)
def run(x: jax.Array, matrices: list[jax.Array], backend: Backend) -> list[jax.Array]:
    """`x @ matrix` for each matrix, which is first rounded to x's dtype."""
    columns = [f"channels.{number}" for number in range(len(matrices))]
    # The matrices come first, so that on an automatic mesh they stay where they lie, and the few rows move.
    axes = [f"channels {own}" for own in columns], "batch channels"
    return splittable(_launch, axes, summed([f"batch {own}" for own in columns]))(matrices, x, backend)
