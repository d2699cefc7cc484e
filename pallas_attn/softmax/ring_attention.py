"""Ring attention, for time that is split over a mesh axis: the keys and values rotate through the devices.

Each device computes its queries' attention to each shard of keys as it arrives, and merges the results by their lse. In
the backward pass the shards go round again with their dk and dv, so a device never holds more than two shards.

`ring_schedule.py` balances a causal call by giving each device two parts of the row. Within the ring, they are stacked
along the batch axis of every array, and each pair of a part of the queries and a part of the keys is one kernel call.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from pallas_attn.core.arrays import Tree, in_any_example, keep
from pallas_attn.core.autodiff import mapped_together, named, once_differentiable
from pallas_attn.core.automatic import partitioned
from pallas_attn.core.collectives import SequenceAxis, rotated, varying_like
from pallas_attn.gpu.refs import Index
from pallas_attn.softmax import passes, pivot
from pallas_attn.softmax.algebra import LOWEST, Inputs, Options, Outputs, SoftmaxState, delta_of, in_float32
from pallas_attn.softmax.implementations import Attention, MadeOfKernels
from pallas_attn.softmax.mask import KeyRange, Layout, Mask, SegmentIds
from pallas_attn.softmax.merge import merge_by_lse
from pallas_attn.softmax.passes import Kernels
from pallas_attn.softmax.pivot import PivotState
from pallas_attn.softmax.ring_schedule import Schedule
from pallas_attn.softmax.tiles import tile_ranges

OfQueries = TypeVar("OfQueries")  # what a visit reads about its queries, beside q
QuerySums = TypeVar("QuerySums")  # the sums that stay with a device's queries
KeySums = TypeVar("KeySums")  # the sums that travel with a shard

_Saved = tuple[Inputs, Layout, Outputs]  # the output is in float32, which delta needs: see `pivot.py`
_KeyGradients = tuple[jax.Array, jax.Array]  # dk and dv


class _KeyShard(NamedTuple):
    """One device's keys."""

    k: jax.Array
    v: jax.Array
    ids: jax.Array | None


def run(implementation: Attention, options: Options, inputs: Inputs, layout: Layout) -> Outputs:
    """The results of this device's queries. Arguments and results are in the tokens' natural order."""
    axis = _axis_of(options)
    batch, queries, _, _ = inputs.q.shape
    inputs = inputs._replace(k=inputs.k.astype(inputs.q.dtype), v=inputs.v.astype(inputs.q.dtype))
    schedule = Schedule.of(options.band, lax.axis_size(axis), queries, inputs.k.shape[1])
    if not schedule.is_zigzag:
        return _ring(implementation, options, schedule, inputs, layout)
    q, k, v = (schedule.to_zigzag(array, axis) for array in (inputs.q, inputs.k, inputs.v))
    ids = schedule.ids_to_zigzag(layout.segment_ids, batch, axis)
    key_range = jax.tree.map(lambda edge: schedule.to_zigzag(edge, axis), layout.key_range)
    layout = varying_like(Layout(segment_ids=ids, key_range=key_range), inputs)
    outputs = _ring(implementation, options, schedule, inputs._replace(q=q, k=k, v=v), layout)
    return jax.tree.map(lambda array: schedule.from_zigzag(array, axis), outputs)


def _axis_of(options: Options) -> SequenceAxis:
    assert options.sequence_axis is not None
    return options.sequence_axis


def _part_of(tree: Tree, part: Index, parts: int) -> Tree:
    def rows(array: jax.Array) -> jax.Array:
        return lax.dynamic_index_in_dim(array.reshape(-1, parts, *array.shape[1:]), part, 1, keepdims=False)

    return tree if parts == 1 else jax.tree.map(rows, tree)


def _with_part(tree: Tree, new: Tree, part: Index, parts: int) -> Tree:
    def with_rows(array: jax.Array, rows: jax.Array) -> jax.Array:
        by_part = array.reshape(-1, parts, *array.shape[1:])
        return lax.dynamic_update_index_in_dim(by_part, rows, part, 1).reshape(array.shape)

    return new if parts == 1 else jax.tree.map(with_rows, tree, new)


def _fold_over_ring(
    options: Options,
    schedule: Schedule,
    inputs: Inputs,
    layout: Layout,
    visit: Callable[[Inputs, Layout, OfQueries, QuerySums, KeySums], tuple[QuerySums, KeySums]],
    of_queries: OfQueries,
    sums: tuple[QuerySums, KeySums],
) -> tuple[QuerySums, KeySums]:
    """Updates the sums by `visit` for each visible pair of parts. The key sums return to their own device."""
    axis = _axis_of(options)
    device = lax.axis_index(axis)
    parts = schedule.parts
    query_ids, key_ids = layout.segment_ids or (None, None)

    def visit_if_seen(
        shard: _KeyShard, distance: Index, pair: Index, sums: tuple[QuerySums, KeySums]
    ) -> tuple[QuerySums, KeySums]:
        query_part, key_part = pair // parts, pair % parts
        ids = None
        if query_ids is not None and shard.ids is not None:
            ids = SegmentIds(_part_of(query_ids, query_part, parts), _part_of(shard.ids, key_part, parts))
        position = jnp.asarray(schedule.first_position(device, distance, query_part, key_part))
        key_range = None
        if layout.key_range is not None:
            first_key = schedule.first_key(device, distance, key_part)
            edges = _part_of(layout.key_range, query_part, parts)
            key_range = KeyRange(*(jnp.maximum(edge, 0) - first_key for edge in edges))
        pair_layout = Layout(segment_ids=ids, first_position=position, key_range=key_range)
        queries, keys = inputs.q.shape[1], shard.k.shape[1]
        visible = Mask(options.band, pair_layout, inputs.q.shape[0] // parts, queries, keys).from_queries()
        is_seen = in_any_example(tile_ranges(visible, queries, keys)[..., -1].any())

        def visit_pair(query_sums: QuerySums, key_sums: KeySums) -> tuple[QuerySums, KeySums]:
            q, of_part, of_query_part = _part_of((inputs.q, of_queries, query_sums), query_part, parts)
            k, v, of_key_part = _part_of((shard.k, shard.v, key_sums), key_part, parts)
            of_query_part, of_key_part = visit(Inputs(q, k, v), pair_layout, of_part, of_query_part, of_key_part)
            query_sums = _with_part(query_sums, of_query_part, query_part, parts)
            return query_sums, _with_part(key_sums, of_key_part, key_part, parts)

        return lax.cond(is_seen, visit_pair, lambda *sums: sums, *sums)

    def visit_shard(shard: _KeyShard, distance: Index, sums: tuple[QuerySums, KeySums]) -> tuple[QuerySums, KeySums]:
        if parts == 1:
            return visit_if_seen(shard, distance, 0, sums)
        pairs = jnp.arange(parts**2, dtype=jnp.int32)
        sums, _ = lax.scan(lambda sums, pair: (visit_if_seen(shard, distance, pair, sums), None), sums, pairs)
        return sums

    def step(
        carry: tuple[_KeyShard, tuple[QuerySums, KeySums]], distance: jax.Array
    ) -> tuple[tuple[_KeyShard, tuple[QuerySums, KeySums]], None]:
        shard, sums = carry
        query_sums, key_sums = visit_shard(shard, distance, sums)
        return (rotated(shard, axis), (query_sums, rotated(key_sums, axis))), None

    first, last = schedule.distances[0], schedule.distances[-1]
    start = varying_like((rotated(_KeyShard(inputs.k, inputs.v, key_ids), axis, first), sums), inputs)
    (shard, sums), _ = lax.scan(step, start, jnp.arange(first, last, dtype=jnp.int32))
    query_sums, key_sums = visit_shard(shard, last, sums)
    return query_sums, rotated(key_sums, axis, -last)


def _attend(implementation: Attention, inputs: Inputs, layout: Layout, options: Options) -> Outputs:
    return implementation.run(inputs, layout, options)


def _attend_in_float32(implementation: Attention, inputs: Inputs, layout: Layout, options: Options) -> Outputs:
    """`_attend` without rounding the output to 16 bits."""
    if not isinstance(implementation, MadeOfKernels):
        return _attend(implementation, jax.tree.map(lambda array: array.astype(jnp.float32), inputs), layout, options)
    forward = once_differentiable(functools.partial(passes.forward_of_shard, implementation.KERNELS), options)
    outputs, saved = forward(inputs, layout)
    return outputs._replace(out=in_float32(outputs.out, saved.remainder))


def _merge_shards(
    attend: Callable[[Inputs, Layout, Options], Outputs],
    options: Options,
    schedule: Schedule,
    inputs: Inputs,
    layout: Layout,
) -> Outputs:
    """The results over all shards, with the output in float32."""

    def visit(shard: Inputs, layout: Layout, _: None, so_far: Outputs, no_key_sums: None) -> tuple[Outputs, None]:
        new = attend(shard, layout, options)
        out, lse = merge_by_lse([so_far.out, new.out.astype(jnp.float32)], [so_far.lse, new.lse])
        return Outputs(out, lse, jax.tree.map(jnp.maximum, so_far.max_logits, new.max_logits)), None

    rows = inputs.q.shape[:3]
    out = jnp.zeros((*rows, inputs.v.shape[3]), jnp.float32)
    lse = jnp.full(rows, -jnp.inf, jnp.float32) if inputs.sinks is None else jnp.broadcast_to(inputs.sinks, rows)
    start = Outputs(out, lse, jnp.full(rows, -jnp.inf, jnp.float32) if options.returns_max_logit else None)
    outputs, _ = _fold_over_ring(options, schedule, inputs, layout, visit, None, (start, None))
    return outputs


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def _ring(implementation: Attention, options: Options, schedule: Schedule, inputs: Inputs, layout: Layout) -> Outputs:
    outputs = _merge_shards(functools.partial(_attend, implementation), options, schedule, inputs, layout)
    return mapped_together(outputs._replace(out=outputs.out.astype(inputs.q.dtype)))


def _forward(
    implementation: Attention, options: Options, schedule: Schedule, inputs: Inputs, layout: Layout
) -> tuple[Outputs, _Saved]:
    attend = functools.partial(_attend_in_float32, implementation)
    outputs = mapped_together(_merge_shards(attend, options, schedule, inputs, layout))
    outputs = named(options.backend.residual_name, outputs)
    return outputs._replace(out=outputs.out.astype(inputs.q.dtype)), (inputs, layout, outputs._replace(max_logits=None))


def _softmax_weight(lse: jax.Array, whole: jax.Array) -> jax.Array:
    return jnp.exp(lse - jnp.maximum(whole, LOWEST))


def _sink_weights(sinks: jax.Array | None, lse: jax.Array) -> jax.Array | None:
    return None if sinks is None else _softmax_weight(sinks[None, None], lse)


def _zeros_like(array: jax.Array) -> jax.Array:
    return jnp.zeros(array.shape, jnp.float32)


def _added(totals: Tree, terms: Tree) -> Tree:
    return jax.tree.map(lambda total, term: total + term.astype(jnp.float32), totals, terms)


def _gradients_by_autodiff(
    implementation: Attention, options: Options, schedule: Schedule, saved: _Saved, cotangents: Outputs
) -> tuple[jax.Array, _KeyGradients]:
    """Runs each shard's forward pass again, in float32, and differentiates it."""
    inputs, layout, outputs = saved

    def visit(
        shard: Inputs, layout: Layout, of_queries: tuple[Outputs, Outputs], dq: jax.Array, d_shard: _KeyGradients
    ) -> tuple[jax.Array, _KeyGradients]:
        (out, lse, _), (d_out, d_lse, _) = of_queries
        d_out = d_out.astype(jnp.float32)
        shard = jax.tree.map(lambda array: array.astype(jnp.float32), shard)
        (shard_out, shard_lse, _), pull = jax.vjp(lambda x: _attend(implementation, x, layout, options), shard)
        # out = sum(weight * shard_out), and lse = log(sum(exp(shard_lse)))
        weight = _softmax_weight(shard_lse, lse)
        (found,) = pull(Outputs(weight[..., None] * d_out, weight * (d_lse + (d_out * (shard_out - out)).sum(3))))
        return _added(dq, found.q), _added(d_shard, (found.k, found.v))

    dq, dk, dv = map(_zeros_like, (inputs.q, inputs.k, inputs.v))
    return _fold_over_ring(options, schedule, inputs, layout, visit, (outputs, cotangents), (dq, (dk, dv)))


class _QuerySums(NamedTuple):
    dq: jax.Array  # not yet corrected
    pivots: PivotState  # [batch, heads, queries]
    pivot_keys: jax.Array  # like q. Their shards have moved on by the time that dq is corrected.


def _keys_at(arrays: tuple[jax.Array, jax.Array]) -> jax.Array:
    """From k and an index for each [batch, queries, heads], that key of the head's own row and key head."""
    k, indices = arrays
    batch, _, heads = indices.shape
    rows = jnp.arange(batch, dtype=jnp.int32)[:, None, None]
    key_heads = jnp.arange(heads, dtype=jnp.int32)[None, None] // (heads // k.shape[2])
    return k.at[rows, indices, key_heads].get(mode="clip")


def _gradients_by_kernels(
    kernels: Kernels, options: Options, schedule: Schedule, saved: _Saved, cotangents: Outputs
) -> tuple[jax.Array, _KeyGradients]:
    """Runs the backward kernels on each shard, and at the end corrects dq as `pivot.py` explains."""
    inputs, layout, (out, lse, _) = saved
    d_out, d_lse, _ = cotangents
    logits = options.logits
    delta = keep(lse != -jnp.inf, delta_of(out, d_out, d_lse))
    state = SoftmaxState(jnp.maximum(lse / logits.unit, LOWEST).mT, (lse != -jnp.inf).astype(jnp.float32).mT)
    backward = once_differentiable(functools.partial(passes.backward_of_shard, kernels), options)

    def visit(
        shard: Inputs,
        layout: Layout,
        of_queries: tuple[SoftmaxState, jax.Array, jax.Array],
        sums: _QuerySums,
        d_shard: _KeyGradients,
    ) -> tuple[_QuerySums, _KeyGradients]:
        (dq, _, pivots), d_keys = backward(shard, layout, *of_queries)
        assert pivots is not None
        is_new = (pivots.key >= 0) & (pivots.largest > sums.pivots.largest)
        candidates = partitioned(_keys_at, (shard.k, pivots.key.mT), "batch time heads", "batch time heads")
        pivot_keys = jnp.where(is_new.mT[..., None], candidates, sums.pivot_keys)
        return _QuerySums(sums.dq + dq, pivot.merge(sums.pivots, pivots), pivot_keys), _added(d_shard, d_keys)

    start = _QuerySums(
        _zeros_like(inputs.q),
        pivot.initial_state(_zeros_like(delta.mT), logits),
        _zeros_like(inputs.q).astype(inputs.q.dtype),
    )
    d_keys = _zeros_like(inputs.k), _zeros_like(inputs.v)
    sums, d_keys = _fold_over_ring(options, schedule, inputs, layout, visit, (state, d_out, delta.mT), (start, d_keys))
    row_sums = jax.tree.map(jnp.matrix_transpose, sums.pivots.sums)
    excess = keep(sums.pivots.key.mT >= 0, pivot.excess(row_sums, delta, d_lse, _sink_weights(inputs.sinks, lse)))
    return sums.dq - logits.scale * excess[..., None] * sums.pivot_keys.astype(jnp.float32), d_keys


def _backward(
    implementation: Attention, options: Options, schedule: Schedule, saved: _Saved, cotangents: Outputs
) -> tuple[Inputs, None]:
    inputs, layout, (out, lse, _) = saved
    d_out, d_lse, _ = cotangents
    options = dataclasses.replace(options, returns_max_logit=False)
    real = Mask.between(inputs.q, inputs.k, options.band, layout).real_queries
    d_out = keep(real, d_out)
    d_lse = keep(real, keep(lse != -jnp.inf, d_lse))
    if isinstance(implementation, MadeOfKernels):
        dq, (dk, dv) = _gradients_by_kernels(implementation.KERNELS, options, schedule, saved, Outputs(d_out, d_lse))
    else:
        dq, (dk, dv) = _gradients_by_autodiff(implementation, options, schedule, saved, Outputs(d_out, d_lse))
    sink_weights = _sink_weights(inputs.sinks, lse)
    d_sinks = None if sink_weights is None else -(sink_weights * delta_of(out, d_out, d_lse)).sum((0, 1))
    dtype = inputs.q.dtype
    return Inputs(dq.astype(dtype), dk.astype(dtype), dv.astype(dtype), sinks=d_sinks), None


_ring.defvjp(_forward, _backward)
