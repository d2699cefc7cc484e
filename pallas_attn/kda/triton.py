"""KDA and GLA on Triton: binds the formulas of `algebra.py` to the kernels of `chunked/triton`.

The sums of gates that `levels.py` needs are products of a 0/1 matrix with g, so they run on the tensor cores too.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Float

from pallas_attn.chunked.ragged import RaggedBatch
from pallas_attn.chunked.recurrence import CommonOptions
from pallas_attn.chunked.steps import PairProducts, StateProducts, Step
from pallas_attn.chunked.triton import configs, passes
from pallas_attn.chunked.triton.configs import Config
from pallas_attn.chunked.triton.layout import load_tile, store_tile
from pallas_attn.chunked.triton.program import Program, Shapes, as_terms, count_terms, times_terms
from pallas_attn.chunked.ut_transform import Gradients, Norms, beta_gradient, invert_unit_lower
from pallas_attn.core.arrays import LOG2_E, ceil_div
from pallas_attn.core.matmul import float32_matmul, kernel_matmul
from pallas_attn.gpu.refs import Index, Ref, block
from pallas_attn.gpu.triton.idioms import flushed_exp2
from pallas_attn.kda import algebra
from pallas_attn.kda.algebra import Decayed, FeatureMap, Inputs, PairGradients, Solved, Tokens
from pallas_attn.kda.levels import Decays, finite_gates, level_count, span_table

_GATE_SCALE = 256.0  # keeps a float16 gate clear of both the subnormals and 65504


# Sums of gates on the tensor cores


class _SpanTables(NamedTuple):
    """`levels.span_table`, which the kernels load from memory.

    If a kernel built a span from indices, Triton would pass it through shared memory one entry at a time, which
    costs more than all the rest of a level.
    """

    for_gates: Ref  # float16, as a gate of -20 in bfloat16 would leave its decay several percent off
    transposed: Ref  # bfloat16, as the terms of dg are as small as the decays are


class _GateSums(NamedTuple):
    """`levels.Decays` and `levels.GateGradient` inside a kernel."""

    tables: _SpanTables
    terms: int  # how many 16-bit terms stand for a float32 operand
    exp2: Callable[[jax.Array], jax.Array]

    @staticmethod
    def of(program: Program) -> "_GateSums":
        exp2 = jnp.exp2 if program.config.backend.interpret else flushed_exp2
        return _GateSums(program.tokens.tables, count_terms(program.tokens.k.dtype), exp2)

    def decays(self, g: Float[Array, "C K"]) -> Decays:
        terms = as_terms(_GATE_SCALE * LOG2_E * g, jnp.float16, self.terms)
        # exp(span g)
        return lambda span: self.exp2(times_terms(self.tables.for_gates[span], terms))

    def gate_gradient(self, span: Index, d_log: Float[Array, "C K"]) -> Float[Array, "C K"]:
        # dg = span^T d(span g)
        return times_terms(self.tables.transposed[span], as_terms(d_log, jnp.bfloat16, self.terms))


# The algebra


class _Stored(NamedTuple):
    """What the solve stores for a chunk. It copies beta, as one head's entries lie far apart in the caller's array."""

    solved: Solved
    beta: Ref  # None for GLA
    norms: Norms | None


def _invert(config: Config, lower: jax.Array) -> jax.Array:
    """`invert_unit_lower`. For bfloat16 inputs it takes float16 operands, which halve the output's error.

    The decays are inside this inverse, so positive gates can take it out of float16's range. Such a chunk is inverted
    again, with each operand as two bfloat16 terms.
    """
    if config.dot.dtype != jnp.bfloat16:
        return invert_unit_lower(lower, config.dot)
    inverse = invert_unit_lower(lower, kernel_matmul(config.backend, jnp.float16))
    wide_dot = float32_matmul(config.backend, jnp.bfloat16, precise=True)
    is_in_range = jnp.abs(inverse).sum(1).sum() < 2.0**14  # false for a NaN too
    return lax.cond(is_in_range, lambda: inverse, lambda: invert_unit_lower(lower, wide_dot))


def _key_block(program: Program, ref: Ref, keys: pl.Slice) -> tuple[Index | pl.Slice, ...]:
    """Where these key channels lie in an array of `Decayed`."""
    return (*program.place, keys) if len(ref.shape) == 4 else (*program.place, pl.ds(0, program.config.chunk), keys)


@dataclasses.dataclass(frozen=True)
class _ChannelGates:
    """The `program.Algebra` of KDA and GLA."""

    scale: float
    is_kda: bool
    feature_map: FeatureMap | None
    config: Config

    @property
    def name(self) -> str:
        return "channels" if self.is_kda else "gla"

    @property
    def shapes(self) -> Shapes:
        config = self.config
        tile: Ref = jax.ShapeDtypeStruct((config.chunk, config.key_dim), config.dot.dtype)
        matrix: Ref = jax.ShapeDtypeStruct((config.chunk, config.chunk), config.dot.dtype)
        vector: Ref = jax.ShapeDtypeStruct((config.chunk,), jnp.float32)
        decay_chunk: Ref = jax.ShapeDtypeStruct((config.key_dim,), jnp.float32)
        k_read, inverse, for_beta = (tile, matrix, vector) if self.is_kda else (None, None, None)
        solved = Solved(Decayed(tile, k_read, tile, decay_chunk), inverse, scores=matrix)
        stored = _Stored(solved, for_beta, Norms(vector, vector) if config.l2norm else None)
        return Shapes(stored, PairGradients(matrix, vector), pair_terms=for_beta, token_terms=for_beta)

    @property
    def tables(self) -> _SpanTables:
        table = span_table(self.config.chunk)
        for_gates = jnp.asarray(table / _GATE_SCALE, jnp.float16)
        return _SpanTables(for_gates, jnp.asarray(table.swapaxes(1, 2), jnp.bfloat16))

    def _load_qk(self, program: Program, keys: pl.Slice) -> list[jax.Array]:
        """Whatever is masked loads as a value whose feature is 0."""
        other = 0 if self.feature_map is None else self.feature_map.padding
        return [
            program.load(ref, keys, other=other).astype(jnp.float32) for ref in (program.tokens.q, program.tokens.k)
        ]

    def _load(self, program: Program, keys: pl.Slice, beta: jax.Array | None, norms: Norms | None) -> Tokens:
        """Some key channels of the chunk, after l2norm or the feature map."""
        q, k = self._load_qk(program, keys)
        if norms is not None:
            q, k = q * norms.q[:, None], k * norms.k[:, None]
        if self.feature_map is not None:
            q, k = map(self.feature_map.apply, (q, k))
        first, _ = program.chunk.document_starts()
        return Tokens(q, k, finite_gates(program.load(program.tokens.g, keys), first), beta)

    def solve(self, program: Program) -> None:
        config, dot, refs = self.config, self.config.dot, program.solved
        width = configs.solve(config).keys
        beta, norms = program.load(program.tokens.beta) if self.is_kda else None, None
        if config.l2norm:
            blocks = [self._load_qk(program, keys) for keys in configs.key_blocks(config.key_dim, 128)]
            norms = Norms.of(*zip(*blocks, strict=True))
        program.store_record((refs.beta, refs.norms), (beta, norms))

        def add_channels(number: jax.Array, pairs: jax.Array) -> jax.Array:
            keys = block(number, width)
            tokens = self._load(program, keys, beta, norms)
            decays = _GateSums.of(program).decays(tokens.g)
            for ref, value in zip(refs.solved.decayed, algebra.decayed(dot, tokens, decays, self.scale), strict=True):
                if value is not None:
                    store_tile(ref, *_key_block(program, ref, keys), tile=value)
            add_level = functools.partial(algebra.add_level_pairs, dot, tokens, decays)
            return lax.fori_loop(0, level_count(config.chunk), add_level, pairs + algebra.own_pairs(tokens))

        zeros = jnp.zeros((config.chunk, config.chunk), jnp.float32)
        pairs = lax.fori_loop(0, ceil_div(config.key_dim, width), add_channels, zeros)
        refs.solved.scores[program.place] = algebra.scores(dot, pairs, beta, self.scale)
        if beta is not None:
            refs.solved.inverse[program.place] = algebra.inverse(dot, functools.partial(_invert, config), pairs, beta)

    def step(self, program: Program, keys: Sequence[pl.Slice]) -> Step:
        refs: Solved = program.solved.solved

        def load_block(keys: pl.Slice) -> Decayed:
            return jax.tree.map(lambda ref: load_tile(ref, *_key_block(program, ref, keys)), refs.decayed)

        return algebra.step([*map(load_block, keys)], *program.load_record((refs.inverse, refs.scores)))

    def pair_gradients(self, program: Program, products: PairProducts) -> tuple[PairGradients, jax.Array | None]:
        return algebra.pair_gradients(products, self.scale)

    def token_gradients(
        self, program: Program, keys: pl.Slice, products: StateProducts, d_pairs: PairGradients
    ) -> tuple[Gradients, jax.Array | None]:
        beta, norms, d_pairs = program.load_record((program.solved.beta, program.solved.norms, d_pairs))
        tokens, sums = self._load(program, keys, beta, norms), _GateSums.of(program)
        differentiate = algebra.kda_gradients if self.is_kda else algebra.gla_gradients
        decays = sums.decays(tokens.g)
        dq, dk, dg, by_write = differentiate(
            self.config.dot, decays, sums.gate_gradient, tokens, products, d_pairs, self.scale
        )
        if norms is not None:
            dq, dk = dq * norms.q[:, None], dk * norms.k[:, None]
        if self.feature_map is not None:
            q_slope, k_slope = map(self.feature_map.slope, self._load_qk(program, keys))
            dq, dk = dq * q_slope, dk * k_slope
        return Gradients(dq, dk, dg), by_write

    def group_gradients(self, program: Program, keys: pl.Slice, sums: Gradients, d_pairs: PairGradients) -> Gradients:
        """Each head has its own decays inside Q K^T, so a group shares nothing."""
        return sums

    def gate_gradients(self, program: Program, pair_terms: jax.Array, token_terms: jax.Array) -> tuple[None, jax.Array]:
        beta = program.load_record(program.solved.beta)
        return None, beta_gradient(beta, dv_dot_v_new=pair_terms, by_write=token_terms)


def run(
    inputs: Inputs,
    layout: jax.Array | RaggedBatch | None,
    options: CommonOptions,
    *,
    l2norm: bool,
    feature_map: FeatureMap | None = None,
) -> passes.Outputs:
    """`layout` is segment ids, or a ragged batch."""
    algebra_of = functools.partial(_ChannelGates, options.scale, inputs.beta is not None, feature_map)
    key_padding = 0.0 if feature_map is None else feature_map.padding
    return passes.run(algebra_of, inputs, layout, options, l2norm=l2norm, key_padding=key_padding)


run_ragged = run
