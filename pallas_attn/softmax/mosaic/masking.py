"""The mask of a partial tile, as bits in registers.

In wgmma's layout a thread holds the same two columns of every *strip* of 8. So a tile's mask is a [64, 8] tile of
words: bit s of the word in column c is the mask at column 8 s + c. A thread then combines ranges and a dense mask in
four registers, and hiding a score takes only a test of one bit and a select.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Bool, Int

from pallas_attn.core.arrays import chunked, resize, round_up
from pallas_attn.gpu.mosaic import idioms
from pallas_attn.gpu.mosaic.idioms import TILE, WIDTH, block
from pallas_attn.gpu.refs import Index, Ref
from pallas_attn.softmax import tiles

_STRIP = 8


class PackedMask(NamedTuple):
    words: Int[Array, "#batch #heads #streamed_tiles #padded_resident 8"]
    classes: Int[Array, "#batch #heads #resident_tiles #streamed_tiles"]  # as in `tiles.py`


def pack(
    mask: Bool[Array, "#batch #heads #queries #keys"], rows: int, columns: int, keys_are_resident: bool
) -> PackedMask:
    """A dense mask for tiles of `rows` by up to 128 `columns`, in one pass. An axis that broadcasts gets one tile."""
    axis = 2 if keys_are_resident else 3  # of the streamed tokens
    if mask.shape[axis] == 1:
        mask = mask.repeat(columns, axis)
    count = columns // _STRIP
    strips = jnp.unstack(chunked(chunked(mask, columns, axis), _STRIP, axis + 1), axis=axis + 1)
    words = functools.reduce(jnp.bitwise_or, (strip.astype(jnp.int16) << bit for bit, strip in enumerate(strips)))
    if keys_are_resident:  # A flat array fixes the layout. XLA would otherwise transpose the whole mask.
        words = lax.optimization_barrier(words.ravel()).reshape(words.shape)
    words = lax.optimization_barrier(words.mT if keys_are_resident else words.swapaxes(2, 3))

    by_tile = lax.collapse(chunked(words, min(rows, words.shape[3]), axis=3, mode="edge"), 4)
    classes = tiles.class_of((by_tile != 0).any(4), (by_tile == np.int32(2**count - 1).astype(np.int16)).all(4)).mT
    if words.shape[3] == 1:
        return PackedMask(words.repeat(WIDTH, 3), classes)
    return PackedMask(resize(words, {3: round_up(words.shape[3], rows)}), classes)


def load(words: Ref, row: Index, head: Index, streamed_tile: Index, first_resident: Index) -> jax.Array:
    """The words of 64 resident tokens, from `PackedMask.words`."""
    place = row, head, streamed_tile, lax.div(first_resident, WIDTH)
    sizes = *words.shape[:3], words.shape[3] // WIDTH
    *leading, part = (index if size > 1 else 0 for index, size in zip(place, sizes, strict=True))
    return plgpu.load(words.at[*leading, block(part)], layout=TILE, optimized=False).astype(jnp.int32)


def of_range(start: jax.Array, stop: jax.Array, columns: int) -> jax.Array:
    """The words that show each row the tile's columns from its `start` to its `stop`, which may lie outside it."""
    _, column = idioms.indices(_STRIP)

    def below(bound: jax.Array) -> jax.Array:
        strips = (idioms.spread(jnp.clip(bound, 0, columns), _STRIP) + (_STRIP - 1) - column) >> 3
        return (jnp.ones_like(strips) << strips) - 1

    return below(stop) & ~below(start)


def hide(scores: jax.Array, words: jax.Array) -> jax.Array:
    """Sets the scores whose bits are clear to -inf."""
    firsts = range(0, scores.shape[1], _STRIP)
    is_visible = jnp.concatenate([words & (1 << strip) for strip, _ in enumerate(firsts)], 1) != 0
    return jnp.where(is_visible, scores, -jnp.inf)
