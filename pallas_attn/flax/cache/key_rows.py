"""Reads and writes the rows of a KV cache that one call uses, whether they are plain, rings or paged.

A token's position counts from the start of its document. Its index is where it lies in its row: the position itself,
or in a ring the position modulo the capacity.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Generic, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax

from pallas_attn.core.arrays import ceil_div, chunked, keep, keep_or_nan, put_along_time, take_along_time
from pallas_attn.core.pools import put_rows, take_rows
from pallas_attn.core.sequences import Sequences
from pallas_attn.decode.algebra import SPOILED, as_stored, continuation, is_page, starting_length
from pallas_attn.flax.key_cache import SomeTokenCache, capacity_of, page_table_of, pages_of, stored_arrays
from pallas_attn.flax.parallel.heads import LocalHeads

_VIEWED_PAGE = 128  # The window of a row that has no pages is read as pages of up to this size.


class Stored(NamedTuple):
    """A cache's keys and values, or whatever else it stores, as the op takes them."""

    arrays: tuple[jax.Array, ...]
    page_table: jax.Array | None


class Entries(NamedTuple):
    """What a cache holds for some positions. All arrays are [batch, time, ...]."""

    arrays: tuple[jax.Array, ...]  # in the order of the cache's fields
    is_token: jax.Array


class Window(NamedTuple):
    """The pages that hold the keys which each row's next query sees, oldest first."""

    stored: Stored
    length: jax.Array  # [batch]: the row's length, counted from the start of the first of those pages
    is_token: jax.Array  # [batch, keys], and False before the window


class Address(NamedTuple):
    """Coordinates in an array's first two axes, for each of [batch, time]. One out of range is never written."""

    rows: jax.Array | None  # None is each row's own.
    columns: jax.Array

    def take(self, array: jax.Array, fill: int = 0) -> jax.Array:
        if self.rows is None:
            return take_along_time(array, self.columns)
        return array.at[self.rows, self.columns].get(mode="fill", fill_value=fill, wrap_negative_indices=False)

    def put(self, array: jax.Array, items: jax.Array) -> jax.Array:
        if self.rows is None:
            return put_along_time(array, self.columns, as_stored(items, array.dtype))
        view = array.at[self.rows, self.columns]
        return view.set(as_stored(items, array.dtype), mode="drop", wrap_negative_indices=False)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class KeyRows(Generic[SomeTokenCache]):
    cache: SomeTokenCache
    slots: jax.Array | None
    window: int | None = dataclasses.field(metadata={"static": True})  # how many positions a query sees, with its own

    @property
    def capacity(self) -> int:
        return capacity_of(self.cache)

    @property
    def is_ring(self) -> bool:
        return self.window is not None and self.window <= self.capacity

    @property
    def is_far_larger_than_window(self) -> bool:
        """Reading a ring in place needs a mask of its whole capacity. Here it costs less to copy the window out."""
        return self.window is not None and self.capacity > 16 * self.window

    @property
    def length(self) -> jax.Array:
        return take_rows(self.cache.length, self.slots)

    @property
    def last_id(self) -> jax.Array:
        return take_rows(self.cache.last_id, self.slots)

    @property
    def continued_length(self) -> jax.Array:
        """The position of the next token, in a call that has no segment ids."""
        return starting_length(self.length, self.last_id != 0, self.capacity)

    @property
    def arrays(self) -> tuple[jax.Array, ...]:
        return tuple(stored_arrays(self.cache).values())

    def holds(self, length: jax.Array) -> jax.Array:
        """Whether a row of this length has all the keys that its last query sees."""
        return length >= 0 if self.is_ring else (length >= 0) & (length <= self.capacity)

    def _indices(self, positions: jax.Array, is_wanted: jax.Array) -> jax.Array:
        """A position that is not wanted, or that the row cannot hold, gets the capacity, which is out of range."""
        indices = positions % self.capacity if self.is_ring else jnp.minimum(positions, self.capacity)
        return keep(is_wanted & (positions >= 0), indices, self.capacity)

    def _in_rows(self, indices: jax.Array) -> Address:
        return Address(None if self.slots is None else self.slots[:, None], indices)

    def _in_keys(self, indices: jax.Array) -> Address:
        if (table := page_table_of(self.cache)) is None:
            return self._in_rows(indices)
        entries, offsets = jnp.divmod(indices, pages_of(self.cache)[1])
        pages = self._in_rows(entries).take(table, fill=-1)
        return Address(keep(indices < self.capacity, pages, -1), offsets)

    def _lacks_page(self, address: Address) -> jax.Array | None:
        if page_table_of(self.cache) is not None and address.rows is not None:
            return ~is_page(address.rows, pages_of(self.cache)[0])
        return None

    def gather(self, positions: jax.Array, is_wanted: jax.Array) -> Entries:
        """A position that is negative or not wanted is no token. A token whose page is missing has a value of NaN."""
        indices = self._indices(positions, is_wanted)
        address = self._in_keys(indices)
        is_token = (indices < self.capacity) & self._in_rows(indices).take(self.cache.is_token)
        *others, values = (keep(is_token, address.take(array)) for array in self.arrays)
        if (lacks_page := self._lacks_page(address)) is not None:
            values = keep_or_nan(~(is_token & lacks_page), values)
        return Entries((*others, values), is_token)

    def _replaced(self, **fields: jax.Array) -> Self:
        return dataclasses.replace(self, cache=self.cache._replace(**fields))

    def with_arrays(self, arrays: Sequence[jax.Array]) -> Self:
        return self._replaced(**dict(zip(stored_arrays(self.cache), arrays, strict=True)))

    def _with_lengths(self, is_token: jax.Array, length: jax.Array, last_id: jax.Array) -> Self:
        length, last_id = put_rows((self.cache.length, self.cache.last_id), self.slots, (length, last_id))
        return self._replaced(is_token=is_token, length=length, last_id=last_id)

    def _put(self, address: Address, arrays: Sequence[jax.Array]) -> Self:
        return self.with_arrays([address.put(old, new) for old, new in zip(self.arrays, arrays, strict=True)])

    def written(
        self, entries: Entries, positions: jax.Array, is_wanted: jax.Array, length: jax.Array, last_id: jax.Array
    ) -> Self:
        """These rows with the wanted entries stored. Unless the rows are rings, those past the capacity are dropped."""
        if self.is_ring:  # A scatter that names an index twice may keep either entry, so drop the older one.
            is_wanted &= positions >= (length - self.capacity)[:, None]
        indices = self._indices(positions, is_wanted)
        address = self._in_keys(indices)
        if (lacks_page := self._lacks_page(address)) is not None:
            length = keep(~((indices < self.capacity) & lacks_page).any(1), length, SPOILED)
        is_token = self._in_rows(indices).put(self.cache.is_token, entries.is_token)
        return self._put(address, entries.arrays)._with_lengths(is_token, length, last_id)

    def positions_of(self, sequences: Sequences) -> jax.Array:
        """[1, time]: the position of each token of a ragged batch, whose sequences have these rows."""
        return keep(sequences.is_real, sequences.for_tokens(self.continued_length) + sequences.offsets, 0)[None]

    def with_room_for(self, sequences: Sequences) -> tuple[Self, Address]:
        """These rows as they are after a ragged batch, but for its keys and values, and where those must go."""
        assert self.slots is not None
        length = self.continued_length + sequences.lengths
        positions = self.positions_of(sequences)
        is_wanted = sequences.is_real[None]
        if self.is_ring:
            is_wanted &= positions >= sequences.for_tokens(length)[None] - self.capacity
        indices = self._indices(positions, is_wanted).T
        by_token = dataclasses.replace(self, slots=sequences.for_tokens(self.slots))
        address = by_token._in_keys(indices)
        if (lacks_page := self._lacks_page(address)) is not None:
            spoiled = keep(((indices < self.capacity) & lacks_page)[:, 0], sequences.numbers, len(length))
            length = length.at[spoiled].set(SPOILED, mode="drop")
        is_token = by_token._in_rows(indices).put(self.cache.is_token, jnp.ones(indices.shape, bool))
        after = self._with_lengths(is_token, length, continuation(self.last_id, None, None).last_id)
        return after, jax.tree.map(jnp.transpose, address)

    def with_sequences(self, arrays: Sequence[jax.Array], sequences: Sequences) -> Self:
        """These rows with a ragged batch appended. Each of its `arrays` is [1, time, ...]."""
        after, address = self.with_room_for(sequences)
        return after._put(address, arrays)

    def among_latest(self, count: int, length: jax.Array) -> jax.Array:
        """[batch, capacity]: whether each index below the length holds a token of the `count` latest positions."""
        is_token = take_rows(self.cache.is_token, self.slots)
        if self.capacity <= count:
            return is_token
        age = (length[:, None] - 1 - jnp.arange(self.capacity, dtype=jnp.int32)[None]) % self.capacity
        return is_token & (age < count)

    def stored(self, *, in_place: bool, is_visible: jax.Array | None = None) -> Stored:
        """All keys and values of the call's rows. Unless `in_place`, they are copied out of a pool.

        `is_visible` is [batch, capacity]. A page in which nothing is visible may be missing from the table.
        """
        if (table := take_rows(page_table_of(self.cache), self.slots)) is not None:
            if is_visible is not None:
                table = keep(chunked(is_visible, pages_of(self.cache)[1], axis=1).any(2), table, 0)
            return _pages(self.arrays, table, in_place)
        if self.slots is not None and in_place:  # The op reads each row of the pool as one page.
            return Stored(self.arrays, jnp.maximum(self.slots, 0)[:, None])
        return Stored(take_rows(self.arrays, self.slots), None)

    def latest_pages(self, reach: int, *, in_place: bool) -> Window:
        """The pages of each row's latest `reach` positions, in a table that unrolls a ring."""
        is_paged = page_table_of(self.cache) is not None
        page_size = pages_of(self.cache)[1] if is_paged else math.gcd(self.capacity, _VIEWED_PAGE)
        length = self.continued_length[:, None]
        oldest = jnp.maximum(length - reach, 0)
        first = oldest // page_size * page_size
        positions = first + jnp.arange((ceil_div(reach, page_size) + 1) * page_size, dtype=jnp.int32)[None]
        indices = self._indices(positions, (positions >= oldest) & (positions < length))
        is_token = self._in_rows(indices).take(self.cache.is_token) & (indices < self.capacity)

        starts = self._indices(positions[:, ::page_size], chunked(is_token, page_size, axis=1).any(2))
        pages, offsets = self._in_keys(starts)
        assert pages is not None
        arrays = self.arrays
        if not is_paged:
            arrays = tuple(array.reshape(-1, page_size, *array.shape[2:]) for array in arrays)
            pages = pages * (self.capacity // page_size) + offsets // page_size
        stored = _pages(arrays, keep(starts < self.capacity, pages, 0), in_place)
        return Window(stored, jnp.maximum(length - first, 0)[:, 0], is_token)


def _pages(arrays: tuple[jax.Array, ...], table: jax.Array, in_place: bool) -> Stored:
    if in_place:
        return Stored(arrays, table)
    # The copy is a smaller pool. Its table has the same gaps, so that the op returns NaN for a missing page.
    pages = jnp.arange(table.size, dtype=jnp.int32).reshape(table.shape)
    return Stored(take_rows(arrays, table.ravel()), keep(is_page(table, len(arrays[0])), pages, -1))


def ordered(out: jax.Array, cache: SomeTokenCache, heads: LocalHeads) -> tuple[jax.Array, SomeTokenCache]:
    """Makes the next write to the cache wait for this read. Otherwise XLA copies the cache, to write first."""
    # A barrier marks all its arrays as varying over the mesh axes that split the heads, so only those that do pass.
    arrays = stored_arrays(cache)
    if not heads.axes:
        return lax.optimization_barrier((out, cache))
    if heads.replicates_keys or heads.key_heads is None:
        return out, cache
    out, arrays = lax.optimization_barrier((out, arrays))
    return out, cache._replace(**arrays)
