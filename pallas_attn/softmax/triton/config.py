"""The tile sizes and schedules of the Triton kernels."""

import dataclasses

import jax.numpy as jnp

from pallas_attn.common.arrays import power_of_two
from pallas_attn.common.dispatch import Backend
from pallas_attn.common.matmul import Matmul, matmul_for
from pallas_attn.common.triton import Schedule, has_large_shared_memory
from pallas_attn.softmax.work import Work


@dataclasses.dataclass(frozen=True)
class Config:
    dot: Matmul
    own: int  # tokens in a program's own tile
    other: int  # tokens in each tile of the other side
    schedule: Schedule


# By the bytes of a token's widest row: (own, other, warps, stages), with large shared memory and with small.
_FORWARD = {
    128: ((128, 64, 4, 3), (128, 64, 4, 3)),
    256: ((128, 64, 8, 3), (128, 32, 8, 3)),
    512: ((128, 32, 8, 2), (64, 16, 4, 2)),
    1024: ((32, 16, 4, 1), (16, 16, 4, 1)),
}
_BACKWARD = {
    128: ((128, 64, 8, 3), (128, 32, 8, 2)),
    256: ((128, 32, 8, 3), (64, 32, 4, 2)),
    512: ((64, 16, 8, 2), (32, 16, 4, 1)),
    1024: ((16, 16, 4, 1), (16, 16, 4, 1)),
}


def choose(work: Work, backend: Backend) -> Config:
    (_, tokens, _, _), dtype = work.own[0].shape, work.own[0].dtype
    width = power_of_two(max(array.shape[3] for array in work.other), least=64) * jnp.dtype(dtype).itemsize
    table = _FORWARD if work.statistics is None else _BACKWARD
    own, other, warps, stages = table[width][not has_large_shared_memory(backend)]
    if work.bias is not None or work.dense is not None:  # their tiles are staged too
        other, stages = min(other, 32), min(stages, 2)
    if power_of_two(tokens) < own:
        own, warps = power_of_two(tokens), 4
    return Config(matmul_for(backend, dtype), own, other, Schedule(warps, stages))
