"""dq, dk and dg on Hopper for heads that share q and k, as Mamba-2's do (Dao and Gu, arXiv:2405.21060).

The formulas are those of `gradients.py`. That kernel carries one head's S through the chunks, so it must store dq and
dk for every head. Here the forward pass has stored S too. A block takes one chunk, keeps its Q and K in shared memory,
and streams the heads h of the group past them:

    dP = sum over h of scale * (dO_h V_h^T) * D_h
    dQ = sum over h of scale * decay_from_start_h * dO_h S_h^T + dP K
    dK = sum over h of decay_to_end_h * V_h dS'_h^T + dP^T Q

So Q K^T and the two products with dP are computed once for the group, and dq and dk are stored once.

Memory bounds its speed. With K = 128 and V = 64, a head's step reads 48 KiB for 3.1 MFLOP, and two thirds of those
bytes are S and dS'. No tile is transposed here: a token is a row, so its terms of dg are sums within a warp.

    warpgroup   work                                          waits on                        arrives on
    producer    loads Q and K, then dO, V, S and dS' by TMA   released                        shared, loaded
    score       Q K^T; each head's dP and dg                  shared, loaded, summed          cleared, released, scored
    dq; dk      each one's sum over the heads, and its        cleared, loaded, scored, done   summed, done
                terms of dg; half of sum(S * dS') each

One step, which is one head:

1. The producer's copies land in a stage of the ring: `loaded`.
2. The dq warpgroup adds dO S^T to its sum, and the dk warpgroup V dS'^T. They store their terms of dg: `summed`.
3. Meanwhile the score warpgroup adds the head's dP to its sum, and computes the pairs' terms of dg.
4. It adds the other terms, and stores dg: `released`.

After the last head the score warpgroup stores dP: `scored`. The other two add their products with it: `done`. They then
write dQ and dK over Q and K, and store them by TMA.

Padding may hold NaN. The score warpgroup clears it in Q and K: `cleared`. In dO and V it spoils only its own row or
column of each product, which a select then drops.
"""

import functools
import itertools
import operator
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_attn.chunked.mosaic.decay import ChunkMask, zero_padding
from pallas_attn.chunked.mosaic.pipeline import DEPTHS, for_buffers
from pallas_attn.chunked.mosaic.schedule import Chunk, Schedule, laid_out
from pallas_attn.chunked.packing import CHUNK
from pallas_attn.core.arrays import unravel
from pallas_attn.gpu.mosaic import idioms, tma
from pallas_attn.gpu.mosaic.idioms import WIDTH, block, load_tile, load_vector, per_column, per_row, spread, transposed
from pallas_attn.gpu.mosaic.launch import Role, fits, launch, take_roles
from pallas_attn.gpu.mosaic.ring import Ring, ring_of
from pallas_attn.gpu.refs import Ref
from pallas_attn.linear.algebra import Inputs, Options
from pallas_attn.linear.mosaic.gradients import fill, later_pairs
from pallas_attn.linear.mosaic.pipeline import strips
from pallas_attn.linear.mosaic.scan import weighted_scores
from pallas_attn.linear.scan import Factor, Layout, Scan, ScanInputs, ScanOutputs, as_partial_sums

_FEWEST_HEADS = 3  # in a group; for two, storing S would cost as many bytes as their dq and dk
_MAX_VALUE_DIM = 2 * WIDTH  # two stages of a wider S and dS' would not fit shared memory


def takes(inputs: Inputs, options: Options) -> bool:
    """It has no feature map, no normaliser and none of float16's descales."""
    _, _, heads, value_dim = inputs.v.shape
    is_plain = inputs.v.dtype == jnp.bfloat16 and not (options.elu or options.normalize)
    return is_plain and heads >= _FEWEST_HEADS * inputs.k.shape[2] and value_dim <= _MAX_VALUE_DIM


# Shared memory


class _Stage(NamedTuple):
    """What passes through the ring. The same record holds the whole arrays, and one head's buffers."""

    d_out: Ref
    v: Ref
    state: Ref  # the block's columns of S^T
    d_state: Ref
    factors: Ref


class _Shared(NamedTuple):
    """What all heads of the group share."""

    q: Ref
    k: Ref
    packing: Ref


class _Barriers(NamedTuple):
    shared: Ref
    cleared: Ref
    summed: Ref  # one for each stage
    scored: Ref
    done: Ref


class _Buffers(NamedTuple):
    ring: Ring[_Stage]
    shared: _Shared
    scratch: Ref  # a tile for the pairs' terms of dg, and at last for dP
    token_terms: Ref  # [stages, 2, tokens]: q . dQ_inter and k . dK_inter
    state_terms: Ref  # [stages, 2, 64]: partial sums of S * dS'
    barriers: _Barriers


def _buffers(shared: _Shared, arrays: _Stage, columns: int, depth: int) -> _Buffers:
    value_dim = arrays.state.shape[3]
    tokens = tma.buffer_for(arrays.v, depth, CHUNK, value_dim)
    states = idioms.tiles((depth, value_dim, columns), arrays.state.dtype)
    slots = _Stage(tokens, tokens, states, states, idioms.vectors(depth, arrays.factors.shape[3]))
    rows = tma.buffer_for(shared.q, CHUNK, columns)
    packing = None if shared.packing is None else idioms.vectors(len(ChunkMask))
    barriers = _Barriers(
        shared=plgpu.Barrier(num_arrivals=2 * tma.arrivals(shared.q, CHUNK, columns) + (packing is not None)),
        cleared=plgpu.Barrier(),
        summed=plgpu.Barrier(num_arrivals=2, num_barriers=depth),
        scored=plgpu.Barrier(),
        done=plgpu.Barrier(num_arrivals=2),
    )
    return _Buffers(
        ring_of(slots, copies=2 * tma.arrivals(arrays.v, CHUNK, value_dim) + 3, consumers=1),
        _Shared(rows, rows, packing),
        scratch=idioms.tiles((CHUNK, CHUNK), jnp.bfloat16),
        token_terms=idioms.vectors(depth, 2),
        state_terms=idioms.vectors(depth, 2),
        barriers=barriers,
    )


# A block's place


class _KernelInputs(NamedTuple):
    shared: _Shared
    arrays: _Stage
    schedule: Schedule | None


class _Block:
    """A block of columns of K, one chunk of one row, and the `steps` heads whose dq and dk it sums."""

    def __init__(self, scan: Scan, inputs: _KernelInputs, outputs: ScanOutputs, buffers: _Buffers) -> None:
        self.scan = scan
        self.inputs = inputs
        self.outputs = outputs
        self.for_tma = buffers
        self.buffers = tma.tiled(buffers)
        batch, chunks, heads, _, key_dim = inputs.arrays.state.shape
        self.width = self.buffers.shared.q.shape[1]
        self.sums = outputs.out.shape[2]
        self.steps = heads // self.sums
        place = unravel(lax.axis_index("block"), batch, chunks, self.sums, key_dim // self.width)
        self.row, self.chunk, self.sum, self.part = place
        self.place = Chunk.at(inputs.schedule, self.row, self.chunk)

    def head(self, step: jax.Array) -> jax.Array:
        return self.sum * self.steps + step

    def tokens(self, ref: Ref, head: jax.Array, first_column: int | jax.Array = 0) -> tma.Tile:
        return self.place.tile(ref, head, first_column)

    def own_columns(self, ref: Ref) -> tma.Tile:
        """The block's tile of q, k or their gradients."""
        return self.tokens(ref, lax.div(self.sum, self.sums // ref.shape[2]), self.part * self.width)


# The three roles


def _producer(this: _Block) -> None:
    shared, arrays, ring = this.inputs.shared, this.inputs.arrays, this.for_tma.ring
    barrier, buffers = this.for_tma.barriers.shared, this.for_tma.shared
    this.own_columns(shared.q).load(buffers.q, barrier)
    this.own_columns(shared.k).load(buffers.k, barrier)
    if shared.packing is not None:
        plgpu.copy_gmem_to_smem(shared.packing.at[this.row, this.chunk], buffers.packing, barrier)

    @pl.loop(0, this.steps)
    def _(step: jax.Array) -> None:
        ring.wait_for_release(step - ring.depth)
        stage, barrier, head = ring.at(step), ring.barrier(step), this.head(step)
        this.tokens(arrays.d_out, head).load(stage.d_out, barrier)
        this.tokens(arrays.v, head).load(stage.v, barrier)
        for array, buffer in (arrays.state, stage.state), (arrays.d_state, stage.d_state):
            view = array.at[this.row, this.chunk, head, :, block(this.part, this.width)]
            plgpu.copy_gmem_to_smem(view, buffer, barrier)
        plgpu.copy_gmem_to_smem(arrays.factors.at[this.row, head, this.chunk], stage.factors, barrier)

    ring.drain(this.steps, ring.depth)


def _score_warpgroup(this: _Block) -> None:
    buffers = this.buffers
    ring, (q, k, packing), barriers = buffers.ring, buffers.shared, buffers.barriers
    plgpu.barrier_wait(barriers.shared)
    if packing is not None:
        zero_padding(packing, q, k)
    plgpu.barrier_arrive(barriers.cleared)
    query_key = idioms.product(q, transposed(k))

    def add_head(step: jax.Array, total: jax.Array) -> jax.Array:
        ring.wait(step)
        stage, slot = ring.operand(step), ring.slot(step)
        # dP = scale * (dO V^T) * D
        d_scores = weighted_scores(this.scan, stage.factors, packing, idioms.product(stage.d_out, transposed(stage.v)))
        if packing is not None:
            d_scores = jnp.where(per_column(packing.at[ChunkMask.REAL]) > 0, d_scores, 0.0)
        total += d_scores
        # dlog(D) = dP * (Q K^T)
        fill(buffers.scratch, d_scores * query_key)
        later = later_pairs(buffers.scratch)

        plgpu.barrier_wait(barriers.summed.at[slot])
        by_query, by_key = (buffers.token_terms.at[slot, side] for side in range(2))
        by_state = sum(per_column(buffers.state_terms.at[slot, side]).sum(1) for side in range(2))
        # dg_t = sum over j < t of (later[t, j] + by_key[j]) + sum over i >= t of by_query[i] + by_state
        dg = jnp.where(idioms.triangle(operator.gt), later + per_column(by_key), per_column(by_query)).sum(1)
        dg += by_state * (this.scan.scale * stage.factors[Factor.DECAY_CHUNK, 0])
        idioms.store_plain(this.outputs.dg.at[this.row, this.head(step), this.chunk, this.part], dg)
        plgpu.commit_smem()
        ring.release(step)
        return total

    fill(buffers.scratch, lax.fori_loop(0, this.steps, add_head, idioms.zeros(CHUNK)))
    plgpu.barrier_arrive(barriers.scored)


def _state_terms(stage: _Stage, side: int) -> jax.Array:
    """Partial sums of S * dS' over every other tile of 64 x 64."""
    rows, columns = (range(size // WIDTH) for size in stage.state.shape)
    total = plgpu.layout_cast(jnp.zeros(WIDTH, jnp.float32), idioms.PER_ROW)
    for row, column in list(itertools.product(rows, columns))[side::2]:
        place = block(row), block(column)
        total += (load_tile(stage.state.at[place]) * load_tile(stage.d_state.at[place])).sum(1)
    return total


def _gradient_warpgroup(this: _Block, side: int) -> None:
    """Side 0 computes dQ, and side 1 dK."""
    buffers = this.buffers
    ring, (q, k, packing), barriers = buffers.ring, buffers.shared, buffers.barriers
    own, other = (k, q) if side else (q, k)
    plgpu.barrier_wait(barriers.cleared)

    def add_head(step: jax.Array, totals: list[jax.Array]) -> list[jax.Array]:
        ring.wait(step)
        stage, slot = ring.operand(step), ring.slot(step)
        idioms.store_plain(buffers.state_terms.at[slot, side], _state_terms(stage, side))
        if side:  # the scan for dv left the scale out of dS'
            tokens, state = stage.v, stage.d_state
            weights = this.scan.scale * load_vector(stage.factors.at[Factor.KEY_WEIGHT])
        else:
            tokens, state = stage.d_out, stage.state
            weights = load_vector(stage.factors.at[Factor.QUERY_WEIGHT])
        terms, sums = [], []
        for total, columns, primal in zip(totals, strips(state), strips(own), strict=True):
            # dO S^T, or V dS'^T
            tile = idioms.product(tokens, columns)
            if packing is not None:
                tile = jnp.where(per_row(packing.at[ChunkMask.REAL]) > 0, tile, 0.0)
            terms.append((tile * load_tile(primal)).sum(1))
            sums.append(total + tile * spread(weights))
        idioms.store_plain(buffers.token_terms.at[slot, side], functools.reduce(operator.add, terms) * weights)
        plgpu.commit_smem()
        plgpu.barrier_arrive(barriers.summed.at[slot])
        return sums

    totals = lax.fori_loop(0, this.steps, add_head, [idioms.zeros(WIDTH) for _ in strips(own)])
    plgpu.barrier_wait(barriers.scored)
    d_scores = transposed(buffers.scratch) if side else buffers.scratch
    # dQ = dQ_inter + dP K, or dK = dK_inter + dP^T Q
    totals = [idioms.add_products(total, (d_scores, tile)) for total, tile in zip(totals, strips(other), strict=True)]
    plgpu.commit_smem()
    plgpu.barrier_arrive(barriers.done)
    plgpu.barrier_wait(barriers.done)
    for total, tile in zip(totals, strips(own), strict=True):
        tile[...] = total.astype(tile.dtype)
    plgpu.commit_smem()
    this.own_columns(this.outputs.dk if side else this.outputs.out).store(this.for_tma.shared[side])


# The launch


def launch_gradients(
    scan: Scan, given: ScanInputs, factors: jax.Array, layout: Layout, wanted: ScanOutputs
) -> ScanOutputs:
    """It takes the arguments of the scan for dq, whose queries are dO, keys v, values k and primal q."""
    assert given.chunk_states is not None and given.d_states is not None
    for_tma = functools.partial(tma.operand, backend=scan.backend)
    packing, schedule = laid_out(layout, given.keys.shape[1], steps_single_tokens=False)
    q, k, v, d_out = map(for_tma, (given.primal, given.values, given.keys, given.queries))
    shared, arrays = _Shared(q, k, packing), _Stage(d_out, v, given.chunk_states.kv, given.d_states.kv, factors)
    batch, chunks, _, value_dim, key_dim = given.d_states.kv.shape
    columns = 2 * WIDTH if key_dim % (2 * WIDTH) == 0 and value_dim == WIDTH else WIDTH
    q, v = for_buffers((q, v), schedule, scan.backend)
    buffers = next(filter(fits, (_buffers(shared._replace(q=q), arrays._replace(v=v), columns, n) for n in DEPTHS)))
    gradient = jax.eval_shape(for_tma, wanted.out)
    outputs = as_partial_sums(wanted, factors, of_delta=0, of_dg=key_dim // columns)._replace(out=gradient, dk=gradient)

    def body(inputs: _KernelInputs, outputs: ScanOutputs, buffers: _Buffers) -> None:
        this = _Block(scan, inputs, outputs, buffers)
        sides = (Role(functools.partial(_gradient_warpgroup, this, side), 160) for side in range(2))
        score, producer = (functools.partial(role, this) for role in (_score_warpgroup, _producer))
        take_roles(*sides, Role(score, 168), Role(producer, 24))

    blocks = batch * chunks * gradient.shape[2] * (key_dim // columns)
    inputs = _KernelInputs(shared, arrays, schedule)
    outputs = launch(body, "linear_group_gradients", inputs, outputs, buffers, blocks, 4, scan.backend)
    return outputs._replace(out=tma.result(outputs.out, wanted.out), dk=tma.result(outputs.dk, wanted.dk))
