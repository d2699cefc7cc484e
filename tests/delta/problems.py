"""Inputs for the delta rule's tests."""

import jax
import numpy as np

from pallas_attn.testing.draws import Draw, Sizes
from pallas_attn.testing.errors import measure
from tests.support.running import over

chunked_implementations = over("xla", "triton", "mosaic")


def problem(time, *, states=None, seed=0, **sizes):
    """Unit q and k, with a mild decay. `states` is the shape between the batch and the heads of an initial state."""
    draw = Draw(seed)
    sizes = Sizes(time=time, **sizes)
    inputs = draw.delta_rule_tokens(sizes)
    inputs["g"] = draw.gates(sizes.batch, time, sizes.heads)
    inputs["beta"] = draw.sigmoid(sizes.batch, time, sizes.heads)
    if states is not None:
        inputs["initial_state"] = draw.normal(sizes.batch, *states, sizes.heads, sizes.key_dim, sizes.value_dim)
    return inputs


def with_channel_gates(inputs, rates=(0, 0.02, 1.5, 20), closed=0.01):
    """The channels take the rates in turn, and a share of the gates is -inf."""
    draw = Draw(1)
    shape = *inputs["v"].shape[:3], inputs["k"].shape[3]
    g = -np.resize(np.float32(rates), shape[3]) * (0.9 + 0.2 * draw.sigmoid(*shape))
    g[draw.random.random(shape) < closed] = -np.inf
    return inputs | {"g": g}


def shapes(batch, time, key_heads, heads, key_dim, value_dim, dtype="bfloat16", state=False):
    """`problem` at a size that is only compiled."""
    sizes = Sizes(batch, time, key_heads, heads, key_dim, value_dim, dtype)
    inputs = sizes.of_delta_rule() | {"g": sizes.of_gates(heads), "beta": sizes.of_gates(heads)}
    if state:
        inputs["initial_state"] = jax.ShapeDtypeStruct((batch, heads, key_dim, value_dim), "float32")
    return inputs


def assert_channel_gradients(inputs, got, want):
    """For `with_channel_gates`. A channel that decays fast has a tiny dg, which the error over all would not see."""
    is_closed = np.isinf(inputs["g"])
    assert not np.asarray(got[1]["g"])[is_closed].any()
    g = np.where(is_closed, 0, inputs["g"])
    for channels in (np.s_[..., first::4] for first in range(4)):
        dg, wanted = (np.asarray(gradients["g"], np.float64)[channels] for _, gradients in (got, want))
        assert measure(dg, wanted).rms < 2e-2
        if g[channels].any():  # this sum trains a layer's log_rate
            assert measure(*((g[channels] * x).sum(1) for x in (dg, wanted))).rms < 2e-2
