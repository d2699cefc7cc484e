"""Finds the initial state of each part of a split row, from the maps S -> M S + B of the parts before it.

In reverse, a part changes the state's gradient as dS' -> M^T dS' + B. The kernel is bound by the latency of its
dependent products. A block is one warpgroup with no barriers of its own, and finds 64 columns of one part's state:

    1. Find the nearest earlier part whose M is 0, as nothing before it matters.
    2. For each part from there on, split M and S into two bfloat16 terms each, compute M S by wgmma, and add B.
"""

import functools
import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_attn.chunked.mosaic.pipeline import Shape, load_state, store_state
from pallas_attn.core.arrays import unravel
from pallas_attn.core.backend import Backend
from pallas_attn.gpu.mosaic import idioms
from pallas_attn.gpu.mosaic.idioms import WIDTH, block, transposed
from pallas_attn.gpu.mosaic.launch import launch
from pallas_attn.gpu.refs import Ref


class Maps(NamedTuple):
    """Every part's M."""

    matrices: Ref  # M: [batch, parts, heads, K, K], float32. It is written only where it is not 0.
    is_nonzero: Ref  # [batch, parts, heads], int32


def _tiles_at_once(key_dim: int) -> int:
    """How many tiles of M load together, so that their latencies overlap. A wider state leaves registers for one."""
    return (key_dim // WIDTH) ** 2 if key_dim <= 2 * WIDTH else 1


def _times(matrix: Ref, state: jax.Array, buffers: Ref, reverse: bool) -> jax.Array:
    """M S for a transposed state. Both are split into two bfloat16 terms, which keeps 16 bits of each."""
    strips = range(state.shape[1] // WIDTH)
    places = list(itertools.product(strips, strips))
    totals = [idioms.zeros(WIDTH) for _ in strips]
    at_once = buffers.shape[0]
    for first in range(0, len(places), at_once):
        group = places[first : first + at_once]
        views = (matrix.at[*map(block, place[::-1] if reverse else place)] for place in group)
        tiles = [plgpu.load(view, layout=idioms.TILE, optimized=False) for view in views]
        plgpu.commit_smem()
        for slot, tile in enumerate(tiles):
            buffers[slot, 0], buffers[slot, 1] = idioms.two_parts(tile, jnp.bfloat16)
        plgpu.commit_smem()
        for slot, (row, column) in enumerate(group):
            high, low = (buffers.at[slot, term] if reverse else transposed(buffers.at[slot, term]) for term in range(2))
            state_high, state_low = idioms.two_parts(state[:, column * WIDTH : (column + 1) * WIDTH], jnp.bfloat16)
            # (M S)^T += S^T M^T, for one tile of M
            totals[row] = idioms.add_products(totals[row], (state_high, high), (state_high, low), (state_low, high))
    return jnp.concatenate(totals, 1)


def _chain_kernel(reverse: bool, operands: tuple[Maps, Ref, Ref], result: Ref, buffers: Ref) -> None:
    maps, offsets, initial = operands
    batch, targets, heads, key_dim, value_dim = result.shape
    parts = maps.is_nonzero.shape[1]
    row, target, head, value_block = unravel(lax.axis_index("block"), batch, targets, heads, value_dim // WIDTH)
    columns = block(value_block)

    def part_at(step: jax.Array) -> jax.Array:
        """Steps count the parts in the order of the scan."""
        return parts - 1 - step if reverse else step

    def remembers(step: jax.Array) -> jax.Array:
        return maps.is_nonzero[row, part_at(step), head] != 0

    def advance(step: jax.Array, state: jax.Array) -> jax.Array:
        matrix = maps.matrices.at[row, part_at(step), head]
        state = lax.cond(
            remembers(step), lambda: _times(matrix, state, buffers, reverse), lambda: idioms.zeros(key_dim)
        )
        if offsets is None:
            return state
        return state + load_state(offsets.at[row, part_at(lax.rem(step + 1, parts)), head, :, columns])

    stop = part_at(target) if targets > 1 else jnp.int32(parts)
    start = lax.fori_loop(0, stop, lambda step, start: jnp.where(remembers(step), start, step), jnp.int32(0))
    state = idioms.zeros(key_dim) if initial is None else load_state(initial.at[row, 0, head, :, columns])
    store_state(result.at[row, target, head, :, columns], lax.fori_loop(start, stop, advance, state))


def chain(
    name: str,
    maps: Maps,
    offsets: jax.Array | None,
    initial: jax.Array | None,
    shape: Shape,
    backend: Backend,
    *,
    reverse: bool,
) -> jax.Array:
    """The state that enters each part, or for a `shape` of one span, the state that leaves the last.

    `offsets` holds each part's B at the index of the part that the scan meets next, and the last one's at that of the
    first. `initial` is [batch, 1, heads, K, V]. For either, None is zeros.
    """
    kernel = functools.partial(_chain_kernel, reverse)
    key_dim = maps.matrices.shape[3]
    result: Ref = shape.state(key_dim)
    buffers = idioms.tiles((_tiles_at_once(key_dim), 2, WIDTH, WIDTH), jnp.bfloat16)
    return launch(kernel, name, (maps, offsets, initial), result, buffers, shape.slices, 1, backend)
