"""The Gated DeltaNet layer of Qwen3-Next and Qwen3.5."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax

from pallas_attn.common import checks
from pallas_attn.common.arrays import keep
from pallas_attn.common.segments import resets
from pallas_attn.conv.api import causal_conv1d
from pallas_attn.delta.api import gated_delta_rule
from pallas_attn.delta.step.api import MOST_TOKENS, gated_delta_rule_step
from pallas_attn.flax import hugging_face
from pallas_attn.flax.layer import Layer, follow_ids
from pallas_attn.flax.parts import HeadNorm, Initializer, Part, default_kernel_init


class GatedDeltaNetCache(NamedTuple):
    state: Any  # [batch, heads, K, V], float32
    # The convolutions' last inputs: [batch, conv_width - 1, heads, dim].
    queries: Any
    keys: Any
    values: Any
    last_id: Any  # [batch]


class _Convolution(Part):
    def __init__(self, width: int, heads: int, dim: int, param_dtype: Any, rngs: nnx.Rngs) -> None:
        self.axes, bound = (("kernel", "taps heads dim"),), width**-0.5
        self.kernel = nnx.Param(jax.random.uniform(rngs.params(), (width, heads, dim), param_dtype, -bound, bound))

    def __call__(self, x: jax.Array, held: jax.Array | None, **options: Any) -> tuple[jax.Array, jax.Array | None]:
        flat, weight = lax.collapse(x, 2), lax.collapse(self.kernel[...], 1)
        if held is None:
            return causal_conv1d(flat, weight, **options).reshape(x.shape), None
        given = lax.collapse(held, 2).astype(x.dtype)
        y, state = causal_conv1d(flat, weight, initial_state=given, return_state=True, **options)
        return y.reshape(x.shape), state.reshape(held.shape).astype(held.dtype)


class GatedDeltaNet(Layer):
    """Projections, a short convolution with SiLU, the gated delta rule with l2norm, and a gated RMS norm.

    Its gates are `beta = sigmoid(write(x))` and `g = -exp(log_rate) softplus(decay(x) + decay_bias)`. With a cache,
    up to 8 tokens run on `gated_delta_rule_step`, whose kernels have no gradient.

    Args:
      num_heads: the value heads.
      in_features: the width of the input.
      qkv_features: the width of all value heads together. None is `in_features`.
      out_features: None is `in_features`.
      num_key_heads: the heads of q and k, which divide `num_heads`. None is `num_heads`.
      key_dim: the head dim of q and k. None is that of the values.
      conv_width: the convolution's taps.
      epsilon: of the RMS norm.
      dtype: of the computation. None is the common dtype of the input and the parameters.
      param_dtype: of the parameters. `log_rate` and `decay_bias` are always float32.
      kernel_init: for the projections.
      implementation: as in `gated_delta_rule`. The convolution and the step have no "mosaic", and choose their own.
      interpret: as in `gated_delta_rule`.
      rngs: for the initial values.
    """

    _cache_axes = GatedDeltaNetCache(
        "batch heads K V", "batch taps key_heads K", "batch taps key_heads K", "batch taps heads V", "batch"
    )

    def __init__(
        self,
        num_heads: int,
        in_features: int,
        qkv_features: int | None = None,
        out_features: int | None = None,
        num_key_heads: int | None = None,
        *,
        key_dim: int | None = None,
        conv_width: int = 4,
        epsilon: float = 1e-6,
        dtype: Any = None,
        param_dtype: Any = jnp.float32,
        kernel_init: Initializer = default_kernel_init,
        implementation: str | None = None,
        interpret: bool = False,
        rngs: nnx.Rngs,
    ) -> None:
        super().__init__(
            (num_heads, in_features, qkv_features, out_features, num_key_heads),
            use_bias=False,
            dtype=dtype,
            param_dtype=param_dtype,
            kernel_init=kernel_init,
            implementation=implementation,
            interpret=interpret,
            rngs=rngs,
        )
        self.axes = ("log_rate", "heads"), ("decay_bias", "heads")
        self.num_key_heads, self.conv_width = self._key_heads, checks.count("conv_width", conv_width)
        self.key_dim = checks.count("key_dim", self.head_dim if key_dim is None else key_dim)
        keys, values = (self.num_key_heads, self.key_dim), (num_heads, self.head_dim)
        self.query, self.key = (self._projection(rngs, key_heads=keys[0], dim=keys[1]) for _ in range(2))
        self.value, self.gate = (self._projection(rngs, heads=values[0], dim=values[1]) for _ in range(2))
        self.write, self.decay = (self._projection(rngs, heads=num_heads) for _ in range(2))
        self.query_conv, self.key_conv, self.value_conv = (
            _Convolution(conv_width, *sizes, param_dtype, rngs) for sizes in (keys, keys, values)
        )
        self.norm = HeadNorm(self.head_dim, epsilon, param_dtype)
        # As in Mamba-2, rates of 1 to 16 and steps of 0.001 to 0.1: heads remember from one token to a thousand.
        self.log_rate = nnx.Param(jnp.log(jax.random.uniform(rngs.params(), (num_heads,), jnp.float32, 1, 16)))
        log_step = jax.random.uniform(rngs.params(), (num_heads,), jnp.float32, math.log(1e-3), math.log(1e-1))
        self.decay_bias = nnx.Param(jnp.log(jnp.expm1(jnp.exp(log_step))))  # softplus's inverse

    @classmethod
    def from_hf(
        cls,
        config: Mapping[str, Any],
        state_dict: Mapping[str, Any],
        *,
        implementation: str | None = None,
        interpret: bool = False,
    ) -> Self:
        """One `linear_attn` layer of a Qwen3-Next or Qwen3.5 model from Hugging Face.

        Args:
          config: the model's text config, as a mapping.
          state_dict: that layer's weights as NumPy arrays, by their names within the layer, such as `A_log`. The
            names tell the layout, and `out_proj.weight` sets the parameters' dtype.
          implementation: as in the constructor.
          interpret: as in the constructor.
        """
        arguments, parameters = hugging_face.gated_delta_net(config, state_dict)
        choice: dict[str, Any] = {"implementation": implementation, "interpret": interpret}
        layer = nnx.eval_shape(lambda: cls(**arguments, **choice, rngs=nnx.Rngs(0)))
        nnx.update(layer, parameters)
        return layer

    def init_cache(self, batch: int, *, dtype: Any = None) -> GatedDeltaNetCache:
        """An empty cache, whose size does not grow with the text.

        `dtype` is that of the convolutions' inputs. None is the layer's `dtype`, or else `param_dtype`.
        """
        leading, dtype = (checks.count("batch", batch), self.conv_width - 1), self._cache_dtype(dtype)
        keys, values = self.key_conv.kernel.shape[-2:], self.value_conv.kernel.shape[-2:]
        held = (jnp.zeros((*leading, *sizes), dtype) for sizes in (keys, keys, values))
        state = jnp.zeros((batch, values[0], self.key_dim, self.head_dim), jnp.float32)
        return GatedDeltaNetCache._make([state, *held, jnp.zeros(batch, jnp.int32)])

    def _mix(self, x: jax.Array, segment_ids: Any, cache: Any, sequence_axis: str | None) -> tuple[jax.Array, Any]:
        order = {"segment_ids": segment_ids, "sequence_axis": sequence_axis}
        held: list[Any] = [None] * 3
        if cache is not None:
            goes_on, last_id = follow_ids(cache.last_id, segment_ids, sequence_axis)
            held = [keep(goes_on, inputs) for inputs in cache[1:4]]
        pairs = (self.query, self.query_conv), (self.key, self.key_conv), (self.value, self.value_conv)
        convolved = (
            convolve(project(x), before, **order, **self._choice(has_mosaic=False))
            for (project, convolve), before in zip(pairs, held, strict=True)
        )
        (q, k, v), after = zip(*convolved, strict=True)
        rate, bias = (vector[...].astype(jnp.float32)[None, None] for vector in (self.log_rate, self.decay_bias))
        gates: dict[str, Any] = {
            "beta": jax.nn.sigmoid(self.write(x).astype(jnp.float32)),
            "g": -jnp.exp(rate) * jax.nn.softplus(self.decay(x).astype(jnp.float32) + bias),
        }
        rule: dict[str, Any] = {"qk_l2norm": True, **gates, **order, **self._choice()}
        if cache is None:
            out = gated_delta_rule(q, k, v, **rule)
        else:
            if x.shape[1] <= MOST_TOKENS and sequence_axis is None:
                gates = gates if segment_ids is None else _packed_into(gates, segment_ids, goes_on)
                out, state = gated_delta_rule_step(
                    q, k, v, cache.state, qk_l2norm=True, **gates, **self._choice(has_mosaic=False)
                )
            else:
                out, state = gated_delta_rule(
                    q, k, v, initial_state=keep(goes_on, cache.state), return_state=True, **rule
                )
            cache = GatedDeltaNetCache._make([state, *after, last_id])
        return self.norm(out) * jax.nn.silu(self.gate(x).astype(jnp.float32)), cache


def _packed_into(gates: dict[str, Any], segment_ids: jax.Array, goes_on: jax.Array) -> dict[str, Any]:
    """Gates that skip padding and forget at each new document, so that no pass over the state has to clear it."""
    real = segment_ids != 0
    begins = resets(segment_ids) | (real & (jnp.cumsum(real, 1, dtype=jnp.int32) == 1) & ~goes_on[:, None])
    return {"beta": keep(real, gates["beta"]), "g": keep(~begins, keep(real, gates["g"]), -jnp.inf)}
