"""The tile scheduler, which assigns jobs to persistent blocks. A job is one resident tile of one head.

A new block leaves the tensor cores idle until its first tiles arrive, whereas a persistent block loads them while it
finishes the previous job. But the GPU then no longer balances the load, so the assignment has to. It is made at trace
time, and each job's result is the same whichever block computes it.
"""

import heapq
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from pallas_attn.gpu.refs import Ref
from pallas_attn.softmax.mask import Geometry
from pallas_attn.softmax.work import Work

_JOB_OVERHEAD = 96  # starting and finishing a job takes as long as streaming this many tokens


class TileScheduler(NamedTuple):
    """The jobs of each persistent block, as linked lists."""

    first_jobs: Ref  # [blocks]
    next_jobs: Ref  # [jobs]: the job that the same block runs next, or -1


def _count_streamed_tiles(geometry: Geometry, rows: int, columns: int) -> np.ndarray:
    """How many tiles stream past each resident tile. This is the length of `Geometry.tile_range_of`, in NumPy."""
    band = geometry.band
    length = geometry.streamed
    endless = geometry.resident + length
    left, right = (endless if side is None else min(side, endless) for side in (band.left, band.right))
    position = np.arange(0, geometry.resident, rows) + (0 if band.top_left else length - geometry.resident)
    start = np.clip(position - left, 0, length) // columns
    stop = -(-np.clip(position + rows + right, 0, length) // columns)
    return np.maximum(stop - start, 1)


def _equal_shares(steps: np.ndarray, columns: int, cores: int) -> list[list[int]]:
    """One block for each SM, if a static mask gives every job's length.

    Under a causal mask no round-robin order is even for all shapes. So this simulates the GPU's own scheduler: each
    job in turn goes to the block with the least work so far.
    """
    costs = steps * columns + _JOB_OVERHEAD
    loads = [(0, index) for index in range(cores)]
    shares: list[list[int]] = [[] for _ in range(cores)]
    for job, cost in enumerate(costs.tolist()):
        load, index = loads[0]
        shares[index].append(job)
        heapq.heapreplace(loads, (load + cost, index))
    return shares


def _shrinking_shares(jobs: int, cores: int, spare_waves: int) -> list[list[int]]:
    """Several rounds of blocks, if the jobs' lengths depend on the data.

    The blocks of a round share half of the jobs that are left, not counting `spare_waves` jobs for each SM, and the
    last blocks have one job each. The GPU starts a block whenever an SM is free, so later blocks even out the earlier
    ones, and an SM starts only a few blocks. The jobs come longest first, and are dealt forwards and backwards in turn
    so that no block always gets the longest.
    """
    waves = [range(first, first + cores) for first in range(0, jobs, cores)]
    shares = []
    while waves:
        count = max(1, (len(waves) - spare_waves) // 2)
        dealt = [wave[::-1] if index % 2 else wave for index, wave in enumerate(waves[:count])]
        shares += [[job for job in share if job < jobs] for share in zip(*dealt, strict=True)]
        waves = waves[count:]
    return [share for share in shares if share]


def schedule_tiles(work: Work, rows: int, columns: int, cores: int, cluster: int = 1) -> TileScheduler | None:
    """Assigns the jobs to persistent blocks, or returns None if each job should get a block of its own.

    The blocks of a cluster take consecutive jobs together, so they count as one block here, and those jobs as one.
    """
    jobs, cores = work.blocks(rows) // cluster, cores // cluster
    if jobs <= cores:
        return None
    if work.has_static_ranges:
        tiles = _count_streamed_tiles(work.geometry, rows, columns)[work.tiles_in_order(rows)[::cluster]]
        shares = _equal_shares(tiles * work.streamed_heads, columns, cores)
    else:
        # With the keys resident there are few waves, and the last heads' longest jobs would end late in one block.
        shares = _shrinking_shares(jobs, cores, spare_waves=2 if work.keys_are_resident else 0)
    if len(shares) == jobs:
        return None
    next_jobs = np.full(jobs, -1, np.int32)
    for share in shares:
        next_jobs[share[:-1]] = share[1:]
    return TileScheduler(jnp.asarray(np.array([share[0] for share in shares], np.int32)), jnp.asarray(next_jobs))


def count_blocks(work: Work, rows: int, scheduler: TileScheduler | None, cluster: int) -> int:
    return work.blocks(rows) // cluster if scheduler is None else len(scheduler.first_jobs)
