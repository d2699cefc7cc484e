"""`gated_delta_rule`: checks its arguments, chooses an implementation and runs it."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Literal, NotRequired, TypedDict, Unpack, overload

import jax
from jaxtyping import Array, Bool, Float, Int

from pallas_attn.chunked import recurrence
from pallas_attn.chunked.arguments import PackedCall, checked_packing
from pallas_attn.chunked.gates import has_channel_gate, with_gate_axes
from pallas_attn.core import checks, dispatch
from pallas_attn.core.collectives import SequenceAxis
from pallas_attn.delta import devices, implementations, reference
from pallas_attn.delta.algebra import Inputs, Options
from pallas_attn.delta.arguments import AXES, checked_tokens

_OP: recurrence.Op[Inputs, Options, jax.Array | None] = recurrence.Op(
    AXES,
    result_axes=(AXES["v"], AXES["initial_state"]),
    reference=reference.run,
    over_devices=devices.over_devices,
    # Any inf or NaN reaches V_new, and K^T V_new then spreads it over all rows of the state. So the first row tells.
    checked_part=lambda state: jax.tree.map(lambda state: state[..., 0, :], state),
)


class _Keywords(TypedDict):
    """For the overloads: the keywords that do not change the result's type."""

    beta: jax.Array
    g: NotRequired[jax.Array | None]
    scale: NotRequired[float | None]
    qk_l2norm: NotRequired[bool]
    initial_state: NotRequired[jax.Array | None]
    segment_ids: NotRequired[jax.Array | None]
    max_segments: NotRequired[int | None]
    cu_seqlens: NotRequired[jax.Array | Sequence[int] | None]
    slots: NotRequired[jax.Array | Sequence[int] | None]
    has_initial_state: NotRequired[jax.Array | Sequence[bool] | None]
    sequence_axis: NotRequired[SequenceAxis | None]
    implementation: NotRequired[str | None]
    interpret: NotRequired[bool]
    precision: NotRequired[jax.lax.Precision | str | None]


@overload
def gated_delta_rule(
    q: Array, k: Array, v: Array, *, return_state: Literal[False] = False, **keywords: Unpack[_Keywords]
) -> Array: ...
@overload
def gated_delta_rule(
    q: Array, k: Array, v: Array, *, return_state: Literal[True], **keywords: Unpack[_Keywords]
) -> tuple[Array, Array]: ...
@overload
def gated_delta_rule(
    q: Array, k: Array, v: Array, *, return_state: bool, **keywords: Unpack[_Keywords]
) -> Array | tuple[Array, Array]: ...
def gated_delta_rule(
    q: Float[Array, "batch time key_heads K"],
    k: Float[Array, "batch time key_heads K"],
    v: Float[Array, "batch time heads V"],
    *,
    beta: Float[Array, "batch time heads"],
    g: Float[Array, "batch time heads"] | Float[Array, "batch time heads K"] | None = None,
    scale: float | None = None,
    qk_l2norm: bool = False,
    initial_state: Float[Array, "batch *documents heads K V"] | None = None,
    return_state: bool = False,
    segment_ids: Int[Array, "batch time"] | None = None,
    max_segments: int | None = None,
    cu_seqlens: Int[Array, " sequences+1"] | Sequence[int] | None = None,
    slots: Int[Array, " sequences"] | Sequence[int] | None = None,
    has_initial_state: Bool[Array, " sequences"] | Sequence[bool] | None = None,
    sequence_axis: SequenceAxis | None = None,
    implementation: str | None = None,
    interpret: bool = False,
    precision: jax.lax.Precision | str | None = None,
) -> (
    Float[Array, "batch time heads V"]
    | tuple[Float[Array, "batch time heads V"], Float[Array, "batch *documents heads K V"]]
):
    """The gated delta rule. For each token: `S = exp(g) S`; `S += beta k (v - k^T S)^T`; `out = scale q^T S`.

    Args:
      q: queries, in bfloat16, float16 or float32, as are `k` and `v`.
      k: keys. The rule diverges where `beta * |k|^2 > 2`, so give unit keys or set `qk_l2norm`.
      v: values. Value head `h` reads the q and k of head `h // (heads / key_heads)`.
      beta: each token's write strength.
      g: the natural log of each token's decay, not summed. None is no decay. With a last axis of K, each key channel
        (a row of the state) has its own, as in Kimi Delta Attention.
      scale: multiplies the output. None is `K ** -0.5`.
      qk_l2norm: first scales q and k by `rsqrt(sum(x * x) + 1e-6)`.
      initial_state: the state that meets each row's first real token. None is zeros.
      return_state: also returns the float32 state after each row's last real token.
      segment_ids: the state starts afresh where the non-zero id changes. Id 0 is padding: it is skipped, and its
        output and gradients are 0.
      max_segments: gives each document its own initial and final state, on an axis of this size after the batch.
        The output of any further document is NaN.
      cu_seqlens: in place of those two, for a batch of 1: `[0, end of the first sequence, end of the second, ...]`.
        States are then `[sequences, ...]`, and sequence `n` has state `n` even if it is empty. Later tokens are
        padding. If traced boundaries do not start at 0, fall or pass the end, all results are NaN. As with
        `max_segments`, an inf or NaN in one sequence reaches no other.
      slots: with `cu_seqlens`, each sequence's row in `initial_state`, which is then a pool of any size. The state
        returned is that pool, updated in place if the caller's `jax.jit` donates it. A sequence that is empty or has a
        negative slot is skipped, and its output is 0. Slots must differ and lie within the pool: if traced ones do not,
        those sequences change no state, and their output is NaN. Bad traced boundaries leave the whole pool as it is.
      has_initial_state: with `slots`, False for a sequence that starts from zeros, whatever its row holds.
      sequence_axis: inside `jax.shard_map`, the mesh axis over which time is split in equal, consecutive parts, or a
        tuple of axes with the major one first. On an explicit mesh, split the arrays instead. The result is the
        unsplit call's, and states are the same on every device.
      implementation: "mosaic", "triton", "xla" or "reference". None takes the first that can run here.
      interpret: runs the named kernels in Pallas's CPU interpreter.
      precision: for float32 inputs. None and "high" are three TF32 products, "default" is one, and "highest" is
        full float32.

    Returns:
      The output, with the shape and dtype of `v`, or `(output, state)`.
    """
    inputs = checked_tokens(q, k, v, g, beta)
    batch, time, heads, value_dim = inputs.v.shape
    key_dim = inputs.k.shape[3]
    return_state = checks.flag("return_state", return_state)
    sequence_axis = checks.sequence_axis(sequence_axis)
    packing = checked_packing(
        segment_ids,
        max_segments,
        cu_seqlens,
        slots,
        has_initial_state,
        batch=batch,
        time=time,
        initial_state=initial_state,
        return_state=return_state,
        sequence_axis=sequence_axis,
    )
    if initial_state is not None:
        state = packing.checked_state("initial_state", initial_state, heads=heads, K=key_dim, V=value_dim)
        inputs = inputs._replace(initial_state=state)
    scale = checks.scale(scale, key_dim)
    qk_l2norm = checks.flag("qk_l2norm", qk_l2norm)

    call = implementations.Call(inputs.v.dtype, key_dim, value_dim, has_channel_gate(inputs.g))
    request = dispatch.Request(implementation, interpret, precision)
    rule, backend = dispatch.choose("gated_delta_rule", implementations.IMPLEMENTATIONS, call, request, inputs)
    options = Options(backend, scale, return_state, packing.max_segments, l2norm=qk_l2norm)
    out, final = _gated_delta_rule(rule, options, sequence_axis, inputs, packing)
    return (out, final) if return_state else out


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _gated_delta_rule(
    rule: implementations.DeltaRule,
    options: Options,
    sequence_axis: SequenceAxis | None,
    inputs: Inputs,
    packing: PackedCall,
) -> tuple[jax.Array, jax.Array | None]:
    op = dataclasses.replace(_OP, axes=with_gate_axes(AXES, inputs.g))
    return recurrence.run_call(op, implementations.runs_of(rule, inputs), inputs, packing, options, sequence_axis)
