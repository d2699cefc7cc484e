"""Loops in plain JAX over the pairs of a query tile and a key tile that are visible, for `xla`.

Their trip counts depend on the data, and JAX cannot transpose such a loop. A loop of fixed length would pay for every
hidden tile, and its transpose would sum in the inputs' dtype. But the derivative and the transpose of a sum over tiles
are both sums over the same tiles. So `sum_over_tiles` is a primitive with those two rules, which gives derivatives of
every order and mode at the cost of what is visible, all summed in float32.

Where the rows see different tiles, each device of an automatic mesh runs the loops for its own rows. Left to XLA, the
devices would have to agree on the next tile at every step.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.core import AbstractValue
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from pallas_attn.core.arrays import ceil_div
from pallas_attn.core.automatic import partitioned, summed
from pallas_attn.core.collectives import varying_like
from pallas_attn.softmax.mask import KeyTileRange

Arguments = TypeVar("Arguments")
Results = TypeVar("Results")
_Arrays: TypeAlias = list[jax.Array]

_LARGEST_TILE = 512


@dataclasses.dataclass(frozen=True)
class Axes:
    """An array's axes of queries and of keys, counted from the end. None is one that it lacks, or that broadcasts."""

    queries: int | None = None
    keys: int | None = None
    sequences: int | None = None  # of a ragged batch's caches
    leading: str = ""  # the names of its first axes, as `partitioned` takes them


@dataclasses.dataclass(frozen=True)
class Tiling:
    """Cuts `length` tokens into tiles of one size. So that nothing is padded, the last may overlap the one before."""

    length: int
    largest: int | None = None

    @property
    def count(self) -> int:
        return ceil_div(self.length, min(self.largest or _LARGEST_TILE, _LARGEST_TILE))

    @property
    def size(self) -> int:
        return ceil_div(self.length, self.count)

    def start(self, tile: jax.Array) -> jax.Array:
        return jnp.minimum(tile * self.size, self.length - self.size)

    def tokens(self, tile: jax.Array) -> jax.Array:
        """The tile's indices, with -1 for those that the tile before has."""
        tokens = self.start(tile) + jnp.arange(self.size, dtype=jnp.int32)
        return jnp.where(tokens >= tile * self.size, tokens, -1)


class TilePair(NamedTuple):
    """The `Tiling.tokens` of a pair of tiles, and the sequence for which the pair is visited."""

    queries: jax.Array
    keys: jax.Array
    sequence: jax.Array


@dataclasses.dataclass(frozen=True)
class Grid:
    """All pairs of tiles, and how a loop's operands and results lie over them.

    In a ragged batch the tiles of keys are numbered again for each sequence, so that a visit serves only one of them.
    """

    queries: Tiling
    keys: Tiling
    operand_axes: tuple[Axes, ...]  # one for each leaf
    result_axes: tuple[Axes, ...]
    sequences: int = 1
    range_axes: str | None = None  # the names of the tile ranges' first axes, or None if all rows have the same ranges
    mapped_axes: int = 0  # how many `vmap`s have added one

    def tile_shape(self, shape: tuple[int, ...], axes: Axes) -> tuple[int, ...]:
        sizes = {axes.queries: self.queries.size, axes.keys: self.keys.size, axes.sequences: 1}
        return tuple(sizes.get(axis, size) for axis, size in enumerate(shape, -len(shape)))


def _cut(array: jax.Array, axis: int | None, tiling: Tiling, tile: jax.Array) -> jax.Array:
    if axis is None or tiling.count == 1:
        return array
    # XLA's CPU back end may otherwise widen the whole array ahead of the loop.
    if array.dtype in (jnp.bfloat16, jnp.float8_e4m3fn):
        array, tile = lax.optimization_barrier((array, tile))
    return lax.dynamic_slice_in_dim(array, tiling.start(tile), tiling.size, axis % array.ndim)


def _pasted(array: jax.Array, part: jax.Array, axis: int | None, tiling: Tiling, tile: jax.Array) -> jax.Array:
    return part if axis is None else lax.dynamic_update_slice_in_dim(array, part, tiling.start(tile), axis % array.ndim)


def _corner(array: jax.Array, axes: Axes, grid: Grid, sequence: jax.Array, tile: jax.Array) -> list[jax.Array]:
    """Where a tile of one sequence's keys starts."""
    starts = {axes.keys: grid.keys.start(tile), axes.sequences: sequence}
    return [starts.get(axis, jnp.int32(0)) for axis in range(-array.ndim, 0)]


def _cut_keys(array: jax.Array, axes: Axes, grid: Grid, sequence: jax.Array, tile: jax.Array) -> jax.Array:
    if axes.sequences is None:
        return _cut(array, axes.keys, grid.keys, tile)
    array, tile = lax.optimization_barrier((array, tile))
    return lax.dynamic_slice(array, _corner(array, axes, grid, sequence, tile), grid.tile_shape(array.shape, axes))


def _with_keys(
    array: jax.Array, part: jax.Array, axes: Axes, grid: Grid, sequence: jax.Array, tile: jax.Array
) -> jax.Array:
    if axes.sequences is None:
        return _pasted(array, part, axes.keys, grid.keys, tile)
    return lax.dynamic_update_slice(array, part, _corner(array, axes, grid, sequence, tile))


def _widened(tile: jax.Array) -> jax.Array:
    return tile.astype(jnp.float32) if jnp.issubdtype(tile.dtype, jnp.floating) else tile


def fold_over_tiles(
    update: Callable[[TilePair, Arguments, Results], Results],
    grid: Grid,
    tile_ranges: jax.Array,
    operands: Arguments,
    results: Results,
) -> Results:
    """Replaces the results' tiles by `update(pair, operand_tiles, result_tiles)`, for each visible pair in turn.

    `tile_ranges` is [..., query tiles, 4], and a pair is visible if it lies in any range of its query tile. Arguments
    arrive in float32. This loop has no transpose.
    """
    operand_leaves, operand_tree = jax.tree.flatten(operands)
    result_leaves, result_tree = jax.tree.flatten(varying_like(results, operands))
    key_tiles = grid.sequences * grid.keys.count

    def visit_queries(query_tile: jax.Array, results: _Arrays) -> _Arrays:
        tile_range = KeyTileRange(*jnp.moveaxis(tile_ranges[..., query_tile, :], -1, 0))
        cut = functools.partial(_cut, tiling=grid.queries, tile=query_tile)
        strips = [cut(array, axes.queries) for array, axes in zip(operand_leaves, grid.operand_axes, strict=True)]

        def first_visible(tile: jax.Array | int) -> jax.Array:
            """From `tile` on, or the count of tiles if there is none."""
            candidates = jnp.maximum(tile_range.start, tile)
            return jnp.where(candidates < tile_range.stop, candidates, key_tiles).min()

        def visit_keys(carry: tuple[jax.Array, _Arrays]) -> tuple[jax.Array, _Arrays]:
            index, result_strips = carry
            sequence, key_tile = jnp.divmod(index, grid.keys.count)
            cut = functools.partial(_cut_keys, grid=grid, sequence=sequence, tile=key_tile)
            tiles = [_widened(cut(array, axes)) for array, axes in zip(strips, grid.operand_axes, strict=True)]
            old = [cut(array, axes) for array, axes in zip(result_strips, grid.result_axes, strict=True)]
            pair = TilePair(grid.queries.tokens(query_tile), grid.keys.tokens(key_tile), sequence)
            new = update(pair, jax.tree.unflatten(operand_tree, tiles), jax.tree.unflatten(result_tree, old))
            changes = zip(result_strips, jax.tree.leaves(new), grid.result_axes, strict=True)
            return first_visible(index + 1), [_with_keys(*change, grid, sequence, key_tile) for change in changes]

        old = [cut(array, axes.queries) for array, axes in zip(results, grid.result_axes, strict=True)]
        _, new = lax.while_loop(lambda carry: carry[0] < key_tiles, visit_keys, (first_visible(0), old))
        changes = zip(results, new, grid.result_axes, strict=True)
        return [_pasted(array, part, axes.queries, grid.queries, query_tile) for array, part, axes in changes]

    result_leaves = lax.fori_loop(jnp.int32(0), jnp.int32(grid.queries.count), visit_queries, result_leaves)
    return jax.tree.unflatten(result_tree, result_leaves)


_Term: TypeAlias = Callable[[TilePair, _Arrays, _Arrays], _Arrays]
_Symbolic: TypeAlias = Any  # an array, or what stands for one in a rule: an `ad.Zero`, an `ad.UndefinedPrimal` or None
_Shapes: TypeAlias = tuple[tuple[int, ...], ...]

_sum_p = Primitive("sum_over_tiles")
_sum_p.multiple_results = True


def sum_over_tiles(
    term: Callable[[TilePair, Arguments, _Arrays], _Arrays],
    grid: Grid,
    tile_ranges: jax.Array,
    operands: Arguments,
    shapes: _Shapes,
) -> _Arrays:
    """Adds each visible pair's `term(pair, operand_tiles, like)` to its part of float32 results of these shapes.

    `like` holds arrays with the shapes that the term must return, which depend on the device's shard.
    """
    leaves, tree = jax.tree.flatten(operands)

    def flat_term(pair: TilePair, tiles: _Arrays, like: _Arrays) -> _Arrays:
        return term(pair, jax.tree.unflatten(tree, tiles), like)

    return _sum_p.bind(tile_ranges, *leaves, term=flat_term, grid=grid, shapes=shapes)


def _zeros(shapes: _Shapes, like: object) -> _Arrays:
    return varying_like([jnp.zeros(shape, jnp.float32) for shape in shapes], like)


def _sum(tile_ranges: jax.Array, *operands: jax.Array, term: _Term, grid: Grid, shapes: _Shapes) -> _Arrays:
    def add(pair: TilePair, tiles: _Arrays, totals: _Arrays) -> _Arrays:
        return jax.tree.map(jnp.add, totals, term(pair, tiles, totals))

    def run(arrays: tuple[jax.Array, _Arrays, _Arrays]) -> _Arrays:
        return fold_over_tiles(add, grid, *arrays)

    arrays = tile_ranges, list(operands), _zeros(shapes, operands)
    if grid.range_axes is None:
        return run(arrays)
    of_operands, of_results = ([axes.leading for axes in side] for side in (grid.operand_axes, grid.result_axes))
    return partitioned(run, arrays, (grid.range_axes, of_operands, of_results), summed(of_results))


def _result_types(*types: AbstractValue, term: _Term, grid: Grid, shapes: _Shapes) -> list[AbstractValue]:
    return jax.make_jaxpr(lambda *like: _zeros(shapes, like))(*types).out_avals


def _as_function_of(
    moving: list[int], term: _Term, pair: TilePair, tiles: _Arrays, like: _Arrays
) -> Callable[[_Arrays], _Arrays]:
    """The term as a function of the operands at the indices `moving` alone."""

    def function(values: _Arrays) -> _Arrays:
        given = dict(zip(moving, values, strict=True))
        return term(pair, [given.get(index, tile) for index, tile in enumerate(tiles)], like)

    return function


def _jvp(
    primals: _Arrays, tangents: list[_Symbolic], *, term: _Term, grid: Grid, shapes: _Shapes
) -> tuple[_Arrays, _Arrays]:
    tile_ranges, *operands = primals
    _, *tangents = tangents
    moving = [index for index, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)]

    def tangent_term(pair: TilePair, both: tuple[_Arrays, _Arrays], like: _Arrays) -> _Arrays:
        tiles, tangent_tiles = both
        function = _as_function_of(moving, term, pair, tiles, like)
        _, result = jax.jvp(function, ([tiles[index] for index in moving],), (tangent_tiles,))
        return result

    axes = *grid.operand_axes, *(grid.operand_axes[index] for index in moving)
    both = operands, [tangents[index] for index in moving]
    return (
        sum_over_tiles(term, grid, tile_ranges, operands, shapes),
        sum_over_tiles(tangent_term, dataclasses.replace(grid, operand_axes=axes), tile_ranges, both, shapes),
    )


def _transpose(
    cotangents: list[_Symbolic],
    tile_ranges: jax.Array,
    *operands: _Symbolic,
    term: _Term,
    grid: Grid,
    shapes: _Shapes,
) -> list[jax.Array | None]:
    linear = {index: operand.aval for index, operand in enumerate(operands) if ad.is_undefined_primal(operand)}
    known = [None if index in linear else operand for index, operand in enumerate(operands)]
    linear_axes = tuple(grid.operand_axes[index] for index in linear)
    known_axes = tuple(axes for index, axes in enumerate(grid.operand_axes) if index not in linear)
    linear_shapes = tuple(aval.shape for aval in linear.values())

    def transposed_term(pair: TilePair, both: tuple[list[_Symbolic], _Arrays], like: _Arrays) -> _Arrays:
        tiles, cotangent_tiles = both
        zeros = _zeros(tuple(tile.shape for tile in like), cotangent_tiles)
        _, pull = jax.vjp(_as_function_of(list(linear), term, pair, tiles, cotangent_tiles), zeros)
        (result,) = pull(cotangent_tiles)
        return result

    transposed = dataclasses.replace(grid, operand_axes=known_axes + grid.result_axes, result_axes=linear_axes)
    both = known, [ad.instantiate_zeros(cotangent) for cotangent in cotangents]
    sums = sum_over_tiles(transposed_term, transposed, tile_ranges, both, linear_shapes)
    found = {index: total.astype(aval.dtype) for (index, aval), total in zip(linear.items(), sums, strict=True)}
    return [None, *(found.get(index) for index in range(len(operands)))]


def _vmap(
    arrays: _Arrays, mapped_axes: list[int | None], *, term: _Term, grid: Grid, shapes: _Shapes
) -> tuple[_Arrays, list[int]]:
    """One loop serves all examples. The mapped axis goes first, which leaves each `Axes` true."""
    pairs = list(zip(arrays, mapped_axes, strict=True))
    size = next(array.shape[axis] for array, axis in pairs if axis is not None)
    tile_ranges, *operands = (array if axis is None else jnp.moveaxis(array, axis, 0) for array, axis in pairs)
    range_axis, *in_axes = (None if axis is None else 0 for axis in mapped_axes)
    name = f"batch.{grid.mapped_axes}"

    def mapped(axes: Axes, axis: int | None = 0) -> Axes:
        return axes if axis is None else dataclasses.replace(axes, leading=f"{name} {axes.leading}")

    grid = dataclasses.replace(
        grid,
        mapped_axes=grid.mapped_axes + 1,
        operand_axes=tuple(map(mapped, grid.operand_axes, in_axes)),
        result_axes=tuple(map(mapped, grid.result_axes)),
        range_axes=grid.range_axes if range_axis is None or grid.range_axes is None else f"{name} {grid.range_axes}",
    )
    mapped_term = jax.vmap(term, (None, in_axes, 0))
    sums = sum_over_tiles(mapped_term, grid, tile_ranges, operands, tuple((size, *shape) for shape in shapes))
    return sums, [0] * len(sums)


_sum_p.def_impl(_sum)
_sum_p.def_abstract_eval(_result_types)
mlir.register_lowering(_sum_p, mlir.lower_fun(_sum, multiple_results=True))
ad.primitive_jvps[_sum_p] = _jvp
ad.primitive_transposes[_sum_p] = _transpose
batching.primitive_batchers[_sum_p] = _vmap
