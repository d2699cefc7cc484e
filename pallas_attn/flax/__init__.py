"""Flax NNX layers on pallas_attn's ops. The names in `__all__` are the API, and every other module is internal."""

import importlib.util as _util

if _util.find_spec("flax") is None:
    raise ImportError("pallas_attn.flax needs Flax: install pallas-attn with its `flax` extra")

from pallas_attn.flax.adapter import attention_fn
from pallas_attn.flax.attention import Attention
from pallas_attn.flax.cache.allocator import OutOfPagesError, PageAllocator
from pallas_attn.flax.calls import Draft
from pallas_attn.flax.delta_layer import GatedDeltaNetCache
from pallas_attn.flax.gated_delta_net import GatedDeltaNet
from pallas_attn.flax.key_cache import AttentionCache, PagedAttentionCache
from pallas_attn.flax.kimi_delta_attention import KimiDeltaAttention
from pallas_attn.flax.latent_attention import LatentAttention
from pallas_attn.flax.latent_cache import LatentCache, PagedLatentCache
from pallas_attn.flax.linear import LinearAttention, LinearAttentionCache
from pallas_attn.flax.mamba2 import Mamba2, Mamba2Cache

__all__ = [
    "Attention",
    "AttentionCache",
    "Draft",
    "GatedDeltaNet",
    "GatedDeltaNetCache",
    "KimiDeltaAttention",
    "LatentAttention",
    "LatentCache",
    "LinearAttention",
    "LinearAttentionCache",
    "Mamba2",
    "Mamba2Cache",
    "OutOfPagesError",
    "PageAllocator",
    "PagedAttentionCache",
    "PagedLatentCache",
    "attention_fn",
]
