"""Linear attention on one chunk of one head. `xla` and `triton` run these functions, and `mosaic` follows them.

With S the [K, V] state and z the sum of the keys, each token computes

    S = exp(g) S + k v^T        z = exp(g) z + k        out = scale q^T S,  or normalised,  q^T S / q.z

The chunkwise form takes 64 tokens at once. With S the state that enters the chunk, and the decays of `chunked.decay`:

    P  = scale * (Q K^T) * D        D[i, j] is the decay from token j to token i, and 0 where j > i
    O  = scale * decay_from_start * Q S + P V
    S' = decay_chunk * S + K^T (decay_to_end * V)

The functions hold S, V and O transposed, as the kernels do, and their comments give the formulas untransposed.

The papers:

    Katharopoulos et al., "Transformers are RNNs", arXiv:2006.16236
        The recurrence without a gate, the normaliser z, and the feature map elu+1.
    Yang et al., "Gated Linear Attention Transformers with Hardware-Efficient Training", arXiv:2312.06635
        A chunkwise algorithm for tensor cores, and GLA, whose gate for each key channel is in `kda/`.
    Dao and Gu, "Transformers are SSMs", arXiv:2405.21060
        Mamba-2, which is this recurrence with one gate for each head. Its C, B and X are q, k and v here.
"""

import dataclasses
import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from pallas_attn.chunked.recurrence import CommonOptions
from pallas_attn.core.arrays import keep
from pallas_attn.core.collectives import varying_like
from pallas_attn.core.matmul import Matmul

DECODING = 16  # up to this many tokens, a call's time is that of reading and writing the state

_SMALLEST_NORMAL = 2.0**-126  # of float32
MIN_DESCALE = 2.0**-120  # a floor that keeps the reciprocal finite
MIN_SCORE_DESCALE = 2.0**-40  # P V is added to Q S, so Q S is divided by P's descale too, and must stay finite


class State(NamedTuple):
    kv: jax.Array | None  # [batch, documents, value heads, K, V], float32; the kernels take None for zeros
    k_sum: jax.Array | None  # [batch, documents, value heads, K], float32; only if the call normalises


class Inputs(NamedTuple):
    """A call's differentiable arrays, or their gradients. Either q or v may have more heads than k."""

    q: jax.Array  # [batch, queries, query heads, K]
    k: jax.Array  # [batch, time, key heads, K]
    v: jax.Array  # [batch, time, value heads, V]
    g: jax.Array | None  # [batch, time, value heads], float32; or with a last axis of K, for GLA
    initial_state: State | None  # None is zeros

    @property
    def heads(self) -> int:
        """The number of output heads. An array with fewer heads is shared by groups of them."""
        return max(self.q.shape[2], self.v.shape[2])


@dataclasses.dataclass(frozen=True)
class Options(CommonOptions):
    """A call's static arguments."""

    causal: bool
    elu: bool
    normalize: bool

    @property
    def key_padding(self) -> float:
        """The value that pads the head dim of q and k. Its feature must be 0, which for elu+1 needs a very low one."""
        return -1e4 if self.elu else 0.0


def is_decoding(time: int, sequences: int) -> bool:
    """Whether a row's sequences are a few tokens each. One long sequence among them would be slow in short chunks."""
    return time < DECODING + sequences


def state_or_zeros(inputs: Inputs, options: Options) -> State:
    if inputs.initial_state is not None:
        return inputs.initial_state
    batch, _, heads, _ = inputs.v.shape
    shape = batch, options.max_segments or 1, heads, inputs.k.shape[3]
    kv = jnp.zeros((*shape, inputs.v.shape[3]), jnp.float32)
    k_sum = jnp.zeros(shape, jnp.float32) if options.normalize else None
    return varying_like(State(kv, k_sum), inputs)


def elu_plus_one(x: jax.Array) -> jax.Array:
    """The feature map, in float32. Written as elu(x) + 1, it would cancel to 0 from x = -8 on in bfloat16."""
    x = x.astype(jnp.float32)
    return jnp.maximum(x, 0.0) + jnp.exp(jnp.minimum(x, 0.0))


def elu_slope(x: jax.Array) -> jax.Array:
    return jnp.exp(jnp.minimum(x.astype(jnp.float32), 0.0))


def reciprocal(divisor: jax.Array) -> jax.Array:
    """1 / divisor, and 0 where the divisor is 0 or has underflowed."""
    is_normal = ~(jnp.abs(divisor) < _SMALLEST_NORMAL)  # true for NaN, so that NaN propagates
    return keep(is_normal, 1 / keep(is_normal, divisor, 1.0))


def normalized(out: Float[Array, "rows V"], divisor: Float[Array, " rows"]) -> Float[Array, "rows V"]:
    """out / divisor. JAX's derivative of a quotient squares the divisor, so both are first scaled to make it 1."""
    size = jax.lax.stop_gradient(reciprocal(divisor))
    return out * size[:, None] * reciprocal(divisor * size)[:, None]


def split_hi_lo(tile: jax.Array) -> list[jax.Array]:
    """Splits a float32 tile into the high bits that bfloat16 holds, and the rest. A mask is cheaper than two casts."""
    hi = jax.lax.bitcast_convert_type(jax.lax.bitcast_convert_type(tile, jnp.int32) & -0x10000, jnp.float32)
    return [hi, tile - hi]


class _HiLoMatmul(Matmul):
    """Keeps 16 bits of a float32 operand by splitting it into two bfloat16 tiles. A bfloat16 operand is not split."""

    def round(self, tile: jax.Array) -> jax.Array:
        return tile

    def __call__(self, left: jax.Array, right: jax.Array) -> jax.Array:
        return self.onto(jnp.zeros((len(left), right.shape[1]), jnp.float32), left, right)

    def onto(self, total: jax.Array, left: jax.Array, right: jax.Array) -> jax.Array:
        def parts(tile: jax.Array) -> list[jax.Array]:
            return [tile] if tile.dtype == self.dtype else [part.astype(self.dtype) for part in split_hi_lo(tile)]

        # hi hi + hi lo + lo hi. The fourth product, lo lo, is below the 16 bits that are kept.
        for pair in list(itertools.product(parts(left), parts(right)))[:3]:
            total += super().__call__(*pair)
        return total


HI_LO = _HiLoMatmul(jnp.bfloat16, jax.lax.Precision.DEFAULT)


def add_product(dot: Matmul, total: jax.Array, left: jax.Array, right: jax.Array) -> jax.Array:
    """total + left right, with no accumulator but `total` even for the terms of a hi/lo product."""
    return dot.onto(total, left, right) if isinstance(dot, _HiLoMatmul) else total + dot(left, right)


def float16_descale(bound: jax.Array, least: float = MIN_DESCALE) -> jax.Array:
    """The factor that brings an operand whose magnitudes are at most `bound` to the top of float16's range.

    The operand is divided by its descale before it is rounded to float16, and the product is multiplied by it.
    """
    return jnp.maximum(bound * 2.0**-15, least)


def update_descale(bound: jax.Array, decay_chunk: jax.Array) -> jax.Array:
    """The descale of a gated state update in float16, from a bound on each column of `decay_to_end * V`.

    Small cotangents or a strong gate would make those values underflow, and a positive gate overflow. Their product is
    accumulated onto `decay_chunk * S / descale`, so the descale has a floor that keeps that term finite.
    """
    return float16_descale(jnp.maximum(bound, decay_chunk))


class Weights(NamedTuple):
    """A chunk's decays, each multiplied by the scales of the tokens at its ends."""

    query: jax.Array  # from the entering state to each query: scale * decay_from_start
    pair: jax.Array  # from each key to each query: scale * D
    key: jax.Array | None  # from each key to the leaving state: decay_to_end; None is 1
    decay_chunk: jax.Array  # from the entering state to the leaving one


def scores(dot: Matmul, weights: Weights, q: Float[Array, "C K"], k: Float[Array, "C K"]) -> Float[Array, "C C"]:
    # P = scale * (Q K^T) * D
    return dot(q, k.T) * weights.pair


def weighted(weights: Float[Array, " C"] | None, tile: Float[Array, "V C"]) -> Float[Array, "V C"]:
    """Without weights the tile stays as it is, and so reaches the tensor cores without passing through registers."""
    return tile if weights is None else weights[None, :] * tile.astype(jnp.float32)


def read_state(
    dot: Matmul, weights: Weights, q: Float[Array, "C K"], state: Float[Array, "V K"]
) -> Float[Array, "V C"]:
    """The inter-chunk part of the output, which comes from the entering state."""
    # scale * decay_from_start * Q S
    return weighted(weights.query, dot(state, q.T))


def update_state(
    dot: Matmul, weights: Weights, k: Float[Array, "C K"], v: Float[Array, "V C"], state: Float[Array, "V K"]
) -> Float[Array, "V K"]:
    # S' = decay_chunk * S + K^T (decay_to_end * V)
    return add_product(dot, weights.decay_chunk * state, weighted(weights.key, v), k)


def read_k_sum(weights: Weights, q: Float[Array, "C K"], k_sum: Float[Array, " K"]) -> Float[Array, " C"]:
    """`read_state` for the key sum z, which acts as one more column of the state whose values are all 1."""
    return weights.query * jnp.sum(q.astype(jnp.float32) * k_sum[None, :], 1)


def update_k_sum(weights: Weights, k: Float[Array, "C K"], k_sum: Float[Array, " K"]) -> Float[Array, " K"]:
    """`update_state` for the key sum z."""
    k = k.astype(jnp.float32)
    return weights.decay_chunk * k_sum + jnp.sum(k if weights.key is None else weights.key[:, None] * k, 0)
