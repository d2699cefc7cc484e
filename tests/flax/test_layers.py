"""Caches, packing, dtypes and checkpoints of the three layers."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_attn as pa
from tests.flax.layers import (
    FEATURES,
    KINDS,
    Attention,
    GatedDeltaNet,
    cache_for,
    each_layer,
    layer_of,
    nnx,
    shaken,
    tokens,
    with_lora,
)
from tests.support.compiling import needs_mosaic, targeting
from tests.support.running import ON_GPU, ids_from
from tests.test_checkpoint import assert_no_kernel_runs_again

pytestmark = pytest.mark.flax


@pytest.fixture(autouse=True)
def exact_projections():
    with jax.default_matmul_precision("highest"):
        yield


@functools.partial(jax.jit, donate_argnums=3)
def call(layer, x, ids=None, cache=None):
    return layer(x, ids, cache=cache)


@pytest.mark.parametrize("kind", KINDS)
def test_any_calls_with_a_cache_equal_one_call(kind):
    """Documents end inside calls and between them, an id comes back, and padding leads and interrupts."""
    ids = ids_from([(0, 2), (3, 4), (0, 2), (3, 8), (5, 2), (3, 1), (7, 7), (2, 2)], [(1, 12), (2, 15), (0, 1)])
    layer, x = shaken(layer_of(kind)), tokens(2, 28)
    x[ids == 0] = np.nan
    cache, pieces = cache_for(layer, 2), []
    for part in np.s_[0:12, 12:13, 13:25, 25:26, 26:27, 27:28]:
        y, cache = call(layer, x[:, part], ids[:, part], cache)
        pieces.append(y)
    want = call(layer, x, ids)
    pa.testing.assert_close(jnp.concatenate(pieces, 1), want)
    pa.testing.assert_close(want[1:, 12:27], call(layer, x[1:, 12:27]))
    assert not np.asarray(want)[ids == 0].any()


@pytest.mark.parametrize("kind", ["delta", "softmax"])
def test_rows_of_different_lengths_prefill_then_decode_under_scan(kind):
    layer, x, lengths = layer_of(kind), tokens(2, 15), np.int32([12, 5])
    _, cache = call(layer, x[:, :12], np.int32(np.arange(12) < lengths[:, None]), cache_for(layer, 2))
    places = (lengths[:, None] + np.arange(3))[..., None]
    following = np.take_along_axis(x, places, 1).swapaxes(0, 1)[:, :, None]
    _, decoded = jax.lax.scan(lambda cache, x: layer(x, cache=cache)[::-1], cache, following)
    want = np.take_along_axis(np.asarray(call(layer, x)), places, 1)
    pa.testing.assert_close(decoded[:, :, 0].swapaxes(0, 1), want)


def test_a_few_packed_tokens_on_the_step_kernel():
    layer, x = layer_of("delta", implementation="triton", interpret=not ON_GPU), tokens(2, 8)
    ids = ids_from([(1, 4), (0, 1), (2, 2), (3, 1)], [(1, 5), (0, 1), (1, 1), (0, 1)])
    first, cache = call(layer, x[:, :4], ids[:, :4], cache_for(layer, 2))
    second, _ = call(layer, x[:, 4:], ids[:, 4:], cache)
    pa.testing.assert_close(
        jnp.concatenate([first, second], 1), call(layer_of("delta", implementation="reference"), x, ids)
    )


def test_a_full_cache_gives_nan_and_keeps_what_it_holds():
    layer, x = layer_of("softmax"), tokens(2, 5)
    _, cache = call(layer, x[:, :4], np.int32([[1, 1, 1, 1], [1, 1, 0, 0]]), cache_for(layer, 2, capacity=4))
    held = np.array(cache.keys[0])
    y, cache = call(layer, x[:, 4:], np.int32([[1], [1]]), cache)
    assert np.isnan(y[0]).all() and np.isfinite(y[1]).all() and cache.length.tolist() == [5, 3]
    np.testing.assert_array_equal(cache.keys[0], held)
    assert np.isfinite(call(layer, x[:, 4:], np.int32([[2], [1]]), cache)[0]).all()
    with pytest.raises(ValueError, match="5 tokens, and the cache has a capacity of only 4"):
        layer(x, cache=cache_for(layer, 2, capacity=4))


@each_layer
def test_bfloat16_starts_at_a_sound_scale_and_every_parameter_learns(kind):
    layer, x = layer_of(kind, dtype=jnp.bfloat16), tokens(2, 20)
    y, gradients = jax.jit(
        lambda layer: (layer(x), jax.grad(lambda layer: jnp.square(layer(x).astype("float32")).sum())(layer))
    )(layer)
    assert y.dtype == jnp.bfloat16 and 0.2 < y.astype("float32").std() < 2
    assert all(g.dtype == jnp.float32 and np.isfinite(g).all() and np.any(g) for g in jax.tree.leaves(gradients))
    cache = cache_for(layer, 2)
    chex.assert_trees_all_equal_shapes_and_dtypes(jax.eval_shape(call, layer, x, None, cache)[1], cache)


def stored_shapes(tree):
    paths = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator=".").removesuffix(".value"): x.shape for path, x in paths}


def test_what_users_store_keeps_its_format():
    """A change here breaks stored checkpoints and caches, and needs a migration."""
    shared = {
        "out.kernel": (4, 8, 12),
        "query.kernel": (12, 4, 8),
        "key.kernel": (12, 2, 8),
        "value.kernel": (12, 2, 8),
    }
    assert stored_shapes(layer_of("linear")) == shared | {"decay.kernel": (12, 2), "norm.scale": (8,)}
    biases = {"out.bias": (12,), "query.bias": (4, 8), "key.bias": (2, 8), "value.bias": (2, 8)}
    assert stored_shapes(layer_of("softmax")) == shared | biases | {"query_norm.scale": (8,), "key_norm.scale": (8,)}
    assert stored_shapes(layer_of("delta")) == {
        **dict.fromkeys(("query.kernel", "key.kernel"), (12, 2, 16)),
        **dict.fromkeys(("value.kernel", "gate.kernel"), (12, 4, 8)),
        **dict.fromkeys(("write.kernel", "decay.kernel"), (12, 4)),
        **dict.fromkeys(("query_conv.kernel", "key_conv.kernel"), (4, 2, 16)),
        **dict.fromkeys(("log_rate", "decay_bias"), (4,)),
        **{"value_conv.kernel": (4, 4, 8), "norm.scale": (8,), "out.kernel": (4, 8, 12)},
    }
    assert stored_shapes(layer_of("mamba")) == {
        **dict.fromkeys(("query.kernel", "key.kernel"), (12, 2, 16)),
        **dict.fromkeys(("value.kernel", "gate.kernel"), (12, 4, 8)),
        **dict.fromkeys(("query_conv.kernel", "key_conv.kernel"), (4, 2, 16)),
        **dict.fromkeys(("query_conv.bias", "key_conv.bias"), (2, 16)),
        **dict.fromkeys(("value_conv.bias", "norm.scale"), (4, 8)),
        **dict.fromkeys(("log_rate", "decay_bias", "skip"), (4,)),
        **{"value_conv.kernel": (4, 4, 8), "decay.kernel": (12, 4), "out.kernel": (4, 8, 12)},
    }
    assert stored_shapes(cache_for(layer_of("mamba"), 1)) == stored_shapes(cache_for(layer_of("delta"), 1))
    assert stored_shapes(layer_of("kimi")) == {
        **dict.fromkeys(("query.kernel", "key.kernel", "value.kernel"), (12, 4, 8)),
        **dict.fromkeys(("gate_down.kernel", "decay_down.kernel"), (12, 8)),
        **dict.fromkeys(("gate.kernel", "decay.kernel"), (8, 4, 8)),
        **dict.fromkeys(("query_conv.kernel", "key_conv.kernel", "value_conv.kernel"), (4, 4, 8)),
        **{"write.kernel": (12, 4), "log_rate": (4,), "decay_bias": (4, 8)},
        **{"norm.scale": (8,), "out.kernel": (4, 8, 12)},
    }
    assert [stored_shapes(cache_for(layer_of(kind), 1)) for kind in ("delta", "normalised", "softmax")] == [
        {
            "state": (1, 4, 16, 8),
            "queries": (1, 3, 2, 16),
            "keys": (1, 3, 2, 16),
            "values": (1, 3, 4, 8),
            "last_id": (1,),
        },
        {"kv": (1, 4, 8, 8), "k_sum": (1, 4, 8), "last_id": (1,)},
        {"keys": (1, 40, 2, 8), "values": (1, 40, 2, 8), "is_token": (1, 40), "length": (1,), "last_id": (1,)},
    ]


@each_layer
def test_an_orbax_checkpoint_restores(kind, tmp_path):
    orbax = pytest.importorskip("orbax.checkpoint", reason="needs Orbax")
    layer, other, x = layer_of(kind), layer_of(kind, seed=1), tokens(1, 15)
    with orbax.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "layer", nnx.state(layer))
        checkpointer.wait_until_finished()
        nnx.update(other, checkpointer.restore(tmp_path / "layer", nnx.state(other)))
    chex.assert_trees_all_equal(call(other, x), call(layer, x))


@each_layer
def test_inside_a_linen_module(kind):
    from flax import linen

    class Block(linen.Module):
        @linen.compact
        def __call__(self, x, ids):
            cls, options = KINDS[kind]
            return x + nnx.bridge.to_linen(cls, 4, FEATURES, 32, **options, name="mixer")(x, ids)

    x, ids, layer = tokens(1, 9), ids_from([(1, 4), (2, 5)]), layer_of(kind)
    variables = {"params": {"mixer": nnx.to_pure_dict(nnx.state(layer))}}
    chex.assert_trees_all_equal_shapes(jax.eval_shape(Block().init, jax.random.key(0), x, ids), variables)
    pa.testing.assert_close(jax.jit(Block().apply)(variables, x, ids), x + call(layer, x, ids))


def test_bad_input():
    with pytest.raises(ValueError, match="num_heads=5 must divide qkv_features=12"):
        GatedDeltaNet(5, 12, rngs=nnx.Rngs(0))
    with pytest.raises(ValueError, match="an even rope_dim"):
        Attention(4, 12, rngs=nnx.Rngs(0))
    with pytest.raises(ValueError, match="A cache needs causal=True"):
        layer_of("softmax", causal=False).init_cache(1, 8)
    layer = layer_of("delta")
    with pytest.raises(ValueError, match=r"x must have shape \[batch, time, features=12\]"):
        layer(np.ones((1, 4, 7), np.float32))
    with pytest.raises(TypeError, match="must be the GatedDeltaNetCache from init_cache, got AttentionCache"):
        layer(tokens(1, 2), cache=cache_for(layer_of("softmax"), 1))
    with pytest.raises(ValueError, match="cache has 3 rows, and x has 1"):
        layer(tokens(1, 2), cache=layer.init_cache(3))


@pytest.mark.parametrize("kind", ["delta", "kimi", "softmax"])
def test_a_new_document_forgets_a_cache_that_holds_nan(kind):
    layer, x = layer_of(kind), tokens(2, 1)
    _, spoiled = call(layer, np.full_like(x, np.nan), np.int32([[1], [1]]), cache_for(layer, 2))
    ids = np.int32([[2], [2]])
    chex.assert_trees_all_equal(call(layer, x, ids, spoiled)[0], call(layer, x, ids, cache_for(layer, 2))[0])


def test_a_float32_cache_beside_bfloat16_parameters_is_exact():
    layer, x = layer_of("softmax", param_dtype=jnp.bfloat16), tokens(1, 6)
    pa.testing.assert_close(call(layer, x, None, layer.init_cache(1, 8, dtype="float32"))[0], call(layer, x))


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("delta", {"implementation": "fast"}, "GatedDeltaNet has no implementation 'fast'"),
        ("linear", {"implementation": "cudnn"}, "LinearAttention has no implementation 'cudnn'"),
        ("softmax", {"interpret": True}, "interpret=True needs implementation="),
        ("softmax", {"window": 0}, "window must be at least 1"),
        ("softmax", {"window": (1, 2, 3)}, "window must be an int or a pair"),
        ("softmax", {"soft_cap": -1.0}, "soft_cap must be positive"),
        ("softmax", {"scale": "big"}, "scale must be a Python number"),
        ("softmax", {"normalize_qk": "rows"}, "normalize_qk must be True, False or 'all_heads'"),
        ("softmax", {"rope_frequencies": [1.0] * 5}, "rope_frequencies must hold 1 to 4"),
        ("softmax", {"rope_frequencies": [1.0], "rope_dim": 2}, "rope_frequencies takes the place of"),
        ("softmax", {"rope_base": None, "rope_scaling": {"rope_type": "default"}}, "rope_scaling needs a rope_base"),
        ("softmax", {"rope_scaling": {"rope_type": "linear", "factor": 0}}, "factor must be positive"),
        ("windowed", {"epsilon": -1.0}, "epsilon must be positive"),
        ("normalised", {"epsilon": 0.0}, "epsilon must be positive"),
        ("linear", {"feature_map": "relu"}, "feature_map must be None, 'elu\\+1' or a callable"),
        ("delta", {"gate_activation": "gelu"}, "gate_activation must be 'silu' or 'sigmoid'"),
        ("delta", {"allow_neg_eigval": 2}, "allow_neg_eigval must be True or False"),
        ("delta", {"kernel_init": "normal"}, "kernel_init must be an initialiser"),
    ],
)
def test_a_constructor_refuses_a_bad_option(kind, options, message):
    with pytest.raises((ValueError, TypeError, NotImplementedError), match=message):
        layer_of(kind, **options)


def test_given_frequencies_and_positions():
    x = tokens(2, 9)
    slowed = layer_of("softmax", rope_dim=4, rope_base=100.0, rope_scaling={"rope_type": "linear", "factor": 2})
    want = call(slowed, x)
    pa.testing.assert_close(call(layer_of("softmax", rope_frequencies=np.array([0.5, 0.05])), x), want)
    slower = layer_of("softmax", rope_frequencies=[0.25, 0.025])
    pa.testing.assert_close(jax.jit(lambda positions: slower(x, positions=positions))(2 * np.arange(9)), want)
    with pytest.raises(ValueError, match="this layer has no RoPE"):
        layer_of("softmax", rope_base=None)(x, positions=np.arange(9))
    with pytest.raises(TypeError, match="positions must hold integers"):
        slower(x, positions=np.ones((2, 9), np.float32))


@each_layer
def test_lora_equals_its_merged_weights(kind):
    adapted, merged = shaken(with_lora(layer_of(kind, use_bias=True))), layer_of(kind, use_bias=True)
    for name, module in nnx.iter_children(adapted):
        if isinstance(module, nnx.LoRA):
            module, update = nnx.clone(module.base_module), module.lora_a[...] @ module.lora_b[...]
            module.kernel.set_value(module.kernel[...] + update.reshape(module.kernel.shape))
        setattr(merged, name, module)
    for name in vars(adapted).keys() & {"log_rate", "decay_bias", "skip"}:
        setattr(merged, name, getattr(adapted, name))
    x = tokens(2, 9)
    pa.testing.assert_close(call(adapted, x, None, cache_for(adapted, 2))[0], call(merged, x))
    loss = nnx.grad(lambda layer: layer(x).sum(), argnums=nnx.DiffState(0, nnx.LoRAParam))
    assert all(np.any(gradient) for gradient in jax.tree.leaves(nnx.jit(loss)(adapted)))


def test_explain_takes_a_layer():
    x = jax.ShapeDtypeStruct((2, 64, FEATURES), "float32")
    token = jax.ShapeDtypeStruct((2, 1, FEATURES), "float32")
    layer = jax.eval_shape(lambda: layer_of("delta"))
    with targeting(90):
        explanation = pa.explain(layer, x)
        assert explanation.chosen == "triton" and "not float32" in explanation.declined["mosaic"]
        assert pa.explain(layer, token, cache=layer.init_cache(2)).declined == {}  # the step, not the convolution
        assert pa.explain(layer_of("softmax", implementation="mosaic"), x).chosen is None
        assert pa.explain(layer_of("linear", implementation="xla"), x).chosen == "xla"


@pytest.mark.parametrize("kind", ["delta", "normalised", "softmax", "latent"])
def test_a_decoding_step_exports_with_any_batch(kind):
    pytest.importorskip("flatbuffers", reason="jax.export serialises with it")
    layer = layer_of(kind, implementation="xla")
    arguments = tokens(3, 1), cache_for(layer, 3)
    (batch,) = jax.export.symbolic_shape("batch")
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct((batch, *x.shape[1:]), x.dtype), arguments)
    step = jax.jit(lambda x, cache: layer(x, cache=cache))
    restored = jax.export.deserialize(jax.export.export(step)(*shapes).serialize())
    chex.assert_trees_all_close(restored.call(*arguments), step(*arguments), atol=1e-5)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "implementation", ["triton", pytest.param("mosaic", marks=[needs_mosaic, pytest.mark.compiles])]
)
def test_the_policy_reruns_no_kernel_of_a_packed_layer_with_lora(kind, implementation):
    layer = with_lora(layer_of(kind, dtype="bfloat16", implementation=implementation))
    ids = ids_from([(1, 40), (2, 20), (0, 4)])
    with targeting(90), jax.numpy_dtype_promotion("standard"):
        assert_no_kernel_runs_again(lambda layer: layer(tokens(1, 64), ids), layer)
