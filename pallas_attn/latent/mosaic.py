"""Latent attention on Hopper: one kernel attends, and a second merges its splits (see `work.py`).

A block keeps up to 64 folded rows of Q in shared memory, and takes its tiles j of 64 latents L in turn:

    S_j = Q L_j^T        P_j = exp(S_j - row_max)        O = O * rescale + P_j L_j[:, :V]        out = O / row_sum

With up to 64 rows in a sequence, the bound on its speed is the time to read L once. From 128 rows on, the products
take as long. At V = 512, O fills half of the SM's registers, so two warpgroups hold 256 columns each. As in
FlashAttention-3 (Shah et al., arXiv:2407.08608), P reaches them through shared memory. Q, P and two tiles of L fill
that, so the columns of L form *parts*, each with a ring of its own, whose slot is refilled as soon as it is free.

    warpgroup         registers   work
    accumulators, 2   184         O for one part of the value columns each; there is only one for V up to 256
    scorer            104         S and the softmax
    producer          40          copies L by TMA: the accumulators' parts, and a part with the other columns

    barrier                 who arrives                                         who waits
    q_loaded                the scorer's copy of Q                              the scorer
    parts[i].loaded         the producer's copies                               the scorer, and accumulator i
    parts[i].released       accumulator i after P L, or the scorer after S      the producer
    weights.loaded          the scorer, once it has stored P                    the accumulators
    weights.released        each accumulator, after P L                         the scorer

Step j:

    1. The scorer waits for each part of L_j and starts its share of S_j. The accumulators are still at step j - 1.
    2. It masks S_j, and computes P_j, the rescale factors and the rows' new state.
    3. It waits until P_{j-1} is released, stores P_j and the factors, and goes on to step j + 1.
    4. Each accumulator zeroes its part's keys outside the sequence, if there are any, and rescales its O.
    5. It adds P_j L_j, and releases P_j and its part.

After a split's last step, an accumulator stores O by TMA from the slot that it has just read, and releases it then.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_attn.core.arrays import ceil_div, reciprocal, round_up
from pallas_attn.gpu.mosaic import idioms, tma
from pallas_attn.gpu.mosaic.idioms import PER_ROW, TILE, WIDTH, block
from pallas_attn.gpu.mosaic.launch import Role, fits, launch, take_roles
from pallas_attn.gpu.mosaic.ring import Ring, ring_of
from pallas_attn.gpu.refs import Ref
from pallas_attn.latent.algebra import Inputs, Layout, Options
from pallas_attn.latent.work import Partials, Split, Tiling, Work, run_kernels, typical_rows
from pallas_attn.softmax.algebra import EMPTY, Logits, SoftmaxState, spread
from pallas_attn.softmax.mosaic import panels
from pallas_attn.softmax.mosaic.panels import Panels

_WIDEST_PART = 256  # an accumulator's columns
_ROW_STEP = 8  # TMA copies into wgmma's layout only from a multiple of this many rows
_THREADS = 128  # of a warpgroup

# Buffers


class _Weights(NamedTuple):
    """What the scorer hands to the accumulators in each step."""

    weights: Ref  # P
    rescale: Ref
    row_sum: Ref


class _Buffers(NamedTuple):
    """One block's shared memory and barriers. The accumulators' parts come first."""

    q: list[Panels]  # in the same parts as L
    q_loaded: Ref
    parts: list[Ring[Panels]]
    weights: Ring[_Weights]


@dataclasses.dataclass(frozen=True)
class _Columns:
    """How the columns of Q and L are cut into parts. Each is a whole number of strips of 64."""

    widths: tuple[int, ...]
    accumulators: int

    @staticmethod
    def of(dim: int, value_dim: int) -> "_Columns":
        strips = ceil_div(value_dim, WIDTH)
        accumulators = ceil_div(value_dim, _WIDEST_PART)
        widths = [(strips + index) // accumulators * WIDTH for index in range(accumulators)]
        others = range(strips * WIDTH, round_up(dim, WIDTH), _WIDEST_PART)
        widths += [min(_WIDEST_PART, round_up(dim, WIDTH) - start) for start in others]
        return _Columns(tuple(widths), accumulators)

    def start(self, part: int) -> int:
        return sum(self.widths[:part])

    @property
    def in_order_of_release(self) -> list[int]:
        """The parts that only the scorer reads are free first, so they are also the first to be refilled."""
        return [*range(self.accumulators, len(self.widths)), *range(self.accumulators)]


def _buffer_choices(work: Work, columns: _Columns) -> Iterator[_Buffers]:
    """From the deepest rings to the shallowest."""
    q = [panels.allocate(work.q, 1, WIDTH, width=width) for width in columns.widths]
    weights = _Weights(idioms.tiles((1, WIDTH, WIDTH), work.q.dtype), idioms.vectors(1), idioms.vectors(1))
    runs = WIDTH // work.run_length
    for depth in 4, 3, 2:
        slots = [panels.allocate(work.latents, depth, WIDTH, width=width) for width in columns.widths]
        yield _Buffers(
            q=q,
            q_loaded=plgpu.Barrier(num_arrivals=sum(map(len, q))),
            parts=[ring_of(part, copies=len(part) * runs, consumers=1) for part in slots],
            weights=ring_of(weights, copies=1, consumers=columns.accumulators),
        )


def _for_each_split(work: Work, body: Callable[[Split, jax.Array], None]) -> jax.Array:
    """Calls `body(split, first_step)`, and returns the block's number of steps. The rings run on across splits."""

    def run(split: Split, first_step: jax.Array) -> jax.Array:
        body(split, first_step)
        return first_step + split.steps

    return work.over_splits(lax.axis_index("block"), run, jnp.int32(0))


# The producer


def _produce(work: Work, columns: _Columns, buffers: _Buffers) -> None:
    def stream(split: Split, first_step: jax.Array) -> None:
        @pl.loop(0, split.steps)
        def _(index: jax.Array) -> None:
            step = first_step + index
            first_key = (split.first_key_tile + index) * WIDTH
            starts = [work.locate(split.tile, first_key + start) for start in range(0, WIDTH, work.run_length)]
            for part in columns.in_order_of_release:
                ring = buffers.parts[part]
                ring.wait_for_release(step - ring.depth)
                runs = [tma.Tile(work.latents, row, key, 0, columns.start(part)) for row, key in starts]
                panels.load_runs(runs, ring.at(step), ring.barrier(step))

    steps = _for_each_split(work, stream)
    for ring in buffers.parts:
        ring.drain(steps, ring.depth)


# The scorer


def _products(columns: _Columns, buffers: _Buffers, step: jax.Array) -> jax.Array:
    def multiply(total: Ref) -> jax.Array:
        for part in columns.in_order_of_release:
            ring = buffers.parts[part]
            ring.wait(step)
            # S += Q[:, part] L[:, part]^T
            q = idioms.select_buffers(tma.tiled(buffers.q[part]), 0)
            panels.add_transposed_product(total, q, tma.tiled(ring.operand(step)))
        return idioms.finished(total)

    products = idioms.with_accumulators(multiply, WIDTH)
    for ring in buffers.parts[columns.accumulators :]:
        ring.release(step)
    return products


def _masked(work: Work, split: Split, scores: jax.Array, first_key: jax.Array) -> jax.Array:
    """Sets the hidden scores to -inf. Most tiles have none, and skip the work."""
    start = split.tile.key_start - first_key

    def masked(scores: jax.Array) -> jax.Array:
        rows = split.first_row + plgpu.broadcasted_iota(jnp.int32, (WIDTH,), 0, layout=PER_ROW)
        stop = idioms.spread(work.stop_of(split.tile, rows) - first_key)
        keys = idioms.fresh_columns(WIDTH)
        return jnp.where((keys >= start) & (keys < stop), scores, -jnp.inf)

    is_full = (start <= 0) & (first_key + WIDTH <= work.stop_of(split.tile, split.first_row))
    return lax.cond(is_full, lambda scores: scores, masked, scores)


def _score(work: Work, columns: _Columns, logits: Logits, states: SoftmaxState, buffers: _Buffers) -> None:
    def score_split(split: Split, first_step: jax.Array) -> None:
        # The previous split's last step ended with `commit_smem`, so no warp still reads Q.
        for part, q in enumerate(buffers.q):
            tile = tma.Tile(work.q, 0 * split.first_row, split.first_row, 0, columns.start(part))
            panels.load(tile, [panel.at[0] for panel in q], buffers.q_loaded)
        plgpu.barrier_wait(buffers.q_loaded)

        def advance(index: jax.Array, state: SoftmaxState) -> SoftmaxState:
            step = first_step + index
            scores, _ = logits.scores(_products(columns, buffers, step))
            scores = _masked(work, split, scores, (split.first_key_tile + index) * WIDTH)
            weights, rescale, state = logits.online_softmax(scores, state)
            buffers.weights.wait_for_release(step - 1)
            handed = buffers.weights.at(step)
            handed.weights[...] = weights.astype(work.q.dtype)
            idioms.store_plain(handed.rescale, rescale)
            idioms.store_plain(handed.row_sum, state.row_sum)
            plgpu.commit_smem()
            plgpu.barrier_arrive(buffers.weights.barrier(step))
            return state

        empty = SoftmaxState(*(plgpu.layout_cast(jnp.full(WIDTH, value, jnp.float32), PER_ROW) for value in EMPTY))
        for ref, vector in zip(states, lax.fori_loop(0, split.steps, advance, empty), strict=True):
            idioms.store_plain(ref.at[lax.div(split.first_result, work.tiling.rows)], vector)

    buffers.weights.drain(_for_each_split(work, score_split), 1)


# An accumulator


def _clear_other_keys(split: Split, slot: Panels, first_key: jax.Array) -> None:
    """Zeroes a tile's keys outside the sequence. They may hold NaN, which P L would spread even at a weight of 0."""
    start, stop = split.tile.key_start - first_key, split.tile.key_stop - first_key

    @pl.when((start > 0) | (stop < WIDTH))
    def _() -> None:
        keys, _ = idioms.indices()
        for strip in panels.strips(tma.tiled(slot)):
            values = plgpu.load(strip, layout=TILE)
            strip[...] = jnp.where((keys >= start) & (keys < stop), values, jnp.zeros_like(values))
        plgpu.commit_smem()


def _add_product(total: Ref, weights: Ref, slot: Panels) -> None:
    """In a block of four warpgroups ptxas allows one instruction 128 registers, so no wgmma can span 256 columns."""
    width = math.gcd(slot[0].shape[1], 128)
    pieces = [panel.at[:, block(index, width)] for panel in slot for index in range(panel.shape[1] // width)]
    for index, piece in enumerate(pieces):
        plgpu.wgmma(total.at[:, block(index, width)], weights, piece)


def _accumulate(work: Work, columns: _Columns, part: int, outs: Ref, buffers: _Buffers) -> None:
    ring = buffers.parts[part]

    def accumulate_split(split: Split, first_step: jax.Array) -> None:
        def advance(index: jax.Array, carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            out, _ = carry
            step = first_step + index
            ring.wait(step)
            buffers.weights.wait(step)
            _clear_other_keys(split, ring.at(step), (split.first_key_tile + index) * WIDTH)
            handed = buffers.weights.operand(step)
            rescale, row_sum = idioms.load_vector(handed.rescale), idioms.load_vector(handed.row_sum)

            def multiply(total: Ref) -> None:
                # O = O * rescale + P L[:, part]
                _add_product(total, handed.weights, tma.tiled(ring.operand(step)))

            (out,) = idioms.updating(multiply, out * spread(rescale, out))
            plgpu.commit_smem()
            buffers.weights.release(step)
            pl.when(index + 1 < split.steps)(lambda: ring.release(step))
            return out, row_sum

        no_sums = plgpu.layout_cast(jnp.zeros(WIDTH, jnp.float32), PER_ROW)
        out, row_sum = lax.fori_loop(0, split.steps, advance, (idioms.zeros(columns.widths[part]), no_sums))

        last_step = first_step + split.steps - 1
        staging = ring.at(last_step)
        panels.write(tma.tiled(staging), idioms.narrow(out * spread(reciprocal(row_sum), out), outs.dtype))
        plgpu.commit_smem()
        result = tma.Tile(outs, 0 * split.first_result, split.first_result, 0, columns.start(part))
        panels.store(result, [panel.at[block(0, work.tiling.rows)] for panel in staging])
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        ring.release(last_step)

    _for_each_split(work, accumulate_split)


def _kernel(columns: _Columns, logits: Logits, work: Work, partials: Partials, buffers: _Buffers) -> None:
    accumulators = (
        Role(functools.partial(_accumulate, work, columns, part, partials.outs, buffers), registers=184)
        for part in range(columns.accumulators)
    )
    take_roles(
        *accumulators,
        Role(functools.partial(_score, work, columns, logits, partials.states, buffers), registers=104),
        Role(functools.partial(_produce, work, columns, buffers), registers=40),
    )


# The merge


def _merge_kernel(
    logits: Logits, inputs: tuple[Work, Partials], results: tuple[Ref, SoftmaxState], no_buffers: None
) -> None:
    """A block is one warpgroup, with no shared memory and no barrier, and merges one folded row."""
    work, partials = inputs
    out_ref, state_refs = results
    row = lax.axis_index("block")
    width = out_ref.shape[1]
    layout = plgpu.Layout.WG_STRIDED((width,), vec_size=2 if width % (2 * _THREADS) == 0 else 1)

    def load(place: jax.Array) -> jax.Array:
        return plgpu.load(partials.outs.at[0, place, 0], layout=layout, optimized=False)

    zeros = plgpu.layout_cast(jnp.zeros(width, jnp.float32), layout)
    out, state = work.merged(row, logits, partials.states, load, zeros)
    idioms.store_plain(out_ref.at[row], out.astype(out_ref.dtype))
    for ref, value in zip(state_refs, state, strict=True):
        ref[row] = value


# The launches


def _launches(inputs: Inputs, layout: Layout, options: Options) -> tuple[jax.Array, SoftmaxState]:
    backend = options.backend
    tiling = Tiling.of(
        typical_rows(inputs, layout, _ROW_STEP),
        most_rows=WIDTH,
        fitted=lambda rows: round_up(rows, _ROW_STEP),
        keys=WIDTH,
        blocks=backend.device.cores,
        alignment=_ROW_STEP,
    )
    work = Work.of(inputs, layout, options, tiling)
    rows = work.q.shape[1]
    work = dataclasses.replace(work, q=tma.operand(work.q, backend), latents=tma.operand(work.latents, backend))
    columns = _Columns.of(inputs.q.shape[3], options.value_dim)
    width = round_up(options.value_dim, _THREADS)
    partials = launch(
        functools.partial(_kernel, columns, options.logits),
        name="latent_attend",
        inputs=work,
        outputs=work.partials(value_columns=width, state_rows=WIDTH),
        buffers=next(filter(fits, _buffer_choices(work, columns))),
        blocks=work.blocks,
        warpgroups=columns.accumulators + 2,
        backend=backend,
    )
    vector = jax.ShapeDtypeStruct((rows,), jnp.float32)
    results: Ref = jax.ShapeDtypeStruct((rows, width), inputs.q.dtype), SoftmaxState(vector, vector)
    merge = functools.partial(_merge_kernel, options.logits)
    return launch(merge, "latent_merge", (work, partials), results, None, rows, 1, backend)


def run(inputs: Inputs, layout: Layout, options: Options) -> tuple[jax.Array, jax.Array]:
    return run_kernels(_launches, inputs, layout, options)
