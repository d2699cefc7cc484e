"""Loads a 16-bit tile as float32 with one instruction for each entry, for a kernel that is bound by its instructions.

A register holds two entries. A bfloat16 is the high half of a float32, so a shift widens the low entry and a mask the
high one. `astype` takes two instructions for the high one, so this is written in Mosaic's own operations.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, vector

from pallas_attn.core.backend import Backend
from pallas_attn.gpu.mosaic.idioms import TILE, load_tile
from pallas_attn.gpu.refs import Ref


def load_as_float32(ref: Ref, backend: Backend) -> jax.Array:
    if backend.interpret or ref.dtype != jnp.bfloat16:
        return load_tile(ref)

    result = plgpu.ShapeDtypeStruct(ref.shape, jnp.dtype(jnp.float32), layout=TILE)

    @plgpu.inline_mgpu(arg_types=(TILE,), return_type=result)
    def widen(context: mgpu.LaunchContext, pairs: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        registers = np.vectorize(_widen_pair, otypes=[object])(pairs.registers)
        return mgpu.FragmentedArray(_registers=registers, _layout=pairs.layout, _is_signed=None)

    return widen(plgpu.load(ref, layout=TILE))


def _widen_pair(pair: ir.Value) -> ir.Value:
    word, float32 = ir.IntegerType.get_signless(32), ir.F32Type.get()
    bits = utils.bitcast(pair, word)
    halves = arith.shli(bits, mgpu.c(16, word)), arith.andi(bits, mgpu.c(-0x10000, word))
    return vector.from_elements(ir.VectorType.get((2,), float32), [arith.bitcast(float32, half) for half in halves])
