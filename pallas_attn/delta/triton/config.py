"""The tile sizes of the delta rule's Triton kernels, chosen from the shape."""

import dataclasses

import jax

from pallas_attn.common.dispatch import Backend
from pallas_attn.common.matmul import Matmul, matmul_for
from pallas_attn.common.triton import Schedule


@dataclasses.dataclass(frozen=True)
class Config:
    backend: Backend
    dot: Matmul
    scale: float
    chunk: int
    scan_values: int  # columns of the state that one program of a scan carries
    scan: Schedule
    gradient_keys: int  # columns of dq and dk that one program computes
    gradient_values: int  # columns of V that it sums over at a time
    gradient: Schedule


def choose(k: jax.Array, v: jax.Array, scale: float, backend: Backend) -> Config:
    """`k` and `v` are padded already. Every config fits the 99 KiB of shared memory of sm_86, sm_89 and sm_120."""
    key_dim, value_dim, is_narrow = k.shape[3], v.shape[3], k.dtype.itemsize == 2
    row_bytes = key_dim * k.dtype.itemsize
    has_room = backend.device.capability in (80, 90, 100)
    return Config(
        backend,
        matmul_for(backend, k.dtype),
        scale,
        chunk=64 if is_narrow else 32 if key_dim <= 128 else 16,
        scan_values=min(value_dim, 64 if row_bytes <= 256 and is_narrow else 32),
        scan=Schedule(stages=2 if is_narrow and has_room else 1),
        gradient_keys=min(key_dim, 64),
        gradient_values=min(value_dim, 64 if is_narrow else 32),
        gradient=Schedule(stages=2 if is_narrow and has_room else 1),
    )
