"""The chunk-parallel kernel for dq, dk, dg and dbeta: `chunk.gradients`, shared out among three warpgroups.

A fourth streams in 64 columns of V at a time, over which each of the three sums its own products:

    pairs      W dO^T and W dV^T, which give the weights between tokens, then dg and dbeta
    queries    dO S^T, which gives dq, and sum(S * dS')
    keys       dV S^T and W dS'^T, which give dk

A block takes a few heads that share q and k in a row, and sums their dq and dk before they leave.
"""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_attn.common.arrays import sum_groups, unravel
from pallas_attn.common.mosaic import idioms
from pallas_attn.common.mosaic.gates import Decay, Mark, visible, zero_padding
from pallas_attn.common.mosaic.idioms import (
    WIDTH,
    Ref,
    block,
    finished,
    load_vector,
    narrow,
    per_column,
    per_row,
    spread,
    store_plain,
    transposed,
)
from pallas_attn.common.segments import CHUNK
from pallas_attn.delta.chunk import Options, beta_gradient
from pallas_attn.delta.mosaic.table import Row

STAGES = 2
# Each head rounds the running sum of dq and dk to 16 bits. Larger groups are finished in float32 outside.
MOST_SUMMED_HEADS = 4


class Slices(NamedTuple):
    """What is streamed, 64 columns of V at a time."""

    residuals: Ref
    dv: Ref
    d_out: Ref
    states: Ref  # S^T: [batch, heads, chunks, V, K]
    d_states: Ref  # dS'^T


class Head(NamedTuple):
    """What is loaded once for each chunk and head."""

    q: Ref
    k: Ref
    table: Ref
    marks: Ref


class Results(NamedTuple):
    dq: Ref
    dk: Ref
    gates: Ref  # [key blocks, batch, heads, chunks, (dg, dbeta), CHUNK]


class Shares(NamedTuple):
    """What `queries` and `keys` hand to `pairs`: the gradients of the logs of the decays."""

    query_reads: Ref
    key_reads: Ref
    writes: Ref  # without beta
    states: Ref  # to be summed


class Buffers(NamedTuple):
    slices: Slices
    head: Head
    query_weights: Ref  # the gradient of K Q^T
    key_weights: Ref  # the gradient of K K^T
    pair_logs: Ref  # the gradient of log D^T
    shares: Shares
    dq: Ref
    dk: Ref
    slice_loaded: Ref
    slice_released: Ref
    head_loaded: Ref
    head_cleared: Ref
    head_released: Ref
    weights_ready: Ref
    shares_ready: Ref


# The operands of wgmma that have one slot. It is an axis of their buffers, for `select_buffers`.
_SINGLE = "head", "query_weights", "key_weights", "pair_logs"


class Job(NamedTuple):
    """One step of a block: a chunk of a head, for some columns of K."""

    step: jax.Array
    row: jax.Array
    chunk: jax.Array
    group: jax.Array
    member: jax.Array
    key_block: jax.Array
    head: jax.Array


@dataclasses.dataclass(frozen=True)
class Config:
    options: Options
    items: tuple[int, int, int, int]  # batch, chunks, groups of heads, blocks of K
    members: int  # heads in a group
    slices: int
    blocks: int

    def for_each_job(self, body: Callable[[Job], None]) -> None:
        worker = lax.axis_index("block")

        @pl.loop(0, idioms.share_of(math.prod(self.items), worker, self.blocks) * self.members)
        def _(step: jax.Array) -> None:
            item = worker + lax.div(step, self.members) * self.blocks
            member = lax.rem(step, self.members)
            row, chunk, group, key_block = unravel(item, *self.items)
            body(Job(step, row, chunk, group, member, key_block, group * self.members + member))


def _slot(config: Config, buffers: Buffers, job: Job, index: int) -> tuple[jax.Array, Slices]:
    slot = lax.rem(job.step * config.slices + index, STAGES)
    return slot, idioms.select_buffers(buffers.slices, slot)


def _load(config: Config, arrays: tuple[Slices, Head], buffers: Buffers, job: Job) -> None:
    slices, head = arrays
    keys = block(job.key_block, buffers.head.k.shape[1])

    def load_slice(index: int) -> None:
        slot, stage = _slot(config, buffers, job, index)
        pl.when(job.step * config.slices + index >= STAGES)(lambda: plgpu.barrier_wait(buffers.slice_released.at[slot]))
        tokens = job.row, block(job.chunk), job.head, block(index)
        state = job.row, job.head, job.chunk, block(index), keys
        for array, place, buffer in zip(slices, [tokens] * 3 + [state] * 2, stage, strict=True):
            plgpu.copy_gmem_to_smem(array.at[place], buffer, buffers.slice_loaded.at[slot])

    for index in range(min(STAGES, config.slices)):
        load_slice(index)
    pl.when(job.step > 0)(lambda: plgpu.barrier_wait(buffers.head_released))
    tokens = job.row, block(job.chunk), lax.div(job.head, slices.dv.shape[2] // head.k.shape[2]), keys
    places = tokens, tokens, (job.row, job.head, job.chunk), (job.row, job.chunk)
    for array, place, buffer in zip(head, places, buffers.head, strict=True):
        if array is not None:
            plgpu.copy_gmem_to_smem(array.at[place], buffer, buffers.head_loaded)
    for index in range(STAGES, config.slices):
        load_slice(index)


def _sum_over_values(
    config: Config, buffers: Buffers, job: Job, operands: Callable[[Slices], Any], *columns: int
) -> list[jax.Array]:
    """The sums of the products that `operands` names as (left, right) pairs."""

    def body(*accumulators: Ref) -> list[jax.Array]:
        for index in range(config.slices):
            slot, stage = _slot(config, buffers, job, index)
            plgpu.barrier_wait(buffers.slice_loaded.at[slot])
            for accumulator, (left, right) in zip(accumulators, operands(stage), strict=True):
                plgpu.wgmma(accumulator, left, right)
            plgpu.wgmma_wait(0)
            plgpu.barrier_arrive(buffers.slice_released.at[slot])
        return [finished(accumulator) for accumulator in accumulators]

    return idioms.with_accumulators(body, *columns)


def _release_head(buffers: Buffers) -> None:
    plgpu.commit_smem()
    plgpu.barrier_arrive(buffers.head_released)


def _pairs(config: Config, results: Results, buffers: Buffers, job: Job) -> None:
    """Tiles here have the writing token j in rows and the reading token i in columns."""
    q, k, table, marks = buffers.head
    products = lambda s: [(s.residuals, transposed(s.d_out)), (s.residuals, transposed(s.dv))]  # noqa: E731
    by_query, by_key = _sum_over_values(config, buffers, job, products, CHUNK, CHUNK)
    own = idioms.diagonal(by_key) / config.items[3]
    plgpu.barrier_wait(buffers.head_loaded)
    if marks is not None:
        zero_padding(marks, q, k)
        plgpu.barrier_arrive(buffers.head_cleared)

    by_query, by_key = by_query * config.options.scale, -by_key
    if config.options.l2norm:
        by_query = by_query * per_column(table.at[Row.QUERY_NORM])
        by_key = by_key * per_column(table.at[Row.KEY_NORM])
    decay = Decay(table.at[Row.SUMMED], marks).between(readers_in_rows=False)
    seen = visible(marks, readers_in_rows=False)
    by_query = jnp.where(seen, by_query * decay, 0.0)
    by_key = jnp.where(seen & idioms.triangle(operator.lt), by_key * decay, 0.0)
    key_norm = load_vector(table.at[Row.KEY_NORM])
    strength = spread(load_vector(table.at[Row.BETA]) * key_norm)
    buffers.query_weights[...] = narrow(by_query * strength, k.dtype)
    buffers.key_weights[...] = narrow(by_key * strength, k.dtype)
    plgpu.commit_smem()
    plgpu.barrier_arrive(buffers.weights_ready)

    by_pair = by_query * idioms.product(k, transposed(q))
    by_pair += by_key * idioms.product(k, transposed(k))
    d_beta = by_pair.sum(1) * key_norm
    buffers.pair_logs[...] = (by_pair * strength).astype(jnp.bfloat16)
    plgpu.commit_smem()
    # dg_t sums the pairs with j < t <= i. The product sums over j < t, with t in rows; nothing cancels.
    before = idioms.product(narrow(jnp.where(idioms.triangle(operator.gt), 1.0, 0.0), jnp.bfloat16), buffers.pair_logs)
    plgpu.barrier_wait(buffers.shares_ready)
    query_reads, key_reads, writes, states = map(per_column, buffers.shares)
    dg = (
        jnp.where(
            idioms.triangle(operator.le), before + (query_reads + key_reads), writes * per_column(table.at[Row.BETA])
        )
        + states
    )
    gates = results.gates.at[job.key_block, job.row, job.head, job.chunk]
    store_plain(gates.at[0], dg.sum(1))
    d_beta += load_vector(buffers.shares.writes)
    store_plain(gates.at[1], beta_gradient(load_vector(table.at[Row.BETA]), own, d_beta))
    _release_head(buffers)


def _wait_for_head(buffers: Buffers) -> None:
    plgpu.barrier_wait(buffers.head_loaded if buffers.head.marks is None else buffers.head_cleared)


def _finish(
    config: Config, buffers: Buffers, job: Job, gradient: jax.Array, x: Ref, norm: Row, total: Ref, result: Ref
) -> None:
    """Adds one head's dq or dk to its group's total, and stores that after the last head."""
    columns = gradient.shape[1]
    if config.options.l2norm:
        # d(norm * x) loses its part along x. `gradient` holds the factor `norm` already.
        along = (gradient * idioms.load_tile(x)).sum(1) * jnp.square(load_vector(buffers.head.table.at[norm]))
        gradient -= spread(along, columns) * idioms.load_tile(x)
    _release_head(buffers)
    plgpu.wait_smem_to_gmem(0, wait_read_only=True)
    if config.members > 1:
        gradient = lax.cond(job.member > 0, lambda: gradient + idioms.load_tile(total), lambda: gradient)
    total[...] = gradient.astype(total.dtype)

    @pl.when(job.member == config.members - 1)
    def _() -> None:
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(total, result.at[job.row, block(job.chunk), job.group, block(job.key_block, columns)])


def _queries(config: Config, results: Results, buffers: Buffers, job: Job) -> None:
    q, k, table, marks = buffers.head
    columns = q.shape[1]
    products = lambda s: [(s.d_out, s.states), (s.states, transposed(s.d_states))]  # noqa: E731
    dq, state_products = _sum_over_values(config, buffers, job, products, columns, WIDTH)
    diagonal = idioms.diagonal(state_products)
    _wait_for_head(buffers)
    dq *= per_row(table.at[Row.READ_QUERY], columns)
    if marks is not None:
        dq = jnp.where(per_row(marks.at[Mark.REAL], columns) > 0, dq, 0.0)  # dO may be NaN at padding
    store_plain(buffers.shares.query_reads, (dq * idioms.load_tile(q)).sum(1))
    store_plain(buffers.shares.states, diagonal * table[Row.ACROSS, 0])
    plgpu.barrier_arrive(buffers.shares_ready)
    plgpu.barrier_wait(buffers.weights_ready)
    dq = idioms.add_products(dq, (transposed(buffers.query_weights), k))
    _finish(config, buffers, job, dq, q, Row.QUERY_NORM, buffers.dq, results.dq)


def _keys(config: Config, results: Results, buffers: Buffers, job: Job) -> None:
    q, k, table, marks = buffers.head
    columns = k.shape[1]
    products = lambda s: [(s.dv, s.states), (s.residuals, s.d_states)]  # noqa: E731
    read, written = _sum_over_values(config, buffers, job, products, columns, columns)
    _wait_for_head(buffers)
    keys, read_scale = idioms.load_tile(k), -load_vector(table.at[Row.READ_KEY])
    write_scale = Decay(table.at[Row.SUMMED], marks).to_end() * load_vector(table.at[Row.KEY_NORM])
    store_plain(buffers.shares.key_reads, (read * keys).sum(1) * read_scale)
    store_plain(buffers.shares.writes, (written * keys).sum(1) * write_scale)
    plgpu.barrier_arrive(buffers.shares_ready)
    dk = read * spread(read_scale, columns) + written * per_row(table.at[Row.WRITE], columns)
    plgpu.barrier_wait(buffers.weights_ready)
    weights = buffers.key_weights
    dk = idioms.add_products(dk, (buffers.query_weights, q), (weights, k), (transposed(weights), k))
    _finish(config, buffers, job, dk, k, Row.KEY_NORM, buffers.dk, results.dk)


def _kernel(config: Config, arrays: tuple[Slices, Head], results: Results, buffers: Buffers) -> None:
    def run(role: Callable[..., None], refs: Any) -> None:
        def step(job: Job) -> None:
            single = {name: idioms.select_buffers(getattr(buffers, name), 0) for name in _SINGLE}
            role(config, refs, buffers._replace(**single), job)

        config.for_each_job(step)

    idioms.take_roles(
        idioms.Role(functools.partial(run, _pairs, results), registers=160),
        idioms.Role(functools.partial(run, _queries, results), registers=136),
        idioms.Role(functools.partial(run, _keys, results), registers=184),
        idioms.Role(functools.partial(run, _load, arrays), registers=32),
    )


def _buffers(head: Head, columns: int) -> Buffers:
    def tiles(*shape: int) -> Any:
        return idioms.tiles(shape, head.k.dtype)

    marks = None if head.marks is None else idioms.vectors(1, len(Mark))
    return Buffers(
        Slices(*[tiles(STAGES, CHUNK, WIDTH)] * 3, *[tiles(STAGES, WIDTH, columns)] * 2),
        Head(tiles(1, CHUNK, columns), tiles(1, CHUNK, columns), idioms.vectors(1, len(Row)), marks),
        query_weights=tiles(1, CHUNK, CHUNK),
        key_weights=tiles(1, CHUNK, CHUNK),
        pair_logs=idioms.tiles((1, CHUNK, CHUNK), jnp.bfloat16),  # float16 could not hold a strong decay
        shares=Shares(*[idioms.vectors()] * 4),
        dq=tiles(CHUNK, columns),
        dk=tiles(CHUNK, columns),
        slice_loaded=plgpu.Barrier(num_arrivals=len(Slices._fields), num_barriers=STAGES),
        slice_released=plgpu.Barrier(num_arrivals=3, num_barriers=STAGES),
        head_loaded=plgpu.Barrier(num_arrivals=len(jax.tree.leaves(head))),
        head_cleared=plgpu.Barrier(),
        head_released=plgpu.Barrier(num_arrivals=3),
        weights_ready=plgpu.Barrier(),
        shares_ready=plgpu.Barrier(num_arrivals=2),
    )


def key_columns(key_dim: int) -> int:
    """How many columns of K one job takes."""
    return 2 * WIDTH if key_dim % (2 * WIDTH) == 0 else WIDTH


def gradients(slices: Slices, head: Head, options: Options) -> Results:
    batch, time, key_heads, key_dim = head.k.shape
    (heads, chunks), columns = head.table.shape[1:3], key_columns(key_dim)
    members = max(count for count in range(1, MOST_SUMMED_HEADS + 1) if heads // key_heads % count == 0)
    items = batch, chunks, heads // members, key_dim // columns
    blocks = min(options.backend.device.cores, math.prod(items))
    config = Config(options, items, members, slices.dv.shape[3] // WIDTH, blocks)
    tokens = jax.ShapeDtypeStruct((batch, time, heads // members, key_dim), head.k.dtype)
    results = Results(tokens, tokens, jax.ShapeDtypeStruct((items[3], batch, heads, chunks, 2, CHUNK), jnp.float32))
    kernel, buffers = functools.partial(_kernel, config), _buffers(head, columns)
    dq, dk, gates = idioms.launch(
        kernel, "delta_gradients", (slices, head), results, buffers, blocks, 4, options.backend
    )
    return Results(sum_groups(dq, key_heads), sum_groups(dk, key_heads), gates.sum(0))
