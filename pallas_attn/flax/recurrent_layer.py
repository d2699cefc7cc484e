"""The base class of the delta layers and of `Mamba2`: short convolutions of q, k and v, and then a gated recurrence.

It holds what they do with a cache. A few tokens take the decoding step, and more take the layer's chunked op.
"""

from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple, Protocol, Self, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from pallas_attn.chunked.packing import resets
from pallas_attn.core import checks
from pallas_attn.core.arrays import keep
from pallas_attn.core.pools import put_rows, take_rows
from pallas_attn.decode.convolutions import StateUpdate
from pallas_attn.delta_step import implementations as step_implementations
from pallas_attn.delta_step.algebra import MOST_TOKENS, Pool, Tokens
from pallas_attn.delta_step.api import unchecked_step
from pallas_attn.flax.cache.rows import clear_new_documents
from pallas_attn.flax.calls import Context, Projected
from pallas_attn.flax.convolution import Convolution, convolve_with_states
from pallas_attn.flax.documents import continuation_of
from pallas_attn.flax.layer import Layer
from pallas_attn.flax.parallel.heads import KeyHeads
from pallas_attn.flax.parts import Projection

CACHE_AXES = {
    "state": "batch heads K V",
    "queries": "batch taps key_heads K",
    "keys": "batch taps key_heads K",
    "values": "batch taps heads V",
    "last_id": "batch",
}


class _RecurrentCache(Protocol):
    """A named tuple with the fields of `CACHE_AXES`."""

    @property
    def state(self) -> jax.Array: ...
    @property
    def queries(self) -> jax.Array: ...
    @property
    def keys(self) -> jax.Array: ...
    @property
    def values(self) -> jax.Array: ...
    @property
    def last_id(self) -> jax.Array: ...
    def _replace(
        self, *, state: Any = ..., queries: Any = ..., keys: Any = ..., values: Any = ..., last_id: Any = ...
    ) -> Self: ...


Cache = TypeVar("Cache", bound=_RecurrentCache)


class Gates(NamedTuple):
    g: jax.Array  # the log of the state's decay
    beta: jax.Array  # the strength of the token's write


class RecurrentLayer(Layer[Cache]):
    """A subclass projects "query", "key", "value" and whatever its `_gates` and `_finished` read."""

    key: Projection
    num_key_heads: int
    conv_width: int
    key_dim: int

    _gate_axes: ClassVar[Mapping[str, str]]  # of the projections that `_gates` reads
    _step_options: ClassVar[Mapping[str, Any]]  # with which the step computes what `_scan` does

    def _gates(self, projected: Projected) -> Gates:
        raise NotImplementedError

    def _scan(self, tokens: Tokens, context: Context, **states: Any) -> Any:
        """The chunked op. `states` are the keywords of `gated_delta_rule` for states, and the result is as it gives."""
        raise NotImplementedError

    def _finished(self, out: jax.Array, tokens: Tokens, projected: Projected, context: Context) -> jax.Array:
        """The output of the heads, from that of the recurrence."""
        raise NotImplementedError

    def _add_convolutions(self, rngs: nnx.Rngs, *, use_bias: bool = False) -> None:
        key_taps = {"taps": self.conv_width, "key_heads": self.num_key_heads, "dim": self.key_dim}
        value_taps = {"taps": self.conv_width, "heads": self.num_heads, "dim": self.head_dim}
        self.query_conv = Convolution(key_taps, self.param_dtype, rngs, use_bias=use_bias)
        self.key_conv = Convolution(key_taps, self.param_dtype, rngs, use_bias=use_bias)
        self.value_conv = Convolution(value_taps, self.param_dtype, rngs, use_bias=use_bias)

    def init_cache(self, batch: int, *, dtype: DTypeLike | None = None) -> Cache:
        """An empty cache, whose size does not grow with the text.

        `dtype` is that of the convolutions' inputs. None is the layer's `dtype`, or else `param_dtype`.
        """
        batch = checks.count("batch", batch)
        heads = self.value_conv.kernel.shape[-2]
        dtype = self._cache_dtype(dtype)
        (cache_type,) = self._cache_axes
        return cache_type(
            state=jnp.zeros((batch, heads, self.key_dim, self.head_dim), jnp.float32),
            queries=self.query_conv.init_state(batch, dtype),
            keys=self.key_conv.init_state(batch, dtype),
            values=self.value_conv.init_state(batch, dtype),
            last_id=jnp.zeros(batch, jnp.int32),
        )

    def _key_heads(self) -> KeyHeads:
        return KeyHeads.of(self.num_key_heads, self.key)

    def _cache_sizes(self) -> dict[str, int]:
        return {"K": self.key_dim, "V": self.head_dim, "taps": self.conv_width - 1}

    def _draft_axes(self) -> dict[str, str]:
        of_keys = "batch time key_heads K"
        return {"query": of_keys, "key": of_keys, "value": "batch time heads V", **self._gate_axes}

    def _tokens(self, q: jax.Array, k: jax.Array, v: jax.Array, projected: Projected, context: Context) -> Tokens:
        """The recurrence's inputs, from the convolutions' outputs."""
        return Tokens(*context.heads.select_key_heads((q, k)), v, *self._gates(projected))

    def _mix(self, projected: Projected, cache: Cache | None, context: Context) -> tuple[jax.Array, Cache | None]:
        if cache is not None:
            return self._with_cache(projected, cache, context, commit=None)
        q = self.query_conv(projected["query"], context)
        k = self.key_conv(projected["key"], context)
        v = self.value_conv(projected["value"], context)
        tokens = self._tokens(q, k, v, projected, context)
        return self._finished(self._scan(tokens, context), tokens, projected, context), None

    def _mix_ragged(self, projected: Projected, cache: Cache, context: Context) -> tuple[jax.Array, Cache]:
        queries, q = self.query_conv.on_sequences(projected["query"], cache.queries, context)
        keys, k = self.key_conv.on_sequences(projected["key"], cache.keys, context)
        values, v = self.value_conv.on_sequences(projected["value"], cache.values, context)
        tokens = self._tokens(q, k, v, projected, context)
        out, state = self._scan(tokens, context, initial_state=cache.state, **context.in_pool)
        cache = cache._replace(state=state, queries=queries, keys=keys, values=values)
        return self._finished(out, tokens, projected, context), cache

    def _verify(self, projected: Projected, cache: Cache, context: Context) -> tuple[jax.Array, Cache, Projected]:
        nothing = jnp.zeros(projected["key"].shape[0], jnp.int32)
        out, after = self._with_cache(projected, cache, context, commit=nothing)
        return out, after._replace(last_id=cache.last_id), {name: projected[name] for name in self._draft_axes()}

    def _replay(self, kept: Projected, counts: jax.Array, cache: Cache, context: Context) -> Cache:
        tokens, cache, continues = self._convolved(kept, cache, context, commit=counts)
        _, state = self._step(tokens, Pool(cache.state, context.slots, counts), continues, context, needs_output=False)
        return cache._replace(state=state)

    def _convolved(
        self, projected: Projected, cache: Cache, context: Context, commit: jax.Array | None
    ) -> tuple[Tokens, Cache, jax.Array]:
        """The tokens, the cache with all but its state updated, and whether each row continues its document."""
        cached_id = take_rows(cache.last_id, context.slots)
        continues, last_id = continuation_of(cached_id, context.segment_ids, context.sequence_axis)
        if commit is not None:
            last_id = jnp.where(commit > 0, last_id, cached_id)
        q, k, v = convolve_with_states(
            {"query": self.query_conv, "key": self.key_conv, "value": self.value_conv},
            projected,
            {"query": cache.queries, "key": cache.keys, "value": cache.values},
            StateUpdate(continues, context.slots, commit),
            context,
            needs_gradient=not self._steps_on_kernel(context),
        ).values()
        last_id = put_rows(cache.last_id, context.slots, last_id)
        cache = cache._replace(queries=q.state, keys=k.state, values=v.state, last_id=last_id)
        return self._tokens(q.y, k.y, v.y, projected, context), cache, continues

    def _with_cache(
        self, projected: Projected, cache: Cache, context: Context, commit: jax.Array | None
    ) -> tuple[jax.Array, Cache]:
        tokens, cache, continues = self._convolved(projected, cache, context, commit)
        if tokens.q.shape[1] <= MOST_TOKENS and context.sequence_axis is None:
            out, state = self._step(tokens, Pool(cache.state, context.slots, commit), continues, context)
        else:
            initial = keep(continues, take_rows(cache.state, context.slots))
            out, final = self._scan(tokens, context, initial_state=initial, return_state=True)
            state = put_rows(cache.state, context.slots, final)
        return self._finished(out, tokens, projected, context), cache._replace(state=state)

    def _step(
        self, tokens: Tokens, pool: Pool, continues: jax.Array, context: Context, needs_output: bool = True
    ) -> tuple[jax.Array, jax.Array]:
        """The decoding step, which knows nothing of documents."""
        state = pool.state
        # At a gate of -inf the step's kernels drop even a state of NaN, which saves a launch. A product would keep it.
        if not self._steps_on_kernel(context):
            state = clear_new_documents(state, continues, context)
        return unchecked_step(
            _packed_into_gates(tokens, context.segment_ids, continues),
            pool._replace(state=state.astype(jnp.float32)),
            needs_output=needs_output,
            **self._step_options,
            **context.choice_in(step_implementations.IMPLEMENTATIONS),
        )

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
