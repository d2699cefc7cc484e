"""Which of the two compilers takes a Triton kernel here, and why neither can.

JAX's own back end exists up to jax 0.12.1, and knows GPUs by their names. jax-triton takes the same kernels anywhere.
"""

import concurrent.futures
import functools
import importlib
import os
from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np

from pallas_attn.core.backend import Backend, Compiler
from pallas_attn.core.device import Device
from pallas_attn.core.refusals import Refusal, Unavailable, cannot_import

_INSTALL = "pip install 'pallas-attn[jax-triton]'"


def own_back_end() -> ModuleType | None:
    """`jax.experimental.pallas.triton`, if this JAX has it."""
    try:
        import jax.experimental.pallas.triton as pltriton
    except ImportError:
        return None
    return pltriton


def _without_own_back_end(device: Device) -> str | None:
    pltriton = own_back_end()
    if pltriton is None:
        return f"jax {jax.__version__} has no Triton back end for Pallas"
    if hasattr(pltriton, "get_gpu_info"):  # jax 0.10 does not ask for the name
        try:
            pltriton.get_gpu_info()
        except ValueError:
            return f"Pallas's Triton back end does not know {device.kind}"
    return None


def takes_own_back_end(backend: Backend) -> bool:
    return backend.compiler is Compiler.TRITON and _without_own_back_end(backend.device) is None


def import_jax_triton() -> Unavailable | None:
    """The import empties or deletes TRITON_CACHE_DIR. It is put back, as an empty one stops torch's Triton kernels."""
    cache = os.environ.get("TRITON_CACHE_DIR")
    missing = cannot_import("jax_triton")
    if cache is None:
        os.environ.pop("TRITON_CACHE_DIR", None)
    else:
        os.environ["TRITON_CACHE_DIR"] = cache
    return missing


def declines(backend: Backend) -> Refusal | None:
    """The limits of all our Triton kernels, on either compiler."""
    if not backend.interpret and backend.device.capability < 80:
        return Unavailable(f"it needs an NVIDIA GPU of sm_80 or later, or interpret=True, and this is {backend.device}")
    if backend.interpret or takes_own_back_end(backend):
        return None
    reason = f", as {_without_own_back_end(backend.device)}" if backend.compiler is Compiler.TRITON else ""
    if missing := import_jax_triton():
        return Unavailable(f"it needs the jax-triton extra{reason}; run {_INSTALL}: {missing}")
    if failure := _failure_of_jax_triton(backend.device):
        return Unavailable(f"it needs a jax-triton that works with this JAX{reason}; run {_INSTALL}: {failure}")
    return None


@functools.cache
def _failure_of_jax_triton(device: Device) -> str | None:
    """Many sets of jax, jax-triton and Triton import well, and fail only when a kernel is lowered or assembled."""
    from jax.experimental import pallas as pl

    from pallas_attn.gpu.triton.jax_triton import CompilerParams

    def double(source: jax.Ref, target: jax.Ref) -> None:
        target[...] = 2 * source[...]

    def probe() -> None:
        vector = jax.ShapeDtypeStruct((16,), jnp.float32)
        parameters = CompilerParams(num_warps=1, num_stages=1, capability=device.capability)
        call = pl.pallas_call(double, vector, name="probe", compiler_params=parameters, input_output_aliases={0: 0})
        lowered = jax.jit(call).trace(vector).lower(lowering_platforms=("cuda",))
        if jax.local_devices()[0].device_kind == device.kind:  # jax-triton may assemble PTX only at the first launch
            lowered.compile()(np.zeros(vector.shape, vector.dtype)).block_until_ready()

    with concurrent.futures.ThreadPoolExecutor(1) as thread:  # which is outside the caller's trace and mesh
        error = thread.submit(probe).exception()
    if error is None:
        return None
    jax_triton, triton = (importlib.import_module(name).__version__ for name in ("jax_triton", "triton"))
    versions = f"jax {jax.__version__}, jax-triton {jax_triton} and Triton {triton}"
    return f"{versions} give {type(error).__name__}: {error}"[:400]
