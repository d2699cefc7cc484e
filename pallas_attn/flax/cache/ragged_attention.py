"""Softmax attention of a ragged batch, in which each sequence goes on from its row of a KV cache.

Without a window, all tokens are written first, and one causal call of the op reads them with the cached ones. In a ring
a long sequence would then overwrite keys that its first queries see. So with a window, the queries attend to their own
sequence and to the cached keys apart, the two results are merged by their log-sum-exp, and the tokens are written last.
"""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from pallas_attn.core.arrays import keep, keep_or_nan
from pallas_attn.core.automatic import on_one_device
from pallas_attn.core.backend import Backend
from pallas_attn.core.sequences import Sequences
from pallas_attn.decode import append as kernel
from pallas_attn.decode.dispatch import with_derivatives_of
from pallas_attn.flax.cache.attention import CachedAttention, kernel_norms
from pallas_attn.flax.cache.key_rows import Address, KeyRows, ordered
from pallas_attn.flax.calls import Projected
from pallas_attn.flax.documents import TokenLayout, ragged_layout
from pallas_attn.flax.key_cache import KeyCache
from pallas_attn.flax.parts import AllHeadsNorm
from pallas_attn.flax.query_key import QueryKey
from pallas_attn.softmax.merge import merge_by_lse


class _Tokens(NamedTuple):
    """A ragged batch, with all that is needed to store it."""

    arrays: tuple[jax.Array, ...]  # the cache's keys and values
    address: Address
    projected: Projected
    query_key: QueryKey
    layout: TokenLayout
    positions: jax.Array | None  # those that the user passed


def _store(tokens: _Tokens) -> tuple[tuple[jax.Array, ...], jax.Array]:
    """The keys and values with the tokens in them, and the tokens' queries."""
    q, k = tokens.query_key(tokens.projected, tokens.layout, tokens.positions)
    keys, values = tokens.arrays
    return (tokens.address.put(keys, k), tokens.address.put(values, tokens.projected["value"])), q


def _store_on_kernel(tokens: _Tokens, backend: Backend) -> tuple[tuple[jax.Array, ...], jax.Array]:
    positions = tokens.layout.positions if tokens.positions is None else tokens.positions
    places = kernel.Places(*tokens.address, positions)
    norms = kernel_norms(tokens.query_key)
    return kernel.run_ragged(
        tokens.arrays, places, tokens.projected, norms, rope=tokens.query_key.rope, backend=backend
    )


@dataclasses.dataclass(frozen=True)
class RaggedAttention:
    call: CachedAttention
    sequences: Sequences

    def run(self, projected: Projected) -> tuple[jax.Array, KeyCache]:
        rows = self.call.rows
        layout = ragged_layout(self.sequences)._replace(positions=rows.positions_of(self.sequences))
        if rows.window is None:
            after, q = self._written(projected, layout)
            stored = after.stored(in_place=self.call.reads_in_place)
            options = {"cu_seqlens": self.sequences.boundaries, "kv_lengths": after.length}
            out = self.call.attend(*self.call.as_operands(q), *stored.arrays, page_table=stored.page_table, **options)
            return ordered(out.astype(q.dtype), after.cache, self.call.context.heads)
        q, k = self.call.query_key(projected, layout, self.call.context.positions)
        q_operand, k_operand, v_operand = *self.call.as_operands(q), *self.call.as_cached(k, projected["value"])
        out = self._read_window(q_operand, k_operand, v_operand, rows.window).astype(q.dtype)
        out, cache = ordered(out, rows.cache, self.call.context.heads)
        after = dataclasses.replace(rows, cache=cache).with_sequences((k, projected["value"]), self.sequences)
        return keep_or_nan(self.sequences.for_tokens(after.holds(after.length))[None], out), after.cache

    def _written(self, projected: Projected, layout: TokenLayout) -> tuple[KeyRows[KeyCache], jax.Array]:
        context, query_key = self.call.context, self.call.query_key
        after, address = self.call.rows.with_room_for(self.sequences)
        heads = {name: projected[name] for name in ("query", "key", "value")}
        tokens = _Tokens(after.arrays, address, heads, query_key, layout, context.positions)
        spans_heads = any(type(norm) is AllHeadsNorm for norm in query_key.norms.values())
        # The kernel cannot sum over devices, and its keys would count as varying wherever its queries do.
        is_split = context.heads.replicates_keys or (spans_heads and context.heads.axes)
        if context.decode_backend is None or is_split or not query_key.fits_append_kernel(context.positions):
            arrays, q = _store(tokens)
        else:
            on_kernel = functools.partial(_store_on_kernel, backend=context.decode_backend)
            if spans_heads:
                on_kernel = functools.partial(on_one_device, on_kernel, _store)
            arrays, q = with_derivatives_of(_store, on_kernel, tokens)
        return after.with_arrays(arrays), q

    def _read_window(self, q: jax.Array, k: jax.Array, v: jax.Array, window: int) -> jax.Array:
        sequences, rows = self.sequences, self.call.rows
        attend = functools.partial(self.call.attend, cu_seqlens=sequences.boundaries, return_lse=True)
        own_out, own_lse = attend(q, k, v)
        reach = min(window - 1, rows.capacity)
        if reach == 0:
            return own_out
        latest = rows.latest_pages(reach, in_place=self.call.reads_in_place)
        # The token at the offset i of its sequence sees the last `window - 1 - i` cached positions.
        stop = sequences.for_tokens(latest.length)[None]
        seen = jnp.clip(min(window - 1, reach + q.shape[1]) - sequences.offsets[None], 0, reach)
        cached_out, cached_lse = attend(
            q,
            *latest.stored.arrays,
            page_table=latest.stored.page_table,
            kv_lengths=latest.length,
            key_range=(jnp.maximum(stop - keep(sequences.is_real[None], seen, 0), 0), stop),
            segment_ids=(jnp.ones_like(stop), latest.is_token.astype(jnp.int32)),
            causal=False,
            window=None,
            sinks=None,
        )
        out, _ = merge_by_lse([own_out, cached_out], [own_lse, cached_lse])
        return out
