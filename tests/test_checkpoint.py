"""With the documented policy, `jax.checkpoint` keeps each kernel's results and runs no kernel again."""

import functools

import jax
import jax.numpy as jnp
import pytest
from jax._src.cudnn import fused_attention_stablehlo

import pallas_attn as pa
from pallas_attn.softmax import cudnn
from pallas_attn.softmax.mask import Band
from pallas_attn.testing import sizes
from tests.sharding.problems import IDS, mesh_of, problem_of, specs
from tests.support.compiling import kernels_in, lower_for, needs_mosaic, targeting
from tests.support.running import differentiate, on, over
from tests.triton_route.test_translator import equations

POLICY = pa.checkpoint_policy
PROBLEMS = sizes.typical(128, heads=2, dim=64)


def gradient_of(function):
    """The loss needs the output again, as the next layer would."""

    def loss(*arguments):
        return sum(jnp.sin(x.astype(jnp.float32)).sum() for x in jax.tree.leaves(function(*arguments)))

    return lambda wrap: jax.value_and_grad(wrap(loss))


WRAPS = {
    "plain": lambda loss: loss,
    "named": lambda loss: jax.checkpoint(loss, policy=POLICY),
    "nothing saved": jax.checkpoint,
}


def count(jaxpr, *names):
    return sum(any(name in eqn.primitive.name for name in names) for eqn in equations(jaxpr.jaxpr))


def assert_no_kernel_runs_again(function, *arguments, names=("pallas_call", "core_map", "mpmd_map")):
    gradient = gradient_of(function)
    counts = {key: count(jax.make_jaxpr(gradient(wrap))(*arguments), *names) for key, wrap in WRAPS.items()}
    assert 0 < counts["plain"] == counts["named"] < counts["nothing saved"], counts


@pytest.mark.parametrize(
    ("name", "compiler"),
    [
        *((name, "triton") for name in PROBLEMS if name != "step"),
        *(
            pytest.param(name, "mosaic", marks=[needs_mosaic, pytest.mark.mosaic])
            for name in ("delta", "linear", "softmax")
        ),
    ],
)
def test_every_op(name, compiler):
    problem = PROBLEMS[name]
    with targeting(90):
        assert_no_kernel_runs_again(
            lambda arrays: problem.op(**arrays, **problem.options, implementation=compiler), problem.arrays
        )


@pytest.mark.parametrize("name", ["delta", "linear", "softmax", "conv"])
def test_time_split_over_devices(name):
    op, inputs, axes, result_axes = problem_of(name)
    op = functools.partial(op, causal=True) if name == "softmax" else op  # which reorders the tokens round the ring
    in_specs = specs({key: axes[key] for key in inputs}, t="time"), specs("bt", t="time")
    mesh = mesh_of(jax.sharding.AxisType.Auto, jax.devices("cpu"), time=2)

    @jax.shard_map(mesh=mesh, in_specs=in_specs, out_specs=specs(result_axes, t="time"), check_vma=False)
    def call(inputs, ids):
        return op(**inputs, segment_ids=ids, implementation="triton", interpret=True, sequence_axis="time")

    assert_no_kernel_runs_again(call, inputs, IDS)


@pytest.mark.flax
@pytest.mark.triton
@pytest.mark.parametrize("name", ["Attention", "GatedDeltaNet", "LinearAttention"])
def test_every_layer(name):
    nnx = pytest.importorskip("flax.nnx")
    import pallas_attn.flax

    layer = getattr(pallas_attn.flax, name)(2, 64, implementation="triton", rngs=nnx.Rngs(0))
    with targeting(80):
        assert_no_kernel_runs_again(lambda both: both[0](both[1]), (layer, jnp.ones((1, 64, 64))))


def saved_bytes(function, *arguments):
    _, pull = jax.eval_shape(lambda *x: jax.vjp(jax.checkpoint(function, policy=POLICY), *x), *arguments)
    size = lambda tree: sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(tree))  # noqa: E731
    return size(pull) - size(arguments)


@pytest.mark.triton
def test_each_op_has_a_name_of_its_own():
    def block(x):
        return jnp.sin(pa.flash_attention(*[pa.linear_attention(x, x, x)] * 3)).astype(jnp.float32).sum()

    def launches(*ops):
        policy = jax.checkpoint_policies.save_only_these_names(*(f"pallas_attn.{op}" for op in ops))
        gradient = jax.value_and_grad(jax.checkpoint(block, policy=policy))
        return count(jax.make_jaxpr(gradient)(PROBLEMS["softmax"].arrays["q"]), "pallas_call")

    with targeting(80):
        both = launches("flash_attention", "linear_attention")
        assert launches("flash_attention") == launches("linear_attention") == both + 1
        assert launches("causal_conv1d") == both + 2


@pytest.mark.triton
def test_layers_that_share_the_policy_are_lowered_once():
    def kernels(layers):
        def model(x):
            for _ in range(layers):
                x = jax.checkpoint(lambda x: pa.linear_attention(x, x, x), policy=pa.checkpoint_policy)(x)
            return jnp.sin(x).astype(jnp.float32).sum()

        return kernels_in(lower_for(80, jax.grad(model), PROBLEMS["linear"].arrays["q"]))["triton"]

    assert 0 < kernels(2) == kernels(5)


@pytest.mark.triton
def test_softmax_keeps_its_output_and_its_remainder_once():
    def layer(x):
        return jnp.sin(pa.flash_attention(2 * x, 3 * x, 4 * x, implementation="triton"))

    with targeting(80):
        assert saved_bytes(layer, PROBLEMS["softmax"].arrays["q"]) == 128 * 2 * (2 * 64 * 2 + 8)


@needs_mosaic
@pytest.mark.mosaic
def test_cudnn(monkeypatch):
    if jax.default_backend() != "gpu":  # tracing needs nothing else of the library
        monkeypatch.setattr(fused_attention_stablehlo, "check_cudnn_version", lambda: 92000)
        monkeypatch.setattr(fused_attention_stablehlo, "check_compute_capability", lambda *_: True)
        monkeypatch.setattr(fused_attention_stablehlo, "is_cuda_compute_capability_equal", lambda *_: True)

    def layer(x):
        return jnp.sin(cudnn._attend(2 * x, 3 * x, 4 * x, band=Band(None, 0), scale=0.125, name="op"))

    x = PROBLEMS["softmax"].arrays["q"]
    assert_no_kernel_runs_again(layer, x, names=("dot_product_attention",))
    assert saved_bytes(layer, x) == 128 * 2 * (64 * 2 + 4)


@over("triton")
def test_the_gradients_do_not_change(implementation):
    problem = sizes.typical(24, heads=1, dim=16)["softmax"]
    op = on(implementation, problem.op, **problem.options)
    saving = jax.checkpoint(lambda arrays: op(**arrays), policy=POLICY)
    got = differentiate(lambda **arrays: saving(arrays), problem.arrays)
    pa.testing.assert_close(got, differentiate(op, problem.arrays), limit=0)


@pytest.mark.mosaic
@pytest.mark.skipif(jax.__version_info__ < (0, 12, 1), reason="Mosaic's interpreter needs jax 0.12.1")
def test_mosaics_interpreter_fails_as_the_manual_says():
    problem = PROBLEMS["linear"]
    gradient = gradient_of(lambda arrays: problem.op(**arrays, implementation="mosaic", interpret=True))
    with pytest.raises(NotImplementedError, match="Effects not supported"):
        jax.eval_shape(gradient(jax.checkpoint), problem.arrays)
