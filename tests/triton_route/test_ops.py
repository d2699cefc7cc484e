"""Every op through jax-triton: its choice, its numbers, JAX's transformations, and the machine code."""

import subprocess
import sys

import jax
import pytest

import pallas_attn as pa
from pallas_attn.core import dispatch
from pallas_attn.gpu.triton import compilers, jax_triton
from pallas_attn.testing import sizes
from tests.delta.problems import problem as delta_problem
from tests.delta.problems import with_channel_gates
from tests.softmax.problems import assert_matches_rows
from tests.softmax.problems import problem as softmax_problem
from tests.support.compiling import (
    assemble_for,
    assemble_on_own_back_end,
    lower_for,
    needs_jax_triton,
    needs_own_back_end,
    targeting,
    with_gradients,
)
from tests.support.running import assert_matches, ids_from

pytestmark = pytest.mark.translator

PROBLEMS = sizes.typical(40, heads=1, dim=16)
each_op = pytest.mark.parametrize("name", PROBLEMS)


def call_of(problem, **options):
    return lambda arrays: problem.op(**arrays, **problem.options, **options)


def training(name, call):
    return call if name == "step" else with_gradients(call)


def calls_in(lowered):
    return lowered.as_text().count("@triton_kernel_call")


@pytest.fixture
def no_own_back_end(monkeypatch):
    monkeypatch.setitem(sys.modules, "jax.experimental.pallas.triton", None)
    jax.clear_caches()
    yield
    jax.clear_caches()


@needs_jax_triton
@each_op
def test_the_printed_kernels_match_the_reference(name, printed_kernels_run):
    problem = PROBLEMS[name]
    arrays = jax.tree.map(lambda x: x.astype("float32"), problem.arrays)
    if name == "step":
        got = call_of(problem, implementation="jax_triton", interpret=jax.default_backend() == "cpu")(arrays)
        pa.testing.assert_close(got, call_of(problem, implementation="reference")(arrays))
    else:
        assert_matches("jax_triton", problem.op, arrays, **problem.options)


@needs_jax_triton
@pytest.mark.parametrize("op", [pa.gated_delta_rule, pa.linear_attention])
def test_the_printed_kernels_of_a_gate_for_each_channel(op, printed_kernels_run):
    inputs = with_channel_gates(delta_problem(40, key_dim=16, value_dim=16, dtype="float32"))
    if op is pa.linear_attention:
        del inputs["beta"]
    assert_matches("jax_triton", op, inputs, segment_ids=ids_from([(1, 9), (0, 2), (2, 29)]))


@needs_jax_triton
def test_the_printed_kernels_read_pages(printed_kernels_run):
    inputs = softmax_problem(2, 144, batch=2, key_dim=24, dtype="float32")
    assert_matches_rows("jax_triton", inputs, [140, 20], 16, window=120)


@pytest.mark.compiles
@needs_jax_triton
@pytest.mark.parametrize("target", [86])
@each_op
@pytest.mark.whole_program
def test_vmap_and_checkpoint_add_no_launch(name, target):
    problem = PROBLEMS[name]
    call = call_of(problem, implementation="jax_triton")
    plain = calls_in(lower_for(target, training(name, call), problem.arrays))
    stacked = jax.tree.map(lambda x: jax.ShapeDtypeStruct((3, *x.shape), x.dtype), problem.arrays)
    saving = jax.checkpoint(jax.vmap(call), policy=jax.checkpoint_policies.everything_saveable)
    assert calls_in(lower_for(target, training(name, saving), stacked)) == plain > 0


@needs_jax_triton
def test_triton_takes_this_route_when_jaxs_back_end_is_gone(no_own_back_end):
    # Softmax on so few queries is split-K, which merges in a second launch.
    for name, launches in {"convolution": 1, "softmax": 2, "step": 1}.items():
        problem = PROBLEMS[name]
        with targeting(80):
            assert pa.explain(problem.op, **problem.arrays, **problem.options).chosen == "triton"
        assert calls_in(lower_for(80, call_of(problem), problem.arrays)) == launches


@needs_own_back_end
def test_triton_keeps_jaxs_back_end_while_it_exists():
    lowered = lower_for(80, call_of(PROBLEMS["step"], implementation="triton"), PROBLEMS["step"].arrays)
    assert "xla.gpu.triton" in lowered.as_text() and not calls_in(lowered)


def test_without_either_compiler_the_warning_says_what_to_install(no_own_back_end, monkeypatch):
    monkeypatch.setitem(sys.modules, "jax_triton", None)
    monkeypatch.setattr(dispatch, "_warned", set())
    advice = r"has no Triton back end for Pallas; run pip install 'pallas-attn\[jax-triton\]'"
    for problem in PROBLEMS.values():
        with targeting(80), pytest.warns(UserWarning, match=f"falls back to 'xla'.*{advice}"):
            assert "pallas_call" not in str(jax.make_jaxpr(call_of(problem))(problem.arrays))


@pytest.mark.parametrize("implementation", ["triton", "jax_triton"], ids=["own", "printed"])
def test_the_interpreter_needs_no_triton(implementation, no_own_back_end, monkeypatch):
    for module in "jax_triton", "triton":
        monkeypatch.setitem(sys.modules, module, None)
    problem = sizes.typical(24, heads=1, dim=32)["step"]
    got = call_of(problem, implementation=implementation, interpret=True)(problem.arrays)
    pa.testing.assert_close(got, call_of(problem, implementation="reference")(problem.arrays))


@needs_jax_triton
def test_versions_that_cannot_lower_a_kernel_decline_with_their_error(monkeypatch):
    def fail(*arguments):
        raise AttributeError("a name has moved")

    monkeypatch.setattr(jax_triton, "_jitted", fail)
    monkeypatch.setattr(compilers, "_failure_of_jax_triton", compilers._failure_of_jax_triton.__wrapped__)
    with targeting(80):
        explanation = pa.explain(pa.gated_delta_rule, **PROBLEMS["delta"].arrays, implementation="jax_triton")
    assert explanation.chosen is None
    assert "give AttributeError: a name has moved" in explanation.declined["jax_triton"]


@pytest.mark.compiles
@needs_jax_triton
@needs_own_back_end
@pytest.mark.parametrize("target", [80])
@pytest.mark.parametrize(
    ("name", "dtype"), [("delta", "bfloat16"), ("delta", "float32"), ("linear", "bfloat16"), ("softmax", "bfloat16")]
)
def test_no_kernel_spills_or_waits_much_more_than_on_jaxs_back_end(target, name, dtype, tmp_path):
    problem = sizes.typical(4096, heads=2)[name]  # a short loop is unrolled, and each copy's spills would count
    arrays = {
        key: jax.ShapeDtypeStruct((32, *x.shape[1:]), dtype if x.ndim == 4 else x.dtype)
        for key, x in problem.arrays.items()
    }
    own = assemble_on_own_back_end(target, tmp_path, with_gradients(call_of(problem, implementation="triton")), arrays)
    printed = assemble_for(target, with_gradients(call_of(problem, implementation="jax_triton")), arrays)
    assert len(printed) >= 3
    for report in printed:
        peers = [peer for peer in own if peer.name.startswith(report.name)]
        assert report.spilled_bytes <= 1.25 * max(peer.spilled_bytes for peer in peers) + 256, (report, peers)
        assert report.blocking_loads <= 1.25 * max(peer.blocking_loads for peer in peers) + 2, (report, peers)


@needs_jax_triton
@pytest.mark.parametrize("cache", [None, "elsewhere"])
@pytest.mark.parametrize(
    "importing",
    [
        "from tests.triton_route.test_ops import lower_a_kernel; lower_a_kernel()",
        "from benchmarks.stand_in import stand_in_for; stand_in_for(80)",
    ],
)
def test_tritons_cache_stays_where_it_was(monkeypatch, importing, cache):
    monkeypatch.delenv("TRITON_CACHE_DIR", raising=False)
    if cache:
        monkeypatch.setenv("TRITON_CACHE_DIR", cache)
    program = f"import os, sys; {importing}; print('jax_triton' in sys.modules, os.environ.get('TRITON_CACHE_DIR'))"
    run = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert run.stdout == f"True {cache}\n", run.stderr


def lower_a_kernel():
    lower_for(80, lambda arrays: pa.linear_attention(**arrays, implementation="jax_triton"), PROBLEMS["linear"].arrays)
