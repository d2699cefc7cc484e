"""Runs an op where its arrays lie. Rows of the batch and heads are independent, so no data has to move."""

import math
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import jax
from jax import lax
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from pallas_attn.common.dispatch import Backend

# The axes that may be split. All those of one kind are split over the same mesh axes.
_KINDS = {"batch": "batch", "heads": "heads", "key_heads": "heads", "channels": "heads"}
_ALONG_TIME = "to split time, call the op inside jax.shard_map and pass sequence_axis"
_ADVICE = {
    **dict.fromkeys(("time", "queries", "keys"), _ALONG_TIME),
    **dict.fromkeys(
        ("rows", "pool"), "with slots, split only heads, or give each device its own pool in jax.shard_map"
    ),
}


def varying_axes(tree: Any) -> frozenset[Any]:
    """The axes of a surrounding `shard_map` along which any leaf differs, as far as its `check_vma` tracks them."""
    return frozenset().union(*(jax.typeof(leaf).manual_axis_type.varying for leaf in jax.tree.leaves(tree)))


def varying_like(tree: Any, like: Any) -> Any:
    """Marks each leaf as varying wherever `like` does. Loops' carries and kernels' results need that said."""
    wanted = varying_axes(like)

    def mark(leaf: jax.Array) -> jax.Array:
        missing = wanted - varying_axes(leaf)
        return lax.pcast(leaf, tuple(sorted(missing, key=str)), to="varying") if missing else leaf

    return jax.tree.map(mark, tree) if wanted else tree


def _mesh_of(arrays: Any) -> AbstractMesh:
    meshes = (jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(arrays))
    return next((mesh for mesh in meshes if not mesh.empty), jax.sharding.get_abstract_mesh())


def is_explicit(arrays: Any) -> bool:
    return bool(_mesh_of(arrays).explicit_axes)


def mesh_axes(entry: Any) -> tuple[Any, ...]:
    """Those in one entry of a `PartitionSpec`."""
    return () if entry is None else entry if isinstance(entry, tuple) else (entry,)


def find_splits(arrays: Mapping[str, Any], axes: Mapping[str, str]) -> dict[str, tuple[Any, ...]]:
    """The explicit mesh axes over which the batch and the heads are split. Any other split is an error."""
    splits: dict[str, tuple[Any, ...]] = {}
    for name, array in arrays.items():
        spec = () if array is None else jax.typeof(array).sharding.spec
        for axis, over in zip(axes[name].replace("#", "").split(), map(mesh_axes, spec), strict=False):
            if not over or (axis not in _KINDS and all(jax.typeof(array).sharding.mesh.shape[x] == 1 for x in over)):
                continue
            if axis not in _KINDS:
                advice = _ADVICE.get(axis, "only the batch and the heads can be split, so move it with jax.reshard")
                raise ValueError(f"{name} has its {axis} axis split over the mesh axes {over}; {advice}")
            splits.setdefault(_KINDS[axis], over)
            if splits[_KINDS[axis]] != over or len(set(sum(splits.values(), ()))) < sum(map(len, splits.values())):
                raise ValueError(
                    f"{name} has its {axis} axis split over the mesh axes {over}, which does not go with the other "
                    f"arrays' splits, {splits}; give them one layout with jax.reshard"
                )
    return splits


def spec_of(axes: str, splits: Mapping[str, Any], shape: tuple[int, ...] | None = None) -> PartitionSpec:
    """`axes` names each axis of an array. One that starts with # stays whole if it has size 1, and broadcasts."""
    names = [
        "" if axis.startswith("#") and shape is not None and shape[index] == 1 else axis.lstrip("#")
        for index, axis in enumerate(axes.split())
    ]
    return PartitionSpec(*(splits.get(_KINDS.get(name, "")) for name in names))


def over_shards(
    function: Callable[..., Any],
    arrays: Mapping[str, Any],
    axes: Mapping[str, str],
    result_axes: Any,
    *,
    splits: Mapping[str, tuple[Any, ...]] | None = None,
    interpret: bool = False,
) -> Any:
    """`function(**arrays)`, on each device's own shards if the mesh is explicit.

    `axes` names the axes of each array, and `result_axes` those of the results, as a prefix of their tree.
    """
    mesh = _mesh_of(arrays)
    if not mesh.explicit_axes:
        return function(**arrays)
    splits = find_splits(arrays, axes) if splits is None else splits
    present = {name: array for name, array in arrays.items() if array is not None}
    specs = {name: spec_of(axes[name], splits, array.shape) for name, array in present.items()}
    for name, spec in specs.items():
        for axis, size, over in zip(axes[name].split(), present[name].shape, map(mesh_axes, spec), strict=True):
            if size % (devices := math.prod(mesh.shape[mesh_axis] for mesh_axis in over)):
                raise ValueError(
                    f"{name} has {size} {axis}, which cannot be split over the {devices} devices of the mesh axes "
                    f"{over}; split over fewer devices, or repeat each key head with jnp.repeat until they divide"
                )

    def on_shards(present: dict[str, Any]) -> Any:
        if taken := jax.sharding.get_abstract_mesh().explicit_axes:
            raise ValueError(f"jax.vmap maps an axis that is split over {taken}; put the vmap inside jax.shard_map")
        return function(**{**arrays, **present})

    local = jax.shard_map(
        on_shards,
        mesh=mesh,
        in_specs=(specs,),
        out_specs=jax.tree.map(lambda axes: spec_of(axes, splits), result_axes),
        axis_names=set(mesh.explicit_axes) if mesh.auto_axes else set(),  # none is all that a `vmap` has left
        check_vma=not interpret,  # Pallas's interpreters cannot track it
    )
    return local({name: jax.sharding.reshard(present[name], NamedSharding(mesh, specs[name])) for name in specs})


def run_op(
    function: Callable[..., Any], backend: Backend, arrays: Mapping[str, Any], axes: Mapping[str, str], result_axes: Any
) -> Any:
    """`over_shards` for an op, whose implementation then sees arrays that all vary alike."""
    mesh = _mesh_of(arrays)
    if backend.name not in ("xla", "reference", "cudnn") and any(mesh.shape[axis] > 1 for axis in mesh.auto_axes):
        warnings.warn(
            f"XLA cannot split the {backend.name!r} kernels over the automatic mesh axes {mesh.auto_axes}, so every "
            "device gathers all the data and does all the work; wrap the call in jax.sharding.explicit_axes",
            stacklevel=2,
        )

    def alike(**arrays: Any) -> Any:
        return function(**varying_like(arrays, arrays))

    return over_shards(alike, arrays, axes, result_axes, interpret=backend.interpret)
