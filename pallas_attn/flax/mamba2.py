"""The Mamba-2 layer (Dao and Gu, "Transformers are SSMs", arXiv:2405.21060), and its cache.

Its scan is linear attention in which C is the query, B is the key, and `dt x` is the value. For each head and token:

    S = exp(A dt) S + dt B x^T        y = C^T S + D x        out = rms_norm(y silu(z))

Pickled caches name this module, so the cache's class must stay in it.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from pallas_attn.core import checks
from pallas_attn.core.key_heads import WholeKeyHeads, count_used
from pallas_attn.delta_step.algebra import Tokens
from pallas_attn.flax.calls import Context, Projected, Table
from pallas_attn.flax.delta_layer import initial_decay_bias, initial_log_rate, softplus_log_decay
from pallas_attn.flax.hugging_face.mamba2 import describe
from pallas_attn.flax.parallel.heads import LocalHeads, checked_key_heads
from pallas_attn.flax.parts import Initializer, Part, checked_epsilon, default_kernel_init, into_heads
from pallas_attn.flax.recurrent_layer import CACHE_AXES, Gates, RecurrentLayer
from pallas_attn.linear import implementations
from pallas_attn.linear.api import LinearState, linear_attention


class Mamba2Cache(NamedTuple):
    """The float32 state of each row's latest document, and the last `conv_width - 1` inputs of each convolution."""

    state: Float[Array, "batch heads state_dim dim"]
    queries: Float[Array, "batch taps groups state_dim"]  # C
    keys: Float[Array, "batch taps groups state_dim"]  # B
    values: Float[Array, "batch taps heads dim"]  # x
    last_id: Int[Array, " batch"]


jax.export.register_namedtuple_serialization(Mamba2Cache, serialized_name="pallas_attn.flax.Mamba2Cache")


class Mamba2(RecurrentLayer[Mamba2Cache]):
    """Projections, a short convolution with SiLU, Mamba-2's scan, a gate, and an RMS norm of each group of heads.

    The projections have the names of the other layers': `query` is C, `key` is B, `value` is x and `gate` is z. The
    step size is `dt = softplus(decay(x) + decay_bias)`, A is `-exp(log_rate)`, and D is `skip`. With a cache, up to 8
    tokens run on the kernels of `gated_delta_rule_step`, which have no gradient.

    Args:
      num_heads: the heads of x, each with its own state.
      in_features: the width of the input.
      qkv_features: the width of all heads together, which models make twice `in_features`. None is `in_features`.
      out_features: None is `in_features`.
      num_groups: the heads of B and C, which divide `num_heads`.
      state_dim: the width of B and C.
      conv_width: the convolution's taps.
      step_limits: the least and the largest dt.
      use_bias: in the projections.
      use_conv_bias: in the convolution.
      epsilon: of the RMS norm.
      dtype: of the computation. None is the common dtype of the input and the parameters.
      param_dtype: of the parameters. `log_rate`, `decay_bias` and `skip` are always float32.
      kernel_init: for the projections.
      implementation: as in `linear_attention`. The convolution and the step choose their own if they lack it.
      interpret: as in `linear_attention`.
      rngs: for the initial values.
    """

    _describe = staticmethod(describe)
    _explained_ops = ("linear_attention", "gated_delta_rule_step")
    _cache_axes: ClassVar[Mapping[type, Mapping[str, str]]] = {Mamba2Cache: CACHE_AXES}
    _gate_axes: ClassVar[Mapping[str, str]] = {"decay": "batch time heads"}
    _step_options: ClassVar[Mapping[str, Any]] = {"corrects": False, "scale": 1.0}

    def __init__(
        self,
        num_heads: int,
        in_features: int,
        qkv_features: int | None = None,
        out_features: int | None = None,
        num_groups: int = 1,
        *,
        state_dim: int = 128,
        conv_width: int = 4,
        step_limits: Sequence[float] = (0.0, math.inf),
        use_bias: bool = False,
        use_conv_bias: bool = True,
        epsilon: float = 1e-5,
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
        self.axes = ("log_rate", "heads"), ("decay_bias", "heads"), ("skip", "heads")
        self.num_key_heads = checked_key_heads("num_groups", checks.count("num_groups", num_groups), num_heads)
        self.key_dim = checks.count("state_dim", state_dim)
        self.conv_width = checks.count("conv_width", conv_width)
        self.step_limits = _checked_limits(step_limits)
        self.query = self._projection(rngs, key_heads=num_groups, dim=state_dim)
        self.key = self._projection(rngs, key_heads=num_groups, dim=state_dim)
        self.value = self._projection(rngs, heads=num_heads, dim=self.head_dim)
        self.gate = self._projection(rngs, heads=num_heads, dim=self.head_dim)
        self.decay = self._projection(rngs, heads=num_heads)
        self._add_convolutions(rngs, use_bias=checks.flag("use_conv_bias", use_conv_bias))
        self.norm = GroupNorm(num_heads, self.head_dim, checked_epsilon(epsilon), param_dtype)
        self.log_rate = nnx.Param(initial_log_rate(rngs, num_heads))
        self.decay_bias = nnx.Param(initial_decay_bias(rngs, num_heads))
        self.skip = nnx.Param(jnp.ones(num_heads, jnp.float32))

    def _table(self) -> Table:
        return implementations.IMPLEMENTATIONS

    def _projected(self, x: jax.Array, context: Context) -> Projected:
        modules = {name: getattr(self, name) for name in ("query", "key", "value", "gate", "decay")}
        return into_heads(x, context.decode_backend, **modules)

    def _gates(self, projected: Projected) -> Gates:
        """g = A dt, and beta = dt."""
        logits = projected["decay"].astype(jnp.float32) + self.decay_bias[...].astype(jnp.float32)[None, None]
        logits = jnp.clip(logits, *map(_inverse_softplus, self.step_limits))
        g = softplus_log_decay(self.log_rate[...].astype(jnp.float32)[None, None], logits)
        return Gates(g=g, beta=jax.nn.softplus(logits))

    def _scan(self, tokens: Tokens, context: Context, **states: Any) -> Any:
        v = (tokens.v.astype(jnp.float32) * tokens.beta[..., None]).astype(tokens.v.dtype)
        options: dict[str, Any] = {"g": tokens.g, "scale": 1.0, **context.packing, **context.choice}
        if not states:
            return linear_attention(tokens.q, tokens.k, v, **options)
        states["initial_state"] = LinearState(states["initial_state"])
        out, state = linear_attention(tokens.q, tokens.k, v, **states, **options)
        return out, state.kv

    def _finished(self, out: jax.Array, tokens: Tokens, projected: Projected, context: Context) -> jax.Array:
        skip = self.skip[...].astype(jnp.float32)[None, None, :, None]
        y = out.astype(jnp.float32) + skip * tokens.v.astype(jnp.float32)
        return self.norm(y * jax.nn.silu(projected["gate"].astype(jnp.float32)), context.heads)


class GroupNorm(Part):
    """RMS normalisation, in float32, of each group of heads that share a key head."""

    def __init__(self, heads: int, head_dim: int, epsilon: float, param_dtype: DTypeLike) -> None:
        self.axes = (("scale", "heads dim"),)
        self.epsilon = epsilon
        self.scale = nnx.Param(jnp.ones((heads, head_dim), param_dtype))

    def __call__(self, x: jax.Array, heads: LocalHeads) -> jax.Array:
        assert heads.key_heads is not None
        batch, time, own_heads, dim = x.shape
        grouped = x.reshape(batch, time, count_used(heads.heads, heads.key_heads, own_heads), -1, dim)
        squares = jnp.sum(grouped * grouped, (3, 4))
        if heads.replicates_keys:  # A group then has heads on several devices.
            squares = WholeKeyHeads(heads.heads, heads.key_heads, heads.axes).summed(squares, axis=2)
        mean_square = heads.select_key_heads(squares) / (heads.heads // heads.key_heads * dim)
        normed = grouped * lax.rsqrt(mean_square + self.epsilon)[..., None, None]
        return normed.reshape(x.shape) * self.scale[...].astype(jnp.float32)[None, None]


def _checked_limits(limits: Sequence[float]) -> tuple[float, float]:
    if not isinstance(limits, list | tuple) or len(limits) != 2:
        raise TypeError(f"step_limits must be a pair of numbers, such as (0.0, math.inf), got {limits!r}")
    least = checks.number("step_limits[0]", limits[0])
    largest = math.inf if limits[1] == math.inf else checks.number("step_limits[1]", limits[1])
    if least < 0 or largest < least or largest == 0:
        raise ValueError(f"step_limits must rise from at least 0 to a positive number, got {limits}")
    return least, largest


def _inverse_softplus(y: float) -> float:
    return y + math.log(-math.expm1(-y)) if y > 0 else -math.inf
