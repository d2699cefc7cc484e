"""Matrix products at the precision that a call asked for."""

import dataclasses
import functools
import operator
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from pallas_attn.core.backend import Backend, Compiler

_PRESETS = lax.DotAlgorithmPreset
_IN_KERNELS = {lax.Precision.DEFAULT: _PRESETS.TF32_TF32_F32, lax.Precision.HIGH: _PRESETS.TF32_TF32_F32_X3}
# A CPU refuses the TF32 presets, and a program in plain JAX must run anywhere. On a GPU, XLA's default is one TF32
# product, and six bfloat16 products are as exact as three TF32 ones.
_IN_PLAIN_JAX: dict[lax.Precision, lax.Precision | lax.DotAlgorithmPreset] = {
    lax.Precision.DEFAULT: lax.Precision.DEFAULT,
    lax.Precision.HIGH: _PRESETS.BF16_BF16_F32_X6,
}


@dataclasses.dataclass(frozen=True)
class Matmul:
    """Rounds two tiles to `dtype` and multiplies them, summing in float32."""

    dtype: DTypeLike
    precision: lax.Precision | lax.DotAlgorithmPreset

    def round(self, tile: jax.Array) -> jax.Array:
        return tile.astype(self.dtype)

    def __call__(self, left: jax.Array, right: jax.Array) -> jax.Array:
        left, right = self.round(left), self.round(right)
        return lax.dot(left, right, precision=self.precision, preferred_element_type=jnp.float32)

    def of_rows(self, left: Sequence[jax.Array], right: Sequence[jax.Array]) -> jax.Array:
        """left right^T, for two matrices that are cut into the same blocks of columns."""
        return functools.reduce(operator.add, (self(x, y.T) for x, y in zip(left, right, strict=True)))


class _InterpretedMatmul(Matmul):
    """The same values. XLA on a CPU cannot multiply bfloat16 matrices in some layouts, so they are widened first."""

    def __call__(self, left: jax.Array, right: jax.Array) -> jax.Array:
        left, right = (self.round(tile).astype(jnp.float32) for tile in (left, right))
        return lax.dot(left, right, precision=lax.Precision.HIGHEST)


def kernel_matmul(backend: Backend, dtype: DTypeLike) -> Matmul:
    """The product inside a kernel, which keeps 16-bit operands as they are."""
    if jnp.dtype(dtype).itemsize == 2:
        return (_InterpretedMatmul if backend.interpret else Matmul)(dtype, lax.Precision.DEFAULT)
    return float32_matmul(backend, dtype)


def unless_too_deep(dot: Matmul, depth: int) -> Matmul:
    """The product that stands for mma.sync's, where tiles have a side of `depth`.

    mma.sync holds a float32 operand as several tiles in registers, which spill by kilobytes above a depth of 128.
    Plain multiply-adds read it from shared memory instead.
    """
    return Matmul(jnp.float32, lax.Precision.HIGHEST) if dot.dtype == jnp.float32 and depth > 128 else dot


def float32_matmul(backend: Backend, dtype: DTypeLike, *, precise: bool = False) -> Matmul:
    """The product for inputs of `dtype` with float32's range, as XLA takes it.

    For 16-bit inputs, `precise` keeps at least 16 bits of each operand.
    """
    if backend.device.capability < 80 or backend.interpret:  # no tensor cores for float32
        return Matmul(jnp.float32, lax.Precision.HIGHEST)
    algorithms = _IN_PLAIN_JAX if backend.compiler is Compiler.XLA else _IN_KERNELS
    if jnp.dtype(dtype).itemsize == 2:  # one TF32 product holds every 16-bit value exactly
        return Matmul(jnp.float32, _PRESETS.BF16_BF16_F32_X3 if precise else algorithms[lax.Precision.DEFAULT])
    return Matmul(jnp.float32, algorithms.get(backend.precision, lax.Precision.HIGHEST))
