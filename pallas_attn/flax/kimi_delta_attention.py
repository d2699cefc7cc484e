"""The Kimi Delta Attention layer of Kimi Linear and GLM."""

from collections.abc import Mapping
from typing import ClassVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from pallas_attn.core import checks
from pallas_attn.flax.calls import Context, Projected
from pallas_attn.flax.delta_layer import (
    DeltaLayer,
    bounded_log_decay,
    initial_decay_bias,
    initial_log_rate,
    softplus_log_decay,
)
from pallas_attn.flax.hugging_face.kimi_delta_attention import describe
from pallas_attn.flax.parts import HeadNorm, Initializer, checked_epsilon, default_kernel_init, into_heads
from pallas_attn.flax.recurrent_layer import Gates


class KimiDeltaAttention(DeltaLayer):
    """`GatedDeltaNet` with a decay for each key channel, and a sigmoid for its output gate. It has the same cache.

    The decay and the output gate are projections of low rank, through the width of one head. With
    `f = decay(decay_down(x)) + decay_bias`, the log decay is `g = -exp(log_rate) softplus(f)`.

    Args:
      num_heads: of q, k and v alike.
      in_features: the width of the input.
      qkv_features: the width of all heads together. None is `in_features`.
      out_features: None is `in_features`.
      conv_width: the convolution's taps.
      gate_lower_bound: a negative number makes the log decay `g = gate_lower_bound * sigmoid(exp(log_rate) f)`.
      use_bias: in the projections.
      epsilon: of the RMS norm.
      dtype: of the computation. None is the common dtype of the input and the parameters.
      param_dtype: of the parameters. `log_rate` and `decay_bias` are always float32.
      kernel_init: for the projections.
      implementation: as in `gated_delta_rule`. The convolution and the step choose their own if they lack it.
      interpret: as in `gated_delta_rule`.
      rngs: for the initial values.
    """

    gate_activation = "sigmoid"
    _describe = staticmethod(describe)
    _gate_axes: ClassVar[Mapping[str, str]] = {"write": "batch time heads", "decay": "batch time heads K"}

    def __init__(
        self,
        num_heads: int,
        in_features: int,
        qkv_features: int | None = None,
        out_features: int | None = None,
        *,
        conv_width: int = 4,
        gate_lower_bound: float | None = None,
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
        dim = self.head_dim
        self.axes = ("log_rate", "heads"), ("decay_bias", "heads dim")
        self.num_key_heads = num_heads
        self.key_dim = dim
        self.conv_width = checks.count("conv_width", conv_width)
        self.gate_lower_bound = _checked_lower_bound(gate_lower_bound)
        self.query = self._projection(rngs, key_heads=num_heads, dim=dim)
        self.key = self._projection(rngs, key_heads=num_heads, dim=dim)
        self.value = self._projection(rngs, heads=num_heads, dim=dim)
        self.write = self._projection(rngs, heads=num_heads)
        self.gate_down = self._projection(rngs, rank=dim)
        self.gate = self._projection(rngs, {"rank": dim}, heads=num_heads, dim=dim)
        self.decay_down = self._projection(rngs, rank=dim)
        self.decay = self._projection(rngs, {"rank": dim}, heads=num_heads, dim=dim)
        self._add_convolutions(rngs)
        self.norm = HeadNorm(dim, checked_epsilon(epsilon), param_dtype)
        # Inside the sigmoid, a rate above 1 would start most channels where they have no gradient.
        is_bounded = gate_lower_bound is not None
        self.log_rate = nnx.Param(
            jnp.zeros(num_heads, jnp.float32) if is_bounded else initial_log_rate(rngs, num_heads)
        )
        self.decay_bias = nnx.Param(initial_decay_bias(rngs, num_heads, dim))

    def _projected(self, x: jax.Array, context: Context) -> Projected:
        modules = {name: getattr(self, name) for name in ("query", "key", "value", "write", "gate_down", "decay_down")}
        projected = into_heads(x, context.decode_backend, **modules)
        projected |= into_heads(projected["gate_down"], context.decode_backend, gate=self.gate)
        return projected | into_heads(projected["decay_down"], context.decode_backend, decay=self.decay)

    def _gates(self, projected: Projected) -> Gates:
        log_rate = self.log_rate[...].astype(jnp.float32)[None, None, :, None]
        logits = projected["decay"].astype(jnp.float32) + self.decay_bias[...].astype(jnp.float32)[None, None]
        if self.gate_lower_bound is None:
            g = softplus_log_decay(log_rate, logits)
        else:
            g = bounded_log_decay(log_rate, logits, self.gate_lower_bound)
        return Gates(g=g, beta=jax.nn.sigmoid(projected["write"].astype(jnp.float32)))


def _checked_lower_bound(bound: float | None) -> float | None:
    if bound is None:
        return None
    bound = checks.number("gate_lower_bound", bound)
    if bound >= 0:
        raise ValueError(f"gate_lower_bound is the log of a decay, so it must be negative or None, got {bound}")
    return bound
