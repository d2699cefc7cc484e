"""`linear_attention`: checks its arguments, chooses an implementation and runs it."""

import functools
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple, TypedDict, Unpack, overload

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from pallas_attn.chunked import recurrence
from pallas_attn.chunked.arguments import PackedCall, checked_packing
from pallas_attn.chunked.gates import checked_gate, has_channel_gate, with_gate_axes
from pallas_attn.core import checks, dispatch, sharding
from pallas_attn.core.arrays import keep
from pallas_attn.core.collectives import SequenceAxis
from pallas_attn.linear import devices, implementations, reference
from pallas_attn.linear.algebra import Inputs, Options, State


class LinearState(NamedTuple):
    """Linear attention's float32 state. With `max_segments`, both arrays have an axis of documents after the batch."""

    kv: Float[Array, "batch *documents key_heads K V"]
    k_sum: Float[Array, "batch *documents key_heads K"] | None = None


jax.export.register_namedtuple_serialization(LinearState, serialized_name="pallas_attn.LinearState")


class _Keywords(TypedDict, total=False):
    """For the overloads: the keywords that do not change the result's type."""

    causal: bool
    feature_map: str | Callable[[jax.Array], jax.Array] | None
    normalize: bool
    g: jax.Array | None
    scale: float | None
    initial_state: LinearState | None
    segment_ids: jax.Array | None
    max_segments: int | None
    cu_seqlens: jax.Array | Sequence[int] | None
    slots: jax.Array | Sequence[int] | None
    has_initial_state: jax.Array | Sequence[bool] | None
    sequence_axis: SequenceAxis | None
    implementation: str | None
    interpret: bool
    precision: jax.lax.Precision | str | None


@overload
def linear_attention(
    q: Array, k: Array, v: Array, *, return_state: Literal[False] = False, **keywords: Unpack[_Keywords]
) -> Array: ...
@overload
def linear_attention(
    q: Array, k: Array, v: Array, *, return_state: Literal[True], **keywords: Unpack[_Keywords]
) -> tuple[Array, LinearState]: ...
@overload
def linear_attention(
    q: Array, k: Array, v: Array, *, return_state: bool, **keywords: Unpack[_Keywords]
) -> Array | tuple[Array, LinearState]: ...
def linear_attention(
    q: Float[Array, "batch queries heads K"],
    k: Float[Array, "batch time key_heads K"],
    v: Float[Array, "batch time value_heads V"],
    *,
    causal: bool = True,
    feature_map: str | Callable[[jax.Array], jax.Array] | None = None,
    normalize: bool = False,
    g: Float[Array, "batch time value_heads"] | Float[Array, "batch time value_heads K"] | None = None,
    scale: float | None = None,
    initial_state: LinearState | None = None,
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
) -> Float[Array, "batch queries out_heads V"] | tuple[Float[Array, "batch queries out_heads V"], LinearState]:
    """Linear attention. For each token: `S = exp(g) S + phi(k) v^T`; `out = scale phi(q)^T S`.

    Args:
      q: queries, in bfloat16, float16 or float32, as are `k` and `v`. Query head `h` reads the state of key head
        `h // (heads / key_heads)`.
      k: keys. If a causal call has more keys than queries, the extra ones come first, and `segment_ids` and
        `cu_seqlens` count the keys.
      v: values. They may have more heads than q and k, which they then share in groups, as in Mamba-2. `g`, the
        state and the output have v's heads in that case.
      causal: if False, every query reads the state after all keys, and there is no `g` or `segment_ids`.
      feature_map: `phi`. None is the identity, and "elu+1" runs inside the kernels. A callable is applied to q and
        to k first; it may change the head dim, and its result is cast to their dtype.
      normalize: divides by `scale phi(q) . k_sum`, where `k_sum` sums `phi(k)` and decays as `S` does. The output
        is 0 where that divisor is 0.
      g: the natural log of each token's decay, not summed. None is no decay. With a last axis of K, each key channel
        (a row of the state) has its own, as in GLA.
      scale: multiplies the output. None is `K ** -0.5`, with the K of `q` as it is given.
      initial_state: the state that meets each row's first real token. None is zeros. It has a `k_sum` exactly if
        `normalize` is set.
      return_state: also returns the `LinearState` after each row's last real token.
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
      precision: for float32 inputs, as in `gated_delta_rule`.

    Returns:
      The output, `[batch, queries, heads, V]` in v's dtype, or `(output, state)`.
    """
    q = checks.floating("q", q, batch=None, queries=None, heads=None, K=None)
    batch, queries, heads, key_dim = q.shape
    k = checks.floating("k", k, batch=batch, time=None, key_heads=None, K=key_dim)
    _, time, key_heads, _ = k.shape
    v = checks.floating("v", v, batch=batch, time=time, value_heads=None, V=None)
    checks.same_dtype(q=q, k=k, v=v)
    state_heads = _state_heads(heads, key_heads, value_heads=v.shape[2])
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
    causal = checks.flag("causal", causal)
    normalize = checks.flag("normalize", normalize)
    _check_order(causal, queries, time, g=g, segment_ids=segment_ids, cu_seqlens=cu_seqlens)
    if (sequence_axis or sharding.explicit_time_axis(None, (q, k, v))) and causal and queries != time:
        raise ValueError(
            f"With sequence_axis or split time, a causal call needs as many keys as queries, got {time} and {queries}; "
            "run the extra keys in a call of their own, and pass its state on"
        )
    scale = checks.scale(scale, key_dim)
    if callable(feature_map):
        q, k = (_mapped(feature_map, x, packing.ids(time, sequence_axis)) for x in (q, k))
    elif feature_map is not None and not (isinstance(feature_map, str) and feature_map == "elu+1"):
        raise ValueError(f"feature_map must be None, 'elu+1' or a callable, got {feature_map!r}")
    key_dim, value_dim = k.shape[3], v.shape[3]
    g = None if g is None else checked_gate(g, key_dim, batch=batch, time=time, **state_heads)
    state = _checked_state(initial_state, normalize, packing, value_dim, **state_heads, K=key_dim)

    inputs = Inputs(q, k, v, g, state)
    call = implementations.Call(v.dtype, key_dim, value_dim, normalize, has_channel_gate(g))
    request = dispatch.Request(implementation, interpret, precision)
    table = implementations.in_order_for(call, time, packing.max_segments)
    attention, backend = dispatch.choose("linear_attention", table, call, request, inputs)
    if normalize:  # the divisor cancels every scale but 0
        scale = float(scale != 0)
    elu = isinstance(feature_map, str)
    options = Options(backend, scale, return_state, packing.max_segments, causal, elu, normalize)
    out, final = _linear_attention(attention, options, sequence_axis, inputs, packing)
    return (out, LinearState(final.kv, final.k_sum)) if return_state else out


def _state_heads(heads: int, key_heads: int, value_heads: int) -> dict[str, int]:
    """The axis of heads of the gate and the state, under the name that messages give it."""
    checks.grouped("q", heads, "k", key_heads)
    checks.grouped("v", value_heads, "k", key_heads)
    if value_heads == key_heads:
        return {"key_heads": key_heads}
    if heads != key_heads:
        raise ValueError(
            f"q has {heads} heads and v has {value_heads}, but only one of q and v may have more than k's {key_heads}; "
            "give k and v the same heads, or q and k"
        )
    return {"value_heads": value_heads}


def _check_order(causal: bool, queries: int, time: int, **ordered: object) -> None:
    if causal and time < queries:
        raise ValueError(
            f"A causal call needs at least as many keys as queries, got {time} keys and {queries} queries; "
            "pass causal=False to let every query read all keys"
        )
    for name, value in ordered.items():
        if not causal and value is not None:
            raise ValueError(f"{name} needs causal=True: without it every query reads one state, after all keys")


def _mapped(feature_map: Callable[[jax.Array], jax.Array], x: jax.Array, segment_ids: jax.Array | None) -> jax.Array:
    # Padding may hold NaN, which would reach the gradients of the map's own parameters.
    features = feature_map(x if segment_ids is None else keep(segment_ids[:, -x.shape[1] :] != 0, x))
    batch, time, heads, _ = x.shape
    features = checks.floating("feature_map's result", features, batch=batch, time=time, heads=heads, K=None)
    return features.astype(x.dtype)


def _checked_state(state: object, normalize: bool, packing: PackedCall, value_dim: int, **axes: int) -> State | None:
    if state is None:
        return None
    if not isinstance(state, LinearState):
        raise TypeError(f"initial_state must be a LinearState, got {type(state).__name__}; use LinearState(kv, k_sum)")
    if normalize == (state.k_sum is None):
        problem = "is None, and normalize=True needs it" if normalize else "is given, and only normalize=True uses it"
        raise ValueError(f"initial_state.k_sum {problem}")
    kv = packing.checked_state("initial_state.kv", state.kv, **axes, V=value_dim)
    k_sum = packing.checked_state("initial_state.k_sum", state.k_sum, **axes) if normalize else None
    return State(kv, k_sum)


def _axes(inputs: Inputs) -> tuple[dict[str, str], tuple[str, str]]:
    """The axes of each argument, and of the results. Those of the final state are a prefix of both its arrays'."""
    values_have_more_heads = inputs.v.shape[2] > inputs.k.shape[2]
    query_heads, state_heads = ("key_heads", "heads") if values_have_more_heads else ("heads", "key_heads")
    axes = {
        "q": f"batch queries {query_heads} K",
        "k": "batch time key_heads K",
        "v": f"batch time {state_heads} V",
        "g": f"batch time {state_heads}",
        "initial_state.kv": f"batch documents {state_heads} K V",
        "initial_state.k_sum": f"batch documents {state_heads} K",
        "segment_ids": "batch time",
    }
    return with_gate_axes(axes, inputs.g), ("batch queries heads V", f"batch documents {state_heads}")


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _linear_attention(
    attention: implementations.LinearAttention,
    options: Options,
    sequence_axis: SequenceAxis | None,
    inputs: Inputs,
    packing: PackedCall,
) -> tuple[jax.Array, State | None]:
    # Queries of zeros stand beside a causal call's extra keys.
    extra_keys = inputs.k.shape[1] - inputs.q.shape[1] if options.causal else 0
    if extra_keys:
        inputs = inputs._replace(q=jnp.pad(inputs.q, ((0, 0), (extra_keys, 0), (0, 0), (0, 0))))
    op = recurrence.Op(*_axes(inputs), reference.run, devices.over_devices)
    out, final = recurrence.run_call(
        op, implementations.runs_of(attention, inputs), inputs, packing, options, sequence_axis
    )
    return out[:, extra_keys:], final
