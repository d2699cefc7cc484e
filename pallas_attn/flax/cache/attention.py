"""Softmax attention with a KV cache.

A single token is written to the cache first, and its query then reads the cache. Several tokens read the cache first
and are written afterwards, because in a ring the later ones would overwrite keys that the earlier ones see. A draft
only reads, and `accept` writes.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from pallas_attn.core.arrays import keep, keep_or_nan
from pallas_attn.core.automatic import on_one_device
from pallas_attn.core.backend import Backend
from pallas_attn.decode import append as kernel
from pallas_attn.decode.algebra import FLOAT8, as_stored
from pallas_attn.decode.dispatch import with_derivatives_of
from pallas_attn.flax.cache.isolation import PackedRows, nan_from_first, zero_non_finite
from pallas_attn.flax.cache.key_rows import KeyRows, ordered
from pallas_attn.flax.cache.new_tokens import NewTokens, append, nan_where_keys_are_lost
from pallas_attn.flax.calls import Context, Projected
from pallas_attn.flax.documents import ids_of_accepted
from pallas_attn.flax.key_cache import KeyCache
from pallas_attn.flax.parts import AllHeadsNorm
from pallas_attn.flax.query_key import QueryKey
from pallas_attn.softmax.merge import merge_by_lse


class _Token(NamedTuple):
    """One token for each row, with all that is needed to append it."""

    rows: KeyRows[KeyCache]
    projected: Projected
    query_key: QueryKey
    segment_ids: jax.Array | None
    positions: jax.Array | None  # those that the user passed


def _append_token(token: _Token) -> tuple[KeyCache, jax.Array]:
    """The cache with the token in it, and the token's query."""
    v = token.projected["value"]
    new = NewTokens.of(token.rows, v, token.segment_ids)
    q, k = token.query_key(token.projected, new.layout._replace(positions=new.positions), token.positions)
    return append(token.rows, (k, v), new).cache, q


def kernel_norms(query_key: QueryKey) -> dict[str, kernel.RmsNorm]:
    return {name: kernel.RmsNorm(norm.scale[...], norm.epsilon) for name, norm in query_key.norms.items()}


def _append_token_on_kernel(token: _Token, backend: Backend) -> tuple[KeyCache, jax.Array]:
    rows, query_key = token.rows, token.query_key
    cache, q = kernel.run(
        kernel.KvCache(**{"page_table": None} | rows.cache._asdict()),
        rows.slots,
        token.projected,
        kernel_norms(query_key),
        token.segment_ids,
        token.positions,
        rope=query_key.rope,
        is_ring=rows.is_ring,
        backend=backend,
    )
    return rows.cache._replace(**{name: getattr(cache, name) for name in rows.cache._fields}), q


@dataclasses.dataclass(frozen=True)
class CachedAttention:
    """One call of a layer on its rows of a cache."""

    rows: KeyRows[KeyCache]
    query_key: QueryKey
    attend: Callable[..., Any]  # `flash_attention` with the layer's options, which keywords override
    context: Context
    dtype: DTypeLike  # of the attention, which is the cache's unless that has 8 bits

    @property
    def reads_in_place(self) -> bool:
        """With replicated key heads each device copies its own heads out, which it must not do to a whole pool."""
        return not self.context.heads.replicates_keys

    def run(self, projected: Projected) -> tuple[jax.Array, KeyCache]:
        rows = self.rows
        time = projected["value"].shape[1]
        if time == 1:
            after, q = self._with_token(projected)
            return self._ordered(self._read_after_writing(after, q).astype(q.dtype), after.cache)
        if self.context.segment_ids is None and not rows.is_ring and time > rows.capacity:
            raise ValueError(f"x has {time} tokens, and the cache has a capacity of only {rows.capacity}")
        new = NewTokens.of(rows, projected["value"], self.context.segment_ids)
        q, k, v = self._qkv(projected, new)
        if self.context.logit_options:  # These count the keys as the cache does, so all keys must lie there.
            after = append(rows, (k, v), new)
            out = self._read_in_place(after, q, None, kv_lengths=after.length)
            return self._ordered(out.astype(q.dtype), after.cache)
        out, cache = self._ordered(self._read_documents(q, k, v, new), rows.cache)
        after = append(dataclasses.replace(rows, cache=cache), (k, v), new)
        return nan_where_keys_are_lost(out, after, new), after.cache

    def verify(self, projected: Projected) -> tuple[jax.Array, KeyCache, Projected]:
        """A draft's output, the unchanged cache, and the keys and values that `replay` will write."""
        new = NewTokens.of(self.rows, projected["value"], None)
        drafting = dataclasses.replace(self, query_key=dataclasses.replace(self.query_key, is_draft=True))
        q, k, v = drafting._qkv(projected, new)
        (finite_k, finite_v), is_bad = zero_non_finite(self.as_cached(k, v), jnp.ones(k.shape[:2], bool))
        out = nan_from_first(is_bad, self._read_before_writing(q, finite_k, finite_v, new))
        return *self._ordered(out, self.rows.cache), {"key": k, "value": v}

    def replay(self, k: jax.Array, v: jax.Array, counts: jax.Array) -> KeyCache:
        segment_ids = ids_of_accepted(self.rows.last_id, counts, k.shape[1])
        return append(self.rows, (k, v), NewTokens.of(self.rows, v, segment_ids)).cache

    def _ordered(self, out: jax.Array, cache: KeyCache) -> tuple[jax.Array, KeyCache]:
        return ordered(out, cache, self.context.heads)

    def _qkv(self, projected: Projected, new: NewTokens) -> tuple[jax.Array, jax.Array, jax.Array]:
        layout = new.layout._replace(positions=new.positions)
        return *self.query_key(projected, layout, self.context.positions), projected["value"]

    def as_operands(self, *arrays: jax.Array) -> list[jax.Array]:
        return [array.astype(self.dtype) for array in arrays]

    def as_cached(self, *arrays: jax.Array) -> list[jax.Array]:
        """A call's own keys and values, rounded as the cache rounds them. So every kind of call reads the same."""
        stored = [as_stored(array, self.rows.cache.keys.dtype) for array in arrays]
        # On a GPU, XLA would drop a cast to FP8 and back.
        return self.as_operands(*(lax.optimization_barrier(x) if x.dtype == FLOAT8 else x for x in stored))

    def _read_documents(self, q: jax.Array, k: jax.Array, v: jax.Array, new: NewTokens) -> jax.Array:
        """A finite value may overflow a cache of float16 or FP8, and must not reach the row's later documents then."""
        k, v = self.as_cached(k, v)
        if new.layout.documents is None or self.rows.cache.keys.dtype not in (jnp.float16, FLOAT8):
            return self._read_before_writing(q, k, v, new)
        packed = PackedRows(new.documents, sequence_axis=None)
        (k, v), is_bad = zero_non_finite((k, v), packed.is_earlier)
        return packed.nan_from_first(
            is_bad, jnp.zeros_like(packed.has_several), self._read_before_writing(q, k, v, new)
        )

    def _with_token(self, projected: Projected) -> tuple[KeyRows[KeyCache], jax.Array]:
        context = self.context
        heads = {name: projected[name] for name in ("query", "key", "value")}
        token = _Token(self.rows, heads, self.query_key, context.segment_ids, context.positions)
        # With split heads, JAX would mark the kernel's lengths and ids as varying over the devices.
        if (
            context.decode_backend is None
            or context.heads.axes
            or not self.query_key.fits_append_kernel(token.positions)
        ):
            cache, q = _append_token(token)
        else:
            on_kernel = functools.partial(_append_token_on_kernel, backend=context.decode_backend)
            if any(type(norm) is AllHeadsNorm for norm in self.query_key.norms.values()):
                on_kernel = functools.partial(on_one_device, on_kernel, _append_token)
            cache, q = with_derivatives_of(_append_token, on_kernel, token)
        return dataclasses.replace(self.rows, cache=cache), q

    def _read_in_place(
        self, rows: KeyRows[KeyCache], q: jax.Array, is_visible: jax.Array | None, **options: object
    ) -> Any:
        stored = rows.stored(in_place=self.reads_in_place, is_visible=is_visible)
        if is_visible is not None:  # The keys carry their RoPE, so their order in a ring does not matter.
            options |= {"segment_ids": (jnp.ones(q.shape[:2], jnp.int32), is_visible.astype(jnp.int32)), "window": None}
        return self.attend(*self.as_operands(q), *stored.arrays, page_table=stored.page_table, **options)

    def _read_after_writing(self, rows: KeyRows[KeyCache], q: jax.Array) -> jax.Array:
        """For one query, whose own key is in the cache. A padding token reads nothing."""
        ids = self.context.segment_ids
        length = rows.length if ids is None else keep(ids[:, 0] != 0, rows.length, 0)
        if rows.window is not None and rows.is_far_larger_than_window:
            positions = length[:, None] - rows.window + jnp.arange(rows.window, dtype=jnp.int32)[None]
            latest = rows.gather(positions, length[:, None] > 0)
            pair = jnp.ones(q.shape[:2], jnp.int32), latest.is_token.astype(jnp.int32)
            out = self.attend(*self.as_operands(q, *latest.arrays), segment_ids=pair, window=None)
            return keep_or_nan(length >= 0, out)
        is_visible = None if rows.window is None else rows.among_latest(rows.window, length)
        kv_lengths = jnp.minimum(length, rows.capacity) if rows.is_ring else length
        return self._read_in_place(rows, q, is_visible, kv_lengths=kv_lengths)

    def _read_before_writing(self, q: jax.Array, k: jax.Array, v: jax.Array, new: NewTokens) -> jax.Array:
        """Attends to the call's own keys and to the cached ones apart, and merges the two by their log-sum-exp.

        The cached keys that every query of the first document sees need no causal mask, and are read in place. Without
        a window, those are all of them. With one, the oldest `time - 1` drop out of sight during the call, so these
        are copied in front of the call's own keys. A call longer than half its window copies the whole window.
        """
        rows, dtype, time = self.rows, q.dtype, q.shape[1]
        (q,) = self.as_operands(q)
        if rows.window is None:
            own = self.attend(q, k, v, segment_ids=new.layout.documents, return_lse=True)
            return self._merged_with_cached(own, q, new, None, new.cached).astype(dtype)
        window = min(rows.window, rows.capacity + time)  # No key lies further back than that.
        in_place = window - time if 2 * time <= window and not rows.is_far_larger_than_window else 0
        own, is_bad = self._attend_with_oldest(q, k, v, new, window - in_place, in_place)
        if in_place:
            is_visible = rows.among_latest(in_place, new.cached)
            own = self._merged_with_cached(own, q, new, is_visible, jnp.minimum(new.cached, rows.capacity))
        is_sound = rows.holds(new.cached) & ~is_bad
        return keep_or_nan(is_sound[:, None] | (new.documents != 1), own).astype(dtype)

    def _merged_with_cached(
        self,
        own: tuple[jax.Array, jax.Array],
        q: jax.Array,
        new: NewTokens,
        is_visible: jax.Array | None,
        kv_lengths: jax.Array,
    ) -> jax.Array:
        own_out, own_lse = own
        options = {"kv_lengths": kv_lengths, "causal": False, "sinks": None, "return_lse": True}
        cached_out, cached_lse = self._read_in_place(self.rows, q, is_visible, **options)
        out, _ = merge_by_lse([own_out, cached_out], [own_lse, keep(new.documents == 1, cached_lse, -jnp.inf)])
        return out

    def _attend_with_oldest(
        self, q: jax.Array, k: jax.Array, v: jax.Array, new: NewTokens, window: int, skipped: int
    ) -> tuple[Any, jax.Array]:
        """Attends under this window, as if the cache ended `skipped` positions earlier.

        Returns the output, with its lse if positions were skipped. The second result marks the rows whose first
        document must return NaN, because cached keys that were not finite had to be hidden from later documents.
        """
        reach = window - 1
        leading_padding = (new.documents != 0).argmax(1, keepdims=True).astype(jnp.int32)
        # The cached keys go just before each row's first real token, at the offsets from -reach to -1.
        offsets = jnp.arange(reach + q.shape[1], dtype=jnp.int32)[None] - reach - leading_padding
        is_cached = offsets < 0
        oldest = self.rows.gather(new.cached[:, None] - skipped + offsets, is_cached & (offsets >= -reach))
        (keys, values), is_bad = zero_non_finite(self.as_operands(*oldest.arrays), new.documents.max(1) > 1)

        def joined(cached: jax.Array, own: jax.Array) -> jax.Array:
            own = jnp.pad(own, [(0, 0), (reach, 0)] + [(0, 0)] * (own.ndim - 2))
            return jnp.where(jnp.expand_dims(is_cached, range(2, own.ndim)), cached, own)

        ids = new.documents, joined(oldest.is_token.astype(jnp.int32), new.documents)
        options = {"segment_ids": ids, "window": window, "return_lse": skipped > 0}
        return self.attend(q, joined(keys, k), joined(values, v), **options), is_bad
