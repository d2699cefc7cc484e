"""Linear attention's implementations: what each must offer, and the order in which they are tried."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol, runtime_checkable

import jax
import jax.numpy as jnp
import numpy as np

from pallas_attn.chunked import gates
from pallas_attn.chunked.ragged import RaggedBatch
from pallas_attn.chunked.recurrence import Runs
from pallas_attn.core import refusals
from pallas_attn.core.backend import Backend, Compiler
from pallas_attn.core.dispatch import Implementation, preferring
from pallas_attn.gpu.triton import compilers
from pallas_attn.linear import gla, reference, xla
from pallas_attn.linear.algebra import Inputs, Options, State, is_decoding

_MOSAIC_TILE = 64  # `gpu.mosaic.idioms.WIDTH`, which cannot be imported on every version of JAX


class Call(NamedTuple):
    """What an implementation may decline."""

    dtype: np.dtype
    key_dim: int
    value_dim: int
    normalize: bool
    has_channel_gate: bool  # whether `g` has an entry for each key channel, as in GLA


class LinearAttention(Protocol):
    def run(self, inputs: Inputs, segment_ids: jax.Array | None, options: Options) -> tuple[jax.Array, State]:
        """The output and the final state on one device, differentiably. Only `return_state` needs that state.

        A causal call has as many queries as keys here.
        """


@runtime_checkable
class TakesRagged(Protocol):
    """What an implementation may offer beside `run`, so that no sequence's tokens or states are copied for it."""

    def run_ragged(self, inputs: Inputs, sequences: RaggedBatch, options: Options) -> tuple[jax.Array, State]:
        """As `recurrence.RunRagged` says."""


@dataclasses.dataclass(frozen=True)
class _EitherGate:
    """An implementation that hands a call with a gate for each key channel to `gla.py`."""

    per_head: LinearAttention
    per_channel: Callable[[], Runs[Inputs, Options, State]]

    def run(self, inputs: Inputs, segment_ids: jax.Array | None, options: Options) -> tuple[jax.Array, State]:
        return runs_of(self, inputs).run(inputs, segment_ids, options)


def runs_of(attention: LinearAttention, inputs: Inputs) -> Runs[Inputs, Options, State]:
    """All that an implementation offers for these inputs."""
    if not isinstance(attention, _EitherGate):
        return Runs(attention.run, attention.run_ragged if isinstance(attention, TakesRagged) else None)
    return attention.per_channel() if gates.has_channel_gate(inputs.g) else runs_of(attention.per_head, inputs)


def _mosaic() -> LinearAttention:
    from pallas_attn.linear.mosaic import passes as mosaic

    return _EitherGate(mosaic, gla.on_mosaic)


def _triton() -> LinearAttention:
    from pallas_attn.linear.triton import passes as triton

    return _EitherGate(triton, gla.on_triton)


def _channel_gate_refusal(call: Call) -> refusals.Refusal | None:
    """What neither language's kernels take beside a gate for each key channel."""
    if not call.has_channel_gate:
        return None
    if call.normalize:
        return refusals.Unsupported("it takes a gate for each key channel only without normalize")
    return gates.too_many_channels(call.key_dim)


def _mosaic_declines(call: Call, backend: Backend) -> refusals.Refusal | None:
    if call.has_channel_gate:
        return _channel_gate_refusal(call) or gates.mosaic_declines(backend, call.dtype, call.key_dim, call.value_dim)
    if call.normalize and call.dtype == jnp.float16:
        reason = "it multiplies in the inputs' dtype, and float16 lacks the range for a normalised state"
        return refusals.Unsupported(reason)
    return refusals.of_mosaic(backend, call.dtype) or refusals.too_wide(call.key_dim, call.value_dim, limit=256)


def _triton_declines(call: Call, backend: Backend) -> refusals.Refusal | None:
    return (
        _channel_gate_refusal(call)
        or compilers.declines(backend)
        or refusals.too_wide(call.key_dim, call.value_dim, limit=256)
    )


IMPLEMENTATIONS: tuple[Implementation[Call, LinearAttention], ...] = (
    Implementation("mosaic", Compiler.MOSAIC, _mosaic_declines, _mosaic),
    Implementation("triton", Compiler.TRITON, _triton_declines, _triton),
    Implementation("jax_triton", Compiler.JAX_TRITON, _triton_declines, _triton),
    Implementation("xla", Compiler.XLA, refusals.accepts_all, lambda: _EitherGate(xla, gla.on_xla)),
    Implementation("reference", Compiler.XLA, refusals.accepts_all, lambda: reference),
)


def in_order_for(call: Call, time: int, max_segments: int | None) -> Sequence[Implementation[Call, LinearAttention]]:
    """Without a gate for each channel, two kinds of call prefer Triton to Mosaic.

    For decoding, Triton's small programs move a state faster than one large block on each SM. And Mosaic would copy
    the states of a ragged batch to pad them, unless their dims are whole tiles.
    """
    pads_states = max_segments is not None and (call.key_dim % _MOSAIC_TILE or call.value_dim % _MOSAIC_TILE)
    prefers_triton = (pads_states or is_decoding(time, max_segments or 1)) and not call.has_channel_gate
    return preferring(IMPLEMENTATIONS, Compiler.TRITON) if prefers_triton else IMPLEMENTATIONS
