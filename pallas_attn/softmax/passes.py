"""The forward and the backward pass in terms of the kernels, which Triton and Mosaic each supply as `Kernels`."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_attn.core.arrays import Tree, keep, reciprocal
from pallas_attn.core.autodiff import PassAxes, Passes, run_kernels, splittable
from pallas_attn.core.automatic import summed
from pallas_attn.core.collectives import varying_like
from pallas_attn.softmax import decoding, pivot
from pallas_attn.softmax.algebra import Inputs, Logits, Options, Outputs, SoftmaxState, in_float32, with_remainder
from pallas_attn.softmax.mask import Geometry, KeyRange, Layout, Mask, SegmentIds
from pallas_attn.softmax.paging import Pages
from pallas_attn.softmax.ragged import Ragged
from pallas_attn.softmax.work import DeltaInputs, ForwardResults, QueryGradients, Side, Work

_FLOAT16_WEIGHT_EXPONENT = 14  # see `_loss_scales`
_EXPONENT_BITS = 0x7F800000  # of a float32
# Up to this many keys in a row, a mean of 4 standard deviations in the values needs no second run of the dq kernel.
_LONG_ROW = {"bfloat16": 8192, "float16": 2048}


@dataclasses.dataclass(frozen=True)
class Kernels:
    """The launches that one kernel language supplies."""

    # Takes each [sequences, heads]'s initial state, or None for `EMPTY`, and returns `Work.forward_results`.
    attend: Callable[[Work, SoftmaxState | None, Options], ForwardResults]
    merge: Callable[[decoding.SplitResults, Options], tuple[jax.Array, SoftmaxState]]
    query_gradients: Callable[[Work, Options], QueryGradients]  # with the queries resident
    key_gradients: Callable[[Work, Options], tuple[jax.Array, jax.Array]]  # dk and dv, with the keys resident
    bias_gradient: Callable[[Work, Options], jax.Array] | None  # None if the implementation declines a bias
    blocks_per_core: int  # how many blocks split-K should give each SM


class _Refinement(NamedTuple):
    dq: jax.Array
    delta: jax.Array
    correction: jax.Array  # for the next run's delta
    runs_left: jax.Array


def run(kernels: Kernels, inputs: Inputs, layout: Layout, options: Options) -> Outputs:
    passes = Passes(
        forward=functools.partial(forward, kernels),
        backward=functools.partial(backward, kernels),
        infer=functools.partial(_infer, kernels),
        axes=_axes_of(layout),
    )
    return run_kernels(passes, inputs, layout, options)


def _axes_of(layout: Layout) -> PassAxes:
    """Any row may read any page of a pool, which is too large for a device to copy its key heads out of."""
    tokens, dense = "batch time heads", "#batch #heads"
    rows = "batch" if layout.cu_seqlens is None else "sequences"
    keys = f"{rows} time key_heads" if layout.page_table is None else "pages page_size groups"
    return PassAxes(
        inputs=Inputs._make([tokens, keys, keys, dense, "heads"]),
        layout=Layout._make([rows, rows, dense, "", rows, "batch", ""]),
        outputs=tokens,
        residuals=ForwardResults._make([tokens, tokens, "batch heads"]),
    )


def _for_queries(queries: Side, inputs: Inputs, mask: Mask) -> Work:
    layout = mask.layout
    is_packed = layout.segment_ids is not None
    first_keys = None if layout.key_range is None or mask.is_ragged else mask.key_spans.start
    return Work(
        resident=queries,
        streamed=Side(inputs.k, inputs.v),
        geometry=Geometry(mask.band, mask.queries, mask.keys),
        visible=mask.from_queries() if mask.needs_tables else None,
        streamed_lengths=None if is_packed or mask.is_ragged else layout.kv_lengths,
        real_streamed=mask.real_keys if is_packed else None,
        mask=layout.mask,
        bias=inputs.bias,
        pages=None if layout.page_table is None else Pages(layout.page_table, mask.reach, first_keys),
        ragged=Ragged.of_queries(mask) if mask.is_ragged else None,
    )


def _for_keys(for_queries: Work, mask: Mask) -> Work:
    has_lengths = for_queries.streamed_lengths is not None
    return dataclasses.replace(
        for_queries,
        resident=for_queries.streamed,
        streamed=for_queries.resident,
        geometry=for_queries.geometry.mirrored(),
        visible=mask.from_keys() if mask.needs_tables or has_lengths else None,
        streamed_lengths=None,
        real_streamed=None if mask.layout.segment_ids is None else mask.real_queries,
        ragged=Ragged.of_keys(mask) if mask.is_ragged else None,
        delta_inputs=None,
        keys_are_resident=True,
    )


def forward(
    kernels: Kernels, inputs: Inputs, layout: Layout, options: Options, *, for_training: bool = True
) -> tuple[Outputs, ForwardResults]:
    q, k, _, _, sinks = inputs
    logits = options.logits
    mask = Mask.between(q, k, options.band, layout)
    # The kernels take a sink into each row's maximum, where it would hide the largest logit.
    adds_sinks_last = options.returns_max_logit and sinks is not None
    saves_remainder = (for_training or adds_sinks_last) and q.dtype != jnp.float32
    given = inputs._replace(sinks=None) if adds_sinks_last else inputs
    out, remainder, state = _attend(kernels, given, mask, options, saves_remainder)
    state = _unpadded(state, mask)
    max_logits = logits.max_logit(state).swapaxes(1, 2) if options.returns_max_logit else None
    if adds_sinks_last:
        with_sinks, rescale = logits.merged(state, jax.tree.map(jnp.atleast_3d, logits.initial_state(sinks, None, q)))
        out = in_float32(out, remainder) * (state.row_sum * rescale * reciprocal(with_sinks.row_sum)).mT[..., None]
        out, remainder = with_remainder(out, q.dtype, in_xla=True) if saves_remainder else (out, None)
        state = with_sinks
    return Outputs(out, logits.lse(state).swapaxes(1, 2), max_logits), ForwardResults(out, remainder, state)


def _attend(kernels: Kernels, inputs: Inputs, mask: Mask, options: Options, saves_remainder: bool) -> ForwardResults:
    """Runs the forward kernel in the way that shares this call's work best."""
    q, k, _, _, sinks = inputs
    cores = options.backend.device.cores
    work = dataclasses.replace(_for_queries(Side(q), inputs, mask), saves_remainder=saves_remainder)
    decodes_single_tokens = mask.is_ragged and not mask.keys_are_ragged and not saves_remainder
    if decodes_single_tokens:
        work = dataclasses.replace(work, ragged=Ragged.of_queries(mask, skips_single_tokens=True))

    if decoding.has_few_rows(q, k) and not mask.is_ragged:
        folded = decoding.folded_work(work, decoding.decoding_splits(work, mask, cores * kernels.blocks_per_core))
        results = _split_and_merge(kernels, folded, mask, sinks, options)
    elif splits := decoding.prefill_splits(work, mask, cores):
        results = _split_and_merge(kernels, decoding.split_work(work, splits), mask, sinks, options)
    else:
        is_valid = mask.valid_rows
        if is_valid is not None and mask.is_ragged:
            is_valid = jnp.append(is_valid, True)  # for the padding
        starts_empty = sinks is None and is_valid is None
        results = kernels.attend(
            work, None if starts_empty else options.logits.initial_state(sinks, is_valid, q), options
        )
    return _with_single_tokens(kernels, inputs, mask, options, results) if decodes_single_tokens else results


def _split_and_merge(
    kernels: Kernels, work: Work, mask: Mask, sinks: jax.Array | None, options: Options
) -> ForwardResults:
    of_splits = kernels.attend(work, None, options)
    out, state = kernels.merge(decoding.split_results(work, of_splits, mask, sinks), options)
    out, remainder = with_remainder(out, work.q.dtype, in_xla=True) if work.saves_remainder else (out, None)
    return ForwardResults(out, remainder, state)


def _with_single_tokens(
    kernels: Kernels, inputs: Inputs, ragged: Mask, options: Options, others: ForwardResults
) -> ForwardResults:
    """Adds a ragged batch's sequences of one token, as a decoding step that has a row for every sequence.

    That step reads each query where it lies, and its merge writes into the other sequences' results.
    """
    layout = ragged.layout
    assert layout.kv_lengths is not None
    first, stop = ragged.query_spans
    is_single = stop - first == 1

    def of_rows(array: jax.Array) -> jax.Array:
        return array[0].take(first, mode="clip")[:, None]

    def of_logits(array: jax.Array) -> jax.Array:
        return array if array.shape[2] == 1 else array.take(first, axis=2, mode="clip").swapaxes(0, 2)

    ids = layout.segment_ids
    layout = Layout(
        kv_lengths=keep(is_single, keep(ragged.valid_rows, layout.kv_lengths, -1), 0),
        segment_ids=None if ids is None else SegmentIds(of_rows(ids.queries), ids.keys),
        mask=jax.tree.map(of_logits, layout.mask),
        page_table=layout.page_table,
        key_range=None if layout.key_range is None else KeyRange(*map(of_rows, layout.key_range)),
    )
    mask = Mask(ragged.band, layout, len(first), 1, ragged.keys)
    inputs = inputs._replace(bias=jax.tree.map(of_logits, inputs.bias))
    work = _for_queries(Side(lax.collapse(inputs.q, 0, 2)[:, None]), inputs, mask)
    splits = decoding.decoding_splits(work, mask, options.backend.device.cores * kernels.blocks_per_core, is_single)
    query_rows = keep(is_single, first, -1)
    work = decoding.folded_work(work, splits, query_rows)
    of_splits = decoding.split_results(work, kernels.attend(work, None, options), mask, inputs.sinks)
    of_splits = dataclasses.replace(of_splits, into=(others.out, others.state), query_rows=query_rows)
    out, state = kernels.merge(of_splits, options)
    return ForwardResults(out, None, state)


def _infer(kernels: Kernels, inputs: Inputs, layout: Layout, options: Options) -> Outputs:
    outputs, _ = forward(kernels, inputs, layout, options, for_training=False)
    return outputs


def _unpadded(vectors: Tree, mask: Mask) -> Tree:
    """Kernels write each [batch, heads, queries] vector in whole tiles."""
    return jax.tree.map(lambda vector: vector[..., : mask.queries], vectors)


def backward(
    kernels: Kernels, inputs: Inputs, layout: Layout, saved: ForwardResults, cotangents: Outputs, options: Options
) -> Inputs:
    """The dq kernel runs first, as it computes the delta that the other kernels read."""
    if layout.page_table is not None:
        raise NotImplementedError(
            f"The {options.backend.name!r} kernels have no gradient with page_table; "
            "pass implementation='xla', or train on keys that are not in pages"
        )
    q, k, v, bias, sinks = inputs
    inputs = inputs._replace(k=k.astype(q.dtype), v=v.astype(q.dtype))  # only the forward kernel reads 8 bits
    out, remainder, state = saved
    d_out, d_lse, _ = cotangents
    logits = options.logits
    mask = Mask.between(q, k, options.band, layout)
    # A query that sees no key has no gradient, even if a loss has turned its lse of -inf into a NaN cotangent.
    d_lse = keep(state.row_sum != 0, keep(mask.real_queries, d_lse).swapaxes(1, 2))
    sink_weights = None if sinks is None else _sink_weights(logits, sinks, q, state)
    work = dataclasses.replace(_for_queries(Side(q, d_out), inputs, mask), statistics=logits.statistics(state, None))
    scaled_work, scaled_options = _with_loss_scales(work, d_lse, mask, options)

    given = DeltaInputs(out, remainder, d_lse, sink_weights)
    dq, delta = _query_gradients(kernels, scaled_work, given, mask, scaled_options)
    dk, dv = kernels.key_gradients(_for_keys(_with_delta(scaled_work, delta), mask), scaled_options)

    d_bias = None
    if bias is not None:  # a kernel of its own, which XLA drops if the bias is a constant
        assert kernels.bias_gradient is not None
        d_bias = kernels.bias_gradient(_with_delta(work, delta), options)
    # A sink is a key whose value is 0, so its dP is 0 and its dS is -P delta.
    d_sinks = None if sink_weights is None else -(sink_weights * delta).sum((0, 2))
    return Inputs(dq, dk.astype(k.dtype), dv.astype(v.dtype), d_bias, d_sinks)


def _query_gradients(
    kernels: Kernels, work: Work, given: DeltaInputs, mask: Mask, options: Options
) -> tuple[jax.Array, jax.Array]:
    """dq and delta.

    The tensor cores truncate as they accumulate, so in a long row the forward pass's O drifts towards 0: by 3e-4 of
    the values' mean after 65536 keys. Under nearly even weights, the resulting error in delta outweighs dq. The kernel
    measures that error, and if it is well above dS's rounding in any head, runs once more with it corrected.
    """

    def run(correction: jax.Array | None) -> QueryGradients:
        delta_inputs = given._replace(correction=correction)
        dq, delta, pivots = kernels.query_gradients(dataclasses.replace(work, delta_inputs=delta_inputs), options)
        return QueryGradients(dq, *_unpadded((delta, pivots), mask))

    dtype = work.q.dtype
    if min(mask.band.extent(1) or mask.keys, mask.keys) <= _LONG_ROW.get(dtype.name, mask.keys):
        dq, delta, _ = run(None)
        return dq, delta

    def refine(carry: _Refinement) -> _Refinement:
        dq, delta, pivots = run(carry.correction)
        assert pivots is not None
        error = keep(pivots.key >= 0, pivot.delta_error(pivots.sums, delta, given.d_lse, given.sink_weights))
        error = keep(jnp.isfinite(error), error)
        # Rounding dS alone leaves an error of about eps times the row's largest entry.
        tolerance = 4 * float(jnp.finfo(dtype).eps) * keep(jnp.isfinite(pivots.largest), pivots.largest)
        is_wrong = (error**2).sum(2, keepdims=True) > (tolerance**2).sum(2, keepdims=True)
        return _Refinement(dq, delta, keep(is_wrong, error), jnp.where(is_wrong.any(), carry.runs_left - 1, 0))

    # A loop holds the kernel once, where a branch would compile it twice.
    zeros = jnp.zeros_like(given.d_lse)
    start = varying_like(_Refinement(jnp.zeros_like(work.q), zeros, zeros, jnp.int32(2)), (work.q, given))
    dq, delta, _, _ = lax.while_loop(lambda carry: carry.runs_left > 0, refine, start)
    return dq, delta


def forward_of_shard(
    kernels: Kernels, shard: Inputs, layout: Layout, options: Options
) -> tuple[Outputs, ForwardResults]:
    """`forward` on one shard of a ring's keys. XLA may split it further, by the batch and the heads."""
    axes = _axes_of(layout)
    run = splittable(functools.partial(forward, kernels), (axes.inputs, axes.layout), (axes.outputs, axes.residuals))
    return run(shard, layout, options)


def backward_of_shard(
    kernels: Kernels,
    shard: Inputs,
    layout: Layout,
    state: SoftmaxState,
    d_out: jax.Array,
    delta: jax.Array,
    options: Options,
) -> tuple[QueryGradients, tuple[jax.Array, jax.Array]]:
    """The terms of one shard of a ring's keys, given the softmax state and the delta over all shards."""
    axes = _axes_of(layout)
    tokens, rows = "batch time heads", "batch heads"
    run = splittable(
        functools.partial(_shard_terms, kernels),
        (axes.inputs, axes.layout, rows, tokens, rows),
        (QueryGradients._make([tokens, rows, rows]), summed(tokens)),
    )
    return run(shard, layout, state, d_out, delta, options)


def _shard_terms(
    kernels: Kernels,
    shard: Inputs,
    layout: Layout,
    state: SoftmaxState,
    d_out: jax.Array,
    delta: jax.Array,
    options: Options,
) -> tuple[QueryGradients, tuple[jax.Array, jax.Array]]:
    mask = Mask.between(shard.q, shard.k, options.band, layout)
    work = _for_queries(Side(shard.q, d_out), shard, mask)
    work = dataclasses.replace(work, statistics=options.logits.statistics(state, None))
    work, options = _with_loss_scales(work, delta, mask, options)
    work = _with_delta(work, delta)
    dq, _, pivots = kernels.query_gradients(work, options)
    return QueryGradients(dq, pivots=_unpadded(pivots, mask)), kernels.key_gradients(_for_keys(work, mask), options)


def _sink_weights(logits: Logits, sinks: jax.Array, q: jax.Array, state: SoftmaxState) -> jax.Array:
    sink = logits.initial_state(sinks, None, q)
    return sink.row_sum[..., None] * logits.weights(sink.row_max[..., None], state.row_max) * reciprocal(state.row_sum)


def _with_delta(work: Work, delta: jax.Array) -> Work:
    assert work.statistics is not None
    if work.loss_scales is not None:
        delta = delta * jnp.repeat(work.loss_scales, work.group, axis=1)[..., None]
    return dataclasses.replace(work, statistics=work.statistics._replace(delta=delta))


def _with_loss_scales(work: Work, offset: jax.Array, mask: Mask, options: Options) -> tuple[Work, Options]:
    if work.q.dtype != jnp.float16:
        return work, options
    scales = _loss_scales(work.streamed.do_or_v, work.resident.do_or_v, offset, mask)
    logits = dataclasses.replace(options.logits, weight_exponent=_FLOAT16_WEIGHT_EXPONENT)
    return dataclasses.replace(work, loss_scales=scales), dataclasses.replace(options, logits=logits)


def _loss_scales(v: jax.Array, d_out: jax.Array, offset: jax.Array, mask: Mask) -> jax.Array:
    """A factor for each [batch, key_heads] that keeps dS within float16's narrow range.

    The kernels round P and dS to the inputs' dtype for their last products. In float16, large cotangents would
    overflow dS although the gradients fit, and a long row or small cotangents would underflow both. So the kernels
    multiply P by 2^14, and dP - delta by this loss scale, which brings the bound 2 |dO| |v| + |offset| below 1. Both
    factors are powers of two, and are divided out of the float32 sums at the end. `offset`, [batch, heads, queries],
    is dlse, or all of delta if `v` is only a shard of the values.
    """
    batch, key_heads = len(d_out), v.shape[2]

    def norms(tokens: jax.Array, real: jax.Array | None) -> jax.Array:
        return keep(real, jnp.linalg.norm(tokens.astype(jnp.float32), axis=3)).swapaxes(1, 2)

    def largest(sizes: jax.Array) -> jax.Array:
        """Skips inf and NaN, so that one token's overflow does not spoil the other tokens' scale."""
        of_rows = keep(jnp.isfinite(sizes), sizes).reshape(len(sizes), key_heads, -1).max(2)
        return of_rows.reshape(batch, -1, key_heads).max(1)  # a ragged batch has one row of queries for all its caches

    longest_value = jnp.repeat(largest(norms(v, mask.real_keys)), d_out.shape[2] // key_heads, axis=1)
    bound = largest(2 * norms(d_out, mask.real_queries) * longest_value[..., None] + jnp.abs(offset))
    power_of_two_below = (jnp.clip(bound, 2.0**-60, 2.0**60).view(jnp.int32) & _EXPONENT_BITS).view(jnp.float32)
    return 0.5 / power_of_two_below
