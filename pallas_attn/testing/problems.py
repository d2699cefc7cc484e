"""Seeded random calls of each op: shapes, dtypes, mixes of options, packings and gates."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

import pallas_attn
from pallas_attn.testing.draws import Draw, Sizes

# One problem may be a call of any op, so these two have no narrower type.
Keywords: TypeAlias = dict[str, Any]
Results: TypeAlias = Any

TOKENS = "q", "k", "v", "w", "u", "x", "g", "beta", "segment_ids"  # the arguments whose second axis is time
_MOST_DOCUMENTS = 6
_POOL = 9  # rows


class Problem(NamedTuple):
    """One call of an op, with its keywords in three groups."""

    op: Callable[..., Results]
    arrays: Keywords  # traced, with gradients
    layout: Keywords  # traced, without: ids, lengths, masks and slots
    options: Keywords  # static

    @property
    def tokens(self) -> np.ndarray:
        """An array with the call's time axis and dtype."""
        return next(self.arrays[name] for name in ("x", "k", "latents") if name in self.arrays)

    @property
    def has_gradients(self) -> bool:
        """The kernels that only decode have none."""
        only_decodes = self.op in (pallas_attn.gated_delta_rule_step, pallas_attn.latent_attention)
        return not only_decodes and "page_table" not in self.layout

    def call(self, arrays: Keywords, layout: Keywords) -> Results:
        return self.op(**arrays, **layout, **self.options)

    def __str__(self) -> str:
        arrays = jax.tree.map(lambda array: f"{array.dtype}{list(array.shape)}", self.arrays | self.layout)
        keywords = ", ".join(f"{name}={value}" for name, value in (arrays | self.options).items())
        return f"{self.op.__name__}({keywords})"


class CallDraw(Draw):
    """Draws a call's sizes and packing too.

    An `ordered` call is causal, returns its one state a row, and packs all rows alike, so it can be cut in time.
    A `large` one has sizes that need a GPU.
    """

    def __init__(
        self,
        seed: int,
        *,
        large: bool,
        ordered: bool = False,
        packed: bool = False,
        dtype: str | None = None,
        least_batch: int = 1,
    ) -> None:
        super().__init__(seed)
        self.large = large
        self.ordered = ordered
        dtype = dtype or self.pick("bfloat16", "bfloat16", "float16", "float32")
        batch = max(self.pick(1, 2, 3), least_batch)
        key_heads = self.pick(1, 2)
        self.is_packed = packed or self.chance(0.5)
        group = self.pick(1, 1, 2, 3)
        time = self.length()
        dims = (16, 40, 64, 64, 96, 128, 128, 128, 192, 256) if large else (16, 24, 32)
        key_dim = self.pick(*dims)
        value_dim = self.pick(key_dim, self.pick(*dims))
        if large and time < 500 and self.chance(0.25):  # more heads than SMs
            key_heads *= 24
        self.sizes = Sizes(
            time=time,
            batch=batch,
            heads=group * key_heads,
            key_heads=key_heads,
            key_dim=key_dim,
            value_dim=value_dim,
            dtype=jnp.dtype(dtype),
        )

    def with_time(self, time: int) -> Sizes:
        """Gives the call another length, and returns its sizes."""
        self.sizes = dataclasses.replace(self.sizes, time=time)
        return self.sizes

    def length(self) -> int:
        """At a tile's edge, or anywhere. The longest are split across SMs."""
        limits = (200, 500, 1500, 6000) if self.large else (70, 150)
        anywhere = [int(self.random.integers(8, limit)) for limit in limits]
        return self.pick(*anywhere, self.pick(16, 17, 63, 64, 65, 127, 128, 129))

    def mixed_gates(self, heads: int) -> np.ndarray:
        """Heads that hardly decay beside heads that forget within a few tokens."""
        rates = self.random.choice([0.0005, 0.02, 0.2, 1.5], heads).astype(np.float32)
        return self.gates(self.sizes.batch, self.sizes.time, heads, rate=rates)

    def any_gates(self, heads: int) -> np.ndarray:
        """Beside `mixed_gates`, some heads whose gates are 0, -10 and -inf."""
        gates = self.mixed_gates(heads)
        extremes = self.random.choice(np.array([0, -10, -np.inf], np.float32), gates.shape, p=[0.7, 0.25, 0.05])
        return np.where(self.random.random(heads) < 0.3, extremes, gates)

    def channel_gates(self, heads: int) -> np.ndarray:
        """In each head, channels that never decay beside channels that forget at once, and a few gates of -inf."""
        sizes = self.sizes
        rates = self.random.choice([0, 0.02, 0.2, 1.5, 20], (heads, sizes.key_dim)).astype(np.float32)
        g = self.gates(sizes.batch, sizes.time, heads, sizes.key_dim, rate=rates)
        g[self.random.random(g.shape) < 0.002] = -np.inf
        return g

    def _row_of_ids(self) -> np.ndarray:
        """Up to 6 runs, each a new document, more of the last one, or padding. The longest run is no padding."""
        time, most = self.sizes.time, _MOST_DOCUMENTS
        edges = [self.pick(self.random.integers(time), 64 * self.random.integers(3)) for _ in range(most - 1)]
        run = np.searchsorted(np.sort(edges[: self.random.integers(most)]), np.arange(time), side="right")
        ids = 1 + np.cumsum(self.random.random(most) < 0.7)
        is_real = (self.random.random(most) < 0.7) | (np.arange(most) == np.bincount(run).argmax())
        return (ids * is_real)[run].astype(np.int32)

    def packing(self) -> Keywords:
        if not self.is_packed:
            return {}
        if self.ordered:
            return {"segment_ids": np.stack([self._row_of_ids()] * self.sizes.batch)}
        return {"segment_ids": np.stack([self._row_of_ids() for _ in range(self.sizes.batch)])}

    def states(self) -> tuple[tuple[int, ...], Keywords]:
        """The leading axes of a recurrence's states, and the options that go with them."""
        if self.is_packed and not self.ordered and self.chance(0.4):
            return (self.sizes.batch, _MOST_DOCUMENTS), {"return_state": True, "max_segments": _MOST_DOCUMENTS}
        return (self.sizes.batch,), {"return_state": self.ordered or self.chance(0.5)}


def _delta_tokens(draw: CallDraw) -> tuple[Keywords, Keywords]:
    """The arrays and the options that the rule and its step share."""
    sizes = draw.sizes
    options = draw.some(qk_l2norm=True, scale=0.7)
    arrays = draw.delta_rule_tokens(sizes, unit="qk_l2norm" not in options)
    arrays["beta"] = draw.sigmoid(sizes.batch, sizes.time, sizes.heads, spread=2)
    kind_of_gate = draw.random.random()
    if kind_of_gate < 0.25:
        arrays["g"] = draw.channel_gates(sizes.heads)
    elif kind_of_gate < 0.8:
        arrays["g"] = draw.any_gates(sizes.heads)
    return arrays, options


def delta(draw: CallDraw) -> Problem:
    sizes = draw.sizes
    arrays, options = _delta_tokens(draw)
    leading, state_options = draw.states()
    arrays |= draw.some(initial_state=draw.normal(*leading, sizes.heads, sizes.key_dim, sizes.value_dim))
    return Problem(pallas_attn.gated_delta_rule, arrays, draw.packing(), options | state_options)


def delta_with_channel_gates(draw: CallDraw) -> Problem:
    problem = delta(draw)
    problem.arrays["g"] = draw.channel_gates(draw.sizes.heads)
    return problem


def step(draw: CallDraw) -> Problem:
    sizes = draw.with_time(draw.pick(2, 5, 8) if draw.ordered else draw.pick(1, 1, 3, 8))
    arrays, options = _delta_tokens(draw)
    pool = sizes.batch + 2
    layout = draw.some(slots=draw.random.permutation(pool + 1)[: sizes.batch].astype(np.int32) - 1)
    arrays["state"] = draw.normal(pool if layout else sizes.batch, sizes.heads, sizes.key_dim, sizes.value_dim)
    if not draw.ordered:
        layout |= draw.some(commit=draw.random.integers(sizes.time + 1, size=sizes.batch, dtype=np.int32))
    return Problem(pallas_attn.gated_delta_rule_step, arrays, layout, options)


def states(draw: CallDraw) -> Problem:
    sizes = draw.with_time(min(draw.sizes.time, 600))
    heads = sizes.key_heads
    chunk_size = draw.pick(*(size for size in (2, 7, 32, 64, 64, 100, 256) if size < sizes.time or not draw.ordered))
    k = draw.like(sizes.of_tokens(heads, sizes.key_dim), unit=True)
    chunks_of_g = np.split(draw.mixed_gates(heads), range(chunk_size, sizes.time, chunk_size), 1)
    arrays: Keywords = {
        "k": k,
        "w": (k.astype(np.float32) / 16).astype(k.dtype),
        "u": draw.like(sizes.of_tokens(heads, sizes.value_dim)),
        "g": np.concatenate([chunk.cumsum(1) for chunk in chunks_of_g], 1),
    }
    arrays |= draw.some(initial_state=draw.normal(sizes.batch, heads, sizes.key_dim, sizes.value_dim))
    return Problem(pallas_attn.gated_delta_states, arrays, {}, {"chunk_size": chunk_size})


def linear(draw: CallDraw) -> Problem:
    sizes = draw.sizes
    causal = draw.ordered or draw.chance(0.75)
    normalize = draw.chance(0.4)
    draw.is_packed &= causal
    queries = sizes.time if draw.ordered else draw.pick(sizes.time, sizes.time, min(sizes.time, draw.length()))
    arrays: Keywords = draw.attention_tokens(sizes, queries)
    leading, options = draw.states()
    shape = *leading, sizes.key_heads, sizes.key_dim
    k_sum = 1 + np.abs(draw.normal(*shape)) if normalize else None
    state: Keywords = {"kv": draw.normal(*shape, sizes.value_dim), "k_sum": k_sum}
    arrays |= draw.some(initial_state=pallas_attn.LinearState(**state))
    if causal:  # over many extra keys, a strong decay would leave the initial state a gradient below float32's range
        arrays |= draw.some(g=draw.any_gates(sizes.key_heads) / max(1, (sizes.time - queries) / 10))
    options |= {"feature_map": "elu+1", "normalize": True} if normalize else draw.some(feature_map="elu+1", scale=0.02)
    layout = draw.packing()
    if "g" in arrays and queries == sizes.time and draw.chance(0.2):
        arrays["g"] = draw.channel_gates(sizes.key_heads)
    return Problem(pallas_attn.linear_attention, arrays, layout, options | {"causal": causal})


def linear_with_channel_gates(draw: CallDraw) -> Problem:
    draw.ordered = True  # a gate needs a causal call
    problem = linear(draw)
    problem.arrays["g"] = draw.channel_gates(draw.sizes.key_heads)
    return problem


def linear_with_shared_keys(draw: CallDraw) -> Problem:
    """Mamba-2's heads: groups of value heads share q and k."""
    draw.sizes = sizes = dataclasses.replace(draw.sizes, heads=draw.sizes.key_heads * draw.pick(2, 3, 8))
    arrays: Keywords = draw.delta_rule_tokens(sizes)
    leading, options = draw.states()
    state: Keywords = {"kv": draw.normal(*leading, sizes.heads, sizes.key_dim, sizes.value_dim)}
    arrays |= draw.some(g=draw.any_gates(sizes.heads), initial_state=pallas_attn.LinearState(**state))
    return Problem(pallas_attn.linear_attention, arrays, draw.packing(), options)


def softmax(draw: CallDraw) -> Problem:
    sizes = draw.with_time(min(draw.sizes.time, 1500))
    keys = sizes.time
    is_plain = not draw.ordered and draw.chance(0.3)  # a call that cuDNN may take
    queries = keys if is_plain or draw.ordered or draw.is_packed else draw.pick(keys, 1, 5, min(draw.length(), 1500))
    arrays: Keywords = draw.attention_tokens(sizes, queries)
    options: Keywords = {"causal": draw.ordered or draw.chance(0.6)}
    options |= draw.some(window=draw.pick(7, 64, (100, 0), (9, 70)))
    if is_plain:
        return Problem(pallas_attn.flash_attention, arrays, {}, options | draw.some(scale=0.05))
    layout = draw.packing()
    options |= draw.some(soft_cap=5.0, scale=0.05, return_lse=True)
    arrays |= draw.some(sinks=draw.normal(sizes.heads))
    if not draw.ordered and draw.chance(0.4):
        lengths = [keys - draw.pick(0, 1), *draw.random.integers(keys + 1, size=sizes.batch - 1)]
        layout["kv_lengths"] = np.array(lengths, np.int32)
    if not draw.ordered and draw.chance(0.25):
        leading = draw.pick(1, sizes.batch), draw.pick(1, sizes.heads), draw.pick(1, queries)
        arrays |= draw.some(bias=draw.normal(*leading, keys))
        layout |= draw.some(mask=draw.normal(*leading, keys) > -1)
    return Problem(pallas_attn.flash_attention, arrays, layout, options)


def softmax_in_pages(draw: CallDraw) -> Problem:
    """Decoding or a chunk of prefill. Rows may share pages, and unused entries lie outside the pool."""
    sizes = draw.sizes
    page_size = draw.pick(16, 32, 64, 256)
    pages = 1 + min(sizes.time, 1500) // page_size
    pool = sizes.batch * pages
    queries = draw.pick(1, 1, 5, min(sizes.time, 200))
    arrays: Keywords = draw.attention_tokens(dataclasses.replace(sizes, time=pages * page_size), queries)
    arrays |= {name: arrays[name].reshape(pool, page_size, sizes.key_heads, -1) for name in "kv"}
    arrays |= draw.some(sinks=draw.normal(sizes.heads))
    lengths = draw.random.integers(1, pages * page_size + 1, sizes.batch, np.int32)
    table = draw.random.integers(pool, size=(sizes.batch, pages), dtype=np.int32)
    table[np.arange(pages) * page_size >= lengths[:, None]] = draw.pick(-1, pool)
    options = {"causal": True} | draw.some(window=draw.pick(7, 100), soft_cap=5.0, return_lse=True)
    return Problem(pallas_attn.flash_attention, arrays, {"page_table": table, "kv_lengths": lengths}, options)


def softmax_with_ranges(draw: CallDraw) -> Problem:
    """Each query has a range of keys, or a mask hides whole tiles. On a GPU, some heads are wider than 256."""
    if draw.large and draw.chance(0.3):
        dim = draw.pick(320, 512)
        draw.sizes = dataclasses.replace(draw.sizes, key_heads=1, heads=2, key_dim=dim, value_dim=dim)
    sizes = draw.with_time(min(draw.sizes.time, 1500))
    arrays: Keywords = draw.attention_tokens(sizes)
    block, layout = np.arange(sizes.time, dtype=np.int32) // (width := draw.pick(16, 100, 256)), draw.packing()
    if draw.chance(0.6):
        start = np.tile((block - draw.pick(0, 1, 100)) * width, (sizes.batch, 1))
        layout["key_range"] = start, (block + 1) * width + draw.random.integers(-9, 9, start.shape, np.int32)
    if "key_range" not in layout or draw.chance(0.3):
        blocks = draw.normal(draw.pick(1, sizes.batch), draw.pick(1, sizes.heads), *[int(block[-1]) + 1] * 2)
        layout["mask"] = (blocks > 0)[:, :, block[:, None], block[None]] | (block[:, None] == block[None])
    options = draw.some(causal=True, soft_cap=5.0, return_lse=True, return_max_logit=True)
    return Problem(pallas_attn.flash_attention, arrays, layout, options)


def softmax_on_a_ragged_batch(draw: CallDraw) -> Problem:
    """A server's step on pages, which may hold 8-bit keys and values."""
    problem = softmax_in_pages(draw)
    sizes, lengths = draw.sizes, problem.layout["kv_lengths"]
    queries = [min(length, draw.pick(0, 1, 1, 4, 200)) for length in lengths]
    problem.layout["cu_seqlens"] = np.cumsum([0, *queries], dtype=np.int32)
    problem.arrays["q"] = draw.normal(1, sum(queries) + 3, sizes.heads, sizes.key_dim).astype(sizes.dtype)
    if jnp.dtype(sizes.dtype).itemsize == 2 and draw.chance(0.4):
        problem.arrays.update({name: problem.arrays[name].astype(jnp.float8_e4m3fn) for name in "kv"})
    return problem


def recurrence_on_a_pool(draw: CallDraw) -> Problem:
    """A server's step through either recurrence: prompts, single tokens, and sequences that are empty or skipped."""
    draw.sizes, draw.ordered, draw.is_packed = dataclasses.replace(draw.sizes, batch=1), True, False
    problem = draw.pick(delta, delta, delta_with_channel_gates, linear, linear_with_shared_keys)(draw)
    lengths = [draw.pick(0, 1, 1, 64, int(draw.random.integers(draw.sizes.time))) for _ in range(_MOST_DOCUMENTS)]
    layout = {
        "cu_seqlens": np.minimum(np.cumsum([0, 1, *lengths], dtype=np.int32), draw.sizes.time),
        "slots": draw.random.permutation(_POOL + 1)[: 1 + len(lengths)].astype(np.int32) - 1,
        "has_initial_state": draw.normal(1 + len(lengths)) < 0.7,
    }
    _, state = jax.eval_shape(problem.call, problem.arrays, {})
    pool = jax.tree.map(lambda like: draw.sigmoid(_POOL, *like.shape[1:]), state)
    return problem._replace(arrays=problem.arrays | {"initial_state": pool}, layout=layout)


def softmax_of_many_queries(draw: CallDraw) -> Problem:
    """Each key's gradients, and those of a bias that all queries share, are sums of a great many terms."""
    draw.sizes = dataclasses.replace(draw.sizes, batch=1, key_heads=1, heads=draw.pick(1, 2), time=draw.pick(16, 40))
    arrays: Keywords = draw.attention_tokens(draw.sizes, int(draw.random.integers(2**16, 2**17)))
    arrays |= draw.some(bias=draw.normal(draw.sizes.time).astype(draw.sizes.dtype))
    return Problem(pallas_attn.flash_attention, arrays, {}, draw.some(soft_cap=5.0, scale=0.05))


def latent(draw: CallDraw) -> Problem:
    """Decoding, drafts, a chunk or a ragged batch, on a plain cache, on pages, or on the call's own latents."""
    sizes = draw.sizes
    dims = ((576, 512), (576, 512), (320, 256), (200, 136), (64, 64)) if draw.large else ((48, 32), (24, 24), (40, 12))
    dim, value_dim = draw.pick(*dims)
    heads = draw.pick(1, 3, 16, 20, 32, 64, 128) if draw.large else draw.pick(1, 3, 20)
    queries = draw.pick(1, 1, 3, 8, min(sizes.time, 100))
    batch, rows, keys = sizes.batch, sizes.batch, sizes.time
    layout: Keywords = {}
    if draw.is_packed:
        batch, rows, queries = 1, draw.pick(1, 4, 9), queries + 4
        layout["cu_seqlens"] = np.array([0, *np.sort(draw.random.integers(queries + 1, size=rows))], np.int32)
    if draw.chance(0.8):
        layout["kv_lengths"] = draw.random.integers(keys + 1, size=rows, dtype=np.int32)
    elif draw.is_packed:
        rows, keys = 1, queries
    if "kv_lengths" in layout and draw.chance(0.6):
        page_size = draw.pick(8, 16, 48, 64, 256)
        pages = 1 + keys // page_size
        table = draw.random.integers(rows * pages, size=(rows, pages), dtype=np.int32)
        table[np.arange(pages) * page_size >= layout["kv_lengths"][:, None]] = draw.pick(-1, rows * pages)
        layout["page_table"], rows, keys = table, rows * pages, page_size
    shapes = {"q": (batch, queries, heads, dim), "latents": (rows, keys, dim)}
    arrays = {name: draw.normal(*shape).astype(sizes.dtype) for name, shape in shapes.items()}
    options = {"value_dim": value_dim, "scale": dim**-0.5, "causal": draw.chance(0.75)} | draw.some(return_lse=True)
    return Problem(pallas_attn.latent_attention, arrays, layout, options)


def convolution(draw: CallDraw) -> Problem:
    sizes = draw.sizes
    taps = draw.pick(2, 3, 4, 4, 8)
    channels = sizes.key_heads * sizes.key_dim + draw.pick(0, 0, 3)

    def tokens(time: int) -> np.ndarray:
        return draw.normal(sizes.batch, time, channels).astype(sizes.dtype)

    arrays: Keywords = {"x": tokens(sizes.time), "weight": draw.normal(taps, channels)}
    arrays |= draw.some(bias=draw.normal(channels), initial_state=tokens(taps - 1))
    options = {"return_state": draw.ordered or draw.chance(0.5)} | draw.some(activation=None)
    return Problem(pallas_attn.causal_conv1d, arrays, draw.packing(), options)


OPS = {make.__name__: make for make in (delta, linear, softmax, convolution, states, step)}
# These calls run on kernels, or parts of kernels, of their own, so they are not left to chance.
_RECURRENCES = delta_with_channel_gates, linear_with_channel_gates, linear_with_shared_keys, recurrence_on_a_pool
_ATTENTIONS = softmax_in_pages, softmax_with_ranges, softmax_on_a_ragged_batch, latent
VARIANTS = {make.__name__: make for make in (*_RECURRENCES, *_ATTENTIONS)}
# For the property `sums`.
LONG_SUMS = {"softmax": softmax_of_many_queries}
