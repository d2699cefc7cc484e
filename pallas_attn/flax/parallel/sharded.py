"""The `PartitionSpec`s of a layer and its cache, and how a call runs on each device's shards of them."""

import math
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Generic, NamedTuple, Self, TypeVar

import jax
from jax import lax
from jax.sharding import AbstractMesh, Mesh

from pallas_attn.core import sharding
from pallas_attn.core.arrays import Tree
from pallas_attn.core.collectives import varying_axes
from pallas_attn.core.sharding import MeshAxes
from pallas_attn.flax import calls
from pallas_attn.flax.calls import Cache, CallArrays
from pallas_attn.flax.parallel import heads
from pallas_attn.flax.parallel.heads import KeyHeads, LocalHeads
from pallas_attn.flax.parts import Part, Projection, projection_in

Result = TypeVar("Result")


class CallAxes(NamedTuple):
    """The names of the axes of a call's arrays. All but `x` and `sown` are pytrees like those arrays."""

    arrays: Any
    cache: Any
    x: str
    draft: dict[str, str]
    sown: str = "batch heads"


class ShardedLayer(Part, Generic[Cache]):
    """The part of a layer that knows about meshes. A subclass only names the axes of its caches and drafts."""

    # For each type of cache, the axes of each field. The first type is the one that `init_cache` returns.
    _cache_axes: ClassVar[Mapping[type, Mapping[str, str]]]
    num_heads: int
    interpret: bool
    out: Projection

    def _draft_axes(self) -> dict[str, str]:
        """The axes of each array that a draft keeps. All start with the batch and time."""
        raise NotImplementedError

    def _key_heads(self) -> KeyHeads | None:
        """A layer whose parameters or cache have an axis named "key_heads" counts them here."""
        return None

    def partition_specs(self, head_axis: MeshAxes | str | None, *, mesh: Mesh | AbstractMesh | None = None) -> Self:
        """A pytree like this layer, with the `PartitionSpec`s that split its heads over a mesh axis.

        Key heads that the axis does not divide stay whole. Its size comes from `mesh`, or else from `jax.set_mesh`.
        """
        axes = self._fitted(heads.parameter_axes(self), head_axis, mesh)
        return jax.tree.map(lambda names: sharding.spec_of(names, {"heads": head_axis}), axes)

    def cache_specs(
        self,
        batch_axis: MeshAxes | str | None = None,
        head_axis: MeshAxes | str | None = None,
        *,
        mesh: Mesh | AbstractMesh | None = None,
    ) -> Cache:
        """A cache of `PartitionSpec`s, which split its rows and its heads as `partition_specs` does."""
        return self._specs_of(next(iter(self._cache_axes)), batch_axis, head_axis, mesh)

    def _specs_of(
        self,
        cache_type: type,
        batch_axis: MeshAxes | str | None,
        head_axis: MeshAxes | str | None,
        mesh: Mesh | AbstractMesh | None,
    ) -> Cache:
        splits = {"batch": batch_axis, "heads": head_axis}
        axes = self._fitted(dict(self._cache_axes[cache_type]), head_axis, mesh)
        return cache_type(**{name: sharding.spec_of(names, splits) for name, names in axes.items()})

    def _fitted(self, axes: Tree, head_axis: MeshAxes | str | None, mesh: Mesh | AbstractMesh | None) -> Tree:
        """Leaves the key heads whole if the devices along `head_axis` cannot divide them evenly."""
        sizes = (jax.sharding.get_abstract_mesh() if mesh is None else mesh).shape
        devices = math.prod(sizes.get(axis, 1) for axis in sharding.mesh_axes(head_axis))
        if self.num_heads % devices:
            raise ValueError(f"num_heads={self.num_heads} cannot be split over the {devices} devices of {head_axis!r}")
        if (key_heads := self._key_heads()) is None:
            return axes
        is_shared_by_all = key_heads.total == 1 < self.num_heads
        return sharding.with_whole_key_heads(axes) if is_shared_by_all or key_heads.total % devices else axes

    def _field_axes(self, cache: object) -> Mapping[str, str]:
        for cache_type, axes in self._cache_axes.items():
            if isinstance(cache, cache_type):
                return axes
        wanted = next(iter(self._cache_axes)).__name__
        raise TypeError(f"cache must be the {wanted} from init_cache, got {type(cache).__name__}")

    def _check_type(self, cache: object) -> None:
        self._field_axes(cache)

    def _axes_of(self, arrays: CallArrays, cache: Cache | None) -> CallAxes:
        draft = self._draft_axes()
        by_name = calls.AXES | {f"draft.{name}": axes for name, axes in draft.items()}
        if arrays.positions is not None and arrays.positions.ndim == 3:
            by_name["positions"] += " coordinates"
        of_call = CallAxes(
            arrays=jax.tree.map_with_path(lambda path, _: by_name[sharding.name_of(path)], arrays),
            cache=None,
            x=by_name["x"],
            draft=draft,
        )
        of_cache = jax.tree.map_with_path(lambda path, _: self._field_axes(cache)[sharding.name_of(path)], cache)
        is_paged = cache is not None and "page_table" in self._field_axes(cache)
        if arrays.slots is not None or arrays.cu_seqlens is not None or is_paged:
            # Any row may write anywhere in the pool, so neither can be split over devices.
            of_call = jax.tree.map(lambda axes: axes.replace("batch", "rows"), of_call)
            of_cache = jax.tree.map(lambda axes: axes.replace("batch", "pool"), of_cache)
        return of_call._replace(cache=of_cache)

    def _on_shards(
        self,
        function: Callable[[Self, CallArrays, Any, LocalHeads], Result],
        arrays: CallArrays,
        cache: Cache | None,
        result_axes: Callable[[CallAxes], object],
        *,
        splits_time: bool = False,
    ) -> Result:
        """Runs `function(layer, arrays, cache, local_heads)` on each device, with its shards of the first three."""
        if not sharding.is_explicit((self, arrays, cache)):
            is_reduced = any(jax.typeof(leaf).manual_axis_type.reduced for leaf in jax.tree.leaves(self))
            layer = sharding.reduced_as_varying(self) if is_reduced else self
            return function(layer, arrays, cache, self._local_heads(arrays, cache))
        axes = self._axes_of(arrays, cache)
        named = (arrays, {"cache": cache}), (axes.arrays, {"cache": axes.cache})
        splits = sharding.find_splits(*named, splits_time=splits_time)
        # Parameters that are split in any other way, as FSDP splits them, are gathered.
        head_axes = sharding.mesh_axes(jax.typeof(self._out_kernel()).sharding.spec.partitions[0])
        if head_axes and set(head_axes).isdisjoint(splits.get("batch", ()) + splits.get("time", ())):
            splits["heads"] = head_axes
        head_axes = splits.get("heads", ())
        mesh = sharding.mesh_of((self, arrays, cache))
        parameter_axes, axes = self._fitted((heads.parameter_axes(self), axes), head_axes, mesh)

        def on_each_device(shards: tuple[Self, CallArrays, Cache | None]) -> Result:
            layer, arrays, cache = shards
            return function(layer, arrays, cache, layer._local_heads(arrays, cache, head_axes))

        return sharding.over_shards(
            on_each_device,
            (self, arrays, cache),
            (parameter_axes, axes.arrays, axes.cache),
            result_axes(axes),
            splits=splits,
            interpret=self.interpret,
        )

    def _local_heads(self, arrays: CallArrays, cache: Cache | None, head_axes: MeshAxes = ()) -> LocalHeads:
        """With no `head_axes`, it finds those of the caller's own `shard_map`."""
        without_heads = cache.last_id if arrays.x is None and cache is not None else arrays.x
        head_axes = head_axes or self._head_axes(without_heads)
        if (key_heads := self._key_heads()) is None:
            return LocalHeads(self.num_heads, None, head_axes, replicates_keys=False)
        replicates_keys = key_heads.local == key_heads.total and self._out_kernel().shape[0] < self.num_heads
        return LocalHeads(self.num_heads, key_heads.total, head_axes, replicates_keys)

    def _out_kernel(self) -> jax.Array:
        return projection_in(self.out).kernel[...]

    def _head_axes(self, x: jax.Array | None) -> MeshAxes:
        """The mesh axes over which the caller's `shard_map` has split the heads."""
        kernel = self._out_kernel()
        if len(kernel) == self.num_heads:
            return ()
        axes = tuple(sorted(varying_axes(kernel) - varying_axes(x), key=str))
        sizes = [lax.axis_size(axis) for axis in axes]
        if len(kernel) * math.prod(sizes) != self.num_heads:
            raise ValueError(
                f"This device holds {len(kernel)} of {self.num_heads} heads, and the mesh axis that splits them is not "
                "known; leave shard_map's check_vma on, and give every device of that axis the same x"
            )
        key_heads = self._key_heads()
        if key_heads is not None and key_heads.local == key_heads.total > 1 and sum(size > 1 for size in sizes) > 1:
            raise ValueError(
                f"The heads are split over {axes} in an order that is not known, so a device cannot tell which key "
                "heads are its own; split them over one mesh axis, or call the layer on an explicit mesh"
            )
        return axes
