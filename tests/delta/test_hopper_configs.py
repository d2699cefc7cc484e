"""The configs that the Mosaic kernels pick only for many heads, or for long sequences with few."""

import contextlib
import dataclasses
from unittest import mock

import jax
import numpy as np
import pytest

import pallas_attn as pa
from pallas_attn.core import dispatch
from pallas_attn.testing.errors import measure
from tests.delta.problems import problem
from tests.support.running import (
    HARD_GATES,
    ON_GPU,
    assert_matches,
    assert_rates_match,
    cotangents_for,
    differentiate,
    ids_from,
    on,
    widened,
    with_hard_gates,
)

pytestmark = pytest.mark.mosaic
PADDED = ids_from([(1, 70), (0, 4), (1, 89), (2, 97)])


@pytest.mark.parametrize(
    ("time", "sizes", "options", "solves_in_scan"),
    [
        (330, {"value_dim": 128}, {}, True),
        (260, {"value_dim": 128}, {"qk_l2norm": True, "segment_ids": PADDED}, True),
        (100, {"value_dim": 256}, {}, False),
    ],
)
def test_two_state_warpgroups_and_blocks_with_several_jobs(monkeypatch, time, sizes, options, solves_in_scan):
    small = dataclasses.replace(dispatch.current_device(), cores=1)
    monkeypatch.setattr(dispatch, "current_device", lambda *arrays: small)
    monkeypatch.setattr("pallas_attn.delta.mosaic.solving_scan._LEAST_TOKENS", 0)
    inputs = problem(time, **sizes, states=())
    for name in ("q", "k", "v", "g", "beta") if "segment_ids" in options else ():
        inputs[name][options["segment_ids"] == 0] = np.nan
    assert_matches("mosaic", pa.gated_delta_rule, inputs, return_state=True, **options)
    op = on("mosaic", pa.gated_delta_rule, **options)
    program = jax.make_jaxpr(lambda inputs: jax.vjp(lambda inputs: op(**inputs), inputs)[0])(inputs)
    assert ("delta_solved_outputs" in str(program)) == solves_in_scan


@pytest.mark.parametrize(
    ("options", "solves_in_scan"), [({}, True), ({"qk_l2norm": True}, True), ({"segment_ids": PADDED}, False)]
)
def test_inference_solves_in_the_scan_unless_it_is_packed(monkeypatch, options, solves_in_scan):
    small = dataclasses.replace(dispatch.current_device(), cores=1)
    monkeypatch.setattr(dispatch, "current_device", lambda *arrays: small)
    monkeypatch.setattr("pallas_attn.delta.mosaic.solving_scan._LEAST_TOKENS", 0)
    op = on("mosaic", pa.gated_delta_rule, **options)
    program = jax.make_jaxpr(lambda inputs: op(**inputs))(problem(260, value_dim=128))
    assert ("delta_solved_outputs" in str(program)) == solves_in_scan


@contextlib.contextmanager
def split_into(parts):
    """A test's shapes must depend on the count, so that no two cases share a trace."""
    split = pytest.importorskip("pallas_attn.delta.mosaic.split", reason="needs a newer jax", exc_type=ImportError)
    with mock.patch.object(split, "count_parts", return_value=parts) as count:
        yield
    count.assert_called()


@pytest.mark.parametrize(
    ("parts", "packed"), [(3, True), *(pytest.param(*case, marks=pytest.mark.gpu) for case in [(2, True), (5, False)])]
)
def test_a_split_sequence(parts, packed):
    """One head never decays, and the other forgets within a chunk."""
    time = 333 * parts if ON_GPU else 260
    inputs = problem(time, heads=2, states=())
    inputs["g"] *= np.float32([0, 8])
    inputs["beta"] /= 4
    ids = ids_from([(1, time - 160), (0, 4), (1, 89), (2, 67)]) if packed else None  # one begins at a chunk's token 1
    with split_into(parts):
        assert_matches("mosaic", pa.gated_delta_rule, inputs, return_state=True, segment_ids=ids)


def on_a_mesh_of_one(op):
    """With `sequence_axis`, which runs all that each of several devices would."""
    mesh = jax.make_mesh((1,), ("time",), (jax.sharding.AxisType.Auto,))
    tokens, state = jax.sharding.PartitionSpec(None, "time"), jax.sharding.PartitionSpec()

    def run(inputs, initial_state):
        return op(**inputs, initial_state=initial_state, sequence_axis="time")

    mapped = jax.shard_map(run, mesh=mesh, in_specs=(tokens, state), out_specs=(tokens, state))
    return lambda initial_state, **inputs: mapped(inputs, initial_state)


def assert_each_chunk_matches(got, want, name, repeats_keys=None):
    """The error over a whole array would not see the chunks that follow a huge one. A dropped term gives about 1."""
    got, want = widened(got), widened(want)
    for head in range(want.shape[2]):
        limit = 5e-2 if head == repeats_keys else 3e-2  # repeated keys are allowed five times the usual 1e-2
        for start in range(0, want.shape[1], 64):
            place = np.s_[:, start : start + 64, head]
            if np.abs(want[place]).max() > 1e-25:
                assert measure(got[place], want[place]).rms < limit, (name, head, start)


def with_long_memories(parts, length):
    """Inputs and cotangents. Each part's gates sum to -20.8, and yet in all heads but the first its start matters."""
    time = parts * length
    inputs = problem(time, key_heads=9, heads=9, value_dim=128, states=())
    k, v, g, beta, state = (inputs[name][0] for name in ("k", "v", "g", "beta", "initial_state"))
    cotangents = cotangents_for((inputs["v"], inputs["initial_state"]))
    d_out, d_state = (array[0] for array in cotangents)
    g[:] = -20.8 / length
    state[1] *= 1e12
    v[length + 3, 2] *= 1e12
    d_out[length + 3, 3] *= 1e12
    d_out[-3, 3] *= 1e12
    d_state[4] *= 1e12
    # The gates undo their decay, and nothing else is written or read.
    g[length : 2 * length, 5] *= -1
    v[:, 5], beta[:, 5], d_out[:-1, 5] = 0, 0.01, 0
    # The cotangents stop, as where a prompt has no loss.
    d_out[:-20, 6] = 0
    # One repeated key grows the state as fast as the gates shrink it. Only each part's last token writes a value.
    is_last = np.arange(time) % length == length - 1
    k[~is_last, 7], v[~is_last, 7], beta[~is_last, 7] = np.eye(64)[0], 0, 1 - np.exp(20.8 / length)
    state[7, 0] *= 10
    # Only the columns of one of the head's two blocks are huge.
    state[8, :, 64:] *= 1e12
    return inputs, cotangents


@pytest.mark.gpu
@pytest.mark.parametrize(("parts", "over_devices"), [(4, False), (3, True)])
def test_a_split_drops_nothing_that_matters(parts, over_devices):
    inputs, cotangents = with_long_memories(parts, length=832)
    op = on("mosaic", pa.gated_delta_rule, return_state=True)
    with split_into(parts):
        (out, state), gradients = differentiate(on_a_mesh_of_one(op) if over_devices else op, inputs, cotangents)
    reference = on("reference", pa.gated_delta_rule, return_state=True)
    (wanted_out, wanted_state), wanted = differentiate(reference, widened(inputs), cotangents)
    assert_each_chunk_matches(out, wanted_out, "out")
    for name in "qkv":
        assert_each_chunk_matches(gradients[name], wanted[name], name, repeats_keys=7)
    for pair in (state, wanted_state), (gradients["initial_state"], wanted["initial_state"]):
        assert_each_chunk_matches(*(array.swapaxes(1, 2) for array in pair), "states")


def test_a_huge_state_and_a_nan_cross_a_split():
    inputs = problem(128, heads=3, states=())
    inputs["g"][:] = -0.33
    inputs["initial_state"][0, 0] *= 1e12
    inputs["v"][0, 1, 2, 5] = np.nan
    with split_into(2):
        out, state = on("mosaic", pa.gated_delta_rule, return_state=True)(**inputs)
    wanted_out, wanted_state = on("reference", pa.gated_delta_rule, return_state=True)(**widened(inputs))
    assert_each_chunk_matches(out[:, :, :2], wanted_out[:, :, :2], "out")
    pa.testing.assert_close(state[:, :2], wanted_state[:, :2], dtype="bfloat16")
    assert np.isnan(widened(out)[0, 1:, 2, 5]).all() and np.isnan(state[0, 2, :, 5]).all()


@pytest.mark.gpu
def test_a_parts_gates_may_leave_the_range_of_float16():
    """The parts change the state by e^-13 and e^13 in turn."""
    inputs = problem(4 * 512, dtype="float16", states=())
    inputs["g"][0, :, 0] = np.repeat([-13, 13, -13, 13], 512) / 512
    inputs["initial_state"] *= 1000
    inputs["v"][:] = 0
    inputs["beta"] /= 8
    with split_into(4):
        out, _ = jax.jit(on_a_mesh_of_one(on("mosaic", pa.gated_delta_rule, return_state=True)))(**inputs)
    pa.testing.assert_close(out, on("reference", pa.gated_delta_rule)(**widened(inputs)))


@contextlib.contextmanager
def checkpoints_every(interval):
    """A test's length must depend on the interval, so that no two cases share a trace."""
    with mock.patch("pallas_attn.delta.mosaic.scan.choose_checkpoint_interval", return_value=interval) as choose:
        yield
    choose.assert_called()


@pytest.mark.gpu
@pytest.mark.parametrize("interval", [4, 8])
def test_the_rates_gradient_from_rebuilt_states(interval):
    inputs = problem(500 * interval, heads=HARD_GATES, key_dim=64, value_dim=64)
    with checkpoints_every(interval):
        assert_rates_match("mosaic", pa.gated_delta_rule, with_hard_gates(inputs))


@pytest.mark.parametrize("interval", [4, 8])
def test_documents_with_their_own_states_start_between_checkpoints(interval):
    ids = ids_from([(1, 70), (2, 64 * interval - 126), (3, 5)])  # a checkpoint is due in the second one's last chunk
    inputs = problem(ids.shape[1], states=(4,))
    with checkpoints_every(interval):
        assert_matches("mosaic", pa.gated_delta_rule, inputs, segment_ids=ids, max_segments=4, return_state=True)
