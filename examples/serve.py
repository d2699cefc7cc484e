"""Serves the small hybrid model with continuous batching, a shared prefix, paged keys and speculation.

Each step admits the requests that there is room for, and calls the model once. While any prompt is unread, that call is
a ragged batch of prompts and of the other requests' next tokens. Otherwise it verifies a draft for every request. The
tokens are those of plain greedy decoding.
"""

import argparse
import collections
import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from examples import hybrid
from examples.hybrid import Hybrid
from pallas_attn.flax import OutOfPagesError, PageAllocator

STEP_TOKENS = 8  # in a ragged batch, of which each decoding request takes one and the prompts share the rest
PAGE_SIZE = 8
CAPACITY = 64  # tokens of one request, with the prefix

Pool = list[Any]  # each block's cache, of which the last is paged


class Request(NamedTuple):
    prompt: list[int]  # what follows the shared prefix
    new_tokens: int


class Event(NamedTuple):
    """What one request did in one step."""

    step: int
    slot: int
    request: int
    gained: int  # new tokens


@dataclasses.dataclass
class _Running:
    number: int
    text: list[int]  # the prefix, the prompt and the new tokens
    read: int  # how many of those are in the pool
    start: int  # of the new tokens in `text`
    stop: int

    @property
    def unread(self) -> list[int]:
        """The rest of the prompt, or else the last new token."""
        return self.text[self.read :]


@functools.partial(jax.jit, donate_argnums=1)
def _fork(model: Hybrid, pool: Pool, sources: jax.Array, targets: jax.Array) -> Pool:
    return [block.mixer.fork(cache, sources, targets) for block, cache in zip(model.blocks, pool, strict=True)]


@functools.partial(jax.jit, donate_argnums=1)
def _step(
    model: Hybrid, pool: Pool, tokens: jax.Array, cu_seqlens: jax.Array, slots: jax.Array
) -> tuple[jax.Array, Pool]:
    """The greedy token after each sequence."""
    logits, pool = model(tokens, cache=pool, slots=slots, cu_seqlens=cu_seqlens)
    return logits[0, cu_seqlens[1:] - 1].argmax(-1), pool


@functools.partial(jax.jit, donate_argnums=1)
def _speculate(model: Hybrid, pool: Pool, tokens: jax.Array, slots: jax.Array) -> tuple[jax.Array, jax.Array, Pool]:
    """Each row has its last new token, and then guesses. Gives the greedy token after each, and how many are right."""
    logits, drafts = model.draft(tokens, pool, slots)
    greedy = logits.argmax(-1)
    counts = 1 + jnp.cumprod(tokens[:, 1:] == greedy[:, :-1], 1).sum(1)
    pool = [block.mixer.accept(draft, counts) for block, draft in zip(model.blocks, drafts, strict=True)]
    return greedy, counts, pool


def guess(text: list[int], count: int) -> list[int]:
    """Prompt lookup, which needs no second model: each guess is what last followed the token before it."""
    successor = dict(itertools.pairwise(text))
    guesses = [text[-1]]
    for _ in range(count):
        guesses.append(successor.get(guesses[-1], guesses[-1]))
    return guesses[1:]


class Server:
    """Runs up to `rows` requests at once. One more row of the pool holds the prefix, and each request forks it."""

    def __init__(self, model: Hybrid, prefix: list[int], *, rows: int = 3, pages: int = 16, guesses: int = 3) -> None:
        self.model = model
        self.prefix = prefix
        self.rows = rows
        self.pages = pages
        self.guesses = guesses
        self.events: list[Event] = []
        self._running: dict[int, _Running] = {}  # by slot
        attention = model.attention.mixer.init_paged_cache(rows + 1, CAPACITY, pages=pages, page_size=PAGE_SIZE)
        self._pool: Pool = [*(block.mixer.init_cache(rows + 1) for block in model.recurrent), attention]
        self._pages = PageAllocator(attention)
        self._pages.reserve(rows, 0, len(prefix))
        for start in range(0, len(prefix), STEP_TOKENS):
            self._read({rows: prefix[start : start + STEP_TOKENS]})

    def serve(self, requests: Sequence[Request]) -> list[list[int]]:
        """Each request's new tokens."""
        if any(not request.prompt or request.new_tokens < 1 for request in requests):
            raise ValueError("Each request needs a prompt, and must ask for at least one token")
        waiting = collections.deque(enumerate(requests))
        results: list[list[int]] = [[] for _ in requests]
        step = 0
        while waiting or self._running:
            while waiting and self._admit(*waiting[0]):
                waiting.popleft()
            if not self._running:
                raise ValueError(f"Request {waiting[0][0]} needs more than the {self.pages} pages of the pool")
            before = {slot: len(running.text) for slot, running in self._running.items()}
            if self.guesses and all(running.read >= running.start for running in self._running.values()):
                self._verify_guesses()
            else:
                self._read_unread()
            for slot, running in list(self._running.items()):
                del running.text[running.stop :]
                self.events.append(Event(step, slot, running.number, len(running.text) - before[slot]))
                if len(running.text) == running.stop:
                    results[running.number] = running.text[running.start :]
                    del self._running[slot]
                    self._pages.release(slot)
            step += 1
        return results

    def _admit(self, number: int, request: Request) -> bool:
        slot = next((slot for slot in range(self.rows) if slot not in self._running), None)
        if slot is None:
            return False
        text, read = self.prefix + request.prompt, len(self.prefix)
        stop = len(text) + request.new_tokens
        try:  # A request gets all its pages at once, so that none can starve halfway.
            self._pages.fork(self.rows, slot, read)
            self._pages.reserve(slot, read, stop + self.guesses - read)
        except OutOfPagesError:
            self._pages.release(slot)
            return False
        # The fork replaces all that the row's last request left behind, so the row needs no `reset`.
        sources, targets = np.array([self.rows], np.int32), np.array([slot], np.int32)
        self._pool = _fork(self.model, self._pages.attach(self._pool), sources, targets)
        self._running[slot] = _Running(number, text, read, start=len(text), stop=stop)
        return True

    def _read(self, chunks: dict[int, list[int]]) -> list[int]:
        """Runs each slot's chunk. The arrays have one shape whatever they hold, so one program serves all steps."""
        idle = self.rows - len(chunks)
        joined = list(itertools.chain(*chunks.values()))
        tokens = np.array([joined + [0] * (STEP_TOKENS - len(joined))], np.int32)
        cu_seqlens = np.cumsum([0, *map(len, chunks.values()), *[0] * idle], dtype=np.int32)
        slots = np.array([*chunks, *[-1] * idle], np.int32)
        greedy, self._pool = _step(self.model, self._pages.attach(self._pool), tokens, cu_seqlens, slots)
        return greedy.tolist()[: len(chunks)]

    def _read_unread(self) -> None:
        """The shortest go first, so that no decoding request waits for a prompt."""
        chunks: dict[int, list[int]] = {}
        for slot, running in sorted(self._running.items(), key=lambda item: len(item[1].unread)):
            chunks[slot] = running.unread[: STEP_TOKENS - sum(map(len, chunks.values()))]
        for (slot, chunk), token in zip(chunks.items(), self._read(chunks), strict=True):
            running = self._running[slot]
            running.read += len(chunk)
            if not running.unread:
                running.text.append(token)

    def _verify_guesses(self) -> None:
        slots = np.full(self.rows, -1, np.int32)
        tokens = np.zeros((self.rows, 1 + self.guesses), np.int32)
        for row, (slot, running) in enumerate(self._running.items()):
            slots[row] = slot
            tokens[row] = [running.text[-1], *guess(running.text, self.guesses)]
        greedy, counts, self._pool = _speculate(self.model, self._pages.attach(self._pool), tokens, slots)
        greedy, counts = jax.device_get((greedy, counts))
        for row, running in enumerate(self._running.values()):
            running.text += greedy[row, : counts[row]].tolist()
            running.read = len(running.text) - 1


def decode_plainly(model: Hybrid, prefix: list[int], request: Request) -> list[int]:
    """One request alone, a token at a time, in a cache of its own."""
    cache = model.init_cache(1, CAPACITY)
    text = prefix + request.prompt
    start = len(text)
    for position in range(start + request.new_tokens - 1):
        following, cache = hybrid.next_token(model, np.array([[text[position]]], np.int32), cache)
        if position + 1 == len(text):
            text.append(following.item())
    return text[start:]


def draw_requests(random: np.random.Generator, count: int) -> tuple[list[int], list[Request]]:
    """A prefix of five facts, and requests that repeat some of them and then give one more key."""
    keys = random.choice(hybrid.KEYS, 5, replace=False)
    facts = np.stack([keys, hybrid.KEYS + random.integers(hybrid.VALUES, size=5)], 1)
    prompts = [random.permutation(facts).ravel()[: 2 * random.integers(5) + 1].tolist() for _ in range(count)]
    return facts.ravel().tolist(), [Request(prompt, int(random.integers(4, 25))) for prompt in prompts]


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m examples.serve", description=__doc__)
    parser.add_argument("--steps", type=int, default=300, help="of training")
    parser.add_argument("--requests", type=int, default=8)
    parser.add_argument("--guesses", type=int, default=3, choices=range(8), help="for each request and step")
    options = parser.parse_args(arguments)
    if options.steps < 0 or options.requests < 1:
        parser.error("--steps must be at least 0, and --requests at least 1")
    model = Hybrid(rngs=nnx.Rngs(0))
    if options.steps:
        model, _ = hybrid.train(model, options.steps)
    prefix, requests = draw_requests(np.random.default_rng(0), options.requests)
    # A GPU's default rounds float32 products to TF32, which could tip a near tie one way here and the other there.
    with jax.default_matmul_precision("highest"):
        server = Server(model, prefix, guesses=options.guesses)
        served = server.serve(requests)
        plain = [decode_plainly(model, prefix, request) for request in requests]
    for request, tokens in zip(requests, served, strict=True):
        print(f"{request.prompt} -> {tokens}")
    print(f"{sum(map(len, served))} tokens in {server.events[-1].step + 1} steps")
    if served != plain:
        parser.exit(1, f"Plain decoding gives other tokens: {plain}\n")
    print("Plain decoding gives the same tokens")


if __name__ == "__main__":
    main()
