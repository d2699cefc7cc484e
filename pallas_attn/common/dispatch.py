"""Chooses an op's implementation, and explains the choice."""

import contextvars
import dataclasses
import importlib
import inspect
import os
import re
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_attn.common.device import Device, current_device

KERNELS = ("mosaic", "triton")
LARGEST_HEAD_DIM = 256
JAX_VERSION = tuple(int(part) for part in re.findall(r"\d+", jax.__version__)[:3])

# Mosaic's interpreter parks a thread of XLA's CPU pool for each waiting warpgroup, and hangs when none is left.
# The pool has a thread for each core, and is sized once, when JAX first uses a device.
if (os.cpu_count() or 1) < 8 and "NPROC" not in os.environ:
    os.environ.setdefault("PJRT_NPROC", "8")


@dataclasses.dataclass(frozen=True)
class Backend:
    """How one call runs. It is hashable, so that it can be part of a static argument."""

    name: str
    device: Device
    interpret: bool
    precision: lax.Precision


@dataclasses.dataclass(frozen=True)
class Explanation:
    """The implementation that a call takes, and why each one before it in the order declined."""

    chosen: str | None
    declined: dict[str, str]

    def __str__(self) -> str:
        refusals = (f"  {name} declined: {reason}" for name, reason in self.declined.items())
        return "\n".join([f"chosen: {self.chosen}", *refusals])


# An implementation's answer to a problem: why it cannot take it, or None.
Refusal = Callable[[Backend], str | None]


def accepts_all(backend: Backend) -> None:
    """The refusal of an implementation in plain JAX."""


def _cannot_import(module: str) -> str | None:
    try:
        importlib.import_module(module)
    except (ImportError, AttributeError) as error:  # the second is what a mismatch of versions raises
        return f"{module} cannot be imported ({error})"
    return None


def _too_wide(head_dims: tuple[int, ...]) -> str | None:
    if max(head_dims, default=0) > LARGEST_HEAD_DIM:
        return f"its kernels take head dims up to {LARGEST_HEAD_DIM}, not {max(head_dims)}"
    return None


def triton_refusal(*head_dims: int) -> Refusal:
    """The limits that all of our Triton kernels share."""

    def refusal(backend: Backend) -> str | None:
        if not backend.interpret and backend.device.capability < 80:
            return f"it needs an NVIDIA GPU of sm_80 or later, or interpret=True, and this is {backend.device}"
        if missing := _cannot_import("jax.experimental.pallas.triton"):
            missing = f"it needs Pallas's Triton back end, which JAX removed, so install 'jax<0.12.2': {missing}"
        return _too_wide(head_dims) or missing

    return refusal


def jax_triton_refusal(*head_dims: int) -> Refusal:
    """The limits that our Triton-language kernels share."""

    def refusal(backend: Backend) -> str | None:
        if backend.device.capability < 80:
            return f"it needs an NVIDIA GPU of sm_80 or later, and this is {backend.device}"
        if missing := _cannot_import("jax_triton"):
            return f"it needs the jax-triton extra: {missing}"
        launcher = importlib.import_module("pallas_attn.common.jax_triton")
        return _too_wide(head_dims) or launcher.failure_to_lower(backend.device)

    return refusal


def mosaic_refusal(dtype: np.dtype, *head_dims: int) -> Refusal:
    """The limits that all of our Mosaic kernels share."""

    def refusal(backend: Backend) -> str | None:
        if not backend.interpret and backend.device.capability != 90:
            return f"it needs a Hopper GPU (sm_90), or interpret=True, and this is {backend.device}"
        if dtype not in (jnp.bfloat16, jnp.float16):
            return f"it takes bfloat16 and float16, not {dtype}"
        needs, version = ("its interpreter", (0, 12, 1)) if backend.interpret else ("it", (0, 11, 2))
        if version > JAX_VERSION:
            return f"{needs} needs jax {'.'.join(map(str, version))} or later, and this is {jax.__version__}"
        return _too_wide(head_dims) or _cannot_import("jax.experimental.pallas.mosaic_gpu")

    return refusal


def _as_precision(precision: lax.Precision | str | None) -> lax.Precision:
    if precision is None:
        return lax.Precision.HIGH
    if isinstance(precision, lax.Precision):
        return precision
    if isinstance(precision, str) and precision.upper() in ("DEFAULT", "HIGH", "HIGHEST"):
        return lax.Precision[precision.upper()]
    raise ValueError(f"precision must be None, a jax.lax.Precision, 'default', 'high' or 'highest', got {precision!r}")


class _Explained(Exception):
    """Ends an op's trace at its choice, and carries the explanation out."""


_explaining = contextvars.ContextVar("explaining", default=False)
_warned: set[str] = set()


def choose(
    op: str,
    order: Mapping[str, Refusal],
    implementation: str | None,
    interpret: bool,
    precision: lax.Precision | str | None,
) -> Backend:
    """The named implementation, or else the first in `order` that takes the problem."""
    if implementation is not None and implementation not in list(order):
        known = implementation in (*KERNELS, "cudnn", "jax_triton")
        raise (NotImplementedError if known else ValueError)(
            f"{op} has no implementation {implementation!r}; pass None or one of {', '.join(map(repr, order))}"
        )
    if not isinstance(interpret, bool):
        raise TypeError(f"interpret must be True or False, got {interpret!r}")
    if interpret and implementation not in KERNELS:
        kernels = " or ".join(repr(name) for name in order if name in KERNELS)
        raise ValueError(f"interpret=True needs implementation={kernels}, got {implementation!r}")

    device, precision = current_device(), _as_precision(precision)
    chosen, declined = None, {}
    for name in order if implementation is None else [implementation]:
        backend = Backend(name, device, interpret, precision)
        if (reason := order[name](backend)) is None:
            chosen = name
            break
        declined[name] = reason

    if _explaining.get():
        raise _Explained(Explanation(chosen, declined))
    reasons = "; ".join(f"{name!r} declined: {reason}" for name, reason in declined.items())
    if chosen is None:
        raise NotImplementedError(f"{op}: {reasons}")
    if chosen == "xla" and declined and device.is_gpu:
        message = f"{op} falls back to 'xla', which is much slower than its kernels: {reasons}"
        if message not in _warned:
            _warned.add(message)
            warnings.warn(message, stacklevel=3)
    return backend


def _is_traced(leaf: Any) -> bool:
    """NumPy's integer arrays stay as they are, so that the op can check their values."""
    if isinstance(leaf, np.ndarray) and np.issubdtype(leaf.dtype, np.integer):
        return False
    return isinstance(leaf, jax.ShapeDtypeStruct) or getattr(leaf, "ndim", 0) > 0


def explain(op: Callable[..., Any], *args: Any, **kwargs: Any) -> Explanation:
    """Says which implementation `op(*args, **kwargs)` would take here, without running it.

    Arrays may be given as `jax.ShapeDtypeStruct`s. Bad input raises as it would in the op.

    Returns:
      A printable record. `.chosen` is the implementation's name, or None if the one named declines.
      `.declined` maps each implementation that was tried before it to its reason.
    """
    function = getattr(op, "func", op)
    if not inspect.isfunction(function) or not function.__module__.startswith("pallas_attn."):
        raise TypeError(f"op must be one of pallas_attn's functions, such as gated_delta_rule, got {op!r}")
    leaves, structure = jax.tree.flatten((args, kwargs))
    arrays = {index: leaf for index, leaf in enumerate(leaves) if _is_traced(leaf)}

    def call(traced: dict[int, jax.Array]) -> None:
        args, kwargs = jax.tree.unflatten(structure, [traced.get(index, leaf) for index, leaf in enumerate(leaves)])
        op(*args, **kwargs)

    token = _explaining.set(True)
    try:
        jax.eval_shape(call, arrays)
    except _Explained as explained:
        return explained.args[0]
    finally:
        _explaining.reset(token)
    return Explanation("xla", {})  # the op had no choice to make: it is plain JAX
