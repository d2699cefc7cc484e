"""The step on Pallas's Triton back end. One program reads some columns of one head's state, and writes them back."""

import functools

import jax
import jax.experimental.pallas.triton as pltriton
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_attn.common.arrays import ceil_div, keep, unravel
from pallas_attn.common.triton import Ref, Schedule, block, inside, launch, load_rows
from pallas_attn.delta.step.token import Options, Tokens, read, tile_of, write


def _kernel(options: Options, inputs: tuple[Ref, Tokens, Ref], results: tuple[Ref, Ref]) -> None:
    (state_ref, tokens, slots), (next_state_ref, out_ref) = inputs, results
    (batch, time, heads, value_dim), (height, width) = out_ref.shape, tile_of(state_ref)
    row, head, part = unravel(pl.program_id(0), batch, heads, ceil_div(value_dim, width))
    key_head, slot = lax.div(head, heads // tokens.k.shape[2]), row if slots is None else slots[row]
    rows, columns = block(0 * row, height), block(part, width)  # Pallas refuses a static slice past the end
    real_rows, real_columns = inside(rows, state_ref.shape[2]), inside(columns, value_dim)
    place, mask = (jnp.maximum(slot, 0), head, rows, columns), real_rows[:, None] & real_columns[None] & (slot >= 0)

    state = pltriton.load(state_ref.at[place], mask=mask, other=0.0)
    for number in range(time):
        index = 0 * row + number  # the interpreter's masked accesses take no Python int
        q, k = (load_rows(ref.at[row, index, key_head, rows], real_rows) for ref in (tokens.q, tokens.k))
        v = load_rows(tokens.v.at[row, index, head, columns], real_columns)
        token = Tokens(q, k, v, tokens.g[row, index, head], tokens.beta[row, index, head])
        state = write(options, state, token)
        if number == time - 1:  # the state leaves while its last read is summed
            pltriton.store(next_state_ref.at[place], state, mask=mask)
        out = keep(slot >= 0, read(options, state, token))
        pltriton.store(out_ref.at[row, index, head, columns], out.astype(v.dtype), mask=real_columns)


def run(tokens: Tokens, state: jax.Array, slots: jax.Array | None, options: Options) -> tuple[jax.Array, jax.Array]:
    batch, _, heads, value_dim = tokens.v.shape
    results = tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in (state, tokens.v))
    kernel, grid = functools.partial(_kernel, options), (batch * heads * ceil_div(value_dim, tile_of(state)[1]),)
    inputs = state, tokens, slots
    state, out = launch(kernel, "delta_step", inputs, results, grid, Schedule(), options.backend, aliases={0: 0})
    return out, state
