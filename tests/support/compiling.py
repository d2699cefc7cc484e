"""Compiles programs to machine code for GPUs that are absent. It needs JAX's CUDA plugin and ptxas, and no driver."""

import dataclasses
import functools
import importlib.util
import re

import jax
import pytest

# target: (a name that Pallas knows, SMs, KiB of shared memory for a block)
TARGETS = {
    80: ("NVIDIA A100", 108, 163),
    86: ("NVIDIA A10", 72, 99),
    89: ("NVIDIA L4", 58, 99),
    90: ("NVIDIA H100", 132, 227),
    100: ("NVIDIA B200", 148, 227),
    120: ("NVIDIA RTX PRO 6000", 188, 99),
}

HOPPER = "mosaic" if jax.__version_info__ >= (0, 11, 2) else "triton"  # our fastest kernels there
needs_mosaic = pytest.mark.skipif(jax.__version_info__ < (0, 11, 2), reason="mosaic needs jax 0.11.2 or later")
needs_jax_triton = pytest.mark.skipif(not importlib.util.find_spec("jax_triton"), reason="needs the jax-triton extra")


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
    """How many kernels of each back end a lowered program calls."""
    text = lowered.as_text()
    return {"triton": text.count("xla.gpu.triton"), "mosaic": text.count("@mosaic_gpu")}


@functools.cache
def absent_devices(target, count=1):
    if not any(importlib.util.find_spec(f"jax_cuda{version}_plugin") for version in (12, 13)):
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


def compile_for(target, backend, function, *args, **jit_options):
    """Compiles a program that must hold kernels of `backend` alone. Too much shared memory is an error."""
    (device,) = absent_devices(target)
    from jax.extend.backend import get_compile_options
    from jax.extend.mlir import ir
    from jax.interpreters.mlir import make_ir_context
    from jaxlib.xla_client import DeviceList

    lowered = lower_for(target, function, *args, **jit_options)
    assert {name for name, count in kernels_in(lowered).items() if count} == {backend}
    options = get_compile_options(1, 1, env_options_overrides={"xla_gpu_autotune_level": 0})
    return device.client.compile(ir.Module.parse(lowered.as_text(), make_ir_context()), DeviceList((device,)), options)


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
    if backend == "mosaic":
        return assert_mosaic_compiles_cleanly(capfd, monkeypatch, function, *args)
    return compile_for(90, backend, function, *args)


def with_gradients(function):
    def run(inputs, *rest):
        outputs, pull = jax.vjp(lambda inputs: function(inputs, *rest), inputs)
        return outputs, pull(outputs)

    return run
