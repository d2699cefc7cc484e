"""A recurrence whose time axis is split over a mesh axis, inside `shard_map`.

A device's tokens map the state that reaches them, S, to M S + B. Each device finds its own map, the maps are chained
in log2(devices) exchanges, and each device then runs from its true state. Only maps and states travel, so the
traffic does not grow with the length.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_attn.common.arrays import keep, take_along_time
from pallas_attn.common.segments import end_ids, resets


def shifted(tree: Any, axis: Any, by: int = 1) -> Any:
    """What the device `by` places earlier holds, or zeros if there is none."""
    return lax.ppermute(tree, axis, [(source, source + by) for source in range(lax.axis_size(axis) - by)])


def from_owner(is_owner: jax.Array, tree: Any, axis: Any) -> Any:
    """On every device, the entries of the one that owns each. `is_owner` spans the leading axes."""
    return lax.psum(jax.tree.map(lambda array: keep(is_owner, array, 0), tree), axis)


def gathered(array: jax.Array, axis: Any) -> jax.Array:
    """Each device's [batch, n] array, joined in order on the second axis, and typed as the same on all of them."""
    is_own = jnp.arange(lax.axis_size(axis), dtype=jnp.int32) == lax.axis_index(axis)
    return lax.collapse(lax.psum(jnp.where(is_own[None, :, None], array[:, None], 0), axis), 1)


class _Parts(NamedTuple):
    """[batch, devices]: where each device's tokens stand among a row's documents."""

    is_real: jax.Array  # False if they are all padding
    continues: jax.Array  # their first document's state comes from an earlier device
    first: jax.Array  # the index of their first document
    last: jax.Array


def _parts(segment_ids: jax.Array, axis: Any) -> _Parts:
    ends = gathered(jnp.stack(end_ids(segment_ids), 1), axis)
    inner = gathered(resets(segment_ids).sum(1, keepdims=True, dtype=jnp.int32), axis)
    is_real, begins = ends[:, ::2] != 0, resets(ends)[:, ::2]
    last = jnp.cumsum(begins.astype(jnp.int32) + inner, 1)
    is_first_real = is_real & (jnp.cumsum(is_real, 1, dtype=jnp.int32) == 1)
    return _Parts(is_real, ~(begins | is_first_real), last - inner, last)


def _arriving(apply: Callable[[Any, Any], Any], matrix: Any, offset: Any, axis: Any) -> Any:
    """The state that reaches this device: the B of all earlier maps chained."""
    for level in range((lax.axis_size(axis) - 1).bit_length()):
        earlier_matrix, earlier_offset = shifted((matrix, offset), axis, 2**level)
        offset = jax.tree.map(lambda earlier, own, m=matrix: apply(m, earlier) + own, earlier_offset, offset)
        matrix = apply(matrix, earlier_matrix)
    return shifted(offset, axis)


def over_devices(
    run: Callable[[Any], tuple[jax.Array, Any]],
    matrix: jax.Array,
    apply: Callable[[jax.Array, jax.Array], jax.Array],
    states: Any,
    segment_ids: jax.Array | None,
    max_segments: int | None,
    axis: Any,
) -> tuple[jax.Array, Any]:
    """This device's outputs and the whole row's final states, which like `states` are [batch, documents, ...].

    Args:
      run: the recurrence on this device's tokens, from some states to (out, final states).
      matrix: this device's M, [batch, 1, ...]. It is 0 if a document begins among its tokens.
      apply: M S, and the product of two Ms.
    """
    ids = jnp.ones((len(matrix), 1), jnp.int32) if segment_ids is None else segment_ids
    parts, device = _parts(ids, axis), lax.axis_index(axis)
    _, continues, first, last = (lax.dynamic_slice_in_dim(field, device, 1, axis=1) for field in parts)
    slots = jnp.arange(max_segments or 1, dtype=jnp.int32)[None]

    def take(tree: Any, documents: jax.Array) -> Any:
        return jax.tree.map(lambda array: take_along_time(array, documents), tree)

    is_carried = continues & (slots == 0)
    has_own_state = ~is_carried & (first + slots < slots.size)
    fresh = jax.tree.map(lambda state: keep(has_own_state, state), take(states, first + slots))
    arriving = _arriving(apply, keep(continues, matrix), take(run(fresh)[1], last - first), axis)
    out, finals = run(jax.tree.map(lambda own, carried: own + keep(is_carried, carried), fresh, arriving))

    holds = parts.is_real[:, None]  # [batch, documents, devices]
    if max_segments is not None:
        holds &= (parts.first[:, None] <= slots[..., None]) & (slots[..., None] <= parts.last[:, None])
        out = keep((ids == 0) | (first + jnp.cumsum(resets(ids), 1, dtype=jnp.int32) < max_segments), out, jnp.nan)
    # The first device answers for a document with no token, whose state comes back as it was.
    owner = jnp.where(holds, jnp.arange(holds.shape[2], dtype=jnp.int32)[None, None], 0).max(2)
    finals = jax.tree.map(
        lambda new, old: keep(holds.any(2), new) + keep(~holds.any(2), old), take(finals, slots - first), states
    )
    return out, from_owner(owner == device, finals, axis)
