"""Continues several prompts at once. No program's shapes depend on the prompts' lengths."""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from examples.model.language_model import Cache, LanguageModel

CONTEXT = 8192  # the least capacity of a cache
GPU_CHUNK, CPU_CHUNK = 4096, 64  # A chunk takes the same time however few tokens it holds.
GPU_AT_ONCE = 8  # tokens in a call of `decode`. Starting a call takes the host as long as a token takes a GPU.


class Sampling(NamedTuple):
    temperature: float = 0.0  # 0 takes the likeliest token.
    top_k: int | None = None
    top_p: float = 1.0


GREEDY = Sampling()


class Step(NamedTuple):
    tokens: jax.Array  # [batch, 1], and -1 where the logits are not finite
    logits: jax.Array  # [batch, vocabulary]
    key: jax.Array  # for the next step's draw


def sample(logits: jax.Array, key: jax.Array, sampling: Sampling) -> jax.Array:
    """A token for each row, from the `top_k` likeliest, and of those from the fewest that hold `top_p` of the mass."""
    if sampling.temperature == 0:
        return logits.argmax(-1)
    logits = (logits - logits.max(-1, keepdims=True)) / sampling.temperature
    if sampling.top_k is None and sampling.top_p == 1:
        return jax.random.categorical(key, logits)
    vocabulary = logits.shape[-1]
    best, tokens = jax.lax.top_k(logits, min(sampling.top_k or vocabulary, vocabulary))
    probabilities = jax.nn.softmax(best)
    mass_before = probabilities.cumsum(-1) - probabilities
    ranks = jax.random.categorical(key, jnp.where(mass_before < sampling.top_p, best, -jnp.inf))
    return jnp.take_along_axis(tokens, ranks[:, None], -1)[:, 0]


@functools.partial(jax.jit, static_argnums=3)
def _choose(model: LanguageModel, x: jax.Array, key: jax.Array, sampling: Sampling) -> Step:
    logits = model.logits(x[:, None])[:, 0]
    key, own = (key, key) if sampling.temperature == 0 else jax.random.split(key)
    tokens = jnp.where(jnp.isfinite(logits.max(-1)), sample(logits, own, sampling), -1)
    return Step(tokens[:, None].astype(jnp.int32), logits, key)


_embed = jax.jit(LanguageModel.embed)
_empty_caches = jax.jit(LanguageModel.init_cache, static_argnums=(1, 2))


@jax.jit
def _keep_last_tokens(last: jax.Array, x: jax.Array, cu_seqlens: jax.Array) -> jax.Array:
    """Each prompt's last token in this chunk replaces what the earlier chunks gave."""
    return jnp.where(jnp.diff(cu_seqlens)[:, None] > 0, x[0, cu_seqlens[1:] - 1], last)


def prefill(model: LanguageModel, prompts: list[list[int]], caches: list[Cache], chunk: int) -> jax.Array:
    """The last block's output at each prompt's last token. The list's caches are replaced by the filled ones.

    The prompts are laid end to end and cut into chunks, each of which is a ragged batch. A chunk gives each block
    enough work to hide Python's, so every kind of block is a program of its own, which compiles far sooner than the
    whole model.
    """
    boundaries = np.cumsum([0, *map(len, prompts)], dtype=np.int32)
    tokens = np.pad(np.concatenate(prompts, dtype=np.int32), (0, -int(boundaries[-1]) % chunk))
    last = jax.device_put(np.zeros((len(prompts), model.norm.weight.size), model.dtype))
    for start in range(0, len(tokens), chunk):
        cu_seqlens = jax.device_put((boundaries - start).clip(0, chunk))
        x = _embed(model, tokens[None, start : start + chunk])
        for index, block in enumerate(model.layers):
            x, caches[index] = block.cached(x, caches[index], cu_seqlens)
        last = _keep_last_tokens(last, x, cu_seqlens)
    return last


@functools.partial(jax.jit, static_argnums=(0, 1, 2), donate_argnums=5)
def decode(
    structure: jax.tree_util.PyTreeDef,
    sampling: Sampling,
    count: int,
    leaves: list[jax.Array],
    last: Step,
    caches: list[Cache],
) -> tuple[list[Step], list[Cache]]:
    """`count` tokens for each row. The model comes flattened, as flattening it takes longer than a token on a GPU."""
    model = jax.tree.unflatten(structure, leaves)

    def advance(carry: tuple[Step, list[Cache]], _: None) -> tuple[tuple[Step, list[Cache]], Step]:
        last, caches = carry
        x, next_caches = model.embed(last.tokens), []
        for block, cache in zip(model.layers, caches, strict=True):
            x, cache = block.cached(x, cache)
            next_caches.append(cache)
        step = _choose(model, x[:, 0], last.key, sampling)
        return (step, next_caches), step

    (_, caches), stacked = jax.lax.scan(advance, (last, caches), length=count)
    return [Step(*fields) for fields in zip(*stacked, strict=True)], caches


def steps(
    model: LanguageModel,
    prompts: list[list[int]],
    count: int,
    *,
    chunk: int,
    at_once: int = 1,
    context: int = CONTEXT,
    sampling: Sampling = GREEDY,
    seed: int = 0,
) -> Iterator[Step]:
    """`count` tokens after each prompt, of which a call decodes `at_once`.

    The caches hold `context` tokens, which is doubled until the longest text fits.
    """
    if not all(prompts):
        raise ValueError("A prompt has no tokens")
    model.check_tokens(max(map(max, prompts)))
    calls = math.ceil((count - 1) / at_once)
    while context < max(map(len, prompts)) + 1 + calls * at_once:
        context *= 2
    caches = _empty_caches(model, len(prompts), context)
    queued = [_choose(model, prefill(model, prompts, caches, chunk), jax.random.PRNGKey(seed), sampling)]
    yield queued[0]
    leaves, structure = jax.tree.flatten(model)
    for call in range(calls):
        earlier = queued
        queued, caches = decode(structure, sampling, at_once, leaves, earlier[-1], caches)
        for step in queued:
            step.tokens.copy_to_host_async()
        if call:  # A call's steps are read once the next call is queued, so that the device never waits for Python.
            yield from earlier
    yield from queued[: count - 1 - (calls - 1) * at_once] if calls else ()
