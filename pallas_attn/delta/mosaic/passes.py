"""The gated delta rule on Hopper: how its Mosaic GPU kernels make up the forward and the backward pass.

    pass       kernel                 order                       writes
    forward    solve.py               parallel over chunks        T and each token's scales
               scan.outputs           chunk by chunk              O; if differentiated, V_new and checkpoints of S
    backward   scan.state_gradients   chunk by chunk, reversed    dv, and each chunk's dS
               gradients.py           parallel over checkpoints   dq, dk, dg and dbeta

Where the heads fill the GPU, `solving_scan.py` does the work of both forward kernels in one.
Where a sequence is split over SMs or devices, `split.py` finds every part's initial state and launches the scans.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_attn.chunked import devices
from pallas_attn.chunked.mosaic import pipeline, single_token
from pallas_attn.chunked.mosaic.pipeline import Ends, Shape, Workload
from pallas_attn.chunked.mosaic.schedule import Schedule, laid_out
from pallas_attn.chunked.packing import CHUNK, Documents, in_place
from pallas_attn.chunked.ragged import RaggedBatch
from pallas_attn.chunked.recurrence import on_kernels, on_ragged_kernels
from pallas_attn.core.arrays import ceil_div, resize, round_up, shape_of
from pallas_attn.core.autodiff import NOT_SAVED, PassAxes, Passes
from pallas_attn.core.collectives import SequenceAxis
from pallas_attn.delta.algebra import Inputs, Options, state_or_zeros, with_l2norm_applied
from pallas_attn.delta.mosaic import gradients, scan, solve, solving_scan, split
from pallas_attn.delta.mosaic.scan import Results, Stage, scan_from
from pallas_attn.gpu.mosaic import tma
from pallas_attn.gpu.mosaic.idioms import WIDTH

Outputs = tuple[jax.Array, jax.Array | None]


class Layout(NamedTuple):
    """A call's arrays that have no gradient."""

    documents: Documents | RaggedBatch
    link: devices.Link | None  # to the other devices, if time is split over them
    workload: Workload


class _Residuals(NamedTuple):
    solved: solve.Solved
    packing: jax.Array | None
    schedule: Schedule | None
    maps: split.RowMaps
    v_new: jax.Array
    checkpoints: jax.Array


def padded_dim(head_dim: int) -> int:
    return round_up(head_dim, WIDTH)


class _Spans(NamedTuple):
    """A scan has a span for each job of a ragged batch, or else for each part of a split row."""

    shape: Shape
    state: jax.ShapeDtypeStruct  # of the call's final state
    is_pool: bool = False
    is_split: bool = False  # over SMs or devices

    def ends(self, initial: jax.Array | None, *, final: bool) -> Ends:
        return Ends.of(initial, self.state if final else None, is_pool=self.is_pool)


def _spans(k: jax.Array, values: jax.Array, layout: Layout, options: Options) -> _Spans:
    batch, time, heads, value_dim = values.shape
    shape = Shape(batch, 1, heads, padded_dim(value_dim))
    if isinstance(sequences := layout.documents, RaggedBatch):
        state = shape._replace(spans=sequences.count).state(pipeline.ragged_state_dims(k, values)[0])
        return _Spans(shape._replace(spans=sequences.count + 1), state, is_pool=sequences.slots is not None)
    planned = shape._replace(batch=1, heads=layout.workload.heads)
    parts = split.count_parts(planned, ceil_div(time, CHUNK), options.backend.device.cores)
    is_split = parts > 1 or layout.link is not None
    return _Spans(shape._replace(spans=parts), shape.state(padded_dim(k.shape[3])), is_split=is_split)


def _rounded_states(k: jax.Array, shape: Shape, count: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((shape.batch, shape.heads, count, shape.value_dim, padded_dim(k.shape[3])), k.dtype)


def _checkpoint_interval(solved: solve.Solved, layout: Layout, options: Options) -> int:
    chunks = solved.scales.shape[2]
    return scan.choose_checkpoint_interval(1, layout.workload.heads, chunks, options.backend.device.cores)


def _forward_results(
    k: jax.Array, v: jax.Array, shape: Shape, checkpoints: int | None, schedule: Schedule | None
) -> Results:
    """The output, and for a backward pass, which has a count of `checkpoints`, also those and V_new."""
    if checkpoints is None:
        return Results(values=shape_of(v))
    v_new = pipeline.unpacked_like(v, schedule)
    return Results(values=shape_of(v), v_new=v_new, checkpoints=_rounded_states(k, shape, checkpoints))


def _forward(
    inputs: Inputs, layout: Layout, options: Options, *, is_differentiated: bool = True
) -> tuple[Outputs, _Residuals]:
    backend = options.backend
    q, k, v = (tma.operand(tokens, backend) for tokens in (inputs.q, inputs.k, inputs.v))
    steps_single_tokens = not is_differentiated and single_token.has_work(layout.documents, inputs.v)
    packing, schedule = laid_out(layout.documents, inputs.v.shape[1], steps_single_tokens=steps_single_tokens)
    tokens = solve.Tokens(q, k, inputs.g, inputs.beta, packing)
    spans = _spans(inputs.k, v, layout, options)
    ends = spans.ends(inputs.initial_state, final=options.return_state)

    shapes = solve.results_for(tokens, schedule, options)
    interval = _checkpoint_interval(shapes, layout, options)
    forward = scan.outputs(options)._replace(checkpoint_interval=interval)
    checkpoints = scan.count_checkpoints(shapes.scales.shape[2], interval, schedule) if is_differentiated else None
    wanted = _forward_results(k, v, spans.shape, checkpoints, schedule)

    maps = split.RowMaps()
    scans_whole_rows = schedule is None and not spans.is_split
    if scans_whole_rows and solving_scan.is_faster(spans.shape, tokens, options, is_differentiated):
        results, solved, final = solving_scan.solve_and_scan(forward, spans.shape, tokens, v, wanted, ends, options)
    else:
        solved = solve.solve(tokens, schedule, options)
        arrays = Stage(q, k, v, solved.inverse, solved.scales, packing)
        if spans.is_split:
            parts = split.Parts(spans.shape, solved.log_decay_chunk, layout.link, backend)
            maps = parts.maps(arrays)
            results, final = parts.scan(forward, arrays, maps, wanted, inputs.initial_state, final=options.return_state)
        else:
            solved = solved._replace(log_decay_chunk=None)  # Only a split reads it.
            results, final = scan_from(forward, spans.shape, arrays, schedule, wanted, ends, backend)

    out = results.values
    if schedule is not None and steps_single_tokens:
        singles = single_token.Tokens(q, k, v, inputs.g, inputs.beta, options.scale, options.l2norm)
        out, final = single_token.add_to(out, final, singles, spans.shape, schedule, ends, backend)
    residuals = _Residuals(solved, packing, schedule, maps, results.v_new, results.checkpoints)
    return (tma.result(out, like=inputs.v), final), residuals


def _infer(inputs: Inputs, layout: Layout, options: Options) -> Outputs:
    """With no residuals, it can plan for the shard that it has."""
    batch, _, heads, _ = inputs.v.shape
    outputs, _ = _forward(inputs, layout._replace(workload=Workload(batch * heads)), options, is_differentiated=False)
    return outputs


def _needed_inputs(inputs: Inputs) -> Inputs:
    """The inputs that the backward pass keeps, which are q and k.

    V_new replaces v, and the scales replace the gates. Of the initial state, it needs only whether there was one.
    """
    initial_state = None if inputs.initial_state is None else NOT_SAVED
    return inputs._replace(v=NOT_SAVED, g=NOT_SAVED, beta=NOT_SAVED, initial_state=initial_state)


def _backward(inputs: Inputs, layout: Layout, residuals: _Residuals, cotangents: Outputs, options: Options) -> Inputs:
    backend = options.backend
    if layout.link is not None:
        # Where the cotangents do not depend on the output, XLA would start this pass's exchange during the forward
        # scan, which holds every SM.
        cotangents, _ = lax.optimization_barrier((cotangents, residuals.v_new))
    cotangent, d_final = cotangents
    q, k, d_out = (tma.operand(tokens, backend) for tokens in (inputs.q, inputs.k, cotangent))
    arrays = Stage(q, k, d_out, residuals.solved.inverse, residuals.solved.scales, residuals.packing)
    spans = _spans(inputs.k, d_out, layout, options)

    wanted = Results(values=shape_of(d_out), states=_rounded_states(k, spans.shape, arrays.scales.shape[2]))
    has_state = inputs.initial_state is not None
    reverse = scan.state_gradients(options)
    if spans.is_split:
        parts = split.Parts(spans.shape, residuals.solved.log_decay_chunk, layout.link, backend)
        back, d_initial = parts.scan(reverse, arrays, residuals.maps, wanted, d_final, final=has_state)
    else:
        ends = spans.ends(d_final, final=has_state)
        back, d_initial = scan_from(reverse, spans.shape, arrays, residuals.schedule, wanted, ends, backend)

    gradient_inputs = gradients.Arrays(
        gradients.Slices(residuals.v_new, back.values, d_out, back.states),
        gradients.Head(q, k, residuals.solved.scales, residuals.packing),
        residuals.checkpoints,
        residuals.schedule,
    )
    found = gradients.gradients(gradient_inputs, _checkpoint_interval(residuals.solved, layout, options), options)
    time = cotangent.shape[1]
    assert found.dg is not None and found.d_beta is not None
    return Inputs(
        q=tma.result(found.dq, like=inputs.q),
        k=tma.result(found.dk, like=inputs.k),
        v=tma.result(back.values, like=cotangent),
        g=resize(found.dg, {1: time}),
        beta=resize(found.d_beta, {1: time}),
        initial_state=d_initial,
    )


_RESIDUAL_AXES = _Residuals._make(
    ["batch heads", "batch", "batch", "batch parts heads", "batch time heads", "batch heads"]
)
PASSES = Passes(_forward, _backward, _infer, _needed_inputs, axes=PassAxes(residuals=_RESIDUAL_AXES))


def _fuses_l2norm(k: jax.Array) -> bool:
    """Whether the kernels apply l2norm themselves. Otherwise XLA does, before them.

    A row of zeros is scaled by 1000, which could overflow float16. And l2norm's gradient needs a whole row of dq or dk,
    so one job of the gradient kernel must hold all of K.
    """
    key_dim = padded_dim(k.shape[3])
    return k.dtype == jnp.bfloat16 and gradients.key_columns(key_dim) == key_dim


def _layout(documents: Documents | RaggedBatch, link: devices.Link | None, inputs: Inputs) -> Layout:
    batch, _, heads, _ = inputs.v.shape
    return Layout(documents, link, Workload.expected(batch * heads, inputs))


def run(inputs: Inputs, segment_ids: jax.Array | None, options: Options, link: devices.Link | None = None) -> Outputs:
    """The output and the final state on one device."""
    documents = Documents() if segment_ids is None else in_place(segment_ids)
    if not _fuses_l2norm(inputs.k):
        inputs, options = with_l2norm_applied(inputs, documents.real, options)
    return on_kernels(PASSES, padded_dim, inputs, _layout(documents, link, inputs), options, pads_tokens=False)


def run_ragged(inputs: Inputs, sequences: RaggedBatch, options: Options) -> Outputs:
    """`run` for sequences with states of their own."""
    if not _fuses_l2norm(inputs.k):
        real = sequences.segment_ids(jnp.arange(inputs.k.shape[1], dtype=jnp.int32)) != 0
        inputs, options = with_l2norm_applied(inputs, real, options)
    layout_of = functools.partial(_layout, link=None, inputs=inputs)
    dims = pipeline.ragged_state_dims(inputs.k, inputs.v)
    return on_ragged_kernels(PASSES, dims, inputs, sequences, layout_of, options)


def run_over_devices(inputs: Inputs, segment_ids: jax.Array | None, options: Options, axis: SequenceAxis) -> Outputs:
    """`run` with time split over devices. They exchange their M and B inside each pass, so the main scans run once."""

    def run_linked(state: jax.Array | None, link: devices.Link) -> Outputs:
        own = None if inputs.initial_state is None else state  # zeros would cost the kernels a load, and a gradient
        return run(inputs._replace(initial_state=own), segment_ids, options, link)

    states: jax.Array | None = state_or_zeros(inputs, options)
    return devices.over_linked_devices(run_linked, states, segment_ids, options.max_segments, axis)
