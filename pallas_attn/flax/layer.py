"""What the layers share: their sizes, the checks of a call, sharding and the output projection."""

import math
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Float, Int

from pallas_attn.common import checks, sequence, sharding
from pallas_attn.common.arrays import keep
from pallas_attn.common.segments import end_ids
from pallas_attn.flax.parts import Initializer, Part, Projection


def _axes_of(module: Any, path: tuple[Any, ...], parameter: Any) -> str:
    """The axes of the parameter at a pytree path, as the module that holds it names them.

    Those that it does not name stay whole: a stack's leading ones, and all of a module that a user brought.
    """
    names: list[str] = []
    for key in path:
        if isinstance(module, Part) and key.name in dict(module.axes):
            names = dict(module.axes)[key.name].split()
        module = getattr(module, getattr(key, "name", ""), None) if isinstance(module, nnx.Module) else None
    return " ".join(["other"] * (parameter.ndim - len(names)) + names)


class Layer(Part):
    """A subclass mixes tokens in `_mix`, and names its cache's type and axes."""

    _cache_axes: ClassVar[Any]

    def __init__(
        self,
        sizes: tuple[int, int, int | None, int | None, int | None],
        *,
        use_bias: bool,
        dtype: Any,
        param_dtype: Any,
        kernel_init: Initializer,
        implementation: str | None,
        interpret: bool,
        rngs: nnx.Rngs,
    ) -> None:
        """`sizes` are the heads, the features in, of all heads together and out, and the key heads."""
        heads, in_features, qkv_features, out_features, key_heads = sizes
        self.num_heads, self.in_features = checks.count("num_heads", heads), checks.count("in_features", in_features)
        qkv_features = checks.count("qkv_features", in_features if qkv_features is None else qkv_features)
        self.out_features = checks.count("out_features", in_features if out_features is None else out_features)
        self._key_heads = checks.count("the number of key heads", heads if key_heads is None else key_heads)
        if qkv_features % heads or heads % self._key_heads:
            raise ValueError(
                f"num_heads={heads} must divide qkv_features={qkv_features}, and be a multiple of the "
                f"{self._key_heads} key heads"
            )
        for name, value in {"dtype": dtype, "param_dtype": param_dtype}.items():
            if value is not None and jnp.dtype(value) not in checks.FLOATS:
                raise TypeError(f"{name} must be bfloat16, float16 or float32, got {jnp.dtype(value)}")
        self.head_dim, self.dtype, self.param_dtype = qkv_features // heads, dtype, param_dtype
        self.implementation, self.interpret = implementation, interpret
        self._use_bias, self._kernel_init = checks.flag("use_bias", use_bias), kernel_init
        self.out = self._projection(rngs, {"heads": heads, "dim": self.head_dim}, features=self.out_features)

    def _projection(self, rngs: nnx.Rngs, inputs: dict[str, int] | None = None, **outputs: int) -> Projection:
        return Projection(
            inputs or {"features": self.in_features},
            outputs,
            use_bias=self._use_bias,
            kernel_init=self._kernel_init,
            param_dtype=self.param_dtype,
            rngs=rngs,
        )

    def _cache_dtype(self, given: Any) -> Any:
        return next(dtype for dtype in (given, self.dtype, self.param_dtype) if dtype is not None)

    def _mix(self, x: jax.Array, segment_ids: Any, cache: Any, sequence_axis: str | None) -> tuple[jax.Array, Any]:
        """[batch, time, heads, dim], and the next cache if one was given."""
        raise NotImplementedError

    def __call__(
        self,
        x: Float[Array, "batch time in_features"],
        segment_ids: Int[Array, "batch time"] | None = None,
        *,
        cache: Any = None,
        sequence_axis: str | None = None,
    ) -> Any:
        """Runs the layer.

        Args:
          x: the tokens.
          segment_ids: a document ends where the non-zero id changes. Id 0 is padding, whose output is 0. None is one
            document, which goes on from the cache's.
          cache: from `init_cache`, or from the last call. It remembers each row's last id, and starts afresh when
            that changes.
          sequence_axis: inside `jax.shard_map`, the mesh axis over which time is split in equal, consecutive parts.

        Returns:
          `[batch, time, out_features]`, or that and the next cache if one was given.
        """
        x = checks.floating("x", x, batch=None, time=None, features=self.in_features)
        segment_ids, _ = checks.packing(segment_ids, None, *x.shape[:2])
        kind = type(self._cache_axes)
        if cache is not None and not isinstance(cache, kind):
            raise TypeError(f"cache must be the {kind.__name__} from init_cache, got {type(cache).__name__}")
        if cache is not None and len(cache.last_id) != len(x):
            raise ValueError(f"cache has {len(cache.last_id)} rows, and x has {len(x)}; use init_cache({len(x)})")
        y, next_cache = self._on_shards(x, segment_ids, cache, checks.sequence_axis(sequence_axis))
        return y if cache is None else (y, next_cache)

    def partition_specs(self, head_axis: Any) -> Any:
        """A pytree like this layer, with the `PartitionSpec`s that split its heads over a mesh axis."""
        return jax.tree.map_with_path(
            lambda path, value: sharding.spec_of(_axes_of(self, path, value), {"heads": head_axis}), self
        )

    def cache_specs(self, batch_axis: Any = None, head_axis: Any = None) -> Any:
        """A cache of `PartitionSpec`s, which split its rows and its heads over mesh axes."""
        splits = {"batch": batch_axis, "heads": head_axis}
        return jax.tree.map(lambda axes: sharding.spec_of(axes, splits), self._cache_axes)

    def _on_shards(self, x: jax.Array, segment_ids: Any, cache: Any, sequence_axis: str | None) -> Any:
        if not sharding.is_explicit((self, x, segment_ids, cache)):
            return self._forward(x, segment_ids, cache, sequence_axis)
        cache_axes = None if cache is None else self._cache_axes
        arrays = {"x": x, "segment_ids": segment_ids}
        axes = {"x": "batch time features", "segment_ids": "batch time"}
        if cache is not None:
            arrays |= {f"cache.{name}": array for name, array in cache._asdict().items()}
            axes |= {f"cache.{name}": names for name, names in self._cache_axes._asdict().items()}
        splits, cached = sharding.find_splits(arrays, axes), list(arrays)[2:]
        # Parameters that are split in any other way, as FSDP splits them, are gathered.
        heads = sharding.mesh_axes(jax.typeof(self.out.kernel[...]).sharding.spec[0])
        if heads and set(heads).isdisjoint(splits.get("batch", ())):
            splits["heads"] = heads
        parameters, structure = jax.tree.flatten_with_path(self)
        names = [jax.tree_util.keystr(path[:-1])[1:] for path, _ in parameters]
        for name, (path, value) in zip(names, parameters, strict=True):
            arrays[name], axes[name] = value, _axes_of(self, path, value)

        def local(**arrays: Any) -> Any:
            layer = jax.tree.unflatten(structure, [arrays[name] for name in names])
            held = None if cache is None else type(cache)(*(arrays[name] for name in cached))
            return layer._forward(arrays["x"], arrays["segment_ids"], held, sequence_axis, splits.get("heads"))

        return sharding.over_shards(
            local, arrays, axes, (axes["x"], cache_axes), splits=splits, interpret=self.interpret
        )

    def _forward(
        self, x: jax.Array, segment_ids: Any, cache: Any, sequence_axis: str | None, head_axes: Any = None
    ) -> Any:
        real, kernel = None if segment_ids is None else segment_ids != 0, self.out.kernel[...]
        dtype = (x.dtype if x.dtype == kernel.dtype else jnp.float32) if self.dtype is None else self.dtype
        mixed, cache = self._mix(keep(real, x).astype(dtype), segment_ids, cache, sequence_axis)
        return keep(real, self.out(mixed.astype(dtype), head_axes or self._head_axes(kernel, x))), cache

    def _head_axes(self, kernel: jax.Array, x: jax.Array) -> tuple[Any, ...]:
        """The mesh axes over which a `shard_map` has split the heads."""
        if len(kernel) == self.num_heads:
            return ()
        axes = tuple(sorted(sharding.varying_axes(kernel) - sharding.varying_axes(x), key=str))
        if len(kernel) * math.prod(map(lax.axis_size, axes)) != self.num_heads:
            raise ValueError(
                f"This device holds {len(kernel)} of {self.num_heads} heads, and the mesh axis that splits them is not "
                "known; leave shard_map's check_vma on, and give every device of that axis the same x"
            )
        return axes

    def _choice(self, *, has_mosaic: bool = True) -> dict[str, Any]:
        """The keywords that choose an op's implementation. An op that lacks the layer's chooses its own."""
        if self.implementation == "mosaic" and not has_mosaic:
            return {}
        return {"implementation": self.implementation, "interpret": self.interpret}


def follow_ids(last_id: jax.Array, segment_ids: Any, sequence_axis: str | None) -> tuple[jax.Array, jax.Array]:
    """Whether each row goes on with the document in its cache, and its id after this call."""
    if segment_ids is None:
        return jnp.ones_like(last_id, bool), jnp.where(last_id == 0, 1, last_id)
    first, last = end_ids(segment_ids)
    if sequence_axis is not None:
        first, last = end_ids(sequence.gathered(jnp.stack([first, last], 1), sequence_axis))
    return (first == 0) | (last_id == 0) | (first == last_id), jnp.where(last == 0, last_id, last)
