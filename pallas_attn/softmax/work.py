"""What the kernels of either back end are asked to do, and how their blocks divide it."""

import dataclasses
import importlib
import math
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_attn.common.arrays import ceil_div, resize, round_up, unravel
from pallas_attn.softmax.mask import Sight, spans
from pallas_attn.softmax.tile import Options, Running, Statistics

_HEADS_TOGETHER = 8


class Gradients(NamedTuple):
    """Of the own side's arrays: dq, or dk and dv. None is one that is not wanted."""

    first: Any
    second: Any


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Work:
    """One side's own tokens, of which a block keeps a tile, and the other side's, which stream past it.

    The queries' side is (q, dO), or q alone in the forward pass. The keys' side is (k, v).
    """

    own: tuple[Any, ...]
    other: tuple[Any, ...]
    sight: Sight  # of each own token, or of one that stands for all and spares XLA their reductions
    other_real: Any  # False where the other side may hold NaN, or None
    dense: Any  # the mask and the bias have queries in their rows, whichever side is own
    bias: Any
    statistics: Statistics | None = None  # [batch, heads, queries], in the backward pass
    own_are_keys: bool = dataclasses.field(default=False, metadata={"static": True})
    part: Any = None  # which of `parts` equal shares of each span to visit, or None for all of it
    parts: int = dataclasses.field(default=1, metadata={"static": True})

    @property
    def pairs(self) -> tuple[int, int, int, int]:
        """The shape of all the logits."""
        q, k = (self.other[0], self.own[0]) if self.own_are_keys else (self.own[0], self.other[0])
        return q.shape[0], q.shape[2], q.shape[1], k.shape[1]

    @property
    def group(self) -> int:
        return self.pairs[1] // (self.own if self.own_are_keys else self.other)[0].shape[2]

    @property
    def other_heads_each(self) -> int:
        """How many of the other side's heads an own head meets."""
        return self.group if self.own_are_keys else 1

    @property
    def gradient_kernel_name(self) -> str:
        return f"softmax_{'key' if self.own_are_keys else 'query'}_gradients"

    def heads_of(self, own_head: jax.Array, member: Any) -> tuple[jax.Array, jax.Array]:
        """The query head and the other side's head, in one of those meetings."""
        if self.own_are_keys:
            return own_head * self.group + member, own_head * self.group + member
        return own_head, lax.div(own_head, self.group)

    def blocks(self, own_tile: int) -> int:
        batch, tokens, heads, _ = self.own[0].shape
        return batch * heads * ceil_div(tokens, own_tile)

    def place_of(self, block: jax.Array, own_tile: int) -> tuple[jax.Array, jax.Array, jax.Array]:
        """A block's row of the batch, its own head and its own tile.

        Under a causal mask the longest tiles start first, so that short ones fill the end. A few heads run together:
        enough to keep that order effective, and few enough that their blocks share the other side in L2.
        """
        batch, tokens, heads, _ = self.own[0].shape
        tiles, together = ceil_div(tokens, own_tile), math.gcd(batch * heads, _HEADS_TOGETHER)
        section, tile, member = unravel(block, batch * heads // together, tiles, together)
        row, head = unravel(section * together + member, batch, heads)
        return row, head, tile if self.own_are_keys else tiles - 1 - tile

    def spans(self, own_tile: int, other_tile: int) -> jax.Array:
        """`mask.spans`, cut to the part. An empty one is all zeros."""
        batch, tokens = self.own[0].shape[:2]
        whole = jnp.broadcast_to(spans(self.sight, own_tile, other_tile), (batch, ceil_div(tokens, own_tile), 4))
        if self.part is None:
            return whole
        start, stop = whole[..., :1], whole[..., 3:]
        size = ceil_div(stop - start, self.parts)
        first = start + size * self.part
        return jnp.where(first < stop, jnp.clip(whole, first, first + size), 0)

    def in_tiles(self, own_tile: int, other_tile: int) -> "Work":
        """With its vectors padded to whole tiles."""
        queries = round_up(self.pairs[2], other_tile if self.own_are_keys else own_tile)
        statistics = jax.tree.map(lambda vector: resize(vector, {2: queries}), self.statistics)
        sight = self.sight.repeated(self.own[0].shape[1] // self.sight.start.shape[1]).padded(own_tile, other_tile)
        return dataclasses.replace(self, sight=sight, statistics=statistics, part=None)

    def forward_results(self, own_tile: int) -> tuple[jax.ShapeDtypeStruct, Running]:
        (batch, heads, queries, _), v = self.pairs, self.other[1]
        vectors = jax.ShapeDtypeStruct((batch, heads, round_up(queries, own_tile)), jnp.float32)
        return jax.ShapeDtypeStruct((batch, queries, heads, v.shape[3]), v.dtype), Running(vectors, vectors)


def kernels_of(options: Options) -> ModuleType:
    """A module that offers `DECODING_BLOCKS` and these functions.

    attend(work, initial, options) -> (out, running), where `running` is [batch, heads, queries]; None is `EMPTY`
    gradients(work, wanted, options) -> Gradients, where `wanted` holds their `jax.ShapeDtypeStruct`s
    bias_gradient(work, options) -> dbias, if the back end takes a bias
    """
    return importlib.import_module(f"pallas_attn.softmax.{options.backend.name}")
