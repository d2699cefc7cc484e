"""The path from a recurrence's checked call to its kernels, which the delta rule and linear attention both take.

    run_call      splits the batch and the heads over a mesh, and time over `sequence_axis`. It hands sequences with
                  states of their own to the kernels as `ragged.RaggedBatch`. Where documents share chunks, it keeps an
                  inf or NaN within its document by `isolation.py`.
    in_chunks     turns segment ids into `Documents`, for an implementation that works chunk by chunk
    on_kernels    pads the head dims, and runs the kernels under their `custom_vjp`

A state is an array or a record of them, each [batch, documents, heads, K] or [batch, documents, heads, K, V].
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, Generic, Protocol, Self, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from pallas_attn.chunked import isolation, ragged
from pallas_attn.chunked.arguments import PackedCall, places
from pallas_attn.chunked.decay import floored
from pallas_attn.chunked.packing import Documents, over_documents
from pallas_attn.chunked.ragged import RaggedBatch, Status
from pallas_attn.core import sharding
from pallas_attn.core.arrays import Tree, keep, keep_or_nan, resize, take_along_time
from pallas_attn.core.autodiff import Layout, Passes, Residuals, by_pass, run_kernels
from pallas_attn.core.backend import Backend
from pallas_attn.core.collectives import SequenceAxis, varying_like

# Sequences without states share chunks if they are shorter than this on average. Apart, each would fill a whole chunk.
_SHORTEST_APART = 128
# They also share them in a row this long whose heads cannot fill the GPU, because only then can it be split over SMs.
_SHORTEST_SPLIT = 4096
_COLUMNS_PER_SM = 16  # of all heads' values, below which they cannot


@dataclasses.dataclass(frozen=True)
class CommonOptions:
    """The static arguments that both recurrences have."""

    backend: Backend
    scale: float
    return_state: bool
    max_segments: int | None


class CommonInputs(Protocol):
    """A named tuple of a call's differentiable arrays. All but the state are [batch, time, ...]."""

    @property
    def q(self) -> jax.Array: ...
    @property
    def k(self) -> jax.Array: ...
    @property
    def v(self) -> jax.Array: ...
    @property
    def g(self) -> jax.Array | None: ...
    @property
    def initial_state(self) -> object: ...  # None is zeros
    def _replace(self, *args: Any, **fields: Any) -> Self: ...


Inputs = TypeVar("Inputs", bound=CommonInputs)
Options = TypeVar("Options", bound=CommonOptions)
State = TypeVar("State")

# An implementation on one device: (inputs, segment ids, options) -> (out, final state).
Run: TypeAlias = Callable[[Inputs, jax.Array | None, Options], tuple[jax.Array, State]]
# The same for a ragged batch, whose `options.max_segments` is its count of sequences. With `RaggedBatch.slots`, the
# initial state is the pool, the final state is that pool updated in place, and no gradient is taken.
RunRagged: TypeAlias = Callable[[Inputs, RaggedBatch, Options], tuple[jax.Array, State]]


@dataclasses.dataclass(frozen=True)
class Op(Generic[Inputs, Options, State]):
    """What the path needs to know about a recurrence."""

    axes: Mapping[str, str]  # of each argument
    result_axes: object  # of the output and the final state
    reference: Run[Inputs, Options, State]  # the token scan
    # Runs any implementation with time split over a mesh axis: (run, inputs, segment ids, options, axis).
    over_devices: Callable[
        [Run[Inputs, Options, State], Inputs, jax.Array | None, Options, SequenceAxis], tuple[jax.Array, State]
    ]
    # The entries of a final state that are not all finite if another document's inf or NaN has reached it.
    checked_part: Callable[[State], object] = lambda state: state


@dataclasses.dataclass(frozen=True)
class Runs(Generic[Inputs, Options, State]):
    """What the chosen implementation offers for a call."""

    run: Run[Inputs, Options, State]
    # Without it, sequences with states of their own reach `run` as segment ids and `options.max_segments`.
    ragged: RunRagged[Inputs, Options, State] | None = None
    # `run` with time split over a mesh axis, for one state a row. Without it, `Op.over_devices` calls `run`.
    over_devices: Callable[[Inputs, jax.Array | None, Options, SequenceAxis], tuple[jax.Array, State]] | None = None


def run_call(
    op: Op[Inputs, Options, State],
    runs: Runs[Inputs, Options, State],
    inputs: Inputs,
    packing: PackedCall,
    options: Options,
    sequence_axis: SequenceAxis | None,
) -> tuple[jax.Array, State | None]:
    """The output, and the final state in the caller's shape if it is wanted."""
    time_axis = sharding.explicit_time_axis(sequence_axis, (inputs._replace(initial_state=None), packing.segment_ids))
    run_packed = functools.partial(_run_packed, op, runs, options, sequence_axis, time_axis)
    sequences, time = packing.sequences, inputs.k.shape[1]
    if sequences is None:
        out, final = run_packed(inputs, packing.segment_ids, None)
        return out, final if options.max_segments else jax.tree.map(lambda state: state[:, 0], final)

    run = runs.ragged if sequence_axis is None and time_axis is None else None
    if run and (options.max_segments or not _is_faster_packed(inputs.v, sequences.count, options.backend)):
        out, final = _run_ragged(op, run, inputs, sequences, options)
    else:
        out, final = _as_segment_ids(run_packed, inputs, sequences, places(time, sequence_axis), options)
    return out, jax.tree.map(lambda states: states.squeeze(0), final)


def _is_faster_packed(v: jax.Array, sequences: int, backend: Backend) -> bool:
    _, time, heads, value_dim = v.shape
    is_split = time >= _SHORTEST_SPLIT and heads * value_dim < _COLUMNS_PER_SM * backend.device.cores
    return is_split or time < _SHORTEST_APART * sequences


def _run_ragged(
    op: Op[Inputs, Options, State],
    run: RunRagged[Inputs, Options, State],
    inputs: Inputs,
    sequences: RaggedBatch,
    options: Options,
) -> tuple[jax.Array, State | None]:
    options = dataclasses.replace(options, max_segments=sequences.count)

    def on_shards(arrays: tuple[Inputs, RaggedBatch]) -> tuple[jax.Array, State | None]:
        out, final = run(*arrays, options)
        return out, final if options.return_state else None

    def run_on_mesh(arrays: tuple[Inputs, RaggedBatch]) -> tuple[jax.Array, State | None]:
        axes = {**op.axes, **dict.fromkeys(RaggedBatch._fields, "batch sequences")}
        return sharding.run_op(on_shards, options.backend, arrays, axes, op.result_axes)

    def train(arrays: tuple[Inputs, RaggedBatch]) -> tuple[jax.Array, State | None]:
        """A differentiated call may not overwrite the states that it starts from."""
        return on_own_rows(lambda *arrays: run_on_mesh(arrays), *arrays)

    if sequences.slots is None:
        return run_on_mesh((inputs, sequences))
    return by_pass(run_on_mesh, train, (inputs, sequences))


def on_own_rows(
    run: Callable[[Inputs, RaggedBatch], tuple[jax.Array, State]], inputs: Inputs, sequences: RaggedBatch
) -> tuple[jax.Array, State]:
    """Runs a call on a pool with no slots, on a copy of its sequences' rows."""
    own = inputs._replace(initial_state=ragged.initial_states(inputs.initial_state, sequences))
    status = jnp.where(sequences.runs, Status.FROM_STATE.value, sequences.status)
    out, final = run(own, RaggedBatch(sequences.bounds, status))
    return out, ragged.with_final_states(inputs.initial_state, sequences, final) if jax.tree.leaves(final) else final


def _as_segment_ids(
    run_packed: Callable[[Inputs, jax.Array, jax.Array | None], tuple[jax.Array, State | None]],
    inputs: Inputs,
    sequences: RaggedBatch,
    places: jax.Array,
    options: Options,
) -> tuple[jax.Array, State | None]:
    """Runs `cu_seqlens` as segment ids, for the tokens at these places of the row.

    Ids cannot express a sequence that has no token to run. So for the call the states of such sequences are moved
    behind all others. No document uses them there, and they come back unchanged.
    """
    ids, bounds = sequences.segment_ids(places), sequences.bounds[0]
    is_valid = sequences.status != Status.INVALID
    if options.max_segments is None:
        ends = jnp.clip(jnp.concatenate([bounds[:-2], bounds[1:-1] - 1]) - places[0], 0, len(places) - 1)
        out, _ = run_packed(inputs, ids, ends)
        return keep_or_nan(is_valid[:, -1], out), None

    order = jnp.argsort((~sequences.runs[0] | (bounds[:-1] == bounds[1:]))[:-1], stable=True)
    initial = ragged.take_states(ragged.initial_states(inputs.initial_state, sequences), order)
    out, final = run_packed(inputs._replace(initial_state=initial), ids, None)
    out = keep_or_nan(take_along_time(is_valid, sequences.of_tokens(places)), out)
    if final is None:
        return out, None
    final = ragged.take_states(final, jnp.argsort(order))
    if sequences.slots is None:
        return out, jax.tree.map(lambda states: keep_or_nan(is_valid[:, -1], states), final)
    return out, ragged.with_final_states(inputs.initial_state, sequences, final)


def _run_packed(
    op: Op[Inputs, Options, State],
    runs: Runs[Inputs, Options, State],
    options: Options,
    sequence_axis: SequenceAxis | None,
    time_axis: SequenceAxis | None,
    inputs: Inputs,
    segment_ids: jax.Array | None,
    ends: jax.Array | None,
) -> tuple[jax.Array, State | None]:
    """A call with segment ids or with no packing. `time_axis` is from `sharding.explicit_time_axis`.

    `ends` is only for `cu_seqlens` without states: the places of each sequence's first and last token.
    """
    sequence_axis = sequence_axis or time_axis

    def run(inputs: Inputs, ids: jax.Array | None, options: Options) -> tuple[jax.Array, State]:
        if runs.ragged is None or options.max_segments is None or ids is None:
            return runs.run(inputs, ids, options)
        sequences = varying_like(ragged.from_segment_ids(ids, options.max_segments), inputs)
        return runs.ragged(inputs, sequences, options)

    def over_time(
        which: Run[Inputs, Options, State], inputs: Inputs, ids: jax.Array | None, options: Options = options
    ) -> tuple[jax.Array, State]:
        if sequence_axis is None:
            return which(inputs, ids, options)
        options = dataclasses.replace(options, return_state=True)
        if which is run and runs.over_devices is not None and options.max_segments is None:
            return runs.over_devices(inputs, ids, options, sequence_axis)
        return op.over_devices(which, inputs, ids, options, sequence_axis)

    def output_of(which: Run[Inputs, Options, State], options: Options = options) -> isolation.Stateless[Inputs]:
        return lambda inputs, ids: over_time(which, inputs, ids, options)[0]

    def sequences_apart(inputs: Inputs, ids: jax.Array, ends: jax.Array) -> jax.Array:
        in_place, reference = output_of(run), output_of(op.reference)
        if options.backend.compiler.is_pallas:
            return isolation.sequences_apart_on_kernels(in_place, reference, sequence_axis)(inputs, ids, ends)
        aligned = output_of(run, dataclasses.replace(options, max_segments=len(ends) // 2))
        return isolation.sequences_apart_in_plain_jax(in_place, aligned, reference, sequence_axis)(inputs, ids, ends)

    def on_shards(arrays: tuple[Inputs, dict[str, jax.Array | None]]) -> tuple[jax.Array, State | None]:
        inputs, layout = arrays
        ids, ends = layout["segment_ids"], layout["ends"]
        if time_axis is not None and ends is not None:  # They count from the start of the whole row.
            time = inputs.k.shape[1]
            ends = jnp.clip(ends - lax.axis_index(time_axis) * time, 0, time - 1)
        is_one_token = inputs.k.shape[1] == 1 and sequence_axis is None
        if ids is None or options.max_segments is not None or is_one_token or runs.run is op.reference:
            return over_time(run, inputs, ids)  # no two documents share a chunk
        if ends is not None:
            return sequences_apart(inputs, ids, ends), None
        results = over_time(run, inputs, ids)
        if not options.return_state:
            return results
        reference = functools.partial(over_time, op.reference)
        return isolation.with_own_final_state(
            results, reference, inputs, ids, checked_part=op.checked_part, axis=sequence_axis
        )

    arrays = inputs, {"segment_ids": segment_ids, "ends": ends}
    axes = {**op.axes, "ends": "ends"}
    out, final = sharding.run_op(on_shards, options.backend, arrays, axes, op.result_axes, splits_time=bool(time_axis))
    return out, final if options.return_state else None


def in_chunks(
    run_chunks: Callable[[Inputs, Documents, Options], tuple[jax.Array, State]],
    inputs: Inputs,
    segment_ids: jax.Array | None,
    options: Options,
    *,
    floors_gates: bool = True,
) -> tuple[jax.Array, State]:
    """Calls `run_chunks` with the row's documents laid out, and with gates that are 0 at padding.

    They are floored too, unless the kernels do that themselves.
    """

    def run(tokens: Inputs, documents: Documents) -> tuple[jax.Array, State]:
        g = tokens.g
        if g is not None:
            g = floored(g, documents.real) if floors_gates else keep(documents.real, g)
        return run_chunks(tokens._replace(g=g, initial_state=inputs.initial_state), documents, options)

    return over_documents(run, inputs._replace(initial_state=None), segment_ids, options.max_segments)


def _resized_state(state: Tree, key_dim: int, value_dim: int) -> Tree:
    return jax.tree.map(lambda x: resize(x, {3: key_dim, 4: value_dim} if x.ndim == 5 else {3: key_dim}), state)


def on_kernels(
    passes: Passes[Inputs, Layout, Options, tuple[jax.Array, State], Residuals],
    padded_dim: Callable[[int], int],
    inputs: Inputs,
    layout: Layout,
    options: Options,
    *,
    key_padding: float = 0.0,
    pads_tokens: bool = True,
) -> tuple[jax.Array, State]:
    """Runs kernels whose head dims are those that `padded_dim` gives. q and k are padded with `key_padding`.

    Without `pads_tokens` only the state is padded, for kernels that read past a head's end as zeros themselves.
    """
    key_dim, value_dim = inputs.k.shape[3], inputs.v.shape[3]
    wide_key_dim, wide_value_dim = padded_dim(key_dim), padded_dim(value_dim)
    widths = (0, 0), (0, 0), (0, 0), (0, wide_key_dim - key_dim)
    padded = inputs._replace(initial_state=_resized_state(inputs.initial_state, wide_key_dim, wide_value_dim))
    if pads_tokens:
        q, k = (jnp.pad(x, widths, constant_values=key_padding) for x in (inputs.q, inputs.k))
        padded = padded._replace(q=q, k=k, v=resize(inputs.v, {3: wide_value_dim}))
    out, final = run_kernels(passes, padded, layout, options)
    return resize(out, {3: value_dim}), _resized_state(final, key_dim, value_dim)


def on_ragged_kernels(
    passes: Passes[Inputs, Layout, Options, tuple[jax.Array, State], Residuals],
    state_dims: tuple[int, int],
    inputs: Inputs,
    sequences: RaggedBatch,
    layout_of: Callable[[RaggedBatch], Layout],
    options: Options,
) -> tuple[jax.Array, State]:
    """`on_kernels` for a ragged batch, and kernels that take any tokens but states of these dims, (K, V).

    If the states must be padded, only the sequences' own rows of a pool are.
    """
    dims = inputs.k.shape[3], inputs.v.shape[3]

    def run(inputs: Inputs, sequences: RaggedBatch) -> tuple[jax.Array, State]:
        padded = inputs._replace(initial_state=_resized_state(inputs.initial_state, *state_dims))
        out, final = run_kernels(passes, padded, layout_of(sequences), options)
        return out, _resized_state(final, *dims)

    if sequences.slots is None or dims == state_dims:
        return run(inputs, sequences)
    return on_own_rows(run, inputs, sequences)
