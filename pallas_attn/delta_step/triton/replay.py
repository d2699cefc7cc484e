"""The kernel for accepted tokens, which takes them through the state and computes no output."""

import jax
from jax import lax
from jax.experimental import pallas as pl

from pallas_attn.delta_step.algebra import Options, write
from pallas_attn.delta_step.triton.program import Config, Operands, Program, Results


def commit_tokens(options: Options, program: Program) -> None:
    """A row that keeps no token neither reads nor writes its state."""
    commit = program.commit
    assert commit is not None

    def one_token(number: jax.Array, state: jax.Array) -> jax.Array:
        return write(options, state, program.load_token(number))

    @pl.when((commit > 0) & (commit <= program.time))
    def _() -> None:
        program.store_state(lax.fori_loop(0, commit, one_token, program.load_state()))


def kernel(options: Options, config: Config, operands: Operands, results: Results) -> None:
    commit_tokens(options, Program(config, operands, results))
