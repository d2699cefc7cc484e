"""The gated delta rule's implementations: what each must offer, and the order in which they are tried."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple, Protocol, runtime_checkable

import jax
import jax.numpy as jnp
import numpy as np

from pallas_attn.chunked import gates
from pallas_attn.chunked.ragged import RaggedBatch
from pallas_attn.chunked.recurrence import RunRagged, Runs
from pallas_attn.core import refusals
from pallas_attn.core.backend import Backend, Compiler
from pallas_attn.core.collectives import SequenceAxis
from pallas_attn.core.dispatch import Implementation
from pallas_attn.delta import devices, float16, reference, xla
from pallas_attn.delta.algebra import Inputs, Options
from pallas_attn.gpu.triton import compilers
from pallas_attn.kda import algebra as kda
from pallas_attn.kda import xla as kda_xla


class Call(NamedTuple):
    """What an implementation may decline."""

    dtype: np.dtype
    key_dim: int
    value_dim: int
    has_channel_gate: bool  # whether `g` has an entry for each key channel, as in KDA


class DeltaRule(Protocol):
    def run(
        self, inputs: Inputs, segment_ids: jax.Array | None, options: Options
    ) -> tuple[jax.Array, jax.Array | None]:
        """The output and the final state on one device, differentiably. Only `return_state` needs that state."""


@runtime_checkable
class SplitsOverDevices(Protocol):
    """What an implementation may offer beside `run`. Without it, `devices.py` calls `run` three times."""

    def run_over_devices(
        self, inputs: Inputs, segment_ids: jax.Array | None, options: Options, axis: SequenceAxis
    ) -> tuple[jax.Array, jax.Array | None]:
        """`run` with time split over a mesh axis, for one state a row."""


@runtime_checkable
class TakesRagged(Protocol):
    """What an implementation may offer beside `run`, so that no sequence's tokens or states are copied for it."""

    def run_ragged(
        self, inputs: Inputs, sequences: RaggedBatch, options: Options
    ) -> tuple[jax.Array, jax.Array | None]:
        """As `recurrence.RunRagged` says. A module of `kda/` also takes `l2norm`, as its `run` does."""


class _Kda(Protocol):
    def run(
        self, inputs: kda.Inputs, segment_ids: jax.Array | None, options: Options, *, l2norm: bool
    ) -> tuple[jax.Array, jax.Array | None]:
        """`DeltaRule.run`, as the modules of `kda/` have it."""


@dataclasses.dataclass(frozen=True)
class _EitherGate:
    """An implementation that hands a call with a gate for each key channel to its module in `kda/`."""

    per_head: DeltaRule
    per_channel: _Kda

    def run(
        self, inputs: Inputs, segment_ids: jax.Array | None, options: Options
    ) -> tuple[jax.Array, jax.Array | None]:
        run = _of_kda(self.per_channel.run) if gates.has_channel_gate(inputs.g) else self.per_head.run
        return _in_range(run, inputs, segment_ids, options)

    def ragged(self, inputs: Inputs) -> RunRagged[Inputs, Options, jax.Array | None] | None:
        has_channel_gate = gates.has_channel_gate(inputs.g)
        module = self.per_channel if has_channel_gate else self.per_head
        if not isinstance(module, TakesRagged):
            return None
        return functools.partial(_in_range, _of_kda(module.run_ragged) if has_channel_gate else module.run_ragged)

    def run_over_devices(
        self, inputs: Inputs, segment_ids: jax.Array | None, options: Options, axis: SequenceAxis
    ) -> tuple[jax.Array, jax.Array | None]:
        if gates.has_channel_gate(inputs.g) or not isinstance(self.per_head, SplitsOverDevices):
            return devices.over_devices(self.run, inputs, segment_ids, options, axis)
        run = functools.partial(self.per_head.run_over_devices, axis=axis)
        if _rounds_to_float16(inputs, options):
            return float16.run_in_range(run, inputs, segment_ids, options, axis)
        return run(inputs, segment_ids, options)


def runs_of(rule: DeltaRule, inputs: Inputs) -> Runs[Inputs, Options, jax.Array | None]:
    """All that an implementation offers for these inputs."""
    if isinstance(rule, _EitherGate):
        return Runs(rule.run, rule.ragged(inputs), rule.run_over_devices)
    ragged = rule.run_ragged if isinstance(rule, TakesRagged) else None
    return Runs(rule.run, ragged, rule.run_over_devices if isinstance(rule, SplitsOverDevices) else None)


def _of_kda(run: Callable[..., float16.Outputs]) -> Callable[[Inputs, float16.Layout, Options], float16.Outputs]:
    return lambda inputs, layout, options: run(kda.Inputs(*inputs), layout, options, l2norm=options.l2norm)


def _in_range(
    run: Callable[[Inputs, float16.Layout, Options], float16.Outputs],
    inputs: Inputs,
    layout: float16.Layout,
    options: Options,
) -> float16.Outputs:
    if _rounds_to_float16(inputs, options):
        return float16.run_in_range(run, inputs, layout, options)
    return run(inputs, layout, options)


def _rounds_to_float16(inputs: Inputs, options: Options) -> bool:
    """`xla` keeps its intermediates in float32."""
    return inputs.v.dtype == jnp.float16 and options.backend.compiler.is_pallas


def _mosaic() -> DeltaRule:
    from pallas_attn.delta.mosaic import passes
    from pallas_attn.kda.mosaic import passes as kda_mosaic

    return _EitherGate(passes, kda_mosaic)


def _triton() -> DeltaRule:
    from pallas_attn.delta import triton
    from pallas_attn.kda import triton as kda_triton

    return _EitherGate(triton, kda_triton)


def _mosaic_declines(call: Call, backend: Backend) -> refusals.Refusal | None:
    if call.has_channel_gate:
        return gates.mosaic_declines(backend, call.dtype, call.key_dim, call.value_dim)
    return refusals.of_mosaic(backend, call.dtype) or refusals.too_wide(call.key_dim, call.value_dim, limit=256)


def _triton_declines(call: Call, backend: Backend) -> refusals.Refusal | None:
    too_many_channels = gates.too_many_channels(call.key_dim) if call.has_channel_gate else None
    return (
        too_many_channels or compilers.declines(backend) or refusals.too_wide(call.key_dim, call.value_dim, limit=256)
    )


IMPLEMENTATIONS: tuple[Implementation[Call, DeltaRule], ...] = (
    Implementation("mosaic", Compiler.MOSAIC, _mosaic_declines, _mosaic),
    Implementation("triton", Compiler.TRITON, _triton_declines, _triton),
    Implementation("jax_triton", Compiler.JAX_TRITON, _triton_declines, _triton),
    Implementation("xla", Compiler.XLA, refusals.accepts_all, lambda: _EitherGate(xla, kda_xla)),
    Implementation("reference", Compiler.XLA, refusals.accepts_all, lambda: reference),
)
