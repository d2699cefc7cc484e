"""Small operations on the shapes of arrays."""

from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax

Tree = TypeVar("Tree")  # a pytree of arrays, whose structure a function keeps
Size = TypeVar("Size", int, jax.Array)

LOG2_E = 1.4426950408889634  # exp(x) = exp2(x * LOG2_E), and GPUs have an instruction for exp2


def ceil_div(size: Size, step: int) -> Size:
    return (size + step - 1) // step


def round_up(size: Size, step: int) -> Size:
    return ceil_div(size, step) * step


def power_of_two(size: int, least: int = 16) -> int:
    """The smallest power of two that holds `size`."""
    return max(least, 1 << (size - 1).bit_length())


def resize(array: jax.Array, sizes: dict[int, int], mode: str = "constant") -> jax.Array:
    """Cuts or pads the end of each axis in `sizes` to its size there."""
    for axis, size in sizes.items():
        if size < array.shape[axis]:
            array = lax.slice_in_dim(array, 0, size, axis=axis % array.ndim)
        elif size > array.shape[axis]:
            widths = [(0, 0)] * array.ndim
            widths[axis] = (0, size - array.shape[axis])
            array = jnp.pad(array, widths, mode)
    return array


def shape_of(array: jax.Array) -> jax.ShapeDtypeStruct:
    """Describes a kernel's result that is like `array`."""
    return jax.ShapeDtypeStruct(array.shape, array.dtype)


def chunked(array: jax.Array, size: int, axis: int = 0, mode: str = "constant") -> jax.Array:
    """Splits `axis` into [chunks, size], and pads the last chunk."""
    array = resize(array, {axis: round_up(array.shape[axis], size)}, mode)
    return array.reshape(*array.shape[:axis], -1, size, *array.shape[axis + 1 :])


def unchunked(array: jax.Array, length: int, axis: int = 0) -> jax.Array:
    """The inverse of `chunked`."""
    return resize(lax.collapse(array, axis, axis + 2), {axis: length})


def keep(mask: jax.Array | None, array: jax.Array, other: float | jax.Array = 0.0) -> jax.Array:
    """`array` where `mask`, which spans its leading axes, is true. A select, so that NaN is dropped too."""
    if mask is None:
        return array
    return jnp.where(mask.reshape(mask.shape + (1,) * (array.ndim - mask.ndim)), array, other)


def keep_or_nan(mask: jax.Array | None, array: jax.Array) -> jax.Array:
    """`keep(mask, array, nan)`, but a mask that is all true makes no NaN at which `jax.debug_nans` could stop."""
    if mask is None:
        return array
    mask = mask.reshape(mask.shape + (1,) * (array.ndim - mask.ndim))
    return jnp.where(mask, array, jnp.sqrt(mask.astype(array.dtype) - 1))


@jax.vmap
def take_along_time(array: jax.Array, places: jax.Array) -> jax.Array:
    """Each row's entries at its own places along the second axis. A place out of range takes the nearest entry."""
    return array.at[places].get(mode="clip", wrap_negative_indices=False)


@jax.vmap
def put_along_time(array: jax.Array, places: jax.Array, items: jax.Array) -> jax.Array:
    """Each row with its items at its own places along the second axis. One past the end is dropped."""
    return array.at[places].set(items.astype(array.dtype), mode="drop")


@jax.custom_batching.custom_vmap
def in_any_example(flag: jax.Array) -> jax.Array:
    """The flag. Under `vmap` it stays one flag, as a mapped one would make `cond` run both branches."""
    return flag


in_any_example.def_vmap(lambda size, is_mapped, flags: (in_any_example(flags.any()), False))


def reciprocal(divisor: jax.Array) -> jax.Array:
    """1 / divisor, and 0 where the divisor is 0."""
    return keep(divisor != 0, 1 / keep(divisor != 0, divisor, 1.0))


def sum_groups(array: jax.Array, heads: int) -> jax.Array:
    """Sums consecutive heads of [batch, time, heads * group, dim] in float32."""
    if array.shape[2] == heads:
        return array
    return chunked(array, array.shape[2] // heads, axis=2).sum(3, dtype=jnp.float32).astype(array.dtype)


def unravel(index: jax.Array, *sizes: int) -> list[jax.Array]:
    """The coordinates of a flat index. The last one runs fastest."""
    coordinates = []
    for size in reversed(sizes[1:]):
        index, coordinate = lax.div(index, size), lax.rem(index, size)
        coordinates.append(coordinate)
    return [index, *reversed(coordinates)]


def transposed_last(tile: jax.Array) -> jax.Array:
    """`tile.T`, taken after the elementwise work that made the tile.

    In a Triton kernel, XLA moves a transpose up through all such work. The kernel then does that work in two layouts,
    and passes float32 through shared memory. The transpose cannot pass this pair of reshapes, which compile to nothing.
    """
    return tile.reshape(-1).reshape(tile.shape).T


def indices(rows: int, columns: int) -> tuple[jax.Array, jax.Array]:
    """The row and the column of each entry of a tile."""
    return lax.broadcasted_iota(jnp.int32, (rows, columns), 0), lax.broadcasted_iota(jnp.int32, (rows, columns), 1)
