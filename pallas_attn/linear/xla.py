"""Chunked linear attention in plain JAX: a scan over chunks."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from pallas_attn.common.arrays import chunked, keep, reciprocal, unchunked
from pallas_attn.common.gates import Decay
from pallas_attn.common.matmul import Matmul, matmul_for
from pallas_attn.common.scans import firsts, scan_chunks
from pallas_attn.common.segments import CHUNK, Documents
from pallas_attn.linear import chunk as algebra
from pallas_attn.linear.chunk import Inputs, Options, Weights


def _output(dot: Matmul, weights: Weights, q: jax.Array, chunk: Any, state: Any) -> jax.Array:
    """One query head's output, from the state and from its own chunk's keys and values, if it has any."""
    kv, k_sum = state
    out = algebra.read(dot, weights, q, kv)
    divisor = None if k_sum is None else algebra.read_sums(weights, q, k_sum)
    if chunk is not None:
        scores = algebra.scores(dot, weights, q, chunk[0])
        out, divisor = out + dot(scores, chunk[1]), None if divisor is None else divisor + scores.sum(1)
    return out if divisor is None else out * reciprocal(divisor)[:, None]


def _written(dot: Matmul, weights: Weights, k: jax.Array, v: jax.Array, state: Any) -> Any:
    kv, k_sum = state
    return algebra.write(dot, weights, k, v, kv), None if k_sum is None else algebra.write_sums(weights, k, k_sum)


def _one_key_head(options: Options, inputs: Inputs, documents: Documents) -> tuple[jax.Array, Any]:
    """q is [time, group, K] here."""
    # The normalised gradient is a small difference of large terms, which one TF32 product cannot hold.
    dot = matmul_for(options.backend, inputs.v.dtype, wide=options.normalize)
    time, outputs = len(inputs.k), jax.vmap(functools.partial(_output, dot), (None, 1, None, None), 1)
    q, k, v = (keep(documents.real, x.astype(jnp.float32)) for x in inputs[:3])
    if options.elu:
        q, k = (keep(documents.real, algebra.elu_plus_one(x)) for x in (q, k))
    if not options.causal:
        weights = Weights(
            jnp.full(len(q), options.scale, jnp.float32), jnp.float32(0), jnp.ones(time, jnp.float32), jnp.float32(1)
        )
        state = _written(dot, weights, k, v, jax.tree.map(lambda x: x[0], inputs[4:]))
        return outputs(weights, q, None, state), jax.tree.map(lambda x: x[None], state)

    def step(state: Any, chunk: Any) -> tuple[Any, jax.Array]:
        q, k, v, g, first = chunk
        decay = Decay.of_sums(jnp.cumsum(g), first)
        weights = Weights(options.scale * decay.from_start, options.scale * decay.between, decay.to_end, decay.across)
        return _written(dot, weights, k, v, state), outputs(weights, q, (k, v), state)

    size, g = min(CHUNK, time), jnp.zeros(time, jnp.float32) if inputs.g is None else inputs.g
    first = None if documents.begin is None else firsts(documents.begin, size)
    out, states = scan_chunks(step, inputs[4:], (*(chunked(x, size) for x in (q, k, v, g)), first), documents.bounds)
    return keep(documents.real, unchunked(out, time)), states


def run(inputs: Inputs, documents: Documents, options: Options) -> tuple[jax.Array, Any]:
    grouped = inputs._replace(q=chunked(inputs.q, inputs.q.shape[2] // inputs.k.shape[2], axis=2))
    one_row = jax.vmap(functools.partial(_one_key_head, options), in_axes=(1, None), out_axes=1)
    out, states = jax.vmap(one_row)(grouped, documents)
    return jax.lax.collapse(out, 2, 4).astype(inputs.v.dtype), states
