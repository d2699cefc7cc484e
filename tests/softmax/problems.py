"""Inputs for softmax attention's tests."""

import jax
import jax.numpy as jnp

from tests.support.running import Draw, over

tiled_implementations = over("xla", "triton", "mosaic")
# For a test that would add little in Mosaic's interpreter.
tiled_implementations_quickly = over("xla", "triton", "mosaic on a GPU")


def problem(queries, keys=None, *, batch=1, heads=1, key_heads=1, key_dim=64, value_dim=None, dtype="bfloat16", seed=0):
    """N(0, 1) values."""
    draw = Draw(seed)
    inputs = shapes(batch, queries, keys or queries, heads, key_heads, key_dim, value_dim, dtype)
    return {name: draw.normal(*x.shape).astype(x.dtype) for name, x in inputs.items()}


def shapes(batch, queries, keys, heads, key_heads, key_dim, value_dim=None, dtype="bfloat16"):
    sizes = {
        "q": (queries, heads, key_dim),
        "k": (keys, key_heads, key_dim),
        "v": (keys, key_heads, value_dim or key_dim),
    }
    return {name: jax.ShapeDtypeStruct((batch, *size), jnp.dtype(dtype)) for name, size in sizes.items()}
