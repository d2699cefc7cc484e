"""A seeded run of requests that join, leave, reset, fork, prefill, decode, draft and share ragged calls in one pool."""

import dataclasses
import functools

import jax
import numpy as np

import pallas_attn as pa
from tests.flax.layers import FEATURES

from pallas_attn.flax import PageAllocator  # isort: skip

ROWS = 5  # of the pool
BATCH = 3
PREFILL = 11
DRAFT = 4
RAGGED = 24  # tokens, in up to ROWS sequences
LONGEST = 48


@functools.partial(jax.jit, donate_argnums=3)
def call(layer, x, ids, pool, slots):
    return layer(x, ids, cache=pool, slots=slots)


@functools.partial(jax.jit, donate_argnums=3)
def ragged_call(layer, x, cu_seqlens, pool, slots):
    return layer(x, cache=pool, slots=slots, cu_seqlens=cu_seqlens)


@functools.partial(jax.jit, donate_argnums=3)
def speculate(layer, x, counts, pool, slots):
    y, draft = layer.draft(x, pool, slots=slots)
    return y, layer.accept(draft, counts)


@functools.partial(jax.jit, donate_argnums=1)
def fork(layer, pool, sources, targets):
    return layer.fork(pool, sources, targets)


@functools.partial(jax.jit, donate_argnums=1)
def reset(layer, pool, slots):
    return layer.reset(pool, slots)


@dataclasses.dataclass(frozen=True)
class Request:
    id: int
    seen: np.ndarray  # [tokens, features]


class Run:
    """Keeps each output beside all the tokens that it may depend on."""

    def __init__(self, layer, pool, seed):
        self.layer = layer
        self.pool = pool
        self.random = np.random.default_rng(seed)
        self.requests = {}  # by slot
        self.last_id = 1  # which calls without ids give to an empty row
        self.restarts = 0
        self.histories = []
        self.outputs = []
        self.poisoned = 0
        self.pages = PageAllocator(pool, window=getattr(layer, "window", None)) if hasattr(pool, "page_table") else None

    def free_slots(self):
        return [slot for slot in self.random.permutation(ROWS) if slot not in self.requests]

    def with_pages(self, method, *arguments):
        if self.pages is not None:
            method(self.pages, *arguments)
            self.pool = self.pages.attach(self.pool)

    def reserve(self, slots, counts):
        for slot, count in zip(slots, counts, strict=True):
            if slot >= 0:
                self.with_pages(PageAllocator.reserve, slot, len(self.requests[slot].seen), count)

    def join(self):
        for slot in self.free_slots()[:1]:
            self.last_id += 1
            self.requests[slot] = Request(self.last_id, np.zeros((0, FEATURES), np.float32))
            self.prefill(including=slot)

    def restart(self, slot=None):
        """A new request takes over a short one's row and id. Its first call may be of any kind."""
        if slot is None:
            slot = min(self.requests, key=lambda slot: len(self.requests[slot].seen) or LONGEST)
        if self.random.integers(2):
            self.with_pages(PageAllocator.release, slot)
            self.pool = reset(self.layer, self.pool, np.int32([-1, slot]))
        else:  # The row keeps its pages, which others may share, and whatever it holds.
            self.pool = self.pool._replace(last_id=np.where(np.arange(ROWS) == slot, 0, self.pool.last_id))
        self.restarts += 1
        self.requests[slot] = Request(self.requests[slot].id, np.zeros((0, FEATURES), np.float32))

    def leave(self):
        if len(self.requests) > 2:
            slot = max(self.requests, key=lambda slot: len(self.requests[slot].seen))
            del self.requests[slot]
            self.with_pages(PageAllocator.release, slot)

    def fork(self):
        for source, target in zip(self.random.permutation(list(self.requests)), self.free_slots()[:1], strict=False):
            self.with_pages(PageAllocator.fork, source, target, len(self.requests[source].seen))
            self.requests[target] = self.requests[source]
            self.pool = fork(self.layer, self.pool, np.int32([-1, source]), np.int32([source, target]))

    def batch(self, time, including=None):
        """Slots in any order, of which some may be skipped, and their tokens."""
        slots = [slot for slot, request in self.requests.items() if len(request.seen) + time <= LONGEST]
        slots = self.random.permutation([*slots, *[-1] * max(1, BATCH - len(slots))])[:BATCH].astype(np.int32)
        if including is not None and including not in slots:
            slots[0] = including
        x = self.random.standard_normal((BATCH, time, FEATURES), np.float32)
        x[slots < 0] = np.nan
        return slots, x

    def record(self, slots, x, y, is_real, counts, has_ids=False):
        y = np.asarray(y).astype(np.float32)
        assert not y[slots < 0].any() and not y[~is_real].any()
        for row in np.flatnonzero(slots >= 0):
            request = self.requests[slots[row]]
            history = np.concatenate([request.seen, x[row, is_real[row]]])
            self.histories.append(history)
            self.outputs.append(y[row, is_real[row]])
            id_now = request.id if has_ids or len(request.seen) or not counts[row] else 1  # as an empty row starts
            self.requests[slots[row]] = Request(id_now, history[: len(request.seen) + counts[row]])

    def prefill(self, including=None):
        slots, x = self.batch(PREFILL, including)
        first, last = np.sort(self.random.integers(PREFILL, size=(2, BATCH, 1)), 0)
        is_real = (first <= np.arange(PREFILL)) & (np.arange(PREFILL) <= last)
        x[~is_real] = np.nan
        ids = np.int32([[self.requests[slot].id if slot >= 0 else 1] for slot in slots]) * is_real
        self.reserve(slots, is_real.sum(1))
        y, self.pool = call(self.layer, x, ids, self.pool, slots)
        self.record(slots, x, y, is_real, is_real.sum(1), has_ids=True)

    def decode(self):
        slots, x = self.batch(1)
        self.reserve(slots, [1] * BATCH)
        y, self.pool = call(self.layer, x, None, self.pool, slots)
        self.record(slots, x, y, np.ones((BATCH, 1), bool), [1] * BATCH)

    def draft(self):
        slots, x = self.batch(DRAFT)
        counts = self.random.integers(DRAFT + 1, size=BATCH, dtype=np.int32)
        self.reserve(slots, [DRAFT] * BATCH)
        y, self.pool = speculate(self.layer, x, counts, self.pool, slots)
        self.record(slots, x, y, np.ones((BATCH, DRAFT), bool), counts)

    def ragged(self):
        """Prompts, single tokens, and empty and skipped sequences. Now and then one request's first token is NaN."""
        slots = self.random.permutation([*self.requests, *[-1] * ROWS][:ROWS]).astype(np.int32)
        room = [LONGEST - len(self.requests[slot].seen) if slot >= 0 else 2 for slot in slots]
        wanted = np.minimum(self.random.choice([0, 1, 1, 2, 5, 17], ROWS), room)
        boundaries = np.minimum([0, *np.cumsum(wanted)], RAGGED).astype(np.int32)
        counts = np.diff(boundaries)
        is_real = (boundaries[:-1, None] <= np.arange(RAGGED)) & (np.arange(RAGGED) < boundaries[1:, None])
        is_real &= (slots >= 0)[:, None]
        x = self.random.standard_normal((1, RAGGED, FEATURES), np.float32)
        x[0, ~is_real.any(0)] = np.nan
        is_poisoned = is_real.any(1) & (self.random.random(ROWS) < 0.1)
        x[0, boundaries[:-1][is_poisoned]] = np.nan
        self.reserve(slots, counts)
        y, self.pool = ragged_call(self.layer, x, boundaries, self.pool, slots)
        y = np.asarray(y).astype(np.float32)
        assert not y[0, ~is_real.any(0)].any() and np.isnan(y[0, boundaries[:-1][is_poisoned]]).all()
        is_real &= ~is_poisoned[:, None]
        rows = np.where(is_real[..., None], y, 0)
        self.record(np.where(is_poisoned, -1, slots), x.repeat(ROWS, 0), rows, is_real, counts)
        for slot in slots[is_poisoned]:
            self.poisoned += 1
            self.restart(slot)


def assert_serves_as_full_calls(layer, plain, pool, seed=1, steps=120):
    """`plain` is the same layer, which runs each request from its start with no cache."""
    run = Run(layer, pool, seed)
    run.join()
    actions = run.join, run.leave, run.restart, run.fork, run.prefill, run.decode, run.draft, run.ragged
    for action in run.random.choice(actions, steps, p=[0.1, 0.14, 0.05, 0.1, 0.11, 0.15, 0.15, 0.2]):
        action()
    assert run.last_id > 3 and run.restarts > 1 and run.poisoned and max(map(len, run.histories)) > 24
    padded = np.stack([np.pad(history, ((0, LONGEST - len(history)), (0, 0))) for history in run.histories])
    full = np.asarray(jax.jit(lambda layer, x: layer(x))(plain, padded))
    want = [y[len(x) - len(got) : len(x)] for y, x, got in zip(full, run.histories, run.outputs, strict=True)]
    pa.testing.assert_close(np.concatenate(run.outputs), np.concatenate(want), dtype=layer.dtype or "float32")
