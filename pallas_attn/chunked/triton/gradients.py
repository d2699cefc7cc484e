"""The parallel kernels that turn the scans' results into dq, dk, dg and dbeta.

Once the scans have stored V_new, dV, S and dS' for every chunk, the chunks are independent again. The gradients are
then those of linear attention with two sets of readers: the queries, whose cotangent is dO, and the keys, whose
cotangent is -dV. `delta/algebra.py` and `kda/algebra.py` have the formulas.

    kernel    sums over V                             stores
    pairs     dO V_new^T, dV V_new^T                  the gradients of the chunk's Q K^T and K K^T
    tokens    dO S^T, dV S^T, V_new dS'^T, S * dS'    dq and dk, summed over the heads that share them
    gates                                             dg and dbeta, from terms that the other two have left
    l2norm                                            dq and dk again, if the call has l2norm

One kernel for all of this would not fit its accumulators into registers.

With l2norm, the algebra differentiates as if each row's norm were a constant. The last kernel then removes the part
of the gradient that lies along the row. That takes all of K, of which the token kernel holds only a block:

    dx = dx' - x (x . dx') / (x . x + epsilon)
"""

import functools
import operator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_attn.chunked import steps
from pallas_attn.chunked.steps import PairProducts, StateProducts
from pallas_attn.chunked.triton import configs
from pallas_attn.chunked.triton.configs import Tiles
from pallas_attn.chunked.triton.layout import load_tile
from pallas_attn.chunked.triton.program import Algebra, Program, Tokens, for_each_chunk, if_it_has_work, sum_over
from pallas_attn.chunked.ut_transform import L2NORM_EPSILON, Gradients, sum_of_squares
from pallas_attn.core.arrays import ceil_div, shape_of
from pallas_attn.gpu.refs import Index, Ref, block
from pallas_attn.gpu.triton.idioms import after_barrier, waited_for
from pallas_attn.gpu.triton.launch import TritonConfig, launch


class GradientInputs(NamedTuple):
    tokens: Tokens
    solved: Any
    v_new: Ref  # [batch, time, heads, V], as are dv and d_out
    dv: Ref  # None for GLA, whose keys do not read the state
    d_out: Ref
    states: Ref  # [batch, heads, chunks, V, K]: S, entering each chunk
    d_states: Ref  # dS', leaving each chunk


def _program(algebra: Algebra, tokens: Tokens, solved: Any, head: jax.Array) -> Program:
    """Every grid here is [..., chunks, batch]."""
    return Program(algebra.config, tokens, solved, tokens.layout.chunk(pl.program_id(2), pl.program_id(1)), head)


def _zeros(*shape: int) -> jax.Array:
    return jnp.zeros(shape, jnp.float32)


def _value_tiles(program: Program, inputs: GradientInputs, columns: pl.Slice) -> tuple[Any, ...]:
    return jax.tree.map(lambda ref: program.load(ref, columns), (inputs.v_new, inputs.dv, inputs.d_out))


# The pair kernel


def _pair_products(program: Program, inputs: GradientInputs, tiles: Tiles) -> PairProducts:
    config = program.config

    def of_columns(number: Index) -> PairProducts:
        return steps.pair_products(config.dot, *_value_tiles(program, inputs, block(number, tiles.values)))

    square = _zeros(config.chunk, config.chunk)
    zeros = PairProducts(square, None if inputs.dv is None else square)
    return sum_over(ceil_div(config.value_dim, tiles.values), of_columns, zeros)


def _pairs(algebra: Algebra, inputs: GradientInputs) -> tuple[Any, Any]:
    """`Shapes.d_pairs` and `Shapes.pair_terms`. With one gate a head, a group of heads shares Q K^T and K K^T."""
    config, shapes, tiles = algebra.config, algebra.shapes, configs.pairs(algebra.config)
    batch, _, key_heads, _ = inputs.tokens.k.shape
    groups, chunks = config.heads if config.has_channel_gate else key_heads, inputs.tokens.layout.chunks
    group = config.heads // groups

    def kernel(inputs: GradientInputs, results: tuple[Any, Any]) -> None:
        d_pairs, terms = results
        first = _program(algebra, inputs.tokens, inputs.solved, pl.program_id(0) * group)

        def of_head(member: Index) -> Any:
            program = first._replace(head=first.head + member)
            own_d_pairs, own_terms = algebra.pair_gradients(program, _pair_products(program, inputs, tiles))
            program.store_record(terms, own_terms)
            return own_d_pairs

        def of_group() -> None:
            sums = sum_over(group, of_head, jax.tree.map(lambda like: _zeros(*like.shape), shapes.d_pairs))
            first._replace(head=lax.div(first.head, group)).store_record(d_pairs, sums)

        if_it_has_work(first.chunk, of_group)

    wanted = (
        for_each_chunk(shapes.d_pairs, batch, groups, chunks),
        for_each_chunk(shapes.pair_terms, batch, config.heads, chunks),
    )
    grid = groups, chunks, batch
    return launch(kernel, f"{algebra.name}_pair_gradients", inputs, wanted, grid, tiles.launch, config.backend)


# The token kernel


def _state_products(program: Program, inputs: GradientInputs, keys: pl.Slice, tiles: Tiles) -> StateProducts:
    config = program.config

    def of_columns(number: Index) -> StateProducts:
        columns = block(number, tiles.values)
        states = [load_tile(ref, *program.place, columns, keys) for ref in (inputs.states, inputs.d_states)]
        return steps.state_products(config.dot, *_value_tiles(program, inputs, columns), *states)

    def add_columns(number: Index, sums: StateProducts) -> StateProducts:
        sums = jax.tree.map(jnp.add, sums, of_columns(number))
        return sums._replace(v_new_d_state=waited_for(config.backend, sums.v_new_d_state))

    if (blocks := ceil_div(config.value_dim, tiles.values)) == 1:
        return of_columns(0)
    tile = _zeros(config.chunk, tiles.keys)
    zeros = StateProducts(tile, None if inputs.dv is None else tile, tile, _zeros(tiles.keys))
    return lax.fori_loop(0, blocks, add_columns, zeros)


def _store_key_block(
    algebra: Algebra,
    first: Program,
    number: Index,
    operands: tuple[GradientInputs, Any],
    outputs: tuple[Gradients, Any],
) -> None:
    """One block of K, for the heads that share a key head. `first` is the program of the first of them."""
    (inputs, d_pairs), (results, terms) = operands, outputs
    tiles = configs.tokens(algebra.config)
    key_heads, keys = inputs.tokens.k.shape[2], block(number, tiles.keys)
    is_shared = [ref is not None and ref.shape[2] == key_heads for ref in results]

    def of_head(member: Index) -> Gradients:
        program = first._replace(head=first.head + member)
        products = _state_products(program, inputs, keys, tiles)
        found, own_terms = algebra.token_gradients(program, keys, products, d_pairs)
        program.store_record(terms, own_terms, number)
        for ref, tile, shared in zip(results, found, is_shared, strict=True):
            if ref is not None and tile is not None and not shared:
                program.store(ref, keys, tile)
        return Gradients._make(tile if shared else None for tile, shared in zip(found, is_shared, strict=True))

    zeros = Gradients._make(_zeros(first.config.chunk, tiles.keys) if shared else None for shared in is_shared)
    sums = sum_over(first.config.heads // key_heads, of_head, zeros)
    for ref, tile in zip(results, algebra.group_gradients(first, keys, sums, d_pairs), strict=True):
        if tile is not None:
            first.store(ref, keys, tile)


def _tokens(algebra: Algebra, inputs: GradientInputs, d_pairs: Any) -> tuple[Gradients, Any]:
    """dq, dk, a dg for each channel, and `Shapes.token_terms`."""
    config, tokens, tiles = algebra.config, inputs.tokens, configs.tokens(algebra.config)
    batch, _, key_heads, _ = tokens.k.shape
    blocks, chunks = ceil_div(config.key_dim, tiles.keys), tokens.layout.chunks

    def kernel(operands: tuple[GradientInputs, Any], outputs: tuple[Gradients, Any]) -> None:
        inputs, _ = operands
        key_head, number = lax.div(pl.program_id(0), blocks), lax.rem(pl.program_id(0), blocks)
        first = _program(algebra, inputs.tokens, inputs.solved, key_head * (config.heads // key_heads))
        run = functools.partial(_store_key_block, algebra, first, number, operands, outputs)
        if_it_has_work(first.chunk, run, even_if_skipped=True)  # a sequence that does not run gets zeros

    like: Any = tokens.q, tokens.k, tokens.g if config.has_channel_gate else None, None
    wanted = (
        Gradients._make(jax.tree.map(shape_of, like)),
        for_each_chunk(algebra.shapes.token_terms, batch, config.heads, chunks, blocks),
    )
    name, grid = f"{algebra.name}_token_gradients", (key_heads * blocks, chunks, batch)
    return launch(kernel, name, (inputs, d_pairs), wanted, grid, tiles.launch, config.backend)


# The gate kernel


def _gates(algebra: Algebra, inputs: GradientInputs, pair_terms: Any, token_terms: Any) -> tuple[Ref, Ref]:
    """dg if there is one for each head, and dbeta."""
    config, tokens = algebra.config, inputs.tokens

    def kernel(operands: tuple[Tokens, Any, Any, Any], results: tuple[Ref, Ref]) -> None:
        tokens, solved, pair_terms, token_terms = operands
        program = _program(algebra, tokens, solved, pl.program_id(0))

        def over_key_blocks(ref: Ref) -> jax.Array:
            return functools.reduce(operator.add, (ref[*program.place, number] for number in range(ref.shape[3])))

        def run() -> None:
            sums = jax.tree.map(over_key_blocks, token_terms)
            found = algebra.gate_gradients(program, program.load_record(pair_terms), sums)
            for ref, vector in zip(jax.tree.leaves(results), jax.tree.leaves(found), strict=True):
                program.store(ref, None, vector)

        if_it_has_work(program.chunk, run, even_if_skipped=True)

    wanted = None if config.has_channel_gate else shape_of(tokens.g), shape_of(tokens.beta)
    operands, grid = (
        (tokens, inputs.solved, pair_terms, token_terms),
        (config.heads, tokens.layout.chunks, len(tokens.k)),
    )
    return launch(
        kernel, f"{algebra.name}_gate_gradients", operands, wanted, grid, configs.gates(config), config.backend
    )


# The l2norm kernel


def _through_l2norm(algebra: Algebra, tokens: Tokens, found: Gradients) -> Gradients:
    """Corrects dq and dk in place. Only the delta rule and KDA have l2norm, and their q has as many heads as k."""
    config = algebra.config
    keys = configs.key_blocks(config.key_dim, 128)

    def kernel(operands: tuple[tuple[Ref, Ref], Tokens], results: tuple[Ref, Ref]) -> None:
        given, tokens = operands
        chunk, head = tokens.layout.chunk(pl.program_id(2), pl.program_id(1)), pl.program_id(0)

        def run() -> None:
            for x_ref, dx_ref, result in zip((tokens.q, tokens.k), given, results, strict=True):
                x, dx = ([chunk.load(ref, head, part).astype(jnp.float32) for part in keys] for ref in (x_ref, dx_ref))
                x_dx = functools.reduce(operator.add, (jnp.sum(a * b, 1) for a, b in zip(x, dx, strict=True)))
                along = after_barrier(config.backend, x_dx / (sum_of_squares(x) + L2NORM_EPSILON))
                for part, x_part, dx_part in zip(keys, x, dx, strict=True):
                    chunk.store(result, head, part, dx_part - along[:, None] * x_part)

        if_it_has_work(chunk, run)

    given = found.dq, found.dk
    name, grid = f"{algebra.name}_l2norm_gradients", (tokens.k.shape[2], tokens.layout.chunks, len(tokens.k))
    dq, dk = launch(kernel, name, (given, tokens), given, grid, TritonConfig(8), config.backend, {0: 0, 1: 1})
    return found._replace(dq=dq, dk=dk)


def gradients(algebra: Algebra, inputs: GradientInputs) -> Gradients:
    d_pairs, pair_terms = _pairs(algebra, inputs)
    found, token_terms = _tokens(algebra, inputs, d_pairs)
    if algebra.config.l2norm:
        found = _through_l2norm(algebra, inputs.tokens, found)
    if inputs.tokens.beta is None:
        return found
    dg, d_beta = _gates(algebra, inputs, pair_terms, token_terms)
    return found._replace(dg=found.dg if dg is None else dg, d_beta=d_beta)
