"""Which implementation runs, and errors for bad input."""

import dataclasses
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

import pallas_attn as pa
from pallas_attn.core import sharding
from pallas_attn.core.refusals import Unavailable, Unsupported, accepts_all
from pallas_attn.softmax import cudnn, implementations
from pallas_attn.softmax.algebra import Outputs
from pallas_attn.softmax.mask import Band
from tests.softmax.problems import problem, shapes
from tests.support.compiling import HOPPER, needs_mosaic, targeting

attention = pa.flash_attention


@pytest.mark.parametrize(
    ("sizes", "options", "reason"),
    [
        ((128, 256), {"causal": True}, "top left"),
        ((256, 256), {"window": 16}, "windows end at"),
        ((256, 256), {"window": (4, 4)}, "windows end at"),
        ((256, 256), {"return_lse": True}, "rounds lse"),
        ((256, 256), {"scale": 1e-60}, "positive scale"),
        ((256, 256), {"soft_cap": 5.0}, "no soft_cap"),
        ((256, 256), {"sinks": np.ones(4, np.float32)}, "no sinks"),
        ((256, 256), {"kv_lengths": np.int32([5])}, "no kv_lengths"),
        ((256, 256), {"segment_ids": np.ones((1, 256), np.int32)}, "no segment_ids"),
    ],
)
def test_cudnn_declines_where_its_meaning_differs(sizes, options, reason):
    with targeting(90):
        assert pa.explain(attention, **shapes(1, *sizes, 4, 4, 64), **options).chosen == HOPPER
        explanation = pa.explain(attention, **shapes(1, *sizes, 4, 4, 64), **options, implementation="cudnn")
    assert reason in explanation.declined["cudnn"]
    assert isinstance(explanation.declined["cudnn"], Unsupported)


def probe_cudnn(monkeypatch, error):
    """The refusal when `jax.nn` raises `error`."""

    def failing(*args, **kwargs):
        raise error

    monkeypatch.setattr(jax.nn, "dot_product_attention", failing)
    x = jax.ShapeDtypeStruct((1, 99, 1, 8), "float16")
    return cudnn.failure_to_compile.__wrapped__(x, x, Band())


@pytest.mark.triton
def test_the_default_goes_on_where_cudnn_cannot_compile(monkeypatch):
    refusal = probe_cudnn(monkeypatch, RuntimeError("cuDNN is not detected."))
    assert isinstance(refusal, Unavailable) and "cuDNN is not detected" in refusal
    with targeting(80):
        assert pa.explain(attention, **shapes(1, 99, 99, 1, 1, 8)).chosen == "triton"


def test_only_what_the_machine_lacks_makes_cudnn_unavailable(monkeypatch):
    assert isinstance(probe_cudnn(monkeypatch, NotImplementedError("The head dim must be <= 128")), Unsupported)
    with pytest.raises(ValueError, match="a wrong argument"):
        probe_cudnn(monkeypatch, ValueError("a wrong argument"))


@pytest.fixture
def any_cudnn(monkeypatch):
    """cuDNN takes every call."""
    of_mosaic, of_cudnn, *others = implementations.IMPLEMENTATIONS
    table = of_mosaic, dataclasses.replace(of_cudnn, declines=accepts_all), *others
    monkeypatch.setattr(implementations, "IMPLEMENTATIONS", table)


@pytest.fixture
def stand_ins(monkeypatch):
    """Rows of cuDNN and Mosaic that take every call, and give 1 and 2 times q. cuDNN comes first, as it does where
    Mosaic cannot run."""

    def stand_in(row, factor):
        module = types.ModuleType(row.name)
        module.run = lambda inputs, layout, options: Outputs(factor * inputs.q, None)
        return dataclasses.replace(row, declines=accepts_all, load=lambda: module)

    of_mosaic, of_cudnn, *others = implementations.IMPLEMENTATIONS
    monkeypatch.setattr(implementations, "IMPLEMENTATIONS", (stand_in(of_cudnn, 1), stand_in(of_mosaic, 2), *others))
    monkeypatch.setattr(sharding, "gpu_only", lambda array, backend: array)


@pytest.mark.parametrize(("implementation", "for_training"), [(None, "mosaic"), ("cudnn", "cudnn")])
def test_training_takes_cudnn_only_by_name(stand_ins, implementation, for_training):
    explanation = pa.explain(attention, **shapes(2, 8192, 8192, 16, 2, 256), implementation=implementation)
    assert (explanation.chosen, explanation.chosen_for_training) == ("cudnn", for_training)
    assert (f"chosen for training: {for_training}" in str(explanation)) == (implementation is None)


@needs_mosaic
@pytest.mark.parametrize("key_dim", [64, 128, 256])
def test_hopper_takes_our_kernel_where_cudnn_could_run(any_cudnn, key_dim):
    with targeting(90):
        assert pa.explain(attention, **shapes(4, 4096, 4096, 16, 16, key_dim)).chosen == "mosaic"


@pytest.mark.triton
@pytest.mark.parametrize("queries", [1, 8192])
def test_other_cards_train_on_our_kernels_too(any_cudnn, queries):
    with targeting(80):
        explanation = pa.explain(attention, **shapes(2, queries, 8192, 32, 8, 128))
    assert (explanation.chosen, explanation.chosen_for_training) == ("triton" if queries == 1 else "cudnn", "triton")


@pytest.mark.parametrize("op", [attention, pa.dot_product_attention])
def test_each_pass_runs_what_explain_names(stand_ins, op):
    def total(x):
        return op(x, x, x).mean()

    x = jnp.ones((1, 128, 1, 8))
    assert total(x) == 1
    for differentiated in total, jax.checkpoint(total), lambda x: jax.vmap(total)(x[None])[0]:
        value, gradient = jax.jit(jax.value_and_grad(differentiated))(x)
        assert value == gradient.sum() == 2


def test_the_kind_of_mesh_does_not_change_the_choice(stand_ins):
    for kind in AxisType.Auto, AxisType.Explicit, AxisType.Manual:
        with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((2,), ("data",), (kind,))):
            assert pa.explain(attention, **shapes(16, 1024, 1024, 16, 16, 128)).chosen_for_training == "mosaic"


@pytest.mark.parametrize(
    ("keys", "key_dim", "options", "chosen"),
    [
        (4096, 128, {}, HOPPER),
        (4095, 96, {}, HOPPER),
        (4096, 100, {}, "triton"),
        (8, 64, {"bias": np.ones(8, np.float32)}, "triton"),
    ],
)
def test_decoding_takes_a_kernel_that_reads_the_cache_in_place(keys, key_dim, options, chosen):
    with targeting(90):
        assert pa.explain(attention, **shapes(1, 1, keys, 8, 2, key_dim), **options).chosen == chosen


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"v": np.ones((1, 9, 2, 64), jnp.bfloat16)}, ValueError, "v must have shape .*keys=8"),
        ({"q": np.ones((1, 6, 3, 64), jnp.bfloat16)}, ValueError, "q has 3 heads, which must be a multiple of k's 2"),
        ({"window": 0}, ValueError, "window must be at least 1, got 0"),
        ({"window": (-1, 0)}, ValueError, r"window\[0\] must be at least 0"),
        ({"window": (1, 2, 3)}, ValueError, "an int or a pair"),
        ({"soft_cap": 0}, ValueError, "soft_cap must be positive"),
        ({"scale": 1e39}, ValueError, "scale must lie within .* as logits are float32"),
        ({"sinks": np.ones(3, np.float32)}, ValueError, r"sinks must have shape \[heads=2\]"),
        ({"mask": np.ones((6, 8), np.float32)}, TypeError, "mask must be boolean"),
        (
            {"mask": np.ones((8, 6), bool)},
            ValueError,
            r"mask must broadcast to \[batch=1, heads=2, queries=6, keys=8\]",
        ),
        ({"bias": np.ones((6, 8), bool)}, TypeError, "bias must be bfloat16, float16 or float32"),
        ({"segment_ids": np.ones((1, 8), np.int32)}, ValueError, "must be a pair"),
        ({"kv_lengths": np.int32([9])}, ValueError, "kv_lengths must lie from 0 to 8"),
        ({"kv_lengths": np.float32([4])}, TypeError, "kv_lengths must hold integers"),
        ({"implementation": "cudnn", "causal": True}, NotImplementedError, "top left"),
        ({"implementation": "mosaic", "bias": np.ones(8, np.float32)}, NotImplementedError, "takes no bias"),
    ],
)
def test_bad_input(change, error, message):
    with pytest.raises(error, match=message):
        attention(**problem(6, 8, heads=2, key_heads=2) | change)
    if error is not NotImplementedError:
        with pytest.raises(error, match=message):
            pa.explain(attention, **problem(6, 8, heads=2, key_heads=2) | change)


def test_bad_input_to_merge():
    out, lse = np.ones((1, 2, 3, 4), np.float32), np.ones((1, 2, 3), np.float32)
    with pytest.raises(ValueError, match="one length, of at least 1, got 2 and 1"):
        pa.merge_attention([out, out], [lse])
    with pytest.raises(ValueError, match=r"lses\[0\] must have shape \[batch=1, queries=2, heads=3\]"):
        pa.merge_attention([out], [lse.swapaxes(1, 2)])


def test_64_bit_ids_are_never_cut_short():
    inputs, small = problem(8, key_dim=8), np.int64([[1, 1, 2, 2, 0, -3, -3, 4]])
    with pytest.raises(ValueError, match="segment_ids holds values that do not fit int32"):
        attention(**inputs, segment_ids=small << 32)
    want = attention(**inputs, segment_ids=small)
    with jax.enable_x64():
        np.testing.assert_array_equal(attention(**inputs, segment_ids=jnp.asarray(small << 32)), want)
        assert jnp.isnan(attention(**inputs, kv_lengths=jnp.asarray([2**32 + 4]))).all()
