"""The convolution's definition: a scan over tokens in float32, which holds the last inputs."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_attn.conv.algebra import Inputs, Options, state_or_zeros
from pallas_attn.conv.ragged import in_slots
from pallas_attn.core.arrays import keep
from pallas_attn.core.collectives import varying_like
from pallas_attn.core.sequences import Sequences


class _Carry(NamedTuple):
    held: jax.Array  # the inputs before this token
    final: jax.Array  # the inputs up to the last real token
    last_id: jax.Array  # that token's id, or 0 if there was none


def _output(window: jax.Array, inputs: Inputs, options: Options) -> jax.Array:
    summed = (window * inputs.weight).sum(0) + inputs.bias
    return jax.nn.silu(summed) if options.silu else summed


def run(
    inputs: Inputs, state: jax.Array | None, segment_ids: jax.Array | None, options: Options
) -> tuple[jax.Array, jax.Array]:
    def step(carry: _Carry, token: tuple[jax.Array, jax.Array]) -> tuple[_Carry, jax.Array]:
        x, this_id = token
        is_real = this_id != 0
        has_begun = carry.last_id != 0
        starts_document = is_real & has_begun & (this_id != carry.last_id)
        window = jnp.concatenate([keep(~starts_document, carry.held), keep(is_real, x)[None]])
        carry = _Carry(
            held=jnp.where(is_real | has_begun, window[1:], carry.held),
            final=jnp.where(is_real, window[1:], carry.final),
            last_id=jnp.where(is_real, this_id, carry.last_id),
        )
        return carry, keep(is_real, _output(window, inputs, options))

    def row(x: jax.Array, state: jax.Array, ids: jax.Array) -> tuple[jax.Array, jax.Array]:
        start = varying_like(_Carry(state, state, jnp.zeros_like(ids[0])), x)
        end, y = lax.scan(step, start, (x, ids))
        return y, end.final

    ids = jnp.ones(inputs.x.shape[:2], jnp.int32) if segment_ids is None else segment_ids
    initial = state_or_zeros(inputs, state).astype(jnp.float32)
    y, final = jax.vmap(row)(inputs.x.astype(jnp.float32), initial, ids)
    return y.astype(inputs.x.dtype), final.astype(inputs.x.dtype)


def run_ragged(
    inputs: Inputs, pool: jax.Array | None, sequences: Sequences, options: Options
) -> tuple[jax.Array, jax.Array | None]:
    def step(states: jax.Array, token: tuple[jax.Array, jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        x, number, is_real = token
        window = keep(is_real, jnp.concatenate([states[number], x[None]]))
        states = states.at[number].set(jnp.where(is_real, window[1:], states[number]))
        return states, keep(is_real, _output(window, inputs, options))

    def convolve(initial: jax.Array | None) -> tuple[jax.Array, jax.Array | None]:
        x = inputs.x[0].astype(jnp.float32)
        states = jnp.zeros((len(sequences.lengths), len(inputs.weight) - 1, x.shape[1]), jnp.float32)
        states = varying_like(states if initial is None else initial.astype(jnp.float32), x)
        final, y = lax.scan(step, states, (x, sequences.numbers, sequences.is_real))
        return y[None].astype(inputs.x.dtype), None if initial is None else final.astype(initial.dtype)

    return in_slots(convolve, pool, sequences)
