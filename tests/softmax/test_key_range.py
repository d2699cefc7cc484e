"""`key_range`, dense masks that hide whole tiles, the largest logit, and 8-bit keys."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_attn as pa
from pallas_attn.softmax.mask import Band, Geometry, KeyRange, Layout, Mask
from pallas_attn.softmax.work import Side, Work
from tests.softmax.problems import problem, shapes
from tests.support.running import assert_matches, on, over, widened

attention = pa.flash_attention


def as_mask(start, stop, keys):
    return (np.arange(keys) >= start[:, None, :, None]) & (np.arange(keys) < stop[:, None, :, None])


def uneven_ranges(queries):
    """Blocks that see themselves, one far range, an empty and a reversed one, and the limits of int32."""
    start = np.arange(queries, dtype=np.int32)[None] // 150 * 150
    stop = start + 150
    start[0, 3:7], stop[0, 3:7] = [280, 9, 20, -(2**31)], [290, 9, 2, 2**31 - 1]
    return start, stop


def test_a_key_range_is_a_mask():
    inputs, key_range = problem(300, key_dim=8, dtype="float32"), uneven_ranges(300)
    run = on("reference", attention, window=(200, 40), return_lse=True)
    jax.tree.map(
        np.testing.assert_array_equal, run(**inputs, key_range=key_range), run(**inputs, mask=as_mask(*key_range, 300))
    )


@over("xla", "triton", "mosaic")
def test_gradients_with_a_key_range_and_the_largest_logit(implementation):
    inputs = problem(300, heads=2, key_dim=16) | {"sinks": np.float32([9, -1])}
    options = {"key_range": uneven_ranges(300), "return_lse": True, "return_max_logit": True}
    ((_, _, largest), _), _ = assert_matches(implementation, attention, inputs, **options)
    logits = np.einsum("bqhd,bkd->bhqk", widened(inputs["q"]), widened(inputs["k"])[:, :, 0]) / 4
    np.testing.assert_allclose(largest, np.where(as_mask(*options["key_range"], 300), logits, -9).max((2, 3)), 1e-5)


@over("triton", "mosaic")
def test_gradients_with_a_mask_of_hidden_partial_and_full_tiles(implementation):
    mask = np.kron(np.int32([[[1, 0, 1], [0, 0, 1]], [[1, 0, 0], [1, 0, 1]]]), np.ones((128, 128))) > 0
    mask[0, 5, 7] = False
    inputs = problem(250, 380, heads=2, key_dim=16)
    assert_matches(implementation, attention, inputs, mask=mask[:, :250, :380], causal=True)


@pytest.mark.parametrize("keys_are_resident", [False, True])
@pytest.mark.parametrize("key_dim", [1, 64], ids=["ranges", "lists"])
def test_only_visible_tiles_are_visited_and_the_longest_job_starts_first(keys_are_resident, key_dim):
    start = np.arange(96, dtype=np.int32)[None] // 16 * 16
    stop = start + 12
    start[0, -1] = 0  # which makes a gap among the queries that see the first keys
    seen = as_mask(start, stop, 96)
    q, k, v = shapes(1, 96, 96, 1, 1, key_dim).values()

    @jax.jit
    def tables(layout):
        mask = Mask(Band(), layout, 1, 96, 96)
        visible = mask.from_keys() if keys_are_resident else mask.from_queries()
        sides = {"resident": Side(q), "streamed": Side(k, v), "keys_are_resident": keys_are_resident}
        work = Work(**sides, geometry=Geometry(Band(), 96, 96), visible=visible, mask=layout.mask).in_tiles(8, 8)
        coords = jax.vmap(lambda block: work.coords_of(block, 8))(jnp.arange(12))
        at = jax.vmap(lambda coords: work.streamed_tile_at(coords, jnp.arange(12)))(coords)
        return coords.tile, jnp.stack(work.tile_range_at(coords, 8, 8), 1), at

    tiles = (seen[0, 0].T if keys_are_resident else seen[0, 0]).reshape(12, 8, 12, 8)
    for layout in Layout(mask=seen), Layout(key_range=KeyRange(start, stop)):
        order, ranges, lists = jax.device_get(tables(layout))
        assert sorted(order) == list(range(12)) and (np.diff(ranges[:, 3] - ranges[:, 0]) <= 0).all()
        for tile, (first, full_start, full_stop, end), row in zip(order, ranges, lists, strict=True):
            visible = np.flatnonzero(tiles[tile].any((0, 2)))
            is_exact = key_dim > 1 or layout.mask is not None
            assert sorted(row[first:end]) == list(visible if is_exact else range(visible[0], visible[-1] + 1))
            assert list(row[full_start:full_stop]) == list(np.flatnonzero(tiles[tile].all((0, 2))))


@over("xla", "triton")
def test_every_8_bit_value_is_read_exactly(implementation):
    """Each query sees one key, so its output is that key's value."""
    values = np.arange(256, dtype=np.uint8).view(jnp.float8_e4m3fn).reshape(4, 1, 1, 64)
    for dtype in jnp.bfloat16, jnp.float16:
        out = on(implementation, attention)(np.ones((4, 1, 1, 64), dtype), np.zeros_like(values), values)
        assert out.dtype == dtype
        np.testing.assert_array_equal(widened(out), widened(values))


def test_bad_arguments():
    inputs, edge = problem(8), np.zeros((1, 8), np.int32)
    with pytest.raises(TypeError, match="key_range must be a pair"):
        attention(**inputs, key_range=edge)
    with pytest.raises(ValueError, match=r"key_range\[1\] must have shape \[batch=1, queries=8\]"):
        attention(**inputs, key_range=(edge, edge[0]))
    narrow = inputs["k"].astype(jnp.float8_e4m3fn)
    with pytest.raises(TypeError, match="one dtype"):
        attention(inputs["q"], narrow, inputs["v"])
    with pytest.raises(TypeError, match="bfloat16 or float16 beside float8_e4m3fn"):
        attention(widened(inputs["q"]), narrow, narrow)
