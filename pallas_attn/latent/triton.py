"""Latent attention in Triton: one kernel attends, and a second merges its splits (see `work.py`).

A program keeps some folded rows of Q, and takes its tiles of latents L in turn. It loads each once, for both products:

    S = Q L^T        P = exp(S - row_max)        O = O * rescale + P L[:, :V]        out = O / row_sum

Triton's tiles are powers of two wide, and 576 is none. So Q and L are each two tiles: a wide one that holds the value
columns, and a narrow one with the rest, which only the scores read.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

from pallas_attn.core.arrays import keep, power_of_two, reciprocal
from pallas_attn.core.backend import Backend
from pallas_attn.core.matmul import Matmul, kernel_matmul, unless_too_deep
from pallas_attn.gpu.refs import Ref, block
from pallas_attn.gpu.triton import idioms
from pallas_attn.gpu.triton.launch import TritonConfig, launch
from pallas_attn.latent.algebra import Inputs, Layout, Options
from pallas_attn.latent.work import Partials, QueryTile, Split, Tiling, Work, run_kernels, typical_rows
from pallas_attn.softmax.algebra import EMPTY, Logits, SoftmaxState, spread

_Place = tuple[jax.Array, jax.Array | pl.Slice]  # one row and a slice of it, or each token's own page and offset

_Carry = tuple[list[jax.Array], SoftmaxState]


@dataclasses.dataclass(frozen=True)
class _Config:
    dot: Matmul
    logits: Logits
    columns: tuple[tuple[int, int], ...]  # the start and the width of each tile of a row


def _load(array: Ref, zero: jax.Array, place: _Place, is_wanted: jax.Array, start: int, width: int) -> jax.Array:
    """Some columns of some tokens, and 0 for any that is not wanted or does not exist.

    `zero` is traced, as Pallas refuses a static slice past the end, and its interpreter any Python int.
    """
    dim = array.shape[3]
    rows, tokens = place
    columns = pl.ds(zero + start, width)
    mask = is_wanted[:, None] if start + width <= dim else is_wanted[:, None] & idioms.inside(columns, dim)[None]
    if isinstance(tokens, pl.Slice):
        view = array.at[rows, tokens, zero, columns]
    else:
        view = array.at[rows[:, None], tokens[:, None], zero, start + lax.iota(jnp.int32, width)[None]]
    return idioms.load(view, mask=mask)


def _load_latents(config: _Config, work: Work, tile: QueryTile, tokens: pl.Slice) -> list[jax.Array]:
    keys = idioms.count(tokens)
    is_real = (keys >= tile.key_start) & (keys < tile.key_stop)
    if work.run_length == work.tiling.keys:
        row, first = work.locate(tile, jnp.asarray(tokens.start))
        place: _Place = row, pl.ds(first, work.tiling.keys)
    else:  # The tile spans several pages, so each key is gathered from its own.
        place = work.locate(tile, keys)
    return [_load(work.latents, 0 * tile.cache_row, place, is_real, *columns) for columns in config.columns]


def _attend(config: _Config, work: Work, partials: Partials, split: Split, nothing: None) -> None:
    tile, dot = split.tile, config.dot
    zero = 0 * split.first_row
    rows = pl.ds(split.first_row, work.tiling.rows)
    q = [
        _load(work.q, zero, (zero, rows), idioms.inside(rows, work.q.shape[1]), *columns) for columns in config.columns
    ]
    stop = work.stop_of(tile, idioms.count(rows))

    def step(index: jax.Array, carry: _Carry) -> _Carry:
        outs, state = carry
        tokens = block(split.first_key_tile + index, work.tiling.keys)
        latents = _load_latents(config, work, tile, tokens)
        values = zip(outs, latents, strict=False)
        # S = Q L^T
        products = dot.of_rows(q, latents)
        keys = idioms.count(tokens)[None]
        scores, _ = config.logits.scores(products)
        scores = keep((keys >= tile.key_start) & (keys < stop[:, None]), scores, -jnp.inf)
        weights, rescale, state = config.logits.online_softmax(scores, state)
        # O = O * rescale + P L[:, :V]
        return [out * spread(rescale, out) + dot(weights, strip) for out, strip in values], state

    state = SoftmaxState(*(jnp.full(work.tiling.rows, value, jnp.float32) for value in EMPTY))
    value_columns = [(start, width) for start, width in config.columns if start < partials.outs.shape[3]]
    zeros = [jnp.zeros((work.tiling.rows, width), jnp.float32) for _, width in value_columns]
    outs, state = lax.fori_loop(0, split.steps, step, (zeros, state))
    for out, columns in zip(outs, value_columns, strict=True):
        out = (out * spread(reciprocal(state.row_sum), out)).astype(partials.outs.dtype)
        partials.outs[zero, pl.ds(split.first_result, work.tiling.rows), zero, pl.ds(*columns)] = out
    for ref, vector in zip(partials.states, state, strict=True):
        ref[lax.div(split.first_result, work.tiling.rows), :] = vector


def _kernel(config: _Config, work: Work, partials: Partials) -> None:
    work.over_splits(pl.program_id(0), functools.partial(_attend, config, work, partials), None)


def _merge_kernel(logits: Logits, inputs: tuple[Work, Partials], results: tuple[Ref, SoftmaxState]) -> None:
    """One program merges one folded row."""
    work, partials = inputs
    out_ref, state_refs = results
    row = pl.program_id(0)
    zeros = jnp.zeros(out_ref.shape[1], jnp.float32)
    values = pl.ds(0, len(zeros))
    out, state = work.merged(row, logits, partials.states, lambda place: partials.outs[0, place, 0, values], zeros)
    out_ref[row, :] = out.astype(out_ref.dtype)
    for ref, value in zip(state_refs, state, strict=True):
        ref[row] = value


def _columns(dim: int, value_dim: int) -> tuple[tuple[int, int], ...]:
    strip = power_of_two(value_dim)
    return tuple((start, min(strip, power_of_two(dim - start))) for start in range(0, dim, strip))


def _sizes(backend: Backend, dtype: np.dtype) -> tuple[int, int, TritonConfig]:
    """The most rows that a program takes, the keys in a tile, and the launch. Widest latents fill shared memory."""
    if dtype == jnp.float32:
        return 16, 16, TritonConfig(8, 1)
    return (32, 32, TritonConfig(4, 3)) if idioms.has_large_shared_memory(backend) else (32, 16, TritonConfig(4, 3))


def _launches(inputs: Inputs, layout: Layout, options: Options) -> tuple[jax.Array, SoftmaxState]:
    backend = options.backend
    dtype = inputs.q.dtype
    most_rows, keys, schedule = _sizes(backend, dtype)
    rows, blocks = typical_rows(inputs, layout), backend.device.cores
    tiling = Tiling.of(rows, most_rows=most_rows, fitted=power_of_two, keys=keys, blocks=blocks)
    work = Work.of(inputs, layout, options, tiling)
    logits = options.logits if backend.interpret else dataclasses.replace(options.logits, exp2=idioms.flushed_exp2)
    dot = unless_too_deep(kernel_matmul(backend, dtype), inputs.q.shape[3])
    config = _Config(dot, logits, _columns(inputs.q.shape[3], options.value_dim))
    kernel = functools.partial(_kernel, config)
    partials = work.partials(value_columns=power_of_two(options.value_dim), state_rows=tiling.rows)
    partials = launch(kernel, "latent_attend", work, partials, (work.blocks,), schedule, backend)

    rows = work.q.shape[1]
    vector = jax.ShapeDtypeStruct((rows,), jnp.float32)
    results: Ref = jax.ShapeDtypeStruct((rows, power_of_two(options.value_dim)), dtype), SoftmaxState(vector, vector)
    merge = functools.partial(_merge_kernel, options.logits)
    return launch(merge, "latent_merge", (work, partials), results, (rows,), TritonConfig(warps=1), backend)


def run(inputs: Inputs, layout: Layout, options: Options) -> tuple[jax.Array, jax.Array]:
    return run_kernels(_launches, inputs, layout, options)
