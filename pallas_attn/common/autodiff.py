"""Joins an implementation's forward and backward kernels under one `custom_vjp`."""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import jax

from pallas_attn.common.sharding import varying_like


def once_differentiable(launch: Callable[..., Any], options: Any) -> Callable[..., Any]:
    """`launch(*operands, options)`, with a clear error for a derivative that reaches its kernels."""

    @jax.custom_jvp
    def guarded(*operands: Any) -> Any:
        with jax.enable_x64(False):  # kernels count in int32
            return varying_like(launch(*operands, options), operands)

    @guarded.defjvp
    def refuse(primals: Any, tangents: Any) -> Any:
        raise NotImplementedError(
            f"The {options.backend.name!r} kernels have first derivatives in reverse mode only; "
            "pass implementation='xla' for forward mode and for higher derivatives"
        )

    return guarded


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def run_kernels(kernels: ModuleType, options: Any, inputs: Any, layout: Any) -> Any:
    """Runs a module that offers these two functions. `inputs` has gradients; `layout` holds integers.

    forward(inputs, layout, options) -> (outputs, residuals)
    backward(inputs, layout, residuals, cotangents, options) -> the gradients of inputs

    If the residuals cost time, it also offers `infer`, a `forward` that leaves them out.
    """
    return once_differentiable(getattr(kernels, "infer", kernels.forward), options)(inputs, layout)[0]


def _forward(kernels: ModuleType, options: Any, inputs: Any, layout: Any) -> tuple[Any, Any]:
    outputs, residuals = once_differentiable(kernels.forward, options)(inputs, layout)
    return outputs, (inputs, layout, residuals)


def _backward(kernels: ModuleType, options: Any, saved: Any, cotangents: Any) -> tuple[Any, None]:
    return once_differentiable(kernels.backward, options)(*saved, cotangents), None


run_kernels.defvjp(_forward, _backward)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def without_gradient(launch: Callable[..., Any], options: Any, *operands: Any) -> Any:
    """Runs `launch(*operands, options)`. It may stand in a differentiated function, if no gradient flows through it."""
    return once_differentiable(launch, options)(*operands)


def _refuse_gradient(launch: Callable[..., Any], options: Any, saved: None, cotangents: Any) -> Any:
    raise NotImplementedError(
        f"The {options.backend.name!r} kernel of the decoding step has no gradient; "
        "pass implementation='xla', or train with gated_delta_rule"
    )


without_gradient.defvjp(lambda *arguments: (without_gradient(*arguments), None), _refuse_gradient)
