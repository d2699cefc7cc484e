"""Appends one token to each row of a KV cache, or a whole ragged batch, in place, and returns the tokens' queries.

    q = rope(rms_norm(q), position)        keys[row, index] = rope(rms_norm(k), position)
    index = length % capacity              values[row, index] = v            length += 1

The modulo applies only to a ring buffer. In a paged cache, the page table maps `(row, index)` to a page and an offset.
One program handles all heads of one token. Its time is the latency of its loads, so it issues them before any store.
A ragged batch may have several tokens in a row, so there the caller finds their places and updates the lengths.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_attn.core.arrays import keep, power_of_two, shape_of
from pallas_attn.core.automatic import partitioned
from pallas_attn.core.backend import Backend
from pallas_attn.decode.algebra import (
    FLOAT8,
    SPOILED,
    PhaseSteps,
    Rope,
    angles_at,
    continuation,
    cos_and_sin,
    is_page,
    phase_steps,
    rotate_pairs,
    starting_length,
    to_e4m3,
)
from pallas_attn.gpu.refs import Ref
from pallas_attn.gpu.triton.idioms import after_barrier, inline_ptx, inside, load, store
from pallas_attn.gpu.triton.launch import TritonConfig, launch

_Angles: TypeAlias = tuple[Ref, Ref]  # the cosine and the sine for each of RoPE's pairs


class KvCache(NamedTuple):
    keys: Ref  # [rows, capacity, key_heads, dim], or [pages, page_size, key_heads, dim]
    values: Ref
    page_table: Ref  # [rows, entries], or None
    is_token: Ref  # [rows, capacity]
    length: Ref  # [rows]
    last_id: Ref  # [rows]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class RmsNorm:
    scale: Ref  # [dim] normalises each head alone, and [heads, dim] all heads together
    epsilon: float = dataclasses.field(metadata={"static": True})

    @property
    def spans_heads(self) -> bool:
        return len(self.scale.shape) == 2


class Places(NamedTuple):
    """Where the tokens of a ragged batch go. All fields are [1, time]. One that is out of range is not stored."""

    pages: Ref
    offsets: Ref
    positions: Ref  # for RoPE


class _Tokens(NamedTuple):
    q: Ref  # [tokens, 1, heads, dim]
    q_norm: RmsNorm | None
    k: Ref
    k_norm: RmsNorm | None
    v: Ref
    steps: PhaseSteps | None = None  # None without RoPE

    @staticmethod
    def of(projected: dict[str, jax.Array], norms: dict[str, RmsNorm]) -> "_Tokens":
        q, k, v = (projected[name].reshape(-1, 1, *projected[name].shape[2:]) for name in ("query", "key", "value"))
        return _Tokens(q, norms.get("query"), k, norms.get("key"), v)


class _Inputs(NamedTuple):
    cache: KvCache  # comes first, so that its leaves have the same indices as the results that alias them
    slots: Ref  # [batch] or None
    tokens: _Tokens
    segment_ids: Ref  # [batch, 1] or None
    positions: Ref  # [batch, 1], or None for the row's length


class _RaggedInputs(NamedTuple):
    cache: tuple[Ref, ...]  # its keys and values
    places: Places
    tokens: _Tokens
    angles: _Angles | None = None  # [time, pairs]


class _Tile(NamedTuple):
    """A range of dims of all heads. Triton cannot slice a tile, so the two halves that RoPE pairs are loaded apart."""

    heads: pl.Slice
    dims: pl.Slice
    mask: jax.Array
    values: jax.Array  # float32
    scale: jax.Array | float = 1.0  # of the norm


def _load_tiles(x: Ref, norm: RmsNorm | None, row: jax.Array, pairs: int) -> list[_Tile]:
    """The first half of RoPE's pairs, their second half, and the dims that do not rotate. Empty tiles are left out."""
    _, _, head_count, dim = x.shape
    zero = 0 * row  # Pallas refuses a static slice that reaches past the end.
    heads = pl.ds(zero, power_of_two(head_count, least=1))

    def tile(start: int, stop: int) -> _Tile:
        dims = pl.ds(zero + start, power_of_two(stop - start))
        mask = inside(heads, head_count)[:, None] & inside(dims, stop)[None]
        values = load(x.at[row, zero, heads, dims], mask=mask).astype(jnp.float32)
        if norm is None:
            return _Tile(heads, dims, mask, values)
        if norm.spans_heads:
            scale = load(norm.scale.at[heads, dims], mask=mask)
        else:
            scale = load(norm.scale.at[dims], mask=inside(dims, stop))[None]
        return _Tile(heads, dims, mask, values, scale.astype(jnp.float32))

    return [tile(start, stop) for start, stop in ((0, pairs), (pairs, 2 * pairs), (2 * pairs, dim)) if start < stop]


def _normalise(tiles: list[_Tile], norm: RmsNorm | None, shape: tuple[int, ...]) -> list[_Tile]:
    if norm is None:
        return tiles
    _, _, head_count, dim = shape
    mean_square = sum(jnp.sum(tile.values * tile.values, 1) for tile in tiles) / dim
    mean_square = jnp.sum(mean_square) / head_count if norm.spans_heads else jnp.expand_dims(mean_square, 1)
    factor = lax.rsqrt(mean_square + norm.epsilon)
    return [tile._replace(values=tile.values * factor * tile.scale) for tile in tiles]


def _cos_and_sin(position: jax.Array, steps: PhaseSteps, amplitude: float, backend: Backend) -> _Angles:
    """By the GPU's own instructions, which are exact to 1e-6 for such small angles.

    Every thread needs 32 results. As calls of `jnp.sin`, which reduces any angle, they would take most of its time.
    """
    if backend.interpret:
        return cos_and_sin(position, steps, amplitude)
    angles = angles_at(position, steps)
    cos, sin = (inline_ptx(f"{name}.approx.f32 $0, $1;", "=f,f", angles, jnp.float32, 1) for name in ("cos", "sin"))
    return amplitude * cos, amplitude * sin


def _rotate(tiles: list[_Tile], cos: jax.Array, sin: jax.Array) -> list[_Tile]:
    first, second, *rest = tiles
    first_values, second_values = rotate_pairs(first.values, second.values, cos[None], sin[None])
    return [first._replace(values=first_values), second._replace(values=second_values), *rest]


class _Place(NamedTuple):
    """Where a token's key and value are stored. All fields are scalars."""

    page: jax.Array  # Without a page table, each row is one page.
    offset: jax.Array
    is_stored: jax.Array


def _destination(
    cache: KvCache, is_ring: bool, slot: jax.Array, length: jax.Array, is_real: jax.Array
) -> tuple[_Place, jax.Array, jax.Array]:
    """The place of a row's next token, its index in the row, and the row's length afterwards."""
    capacity = cache.is_token.shape[1]
    next_length = length + is_real.astype(jnp.int32)
    is_stored = is_real & (length >= 0)
    if is_ring:
        index = lax.rem(jnp.maximum(length, 0), capacity)
    else:
        index = jnp.clip(length, 0, capacity - 1)
        is_stored &= length < capacity  # A token past the capacity is counted, but not stored.
    if cache.page_table is None:
        return _Place(slot, index, is_stored), index, next_length
    pages, page_size, _, _ = cache.keys.shape
    page = cache.page_table[slot, lax.div(index, page_size)]
    has_page = is_page(page, pages)
    place = _Place(keep(has_page, page, 0), lax.rem(index, page_size), is_stored & has_page)
    return place, index, jnp.where(is_stored & ~has_page, SPOILED, next_length)


class _Token:
    """One program's token, with the parameters that apply to it. Creating it issues all the loads."""

    def __init__(self, tokens: _Tokens, rope: Rope | None, row: jax.Array) -> None:
        self.tokens, self.row = tokens, row
        pairs = 0 if rope is None else len(rope.frequencies)
        self.q = _load_tiles(tokens.q, tokens.q_norm, row, pairs)
        self.k = _load_tiles(tokens.k, tokens.k_norm, row, pairs)
        self.v = _load_tiles(tokens.v, None, row, pairs=0)

    def for_pairs(self, ref: Ref, *index: jax.Array) -> jax.Array:
        """Loads a value for each of RoPE's pairs."""
        pairs = pl.ds(0 * self.row, power_of_two(ref.shape[-1]))
        return load(ref.at[*index, pairs], mask=inside(pairs, ref.shape[-1]))

    def store(self, angles: _Angles | None, queries: Ref, arrays: tuple[Ref, ...], place: _Place) -> None:
        """Normalises and rotates q and k. `arrays` are the cache's keys and values."""
        q = _normalise(self.q, self.tokens.q_norm, self.tokens.q.shape)
        k = _normalise(self.k, self.tokens.k_norm, self.tokens.k.shape)
        if angles is not None:
            q = _rotate(q, *angles)
            k = _rotate(k, *angles)
        for tile in q:
            view = queries.at[self.row, 0 * self.row, tile.heads, tile.dims]
            store(view, tile.values.astype(queries.dtype), mask=tile.mask)
        for array, tiles in zip(arrays, (k, self.v), strict=True):
            for tile in tiles:  # Keys are rounded to the queries' dtype first, as in a call without a cache.
                values = tile.values.astype(queries.dtype)
                values = to_e4m3(values) if array.dtype == jnp.uint8 else values.astype(array.dtype)
                view = array.at[place.page, place.offset, tile.heads, tile.dims]
                store(view, values, mask=tile.mask & place.is_stored)


def _kernel(rope: Rope | None, is_ring: bool, backend: Backend, inputs: _Inputs, results: tuple[KvCache, Ref]) -> None:
    row = pl.program_id(0)
    token = _Token(inputs.tokens, rope, row)
    steps = jax.tree.map(token.for_pairs, inputs.tokens.steps)
    segment_id = None if inputs.segment_ids is None else inputs.segment_ids[row, 0 * row]

    # Find where the token goes. A new document starts again at the index 0.
    slot = row if inputs.slots is None else inputs.slots[row]
    is_used = slot >= 0
    slot = jnp.maximum(slot, 0)
    continues, last_id = continuation(inputs.cache.last_id[slot], segment_id, segment_id)
    length = starting_length(inputs.cache.length[slot], continues, inputs.cache.is_token.shape[1])
    is_real = is_used if segment_id is None else is_used & (segment_id != 0)
    place, index, next_length = _destination(inputs.cache, is_ring, slot, length, is_real)
    position = length if inputs.positions is None else inputs.positions[row, 0 * row]

    cache, queries = results
    angles = None if rope is None else _cos_and_sin(position, steps, rope.amplitude, backend)
    token.store(angles, queries, (cache.keys, cache.values), place)
    store(cache.is_token.at[slot, index], place.is_stored, mask=place.is_stored)
    # Every warp reads the length and the id, and must have done so before they are overwritten.
    store(cache.length.at[slot], after_barrier(backend, next_length), mask=is_used)
    store(cache.last_id.at[slot], after_barrier(backend, last_id), mask=is_used)


def _ragged_kernel(rope: Rope | None, inputs: _RaggedInputs, results: tuple[tuple[Ref, ...], Ref]) -> None:
    index = pl.program_id(0)
    token = _Token(inputs.tokens, rope, index)
    angles = jax.tree.map(lambda ref: token.for_pairs(ref, index), inputs.angles)
    page, offset = (ref[0 * index, index] for ref in (inputs.places.pages, inputs.places.offsets))
    arrays, queries = results
    pages, page_size, _, _ = arrays[0].shape
    is_stored = is_page(page, pages) & (offset < page_size)
    token.store(angles, queries, arrays, _Place(keep(is_stored, page, 0), keep(is_stored, offset, 0), is_stored))


def _launch(kernel: Callable[..., None], name: str, inputs: _Inputs | _RaggedInputs, backend: Backend) -> Any:
    """Gives the updated cache and the queries. Triton has no e4m3 before sm_89, so a kernel takes its bits."""
    given, q = inputs.cache, inputs.tokens.q
    cache = jax.tree.map(lambda array: array.view(jnp.uint8) if array.dtype == FLOAT8 else array, given)
    results = jax.tree.map(shape_of, (cache, q))
    aliases = {leaf: leaf for leaf in range(len(jax.tree.leaves(cache)))}
    cache, q = launch(kernel, name, inputs._replace(cache=cache), results, (len(q),), TritonConfig(), backend, aliases)
    return jax.tree.map(lambda array, like: array.view(like.dtype), cache, given), q


def _token_axes(rows: str) -> _Tokens:
    of_keys = f"{rows} time heads.key"
    return _Tokens._make([f"{rows} time heads.query", "dim", of_keys, "dim", of_keys, None])


# The jit lets a model trace the kernel once, and not once for each layer.
@functools.partial(jax.jit, static_argnames=("rope", "is_ring", "backend"))
def run(
    cache: KvCache,
    slots: jax.Array | None,
    token: dict[str, jax.Array],
    norms: dict[str, RmsNorm],
    segment_ids: jax.Array | None,
    positions: jax.Array | None,
    *,
    rope: Rope | None,
    is_ring: bool,
    backend: Backend,
) -> tuple[KvCache, jax.Array]:
    """`token` holds the "query", the "key" and the "value". `norms` may hold one for each of the first two.

    XLA can split the call over an automatic mesh, unless a norm spans the heads.
    """
    inputs = _Inputs(cache, slots, _Tokens.of(token, norms), segment_ids, positions)
    kernel = functools.partial(_kernel, rope, is_ring, backend)

    def on_shards(inputs: _Inputs) -> tuple[KvCache, jax.Array]:
        inputs = inputs._replace(tokens=inputs.tokens._replace(steps=None if rope is None else phase_steps(rope)))
        return _launch(kernel, "layer_append", inputs, backend)

    if any(norm.spans_heads for norm in norms.values()):
        return on_shards(inputs)
    rows = "batch" if slots is None and cache.page_table is None else "rows"  # Else any row may write anywhere.
    of_tokens = _token_axes(rows)
    of_cache = KvCache(of_tokens.k, of_tokens.k, rows, rows, rows, rows)
    return partitioned(on_shards, inputs, _Inputs(of_cache, rows, of_tokens, rows, rows), (of_cache, of_tokens.q))


@functools.partial(jax.jit, static_argnames=("rope", "backend"))
def run_ragged(
    arrays: tuple[jax.Array, ...],
    places: Places,
    tokens: dict[str, jax.Array],
    norms: dict[str, RmsNorm],
    *,
    rope: Rope | None,
    backend: Backend,
) -> tuple[tuple[jax.Array, ...], jax.Array]:
    """As `run`, for tokens of [1, time, heads, dim]. `arrays` are the cache's keys and values."""
    inputs = _RaggedInputs(arrays, places, _Tokens.of(tokens, norms))
    kernel = functools.partial(_ragged_kernel, rope)

    def on_shards(inputs: _RaggedInputs) -> tuple[tuple[jax.Array, ...], jax.Array]:
        if rope is not None:  # In the kernel, the threads of every head would compute the same sines.
            steps = jax.tree.map(lambda step: step[None], phase_steps(rope))
            inputs = inputs._replace(angles=cos_and_sin(inputs.places.positions.T, steps, rope.amplitude))
        return _launch(kernel, "layer_append_ragged", inputs, backend)

    if any(norm.spans_heads for norm in norms.values()):
        arrays, q = on_shards(inputs)
    else:
        axes = _token_axes("rows")
        arrays, q = partitioned(
            on_shards, inputs, _RaggedInputs((axes.k,) * 2, Places("", "", ""), axes), (axes.k, axes.q)
        )
    return arrays, q.reshape(tokens["query"].shape)
