"""`gated_delta_rule_step` against the rule's token scan."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_attn as pa
from pallas_attn.delta_step.algebra import Pool, Tokens
from pallas_attn.delta_step.api import unchecked_step
from tests.delta.problems import problem, shapes
from tests.support.compiling import TARGETS, absent_devices, compile_for, compile_lowered, lower_for, needs_jax_triton
from tests.support.running import ON_GPU, Draw, assert_matches, on, over, widened

step = pa.gated_delta_rule_step
implementations = over("reference", "xla", "triton")


def rule(inputs, state, **options):
    return pa.gated_delta_rule(
        **widened(inputs), initial_state=state, return_state=True, implementation="reference", **options
    )


@implementations
@pytest.mark.parametrize(
    ("time", "key_dim", "value_dim", "dtype"), [(1, 128, 128, "bfloat16"), (8, 200, 72, "float32")]
)
def test_matches_the_rule(implementation, time, key_dim, value_dim, dtype):
    inputs = problem(time, batch=2, key_heads=2, heads=4, key_dim=key_dim, value_dim=value_dim, dtype=dtype)
    state, options = Draw(1).normal(2, 4, key_dim, value_dim), {"qk_l2norm": True, "scale": 0.3}
    got, want = on(implementation, step, **options)(**inputs, state=state), rule(inputs, state, **options)
    pa.testing.assert_close(got[0], want[0])
    pa.testing.assert_close(got[1], want[1])  # the state is exact float32, whatever the tokens are


@implementations
def test_slots(implementation):
    inputs, pool = problem(2, batch=6, key_dim=16, value_dim=16, dtype="float32"), Draw(1).normal(5, 1, 16, 16)
    inputs["v"][1] = np.nan
    out, after = jax.jit(on(implementation, step))(**inputs, state=pool, slots=np.int32([3, -1, 0, 5, 2, 2]))
    want = rule({name: x[[0, 2]] for name, x in inputs.items()}, pool[[3, 0]])
    pa.testing.assert_close((np.asarray(out)[[0, 2]], np.asarray(after)[[3, 0]]), want)
    np.testing.assert_array_equal(np.asarray(after)[[1, 2, 4]], pool[[1, 2, 4]])
    assert not out[1].any() and np.isnan(out[3:]).all()


@implementations
@pytest.mark.parametrize(("per_channel", "dtype"), [(False, "float16"), (True, "float32")])
def test_commit_keeps_only_the_first_tokens(implementation, per_channel, dtype):
    """The two cases take the two Triton kernels."""
    inputs, pool = problem(3, batch=7, key_dim=24, value_dim=20, dtype=dtype), Draw(1).normal(7, 1, 24, 20)
    if per_channel:
        inputs["g"] = -np.abs(Draw(2).normal(7, 3, 1, 24))
    inputs["g"][3, 1] = -np.inf
    slots, commit = np.int32([6, 0, 1, 2, 3, 4, -1]), np.int32([0, 1, 2, 3, 4, -1, 3])
    run = functools.partial(jax.jit(on(implementation, step, qk_l2norm=True)), state=pool, slots=slots, commit=commit)
    out, after = map(np.asarray, run(**inputs))
    want_out, _ = rule(inputs, pool[slots], qk_l2norm=True)
    _, want_state = rule(inputs, pool[slots], qk_l2norm=True, segment_ids=np.int32(np.tri(7, 3, -1)))
    pa.testing.assert_close(out[:4], want_out[:4])
    pa.testing.assert_close(after[slots[:4]], want_state[:4])
    np.testing.assert_array_equal(after[3:], pool[3:])
    assert np.isnan(out[4:6]).all() and not out[6].any()
    inputs["k"][:, 2] = np.nan  # in a token that the first three rows reject
    spoiled_out, spoiled = run(**inputs)
    np.testing.assert_array_equal(spoiled_out[:, :2], out[:, :2])
    np.testing.assert_array_equal(spoiled[:2], after[:2])


@implementations
@pytest.mark.parametrize("commits", [False, True])
def test_a_bad_fourth_token_leaves_the_first_three_alone(implementation, commits):
    """Each row but the first has one kind of bad value. The gates have both signs."""
    spoilings = list(itertools.product(["q", "k", "v", "g", "beta"], [np.nan, np.inf, -np.inf]))
    one_row = problem(4, key_dim=16, value_dim=16) | {"state": Draw(1).normal(1, 1, 16, 16)}
    one_row["g"] = 3 * Draw(2).normal(1, 4, 1)
    inputs = {name: np.repeat(x, 1 + len(spoilings), 0) for name, x in one_row.items()}
    for row, (name, value) in enumerate(spoilings, 1):
        inputs[name][row, 3] = value
    commit = np.full(len(inputs["q"]), 3, np.int32) if commits else None
    out, state = widened(on(implementation, step, qk_l2norm=True)(**inputs, commit=commit))
    want_out, _ = rule({name: x for name, x in one_row.items() if name != "state"}, one_row["state"], qk_l2norm=True)
    pa.testing.assert_close(out[:1], want_out, dtype="bfloat16")
    assert (out[:, :3] == out[0, :3]).all() and np.isnan(out[1::3, 3]).all()
    assert not commits or (state == state[0]).all()


@over("xla", "triton")
def test_a_sound_call_makes_no_nan_and_x64_changes_no_dtype(implementation):
    inputs = problem(2, batch=2, key_dim=16, value_dim=16) | {"state": Draw(1).normal(3, 1, 16, 16)}
    inputs["g"][0, 1] = -np.inf
    with jax.debug_nans(True), jax.enable_x64(True), jax.disable_jit(implementation == "xla"):
        out, state = on(implementation, step)(**inputs, slots=np.int64([2, -1]), commit=np.int64([1, 0]))
    assert (out.dtype, state.dtype) == ("bfloat16", "float32")


@over("triton")
def test_a_replay_leaves_no_output_unwritten(implementation):
    """The interpreter fills what a kernel does not write with NaN."""
    tokens, state = problem(2, key_dim=16, value_dim=16), Draw(1).normal(1, 1, 16, 16)
    pool = Pool(jnp.asarray(state), slots=None, commit=jnp.int32([2]))
    with jax.debug_nans(True):
        _, got = unchecked_step(
            Tokens(**tokens), pool, needs_output=False, implementation=implementation, interpret=not ON_GPU
        )
    pa.testing.assert_close(got, rule(tokens, state)[1])


@over("triton on a GPU")
@pytest.mark.parametrize(("time", "key_dim", "value_dim"), [(4, 128, 128), (8, 256, 72)])
def test_verifying_agrees_with_decoding(implementation, time, key_dim, value_dim):
    inputs = problem(time, batch=3, key_heads=2, heads=4, key_dim=key_dim, value_dim=value_dim)
    inputs["state"] = Draw(1).normal(3, 4, key_dim, value_dim)
    out, state = on(implementation, step)(**inputs, commit=np.int32([0, time, time]))
    want_out, want_state = on(implementation, step)(**inputs)
    assert np.mean(np.asarray(out) != np.asarray(want_out)) < 0.01
    pa.testing.assert_close(out, want_out)
    pa.testing.assert_close(state[1:], want_state[1:])
    np.testing.assert_array_equal(state[0], inputs["state"][0])


@implementations
def test_beta_is_not_rounded(implementation):
    k, beta = jnp.eye(1, 16, dtype="bfloat16")[None, None], np.float32([[[0.62245935]]])
    _, state = on(implementation, step)(k, k, jnp.ones_like(k), np.zeros((1, 1, 16, 16), np.float32), beta=beta)
    assert (state[0, 0, 0] == beta.item()).all() and not state[0, 0, 1:].any()


@over("triton")
def test_vmap_over_the_state_alone(implementation):
    inputs, states = problem(1, key_dim=16, value_dim=16, dtype="float32"), Draw(1).normal(2, 1, 1, 16, 16)
    got = jax.vmap(lambda state: on(implementation, step)(**inputs, state=state))(states)
    pa.testing.assert_close(got, jax.vmap(functools.partial(rule, inputs))(states))


def test_only_plain_jax_has_a_gradient():
    inputs = problem(3, dtype="float32") | {"state": Draw(1).normal(1, 1, 64, 64)}
    assert_matches("xla", step, inputs)
    with pytest.raises(NotImplementedError, match="no gradient; pass implementation='xla'"):
        jax.grad(lambda inputs: on("triton", step)(**inputs)[0].sum())(inputs)


@pytest.mark.parametrize(
    ("time", "options", "message"),
    [
        (9, {}, "1 to 8 tokens, got 9"),
        (1, {"state": np.zeros((3, 1, 64, 64), np.float32)}, r"state must have shape \[batch=2"),
        (2, {"commit": np.int32([0, 3])}, "commit must lie from 0 to the number of tokens, 2"),
        (1, {"slots": np.int32([1, 1])}, "slots must differ"),
        (1, {"slots": np.int32([0, 2])}, "below the pool's size, 2"),
    ],
)
def test_bad_input(time, options, message):
    with pytest.raises(ValueError, match=message):
        step(**problem(time, batch=2) | {"state": np.zeros((2, 1, 64, 64), np.float32)} | options)


def pooled(implementation):
    inputs = shapes(128, 1, 16, 32, 128, 128) | {"slots": jax.ShapeDtypeStruct((128,), "int32")}
    run = functools.partial(step, qk_l2norm=True, implementation=implementation)
    return (
        lambda state, inputs: run(**inputs, state=state),
        jax.ShapeDtypeStruct((200, 32, 128, 128), "float32"),
        inputs,
    )


@pytest.mark.compiles
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.triton
def test_compiles_to_work_in_place(target):
    memory = compile_for(target, "triton", *pooled("triton"), donate_argnums=0).get_compiled_memory_stats()
    assert memory.alias_size_in_bytes == 200 * 32 * 128 * 128 * 4 and memory.temp_size_in_bytes < 2**21


@pytest.mark.compiles
@pytest.mark.parametrize("target", [90])
@pytest.mark.parametrize("implementation", ["xla", "triton", pytest.param("jax_triton", marks=needs_jax_triton)])
@pytest.mark.parametrize("steps", [2, 4])
def test_several_steps_in_one_program_work_in_place(target, implementation, steps):
    """Two steps unroll into straight code, and four leave a loop of two."""

    def decode(state, tokens, slots):
        def one(state, token):
            return step(**token, state=state, slots=slots, qk_l2norm=True, implementation=implementation)[::-1]

        return jax.lax.scan(one, state, tokens, unroll=2)

    tokens = jax.tree.map(lambda x: jax.ShapeDtypeStruct((steps, *x.shape), x.dtype), shapes(8, 1, 2, 4, 128, 128))
    pool, slots = jax.ShapeDtypeStruct((200, 4, 128, 128), "float32"), jax.ShapeDtypeStruct((8,), "int32")
    if implementation == "xla":
        absent_devices(target)  # which may skip the test
        compiled = compile_lowered(target, lower_for(target, decode, pool, tokens, slots, donate_argnums=0))
    else:
        compiled = compile_for(target, implementation, decode, pool, tokens, slots, donate_argnums=0)
    memory = compiled.get_compiled_memory_stats()
    assert memory.alias_size_in_bytes == 4 * pool.size and memory.temp_size_in_bytes < pool.size


@pytest.mark.compiles
@pytest.mark.parametrize("target", [86, 90])
@pytest.mark.parametrize("implementation", ["triton", pytest.param("jax_triton", marks=needs_jax_triton)])
def test_verifying_compiles_for_the_largest_head(target, implementation):
    def verify(inputs, state, commit):
        return step(**inputs, state=state, commit=commit, qk_l2norm=True, implementation=implementation)

    state = jax.ShapeDtypeStruct((2, 2, 256, 256), "float32")
    inputs = shapes(2, 2, 1, 2, 256, 256, "float16")
    compile_for(target, implementation, verify, inputs, state, np.int32([0, 1]))


def test_a_large_group_sums_its_gradients_in_float32():
    one_head = problem(1, key_dim=16, value_dim=16) | {"state": Draw(1).normal(1, 1, 16, 16)}
    group = {
        name: x if name in "qk" else np.repeat(x, 1024, 1 if name == "state" else 2) for name, x in one_head.items()
    }
    cotangents = np.ones(group["v"].shape, np.float32), np.zeros_like(group["state"])
    assert_matches("xla", step, group, cotangents=cotangents)
