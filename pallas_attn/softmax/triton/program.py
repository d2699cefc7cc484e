"""What the Triton kernels share: one program's view of the arrays and of the mask."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.experimental.pallas.triton as pltriton
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

from pallas_attn.common.arrays import keep, power_of_two
from pallas_attn.common.triton import Ref, block, count, inside
from pallas_attn.softmax.mask import Sight, Span, visible
from pallas_attn.softmax.tile import Statistics
from pallas_attn.softmax.triton.config import Config
from pallas_attn.softmax.work import Work


class Arrays(NamedTuple):
    work: Work
    spans: Ref

    @staticmethod
    def of(work: Work, config: Config) -> "Arrays":
        padded = dataclasses.replace(work.in_tiles(config.own, config.other), other_real=None)
        return Arrays(padded, work.spans(config.own, config.other))


def _view(ref: Ref, row: jax.Array, tokens: pl.Slice, head: jax.Array, valid: Any) -> tuple[Ref, Any]:
    """A tile of one head, as wide as a power of two, and the mask of its entries that exist and are valid."""
    width, mask = power_of_two(ref.shape[3]), None if valid is None else valid[:, None]
    if width != ref.shape[3]:
        exists = lax.iota(jnp.int32, width)[None] < ref.shape[3]
        mask = exists if mask is None else mask & exists
    return ref.at[row, tokens, head, pl.ds(0 * row, width)], mask  # Pallas refuses a static slice past the end


def _load(view: Ref, mask: jax.Array | None) -> jax.Array:
    return pltriton.load(view) if mask is None else pltriton.load(view, mask=mask, other=np.zeros((), view.dtype))


def pair_view(ref: Ref, row: Any, head: Any, queries: pl.Slice, keys: pl.Slice) -> tuple[Ref, jax.Array]:
    """A tile of a mask or a bias, and which of its entries exist. An axis that broadcasts keeps its size of 1."""
    zero = 0 * row  # the interpreter's masked accesses take no Python int
    choices = (row, zero), (head, zero), (queries, pl.ds(zero, 1)), (keys, pl.ds(zero, 1))
    place: list[Any] = [choice[size == 1] for choice, size in zip(choices, ref.shape, strict=True)]
    return ref.at[*place], inside(place[2], ref.shape[2])[:, None] & inside(place[3], ref.shape[3])[None]


class Program:
    """One own tile of one row of the batch. Tokens that the mask leaves out load as 0, whatever they hold."""

    def __init__(self, arrays: Arrays, config: Config, row: jax.Array, tile: jax.Array) -> None:
        self.work, self.config, self.row = arrays.work, config, row
        self.tokens = block(tile, config.own)
        self.start, self.stop, self.ids = jax.tree.map(lambda ref: ref[row, self.tokens], self.work.sight[:3])
        self.span = Span(*(arrays.spans[row, tile, field] for field in range(4)))
        self.last_stop = keep(self.start < self.stop, self.stop, 0).max()

    def load_own(self, head: jax.Array) -> list[jax.Array]:
        return [_load(*_view(ref, self.row, self.tokens, head, self.start < self.stop)) for ref in self.work.own]

    def store_own(self, ref: Ref, head: jax.Array, tile: jax.Array) -> None:
        view, mask = _view(ref, self.row, self.tokens, head, inside(self.tokens, ref.shape[1]))
        pltriton.store(view, tile.astype(ref.dtype), mask=mask)

    def zeros(self, ref: Ref) -> jax.Array:
        return jnp.zeros((self.config.own, power_of_two(ref.shape[3])), jnp.float32)

    def load_other(self, head: jax.Array, tokens: pl.Slice, is_edge: bool) -> list[jax.Array]:
        valid = inside(tokens, self.last_stop) if is_edge else None
        if valid is not None and (ids := self.work.sight.other_ids) is not None:
            valid &= ids[self.row, tokens] != 0
        return [_load(*_view(ref, self.row, tokens, head, valid)) for ref in self.work.other]

    def _load_pair(self, ref: Ref, head: jax.Array, tokens: pl.Slice) -> jax.Array:
        if self.work.own_are_keys:
            return _load(*pair_view(ref, self.row, head, tokens, self.tokens)).T
        return _load(*pair_view(ref, self.row, head, self.tokens, tokens))

    def scores(self, own: jax.Array, other: jax.Array, head: jax.Array, tokens: pl.Slice, is_edge: bool) -> Any:
        """A query head's masked scores, with the own tokens in the rows, and the soft cap's slope."""
        dense, bias = jax.tree.map(lambda ref: self._load_pair(ref, head, tokens), (self.work.dense, self.work.bias))
        scores, slope = self.config.logits.scores(self.config.dot(own, other.T), bias)
        if is_edge:
            rows = jax.tree.map(lambda vector: vector[:, None], (self.start, self.stop, self.ids))
            ids = jax.tree.map(lambda ref: ref[self.row, tokens][None], self.work.sight.other_ids)
            scores = keep(visible(Sight._make([*rows, ids]), count(tokens)[None]), scores, -jnp.inf)
        return scores if dense is None else keep(dense, scores, -jnp.inf), slope

    def statistics(self, head: jax.Array, queries: pl.Slice) -> Statistics:
        axis = 0 if self.work.own_are_keys else 1
        return jax.tree.map(lambda ref: jnp.expand_dims(ref[self.row, head, queries], axis), self.work.statistics)

    def over_tiles(self, step: Callable[[bool, pl.Slice, Any], Any], carry: Any) -> Any:
        """Calls `step(is_edge, tokens, carry)` on each tile of the other side that is not wholly hidden."""
        start, clear_start, clear_stop, stop = self.span
        clear = clear_stop - clear_start

        def visit(is_edge: bool, index: jax.Array, carry: Any) -> Any:
            index = jnp.where(index < clear_start, index, index + clear) if is_edge else index
            return step(is_edge, block(index, self.config.other), carry)

        carry = lax.fori_loop(clear_start, clear_stop, functools.partial(visit, False), carry)
        return lax.fori_loop(start, stop - clear, functools.partial(visit, True), carry)
