"""The gradient kernel: dq, dk, dg and dbeta, for all chunks in parallel.

It differentiates the chunkwise form of Kimi Delta Attention (arXiv:2510.26692), and follows `chunk_gradients` in
`kda/algebra.py`. The scans have left S, dS', V_new and dV. With Z, X, Y and F as in `solve.py`:

    dZ = scale * V_new dO^T above the diagonal, and -dV V_new^T below it
    dX = (meets * dZ)^T Y        dY = (meets * dZ) X        at each level

    dq       = scale * decay_from_start * (dO S^T) + each level's F * dX, in the rows that read
    dk_read  = -decay_from_start * (dV S^T)        + each level's F * dY, in the rows that read
    dk_write = decay_to_end * (V_new dS'^T)        + each level's F * (dX + dY), in the rows that write
    dk       = dk_read + beta * dk_write
    dg       = the sum, over every decay exp(span g), of span^T dlog(decay)

Here the rows of X and Y that write include beta. GLA has no dV, dk_read or beta. Tiles in registers are transposed, to
[64 channels, tokens], so that every decayed tile is wgmma's left operand. The levels take 32 tokens at a time, as no
more fit in registers. Only the last level has pairs with a token in each half of the chunk.

Speed: the levels bound it. Each is a chain of small wgmmas with exponentials and casts between them, and a consumer
has no registers to spare for overlapping two levels. The next chunk's loads run meanwhile.

    warpgroup      registers   role
    0, or 0 and 1  240         consumers: each takes 64 key channels of the block's chunk
    the last       24          producer: all TMA loads, and the stores of dq and dk

    barrier                    arrives                                                  waits
    values.loaded, .released   TMA, with 64 value columns; each consumer, when done     consumers; producer
    keys.loaded, .released     TMA, with q, k and the gates; each consumer, when done   consumers; producer
    d_pairs_ready, _read       each consumer, when it has written dZ; has read it       consumers
    along_ready                each consumer, with its part of q . dq and k . dk        consumers

One chunk, for a consumer:

    1. Accumulate the six products over V, 64 columns at a time, and release each stage to the producer.
    2. Mask dZ for its share of the levels, and write that to shared memory for both consumers.
    3. Wait for q and k, and apply l2norm and the padding mask to them in place.
    4. Decay the products with the states. Wait for all of dZ, add the six levels, and store dg.
    5. Add the diagonal of dZ, store dbeta, and go back through l2norm.
    6. Write dq and dk over q and k. The producer stores them, and then loads the next chunk's q and k.
"""

import enum
import functools
import operator
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_attn.chunked.mosaic.pipeline import for_buffers, store_state
from pallas_attn.chunked.mosaic.schedule import Chunk, Schedule
from pallas_attn.chunked.packing import CHUNK
from pallas_attn.chunked.ut_transform import beta_gradient
from pallas_attn.core.arrays import unravel
from pallas_attn.core.backend import Backend
from pallas_attn.gpu.mosaic import idioms, masked, tma
from pallas_attn.gpu.mosaic.idioms import WIDTH, add_products, block, load_vector, per_column, per_row, transposed
from pallas_attn.gpu.mosaic.launch import Role, launch, share_of, take_roles
from pallas_attn.gpu.mosaic.ring import Ring, ring_of
from pallas_attn.gpu.refs import Index, Ref
from pallas_attn.kda.levels import Level, level_count
from pallas_attn.kda.mosaic.solve import PerToken
from pallas_attn.kda.mosaic.spans import GATE_SCALE

_HALF = CHUNK // 2
_LEVELS = level_count(CHUNK)
_LAST_LEVEL = _LEVELS - 1


class ValueInputs(NamedTuple):
    """The inputs that have an axis of V. A stage of their ring holds 64 columns of each."""

    v_new: Ref  # `pipeline.unpacked_like` v; v itself for GLA
    dv: Ref  # None for GLA
    d_out: Ref
    states: Ref  # [batch, heads, chunks, V, K]: S, transposed
    d_states: Ref  # dS'


class KeyInputs(NamedTuple):
    """The other inputs, whose ring has one stage. There, dq and dk overwrite q and k."""

    q: Ref
    k: Ref
    gates: Ref  # these three are the solve's
    decay_chunk: Ref
    per_token: Ref


class _Gradients(NamedTuple):
    """Each has all the call's heads, even if a group of them shares the input."""

    dq: Ref
    dk: Ref
    dg: Ref  # [batch, time, heads, K]
    d_beta: Ref  # [K / 64, batch, time, heads]: each consumer's share; None for GLA


class GradientOptions(NamedTuple):
    scale: float
    l2norm: bool
    is_packed: bool
    backend: Backend


class _Span(enum.IntEnum):
    """The spans within half a chunk. Numbers 0 to 4 are those of the lower levels, which both halves share."""

    AFTER = _LAST_LEVEL  # the gates after the token
    UP_TO = _LAST_LEVEL + 1  # the gates up to and including the token's
    ALL = _LAST_LEVEL + 2


_SPANS = _Span.ALL + 1
# For each half of the tokens, the terms of its log decay, as (which half of the gates, the span over that half).
_FROM_START = [(0, _Span.UP_TO)], [(0, _Span.ALL), (1, _Span.UP_TO)]
_TO_END = [(0, _Span.AFTER), (1, _Span.ALL)], [(1, _Span.AFTER)]


def _squares(count: int, dtype: DTypeLike) -> Ref:
    """Shared memory for right operands of 32 x 32. A warpgroup stores two at a time."""
    return idioms.tiles((count * _HALF, _HALF), dtype, columns=_HALF)


def _square(squares: Ref, index: Index) -> Ref:
    return squares.at[block(lax.optimization_barrier(jnp.int32(index)), _HALF)]


class _Spans(NamedTuple):
    """Every `_Span` in shared memory, as [token, gate]. The kernel fills them once."""

    for_gates: Ref  # float16, with entries of 1 / GATE_SCALE
    for_gradients: Ref  # bfloat16

    @staticmethod
    def buffers() -> "_Spans":
        return _Spans(_squares(_SPANS, jnp.float16), _squares(_SPANS, jnp.bfloat16))

    def fill(self) -> None:
        row, gate = idioms.indices(_HALF)
        token = row & (_HALF - 1)
        for pair in range(_SPANS // 2):
            which = 2 * pair + (row >> _LAST_LEVEL)
            span = Level(which, CHUNK).spans(token, gate)  # the last level's first half is AFTER
            span = ((which < _Span.UP_TO) & span) | ((which >= _Span.UP_TO) & (gate <= token)) | (which == _Span.ALL)
            self.for_gates[block(pair)] = jnp.where(span, 1 / GATE_SCALE, 0.0).astype(jnp.float16)
            self.for_gradients[block(pair)] = idioms.ones_where(span, jnp.bfloat16)


class _Diagonal(enum.IntEnum):
    """The diagonals of the products over V, which a consumer keeps in shared memory."""

    OWN = 0  # scale * dO . V_new, the diagonal of dZ
    DV_DOT_V_NEW = 1
    STATE_D_STATE = 2  # the row sums of S * dS'


class _Buffers(NamedTuple):
    values: Ring[ValueInputs]
    keys: Ring[KeyInputs]
    spans: _Spans
    d_pairs: Ref  # meets * dZ, as two squares for each level
    diagonals: Ref  # [consumers, _Diagonal, 64]
    along: Ref  # each consumer's shares of q . dq and k . dk, for l2norm
    d_pairs_ready: Ref
    d_pairs_read: Ref
    along_ready: Ref


class _Place(NamedTuple):
    """Where one chunk of one head lies in the arrays."""

    chunk: Chunk
    head: jax.Array
    heads: int

    def tokens(self, array: Ref, strip: Index) -> tma.Tile:
        return self.chunk.tile(array, lax.div(self.head, self.heads // array.shape[2]), strip * WIDTH)

    def of_chunk(self, array: Ref) -> Ref:
        return array.at[self.chunk.row, self.head, self.chunk.number]


class _ChunkScheduler(NamedTuple):
    """The blocks are persistent: block b takes chunks b, b + blocks, and so on, of all rows and heads."""

    batch: int
    heads: int
    chunks: int
    value_tiles: int  # V / 64
    strips: int  # K / 64, which is the number of consumers
    blocks: int
    schedule: Schedule | None = None

    def steps(self) -> jax.Array:
        chunks = self.chunks if self.schedule is None else self.schedule.chunks_in_use()
        return share_of(self.batch * self.heads * chunks, lax.axis_index("block"), self.blocks)

    def place(self, step: jax.Array) -> _Place:
        chunk, row, head = unravel(lax.axis_index("block") + step * self.blocks, self.chunks, self.batch, self.heads)
        return _Place(Chunk.at(self.schedule, row, chunk), head, self.heads)


# The producer


def _producer(
    scheduler: _ChunkScheduler, values: ValueInputs, keys: KeyInputs, results: _Gradients, buffers: _Buffers
) -> None:
    strips = range(scheduler.strips)
    ring = buffers.values
    steps = scheduler.steps()

    def load_values(step: jax.Array, first: int, stop: int) -> None:
        place = scheduler.place(step)

        @pl.loop(first, stop)
        def _(index: jax.Array) -> None:
            number = step * scheduler.value_tiles + index
            ring.wait_for_release(number - ring.depth)
            slot = ring.at(number)
            of_v_new = place if values.dv is None else place._replace(chunk=place.chunk.unpacked)
            of_v_new.tokens(values.v_new, index).load(slot.v_new, ring.barrier(number))
            for array, buffer in (values.dv, slot.dv), (values.d_out, slot.d_out):
                if array is not None:
                    place.tokens(array, index).load(buffer, ring.barrier(number))
            for array, buffer in (values.states, slot.states), (values.d_states, slot.d_states):
                for strip in strips:
                    tile = place.of_chunk(array).at[block(index), block(strip)]
                    plgpu.copy_gmem_to_smem(tile, buffer.at[strip], ring.barrier(number))

    def load_keys(step: jax.Array) -> None:
        place = scheduler.place(step)
        slot = buffers.keys.at(step)
        barrier = buffers.keys.barrier(step)
        plgpu.copy_gmem_to_smem(place.of_chunk(keys.decay_chunk), slot.decay_chunk, barrier)
        plgpu.copy_gmem_to_smem(place.of_chunk(keys.per_token), slot.per_token, barrier)
        for strip in strips:
            plgpu.copy_gmem_to_smem(place.of_chunk(keys.gates).at[:, block(strip)], slot.gates.at[strip], barrier)
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)  # TMA has finished reading the last dq and dk
        for strip in strips:
            place.tokens(keys.q, strip).load(slot.q.at[strip], barrier)
            place.tokens(keys.k, strip).load(slot.k.at[strip], barrier)

    def store_results(step: jax.Array) -> None:
        buffers.keys.wait_for_release(step)
        place = scheduler.place(step)
        slot = buffers.keys.at(step)
        for strip in strips:
            place.tokens(results.dq, strip).store(slot.q.at[strip])
            place.tokens(results.dk, strip).store(slot.k.at[strip])

    @pl.loop(0, steps + 1)
    def _(step: jax.Array) -> None:
        pl.when(step < steps)(lambda: load_values(step, 0, ring.depth))
        pl.when(step > 0)(lambda: store_results(step - 1))
        pl.when(step < steps)(lambda: load_keys(step))
        if scheduler.value_tiles > ring.depth:
            pl.when(step < steps)(lambda: load_values(step, ring.depth, scheduler.value_tiles))

    ring.drain(steps * scheduler.value_tiles, ring.depth)


# Steps 1 and 2: the sums over V, and dZ


class _Products(NamedTuple):
    """The products over V. Those with a state have this consumer's channels in rows. GLA lacks the last two."""

    v_new_d_out: Ref
    state_d_out: Ref
    d_state_v_new: Ref
    state_d_state: Ref
    dv_v_new: Ref = None
    state_dv: Ref = None


def _sum_over_values(scheduler: _ChunkScheduler, ring: Ring[ValueInputs], step: jax.Array) -> _Products:
    strip = lax.axis_index("warpgroup")

    def body(*accumulators: Ref) -> _Products:
        sums = _Products(*accumulators)
        for index in range(scheduler.value_tiles):
            number = step * scheduler.value_tiles + index
            slot = tma.tiled(ring.operand(number))
            state = transposed(slot.states.at[strip])
            d_state = slot.d_states.at[strip]
            ring.wait(number)
            # V_new dO^T, S dO^T, dS' V_new^T, and S dS'^T for its diagonal
            plgpu.wgmma(sums.v_new_d_out, slot.v_new, transposed(slot.d_out))
            plgpu.wgmma(sums.state_d_out, state, transposed(slot.d_out))
            plgpu.wgmma(sums.d_state_v_new, transposed(d_state), transposed(slot.v_new))
            plgpu.wgmma(sums.state_d_state, state, d_state)
            if slot.dv is not None:
                # dV V_new^T and S dV^T
                plgpu.wgmma(sums.dv_v_new, slot.dv, transposed(slot.v_new))
                plgpu.wgmma(sums.state_dv, state, transposed(slot.dv))
            plgpu.wgmma_wait(0)
            ring.release(number)
        return _Products(*map(idioms.finished, accumulators))

    return idioms.with_accumulators(body, *[WIDTH] * (4 if ring.slots.dv is None else 6))


def _without_padding(products: _Products, real: Ref) -> _Products:
    """Clears the padding's rows and columns, as dO and GLA's v may be NaN there, and in a ragged batch dV too."""
    is_real = per_column(real) > 0
    if products.dv_v_new is not None:
        dv_v_new = jnp.where(per_row(real) > 0, products.dv_v_new, 0.0)
        products = products._replace(dv_v_new=dv_v_new, state_dv=jnp.where(is_real, products.state_dv, 0.0))
    return products._replace(
        v_new_d_out=jnp.where(is_real & (per_row(real) > 0), products.v_new_d_out, 0.0),
        state_d_out=jnp.where(is_real, products.state_d_out, 0.0),
        d_state_v_new=jnp.where(is_real, products.d_state_v_new, 0.0),
    )


def _store_pair_gradients(d_pairs: jax.Array, squares: Ref, levels: Sequence[Index]) -> None:
    """Stores `meets * dZ` for some levels. Only one square in each half of its rows is not 0, so those are stored."""
    row, _ = idioms.indices(_HALF)
    column = idioms.fresh_columns(_HALF)
    left, right = d_pairs[:, :_HALF], d_pairs[:, _HALF:]
    for level in levels:
        first_column = (row & _HALF) ^ jnp.where(level == _LAST_LEVEL, _HALF, 0)
        meets = (row ^ (first_column + column)) >> level == 1
        pairs = jnp.where(meets, jnp.where(first_column == 0, left, right), 0.0)
        squares[block(level)] = idioms.narrow(pairs, squares.dtype)


def _share_pair_gradients(scheduler: _ChunkScheduler, scale: float, products: _Products, buffers: _Buffers) -> None:
    """Every consumer has computed all of dZ, so they take turns at masking it for the levels."""
    strip = lax.axis_index("warpgroup")
    diagonals = buffers.diagonals.at[strip]
    idioms.store_plain(diagonals.at[_Diagonal.STATE_D_STATE], idioms.diagonal(products.state_d_state))
    d_pairs = scale * products.v_new_d_out
    idioms.store_plain(diagonals.at[_Diagonal.OWN], idioms.diagonal(d_pairs))
    if products.dv_v_new is not None:
        idioms.store_plain(diagonals.at[_Diagonal.DV_DOT_V_NEW], idioms.diagonal(products.dv_v_new))
        d_pairs = jnp.where(idioms.triangle(operator.lt), d_pairs, -products.dv_v_new)
    own_levels = [lax.optimization_barrier(strip) + first for first in range(0, _LEVELS, scheduler.strips)]
    plgpu.barrier_wait(buffers.d_pairs_read)
    _store_pair_gradients(d_pairs, buffers.d_pairs, own_levels)


# Step 4: the decays and the levels


class _Chunk(NamedTuple):
    """What a consumer reads in shared memory. The tiles are [tokens, 64 channels], and 0 at padding."""

    q: Ref
    k: Ref
    gates: Ref
    beta: Ref  # None for GLA
    real: Ref  # 1, but 0 at padding
    d_pairs: Ref  # from `_store_pair_gradients`
    spans: _Spans

    def load(self, tokens: Ref, half: int) -> jax.Array:
        return plgpu.load(transposed(tokens.at[block(half, _HALF)]), layout=idioms.TILE)

    def times(self, tokens: Ref, half: int, factor: jax.Array) -> jax.Array:
        """Half of q or k times a factor. It multiplies in bfloat16, where one instruction takes two entries."""
        return self.load(tokens, half) * factor.astype(jnp.bfloat16)

    def times_beta(self, half: int, tile: jax.Array) -> jax.Array:
        return tile if self.beta is None else tile * per_column(self.beta.at[block(half, _HALF)]).astype(tile.dtype)

    def decay(self, *spans: tuple[int, Index]) -> jax.Array:
        """exp of the sum of `span g` over some pairs (which half of the gates, span)."""
        operands = [(self.load(self.gates, half), transposed(_square(self.spans.for_gates, n))) for half, n in spans]
        return jnp.exp2(_sums_of_products(operands)[0])

    def add_gate_gradient(self, dg: jax.Array, d_log: jax.Array, span: Index) -> jax.Array:
        # dg += span^T dlog(decay)
        return add_products(dg, (d_log, _square(self.spans.for_gradients, span)))


def _sums_of_products(*sums: Sequence[tuple[jax.Array, Ref]]) -> list[jax.Array]:
    """Computes several sums of (left, right) products, and issues all their wgmmas before it waits for any."""

    def body(*accumulators: Ref) -> list[jax.Array]:
        for accumulator, operands in zip(accumulators, sums, strict=True):
            for left, right in operands:
                plgpu.wgmma(accumulator, left, right)
        return [idioms.finished(accumulator) for accumulator in accumulators]

    return idioms.with_accumulators(body, *[_HALF] * len(sums))


class _Sums(NamedTuple):
    """The running sums of the gradients, as [64 channels, tokens]."""

    dq: jax.Array
    dk_read: jax.Array | None  # None for GLA
    dk_write: jax.Array  # without beta, which may be 0
    dg: jax.Array


def _through_states(chunk: _Chunk, half: int, halves: list[_Sums]) -> list[_Sums]:
    """Decays one half's products with the states, and adds those decays' gradients to the dg of both halves."""
    products = halves[half]
    decay_from_start = chunk.decay(*_FROM_START[half])
    dq = decay_from_start * products.dq
    dk_read = None if products.dk_read is None else decay_from_start * products.dk_read
    d_decay_from_start = chunk.times(chunk.q, half, dq)
    if dk_read is not None:
        d_decay_from_start += chunk.times(chunk.k, half, dk_read)
    dgs = [sums.dg for sums in halves]
    for gates, span in _FROM_START[half]:
        dgs[gates] = chunk.add_gate_gradient(dgs[gates], d_decay_from_start, span)

    dk_write = chunk.decay(*_TO_END[half]) * products.dk_write
    d_decay_to_end = chunk.times_beta(half, chunk.times(chunk.k, half, dk_write))
    for gates, span in _TO_END[half]:
        dgs[gates] = chunk.add_gate_gradient(dgs[gates], d_decay_to_end, span)
    halves = [sums._replace(dg=dg) for sums, dg in zip(halves, dgs, strict=True)]
    halves[half] = _Sums(dq, dk_read, dk_write, dgs[half])
    return halves


class _Pairs(NamedTuple):
    """The operands of a level's pairs, and the gradient of those pairs."""

    queries: jax.Array  # F * Q of the tokens that read
    keys: jax.Array  # F * K of those
    writers: jax.Array  # beta * F * K of the tokens that write
    by_query: Ref  # dZ, with the writers in rows
    by_key: Ref  # dZ, with the readers in rows


def _add_reads(sums: _Sums, factor: jax.Array, pairs: _Pairs) -> tuple[_Sums, jax.Array]:
    """Adds a level's part of dq and dk_read. It also returns dlog(F) of the tokens that read."""
    # d(queries) = by_query^T writers
    operands = [[(pairs.writers, pairs.by_query)]]
    if sums.dk_read is not None:
        # d(keys) = by_key writers
        operands.append([(pairs.writers, transposed(pairs.by_key))])
    gradients = _sums_of_products(*operands)
    d_log = pairs.queries * gradients[0].astype(jnp.bfloat16)
    sums = sums._replace(dq=sums.dq + factor * gradients[0])
    if sums.dk_read is None:
        return sums, d_log
    d_log += pairs.keys * gradients[1].astype(jnp.bfloat16)
    return sums._replace(dk_read=sums.dk_read + factor * gradients[1]), d_log


def _add_writes(sums: _Sums, factor: jax.Array, pairs: _Pairs) -> tuple[_Sums, jax.Array]:
    """Adds a level's part of dk_write. It also returns dlog(F) of the tokens that write."""
    # d(writers) = by_query queries + by_key^T keys
    operands = [(pairs.queries, transposed(pairs.by_query))]
    if sums.dk_read is not None:
        operands.append((pairs.keys, pairs.by_key))
    (gradient,) = _sums_of_products(operands)
    d_log = pairs.writers * gradient.astype(jnp.bfloat16)
    return sums._replace(dk_write=sums.dk_write + factor * gradient), d_log


def _add_level(chunk: _Chunk, half: int, level: jax.Array, sums: _Sums) -> _Sums:
    """A level whose pairs lie within one half. Each operand is 0 at the tokens that have the other role."""
    factor = chunk.decay((half, level))
    rounded = factor.astype(jnp.bfloat16)
    reads = idioms.ones_where((idioms.fresh_columns(_HALF) >> level) & 1 == 1, rounded.dtype)
    read_factor = rounded * reads
    d_pairs = _square(chunk.d_pairs, 2 * level + half)
    pairs = _Pairs(
        queries=chunk.times(chunk.q, half, read_factor),
        keys=chunk.times(chunk.k, half, read_factor),
        writers=chunk.times(chunk.k, half, chunk.times_beta(half, rounded - read_factor)),
        by_query=d_pairs,
        by_key=d_pairs,
    )
    sums, by_writes = _add_writes(sums, factor, pairs)
    sums, by_reads = _add_reads(sums, factor, pairs)
    return sums._replace(dg=chunk.add_gate_gradient(sums.dg, by_reads + by_writes, level))


def _add_last_level(chunk: _Chunk, first: _Sums, second: _Sums) -> list[_Sums]:
    """The level at which the second half of the chunk reads what the first half wrote."""
    write_factor = chunk.decay((0, _Span.AFTER))
    read_factor = chunk.decay((1, _Span.UP_TO))
    pairs = _Pairs(
        queries=chunk.times(chunk.q, 1, read_factor),
        keys=chunk.times(chunk.k, 1, read_factor),
        writers=chunk.times(chunk.k, 0, chunk.times_beta(0, write_factor)),
        by_query=_square(chunk.d_pairs, 2 * _LAST_LEVEL),
        by_key=_square(chunk.d_pairs, 2 * _LAST_LEVEL + 1),
    )
    first, by_writes = _add_writes(first, write_factor, pairs)
    first = first._replace(dg=chunk.add_gate_gradient(first.dg, by_writes, _Span.AFTER))
    second, by_reads = _add_reads(second, read_factor, pairs)
    return [first, second._replace(dg=chunk.add_gate_gradient(second.dg, by_reads, _Span.UP_TO))]


def _pack_bf16(sums: _Sums) -> _Sums:
    """Holds one half's sums in bfloat16, which frees the registers that the other half's levels need."""
    return jax.tree.map(lambda tile: lax.optimization_barrier(tile.astype(jnp.bfloat16)), sums)


def _unpack_bf16(chunk: _Chunk, half: int, sums: _Sums) -> _Sums:
    """Multiplies by ones that are loaded only here. Otherwise ptxas would unpack early, and save no registers."""
    real = per_column(chunk.real.at[block(half, _HALF)]).astype(jnp.bfloat16)
    return jax.tree.map(lambda tile: (tile * real).astype(jnp.float32), sums)


def _through_decays(chunk: _Chunk, products: _Sums, d_pairs_ready: Ref) -> _Sums:
    """Step 4, from scale * dO S^T, -dV S^T, V_new dS'^T, and decay_chunk * the row sums of S * dS'."""
    halves = [jax.tree.map(lambda x: x[:, :_HALF], products), jax.tree.map(lambda x: x[:, _HALF:], products)]
    for half in 0, 1:
        halves = _through_states(chunk, half, halves)
    plgpu.barrier_wait(d_pairs_ready)
    first, second = _add_last_level(chunk, *halves)

    def add_levels(half: int, sums: _Sums) -> _Sums:
        # A loop, as the unrolled levels would not fit the registers.
        return lax.fori_loop(0, _LAST_LEVEL, functools.partial(_add_level, chunk, half), sums)

    second = _pack_bf16(second)
    first = _pack_bf16(add_levels(0, first))
    second = add_levels(1, _unpack_bf16(chunk, 1, second))
    return jax.tree.map(lambda *tiles: jnp.concatenate(tiles, 1), _unpack_bf16(chunk, 0, first), second)


# A consumer's whole chunk


def _normalize_in_place(options: GradientOptions, tokens: Ref, per_token: Ref, norm: PerToken) -> None:
    """Applies l2norm to q or k, and clears its padding."""
    tile = idioms.load_tile(tokens)
    if options.l2norm:
        tile *= per_row(per_token.at[norm])
    if options.is_packed:
        tile = jnp.where(per_row(per_token.at[PerToken.REAL]) > 0, tile, 0.0)
    tokens[...] = idioms.narrow(tile, tokens.dtype)


def _sum_over_channels(tile: jax.Array, buffer: Ref) -> jax.Array:
    """Each token's sum. Only rows can be summed in registers, so the tile is transposed through `buffer`."""
    plgpu.commit_smem()
    transposed(buffer)[...] = tile.astype(buffer.dtype)
    plgpu.commit_smem()
    return idioms.load_tile(buffer).sum(1)


def _through_l2norm(
    chunk: _Chunk, per_token: Ref, buffers: _Buffers, q: jax.Array, k: jax.Array, dq: jax.Array, dk: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """For y = x / |x|, dx = (dy - (dy . y) y) / |x|. The consumers exchange their channels' parts of dy . y."""
    strip = lax.axis_index("warpgroup")
    idioms.store_plain(buffers.along.at[strip, 0], _sum_over_channels(q.astype(jnp.float32) * dq, chunk.q))
    idioms.store_plain(buffers.along.at[strip, 1], _sum_over_channels(k.astype(jnp.float32) * dk, chunk.k))
    plgpu.barrier_arrive(buffers.along_ready)
    plgpu.barrier_wait(buffers.along_ready)

    def projected(gradient: jax.Array, x: jax.Array, index: int, norm: PerToken) -> jax.Array:
        shares = [per_column(buffers.along.at[other, index]) for other in range(buffers.along.shape[0])]
        along = functools.reduce(jnp.add, shares)
        return (gradient - along * x.astype(jnp.float32)) * per_column(per_token.at[norm])

    return projected(dq, q, 0, PerToken.QUERY_NORM), projected(dk, k, 1, PerToken.KEY_NORM)


def _store_gate_gradient(result: Ref, place: _Place, dg: jax.Array, backend: Backend) -> None:
    chunk, strip = place.chunk, lax.axis_index("warpgroup")
    if chunk.is_whole(result):
        store_state(result.at[chunk.row, block(chunk.number), place.head, block(strip)], dg)
    else:
        of_head = result.at[chunk.row, :, place.head]
        masked.store_transposed(of_head, chunk.start, chunk.rows_in(result), strip * WIDTH, dg, backend)


def _consume(
    scheduler: _ChunkScheduler, options: GradientOptions, results: _Gradients, buffers: _Buffers, step: jax.Array
) -> None:
    strip = lax.axis_index("warpgroup")
    products = _sum_over_values(scheduler, buffers.values, step)
    diagonals = buffers.diagonals.at[strip]
    keys = tma.tiled(buffers.keys.operand(step))
    per_token = keys.per_token
    beta = None if results.d_beta is None else per_token.at[PerToken.BETA]
    real = per_token.at[PerToken.REAL]
    chunk = _Chunk(keys.q.at[strip], keys.k.at[strip], keys.gates.at[strip], beta, real, buffers.d_pairs, buffers.spans)
    if options.is_packed:
        buffers.keys.wait(step)
        products = _without_padding(products, real)
    _share_pair_gradients(scheduler, options.scale, products, buffers)
    if not options.is_packed:
        buffers.keys.wait(step)
    if options.l2norm or options.is_packed:
        _normalize_in_place(options, chunk.q, per_token, PerToken.QUERY_NORM)
        _normalize_in_place(options, chunk.k, per_token, PerToken.KEY_NORM)
    plgpu.commit_smem()
    plgpu.barrier_arrive(buffers.d_pairs_ready)

    with_states = _Sums(
        dq=options.scale * products.state_d_out,
        dk_read=None if products.state_dv is None else -products.state_dv,
        dk_write=products.d_state_v_new,
        dg=idioms.spread(load_vector(keys.decay_chunk.at[strip]) * load_vector(diagonals.at[_Diagonal.STATE_D_STATE])),
    )
    sums = _through_decays(chunk, with_states, buffers.d_pairs_ready)
    plgpu.barrier_arrive(buffers.d_pairs_read)
    dg = jnp.where(per_column(real) > 0, sums.dg, 0.0) if options.is_packed else sums.dg
    _store_gate_gradient(results.dg, scheduler.place(step), dg, options.backend)

    # The diagonal of dZ: a token reads its own write with no decay.
    q, k = (plgpu.load(transposed(tokens), layout=idioms.TILE) for tokens in (chunk.q, chunk.k))
    own = per_column(diagonals.at[_Diagonal.OWN])
    dk = dk_write = sums.dk_write + own * q.astype(jnp.float32)
    if sums.dk_read is not None:
        own *= per_column(beta)
        dk = sums.dk_read + per_column(beta) * dk_write
        by_write = _sum_over_channels(k.astype(jnp.float32) * dk_write, chunk.k)
        dv_dot_v_new = load_vector(diagonals.at[_Diagonal.DV_DOT_V_NEW])
        d_beta = beta_gradient(load_vector(beta), dv_dot_v_new / scheduler.strips, by_write)
        d_beta = jnp.where(load_vector(real) > 0, d_beta, 0.0) if options.is_packed else d_beta
        place = scheduler.place(step)
        place.chunk.store(results.d_beta.at[strip], place.head, d_beta, options.backend)
    dq = sums.dq + own * k.astype(jnp.float32)
    if options.l2norm:
        dq, dk = _through_l2norm(chunk, per_token, buffers, q, k, dq, dk)
    plgpu.commit_smem()
    transposed(chunk.q)[...] = dq.astype(q.dtype)
    transposed(chunk.k)[...] = dk.astype(k.dtype)
    plgpu.commit_smem()
    buffers.keys.release(step)


# The kernel and its launch


def _kernel(
    scheduler: _ChunkScheduler,
    options: GradientOptions,
    inputs: tuple[ValueInputs, KeyInputs, Schedule | None],
    results: _Gradients,
    buffers: _Buffers,
) -> None:
    values, keys, schedule = inputs
    scheduler = scheduler._replace(schedule=schedule)

    def consumer() -> None:
        pl.when(lax.axis_index("warpgroup") == 0)(buffers.spans.fill)
        plgpu.commit_smem()
        plgpu.barrier_arrive(buffers.d_pairs_ready)  # its first phase says that the spans are filled
        plgpu.barrier_wait(buffers.d_pairs_ready)
        plgpu.barrier_arrive(buffers.d_pairs_read)
        pl.loop(0, scheduler.steps())(functools.partial(_consume, scheduler, options, results, buffers))
        plgpu.barrier_wait(buffers.d_pairs_read)  # whoever waits on a barrier must see each of its phases

    producer = functools.partial(_producer, scheduler, values, keys, results, buffers)
    take_roles(Role(consumer, registers=240, warpgroups=scheduler.strips), Role(producer, registers=24))


def _buffers(scheduler: _ChunkScheduler, k: Ref, d_out: Ref, *, has_dv: bool) -> _Buffers:
    strips = scheduler.strips
    dtype = k.dtype
    depth = min(scheduler.value_tiles, 2)
    tile = tma.buffer_for(d_out, depth, CHUNK, WIDTH)
    states = idioms.tiles((depth, strips, WIDTH, WIDTH), dtype)
    value_slots = ValueInputs(tile, tile if has_dv else None, tile, states, states)
    value_copies = 3 if has_dv else 2
    tokens = tma.buffer_for(k, 1, strips, CHUNK, WIDTH)
    gates = idioms.tiles((1, strips, CHUNK, WIDTH), jnp.float16)
    key_slots = KeyInputs(
        tokens, tokens, gates, decay_chunk=idioms.vectors(1, strips), per_token=idioms.vectors(1, len(PerToken))
    )
    return _Buffers(
        values=ring_of(value_slots, copies=value_copies + 2 * strips, consumers=strips),
        keys=ring_of(key_slots, copies=3 * strips + 2, consumers=strips),
        spans=_Spans.buffers(),
        d_pairs=_squares(2 * _LEVELS, dtype),
        diagonals=idioms.vectors(strips, len(_Diagonal)),
        along=idioms.vectors(strips, 2),
        d_pairs_ready=plgpu.Barrier(num_arrivals=strips),
        d_pairs_read=plgpu.Barrier(num_arrivals=strips),
        along_ready=plgpu.Barrier(num_arrivals=strips),
    )


def gradients(
    values: ValueInputs, keys: KeyInputs, schedule: Schedule | None, gates: tuple[int, int], options: GradientOptions
) -> _Gradients:
    """`gates` are the time and the K of g."""
    backend = options.backend
    batch, heads, chunks, value_dim, key_dim = values.states.shape
    blocks = min(backend.device.cores, batch * heads * chunks)
    scheduler = _ChunkScheduler(batch, heads, chunks, value_dim // WIDTH, key_dim // WIDTH, blocks)
    tokens = jax.ShapeDtypeStruct((batch, keys.k.shape[1], heads, keys.k.shape[3]), keys.k.dtype)
    time, channels = gates
    d_beta = jax.ShapeDtypeStruct((scheduler.strips, batch, time, heads), jnp.float32)
    wanted = _Gradients(
        dq=tokens,
        dk=tokens,
        dg=jax.ShapeDtypeStruct((batch, time, heads, channels), jnp.float32),
        d_beta=None if values.dv is None else d_beta,
    )
    kernel = functools.partial(_kernel, scheduler, options)
    buffers = _buffers(scheduler, *for_buffers((keys.k, values.d_out), schedule, backend), has_dv=values.dv is not None)
    inputs = values, keys, schedule
    return launch(kernel, "channels_gradients", inputs, wanted, buffers, blocks, scheduler.strips + 1, backend)
