"""cuDNN's attention through `jax.nn`, for the problems on which its meaning equals ours."""

import concurrent.futures
import functools
import math

import jax
import jax.numpy as jnp

from pallas_attn.common.dispatch import JAX_VERSION, Backend
from pallas_attn.softmax.mask import Band, Layout
from pallas_attn.softmax.tile import Inputs, Logits


def _difference(inputs: Inputs, layout: Layout, band: Band, logits: Logits, return_lse: bool) -> str | None:
    q, k, v, bias, sinks = inputs
    others = {"kv_lengths": layout.lengths, "segment_ids": layout.query_ids, "mask": layout.dense, "bias": bias}
    for name, value in (others | {"soft_cap": logits.soft_cap, "sinks": sinks}).items():
        if value is not None:
            return f"it has no {name} with our meaning"
    if return_lse:
        return "it rounds lse to 16 bits, and gives it no gradient"
    if band.right != 0 and (band.left, band.right) != (None, None):
        return "its windows end at the query's own position"
    if band.right == 0 and q.shape[1] != k.shape[1]:
        return "its diagonal starts at the top left, so a causal call must have as many keys as queries"
    if q.dtype == jnp.float32:
        return "it takes bfloat16 and float16, not float32"
    if q.shape[3] != v.shape[3]:
        return "it takes one head dim for keys and values"
    if logits.scale <= 0:
        return "it takes a positive scale"
    if max(math.prod(q.shape), math.prod(k.shape)) >= 2**31:
        return "it takes arrays of under 2**31 elements"
    return None


def refusal(
    inputs: Inputs, layout: Layout, band: Band, logits: Logits, return_lse: bool, backend: Backend
) -> str | None:
    if (difference := _difference(inputs, layout, band, logits, return_lse)) is not None:
        return difference
    if backend.device.capability < 80 or backend.device.kind != jax.local_devices()[0].device_kind:
        return f"it needs an NVIDIA GPU of sm_80 or later that is present, and this is {backend.device}"
    if JAX_VERSION < (0, 11, 2):  # before that, its wrapper cannot vmap over some of q, k and v
        return f"it needs jax 0.11.2 or later, and this is {jax.__version__}"
    return _failure_to_compile(*(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in inputs[:2]), band)


@functools.cache
def _failure_to_compile(q: jax.ShapeDtypeStruct, k: jax.ShapeDtypeStruct, band: Band) -> str | None:
    """cuDNN tells what it refuses only when a program is compiled, which would be too late to choose another."""

    def train(q: jax.Array, k: jax.Array, v: jax.Array) -> object:
        out, pull = jax.vjp(functools.partial(run, band=band, scale=1.0), q, k, v)
        return out, pull(out)

    try:
        with concurrent.futures.ThreadPoolExecutor(1) as pool:  # a new thread is outside the caller's trace and mesh
            pool.submit(lambda: jax.jit(train).lower(q, k, k).compile()).result()
    except (RuntimeError, ValueError) as error:
        return f"it needs a cuDNN that takes this problem, forward and backward: {str(error).strip()[:200]}"
    return None


def _mapped_axis_first(array: jax.Array) -> jax.Array:
    """cuDNN's wrapper can be mapped only over a first axis, which is where `vmap` of a reshape puts it."""
    return array.ravel().reshape(array.shape)


@functools.partial(jax.jit, static_argnames=("band", "scale"))
def run(q: jax.Array, k: jax.Array, v: jax.Array, *, band: Band, scale: float) -> jax.Array:
    # Without `is_causal`, a left window would see the future.
    window = None if band.left is None or band.left >= k.shape[1] - 1 else (band.left, 0)
    q, k, v = map(_mapped_axis_first, (q, k, v))
    out = jax.nn.dot_product_attention(
        q, k, v, scale=scale, is_causal=band.right == 0, local_window_size=window, implementation="cudnn"
    )
    return _mapped_axis_first(out)
