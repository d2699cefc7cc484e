"""The gated delta rule on Triton: binds the formulas of `algebra.py` to the kernels of `chunked/triton`."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

from pallas_attn.chunked.decay import Decay, floored
from pallas_attn.chunked.ragged import RaggedBatch
from pallas_attn.chunked.steps import KeyBlocks, PairProducts, StateProducts, Step
from pallas_attn.chunked.triton import configs, passes
from pallas_attn.chunked.triton.configs import Config
from pallas_attn.chunked.triton.program import Program, Shapes, as_terms, count_terms, sum_over, times_terms
from pallas_attn.chunked.ut_transform import Gradients, Norms, sum_of_squares
from pallas_attn.core.arrays import LOG2_E, ceil_div, keep
from pallas_attn.core.matmul import kernel_matmul
from pallas_attn.delta import algebra
from pallas_attn.delta.algebra import Inputs, Options, PairGradients, PairTerms, Scales, Solved, TokenTerms
from pallas_attn.gpu.refs import Index, Ref, block
from pallas_attn.gpu.triton.idioms import flushed_exp2


class _Stored(NamedTuple):
    """What the solve stores for a chunk. It copies the gates, as one head's lie far apart in the caller's array."""

    solved: Solved
    beta: Ref
    gates: Ref  # g in float32, and else its running sum
    norms: Norms | None
    log_bound: Ref  # None unless the row is split


class _FlushedDecay(Decay):
    """`Decay` with the GPU's own exponential, which takes one instruction."""

    def exp(self, exponent: jax.Array) -> jax.Array:
        return flushed_exp2(LOG2_E * exponent) if exponent.shape else jnp.exp(exponent)  # inline PTX takes no scalar


def _decay(program: Program, g: jax.Array, summed: jax.Array | None) -> Decay:
    first, first_last = program.chunk.document_starts()
    if summed is None:
        return Decay(g, first, first_last)
    is_last = lax.iota(jnp.int32, len(summed)) == len(summed) - 1  # Triton cannot index a value
    decay = Decay if program.config.backend.interpret else _FlushedDecay
    return decay(g, first, first_last, summed, jnp.sum(keep(is_last, summed)))


def _load_qk(program: Program, keys: Sequence[pl.Slice]) -> tuple[KeyBlocks, KeyBlocks]:
    q, k = (tuple(program.load(ref, part) for part in keys) for ref in (program.tokens.q, program.tokens.k))
    return q, k


def _sums_over_keys(program: Program, width: int) -> tuple[jax.Array, jax.Array, jax.Array, jax.Array]:
    """Q K^T, K K^T, and the sums of squares of the rows of Q and of K. It holds `width` channels at a time."""
    config = program.config

    def of_keys(number: Index) -> tuple[jax.Array, jax.Array, jax.Array, jax.Array]:
        keys = [block(number, width)] if config.key_dim > width else configs.key_blocks(config.key_dim, width)
        q, k = _load_qk(program, keys)
        qk, kk = config.dot.of_rows(q, k), config.dot.of_rows(k, k)
        return qk, kk, sum_of_squares(q), sum_of_squares(k)

    matrix, vector = jnp.zeros((config.chunk,) * 2, jnp.float32), jnp.zeros(config.chunk, jnp.float32)
    return sum_over(ceil_div(config.key_dim, width), of_keys, (matrix, matrix, vector, vector))


@dataclasses.dataclass(frozen=True)
class _DeltaRule:
    """The `program.Algebra` of the delta rule."""

    scale: float
    config: Config
    name = "delta"

    @property
    def shapes(self) -> Shapes:
        config = self.config
        matrix: Ref = jax.ShapeDtypeStruct((config.chunk, config.chunk), config.dot.dtype)
        vector: Ref = jax.ShapeDtypeStruct((config.chunk,), jnp.float32)
        scalar: Ref = jax.ShapeDtypeStruct((), jnp.float32)
        by_state: Ref = jax.ShapeDtypeStruct((configs.tokens(config).keys,), jnp.float32)
        solved = Solved(inverse=matrix, scores=matrix, scales=Scales._make([vector] * 4), decay_chunk=scalar)
        norms = Norms(vector, vector) if config.l2norm else None
        return Shapes(
            solved=_Stored(solved, vector, vector, norms, scalar if config.parts > 1 else None),
            d_pairs=PairGradients(matrix, matrix),
            pair_terms=PairTerms(vector, vector, vector),
            token_terms=TokenTerms(vector, vector, by_state),
        )

    @property
    def tables(self) -> jax.Array:
        """A triangle of ones, in bfloat16 because the terms of dg are as small as the decays are."""
        return jnp.asarray(np.triu(np.ones((self.config.chunk,) * 2, np.float32)), jnp.bfloat16)

    def solve(self, program: Program) -> None:
        config, dot = self.config, self.config.dot
        qk, kk, q_squares, k_squares = _sums_over_keys(program, configs.solve(config).keys)
        beta, g = program.load(program.tokens.beta), floored(program.load(program.tokens.g), None)
        # With 16-bit products, differences of a running sum are exact enough.
        summed = jnp.cumsum(g) if config.is_16_bit else None
        decay, norms = _decay(program, g, summed), Norms.of_squares(q_squares, k_squares) if config.l2norm else None
        solved = algebra.solve_scores(dot, qk, beta, decay, norms, self.scale)
        log_bound = None
        if config.parts > 1:
            log_bound = algebra.log_bound(k_squares * (1.0 if norms is None else jnp.square(norms.k)), beta, decay)
        # All else is stored before the inverse starts, which leaves it the registers for one more program on an SM.
        others = program.solved._replace(solved=program.solved.solved._replace(inverse=None))
        program.store_record(others, _Stored(solved, beta, g if summed is None else summed, norms, log_bound))
        # bfloat16 operands in the inverse would double the output's error.
        inverse_dot = kernel_matmul(config.backend, jnp.float16) if config.is_16_bit else dot
        program.store_record(
            program.solved.solved.inverse, algebra.solve_inverse(dot, inverse_dot, kk, beta, decay, norms)
        )

    def step(self, program: Program, keys: Sequence[pl.Slice]) -> Step:
        solved: Solved = program.load_record(program.solved.solved)
        return solved.step(*_load_qk(program, keys))

    def pair_gradients(self, program: Program, products: PairProducts) -> tuple[PairGradients, PairTerms]:
        config, stored = self.config, program.load_record(program.solved._replace(solved=None))
        qk, kk, _, _ = _sums_over_keys(program, configs.pairs(config).keys)
        decay = _decay(program, stored.gates, stored.gates if config.is_16_bit else None)

        def sum_later_rows(x: jax.Array) -> jax.Array:
            return times_terms(program.tokens.tables[...], as_terms(x, jnp.bfloat16, count_terms(config.dot.dtype)))

        return algebra.pair_gradients(qk, kk, stored.beta, decay, stored.norms, products, self.scale, sum_later_rows)

    def token_gradients(
        self, program: Program, keys: pl.Slice, products: StateProducts, d_pairs: PairGradients
    ) -> tuple[Gradients, TokenTerms]:
        (q,), (k,) = _load_qk(program, [keys])
        beta, scales = program.load_record((program.solved.beta, program.solved.solved.scales))
        return algebra.token_gradients(q, k, beta, scales, products)

    def group_gradients(self, program: Program, keys: pl.Slice, sums: Gradients, d_pairs: PairGradients) -> Gradients:
        (q,), (k,) = _load_qk(program, [keys])
        of_group = program._replace(head=program.head_in(program.tokens.k))
        return algebra.with_pair_gradients(self.config.dot, q, k, sums, of_group.load_record(d_pairs))

    def gate_gradients(
        self, program: Program, pair_terms: PairTerms, token_terms: TokenTerms
    ) -> tuple[jax.Array, jax.Array]:
        beta, decay_chunk = program.load_record((program.solved.beta, program.solved.solved.decay_chunk))
        return algebra.gate_gradients(beta, decay_chunk, pair_terms, token_terms)


def run(inputs: Inputs, layout: jax.Array | RaggedBatch | None, options: Options) -> passes.Outputs:
    """`layout` is segment ids, or a ragged batch."""
    return passes.run(functools.partial(_DeltaRule, options.scale), inputs, layout, options, l2norm=options.l2norm)


run_ragged = run
