"""Other libraries' kernels, as functions of our input arrays' names."""

import dataclasses
import functools
import gc
import importlib.util
import os
import sys
import threading
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from benchmarks.cases.base import DOCUMENT, Case
from benchmarks.cases.delta import Delta, DeltaStep, DeltaWithChannelGates, DeltaWithSpreadGates
from benchmarks.cases.latent import SCALE, LatentStep
from benchmarks.cases.layers import DeltaLayer
from benchmarks.cases.linear import Linear, LinearWithChannelGates
from benchmarks.cases.softmax import (
    BlockCausal,
    Float8SoftmaxStep,
    Softmax,
    SoftmaxStep,
    UnevenDocuments,
    UnevenSoftmaxStep,
)

_PALLAS_MHA = "jax.experimental.pallas.ops.gpu.attention"  # up to jax 0.11
_gpu_is_free = threading.Event()


@dataclasses.dataclass(frozen=True)
class Peer:
    module: str
    distribution: str
    takes: Callable[[Case], bool]
    load: Callable[[Case], Callable[..., Any]]
    is_torch: bool = True
    trains: bool = True

    @property
    def is_installed(self) -> bool:
        return importlib.util.find_spec(self.module) is not None


def _fla(case: Case) -> Callable[..., Any]:
    os.environ["FLA_FLASH_QLA"] = "0"  # else FLA hands some shapes on to FlashQLA
    os.environ["FLA_CACHE_RESULTS"] = "0"  # else one case takes over another's tuning
    _put_off_tuning()
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule, fused_recurrent_gated_delta_rule
    from fla.ops.gla import chunk_gla
    from fla.ops.kda import chunk_kda
    from fla.ops.linear_attn import chunk_linear_attn

    if isinstance(case, DeltaLayer):
        return _fla_layer(case)
    if isinstance(case, DeltaStep):
        return lambda state, **tokens: fused_recurrent_gated_delta_rule(
            **tokens, initial_state=state, output_final_state=True, use_qk_l2norm_in_kernel=True
        )
    if isinstance(case, LinearWithChannelGates):
        return lambda q, k, v, g: chunk_gla(q, k, v, g)[0]
    if isinstance(case, Linear):
        return lambda q, k, v: chunk_linear_attn(q, k, v, normalize=False)[0]
    assert isinstance(case, Delta)
    rule = chunk_kda if isinstance(case, DeltaWithChannelGates) else chunk_gated_delta_rule
    return lambda q, k, v, g, beta: rule(q, k, v, g, beta, use_qk_l2norm_in_kernel=case.l2norm)[0]


def _fla_layer(case: DeltaLayer) -> Callable[..., Any]:
    """It needs the flash-linear-attention package too. Our parameters go in as views."""
    import torch
    from fla.layers import GatedDeltaNet

    with torch.device("meta"):
        layer = GatedDeltaNet(
            case.features, case.value_dim / case.key_dim, case.key_dim, case.few, case.many, norm_eps=1e-6
        )
    letters = {"query": "q", "key": "k", "value": "v", "gate": "g", "write": "b", "decay": "a"}

    def call(x: Any, **ours: Any) -> Any:
        theirs = {f"{letter}_proj.weight": ours[f"{name}.kernel"].flatten(1).T for name, letter in letters.items()}
        for name in "query", "key", "value":
            theirs[f"{letters[name]}_conv1d.weight"] = ours[f"{name}_conv.kernel"].flatten(1).T[:, None]
        theirs |= {"A_log": ours["log_rate"], "dt_bias": ours["decay_bias"], "o_norm.weight": ours["norm.scale"]}
        theirs["o_proj.weight"] = ours["out.kernel"].flatten(0, 1).T
        return torch.func.functional_call(layer, theirs, x, strict=True)[0]

    return call


def _flash_qla(case: Case) -> Callable[..., Any]:
    from flash_qla import chunk_gated_delta_rule

    assert isinstance(case, Delta)
    return lambda q, k, v, g, beta: chunk_gated_delta_rule(q, k, v, g, beta, use_qk_l2norm_in_kernel=case.l2norm)[0]


def _cudnn_frontend(case: Case) -> Callable[..., Any]:
    """It takes a batch as one row of sequences."""
    import torch
    from cudnn.linear_attention import gated_delta_net, kimi_delta_attention

    rule = kimi_delta_attention if isinstance(case, DeltaWithChannelGates) else gated_delta_net
    cu_seqlens = torch.arange(case.batch + 1, dtype=torch.int32, device="cuda") * case.time

    def call(q: Any, k: Any, v: Any, g: Any, beta: Any) -> Any:
        return rule(*(x.flatten(0, 1) for x in (q, k, v, g, beta)), cu_seqlens)[0].view_as(v)

    return call


def _cudnn(case: Case) -> Callable[..., Any]:
    assert isinstance(case, Softmax)
    if case.packed:
        return _cudnn_packed(case)
    window = None if case.window is None else (case.window - 1, 0)
    return lambda q, k, v: jax.nn.dot_product_attention(
        q, k, v, is_causal=case.causal and case.trains, local_window_size=window, implementation="cudnn"
    )


def _cudnn_packed(case: Softmax) -> Callable[..., Any]:
    """Given each document's offset, cuDNN skips what lies between documents. Only JAX's private wrapper takes them."""
    from jax._src.cudnn.fused_attention_stablehlo import MaskType, dot_product_attention

    starts = range(0, case.time, DOCUMENT)
    offsets = np.array([[*starts, -1]] * case.batch, np.int32)
    lengths = np.array([np.diff([*starts, case.time])] * case.batch, np.int32)
    options: dict[str, Any] = {"q_seqlen": lengths, "kv_seqlen": lengths, "q_offsets": offsets, "kv_offsets": offsets}
    options["mask_type"] = MaskType.PADDING_CAUSAL if case.causal else MaskType.PADDING
    return lambda q, k, v: dot_product_attention(q, k, v, scale=case.key_dim**-0.5, **options)


def _pallas_mha(case: Case) -> Callable[..., Any]:
    assert isinstance(case, Softmax)
    mha = importlib.import_module(_PALLAS_MHA).mha

    def call(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
        k, v = (x.repeat(case.many // case.few, 2) for x in (k, v))  # it has no grouped heads
        return mha(q, k, v, None, sm_scale=case.key_dim**-0.5, causal=case.causal)

    return call


def _torch(case: Case, kernel: str | None = None) -> Callable[..., Any]:
    """Unless a kernel is named, it is cuDNN, or for float32, which cuDNN lacks, the efficient kernel."""
    from torch.nn.attention import SDPBackend, sdpa_kernel
    from torch.nn.functional import scaled_dot_product_attention

    assert isinstance(case, Softmax)
    backend = getattr(SDPBackend, kernel or ("EFFICIENT_ATTENTION" if case.dtype == "float32" else "CUDNN_ATTENTION"))
    options = {"is_causal": case.causal and case.trains, "enable_gqa": case.few != case.many}

    def call(q: Any, k: Any, v: Any) -> Any:
        with sdpa_kernel(backend):
            return scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v)), **options).transpose(1, 2)

    return call


def _flex(case: Case) -> Callable[..., Any]:
    """torch's flex attention. Its mask of blocks, by which it skips hidden tiles, is built once and not timed."""
    import torch
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    def is_visible(row: Any, head: Any, query: Any, key: Any) -> Any:
        if isinstance(case, BlockCausal):
            return key // case.block <= query // case.block
        return (query // DOCUMENT == key // DOCUMENT) & (key <= query)

    blocks = create_block_mask(is_visible, None, None, case.time, case.time, device="cuda")
    attend = torch.compile(flex_attention, dynamic=False)

    def call(q: Any, k: Any, v: Any) -> Any:
        return attend(*(x.transpose(1, 2) for x in (q, k, v)), block_mask=blocks, enable_gqa=True).transpose(1, 2)

    return call


def _flash_attention_3(case: Case) -> Callable[..., Any]:
    """The forward kernels, in torch. Its FP8 kernel needs q in FP8 too, and that cast is timed."""
    import fa3_fwd_interface as fa3
    import torch

    def on_gpu(integers: Any) -> Any:
        return torch.tensor(integers, dtype=torch.int32, device="cuda")

    if isinstance(case, LatentStep):
        lengths, dim = on_gpu([case.time] * case.batch), case.value_dim

        def on_latents(q: Any, latents: Any) -> Any:
            k, v = latents[:, :, None, dim:], latents[:, :, None, :dim]
            options = {"qv": q[..., :dim], "cache_seqlens": lengths, "softmax_scale": SCALE}
            return fa3.flash_attn_with_kvcache(q[..., dim:], k, v, **options)

        return on_latents
    if isinstance(case, SoftmaxStep):
        lengths = on_gpu(case.lengths)
        return lambda q, k, v: fa3.flash_attn_with_kvcache(q.to(k.dtype), k, v, cache_seqlens=lengths, causal=True)
    if isinstance(case, UnevenDocuments):
        sizes = [on_gpu(case.boundaries)] * 2 + [int(np.diff(case.boundaries).max())] * 2

        def on_documents(q: Any, k: Any, v: Any) -> Any:
            return fa3.flash_attn_varlen_func(*(x.flatten(0, 1) for x in (q, k, v)), *sizes, causal=True).view_as(q)

        return on_documents
    assert isinstance(case, Softmax)
    return lambda q, k, v: fa3.flash_attn_func(q, k, v, causal=case.causal)


def _flash_attention_3_in_jax(case: Case) -> Callable[..., Any]:
    from flash_attn3_jax import flash_mha

    assert isinstance(case, Softmax)
    return lambda q, k, v: flash_mha(q, k, v, is_causal=case.causal)


def _tokamax(case: Case) -> Callable[..., Any]:
    import absl.flags
    import tokamax

    absl.flags.FLAGS.mark_as_parsed()  # else it parses our command line as its own
    assert isinstance(case, Softmax)
    return lambda q, k, v: tokamax.dot_product_attention(q, k, v, is_causal=case.causal, logits_soft_cap=case.soft_cap)


def _put_off_tuning() -> None:
    """Until `start_tuning`, Triton's autotuners only compile their configs: on a busy GPU they would choose badly."""
    import triton.testing

    def time_config(run: Callable[[], None], quantiles: list[float], bench: Any = triton.testing.do_bench) -> Any:
        if _gpu_is_free.is_set():
            return bench(run, warmup=3, rep=15, quantiles=quantiles)  # milliseconds
        run()
        return [0.0] * len(quantiles)

    triton.testing.do_bench = time_config


def start_tuning() -> None:
    _gpu_is_free.set()
    if (autotuner := sys.modules.get("triton.runtime.autotuner")) is not None:
        for found in gc.get_objects():
            if issubclass(type(found), autotuner.Autotuner):
                found.cache.clear()


def _is_delta(case: Case) -> bool:
    """One call of the chunked rule, with a gate of either kind."""
    return type(case) in (Delta, DeltaWithChannelGates, DeltaWithSpreadGates) and not case.packed


def _has_heads_of_128(case: Case) -> bool:
    return case.key_dim == case.value_dim == 128


def _fla_takes(case: Case) -> bool:
    if isinstance(case, Linear):  # on Hopper, FLA refuses the backward pass with a decay for each head
        return case.trains and not (case.normalize or case.decays)
    return _is_delta(case) or type(case) in (DeltaStep, DeltaLayer)


def _flash_qla_takes(case: Case) -> bool:
    return _is_delta(case) and type(case) is Delta and _has_heads_of_128(case)


def _cudnn_frontend_takes(case: Case) -> bool:
    """Its backward pass has no l2norm."""
    is_plain = isinstance(case, Delta) and _is_delta(case) and not case.l2norm
    return is_plain and case.few == case.many and _has_heads_of_128(case)


def _is_plain_softmax(case: Case) -> bool:
    """With no soft cap, and with one query if it decodes: the others' diagonal starts at the top left."""
    return type(case) in (Softmax, SoftmaxStep) and not vars(case)["soft_cap"] and vars(case).get("queries", 1) == 1


def _cudnn_takes(case: Case) -> bool:
    return _is_plain_softmax(case) and case.dtype != "float32" and case.key_dim == case.value_dim <= 256


def _torch_takes(case: Case) -> bool:
    return _is_plain_softmax(case) and not case.packed and not vars(case)["window"] and case.key_dim <= 256


def _flash_attention_3_takes(case: Case) -> bool:
    if isinstance(case, LatentStep):
        return case.page_size is None
    is_uneven = type(case) in (SoftmaxStep, UnevenSoftmaxStep, Float8SoftmaxStep, UnevenDocuments)
    return is_uneven or _flash_attention_2_takes(case)


def _flash_attention_3_in_jax_takes(case: Case) -> bool:
    return _flash_attention_2_takes(case) and case.trains and _has_heads_of_128(case)


def _tokamax_takes(case: Case) -> bool:
    return type(case) is Softmax and not (case.packed or case.window) and case.key_dim == case.value_dim <= 256


def _flex_takes(case: Case) -> bool:
    return isinstance(case, BlockCausal) or (type(case) is Softmax and case.packed)


def _flash_attention_2_takes(case: Case) -> bool:
    return _cudnn_takes(case) and _torch_takes(case)


def _pallas_mha_takes(case: Case) -> bool:
    return _cudnn_takes(case) and _torch_takes(case) and case.trains and case.key_dim <= 128


PEERS = {
    "fla": Peer("fla", "fla-core", _fla_takes, _fla),
    "flashqla": Peer("flash_qla", "flash-qla", _flash_qla_takes, _flash_qla),
    "cudnn_frontend": Peer("cudnn", "nvidia-cudnn-frontend", _cudnn_frontend_takes, _cudnn_frontend),
    "cudnn": Peer("jax", "jax", _cudnn_takes, _cudnn, is_torch=False),
    "mha": Peer(_PALLAS_MHA, "jax", _pallas_mha_takes, _pallas_mha, is_torch=False),
    "torch": Peer("torch", "torch", _torch_takes, _torch),
    "fa2": Peer("torch", "torch", _flash_attention_2_takes, functools.partial(_torch, kernel="FLASH_ATTENTION")),
    "fa3": Peer("fa3_fwd_interface", "fa3-fwd", _flash_attention_3_takes, _flash_attention_3, trains=False),
    "fa3_jax": Peer(
        "flash_attn3_jax", "flash-attn3-jax", _flash_attention_3_in_jax_takes, _flash_attention_3_in_jax, is_torch=False
    ),
    "tokamax": Peer("tokamax", "tokamax", _tokamax_takes, _tokamax, is_torch=False),
    "flex": Peer("torch", "torch", _flex_takes, _flex),
}
