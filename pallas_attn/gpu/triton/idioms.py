"""Idioms of our Triton kernels: masked loads and stores, and what differs between GPUs."""

import functools
import operator

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax._src.pallas import primitives  # a masked load has no public name once Pallas's Triton back end is gone
from jax.experimental import pallas as pl
from jax.extend.core import Primitive
from jax.typing import DTypeLike

from pallas_attn.core.backend import Backend
from pallas_attn.core.device import WGMMA_CAPABILITIES
from pallas_attn.gpu.refs import Ref
from pallas_attn.gpu.triton.compilers import own_back_end, takes_own_back_end

_after_barrier = Primitive("after_barrier")
_after_barrier.def_abstract_eval(lambda value: value)
# Stands for the primitive of that name where JAX no longer has it. The translator knows both by the name.
_inline_asm = Primitive("elementwise_inline_asm")
_inline_asm.def_abstract_eval(lambda tile, *, dtype, **_: tile.update(dtype=dtype))


def has_large_shared_memory(backend: Backend) -> bool:
    """A block has at least 163 KiB on sm_80, sm_90 and from sm_100 to sm_110, and 99 KiB on the others."""
    return backend.device.capability in (80, 90, 100, 103, 107, 110)


def has_wgmma(backend: Backend) -> bool:
    """Whether the tensor cores read operands from shared memory, as on Hopper and the large Blackwells."""
    return backend.device.capability in WGMMA_CAPABILITIES


def both(*masks: jax.Array | None) -> jax.Array | None:
    """Where all the masks hold. None is a mask that holds everywhere."""
    given = [mask for mask in masks if mask is not None]
    return functools.reduce(operator.and_, given) if given else None


def flushed_exp2(x: jax.Array) -> jax.Array:
    """One instruction, which gives 0 below 2^-126. `jnp.exp2` spends three more on such results."""
    pltriton = own_back_end()
    if pltriton is None:  # Triton's own front end flushes in every exponential
        return jnp.exp2(x)
    result = [jax.ShapeDtypeStruct(x.shape, x.dtype)]
    return pltriton.elementwise_inline_asm(
        "ex2.approx.ftz.f32 $0, $1;", args=[x], constraints="=f,f", pack=1, result_shape_dtypes=result
    )[0]


def inline_ptx(text: str, constraints: str, tile: jax.Array, dtype: DTypeLike, pack: int) -> jax.Array:
    """Applies PTX instructions to a tile, `pack` entries at a time."""
    pltriton = own_back_end()
    if pltriton is None:
        return _inline_asm.bind(tile, asm=text, constraints=constraints, pack=pack, dtype=jnp.dtype(dtype))
    result = [jax.ShapeDtypeStruct(tile.shape, dtype)]
    return pltriton.elementwise_inline_asm(
        text, args=[tile], constraints=constraints, pack=pack, result_shape_dtypes=result
    )[0]


def after_barrier(backend: Backend, value: jax.Array) -> jax.Array:
    """`value`, once all the program's warps have come this far. Store it to overwrite what they have all read."""
    if backend.interpret:
        return value
    pltriton = own_back_end()
    if pltriton is not None and takes_own_back_end(backend):
        pltriton.debug_barrier()
        return value
    return _after_barrier.bind(value)


def waited_for(backend: Backend, total: jax.Array) -> jax.Array:
    """A loop's float32 sum of products, once this turn's wgmmas are done. Apply it to the last such sum.

    A loop needs this if a prefetched operand is also read into registers. Triton then gives that operand one buffer too
    few, and the next copy overwrites it under a wgmma that was left running. Any use of the sum makes Triton wait.
    """
    if backend.interpret or not has_wgmma(backend):
        return total
    return inline_ptx("mov.b32 $0, $1;", "=f,f", total, jnp.float32, 1)


def count(indices: pl.Slice) -> jax.Array:
    return indices.start + lax.iota(jnp.int32, int(indices.size))


def inside(indices: pl.Slice, length: int | jax.Array) -> jax.Array:
    return count(indices) < length


def load(view: Ref, mask: jax.Array | None = None, other: float = 0) -> jax.Array:
    """The entries where `mask` is true, and `other` elsewhere. Masked entries may lie past the array's end."""
    return primitives.load(view, None, mask=mask, other=None if mask is None else np.asarray(other, view.dtype))


def store(view: Ref, value: jax.Array, mask: jax.Array | None = None) -> None:
    """Rounds `value` to the array's dtype, and stores the entries where `mask` is true."""
    value = value.astype(view.dtype)
    primitives.store(view, None, value, mask=None if mask is None else jnp.broadcast_to(mask, view.shape))


def load_rows(view: Ref, valid: jax.Array | None) -> jax.Array:
    """A tile or vector whose invalid rows are 0, whatever lies there and even if they lie past the array's end."""
    return load(view, valid[:, None] if valid is not None and len(view.shape) == 2 else valid)


def store_rows(view: Ref, tile: jax.Array, valid: jax.Array | None) -> None:
    store(view, tile, None if valid is None else valid[:, None])
