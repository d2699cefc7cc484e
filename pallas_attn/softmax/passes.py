"""The forward and the backward pass, over the kernels of either language."""

import dataclasses
import functools

import jax
import jax.numpy as jnp

from pallas_attn.core.arrays import keep, reciprocal
from pallas_attn.core.autodiff import Passes, run_kernels
from pallas_attn.softmax import decoding, loss_scale
from pallas_attn.softmax.algebra import Inputs, Logits, Options, SoftmaxState, delta_of
from pallas_attn.softmax.mask import Geometry, Layout, Mask
from pallas_attn.softmax.paging import Pages
from pallas_attn.softmax.work import Kernels, Side, Work

Outputs = tuple[jax.Array, jax.Array]  # the output and the lse
Residuals = tuple[jax.Array, SoftmaxState]  # the output, and each [batch, heads, queries]'s final state


def run(kernels: Kernels, inputs: Inputs, layout: Layout, options: Options) -> Outputs:
    passes = Passes(functools.partial(forward, kernels), functools.partial(backward, kernels))
    return run_kernels(passes, inputs, layout, options)


def _for_queries(queries: Side, inputs: Inputs, mask: Mask) -> Work:
    is_packed = mask.layout.segment_ids is not None
    return Work(
        resident=queries,
        streamed=Side(inputs.k, inputs.v),
        geometry=Geometry(mask.band, mask.queries, mask.keys),
        visible=mask.from_queries() if mask.needs_tables else None,
        streamed_lengths=None if is_packed else mask.layout.kv_lengths,
        real_streamed=mask.real_keys if is_packed else None,
        mask=mask.layout.mask,
        bias=inputs.bias,
        pages=None if mask.layout.page_table is None else Pages(mask.layout.page_table, mask.reach),
    )


def _for_keys(for_queries: Work, mask: Mask) -> Work:
    return dataclasses.replace(
        for_queries,
        resident=for_queries.streamed,
        streamed=for_queries.resident,
        geometry=for_queries.geometry.mirrored(),
        visible=None if for_queries.has_static_spans else mask.from_keys(),
        streamed_lengths=None,
        real_streamed=mask.real_queries,
        keys_are_resident=True,
    )


def forward(kernels: Kernels, inputs: Inputs, layout: Layout, options: Options) -> tuple[Outputs, Residuals]:
    q, k, _, _, sinks = inputs
    mask = Mask.between(q, k, options.band, layout)
    work = _for_queries(Side(q), inputs, mask)
    if decoding.has_few_rows(q, k):
        out, state = decoding.attend(kernels, work, mask, sinks, options)
    else:
        starts_empty = sinks is None and mask.valid_rows is None
        initial = None if starts_empty else options.logits.initial_state(sinks, mask.valid_rows, q)
        out, state = kernels.attend(work, initial, options)
        state = jax.tree.map(lambda vector: vector[..., : mask.queries], state)
    lse = options.logits.lse(state).swapaxes(1, 2)
    return (out, lse), (out, state)


def backward(
    kernels: Kernels, inputs: Inputs, layout: Layout, residuals: Residuals, cotangents: Outputs, options: Options
) -> Inputs:
    if layout.page_table is not None:
        raise NotImplementedError(
            f"The {options.backend.name!r} kernels have no gradient with page_table; "
            "pass implementation='xla', or train on keys that are not in pages"
        )
    q, k, v, bias, sinks = inputs
    out, state = residuals
    d_out, d_lse = cotangents
    logits = options.logits
    mask = Mask.between(q, k, options.band, layout)
    delta = keep(mask.real_queries, delta_of(out, d_out, d_lse)).swapaxes(1, 2)
    # An empty row has no gradient, whatever a loss has made of its lse of -inf.
    delta = keep(state.row_sum != 0, delta)
    work = dataclasses.replace(_for_queries(Side(q, d_out), inputs, mask), statistics=logits.statistics(state, delta))

    d_bias = None
    if bias is not None:  # a kernel of its own, which XLA drops if the bias is a constant
        assert kernels.bias_gradient is not None
        d_bias = kernels.bias_gradient(work, options)
    d_sinks = None if sinks is None else _sink_gradient(logits, sinks, q, state, delta)

    if q.dtype == jnp.float16:
        scales = loss_scale.of_key_heads(v, d_out, delta, mask)
        scaled_delta = delta * jnp.repeat(scales, work.group, axis=1)[..., None]
        work = dataclasses.replace(work, statistics=logits.statistics(state, scaled_delta), loss_scales=scales)
        options = loss_scale.with_large_weights(options)
    dq = kernels.query_gradients(work, options)
    dk, dv = kernels.key_gradients(_for_keys(work, mask), options)
    return Inputs(dq, dk, dv, d_bias, d_sinks)


def _sink_gradient(logits: Logits, sinks: jax.Array, q: jax.Array, state: SoftmaxState, delta: jax.Array) -> jax.Array:
    """The sum of dS for a key whose value is 0."""
    sink = logits.initial_state(sinks, None, q)
    weight = sink.row_sum[..., None] * logits.weights(sink.row_max[..., None], state.row_max)
    return -(weight * reciprocal(state.row_sum) * delta).sum((0, 2))
