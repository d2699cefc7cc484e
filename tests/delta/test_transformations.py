"""The delta rule under JAX's transformations."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_attn as pa
from pallas_attn.testing.properties import assert_results_close
from tests.delta.problems import chunked_implementations, problem
from tests.support.running import differentiate, ids_from, on, over

rule = pa.gated_delta_rule


def assert_commutes(implementation, transform, inputs, **options):
    got, want = (differentiate(transform(on(name, rule, **options)), inputs) for name in (implementation, "reference"))
    assert_results_close(got, want, "bfloat16")


@chunked_implementations
@pytest.mark.parametrize(
    "mapped",
    [("k", "g", "segment_ids"), pytest.param(("q", "v", "beta", "initial_state"), marks=pytest.mark.gpu)],
    ids="+".join,
)
def test_vmap(implementation, mapped):
    inputs, other = problem(20, states=()), problem(20, states=(), seed=1)
    inputs |= {name: np.stack([inputs[name], other[name]]) for name in mapped if name in inputs}
    ids = ids_from([(1, 5), (2, 15)], [(1, 18), (0, 2)])[:, None] if "segment_ids" in mapped else None

    def transform(op):
        def run(**inputs):
            inputs["segment_ids"] = ids
            return jax.vmap(lambda some: op(**inputs | some))({name: inputs[name] for name in mapped})

        return run

    assert_commutes(implementation, transform, inputs, return_state=True)


@over("xla", "triton", "mosaic on a GPU")
def test_scan(implementation):
    def transform(op):
        def run(initial_state, **tokens):
            pieces = {name: x.reshape(2, 1, 20, *x.shape[2:]) for name, x in tokens.items()}
            return jax.lax.scan(lambda state, piece: op(**piece, initial_state=state)[::-1], initial_state, pieces)

        return run

    assert_commutes(implementation, transform, problem(40, states=()), return_state=True)


@over("xla", "triton", "mosaic on a GPU")  # Mosaic's interpreter cannot be checkpointed
def test_checkpoint(implementation):
    assert_commutes(implementation, jax.checkpoint, problem(70))


@over("xla", "triton")
def test_equal_calls_outside_jit_compile_once(implementation, caplog):
    inputs, op = jax.device_put(problem(9)), on(implementation, rule)
    with jax.log_compiles():
        for length in range(20):
            op(**inputs, segment_ids=np.int32(np.arange(9) < length)[None])
    assert sum("Compiling" in line and "gated_delta_rule" in line for line in caplog.messages) == 1


def test_forward_mode_on_xla():
    inputs, tangents = (problem(70, key_dim=8, value_dim=8, dtype="float32", seed=seed) for seed in range(2))
    got, want = (
        jax.jvp(lambda x, n=name: rule(**x, implementation=n), [inputs], [tangents]) for name in ("xla", "reference")
    )
    pa.testing.assert_close(got, want)


@over("triton", "mosaic")
def test_second_derivatives_of_kernels_point_to_xla(implementation):
    inputs = problem(8)
    gradient = jax.grad(lambda beta: on(implementation, rule)(**inputs | {"beta": beta}).astype(jnp.float32).sum())
    with pytest.raises(NotImplementedError, match="implementation='xla'"):
        jax.eval_shape(jax.grad(lambda beta: gradient(beta).sum()), inputs["beta"])


@over("reference", "xla", "triton")
def test_x64_changes_nothing(implementation):
    inputs, ids = problem(9, key_dim=16, value_dim=16, dtype="float32", states=(2,)), ids_from([(1, 4), (2, 5)])
    op = on(implementation, rule, segment_ids=ids, max_segments=2, return_state=True)
    want = differentiate(op, inputs)
    with jax.enable_x64(True):
        got = differentiate(op, inputs)
    chex.assert_trees_all_equal_dtypes(got, want)
    pa.testing.assert_close(got, want)
