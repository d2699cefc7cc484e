"""Projections and norms, which layers are made of. Under tensor parallelism, each works on one device's heads."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.sharding import PartitionSpec
from jax.typing import DTypeLike

from pallas_attn.core import checks, sharding
from pallas_attn.core.backend import Backend
from pallas_attn.core.collectives import varying_axes
from pallas_attn.core.sharding import MeshAxes
from pallas_attn.decode import projections
from pallas_attn.decode.dispatch import with_derivatives_of

Initializer = Callable[..., jax.Array]
Module = Callable[..., jax.Array]  # a `Projection`, or a module such as `nnx.LoRA` that a user has put in its place
default_kernel_init = jax.nn.initializers.lecun_normal()

_MOST_KERNEL_ROWS = 64  # The projection kernel holds all its rows in one tile.
ALIGNED_ROWS = 8  # For cuBLAS, XLA copies a product's operand and its result unless their rows are a multiple of this.
_NARROWEST_APART = 256  # Projections with fewer columns than this gain from being joined, as x is then read once.


class Part(nnx.Module):
    """A module that names the axes of its parameters, so that `partition_specs` can find those that hold heads."""

    axes: tuple[tuple[str, str], ...] = ()  # pairs such as ("kernel", "features heads dim")


class Projection(Part):
    """Maps the last axes of its input, `inputs`, to `outputs`. Both give each axis's name and size."""

    def __init__(
        self,
        inputs: dict[str, int],
        outputs: dict[str, int],
        *,
        use_bias: bool,
        kernel_init: Initializer,
        param_dtype: DTypeLike,
        rngs: nnx.Rngs,
    ) -> None:
        self.axes = (("kernel", " ".join([*inputs, *outputs])), ("bias", " ".join(outputs)))
        self.contracted = len(inputs)
        matrix = kernel_init(rngs.params(), (math.prod(inputs.values()), math.prod(outputs.values())), param_dtype)
        self.kernel = _kernel_from(matrix, inputs | outputs)
        self.bias = nnx.Param(jnp.zeros(tuple(outputs.values()), param_dtype)) if use_bias else None

    @property
    def matrix(self) -> jax.Array:
        """The kernel as [inputs, outputs]."""
        kernel = self.kernel[...]
        return kernel.reshape(math.prod(kernel.shape[: self.contracted]), -1)

    def biased(self, y: jax.Array) -> jax.Array:
        """Adds the bias to [batch, time, outputs]."""
        return y if self.bias is None else y + self.bias[...].astype(y.dtype).reshape(1, 1, -1)

    def __call__(self, x: jax.Array, *, as_matrix: bool = False) -> jax.Array:
        """`as_matrix` gives the bare product with `matrix`, to which `nnx.LoRA` can add its own."""
        if as_matrix:
            return jnp.tensordot(x, self.matrix.astype(x.dtype), 1)
        y = jnp.tensordot(x, self.kernel[...].astype(x.dtype), self.contracted)
        return y if self.bias is None else y + jnp.broadcast_to(self.bias[...].astype(y.dtype), y.shape)


def _kernel_from(matrix: object, sizes: dict[str, int]) -> nnx.Param:
    """The parameter for an initialiser's matrix, to which `nnx.with_partitioning` may have added metadata."""
    shape = tuple(sizes.values())
    if not isinstance(matrix, nnx.VariableMetadata):
        return nnx.Param(checks.as_array("kernel_init's result", matrix).reshape(shape))
    metadata = dict(matrix.metadata)
    if metadata.get("out_sharding"):
        metadata["out_sharding"] = _partitioning(metadata, sizes)
    boxed: Any = dataclasses.replace(matrix, raw_value=matrix.raw_value.reshape(shape), metadata=metadata)
    return nnx.Param(boxed)


def _partitioning(metadata: Mapping[str, Any], sizes: dict[str, int]) -> tuple[MeshAxes | str | None, ...]:
    """Reads the initialiser's partitioning as (features, heads, dim), in whatever order this kernel has those axes."""
    names = metadata["out_sharding"]
    if not isinstance(names, tuple | list | PartitionSpec) or len(names) not in (2, 3):
        raise ValueError(f"kernel_init's partitioning must name (features, heads) or (features, heads, dim): {names}")
    by_axis = dict(zip(("features", "heads", "dim"), (*names, None), strict=False))
    if "key_heads" in sizes and sizes["key_heads"] % _devices_along(by_axis["heads"], metadata) == 0:
        by_axis["key_heads"] = by_axis["heads"]
    return tuple(by_axis.get(axis) for axis in sizes)


def _devices_along(name: MeshAxes | str | None, metadata: Mapping[str, Any]) -> int:
    """How many devices a name in a partitioning stands for, once Flax's rules for logical axes have read it."""
    probe = nnx.Param(jnp.zeros(1), **{**metadata, "out_sharding": (name,), "eager_sharding": False})
    spec: Any = nnx.get_partition_spec(probe).get_value()
    mesh = metadata.get("mesh") or jax.sharding.get_abstract_mesh()
    return math.prod(mesh.shape.get(axis, 1) for axis in sharding.mesh_axes(spec[0]))


def unwrapped(module: object) -> object:
    """The module inside any `nnx.LoRA`s."""
    while isinstance(module, nnx.LoRA):
        module = module.base_module
    return module


def projection_in(module: Module) -> Projection:
    projection = unwrapped(module)
    if not isinstance(projection, Projection):
        raise TypeError(
            f"A layer's projection was replaced by {type(module).__name__}; "
            "wrap it instead, as in nnx.LoRA(..., base_module=layer.key)"
        )
    return projection


def into_heads(x: jax.Array, backend: Backend | None, **modules: Module | None) -> dict[str, jax.Array]:
    """Projects [batch, time, features] to [batch, time, heads, ...] with each module that is not None."""
    present = {name: module for name, module in modules.items() if module is not None}
    results = _products(x, present, backend)
    for name, module in present.items():
        projection = unwrapped(module)
        if isinstance(projection, Projection):
            results[name] = projection.biased(results[name]).reshape(*x.shape[:2], *projection.kernel.shape[1:])
    return results


def out_of_heads(x: jax.Array, module: Module, head_axes: MeshAxes, backend: Backend | None) -> jax.Array:
    """Projects [batch, time, heads, dim] to the features, and sums over the mesh axes that split the heads."""
    y = _products(lax.collapse(x, 2), {"out": module}, backend)["out"]
    if head_axes:
        y = lax.psum(y, head_axes)
    return projection_in(module).biased(y)


def _products(x: jax.Array, modules: Mapping[str, Module], backend: Backend | None) -> dict[str, jax.Array]:
    """Each module's result, in x's dtype. A `Projection`'s result has no bias yet, and its heads are one flat axis."""
    products: dict[str, jax.Array] = {}
    if backend is not None and x.dtype.itemsize == 2 and x.shape[0] * x.shape[1] <= _MOST_KERNEL_ROWS:
        matrices = {name: module.matrix for name, module in modules.items() if type(module) is Projection}
        # Inside `shard_map`, all results of one launch count as varying over the same mesh axes. The keys of
        # replicated key heads must not vary as q does, so they get a launch of their own.
        for varying in dict.fromkeys(map(varying_axes, matrices.values())):
            alike = {name: matrix for name, matrix in matrices.items() if varying_axes(matrix) == varying}
            products |= _on_kernel(x, alike, backend)
    for name, module in modules.items():
        if name not in products:
            y = module(x, as_matrix=True) if isinstance(unwrapped(module), Projection) else module(x)
            products[name] = y.astype(x.dtype)
            x = _apart(x) if y.shape[-1] >= _NARROWEST_APART and _has_aligned_rows(x) else x
    return products


def _has_aligned_rows(x: jax.Array) -> bool:
    return isinstance(rows := x.shape[0] * x.shape[1], int) and rows % ALIGNED_ROWS == 0


@jax.custom_jvp
def _apart(x: jax.Array) -> jax.Array:
    """x as a new array to XLA, which would join the products that share it, and copy their weights and results."""
    return lax.optimization_barrier(x)


_apart.defjvp(lambda primals, tangents: (_apart(primals[0]), tangents[0]))


def _on_kernel(x: jax.Array, matrices: Mapping[str, jax.Array], backend: Backend) -> dict[str, jax.Array]:
    def plain(arrays: tuple[jax.Array, list[jax.Array]]) -> list[jax.Array]:
        rows, matrices = arrays
        return [jnp.dot(rows, matrix.astype(rows.dtype)) for matrix in matrices]

    arrays = lax.collapse(x, 0, 2), list(matrices.values())
    products = with_derivatives_of(plain, lambda arrays: projections.run(*arrays, backend), arrays)
    return {name: product.reshape(*x.shape[:2], -1) for name, product in zip(matrices, products, strict=True)}


def checked_epsilon(epsilon: float) -> float:
    epsilon = checks.number("epsilon", epsilon)
    if epsilon <= 0:
        raise ValueError(f"epsilon must be positive, got {epsilon}")
    return epsilon


def with_unit_rms(x: jax.Array, epsilon: float) -> jax.Array:
    """RMS normalisation of the last axis, in float32."""
    x = x.astype(jnp.float32)
    return x * lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + epsilon)


class HeadNorm(Part):
    """RMS normalisation of each head, in float32, with one scale for all heads."""

    def __init__(self, head_dim: int, epsilon: float, param_dtype: DTypeLike) -> None:
        self.axes = (("scale", "dim"),)
        self.epsilon = epsilon
        self.scale = nnx.Param(jnp.ones(head_dim, param_dtype))

    def __call__(self, x: jax.Array) -> jax.Array:
        return with_unit_rms(x, self.epsilon) * self.scale[...].astype(jnp.float32)[None, None, None]


class AllHeadsNorm(Part):
    """RMS normalisation of all heads together, in float32. `head_axis` is "heads" or "key_heads"."""

    def __init__(self, head_axis: str, heads: int, head_dim: int, epsilon: float, param_dtype: DTypeLike) -> None:
        self.axes = (("scale", f"{head_axis} dim"),)
        self.epsilon = epsilon
        self.scale = nnx.Param(jnp.ones((heads, head_dim), param_dtype))

    def __call__(self, x: jax.Array, head_axes: MeshAxes = ()) -> jax.Array:
        """`head_axes` are the mesh axes over which x's heads are split."""
        x = x.astype(jnp.float32)
        mean_square = jnp.mean(x * x, (-2, -1), keepdims=True)
        if head_axes:
            mean_square = lax.pmean(mean_square, head_axes)
        return x * lax.rsqrt(mean_square + self.epsilon) * self.scale[...].astype(jnp.float32)[None, None]
