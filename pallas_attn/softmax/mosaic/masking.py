"""The mask of a partial tile, as bits in registers.

In wgmma's layout a thread holds the same two columns of every *strip* of 8. So a tile's mask is a [64, 8] tile of
words: bit s of the word in column c is the mask at column 8 s + c. A thread then combines ranges and a dense mask in
four registers, and hiding a score takes only a test of one bit and a select.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Bool, Int

from pallas_attn.core.arrays import chunked, resize, round_up
from pallas_attn.gpu.mosaic import idioms
from pallas_attn.gpu.mosaic.idioms import TILE, WIDTH, block
from pallas_attn.gpu.refs import Index, Ref

_STRIP = 8


def pack(
    mask: Bool[Array, "batch heads resident streamed"], rows: int, columns: int
) -> Int[Array, "batch heads streamed_tiles padded_resident 8"]:
    """A dense mask as words, for tiles of `rows` by up to 128 `columns`. An axis that broadcasts gets one tile."""
    batch, heads, resident, streamed = mask.shape
    if streamed == 1:
        mask = jnp.broadcast_to(mask, (batch, heads, resident, columns))
    strips = chunked(chunked(mask, columns, axis=3), _STRIP, axis=4)
    bits = (strips[..., strip, :].astype(jnp.int16) << strip for strip in range(columns // _STRIP))
    words = functools.reduce(jnp.bitwise_or, bits).swapaxes(2, 3)
    if resident == 1:
        return jnp.broadcast_to(words, (*words.shape[:3], WIDTH, _STRIP))
    return resize(words, {3: round_up(resident, rows)})


def load(words: Ref, row: Index, head: Index, streamed_tile: Index, first_resident: Index) -> jax.Array:
    """The words of 64 resident tokens, from the result of `pack`."""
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
