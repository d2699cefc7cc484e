"""The page allocator, against pages that hold the number of the token that was last written there."""

import collections
import itertools

import hypothesis
import hypothesis.strategies as st
import jax
import numpy as np
import pytest

from tests.flax.layers import cache_for, layer_of

from pallas_attn.flax import OutOfPagesError, PageAllocator  # isort: skip

pytestmark = pytest.mark.flax
ROWS, CAPACITY, PAGES, PAGE = 3, 16, 7, 4


@pytest.fixture(scope="module")
def cache():
    return jax.eval_shape(lambda: layer_of("softmax").init_paged_cache(ROWS, CAPACITY, pages=PAGES, page_size=PAGE))


class Rows:
    """What `layer(...)` and `layer.fork` do to the pages, for a caller that keeps to the true lengths."""

    def __init__(self, cache, window):
        self.pages = PageAllocator(cache, window=window)
        self.window = window
        self.memory = np.full((PAGES, PAGE), -1)
        self.texts = [[] for _ in range(ROWS)]
        self.tokens = itertools.count()

    def place(self, row, position):
        page = self.pages.table[row, position % CAPACITY // PAGE]
        assert page >= 0
        return page, position % PAGE

    def visible(self, row):
        length = len(self.texts[row])
        return range(0 if self.window is None else max(length - self.window + 1, 0), length)

    def write(self, row, count):
        if self.window is None:
            count = min(count, CAPACITY - len(self.texts[row]))
        self.pages.reserve(row, len(self.texts[row]), count)
        for _ in range(count - count // 3):  # as when some of a draft is rejected
            self.memory[self.place(row, len(self.texts[row]))] = token = next(self.tokens)
            self.texts[row].append(token)

    def fork(self, source, number):
        target = (source + 1 + number % (ROWS - 1)) % ROWS
        self.pages.fork(source, target, len(self.texts[source]))
        self.texts[target] = list(self.texts[source])
        for position in self.visible(source):
            self.memory[self.place(target, position)] = self.memory[self.place(source, position)]

    def end(self, row, number):
        self.texts[row] = []
        if number % 2:  # A row that was not released must not harm the others either.
            self.pages.release(row)


@pytest.mark.parametrize("window", [None, 6, CAPACITY])
def test_no_row_sees_anothers_tokens_and_no_page_is_lost(cache, window):
    actions = st.sampled_from([Rows.write, Rows.write, Rows.fork, Rows.end])

    @hypothesis.settings(max_examples=60)
    @hypothesis.given(st.lists(st.tuples(actions, st.integers(0, ROWS - 1), st.integers(0, 9)), min_size=25))
    def check(steps):
        rows = Rows(cache, window)
        for action, *arguments in steps:
            before = rows.pages.table
            try:
                action(rows, *arguments)
            except OutOfPagesError:
                np.testing.assert_array_equal(rows.pages.table, before)
            for row, text in enumerate(rows.texts):
                assert all(rows.memory[rows.place(row, position)] == text[position] for position in rows.visible(row))
            assert rows.pages.free_pages == len(np.setdiff1d(np.arange(PAGES), rows.pages.table))

    check()


def test_full_pages_are_shared_and_those_behind_a_window_are_freed(cache):
    pages = PageAllocator(cache)
    pages.reserve(0, 0, 10)
    pages.fork(0, 2, 10)
    assert pages.attach([cache])[0].page_table.tolist() == [[0, 1, 2, -1], [-1] * 4, [0, 1, 3, -1]]
    pages.release(0)
    assert pages.free_pages == PAGES - 3
    ring = PageAllocator(cache, window=3)
    for length in range(40):
        ring.reserve(1, length, 1)
        assert ring.free_pages >= PAGES - 2


def test_a_fork_must_reach_the_pool_before_its_source_changes(cache):
    """`layer.fork` would copy the source's new pages over those that the target shares with other rows."""
    pages = PageAllocator(cache)
    pages.reserve(0, 0, 6)
    pages.reserve(2, 0, 1)
    pages.fork(0, 1, 6)
    for change in lambda: pages.release(0), lambda: pages.fork(2, 0, 1), lambda: pages.reserve(0, 0, 1):
        with pytest.raises(ValueError, match="Row 0 must keep its pages"):
            change()
    with pytest.raises(ValueError, match="Row 1 cannot be a source yet"):
        pages.fork(1, 2, 6)
    pages.reserve(0, 6, 3)
    pages.fork(0, 2, 6)
    assert pages.attach(cache).page_table.tolist() == [[0, 1, 4, -1], [0, 3, -1, -1], [0, 2, -1, -1]]
    pages.release(0)
    assert pages.free_pages == PAGES - 3


def test_attach_looks_into_any_container_and_a_window_may_be_a_pair(cache):
    state = collections.namedtuple("State", "caches length")([cache, cache], 0)
    pages = PageAllocator(cache, window=(2, 0))
    pages.reserve(0, 0, 5)
    pages.reserve(0, 6, 1)
    assert [one.page_table[0].tolist() for one in pages.attach(state).caches] == [[-1, 1, -1, -1]] * 2


def test_bad_input(cache):
    pages = PageAllocator(cache)
    pages.reserve(0, 0, 9)
    pages.fork(0, 1, 9)
    pages.attach(cache)
    other = jax.eval_shape(lambda: layer_of("softmax").init_paged_cache(ROWS, CAPACITY, pages=5, page_size=PAGE))
    for message, run in {
        "must come from init_paged_cache": lambda: PageAllocator(cache_for(layer_of("softmax"), 1)),
        "slot must be from 0 to 2": lambda: pages.release(-1),
        "room for 17 tokens, and has a capacity of 16": lambda: pages.reserve(0, 9, 8),
        "length=13 is not row 0's": lambda: pages.fork(0, 2, 13),
        "length=5 is not row 2's": lambda: pages.reserve(2, 5, 1),
        "would write to a page that it shares": lambda: pages.reserve(1, 6, 1),
        "source and target must differ": lambda: pages.fork(1, 1, 9),
        "a cache's have": lambda: pages.attach(other),
        "Row 2 needs 4 more pages, and 3 of 7 are free": lambda: pages.reserve(2, 0, 16),
    }.items():
        with pytest.raises((TypeError, ValueError, OutOfPagesError), match=message):
            run()
