"""A layer of multi-head latent attention (MLA), as in DeepSeek-V2. `latent/algebra.py` has its formulas."""

import functools
from collections.abc import Mapping
from typing import Any, overload

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import AbstractMesh, Mesh
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from pallas_attn.core import checks
from pallas_attn.core.arrays import ceil_div
from pallas_attn.core.collectives import SequenceAxis
from pallas_attn.core.sharding import MeshAxes
from pallas_attn.decode.algebra import Rope
from pallas_attn.flax import key_cache, latent_cache, rope
from pallas_attn.flax.cache.key_rows import KeyRows
from pallas_attn.flax.cache.latent_attention import CachedLatentAttention, UpProjections, with_shared_key
from pallas_attn.flax.calls import Boundaries, CallArrays, Context, Draft, Projected, Table
from pallas_attn.flax.documents import layout_of
from pallas_attn.flax.hugging_face.latent_attention import describe
from pallas_attn.flax.latent_cache import AnyLatentCache, LatentCache, PagedLatentCache, SomeLatentCache
from pallas_attn.flax.layer import Layer
from pallas_attn.flax.parts import (
    HeadNorm,
    Initializer,
    Module,
    Projection,
    checked_epsilon,
    default_kernel_init,
    into_heads,
    projection_in,
)
from pallas_attn.softmax import implementations
from pallas_attn.softmax.api import flash_attention


class LatentAttention(Layer[Any]):
    """Softmax attention whose keys and values are projections of one short latent for each token.

    The cache holds `kv_rank + rope_dim` numbers for a token, whatever the number of heads. Training and prefill expand
    the latents and call `flash_attention`. Decoding calls `latent_attention` on the cache as it is. Positions start at
    0 in each document and skip padding.

    Args:
      num_heads: of the queries, and of the expanded keys and values.
      in_features: the width of the input.
      qkv_features: the width of all value heads together. None is `in_features`.
      out_features: None is `in_features`.
      kv_rank: the latent's width. None is that of four value heads.
      query_rank: q also passes through a normalised latent, of this width. None projects it from the input directly.
      key_dim: the dims of each head's key that come from the latent, and have no RoPE. None is a value head's width.
      rope_dim: the further dims of q and k, which have RoPE. All heads share this part of k. None is half a value
        head's width, rounded up to an even number.
      rope_base: the base of RoPE's wavelengths. None keeps those dims and never rotates them, as Kimi Linear does.
      rope_scaling: as in `Attention`, but for "longrope".
      rope_interleave: pairs adjacent dims, as DeepSeek does. Otherwise dim `i` is paired with dim `i + rope_dim / 2`.
      position_scale: a pair `(beta, length)` multiplies q by `1 + beta * log(1 + position // length)`, as in Mistral 4.
      scale: multiplies `q.k`. None is `(key_dim + rope_dim) ** -0.5`.
      causal: a cache needs it.
      use_bias: in the projections to the latents, and in the output's.
      epsilon: of the latents' RMS norms.
      dtype: of the computation. None is the common dtype of the input and the parameters.
      param_dtype: of the parameters.
      kernel_init: for the projections.
      implementation: as in `flash_attention`. `latent_attention` takes it too, if it has one of that name.
      interpret: as in `flash_attention`.
      rngs: for the initial values.
    """

    _explained_ops = ("flash_attention", "latent_attention")
    _cache_axes = latent_cache.AXES
    _describe = staticmethod(describe)

    def __init__(
        self,
        num_heads: int,
        in_features: int,
        qkv_features: int | None = None,
        out_features: int | None = None,
        *,
        kv_rank: int | None = None,
        query_rank: int | None = None,
        key_dim: int | None = None,
        rope_dim: int | None = None,
        rope_base: float | None = 10000.0,
        rope_scaling: Mapping[str, Any] | None = None,
        rope_interleave: bool = False,
        position_scale: tuple[float, int] | None = None,
        scale: float | None = None,
        causal: bool = True,
        use_bias: bool = False,
        epsilon: float = 1e-6,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        kernel_init: Initializer = default_kernel_init,
        implementation: str | None = None,
        interpret: bool = False,
        rngs: nnx.Rngs,
    ) -> None:
        super().__init__(
            num_heads,
            in_features,
            qkv_features,
            out_features,
            use_bias=use_bias,
            dtype=dtype,
            param_dtype=param_dtype,
            kernel_init=kernel_init,
            implementation=implementation,
            interpret=interpret,
            rngs=rngs,
        )
        self.kv_rank = checks.count("kv_rank", 4 * self.head_dim if kv_rank is None else kv_rank)
        self.query_rank = None if query_rank is None else checks.count("query_rank", query_rank)
        self.key_dim = checks.count("key_dim", self.head_dim if key_dim is None else key_dim)
        self.rope_dim = checks.count("rope_dim", 2 * ceil_div(self.head_dim, 4) if rope_dim is None else rope_dim, 0)
        self.rope_interleave = checks.flag("rope_interleave", rope_interleave)
        self._rope = _checked_rope(rope_base, self.rope_dim, rope_scaling, self.rope_interleave)
        self.position_scale = _checked_position_scale(position_scale)
        self.scale = checks.scale(scale, self.key_dim + self.rope_dim)
        self.causal = checks.flag("causal", causal)
        epsilon = checked_epsilon(epsilon)

        def into_each_head(inputs: dict[str, int], dim: int) -> Projection:
            outputs = {"heads": num_heads, "dim": dim}
            return Projection(
                inputs, outputs, use_bias=False, kernel_init=kernel_init, param_dtype=param_dtype, rngs=rngs
            )

        self.query_down = None if query_rank is None else self._projection(rngs, rank=query_rank)
        self.query_norm = None if query_rank is None else HeadNorm(query_rank, epsilon, param_dtype)
        query_inputs = {"features": in_features} if query_rank is None else {"rank": query_rank}
        self.query = into_each_head(query_inputs, self.key_dim + self.rope_dim)
        self.latent = self._projection(rngs, rank=self.kv_rank + self.rope_dim)
        self.latent_norm = HeadNorm(self.kv_rank, epsilon, param_dtype)
        self.key = into_each_head({"rank": self.kv_rank}, self.key_dim)
        self.value = into_each_head({"rank": self.kv_rank}, self.head_dim)

    def _settings(self) -> dict[str, object]:
        return super()._settings() | {"RoPE": self._rope}

    def init_cache(self, batch: int, capacity: int, *, dtype: DTypeLike | None = None) -> LatentCache:
        """An empty cache for documents of up to `capacity` tokens. A row that has more returns NaN until it is reset.

        `dtype` is that of the latents, and of the attention to them. None is `dtype`, or else `param_dtype`.
        """
        batch, capacity = checks.count("batch", batch), checks.count("capacity", capacity)
        return LatentCache(self._no_latents(batch, capacity, dtype), *_empty_rows(batch, capacity))

    def init_paged_cache(
        self, batch: int, capacity: int, *, pages: int, page_size: int, dtype: DTypeLike | None = None
    ) -> PagedLatentCache:
        """`init_cache` for rows that share a pool of pages. The caller fills its table, as for `Attention`."""
        batch, page_size = checks.count("batch", batch), checks.count("page_size", page_size)
        entries = ceil_div(checks.count("capacity", capacity), page_size)
        latents = self._no_latents(checks.count("pages", pages), page_size, dtype)
        return PagedLatentCache(
            latents, jnp.full((batch, entries), -1, jnp.int32), *_empty_rows(batch, entries * page_size)
        )

    def _no_latents(self, rows: int, tokens: int, dtype: DTypeLike | None) -> jax.Array:
        key_cache.check_causal(self.causal)
        return jnp.zeros((rows, tokens, self.kv_rank + self.rope_dim), self._cache_dtype(dtype))

    def cache_specs(
        self,
        batch_axis: MeshAxes | str | None = None,
        head_axis: MeshAxes | str | None = None,
        *,
        mesh: Mesh | AbstractMesh | None = None,
        paged: bool = False,
    ) -> Any:
        """A `LatentCache` of `PartitionSpec`s, or a `PagedLatentCache`. All devices of `head_axis` hold all latents."""
        key_cache.check_batch_axis(batch_axis, paged=paged)
        return self._specs_of(PagedLatentCache if paged else LatentCache, batch_axis, head_axis, mesh)

    @overload
    def __call__(
        self,
        x: Float[Array, "batch time in_features"],
        segment_ids: Int[Array, "batch time"] | None = None,
        *,
        positions: Int[Array, "#batch time"] | None = None,
        cache: None = None,
        cu_seqlens: Boundaries | None = None,
        sequence_axis: SequenceAxis | None = None,
    ) -> Float[Array, "batch time out_features"]: ...

    @overload
    def __call__(
        self,
        x: Float[Array, "batch time in_features"],
        segment_ids: Int[Array, "batch time"] | None = None,
        *,
        positions: Int[Array, "#batch time"] | None = None,
        cache: SomeLatentCache,
        slots: Int[Array, " batch"] | None = None,
        cu_seqlens: Boundaries | None = None,
        sequence_axis: SequenceAxis | None = None,
    ) -> tuple[Float[Array, "batch time out_features"], SomeLatentCache]: ...

    def __call__(
        self,
        x: Float[Array, "batch time in_features"],
        segment_ids: Int[Array, "batch time"] | None = None,
        *,
        positions: Int[Array, "#batch time"] | None = None,
        cache: AnyLatentCache | None = None,
        slots: Int[Array, " batch"] | None = None,
        cu_seqlens: Boundaries | None = None,
        sequence_axis: SequenceAxis | None = None,
    ) -> jax.Array | tuple[jax.Array, AnyLatentCache]:
        """Runs the layer. The arguments are as for the other layers, and `positions` as for `Attention`."""
        self._check_positions(positions)
        return self._call(CallArrays(x, segment_ids, positions, slots, cu_seqlens=cu_seqlens), cache, sequence_axis)

    def draft(
        self,
        x: Float[Array, "batch time in_features"],
        cache: SomeLatentCache,
        *,
        slots: Int[Array, " batch"] | None = None,
        positions: Int[Array, "#batch time"] | None = None,
    ) -> tuple[Float[Array, "batch time out_features"], Draft[SomeLatentCache]]:
        """As for the other layers, with `positions` as in a call. The tokens need room only once they are accepted."""
        self._check_positions(positions)
        return self._draft(CallArrays(x, positions=positions, slots=slots), cache)

    def _check_positions(self, positions: jax.Array | None) -> None:
        if positions is not None and self._rope is None and self.position_scale is None:
            raise ValueError("positions would change nothing, as this layer has no RoPE")

    def _table(self) -> Table:
        return implementations.IMPLEMENTATIONS

    def _cache_sizes(self) -> dict[str, int]:
        return {"latent": self.kv_rank + self.rope_dim}

    def _draft_axes(self) -> dict[str, str]:
        return {"latent": "batch time latent"}

    def _projected(self, x: jax.Array, context: Context) -> Projected:
        """The query, and the latent with the shared key after it. Neither has its RoPE yet."""

        def normalised(norm: HeadNorm, latent: jax.Array) -> jax.Array:
            return norm(latent[:, :, None])[:, :, 0].astype(x.dtype)

        backend = context.decode_backend
        if self.query_norm is None:
            projected = into_heads(x, backend, query=self.query, latent=self.latent)
        else:
            projected = into_heads(x, backend, query=self.query_down, latent=self.latent)
            projected |= into_heads(normalised(self.query_norm, projected["query"]), backend, query=self.query)
        latent, shared_key = jnp.split(projected["latent"], [self.kv_rank], 2)
        return projected | {"latent": jnp.concatenate([normalised(self.latent_norm, latent), shared_key], 2)}

    def _rotated(self, context: Context, projected: Projected, counted: jax.Array) -> tuple[jax.Array, jax.Array]:
        """q and the latents, at the user's positions, or else at the `counted` ones."""
        positions = counted if context.positions is None else context.positions

        def rotate_end(x: jax.Array) -> jax.Array:
            if self._rope is None:
                return x
            start, end = jnp.split(x, [x.shape[3] - self.rope_dim], 3)
            if self.rope_interleave:  # q and k are reordered alike, which leaves their product as it is.
                end = jnp.concatenate([end[..., 0::2], end[..., 1::2]], 3)
            return jnp.concatenate(
                [start, rope.rotate(end.astype(jnp.float32), positions, self._rope).astype(x.dtype)], 3
            )

        q = rotate_end(projected["query"])
        if self.position_scale is not None:
            beta, length = self.position_scale
            factor = 1 + beta * jnp.log1p((jnp.maximum(positions, 0) // length).astype(jnp.float32))
            q = (q.astype(jnp.float32) * factor[..., None, None]).astype(q.dtype)
        return q, rotate_end(projected["latent"][:, :, None])[:, :, 0]

    def _cached(self, cache: AnyLatentCache, context: Context) -> CachedLatentAttention:
        if context.sequence_axis is not None or not self.causal:
            raise ValueError("LatentAttention's cache needs causal=True, and cannot be given with sequence_axis")
        key_cache.check_table(cache)
        up = UpProjections(*(_kernel_of(module, cache.latents.dtype) for module in (self.key, self.value)))
        rotated = functools.partial(self._rotated, context)
        return CachedLatentAttention(KeyRows(cache, context.slots, None), up, rotated, self.scale, context)

    def _mix(
        self, projected: Projected, cache: AnyLatentCache | None, context: Context
    ) -> tuple[jax.Array, AnyLatentCache | None]:
        if cache is not None:
            return self._cached(cache, context).run(projected)
        packing = context.packing
        if context.sequences is None:
            layout = layout_of(projected["latent"], context.segment_ids, context.sequence_axis, has_window=False)
            positions = layout.positions
            packing["segment_ids"] = layout.documents  # in which an id that comes back is a new document
        else:
            positions = context.sequences.offsets[None]
        q, latents = self._rotated(context, projected, positions)
        latent, shared_key = jnp.split(latents, [self.kv_rank], 2)
        expanded = into_heads(latent, None, key=self.key, value=self.value)
        k, v = with_shared_key(expanded["key"], shared_key), expanded["value"]
        return flash_attention(q, k, v, causal=self.causal, scale=self.scale, **packing, **context.choice), None

    def _mix_ragged(
        self, projected: Projected, cache: AnyLatentCache, context: Context
    ) -> tuple[jax.Array, AnyLatentCache]:
        assert context.sequences is not None
        return self._cached(cache, context).run_ragged(projected, context.sequences)

    def _verify(
        self, projected: Projected, cache: AnyLatentCache, context: Context
    ) -> tuple[jax.Array, AnyLatentCache, Projected]:
        return self._cached(cache, context).verify(projected)

    def _replay(self, kept: Projected, counts: jax.Array, cache: AnyLatentCache, context: Context) -> AnyLatentCache:
        return self._cached(cache, context).replay(kept["latent"], counts)


def _empty_rows(batch: int, capacity: int) -> tuple[jax.Array, jax.Array, jax.Array]:
    """A cache's `is_token`, `length` and `last_id`."""
    return jnp.zeros((batch, capacity), bool), jnp.zeros(batch, jnp.int32), jnp.zeros(batch, jnp.int32)


def _kernel_of(module: Module, dtype: DTypeLike) -> jax.Array:
    """A projection's kernel with any LoRA merged into it, which is what it makes of the identity matrix."""
    kernel = projection_in(module).kernel[...]
    if type(module) is not Projection:
        kernel = into_heads(jnp.eye(len(kernel), dtype=kernel.dtype)[None], None, merged=module)["merged"][0]
    return kernel.astype(dtype)


def _checked_rope(base: float | None, dim: int, scaling: Mapping[str, Any] | None, interleave: bool) -> Rope | None:
    if base is None:
        if scaling is not None or interleave:
            raise ValueError("rope_scaling and rope_interleave need a rope_base")
        return None
    if dim == 0:
        raise ValueError("rope_dim=0 leaves nothing to rotate; pass rope_base=None")
    rope.checked(base, dim, dim)
    return rope.plain(base, dim) if scaling is None else rope.scaled(base, dim, scaling)


def _checked_position_scale(given: tuple[float, int] | None) -> tuple[float, int] | None:
    if given is None:
        return None
    if not isinstance(given, tuple | list) or len(given) != 2:
        raise ValueError(f"position_scale must be a pair (beta, length), or None, got {given!r}")
    return checks.number("position_scale[0]", given[0]), checks.count("position_scale[1]", given[1], most=2**31 - 1)
