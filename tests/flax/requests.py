"""A seeded run of requests that join, leave, reset, fork, prefill, decode and draft in one pool."""

import dataclasses
import functools

import jax
import numpy as np

import pallas_attn as pa
from tests.flax.layers import FEATURES

ROWS = 5  # of the pool
BATCH = 3
PREFILL = 11
DRAFT = 4
LONGEST = 48


@functools.partial(jax.jit, donate_argnums=3)
def call(layer, x, ids, pool, slots):
    return layer(x, ids, cache=pool, slots=slots)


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
        self.table = np.array(pool.page_table) if hasattr(pool, "page_table") else None

    def free_slots(self):
        return [slot for slot in self.random.permutation(ROWS) if slot not in self.requests]

    def give_pages(self, slot, shared=()):
        if self.table is None:
            return
        self.table[slot] = -1
        free = np.setdiff1d(np.arange(len(self.pool[0])), self.table[[*self.requests, slot]])
        self.table[slot] = np.concatenate([shared, self.random.permutation(free)])[: self.table.shape[1]]
        self.pool = self.pool._replace(page_table=self.table.copy())

    def join(self):
        for slot in self.free_slots()[:1]:
            self.give_pages(slot)
            self.last_id += 1
            self.requests[slot] = Request(self.last_id, np.zeros((0, FEATURES), np.float32))
            self.prefill(including=slot)

    def restart(self):
        """A new request takes over a short one's row and id. Its first call may be of any kind."""
        slot = min(self.requests, key=lambda slot: len(self.requests[slot].seen) or LONGEST)
        self.give_pages(slot)
        if self.random.integers(2):
            self.pool = reset(self.layer, self.pool, np.int32([-1, slot]))
        else:
            self.pool = self.pool._replace(last_id=np.where(np.arange(ROWS) == slot, 0, self.pool.last_id))
        self.restarts += 1
        self.requests[slot] = Request(self.requests[slot].id, np.zeros((0, FEATURES), np.float32))

    def leave(self):
        if len(self.requests) > 2:
            del self.requests[max(self.requests, key=lambda slot: len(self.requests[slot].seen))]

    def fork(self):
        for source, target in zip(self.random.permutation(list(self.requests)), self.free_slots()[:1], strict=False):
            shares = self.table is not None and getattr(self.layer, "window", None) is None
            full_pages = len(self.requests[source].seen) // self.pool[0].shape[1] if shares else 0
            self.give_pages(target, self.table[source, :full_pages] if shares else ())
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
        y, self.pool = call(self.layer, x, ids, self.pool, slots)
        self.record(slots, x, y, is_real, is_real.sum(1), has_ids=True)

    def decode(self):
        slots, x = self.batch(1)
        y, self.pool = call(self.layer, x, None, self.pool, slots)
        self.record(slots, x, y, np.ones((BATCH, 1), bool), [1] * BATCH)

    def draft(self):
        slots, x = self.batch(DRAFT)
        counts = self.random.integers(DRAFT + 1, size=BATCH, dtype=np.int32)
        y, self.pool = speculate(self.layer, x, counts, self.pool, slots)
        self.record(slots, x, y, np.ones((BATCH, DRAFT), bool), counts)


def assert_serves_as_full_calls(layer, plain, pool, seed=1, steps=100):
    """`plain` is the same layer, which runs each request from its start with no cache."""
    run = Run(layer, pool, seed)
    run.join()
    actions = run.join, run.leave, run.restart, run.fork, run.prefill, run.decode, run.draft
    for action in run.random.choice(actions, steps, p=[0.1, 0.14, 0.06, 0.1, 0.16, 0.22, 0.22]):
        action()
    assert run.last_id > 3 and run.restarts > 1 and max(map(len, run.histories)) > 24
    padded = np.stack([np.pad(history, ((0, LONGEST - len(history)), (0, 0))) for history in run.histories])
    full = np.asarray(jax.jit(lambda layer, x: layer(x))(plain, padded))
    want = [y[len(x) - len(got) : len(x)] for y, x, got in zip(full, run.histories, run.outputs, strict=True)]
    pa.testing.assert_close(np.concatenate(run.outputs), np.concatenate(want), dtype=layer.dtype or "float32")
