"""`gated_delta_states`, the chunk recurrence alone."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_attn as pa
from pallas_attn.testing.properties import assert_results_close
from tests.support.running import Draw, assert_matches, cotangents_for, gradient_function, on, over, widened


def problem(time, chunk_size, key_dim, value_dim, dtype, *, batch=1, heads=2, summed="within chunks"):
    draw, dtype = Draw(), jnp.dtype(dtype)
    g = draw.gates(batch, time, heads)
    if summed == "within chunks":
        g = np.concatenate([part.cumsum(1) / 8 for part in np.split(g, range(chunk_size, time, chunk_size), 1)], 1)
    else:
        g = (12 * g).cumsum(1)  # about -1 a token
    return {
        "k": draw.unit(batch, time, heads, key_dim).astype(dtype),
        "w": (draw.unit(batch, time, heads, key_dim) / 4).astype(dtype),
        "u": draw.normal(batch, time, heads, value_dim).astype(dtype),
        "g": g,
        "initial_state": draw.normal(batch, heads, key_dim, value_dim),
    }


def test_reference_is_the_formula():
    inputs = problem(5, 2, 3, 4, "float32", heads=1)
    k, w, u, g = (inputs[name][0, :, 0].astype(np.float64) for name in "kwug")
    states, v_new = [inputs["initial_state"][0, 0]], []
    for part in np.s_[0:2, 2:4, 4:5]:
        v_new.append(u[part] - w[part] @ states[-1])
        g_last = g[part][-1]
        states.append(np.exp(g_last) * states[-1] + k[part].T @ (np.exp(g_last - g[part])[:, None] * v_new[-1]))
    want = np.stack(states[:-1])[None, :, None], np.concatenate(v_new)[None, :, None], states[-1][None, None]
    pa.testing.assert_close(pa.gated_delta_states(**inputs, chunk_size=2, implementation="reference"), want)


@over("xla", "triton")
@pytest.mark.parametrize("summed", ["within chunks", "over the sequence"])
@pytest.mark.parametrize(
    ("time", "chunk_size", "key_dim", "value_dim", "dtype"),
    [
        (4, 2, 2, 2, "float32"),
        (128, 64, 64, 128, "bfloat16"),
        (50, 7, 24, 40, "float16"),
        (300, 256, 32, 16, "float32"),
        (40, 32, 256, 32, "float32"),
    ],
)
def test_matches(implementation, summed, time, chunk_size, key_dim, value_dim, dtype):
    inputs = problem(time, chunk_size, key_dim, value_dim, dtype, summed=summed)
    ((states, v_new, final), _), _ = assert_matches(
        implementation, pa.gated_delta_states, inputs, chunk_size=chunk_size
    )
    assert (states.dtype, v_new.dtype, final.dtype) == (dtype, dtype, "float32")


@over("xla", "triton")
def test_none_is_a_state_of_zeros(implementation):
    inputs = problem(100, 100, 16, 16, "float32")
    op = on(implementation, pa.gated_delta_states, chunk_size=100)
    zeros = np.zeros_like(inputs.pop("initial_state"))
    pa.testing.assert_close(op(**inputs), op(**inputs, initial_state=zeros), limit=0)


@pytest.mark.gpu
@pytest.mark.parametrize("summed", ["within chunks", "over the sequence"])
def test_many_heads_in_long_chunks(summed):
    row = problem(4096, 256, 64, 128, "bfloat16", heads=80, summed=summed)
    (got, _), _ = assert_matches("triton", pa.gated_delta_states, row, chunk_size=256)
    rows = {name: jnp.repeat(x, 8, 0) for name, x in row.items()}
    last = [x[-1:] for x in on("triton", pa.gated_delta_states, chunk_size=256)(**rows)]
    pa.testing.assert_close(tuple(last), got)


@pytest.mark.parametrize("chunk_size", [1, 257])
def test_chunk_size_out_of_range(chunk_size):
    with pytest.raises(ValueError, match=f"chunk_size must be from 2 to 256, got {chunk_size}"):
        pa.gated_delta_states(**problem(4, 2, 2, 2, "float32"), chunk_size=chunk_size)


@over("xla", "triton")
def test_the_gradient_of_the_gates_rate(implementation):
    """sum(g dg), for 200 tokens that do not decay before tokens that forget at once."""
    inputs = problem(1024, 64, 64, 64, "bfloat16", heads=1)
    rates = np.where(np.arange(1024) < 200, 0, -10).astype(np.float32)
    inputs["g"] = rates.reshape(-1, 64).cumsum(1).reshape(1, -1, 1)
    results = assert_matches(implementation, pa.gated_delta_states, inputs)
    got, want = ((inputs["g"] * gradients["g"]).reshape(2, -1).sum(1) for _, gradients in results)
    np.testing.assert_allclose(got, want, rtol=5e-2)


@over("xla", "triton")
def test_float16_under_a_loss_scale(implementation):
    """Short keys keep du within float16 while dS passes 65504, and large states keep dw above the subnormals."""
    inputs = problem(128, 32, 16, 16, "float16", heads=1)
    inputs |= {"k": inputs["k"] / 64, "u": inputs["u"] / 16, "initial_state": inputs["initial_state"] / 16}
    tiny = inputs | {"u": inputs["u"] * 4096, "initial_state": inputs["initial_state"] * 4096}
    ops = [on(name, pa.gated_delta_states, chunk_size=32) for name in (implementation, "reference")]
    run, reference = map(gradient_function, ops)
    noise = cotangents_for(jax.eval_shape(ops[1], **inputs))
    for arrays, scales in (inputs, (2**11, 2**11, 2**15)), (tiny, (1e-5, 1e-5, 1e-5)):
        states, v_new, final = (scale * x for scale, x in zip(scales, noise, strict=True))
        cotangents = *widened((states.astype(np.float16), v_new.astype(np.float16))), final
        assert_results_close(run(arrays, cotangents), reference(widened(arrays), cotangents), "float16")


@over("xla", "triton")
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_positive_gates(implementation, dtype):
    """Only the final state, which is float32, is beyond the range of float16."""
    inputs = problem(64, 64, 16, 16, dtype, heads=1)
    inputs["g"] = 0.3 * np.arange(1, 65, dtype=np.float32).reshape(1, -1, 1)
    cotangents = np.ones((1, 1, 1, 16, 16)), np.ones((1, 64, 1, 16)), 1e-7 * Draw(3).normal(1, 1, 16, 16)
    assert_matches(implementation, pa.gated_delta_states, inputs, cotangents=widened(cotangents))


@over("xla", "triton")
def test_a_sound_call_makes_no_nan_and_x64_changes_no_dtype(implementation):
    inputs = problem(3, 2, 16, 16, "float16", heads=1)
    inputs["g"][:, 1] = -np.inf  # a chunk's last token forgets everything
    with jax.debug_nans(True), jax.enable_x64(True), jax.disable_jit(implementation == "xla"):
        results = on(implementation, pa.gated_delta_states, chunk_size=2)(**inputs)
    assert [x.dtype for x in results] == ["float16", "float16", "float32"]
