"""Causal softmax gives every device of a ring the same work, counted in the tiles that the kernels visit."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_attn.softmax.mask import Band, Layout, Mask, SegmentIds
from pallas_attn.softmax.ring_schedule import Schedule
from pallas_attn.softmax.tiles import tile_ranges

CAUSAL = Band(None, 0)
TILE = 128


def positions_of(schedule):
    """[steps, devices, query parts, key parts]"""
    parts = range(schedule.parts)
    distance, device, query_part, key_part = np.ix_(schedule.distances, range(schedule.devices), parts, parts)
    return schedule.first_position(device, distance, query_part, key_part)


def tiles_of(schedules, band):
    """For each schedule, the tiles of the forward kernel and of the dK/dV kernel, as [steps, devices, 2]."""
    ((queries, keys),) = {(each.part_length(each.queries), each.part_length(each.keys)) for each in schedules}
    overlaps = [
        schedules[0].parts * part - whole
        for part, whole in [(queries, schedules[0].queries), (keys, schedules[0].keys)]
    ]

    def count(position, query_part, key_part):
        ids = (
            (jnp.arange(length)[None] >= part * overlap).astype(jnp.int32)
            for length, part, overlap in zip((queries, keys), (query_part, key_part), overlaps, strict=True)
        )
        mask = Mask(band, Layout(None, SegmentIds(*ids) if any(overlaps) else None, None, position), 1, queries, keys)
        ranges = (tile_ranges(visible, TILE, TILE) for visible in (mask.from_queries(), mask.from_keys()))
        return jnp.stack([(each[..., -1] - each[..., 0]).sum() for each in ranges])

    positions = [positions_of(schedule) for schedule in schedules]
    distinct = np.unique(np.concatenate([each.ravel() for each in positions])).astype(np.int32)
    count_all = jax.jit(jax.vmap(count, (0, None, None)))
    pairs = itertools.product(range(schedules[0].parts), repeat=2)
    counts = {pair: np.asarray(count_all(distinct, *pair)) for pair in pairs}
    return [sum(counts[q, k][np.searchsorted(distinct, each[..., q, k])] for q, k in counts) for each in positions]


def busiest(tiles):
    """Over the mean, for tiles that are [..., devices, kernels]."""
    return (tiles.max(-2) / tiles.mean(-2)).max()


@pytest.mark.parametrize("length", [257, 1000, 4096])
def test_every_step_is_balanced_on_2_to_64_devices(length):
    schedules = [Schedule.of(CAUSAL, devices, length, length) for devices in range(2, 65)]
    for schedule, tiles in zip(schedules, tiles_of(schedules, CAUSAL), strict=True):
        assert busiest(tiles) <= 1.15
        assert busiest(tiles.sum(0)) <= 1.15
        if length % (2 * TILE) == 0:  # the ring then visits just the unsplit call's tiles
            side = schedule.devices * length // TILE
            np.testing.assert_array_equal(tiles.sum((0, 1)), side * (side + 1) // 2)


def test_the_count_sees_the_natural_orders_imbalance():
    (tiles,) = tiles_of([Schedule(8, 4096, 4096, range(8), is_zigzag=False)], CAUSAL)
    assert busiest(tiles.sum(0)) == pytest.approx(1.87, abs=0.01)


def test_more_keys_than_queries_are_balanced_over_the_ring():
    schedules = [Schedule.of(CAUSAL, devices, 1024, 1536) for devices in range(2, 65)]
    assert max(busiest(tiles.sum(0)) for tiles in tiles_of(schedules, CAUSAL)) <= 1.15


@pytest.mark.parametrize(("window", "steps"), [(512, 2), (2048, 3), (4096, 5), (6144, 8)])
def test_a_window_takes_the_faster_order_and_skips_what_it_hides(window, steps):
    band = Band(window - 1, 0)
    chosen = Schedule.of(band, 8, 1024, 1024)
    other = Schedule(8, 1024, 1024, range(8), not chosen.is_zigzag)
    (tiles,), (other_tiles,) = (tiles_of([schedule], band) for schedule in (chosen, other))
    assert len(tiles) == steps
    assert tiles[..., 0].max(1).sum() <= 1.05 * other_tiles[..., 0].max(1).sum()  # a step lasts as long as its busiest
    np.testing.assert_array_equal(tiles.sum((0, 1)), np.minimum(np.arange(64), window // TILE).sum() + 64)
