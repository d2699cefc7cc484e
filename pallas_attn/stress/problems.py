"""Seeded random calls of each op: shapes, dtypes, mixes of options, packings and gates."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import pallas_attn

TOKENS = "q", "k", "v", "w", "u", "x", "g", "beta", "segment_ids"  # the arguments whose second axis is time


class Problem(NamedTuple):
    op: Callable[..., Any]
    arrays: dict[str, Any]  # these have gradients
    layout: dict[str, Any]
    options: dict[str, Any]

    @property
    def tokens(self) -> np.ndarray:
        """An array with the call's time axis and dtype."""
        return self.arrays["x" if "x" in self.arrays else "k"]

    def call(self, arrays: dict[str, Any], layout: dict[str, Any]) -> Any:
        return self.op(**arrays, **layout, **self.options)

    def __str__(self) -> str:
        arrays = jax.tree.map(lambda array: f"{array.dtype}{list(array.shape)}", self.arrays | self.layout)
        return f"{self.op.__name__}({', '.join(f'{name}={value}' for name, value in (arrays | self.options).items())})"


class Draw:
    """An `ordered` call is causal, returns its one state a row, and packs all rows alike, so it can be cut in time."""

    def __init__(self, seed: int, *, large: bool, ordered: bool = False, packed: bool = False) -> None:
        self.random, self.large, self.ordered = np.random.default_rng(seed), large, ordered
        self.dtype = jnp.dtype(self.pick("bfloat16", "bfloat16", "float16", "float32"))
        self.batch, self.few, self.is_packed = self.pick(1, 2, 3), self.pick(1, 2), packed or self.chance(0.5)
        self.many, self.time = self.few * self.pick(1, 1, 2, 3), self.length()
        dims = (16, 40, 64, 64, 96, 128, 128, 128, 192, 256) if large else (16, 24, 32)
        self.key_dim = self.pick(*dims)
        self.value_dim = self.pick(self.key_dim, self.pick(*dims))
        if large and self.time < 500 and self.chance(0.25):  # more heads than SMs
            self.few, self.many = 24 * self.few, 24 * self.many

    def pick(self, *choices: Any) -> Any:
        return choices[self.random.integers(len(choices))]

    def chance(self, probability: float) -> bool:
        return bool(self.random.random() < probability)

    def length(self) -> int:
        """At a tile's edge, or anywhere. The longest are split across SMs."""
        anywhere = [self.random.integers(8, most) for most in ((200, 500, 1500, 6000) if self.large else (70, 150))]
        return int(self.pick(*anywhere, self.pick(16, 17, 63, 64, 65, 127, 128, 129)))

    def normal(self, *shape: int) -> np.ndarray:
        return self.random.standard_normal(shape, np.float32)

    def tokens(self, heads: int, dim: int, *, unit: bool = False, time: int | None = None) -> np.ndarray:
        x = self.normal(self.batch, time or self.time, heads, dim)
        return (x / np.linalg.norm(x, axis=-1, keepdims=True) if unit else x).astype(self.dtype)

    def gates(self, heads: int) -> np.ndarray:
        """Heads that hardly decay beside heads that forget within a few tokens."""
        rates = self.random.choice([0.0005, 0.02, 0.2, 1.5], heads).astype(np.float32)
        return -rates * np.logaddexp(0, self.normal(self.batch, self.time, heads))

    def ids(self) -> np.ndarray:
        """Up to 6 runs, each a new document, more of the last one, or padding. The longest run is no padding."""

        def row() -> np.ndarray:
            edges = [self.pick(self.random.integers(self.time), 64 * self.random.integers(3)) for _ in range(5)]
            run = np.searchsorted(np.sort(edges[: self.random.integers(6)]), np.arange(self.time), side="right")
            ids = 1 + np.cumsum(self.random.random(6) < 0.7)
            is_real = (self.random.random(6) < 0.7) | (np.arange(6) == np.bincount(run).argmax())
            return (ids * is_real)[run].astype(np.int32)

        return np.stack([row()] * self.batch if self.ordered else [row() for _ in range(self.batch)])

    def packing(self) -> dict[str, Any]:
        return {"segment_ids": self.ids()} if self.is_packed else {}

    def states(self) -> tuple[tuple[int, ...], dict[str, Any]]:
        """The leading axes of a recurrence's states, and the options that go with them."""
        if self.is_packed and not self.ordered and self.chance(0.4):
            return (self.batch, 6), {"return_state": True, "max_segments": 6}
        return (self.batch,), {"return_state": self.ordered or self.chance(0.5)}

    def some(self, **candidates: Any) -> dict[str, Any]:
        return {name: value for name, value in candidates.items() if self.chance(0.5)}


def _delta_tokens(draw: Draw) -> tuple[dict[str, Any], dict[str, Any]]:
    options = draw.some(qk_l2norm=True, scale=0.7)
    arrays = {name: draw.tokens(draw.few, draw.key_dim, unit="qk_l2norm" not in options) for name in "qk"}
    arrays["v"] = draw.tokens(draw.many, draw.value_dim)
    arrays["beta"] = 1 / (1 + np.exp(-2 * draw.normal(draw.batch, draw.time, draw.many)))
    return arrays | ({"g": draw.gates(draw.many)} if draw.chance(0.8) else {}), options


def delta(draw: Draw) -> Problem:
    (arrays, options), (leading, state_options) = _delta_tokens(draw), draw.states()
    arrays |= draw.some(initial_state=draw.normal(*leading, draw.many, draw.key_dim, draw.value_dim))
    return Problem(pallas_attn.gated_delta_rule, arrays, draw.packing(), options | state_options)


def step(draw: Draw) -> Problem:
    draw.time = draw.pick(2, 5, 8) if draw.ordered else draw.pick(1, 1, 3, 8)
    (arrays, options), pool = _delta_tokens(draw), draw.batch + 2
    layout = draw.some(slots=draw.random.permutation(pool + 1)[: draw.batch].astype(np.int32) - 1)
    arrays["state"] = draw.normal(pool if layout else draw.batch, draw.many, draw.key_dim, draw.value_dim)
    return Problem(pallas_attn.gated_delta_rule_step, arrays, layout, options)


def states(draw: Draw) -> Problem:
    draw.time, heads = min(draw.time, 600), draw.few
    size = draw.pick(*(size for size in (2, 7, 32, 64, 64, 100, 256) if size < draw.time or not draw.ordered))
    k, g = draw.tokens(heads, draw.key_dim, unit=True), draw.gates(heads)
    arrays = {"k": k, "w": (k.astype(np.float32) / 16).astype(k.dtype), "u": draw.tokens(heads, draw.value_dim)}
    arrays["g"] = np.concatenate([chunk.cumsum(1) for chunk in np.split(g, range(size, draw.time, size), 1)], 1)
    arrays |= draw.some(initial_state=draw.normal(draw.batch, heads, draw.key_dim, draw.value_dim))
    return Problem(pallas_attn.gated_delta_states, arrays, {}, {"chunk_size": size})


def linear(draw: Draw) -> Problem:
    causal, normalize = draw.ordered or draw.chance(0.75), draw.chance(0.4)
    draw.is_packed &= causal
    queries = draw.time if draw.ordered else draw.pick(draw.time, draw.time, min(draw.time, draw.length()))
    arrays: dict[str, Any] = {"q": draw.tokens(draw.many, draw.key_dim, time=queries)}
    arrays |= {"k": draw.tokens(draw.few, draw.key_dim), "v": draw.tokens(draw.few, draw.value_dim)}
    leading, options = draw.states()
    shape = *leading, draw.few, draw.key_dim
    sums = 1 + np.abs(draw.normal(*shape)) if normalize else None
    state: Any = draw.normal(*shape, draw.value_dim), sums
    arrays |= draw.some(initial_state=pallas_attn.LinearState(*state))
    if causal:  # over many extra keys, a strong decay would leave the initial state a gradient below float32's range
        arrays |= draw.some(g=draw.gates(draw.few) / max(1, (draw.time - queries) / 10))
    options |= {"feature_map": "elu+1", "normalize": True} if normalize else draw.some(feature_map="elu+1", scale=0.02)
    return Problem(pallas_attn.linear_attention, arrays, draw.packing(), options | {"causal": causal})


def softmax(draw: Draw) -> Problem:
    keys = draw.time = min(draw.time, 1500)
    is_plain = not draw.ordered and draw.chance(0.3)  # a call that cuDNN may take
    queries = keys if is_plain or draw.ordered or draw.is_packed else draw.pick(keys, 1, 5, min(draw.length(), 1500))
    arrays = {"q": draw.tokens(draw.many, draw.key_dim, time=queries)}
    arrays |= {"k": draw.tokens(draw.few, draw.key_dim), "v": draw.tokens(draw.few, draw.value_dim)}
    options = {"causal": draw.ordered or draw.chance(0.6)} | draw.some(window=draw.pick(7, 64, (100, 0), (9, 70)))
    if is_plain:
        return Problem(pallas_attn.flash_attention, arrays, {}, options | draw.some(scale=0.05))
    layout = draw.packing()
    options |= draw.some(soft_cap=5.0, scale=0.05, return_lse=True)
    arrays |= draw.some(sinks=draw.normal(draw.many))
    if not draw.ordered and draw.chance(0.4):
        lengths = [keys - draw.pick(0, 1), *draw.random.integers(keys + 1, size=draw.batch - 1)]
        layout["kv_lengths"] = np.array(lengths, np.int32)
    if not draw.ordered and draw.chance(0.25):
        leading = draw.pick(1, draw.batch), draw.pick(1, draw.many), draw.pick(1, queries)
        arrays |= draw.some(bias=draw.normal(*leading, keys))
        layout |= draw.some(mask=draw.normal(*leading, keys) > -1)
    return Problem(pallas_attn.flash_attention, arrays, layout, options)


def convolution(draw: Draw) -> Problem:
    taps, channels = draw.pick(2, 3, 4, 4, 8), draw.few * draw.key_dim + draw.pick(0, 0, 3)
    arrays = {"x": draw.tokens(1, channels)[:, :, 0], "weight": draw.normal(taps, channels)}
    arrays |= draw.some(bias=draw.normal(channels), initial_state=draw.tokens(1, channels, time=taps - 1)[:, :, 0])
    options = {"return_state": draw.ordered or draw.chance(0.5)} | draw.some(activation=None)
    return Problem(pallas_attn.causal_conv1d, arrays, draw.packing(), options)


OPS = {make.__name__: make for make in (delta, linear, softmax, convolution, states, step)}
