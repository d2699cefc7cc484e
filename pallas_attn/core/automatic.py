"""Lets XLA split a kernel over an automatic mesh, which it otherwise does by gathering all the data on every device.

Only XLA knows how the arrays are split, and only while it compiles. While a call is traced, even the number of devices
may be unknown. So `partitioned` traces a function at the whole arrays' shapes, and wraps it in a primitive:

    lowered for one device        the primitive becomes that trace, and leaves no mark on the program
    lowered for several           `partitioner.py` traces the function again, at the shapes of one device's shards

The primitive has rules for `vmap` and for dropping unused results, which `jax.checkpoint` relies on. It has no
derivative, so it stands inside a `custom_vjp` or a `custom_jvp`, once for each pass.

Axes are written as in `sharding.py`, and those left out at the end are whole. These may be split:

    batch, heads, channels      each alike in all arrays that have it
    key_heads                   as the heads are; if the devices do not divide them, each selects those that it uses
    groups                      key heads that devices cannot share, so the heads are split only as far as these are
    batch.1                     with any suffix: a further batch axis
    heads.1, channels.key       with any suffix: apart from the other names, for work that does not depend on them
"""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, JaxprEqn, Primitive, jaxpr_as_fun
from jax.interpreters import batching, mlir, partial_eval

from pallas_attn.core import partitioner, sharding
from pallas_attn.core.arrays import Tree
from pallas_attn.core.device import abstract_device_of
from pallas_attn.core.key_heads import count_used
from pallas_attn.core.partitioner import ArrayAxes, Program

Result = TypeVar("Result")

_SUMMED = "+"
_call = Primitive("partitioned")
_call.multiple_results = True


def summed(axes: Tree) -> Tree:
    """Marks arrays of which each device holds a term, wherever it does only a part of their work.

    A shared parameter's gradient is such a result: the terms are added up over the split axes that it lacks. A
    cotangent is such an operand: if several devices use one key head, only one of them gets its cotangent.
    """
    return jax.tree.map(lambda names: f"{_SUMMED} {names}", axes)


def partitioned(function: Callable[[Tree], Result], arrays: Tree, axes: object, result_axes: object) -> Result:
    """`function(arrays)`, which each device runs on its own shards if XLA splits the program.

    `axes` and `result_axes` are prefixes of the two pytrees. The function may close over no traced array, and the
    results' shapes must follow the shards' sizes along the named axes, and in no other way.
    """
    return _bind(function, function, arrays, axes, result_axes)


def on_one_device(kernel: Callable[[Tree], Result], plain: Callable[[Tree], Result], arrays: Tree) -> Result:
    """`kernel(arrays)`, for a kernel that cannot be split. A program for several devices runs `plain(arrays)`."""
    return _bind(kernel, plain, arrays, "", "")


def _bind(
    whole: Callable[[Tree], Result], split: Callable[[Tree], Result], arrays: Tree, axes: object, result_axes: object
) -> Result:
    if not sharding.may_be_split_by_xla(arrays):
        return whole(arrays)
    operands, structure = jax.tree.flatten(arrays)
    has_x64 = jax.enable_x64.value
    # A result may be an operand, or equal another result. It then stays that same array, so that it is saved once.
    places: list[int] = []
    new: list[int] = []
    traced: list[Result] = []

    def new_results(*operands: jax.Array) -> list[jax.Array]:
        results = whole(jax.tree.unflatten(structure, operands))
        traced.append(jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), results))
        leaves = jax.tree.leaves(results)
        seen = {id(operand): place for place, operand in enumerate(operands)}
        for index, leaf in enumerate(leaves):
            if id(leaf) not in seen:
                seen[id(leaf)] = len(operands) + len(new)
                new.append(index)
            places.append(seen[id(leaf)])
        return [leaves[index] for index in new]

    def on_shards(*shards: jax.Array) -> list[jax.Array]:
        with jax.enable_x64(has_x64):  # XLA calls this back outside the context of the first trace.
            leaves = jax.tree.leaves(split(jax.tree.unflatten(structure, shards)))
        assert len(leaves) == len(places), "Which results there are must not depend on a shard's size"
        return [leaves[index] for index in new]

    jaxpr = jax.make_jaxpr(new_results)(*operands)
    (shapes,) = traced
    manual_axes = sharding.mesh_of(arrays).manual_axes
    if all(getattr(effect, "name", None) in manual_axes for effect in jaxpr.effects):
        all_axes = _axes_of_leaves((arrays, shapes), (axes, result_axes))
        of_operands, of_results = all_axes[: len(operands)], all_axes[len(operands) :]
        of_results = tuple(of_results[index] for index in new)
        program = Program(on_shards, of_operands, of_results, abstract_device_of(arrays), is_plain=split is not whole)
        results = _call.bind(*operands, call_jaxpr=jaxpr, program=program)
    else:  # XLA's partitioner cannot run the callbacks of Mosaic's interpreter, or collectives over a `vmap`'s axis.
        results = jaxpr_as_fun(jaxpr)(*operands)
    both = [*operands, *results]
    return jax.tree.unflatten(jax.tree.structure(shapes), [both[place] for place in places])


def _axes_of_leaves(arrays: object, axes: object) -> tuple[ArrayAxes, ...]:
    """Whatever their names, the axes with the most heads are the heads, and those with fewer are the key heads."""
    shapes = [leaf.shape for leaf in jax.tree.leaves(arrays)]
    texts = jax.tree.leaves(jax.tree.broadcast(axes, arrays))
    all_names = [_split_names(text, shape) for text, shape in zip(texts, shapes, strict=True)]
    pairs = [list(zip(names, shape, strict=True)) for names, shape in zip(all_names, shapes, strict=True)]
    heads = max((size for pair in pairs for name, size in pair if name == "heads"), default=0)
    return tuple(
        ArrayAxes(
            names=tuple("key_heads" if name == "heads" and size < heads else name for name, size in pair),
            is_summed=text.startswith(_SUMMED),
            in_whole_groups="groups" in text.split(),
        )
        for text, pair in zip(texts, pairs, strict=True)
    )


def _split_names(text: str, shape: tuple[int, ...]) -> list[str | None]:
    """The name of each axis that may be split, and None for the others."""
    names: list[str | None] = [None] * len(shape)
    words = text.removeprefix(_SUMMED).replace("key_heads", "heads").replace("groups", "heads").split()
    for index, (word, size) in enumerate(zip(words, shape, strict=False)):
        name = word.lstrip("#")
        broadcasts = word != name and size == 1
        if name.partition(".")[0] in ("batch", "heads", "channels") and not broadcasts and 0 not in shape:
            names[index] = name
    return names


def _mapped(
    operands: Sequence[jax.Array], axes: Sequence[int | None], *, call_jaxpr: ClosedJaxpr, program: Program
) -> tuple[list[jax.Array], list[int]]:
    """The mapped axis is one more that may be split, as a pipeline splits its stages."""
    name = f"mapped.{program.mapped_axes}"

    def with_axis(array: ArrayAxes, axis: int | None) -> ArrayAxes:
        return array if axis is None else array._replace(names=(*array.names[:axis], name, *array.names[axis:]))

    program = dataclasses.replace(
        program,
        function=jax.vmap(program.function, tuple(axes)),
        operands=tuple(map(with_axis, program.operands, axes)),
        results=tuple(with_axis(result, 0) for result in program.results),
        mapped_axes=program.mapped_axes + 1,
    )
    jaxpr = jax.make_jaxpr(jax.vmap(jaxpr_as_fun(call_jaxpr), tuple(axes)))(*operands)
    return _call.bind(*operands, call_jaxpr=jaxpr, program=program), [0] * len(program.results)


def _without_unused(used_results: list[bool], *rest: Any) -> tuple[list[bool], JaxprEqn | None]:
    """JAX's own rule for a call prunes the trace. The program drops the same arrays."""
    *_, before = rest  # the arguments between differ among versions of JAX
    used_operands, after = partial_eval.dce_jaxpr_closed_call_rule(used_results, *rest)
    if after is None or all([*used_operands, *used_results]):
        return used_operands, after
    avals = [variable.aval for variable in before.invars]
    pruned = _pruned(before.params["program"], avals, used_operands, used_results)
    return used_operands, after.replace(params={**after.params, "program": pruned})


def _pruned(program: Program, avals: Sequence[Any], used_operands: list[bool], used_results: list[bool]) -> Program:
    """Zeros stand for the unused operands. Their shards' shapes follow from those of the others."""
    operands = list(itertools.compress(program.operands, used_operands))
    whole = partitioner.sizes_of(program.operands, avals)
    known = {name for axes in operands for name in axes.names} - {"key_heads"}
    if "heads" in known:
        known.add("key_heads")

    def function(*shards: jax.Array) -> list[jax.Array]:
        own = whole | {name: size for name, size in partitioner.sizes_of(operands, shards).items() if name in known}
        if "key_heads" in own and "heads" in own:
            own["key_heads"] = count_used(whole["heads"], whole["key_heads"], own["heads"])

        def zeros(axes: ArrayAxes, aval: Any) -> jax.Array:
            sizes = zip(axes.names, aval.shape, strict=True)
            return jnp.zeros([size if name is None else own[name] for name, size in sizes], aval.dtype)

        given = iter(shards)
        slots = zip(used_operands, program.operands, avals, strict=True)
        results = program.function(*(next(given) if is_used else zeros(axes, aval) for is_used, axes, aval in slots))
        return list(itertools.compress(results, used_results))

    def restricted(arrays: Iterable[ArrayAxes]) -> tuple[ArrayAxes, ...]:
        """A name whose size no remaining operand tells is left whole."""
        return tuple(axes._replace(names=tuple(x if x in known else None for x in axes.names)) for axes in arrays)

    results = itertools.compress(program.results, used_results)
    return dataclasses.replace(program, function=function, operands=restricted(operands), results=restricted(results))


def _lowered(context: mlir.LoweringRuleContext, *operands: Any, call_jaxpr: ClosedJaxpr, program: Program) -> Any:
    grid = partitioner.Grid.of(context)
    # An exported program cannot hold the partitioner, which is a Python function. And inside `shard_map` it makes
    # GSPMD abort, which is the older of XLA's two ways to split a program.
    is_exported = context.module_context.lowering_parameters.for_export
    has_manual_axes = len(grid.automatic) < len(grid.sizes)
    would_abort = has_manual_axes and not jax.config.values.get("jax_use_shardy_partitioner", True)
    if grid.automatic_devices == 1 or is_exported or would_abort:
        return mlir.lower_fun(jaxpr_as_fun(call_jaxpr))(context, *operands)
    if program.is_plain:
        return mlir.lower_fun(program.function)(context, *operands)
    return partitioner.lower(context, grid, program, call_jaxpr, operands)


_call.def_impl(lambda *operands, call_jaxpr, program: jaxpr_as_fun(call_jaxpr)(*operands))
_call.def_effectful_abstract_eval(lambda *_, call_jaxpr, program: (call_jaxpr.out_avals, call_jaxpr.effects))
batching.primitive_batchers[_call] = _mapped
partial_eval.dce_rules[_call] = _without_unused
mlir.register_lowering(_call, _lowered)
# From jax 0.12.2 on, a trace may hold primitives that JAX expands before it lowers. `mlir.lower_fun` does that here.
_call.is_high = lambda *avals, **params: False  # type: ignore[method-assign]
