"""What every case of the benchmark has: a shape, arrays to call it on, and a floor."""

import abc
import dataclasses
import functools
import math
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

DOCUMENT = 1000  # tokens in each document of a packed case
_POOL = 1048573  # a prime, so that no row of an array repeats another for a million rows
BYTES_PER_MICROSECOND = 3.0e6  # of a plain copy on an H100
FLOPS_PER_MICROSECOND = 790e6  # of a large bfloat16 matrix product there
Arrays = dict[str, jax.Array]


def bytes_in(tree: object) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def uneven_boundaries(sequences: int, tokens: int) -> np.ndarray:
    """The `cu_seqlens` of sequences whose lengths are log-normal, as those of real documents are."""
    ends = np.cumsum(np.random.default_rng(0).lognormal(0, 1, sequences))
    return np.round(np.pad(ends, (1, 0)) / ends[-1] * tokens).astype(np.int32)


@dataclasses.dataclass(frozen=True)
class Case(abc.ABC):
    """A call's shape. `few` heads are shared by groups of the `many`."""

    batch: int
    time: int
    few: int
    many: int
    key_dim: int
    value_dim: int
    dtype: str = "bfloat16"
    packed: bool = False
    trains: ClassVar[bool] = True
    donates: ClassVar[str | None] = None  # the input that the call updates in place, and returns last

    @abc.abstractmethod
    def inputs(self) -> Arrays:
        """The arrays that have gradients."""

    @abc.abstractmethod
    def call(self, inputs: Arrays, **options: Any) -> Any:
        """Our op on these inputs."""

    def layout(self) -> Arrays:
        """The integer arrays. They are arguments too, so that XLA cannot fold their work away."""
        if not self.packed:
            return {}
        return {"segment_ids": jnp.tile(jnp.arange(self.time) // DOCUMENT + 1, (self.batch, 1))}

    def sample(self, array: jax.Array) -> jax.Array:
        """The last row's last group of heads: a problem of its own, small enough for the reference."""
        if array.ndim <= 2:
            return array[-1:]
        axis = 2 if array.shape[1] in (1, self.time) else 1  # a state has no time axis
        return jax.lax.slice_in_dim(array[-1:], array.shape[axis] - array.shape[axis] // self.few, None, axis=axis)

    def moved_bytes(self) -> dict[str, int]:
        """What each pass must read and write, if it moves each array that it needs once."""
        inputs = jax.eval_shape(self.inputs)
        outputs = jax.eval_shape(functools.partial(self.call, implementation="xla"), inputs, **self.layout())
        return {"forward": bytes_in((inputs, outputs)), "training": 3 * bytes_in(inputs) + 2 * bytes_in(outputs)}

    def flops(self) -> dict[str, float]:
        """The work of each pass's matrix products, in a case that they may bind."""
        return {"forward": 0.0, "training": 0.0}

    def floors(self) -> dict[str, float]:
        """The least time that an H100 could take for each pass, in microseconds."""
        moved, flops = self.moved_bytes(), self.flops()
        return {
            which: round(max(moved[which] / BYTES_PER_MICROSECOND, flops[which] / FLOPS_PER_MICROSECOND), 1)
            for which in (["forward", "training"] if self.trains else ["forward"])
        }

    def describe(self) -> str:
        """The case in words."""
        dtype = "" if self.dtype == "bfloat16" else self.dtype
        packing = f"documents of {DOCUMENT}" if self.packed else ""
        return ", ".join(filter(None, [self._tokens(), self._heads(), dtype, packing, *self._options()]))

    def _tokens(self) -> str:
        return f"{self.batch} × {self.time}"

    def _heads(self) -> str:
        count = self.many if self.few == self.many else f"{self.few}/{self.many}"
        if self.key_dim == self.value_dim:
            return f"{count} heads of {self.key_dim}"
        return f"{count} heads, K={self.key_dim}, V={self.value_dim}"

    def _options(self) -> list[str]:
        """What else sets the case apart. An empty string is left out."""
        return []


class Draw:
    """Each array reads one pool of N(0, 1) values from a place of its own, and wraps round. A generator fused into
    each array would take longer to compile than the kernels do."""

    def __init__(self, case: Case, seed: int = 0) -> None:
        self.case, self.random = case, np.random.default_rng(seed)
        self.pool = jax.lax.optimization_barrier(jnp.asarray(self.random.standard_normal(_POOL, np.float32)))

    def normal(self, *shape: int) -> jax.Array:
        places = (jnp.arange(math.prod(shape), dtype=jnp.int32) + int(self.random.integers(_POOL))) % _POOL
        return self.pool[places].reshape(shape)

    def tokens(self, heads: int, dim: int, unit: bool = False) -> jax.Array:
        x = self.normal(self.case.batch, self.case.time, heads, dim)
        return (x / jnp.linalg.norm(x, axis=-1, keepdims=True) if unit else x).astype(self.case.dtype)


@dataclasses.dataclass(frozen=True)
class OnAutomaticMesh(Case):
    """On a mesh of one GPU, where the op is traced as for XLA to split it."""

    def call(self, inputs: Arrays, **options: Any) -> Any:
        mesh = jax.make_mesh((1, 1), ("data", "model"), (jax.sharding.AxisType.Auto,) * 2)
        split = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec("data", None, "model"))
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            return super().call(jax.lax.with_sharding_constraint(inputs, split), **options)  # type: ignore[safe-super]

    def _options(self) -> list[str]:
        return [*super()._options(), "an automatic mesh of one GPU"]
