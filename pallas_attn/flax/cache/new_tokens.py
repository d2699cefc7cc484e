"""Where the tokens of a rectangular call stand in their rows of a KV cache, and how they are appended."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from pallas_attn.core.arrays import keep, keep_or_nan
from pallas_attn.decode.algebra import starting_length
from pallas_attn.flax.cache.key_rows import Entries, KeyRows
from pallas_attn.flax.documents import TokenLayout, continuation_of, layout_of
from pallas_attn.flax.key_cache import SomeTokenCache


class NewTokens(NamedTuple):
    """Where a call's tokens stand relative to its rows of the cache."""

    layout: TokenLayout
    cached: jax.Array  # [batch]: how many positions of the first document are cached; 0 if that document is new
    last_id: jax.Array  # [batch], after the call

    @staticmethod
    def of(rows: KeyRows[SomeTokenCache], k: jax.Array, segment_ids: jax.Array | None) -> "NewTokens":
        continues, last_id = continuation_of(rows.last_id, segment_ids, None)
        layout = layout_of(k, segment_ids, None, has_window=rows.window is not None)
        return NewTokens(layout, starting_length(rows.length, continues, rows.capacity), last_id)

    @property
    def documents(self) -> jax.Array:
        return jnp.ones_like(self.layout.positions) if self.layout.documents is None else self.layout.documents

    @property
    def positions(self) -> jax.Array:
        """Each token's position in its document, counting the cached part."""
        return self.layout.positions + jnp.where(self.documents == 1, self.cached[:, None], 0)

    def added_to(self, is_in_document: jax.Array) -> jax.Array:
        """[batch]: how many positions the call adds to one document of each row."""
        return keep(is_in_document, self.layout.positions + 1, 0).max(1)


def append(rows: KeyRows[SomeTokenCache], arrays: tuple[jax.Array, ...], new: NewTokens) -> KeyRows[SomeTokenCache]:
    """Writes the call's last document, which either continues the cached one or replaces it."""
    last = new.documents.max(1)
    is_token = (new.documents == last[:, None]) & (last > 0)[:, None]
    start = keep(last <= 1, new.cached, 0)
    count = new.added_to(is_token)
    is_wanted = is_token
    if rows.window is not None:  # Padding inside the document has positions too, at which older tokens must be erased.
        is_wanted = (jnp.cumsum(is_token, 1, dtype=jnp.int32) > 0) & (new.layout.positions < count[:, None])
    positions = start[:, None] + new.layout.positions
    return rows.written(Entries(arrays, is_token), positions, is_wanted, start + count, new.last_id)


def nan_where_keys_are_lost(out: jax.Array, after: KeyRows[SomeTokenCache], new: NewTokens) -> jax.Array:
    """NaN for a first document that has passed the capacity, and for a row that had no page for a token."""
    in_first = new.documents == 1
    fits = after.holds(new.cached + new.added_to(in_first))
    return keep_or_nan((fits[:, None] | ~in_first) & (after.length >= 0)[:, None], out)
