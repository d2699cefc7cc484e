"""What is particular to `Mamba2`. The tests that all layers share run on it too."""

import math

import jax
import jax.numpy as jnp
import pytest

import pallas_attn as pa
from tests.flax.layers import FEATURES, Mamba2, layer_of, nnx, shaken, tokens
from tests.flax.models import stored_config
from tests.flax.test_decoding import ON_TRITON, exact_projections  # noqa: F401  (the second is a fixture)
from tests.support.compiling import targeting
from tests.support.running import Draw, ids_from, widened

pytestmark = pytest.mark.flax


@jax.jit
def drafted_then_decoded(layer, x):
    """The outputs for 5 tokens, of which a draft of 4 commits 3."""
    first, cache = layer(x[:, :1], cache=layer.init_cache(len(x)))
    drafted, draft = layer.draft(x[:, 1:5], cache)
    last, _ = layer(x[:, 4:5], cache=layer.accept(draft, jnp.full(len(x), 3)))
    return jnp.concatenate([first, drafted[:, :3], last], 1)


@pytest.mark.parametrize(
    ("dtype", "choice"),
    [("float32", {"implementation": "reference"}), pytest.param("float16", ON_TRITON, marks=pytest.mark.triton)],
)
def test_the_step_equals_the_scan(dtype, choice):
    """In 16 bits a draft has a kernel of its own."""
    x = tokens(2, 5)
    want = jax.jit(Mamba2.__call__)(shaken(layer_of("mamba", implementation="reference")), x)
    pa.testing.assert_close(
        drafted_then_decoded(shaken(layer_of("mamba", dtype=dtype, **choice)), x), want, dtype=dtype
    )


def test_explain_names_the_scan_and_the_step():
    layer = jax.eval_shape(lambda: layer_of("mamba", dtype="bfloat16"))
    x, token = (jax.ShapeDtypeStruct((2, time, FEATURES), "bfloat16") for time in (64, 1))
    with targeting(80):
        scan, step = pa.explain(layer, x), pa.explain(layer, token, cache=layer.init_cache(2))
    assert (scan.chosen, step.chosen) == ("triton", "triton")
    assert "mosaic" in scan.declined and "mosaic" not in step.declined


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_groups": 3}, "num_heads=4 must be a multiple of the key heads, num_groups=3"),
        ({"state_dim": 0}, "state_dim must be at least 1"),
        ({"step_limits": 0.1}, "step_limits must be a pair"),
        ({"step_limits": (0.2, 0.1)}, "step_limits must rise"),
        ({"step_limits": (0.0, math.nan)}, r"step_limits\[1\] must be finite"),
        ({"use_conv_bias": "yes"}, "use_conv_bias must be True or False"),
    ],
)
def test_a_bad_option_is_named(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        layer_of("mamba", **options)


@pytest.mark.parametrize(
    ("change", "index", "message"),
    [
        ({"model_type": "falcon_h1"}, 0, "model_type must be one of nemotron_h, .* got 'falcon_h1'"),
        ({"mamba_hidden_act": "gelu"}, 0, "mamba_hidden_act must be 'silu'"),
        ({"n_groups": 4}, 0, "4 n_groups must divide its 6 mamba_num_heads"),
        ({"time_step_limit": [0, "inf"]}, 0, "time_step_limit must be a list of two numbers"),
        ({}, 1, "layer_index=1 is full_attention, and this class loads linear_attention"),
    ],
)
def test_a_config_that_it_cannot_honour(change, index, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Mamba2.from_hf(stored_config("nemotron_h") | change, {}, layer_index=index)


@pytest.mark.gpu
@pytest.mark.parametrize(("groups", "state_dim"), [(2, 128), (1, 256)])
def test_a_models_head_dims_in_bfloat16(groups, state_dim):
    def layer_on(**options):
        return Mamba2(16, 512, 1024, None, groups, state_dim=state_dim, **options, rngs=nnx.Rngs(0))

    @jax.jit
    def trained(layer):
        y, pullback = jax.vjp(lambda layer, x: layer(x, ids).astype("float32"), layer, x)
        return y, pullback(jnp.flip(x, 1))[1]

    x, ids = Draw().normal(2, 300, 512), ids_from([(1, 130), (2, 170)], [(1, 290), (0, 10)])
    fast, exact = layer_on(dtype="bfloat16"), layer_on(implementation="reference")
    assert pa.explain(fast, x, ids).chosen in ("mosaic", "triton")
    want = trained(exact)
    pa.testing.assert_close(trained(fast), want, dtype="bfloat16")
    pa.testing.assert_close(widened(drafted_then_decoded(fast, x)), want[0][:, :5], dtype="bfloat16")
