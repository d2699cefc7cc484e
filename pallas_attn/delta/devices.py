"""The delta rule with time split over a mesh axis."""

import dataclasses
import functools

import jax
import jax.numpy as jnp

from pallas_attn.chunked import devices
from pallas_attn.chunked.packing import resets
from pallas_attn.chunked.recurrence import Run
from pallas_attn.core.arrays import keep
from pallas_attn.core.collectives import SequenceAxis, varying_like
from pallas_attn.delta.algebra import Inputs, Options, state_or_zeros


def over_devices(
    run: Run[Inputs, Options, jax.Array | None],
    inputs: Inputs,
    segment_ids: jax.Array | None,
    options: Options,
    axis: SequenceAxis,
) -> tuple[jax.Array, jax.Array | None]:
    """A device's tokens change the state as S -> M S + B. Run from S = I with values of 0, they end in M."""
    batch, time, heads, _ = inputs.v.shape
    key_dim = inputs.k.shape[3]
    identity = jnp.broadcast_to(jnp.eye(key_dim, dtype=jnp.float32), (batch, 1, heads, key_dim, key_dim))
    no_values = inputs._replace(v=jnp.zeros((batch, time, heads, key_dim), inputs.v.dtype), initial_state=identity)
    # M is not used where a document begins. Such a row runs as padding, so that its documents stay apart in reverse.
    ids = None if segment_ids is None else keep(~resets(segment_ids).any(1), segment_ids, 0)
    _, matrix = run(varying_like(no_values, inputs), ids, dataclasses.replace(options, max_segments=None))
    assert matrix is not None

    def run_from(state: jax.Array | None) -> tuple[jax.Array, jax.Array | None]:
        return run(inputs._replace(initial_state=state), segment_ids, options)

    apply = functools.partial(jnp.matmul, precision="highest")
    states = state_or_zeros(inputs, options)
    return devices.over_devices(run_from, matrix, apply, states, segment_ids, options.max_segments, axis)
