"""The forward and the backward pass of KDA and GLA on Hopper, from the four kernels in this folder.

    pass      kernel                    order      reads                                   writes
    forward   `solve.py`                parallel   q, k, g, beta                           T, P, the decayed q and k
              `scan.OUTPUTS`            serial     the solve's results, v                  O; V_new and S in training
    backward  `scan.STATE_GRADIENTS`    reversed   the solve's results, dO                 dV, dS
              `gradients.py`            parallel   q, k, the gates, V_new, dV, dO, S, dS   dq, dk, dg, dbeta

The backward pass recomputes nothing: a training call saves the solve's results, V_new in place of v, and the state that
enters each chunk. GLA is the case with no beta, in which the keys do not read the state, T = I and V_new = V.

Where a long sequence has few heads, `split.py` first finds the initial state of each of its parts.
"""

import dataclasses
import functools
from typing import NamedTuple

import jax

from pallas_attn.chunked.mosaic import pipeline, single_token
from pallas_attn.chunked.mosaic.pipeline import Ends, Shape, Workload
from pallas_attn.chunked.mosaic.schedule import Schedule, laid_out
from pallas_attn.chunked.packing import Documents, in_place
from pallas_attn.chunked.ragged import RaggedBatch
from pallas_attn.chunked.recurrence import CommonOptions, on_kernels, on_ragged_kernels
from pallas_attn.core.arrays import resize, round_up, sum_groups
from pallas_attn.core.autodiff import NOT_SAVED, PassAxes, Passes
from pallas_attn.gpu.mosaic import tma
from pallas_attn.gpu.mosaic.idioms import WIDTH
from pallas_attn.kda.algebra import Inputs
from pallas_attn.kda.mosaic import gradients, scan, solve, split
from pallas_attn.kda.mosaic.scan import ScanResults, Stage
from pallas_attn.kda.mosaic.solve import Solved

Outputs = tuple[jax.Array, jax.Array | None]


@dataclasses.dataclass(frozen=True)
class _Options(CommonOptions):
    l2norm: bool


class _Layout(NamedTuple):
    """A call's arrays that have no gradient."""

    documents: Documents | RaggedBatch
    workload: Workload


class _Saved(NamedTuple):
    solved: Solved
    packing: jax.Array | None
    schedule: Schedule | None
    matrices: jax.Array | None  # each part's M, if the rows are split
    v_new: jax.Array | None
    states: jax.Array


def _padded_dim(head_dim: int) -> int:
    return round_up(head_dim, WIDTH)


def _gate_channels(k: jax.Array) -> int:
    """A thread loads gates in pairs, and a warp 8 channels at a time."""
    return round_up(k.shape[3], 8)


def _stage(solved: Solved, values: jax.Array, packing: jax.Array | None) -> Stage:
    return Stage(solved._replace(gates=None, per_token=None), values, packing)


def _shape(arrays: Stage, layout: _Layout, options: _Options) -> Shape:
    """A scan has a span for each job of a ragged batch, or else for each part of a row."""
    batch, heads, chunks = arrays.solved.scores.shape[:3]
    value_dim = _padded_dim(arrays.values.shape[3])
    if isinstance(layout.documents, RaggedBatch):
        return Shape(batch, layout.documents.count + 1, heads, value_dim)
    planned = Shape(1, 1, layout.workload.heads, value_dim)
    return Shape(batch, split.count_parts(planned, chunks, options.backend.device.cores), heads, value_dim)


def _ends(shape: Shape, k: jax.Array, initial: jax.Array | None, layout: _Layout, *, final: bool) -> Ends:
    sequences = layout.documents
    if not isinstance(sequences, RaggedBatch):
        return Ends(initial, shape._replace(spans=1).state(_padded_dim(k.shape[3])) if final else None)
    state = shape._replace(spans=sequences.count).state(pipeline.ragged_state_dims(k, k)[0])
    return Ends.of(initial, state if final else None, is_pool=sequences.slots is not None)


def _wanted(arrays: Stage, *, states: bool) -> ScanResults:
    batch, heads, chunks = arrays.solved.scores.shape[:3]
    _, time, _, value_dim = arrays.values.shape
    like_values = functools.partial(jax.ShapeDtypeStruct, dtype=arrays.values.dtype)
    each_state = like_values((batch, heads, chunks, _padded_dim(value_dim), arrays.key_dim))
    return ScanResults(like_values((batch, time, heads, value_dim)), states=each_state if states else None)


def _forward(
    inputs: Inputs, layout: _Layout, options: _Options, *, is_differentiated: bool = True
) -> tuple[Outputs, _Saved]:
    backend = options.backend
    q, k, v = (tma.operand(tokens, backend) for tokens in (inputs.q, inputs.k, inputs.v))
    g = resize(inputs.g, {3: _gate_channels(inputs.k)})
    steps_single_tokens = not is_differentiated and single_token.has_work(layout.documents, inputs.v)
    packing, schedule = laid_out(layout.documents, g.shape[1], steps_single_tokens=steps_single_tokens)
    solved = solve.solve(
        solve.SolveInputs(q, k, g, inputs.beta, packing, schedule),
        backend,
        heads=inputs.heads,
        scale=options.scale,
        l2norm=options.l2norm,
        keeps_gates=is_differentiated,
    )

    arrays = _stage(solved, v, packing)
    shape = _shape(arrays, layout, options)
    ends = _ends(shape, inputs.k, inputs.initial_state, layout, final=options.return_state)
    wanted = _wanted(arrays, states=is_differentiated)
    if is_differentiated and inputs.beta is not None:
        wanted = wanted._replace(v_new=pipeline.unpacked_like(v, schedule))
    matrices = None
    if schedule is None and shape.spans > 1:
        parts = split.Parts(shape, backend)
        matrices, offsets = parts.maps(arrays)
        results, final = parts.scan(scan.OUTPUTS, arrays, matrices, offsets, wanted, ends)
    else:
        results, final = scan.scan_from(scan.OUTPUTS, shape, arrays, schedule, wanted, ends, backend)
    if schedule is not None and steps_single_tokens:
        tokens = single_token.Tokens(q, k, v, g, inputs.beta, options.scale, options.l2norm)
        out, final = single_token.add_to(results.tiles, final, tokens, shape, schedule, ends, backend)
        results = ScanResults(out)
    saved = _Saved(solved, packing, schedule, matrices, results.v_new, results.states)
    return (tma.result(results.tiles, like=inputs.v), final), saved


def _infer(inputs: Inputs, layout: _Layout, options: _Options) -> Outputs:
    """With no residuals, it can plan for the shard that it has."""
    layout = layout._replace(workload=Workload(len(inputs.v) * inputs.heads))
    outputs, _ = _forward(inputs, layout, options, is_differentiated=False)
    return outputs


def _needed_inputs(inputs: Inputs) -> Inputs:
    """Leaves out the inputs whose values the backward pass does not read.

    It reads the gates and beta from the solve's results, and V_new in place of v.
    """
    initial_state = None if inputs.initial_state is None else NOT_SAVED
    if inputs.beta is None:
        return inputs._replace(g=NOT_SAVED, initial_state=initial_state)
    return inputs._replace(v=NOT_SAVED, g=NOT_SAVED, beta=NOT_SAVED, initial_state=initial_state)


def _backward(inputs: Inputs, layout: _Layout, saved: _Saved, cotangents: Outputs, options: _Options) -> Inputs:
    backend = options.backend
    cotangent, d_final = cotangents
    solved = saved.solved
    q, k, d_out = (tma.operand(tokens, backend) for tokens in (inputs.q, inputs.k, cotangent))
    arrays = _stage(solved, d_out, saved.packing)
    shape = _shape(arrays, layout, options)
    ends = _ends(shape, inputs.k, d_final, layout, final=inputs.initial_state is not None)
    reverse, wanted = scan.STATE_GRADIENTS, _wanted(arrays, states=True)
    if saved.matrices is None:
        back, d_initial = scan.scan_from(reverse, shape, arrays, saved.schedule, wanted, ends, backend)
    else:
        parts = split.Parts(shape, backend)
        offsets = parts.gradient_offsets(reverse, arrays)
        back, d_initial = parts.scan(reverse, arrays, saved.matrices, offsets, wanted, ends)

    is_delta = inputs.beta is not None
    v_new = tma.operand(inputs.v, backend) if saved.v_new is None else saved.v_new
    found = gradients.gradients(
        gradients.ValueInputs(v_new, back.tiles if is_delta else None, d_out, saved.states, back.states),
        gradients.KeyInputs(q, k, solved.gates, solved.decay_chunk, solved.per_token),
        saved.schedule,
        (cotangent.shape[1], _gate_channels(inputs.k)),
        gradients.GradientOptions(options.scale, options.l2norm, saved.packing is not None, backend),
    )
    value_heads = v_new.shape[2]
    return Inputs(
        q=sum_groups(tma.result(found.dq, like=inputs.q), q.shape[2]),
        k=sum_groups(tma.result(found.dk, like=inputs.k), k.shape[2]),
        v=sum_groups(tma.result(back.tiles, like=cotangent), value_heads),
        g=sum_groups(tma.result(found.dg, like=inputs.k), value_heads),
        beta=found.d_beta.sum(0) if is_delta else None,
        initial_state=d_initial,
    )


_RESIDUAL_AXES = ["batch heads", "batch", "batch", "batch parts heads", "batch time heads", "batch heads"]
_PASSES = Passes(_forward, _backward, _infer, _needed_inputs, axes=PassAxes(residuals=_Saved._make(_RESIDUAL_AXES)))


def _layout(inputs: Inputs, documents: Documents | RaggedBatch) -> _Layout:
    return _Layout(documents, Workload.expected(len(inputs.v) * inputs.heads, inputs))


def _options(options: CommonOptions, l2norm: bool) -> _Options:
    return _Options(options.backend, options.scale, options.return_state, options.max_segments, l2norm)


def run(inputs: Inputs, segment_ids: jax.Array | None, options: CommonOptions, *, l2norm: bool) -> Outputs:
    """The output and, if `options` asks for it, the final state, on one device. It is differentiable."""
    layout = _layout(inputs, Documents() if segment_ids is None else in_place(segment_ids))
    return on_kernels(_PASSES, _padded_dim, inputs, layout, _options(options, l2norm), pads_tokens=False)


def run_ragged(inputs: Inputs, sequences: RaggedBatch, options: CommonOptions, *, l2norm: bool) -> Outputs:
    """`run` for sequences with states of their own."""
    dims = pipeline.ragged_state_dims(inputs.k, inputs.v)
    layout_of = functools.partial(_layout, inputs)
    return on_ragged_kernels(_PASSES, dims, inputs, sequences, layout_of, _options(options, l2norm))
