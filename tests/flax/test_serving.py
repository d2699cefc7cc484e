"""Pools, pages, windows that wrap, forks and drafts."""

import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec

import pallas_attn as pa
from tests.flax.layers import FEATURES, Attention, cache_for, each_layer, layer_of, nnx, shaken, tokens
from tests.flax.requests import LONGEST, ROWS, assert_serves_as_full_calls, call, fork, speculate
from tests.sharding.problems import mesh_of
from tests.support.compiling import compile_for, compile_lowered, lower_for, needs_jax_triton
from tests.support.running import ON_GPU, ids_from, widened
from tests.support.sizes import size_of

pytestmark = pytest.mark.flax

# A kind of layer, the capacity of its cache, and the size of its pages if it has any. The window is 6, or 13
# where a draft is to read the ring in place.
POOLS = {
    "delta": ("delta", None, None),
    "kimi": ("kimi", None, None),
    "mamba": ("mamba", None, None),
    "linear": ("linear", None, None),
    "softmax": ("elaborate", LONGEST, None),
    "ring": ("windowed", 6, None),
    "wide_ring": ("wide_window", 16, None),
    "paged": ("elaborate", LONGEST, 16),
    "paged_latent": ("latent", LONGEST, 16),
    "paged_ring": ("windowed", 32, 16),
    "wide_paged_ring": ("wide_window", 24, 8),
}


@pytest.fixture(autouse=True)
def exact_projections():
    with jax.default_matmul_precision("highest"):
        yield


def pool_for(layer, capacity, page_size, rows=ROWS):
    """Places that hold no key hold NaN, which must never show."""
    if capacity is None:
        return layer.init_cache(rows)
    if page_size is None:
        pool = layer.init_cache(rows, capacity)
    else:
        pool = layer.init_paged_cache(rows, capacity, pages=rows * capacity // page_size + 2, page_size=page_size)
    return pool._replace(**{name: np.full_like(x, np.nan) for name, x in pool._asdict().items() if x.ndim > 2})


def with_own_pages(pool):
    if not hasattr(pool, "page_table"):
        return pool
    return pool._replace(page_table=np.arange(pool.page_table.size, dtype=np.int32).reshape(pool.page_table.shape))


def serve(name, **options):
    kind, *sizes = POOLS[name]
    layer = shaken(layer_of(kind, **options))
    plain = shaken(layer_of(kind, implementation="reference", dtype=options.get("dtype")))
    assert_serves_as_full_calls(layer, plain, pool_for(layer, *sizes))


@pytest.mark.parametrize("name", POOLS)
def test_any_requests_equal_one_full_call_each(name):
    serve(name, implementation="xla")


@pytest.mark.triton
@pytest.mark.parametrize("name", ["delta", "mamba", "wide_paged_ring"])
def test_any_requests_on_the_kernels(name):
    serve(name, implementation="triton", interpret=not ON_GPU)


@pytest.mark.gpu
@pytest.mark.parametrize("name", POOLS)
@pytest.mark.parametrize("implementation", [None, "jax_triton"])
def test_any_requests_in_16_bits(name, implementation):
    serve(name, implementation=implementation, dtype="float16")


@pytest.mark.parametrize("capacity", [6, 7])
def test_a_ring_takes_packed_calls_longer_than_itself(capacity):
    """Padding inside a document lands on places that held tokens, and documents end inside calls."""
    ids = ids_from([(3, 9), (0, 2), (3, 8), (0, 1), (3, 6), (5, 2)], [(0, 2), (1, 3), (2, 15), (0, 3), (2, 5)])
    layer = shaken(layer_of("windowed"))
    x = tokens(2, 28)
    cache = layer.init_cache(2, capacity)
    pieces = []
    for part in np.s_[0:12, 12:13, 13:25, 25:26, 26:27, 27:28]:
        y, cache = call(layer, x[:, part], ids[:, part], cache, None)
        pieces.append(y)
    pa.testing.assert_close(jnp.concatenate(pieces, 1), jax.jit(lambda: layer(x, ids))())


def test_a_window_wider_than_the_capacity_still_overflows():
    layer = layer_of("windowed")
    y, cache = call(layer, tokens(2, 7), ids_from([(1, 7)], [(1, 5), (0, 2)]), layer.init_cache(2, 5), None)
    assert np.isnan(y[0]).all() and np.isfinite(y[1]).all() and cache.length.tolist() == [7, 5]


def filled(name):
    """A layer, and a pool whose rows 0, 1 and 2 have seen 11 tokens. These are the shapes of the seeded run."""
    kind, *sizes = POOLS[name]
    layer = shaken(layer_of(kind, implementation="xla"))
    pool = with_own_pages(pool_for(layer, *sizes))
    _, pool = call(layer, tokens(3, 11), np.full((3, 11), 7, np.int32), pool, np.int32([0, 1, 2]))
    return layer, jax.tree.map(np.array, pool)


def are_nan(layer, pool, slots, segment_id=None):
    x = tokens(3, 1 if segment_id is None else 11)
    ids = None if segment_id is None else np.full((3, 11), segment_id, np.int32)
    y, _ = call(layer, x, ids, jax.tree.map(np.array, pool), np.int32(slots))
    return np.isnan(y).all((1, 2)).tolist()


@pytest.mark.parametrize("name", ["delta", "linear", "softmax", "ring", "paged", "paged_latent"])
def test_rejected_tokens_and_bad_indices_change_no_other_row(name):
    layer, pool = filled(name)
    rows = np.int32([0, 1, 2])
    _, after = speculate(layer, np.full_like(tokens(3, 4), np.nan), np.int32([0, 0, 0]), pool, np.int32([0, 1, 4]))
    chex.assert_trees_all_equal(after, pool)

    y, after = call(layer, tokens(3, 1), None, pool, np.int32([1, 1, ROWS]))
    assert np.isnan(y).all()
    chex.assert_trees_all_equal(after, pool)

    _, after = speculate(layer, tokens(3, 4), np.int32([5, 2, -1]), pool, rows)
    assert are_nan(layer, after, rows) == [True, False, True]
    assert are_nan(layer, after, rows, segment_id=8) == [False] * 3

    after = fork(layer, pool, np.int32([ROWS, 0]), np.int32([1, 3]))
    assert are_nan(layer, after, [0, 1, 3], segment_id=7) == [False, True, False]
    after = fork(layer, pool, np.int32([0, 1]), np.int32([2, 2]))
    assert are_nan(layer, after, rows) == [False, False, True]


@pytest.mark.parametrize("implementation", ["xla", pytest.param("triton", marks=pytest.mark.triton)])
def test_a_token_with_no_page_spoils_only_its_row(implementation):
    _, pool = filled("paged")
    interpret = implementation == "triton" and not ON_GPU
    layer = shaken(layer_of("elaborate", implementation=implementation, interpret=interpret))
    table = pool.page_table.copy()
    table[[0, 2], 0] = -1, len(pool.keys)
    y, after = call(layer, tokens(3, 1), None, pool._replace(page_table=table), np.int32([0, 1, 2]))
    assert np.isnan(y).all((1, 2)).tolist() == [True, False, True]
    assert np.isnan(after.keys).sum() == np.isnan(pool.keys).sum() - pool.keys[0, 0].size
    assert are_nan(layer, after._replace(page_table=pool.page_table), [0, 1, 2]) == [True, False, True]


def test_a_page_behind_the_window_can_be_freed():
    layer, pool = filled("paged_ring")
    rows = np.int32([0, 1, 2])
    ids = np.full((3, 11), 7, np.int32)
    pool = jax.tree.map(np.array, call(layer, tokens(3, 11), ids, pool, rows)[1])
    freed = pool._replace(page_table=np.where([True, False], -1, pool.page_table))
    for run, arguments in (call, (tokens(3, 1), None)), (speculate, (tokens(3, 4), rows)):
        pa.testing.assert_close(run(layer, *arguments, freed, rows)[0], run(layer, *arguments, pool, rows)[0], limit=0)


def test_a_draft_takes_positions():
    layer = layer_of("softmax")
    x = tokens(1, 4)
    positions = np.int32([0, 5, 6, 20])

    def drafted():
        first, draft = layer.draft(x[:, :3], layer.init_cache(1, 4), positions=positions[:3])
        last, _ = layer(x[:, 3:], cache=layer.accept(draft, np.int32([3])), positions=positions[3:])
        return jnp.concatenate([first, last], 1), layer(x, positions=positions)

    pa.testing.assert_close(*jax.jit(drafted)())


@pytest.mark.skipif(ON_GPU, reason="runs on several CPU devices")
@pytest.mark.parametrize(
    ("name", "devices"), [("delta", 2), ("mamba", 4), ("linear", 4), ("paged", 4), ("paged_latent", 2)]
)
def test_a_pool_with_split_heads(name, devices):
    """Four devices do not divide the two key heads."""

    @jax.jit
    def run(layer, pool):
        pool = layer.reset(layer.fork(pool, np.int32([1]), np.int32([4])), np.int32([1]))
        first, draft = layer.draft(tokens(2, 3), pool, slots=np.int32([4, 0]))
        return first, layer(tokens(2, 1), cache=layer.accept(draft, np.int32([2, 0])), slots=np.int32([0, 4]))

    layer, pool = filled(name)
    want = run(layer, pool)
    with jax.set_mesh(mesh_of(model=devices)):
        specs = (
            layer.partition_specs("model"),
            layer.cache_specs(None, "model", **{"paged": True} if "paged" in name else {}),
        )
        layer, pool = jax.device_put((layer, pool), specs)
        got = run(layer, pool)
        with pytest.raises(ValueError, match="with slots, split only heads"):
            layer(jax.device_put(tokens(4, 1), PartitionSpec("model")), cache=pool, slots=np.arange(4))
    assert jax.tree.map(jax.typeof, got[1][1]) == jax.tree.map(jax.typeof, pool)
    pa.testing.assert_close(*jax.tree.map(np.nan_to_num, widened((got, want))))


@each_layer
def test_bad_input(kind):
    layer = layer_of(kind)
    pool = cache_for(layer, 3)
    x = tokens(2, 4)
    slots = np.int32([2, 0])

    def draft_of(layer):
        return jax.eval_shape(lambda: layer.draft(x, cache_for(layer, 3), slots=slots)[1])

    draft = draft_of(layer)
    field = "latent" if kind == "latent" else "value"
    narrow = draft._replace(tokens=draft.tokens | {field: jnp.zeros((2, 4, 1, 1))})
    foreign = draft_of(layer_of("softmax" if kind == "linear" else "linear"))
    for message, run in {
        "slots needs a cache": lambda: layer(x, slots=slots),
        "slots must differ": lambda: layer(x, cache=pool, slots=np.int32([1, 1])),
        r"slots must have shape \[batch=2\]": lambda: layer.draft(x, pool, slots=slots[:1]),
        "or pass slots": lambda: layer.draft(x, pool),
        "cache must be the .* got NoneType": lambda: layer.draft(x, None),
        "A draft takes 1 to 8 tokens, and x has 9": lambda: layer.draft(tokens(3, 9), pool),
        "draft must be the second result": lambda: layer.accept(pool, slots),
        "counts must lie from 0 to the number of tokens, 4": lambda: jax.eval_shape(
            lambda draft: layer.accept(draft, np.int32([0, 5])), draft
        ),
        f"draft.{field} must have shape": lambda: jax.eval_shape(layer.accept, narrow, slots),
        "from another kind of layer": lambda: jax.eval_shape(layer.accept, foreign, slots),
        "sources must lie below the pool's size, 3": lambda: layer.fork(pool, np.int32([3]), np.int32([0])),
        "slots must lie below the pool's size, 3": lambda: layer.reset(pool, np.int32([3])),
        "targets must differ": lambda: layer.fork(pool, slots, np.int32([1, 1])),
        r"targets must have shape \[forks=2\]": lambda: layer.fork(pool, slots, slots[:1]),
    }.items():
        with pytest.raises((TypeError, ValueError), match=message):
            run()


def test_a_bad_paged_cache():
    layer = layer_of("softmax")
    pool = layer.init_paged_cache(1, 20, pages=3, page_size=16)
    with pytest.raises(ValueError, match="an entry for each 16 tokens of the capacity, 32, got 1"):
        layer(tokens(1, 1), cache=pool._replace(page_table=np.int32([[0]])))
    with pytest.raises(TypeError, match=r"cache\.page_table must hold integers"):
        layer(tokens(1, 1), cache=pool._replace(page_table=np.zeros((1, 2), np.float32)))
    with pytest.raises(ValueError, match="batch_axis must be None"):
        layer.cache_specs("data", paged=True)


def serving_shapes(name, rows, implementation=None):
    kind, capacity, page_size = POOLS[name]
    layer = layer_of(kind, dtype="bfloat16", implementation=implementation)
    if page_size is None:
        return layer, jax.eval_shape(lambda: cache_for(layer, rows, capacity))
    return layer, jax.eval_shape(lambda: layer.init_paged_cache(rows, capacity, pages=2 * rows, page_size=page_size))


def one_of_each_call(layer, pool, x, slots):
    """A prompt of 16 tokens, a reset, a fork, a decoded token and a draft, of which none waits for another's output."""
    prefilled, pool = layer(x[:1], slots[:1, None] + jnp.ones((1, 16), int), cache=pool, slots=slots[:1])
    pool = layer.fork(layer.reset(pool, slots[1:]), slots[:1], slots[1:])
    decoded, pool = layer(x[:, :1], cache=pool, slots=slots)
    verified, draft = layer.draft(x[:, :2], pool, slots=slots)
    return (prefilled, decoded, verified), layer.accept(draft, slots % 3)


CALL_SHAPES = jax.ShapeDtypeStruct((2, 16, FEATURES), "bfloat16"), jax.ShapeDtypeStruct((2,), "int32")


@pytest.mark.compiles
@pytest.mark.parametrize("target", [80])
@pytest.mark.parametrize("name", ["delta", "mamba", "linear", "wide_ring", "paged", "paged_latent"])
def test_the_cost_follows_the_rows_used_and_not_the_pool(target, name):
    """No step of the program makes a second array of a pool's size."""
    layer, pool = serving_shapes(name, rows=2**16)
    lowered = lower_for(target, one_of_each_call, layer, pool, *CALL_SHAPES, donate_argnums=1)
    compiled = compile_lowered(target, lowered)
    memory = compiled.get_compiled_memory_stats()
    assert memory.alias_size_in_bytes == size_of(pool)
    assert memory.temp_size_in_bytes < size_of(pool) / 32
    assert passes_over(pool, compiled) == []


def two_steps(layer, pool, x, slots):
    first, pool = layer(x[:, :1], cache=pool, slots=slots)
    second, pool = layer(x[:, 1:2], cache=pool, slots=slots)
    return (first, second), pool


def unrolled_steps(layer, pool, x, slots):
    def step(pool, token):
        return layer(token, cache=pool, slots=slots)[::-1]

    return jax.lax.scan(step, pool, x.swapaxes(0, 1)[:, :, None], unroll=2)[::-1]


@pytest.mark.compiles
@pytest.mark.parametrize("target", [80])
@pytest.mark.parametrize(
    ("name", "steps"),
    [("delta", two_steps), ("linear", two_steps), ("wide_ring", two_steps), ("paged", unrolled_steps)],
)
def test_independent_steps_on_the_same_slots_stay_in_place(target, name, steps):
    layer, pool = serving_shapes(name, rows=2**16)
    compiled = compile_lowered(target, lower_for(target, steps, layer, pool, *CALL_SHAPES, donate_argnums=1))
    assert compiled.get_compiled_memory_stats().temp_size_in_bytes < size_of(pool) / 32
    assert passes_over(pool, compiled) == []


def temporaries_over_pool(target, run, layer, pool, *arguments):
    compiled = compile_lowered(target, lower_for(target, run, layer, pool, *arguments, donate_argnums=1))
    return compiled.get_compiled_memory_stats().temp_size_in_bytes / size_of(pool)


@pytest.mark.compiles
@pytest.mark.parametrize("target", [80])
def test_a_paged_forks_temporaries_do_not_follow_the_capacity(target):
    layer = jax.eval_shape(lambda: Attention(8, 1024, dtype="bfloat16", rngs=nnx.Rngs(0)))
    pool = jax.eval_shape(lambda: layer.init_paged_cache(32, 131072, pages=4096, page_size=16))
    rows = jax.ShapeDtypeStruct((16,), "int32")
    assert temporaries_over_pool(target, Attention.fork, layer, pool, rows, rows) < 1 / 16


@pytest.mark.compiles
@pytest.mark.parametrize("target", [80])
def test_a_draft_reads_rings_in_place(target):
    def run(layer, pool, x, slots):
        y, draft = layer.draft(x, pool, slots=slots)
        return y, layer.accept(draft, slots % 5)

    layer = jax.eval_shape(lambda: Attention(8, 1024, window=4096, dtype="bfloat16", rngs=nnx.Rngs(0)))
    pool = jax.eval_shape(lambda: layer.init_cache(128, 4096))
    shapes = jax.ShapeDtypeStruct((128, 4, 1024), "bfloat16"), jax.ShapeDtypeStruct((128,), "int32")
    assert temporaries_over_pool(target, run, layer, pool, *shapes) < 1 / 32


def passes_over(pool, compiled):
    """The steps that give an array of the pool's, other than kernels and scatters, which touch only what they name.

    XLA may copy the lengths and the ids, which take 4 bytes a row.
    """
    program = compiled.hlo_modules()[0].to_string()
    sizes = {f"[{','.join(map(str, array.shape))}]" for array in jax.tree.leaves(pool) if array.ndim > 1}
    steps = re.findall(r" = \w+(\[[\d,]*\])\S* ([\w-]+)\(", program)
    in_place = "parameter", "get-tuple-element", "bitcast", "fusion", "custom-call", "scatter", "dynamic-update-slice"
    return [(size, kind) for size, kind in steps if size in sizes and kind not in in_place]


@pytest.mark.compiles
@pytest.mark.parametrize("target", [80])
@needs_jax_triton
@pytest.mark.parametrize("name", ["delta", "paged"])
def test_a_pools_kernels_compile_through_jax_triton(target, name):
    def run(layer, pool, x, slots):
        y, pool = layer(x[:, :1], cache=pool, slots=slots)
        return y, layer.accept(layer.draft(x[:, :2], pool, slots=slots)[1], slots)

    compile_for(target, "jax_triton", run, *serving_shapes(name, 8, "jax_triton"), *CALL_SHAPES)
