"""The convolution's implementations, in the order in which they are tried."""

import dataclasses
from typing import Protocol

import jax

from pallas_attn.conv import reference, xla
from pallas_attn.conv.algebra import Inputs, Options
from pallas_attn.core import refusals
from pallas_attn.core.backend import Backend, Compiler
from pallas_attn.core.dispatch import Implementation
from pallas_attn.core.sequences import Sequences
from pallas_attn.gpu.triton import compilers

_MOST_TAPS = 8  # on the kernel, which holds a window in registers


@dataclasses.dataclass(frozen=True)
class Call:
    """What an implementation needs to know to accept or decline."""

    taps: int


class Convolution(Protocol):
    """What each implementation's module defines."""

    def run(
        self, inputs: Inputs, state: jax.Array | None, segment_ids: jax.Array | None, options: Options
    ) -> tuple[jax.Array, jax.Array]:
        """The output and the final state, on one device. A state of None is zeros."""

    def run_ragged(
        self, inputs: Inputs, pool: jax.Array | None, sequences: Sequences, options: Options
    ) -> tuple[jax.Array, jax.Array | None]:
        """The same for a ragged batch. Without slots, the pool has a row for each sequence. None gives None back."""


def _triton_declines(call: Call, backend: Backend) -> refusals.Refusal | None:
    if call.taps > _MOST_TAPS:
        return refusals.Unsupported(f"its kernels take up to {_MOST_TAPS} taps, not {call.taps}")
    return compilers.declines(backend)


def _load_triton() -> Convolution:
    from pallas_attn.conv import triton

    return triton


IMPLEMENTATIONS: tuple[Implementation[Call, Convolution], ...] = (
    Implementation("triton", Compiler.TRITON, _triton_declines, _load_triton),
    Implementation("jax_triton", Compiler.JAX_TRITON, _triton_declines, _load_triton),
    Implementation("xla", Compiler.XLA, refusals.accepts_all, lambda: xla),
    Implementation("reference", Compiler.XLA, refusals.accepts_all, lambda: reference),
)
