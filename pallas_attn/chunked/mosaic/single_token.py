"""One token of a recurrence, on a state in a state warpgroup's registers, for either gate and with or without beta.

    S = exp(g) S        v_new = v - k^T S        S += beta k v_new^T        out = scale q^T S

Most sequences of a server's step are single tokens. As a chunk, each would cost a whole solve. Here it costs the bytes
of its state, and runs in the same launch as the prompts, whose scans leave the memory idle.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax

from pallas_attn.chunked.mosaic.pipeline import Job, widened
from pallas_attn.chunked.ragged import Status, unused_output
from pallas_attn.chunked.ut_transform import L2NORM_EPSILON
from pallas_attn.gpu.mosaic import idioms
from pallas_attn.gpu.mosaic.idioms import WIDTH, per_column, spread
from pallas_attn.gpu.refs import Ref


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Tokens:
    """A call's arrays in global memory, [batch, time, heads, ...]."""

    q: Ref
    k: Ref
    v: Ref
    g: Ref
    beta: Ref  # None for linear attention, whose v_new is v
    scale: float = dataclasses.field(metadata={"static": True})
    l2norm: bool = dataclasses.field(metadata={"static": True})


def is_possible(v: jax.Array) -> bool:
    """Each state warpgroup loads and stores 64 values with no mask."""
    return v.shape[3] % WIDTH == 0


def step(job: Job, tokens: Tokens | None, out: Ref, state: jax.Array) -> jax.Array:
    """The state after the job's token if that is its only one, and else `state`, which is [64 values, K]."""
    sequence = job.sequence
    if tokens is None or sequence is None:
        return state
    key_dim = state.shape[1]
    columns = job.columns(lax.axis_index("warpgroup"))

    def place(array: Ref) -> tuple[jax.Array, jax.Array, jax.Array]:
        return job.row, sequence.start, job.head_of(array.shape[2])

    def along_keys(array: Ref) -> jax.Array:
        return widened(per_column(array.at[place(array)]).astype(jnp.float32), key_dim)

    def inverse_norm(x: jax.Array) -> jax.Array | float:
        return lax.rsqrt((x * x).sum(1) + L2NORM_EPSILON) if tokens.l2norm else 1.0

    def advance(state: jax.Array) -> jax.Array:
        v_new = idioms.load_vector(tokens.v.at[(*place(tokens.v), columns)]).astype(jnp.float32)
        state *= jnp.exp(along_keys(tokens.g) if len(tokens.g.shape) == 4 else tokens.g[place(tokens.g)])
        k = along_keys(tokens.k)
        key_norm = inverse_norm(k)
        if tokens.beta is not None:
            v_new = (v_new - (state * k).sum(1) * key_norm) * tokens.beta[place(tokens.beta)]
        state += spread(v_new * key_norm, key_dim) * k
        q = along_keys(tokens.q)
        result = (state * q).sum(1) * (tokens.scale * inverse_norm(q))
        result = jnp.where(sequence.status < Status.SKIPPED, result, unused_output(sequence.status))
        idioms.store_plain(out.at[(*place(out), columns)], result.astype(out.dtype))
        return state

    return lax.cond(sequence.is_single_token, advance, lambda state: state, state)
