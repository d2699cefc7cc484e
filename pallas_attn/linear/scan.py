"""The interface between `passes.py` and the kernels: one chunkwise scan, which every pass of linear attention runs.

The scan computes the formulas of `algebra.py` on three arrays, which it calls its queries, keys and values. In the
forward pass those are q, k and v. The backward pass puts other arrays in their places, as `passes.py` lists. So in this
folder `queries`, `keys` and `values` always name the scan's three places, and `q`, `k` and `v` the caller's arrays.

Three more terms:

    delta       dO . out for each token, as in FlashAttention. The gradient of a normalised output needs it.
    hi/lo       a float32 operand as the sum of two bfloat16 tiles, which keeps 16 of its bits in a product
    descale     the factor by which an operand was divided to fit float16, and by which its product is multiplied
"""

import dataclasses
import enum
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp

from pallas_attn.chunked.decay import Decay
from pallas_attn.chunked.packing import CHUNK, Documents, starts_in_chunk
from pallas_attn.chunked.ragged import RaggedBatch, chunks_of, count_chunks
from pallas_attn.core.arrays import ceil_div, chunked, keep, resize, take_along_time
from pallas_attn.core.backend import Backend
from pallas_attn.gpu.refs import Ref
from pallas_attn.linear.algebra import Inputs, Options

# How a row divides. A span is a stretch that runs from its own state: a sequence, or a part of a split row.
Layout: TypeAlias = Documents | RaggedBatch


class Normalizer(enum.Enum):
    """How a scan carries the key sum z, or its gradient, beside the state.

    Normalising is linear attention with one more entry of 1 in each v, so z is one more column of S. The gradient of
    that column's output is -delta, which is one more entry in each dO.
    """

    # The scan carries z, and divides each output by q . z.
    FORWARD = enum.auto()
    # The scan is on the transposed state, so z is one more row, and its queries and keys have one extra entry each.
    FOR_DQ_DK = enum.auto()
    # The scan carries dz, which sums -delta q. Each block of value columns knows only its partial sum of delta, so it
    # carries a partial sum of dz. Those lie end to end in the `k_sum` arrays.
    FOR_DV = enum.auto()


@dataclasses.dataclass(frozen=True)
class Scan:
    """A scan's static arguments."""

    name: str  # of the kernel's launch
    backend: Backend
    scale: float  # multiplies the output
    key_dim: int  # of q and k; a kernel may read zeros past it, to which it must not apply elu+1
    elu_on_keys: bool = False  # and on the queries
    elu_on_values: bool = False  # the output is then multiplied by the slope of elu+1 at `ScanInputs.primal`
    normalizer: Normalizer | None = None
    has_gates: bool = False
    decays_state: bool = False  # by a gate, or by a reset where a document begins; otherwise DECAY_CHUNK is 1
    scales_queries: bool = False  # by `TokenFactors.scale`
    scales_keys: bool = False
    group: int = 1  # this many consecutive heads of the keys and values add to one state and one output
    is_gradient: bool = False  # the results of a sequence that does not run are then 0, and never NaN
    is_decoding: bool = False  # the spans are so short that the time is that of reading and writing the states
    reverse: bool = False  # from the last token to the first
    precise: bool = False  # products take hi/lo operands; on Triton, float16 inputs get float32 products instead
    precise_read: bool = False  # only the product Q S takes a hi/lo operand, the state
    # In float16, these operands get a descale before they are rounded, as they can leave its range when no result does.
    rescales_scores: bool = False  # P
    rescales_state: bool = False  # S
    computes_delta: bool = False  # the scan for dq computes delta from its own result: see `mosaic/normalize.py`
    pairs_chunks: bool = False  # `ChunkStates` has one state for each pair of chunks: see `mosaic/pairs.py`

    @property
    def rescales_update(self) -> bool:
        """Whether the values get a descale for the state's update. Without a gate their weights are 0 or 1."""
        return self.rescales_state and self.has_gates


class ChunkStates(NamedTuple):
    """The state with which a scan enters each chunk of 64 tokens. All are [batch, chunks, heads, ...].

    In the forward pass that is S. In the scan for dv it is dS', the gradient of the state that leaves the chunk,
    divided by the scan's scale. Under `Scan.pairs_chunks`, the second axis counts pairs of chunks.
    """

    kv: Ref  # [..., V, K]
    descale: Ref = None  # [..., V], of each row, in float16
    k_sum: Ref = None  # [..., K]; the scan for dv stores it in partial sums


class ScanInputs(NamedTuple):
    """Token arrays are [batch, time, heads, dim]. An array with fewer heads is shared by groups of the scan's heads.

    With `RaggedBatch.slots`, the two states are pools, and `ScanOutputs.state` is that pool updated in place.
    """

    queries: Ref  # without them the scan only updates the state
    keys: Ref  # without them the scan only reads the state
    values: Ref
    primal: Ref = None  # q or k, whichever the output is the gradient of
    saved_out: Ref = None  # the forward pass's output, from which the scan for dv computes delta
    saved_out_lo: Ref = None
    state: Ref = None  # [batch, spans, heads, the keys' dim, the values' dim]; None is zeros
    k_sum: Ref = None  # [batch, spans, heads, K]
    d_states: ChunkStates | None = None  # given these, the scan for dq also computes dk and dg
    chunk_states: ChunkStates | None = None  # given these too, it carries no state, and takes the chunks in parallel

    @property
    def queries_or_keys(self) -> Ref:
        """One of the two, for their common shape and dtype."""
        return self.keys if self.queries is None else self.queries


class ScanOutputs(NamedTuple):
    """A scan's results. A caller asks for a result by passing its `jax.ShapeDtypeStruct` in this record."""

    out: Ref = None
    out_lo: Ref = None  # the rounding error of `out`
    dk: Ref = None
    state: Ref = None  # if it has fewer heads than the scan, each group's first head stores it
    k_sum: Ref = None
    chunk_states: ChunkStates | None = None
    # These are [batch, time, heads]. A kernel stores them as partial sums, [batch, heads, chunks, partials, chunk].
    reciprocals: Ref = None  # 1 / q.z
    delta: Ref = None
    dg: Ref = None


class Tiling(NamedTuple):
    tokens: int  # in a chunk
    columns: int  # in a block of value columns


@dataclasses.dataclass(frozen=True)
class ScanKernel:
    """The scan in one kernel language."""

    launch: Callable[[Scan, ScanInputs, jax.Array, Layout, ScanOutputs], ScanOutputs]  # takes `chunk_factors`
    tiling: Callable[[Scan, ScanInputs], Tiling]
    padded_dim: Callable[[int], int]  # rounds a head dim up to one that a state may have
    takes_chunk_states: Callable[[Inputs, Options], bool]  # whether a gated call's gradients start from stored states
    sums_groups: bool  # whether it offers `Scan.group`
    max_dim_for_pairs: int = 0  # the largest V at which stored states take `Scan.pairs_chunks`
    max_dim_for_delta: int = 0  # the largest head dim at which it offers `Scan.computes_delta`


class TokenFactors(NamedTuple):
    """A scalar for each of the scan's queries, or for each of its keys: [batch, time, heads], or []. None is 1."""

    scale: jax.Array | None = None  # multiplies the token
    extra: jax.Array | None = None  # the token's extra entry under `Normalizer.FOR_DQ_DK`


class Factor(enum.IntEnum):
    """The rows of `chunk_factors`. Each is a vector with an entry for each of a chunk's tokens."""

    # These three are the fields of `algebra.Weights`.
    QUERY_WEIGHT = 0
    KEY_WEIGHT = 1
    DECAY_CHUNK = 2
    GATE_SUM = 3  # G = cumsum(g), negated in a reverse scan, so that a pair's decay is exp(query's - key's)
    # The rest are optional, and the array ends after the last row that a scan needs.
    QUERY_SCALE = 4
    KEY_SCALE = 5
    QUERY_EXTRA = 6
    KEY_EXTRA = 7
    GATES = 8  # g itself, for float32 inputs, where differences of G are not precise enough


def has_factor(factors: Ref, which: Factor) -> bool:
    return factors.shape[-2] > which


def begin_of(layout: Layout) -> jax.Array | None:
    """`Documents.begin`, if documents share chunks."""
    return layout.begin if isinstance(layout, Documents) else None


def count_layout_chunks(layout: Layout, time: int) -> int:
    """The length of an axis of chunks of 64 tokens."""
    return count_chunks(time, layout.count) if isinstance(layout, RaggedBatch) else ceil_div(time, CHUNK)


def in_chunk_order(layout: Layout, scalars: jax.Array) -> jax.Array:
    """[batch, time, heads] as the chunks take it, with zeros for padding and for a sequence that does not run.

    Each ragged sequence starts a chunk.
    """
    scalars = keep(layout.real, scalars)
    if isinstance(layout, Documents):
        return scalars
    chunks, offsets = chunks_of(layout, scalars.shape[1]), jnp.arange(CHUNK, dtype=jnp.int32)[None, None]
    places, is_inside = chunks.start[..., None] + offsets, offsets < chunks.length[..., None]
    is_inside &= take_along_time(layout.runs, chunks.sequence)[..., None]
    return keep(jax.lax.collapse(is_inside, 1), take_along_time(scalars, jax.lax.collapse(places, 1)))


def in_token_order(layout: Layout, scalars: jax.Array, time: int) -> jax.Array:
    """The inverse of `in_chunk_order`. No kernel stores the scalars of a sequence that does not run, which are 0."""
    if isinstance(layout, Documents):
        return resize(scalars, {1: time})
    token = jnp.arange(time, dtype=jnp.int32)
    sequence = layout.of_tokens(token)
    places = token[None] + take_along_time(chunks_of(layout, time).first * CHUNK - layout.bounds, sequence)
    return keep(layout.real, keep(take_along_time(layout.runs, sequence), take_along_time(scalars, places)))


def chunk_factors(
    scan: Scan,
    g: jax.Array | None,
    of_queries: TokenFactors,
    of_keys: TokenFactors,
    layout: Layout,
    tokens: jax.Array,
    size: int,
) -> jax.Array:
    """Every scalar that a kernel needs for each token, as [batch, heads or 1, chunks, Factor, size].

    `tokens` gives the batch, the time and the dtype. Padding gets scales of 0.
    """
    given = *of_queries, *of_keys
    columns = [jnp.float32(0) if g is None else g, *(jnp.float32(1) if x is None else x for x in given)]
    heads = max(x.shape[2] if x.ndim else 1 for x in columns)
    needs_gates = scan.has_gates and tokens.dtype == jnp.float32
    has_extras = of_keys.extra is not None or (scan.normalizer is Normalizer.FOR_DQ_DK and not scan.computes_delta)
    has_scales = layout.real is not None or any(x is not None for x in given)
    needed = {
        Factor.GATE_SUM: True,
        Factor.KEY_SCALE: has_scales,
        Factor.KEY_EXTRA: has_extras,
        Factor.GATES: needs_gates,
    }
    last = max(row for row, is_needed in needed.items() if is_needed)

    def by_chunk(x: jax.Array) -> jax.Array:
        x = jnp.repeat(x, heads // x.shape[2], 2) if x.ndim else x
        x = in_chunk_order(layout, jnp.broadcast_to(x, (*tokens.shape[:2], heads)))
        return chunked(x.swapaxes(1, 2), size, axis=2)

    def of_chunk(first: jax.Array | None, g: jax.Array, *factors: jax.Array) -> jax.Array:
        query_scale, query_extra, key_scale, key_extra = factors
        gate_sum = jnp.cumsum(g) if scan.has_gates else g
        decay = Decay.of(g, first, None if needs_gates else gate_sum)
        if scan.reverse:  # the state enters at the chunk's end, and leaves at its start
            to_query, from_key = decay.decay_to_end, decay.decay_from_start
        else:
            to_query, from_key = decay.decay_from_start, decay.decay_to_end
        weights = scan.scale * to_query * query_scale, from_key * key_scale, jnp.full(size, decay.decay_chunk)
        signed_sum = -gate_sum if scan.reverse else gate_sum
        return jnp.stack([*weights, signed_sum, query_scale, key_scale, query_extra, key_extra, g][: last + 1])

    first = None if (begin := begin_of(layout)) is None else starts_in_chunk(begin, size)
    of_row = jax.vmap(jax.vmap(of_chunk), in_axes=(None, *[0] * len(columns)))
    return jax.vmap(of_row)(first, *map(by_chunk, columns))


def size_of(wanted: ScanOutputs) -> tuple[int, int, int]:
    """A scan's batch, heads and value dim."""
    result = wanted.state if wanted.out is None else wanted.out
    return result.shape[0], result.shape[2], result.shape[-1]


def as_partial_sums(wanted: ScanOutputs, factors: jax.Array, *, of_delta: int, of_dg: int) -> ScanOutputs:
    """The shapes in which a kernel stores `wanted`, given how many partial sums of delta and of dg it makes."""
    batch, _, chunks, _, size = factors.shape

    def by_chunk(result: Ref, partials: int) -> Ref:
        return None if result is None else result.update(shape=(batch, result.shape[2], chunks, partials, size))

    return wanted._replace(
        reciprocals=by_chunk(wanted.reciprocals, 1),
        delta=by_chunk(wanted.delta, of_delta),
        dg=by_chunk(wanted.dg, of_dg),
    )
