"""KDA and GLA in plain JAX: all chunks are solved at once, and then a scan carries the state through them."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from pallas_attn.chunked import steps, ut_transform
from pallas_attn.chunked.packing import CHUNK, Documents, over_documents, starts_in_chunk
from pallas_attn.chunked.recurrence import CommonOptions
from pallas_attn.chunked.scans import scan_chunks
from pallas_attn.core.arrays import chunked, keep, power_of_two, unchunked
from pallas_attn.core.collectives import varying_like
from pallas_attn.core.matmul import Matmul, float32_matmul
from pallas_attn.kda import algebra
from pallas_attn.kda.algebra import Inputs, Solved, Tokens
from pallas_attn.kda.levels import decays_of, finite_gates, level_count


def _solve(dot: Matmul, gate_dot: Matmul, scale: float, chunk: Tokens, first: jax.Array | None) -> Solved:
    tokens = chunk._replace(g=finite_gates(chunk.g, first))
    decays = decays_of(gate_dot, tokens.g)

    @jax.checkpoint  # so that the gradient holds one level's operands at a time
    def add_level(pairs: jax.Array, number: jax.Array) -> tuple[jax.Array, None]:
        return algebra.add_level_pairs(dot, tokens, decays, number, pairs), None

    levels = jnp.arange(level_count(len(tokens.k)), dtype=jnp.int32)
    pairs, _ = lax.scan(add_level, algebra.own_pairs(tokens), levels)
    invert = functools.partial(ut_transform.invert_unit_lower, dot=dot)
    inverse = None if tokens.beta is None else algebra.inverse(dot, invert, pairs, tokens.beta)
    return Solved(algebra.decayed(dot, tokens, decays, scale), inverse, algebra.scores(dot, pairs, tokens.beta, scale))


def _one_head(
    options: CommonOptions, l2norm: bool, precise: bool, states: jax.Array, tokens: Inputs, documents: Documents
) -> tuple[jax.Array, jax.Array]:
    dot = float32_matmul(options.backend, tokens.v.dtype, precise=precise)
    gate_dot = float32_matmul(options.backend, tokens.v.dtype, precise=True)
    time = tokens.v.shape[0]
    size = CHUNK if jax.export.is_symbolic_dim(time) else min(CHUNK, power_of_two(time, least=2))
    chunks: Inputs = jax.tree.map(lambda x: chunked(keep(documents.real, x), size), tokens)
    q, k = (ut_transform.l2norm(x) if l2norm else x for x in (chunks.q, chunks.k))
    first = None if documents.begin is None else starts_in_chunk(documents.begin, size)
    solve = jax.checkpoint(functools.partial(_solve, dot, gate_dot, options.scale))
    solved = jax.vmap(solve)(Tokens(q, k, chunks.g, chunks.beta), first)

    def step(state: jax.Array, item: tuple[Solved, jax.Array]) -> tuple[jax.Array, jax.Array]:
        solved, v = item
        operands = algebra.step([solved.decayed], solved.inverse, solved.scores)
        (state,), out, _ = steps.forward(dot, operands, v.T, (state,))
        assert out is not None
        return state, out.T if precise else out.T.astype(v.dtype)

    out, states = scan_chunks(step, states.mT, (solved, chunks.v), documents.bounds)
    return keep(documents.real, unchunked(out, time)), states.mT


def run(
    inputs: Inputs, segment_ids: jax.Array | None, options: CommonOptions, *, l2norm: bool, precise: bool = False
) -> tuple[jax.Array, jax.Array]:
    """q and k may be float32 beside a 16-bit v, whose dtype sets the precision of the products and of the output.

    With `precise`, the products keep at least 16 bits of each operand, and the output is float32.
    """
    heads = inputs.heads
    states = inputs.initial_state
    if states is None:
        shape = inputs.v.shape[0], options.max_segments or 1, heads, inputs.k.shape[3], inputs.v.shape[3]
        states = varying_like(jnp.zeros(shape, jnp.float32), inputs)
    one_head = functools.partial(_one_head, options, l2norm, precise)
    one_row = jax.vmap(one_head, in_axes=(1, 1, None), out_axes=1)

    def run_chunks(tokens: Inputs, documents: Documents) -> tuple[jax.Array, jax.Array]:
        # q and k are widened before they are repeated, so that a group's gradients are summed in float32.
        tokens = tokens._replace(q=tokens.q.astype(jnp.float32), k=tokens.k.astype(jnp.float32))
        tokens = jax.tree.map(lambda x: jnp.repeat(x, heads // x.shape[2], 2), tokens)
        return jax.vmap(one_row)(states, tokens, documents)

    return over_documents(run_chunks, inputs._replace(initial_state=None), segment_ids, options.max_segments)
