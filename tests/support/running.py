"""Runs one test body on each implementation: interpreted on a CPU, and for real on a GPU."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_attn as pa
from pallas_attn.core.refusals import Unavailable
from pallas_attn.testing.draws import Draw
from pallas_attn.testing.errors import measure, rate_sums
from pallas_attn.testing.properties import assert_rate_gradient_close, assert_results_close, pull_back

ON_GPU = jax.default_backend() == "gpu"


def over(*names):
    """Mosaic's interpreter takes many seconds a call, so a test that adds little there asks for "mosaic on a GPU".

    "triton on a GPU" is the same for Triton's.
    """
    marks = {
        "mosaic": [pytest.mark.mosaic],
        "mosaic on a GPU": [pytest.mark.mosaic, pytest.mark.gpu],
        "triton on a GPU": [pytest.mark.gpu],
        "cudnn": [pytest.mark.gpu],
    }
    if ON_GPU and any(
        name.startswith("triton") for name in names
    ):  # the interpreter would only run the same kernels again
        names = (*names, "jax_triton")
    return pytest.mark.parametrize(
        "implementation", [pytest.param(name.split()[0], marks=marks.get(name, ())) for name in names]
    )


def on(implementation, op, **options):
    """`op` on the named implementation, which runs or raises. The test is skipped where that one cannot run."""
    interpret = implementation in ("mosaic", "triton", "jax_triton") and not ON_GPU
    named = functools.partial(op, implementation=implementation, interpret=interpret, **options)

    def call(*args, **kwargs):
        explanation = pa.explain(named, *args, **kwargs)
        refusal = explanation.declined.get(implementation)
        if isinstance(refusal, Unavailable):  # a refusal of the call itself fails the test
            pytest.skip(f"{implementation}: {refusal}")
        assert explanation.chosen == implementation, explanation
        return named(*args, **kwargs)

    return call


strong_gates = pytest.mark.parametrize("gates", [-1.5, -27.0, "spikes"])


def with_gates(inputs, gates):
    """One value everywhere, or two huge gates among mild ones."""
    if gates == "spikes":
        inputs["g"][0, [20, 90]] = [[-1e4], [-np.inf]]
    else:
        inputs["g"][:] = gates
    return inputs


HARD_GATES = 6


def with_hard_gates(inputs):
    """Six heads whose strong gates have a tiny dg, beside gates of 0 whose dg is large."""
    g = inputs["g"]
    token = np.arange(g.shape[1])
    random = np.random.default_rng(1)
    g[..., 0] = np.where(token < min(200, len(token) // 2), 0, -10)
    g[..., 1] = random.choice([0, -10, -np.inf], g.shape[:2], p=[0.6, 0.3, 0.1])
    g[..., 2] = np.where(token % 64 == 21, -10, 0)  # what crosses the whole chunk is most of this gate's dg
    g[..., 3] = np.where(token % 97 % 64 == 0, -16, 0)
    g[..., 4] = -20
    g[..., 5] /= 100
    return inputs


def assert_rates_match(implementation, op, inputs, **options):
    got, want = assert_matches(implementation, op, inputs, **options)
    assert_rate_gradient_close([rate_sums(inputs["g"], got[1]["g"], want[1]["g"])])


def ids_from(*rows):
    """Segment ids from each row's (id, length) runs."""
    return np.array([[id_ for id_, length in row for _ in range(length)] for row in rows], np.int32)


def widened(tree):
    return jax.tree.map(lambda x: np.asarray(x).astype(np.float32), tree)


def cotangents_for(outputs):
    """Values that every dtype holds exactly, so that each implementation sees the same ones."""
    draw = Draw(99)
    return jax.tree.map(lambda x: widened(draw.normal(*x.shape).astype(jnp.bfloat16)), outputs)


def gradient_function(function):
    """(inputs, cotangents) -> `function(**inputs)` and the gradient of each input."""

    @jax.jit
    def run(inputs, cotangents):
        given = cotangents_for if cotangents is None else cotangents
        return pull_back(lambda inputs: function(**inputs), inputs, given)

    return run


def differentiate(function, inputs, cotangents=None):
    if cotangents is None and ON_GPU:  # large ones would be slow to compile as constants
        cotangents = cotangents_for(jax.eval_shape(lambda inputs: function(**inputs), inputs))
    return gradient_function(function)(inputs, cotangents)


def in_pieces(op):
    """150 tokens as calls of 70, 1, 16 and 63, which hand the state on."""

    def run(initial_state, **tokens):
        outs = []
        for start, stop in (0, 70), (70, 71), (71, 87), (87, 150):
            out, initial_state = op(
                **{name: x[:, start:stop] for name, x in tokens.items()}, initial_state=initial_state
            )
            outs.append(out)
        return jnp.concatenate(outs, 1), initial_state

    return run


def assert_matches(implementation, op, inputs, *, slack=1, cotangents=None, **options):
    """Outputs and all gradients are within the limits of the float32 reference's."""
    got = differentiate(on(implementation, op, **options), inputs, cotangents)
    want = differentiate(on("reference", op, **options), widened(inputs), cotangents)
    chex.assert_trees_all_equal_shapes_and_dtypes(got[1], inputs)
    assert_results_close(got, want, inputs["k" if "k" in inputs else "x"].dtype, slack)
    return got, want


def assert_each_heads_gate_gradient(inputs, got, want):
    """A head that decays fast has a tiny dg, which the error over all heads would not see."""
    for g, dg, wanted in zip(*(np.asarray(x)[0].T for x in (inputs["g"], got[1]["g"], want[1]["g"])), strict=True):
        assert measure(dg, wanted).rms < 2e-2
        # The terms have both signs. If they cancel by chance, their own rounding to bfloat16 is what remains.
        assert g @ dg == pytest.approx(g @ wanted, rel=2e-2, abs=2**-8 * float(np.linalg.norm(g * wanted)))
