"""`latent_attention` against its reference, and that against `flash_attention`'s."""

import functools

import chex
import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies as st
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import pallas_attn as pa
from pallas_attn.latent.algebra import Inputs, Layout, Options
from pallas_attn.latent.work import Tiling, Work
from tests.latent.problems import cut_as_q, in_pages, problem, shapes
from tests.sharding.problems import collectives_in, mesh_of
from tests.support.compiling import HOPPER, targeting
from tests.support.running import on, over

OPTIONS = {"value_dim": 32, "scale": 0.2, "return_lse": True}
# One token, none, more queries than keys, several query tiles, and padding. The longest row has several splits.
RAGGED = in_pages(problem((40, [0, 1, 1, 8, 37]), [441, 5, 4, 70], keys=448), page_size=16)


@functools.cache
def jitted(implementation, **options):
    """All arrays are traced, and calls of one shape share a compilation."""
    return jax.jit(lambda arrays: on(implementation, pa.latent_attention, **OPTIONS | options)(**arrays))


def reference(arrays, **options):
    wide = {name: arrays[name].astype(np.float32) for name in ("q", "latents")}
    return jitted("reference", **options)(arrays | wide)


def assert_matches(implementation, arrays, **options):
    out, lse = jitted(implementation, **options)(arrays)
    chex.assert_type([out, lse], [arrays["q"].dtype, jnp.float32])
    pa.testing.assert_close((out, lse), reference(arrays, **options), dtype=out.dtype)


def test_the_reference_is_attention_of_each_sequence_with_one_key_head():
    arrays = problem((40, [0, 1, 1, 8, 37]), [441, 5, 4, 70], keys=448, dtype="float32")
    out, lse = reference(in_pages(arrays, 16))
    for row, tokens in (2, np.s_[1:8]), (3, np.s_[8:37]):
        k = arrays["latents"][row][None, : arrays["kv_lengths"][row], None]
        options = {"causal": True, "scale": 0.2, "return_lse": True, "implementation": "reference"}
        want = jax.jit(functools.partial(pa.flash_attention, **options))(arrays["q"][:, tokens], k, k[..., :32])
        pa.testing.assert_close((out[:, tokens], lse[:, tokens]), want)
    assert not out[:, 37:].any() and (lse[:, 37:] == -np.inf).all()


@over("xla", "triton", "mosaic")
def test_a_ragged_batch_in_pages(implementation):
    assert_matches(implementation, RAGGED)


@over("xla", "triton", "mosaic")
def test_bad_traced_values_give_nan_to_their_own_sequence(implementation):
    def is_nan(**changes):
        out, lse = jitted(implementation)(RAGGED | changes)
        spoiled = np.isnan(np.asarray(out, np.float32)[0]).all((1, 2))
        chex.assert_trees_all_equal(np.isnan(lse[0]).all(1), spoiled)
        pa.testing.assert_close(out[:, ~spoiled], reference(RAGGED)[0][:, ~spoiled])
        return np.flatnonzero(spoiled).tolist()

    assert is_nan(kv_lengths=np.int32([449, -1, -(2**31), 70])) == list(range(8))
    assert is_nan(page_table=jnp.asarray(RAGGED["page_table"]).at[0, 27].set(10**9)) == [0]
    assert is_nan(cu_seqlens=np.int32([0, 1, 9, 8, 10**9])) == list(range(40))
    latents = RAGGED["latents"].copy()
    latents[RAGGED["page_table"][0, 0], 0] = np.nan
    assert is_nan(latents=latents, q=jnp.asarray(RAGGED["q"]).at[:, 8:37].set(np.nan)) == [0, *range(8, 37)]


@over("xla", "triton", "mosaic")
def test_draft_tokens_of_many_heads_on_a_plain_cache(implementation):
    """The rows fill two blocks, and the values two warpgroups of unequal width."""
    assert_matches(implementation, problem(2, [197, 0], keys=203, heads=35, dim=328, dtype="float16"), value_dim=300)


@over("xla", "triton", "mosaic on a GPU")
def test_latents_that_are_cut_as_the_queries_are(implementation):
    assert_matches(implementation, cut_as_q(131, [0, 70, 71, 128], heads=1), causal=False, scale=-0.1)


@over("triton on a GPU", "mosaic on a GPU")
@pytest.mark.parametrize(
    ("make", "value_dim"),
    [
        (lambda: problem(1, [4099, 1, 64, 65, 0], keys=4099, heads=1, dim=576), 512),
        (lambda: in_pages(problem(4, [2000, 3, 4096], keys=4096, heads=128, dim=576), 64), 512),
        (lambda: in_pages(problem((300, [0, 1, 2, 290]), [960, 7, 500], keys=960, heads=20, dim=576), 24), 512),
        (lambda: problem(200, [100, 700], keys=704, heads=32, dim=320, dtype="float16"), 256),
    ],
    ids=["one head", "drafts", "ragged", "a chunk"],
)
def test_the_sizes_of_models(implementation, make, value_dim):
    arrays = make()
    arrays["latents"] += arrays["latents"].dtype.type(2)  # as a norm's scale and a bias leave it
    assert_matches(implementation, arrays, value_dim=value_dim, scale=0.07)


@over("triton on a GPU")
@pytest.mark.parametrize("precision", [None, "highest"])
def test_float32(implementation, precision):
    arrays = problem(2, [700, 3], keys=700, heads=16, dim=576, dtype="float32")
    assert_matches(implementation, arrays, value_dim=512, scale=0.07, precision=precision)


@over("triton on a GPU", "mosaic on a GPU")
def test_the_last_page_of_a_pool_of_over_2_to_the_31_elements(implementation):
    arrays = in_pages(problem(1, [250], keys=256, dim=576), 64)
    added = 2**31 // (64 * 576) + 1
    latents = jnp.pad(arrays["latents"], [(added, 0), (0, 0), (0, 0)])
    got = jitted(implementation)(arrays | {"latents": latents, "page_table": arrays["page_table"] + added})
    pa.testing.assert_close(got, reference(arrays))


@hypothesis.settings(max_examples=25)
@hypothesis.given(st.lists(st.tuples(st.integers(0, 6), st.integers(0, 1000)), min_size=5, max_size=5))
def test_the_shares_cover_each_visit_once_and_are_even(sequences):
    counts, lengths = np.int32(sequences).T
    visited, steps, needed = _visits(np.int32([0, *np.cumsum(counts)]), lengths)
    chex.assert_trees_all_equal(visited, needed)
    overheads = (needed.sum(1) > 0).sum()
    assert steps.max() <= max(-(-(needed.sum() + overheads) // len(steps)), 3)


@jax.jit
def _visits(boundaries, lengths):
    """How often each query tile visits each tile of keys, each block's steps, and the visits that are needed."""
    inputs = Inputs(jnp.zeros((1, 30, 4, 8)), jnp.zeros((5, 1024, 8)))
    tiling = Tiling(rows=8, keys=64, team=1, teams=7, alignment=1)
    work = Work.of(inputs, Layout(lengths, None, boundaries), Options(None, None, 8, causal=True), tiling)
    key_tiles = jnp.arange(16)

    def add(split, visits):
        is_visited = (key_tiles >= split.first_key_tile) & (key_tiles < split.first_key_tile + split.steps)
        return visits.at[split.first_row].add(is_visited.astype(jnp.int32))

    empty = jnp.zeros((120, 16), jnp.int32)
    by_block = jax.lax.map(lambda block: work.over_splits(block, add, empty), jnp.arange(work.blocks))
    tiles = work.query_tile(jnp.arange(len(work.visit_ends)))
    needed = empty.at[tiles.first_row].add((key_tiles < tiles.key_tiles[:, None]).astype(jnp.int32))
    return by_block.sum(0), by_block.sum((1, 2)), needed


@over("triton", "mosaic on a GPU")
def test_vmap_in_x64_mode(implementation):
    arrays = problem(1, [70, 9], keys=80)
    lengths = np.int64([[70, 9], [3, 0]])
    with jax.enable_x64():
        got = jax.vmap(lambda lengths: jitted(implementation)(arrays | {"kv_lengths": lengths}))(lengths)
    for index, own in enumerate(lengths):
        pa.testing.assert_close([x[index] for x in got], list(reference(arrays | {"kv_lengths": own})))


@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto], ids=str)
def test_a_mesh_splits_the_heads_and_the_batch_and_leaves_the_pool_whole(kind):
    arrays = in_pages(problem(1, [70, 9], keys=80, heads=4), 16)
    mesh = mesh_of(kind, data=2, model=2)
    specs = {"q": P("data", None, "model"), "latents": P(), "kv_lengths": P("data"), "page_table": P("data")}
    split = {name: jax.device_put(array, NamedSharding(mesh, specs[name])) for name, array in arrays.items()}
    with jax.set_mesh(mesh):
        run = jax.jit(lambda arrays: pa.latent_attention(**arrays, **OPTIONS, implementation="triton", interpret=True))
        compiled = run.lower(split).compile()
        out, lse = compiled(split)
    assert not collectives_in(compiled.as_text())
    assert out.sharding.is_equivalent_to(split["q"].sharding, 4)
    pa.testing.assert_close((out, lse), reference(arrays))


def test_only_xla_has_a_gradient():
    arrays = problem(2, [70, 9], keys=80, dtype="float32")
    lengths = arrays.pop("kv_lengths")

    def gradient(implementation):
        run = on(implementation, pa.latent_attention, **OPTIONS, kv_lengths=lengths)
        return jax.jit(jax.grad(lambda arrays: sum(jnp.square(x).sum() for x in run(**arrays))))(arrays)

    pa.testing.assert_close(gradient("xla"), gradient("reference"))
    with pytest.raises(NotImplementedError, match=r"kernel of latent_attention has no gradient; pass implementation="):
        gradient("triton")


@pytest.mark.triton
@pytest.mark.parametrize(
    ("target", "sizes", "chosen"),
    [
        (90, {}, HOPPER),
        (80, {}, "triton"),
        (90, {"dtype": "float32"}, "triton"),
        (90, {"page_size": 4}, "triton"),
        (90, {"dim": 640}, "xla"),
    ],
)
def test_the_default(target, sizes, chosen):
    with targeting(target):
        explanation = pa.explain(pa.latent_attention, **shapes(2, 1, 16, 256, **sizes), value_dim=512, scale=0.1)
    assert explanation.chosen == chosen
    assert chosen != "xla" or "up to 576 columns" in explanation.declined["triton"]


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"q": RAGGED["q"][0]}, ValueError, r"q must have shape \[batch, queries, heads, D\]"),
        ({"latents": RAGGED["latents"][:, :, None]}, ValueError, r"latents must have shape \[pool, page_size, D=48\]"),
        ({"latents": RAGGED["latents"].astype("float16")}, TypeError, "q, latents must have one dtype"),
        ({"value_dim": 49}, ValueError, "value_dim must be from 1 to 48, got 49"),
        ({"scale": None}, TypeError, "scale must be a Python number, got None"),
        ({"causal": 1}, TypeError, "causal must be True or False"),
        ({"kv_lengths": None}, ValueError, "page_table needs kv_lengths"),
        ({"kv_lengths": np.int32([1, 2, 3])}, ValueError, r"kv_lengths must have shape \[\w+=4\]"),
        ({"kv_lengths": np.int32([1, 1, 1, 449])}, ValueError, "kv_lengths must lie from 0 to 448"),
        ({"kv_lengths": np.int32([1, 1, 17, 1])}, ValueError, r"page_table\[2\] must name pages from 0 to 111"),
        ({"cu_seqlens": [0, 1, 9, 8, 37]}, ValueError, "cu_seqlens must start at 0, never fall"),
        ({"cu_seqlens": None}, ValueError, r"page_table must have shape \[batch=1, pages\]"),
        ({"page_table": None}, ValueError, r"latents must have shape \[sequences=4, keys, D=48\]"),
        ({"page_table": None, "kv_lengths": None}, ValueError, r"latents must have shape \[batch=1, queries=40, D=48"),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else "",
)
def test_bad_input_is_named(changes, error, message):
    with pytest.raises(error, match=message):
        pa.latent_attention(**RAGGED | OPTIONS | changes)
