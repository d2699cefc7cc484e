"""What linear attention's three Hopper kernels share: the buffers, the producer, the consumers' loops and the launch.

`scan.py`, `gradients.py` and `normalize.py` each supply one step of the score warpgroup and one of a state warpgroup.
`scan.py` opens with the table of warpgroups and barriers. All three run on the ring of `chunked.mosaic.pipeline`, and
use the terms of `linear/scan.py`.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_attn.chunked.mosaic import pipeline
from pallas_attn.chunked.mosaic.decay import ChunkMask, with_padding_filled, zero_padding
from pallas_attn.chunked.mosaic.pipeline import Copy, Job, Loads, Shape
from pallas_attn.chunked.mosaic.schedule import Schedule, laid_out
from pallas_attn.chunked.packing import CHUNK, Documents
from pallas_attn.chunked.ragged import RaggedBatch, Status, unused_output
from pallas_attn.core.arrays import resize, round_up
from pallas_attn.gpu.mosaic import idioms, tma
from pallas_attn.gpu.mosaic.idioms import WIDTH, block, load_tile, per_column, spread, transposed
from pallas_attn.gpu.mosaic.launch import Role, fits, launch_in_place, take_roles
from pallas_attn.gpu.mosaic.ring import Ring, ring_of
from pallas_attn.gpu.refs import Index, Ref
from pallas_attn.linear import algebra
from pallas_attn.linear.scan import (
    ChunkStates,
    Factor,
    Normalizer,
    Scan,
    ScanInputs,
    ScanOutputs,
    as_partial_sums,
    size_of,
)

Own = TypeVar("Own")  # the buffers and barriers that only one of the kernels has


def padded_dim(head_dim: int) -> int:
    return round_up(head_dim, WIDTH)


def present(*refs: Ref) -> list[Ref]:
    return [ref for ref in refs if ref is not None]


def strips(ref: Ref) -> list[Ref]:
    """Cuts the queries or the keys into tiles of 64 columns."""
    return [] if ref is None else [ref.at[:, block(index)] for index in range(ref.shape[1] // WIDTH)]


def warpgroup() -> jax.Array:
    """The calling warpgroup's index. The state warpgroups come first, then the score warpgroup, then the producer."""
    return lax.axis_index("warpgroup")


def _at(ref: Ref, *index: Index) -> Ref:
    return None if ref is None else ref.at[index]


# Shared memory


class ValueTiles(NamedTuple):
    """The inputs of which each state warpgroup loads only its own 64 columns. `ScanInputs` says what they hold."""

    values: Ref  # a step overwrites this buffer with its output
    primal: Ref  # and this one with the output's lo part, or with dk
    saved_out: Ref
    saved_out_lo: Ref


class Stage(NamedTuple):
    """The inputs that pass through the ring. The same record holds the whole arrays, and one chunk's buffers."""

    queries: Ref
    keys: Ref
    tiles: ValueTiles
    factors: Ref  # from `chunk_factors`
    packing: Ref

    @property
    def has_scores(self) -> bool:
        return self.queries is not None and self.keys is not None

    @property
    def queries_or_keys(self) -> Ref:
        return present(self.queries, self.keys)[0]


class Buffers(NamedTuple, Generic[Own]):
    """A block's shared memory and barriers."""

    ring: Ring[Stage]
    prepared: Ref  # a barrier for each stage: its padding is cleared, and elu+1 is applied
    scored: Ref  # a barrier for each stage: the score warpgroup has stored P, and no longer reads the stage
    scores: Ref  # [slots, tiles, 64, 64]: P, or its hi and lo; with `Scan.computes_delta`, then also its mask;
    # or each head's P
    output_scales: Ref  # for each stage and query: 1 / q.z, or the descale of its row of P
    k_sum: Ref  # z or dz, in strips of 64
    own: Own


class Layout(NamedTuple):
    """The sizes from which a block's buffers follow."""

    scan: Scan
    arrays: Stage
    outputs: ScanOutputs
    warpgroups: int  # that hold a state
    depth: int  # of the ring
    pairs_heads: bool  # whether each state warpgroup has a head of its own, and so its own factors and P

    @property
    def width(self) -> int:
        """The columns of the queries, of the keys, and of a state warpgroup's transposed state."""
        return padded_dim(self.arrays.queries_or_keys.shape[3])

    @property
    def dtype(self) -> jnp.dtype:
        return self.arrays.queries_or_keys.dtype


def _ring(layout: Layout) -> Ring[Stage]:
    _, arrays, outputs, warpgroups, depth, pairs_heads = layout

    def whole_rows(array: Ref) -> Ref:
        return None if array is None else tma.buffer_for(array, depth, CHUNK, layout.width)

    def tiles(*users: Ref) -> Ref:
        return tma.buffer_for(present(*users)[0], depth, warpgroups, CHUNK, WIDTH) if present(*users) else None

    given = arrays.tiles
    slots = Stage(
        whole_rows(arrays.queries),
        whole_rows(arrays.keys),
        ValueTiles(
            tiles(given.values, outputs.out),
            tiles(given.primal, outputs.out_lo),
            tiles(given.saved_out),
            tiles(given.saved_out_lo),
        ),
        factors=idioms.vectors(depth, *[warpgroups] * pairs_heads, arrays.factors.shape[3]),
        packing=None if arrays.packing is None else idioms.vectors(depth, len(ChunkMask)),
    )
    copies = sum(tma.arrivals(array, CHUNK, layout.width) for array in (arrays.queries, arrays.keys))
    copies += warpgroups * len(present(*given)) + len(present(arrays.factors, arrays.packing)) + pairs_heads
    return ring_of(slots, copies=copies, consumers=warpgroups)


def _buffers(layout: Layout, own: Own) -> Buffers[Own]:
    scan, arrays, outputs, warpgroups, depth, pairs_heads = layout
    score_slots = 1 if scan.precise or outputs.dg is not None else 2  # those kernels have no room for a second
    score_tiles = 1 + scan.precise + scan.computes_delta + pairs_heads
    k_sum_strips = {
        None: 0,
        Normalizer.FORWARD: layout.width // WIDTH,
        Normalizer.FOR_DQ_DK: warpgroups,
        Normalizer.FOR_DV: warpgroups * layout.width // WIDTH,
    }[scan.normalizer]
    scales_outputs = scan.normalizer is Normalizer.FORWARD or scan.rescales_scores
    return Buffers(
        _ring(layout),
        prepared=plgpu.Barrier(num_arrivals=warpgroups if scan.elu_on_keys else 1, num_barriers=depth),
        scored=plgpu.Barrier(num_barriers=depth),
        scores=idioms.tiles((score_slots, score_tiles, CHUNK, CHUNK), layout.dtype) if arrays.has_scores else None,
        output_scales=idioms.vectors(depth) if scales_outputs else None,
        k_sum=idioms.vectors(k_sum_strips) if k_sum_strips else None,
        own=own,
    )


# What a warpgroup sees


class KernelInputs(NamedTuple):
    arrays: Stage
    limits: Schedule | Ref  # or from `pipeline.limits_of`; None is the whole row
    state: Ref
    k_sum: Ref
    d_states: ChunkStates | None


class _HeadOfPair(Job):
    """One head of a block that has two. A single state warpgroup holds all of its columns."""

    def __init__(self, pair: Job, member: Index) -> None:
        vars(self).update(vars(pair), head=2 * pair.head + member, heads=2 * pair.heads)

    def value_block(self, warpgroup: Index) -> jax.Array:
        return self.part


class Block(NamedTuple, Generic[Own]):
    """A thread block: its place in the grid, its arrays in global memory, and its shared memory."""

    scan: Scan
    job: Job
    inputs: KernelInputs
    outputs: ScanOutputs
    buffers: Buffers[Own]
    pairs_heads: bool

    def job_of(self, warpgroup: Index) -> Job:
        """The block's job as a state warpgroup sees it."""
        return _HeadOfPair(self.job, warpgroup) if self.pairs_heads else self.job

    @property
    def width(self) -> int:
        return padded_dim(self.inputs.arrays.queries_or_keys.shape[3])

    @property
    def column_block(self) -> jax.Array:
        """Which block of 64 value columns of its head the calling state warpgroup holds."""
        return self.job.value_block(warpgroup())

    def of_chunk_states(self, ref: Ref, step: jax.Array) -> Ref:
        """A step's entry in an array of `ChunkStates`."""
        return ref.at[self.job.row, self.job.chunk(step), self.job.head_of(ref.shape[2])]

    def score_tiles(self, step: jax.Array, only: jax.Array | None = None) -> list[Ref]:
        if self.buffers.scores is None:
            return []
        slots, tiles, _, _ = self.buffers.scores.shape
        slot = idioms.select_buffers(self.buffers.scores, lax.rem(step, slots))
        return [slot.at[index] for index in (range(tiles) if only is None else [only])]

    def padded_tiles(self, stage: Stage, owner: Index) -> list[Ref]:
        """A state warpgroup's buffers that hold the caller's own arrays, whose padding may hold anything."""
        pairs = list(zip(self.inputs.arrays.tiles, stage.tiles, strict=True))
        if self.job.sequence is None:  # A saved output is 0 at padding, unless that is the next sequence.
            pairs = pairs[:2]
        return [buffer.at[owner] for array, buffer in pairs if array is not None]

    def k_sum_strips(self) -> list[tuple[Ref, pl.Slice]]:
        """The strips of z or dz that the calling warpgroup holds: each one's buffer, and its place in global memory."""
        k_sum, count = self.buffers.k_sum, self.width // WIDTH
        if self.scan.normalizer is Normalizer.FOR_DQ_DK:
            return [(k_sum.at[warpgroup()], block(self.column_block))]
        owner, place = (warpgroup(), self.column_block) if self.scan.normalizer is Normalizer.FOR_DV else (0, 0)
        return [(k_sum.at[owner * count + n], block(place * count + n)) for n in range(count)]


def _has_score_warpgroup(scan: Scan, stage: Stage) -> bool:
    """Beside P, that warpgroup computes the divisors, prepares q for delta, and clears the padding."""
    is_needed = scan.normalizer is Normalizer.FORWARD or scan.computes_delta or stage.packing is not None
    return stage.has_scores or is_needed


class StateStep(Generic[Own]):
    """One chunk, as a state warpgroup sees it. Its tiles in registers are transposed, to [64 value columns, ...].

    In float16 under a gate, the registers hold the state divided by a descale for each row: `descale` when the step
    begins, and `next_descale` when it ends. Multiplying it back after each update would make the state spill.
    """

    def __init__(self, this: Block[Own], index: jax.Array, state: jax.Array, descale: jax.Array | None) -> None:
        buffers, ring = this.buffers, this.buffers.ring
        self.block = this
        self.scan = this.scan
        self.index = index
        self.slot = ring.slot(index)
        # With one stage the addresses are constants, which LLVM would hoist out of the loop and spill.
        stage = ring.at(index) if ring.depth > 1 else ring.operand(index)
        self.stage = stage._replace(tiles=ValueTiles(*(_at(buffer, warpgroup()) for buffer in stage.tiles)))
        if this.pairs_heads:
            self.stage = self.stage._replace(factors=stage.factors.at[warpgroup()])
        self.k_sum = buffers.k_sum.at[warpgroup()] if this.scan.normalizer is Normalizer.FOR_DQ_DK else None
        self.output_scales = _at(buffers.output_scales, self.slot)
        self.first_column = this.column_block * WIDTH
        self.descale = descale
        self.next_descale: jax.Array | None = None
        # A gated step is the longer one, so it finds the descale for Q S before it waits for the stage.
        is_early = this.scan.rescales_state and this.scan.has_gates and stage.queries is not None
        self._rounding_descale = algebra.float16_descale(jnp.abs(state).sum(1)) if is_early else None
        self._scores: list[Ref] | None = None

    def rounding_descale(self, state: jax.Array) -> jax.Array | None:
        """The factor that brings the state's registers into float16's range for Q S, if the scan needs one."""
        if self.scan.rescales_state and self._rounding_descale is None:
            return algebra.float16_descale(jnp.abs(state).sum(1))
        return self._rounding_descale

    def wait_for_scores(self) -> list[Ref]:
        """Returns the score warpgroup's tiles. Only the step's first call waits on `scored`."""
        if self._scores is None:
            if _has_score_warpgroup(self.scan, self.stage):
                plgpu.barrier_wait(self.block.buffers.scored.at[self.slot])
            self._scores = self.block.score_tiles(self.index, warpgroup() if self.block.pairs_heads else None)
        return self._scores

    def load_features(self, ref: Ref) -> jax.Array:
        """Loads the warpgroup's tile of the values or of the primal, transposed, and applies any feature map."""
        tile = load_tile(transposed(ref))
        return features(self.scan, tile, self.first_column, axis=0) if self.scan.elu_on_values else tile

    def operands(self, tile: jax.Array, *, hi_lo: bool = False) -> list[jax.Array]:
        """Rounds a tile for wgmma: to one 16-bit tile, or to its hi and lo if asked to or if the scan is precise."""
        parts = algebra.split_hi_lo(tile) if hi_lo or self.scan.precise else [tile]  # both imply bfloat16
        return [part.astype(self.stage.queries_or_keys.dtype) for part in parts]

    def choose_next_descale(self) -> None:
        factors = self.stage.factors
        weighted = self.load_features(self.stage.tiles.values) * per_column(factors.at[Factor.KEY_WEIGHT])
        self.next_descale = algebra.update_descale(jnp.abs(weighted).sum(1), factors[Factor.DECAY_CHUNK, 0])
        plgpu.commit_smem()  # keeps the compiler from holding V in registers until the update loads it again

    def store_outputs(self, *tiles: jax.Array) -> None:
        """Overwrites the values, and then the primal, with results that the producer will store."""
        self.wait_for_scores()  # the score warpgroup must have finished reading the stage
        for tile, buffer in zip(tiles, (self.stage.tiles.values, self.stage.tiles.primal), strict=False):
            if self.block.job.sequence is not None:
                tile = with_padding_filled(tile, self.stage.packing, is_gradient=self.scan.is_gradient)
            transposed(buffer)[...] = tile.astype(buffer.dtype)
        plgpu.commit_smem()


# The feature map


def features(scan: Scan, tile: jax.Array, first_column: Index, axis: int) -> jax.Array:
    """elu+1 of 64 columns of q or k, which lie along `axis`. The zeros that TMA read past the head dim stay 0."""
    mapped = algebra.elu_plus_one(tile)
    is_inside = isinstance(first_column, int) and first_column + WIDTH <= scan.key_dim
    if is_inside or scan.key_dim % WIDTH == 0:
        return mapped
    column = idioms.fresh_columns(WIDTH) if axis else idioms.indices()[0]
    return jnp.where(column < scan.key_dim - first_column, mapped, 0.0)


def apply_elu_in_place(scan: Scan, tile: Ref, first_column: int) -> None:
    tile[...] = idioms.narrow(features(scan, load_tile(tile), first_column, axis=1), tile.dtype)


def _prepare_features(this: Block[Own], step: jax.Array) -> None:
    """Clears a stage's padding, and applies elu+1 to its queries and keys.

    The state warpgroups do this, because it would make the score warpgroup the slowest by far. They do it one step
    ahead, so that P is ready when they need it.
    """
    ring = this.buffers.ring
    stage = ring.at(step)

    def rewrite(ref: Ref) -> None:
        if stage.packing is not None:
            zero_padding(stage.packing, ref)
        for index, tile in enumerate(strips(ref)):
            apply_elu_in_place(this.scan, tile, index * WIDTH)

    @pl.when(step < this.job.steps)
    def _() -> None:
        ring.wait(step)
        if stage.packing is not None:
            zero_padding(stage.packing, *this.padded_tiles(stage, warpgroup()))
        for index, ref in enumerate(present(stage.queries, stage.keys)):
            pl.when(warpgroup() == index % this.job.state_warpgroups)(functools.partial(rewrite, ref))
        plgpu.commit_smem()
        plgpu.barrier_arrive(this.buffers.prepared.at[ring.slot(step)])


# The three roles


class Kernel(NamedTuple, Generic[Own]):
    """What one of the three kernels adds to the pipeline."""

    count_state_warpgroups: Callable[[Scan, Shape, int, ScanOutputs], int]  # the int is the width of the keys
    own_buffers: Callable[[Layout, ChunkStates | None], Own]
    # The score warpgroup's work on a stage that is ready. It ends with `signal_scored`.
    score_step: Callable[[Block[Own], jax.Array, Stage], None]
    # A state warpgroup's work on a stage that is ready. It takes the state, and returns the next one.
    state_step: Callable[[StateStep[Own], jax.Array], jax.Array]
    before_first_step: Callable[[Block[Own]], None] | None = None  # of a state warpgroup
    pairs_heads: Callable[[Scan, Shape, ScanInputs], bool] = lambda *_: False
    depths: Sequence[int] = pipeline.DEPTHS  # of the ring; the first that fits shared memory is taken


def _producer(this: Block[Own]) -> None:
    job, arrays, outputs, ring = this.job, this.inputs.arrays, this.outputs, this.buffers.ring

    owners = [this.job_of(index) for index in range(job.state_warpgroups)]

    def value_copies(step: jax.Array, array: Ref, buffer: Ref) -> list[Copy]:
        if array is None:
            return []
        return [pipeline.value_copies(owner, step, array, buffer)[index] for index, owner in enumerate(owners)]

    def loads(step: jax.Array, stage: Stage) -> Loads:
        early = [
            *pipeline.token_copies(job, step, arrays.keys, stage.keys),
            *pipeline.token_copies(job, step, arrays.queries, stage.queries),
            *pipeline.packing_copies(job, step, arrays.packing, stage.packing),
        ]
        late = []
        for array, buffer in zip(arrays.tiles, stage.tiles, strict=True):
            late += value_copies(step, array, buffer)
        if this.pairs_heads:
            late += [Copy(owner.of_chunk(arrays.factors, step), stage.factors.at[n]) for n, owner in enumerate(owners)]
        else:
            late.append(Copy(job.of_chunk(arrays.factors, step), stage.factors))
        return Loads(early, late)

    def store_results(step: jax.Array, stage: Stage) -> None:
        pipeline.store_all(value_copies(step, outputs.out, stage.tiles.values))
        for array in present(outputs.out_lo, outputs.dk):
            pipeline.store_all(value_copies(step, array, stage.tiles.primal))
        if outputs.reciprocals is not None:
            copy = Copy(job.of_chunk(outputs.reciprocals, step).at[0], this.buffers.output_scales.at[ring.slot(step)])
            pl.when(job.part == 0)(copy.store)

    pipeline.produce(job, ring, loads, store_results)


def _initial_k_sum(job: Job, k_sum: Ref, columns: pl.Slice) -> jax.Array:
    def load() -> jax.Array:
        return idioms.load_vector(job.of_span(k_sum).at[columns])

    if job.sequence is None:
        return load()
    zeros = plgpu.layout_cast(jnp.zeros(WIDTH, jnp.float32), idioms.PER_ROW)
    return lax.cond(job.sequence.status == Status.FROM_STATE, lambda: zeros + load(), lambda: zeros)


def _store_final_k_sum(this: Block[Own], buffer: Ref, columns: pl.Slice) -> None:
    """The result has a row for each span, even where the initial z came from a pool."""
    job, final, k_sum = this.job, this.outputs.k_sum, idioms.load_vector(buffer)
    # In the forward pass every block of a head holds the same z, so only the first stores it.
    stores = job.leads_group(final) & ((this.scan.normalizer is not Normalizer.FORWARD) | (job.part == 0))
    if job.sequence is not None:
        stores &= job.sequence.slot >= 0
        k_sum += 0.0 if this.scan.is_gradient else unused_output(job.sequence.status)
    place = job.row, job.span, job.head_of(final.shape[2]), columns
    pl.when(stores)(lambda: idioms.store_plain(final.at[place], k_sum))


@contextlib.contextmanager
def _holding_k_sum(this: Block[Own], *normalizers: Normalizer) -> Iterator[None]:
    """If the scan has one of these normalizers, loads the warpgroup's z or dz first, and stores it at the end."""
    pieces = this.k_sum_strips() if this.scan.normalizer in normalizers else []
    for buffer, columns in pieces:
        idioms.store_plain(buffer, _initial_k_sum(this.job, this.inputs.k_sum, columns))
    plgpu.commit_smem()
    yield
    for buffer, columns in () if this.outputs.k_sum is None else pieces:
        _store_final_k_sum(this, buffer, columns)


def _score_slots(buffers: Buffers[Own]) -> int | None:
    """How many chunks' P fit at once, or None if every stage has room for its own."""
    if buffers.scores is None or buffers.scores.shape[0] >= buffers.ring.depth:
        return None
    return buffers.scores.shape[0]


def free_score_tiles(this: Block[Own], step: jax.Array) -> list[Ref]:
    """A step's buffers for P, once the state warpgroups have finished with what those held before."""
    if slots := _score_slots(this.buffers):
        this.buffers.ring.wait_for_release(step - slots)
    return this.score_tiles(step)


def store_scores(this: Block[Own], step: jax.Array, scores: jax.Array) -> list[Ref]:
    dtype = this.buffers.scores.dtype
    tiles = idioms.two_parts(scores, dtype) if this.scan.precise else [idioms.narrow(scores, dtype)]
    buffers = free_score_tiles(this, step)
    for tile, buffer in zip(tiles, buffers, strict=False):
        buffer[...] = tile
    return buffers


def signal_scored(this: Block[Own], step: jax.Array) -> None:
    plgpu.commit_smem()
    plgpu.barrier_arrive(this.buffers.scored.at[this.buffers.ring.slot(step)])


def _score_warpgroup(kernel: Kernel[Own], this: Block[Own]) -> None:
    scan, job, ring = this.scan, this.job, this.buffers.ring

    def score(step: jax.Array) -> None:
        stage = ring.at(step)
        prepared = this.buffers.prepared.at[ring.slot(step)]
        plgpu.barrier_wait(prepared if scan.elu_on_keys else ring.barrier(step))
        if stage.packing is not None and not scan.elu_on_keys:
            tiles = [ref for owner in range(job.state_warpgroups) for ref in this.padded_tiles(stage, owner)]
            zero_padding(stage.packing, *present(stage.queries, stage.keys), *tiles)
            plgpu.barrier_arrive(prepared)
        kernel.score_step(this, step, stage)

    with _holding_k_sum(this, Normalizer.FORWARD):
        pl.loop(0, job.steps)(score)
    if slots := _score_slots(this.buffers):
        ring.drain(job.steps, slots)


def _state_warpgroup(kernel: Kernel[Own], this: Block[Own]) -> None:
    this = this._replace(job=this.job_of(warpgroup()))
    scan, job, ring = this.scan, this.job, this.buffers.ring

    def advance(index: jax.Array, carry: tuple[jax.Array, jax.Array | None]) -> tuple[jax.Array, jax.Array | None]:
        state, descale = carry
        step = StateStep(this, index, state, descale)
        is_prepared = scan.elu_on_keys or step.stage.packing is not None
        plgpu.barrier_wait((this.buffers.prepared if is_prepared else ring.loaded).at[ring.slot(index)])
        if scan.elu_on_keys:
            _prepare_features(this, index + 1)
        if descale is not None:
            step.choose_next_descale()
        state = kernel.state_step(step, state)
        ring.release(index)
        return state, step.next_descale

    state = pipeline.initial_state(job, this.inputs.state, this.width)
    descale = plgpu.layout_cast(jnp.ones(WIDTH, jnp.float32), idioms.PER_ROW) if scan.rescales_update else None
    with _holding_k_sum(this, Normalizer.FOR_DQ_DK, Normalizer.FOR_DV):
        if scan.elu_on_keys:
            _prepare_features(this, jnp.int32(0))
        if kernel.before_first_step is not None:
            kernel.before_first_step(this)
        state, descale = lax.fori_loop(0, job.steps, advance, (state, descale))
    if descale is not None:
        state *= spread(descale, this.width)
    pipeline.store_final_state(job, this.outputs.state, state)


def _take_roles(kernel: Kernel[Own], this: Block[Own]) -> None:
    scan, job = this.scan, this.job
    consumer = this._replace(buffers=tma.tiled(this.buffers))
    state = functools.partial(_state_warpgroup, kernel, consumer)
    has_score = _has_score_warpgroup(scan, this.inputs.arrays)
    score = functools.partial(_score_warpgroup, kernel, consumer) if has_score else None
    producer = functools.partial(_producer, this)
    # For dg, the divisors or a second head, the score warpgroup holds a second tile beside P, and needs more registers.
    holds_two_tiles = this.outputs.dg is not None or (scan.normalizer is Normalizer.FORWARD and not scan.precise)
    if score is not None and job.state_warpgroups == 2 and (holds_two_tiles or this.pairs_heads):
        take_roles(Role(state, 200, 2), Role(score, 88), Role(producer, 24))
    else:
        pipeline.run_roles(job, state, score, producer)


# The launch


def launch_scan(
    kernel: Kernel[Own],
    scan: Scan,
    given: ScanInputs,
    factors: jax.Array,
    sequences: Documents | RaggedBatch,
    wanted: ScanOutputs,
) -> ScanOutputs:
    batch, heads, value_dim = size_of(wanted)
    packing, schedule = laid_out(sequences, given.queries_or_keys.shape[1], steps_single_tokens=False)
    spans = sequences.spans if isinstance(sequences, Documents) else sequences.count + 1
    shape = Shape(batch, spans, heads, padded_dim(value_dim))
    for_tma = functools.partial(tma.operand, backend=scan.backend)
    tiles = ValueTiles(given.values, given.primal, given.saved_out, given.saved_out_lo)
    queries, keys, tiles = jax.tree.map(for_tma, (given.queries, given.keys, tiles))
    arrays = Stage(queries, keys, tiles, factors, packing)
    if pairs_heads := kernel.pairs_heads(scan, shape, given):
        shape = shape._replace(heads=heads // 2, value_dim=2 * WIDTH)
    limits: Ref = schedule
    if schedule is None and sequences.bounds is not None:
        limits = pipeline.limits_of(sequences.bounds, shape.heads)
    is_pool = isinstance(sequences, RaggedBatch) and sequences.slots is not None
    ends = pipeline.Ends.of(given.state, wanted.state, is_pool=is_pool)
    inputs = KernelInputs(arrays, limits, ends.initial, given.k_sum, given.d_states)

    warpgroups = kernel.count_state_warpgroups(scan, shape, padded_dim(arrays.queries_or_keys.shape[3]), wanted)
    column_blocks = shape.value_dim // WIDTH
    out, out_lo, dk = jax.tree.map(functools.partial(jax.eval_shape, for_tma), (wanted.out, wanted.out_lo, wanted.dk))
    # Each state warpgroup stores a partial sum of delta and of dg. So does each block's score warpgroup, of dg.
    outputs = as_partial_sums(
        wanted, factors, of_delta=column_blocks, of_dg=column_blocks + column_blocks // warpgroups
    )._replace(out=out, out_lo=out_lo, dk=dk, state=ends.final)
    tokens = queries, keys, tiles, out, out_lo
    queries, keys, tiles, out, out_lo = pipeline.for_buffers(tokens, schedule, scan.backend)
    sizes = arrays._replace(queries=queries, keys=keys, tiles=tiles), outputs._replace(out=out, out_lo=out_lo)
    layouts = (Layout(scan, *sizes, warpgroups, depth, pairs_heads) for depth in kernel.depths)
    buffers = next(filter(fits, (_buffers(layout, kernel.own_buffers(layout, given.d_states)) for layout in layouts)))

    def body(inputs: KernelInputs, outputs: ScanOutputs, buffers: Buffers[Own]) -> None:
        job = Job(shape, warpgroups, inputs.limits, chunks=factors.shape[2], reverse=scan.reverse)
        inputs = inputs._replace(state=outputs.state) if ends.is_in_place else inputs
        _take_roles(kernel, Block(scan, job, inputs, outputs, buffers, pairs_heads))

    roles = warpgroups + _has_score_warpgroup(scan, arrays) + 1
    blocks = shape.slices // warpgroups
    outputs = launch_in_place(body, scan.name, inputs, outputs, buffers, blocks, roles, scan.backend)

    def without_padding(array: jax.Array) -> jax.Array:
        return resize(array, {1: wanted.out.shape[1], 3: value_dim})

    out, out_lo, dk = jax.tree.map(without_padding, (outputs.out, outputs.out_lo, outputs.dk))
    return outputs._replace(out=out, out_lo=out_lo, dk=dk)
