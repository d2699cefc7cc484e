"""The tile sizes and schedules of the Triton kernels."""

import dataclasses

from jax import lax

from pallas_attn.common.arrays import power_of_two
from pallas_attn.common.matmul import Matmul, matmul_for
from pallas_attn.common.triton import Schedule, flushed_exp2, has_large_shared_memory
from pallas_attn.softmax.tile import Logits, Options
from pallas_attn.softmax.work import Work


@dataclasses.dataclass(frozen=True)
class Config:
    dot: Matmul
    logits: Logits
    own: int  # tokens in a program's own tile
    other: int  # tokens in each tile of the other side
    schedule: Schedule


# By the bytes of an element and the head dim: (own, other, warps, stages), with room in shared memory and without.
_FORWARD = {
    (2, 64): ((64, 64, 4, 3), (128, 64, 4, 3)),
    (2, 128): ((128, 64, 8, 3), (128, 32, 8, 3)),
    (2, 256): ((128, 64, 8, 2), (64, 16, 4, 2)),
    (4, 64): ((128, 32, 8, 2), (64, 32, 4, 2)),
    (4, 128): ((128, 64, 8, 1), (32, 32, 4, 1)),
    (4, 256): ((16, 32, 8, 1), (16, 16, 4, 1)),
}
_BACKWARD = {
    (2, 64): ((64, 64, 4, 3), (128, 32, 8, 2)),
    (2, 128): ((128, 64, 8, 2), (64, 32, 4, 2)),
    (2, 256): ((64, 32, 4, 2), (32, 16, 4, 1)),
    (4, 64): ((128, 32, 8, 2), (32, 32, 4, 1)),
    (4, 128): ((32, 64, 8, 1), (16, 32, 4, 1)),
    (4, 256): ((16, 32, 8, 1), (16, 16, 4, 1)),
}


def choose(work: Work, options: Options) -> Config:
    tokens, dtype, backend = work.own[0].shape[1], work.own[0].dtype, options.backend
    width = power_of_two(max(array.shape[3] for array in work.other), least=64)
    table = _FORWARD if work.statistics is None else _BACKWARD
    is_tight = not has_large_shared_memory(backend) or (dtype.itemsize == 4 and backend.device.capability == 80)
    own, other, warps, stages = table[dtype.itemsize, width][is_tight]
    if work.bias is not None or work.dense is not None:  # their tiles pass through shared memory too
        own, other, warps, stages = min(own, 64), min(other, 32), 4, min(stages, 2)
    if dtype.itemsize == 4 and backend.precision is lax.Precision.HIGHEST:  # each thread holds all its operands
        own, other, warps, stages = 16, 16, 4, 1
    if power_of_two(tokens) < own:
        own, warps = power_of_two(tokens), 4

    logits = options.logits if backend.interpret else dataclasses.replace(options.logits, exp2=flushed_exp2)
    return Config(matmul_for(backend, dtype), logits, own, other, Schedule(warps, stages))
