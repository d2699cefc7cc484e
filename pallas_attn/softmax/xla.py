"""Softmax attention tile by tile, in plain JAX. Its time and memory follow what is visible, as the kernels' do.

The values come from an online softmax. Given each row's maximum, they are also plain sums over the tiles,

    P = exp(logits - row_max)      row_sum = sum(P)      weighted = P V      O = weighted / row_sum

and O does not depend on that maximum. So the derivatives are those of the sums, with row_max held constant.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero

from pallas_attn.core.arrays import Tree, chunked, keep, keep_or_nan, power_of_two, reciprocal
from pallas_attn.core.automatic import partitioned
from pallas_attn.core.matmul import Matmul, float32_matmul
from pallas_attn.gpu.refs import Ref
from pallas_attn.softmax import paging
from pallas_attn.softmax.algebra import LOWEST, Inputs, Logits, Options, Outputs, SoftmaxState, spread
from pallas_attn.softmax.mask import Layout, Mask, VisibleRange, count_keys
from pallas_attn.softmax.tile_loops import Axes, Grid, TilePair, Tiling, fold_over_tiles, sum_over_tiles
from pallas_attn.softmax.tiles import tile_ranges


class _Floats(NamedTuple):
    """The operands that have derivatives."""

    q: jax.Array  # [batch, heads, queries, K]
    k: Ref  # [batch, keys, key_heads, K] as a cache holds it, or a pool
    v: Ref
    bias: jax.Array | None


class _Constants(NamedTuple):
    visible: VisibleRange
    mask: jax.Array | None
    row_max: jax.Array  # [batch, heads, queries]: where it starts for the online softmax, and ends for the sums
    sequence_of_queries: jax.Array | None  # [1, queries], in a ragged batch


class _Settings(NamedTuple):
    logits: Logits
    dot: Matmul
    precise_dot: Matmul  # takes the place of `dot` if the call is differentiated
    queries: Tiling
    sequences: int  # 1 unless the batch is ragged
    rows_differ: bool  # whether the rows of the batch may see different tiles


_Arguments = tuple[_Floats, _Constants]
_Sums = tuple[jax.Array, SoftmaxState]  # P V, [batch, heads, queries, V], and the state
_Result = TypeVar("_Result")

_HEADS, _LOGITS = "batch heads", "#batch #heads"
_ROWS, _VECTOR = Axes(queries=-2, leading=_HEADS), Axes(queries=-1, leading=_HEADS)


def _grid(settings: _Settings, operands: _Arguments, keys: int, *result_axes: Axes) -> Grid:
    floats, constants = operands

    def like_keys(array: jax.Array) -> Axes:
        has_caches = settings.sequences > 1 and len(array) > 1
        return Axes(keys=1 - array.ndim, sequences=-array.ndim if has_caches else None, leading="batch time key_heads")

    def like_logits(array: jax.Array | None) -> list[Axes]:
        if array is None:
            return []
        queries, keys = (None if array.shape[axis] == 1 else axis for axis in (-2, -1))
        return [Axes(queries, keys, leading=_LOGITS)]

    visible = jax.tree.leaves(constants.visible.map(lambda _: Axes(queries=-1, leading="batch"), like_keys))
    axes = (
        _ROWS,
        *(like_keys(array) for array in (floats.k, floats.v) if array is not None),
        *like_logits(floats.bias),
        *visible,
        *like_logits(constants.mask),
        *(_VECTOR for vector in (constants.row_max, constants.sequence_of_queries) if vector is not None),
    )
    return Grid(
        settings.queries, Tiling(keys), axes, result_axes, settings.sequences, "batch" if settings.rows_differ else None
    )


def _from_pools(floats: _Floats, pools: _Floats, table: jax.Array, keys: jax.Array | None = None) -> _Floats:
    """`floats` with these keys of each row and their values, in float32."""
    k, v, keys = lax.optimization_barrier((pools.k, pools.v, keys))  # see `tile_loops._cut`
    k, v = (paging.gather(pool, table, keys).astype(jnp.float32) for pool in (k, v))
    return floats._replace(k=k, v=v)


def _each_head(
    step: Callable[[jax.Array, jax.Array, Tree], _Result],
    logits: Logits,
    dot: Matmul,
    pair: TilePair,
    tiles: _Arguments,
    of_rows: Tree,
    unchanged: _Result,
) -> _Result:
    """Maps `step(scores, v, of_rows)` over the batch and the heads of a pair of tiles. Hidden scores are -inf.

    In a ragged batch, the other sequences' queries get `unchanged`, and nothing of theirs enters the step.
    """
    (q, k, v, bias), constants = tiles
    batch, heads, rows, _ = q.shape
    _, columns, key_heads, _ = k.shape
    visible = constants.visible.map(lambda vector: vector[:, :, None], lambda vector: vector[:, None])
    seen = visible.contains(pair.keys[None, None]) & (pair.queries >= 0)[None, :, None]
    is_own = None
    if constants.sequence_of_queries is not None:
        is_own = constants.sequence_of_queries[:, None] == pair.sequence
        seen &= is_own.mT
        of_rows = jax.tree.map(lambda array: keep(is_own, array), of_rows)
    # Padding and what lies past a length may hold NaN, which a weight of 0 would spread.
    q = jnp.where(seen.any(2)[:, None, :, None], q, 0.0)
    k, v = (keep(seen.any(1), array) for array in (k, v))
    seen = seen[:, None] if constants.mask is None else seen[:, None] & constants.mask
    seen, bias = jax.tree.map(lambda array: jnp.broadcast_to(array, (batch, heads, rows, columns)), (seen, bias))

    def of_head(k: jax.Array, v: jax.Array, own: tuple[jax.Array, jax.Array, jax.Array | None, Tree]) -> _Result:
        q, seen, bias, of_rows = own
        # S = Q K^T
        scores, _ = logits.scores(dot(q, k.T), bias)
        return step(keep(seen, scores, -jnp.inf), v, of_rows)

    def grouped(array: jax.Array) -> jax.Array:
        return array.reshape(batch, key_heads, heads // key_heads, *array.shape[2:])

    mapped = jax.vmap(jax.vmap(jax.vmap(of_head, (None, None, 0)), (1, 1, 0)))
    results = mapped(k, v, jax.tree.map(grouped, (q, seen, bias, of_rows)))
    return jax.tree.map(lambda new, old: keep(is_own, lax.collapse(new, 1, 3), old), results, unchanged)


def _fold(
    settings: _Settings, ranges: jax.Array, table: jax.Array | None, floats: _Floats, constants: _Constants
) -> _Sums:
    logits, dot = settings.logits, settings.dot

    def step(scores: jax.Array, v: jax.Array, sums: _Sums) -> _Sums:
        weighted, state = sums
        weights, rescale, state = logits.online_softmax(scores, state)
        # O = O * rescale + P V
        return weighted * spread(rescale, weighted) + dot(weights, v), state

    def update(pair: TilePair, tiles: _Arguments, sums: _Sums) -> _Sums:
        float_tiles, constant_tiles = tiles
        if table is not None:
            rows = table if settings.sequences == 1 else table[pair.sequence][None]
            float_tiles = _from_pools(float_tiles, floats, rows, pair.keys)
        return _each_head(step, logits, dot, pair, (float_tiles, constant_tiles), sums, unchanged=sums)

    row_max = constants.row_max
    start = jnp.zeros((*row_max.shape, floats.v.shape[3]), jnp.float32), SoftmaxState(row_max, jnp.zeros_like(row_max))
    # The loop cuts no tiles from a pool: `update` gathers them.
    operands = floats if table is None else floats._replace(k=None, v=None), constants
    grid = _grid(settings, operands, count_keys(floats.k, table), _ROWS, _VECTOR, _VECTOR)
    return fold_over_tiles(update, grid, ranges, operands, start)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _online_softmax(
    settings: _Settings, ranges: jax.Array, table: jax.Array | None, floats: _Floats, constants: _Constants
) -> _Sums:
    """Where the rows differ, each device runs its own loops, as `tile_loops.py` explains."""
    arrays = ranges, table, floats, constants
    if not settings.rows_differ:
        return _fold(settings, *arrays)
    keys = "batch time key_heads" if table is None else "pages time groups"
    of_floats, of_constants = (
        _Floats._make([_HEADS, keys, keys, _LOGITS]),
        _Constants._make(["batch", _LOGITS, _HEADS, ""]),
    )
    return partitioned(
        lambda arrays: _fold(settings, *arrays), arrays, ("batch", "batch", of_floats, of_constants), _HEADS
    )


@functools.partial(_online_softmax.defjvp, symbolic_zeros=True)
def _online_softmax_jvp(
    settings: _Settings,
    primals: tuple[jax.Array, jax.Array | None, _Floats, _Constants],
    tangents: tuple[object, object, _Floats, object],
) -> tuple[_Sums, _Sums]:
    ranges, table, floats, constants = primals
    _, _, float_tangents, _ = tangents
    logits, dot = settings.logits, settings.precise_dot
    weighted, state = _online_softmax(settings._replace(dot=dot), ranges, table, floats, constants)
    constants = constants._replace(row_max=lax.stop_gradient(state.row_max))

    def step(scores: jax.Array, v: jax.Array, row_max: jax.Array) -> list[jax.Array]:
        # Computed again, a huge score may round to just above the row's maximum.
        weights = logits.weights(scores, jnp.maximum(spread(row_max, scores), lax.stop_gradient(scores)))
        # P V
        return [dot(weights, v), weights.sum(1)]

    def term(pair: TilePair, tiles: _Arguments, like: list[jax.Array]) -> list[jax.Array]:
        _, constant_tiles = tiles
        return _each_head(step, logits, dot, pair, tiles, constant_tiles.row_max, unchanged=[jnp.float32(0)] * 2)

    def sums(moving: dict[str, jax.Array]) -> list[jax.Array]:
        current = floats._replace(**moving)
        if table is not None:  # only derivatives copy the rows out, in float32 so that shared pages sum in it
            current = _from_pools(current, jax.tree.map(lambda array: array.astype(jnp.float32), current), table)
        operands = current, constants
        shapes = weighted.shape, state.row_sum.shape
        return sum_over_tiles(
            term, _grid(settings, operands, current.k.shape[1], _ROWS, _VECTOR), ranges, operands, shapes
        )

    moving = {name: x for name, x in float_tangents._asdict().items() if not isinstance(x, SymbolicZero | None)}
    _, (d_weighted, d_row_sum) = jax.jvp(sums, ({name: getattr(floats, name) for name in moving},), (moving,))
    return (weighted, state), (d_weighted, SoftmaxState(jnp.zeros_like(state.row_max), d_row_sum))


def _key_tiles(mask: Mask, visible: VisibleRange, queries: Tiling) -> jax.Array:
    """The `tile_ranges` of the loops. In a ragged batch each query brings a range among its own sequence's tiles."""
    keys = Tiling(mask.keys)
    if not mask.is_ragged:
        return tile_ranges(visible, queries.size, keys.size, mask.extent)
    of_queries = tile_ranges(VisibleRange(visible.start, visible.stop, None, None), 1, keys.size)
    of_queries += mask.sequence_of_queries[..., None] * keys.count
    return chunked(of_queries[0], queries.size).swapaxes(0, 1)


def run(inputs: Inputs, layout: Layout, options: Options) -> Outputs:
    q, k, v, bias, sinks = inputs
    batch, queries, heads, _ = q.shape
    logits = options.logits
    mask = Mask.between(q, k, options.band, layout)
    visible = mask.from_queries()
    sequences = len(mask.query_spans.stop) if mask.is_ragged else 1
    by_row = layout.kv_lengths, layout.segment_ids, layout.key_range
    rows_differ = not mask.is_ragged and any(array is not None for array in by_row)
    settings = _Settings(
        logits,
        float32_matmul(options.backend, q.dtype),
        # Derivatives need float32's precision in 16 bits too, as a mean in k or v must cancel (see `pivot.py`).
        float32_matmul(options.backend, jnp.float32),
        # A tile of queries is visited once for each of its sequences, so it should hold only a few.
        Tiling(queries, largest=power_of_two(2 * queries // sequences) if mask.is_ragged else None),
        sequences,
        rows_differ,
    )
    lowest = jnp.full((batch, heads, queries), LOWEST, jnp.float32)
    weighted, of_keys = _online_softmax(
        settings,
        _key_tiles(mask, visible if rows_differ else jax.tree.map(lambda row: row[:1], visible), settings.queries),
        layout.page_table,
        _Floats(q.swapaxes(1, 2), k, v, bias),
        _Constants(visible, layout.mask, lowest, mask.sequence_of_queries if mask.is_ragged else None),
    )
    if (is_valid := mask.valid_queries) is not None:
        of_keys = of_keys._replace(row_sum=keep_or_nan(is_valid[:, None], of_keys.row_sum))
    of_keys = of_keys._replace(row_max=lax.stop_gradient(of_keys.row_max))
    state, rescale = logits.merged(of_keys, jax.tree.map(jnp.atleast_3d, logits.initial_state(sinks, None, q)))
    out = (weighted * (rescale * reciprocal(state.row_sum))[..., None]).astype(q.dtype)
    max_logits = logits.max_logit(of_keys).swapaxes(1, 2) if options.returns_max_logit else None
    return Outputs(keep(mask.real_queries, out.swapaxes(1, 2)), logits.lse(state).swapaxes(1, 2), max_logits)
