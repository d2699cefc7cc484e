"""A ragged batch: sequences end to end in one row, with their keys beside them or in caches."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_attn as pa
from tests.softmax.problems import problem, tiled_implementations_quickly
from tests.support.running import Draw, assert_matches, differentiate, on, over, widened

attention = pa.flash_attention
BOUNDARIES = np.int32([0, 1, 1, 140, 143, 144, 190])  # of 200 tokens
LENGTHS = np.int32([77, 9, 160, 2, 150, 46])  # the fourth has fewer keys than queries


def with_caches(**sizes):
    return problem(1, 160, batch=6, **sizes) | {"q": problem(200, **sizes)["q"]}


def in_pages(inputs, page_size):
    """Shuffled pools, which hold NaN past the lengths."""
    table = np.random.default_rng(0).permutation(6 * 160 // page_size).astype(np.int32)
    pools = {}
    for name in "kv":
        rows = inputs[name].copy()
        rows[np.arange(160) >= LENGTHS[:, None]] = np.nan
        pools[name] = rows.reshape(-1, page_size, *rows.shape[2:])[np.argsort(table)]
    table = np.where(np.arange(0, 160, page_size) < LENGTHS[:, None], table.reshape(6, -1), -1)
    table[1] = -1  # an empty sequence needs no page
    return inputs | pools | {"page_table": table}


@pytest.mark.parametrize("lengths", [None, LENGTHS], ids=["own keys", "caches"])
def test_the_reference_is_one_call_for_each_sequence(lengths):
    sizes = {"heads": 2, "key_dim": 8, "dtype": "float32"}
    q, k, v = (problem(200, **sizes) if lengths is None else with_caches(**sizes)).values()
    options = {"causal": True, "window": 50, "sinks": Draw().normal(2), "return_lse": True}
    options |= {"implementation": "reference"}
    out, lse = jax.device_get(attention(q, k, v, cu_seqlens=BOUNDARIES, kv_lengths=lengths, **options))
    for n in 0, 2, 3:
        own = np.s_[:, BOUNDARIES[n] : BOUNDARIES[n + 1]]
        keys = own if lengths is None else np.s_[n : n + 1, : lengths[n]]
        pa.testing.assert_close((out[own], lse[own]), attention(q[own], k[keys], v[keys], **options))
    assert (out[:, 190:] == 0).all() and (lse[:, 190:] == -np.inf).all()


@tiled_implementations_quickly
@pytest.mark.parametrize("lengths", [None, LENGTHS], ids=["own keys", "caches"])
def test_gradients_and_a_nan_that_stays_in_its_sequence(implementation, lengths):
    sizes = {"heads": 2, "key_dim": 16}
    inputs = problem(200, **sizes) if lengths is None else with_caches(**sizes)
    options = {"cu_seqlens": BOUNDARIES, "kv_lengths": lengths, "causal": True, "window": 150, "return_lse": True}
    clean, _ = assert_matches(implementation, attention, inputs, **options)

    is_spoiled = np.isin(np.searchsorted(BOUNDARIES, np.arange(200), "right"), [4, 7])[None]  # 7 is the padding
    of_keys = is_spoiled if lengths is None else (np.arange(6) == 3)[:, None] | (np.arange(160) >= lengths[:, None])
    spoiled = {"q": is_spoiled, "k": of_keys, "v": of_keys}
    for name, where in spoiled.items():
        inputs[name][where] = np.nan
    outputs, gradients = widened(differentiate(on(implementation, attention, **options), inputs))
    assert np.isnan(outputs[0][0, 142]).all() and (outputs[0][0, 190:] == 0).all()
    np.testing.assert_array_equal(outputs[0][~is_spoiled], widened(clean[0][0])[~is_spoiled])
    for name, where in spoiled.items():
        np.testing.assert_array_equal(gradients[name][~where], widened(clean[1][name])[~where])


def every_option(keys, rows):
    draw, random = Draw(1), np.random.default_rng(0)
    start = random.integers(-5, keys // 2, (1, 200), np.int32)
    ids = np.ones((1, 200), np.int32), (random.random((rows, keys)) < 0.9).astype(np.int32)
    options = {"key_range": (start, start + 120), "segment_ids": ids, "mask": draw.normal(4, 200, keys) < 1}
    return options | {"soft_cap": 5.0, "return_lse": True, "return_max_logit": True}


@tiled_implementations_quickly
def test_every_option_with_gradients(implementation):
    inputs = problem(200, heads=4, key_heads=2, key_dim=16, dtype="float16") | {"sinks": Draw().normal(4)}
    if implementation != "mosaic":  # which takes no bias
        inputs["bias"] = Draw().normal(200, 200)
    assert_matches(implementation, attention, inputs, cu_seqlens=BOUNDARIES, **every_option(200, 1))


@tiled_implementations_quickly
@pytest.mark.parametrize("has_options", [False, True], ids=["plain", "every option"])
def test_prompts_and_single_tokens_in_pages(implementation, has_options):
    inputs = with_caches(heads=4, key_heads=2, key_dim=16) | {"sinks": Draw().normal(4)}
    options = {"cu_seqlens": BOUNDARIES, "kv_lengths": LENGTHS, "causal": True, "return_lse": True}
    if has_options:
        options |= every_option(160, 6) | {"sinks": None}
    if has_options and implementation != "mosaic":  # which takes neither of these
        inputs |= {name: inputs[name].astype(jnp.float8_e4m3fn) for name in "kv"}
        options["bias"] = Draw().normal(4, 1, 160)
    want = attention(**widened(inputs) | options, implementation="reference")
    pa.testing.assert_close(on(implementation, attention)(**in_pages(inputs, 16) | options), want)


@over("reference", "xla", "triton", "mosaic on a GPU")
def test_traced_values_that_are_out_of_range_give_nan(implementation):
    inputs = in_pages(with_caches(key_dim=16), 32)
    run = jax.jit(on(implementation, attention, causal=True))
    inputs["page_table"][4, 1] = 30
    out = widened(run(**inputs, cu_seqlens=BOUNDARIES, kv_lengths=np.int32([-1, -1, 160, 161, 150, 46])))
    np.testing.assert_array_equal(np.flatnonzero(np.isnan(out).any((0, 2, 3))), [0, 140, 141, 142, 143])
    for boundaries in BOUNDARIES[::-1], BOUNDARIES + 1, BOUNDARIES * 2:
        assert np.isnan(widened(run(**inputs, cu_seqlens=boundaries, kv_lengths=LENGTHS))).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cu_seqlens": [0, 9, 5]}, "never fall"),
        ({"kv_lengths": None}, r"k must have shape \[batch=1"),
        ({"kv_lengths": LENGTHS[:5]}, r"kv_lengths must have shape \[batch=6\]"),
        ({"segment_ids": np.ones((1, 200), np.int32)}, "segment_ids must be a pair"),
        ({"kv_lengths": None} | problem(200, 160), "160 keys and 200 queries"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        attention(**with_caches() | {"cu_seqlens": BOUNDARIES, "kv_lengths": LENGTHS} | options)
