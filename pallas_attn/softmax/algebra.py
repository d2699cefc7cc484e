"""The formulas of softmax attention on one tile, in operations that XLA, Triton and Mosaic all support.

This is FlashAttention (Dao et al., arXiv:2205.14135) in the order of FlashAttention-2 (Dao, arXiv:2307.08691). The
forward pass is an online softmax over the tiles of keys, and the backward pass computes P again from each row's lse.

    forward     P = exp(logits - row_max)      rescale = exp(old row_max - row_max)
                row_sum = row_sum * rescale + sum(P)      O = O * rescale + P V
    backward    P = exp(logits - lse)      dP = dO V^T      dS = P (dP - delta)      delta = dO . O - dlse
                dQ = scale dS K            dK = scale dS^T Q                         dV = P^T dO

Tiles hold *scores*, and a logit is `unit * score`. With no soft cap and no bias, a score is the raw q . k and the unit
is the softmax scale, so that one multiplication applies both the scale and the change of base to exp2. Under a soft
cap, a score is the tanh and the unit is the cap. With a bias, a score is the logit itself.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Shaped

from pallas_attn.core.arrays import LOG2_E, keep, keep_or_nan
from pallas_attn.core.backend import Backend
from pallas_attn.core.collectives import SequenceAxis
from pallas_attn.gpu.refs import Ref
from pallas_attn.softmax.mask import Band

# Where a row's maximum starts. It is finite, so that a hidden score minus the maximum is never NaN.
LOWEST = float(jnp.finfo(jnp.float32).min)


class Inputs(NamedTuple):
    """The arrays that have gradients."""

    q: Float[Array, "batch queries heads K"]
    k: Float[Array, "batch keys key_heads K"]
    v: Float[Array, "batch keys key_heads V"]
    bias: Float[Array, "#batch #heads #queries #keys"] | None = None
    sinks: Float[Array, " heads"] | None = None


class Outputs(NamedTuple):
    out: Float[Array, "batch queries heads V"]
    lse: Ref  # [batch, queries, heads], or None from an implementation that declines to give it
    max_logits: Ref = None  # the same shape: each query's largest visible logit, if `Options.returns_max_logit`


class SoftmaxState(NamedTuple):
    """What the online softmax carries for each row."""

    row_max: Ref  # the highest score so far
    row_sum: Ref  # the sum of exp(unit * (score - row_max))

    def with_weights(self, weights: Float[Array, "rows columns"]) -> "SoftmaxState":
        return SoftmaxState(self.row_max, self.row_sum + weights.astype(jnp.float32).sum(1))


EMPTY = SoftmaxState(row_max=LOWEST, row_sum=0.0)  # the state of a row before its first key


class Statistics(NamedTuple):
    """What the backward pass needs of each query."""

    lse: Ref  # in the scores' unit
    # A bias can be so large that float32 would round log(row_sum) out of the lse. So with a bias, `lse` holds only
    # row_max and this holds log2(row_sum). Without a bias it is None.
    lse_remainder: Ref
    delta: Ref  # None for a dq kernel that computes it


def spread(vector: Shaped[Array, " rows"], like: Shaped[Array, "rows columns"]) -> Shaped[Array, "rows columns"]:
    """A tile that holds each row's value all along the row."""
    return lax.broadcast_in_dim(vector, like.shape, [0])


@dataclasses.dataclass(frozen=True)
class Logits:
    """How a product q . k becomes a logit, and a logit a weight."""

    scale: float
    soft_cap: float | None
    is_biased: bool
    exp2: Callable[[jax.Array], jax.Array] = jnp.exp2
    weight_exponent: int = 0  # every weight is 2^weight_exponent times too large: see `passes._loss_scales`

    @property
    def _is_plain(self) -> bool:
        return self.scale > 1e-6 and self.soft_cap is None and not self.is_biased

    @property
    def _cap_is_unit(self) -> bool:
        return self.soft_cap is not None and 1e-6 < self.soft_cap < 1e6 and not self.is_biased

    @property
    def unit(self) -> float:
        if self.soft_cap is not None and self._cap_is_unit:
            return self.soft_cap
        return self.scale if self._is_plain else 1.0

    def scores(
        self, products: Float[Array, "rows columns"], bias: Float[Array, "#rows #columns"] | None = None
    ) -> tuple[Float[Array, "rows columns"], Float[Array, "rows columns"] | None]:
        """The scores, and the soft cap's slope if there is a cap."""
        scores = products if self._is_plain else products * self.scale
        slope = None
        if self.soft_cap is not None:
            capped = jnp.tanh(products * (self.scale / self.soft_cap))
            scores = capped if self._cap_is_unit else capped * self.soft_cap
            slope = 1 - capped * capped
        if bias is not None:
            scores = scores + bias.astype(jnp.float32)
        return scores, slope

    def weights(self, scores: jax.Array, offset: jax.Array, remainder: jax.Array | None = None) -> jax.Array:
        """exp(unit * (scores - offset)) / 2^remainder, for arrays that broadcast."""
        # Subtract before multiplying. A fused multiply-add would not give exactly 0 for a huge score at the maximum.
        exponent = (scores - offset) * (self.unit * LOG2_E)
        if self.weight_exponent:
            exponent += self.weight_exponent
        return self.exp2(exponent if remainder is None else exponent - remainder)

    def next_weights(
        self, scores: Float[Array, "rows columns"], state: SoftmaxState
    ) -> tuple[Float[Array, "rows columns"], Float[Array, " rows"], SoftmaxState]:
        """`online_softmax`, for a caller that rounds P before it adds it to the state by `with_weights`."""
        row_max = jnp.maximum(state.row_max, scores.max(1))
        weights = self.weights(scores, spread(row_max, scores))
        rescale = self.weights(state.row_max, row_max)
        return weights, rescale, SoftmaxState(row_max, state.row_sum * rescale)

    def online_softmax(
        self, scores: Float[Array, "rows columns"], state: SoftmaxState
    ) -> tuple[Float[Array, "rows columns"], Float[Array, " rows"], SoftmaxState]:
        """A tile's P, the factor for each row's output so far, and the new state. Hidden scores are -inf."""
        weights, rescale, state = self.next_weights(scores, state)
        return weights, rescale, state.with_weights(weights)

    def gradient_factors(self, loss_scale: Float[Array, ""] | None) -> tuple[jax.Array | float, float]:
        """Two factors: one turns dS K into dQ and dS^T Q into dK, and the other turns P^T dO into dV."""
        of_dv = 2.0**-self.weight_exponent
        return self.scale * of_dv if loss_scale is None else self.scale * of_dv / loss_scale, of_dv

    def state_of_sinks(self, sinks: Float[Array, "*shape"], is_valid: jax.Array | None) -> SoftmaxState:
        """The state before any key. A sink counts as a first key with no value, and -inf means no sink.

        A row with an invalid length starts with a row_sum of NaN, which makes its results NaN.
        """
        score = sinks / self.unit
        row_max = jnp.maximum(score, LOWEST)
        return SoftmaxState(row_max, keep_or_nan(is_valid, self.weights(score, row_max)))

    def initial_state(
        self, sinks: Float[Array, " heads"] | None, valid_rows: Bool[Array, " sequences"] | None, q: jax.Array
    ) -> SoftmaxState:
        """`state_of_sinks` for each [sequences, heads]."""
        sequences = q.shape[0] if valid_rows is None else valid_rows.shape[0]
        given = jnp.float32(-jnp.inf) if sinks is None else sinks
        return self.state_of_sinks(jnp.broadcast_to(given, (sequences, q.shape[2])), valid_rows)

    def lse(self, state: SoftmaxState) -> jax.Array:
        return keep(state.row_sum != 0, self.unit * state.row_max + _log_sum(state), -jnp.inf)

    def max_logit(self, state: SoftmaxState) -> jax.Array:
        """Of a state that holds no sink. A NaN among the logits shows in row_sum, as a GPU's maximum may skip it."""
        return lax.stop_gradient(keep(state.row_sum != 0, self.unit * state.row_max + 0 * state.row_sum, -jnp.inf))

    def merged(self, state: SoftmaxState, other: SoftmaxState) -> tuple[SoftmaxState, jax.Array]:
        """The state over the keys of both, and the factor by which that changes the first one's weights."""
        row_max = lax.stop_gradient(jnp.maximum(state.row_max, other.row_max))
        rescale = self.weights(lax.stop_gradient(state.row_max), row_max)
        row_sum = state.row_sum * rescale + other.row_sum * self.weights(other.row_max, row_max)
        return SoftmaxState(row_max, row_sum), rescale

    def statistics(self, state: SoftmaxState, delta: Float[Array, "batch heads queries"] | None) -> Statistics:
        if self.is_biased:
            return Statistics(state.row_max, _log_sum(state) * LOG2_E, delta)
        return Statistics(state.row_max + _log_sum(state) / self.unit, None, delta)


def _log_sum(state: SoftmaxState) -> jax.Array:
    return jnp.log(keep(state.row_sum != 0, state.row_sum, 1.0))


def rounded(values: jax.Array, dtype: DTypeLike, *, in_xla: bool) -> jax.Array:
    """The values in `dtype`. XLA, which also runs the interpreters, would cancel that cast against a later one."""
    return lax.optimization_barrier(values.astype(dtype)) if in_xla else values.astype(dtype)


def with_remainder(out: jax.Array, dtype: DTypeLike, *, in_xla: bool) -> tuple[jax.Array, jax.Array]:
    """A float32 output as two terms in `dtype`: its rounding, and the remainder."""
    high = rounded(out, dtype, in_xla=in_xla)
    return high, (out - high.astype(jnp.float32)).astype(dtype)


def in_float32(out: jax.Array, remainder: jax.Array | None) -> jax.Array:
    """Undoes `with_remainder`."""
    return out.astype(jnp.float32) if remainder is None else out.astype(jnp.float32) + remainder.astype(jnp.float32)


def delta_of(
    out: Float[Array, "*rows V"], d_out: Float[Array, "*rows V"], d_lse: Float[Array, "*rows"]
) -> Float[Array, "*rows"]:
    return (d_out.astype(jnp.float32) * out.astype(jnp.float32)).sum(-1) - d_lse


def score_gradients(
    weights: Float[Array, "rows columns"],
    d_weights: Float[Array, "rows columns"],
    delta: Float[Array, "#rows #columns"],
    slope: Float[Array, "rows columns"] | None,
    loss_scale: Float[Array, ""] | None = None,
) -> Float[Array, "rows columns"]:
    """dS = P (dP - delta), taken through the soft cap if its slope is given. `delta` must include the loss scale."""
    if loss_scale is not None:
        d_weights = d_weights * loss_scale
    d_scores = weights * (d_weights - delta)
    return d_scores if slope is None else d_scores * slope


@dataclasses.dataclass(frozen=True)
class Options:
    """The static part of a call."""

    backend: Backend
    band: Band
    logits: Logits
    sequence_axis: SequenceAxis | None = None
    returns_max_logit: bool = False
