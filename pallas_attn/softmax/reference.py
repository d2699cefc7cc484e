"""The definition of softmax attention: dense, in float32."""

import jax
import jax.numpy as jnp
from jax import lax

from pallas_attn.core.arrays import keep, keep_or_nan
from pallas_attn.core.collectives import varying_like
from pallas_attn.softmax import paging
from pallas_attn.softmax.algebra import Inputs, Logits, Options, Outputs
from pallas_attn.softmax.mask import Layout, Mask, VisibleRange


def _dense(visible: VisibleRange, keys: int, mask: jax.Array | None) -> jax.Array:
    """[batch, #heads, queries, keys]"""
    visible = visible.map(lambda rows: rows[:, None, :, None], lambda columns: columns[:, None, None])
    seen = visible.contains(jnp.arange(keys, dtype=jnp.int32)[None, None, None])
    return seen if mask is None else seen & mask


def _attend(inputs: Inputs, seen: jax.Array, formula: Logits) -> Outputs:
    q, k, v, bias, sinks = inputs
    batch, queries, heads, _ = q.shape
    keys = k.shape[1]
    k, v = (jnp.repeat(x, heads // x.shape[2], 2) for x in (k, v))

    logits = formula.scale * jnp.einsum("bqhd,bkhd->bhqk", q, k, precision="highest")
    if (cap := formula.soft_cap) is not None:
        logits = cap * jnp.tanh(logits / cap)
    logits = jnp.where(seen, logits if bias is None else logits + bias, -jnp.inf)
    max_logits = lax.stop_gradient(logits.max(3)).swapaxes(1, 2)
    if sinks is not None:
        logits = jnp.concatenate([logits, jnp.broadcast_to(sinks[None, :, None, None], (batch, heads, queries, 1))], 3)

    row_max = lax.stop_gradient(logits.max(3))
    is_filled = (logits != -jnp.inf).any(3)  # on a CPU, the maximum of a row of NaN may be -inf
    weights = jnp.exp(logits - keep(is_filled, row_max)[..., None])
    row_sum = keep(is_filled, weights.sum(3), 1.0)
    out = jnp.einsum("bhqk,bkhd->bqhd", (weights / row_sum[..., None])[..., :keys], v, precision="highest")
    lse = (row_max + jnp.log(row_sum)).swapaxes(1, 2)
    return Outputs(out, lse, keep_or_nan(~jnp.isnan(lse), max_logits))


def _attend_to_each_sequence(inputs: Inputs, mask: Mask, formula: Logits) -> Outputs:
    """A ragged batch. Each sequence in turn runs on the whole row, in which all other tokens are zeros."""
    q, k, v, _, _ = inputs
    visible = mask.from_queries()

    @jax.checkpoint
    def add(outputs: Outputs, sequence: jax.Array) -> tuple[Outputs, None]:
        is_own = mask.sequence_of_queries == sequence
        if mask.keys_are_ragged:
            own_k, own_v, ids = keep(is_own, k), keep(is_own, v), visible.streamed_ids
        else:
            own_k, own_v, ids = jax.tree.map(lambda rows: rows[sequence][None], (k, v, visible.streamed_ids))
        seen = _dense(visible._replace(streamed_ids=ids), mask.keys, mask.layout.mask) & is_own[:, None, :, None]
        own = _attend(inputs._replace(q=keep(is_own, q), k=own_k, v=own_v), seen, formula)
        return jax.tree.map(lambda new, old: keep(is_own, new, old), own, outputs), None

    nothing = jnp.full(q.shape[:3], -jnp.inf, jnp.float32)
    start = varying_like(Outputs(jnp.zeros((*q.shape[:3], v.shape[3]), jnp.float32), nothing, nothing), inputs)
    outputs, _ = lax.scan(add, start, jnp.arange(len(mask.query_spans.stop), dtype=jnp.int32))
    return outputs


def run(inputs: Inputs, layout: Layout, options: Options) -> Outputs:
    q, k, v, bias, sinks = jax.tree.map(lambda array: array.astype(jnp.float32), inputs)
    mask = Mask.between(q, k, options.band, layout)
    if layout.page_table is not None:
        k, v = (paging.gather(pool, layout.page_table) for pool in (k, v))
    real = Inputs(keep(mask.real_queries, q), keep(mask.real_keys, k), keep(mask.real_keys, v), bias, sinks)
    if mask.is_ragged:
        out, lse, max_logits = _attend_to_each_sequence(real, mask, options.logits)
    else:
        out, lse, max_logits = _attend(real, _dense(mask.from_queries(), mask.keys, layout.mask), options.logits)
    out = keep(mask.real_queries, out).astype(inputs.q.dtype)
    outputs = Outputs(out, lse, max_logits if options.returns_max_logit else None)
    return jax.tree.map(lambda array: keep_or_nan(mask.valid_queries, array), outputs)
