"""Splits a long sequence with few heads into parts that are scanned in parallel, for KDA and GLA.

Both are linear in the state, so each part changes it as S -> M S + B, with M of [K, K]:

    1. `channels_maps` scans every part from the state [0, I], with the values [V, 0]. It ends in [B, M].
    2. `channels_chain` composes these maps in order, which gives each part's initial state.
    3. The main scan runs all parts at once.

The backward pass reuses M: a part changes the state's gradient as dS' -> M^T dS' + B, where B now comes from the
reverse scan. Unlike the split of `delta/mosaic/split.py`, this one takes no shortcut where the gates decay. That would
need every channel of a head to forget within a part, and a gate for each channel is there so that some need not.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

from pallas_attn.chunked.mosaic.chain import Maps, chain
from pallas_attn.chunked.mosaic.pipeline import Ends, Job, Shape, store_state
from pallas_attn.core.backend import Backend
from pallas_attn.gpu.mosaic import idioms
from pallas_attn.gpu.mosaic.idioms import WIDTH, block
from pallas_attn.gpu.refs import Ref
from pallas_attn.kda.mosaic.scan import STATES, Advance, Scan, ScanResults, Stage, launch_scan, scan_from

# Costs, in steps of the main scan: a step of the scan for the maps, chaining one more part, and the two launches.
_MAPS_STEP = 0.6
_CHAIN_STEPS = 3
_LAUNCH_STEPS = 12


def count_parts(shape: Shape, chunks: int, cores: int) -> int:
    """The fastest count. Blocks on half of the SMs already take all the memory's bandwidth."""

    def cost(parts: int) -> float:
        steps = chunks * max(1 / parts, 2 * shape.slices / cores)
        return steps if parts == 1 else (1 + _MAPS_STEP) * steps + _CHAIN_STEPS * parts + _LAUNCH_STEPS

    return min(range(1, max(cores // shape.slices, 1) + 1), key=cost)


class Parts(NamedTuple):
    """A call whose rows are split into `shape.spans` parts."""

    shape: Shape
    backend: Backend

    def _store_offset(self, job: Job, offsets: Ref, state: jax.Array) -> None:
        """B goes to the index of the part that the scan meets next, as `chain` takes it."""
        parts = self.shape.spans
        following = lax.rem(job.span + (parts - 1 if job.reverse else 1), parts)
        store_state(offsets.at[job.row, following, job.head, :, job.columns(lax.axis_index("warpgroup"))], state)

    def maps(self, arrays: Stage) -> tuple[jax.Array, jax.Array]:
        """Step 1: every part's M and B. TMA reads zeros past the last column of V, which are the values for M."""
        shape, key_dim = self.shape, arrays.key_dim
        value_blocks = shape.value_dim // WIDTH

        def role(job: Job, advance: Advance, _: None, outputs: tuple[ScanResults, tuple[Ref, Ref]]) -> None:
            matrices, offsets = outputs[1]
            of_matrix = job.value_block(lax.axis_index("warpgroup")) - value_blocks
            row, column = idioms.indices(key_dim)
            state = advance(jnp.where(row + of_matrix * WIDTH == column, 1.0, 0.0))
            pl.when(of_matrix < 0)(lambda: self._store_offset(job, offsets, state))
            pl.when(of_matrix >= 0)(lambda: store_state(job.of_span(matrices).at[:, block(of_matrix)], state))

        arrays = arrays._replace(solved=arrays.solved._replace(q_read=None, scores=None))
        wide = shape._replace(value_dim=shape.value_dim + key_dim)
        wanted: Ref = shape._replace(value_dim=key_dim).state(key_dim), shape.state(key_dim)
        _, maps = launch_scan(STATES, wide, arrays, None, ScanResults(), role, None, wanted, self.backend)
        return maps

    def gradient_offsets(self, scan: Scan, arrays: Stage) -> jax.Array:
        """Step 1 of the backward pass: every part's B."""

        def role(job: Job, advance: Advance, _: None, outputs: tuple[ScanResults, Ref]) -> None:
            self._store_offset(job, outputs[1], advance(idioms.zeros(arrays.key_dim)))

        scan = scan._replace(name="channels_offset_gradients")
        wanted: Ref = self.shape.state(arrays.key_dim)
        _, offsets = launch_scan(scan, self.shape, arrays, None, ScanResults(), role, None, wanted, self.backend)
        return offsets

    def scan(
        self, scan: Scan, arrays: Stage, matrices: jax.Array, offsets: jax.Array, wanted: ScanResults, ends: Ends
    ) -> tuple[ScanResults, jax.Array | None]:
        """Steps 2 and 3. It returns what `scan_from` would for rows that are not split."""
        shape = self.shape
        first, last = (shape.spans - 1, 0) if scan.reverse else (0, shape.spans - 1)
        # A state of zeros owes nothing to the first M, which may have overflowed.
        matters = np.arange(shape.spans) != first if ends.initial is None else np.ones(shape.spans, bool)
        maps = Maps(matrices, jnp.asarray(np.broadcast_to(matters[:, None], matrices.shape[:3]), jnp.int32))
        starts = chain("channels_chain", maps, offsets, ends.initial, shape, self.backend, reverse=scan.reverse)
        of_parts = Ends(starts, None if ends.final is None else shape.state(arrays.key_dim))
        results, finals = scan_from(scan, shape, arrays, None, wanted, of_parts, self.backend)
        return results, None if finals is None else finals[:, last, None]
