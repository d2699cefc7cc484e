"""The host's record of who owns each page of a paged cache."""

from typing import Any

import jax
import numpy as np

from pallas_attn.core import checks
from pallas_attn.core.arrays import Tree, ceil_div
from pallas_attn.flax import key_cache
from pallas_attn.softmax.api import checked_window

_FINISH_THE_FORK = "First call layer.fork(pages.attach(pool), sources, targets) for that fork"


class OutOfPagesError(RuntimeError):
    """Too few pages are free. The call that raised it has changed nothing, so it can be made again later."""


class PageAllocator:
    """Hands out the pages of a paged cache, counts the rows that share each, and frees those that no row names.

    A row only ever gets to write to pages that are its alone. One allocator serves all layers whose caches have the
    same sizes and the same window. It runs on the host, outside `jax.jit`, and never waits for the device.

    `layer.fork` finds what to copy in the table. So after `fork`, the source must keep its pages and the target cannot
    be a source, until the table has been taken by `attach` or `table`. Either is an error.

    Args:
      cache: from `init_paged_cache`. Only its sizes are read, and all rows start with no pages.
      window: the layers' own. A row then gives back the pages behind it. If the window fits the capacity, rows are
        rings and may have any length.
    """

    def __init__(self, cache: key_cache.TokenCache, *, window: int | tuple[int, int] | None = None) -> None:
        table = key_cache.page_table_of(cache)
        if table is None:
            raise TypeError(f"cache must come from init_paged_cache, got {type(cache).__name__}")
        key_cache.check_table(cache)
        pages, self.page_size = key_cache.pages_of(cache)
        self.capacity = key_cache.capacity_of(cache)
        self.window = None if window is None else checked_window(window)[0] + 1  # with the query itself
        self._table = np.full(table.shape, -1, np.int32)
        self._users = np.zeros(pages, np.int32)  # how many rows name each page
        self._free = list(reversed(range(pages)))
        # The forks since the table was last taken: the entries that they read of each source, and their targets.
        self._sources: dict[int, np.ndarray] = {}
        self._targets: set[int] = set()

    @property
    def free_pages(self) -> int:
        return len(self._free)

    @property
    def table(self) -> np.ndarray:
        """A copy of the page table, with -1 where a row has no page."""
        self._sources, self._targets = {}, set()
        return self._table.copy()

    def attach(self, caches: Tree) -> Tree:
        """These caches with today's table in each one that is paged. They may be any pytree, such as a model's list."""
        own_table = self.table

        def attached(cache: Any) -> Any:
            if (table := key_cache.page_table_of(cache)) is None:
                return cache
            sizes, own = (
                (table.shape, key_cache.pages_of(cache)),
                (self._table.shape, (len(self._users), self.page_size)),
            )
            if sizes != own:
                raise ValueError(f"This allocator's table and pages have the sizes {own}, and a cache's have {sizes}")
            return cache._replace(page_table=own_table)

        return jax.tree.map(attached, caches, is_leaf=key_cache.keeps_tokens)

    def reserve(self, slot: int, length: int, count: int) -> None:
        """Gives a row that holds `length` tokens pages of its own for `count` more. It keeps any that it has there.

        Raises:
          OutOfPagesError: if too few pages are free.
        """
        slot = self._checked_slot("slot", slot)
        length, count = checks.count("length", length, least=0), checks.count("count", count, least=0)
        if not self._is_ring and length + count > self.capacity:
            raise ValueError(
                f"Row {slot} would need room for {length + count} tokens, and has a capacity of {self.capacity}"
            )
        # Only the entries up to the last new token take part, so the cost follows the length and not the capacity.
        row = self._table[slot, : ceil_div(length + count, self.page_size)].copy()
        is_read, is_written = self._entries_read(row, length), self._entries(row, length, length + count)
        if (row[is_read] < 0).any():
            raise ValueError(f"length={length} is not row {slot}'s, as it has no pages for some of those tokens")
        is_shared = (row >= 0) & (self._users[row] > 1)
        if (is_shared & is_written & is_read).any():
            raise ValueError(
                f"Row {slot} would write to a page that it shares: length={length} is less than it was when the row "
                "was forked. Fork only at a row's true length, and release a row before it takes a new request"
            )
        is_behind = self._entries(row, max(length - self.capacity, 0), length) & ~is_read
        row[(is_shared & is_written) | (is_behind & ~is_written)] = -1
        self._assign(slot, row, is_new=is_written & (row < 0))

    def fork(self, source: int, target: int, length: int) -> None:
        """Prepares `layer.fork` from a row that holds `length` tokens. The target first loses the pages that it had.

        The two rows share all full pages, and the target gets a free page for each that `layer.fork` must copy. Rings
        share nothing, as they come back to write to their pages.

        Raises:
          OutOfPagesError: if too few pages are free.
        """
        source, target = self._checked_slot("source", source), self._checked_slot("target", target)
        length = checks.count("length", length, least=0, most=np.inf if self._is_ring else self.capacity)
        if source == target:
            raise ValueError(f"source and target must differ, got {source} for both")
        if source in self._targets:
            raise ValueError(f"Row {source} cannot be a source yet, as it is the target of a fork. {_FINISH_THE_FORK}")
        row = self._table[source]
        is_read = self._entries_read(row, length)
        if (row[is_read] < 0).any():
            raise ValueError(f"length={length} is not row {source}'s, as it has no pages for some of those tokens")
        is_shared = is_read & self._entries(row, 0, 0 if self._is_ring else length - length % self.page_size)
        self._assign(target, np.where(is_shared, row, -1), is_new=is_read & ~is_shared)
        self._sources[source] = is_read | self._sources.get(source, False)
        self._targets.add(target)

    def release(self, slot: int) -> None:
        """Ends a row's request. Each of its pages becomes free, unless another row shares it."""
        slot = self._checked_slot("slot", slot)
        self._assign(slot, np.full_like(self._table[slot], -1), is_new=np.zeros(self._table.shape[1], bool))

    @property
    def _is_ring(self) -> bool:
        return self.window is not None and self.window <= self.capacity

    def _checked_slot(self, name: str, slot: int) -> int:
        return checks.count(name, slot, least=0, most=len(self._table) - 1)

    def _entries(self, row: np.ndarray, start: int, stop: int) -> np.ndarray:
        """Whether each of a row's leading entries holds any of these positions."""
        first = start // self.page_size
        count = ceil_div(stop, self.page_size) - first if start < stop else 0
        return (np.arange(len(row)) - first) % self._table.shape[1] < count

    def _entries_read(self, row: np.ndarray, length: int) -> np.ndarray:
        """Those that the next query sees. As in `layer.fork`, the last token counts even with a window of 1."""
        return self._entries(row, 0 if self.window is None else max(length - max(self.window - 1, 1), 0), length)

    def _assign(self, slot: int, row: np.ndarray, is_new: np.ndarray) -> None:
        """Makes these the slot's leading entries of the table, with a free page in each new one."""
        old = self._table[slot, : len(row)]
        if slot in self._sources and (old != row)[self._sources[slot][: len(row)]].any():
            raise ValueError(f"Row {slot} must keep its pages, as it is the source of a fork. {_FINISH_THE_FORK}")
        dropped, added = old[(old != row) & (old >= 0)], row[(old != row) & (row >= 0)]
        freed = dropped[self._users[dropped] == 1]
        needed, available = int(is_new.sum()), len(self._free) + len(freed)
        if needed > available:
            raise OutOfPagesError(
                f"Row {slot} needs {needed} more pages, and {available} of {len(self._users)} are free"
            )
        self._users[dropped] -= 1
        self._users[added] += 1
        self._free += freed.tolist()
        row[is_new] = [self._free.pop() for _ in range(needed)]
        self._users[row[is_new]] = 1
        old[:] = row
