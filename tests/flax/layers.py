"""A small layer of each kind."""

import pytest

from tests.support.running import Draw

nnx = pytest.importorskip("flax.nnx", reason="needs the flax extra")

from pallas_attn.flax import Attention, GatedDeltaNet, LinearAttention  # noqa: E402

FEATURES = 12
KINDS = {
    "delta": (GatedDeltaNet, {"num_key_heads": 2, "key_dim": 16}),
    "linear": (LinearAttention, {"num_kv_heads": 2}),
    "normalised": (LinearAttention, {"feature_map": "elu+1", "normalize": True, "use_decay": False}),
    "softmax": (Attention, {"num_kv_heads": 2, "normalize_qk": True, "use_bias": True}),
    "windowed": (Attention, {"window": 6, "rope_dim": 4}),
}
each_layer = pytest.mark.parametrize("kind", ["delta", "linear", "softmax"])


def layer_of(kind, seed=0, **options):
    cls, fixed = KINDS[kind]
    return cls(4, FEATURES, 32, **fixed | options, rngs=nnx.Rngs(seed))


def cache_for(layer, batch, capacity=40):
    return layer.init_cache(batch, capacity) if isinstance(layer, Attention) else layer.init_cache(batch)


def tokens(batch, time):
    return Draw().normal(batch, time, FEATURES)
