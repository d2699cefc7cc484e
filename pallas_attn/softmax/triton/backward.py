"""The backward kernel, for either side. With the keys resident, it holds S, P, dP and dS transposed."""

import functools
from typing import NamedTuple

import jax
from jax import lax
from jax.experimental import pallas as pl

from pallas_attn.core.arrays import shape_of
from pallas_attn.gpu.refs import Ref
from pallas_attn.gpu.triton.launch import launch
from pallas_attn.softmax.algebra import Options, score_gradients
from pallas_attn.softmax.triton.config import Config, choose
from pallas_attn.softmax.triton.program import Operands, Program
from pallas_attn.softmax.work import Work

_WIDEST_PAIRED = 128  # the head dim up to which the registers hold the sums of both dk and dv


class Gradients(NamedTuple):
    """Of the resident side. None is one that is not wanted."""

    dq_or_dk: Ref = None
    dv: Ref = None


def _kernel(config: Config, operands: Operands, results: Gradients) -> None:
    work = operands.work
    place = work.place_of(pl.program_id(0), config.resident)
    program = Program(operands, config, place)
    resident = program.load_resident()
    loss_scale = work.loss_scale_at(place)

    def add_head(member: jax.Array, sums: Gradients) -> Gradients:
        head, streamed_head = work.heads_of(place.head, member)
        resident_statistics = None if work.keys_are_resident else program.statistics(head, program.tokens)

        def step(is_partial: bool, tokens: pl.Slice, sums: Gradients) -> Gradients:
            dq_or_dk, dv = sums
            streamed = program.load_streamed(streamed_head, tokens, is_partial)
            statistics = resident_statistics or program.statistics(head, tokens)
            scores, slope = program.scores(resident, streamed, head, tokens, is_partial)
            weights = config.logits.weights(scores, statistics.lse, statistics.lse_remainder)
            if dv is not None:
                # dV += P^T dO
                dv += config.dot(weights, streamed.do_or_v)
            if dq_or_dk is not None:
                # dP = dO V^T, or dP^T = V dO^T
                d_weights = config.dot(resident.do_or_v, streamed.do_or_v.T)
                d_scores = score_gradients(weights, d_weights, statistics.delta, slope, loss_scale)
                # dQ += dS K, or dK += dS^T Q
                dq_or_dk += config.dot(d_scores, streamed.q_or_k)
            return Gradients(dq_or_dk, dv)

        return program.over_tiles(step, sums)

    sums = lax.fori_loop(0, work.streamed_heads, add_head, jax.tree.map(program.zeros, results))
    for ref, total, factor in zip(results, sums, config.logits.gradient_factors(loss_scale), strict=True):
        if ref is not None:
            program.store_result(ref, total * factor)


def _gradients(work: Work, wanted: Gradients, options: Options) -> Gradients:
    config = choose(work, options)
    return launch(
        functools.partial(_kernel, config),
        name="softmax_key_gradients" if work.keys_are_resident else "softmax_query_gradients",
        inputs=Operands.of(work, config),
        outputs=wanted,
        grid=(work.blocks(config.resident),),
        schedule=config.schedule,
        backend=options.backend,
    )


def query_gradients(work: Work, options: Options) -> jax.Array:
    return _gradients(work, Gradients(shape_of(work.q)), options).dq_or_dk


def key_gradients(work: Work, options: Options) -> tuple[jax.Array, jax.Array]:
    k, v = map(shape_of, work.resident)
    if max(work.head_dims) <= _WIDEST_PAIRED:
        return _gradients(work, Gradients(k, v), options)
    return _gradients(work, Gradients(k), options).dq_or_dk, _gradients(work, Gradients(dv=v), options).dv
