"""`gated_delta_rule_step`: checks its arguments, chooses an implementation and runs it."""

import functools
import importlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from pallas_attn.common import checks, dispatch, sharding
from pallas_attn.common.arrays import keep
from pallas_attn.common.autodiff import without_gradient
from pallas_attn.delta import chunk, reference
from pallas_attn.delta.api import AXES, checked_tokens
from pallas_attn.delta.step import xla
from pallas_attn.delta.step.token import Options, Tokens

MOST_TOKENS = 8


def gated_delta_rule_step(
    q: Float[Array, "batch time key_heads K"],
    k: Float[Array, "batch time key_heads K"],
    v: Float[Array, "batch time heads V"],
    state: Float[Array, "states heads K V"],
    *,
    beta: Float[Array, "batch time heads"],
    g: Float[Array, "batch time heads"] | None = None,
    scale: float | None = None,
    qk_l2norm: bool = False,
    slots: Int[Array, " batch"] | None = None,
    implementation: str | None = None,
    interpret: bool = False,
    precision: jax.lax.Precision | str | None = None,
) -> tuple[Float[Array, "batch time heads V"], Float[Array, "states heads K V"]]:
    """`gated_delta_rule` for decoding: 1 to 8 tokens, at the cost of reading and writing the state once.

    The state is updated in place if the caller's `jax.jit` donates it. The kernels have no gradient.

    Args:
      q: as in `gated_delta_rule`, as are `k`, `v`, `beta`, `g`, `scale` and `qk_l2norm`.
      state: one state for each row of the batch, or a pool of any size if `slots` is given.
      slots: each row's place in the pool. A row with a negative slot is skipped, and its output is 0. Slots must
        differ and lie within the pool: if traced ones do not, those rows change no state, and their output is NaN.
      implementation: "triton", "jax_triton", "xla" or "reference". None takes the first that can run here.
      interpret: runs the "triton" kernel in Pallas's CPU interpreter.
      precision: any value gives full float32, as the step has no matmul.

    Returns:
      `(output, state)`. The state is float32, and is the whole pool if `slots` is given.
    """
    tokens = Tokens(*checked_tokens(q, k, v, g, beta))
    (batch, time, heads, value_dim), key_dim = tokens.v.shape, tokens.k.shape[3]
    if time > MOST_TOKENS:
        raise ValueError(f"A step takes 1 to {MOST_TOKENS} tokens, got {time}; use gated_delta_rule for more")
    leading = {"batch": batch} if slots is None else {"pool": None}
    state = checks.float32("state", state, **leading, heads=heads, K=key_dim, V=value_dim)
    slots = None if slots is None else _checked_slots(slots, batch, len(state))
    scale, qk_l2norm = checks.scale(scale, key_dim), checks.flag("qk_l2norm", qk_l2norm)

    order = {
        "triton": dispatch.triton_refusal(key_dim, value_dim),
        "jax_triton": dispatch.jax_triton_refusal(key_dim, value_dim),
        "xla": dispatch.accepts_all,
        "reference": dispatch.accepts_all,
    }
    backend = dispatch.choose("gated_delta_rule_step", order, implementation, interpret, precision)
    return _step(Options(backend, scale, qk_l2norm), tokens, state, slots)


def _checked_slots(slots: Any, batch: int, pool: int) -> jax.Array:
    checked = checks.integer("slots", slots, batch=batch)
    if isinstance(slots, np.ndarray) and (len(set(used := slots[slots >= 0])) < len(used) or slots.max() >= pool):
        raise ValueError(f"slots must differ and lie below the pool's size, {pool}, or be negative, got {slots}")
    return checked


@functools.partial(jax.jit, static_argnums=0)
def _step(options: Options, tokens: Tokens, state: jax.Array, slots: jax.Array | None) -> tuple[jax.Array, jax.Array]:
    axes = AXES | {"state": "batch heads K V", "slots": "batch"}
    if slots is not None:  # any row may reach any state, so neither can be split
        axes = {name: names.replace("batch", "pool" if name == "state" else "rows") for name, names in axes.items()}
    run, arrays = functools.partial(_on_one_device, options), tokens._asdict() | {"state": state, "slots": slots}
    return sharding.run_op(run, options.backend, arrays, axes, (axes["v"], axes["state"]))


def _on_one_device(options: Options, state: jax.Array, slots: jax.Array | None, **named: Any) -> Any:
    tokens = Tokens(**named)
    tokens, is_valid = tokens._replace(g=jnp.zeros_like(tokens.beta) if tokens.g is None else tokens.g), None
    if slots is not None:
        is_valid = (slots < 0) | ((slots < len(state)) & ((slots[:, None] == slots[None]).sum(1) == 1))
        slots = keep(is_valid, slots, -1)
    if options.backend.name in ("xla", "reference"):
        out, state = _in_plain_jax(options, tokens, state, slots)
    else:
        kernel = importlib.import_module(f"pallas_attn.delta.step.{options.backend.name}")
        out, state = without_gradient(kernel.run, options, tokens, state, slots)
    return keep(is_valid, out, jnp.nan), state


def _in_plain_jax(options: Options, tokens: Tokens, pool: jax.Array, slots: jax.Array | None) -> Any:
    if slots is not None:
        places = keep(slots >= 0, slots, len(pool))
        out, state = _in_plain_jax(options, tokens, pool.at[places].get(mode="fill", fill_value=0), None)
        return keep(slots >= 0, out), pool.at[places].set(state, mode="drop")
    if options.backend.name == "xla":
        return xla.run(tokens, pool, options)
    whole = chunk.Options(options.backend, options.scale, options.l2norm, True, None)
    out, state = reference.run(chunk.Inputs(*tokens, pool[:, None]), None, whole)
    return out, state[:, 0]
