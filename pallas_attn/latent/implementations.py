"""Latent attention's implementations, in the order in which they are tried."""

from typing import NamedTuple, Protocol

import jax

from pallas_attn.core import refusals
from pallas_attn.core.backend import Backend, Compiler
from pallas_attn.core.dispatch import Implementation
from pallas_attn.core.refusals import Refusal, Unsupported
from pallas_attn.gpu.triton import compilers
from pallas_attn.latent import reference, xla
from pallas_attn.latent.algebra import Inputs, Layout, Options

# Queries and two tiles of latents of this width fill Hopper's shared memory, and the output half of its registers.
_WIDEST_LATENT = 576
_WIDEST_VALUE = 512


class Call(NamedTuple):
    """What an implementation may look at in order to decline."""

    inputs: Inputs
    layout: Layout
    value_dim: int


class LatentAttention(Protocol):
    """The module of an implementation."""

    def run(self, inputs: Inputs, layout: Layout, options: Options) -> tuple[jax.Array, jax.Array]:
        """The output and the lse of one device's arrays. A sequence that lacks a page has a length of -1."""


def _too_wide(call: Call) -> Unsupported | None:
    dim = call.inputs.q.shape[3]
    if dim > _WIDEST_LATENT or call.value_dim > _WIDEST_VALUE:
        return Unsupported(
            f"its kernels take latents of up to {_WIDEST_LATENT} columns and a value_dim up to {_WIDEST_VALUE}, "
            f"not {dim} and {call.value_dim}"
        )
    return None


def _mosaic_declines(call: Call, backend: Backend) -> Refusal | None:
    _, page_size, dim = call.inputs.latents.shape
    table = call.layout.page_table
    if dim % 8 or (table is not None and table.shape[1] > 1 and page_size % 8):
        return Unsupported("it reads latents in place only if their width and any page size are multiples of 8")
    return refusals.of_mosaic(backend, call.inputs.q.dtype) or _too_wide(call)


def _triton_declines(call: Call, backend: Backend) -> Refusal | None:
    return compilers.declines(backend) or _too_wide(call)


def _load_mosaic() -> LatentAttention:
    from pallas_attn.latent import mosaic

    return mosaic


def _load_triton() -> LatentAttention:
    from pallas_attn.latent import triton

    return triton


IMPLEMENTATIONS: tuple[Implementation[Call, LatentAttention], ...] = (
    Implementation("mosaic", Compiler.MOSAIC, _mosaic_declines, _load_mosaic),
    Implementation("triton", Compiler.TRITON, _triton_declines, _load_triton),
    Implementation("jax_triton", Compiler.JAX_TRITON, _triton_declines, _load_triton),
    Implementation("xla", Compiler.XLA, refusals.accepts_all, lambda: xla),
    Implementation("reference", Compiler.XLA, refusals.accepts_all, lambda: reference),
)
