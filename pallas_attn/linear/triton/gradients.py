"""The gradient kernel of gated linear attention on Triton: dq, dk and dg of every chunk in parallel.

The gate is that of Mamba-2 (Dao and Gu, "Transformers are SSMs", arXiv:2405.21060), one for each head. The forward
scan stored the state S that enters each chunk, and the scan for dv the gradient dS' of the state that leaves it. So
the chunks need no order. With dP for the gradient of Q K^T:

    dP = scale * (dO V^T) * D
    dQ = dQ_inter + dP K          dQ_inter = scale * decay_from_start * dO S^T
    dK = dK_inter + dP^T Q        dK_inter = decay_to_end * V dS'^T

    dg_t = sum over j < t <= i of (dP * Q K^T)[i, j]        the pairs of tokens that gate t lies between
         + sum over i >= t of q_i . dQ_inter_i              the queries that read the entering state through it
         + sum over j < t of k_j . dK_inter_j               the keys that reach the leaving state through it
         + decay_chunk * sum(S * dS')                       the state that passes through the whole chunk

Every term of dg_t has the factor exp(g_t). A running sum would also add and take away terms that lack it, and their
rounding would bury the dg of a strong gate.

A program takes some columns of K of one chunk of one key head, and loops over the heads that share that key head. So
dq and dk are stored once. Heads that share both q and k also share Q K^T, and only the sum of their dP meets Q and K.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from pallas_attn.chunked.packing import CHUNK
from pallas_attn.chunked.ragged import RaggedBatch, chunks_of
from pallas_attn.core.arrays import ceil_div, indices, keep, power_of_two, take_along_time
from pallas_attn.gpu.refs import Index, Ref
from pallas_attn.gpu.triton.idioms import has_wgmma, load, waited_for
from pallas_attn.gpu.triton.launch import TritonConfig, launch
from pallas_attn.linear.algebra import HI_LO, MIN_SCORE_DESCALE, add_product, float16_descale
from pallas_attn.linear.scan import ChunkStates, Factor, Layout, Scan, ScanInputs, ScanOutputs, as_partial_sums
from pallas_attn.linear.triton.chunk import Chunk, Columns, Config, Head, PerToken, Place, accumulate, matmul, tile_mask


def choose_config(scan: Scan, arrays: ScanInputs) -> Config:
    key_dim, value_dim = (power_of_two(x.shape[3]) for x in (arrays.values, arrays.keys))
    is_plain = not scan.precise and matmul(scan, arrays.keys.dtype).dtype != jnp.float32
    if not is_plain:
        columns, depth, warps, stages = 32, 32, 4, 1
    elif has_wgmma(scan.backend) or key_dim < 128:
        columns, depth, warps, stages = 64, 64, 4, 2
    else:
        columns, depth, warps, stages = 128, 64, 8, 1
    return Config(CHUNK, min(columns, key_dim), TritonConfig(warps, stages), min(depth, value_dim))


class _RaggedChunks(NamedTuple):
    """Each chunk of a ragged row, [batch, chunks]."""

    start: Ref
    length: Ref
    runs: Ref  # 0 if no scan has stored its states


class _KernelInputs(NamedTuple):
    q: Ref
    k: Ref
    v: Ref
    d_out: Ref
    states: ChunkStates
    d_states: ChunkStates
    per_token: PerToken
    ragged: _RaggedChunks | None


class _Program:
    """One program's place in the grid: a block of columns of K, a key head, and a chunk of one row."""

    def __init__(self, scan: Scan, config: Config, inputs: _KernelInputs, outputs: ScanOutputs) -> None:
        self.scan = scan
        self.inputs = inputs
        self.outputs = outputs
        _, time, key_heads, key_dim = outputs.dk.shape  # it may take a large group in parts, each as a key head
        self.column_block = pl.program_id(0)
        self.columns = Columns.block(self.column_block, config.columns, key_dim)
        self.key_head = Head(pl.program_id(1), key_heads)
        self.query_group = outputs.out.shape[2] // key_heads
        self.value_group = inputs.v.shape[2] // key_heads
        self.strip_size = config.depth
        self.strips = ceil_div(inputs.v.shape[3], config.depth)

        row, index = jnp.divmod(pl.program_id(2), inputs.states.kv.shape[1])
        place = Place(row, index, index * CHUNK, time - index * CHUNK, is_whole=time % CHUNK == 0)
        if inputs.ragged is not None:
            place = Place(row, index, inputs.ragged.start[row, index], inputs.ragged.length[row, index], is_whole=False)
        self.chunk = Chunk(scan, config, inputs.k.dtype, inputs.per_token, place)

    def strip(self, index: Index) -> Columns:
        """The products over V take it in strips, so that their operands fit shared memory."""
        return Columns.block(index, self.strip_size, self.inputs.v.shape[3])

    def zeros(self, columns: int | None = None) -> jax.Array:
        return jnp.zeros((CHUNK, columns or self.columns.size), jnp.float32)

    def load_features(self, ref: Ref, head: Head) -> jax.Array:
        """The program's columns of q or k. A hi/lo product does not round their features."""
        tile = self.chunk.load(ref, head, self.columns)
        return self.chunk.dot.round(self.chunk.features(tile, self.columns)) if self.scan.elu_on_values else tile

    def store_gradient(self, ref: Ref, primal: Ref, head: Head, gradient: jax.Array) -> None:
        if self.scan.elu_on_values:
            gradient *= self.chunk.elu_slope(self.chunk.load(primal, head, self.columns))
        self.chunk.store(ref, head, self.columns, gradient)

    def store_partial_dg(self, head: Head, term: int, dg: jax.Array) -> None:
        self.outputs.dg[self.chunk.row, head.index, self.chunk.index, 2 * self.column_block + term] = dg


class _State:
    """One head's stored S^T or dS'^T, [V, K].

    In float16 each row has its own descale. A product sums over the rows, so all are brought to the largest.
    """

    def __init__(self, program: _Program, stored: ChunkStates, head: Head) -> None:
        self.stored = stored
        self.columns = program.columns
        self.place = program.chunk.row, program.chunk.index, head.among(stored.kv.shape[2])
        self.descale: float | jax.Array = 1.0
        if stored.descale is not None:
            self.descale = self._descales(Columns.all_of(stored.descale.shape[3])).max()

    def _descales(self, rows: Columns) -> jax.Array:
        return load(self.stored.descale.at[*self.place, rows.at()], rows.inside)

    def strip(self, rows: Columns) -> jax.Array:
        view = self.stored.kv.at[*self.place, rows.at(), self.columns.at()]
        tile = load(view, tile_mask(rows.inside, self.columns.inside))
        if self.stored.descale is None:
            return tile
        return (tile.astype(jnp.float32) * (self._descales(rows) / self.descale)[:, None]).astype(tile.dtype)

    def k_sum(self) -> jax.Array:
        return load(self.stored.k_sum.at[*self.place, self.columns.at()], self.columns.inside)


def _score_gradient(program: _Program, head: Head, query_key: jax.Array) -> jax.Array:
    """One head's dP. It stores the pairs' part of dg."""
    inputs, chunk = program.inputs, program.chunk

    def add_strip(index: Index, total: jax.Array) -> jax.Array:
        d_out, v = (chunk.load(ref, head, program.strip(index)) for ref in (inputs.d_out, inputs.v))
        # dO V^T
        return total + chunk.dot(d_out, v.T)

    pair_weights = chunk.weights(head).pair
    d_scores = accumulate(program.strips, add_strip, program.zeros(CHUNK))
    if inputs.states.k_sum is not None:  # z is one more column of S, in which v is 1 and dO is -delta
        d_scores += chunk.factor(Factor.QUERY_EXTRA, head)[:, None]
    d_scores *= pair_weights

    t, token = indices(CHUNK, CHUNK)
    dot = HI_LO if chunk.dot.dtype == jnp.float16 else chunk.dot  # these terms can leave float16's range
    # later[t, j] = sum over i >= t of (dP * Q K^T)[i, j]
    later = dot(jnp.where(token >= t, 1.0, 0.0).astype(dot.dtype), d_scores * query_key)
    program.store_partial_dg(head, 0, keep(token < t, later).sum(1))
    return d_scores


class _Products(NamedTuple):
    """The products over V that hold a state."""

    d_out_state: jax.Array  # dO S^T
    v_d_state: jax.Array  # V dS'^T
    state_d_state: jax.Array  # sum(S * dS')


def _inter_chunk_gradients(program: _Program, head: Head, q: jax.Array, k: jax.Array) -> tuple[jax.Array, jax.Array]:
    """One head's dQ_inter and dK_inter. It stores the states' part of dg."""
    inputs, chunk = program.inputs, program.chunk
    state, d_state = (_State(program, stored, head) for stored in (inputs.states, inputs.d_states))
    weights = chunk.weights(head)

    def add_strip(index: Index, sums: _Products) -> _Products:
        rows = program.strip(index)
        d_out, v = (chunk.load(ref, head, rows) for ref in (inputs.d_out, inputs.v))
        tile, d_tile = state.strip(rows), d_state.strip(rows)
        return _Products(
            add_product(chunk.dot, sums.d_out_state, d_out, tile),
            waited_for(program.scan.backend, add_product(chunk.dot, sums.v_d_state, v, d_tile)),
            sums.state_d_state + jnp.sum(tile.astype(jnp.float32) * d_tile.astype(jnp.float32), 1),
        )

    zeros = _Products(program.zeros(), program.zeros(), jnp.zeros(program.strip_size, jnp.float32))
    dq, dk, by_state = accumulate(program.strips, add_strip, zeros)
    dq, dk, by_state = dq * state.descale, dk * d_state.descale, by_state.sum() * state.descale * d_state.descale
    if inputs.states.k_sum is not None:
        k_sum, d_k_sum = state.k_sum(), d_state.k_sum()
        dq += chunk.factor(Factor.QUERY_EXTRA, head)[:, None] * k_sum[None, :]
        dk += d_k_sum[None, :]
        by_state += jnp.sum(k_sum * d_k_sum)
    # The scan for dv left the scale out of dS'. Query heads that share a state each take an equal part of its dS'.
    share = program.scan.scale * inputs.d_states.kv.shape[2] / head.count
    dq *= weights.query[:, None]
    dk *= (share * weights.key)[:, None]

    by_query = jnp.sum(dq * q.astype(jnp.float32), 1)
    by_key = jnp.sum(dk * k.astype(jnp.float32), 1)
    t, token = indices(CHUNK, CHUNK)
    dg = jnp.where(token >= t, by_query[None, :], by_key[None, :]).sum(1)
    program.store_partial_dg(head, 1, dg + share * weights.decay_chunk * by_state)
    return dq, dk


def _add_query_head(program: _Program, k: jax.Array, member: Index, dk: jax.Array) -> jax.Array:
    """Stores one query head's dq, and adds its part of dk. Several heads of the values may share that query head."""
    inputs, dot, group = program.inputs, program.chunk.dot, program.value_group
    query_head = program.key_head.member(member, program.query_group)
    q = program.load_features(inputs.q, query_head)
    query_key = dot(q, k.T)

    def add_scores(member: Index, total: Ref) -> jax.Array:
        return total + _score_gradient(program, query_head.member(member, group), query_key)

    d_scores = accumulate(group, add_scores, program.zeros(CHUNK))
    descale = float16_descale(jnp.abs(d_scores).max(1).max(), MIN_SCORE_DESCALE) if dot.dtype == jnp.float16 else 1.0
    d_scores = dot.round(d_scores * (1 / descale))

    def add_states(member: Index, sums: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        return jax.tree.map(jnp.add, sums, _inter_chunk_gradients(program, query_head.member(member, group), q, k))

    dq, dk = accumulate(group, add_states, (program.zeros(), dk))
    # dQ = dQ_inter + dP K
    program.store_gradient(program.outputs.out, inputs.q, query_head, dq + descale * dot(d_scores, k))
    # dK = dK_inter + dP^T Q
    return dk + descale * dot(program.chunk.transposed(d_scores), q)


def _kernel(program: _Program) -> None:
    inputs, outputs, chunk = program.inputs, program.outputs, program.chunk

    def compute() -> None:
        k = program.load_features(inputs.k, program.key_head)
        dk = accumulate(program.query_group, lambda *turn: _add_query_head(program, k, *turn), program.zeros())
        program.store_gradient(outputs.dk, inputs.k, program.key_head, dk)

    def store_zeros() -> None:
        def of_query_head(member: Index, _: None) -> None:
            head = program.key_head.member(member, program.query_group)
            chunk.store(outputs.out, head, program.columns, program.zeros())

        accumulate(program.query_group, of_query_head, None)
        chunk.store(outputs.dk, program.key_head, program.columns, program.zeros())

    if inputs.ragged is None:
        compute()
    else:
        jax.lax.cond(inputs.ragged.runs[chunk.row, chunk.index] != 0, compute, store_zeros)


def launch_gradients(
    scan: Scan, arrays: ScanInputs, factors: jax.Array, layout: Layout, wanted: ScanOutputs
) -> ScanOutputs:
    """It takes the arguments of the scan for dq, whose queries are dO, keys v, values k and primal q."""
    assert arrays.chunk_states is not None and arrays.d_states is not None
    config = choose_config(scan, arrays)
    batch, time, key_heads, key_dim = wanted.dk.shape
    column_blocks = ceil_div(key_dim, config.columns)
    ragged = None
    if isinstance(layout, RaggedBatch):
        chunks = chunks_of(layout, time)
        runs = take_along_time(layout.runs, chunks.sequence).astype(jnp.int32)
        ragged = _RaggedChunks(chunks.start, chunks.length, runs)
    tokens = arrays.primal, arrays.values, arrays.keys, arrays.queries
    inputs = _KernelInputs(*tokens, arrays.chunk_states, arrays.d_states, PerToken.of(scan, factors, layout), ragged)

    def kernel(inputs: _KernelInputs, outputs: ScanOutputs) -> None:
        _kernel(_Program(scan, config, inputs, outputs))

    wanted = as_partial_sums(wanted, factors, of_delta=0, of_dg=2 * column_blocks)
    grid = column_blocks, key_heads, batch * factors.shape[2]
    return launch(kernel, scan.name, inputs, wanted, grid, config.triton, scan.backend)
