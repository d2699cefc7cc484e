"""Widens float8_e4m3fn inside a Triton kernel, on every GPU from sm_80 on.

Before sm_89 neither Triton nor the GPU knows this type, so kernels load its bits as uint8. The sign, the 4 bits of the
exponent and the 3 of the fraction are moved to their places in the 16-bit type. One exact multiplication then mends
the exponent's bias, for subnormal values too. The one code that is NaN, all ones, would read as 480, and is set apart.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from pallas_attn.gpu.triton.idioms import inline_ptx

# Four values at a time. `prmt` picks bytes, and a selector of 8 or more fills its byte with the source's top bit.
_WIDEN = """{{
.reg .b32 nans, nan, pair, factor, zero;
mov.b32 factor, {factor:#x};
mov.b32 zero, 0x80008000;
and.b32 nans, $2, 0x7f7f7f7f;
add.u32 nans, nans, 0x01010101;
prmt.b32 pair, $2, 0, 0x9180;
prmt.b32 nan, nans, 0, 0x9988;
shl.b32 pair, pair, {shift};
lop3.b32 pair, pair, {kept:#x}, nan, 0xea;
fma.rn.{type}x2 $0, pair, factor, zero;
prmt.b32 pair, $2, 0, 0xb3a2;
prmt.b32 nan, nans, 0, 0xbbaa;
shl.b32 pair, pair, {shift};
lop3.b32 pair, pair, {kept:#x}, nan, 0xea;
fma.rn.{type}x2 $1, pair, factor, zero;
}}"""
_BOTH_HALVES = 0x10001


def from_e4m3(bits: jax.Array, dtype: DTypeLike, *, interpret: bool) -> jax.Array:
    """The values of these bytes, in bfloat16 or float16, which both hold all of them exactly."""
    if interpret:
        return lax.bitcast_convert_type(bits, jnp.float8_e4m3fn).astype(dtype)
    narrow, wide = jnp.finfo(jnp.float8_e4m3fn), jnp.finfo(dtype)
    shift = wide.nmant - narrow.nmant
    factor = np.asarray(2.0 ** (narrow.minexp - wide.minexp), dtype).view(np.uint16)
    text = _WIDEN.format(
        type="bf16" if wide.dtype == jnp.bfloat16 else "f16",
        shift=shift,
        kept=(0x8000 | 0x7F << shift) * _BOTH_HALVES,
        factor=int(factor) * _BOTH_HALVES,
    )
    return inline_ptx(text, "=r,=r,r", bits, dtype, pack=4)
