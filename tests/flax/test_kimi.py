"""`KimiDeltaAttention` against transformers' modules. The tests that all layers share run on it too."""

import json

import chex
import pytest

import pallas_attn as pa
from tests.flax.layers import KimiDeltaAttention, layer_of, tokens
from tests.flax.models import tiny_config, with_drawn_weights
from tests.flax.test_from_hf import exact_projections, whole_and_decoded  # noqa: F401  (the first is a fixture)
from tests.support.running import Draw

pytestmark = pytest.mark.flax
SIZES = {"linear_num_heads": 3, "linear_head_dim": 8, "linear_conv_kernel_dim": 3, "num_key_value_heads": 4}
NESTED = {"num_heads": 3, "head_dim": 8, "short_conv_kernel_size": 3}


def original(model_type, **options):
    """A config as a mapping, and the module of its first layer."""
    pytest.importorskip("torch", reason="needs torch")
    config = tiny_config(model_type, **SIZES | options)
    if model_type == "kimi_linear":
        from transformers.models.kimi_linear.modeling_kimi_linear import KimiLinearDeltaAttention as Module
    else:
        from transformers.models.glm5_next.modeling_glm5_next import Glm5NextTextLinearAttention as Module
    return json.loads(config.to_json_string(use_diff=False)), with_drawn_weights(Module(config, 0))


@pytest.mark.parametrize(("model_type", "bound"), [("kimi_linear", None), ("glm5_next_text", -5.0)])
def test_it_equals_transformers_module(model_type, bound):
    config, module = original(model_type)
    x = Draw().normal(2, 80, 24)
    want = module(pytest.importorskip("torch").from_numpy(x)).numpy()
    layer = KimiDeltaAttention.from_hf(config, module.state_dict(), layer_index=0)
    assert layer.gate_lower_bound == bound
    pa.testing.assert_close(whole_and_decoded(layer, x), (want, want), limit=1e-4)
    weights = {name: weight.numpy() for name, weight in module.state_dict().items()}
    chex.assert_trees_all_equal(layer.to_hf(config, layer_index=0), weights)


def test_the_config_and_the_names_of_kimi_linears_own_files():
    config, module = original("kimi_linear")
    want = KimiDeltaAttention.from_hf(config, module.state_dict())
    weights = {name.removeprefix("forget_gate."): weight for name, weight in module.state_dict().items()}
    parts = weights.pop("conv1d.weight").chunk(3)
    weights |= {f"{name}_conv1d.weight": part for name, part in zip("qkv", parts, strict=True)}
    stored = {name: config[name] for name in ("model_type", "hidden_size", "rms_norm_eps", "num_hidden_layers")}
    stored["linear_attn_config"] = NESTED | {"kda_layers": [1], "full_attn_layers": [2]}
    chex.assert_trees_all_equal(KimiDeltaAttention.from_hf(stored, weights, layer_index=0), want)
    with pytest.raises(ValueError, match="layer_index=1 is full_attention"):
        KimiDeltaAttention.from_hf(stored, weights, layer_index=1)


@pytest.mark.parametrize(
    "stored",
    [
        {"linear_lower_bound": None},
        {"linear_attn_config": {"gate_lower_bound": -3.0}},
        {"linear_attn_config": {"gate_lower_bound": None}},
        {"linear_attn_config": {"gate_lower_bound": None, "safe_gate": False}},
    ],
    ids=str,
)
def test_glms_bound_is_what_transformers_makes_of_it(stored):
    config, module = original("glm5_next_text", **stored)
    layer = KimiDeltaAttention.from_hf(
        {"model_type": "glm5_next_text", "hidden_size": 24} | SIZES | stored, module.state_dict()
    )
    assert layer.gate_lower_bound == config["linear_lower_bound"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "bailing_hybrid"}, "model_type must be 'kimi_linear' or 'glm5_next_text'"),
        ({"hidden_act": "gelu"}, "hidden_act must be"),
        ({"linear_lower_bound": -5.0}, "linear_lower_bound must be None"),
        ({"linear_num_heads": None}, "config lacks linear_num_heads"),
        ({"linear_head_dim": 4}, r"q_proj.weight must have shape \[12, 24\]"),
    ],
)
def test_a_config_that_it_cannot_honour(change, message):
    config, module = original("kimi_linear")
    with pytest.raises(ValueError, match=message):
        KimiDeltaAttention.from_hf(config | change, module.state_dict())


def test_a_bound_must_be_negative():
    with pytest.raises(ValueError, match="gate_lower_bound is the log of a decay"):
        layer_of("kimi", gate_lower_bound=5)


def test_it_runs_on_the_kernels():
    layer = layer_of("kimi", gate_lower_bound=-5, implementation="triton", interpret=True)
    x = tokens(2, 20)
    assert pa.explain(layer, x).chosen == "triton"
    want = layer_of("kimi", gate_lower_bound=-5, implementation="reference")(x)
    pa.testing.assert_close(whole_and_decoded(layer, x), (want, want))
