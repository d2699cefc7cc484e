"""The KV caches of `Attention`. Each row holds one document, and the token at position p lies at the index p.

If the layer's window fits the capacity, the row is a ring buffer, and that token lies at the index `p % capacity`.
Pickled caches name this module, so these classes must stay in it.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol, Self, TypeAlias, TypeGuard, TypeVar

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from pallas_attn.core import checks


class AttentionCache(NamedTuple):
    """The keys and values of each row's latest document."""

    keys: Float[Array, "batch capacity key_heads dim"]  # after RoPE
    values: Float[Array, "batch capacity key_heads dim"]
    is_token: Bool[Array, "batch capacity"]  # False for padding within a document, which only a window keeps
    length: Int[Array, " batch"]  # the positions so far, which pass the capacity in a ring or after an overflow
    last_id: Int[Array, " batch"]


class PagedAttentionCache(NamedTuple):
    """An `AttentionCache` whose index `p` of row `b` is `keys[page_table[b, p // page_size], p % page_size]`."""

    keys: Float[Array, "pages page_size key_heads dim"]
    values: Float[Array, "pages page_size key_heads dim"]
    page_table: Int[Array, "batch entries"]  # the caller fills it, and no call changes it
    is_token: Bool[Array, "batch capacity"]
    length: Int[Array, " batch"]
    last_id: Int[Array, " batch"]


class TokenCache(Protocol):
    """Any layer's cache that keeps something of each token. It may also have a `page_table`, and all its other fields
    are `[batch, capacity, ...]`, or `[pages, page_size, ...]`."""

    @property
    def is_token(self) -> jax.Array: ...
    @property
    def length(self) -> jax.Array: ...
    @property
    def last_id(self) -> jax.Array: ...
    def _asdict(self) -> dict[str, Any]: ...

    @property
    def _replace(self) -> Callable[..., Self]: ...


SomeTokenCache = TypeVar("SomeTokenCache", bound=TokenCache)
KeyCache: TypeAlias = AttentionCache | PagedAttentionCache
SomeKeyCache = TypeVar("SomeKeyCache", AttentionCache, PagedAttentionCache)

jax.export.register_namedtuple_serialization(AttentionCache, serialized_name="pallas_attn.flax.AttentionCache")
jax.export.register_namedtuple_serialization(
    PagedAttentionCache, serialized_name="pallas_attn.flax.PagedAttentionCache"
)

_OF_ROWS = {"is_token": "batch keys", "length": "batch", "last_id": "batch"}
AXES: Mapping[type, Mapping[str, str]] = {
    AttentionCache: {"keys": "batch keys key_heads K", "values": "batch keys key_heads V", **_OF_ROWS},
    PagedAttentionCache: {
        "keys": "pages page_size key_heads K",
        "values": "pages page_size key_heads V",
        "page_table": "batch entries",
        **_OF_ROWS,
    },
}


def empty(batch: int, capacity: int, key_heads: int, dim: int, dtype: DTypeLike) -> AttentionCache:
    return AttentionCache(
        keys=jnp.zeros((batch, capacity, key_heads, dim), dtype),
        values=jnp.zeros((batch, capacity, key_heads, dim), dtype),
        is_token=jnp.zeros((batch, capacity), bool),
        length=jnp.zeros(batch, jnp.int32),
        last_id=jnp.zeros(batch, jnp.int32),
    )


def empty_paged(
    batch: int, entries: int, pages: int, page_size: int, key_heads: int, dim: int, dtype: DTypeLike
) -> PagedAttentionCache:
    return PagedAttentionCache(
        keys=jnp.zeros((pages, page_size, key_heads, dim), dtype),
        values=jnp.zeros((pages, page_size, key_heads, dim), dtype),
        page_table=jnp.full((batch, entries), -1, jnp.int32),
        is_token=jnp.zeros((batch, entries * page_size), bool),
        length=jnp.zeros(batch, jnp.int32),
        last_id=jnp.zeros(batch, jnp.int32),
    )


def check_causal(causal: bool) -> None:
    if not causal:
        raise ValueError("A cache needs causal=True: without it, later tokens change the earlier ones' outputs")


def check_batch_axis(batch_axis: object, *, paged: bool) -> None:
    if checks.flag("paged", paged) and batch_axis is not None:
        raise ValueError(f"A paged cache's rows share its pages, so batch_axis must be None, got {batch_axis!r}")


def keeps_tokens(cache: object) -> TypeGuard[TokenCache]:
    return hasattr(cache, "is_token")


def page_table_of(cache: object) -> jax.Array | None:
    return getattr(cache, "page_table", None)


def stored_arrays(cache: TokenCache) -> dict[str, jax.Array]:
    """The fields that hold the tokens, such as the keys and the values."""
    return {name: array for name, array in cache._asdict().items() if name not in (*_OF_ROWS, "page_table")}


def capacity_of(cache: TokenCache) -> int:
    return cache.is_token.shape[1]


def pages_of(cache: TokenCache) -> tuple[int, int]:
    """The number of pages and their size. Without a page table, each row counts as one page."""
    pages, page_size, *_ = next(iter(stored_arrays(cache).values())).shape
    return pages, page_size


def check_table(cache: TokenCache) -> None:
    if (table := page_table_of(cache)) is None:
        return
    entries = table.shape[1]
    _, page_size = pages_of(cache)
    if entries * page_size != capacity_of(cache):
        raise ValueError(
            f"cache.page_table must have an entry for each {page_size} tokens of the capacity, {capacity_of(cache)}, "
            f"got {entries}; keep the shape that init_paged_cache gave it, with -1 in unused entries"
        )
