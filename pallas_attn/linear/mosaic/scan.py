"""Linear attention's serial kernel, on the pipeline of `chunked.mosaic.pipeline`.

This file has the warpgroups' loops and their barriers. `steps.py`, `gradients.py` and `centred.py` have the algebra,
and `layout.py` the buffers. Beside the pipeline's own work, the state warpgroups apply the feature map, and a key sum
stays in shared memory.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_attn.chunked.mosaic import pipeline
from pallas_attn.chunked.mosaic.decay import packing_of, zero_padding
from pallas_attn.chunked.mosaic.pipeline import Copy, Job, Loads, Shape
from pallas_attn.chunked.packing import Documents
from pallas_attn.core.arrays import resize
from pallas_attn.gpu.mosaic import idioms, tma
from pallas_attn.gpu.mosaic.idioms import WIDTH, block, transposed
from pallas_attn.gpu.mosaic.launch import Role, launch, take_roles
from pallas_attn.gpu.refs import Index, Ref
from pallas_attn.linear.mosaic import centred, gradients, layout, steps
from pallas_attn.linear.mosaic.layout import Buffers, Columns, Stage, has_score_warpgroup, padded_dim, present
from pallas_attn.linear.mosaic.steps import Step
from pallas_attn.linear.operands import Operands, Results, Scan, Stored, Sums, in_shares, size_of


class _Inputs(NamedTuple):
    arrays: Stage
    limits: Ref  # `pipeline.limits_of`; None is the whole row
    state: Ref
    sums: Ref
    stored: Stored | None


def _at(ref: Ref, *index: Index) -> Ref:
    return None if ref is None else ref.at[index]


def _warpgroup() -> jax.Array:
    return lax.axis_index("warpgroup")


class _Block(NamedTuple):
    """One block's view of a scan."""

    scan: Scan
    job: Job
    inputs: _Inputs
    results: Results
    buffers: Buffers

    @property
    def strips(self) -> int:
        """How many times 64 columns the readers and the writers have."""
        return padded_dim(self.inputs.arrays.wide.shape[3]) // WIDTH

    @property
    def share(self) -> jax.Array:
        """A state warpgroup's place among those of its head."""
        return self.job.part * self.job.state_warpgroups + _warpgroup()

    def score_tiles(self, step: jax.Array) -> list[Ref]:
        if self.buffers.scores is None:
            return []
        slots, tiles, _, _ = self.buffers.scores.shape
        slot = idioms.select_buffers(self.buffers.scores, lax.rem(step, slots))
        return [slot.at[index] for index in range(tiles)]

    def loaded_columns(self, stage: Stage, warpgroup: Index) -> list[Ref]:
        """A state warpgroup's buffers that hold the caller's arrays, whose padding may be anything."""
        given = self.inputs.arrays.columns
        pairs = (given.values, stage.columns.values), (given.primal, stage.columns.primal)
        return [buffer.at[warpgroup] for array, buffer in pairs if array is not None]

    def own_sums(self) -> list[tuple[Ref, pl.Slice]]:
        """The strips of the key sum that this warpgroup holds: each one's buffer, and its columns of the whole."""
        sums = self.buffers.sums
        if self.scan.sums is Sums.EXTRA:
            return [(sums.at[_warpgroup()], block(self.share))]
        first, place = (_warpgroup(), self.share) if self.scan.sums is Sums.SHARES else (0, 0)
        return [(sums.at[first * self.strips + n], block(place * self.strips + n)) for n in range(self.strips)]

    @contextlib.contextmanager
    def holding_sums(self, *kinds: Sums) -> Iterator[None]:
        """Keeps a key sum of these kinds in shared memory, from the scan's start to its end."""
        job, final = self.job, self.results.sums
        pieces = self.own_sums() if self.scan.sums in kinds else []
        for buffer, columns in pieces:
            idioms.store_plain(buffer, idioms.load_vector(job.of_span(self.inputs.sums).at[columns]))
        plgpu.commit_smem()
        yield
        for buffer, columns in () if final is None else pieces:
            is_own = (self.scan.sums is not Sums.DIVISOR) | (job.part == 0)  # which every part of V holds alike
            store = functools.partial(idioms.store_plain, job.of_span(final).at[columns], idioms.load_vector(buffer))
            pl.when(job.leads_group(final) & is_own)(store)

    def own_logs(self) -> Ref:
        return idioms.select_buffers(self.buffers.logs, _warpgroup())

    def store_dg(self, step: jax.Array, dg: jax.Array) -> None:
        """The score warpgroup has a share too."""
        share = self.job.part * (self.job.state_warpgroups + 1) + _warpgroup()
        idioms.store_plain(self.job.of_chunk(self.results.dg, step).at[share], dg)


def _producer(this: _Block) -> None:
    job, arrays, results, ring = this.job, this.inputs.arrays, this.results, this.buffers.ring

    def loads(step: jax.Array, stage: Stage) -> Loads:
        early = [
            *pipeline.token_copies(job, step, arrays.writers, stage.writers),
            *pipeline.token_copies(job, step, arrays.readers, stage.readers),
            *pipeline.packing_copies(job, step, arrays.packing, stage.packing),
        ]
        late = []
        for array, buffer in zip(arrays.columns, stage.columns, strict=True):
            late += pipeline.value_copies(job, step, array, buffer)
        return Loads(early, [*late, Copy(job.of_chunk(arrays.scales, step), stage.scales)])

    def store_results(step: jax.Array, stage: Stage) -> None:
        pipeline.store_all(pipeline.value_copies(job, step, results.out, stage.columns.values))
        for array in present(results.remainder, results.dk):
            pipeline.store_all(pipeline.value_copies(job, step, array, stage.columns.primal))
        if results.reciprocals is not None:
            copy = Copy(job.of_chunk(results.reciprocals, step).at[0], this.buffers.factors.at[ring.slot(step)])
            pl.when(job.part == 0)(copy.store)

    pipeline.produce(job, ring, loads, store_results)


def _score_tiles(this: _Block, step: jax.Array, stage: Stage, scores: jax.Array) -> list[jax.Array]:
    """What the state warpgroups take from the scores."""
    scan, buffers = this.scan, this.buffers
    gives_dg = this.results.dg is not None
    if gives_dg:
        gradients.put_pairs_terms(scan, stage, this.job.columns(0).start, scores, this.own_logs())
    if scan.rescales_scores:
        scores = steps.rescaled(scores, buffers.factors.at[buffers.ring.slot(step)], as_a_whole=gives_dg)
    dtype = buffers.scores.dtype
    return idioms.two_parts(scores, dtype) if scan.precise else [idioms.narrow(scores, dtype)]


def _score_warpgroup(this: _Block) -> None:
    scan, job, buffers, ring = this.scan, this.job, this.buffers, this.buffers.ring
    # With no more stages than slots for P, a stage's load has waited for the slot already.
    slots = ring.depth if buffers.scores is None else buffers.scores.shape[0]
    waits_for_slot = ring.depth > slots

    def score(step: jax.Array) -> None:
        stage = ring.at(step)
        prepared = buffers.prepared.at[ring.slot(step)]
        plgpu.barrier_wait(prepared if scan.maps_readers_and_writers else ring.barrier(step))
        if stage.packing is not None and not scan.maps_readers_and_writers:
            columns = [ref for n in range(job.state_warpgroups) for ref in this.loaded_columns(stage, n)]
            zero_padding(stage.packing, *present(stage.readers, stage.writers), *columns)
            plgpu.barrier_arrive(prepared)
        if scan.finds_dots and scan.maps_values and stage.readers is not None:
            centred.map_queries(scan, stage)
        scores = steps.scores(scan, stage) if stage.has_scores else None
        if scan.sums is Sums.DIVISOR:
            sums = [buffer for buffer, _ in this.own_sums()]
            if stage.readers is not None:
                idioms.store_plain(buffers.factors.at[ring.slot(step)], steps.reciprocals(stage, scores, sums))
            if stage.writers is not None:
                steps.add_writers(stage, sums)
        if scores is not None:
            tiles = _score_tiles(this, step, stage, scores)
            if waits_for_slot:
                ring.wait_for_release(step - slots)
            slot = this.score_tiles(step)
            for index, tile in enumerate(tiles):
                slot[index][...] = tile
            if scan.finds_dots:
                plgpu.commit_smem()  # so that the mask is not built while P takes the registers
                slot[-1][...] = idioms.narrow(centred.mask(stage), slot[-1].dtype)
        plgpu.commit_smem()
        plgpu.barrier_arrive(buffers.scored.at[ring.slot(step)])
        if this.results.dg is not None:
            this.store_dg(step, gradients.dg_of_pairs(this.own_logs()))

    with this.holding_sums(Sums.DIVISOR):
        pl.loop(0, job.steps)(score)
    if waits_for_slot:
        ring.drain(job.steps, slots)


def _map_features(this: _Block, step: jax.Array) -> None:
    """The state warpgroups share this work, which would make the score warpgroup the slowest by far. They do it a
    step ahead, so that they never wait for its reply."""
    ring = this.buffers.ring
    stage = ring.at(step)

    def rewrite(ref: Ref) -> None:
        if stage.packing is not None:
            zero_padding(stage.packing, ref)
        for index, tile in enumerate(steps.strips(ref)):
            steps.map_in_place(this.scan, tile, index * WIDTH)

    @pl.when(step < this.job.steps)
    def _() -> None:
        ring.wait(step)
        if stage.packing is not None:
            zero_padding(stage.packing, *this.loaded_columns(stage, _warpgroup()))
        for index, ref in enumerate(present(stage.readers, stage.writers)):
            pl.when(_warpgroup() == index % this.job.state_warpgroups)(functools.partial(rewrite, ref))
        plgpu.commit_smem()
        plgpu.barrier_arrive(this.buffers.prepared.at[ring.slot(step)])


def _own_step(this: _Block, step: jax.Array) -> Step:
    """A state warpgroup's view of a step."""
    scan, job, buffers, ring = this.scan, this.job, this.buffers, this.buffers.ring
    slot = ring.slot(step)
    stage = ring.at(step) if ring.depth > 1 else ring.operand(step)  # one slot's addresses would be hoisted, and spill
    own = Columns(*(_at(buffer, _warpgroup()) for buffer in stage.columns))

    @functools.cache  # one wait, at the first need
    def scores() -> list[Ref]:
        if has_score_warpgroup(scan, stage):
            plgpu.barrier_wait(buffers.scored.at[slot])
        return this.score_tiles(step)

    def share_dots(share: jax.Array) -> None:
        idioms.store_plain(buffers.dots.at[slot, _warpgroup()], share)
        plgpu.commit_smem()
        plgpu.barrier_arrive(buffers.dots_found.at[slot])
        idioms.store_plain(job.of_chunk(this.results.dots, step).at[this.share], share)

    def dots() -> jax.Array:
        plgpu.barrier_wait(buffers.dots_found.at[slot])
        shares = (idioms.per_column(buffers.dots.at[slot, index]) for index in range(job.state_warpgroups))
        return functools.reduce(jnp.add, shares)

    def emit(*tiles: jax.Array) -> None:
        scores()  # the score warpgroup must be done with the stage too
        for index, tile in enumerate(tiles):
            buffer = (own.values, own.primal)[index]
            transposed(buffer)[...] = tile.astype(buffer.dtype)
        plgpu.commit_smem()

    sums = buffers.sums.at[_warpgroup()] if scan.sums is Sums.EXTRA else None
    factors = _at(buffers.factors, slot)
    return Step(scan, stage._replace(columns=own), this.share * WIDTH, scores, factors, sums, share_dots, dots, emit)


def _advance_dots(this: _Block, step: jax.Array, stage: Stage) -> None:
    """Stores a state warpgroup's share of dO.out, and adds it to its share of the key sum's gradient."""
    job, results = this.job, this.results
    dots = steps.dots(stage)
    if results.dots is not None:
        idioms.store_plain(job.of_chunk(results.dots, step).at[this.share], dots)
    if this.scan.sums is not Sums.SHARES:
        return
    pieces = this.own_sums()
    if results.stored is not None:
        for buffer, columns in pieces:
            idioms.store_plain(job.of_chunk(results.stored.sums, step).at[columns], idioms.load_vector(buffer))
    own_dots = this.buffers.dots.at[this.buffers.ring.slot(step), _warpgroup()]
    idioms.store_plain(own_dots, dots)
    steps.add_writers(stage, [buffer for buffer, _ in pieces], own_dots)


def _own_staging(this: _Block) -> Stored:
    assert this.buffers.stored is not None
    return idioms.select_buffers(this.buffers.stored, _warpgroup())


def _read(this: _Block, step: jax.Array, own: Step, state: jax.Array) -> jax.Array | None:
    if own.stage.readers is None:
        return None
    if (stored := this.results.stored) is None:
        return steps.read(own, state)
    rows = block(this.share)
    units = None if stored.units is None else this.job.of_chunk(stored.units, step).at[rows]
    destination = Stored(this.job.of_chunk(stored.states, step).at[rows], units)
    return steps.read(own, state, _own_staging(this).states, destination)


def _fetch_stored(this: _Block, step: jax.Array) -> None:
    """Each state warpgroup fetches its own columns of dS', as soon as it has used the last ones."""
    assert this.inputs.stored is not None
    columns = block(this.share)
    places = Stored(states=(slice(None), columns), units=slice(None), sums=columns)
    copies = zip(this.inputs.stored, places, _own_staging(this), strict=True)

    @pl.when(step < this.job.steps)
    def _() -> None:
        for array, place, buffer in copies:
            if array is not None:
                Copy(this.job.of_chunk(array, step).at[place], buffer).load(this.buffers.stored_loaded.at[_warpgroup()])


def _advance_gradients(this: _Block, step: jax.Array, own: Step, state: jax.Array) -> jax.Array:
    logs = this.own_logs()
    by_reader, by_writer = (this.buffers.log_sums.at[_warpgroup(), index] for index in range(2))
    plgpu.barrier_wait(this.buffers.stored_loaded.at[_warpgroup()])
    dk_write, by_state = gradients.from_later_chunks(own, state, _own_staging(this))
    plgpu.commit_smem()
    _fetch_stored(this, step + 1)
    gradients.store_by_writer(own, dk_write, logs, by_writer)
    dk = gradients.key_gradient(own, dk_write)
    dq_read = steps.read(own, state)
    gradients.store_by_reader(own, dq_read, by_state, logs, by_reader)
    state = steps.advance_state(own._replace(emit=lambda dq: own.emit(dq, dk)), state, dq_read, has_remainder=False)
    this.store_dg(step, gradients.dg_of_tokens(by_reader, by_writer))
    return state


def _advance(this: _Block, step: jax.Array, state: jax.Array) -> jax.Array:
    scan, ring = this.scan, this.buffers.ring
    own = _own_step(this, step)
    is_prepared = scan.maps_readers_and_writers or own.stage.packing is not None
    plgpu.barrier_wait((this.buffers.prepared if is_prepared else ring.loaded).at[ring.slot(step)])
    if scan.maps_readers_and_writers:
        _map_features(this, step + 1)
    if own.stage.columns.saved_out is not None:
        _advance_dots(this, step, own.stage)
    if this.inputs.stored is not None:
        state = _advance_gradients(this, step, own, state)
    elif scan.finds_dots and own.stage.readers is not None:
        state = centred.advance_state(own, state)
    else:
        state = steps.advance_state(own, state, _read(this, step, own, state), this.results.remainder is not None)
    ring.release(step)
    return state


def _state_warpgroup(this: _Block) -> None:
    state = pipeline.initial_state(this.job, this.inputs.state, this.strips * WIDTH)
    with this.holding_sums(Sums.EXTRA, Sums.SHARES):
        if this.scan.maps_readers_and_writers:
            _map_features(this, jnp.int32(0))
        if this.inputs.stored is not None:
            _fetch_stored(this, jnp.int32(0))
        state = lax.fori_loop(0, this.job.steps, functools.partial(_advance, this), state)
    pipeline.store_final_state(this.job, this.results.state, state)


def _has_busy_scores(scan: Scan, results: Results) -> bool:
    """Whether the score warpgroup holds a second tile beside P, and needs more than its usual registers."""
    return results.dg is not None or (scan.sums is Sums.DIVISOR and not scan.precise)


def _kernel(scan: Scan, shape: Shape, warpgroups: int, inputs: _Inputs, results: Results, buffers: Buffers) -> None:
    job = Job(shape, warpgroups, inputs.limits, chunks=inputs.arrays.scales.shape[2], reverse=scan.reverse)
    this = _Block(scan, job, inputs, results, tma.tiled(buffers))
    state = functools.partial(_state_warpgroup, this)
    score = functools.partial(_score_warpgroup, this) if has_score_warpgroup(scan, inputs.arrays) else None
    producer = functools.partial(_producer, this._replace(buffers=buffers))
    if score is not None and warpgroups == 2 and _has_busy_scores(scan, results):
        take_roles(Role(state, 200, warpgroups), Role(score, 88), Role(producer, 24))
    else:
        pipeline.run_roles(job, state, score, producer)


def scan(scan: Scan, operands: Operands, scales: jax.Array, documents: Documents, wanted: Results) -> Results:
    batch, spans, heads, value_dim = size_of(documents, wanted)
    shape = Shape(batch, spans, heads, padded_dim(value_dim))
    as_operand = functools.partial(tma.operand, backend=scan.backend)
    columns = Columns(operands.values, operands.primal, operands.saved_out, operands.saved_remainder)
    readers, writers, columns = jax.tree.map(as_operand, (operands.readers, operands.writers, columns))
    arrays = Stage(readers, writers, columns, scales, packing_of(documents))
    limits = None if documents.bounds is None else pipeline.limits_of(documents.bounds, heads)
    inputs = _Inputs(arrays, limits, operands.state, operands.sums, operands.stored)

    warpgroups = layout.count_state_warpgroups(scan, shape, padded_dim(arrays.wide.shape[3]), wanted)
    shares = shape.value_dim // WIDTH
    tiles = wanted.out, wanted.remainder, wanted.dk
    out, remainder, dk = jax.tree.map(functools.partial(jax.eval_shape, as_operand), tiles)
    results = in_shares(wanted, scales, of_dots=shares, of_dg=shares + shares // warpgroups)
    results = results._replace(out=out, remainder=remainder, dk=dk)
    buffers = layout.buffers_for(scan, arrays, operands.stored, results, warpgroups)
    kernel = functools.partial(_kernel, scan, shape, warpgroups)
    roles = warpgroups + has_score_warpgroup(scan, arrays) + 1
    results = launch(kernel, scan.name, inputs, results, buffers, shape.slices // warpgroups, roles, scan.backend)

    def cut(array: jax.Array) -> jax.Array:
        return resize(array, {1: wanted.out.shape[1], 3: value_dim})

    out, remainder, dk = jax.tree.map(cut, (results.out, results.remainder, results.dk))
    return results._replace(out=out, remainder=remainder, dk=dk)
