"""What all ops have in common: their answers to bad input, JAX's modes, and what they cannot differentiate."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_attn as pa
from pallas_attn.testing import sizes
from tests.support.compiling import kernels_in, lower_for, needs_mosaic, targeting, with_gradients

pytestmark = pytest.mark.newest_jax
PROBLEMS = sizes.typical(24, heads=2, dim=16)
each_op = pytest.mark.parametrize("problem", PROBLEMS.values(), ids=PROBLEMS)
SPOILED = {
    "a missing axis": (lambda x: x[0], ValueError, "must have shape"),
    "one more axis": (lambda x: x[None], ValueError, "must have shape"),
    "an empty axis": (lambda x: x[..., :0], ValueError, "must have shape|must not be empty"),
    "an empty batch": (lambda x: x[:0], ValueError, "must have shape|must not be empty"),
    "integers": (
        lambda x: x.astype(np.int32),
        TypeError,
        "must be bfloat16, float16.* got int32",
    ),
    "a list": (lambda x: x.tolist(), TypeError, "must be a JAX or NumPy array, got list; use jnp.asarray"),
}


def traced(problem, **options):
    return jax.make_jaxpr(lambda arrays: problem.op(**arrays, **problem.options, **options))(problem.arrays)


@each_op
@pytest.mark.parametrize(("spoil", "error", "message"), SPOILED.values(), ids=SPOILED)
def test_a_bad_array_is_named(problem, spoil, error, message):
    for name, array in problem.arrays.items():
        with pytest.raises(error, match=f"^{name} .*({message})"):
            problem.call(problem.arrays | {name: spoil(array)}, {})


@each_op
def test_mixed_dtypes_and_unknown_names(problem):
    change = {"initial_state": np.ones((1, 3, 32), "float16")} if "x" in problem.arrays else {}
    with pytest.raises(TypeError, match=r"must have one dtype.*astype"):
        problem.call(problem.arrays | (change or {"k": problem.tokens.astype("float16")}), {})
    with pytest.raises(ValueError, match=r"no implementation 'fast'; pass None or one of .*'xla'"):
        traced(problem, implementation="fast")
    with pytest.raises(ValueError, match="precision must be"):
        traced(problem, precision="exact")


@pytest.mark.parametrize("name", ["delta", "states", "linear", "softmax", "step"])
def test_a_head_dim_over_the_limit_is_left_to_xla(name):
    limit = 512 if name == "softmax" else 256
    problem = sizes.typical(24, heads=1, dim=limit + 8)[name]
    with targeting(90):
        explanation = pa.explain(problem.op, **problem.arrays)
        with pytest.raises(NotImplementedError, match=f"head dims up to {limit}, not {limit + 8}"):
            traced(problem, implementation="triton")
    assert explanation.chosen == "xla"


@each_op
def test_x64_changes_no_dtype_and_refuses_float64(problem):
    def dtypes():
        return [result.dtype for result in traced(problem).out_avals]

    want = dtypes()
    with jax.enable_x64():
        assert dtypes() == want
        with targeting(90):
            assert dtypes() == want
        with pytest.raises(TypeError, match="got float64; cast it"):
            problem.call(jax.tree.map(lambda x: x.astype(np.float64), problem.arrays), {})


def total_on(implementation, problem):
    """A scalar function of a scalar."""

    def total(factor):
        arrays = jax.tree.map(lambda x: factor * x.astype(jnp.float32), problem.arrays)
        results = problem.op(**arrays, **problem.options, implementation=implementation)
        return jnp.square(jax.tree.leaves(results)[0]).sum()

    return total


@each_op
def test_xla_has_forward_mode_and_second_derivatives(problem):
    def derivatives(implementation):
        slope = lambda factor: jax.jvp(total_on(implementation, problem), (factor,), (1.0,))[1]  # noqa: E731
        return jax.jit(lambda factor: jax.jvp(slope, (factor,), (1.0,)))(0.9)

    if problem.op is pa.gated_delta_states:  # the first chunk's state would be a constant
        problem = problem._replace(options={"chunk_size": 8})
    got = derivatives("xla")
    assert all(got)
    pa.testing.assert_close(got, derivatives("reference"))


@each_op
@pytest.mark.triton
def test_the_kernels_refuse_other_derivatives(problem):
    total = total_on("triton", problem)
    with targeting(90):
        with pytest.raises(NotImplementedError, match="pass implementation='xla'"):
            jax.eval_shape(jax.grad(jax.grad(total)), 1.0)
        with pytest.raises(
            (TypeError, NotImplementedError), match=r"forward-mode autodiff \(jvp\)|implementation='xla'"
        ):
            jax.jit(lambda x: jax.jvp(total, (x,), (x,))).trace(1.0).lower(lowering_platforms=("cuda",))


@needs_mosaic
@pytest.mark.parametrize("name", ["delta", "linear", "softmax"])
def test_training_lowers_for_hopper_without_jaxs_cuda_plugin(name):
    problem = sizes.typical(256, heads=2, dim=64)[name]
    run = with_gradients(lambda arrays: problem.op(**arrays, **problem.options, implementation="mosaic"))
    assert kernels_in(lower_for(90, run, problem.arrays))["mosaic"] >= 3


@needs_mosaic
def test_vmap_lowers_for_hopper_in_x64_mode():
    x = jax.ShapeDtypeStruct((2, 1, 128, 2, 64), "bfloat16")
    with jax.enable_x64():
        lowered = lower_for(90, jax.vmap(lambda x: pa.linear_attention(x, x, x, implementation="mosaic")), x)
    assert kernels_in(lowered)["mosaic"] == 1


@each_op
def test_equal_calls_outside_jit_compile_once(problem, caplog):
    arrays = jax.device_put(problem.arrays)
    problem.call(arrays, {})
    with jax.log_compiles():
        for _ in range(19):
            problem.call(arrays, {})
    assert "Compiling" not in caplog.text


@each_op
@pytest.mark.parametrize(
    ("setting", "precision"), [("highest", "highest"), ("float32", "highest"), ("bfloat16", "high")]
)
def test_jaxs_matmul_precision_is_honoured_where_it_asks_for_more(problem, setting, precision):
    problem = problem._replace(arrays=jax.tree.map(lambda x: x.astype(np.float32), problem.arrays))
    with targeting(80), jax.default_matmul_precision(setting):
        assert str(traced(problem, implementation="xla")) == str(
            traced(problem, implementation="xla", precision=precision)
        )
