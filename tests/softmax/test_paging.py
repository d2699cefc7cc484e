"""Keys and values in pages: a call on the pools equals the call on each row's own keys."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import pallas_attn as pa
from tests.softmax.problems import assert_matches_rows, problem
from tests.support.running import Draw, ids_from, on, over, widened

attention = pa.flash_attention


@over("reference", "xla", "triton", "mosaic")
def test_decoding_with_every_option(implementation):
    inputs = problem(2, 576, batch=2, heads=4, key_heads=2) | {"sinks": Draw().normal(4)}
    assert_matches_rows(implementation, inputs, [570, 37], 64, window=500, soft_cap=5.0)


@over("xla", "triton", "mosaic")
def test_a_chunk_of_prefill_in_pages_that_straddle_tiles(implementation):
    inputs = problem(70, 288, batch=2, key_dim=24, value_dim=40)
    assert_matches_rows(implementation, inputs, [283, 70], 48, window=150)


@over("xla", "triton on a GPU", "mosaic on a GPU")
@pytest.mark.parametrize("queries", [1, pytest.param(80, marks=pytest.mark.gpu)])
def test_segment_ids_count_a_rows_own_keys(implementation, queries):
    ids = ids_from([(1, 100), (0, 9), (2, 211)], [(0, 30), (1, 290)])
    inputs = problem(queries, 320, batch=2, heads=2)
    assert_matches_rows(implementation, inputs, [320, 300], 16, window=200, segment_ids=(ids[:, -queries:], ids))


@over("triton on a GPU", "mosaic on a GPU")
@pytest.mark.parametrize("queries", [1, 300])
@pytest.mark.parametrize(("page_size", "key_dim"), [(16, 128), (16, 256), (64, 80), (128, 64), (256, 192), (40, 128)])
def test_page_sizes_and_head_dims(implementation, queries, page_size, key_dim):
    inputs = problem(queries, 2560, batch=4, heads=8, key_heads=2, key_dim=key_dim)
    assert_matches_rows(implementation, inputs, [2560, 0, 1, 1283], page_size)


@over("triton")
def test_wide_heads_are_gathered_in_strips(implementation):
    assert_matches_rows(implementation, problem(70, 96, key_dim=136), [90], 16)


@over("xla", "triton on a GPU")
@pytest.mark.parametrize("queries", [2, pytest.param(70, marks=pytest.mark.gpu)])
def test_a_mask_and_a_bias_count_a_rows_own_keys_in_pages_of_any_size(implementation, queries):
    draw = Draw(1)
    inputs = problem(queries, 100, batch=2, heads=2, dtype="float32") | {"bias": draw.normal(2, queries, 100)}
    assert_matches_rows(implementation, inputs, [100, 77], 20, mask=draw.normal(2, 1, 1, 100) < 1)


@over("triton on a GPU", "mosaic on a GPU")
def test_pages_past_two_billion_elements(implementation):
    inputs = problem(1, 128, heads=8, key_heads=8, key_dim=128)
    table = np.int32([[2**15 + 7, 3]])
    pool = jax.jit(lambda pages: jnp.zeros((2**15 + 8, 64, 8, 128), pages.dtype).at[table[0]].set(pages))(
        inputs["k"].reshape(2, 64, 8, 128)
    )
    got = on(implementation, attention)(inputs["q"], pool, pool, page_table=table, kv_lengths=np.int32([128]))
    pa.testing.assert_close(got, attention(inputs["q"], inputs["k"], inputs["k"], implementation="reference"))


def small_call(queries=1, batch=4, **sizes):
    """Four pages of 16 keys for each row, none of them shared."""
    inputs = problem(queries, 64, batch=batch, key_dim=16, **sizes)
    pools = {name: inputs[name].reshape(4 * batch, 16, *inputs[name].shape[2:]) for name in "kv"}
    table = np.arange(4 * batch, dtype=np.int32).reshape(batch, 4)
    return inputs | pools | {"page_table": table, "kv_lengths": np.full(batch, 49, np.int32)}


@over("xla", "triton", "mosaic on a GPU")
@pytest.mark.parametrize("queries", [1, pytest.param(70, marks=pytest.mark.gpu)])
def test_a_traced_entry_outside_the_pool_gives_nan_for_its_row(implementation, queries):
    call = small_call(queries)
    call["page_table"][0, 3] = 16
    call["page_table"][1, 0] = -1
    call["kv_lengths"][2] = 65
    for result in jax.jit(on(implementation, attention, return_lse=True))(**call):
        assert np.isnan(widened(result)[:3]).all() and np.isfinite(widened(result)[3]).all()


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"kv_lengths": None}, ValueError, "page_table needs kv_lengths"),
        ({"kv_lengths": np.int32([1, 2, 3, 65])}, ValueError, "kv_lengths must lie from 0 to 64"),
        ({"page_table": np.zeros((3, 4), np.int32)}, ValueError, r"page_table must have shape \[batch=4, pages\]"),
        ({"page_table": np.zeros((4, 4), np.float32)}, TypeError, "page_table must hold integers"),
        ({"page_table": np.full((4, 4), 16)}, ValueError, r"page_table\[0\] must name pages from 0 to 15 .* got 16"),
        ({"v": np.zeros((16, 8, 1, 16), jnp.bfloat16)}, ValueError, r"v must have shape \[pool=16, page_size=16"),
    ],
)
def test_bad_arguments(change, error, message):
    with pytest.raises(error, match=message):
        attention(**small_call() | change)


def test_mosaic_declines_pools_that_it_would_have_to_copy():
    call = small_call(value_dim=20)
    explanation = pa.explain(attention, **call, implementation="mosaic", interpret=True)
    assert "multiples of 8" in str(explanation.declined["mosaic"])


def loss(implementation, call, floats):
    return on(implementation, attention)(**call | floats).astype(jnp.float32).var()


def test_the_kernels_say_that_they_have_no_gradient():
    call = small_call()
    with pytest.raises(NotImplementedError, match="no gradient with page_table; pass implementation='xla'"):
        jax.eval_shape(jax.grad(functools.partial(loss, "triton", call)), {"q": call["q"]})


def test_xla_has_gradients_that_sum_over_shared_pages():
    call = small_call(2, batch=2, dtype="float32")
    call["page_table"][1, 1] = 0
    floats = {name: call[name] for name in "qkv"}
    got, want = (jax.jit(jax.grad(functools.partial(loss, name, call)))(floats) for name in ("xla", "reference"))
    pa.testing.assert_close(got, want)


def test_xla_copies_neither_the_pool_nor_the_rows():
    pool = jax.ShapeDtypeStruct((4096, 16, 2, 64), "bfloat16")
    call = {"q": jax.ShapeDtypeStruct((2, 1, 4, 64), "bfloat16"), "k": pool, "v": pool}
    call |= {"page_table": jax.ShapeDtypeStruct((2, 2048), "int32"), "kv_lengths": jax.ShapeDtypeStruct((2,), "int32")}
    compiled = jax.jit(functools.partial(attention, implementation="xla")).lower(**call).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < pool.size * 2 / 4


@over("xla", "triton", "mosaic on a GPU")
def test_vmap_over_rows_shares_the_pools(implementation):
    call = small_call()
    pools = {name: call.pop(name) for name in "kv"}
    mapped = jax.vmap(lambda rows: on(implementation, attention)(**rows, **pools))
    got = jax.jit(mapped)(jax.tree.map(lambda array: array.reshape(2, 2, *array.shape[1:]), call))
    pa.testing.assert_close(got.reshape(4, 1, 1, 16), attention(**call, **pools, implementation="reference"))


@pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices")
@over("triton")
def test_rows_and_heads_split_over_devices_but_pages_do_not(implementation):
    call = small_call(heads=2, key_heads=2)
    want = attention(**call, implementation="reference")
    of_pools = P(None, None, "heads")
    specs = {"q": P("rows", None, "heads"), "k": of_pools, "v": of_pools, "page_table": P("rows"), "kv_lengths": P()}
    with jax.set_mesh(jax.make_mesh((2, 2), ("rows", "heads"), (jax.sharding.AxisType.Explicit,) * 2)):
        run = jax.jit(on(implementation, attention))
        got = run(**jax.device_put(call, specs))
        assert got.sharding.spec == P("rows", None, "heads", None)
        with pytest.raises(ValueError, match="k has its pages axis split"):
            run(**jax.device_put(call, specs | {"k": P("rows")}))
    pa.testing.assert_close(got, want)
