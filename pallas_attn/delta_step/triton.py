"""The decoding step on Triton. Each program holds some columns of one head's state, and updates them in place.

The rule is that of Gated DeltaNet (Yang, Kautz and Hatamizadeh, arXiv:2412.06464), token by token:

    S = exp(g) S        v_new = v - k^T S        S += beta k v_new^T        out = scale q^T S

The columns of S are independent, so programs share nothing. A step's speed is bound by reading the state from memory
and writing it back. The kernel has three forms:

    delta_step          takes each token through the state, in exact float32
    delta_step_replay   does that for the committed tokens only, and computes no output
    delta_step_verify   computes the outputs of draft tokens from one matrix product, and then replays

A draft mostly writes no state, and taking each of its tokens through the state would cost more than reading the state
does. But the outputs depend on S only through R = X S, where X stacks all the queries and keys in 16 rows. Multiplying
the rule by X shows that R follows it too, and k^T S and q^T S are rows of R:

    R = exp(g) R        v_new = v - k^T S        R += beta (X k) v_new^T        out = scale q^T S
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_attn.chunked.gates import has_channel_gate
from pallas_attn.chunked.ut_transform import L2NORM_EPSILON
from pallas_attn.core.arrays import ceil_div, indices, keep, power_of_two, shape_of, unravel
from pallas_attn.core.autodiff import DECODING_STEP, splittable, without_gradient
from pallas_attn.core.matmul import kernel_matmul
from pallas_attn.delta_step.algebra import MOST_TOKENS, Options, Pool, Tokens, decayed, is_valid_count, read, write
from pallas_attn.gpu.refs import Ref, block
from pallas_attn.gpu.triton.idioms import count, inside, load, load_rows, store
from pallas_attn.gpu.triton.launch import TritonConfig, launch

_STATE_VALUES_PER_WARP = 32 * 64  # each thread holds 64 in registers
_STACKED = 2 * MOST_TOKENS  # token t's query is row t of X, and its key is row MOST_TOKENS + t


class _Results(NamedTuple):
    state: Ref  # the same memory as the pool's
    out: Ref  # None for a replay


class _Program:
    """One program's loads and stores. Its tile of the state is `height` by `width`, and masked at the state's edges."""

    def __init__(self, pool: Pool, tokens: Tokens, results: _Results, height: int, width: int) -> None:
        self.pool = pool
        self.tokens = tokens
        self.results = results
        batch, self.time, heads, value_dim = self.tokens.v.shape
        _, _, key_heads, key_dim = self.tokens.k.shape
        self.row, self.head, part = unravel(pl.program_id(0), batch, heads, ceil_div(value_dim, width))
        self.key_head = lax.div(self.head, heads // key_heads)
        self.zero = 0 * self.row  # traced, as a masked access takes no Python int and no static slice past the end
        self.rows = block(self.zero, height)
        self.columns = block(part, width)
        self.real_rows = inside(self.rows, key_dim)
        self.real_columns = inside(self.columns, value_dim)
        self.slot = self.row if self.pool.slots is None else self.pool.slots[self.row]
        self.commit = None if self.pool.commit is None else self.pool.commit[self.row]
        self._tile = jnp.maximum(self.slot, 0), self.head, self.rows, self.columns
        self._is_in_state = self.real_rows[:, None] & self.real_columns[None] & (self.slot >= 0)

    def load_state(self) -> jax.Array:
        return load(self.pool.state.at[self._tile], mask=self._is_in_state)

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

    def masked_output(self, out: jax.Array) -> jax.Array:
        """The output in its dtype, with NaN for a bad `commit` and 0 for a skipped row."""
        if self.commit is not None:
            out = keep(is_valid_count(self.commit, self.time), out, jnp.nan)
        return keep(self.slot >= 0, out).astype(self.results.out.dtype)


# Decoding, and replaying accepted tokens


def _decode(options: Options, program: _Program) -> None:
    # All loads come first, so that their latencies overlap. The compiler cannot move a load above a store.
    state = program.load_state()
    tokens = [program.load_token(number) for number in range(program.time)]
    for number, token in enumerate(tokens):
        state = write(options, state, token)
        # The store comes before the output's sum, so that the two overlap.
        if program.commit is not None:
            program.store_state(state, program.commit == number + 1)
        elif number + 1 == program.time:
            program.store_state(state)
        out = program.results.out.at[program.row, program.zero + number, program.head, program.columns]
        store(out, program.masked_output(read(options, state, token)), mask=program.real_columns)


def _replay(options: Options, program: _Program) -> None:
    """Takes the committed tokens through the state. A row that commits none neither reads nor writes its state."""
    commit = program.commit
    assert commit is not None

    def one_token(number: jax.Array, state: jax.Array) -> jax.Array:
        return write(options, state, program.load_token(number))

    @pl.when((commit > 0) & (commit <= program.time))
    def _() -> None:
        program.store_state(lax.fori_loop(0, commit, one_token, program.load_state()))


# Verifying draft tokens


def _load_stacked(program: _Program) -> jax.Array:
    """X, with zeros in the rows of tokens that the call does not have."""
    row = lax.iota(jnp.int32, _STACKED)[:, None]
    number = lax.rem(row, MOST_TOKENS)
    mask = (number < program.time) & program.real_rows[None]

    def twice(x: Ref) -> jax.Array:
        return load(x.at[program.row, number, program.key_head, count(program.rows)[None]], mask=mask)

    return jnp.where(row < MOST_TOKENS, twice(program.tokens.q), twice(program.tokens.k))


def _bfloat16_parts(x: jax.Array) -> list[jax.Array]:
    """x itself if it is bfloat16, and else a high and a low part, whose sum has 16 bits of x."""
    if x.dtype == jnp.bfloat16:
        return [x]
    high = x.astype(jnp.bfloat16)
    return [high, (x.astype(jnp.float32) - high.astype(jnp.float32)).astype(jnp.bfloat16)]


def _draft_outputs(options: Options, program: _Program) -> jax.Array:
    """[_STACKED, width], with token t's output in row t."""
    state = program.load_state()
    stacked = _load_stacked(program)
    tokens = [program.load_token(number) for number in range(program.time)]
    # R^T = S^T X^T, transposed so that the warps share out the state's columns
    dot = kernel_matmul(options.backend, jnp.bfloat16)
    terms = [dot(left.T, right.T) for left in _bfloat16_parts(state) for right in _bfloat16_parts(stacked)]
    reads = functools.reduce(jnp.add, terms)
    # X X^T, whose columns include X k for every key
    products = kernel_matmul(options.backend, stacked.dtype)(stacked, stacked.T)
    row, other_row = indices(_STACKED, _STACKED)
    if options.l2norm:  # applied after the products, so that normalised tokens are never rounded to 16 bits
        squares = jnp.where(row == other_row, products, 0.0)
        factors = lax.rsqrt(jnp.sum(squares, 0) + L2NORM_EPSILON)
        reads *= factors[None]
        products *= lax.rsqrt(jnp.sum(squares, 1) + L2NORM_EPSILON)[:, None] * factors[None]

    _, column = indices(*reads.shape)
    out = jnp.zeros_like(reads)
    for number, token in enumerate(tokens):
        key = MOST_TOKENS + number
        reads = decayed(reads, token.g)
        v_new = token.v.astype(jnp.float32)
        if options.corrects:
            v_new -= jnp.sum(jnp.where(column == key, reads, 0.0), 1)
        # R^T += beta v_new (X k)^T
        reads += (token.beta * v_new)[:, None] * jnp.sum(jnp.where(row == key, products, 0.0), 0)[None]
        out = jnp.where(column == number, reads, out)
    return options.scale * out.T


def _verify(options: Options, program: _Program) -> None:
    numbers = block(program.zero, _STACKED)
    mask = inside(numbers, program.time)[:, None] & program.real_columns[None]
    out = program.masked_output(_draft_outputs(options, program))
    store(program.results.out.at[program.row, numbers, program.head, program.columns], out, mask=mask)
    # This loads the tile again, from L2, so that no registers have to hold it in the meantime.
    _replay(options, program)


# The launch


def _launch(pool: Pool, tokens: Tokens, options: Options) -> _Results:
    batch, time, heads, value_dim = tokens.v.shape
    key_dim = tokens.k.shape[3]
    # `_verify` keeps 16 bits of the state, which only a 16-bit output hides. It also needs one decay for all of S.
    can_verify = tokens.v.dtype.itemsize == 2 and not has_channel_gate(tokens.g)
    if not options.needs_output:
        name, body, warps = "delta_step_replay", _replay, 4
    elif pool.commit is not None and time > 1 and can_verify:
        name, body, warps = "delta_step_verify", _verify, 2 if key_dim <= 128 else 4
    else:
        name, body, warps = "delta_step", _decode, 4
    height = power_of_two(key_dim)
    width = min(power_of_two(value_dim), warps * _STATE_VALUES_PER_WARP // height)

    def kernel(inputs: tuple[Pool, Tokens], results: _Results) -> None:
        body(options, _Program(*inputs, results, height, width))

    results = _Results(state=shape_of(pool.state), out=shape_of(tokens.v) if options.needs_output else None)
    grid = (batch * heads * ceil_div(value_dim, width),)
    return launch(kernel, name, (pool, tokens), results, grid, TritonConfig(warps), options.backend, aliases={0: 0})


def run(tokens: Tokens, pool: Pool, options: Options) -> tuple[jax.Array, jax.Array]:
    rows = "batch" if pool.slots is None else "rows"  # With slots, any row may reach any state.
    of_state, of_tokens = f"{rows} heads", f"{rows} time heads"
    split_launch = splittable(_launch, (Pool._make([of_state, rows, rows]), of_tokens), _Results(of_state, of_tokens))
    results = without_gradient(DECODING_STEP, split_launch, options, pool, tokens)
    return results.out if options.needs_output else jnp.zeros_like(tokens.v), results.state
