"""The sequences of one token in a ragged batch, for either gate and with or without beta.

    S = exp(g) S        v_new = v - k^T S        S += beta k v_new^T        out = scale q^T S

Most sequences of a server's step are single tokens. As a chunk, each would cost a whole solve, and a block of the scan
that has an SM to itself. Here it costs the bytes of its state. A block is one warpgroup with no barriers and no shared
memory, so several share an SM. It holds 64 value columns of one state in registers, as a scan's state warpgroup does.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_attn.chunked.mosaic import pipeline
from pallas_attn.chunked.mosaic.pipeline import Ends, Job, Shape, widened
from pallas_attn.chunked.mosaic.schedule import Schedule
from pallas_attn.chunked.packing import Documents
from pallas_attn.chunked.ragged import RaggedBatch, Status, unused_output
from pallas_attn.chunked.ut_transform import L2NORM_EPSILON
from pallas_attn.core.arrays import round_up
from pallas_attn.core.backend import Backend
from pallas_attn.gpu.mosaic import idioms
from pallas_attn.gpu.mosaic.idioms import WIDTH, per_column, spread
from pallas_attn.gpu.mosaic.launch import launch_in_place
from pallas_attn.gpu.refs import Ref

_LONGEST_MEAN = 256  # tokens in a sequence. Above that, too few can be single tokens to pay for the launch.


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


def has_work(sequences: Documents | RaggedBatch, v: jax.Array) -> bool:
    """Whether to leave the single tokens of a call to this kernel, which has no masks for padding or for V."""
    _, time, _, value_dim = v.shape
    if isinstance(sequences, Documents) or sequences.real is not None:
        return False
    return value_dim % WIDTH == 0 and time <= _LONGEST_MEAN * sequences.count and sequences.count > 1


def _step(job: Job, tokens: Tokens, out: Ref, state: jax.Array) -> jax.Array:
    """Stores the token's output, and returns the next state, which is [64 values, K]."""
    sequence = job.sequence
    assert sequence is not None
    key_dim = state.shape[1]
    columns = job.columns(0)

    def place(array: Ref) -> tuple[jax.Array, jax.Array, jax.Array]:
        return job.row, sequence.start, job.head_of(array.shape[2])

    def along_keys(array: Ref) -> jax.Array:
        return widened(per_column(array.at[place(array)]).astype(jnp.float32), key_dim)

    def inverse_norm(x: jax.Array) -> jax.Array | float:
        return lax.rsqrt((x * x).sum(1) + L2NORM_EPSILON) if tokens.l2norm else 1.0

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


def add_to(
    out: jax.Array,
    final: jax.Array | None,
    tokens: Tokens,
    shape: Shape,
    schedule: Schedule,
    ends: Ends,
    backend: Backend,
) -> tuple[jax.Array, jax.Array | None]:
    """Fills in the outputs and the final states that a scan over the same schedule and `ends` has left out."""

    def kernel(inputs: tuple[Tokens, Schedule, Ref], results: tuple[Ref, Ref], buffers: None) -> None:
        (tokens, schedule, initial), (out, final) = inputs, results
        job = Job(shape, 1, schedule, schedule.chunks, reverse=False)
        assert job.sequence is not None

        @pl.when(job.sequence.is_single_token)
        def _() -> None:
            key_dim = round_up(tokens.k.shape[3], WIDTH)
            state = pipeline.initial_state(job, final if ends.is_in_place else initial, key_dim)
            pipeline.store_final_state(job, final, _step(job, tokens, out, state))

    inputs = tokens, schedule, ends.initial
    return launch_in_place(kernel, "delta_single_tokens", inputs, (out, final), None, shape.slices, 1, backend)
