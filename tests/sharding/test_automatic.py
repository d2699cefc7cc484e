"""XLA splits the kernels over an automatic mesh, with no wrapper."""

import functools
import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import pallas_attn as pa
from pallas_attn.core.autodiff import with_named_residuals
from pallas_attn.core.automatic import partitioned, summed
from tests.sharding.problems import collectives_in, mesh_of, problem_of
from tests.support.compiling import absent_devices, needs_mosaic, targeting, with_gradients
from tests.support.running import ON_GPU, Draw, widened

on_cpus = pytest.mark.skipif(ON_GPU, reason="runs on several CPU devices")
INTERPRETED = {"implementation": "triton", "interpret": True}
HEADS, ROWS = P("data", None, "model"), P("data")


def automatic(**sizes):
    return mesh_of(AxisType.Auto, **sizes)


def compiled_on(mesh, specs, function, *arguments):
    """Only `in_shardings` names the mesh."""
    shardings = jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs)
    return jax.jit(function, in_shardings=shardings).lower(*arguments).compile()


def assert_same(got, want):
    pa.testing.assert_close(jax.tree.leaves(got), jax.tree.leaves(want), limit=1e-4)


def toy(q, k, factor=1.0):
    """A stand-in for a kernel, with an output for each head and one for each key head. It records its shapes."""

    def forward(arrays):
        q, k = arrays
        toy.shapes = q.shape, k.shape
        return factor * q * jnp.repeat(k, q.shape[2] // k.shape[2], 2), jnp.cumsum(k, 1)

    def backward(arrays, cotangents):
        def on_shards(operands):
            return jax.vjp(forward, operands[0])[1](operands[1])[0]

        return (partitioned(on_shards, (arrays, cotangents), (axes, summed(axes)), summed(axes)),)

    axes = "batch time heads"
    run = jax.custom_vjp(lambda arrays: partitioned(forward, arrays, axes, axes))
    run.defvjp(lambda arrays: (run(arrays), arrays), backward)
    return run((q, k))


@on_cpus
@pytest.mark.parametrize(
    ("sizes", "key_heads", "q_spec", "k_spec", "local", "collectives"),
    [
        ((2, 2), 6, HEADS, HEADS, (2, 6, 3), set()),
        ((2, 4), 2, HEADS, ROWS, (2, 3, 1), {"all-reduce"}),
        ((2, 4), 1, HEADS, ROWS, (2, 3, 1), {"all-reduce"}),
        ((2, 2), 3, HEADS, ROWS, (2, 6, 3), {"all-reduce"}),  # each device uses one key head twice, and shares one
        ((1, 6), 3, HEADS, P(), (4, 2, 1), {"all-reduce"}),
        ((2, 2), 12, *[P(("model", "data"))] * 2, (1, 12, 12), set()),
        ((2, 2), 6, *[P("data", "model")] * 2, (2, 12, 6), None),  # time
        ((2, 2), 6, ROWS, P(None, None, "data"), (2, 12, 6), None),  # splits that do not go together
    ],
)
def test_any_split_is_right(sizes, key_heads, q_spec, k_spec, local, collectives):
    draw = Draw()
    arrays = draw.normal(4, 2, 12), draw.normal(4, 2, key_heads)
    run = with_gradients(lambda arrays: toy(*arrays))
    compiled = compiled_on(automatic(data=sizes[0], model=sizes[1]), ((q_spec, k_spec),), run, arrays)
    (batch, _, heads), (_, _, local_key_heads) = toy.shapes
    assert (batch, heads, local_key_heads) == local
    assert collectives is None or collectives_in(compiled.as_text()) == collectives
    assert_same(compiled(arrays), jax.jit(run)(arrays))


@on_cpus
@pytest.mark.parametrize("order", list(itertools.permutations(("data", "model", "time"))), ids="-".join)
def test_sums_and_key_heads_inside_shard_map_whatever_the_order_of_the_axes(order):
    draw = Draw()
    arrays = draw.normal(2, 2, 6), draw.normal(2, 2, 3)
    along_time = P(None, "time")

    def run(arrays):
        return toy(*arrays)[0]

    with jax.set_mesh(automatic(**dict.fromkeys(order, 2))):
        local = jax.shard_map(run, in_specs=along_time, out_specs=along_time, axis_names={"time"})
        placed = jax.device_put(arrays, (P("data", "time", "model"), P("data", "time")))
        compiled = jax.jit(with_gradients(local)).lower(placed).compile()
    assert collectives_in(compiled.as_text()) == {"all-reduce"}
    assert_same(compiled(placed), jax.jit(with_gradients(run))(arrays))


@on_cpus
def test_automatic_axes_beside_one_that_splits_time():
    """That axis is explicit here, and so manual within the op. The mesh lists it between the automatic ones."""
    kinds = AxisType.Auto, AxisType.Explicit, AxisType.Auto
    mesh = Mesh(np.array(jax.devices()).reshape(2, 2, 2), ("model", "time", "data"), axis_types=kinds)
    draw = Draw()
    inputs = {name: draw.normal(2, 32, heads, 16) for name, heads in {"q": 2, "k": 1, "v": 1}.items()}

    def attend(inputs, **options):
        return pa.flash_attention(**inputs, causal=True, **options)

    run = functools.partial(attend, **INTERPRETED)
    with jax.set_mesh(mesh):
        placed = jax.device_put(inputs, {"q": P("data", "time", "model")} | dict.fromkeys("kv", P("data", "time")))
        compiled = jax.jit(with_gradients(run)).lower(placed).compile()
    assert collectives_in(compiled.as_text()) == {"collective-permute", "all-reduce"}
    want = jax.jit(with_gradients(functools.partial(attend, implementation="reference")))(inputs)
    assert_same(compiled(placed), want)


@on_cpus
def test_a_pipeline_of_checkpointed_layers_that_accumulates_gradients():
    def loss(options, sinks, tokens):
        @functools.partial(jax.checkpoint, policy=pa.checkpoint_policy)
        def layer(x, sinks):
            return pa.flash_attention(x, x, x, causal=True, sinks=sinks, **options), None

        stages = jax.vmap(lambda x: jax.lax.scan(layer, x, sinks)[0], spmd_axis_name="stage")
        return jnp.square(stages(tokens)).sum()

    def accumulated(options, sinks, microbatches):
        def add(total, tokens):
            return total + jax.grad(loss, 1)(options, sinks, tokens), None

        return jax.lax.scan(add, jnp.zeros_like(sinks), microbatches)[0]

    draw = Draw()
    arguments = draw.normal(2, 2), draw.normal(2, 2, 2, 16, 2, 16)  # [microbatch, stage, batch, time, heads, dim]
    specs = P(None, "model"), P(None, "stage", "data", None, "model")
    mesh = automatic(stage=2, data=2, model=2)
    compiled = compiled_on(mesh, specs, functools.partial(accumulated, INTERPRETED), *arguments)
    assert collectives_in(compiled.as_text()) == {"all-reduce"}
    assert set(re.findall(r"= (\S+?)\{\S* all-reduce", compiled.as_text())) <= {"f32[1]", "f32[1,1]", "f32[2,1]"}
    want = jax.jit(functools.partial(accumulated, {"implementation": "reference"}))(*arguments)
    assert_same(compiled(*arguments), want)


@on_cpus
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_mamba_2s_single_group_stays_whole(kind):
    draw = Draw()
    inputs = {"q": draw.normal(2, 8, 1, 16), "k": draw.normal(2, 8, 1, 16), "v": draw.normal(2, 8, 4, 16)}

    def run(**options):
        return jax.jit(with_gradients(lambda inputs: pa.linear_attention(**inputs, return_state=True, **options)))

    options = INTERPRETED if kind is AxisType.Auto else {"implementation": "reference"}
    with jax.set_mesh(mesh_of(kind, data=2, model=2)):
        placed = jax.device_put(inputs, {"q": ROWS, "k": ROWS, "v": HEADS})
        compiled = run(**options).lower(placed).compile()
    assert collectives_in(compiled.as_text()) == {"all-reduce"}
    assert_same(compiled(placed), run(implementation="reference")(inputs))


@on_cpus
def test_another_librarys_kernels_are_split_as_ours_are():
    """A stand-in for cuDNN, with its kinds of residuals."""

    def forward(q, k):
        out = jnp.sin(q) * jnp.repeat(k, q.shape[2] // k.shape[2], 2)
        return out, (q, k, out, jnp.exp(q[..., 0].mT), jnp.zeros(0))

    def backward(saved, d_out):
        q, k, out, statistics, _ = saved
        return d_out * out * statistics.mT[..., None], (d_out * q).reshape(*k.shape[:3], -1, 4).sum(3)

    foreign = jax.custom_vjp(lambda q, k: forward(q, k)[0])
    foreign.defvjp(forward, backward)
    draw = Draw()
    arrays = draw.normal(2, 3, 4, 4), draw.normal(2, 3, 2, 4)
    run = with_gradients(lambda arrays: with_named_residuals("op", foreign, *arrays))
    compiled = compiled_on(automatic(data=2, model=4), ((HEADS, ROWS),), run, arrays)
    assert collectives_in(compiled.as_text()) == {"all-reduce"}
    assert_same(compiled(arrays), with_gradients(lambda arrays: foreign(*arrays))(arrays))


@on_cpus
def test_programs_that_differ_in_an_option_never_share_a_cached_executable():
    """JAX may leave the partitioner's address out of the persistent cache's key, and addresses repeat by chance."""

    def lowered(factor):
        x = jax.device_put(np.ones((2, 2, 2), np.float32), NamedSharding(automatic(data=2), ROWS))
        text = jax.jit(lambda x: toy(x, x, factor)).lower(x).as_text()
        assert "CustomSPMDPartitioning" in text
        return re.sub(r'backend_config = "\d+"', "", text)

    assert lowered(2.0) == lowered(2.0) != lowered(3.0)


@on_cpus
def test_a_program_for_one_device_holds_no_partitioner_and_any_can_be_exported():
    x = np.ones((2, 2, 2), np.float32)
    run = jax.jit(with_gradients(lambda x: toy(x, x)))
    assert "partitioned" in str(run.trace(x).jaxpr)
    assert "CustomSPMDPartitioning" not in run.lower(x).as_text()
    for array in x, jax.device_put(x, NamedSharding(automatic(data=2), ROWS)):
        assert_same(jax.export.export(run)(array).call(array), run(array))


@on_cpus
def test_shards_are_traced_without_x64_as_the_whole_arrays_are():
    widths = []

    def double(x):
        widths.append(jnp.arange(1).dtype.name)
        return 2 * x

    def run(x):
        with jax.enable_x64(False):
            return partitioned(double, x, "batch", "batch")

    with jax.enable_x64(True):
        compiled_on(automatic(data=2), (ROWS,), run, np.ones(4, np.float32))
    assert len(widths) > 1 and set(widths) == {"int32"}


@on_cpus
@pytest.mark.parametrize("devices", [1, 2])
def test_constant_ids_are_hidden_from_folding_on_several_devices(devices):
    """XLA would fold their running maxima in quadratic time."""
    run = jax.jit(lambda x: pa.causal_conv1d(x, x[0, :2], segment_ids=np.ones((2, 8), np.int32)))
    x = jax.device_put(np.ones((2, 8, 4), np.float32), NamedSharding(automatic(data=devices), ROWS))
    assert ("optimization_barrier" in run.lower(x).as_text()) == (devices > 1)


def gpu_problem(name, mesh):
    """The op, and the shapes of its arrays at 4 rows of 2048 tokens, with 2 key heads and 4 heads."""

    def array(heads, *dim, dtype="bfloat16"):
        spec = ROWS if heads % mesh.shape["model"] else HEADS
        return jax.ShapeDtypeStruct((4, 2048, heads, *dim), dtype, sharding=NamedSharding(mesh, spec))

    if name == "softmax":
        inputs = {"q": array(4, 64)} | dict.fromkeys("kv", array(2, 64))
        return functools.partial(pa.flash_attention, causal=True), inputs
    inputs = dict.fromkeys("qk", array(2, 64)) | {"v": array(4, 64), "g": array(4, dtype="float32")}
    if name == "linear":
        return pa.linear_attention, inputs
    gates = {"g": array(4, 64, dtype="float32")} if name == "kda" else {}
    return pa.gated_delta_rule, inputs | {"beta": inputs["g"]} | gates


@pytest.mark.compiles
@pytest.mark.eight_gpus
@pytest.mark.parametrize(
    ("name", "gpu", "implementation", "devices", "named_by"),
    [
        pytest.param("delta", 90, "mosaic", 2, "in_shardings", marks=needs_mosaic),
        pytest.param("linear", 90, "mosaic", 2, "arguments", marks=needs_mosaic),
        pytest.param("softmax", 90, "mosaic", 4, "arguments", marks=needs_mosaic),
        ("delta", 80, "triton", 4, "arguments"),
        ("softmax", 80, "triton", 2, "in_shardings"),
    ],
)
def test_each_of_eight_gpus_runs_its_own_shard(name, gpu, implementation, devices, named_by):
    mesh = mesh_of(AxisType.Auto, absent_devices(gpu, 8), data=8 // devices, model=devices)
    op, inputs = gpu_problem(name, mesh)
    run = with_gradients(lambda inputs: op(**inputs, implementation=implementation))
    if named_by == "arguments":
        lowered = jax.jit(run).lower(inputs)
    else:
        shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), inputs)
        with targeting(gpu):
            lowered = jax.jit(run, in_shardings=(jax.tree.map(lambda x: x.sharding, inputs),)).lower(shapes)
    text = lowered.compile({"xla_gpu_autotune_level": 0}).as_text()
    assert collectives_in(text) == (set() if devices == 2 else {"all-reduce"})  # of the whole key heads' gradients
    kernels = re.findall(rf"= \(?\w+\[([\d,]+)\].* custom-call\(.*custom_call_target=\"[^\"]*{implementation}", text)
    rows, heads = devices // 2, 4 // devices
    assert len(kernels) >= 3 and {int(shape.split(",")[0]) for shape in kernels} == {rows}
    tokens = {shape for shape in kernels if shape.startswith(f"{rows},2048,") and shape.count(",") == 3}
    assert tokens | {f"{rows},2048,1,64"} == {f"{rows},2048,{heads},64", f"{rows},2048,1,64"}  # one key head


@pytest.mark.compiles
@pytest.mark.eight_gpus
@needs_mosaic
@pytest.mark.parametrize(
    ("op", "dtype", "heads", "key_heads"), [("mamba", "bfloat16", 4, 1), ("delta", "float16", 12, 3)]
)
def test_a_shard_may_hold_a_small_part_of_a_group(op, dtype, heads, key_heads):
    mesh = mesh_of(AxisType.Auto, absent_devices(90, 4), data=1, model=4)

    def call(inputs):
        k, v, g = inputs
        return pa.linear_attention(k, k, v, g=g) if op == "mamba" else pa.gated_delta_rule(k, k, v, beta=g, g=g)

    arrays = ((key_heads, 64), dtype, ROWS), ((heads, 64), dtype, HEADS), ((heads,), "float32", HEADS)
    inputs = [jax.ShapeDtypeStruct((1, 200, *x), kind, sharding=NamedSharding(mesh, spec)) for x, kind, spec in arrays]
    text = jax.jit(with_gradients(call)).lower(inputs).compile({"xla_gpu_autotune_level": 0}).as_text()
    assert "mosaic_gpu" in text
    assert not re.search(r"200.* all-gather(-start)?\(", text)


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "implementation"), [("delta", "triton"), ("softmax", "cudnn")])
def test_runs_on_an_automatic_mesh_of_one_gpu(name, implementation):
    inputs = {key: x for key, x in problem_of(name, "bfloat16", 64).inputs.items() if x.ndim > 1 and "state" not in key}
    op = functools.partial(pa.gated_delta_rule, qk_l2norm=True) if name == "delta" else pa.flash_attention

    def run(implementation):
        return jax.jit(with_gradients(lambda inputs: op(**inputs, implementation=implementation)))

    want = run(implementation)(inputs)
    with jax.set_mesh(mesh_of(AxisType.Auto, jax.devices(), data=1, model=1)):
        placed = jax.device_put(inputs, HEADS)
        traced = run(implementation).trace(placed)
        assert "partitioned" in str(traced.jaxpr)
        got = traced.lower().compile()(placed)
    pa.testing.assert_close(*(jax.tree.leaves(widened(jax.device_get(x))) for x in (got, want)), limit=1e-2)
