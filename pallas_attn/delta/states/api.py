"""`gated_delta_states`: checks its arguments, chooses an implementation and runs it."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from pallas_attn.common import checks, dispatch, sharding
from pallas_attn.common.arrays import power_of_two, resize, resize_states
from pallas_attn.common.autodiff import run_kernels
from pallas_attn.delta.states import passes, reference, xla
from pallas_attn.delta.states.chunk import Inputs, Options, decays

_AXES = {
    **dict.fromkeys(("k", "w"), "batch time heads K"),
    "u": "batch time heads V",
    "g": "batch time heads",
    "initial_state": "batch heads K V",
}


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
      w: what each token reads from the state.
      u: each token's value before that read is taken off.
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

    order = {
        "triton": dispatch.triton_refusal(key_dim, u.shape[3]),
        "jax_triton": dispatch.jax_triton_refusal(key_dim, u.shape[3]),
        "xla": dispatch.accepts_all,
        "reference": dispatch.accepts_all,
    }
    backend = dispatch.choose("gated_delta_states", order, implementation, interpret, precision)
    arrays = dict(zip(_AXES, (k, w, u, g, initial_state), strict=True))
    return _gated_delta_states(Options(backend, chunk_size), arrays)


@functools.partial(jax.jit, static_argnums=0)
def _gated_delta_states(options: Options, arrays: dict[str, Any]) -> Any:
    results = "batch chunks heads K V", _AXES["u"], _AXES["initial_state"]
    return sharding.run_op(functools.partial(_on_one_device, options), options.backend, arrays, _AXES, results)


def _on_one_device(options: Options, k: jax.Array, w: jax.Array, u: jax.Array, g: jax.Array, initial_state: Any) -> Any:
    (batch, _, heads, key_dim), value_dim = k.shape, u.shape[3]
    zeros = sharding.varying_like(jnp.zeros((batch, heads, key_dim, value_dim), jnp.float32), k)
    state = zeros if initial_state is None else initial_state
    to_end, across = decays(g, options.chunk_size)
    if options.backend.name in ("xla", "reference"):
        run = xla.run if options.backend.name == "xla" else reference.run
        return run(Inputs(k, w, u, to_end, across, state), options)
    k, w, u = (resize(x, {3: power_of_two(x.shape[3])}) for x in (k, w, u))
    inputs = Inputs(k, w, u, to_end, across, resize(state, {2: k.shape[3], 3: u.shape[3]}))
    states, v_new, final = run_kernels(passes, options, inputs, None)
    return (
        resize_states(states, key_dim, value_dim),
        resize(v_new, {3: value_dim}),
        resize_states(final, key_dim, value_dim),
    )
