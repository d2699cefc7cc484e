"""With time split over devices, results and gradients equal the unsplit call's."""

import concurrent.futures
import functools

import jax
import numpy as np
import pytest

import pallas_attn as pa
from pallas_attn.softmax import ring_attention
from pallas_attn.testing.properties import assert_results_close
from tests.delta.problems import problem as delta_problem
from tests.linear.problems import NORMALISED
from tests.sharding.problems import IDS, collectives_in, mesh_of, problem_of, specs
from tests.softmax.problems import problem as softmax_problem
from tests.support.running import ON_GPU, differentiate, gradient_function, on, widened

pytestmark = pytest.mark.skipif(ON_GPU, reason="runs on several CPU devices")


def time_mesh(devices):
    """Eight devices lie on two mesh axes, which split time in the other order than the mesh's own."""
    return mesh_of(jax.sharding.AxisType.Auto, **({"minor": 4, "major": 2} if devices == 8 else {"time": devices}))


def split(problem, mesh, ids, **options):
    op, inputs, axes, result_axes = problem
    time = "time" if "time" in mesh.axis_names else ("major", "minor")
    fixed = {} if ids is None else {"segment_ids": ids}
    call = jax.shard_map(
        lambda arrays: op(**arrays, **options, sequence_axis=time),
        mesh=mesh,
        in_specs=(specs({key: axes[key] for key in inputs | fixed}, t=time),),
        out_specs=specs(result_axes, t=time),
        check_vma=not options.get("interpret"),
    )
    return lambda **inputs: call(inputs | fixed)


def assert_equals_unsplit(problem, devices, ids=None, implementation="xla", **options):
    whole = functools.partial(problem.op, segment_ids=ids, implementation="reference", **options)
    want = differentiate(whole, problem.inputs)
    mesh = time_mesh(devices)
    options = options | {"interpret": implementation == "triton"}
    run = gradient_function(split(problem, mesh, ids, implementation=implementation, **options))
    compiled = run.lower(problem.inputs, None).compile()
    assert_results_close(compiled(problem.inputs, None), want, "float32")
    assert collectives_in(compiled.as_text(), gathers_ids=True) <= {"collective-permute", "all-reduce"}


@pytest.mark.parametrize(("name", "devices", "documents"), [("delta", 8, None), ("linear", 8, 4)])
def test_recurrences_with_packing_and_states(name, devices, documents):
    assert_equals_unsplit(problem_of(name, documents=documents), devices, IDS)


@pytest.mark.triton
def test_the_delta_rule_on_kernels_with_no_state_given():
    problem = problem_of("delta")
    del problem.inputs["initial_state"]
    assert_equals_unsplit(problem, 4, implementation="triton")


@pytest.mark.newest_jax
@pytest.mark.parametrize("name", ["delta", "linear"])
def test_recurrences_with_no_ids(name):
    assert_equals_unsplit(problem_of(name), 2)


def test_documents_past_max_segments_give_nan():
    problem = problem_of("linear", documents=2)
    got = jax.jit(split(problem, time_mesh(4), IDS))(**problem.inputs)
    want = problem.op(**problem.inputs, segment_ids=IDS)
    np.testing.assert_array_equal(np.isnan(got[0]), np.isnan(want[0]))
    pa.testing.assert_close(*jax.tree.map(np.nan_to_num, (got, want)))


def test_linear_attention_without_an_order():
    problem = problem_of("linear")
    del problem.inputs["g"]
    op = functools.partial(pa.linear_attention, causal=False, return_state=True, **NORMALISED)
    assert_equals_unsplit(problem._replace(op=op), 4)


@pytest.mark.parametrize("ids", [IDS, None, np.zeros_like(IDS)], ids=["packed", "plain", "empty"])
def test_the_convolution(ids):
    assert_equals_unsplit(problem_of("conv"), 8, ids)


@pytest.mark.parametrize(
    ("devices", "implementation", "options"),
    [
        (8, "xla", {"causal": True}),
        (8, "reference", {"window": (10, 3)}),
        (8, "reference", {"causal": True, "window": 45}),
    ],
    ids=str,
)
def test_softmax(devices, implementation, options):
    assert_equals_unsplit(problem_of("softmax"), devices, IDS, implementation, **options)


@pytest.mark.triton
def test_causal_softmax_on_kernels_with_odd_parts_on_an_odd_number_of_devices():
    problem = problem_of("softmax")
    inputs = problem.inputs | {name: problem.inputs[name][:, :63] for name in "qkv"}
    assert_equals_unsplit(problem._replace(inputs=inputs), 3, IDS[:, :63], "triton", causal=True, soft_cap=3.0)


@pytest.mark.parametrize(("queries", "keys", "window"), [(16, 64, 20), (12, 24, None), (24, 20, None)])
def test_causal_softmax_with_unequal_lengths(queries, keys, window):
    problem = problem_of("softmax")._replace(inputs=softmax_problem(queries, keys, key_dim=8, dtype="float32"))
    assert_equals_unsplit(problem, 4, implementation="reference", causal=True, window=window)


@pytest.mark.parametrize(
    ("documents", "window", "want"),
    [
        (1, None, [17] * 8),  # 3 pairs of halves of its own, and 2 with each other device
        (16, None, [2] * 8),  # each half is a document
        (1, 4, [1] + [2] * 7),  # whole devices, in the natural order
    ],
)
def test_each_device_visits_only_the_parts_that_it_sees(monkeypatch, documents, window, want):
    visits, attend, time = [], ring_attention._attend, ("major", "minor")

    def counted(*arguments):
        jax.debug.callback(lambda device: visits.append(int(device)), jax.lax.axis_index(time))
        return attend(*arguments)

    def call(x, ids):
        options = {"causal": True, "window": window, "scale": 0.1 * documents}  # no other call's trace has this scale
        return pa.flash_attention(x, x, x, segment_ids=ids, implementation="reference", sequence_axis=time, **options)

    monkeypatch.setattr(ring_attention, "_attend", counted)
    ids, along = np.int32(1 + np.arange(64)[None] * documents // 64), specs("bt", t=time)
    jax.jit(jax.shard_map(call, mesh=time_mesh(8), in_specs=along, out_specs=along))(
        np.ones((1, 64, 1, 8)), ids
    ).block_until_ready()
    jax.effects_barrier()
    assert np.bincount(visits).tolist() == want


def test_the_ring_under_vmap_with_mapped_ids():
    def attend(x, ids, **options):
        return jax.vmap(lambda x, ids: pa.flash_attention(x, x, x, segment_ids=ids, causal=True, **options))(x, ids)

    x, ids, along = problem_of("softmax").inputs["k"][:, None], IDS[:, None], specs("..t", t="time")
    mesh, local = time_mesh(4), functools.partial(attend, sequence_axis="time")
    got = jax.jit(jax.shard_map(local, mesh=mesh, in_specs=along, out_specs=along))(x, ids)
    pa.testing.assert_close(got, attend(x, ids, implementation="reference"))


def compiled_at(name, time, devices, **options):
    problem = problem_of(name)
    inputs = {
        key: jax.ShapeDtypeStruct((2, time, *x.shape[2:]), x.dtype) if problem.axes[key] == "bth" else x
        for key, x in problem.inputs.items()
    }
    call = split(problem, time_mesh(devices), None, **options)
    return jax.jit(jax.grad(lambda inputs: call(**inputs)[0].sum())).lower(inputs)


@pytest.mark.parametrize("name", ["delta", "linear", "conv"])
def test_traffic_does_not_grow_with_the_length(name):
    def sent(time):
        lines = compiled_at(name, time, 4).as_text().splitlines()
        return [line.split(" -> ")[-1] for line in lines if "collective_permute" in line]

    assert sent(256) == sent(4096) != []


def test_the_ring_holds_memory_for_its_own_part_only():
    few, many = (compiled_at("softmax", 512 * n, n, causal=True).compile().memory_analysis() for n in (3, 8))
    assert many.temp_size_in_bytes < 1.1 * few.temp_size_in_bytes


def test_what_cannot_be_split():
    problem, mesh = problem_of("softmax"), time_mesh(4)
    with pytest.raises(ValueError, match=r"must name one mesh axis of a jax.shard_map"):
        problem.op(**problem.inputs, sequence_axis="time")
    with pytest.raises(ValueError, match="kv_lengths cannot be given with sequence_axis"):
        split(problem, mesh, None, kv_lengths=np.int32([3, 3]))(**problem.inputs)


@pytest.mark.parametrize("axis", [(), ("time", "time"), ("time", "other"), ("time", None), ["time"]], ids=str)
def test_what_is_not_a_tuple_of_mesh_axes(axis):
    def call(x):
        return pa.flash_attention(x, x, x, sequence_axis=axis)

    along = specs(".t", t="time")
    with pytest.raises(ValueError, match=r"or be a tuple of different ones, got .*; the axes here are \('time',\)"):
        jax.eval_shape(jax.shard_map(call, mesh=time_mesh(4), in_specs=along, out_specs=along), np.ones((1, 8, 1, 8)))


@pytest.fixture
def mosaic_kernels_in_turn(monkeypatch):
    """Mosaic's interpreter cannot run on several devices at once, so each hands its kernels to a spare one."""
    plgpu = pytest.importorskip("jax.experimental.pallas.mosaic_gpu", reason="needs a newer jax", exc_type=ImportError)
    build = plgpu.kernel

    def kernel(body, out_type, **options):
        run = jax.jit(build(body, out_type=out_type, **options))

        def on_spare(arrays):
            return jax.device_get(run(jax.device_put(arrays, jax.devices()[-1])))

        def callback(arrays):
            return pool.submit(on_spare, jax.device_get(arrays)).result()

        return lambda arrays: jax.pure_callback(callback, out_type, arrays)

    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        monkeypatch.setattr(plgpu, "kernel", kernel)
        yield


@pytest.mark.mosaic
def test_the_delta_rule_exchanges_its_maps_between_its_hopper_kernels(monkeypatch, mosaic_kernels_in_turn):
    """One head never decays, and the other forgets within a chunk. Each device splits its tokens in two."""
    module = pytest.importorskip("pallas_attn.delta.mosaic.split", reason="needs a newer jax", exc_type=ImportError)
    monkeypatch.setattr(module, "count_parts", lambda *_: 2)
    inputs = delta_problem(144, heads=2, states=())
    inputs["g"] *= np.float32([0, 8])
    inputs["beta"] /= 4
    problem = problem_of("delta")._replace(op=on("mosaic", pa.gated_delta_rule, return_state=True), inputs=inputs)
    got = differentiate(split(problem, time_mesh(2), None, interpret=True), inputs)
    want = differentiate(on("reference", pa.gated_delta_rule, return_state=True), widened(inputs))
    assert_results_close(got, want, "bfloat16")
