"""A gate for each key channel, against the token scan."""

import functools

import jax
import jaxtyping
import numpy as np
import pytest

import pallas_attn as pa
from pallas_attn.core.refusals import Unsupported
from pallas_attn.testing.draws import Draw
from tests.delta.problems import assert_channel_gradients, problem, shapes, with_channel_gates
from tests.delta.test_compiles import training
from tests.sharding.problems import IDS as SPLIT_IDS
from tests.sharding.problems import mesh_of, problem_of
from tests.sharding.test_batch_and_heads import placed
from tests.sharding.test_time import split
from tests.support.compiling import compile_for, targeting
from tests.support.packing import IDS, assert_padding_changes_nothing
from tests.support.running import ON_GPU, assert_matches, ids_from, on, over
from tests.support.sizes import assert_repeatable
from tests.test_export import reloaded

rule = pa.gated_delta_rule
on_cpu_devices = pytest.mark.skipif(ON_GPU, reason="runs on several CPU devices")


def channel_shapes(*sizes, **options):
    inputs = shapes(*sizes, **options)
    return inputs | {"g": jax.ShapeDtypeStruct((*inputs["g"].shape, inputs["k"].shape[3]), "float32")}


def test_reference_is_the_formula():
    inputs = with_channel_gates(problem(5, heads=2, key_dim=3, value_dim=3, dtype="float32", states=()), closed=0.1)
    q, k, v, g, beta, state = (x[0].astype(np.float64) for x in inputs.values())
    out = np.zeros_like(v)
    for token, head in np.ndindex(v.shape[:2]):
        state[head] = np.diag(np.exp(g[token, head])) @ state[head]
        state[head] += beta[token, head] * np.outer(k[token, 0], v[token, head] - k[token, 0] @ state[head])
        out[token, head] = 3**-0.5 * q[token, 0] @ state[head]
    pa.testing.assert_close(rule(**inputs, return_state=True, implementation="reference"), (out[None], state[None]))


@over("xla", "triton")
def test_any_gate_with_packing_groups_and_l2norm(implementation):
    inputs = with_channel_gates(problem(IDS.shape[1], heads=2, key_dim=96, value_dim=80, states=()))
    inputs["beta"][:, ::7] = 0
    options = {"segment_ids": IDS, "return_state": True, "qk_l2norm": True}
    assert_channel_gradients(inputs, *assert_matches(implementation, rule, inputs, **options))


@over("triton")
def test_float16_behind_a_strong_gate_with_a_state_for_each_document(implementation):
    """The initial state's gradient is far below float16's range."""
    ids = ids_from([(1, 66), (0, 2), (2, 4)], [(0, 72)])
    inputs = with_channel_gates(problem(72, batch=2, key_dim=24, value_dim=16, dtype="float16", states=(2,)))
    inputs["g"][:, [0, 68]] = -20
    assert_matches(implementation, rule, inputs, segment_ids=ids, max_segments=2)


@over("triton on a GPU")
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_many_heads_match_and_repeat(implementation, dtype):
    sizes = {"batch": 3, "heads": 24, "key_heads": 12, "key_dim": 128, "value_dim": 128, "dtype": dtype}
    inputs = with_channel_gates(problem(331, **sizes, states=()))
    assert_channel_gradients(inputs, *assert_matches(implementation, rule, inputs, return_state=True))
    assert_repeatable(on(implementation, rule), inputs)


@over("triton")
def test_float32_where_every_channel_forgets_at_once(implementation):
    inputs = with_channel_gates(problem(40, key_dim=16, value_dim=16, dtype="float32"), rates=[20])
    assert_matches(implementation, rule, inputs)


@over("xla", "triton")
def test_padding_changes_nothing_even_if_it_is_nan(implementation):
    inputs = with_channel_gates(problem(70, key_dim=16, value_dim=16, states=()))
    assert_padding_changes_nothing(on(implementation, rule, return_state=True), inputs)


@over("xla", "triton")
def test_one_gate_in_every_channel_is_the_scalar_gate(implementation):
    inputs = problem(70, key_dim=16, value_dim=16, dtype="float32")
    inputs["initial_state"] = Draw().normal(3, 1, 16, 16)
    options = {"cu_seqlens": [0, 3, 3, 69], "return_state": True}
    repeated = inputs | {"g": np.repeat(inputs["g"][..., None], 16, 3)}
    got = jax.jit(on(implementation, rule, **options))(**repeated)
    pa.testing.assert_close(got, jax.jit(on("reference", rule, **options))(**inputs))


@over("reference", "xla", "triton")
def test_the_step(implementation):
    inputs = with_channel_gates(problem(3, batch=2, heads=2, key_dim=24, value_dim=24, dtype="float32"))
    pool = Draw().normal(3, 2, 24, 24)
    slots = np.int32([2, 0])
    out, states = on(implementation, pa.gated_delta_rule_step)(**inputs, state=pool, slots=slots)
    want = rule(**inputs, initial_state=pool[slots], return_state=True, implementation="reference")
    pa.testing.assert_close((out, np.asarray(states)[slots]), want)


@on_cpu_devices
@pytest.mark.parametrize("split_over", ["batch and heads", "time"])
def test_sharded(split_over):
    scalar = problem_of("delta")
    sharded = scalar._replace(inputs=with_channel_gates(scalar.inputs))
    op = functools.partial(sharded.op, segment_ids=SPLIT_IDS)
    want = jax.jit(functools.partial(op, implementation="reference"))(**sharded.inputs)
    if split_over == "time":
        got = jax.jit(split(sharded, mesh_of(jax.sharding.AxisType.Auto, time=4), SPLIT_IDS))(**sharded.inputs)
    else:
        axes = {name: sharded.axes[name] for name in sharded.inputs}
        got = jax.jit(op)(**placed(sharded.inputs, axes, mesh_of(data=2, model=2)))
    pa.testing.assert_close(got, want)


def test_a_symbolic_batch(monkeypatch):
    monkeypatch.setattr(jaxtyping.config, "jaxtyping_disable", True)  # to which a symbolic size is no int
    inputs = with_channel_gates(problem(9, batch=3, key_dim=4, value_dim=4, dtype="float32"))
    exported = reloaded(lambda inputs: rule(**inputs, implementation="xla"), inputs)
    pa.testing.assert_close(exported(inputs), rule(**inputs, implementation="reference"))


def test_what_the_kernels_decline():
    with targeting(90):
        narrow, wide = (pa.explain(rule, **channel_shapes(1, 64, 1, 1, key_dim, 64)) for key_dim in (128, 192))
    assert not isinstance(narrow.declined.get("triton"), Unsupported)
    assert wide.chosen == "xla"
    assert "up to a key dim of 128, not 192" in wide.declined["triton"]


def test_a_gate_for_each_value_channel_is_an_error():
    inputs = problem(4, key_dim=8, value_dim=16) | {"g": np.zeros((1, 4, 1, 16), np.float32)}
    with pytest.raises(ValueError, match=r"g must have shape \[batch=1, time=4, heads=1, K=8\], got \[1, 4, 1, 16\]"):
        rule(**inputs)


@pytest.mark.compiles
@pytest.mark.triton
@pytest.mark.parametrize(
    ("target", "dtype"), [(80, "bfloat16"), (86, "float16"), (90, "bfloat16"), (100, "bfloat16"), (120, "float32")]
)
def test_triton_compiles(target, dtype):
    inputs = channel_shapes(32, 1000, 2, 4, 128, 128, dtype, state=True)
    compile_for(target, "triton", *training("triton", inputs, full=True))


@pytest.mark.compiles
@pytest.mark.triton
@pytest.mark.parametrize("target", [90])
def test_the_step_compiles(target):
    inputs = channel_shapes(8, 2, 2, 4, 96, 128, state=True)
    inputs["state"] = inputs.pop("initial_state")
    compile_for(target, "triton", lambda inputs: pa.gated_delta_rule_step(**inputs, implementation="triton"), inputs)
