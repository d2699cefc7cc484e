"""What passes between an op's algebra and the serial kernel of `scan.py`."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_attn.common.mosaic.idioms import WIDTH, Ref, transposed


class Stage(NamedTuple):
    """One chunk's operands: whole arrays outside the kernel, a slot of shared memory in a step.

    Any may be None. An array with fewer heads than the scan is shared by groups of them.
    """

    queries: Ref = None  # [batch, time, heads, K]
    keys: Ref = None
    values: Ref = None  # [batch, time, heads, V]; a carrier gets its own 64 columns, the scorer all carriers'
    inverse: Ref = None  # [batch, heads, chunks, CHUNK, CHUNK]
    table: Ref = None  # [batch, heads, chunks, rows, CHUNK], float32
    marks: Ref = None  # [batch, chunks, Mark, CHUNK], float32
    second: Ref = None  # a second array like the values


class Spans(NamedTuple):
    """The stretches of chunks that run side by side, each from its own state."""

    limits: Ref = None  # [batch, spans, heads, 2]: the first chunk and the end. None is the whole row.
    initial: Ref = None  # [batch, spans, heads, K, V], float32. None is zeros.
    sums: Ref = None  # [batch, spans, heads, K or V], float32: a vector carried beside the state


class Results(NamedTuple):
    """Each may be left out. A final state with fewer heads than the scan comes from each group's first."""

    tiles: Ref = None  # [batch, time, heads, V]: what each step leaves in place of its values
    history: Ref = None  # [batch, heads, chunks, V, K]: the rounded state that enters each step, transposed
    final: Ref = None  # [batch, spans, heads, K, V], float32
    sums: Ref = None  # the end of `Spans.sums`
    second: Ref = None  # what each step leaves in place of `Stage.second`
    notes: Ref = None  # [batch, heads, chunks, CHUNK], float32: the scorer's notes


class Shape(NamedTuple):
    """A scan's size."""

    batch: int
    spans: int
    heads: int
    value_dim: int


class Scorer(NamedTuple):
    """What the scorer has beside its stage, if it holds `Spans.sums`."""

    sums: Ref  # [blocks of 64, 64]: the vector that it carries from chunk to chunk
    notes: Ref  # a vector for the carriers


class Carrier(NamedTuple):
    """What a step has beside its stage."""

    scores: Callable[[], list[Ref]]  # waits for the scorer, and gives the terms that sum to P
    vector: Ref  # its own columns of the sums if it holds them, else the scorer's notes
    history: Ref  # where to leave the rounded state, if it is kept
    send_history: Callable[[], None]
    emit: Callable[..., None]  # takes [64 values, CHUNK] `tiles` and `second`, after the step's last ordinary read


@dataclasses.dataclass(frozen=True)
class Recurrence:
    """An op's algebra."""

    name: str
    step: Callable[[jax.Array, Stage, Carrier], jax.Array]  # the next state
    scores: Callable[[Stage, Scorer], Any] | None = None  # P, if the scan has queries and keys
    precise_scores: bool = False  # P comes as `two_parts`
    reverse: bool = False
    feature_map: Callable[[jax.Array], jax.Array] | None = None  # first rewrites the queries and the keys
    sums_follow_values: bool = False  # `Spans.sums` lies along V and the carriers hold it, not the scorer
    widest_paired_state: int = 128  # the largest K at which a step fits the registers of two carriers


def read_state(state: jax.Array, carrier: Carrier, *reads: tuple[Ref, Ref], parts: Any = None) -> None:
    """Starts `accumulator += S^T tile^T` for each (accumulator, tile), and keeps the rounded state if asked to.

    `parts(block, dtype)` gives the terms that stand for a block of the state. By default that is its rounding.
    """
    key_dim, dtype = state.shape[1], reads[0][1].dtype
    width = key_dim if key_dim <= 128 and parts is None else WIDTH  # the registers that are left for rounded copies
    for start in range(0, key_dim, width):
        if start:
            plgpu.wgmma_wait(0)
        block, columns = state[:, start : start + width], pl.ds(start, width)
        terms = [block.astype(dtype)] if parts is None else parts(block, dtype)
        for accumulator, tile in reads:
            for term in terms:
                plgpu.wgmma(accumulator, term, transposed(tile.at[:, columns]))
        if carrier.history is not None:
            carrier.history[:, columns] = terms[0]
    if carrier.history is not None:
        carrier.send_history()
