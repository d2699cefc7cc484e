"""A gate for each key channel, which is GLA, and Mamba-2's value heads."""

import functools
import math
import re

import jax
import numpy as np
import pytest

import pallas_attn as pa
from pallas_attn.testing.draws import Draw
from tests.delta.problems import assert_channel_gradients, with_channel_gates
from tests.linear.problems import NORMALISED, problem, shapes, with_shared_keys
from tests.linear.test_compiles import training
from tests.sharding.problems import IDS as SPLIT_IDS
from tests.sharding.problems import mesh_of, problem_of
from tests.sharding.test_batch_and_heads import placed
from tests.sharding.test_time import split
from tests.support.compiling import compile_for, lower_for, needs_mosaic, targeting, with_gradients
from tests.support.packing import IDS, assert_padding_changes_nothing
from tests.support.running import ON_GPU, assert_matches, ids_from, on, over, widened
from tests.support.sizes import assert_repeatable

attention = pa.linear_attention


def test_reference_is_the_formula():
    inputs = with_channel_gates(problem(5, key_dim=3, value_dim=3, dtype="float32"), closed=0.1)
    q, k, v, g = (inputs[name][0, :, 0].astype(np.float64) for name in "qkvg")
    state = np.zeros((3, 3))
    out = np.zeros_like(v)
    for token in range(5):
        state = np.diag(np.exp(g[token])) @ state + np.outer(k[token], v[token])
        out[token] = 3**-0.5 * q[token] @ state
    pa.testing.assert_close(attention(**inputs, implementation="reference"), out[None, :, None])


def test_any_gate_with_packing_groups_and_a_divisor():
    sizes = {"heads": 2, "key_dim": 12, "value_dim": 8, "dtype": "float32"}
    inputs = with_channel_gates(problem(IDS.shape[1], **sizes, states=(), sums=True))
    assert_matches("xla", attention, inputs, segment_ids=IDS, return_state=True, **NORMALISED)


@pytest.mark.parametrize("time", [1, 5])
def test_a_few_tokens(time):
    inputs = with_channel_gates(problem(time, queries=1, key_dim=4, value_dim=4, states=()))
    got, want = (jax.jit(on(name, attention, return_state=True))(**inputs) for name in ("xla", "reference"))
    pa.testing.assert_close(got, want)


@over("triton")
def test_any_gate_with_packing_groups_and_a_feature_map(implementation):
    inputs = with_channel_gates(problem(IDS.shape[1], heads=2, key_dim=80, value_dim=80, states=()))
    options = {"segment_ids": IDS, "return_state": True, "feature_map": "elu+1"}
    assert_channel_gradients(inputs, *assert_matches(implementation, attention, inputs, **options))


@over("triton")
def test_float16_behind_a_strong_gate_under_a_loss_scale(implementation):
    """With shared q and k and a state for each document. The initial state's gradient is far below float16's range."""
    sizes = {"batch": 2, "heads": 2, "key_heads": 2, "key_dim": 24, "value_dim": 16, "dtype": "float16"}
    inputs = with_shared_keys(problem(40, **sizes, states=(2,)), 1) | {"g": np.full((2, 40, 2, 24), -20, np.float32)}
    inputs["q"] /= 16
    inputs["k"] /= 16
    options = {"segment_ids": ids_from([(1, 34), (0, 2), (2, 4)], [(0, 40)]), "max_segments": 2}
    assert_matches(implementation, attention, inputs, cotangents=4096 * widened(inputs["v"][:, :, ::-1]), **options)


@over("triton")
def test_padding_changes_nothing_even_if_it_is_nan(implementation):
    inputs = with_channel_gates(problem(70, key_dim=16, value_dim=16, dtype="float32", states=()))
    assert_padding_changes_nothing(on(implementation, attention, return_state=True), inputs)


@over("triton on a GPU")
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_many_heads_match_and_repeat(implementation, dtype):
    sizes = {"batch": 3, "heads": 24, "key_heads": 24, "key_dim": 128, "value_dim": 128, "dtype": dtype}
    inputs = with_channel_gates(problem(331, **sizes, states=()))
    assert_channel_gradients(inputs, *assert_matches(implementation, attention, inputs, return_state=True))
    assert_repeatable(on(implementation, attention), inputs)


@pytest.mark.parametrize(
    ("key_dim", "options", "reason"), [(192, {}, "up to a key dim of 128, not 192"), (64, NORMALISED, "normalize")]
)
def test_what_the_kernels_decline(key_dim, options, reason):
    with targeting(90):
        explanation = pa.explain(attention, **with_channel_gates(problem(4, key_dim=key_dim)), **options)
    assert explanation.chosen == "xla"
    assert reason in explanation.declined["triton"]


@pytest.mark.compiles
@pytest.mark.triton
@pytest.mark.parametrize(
    ("target", "dtype"), [(80, "bfloat16"), (86, "float16"), (90, "bfloat16"), (100, "bfloat16"), (120, "float32")]
)
def test_triton_compiles(target, dtype):
    inputs = shapes(32, 1000, 2, 4, 128, 128, dtype) | {"g": jax.ShapeDtypeStruct((32, 1000, 2, 128), "float32")}
    compile_for(target, "triton", *training("triton", inputs, feature_map="elu+1"))


@over("reference", "xla", "triton")
def test_mamba_2s_scan_is_one_call(implementation):
    draw = Draw()
    x = draw.normal(1, 70, 4, 16)
    b, c = draw.normal(2, 1, 70, 2, 8)
    dt = -draw.gates(1, 70, 4)
    a = -np.exp(draw.normal(4))
    d = draw.normal(4)
    op = on(implementation, attention, scale=1.0, return_state=True)
    y, final = jax.jit(op)(c, b, x * dt[..., None], g=a * dt)

    state = np.zeros((4, 8, 16))
    want = np.zeros(x.shape)
    for token, head in np.ndindex(70, 4):
        step = dt[0, token, head]
        state[head] = np.exp(a[head] * step) * state[head] + step * np.outer(b[0, token, head // 2], x[0, token, head])
        want[0, token, head] = c[0, token, head // 2] @ state[head] + d[head] * x[0, token, head]
    pa.testing.assert_close((np.asarray(y) + d[:, None] * x, final.kv), (want, state[None]))


@over("xla", "triton", "mosaic")
def test_the_gradients_of_shared_queries_and_keys(implementation):
    inputs = with_shared_keys(problem(70, heads=2, key_heads=2, key_dim=16, value_dim=16, gated=True, states=()), 1)
    assert_matches(implementation, attention, inputs, return_state=True)


@over("triton on a GPU", "mosaic on a GPU")
@pytest.mark.parametrize(("gated", "causal"), [(True, True), (False, True), (False, False)])
def test_shared_queries_and_keys_with_a_divisor_in_a_split_row(implementation, gated, causal):
    inputs = problem(2001, heads=6, key_heads=6, key_dim=128, value_dim=64, gated=gated, states=(), sums=True)
    options = NORMALISED | {"causal": causal, "return_state": True}
    assert_matches(implementation, attention, with_shared_keys(inputs, 2), **options)


@pytest.mark.parametrize(
    "implementation",
    [
        "reference",
        "xla",
        pytest.param("triton", marks=[pytest.mark.compiles, pytest.mark.triton]),
        pytest.param("mosaic", marks=[pytest.mark.compiles, needs_mosaic]),
    ],
)
def test_shared_queries_and_keys_are_not_repeated(implementation):
    """Only the kernels' dq and dk have that size, as each head gives its own, which are then summed."""
    inputs = shapes(1, 2048, 8, 8, 128, 16, gated=True)
    repeated = math.prod(inputs["k"].shape)
    inputs = jax.eval_shape(lambda inputs: with_shared_keys(inputs, 2), inputs)
    program = with_gradients(lambda inputs: attention(**inputs, implementation=implementation))
    text = lower_for(90, program, inputs).as_text()
    if implementation in ("triton", "mosaic"):
        operands = "".join(re.findall(r"custom_call .* : \((.*)\) ->", text))
        text = "".join(re.findall(r"tensor<1x2048x\w+>", operands))
    sizes = [math.prod(map(int, shape.split("x"))) for shape in re.findall(r"tensor<([\dx]+)x[a-z]", text)]
    assert repeated // 4 <= max(sizes) < repeated


@pytest.mark.parametrize(
    ("heads", "message"),
    [((2, 2, 3), "v has 3 heads, which must be a multiple of k's 2"), ((2, 1, 2), "only one of q and v")],
)
def test_heads_that_do_not_go_together(heads, message):
    with pytest.raises(ValueError, match=message):
        attention(*(np.ones((1, 4, count, 8), np.float32) for count in heads))


@pytest.mark.skipif(ON_GPU, reason="runs on several CPU devices")
@pytest.mark.parametrize("split_over", ["batch and heads", "time"])
def test_both_together_and_sharded(split_over):
    scalar = problem_of("linear")
    repeated = with_channel_gates(problem(64, batch=2, heads=4, key_heads=4, key_dim=8, value_dim=8, dtype="float32"))
    inputs = repeated | {name: repeated[name][:, :, ::2] for name in "qk"}
    repeated |= {name: np.repeat(inputs[name], 2, 2) for name in "qk"}
    op = functools.partial(scalar.op, segment_ids=SPLIT_IDS)
    want = jax.jit(functools.partial(op, implementation="reference"))(**repeated)
    if split_over == "time":
        mesh = mesh_of(jax.sharding.AxisType.Auto, time=4)
        got = jax.jit(split(scalar._replace(inputs=inputs), mesh, SPLIT_IDS))(**inputs)
    else:
        got = jax.jit(op)(**placed(inputs, dict.fromkeys(inputs, "bth"), mesh_of(data=2, model=2)))
    pa.testing.assert_close(got, want)
