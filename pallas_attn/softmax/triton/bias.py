"""The bias's gradient: dS, summed over the axes along which the bias broadcasts.

One program owns a tile of the result and loops over those axes, so nothing larger than the bias is ever stored.
"""

import functools
import math

import jax
import jax.experimental.pallas.triton as pltriton
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_attn.common.arrays import ceil_div, unravel
from pallas_attn.common.triton import Ref, block, launch
from pallas_attn.softmax.tile import Options, score_gradients
from pallas_attn.softmax.triton.config import Config, choose
from pallas_attn.softmax.triton.program import Arrays, Program, pair_view
from pallas_attn.softmax.work import Work


def _tiles(config: Config, shape: tuple[int, ...]) -> list[int]:
    return [*shape[:2], ceil_div(shape[2], config.own), ceil_div(shape[3], config.other)]


def _kernel(config: Config, arrays: Arrays, result: Ref) -> None:
    kept = _tiles(config, result.shape)
    summed = [whole // part for whole, part in zip(_tiles(config, arrays.work.pairs), kept, strict=True)]
    place = unravel(pl.program_id(0), *kept)

    def add_tile(step: jax.Array, total: jax.Array) -> jax.Array:
        row, head, tile, key_tile = map(jnp.add, place, unravel(step, *summed))
        program, keys = Program(arrays, config, row, tile), block(key_tile, config.other)

        def add() -> jax.Array:
            q, d_out = program.load_own(head)
            k, v = program.load_other(lax.div(head, arrays.work.group), keys, is_edge=True)
            top, remainder, delta = program.statistics(head, program.tokens)
            weights = config.logits.weights(program.scores(q, k, head, keys, is_edge=True)[0], top, remainder)
            return total + score_gradients(weights, config.dot(d_out, v.T), delta, slope=None)

        return lax.cond((key_tile >= program.span.start) & (key_tile < program.span.stop), add, lambda: total)

    total = lax.fori_loop(0, math.prod(summed), add_tile, jnp.zeros((config.own, config.other), jnp.float32))
    for axis in (0, 1):
        total = jnp.expand_dims(total.sum(axis), axis) if result.shape[2 + axis] == 1 else total
    view, inside = pair_view(result, place[0], place[1], block(place[2], config.own), block(place[3], config.other))
    pltriton.store(view, total.astype(result.dtype), mask=inside)


def bias_gradient(work: Work, options: Options) -> jax.Array:
    config, bias, (batch, heads, _, keys) = choose(work, options), work.bias, work.pairs
    result = jax.ShapeDtypeStruct(bias.shape, bias.dtype)
    if 1 in bias.shape[2:]:  # a small bias has too few tiles to fill the GPU, so XLA finishes its sums
        lengths = (1, keys) if bias.shape[2] == 1 else bias.shape[2:]
        result = jax.ShapeDtypeStruct((batch, heads, *lengths), jnp.float32)
    kernel, grid = functools.partial(_kernel, config), (math.prod(_tiles(config, result.shape)),)
    sums = launch(
        kernel, "softmax_bias_gradient", Arrays.of(work, config), result, grid, config.schedule, options.backend
    )
    return sums.sum([axis for axis in range(4) if bias.shape[axis] == 1], keepdims=True).astype(bias.dtype)
