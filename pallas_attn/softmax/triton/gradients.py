"""The backward kernels. Each gradient is summed by one program, so none needs atomics.

The two sides mirror each other. A program keeps (q, dO) and streams (k, v), or keeps (k, v) and streams (q, dO):
either way the first pair's product gives P, and the second pair's gives dP.
"""

import functools

import jax
from jax import lax
from jax.experimental import pallas as pl

from pallas_attn.common.triton import launch
from pallas_attn.softmax.tile import Options, score_gradients
from pallas_attn.softmax.triton.config import Config, choose
from pallas_attn.softmax.triton.program import Arrays, Program
from pallas_attn.softmax.work import Gradients, Work


def _kernel(config: Config, arrays: Arrays, results: Gradients) -> None:
    work = arrays.work
    row, own_head, tile = work.place_of(pl.program_id(0), config.own)
    program = Program(arrays, config, row, tile)
    own = program.load_own(own_head)

    def add_head(member: jax.Array, sums: Gradients) -> Gradients:
        head, other_head = work.heads_of(own_head, member)
        of_own = None if work.own_are_keys else program.statistics(head, program.tokens)

        def step(is_edge: bool, tokens: pl.Slice, sums: Gradients) -> Gradients:
            other, (first, second) = program.load_other(other_head, tokens, is_edge), sums
            top, remainder, delta = of_own or program.statistics(head, tokens)
            scores, slope = program.scores(own[0], other[0], head, tokens, is_edge)
            weights = config.logits.weights(scores, top, remainder)
            if second is not None:
                second += config.dot(weights, other[1])
            if first is not None:
                first += config.dot(score_gradients(weights, config.dot(own[1], other[1].T), delta, slope), other[0])
            return Gradients(first, second)

        return program.over_tiles(step, sums)

    sums = lax.fori_loop(0, work.other_heads_each, add_head, jax.tree.map(program.zeros, results))
    for ref, total, factor in zip(results, sums, (config.logits.scale, 1.0), strict=True):
        if ref is not None:
            program.store_own(ref, own_head, total * factor)


def gradients(work: Work, wanted: Gradients, options: Options) -> Gradients:
    config = choose(work, options)
    kernel, grid = functools.partial(_kernel, config), (work.blocks(config.own),)
    return launch(
        kernel, work.gradient_kernel_name, Arrays.of(work, config), wanted, grid, config.schedule, options.backend
    )
