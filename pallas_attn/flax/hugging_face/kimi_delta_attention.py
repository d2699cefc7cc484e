"""Describes a linear `self_attn` module of Kimi Linear or of GLM-5-Next."""

from collections.abc import Collection

from pallas_attn.core import checks
from pallas_attn.flax.hugging_face import families
from pallas_attn.flax.hugging_face.config import Config, ConfigReader
from pallas_attn.flax.hugging_face.families import FAMILIES, LINEAR, UNNAMED_KIMI
from pallas_attn.flax.hugging_face.weights import Description, Weight

_FAMILIES = {name: family for name, family in FAMILIES.items() if family.kimi_delta_attention}
# The models' own files keep these keys in `linear_attn_config`. They override transformers' names for them.
_NESTED_KEYS = {
    "num_heads": "linear_num_heads",
    "head_dim": "linear_head_dim",
    "short_conv_kernel_size": "linear_conv_kernel_dim",
    "gate_lower_bound": "linear_lower_bound",
}


def describe(whole_config: Config, layer_index: int | None, weight_names: Collection[str]) -> Description:
    family, config = families.identify(whole_config, _FAMILIES, unknown=UNNAMED_KIMI)
    config.require_one_of("model_type", *_FAMILIES)
    nested = config.section("linear_attn_config")
    overrides = {flat: nested[name] for name, flat in _NESTED_KEYS.items() if name in nested}
    config = ConfigReader({**config.stated, **overrides}, config.defaults)
    config.require_one_of("hidden_act", "silu", "swish")
    config.warn_if_ignored("linear_allow_neg_eigval")
    if config.get("output_gate_type") != "sigmoid":
        config.warn_if_ignored("output_gate_type")
    if layer_index is not None:
        families.layer_types(family, config, layer_index, (LINEAR,))

    features = config.count("hidden_size")
    heads = config.count("linear_num_heads")
    dim = config.count("linear_head_dim")
    conv_width = config.count("linear_conv_kernel_dim")
    width = heads * dim
    arguments = {
        "num_heads": heads,
        "in_features": features,
        "qkv_features": width,
        "conv_width": conv_width,
        "gate_lower_bound": _lower_bound(config),
        "epsilon": config.number("rms_norm_eps"),
    }
    rate_shape = (1, 1, heads, 1) if config.get("model_type") in (None, "kimi_linear") else None
    weights = {
        "q_proj.weight": Weight({"query.kernel": width}, (features,)),
        "k_proj.weight": Weight({"key.kernel": width}, (features,)),
        "v_proj.weight": Weight({"value.kernel": width}, (features,)),
        "conv1d.weight": Weight({f"{ours}_conv.kernel": width for ours in ("query", "key", "value")}, (1, conv_width)),
        "b_proj.weight": Weight({"write.kernel": heads}, (features,)),
        "forget_gate.f_a_proj.weight": Weight({"decay_down.kernel": dim}, (features,), name_in_files="f_a_proj.weight"),
        "forget_gate.f_b_proj.weight": Weight({"decay.kernel": width}, (dim,), name_in_files="f_b_proj.weight"),
        "forget_gate.A_log": Weight(
            {"log_rate": heads}, always_float32=True, name_in_files="A_log", shape_in_module=rate_shape
        ),
        "forget_gate.dt_bias": Weight({"decay_bias": width}, always_float32=True, name_in_files="dt_bias"),
        "g_a_proj.weight": Weight({"gate_down.kernel": dim}, (features,)),
        "g_b_proj.weight": Weight({"gate.kernel": width}, (dim,)),
        "o_norm.weight": Weight({"norm.scale": dim}),
        "o_proj.weight": Weight({"out.kernel": features}, (width,)),
    }
    return Description("Kimi Delta Attention", arguments, weights, config.warnings)


def _lower_bound(config: ConfigReader) -> float | None:
    if "linear_lower_bound" not in config.defaults:
        # A bound means another formula for the decay, which transformers' Kimi Linear does not have.
        config.require_one_of("linear_lower_bound")
        return None
    bound = config.get("linear_lower_bound")
    # In GLM's own files, a null bound means the default one unless `safe_gate` is switched off.
    nested = ConfigReader(config.section("linear_attn_config"), {"safe_gate": True})
    if bound is None and config.get("linear_attn_config") is not None and nested.flag("safe_gate"):
        bound = config.defaults["linear_lower_bound"]
    return None if bound is None else checks.number("config's linear_lower_bound", bound)
