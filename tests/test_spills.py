"""The compile tests refuse a Triton kernel that spills. This file shows that they would notice one."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

from pallas_attn.core.backend import Backend, Compiler
from pallas_attn.core.device import current_device
from pallas_attn.gpu.triton.launch import TritonConfig, launch
from tests.support.compiling import compile_for


@pytest.mark.compiles
@pytest.mark.parametrize("target", [80, 86])
@pytest.mark.parametrize("implementation", ["triton"])
def test_a_tile_that_cannot_fit_the_registers_is_refused(implementation, target):
    def kernel(source, result):
        result[...] = lax.fori_loop(0, 1000, lambda _, x: x * x + 1, source[...])

    def run(x):
        backend = Backend(implementation, Compiler.TRITON, current_device(), False, lax.Precision.DEFAULT)
        return launch(kernel, "crowded", x, x, (1,), TritonConfig(warps=1), backend)

    with pytest.raises(AssertionError, match=f"spilled bytes on sm_{target}.*crowded"):
        compile_for(target, implementation, run, jax.ShapeDtypeStruct((128, 128), jnp.float32))
