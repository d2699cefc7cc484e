"""`gated_delta_rule_step`: checks its arguments, chooses an implementation and runs it."""

import functools

import jax
import numpy as np
from jaxtyping import Array, Float, Int

from pallas_attn.chunked.gates import with_gate_axes
from pallas_attn.core import checks, dispatch, pools, sharding
from pallas_attn.core.arrays import keep, keep_or_nan
from pallas_attn.core.backend import Backend
from pallas_attn.delta.arguments import AXES, checked_tokens
from pallas_attn.delta_step import implementations
from pallas_attn.delta_step.algebra import MOST_TOKENS, Options, Pool, Tokens


def gated_delta_rule_step(
    q: Float[Array, "batch time key_heads K"],
    k: Float[Array, "batch time key_heads K"],
    v: Float[Array, "batch time heads V"],
    state: Float[Array, "states heads K V"],
    *,
    beta: Float[Array, "batch time heads"],
    g: Float[Array, "batch time heads"] | Float[Array, "batch time heads K"] | None = None,
    scale: float | None = None,
    qk_l2norm: bool = False,
    slots: Int[Array, " batch"] | None = None,
    commit: Int[Array, " batch"] | None = None,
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
      commit: how many of each row's first tokens the state keeps. Every token has its output all the same, so 0
        verifies draft tokens and writes nothing. None keeps all. A row whose traced count is negative or more than
        `time` changes no state, and its output is NaN.
      implementation: "triton", "jax_triton", "xla" or "reference". None takes the first that can run here.
      interpret: runs the "triton" kernel in Pallas's CPU interpreter.
      precision: changes nothing. The state is always updated in float32. The step's only matrix product gives the
        16-bit outputs of a call with `commit`, and keeps 16 bits of the state.

    Returns:
      `(output, state)`. The state is float32, and is the whole pool if `slots` is given.
    """
    inputs = checked_tokens(q, k, v, g, beta)
    tokens = Tokens(inputs.q, inputs.k, inputs.v, inputs.g, inputs.beta)
    batch, time, heads, value_dim = tokens.v.shape
    key_dim = tokens.k.shape[3]
    if time > MOST_TOKENS:
        raise ValueError(f"A step takes 1 to {MOST_TOKENS} tokens, got {time}; use gated_delta_rule for more")
    leading = {"batch": batch} if slots is None else {"pool": None}
    state = checks.float32("state", state, **leading, heads=heads, K=key_dim, V=value_dim)
    slots = None if slots is None else pools.checked_slots("slots", slots, batch, len(state))
    commit = None if commit is None else checked_counts("commit", commit, batch, time)
    scale = checks.scale(scale, key_dim)
    qk_l2norm = checks.flag("qk_l2norm", qk_l2norm)

    pool = Pool(state, slots, commit)
    chosen, backend = _choose(tokens, pool, dispatch.Request(implementation, interpret, precision))
    return _step(chosen, Options(backend, scale, qk_l2norm), tokens, pool)


def unchecked_step(
    tokens: Tokens,
    pool: Pool,
    *,
    scale: float | None = None,
    qk_l2norm: bool = False,
    corrects: bool = True,
    needs_output: bool = True,
    implementation: str | None = None,
    interpret: bool = False,
) -> tuple[jax.Array, jax.Array]:
    """The step for the layers, which have checked their arrays. `Options` describes the two flags that it adds."""
    chosen, backend = _choose(tokens, pool, dispatch.Request(implementation, interpret, None))
    options = Options(backend, checks.scale(scale, tokens.k.shape[3]), qk_l2norm, needs_output, corrects)
    return _step(chosen, options, tokens, pool)


def _choose(tokens: Tokens, pool: Pool, request: dispatch.Request) -> tuple[implementations.Step, Backend]:
    call = implementations.Call(key_dim=tokens.k.shape[3], value_dim=tokens.v.shape[3])
    return dispatch.choose(
        "gated_delta_rule_step", implementations.IMPLEMENTATIONS, call, request, (tokens, pool.state)
    )


def checked_counts(name: str, counts: object, batch: int, time: int) -> jax.Array:
    """How many of each row's `time` tokens to keep."""
    checked = checks.integer(name, counts, batch=batch)
    if isinstance(counts, np.ndarray) and not 0 <= counts.min() <= counts.max() <= time:
        raise ValueError(f"{name} must lie from 0 to the number of tokens, {time}, got {counts}")
    return checked


def _axes(tokens: Tokens, pool: Pool) -> dict[str, str]:
    axes = with_gate_axes(AXES, tokens.g) | {"commit": "batch"}
    if pool.slots is None:
        return axes | {"state": "batch heads K V"}
    # With slots any row may reach any state, so neither the rows nor the pool can be split over devices.
    of_rows = {name: names.replace("batch", "rows") for name, names in axes.items()}
    return of_rows | {"state": "pool heads K V", "slots": "rows"}


@functools.partial(jax.jit, static_argnums=(0, 1))
def _step(chosen: implementations.Step, options: Options, tokens: Tokens, pool: Pool) -> tuple[jax.Array, jax.Array]:
    def on_shards(shards: tuple[Tokens, Pool]) -> tuple[jax.Array, jax.Array]:
        tokens, pool = shards
        is_valid = None
        if pool.slots is not None:
            is_valid = pools.are_valid(pool.slots, len(pool.state))
            pool = pool._replace(slots=keep(is_valid, pool.slots, -1))
        out, state = chosen.run(tokens, pool, options)
        return keep_or_nan(is_valid, out), state

    axes = _axes(tokens, pool)
    return sharding.run_op(on_shards, options.backend, (tokens, pool), axes, (axes["v"], axes["state"]))
