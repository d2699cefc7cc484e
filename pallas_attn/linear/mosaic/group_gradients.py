"""dq, dk and dg on Hopper for heads that share q and k, as Mamba-2's do (Dao and Gu, arXiv:2405.21060).

The formulas are those of `gradients.py`. That kernel carries one head's S through the chunks, so it must store dq and
dk for every head. Here the forward pass has stored S too. A block takes one chunk, keeps its Q and K in shared memory,
and streams the heads h of the group past them:

    dP = sum over h of scale * (dO_h V_h^T) * D_h
    dQ = sum over h of scale * decay_from_start_h * dO_h S_h^T + dP K
    dK = sum over h of decay_to_end_h * V_h dS'_h^T + dP^T Q

So Q K^T and the two products with dP are computed once for the group, and dq and dk are stored once.

Under `Scan.pairs_chunks`, only every other S and dS' is stored: see `pairs.py`. A block then finds the one that it
lacks by a step of the scan over the other chunk of its pair, its partner. These use the partner's tokens and decays:

    in a second chunk   S   = decay_chunk * S + K^T (decay_to_end * V)
    in a first chunk    dS' = decay_chunk * dS' + Q^T (decay_from_start * dO)

Without pairs, memory bounds its speed: two thirds of a step's bytes are S and dS'. The blocks of a pair read the same
states side by side, so one of them finds those in L2, and the instructions bound the speed. No tile of the gradients is
transposed: a token is a row, so its terms of dg are sums within a warp.

    warpgroup   work                                          waits on                     arrives on
    producer    loads Q and K, then dO, V, S and dS' by TMA;  released; in a pair also     shared, loaded; in a
                in a pair, the step over the partner          shared and loaded            pair also rebuilt
    score       Q K^T; each head's dP and dg                  shared, loaded, summed       cleared, released, scored
    dq; dk      each one's sum over the heads, and its        cleared, loaded, rebuilt,    summed, done
                terms of dg; half of sum(S * dS') each        scored, done

One step, which is one head:

1. The producer's copies land in a stage of the ring: `loaded`.
2. In a pair, the producer overwrites the partner's state with the block's own, one head ahead of the others: `rebuilt`.
3. The dq warpgroup adds dO S^T to its sum, and the dk warpgroup V dS'^T. They store their terms of dg: `summed`.
4. Meanwhile the score warpgroup adds the head's dP to its sum, and computes the terms of dg that come from dP.
5. It adds the other terms, and stores dg: `released`.

After the last head the score warpgroup stores dP: `scored`. The other two add their products with it: `done`. They then
write dQ and dK over Q and K, and store them by TMA.

Padding may hold NaN. The score warpgroup clears it in Q and K: `cleared`. In dO and V it spoils only its own row or
column of each product, which a select then drops.
"""

import functools
import itertools
import operator
from collections.abc import Callable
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
from pallas_attn.linear.mosaic.pairs import Pair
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
    states: Ref  # the block's columns of S^T and of dS'^T, along one axis of the buffer
    factors: Ref


class _Shared(NamedTuple):
    """What all heads of the group share."""

    q: Ref
    k: Ref
    packing: Ref


class _Partner(NamedTuple):
    """What the scan's step over the partner reads."""

    keys: Ref  # K or Q, for all heads
    values: Ref  # V or dO, of one head
    factors: Ref
    loaded: Ref  # a barrier for the values and the factors
    rebuilt: Ref  # a barrier for each stage


class _Barriers(NamedTuple):
    shared: Ref
    cleared: Ref
    summed: Ref  # one for each stage
    scored: Ref
    done: Ref


class _Buffers(NamedTuple):
    ring: Ring[_Stage]
    shared: _Shared
    partner: _Partner | None
    scratch: Ref  # a tile for dP's terms of dg, and at last for dP
    token_terms: Ref  # [stages, 2, tokens]: q . dQ_inter and k . dK_inter
    state_terms: Ref  # [stages, 2, 64]: partial sums of S * dS'
    barriers: _Barriers


def _buffers(scan: Scan, shared: _Shared, arrays: _Stage, columns: int, depth: int) -> _Buffers:
    value_dim, factors = arrays.states[0].shape[3], arrays.factors.shape[3]
    tokens = tma.buffer_for(arrays.v, depth, CHUNK, value_dim)
    states = idioms.tiles((depth, 2, value_dim, columns), arrays.v.dtype)
    slots = _Stage(tokens, tokens, states, idioms.vectors(depth, factors))
    rows = tma.buffer_for(shared.q, CHUNK, columns)
    packing = None if shared.packing is None else idioms.vectors(len(ChunkMask))
    shared_copies = 2 * tma.arrivals(shared.q, CHUNK, columns) + (packing is not None)
    partner = None
    if scan.pairs_chunks:
        shared_copies += tma.arrivals(shared.q, CHUNK, columns)
        values = tma.buffer_for(arrays.v, CHUNK, value_dim)
        loaded = plgpu.Barrier(num_arrivals=tma.arrivals(arrays.v, CHUNK, value_dim) + 1)
        partner = _Partner(rows, values, idioms.vectors(factors), loaded, plgpu.Barrier(num_barriers=depth))
    barriers = _Barriers(
        shared=plgpu.Barrier(num_arrivals=shared_copies),
        cleared=plgpu.Barrier(),
        summed=plgpu.Barrier(num_arrivals=2, num_barriers=depth),
        scored=plgpu.Barrier(),
        done=plgpu.Barrier(num_arrivals=2),
    )
    return _Buffers(
        ring_of(slots, copies=2 * tma.arrivals(arrays.v, CHUNK, value_dim) + 3, consumers=1),
        _Shared(rows, rows, packing),
        partner,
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
        batch, heads, chunks, _, _ = inputs.arrays.factors.shape
        self.width = self.buffers.shared.q.shape[1]
        self.sums = outputs.out.shape[2]
        self.steps = heads // self.sums
        parts = inputs.arrays.states[0].shape[4] // self.width
        self.row, self.sum, self.part, self.chunk = unravel(lax.axis_index("block"), batch, self.sums, parts, chunks)
        self.place = Chunk.at(inputs.schedule, self.row, self.chunk)
        self.pair = Pair.of(self.chunk, chunks)  # These two are used only under `Scan.pairs_chunks`.
        self.partner = Chunk.of(None, self.row, self.pair.partner)

    def head(self, step: jax.Array) -> jax.Array:
        return self.sum * self.steps + step

    def own_columns(self, ref: Ref, place: Chunk) -> tma.Tile:
        """The block's columns of q, k or their gradients."""
        return place.tile(ref, lax.div(self.sum, self.sums // ref.shape[2]), self.part * self.width)

    def by_direction(self, load: Callable[[Ref], None], *, forward: Ref, reverse: Ref) -> None:
        """Loads the array that the step over the partner needs. A second chunk takes a step of the forward scan."""
        lax.cond(self.pair.is_second, lambda: load(forward), lambda: load(reverse))


# The scan's step over the partner


def _load_partners_keys(this: _Block, partner: _Partner, barrier: Ref) -> None:
    q, k, _ = this.inputs.shared
    this.by_direction(lambda x: this.own_columns(x, this.partner).load(partner.keys, barrier), forward=k, reverse=q)


def _load_partners_values(this: _Block, step: jax.Array) -> None:
    (d_out, v, _, factors), partner, head = this.inputs.arrays, this.for_tma.partner, this.head(step)
    assert partner is not None
    this.by_direction(
        lambda x: this.partner.tile(x, head).load(partner.values, partner.loaded), forward=v, reverse=d_out
    )
    plgpu.copy_gmem_to_smem(factors.at[this.row, head, this.pair.partner], partner.factors, partner.loaded)


def _step_over_partner(this: _Block, partner: _Partner, stage: _Stage) -> None:
    """Overwrites the partner's state with the block's own."""
    is_second = this.pair.is_second
    weights = per_column(partner.factors.at[jnp.where(is_second, Factor.KEY_WEIGHT.value, Factor.QUERY_WEIGHT.value)])
    weights *= jnp.where(is_second, 1.0, 1 / this.scan.scale)  # the scan for dv left the scale out of dS'
    values = (load_tile(transposed(partner.values)) * weights).astype(partner.values.dtype)
    for tile, keys in zip(strips(stage.states.at[jnp.where(is_second, 0, 1)]), strips(partner.keys), strict=True):
        # S = decay_chunk * S + K^T (decay_to_end * V), or dS' = decay_chunk * dS' + Q^T (decay_from_start * dO)
        state = idioms.add_products(load_tile(tile) * partner.factors[Factor.DECAY_CHUNK, 0], (values, keys))
        tile[...] = state.astype(tile.dtype)


def _rebuild_state(this: _Block, step: jax.Array) -> None:
    """Step 2 of the timeline above."""
    ring, partner = this.buffers.ring, this.buffers.partner
    assert partner is not None
    ring.wait(step)
    plgpu.barrier_wait(partner.loaded)
    pl.when(this.pair.has_partner)(lambda: _step_over_partner(this, partner, ring.operand(step)))
    plgpu.commit_smem()
    plgpu.barrier_arrive(partner.rebuilt.at[ring.slot(step)])
    pl.when(step + 1 < this.steps)(lambda: _load_partners_values(this, step + 1))


# The three roles


def _load_head(this: _Block, step: jax.Array) -> None:
    arrays, ring = this.inputs.arrays, this.for_tma.ring
    stored = this.pair.number if this.scan.pairs_chunks else this.chunk
    ring.wait_for_release(step - ring.depth)
    stage, barrier, head = ring.at(step), ring.barrier(step), this.head(step)
    this.place.tile(arrays.d_out, head).load(stage.d_out, barrier)
    this.place.tile(arrays.v, head).load(stage.v, barrier)
    for index, array in enumerate(arrays.states):
        view = array.at[this.row, stored, head, :, block(this.part, this.width)]
        plgpu.copy_gmem_to_smem(view, stage.states.at[index], barrier)
    plgpu.copy_gmem_to_smem(arrays.factors.at[this.row, head, this.chunk], stage.factors, barrier)


def _producer(this: _Block) -> None:
    shared, ring, partner = this.inputs.shared, this.for_tma.ring, this.for_tma.partner
    barrier, buffers = this.for_tma.barriers.shared, this.for_tma.shared
    this.own_columns(shared.q, this.place).load(buffers.q, barrier)
    this.own_columns(shared.k, this.place).load(buffers.k, barrier)
    if shared.packing is not None:
        plgpu.copy_gmem_to_smem(shared.packing.at[this.row, this.chunk], buffers.packing, barrier)
    if partner is None:
        pl.loop(0, this.steps)(functools.partial(_load_head, this))
    else:
        _load_partners_keys(this, partner, barrier)
        _load_partners_values(this, jnp.int32(0))
        ahead = min(ring.depth - 1, this.steps)
        pl.loop(0, ahead)(functools.partial(_load_head, this))
        plgpu.barrier_wait(barrier)

        @pl.loop(0, this.steps)
        def _(step: jax.Array) -> None:
            _rebuild_state(this, step)
            pl.when(step + ahead < this.steps)(lambda: _load_head(this, step + ahead))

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
    rows, columns = (map(block, range(size // WIDTH)) for size in stage.states.shape[1:])
    total = plgpu.layout_cast(jnp.zeros(WIDTH, jnp.float32), idioms.PER_ROW)
    for place in list(itertools.product(rows, columns))[side::2]:
        total += (load_tile(stage.states.at[0, *place]) * load_tile(stage.states.at[1, *place])).sum(1)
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
        if buffers.partner is not None:
            plgpu.barrier_wait(buffers.partner.rebuilt.at[slot])
        idioms.store_plain(buffers.state_terms.at[slot, side], _state_terms(stage, side))
        if side:  # the scan for dv left the scale out of dS'
            tokens, state = stage.v, stage.states.at[1]
            weights = this.scan.scale * load_vector(stage.factors.at[Factor.KEY_WEIGHT])
        else:
            tokens, state = stage.d_out, stage.states.at[0]
            weights = load_vector(stage.factors.at[Factor.QUERY_WEIGHT])
        terms, sums = [], []
        for total, columns, primal in zip(totals, strips(state), strips(own), strict=True):
            # scale * decay_from_start * dO S^T, or decay_to_end * V dS'^T. Without the barrier, the sums spill.
            tile = lax.optimization_barrier(idioms.product(tokens, columns) * spread(weights))
            if packing is not None:
                tile = jnp.where(per_row(packing.at[ChunkMask.REAL]) > 0, tile, 0.0)
            terms.append((tile * load_tile(primal)).sum(1))
            sums.append(total + tile)
        idioms.store_plain(buffers.token_terms.at[slot, side], functools.reduce(operator.add, terms))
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
    this.own_columns(this.outputs.dk if side else this.outputs.out, this.place).store(this.for_tma.shared[side])


# The launch


def launch_gradients(
    scan: Scan, given: ScanInputs, factors: jax.Array, layout: Layout, wanted: ScanOutputs
) -> ScanOutputs:
    """It takes the arguments of the scan for dq, whose queries are dO, keys v, values k and primal q."""
    assert given.chunk_states is not None and given.d_states is not None
    for_tma = functools.partial(tma.operand, backend=scan.backend)
    packing, schedule = laid_out(layout, given.keys.shape[1], steps_single_tokens=False)
    q, k, v, d_out = map(for_tma, (given.primal, given.values, given.keys, given.queries))
    shared, arrays = _Shared(q, k, packing), _Stage(d_out, v, (given.chunk_states.kv, given.d_states.kv), factors)
    batch, _, _, value_dim, key_dim = given.d_states.kv.shape
    columns = 2 * WIDTH if key_dim % (2 * WIDTH) == 0 and value_dim == WIDTH else WIDTH
    q, v = for_buffers((q, v), schedule, scan.backend)
    buffers = next(
        filter(fits, (_buffers(scan, shared._replace(q=q), arrays._replace(v=v), columns, n) for n in DEPTHS))
    )
    gradient = jax.eval_shape(for_tma, wanted.out)
    outputs = as_partial_sums(wanted, factors, of_delta=0, of_dg=key_dim // columns)._replace(out=gradient, dk=gradient)

    def body(inputs: _KernelInputs, outputs: ScanOutputs, buffers: _Buffers) -> None:
        this = _Block(scan, inputs, outputs, buffers)
        for_side, for_score, for_producer = (136, 152, 88) if scan.pairs_chunks else (160, 168, 24)
        sides = (Role(functools.partial(_gradient_warpgroup, this, side), for_side) for side in range(2))
        score, producer = (functools.partial(role, this) for role in (_score_warpgroup, _producer))
        take_roles(*sides, Role(score, for_score), Role(producer, for_producer))

    blocks = batch * factors.shape[2] * gradient.shape[2] * (key_dim // columns)
    inputs = _KernelInputs(shared, arrays, schedule)
    outputs = launch(body, "linear_group_gradients", inputs, outputs, buffers, blocks, 4, scan.backend)
    return outputs._replace(out=tma.result(outputs.out, wanted.out), dk=tma.result(outputs.dk, wanted.dk))
