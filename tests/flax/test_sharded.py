"""The layers over the batch, the heads and time."""

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AxisType, PartitionSpec

import pallas_attn as pa
from tests.flax.layers import cache_for, each_layer, layer_of, nnx, tokens
from tests.sharding.problems import IDS, collectives_in, mesh_of
from tests.support.running import ON_GPU

pytestmark = [pytest.mark.flax, pytest.mark.skipif(ON_GPU, reason="runs on several CPU devices")]


def training(call):
    def loss(layer, x, ids):
        y = call(layer, x, ids)
        return jnp.square(y).sum(), y

    return jax.jit(jax.grad(loss, argnums=(0, 1), has_aux=True))


def plain(layer, x, ids):
    return layer(x, ids)


def assert_same(got, want):
    pa.testing.assert_close(jax.tree.leaves(got), jax.tree.leaves(want), limit=1e-4)


@each_layer
def test_data_tensor_and_context_parallelism_at_once(kind):
    layer, x, split = layer_of(kind), tokens(2, 64), PartitionSpec("data", "time")
    local = jax.shard_map(
        lambda layer, x, ids: layer(x, ids, sequence_axis="time"),
        mesh=mesh_of(AxisType.Auto, data=2, model=2, time=2),
        in_specs=(layer.partition_specs("model"), split, split),
        out_specs=split,
    )
    assert_same(training(local)(layer, x, IDS), training(plain)(layer, x, IDS))


@each_layer
def test_an_explicit_mesh_with_a_cache(kind):
    layer, x, run = layer_of(kind), tokens(2, 64), jax.jit(lambda layer, x, ids, cache: layer(x, ids, cache=cache))
    want = run(layer, x, IDS, cache := cache_for(layer, 2, 64))
    with jax.set_mesh(mesh_of(data=2, model=2)):
        arguments = (
            jax.device_put(layer, layer.partition_specs("model")),
            jax.device_put(x, PartitionSpec("data")),
            IDS,
            cache,
        )
        compiled = run.lower(*arguments).compile()
    assert collectives_in(compiled.as_text()) == {"all-reduce"}  # the output projection's sum over heads
    got = compiled(*arguments)
    assert_same(*(jax.tree.map(lambda array: array.astype("float32"), results) for results in (got, want)))


def test_an_automatic_mesh_needs_one_line():
    layer, x, rows = layer_of("linear"), tokens(2, 64), PartitionSpec("data")
    want = training(plain)(layer, x, IDS)
    with jax.set_mesh(mesh_of(AxisType.Auto, data=2, model=2)):
        call = jax.sharding.explicit_axes(plain, in_sharding=(layer.partition_specs("model"), rows, rows))
        assert_same(training(call)(layer, x, IDS), want)


def test_split_heads_are_never_left_unsummed():
    layer, whole = layer_of("linear"), PartitionSpec()
    specs = {"in_specs": (layer.partition_specs("model"), whole, whole), "out_specs": whole}
    with pytest.raises(ValueError, match=r"holds 2 of 4 heads.*leave shard_map's check_vma on"):
        jax.eval_shape(
            jax.shard_map(plain, mesh=mesh_of(AxisType.Auto, model=2), **specs, check_vma=False),
            layer,
            tokens(2, 64),
            IDS,
        )


def test_a_placed_cache_can_be_scanned_over_on_the_interpreted_kernels():
    layer = layer_of("delta", implementation="triton", interpret=True)
    with jax.set_mesh(mesh_of(data=2, model=2)):
        specs = layer.partition_specs("model"), layer.cache_specs("data", "model"), PartitionSpec(None, "data")
        layer, cache, xs = jax.device_put((layer, layer.init_cache(2), tokens(2, 3).swapaxes(0, 1)[:, :, None]), specs)
        _, ys = jax.lax.scan(lambda cache, x: layer(x, cache=cache)[::-1], cache, xs)
    assert_same(jax.device_get(ys)[:, :, 0].swapaxes(0, 1), jax.jit(plain)(layer_of("delta"), tokens(2, 3), None))


def test_specs_leave_a_stack_and_a_foreign_module_whole():
    stack = jax.eval_shape(jax.vmap(lambda key: layer_of("linear", key)), jax.random.split(jax.random.key(0), 3))
    assert stack.partition_specs("model").out.kernel.get_value() == PartitionSpec(None, "model", None, None)
    layer = layer_of("linear", feature_map=nnx.Linear(8, 8, rngs=nnx.Rngs(0)))
    assert layer.partition_specs("model").feature_map.kernel.get_value() == PartitionSpec(None, None)
