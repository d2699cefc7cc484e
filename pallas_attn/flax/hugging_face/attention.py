"""Describes a module with softmax attention."""

from collections.abc import Collection
from typing import Any, Literal

from pallas_attn.flax.hugging_face import families
from pallas_attn.flax.hugging_face.config import Config, ConfigReader
from pallas_attn.flax.hugging_face.families import FAMILIES, FULL, SLIDING, AttentionVariant, Family
from pallas_attn.flax.hugging_face.rope import of_layer_type, rope_arguments
from pallas_attn.flax.hugging_face.weights import Description, Weight, linear

_FAMILIES = {name: family for name, family in FAMILIES.items() if family.attention}
# Options of some families, which get into others' configs when a model is converted or merged.
_FAMILY_OPTIONS = (
    "sliding_window",
    "query_pre_attn_scalar",
    "attn_logit_softcapping",
    "use_bidirectional_attention",
    "clip_qkv",
)
# These are no leftovers. They mark a model of one of these families, whose weights have the same names as Llama's.
_MARKS = {
    "attention_multiplier": "granite",
    "no_rope_layers": "smollm3",
    "no_rope_layer_interval": "smollm3",
    "rope_local_base_freq": "gemma3_text",
}


def describe(whole_config: Config, layer_index: int | None, weight_names: Collection[str]) -> Description:
    family, config = families.identify(whole_config, _FAMILIES, unknown=Family({}))
    variant = family.attention
    if variant is None:
        supported = ", ".join(_FAMILIES)
        raise ValueError(f"config's model_type must be one of {supported}, got {config.get('model_type')!r}")
    _check_options(config, variant)
    types = families.types_by_index(family, config, layer_index, (FULL, SLIDING))
    arguments, *others = (_arguments(config, variant, index, layer_type) for index, layer_type in types.items())
    if differing := [name for name in arguments if any(other.get(name) != arguments[name] for other in others)]:
        kinds = f"of {FULL} and of {SLIDING}" if len(set(types.values())) > 1 else f"that differ in {differing[0]}"
        raise ValueError(f"config has layers {kinds}; pass layer_index to say which this is")
    return Description(config.get("model_type"), arguments, _weights(variant, arguments), config.warnings)


def _check_options(config: ConfigReader, variant: AttentionVariant) -> None:
    config.require_one_of("is_causal", True)
    if "use_bidirectional_attention" in config.defaults:
        config.require_one_of("use_bidirectional_attention", False, "vision")  # Text is causal under "vision".
    # transformers ignores these two. Another value says that the weights' rows are not laid out as the family's are.
    config.require_one_of("rope_interleaved", False)
    config.require_one_of("attn_output_gate", variant.has_output_gate)
    if "position_embedding_type" in config.defaults:
        config.require_one_of("position_embedding_type", "rope", "nope")
    elif config.get("position_embedding_type") == "nope":
        raise config.of_another_family("position_embedding_type", "granitemoehybrid")
    for name, owner in _MARKS.items():
        if name not in config.defaults and config.get(name) is not None:
            raise config.of_another_family(name, owner)
    config.warn_if_ignored(*_FAMILY_OPTIONS)
    if config.get("attention_dropout"):
        config.warnings.append(
            f"config's attention_dropout={config.get('attention_dropout')!r} is ignored, as the layer has no dropout. "
            "It computes what transformers does in inference"
        )


def _arguments(config: ConfigReader, variant: AttentionVariant, index: int, layer_type: str) -> dict[str, Any]:
    """The constructor's arguments for the layer at this index."""
    config = config.overridden(variant.of_layer(config, index, layer_type))
    features = config.count("hidden_size")
    heads = config.count("num_attention_heads")
    kv_heads = config.optional_count("num_key_value_heads") or heads
    if heads % kv_heads:
        raise ValueError(f"config's {kv_heads} num_key_value_heads must divide its {heads} num_attention_heads")
    head_dim = config.optional_count("head_dim") or features // heads
    arguments = {
        "num_heads": heads,
        "in_features": features,
        "qkv_features": heads * head_dim,
        "num_kv_heads": kv_heads,
        "window": _window(config, variant, layer_type),
        "scale": variant.scale(config),
        "normalize_qk": variant.normalize_qk if config.switch("use_qk_norm", otherwise=True) else False,
        "normalize_v": variant.normalize_v,
        "share_kv": config.switch("attention_k_eq_v", otherwise=False),
        "use_output_gate": variant.has_output_gate,
        "use_sinks": variant.has_sinks,
        "use_bias": _bias(config, variant),
        "epsilon": config.number("rms_norm_eps"),
    }
    if "attn_logit_softcapping" in config.defaults:
        arguments["soft_cap"] = config.optional_number("attn_logit_softcapping")
    if not variant.has_rope(config, index):
        return arguments | {"rope_base": None}
    if variant.has_rope_by_layer_type:
        config = of_layer_type(config, layer_type)
    return arguments | rope_arguments(config, head_dim, variant.rope_is_optional)


def _window(config: ConfigReader, variant: AttentionVariant, layer_type: str) -> int | None:
    if variant.windows == "none":
        return None
    is_switched_on = config.switch("use_sliding_window", otherwise=True)
    window = config.optional_count("sliding_window") if is_switched_on else None
    if variant.windows == "all":
        return window
    if layer_type == SLIDING and window is None:
        cause = "it sets no sliding_window" if is_switched_on else "use_sliding_window is false"
        raise ValueError(f"config's layer_types has {SLIDING}, but {cause}")
    return window if layer_type == SLIDING else None


def _bias(config: ConfigReader, variant: AttentionVariant) -> bool | Literal["qkv"]:
    has_bias = config.flag(variant.bias) if isinstance(variant.bias, str) else variant.bias
    return has_bias and (variant.has_output_bias or "qkv")


def _weights(variant: AttentionVariant, arguments: dict[str, Any]) -> dict[str, Weight]:
    heads, features, q_width = arguments["num_heads"], arguments["in_features"], arguments["qkv_features"]
    head_dim = q_width // heads
    kv_width = arguments["num_kv_heads"] * head_dim
    has_bias = bool(arguments["use_bias"])

    weights = linear("o_proj", {"out": features}, q_width, arguments["use_bias"] is True)
    if variant.joins_qkv:
        weights |= linear("qkv_proj", {"query": q_width, "key": kv_width, "value": kv_width}, features, has_bias)
    else:
        # With a gate, each head has its query's rows and then its gate's.
        of_q = dict.fromkeys(["query", "gate"] if variant.has_output_gate else ["query"], q_width)
        weights |= linear("q_proj", of_q, features, has_bias, groups=heads)
        weights |= linear("k_proj", {"key": kv_width}, features, has_bias)
        if not arguments["share_kv"]:
            weights |= linear("v_proj", {"value": kv_width}, features, has_bias)
    if arguments["normalize_qk"]:
        for name, ours, width in ("q_norm", "query_norm", q_width), ("k_norm", "key_norm", kv_width):
            rows = {f"{ours}.scale": width if variant.normalize_qk == "all_heads" else head_dim}
            # In 16 bits, adding the offset would round away most of a small weight.
            offset = variant.norm_offset
            weights[f"{name}.weight"] = Weight(rows, offset=offset, always_float32=bool(offset))
    if variant.has_sinks:
        weights["sinks"] = Weight({"sinks": heads})
    return weights
