"""The solve: all that a chunk needs apart from its values and the state, for all chunks in parallel.

This is the UT transform of Kimi Delta Attention (Kimi Team, "Kimi Linear: An Expressive, Efficient Attention
Architecture", arXiv:2510.26692). `kda/algebra.py` derives the formulas. The decay between two tokens differs from
channel to channel, so it has to go into q and k before their product. `kda/levels.py` explains how the pairs of tokens
are taken in six levels, and how a 0/1 matrix, the level's span, sums the gates of each token's factor F:

    F = exp(span g)        Y = F * K        X = F * (Q where the token reads at this level, else K)
    Z = diag(Q K^T) + sum over the levels of meets * (Y X^T)

Z holds the decayed k_i . k_j below its diagonal, and the decayed q_j . k_i on and above it. The results are:

    T   = (I + strict(Z) beta)^-1                         q_read  = scale * decay_from_start * Q
    P^T = scale * beta * (Z on and above the diagonal)    k_read  = -decay_from_start * K
    decay_chunk = exp(the sum of the chunk's gates)       k_write = beta * decay_to_end * K

GLA has no beta, no T and no k_read. Tiles have tokens in rows. The levels multiply q and k in float16, with every row
scaled to the same length. That leaves room for inputs of any size, and float16 rounds eight times finer than bfloat16,
which the inverse needs when keys are alike. It relies on F being at most 1, as it is unless a gate is positive.

Speed: the kernel is bound by its instructions, not by memory or the tensor cores. Each entry of k costs eight
exponentials, and every level is a chain of two wgmmas that the warpgroup has to wait for. The buffers stay under 195
KiB. Beyond that the L1 cache shrinks to less than a chunk's gates, and loading them takes longer.

    warpgroup   role
    0, 1        Each solves its own chunks with its own buffers, so that one computes while the other waits.

    barrier        arrives                             waits
    loaded         TMA, with a chunk's q and k         the warpgroup that asked for them
    spans_loaded   TMA, with the table of `spans.py`   both warpgroups, before their first chunk

One chunk, whose gates are already in registers:

    1. Wait for q and k. Write the gates to shared memory, and keep track of the largest. Scale the rows of q and k into
       float16 registers, and compute the diagonal of Z and decay_chunk.
    2. Start the TMA loads of the next chunk's q and k, and the stores of the vectors and the gates.
    3. For each 64 channels, compute and store q_read, k_read and k_write.
    4. For each level, compute F, write X to shared memory, and multiply Y X^T. Then store P^T.
    5. Start loading the next chunk's gates into registers. Invert while they arrive, and store T.

A warpgroup that has seen a positive gate then goes through its chunks once more, and solves those that have one again.
This time each operand is a high and a low part in bfloat16, which have the range of float32 and need three products.
A branch inside the first loop would make that loop spill registers, and so slow down the calls that never take it.
"""

import enum
import functools
import math
import operator
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_attn.chunked.decay import FLOOR
from pallas_attn.chunked.mosaic import inverse
from pallas_attn.chunked.mosaic.decay import ChunkMask
from pallas_attn.chunked.mosaic.pipeline import Worker, for_buffers
from pallas_attn.chunked.mosaic.schedule import Chunk, Gates, Schedule
from pallas_attn.chunked.packing import CHUNK
from pallas_attn.chunked.ut_transform import L2NORM_EPSILON, dithered
from pallas_attn.core.arrays import LOG2_E, ceil_div, round_up
from pallas_attn.core.backend import Backend
from pallas_attn.gpu.mosaic import idioms, tma
from pallas_attn.gpu.mosaic.idioms import WIDTH, block, load_vector, per_column, per_row, spread, transposed, triangle
from pallas_attn.gpu.mosaic.launch import launch
from pallas_attn.gpu.refs import Ref
from pallas_attn.kda.levels import level_count
from pallas_attn.kda.mosaic import spans
from pallas_attn.kda.mosaic.spans import GATE_SCALE

_WARPGROUPS = 2  # a third would leave too few registers to hold q and k
_LENGTH = 2.0**14  # of a row of q or k in float16
_LEAST_SQUARE = 1e-36  # keeps the scale of a row of zeros finite


class PerToken(enum.IntEnum):
    """The rows of `Solved.per_token`, each of which has one value for each token of a chunk."""

    BETA = 0
    REAL = 1  # 1, but 0 at padding
    QUERY_NORM = 2  # 1 / |q|, which l2norm multiplies by
    KEY_NORM = 3


class Solved(NamedTuple):
    """The solve's results. Each array is [batch, heads, chunks, ...], and K is padded to a multiple of 64."""

    q_read: Ref  # [CHUNK, K]
    k_read: Ref  # [CHUNK, K], negated so that a scan can accumulate its product onto V; None for GLA
    k_write: Ref  # [CHUNK, K]
    inverse: Ref  # [CHUNK, CHUNK]: T; None for GLA
    scores: Ref  # [CHUNK, CHUNK]: P^T
    decay_chunk: Ref  # [K / 64, 64]
    per_token: Ref  # [PerToken, CHUNK]
    gates: Ref  # [CHUNK, K], float16: GATE_SCALE * log2 of each decay; only if the call is differentiated


class SolveInputs(NamedTuple):
    """An array with fewer heads than the call is shared by groups of the call's heads."""

    q: Ref
    k: Ref
    g: Ref  # [batch, time, heads, K], not yet floored. At padding it may be anything, and so may beta.
    beta: Ref  # [batch, time, heads]; None for GLA
    packing: Ref  # None if nothing is packed
    schedule: Schedule | None


class _Buffers(NamedTuple):
    """Shared memory. The first axis of each buffer is the warpgroup, except for the last two, which they share."""

    q: Ref
    k: Ref
    gates: Ref
    per_token: Ref
    decay_chunk: Ref
    largest_gate: Ref  # the largest seen in each row of `gates`, and then the largest of those in every place
    x: Ref  # a level's X
    column_weights: Ref  # what the columns of Z are multiplied by: first for P^T, then for the matrix to invert
    staging: Ref  # a result tile, which TMA stores from here
    inverting: Ref  # None for GLA
    loaded: Ref
    spans: Ref = None
    spans_loaded: Ref = None


# Loading q, k and the gates


class _Rows(NamedTuple):
    """A chunk's q or k, after any l2norm, as `unit * weight`."""

    unit: list[jax.Array]  # float16 tiles of 64 channels; each whole row has the length `_LENGTH`
    weight: jax.Array  # one for each row
    scale: jax.Array  # what each row of the input was multiplied by to give `unit`

    def decayed(self, strip: int, decay: jax.Array, factor: jax.Array | float) -> jax.Array:
        return self.unit[strip].astype(jnp.float32) * decay * spread(self.weight * factor)


def _ones() -> jax.Array:
    return plgpu.layout_cast(jnp.ones(CHUNK, jnp.float32), idioms.PER_ROW)


def _load_rows(tokens: Ref, per_token: Ref, norm: PerToken, *, l2norm: bool, is_packed: bool) -> _Rows:
    tile = idioms.load_tile(tokens)
    columns = tile.shape[1]
    if is_packed:
        tile = jnp.where(per_row(per_token.at[PerToken.REAL], columns) > 0, tile, 0.0)
    reciprocal = lax.rsqrt((tile * tile).sum(1) + (L2NORM_EPSILON if l2norm else _LEAST_SQUARE))
    idioms.store_plain(per_token.at[norm], reciprocal)
    scale = reciprocal * _LENGTH
    if is_packed:
        scale *= load_vector(per_token.at[PerToken.REAL])
    unit = lax.optimization_barrier((tile * spread(scale, columns)).astype(jnp.float16))
    length = _ones() if l2norm else 1 / reciprocal
    return _Rows([unit[:, start : start + WIDTH] for start in range(0, columns, WIDTH)], length / _LENGTH, scale)


class _Gates(NamedTuple):
    """A chunk's gates and its rows of `ChunkMask`, in registers. They are loaded without TMA."""

    values: Gates
    first: jax.Array | None  # None unless a document may begin within a chunk

    def masked(self) -> tuple[jax.Array, jax.Array | None]:
        """g and beta, which are 0 at padding. Where a document begins, g is at the floor."""
        g, beta = self.values.without_padding()
        if self.first is None:
            return g, beta
        token, _ = idioms.indices(g.shape[1])
        return jnp.where(spread(self.first, g.shape[1]) == token.astype(jnp.float32), FLOOR, g), beta


def _load_gates(arrays: SolveInputs, heads: int, chunk: Chunk, head: jax.Array, backend: Backend) -> _Gates:
    gates = Gates.load(chunk, lax.div(head, heads // arrays.g.shape[2]), arrays.g, arrays.beta, arrays.packing, backend)
    if arrays.packing is None or arrays.schedule is not None:
        return _Gates(gates, None)
    return _Gates(gates, load_vector(arrays.packing.at[chunk.row, chunk.number, ChunkMask.FIRST]))


def _dithered_gates(g: jax.Array) -> jax.Array:
    """Rounds to the precision of float16, at a threshold that differs from token to token.

    Equal gates would have equal rounding errors. A negative gate forgets before those can add up. Under a positive gate
    the oldest write is the largest, and the errors of all the gates since then would put it off by several percent.
    """
    bits = jnp.minimum(lax.bitcast_convert_type(g, jnp.int32), 0x7FC00000)  # a NaN must not carry into the sign
    token = lax.optimization_barrier(idioms.indices(8)[0])
    # float16 drops 13 bits. Steps of 2^13 over the golden ratio fill their range evenly.
    threshold = jnp.concatenate([(token * 5063) & 0x1FFF] * (g.shape[1] // 8), 1)
    return lax.bitcast_convert_type((bits + threshold) & -0x2000, jnp.float32)


def _largest_in_rows(gates: jax.Array) -> jax.Array:
    """It compares in float16 for as long as it can, as one instruction then takes two gates."""
    strips = (gates[:, start : start + 8] for start in range(0, gates.shape[1], 8))
    return functools.reduce(jnp.maximum, strips).astype(jnp.float32).max(1)


def _store_gates(gates: _Gates, buffers: _Buffers, *, dithers: bool = False) -> None:
    """Writes a chunk's gates to shared memory, and updates the largest gate seen in each row."""
    g, beta = gates.masked()
    real = _ones() if gates.values.real is None else jnp.where(gates.values.real > 0, _ones(), 0.0)
    idioms.store_plain(buffers.per_token.at[PerToken.REAL], real)
    if beta is not None:
        idioms.store_plain(buffers.per_token.at[PerToken.BETA], beta)
    scaled = g * (GATE_SCALE * LOG2_E)
    rounded = (_dithered_gates(scaled) if dithers else scaled).astype(jnp.float16)
    rounded = jnp.maximum(rounded, FLOOR * GATE_SCALE * LOG2_E)  # in float16, one instruction floors two gates
    buffers.gates[...] = rounded
    largest = buffers.largest_gate.at[0]
    updated = jnp.maximum(load_vector(largest), _largest_in_rows(rounded))
    plgpu.commit_smem()
    # Four threads share each entry, so the store waits for the barrier, by which all of them have read it.
    idioms.store_plain(largest, updated)


def _forget_largest_gate(buffers: _Buffers) -> None:
    idioms.store_plain(buffers.largest_gate.at[0], -_ones())
    plgpu.commit_smem()


def _may_grow(buffers: _Buffers) -> jax.Array:
    """Whether a gate stored since `_forget_largest_gate` is positive or NaN. Every warp gets the same answer."""
    plgpu.commit_smem()
    idioms.store_plain(buffers.largest_gate.at[1], per_column(buffers.largest_gate.at[0]).max(1))
    plgpu.commit_smem()
    return ~(buffers.largest_gate[1, 0] <= 0)


# Z and its inverse


def _diagonal_pairs(buffers: _Buffers, q: _Rows, k: _Rows) -> jax.Array:
    """The diagonal of Z, without the rows' weights. A token reads its own write with no decay."""
    # Q K^T, for its diagonal
    own = idioms.diagonal(idioms.product(tma.tiled(buffers.q), transposed(tma.tiled(buffers.k))))
    # The scale is 0 at padding, where the product may be NaN.
    return jnp.where(k.scale == 0, 0.0, own * q.scale * k.scale)


def _decays(span: jax.Array, gates: Ref, strip: int) -> jax.Array:
    """The decays of 64 channels."""
    # exp(span g)
    return jnp.exp2(idioms.product(span, gates.at[:, block(strip)]))


def _q_or_k(level: jax.Array, q: jax.Array, k: jax.Array) -> jax.Array:
    """q in the rows that read at this level, else k. A bit mask is used, as a select would unpack the float16 pairs."""
    token, _ = idioms.indices(8)
    reads = lax.optimization_barrier(jnp.where((token >> level) & 1 == 1, -1, 0).astype(jnp.int16))
    reads = jnp.concatenate([reads] * (k.shape[1] // 8), 1)
    q, k = (lax.bitcast_convert_type(tile, jnp.int16) for tile in (q, k))
    return lax.bitcast_convert_type((q & reads) | (k & ~reads), jnp.float16)


def _over_levels(level_product: Callable[[jax.Array], jax.Array], diagonal: jax.Array) -> jax.Array:
    """Puts Z together from its diagonal and each level's Y X^T."""

    def add_level(number: jax.Array, pairs: jax.Array) -> jax.Array:
        product = level_product(number)
        # This also takes the pairs of the higher levels, which overwrite them in their turn.
        row, column = idioms.indices(8)
        differing_bits = lax.optimization_barrier(row ^ column)
        high_bits = lax.optimization_barrier(-1 << number)  # as a mask, it makes each test one instruction
        meets = jnp.concatenate([(differing_bits ^ start) & high_bits != 0 for start in range(0, CHUNK, 8)], 1)
        return jnp.where(meets, product, pairs)

    # A loop, as the unrolled levels would not fit the registers.
    return lax.fori_loop(0, level_count(CHUNK), add_level, spread(diagonal))


def _pairs(q: _Rows, k: _Rows, diagonal: jax.Array, buffers: _Buffers) -> jax.Array:
    """Z, without the weights of its columns."""
    keys_read = buffers.inverting is not None

    def level_product(number: jax.Array) -> jax.Array:
        plgpu.commit_smem()  # every warp is done with the last level's X
        y = []
        # span g, for all channels at once, so that the warpgroup waits only once
        log2_factors = idioms.product(spans.of_level(buffers.spans, number), buffers.gates)
        for strip in range(len(k.unit)):
            factor = jnp.exp2(log2_factors[:, strip * WIDTH : (strip + 1) * WIDTH]).astype(jnp.float16)
            x = factor * _q_or_k(number, q.unit[strip], k.unit[strip])
            buffers.x[:, block(strip)] = x
            y.append(factor * k.unit[strip] if keys_read else x)
        plgpu.commit_smem()
        # Y X^T
        return idioms.product(jnp.concatenate(y, 1), transposed(buffers.x))

    return _over_levels(level_product, diagonal) * spread(k.weight)


def _invert(backend: Backend, lower: jax.Array, buffers: _Buffers) -> jax.Array:
    """(I - lower)^-1 - I."""
    assert buffers.inverting is not None
    return inverse.invert_unit_lower(lower, buffers.inverting, backend, rebuilds_masks=True)


# The same for a chunk with a positive gate, where F, Z and T may be far beyond the range of float16


def _stage_parts(tile: jax.Array, buffers: _Buffers) -> list[Ref]:
    """Writes a right operand to shared memory, as its high and its low part in bfloat16.

    The low part goes into k's buffer, which is free because this pass loads no chunk ahead.
    """
    plgpu.wait_smem_to_gmem(0, wait_read_only=True)  # TMA has finished reading the staging buffer
    plgpu.commit_smem()  # and so has every warp's last product
    high, low = buffers.staging, tma.tiled(buffers.k).at[:, block(0)]
    high[...], low[...] = idioms.two_parts(tile, high.dtype)
    plgpu.commit_smem()
    return [high, low]


def _add_product_of_parts(total: jax.Array, left: jax.Array, right_high: Ref, right_low: Ref) -> jax.Array:
    """total + left right, to 16 bits. The product of the two low parts is below that."""
    high, low = idioms.two_parts(left, right_high.dtype)
    return idioms.add_products(total, (high, right_high), (high, right_low), (low, right_high))


def _growing_pairs(q: _Rows, k: _Rows, diagonal: jax.Array, buffers: _Buffers) -> jax.Array:
    """`_pairs`, with the range of float32."""
    # The parts leave no room in the registers for k, so it waits in the buffer that `_pairs` uses for X.
    for strip, unit in enumerate(k.unit):
        buffers.x[:, block(strip)] = unit

    def level_product(number: jax.Array) -> jax.Array:
        product = idioms.zeros(CHUNK)
        for strip in range(len(k.unit)):
            keys = buffers.x.at[:, block(strip)]
            factor = _decays(spans.of_level(buffers.spans, number), buffers.gates, strip)
            x = factor * _q_or_k(number, q.unit[strip], plgpu.load(keys, layout=idioms.TILE)).astype(jnp.float32)
            x_parts = _stage_parts(x, buffers)
            y = factor * idioms.load_tile(keys) * spread(k.weight)
            # Y X^T
            product = _add_product_of_parts(product, y, *map(transposed, x_parts))
        return product

    return _over_levels(level_product, diagonal * k.weight)


def _growing_invert(lower: jax.Array, buffers: _Buffers) -> jax.Array:
    """`_invert`, with the range of float32. `chunked.ut_transform.invert_unit_lower` explains the method."""

    def merge_blocks(level: jax.Array, lower: jax.Array) -> jax.Array:
        row, _ = idioms.indices()
        off_diagonal_blocks = jnp.where((row ^ idioms.fresh_columns(CHUNK)) >> level == 1, lower, 0.0)
        # A += off_diagonal_blocks(A) A
        return _add_product_of_parts(lower, off_diagonal_blocks, *_stage_parts(lower, buffers))

    return lax.fori_loop(0, level_count(CHUNK), merge_blocks, lower)


# The results


def _store_tile(staging: Ref, tile: jax.Array, place: Ref) -> None:
    rounded = idioms.narrow(tile, staging.dtype)
    plgpu.wait_smem_to_gmem(0, wait_read_only=True)  # TMA has finished reading the previous tile
    staging[...] = rounded
    plgpu.commit_smem()
    plgpu.copy_smem_to_gmem(staging, place)


def _store_decayed(
    q: _Rows, k: _Rows, beta: jax.Array, scale: float, buffers: _Buffers, solved: Solved, strip: int
) -> None:
    """Stores 64 channels of q_read, k_read and k_write."""
    decay_from_start = _decays(spans.from_start(buffers.spans), buffers.gates, strip)
    _store_tile(buffers.staging, q.decayed(strip, decay_from_start, scale), solved.q_read.at[:, block(strip)])
    if solved.k_read is not None:
        _store_tile(buffers.staging, k.decayed(strip, decay_from_start, -1.0), solved.k_read.at[:, block(strip)])
    decay_to_end = _decays(spans.to_end(buffers.spans), buffers.gates, strip)
    _store_tile(buffers.staging, k.decayed(strip, decay_to_end, beta), solved.k_write.at[:, block(strip)])


def _write_decay_chunk(buffers: _Buffers) -> None:
    for strip in range(buffers.decay_chunk.shape[0]):
        total = idioms.load_tile(transposed(buffers.gates.at[:, block(strip)])).sum(1)
        idioms.store_plain(buffers.decay_chunk.at[strip], jnp.exp2(total / GATE_SCALE))


def _store_inverse(
    pairs: jax.Array, invert: Callable[[jax.Array, _Buffers], jax.Array], buffers: _Buffers, solved: Solved
) -> None:
    # T = (I + strict(Z) beta)^-1
    lower = invert(jnp.where(triangle(operator.gt), pairs * -per_column(buffers.column_weights.at[1]), 0.0), buffers)
    row, _ = idioms.indices()
    tile = jnp.where(triangle(operator.eq), 1.0, dithered(lower, row, buffers.staging.dtype))
    _store_tile(buffers.staging, tile, solved.inverse)


# The kernel and its launch


def _solve_up_to_scores(
    buffers: _Buffers,
    solved: Solved,
    prefetch: Callable[[], None],
    pairs_of: Callable[[_Rows, _Rows, jax.Array, _Buffers], jax.Array],
    *,
    scale: float,
    l2norm: bool,
    is_packed: bool,
) -> tuple[jax.Array, jax.Array]:
    """Steps 1 to 4, once q, k and the gates are in shared memory.

    It returns Z without the weights of its columns, and P^T for the caller to store.
    """
    # 1. Load q and k into registers.
    load_rows = functools.partial(_load_rows, l2norm=l2norm, is_packed=is_packed)
    q = load_rows(tma.tiled(buffers.q), buffers.per_token, PerToken.QUERY_NORM)
    k = load_rows(tma.tiled(buffers.k), buffers.per_token, PerToken.KEY_NORM)
    diagonal = _diagonal_pairs(buffers, q, k)
    beta = _ones() if solved.inverse is None else load_vector(buffers.per_token.at[PerToken.BETA])
    idioms.store_plain(buffers.column_weights.at[0], scale * q.weight)
    idioms.store_plain(buffers.column_weights.at[1], beta * k.weight)
    _write_decay_chunk(buffers)
    plgpu.commit_smem()

    # 2. Prefetch the next q and k.
    prefetch()
    plgpu.copy_smem_to_gmem(buffers.per_token, solved.per_token)
    plgpu.copy_smem_to_gmem(buffers.decay_chunk, solved.decay_chunk)
    if solved.gates is not None:
        plgpu.copy_smem_to_gmem(buffers.gates, solved.gates)

    # 3. Decay q and k for their products with the state.
    for strip in range(len(k.unit)):
        _store_decayed(q, k, beta, scale, buffers, solved, strip)

    # 4. Run the levels.
    pairs = pairs_of(q, k, diagonal, buffers)
    # P^T = scale * beta * (Z on and above the diagonal)
    scores = jnp.where(triangle(operator.le), pairs * per_column(buffers.column_weights.at[0]) * spread(beta), 0.0)
    return pairs, scores


def _kernel(
    scale: float,
    l2norm: bool,
    backend: Backend,
    blocks: int,
    inputs: tuple[SolveInputs, Ref],
    results: Solved,
    all_buffers: _Buffers,
) -> None:
    arrays, span_table = inputs
    batch, heads, chunks = results.scores.shape[:3]
    worker = Worker(batch, heads, chunks, blocks, _WARPGROUPS, arrays.schedule)
    warpgroup = lax.axis_index("warpgroup")
    up_to_scores = functools.partial(
        _solve_up_to_scores, scale=scale, l2norm=l2norm, is_packed=arrays.packing is not None
    )

    def own_buffers() -> _Buffers:
        own = idioms.select_buffers(all_buffers._replace(spans=None, spans_loaded=None), warpgroup)
        return own._replace(spans=all_buffers.spans)

    def load_tokens(step: jax.Array, buffers: _Buffers) -> None:
        @pl.when(step < worker.steps)
        def _() -> None:
            chunk, head = worker.place_of(step)
            for array, buffer in (arrays.q, buffers.q), (arrays.k, buffers.k):
                chunk.tile(array, lax.div(head, heads // array.shape[2])).load(buffer, buffers.loaded)

    def load_gates(step: jax.Array) -> _Gates:
        return _load_gates(arrays, heads, *worker.place_of(step), backend)

    def results_of(step: jax.Array) -> Solved:
        chunk, head = worker.place_of(step)
        return jax.tree.map(lambda ref: ref.at[chunk.row, head, chunk.number], results, is_leaf=idioms.is_ref)

    def solve_chunk(step: jax.Array, gates: _Gates) -> _Gates:
        buffers = own_buffers()
        plgpu.barrier_wait(buffers.loaded)
        _store_gates(gates, buffers)
        solved = results_of(step)
        pairs, scores = up_to_scores(buffers, solved, lambda: load_tokens(step + 1, buffers), _pairs)
        # 5. Load the next gates behind the chunk's last piece of work: KDA's inverse, or GLA's store of P^T.
        if solved.inverse is None:
            next_gates = load_gates(step + 1)
            _store_tile(buffers.staging, scores, solved.scores)
        else:
            _store_tile(buffers.staging, scores, solved.scores)
            next_gates = load_gates(step + 1)
            _store_inverse(pairs, functools.partial(_invert, backend), buffers, solved)
        return next_gates

    def solve_again_if_growing(step: jax.Array) -> None:
        buffers, solved = own_buffers(), results_of(step)
        _forget_largest_gate(buffers)
        _store_gates(load_gates(step), buffers, dithers=True)

        @pl.when(_may_grow(buffers))
        def _() -> None:
            load_tokens(step, buffers)
            plgpu.barrier_wait(buffers.loaded)
            pairs, scores = up_to_scores(buffers, solved, lambda: None, _growing_pairs)
            _store_tile(buffers.staging, scores, solved.scores)
            if solved.inverse is not None:
                _store_inverse(pairs, _growing_invert, buffers, solved)

    pl.when(warpgroup == 0)(lambda: plgpu.copy_gmem_to_smem(span_table, all_buffers.spans, all_buffers.spans_loaded))
    load_tokens(jnp.int32(0), own_buffers())
    first_gates = load_gates(jnp.int32(0))
    _forget_largest_gate(own_buffers())
    plgpu.barrier_wait(all_buffers.spans_loaded)
    lax.fori_loop(0, worker.steps, solve_chunk, first_gates)
    plgpu.wait_smem_to_gmem(0)  # these results must be in memory before any of them is written again

    @pl.when(_may_grow(own_buffers()))
    def _() -> None:
        pl.loop(0, worker.steps)(solve_again_if_growing)
        plgpu.wait_smem_to_gmem(0)


def _buffers(arrays: SolveInputs, span_table: jax.Array, backend: Backend) -> _Buffers:
    key_dim = round_up(arrays.g.shape[3], WIDTH)
    k = for_buffers(arrays.k, arrays.schedule, backend)
    tokens = tma.buffer_for(k, _WARPGROUPS, CHUNK, key_dim)
    in_float16 = idioms.tiles((_WARPGROUPS, CHUNK, key_dim), jnp.float16)
    return _Buffers(
        q=tokens,
        k=tokens,
        gates=in_float16,
        per_token=idioms.vectors(_WARPGROUPS, len(PerToken)),
        decay_chunk=idioms.vectors(_WARPGROUPS, key_dim // WIDTH),
        largest_gate=idioms.vectors(_WARPGROUPS, 2),
        x=in_float16,
        column_weights=idioms.vectors(_WARPGROUPS, 2),
        staging=idioms.tiles((_WARPGROUPS, CHUNK, WIDTH), arrays.k.dtype),
        inverting=None if arrays.beta is None else inverse.buffers_for(_WARPGROUPS),
        loaded=plgpu.Barrier(num_arrivals=2 * tma.arrivals(k, CHUNK, key_dim), num_barriers=_WARPGROUPS),
        spans=spans.buffer_for(span_table),
        spans_loaded=plgpu.Barrier(),
    )


def solve(
    arrays: SolveInputs, backend: Backend, *, heads: int, scale: float, l2norm: bool, keeps_gates: bool
) -> Solved:
    """Solves every chunk of the call's `heads` heads. The gradient kernel needs the gates that `keeps_gates` saves."""
    batch, time, _, key_dim = arrays.g.shape
    key_dim = round_up(key_dim, WIDTH)
    each_chunk = batch, heads, ceil_div(time, CHUNK) if arrays.schedule is None else arrays.schedule.chunks
    tokens = jax.ShapeDtypeStruct((*each_chunk, CHUNK, key_dim), arrays.k.dtype)
    square = jax.ShapeDtypeStruct((*each_chunk, CHUNK, CHUNK), arrays.k.dtype)
    is_delta = arrays.beta is not None
    results = Solved(
        q_read=tokens,
        k_read=tokens if is_delta else None,
        k_write=tokens,
        inverse=square if is_delta else None,
        scores=square,
        decay_chunk=jax.ShapeDtypeStruct((*each_chunk, key_dim // WIDTH, WIDTH), jnp.float32),
        per_token=jax.ShapeDtypeStruct((*each_chunk, len(PerToken), CHUNK), jnp.float32),
        gates=jax.ShapeDtypeStruct(tokens.shape, jnp.float16) if keeps_gates else None,
    )
    blocks = min(backend.device.cores, math.prod(each_chunk))
    kernel = functools.partial(_kernel, scale, l2norm, backend, blocks)
    inputs = arrays, spans.table()
    return launch(kernel, "channels_solve", inputs, results, _buffers(*inputs, backend), blocks, _WARPGROUPS, backend)
