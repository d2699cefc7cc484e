"""Arguments whose types on an explicit mesh differ: `reduced` ones, and whole ones beside split ones."""

import functools

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AxisType, PartitionSpec

import pallas_attn as pa
from pallas_attn.testing.draws import Draw
from tests.sharding.problems import collectives_in, mesh_of, problem_of, specs
from tests.support.running import ON_GPU

pytestmark = pytest.mark.skipif(ON_GPU, reason="runs on several CPU devices")
SPLITS = {"b": "data", "h": "model"}


def gradient_of(function):
    return jax.jit(jax.grad(lambda *arrays: jnp.sin(jax.tree.leaves(function(*arrays))[0]).sum()))


def summed(gradients):
    return jax.tree.map(lambda x: jax.reshard(x, PartitionSpec()), gradients)


@pytest.mark.parametrize(
    ("name", "implementation", "shared"),
    [("softmax", "xla", "sinks"), ("softmax", "triton", "sinks"), ("conv", "xla", "weight")],
)
def test_a_reduced_parameter_gets_an_unreduced_gradient(name, implementation, shared):
    op, inputs, axes, _ = problem_of(name)
    interpret = implementation == "triton"
    run = gradient_of(lambda x, rest: op(**rest, **{shared: x}, implementation=implementation, interpret=interpret))
    want = gradient_of(lambda x: op(**inputs | {shared: x}, implementation="reference"))(inputs[shared])
    with jax.set_mesh(mesh_of(data=2, model=2)):
        given = specs({key: axes[key] for key in inputs}, **SPLITS)
        rest = jax.device_put(inputs, given | {shared: given[shared].update(reduced={"data"})})
        arguments = rest.pop(shared), rest
        compiled = run.lower(*arguments).compile()
        got = compiled(*arguments)
        assert jax.typeof(got).sharding.spec.unreduced == {"data"}
        pa.testing.assert_close(summed(got), want)
    assert interpret or not collectives_in(compiled.as_text())


@pytest.mark.parametrize("spec", [("data", None, "model"), (None, "data")], ids=["batch and heads", "time"])
def test_merging_a_whole_part_with_a_split_one(spec):
    draw = Draw()
    parts = [(draw.normal(2, 4, 2, 8), draw.normal(2, 4, 2)) for _ in range(2)]

    def merged(parts):
        return pa.merge_attention(*zip(*parts, strict=True))

    want = merged(parts), gradient_of(merged)(parts)
    with jax.set_mesh(mesh_of(data=2, model=2)):
        parts = [jax.device_put(parts[0], PartitionSpec()), jax.device_put(parts[1], PartitionSpec(*spec))]
        got = merged(parts), gradient_of(merged)(parts)
    pa.testing.assert_close(got, want)
    assert got[0][0].sharding.is_equivalent_to(parts[1][0].sharding, 4)


@pytest.mark.parametrize("order", ["data model other", "other model data"])
@pytest.mark.parametrize("name", ["softmax", "delta", "linear", "conv"])
def test_explicit_and_automatic_axes_inside_a_shard_map_over_another(name, order):
    op, inputs, axes, result_axes = problem_of(name)
    inputs.pop("sinks", None)
    axes = {key: axes[key] for key in inputs}
    want = gradient_of(lambda inputs: op(**inputs))(inputs)
    kinds = tuple(AxisType.Auto if axis == "other" else AxisType.Explicit for axis in order.split())
    with jax.set_mesh(jax.make_mesh((2, 2, 2), tuple(order.split()), kinds)):
        by_rows = {"in_specs": (specs(axes, b="data"),), "out_specs": specs(result_axes, b="data")}
        mapped = jax.shard_map(lambda inputs: op(**inputs), **by_rows, axis_names={"data"})
        run = functools.partial(gradient_of(mapped), jax.device_put(inputs, specs(axes, **SPLITS)))
        if jax.__version__ == "0.11.2" and not order.startswith("data"):
            with pytest.raises(ValueError, match="reorder the mesh"):
                run()
        else:
            pa.testing.assert_close(run(), want)


@pytest.mark.parametrize(("check_vma", "policy"), [(False, None), (True, pa.checkpoint_policy)], ids=["vma", "policy"])
def test_an_explicit_batch_inside_a_shard_map_over_time(check_vma, policy):
    def attend(x, **options):
        return pa.flash_attention(x, x, x, causal=True, **options)

    x, time = Draw().normal(2, 8, 1, 8), PartitionSpec(None, "time")
    local = jax.checkpoint(functools.partial(attend, sequence_axis="time"), policy=policy)
    want = gradient_of(attend)(x)
    with jax.set_mesh(mesh_of(time=2, data=2)):
        mapped = jax.shard_map(local, in_specs=time, out_specs=time, axis_names={"time"}, check_vma=check_vma)
        pa.testing.assert_close(gradient_of(mapped)(jax.device_put(x, PartitionSpec("data", "time"))), want)
