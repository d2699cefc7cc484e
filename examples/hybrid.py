"""Trains a small hybrid model on associative recall, in packed sequences, and then decodes from it.

A document lists pairs of a key and a value, and then repeats the keys in another order, each followed by its value.
"""

import argparse
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import tqdm
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from pallas_attn.flax import Attention, AttentionCache, Draft, GatedDeltaNet, GatedDeltaNetCache, PagedAttentionCache

KEYS = VALUES = 16
LONGEST_DOCUMENT = 24


Cache = AttentionCache | PagedAttentionCache | GatedDeltaNetCache
Tokens = jax.Array | np.ndarray  # integers, [rows, time]


class Batch(NamedTuple):
    tokens: Tokens
    segment_ids: Tokens
    answers: Tokens  # the value to recall after each repeated key, and -1 elsewhere


def draw_batch(random: np.random.Generator, rows: int, time: int) -> Batch:
    """Documents of 2 to 6 pairs, packed until the next one does not fit."""
    tokens = np.zeros((rows, time), np.int32)
    segment_ids = np.zeros((rows, time), np.int32)
    answers = np.full((rows, time), -1, np.int32)
    for row in range(rows):
        start = 0
        while start + 4 * (pairs := int(random.integers(2, LONGEST_DOCUMENT // 4 + 1))) <= time:
            facts = np.stack([random.choice(KEYS, pairs, replace=False), KEYS + random.integers(VALUES, size=pairs)], 1)
            asked = random.permutation(facts)
            stop = start + 4 * pairs
            tokens[row, start:stop] = np.concatenate([facts, asked]).ravel()
            segment_ids[row, start:stop] = start + 1
            answers[row, start + 2 * pairs : stop : 2] = asked[:, 1]
            start = stop
    return Batch(tokens, segment_ids, answers)


def split_like(array: Tokens) -> NamedSharding | None:
    """On an explicit mesh, a lookup and a sum over split features must be told how to split their results."""
    sharding = jax.typeof(array).sharding
    return sharding if sharding.mesh.explicit_axes else None


class Block(nnx.Module):
    def __init__(self, mixer: Attention | GatedDeltaNet, features: int, rngs: nnx.Rngs) -> None:
        self.mixer: Any = mixer  # each block has its own kind of cache
        self.first_norm = nnx.RMSNorm(features, rngs=rngs)
        self.second_norm = nnx.RMSNorm(features, rngs=rngs)
        self.up = nnx.Linear(features, 2 * features, rngs=rngs)
        self.down = nnx.Linear(2 * features, features, rngs=rngs)

    @functools.partial(jax.jit, static_argnums=4)  # so that blocks of one kind are traced once
    def __call__(
        self,
        x: jax.Array,
        segment_ids: Tokens | None,
        cache: Cache | None,
        sequence_axis: str | tuple[str, ...] | None,
        **rows: jax.Array | None,
    ) -> tuple[jax.Array, Cache | None]:
        mixed = self.mixer(self.first_norm(x), segment_ids, cache=cache, sequence_axis=sequence_axis, **rows)
        if cache is not None:
            mixed, cache = mixed
        return self._after_mixing(x, mixed), cache

    @jax.jit
    def draft(self, x: jax.Array, cache: Cache, slots: jax.Array | None) -> tuple[jax.Array, Draft[Cache]]:
        mixed, draft = self.mixer.draft(self.first_norm(x), cache, slots=slots)
        return self._after_mixing(x, mixed), draft

    def _after_mixing(self, x: jax.Array, mixed: jax.Array) -> jax.Array:
        x += mixed.astype(x.dtype)
        return x + self.down(jax.nn.gelu(self.up(self.second_norm(x))), out_sharding=split_like(x))


class Hybrid(nnx.Module):
    """Gated DeltaNet blocks under one of attention. `options` go to those layers."""

    def __init__(
        self, features: int = 64, heads: int = 2, *, recurrent_blocks: int = 3, rngs: nnx.Rngs, **options: Any
    ) -> None:
        self.embed = nnx.Embed(KEYS + VALUES, features, rngs=rngs)
        self.recurrent = nnx.List[Block]()
        for own in map(nnx.Rngs, jax.random.split(rngs.params(), recurrent_blocks)):
            self.recurrent.append(Block(GatedDeltaNet(heads, features, **options, rngs=own), features, own))
        self.attention = Block(Attention(heads, features, **options, rngs=rngs), features, rngs)
        self.norm = nnx.RMSNorm(features, rngs=rngs)
        self.head = nnx.Linear(features, KEYS + VALUES, rngs=rngs)

    @property
    def blocks(self) -> list[Block]:
        return [*self.recurrent, self.attention]

    def init_cache(self, batch: int, capacity: int) -> list[Cache]:
        """One for each block. Stacking them for a `scan` would copy them all on every token."""
        recurrent = [block.mixer.init_cache(batch) for block in self.recurrent]
        return [*recurrent, self.attention.mixer.init_cache(batch, capacity)]

    def __call__(
        self,
        tokens: Tokens,
        segment_ids: Tokens | None = None,
        cache: Sequence[Cache | None] | None = None,
        sequence_axis: str | tuple[str, ...] | None = None,
        slots: jax.Array | None = None,
        cu_seqlens: jax.Array | None = None,
    ) -> tuple[jax.Array, list[Cache | None]]:
        x = self.embed(jnp.asarray(tokens), out_sharding=split_like(tokens))
        next_cache = []
        for block, own in zip(self.blocks, cache or [None] * len(self.blocks), strict=True):
            x, own = block(x, segment_ids, own, sequence_axis, slots=slots, cu_seqlens=cu_seqlens)
            next_cache.append(own)
        return self.head(self.norm(x)), next_cache

    def draft(
        self, tokens: Tokens, cache: Sequence[Cache], slots: jax.Array | None = None
    ) -> tuple[jax.Array, list[Draft[Cache]]]:
        """The logits after each proposed token, and each block's draft."""
        x = self.embed(jnp.asarray(tokens), out_sharding=split_like(tokens))
        drafts = []
        for block, own in zip(self.blocks, cache, strict=True):
            x, draft = block.draft(x, own, slots)
            drafts.append(draft)
        return self.head(self.norm(x)), drafts


def loss_of(model: Hybrid, batch: Batch, mesh: Mesh) -> jax.Array:
    """The mean cross-entropy of the answers, with rows and time split over the mesh."""

    @jax.shard_map(
        mesh=mesh,
        in_specs=(PartitionSpec(), PartitionSpec("data", "time")),
        out_specs=PartitionSpec(),
        check_vma=not model.attention.mixer.interpret,  # Pallas's interpreter cannot track it
    )
    def on_each_device(model: Hybrid, batch: Batch) -> jax.Array:
        logits, _ = model(batch.tokens, batch.segment_ids, sequence_axis="time" if mesh.shape["time"] > 1 else None)
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, jnp.maximum(batch.answers, 0))
        is_asked = (batch.answers >= 0).astype(jnp.float32)
        total, count = jax.lax.psum(((losses * is_asked).sum(), is_asked.sum()), mesh.axis_names)
        return total / count

    return on_each_device(model, batch)


def mesh_of(data: int = 1, time: int = 1) -> Mesh:
    """Time runs across processes, if there are several."""
    return Mesh(np.reshape(jax.devices()[: data * time], (time, data)), ("time", "data"))


def train(
    model: Hybrid, steps: int, *, rows: int = 16, time: int = 64, mesh: Mesh | None = None, progress: bool = True
) -> tuple[Hybrid, list[float]]:
    """The trained model, and each step's loss."""
    mesh = mesh or mesh_of()
    random = np.random.default_rng(0)
    losses = []
    schedule = optax.warmup_cosine_decay_schedule(1e-3, 1e-2, steps // 10 + 1, steps + 1)
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(schedule))

    @jax.jit
    def step(model: Hybrid, state: optax.OptState, batch: Batch) -> tuple[Hybrid, optax.OptState, jax.Array]:
        loss, gradients = jax.value_and_grad(loss_of)(model, batch, mesh)
        updates, state = optimizer.update(gradients, state, model)
        return optax.apply_updates(model, updates), state, loss

    model, state = jax.device_put((model, jax.jit(optimizer.init)(model)), NamedSharding(mesh, PartitionSpec()))
    for _ in (bar := tqdm.trange(steps, desc="training", disable=not progress)):
        batch = jax.device_put(draw_batch(random, rows, time), NamedSharding(mesh, PartitionSpec("data", "time")))
        model, state, loss = step(model, state, batch)
        losses.append(float(loss))
        bar.set_postfix(loss=f"{losses[-1]:.3f}")
    return model, losses


@functools.partial(jax.jit, donate_argnums=2)
def next_token(
    model: Hybrid, tokens: jax.Array, cache: Sequence[Cache | None]
) -> tuple[jax.Array, Sequence[Cache | None]]:
    logits, cache = model(tokens, cache=cache)
    return logits[:, -1:].argmax(-1), cache


def recall(model: Hybrid, facts: dict[int, int]) -> dict[int, int]:
    """Reads the facts in one call, and then decodes: it is given each key, last first, and goes on from its answer."""
    prompt = np.array([[token for key, value in facts.items() for token in (key, KEYS + value)]], np.int32)
    _, cache = next_token(model, prompt, model.init_cache(1, 2 * prompt.size))
    answers = {}
    for key in reversed(facts):
        answer, cache = next_token(model, np.array([[key]], np.int32), cache)
        answers[key] = answer.item() - KEYS
        _, cache = next_token(model, np.asarray(answer, np.int32), cache)
    return answers


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m examples.hybrid", description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--implementation")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32", help="of the attention layers")
    options = parser.parse_args(arguments)
    model = Hybrid(implementation=options.implementation, dtype=options.dtype, rngs=nnx.Rngs(0))
    model, losses = train(model, options.steps)
    facts = {3: 11, 14: 2, 7: 7, 0: 5}
    print(f"loss {losses[0]:.3f} -> {losses[-1]:.3f}\nfacts    {facts}\nrecalled {recall(model, facts)}")


if __name__ == "__main__":
    main()
