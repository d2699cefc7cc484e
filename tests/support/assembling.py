"""Takes the PTX that jax-triton makes, and assembles it with no GPU and, if need be, with no CUDA plugin."""

import contextlib
import importlib.util
import pathlib
import re
import subprocess
import sys
import tempfile
from typing import NamedTuple
from unittest import mock

from jaxlib import gpu_triton

from pallas_attn.gpu.triton import jax_triton

HAS_PLUGIN = any(importlib.util.find_spec(f"jax_cuda{version}_plugin") for version in (12, 13))
XLA_PTXAS = next((path for root in sys.path for path in pathlib.Path(root).glob("nvidia/*/bin/ptxas")), "ptxas")

if not hasattr(gpu_triton, "TritonKernel"):  # jax-triton needs the plugin only to pack the finished PTX
    gpu_triton.TritonKernel = gpu_triton.create_array_parameter = lambda *arguments: None
    gpu_triton.TritonKernelCall = lambda *arguments: mock.Mock(to_proto=lambda *arguments: b"")
    gpu_triton.get_compute_capability = gpu_triton.get_serialized_metadata = None


class Printed(NamedTuple):
    ptx: str
    shared_bytes: int


class Report(NamedTuple):
    name: str
    registers: int
    spilled_bytes: int
    blocking_loads: int  # instructions that read global memory into registers, and so are not prefetched


def racing_tiles(gpu_ir):
    """The prefetched tiles that the next copy may overwrite while a wgmma still reads them.

    Triton leaves a loop's accumulating wgmmas in flight, and gives their operands one more buffer for that. But it
    gives none to a tile that is also read into registers.
    """
    found = []
    for loop in gpu_ir.split("scf.for"):  # Names are unique only within a loop.
        prefetched = set(re.findall(r"(%\w+) = ttg.memdesc_index", loop))
        source = dict(re.findall(r"(%\w+) = ttg.memdesc_trans (%\w+)", loop))
        waits = re.findall(r"ttng.warp_group_dot_wait (.*) {pendings = [1-9]", loop)
        in_flight = {source.get(name, name) for operands in waits for name in operands.split(", ")}
        in_registers = {source.get(name, name) for name in re.findall(r"ttg.local_load (%\w+)", loop)}
        found += prefetched & in_flight & in_registers
    return found


@contextlib.contextmanager
def _refusing_races():
    if not importlib.util.find_spec("triton"):
        yield
        return
    from triton.backends.nvidia.compiler import CUDABackend

    def checked(*arguments, real=CUDABackend.make_ttgir):
        module = real(*arguments)
        text = str(module)
        assert not racing_tiles(text), f"{re.search(r'tt.func public @(.+?)[(]', text)[1]} has a race"
        return module

    with mock.patch.object(CUDABackend, "make_ttgir", staticmethod(checked)):
        yield


@contextlib.contextmanager
def recording():
    """Gives a list that fills with the kernels that jax-triton compiles."""
    printed = []

    def record(name, warps, blocks, shared_bytes, ptx, *rest, real=gpu_triton.TritonKernel):
        if name != "probe":
            printed.append(Printed(ptx, shared_bytes))
        return real(name, warps, blocks, shared_bytes, ptx, *rest)

    jax_triton._jitted.cache_clear()
    with mock.patch.object(gpu_triton, "TritonKernel", record), _refusing_races():
        yield printed


def _cuda_12_ptxas():
    """The newest that Triton brings of CUDA 12, as the cuda12 extra's must be able to read our PTX too."""
    from triton import knobs

    return next(tool.path for tool in (knobs.nvidia.ptxas_blackwell, knobs.nvidia.ptxas) if tool.version[:2] == "12")


def assemble(ptx, ptxas=None):
    with tempfile.TemporaryDirectory() as folder:
        pathlib.Path(folder, "kernel.ptx").write_text(ptx)
        architecture = re.search(r"\.target (\w+)", ptx)[1]
        command = [ptxas or _cuda_12_ptxas(), "-v", f"-arch={architecture}", "kernel.ptx"]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return Report(
        name=re.search(r"\.entry (\w+)", ptx)[1],
        registers=int(re.search(r"Used (\d+) registers", done.stderr)[1]),
        spilled_bytes=sum(map(int, re.findall(r"(\d+) bytes spill stores", done.stderr))),
        blocking_loads=ptx.count("ld.global"),
    )
