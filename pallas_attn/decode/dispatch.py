"""Decides whether the decoding kernels can run, and gives them the derivatives of plain JAX."""

from collections.abc import Callable
from typing import TypeVar

import jax
from jax import lax

from pallas_attn.core.arrays import Tree
from pallas_attn.core.backend import Backend, Compiler
from pallas_attn.core.collectives import varying_like
from pallas_attn.core.device import current_device
from pallas_attn.gpu.triton import compilers

Results = TypeVar("Results")


def backend_for(x: jax.Array, parameters: object, requested: Compiler | None, interpret: bool) -> Backend | None:
    """The backend of the decoding kernels, or None if plain JAX must do their work.

    `requested` is the compiler of the implementation that the user named for the layer's op, if they named one.
    """
    has_symbolic_size = not all(isinstance(size, int) for size in x.shape)  # under `jax.export`
    if requested is Compiler.XLA or has_symbolic_size:
        return None
    compiler = Compiler.JAX_TRITON if requested is Compiler.JAX_TRITON else Compiler.TRITON
    backend = Backend(compiler.value, compiler, current_device((x, parameters)), interpret, lax.Precision.DEFAULT)
    return None if compilers.declines(backend) else backend


def with_derivatives_of(plain: Callable[[Tree], Results], kernel: Callable[[Tree], Results], arrays: Tree) -> Results:
    """Runs `kernel(arrays)`. A call that is differentiated runs `plain(arrays)`, which must compute the same."""

    @jax.custom_jvp
    def run(arrays: Tree) -> Results:
        with jax.enable_x64(False):  # Kernels index in int32.
            return kernel(arrays)

    run.defjvp(lambda primals, tangents: jax.jvp(plain, primals, tangents))
    return run(varying_like(arrays, arrays))
