"""The kinds of RoPE that look past a token's own position, and Gemma 4's options, on meshes and on the kernels."""

import jax
import numpy as np
import pytest
from jax.sharding import PartitionSpec

import pallas_attn as pa
from tests.flax.layers import cache_for, layer_of, shaken, tokens
from tests.flax.test_decoding import ON_TRITON, exact_projections, kernels_of, step  # noqa: F401  (a fixture)
from tests.sharding.problems import mesh_of
from tests.support.running import ON_GPU, ids_from

pytestmark = pytest.mark.flax
LONGROPE = {
    "rope_type": "longrope",
    "short_factor": [1.0, 1.5, 2.0, 2.5],
    "long_factor": [1.2, 4.0, 9.0, 20.0],
    "original_max_position_embeddings": 5,
    "factor": 4.0,
}
GEMMA4 = {
    "share_kv": True,
    "normalize_v": True,
    "use_bias": "qkv",
    "rope_scaling": {"rope_type": "proportional", "partial_rotary_factor": 0.5},
}


@jax.jit
def call(layer, x, ids, positions):
    return layer(x, ids, positions=positions)


def test_a_rejected_token_past_the_original_length_changes_nothing():
    layer, x = layer_of("softmax", rope_scaling=LONGROPE), tokens(1, 8)

    @jax.jit
    def run(layer, x):
        drafted, draft = layer.draft(x[:, 2:], layer(x[:, :2], cache=cache_for(layer, 1))[1])
        return drafted, layer(x[:, 3:4], cache=layer.accept(draft, np.int32([1])))[0], layer(x[:, :5])

    drafted, after, want = run(layer, x)
    pa.testing.assert_close((drafted[:, :3], after), (want[:, 2:], want[:, 3:4]))
    assert np.isnan(drafted[:, 3:]).all()


@pytest.mark.skipif(ON_GPU, reason="runs on several CPU devices")
@pytest.mark.parametrize("options", [{"rope_scaling": LONGROPE}, GEMMA4 | {"rope_sections": (2, 1, 1)}])
def test_a_mesh_that_splits_rows_heads_and_time(options):
    """Long and short documents both cross from one device to the next."""
    layer, x = shaken(layer_of("softmax", **options)), tokens(2, 16)
    ids = ids_from([(1, 3), (2, 7), (1, 6)], [(1, 6), (2, 5), (0, 5)])
    positions = np.random.default_rng(0).integers(99, size=(3, 2, 16), dtype=np.int32) if layer.rope_sections else None
    want = call(layer, x, ids, positions)
    with jax.set_mesh(mesh_of(data=2, model=2, time=2)):
        of_positions = None if positions is None else PartitionSpec(None, "data", "time")
        specs = layer.partition_specs("model"), *[PartitionSpec("data", "time")] * 2, of_positions
        got = call(*jax.device_put((layer, x, ids, positions), specs))
    pa.testing.assert_close(got, want)


@pytest.mark.triton
@pytest.mark.parametrize(("options", "kernels"), [(GEMMA4, {"append"}), ({"rope_scaling": LONGROPE}, set())])
def test_the_append_kernel_runs_only_where_it_computes_the_same(options, kernels):
    fast, plain = (shaken(layer_of("softmax", **options, **choice)) for choice in (ON_TRITON, {}))
    x = tokens(2, 8)
    _, cache = step(plain, x[:, :7], cache_for(plain, 2))
    assert kernels_of(step, fast, x[:, 7:], cache) == kernels
    pa.testing.assert_close(step(fast, x[:, 7:], cache)[0], call(plain, x, None, None)[:, 7:])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"use_bias": "qk"}, "use_bias must be True, False or 'qkv'"),
        ({"rope_sections": (2, 2)}, "rope_sections must count the pairs"),
        ({"rope_sections": (2, 1, 1), "rope_base": None}, "rope_sections needs RoPE"),
        ({"rope_scaling": LONGROPE | {"long_factor": [1.0]}}, "long_factor must have 4 numbers"),
        ({"rope_scaling": LONGROPE | {"long_factor": 2.0}}, "long_factor must be a list"),
        ({"rope_scaling": LONGROPE | {"short_factor": [1, 1, 1, 0]}}, "short_factor must be positive"),
        ({"rope_scaling": {"rope_type": "proportional", "partial_rotary_factor": 2}}, "must be at most 1"),
    ],
)
def test_a_bad_option_is_named(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        layer_of("softmax", **options)
