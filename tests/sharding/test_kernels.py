"""Sharded programs with the real kernels, under the default `check_vma`, which no interpreter can run."""

import functools
import re

import jax
import pytest
from jax.sharding import NamedSharding

import pallas_attn as pa
from pallas_attn.softmax.ring_schedule import Schedule
from pallas_attn.testing.properties import assert_results_close
from tests.sharding.problems import IDS, collectives_in, mesh_of, problem_of, specs
from tests.softmax.problems import problem as softmax_problem
from tests.support.compiling import (
    absent_devices,
    kernels_in,
    needs_jax_triton,
    needs_mosaic,
    targeting,
    with_gradients,
)
from tests.support.running import differentiate, widened

SPLITS = {"b": "data", "h": "model", "t": "time"}
RAGGED = {"cu_seqlens": [0, 5, 60], "return_state": True}
CASES = [
    *((name, "triton") for name in ("delta", "linear", "softmax", "conv")),
    *(pytest.param(name, "jax_triton", marks=needs_jax_triton) for name in ("delta", "linear", "softmax", "conv")),
    *(pytest.param(name, "mosaic", marks=needs_mosaic) for name in ("delta", "linear", "softmax")),
]


def placed(mesh, partition_specs, tree):
    def shapes(spec, arrays):
        return jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=NamedSharding(mesh, spec)), arrays
        )

    return jax.tree.map(shapes, partition_specs, tree)


def split_every_way(name, implementation, mesh):
    op, inputs, axes, result_axes = problem_of(name, "bfloat16", 64)
    in_specs = specs({key: axes[key] for key in inputs}, **SPLITS), specs("bt", **SPLITS)

    @jax.shard_map(mesh=mesh, in_specs=in_specs, out_specs=specs(result_axes, **SPLITS))
    def call(inputs, ids):
        return op(**inputs, segment_ids=ids, implementation=implementation, sequence_axis="time")

    return call, inputs, in_specs


@pytest.mark.compiles
@pytest.mark.parametrize(("name", "implementation"), CASES)
@pytest.mark.eight_gpus
def test_compiles_for_eight_hopper_gpus(name, implementation):
    mesh = mesh_of(devices=absent_devices(90, 8), data=2, model=2, time=2)
    call, inputs, in_specs = split_every_way(name, implementation, mesh)
    lowered = jax.jit(with_gradients(call)).lower(*placed(mesh, in_specs, (inputs, IDS)))
    assert kernels_in(lowered)[implementation.removeprefix("jax_")]
    compiled = lowered.compile({"xla_gpu_autotune_level": 0})
    assert collectives_in(compiled.as_text(), gathers_ids=True) == {"collective-permute", "all-reduce"}


@pytest.mark.compiles
@pytest.mark.eight_gpus
@pytest.mark.parametrize("implementation", ["triton", pytest.param("mosaic", marks=needs_mosaic)])
def test_explicit_heads_inside_a_shard_map_over_the_batch_compile(implementation):
    mesh = mesh_of(devices=absent_devices(90, 4), data=2, model=2)
    op, inputs, axes, result_axes = problem_of("delta", "bfloat16", 64)
    axes = {key: axes[key] for key in inputs}
    by_rows = {"in_specs": (specs(axes, b="data"),), "out_specs": specs(result_axes, b="data"), "axis_names": {"data"}}
    call = jax.shard_map(lambda inputs: op(**inputs, implementation=implementation), mesh=mesh, **by_rows)
    lowered = jax.jit(with_gradients(call)).lower(placed(mesh, specs(axes, b="data", h="model"), inputs))
    assert kernels_in(lowered)[implementation]
    assert not collectives_in(lowered.compile({"xla_gpu_autotune_level": 0}).as_text())


@pytest.mark.compiles
@pytest.mark.eight_gpus
@needs_mosaic
def test_the_delta_rule_splits_time_beside_an_axis_that_splits_nothing():
    mesh = mesh_of(devices=absent_devices(90, 4), spare=2, time=2)
    op, inputs, axes, _ = problem_of("delta", "bfloat16", 64)
    inputs = placed(mesh, specs({key: axes[key] for key in inputs}, t="time"), inputs)
    lowered = jax.jit(with_gradients(lambda inputs: op(**inputs))).lower(inputs)
    assert kernels_in(lowered)["mosaic"]


@pytest.mark.compiles
@needs_mosaic
@pytest.mark.parametrize(
    ("time", "dims", "options"), [(99, (128, 128), {}), (64, (96, 192), {}), (64, (128, 128), RAGGED)]
)
def test_tiles_that_single_warps_copy_lower_on_an_explicit_mesh(time, dims, options):
    with targeting(90):
        device = jax.sharding.get_abstract_mesh().abstract_device
    mesh = jax.sharding.AbstractMesh((2,), ("model",), (jax.sharding.AxisType.Explicit,), abstract_device=device)
    k, v = (jax.ShapeDtypeStruct((1, time, 2, dim), "bfloat16") for dim in dims)
    arrays = placed(mesh, specs("..h", h="model"), (k, v, jax.ShapeDtypeStruct((1, time, 2), "float32")))
    run = jax.jit(lambda k, v, g: pa.gated_delta_rule(k, k, v, beta=g, g=g, **options))
    with jax.sharding.use_abstract_mesh(mesh):
        assert kernels_in(run.trace(*arrays).lower(lowering_platforms=("cuda",)))["mosaic"]


def causal_over_time(mesh, time, implementation, length):
    inputs = softmax_problem(length, key_heads=2, heads=4, key_dim=64, value_dim=64, dtype="bfloat16")
    along = specs("bt", t=time)

    @jax.shard_map(mesh=mesh, in_specs=along, out_specs=along)
    def call(inputs):
        return pa.flash_attention(**inputs, causal=True, implementation=implementation, sequence_axis=time)

    return call, inputs, along


@pytest.mark.compiles
@pytest.mark.eight_gpus
@pytest.mark.parametrize(
    ("gpu", "implementation", "length"), [(80, "triton", 511), pytest.param(90, "mosaic", 512, marks=needs_mosaic)]
)
def test_the_balanced_ring_compiles_for_eight_gpus(gpu, implementation, length):
    mesh = mesh_of(devices=absent_devices(gpu, 8), minor=4, major=2)
    call, inputs, along = causal_over_time(mesh, ("major", "minor"), implementation, 8 * length)
    lowered = jax.jit(with_gradients(call)).lower(placed(mesh, along, inputs))
    assert kernels_in(lowered)[implementation]
    text = lowered.compile({"xla_gpu_autotune_level": 0}).as_text()
    assert collectives_in(text) == {"collective-permute"}
    launches = re.findall(r" = (.*?) custom-call\(.*custom_call_target=\"[^\"]*(?:triton|mosaic)", text)
    assert launches
    assert all(re.search(r"\[\d+,256,", results) for results in launches)  # each works on half a device's tokens


@pytest.mark.gpu
@pytest.mark.parametrize("implementation", ["triton", pytest.param("mosaic", marks=needs_mosaic)])
def test_the_zigzag_order_on_a_mesh_of_one_gpu(monkeypatch, implementation):
    """One device has nothing to balance, so the order is forced."""
    forced = []

    def zigzag(band, *sizes):
        forced.append(Schedule(*sizes, range(1), is_zigzag=True))
        return forced[-1]

    monkeypatch.setattr(Schedule, "of", zigzag)
    call, inputs, _ = causal_over_time(
        mesh_of(jax.sharding.AxisType.Auto, jax.devices(), time=1), "time", implementation, 601
    )
    whole = functools.partial(pa.flash_attention, causal=True, implementation="reference")
    assert_results_close(
        differentiate(lambda **inputs: call(inputs), inputs), differentiate(whole, widened(inputs)), "bfloat16"
    )
    assert forced


@pytest.mark.compiles
@pytest.mark.parametrize("implementation", ["triton", pytest.param("jax_triton", marks=needs_jax_triton)])
@pytest.mark.parametrize("name", ["step", "states"])
def test_an_explicit_mesh_of_eight_gpus_needs_no_wrapper(name, implementation):
    op, inputs, axes, _ = problem_of(name, "bfloat16", 64)
    mesh = mesh_of(devices=absent_devices(90, 8), data=2, model=2, spare=2)

    def call(inputs):
        return op(**inputs, implementation=implementation)

    arguments = placed(mesh, specs({key: axes[key] for key in inputs}, b="data", h="model"), inputs)
    with jax.set_mesh(mesh):
        lowered = jax.jit(call if name == "step" else with_gradients(call)).lower(arguments)
    assert "triton" in lowered.as_text()
    assert not collectives_in(lowered.compile({"xla_gpu_autotune_level": 0}).as_text())


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "implementation"), CASES)
def test_runs_on_a_mesh_of_one_gpu(name, implementation):
    mesh = mesh_of(jax.sharding.AxisType.Auto, jax.devices(), data=1, model=1, time=1)
    call, inputs, _ = split_every_way(name, implementation, mesh)
    whole = problem_of(name).op
    want = differentiate(lambda **inputs: whole(**inputs, segment_ids=IDS, implementation="reference"), widened(inputs))
    assert_results_close(differentiate(lambda **inputs: call(inputs, IDS), inputs), want, "bfloat16")


@pytest.mark.gpu
def test_the_default_softmax_on_an_explicit_mesh_of_one_gpu():
    inputs = {name: problem_of("softmax", "bfloat16", 64).inputs[name] for name in "qkv"}
    want = differentiate(lambda **inputs: pa.flash_attention(**inputs, implementation="reference"), widened(inputs))
    with jax.set_mesh(mesh_of(devices=jax.devices(), data=1, model=1)):
        inputs = jax.device_put(inputs, specs("b.h", **SPLITS))
        assert pa.explain(pa.flash_attention, **inputs).chosen in ("mosaic", "cudnn")
        out, (gradients,) = jax.jit(with_gradients(lambda inputs: pa.flash_attention(**inputs)))(inputs)
    pa.testing.assert_close(out, want[0])
    assert jax.tree.map(jax.typeof, gradients) == jax.tree.map(jax.typeof, inputs)
