"""Real sizes, which only a GPU can run."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_attn as pa
from benchmarks.cases import CASES
from tests.linear.problems import NORMALISED, problem, with_shared_keys
from tests.support.running import assert_matches, assert_rates_match, differentiate, on, over, with_hard_gates
from tests.support.sizes import assert_repeatable

pytestmark = pytest.mark.gpu
attention = pa.linear_attention


@over("triton", "mosaic")
@pytest.mark.parametrize("options", [{}, NORMALISED], ids=["plain", "normalised"])
@pytest.mark.parametrize("dim", [64, 128, 256])
def test_every_config_matches_and_repeats(implementation, dim, options):
    inputs = problem(1000, batch=3, key_heads=12, heads=24, key_dim=dim, value_dim=dim)
    assert_matches(implementation, attention, inputs, **options)
    assert_repeatable(on(implementation, attention, **options), inputs)


@over("triton", "mosaic")
@pytest.mark.parametrize(
    ("key_dim", "value_dim", "dtype", "options"),
    [
        (96, 112, "bfloat16", {}),
        (128, 128, "float16", {}),
        (256, 256, "float16", {"feature_map": "elu+1"}),
        (240, 208, "bfloat16", NORMALISED),
    ],
    ids=str,
)
def test_every_config_with_a_decay(implementation, key_dim, value_dim, dtype, options):
    sizes = {"key_dim": key_dim, "value_dim": value_dim, "dtype": dtype}
    inputs = with_hard_gates(problem(331, batch=6, key_heads=12, heads=12, gated=True, **sizes))
    assert_rates_match(implementation, attention, inputs, **options)
    assert_repeatable(on(implementation, attention, **options), inputs)


@over("triton", "mosaic")
def test_a_long_sequence_with_few_heads(implementation):
    inputs = problem(16384, key_heads=2, heads=4, key_dim=128, value_dim=128, gated=True, states=())
    inputs["g"][..., 0] /= 1000
    assert_matches(implementation, attention, inputs, return_state=True)
    assert_repeatable(on(implementation, attention, return_state=True), inputs)


def training_on_l1(implementation):
    """The inputs, the cotangent, and (output, final state, dq, dk, dv) in float16 at 8 x 4096 with 32 heads of 256."""
    inputs = jax.jit(CASES["L1"].inputs)()
    d_out = jax.random.normal(jax.random.key(7), inputs["v"].shape, jnp.float16)
    cotangents = d_out, pa.LinearState(jnp.zeros((8, 32, 256, 256)))
    (out, state), gradients = differentiate(on(implementation, attention, return_state=True), inputs, cotangents)
    return inputs, cotangents, (out, state.kv, *(gradients[name] for name in "qkv"))


def assert_close_on_the_gpu(got, want):
    """`assert_close` takes one head of each row, as it works on the host. The RMS over everything is taken here."""
    for got_one, want_one in zip(got, want, strict=True):
        difference = got_one.astype(jnp.float32) - want_one.astype(jnp.float32)
        assert jnp.linalg.norm(difference.ravel()) <= 2e-3 * jnp.linalg.norm(want_one.astype(jnp.float32).ravel())
        head = jnp.s_[:, :, -1] if got_one.shape[1] == 4096 else jnp.s_[:, -1]
        pa.testing.assert_close(got_one[head], want_one[head], dtype="float16")


@over("triton", "mosaic")
def test_l1_against_the_scan(implementation):
    inputs, cotangents, got = training_on_l1(implementation)
    for row in range(8):
        one = jax.tree.map(lambda x, row=row: x[row : row + 1].astype(jnp.float32), (inputs, cotangents))
        (out, state), gradients = differentiate(on("reference", attention, return_state=True), *one)
        assert_close_on_the_gpu([x[row : row + 1] for x in got], (out, state.kv, *(gradients[name] for name in "qkv")))


def test_l1_against_fla():
    fla = pytest.importorskip("fla.ops.linear_attn", reason="needs fla-core")
    import torch

    inputs, (d_out, _), got = jax.block_until_ready(training_on_l1(pa.explain(attention, **problem(80)).chosen))
    leaves = [torch.from_dlpack(inputs[name]).requires_grad_() for name in "qkv"]
    out, state = fla.chunk_linear_attn(*leaves, normalize=False, output_final_state=True)
    want = out, state, *torch.autograd.grad(out, leaves, torch.from_dlpack(d_out))
    torch.cuda.synchronize()
    assert_close_on_the_gpu(got, [jnp.from_dlpack(x.detach().contiguous()) for x in want])


@over("triton", "mosaic")
@pytest.mark.parametrize(
    ("sizes", "shared_keys", "options"),
    [
        ({"key_heads": 16, "heads": 16, "key_dim": 128, "value_dim": 128}, None, {}),
        ({"key_heads": 32, "heads": 32, "key_dim": 128, "value_dim": 64}, 2, {}),
        ({"key_heads": 4, "heads": 8, "key_dim": 40, "value_dim": 72}, None, NORMALISED),
        ({"key_heads": 2, "heads": 2, "key_dim": 256, "value_dim": 128, "dtype": "float16"}, None, {}),
    ],
    ids=str,
)
def test_a_ragged_batch_with_a_decay(implementation, sizes, shared_keys, options):
    """Sequences of no token, of one and of several chunks, and then padding that holds NaN."""
    boundaries = np.int32([0, 1, 1, 200, 264, 271, 600])
    inputs = problem(611, **sizes, gated=True, states=(6,), sums=bool(options))
    inputs["initial_state"] = jax.tree.map(lambda states: states[0], inputs["initial_state"])
    inputs = inputs if shared_keys is None else with_shared_keys(inputs, shared_keys)
    for name in "qkvg":
        inputs[name][:, 600:] = np.nan
    assert_matches(implementation, pa.linear_attention, inputs, **options, cu_seqlens=boundaries, return_state=True)
