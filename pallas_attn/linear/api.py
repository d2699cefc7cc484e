"""`linear_attention`: checks its arguments, chooses an implementation and runs it."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from pallas_attn.common import checks, dispatch, sequence, sharding
from pallas_attn.common.arrays import keep, resize, resize_states
from pallas_attn.common.autodiff import run_kernels
from pallas_attn.common.gates import floored
from pallas_attn.common.segments import Documents, over_documents, resets
from pallas_attn.linear import passes, reference, split, xla
from pallas_attn.linear.chunk import Inputs, Options
from pallas_attn.linear.scan import DECODING

_AXES = {
    "q": "batch queries heads K",
    "k": "batch time key_heads K",
    "v": "batch time key_heads V",
    "g": "batch time key_heads",
    "initial_state.kv": "batch documents key_heads K V",
    "initial_state.k_sum": "batch documents key_heads K",
    "segment_ids": "batch time",
}


class LinearState(NamedTuple):
    """Linear attention's float32 state. With `max_segments`, both arrays have an axis of documents after the batch."""

    kv: Float[Array, "batch *documents key_heads K V"]
    k_sum: Float[Array, "batch *documents key_heads K"] | None = None


def linear_attention(
    q: Float[Array, "batch queries heads K"],
    k: Float[Array, "batch time key_heads K"],
    v: Float[Array, "batch time key_heads V"],
    *,
    causal: bool = True,
    feature_map: str | Callable[[jax.Array], jax.Array] | None = None,
    normalize: bool = False,
    g: Float[Array, "batch time key_heads"] | None = None,
    scale: float | None = None,
    initial_state: LinearState | None = None,
    return_state: bool = False,
    segment_ids: Int[Array, "batch time"] | None = None,
    max_segments: int | None = None,
    sequence_axis: str | None = None,
    implementation: str | None = None,
    interpret: bool = False,
    precision: jax.lax.Precision | str | None = None,
) -> Any:
    """Linear attention. For each token: `S = exp(g) S + phi(k) v^T`; `out = scale phi(q)^T S`.

    Args:
      q: queries, in bfloat16, float16 or float32, as are `k` and `v`. Query head `h` reads the state of key head
        `h // (heads / key_heads)`.
      k: keys. If a causal call has more keys than queries, the extra ones come first.
      v: values.
      causal: if False, every query reads the state after all keys, and there is no `g` or `segment_ids`.
      feature_map: `phi`. None is the identity, and "elu+1" runs inside the kernels. A callable is applied to q and
        to k first; it may change the head dim, and its result is cast to their dtype.
      normalize: divides by `scale phi(q) . k_sum`, where `k_sum` sums `phi(k)` and decays as `S` does. The output
        is 0 where that divisor is 0.
      g: the natural log of each token's decay, not summed. None is no decay.
      scale: multiplies the output. None is `K ** -0.5`, with the K of `q` as it is given.
      initial_state: the state that meets each row's first real token. None is zeros. It has a `k_sum` exactly if
        `normalize` is set.
      return_state: also returns the `LinearState` after each row's last real token.
      segment_ids: the state starts afresh where the non-zero id changes. Id 0 is padding: it is skipped, and its
        output and gradients are 0.
      max_segments: gives each document its own initial and final state, on an axis of this size after the batch.
        The output of any further document is NaN.
      sequence_axis: inside `jax.shard_map`, the mesh axis over which time is split in equal, consecutive parts. The
        result is the unsplit call's, and states are the same on every device.
      implementation: "mosaic", "triton", "xla" or "reference". None takes the first that can run here.
      interpret: runs the named kernels in Pallas's CPU interpreter.
      precision: for float32 inputs, as in `gated_delta_rule`.

    Returns:
      The output, `[batch, queries, heads, V]` in v's dtype, or `(output, state)`.
    """
    q = checks.floating("q", q, batch=None, queries=None, heads=None, K=None)
    batch, queries, heads, key_dim = q.shape
    k = checks.floating("k", k, batch=batch, time=None, key_heads=None, K=key_dim)
    time, key_heads = k.shape[1:3]
    v = checks.floating("v", v, batch=batch, time=time, key_heads=key_heads, V=None)
    checks.same_dtype(q=q, k=k, v=v)
    checks.grouped("q", heads, "k", key_heads)
    g = None if g is None else checks.float32("g", g, batch=batch, time=time, key_heads=key_heads)
    segment_ids, max_segments = checks.packing(segment_ids, max_segments, batch, time)
    causal, normalize = checks.flag("causal", causal), checks.flag("normalize", normalize)
    _check_order(causal, queries, time, g=g, segment_ids=segment_ids)
    if checks.sequence_axis(sequence_axis) is not None and causal and queries != time:
        raise ValueError(
            f"With sequence_axis, a causal call needs as many keys as queries, got {time} and {queries}; "
            "run the extra keys in a call of their own, and pass its state on"
        )
    scale, return_state = checks.scale(scale, key_dim), checks.flag("return_state", return_state)
    if callable(feature_map):
        q, k = (_mapped(feature_map, x, segment_ids) for x in (q, k))
    elif feature_map is not None and not (isinstance(feature_map, str) and feature_map == "elu+1"):
        raise ValueError(f"feature_map must be None, 'elu+1' or a callable, got {feature_map!r}")
    states = _checked_state(
        initial_state, normalize, batch, max_segments, v.shape[3], key_heads=key_heads, K=k.shape[3]
    )

    order: dict[str, dispatch.Refusal] = {
        "mosaic": functools.partial(_mosaic_refusal, k, v, normalize),
        "triton": dispatch.triton_refusal(k.shape[3], v.shape[3]),
        "xla": dispatch.accepts_all,
        "reference": dispatch.accepts_all,
    }
    if time <= DECODING:  # Triton's small programs move a state faster than one large block on each SM
        order = {"triton": order["triton"]} | order
    backend = dispatch.choose("linear_attention", order, implementation, interpret, precision)
    # Normalising cancels every scale but 0.
    scale, elu = float(scale != 0) if normalize else scale, isinstance(feature_map, str)
    options = Options(backend, scale, causal, elu, normalize, return_state, max_segments)
    return _linear_attention(options, sequence_axis, dict(zip(_AXES, (q, k, v, g, *states, segment_ids), strict=True)))


def _check_order(causal: bool, queries: int, time: int, **ordered: jax.Array | None) -> None:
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
    return checks.floating("feature_map's result", features, batch=batch, time=time, heads=heads, K=None).astype(
        x.dtype
    )


def _checked_state(
    state: Any, normalize: bool, batch: int, max_segments: int | None, value_dim: int, **axes: int
) -> tuple[jax.Array | None, jax.Array | None]:
    if state is None:
        return None, None
    if not isinstance(state, LinearState):
        raise TypeError(f"initial_state must be a LinearState, got {type(state).__name__}; use LinearState(kv, k_sum)")
    if normalize == (state.k_sum is None):
        problem = "is None, and normalize=True needs it" if normalize else "is given, and only normalize=True uses it"
        raise ValueError(f"initial_state.k_sum {problem}")
    kv = checks.states("initial_state.kv", state.kv, batch, max_segments, **axes, V=value_dim)
    return kv, checks.states("initial_state.k_sum", state.k_sum, batch, max_segments, **axes) if normalize else None


def _mosaic_refusal(k: jax.Array, v: jax.Array, normalize: bool, backend: dispatch.Backend) -> str | None:
    if normalize and v.dtype == jnp.float16:
        return "it multiplies in the inputs' dtype, and float16 lacks the range for a normalised state"
    return dispatch.mosaic_refusal(v.dtype, k.shape[3], v.shape[3])(backend)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _linear_attention(options: Options, sequence_axis: str | None, arrays: dict[str, Any]) -> Any:
    def on_shards(**arrays: Any) -> tuple[jax.Array, Any]:
        *inputs, segment_ids = (arrays[name] for name in _AXES)
        if sequence_axis is None:
            return _on_one_device(options, Inputs(*inputs), segment_ids)
        return _over_devices(options, Inputs(*inputs), segment_ids, sequence_axis)

    results = "batch queries heads V", (_AXES["initial_state.kv"], _AXES["initial_state.k_sum"])
    out, final = sharding.run_op(on_shards, options.backend, arrays, _AXES, results)
    if not options.return_state:
        return out
    return out, LinearState(*(final if options.max_segments else jax.tree.map(lambda x: x[:, 0], final)))


def _states_or_zeros(options: Options, inputs: Inputs) -> tuple[jax.Array, jax.Array | None]:
    if inputs.states is not None:
        return inputs.states, inputs.sums
    shape = len(inputs.k), options.max_segments or 1, *inputs.k.shape[2:]
    states, sums = jnp.zeros((*shape, inputs.v.shape[3]), jnp.float32), jnp.zeros(shape, jnp.float32)
    return sharding.varying_like((states, sums if options.normalize else None), inputs)


def _over_devices(options: Options, inputs: Inputs, segment_ids: jax.Array | None, axis: str) -> Any:
    """A device's M is one number for each head: the product of its tokens' decays."""
    options, initial = dataclasses.replace(options, return_state=True), _states_or_zeros(options, inputs)

    def run(states: Any) -> tuple[jax.Array, Any]:
        return _on_one_device(options, inputs._replace(states=states[0], sums=states[1]), segment_ids)

    if not options.causal:  # each device starts from the sum of all the others' keys
        own = jax.tree.map(functools.partial(keep, jax.lax.axis_index(axis) == 0), initial)
        after = run(own)[1]
        final = jax.lax.psum(after, axis)
        return run(jax.tree.map(lambda final, after, own: final - after + own, final, after, own))[0], final

    def scaled(decay: jax.Array, state: jax.Array) -> jax.Array:
        return jnp.expand_dims(decay, range(3, state.ndim)) * state

    g = jnp.zeros(inputs.k.shape[:3], jnp.float32) if inputs.g is None else inputs.g
    decay = jnp.exp(floored(g, None if segment_ids is None else segment_ids != 0).sum(1, keepdims=True))
    decay = keep(None if segment_ids is None else ~resets(segment_ids).any(1), decay)
    return sequence.over_devices(run, decay, scaled, initial, segment_ids, options.max_segments, axis)


def _on_one_device(options: Options, inputs: Inputs, segment_ids: jax.Array | None) -> tuple[jax.Array, Any]:
    (q, k, v, g), (states, sums), queries = inputs[:4], _states_or_zeros(options, inputs), inputs.q.shape[1]
    if options.causal:  # queries of zeros stand beside the extra keys
        q = jnp.pad(q, ((0, 0), (k.shape[1] - queries, 0), (0, 0), (0, 0)))
    if options.backend.name == "reference":
        out, final = reference.run(Inputs(q, k, v, g, states, sums), segment_ids, options)
    else:  # the kernels start from zeros without reading any
        chunked = functools.partial(_chunked, options, states if options.backend.name == "xla" else inputs.states, sums)
        out, final = over_documents(chunked, (q, k, v, g), segment_ids, options.max_segments)
    return out[:, -queries:], tuple(final)


def _chunked(
    options: Options, states: jax.Array | None, sums: jax.Array | None, tokens: Any, documents: Documents
) -> Any:
    q, k, v, g = tokens
    inputs = Inputs(q, k, v, None if g is None else floored(g, documents.real), states, sums)
    if options.backend.name == "xla":
        return xla.run(inputs, documents, options)
    key_dim, value_dim = k.shape[3], v.shape[3]
    wide_key, wide_value = map(split.kernels_of(options.backend.name).padded_dim, (key_dim, value_dim))
    # elu+1 maps the padding of a head to 0 only from far below.
    widths, fill = [(0, 0)] * 3 + [(0, wide_key - key_dim)], -1e4 * options.elu
    q, k = (jnp.pad(x, widths, constant_values=fill) for x in (q, k))
    inputs = Inputs(
        q,
        k,
        resize(v, {3: wide_value}),
        inputs.g,
        resize_states(states, wide_key, wide_value),
        None if sums is None else resize(sums, {3: wide_key}),
    )
    out, (states, sums) = run_kernels(passes, options, inputs, documents)
    final = resize_states(states, key_dim, value_dim), None if sums is None else resize(sums, {3: key_dim})
    return resize(out, {3: value_dim}), final
