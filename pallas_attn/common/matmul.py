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


def matmul_for(backend: Backend, dtype: DTypeLike) -> Matmul:
    """The product for inputs of `dtype`. Kernels keep 16-bit operands; XLA widens them, for their range."""
    is_narrow = jnp.dtype(dtype).itemsize == 2
    if is_narrow and backend.name == "triton":
        return Matmul(dtype, lax.Precision.DEFAULT)
    # One TF32 product holds every 16-bit value exactly.
    precision = lax.Precision.DEFAULT if is_narrow else backend.precision
    has_tf32 = backend.device.capability >= 80 and not backend.interpret
    if has_tf32 and precision in _ALGORITHMS:
        return Matmul(jnp.float32, _ALGORITHMS[precision])
    return Matmul(jnp.float32, lax.Precision.HIGHEST)
