"""Latent attention with a cache, which has two forms that compute the same (see `latent/algebra.py`).

The *expanded* form makes every head's key and value from each latent, and calls `flash_attention`. The *compressed*
form moves those two matrices to the query and the output, and calls `latent_attention` on the cache as it is. At
DeepSeek's sizes it takes 3.4 times the arithmetic for a pair of tokens, but expands nothing. So it is the faster one
for up to about 200 queries.

    call                      the cached tokens                        the call's own tokens
    one token                 compressed                               are written first, and count as cached
    a draft                   compressed                               compressed
    a short chunk             compressed                               expanded
    a long chunk              expanded, one block at a time            expanded
    a ragged batch            compressed                               expanded, unless most sequences have one token

Where the two are attended to apart, the results are merged by their log-sum-exp.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_attn.core.arrays import ceil_div, keep, keep_or_nan
from pallas_attn.core.sequences import Sequences
from pallas_attn.decode.dispatch import with_derivatives_of
from pallas_attn.flax.cache.isolation import nan_from_first, zero_non_finite
from pallas_attn.flax.cache.key_rows import KeyRows, ordered
from pallas_attn.flax.cache.new_tokens import NewTokens, append, nan_where_keys_are_lost
from pallas_attn.flax.calls import Choice, Context, Projected
from pallas_attn.flax.documents import ids_of_accepted
from pallas_attn.flax.latent_cache import AnyLatentCache
from pallas_attn.latent import implementations
from pallas_attn.latent.api import latent_attention
from pallas_attn.softmax.api import flash_attention
from pallas_attn.softmax.merge import merge_by_lse

LONG_CHUNK = 256  # From this many queries on, it is cheaper to expand the cached latents.
SMALLEST_BLOCK = 2048  # how many cached latents are expanded at once, unless the chunk has more tokens than that

_Part = tuple[jax.Array, jax.Array]  # the output and the lse of attention to some of the keys
_Rows = KeyRows[AnyLatentCache]


def with_shared_key(k: jax.Array, shared: jax.Array) -> jax.Array:
    """Ends each head's key, [batch, time, heads, dim], with the part that all heads share, [batch, time, dim]."""
    return jnp.concatenate([k, jnp.broadcast_to(shared[:, :, None], (*k.shape[:3], shared.shape[2]))], 3)


class UpProjections(NamedTuple):
    """The matrices from a latent to each head's key and value, [rank, heads, dim], in the cache's dtype."""

    key: jax.Array
    value: jax.Array

    def expanded(self, latents: jax.Array) -> tuple[jax.Array, jax.Array]:
        own, shared = jnp.split(latents, [len(self.key)], 2)
        # k = [c W_k, k_rope]        v = c W_v
        return with_shared_key(jnp.tensordot(own, self.key, 1), shared), jnp.tensordot(own, self.value, 1)

    def absorbed(self, q: jax.Array) -> jax.Array:
        """The query in the latents' space."""
        own, shared = jnp.split(q, [self.key.shape[2]], 3)
        # [q_nope W_k^T, q_rope]
        return jnp.concatenate([jnp.einsum("bthd,rhd->bthr", own, self.key), shared], 3)

    def output(self, weighted_latents: jax.Array) -> jax.Array:
        # (P c) W_v
        return jnp.einsum("bthr,rhd->bthd", weighted_latents, self.value)


class _Chunk(NamedTuple):
    """Several tokens for each row, which have attended to each other, and not yet to the cache."""

    rows: _Rows
    up: UpProjections
    q: jax.Array
    own: _Part
    new: NewTokens

    def for_first_document(self, lse: jax.Array) -> jax.Array:
        """Only a row's first document can continue the cached one, so the others give the cache no weight."""
        return keep(self.new.documents == 1, lse, -jnp.inf)


def _merged(own: _Part, cached: _Part) -> _Part:
    return merge_by_lse([own[0], cached[0]], [own[1], cached[1]])


@dataclasses.dataclass(frozen=True)
class CachedLatentAttention:
    """One call of a layer on its rows of a cache. The attention is computed in the cache's dtype."""

    rows: _Rows
    up: UpProjections
    rotated: Callable[[Projected, jax.Array], tuple[jax.Array, jax.Array]]  # q and the latents, at these positions
    scale: float
    context: Context

    def run(self, projected: Projected) -> tuple[jax.Array, AnyLatentCache]:
        rows, ids = self.rows, self.context.segment_ids
        time = projected["latent"].shape[1]
        if ids is None and time > rows.capacity:
            raise ValueError(f"x has {time} tokens, and the cache has a capacity of only {rows.capacity}")
        new = NewTokens.of(rows, projected["latent"], ids)
        q, latents = self._as_cached(*self.rotated(projected, new.positions))
        if time == 1:
            after = append(rows, (latents,), new)
            length = after.length if ids is None else keep(ids[:, 0] != 0, after.length, 0)  # Padding reads nothing.
            out, _ = self._compressed(after, self.up.absorbed(q), length, causal=True)
            return self._ordered(self.up.output(out), after.cache)

        own = self._expanded(self.up, q, latents, causal=True, segment_ids=new.layout.documents)
        chunk = _Chunk(rows, self.up, q, own, new)
        if time < LONG_CHUNK:
            out = self._with_compressed_cache(chunk)
        else:
            out = with_derivatives_of(self._with_compressed_cache, self._with_expanded_cache, chunk)
        out, cache = self._ordered(out, rows.cache)
        after = append(dataclasses.replace(rows, cache=cache), (latents,), new)
        return nan_where_keys_are_lost(out, after, new), after.cache

    def run_ragged(self, projected: Projected, sequences: Sequences) -> tuple[jax.Array, AnyLatentCache]:
        """Each sequence only adds to its row, so the call can write before it reads."""
        q, latents = self._as_cached(*self.rotated(projected, self.rows.positions_of(sequences)))
        after = self.rows.with_sequences((latents,), sequences)
        read = functools.partial(self._compressed, after, self.up.absorbed(q), cu_seqlens=sequences.boundaries)
        if q.shape[1] <= 2 * len(sequences.lengths):
            out = self.up.output(read(after.length, causal=True)[0])
        else:
            own = self._expanded(self.up, q, latents, causal=True, cu_seqlens=sequences.boundaries)
            cached_out, cached_lse = read(self.rows.continued_length, causal=False)
            out, _ = _merged(own, (self.up.output(cached_out), cached_lse))
            out = keep_or_nan(sequences.for_tokens(after.holds(after.length))[None], out)
        return self._ordered(out, after.cache)

    def verify(self, projected: Projected) -> tuple[jax.Array, AnyLatentCache, Projected]:
        """A draft's output, the unchanged cache, and the latents that `replay` will write."""
        new = NewTokens.of(self.rows, projected["latent"], None)
        q, latents = self.rotated(projected, new.positions)
        q, finite = self._as_cached(q, latents)
        finite, is_bad = zero_non_finite(finite, jnp.ones(latents.shape[:2], bool))
        q = self.up.absorbed(q)
        cached = self._compressed(self.rows, q, new.cached, causal=False)
        out, _ = _merged(self._latent_attention(q, finite, {}, causal=True), cached)
        return *self._ordered(nan_from_first(is_bad, self.up.output(out)), self.rows.cache), {"latent": latents}

    def replay(self, latents: jax.Array, counts: jax.Array) -> AnyLatentCache:
        segment_ids = ids_of_accepted(self.rows.last_id, counts, latents.shape[1])
        return append(self.rows, (latents,), NewTokens.of(self.rows, latents, segment_ids)).cache

    def _as_cached(self, *arrays: jax.Array) -> list[jax.Array]:
        return [array.astype(self.rows.cache.latents.dtype) for array in arrays]

    def _ordered(self, out: jax.Array, cache: AnyLatentCache) -> tuple[jax.Array, AnyLatentCache]:
        """Makes the next write to the cache wait for this read.

        With split heads the output varies over the devices, and a barrier would mark the cache so too. So there the
        cache waits for a count that depends on the output, and that a sum over the devices has made the same on all.
        """
        if not self.context.heads.axes:
            return ordered(out, cache, self.context.heads)
        count = lax.psum(jnp.isnan(out[0, 0, 0, 0]).astype(jnp.int32), self.context.heads.axes)
        count, latents = lax.optimization_barrier((count, cache.latents))
        return keep(count >= 0, out), cache._replace(latents=latents)

    # The compressed form

    def _latent_attention(self, q: jax.Array, latents: jax.Array, layout: dict[str, Any], *, causal: bool) -> _Part:
        """The op's kernels have no gradient, so a call that is differentiated takes `xla`."""
        options: dict[str, Any] = {"value_dim": len(self.up.key), "scale": self.scale, "causal": causal}

        def run(choice: Choice, arrays: dict[str, Any]) -> _Part:
            return latent_attention(**arrays, **options, **choice, return_lse=True)

        chosen = functools.partial(run, self.context.choice_in(implementations.IMPLEMENTATIONS))
        plain = functools.partial(run, Choice(implementation="xla"))
        return with_derivatives_of(plain, chosen, {"q": q, "latents": latents, **layout})

    def _compressed(
        self, rows: _Rows, q: jax.Array, lengths: jax.Array, *, causal: bool, cu_seqlens: jax.Array | None = None
    ) -> _Part:
        """The weighted sums of each row's first `lengths` latents, for a query in their space."""
        stored = rows.stored(in_place=True)
        layout = {"kv_lengths": lengths, "page_table": stored.page_table, "cu_seqlens": cu_seqlens}
        return self._latent_attention(q, stored.arrays[0], layout, causal=causal)

    def _with_compressed_cache(self, chunk: _Chunk) -> jax.Array:
        out, lse = self._compressed(chunk.rows, chunk.up.absorbed(chunk.q), chunk.new.cached, causal=False)
        return _merged(chunk.own, (chunk.up.output(out), chunk.for_first_document(lse)))[0]

    # The expanded form

    def _expanded(self, up: UpProjections, q: jax.Array, latents: jax.Array, **options: Any) -> _Part:
        k, v = up.expanded(latents)
        return flash_attention(q, k, v, scale=self.scale, return_lse=True, **options, **self.context.choice)

    def _with_expanded_cache(self, chunk: _Chunk) -> jax.Array:
        """Its memory follows the chunk's size, and its time the longest row's length. It cannot be differentiated."""
        rows = chunk.rows
        size = min(max(chunk.q.shape[1], SMALLEST_BLOCK), rows.capacity)
        cached = jnp.clip(chunk.new.cached, 0, rows.capacity)

        def add_block(index: jax.Array, so_far: _Part) -> _Part:
            positions = index * size + jnp.arange(size, dtype=jnp.int32)[None]
            (latents,), _ = rows.gather(
                jnp.broadcast_to(positions, (cached.shape[0], size)), positions < cached[:, None]
            )
            out, lse = self._expanded(chunk.up, chunk.q, latents, kv_lengths=jnp.clip(cached - index * size, 0, size))
            return _merged(so_far, (out, chunk.for_first_document(lse)))

        out, lse = chunk.own
        merged, _ = lax.fori_loop(0, ceil_div(cached.max(), size), add_block, (out.astype(jnp.float32), lse))
        return merged.astype(out.dtype)
