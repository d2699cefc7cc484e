"""`Attention`'s `mask`, `bias`, `key_range`, sown logit and 8-bit cache."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec

import pallas_attn as pa
from tests.flax.layers import layer_of, nnx, tokens
from tests.sharding.problems import mesh_of
from tests.support.running import ON_GPU, Draw

pytestmark = pytest.mark.flax
PLACE = np.arange(12, dtype=np.int32)
IN_WINDOW = PLACE[None] > PLACE[:, None] - 6


@pytest.mark.parametrize(
    "window",
    [
        {"mask": IN_WINDOW},
        {"bias": np.float32(np.where(IN_WINDOW, 0, -1e9))},
        {"key_range": (np.tile(PLACE - 5, (2, 1)), np.full((2, 12), 12, np.int32))},
    ],
    ids=lambda window: next(iter(window)),
)
def test_each_can_stand_for_a_window_with_and_without_a_cache(window):
    x, layer = tokens(2, 12), layer_of("windowed", window=None)
    want = layer_of("windowed")(x)
    pa.testing.assert_close(layer(x, **window), want)
    cache, outputs = layer.init_cache(2, 12), []
    for queries in np.s_[:11], np.s_[11:]:
        own = jax.tree.map(lambda a, rows=queries: a[:, rows] if "key_range" in window else a[rows], window)
        y, cache = layer(x[:, queries], cache=cache, **own)
        outputs.append(y)
    pa.testing.assert_close(np.concatenate(outputs, 1), want)


@pytest.mark.skipif(ON_GPU, reason="runs on several CPU devices")
@pytest.mark.parametrize(
    ("spec", "shape", "message"),
    [
        (PartitionSpec(), (2, 12, 12), r"mask must broadcast to \[batch=2, heads=4, time=12, keys=12\]"),
        (PartitionSpec(None, "model"), (12, 12), "mask cannot be given with split time"),
    ],
)
def test_a_bad_mask_is_refused_by_its_whole_shape_on_a_mesh(spec, shape, message):
    layer = layer_of("softmax")
    with jax.set_mesh(mesh_of(model=2)), pytest.raises(ValueError, match=message):
        jax.device_put(layer, layer.partition_specs("model"))(
            jax.device_put(tokens(2, 12), spec), mask=np.ones(shape, bool)
        )


def test_the_sown_logit_is_each_heads_largest():
    x, layer = tokens(2, 12), layer_of("windowed", window=None, rope_base=None, rope_dim=None, sow_max_logit=True)
    _, sown = nnx.capture(layer, nnx.Intermediate)(x)
    (got,) = sown["max_logit"].get_value()
    q, k = (np.einsum("btf,fhd->bthd", x, part.kernel[...]) for part in (layer.query, layer.key))
    logits = np.einsum("bqhd,bkhd->bhqk", q, k) / 8**0.5
    pa.testing.assert_close(got, np.where(PLACE[None] <= PLACE[:, None], logits, -np.inf).max((2, 3)))


@pytest.mark.parametrize("implementation", ["xla", "triton"])
def test_an_8_bit_cache_rounds_and_never_clips(implementation):
    options = {"implementation": implementation, "interpret": implementation == "triton"}
    x, layer = Draw().normal(2, 12, 12), layer_of("windowed", window=None, dtype=jnp.bfloat16, **options)
    want = layer(x)
    x[1, 10] *= 1e4
    _, cache = layer(x[:, :10], cache=layer.init_cache(2, 16, dtype=jnp.float8_e4m3fn))
    y, cache = layer(x[:, 10:11], cache=cache)
    assert {leaf.dtype.name for leaf in cache if leaf.ndim == 4} == {"float8_e4m3fn"}
    pa.testing.assert_close(y[0], want[0, 10:11], limit=2**-4)  # half a step of e4m3
    assert np.isnan(np.float32(y[1])).all()
