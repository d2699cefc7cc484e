"""The arithmetic that the append kernel shares with the layers' plain JAX: a row's id and length, RoPE, and e4m3."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from pallas_attn.core.arrays import keep_or_nan
from pallas_attn.gpu.refs import Ref

# The length of a row that has lost tokens. Such a row returns NaN until it is reset or starts a new document.
SPOILED = -(2**30)
# The `last_id` of a row that a bad fork has spoiled. It matches every id, so that the next call shows the NaN.
ANY_ID = -(2**31)

FLOAT8 = jnp.float8_e4m3fn
_LARGEST_FLOAT8 = 448.0

# A ring decodes without end, but its length is an int32. So once the length has passed `_CYCLE_START` by a whole cycle,
# it steps back by that cycle. This moves no token in the ring, and `phase_steps` makes sure that it changes no angle.
_CYCLE_START = 2**29
_TURN = 2**32  # A full turn in the units of RoPE's phases. The overflow of int32 then drops the whole turns.


class Continuation(NamedTuple):
    """How a call relates to the document in each row of a cache."""

    continues: jax.Array  # whether the call starts from the row's contents, and not from an empty row
    last_id: jax.Array  # the row's segment id after the call


def continuation(cached_id: jax.Array, first_id: jax.Array | None, last_id: jax.Array | None) -> Continuation:
    """`first_id` and `last_id` belong to the call's first and last real token, and are 0 if it is all padding.

    They are None for a call without segment ids. That continues the cached document, or starts one with the id 1.
    A row whose `cached_id` is 0 is empty, whatever its other fields hold.
    """
    has_document = cached_id != 0
    if first_id is None or last_id is None:
        return Continuation(has_document, jnp.where(has_document & (cached_id != ANY_ID), cached_id, 1))
    first_id, last_id = jnp.maximum(first_id, ANY_ID + 1), jnp.maximum(last_id, ANY_ID + 1)
    matches = (first_id == 0) | (first_id == cached_id) | (cached_id == ANY_ID)
    return Continuation(has_document & matches, jnp.where(last_id == 0, cached_id, last_id))


def cycle_of(capacity: int) -> int:
    return capacity * (2**30 // capacity)


def starting_length(length: jax.Array, continues: jax.Array, capacity: int) -> jax.Array:
    """The length from which a call counts on. It leaves room for 2^29 tokens, so the count never changes its sign."""
    cycle = cycle_of(capacity)
    length = jnp.where(length >= _CYCLE_START + cycle, length - cycle, length)
    return jnp.where(continues, jnp.where(length < 0, SPOILED, length), 0)


def is_page(entries: jax.Array, pages: int) -> jax.Array:
    """Whether each entry of a page table names one of the pool's `pages` pages."""
    return (entries >= 0) & (entries < pages)


class Rope(NamedTuple):
    """Rotary position embedding. Dim `i` is paired with dim `i + len(frequencies)`, and later dims do not rotate."""

    frequencies: tuple[float, ...]  # in radians per position
    amplitude: float = 1.0  # multiplies the dims that rotate, as YaRN does
    cycle: int | None = None  # is set if the positions are a ring's lengths


class PhaseSteps(NamedTuple):
    """How far each pair's phase advances with each position. Every field is [pairs]."""

    whole: Ref  # int32
    fraction: Ref  # float32, from -1/2 to 1/2
    correction: Ref  # float32, which is added from `_CYCLE_START` on; None without a cycle


def phase_steps(rope: Rope) -> PhaseSteps:
    """The frequencies in fixed point, since a float32 product `position * frequency` is off by 0.25 at position 2^22.

    The correction makes each pair turn a whole number of times in one cycle. It is under 4e-9 radians per position.
    """
    steps = np.array(rope.frequencies, np.float64) / (2 * math.pi) % 1 * _TURN
    whole = np.rint(steps).astype(np.int64)
    fraction = (steps - whole).astype(np.float32)
    if rope.cycle is None:
        return PhaseSteps(whole.astype(np.int32), fraction, None)
    turns = (whole * rope.cycle % _TURN + fraction.astype(np.float64) * rope.cycle) / _TURN
    correction = (np.rint(turns) - turns) * _TURN / rope.cycle
    return PhaseSteps(whole.astype(np.int32), fraction, correction.astype(np.float32))


def angles_at(positions: jax.Array, steps: PhaseSteps) -> jax.Array:
    """The int32 positions broadcast against the steps. Each angle is exact to 1e-6 radians, and under 1.5 turns."""
    phase = (positions * steps.whole).astype(jnp.float32) + positions.astype(jnp.float32) * steps.fraction
    if steps.correction is not None:
        phase += jnp.maximum(positions - _CYCLE_START, 0).astype(jnp.float32) * steps.correction
    return phase * (2 * math.pi / _TURN)


def cos_and_sin(positions: jax.Array, steps: PhaseSteps, amplitude: float) -> tuple[jax.Array, jax.Array]:
    angles = angles_at(positions, steps)
    return amplitude * jnp.cos(angles), amplitude * jnp.sin(angles)


def rotate_pairs(first: jax.Array, second: jax.Array, cos: jax.Array, sin: jax.Array) -> tuple[jax.Array, jax.Array]:
    return first * cos - second * sin, second * cos + first * sin


def as_stored(x: jax.Array, dtype: DTypeLike) -> jax.Array:
    """x in a cache's dtype. float8_e4m3fn has no infinity, and a GPU's cast would clip, so an overflow becomes NaN."""
    if dtype == FLOAT8 and x.dtype != FLOAT8:
        x = keep_or_nan(jnp.abs(x) <= _LARGEST_FLOAT8, x)
    return x.astype(dtype)


def to_e4m3(x: jax.Array) -> jax.Array:
    """The bits of `as_stored(x, FLOAT8)`, for a kernel. It uses only the integer arithmetic that every GPU has."""
    x = x.astype(jnp.float32)
    size = jnp.abs(x)
    bits = lax.bitcast_convert_type(size, jnp.int32)
    # Round 23 bits of fraction to 3, with ties to even, and change the exponent's bias from 127 to 7.
    normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - (120 << 3)
    # Below 2^-6 the step is 2^-9, which is also float32's step at 2^14. So adding 2^14 does the rounding.
    subnormal = lax.bitcast_convert_type(size + 2.0**14, jnp.int32) & 0xF
    code = jnp.where(size <= _LARGEST_FLOAT8, jnp.where(size < 2.0**-6, subnormal, normal), 0x7F)
    return (code | ((lax.bitcast_convert_type(x, jnp.int32) >> 24) & 0x80)).astype(jnp.uint8)
