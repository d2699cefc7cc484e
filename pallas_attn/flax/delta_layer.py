"""The base class of `GatedDeltaNet` and `KimiDeltaAttention`, and their cache.

Pickled caches name this module, so the cache's class must stay in it.
"""

import math
from collections.abc import Mapping
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from pallas_attn.chunked.packing import resets
from pallas_attn.core import checks
from pallas_attn.core.arrays import keep
from pallas_attn.core.pools import put_rows, take_rows
from pallas_attn.decode.convolutions import StateUpdate
from pallas_attn.delta import implementations
from pallas_attn.delta.api import gated_delta_rule
from pallas_attn.delta_step import implementations as step_implementations
from pallas_attn.delta_step.algebra import MOST_TOKENS, Pool, Tokens
from pallas_attn.delta_step.api import gated_delta_rule_step, replay
from pallas_attn.flax.cache.rows import clear_new_documents
from pallas_attn.flax.calls import Context, Projected, Table
from pallas_attn.flax.convolution import Convolution, convolve_with_states
from pallas_attn.flax.documents import continuation_of
from pallas_attn.flax.layer import Layer
from pallas_attn.flax.parallel.heads import KeyHeads
from pallas_attn.flax.parts import HeadNorm, Projection


class GatedDeltaNetCache(NamedTuple):
    """The float32 state of each row's latest document, and the last `conv_width - 1` inputs of each convolution."""

    state: Float[Array, "batch heads K V"]
    queries: Float[Array, "batch taps key_heads K"]
    keys: Float[Array, "batch taps key_heads K"]
    values: Float[Array, "batch taps heads V"]
    last_id: Int[Array, " batch"]


jax.export.register_namedtuple_serialization(GatedDeltaNetCache, serialized_name="pallas_attn.flax.GatedDeltaNetCache")


class Gates(NamedTuple):
    g: jax.Array
    beta: jax.Array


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


class DeltaLayer(Layer[GatedDeltaNetCache]):
    """Short convolutions of q, k and v, the gated delta rule, and a gated RMS norm.

    A subclass defines `_gates`, and projects "query", "key", "value", "write", "decay" and the output's "gate".
    """

    key: Projection
    num_key_heads: int
    conv_width: int
    key_dim: int
    gate_activation: str
    norm: HeadNorm

    _explained_ops = ("gated_delta_rule", "gated_delta_rule_step")
    _cache_axes: ClassVar[Mapping[type, Mapping[str, str]]] = {
        GatedDeltaNetCache: {
            "state": "batch heads K V",
            "queries": "batch taps key_heads K",
            "keys": "batch taps key_heads K",
            "values": "batch taps heads V",
            "last_id": "batch",
        }
    }
    _decay_axes: ClassVar[str]

    def _gates(self, projected: Projected) -> Gates:
        raise NotImplementedError

    def _add_convolutions(self, rngs: nnx.Rngs) -> None:
        key_taps = {"taps": self.conv_width, "key_heads": self.num_key_heads, "dim": self.key_dim}
        value_taps = {"taps": self.conv_width, "heads": self.num_heads, "dim": self.head_dim}
        self.query_conv = Convolution(key_taps, self.param_dtype, rngs)
        self.key_conv = Convolution(key_taps, self.param_dtype, rngs)
        self.value_conv = Convolution(value_taps, self.param_dtype, rngs)

    def init_cache(self, batch: int, *, dtype: DTypeLike | None = None) -> GatedDeltaNetCache:
        """An empty cache, whose size does not grow with the text.

        `dtype` is that of the convolutions' inputs. None is the layer's `dtype`, or else `param_dtype`.
        """
        batch = checks.count("batch", batch)
        heads = self.value_conv.kernel.shape[-2]
        dtype = self._cache_dtype(dtype)
        return GatedDeltaNetCache(
            state=jnp.zeros((batch, heads, self.key_dim, self.head_dim), jnp.float32),
            queries=self.query_conv.init_state(batch, dtype),
            keys=self.key_conv.init_state(batch, dtype),
            values=self.value_conv.init_state(batch, dtype),
            last_id=jnp.zeros(batch, jnp.int32),
        )

    def _table(self) -> Table:
        return implementations.IMPLEMENTATIONS

    def _key_heads(self) -> KeyHeads:
        return KeyHeads.of(self.num_key_heads, self.key)

    def _cache_sizes(self) -> dict[str, int]:
        return {"K": self.key_dim, "V": self.head_dim, "taps": self.conv_width - 1}

    def _draft_axes(self) -> dict[str, str]:
        return {
            "query": "batch time key_heads K",
            "key": "batch time key_heads K",
            "value": "batch time heads V",
            "write": "batch time heads",
            "decay": self._decay_axes,
        }

    def _mix(
        self, projected: Projected, cache: GatedDeltaNetCache | None, context: Context
    ) -> tuple[jax.Array, GatedDeltaNetCache | None]:
        if cache is None:
            return self._gated(self._without_cache(projected, context), projected), None
        out, cache = self._with_cache(projected, cache, context, commit=None)
        return self._gated(out, projected), cache

    def _mix_ragged(
        self, projected: Projected, cache: GatedDeltaNetCache, context: Context
    ) -> tuple[jax.Array, GatedDeltaNetCache]:
        queries, q = self.query_conv.on_sequences(projected["query"], cache.queries, context)
        keys, k = self.key_conv.on_sequences(projected["key"], cache.keys, context)
        values, v = self.value_conv.on_sequences(projected["value"], cache.values, context)
        q, k = context.heads.select_key_heads((q, k))
        gates = self._gates(projected)
        out, state = gated_delta_rule(
            q,
            k,
            v,
            g=gates.g,
            beta=gates.beta,
            qk_l2norm=True,
            initial_state=cache.state,
            **context.in_pool,
            **context.packing,
            **context.choice,
        )
        return self._gated(out, projected), cache._replace(state=state, queries=queries, keys=keys, values=values)

    def _verify(
        self, projected: Projected, cache: GatedDeltaNetCache, context: Context
    ) -> tuple[jax.Array, GatedDeltaNetCache, Projected]:
        nothing = jnp.zeros(projected["key"].shape[0], jnp.int32)
        out, after = self._with_cache(projected, cache, context, commit=nothing)
        kept = {name: projected[name] for name in self._draft_axes()}
        return self._gated(out, projected), after._replace(last_id=cache.last_id), kept

    def _replay(
        self, kept: Projected, counts: jax.Array, cache: GatedDeltaNetCache, context: Context
    ) -> GatedDeltaNetCache:
        tokens, cache, continues = self._rule_inputs(kept, cache, context, commit=counts)
        tokens, state = self._step_inputs(tokens, cache.state, continues, context)
        pool = Pool(state.astype(jnp.float32), context.slots, counts)
        choice = context.choice_in(step_implementations.IMPLEMENTATIONS)
        return cache._replace(state=replay(tokens, pool, qk_l2norm=True, **choice))

    def _gated(self, out: jax.Array, projected: Projected) -> jax.Array:
        activation = jax.nn.sigmoid if self.gate_activation == "sigmoid" else jax.nn.silu
        return self.norm(out) * activation(projected["gate"].astype(jnp.float32))

    def _without_cache(self, projected: Projected, context: Context) -> jax.Array:
        q = self.query_conv(projected["query"], context)
        k = self.key_conv(projected["key"], context)
        v = self.value_conv(projected["value"], context)
        q, k = context.heads.select_key_heads((q, k))
        gates = self._gates(projected)
        return gated_delta_rule(
            q,
            k,
            v,
            g=gates.g,
            beta=gates.beta,
            qk_l2norm=True,
            **context.packing,
            **context.choice,
        )

    def _rule_inputs(
        self, projected: Projected, cache: GatedDeltaNetCache, context: Context, commit: jax.Array | None
    ) -> tuple[Tokens, GatedDeltaNetCache, jax.Array]:
        """The rule's inputs, the cache with all but its state updated, and whether each row continues its document."""
        cached_id = take_rows(cache.last_id, context.slots)
        continues, last_id = continuation_of(cached_id, context.segment_ids, context.sequence_axis)
        if commit is not None:
            last_id = jnp.where(commit > 0, last_id, cached_id)
        update = StateUpdate(continues, context.slots, commit)
        convolved = convolve_with_states(
            {"query": self.query_conv, "key": self.key_conv, "value": self.value_conv},
            projected,
            {"query": cache.queries, "key": cache.keys, "value": cache.values},
            update,
            context,
            needs_gradient=not self._steps_on_kernel(context),
        )
        cache = cache._replace(
            queries=convolved["query"].state,
            keys=convolved["key"].state,
            values=convolved["value"].state,
            last_id=put_rows(cache.last_id, context.slots, last_id),
        )
        q, k = context.heads.select_key_heads((convolved["query"].y, convolved["key"].y))
        gates = self._gates(projected)
        return Tokens(q, k, convolved["value"].y, gates.g, gates.beta), cache, continues

    def _with_cache(
        self, projected: Projected, cache: GatedDeltaNetCache, context: Context, commit: jax.Array | None
    ) -> tuple[jax.Array, GatedDeltaNetCache]:
        tokens, cache, continues = self._rule_inputs(projected, cache, context, commit)
        if tokens.q.shape[1] <= MOST_TOKENS and context.sequence_axis is None:
            tokens, state = self._step_inputs(tokens, cache.state, continues, context)
            out, state = gated_delta_rule_step(
                **tokens._asdict(),
                state=state,
                qk_l2norm=True,
                slots=context.slots,
                commit=commit,
                **context.choice_in(step_implementations.IMPLEMENTATIONS),
            )
            return out, cache._replace(state=state)
        out, state = gated_delta_rule(
            **tokens._asdict(),
            qk_l2norm=True,
            initial_state=keep(continues, take_rows(cache.state, context.slots)),
            return_state=True,
            **context.packing,
            **context.choice,
        )
        return out, cache._replace(state=put_rows(cache.state, context.slots, state))

    def _step_inputs(
        self, tokens: Tokens, pool: jax.Array, continues: jax.Array, context: Context
    ) -> tuple[Tokens, jax.Array]:
        """The tokens and the states for the step, which knows nothing of documents."""
        # At a gate of -inf the step's kernels drop even a state of NaN, which saves a launch. A product would keep it.
        if not self._steps_on_kernel(context):
            pool = clear_new_documents(pool, continues, context)
        return _packed_into_gates(tokens, context.segment_ids, continues), pool

    def _steps_on_kernel(self, context: Context) -> bool:
        """Whether a few tokens run on a kernel of the step, which has no gradient."""
        backend = context.decode_backend
        call = step_implementations.Call(key_dim=self.key_dim, value_dim=self.head_dim)
        rows = step_implementations.IMPLEMENTATIONS
        return backend is not None and any(row.compiler.is_pallas and not row.declines(call, backend) for row in rows)


def _packed_into_gates(tokens: Tokens, segment_ids: jax.Array | None, continues: jax.Array) -> Tokens:
    """Expresses packing as gates for the step: padding has g = beta = 0, and a document's first token has g = -inf."""
    if segment_ids is None:
        is_later = jnp.arange(tokens.g.shape[1], dtype=jnp.int32)[None] > 0
        return tokens._replace(g=keep(is_later | continues[:, None], tokens.g, -jnp.inf))
    real = segment_ids != 0
    is_first = real & (jnp.cumsum(real, 1, dtype=jnp.int32) == 1)
    begins = resets(segment_ids) | (is_first & ~continues[:, None])
    return tokens._replace(g=keep(~begins, keep(real, tokens.g), -jnp.inf), beta=keep(real, tokens.beta))
