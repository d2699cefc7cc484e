"""Tiny random models of transformers' own."""

import copy

import pytest

TINY = {
    "vocab_size": 50,
    "hidden_size": 24,
    "intermediate_size": 20,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "rms_norm_eps": 1e-2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_HYBRID = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 12,
    "linear_value_head_dim": 8,
    "linear_conv_kernel_dim": 3,
}
_EXPERTS = {
    "num_experts": 2,
    "num_experts_per_tok": 1,
    "moe_intermediate_size": 8,
    "shared_expert_intermediate_size": 8,
}
_FEW_EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 1}
_BAMBA = {"mamba_n_heads": 6, "mamba_n_groups": 2, "mamba_d_state": 12, "mamba_d_conv": 3, "mamba_chunk_size": 8}
_SIZES = {
    "mixtral": _FEW_EXPERTS,
    "minimax_m2": _FEW_EXPERTS,
    "granitemoe": _FEW_EXPERTS,
    "qwen2_moe": _EXPERTS,
    "glm4_moe": {"first_k_dense_replace": 2},
    "gemma4_text": {"vocab_size_per_layer_input": 50, "hidden_size_per_layer_input": 4},
    "nemotron_h": {
        "hybrid_override_pattern": "M*",
        "mamba_num_heads": 6,
        "mamba_head_dim": 4,
        "n_groups": 2,
        "ssm_state_size": 12,
        "chunk_size": 8,
        "layer_norm_epsilon": 1e-2,
    },
    "granitemoehybrid": _BAMBA | _FEW_EXPERTS | {"layer_types": ["mamba", "attention"], "shared_intermediate_size": 8},
    "bamba": _BAMBA | {"attn_layer_indices": [1]},
    "mamba2": {"num_heads": 3, "n_groups": 1, "state_size": 12, "chunk_size": 8},
    "qwen3_moe": _EXPERTS,
    "qwen3_next": _HYBRID | _EXPERTS,
    "qwen3_5_text": _HYBRID,
    "qwen3_5_moe_text": _HYBRID | _EXPERTS,
    "qwen4_text": _HYBRID,
    "olmo_hybrid": _HYBRID,
    "gpt_oss": _FEW_EXPERTS,
}


def stored_config(model_type, **options):
    """As a config.json has it, with nothing filled in or rewritten by transformers."""
    return copy.deepcopy({"model_type": model_type} | TINY | _SIZES.get(model_type, {}) | options)


def tiny_config(model_type, **options):
    transformers = pytest.importorskip("transformers", reason="needs transformers")
    return transformers.AutoConfig.for_model(**stored_config(model_type, **options))


def with_drawn_weights(model):
    """Norms and biases too, which transformers starts at 1 and 0."""
    import torch

    torch.manual_seed(0)
    for name, weight in model.requires_grad_(False).named_parameters():
        if "A_log" in name:
            weight.normal_(-2)
        elif "embed" in name:  # large, so that the next token depends on the last
            weight.normal_(std=3)
        else:
            weight.normal_(std=0.7 if weight.ndim == 1 else 0.3)
    return model.eval()


def tiny_model(model_type, **options):
    pytest.importorskip("torch", reason="needs torch")
    transformers = pytest.importorskip("transformers", reason="needs transformers")
    config = tiny_config(model_type, **options)
    auto = transformers.AutoModel if model_type == "mistral4" else transformers.AutoModelForCausalLM  # it has no entry
    return with_drawn_weights(auto.from_config(config, attn_implementation="eager"))
