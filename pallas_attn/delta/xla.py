"""The chunked gated delta rule in plain JAX: all inverses at once, then a scan over chunks."""

import functools

import jax
import jax.numpy as jnp

from pallas_attn.chunked import steps
from pallas_attn.chunked.decay import Decay
from pallas_attn.chunked.packing import CHUNK, Documents, starts_in_chunk
from pallas_attn.chunked.recurrence import in_chunks
from pallas_attn.chunked.scans import scan_chunks
from pallas_attn.chunked.ut_transform import l2norm
from pallas_attn.core.arrays import chunked, keep, unchunked
from pallas_attn.core.matmul import float32_matmul
from pallas_attn.delta import algebra
from pallas_attn.delta.algebra import Inputs, Options, Solved


def _one_head(options: Options, states: jax.Array, tokens: Inputs, documents: Documents) -> tuple[jax.Array, jax.Array]:
    dot = float32_matmul(options.backend, tokens.v.dtype)
    chunks: Inputs = jax.tree.map(lambda x: chunked(keep(documents.real, x), CHUNK), tokens)
    if options.l2norm:
        chunks = chunks._replace(q=l2norm(chunks.q), k=l2norm(chunks.k))
    first = None if documents.begin is None else starts_in_chunk(documents.begin)
    decay = jax.vmap(Decay.of)(chunks.g, first)

    def solve(q: jax.Array, k: jax.Array, beta: jax.Array, decay: Decay) -> Solved:
        solved = algebra.solve_scores(dot, dot(q, k.T), beta, decay, None, options.scale)
        return solved._replace(inverse=algebra.solve_inverse(dot, dot, dot(k, k.T), beta, decay, None))

    solved = jax.vmap(jax.checkpoint(solve))(chunks.q, chunks.k, chunks.beta, decay)

    def step(state: jax.Array, item: tuple[Solved, Inputs]) -> tuple[jax.Array, jax.Array]:
        solved, chunk = item
        (state,), out, _ = steps.forward(dot, solved.step((chunk.q,), (chunk.k,)), chunk.v.T, (state,))
        assert out is not None
        return state, out.T.astype(chunk.v.dtype)

    out, states = scan_chunks(step, states.mT, (solved, chunks), documents.bounds)
    return keep(documents.real, unchunked(out, len(tokens.v))), states.mT


def _run_chunks(inputs: Inputs, documents: Documents, options: Options) -> tuple[jax.Array, jax.Array]:
    group = inputs.v.shape[2] // inputs.k.shape[2]
    # Widened first, so that a group's gradients are summed in float32.
    q, k = (jnp.repeat(x.astype(jnp.float32), group, 2) for x in (inputs.q, inputs.k))
    tokens = inputs._replace(q=q, k=k, initial_state=None)
    one_row = jax.vmap(functools.partial(_one_head, options), in_axes=(1, 1, None), out_axes=1)
    return jax.vmap(one_row)(algebra.state_or_zeros(inputs, options), tokens, documents)


def run(inputs: Inputs, segment_ids: jax.Array | None, options: Options) -> tuple[jax.Array, jax.Array]:
    return in_chunks(_run_chunks, inputs, segment_ids, options)
