"""Tiles in shared memory as panels of columns, and their products.

A panel is a range of a tile's columns that TMA fills in one copy. If an array's length is a multiple of 8 and its head
dim a multiple of 64, one panel spans the head. Any other array is ragged, and TMA copies it fast only 64 columns at a
time (see `gpu/mosaic/tma.py`). Its tiles then have several panels, and a product takes one wgmma for each.

A product's inner dimension must hold a whole swizzle. So a kernel that streams tiles of 32 tokens swizzles 32 columns
in all its buffers, and its ragged panels are that wide.
"""

import dataclasses
from typing import TypeAlias

import jax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_attn.core.arrays import round_up
from pallas_attn.gpu.mosaic import tma
from pallas_attn.gpu.mosaic.idioms import WIDTH, block, finished, transposed, with_accumulators
from pallas_attn.gpu.refs import Ref

Panels: TypeAlias = list[Ref]  # of one width, from left to right


def allocate(tokens: Ref, *shape: int, width: int | None = None, swizzled: int = WIDTH) -> Panels:
    """Buffers of `shape`, [..., rows], for tiles of one head of `tokens`. `width` limits them to that many columns."""
    width = width or round_up(tokens.shape[3], WIDTH)
    panel = swizzled if tma.is_ragged(tokens) else width
    return [tma.buffer_for(tokens, *shape, panel, swizzled=swizzled) for _ in range(width // panel)]


def _pieces(tile: tma.Tile, panels: Panels) -> list[tuple[tma.Tile, Ref]]:
    return [
        (dataclasses.replace(tile, first_column=tile.first_column + index * tma.tiled(panel).shape[1]), panel)
        for index, panel in enumerate(panels)
    ]


def load(tile: tma.Tile, panels: Panels, barrier: Ref) -> None:
    """Arrives on the barrier once for each panel."""
    for piece, panel in _pieces(tile, panels):
        piece.load(panel, barrier)


def load_runs(runs: list[tma.Tile], panels: Panels, barrier: Ref) -> None:
    """Fills a tile from equally long runs of tokens. Arrives on the barrier once for each run and panel."""
    rows = tma.tiled(panels[0]).shape[0] // len(runs)
    for index, run in enumerate(runs):
        load(run, panels if len(runs) == 1 else [panel.at[block(index, rows)] for panel in panels], barrier)


def store(tile: tma.Tile, panels: Panels) -> None:
    for piece, panel in _pieces(tile, panels):
        piece.store(panel)


def strips(panels: Panels, width: int = WIDTH) -> Panels:
    """The same tile in narrower panels."""
    return [panel.at[:, block(index, width)] for panel in panels for index in range(panel.shape[1] // width)]


def columns_of(panels: Panels, columns: range) -> Panels:
    """A range of a tile's columns, which starts and stops at multiples of 64."""
    width = panels[0].shape[1]
    if len(panels) > 1:
        return panels[columns.start // width : columns.stop // width]
    return panels if len(columns) == width else [panels[0].at[:, pl.ds(columns.start, len(columns))]]


def write(panels: Panels, tile: jax.Array) -> None:
    for index, panel in enumerate(panels):
        panel[...] = tile if len(panels) == 1 else tile[:, index * WIDTH : (index + 1) * WIDTH]


def add_transposed_product(total: Ref, left: Panels, right: Panels) -> int:
    """Starts total += left right^T, and returns how many wgmmas that takes."""
    if len(left) != len(right):
        width = min(left[0].shape[1], right[0].shape[1])
        left, right = strips(left, width), strips(right, width)
    for left_panel, right_panel in zip(left, right, strict=True):
        plgpu.wgmma(total, left_panel, transposed(right_panel))
    return len(left)


def transposed_product(left: Panels, right: Panels) -> jax.Array:
    """Runs left right^T, and waits for it."""

    def multiply(total: Ref) -> jax.Array:
        add_transposed_product(total, left, right)
        return finished(total)

    return with_accumulators(multiply, right[0].shape[0])


def add_product(total: Ref, left: jax.Array, right: Panels) -> int:
    """Starts total += left right, and returns how many wgmmas that takes."""
    for index, panel in enumerate(right):
        plgpu.wgmma(total if len(right) == 1 else total.at[:, block(index, panel.shape[1])], left, panel)
    return len(right)
