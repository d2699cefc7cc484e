"""What one program of the step's kernels reads and writes: some columns of one head's state, and their tokens."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_attn.chunked.gates import has_channel_gate
from pallas_attn.core.arrays import ceil_div, keep, unravel
from pallas_attn.delta_step.algebra import Pool, Tokens, is_valid_count
from pallas_attn.gpu.refs import Ref, block
from pallas_attn.gpu.triton.idioms import inside, load, load_rows, store


class Operands(NamedTuple):
    pool: Pool  # first, so that its state is the first leaf
    tokens: Tokens


class Results(NamedTuple):
    state: Ref
    out: Ref


class Config(NamedTuple):
    height: int  # of a program's tile of the state
    width: int


class Program:
    def __init__(self, config: Config, operands: Operands, results: Results) -> None:
        self.pool, self.tokens = operands
        self.results = results
        batch, self.time, heads, value_dim = self.tokens.v.shape
        _, _, key_heads, key_dim = self.tokens.k.shape
        self.row, self.head, part = unravel(pl.program_id(0), batch, heads, ceil_div(value_dim, config.width))
        self.key_head = lax.div(self.head, heads // key_heads)
        self.zero = 0 * self.row  # masked accesses take no Python int, and no static slice past the end
        self.rows = block(self.zero, config.height)
        self.columns = block(part, config.width)
        self.real_rows = inside(self.rows, key_dim)
        self.real_columns = inside(self.columns, value_dim)
        self.slot = self.row if self.pool.slots is None else self.pool.slots[self.row]
        self.commit = None if self.pool.commit is None else self.pool.commit[self.row]
        self._tile = jnp.maximum(self.slot, 0), self.head, self.rows, self.columns
        self._is_in_state = self.real_rows[:, None] & self.real_columns[None] & (self.slot >= 0)

    def load_state(self) -> jax.Array:
        return load(self.pool.state.at[self._tile], mask=self._is_in_state, other=0.0)

    def store_state(self, state: jax.Array, condition: jax.Array | None = None) -> None:
        mask = self._is_in_state if condition is None else self._is_in_state & condition
        store(self.results.state.at[self._tile], state, mask=mask)

    def load_token(self, number: jax.Array | int) -> Tokens:
        tokens = self.tokens
        of_key_head = self.row, self.zero + number, self.key_head
        of_head = self.row, self.zero + number, self.head
        if has_channel_gate(tokens.g):
            g = load_rows(tokens.g.at[*of_head, self.rows], self.real_rows)
        else:
            g = tokens.g[of_head]
        return Tokens(
            q=load_rows(tokens.q.at[*of_key_head, self.rows], self.real_rows),
            k=load_rows(tokens.k.at[*of_key_head, self.rows], self.real_rows),
            v=load_rows(tokens.v.at[*of_head, self.columns], self.real_columns),
            g=g,
            beta=tokens.beta[of_head],
        )

    def finished(self, out: jax.Array) -> jax.Array:
        """In the output's dtype, with NaN for a bad `commit` and 0 for a skipped row."""
        if self.commit is not None:
            out = keep(is_valid_count(self.commit, self.time), out, jnp.nan)
        return keep(self.slot >= 0, out).astype(self.results.out.dtype)
