"""Runs a few tokens through several short causal convolutions in one launch, and updates their states in place.

    y[t] = silu(bias + sum over taps of weight[tap] * inputs[t + tap]),    where inputs = concatenate(state, x)

A convolution's state is its last `taps - 1` inputs. Each program processes up to 1024 channels of one convolution for
one row, and keeps their inputs in registers.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from pallas_attn.core.arrays import ceil_div, keep, shape_of
from pallas_attn.core.autodiff import splittable
from pallas_attn.core.backend import Backend
from pallas_attn.gpu.refs import Ref, block
from pallas_attn.gpu.triton.idioms import after_barrier, inside, load, store
from pallas_attn.gpu.triton.launch import TritonConfig, launch

_WIDTH = 1024  # Channels for each program. In 16 bits, each thread then loads 16 bytes.


class Options(NamedTuple):
    backend: Backend


class Inputs(NamedTuple):
    """The arrays of one convolution."""

    state: Ref  # [pool, taps - 1, channels], oldest first
    x: Ref  # [batch, time, channels]
    weight: Ref  # [taps, channels]
    bias: Ref = None  # [channels]


class Results(NamedTuple):
    state: Ref
    y: Ref


class StateUpdate(NamedTuple):
    """How each row of the batch reads and writes its state. Each field is [batch] or None."""

    continues: Ref  # False starts a new document, from a state of zeros.
    slots: Ref  # the row of the pool, or a negative number to skip the row
    commit: Ref  # how many of the tokens the state keeps; never given with segment ids


class _Row(NamedTuple):
    """One program's row. All fields are scalars, and the last three may be None."""

    number: jax.Array
    slot: jax.Array
    continues: jax.Array | None
    is_real: jax.Array | None  # False is padding, which outputs 0 and leaves the state alone.
    commit: jax.Array | None


def _convolve(backend: Backend, row: _Row, channel_block: jax.Array, inputs: Inputs, results: Results) -> None:
    _, time, channel_count = inputs.x.shape
    channels = block(channel_block, _WIDTH)
    mask = inside(channels, channel_count)
    zero = 0 * row.number  # A masked load takes no Python int as an index.
    slot = jnp.maximum(row.slot, 0)
    taps = inputs.weight.shape[0]
    dtype = inputs.x.dtype

    def loaded(view: Ref) -> jax.Array:
        return load(view, mask=mask)

    weights = [loaded(inputs.weight.at[zero + tap, channels]).astype(jnp.float32) for tap in range(taps)]
    bias = 0.0 if inputs.bias is None else loaded(inputs.bias.at[channels]).astype(jnp.float32)
    state = [loaded(inputs.state.at[slot, zero + tap, channels]).astype(dtype) for tap in range(taps - 1)]
    state = [keep(row.continues, earlier, 0) for earlier in state]
    sequence = state + [loaded(inputs.x.at[row.number, zero + token, channels]) for token in range(time)]

    for token in range(time):
        # y = silu(bias + sum over taps of weight[tap] * window[tap])
        window = sequence[token : token + taps]
        summed = bias + sum(weight * x.astype(jnp.float32) for weight, x in zip(weights, window, strict=True))
        y = keep(row.is_real, summed / (1 + jnp.exp(-summed)))
        store(results.y.at[row.number, zero + token, channels], y.astype(dtype), mask=mask)
        if row.commit is None:
            state = window[1:]
        else:
            state = [jnp.where(token < row.commit, new, old) for new, old in zip(window[1:], state, strict=True)]

    is_written = row.slot >= 0
    if row.is_real is not None:
        is_written &= row.is_real
    if row.commit is not None:
        is_written &= row.commit > 0
    for tap, x in enumerate(state):
        values = after_barrier(backend, x.astype(results.state.dtype))
        store(results.state.at[slot, zero + tap, channels], values, mask=mask & is_written)


def _kernel(backend: Backend, refs: tuple[list[Inputs], StateUpdate, Ref], all_results: list[Results]) -> None:
    convolutions, update, segment_ids = refs
    index = pl.program_id(0)
    row = _Row(
        index,
        slot=index if update.slots is None else update.slots[index],
        continues=None if update.continues is None else update.continues[index],
        is_real=None if segment_ids is None else segment_ids[index, 0 * index] != 0,
        commit=None if update.commit is None else update.commit[index],
    )
    # The grid's second axis counts the blocks of channels of all convolutions, one convolution after another.
    channel_block = pl.program_id(1)
    for inputs, results in zip(convolutions, all_results, strict=True):
        blocks = ceil_div(inputs.x.shape[2], _WIDTH)
        convolve = functools.partial(_convolve, backend, row, channel_block, inputs, results)
        pl.when((channel_block >= 0) & (channel_block < blocks))(convolve)
        channel_block -= blocks


def _launch(
    convolutions: list[Inputs], update: StateUpdate, segment_ids: jax.Array | None, options: Options
) -> list[Results]:
    results = [Results(state=shape_of(inputs.state), y=shape_of(inputs.x)) for inputs in convolutions]
    batch = convolutions[0].x.shape[0]
    grid = batch, sum(ceil_div(inputs.x.shape[2], _WIDTH) for inputs in convolutions)
    kernel = functools.partial(_kernel, options.backend)
    # `state` is the first leaf of both records.
    aliases = {len(jax.tree.leaves(convolutions[:n])): n * len(Results._fields) for n in range(len(convolutions))}
    arrays = convolutions, update, segment_ids
    return launch(kernel, "layer_convolutions", arrays, results, grid, TritonConfig(), options.backend, aliases)


# The jit lets a model trace the kernel once, and not once for each layer.
@functools.partial(jax.jit, static_argnums=3)
def run(
    convolutions: list[Inputs], update: StateUpdate, segment_ids: jax.Array | None, options: Options
) -> list[Results]:
    """With segment ids, each row has exactly one token."""
    rows = "batch" if update.slots is None else "rows"  # With slots, any row may reach any state.
    channels = [f"channels.{number}" for number in range(len(convolutions))]
    axes = [Inputs(f"{rows} taps {own}", f"{rows} time {own}", f"taps {own}", own) for own in channels]
    result_axes = [Results(inputs.state, inputs.x) for inputs in axes]
    return splittable(_launch, (axes, rows, rows), result_axes)(convolutions, update, segment_ids, options)
