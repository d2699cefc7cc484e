"""The gated delta rule for one token, on some columns of one head's [K, V] state S. `xla` and `triton` run this.

The rule is that of Yang, Kautz and Hatamizadeh, "Gated Delta Networks: Improving Mamba2 with Delta Rule",
arXiv:2412.06464:

    S = exp(g) S        v_new = v - k^T S        S += beta k v_new^T        out = scale q^T S

`v_new` is the part of the token's value that the state did not predict. With a gate for each key channel, as in KDA,
row c of S decays by exp(g[c]). These functions use no tensor cores, so all their arithmetic is float32.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from pallas_attn.chunked.ut_transform import l2norm
from pallas_attn.core.backend import Backend

MOST_TOKENS = 8


class Tokens(NamedTuple):
    """A call's tokens, or one token of one head."""

    q: jax.Array  # [batch, time, key_heads, K]
    k: jax.Array
    v: jax.Array  # [batch, time, heads, V]
    g: jax.Array  # like beta, or [batch, time, heads, K]
    beta: jax.Array  # [batch, time, heads], float32


class Pool(NamedTuple):
    """The states, and what each row of the call does with them."""

    state: jax.Array  # [states, heads, K, V]
    slots: jax.Array | None  # [batch]; None if each row has its own state
    commit: jax.Array | None  # [batch]; None keeps every token


@dataclasses.dataclass(frozen=True)
class Options:
    """A call's static arguments."""

    backend: Backend
    scale: float
    l2norm: bool
    needs_output: bool = True  # False only beside a `commit`; the output may then be zeros
    corrects: bool = True  # False makes v_new = v, which is linear attention's step, as Mamba-2 has it


def _column(options: Options, x: Float[Array, " K"]) -> Float[Array, "K 1"]:
    return (l2norm(x) if options.l2norm else x.astype(jnp.float32))[:, None]


def decayed(state: Float[Array, "rows V"], g: Float[Array, "*gates"]) -> Float[Array, "rows V"]:
    g = g[:, None] if g.ndim else g
    # S = exp(g) S. The select lets a gate of -inf forget a NaN too, which a product with 0 would keep.
    return jnp.where(g == -jnp.inf, 0.0, jnp.exp(g) * state)


def write(options: Options, state: Float[Array, "K V"], token: Tokens) -> Float[Array, "K V"]:
    """The state after the token."""
    k = _column(options, token.k)
    state = decayed(state, token.g)
    v_new = token.v.astype(jnp.float32)
    if options.corrects:
        # v_new = v - k^T S
        v_new -= jnp.sum(k * state, 0)
    # S += beta k v_new^T
    return state + k * (token.beta * v_new)[None]


def read(options: Options, state: Float[Array, "K V"], token: Tokens) -> Float[Array, " V"]:
    # out = scale q^T S
    return options.scale * jnp.sum(_column(options, token.q) * state, 0)


def is_valid_count(count: jax.Array, time: int) -> jax.Array:
    return (count >= 0) & (count <= time)
