"""What the driver's kernels and a recurrence know about each other.

The kernels hold the grids, the loops and the sums over groups of heads. A recurrence supplies an `Algebra`, which
loads one chunk of one head through a `Program`, and calls the formulas of its own `algebra.py`.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.typing import DTypeLike

from pallas_attn.chunked.steps import PairProducts, StateProducts, Step
from pallas_attn.chunked.triton.configs import Config
from pallas_attn.chunked.triton.layout import Chunk, Layout
from pallas_attn.chunked.ut_transform import Gradients
from pallas_attn.core.arrays import Tree
from pallas_attn.core.matmul import Matmul
from pallas_attn.gpu.refs import Index, Ref


class Tokens(NamedTuple):
    """All of a call but its values and its state."""

    q: Ref  # [batch, time, heads, K]
    k: Ref
    g: Ref  # [batch, time, heads], or with a last axis of K
    beta: Ref  # [batch, time, heads]; None for GLA
    layout: Layout
    tables: Any  # `Algebra.tables`


class Program(NamedTuple):
    """The chunk and the head that a kernel is working on."""

    config: Config
    tokens: Tokens
    solved: Any  # the refs of `Shapes.solved`
    chunk: Chunk
    head: jax.Array

    @property
    def place(self) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Its place in an array whose leading axes are [batch, heads, chunks]."""
        return self.chunk.row, self.head, self.chunk.index

    def head_in(self, ref: Ref) -> jax.Array:
        """Its head in a token array with fewer heads, each of which serves a group."""
        return lax.div(self.head, self.config.heads // ref.shape[2])

    def load(self, ref: Ref, columns: pl.Slice | None = None, **keywords: Any) -> jax.Array:
        """The chunk's entries of a token array, as `Chunk.load` gives them."""
        return self.chunk.load(ref, self.head_in(ref), columns, **keywords)

    def store(self, ref: Ref, columns: pl.Slice | None, tile: jax.Array) -> None:
        self.chunk.store(ref, self.head_in(ref), columns, tile)

    def load_record(self, refs: Any) -> Any:
        """Its entry of each array of a record. The compiler drops the loads of those that are not used."""
        return jax.tree.map(lambda ref: ref[self.place], refs)

    def store_record(self, refs: Any, record: Any, *more_indices: Index) -> None:
        for ref, value in zip(jax.tree.leaves(refs), jax.tree.leaves(record), strict=True):
            ref[*self.place, *more_indices] = value.astype(ref.dtype)


class Shapes(NamedTuple):
    """Records of the `jax.ShapeDtypeStruct`s that one kernel leaves for the next, for one chunk of one head."""

    solved: Any  # by the solve. If it has a field `log_bound`, `split.py` reads that.
    d_pairs: Any  # by the pair kernel, for the token kernel
    pair_terms: Any  # by the pair kernel, for the gate kernel
    token_terms: Any  # by the token kernel for each block of keys; the gate kernel gets their sum


class Algebra(Protocol):
    """A recurrence, as the kernels see it."""

    @property
    def config(self) -> Config: ...
    @property
    def name(self) -> str:
        """The start of its kernels' names in a profile."""

    @property
    def shapes(self) -> Shapes: ...
    @property
    def tables(self) -> Any:
        """Constant arrays, which reach it again as `Tokens.tables`."""

    def solve(self, program: Program) -> None:
        """Stores the chunk in `program.solved`."""

    def step(self, program: Program, keys: Sequence[pl.Slice]) -> Step:
        """Loads a solved chunk, in these blocks of K."""

    def pair_gradients(self, program: Program, products: PairProducts) -> tuple[Any, Any]:
        """`d_pairs` and `pair_terms`. With one gate a head, the kernel sums `d_pairs` over the heads of a group."""

    def token_gradients(
        self, program: Program, keys: pl.Slice, products: StateProducts, d_pairs: Any
    ) -> tuple[Gradients, Any]:
        """One head's dq and dk for these key channels, their dg if each has a gate, and `token_terms`."""

    def group_gradients(self, program: Program, keys: pl.Slice, sums: Gradients, d_pairs: Any) -> Gradients:
        """The sums of `token_gradients` over a group, with whatever is added once for the whole group."""

    def gate_gradients(self, program: Program, pair_terms: Any, token_terms: Any) -> tuple[jax.Array | None, jax.Array]:
        """dg if there is one for each head, and dbeta."""


def for_each_chunk(record: Any, batch: int, heads: int, *chunks: int) -> Any:
    """The shapes of the arrays that hold one such record for each chunk of each head."""
    return jax.tree.map(lambda one: jax.ShapeDtypeStruct((batch, heads, *chunks, *one.shape), one.dtype), record)


def sum_over(count: int, term: Callable[[Index], Tree], zeros: Tree) -> Tree:
    """A loop that is not unrolled, so that only one term's operands take up registers."""
    if count == 1:
        return term(0)
    return lax.fori_loop(0, count, lambda index, sums: jax.tree.map(jnp.add, sums, term(index)), zeros)


def if_it_has_work(chunk: Chunk, body: Callable[[], None], *, even_if_skipped: bool = False) -> None:
    """Calls `body`, except for a ragged batch's chunks that are left over, or whose sequence does not run."""
    if chunk.runs is None or chunk.length is None:
        body()
    else:
        pl.when(chunk.length > 0 if even_if_skipped else chunk.runs)(body)


# Sums on the tensor cores, as products with a matrix of zeros and ones


def count_terms(dtype: DTypeLike) -> int:
    """How many 16-bit terms stand for a float32 operand, in a call whose inputs are of `dtype`."""
    return {"bfloat16": 1, "float16": 2, "float32": 3}[jnp.dtype(dtype).name]


def as_terms(x: jax.Array, dtype: DTypeLike, count: int) -> list[jax.Array]:
    """`count` arrays of `dtype` whose sum is x. Each holds what the rounding of those before it has left."""
    terms = [x.astype(dtype)]
    for _ in range(count - 1):
        x -= terms[-1].astype(jnp.float32)
        terms.append(x.astype(dtype))
    return terms


def times_terms(matrix: jax.Array, terms: list[jax.Array]) -> jax.Array:
    """matrix (the sum of the terms), from the smallest term up. 16 bits hold the matrix exactly, so it is not split."""
    dot = Matmul(matrix.dtype, lax.Precision.DEFAULT)
    total = dot(matrix, terms[-1])
    for term in reversed(terms[:-1]):
        total += dot(matrix, term)
    return total
