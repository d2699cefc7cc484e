"""Each option of `flash_attention`, outputs and gradients, against the dense reference."""

import functools
import types

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_attn as pa
from pallas_attn.testing.properties import assert_results_close
from tests.softmax.problems import problem, tiled_implementations, tiled_implementations_quickly
from tests.support.running import (
    Draw,
    assert_matches,
    cotangents_for,
    differentiate,
    gradient_function,
    ids_from,
    on,
    over,
    widened,
)

attention = pa.flash_attention


@over("xla", "triton", "mosaic", "cudnn")
def test_causal_grouped_heads_over_several_tiles(implementation):
    assert_matches(implementation, attention, problem(300, heads=2), causal=True)


@over("xla")
def test_several_tiles_of_xla(implementation):
    inputs = problem(1100, 1200, heads=2, key_dim=8, dtype="float32") | {"bias": Draw().normal(2, 1, 1200)}
    assert_matches(implementation, attention, inputs, causal=True, window=300)


@over("xla", "triton", "mosaic on a GPU", "cudnn")
@pytest.mark.parametrize(("time", "key_dim"), [(63, 32), (65, 80), (127, 96), (200, 128)])
def test_ragged_lengths_and_head_dims(implementation, time, key_dim):
    if implementation == "cudnn":  # JAX's wrapper refuses to train on an odd length
        time += time % 2
    assert_matches(implementation, attention, problem(time, key_dim=key_dim), causal=True)


@over("triton")
def test_wide_heads_that_end_within_a_strip(implementation):
    """The interpreter takes the configs for mma.sync, which cut such heads into strips."""
    inputs = problem(130, heads=2, key_dim=200, value_dim=72)
    inputs["k"] += 2  # so that dq needs its correction
    assert_matches(implementation, attention, inputs, causal=True, segment_ids=ids_from([(1, 90), (0, 3), (2, 37)]))


@tiled_implementations
def test_the_widest_heads_in_float16_with_another_value_dim(implementation):
    assert_matches(implementation, attention, problem(70, key_dim=256, value_dim=160, dtype="float16"))


@over("mosaic")
def test_products_of_several_panels(implementation, monkeypatch):
    """A GPU takes this path for any ragged array. The interpreter pads those, so it has to be sent there."""
    panels = pytest.importorskip("pallas_attn.softmax.mosaic.panels")
    monkeypatch.setattr(panels, "tma", types.SimpleNamespace(**vars(panels.tma) | {"is_ragged": lambda tokens: True}))
    assert_matches(implementation, attention, problem(67, 131, key_dim=80), kv_lengths=np.int32([130]))


@over("xla", "triton")
@pytest.mark.parametrize("precision", [None, "highest"])
def test_float32(implementation, precision):
    inputs = problem(70, 90, batch=2, heads=6, key_heads=2, key_dim=24, value_dim=40, dtype="float32")
    assert_matches(implementation, attention, inputs, scale=-0.3, precision=precision, return_lse=True)


@tiled_implementations_quickly
@pytest.mark.parametrize(("queries", "keys", "causal"), [(64, 256, True), (1, 77, True), (50, 131, False)])
def test_more_keys_than_queries(implementation, queries, keys, causal):
    assert_matches(implementation, attention, problem(queries, keys, heads=2), causal=causal)


@over("mosaic")
def test_few_queries_end_at_the_last_key_of_a_ragged_cache(implementation):
    assert_matches(implementation, attention, problem(3, 14, heads=2), causal=True)


@tiled_implementations_quickly
def test_empty_rows(implementation):
    inputs = problem(130, 3)
    ((out, lse), gradients), _ = assert_matches(implementation, attention, inputs, causal=True, return_lse=True)
    assert not np.asarray(out)[0, :127].any() and not np.asarray(gradients["q"])[0, :127].any()
    assert np.isneginf(lse[0, :127]).all()


@tiled_implementations_quickly
@pytest.mark.parametrize(
    "options", [{"window": 70}, {"window": (40, 9), "causal": True}, {"window": (0, 150)}], ids=str
)
def test_windows(implementation, options):
    assert_matches(implementation, attention, problem(200, 290), **options)


@over("xla", "triton", "mosaic on a GPU", "cudnn")
def test_a_left_window_does_not_see_the_future(implementation):
    inputs, run = problem(128), on(implementation, attention, window=(16, 0))
    before = run(**inputs)
    pa.testing.assert_close(before, attention(**widened(inputs), window=(16, 0), implementation="reference"))
    changed = {name: np.concatenate([inputs[name][:, :64], inputs["q"][:, 64:]], 1) for name in "kv"}
    chex.assert_trees_all_equal(run(**inputs | changed)[:, :64], before[:, :64])


@tiled_implementations
def test_soft_cap_sinks_and_lse_on_packed_rows_of_some_length(implementation):
    query_ids = ids_from([(0, 3), (7, 100), (2, 30), (7, 7)])
    key_ids = ids_from([(7, 150), (0, 5), (2, 60), (7, 45)])
    inputs = problem(140, 260, heads=2, dtype="float16") | {"sinks": np.float32([1.5, -0.5])}
    options = {"segment_ids": (query_ids, key_ids), "kv_lengths": np.int32([250]), "soft_cap": 2.0, "window": 200}
    assert_matches(implementation, attention, inputs, causal=True, return_lse=True, **options)


def test_the_reference_follows_the_formula():
    inputs = widened(problem(3, 4, key_dim=8)) | {"bias": Draw().normal(3, 4), "sinks": np.float32([0.7])}
    out, lse = attention(**inputs, scale=0.5, soft_cap=1.5, return_lse=True, implementation="reference")
    q, k, v = (inputs[name][0, :, 0].astype(np.float64) for name in "qkv")
    weights = np.exp(1.5 * np.tanh(0.5 * q @ k.T / 1.5) + inputs["bias"])
    total = weights.sum(1) + np.exp(0.7)
    pa.testing.assert_close((out[0, :, 0], lse[0, :, 0]), (weights @ v / total[:, None], np.log(total)))


@over("xla", "triton")
@pytest.mark.parametrize(
    ("bias", "mask"),
    [((2, 2, 70, 90), (70, 90)), ((1, 1, 70, 90), (2, 1, 1, 90)), ((2, 1, 90), (2, 2, 70, 1)), ((70, 1), (1,))],
    ids=str,
)
def test_bias_and_mask_broadcast(implementation, bias, mask):
    draw = Draw(1)
    inputs = problem(70, 90, batch=2, heads=2, key_dim=16, dtype="float32") | {"bias": draw.normal(*bias)}
    assert_matches(implementation, attention, inputs, mask=draw.normal(*mask) < 1, causal=True, return_lse=True)


@over("xla", "triton")
def test_a_bias_that_hides_keys(implementation):
    """Models write masks as biases of -1e9, of the lowest float or of -inf, whole rows included."""
    bias = np.zeros((70, 70), np.float32)
    bias[:, 50:], bias[3], bias[4], bias[5] = -np.inf, -np.inf, -1e12, np.finfo(np.float32).min
    assert_matches(implementation, attention, problem(70) | {"bias": bias})


@tiled_implementations
def test_padding_changes_nothing(implementation):
    ids = ids_from([(0, 3), (1, 70), (0, 2), (1, 30), (2, 30), (0, 5)])
    inputs, padding = problem(140) | {"sinks": np.float32([0.5])}, ids == 0
    run = gradient_function(on(implementation, attention, segment_ids=ids, return_lse=True))
    cotangents = cotangents_for((inputs["q"], inputs["q"][..., 0]))
    clean = jax.block_until_ready(run(inputs, cotangents))
    for array in [*(inputs[name] for name in "qkv"), *cotangents]:
        array[padding] = np.nan
    (out, lse), gradients = dirty = run(inputs, cotangents)
    chex.assert_tree_all_finite((out, gradients))
    chex.assert_trees_all_equal(dirty, clean)
    assert not any(np.asarray(x)[padding].any() for x in (out, *(gradients[name] for name in "qkv")))
    assert np.isneginf(np.asarray(lse)[padding]).all()


@tiled_implementations_quickly
def test_very_negative_logits_give_the_running_mean(implementation):
    inputs = problem(70, key_dim=128)
    inputs["q"][:], inputs["k"][:] = 32, -32
    means = np.cumsum(widened(inputs["v"]), 1) / np.arange(1, 71)[:, None, None]
    pa.testing.assert_close(on(implementation, attention, causal=True)(**inputs), means)


@tiled_implementations_quickly
def test_a_huge_logit(implementation):
    x = np.full((1, 1, 2, 64), 133120, jnp.bfloat16)
    out, gradients = differentiate(on(implementation, attention), {"q": x, "k": x, "v": x})
    chex.assert_trees_all_equal(out, x)
    chex.assert_tree_all_finite(gradients)


@tiled_implementations_quickly
def test_merged_parts_equal_one_call(implementation):
    inputs = problem(70, 150) | {"sinks": np.float32([0.3])}
    mask_ids = ids_from([(0, 5), (1, 65)])

    def in_parts(q, k, v, sinks):
        run, ones = on(implementation, attention, return_lse=True), np.ones((1, 150), np.int32)
        parts = [
            run(q, k[:, keys], v[:, keys], segment_ids=(mask_ids, ones[:, keys]), sinks=given)
            for keys, given in ((np.s_[:100], sinks), (np.s_[100:], None))
        ]
        return pa.merge_attention(*zip(*parts, strict=True))

    whole = on("reference", attention, segment_ids=(mask_ids, np.ones((1, 150), np.int32)), return_lse=True)
    assert_results_close(differentiate(in_parts, inputs), differentiate(whole, widened(inputs)), "bfloat16")


@over("xla", "triton", "mosaic on a GPU", "cudnn")
def test_vmap_over_some_operands_under_checkpoint(implementation):
    inputs = problem(70) | {"q": np.stack([problem(70, seed=seed)["q"] for seed in (1, 2)], 2)}

    def mapped(name):
        run = jax.checkpoint(functools.partial(on(name, attention), causal=True))
        return lambda q, k, v: jax.vmap(run, (2, None, None), 1)(q, k, v)

    got, want = differentiate(mapped(implementation), inputs), differentiate(mapped("reference"), widened(inputs))
    assert_results_close(got, want, "bfloat16")


def test_xla_has_forward_mode():
    inputs, tangents = (tuple(problem(20, dtype="float32", seed=seed).values()) for seed in range(2))
    got, want = (
        jax.jvp(on(name, attention, causal=True, return_lse=True), inputs, tangents) for name in ("xla", "reference")
    )
    pa.testing.assert_close(got, want)
