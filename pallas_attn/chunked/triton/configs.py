"""The tile sizes, warps and pipeline stages of the driver's kernels, for each kind of GPU.

    GPU                   products                       shared memory for a block
    sm_90, sm_100         operands from shared memory    227 KiB
    sm_80                 mma.sync, from registers       163 KiB
    sm_86, 89 and 120     mma.sync                       99 KiB

A slightly larger tile can make ptxas spill thousands of bytes a thread, so the tests compile every config here.
"""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
from jax.experimental import pallas as pl

from pallas_attn.core.arrays import ceil_div, power_of_two
from pallas_attn.core.backend import Backend
from pallas_attn.core.matmul import Matmul
from pallas_attn.gpu.triton.compilers import takes_own_back_end
from pallas_attn.gpu.triton.idioms import has_large_shared_memory, has_wgmma
from pallas_attn.gpu.triton.launch import TritonConfig

# Costs, in steps of a scan: the launches that a split adds, and chaining one more part.
_SPLIT_STEPS = 12
_CHAIN_STEPS = 1


@dataclasses.dataclass(frozen=True)
class Config:
    """What a call's tiles are chosen from."""

    backend: Backend
    dot: Matmul
    time: int
    heads: int  # the output's; an array with fewer is shared by groups of them
    key_dim: int
    value_dim: int
    has_channel_gate: bool
    has_beta: bool  # False for GLA
    l2norm: bool
    # Rows times heads, on one device. None for a ragged batch, whose sequences already run in parallel.
    sequences: int | None

    @property
    def is_16_bit(self) -> bool:
        return self.dot.dtype != jnp.float32

    @property
    def chunk(self) -> int:
        return 64 if self.is_16_bit else 32 if self.key_dim <= 128 else 16

    @property
    def part_chunks(self) -> int:
        """The length of the parts that `split.py` cuts a row into. It is the whole row where that is the fastest."""
        chunks = ceil_div(self.time, self.chunk)
        # In float32, the matrices of a wide head's parts would not fit the registers.
        if self.sequences is None or (self.key_dim > 128 and not self.is_16_bit):
            return chunks
        room = self.backend.device.cores // (self.sequences * ceil_div(self.value_dim, _widest_columns(self)))

        def cost(parts: int) -> float:
            """Finding the parts' maps takes at most as long as the main scan."""
            return chunks if parts == 1 else 2 * ceil_div(chunks, parts) + _SPLIT_STEPS + _CHAIN_STEPS * parts

        return ceil_div(chunks, min(range(1, max(room, 1) + 1), key=cost))

    @property
    def parts(self) -> int:
        return ceil_div(ceil_div(self.time, self.chunk), self.part_chunks)


class Tiles(NamedTuple):
    """One kernel's sizes. Triton's tiles are powers of two, and are masked where they pass a head dim."""

    values: int  # columns of V that a program takes at a time
    keys: int  # the same for K
    launch: TritonConfig


def key_blocks(key_dim: int, widest: int) -> list[pl.Slice]:
    """Blocks that cover K with little waste, such as 64 + 32 for a key dim of 96."""
    widths = [widest] * (key_dim // widest)
    if rest := key_dim % widest:
        half = power_of_two(rest) // 2
        widths += [half, half // 2] if half >= 32 and rest <= 3 * half // 2 else [2 * half]
    return [pl.ds(sum(widths[:number]), width) for number, width in enumerate(widths)]


def _width(dim: int, widest: int) -> int:
    """Half of `widest` if that leaves less of the last tile empty."""
    if dim <= widest:
        return power_of_two(dim)
    return widest // 2 if 0 < dim % widest <= widest // 2 and widest > 32 else widest


def solve(config: Config) -> Tiles:
    key_dim = power_of_two(config.key_dim)
    if not config.is_16_bit:
        return Tiles(0, min(32, key_dim), TritonConfig(4))
    if config.has_channel_gate:
        # The stages prefetch each level's span. With mma.sync, jax-triton is faster on 32 channels than on 64.
        channels = 64 if has_wgmma(config.backend) or takes_own_back_end(config.backend) else 32
        return Tiles(0, min(channels, key_dim), TritonConfig(4, 3))
    if has_wgmma(config.backend) or key_dim > 128:
        return Tiles(0, min(128, key_dim), TritonConfig(4))
    return Tiles(0, min(64, key_dim), TritonConfig(2))


def _widest_columns(config: Config) -> int:
    return _width(config.value_dim, 32 if not config.is_16_bit else 128 if config.key_dim <= 128 else 64)


def scan(config: Config) -> Tiles:
    """Each warp holds 16 of the state's value columns.

    With mma.sync, Triton lays the warps out that way only if a product's result is at least as tall as it is wide. So
    the state's key blocks are no wider than its columns.
    """
    columns = _widest_columns(config)
    if not config.is_16_bit:
        return Tiles(columns, 128 if has_wgmma(config.backend) else 64, TritonConfig(8))
    has_few_programs = (
        config.sequences is not None
        and config.sequences * config.parts * config.value_dim <= 64 * config.backend.device.cores
    )
    # The large Blackwells keep accumulators in tensor memory, which holds those of 64 columns.
    if has_few_programs or 100 <= config.backend.device.capability < 120:
        columns = min(columns, 64)
    has_room, warps = has_large_shared_memory(config.backend), max(columns // 16, 4)
    if has_wgmma(config.backend):
        is_deep = columns == 128 and not config.has_channel_gate
        return Tiles(columns, 128, TritonConfig(warps, 3 if is_deep else 2))
    if config.key_dim > 128:  # with 16 columns, a warp could not hold both the state and the operands
        if has_room:
            return Tiles(columns, 128, TritonConfig(8, 2))
        return Tiles(min(columns, 32 if config.key_dim <= 192 else 16), 64, TritonConfig(4))
    if config.has_channel_gate:
        if config.has_beta and not has_room:  # KDA spills with one stage, and two stages of 128 columns would not fit
            columns, warps = min(columns, 64), 4
        return Tiles(columns, 64, TritonConfig(warps, 2 if config.has_beta else 1))
    return Tiles(columns, max(columns, 64), TritonConfig(warps, 3 if has_room else 2))


def chain(config: Config) -> Tiles:
    return Tiles(min(32, power_of_two(config.value_dim)), min(64, power_of_two(config.key_dim)), TritonConfig(4))


def _is_on_jax_triton_with_wgmma(config: Config) -> bool:
    """That compiler spills the gradient kernels' widest tiles, but pipelines narrower ones well."""
    return config.is_16_bit and has_wgmma(config.backend) and not takes_own_back_end(config.backend)


def pairs(config: Config) -> Tiles:
    if _is_on_jax_triton_with_wgmma(config) and not config.has_channel_gate:
        return Tiles(_width(config.value_dim, 64), min(64, power_of_two(config.key_dim)), TritonConfig(4, 3))
    widest = 32
    if config.is_16_bit:
        widest = 128 if has_wgmma(config.backend) else 64 if config.key_dim <= 128 else 32
    stages = 2 if widest == 128 and config.key_dim <= 128 else 1
    return Tiles(_width(config.value_dim, widest), min(widest, power_of_two(config.key_dim)), TritonConfig(4, stages))


def tokens(config: Config) -> Tiles:
    if not config.is_16_bit:
        values, keys, stages = 32, 32, 1
    elif config.has_channel_gate:
        values, keys, stages = 64, 32, 2
    else:
        values, keys, stages = (64, 64, 3) if _is_on_jax_triton_with_wgmma(config) else (128, 64, 1)
    return Tiles(_width(config.value_dim, values), _width(config.key_dim, keys), TritonConfig(4, stages))


def gates(config: Config) -> TritonConfig:
    return TritonConfig(2)
