"""A softmax attention layer."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypeAlias, TypedDict, Unpack, overload

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import AbstractMesh, Mesh
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from pallas_attn.core import checks
from pallas_attn.core.arrays import ceil_div
from pallas_attn.core.collectives import SequenceAxis
from pallas_attn.core.sharding import MeshAxes, explicit_time_axis
from pallas_attn.decode.algebra import FLOAT8, cycle_of
from pallas_attn.flax import key_cache, rope
from pallas_attn.flax.cache.attention import CachedAttention
from pallas_attn.flax.cache.key_rows import KeyRows
from pallas_attn.flax.cache.ragged_attention import RaggedAttention
from pallas_attn.flax.calls import Boundaries, CallArrays, Context, Draft, Projected, Table
from pallas_attn.flax.documents import layout_of, ragged_layout
from pallas_attn.flax.hugging_face.attention import describe
from pallas_attn.flax.key_cache import AttentionCache, KeyCache, PagedAttentionCache, SomeKeyCache
from pallas_attn.flax.layer import Layer
from pallas_attn.flax.parallel.heads import KeyHeads, checked_key_heads
from pallas_attn.flax.parts import (
    AllHeadsNorm,
    HeadNorm,
    Initializer,
    checked_epsilon,
    default_kernel_init,
    into_heads,
    with_unit_rms,
)
from pallas_attn.flax.query_key import QueryKey
from pallas_attn.softmax import implementations
from pallas_attn.softmax.api import checked_cap, checked_window, flash_attention

_ROPE_BASE = 10000.0
Positions: TypeAlias = Int[Array, "#batch time"] | Int[Array, "3 #batch time"]


class _Keywords(TypedDict, total=False):
    """For the overloads: the keywords that do not change the result's type."""

    positions: jax.Array | None
    mask: jax.Array | None
    bias: jax.Array | None
    key_range: tuple[jax.Array, jax.Array] | None
    slots: jax.Array | None
    cu_seqlens: Boundaries | None
    sequence_axis: SequenceAxis | None


class Attention(Layer[Any]):
    """Projections, rotary positions and `flash_attention`.

    Positions start at 0 in each document and skip padding, unless a window makes padding inside a document count.

    Args:
      num_heads: the query heads.
      in_features: the width of the input.
      qkv_features: the width of all query heads together. None is `in_features`.
      out_features: None is `in_features`.
      num_kv_heads: the heads of k and v, which divide `num_heads`. None is `num_heads`.
      causal: a cache needs it.
      window: as in `flash_attention`, as are `scale` and `soft_cap`.
      rope_base: the base of RoPE's wavelengths, or None for no RoPE. Dim `i` is paired with dim `i + rope_dim / 2`, as
        in Hugging Face's Llama and Qwen.
      rope_dim: how many of each head's leading dims rotate. None is all.
      rope_scaling: for long texts, with the keys that Hugging Face's configs have. Its `rope_type` is "linear",
        "llama3", "yarn", "proportional" or "longrope". The last gives a document its `long_factor` once it has more
        than `original_max_position_embeddings` tokens. Cached keys cannot follow, so a row that passes that length in
        a later call than its first returns NaN. With `short_factor` equal to `long_factor`, any calls will do.
      rope_frequencies: one for each pair of dims that rotates, in radians per position, in place of the three above.
      rope_sections: lets a call pass three positions for each token, as Qwen3.5's images have. The pairs of dims take
        the time, the height and the width in turn, and this says how many take each.
      normalize_qk: an RMS norm of q and of k, before RoPE. True takes each head alone, and "all_heads" takes them
        together, as OLMo does.
      normalize_v: an RMS norm of each head of v, with no scale, as Gemma 4 has.
      share_kv: takes v from the key's projection, before k's norm and RoPE. The layer then has no `value`.
      use_output_gate: multiplies the attention's output by `sigmoid(gate(x))`, as Qwen3-Next does.
      use_sinks: learns one more logit for each head, as gpt-oss does.
      sow_max_logit: has each call without a cache sow an `nnx.Intermediate` named "max_logit", for Muon's QK-clip. It
        is each head's largest visible logit, float32 `[batch, heads]`. The attribute may be changed at any time.
      use_bias: in the projections. "qkv" leaves it out of the output's, as Qwen2 does.
      epsilon: of the RMS norms.
      dtype: of the computation. None is the common dtype of the input and the parameters.
      param_dtype: of the parameters.
      kernel_init: for the projections.
      implementation: as in `flash_attention`.
      interpret: as in `flash_attention`.
      rngs: for the initial values.
    """

    _explained_ops = ("flash_attention",)
    _cache_axes = key_cache.AXES
    _cache_dtypes = (*checks.FLOATS, FLOAT8)
    _describe = staticmethod(describe)

    def __init__(
        self,
        num_heads: int,
        in_features: int,
        qkv_features: int | None = None,
        out_features: int | None = None,
        num_kv_heads: int | None = None,
        *,
        causal: bool = True,
        window: int | tuple[int, int] | None = None,
        scale: float | None = None,
        soft_cap: float | None = None,
        rope_base: float | None = _ROPE_BASE,
        rope_dim: int | None = None,
        rope_scaling: Mapping[str, Any] | None = None,
        rope_frequencies: Sequence[float] | np.ndarray | jax.Array | None = None,
        rope_sections: Sequence[int] | None = None,
        normalize_qk: bool | Literal["all_heads"] = False,
        normalize_v: bool = False,
        share_kv: bool = False,
        use_output_gate: bool = False,
        use_sinks: bool = False,
        sow_max_logit: bool = False,
        use_bias: bool | Literal["qkv"] = False,
        epsilon: float = 1e-6,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        kernel_init: Initializer = default_kernel_init,
        implementation: str | None = None,
        interpret: bool = False,
        rngs: nnx.Rngs,
    ) -> None:
        if isinstance(use_bias, str) and use_bias != "qkv":
            raise ValueError(f"use_bias must be True, False or 'qkv', got {use_bias!r}")
        super().__init__(
            num_heads,
            in_features,
            qkv_features,
            out_features,
            use_bias=False if isinstance(use_bias, str) else use_bias,
            dtype=dtype,
            param_dtype=param_dtype,
            kernel_init=kernel_init,
            implementation=implementation,
            interpret=interpret,
            rngs=rngs,
        )
        self._use_bias = bool(use_bias)  # for the projections other than the output's, which exists by now
        self.num_kv_heads = checked_key_heads("num_kv_heads", num_kv_heads, num_heads)
        self.causal = checks.flag("causal", causal)
        if window is not None:
            checked_window(window)
        self.window = tuple(window) if isinstance(window, list) else window  # options must be hashable
        self.scale = None if scale is None else checks.number("scale", scale)
        self.soft_cap = checked_cap(soft_cap)
        self._set_rope(rope_base, rope_dim, rope_scaling, rope_frequencies)
        self.rope_sections = rope.checked_sections(rope_sections)
        if rope_sections is not None and (self._rope is None or self._long_rope is not None):
            raise ValueError("rope_sections needs RoPE, with a scaling other than 'longrope'")
        self.query = self._projection(rngs, heads=num_heads, dim=self.head_dim)
        self.key = self._projection(rngs, key_heads=self.num_kv_heads, dim=self.head_dim)
        share_kv = checks.flag("share_kv", share_kv)
        self.value = None if share_kv else self._projection(rngs, key_heads=self.num_kv_heads, dim=self.head_dim)
        self.value_epsilon = checked_epsilon(epsilon) if checks.flag("normalize_v", normalize_v) else None
        self.query_norm = self._norm(normalize_qk, "heads", num_heads, checked_epsilon(epsilon))
        self.key_norm = self._norm(normalize_qk, "key_heads", self.num_kv_heads, checked_epsilon(epsilon))
        use_output_gate = checks.flag("use_output_gate", use_output_gate)
        self.gate = self._projection(rngs, heads=num_heads, dim=self.head_dim) if use_output_gate else None
        self.sow_max_logit = checks.flag("sow_max_logit", sow_max_logit)
        self.axes = (("sinks", "heads"),)
        self.sinks = nnx.Param(jnp.zeros(num_heads, param_dtype)) if checks.flag("use_sinks", use_sinks) else None

    def _set_rope(
        self,
        base: float | None,
        dim: int | None,
        scaling: Mapping[str, Any] | None,
        frequencies: Sequence[float] | np.ndarray | jax.Array | None,
    ) -> None:
        self._special_rope: rope.Rope | None = None  # given or scaled, and so not a function of the base alone
        self._long_rope: rope.LongRope | None = None
        if frequencies is not None:
            if base not in (None, _ROPE_BASE) or dim is not None or scaling is not None:
                raise ValueError("rope_frequencies takes the place of rope_base, rope_dim and rope_scaling")
            self._special_rope = rope.given(frequencies, self.head_dim)
            self.rope_base = None
            self.rope_dim = 2 * len(self._special_rope.frequencies)
            return
        self.rope_base, self.rope_dim = rope.checked(base, dim, self.head_dim)
        if scaling is not None:
            if self.rope_base is None:
                raise ValueError("rope_scaling needs a rope_base")
            self._special_rope, self._long_rope = rope.short_and_long(self.rope_base, self.rope_dim, scaling)

    @property
    def _rope(self) -> rope.Rope | None:
        if self._special_rope is not None or self.rope_base is None:
            return self._special_rope
        return rope.plain(self.rope_base, self.rope_dim)

    def _norm(self, kind: bool | str, head_axis: str, heads: int, epsilon: float) -> HeadNorm | AllHeadsNorm | None:
        if not isinstance(kind, str):
            return HeadNorm(self.head_dim, epsilon, self.param_dtype) if checks.flag("normalize_qk", kind) else None
        if kind != "all_heads":
            raise ValueError(f"normalize_qk must be True, False or 'all_heads', got {kind!r}")
        return AllHeadsNorm(head_axis, heads, self.head_dim, epsilon, self.param_dtype)

    def _settings(self) -> dict[str, object]:
        stated = {name: value for name, value in super()._settings().items() if not name.startswith(("rope_", "sow_"))}
        # Text needs no sections, so a layer without them fits any.
        sections = {} if self.rope_sections is None else {"rope_sections": self.rope_sections}
        meant = {"scale": checks.scale(self.scale, self.head_dim), "window": self._window_size}
        return stated | sections | meant | {"RoPE": self._rope, "longrope": self._long_rope}

    def init_cache(self, batch: int, capacity: int, *, dtype: DTypeLike | None = None) -> AttentionCache:
        """An empty cache for documents of up to `capacity` tokens.

        With a window that fits the capacity, documents may have any length: each key overwrites the oldest.
        Otherwise a row that goes past the capacity returns NaN until it is reset.
        `dtype` is that of the keys and values, and of the attention to them. None is `dtype`, or else `param_dtype`.
        With float8_e4m3fn the attention has 16 bits, and a key or value past ±448 is stored as NaN.
        """
        key_cache.check_causal(self.causal)
        batch = checks.count("batch", batch)
        capacity = checks.count("capacity", capacity)
        return key_cache.empty(batch, capacity, self._key_heads().local, self.head_dim, self._cache_dtype(dtype))

    def init_paged_cache(
        self, batch: int, capacity: int, *, pages: int, page_size: int, dtype: DTypeLike | None = None
    ) -> PagedAttentionCache:
        """`init_cache` for rows that share a pool of `pages` pages of `page_size` tokens. The capacity is rounded up.

        The table starts as -1. Name a row's pages before its tokens reach them, with `cache._replace(page_table=...)`:
        a row that writes where it has no page returns NaN until it is reset.
        """
        key_cache.check_causal(self.causal)
        page_size = checks.count("page_size", page_size)
        return key_cache.empty_paged(
            batch=checks.count("batch", batch),
            entries=ceil_div(checks.count("capacity", capacity), page_size),
            pages=checks.count("pages", pages),
            page_size=page_size,
            key_heads=self._key_heads().local,
            dim=self.head_dim,
            dtype=self._cache_dtype(dtype),
        )

    def cache_specs(
        self,
        batch_axis: MeshAxes | str | None = None,
        head_axis: MeshAxes | str | None = None,
        *,
        mesh: Mesh | AbstractMesh | None = None,
        paged: bool = False,
    ) -> Any:
        """An `AttentionCache` of `PartitionSpec`s, or a `PagedAttentionCache` of them, which splits only its heads."""
        key_cache.check_batch_axis(batch_axis, paged=paged)
        return self._specs_of(PagedAttentionCache if paged else AttentionCache, batch_axis, head_axis, mesh)

    @overload
    def __call__(
        self, x: jax.Array, segment_ids: jax.Array | None = None, *, cache: None = None, **keywords: Unpack[_Keywords]
    ) -> jax.Array: ...

    @overload
    def __call__(
        self, x: jax.Array, segment_ids: jax.Array | None = None, *, cache: SomeKeyCache, **keywords: Unpack[_Keywords]
    ) -> tuple[jax.Array, SomeKeyCache]: ...

    def __call__(
        self,
        x: Float[Array, "batch time in_features"],
        segment_ids: Int[Array, "batch time"] | None = None,
        *,
        positions: Positions | None = None,
        mask: Bool[Array, "#batch #heads #time #keys"] | None = None,
        bias: Float[Array, "#batch #heads #time #keys"] | None = None,
        key_range: tuple[Int[Array, "batch time"], Int[Array, "batch time"]] | None = None,
        cache: KeyCache | None = None,
        slots: Int[Array, " batch"] | None = None,
        cu_seqlens: Boundaries | None = None,
        sequence_axis: SequenceAxis | None = None,
    ) -> jax.Array | tuple[jax.Array, KeyCache]:
        """Runs the layer. All but `positions`, `mask`, `bias` and `key_range` is as for the other layers.

        Args:
          x: the tokens.
          segment_ids: a document ends where the non-zero id changes. Id 0 is padding, whose output is 0. None continues
            the cached document.
          positions: the integers by which RoPE rotates each token, in place of the layer's own count. They change
            neither what a query sees nor where the cache keeps a key. With `rope_sections`, they may be
            `[3, batch, time]`: each token's time, height and width.
          mask: as in `flash_attention`, as are `bias` and `key_range`. They apply on top of the layer's `causal` and
            `window`. With a cache, their keys are a row's positions, up to its capacity, and there can be neither a
            window nor `segment_ids`.
          cache: from `init_cache` or `init_paged_cache`, or from the last call.
          slots: makes the cache a pool of any size, whose row `slots[b]` goes with row or sequence `b` of `x`.
          cu_seqlens: in place of `segment_ids`, for a batch of 1: `[0, end of the first sequence, ...]`.
          sequence_axis: inside `jax.shard_map`, the mesh axis over which time is split in equal, consecutive parts, or
            a tuple of axes with the major one first. On an explicit mesh, split the arrays instead.

        Returns:
          The output, or that and the next cache if one was given.
        """
        self._check_positions(positions)
        arrays = CallArrays(x, segment_ids, positions, slots, cu_seqlens=cu_seqlens)
        options = _checked_logit_options(x, self._out_kernel().shape[0], mask, bias, key_range)
        if options and cache is not None and (self.window is not None or segment_ids is not None):
            raise ValueError(
                f"With a cache, {' and '.join(options)} cannot be given with a window or segment_ids, as these move a "
                "key away from the index of its position; pad with cu_seqlens, and hide old keys with key_range"
            )
        return self._call(arrays._replace(**options), cache, sequence_axis)

    def draft(
        self,
        x: Float[Array, "batch time in_features"],
        cache: SomeKeyCache,
        *,
        slots: Int[Array, " batch"] | None = None,
        positions: Positions | None = None,
    ) -> tuple[Float[Array, "batch time out_features"], Draft[SomeKeyCache]]:
        """As for the other layers, with `positions` as in a call. The tokens need room only once they are accepted."""
        self._check_positions(positions)
        return self._draft(CallArrays(x, positions=positions, slots=slots), cache)

    def _check_positions(self, positions: jax.Array | None) -> None:
        if positions is not None and self._rope is None:
            raise ValueError("positions would change nothing, as this layer has no RoPE")

    def _checked_positions(self, given: jax.Array, batch: int, time: int) -> tuple[jax.Array, jax.Array | None]:
        """Three positions for each token become [batch, time, 3]."""
        if np.ndim(given) != 3:
            return super()._checked_positions(given, batch, time)
        if self.rope_sections is None or len(given) != 3:
            raise ValueError(
                f"positions must be [batch, time], or [3, batch, time] for a layer with rope_sections, "
                f"got {list(np.shape(given))} and rope_sections={self.rope_sections}"
            )
        check = super()._checked_positions
        positions, are_exact = zip(*(check(given[axis], batch, time) for axis in range(3)), strict=True)
        return jnp.stack(positions, 2), None if are_exact[0] is None else jnp.stack(are_exact).all(0)

    def _table(self) -> Table:
        return implementations.IMPLEMENTATIONS

    def _key_heads(self) -> KeyHeads:
        return KeyHeads.of(self.num_kv_heads, self.key)

    def _cache_sizes(self) -> dict[str, int]:
        return {"K": self.head_dim, "V": self.head_dim}

    def _draft_axes(self) -> dict[str, str]:
        return {"key": "batch time key_heads K", "value": "batch time key_heads V"}

    def _projected(self, x: jax.Array, context: Context) -> Projected:
        modules = {"query": self.query, "key": self.key, "value": self.value, "gate": self.gate}
        projected = into_heads(x, context.decode_backend, **modules)
        v = projected.get("value", projected["key"])
        if self.value_epsilon is not None:
            v = with_unit_rms(v, self.value_epsilon).astype(v.dtype)
        return projected | {"value": v}

    def _query_key(self, context: Context) -> QueryKey:
        norms = {"query": self.query_norm, "key": self.key_norm}
        present = {name: norm for name, norm in norms.items() if norm is not None}
        return QueryKey(present, self._rope, context.heads, self._long_rope, self.rope_sections, context.sequence_axis)

    def _attend(self, context: Context, q: jax.Array, k: jax.Array, v: jax.Array, **overrides: Any) -> Any:
        options: dict[str, Any] = {
            "causal": self.causal,
            "window": self.window,
            "scale": self.scale,
            "soft_cap": self.soft_cap,
            "sinks": None if self.sinks is None else self.sinks[...],
            "sequence_axis": context.sequence_axis,
            **context.logit_options,
            **context.choice,
        }
        k, v = context.heads.select_key_heads((k, v))
        return flash_attention(q, k, v, **options | overrides)

    def _gated(self, out: jax.Array, projected: Projected) -> jax.Array:
        if self.gate is None:
            return out
        return out.astype(jnp.float32) * jax.nn.sigmoid(projected["gate"].astype(jnp.float32))

    @property
    def _window_size(self) -> int | None:
        """How many positions a causal query sees, with its own."""
        return None if self.window is None else checked_window(self.window)[0] + 1

    def _cached(self, cache: KeyCache, context: Context, projected: Projected) -> CachedAttention:
        if context.sequence_axis is not None or not self.causal:
            raise ValueError("Attention's cache needs causal=True, and cannot be given with sequence_axis")
        key_cache.check_table(cache)
        rows = KeyRows(cache, context.slots, self._window_size)
        query_key = self._query_key(context)
        if rows.is_ring and query_key.rope is not None and context.positions is None:
            query_key = dataclasses.replace(query_key, rope=query_key.rope._replace(cycle=cycle_of(rows.capacity)))
        attend = functools.partial(self._attend, context)
        dtype = cache.keys.dtype
        if dtype == FLOAT8:
            dtype = jnp.dtype(jnp.float16 if projected["key"].dtype == jnp.float16 else jnp.bfloat16)
        return CachedAttention(rows, query_key, attend, context, dtype)

    def _without_cache(self, projected: Projected, context: Context) -> jax.Array:
        options: dict[str, Any]
        if context.sequences is None:
            layout = layout_of(projected["key"], context.segment_ids, context.sequence_axis, self.window is not None)
            options = {"segment_ids": layout.documents}
        else:
            layout, options = ragged_layout(context.sequences), context.packing
        q, k = self._query_key(context)(projected, layout, context.positions)
        if not self.sow_max_logit:
            return self._attend(context, q, k, projected["value"], **options)
        out, context.sown["max_logit"] = self._attend(
            context, q, k, projected["value"], return_max_logit=True, **options
        )
        return out

    def _mix(self, projected: Projected, cache: KeyCache | None, context: Context) -> tuple[jax.Array, KeyCache | None]:
        if cache is None:
            return self._gated(self._without_cache(projected, context), projected), None
        out, cache = self._cached(cache, context, projected).run(projected)
        return self._gated(out, projected), cache

    def _mix_ragged(self, projected: Projected, cache: KeyCache, context: Context) -> tuple[jax.Array, KeyCache]:
        assert context.sequences is not None
        out, cache = RaggedAttention(self._cached(cache, context, projected), context.sequences).run(projected)
        return self._gated(out, projected), cache

    def _verify(self, projected: Projected, cache: KeyCache, context: Context) -> tuple[jax.Array, KeyCache, Projected]:
        out, cache, kept = self._cached(cache, context, projected).verify(projected)
        return self._gated(out, projected), cache, kept

    def _replay(self, kept: Projected, counts: jax.Array, cache: KeyCache, context: Context) -> KeyCache:
        return self._cached(cache, context, kept).replay(kept["key"], kept["value"], counts)


def _checked_logit_options(x: object, heads: int, mask: object, bias: object, key_range: object) -> dict[str, Any]:
    """Those that are given, with all their axes. The op sees only a device's shards, so the sizes are checked here."""
    options: dict[str, Any] = {}
    batch, time, _ = checks.shaped("x", x, batch=None, time=None, features=None).shape
    for name, value in ("mask", mask), ("bias", bias):
        if value is not None:
            if explicit_time_axis(None, x):
                raise ValueError(f"{name} cannot be given with split time; use key_range, segment_ids or a window")
            *_, keys = 1, *checks.as_array(name, value).shape
            options[name] = checks.broadcasting(name, value, batch=batch, heads=heads, time=time, keys=keys)
    if key_range is not None:
        if not isinstance(key_range, tuple | list) or len(key_range) != 2:
            raise TypeError(f"key_range must be a pair of arrays, (start, stop), got {type(key_range).__name__}")
        options["key_range"] = tuple(checks.integer("key_range", end, batch=batch, time=time) for end in key_range)
    return options
