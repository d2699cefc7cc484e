"""The layers over the batch, the heads and time."""

import math

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import pallas_attn as pa
from tests.flax.layers import (
    FEATURES,
    Attention,
    GatedDeltaNet,
    LinearAttention,
    Mamba2,
    cache_for,
    each_layer,
    layer_of,
    nnx,
    shaken,
    tokens,
    with_lora,
)
from tests.sharding.problems import IDS, collectives_in, mesh_of
from tests.support.compiling import absent_devices, targeting
from tests.support.running import ON_GPU, widened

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


@pytest.mark.parametrize("kind", ["kimi", "mamba", "linear", "softmax", "latent"])  # The example splits a delta net.
def test_data_tensor_and_context_parallelism_at_once(kind):
    time = ("time", "data") if kind == "softmax" else "time"
    layer, x, split = layer_of(kind), tokens(2, 64), PartitionSpec(None if "data" in time else "data", time)
    local = jax.shard_map(
        lambda layer, x, ids: layer(x, ids, sequence_axis=time),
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


def test_an_explicit_mesh_that_splits_time_and_the_parameters_over_one_axis():
    layer, x = layer_of("linear"), tokens(2, 64)
    want = training(plain)(layer, x, IDS)
    with jax.set_mesh(mesh_of(data=2, time=2)):
        placed = jax.device_put((layer, x), (layer.partition_specs("time"), PartitionSpec("data", "time")))
        assert_same(training(plain)(*placed, IDS), want)


def on_automatic_mesh(mesh, layer, _, cache):
    """The shardings of a decoding step's arguments. A cache's specs name fields that it may not have."""
    of_cache = jax.tree.map(
        lambda array, spec: None if array is None else spec,
        cache,
        layer.cache_specs("data", "model", mesh=mesh),
        is_leaf=lambda array: array is None,
    )
    specs = layer.partition_specs("model", mesh=mesh), PartitionSpec("data"), of_cache
    return jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs)


def step(layer, x, cache):
    return layer(x, cache=cache)


@pytest.mark.parametrize(("kind", "devices"), [("delta", 2), ("softmax", 4)])
def test_the_decoding_kernels_on_an_automatic_mesh(kind, devices):
    layer = shaken(layer_of(kind, dtype="bfloat16", implementation="triton", interpret=True))
    arguments = layer, tokens(2, 1), cache_for(layer, 2, 16)
    shardings = on_automatic_mesh(mesh_of(AxisType.Auto, data=2, model=devices), *arguments)
    compiled = jax.jit(step, in_shardings=shardings).lower(*arguments).compile()
    assert collectives_in(compiled.as_text()) == {"all-reduce"}  # the output projection's sum over heads
    want = jax.jit(step)(shaken(layer_of(kind, dtype="bfloat16")), *arguments[1:])
    pa.testing.assert_close(*(jax.tree.leaves(widened(x)) for x in (compiled(*arguments), want)), limit=2e-2)


@pytest.mark.compiles
@pytest.mark.eight_gpus
@pytest.mark.triton
@pytest.mark.parametrize(
    ("kind", "kernel"),
    [("delta", "layer_convolutions"), ("linear", "layer_clear"), ("softmax", "layer_append"), ("elaborate", "softmax")],
)
def test_decoding_on_eight_gpus_stays_in_place(kind, kernel):
    layer = layer_of(kind, dtype="bfloat16", implementation="triton")
    arguments = layer, tokens(4, 1), cache_for(layer, 4, 4096)
    shardings = on_automatic_mesh(mesh_of(AxisType.Auto, absent_devices(90, 8), data=4, model=2), *arguments)
    arguments = jax.tree.map(lambda x, s: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=s), arguments, shardings)
    compiled = jax.jit(step, donate_argnums=2).lower(*arguments).compile({"xla_gpu_autotune_level": 0})
    text, memory = compiled.as_text(), compiled.memory_analysis()
    assert collectives_in(text) == {"all-reduce"}
    assert "layer_projections" in text and kernel in text
    shards = [(x.sharding.shard_shape(x.shape), x.dtype) for x in jax.tree.leaves(arguments[2])]
    assert memory.alias_size_in_bytes == sum(math.prod(shape) * dtype.itemsize for shape, dtype in shards)
    assert memory.temp_size_in_bytes < 2**15  # a device's keys alone would be twice that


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


@pytest.mark.parametrize("kind", ["delta", "mamba", "linear", "elaborate"])
def test_more_devices_than_key_heads(kind):
    layer, x, rows = shaken(layer_of(kind)), tokens(2, 64), PartitionSpec("data")
    mesh = mesh_of(AxisType.Auto, data=2, model=4)
    specs = layer.partition_specs("model", mesh=mesh)
    assert specs.key.kernel.get_value() == PartitionSpec(None, None, None)
    assert specs.out.kernel.get_value() == PartitionSpec("model", None, None)
    local = jax.shard_map(plain, mesh=mesh, in_specs=(specs, rows, rows), out_specs=rows)
    assert_same(training(local)(layer, x, IDS), training(plain)(layer, x, IDS))


@pytest.mark.parametrize(
    ("cls", "devices"), [(GatedDeltaNet, 2), (Mamba2, 2), (LinearAttention, 2), (Attention, 2), (Attention, 6)]
)
def test_a_cache_whose_key_heads_the_devices_do_not_divide(cls, devices):
    """With 6 heads on 3 key heads, two devices each use one key head twice and share another."""

    @jax.jit
    def run(layer, x, cache):
        first, cache = layer(x[:, :9], cache=cache)
        return first, layer(x[:, 9:], cache=cache)

    layer, x = shaken(cls(6, FEATURES, 48, None, 3, rngs=nnx.Rngs(0))), tokens(2, 10)
    want = run(layer, x, cache_for(layer, 2))
    with jax.set_mesh(mesh_of(model=devices)):
        specs = layer.partition_specs("model"), layer.cache_specs(None, "model")
        placed, cache = jax.device_put((layer, cache_for(layer, 2)), specs)
        got = run(placed, x, cache)
    assert jax.tree.map(jax.typeof, got[1][1]) == jax.tree.map(jax.typeof, cache)
    assert_same(widened(got), widened(want))


def test_key_heads_are_never_taken_in_an_unknown_order():
    layer, whole, mesh = layer_of("softmax"), PartitionSpec(), mesh_of(AxisType.Auto, b=2, a=2)
    specs = layer.partition_specs(("b", "a"), mesh=mesh)
    with pytest.raises(ValueError, match="in an order that is not known"):
        local = jax.shard_map(plain, mesh=mesh, in_specs=(specs, whole, whole), out_specs=whole)
        jax.eval_shape(local, layer, tokens(2, 64), IDS)
    want = jax.jit(plain)(layer, tokens(2, 64), IDS)
    with jax.set_mesh(mesh_of(b=2, a=2)):
        assert_same(jax.jit(plain)(jax.device_put(layer, specs), tokens(2, 64), IDS), want)


@pytest.mark.triton
@pytest.mark.parametrize("devices", [2, 4])
@pytest.mark.parametrize("kind", ["delta", "normalised", "softmax"])
def test_the_decoding_kernels_lower_for_split_heads(kind, devices):
    layer = layer_of(kind, dtype="bfloat16")
    arrays = layer, tokens(2, 1), cache_for(layer, 2)
    with targeting(90):
        gpu = jax.sharding.get_abstract_mesh().abstract_device
    mesh = jax.sharding.AbstractMesh((2, devices), ("data", "model"), (AxisType.Explicit,) * 2, abstract_device=gpu)

    def placed(array, spec):
        return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=NamedSharding(mesh, spec))

    with jax.sharding.use_abstract_mesh(mesh):
        specs = layer.partition_specs("model"), PartitionSpec("data"), layer.cache_specs("data", "model")
        traced = jax.jit(lambda layer, x, cache: layer(x, cache=cache)).trace(*jax.tree.map(placed, arrays, specs))
        assert "layer_projections" in traced.lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto])
def test_an_initialiser_with_partitioning(kind):
    init = nnx.with_partitioning(jax.nn.initializers.lecun_normal(), ("data", "model"))
    x = tokens(2, 64)
    want = training(plain)(layer_of("softmax"), x, IDS)
    with jax.set_mesh(mesh_of(kind, data=2, model=4)):
        layer = layer_of("softmax", kernel_init=init)
        specs = nnx.get_partition_spec(nnx.state(layer))
        assert specs.query.kernel.get_value() == PartitionSpec("data", "model", None)
        assert specs.key.kernel.get_value() == PartitionSpec("data", None, None)  # it has only two heads
        assert layer.out.kernel[...].sharding.shard_shape(layer.out.kernel.shape) == (1, 8, FEATURES // 2)
        assert_same(training(plain)(layer, jax.device_put(x, PartitionSpec("data")), IDS), want)
        decay = layer_of("delta", kernel_init=init).decay.kernel[...]
        assert decay.sharding.spec == PartitionSpec("data", "model")


def test_lora_with_split_heads():
    layer, x = shaken(with_lora(layer_of("softmax"))), tokens(2, 64)
    want = training(plain)(layer, x, IDS)
    with jax.set_mesh(mesh_of(model=4)):
        assert_same(training(plain)(jax.device_put(layer, layer.partition_specs("model")), x, IDS), want)


@pytest.mark.parametrize("kind", ["delta", "linear", "elaborate"])
def test_reduced_parameters_have_unreduced_gradients(kind):
    """Gradient accumulation asks for that, to sum over the batch's devices only once."""
    layer, x = layer_of(kind), tokens(2, 64)
    (want, _), _ = training(plain)(layer, x, IDS)
    with jax.set_mesh(mesh_of(data=2, model=2)):
        specs = layer.partition_specs("model")
        reduced = jax.tree.map(lambda spec: PartitionSpec(*spec, reduced={"data"}), specs)
        (got, _), _ = training(plain)(jax.device_put(layer, reduced), jax.device_put(x, PartitionSpec("data")), IDS)
        assert all(jax.typeof(gradient).sharding.spec.unreduced == {"data"} for gradient in jax.tree.leaves(got))
        assert_same(jax.jit(lambda tree: jax.sharding.reshard(tree, specs))(got), want)


@pytest.mark.parametrize("kind", ["delta", "linear", "elaborate"])
def test_reduced_parameters_inside_shard_map(kind):
    layer, x, rows = layer_of(kind), tokens(2, 64), PartitionSpec("data")
    (want, _), _ = training(plain)(layer, x, IDS)
    with jax.set_mesh(mesh_of(data=2, model=2)):
        specs = layer.partition_specs("model")
        reduced = jax.tree.map(lambda spec: PartitionSpec(*spec, reduced={"data"}), specs)
        local = jax.shard_map(plain, in_specs=(reduced, rows, rows), out_specs=rows)
        (got, _), _ = training(local)(*jax.device_put((layer, x, IDS), (reduced, rows, rows)))
        assert_same(jax.jit(lambda tree: jax.sharding.reshard(tree, specs))(got), want)
