"""`causal_conv1d`: checks its arguments, chooses an implementation and runs it."""

import functools
import importlib
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from pallas_attn.common import checks, dispatch
from pallas_attn.common.autodiff import run_kernels
from pallas_attn.common.segments import Documents, in_place
from pallas_attn.conv import reference, state, xla
from pallas_attn.conv.taps import Inputs, Options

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

    refusals = {"triton": functools.partial(_triton_refusal, len(weight)), "xla": dispatch.accepts_all}
    order: dict[str, Any] = dict(reversed(refusals.items())) if time <= _DECODING else refusals
    backend = dispatch.choose(
        "causal_conv1d", order | {"reference": dispatch.accepts_all}, implementation, interpret, precision
    )
    options = Options(backend, activation is not None, checks.flag("return_state", return_state))
    return _causal_conv1d(options, (x, weight, bias), initial_state, segment_ids)


def _triton_refusal(taps: int, backend: dispatch.Backend) -> str | None:
    if taps > _MOST_TAPS:
        return f"its kernels take up to {_MOST_TAPS} taps, not {taps}"
    return dispatch.triton_refusal()(backend)


@functools.partial(jax.jit, static_argnums=0)
def _causal_conv1d(options: Options, arrays: Any, given: jax.Array | None, segment_ids: jax.Array | None) -> Any:
    x, weight, bias = arrays
    inputs = Inputs(x, weight, jnp.zeros_like(weight[0]) if bias is None else bias)
    initial = jnp.zeros((len(x), len(weight) - 1, x.shape[2]), x.dtype) if given is None else given
    if options.backend.name == "reference":
        y, final = reference.run(inputs, initial, segment_ids, options)
        return (y, final) if options.return_state else y
    documents = Documents() if segment_ids is None else in_place(segment_ids)
    if options.backend.name == "xla":
        y = xla.run(inputs, documents, options)
    else:
        y = run_kernels(importlib.import_module("pallas_attn.conv.triton"), options, inputs, documents)
    if given is not None and given.size:
        y = state.with_initial(y, inputs, given, documents, options)
    if not options.return_state:
        return y
    return y, state.final(x, initial, documents) if initial.size else initial
