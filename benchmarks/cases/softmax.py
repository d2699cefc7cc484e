"""Softmax attention's cases."""

import dataclasses
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

import pallas_attn
from benchmarks.cases.base import DOCUMENT, Arrays, Case, Draw, OnAutomaticMesh, uneven_boundaries


@dataclasses.dataclass(frozen=True)
class Softmax(Case):
    causal: bool = True
    window: int | None = None
    soft_cap: float | None = None

    def inputs(self) -> Arrays:
        draw = Draw(self)
        q, k = (draw.tokens(heads, self.key_dim) for heads in (self.many, self.few))
        return {"q": q, "k": k, "v": draw.tokens(self.few, self.value_dim)}

    def call(self, inputs: Arrays, **options: Any) -> Any:
        arguments: dict[str, Any] = inputs | options
        return pallas_attn.flash_attention(**arguments, causal=self.causal, window=self.window, soft_cap=self.soft_cap)

    def _options(self) -> list[str]:
        window, cap = f"a window of {self.window}" if self.window else "", f"a soft cap of {self.soft_cap}"
        return ["not causal" * (not self.causal), window, cap if self.soft_cap else ""]

    def visible_pairs(self) -> float:
        """How many logits of one head are visible in one row."""
        if self.packed:
            return (self.time // DOCUMENT * DOCUMENT**2 + (self.time % DOCUMENT) ** 2) / 2
        hidden = 0 if self.window is None else (self.time - self.window) ** 2
        return (self.time**2 - hidden) / (2 if self.causal else 1)

    def flops(self) -> dict[str, float]:
        per_channel = 2 * self.batch * self.many * self.visible_pairs()
        per_channel *= 6 if self.dtype == "float32" else 1  # three TF32 products, at half the rate
        return {
            "forward": per_channel * (self.key_dim + self.value_dim),
            "training": per_channel * (4 * self.key_dim + 3 * self.value_dim),
        }


@dataclasses.dataclass(frozen=True)
class SoftmaxOnAutomaticMesh(OnAutomaticMesh, Softmax):
    """Softmax attention there."""


@dataclasses.dataclass(frozen=True)
class UnevenDocuments(Softmax):
    """The rows are packed with documents of many lengths. One that crosses the end of a row is cut there."""

    documents: int = 16

    @property
    def boundaries(self) -> np.ndarray:
        """In the rows laid end to end."""
        tokens = self.batch * self.time
        return np.union1d(uneven_boundaries(self.documents, tokens), range(0, tokens, self.time)).astype(np.int32)

    def layout(self) -> Arrays:
        ids = np.searchsorted(self.boundaries, np.arange(self.batch * self.time), "right")
        return {"segment_ids": jnp.asarray(ids.reshape(self.batch, self.time), jnp.int32)}

    def _options(self) -> list[str]:
        return [*super()._options(), f"{self.documents} documents of uneven lengths"]

    def visible_pairs(self) -> float:
        return float(np.square(np.diff(self.boundaries)).sum() / 2 / self.batch)


@dataclasses.dataclass(frozen=True)
class BlockCausal(Softmax):
    """Each query sees the keys up to the end of its own block, as in block diffusion."""

    causal: bool = False
    block: int = 256
    is_range: bool = False  # given as `key_range`, and not as a dense mask

    def layout(self) -> dict[str, Any]:
        tokens = jnp.arange(self.time, dtype=jnp.int32)
        stop = (tokens // self.block + 1) * self.block
        if self.is_range:
            return {"key_range": tuple(jnp.tile(edge, (self.batch, 1)) for edge in (0 * stop, stop))}
        return {"mask": (tokens[None] < stop[:, None])[None, None]}

    def sample(self, array: jax.Array) -> jax.Array:
        return array if array.dtype == bool else super().sample(array)

    def _options(self) -> list[str]:
        return [f"causal by blocks of {self.block}, as a `{'key_range' if self.is_range else 'mask'}`"]

    def visible_pairs(self) -> float:
        return self.time * (self.time + self.block) / 2


@dataclasses.dataclass(frozen=True)
class SoftmaxStep(Softmax):
    """The last queries on a full cache of `time` keys."""

    queries: int = 1
    trains: ClassVar[bool] = False

    def inputs(self) -> Arrays:
        q = Draw(self, seed=50).normal(self.batch, self.queries, self.many, self.key_dim)
        return super().inputs() | {"q": q.astype(self.dtype)}

    @property
    def lengths(self) -> np.ndarray:
        return np.full(self.batch, self.time, np.int32)

    def layout(self) -> Arrays:
        return {"kv_lengths": jnp.asarray(self.lengths)}

    def sample(self, array: jax.Array) -> jax.Array:
        return array[-1:] if array.ndim <= 2 else array[-1:, :, -(array.shape[2] // self.few) :]

    def _tokens(self) -> str:
        return f"{'decoding from' if self.queries == 1 else f'{self.queries} queries on'} {super()._tokens()} keys"

    def visible_pairs(self) -> float:
        return float(self.queries * (self.lengths.mean() - (self.queries - 1) / 2))


@dataclasses.dataclass(frozen=True)
class UnevenSoftmaxStep(SoftmaxStep):
    """Only the last row's cache is full."""

    short: int = 1024

    def inputs(self) -> Arrays:
        """Every row has the same values, as the caches have more entries than `Draw` can count."""
        one_row = SoftmaxStep(1, self.time, self.few, self.many, self.key_dim, self.value_dim).inputs()
        return {name: array.repeat(self.batch, 0) for name, array in one_row.items()}

    @property
    def lengths(self) -> np.ndarray:
        return np.array([self.short] * (self.batch - 1) + [self.time], np.int32)

    def moved_bytes(self) -> dict[str, int]:
        return {"forward": int(super().moved_bytes()["forward"] * self.lengths.mean() / self.time)}

    def _tokens(self) -> str:
        return f"decoding from 1 × {self.time} and {self.batch - 1} × {self.short} keys"


@dataclasses.dataclass(frozen=True)
class Float8SoftmaxStep(SoftmaxStep):
    def inputs(self) -> Arrays:
        """8 bits hold q's values too, so a peer that needs q in 8 bits has the same problem to solve."""
        narrow = {name: array.astype(jnp.float8_e4m3fn) for name, array in super().inputs().items()}
        return narrow | {"q": jax.lax.optimization_barrier(narrow["q"]).astype(self.dtype)}

    def _options(self) -> list[str]:
        return [*super()._options(), "a cache in FP8"]


@dataclasses.dataclass(frozen=True)
class PagedSoftmaxStep(SoftmaxStep):
    """The keys and values lie in pools, and each row's pages are scattered over them."""

    page_size: int = 64

    def inputs(self) -> Arrays:
        inputs = super().inputs()
        pools = {name: inputs[name].reshape(-1, self.page_size, *inputs[name].shape[2:]) for name in "kv"}
        return inputs | pools

    def layout(self) -> Arrays:
        pages = np.random.default_rng(0).permutation(self.batch * self.time // self.page_size)
        return super().layout() | {"page_table": jnp.asarray(pages.reshape(self.batch, -1), jnp.int32)}

    def sample(self, array: jax.Array) -> jax.Array:
        is_pool = array.ndim == 4 and array.shape[1] == self.page_size
        return array[:, :, -1:] if is_pool else super().sample(array)

    def _options(self) -> list[str]:
        return [*super()._options(), f"shuffled pages of {self.page_size}"]


CASES: dict[str, Case] = {
    "S1": Softmax(2, 8192, 8, 32, 128, 128),
    "S2": Softmax(4, 4096, 16, 16, 128, 128, causal=False),
    "S3": Softmax(4, 4096, 32, 32, 64, 64),
    "S4": Softmax(2, 8192, 2, 16, 256, 256),
    "S4-auto": SoftmaxOnAutomaticMesh(2, 8192, 2, 16, 256, 256),
    "S5": Softmax(2, 8192, 8, 32, 128, 128, window=1024),
    "S6": Softmax(2, 4096, 16, 16, 128, 128, "float32"),
    "S7": Softmax(2, 8192, 8, 32, 128, 128, packed=True),
    "S8": Softmax(4, 4096, 16, 16, 192, 128),
    "S9": Softmax(4, 4096, 8, 32, 64, 64, window=256),
    "S10": Softmax(16, 1024, 16, 16, 128, 128),
    "S11": UnevenDocuments(2, 8192, 2, 16, 256, 256),
    "S12": BlockCausal(2, 8192, 8, 32, 128, 128),
    "S12-range": BlockCausal(2, 8192, 8, 32, 128, 128, is_range=True),
    "S13": Softmax(2, 8192, 8, 16, 256, 256, soft_cap=50),
    "S14": Softmax(1, 8192, 2, 8, 512, 512),
    "D1": SoftmaxStep(8, 32768, 8, 32, 128, 128),
    "D1-fp8": Float8SoftmaxStep(8, 32768, 8, 32, 128, 128),
    "D2": SoftmaxStep(1, 131072, 2, 16, 256, 256),
    "D3": SoftmaxStep(2, 2048, 8, 32, 128, 128),
    "D4": PagedSoftmaxStep(8, 32768, 8, 32, 128, 128, page_size=64),
    "D4-p16": PagedSoftmaxStep(8, 32768, 8, 32, 128, 128, page_size=16),
    "D5": UnevenSoftmaxStep(64, 32768, 8, 32, 128, 128),
    "D6": SoftmaxStep(1, 32768, 8, 32, 128, 128, queries=512),
}
