"""Inputs for linear attention's tests."""

import pallas_attn as pa
from pallas_attn.testing.draws import Draw, Sizes
from tests.support.running import over

chunked_implementations = over("xla", "triton", "mosaic")
NORMALISED = {"feature_map": "elu+1", "normalize": True}


def problem(time, *, queries=None, gated=False, states=None, sums=False, seed=0, **sizes):
    """N(0, 1) values. `states` is the shape between the batch and the heads of an initial state."""
    draw = Draw(seed)
    sizes = Sizes(time=time, **sizes)
    inputs = draw.attention_tokens(sizes, queries)
    if gated:
        inputs["g"] = draw.gates(sizes.batch, time, sizes.key_heads)
    if states is not None:
        shape = sizes.batch, *states, sizes.key_heads, sizes.key_dim
        kv = draw.normal(*shape, sizes.value_dim)
        inputs["initial_state"] = pa.LinearState(kv, 8 * draw.sigmoid(*shape) if sums else None)
    return inputs


def with_shared_keys(inputs, key_heads):
    """Mamba-2's heads: q and k keep only their first ones, and the rest of the call keeps all."""
    return inputs | {name: inputs[name][:, :, :key_heads] for name in "qk"}


def shapes(batch, time, key_heads, heads, key_dim, value_dim, dtype="bfloat16", gated=False):
    """`problem` at a size that is only compiled."""
    sizes = Sizes(batch, time, key_heads, heads, key_dim, value_dim, dtype)
    return sizes.of_attention() | ({"g": sizes.of_gates(key_heads)} if gated else {})
