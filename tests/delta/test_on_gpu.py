"""Real sizes, which only a GPU can run."""

import dataclasses

import chex
import jax
import numpy as np
import pytest

import pallas_attn as pa
from pallas_attn.core import dispatch
from pallas_attn.testing.properties import assert_results_close
from tests.delta.problems import problem
from tests.support.running import assert_matches, differentiate, ids_from, on, over, widened
from tests.support.sizes import assert_repeatable

pytestmark = pytest.mark.gpu
rule = pa.gated_delta_rule


@over("triton", "mosaic")
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("dim", [64, 128, 256])
def test_every_config_matches_and_repeats(implementation, dim, dtype):
    inputs = problem(1000, batch=3, key_heads=12, heads=24, key_dim=dim, value_dim=dim, dtype=dtype, states=())
    assert_matches(implementation, rule, inputs, return_state=True)
    assert_repeatable(on(implementation, rule, return_state=True), inputs)


@pytest.mark.parametrize("dim", [64, 128, 256])
def test_float32_matches_and_repeats(dim):
    inputs = problem(1000, heads=4, key_dim=dim, value_dim=dim, dtype="float32")
    assert_matches("triton", rule, inputs)
    assert_repeatable(on("triton", rule), inputs)


@over("triton", "mosaic")
@pytest.mark.parametrize("decay", [0, 1])
def test_a_long_packed_sequence_with_few_heads(implementation, decay):
    inputs = problem(16384, heads=4, key_dim=128, value_dim=128, states=())
    inputs["g"] *= np.float32([0, 0.01, 1, 10]) * decay
    ids = ids_from([(1, 9000), (0, 100), (2, 7000), (3, 284)])
    options = {"segment_ids": ids, "qk_l2norm": True, "return_state": True}
    assert_matches(implementation, rule, inputs, **options)
    assert_repeatable(on(implementation, rule, **options), inputs)


def test_the_default_is_a_kernel():
    inputs = problem(256)
    chosen = pa.explain(rule, **inputs).chosen
    assert chosen in ("mosaic", "triton")
    chex.assert_trees_all_equal(differentiate(rule, inputs), differentiate(on(chosen, rule), inputs))


def test_one_tf32_product_is_an_option():
    inputs = problem(256, dtype="float32")
    got, want = on("triton", rule, precision="default")(**inputs), on("reference", rule)(**inputs)
    pa.testing.assert_close(got, want, limit=4e-3)
    with pytest.raises(AssertionError):
        pa.testing.assert_close(got, want)


@over("mosaic")
@pytest.mark.parametrize(
    "sizes",
    [
        {"time": 1101, "batch": 3, "key_heads": 16, "heads": 48, "key_dim": 96, "value_dim": 192},
        {"time": 333, "batch": 5, "key_heads": 16, "heads": 64, "key_dim": 128, "value_dim": 128},
        {"time": 9001, "key_heads": 1, "heads": 6, "key_dim": 80, "value_dim": 48},
    ],
    ids=str,
)
def test_groups_that_blocks_sum_in_turn_at_ragged_sizes(implementation, sizes):
    inputs = problem(**sizes, states=())
    inputs["g"][..., ::2] = 0
    options = {"qk_l2norm": True, "return_state": True}
    assert_matches(implementation, rule, inputs, **options)
    assert_repeatable(on(implementation, rule, **options), inputs)


@over("mosaic")
@pytest.mark.parametrize("group", [2, 4])
def test_groups_finish_when_the_gpu_cannot_hold_all_blocks_at_once(implementation, monkeypatch, group):
    """As under MPS, where a process gets fewer SMs than the GPU has."""
    device = dispatch.current_device()
    larger = dataclasses.replace(device, cores=5 * device.cores)
    monkeypatch.setattr(dispatch, "current_device", lambda *arrays: larger)
    assert_matches(implementation, rule, problem(512, batch=8, key_heads=64 // group, heads=64))


@over("mosaic")
def test_a_split_sequence_is_scanned_again_under_vmap_and_shard_map(implementation):
    inputs = problem(2048, batch=2, states=())
    inputs["initial_state"][1] *= 1e30
    inputs["g"][:] = -0.03
    mesh = jax.make_mesh((1,), ("batch",), (jax.sharding.AxisType.Auto,))
    rows = jax.sharding.PartitionSpec("batch")
    each_row = jax.vmap(lambda example: on(implementation, rule)(**example))
    run = jax.jit(jax.shard_map(each_row, mesh=mesh, in_specs=rows, out_specs=rows))
    got = run({name: array[:, None] for name, array in inputs.items()})[:, 0]
    want = on("reference", rule)(**widened(inputs))
    for row in range(2):
        pa.testing.assert_close(got[row, 1024:], want[row, 1024:], limit=2e-2)


@over("mosaic")
def test_vmap_over_grouped_heads(implementation):
    examples = [problem(700, key_heads=8, heads=16, seed=seed) for seed in range(3)]
    inputs = {name: np.stack([example[name] for example in examples]) for name in examples[0]}
    got, want = (
        differentiate(lambda op=op, **inputs: jax.vmap(lambda example: op(**example))(inputs), arrays)
        for op, arrays in ((on(implementation, rule), inputs), (on("reference", rule), widened(inputs)))
    )
    assert_results_close(got, want, "bfloat16")


@over("mosaic")
@pytest.mark.parametrize(
    ("sizes", "l2norm", "is_packed"),
    [
        ({"time": 512, "key_dim": 128}, False, False),
        ({"time": 459, "key_dim": 128}, True, True),
        ({"time": 459, "key_dim": 128, "key_heads": 2}, True, False),
        ({"time": 37, "key_dim": 96, "value_dim": 72}, False, False),
        ({"time": 640, "key_dim": 64, "dtype": "float16"}, True, True),
        ({"time": 640, "key_dim": 64}, True, False),
    ],
    ids=str,
)
def test_the_scan_that_solves_its_own_chunks(implementation, sizes, l2norm, is_packed, monkeypatch):
    monkeypatch.setattr("pallas_attn.delta.mosaic.solving_scan.is_faster", lambda *_: True)
    heads = 6
    inputs = problem(**{"batch": 4, "key_heads": heads, "heads": heads, "value_dim": 128} | sizes, states=())
    options = {"return_state": True, "qk_l2norm": l2norm}
    if is_packed:
        options["segment_ids"] = ids_from(*[[(1, 70), (0, 4), (1, 89), (2, sizes["time"] - 170), (0, 7)]] * 4)
        for name in "q", "k", "v", "g", "beta":
            inputs[name][options["segment_ids"] == 0] = np.nan
    op = on(implementation, rule, **options)
    assert "delta_solved_outputs" in str(jax.make_jaxpr(lambda inputs: op(**inputs))(inputs))
    _, (want, _) = assert_matches(implementation, rule, inputs, **options)
    pa.testing.assert_close(op(**inputs), want, dtype=inputs["v"].dtype)
