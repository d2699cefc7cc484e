"""The convolution with time split over a mesh axis: each device passes its last tokens on to the next."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_attn.common.arrays import keep
from pallas_attn.common.sequence import from_owner, gathered, shifted


def over_devices(
    run: Callable[[jax.Array, jax.Array, jax.Array], Any],
    x: jax.Array,
    state: jax.Array,
    ids: jax.Array | None,
    axis: Any,
) -> tuple[jax.Array, jax.Array]:
    """`run(x, state, ids) -> (y, final state)` is the convolution on one device."""
    (batch, time, _), held, device = x.shape, state.shape[1], lax.axis_index(axis)
    if time < held:
        raise ValueError(f"With sequence_axis, each device needs at least taps - 1 = {held} tokens, got {time}")
    ids = jnp.ones((batch, time), jnp.int32) if ids is None else ids
    place = device * time + jnp.arange(time, dtype=jnp.int32)[None]
    firsts = gathered(jnp.where(ids != 0, place, jnp.iinfo(jnp.int32).max).min(1, keepdims=True), axis)
    owner = jnp.where(ids != 0, device, 0).max(1)

    x, ids = (jnp.concatenate([shifted(own[:, time - held :], axis), own], 1) for own in (x, ids))
    # The state meets the first real token that a device holds, which must be the whole row's first.
    y, final = run(x, keep(firsts.min(1) >= device * time - held, state), ids)
    return y[:, held:], from_owner(lax.pmax(owner, axis) == device, final, axis)
