"""The base class of `GatedDeltaNet` and `KimiDeltaAttention`, and their cache.

Pickled caches name this module, so the cache's class must stay in it.
"""

import math
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from pallas_attn.decode import gated_norm
from pallas_attn.delta import implementations
from pallas_attn.delta.api import gated_delta_rule
from pallas_attn.delta_step.algebra import Tokens
from pallas_attn.flax.calls import Context, Projected, Table
from pallas_attn.flax.parts import HeadNorm
from pallas_attn.flax.recurrent_layer import CACHE_AXES, RecurrentLayer


class GatedDeltaNetCache(NamedTuple):
    """The float32 state of each row's latest document, and the last `conv_width - 1` inputs of each convolution."""

    state: Float[Array, "batch heads K V"]
    queries: Float[Array, "batch taps key_heads K"]
    keys: Float[Array, "batch taps key_heads K"]
    values: Float[Array, "batch taps heads V"]
    last_id: Int[Array, " batch"]


jax.export.register_namedtuple_serialization(GatedDeltaNetCache, serialized_name="pallas_attn.flax.GatedDeltaNetCache")


# exp(log_rate) overflows float32 from 89 on, and inf times 0 is NaN. The gates limit both factors of that product so
# that it stays finite, at values where the decay has long been 0.
_LARGEST_LOG_RATE = 30.0
_LARGEST_LOGIT = 1e20
_LOWEST_LOG_DECAY = -1e4


def softplus_log_decay(log_rate: jax.Array, logits: jax.Array) -> jax.Array:
    """g = -exp(log_rate) softplus(logits), with a finite value and finite gradients for any rate."""
    # With a larger rate, the decay is 0 unless the logits are so low that softplus is exp. So the excess can join them.
    excess = jnp.maximum(log_rate - _LARGEST_LOG_RATE, 0)
    rate = jnp.exp(jnp.minimum(log_rate, _LARGEST_LOG_RATE))
    return jnp.maximum(-rate * jax.nn.softplus(jnp.minimum(logits + excess, _LARGEST_LOGIT)), _LOWEST_LOG_DECAY)


def bounded_log_decay(log_rate: jax.Array, logits: jax.Array, lower_bound: float) -> jax.Array:
    """g = lower_bound sigmoid(exp(log_rate) logits), with a finite value and finite gradients for any rate."""
    rate = jnp.exp(jnp.minimum(log_rate, _LARGEST_LOG_RATE))
    return lower_bound * jax.nn.sigmoid(rate * jnp.clip(logits, -_LARGEST_LOGIT, _LARGEST_LOGIT))


def initial_log_rate(rngs: nnx.Rngs, heads: int) -> jax.Array:
    """Draws rates from 1 to 16, as Mamba-2 does."""
    return jnp.log(jax.random.uniform(rngs.params(), (heads,), jnp.float32, 1, 16))


def initial_decay_bias(rngs: nnx.Rngs, *shape: int) -> jax.Array:
    """Draws step sizes from 0.001 to 0.1, as Mamba-2 does. A state then remembers from one token to a thousand."""
    log_step = jax.random.uniform(rngs.params(), shape, jnp.float32, math.log(1e-3), math.log(1e-1))
    return jnp.log(jnp.expm1(jnp.exp(log_step)))  # softplus's inverse


class DeltaLayer(RecurrentLayer[GatedDeltaNetCache]):
    """Short convolutions of q, k and v, the gated delta rule with l2norm, and a gated RMS norm.

    A subclass defines `_gates`, and projects "query", "key", "value", "write", "decay" and the output's "gate".
    """

    gate_activation: str
    norm: HeadNorm

    _explained_ops = ("gated_delta_rule", "gated_delta_rule_step")
    _cache_axes: ClassVar[Mapping[type, Mapping[str, str]]] = {GatedDeltaNetCache: CACHE_AXES}
    _step_options: ClassVar[Mapping[str, Any]] = {"qk_l2norm": True}

    def _table(self) -> Table:
        return implementations.IMPLEMENTATIONS

    def _scan(self, tokens: Tokens, context: Context, **states: Any) -> Any:
        return gated_delta_rule(**tokens._asdict(), qk_l2norm=True, **states, **context.packing, **context.choice)

    def _finished(self, out: jax.Array, tokens: Tokens, projected: Projected, context: Context) -> jax.Array:
        is_silu = self.gate_activation == "silu"
        activation = jax.nn.silu if is_silu else jax.nn.sigmoid
        backend = self._kernel_backend(out)
        if backend is None or type(self.norm) is not HeadNorm or max(self.key_dim, self.head_dim) > gated_norm.WIDEST:
            return self.norm(out) * activation(projected["gate"].astype(jnp.float32))
        options = gated_norm.Options(backend, self.norm.epsilon, is_silu)
        inputs = gated_norm.Inputs(out, projected["gate"], self.norm.scale[...].astype(jnp.float32))
        return gated_norm.run(inputs, options)
