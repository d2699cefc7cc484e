"""Checks of arguments. Each error names the argument, what it was and what would do."""

import math
import numbers

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_attn.core.automatic import on_one_device
from pallas_attn.core.collectives import SequenceAxis

FLOATS = (jnp.bfloat16, jnp.float16, jnp.float32)
_ODD_MULTIPLIER = 0x61C88647  # 2**32 over the golden ratio squared, which spreads neighbours far apart


def as_array(name: str, value: object) -> jax.Array:
    if not isinstance(value, jax.Array | np.ndarray):
        raise TypeError(f"{name} must be a JAX or NumPy array, got {type(value).__name__}; use jnp.asarray")
    return jnp.asarray(value)


def is_traced(value: object) -> bool:
    """Whether its values are unknown until the program runs, so that they cannot be checked now."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value))


def shaped(name: str, value: object, **axes: int | None) -> jax.Array:
    """`value` as an array with the given axes, in order. An axis of None may have any size but 0."""
    array = as_array(name, value)
    sizes = axes.values()
    if array.ndim != len(axes) or any(size not in (None, got) for size, got in zip(sizes, array.shape, strict=True)):
        wanted = ", ".join(axis if size is None else f"{axis}={size}" for axis, size in axes.items())
        raise ValueError(f"{name} must have shape [{wanted}], got {list(array.shape)}")
    for axis, size in zip(axes, array.shape, strict=True):
        if size == 0 and axes[axis] is None:
            raise ValueError(f"{name} has shape {list(array.shape)}: its {axis} axis must not be empty")
    return array


def broadcasting(name: str, value: object, **axes: int) -> jax.Array:
    """`value` with as many axes as are given, to whose sizes it broadcasts."""
    array = as_array(name, value)
    pairs = zip(reversed(array.shape), reversed(axes.values()), strict=False)
    if array.ndim > len(axes) or any(got not in (1, size) for got, size in pairs):
        wanted = ", ".join(f"{axis}={size}" for axis, size in axes.items())
        raise ValueError(f"{name} must broadcast to [{wanted}], got {list(array.shape)}")
    return jnp.expand_dims(array, range(len(axes) - array.ndim))


def floating(name: str, value: object, **axes: int | None) -> jax.Array:
    """An operand of the matmuls, which keeps its dtype."""
    array = shaped(name, value, **axes)
    if array.dtype not in FLOATS:
        raise TypeError(f"{name} must be bfloat16, float16 or float32, got {array.dtype}; cast it with astype")
    return array


def float32(name: str, value: object, **axes: int | None) -> jax.Array:
    """A gate or a state, which is widened to float32."""
    return floating(name, value, **axes).astype(jnp.float32)


def _integers(name: str, value: object, axes: dict[str, int | None]) -> jax.Array:
    array = shaped(name, value, **axes)
    if not jnp.issubdtype(array.dtype, jnp.integer):
        raise TypeError(f"{name} must hold integers, got {array.dtype}; cast it with astype(jnp.int32)")
    if isinstance(value, np.ndarray) and array.itemsize < value.itemsize and (value.astype(array.dtype) != value).any():
        raise ValueError(f"{name} holds values that do not fit {array.dtype}; number them from 1, or enable x64")
    return array


def integer(name: str, value: object, **axes: int | None) -> jax.Array:
    """Lengths or places, as int32. One that is too large for it stays out of range."""
    array = _integers(name, value, axes)
    limits = jnp.iinfo(jnp.int32)
    if jnp.iinfo(array.dtype).max > limits.max:
        array = jnp.clip(array, max(limits.min, jnp.iinfo(array.dtype).min), limits.max)
    return array.astype(jnp.int32)


def ids(name: str, value: object, **axes: int | None) -> jax.Array:
    """Segment ids, as int32. The upper half of a 64-bit id is hashed into the lower, and only 0 gives 0."""
    array = _integers(name, value, axes)
    if not is_traced(value) and is_traced(jnp.copy(array)):
        # These ids are constants of a program. Before XLA splits one, it would fold their scans, in quadratic time.
        array = on_one_device(jnp.copy, lax.optimization_barrier, array)
    lower = array.astype(jnp.int32)
    if array.itemsize < 8:
        return lower
    hashed = lower + ((array - lower.astype(array.dtype)) >> 32).astype(jnp.int32) * _ODD_MULTIPLIER
    return jnp.where((hashed == 0) & (array != 0), _ODD_MULTIPLIER, hashed)


def same_dtype(**arrays: jax.Array) -> None:
    if len({array.dtype for array in arrays.values()}) > 1:
        got = ", ".join(f"{name} {array.dtype}" for name, array in arrays.items())
        raise TypeError(f"{', '.join(arrays)} must have one dtype, got {got}; cast them with astype")


def grouped(many: str, many_heads: int, few: str, few_heads: int) -> None:
    if many_heads % few_heads:
        raise ValueError(f"{many} has {many_heads} heads, which must be a multiple of {few}'s {few_heads}")


def _not_static(name: str, value: object, wanted: str) -> TypeError:
    advice = "; options are static, so close over it or use static_argnames" * isinstance(value, jax.Array)
    return TypeError(f"{name} must be {wanted}, got {value!r}{advice}")


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise _not_static(name, value, "True or False")
    return bool(value)


def count(name: str, value: object, least: int = 1, most: float = math.inf) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise _not_static(name, value, "a Python int")
    if not least <= int(value) <= most:
        wanted = f"at least {least}" if most == math.inf else f"from {least} to {most}"
        raise ValueError(f"{name} must be {wanted}, got {value}")
    return int(value)


def number(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise _not_static(name, value, "a Python number")
    if not math.isfinite(value):
        raise ValueError(f"{name} must be finite, got {value}")
    return float(value)


def scale(value: object, key_dim: int) -> float:
    return key_dim**-0.5 if value is None else number("scale", value)


def packing(segment_ids: object, max_segments: object, batch: int, time: int) -> tuple[jax.Array | None, int | None]:
    """A recurrence's `segment_ids` and `max_segments`."""
    if segment_ids is None:
        if max_segments is not None:
            raise ValueError(f"max_segments={max_segments!r} needs segment_ids, to tell the documents apart")
        return None, None
    checked = ids("segment_ids", segment_ids, batch=batch, time=time)
    return checked, None if max_segments is None else count("max_segments", max_segments)


def sequence_axis(value: object) -> SequenceAxis | None:
    if value is None:
        return None
    manual_axes = jax.sharding.get_abstract_mesh().manual_axes
    names = value if isinstance(value, tuple) else (value,)
    are_known = all(isinstance(name, str) and name in manual_axes for name in names)
    if not (isinstance(value, str | tuple) and are_known and len(set(names)) == len(names) > 0):
        raise ValueError(
            "sequence_axis must name one mesh axis of a jax.shard_map that surrounds the call, or be a tuple of "
            f"different ones, got {value!r}; the axes here are {manual_axes}"
        )
    return value


def states(name: str, value: object, batch: int, max_segments: int | None, **axes: int) -> jax.Array:
    """A recurrence's initial state, with an axis of documents after the batch whether it had one or not."""
    if max_segments is None:
        return float32(name, value, batch=batch, **axes)[:, None]
    return float32(name, value, batch=batch, max_segments=max_segments, **axes)
