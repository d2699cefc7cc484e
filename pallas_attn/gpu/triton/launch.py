"""Launches a Pallas kernel on Triton, through JAX's own back end or through jax-triton."""

import dataclasses
import functools
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax.experimental import pallas as pl

from pallas_attn.core.backend import Backend
from pallas_attn.core.collectives import varying_axes
from pallas_attn.gpu.triton import compilers, jax_triton, keep_nan

# JAX warns at lowering, long after our call has returned. Users cannot act on it: when that back end is
# gone, the same kernels run through jax-triton.
warnings.filterwarnings("ignore", "The Pallas Triton backend is deprecated", DeprecationWarning)

Inputs = TypeVar("Inputs")
Outputs = TypeVar("Outputs")


@dataclasses.dataclass(frozen=True)
class TritonConfig:
    """The warps of each program, and the stages of its software pipeline."""

    warps: int = 4
    stages: int = 1


def _parameters(config: TritonConfig, backend: Backend) -> Any:
    """The type of the parameters tells Pallas which compiler to use."""
    pltriton = compilers.own_back_end()
    if pltriton is not None and compilers.takes_own_back_end(backend):
        return pltriton.CompilerParams(num_warps=config.warps, num_stages=config.stages)
    return jax_triton.CompilerParams(config.warps, config.stages, backend.device.capability)


def launch(
    kernel: Callable[[Inputs, Outputs], None],
    name: str,
    inputs: Inputs,
    outputs: Outputs,
    grid: tuple[int, ...],
    config: TritonConfig,
    backend: Backend,
    aliases: dict[int, int] | None = None,
) -> Outputs:
    """Runs `kernel(input_refs, output_refs)` on whole arrays. Both are pytrees, in which None stays None.

    `outputs` holds each result's `jax.ShapeDtypeStruct`. `aliases` maps an input leaf's index to that of the output
    leaf which takes over its memory.
    """
    varying = jax.sharding.ManualAxisType(varying=varying_axes(inputs))
    outputs = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, manual_axis_type=varying), outputs)
    if compilers.takes_own_back_end(backend) and not backend.interpret:
        kernel = functools.partial(keep_nan.run_keeping_nan, kernel)
    call = pl.pallas_call(
        kernel,
        [outputs],
        grid=grid,
        name=name,
        compiler_params=_parameters(config, backend),
        interpret=backend.interpret,
        input_output_aliases=aliases or {},
    )
    (results,) = call(inputs)
    return results
