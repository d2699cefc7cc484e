"""What the Triton kernels share: one program's view of the arrays and of the mask."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

from pallas_attn.core.arrays import Tree, keep, power_of_two
from pallas_attn.gpu.refs import Ref, block
from pallas_attn.gpu.triton import idioms
from pallas_attn.softmax.algebra import Statistics
from pallas_attn.softmax.triton.config import Config
from pallas_attn.softmax.work import Place, Side, Work


class Operands(NamedTuple):
    work: Work
    spans: Ref

    @staticmethod
    def of(work: Work, config: Config) -> "Operands":
        padded = dataclasses.replace(work.in_tiles(config.resident, config.streamed), real_streamed=None)
        return Operands(padded, work.spans(config.resident, config.streamed))


def _tile_mask(ref: Ref, valid: jax.Array | None) -> jax.Array | None:
    width = power_of_two(ref.shape[3])
    mask = None if valid is None else valid[:, None]
    if width == ref.shape[3]:
        return mask
    exists = lax.iota(jnp.int32, width)[None] < ref.shape[3]
    return exists if mask is None else mask & exists


def _head_view(
    ref: Ref, row: jax.Array, tokens: pl.Slice, head: jax.Array, valid: jax.Array | None
) -> tuple[Ref, jax.Array | None]:
    """A tile of one head, as wide as a power of two, and the mask of its entries that exist and are valid."""
    columns = pl.ds(0 * row, power_of_two(ref.shape[3]))  # Pallas refuses a static slice past the end
    return ref.at[row, tokens, head, columns], _tile_mask(ref, valid)


def _pool_view(
    pool: Ref, pages: jax.Array, offsets: jax.Array, head: jax.Array, valid: jax.Array | None
) -> tuple[Ref, jax.Array | None]:
    """`_head_view` for tokens that each have a page and an offset."""
    # The interpreter's masked load takes no slice beside vectors of indices.
    columns = lax.iota(jnp.int32, power_of_two(pool.shape[3]))[None]
    return pool.at[pages[:, None], offsets[:, None], head, columns], _tile_mask(pool, valid)


def logits_view(ref: Ref, row: jax.Array, head: jax.Array, queries: pl.Slice, keys: pl.Slice) -> tuple[Ref, jax.Array]:
    """A tile of a mask or a bias, and which of its entries exist. An axis that broadcasts keeps its size of 1."""
    zero = 0 * row  # the interpreter's masked accesses take no Python int
    batch_size, head_count, query_count, key_count = ref.shape
    row = zero if batch_size == 1 else row
    head = zero if head_count == 1 else head
    queries = pl.ds(zero, 1) if query_count == 1 else queries
    keys = pl.ds(zero, 1) if key_count == 1 else keys
    exists = idioms.inside(queries, query_count)[:, None] & idioms.inside(keys, key_count)[None]
    return ref.at[row, head, queries, keys], exists


def _load(view: Ref, mask: jax.Array | None) -> jax.Array:
    return idioms.load(view) if mask is None else idioms.load(view, mask=mask, other=np.zeros((), view.dtype))


class Program:
    """One resident tile of one row of the batch. Tokens that the mask leaves out load as 0, whatever they hold."""

    def __init__(self, operands: Operands, config: Config, place: Place) -> None:
        self.work = operands.work
        self.config = config
        self.place = place
        self.row = place.row
        self.tokens = block(place.tile, config.resident)
        self.visible = self.work.visible_at(
            place, read=lambda ref: ref[place.row, self.tokens], indices=lambda: idioms.count(self.tokens)
        )
        self.span = self.work.span_at(place, operands.spans, config.resident, config.streamed)
        sees = self.visible.start < self.visible.stop
        self.last_stop = keep(sees, self.visible.stop, 0).max()
        self.first_start = jnp.where(sees, self.visible.start, self.last_stop).min()

    def load_resident(self) -> Side:
        row, head = self.place.resident_at

        def load(ref: Ref) -> jax.Array:
            return _load(*_head_view(ref, row, self.tokens, head, self.visible.start < self.visible.stop))

        return jax.tree.map(load, self.work.resident)

    def store_result(self, ref: Ref, tile: jax.Array) -> None:
        row, head = self.place.result_at
        view, mask = _head_view(ref, row, self.tokens, head, idioms.inside(self.tokens, ref.shape[1]))
        idioms.store(view, tile.astype(ref.dtype), mask=mask)

    def zeros(self, ref: Ref) -> jax.Array:
        """A sum for the resident tile of `ref`."""
        return jnp.zeros((self.config.resident, power_of_two(ref.shape[3])), jnp.float32)

    def load_streamed(self, head: jax.Array, tokens: pl.Slice, is_partial: bool) -> Side:
        valid = idioms.inside(tokens, self.last_stop) if is_partial else None
        if valid is not None and self.visible.streamed_ids is not None:
            valid &= self.visible.streamed_ids[self.row, tokens] != 0
        if self.work.pages is None:
            return Side(*(_load(*_head_view(ref, self.row, tokens, head, valid)) for ref in self.work.streamed))
        keys = idioms.count(tokens)
        if valid is not None:  # pages behind the window may have been freed
            valid &= keys >= self.first_start
        if self.work.k.shape[1] % self.config.streamed == 0:  # the tile lies in one page, and needs no gather
            page, offset = self.work.pages.locate(self.work.k, self.row, jnp.asarray(tokens.start))
            in_page = pl.ds(offset, self.config.streamed)
            return Side(*(_load(*_head_view(pool, page, in_page, head, valid)) for pool in self.work.streamed))
        pages, offsets = self.work.pages.locate(self.work.k, self.row, keys)
        return Side(*(_load(*_pool_view(pool, pages, offsets, head, valid)) for pool in self.work.streamed))

    def _load_like_scores(self, ref: Ref, head: jax.Array, tokens: pl.Slice) -> jax.Array | None:
        if ref is None:
            return None
        if self.work.keys_are_resident:
            return _load(*logits_view(ref, self.row, head, tokens, self.tokens)).T
        return _load(*logits_view(ref, self.row, head, self.tokens, tokens))

    def scores(
        self, resident: Side, streamed: Side, head: jax.Array, tokens: pl.Slice, is_partial: bool
    ) -> tuple[jax.Array, jax.Array | None]:
        """A query head's masked scores, with the resident tokens in the rows, and the soft cap's slope."""
        mask = self._load_like_scores(self.work.mask, head, tokens)
        bias = self._load_like_scores(self.work.bias, head, tokens)
        # S = Q K^T, or S^T = K Q^T
        scores, slope = self.config.logits.scores(self.config.dot(resident.q_or_k, streamed.q_or_k.T), bias)
        if is_partial:
            visible = self.visible.map(lambda vector: vector[:, None], lambda ref: ref[self.row, tokens][None])
            scores = keep(visible.contains(idioms.count(tokens)[None]), scores, -jnp.inf)
        return keep(mask, scores, -jnp.inf), slope

    def statistics(self, head: jax.Array, queries: pl.Slice) -> Statistics:
        """Shaped to broadcast with the scores."""
        axis = 0 if self.work.keys_are_resident else 1
        return jax.tree.map(lambda ref: jnp.expand_dims(ref[self.row, head, queries], axis), self.work.statistics)

    def over_tiles(self, step: Callable[[bool, pl.Slice, Tree], Tree], carry: Tree) -> Tree:
        """Calls `step(is_partial, tokens, carry)` on each full streamed tile, and then on each partial one."""
        span = self.span
        full_tiles = span.full_stop - span.full_start

        def visit(is_partial: bool, index: jax.Array, carry: Tree) -> Tree:
            if is_partial:  # these lie on both sides of the full ones
                index = jnp.where(index < span.full_start, index, index + full_tiles)
            return step(is_partial, block(index, self.config.streamed), carry)

        carry = lax.fori_loop(span.full_start, span.full_stop, functools.partial(visit, False), carry)
        return lax.fori_loop(span.start, span.stop - full_tiles, functools.partial(visit, True), carry)
