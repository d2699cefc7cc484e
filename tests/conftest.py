import gc
import importlib.metadata
import importlib.util
import os
import tempfile

# Several test processes share one GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("XLA_PYTHON_CLIENT_ALLOCATOR", "platform")

# Mosaic's interpreter needs a thread of XLA's CPU pool for each warpgroup that waits.
os.environ.setdefault("PJRT_NPROC", str(max(8, os.cpu_count())))

# Compiling dominates the tests' time on a CPU, where these flags save a third of it.
_FLAGS = "--xla_cpu_parallel_codegen_split_count=1"
if importlib.metadata.version("jaxlib").startswith("0.10."):
    _FLAGS += " --xla_cpu_use_fusion_emitters=false"
os.environ["XLA_FLAGS"] = f"{_FLAGS} --xla_force_host_platform_device_count=8 {os.environ.get('XLA_FLAGS', '')}"
# XLA reports register spills at its lowest level of logging.
os.environ["TF_CPP_MIN_LOG_LEVEL"] = "0"
# No test reads the source locations in a compiled program.
os.environ.setdefault("JAX_TRACEBACK_IN_LOCATIONS_LIMIT", "0")
os.environ.setdefault("TRITON_DISABLE_LINE_INFO", "1")
# Tracing makes millions of objects that stay in JAX's caches, where the collector would visit them again and again.
gc.set_threshold(100_000, 50, 100)

import hypothesis
import jax
import jaxtyping
import pytest

# The shapes in these modules' annotations are checked on every call. Public functions are not among them, as their
# own errors must come first: test_types.py checks those.
_SHAPED = [f"{op}.algebra" for op in ("conv", "delta", "delta_states", "delta_step", "linear", "softmax")]
_SHAPED += ["chunked.decay", "kda.levels", "kda.algebra", "softmax.mask"]
_SHAPED += ["chunked.ut_transform"]
jaxtyping.install_import_hook([f"pallas_attn.{name}" for name in _SHAPED], "beartype.beartype")

pytest.register_assert_rewrite("tests.support")

jax.config.update("jax_numpy_dtype_promotion", "strict")
if jax.default_backend() == "cpu":
    jax.config.update("jax_disable_most_optimizations", True)  # the tests are small, and compiling dominates

# Each implementation's test compiles the same reference. One run's processes share a cache, which the first makes.
if "PALLAS_ATTN_TEST_CACHE" not in os.environ:
    _cache = tempfile.TemporaryDirectory()
    os.environ["PALLAS_ATTN_TEST_CACHE"] = _cache.name
jax.config.update("jax_compilation_cache_dir", os.environ["PALLAS_ATTN_TEST_CACHE"])
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)

hypothesis.settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(hypothesis.HealthCheck)
)
hypothesis.settings.load_profile("seeded")


def _parameters(item):
    return item.callspec.params if hasattr(item, "callspec") else {}


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and jax.default_backend() != "gpu":
        pytest.skip("needs a GPU")
    # A test of an `implementation` runs in the interpreter, which needs no compiler, unless it says that it compiles.
    lowers_triton = item.get_closest_marker("triton") or any(
        isinstance(value, str) and value == "triton"
        for name, value in _parameters(item).items()
        if name != "implementation" or item.get_closest_marker("compiles")
    )
    if lowers_triton and not any(map(importlib.util.find_spec, ("jax.experimental.pallas.triton", "jax_triton"))):
        pytest.skip("needs Pallas's Triton back end, which jax 0.12.2 removed, or the jax-triton extra")


def pytest_addoption(parser):
    parser.addoption("--targets", help="compile only for these GPUs, such as 80,90")
    parser.addoption("--sampled", help="for these GPUs, compile only the first config of each test")


def pytest_collection_modifyitems(config, items):
    def is_wanted(item):
        target = _parameters(item).get("target")
        return target is None or str(target) in config.getoption("--targets").split(",")

    if config.getoption("--targets"):
        items[:] = filter(is_wanted, items)

    if config.getoption("--sampled"):
        kept = {}
        for item in items:
            target = str(_parameters(item).get("target"))
            is_sampled = target in config.getoption("--sampled").split(",")
            kept.setdefault((item.function, target) if is_sampled else item, item)
        items[:] = kept.values()
