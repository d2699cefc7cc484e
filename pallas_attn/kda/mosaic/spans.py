"""The spans of `kda/levels.py` as a table in shared memory, from which the solve loads them as left operands.

Building a span from its indices takes over a hundred instructions, and loading it takes four. Shared memory has no room
for all eight spans, but each is made of a few squares of 32 x 32:

    level n < 5        level 5        decay_from_start        decay_to_end
    [B_n   0 ]         [U  0]             [L  0]                 [U  1]
    [ 0   B_n]         [0  L]             [1  L]                 [0  U]

L picks the gates up to and at a token, and U those after it. The table is one column of squares, in an order in which
the left and the right half of every span are two neighbours:

    place     0   1    2   3    4   5    6   7    8   9    10  11  12  13  14
    square    0   B_0  0   B_1  0   B_2  0   B_3  0   B_4  0   L   1   U   0
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_attn.chunked.packing import CHUNK
from pallas_attn.gpu.mosaic import idioms
from pallas_attn.gpu.refs import Index, Ref
from pallas_attn.kda.levels import Level, level_count

# The gates are multiplied by this before they are rounded to float16. A mild gate then stays clear of the subnormals,
# and the strongest stays below 65504. A span's entries are 1 / GATE_SCALE, which undoes that.
GATE_SCALE = 256.0

_HALF = CHUNK // 2
_LAST_LEVEL = level_count(CHUNK) - 1
_PLACE_OF_L, _PLACE_OF_U = 11, 13


def table() -> jax.Array:
    token, gate = np.indices((_HALF, _HALF))
    zeros = np.zeros((_HALF, _HALF), bool)
    squares = [zeros]
    for number in range(_LAST_LEVEL):
        squares += [Level(number, CHUNK).spans(token, gate), zeros]
    squares += [gate <= token, ~zeros, gate > token, zeros]
    return jnp.asarray((np.concatenate(squares) / GATE_SCALE).astype(np.float16))


def buffer_for(table: jax.Array) -> Ref:
    return idioms.tiles(table.shape, table.dtype, columns=_HALF)


def _load(buffer: Ref, left: Index, right: Index) -> jax.Array:
    """The span whose two halves start at these places. The barrier keeps it from being hoisted out of a loop."""
    starts = (lax.optimization_barrier(jnp.int32(place)) * _HALF for place in (left, right))
    return jnp.concatenate([plgpu.load(buffer.at[pl.ds(start, CHUNK)], layout=idioms.TILE) for start in starts], 1)


def of_level(buffer: Ref, number: jax.Array) -> jax.Array:
    return _load(buffer, jnp.where(number == _LAST_LEVEL, _PLACE_OF_U, 2 * number + 1), 2 * number)


def from_start(buffer: Ref) -> jax.Array:
    return _load(buffer, _PLACE_OF_L, _PLACE_OF_L - 1)


def to_end(buffer: Ref) -> jax.Array:
    return _load(buffer, _PLACE_OF_U, _PLACE_OF_U - 1)
