"""Softmax attention with time split over a mesh axis: keys and values travel round a ring.

Each device merges its queries' attention to each part as the part passes. In the backward pass the parts go round
again and collect their gradients on the way, so a device never holds more than a part or two.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_attn.common import dispatch
from pallas_attn.common.arrays import ceil_div, in_any_example, keep
from pallas_attn.common.autodiff import once_differentiable
from pallas_attn.common.sharding import varying_like
from pallas_attn.softmax import passes
from pallas_attn.softmax.local import attend
from pallas_attn.softmax.mask import Layout, Mask, spans
from pallas_attn.softmax.merge import merge_by_lse
from pallas_attn.softmax.tile import LOWEST, Inputs, Options, Running, delta_of


class _Part(NamedTuple):
    k: jax.Array
    v: jax.Array
    ids: Any


def _moved(tree: Any, axis: Any, by: int) -> Any:
    devices = lax.axis_size(axis)
    if by % devices == 0:
        return tree
    return lax.ppermute(tree, axis, [(source, (source + by) % devices) for source in range(devices)])


def _reach(options: Options, inputs: Inputs, devices: int) -> tuple[int, int]:
    """The first and the last distance, back along the ring, from which a device may see keys."""
    band, time = options.band, inputs.k.shape[1]
    if band.left is None or band.right is None or inputs.q.shape[1] != time:
        return 0, devices - 1
    ahead, behind = ceil_div(band.right, time), ceil_div(band.left, time)
    return (-ahead, behind) if ahead + behind < devices else (0, devices - 1)


def _round_the_ring(
    options: Options, inputs: Inputs, layout: Layout, visit: Callable[..., Any], staying: Any, travelling: Any
) -> tuple[Any, Any]:
    """Calls `visit(inputs, layout, staying, travelling) -> (staying, travelling)` with each part that is not hidden."""
    axis, (queries, keys) = options.sequence_axis, (inputs.q.shape[1], inputs.k.shape[1])
    devices, device = lax.axis_size(axis), lax.axis_index(axis)
    first, last = _reach(options, inputs, devices)

    def meet(part: _Part, distance: Any, sums: Any) -> Any:
        position = device * queries + devices * (keys - queries) - (device - distance) % devices * keys
        seen = layout._replace(key_ids=part.ids, first_position=position)
        sight = Mask.between(inputs.q, part.k, options.band, seen).from_queries()
        call = functools.partial(visit, Inputs(inputs.q, part.k, part.v, None, None), seen)
        is_seen = in_any_example(spans(sight, queries, keys)[..., -1].any())
        return lax.cond(is_seen, call, lambda *sums: sums, *sums)

    def step(carry: Any, distance: jax.Array) -> tuple[Any, None]:
        part, sums = carry
        staying, travelling = meet(part, distance, sums)
        return (_moved(part, axis, 1), (staying, _moved(travelling, axis, 1))), None

    start = _moved(_Part(inputs.k, inputs.v, layout.key_ids), axis, first), (staying, travelling)
    (part, sums), _ = lax.scan(step, varying_like(start, inputs), jnp.arange(first, last, dtype=jnp.int32))
    staying, travelling = meet(part, last, sums)
    return staying, _moved(travelling, axis, -last)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def run(options: Options, inputs: Inputs, layout: Layout) -> tuple[jax.Array, jax.Array]:
    def visit(part: Inputs, layout: Layout, so_far: Any, nothing: None) -> tuple[Any, None]:
        out, lse = attend(options, part, layout)
        return merge_by_lse([so_far[0], out.astype(jnp.float32)], [so_far[1], lse]), None

    rows = inputs.q.shape[:3]
    lse = jnp.full(rows, -jnp.inf, jnp.float32) if inputs.sinks is None else jnp.broadcast_to(inputs.sinks, rows)
    empty = jnp.zeros((*rows, inputs.v.shape[3]), jnp.float32), lse
    (out, lse), _ = _round_the_ring(options, inputs, layout, visit, empty, None)
    return out.astype(inputs.v.dtype), lse


def _share(lse: jax.Array, whole: jax.Array) -> jax.Array:
    return jnp.exp(lse - jnp.maximum(whole, LOWEST))


def _part_gradients(options: Options, part: Inputs, layout: Layout, results: Any, cotangents: Any) -> Inputs:
    """A part's gradients, given the results over all parts."""
    (out, lse), (d_out, d_lse) = results, cotangents
    if options.backend.name in dispatch.KERNELS:
        top, total = jnp.maximum(lse / options.logits.unit, LOWEST), (lse != -jnp.inf).astype(jnp.float32)
        return once_differentiable(passes.backward, options)(part, layout, (out, Running(top.mT, total.mT)), cotangents)
    part, out, d_out = jax.tree.map(lambda array: array.astype(jnp.float32), (part, out, d_out))
    (part_out, part_lse), pull = jax.vjp(lambda part: attend(options, part, layout), part)
    share = _share(part_lse, lse)  # out = sum(share * part_out), and lse = log(sum(exp(part_lse)))
    return pull((share[..., None] * d_out, share * (d_lse + (d_out * (part_out - out)).sum(3))))[0]


def _backward(options: Options, saved: Any, cotangents: Any) -> tuple[Inputs, None]:
    inputs, layout, (out, lse) = saved
    real = None if layout.query_ids is None else layout.query_ids != 0
    d_out, d_lse = keep(real, cotangents[0]), keep(real, keep(lse != -jnp.inf, cotangents[1]))

    def visit(part: Inputs, layout: Layout, dq: jax.Array, d_part: Any) -> tuple[jax.Array, Any]:
        found = _part_gradients(options, part, layout, (out, lse), (d_out, d_lse))
        terms = found.q, (found.k, found.v)
        return jax.tree.map(lambda total, term: total + term.astype(jnp.float32), (dq, d_part), terms)

    dq, dk, dv = (jnp.zeros(x.shape, jnp.float32) for x in inputs[:3])
    dq, (dk, dv) = _round_the_ring(options, inputs, layout, visit, dq, (dk, dv))
    d_sinks = None
    if inputs.sinks is not None:
        delta = delta_of(out, d_out, d_lse)
        d_sinks = -(_share(inputs.sinks[None, None], lse) * delta).sum((0, 1))
    return Inputs(dq.astype(out.dtype), dk.astype(out.dtype), dv.astype(out.dtype), None, d_sinks), None


def _forward(options: Options, inputs: Inputs, layout: Layout) -> tuple[Any, Any]:
    results = run(options, inputs, layout)
    return results, (inputs, layout, results)


run.defvjp(_forward, _backward)
