"""Splits a long sequence with few heads into parts that run side by side.

A part maps the state that enters it to `M S + B`. B is where its scan ends from zeros, and M is where it ends from
the identity with no values. Chaining these small maps gives each part its true start. Backwards, the same M serves:
`dS = M^T dS' + B~`, where B~ is where the reverse scan ends from zeros.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_attn.common.dispatch import Backend
from pallas_attn.common.mosaic.idioms import WIDTH
from pallas_attn.common.mosaic.recurrence import Recurrence, Results, Shape, Spans, Stage
from pallas_attn.common.mosaic.scan import scan
from pallas_attn.delta.mosaic import steps
from pallas_attn.delta.mosaic.table import Row

# What has decayed by e^-20 is below float32's rounding, so a scan for B or M can stop there.
FORGOTTEN = -20.0
# Costs, in steps of the scan: chaining one more part, and the extra kernels' launches.
_CHAIN_STEPS, _LAUNCH_STEPS = 6, 24


def count_parts(shape: Shape, chunks: int, cores: int) -> int:
    """The count that is fastest when nothing decays, and each part is therefore scanned three times."""

    def cost(parts: int) -> float:
        return chunks if parts == 1 else 3 * chunks / parts + _CHAIN_STEPS * parts + _LAUNCH_STEPS

    room = cores // (math.prod(shape) // WIDTH)
    return min(range(1, max(room, 1) + 1), key=cost)


def limits_of_parts(shape: Shape, chunks: int) -> np.ndarray:
    edges = np.arange(shape.spans + 1, dtype=np.int32) * chunks // shape.spans
    return np.broadcast_to(np.stack([edges[:-1], edges[1:]], -1)[:, None], (*shape[:3], 2))


class Split(NamedTuple):
    """What the forward pass learns about the parts."""

    maps: jax.Array  # M: [batch, parts, heads, K, K]
    starts: jax.Array  # the state that enters each part


def _remembered(table: jax.Array, limits: np.ndarray, *, reverse: bool) -> tuple[jax.Array, jax.Array]:
    """Each part's limits, cut to the chunks that its last state remembers, and whether that is all of it."""
    log_across = jnp.maximum(jnp.log(table[:, None, :, :, Row.ACROSS, 0]), -1e4)
    log_across = jnp.where(log_across < 1e4, log_across, 1e4)  # NaN and overflow must reach the result
    start, stop = jnp.split(limits, 2, axis=-1)
    chunk = jnp.arange(table.shape[2], dtype=jnp.int32)
    inside = (chunk >= start) & (chunk < stop)
    # The decay of a chunk and of all that the scan meets after it.
    onwards = lax.cumsum(jnp.where(inside, log_across, 0.0), axis=3, reverse=not reverse)
    # Gates may be positive, so the cut is at the furthest chunk that still matters.
    matters = inside & (onwards > FORGOTTEN)
    if reverse:
        stop = jnp.minimum(jnp.where(matters, chunk + 2, start + 1).max(-1, keepdims=True), stop)
    else:
        start = jnp.maximum(jnp.where(matters, chunk - 1, stop - 1).min(-1, keepdims=True), start)
    is_whole = jnp.where(inside, log_across, 0.0).sum(-1) > FORGOTTEN
    return jnp.concatenate(jnp.broadcast_arrays(start, stop), -1), is_whole


def _final_states(recurrence: Recurrence, arrays: Stage, spans: Spans, shape: Shape, backend: Backend) -> jax.Array:
    final = jax.ShapeDtypeStruct((*shape[:3], arrays.keys.shape[3], shape.value_dim), jnp.float32)
    return scan(recurrence, arrays, spans, shape, Results(final=final), backend).final


def _chain(maps: jax.Array, offsets: jax.Array, state: jax.Array | None, *, reverse: bool) -> jax.Array:
    states = [jnp.zeros_like(offsets[:, 0]) if state is None else state[:, 0]]
    order = range(maps.shape[1])[:: -1 if reverse else 1]
    for part in order[:-1]:
        matrix = maps[:, part].mT if reverse else maps[:, part]
        states.append(jnp.matmul(matrix, states[-1], precision="highest") + offsets[:, part])
    return jnp.stack(states[:: order.step], 1)


def split(arrays: Stage, initial: jax.Array | None, shape: Shape, backend: Backend) -> Split:
    arrays, key_dim = arrays._replace(queries=None), arrays.keys.shape[3]
    limits = limits_of_parts(shape, arrays.table.shape[2])
    remembered, is_whole = _remembered(arrays.table, limits, reverse=False)
    offsets = _final_states(steps.residuals(), arrays, Spans(remembered), shape, backend)
    # A part that forgets its start has M = 0: it runs no chunks, from zeros.
    identity = jnp.where(is_whole[..., None, None], jnp.eye(key_dim, dtype=jnp.float32), 0.0)
    spans = Spans(jnp.where(is_whole[..., None], limits, 0), identity)
    maps = _final_states(
        steps.residuals(), arrays._replace(values=None), spans, shape._replace(value_dim=key_dim), backend
    )
    return Split(maps, _chain(maps, offsets, initial, reverse=False))


def gradient_starts(
    recurrence: Recurrence, arrays: Stage, maps: jax.Array, d_final: jax.Array | None, shape: Shape, backend: Backend
) -> jax.Array:
    """The gradient of the state that leaves each part."""
    remembered, _ = _remembered(arrays.table, limits_of_parts(shape, arrays.table.shape[2]), reverse=True)
    return _chain(maps, _final_states(recurrence, arrays, Spans(remembered), shape, backend), d_final, reverse=True)
