"""A linear attention layer."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from pallas_attn.core import checks
from pallas_attn.core.arrays import keep
from pallas_attn.core.pools import put_rows, take_rows
from pallas_attn.flax.cache.isolation import nan_from_first, zero_non_finite
from pallas_attn.flax.cache.rows import clear_new_documents
from pallas_attn.flax.calls import Context, Projected, Table
from pallas_attn.flax.documents import continuation_of, ids_of_accepted
from pallas_attn.flax.layer import Layer
from pallas_attn.flax.parallel.heads import KeyHeads, checked_key_heads
from pallas_attn.flax.parts import HeadNorm, Initializer, checked_epsilon, default_kernel_init, into_heads
from pallas_attn.linear import implementations
from pallas_attn.linear.api import LinearState, linear_attention

_DECAY_DIVISOR = 16  # As in GLA. With a logit of 0, the state then remembers about 20 tokens.


class LinearAttentionCache(NamedTuple):
    """The float32 state of each row's latest document. Pickled caches name this module, so it must stay here."""

    kv: Float[Array, "batch key_heads K V"]
    k_sum: Float[Array, "batch key_heads K"] | None  # None without `normalize`
    last_id: Int[Array, " batch"]


jax.export.register_namedtuple_serialization(
    LinearAttentionCache, serialized_name="pallas_attn.flax.LinearAttentionCache"
)


class LinearAttention(Layer[LinearAttentionCache]):
    """Projections, causal linear attention, and an RMS norm of each head unless the attention is normalised itself.

    Args:
      num_heads: the query heads.
      in_features: the width of the input.
      qkv_features: the width of all query heads together. None is `in_features`.
      out_features: None is `in_features`.
      num_kv_heads: the heads of k, v and the state, which divide `num_heads`. None is `num_heads`.
      feature_map: as in `linear_attention`. A callable must keep the head dim.
      normalize: as in `linear_attention`.
      use_decay: learns a decay for each token and key head, `g = log_sigmoid(decay(x)) / 16`.
      use_bias: in the projections.
      epsilon: of the RMS norm.
      dtype: of the computation. None is the common dtype of the input and the parameters.
      param_dtype: of the parameters.
      kernel_init: for the projections.
      implementation: as in `linear_attention`.
      interpret: as in `linear_attention`.
      rngs: for the initial values.
    """

    _explained_ops = ("linear_attention",)
    _cache_axes: ClassVar[Mapping[type, Mapping[str, str]]] = {
        LinearAttentionCache: {"kv": "batch key_heads K V", "k_sum": "batch key_heads K", "last_id": "batch"}
    }

    def __init__(
        self,
        num_heads: int,
        in_features: int,
        qkv_features: int | None = None,
        out_features: int | None = None,
        num_kv_heads: int | None = None,
        *,
        feature_map: str | Callable[[jax.Array], jax.Array] | None = None,
        normalize: bool = False,
        use_decay: bool = True,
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
        self.num_kv_heads = checked_key_heads("num_kv_heads", num_kv_heads, num_heads)
        if not (feature_map is None or callable(feature_map) or feature_map == "elu+1"):
            raise ValueError(f"feature_map must be None, 'elu+1' or a callable, got {feature_map!r}")
        self.feature_map = feature_map
        epsilon = checked_epsilon(epsilon)
        self.normalize = checks.flag("normalize", normalize)
        self.query = self._projection(rngs, heads=num_heads, dim=self.head_dim)
        self.key = self._projection(rngs, key_heads=self.num_kv_heads, dim=self.head_dim)
        self.value = self._projection(rngs, key_heads=self.num_kv_heads, dim=self.head_dim)
        use_decay = checks.flag("use_decay", use_decay)
        self.decay = self._projection(rngs, key_heads=self.num_kv_heads) if use_decay else None
        self.norm = None if normalize else HeadNorm(self.head_dim, epsilon, param_dtype)

    def init_cache(self, batch: int) -> LinearAttentionCache:
        """An empty cache, whose size does not grow with the text."""
        batch = checks.count("batch", batch)
        key_heads = self._key_heads().local
        dim = self.head_dim
        return LinearAttentionCache(
            kv=jnp.zeros((batch, key_heads, dim, dim), jnp.float32),
            k_sum=jnp.zeros((batch, key_heads, dim), jnp.float32) if self.normalize else None,
            last_id=jnp.zeros(batch, jnp.int32),
        )

    def _table(self) -> Table:
        return implementations.IMPLEMENTATIONS

    def _key_heads(self) -> KeyHeads:
        return KeyHeads.of(self.num_kv_heads, self.key)

    def _cache_sizes(self) -> dict[str, int]:
        return {"K": self.head_dim, "V": self.head_dim}

    def _draft_axes(self) -> dict[str, str]:
        axes = {"key": "batch time key_heads K", "value": "batch time key_heads V"}
        return axes if self.decay is None else axes | {"decay": "batch time key_heads"}

    def _projected(self, x: jax.Array, context: Context) -> Projected:
        return into_heads(x, context.decode_backend, query=self.query, key=self.key, value=self.value, decay=self.decay)

    def _attend(self, q: jax.Array, projected: Projected, context: Context, **states: Any) -> Any:
        k, v, decay = context.heads.select_key_heads((projected["key"], projected["value"], projected.get("decay")))
        return linear_attention(
            q,
            k,
            v,
            g=None if decay is None else jax.nn.log_sigmoid(decay.astype(jnp.float32)) / _DECAY_DIVISOR,
            feature_map=self.feature_map,
            normalize=self.normalize,
            **context.packing,
            **states,
            **context.choice,
        )

    def _normed(self, out: jax.Array) -> jax.Array:
        return out if self.norm is None else self.norm(out)

    def _with_cache(
        self, q: jax.Array, projected: Projected, cache: LinearAttentionCache, context: Context
    ) -> tuple[jax.Array, LinearAttentionCache]:
        continues, last_id = continuation_of(
            take_rows(cache.last_id, context.slots), context.segment_ids, context.sequence_axis
        )
        state, cache = _initial_state(cache, continues, context)
        out, state = self._attend(q, projected, context, initial_state=state, return_state=True)
        state = context.heads.gather_key_heads(state, axis=1)
        rows = LinearAttentionCache(kv=state.kv, k_sum=state.k_sum, last_id=last_id)
        return out, put_rows(cache, context.slots, rows)

    def _mix(
        self, projected: Projected, cache: LinearAttentionCache | None, context: Context
    ) -> tuple[jax.Array, LinearAttentionCache | None]:
        if cache is None:
            return self._normed(self._attend(projected["query"], projected, context)), None
        out, cache = self._with_cache(projected["query"], projected, cache, context)
        return self._normed(out), cache

    def _mix_ragged(
        self, projected: Projected, cache: LinearAttentionCache, context: Context
    ) -> tuple[jax.Array, LinearAttentionCache]:
        q, pool, heads = projected["query"], LinearState(kv=cache.kv, k_sum=cache.k_sum), context.heads
        if heads.replicates_keys:  # Each device copies its own key heads out, which it must not do to a whole pool.
            continued = keep(context.in_pool["has_initial_state"], context.in_pool["slots"], -1)
            rows = heads.select_key_heads(take_rows(pool, continued), axis=1)
            out, rows = self._attend(q, projected, context, initial_state=rows, return_state=True)
            pool = put_rows(pool, context.slots, heads.gather_key_heads(rows, axis=1))
        else:
            out, pool = self._attend(q, projected, context, initial_state=pool, **context.in_pool)
        return self._normed(out), cache._replace(kv=pool.kv, k_sum=pool.k_sum)

    def _verify(
        self, projected: Projected, cache: LinearAttentionCache, context: Context
    ) -> tuple[jax.Array, LinearAttentionCache, Projected]:
        state, cache = _initial_state(cache, take_rows(cache.last_id, context.slots) != 0, context)
        kept = {name: projected[name] for name in self._draft_axes()}
        finite, is_bad = zero_non_finite(kept, jnp.ones(kept["key"].shape[:2], bool))
        out = self._attend(projected["query"], finite, context, initial_state=state)
        return self._normed(nan_from_first(is_bad, out)), cache, kept

    def _replay(
        self, kept: Projected, counts: jax.Array, cache: LinearAttentionCache, context: Context
    ) -> LinearAttentionCache:
        k = context.heads.select_key_heads(kept["key"])
        segment_ids = ids_of_accepted(take_rows(cache.last_id, context.slots), counts, k.shape[1])
        # Only the state is wanted, so any queries will do.
        _, cache = self._with_cache(k, kept, cache, context._replace(segment_ids=segment_ids))
        return cache


def _initial_state(
    cache: LinearAttentionCache, continues: jax.Array, context: Context
) -> tuple[LinearState, LinearAttentionCache]:
    """Each row's state, which is zeros unless the row continues its document, and the cache to go on with."""
    state = LinearState(kv=cache.kv, k_sum=cache.k_sum)
    if context.slots is None:
        state = jax.tree.map(lambda pool: clear_new_documents(pool, continues, context), state)
        cache = cache._replace(kv=state.kv, k_sum=state.k_sum)
    else:
        state = take_rows(state, keep(continues, context.slots, -1))
    return context.heads.select_key_heads(state, axis=1), cache
