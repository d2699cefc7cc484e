"""One tile's algebra, in operations that XLA, Triton and Mosaic all take.

    forward     P = exp(logits - top)      total = total * rescale + sum(P)      out = out * rescale + P V
    backward    P = exp(logits - lse)      dP = dO V^T      dS = P (dP - delta)      delta = dO . O - dlse
                dQ = scale dS K            dK = scale dS^T Q                         dV = P^T dO

A logit is `unit * score`. Plain scores are the products q . k as they come, which saves a multiplication.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_attn.common.arrays import LOG2_E, keep
from pallas_attn.common.dispatch import Backend
from pallas_attn.softmax.mask import Band

# Where a row's top starts. It is finite, so that a hidden score minus the top is never NaN.
LOWEST = float(jnp.finfo(jnp.float32).min)


class Inputs(NamedTuple):
    q: jax.Array
    k: jax.Array
    v: jax.Array
    bias: jax.Array | None  # four axes, which broadcast to [batch, heads, queries, keys]
    sinks: jax.Array | None


class Running(NamedTuple):
    """For each row: the highest score so far, and the sum of `exp(unit * (score - top))`."""

    top: Any
    total: Any


EMPTY = Running(LOWEST, 0.0)  # of a row that has met no key


class Statistics(NamedTuple):
    """What the backward pass needs of each query. Its lse is `unit * top + remainder / log2(e)`.

    The remainder is apart only beside a bias, which can be so large that float32 would drop it from the sum.
    """

    top: Any
    remainder: Any
    delta: Any


def spread(vector: jax.Array, like: jax.Array) -> jax.Array:
    """A tile that holds each row's value all along the row."""
    return lax.broadcast_in_dim(vector, like.shape, [0])


@dataclasses.dataclass(frozen=True)
class Logits:
    scale: float
    soft_cap: float | None
    is_biased: bool
    exp2: Callable[[jax.Array], jax.Array] = jnp.exp2

    @property
    def _is_plain(self) -> bool:
        return self.scale > 1e-6 and self.soft_cap is None and not self.is_biased

    @property
    def unit(self) -> float:
        return self.scale if self._is_plain else 1.0

    def scores(self, products: jax.Array, bias: jax.Array | None = None) -> tuple[jax.Array, jax.Array | None]:
        """The scores, and the soft cap's slope."""
        scores, slope = products if self._is_plain else products * self.scale, None
        if self.soft_cap is not None:
            capped = jnp.tanh(products * (self.scale / self.soft_cap))
            scores, slope = capped * self.soft_cap, 1 - capped * capped
        return scores if bias is None else scores + bias.astype(jnp.float32), slope

    def weights(self, scores: jax.Array, top: jax.Array, remainder: jax.Array | None = None) -> jax.Array:
        # The difference comes first. Fused with the product, it would not be 0 for a huge score at the top.
        exponent = (scores - top) * (self.unit * LOG2_E)
        return self.exp2(exponent if remainder is None else exponent - remainder)

    def advance(
        self, scores: jax.Array, running: Running, *, is_differentiated: bool = False
    ) -> tuple[jax.Array, jax.Array, Running]:
        """A tile's P, the factor for each row's output so far, and the new sums. Hidden scores are -inf."""
        top = jnp.maximum(running.top, (lax.stop_gradient(scores) if is_differentiated else scores).max(1))
        weights, rescale = self.weights(scores, spread(top, scores)), self.weights(running.top, top)
        return weights, rescale, Running(top, running.total * rescale + weights.sum(1))

    def initial(self, sinks: jax.Array | None, valid_rows: jax.Array | None, batch: int, heads: int) -> Running:
        """[batch, heads]: a sink is a key that came before all others."""
        score = jnp.full(heads, -jnp.inf, jnp.float32) if sinks is None else sinks / self.unit
        score = jnp.broadcast_to(score, (batch, heads))
        top = jnp.maximum(lax.stop_gradient(score), LOWEST)
        return Running(top, keep(valid_rows, self.weights(score, top), jnp.nan))

    def lse(self, running: Running) -> jax.Array:
        return keep(running.total != 0, self.unit * running.top + _log_total(running), -jnp.inf)

    def statistics(self, running: Running, delta: jax.Array) -> Statistics:
        if self.is_biased:
            return Statistics(running.top, _log_total(running) * LOG2_E, delta)
        return Statistics(running.top + _log_total(running) / self.unit, None, delta)


def _log_total(running: Running) -> jax.Array:
    return jnp.log(keep(running.total != 0, running.total, 1.0))


def delta_of(out: jax.Array, d_out: jax.Array, d_lse: jax.Array) -> jax.Array:
    return (d_out.astype(jnp.float32) * out.astype(jnp.float32)).sum(-1) - d_lse


def score_gradients(weights: jax.Array, d_weights: jax.Array, delta: jax.Array, slope: jax.Array | None) -> jax.Array:
    """dS, taken through the soft cap if its slope is given."""
    d_scores = weights * (d_weights - delta)
    return d_scores if slope is None else d_scores * slope


@dataclasses.dataclass(frozen=True)
class Options:
    backend: Backend
    band: Band
    logits: Logits
    sequence_axis: str | None = None
