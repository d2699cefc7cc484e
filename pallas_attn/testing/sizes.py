"""Checks at sizes that need a GPU."""

import contextlib
import time
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

import pallas_attn
from pallas_attn.testing import assert_close
from pallas_attn.testing.draws import Draw, Sizes
from pallas_attn.testing.problems import Keywords, Problem, Results
from pallas_attn.testing.properties import with_gradients

# (batch, time), for 32 heads of 128.
HUGE = {"over 2^31 elements": (9, 65536), "over 65535 heads": (2100, 16)}
_HUGE_STEP = 4200  # rows, whose states are over both limits at once
_PAGE_SIZE = 16

# A check compiles outside this context and runs inside it, so that processes can take turns on one GPU.
Turn = contextlib.AbstractContextManager[object]
_ALONE = contextlib.nullcontext()


def typical(time: int, heads: int, dim: int = 128) -> dict[str, Problem]:
    """One row of each op in bfloat16, as models call it."""
    draw = Draw()
    sizes = Sizes(time=time, heads=heads, key_heads=heads, key_dim=dim, value_dim=dim, dtype="float32")
    wide = draw.attention_tokens(sizes)
    q, k, v = (wide[name].astype(jnp.bfloat16) for name in "qkv")
    small_q, small_k = ((wide[name] * dim**-0.5).astype(jnp.bfloat16) for name in "qk")
    g = -0.02 * draw.random.random((1, time, heads), np.float32)
    beta = draw.random.random((1, time, heads), np.float32)
    tokens = {"q": small_q, "k": small_k, "v": v, "g": g, "beta": beta}
    token = {name: x[:, :1] for name, x in tokens.items()}
    state = draw.normal(1, heads, dim, dim)
    taps = {"x": v.reshape(1, time, -1), "weight": draw.random.random((4, heads * dim), np.float32)}
    chunks = {"k": small_k, "w": (small_k.astype(np.float32) / 16).astype(k.dtype), "u": v, "g": g}
    return {
        "delta": Problem(pallas_attn.gated_delta_rule, tokens, {}, {}),
        "states": Problem(pallas_attn.gated_delta_states, chunks, {}, {}),
        "linear": Problem(pallas_attn.linear_attention, {"q": small_q, "k": small_k, "v": v}, {}, {}),
        "softmax": Problem(pallas_attn.flash_attention, {"q": q, "k": k, "v": v}, {}, {"causal": True, "window": 256}),
        "convolution": Problem(pallas_attn.causal_conv1d, taps, {}, {}),
        "step": Problem(pallas_attn.gated_delta_rule_step, token | {"state": state}, {}, {}),
    }


def with_channel_gates(time: int, heads: int, dim: int = 128) -> dict[str, Problem]:
    """Both recurrences with a gate for each key channel, of which some never decay and some forget at once."""
    draw = Draw(1)
    rates = draw.random.choice(np.array([0, 0.02, 0.2, 20], np.float32), (heads, dim))
    gates = {"g": draw.gates(1, time, heads, dim, rate=rates)}
    problems = typical(time, heads, dim)
    return {name: problems[name]._replace(arrays=problems[name].arrays | gates) for name in ("delta", "linear")}


def in_pages(time: int, heads: int, dim: int = 128) -> Problem:
    """One token of decoding, from shuffled pages of which the last is not full."""
    draw = Draw(2)
    arrays = draw.attention_tokens(Sizes(time=time, heads=heads, key_dim=dim, value_dim=dim), queries=1)
    arrays |= {name: arrays[name].reshape(-1, _PAGE_SIZE, 1, dim) for name in "kv"}
    table = draw.random.permutation(time // _PAGE_SIZE).astype(np.int32)
    layout = {"page_table": table[None], "kv_lengths": np.array([time - 3], np.int32)}
    return Problem(pallas_attn.flash_attention, arrays, layout, {})


def on_latents(time: int, heads: int, dim: int = 128) -> Problem:
    """One token of decoding from a compressed cache that is not full, in DeepSeek's proportions."""
    draw = Draw(3)
    width = 4 * dim + dim // 2
    arrays = {"q": draw.normal(1, 1, heads, width), "latents": draw.normal(1, time, width)}
    arrays = {name: array.astype(jnp.bfloat16) for name, array in arrays.items()}
    options = {"value_dim": 4 * dim, "scale": width**-0.5}
    return Problem(pallas_attn.latent_attention, arrays, {"kv_lengths": np.array([time - 3], np.int32)}, options)


def _grown(arrays: Keywords, batch: int) -> dict[str, jax.Array]:
    """`batch` rows of 32 heads, of which all but the last of each are 0."""

    def grow(name: str, array: jax.Array) -> jax.Array:
        head_axis = 1 if name in ("weight", "state") else 2
        widths = [(0, 0)] * array.ndim
        widths[0] = (0 if name == "weight" else batch - 1, 0)
        widths[head_axis] = (31 * array.shape[head_axis], 0)
        return jnp.pad(array, widths)

    return {name: grow(name, array) for name, array in arrays.items()}


def assert_last_row_of_a_huge_batch(problem: Problem, batch: int, turn: Turn = _ALONE) -> None:
    """The last head of the last row ends as it does alone. The others are 0, so an index that wraps reads 0."""
    batch = _HUGE_STEP if "state" in problem.arrays else batch
    alone = jax.device_get(jax.jit(problem.call)(problem.arrays, {}))

    @jax.jit
    def corner(arrays: Keywords) -> Results:
        results = problem.call(_grown(arrays, batch), {})
        return jax.tree.map(lambda x, like: x[tuple(slice(-size, None) for size in like.shape)], results, alone)

    compiled = corner.lower(problem.arrays).compile({"xla_gpu_autotune_level": 0})  # which would fill the GPU too
    with turn:
        found = jax.device_get(compiled(problem.arrays))
    assert_close(found, alone, dtype=jnp.bfloat16)


def _training(problem: Problem) -> tuple[Callable[[], object], int]:
    """A compiled forward and backward pass, and the bytes of its temporaries."""
    arrays = jax.device_put(problem.arrays)
    cotangents = jax.tree.map(jnp.ones_like, jax.eval_shape(problem.call, arrays, {}))
    # The autotuner could choose products with other temporaries at each length, which would look like growth.
    compiled = with_gradients(problem).lower(arrays, {}, cotangents).compile({"xla_gpu_autotune_level": 0})
    memory = compiled.memory_analysis()
    assert memory is not None
    return lambda: compiled(arrays, {}, cotangents), memory.temp_size_in_bytes


def seconds_for(run: Callable[[], object], calls: int) -> float:
    """Times a second round of queued calls, as the first may compile and grow the pool of memory."""
    for _ in range(2):
        start = time.perf_counter()
        for _ in range(calls):
            results = run()
        jax.block_until_ready(results)
    return (time.perf_counter() - start) / calls


def growth(short: Problem, long: Problem, turn: Turn = _ALONE) -> tuple[float, float]:
    """By what factors a training step's time and memory grow. Memory may grow no faster than the length."""
    times = []
    sizes = []
    for problem in short, long:
        run, temporaries = _training(problem)
        with turn:
            times.append(seconds_for(run, 10))
        sizes.append(temporaries + sum(array.nbytes for array in problem.arrays.values()))
    if sizes[1] / sizes[0] > 1.05 * long.tokens.shape[1] / short.tokens.shape[1]:
        raise AssertionError(f"memory grew from {sizes[0]} to {sizes[1]} bytes, which is faster than the length")
    return times[1] / times[0], sizes[1] / sizes[0]
