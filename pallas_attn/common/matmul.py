"""Matrix products at the precision that a call asked for."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from pallas_attn.common.dispatch import Backend

_ALGORITHMS = {
    lax.Precision.DEFAULT: lax.DotAlgorithmPreset.TF32_TF32_F32,
    lax.Precision.HIGH: lax.DotAlgorithmPreset.TF32_TF32_F32_X3,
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


def matmul_for(backend: Backend, dtype: DTypeLike, *, wide: bool = False) -> Matmul:
    """The product for inputs of `dtype`. Kernels keep 16-bit operands; XLA widens them, for their range.

    `wide` gives 16-bit inputs float32's range and at least 16 bits of each operand.
    """
    is_narrow = jnp.dtype(dtype).itemsize == 2
    if is_narrow and backend.name in ("triton", "jax_triton") and not wide:
        return Matmul(dtype, lax.Precision.DEFAULT)
    if backend.device.capability < 80 or backend.interpret:  # no tensor cores for float32
        return Matmul(jnp.float32, lax.Precision.HIGHEST)
    if is_narrow:  # one TF32 product holds every 16-bit value exactly
        presets = lax.DotAlgorithmPreset
        return Matmul(jnp.float32, presets.BF16_BF16_F32_X3 if wide else presets.TF32_TF32_F32)
    return Matmul(jnp.float32, _ALGORITHMS.get(backend.precision, lax.Precision.HIGHEST))
