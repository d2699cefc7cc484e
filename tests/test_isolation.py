"""In both recurrences, an inf or NaN stays in its own sequence, and a sound call makes none."""

import functools
import itertools

import jax
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import pallas_attn as pa
from pallas_attn.testing.draws import Draw
from pallas_attn.testing.properties import assert_results_close
from tests.delta.problems import problem as delta_problem
from tests.sharding.problems import mesh_of
from tests.support.running import ON_GPU, cotangents_for, gradient_function, ids_from, on

OPS = {
    "delta": functools.partial(pa.gated_delta_rule, qk_l2norm=True),
    "kda": pa.gated_delta_rule,
    "linear": pa.linear_attention,
    "normalised": functools.partial(pa.linear_attention, feature_map="elu+1", normalize=True),
    "gla": pa.linear_attention,
}
# A GPU's rows are long enough to be split over its SMs.
LENGTHS = (700, 30, 1000, 318) if ON_GPU else (20, 10, 40, 10)
BOUNDARIES = [0, *itertools.accumulate(LENGTHS)]
IDS = ids_from(list(enumerate(LENGTHS, 1)))


def cases(*rows):
    """Each row is an op and an implementation. Mosaic's interpreter is too slow for these tests."""
    on_hopper = [pytest.mark.mosaic, pytest.mark.gpu]
    params = [pytest.param(*row, marks=on_hopper if row[1] == "mosaic" else []) for row in rows]
    return pytest.mark.parametrize(("name", "implementation"), params)


def problem(name, states=None, time=BOUNDARIES[-1], dtype="bfloat16"):
    inputs = delta_problem(time, key_dim=16, value_dim=16, states=states, dtype=dtype)
    if name in ("kda", "gla"):
        inputs["g"] = Draw().gates(1, time, 1, 16)
    if name == "normalised":
        del inputs["g"]
    if name not in ("delta", "kda"):
        del inputs["beta"]
        if states is not None:
            k_sum = Draw().sigmoid(1, *states, 1, 16) if name == "normalised" else None
            inputs["initial_state"] = pa.LinearState(inputs["initial_state"], k_sum)
    return inputs


def spoiled(tree, place, value):
    """A copy with `value` in one entry of the first array, at `place` along its second axis."""
    leaves, structure = jax.tree.flatten(jax.tree.map(np.array, tree))
    leaves[0][(0, place) + (-1,) * (leaves[0].ndim - 2)] = value
    return structure.unflatten(leaves)


def assert_sequences_stay_apart(function, inputs):
    """Each array in turn is spoiled in the second or the third sequence. States are [1, sequences, ...]."""
    run, dtype = gradient_function(function), inputs["v"].dtype
    cotangents = cotangents_for(jax.eval_shape(lambda inputs: function(**inputs), inputs))
    clean = jax.device_get(run(inputs, cotangents))
    for name, (sequence, value) in itertools.product([*inputs, "cotangents"], [(1, np.nan), (2, np.inf)]):
        place = sequence if name == "initial_state" else BOUNDARIES[sequence] + 5
        arrays = inputs | {"cotangents": cotangents}
        arrays[name] = spoiled(arrays[name], place, value)
        given = arrays.pop("cotangents")
        got = jax.device_get(run(arrays, given))
        assert not all(np.isfinite(np.float32(x)).all() for x in jax.tree.leaves(got)), f"{name}'s {value} was hidden"

        def of_others(x, sequence=sequence):
            return x[:, IDS[0] != sequence + 1] if x.shape[1] == IDS.size else np.delete(x, sequence, 1)

        assert_results_close(*jax.tree.map(of_others, (got, clean)), dtype)


@cases(("delta", "triton"), ("linear", "xla"), ("delta", "mosaic"))
def test_cu_seqlens_without_states(name, implementation):
    """In float16 the sequences also share a loss scale."""
    inputs = problem(name, dtype="float16" if implementation == "triton" else "bfloat16")
    assert_sequences_stay_apart(on(implementation, OPS[name], cu_seqlens=BOUNDARIES), inputs)


@cases(("normalised", "xla"))
def test_a_state_for_each_document(name, implementation):
    op = on(implementation, OPS[name], segment_ids=IDS, max_segments=len(LENGTHS), return_state=True)
    assert_sequences_stay_apart(op, problem(name, states=(len(LENGTHS),)))


def assert_the_last_document_stays_clean(function, inputs):
    run, last = jax.jit(function), np.s_[:, BOUNDARIES[-2] :]
    wanted_out, wanted_final = jax.device_get(run(**inputs))
    for name, value in itertools.product(inputs, (np.nan, np.inf)):
        place = 0 if name == "initial_state" else BOUNDARIES[-2] - 2
        out, final = jax.device_get(run(**inputs | {name: spoiled(inputs[name], place, value)}))
        assert not np.isfinite(np.float32(out)).all()
        pa.testing.assert_close((out[last], final), (wanted_out[last], wanted_final), dtype="bfloat16")


@cases(("kda", "xla"), ("linear", "triton"), ("delta", "mosaic"))
def test_a_final_state_belongs_to_the_last_document(name, implementation):
    op = on(implementation, OPS[name], segment_ids=IDS, return_state=True)
    assert_the_last_document_stays_clean(op, problem(name, states=()))


def over_time(op, inputs, **fixed):
    """`op` with time split over 8 devices, so that the third sequence covers several of them."""
    specs = {name: P() if name == "initial_state" else P(None, "time") for name in inputs | fixed}
    out_specs = (P(None, "time"), P()) if "initial_state" in inputs else P(None, "time")
    mesh = mesh_of(jax.sharding.AxisType.Auto, time=8)
    run = jax.shard_map(lambda x: op(**x, sequence_axis="time"), mesh=mesh, in_specs=(specs,), out_specs=out_specs)
    return lambda **inputs: run(inputs | fixed)


@pytest.mark.skipif(ON_GPU, reason="runs on several CPU devices")
def test_with_time_split_over_devices():
    inputs = problem("linear")
    assert_sequences_stay_apart(over_time(functools.partial(OPS["linear"], cu_seqlens=BOUNDARIES), inputs), inputs)
    inputs = problem("delta", states=())
    op = over_time(functools.partial(OPS["delta"], return_state=True), inputs, segment_ids=IDS)
    assert_the_last_document_stays_clean(op, inputs)


def test_xla_keeps_forward_mode_under_cu_seqlens():
    inputs = problem("linear", time=8, dtype="float32")

    def tangent(implementation):
        op = on(implementation, pa.linear_attention, cu_seqlens=[0, 3, 8])
        return jax.jit(lambda inputs: jax.jvp(lambda inputs: op(**inputs), (inputs,), (inputs,)))(inputs)

    pa.testing.assert_close(tangent("xla"), tangent("reference"))


def test_a_sound_call_makes_no_nan():
    inputs = problem("delta", states=(2,), time=2, dtype="float32")
    op = on("reference", pa.gated_delta_rule, segment_ids=np.int32([[1, 2]]), max_segments=2)
    with jax.debug_nans(True), jax.disable_jit():
        assert np.isfinite(op(**inputs)).all()


@cases(("delta", "triton"), ("gla", "triton"), ("delta", "mosaic"))
def test_the_unused_chunks_of_a_ragged_batch_do_not_stop_debug_nans(name, implementation):
    op = on(implementation, OPS[name], cu_seqlens=[0, 5, 20], return_state=True)
    with jax.debug_nans(True):
        gradients = jax.grad(lambda inputs: op(**inputs)[0].astype("float32").sum())(problem(name, time=20))
    assert np.isfinite(np.float32(gradients["q"])).all()


def test_linear_attentions_kernels_lower_in_x64_mode():
    op = on("triton", pa.linear_attention, return_state=True)
    with jax.enable_x64(True):
        lowered = gradient_function(op).lower(problem("linear", time=20), None)
    assert {leaf.dtype.name for leaf in jax.tree.leaves(lowered.out_info)} == {"bfloat16", "float32"}


@pytest.mark.parametrize(("name", "implementation"), [("delta", "triton"), ("kda", "xla"), ("gla", "xla")])
def test_x64_mode_changes_no_dtype(name, implementation):
    def results():
        op = on(implementation, OPS[name], segment_ids=IDS.astype(np.int64), return_state=True)
        return jax.eval_shape(gradient_function(op), problem(name, states=(), dtype="float16"), None)

    with jax.enable_x64(True):
        wide = results()
    assert wide == results()
