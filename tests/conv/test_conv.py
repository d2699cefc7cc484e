"""`causal_conv1d` against its token scan."""

import itertools

import chex
import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, PartitionSpec

import pallas_attn as pa
from pallas_attn.testing.properties import assert_results_close
from tests.support.compiling import TARGETS, compile_for, launches_in, with_gradients
from tests.support.packing import IDS
from tests.support.running import (
    ON_GPU,
    Draw,
    assert_matches,
    cotangents_for,
    differentiate,
    gradient_function,
    ids_from,
    in_pieces,
    on,
    over,
    widened,
)

conv = pa.causal_conv1d
implementations = over("xla", "triton")


def problem(time, taps=4, channels=24, batch=1, dtype="float32"):
    draw = Draw()
    return {
        "x": draw.normal(batch, time, channels).astype(jnp.dtype(dtype)),
        "weight": draw.normal(taps, channels),
        "bias": draw.normal(channels),
        "initial_state": draw.normal(batch, taps - 1, channels).astype(jnp.dtype(dtype)),
    }


@over("reference", "xla", "triton")
def test_what_the_taps_and_the_state_mean(implementation):
    x, ids = np.float32([9, 1, 2, 9, 3, 4, 5, 9])[None, :, None], np.int32([[0, 1, 1, 0, 1, 2, 2, 0]])
    run = on(implementation, conv, activation=None, segment_ids=ids, return_state=True)
    y, state = run(x, np.float32([[100], [10], [1]]), initial_state=np.float32([[[7], [8]]]))
    assert (y.ravel().tolist(), state.ravel().tolist()) == ([0, 781, 812, 0, 203, 4, 45, 0], [4, 5])


@implementations
@pytest.mark.parametrize(("time", "taps", "dtype"), [(300, 4, "bfloat16"), (2, 5, "float16"), (9, 1, "float32")])
def test_outputs_states_and_gradients(implementation, time, taps, dtype):
    assert_matches(implementation, conv, problem(time, taps, batch=2, dtype=dtype), return_state=True)


@implementations
def test_packing(implementation):
    assert_matches(implementation, conv, problem(IDS.shape[1]), segment_ids=IDS, return_state=True)


@implementations
def test_any_packing(implementation):
    inputs = problem(12)
    got, want = (jax.jit(on(name, conv, return_state=True)) for name in (implementation, "reference"))

    @hypothesis.settings(max_examples=100)
    @hypothesis.given(st.lists(st.tuples(st.integers(0, 2), st.integers(1, 5)), max_size=7))
    def check(runs):
        ids = ids_from([*runs, (0, 12)])[:, :12]
        pa.testing.assert_close(got(**inputs, segment_ids=ids), want(**inputs, segment_ids=ids))

    check()


@implementations
def test_nothing_leaks_from_padding_or_another_document(implementation):
    ids, inputs = ids_from([(0, 2), (1, 5), (0, 1), (1, 4), (2, 6), (0, 2)]), problem(20)
    run, cotangents = gradient_function(on(implementation, conv, segment_ids=ids)), cotangents_for(inputs["x"])
    clean = jax.block_until_ready(run(inputs, cotangents))
    inputs["x"][ids == 0] = cotangents[ids == 0] = np.nan
    chex.assert_trees_all_equal(run(inputs, cotangents), clean)
    assert not np.asarray(clean[1]["x"])[ids == 0].any()
    inputs["x"][ids == 1] = np.nan
    y, gradients = run(inputs, cotangents)
    chex.assert_trees_all_equal((y[ids == 2], gradients["x"][ids == 2]), (clean[0][ids == 2], clean[1]["x"][ids == 2]))


@over("reference", "xla", "triton")
def test_a_nan_or_an_infinity_stays_in_its_document_and_never_moves_back(implementation):
    """The first document is shorter than the state, and so is the last. One tap is 0, which times infinity is NaN."""
    ids, inputs = ids_from(*[[(1, 2), (2, 5), (3, 2)]] * 2), problem(9, channels=4, batch=2)
    inputs["weight"][1] = 0
    run = gradient_function(on(implementation, conv, segment_ids=ids, return_state=True))
    cotangents = cotangents_for((inputs["x"], inputs["initial_state"]))
    (clean_y, clean_state), clean = run(inputs, cotangents)
    for value, token in itertools.product((np.nan, np.inf), range(-1, 9)):  # token -1 is the initial state's last
        dirty = jax.tree.map(np.copy, inputs)
        dirty["x" if token >= 0 else "initial_state"][0, token] = value
        (y, state), gradients = run(dirty, cotangents)
        document = ids[0, max(token, 0)]
        is_other = (ids != document) | (np.arange(2) == 1)[:, None]
        is_safe = is_other | (np.arange(9) < token)
        assert not np.isfinite(y[0, max(token, 0)]).any()
        np.testing.assert_array_equal(y[is_safe], clean_y[is_safe])
        np.testing.assert_array_equal(gradients["x"][is_other], clean["x"][is_other])
        if document != 3:
            np.testing.assert_array_equal(state, clean_state)
        if document != 1:
            np.testing.assert_array_equal(gradients["initial_state"], clean["initial_state"])


def ragged_problem(sequences, taps=4, dtype="float32"):
    inputs = problem(40, taps, dtype=dtype)
    return inputs | {"initial_state": problem(1, taps, batch=sequences, dtype=dtype)["initial_state"]}


@over("reference", "xla", "triton")
def test_any_ragged_batch_equals_a_call_for_each_sequence(implementation):
    """Tokens that no sequence has are NaN, and so are those of one sequence, which must stay in it."""
    inputs = ragged_problem(sequences=7)
    run = jax.jit(on(implementation, conv, return_state=True))
    alone = jax.jit(on("reference", conv, return_state=True))

    @hypothesis.settings(max_examples=40)
    @hypothesis.given(st.tuples(*[st.sampled_from([0, 1, 2, 3, 4, 8])] * 5), st.permutations(range(-2, 7)))
    def check(lengths, slots):
        boundaries, slots = np.int32([0, *np.cumsum(lengths)]), np.int32(slots[:5])
        x = np.where(np.arange(40)[:, None] < boundaries[-1], inputs["x"], np.nan)
        x[0, boundaries[1] : boundaries[2]] = np.nan
        want_y, want_pool = np.zeros_like(x), inputs["initial_state"].copy()
        for number in np.flatnonzero(slots >= 0):
            ids = (boundaries[number] <= np.arange(40)) & (np.arange(40) < boundaries[number + 1])
            row = {"x": x, "initial_state": want_pool[None, slots[number]], "segment_ids": np.int32(ids)[None]}
            y, (want_pool[slots[number]],) = jax.device_get(alone(**inputs | row))
            want_y += y
        y, pool = run(**inputs | {"x": x}, cu_seqlens=boundaries, slots=slots)
        np.testing.assert_allclose(y, want_y, rtol=1e-4, atol=1e-5)
        np.testing.assert_array_equal(pool, want_pool)

    check()
    for boundaries, slots, is_nan in [
        ([0, 5, 9, 9, 20, 30], [2, 2, 1, 7, -1], np.arange(40) < 20),
        ([0, 5, 4, 9, 20, 30], range(5), True),
        ([1, 5, 6, 9, 20, 30], range(5), True),
        ([0, 5, 6, 9, 20, 41], range(5), True),
    ]:
        y, pool = run(**inputs, cu_seqlens=np.int32(boundaries), slots=np.int32(slots))
        assert (np.isnan(y).all(2) == is_nan).all()
        np.testing.assert_array_equal(pool, inputs["initial_state"])


@implementations
@pytest.mark.parametrize(
    ("taps", "dtype", "slots"), [(4, "bfloat16", [5, -1, 0, 2, 3]), (3, "float32", None), (1, "float32", None)]
)
def test_a_ragged_batchs_gradients(implementation, taps, dtype, slots):
    inputs = ragged_problem(5 if slots is None else 6, taps, dtype)
    packing = {"cu_seqlens": [0, 1, 5, 5, 35, 37], "slots": slots and np.int32(slots)}
    if slots:  # The first sequence is shorter than its state, and must not see the NaN in its row.
        packing["has_initial_state"] = np.arange(5) > 0
        inputs["initial_state"][slots[0]] = np.nan
    assert_matches(implementation, conv, inputs, **packing, return_state=True)


@implementations
def test_without_states_boundaries_equal_segment_ids(implementation):
    inputs, boundaries = problem(40), [0, 1, 5, 5, 35, 37]
    del inputs["initial_state"]
    got = differentiate(on(implementation, conv, cu_seqlens=boundaries), inputs)
    ids = pa.segment_ids_from_cu_seqlens(boundaries, 40)
    assert_results_close(got, differentiate(on("reference", conv, segment_ids=ids), inputs), "float32")


@pytest.mark.skipif(ON_GPU, reason="runs on several CPU devices")
@pytest.mark.parametrize("axis_type", [AxisType.Explicit, AxisType.Auto])
def test_a_ragged_batch_on_a_mesh(axis_type):
    inputs = ragged_problem(sequences=4)
    packing = {"cu_seqlens": np.int32([0, 2, 21, 37]), "slots": np.int32([3, 0, 1])}
    implementation = "xla" if axis_type is AxisType.Explicit else "triton"
    run = gradient_function(on(implementation, conv, **packing, return_state=True))
    cotangents = cotangents_for((inputs["x"], inputs["initial_state"]))
    want = gradient_function(on("reference", conv, **packing, return_state=True))(inputs, cotangents)
    along_time = jax.jit(lambda x: conv(x, inputs["weight"], cu_seqlens=packing["cu_seqlens"]))
    whole = along_time(inputs["x"])
    with jax.set_mesh(jax.make_mesh((2,), ("model",), (axis_type,))):
        channels = PartitionSpec(None, None, "model")
        inputs |= jax.device_put({name: inputs[name] for name in ("x", "initial_state")}, channels)
        got = run(inputs, jax.device_put(cotangents, channels))
        split = along_time(jax.device_put(inputs["x"], PartitionSpec(None, "model")))
    assert got[0][1].sharding.spec == channels
    pa.testing.assert_close(widened((got, split)), (want, whole))


@over("xla")
def test_a_sound_call_makes_no_nan(implementation):
    op = on(implementation, conv, segment_ids=ids_from([(0, 1), (1, 2), (2, 5), (0, 1)]), return_state=True)
    inputs = problem(9, channels=4)
    inputs["x"] *= 100  # exp overflows inside the activation
    with jax.debug_nans():
        results, pull = jax.vjp(lambda inputs: op(**inputs), inputs)
        chex.assert_tree_all_finite((results, pull(results)))


@over("xla")
def test_float16_under_loss_scales(implementation):
    """The first row has a large loss scale and the second none. The third has a mean and a huge first token."""
    inputs = problem(70, batch=3, dtype="float16")
    inputs["x"][2] += 4
    inputs["x"][2, 0] *= 300
    scales = np.float32([2**11, 1e-5, 1])[:, None, None]
    cotangents = cotangents_for((inputs["x"], inputs["initial_state"]))
    cotangents = widened(jax.tree.map(lambda x: (scales * x).astype(np.float16), cotangents))
    got, want = assert_matches(implementation, conv, inputs, cotangents=cotangents, return_state=True)
    for row, name in itertools.product(range(3), ("x", "initial_state")):
        # The second row's gradients are subnormal, so the best that float16 can hold is their rounding.
        pa.testing.assert_close(got[1][name][row], want[1][name][row].astype(np.float16))


@over("xla")
def test_the_state_hands_over(implementation):
    inputs = problem(150)
    run = on(implementation, conv, weight=inputs.pop("weight"), bias=inputs.pop("bias"), return_state=True)
    assert_results_close(differentiate(in_pieces(run), inputs), differentiate(run, inputs), "float32")


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"weight": np.ones((24, 4), np.float32)}, ValueError, r"weight must have shape \[taps, channels=24\]"),
        ({"activation": "gelu"}, ValueError, "activation must be 'silu' or None, got 'gelu'"),
        ({"initial_state": np.ones((1, 4, 24), np.float32)}, ValueError, "initial_state must have shape .*held=3"),
        ({"initial_state": np.ones((1, 3, 24), np.float16)}, TypeError, "must have one dtype"),
        ({"slots": np.int32([0])}, ValueError, "slots needs cu_seqlens"),
        ({"cu_seqlens": [0, 3, 8]}, ValueError, r"initial_state must have shape \[sequences=2"),
        ({"cu_seqlens": [0, 3, 9]}, ValueError, "end within total_length=8"),
        ({"cu_seqlens": [0, 3, 8], "slots": np.int32([0, 1])}, ValueError, "below the pool's size, 1"),
        (problem(8, taps=9) | {"implementation": "triton"}, NotImplementedError, "up to 8 taps, not 9"),
    ],
)
def test_bad_input(change, error, message):
    with pytest.raises(error, match=message):
        conv(**problem(8) | change)


@pytest.mark.compiles
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.triton
def test_compiles(target):
    inputs = {
        "x": jax.ShapeDtypeStruct((4, 4096, 8192), "bfloat16"),
        "weight": jax.ShapeDtypeStruct((4, 8192), "float32"),
    }
    run = with_gradients(lambda inputs, ids: conv(**inputs, segment_ids=ids, implementation="triton"))
    compile_for(target, "triton", run, inputs, jax.ShapeDtypeStruct((4, 4096), "int32"))


@pytest.mark.compiles
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.triton
def test_a_ragged_batch_copies_no_token_and_no_state(target):
    def run(pool, x, weight, boundaries, slots):
        packing = {"cu_seqlens": boundaries, "slots": slots}
        return conv(x, weight, initial_state=pool, **packing, return_state=True, implementation="triton")

    shapes = [(512, 3, 4096), "bfloat16"], [(1, 2175, 4096), "bfloat16"], [(4, 4096), "float32"]
    arrays = [jax.ShapeDtypeStruct(*shape) for shape in (*shapes, [(129,), "int32"], [(128,), "int32"])]
    compiled = compile_for(target, "triton", run, *arrays, donate_argnums=0)
    assert [kind for types, kind in launches_in(compiled) if "bf16" in types] == ["custom-call"]


@implementations
def test_a_long_sum_of_equal_terms(implementation):
    """In 16 bits, the weights' gradients would stop growing after 256 tokens."""
    inputs = {name: np.ones_like(x, jnp.bfloat16) for name, x in problem(600, channels=8).items()}
    assert_matches(implementation, conv, inputs, cotangents=np.ones(inputs["x"].shape, np.float32))
