"""The kernel that merges split-K's partial results on Hopper (see `decoding.py`).

For one query, each split s has given a normalised output O_s and its row's state. A sink counts as a split with O = 0.

    row_max = max_s row_max_s        w_s = row_sum_s exp(row_max_s - row_max)        out = sum_s w_s O_s / sum_s w_s

A block is one warpgroup, with no shared memory and no barrier, and takes a strip of one query's value columns. The
latency of its loads bounds its speed. So the loops over the splits are unrolled, and it runs in three steps:

    1. Load every split's state and strip of O, with all loads in flight together.
    2. Compute the weights and the weighted sum.
    3. Store the strip. The block of the first strip also stores the merged state.
"""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_attn.core.arrays import keep, reciprocal, resize, round_up
from pallas_attn.gpu.mosaic import idioms
from pallas_attn.gpu.mosaic.launch import launch_in_place
from pallas_attn.gpu.refs import Index, Ref, block
from pallas_attn.softmax.algebra import Logits, Options, SoftmaxState
from pallas_attn.softmax.decoding import SplitResults

_THREADS = 128  # of a warpgroup
_SPLITS_AT_ONCE = 8  # if their number is traced


def _kernel(
    logits: Logits, strip: int, splits: SplitResults, results: tuple[Ref, SoftmaxState], no_buffers: None
) -> None:
    out_ref, state_refs = results
    coords = splits.coords_of(lax.axis_index("block"), strip)
    values = block(coords.strip, strip)
    layout = plgpu.Layout.WG_STRIDED((strip,), vec_size=1) if strip == _THREADS else idioms.PER_COLUMN
    at_once = coords.splits if isinstance(coords.splits, int) else _SPLITS_AT_ONCE

    def add(step: Index, carry: tuple[jax.Array, SoftmaxState]) -> tuple[jax.Array, SoftmaxState]:
        out, so_far = carry
        states, outs = [], []
        for index in range(at_once):
            own = step * at_once + index
            split = coords.first_split + (own if isinstance(own, int) else jnp.minimum(own, coords.splits - 1))
            row_max, row_sum = (ref[splits.state_at(coords, split)] for ref in splits.states)
            states.append(
                SoftmaxState(row_max, row_sum if isinstance(own, int) else keep(own < coords.splits, row_sum))
            )
            view = splits.outs.at[*splits.out_at(coords, split), values]
            outs.append(plgpu.load(view, layout=layout, optimized=False))

        row_max = functools.reduce(jnp.maximum, (state.row_max for state in states), so_far.row_max)
        rescale = logits.weights(so_far.row_max, row_max)
        weights = [state.row_sum * logits.weights(state.row_max, row_max) for state in states]
        # An empty split has multiplied the row's first values by 0, and those may be NaN behind a window.
        terms = (
            weight * jnp.where(state.row_sum != 0, part.astype(jnp.float32), 0.0)
            for weight, part, state in zip(weights, outs, states, strict=True)
        )
        row_sum = functools.reduce(jnp.add, weights, so_far.row_sum * rescale)
        return functools.reduce(jnp.add, terms, out * rescale), SoftmaxState(row_max, row_sum)

    @pl.when(coords.is_wanted)
    def _() -> None:
        start = plgpu.layout_cast(jnp.zeros(strip, jnp.float32), layout), splits.initial_state(coords, logits)
        if isinstance(coords.splits, int):
            out, state = add(0, start)
        else:
            out, state = lax.fori_loop(0, lax.div(coords.splits + (at_once - 1), at_once), add, start)
        out = (out * reciprocal(state.row_sum)).astype(out_ref.dtype)
        idioms.store_plain(out_ref.at[coords.row, coords.query, coords.head, values], out)

        @pl.when(coords.strip == 0)
        def _() -> None:
            for ref, value in zip(state_refs, state, strict=True):
                ref[coords.row, coords.head, coords.query] = value


def merge(splits: SplitResults, options: Options) -> tuple[jax.Array, SoftmaxState]:
    value_dim = splits.outs.shape[-1]
    width = round_up(value_dim, 8)
    splits = dataclasses.replace(splits, outs=resize(splits.outs, {-1: width}))
    # In a strip of 128 columns, each thread has one. A narrow strip takes wgmma's layout of a row vector, in which
    # four threads hold the columns and the others hold copies.
    strip = _THREADS if width % _THREADS == 0 else math.gcd(width, 16)
    out, state = splits.into or splits.results()
    out, state = launch_in_place(
        functools.partial(_kernel, options.logits, strip),
        name="softmax_merge",
        inputs=dataclasses.replace(splits, into=None),
        outputs=(out if splits.into is None else resize(out, {-1: width}), state),
        buffers=None,
        blocks=splits.blocks(strip),
        warpgroups=1,
        backend=options.backend,
    )
    return resize(out, {-1: value_dim}), state
