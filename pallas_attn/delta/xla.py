"""The chunked gated delta rule in plain JAX: all inverses at once, then a scan over chunks."""

import functools

import jax
import jax.numpy as jnp

from pallas_attn.common.arrays import chunked, keep, unchunked
from pallas_attn.common.gates import Decay
from pallas_attn.common.matmul import matmul_for
from pallas_attn.common.scans import firsts, scan_chunks
from pallas_attn.common.segments import CHUNK, Documents
from pallas_attn.delta import chunk as algebra
from pallas_attn.delta.chunk import Inputs, Options, Solved


def _one_head(options: Options, inputs: Inputs, documents: Documents) -> tuple[jax.Array, jax.Array]:
    dot = matmul_for(options.backend, inputs.v.dtype)
    q, k, v, g, beta = (chunked(keep(documents.real, x), CHUNK) for x in inputs[:5])
    if options.l2norm:
        q, k = algebra.l2norm(q), algebra.l2norm(k)
    decay = jax.vmap(Decay.of_sums)(jnp.cumsum(g, 1), None if documents.begin is None else firsts(documents.begin))
    solve = functools.partial(algebra.solve, scale=options.scale, dot=dot, inverse_dot=dot)
    solved = jax.vmap(jax.checkpoint(solve))(q, k, beta, decay)

    def step(state: jax.Array, chunk: tuple[Solved, jax.Array, jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        out, state = algebra.advance(dot, *chunk, state, options.scale)
        return state, out.astype(v.dtype)

    out, states = scan_chunks(step, inputs.states, (solved, q, k, v), documents.bounds)
    return keep(documents.real, unchunked(out, len(inputs.v))), states


def run(inputs: Inputs, documents: Documents, options: Options) -> tuple[jax.Array, jax.Array]:
    group = inputs.v.shape[2] // inputs.k.shape[2]
    # Widened first, so that a group's gradients are summed in float32.
    q, k = (jnp.repeat(x.astype(jnp.float32), group, 2) for x in (inputs.q, inputs.k))
    one_row = jax.vmap(functools.partial(_one_head, options), in_axes=(1, None), out_axes=1)
    return jax.vmap(one_row)(inputs._replace(q=q, k=k), documents)
