"""Chunked linear attention in plain JAX: a scan over chunks."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from pallas_attn.chunked.decay import Decay
from pallas_attn.chunked.packing import CHUNK, Documents, starts_in_chunk
from pallas_attn.chunked.recurrence import in_chunks
from pallas_attn.chunked.scans import scan_chunks
from pallas_attn.core.arrays import chunked, keep, unchunked
from pallas_attn.core.matmul import Matmul, float32_matmul
from pallas_attn.linear import algebra
from pallas_attn.linear.algebra import Inputs, Options, State, Weights
from pallas_attn.linear.heads import over_heads


class _Chunk(NamedTuple):
    q: jax.Array  # [tokens, group, K]
    k: jax.Array
    v: jax.Array
    g: jax.Array
    first: jax.Array | None


def _outputs(dot: Matmul, weights: Weights, queries: jax.Array, own: _Chunk | None, state: State) -> jax.Array:
    """The outputs of a group of query heads. A non-causal call has no `own` chunk, and reads only the state."""

    def of_head(q: jax.Array) -> jax.Array:
        assert state.kv is not None
        out = algebra.read_state(dot, weights, q, state.kv.T).T
        divisor = None if state.k_sum is None else algebra.read_k_sum(weights, q, state.k_sum)
        if own is not None:
            scores = algebra.scores(dot, weights, q, own.k)
            # O = scale * decay_from_start * Q S + P V
            out += dot(scores, own.v)
            divisor = None if divisor is None else divisor + scores.sum(1)
        return out if divisor is None else algebra.normalized(out, divisor)

    return jax.vmap(of_head, in_axes=1, out_axes=1)(queries)


def _next_state(dot: Matmul, weights: Weights, k: jax.Array, v: jax.Array, state: State) -> State:
    assert state.kv is not None
    k_sum = None if state.k_sum is None else algebra.update_k_sum(weights, k, state.k_sum)
    return State(algebra.update_state(dot, weights, k, v.T, state.kv.T).T, k_sum)


def _one_state(options: Options, states: State, tokens: Inputs, documents: Documents) -> tuple[jax.Array, State]:
    """The recurrence of one state. q is [time, group, K], with all the query heads that read that state."""
    # The normalised gradient is a small difference of large terms, which one TF32 product cannot hold.
    dot = float32_matmul(options.backend, tokens.v.dtype, precise=options.normalize)
    time = len(tokens.k)
    q, k, v = (keep(documents.real, x.astype(jnp.float32)) for x in (tokens.q, tokens.k, tokens.v))
    if options.elu:
        q, k = (keep(documents.real, algebra.elu_plus_one(x)) for x in (q, k))
    if not options.causal:
        scales = jnp.full(len(q), options.scale, jnp.float32)
        weights = Weights(scales, pair=jnp.float32(0), key=None, decay_chunk=jnp.float32(1))
        state = _next_state(dot, weights, k, v, jax.tree.map(lambda x: x[0], states))
        return _outputs(dot, weights, q, None, state), jax.tree.map(lambda x: x[None], state)

    def step(state: State, chunk: _Chunk) -> tuple[State, jax.Array]:
        decay = Decay.of(chunk.g, chunk.first, summed=chunk.g if tokens.g is None else None)  # without a gate, G is 0
        weights = Weights(
            options.scale * decay.decay_from_start, options.scale * decay.between, decay.decay_to_end, decay.decay_chunk
        )
        return _next_state(dot, weights, chunk.k, chunk.v, state), _outputs(dot, weights, chunk.q, chunk, state)

    size = min(CHUNK, time)
    g = jnp.zeros(time, jnp.float32) if tokens.g is None else tokens.g
    first = None if documents.begin is None else starts_in_chunk(documents.begin, size)
    chunks = _Chunk(chunked(q, size), chunked(k, size), chunked(v, size), chunked(g, size), first)
    out, states = scan_chunks(step, states, chunks, documents.bounds)
    return keep(documents.real, unchunked(out, time)), states


def _run_chunks(inputs: Inputs, documents: Documents, options: Options) -> tuple[jax.Array, State]:
    return over_heads(
        functools.partial(_one_state, options), algebra.state_or_zeros(inputs, options), inputs, documents
    )


def run(inputs: Inputs, segment_ids: jax.Array | None, options: Options) -> tuple[jax.Array, State]:
    return in_chunks(_run_chunks, inputs, segment_ids, options)
