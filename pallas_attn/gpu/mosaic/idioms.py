"""Idioms of Mosaic GPU: tiles in registers, buffers in shared memory, and wgmma."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_attn.core.arrays import Tree
from pallas_attn.gpu import refs
from pallas_attn.gpu.refs import Index, Ref

Result = TypeVar("Result")

WIDTH = 64  # the rows of a wgmma, and the 16-bit columns of one swizzle
TILE = plgpu.Layout.WGMMA
PER_ROW, PER_COLUMN = TILE.reduce(1), TILE.reduce(0)
RefUnion = getattr(pl, "RefUnion", None) or plgpu.RefUnion  # jax 0.12 moved it


def block(index: Index, size: int = WIDTH) -> pl.Slice:
    return refs.block(index, size)


def tiles(shape: tuple[int, ...], dtype: DTypeLike, columns: int = WIDTH) -> Ref:
    """Shared memory in the form that wgmma reads, which can be sliced at multiples of `columns`."""
    transforms = plgpu.TilingTransform((8, columns)), plgpu.SwizzleTransform(2 * columns)  # type: ignore[abstract]
    return plgpu.SMEM(shape, dtype, transforms=transforms)


def vectors(*shape: int) -> Ref:
    """Shared memory for float32 vectors of one value a token."""
    return plgpu.SMEM((*shape, WIDTH), jnp.float32)


def transposed(ref: Ref) -> Ref:
    return ref.transpose((1, 0))


def indices(columns: int = WIDTH) -> tuple[jax.Array, jax.Array]:
    """The row and the column of each entry of a tile."""
    row, column = (plgpu.broadcasted_iota(jnp.int32, (WIDTH, columns), axis, layout=TILE) for axis in range(2))
    return row, column


def triangle(compare: Callable[[jax.Array, int], jax.Array]) -> jax.Array:
    """`compare(row, column)` over a tile, for a comparison such as `operator.ge`.

    Each use is rebuilt from four registers. LLVM would hoist a plain comparison's 32 results out of every loop.
    """
    row, column = indices(8)
    offset = lax.optimization_barrier(row) - column
    return jnp.concatenate([compare(offset, start) for start in range(0, WIDTH, 8)], 1)


def diagonal(tile: jax.Array) -> jax.Array:
    """Each warp first selects the 16 columns that hold its entries, and each row 8 of those.

    The second choice is known when compiling, so only half of the first is ever computed.
    """
    warp = fresh_warps(16)
    square = tile[:, :16]
    for index in range(1, WIDTH // 16):
        square = jnp.where(warp == index, tile[:, 16 * index : 16 * (index + 1)], square)
    row, column = indices(8)
    strip = jnp.where(row & 8 == 0, square[:, :8], square[:, 8:])
    return jnp.where(lax.optimization_barrier(row) & 7 == column, strip, 0.0).sum(1)


def fresh_columns(columns: int) -> jax.Array:
    """Each entry's column, rebuilt at each use as in `triangle`."""
    column = lax.optimization_barrier(indices(8)[1])
    return jnp.concatenate([column + start for start in range(0, columns, 8)], 1)


def fresh_warps(columns: int) -> jax.Array:
    """The warp that holds each entry, which is its row // 16, rebuilt at each use as in `triangle`."""
    return jnp.concatenate([lax.optimization_barrier(indices(8)[0] >> 4)] * (columns // 8), 1)


def ones_where(mask: jax.Array, dtype: DTypeLike) -> jax.Array:
    """A mask as zeros and ones. Multiplying packed 16-bit pairs is four times as fast as selecting."""
    return jnp.where(mask, 1.0, 0.0).astype(dtype)


def is_ref(node: object) -> bool:
    """A view of a ref is a pytree itself, and a record of refs may have an `at` too."""
    return hasattr(node, "at") and not isinstance(node, tuple)


def select_buffers(buffers: Tree, index: Index) -> Tree:
    """Indexes each ref of a pytree. The index is hidden from LLVM, which would otherwise hoist all of a fixed
    buffer's wgmma descriptors out of the loop and spill them."""
    index = lax.optimization_barrier(jnp.int32(index))
    return jax.tree.map(lambda ref: ref.at[index], buffers, is_leaf=is_ref)


def zeros(columns: int) -> jax.Array:
    return plgpu.layout_cast(jnp.zeros((WIDTH, columns), jnp.float32), TILE)


def load_tile(ref: Ref) -> jax.Array:
    return plgpu.load(ref, layout=TILE).astype(jnp.float32)


def load_vector(ref: Ref) -> jax.Array:
    """One value for each row of a tile."""
    return plgpu.load(ref, layout=PER_ROW, optimized=False)


def store_plain(ref: Ref, value: jax.Array) -> None:
    """A store to memory that is not swizzled, for which the compiler has no conflict-free plan."""
    if hasattr(plgpu, "store"):  # since jax 0.12
        plgpu.store(ref, value, optimized=False)
    else:
        ref[...] = value


def spread(vector: jax.Array, columns: int = WIDTH) -> jax.Array:
    """A tile that holds each row's value all along the row."""
    return plgpu.layout_cast(lax.broadcast_in_dim(vector, (WIDTH, columns), [0]), TILE)


def per_row(ref: Ref, columns: int = WIDTH) -> jax.Array:
    return spread(load_vector(ref), columns)


def per_column(ref: Ref) -> jax.Array:
    vector = plgpu.load(ref, layout=PER_COLUMN, optimized=False)
    return plgpu.layout_cast(lax.broadcast_in_dim(vector, (WIDTH, ref.shape[0]), [1]), TILE)


def keep_rows(real: Ref, buffer: Ref) -> None:
    """Clears the rows where `real` is 0, which may hold NaN: wgmma would spread it even at a weight of 0."""
    # A bit mask clears two entries with one instruction, where a select would unpack them.
    mask = lax.optimization_barrier(jnp.where(per_row(real, 8) > 0, -1, 0).astype(jnp.int16))
    for part in range(buffer.shape[1] // WIDTH):
        view = buffer.at[:, block(part)]
        bits = lax.bitcast_convert_type(plgpu.load(view, layout=TILE), jnp.int16)
        view[...] = lax.bitcast_convert_type(bits & jnp.concatenate([mask] * (WIDTH // 8), 1), buffer.dtype)


def narrow(tile: jax.Array, dtype: DTypeLike) -> jax.Array:
    """Rounds a selected tile in pairs. Without the barrier LLVM rounds first, one element at a time."""
    return lax.optimization_barrier(tile).astype(dtype)


def two_parts(tile: jax.Array, dtype: DTypeLike) -> list[jax.Array]:
    """A tile's rounding, and the rounding of what that took off. The barrier keeps the interpreter's XLA from
    cancelling the two casts."""
    rounded = lax.optimization_barrier(tile.astype(dtype))
    return [rounded, (tile - rounded.astype(jnp.float32)).astype(dtype)]


def with_accumulators(body: Callable[..., Result], *columns: int) -> Result:
    """Calls `body` with zeroed accumulators of these widths."""
    return pl.run_scoped(body, *(plgpu.ACC((WIDTH, width), jnp.float32) for width in columns))


def updating(body: Callable[..., None], *initial: jax.Array) -> tuple[jax.Array, ...]:
    """Calls `body` with accumulators that start from `initial`, and returns them once its wgmmas are done."""
    return pl.run_state(lambda accumulators: body(*accumulators))(tuple(map(plgpu.ACC.init, initial)))


def finished(accumulator: Ref, pending: int = 0) -> jax.Array:
    """An accumulator's value, once all but the last `pending` wgmmas are done."""
    return plgpu.wgmma_accumulator_load(accumulator, wait_n=pending)


def product_beside(left: jax.Array | Ref, right: Ref, meanwhile: Callable[[], Result]) -> tuple[jax.Array, Result]:
    """A product, and the result of other work that is done while it runs."""

    def body(accumulator: Ref) -> tuple[jax.Array, Result]:
        plgpu.wgmma(accumulator, left, right)
        other = meanwhile()
        return finished(accumulator), other

    return with_accumulators(body, right.shape[1])


def product(left: jax.Array | Ref, right: Ref) -> jax.Array:
    return product_beside(left, right, lambda: None)[0]


def add_products(total: jax.Array, *pairs: tuple[jax.Array | Ref, Ref]) -> jax.Array:
    def body(accumulator: Ref) -> None:
        for left, right in pairs:
            plgpu.wgmma(accumulator, left, right)

    return updating(body, total)[0]
