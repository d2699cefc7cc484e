"""The kernel for draft tokens, whose outputs take one matrix product with the state.

Taking each token through the state costs more than reading the state does. But the outputs depend on S only through
`X S`, where X stacks all the queries and keys. That has 16 rows, and follows the same rule:

    X S = exp(g) X S + (X k) v_new^T,    v_new = beta (v - k^T S),    out = scale q^T S

Only the committed tokens then go through the state itself, in exact float32.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from pallas_attn.core.arrays import indices
from pallas_attn.core.matmul import kernel_matmul
from pallas_attn.delta.algebra import L2NORM_EPSILON
from pallas_attn.delta_step.algebra import MOST_TOKENS, Options, decayed
from pallas_attn.delta_step.triton import replay
from pallas_attn.delta_step.triton.program import Config, Operands, Program, Results
from pallas_attn.gpu.refs import Ref, block
from pallas_attn.gpu.triton.idioms import count, inside, load, store

_STACKED = 2 * MOST_TOKENS  # token t's query is row t of X, and its key is row MOST_TOKENS + t


def _load_stacked(program: Program) -> jax.Array:
    row = lax.iota(jnp.int32, _STACKED)[:, None]
    number = lax.rem(row, MOST_TOKENS)
    mask = (number < program.time) & program.real_rows[None]

    def twice(x: Ref) -> jax.Array:
        return load(x.at[program.row, number, program.key_head, count(program.rows)[None]], mask=mask, other=0)

    return jnp.where(row < MOST_TOKENS, twice(program.tokens.q), twice(program.tokens.k))


def _in_bfloat16(x: jax.Array) -> list[jax.Array]:
    """Parts whose sum has 16 bits of x."""
    if x.dtype == jnp.bfloat16:
        return [x]
    high = x.astype(jnp.bfloat16)
    return [high, (x.astype(jnp.float32) - high.astype(jnp.float32)).astype(jnp.bfloat16)]


def _outputs(options: Options, program: Program) -> jax.Array:
    """[_STACKED, width], whose first rows are the tokens'."""
    state = program.load_state()
    stacked = _load_stacked(program)
    tokens = [program.load_token(number) for number in range(program.time)]
    # R^T = S^T X^T, transposed so that the warps share out the state's columns
    dot = kernel_matmul(options.backend, jnp.bfloat16)
    terms = [dot(left.T, right.T) for left in _in_bfloat16(state) for right in _in_bfloat16(stacked)]
    reads = functools.reduce(jnp.add, terms)
    # P = X X^T
    products = kernel_matmul(options.backend, stacked.dtype)(stacked, stacked.T)
    row, other_row = indices(_STACKED, _STACKED)
    if options.l2norm:  # after the products, which then see the tokens unrounded
        squares = jnp.where(row == other_row, products, 0.0)
        factors = lax.rsqrt(jnp.sum(squares, 0) + L2NORM_EPSILON)
        reads *= factors[None]
        products *= lax.rsqrt(jnp.sum(squares, 1) + L2NORM_EPSILON)[:, None] * factors[None]

    _, column = indices(*reads.shape)
    out = jnp.zeros_like(reads)
    for number, token in enumerate(tokens):
        key = MOST_TOKENS + number
        reads = decayed(reads, token.g)
        v_new = token.beta * (token.v.astype(jnp.float32) - jnp.sum(jnp.where(column == key, reads, 0.0), 1))
        # R^T += v_new (X k)^T
        reads += v_new[:, None] * jnp.sum(jnp.where(row == key, products, 0.0), 0)[None]
        out = jnp.where(column == number, reads, out)
    return options.scale * out.T


def kernel(options: Options, config: Config, operands: Operands, results: Results) -> None:
    program = Program(config, operands, results)
    numbers = block(program.zero, _STACKED)
    mask = inside(numbers, program.time)[:, None] & program.real_columns[None]
    out = program.finished(_outputs(options, program))
    store(results.out.at[program.row, numbers, program.head, program.columns], out, mask=mask)
    # This loads the tile again, from L2, so that no registers have to hold it in the meantime.
    replay.commit_tokens(options, program)
