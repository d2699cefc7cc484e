"""A back end for Pallas: a `pallas_call` with these `CompilerParams` is printed as Triton and run by jax-triton.

`pallas_call` still traces the kernel, and supplies vmap, shard_map, aliasing and the interpreter. Triton is imported
only when a kernel is lowered.
"""

import dataclasses
import functools
import hashlib
import linecache
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params
from jax.extend.pallas import register_lowering_rule
from jax.interpreters import mlir

from pallas_attn.core.device import WGMMA_CAPABILITIES
from pallas_attn.gpu.alignment import in_own_buffers
from pallas_attn.gpu.triton.translator import Kernel, translate
from pallas_attn.gpu.triton.translator.expressions import result_shape
from pallas_attn.gpu.triton.translator.source import aval_of

# The oldest PTX that has each GPU. Triton would take the newest, which the ptxas that JAX finds may not know. For any
# other GPU, Triton chooses.
_PTX_VERSIONS = {**dict.fromkeys((80, 86, 87, 89, 90, 100, 120), 87), 103: 88, 121: 88, 110: 90}


@dataclasses.dataclass(frozen=True)
class CompilerParams:
    num_warps: int
    num_stages: int
    capability: int


@functools.cache
def _jitted(name: str, source: str) -> Callable[..., None]:
    """Triton reads a function's source through `inspect`, which looks in `linecache` before it looks for a file."""
    import triton
    from triton.language.extra import libdevice

    path = f"<{name} {hashlib.sha256(source.encode()).hexdigest()[:16]}>"
    linecache.cache[path] = (len(source), None, source.splitlines(keepends=True), path)
    limit = triton.language.core.builtin(_limit_registers)
    scope = {"__name__": __name__, "tl": triton.language, "libdevice": libdevice, "limit_registers": limit}
    exec(compile(source, path, "exec"), scope)
    return triton.jit(scope[name])


def _limit_registers(count: Any, _semantic: Any = None, _generator: Any = None) -> None:
    """Sets Triton's option `maxnreg` from inside a kernel, as jax-triton 0.3 cannot pass it on."""
    _generator.module.set_attr("ttg.maxnreg", _semantic.builder.get_int32_attr(count.value))


def _products(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    for eqn in jaxpr.eqns:
        if eqn.primitive.name == "dot_general":
            yield eqn
        for inner in jaxprs_in_params(eqn.params):
            yield from _products(inner)


def _register_limit(jaxpr: Jaxpr, params: CompilerParams) -> int | None:
    """All that a thread may have, for a kernel that will use them anyway.

    With no limit stated, ptxas may give a kernel that spills only 32 registers, and it then spills ten times as much.
    With one, a light kernel grows and fewer of its programs fit an SM.
    """
    threads = 32 * params.num_warps
    products = list(_products(jaxpr))
    accumulators = sum(math.prod(result_shape(eqn)) for eqn in products) // threads
    is_crowded = accumulators >= (224 if params.capability in WGMMA_CAPABILITIES else 160)
    splits_operands = any(aval_of(eqn.invars[0]).dtype == jnp.float32 for eqn in products)
    return min(255, 65536 // threads) if is_crowded or splits_operands else None


def _call(*arrays: jax.Array, name: str, compiler_params: CompilerParams, **params: Any) -> Sequence[jax.Array]:
    import jax_triton

    aliased = {output: source for source, output in params["input_output_aliases"]}
    results = [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in params["out_avals"]]
    # jax-triton 0.4 gives an aliased output no parameter, yet hands out the buffers in order, so those must come last.
    order = sorted(range(len(results)), key=lambda output: output in aliased)
    outputs = [results[output] for output in order]
    inputs = [f"in{index}" for index in range(len(arrays))]
    pointers = inputs + [inputs[aliased[index]] if index in aliased else f"out{index}" for index in range(len(results))]

    is_old = jax_triton.__version_info__ < (0, 4)  # the last for Python 3.11
    parameters = inputs + [f"out{output}" for output in order if is_old or output not in aliased]
    # Triton does not prefetch a tile that is transposed into a left operand in registers.
    reloads = compiler_params.num_stages > 1 and compiler_params.capability not in WGMMA_CAPABILITIES
    source = translate(Kernel(name, params["jaxpr"], params["grid_mapping"], pointers, parameters, reloads))

    registers = _register_limit(params["jaxpr"], compiler_params)
    keywords: dict[str, object]
    if is_old:
        keywords = {"out_shape": outputs}
        if registers is not None:
            source += f"    limit_registers({registers})\n"
    else:
        ptx_version = _PTX_VERSIONS.get(compiler_params.capability)
        options = {"enable_fp_fusion": True, "maxnreg": registers, "ptx_version": ptx_version}
        keywords = {"out_type": outputs, "backend_options": options}

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "input_output_aliases is deprecated")
        found = jax_triton.triton_call(
            *in_own_buffers(arrays),
            kernel=_jitted(name, source),
            grid=(math.prod(params["grid_mapping"].grid),),
            name=name,
            num_warps=compiler_params.num_warps,
            num_stages=compiler_params.num_stages,
            compute_capability=compiler_params.capability,
            input_output_aliases={source: order.index(output) for output, source in aliased.items()},
            **keywords,
        )
    return in_own_buffers([found[order.index(output)] for output in range(len(results))])


def _lower(context: mlir.LoweringRuleContext, *operands: object, **params: Any) -> object:
    """jax-triton is bound only now, after JAX's transformations, so none of its rules for them is ever needed."""
    return mlir.lower_fun(functools.partial(_call, **params), multiple_results=True)(context, *operands)


register_lowering_rule(CompilerParams, _lower, "gpu")
