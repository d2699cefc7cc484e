"""A chunk's decays, from its log gates. With G = cumsum(g) within the chunk, and the papers' gamma = exp(G):

    decay_from_start[i] = gamma_i                 what is left at token i of the state that entered the chunk
    between[i, j]       = gamma_i / gamma_j       what is left at token i of token j's write, for i >= j
    decay_to_end[j]     = gamma_last / gamma_j    what is left of token j's write when the chunk ends
    decay_chunk         = gamma_last              what is left of the entering state when the chunk ends

gamma can underflow, so no quotient is taken: each decay is the exponential of a sum of gates. It is 0 where a
document begins on the way.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from pallas_attn.core.arrays import indices, keep
from pallas_attn.core.matmul import Matmul

# exp(-128) is exactly 0 in float32, so a gate at the floor forgets as -inf does, and its sums stay finite.
FLOOR = -128.0

_IN_FLOAT32 = Matmul(jnp.float32, lax.Precision.HIGHEST)


def floored(g: jax.Array, real: jax.Array | None) -> jax.Array:
    """The gates as the chunked implementations take them. Padding does not decay."""
    return jnp.maximum(keep(real, g), FLOOR)


def log_between(g: Float[Array, " C"]) -> Float[Array, "C C"]:
    """G_i - G_j for i >= j, as the sum of the gates between them, and 0 above the diagonal.

    The difference itself would carry the rounding of every strong gate before token j. Its gradient would give those
    gates two large terms that cancel, and bury their true gradient.
    """
    row, column = indices(len(g), len(g))
    # sum over t of (t <= i) * (j < t) * g_t
    return _IN_FLOAT32(jnp.where(column <= row, 1.0, 0.0), keep(column < row, g[:, None]))


class Decay(NamedTuple):
    """One chunk's decays. `first` is where in the chunk a token's document began: negative if earlier."""

    g: jax.Array
    first: jax.Array | None = None
    first_last: jax.Array | None = None
    # G itself. Differences of it are cheaper than `log_between`, and exact enough in a kernel with 16-bit inputs.
    summed: jax.Array | None = None
    summed_last: jax.Array | None = None

    @staticmethod
    def of(g: jax.Array, first: jax.Array | None, summed: jax.Array | None = None) -> "Decay":
        """For plain JAX, which unlike a Triton kernel can index a vector for its last entry."""
        summed_last = None if summed is None else summed[-1]
        return Decay(g, first, None if first is None else first[-1], summed, summed_last)

    @property
    def visible(self) -> jax.Array:
        """Whether token j is at or before token i, in its document."""
        i, j = indices(len(self.g), len(self.g))
        return i >= j if self.first is None else (i >= j) & (j >= self.first[:, None])

    @property
    def decay_from_start(self) -> jax.Array:
        summed = jnp.cumsum(self.g) if self.summed is None else self.summed
        return self._exp_where(None if self.first is None else self.first < 0, summed)

    @property
    def decay_chunk(self) -> jax.Array:
        total = jnp.sum(self.g) if self.summed_last is None else self.summed_last
        return self._exp_where(None if self.first_last is None else self.first_last < 0, total)

    @property
    def between(self) -> jax.Array:
        if self.summed is None:
            return self._exp_where(self.visible, log_between(self.g))
        return self._exp_where(self.visible, self.summed[:, None] - self.summed[None, :])

    @property
    def decay_to_end(self) -> jax.Array:
        size = len(self.g)
        token = lax.iota(jnp.int32, size)
        if self.summed is None or self.summed_last is None:
            j, t = indices(size, size)
            exponent = keep(t > j, self.g[None, :]).sum(1)
        else:
            exponent = self.summed_last - self.summed
        return self._exp_where(None if self.first_last is None else token >= self.first_last, exponent)

    def exp(self, exponent: jax.Array) -> jax.Array:
        return jnp.exp(exponent)

    def _exp_where(self, mask: jax.Array | None, exponent: jax.Array) -> jax.Array:
        """Masks before the exponential: a hidden entry may overflow, and would make the gradient NaN."""
        return self.exp(keep(mask, exponent, -jnp.inf))


def gate_gradient(
    by_pair: Float[Array, "C C"],
    by_reader: Float[Array, " C"],
    by_writer: Float[Array, " C"],
    by_state: Float[Array, ""],
) -> Float[Array, " C"]:
    """dg, from the gradients of the logs of `between`, `decay_from_start`, `decay_to_end` and `decay_chunk`.

    g_t is a term of each log decay that starts before token t and ends at t or later:

        dg_t = sum over j < t <= i of by_pair[i, j] + sum over i >= t of by_reader[i]
               + sum over j < t of by_writer[j] + by_state

    Every term has the factor exp(g_t). A running sum would also add and take away terms that lack it, and their
    rounding would bury the dg of a strong gate.
    """
    i, j = indices(*by_pair.shape)
    # The pairs that span the gate after token j. A product with a triangle would cost Triton's kernels far more.
    spanning = keep(i > j, jnp.cumsum(by_pair, 1)).sum(0)
    t, other = i, j
    by_token = jnp.where(other >= t, by_reader[None, :], by_writer[None, :])
    return (by_token + keep(other + 1 == t, spanning[None, :])).sum(1) + by_state


def gate_gradient_of_tokens(by_reader: Float[Array, " C"], by_writer: Float[Array, " C"]) -> Float[Array, " C"]:
    """The two middle sums of `gate_gradient`."""
    t, other = indices(len(by_reader), len(by_reader))
    return jnp.where(other >= t, by_reader[None, :], by_writer[None, :]).sum(1)
