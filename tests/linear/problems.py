"""Inputs for linear attention's tests."""

import jax
import jax.numpy as jnp

import pallas_attn as pa
from tests.support.running import Draw, over

chunked_implementations = over("xla", "triton", "mosaic")
NORMALISED = {"feature_map": "elu+1", "normalize": True}


def problem(
    time,
    *,
    queries=None,
    batch=1,
    key_heads=1,
    heads=1,
    key_dim=64,
    value_dim=64,
    dtype="bfloat16",
    gated=False,
    states=None,
    sums=False,
    seed=0,
):
    """N(0, 1) values. `states` is the shape between the batch and the heads of an initial state."""
    draw, dtype = Draw(seed), jnp.dtype(dtype)
    inputs = {
        "q": draw.normal(batch, queries or time, heads, key_dim).astype(dtype),
        "k": draw.normal(batch, time, key_heads, key_dim).astype(dtype),
        "v": draw.normal(batch, time, key_heads, value_dim).astype(dtype),
    }
    if gated:
        inputs["g"] = draw.gates(batch, time, key_heads)
    if states is not None:
        shape = batch, *states, key_heads, key_dim
        inputs["initial_state"] = pa.LinearState(
            draw.normal(*shape, value_dim), 8 * draw.sigmoid(*shape) if sums else None
        )
    return inputs


def shapes(batch, time, key_heads, heads, key_dim, value_dim, dtype="bfloat16", gated=False):
    """`problem` at a size that is only compiled."""
    sizes = {"q": (heads, key_dim), "k": (key_heads, key_dim), "v": (key_heads, value_dim)}
    inputs = {name: jax.ShapeDtypeStruct((batch, time, *size), dtype) for name, size in sizes.items()}
    return inputs | ({"g": jax.ShapeDtypeStruct((batch, time, key_heads), "float32")} if gated else {})
