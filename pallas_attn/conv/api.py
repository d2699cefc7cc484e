"""`causal_conv1d`: checks its arguments, chooses an implementation and runs it."""

import functools
from collections.abc import Sequence
from typing import Literal, NamedTuple, TypedDict, Unpack, overload

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from pallas_attn.chunked.packing import ids_at
from pallas_attn.conv import devices, implementations
from pallas_attn.conv.algebra import Inputs, Options, state_or_zeros
from pallas_attn.core import checks, dispatch, pools, sharding
from pallas_attn.core.arrays import keep, keep_or_nan
from pallas_attn.core.backend import Compiler
from pallas_attn.core.collectives import SequenceAxis, varying_like
from pallas_attn.core.sequences import Sequences, are_sound, checked_cu_seqlens

_AXES = {
    "x": "batch time channels",
    "weight": "taps channels",
    "bias": "channels",
    "initial_state": "batch held channels",
    "segment_ids": "batch time",
}
# Any sequence may reach any state, so only the channels can be split.
_RAGGED_AXES = _AXES | {
    "x": "rows time channels",
    "initial_state": "pool held channels",
    "cu_seqlens": "boundaries",
    "slots": "rows",
    "has_initial_state": "rows",
}
_DECODING = 16  # tokens, up to which XLA's fused kernels are all that is needed


class _Arrays(NamedTuple):
    x: jax.Array
    weight: jax.Array
    bias: jax.Array | None
    initial_state: jax.Array | None
    segment_ids: jax.Array | None
    cu_seqlens: jax.Array | None = None
    slots: jax.Array | None = None
    has_initial_state: jax.Array | None = None

    @property
    def inputs(self) -> Inputs:
        return Inputs(self.x, self.weight, jnp.zeros_like(self.weight[0]) if self.bias is None else self.bias)


class _Keywords(TypedDict, total=False):
    """For the overloads: the keywords that do not change the result's type."""

    bias: jax.Array | None
    activation: str | None
    initial_state: jax.Array | None
    segment_ids: jax.Array | None
    cu_seqlens: jax.Array | Sequence[int] | None
    slots: jax.Array | None
    has_initial_state: jax.Array | None
    sequence_axis: SequenceAxis | None
    implementation: str | None
    interpret: bool
    precision: jax.lax.Precision | str | None


@overload
def causal_conv1d(
    x: Array, weight: Array, *, return_state: Literal[False] = False, **keywords: Unpack[_Keywords]
) -> Array: ...
@overload
def causal_conv1d(
    x: Array, weight: Array, *, return_state: Literal[True], **keywords: Unpack[_Keywords]
) -> tuple[Array, Array]: ...
@overload
def causal_conv1d(
    x: Array, weight: Array, *, return_state: bool, **keywords: Unpack[_Keywords]
) -> Array | tuple[Array, Array]: ...
def causal_conv1d(
    x: Float[Array, "batch time channels"],
    weight: Float[Array, "taps channels"],
    *,
    bias: Float[Array, " channels"] | None = None,
    activation: str | None = "silu",
    initial_state: Float[Array, "states taps-1 channels"] | None = None,
    return_state: bool = False,
    segment_ids: Int[Array, "batch time"] | None = None,
    cu_seqlens: Int[Array, " sequences+1"] | Sequence[int] | None = None,
    slots: Int[Array, " sequences"] | None = None,
    has_initial_state: Bool[Array, " sequences"] | None = None,
    sequence_axis: SequenceAxis | None = None,
    implementation: str | None = None,
    interpret: bool = False,
    precision: jax.lax.Precision | str | None = None,
) -> (
    Float[Array, "batch time channels"]
    | tuple[Float[Array, "batch time channels"], Float[Array, "states held channels"]]
):
    """A depthwise causal convolution: `y[t] = activation(bias + sum of weight[-1 - lag] * x[t - lag])`.

    Args:
      x: the tokens, in bfloat16, float16 or float32.
      weight: each channel's taps. The last one is the current token's.
      bias: is added before the activation.
      activation: "silu" or None.
      initial_state: the inputs before each row's first real token, oldest first, in x's dtype. None is zeros.
      return_state: also returns the inputs up to each row's last real token, to hand to the next call.
      segment_ids: the taps start afresh where the non-zero id changes. Id 0 is padding: its output and gradient are
        0, and inside a document it is a position that holds 0.
      cu_seqlens: in place of `segment_ids`, for a batch of 1: `[0, end of the first sequence, end of the second, ...]`.
        Sequence `n` has state `n` even if it is empty, and later tokens are padding. If traced boundaries do not start
        at 0, fall or pass the end, the output is NaN and no state changes. With split time, there are no states.
      slots: with `cu_seqlens`, makes `initial_state` a pool of any size and float dtype, in which sequence `n` has the
        row `slots[n]`. The state that is returned is the pool, updated in place if the caller's `jax.jit` donates it.
        A sequence with a negative slot is skipped, and its output is 0. Slots must differ and lie within the pool: if
        traced ones do not, those sequences change no state, and their output is NaN.
      has_initial_state: with `slots`, False for a sequence that starts from zeros, whatever its row holds.
      sequence_axis: inside `jax.shard_map`, the mesh axis over which time is split in equal, consecutive parts, or a
        tuple of axes with the major one first. On an explicit mesh, split the arrays instead. The result is the
        unsplit call's, and states are the same on every device.
      implementation: "triton", "xla" or "reference". None takes "xla" for up to 16 tokens without
        `cu_seqlens`, and else the first that can run here.
      interpret: runs the named kernels in Pallas's CPU interpreter.
      precision: any value gives sums in full float32, as there is no matmul.

    Returns:
      The output, with the shape and dtype of `x`, or `(output, state)`.
    """
    x = checks.floating("x", x, batch=None, time=None, channels=None)
    batch, time, channels = x.shape
    weight = checks.float32("weight", weight, taps=None, channels=channels)
    bias = None if bias is None else checks.float32("bias", bias, channels=channels)
    if activation is not None and not (isinstance(activation, str) and activation == "silu"):
        raise ValueError(f"activation must be 'silu' or None, got {activation!r}")
    return_state = checks.flag("return_state", return_state)
    sequence_axis = checks.sequence_axis(sequence_axis)
    if cu_seqlens is not None:
        total_length = time * (1 if sequence_axis is None else jax.lax.axis_size(sequence_axis))
        cu_seqlens = checked_cu_seqlens(cu_seqlens, batch, total_length, segment_ids=segment_ids)
    segment_ids, _ = checks.packing(segment_ids, None, batch, time)
    arrays = _with_checked_state(_Arrays(x, weight, bias, None, segment_ids, cu_seqlens), initial_state, slots)
    if has_initial_state is not None:
        arrays = arrays._replace(has_initial_state=_checked_flags(has_initial_state, arrays.slots))

    preferred = (Compiler.XLA,) if time <= _DECODING and cu_seqlens is None else ()
    table = dispatch.preferring(implementations.IMPLEMENTATIONS, *preferred)
    request = dispatch.Request(implementation, interpret, precision)
    chosen, backend = dispatch.choose("causal_conv1d", table, implementations.Call(taps=len(weight)), request, arrays)
    options = Options(backend, silu=activation is not None, return_state=return_state)
    run = _causal_conv1d if cu_seqlens is None else _ragged_conv1d
    return run(chosen, options, sequence_axis, arrays)


def _with_checked_state(arrays: _Arrays, state: object, slots: object) -> _Arrays:
    if slots is not None and (arrays.cu_seqlens is None or state is None):
        raise ValueError("slots needs cu_seqlens, and a pool of states as initial_state")
    if state is None:
        return arrays
    batch, _, channels = arrays.x.shape
    leading: dict[str, int | None] = {"batch": batch}
    if arrays.cu_seqlens is not None:
        leading = {"sequences": len(arrays.cu_seqlens) - 1} if slots is None else {"pool": None}
    state = checks.floating("initial_state", state, **leading, held=len(arrays.weight) - 1, channels=channels)
    if arrays.cu_seqlens is None or slots is None:
        checks.same_dtype(x=arrays.x, initial_state=state)
        return arrays._replace(initial_state=state)
    slots = pools.checked_slots("slots", slots, len(arrays.cu_seqlens) - 1, len(state))
    return arrays._replace(initial_state=state, slots=slots)


def _checked_flags(has_initial_state: object, slots: jax.Array | None) -> jax.Array:
    if slots is None:
        raise ValueError("has_initial_state needs slots; without a pool, put zeros in initial_state")
    flags = checks.shaped("has_initial_state", has_initial_state, sequences=len(slots))
    if flags.dtype != bool:
        raise TypeError(f"has_initial_state must hold booleans, got {flags.dtype}; compare it with 0")
    return flags


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _causal_conv1d(
    chosen: implementations.Convolution, options: Options, sequence_axis: SequenceAxis | None, arrays: _Arrays
) -> jax.Array | tuple[jax.Array, jax.Array]:
    time_axis = sharding.explicit_time_axis(sequence_axis, (arrays.x, arrays.segment_ids))
    sequence_axis = sequence_axis or time_axis

    def on_shards(shards: _Arrays) -> tuple[jax.Array, jax.Array]:
        inputs = shards.inputs
        if sequence_axis is None:
            return chosen.run(inputs, shards.initial_state, shards.segment_ids, options)
        return devices.over_devices(
            lambda x, state, ids: chosen.run(inputs._replace(x=x), state, ids, options),
            inputs.x,
            state_or_zeros(inputs, shards.initial_state),
            shards.segment_ids,
            sequence_axis,
        )

    result_axes = _AXES["x"], _AXES["initial_state"]
    y, final = sharding.run_op(on_shards, options.backend, arrays, _AXES, result_axes, splits_time=bool(time_axis))
    return (y, final) if options.return_state else y


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _ragged_conv1d(
    chosen: implementations.Convolution, options: Options, sequence_axis: SequenceAxis | None, arrays: _Arrays
) -> jax.Array | tuple[jax.Array, jax.Array]:
    if sequence_axis is not None or sharding.explicit_time_axis(None, arrays.x):
        return _ragged_with_split_time(chosen, options, sequence_axis, arrays)

    def on_shards(shards: _Arrays) -> tuple[jax.Array, jax.Array | None]:
        assert shards.cu_seqlens is not None
        _, time, channels = shards.x.shape
        pool = shards.initial_state
        if pool is None and options.return_state:
            shape = len(shards.cu_seqlens) - 1, len(shards.weight) - 1, channels
            pool = varying_like(jnp.zeros(shape, shards.x.dtype), shards)
        sequences = Sequences.of(shards.cu_seqlens, time, shards.slots, 0 if pool is None else len(pool))
        sequences = sequences._replace(has_initial_state=shards.has_initial_state)
        if len(shards.weight) == 1:  # with a single tap the states are empty
            return chosen.run_ragged(shards.inputs, None, sequences, options)[0], pool
        return chosen.run_ragged(shards.inputs, pool, sequences, options)

    result_axes = _RAGGED_AXES["x"], _RAGGED_AXES["initial_state"]
    y, final = sharding.run_op(on_shards, options.backend, arrays, _RAGGED_AXES, result_axes)
    return y if final is None or not options.return_state else (y, final)


def _ragged_with_split_time(
    chosen: implementations.Convolution, options: Options, sequence_axis: SequenceAxis | None, arrays: _Arrays
) -> jax.Array:
    """Runs on segment ids, which keep the sequences apart just as well, but give them no states."""
    if arrays.initial_state is not None or options.return_state:
        raise ValueError("With cu_seqlens and split time there can be no initial_state or return_state; split channels")
    assert arrays.cu_seqlens is not None
    time = total_length = arrays.x.shape[1]
    places = jnp.arange(time, dtype=jnp.int32)
    if sequence_axis is not None:  # the boundaries are those of the whole row
        places += jax.lax.axis_index(sequence_axis) * time
        total_length *= jax.lax.axis_size(sequence_axis)
    is_sound = are_sound(arrays.cu_seqlens, total_length)
    ids = ids_at(keep(is_sound, arrays.cu_seqlens, 0), places)
    y = _causal_conv1d(chosen, options, sequence_axis, arrays._replace(segment_ids=ids, cu_seqlens=None))
    return keep_or_nan(is_sound, y)
