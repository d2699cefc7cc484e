"""The chunk recurrence in plain JAX: a scan over chunks."""

import functools
from typing import Any

import jax
from jax import lax

from pallas_attn.common.arrays import chunked, unchunked
from pallas_attn.common.matmul import matmul_for
from pallas_attn.delta.states.chunk import Inputs, Options, write


def _one_head(options: Options, tokens: Any, across: jax.Array, state: jax.Array) -> Any:
    time, dtype = len(tokens[0]), tokens[0].dtype

    @jax.checkpoint
    def advance(state: jax.Array, chunk: Any) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
        k, w, u, to_end, across = chunk
        v_new, written = write(matmul_for(options.backend, dtype), k, w, u, to_end, state)
        return across * state + written, (state.astype(dtype), v_new.astype(dtype))

    final, (states, v_new) = lax.scan(advance, state, (*(chunked(x, options.chunk_size) for x in tokens), across))
    return states, unchunked(v_new, time), final


def run(inputs: Inputs, options: Options) -> tuple[jax.Array, jax.Array, jax.Array]:
    one_row = jax.vmap(functools.partial(_one_head, options), in_axes=(1, 1, 0), out_axes=(1, 1, 0))
    return jax.vmap(one_row)(inputs[:4], inputs.across, inputs.state)
