"""The implementations of softmax attention: what each must offer, why it declines a call, and how it is loaded."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Protocol, runtime_checkable

import jax

from pallas_attn.core import refusals
from pallas_attn.core.arrays import shape_of
from pallas_attn.core.backend import Backend, Compiler
from pallas_attn.core.dispatch import EachPass, Implementation, preferring
from pallas_attn.core.refusals import Refusal, Unavailable, Unsupported
from pallas_attn.gpu.triton import compilers
from pallas_attn.softmax import decoding
from pallas_attn.softmax.algebra import Inputs, Logits, Options, Outputs
from pallas_attn.softmax.mask import Band, Layout
from pallas_attn.softmax.passes import Kernels


class Call(NamedTuple):
    """What an implementation may look at in order to decline."""

    inputs: Inputs
    layout: Layout
    band: Band
    logits: Logits
    needs_lse: bool
    needs_max_logit: bool = False


class Attention(Protocol):
    """The module of an implementation."""

    def run(self, inputs: Inputs, layout: Layout, options: Options) -> Outputs:
        """The results on one device's arrays. The output and the lse are differentiable.

        An implementation that declines `needs_lse` gives None for the lse.
        """


@runtime_checkable
class MadeOfKernels(Protocol):
    """An implementation that also offers its kernels. Ring attention then need not rerun the forward pass."""

    KERNELS: Kernels


def _unlike_cudnn(call: Call) -> Unsupported | None:
    """cuDNN runs only the calls on which its meaning equals ours."""
    q, k, v, bias, sinks = call.inputs
    band = call.band
    others = {
        "cu_seqlens": call.layout.cu_seqlens,
        "key_range": call.layout.key_range,
        "page_table": call.layout.page_table,
        "kv_lengths": call.layout.kv_lengths,
        "segment_ids": call.layout.segment_ids,
        "mask": call.layout.mask,
        "bias": bias,
        "soft_cap": call.logits.soft_cap,
        "sinks": sinks,
    }
    for name, value in others.items():
        if value is not None:
            return Unsupported(f"it has no {name} with our meaning")
    if call.needs_max_logit:
        return Unsupported("it does not return the largest logit")
    if call.needs_lse:
        return Unsupported("it rounds lse to 16 bits, and gives it no gradient")
    if band.right != 0 and (band.left, band.right) != (None, None):
        return Unsupported("its windows end at the query's own position")
    if band.right == 0 and q.shape[1] != k.shape[1]:
        return Unsupported("its diagonal starts at the top left, so a causal call must have as many keys as queries")
    if k.dtype.itemsize != 2:
        return Unsupported(f"it takes bfloat16 and float16, not {k.dtype}")
    if q.shape[3] != v.shape[3]:
        return Unsupported("it takes one head dim for keys and values")
    if not 1e-6 <= call.logits.scale <= 1e6:
        return Unsupported("it takes a positive scale, from 1e-6 to 1e6")
    if max(math.prod(q.shape), math.prod(k.shape)) >= 2**31:
        return Unsupported("it takes arrays of under 2**31 elements")
    return None


def _cudnn_declines(call: Call, backend: Backend) -> Refusal | None:
    if difference := _unlike_cudnn(call):
        return difference
    if backend.device.capability < 80 or backend.device.kind != jax.local_devices()[0].device_kind:
        return Unavailable(f"it needs an NVIDIA GPU of sm_80 or later that is present, and this is {backend.device}")
    if refusals.JAX_VERSION < (0, 11, 2):  # before that, its wrapper cannot vmap over some of q, k and v
        return Unavailable(f"it needs jax 0.11.2 or later, and this is {jax.__version__}")
    from pallas_attn.softmax import cudnn

    return cudnn.failure_to_compile(shape_of(call.inputs.q), shape_of(call.inputs.k), call.band)


def _mosaic_declines(call: Call, backend: Backend) -> Refusal | None:
    _, k, v, bias, _ = call.inputs
    if bias is not None:
        return Unsupported("it takes no bias")
    if call.layout.page_table is not None and (k.shape[1] % 8 or k.shape[3] % 8 or v.shape[3] % 8):
        return Unsupported("it reads pools in place only if the page size and the head dims are multiples of 8")
    return refusals.of_mosaic(backend, v.dtype) or refusals.too_wide(k.shape[3], v.shape[3], limit=512)


def _triton_declines(call: Call, backend: Backend) -> Refusal | None:
    q, k, v, _, _ = call.inputs
    if refusal := compilers.declines(backend) or refusals.too_wide(k.shape[3], v.shape[3], limit=512):
        return refusal
    if max(k.shape[3], v.shape[3]) > 256 and q.dtype.itemsize == 4:
        return Unsupported("float32 tiles with a head dim over 256 do not fit in shared memory")
    return None


def _load_cudnn() -> Attention:
    from pallas_attn.softmax import cudnn

    return cudnn


def _load_mosaic() -> Attention:
    from pallas_attn.softmax.mosaic import passes

    return passes


def _load_triton() -> Attention:
    from pallas_attn.softmax.triton import passes

    return passes


def _load_xla() -> Attention:
    from pallas_attn.softmax import xla

    return xla


def _load_reference() -> Attention:
    from pallas_attn.softmax import reference

    return reference


Row = Implementation[Call, Attention]

# The fastest forward pass on long sequences with no mask comes first.
IMPLEMENTATIONS: tuple[Row, ...] = (
    Implementation("mosaic", Compiler.MOSAIC, _mosaic_declines, _load_mosaic),
    Implementation("cudnn", Compiler.CUDNN, _cudnn_declines, _load_cudnn),
    Implementation("triton", Compiler.TRITON, _triton_declines, _load_triton),
    Implementation("jax_triton", Compiler.JAX_TRITON, _triton_declines, _load_triton),
    Implementation("xla", Compiler.XLA, refusals.accepts_all, _load_xla),
    Implementation("reference", Compiler.XLA, refusals.accepts_all, _load_reference),
)


def fastest_first(table: Sequence[Row], call: Call) -> EachPass[Sequence[Row]]:
    """The table in the order for this call.

    Decoding is fastest on a kernel of ours that reads the cache in place. Training takes our kernels whatever their
    speed, because cuDNN's dq is wrong when the keys and values have a mean (see `pivot.py`).
    """
    q, k, v, _, _ = call.inputs
    if decoding.has_few_rows(q, k):
        mosaic_pads_cache = k.shape[3] % 8 or v.shape[3] % 8
        first = (Compiler.TRITON, Compiler.MOSAIC) if mosaic_pads_cache else (Compiler.MOSAIC, Compiler.TRITON)
        inference = preferring(table, *first)
        return EachPass(inference, training=_cudnn_last(inference))
    return EachPass(table, training=_cudnn_last(table))


def _cudnn_last(table: Sequence[Row]) -> list[Row]:
    return sorted(table, key=lambda row: row.compiler is Compiler.CUDNN)
