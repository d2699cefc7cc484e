"""Splits a sequence into parts that are scanned in parallel, on the SMs of one GPU or on several devices.

The delta rule is linear in its state, so each part changes the state as S -> M S + B, with M of [K, K]:

    1. `delta_maps` computes each M, by scanning the part from the identity with values of 0.
    2. `delta_offsets` computes each B, by scanning the part from a state of 0.
    3. `delta_chain` composes these maps in order, which gives each part's initial state.
    4. The main scan runs all parts at once.

The backward pass reuses M: a part changes the state's gradient as dS' -> M^T dS' + B, where B now comes from the
reverse scan. On one device, the first part in a scan's order starts from the true state and nothing follows the last,
so only the parts between them need an M.

Where the gates decay, steps 1 and 2 take a shortcut. A part's tail is its last few chunks, over which the gates decay
by 2^-17 (in float16, 2^-20). If it has a tail, M is taken as 0 and B is scanned over the tail alone. That leaves out
what remains of S_tail, the state that enters the tail. Each token multiplies the state by exp(g) (I - beta k k^T), so
for each column of the state

    |what is left out|  <=  |S_tail| * product over the tail of exp(g) max(1, |1 - beta |k|^2|)

The gates alone cannot show that this is small, because S_tail may be huge, or the tail may write nothing. But the main
scan passes through S_tail, so it checks that the bound is below half of the rounding error of the part's final
state. Where that fails or the state is not finite, the scan is repeated with no shortcut: on one device by a kernel
that rescans the failed heads unsplit and otherwise exits at once, and on several by steps 1 to 4 with no tails.

The scans are the kernel of `scan.py`, and step 3 is that of `chunked/mosaic/chain.py`.
"""

import functools
import math
import operator
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_attn.chunked.devices import Link
from pallas_attn.chunked.mosaic import pipeline
from pallas_attn.chunked.mosaic.chain import Maps, chain
from pallas_attn.chunked.mosaic.pipeline import Job, Shape, load_state, store_state
from pallas_attn.chunked.packing import CHUNK
from pallas_attn.core.backend import Backend
from pallas_attn.core.collectives import on_any_device
from pallas_attn.delta.mosaic.scan import Advance, Plan, Results, Scan, Stage, Step, launch_scan, states
from pallas_attn.delta.mosaic.solve import Scale
from pallas_attn.gpu.mosaic import idioms
from pallas_attn.gpu.mosaic.idioms import WIDTH, block, load_vector, per_column, store_plain
from pallas_attn.gpu.refs import Index, Ref

# Costs, in steps of the scan: chaining one more part, and launching one more scan.
_CHAIN_STEPS = 2
_LAUNCH_STEPS = 6
_LOADS_TOGETHER = 16  # gates to load at once; one at a time would take a third of a short scan
# How much larger than a part's final state S_tail can be before the check fails. More would make the tails longer.
_HEADROOM = 256
# In float16, M's scan starts from this multiple of the identity, which keeps its small entries from underflowing.
_FLOAT16_IDENTITY = 256.0

_Scanned = tuple[Results, jax.Array | None]  # a scan's results, and its final state if that is wanted
_matmul = functools.partial(jnp.matmul, precision="highest")


def count_parts(shape: Shape, chunks: int, cores: int) -> int:
    """The fastest count, if the scans for B and M take half of the time that they would with no decay."""

    def cost(parts: int) -> float:
        more_scans = min(parts - 1, 2)
        return (1 + more_scans / 2) * chunks / parts + _LAUNCH_STEPS * more_scans + _CHAIN_STEPS * max(parts - 2, 0)

    room = cores // shape.slices
    return min(range(1, max(room, 1) + 1), key=cost)


# The tail, and the check of what it leaves out


def _tolerance(dtype: DTypeLike) -> float:
    """Half of the relative error of rounding the state to `dtype`, as every step of a scan does."""
    return float(jnp.finfo(dtype).eps) / 4


class _Tail(NamedTuple):
    """The fewest last steps of a job whose gates decay enough, or all its steps if the whole job's do not."""

    steps: jax.Array
    log_decay: jax.Array  # the sum of its gates
    exists: jax.Array  # whether they decay enough


def _find_tail(job: Job, log_decay_chunk: Ref, threshold: float) -> _Tail:
    def goes_on(carry: tuple[jax.Array, jax.Array]) -> jax.Array:
        steps, log_decay = carry
        return (steps < job.steps) & ~(log_decay < threshold)  # a NaN never ends the search

    def look_back(carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        steps, log_decay = carry
        chunks = (job.chunk(jnp.maximum(job.steps - 1 - steps - offset, 0)) for offset in range(_LOADS_TOGETHER))
        for log in [log_decay_chunk[job.row, job.head, chunk] for chunk in chunks]:
            is_taken = goes_on((steps, log_decay))
            steps, log_decay = jnp.where(is_taken, steps + 1, steps), jnp.where(is_taken, log_decay + log, log_decay)
        return steps, log_decay

    steps, log_decay = lax.while_loop(goes_on, look_back, (jnp.int32(0), jnp.float32(0)))
    return _Tail(steps, log_decay, log_decay < threshold)


def _column_norms(state: jax.Array) -> jax.Array:
    """The 2-norm of each value column, or NaN if it is not finite. Scaling first keeps the squares in range."""
    size = jnp.abs(state).sum(1) + float(jnp.finfo(jnp.float32).tiny)
    squares = jnp.square(state * idioms.spread(1 / size, state.shape[1])).sum(1) + 1e-30
    return size * squares * lax.rsqrt(squares)


def _log_growth(stage: Stage) -> jax.Array:
    """For each token, an upper bound on log |I - beta k k^T|. It is 0 where beta |k|^2 lies in [0, 2]."""
    if stage.scales.shape[0] > Scale.KEY_NORM:  # with l2norm, |k| is at most 1
        step_size = load_vector(stage.scales.at[Scale.BETA])
    else:
        strips = (idioms.load_tile(stage.k.at[:, block(strip)]) for strip in range(stage.key_dim // WIDTH))
        squares = functools.reduce(operator.add, (jnp.square(strip).sum(1) for strip in strips))
        step_size = load_vector(stage.scales.at[Scale.BETA]) * squares
    # log max(1, x) <= max(0, x - 1)
    return jnp.maximum(jnp.abs(1 - step_size) - 1, 0.0)


class _Check:
    """A part's test of the bound, during its main scan. `start` is the tail's first step, or the count of steps."""

    VECTORS = 4  # of scratch memory

    def __init__(self, job: Job, start: jax.Array, log_decay: jax.Array, scratch: Ref) -> None:
        self._has_tail = start < job.steps
        self._start = start
        self._log_decay = log_decay
        self._scratch = scratch
        self._log_factor = scratch.at[0, 0]  # its entries sum to the log of the bound's product

    def watch_stage(self, step: jax.Array, stage: Stage) -> None:
        """The score warpgroup sums the growth, because it has time to spare."""

        @pl.when(step >= self._start)
        def _() -> None:
            earlier = jnp.where(step == self._start, self._log_decay / CHUNK, load_vector(self._log_factor))
            plgpu.commit_smem()  # Four threads share each entry, and all must read it before one of them writes.
            store_plain(self._log_factor, earlier + _log_growth(stage))

    def run(self, advance: Advance, state: jax.Array, dtype: DTypeLike) -> tuple[jax.Array, jax.Array]:
        """Returns the final state, and whether the test fails for any of the calling state warpgroup's columns."""
        tail_norms, failures, count = (self._scratch.at[lax.axis_index("warpgroup"), index] for index in (1, 2, 3))

        def watch(step: jax.Array, state: jax.Array) -> None:
            pl.when(step == self._start)(lambda: store_plain(tail_norms, _column_norms(state)))

        state = advance(state, watch)
        plgpu.commit_smem()  # Without a tail, the norms were stored after the last step's barrier.
        log_bound = jnp.log(load_vector(tail_norms)) + per_column(self._log_factor).sum(1)
        holds = jnp.where(self._has_tail, jnp.exp(log_bound), 0.0) <= _tolerance(dtype) * _column_norms(state)
        # The warps combine their columns' results through shared memory.
        store_plain(failures, jnp.where(holds, 0.0, 1.0))
        plgpu.commit_smem()
        store_plain(count, per_column(failures).sum(1))
        plgpu.commit_smem()
        return state, count[0] > 0


# The scans of a split call


def _without_decay(scan: Scan) -> Scan:
    """A scan that divides each chunk's decay out of the state again. The caller multiplies by their product."""

    def step(state: jax.Array, step: Step) -> jax.Array:
        decay_chunk = step.stage.scales[Scale.DECAY_CHUNK, 0]
        return scan.step(state, step) * jnp.where(decay_chunk == 0, 0.0, 1 / decay_chunk)

    return scan._replace(step=step)


def _own_columns(job: Job, array: Ref, span: Index) -> Ref:
    """The calling state warpgroup's columns of a state in [batch, spans, heads, K, V]."""
    return array.at[job.row, span, job.head, :, job.columns(lax.axis_index("warpgroup"))]


class _Starts(NamedTuple):
    """What the main scan needs for each part."""

    states: Ref  # [batch, parts, heads, K, V]
    tail_start: Ref  # [batch, parts, heads]: the tail's first step, or the count of steps if nothing was left out
    tail_log_decay: Ref  # the same shape


class RowMaps(NamedTuple):
    """The Ms that the forward pass finds, and both passes use."""

    of_parts: Maps | None = None
    of_device: jax.Array | None = None  # [batch, 1, heads, K, K]


class Parts(NamedTuple):
    """A call whose rows are split into `shape.spans` parts on each device."""

    shape: Shape
    log_decay_chunk: jax.Array  # `Solved.log_decay_chunk`
    link: Link | None  # to the other devices, if there are any
    backend: Backend
    uses_tails: bool = True

    def maps(self, arrays: Stage) -> RowMaps:
        """Step 1."""
        if self.link is None:
            return RowMaps(self._maps_of_parts(arrays) if self.shape.spans > 2 else None)
        maps = self._maps_of_parts(arrays)
        whole = self.shape._replace(spans=1, value_dim=arrays.key_dim)
        identity = jnp.broadcast_to(jnp.eye(arrays.key_dim, dtype=jnp.float32), whole.state(arrays.key_dim).shape)
        return RowMaps(maps, chain("delta_chain", maps, None, identity, whole, self.backend, reverse=False))

    def scan(
        self, scan: Scan, arrays: Stage, maps: RowMaps, wanted: Results, initial: jax.Array | None, *, final: bool
    ) -> _Scanned:
        """Steps 2 to 4 and the check. It returns what `scan_from` would for rows that are not split."""
        offsets = self._offsets(scan, arrays, initial if self.link is None else None)
        starts = offsets._replace(states=self._chained(maps, offsets.states, initial, reverse=scan.reverse))
        results, (state, failed) = self._main_scan(scan, arrays, wanted, starts, final=final)
        if not self.uses_tails:
            return results, state
        if self.link is None:
            return self._rescan_failed_heads(scan, arrays, initial, failed, results, state)

        def without_tails(carry: tuple[jax.Array, _Scanned]) -> tuple[jax.Array, _Scanned]:
            exact = self._replace(uses_tails=False)
            return jnp.zeros_like(carry[0]), exact.scan(scan, arrays, exact.maps(arrays), wanted, initial, final=final)

        # `without_tails` holds collectives, which every device of the mesh must join.
        axes = dict.fromkeys([*jax.sharding.get_abstract_mesh().manual_axes, *jax.tree.leaves(self.link.axis)])
        has_failed = on_any_device(failed, tuple(axes))
        # This loop runs once or not at all. With `lax.cond`, XLA would copy the results in the branch that keeps them.
        _, scanned = lax.while_loop(lambda carry: carry[0], without_tails, (has_failed, (results, state)))
        return scanned

    def _tail(self, job: Job, log_decay_chunk: Ref, dtype: DTypeLike) -> _Tail:
        threshold = math.log(_tolerance(dtype) / _HEADROOM) if self.uses_tails else -math.inf
        return _find_tail(job, log_decay_chunk, threshold)

    def _first_and_last(self, scan: Scan) -> tuple[int, int]:
        """The parts that a scan meets first and last."""
        return (self.shape.spans - 1, 0) if scan.reverse else (0, self.shape.spans - 1)

    def _maps_of_parts(self, arrays: Stage) -> Maps:
        """On one device, those of the first and the last part are left as 0."""
        key_dim, dtype = arrays.key_dim, arrays.k.dtype
        shape = self.shape._replace(value_dim=key_dim)
        # A scan rounds its state to `dtype`. The gates alone could take M out of float16's range while S stays in it.
        is_scaled = dtype == jnp.float16
        diagonal = _FLOAT16_IDENTITY if is_scaled else 1.0

        def plan(job: Job, log_decay_chunk: Ref, maps: Maps, _: None) -> Plan:
            tail = self._tail(job, log_decay_chunk, dtype)
            is_wanted = (self.link is not None) | ((job.span > 0) & (job.span < shape.spans - 1))
            is_nonzero = is_wanted & ~tail.exists
            job.keep_last(jnp.where(is_nonzero, job.steps, 0))

            def role(advance: Advance) -> None:
                warpgroup = lax.axis_index("warpgroup")
                row, column = idioms.indices(key_dim)
                matrix = advance(jnp.where(row + job.columns(warpgroup).start == column, diagonal, 0.0))
                if is_scaled:
                    matrix *= jnp.exp(tail.log_decay) / diagonal
                pl.when(is_nonzero)(lambda: pipeline.store_final_state(job, maps.matrices, matrix))

                @pl.when((job.part == 0) & (warpgroup == 0))
                def _() -> None:
                    maps.is_nonzero[job.row, job.span, job.head] = is_nonzero.astype(jnp.int32)

            return Plan(role)

        flags = jax.ShapeDtypeStruct((shape.batch, shape.spans, shape.heads), jnp.int32)
        arrays = arrays._replace(q=None, values=None)
        wanted = Maps(shape.state(key_dim), flags)
        scan = _without_decay(states("delta_maps")) if is_scaled else states("delta_maps")
        _, maps = launch_scan(scan, shape, arrays, None, Results(), plan, self.log_decay_chunk, wanted, self.backend)
        return maps

    def _offsets(self, scan: Scan, arrays: Stage, initial: jax.Array | None) -> _Starts:
        """Step 2. Each part's B is stored at the index of the part that the scan meets next, as its initial state.

        The first part's scan starts from `initial`. The last part's index wraps round to the first. It holds that
        part's B for the next device, or on one device `initial` itself.
        """
        spans = self.shape.spans
        first, last = self._first_and_last(scan)
        onwards = spans - 1 if scan.reverse else 1
        if scan.reverse:
            scan = scan._replace(name="delta_offset_gradients")
        else:
            scan, arrays = states("delta_offsets"), arrays._replace(q=None)

        def plan(job: Job, inputs: tuple[Ref, Ref], offsets: _Starts, _: None) -> Plan:
            log_decay_chunk, initial = inputs
            tail = self._tail(job, log_decay_chunk, arrays.k.dtype)
            only_copies = (job.span == last) & (self.link is None)
            tail_start = jnp.where(tail.exists & ~only_copies, job.steps - tail.steps, job.steps)
            job.keep_last(jnp.where(only_copies, 0, tail.steps))

            def load() -> jax.Array:
                zeros = functools.partial(idioms.zeros, arrays.key_dim)
                if initial is None:
                    return zeros()
                takes_initial = only_copies | ((job.span == first) & ~tail.exists)
                return lax.cond(takes_initial, lambda: load_state(_own_columns(job, initial, 0)), zeros)

            def role(advance: Advance) -> None:
                state = advance(load())
                store_state(_own_columns(job, offsets.states, lax.rem(job.span + onwards, spans)), state)

                @pl.when(job.value_block(lax.axis_index("warpgroup")) == 0)
                def _() -> None:
                    offsets.tail_start[job.row, job.span, job.head] = tail_start
                    offsets.tail_log_decay[job.row, job.span, job.head] = tail.log_decay

            return Plan(role)

        per_part = functools.partial(jax.ShapeDtypeStruct, (self.shape.batch, spans, self.shape.heads))
        wanted = _Starts(self.shape.state(arrays.key_dim), per_part(jnp.int32), per_part(jnp.float32))
        inputs = self.log_decay_chunk, initial
        _, offsets = launch_scan(scan, self.shape, arrays, None, Results(), plan, inputs, wanted, self.backend)
        return offsets

    def _chained(self, maps: RowMaps, offsets: jax.Array, initial: jax.Array | None, *, reverse: bool) -> jax.Array:
        """Step 3: each part's initial state. Across devices, the state from the earlier ones is added to `initial`."""
        if maps.of_parts is None:  # with two parts, the first one's B is the second one's initial state
            return offsets
        chained = functools.partial(chain, "delta_chain", maps.of_parts, offsets, backend=self.backend, reverse=reverse)
        if self.link is None:
            return chained(initial, self.shape)

        assert maps.of_device is not None
        is_one_part = self.shape.spans == 1
        final = offsets if is_one_part and initial is None else chained(initial, self.shape._replace(spans=1))
        carried = functools.partial(self.link.carried, _matmul, maps.of_device)
        if reverse:
            _, transposed = jax.vjp(carried, final)
            (from_others,) = transposed(final)
        else:
            from_others = carried(final)
        initial = from_others if initial is None else initial + from_others
        return initial if is_one_part else chained(initial, self.shape)

    def _main_scan(
        self, scan: Scan, arrays: Stage, wanted: Results, starts: _Starts, *, final: bool
    ) -> tuple[Results, tuple[jax.Array | None, jax.Array]]:
        """Step 4. Also returns the row's final state, and where the check failed: [batch, parts, heads, V / 64]."""
        shape, dtype = self.shape, arrays.k.dtype
        _, last = self._first_and_last(scan)

        def plan(job: Job, starts: _Starts, outputs: tuple[Ref, Ref], scratch: Ref) -> Plan:
            final, failed = outputs
            part = job.row, job.span, job.head
            check = _Check(job, starts.tail_start[part], starts.tail_log_decay[part], scratch)

            def role(advance: Advance) -> None:
                warpgroup = lax.axis_index("warpgroup")
                state, fails = check.run(advance, pipeline.initial_state(job, starts.states, arrays.key_dim), dtype)
                failed[job.row, job.span, job.head, job.value_block(warpgroup)] = fails.astype(jnp.int32)
                if final is not None:
                    pl.when(job.span == last)(lambda: store_state(_own_columns(job, final, 0), state))

            return Plan(role, check.watch_stage)

        flags = jax.ShapeDtypeStruct((shape.batch, shape.spans, shape.heads, shape.value_dim // WIDTH), jnp.int32)
        outputs: Ref = shape._replace(spans=1).state(arrays.key_dim) if final else None, flags
        scan = scan._replace(scratch_vectors=_Check.VECTORS)
        return launch_scan(scan, shape, arrays, None, wanted, plan, starts, outputs, self.backend)

    def _rescan_failed_heads(
        self,
        scan: Scan,
        arrays: Stage,
        initial: jax.Array | None,
        failed: jax.Array,
        results: Results,
        final: jax.Array | None,
    ) -> _Scanned:
        """Overwrites the results of the heads that failed the check with those of a scan that is not split."""

        def plan(job: Job, inputs: tuple[Ref, Ref], final: Ref, _: None) -> Plan:
            initial, failed = inputs
            blocks = [job.value_block(warpgroup) for warpgroup in range(job.state_warpgroups)]
            flags = (failed[job.row, part, job.head, index] for part in range(self.shape.spans) for index in blocks)
            has_failed = sum(flags) > 0
            job.keep_last(jnp.where(has_failed, job.steps, 0))

            def role(advance: Advance) -> None:
                @pl.when(has_failed)
                def _() -> None:
                    state = advance(pipeline.initial_state(job, initial, arrays.key_dim))
                    pipeline.store_final_state(job, final, state)

            return Plan(role)

        scan, whole = scan._replace(name=f"{scan.name}_rescan"), self.shape._replace(spans=1)
        inputs = initial, failed
        return launch_scan(scan, whole, arrays, None, results, plan, inputs, final, self.backend)
