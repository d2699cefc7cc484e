"""The caches of `LatentAttention`. They are laid out as `Attention`'s are, with one latent for each token.

Pickled caches name this module, so these classes must stay in it.
"""

from collections.abc import Mapping
from typing import NamedTuple, TypeAlias, TypeVar

import jax
from jaxtyping import Array, Bool, Float, Int


class LatentCache(NamedTuple):
    """The latents of each row's latest document."""

    latents: Float[Array, "batch capacity dim"]  # the normalised latent, and then the shared key after RoPE
    is_token: Bool[Array, "batch capacity"]
    length: Int[Array, " batch"]  # the positions so far, which pass the capacity after an overflow
    last_id: Int[Array, " batch"]


class PagedLatentCache(NamedTuple):
    """A `LatentCache` whose position `p` of row `b` is `latents[page_table[b, p // page_size], p % page_size]`."""

    latents: Float[Array, "pages page_size dim"]
    page_table: Int[Array, "batch entries"]  # the caller fills it, and no call changes it
    is_token: Bool[Array, "batch capacity"]
    length: Int[Array, " batch"]
    last_id: Int[Array, " batch"]


AnyLatentCache: TypeAlias = LatentCache | PagedLatentCache
SomeLatentCache = TypeVar("SomeLatentCache", LatentCache, PagedLatentCache)

jax.export.register_namedtuple_serialization(LatentCache, serialized_name="pallas_attn.flax.LatentCache")
jax.export.register_namedtuple_serialization(PagedLatentCache, serialized_name="pallas_attn.flax.PagedLatentCache")

_OF_ROWS = {"is_token": "batch keys", "length": "batch", "last_id": "batch"}
AXES: Mapping[type, Mapping[str, str]] = {
    LatentCache: {"latents": "batch keys latent", **_OF_ROWS},
    PagedLatentCache: {"latents": "pages page_size latent", "page_table": "batch entries", **_OF_ROWS},
}
