"""`attention_fn` inside Flax's own modules gives what they give alone."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_attn as pa
from tests.flax.layers import FEATURES, nnx, tokens
from tests.support.running import Draw

from flax import linen  # isort: skip
from pallas_attn.flax import attention_fn  # isort: skip

pytestmark = pytest.mark.flax


@pytest.fixture(autouse=True)
def as_flax_expects():
    with jax.default_matmul_precision("highest"), jax.numpy_dtype_promotion("standard"):
        yield


def nnx_module(function=nnx.dot_product_attention, **options):
    return nnx.MultiHeadAttention(2, FEATURES, attention_fn=function, **{"decode": False} | options, rngs=nnx.Rngs(0))


@pytest.mark.parametrize("broadcast_dropout", [True, False])
def test_linen_with_a_float_mask_two_batch_axes_and_dropout(broadcast_dropout):
    x = tokens(6, 9).reshape(2, 3, 9, -1)
    mask = np.float32((Draw(1).normal(2, 1, 1, 9, 9) < 0.5) | np.eye(9, dtype=bool))
    options = {"num_heads": 2, "dropout_rate": 0.3, "deterministic": False, "broadcast_dropout": broadcast_dropout}
    theirs, ours = linen.MultiHeadAttention(**options), linen.MultiHeadAttention(**options, attention_fn=attention_fn())
    variables = theirs.init(jax.random.key(0), x)

    def run(module):
        apply = lambda x: module.apply(variables, x, mask=mask, rngs={"dropout": jax.random.key(1)})  # noqa: E731
        return jax.jit(lambda x: (apply(x), jax.grad(lambda x: jnp.square(apply(x)).sum())(x)))(x)

    pa.testing.assert_close(run(ours), run(theirs))


def test_nnx_keeps_causal_from_either_side():
    x = tokens(2, 9)
    want = nnx_module()(x, mask=nnx.make_causal_mask(x[..., 0]))
    pa.testing.assert_close(nnx_module(attention_fn(causal=True))(x), want)
    pa.testing.assert_close(nnx_module(attention_fn())(x, is_causal=True), want)
    pa.testing.assert_close(nnx_module(attention_fn())(x[:, :4], x, is_causal=True), want[:, :4])


def test_decoding_with_a_window_in_both():
    x, function = tokens(2, 6), attention_fn(causal=True, window=3)
    mask = np.tri(6) - np.tri(6, k=-3)
    module = nnx_module(function, decode=True)
    module.init_cache(x.shape)
    pa.testing.assert_close(jnp.concatenate([module(x[:, [t]]) for t in range(6)], 1), nnx_module()(x, mask=mask))

    module = linen.MultiHeadAttention(2, decode=True, attention_fn=function)
    variables, steps = module.init(jax.random.key(0), x), []
    want = linen.MultiHeadAttention(2).apply({"params": variables["params"]}, x, mask=mask)
    for t in range(6):
        y, changed = module.apply(variables, x[:, [t]], mutable="cache")
        variables, steps = variables | changed, [*steps, y]
    pa.testing.assert_close(jnp.concatenate(steps, 1), want)


def test_what_it_cannot_do_is_an_error():
    with pytest.raises(TypeError, match="no option is_causal, mask"):
        attention_fn(is_causal=True, mask=None)
    with pytest.raises(ValueError, match="no sow_weights"):
        nnx_module(attention_fn())(tokens(1, 4), sow_weights=True)


def test_flaxs_diagonal_rules_with_more_queries_than_keys():
    x = tokens(1, 9)
    want = nnx_module()(x, x[:, :4], is_causal=True)
    pa.testing.assert_close(nnx_module(attention_fn(causal=True))(x, x[:, :4], is_causal=True), want)
