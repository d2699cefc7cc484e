"""Inputs for the delta rule's tests."""

import jax
import jax.numpy as jnp

from tests.support.running import Draw, over

chunked_implementations = over("xla", "triton", "mosaic")


def problem(time, *, batch=1, key_heads=1, heads=1, key_dim=64, value_dim=64, dtype="bfloat16", states=None, seed=0):
    """Unit q and k, with a mild decay. `states` is the shape between the batch and the heads of an initial state."""
    draw, dtype = Draw(seed), jnp.dtype(dtype)
    inputs = {
        "q": draw.unit(batch, time, key_heads, key_dim).astype(dtype),
        "k": draw.unit(batch, time, key_heads, key_dim).astype(dtype),
        "v": draw.normal(batch, time, heads, value_dim).astype(dtype),
        "g": draw.gates(batch, time, heads),
        "beta": draw.sigmoid(batch, time, heads),
    }
    if states is not None:
        inputs["initial_state"] = draw.normal(batch, *states, heads, key_dim, value_dim)
    return inputs


def shapes(batch, time, key_heads, heads, key_dim, value_dim, dtype="bfloat16", state=False):
    """`problem` at a size that is only compiled."""
    keys = jax.ShapeDtypeStruct((batch, time, key_heads, key_dim), dtype)
    gates = jax.ShapeDtypeStruct((batch, time, heads), "float32")
    inputs = {
        "q": keys,
        "k": keys,
        "v": jax.ShapeDtypeStruct((*gates.shape, value_dim), dtype),
        "g": gates,
        "beta": gates,
    }
    if state:
        inputs["initial_state"] = jax.ShapeDtypeStruct((batch, heads, key_dim, value_dim), "float32")
    return inputs
