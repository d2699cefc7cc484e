"""Runs one test body on each implementation: interpreted on a CPU, and for real on a GPU."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_attn as pa
from pallas_attn.common.errors import limit_for

ON_GPU = jax.default_backend() == "gpu"
MOSAIC = pytest.param("mosaic", marks=pytest.mark.mosaic)


def over(*names):
    return pytest.mark.parametrize("implementation", [MOSAIC if name == "mosaic" else name for name in names])


def on(implementation, op, **options):
    """`op` on the named implementation, which runs or raises. The test is skipped where that one cannot run."""
    interpret = implementation in ("mosaic", "triton") and not ON_GPU
    named = functools.partial(op, implementation=implementation, interpret=interpret, **options)

    def call(*args, **kwargs):
        explanation = pa.explain(named, *args, **kwargs)
        reason = explanation.declined.get(implementation, "")
        if "needs" in reason:  # of the machine: a refusal of the problem itself fails the test
            pytest.skip(f"{implementation}: {reason}")
        assert explanation.chosen == implementation, explanation
        return named(*args, **kwargs)

    return call


class Draw:
    """Seeded arrays."""

    def __init__(self, seed=0):
        self.random = np.random.default_rng(seed)

    def normal(self, *shape):
        return self.random.standard_normal(shape, np.float32)

    def unit(self, *shape):
        x = self.normal(*shape)
        return x / np.linalg.norm(x, axis=-1, keepdims=True)

    def sigmoid(self, *shape):
        return 1 / (1 + np.exp(-self.normal(*shape)))

    def gates(self, *shape):
        return -0.1 * np.logaddexp(0, self.normal(*shape))


def ids_from(*rows):
    """Segment ids from each row's (id, length) runs."""
    return np.array([[id_ for id_, length in row for _ in range(length)] for row in rows], np.int32)


def widened(tree):
    return jax.tree.map(lambda x: np.asarray(x).astype(np.float32), tree)


def cotangents_for(outputs):
    """Values that every dtype holds exactly, so that each implementation sees the same ones."""
    draw = Draw(99)
    return jax.tree.map(lambda x: widened(draw.normal(*x.shape).astype(jnp.bfloat16)), outputs)


def differentiate(function, inputs, cotangents=None):
    """`function(**inputs)` and the gradient of each input."""

    @jax.jit
    def run(inputs, cotangents):
        outputs, pull = jax.vjp(lambda inputs: function(**inputs), inputs)
        return outputs, pull(jax.tree.map(lambda out, given: given.astype(out.dtype), outputs, cotangents))[0]

    if cotangents is None:
        cotangents = cotangents_for(jax.eval_shape(lambda inputs: function(**inputs), inputs))
    return run(inputs, cotangents)


def assert_results_close(got, want, dtype, slack=1):
    """Compares (outputs, gradients). In 16 bits the gates' gradients, which are long sums, get twice the limit."""
    limit = slack * limit_for(dtype)
    pa.testing.assert_close(got[0], want[0], limit=limit)
    for name, gradient in want[1].items():
        allowance = 2 if name in ("g", "beta") and jnp.dtype(dtype).itemsize == 2 else 1
        pa.testing.assert_close({f"d{name}": got[1][name]}, {f"d{name}": gradient}, limit=allowance * limit)


def assert_matches(implementation, op, inputs, *, slack=1, cotangents=None, **options):
    """Outputs and all gradients are within the limits of the float32 reference's."""
    got = differentiate(on(implementation, op, **options), inputs, cotangents)
    want = differentiate(on("reference", op, **options), widened(inputs), cotangents)
    chex.assert_trees_all_equal_shapes_and_dtypes(got[1], inputs)
    assert_results_close(got, want, inputs["k"].dtype, slack)
    return got, want
