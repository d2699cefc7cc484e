"""`GatedDeltaNet.from_hf` against transformers' own layers."""

import importlib

import jax
import numpy as np
import pytest

import pallas_attn as pa
from tests.flax.layers import GatedDeltaNet, tokens

pytestmark = pytest.mark.flax
CONFIG = {
    "hidden_size": 12,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 8,
    "linear_conv_kernel_dim": 3,
}
SHAPES = {
    "in_proj_qkvz.weight": (160, 12),
    "in_proj_ba.weight": (12, 12),
    "conv1d.weight": (112, 1, 3),
    "A_log": (6,),
    "dt_bias": (6,),
    "norm.weight": (8,),
    "out_proj.weight": (12, 48),
}


@pytest.mark.parametrize(("family", "config"), [("Qwen3Next", "Qwen3NextConfig"), ("Qwen3_5", "Qwen3_5TextConfig")])
def test_both_layouts(family, config):
    torch, transformers = (
        pytest.importorskip(name, reason="needs the examples extra") for name in ("torch", "transformers")
    )
    name = family.lower().replace("next", "_next")
    modelling = importlib.import_module(f"transformers.models.{name}.modeling_{name}")
    torch.manual_seed(0)
    config = getattr(transformers, config)(**CONFIG)
    theirs, x = getattr(modelling, f"{family}GatedDeltaNet")(config, 0).requires_grad_(False), tokens(2, 20)
    theirs.A_log.normal_(-2), theirs.norm.weight.normal_()
    ours = GatedDeltaNet.from_hf(config.to_dict(), {name: x.numpy() for name, x in theirs.state_dict().items()})
    with jax.default_matmul_precision("highest"):
        pa.testing.assert_close(jax.jit(lambda layer: layer(x))(ours), theirs(torch.from_numpy(x)).numpy())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"dt_bias": None}, "Qwen3-Next layer .* lacks dt_bias"),
        ({"conv1d.bias": (112,)}, "has the unknown conv1d.bias"),
        ({"out_proj.weight": (48, 12)}, r"out_proj.weight must have shape \[12, 48\] for this config, got \[48, 12\]"),
    ],
)
def test_a_bad_weight_is_named(change, message):
    weights = {name: np.ones(shape, np.float32) for name, shape in (SHAPES | change).items() if shape}
    with pytest.raises(ValueError, match=message):
        GatedDeltaNet.from_hf(CONFIG, weights)


def test_a_missing_size_is_named():
    with pytest.raises(ValueError, match="config lacks linear_num_key_heads"):
        GatedDeltaNet.from_hf({name: size for name, size in CONFIG.items() if "num_key" not in name}, {})
