"""The tile sizes of the delta rule's Triton kernels, chosen from the shape."""

import dataclasses

import jax

from pallas_attn.common.dispatch import Backend
from pallas_attn.common.matmul import Matmul, matmul_for
from pallas_attn.common.triton import Schedule, has_large_shared_memory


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
    """`k` and `v` are padded already."""
    key_dim, value_dim, is_narrow = k.shape[3], v.shape[3], k.dtype.itemsize == 2
    is_roomy = is_narrow and has_large_shared_memory(backend)
    has_many_heads = v.shape[0] * v.shape[2] * value_dim >= 64 * backend.device.cores
    scan_values = min(value_dim, 64 if is_narrow and key_dim <= 128 and has_many_heads else 32)
    # With one program on an SM, only a deeper pipeline hides the loads.
    scan_stages = 1 if not is_roomy else 2 if has_many_heads or key_dim > 128 else 3
    gradient_keys = min(key_dim, 128 if is_roomy else 64 if is_narrow else 32)
    return Config(
        backend,
        matmul_for(backend, k.dtype),
        scale,
        chunk=64 if is_narrow else 32 if key_dim <= 128 else 16,
        scan_values=scan_values,
        scan=Schedule(4 if is_narrow else 8, scan_stages),
        gradient_keys=gradient_keys,
        gradient_values=min(value_dim, 64 if is_narrow else 32),
        gradient=Schedule(4 if is_narrow and gradient_keys < 128 else 8, stages=2 if is_roomy else 1),
    )
