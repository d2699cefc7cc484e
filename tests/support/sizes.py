"""Checks that matter at real sizes."""

import math

import jax
import jax.numpy as jnp

import pallas_attn as pa
from tests.support.compiling import targeting, with_gradients


def assert_repeatable(op, inputs, runs=20):
    """Outputs and gradients have the same bits on every run. A race in a kernel shows here."""
    run, inputs = jax.jit(with_gradients(lambda inputs: op(**inputs))), jax.device_put(inputs)
    same = jax.jit(lambda *results: jnp.stack(jax.tree.leaves(jax.tree.map(jnp.array_equal, *results))).all())
    first = run(inputs)
    assert all(same(first, run(inputs)) for _ in range(runs - 1))


def assert_last_row_of_a_huge_batch(op, one_head, batch):
    """One row of one head, repeated to `batch` rows of 32 heads, ends as it does alone."""

    @jax.jit
    def last(one_head):
        rows = {name: jnp.repeat(jnp.repeat(x, batch, 0), 32, 2) for name, x in one_head.items()}
        return op(**rows)[-1:, :, -1:]

    pa.testing.assert_close(last(one_head), op(**one_head))


def size_of(tree):
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def residual_bytes(op, inputs):
    """What the backward pass keeps beyond the inputs, on Hopper."""
    with targeting(90):
        kept = jax.eval_shape(lambda inputs: jax.vjp(lambda inputs: op(**inputs), inputs)[1], inputs)
    return size_of(kept) - size_of(inputs)
