"""The part of `automatic.py` that runs while XLA compiles a program for several devices.

1. A sharding rule tells XLA which axes of the operands and the results go together, so that it propagates splits.
2. XLA calls back with the split that it found for each array. `_choose_splits` keeps those along the axes that may be
   split, and XLA moves any array that lies otherwise.
3. `_on_shards` is traced for one device, as inside `shard_map`.
"""

import dataclasses
import hashlib
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.custom_partitioning import ArrayMapping, SdyShardingRule, custom_partitioning
from jax.extend.core import ClosedJaxpr
from jax.interpreters import mlir
from jax.sharding import AbstractDevice, AbstractMesh, AxisType, NamedSharding, PartitionSpec

from pallas_attn.core.key_heads import WholeKeyHeads
from pallas_attn.core.sharding import MeshAxes


class ArrayAxes(NamedTuple):
    """How one operand or result may be split."""

    names: tuple[str | None, ...]  # of each axis, or None if it stays whole
    is_summed: bool  # see `automatic.summed`
    in_whole_groups: bool  # whether no two devices may share one of its key heads


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Program:
    """A function of flat arrays that can be traced for any shard of them."""

    function: Callable[..., list[jax.Array]]
    operands: tuple[ArrayAxes, ...]
    results: tuple[ArrayAxes, ...]
    device: AbstractDevice | None  # the one that the call was traced for, which XLA's callback cannot see
    is_plain: bool  # whether the function is plain JAX, which XLA splits by itself
    mapped_axes: int = 0  # how many `vmap`s have added one

    def __repr__(self) -> str:
        return "Program"


def sizes_of(all_axes: Sequence[ArrayAxes], arrays: Sequence[Any]) -> dict[str, int]:
    """The size that each name has in these arrays."""
    return {
        name: size
        for axes, array in zip(all_axes, arrays, strict=True)
        for name, size in zip(axes.names, array.shape, strict=True)
        if name is not None
    }


class Grid(NamedTuple):
    """The devices, as a mesh whose automatic axes are cut into prime factors. XLA may split over a part of an axis."""

    sizes: dict[str, int]
    automatic: MeshAxes

    @staticmethod
    def of(context: mlir.LoweringRuleContext) -> "Grid":
        outer: Any = context.module_context.axis_context
        if hasattr(outer, "manual_axes"):  # inside `shard_map`
            shape, manual_axes = outer.mesh.shape, outer.manual_axes
        else:
            mesh = outer.abstract_mesh
            is_known = mesh is not None and mesh.size == outer.num_devices
            shape, manual_axes = mesh.shape if is_known else {"devices": outer.num_devices}, ()
        sizes: dict[str, int] = {}
        for axis, size in shape.items():
            factors = {f"{axis}/{index}": prime for index, prime in enumerate(_prime_factors(size))}
            sizes |= {axis: size} if axis in manual_axes else factors
        return Grid(sizes, tuple(axis for axis in sizes if axis not in manual_axes))

    @property
    def automatic_devices(self) -> int:
        return self.count(self.automatic)

    def count(self, axes: MeshAxes) -> int:
        return math.prod(self.sizes[axis] for axis in axes)

    def axes_that_split(self, array: jax.ShapeDtypeStruct, index: int) -> MeshAxes:
        """Those of one axis of an array, major first. A split that does not follow the grid counts as none."""
        tiling = array.sharding._to_xla_hlo_sharding(array.ndim)
        if not tiling.is_tiled():
            return ()
        places = np.unravel_index(np.argsort(tiling.tile_assignment_devices()), tiling.tile_assignment_dimensions())
        # The part of this axis that each device holds.
        parts = places[index].reshape([self.sizes[axis] for axis in self.automatic])
        strides = [int(parts.take(1, number).flat[0]) for number in range(parts.ndim)]
        if (parts != np.tensordot(strides, np.indices(parts.shape), 1)).any():
            return ()
        by_stride = sorted(zip(strides, self.automatic, strict=True), reverse=True)
        return tuple(axis for stride, axis in by_stride if stride)


def _prime_factors(number: int) -> list[int]:
    prime = next((factor for factor in range(2, number + 1) if number % factor == 0), None)
    return [] if prime is None else [prime, *_prime_factors(number // prime)]


def _choose_splits(
    grid: Grid, all_axes: Sequence[ArrayAxes], arrays: Sequence[jax.ShapeDtypeStruct], sizes: Mapping[str, int]
) -> dict[str, MeshAxes]:
    """The grid's axes that split each name. The first array that is split along a name decides."""

    def kinds_in(axes: ArrayAxes) -> list[str | None]:
        return ["heads" if name == "key_heads" else name for name in axes.names]

    in_whole_groups = any(axes.in_whole_groups and "key_heads" in axes.names for axes in all_axes)
    splits: dict[str, MeshAxes] = {}
    for axes, array in zip(all_axes, arrays, strict=True):
        for index, kind in enumerate(kinds_in(axes)):
            if kind is None or splits.get(kind):
                continue
            neighbours = {other for kinds in map(kinds_in, all_axes) if kind in kinds for other in kinds if other}
            taken = {axis for other in neighbours for axis in splits.get(other, ())}
            over = tuple(itertools.filterfalse(taken.__contains__, grid.axes_that_split(array, index)))
            size = sizes["key_heads"] if kind == "heads" and in_whole_groups else sizes.get(kind, array.shape[index])
            while size % grid.count(over):
                over = over[:-1]
            splits[kind] = over
    if "key_heads" in sizes and sizes["key_heads"] % grid.count(splits["heads"]) == 0:
        splits["key_heads"] = splits["heads"]
    return splits


def _on_shards(
    program: Program, splits: Mapping[str, MeshAxes], sizes: Mapping[str, int], shards: Sequence[jax.Array]
) -> list[jax.Array]:
    """Runs the program on the key heads that this device uses, and adds up the results that are sums."""
    whole = None
    if "key_heads" in sizes and "key_heads" not in splits:
        whole = WholeKeyHeads(sizes["heads"], sizes["key_heads"], splits["heads"])

    def operand(shard: jax.Array, axes: ArrayAxes) -> jax.Array:
        if whole is None or "key_heads" not in axes.names:
            return shard
        index = axes.names.index("key_heads")
        selected = whole.select(shard, index)
        return whole.once(selected, index) if axes.is_summed else selected

    def result(shard: jax.Array, axes: ArrayAxes) -> jax.Array:
        names = set(axes.names)
        if "key_heads" in names:
            names.add("heads")
            if whole is not None:
                shard = (whole.summed if axes.is_summed else whole.gathered)(shard, axes.names.index("key_heads"))
        divide_work = [name for name in splits if name in ("heads", "channels") or name.startswith("batch")]
        lacking = [splits[name] for name in divide_work if name not in names]
        over = tuple(itertools.chain(*lacking))
        return lax.psum(shard, over) if axes.is_summed and over else shard

    results = program.function(*map(operand, shards, program.operands))
    return list(map(result, results, program.results))


def _sharding_rule(program: Program) -> SdyShardingRule:
    """The key heads have a factor of their own, so that a split of the heads never reaches a whole cache."""
    numbers = itertools.count()

    def mapping(axes: ArrayAxes) -> ArrayMapping:
        return ArrayMapping(*(name.replace(".", "_") if name else f"whole{next(numbers)}" for name in axes.names))

    fingerprint = ArrayMapping("fingerprint")
    operands, results = ((fingerprint, *map(mapping, arrays)) for arrays in (program.operands, program.results))
    return SdyShardingRule(operands, results)


def _fingerprint(jaxpr: ClosedJaxpr) -> np.ndarray:
    """Keeps two calls that differ only in an option from sharing an entry in the persistent compilation cache.

    Until XLA calls back, the program holds nothing else of the function.
    """
    digest = hashlib.sha256(str(jaxpr).encode())
    for constant in jaxpr.consts:
        digest.update(np.asarray(constant).tobytes())
    return np.frombuffer(digest.digest(), np.uint32)


def lower(
    context: mlir.LoweringRuleContext, grid: Grid, program: Program, jaxpr: ClosedJaxpr, operands: Sequence[Any]
) -> Any:
    """Lowers a program to a call that XLA splits. `jaxpr` is its trace at the whole arrays' shapes."""
    all_axes = (*program.operands, *program.results)
    sizes = sizes_of(all_axes, (*jaxpr.in_avals, *jaxpr.out_avals))
    kinds = (AxisType.Manual,) * len(grid.sizes)
    mesh = AbstractMesh(tuple(grid.sizes.values()), tuple(grid.sizes), kinds, abstract_device=program.device)
    # Inside `shard_map`, XLA's shardings count only the devices of the automatic axes.
    automatic_mesh = AbstractMesh(tuple(grid.sizes[axis] for axis in grid.automatic), grid.automatic)
    whole = NamedSharding(automatic_mesh, PartitionSpec())

    def partition(_: object, operands: Sequence[Any], results: Sequence[Any]) -> tuple[Any, ...]:
        splits = _choose_splits(grid, all_axes, [*operands[1:], *results[1:]], sizes)

        def placed(axes: ArrayAxes) -> NamedSharding:
            return NamedSharding(automatic_mesh, PartitionSpec(*(splits.get(name or "") for name in axes.names)))

        def on_shards(fingerprint: jax.Array, *shards: jax.Array) -> list[jax.Array]:
            with jax.sharding.use_abstract_mesh(mesh):
                return [fingerprint, *_on_shards(program, splits, sizes, shards)]

        return mesh, on_shards, [whole, *map(placed, program.results)], (whole, *map(placed, program.operands))

    def infer_results(_: object, operands: Sequence[Any], results: Sequence[Any]) -> Any:
        """For GSPMD, XLA's older partitioner, which reads no sharding rule."""
        unsplit = [jax.ShapeDtypeStruct(result.shape, result.dtype, sharding=whole) for result in results]
        return partition(None, operands, unsplit)[2]

    @custom_partitioning
    def call(fingerprint: jax.Array, *operands: jax.Array) -> list[jax.Array]:
        """For several devices, JAX reads only the shapes of these results.

        The first must be one that is never split. Inside `shard_map`, XLA numbers the devices of the automatic axes
        in the order of the first result's shards. Only a whole array keeps the mesh's order, which the collectives and
        `lax.axis_index` of `_on_shards` go by.
        """
        return [fingerprint, *(jnp.zeros(aval.shape, aval.dtype) for aval in jaxpr.out_avals)]

    call.def_partition(partition, infer_results, decode_shardings=False, sharding_rule=_sharding_rule(program))
    fingerprint = _fingerprint(jaxpr)
    return mlir.lower_fun(lambda *operands: call(fingerprint, *operands)[1:])(_with_devices(context, grid), *operands)


def _with_devices(context: mlir.LoweringRuleContext, grid: Grid) -> mlir.LoweringRuleContext:
    """`custom_partitioning` insists on the program's devices, though with `decode_shardings=False` it only counts them.

    JAX names them only to the lowering rules on a list of its own, and a program on an abstract mesh has none.
    """
    stand_ins = (jax.local_devices()[0],) * grid.automatic_devices
    outer = mlir.ShardingContext(len(stand_ins), stand_ins)
    return context.replace(module_context=context.module_context.replace(axis_context=outer))
