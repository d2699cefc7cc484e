"""The gated delta rule on Mosaic GPU, for Hopper.

Forward: `solve` builds each chunk's T, then a scan carries S and emits O. Backward: one scan recomputes S and emits
W, a reverse scan carries dS and emits dV, and `gradients` turns those four into dq, dk, dg and dbeta.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from pallas_attn.common.arrays import ceil_div, resize, round_up
from pallas_attn.common.mosaic.gates import by_chunk, by_token, marks_of
from pallas_attn.common.mosaic.idioms import WIDTH, whole_tiles
from pallas_attn.common.mosaic.recurrence import Results, Shape, Spans, Stage
from pallas_attn.common.mosaic.scan import limits_of, scan
from pallas_attn.common.segments import CHUNK, Documents
from pallas_attn.delta.chunk import Inputs, Options
from pallas_attn.delta.mosaic import gradients, solve, split, steps


def padded_dim(head_dim: int) -> int:
    return round_up(head_dim, WIDTH)


def folds_l2norm(k: jax.Array) -> bool:
    """float16 lacks the range for a zero row's scale of 1000, and l2norm's gradient needs a whole row at once."""
    key_dim = padded_dim(k.shape[3])
    return k.dtype == jnp.bfloat16 and gradients.key_columns(key_dim) == key_dim


class Saved(NamedTuple):
    solved: solve.Solved
    marks: jax.Array | None
    split: split.Split | None


def _plan(v: jax.Array, documents: Documents, options: Options) -> tuple[Shape, Any]:
    """The scans' shape and limits: a span for each document that has its own state, or for each part of a row."""
    batch, time, heads, value_dim = v.shape
    shape, chunks = Shape(batch, 1, heads, value_dim), ceil_div(time, CHUNK)
    if documents.bounds is not None:
        return shape._replace(spans=documents.spans), limits_of(documents.bounds, heads)
    shape = shape._replace(spans=split.count_parts(shape, chunks, options.backend.device.cores))
    return shape, None if shape.spans == 1 else jnp.asarray(split.limits_of_parts(shape, chunks))


def _results(arrays: Stage, shape: Shape, *, history: bool, final: bool) -> Results:
    values, key_dim = arrays.values, arrays.keys.shape[3]
    return Results(
        jax.ShapeDtypeStruct(values.shape, values.dtype),
        jax.ShapeDtypeStruct((*arrays.table.shape[:3], shape.value_dim, key_dim), values.dtype) if history else None,
        jax.ShapeDtypeStruct((*shape[:3], key_dim, shape.value_dim), jnp.float32) if final else None,
    )


def forward(inputs: Inputs, documents: Documents, options: Options) -> tuple[Any, Saved]:
    (q, k, v), initial, marks = map(whole_tiles, inputs[:3]), inputs.states, marks_of(documents)
    solved = solve.solve(q, k, by_chunk(inputs.g, inputs.beta), marks, options)
    arrays, (shape, limits), parts = Stage(q, k, v, *solved, marks), _plan(v, documents, options), None
    if documents.bounds is None and shape.spans > 1:
        parts = split.split(arrays, initial, shape, options.backend)
        initial = parts.starts
    results = _results(arrays, shape, history=False, final=options.return_state)
    out, _, final, *_ = scan(steps.outputs(options), arrays, Spans(limits, initial), shape, results, options.backend)
    if parts is not None and final is not None:
        final = final[:, -1:]
    return (resize(out, {1: inputs.v.shape[1]}), final), Saved(solved, marks, parts)


def backward(inputs: Inputs, documents: Documents, saved: Saved, cotangents: Any, options: Options) -> Inputs:
    (solved, marks, parts), (d_out, d_final), backend = saved, cotangents, options.backend
    q, k, v, d_out = map(whole_tiles, (*inputs[:3], d_out))
    initial = inputs.states
    time = inputs.v.shape[1]
    shape, limits = _plan(v, documents, options)
    onwards, back = Stage(None, k, v, *solved, marks), Stage(q, k, d_out, *solved, marks)
    retreat = steps.state_gradients(options)
    if parts is not None:
        initial = parts.starts
        d_final = split.starts(retreat, back, parts.maps, d_final, shape, backend)

    results = _results(onwards, shape, history=True, final=False)
    residuals, states, *_ = scan(steps.residuals(), onwards, Spans(limits, initial), shape, results, backend)
    results = _results(back, shape, history=True, final=inputs.states is not None)
    dv, d_states, d_initial, *_ = scan(retreat, back, Spans(limits, d_final), shape, results, backend)
    slices = gradients.Slices(residuals, dv, d_out, states, d_states)
    dq, dk, d_gates = gradients.gradients(slices, gradients.Head(q, k, solved.table, marks), options)

    if parts is not None and d_initial is not None:
        d_initial = d_initial[:, :1]
    dq, dk, dv = (resize(gradient, {1: time}) for gradient in (dq, dk, dv))
    dg, d_beta = by_token(d_gates, time)
    return Inputs(dq, dk, dv, dg, d_beta, d_initial)
