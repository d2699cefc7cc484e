"""Describes a module with latent attention. All families lay out its weights as DeepSeek-V2 does."""

import math
from collections.abc import Collection
from typing import Any

from pallas_attn.core import checks
from pallas_attn.flax.hugging_face import families
from pallas_attn.flax.hugging_face.config import Config, ConfigReader
from pallas_attn.flax.hugging_face.families import FAMILIES, FULL, Family
from pallas_attn.flax.hugging_face.rope import rope_arguments
from pallas_attn.flax.hugging_face.weights import Description, Weight, linear

_ORIGINAL_LENGTH = "original_max_position_embeddings"
_BETA = "llama_4_scaling_beta"


# What each family's config class takes for a missing key.
_DEEPSEEK_V2 = {
    "num_hidden_layers": 32,
    "hidden_size": 4096,
    "num_attention_heads": 32,
    "kv_lora_rank": 512,
    "q_lora_rank": 1536,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "max_position_embeddings": 2048,
}
_DEEPSEEK_V3 = _DEEPSEEK_V2 | {
    "num_hidden_layers": 61,
    "hidden_size": 7168,
    "num_attention_heads": 128,
    "max_position_embeddings": 4096,
    "rope_interleave": True,
}
_GLM = _DEEPSEEK_V3 | {
    "num_hidden_layers": 47,
    "hidden_size": 2048,
    "num_attention_heads": 20,
    "q_lora_rank": 768,
    "qk_nope_head_dim": 192,
    "v_head_dim": 256,
    "max_position_embeddings": 202752,
}
_MISTRAL = _DEEPSEEK_V2 | {
    "num_hidden_layers": 36,
    "kv_lora_rank": 256,
    "q_lora_rank": 1024,
    "qk_nope_head_dim": 64,
    "max_position_embeddings": 1048576,
    "rope_interleave": True,
}
_MISTRAL_ROPE = {"type": "yarn", "factor": 128, _ORIGINAL_LENGTH: 8192, "mscale": 1, "mscale_all_dim": 1, _BETA: 0.1}
_KIMI = FAMILIES["kimi_linear"]
_FAMILIES = {
    "deepseek_v2": Family(_DEEPSEEK_V2),
    "deepseek_v3": Family(_DEEPSEEK_V3),
    "kimi_k2": Family(_DEEPSEEK_V3),  # which transformers loads as DeepSeek-V3
    "glm4_moe_lite": Family(_GLM),
    "mistral4": Family({**_MISTRAL, "rope_parameters": lambda config: _MISTRAL_ROPE}),
    "kimi_linear": Family({**_DEEPSEEK_V2, **_KIMI.defaults, "q_lora_rank": None}, _KIMI.default_layer_type),
}


def describe(whole_config: Config, layer_index: int | None, weight_names: Collection[str]) -> Description:
    family, config = families.identify(whole_config, _FAMILIES, unknown=Family({}))
    model_type = config.get("model_type")
    if model_type not in _FAMILIES:
        supported = ", ".join(_FAMILIES)
        raise ValueError(f"config's model_type must be one of {supported}, got {model_type!r}")
    families.layer_types(family, config, layer_index, (FULL,))
    features = config.count("hidden_size")
    heads = config.count("num_attention_heads")
    has_rope = model_type != "kimi_linear"
    _check_options(config, heads, has_rope)

    kv_rank, query_rank = config.count("kv_lora_rank"), config.optional_count("q_lora_rank")
    key_dim, rope_dim = config.count("qk_nope_head_dim"), config.count("qk_rope_head_dim", least=0)
    value_width = heads * config.count("v_head_dim")
    has_bias = config.flag("attention_bias")
    arguments = {
        "num_heads": heads,
        "in_features": features,
        "qkv_features": value_width,
        "kv_rank": kv_rank,
        "query_rank": query_rank,
        "key_dim": key_dim,
        "rope_dim": rope_dim,
        "use_bias": has_bias,
        "epsilon": 1e-6,  # transformers gives these two norms their default, and not the config's rms_norm_eps.
        **(_position_arguments(config, key_dim, rope_dim) if has_rope else {"rope_base": None}),
    }

    query_rows = {"query": heads * (key_dim + rope_dim)}
    if query_rank is None:
        weights = linear("q_proj", query_rows, features, has_bias=False)
    else:
        weights = {
            **linear("q_a_proj", {"query_down": query_rank}, features, has_bias),
            "q_a_layernorm.weight": Weight({"query_norm.scale": query_rank}),
            **linear("q_b_proj", query_rows, query_rank, has_bias=False),
        }
    weights |= {
        **linear("kv_a_proj_with_mqa", {"latent": kv_rank + rope_dim}, features, has_bias),
        "kv_a_layernorm.weight": Weight({"latent_norm.scale": kv_rank}),
        **linear("kv_b_proj", {"key": heads * key_dim, "value": value_width}, kv_rank, has_bias=False, groups=heads),
        **linear("o_proj", {"out": features}, value_width, has_bias),
    }
    return Description(model_type, arguments, weights, config.warnings)


def _check_options(config: ConfigReader, heads: int, has_rope: bool) -> None:
    config.require_one_of("is_causal", True)
    config.require_one_of("num_key_value_heads", heads)  # Every head has a key of its own once it is expanded.
    config.require_one_of("mla_use_nope", not has_rope)
    config.require_one_of("index_topk")  # DeepSeek-V3.2 lets each query see only the keys that an indexer picks.
    if has_rope and "rope_interleave" not in config.defaults:
        config.require_one_of("rope_interleave", True)
    config.warn_if_ignored("sliding_window", "attn_logit_softcapping", *(() if has_rope else ["rope_scaling"]))
    if config.get("attention_dropout"):
        config.warnings.append(
            f"config's attention_dropout={config.get('attention_dropout')!r} is ignored, as the layer has no dropout. "
            "It computes what transformers does in inference"
        )


def _position_arguments(config: ConfigReader, key_dim: int, rope_dim: int) -> dict[str, Any]:
    """RoPE, and the factors that go with its scaling."""
    section = "rope_scaling" if config.section("rope_scaling") else "rope_parameters"
    settings = dict(config.section(section))
    arguments: dict[str, Any] = {"rope_interleave": config.switch("rope_interleave", otherwise=True)}
    if config.get("model_type") == "mistral4":
        stated = ConfigReader(settings, {})
        if stated.get(_BETA) is None:
            raise ValueError(f"config's {section} lacks {_BETA}; 0 leaves the queries as they are")
        arguments["position_scale"] = (
            checks.number(f"config's {_BETA}", settings.pop(_BETA)),
            stated.count(_ORIGINAL_LENGTH),
        )
        settings.pop("max_position_embeddings", None)  # a copy of the config's own, which nothing reads
        # This family counts the rotating dims as a share of the whole key.
        share = settings.get("partial_rotary_factor", rope_dim / (key_dim + rope_dim))
        if int(checks.number("config's partial_rotary_factor", share) * (key_dim + rope_dim)) != rope_dim:
            raise ValueError(f"config's partial_rotary_factor must be qk_rope_head_dim's share of the key, got {share}")
        config = config.overridden({section: settings | {"partial_rotary_factor": 1.0}})
    arguments |= rope_arguments(config, rope_dim, rope_is_optional=False)
    scaling = arguments["rope_scaling"]
    if scaling["rope_type"] in ("longrope", "proportional"):
        raise ValueError(f"config's rope_type={scaling['rope_type']!r} is not supported with latent attention")

    # YaRN's amplitude reaches only the dims that rotate. With `mscale_all_dim`, these models scale the whole logit.
    growth = 0.0
    if scaling["rope_type"] != "default" and settings.get("mscale_all_dim"):
        stated = ConfigReader(settings, {})
        growth = 0.1 * stated.number("mscale_all_dim") * math.log(max(stated.number("factor"), 1))
    return arguments | {"scale": (key_dim + rope_dim) ** -0.5 * (1 + growth) ** 2}
