"""The families of models that the layers load, by `model_type`. A family is one entry of `FAMILIES`."""

import dataclasses
import re
from collections.abc import Callable, Mapping
from typing import Literal, NamedTuple

from pallas_attn.core import checks
from pallas_attn.flax.hugging_face.config import Config, ConfigReader

FULL = "full_attention"
SLIDING = "sliding_attention"
LINEAR = "linear_attention"
_OLD_LAYER_TYPES = {"attention": FULL, "mamba": LINEAR}


@dataclasses.dataclass(frozen=True)
class AttentionVariant:
    """How a family's softmax attention differs from Llama's."""

    # Which layers have a sliding window: none, those that `layer_types` marks, or all of them.
    windows: Literal["none", "by_layer_type", "all"] = "none"
    scale: Callable[[ConfigReader], float | None] = lambda config: None
    bias: bool | str = "attention_bias"  # whether the projections have one, or the config's flag that says so
    has_output_bias: bool = True  # if the other projections have one
    joins_qkv: bool = False  # into one `qkv_proj`
    normalize_qk: bool | Literal["all_heads"] = False
    norm_offset: float = 0.0  # The norms of q and k scale by `norm_offset + weight`.
    normalize_v: bool = False
    has_output_gate: bool = False
    has_sinks: bool = False
    has_rope: Callable[[ConfigReader, int], bool] = lambda config, index: True
    has_rope_by_layer_type: bool = False
    rope_is_optional: bool = False  # A null `rope_theta` turns RoPE off.
    # The keys whose values differ for the layer that has this index and this type.
    of_layer: Callable[[ConfigReader, int, str], Config] = lambda config, index, layer_type: {}


class Mamba2Keys(NamedTuple):
    """The keys under which a family's config has the settings of its Mamba-2 mixers."""

    heads: str = "num_heads"
    head_dim: str = "head_dim"
    groups: str = "n_groups"
    state_dim: str = "state_size"
    conv_width: str = "conv_kernel"
    bias: str = "use_bias"
    conv_bias: str = "use_conv_bias"
    epsilon: str = "layer_norm_epsilon"
    activation: str = "hidden_act"


@dataclasses.dataclass(frozen=True)
class Family:
    # What transformers' config class takes for a missing key. An option that only some families read, such as
    # `attn_logit_softcapping`, is listed for exactly those families.
    defaults: Config
    # The type of the layer at an index, for a config that has no `layer_types`.
    default_layer_type: Callable[[ConfigReader, int], str] = lambda config, index: FULL
    # One field for each of our layers. None or False means that the layer loads no module of this family.
    attention: AttentionVariant | None = None
    gated_delta_net: Literal["Qwen3-Next", "Qwen3.5", "OLMo-Hybrid"] | None = None  # the layout of its weights
    kimi_delta_attention: bool = False
    mamba2: Mamba2Keys | None = None
    # The values that the config class puts in place of the stated ones, such as those of keys with older names.
    rewritten: Callable[[ConfigReader], Config] = lambda config: {}


def _alternating(config: ConfigReader, index: int) -> str:
    return FULL if index % 2 else SLIDING


def _qwen3_layer_type(config: ConfigReader, index: int) -> str:
    has_window = config.flag("use_sliding_window") and config.get("sliding_window") is not None
    return SLIDING if has_window and index >= config.count("max_window_layers", least=0) else FULL


def _qwen_hybrid_layer_type(config: ConfigReader, index: int) -> str:
    return LINEAR if (index + 1) % config.count("full_attention_interval") else FULL


def _olmo_layer_type(config: ConfigReader, index: int) -> str:
    """Every fourth layer has softmax attention. In a model of fewer than four layers, the last one has."""
    return FULL if index % 4 == min(3, config.count("num_hidden_layers") - 1) else LINEAR


def _kimi_layer_type(config: ConfigReader, index: int) -> str:
    nested = ConfigReader(config.section("linear_attn_config"), {})
    if "kda_layers" in nested.stated:
        return LINEAR if index + 1 in nested.sequence("kda_layers", int) else FULL  # The list counts from 1.
    return FULL if index and index % 4 == 0 else LINEAR


def _glm_layer_type(config: ConfigReader, index: int) -> str:
    return FULL if index % 4 == 3 else LINEAR


def _mistral_layer_type(config: ConfigReader, index: int) -> str:
    return FULL if config.get("sliding_window") is None else SLIDING


def _qwen2_moe_layer_type(config: ConfigReader, index: int) -> str:
    has_window = config.flag("use_sliding_window") and index < config.count("max_window_layers", least=0)
    return _alternating(config, index) if has_window else FULL


def _smollm3_has_rope(config: ConfigReader, index: int) -> bool:
    if config.get("no_rope_layers") is None:
        return (index + 1) % config.count("no_rope_layer_interval") != 0
    has_rope = config.sequence("no_rope_layers", int)  # Despite the name, a 1 marks a layer with RoPE.
    if index >= len(has_rope):
        raise ValueError(f"config's no_rope_layers must have an entry for each layer, got {len(has_rope)}")
    return bool(has_rope[index])


def _smollm3_layer_type(config: ConfigReader, index: int) -> str:
    has_window = config.flag("use_sliding_window") and config.get("sliding_window") is not None
    return SLIDING if has_window and not _smollm3_has_rope(config, index) else FULL


def _gemma3_layer_type(config: ConfigReader, index: int) -> str:
    return SLIDING if (index + 1) % config.count("sliding_window_pattern") else FULL


def _gemma4_layer_type(config: ConfigReader, index: int) -> str:
    return SLIDING if (index + 1) % 6 and index + 1 < config.count("num_hidden_layers") else FULL


def _gemma4_rewritten(config: ConfigReader) -> Config:
    """The last layer is full, whatever the config says."""
    types = config.sequence("layer_types", str)
    return {"layer_types": [*types[:-1], FULL]} if types else {}


def _gemma4_layer(config: ConfigReader, index: int, layer_type: str) -> Config:
    """Full layers have wider heads and fewer key heads, and only they may take v from k."""
    shared = config.count("num_kv_shared_layers", least=0)
    if shared and index >= config.count("num_hidden_layers") - shared:
        raise ValueError(
            f"config's num_kv_shared_layers={shared} makes layer {index} reuse an earlier layer's keys and values, "
            "which Attention cannot do"
        )
    shares_kv = config.flag("attention_k_eq_v") and layer_type == FULL
    own = {}
    if "per_layer_config" in config.stated:
        by_index = ConfigReader({str(key).zfill(9): own for key, own in config.section("per_layer_config").items()}, {})
        own = dict(by_index.section(str(index).zfill(9)))
        if unknown := ", ".join(sorted(own.keys() - {"head_dim", "num_key_value_heads"})):
            raise ValueError(f"config's per_layer_config may set only head_dim and num_key_value_heads, got {unknown}")
    elif layer_type == FULL:
        own["head_dim"] = config.count("global_head_dim")
        if shares_kv and config.get("num_global_key_value_heads") is not None:
            own["num_key_value_heads"] = config.count("num_global_key_value_heads")
    return own | {"attention_k_eq_v": shares_kv}


def _minimax_rotary_fraction(config: ConfigReader) -> float:
    return (config.optional_count("rotary_dim") or config.count("head_dim")) / config.count("head_dim")


def _nemotron_rewritten(config: ConfigReader) -> Config:
    """Its first files have other names for four keys, and spell the layers' types as one character each."""
    names = {
        "mamba_n_groups": "n_groups",
        "mamba_d_conv": "conv_kernel",
        "mamba_dt_limit": "time_step_limit",
        "mamba_conv_bias": "use_conv_bias",
    }
    types = config.sequence("layer_types", str) or config.sequence("layers_block_type", str)
    if not types:
        pattern = config.get("hybrid_override_pattern") or "ME*-"
        by_character = {"M": LINEAR, "E": "moe", "*": FULL, "-": "mlp"}
        if not isinstance(pattern, str) or set(pattern) - by_character.keys():
            raise ValueError(f"config's hybrid_override_pattern must consist of M, E, * and -, got {pattern!r}")
        types = [by_character[character] for character in pattern]
    return {new: config.get(old) for old, new in names.items() if old in config.stated} | {"layer_types": types}


def _bamba_rewritten(config: ConfigReader) -> Config:
    """A head dim of "auto" is a missing one. Granite's config may have another name for the layers' types."""
    head_dim = None if config.get("mamba_d_head") == "auto" else config.get("mamba_d_head")
    return {"mamba_d_head": head_dim, "layer_types": config.get("layer_types") or config.get("layers_block_type")}


def _sizes(layers: int, hidden: int, heads: int, kv_heads: int | None, head_dim: int | None, length: int) -> Config:
    return {
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_dim,
        "max_position_embeddings": length,
    }


_COMMON = {"rms_norm_eps": 1e-6, "rope_theta": 10000.0, "linear_conv_kernel_dim": 4}
_QWEN3_WINDOW = {"use_sliding_window": False, "sliding_window": 4096, "max_window_layers": 28}
_QWEN_HYBRID = {
    "partial_rotary_factor": 0.25,
    "full_attention_interval": 4,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}
_QWEN_GATED_ATTENTION = AttentionVariant(normalize_qk=True, norm_offset=1.0, has_output_gate=True)
_QWEN3_5 = {**_QWEN_HYBRID, "mrope_section": [11, 11, 10]}
_QWEN2_ATTENTION = AttentionVariant(windows="by_layer_type", bias=True, has_output_bias=False)
# A Mistral config that has `layer_types` is Ministral's to transformers.
_MISTRAL = Family(
    {**_sizes(32, 4096, 32, 8, None, 131072), "sliding_window": 4096},
    _mistral_layer_type,
    AttentionVariant(windows="by_layer_type", bias=False),
)
_GEMMA_ATTENTION = AttentionVariant(
    windows="by_layer_type", scale=lambda config: config.number("query_pre_attn_scalar") ** -0.5
)
_GRANITE = Family(
    {**_sizes(32, 4096, 32, None, None, 2048), "attention_multiplier": 1.0},
    attention=AttentionVariant(scale=lambda config: config.number("attention_multiplier")),
)
_BAMBA_MIXER = {
    "mamba_n_heads": 128,
    "mamba_n_groups": 1,
    "mamba_d_state": 256,
    "mamba_d_conv": 4,
    "mamba_expand": 2,
    "mamba_d_head": lambda config: (
        config.count("mamba_expand") * config.count("hidden_size") // config.count("mamba_n_heads")
    ),
    "mamba_conv_bias": True,
}
_BAMBA_KEYS = Mamba2Keys(
    heads="mamba_n_heads",
    head_dim="mamba_d_head",
    groups="mamba_n_groups",
    state_dim="mamba_d_state",
    conv_width="mamba_d_conv",
    bias="mamba_proj_bias",
    conv_bias="mamba_conv_bias",
    epsilon="rms_norm_eps",
)
_MAMBA2_MIXER = {"n_groups": 8, "conv_kernel": 4, "use_conv_bias": True, "layer_norm_epsilon": 1e-5}
_QWEN4 = Family(
    {**_sizes(40, 2048, 16, 2, 256, 32768), **_QWEN_HYBRID, "output_gate_type": None},
    _qwen_hybrid_layer_type,
    gated_delta_net="Qwen3.5",
)

FAMILIES = {
    "llama": Family(_sizes(32, 4096, 32, None, None, 2048), attention=AttentionVariant()),
    "mistral": _MISTRAL,
    "ministral": _MISTRAL,
    "mixtral": Family(
        {**_sizes(32, 4096, 32, 8, None, 131072), "sliding_window": None, "rms_norm_eps": 1e-5, "rope_theta": 1e6},
        attention=AttentionVariant(windows="all", bias=False),
    ),
    "smollm3": Family(
        {
            **_sizes(36, 2048, 16, 4, None, 32768),
            "rope_theta": 2e6,
            "use_sliding_window": False,
            "sliding_window": None,
            "no_rope_layers": None,
            "no_rope_layer_interval": 4,
        },
        _smollm3_layer_type,
        AttentionVariant(windows="by_layer_type", has_rope=_smollm3_has_rope),
    ),
    "granite": _GRANITE,
    "granitemoe": _GRANITE,
    "phi3": Family(
        {
            **_sizes(32, 3072, 32, None, None, 4096),
            "rms_norm_eps": 1e-5,
            "sliding_window": None,
            "partial_rotary_factor": 1.0,
            "original_max_position_embeddings": 4096,
        },
        attention=AttentionVariant(windows="all", bias=False, joins_qkv=True),
    ),
    "glm4_moe": Family(
        {
            **_sizes(46, 4096, 96, 8, None, 131072),
            "rms_norm_eps": 1e-5,
            "partial_rotary_factor": 0.5,
            "use_qk_norm": False,
        },
        attention=AttentionVariant(has_output_bias=False, normalize_qk=True),
    ),
    "minimax_m2": Family(
        {**_sizes(62, 3072, 48, 8, 128, 196608), "rope_theta": 5e6, "partial_rotary_factor": _minimax_rotary_fraction},
        attention=AttentionVariant(bias=False, normalize_qk="all_heads"),
    ),
    "qwen2": Family({**_sizes(32, 4096, 32, 32, None, 32768), **_QWEN3_WINDOW}, _qwen3_layer_type, _QWEN2_ATTENTION),
    "qwen2_moe": Family(
        {**_sizes(24, 2048, 16, 16, None, 32768), **_QWEN3_WINDOW, "qkv_bias": True},
        _qwen2_moe_layer_type,
        dataclasses.replace(_QWEN2_ATTENTION, bias="qkv_bias"),
    ),
    "qwen3": Family(
        {**_sizes(32, 4096, 32, 32, 128, 32768), **_QWEN3_WINDOW},
        _qwen3_layer_type,
        AttentionVariant(windows="by_layer_type", normalize_qk=True),
    ),
    "qwen3_moe": Family(
        {**_sizes(24, 2048, 32, 4, None, 32768), "use_sliding_window": False, "sliding_window": 4096},
        attention=AttentionVariant(windows="all", normalize_qk=True),
    ),
    "qwen3_next": Family(
        {**_sizes(48, 2048, 16, 2, 256, 32768), **_QWEN_HYBRID},
        _qwen_hybrid_layer_type,
        _QWEN_GATED_ATTENTION,
        gated_delta_net="Qwen3-Next",
    ),
    "qwen3_5_text": Family(
        {**_sizes(32, 4096, 16, 4, 256, 32768), **_QWEN3_5},
        _qwen_hybrid_layer_type,
        _QWEN_GATED_ATTENTION,
        gated_delta_net="Qwen3.5",
    ),
    "qwen3_5_moe_text": Family(
        {**_sizes(40, 2048, 16, 2, 256, 32768), **_QWEN3_5},
        _qwen_hybrid_layer_type,
        _QWEN_GATED_ATTENTION,
        gated_delta_net="Qwen3.5",
    ),
    "qwen4_text": _QWEN4,
    "qwen4_moe_text": _QWEN4,
    "qwen4_exp_text": _QWEN4,
    "olmo2": Family(
        {**_sizes(32, 4096, 32, None, None, 2048), "rms_norm_eps": 1e-5},
        attention=AttentionVariant(normalize_qk="all_heads"),
    ),
    "olmo3": Family(
        {
            **_sizes(32, 4096, 32, None, None, 2048),
            "rms_norm_eps": 1e-5,
            "sliding_window": 4096,
            "rope_theta": 5e5,
            "rope_local_base_freq": 5e5,
        },
        lambda config, index: SLIDING if (index + 1) % 4 else FULL,
        AttentionVariant(windows="by_layer_type", normalize_qk="all_heads", has_rope_by_layer_type=True),
    ),
    "olmo_hybrid": Family(
        {
            **_sizes(32, 3840, 30, None, None, 65536),
            "linear_num_key_heads": lambda config: config.count("num_attention_heads"),
            "linear_num_value_heads": lambda config: config.count("num_attention_heads"),
            "linear_key_head_dim": lambda config: (
                3 * config.count("hidden_size") // (4 * config.count("linear_num_key_heads"))
            ),
            "linear_value_head_dim": lambda config: 2 * config.count("linear_key_head_dim"),
            "linear_allow_neg_eigval": True,
        },
        _olmo_layer_type,
        AttentionVariant(normalize_qk="all_heads", rope_is_optional=True),
        gated_delta_net="OLMo-Hybrid",
    ),
    "gpt_oss": Family(
        {
            **_sizes(36, 2880, 64, 8, 64, 131072),
            "attention_bias": True,
            "sliding_window": 128,
            "rms_norm_eps": 1e-5,
            "rope_theta": 150000.0,
            "rope_parameters": lambda config: {
                "rope_type": "yarn",
                "factor": 32.0,
                "truncate": False,
                "original_max_position_embeddings": 4096,
            },
        },
        _alternating,
        AttentionVariant(windows="by_layer_type", has_sinks=True),
    ),
    "gemma2": Family(
        {
            **_sizes(26, 2304, 8, 4, 256, 8192),
            "sliding_window": 4096,
            "query_pre_attn_scalar": 256,
            "attn_logit_softcapping": 50.0,
            "use_bidirectional_attention": None,
        },
        _alternating,
        _GEMMA_ATTENTION,
    ),
    "gemma3_text": Family(
        {
            **_sizes(26, 2304, 8, 4, 256, 131072),
            "sliding_window": 4096,
            "sliding_window_pattern": 6,
            "query_pre_attn_scalar": 256,
            "use_bidirectional_attention": None,
            "rope_theta": 1e6,
            "rope_local_base_freq": 1e4,
        },
        _gemma3_layer_type,
        dataclasses.replace(_GEMMA_ATTENTION, normalize_qk=True, norm_offset=1.0, has_rope_by_layer_type=True),
    ),
    "gemma4_text": Family(
        {
            **_sizes(30, 2304, 8, 4, 256, 131072),
            "sliding_window": 512,
            "use_bidirectional_attention": None,
            "attention_k_eq_v": False,
            "num_kv_shared_layers": 0,
            "global_head_dim": 512,
            "rope_local_base_freq": 1e4,
            "per_layer_config": None,
            "rope_parameters": lambda config: {
                SLIDING: {"rope_type": "default", "rope_theta": 1e4},
                FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
            },
        },
        _gemma4_layer_type,
        AttentionVariant(
            windows="by_layer_type",
            scale=lambda config: 1.0,
            normalize_qk=True,
            normalize_v=True,
            has_rope_by_layer_type=True,
            of_layer=_gemma4_layer,
        ),
        rewritten=_gemma4_rewritten,
    ),
    "nemotron_h": Family(
        {
            **_sizes(4, 4096, 32, 8, 128, 4096),
            **_MAMBA2_MIXER,
            "mamba_num_heads": 128,
            "mamba_head_dim": 64,
            "ssm_state_size": 128,
        },
        attention=AttentionVariant(bias=False, has_rope=lambda config, index: False),
        mamba2=Mamba2Keys(
            "mamba_num_heads", "mamba_head_dim", state_dim="ssm_state_size", activation="mamba_hidden_act"
        ),
        rewritten=_nemotron_rewritten,
    ),
    "granitemoehybrid": Family(
        {**_GRANITE.defaults, **_BAMBA_MIXER, "position_embedding_type": None},
        lambda config, index: LINEAR,
        AttentionVariant(
            scale=lambda config: config.number("attention_multiplier"),
            has_rope=lambda config, index: config.get("position_embedding_type") == "rope",
        ),
        mamba2=_BAMBA_KEYS,
        rewritten=_bamba_rewritten,
    ),
    "bamba": Family(
        {**_sizes(32, 4096, 32, 8, None, 262144), **_BAMBA_MIXER, "rms_norm_eps": 1e-5, "partial_rotary_factor": 0.5},
        lambda config, index: FULL if index in config.sequence("attn_layer_indices", int) else LINEAR,
        AttentionVariant(),
        mamba2=_BAMBA_KEYS,
        rewritten=lambda config: {**_bamba_rewritten(config), "partial_rotary_factor": 0.5},
    ),
    "mamba2": Family(
        {
            **_MAMBA2_MIXER,
            "num_hidden_layers": 64,
            "hidden_size": 4096,
            "num_heads": 128,
            "head_dim": 64,
            "state_size": 128,
        },
        lambda config, index: LINEAR,
        mamba2=Mamba2Keys(),
    ),
    "kimi_linear": Family(
        {
            "num_hidden_layers": 27,
            "hidden_size": 2304,
            "linear_num_heads": 32,
            "linear_head_dim": 128,
            "rms_norm_eps": 1e-5,
        },
        _kimi_layer_type,
        kimi_delta_attention=True,
    ),
    "glm5_next_text": Family(
        {
            "num_hidden_layers": 45,
            "hidden_size": 4096,
            "linear_num_heads": 64,
            "linear_head_dim": 128,
            "linear_lower_bound": -5.0,
            "rms_norm_eps": 1e-5,
        },
        _glm_layer_type,
        kimi_delta_attention=True,
    ),
}

# The delta layers also take a config that names no known family. It must then state its sizes.
UNNAMED_QWEN_HYBRID = Family({"full_attention_interval": 4}, _qwen_hybrid_layer_type, gated_delta_net="Qwen3.5")
UNNAMED_KIMI = Family({"rms_norm_eps": 1e-5}, _kimi_layer_type, kimi_delta_attention=True)


def identify(config: Config, known: Mapping[str, Family], unknown: Family) -> tuple[Family, ConfigReader]:
    """Returns the model's entry of `known`, or else `unknown`, and a reader of its text config with those defaults."""
    if not isinstance(config, Mapping):
        raise TypeError(f"config must be a mapping, got {type(config).__name__}; pass config.to_dict()")
    # A multimodal model nests its language model's config, which need not repeat the `model_type`.
    text = ConfigReader(config, {}).section("text_config") or config
    model_type = text.get("model_type") or config.get("model_type")
    if not isinstance(model_type, str | None):
        raise TypeError(f"config's model_type must be a string, got {model_type!r}")
    if f"{model_type}_text" in known:
        model_type = f"{model_type}_text"
    family = known.get(model_type or "", unknown)
    reader = ConfigReader({**text, "model_type": model_type}, {**_COMMON, **family.defaults})
    if reader.get("per_layer_config") and "per_layer_config" not in family.defaults:
        raise ValueError("config's per_layer_config is not supported; pass a config with this layer's own values")
    if model_type in known:
        _check_architectures(reader, family, known)
    return family, reader.overridden(family.rewritten(reader))


def _check_architectures(config: ConfigReader, family: Family, known: Mapping[str, Family]) -> None:
    """Refuses a config whose class, such as `Gemma2ForCausalLM`, is that of a family with another attention."""
    by_class = {name.removesuffix("_text").replace("_", ""): name for name in known}
    for architecture in config.sequence("architectures", str):
        owner = by_class.get(re.sub("(Text)?(For[A-Z].*|Model)$", "", architecture).replace("_", "").lower())
        if owner is not None and known[owner].attention != family.attention:
            raise config.of_another_family("architectures", owner)


def layer_types(family: Family, config: ConfigReader, layer_index: int | None, loadable: tuple[str, ...]) -> set[str]:
    """Returns the `loadable` types that the layer may have: its own, or without an index, those of all layers."""
    if not config.sequence("layer_types", str) and config.get("num_hidden_layers") is None:
        if layer_index is not None:
            checks.count("layer_index", layer_index, least=0)
        return set(loadable)
    return set(types_by_index(family, config, layer_index, loadable).values())


def types_by_index(
    family: Family, config: ConfigReader, layer_index: int | None, loadable: tuple[str, ...]
) -> dict[int, str]:
    """The layers that may be meant, with their types: the one at the index, or without one, all that are `loadable`."""
    types = [_OLD_LAYER_TYPES.get(name, name) for name in config.sequence("layer_types", str)]
    layers = len(types) or config.count("num_hidden_layers")
    indices = range(layers) if layer_index is None else [checks.count("layer_index", layer_index, 0, layers - 1)]
    found = {index: types[index] if types else family.default_layer_type(config, index) for index in indices}
    if set(found.values()).isdisjoint(loadable):
        subject = "config's layer_types are" if layer_index is None else f"layer_index={layer_index} is"
        names = " and ".join(sorted(set(found.values())))
        raise ValueError(f"{subject} {names}, and this class loads {' or '.join(loadable)}")
    return {index: name for index, name in found.items() if name in loadable}
