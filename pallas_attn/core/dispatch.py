"""Chooses one of an op's implementations from its table, and explains the choice."""

import contextvars
import dataclasses
import inspect
import warnings
from collections.abc import Callable, Sequence
from typing import ClassVar, Generic, NamedTuple, TypeVar

import jax
import numpy as np
from jax import lax

from pallas_attn.core.backend import Backend, Compiler
from pallas_attn.core.device import committed_device, current_device
from pallas_attn.core.refusals import Refusal, Unsupported
from pallas_attn.core.sharding import is_in_nested_shard_map

Call = TypeVar("Call")  # what an op tells its implementations, so that they can decline
Interface = TypeVar("Interface")  # the op's `Protocol`
Value = TypeVar("Value", covariant=True)

# The values of `jax.default_matmul_precision` that keep all 24 bits of each operand.
_FULL_FLOAT32 = "highest", "float32", "F32_F32_F32", "F64_F64_F64", "BF16_BF16_F32_X6", "BF16_BF16_F32_X9"


@dataclasses.dataclass(frozen=True)
class Implementation(Generic[Call, Interface]):
    """One row of an op's table."""

    name: str
    compiler: Compiler
    declines: Callable[[Call, Backend], Refusal | None]
    # Imports and returns the module. Kernels load only once chosen, as their language may be missing or slow to import.
    load: Callable[[], Interface]


@dataclasses.dataclass(frozen=True)
class Request:
    """The three keywords with which a caller steers the choice."""

    implementation: str | None
    interpret: bool
    precision: lax.Precision | str | None


class EachPass(NamedTuple, Generic[Value]):
    """One value for a call that is not differentiated, and one for a call that is."""

    inference: Value
    training: Value


@dataclasses.dataclass(frozen=True)
class Explanation:
    """The implementation that a call takes, and why each one before it in the order declined."""

    chosen: str | None
    declined: dict[str, Refusal]
    chosen_for_training: str | None

    def __str__(self) -> str:
        lines = [f"chosen: {self.chosen}"]
        lines += [f"  {name} declined: {reason}" for name, reason in self.declined.items()]
        if self.chosen_for_training != self.chosen:
            lines.append(f"chosen for training: {self.chosen_for_training}")
        return "\n".join(lines)


class _Explained(Exception):
    """Ends an op's trace at its choice, and carries the explanation out."""


class RunsOps:
    """A callable pytree that `explain` takes in place of an op."""

    _explained_ops: ClassVar[tuple[str, ...]]  # the first of these that it calls speaks for it


# While `explain` traces, this says whether it asks about the op of a given name.
_explaining: contextvars.ContextVar[Callable[[str], bool] | None] = contextvars.ContextVar("explaining", default=None)
_warned: set[str] = set()


def preferring(
    table: Sequence[Implementation[Call, Interface]], *compilers: Compiler
) -> list[Implementation[Call, Interface]]:
    """The table with the rows of these compilers first, in this order."""
    first = [row for compiler in compilers for row in table if row.compiler is compiler]
    return first + [row for row in table if row.compiler not in compilers]


def choose(
    op: str, table: Sequence[Implementation[Call, Interface]], call: Call, request: Request, arrays: object = ()
) -> tuple[Interface, Backend]:
    """The implementation that was named, or else the first in the table that takes the call.

    `arrays` is a pytree of the call's arrays, which may know their device.
    """
    search = _search(op, table, call, request, arrays)
    _stop_if_explaining(op, search, search)
    return _load(op, search)


def choose_for_each_pass(
    op: str, tables: EachPass[Sequence[Implementation[Call, Interface]]], call: Call, request: Request, arrays: object
) -> EachPass[tuple[Interface, Backend]]:
    """`choose`, for an op whose fastest implementation depends on whether the call is differentiated."""
    inference = _search(op, tables.inference, call, request, arrays)
    training = _search(op, tables.training, call, request, arrays)
    _stop_if_explaining(op, inference, training)
    subject = op if training.name == inference.name else f"the gradient of {op}"  # for a warning
    return EachPass(_load(op, inference), _load(subject, training))


@dataclasses.dataclass(frozen=True)
class _Search(Generic[Interface]):
    """The rows that declined a call, and the first that did not, if any."""

    declined: dict[str, Refusal]
    found: tuple[Callable[[], Interface], Backend] | None = None

    @property
    def name(self) -> str | None:
        if self.found is None:
            return None
        _, backend = self.found
        return backend.name


def _search(
    op: str, table: Sequence[Implementation[Call, Interface]], call: Call, request: Request, arrays: object
) -> _Search[Interface]:
    rows = candidates(op, table, request)
    device = current_device(arrays)
    precision = as_precision(request.precision)
    is_default, names_residuals = request.implementation is None, not is_in_nested_shard_map(arrays)
    declined: dict[str, Refusal] = {}
    for row in rows:
        backend = Backend(row.name, row.compiler, device, request.interpret, precision, op, is_default, names_residuals)
        refusal = _of_symbolic_shapes(row.compiler, arrays) or row.declines(call, backend)
        if refusal is None:
            return _Search(declined, (row.load, backend))
        declined[row.name] = refusal
    return _Search(declined)


def _stop_if_explaining(op: str, inference: _Search[Interface], training: _Search[Interface]) -> None:
    asks_about = _explaining.get()
    if asks_about and (asks_about(op) or inference.found is None):
        raise _Explained(Explanation(inference.name, inference.declined, training.name))


def _load(op: str, search: _Search[Interface]) -> tuple[Interface, Backend]:
    if search.found is None:
        raise NotImplementedError(f"{op}: {_listed(search.declined)}")
    load, backend = search.found
    if backend.compiler is Compiler.XLA and search.declined and backend.device.is_gpu:
        reasons = _listed(search.declined)
        _warn_once(f"{op} falls back to {backend.name!r}, which is much slower than its kernels: {reasons}")
    return load(), backend


def candidates(
    op: str, table: Sequence[Implementation[Call, Interface]], request: Request
) -> list[Implementation[Call, Interface]]:
    """The rows that a request leaves to choose from. One that makes no sense for this table is an error."""
    name = request.implementation
    named = [row for row in table if row.name == name]
    if name is not None and not named:
        exists_elsewhere = any(name == compiler.value for compiler in Compiler)
        error = NotImplementedError if exists_elsewhere else ValueError
        names = ", ".join(repr(row.name) for row in table)
        raise error(f"{op} has no implementation {name!r}; pass None or one of {names}")
    if not isinstance(request.interpret, bool):
        raise TypeError(f"interpret must be True or False, got {request.interpret!r}")
    if request.interpret and not any(row.compiler.has_interpreter for row in named):
        names = " or ".join(repr(row.name) for row in table if row.compiler.has_interpreter)
        raise ValueError(f"interpret=True needs implementation={names}, got {name!r}")
    return named or list(table)


def as_precision(precision: lax.Precision | str | None) -> lax.Precision:
    """None follows `jax.default_matmul_precision` where that asks for more than our default, three TF32 products."""
    if precision is None:
        asks_for_more = jax.config.jax_default_matmul_precision in _FULL_FLOAT32
        return lax.Precision.HIGHEST if asks_for_more else lax.Precision.HIGH
    if isinstance(precision, lax.Precision):
        return precision
    if isinstance(precision, str) and precision.upper() in ("DEFAULT", "HIGH", "HIGHEST"):
        return lax.Precision[precision.upper()]
    raise ValueError(f"precision must be None, a jax.lax.Precision, 'default', 'high' or 'highest', got {precision!r}")


def _of_symbolic_shapes(compiler: Compiler, arrays: object) -> Refusal | None:
    sizes = (size for leaf in jax.tree.leaves(arrays) for size in leaf.shape)
    if compiler is not Compiler.XLA and any(map(jax.export.is_symbolic_dim, sizes)):
        return Unsupported("it takes no symbolic shapes, as its kernels are built for one size")
    return None


def _listed(declined: dict[str, Refusal]) -> str:
    names_by_reason: dict[str, list[str]] = {}
    for name, reason in declined.items():
        names_by_reason.setdefault(reason, []).append(repr(name))
    return "; ".join(f"{' and '.join(names)} declined: {reason}" for reason, names in names_by_reason.items())


def _warn_once(message: str) -> None:
    if message not in _warned:
        _warned.add(message)
        warnings.warn(message, stacklevel=5)  # at the line that called the op


def _is_traced(leaf: object) -> bool:
    """NumPy's integer arrays stay as they are, so that the op can check their values."""
    if isinstance(leaf, np.ndarray) and np.issubdtype(leaf.dtype, np.integer):
        return False
    return isinstance(leaf, jax.ShapeDtypeStruct) or getattr(leaf, "ndim", 0) > 0


def explain(op: Callable[..., object], *args: object, **kwargs: object) -> Explanation:
    """Says which implementation `op(*args, **kwargs)` would take here, without running it.

    Arrays may be given as `jax.ShapeDtypeStruct`s. Bad input raises as it would in the op. `op` may be a layer of
    `pallas_attn.flax`, and the answer is then that of the op that mixes its tokens.

    Returns:
      A printable record. `.chosen` is the implementation's name, or None if the one named declines.
      `.declined` maps each implementation that was tried before it to its reason. `.chosen_for_training` is the one
      that the call takes when it is differentiated, which only in softmax attention may be another.
    """
    called = getattr(op, "func", op)
    is_our_function = inspect.isfunction(called) and called.__module__.startswith("pallas_attn.")
    if not (is_our_function or isinstance(called, RunsOps)):
        raise TypeError(f"op must be one of pallas_attn's functions, such as gated_delta_rule, or a layer, got {op!r}")
    leaves, structure = jax.tree.flatten((op, args, kwargs))
    arrays = {index: leaf for index, leaf in enumerate(leaves) if _is_traced(leaf)}

    def call(traced: dict[int, jax.Array]) -> None:
        op, args, kwargs = jax.tree.unflatten(structure, [traced.get(index, leaf) for index, leaf in enumerate(leaves)])
        op(*args, **kwargs)

    token = _explaining.set(lambda name: not isinstance(called, RunsOps) or name in called._explained_ops)
    try:
        with jax.default_device(committed_device(leaves) or jax.config.jax_default_device):  # which tracers forget
            jax.eval_shape(call, arrays)
    except _Explained as explained:
        return explained.args[0]
    finally:
        _explaining.reset(token)
    return Explanation("xla", {}, "xla")  # the op had no choice to make: it is plain JAX
