"""A small layer of each kind."""

import jax
import numpy as np
import pytest

from tests.support.running import Draw

nnx = pytest.importorskip("flax.nnx", reason="needs the flax extra")

from pallas_attn.flax import Attention, GatedDeltaNet, KimiDeltaAttention, LatentAttention, LinearAttention, Mamba2  # noqa: E402

FEATURES = 12
KINDS = {
    "delta": (GatedDeltaNet, {"num_key_heads": 2, "key_dim": 16}),
    "kimi": (KimiDeltaAttention, {}),
    "mamba": (Mamba2, {"num_groups": 2, "state_dim": 16}),
    "linear": (LinearAttention, {"num_kv_heads": 2}),
    "normalised": (LinearAttention, {"feature_map": "elu+1", "normalize": True, "use_decay": False}),
    "softmax": (Attention, {"num_kv_heads": 2, "normalize_qk": True, "use_bias": True}),
    "latent": (
        LatentAttention,
        {"kv_rank": 10, "query_rank": 6, "rope_interleave": True, "position_scale": (0.3, 8), "use_bias": True},
    ),
    "windowed": (Attention, {"window": 6, "rope_dim": 4}),
    "elaborate": (
        Attention,
        {
            "num_kv_heads": 2,
            "normalize_qk": "all_heads",
            "use_output_gate": True,
            "use_sinks": True,
            "soft_cap": 3.0,
            "scale": 0.7,
            "rope_dim": 6,
            "rope_scaling": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16},
        },
    ),
}
OTHER_KINDS = {"wide_window": (Attention, {"window": 13, "num_kv_heads": 2, "use_sinks": True})}  # for serving alone
each_layer = pytest.mark.parametrize("kind", ["delta", "kimi", "mamba", "linear", "softmax", "latent"])


def layer_of(kind, seed=0, **options):
    cls, fixed = (KINDS | OTHER_KINDS)[kind]
    return cls(4, FEATURES, 32, **fixed | options, rngs=nnx.Rngs(seed))


def shaken(layer):
    """Biases, scales and sinks start as 0 or 1, which would hide a mistake in applying them."""
    draw = Draw(5)
    return jax.tree.map(lambda x: (np.float32(x) + 0.2 * draw.normal(*x.shape)).astype(x.dtype), layer)


def cache_for(layer, batch, capacity=40):
    return (
        layer.init_cache(batch, capacity) if isinstance(layer, Attention | LatentAttention) else layer.init_cache(batch)
    )


def tokens(batch, time):
    return Draw().normal(batch, time, FEATURES)


def with_lora(layer):
    """Wraps each of the layer's projections."""
    rngs = nnx.Rngs(1)
    for name in (
        "query",
        "key",
        "value",
        "gate",
        "write",
        "decay",
        "gate_down",
        "decay_down",
        "latent",
        "query_down",
        "out",
    ):
        if (base := getattr(layer, name, None)) is not None:
            inputs, outputs = base.matrix.shape
            setattr(layer, name, nnx.LoRA(inputs, 2, outputs, base_module=base, rngs=rngs))
    return layer
