"""From a Pallas ref and its indices to a tile of Triton pointers."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Protocol

import numpy as np
from jax.experimental import pallas as pl

from pallas_attn.gpu.triton.translator.source import Value, along, cannot_print


class Indexer(Protocol):
    """What one pair of brackets after a ref holds. Pallas's class for it is private."""

    @property
    def indices(self) -> tuple[pl.Slice | Value | int, ...]: ...


@dataclasses.dataclass(frozen=True)
class _Axis:
    size: int
    stride: int
    gathered: str | None = None  # each entry's offset, if vectors of indices made this axis


@dataclasses.dataclass(frozen=True)
class View:
    """Part of an array in global memory."""

    pointer: str  # to the array
    axes: tuple[_Axis, ...]
    is_huge: bool  # whether the array's offsets need 64 bits
    can_reload: bool  # whether a load may be repeated, transposed
    offsets: tuple[str, ...] = ()  # their sum leads to its first entry

    @staticmethod
    def whole(pointer: str, shape: Sequence[int], *, is_read_only: bool) -> "View":
        axes = tuple(_Axis(size, math.prod(shape[axis + 1 :])) for axis, size in enumerate(shape))
        return View(pointer, axes, is_huge=math.prod(shape) >= 2**31, can_reload=is_read_only)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(axis.size for axis in self.axes)

    def _offset(self, index: object, stride: int) -> str:
        if isinstance(index, Value):
            return f"{index}.to(tl.int{64 if self.is_huge else 32}) * {stride}"
        return str(int(index) * stride)  # type: ignore[call-overload]

    def at(self, indices: Sequence[pl.Slice | Value | int]) -> "View":
        """Indexes as NumPy does, with a slice, a scalar or a vector for each axis."""
        offsets = list(self.offsets)
        axes: list[_Axis] = []
        vectors: list[tuple[Value, int]] = []
        for index, axis in zip(indices, self.axes, strict=True):
            if isinstance(index, pl.Slice) and (index.start, index.size, index.stride) == (0, axis.size, 1):
                axes.append(axis)
            elif axis.gathered is not None:
                raise cannot_print("an index into an axis that a vector of indices made")
            elif isinstance(index, pl.Slice):
                if not isinstance(index.size, int):
                    raise cannot_print("a slice whose size is traced")
                offsets.append(self._offset(index.start, axis.stride))
                axes.append(_Axis(index.size, axis.stride * index.stride))
            elif isinstance(index, Value) and index.shape:
                vectors.append((index, axis.stride))
            else:
                offsets.append(self._offset(index, axis.stride))
        if any(len(vector.shape) > 1 for vector, _ in vectors):
            if axes:
                raise cannot_print("indices of more than one axis beside a slice")
            return self._at_each(offsets, vectors)
        if vectors:
            dropped = [place for place, index in enumerate(indices) if not isinstance(index, pl.Slice)]
            are_adjacent = dropped[-1] - dropped[0] == len(dropped) - 1
            axes.insert(dropped[0] if are_adjacent else 0, self._gathered(vectors))
        return dataclasses.replace(self, offsets=tuple(offsets), axes=tuple(axes))

    def _gathered(self, vectors: list[tuple[Value, int]]) -> _Axis:
        offsets = " + ".join(self._offset(vector, stride) for vector, stride in vectors)
        return _Axis(max(vector.shape for vector, _ in vectors)[0], stride=1, gathered=f"({offsets})")

    def _at_each(self, offsets: list[str], tiles: list[tuple[Value, int]]) -> "View":
        """A view in which each entry has its own indices. The offsets are then tiles, and the axes add nothing."""
        offsets = [*offsets, *(self._offset(tile, stride) for tile, stride in tiles)]
        shape = np.broadcast_shapes(*(tile.shape for tile, _ in tiles))
        axes = tuple(_Axis(size, stride=0, gathered=f"tl.arange(0, {size})") for size in shape)
        return dataclasses.replace(self, offsets=tuple(offsets), axes=axes, can_reload=False)

    def indexed(self, indexers: Sequence[Indexer]) -> "View":
        view = self
        for indexer in indexers:
            if not hasattr(indexer, "indices"):
                raise cannot_print(f"a ref under {type(indexer).__name__}")
            view = view.at(indexer.indices)
        return view

    def transposed(self) -> "View":
        return dataclasses.replace(self, axes=self.axes[::-1])

    def pointers(self) -> str:
        if any(size & (size - 1) for size in self.shape):
            raise cannot_print(f"an access with the shape {self.shape}, as every size must be a power of two")
        # Triton would keep a tile of 64-bit pointers in registers for each offset that was added on its own.
        offsets = list(self.offsets)
        for place, axis in enumerate(self.axes):
            entries = along(axis.gathered or f"tl.arange(0, {axis.size})", [place], len(self.axes))
            offsets.append(self._offset(Value(entries), axis.stride))
        return f"{self.pointer} + ({' + '.join(offsets)})" if offsets else self.pointer
