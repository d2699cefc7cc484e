"""The forward kernel. One program runs one tile of one head's queries over their keys."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_attn.common.arrays import reciprocal
from pallas_attn.common.triton import Ref, launch
from pallas_attn.softmax.tile import EMPTY, Options, Running, spread
from pallas_attn.softmax.triton.config import Config, choose
from pallas_attn.softmax.triton.program import Arrays, Program
from pallas_attn.softmax.work import Work


def _kernel(config: Config, inputs: tuple[Arrays, Any], results: tuple[Ref, Running]) -> None:
    (arrays, initial), (out_ref, running_refs) = inputs, results
    row, head, tile = arrays.work.place_of(pl.program_id(0), config.own)
    program, key_head = Program(arrays, config, row, tile), lax.div(head, arrays.work.group)
    (q,) = program.load_own(head)

    def step(is_edge: bool, keys: pl.Slice, carry: tuple[jax.Array, Running]) -> tuple[jax.Array, Running]:
        (out, running), (k, v) = carry, program.load_other(key_head, keys, is_edge)
        weights, rescale, running = config.logits.advance(program.scores(q, k, head, keys, is_edge)[0], running)
        return out * spread(rescale, out) + config.dot(weights, v), running

    starts = EMPTY if initial is None else (ref[row, head] for ref in initial)
    running = Running(*(jnp.full(config.own, value, jnp.float32) for value in starts))
    out, running = program.over_tiles(step, (program.zeros(out_ref), running))
    program.store_own(out_ref, head, out * spread(reciprocal(running.total), out))
    for ref, vector in zip(running_refs, running, strict=True):
        ref[row, head, program.tokens] = vector


def attend(work: Work, initial: Running | None, options: Options) -> tuple[jax.Array, Running]:
    config = choose(work, options)
    kernel, inputs = functools.partial(_kernel, config), (Arrays.of(work, config), initial)
    results, grid = work.forward_results(config.own), (work.blocks(config.own),)
    out, running = launch(kernel, "softmax_forward", inputs, results, grid, config.schedule, options.backend)
    return out, Running(*(vector[..., : out.shape[1]] for vector in running))
