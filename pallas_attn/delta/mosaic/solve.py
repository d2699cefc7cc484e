"""The UT transform on Hopper: for every chunk in parallel, the triangular matrix T and each token's scales.

In the notation of `delta/algebra.py` (Yang, Kautz and Hatamizadeh, "Gated Delta Networks", arXiv:2412.06464):

    G = cumsum(g)        D[i, j] = exp(G_i - G_j)        T = D * (I + strict(K K^T) beta)^-1

The scan then finds a chunk's new values as V_new = T (V - decay_from_start * K S). Without gates, the W and U of the
paper's WY representation are beta * T K and beta * T V. No kernel forms them, because T is smaller than either.

A chunk is a chain of nine small products that each need the one before. So a block runs up to four identical
warpgroups, each on chunks and buffers of its own, and one's arithmetic hides another's waits. The blocks are
persistent, and come close to the speed of memory. Where the heads fill the GPU, `solving_scan.py` runs these steps.

    warpgroup   work                                        barrier     completes when
    0 to 3      loads, solves and stores its own chunks     loaded      TMA has delivered k (and q, and the chunk mask)

One step of a warpgroup:

    1. Start loading the next chunk's gates into registers.
    2. Wait for `loaded`. Run K K^T, and with l2norm Q Q^T, whose diagonals are the rows' squared norms.
    3. Sum the gates, write the `Scale` vectors to shared memory, and start loading the next chunk's q and k by TMA.
    4. Invert the triangle in float16, with `chunked.mosaic.inverse`.
    5. Multiply by D, round to the inputs' dtype, and store T and the scales by TMA.
"""

import enum
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_attn.chunked.decay import FLOOR
from pallas_attn.chunked.mosaic import inverse
from pallas_attn.chunked.mosaic.decay import ChunkMask, Decay, summed_log2, visible, zero_padding
from pallas_attn.chunked.mosaic.pipeline import Copy, Worker, for_buffers
from pallas_attn.chunked.mosaic.schedule import Gates, Schedule
from pallas_attn.chunked.packing import CHUNK
from pallas_attn.chunked.ut_transform import L2NORM_EPSILON, dithered
from pallas_attn.core.arrays import ceil_div, round_up
from pallas_attn.delta.algebra import Options
from pallas_attn.gpu.mosaic import idioms, tma
from pallas_attn.gpu.mosaic.idioms import WIDTH, block, load_vector, per_column, per_row, transposed
from pallas_attn.gpu.mosaic.launch import fits, launch
from pallas_attn.gpu.refs import Ref

MOST_WARPGROUPS = 4  # of 128 registers

# T is lower triangular, and the scans that read it are bound by memory bandwidth. So its zero quadrant is not stored:
#
#     T = [T00   0 ]      is stored as the stack [T11; T00; T10]
#         [T10  T11]
QUADRANT = CHUNK // 2
INVERSE_SHAPE = 3 * QUADRANT, QUADRANT


class Scale(enum.IntEnum):
    """The vectors of one value a token that this kernel writes for the others, for each chunk and head.

    l2norm multiplies each row of q and k by a number. These vectors include it, so no kernel rewrites q or k.
    """

    LOG2_DECAY = 0  # G, in base 2
    BETA = 1
    READ_QUERY = 2  # scale * decay_from_start * QUERY_NORM
    READ_KEY = 3  # decay_from_start * KEY_NORM
    WRITE = 4  # decay_to_end * beta * KEY_NORM
    DECAY_CHUNK = 5  # the same for every token
    # 1 / |q| and 1 / |k|. Without l2norm they are 1, and are not stored.
    QUERY_NORM = 6
    KEY_NORM = 7


def _count_scales(l2norm: bool) -> int:
    return len(Scale) if l2norm else Scale.QUERY_NORM.value


class Tokens(NamedTuple):
    """The kernel's inputs: whole arrays in global memory, or one chunk of them in shared memory."""

    q: Ref  # None without l2norm
    k: Ref
    g: Ref  # [batch, time, heads], not yet floored. At padding it may be anything, and so may beta.
    beta: Ref
    packing: Ref  # `chunked.mosaic.decay.packing_of`


class Solved(NamedTuple):
    """The kernel's results."""

    inverse: Ref  # T: [batch, heads, chunks, *INVERSE_SHAPE]
    scales: Ref  # [batch, heads, chunks, Scale, CHUNK]
    log_decay_chunk: Ref  # [batch, heads, chunks]: the log of `Scale.DECAY_CHUNK`, which only a split needs


class _Buffers(NamedTuple):
    """Shared memory and barriers. The first axis of each is the warpgroup."""

    tokens: Tokens
    scales: Ref
    inverse: Ref  # T, on its way out
    inverting: Ref
    loaded: Ref


def _inverse_norm(squares: jax.Array, packing: Ref) -> jax.Array:
    """l2norm's factor for each row. It is 0 at padding, where the row may hold NaN."""
    norm = lax.rsqrt(squares + L2NORM_EPSILON)
    return norm if packing is None else jnp.where(load_vector(packing.at[ChunkMask.REAL]) > 0, norm, 0.0)


def start_scales(g: Ref, beta: Ref, scales: Ref) -> None:
    """Writes the two `Scale` vectors from which `lower_triangle` computes the rest."""
    idioms.store_plain(scales.at[Scale.LOG2_DECAY], summed_log2(g))
    idioms.store_plain(scales.at[Scale.BETA], load_vector(beta))


def _finish_scales(
    scale: float, packing: Ref, scales: Ref, gram: jax.Array, query_squares: jax.Array | None
) -> jax.Array:
    """Writes the other `Scale` vectors, and returns decay_chunk. `gram` is K K^T."""

    def put(which: Scale, vector: jax.Array) -> None:
        idioms.store_plain(scales.at[which], vector)

    query_norm = key_norm = ones = plgpu.layout_cast(jnp.ones(CHUNK, jnp.float32), idioms.PER_ROW)
    if query_squares is not None:
        query_norm = _inverse_norm(query_squares, packing)
        key_norm = _inverse_norm(idioms.diagonal(gram), packing)
        put(Scale.QUERY_NORM, query_norm)
        put(Scale.KEY_NORM, key_norm)
    plgpu.commit_smem()
    decay = Decay(scales.at[Scale.LOG2_DECAY], packing)
    put(Scale.READ_QUERY, scale * decay.decay_from_start() * query_norm)
    put(Scale.READ_KEY, decay.decay_from_start() * key_norm)
    put(Scale.WRITE, decay.decay_to_end() * load_vector(scales.at[Scale.BETA]) * key_norm)
    decay_chunk = decay.decay_chunk()
    put(Scale.DECAY_CHUNK, decay_chunk * ones)
    return decay_chunk


def _nothing() -> None:
    pass


def lower_triangle(
    options: Options,
    q: Ref,
    k: Ref,
    packing: Ref,
    scales: Ref,
    meanwhile: Callable[[], None] = _nothing,
    after_reading: Callable[[], None] = _nothing,
) -> tuple[jax.Array, jax.Array]:
    """Finishes the scales, and returns -strict(K K^T) beta and decay_chunk. The padding of k must be zeros.

    `meanwhile` runs beside the first product, and is the last chance to call `start_scales`. `after_reading` may
    overwrite q and k.
    """
    query_squares = None
    if options.l2norm:  # The two products run in turn, as their results would not fit 128 registers together.
        # Q Q^T, for its diagonal
        query_gram, _ = idioms.product_beside(q, transposed(q), meanwhile)
        query_squares = lax.optimization_barrier(idioms.diagonal(query_gram))
    # K K^T
    gram, _ = idioms.product_beside(k, transposed(k), _nothing if options.l2norm else meanwhile)
    decay_chunk = _finish_scales(options.scale, packing, scales, gram, query_squares)
    after_reading()
    weight = -per_column(scales.at[Scale.BETA])
    if options.l2norm:
        gram = gram * per_row(scales.at[Scale.KEY_NORM])
        weight = weight * per_column(scales.at[Scale.KEY_NORM])
    return jnp.where(visible(packing, strictly=True), gram * weight, 0.0), decay_chunk


def _decayed_inverse(lower: jax.Array, log2_decay: Ref, dtype: DTypeLike) -> jax.Array:
    """T = I + D * lower, where `lower` is the inverse without its diagonal.

    `lower` is already 0 at masked pairs. D needs no mask there, only a cap that keeps it finite.
    """
    decay = jnp.exp2(jnp.minimum(per_row(log2_decay) - per_column(log2_decay), 127.0))
    row, _ = idioms.indices()
    below = dithered(lower * decay, row, dtype).astype(dtype)
    # The identity is built from one 16-bit 16 x 16 block, so that it takes few registers between chunks.
    (row, column), warp = idioms.indices(16), idioms.fresh_warps(16)
    ones = idioms.ones_where(row & 15 == column, dtype)
    return below + jnp.concatenate([ones * idioms.ones_where(warp == n, dtype) for n in range(4)], 1)


def inverse_buffers(count: int, dtype: DTypeLike) -> Ref:
    """Shared memory for `stage_inverse`."""
    return idioms.tiles((count, 2 * CHUNK, QUADRANT), dtype, columns=QUADRANT)


def stage_inverse(lower: jax.Array, scales: Ref, buffer: Ref) -> None:
    """Writes T to shared memory as [0; T11; T00; T10], since a warpgroup can only store all 64 rows of a tile."""
    tile = _decayed_inverse(lower, scales.at[Scale.LOG2_DECAY], buffer.dtype)
    buffer[block(0)] = tile[:, QUADRANT:]
    buffer[block(1)] = tile[:, :QUADRANT]
    plgpu.commit_smem()


def without_zeros(buffer: Ref) -> Ref:
    """The part of a buffer that has `INVERSE_SHAPE`."""
    rows, _ = INVERSE_SHAPE
    return buffer.at[pl.ds(buffer.shape[0] - rows, rows)]


def store_gates(gates: Gates, g_buffer: Ref, beta_buffer: Ref) -> None:
    g, beta = gates.without_padding()
    # Every term of dg has the factor exp(g), so a gate below the floor gets its gradient of 0 with no mask.
    idioms.store_plain(g_buffer, jnp.where(g < FLOOR, FLOOR, g))
    assert beta is not None
    idioms.store_plain(beta_buffer, beta)


def _kernel(
    options: Options, blocks: int, inputs: tuple[Tokens, Schedule | None], results: Solved, all_buffers: _Buffers
) -> None:
    arrays, schedule = inputs
    batch, heads, chunks = results.log_decay_chunk.shape
    warpgroups = all_buffers.scales.shape[0]
    warpgroup = lax.axis_index("warpgroup")
    worker = Worker(batch, heads, chunks, blocks, warpgroups, schedule)

    def load_tokens(step: jax.Array, buffers: _Buffers) -> None:
        @pl.when(step < worker.steps)
        def _() -> None:
            chunk, head = worker.place_of(step)
            key_head = lax.div(head, heads // arrays.k.shape[2])
            if options.l2norm:
                chunk.tile(arrays.q, key_head).load(buffers.tokens.q, buffers.loaded)
            chunk.tile(arrays.k, key_head).load(buffers.tokens.k, buffers.loaded)

    def load_packing(step: jax.Array, buffers: _Buffers) -> None:
        if arrays.packing is not None:
            chunk, _ = worker.place_of(step)
            copy = Copy(arrays.packing.at[chunk.row, chunk.number], buffers.tokens.packing)
            pl.when(step < worker.steps)(lambda: copy.load(buffers.loaded))

    def load_gates(step: jax.Array) -> Gates:
        return Gates.load(*worker.place_of(step), arrays.g, arrays.beta, arrays.packing, options.backend)

    first = idioms.select_buffers(all_buffers, warpgroup)
    load_tokens(jnp.int32(0), first)
    load_packing(jnp.int32(0), first)
    store_gates(load_gates(jnp.int32(0)), first.tokens.g, first.tokens.beta)
    plgpu.commit_smem()

    @pl.loop(0, worker.steps)
    def _(step: jax.Array) -> None:
        buffers = idioms.select_buffers(all_buffers, warpgroup)
        (row, chunk, *_), head = worker.place_of(step)
        next_gates = load_gates(step + 1)
        plgpu.barrier_wait(buffers.loaded)
        tokens = tma.tiled(buffers.tokens)
        if tokens.packing is not None:
            zero_padding(tokens.packing, tokens.k)

        def sum_gates() -> None:
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)  # TMA has read the previous chunk's results
            start_scales(tokens.g, tokens.beta, buffers.scales)

        load_next = functools.partial(load_tokens, step + 1, buffers)
        lower, decay_chunk = lower_triangle(
            options, tokens.q, tokens.k, tokens.packing, buffers.scales, sum_gates, load_next
        )
        results.log_decay_chunk[row, head, chunk] = jnp.log(decay_chunk)
        lower = inverse.invert_unit_lower(
            lower, buffers.inverting, options.backend, lambda: load_packing(step + 1, buffers)
        )
        store_gates(next_gates, tokens.g, tokens.beta)
        stage_inverse(lower, buffers.scales, buffers.inverse)
        plgpu.copy_smem_to_gmem(without_zeros(buffers.inverse), results.inverse.at[row, head, chunk])
        plgpu.copy_smem_to_gmem(buffers.scales, results.scales.at[row, head, chunk])

    plgpu.wait_smem_to_gmem(0)


def _buffers(arrays: Tokens, warpgroups: int) -> _Buffers:
    key_dim = round_up(arrays.k.shape[3], WIDTH)
    tokens = tma.buffer_for(arrays.k, warpgroups, CHUNK, key_dim)
    gate = idioms.vectors(warpgroups)
    packing = None if arrays.packing is None else idioms.vectors(warpgroups, len(ChunkMask))
    copies = sum(tma.arrivals(x, CHUNK, key_dim) for x in (arrays.q, arrays.k)) + (packing is not None)
    return _Buffers(
        Tokens(None if arrays.q is None else tokens, tokens, gate, gate, packing),
        scales=idioms.vectors(warpgroups, _count_scales(l2norm=arrays.q is not None)),
        inverse=inverse_buffers(warpgroups, arrays.k.dtype),
        inverting=inverse.buffers_for(warpgroups),
        loaded=plgpu.Barrier(num_arrivals=copies, num_barriers=warpgroups),
    )


def results_for(arrays: Tokens, schedule: Schedule | None, options: Options) -> Solved:
    """The shapes of the results."""
    batch, time, heads = arrays.g.shape
    chunks = ceil_div(time, CHUNK) if schedule is None else schedule.chunks
    return Solved(
        jax.ShapeDtypeStruct((batch, heads, chunks, *INVERSE_SHAPE), arrays.k.dtype),
        jax.ShapeDtypeStruct((batch, heads, chunks, _count_scales(options.l2norm), CHUNK), jnp.float32),
        jax.ShapeDtypeStruct((batch, heads, chunks), jnp.float32),
    )


def solve(arrays: Tokens, schedule: Schedule | None, options: Options) -> Solved:
    """Launches the kernel, with as many warpgroups in a block as there are chunks for and shared memory holds."""
    results = results_for(arrays, schedule, options)
    arrays = arrays._replace(q=arrays.q if options.l2norm else None)
    q, k = for_buffers((arrays.q, arrays.k), schedule, options.backend)
    buffers_for = functools.partial(_buffers, arrays._replace(q=q, k=k))
    items = results.log_decay_chunk.size
    cores = options.backend.device.cores
    most = min(MOST_WARPGROUPS, ceil_div(items, cores))
    warpgroups = next(count for count in range(most, 0, -1) if fits(buffers_for(count)))
    blocks = min(cores, ceil_div(items, warpgroups))
    kernel = functools.partial(_kernel, options, blocks)
    buffers = buffers_for(warpgroups)
    return launch(kernel, "delta_solve", (arrays, schedule), results, buffers, blocks, warpgroups, options.backend)
