"""Shares a kernel's jobs among persistent blocks, one for each SM. A job is one resident tile of one head.

A block that starts afresh leaves the tensor cores idle until its first tiles arrive. A persistent one loads them while
it finishes the job before. But the GPU then no longer hands each job to the first SM that is free, and under a causal
mask no regular pattern is even for all shapes. So that handing out is played through here, from the static mask.
"""

import heapq
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from pallas_attn.gpu.refs import Ref
from pallas_attn.softmax.mask import Geometry
from pallas_attn.softmax.work import Work

_OVERHEAD = 96  # what starting and finishing a job costs, in streamed tokens


class Schedule(NamedTuple):
    jobs: Ref  # [blocks, most jobs + 1], with -1 after each block's last
    counts: Ref  # [blocks]


def _streamed_tiles(geometry: Geometry, rows: int, columns: int) -> np.ndarray:
    """How many tiles stream past each resident one: the length of `Geometry.span_of`, in NumPy."""
    band = geometry.band
    length = geometry.streamed
    endless = geometry.resident + length
    left, right = (endless if side is None else min(side, endless) for side in (band.left, band.right))
    position = np.arange(0, geometry.resident, rows) + (0 if band.top_left else length - geometry.resident)
    start = np.clip(position - left, 0, length) // columns
    stop = -(-np.clip(position + rows + right, 0, length) // columns)
    return np.maximum(stop - start, 1)


def share_jobs(work: Work, rows: int, columns: int, blocks: int) -> Schedule | None:
    """Each job in turn goes to the block that has had the least work. None leaves the jobs to the GPU."""
    if not work.has_static_spans or work.blocks(rows) <= blocks:
        return None
    steps = _streamed_tiles(work.geometry, rows, columns)[work.tiles_in_order(rows)] * work.streamed_heads
    costs = steps * columns + _OVERHEAD
    loads = [(0, block) for block in range(blocks)]
    shares: list[list[int]] = [[] for _ in range(blocks)]
    for job, cost in enumerate(costs.tolist()):
        load, block = loads[0]
        shares[block].append(job)
        heapq.heapreplace(loads, (load + cost, block))
    counts = [len(share) for share in shares]
    jobs = [share + [-1] * (max(counts) + 1 - len(share)) for share in shares]
    return Schedule(jnp.asarray(np.array(jobs, np.int32)), jnp.asarray(np.array(counts, np.int32)))
