"""Compiles programs to machine code for GPUs that are absent. It needs JAX's CUDA plugin and ptxas, and no driver."""

import contextlib
import dataclasses
import functools
import importlib.util
import re

import jax
import pytest
import wurlitzer

from tests.support import assembling

# target: (a name that Pallas knows, SMs, KiB of shared memory for a block)
TARGETS = {
    80: ("NVIDIA A100", 108, 163),
    86: ("NVIDIA A10", 72, 99),
    89: ("NVIDIA L4", 58, 99),
    90: ("NVIDIA H100", 132, 227),
    100: ("NVIDIA B200", 148, 227),
    120: ("NVIDIA RTX PRO 6000", 188, 99),
}

# Bytes for each thread of a Triton kernel. The fastest float32 configs of Hopper and the large Blackwells spill more.
MOST_SPILLED = {target: 2048 if target in (90, 100) else 1024 for target in TARGETS}

HOPPER = "mosaic" if jax.__version_info__ >= (0, 11, 2) else "triton"  # our fastest kernels there
needs_mosaic = pytest.mark.skipif(jax.__version_info__ < (0, 11, 2), reason="mosaic needs jax 0.11.2 or later")
needs_jax_triton = pytest.mark.skipif(not importlib.util.find_spec("jax_triton"), reason="needs the jax-triton extra")
HAS_OWN_BACK_END = importlib.util.find_spec("jax.experimental.pallas.triton") is not None
needs_own_back_end = pytest.mark.skipif(not HAS_OWN_BACK_END, reason="jax 0.12.2 removed Pallas's Triton back end")


@dataclasses.dataclass(frozen=True)
class _AbsentGpu(jax.sharding.AbstractDevice):
    compute_capability: str  # without it Mosaic lowers for sm_90, whatever the name


def targeting(target):
    """A context in which programs are traced for `target`."""
    kind, cores, _ = TARGETS[target]
    device = _AbsentGpu(kind, cores, "gpu", f"{target // 10}.{target % 10}")
    return jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=device))


def lower_for(target, function, *args, **jit_options):
    with targeting(target):
        return jax.jit(function, **jit_options).trace(*args).lower(lowering_platforms=("cuda",))


def kernels_in(lowered):
    """How many kernels of each language a lowered program calls."""
    text = lowered.as_text()
    on_triton = text.count("xla.gpu.triton") + text.count("@triton_kernel_call")
    return {"triton": on_triton, "mosaic": text.count("@mosaic_gpu")}


@functools.cache
def absent_devices(target, count=1):
    if not assembling.HAS_PLUGIN:
        pytest.skip("needs JAX's CUDA plugin: install the cuda12 or cuda13 extra")
    from jax.experimental import topologies

    kind, cores, kib = TARGETS[target]
    extension = "feature_extension: ACCELERATED_FEATURES" if target >= 90 else ""
    # Speeds and sizes only feed XLA's cost models.
    description = f"""
      platform_name: "CUDA" device_description_str: "{kind}"
      runtime_version {{ major: 13 }} dnn_version_info {{ major: 9 minor: 20 }}
      gpu_device_info {{
        cuda_compute_capability {{ major: {target // 10} minor: {target % 10} {extension} }}
        core_count: {cores} fpus_per_core: 128 clock_rate_ghz: 1.5
        threads_per_warp: 32 threads_per_block_limit: 1024
        threads_per_core_limit: {1536 if kib == 99 else 2048}
        registers_per_block_limit: 65536 registers_per_core_limit: 65536
        shared_memory_per_block: 49152 shared_memory_per_block_optin: {kib * 1024}
        shared_memory_per_core: {(kib + 1) * 1024}
        block_dim_limit_x: {2**31 - 1} block_dim_limit_y: 65535 block_dim_limit_z: 65535
        device_memory_size: {80 << 30} l2_cache_size: {40 << 20} memory_bandwidth: {2 * 10**12}
      }}"""
    return topologies.get_topology_desc(
        f"sm_{target}", "cuda", target_config=description, topology=f"1x1x{count}"
    ).devices


@contextlib.contextmanager
def _configured(name, value):
    before = jax.config.values[name]
    jax.config.update(name, value)
    try:
        yield
    finally:
        jax.config.update(name, before)


def compile_lowered(target, lowered, **flags):
    (device,) = absent_devices(target)
    from jax.extend.backend import get_compile_options
    from jax.extend.mlir import ir
    from jax.interpreters.mlir import make_ir_context
    from jaxlib.xla_client import DeviceList

    with _configured("jax_disable_most_optimizations", False):  # which would change Triton's PTX, and so its spills
        options = get_compile_options(1, 1, env_options_overrides={"xla_gpu_autotune_level": 0, **flags})
    return device.client.compile(ir.Module.parse(lowered.as_text(), make_ir_context()), DeviceList((device,)), options)


def _compile_without_spills(target, lowered):
    """XLA reports ptxas's spills only in its own log, which goes to the process's standard error."""
    with wurlitzer.pipes(stdout=None) as (_, log):
        compiled = compile_lowered(target, lowered)
    spills = re.findall(r"spilled to local memory in function '(\w+)', (\d+) bytes spill stores", log.read())
    spills = [(name, count) for name, count in spills if "fusion" not in name]  # those kernels are XLA's own
    assert all(int(count) < MOST_SPILLED[target] for _, count in spills), f"spilled bytes on sm_{target}: {spills}"
    return compiled


def _checked(target, printed):
    """jax-triton leaves PTX to be assembled at the first launch, and checks no shared memory before that."""
    assert printed
    reports = [assembling.assemble(kernel.ptx) for kernel in printed]
    for kernel, report in zip(printed, reports, strict=True):
        assert kernel.shared_bytes <= TARGETS[target][2] * 1024, (report, kernel.shared_bytes)
        assert report.spilled_bytes < MOST_SPILLED[target], f"spilled bytes on sm_{target}: {report}"
    return reports


def assemble_for(target, function, *args):
    """A report on each kernel that goes through jax-triton."""
    with assembling.recording() as printed:
        lower_for(target, function, *args)
    return _checked(target, printed)


def assemble_on_own_back_end(target, folder, function, *args):
    """A report on each of a program's kernels, XLA's own included."""
    compile_lowered(
        target, lower_for(target, function, *args), xla_dump_to=str(folder), xla_dump_emitter_re="^(ptx|llvm)$"
    )
    texts = (path.read_text() for path in folder.glob("*.ptx"))
    return [assembling.assemble(ptx, assembling.XLA_PTXAS) for ptx in texts if ".entry" in ptx]


class _KernelsAlone:
    """What is left of a compiled program on a JAX that has no CUDA plugin."""

    def __getattr__(self, name):
        pytest.skip("its kernels compile, but the whole program needs JAX's CUDA plugin")


def compile_for(target, backend, function, *args, **jit_options):
    """Compiles a program that must hold kernels of `backend` alone. Too much shared memory or spilling is an error."""
    is_printed = backend == "jax_triton" or (backend == "triton" and not HAS_OWN_BACK_END)
    if not is_printed:
        absent_devices(target)  # which may skip the test
    with assembling.recording() as printed:
        lowered = lower_for(target, function, *args, **jit_options)
    assert {name for name, count in kernels_in(lowered).items() if count} == {backend.removeprefix("jax_")}
    if is_printed:
        _checked(target, printed)
    if not assembling.HAS_PLUGIN:
        return _KernelsAlone()
    return (compile_lowered if backend == "mosaic" else _compile_without_spills)(target, lowered)


def assert_mosaic_compiles_cleanly(capfd, monkeypatch, function, *args):
    """No wgmma is serialised or waited for by ptxas, and no more than a few registers spill."""
    monkeypatch.setenv("MOSAIC_GPU_DUMP_PTXAS", "1")
    compiled = compile_for(90, "mosaic", function, *args)
    log = "".join(capfd.readouterr())
    assert "sm_90a" in log
    assert not re.findall(r".*\(C75(?!19)\d\d\).*", log)  # C7519 only adds a fence
    assert max(map(int, re.findall(r"(\d+) bytes spill stores", log))) <= 256, log
    return compiled


def compile_for_hopper(capfd, monkeypatch, backend, function, *args):
    absent_devices(90)  # its callers look at the whole program
    if backend == "mosaic":
        return assert_mosaic_compiles_cleanly(capfd, monkeypatch, function, *args)
    return compile_for(90, backend, function, *args)


def launches_in(compiled):
    """(result types, kind) of each step of the program that runs on the GPU."""
    _, entry = compiled.hlo_modules()[0].to_string().split("\nENTRY")
    return re.findall(r" = (.*?) (fusion|copy|custom-call)\(", entry)


def with_gradients(function):
    def run(inputs, *rest):
        outputs, pull = jax.vjp(lambda inputs: function(inputs, *rest), inputs)
        return outputs, pull(outputs)

    return run
