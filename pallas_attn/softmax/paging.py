"""Keys and values in pages, as in PagedAttention.

k and v are then pools, [pool, page_size, key_heads, dim], and key t of row b lies in the page
`page_table[b, t // page_size]`. Masks, ranges and tiles count a row's keys as they do without pages. Only loads differ.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from pallas_attn.gpu.refs import Ref
from pallas_attn.softmax.mask import Mask


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Pages:
    """What a kernel needs in order to read the pools."""

    table: Ref
    reach: int | None = dataclasses.field(metadata={"static": True})  # see `Mask.reach`
    first_keys: Ref = None  # [batch]: takes the place of `reach` in a call with `key_range`

    def locate(self, pool: Ref, row: jax.Array, keys: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The page of each key, and its offset there. Any key and any entry of the table lead into the pool."""
        pool_size, page_size, _, _ = pool.shape
        entry = jnp.minimum(lax.div(keys, page_size), self.table.shape[1] - 1)
        return jnp.clip(self.table[row, entry], 0, pool_size - 1), lax.rem(keys, page_size)


def gather(
    pool: Float[Array, "pool page_size key_heads dim"],
    table: Int[Array, "batch pages"],
    keys: Int[Array, " keys"] | None = None,
) -> Float[Array, "batch keys key_heads dim"]:
    """These keys of each row, or all of them. An entry outside the pool reads the nearest page."""
    page_size = pool.shape[1]
    if keys is None:
        keys = jnp.arange(table.shape[1] * page_size, dtype=jnp.int32)
    pages = table[:, keys // page_size]
    return pool.at[pages, (keys % page_size)[None]].get(mode="clip", wrap_negative_indices=False)


def lengths_of_valid_rows(mask: Mask, pool: jax.Array) -> Int[Array, " batch"]:
    """The lengths, with -1 for a row that needs a page outside the pool. Every implementation then gives it NaN."""
    table = mask.layout.page_table
    lengths = mask.layout.kv_lengths
    assert table is not None and lengths is not None
    pool_size, page_size, _, _ = pool.shape
    starts = page_size * jnp.arange(table.shape[1], dtype=jnp.int32)[None]
    is_missing = (table < 0) | (table >= pool_size)
    is_needed = mask.overlaps_reach(starts, starts + page_size)
    # A select after the reduction would cost another launch.
    return jnp.where(is_missing & is_needed, -1, lengths[:, None]).min(1)
