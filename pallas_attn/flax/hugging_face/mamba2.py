"""Describes a Mamba-2 mixer. All families lay out its weights alike, and differ in the keys of their configs."""

import math
from collections.abc import Collection, Mapping

from pallas_attn.flax.hugging_face import families
from pallas_attn.flax.hugging_face.config import Config, ConfigReader
from pallas_attn.flax.hugging_face.families import FAMILIES, LINEAR, Family
from pallas_attn.flax.hugging_face.weights import Description, Weight, linear

_FAMILIES = {name: family for name, family in FAMILIES.items() if family.mamba2}


def describe(whole_config: Config, layer_index: int | None, weight_names: Collection[str]) -> Description:
    family, config = families.identify(whole_config, _FAMILIES, unknown=Family({}))
    keys = family.mamba2
    if keys is None:
        supported = ", ".join(_FAMILIES)
        raise ValueError(f"config's model_type must be one of {supported}, got {config.get('model_type')!r}")
    config.require_one_of(keys.activation, "silu", "swish")
    config.require_one_of("rms_norm", True)  # transformers always has the norm.
    families.layer_types(family, config, layer_index, (LINEAR,))

    features = config.count("hidden_size")
    heads = config.count(keys.heads)
    groups = config.count(keys.groups)
    if heads % groups:
        raise ValueError(f"config's {groups} {keys.groups} must divide its {heads} {keys.heads}")
    width = heads * config.count(keys.head_dim)
    state_dim = config.count(keys.state_dim)
    conv_width = config.count(keys.conv_width)
    has_bias, has_conv_bias = config.flag(keys.bias), config.flag(keys.conv_bias)
    arguments = {
        "num_heads": heads,
        "in_features": features,
        "qkv_features": width,
        "num_groups": groups,
        "state_dim": state_dim,
        "conv_width": conv_width,
        "step_limits": _step_limits(config),
        "use_bias": has_bias,
        "use_conv_bias": has_conv_bias,
        "epsilon": config.number(keys.epsilon),
    }

    convolved = {"value": width, "key": groups * state_dim, "query": groups * state_dim}  # x, B and C
    weights = {
        **linear("in_proj", {"gate": width, **convolved, "decay": heads}, features, has_bias),
        "conv1d.weight": Weight({f"{ours}_conv.kernel": n for ours, n in convolved.items()}, (1, conv_width)),
        "A_log": Weight({"log_rate": heads}, always_float32=True),
        "dt_bias": Weight({"decay_bias": heads}, always_float32=True),
        "D": Weight({"skip": heads}, always_float32=True),
        "norm.weight": Weight({"norm.scale": width}),
        **linear("out_proj", {"out": features}, width, has_bias),
    }
    if has_conv_bias:
        weights["conv1d.bias"] = Weight({f"{ours}_conv.bias": n for ours, n in convolved.items()})
    return Description("Mamba-2", arguments, weights, config.warnings)


def _step_limits(config: ConfigReader) -> tuple[float, float]:
    stated = config.get("time_step_limit") or (0.0, math.inf)
    # JSON has no infinity, so transformers 5 writes {"__float__": "Infinity"}.
    tagged_infinity: Mapping[str, str] = {"__float__": "Infinity"}
    limits = (
        [math.inf if limit == tagged_infinity else limit for limit in stated]
        if isinstance(stated, list | tuple)
        else []
    )
    if len(limits) != 2 or not all(type(limit) in (int, float) for limit in limits):
        raise TypeError(f"config's time_step_limit must be a list of two numbers, got {stated!r}")
    return limits[0], limits[1]
