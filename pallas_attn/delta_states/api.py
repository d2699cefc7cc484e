"""`gated_delta_states`: checks its arguments, chooses an implementation and runs it."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from pallas_attn.core import checks, dispatch, sharding
from pallas_attn.core.collectives import varying_like
from pallas_attn.delta_states import implementations
from pallas_attn.delta_states.algebra import Inputs, Options, decays

_AXES = {
    "k": "batch time heads K",
    "w": "batch time heads K",
    "u": "batch time heads V",
    "g": "batch time heads",
    "initial_state": "batch heads K V",
}
_RESULT_AXES = ("batch chunks heads K V", _AXES["u"], _AXES["initial_state"])


class _Arrays(NamedTuple):
    k: jax.Array
    w: jax.Array
    u: jax.Array
    g: jax.Array
    initial_state: jax.Array | None


def gated_delta_states(
    k: Float[Array, "batch time heads K"],
    w: Float[Array, "batch time heads K"],
    u: Float[Array, "batch time heads V"],
    g: Float[Array, "batch time heads"],
    *,
    chunk_size: int = 64,
    initial_state: Float[Array, "batch heads K V"] | None = None,
    implementation: str | None = None,
    interpret: bool = False,
    precision: jax.lax.Precision | str | None = None,
) -> tuple[Float[Array, "batch chunks heads K V"], Float[Array, "batch time heads V"], Float[Array, "batch heads K V"]]:
    """The delta rule's recurrence between chunks, alone.

    For each chunk: `v_new = u - w S`; `S = exp(g_last) S + k^T (exp(g_last - g) v_new)`.

    Args:
      k: keys, in bfloat16, float16 or float32, as are `w` and `u`.
      w: the W of the DeltaNet papers' WY representation, with its decay: each token reads `w S` from the state.
      u: the papers' U: each token's value, before that read is subtracted.
      g: log decays that are summed already (base e). They are used as given, with no floor.
      chunk_size: from 2 to 256 tokens. The last chunk may be shorter.
      initial_state: the state that enters the first chunk. None is zeros.
      implementation: "triton", "jax_triton", "xla" or "reference". None takes the first that can run here.
      interpret: runs the "triton" kernel in Pallas's CPU interpreter.
      precision: for float32 inputs, as in `gated_delta_rule`.

    Returns:
      `(states, v_new, final_state)`. `states[:, c]`, in k's dtype, enters chunk `c`. The final state is float32.
    """
    k = checks.floating("k", k, batch=None, time=None, heads=None, K=None)
    batch, time, heads, key_dim = k.shape
    w = checks.floating("w", w, batch=batch, time=time, heads=heads, K=key_dim)
    u = checks.floating("u", u, batch=batch, time=time, heads=heads, V=None)
    checks.same_dtype(k=k, w=w, u=u)
    g = checks.float32("g", g, batch=batch, time=time, heads=heads)
    if initial_state is not None:
        initial_state = checks.float32(
            "initial_state", initial_state, batch=batch, heads=heads, K=key_dim, V=u.shape[3]
        )
    chunk_size = checks.count("chunk_size", chunk_size, least=2, most=256)

    arrays = _Arrays(k, w, u, g, initial_state)
    call = implementations.Call(key_dim, value_dim=u.shape[3])
    request = dispatch.Request(implementation, interpret, precision)
    chosen, backend = dispatch.choose("gated_delta_states", implementations.IMPLEMENTATIONS, call, request, arrays)
    return _gated_delta_states(chosen, Options(backend, chunk_size), arrays)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _gated_delta_states(
    chosen: implementations.ChunkRecurrence, options: Options, arrays: _Arrays
) -> tuple[jax.Array, jax.Array, jax.Array]:
    def on_shards(shards: _Arrays) -> tuple[jax.Array, jax.Array, jax.Array]:
        state = shards.initial_state
        if state is None:
            batch, _, heads, key_dim = shards.k.shape
            zeros = jnp.zeros((batch, heads, key_dim, shards.u.shape[3]), jnp.float32)
            state = varying_like(zeros, shards.k)
        decay_to_end, decay_chunk = decays(shards.g, options.chunk_size)
        outputs = chosen.run(Inputs(shards.k, shards.w, shards.u, decay_to_end, decay_chunk, state), options)
        return outputs.states, outputs.v_new, outputs.final_state

    return sharding.run_op(on_shards, options.backend, arrays, _AXES, _RESULT_AXES)
