"""The serial kernel, which carries a state through a head's chunks. An op supplies the algebra, as a `Recurrence`.

    loader      fetches each chunk into a ring of stages, and stores what a carrier left there in place of its values
    scorer      clears a stage's padding and builds its scores P, which do not depend on the state
    carriers    one or two; each holds 64 value columns of the state in registers, transposed to [64, K]

All that depends on the state is then wgmma's left operand, and never passes through shared memory.
"""

import contextlib
import functools
import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_attn.common.arrays import ceil_div, unravel
from pallas_attn.common.dispatch import Backend
from pallas_attn.common.mosaic import idioms
from pallas_attn.common.mosaic.gates import zero_padding
from pallas_attn.common.mosaic.idioms import TILE, WIDTH, Ref, Role, block, transposed
from pallas_attn.common.mosaic.recurrence import Carrier, Recurrence, Results, Scorer, Shape, Spans, Stage
from pallas_attn.common.segments import CHUNK


class _Buffers(NamedTuple):
    stages: Stage
    scores: Ref
    notes: Ref
    sums: Ref
    history: Ref
    loaded: Ref
    prepared: Ref  # the padding is cleared, and the features are mapped
    scored: Ref
    released: Ref


class _Job(NamedTuple):
    """One block's share of the work."""

    recurrence: Recurrence
    heads: int
    carriers: int
    stages: int
    row: jax.Array
    span: jax.Array
    head: jax.Array
    part: jax.Array  # of V
    start: Any  # chunk
    steps: Any

    @property
    def score_slots(self) -> int:
        """The buffer of scores holds two tiles: two steps' P, or one step's in two parts."""
        return 1 if self.recurrence.precise_scores else 2

    def chunk(self, step: jax.Array) -> jax.Array:
        return self.start + (self.steps - 1 - step if self.recurrence.reverse else step)

    def slot(self, step: jax.Array) -> jax.Array:
        return lax.rem(step, self.stages)

    def head_of(self, heads: int) -> jax.Array:
        return lax.div(self.head, self.heads // heads)

    def columns(self, carrier: Any) -> pl.Slice:
        return block(self.part * self.carriers + carrier)

    def tokens(self, ref: Ref, step: jax.Array, columns: Any = slice(None)) -> Ref:
        return ref.at[self.row, block(self.chunk(step)), self.head_of(ref.shape[2]), columns]

    def of_chunk(self, ref: Ref, step: jax.Array) -> Ref:
        return ref.at[self.row, self.head_of(ref.shape[1]), self.chunk(step)]

    def of_span(self, ref: Ref) -> Ref:
        return ref.at[self.row, self.span, self.head_of(ref.shape[2])]

    def leads_group(self, ref: Ref) -> jax.Array:
        return lax.rem(self.head, self.heads // ref.shape[2]) == 0


def _at(ref: Ref, *index: Any) -> Ref:
    return None if ref is None else ref.at[index]


def _stage(job: _Job, buffers: _Buffers, step: jax.Array) -> Stage:
    return Stage(*(_at(ref, job.slot(step)) for ref in buffers.stages))


def _scores(job: _Job, buffers: _Buffers, step: jax.Array) -> list[Ref]:
    return [buffers.scores.at[index] for index in ([0, 1] if job.score_slots == 1 else [lax.rem(step, 2)])]


def _load(job: _Job, arrays: Stage, results: Results, buffers: _Buffers) -> None:
    def by_carrier(step: jax.Array, stage: Stage, *pair: Ref) -> list[tuple[Ref, Ref]]:
        present = [both for both in zip(pair, (stage.values, stage.second), strict=True) if both[0] is not None]
        carriers = range(job.carriers)
        return [(job.tokens(ref, step, job.columns(c)), buffer.at[c]) for ref, buffer in present for c in carriers]

    def retire(step: jax.Array) -> None:
        plgpu.barrier_wait(buffers.released.at[job.slot(step)])
        for result, buffer in by_carrier(step, _stage(job, buffers, step), results.tiles, results.second):
            plgpu.copy_smem_to_gmem(buffer, result)
        if results.notes is not None:
            notes = buffers.notes.at[job.slot(step)]
            pl.when(job.part == 0)(lambda: plgpu.copy_smem_to_gmem(notes, job.of_chunk(results.notes, step)))

    def fetch(step: jax.Array) -> None:
        stage = _stage(job, buffers, step)
        load = functools.partial(plgpu.copy_gmem_to_smem, barrier=buffers.loaded.at[job.slot(step)])
        for name, view in ("keys", job.tokens), ("queries", job.tokens), ("inverse", job.of_chunk):
            if (array := getattr(arrays, name)) is not None:
                load(view(array, step), getattr(stage, name))
        if arrays.marks is not None:
            load(arrays.marks.at[job.row, job.chunk(step)], stage.marks)
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)  # the slot's last results have left
        for array, buffer in by_carrier(step, stage, arrays.values, arrays.second):
            load(array, buffer)
        load(job.of_chunk(arrays.table, step), stage.table)

    @pl.loop(0, job.steps + job.stages)
    def _(step: jax.Array) -> None:
        pl.when(step >= job.stages)(lambda: retire(step - job.stages))
        pl.when(step < job.steps)(lambda: fetch(step))


def _clear_padding(arrays: Stage, stage: Stage, carriers: Iterable[Any], *wide: Ref) -> None:
    if stage.marks is not None:
        names = [name for name in ("values", "second") if getattr(arrays, name) is not None]
        zero_padding(stage.marks, *wide, *(getattr(stage, name).at[c] for c in carriers for name in names))


@contextlib.contextmanager
def _holding_sums(job: _Job, initial: Ref, final: Ref, blocks: Iterable[tuple[Ref, pl.Slice]]) -> Iterator[None]:
    """Keeps each (buffer, columns) of the key sum in shared memory, from a scan's start to its end."""
    for buffer, columns in blocks:
        idioms.store_plain(buffer, idioms.load_vector(job.of_span(initial).at[columns]))
    plgpu.commit_smem()
    yield
    for buffer, columns in blocks if final is not None else ():
        store = functools.partial(idioms.store_plain, job.of_span(final).at[columns], idioms.load_vector(buffer))
        pl.when(job.leads_group(final) & (job.recurrence.sums_follow_values | (job.part == 0)))(store)


def _score(job: _Job, arrays: Stage, spans: Spans, results: Results, buffers: _Buffers) -> None:
    # With no more stages than slots for P, a stage's load has waited for the slot already.
    slots = job.score_slots
    waits_for_slot = buffers.scores is not None and job.stages > slots

    def wait_for_release(step: jax.Array) -> None:
        pl.when(step >= 0)(lambda: plgpu.barrier_wait(buffers.released.at[job.slot(step)]))

    def score(step: jax.Array) -> None:
        stage, slot = _stage(job, buffers, step), job.slot(step)
        if job.recurrence.feature_map is None:
            plgpu.barrier_wait(buffers.loaded.at[slot])
            if stage.marks is not None:
                _clear_padding(arrays, stage, range(job.carriers), *jax.tree.leaves(stage[:2], idioms.is_ref))
                plgpu.barrier_arrive(buffers.prepared.at[slot])
        else:
            plgpu.barrier_wait(buffers.prepared.at[slot])
        if job.recurrence.scores is not None:
            scores = job.recurrence.scores(stage, Scorer(buffers.sums, _at(buffers.notes, slot)))
        if buffers.scores is not None:
            dtype = buffers.scores.dtype
            terms = idioms.two_parts(scores, dtype) if job.recurrence.precise_scores else [idioms.narrow(scores, dtype)]
            if waits_for_slot:
                wait_for_release(step - slots)
            for buffer, term in zip(_scores(job, buffers, step), terms, strict=True):
                buffer[...] = term
        plgpu.commit_smem()
        plgpu.barrier_arrive(buffers.scored.at[slot])

    count = 0 if buffers.notes is None else buffers.sums.shape[0]
    with _holding_sums(job, spans.sums, results.sums, [(buffers.sums.at[n], block(n)) for n in range(count)]):
        pl.loop(0, job.steps)(score)
    if waits_for_slot:  # a waiter must see each of a barrier's phases
        pl.loop(job.steps - slots, job.steps)(wait_for_release)


def _map_features(job: _Job, arrays: Stage, buffers: _Buffers, step: Any) -> None:
    """The carriers share this work, which would make the scorer the slowest warpgroup by far. They do it a step
    ahead, so that they never wait for the scorer's reply."""
    if (feature_map := job.recurrence.feature_map) is None:
        return
    carrier, stage = lax.axis_index("warpgroup"), _stage(job, buffers, step)

    def rewrite(ref: Ref) -> None:
        if stage.marks is not None:
            zero_padding(stage.marks, ref)
        for index in range(ref.shape[1] // WIDTH):
            tile = ref.at[:, block(index)]
            tile[...] = idioms.narrow(feature_map(idioms.load_tile(tile)), tile.dtype)

    @pl.when(step < job.steps)
    def _() -> None:
        plgpu.barrier_wait(buffers.loaded.at[job.slot(step)])
        _clear_padding(arrays, stage, [carrier])
        for index, ref in enumerate(jax.tree.leaves(stage[:2], idioms.is_ref)):
            pl.when(carrier == index % job.carriers)(functools.partial(rewrite, ref))
        plgpu.commit_smem()
        plgpu.barrier_arrive(buffers.prepared.at[job.slot(step)])


def _step(
    job: _Job, arrays: Stage, results: Results, buffers: _Buffers, step: jax.Array, state: jax.Array
) -> jax.Array:
    carrier, stage, slot = lax.axis_index("warpgroup"), _stage(job, buffers, step), job.slot(step)
    history = _at(buffers.history, carrier)

    @functools.cache  # one wait, at the first need
    def scores() -> list[Ref]:
        if _has_scorer(job.recurrence, arrays):
            plgpu.barrier_wait(buffers.scored.at[slot])
        return [] if buffers.scores is None else _scores(job, buffers, step)

    def send_history() -> None:
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(history, job.of_chunk(results.history, step).at[job.columns(carrier)])

    def emit(*tiles: jax.Array) -> None:
        scores()  # the scorer must be done with the stage too
        for result, buffer, tile in zip((results.tiles, results.second), (own.values, own.second), tiles, strict=False):
            if result is not None:
                transposed(buffer)[...] = tile.astype(buffer.dtype)
        if history is not None:
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)  # here, a product is still running to hide it
        plgpu.commit_smem()

    is_as_loaded = job.recurrence.feature_map is None and stage.marks is None
    plgpu.barrier_wait((buffers.loaded if is_as_loaded else buffers.prepared).at[slot])
    _map_features(job, arrays, buffers, step + 1)
    own = stage._replace(values=_at(stage.values, carrier), second=_at(stage.second, carrier))
    vector = _at(buffers.sums, carrier) if job.recurrence.sums_follow_values else _at(buffers.notes, slot)
    state = job.recurrence.step(state, own, Carrier(scores, vector, history, send_history, emit))
    plgpu.barrier_arrive(buffers.released.at[slot])
    return state


def _carry(job: _Job, arrays: Stage, spans: Spans, results: Results, buffers: _Buffers) -> None:
    carrier = lax.axis_index("warpgroup")
    columns = job.columns(carrier)
    # The transposed layout pairs elements that are neighbours in a [K, V] array.
    stored = plgpu.Layout.WGMMA_TRANSPOSED
    state = idioms.zeros(_wide(arrays).shape[3])
    if spans.initial is not None:  # a bare load would keep `shard_map`'s varying type, which the loop then drops
        initial = plgpu.load(transposed(job.of_span(spans.initial).at[:, columns]), layout=stored, optimized=False)
        state += plgpu.layout_cast(initial, TILE)
    sums = [(buffers.sums.at[carrier], columns)] if job.recurrence.sums_follow_values else []
    with _holding_sums(job, spans.sums, results.sums, sums):
        _map_features(job, arrays, buffers, jnp.int32(0))
        step = functools.partial(_step, job, arrays, results, buffers)
        state = lax.fori_loop(0, job.steps, step, state)
    if results.final is not None:
        final = transposed(job.of_span(results.final).at[:, columns])
        pl.when(job.leads_group(results.final))(lambda: idioms.store_plain(final, plgpu.layout_cast(state, stored)))


def _wide(arrays: Stage) -> Ref:
    """An operand whose rows are as long as the state's."""
    return arrays.queries if arrays.keys is None else arrays.keys


def _has_scorer(recurrence: Recurrence, arrays: Stage) -> bool:
    return recurrence.scores is not None or arrays.marks is not None


def _kernel(
    recurrence: Recurrence,
    shape: Shape,
    carriers: int,
    inputs: tuple[Stage, Spans],
    results: Results,
    buffers: _Buffers,
) -> None:
    arrays, spans = inputs
    parts = shape.value_dim // (carriers * WIDTH)  # neighbours in the grid, so that they share q and k in L2
    row, span, head, part = unravel(lax.axis_index("block"), *shape[:3], parts)
    start, stop = 0, ceil_div(_wide(arrays).shape[1], CHUNK)
    if spans.limits is not None:
        start, stop = (spans.limits[row, span, head, end] for end in range(2))
    job = _Job(recurrence, shape.heads, carriers, buffers.loaded.shape[0], row, span, head, part, start, stop - start)
    carrying, scoring, loading = (208, 72, 24) if carriers == 2 else (256, 168, 72)
    scorer = Role(functools.partial(_score, job, arrays, spans, results, buffers), scoring)
    idioms.take_roles(
        Role(functools.partial(_carry, job, arrays, spans, results, buffers), carrying, carriers),
        *[scorer] * _has_scorer(recurrence, arrays),
        Role(functools.partial(_load, job, arrays, results, buffers), loading),
    )


def _buffers(
    recurrence: Recurrence, arrays: Stage, spans: Spans, results: Results, carriers: int, stages: int
) -> _Buffers:
    dtype, key_dim = _wide(arrays).dtype, _wide(arrays).shape[3]

    def tiles(*shape: int, if_any: tuple[Any, ...]) -> Any:
        return idioms.tiles(shape, dtype) if any(array is not None for array in if_any) else None

    slots = Stage(
        queries=tiles(stages, CHUNK, key_dim, if_any=(arrays.queries,)),
        keys=tiles(stages, CHUNK, key_dim, if_any=(arrays.keys,)),
        values=tiles(stages, carriers, CHUNK, WIDTH, if_any=(arrays.values, results.tiles)),
        second=tiles(stages, carriers, CHUNK, WIDTH, if_any=(arrays.second, results.second)),
        inverse=tiles(stages, CHUNK, CHUNK, if_any=(arrays.inverse,)),
        table=idioms.vectors(stages, arrays.table.shape[3]),
        marks=None if arrays.marks is None else idioms.vectors(stages, arrays.marks.shape[2]),
    )
    copies = len(jax.tree.leaves(arrays)) + (carriers - 1) * len(jax.tree.leaves((arrays.values, arrays.second)))
    sum_blocks = carriers if recurrence.sums_follow_values else key_dim // WIDTH
    return _Buffers(
        slots,
        scores=None if arrays.keys is None else tiles(2, CHUNK, CHUNK, if_any=(arrays.queries,)),
        notes=None if spans.sums is None or recurrence.sums_follow_values else idioms.vectors(stages),
        sums=None if spans.sums is None else idioms.vectors(sum_blocks),
        history=tiles(carriers, WIDTH, key_dim, if_any=(results.history,)),
        loaded=plgpu.Barrier(num_arrivals=copies, num_barriers=stages),
        prepared=plgpu.Barrier(num_arrivals=1 if recurrence.feature_map is None else carriers, num_barriers=stages),
        scored=plgpu.Barrier(num_barriers=stages),
        released=plgpu.Barrier(num_arrivals=carriers, num_barriers=stages),
    )


def scan(
    recurrence: Recurrence, arrays: Stage, spans: Spans, shape: Shape, results: Results, backend: Backend
) -> Results:
    """Runs a recurrence. `results` holds the `jax.ShapeDtypeStruct` of each result that is wanted."""
    slices, key_dim = math.prod(shape) // WIDTH, _wide(arrays).shape[3]
    # Two carriers share one load of q and k and keep the tensor cores busier, once every SM has work anyway.
    can_pair = shape.value_dim % (2 * WIDTH) == 0 and key_dim <= recurrence.widest_paired_state
    carriers = 2 if can_pair and slices > backend.device.cores else 1
    choices = (_buffers(recurrence, arrays, spans, results, carriers, stages) for stages in (4, 3, 2))
    kernel = functools.partial(_kernel, recurrence, shape, carriers)
    buffers = next(filter(idioms.fits, choices))
    blocks, warpgroups = slices // carriers, carriers + _has_scorer(recurrence, arrays) + 1
    return idioms.launch(kernel, recurrence.name, (arrays, spans), results, buffers, blocks, warpgroups, backend)


def limits_of(bounds: jax.Array, heads: int) -> jax.Array:
    """`Spans.limits` from `Documents.bounds`."""
    edges = bounds // CHUNK
    return jnp.repeat(jnp.stack([edges[:, :-1], edges[:, 1:]], -1)[:, :, None], heads, 2)
