"""A linear attention layer."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from pallas_attn.common import checks
from pallas_attn.common.arrays import keep
from pallas_attn.flax.layer import Layer, follow_ids
from pallas_attn.flax.parts import HeadNorm, Initializer, default_kernel_init
from pallas_attn.linear.api import LinearState, linear_attention

_DECAY_DIVISOR = 16  # as in gated linear attention: a gate of 0 then remembers about 20 tokens


class LinearAttentionCache(NamedTuple):
    kv: Any  # [batch, key_heads, K, V], float32
    k_sum: Any  # [batch, key_heads, K], or None without `normalize`
    last_id: Any  # [batch]


class LinearAttention(Layer):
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

    _cache_axes = LinearAttentionCache("batch key_heads K V", "batch key_heads K", "batch")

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
        dtype: Any = None,
        param_dtype: Any = jnp.float32,
        kernel_init: Initializer = default_kernel_init,
        implementation: str | None = None,
        interpret: bool = False,
        rngs: nnx.Rngs,
    ) -> None:
        super().__init__(
            (num_heads, in_features, qkv_features, out_features, num_kv_heads),
            use_bias=use_bias,
            dtype=dtype,
            param_dtype=param_dtype,
            kernel_init=kernel_init,
            implementation=implementation,
            interpret=interpret,
            rngs=rngs,
        )
        self.num_kv_heads, self.feature_map = self._key_heads, feature_map
        self.normalize = checks.flag("normalize", normalize)
        self.query = self._projection(rngs, heads=num_heads, dim=self.head_dim)
        self.key, self.value = (
            self._projection(rngs, key_heads=self.num_kv_heads, dim=self.head_dim) for _ in range(2)
        )
        self.decay = (
            self._projection(rngs, key_heads=self.num_kv_heads) if checks.flag("use_decay", use_decay) else None
        )
        self.norm = None if normalize else HeadNorm(self.head_dim, epsilon, param_dtype)

    def init_cache(self, batch: int) -> LinearAttentionCache:
        """An empty cache, whose size does not grow with the text."""
        shape = checks.count("batch", batch), *self.key.kernel.shape[-2:]
        k_sum = jnp.zeros(shape, jnp.float32) if self.normalize else None
        return LinearAttentionCache(jnp.zeros((*shape, self.head_dim), jnp.float32), k_sum, jnp.zeros(batch, jnp.int32))

    def _mix(self, x: jax.Array, segment_ids: Any, cache: Any, sequence_axis: str | None) -> tuple[jax.Array, Any]:
        options = {
            "g": self.decay and jax.nn.log_sigmoid(self.decay(x).astype(jnp.float32)) / _DECAY_DIVISOR,
            "feature_map": self.feature_map,
            "normalize": self.normalize,
            "segment_ids": segment_ids,
            "sequence_axis": sequence_axis,
            **self._choice(),
        }
        q, k, v = self.query(x), self.key(x), self.value(x)
        if cache is None:
            out = linear_attention(q, k, v, **options)
        else:
            goes_on, last_id = follow_ids(cache.last_id, segment_ids, sequence_axis)
            state = LinearState(cache.kv, cache.k_sum)
            state = state if segment_ids is None else jax.tree.map(lambda array: keep(goes_on, array), state)
            out, state = linear_attention(q, k, v, initial_state=state, return_state=True, **options)
            cache = LinearAttentionCache(state.kv, state.k_sum, last_id)
        return out if self.norm is None else self.norm(out), cache
