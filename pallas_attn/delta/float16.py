"""Keeps the delta rule's backward kernels within float16's narrow range, in either language.

They round dO, dS, dV and products of these to float16. Large cotangents would overflow there although the gradients
fit, and small ones would lose their bits. Two exact rewrites of the call prevent that:

- Gradients are linear in the cotangents. So each key head of each row multiplies its cotangents by a power of two, its
  loss scale, and divides its gradients by the same in float32.
- The first token's gate only scales the initial state. It is applied to that state beforehand, in float32, because
  the state's gradient is as small as that decay.
"""

import dataclasses
from collections.abc import Callable
from typing import TypeAlias, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from pallas_attn.chunked.ragged import RaggedBatch, from_segment_ids
from pallas_attn.chunked.ut_transform import l2norm
from pallas_attn.core.arrays import chunked, keep, put_along_time, take_along_time
from pallas_attn.core.autodiff import by_pass
from pallas_attn.core.collectives import SequenceAxis
from pallas_attn.delta.algebra import Inputs, Options

Outputs: TypeAlias = tuple[jax.Array, jax.Array | None]
Layout = TypeVar("Layout", jax.Array | None, RaggedBatch)  # segment ids, or a ragged batch
_Saved: TypeAlias = tuple[Callable[[Outputs], tuple[Inputs]], jax.Array | None, jax.Array, jax.Array]

_TARGET = 2.0**4  # the cotangents' size after scaling, which puts typical gradients near the middle of the range
_LEAST_FACTOR = 2.0**-4  # tiny queries or values must not push the cotangents themselves out of range
_EXPONENT_BITS = 0x7F800000  # of a float32


def _real(layout: jax.Array | RaggedBatch | None, time: int) -> jax.Array | None:
    """False at the tokens that do not run."""
    if isinstance(layout, RaggedBatch):
        return layout.segment_ids(jnp.arange(time, dtype=jnp.int32)) != 0
    return None if layout is None else layout != 0


def _with_first_gates_applied(
    inputs: Inputs, layout: jax.Array | RaggedBatch | None, options: Options, axis: SequenceAxis | None
) -> Inputs:
    """The same call, in which the first token to meet each initial state has a gate of 0."""
    states = inputs.initial_state
    if states is None:
        return inputs
    if isinstance(layout, jax.Array) and options.max_segments is not None:
        layout = from_segment_ids(layout, options.max_segments)
    batch, time, _ = inputs.beta.shape
    real = _real(layout, time)
    real = jnp.ones((batch, time), bool) if real is None else real
    if axis is not None:  # the other devices go on from a state that reaches them later
        real &= lax.axis_index(axis) == 0
    edges = layout.bounds[:, :-1] if isinstance(layout, RaggedBatch) else jnp.tile(jnp.int32([0, time]), (batch, 1))
    token = jnp.arange(time, dtype=jnp.int32)
    next_real = jnp.where(real, token[None], time)
    if layout is not None:  # Otherwise this changes nothing, and on a mesh XLA would take quadratic time to fold it.
        next_real = lax.cummin(next_real, axis=1, reverse=True)
    places = take_along_time(next_real, edges[:, :-1])
    has_token = (edges[:, :-1] <= places) & (places < edges[:, 1:])
    decay = jnp.exp(keep(has_token, take_along_time(inputs.g, places)))
    states = jnp.expand_dims(decay, range(decay.ndim, states.ndim)) * states
    g = put_along_time(inputs.g, keep(has_token, places, time), jnp.zeros_like(decay))
    return inputs._replace(g=g, initial_state=states)


def _largest_norm(x: jax.Array | None, real: jax.Array | None, key_heads: int) -> jax.Array:
    """[batch, key heads]: of any row of [batch, time or documents, heads, ...]. One inf must not reach other rows."""
    if x is None:
        return jnp.float32(0)
    norms = jnp.sqrt(jnp.square(x.astype(jnp.float32)).sum(-1))
    # Each head's own comes first, so that devices which share a key head exchange one number for it.
    of_heads = keep(real, keep(jnp.isfinite(norms), norms)).max((1, *range(3, norms.ndim)))
    return chunked(of_heads, x.shape[2] // key_heads, axis=1).max(2)


def _times(factor: jax.Array, x: jax.Array, dtype: jnp.dtype) -> jax.Array:
    """`factor` is [batch, key heads], and x is [batch, time or documents, heads, ...]."""
    factor = jnp.repeat(factor, x.shape[2] // factor.shape[1], 1)
    return (jnp.expand_dims(factor, (1, *range(3, x.ndim))) * x.astype(jnp.float32)).astype(dtype)


def run_in_range(
    run: Callable[[Inputs, Layout, Options], Outputs],
    inputs: Inputs,
    layout: Layout,
    options: Options,
    axis: SequenceAxis | None = None,
) -> Outputs:
    """`run(inputs, layout, options)`. If `run` splits time over a mesh axis, all its devices take one scale."""
    if not isinstance(layout, RaggedBatch):
        return _with_loss_scale(run, _with_first_gates_applied(inputs, layout, options, axis), layout, options, axis)

    def infer(arrays: tuple[Inputs, Layout]) -> Outputs:
        """Only gradients need the first gates applied, which would copy every state of a ragged batch."""
        return _with_loss_scale(run, *arrays, options, axis)

    def train(arrays: tuple[Inputs, Layout]) -> Outputs:
        inputs, layout = arrays
        return infer((_with_first_gates_applied(inputs, layout, options, axis), layout))

    return by_pass(infer, train, (inputs, layout))


def _with_loss_scale(
    run: Callable[[Inputs, Layout, Options], Outputs],
    inputs: Inputs,
    layout: Layout,
    options: Options,
    axis: SequenceAxis | None,
) -> Outputs:
    time = inputs.k.shape[1]
    if options.l2norm:
        # q and k stay in float32 here, as the gradient of a unit row can be far larger than that of the row itself.
        real = _real(layout, time)
        inputs = inputs._replace(q=l2norm(keep(real, inputs.q)), k=l2norm(keep(real, inputs.k)))
        options = dataclasses.replace(options, l2norm=False)
    dtypes = jax.tree.map(lambda x: x.dtype, inputs)
    key_heads = inputs.k.shape[2]

    def rounded(inputs: Inputs) -> Inputs:
        return inputs._replace(q=inputs.q.astype(jnp.float16), k=inputs.k.astype(jnp.float16))

    def forward(inputs: Inputs, layout: Layout) -> tuple[Outputs, _Saved]:
        inputs, real = rounded(inputs), _real(layout, time)
        outputs, pull = jax.vjp(lambda inputs: run(inputs, layout, options), inputs)
        q_norm = _largest_norm(inputs.q, real, key_heads)
        v_norm = jnp.maximum(
            _largest_norm(inputs.v, real, key_heads), _largest_norm(inputs.initial_state, None, key_heads)
        )
        return outputs, (pull, real, q_norm, v_norm)

    def backward(saved: _Saved, cotangents: Outputs) -> tuple[Inputs, None]:
        pull, real, q_norm, v_norm = saved
        d_out, d_final = cotangents
        # dS and dV grow as scale |q| |dO| or as |dS'|, and dq and dk as |v| times that. The square root of |v| leaves
        # both kinds the same room.
        from_out = jnp.maximum(abs(options.scale) * q_norm, _LEAST_FACTOR) * _largest_norm(d_out, real, key_heads)
        size = jnp.maximum(from_out, _largest_norm(d_final, None, key_heads))
        size = jnp.clip(size * jnp.maximum(jnp.sqrt(v_norm), _LEAST_FACTOR), 2.0**-60, 2.0**60)
        if axis is not None:
            size = lax.pmax(size, axis)
        loss_scale = _TARGET / (size.view(jnp.int32) & _EXPONENT_BITS).view(jnp.float32)
        (gradients,) = pull(jax.tree.map(lambda x: _times(loss_scale, x, x.dtype), cotangents))
        return jax.tree.map(lambda x, dtype: _times(1 / loss_scale, x, dtype), gradients, dtypes), None

    scaled = jax.custom_vjp(lambda inputs, layout: run(rounded(inputs), layout, options))
    scaled.defvjp(forward, backward)
    return scaled(inputs, layout)
