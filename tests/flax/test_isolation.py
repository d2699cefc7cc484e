"""No request reaches another: through a reused row, a fork's pages, or an inf."""

import chex
import jax
import numpy as np
import pytest
from jax.sharding import AxisType, PartitionSpec

import pallas_attn as pa
from tests.flax.layers import cache_for, layer_of, shaken, tokens
from tests.flax.requests import call, fork, reset, speculate
from tests.flax.test_serving import POOLS, exact_projections, filled, pool_for, with_own_pages  # noqa: F401
from tests.sharding.problems import mesh_of
from tests.support.running import ON_GPU, ids_from

pytestmark = pytest.mark.flax
ROWS = np.int32([0, 1, 2])
SEVENS = np.full((3, 11), 7, np.int32)
NAMES = ["delta", "kimi", "mamba", "linear", "softmax", "ring", "wide_ring", "paged", "paged_latent"]


def copy_of(pool):
    return jax.tree.map(np.array, pool)


def first_calls(layer, pool):
    """The outputs of each kind of call on this pool, and of a token after it."""
    results = [
        call(layer, tokens(3, 11), SEVENS, copy_of(pool), ROWS),
        call(layer, tokens(3, 1), None, copy_of(pool), ROWS),
        speculate(layer, tokens(3, 4), np.int32([2, 0, 4]), copy_of(pool), ROWS),
    ]
    return [(y, call(layer, tokens(3, 1), None, after, ROWS)[0]) for y, after in results]


def assert_emptied(layer, used, fresh):
    """Rows 0 and 2 are emptied in both ways, and row 1 goes on."""
    want = jax.tree.map(
        lambda new, old: np.stack([new[0], old[1], new[2]]), *(first_calls(layer, p) for p in (fresh, used))
    )
    chex.assert_trees_all_equal(first_calls(layer, reset(layer, copy_of(used), np.int32([2, -1, 0, 0, 99]))), want)
    with_nan = jax.tree.map(np.array, used)
    for array in jax.tree.leaves(with_nan):
        if not np.issubdtype(array.dtype, np.integer) and array.dtype != bool and len(array) == len(used.last_id):
            array[[0, 2]] = np.nan
    with_nan.last_id[[0, 2]] = 0
    chex.assert_trees_all_equal(first_calls(layer, with_nan), want)
    assert all(np.isfinite(y).all() for y in jax.tree.leaves(want))


@pytest.mark.parametrize("name", NAMES)
def test_a_reset_row_is_empty_and_so_is_one_whose_last_id_is_0(name):
    layer, used = filled(name)
    assert_emptied(layer, used, with_own_pages(pool_for(layer, *POOLS[name][1:])))


def test_reset_zeroes_a_recurrent_row():
    layer, used = filled("delta")
    chex.assert_trees_all_equal(layer.reset(used, ROWS), layer.init_cache(len(used.last_id)))


def packed_with_inf(layer, pool):
    """Row 0 has an inf in its first document, row 1 in its cache, and row 2 nowhere."""
    ids = ids_from(*[[(7, 5), (8, 6)]] * 3)
    x = tokens(3, 11)
    spoiled_x = x.copy()
    spoiled_x[0, 2, 3] = spoiled_x[1, 0, 3] = np.inf

    def run(first, second):
        _, after = call(layer, first, None, copy_of(pool), np.int32([-1, 1, -1]))
        y, after = call(layer, second, ids, after, ROWS)
        return np.float32(y), np.float32(call(layer, tokens(3, 1), None, after, ROWS)[0])

    want, want_next = run(x[:, :1], x)
    got, got_next = run(spoiled_x[:, :1], np.concatenate([spoiled_x[:1], x[1:]]))
    depends = np.zeros((3, 11), bool)
    depends[0, 2:5] = depends[1, :5] = True
    np.testing.assert_array_equal(np.isnan(got).all(2), depends)
    pa.testing.assert_close((got[~depends], got_next), (want[~depends], want_next), dtype=layer.dtype or "float32")


def drafted_with_inf(layer, pool):
    x = tokens(3, 4)
    counts = np.int32([3, 4, 0])
    want, want_pool = speculate(layer, x, counts, copy_of(pool), ROWS)
    x[:, 3, 1] = np.inf
    got, got_pool = speculate(layer, x, counts, copy_of(pool), ROWS)
    got_next, want_next = (np.float32(call(layer, tokens(3, 1), None, p, ROWS)[0]) for p in (got_pool, want_pool))
    assert np.isnan(np.float32(got[:, 3])).all() and np.isnan(got_next[1]).all()
    dtype = layer.dtype or "float32"
    pa.testing.assert_close((got[:, :3], got_next[::2]), (want[:, :3], want_next[::2]), dtype=dtype)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("check", [packed_with_inf, drafted_with_inf])
def test_an_inf_reaches_no_other_document_and_no_earlier_draft_token(name, check):
    check(*filled(name))


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["delta", "wide_ring"])
def test_rows_and_tokens_stay_apart_on_the_kernels(name):
    kind, *sizes = POOLS[name]
    layer = shaken(layer_of(kind, dtype="bfloat16"))
    fresh = copy_of(with_own_pages(pool_for(layer, *sizes)))
    used = copy_of(call(layer, tokens(3, 11), SEVENS, copy_of(fresh), ROWS)[1])
    assert_emptied(layer, used, fresh)
    packed_with_inf(layer, used)
    drafted_with_inf(layer, used)


def test_a_projection_that_overflows_float16_reaches_no_later_document():
    layer = layer_of("softmax", dtype="float16", implementation="xla")
    x = tokens(1, 6)
    x[0, 1] = 6e4 * np.sign(layer.value.kernel[...][:, 0, 0])
    y, _ = call(layer, x, ids_from([(1, 3), (2, 3)]), cache_for(layer, 1), None)
    assert np.isnan(y).any(2).tolist() == [[False, True, True, False, False, False]]


@pytest.mark.parametrize(("kind", "dtype"), [("softmax", "float16"), ("windowed", "float8_e4m3fn")])
def test_a_value_that_overflows_the_cache_reaches_no_later_document(kind, dtype):
    layer = layer_of(kind)
    x = tokens(1, 6)
    x[0, 1] *= 1e6
    y, _ = call(layer, x, ids_from([(1, 3), (2, 3)]), layer.init_cache(1, 8, dtype=dtype), None)
    assert np.isnan(y).any(2).tolist() == [[False, True, True, False, False, False]]


@pytest.mark.parametrize("kind", ["softmax", "windowed"])
def test_every_kind_of_call_reads_keys_as_an_8_bit_cache_rounds_them(kind):
    layer = layer_of(kind)
    empty = layer.init_cache(1, 8, dtype="float8_e4m3fn")

    @jax.jit
    def each_way(x):
        _, decoded = jax.lax.scan(lambda cache, token: layer(token, cache=cache)[::-1], empty, x[0, :, None, None])
        calls = layer(x, cache=empty), layer(x, cache=empty, cu_seqlens=[0, 4]), layer.draft(x, empty)
        return decoded[None, :, 0, 0], [y for y, _ in calls]

    decoded, others = each_way(tokens(1, 4))
    pa.testing.assert_close(others, [decoded] * 3, dtype="bfloat16")
    decoded, others = each_way(tokens(1, 4) * 1e4)
    assert all(np.isnan(y).all() for y in (decoded, *others))


def test_skipped_pairs_and_empty_lists_change_nothing():
    layer = layer_of("mamba")
    _, cache = call(layer, tokens(3, 2), None, cache_for(layer, 3), None)
    want = layer.fork(cache, np.int32([0]), np.int32([1]))
    chex.assert_trees_all_equal(layer.fork(cache, np.int32([0, -1, -1]), np.int32([1, 1, 7])), want)
    chex.assert_trees_all_equal(layer.fork(cache, np.int32([]), np.int32([])), layer.reset(cache, np.int32([])), cache)


@pytest.mark.parametrize(("kind", "field"), [("normalised", "kv"), ("delta", "state")])
def test_a_row_without_slots_is_empty_too(kind, field):
    layer = layer_of(kind, implementation="reference")
    want, used = call(layer, tokens(2, 1), None, layer.init_cache(2), None)
    used = used._replace(**{field: np.full_like(getattr(used, field), np.nan)}, last_id=np.int32([0, 1]))
    got, _ = call(layer, tokens(2, 1), None, used, None)
    assert np.isnan(got[1]).all()
    chex.assert_trees_all_equal(got[0], want[0])


def paged(window, lengths, table, capacity=32, page_size=8):
    """A layer, and a pool in which every key holds its page's number."""
    layer = layer_of("softmax", window=window)
    pool = copy_of(layer.init_paged_cache(len(table), capacity, pages=12, page_size=page_size))
    pool.keys[:] = pool.values[:] = np.arange(12)[:, None, None, None]
    lengths = np.int32(lengths)
    return layer, pool._replace(page_table=np.int32(table), length=lengths, last_id=np.int32(lengths > 0))


def contents(pool):
    chex.assert_trees_all_equal(pool.keys, pool.values)
    return np.int32(pool.keys[:, -1, 0, 0]).tolist()


@pytest.mark.parametrize(
    ("window", "length", "source", "target", "copies"),
    [
        (8, 16, [0, 1, 2, -1], [7, 4, 5, -1], {4: 1}),  # Page 7 now belongs to the third row.
        (8, 16, [7, 1, 2, -1], [-1, 4, 5, -1], {4: 1}),
        (8, 17, [7, 1, 2, 7], [7, 1, 5, 7], {5: 2}),
        (8, 35, [0, 7, 7, 3], [4, 8, 8, 5], {4: 0, 5: 3}),  # The ring has wrapped.
        (32, 40, [0, 1, 2, 3], [4, 5, 6, 9], {4: 0, 5: 1, 6: 2, 9: 3}),
        (None, 16, [0, 1, 2, 7], [0, 1, 2, 8], {}),
        (None, 20, [0, 1, 2, 3], [0, 4, 5, 7], {4: 1, 5: 2}),
    ],
)
def test_a_fork_copies_only_the_pages_that_a_query_can_see(window, length, source, target, copies):
    layer, pool = paged(window, [length, 0, 9], [source, target, [7, 8, -1, -1]])
    after = fork(layer, pool, np.int32([0]), np.int32([1]))
    assert contents(after) == [copies.get(page, page) for page in range(12)]
    assert after.length.tolist() == [length, length, 9]


@pytest.mark.parametrize(
    ("window", "length", "target", "message"),
    [
        (None, 12, [0, 1, -1, -1], "has 1 and 1 at entry 1 .* would write to a page that another row needs"),
        (8, 12, [5, 1, -1, -1], "has 1 and 1 at entry 1"),
        (32, 32, [4, 5, 2, 6], "has 2 and 2 at entry 2"),  # The ring will come back to that page.
        (None, 12, [1, 4, -1, -1], "has 0 and 1 at entry 0"),
        (None, 12, [4, -1, -1, -1], "has 1 and -1 at entry 1 .* both must be pages from 0 to 11"),
    ],
)
def test_a_fork_never_lets_two_rows_write_to_one_page(window, length, target, message):
    layer, pool = paged(window, [length, 0, 0], [[0, 1, 2, 3], target, [8, 9, 10, 11]])
    if window is None or length == 32:
        with pytest.raises(ValueError, match=message):
            layer.fork(pool, np.int32([0]), np.int32([1]))
    after = fork(layer, pool, np.int32([0]), np.int32([1]))
    assert contents(after) == list(range(12))
    assert after.length[0] == length and after.length[1] < 0


def test_rows_swap_in_a_fork_that_takes_many_steps(monkeypatch):
    """Beam search forks every row at once, and some into themselves."""
    from pallas_attn.flax.cache import paged_fork

    monkeypatch.setattr(paged_fork, "_TOKENS_PER_STEP", 1)
    layer, pool = paged(None, [20, 17, 9], [[0, 1, 2, -1], [0, 4, 5, -1], [0, 7, -1, -1]])
    after = jax.jit(layer.fork)(pool, np.int32([1, 0, 2]), ROWS)
    assert contents(after)[:8] == [0, 4, 5, 3, 1, 2, 6, 7] and after.length.tolist() == [17, 20, 9]


@pytest.mark.parametrize("name", ["delta", "paged"])
def test_a_bad_forks_target_returns_nan_until_it_is_reset(name):
    layer, pool = filled(name)
    pool = copy_of(fork(layer, pool, np.int32([0, 1]), np.int32([2, 2])))
    assert [np.isnan(y[2]).all() for y in jax.tree.leaves(first_calls(layer, pool))] == [True] * 6
    emptied = reset(layer, pool, np.int32([2, -1, -1, -1, -1]))
    assert all(np.isfinite(y).all() for y in jax.tree.leaves(first_calls(layer, emptied)))


def test_the_manuals_way_to_end_a_request_leaves_its_fork_alone():
    layer, pool = filled("paged")
    _, pool = call(layer, tokens(3, 11), SEVENS, pool, ROWS)  # Each row now has one full page.
    table = np.array(pool.page_table)
    table[1, 0] = table[0, 0]
    pool = copy_of(fork(layer, pool._replace(page_table=table), np.int32([-1, 0]), np.int32([0, 1])))
    want, _ = call(layer, tokens(3, 1), None, copy_of(pool), np.int32([1, -1, -1]))

    pool = reset(layer, pool, np.int32([0, -1, -1, -1, -1]))
    table[0] = -1
    table[0] = np.setdiff1d(np.arange(len(pool.keys)), table)[: table.shape[1]]
    _, pool = call(layer, -tokens(3, 11), SEVENS, pool._replace(page_table=table), np.int32([0, -1, -1]))
    chex.assert_trees_all_equal(call(layer, tokens(3, 1), None, pool, np.int32([1, -1, -1]))[0], want)


@pytest.mark.skipif(ON_GPU, reason="runs on several CPU devices")
def test_an_inf_reaches_no_later_document_when_time_and_heads_are_split():
    layer = layer_of("linear")
    x, ids = tokens(1, 8), ids_from([(1, 6), (2, 2)])
    want, want_cache = call(layer, x, ids, layer.init_cache(1), None)
    x[0, 2] = np.inf
    mesh, over_time = mesh_of(AxisType.Auto, time=2, model=2), PartitionSpec(None, "time")
    cache_specs = layer.cache_specs(None, "model", mesh=mesh)
    split = jax.shard_map(
        lambda layer, x, ids, cache: layer(x, ids, cache=cache, sequence_axis="time"),
        mesh=mesh,
        in_specs=(layer.partition_specs("model", mesh=mesh), over_time, over_time, cache_specs),
        out_specs=(over_time, cache_specs),
    )
    got, cache = jax.device_get(jax.jit(split)(layer, x, ids, layer.init_cache(1)))
    assert np.isnan(got[0, 2:6]).all()
    pa.testing.assert_close((got[:, :2], got[:, 6:], cache.kv), (want[:, :2], want[:, 6:], want_cache.kv))
