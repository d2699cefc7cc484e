"""Linear attention's scan on Triton. It computes the output, dv, and without a gate dq and dk.

A program holds one block of value columns of one head's state in registers, and walks through a span's chunks:

    P  = scale * (Q K^T) * D
    O  = scale * decay_from_start * Q S + P V
    S' = decay_chunk * S + K^T (decay_to_end * V)

This is the chunkwise form of Yang et al., "Gated Linear Attention Transformers with Hardware-Efficient Training",
arXiv:2312.06635, with one gate for each head as in Mamba-2 (Dao and Gu, arXiv:2405.21060). The products are in
`algebra.py`, and `linear/passes.py` says which arrays are Q, K and V in each pass.

S, V and O are transposed, so that each warp owns 16 value columns. The state is then a left operand, which goes from
one product's accumulator into the next product without passing through shared memory.

The file has, in order: the tile sizes, a program's span and states, one step, the loop and the launch.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_attn.chunked.packing import CHUNK
from pallas_attn.chunked.ragged import RaggedBatch, Status, chunks_of, unused_output
from pallas_attn.core.arrays import ceil_div, power_of_two, transposed_last
from pallas_attn.gpu.refs import Index, Ref
from pallas_attn.gpu.triton.idioms import both, has_wgmma, load, store
from pallas_attn.gpu.triton.launch import TritonConfig, launch
from pallas_attn.linear import algebra
from pallas_attn.linear.algebra import DECODING, HI_LO, MIN_SCORE_DESCALE, Weights, float16_descale
from pallas_attn.linear.scan import (
    ChunkStates,
    Factor,
    Layout,
    Normalizer,
    Scan,
    ScanInputs,
    ScanOutputs,
    as_partial_sums,
    size_of,
)
from pallas_attn.linear.triton.chunk import Chunk, Columns, Config, Head, PerToken, Place, accumulate, matmul, tile_mask

# Tile sizes


def _sizes_on_wgmma(scan: Scan) -> tuple[int, int, int, int]:
    """The chunk, the columns, the warps and the stages, for 16-bit heads up to 128."""
    if scan.normalizer is Normalizer.FOR_DQ_DK:
        return 32, 64, 4, 4
    if scan.normalizer is Normalizer.FOR_DV or scan.elu_on_values or scan.rescales_state:
        return 64, 64, 4, 2
    return 64, 128, 8, 3


def _sizes_on_mma(scan: Scan) -> tuple[int, int, int, int]:
    if scan.rescales_state or (scan.precise and scan.decays_state):
        return 16, 128, 8, 2
    if scan.decays_state or scan.normalizer is not None or scan.elu_on_keys or scan.elu_on_values:
        return 32, 128, 8, 3
    return 32, 128, 4, 2  # Every warp loads all of Q and K into its registers, so fewer warps load less.


def choose_config(scan: Scan, arrays: ScanInputs) -> Config:
    tokens = arrays.queries_or_keys
    width = power_of_two(tokens.shape[3])
    value_dim = power_of_two((arrays.state if arrays.values is None else arrays.values).shape[-1])
    on_wgmma = has_wgmma(scan.backend) and value_dim >= 64  # fewer columns take mma.sync there too
    if scan.is_decoding:  # many small programs keep more of the state's loads in flight
        fits_one_warp = width <= 128 and tokens.dtype != jnp.float32 and not (scan.precise or scan.is_gradient)
        chunk, columns, warps, stages = DECODING, 32, 1 if fits_one_warp else 2, 1
    elif matmul(scan, tokens.dtype).dtype == jnp.float32:
        chunk, columns, warps, stages = (16, 64, 4, 1) if width <= 128 or on_wgmma else (16, 32, 8, 1)
    elif width > 128:
        chunk, columns, warps, stages = (32, 128, 8, 2) if on_wgmma else (16, 64, 4, 2)
    elif on_wgmma:
        chunk, columns, warps, stages = _sizes_on_wgmma(scan)
    else:
        chunk, columns, warps, stages = _sizes_on_mma(scan)
    columns = min(columns, value_dim)
    if width <= 128 or scan.is_decoding:  # wider keys need every warp's registers, however few the columns are
        warps = min(warps, max(columns // 16, 2))
    return Config(chunk, columns, TritonConfig(warps, stages), depth=width)


# A program's span and states


class _Spans(NamedTuple):
    """The tables of a row's spans. All are None for a row that is one span, and all but the first for a split row."""

    bounds: Ref = None  # span n is the tokens [bounds[n], bounds[n + 1])
    first_chunks: Ref = None  # of 64 tokens
    status: Ref = None
    slots: Ref = None


class _KernelInputs(NamedTuple):
    state: Ref  # it is the first leaf, whose memory the final state may take over
    arrays: ScanInputs
    per_token: PerToken
    spans: _Spans


class _Program:
    """One program's place in the grid: a block of value columns, a head, and a span of one row."""

    def __init__(self, scan: Scan, config: Config, heads: int, value_dim: int, inputs: _KernelInputs) -> None:
        self.scan = scan
        self.config = config
        self.arrays = inputs.arrays._replace(state=inputs.state)
        self.per_token = inputs.per_token
        self.spans = bounds, first_chunks, status, _ = inputs.spans
        _, time, _, key_dim = self.arrays.queries_or_keys.shape
        self.column_block = pl.program_id(0)
        self.columns = Columns.block(self.column_block, config.columns, value_dim)
        self.key_columns = Columns.all_of(key_dim)
        self.head = Head(pl.program_id(1), heads)

        count = 1 if bounds is None else bounds.shape[1] - 1
        self.row, self.span = lax.div(pl.program_id(2), count), lax.rem(pl.program_id(2), count)
        self.start: Index = 0 if bounds is None else bounds[self.row, self.span]
        self.stop: Index = time if bounds is None else jnp.minimum(bounds[self.row, self.span + 1], time)
        self.steps = _quotient(self.stop - self.start + config.chunk - 1, config.chunk)
        self.has_whole_chunks = status is None and time % config.chunk == 0
        self.first_chunk = _quotient(self.start, config.chunk)
        if first_chunks is not None:
            self.first_chunk = first_chunks[self.row, self.span] * (CHUNK // config.chunk)
        self.status = None if status is None else status[self.row, self.span]
        self.runs = None if self.status is None else self.status < Status.SKIPPED.value

    def chunk(self, step: jax.Array) -> Chunk:
        """The span's `step`th chunk, counted from its first token."""
        first_token = self.start + step * self.config.chunk
        place = Place(self.row, self.first_chunk + step, first_token, self.stop - first_token, self.has_whole_chunks)
        return Chunk(self.scan, self.config, self.arrays.queries_or_keys.dtype, self.per_token, place)

    @property
    def k_sum_columns(self) -> tuple[Columns, Index]:
        """The program's entries of z or dz, and the offset of its partial sum."""
        if self.scan.normalizer is Normalizer.FOR_DQ_DK:
            return self.columns, 0
        is_partial = self.scan.normalizer is Normalizer.FOR_DV
        return self.key_columns, self.column_block * self.key_columns.dim if is_partial else 0

    def stores_k_sum(self, ref: Ref) -> jax.Array:
        """In the forward pass every block of columns holds the same z, so only the first stores it."""
        is_own = (self.column_block == 0) | (self.scan.normalizer is not Normalizer.FORWARD)
        return self.head.leads_group(ref.shape[2]) & is_own

    def of_span(self, ref: Ref, *, in_pool: bool) -> tuple[jax.Array, jax.Array, jax.Array]:
        """The program's index in an array of states. It is in range even for a span that has no state."""
        span = jnp.minimum(self.span, ref.shape[1] - 1)
        if in_pool and (slots := self.spans.slots) is not None:
            span = jnp.maximum(slots[self.row, jnp.minimum(self.span, slots.shape[1] - 1)], 0)
        return self.row, span, self.head.among(ref.shape[2])

    @property
    def unused_result(self) -> jax.Array:
        """Each result of a sequence that does not run."""
        assert self.status is not None
        return jnp.float32(0) if self.scan.is_gradient else unused_output(self.status)


def _quotient(dividend: Index, divisor: int) -> Index:
    return dividend // divisor if isinstance(dividend, int) else lax.div(dividend, divisor)


class _Carry(NamedTuple):
    state: jax.Array  # the program's rows of S^T
    k_sum: Ref


def _load_initial(program: _Program) -> _Carry:
    arrays, keys, columns = program.arrays, program.key_columns, program.columns
    is_read = None if program.status is None else program.status == Status.FROM_STATE.value
    state, k_sum = jnp.zeros((columns.size, keys.size), jnp.float32), None
    if arrays.state is not None:
        view = arrays.state.at[*program.of_span(arrays.state, in_pool=True), keys.at(), columns.at()]
        state = load(view, both(is_read, tile_mask(keys.inside, columns.inside))).T
    if program.scan.normalizer is not None:
        entries, offset = program.k_sum_columns
        k_sum = jnp.zeros(entries.size, jnp.float32)
        if arrays.k_sum is not None:
            view = arrays.k_sum.at[*program.of_span(arrays.k_sum, in_pool=True), entries.at(offset)]
            k_sum = load(view, both(is_read, entries.inside))
    return _Carry(state, k_sum)


def _store_final(program: _Program, outputs: ScanOutputs, carry: _Carry) -> None:
    keys, columns = program.key_columns, program.columns
    has_state = None
    if (runs := program.runs) is not None:
        carry = jax.tree.map(lambda x: jnp.where(runs, x, program.unused_result), carry)
        is_tail = program.span == program.spans.status.shape[1] - 1
        has_state = ~is_tail if program.spans.slots is None else program.runs
    if (final := outputs.state) is not None:
        view = final.at[*program.of_span(final, in_pool=True), keys.at(), columns.at()]
        is_own = both(has_state, program.head.leads_group(final.shape[2]))
        store(view, carry.state.T, both(is_own, tile_mask(keys.inside, columns.inside)))
    if (final := outputs.k_sum) is not None:
        entries, offset = program.k_sum_columns
        view = final.at[*program.of_span(final, in_pool=False), entries.at(offset)]
        store(view, carry.k_sum, both(both(has_state, program.stores_k_sum(final)), entries.inside))


def _store_chunk_state(program: _Program, step: jax.Array, stored: ChunkStates, tiles: ChunkStates) -> None:
    """Stores the state with which the scan enters each run of 64 tokens, for the gradient kernel."""
    keys, columns, head = program.key_columns, program.columns, program.head
    steps = CHUNK // program.config.chunk
    enters = None
    if steps > 1 and program.scan.reverse:
        enters = (lax.rem(step + 1, steps) == 0) | (step + 1 == program.steps)
    elif steps > 1:
        enters = lax.rem(step, steps) == 0
    heads = stored.kv.shape[2]
    place = program.row, lax.div(program.first_chunk + step, steps), head.among(heads)
    is_own = enters if heads == head.count else both(enters, head.leads_group(heads))
    view = stored.kv.at[*place, columns.at(), keys.at()]
    store(view, tiles.kv, both(is_own, tile_mask(columns.inside, keys.inside)))
    if stored.descale is not None:
        store(stored.descale.at[*place, columns.at()], tiles.descale, both(is_own, columns.inside))
    if stored.k_sum is not None:
        entries, offset = program.k_sum_columns
        is_own = both(enters, program.stores_k_sum(stored.k_sum))
        store(stored.k_sum.at[*place, entries.at(offset)], tiles.k_sum, both(is_own, entries.inside))


# One step


class _Sums(NamedTuple):
    """What each head of the keys and values adds to. The last two are None for a scan that has no use for them."""

    carry: _Carry
    out: Ref = None  # O^T
    divisor: Ref = None  # q . z


def _load_whole_rows(program: _Program, chunk: Chunk, ref: Ref, head: Head) -> jax.Array:
    """The chunk's queries or keys. Their features are in float32."""
    tile = chunk.load(ref, head, program.key_columns)
    return chunk.features(tile, program.key_columns) if program.scan.elu_on_keys else tile


def _load_columns(program: _Program, chunk: Chunk, ref: Ref, head: Head) -> jax.Array:
    """The program's columns of an array that is like the values, transposed."""
    return chunk.transposed(chunk.load(ref, head, program.columns))


def _read_state(
    program: _Program, step: jax.Array, chunk: Chunk, queries: jax.Array, carry: _Carry, stored: ChunkStates | None
) -> _Sums:
    """The part of the output that comes from the entering state."""
    scan, head = program.scan, program.head.member(0, program.scan.group)
    weights = chunk.weights(head)
    state, k_sum = carry
    descale = None
    if scan.rescales_state:
        descale = float16_descale(jnp.abs(state).max(1))
        state *= (1 / descale)[:, None]
    if stored is not None:
        _store_chunk_state(program, step, stored, ChunkStates(state, descale, k_sum))
    out = algebra.read_state(HI_LO if scan.precise_read else chunk.dot, weights, queries, state)
    if descale is not None:
        out *= descale[:, None]
    if scan.normalizer is Normalizer.FOR_DQ_DK:
        out += k_sum[:, None] * (weights.query * chunk.factor(Factor.QUERY_EXTRA, head))[None, :]
    is_divided = scan.normalizer is Normalizer.FORWARD
    return _Sums(carry, out, algebra.read_k_sum(weights, queries, k_sum) if is_divided else None)


def _next_state(chunk: Chunk, weights: Weights, keys: jax.Array, values: jax.Array, state: jax.Array) -> jax.Array:
    if not chunk.scan.rescales_update:
        return algebra.update_state(chunk.dot, weights, keys, values, state)
    values = algebra.weighted(weights.key, values)
    descale = algebra.update_descale(jnp.abs(values).max(1), weights.decay_chunk)[:, None]
    # S' = descale * (decay_chunk * S / descale + K^T (decay_to_end * V / descale))
    return descale * (weights.decay_chunk / descale * state + chunk.dot(values * (1 / descale), keys))


def _partial_delta(program: _Program, chunk: Chunk, head: Head) -> jax.Array:
    """dO . out over the program's columns. In the scan for dv, the values are dO."""
    arrays = program.arrays
    d_out, out, out_lo = jax.tree.map(
        lambda ref: chunk.load(ref, head, program.columns).astype(jnp.float32),
        (arrays.values, arrays.saved_out, arrays.saved_out_lo),
    )
    return jnp.sum(d_out * (out if out_lo is None else out + out_lo), 1)


def _add_intra_chunk(chunk: Chunk, head: Head, scores: jax.Array, values: jax.Array, out: jax.Array) -> jax.Array:
    # O += P V
    if not chunk.scan.rescales_scores:
        return algebra.add_product(chunk.dot, out, values, scores.T)
    descale = float16_descale(jnp.abs(scores).max(1), MIN_SCORE_DESCALE)
    return out + descale[None, :] * chunk.dot(values, (scores * (1 / descale)[:, None]).T)


def _add_head(program: _Program, chunk: Chunk, outputs: ScanOutputs, queries: Ref, member: Index, sums: _Sums) -> _Sums:
    """Adds one head's keys and values to the state, and to the output of the chunk's own queries."""
    scan, arrays, dot = program.scan, program.arrays, chunk.dot
    (state, k_sum), out, divisor = sums
    head = program.head.member(member, scan.group)
    weights = chunk.weights(head)
    if scan.group > 1:  # the state decays only once
        weights = weights._replace(decay_chunk=jnp.where(member == 0, weights.decay_chunk, 1.0))
    features = _load_whole_rows(program, chunk, arrays.keys, head)
    keys = features.astype(dot.dtype)
    values = _load_columns(program, chunk, arrays.values, head)
    if scan.elu_on_values:  # a hi/lo product does not round them
        values = dot.round(chunk.elu_plus_one(values))

    scores = None if queries is None else algebra.scores(dot, weights, queries, keys)
    if scores is not None and scan.normalizer is Normalizer.FOR_DQ_DK:
        extras = chunk.factor(Factor.QUERY_EXTRA, head)[:, None] * chunk.factor(Factor.KEY_EXTRA, head)[None, :]
        scores += extras * weights.pair
    if divisor is not None and scores is not None:
        divisor += scores.sum(1)

    # A normalised dq comes from the differences between the keys' features, so a stored state does not round them.
    state_keys = features if scan.precise and scan.has_gates and scan.normalizer is Normalizer.FORWARD else keys
    state = _next_state(chunk, weights, state_keys, values, state)
    delta = None if arrays.saved_out is None else _partial_delta(program, chunk, head)
    if outputs.delta is not None:
        outputs.delta[chunk.row, head.index, chunk.index, program.column_block] = delta
    if scan.normalizer is Normalizer.FORWARD:
        k_sum = algebra.update_k_sum(weights, state_keys, k_sum)
    elif scan.normalizer is Normalizer.FOR_DV:
        assert weights.key is not None and delta is not None
        k_sum = algebra.update_k_sum(weights._replace(key=weights.key * -delta), keys, k_sum)
    elif scan.normalizer is Normalizer.FOR_DQ_DK:
        # This row cancels against the state, so it must sum the same rounded values as the state does.
        rounded = dot.round(algebra.weighted(weights.key, values))
        k_sum = weights.decay_chunk * k_sum + algebra.weighted(chunk.factor(Factor.KEY_EXTRA, head), rounded).sum(1)

    # Triton lays out all of a loop's products as it does the last one, which here puts every warp along the columns.
    out = None if scores is None else _add_intra_chunk(chunk, head, scores, values, out)
    return _Sums(_Carry(state, k_sum), out, divisor)


def _store_output(program: _Program, chunk: Chunk, outputs: ScanOutputs, sums: _Sums, primal: Ref) -> None:
    head, out = program.head, sums.out
    if sums.divisor is not None:
        reciprocals = algebra.reciprocal(sums.divisor)
        out *= reciprocals[None, :]
        if outputs.reciprocals is not None:
            view = outputs.reciprocals.at[chunk.row, head.index, chunk.index, program.column_block]
            store(view, reciprocals, program.column_block == 0)
    if primal is not None:
        out *= chunk.elu_slope(primal)
    rounded = out.astype(outputs.out.dtype)
    # With `transposed_last`, Triton would give the short chunks of a normalised dq or dk a slower layout of warps.
    transposed = jnp.transpose if program.scan.normalizer is Normalizer.FOR_DQ_DK else transposed_last
    chunk.store(outputs.out, head, program.columns, transposed(rounded))
    if outputs.out_lo is not None:
        remainder = (out - rounded.astype(jnp.float32)).astype(rounded.dtype)
        chunk.store(outputs.out_lo, head, program.columns, transposed(remainder))


def _step(program: _Program, outputs: ScanOutputs, step: jax.Array, carry: _Carry) -> _Carry:
    scan, arrays, chunk = program.scan, program.arrays, program.chunk(step)
    queries = primal = None
    sums = _Sums(carry)
    if arrays.primal is not None:  # Triton prefetches only the operands of products, so this load must start early
        primal = _load_columns(program, chunk, arrays.primal, program.head)
    if arrays.queries is not None:
        queries = _load_whole_rows(program, chunk, arrays.queries, program.head).astype(chunk.dot.dtype)
        sums = _read_state(program, step, chunk, queries, carry, outputs.chunk_states)
    if arrays.keys is not None:
        sums = accumulate(
            scan.group, lambda member, sums: _add_head(program, chunk, outputs, queries, member, sums), sums
        )
    if queries is not None:
        _store_output(program, chunk, outputs, sums, primal)
    return sums.carry


# The loop and the launch


def _kernel(program: _Program, outputs: ScanOutputs) -> None:
    steps = program.steps if program.runs is None else jnp.where(program.runs, program.steps, 0)

    def advance(step: jax.Array, carry: _Carry) -> _Carry:
        return _step(program, outputs, steps - 1 - step if program.scan.reverse else step, carry)

    _store_final(program, outputs, lax.fori_loop(0, steps, advance, _load_initial(program)))

    def fill(step: jax.Array) -> None:
        tile = jnp.full((program.config.chunk, program.columns.size), program.unused_result)
        program.chunk(step).store(outputs.out, program.head, program.columns, tile)

    if program.runs is not None and outputs.out is not None:
        pl.loop(steps, program.steps)(fill)


def launch_scan(scan: Scan, arrays: ScanInputs, factors: jax.Array, layout: Layout, wanted: ScanOutputs) -> ScanOutputs:
    batch, heads, value_dim = size_of(wanted)
    config = choose_config(scan, arrays)
    column_blocks = ceil_div(value_dim, config.columns)
    per_token = PerToken.of(scan, factors, layout)
    spans = _Spans(layout.bounds)
    if isinstance(layout, RaggedBatch):
        spans = _Spans(layout.bounds, None, layout.status, layout.slots)
        if per_token.factors is not None or wanted.reciprocals is not None:
            spans = spans._replace(first_chunks=chunks_of(layout, arrays.queries_or_keys.shape[1]).first)

    def kernel(inputs: _KernelInputs, outputs: ScanOutputs) -> None:
        _kernel(_Program(scan, config, heads, value_dim, inputs), outputs)

    inputs = _KernelInputs(arrays.state, arrays._replace(state=None), per_token, spans)
    wanted = as_partial_sums(wanted, factors, of_delta=column_blocks, of_dg=0)
    aliases = None
    if spans.slots is not None and wanted.state is not None:
        aliases = {0: len(jax.tree.leaves(wanted[: ScanOutputs._fields.index("state")]))}
    grid = column_blocks, heads, batch * (1 if spans.bounds is None else spans.bounds.shape[1] - 1)
    return launch(kernel, scan.name, inputs, wanted, grid, config.triton, scan.backend, aliases)
