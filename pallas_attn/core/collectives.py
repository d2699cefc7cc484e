"""The exchanges between devices that a split time axis needs, inside `shard_map`, and the types that they need there.

Time may be split over several mesh axes. As in a `PartitionSpec`, the first of them is the major one, and a device's
place in time is its `lax.axis_index` over the tuple.
"""

from collections.abc import Iterable
from typing import TypeAlias

import jax
import numpy as np
from jax import lax

from pallas_attn.core.arrays import Tree, keep

SequenceAxis: TypeAlias = str | tuple[str, ...]


def varying_axes(tree: object) -> frozenset[str]:
    """The axes of a surrounding `shard_map` along which any leaf differs, as far as its `check_vma` tracks them."""
    return frozenset().union(*(jax.typeof(leaf).manual_axis_type.varying for leaf in jax.tree.leaves(tree)))


def varying_like(tree: Tree, like: object) -> Tree:
    """Marks each leaf as varying wherever `like` does. Loops' carries and kernels' results need that said."""
    wanted = varying_axes(like)

    def mark(leaf: jax.Array) -> jax.Array:
        missing = wanted - varying_axes(leaf)
        return lax.pcast(leaf, tuple(sorted(missing, key=str)), to="varying") if missing else leaf

    return jax.tree.map(mark, tree) if wanted else tree


def _varying_over(array: jax.Array, axis: SequenceAxis) -> jax.Array:
    """JAX refuses some collectives over an axis along which it knows that the array does not vary."""
    return varying_like(array, lax.axis_index(axis))


def permuted(tree: Tree, axis: SequenceAxis, pairs: Iterable[tuple[int, int]]) -> Tree:
    """`lax.ppermute`, whose (source, target) pairs are places in time.

    If a tuple's axes are not in the mesh's order, JAX 0.10 numbers the devices by the mesh all the same, and later
    versions raise an error. So the axes are put in the mesh's order here, and the pairs are renumbered to match.
    """
    names = (axis,) if isinstance(axis, str) else axis
    mesh_order = tuple(name for name in jax.sharding.get_abstract_mesh().axis_names if name in names)
    numbers = np.arange(lax.axis_size(names)).reshape([lax.axis_size(name) for name in mesh_order])
    number_at = numbers.transpose([mesh_order.index(name) for name in names]).ravel().tolist()
    return lax.ppermute(tree, mesh_order, [(number_at[source], number_at[target]) for source, target in pairs])


def shifted(tree: Tree, axis: SequenceAxis, by: int = 1) -> Tree:
    """What the device `by` places earlier holds, or zeros if there is none."""
    return permuted(tree, axis, [(source, source + by) for source in range(lax.axis_size(axis) - by)])


def rotated(tree: Tree, axis: SequenceAxis, by: int = 1) -> Tree:
    """What the device `by` places earlier holds, where the last device comes before the first."""
    devices = lax.axis_size(axis)
    if by % devices == 0:
        return tree
    return permuted(tree, axis, [(source, (source + by) % devices) for source in range(devices)])


def from_owner(is_owner: jax.Array, tree: Tree, axis: SequenceAxis) -> Tree:
    """On every device, the entries of the one that owns each. `is_owner` spans the leading axes."""
    return lax.psum(jax.tree.map(lambda array: keep(is_owner, array, 0), tree), axis)


def gathered(array: jax.Array, axis: SequenceAxis) -> jax.Array:
    """Each device's [batch, n] array, joined in order on the second axis, and typed as the same on all of them."""
    return lax.all_gather(_varying_over(array, axis), axis, axis=1, tiled=True, to="invarying")


def on_any_device(flags: jax.Array, axis: SequenceAxis) -> jax.Array:
    """Whether any device has set any of its flags."""
    return lax.psum(_varying_over(flags.sum(dtype=np.int32), axis), axis) > 0
