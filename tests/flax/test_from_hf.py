"""`from_hf` and `to_hf` against transformers' own modules, inside tiny random models."""

import functools
import json
import warnings

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_attn as pa
from tests.flax.layers import (
    Attention,
    GatedDeltaNet,
    KimiDeltaAttention,
    Mamba2,
    cache_for,
    layer_of,
    nnx,
    shaken,
    tokens,
    with_lora,
)
from tests.flax.models import TINY, stored_config, tiny_model
from tests.support.running import Draw

pytestmark = pytest.mark.flax
families = pytest.importorskip("pallas_attn.flax.hugging_face.families")
TIME = 24
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64, "rope_theta": 100.0}


@pytest.fixture(autouse=True)
def exact_projections():
    with jax.default_matmul_precision("highest"):
        yield


def observed(model, index, **inputs):
    """A layer's mixer, and what it takes and gives while the model runs."""
    import torch

    block = model.base_model.layers[index]
    module = next(filter(None, (getattr(block, name, None) for name in ("linear_attn", "self_attn", "mamba", "mixer"))))
    seen = []

    def record(module, args, kwargs, output):
        seen.append(args[0] if args else kwargs["hidden_states"])
        seen.append(output[0] if isinstance(output, tuple) else output)

    with module.register_forward_hook(record, with_kwargs=True):
        model(torch.from_numpy(np.random.default_rng(0).integers(1, 50, (2, TIME))), use_cache=False, **inputs)
    return module, *(tensor.numpy() for tensor in seen)


def class_for(module):
    return Mamba2 if hasattr(module, "D") else GatedDeltaNet if hasattr(module, "A_log") else Attention


@jax.jit
def whole_and_decoded(layer, x):
    prefill, cache = layer(x[:, :-4], cache=cache_for(layer, 2))
    _, steps = jax.lax.scan(lambda cache, x: layer(x[:, None], cache=cache)[::-1], cache, x[:, -4:].swapaxes(0, 1))
    return layer(x), jnp.concatenate([prefill, steps[:, :, 0].swapaxes(0, 1)], 1)


def longrope(length, name):
    factors = {"short_factor": [1.0, 1.5, 2.0], "long_factor": [1.2, 4.0, 9.0]}
    sizes = {"head_dim": 12, "hidden_size": 48, "partial_rotary_factor": 0.5, "max_position_embeddings": 128}
    return sizes | {"rope_scaling": factors | {"type": name}, "original_max_position_embeddings": length}


MIXED = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 5}
GEMMA3 = {
    "sliding_window": 5,
    "sliding_window_pattern": 2,
    "query_pre_attn_scalar": 7,
    "rope_theta": 300.0,
    "rope_local_base_freq": 20.0,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
}
GEMMA4 = {"sliding_window": 5, "global_head_dim": 32, "num_global_key_value_heads": 1, "attention_k_eq_v": True}
MODULES = {
    "llama": ("llama", 1, {"attention_bias": True}),
    "llama3": ("llama", 0, {"rope_parameters": LLAMA3 | {"rope_theta": 100.0, "original_max_position_embeddings": 32}}),
    "qwen3, windowed": ("qwen3", 1, {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}),
    "qwen3_moe": ("qwen3_moe", 0, {}),
    "qwen3_next, delta": ("qwen3_next", 0, {}),
    "qwen3_next": ("qwen3_next", 1, {"attention_bias": True}),
    "qwen3_5, delta": ("qwen3_5_text", 0, {}),
    "qwen3_5, yarn": ("qwen3_5_text", 1, {"rope_parameters": YARN | {"mrope_section": [1, 1, 0]}}),
    "qwen3_5_moe": ("qwen3_5_moe_text", 1, {}),
    "qwen4, delta": ("qwen4_text", 0, {"output_gate_type": "sigmoid"}),
    "olmo_hybrid, delta": ("olmo_hybrid", 0, {}),
    "olmo_hybrid": ("olmo_hybrid", 1, {}),
    "olmo_hybrid, no rope": ("olmo_hybrid", 1, {"rope_parameters": {"rope_theta": None}}),
    "gpt_oss, windowed": ("gpt_oss", 0, {"sliding_window": 5}),
    "gpt_oss": ("gpt_oss", 1, {"sliding_window": 5}),
    "gemma2, windowed": ("gemma2", 0, {"sliding_window": 5, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 7}),
    "mistral": ("mistral", 0, {"sliding_window": 5}),
    "ministral": ("ministral", 1, MIXED),
    "mixtral": ("mixtral", 1, {"sliding_window": 5}),
    "olmo2": ("olmo2", 0, {}),
    "olmo3, windowed": ("olmo3", 0, MIXED | {"rope_scaling": YARN}),
    "olmo3": ("olmo3", 1, MIXED | {"rope_scaling": YARN}),
    "minimax_m2": ("minimax_m2", 0, {"rotary_dim": 8, "use_qk_norm": True}),
    "qwen2": ("qwen2", 1, {"sliding_window": 5, "max_window_layers": 1}),
    "qwen2_moe, windowed": ("qwen2_moe", 0, {"use_sliding_window": True, "sliding_window": 5}),
    "glm4_moe": ("glm4_moe", 0, {"attention_bias": True, "use_qk_norm": True}),
    "glm4_moe, no norm": ("glm4_moe", 0, {"partial_rotary_factor": 1.0, "rope_theta": 1e4}),
    "smollm3": ("smollm3", 0, {"no_rope_layers": [1, 0]}),
    "smollm3, no rope": ("smollm3", 1, {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 5}),
    "granite": ("granite", 0, {"attention_multiplier": 0.1}),
    "granitemoe": ("granitemoe", 0, {"attention_multiplier": 0.1}),
    "phi3, short": ("phi3", 0, longrope(24, "su")),
    "phi3, long": ("phi3", 0, longrope(19, "longrope") | {"sliding_window": 9}),
    "gemma3, windowed": ("gemma3_text", 0, GEMMA3),
    "gemma3": ("gemma3_text", 1, GEMMA3),
    "gemma4, windowed": ("gemma4_text", 0, GEMMA4),
    "gemma4": ("gemma4_text", 1, GEMMA4),
    "nemotron_h": ("nemotron_h", 1, {}),
    "granitemoehybrid": ("granitemoehybrid", 1, {"attention_multiplier": 0.1, "position_embedding_type": "rope"}),
    "granitemoehybrid, no rope": ("granitemoehybrid", 1, {"attention_multiplier": 0.25}),
    "bamba": ("bamba", 1, {}),
    "nemotron_h, mamba": ("nemotron_h", 0, {"mamba_d_conv": 3, "use_bias": True, "time_step_limit": [0.3, 1.5]}),
    "granitemoehybrid, mamba": ("granitemoehybrid", 0, {"mamba_d_head": "auto"}),
    "bamba, mamba": ("bamba", 0, {"mamba_conv_bias": False, "mamba_proj_bias": True}),
    "mamba2": ("mamba2", 0, {}),
}


@pytest.mark.parametrize(("model_type", "index", "options"), MODULES.values(), ids=MODULES)
def test_a_module_of_each_family(model_type, index, options):
    """The config as transformers saves it, and as it was written, which has older keys and leaves defaults out."""
    model = tiny_model(model_type, **options)
    module, x, want = observed(model, index)
    config, weights = json.loads(model.config.to_json_string()), module.state_dict()
    layer, said = loaded_with_warnings(class_for(module), config, weights, layer_index=index)
    assert not said
    pa.testing.assert_close(whole_and_decoded(layer, x), (want, want), limit=1e-4)
    for each in config, stored_config(model_type, **options):  # `to_hf` refuses a config that means another layer.
        exported = layer.to_hf(each, layer_index=index)
        assert all(type(array) is np.ndarray and array.flags.c_contiguous for array in exported.values())
        chex.assert_trees_all_close(exported, {name: weight.numpy() for name, weight in weights.items()}, atol=2e-7)


def load_into(module, weights):
    torch = pytest.importorskip("torch")
    module.load_state_dict({name: torch.from_numpy(array) for name, array in weights.items()})


@pytest.mark.parametrize("case", ["qwen3_next", "qwen3_next, delta", "phi3, short", "gemma4", "nemotron_h, mamba"])
def test_transformers_gives_our_output_after_fine_tuning_with_lora(case):
    model_type, index, options = MODULES[case]
    model = tiny_model(model_type, **options)
    module, x, before = observed(model, index)
    config = model.config.to_dict()
    layer = shaken(with_lora(class_for(module).from_hf(config, module.state_dict(), layer_index=index)))
    load_into(module, layer.to_hf(config, layer_index=index))
    _, _, want = observed(model, index)
    assert np.abs(want - before).max() > 1
    pa.testing.assert_close(jax.jit(type(layer).__call__)(layer, x), want, limit=1e-4)


def test_an_export_keeps_each_dtype_and_rounds_no_update_away():
    weights = drawn(LLAMA_SHAPES, "bfloat16")
    layer = Attention.from_hf(LLAMA, weights)
    chex.assert_trees_all_equal(layer.to_hf(LLAMA), weights, strict=True)
    layer.key = nnx.LoRA(12, 1, 12, base_module=layer.key, rngs=nnx.Rngs(0))
    layer.key.lora_a[...], layer.key.lora_b[...] = jnp.ones((12, 1)), jnp.full((1, 12), 2.0**-14)
    want = weights["k_proj.weight"].astype(np.float32) + np.float32(2.0**-14)
    np.testing.assert_array_equal(layer.to_hf(LLAMA)["k_proj.weight"], want, strict=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"window": 5}, "window is None, and this layer's is 5"),
        ({"rope_base": 100.0}, "whose RoPE is"),
        ({"scale": 1.0}, "whose scale is"),
        ({"causal": False}, "whose causal is True"),
        ({"num_kv_heads": 1}, "num_kv_heads is 2, and this layer's is 1"),
        ({"use_bias": "qkv"}, "bias is absent, and this layer's is present"),
        ({"use_sinks": True}, "sinks is"),
        ({"normalize_qk": True}, "norm is"),
        ({"normalize_v": True}, "value_epsilon is None"),
        ({"share_kv": True}, "value is present"),
    ],
)
def test_a_layer_that_the_config_does_not_describe_is_not_exported(options, message):
    layer = Attention(2, 12, **options, kernel_init=jax.nn.initializers.zeros, rngs=nnx.Rngs(0))
    with pytest.raises(ValueError, match=message):
        layer.to_hf(LLAMA)


def test_what_cannot_be_exported_says_why():
    layer = Attention(2, 12, scale=6**-0.5, rngs=nnx.Rngs(0))
    assert layer.to_hf(LLAMA).keys() == LLAMA_SHAPES.keys()
    layer.query = nnx.Linear(12, 12, rngs=nnx.Rngs(0))
    with pytest.raises(TypeError, match="query is a Linear"):
        layer.to_hf(LLAMA)
    with pytest.raises(ValueError, match=r"No family .* LinearAttention"):
        layer_of("linear").to_hf(LLAMA)


@pytest.mark.parametrize("decodes_on", ["xla", "triton"])
def test_an_images_three_positions(decodes_on):
    torch = pytest.importorskip("torch")
    rope = {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 1.0, "mrope_section": [4, 3, 1]}
    model = tiny_model("qwen3_5_text", rope_parameters=rope)
    positions = np.random.default_rng(1).integers(300, size=(3, 2, TIME))
    module, x, want = observed(model, 1, position_ids=torch.from_numpy(positions), attention_mask=torch.ones(2, TIME))
    load = functools.partial(Attention.from_hf, model.config.to_dict(), module.state_dict())
    layer = load()
    call = jax.jit(lambda layer, x, positions, cache: layer(x, positions=positions, cache=cache))
    prefill, cache = call(layer, x[:, :-1], positions[..., :-1], cache_for(layer, 2))
    decoder = load(implementation=decodes_on, interpret=decodes_on == "triton")
    step, _ = call(decoder, x[:, -1:], positions[..., -1:], cache)
    pa.testing.assert_close((prefill, step), (want[:, :-1], want[:, -1:]), limit=1e-4)
    with pytest.raises(ValueError, match=r"for a layer with rope_sections, got \[3, 2, 24\] and rope_sections=None"):
        Attention(2, 24, rngs=nnx.Rngs(0))(x, positions=positions)


def test_longrope_goes_by_each_documents_own_length():
    config = stored_config("phi3", **longrope(19, "longrope"))
    model = tiny_model("phi3", **longrope(19, "longrope"))
    module, x, long = observed(model, 0)
    layer = Attention.from_hf(config, module.state_dict())
    call = jax.jit(lambda layer, x, ids, cache: layer(x, ids, cache=cache))
    ids = np.array([[1] * 24, [1] * 19 + [0] * 5])
    empty = cache_for(layer, 2, capacity=80)
    out, cache = call(layer, x, ids, empty)
    packed, _ = call(layer, x, np.array([[1] * 19 + [2] * 5] * 2), empty)
    pa.testing.assert_close((out[0], out[1, :19]), (long[0], packed[1, :19]), limit=1e-4)
    assert np.abs(out[1, :19] - long[1, :19]).max() > 0.1
    # The second row now passes the original length with short keys in its cache.
    for _ in range(2):
        out, cache = call(layer, x, ids, cache)
        assert np.isfinite(out[0]).all()
        assert np.isnan(out[1, :19]).all()

    config["rope_scaling"]["short_factor"] = config["rope_scaling"]["long_factor"]
    pinned = Attention.from_hf(config, module.state_dict())
    pa.testing.assert_close(whole_and_decoded(pinned, x[:, :21]), (long[:, :21],) * 2, limit=1e-4)


def test_the_callers_own_positions():
    model = tiny_model("llama")
    torch = pytest.importorskip("torch")
    positions = np.random.default_rng(1).integers(300, size=(2, TIME))
    inputs = {"position_ids": torch.from_numpy(positions), "attention_mask": torch.ones(2, TIME)}
    module, x, want = observed(model, 0, **inputs)
    layer = Attention.from_hf(model.config.to_dict(), module.state_dict())
    call = jax.jit(lambda x, positions, cache: layer(x, positions=positions, cache=cache))
    pa.testing.assert_close(call(x, positions, None), want, limit=1e-4)
    _, cache = call(x[:, :-1], positions[:, :-1], cache_for(layer, 2))
    pa.testing.assert_close(call(x[:, -1:], positions[:, -1:], cache)[0], want[:, -1:], limit=1e-4)


@pytest.mark.parametrize(
    ("model_type", "older"),
    [
        ("llama", {"rope_theta": 500000.0, "rope_scaling": LLAMA3 | {"original_max_position_embeddings": 8192}}),
        ("llama", {"rope_scaling": {"type": "linear", "factor": 2.0}}),
        ("llama", {"rope_theta": 1e5, "rope_scaling": None, "rope_interleaved": False}),
        ("qwen3", {"rope_theta": 1e6, "rope_scaling": {"type": "yarn", "factor": 4.0}, "sliding_window": 9}),
        ("qwen3", {"rope_parameters": YARN | {"mscale": 2.0, "mscale_all_dim": 0.5, "beta_fast": 4}}),
        ("qwen3", {"rope_parameters": YARN | {"attention_factor": 1.5, "factor": None}}),
        ("qwen3_next", {"rope_theta": 1e7, "partial_rotary_factor": 0.5, "use_sliding_window": False}),
        ("qwen3_5_text", {"attn_output_gate": True}),
        ("gpt_oss", {"quantization_config": {"quant_method": "mxfp4"}}),
        ("gemma2", {}),
        ("mixtral", {}),
        ("smollm3", {}),
        ("glm4_moe", {}),
        ("minimax_m2", {"rotary_dim": 4}),
    ],
)
def test_an_older_or_sparser_config_means_what_transformers_makes_of_it(model_type, older):
    transformers = pytest.importorskip("transformers", reason="needs transformers")
    config = {"model_type": model_type, "max_position_embeddings": 512, **older}
    config |= {name: TINY[name] for name in ("hidden_size", "num_attention_heads", "num_key_value_heads", "head_dim")}
    model = tiny_model(model_type, **{name: value for name, value in older.items() if "quant" not in name})
    index = 3 if "next" in model_type or "3_5" in model_type else 0
    weights = model.model.layers[index % 2].self_attn.state_dict()
    completed = transformers.AutoConfig.for_model(**json.loads(json.dumps(config)))
    layer = Attention.from_hf(config, weights, layer_index=index)
    chex.assert_trees_all_equal(layer, Attention.from_hf(completed.to_dict(), weights, layer_index=index))
    rotary = type(model.model.rotary_emb)(completed)
    np.testing.assert_allclose(layer._rope.frequencies, rotary.inv_freq.numpy(), rtol=1e-5)
    assert layer._rope.amplitude == pytest.approx(rotary.attention_scaling)


def loaded_with_warnings(cls, config, weights, **options):
    """The layer, and the text of its warnings, each of which must point at the caller."""
    with warnings.catch_warnings(record=True) as record:
        warnings.simplefilter("always", UserWarning)
        layer = cls.from_hf(config, weights, **options)
    record = [warning for warning in record if warning.category is UserWarning]
    assert all(warning.filename == __file__ for warning in record)
    return layer, "\n".join(str(warning.message) for warning in record)


# The family, the layer, the keys as a config.json has them, and the key that a warning names.
EDITED = {
    "dropout": ("qwen3", 0, {"attention_dropout": 0.1}, "attention_dropout"),
    "a stray window": ("llama", 0, MIXED, "sliding_window"),
    "another family's options": ("llama", 0, {"attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 2}, "query_pre"),
    "attn_factor": ("qwen3", 0, {"rope_scaling": YARN | {"attn_factor": 0.8, "finetuned": True}}, "attn_factor"),
    "yarn with no length": ("llama", 0, {"rope_scaling": {"type": "yarn", "factor": 4}}, None),
    "a null truncate": ("llama", 0, {"rope_scaling": YARN | {"truncate": None}}, None),
    "a length at the top": ("llama", 0, {"rope_scaling": YARN, "original_max_position_embeddings": 16}, None),
    "two bases": ("llama", 0, {"rope_theta": 30.0, "rope_parameters": {"rope_theta": 100.0}}, None),
    "a window in every layer": ("qwen3_moe", 1, MIXED | {"use_sliding_window": True}, None),
    "another family's switch": ("gpt_oss", 0, MIXED | {"use_sliding_window": False, "rope_parameters": None}, None),
    "old layer types": ("qwen3_next", 0, {"layer_types": ["mamba", "attention"]}, None),
    "sizes from other sizes": ("olmo_hybrid", 0, dict.fromkeys(["linear_key_head_dim", "linear_value_head_dim"]), None),
}


@pytest.mark.parametrize(("model_type", "index", "keys", "warned"), EDITED.values(), ids=EDITED)
def test_an_edited_config_gives_transformers_outputs(model_type, index, keys, warned):
    module, x, want = observed(tiny_model(model_type, **keys), index)
    cls = class_for(module)
    config = stored_config(model_type, **keys)
    layer, said = loaded_with_warnings(cls, config, module.state_dict(), layer_index=index)
    assert config == stored_config(model_type, **keys)
    assert warned in said if warned else not said
    pa.testing.assert_close(jax.jit(cls.__call__)(layer, x), want, limit=1e-4)


@pytest.mark.parametrize("model_type", ["llama", "qwen3", "qwen3_5_text", "olmo_hybrid", "gpt_oss"])
def test_a_rope_scaling_that_is_added_keeps_the_stated_base(model_type):
    stated = {"rope_type": "default", "rope_theta": 100.0}
    if model_type == "qwen3_5_text":
        stated["partial_rotary_factor"] = 0.5
    added = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
    module, x, want = observed(tiny_model(model_type, rope_parameters=stated | added), 1)
    config = stored_config(model_type, rope_parameters=stated, rope_scaling=added)
    layer, said = loaded_with_warnings(Attention, config, module.state_dict(), layer_index=1)
    assert "rope_theta=100.0 is honoured" in said
    pa.testing.assert_close(jax.jit(Attention.__call__)(layer, x), want, limit=1e-4)


@pytest.mark.parametrize("layers", [None, 2, 6])
@pytest.mark.parametrize("model_type", families.FAMILIES)
def test_every_default_is_that_of_transformers(model_type, layers):
    transformers = pytest.importorskip("transformers", reason="needs transformers")
    stated = {"model_type": model_type} | ({"num_hidden_layers": layers} if layers else {})
    theirs = transformers.AutoConfig.for_model(**stated)
    family, ours = families.identify(stated, families.FAMILIES, None)
    stored = theirs.to_dict()
    for name in ours.defaults.keys() - {"sliding_window", "rope_parameters"}:
        want = stored.get(name, (stored.get("rope_parameters") or {}).get(name))
        if want is not None and ours.get(name) is not None:
            assert ours.get(name) == want, name
    if hasattr(theirs, "layer_types"):
        listed = ours.sequence("layer_types", str)
        types = listed or [family.default_layer_type(ours, index) for index in range(theirs.num_hidden_layers)]
        assert types == [name.replace("indexed", "full") for name in theirs.layer_types]


@pytest.mark.parametrize(("index", "cls"), [(0, GatedDeltaNet), (1, Attention)])
def test_a_multimodal_config_may_be_passed_whole(index, cls):
    model = tiny_model("qwen3_5_text", linear_conv_kernel_dim=4)
    weights = observed(model, index)[0].state_dict()
    text = stored_config("qwen3_5_text")
    del text["model_type"], text["linear_conv_kernel_dim"]
    layer, said = loaded_with_warnings(cls, {"model_type": "qwen3_5", "text_config": text}, weights, layer_index=index)
    assert not said
    chex.assert_trees_all_equal(layer, cls.from_hf(model.config.to_dict(), weights))


DELTA = {
    "hidden_size": 12,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 8,
    "linear_conv_kernel_dim": 3,
}
DELTA_SHAPES = {
    "in_proj_qkvz.weight": (160, 12),
    "in_proj_ba.weight": (12, 12),
    "conv1d.weight": (112, 1, 3),
    "A_log": (6,),
    "dt_bias": (6,),
    "norm.weight": (8,),
    "out_proj.weight": (12, 48),
}
LLAMA = {"model_type": "llama", "hidden_size": 12, "num_attention_heads": 2, "num_hidden_layers": 4}
LLAMA_SHAPES = {f"{name}_proj.weight": (12, 12) for name in "qkvo"}


def drawn(shapes, dtype="float32"):
    draw = Draw()
    return {name: (0.3 * draw.normal(*shape)).astype(jnp.dtype(dtype)) for name, shape in shapes.items() if shape}


@pytest.mark.parametrize(
    ("option", "attribute", "value"),
    [
        ({"output_gate_type": "sigmoid"}, "gate_activation", "sigmoid"),
        ({"linear_allow_neg_eigval": True}, "allow_neg_eigval", True),
    ],
)
def test_a_delta_option_is_honoured_in_any_layout(option, attribute, value):
    assert getattr(GatedDeltaNet.from_hf(DELTA | option, drawn(DELTA_SHAPES)), attribute) == value


@pytest.mark.parametrize("model_type", ["qwen3_next", "qwen3_5_text", "qwen3_5_moe_text", "qwen4_text"])
def test_a_delta_option_that_transformers_ignores_is_honoured_with_a_warning(model_type):
    config = DELTA | {"model_type": model_type, "output_gate_type": "sigmoid", "linear_allow_neg_eigval": True}
    layer, said = loaded_with_warnings(GatedDeltaNet, config, drawn(DELTA_SHAPES))
    assert (layer.gate_activation, layer.allow_neg_eigval) == ("sigmoid", True)
    assert "linear_allow_neg_eigval=True is honoured, but transformers ignores it" in said
    assert ("output_gate_type" in said) == (model_type != "qwen4_text")
    usual = config | {"output_gate_type": "swish", "linear_allow_neg_eigval": False}
    assert not loaded_with_warnings(GatedDeltaNet, usual, drawn(DELTA_SHAPES))[1]


@pytest.mark.parametrize(
    ("cls", "config"),
    [
        (Attention, stored_config("qwen3", use_sliding_window=True, sliding_window=5, max_window_layers=0)),
        (Attention, stored_config("gemma2", query_pre_attn_scalar=7, attn_logit_softcapping=2.0, rope_theta=1e4)),
        (Attention, stored_config("llama", attention_bias=True, rope_scaling=YARN, partial_rotary_factor=1.0)),
        (GatedDeltaNet, DELTA | {"num_hidden_layers": 4, "full_attention_interval": 4, "rms_norm_eps": 1e-6}),
        (GatedDeltaNet, DELTA | {"layer_types": ["linear_attention"], "linear_allow_neg_eigval": True}),
        (KimiDeltaAttention, {"model_type": "glm5_next_text", "linear_head_dim": 8, "linear_lower_bound": -5.0}),
        (KimiDeltaAttention, {"model_type": "kimi_linear", "hidden_size": 8, "linear_attn_config": {"head_dim": 8}}),
    ],
)
def test_a_value_of_the_wrong_type_is_named(cls, config):
    unread = {"model_type", "vocab_size", "intermediate_size", "pad_token_id", "bos_token_id", "eos_token_id"}
    fractional = {"query_pre_attn_scalar"}
    for name in config.keys() - unread:
        is_size = type(config[name]) is int and name not in fractional
        for wrong in [str(config[name])] + ([float(config[name])] if is_size else []):
            with pytest.raises((TypeError, ValueError), match=f"config's {name} must be"):
                cls.from_hf(config | {name: wrong}, {}, layer_index=0)


def test_an_unknown_model_warns_where_its_layout_is_qwens():
    with pytest.warns(UserWarning, match="model_type='novel' is unknown") as record:
        GatedDeltaNet.from_hf(DELTA | {"model_type": "novel"}, drawn(DELTA_SHAPES))
    assert record[0].filename == __file__
    with pytest.raises(ValueError, match="model_type must be 'olmo_hybrid', got 'novel'"):
        GatedDeltaNet.from_hf(DELTA | {"model_type": "novel"}, drawn({"g_proj.weight": (48, 12)}))


def test_each_weight_keeps_its_dtype_unless_one_is_asked_for():
    wide = drawn(DELTA_SHAPES)
    weights = drawn(DELTA_SHAPES, "bfloat16") | {name: wide[name] for name in ("norm.weight", "conv1d.weight")}
    layer = GatedDeltaNet.from_hf(DELTA, weights)
    np.testing.assert_array_equal(layer.norm.scale[...], wide["norm.weight"], strict=True)
    assert (layer.query.kernel.dtype, layer.key_conv.kernel.dtype) == (jnp.bfloat16, jnp.float32)
    assert jax.eval_shape(layer, tokens(1, 3).astype(jnp.bfloat16)).dtype == jnp.bfloat16

    tuned = GatedDeltaNet.from_hf(DELTA, weights, dtype="bfloat16", param_dtype="float32")
    gradients = jax.eval_shape(jax.grad(lambda layer: layer(tokens(1, 3)).astype("float32").sum()), tuned)
    assert {gradient.dtype.name for gradient in jax.tree.leaves(gradients)} == {"float32"}
    assert jax.eval_shape(tuned, tokens(1, 3)).dtype == jnp.bfloat16


def test_a_layer_shares_no_memory_with_the_module():
    module = observed(tiny_model("qwen3_5_text"), 0)[0]
    layer = GatedDeltaNet.from_hf(stored_config("qwen3_5_text"), module.state_dict(), param_dtype="float32")
    before = jax.tree.map(np.array, layer)
    for weight in module.state_dict().values():
        weight += 1
    chex.assert_trees_all_equal(jax.tree.map(np.array, layer), before)


def test_a_zero_centred_norm_loses_nothing_in_bfloat16():
    model = tiny_model("qwen3_5_text")
    weights = {name: (x / 100).bfloat16() for name, x in model.model.layers[1].self_attn.state_dict().items()}
    layer = Attention.from_hf(model.config.to_dict(), weights)
    assert layer.query.kernel.dtype == jnp.bfloat16
    np.testing.assert_array_equal(layer.key_norm.scale[...], 1 + weights["k_norm.weight"].float().numpy())


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e5m2", "int8", "uint8"])
@pytest.mark.parametrize(
    ("cls", "config", "shapes", "name"),
    [(GatedDeltaNet, DELTA, DELTA_SHAPES, "out_proj.weight"), (Attention, LLAMA, LLAMA_SHAPES, "k_proj.weight")],
)
def test_quantised_weights_are_refused(cls, config, shapes, name, dtype):
    weights = drawn(shapes) | drawn({name: shapes[name]}, dtype) | drawn({f"{name}_scale_inv": (1, 1)})
    with pytest.raises(TypeError, match=f"{name} .* got {dtype}: it is quantised"):
        cls.from_hf(config, weights)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"dt_bias": None}, "Qwen3-Next layer .* lacks dt_bias"),
        ({"conv1d.bias": (112,)}, "has the unknown conv1d.bias"),
        ({"out_proj.weight": (48, 12)}, r"out_proj.weight must have shape \[12, 48\] for this config, got \[48, 12\]"),
    ],
)
def test_a_bad_weight_is_named(change, message):
    with pytest.raises(ValueError, match=message):
        GatedDeltaNet.from_hf(DELTA, drawn(DELTA_SHAPES | change))


def test_a_missing_size_is_named():
    with pytest.raises(ValueError, match="config lacks linear_num_key_heads"):
        GatedDeltaNet.from_hf({name: size for name, size in DELTA.items() if "num_key" not in name}, {})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "falcon"}, "model_type must be one of llama, .* got 'falcon'"),
        ({"attention_multiplier": 0.1}, "attention_multiplier=0.1 belongs to model_type='granite'"),
        ({"no_rope_layers": [1, 1, 1, 0]}, "no_rope_layers=.* belongs to model_type='smollm3'"),
        ({"model_type": "granite", "position_embedding_type": "nope"}, "belongs to model_type='granitemoehybrid'"),
        ({"architectures": ["MistralForCausalLM"]}, "architectures=.* belongs to model_type='mistral'"),
        ({"model_type": "qwen3", "architectures": ["Gemma3TextModel"]}, "belongs to model_type='gemma3_text'"),
        ({"model_type": "smollm3", "num_key_value_heads": 2}, "layers that differ in rope_base; pass layer_index"),
        ({"model_type": "gemma3_text", "rope_parameters": {"rope_theta": 9.0}, "num_attention_heads": 4}, "keyed by"),
        ({"model_type": "gemma4_text", "num_kv_shared_layers": 4}, "num_kv_shared_layers=4 makes layer 0 reuse"),
        ({"model_type": "gemma4_text", "per_layer_config": {"00": {"skip": ["attention"]}}}, "may set only .* skip"),
        ({"model_type": "gemma4_text", "use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ({"model_type": "nemotron_h", "hybrid_override_pattern": "M?"}, "hybrid_override_pattern"),
        ({"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}, "rope_type='dynamic' is not supported"),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 2.0}}, "needs low_freq_factor"),
        ({"rope_parameters": {"rope_theta": 1e4, "beta_fast": 3}}, "has no setting beta_fast"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor must be 1"),
        ({"rope_scaling": {"rope_type": "yarn"}}, "needs factor"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        (
            {"model_type": "qwen3", "num_key_value_heads": 2, "layer_types": ["sliding_attention"]},
            "use_sliding_window is false",
        ),
        ({"per_layer_config": {"0": {"head_dim": 4}}}, "per_layer_config"),
        ({"attention_bias": True}, "lacks k_proj.bias"),
        ({"model_type": "gemma2", "use_bidirectional_attention": True}, "use_bidirectional_attention"),
        (
            {"model_type": "gemma2", "num_key_value_heads": 2},
            "full_attention and of sliding_attention; pass layer_index",
        ),
        ({"model_type": "qwen3_5_text", "attn_output_gate": False}, "attn_output_gate"),
        ({"layer_types": ["chunked_attention"]}, "layer_types are chunked_attention"),
    ],
)
def test_what_attention_cannot_honour_is_named(change, message):
    with pytest.raises(ValueError, match=message):
        Attention.from_hf(LLAMA | change, drawn(LLAMA_SHAPES))


def test_what_a_delta_layer_cannot_honour_is_named():
    load = functools.partial(GatedDeltaNet.from_hf, state_dict=drawn(DELTA_SHAPES))
    for name in "output_gate_type", "hidden_act":
        with pytest.raises(ValueError, match=f"{name} must be 'silu' or .* got 'gelu'"):
            load(DELTA | {name: "gelu"})
    with pytest.raises(ValueError, match="layer_index=3 is full_attention, and this class loads linear_attention"):
        load(DELTA | {"num_hidden_layers": 4}, layer_index=3)
    with pytest.raises(ValueError, match="layer_index must be from 0 to 3, got 4"):
        load(DELTA | {"num_hidden_layers": 4}, layer_index=4)
