"""Idioms of our kernels on Pallas's Triton back end. Only `triton` implementations import this file."""

import dataclasses
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.experimental.pallas.triton as pltriton
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_attn.common.arrays import ceil_div, keep, resize, round_up
from pallas_attn.common.dispatch import Backend
from pallas_attn.common.gates import Decay
from pallas_attn.common.scans import firsts
from pallas_attn.common.segments import Documents
from pallas_attn.common.sharding import varying_axes

# JAX warns at lowering, long after our call has returned. Users cannot act on it: when that back end is
# gone, `triton` declines and the next implementation runs.
warnings.filterwarnings("ignore", "The Pallas Triton backend is deprecated", DeprecationWarning)

Ref = Any


@dataclasses.dataclass(frozen=True)
class Schedule:
    """How Triton runs one kernel."""

    warps: int = 4
    stages: int = 1


def launch(
    kernel: Callable[[Any, Any], None],
    name: str,
    inputs: Any,
    outputs: Any,
    grid: tuple[int, ...],
    schedule: Schedule,
    backend: Backend,
    aliases: dict[int, int] | None = None,
) -> Any:
    """Runs `kernel(input_refs, output_refs)` on whole arrays. Both are pytrees, in which None stays None.

    `aliases` maps an input leaf's index to that of the output leaf which takes over its memory.
    """
    varying = jax.sharding.ManualAxisType(varying=varying_axes(inputs))
    outputs = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, manual_axis_type=varying), outputs)
    parameters = pltriton.CompilerParams(num_warps=schedule.warps, num_stages=schedule.stages)
    call = pl.pallas_call(
        kernel,
        [outputs],
        grid=grid,
        name=name,
        compiler_params=parameters,
        interpret=backend.interpret,
        input_output_aliases=aliases or {},
    )
    return call(inputs)[0]


def has_large_shared_memory(backend: Backend) -> bool:
    """A block has at least 163 KiB on sm_80, sm_90 and sm_100, and 99 KiB on sm_86, sm_89 and sm_120."""
    return backend.device.capability in (80, 90, 100)


def flushed_exp2(x: jax.Array) -> jax.Array:
    """One instruction, which gives 0 below 2^-126. `jnp.exp2` spends three more on such results."""
    result = [jax.ShapeDtypeStruct(x.shape, x.dtype)]
    return pltriton.elementwise_inline_asm(
        "ex2.approx.ftz.f32 $0, $1;", args=[x], constraints="=f,f", pack=1, result_shape_dtypes=result
    )[0]


def block(index: Any, size: int) -> pl.Slice:
    return pl.ds(index * size, size)


def count(indices: pl.Slice) -> jax.Array:
    return indices.start + lax.iota(jnp.int32, int(indices.size))


def inside(indices: pl.Slice, length: int | jax.Array) -> jax.Array:
    return count(indices) < length


def load_rows(view: Ref, valid: jax.Array | None) -> jax.Array:
    """A tile or vector whose invalid rows are 0, whatever lies there and even if they lie past the array's end."""
    if valid is None:
        return pltriton.load(view)
    return pltriton.load(view, mask=valid[:, None] if len(view.shape) == 2 else valid, other=0)


def store_rows(view: Ref, tile: jax.Array, valid: jax.Array | None) -> None:
    pltriton.store(view, tile.astype(view.dtype), mask=None if valid is None else valid[:, None])


def store_if(condition: jax.Array, view: Ref, value: jax.Array) -> None:
    pltriton.store(view, value, mask=jnp.broadcast_to(condition, value.shape))


def head_major(gates: jax.Array, chunk: int) -> jax.Array:
    """[batch, time, heads] -> [batch, heads, time in whole chunks], so that a chunk's gates lie together."""
    return resize(gates, {1: round_up(gates.shape[1], chunk)}).swapaxes(1, 2)


class Marks(NamedTuple):
    """`Documents` in whole chunks, with `first` counted from each chunk's start."""

    real: Ref
    first: Ref
    bounds: Ref

    @staticmethod
    def of(documents: Documents, chunk: int) -> "Marks":
        real, begin, bounds = documents
        if real is not None:
            real = resize(real.astype(jnp.int32), {1: round_up(real.shape[1], chunk)})
        first = None if begin is None else firsts(begin, chunk).reshape(len(begin), -1)
        return Marks(real, first, bounds)

    @property
    def spans(self) -> int:
        return Documents(bounds=self.bounds).spans

    def span(self, program: jax.Array, chunk: int, time: int) -> tuple[Any, Any, Any, Any]:
        """The row, the state's index, the first chunk and the end chunk of one of `batch * spans` programs."""
        if self.bounds is None:
            return program, jnp.zeros_like(program), 0, ceil_div(time, chunk)
        row, index = lax.div(program, self.spans), lax.rem(program, self.spans)
        start, stop = (lax.div(self.bounds[row, index + end], chunk) for end in range(2))
        return row, index, start, jnp.minimum(stop, ceil_div(time, chunk))


class Window:
    """One chunk of one row of the batch. Padding, and tokens past the end, load as 0."""

    def __init__(self, marks: Marks, row: jax.Array, index: jax.Array, size: int, time: int) -> None:
        self.marks, self.row, self.tokens = marks, row, block(index, size)
        self.last = index * size + (size - 1)
        self.inside = None if time % size == 0 else index * size + lax.iota(jnp.int32, size) < time
        self.real = self.inside if marks.real is None else marks.real[row, self.tokens] != 0

    def load(self, ref: Ref, head: jax.Array, columns: Any = slice(None)) -> jax.Array:
        return load_rows(ref.at[self.row, self.tokens, head, columns], self.real)

    def store(self, ref: Ref, head: jax.Array, columns: Any, tile: jax.Array) -> None:
        store_rows(ref.at[self.row, self.tokens, head, columns], tile, self.inside)

    def of_head(self, head: jax.Array) -> tuple[Any, ...]:
        """The window's place in a head-major array."""
        return self.row, head, self.tokens

    def decay(self, g: Ref, head: jax.Array) -> Decay:
        """From head-major gates."""
        summed, first = jnp.cumsum(g[self.of_head(head)]), self.marks.first
        summed_last = jnp.sum(keep(lax.iota(jnp.int32, len(summed)) == len(summed) - 1, summed))
        if first is None:
            return Decay(summed, summed_last)
        return Decay(summed, summed_last, first[self.row, self.tokens], first[self.row, self.last])
