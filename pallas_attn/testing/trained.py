"""Gives a random call the features of a trained model's activations, which N(0, 1) inputs lack.

Rounding errors that average out over inputs of zero mean and one scale can add up over these.
"""

import jax
import jax.numpy as jnp
import numpy as np

import pallas_attn
from pallas_attn.testing.draws import Draw
from pallas_attn.testing.errors import limit_for
from pallas_attn.testing.problems import Keywords, Problem

_MEAN = 4  # the size of a mean, beside noise of size 1
_HUGE_CHANNEL = 10
_HUGE_TOKEN = 100


def _with_mean(x: np.ndarray, draw: Draw, size: float) -> np.ndarray:
    """A projection's bias adds one vector to all of a head's tokens."""
    return x + size * x.std() * draw.normal(*x.shape[2:])


def _with_huge_channels(x: np.ndarray, draw: Draw) -> np.ndarray:
    factors = np.ones(x.shape[-1], np.float32)
    factors[draw.random.choice(len(factors), 2)] = _HUGE_CHANNEL
    return x * factors


def _with_huge_first_token(x: np.ndarray) -> np.ndarray:
    """Models use the first token as an attention sink, and its activations are far larger than the others'."""
    return np.concatenate([_HUGE_TOKEN * x[:, :1], x[:, 1:]], 1)


def as_in_trained_models(problem: Problem, draw: Draw) -> Problem:
    """The call with means on its tokens, a few huge channels or a huge first token, and at least one of the three."""
    features = draw.some(means=True, channels=True, first=True) or {"means": True}
    needs_unit_keys = "beta" in problem.arrays or problem.op is pallas_attn.gated_delta_states
    changed = {}
    for name in sorted(problem.arrays.keys() & {"q", "k", "v", "u", "x"}):
        x = problem.arrays[name].astype(np.float32)
        is_value = name not in ("q", "k")
        if "means" in features:
            # A large mean on q would make every softmax one-hot, and one on unit keys would make them all the same.
            x = _with_mean(x, draw, _MEAN if is_value or (name == "k" and not needs_unit_keys) else 1)
        if "channels" in features and name != "q":
            x = _with_huge_channels(x, draw)
        if "first" in features and is_value:
            x = _with_huge_first_token(x)
        if needs_unit_keys and name == "k" and not problem.options.get("qk_l2norm"):
            x /= np.linalg.norm(x, axis=-1, keepdims=True)
        changed[name] = x.astype(problem.arrays[name].dtype)
    return problem._replace(arrays=problem.arrays | changed)


def float32_dq_limit(keys: int) -> float:
    """Softmax's limit for dq in float32, where the keys and the values have means.

    Under even attention dq shrinks with the root of the number of keys, and the rounding of the means that cancel in it
    does not. That holds for the float32 reference too, which passes the usual limit from about 300 keys on.
    """
    return limit_for(jnp.float32) * max(1.0, keys**0.5 / 3)


@jax.jit
def state_peaks(arrays: Keywords, segment_ids: jax.Array | None = None) -> jax.Array:
    """For each row and head of a delta rule, the state's largest norm over its RMS across tokens.

    The rule's error limits grow by this factor. The keys are taken at length 1, and the initial state is left out.
    """
    k, v, beta = (arrays[name].astype(jnp.float32) for name in ("k", "v", "beta"))
    batch, time, heads, value_dim = v.shape
    k = jnp.repeat(k / jnp.linalg.norm(k, axis=-1, keepdims=True), heads // k.shape[2], 2)
    g = arrays.get("g", jnp.zeros_like(beta)).reshape(batch, time, heads, -1, 1)
    ids = jnp.ones((batch, time), jnp.int32) if segment_ids is None else segment_ids

    def step(
        carry: tuple[jax.Array, jax.Array], token: tuple[jax.Array, ...]
    ) -> tuple[tuple[jax.Array, jax.Array], jax.Array]:
        (state, last_id), (k, v, g, beta, id_) = carry, token
        # S = exp(g) S;  S += beta k (v - k^T S)^T
        new = jnp.where((id_ == last_id)[:, None, None, None], jnp.exp(g) * state, 0)
        new += (beta[..., None] * k)[..., None] * (v - jnp.sum(k[..., None] * new, 2))[:, :, None]
        state = jnp.where((id_ != 0)[:, None, None, None], new, state)
        return (state, jnp.where(id_ != 0, id_, last_id)), jnp.sum(state**2, (2, 3))

    start = jnp.zeros((batch, heads, k.shape[3], value_dim)), jnp.zeros(batch, jnp.int32)
    _, squares = jax.lax.scan(step, start, tuple(x.swapaxes(0, 1) for x in (k, v, g, beta, ids)))
    return jnp.sqrt(squares.max(0) / squares.mean(0))
