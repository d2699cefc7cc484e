"""The forward and the backward pass, over the kernels of either back end."""

from typing import Any

import jax

from pallas_attn.common.arrays import keep, reciprocal
from pallas_attn.softmax import decoding
from pallas_attn.softmax.mask import Layout, Mask
from pallas_attn.softmax.tile import Inputs, Options, Running, delta_of
from pallas_attn.softmax.work import Gradients, Work, kernels_of

_WIDEST_PAIRED = 128  # the head dim up to which the registers hold the sums of both dk and dv


def forward(inputs: Inputs, layout: Layout, options: Options) -> tuple[Any, Any]:
    q, k, v, bias, sinks = inputs
    mask = Mask.between(q, k, options.band, layout)
    work = Work((q,), (k, v), mask.from_queries(), mask.real_keys, layout.dense, bias)
    attend = decoding.attend if decoding.has_few_rows(q, k) else kernels_of(options).attend
    out, running = attend(work, options.logits.initial(sinks, mask.valid_rows, len(q), q.shape[2]), options)
    return (out, options.logits.lse(running).swapaxes(1, 2)), (out, running)


def backward(inputs: Inputs, layout: Layout, residuals: Any, cotangents: Any, options: Options) -> Inputs:
    (q, k, v, bias, sinks), (out, running), (d_out, d_lse) = inputs, residuals, cotangents
    mask, kernels, logits = Mask.between(q, k, options.band, layout), kernels_of(options), options.logits
    delta = delta_of(out, d_out, d_lse)
    # An empty row has no gradient, whatever a loss has made of its lse of -inf.
    delta = keep(running.total != 0, keep(mask.real_queries, delta).swapaxes(1, 2))
    shared = layout.dense, bias, logits.statistics(running, delta)
    of_queries = Work((q, d_out), (k, v), mask.from_queries(), mask.real_keys, *shared)
    of_keys = Work((k, v), (q, d_out), mask.from_keys(), mask.real_queries, *shared, own_are_keys=True)
    dq, dk, dv = (jax.ShapeDtypeStruct(x.shape, x.dtype) for x in (q, k, v))
    dq, _ = kernels.gradients(of_queries, Gradients(dq, None), options)
    if max(k.shape[3], v.shape[3]) <= _WIDEST_PAIRED:
        dk, dv = kernels.gradients(of_keys, Gradients(dk, dv), options)
    else:
        dk, _ = kernels.gradients(of_keys, Gradients(dk, None), options)
        _, dv = kernels.gradients(of_keys, Gradients(None, dv), options)
    return Inputs(
        dq,
        dk,
        dv,
        # A kernel of its own, which XLA drops if the bias is a constant.
        bias=None if bias is None else kernels.bias_gradient(of_queries, options),
        sinks=None if sinks is None else _sink_gradient(sinks, running, delta, options),
    )


def _sink_gradient(sinks: jax.Array, running: Running, delta: jax.Array, options: Options) -> jax.Array:
    """The sum of dS for a key whose value is 0."""
    sink = options.logits.initial(sinks, None, *delta.shape[:2])
    weight = sink.total[..., None] * options.logits.weights(sink.top[..., None], running.top)
    return -(weight * reciprocal(running.total) * delta).sum((0, 2))
