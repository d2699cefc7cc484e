"""Mosaic's persistent blocks, each of which runs several jobs in turn."""

import jax.numpy as jnp
import numpy as np
import pytest

import pallas_attn as pa
from pallas_attn.softmax.mask import Band, Geometry
from pallas_attn.softmax.mosaic import backward, forward, scheduler
from pallas_attn.softmax.work import Side, Work
from tests.softmax.problems import problem, shapes
from tests.support.running import Draw, assert_matches, on, over, widened

pytestmark = pytest.mark.mosaic


def lists_of(schedule):
    """Each block's jobs in its row, and then -1."""
    columns, next_jobs = [np.asarray(schedule.first_jobs)], np.pad(schedule.next_jobs, (0, 1), constant_values=-1)
    while (columns[-1] >= 0).any():
        columns.append(next_jobs[columns[-1]])
    return np.stack(columns, 1)


@pytest.mark.parametrize("cluster", [1, 2])
def test_jobs_of_unknown_lengths_run_once_and_in_rising_order(cluster):
    q, k, v = shapes(1, 5000, 5000, 24, 4, 128).values()
    sides = {"resident": Side(q), "streamed": Side(k, v), "streamed_lengths": np.int32([7])}
    work = Work(**sides, geometry=Geometry(Band(), 5000, 5000), visible=None)
    jobs = lists_of(scheduler.schedule_tiles(work, 128, 128, 132, cluster))
    np.testing.assert_array_equal(np.sort(jobs[jobs >= 0]), np.arange(24 * 40 // cluster))
    assert (np.diff(jobs) > 0)[jobs[:, 1:] >= 0].all() and (jobs[-1, 1:] == -1).all()


@pytest.mark.parametrize(("heads", "time", "left"), [(64, 4096, None), (24, 5000, None), (128, 4096, 255)])
def test_each_job_runs_once_and_the_blocks_finish_together(heads, time, left):
    q, k, v = shapes(1, time, time, heads, heads, 128).values()
    work = Work(resident=Side(q), streamed=Side(k, v), geometry=Geometry(Band(left, 0), time, time), visible=None)
    jobs = lists_of(scheduler.schedule_tiles(work, 128, 128, cores=132))
    np.testing.assert_array_equal(np.sort(jobs[jobs >= 0]), np.arange(work.blocks(128)))
    np.testing.assert_array_equal(jobs[:, 0], np.arange(132))
    tile_range = work.tile_range_at(work.coords_of(jnp.asarray(jobs), 128), 128, 128)
    steps = np.where(jobs >= 0, tile_range.stop - tile_range.start, 0).sum(1)
    assert steps.max() < 1.04 * steps.mean()


def assert_forward_matches(implementation, inputs, **options):
    want = pa.flash_attention(**widened(inputs), **options, return_lse=True, implementation="reference")
    pa.testing.assert_close(on(implementation, pa.flash_attention, return_lse=True, **options)(**inputs), want)


@over("mosaic")
def test_two_blocks_take_all_jobs(implementation, monkeypatch):
    """At these head dims the output leaves in two strips."""
    made = []

    def among_two(work, rows, columns, cores, cluster):
        made.append(scheduler.schedule_tiles(work, rows, columns, 2 * cluster, cluster))
        return made[-1]

    monkeypatch.setattr(forward, "schedule_tiles", among_two)
    assert_forward_matches(implementation, problem(328, heads=2, key_dim=192, value_dim=128), causal=True)
    assert made[0].first_jobs.shape == (2,)


@over("mosaic on a GPU")
@pytest.mark.parametrize(("key_dim", "value_dim"), [(64, 64), (80, 48), (128, 192), (192, 128), (256, 256)])
def test_many_ragged_jobs_of_which_some_see_nothing(implementation, key_dim, value_dim):
    inputs = problem(1001, 700, batch=3, heads=24, key_heads=4, key_dim=key_dim, value_dim=value_dim)
    assert_forward_matches(implementation, inputs | {"sinks": Draw().normal(24)}, causal=True, window=300)


@over("mosaic")
@pytest.mark.parametrize(
    ("key_dim", "dtype"),
    [(24, "float16"), *(pytest.param(dim, "bfloat16", marks=pytest.mark.gpu) for dim in (128, 256))],
)
def test_the_query_heads_of_a_group_are_shared_among_blocks(implementation, key_dim, dtype, monkeypatch):
    asked = []
    monkeypatch.setattr(backward, "_count_head_splits", lambda work, rows, cores: asked.append(work.group) or 2)
    inputs = problem(70, 75, heads=8, key_heads=2, key_dim=key_dim, dtype=dtype)
    assert_matches(implementation, pa.flash_attention, inputs, causal=True, kv_lengths=np.int32([73]))
    assert set(asked) == {4}
