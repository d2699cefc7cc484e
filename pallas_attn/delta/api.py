"""`gated_delta_rule`: checks its arguments, chooses an implementation and runs it."""

import dataclasses
import functools
import importlib
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from pallas_attn.common import checks, dispatch, sequence, sharding
from pallas_attn.common.arrays import keep, resize, resize_states
from pallas_attn.common.autodiff import run_kernels
from pallas_attn.common.gates import floored
from pallas_attn.common.segments import Documents, over_documents
from pallas_attn.delta import reference, xla
from pallas_attn.delta.chunk import Inputs, Options, l2norm

AXES = {
    **dict.fromkeys(("q", "k"), "batch time key_heads K"),
    "v": "batch time heads V",
    **dict.fromkeys(("g", "beta"), "batch time heads"),
    "initial_state": "batch documents heads K V",
    "segment_ids": "batch time",
}


def gated_delta_rule(
    q: Float[Array, "batch time key_heads K"],
    k: Float[Array, "batch time key_heads K"],
    v: Float[Array, "batch time heads V"],
    *,
    beta: Float[Array, "batch time heads"],
    g: Float[Array, "batch time heads"] | None = None,
    scale: float | None = None,
    qk_l2norm: bool = False,
    initial_state: Float[Array, "batch *documents heads K V"] | None = None,
    return_state: bool = False,
    segment_ids: Int[Array, "batch time"] | None = None,
    max_segments: int | None = None,
    sequence_axis: str | None = None,
    implementation: str | None = None,
    interpret: bool = False,
    precision: jax.lax.Precision | str | None = None,
) -> Any:
    """The gated delta rule. For each token: `S = exp(g) S`; `S += beta k (v - k^T S)^T`; `out = scale q^T S`.

    Args:
      q: queries, in bfloat16, float16 or float32, as are `k` and `v`.
      k: keys. The rule diverges where `beta * |k|^2 > 2`, so give unit keys or set `qk_l2norm`.
      v: values. Value head `h` reads the q and k of head `h // (heads / key_heads)`.
      beta: each token's write strength.
      g: the natural log of each token's decay, not summed. None is no decay.
      scale: multiplies the output. None is `K ** -0.5`.
      qk_l2norm: first scales q and k by `rsqrt(sum(x * x) + 1e-6)`.
      initial_state: the state that meets each row's first real token. None is zeros.
      return_state: also returns the float32 state after each row's last real token.
      segment_ids: the state starts afresh where the non-zero id changes. Id 0 is padding: it is skipped, and its
        output and gradients are 0.
      max_segments: gives each document its own initial and final state, on an axis of this size after the batch.
        The output of any further document is NaN.
      sequence_axis: inside `jax.shard_map`, the mesh axis over which time is split in equal, consecutive parts. The
        result is the unsplit call's, and states are the same on every device.
      implementation: "mosaic", "triton", "xla" or "reference". None takes the first that can run here.
      interpret: runs the named kernels in Pallas's CPU interpreter.
      precision: for float32 inputs. None and "high" are three TF32 products, "default" is one, and "highest" is
        full float32.

    Returns:
      The output, with the shape and dtype of `v`, or `(output, state)`.
    """
    q, k, v, g, beta = checked_tokens(q, k, v, g, beta)
    (batch, time, heads, value_dim), key_dim = v.shape, k.shape[3]
    segment_ids, max_segments = checks.packing(segment_ids, max_segments, batch, time)
    if initial_state is not None:
        initial_state = checks.states(
            "initial_state", initial_state, batch, max_segments, heads=heads, K=key_dim, V=value_dim
        )
    scale = checks.scale(scale, key_dim)
    qk_l2norm = checks.flag("qk_l2norm", qk_l2norm)
    return_state, sequence_axis = checks.flag("return_state", return_state), checks.sequence_axis(sequence_axis)

    order = {
        "mosaic": dispatch.mosaic_refusal(v.dtype, key_dim, value_dim),
        "triton": dispatch.triton_refusal(key_dim, value_dim),
        "xla": dispatch.accepts_all,
        "reference": dispatch.accepts_all,
    }
    backend = dispatch.choose("gated_delta_rule", order, implementation, interpret, precision)
    options = Options(backend, scale, qk_l2norm, return_state, max_segments)
    arrays = {"q": q, "k": k, "v": v, "g": g, "beta": beta, "initial_state": initial_state, "segment_ids": segment_ids}
    return _gated_delta_rule(options, sequence_axis, arrays)


def checked_tokens(q: Any, k: Any, v: Any, g: Any, beta: Any) -> tuple[Any, ...]:
    q = checks.floating("q", q, batch=None, time=None, key_heads=None, K=None)
    batch, time, key_heads, key_dim = q.shape
    k = checks.floating("k", k, batch=batch, time=time, key_heads=key_heads, K=key_dim)
    v = checks.floating("v", v, batch=batch, time=time, heads=None, V=None)
    heads = v.shape[2]
    checks.same_dtype(q=q, k=k, v=v)
    checks.grouped("v", heads, "k", key_heads)
    beta = checks.float32("beta", beta, batch=batch, time=time, heads=heads)
    g = None if g is None else checks.float32("g", g, batch=batch, time=time, heads=heads)
    return q, k, v, g, beta


@functools.partial(jax.jit, static_argnums=(0, 1))
def _gated_delta_rule(options: Options, sequence_axis: str | None, arrays: dict[str, Any]) -> Any:
    def on_shards(initial_state: Any, segment_ids: Any, **tokens: Any) -> tuple[jax.Array, Any]:
        if tokens["g"] is None:
            tokens["g"] = jnp.zeros_like(tokens["beta"])
        inputs = Inputs(**tokens, states=initial_state)
        if sequence_axis is None:
            return _on_one_device(options, inputs, segment_ids)
        return _over_devices(options, inputs, segment_ids, sequence_axis)

    out, states = sharding.run_op(on_shards, options.backend, arrays, AXES, (AXES["v"], AXES["initial_state"]))
    if not options.return_state:
        return out
    return out, states if options.max_segments else states[:, 0]


def _states_or_zeros(options: Options, inputs: Inputs) -> jax.Array:
    (batch, _, heads, value_dim), key_dim = inputs.v.shape, inputs.k.shape[3]
    zeros = jnp.zeros((batch, options.max_segments or 1, heads, key_dim, value_dim), jnp.float32)
    return sharding.varying_like(zeros, inputs) if inputs.states is None else inputs.states


def _over_devices(options: Options, inputs: Inputs, segment_ids: jax.Array | None, axis: str) -> Any:
    """A device's M is the final state of its tokens with values of 0, from the identity."""
    options, (batch, time, heads, _) = dataclasses.replace(options, return_state=True), inputs.v.shape
    width = inputs.k.shape[3]
    identity = jnp.broadcast_to(jnp.eye(width, dtype=jnp.float32), (batch, 1, heads, width, width))
    probe = inputs._replace(v=jnp.zeros((batch, time, heads, width), inputs.v.dtype), states=identity)
    whole = dataclasses.replace(options, max_segments=None)
    return sequence.over_devices(
        lambda states: _on_one_device(options, inputs._replace(states=states), segment_ids),
        _on_one_device(whole, sharding.varying_like(probe, inputs), segment_ids)[1],
        functools.partial(jnp.matmul, precision="highest"),
        _states_or_zeros(options, inputs),
        segment_ids,
        options.max_segments,
        axis,
    )


def _on_one_device(options: Options, inputs: Inputs, segment_ids: jax.Array | None) -> tuple[jax.Array, Any]:
    if options.backend.name not in dispatch.KERNELS:
        inputs = inputs._replace(states=_states_or_zeros(options, inputs))
    if options.backend.name == "reference":
        return reference.run(inputs, segment_ids, options)
    chunked = functools.partial(_chunked, options, inputs.states)
    return over_documents(chunked, inputs[:5], segment_ids, options.max_segments)


def _chunked(options: Options, states: jax.Array | None, tokens: Any, documents: Documents) -> Any:
    q, k, v, g, beta = tokens
    inputs = Inputs(q, k, v, floored(g, documents.real), keep(documents.real, beta), states)
    if options.backend.name == "xla":
        return xla.run(inputs, documents, options)
    return _on_kernels(options, inputs, documents)


def _on_kernels(options: Options, inputs: Inputs, documents: Documents) -> tuple[jax.Array, jax.Array | None]:
    kernels = importlib.import_module(f"pallas_attn.delta.{options.backend.name}")
    q, k, v, g, beta, states = inputs
    if options.l2norm and not kernels.folds_l2norm(k):
        q, k = (l2norm(keep(documents.real, x)).astype(x.dtype) for x in (q, k))
        options = dataclasses.replace(options, l2norm=False)
    key_dim, value_dim = k.shape[3], v.shape[3]
    q, k, v = (resize(x, {3: kernels.padded_dim(x.shape[3])}) for x in (q, k, v))
    states = resize_states(states, k.shape[3], v.shape[3])
    out, states = run_kernels(kernels, options, Inputs(q, k, v, g, beta, states), documents)
    return resize(out, {3: value_dim}), resize_states(states, key_dim, value_dim)
