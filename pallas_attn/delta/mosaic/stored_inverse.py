"""How a chunk's T lies in memory, and the scans' products with it.

T is lower triangular, and the scans run at the speed of memory. So of its four squares, only three are stored:

    T = [T00   0 ]      is stored as [T11; T00; T10]
        [T10  T11]
"""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_attn.chunked.packing import CHUNK
from pallas_attn.gpu.mosaic import idioms
from pallas_attn.gpu.mosaic.idioms import block, transposed
from pallas_attn.gpu.refs import Ref

Result = TypeVar("Result")

_HALF = CHUNK // 2
SHAPE = 3 * _HALF, _HALF
PRODUCTS = 3  # the wgmmas that each function below starts


def buffers(count: int, dtype: DTypeLike) -> Ref:
    return idioms.tiles((count, *SHAPE), dtype, columns=_HALF)


def staging(count: int, dtype: DTypeLike) -> Ref:
    """A warpgroup stores whole columns, so the square of zeros needs room on the way out."""
    return idioms.tiles((count, 2 * CHUNK, _HALF), dtype, columns=_HALF)


def stage(inverse: jax.Array, buffer: Ref) -> Ref:
    """Puts T in a buffer from `staging`, and returns the part to store."""
    buffer[block(0)] = inverse[:, _HALF:]
    buffer[block(1)] = inverse[:, :_HALF]
    return buffer.at[pl.ds(_HALF, SHAPE[0])]


def _sums_beside(sums: list[list[tuple[jax.Array, Ref]]], meanwhile: Callable[[], Result]) -> tuple[jax.Array, Result]:
    """Each half of the result is a sum of products."""

    def body(*halves: Ref) -> tuple[jax.Array, Result]:
        for half, pairs in zip(halves, sums, strict=True):
            for left, right in pairs:
                plgpu.wgmma(half, left, right)
        other = meanwhile()
        return jnp.concatenate([idioms.finished(half) for half in halves], 1), other

    return idioms.with_accumulators(body, _HALF, _HALF)


def product_beside(inverse: Ref, tile: jax.Array, meanwhile: Callable[[], Result]) -> tuple[jax.Array, Result]:
    """T X, and the result of other work that is done while it runs. X and the product have their tokens in columns."""
    t11, t00, t10 = (transposed(inverse.at[block(index, _HALF)]) for index in range(3))
    x0, x1 = tile[:, :_HALF], tile[:, _HALF:]
    # [T00 X0; T10 X0 + T11 X1]
    return _sums_beside([[(x0, t00)], [(x0, t10), (x1, t11)]], meanwhile)


def transposed_product_beside(
    inverse: Ref, tile: jax.Array, meanwhile: Callable[[], Result]
) -> tuple[jax.Array, Result]:
    """The same for T^T X."""
    t11, t00, t10 = (inverse.at[block(index, _HALF)] for index in range(3))
    x0, x1 = tile[:, :_HALF], tile[:, _HALF:]
    # [T00^T X0 + T10^T X1; T11^T X1]
    return _sums_beside([[(x0, t00), (x1, t10)], [(x1, t11)]], meanwhile)
