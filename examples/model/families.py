"""The families that run whole, by `model_type`. `from_hf` knows their attention, and this table knows the rest.

Where a block has its norms, and whether it has experts, shows in the names of its weights.
"""

from typing import Literal, NamedTuple


class Family(NamedTuple):
    norm_offset: float = 0.0  # A norm scales by `norm_offset + weight`.
    # Gemma multiplies the embeddings by the root of their width, and may cap the logits. Granite's config has a factor
    # each for the embeddings, the residual branches and the logits.
    scaling: Literal["none", "gemma", "granite"] = "none"
    router: Literal["softmax", "sigmoid"] = "softmax"
    always_normalizes_router: bool = False  # Otherwise the config's `norm_topk_prob` decides.


_LLAMA = Family()
_GEMMA = Family(norm_offset=1.0, scaling="gemma")
_DEEPSEEK = Family(router="sigmoid")

FAMILIES = {
    "llama": _LLAMA,
    "mistral": _LLAMA,
    "ministral": _LLAMA,
    "mixtral": Family(always_normalizes_router=True),
    "smollm3": _LLAMA,
    "phi3": _LLAMA,
    "olmo2": _LLAMA,
    "olmo3": _LLAMA,
    "olmo_hybrid": _LLAMA,
    "qwen2": _LLAMA,
    "qwen3": _LLAMA,
    "qwen3_moe": _LLAMA,
    "qwen3_next": Family(norm_offset=1.0),
    "qwen3_5_text": Family(norm_offset=1.0),
    "qwen3_5_moe_text": Family(norm_offset=1.0, always_normalizes_router=True),
    "gemma2": _GEMMA,
    "gemma3_text": _GEMMA,
    "gemma4_text": Family(scaling="gemma"),
    "granite": Family(scaling="granite"),
    "granitemoehybrid": Family(scaling="granite", always_normalizes_router=True),
    "deepseek_v3": _DEEPSEEK,
    "kimi_linear": _DEEPSEEK,
}
