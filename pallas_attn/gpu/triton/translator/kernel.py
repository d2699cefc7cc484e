"""Walks a kernel's jaxpr: its grid, its loads and stores, its loops and its conditions."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from jax.experimental import pallas as pl
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var
from jax.extend.pallas import GridMapping

from pallas_attn.gpu.triton.translator.expressions import expression, result_shape
from pallas_attn.gpu.triton.translator.source import Source, Value, aval_of, cannot_print, constant
from pallas_attn.gpu.triton.translator.views import View

# A `Value` or a `View`. Only the primitive that takes it knows which.
Operand: TypeAlias = Any

# The primitives that only wrap a jaxpr, and the parameter that holds it.
_CALLS = {"jit": "jaxpr", "closed_call": "call_jaxpr", "custom_jvp_call": "call_jaxpr", "custom_vjp_call": "call_jaxpr"}


@dataclasses.dataclass(frozen=True)
class Kernel:
    """What `pallas_call` traced, and how it is to be launched."""

    name: str
    jaxpr: Jaxpr
    grid_mapping: GridMapping
    pointers: Sequence[str]  # the parameter behind each ref; an aliased pair has the same one
    parameters: Sequence[str]
    # Whether a loaded tile that is transposed into a product's left operand is loaded again, already transposed.
    reloads_transposed: bool = False


class _Load(NamedTuple):
    view: View
    mask: Value | None
    other: Value | None
    depth: int  # of the block that holds it


def _opened(jaxpr: Jaxpr | ClosedJaxpr) -> Jaxpr:
    opened = jaxpr if isinstance(jaxpr, Jaxpr) else jaxpr.jaxpr
    if opened.constvars:
        raise cannot_print("a constant array")
    return opened


def _upper_bound(eqn: JaxprEqn) -> int | None:
    """If a `while` is a `fori_loop`, the place of its bound among its carries. The counter is the first."""
    test = _opened(eqn.params["cond_jaxpr"])
    body = _opened(eqn.params["body_jaxpr"])
    tested = test.invars[eqn.params["cond_nconsts"] :]
    carried = body.invars[eqn.params["body_nconsts"] :]
    if [step.primitive.name for step in test.eqns] != ["lt"] or test.outvars != test.eqns[0].outvars:
        return None
    counter, bound = test.eqns[0].invars
    place = next((place for place, variable in enumerate(tested) if variable is bound), None)
    if counter is not tested[0] or place is None or body.outvars[place] is not carried[place]:
        return None
    for step in body.eqns:
        if step.primitive.name == "add" and step.outvars[0] is body.outvars[0] and step.invars[0] is carried[0]:
            return place if isinstance(step.invars[1], Literal) and step.invars[1].val == 1 else None
    return None


def _transposed(value: Value | None) -> Value | None:
    """A load's mask or filling, for the transposed tile."""
    if value is None or not value.shape:
        return value
    return Value(f"tl.trans({value})" if len(value.shape) == 2 else f"{value}[:, None]")


class _Printer:
    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self.source = Source()
        self.program_ids: list[Value] = []
        self.loads: dict[Value, _Load] = {}  # of the tiles that may be loaded again
        self.transposed_loads: dict[Value, _Load] = {}
        self.rules: dict[str, Callable[..., list[Value]]] = {
            "program_id": lambda eqn: [self.program_ids[eqn.params["axis"]]],
            "get": self._get,
            "swap": self._swap,
            "masked_load": self._masked_load,
            "masked_swap": self._masked_swap,
            "transpose": self._transpose,
            "dot_general": self._dot,
            "after_barrier": self._after_barrier,
            "cond": self._cond,
            "scan": self._scan,
            "reshard": lambda _, value: [value],  # under `shard_map` it only changes a type
            "while": self._while,
        }

    def run(self, closed: Jaxpr | ClosedJaxpr, arguments: Sequence[Operand]) -> list[Value]:
        jaxpr = _opened(closed)
        known: dict[Var, Operand] = dict(zip(jaxpr.invars, arguments, strict=True))

        def read(atom: Var | Literal) -> Operand:
            if isinstance(atom, Literal):
                return constant(atom.val, aval_of(atom).dtype)
            if atom not in known:  # only a store leaves its result out
                raise cannot_print("a swap whose result is used")
            return known[atom]

        for eqn in jaxpr.eqns:
            name = eqn.primitive.name
            operands = [read(atom) for atom in eqn.invars]
            if name in _CALLS:
                results = self.run(eqn.params[_CALLS[name]], operands)
            elif name in self.rules:
                results = self.rules[name](eqn, *operands)
            else:
                results = self._compute(eqn, *operands)
            known.update(zip(eqn.outvars, results, strict=False))
        return [read(atom) for atom in jaxpr.outvars]

    def _compute(self, eqn: JaxprEqn, *operands: Value) -> list[Value]:
        return [self.source.let(expression(eqn, operands), result_shape(eqn))]

    def _load(self, view: View, mask: Value | None = None, other: Value | None = None) -> list[Value]:
        tile = self.source.let(f"tl.load({view.pointers()}, {mask}, {other})", view.shape)
        if self.kernel.reloads_transposed and view.can_reload and len(view.shape) == 2:
            self.loads[tile] = _Load(view, mask, other, self.source.depth)
        return [tile]

    def _transpose(self, eqn: JaxprEqn, tile: Value) -> list[Value]:
        (result,) = self._compute(eqn, tile)
        if tile in self.loads and tuple(eqn.params["permutation"]) == (1, 0):
            self.transposed_loads[result] = self.loads[tile]
        return [result]

    def _dot(self, eqn: JaxprEqn, left: Value, right: Value) -> list[Value]:
        load = self.transposed_loads.get(left)
        if load is not None and load.depth == self.source.depth > 1:  # both are in one loop's body
            (left,) = self._load(load.view.transposed(), _transposed(load.mask), _transposed(load.other))
        return self._compute(eqn, left, right)

    def _store(self, view: View, value: Value, mask: Value | None = None) -> list[Value]:
        self.source.line(f"tl.store({view.pointers()}, {value}, {mask})")
        return []

    def _get(self, eqn: JaxprEqn, view: View, *indices: Value) -> list[Value]:
        return self._load(view.indexed(eqn.params["tree"].unflatten(indices)))

    def _swap(self, eqn: JaxprEqn, view: View, value: Value, *indices: Value) -> list[Value]:
        return self._store(view.indexed(eqn.params["tree"].unflatten(indices)), value)

    def _masked_load(self, eqn: JaxprEqn, *operands: Operand) -> list[Value]:
        view, indexers, mask, other = eqn.params["args_tree"].unflatten(operands)
        return self._load(view.indexed(indexers), mask, other)

    def _masked_swap(self, eqn: JaxprEqn, *operands: Operand) -> list[Value]:
        view, indexers, value, mask = eqn.params["args_tree"].unflatten(operands)
        return self._store(view.indexed(indexers), value, mask)

    def _after_barrier(self, eqn: JaxprEqn, value: Value) -> list[Value]:
        self.source.line("tl.debug_barrier()")
        return [value]

    def _cond(self, eqn: JaxprEqn, which: Value, *operands: Operand) -> list[Value]:
        results = [self.source.variable(aval_of(variable).shape) for variable in eqn.outvars]
        branches = eqn.params["branches"]
        headers = [f"{'elif' if number else 'if'} {which} == {number}:" for number in range(len(branches) - 1)]
        for header, branch in zip([*headers, "else:"], branches, strict=True):
            with self.source.block(header):
                self.source.assign(results, self.run(branch, operands))
        return results

    def _variables(self, values: Sequence[Value]) -> list[Value]:
        return [self.source.let(value, value.shape) for value in values]

    def _scan(self, eqn: JaxprEqn, *operands: Operand) -> list[Value]:
        """A `fori_loop` with static bounds, whose counter is one of the carries."""
        body = _opened(eqn.params["jaxpr"])
        outside = [aval_of(atom).shape for atom in (*eqn.invars, *eqn.outvars)]
        if outside != [aval_of(atom).shape for atom in (*body.invars, *body.outvars)]:
            raise cannot_print("a scan over arrays; use fori_loop")
        constants = operands[: len(operands) - len(eqn.outvars)]
        carry = self._variables(operands[len(constants) :])
        with self.source.block(f"for {self.source.variable()} in range({eqn.params['length']}):"):
            self.source.assign(carry, self.run(body, [*constants, *carry]))
        return carry

    def _while(self, eqn: JaxprEqn, *operands: Operand) -> list[Value]:
        """A `fori_loop` with traced bounds. It becomes a `for`, as Triton pipelines the loads of no other loop."""
        bound = _upper_bound(eqn)
        if bound is None:
            raise cannot_print("a while_loop; use fori_loop")
        first_carry = len(operands) - len(eqn.outvars)
        constants = operands[eqn.params["cond_nconsts"] : first_carry]
        start = operands[first_carry]
        stop = operands[first_carry + bound]
        counter = self.source.variable()
        carry = self._variables(operands[first_carry + 1 :])
        with self.source.block(f"for {counter} in range({start}, {stop}):"):
            _, *results = self.run(eqn.params["body_jaxpr"], [*constants, counter, *carry])
            self.source.assign(carry, results)
        return [self.source.let(f"tl.maximum({start}, {stop})"), *carry]

    def unravel_grid(self, mapping: GridMapping) -> list[Value]:
        """The program's place along each axis of the grid. The kernel's first axis runs fastest, and vmap's slowest."""
        own = [axis for axis in range(len(mapping.grid)) if axis not in mapping.vmapped_dims]
        places = {}
        stride = 1
        for axis in [*own, *mapping.vmapped_dims]:
            size = mapping.grid[axis]
            if not isinstance(size, int):
                raise cannot_print("a grid whose size is traced")
            places[axis] = self.source.let(f"tl.program_id(0) // {stride} % {size}")
            stride *= size
        self.program_ids = [places[axis] for axis in own]
        return [places[axis] for axis in range(len(mapping.grid))]


def translate(kernel: Kernel) -> str:
    """The function's source, for a launch whose grid has one axis. CUDA limits the other two to 65535."""
    printer = _Printer(kernel)
    place = printer.unravel_grid(kernel.grid_mapping)
    if len(kernel.jaxpr.invars) != len(kernel.pointers):
        raise cannot_print("scratch memory")
    views = []
    written = kernel.pointers[kernel.grid_mapping.num_inputs :]
    for pointer, mapping in zip(kernel.pointers, kernel.grid_mapping.block_mappings, strict=True):
        shape = mapping.array_aval.shape
        starts = printer.run(mapping.index_map_jaxpr, place)
        indices: list[pl.Slice | Value] = []
        for start, block, size in zip(starts, mapping.block_shape, shape, strict=True):
            if isinstance(block, pl.Squeezed):  # as vmap makes
                indices.append(start)
            elif block.block_size == size:
                indices.append(pl.Slice(0, size))
            else:
                raise cannot_print("a BlockSpec that divides an axis; pass whole arrays")
        views.append(View.whole(pointer, shape, is_read_only=pointer not in written).at(indices))
    printer.run(kernel.jaxpr, views)
    return "\n".join([f"def {kernel.name}({', '.join(kernel.parameters)}):", *printer.source.lines, ""])
