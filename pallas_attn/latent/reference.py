"""The definition of latent attention: dense, in float32."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from pallas_attn.core.arrays import keep, keep_or_nan
from pallas_attn.core.collectives import varying_like
from pallas_attn.core.sequences import are_sound
from pallas_attn.latent.algebra import Inputs, Layout, Options
from pallas_attn.softmax import paging
from pallas_attn.softmax.mask import is_valid_length

_Results = tuple[jax.Array, jax.Array]  # the output and the lse
_Range = tuple[jax.Array | int, jax.Array | int]  # a start and a stop


def _of_sequence(options: Options, q: jax.Array, latents: jax.Array, queries: _Range, keys: _Range) -> _Results:
    """The results of one range of [queries, heads, D] on one range of [keys, D]. All other queries see nothing."""
    query = jnp.arange(q.shape[0], dtype=jnp.int32)
    key = jnp.arange(latents.shape[0], dtype=jnp.int32)
    is_query = (query >= queries[0]) & (query < queries[1])
    is_key = (key >= keys[0]) & (key < keys[1])
    is_seen = is_query[:, None] & is_key[None]
    if options.causal:  # The last query stands at the last key.
        is_seen &= key[None] - keys[1] <= query[:, None] - queries[1]
    q, latents = keep(is_query, q), keep(is_key, latents)

    logits = options.logits.scale * jnp.einsum("qhd,kd->qhk", q, latents, precision="highest")
    logits = jnp.where(is_seen[:, None], logits, -jnp.inf)
    sees = is_seen.any(1)
    row_max = keep(sees, lax.stop_gradient(logits.max(2)))
    weights = jnp.exp(logits - row_max[..., None])
    row_sum = keep(sees, weights.sum(2), 1.0)
    out = jnp.einsum("qhk,kd->qhd", weights / row_sum[..., None], latents[:, : options.value_dim], precision="highest")
    results = keep(sees, out), keep(sees, row_max + jnp.log(row_sum), -jnp.inf)
    is_valid = ~is_query | is_valid_length(jnp.asarray(keys[1]), latents.shape[0])
    return jax.tree.map(functools.partial(keep_or_nan, is_valid), results)


def _of_ragged_batch(options: Options, q: jax.Array, latents: jax.Array, layout: Layout) -> _Results:
    boundaries = layout.cu_seqlens
    assert boundaries is not None
    token = jnp.arange(len(q), dtype=jnp.int32)

    def add_sequence(results: _Results, number: jax.Array) -> tuple[_Results, None]:
        queries = boundaries[number], boundaries[number + 1]
        if layout.kv_lengths is None:
            own = _of_sequence(options, q, latents[0], queries, queries)
        else:
            own = _of_sequence(options, q, latents[number], queries, (0, layout.kv_lengths[number]))
        is_own = (token >= queries[0]) & (token < queries[1])
        return jax.tree.map(functools.partial(keep, is_own), own, results), None

    empty = jnp.zeros((*q.shape[:2], options.value_dim), jnp.float32), jnp.full(q.shape[:2], -jnp.inf, jnp.float32)
    results, _ = lax.scan(add_sequence, varying_like(empty, q), jnp.arange(len(boundaries) - 1, dtype=jnp.int32))
    return jax.tree.map(lambda array: keep_or_nan(are_sound(boundaries, len(q)), array)[None], results)


def run(inputs: Inputs, layout: Layout, options: Options) -> _Results:
    q, latents = (array.astype(jnp.float32) for array in inputs)
    if layout.page_table is not None:
        latents = paging.gather(latents[:, :, None], layout.page_table)[:, :, 0]
    if layout.cu_seqlens is not None:
        out, lse = _of_ragged_batch(options, q[0], latents, layout)
    else:
        batch, queries, _, _ = q.shape
        lengths = jnp.full(batch, latents.shape[1], jnp.int32) if layout.kv_lengths is None else layout.kv_lengths
        of_row = jax.vmap(lambda q, latents, length: _of_sequence(options, q, latents, (0, queries), (0, length)))
        out, lse = of_row(q, latents, lengths)
    return out.astype(inputs.q.dtype), lse
