"""Runs an op where its arrays lie. Rows of the batch and heads are independent, so no data has to move.

An array's axes are written as a string of names, such as "batch time heads K". A name that starts with # is an axis
that may have size 1, and then broadcasts.

This file handles explicit mesh axes, whose splits are known while a call is traced. `automatic.py` handles the others.
"""

import contextvars
import functools
import math
from collections.abc import Callable, Mapping
from typing import TypeAlias, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec
from jax.tree_util import KeyPath, SequenceKey

from pallas_attn.core.arrays import Tree, ceil_div
from pallas_attn.core.backend import Backend, Compiler
from pallas_attn.core.collectives import SequenceAxis, varying_axes, varying_like
from pallas_attn.core.gpu_only import gpu_only
from pallas_attn.core.key_heads import WholeKeyHeads

Result = TypeVar("Result")
MeshAxes: TypeAlias = tuple[str, ...]
# The mesh axes over which the "batch", the "heads" and "time" are split.
Splits: TypeAlias = Mapping[str, MeshAxes | str | None]

# The axes that may be split. All those of one kind are split over the same mesh axes.
_KINDS = {"batch": "batch", "heads": "heads", "key_heads": "heads", "channels": "heads"}
_KINDS |= {"time": "time", "queries": "time", "keys": "time"}
_ALONG_TIME = "this call cannot split time, so gather it with jax.reshard"
_WITH_SLOTS = "with slots, split only heads, or give each device its own pool in jax.shard_map"
_ADVICE = {"time": _ALONG_TIME, "queries": _ALONG_TIME, "keys": _ALONG_TIME, "rows": _WITH_SLOTS, "pool": _WITH_SLOTS}

_FEW_EDGES = 512  # see `searchsorted`
_is_nested = contextvars.ContextVar("is_nested", default=False)  # while `over_shards` runs inside another `shard_map`


def reduced_as_varying(tree: Tree) -> Tree:
    """Inside `shard_map`, few operations have a gradient for a `reduced` array. Marking it as varying moves no data."""

    def mark(leaf: jax.Array) -> jax.Array:
        axes = jax.typeof(leaf).manual_axis_type.reduced
        return lax.pcast(leaf, tuple(sorted(axes, key=str)), to="varying") if axes else leaf

    return jax.tree.map(mark, tree)


def mesh_of(arrays: object) -> AbstractMesh:
    meshes = (jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(arrays))
    return next((mesh for mesh in meshes if not mesh.empty), jax.sharding.get_abstract_mesh())


def searchsorted(edges: jax.Array, values: jax.Array, side: str = "left") -> jax.Array:
    """`jnp.searchsorted` in int32. Comparing each value with a few edges takes one launch, and a binary search dozens.

    On jax 0.11.2 that search also fails inside a `shard_map` that leaves some mesh axes automatic.
    """
    mesh = mesh_of((edges, values))
    if len(edges) > _FEW_EDGES and not (mesh.manual_axes and mesh.auto_axes):
        return jnp.searchsorted(edges, values, side=side).astype(jnp.int32)
    is_before = jnp.less if side == "left" else jnp.less_equal
    return is_before(edges[None], values[:, None]).sum(1, dtype=jnp.int32)


def is_explicit(arrays: object) -> bool:
    return bool(mesh_of(arrays).explicit_axes)


def is_in_nested_shard_map(arrays: object) -> bool:
    """Whether `over_shards` runs a call on these arrays inside another `shard_map`, where it can keep no residuals."""
    mesh = mesh_of(arrays)
    return _is_nested.get() or bool(mesh.manual_axes and mesh.explicit_axes)


def may_be_split_by_xla(arrays: object) -> bool:
    """Whether the mesh has automatic axes. A mesh that only `jit`'s `in_shardings` name cannot be seen from here."""
    if any(jax.export.is_symbolic_dim(size) for leaf in jax.tree.leaves(arrays) for size in leaf.shape):
        return False
    mesh = mesh_of(arrays)
    return jax.device_count() > 1 if mesh.empty else bool(mesh.auto_axes)


def expected_share(count: int, arrays: object) -> int:
    """How many of `count` equal pieces of work each device gets, if XLA spreads them over all automatic axes.

    XLA splits a call only after its residuals' shapes are fixed. So a choice that shapes one goes by this guess.
    """
    mesh = mesh_of(arrays)
    return ceil_div(count, _count_devices(mesh, mesh.auto_axes))


def _count_devices(mesh: AbstractMesh, axes: MeshAxes) -> int:
    return math.prod(mesh.shape[axis] for axis in axes)


def explicit_time_axis(sequence_axis: SequenceAxis | None, tokens: object) -> SequenceAxis | None:
    """The explicit mesh axes that split the time of any of these [batch, time, ...] arrays, as a `sequence_axis`."""
    for leaf in jax.tree.leaves(tokens):
        sharding = jax.typeof(leaf).sharding
        over = mesh_axes((*sharding.spec.partitions, None, None)[1])
        if _count_devices(sharding.mesh, over) == 1:
            continue
        if sequence_axis is not None:
            raise ValueError(
                f"Time is split over both the explicit mesh axes {over} and sequence_axis={sequence_axis!r}; "
                "make them all manual and pass them all as sequence_axis, or make them all explicit"
            )
        return over if len(over) > 1 else over[0]
    return None


def mesh_axes(entry: MeshAxes | str | None) -> MeshAxes:
    """Those in one entry of a `PartitionSpec`."""
    if entry is None:
        return ()
    return entry if isinstance(entry, tuple) else (entry,)


def name_of(path: KeyPath) -> str:
    """What messages call the array at a pytree path: its fields' names, such as `initial_state.kv`."""
    named = tuple(key for key in path if not isinstance(key, SequenceKey))
    return jax.tree_util.keystr(named, simple=True, separator=".")


def find_splits(arrays: object, axes: object, *, splits_time: bool = False) -> dict[str, MeshAxes]:
    """The explicit mesh axes that split the batch, the heads and, with `splits_time`, time. Any other is an error.

    `axes` is a pytree like `arrays`, with each array's axes in its place.
    """
    splits: dict[str, MeshAxes] = {}
    for (path, array), names in zip(jax.tree.leaves_with_path(arrays), jax.tree.leaves(axes), strict=True):
        sharding = jax.typeof(array).sharding
        for axis, entry in zip(names.replace("#", "").split(), sharding.spec.partitions, strict=False):  # may be short
            over = mesh_axes(entry)
            if not over:
                continue
            problem = f"{name_of(path)} has its {axis} axis split over the mesh axes {over}"
            if axis not in _KINDS or (_KINDS[axis] == "time" and not splits_time):
                if _count_devices(sharding.mesh, over) == 1:
                    continue
                advice = _ADVICE.get(axis, "only the batch, time and the heads can be, so move it with jax.reshard")
                raise ValueError(f"{problem}; {advice}")
            agrees = splits.setdefault(_KINDS[axis], over) == over
            used = [mesh_axis for taken in splits.values() for mesh_axis in taken]
            if not agrees or len(set(used)) < len(used):
                raise ValueError(
                    f"{problem}, which does not go with the other arrays' splits, {splits}; "
                    "give them one layout with jax.reshard"
                )
    return splits


def spec_of(axes: str, splits: Splits, shape: tuple[int, ...] | None = None) -> PartitionSpec:
    """The spec of an array with these axes. Given its `shape`, an axis that broadcasts stays whole."""
    entries = []
    for index, axis in enumerate(axes.split()):
        broadcasts = axis.startswith("#") and shape is not None and shape[index] == 1
        kind = _KINDS.get(axis.lstrip("#"))
        entries.append(None if broadcasts or kind is None else splits.get(kind))
    return PartitionSpec(*entries)


def _check_order_of_axes(mesh: AbstractMesh) -> None:
    """The XLA of jax 0.11.2 would abort the whole process."""
    taken = tuple(axis for axis in mesh.axis_names if axis not in mesh.auto_axes)
    if jax.__version_info__[:3] == (0, 11, 2) and mesh.auto_axes and taken != (*mesh.manual_axes, *mesh.explicit_axes):
        raise ValueError(
            f"Beside automatic axes, jax 0.11.2 needs the manual axes {mesh.manual_axes} to come before the explicit "
            f"axes {mesh.explicit_axes} in the mesh; reorder the mesh, or upgrade JAX"
        )


def over_shards(
    function: Callable[[Tree], Result],
    arrays: Tree,
    axes: object,
    result_axes: object,
    *,
    splits: Splits,
    interpret: bool,
) -> Result:
    """`function(arrays)`, on each device's own shards of an explicit mesh.

    `axes` is a pytree like `arrays`, with each array's axes in its place. `result_axes` is a prefix of the results'.
    """
    mesh = mesh_of(arrays)
    _check_order_of_axes(mesh)
    # Pallas's interpreters cannot track how arrays vary, and nor can a `shard_map` inside one that does not.
    check_vma = not interpret and (not mesh.manual_axes or bool(varying_axes(lax.axis_index(mesh.manual_axes))))

    def checked_spec(path: KeyPath, array: jax.Array, names: str) -> PartitionSpec:
        spec = spec_of(names, splits, array.shape)
        for axis, size, over in zip(names.split(), array.shape, map(mesh_axes, spec), strict=True):
            devices = _count_devices(mesh, over)
            if size % devices:
                raise ValueError(
                    f"{name_of(path)} has {size} {axis}, which cannot be split over the {devices} devices of the mesh "
                    f"axes {over}; split over fewer devices"
                )
        # A `reduced` array keeps its gradient unsummed over the axes that split the work. That needs
        # `check_vma`, so without it the gradient is summed, which is also right.
        splitting = {mesh_axis for over in splits.values() for mesh_axis in mesh_axes(over)}
        unused = splitting.difference(*map(mesh_axes, spec))
        return spec.update(reduced=jax.typeof(array).sharding.spec.reduced & unused) if check_vma else spec

    def on_shards(shards: Tree) -> Result:
        if taken := jax.sharding.get_abstract_mesh().explicit_axes:
            raise ValueError(f"jax.vmap maps an axis that is split over {taken}; put the vmap inside jax.shard_map")
        before = _is_nested.set(bool(mesh.manual_axes))
        try:
            return function(reduced_as_varying(shards))
        finally:
            _is_nested.reset(before)

    specs = jax.tree.map_with_path(checked_spec, arrays, axes)
    # Inside another `shard_map`, JAX gives this one's residuals specs that do not lower. So there it keeps none.
    local = jax.shard_map(
        jax.checkpoint(on_shards, prevent_cse=False) if mesh.manual_axes else on_shards,
        mesh=mesh,
        in_specs=(specs,),
        out_specs=jax.tree.map(lambda names: spec_of(names, splits), result_axes),
        axis_names=set(mesh.explicit_axes) if mesh.auto_axes else set(),  # none is all that a `vmap` has left
        check_vma=check_vma,
    )
    return local(jax.tree.map(lambda x, spec: jax.sharding.reshard(x, NamedSharding(mesh, spec)), arrays, specs))


def run_op(
    function: Callable[[Tree], Result],
    backend: Backend,
    arrays: Tree,
    axes: Mapping[str, str],
    result_axes: object,
    *,
    splits_time: bool = False,
) -> Result:
    """`over_shards` for an op, whose implementation then sees arrays that all vary alike.

    `arrays` is a record, or a tuple of records, whose fields have the names that the caller knows. `axes` maps those.
    """

    def on_shards(shards: Tree) -> Result:
        if backend.compiler is not Compiler.XLA and not backend.interpret:
            leaves, structure = jax.tree.flatten(shards)
            shards = jax.tree.unflatten(structure, [gpu_only(leaves[0], backend), *leaves[1:]])
        return function(varying_like(shards, shards))

    if not is_explicit(arrays):
        return on_shards(arrays)
    tree_of_axes = jax.tree.map_with_path(lambda path, _: axes[name_of(path)], arrays)
    splits = find_splits(arrays, tree_of_axes, splits_time=splits_time)
    run = functools.partial(over_shards, arrays=arrays, splits=splits, interpret=backend.interpret)
    pairs = zip(jax.tree.leaves(tree_of_axes), jax.tree.leaves(arrays), strict=True)
    sizes = {name: size for names, array in pairs for name, size in zip(names.split(), array.shape, strict=True)}
    head_axes = splits.get("heads", ())
    if sizes.get("key_heads", 0) % _count_devices(mesh_of(arrays), head_axes) == 0:
        return run(on_shards, axes=tree_of_axes, result_axes=result_axes)
    if "pages" in sizes:  # A pool is too large to copy key heads out of, so every device runs all heads.
        return run(on_shards, axes=tree_of_axes, result_axes=result_axes, splits=splits | {"heads": ()})

    whole = WholeKeyHeads(sizes["heads"], sizes["key_heads"], head_axes)

    def on_own_key_heads(shards: Tree) -> Result:
        results = on_shards(_along_key_heads(whole.select, tree_of_axes, shards))
        return _along_key_heads(whole.gathered, result_axes, results)

    return run(on_own_key_heads, axes=with_whole_key_heads(tree_of_axes), result_axes=with_whole_key_heads(result_axes))


def with_whole_key_heads(axes: Tree) -> Tree:
    """Renames the axes of key heads, so that they are not split."""
    return jax.tree.map(lambda names: names.replace("key_heads", "other"), axes)


def _along_key_heads(function: Callable[[jax.Array, int], jax.Array], axes: object, arrays: Tree) -> Tree:
    """Applies `function(array, axis)` to each array that has key heads. `axes` is a prefix of `arrays`."""

    def apply(text: str, array: jax.Array) -> jax.Array:
        names = text.split()
        return function(array, names.index("key_heads")) if "key_heads" in names else array

    return jax.tree.map(apply, jax.tree.broadcast(axes, arrays), arrays)
