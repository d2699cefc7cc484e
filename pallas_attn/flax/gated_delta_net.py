"""The Gated DeltaNet layer of Qwen3-Next, Qwen3.5 and OLMo-Hybrid."""

from collections.abc import Mapping
from typing import ClassVar, Literal

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from pallas_attn.core import checks
from pallas_attn.flax import delta_layer
from pallas_attn.flax.calls import Context, Projected
from pallas_attn.flax.delta_layer import DeltaLayer, initial_decay_bias, initial_log_rate, softplus_log_decay
from pallas_attn.flax.hugging_face.gated_delta_net import describe
from pallas_attn.flax.parallel.heads import checked_key_heads
from pallas_attn.flax.parts import HeadNorm, Initializer, checked_epsilon, default_kernel_init, into_heads
from pallas_attn.flax.recurrent_layer import Gates

# Pickled caches of the first release look for their class in this module.
GatedDeltaNetCache = delta_layer.GatedDeltaNetCache


class GatedDeltaNet(DeltaLayer):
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
      allow_neg_eigval: doubles beta, so that a write can reflect the state, as in OLMo-Hybrid.
      gate_activation: of the output gate, "silu" or "sigmoid".
      use_bias: in the projections.
      epsilon: of the RMS norm.
      dtype: of the computation. None is the common dtype of the input and the parameters.
      param_dtype: of the parameters. `log_rate` and `decay_bias` are always float32.
      kernel_init: for the projections.
      implementation: as in `gated_delta_rule`. The convolution and the step choose their own if they lack it.
      interpret: as in `gated_delta_rule`.
      rngs: for the initial values.
    """

    _describe = staticmethod(describe)
    _gate_axes: ClassVar[Mapping[str, str]] = {"write": "batch time heads", "decay": "batch time heads"}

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
        allow_neg_eigval: bool = False,
        gate_activation: Literal["silu", "sigmoid"] = "silu",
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
        self.axes = ("log_rate", "heads"), ("decay_bias", "heads")
        self.num_key_heads = checked_key_heads("num_key_heads", num_key_heads, num_heads)
        self.conv_width = checks.count("conv_width", conv_width)
        self.key_dim = checks.count("key_dim", self.head_dim if key_dim is None else key_dim)
        self.allow_neg_eigval = checks.flag("allow_neg_eigval", allow_neg_eigval)
        if gate_activation not in ("silu", "sigmoid"):
            raise ValueError(f"gate_activation must be 'silu' or 'sigmoid', got {gate_activation!r}")
        self.gate_activation = gate_activation
        self.query = self._projection(rngs, key_heads=self.num_key_heads, dim=self.key_dim)
        self.key = self._projection(rngs, key_heads=self.num_key_heads, dim=self.key_dim)
        self.value = self._projection(rngs, heads=num_heads, dim=self.head_dim)
        self.gate = self._projection(rngs, heads=num_heads, dim=self.head_dim)
        self.write = self._projection(rngs, heads=num_heads)
        self.decay = self._projection(rngs, heads=num_heads)
        self._add_convolutions(rngs)
        self.norm = HeadNorm(self.head_dim, checked_epsilon(epsilon), param_dtype)
        self.log_rate = nnx.Param(initial_log_rate(rngs, num_heads))
        self.decay_bias = nnx.Param(initial_decay_bias(rngs, num_heads))

    def _projected(self, x: jax.Array, context: Context) -> Projected:
        modules = {name: getattr(self, name) for name in ("query", "key", "value", "gate", "write", "decay")}
        return into_heads(x, context.decode_backend, **modules)

    def _gates(self, projected: Projected) -> Gates:
        log_rate = self.log_rate[...].astype(jnp.float32)[None, None]
        bias = self.decay_bias[...].astype(jnp.float32)[None, None]
        g = softplus_log_decay(log_rate, projected["decay"].astype(jnp.float32) + bias)
        beta = jax.nn.sigmoid(projected["write"].astype(jnp.float32))
        return Gates(g=g, beta=2 * beta if self.allow_neg_eigval else beta)
