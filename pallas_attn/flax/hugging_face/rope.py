"""Turns a config's RoPE settings into the arguments of `Attention`.

transformers 5 keeps all settings in `rope_parameters`. Older configs have `rope_theta` and `partial_rotary_factor` at
the top level, and the rest in `rope_scaling`. Configs that were edited by hand mix the two forms.
"""

from collections.abc import Mapping
from typing import Any

from pallas_attn.flax.hugging_face.config import ConfigReader, positive_number
from pallas_attn.flax.hugging_face.families import FULL, SLIDING

_ORIGINAL_LENGTH = "original_max_position_embeddings"
# The settings that transformers reads for each `rope_type`.
_SETTINGS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", _ORIGINAL_LENGTH, "low_freq_factor", "high_freq_factor"),
    "yarn": (
        "factor",
        _ORIGINAL_LENGTH,
        "attention_factor",
        "beta_fast",
        "beta_slow",
        "mscale",
        "mscale_all_dim",
        "truncate",
    ),
    "proportional": ("factor", "partial_rotary_factor"),
    "longrope": ("factor", _ORIGINAL_LENGTH, "attention_factor", "short_factor", "long_factor"),
}
# M-RoPE gives each token of an image three positions. For text the three are equal, which is plain RoPE.
_MROPE_SETTINGS = "mrope_section", "mrope_interleaved"


def of_layer_type(config: ConfigReader, layer_type: str) -> ConfigReader:
    """For a family whose `rope_parameters` are keyed by the layer's type: a config with this type's settings alone.

    In older configs, `rope_theta` and `rope_scaling` belong to the full layers, and windows have their own base.
    """
    by_type = ConfigReader(config.section("rope_parameters"), {})
    if unknown := ", ".join(sorted(by_type.stated.keys() - {FULL, SLIDING})):
        raise ValueError(f"config's rope_parameters must be keyed by {FULL} and {SLIDING}, got {unknown}")
    settings = dict(by_type.section(layer_type) or {"rope_type": "default"})
    if layer_type == FULL:
        settings |= config.section("rope_scaling")
    settings.setdefault("rope_theta", config.get("rope_theta" if layer_type == FULL else "rope_local_base_freq"))
    return config.overridden({"rope_parameters": settings, "rope_scaling": None})


def rope_arguments(config: ConfigReader, head_dim: int, rope_is_optional: bool) -> dict[str, Any]:
    settings = _merged_settings(config)
    base = settings.pop("rope_theta")
    if base is None and rope_is_optional:
        return {"rope_base": None}
    if settings.get("rope_type") == "proportional":  # There the fraction counts frequencies, and not dims.
        return {"rope_base": positive_number("rope_theta", base), "rope_scaling": _scaling(config, settings)}
    fraction = settings.pop("partial_rotary_factor")
    fraction = 1.0 if fraction is None else positive_number("partial_rotary_factor", fraction)
    if fraction > 1 or (fraction < 1 and "partial_rotary_factor" not in config.defaults):
        wanted = "at most 1" if fraction > 1 else "1 for this model_type, whose RoPE spans the whole head"
        raise ValueError(f"config's partial_rotary_factor must be {wanted}, got {fraction}")
    arguments = {
        "rope_base": positive_number("rope_theta", base),
        "rope_dim": int(head_dim * fraction),
        "rope_scaling": _scaling(config, settings),
    }
    if "mrope_section" in config.defaults:
        arguments["rope_sections"] = ConfigReader(settings, config.defaults).sequence("mrope_section", int)
    return arguments


def _merged_settings(config: ConfigReader) -> dict[str, Any]:
    """Returns all settings in one mapping, which always has `rope_theta` and `partial_rotary_factor`."""
    parameters = config.section("rope_parameters")
    settings = dict(config.section("rope_scaling") or parameters)
    for name in "rope_theta", "partial_rotary_factor":
        if name in settings:
            continue
        settings[name] = config.get(name)
        # Model cards advise adding a `rope_scaling` for long texts. transformers then drops all of `rope_parameters`,
        # including the base that the model was trained with. We keep that base.
        if name in parameters and config.stated.get(name) is None and parameters[name] != settings[name]:
            config.warnings.append(
                f"config has rope_scaling beside rope_parameters, whose {name}={parameters[name]!r} is honoured. "
                f"transformers drops it, so repeat {name} in rope_scaling to get the same outputs from both"
            )
            settings[name] = parameters[name]
    return settings


def _scaling(config: ConfigReader, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the layer's `rope_scaling`, with the settings that transformers reads and their defaults."""
    stated_type = settings.get("rope_type") or settings.get("type")
    rope_type = stated_type or "default"
    if config.get("model_type") == "phi3" and rope_type in ("su", "yarn"):  # Its first files had these names for it.
        rope_type = "longrope"
    if not isinstance(rope_type, str) or rope_type not in _SETTINGS:
        raise ValueError(f"config's rope_type={rope_type!r} is not supported; those that are: {', '.join(_SETTINGS)}")
    known = {*_SETTINGS[rope_type], *_MROPE_SETTINGS, "rope_type", "type"}
    if unknown := ", ".join(name for name, value in settings.items() if name not in known and value is not None):
        if stated_type is None:
            raise ValueError(f"config names no rope_type, and plain RoPE has no setting {unknown}; add the rope_type")
        config.warnings.append(f"RoPE's {unknown} is ignored, as transformers ignores it for rope_type={rope_type!r}")

    scaling = {name: settings[name] for name in _SETTINGS[rope_type] if name in settings}
    if _ORIGINAL_LENGTH in _SETTINGS[rope_type]:
        stated_length = config.get(_ORIGINAL_LENGTH) or scaling.get(_ORIGINAL_LENGTH)
        original_length = positive_number(_ORIGINAL_LENGTH, stated_length or config.count("max_position_embeddings"))
        scaling[_ORIGINAL_LENGTH] = original_length
        derives_factor = rope_type == "longrope" or (rope_type == "yarn" and (stated_length or "factor" in scaling))
        if derives_factor and scaling.get("factor") is None:
            scaling["factor"] = config.count("max_position_embeddings") / original_length
    if "truncate" in scaling:
        scaling["truncate"] = ConfigReader(scaling, {}).flag("truncate")  # A null is false, though the default is true.
    return {"rope_type": rope_type, **scaling}
