"""Continues several prompts at once. No program's shapes depend on the prompts' lengths."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from examples.model.language_model import Cache, LanguageModel

CONTEXT = 8192  # the least capacity of a cache
GPU_CHUNK, CPU_CHUNK = 4096, 64  # A chunk takes the same time however few tokens it holds.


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
    logits = model.logits(x)
    key, own = (key, key) if sampling.temperature == 0 else jax.random.split(key)
    tokens = jnp.where(jnp.isfinite(logits.max(-1)), sample(logits, own, sampling), -1)
    return Step(tokens[:, None].astype(jnp.int32), logits, key)


_embed = jax.jit(LanguageModel.embed)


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


@functools.partial(jax.jit, static_argnums=(0, 1), donate_argnums=5)
def decode(
    structure: jax.tree_util.PyTreeDef,
    sampling: Sampling,
    leaves: list[jax.Array],
    tokens: jax.Array,
    key: jax.Array,
    caches: list[Cache],
) -> tuple[Step, list[Cache]]:
    """One token for each row. The model comes flattened, as flattening it takes longer than a GPU takes for a token."""
    model = jax.tree.unflatten(structure, leaves)
    x, next_caches = model.embed(tokens), []
    for block, cache in zip(model.layers, caches, strict=True):
        x, cache = block.cached(x, cache)
        next_caches.append(cache)
    return _choose(model, x[:, 0], key, sampling), next_caches


def steps(
    model: LanguageModel,
    prompts: list[list[int]],
    count: int,
    *,
    chunk: int,
    context: int = CONTEXT,
    sampling: Sampling = GREEDY,
    seed: int = 0,
) -> Iterator[Step]:
    """`count` tokens after each prompt. The caches hold `context` tokens, which is doubled until the longest fits."""
    if not all(prompts):
        raise ValueError("A prompt has no tokens")
    model.check_tokens(max(map(max, prompts)))
    while context < max(map(len, prompts)) + count:
        context *= 2
    caches = model.init_cache(len(prompts), context)
    step = _choose(model, prefill(model, prompts, caches, chunk), jax.random.PRNGKey(seed), sampling)
    yield step
    leaves, structure = jax.tree.flatten(model)
    queued = []
    for _ in range(count - 1):
        step, caches = decode(structure, sampling, leaves, step.tokens, step.key, caches)
        queued.append(step)
        if len(queued) > 1:  # A step is read once the next one is queued, so that the device never waits for Python.
            yield queued.pop(0)
    yield from queued
