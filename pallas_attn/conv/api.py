"""`causal_conv1d`: checks its arguments, chooses an implementation and runs it."""

import functools
import importlib
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from pallas_attn.common import checks, dispatch, sharding
from pallas_attn.common.autodiff import run_kernels
from pallas_attn.common.segments import Documents, in_place
from pallas_attn.conv import reference, sequence, state, xla
from pallas_attn.conv.taps import Inputs, Options

_AXES = {
    "x": "batch time channels",
    "weight": "taps channels",
    "bias": "channels",
    "initial_state": "batch held channels",
    "segment_ids": "batch time",
}
_MOST_TAPS = 8  # on the kernel, which holds a window in registers
_DECODING = 16  # tokens, up to which XLA's fused kernels are all that is needed


def causal_conv1d(
    x: Float[Array, "batch time channels"],
    weight: Float[Array, "taps channels"],
    *,
    bias: Float[Array, " channels"] | None = None,
    activation: str | None = "silu",
    initial_state: Float[Array, "batch taps-1 channels"] | None = None,
    return_state: bool = False,
    segment_ids: Int[Array, "batch time"] | None = None,
    sequence_axis: str | None = None,
    implementation: str | None = None,
    interpret: bool = False,
    precision: jax.lax.Precision | str | None = None,
) -> Any:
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
      sequence_axis: inside `jax.shard_map`, the mesh axis over which time is split in equal, consecutive parts. The
        result is the unsplit call's, and states are the same on every device.
      implementation: "triton", "xla" or "reference". None takes "xla" for up to 16 tokens, and else the first
        that can run here.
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
    if initial_state is not None:
        initial_state = checks.floating(
            "initial_state", initial_state, batch=batch, held=len(weight) - 1, channels=channels
        )
        checks.same_dtype(x=x, initial_state=initial_state)
    segment_ids, _ = checks.packing(segment_ids, None, batch, time)
    return_state, sequence_axis = checks.flag("return_state", return_state), checks.sequence_axis(sequence_axis)

    order: dict[str, dispatch.Refusal] = {
        "triton": functools.partial(_triton_refusal, len(weight)),
        "xla": dispatch.accepts_all,
        "reference": dispatch.accepts_all,
    }
    if time <= _DECODING:
        order = {"xla": order["xla"]} | order
    backend = dispatch.choose("causal_conv1d", order, implementation, interpret, precision)
    options = Options(backend, activation is not None, return_state)
    arrays = dict(zip(_AXES, (x, weight, bias, initial_state, segment_ids), strict=True))
    return _causal_conv1d(options, sequence_axis, arrays)


def _triton_refusal(taps: int, backend: dispatch.Backend) -> str | None:
    if taps > _MOST_TAPS:
        return f"its kernels take up to {_MOST_TAPS} taps, not {taps}"
    return dispatch.triton_refusal()(backend)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _causal_conv1d(options: Options, sequence_axis: str | None, arrays: dict[str, Any]) -> Any:
    def on_shards(x: jax.Array, weight: jax.Array, bias: Any, initial_state: Any, segment_ids: Any) -> Any:
        def run(x: jax.Array, given: jax.Array | None, ids: jax.Array | None) -> tuple[jax.Array, jax.Array]:
            inputs = Inputs(x, weight, jnp.zeros_like(weight[0]) if bias is None else bias)
            return _on_one_device(options, inputs, given, ids)

        if sequence_axis is None:
            return run(x, initial_state, segment_ids)
        return sequence.over_devices(run, x, _state_or_zeros(x, weight, initial_state), segment_ids, sequence_axis)

    y, final = sharding.run_op(on_shards, options.backend, arrays, _AXES, (_AXES["x"], _AXES["initial_state"]))
    return (y, final) if options.return_state else y


def _state_or_zeros(x: jax.Array, weight: jax.Array, given: jax.Array | None) -> jax.Array:
    return jnp.zeros((len(x), len(weight) - 1, x.shape[2]), x.dtype) if given is None else given


def _on_one_device(options: Options, inputs: Inputs, given: Any, segment_ids: Any) -> tuple[jax.Array, jax.Array]:
    initial = _state_or_zeros(inputs.x, inputs.weight, given)
    if options.backend.name == "reference":
        return reference.run(inputs, initial, segment_ids, options)
    documents = Documents() if segment_ids is None else in_place(segment_ids)
    if options.backend.name == "xla":
        y = xla.run(inputs, documents, options)
    else:
        y = run_kernels(importlib.import_module("pallas_attn.conv.triton"), options, inputs, documents)
    if not initial.size:
        return y, initial
    if given is not None:
        y = state.with_initial(y, inputs, given, documents, options)
    return y, state.final(inputs.x, initial, documents)
