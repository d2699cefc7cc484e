"""Softmax attention's cases."""

import dataclasses
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

import pallas_attn
from benchmarks.cases.base import DOCUMENT, Arrays, Case, Draw, OnAutomaticMesh


@dataclasses.dataclass(frozen=True)
class Softmax(Case):
    causal: bool = True
    window: int | None = None

    def inputs(self) -> Arrays:
        draw = Draw(self)
        q, k = (draw.tokens(heads, self.key_dim) for heads in (self.many, self.few))
        return {"q": q, "k": k, "v": draw.tokens(self.few, self.value_dim)}

    def call(self, inputs: Arrays, **options: Any) -> Any:
        arguments: dict[str, Any] = inputs | options
        return pallas_attn.flash_attention(**arguments, causal=self.causal, window=self.window)

    def _options(self) -> list[str]:
        return ["not causal" * (not self.causal), f"a window of {self.window}" if self.window else ""]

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
class SoftmaxStep(Softmax):
    """One query on a full cache of `time` keys."""

    trains: ClassVar[bool] = False

    def inputs(self) -> Arrays:
        return super().inputs() | {
            "q": Draw(self, seed=50).normal(self.batch, 1, self.many, self.key_dim).astype(self.dtype)
        }

    def layout(self) -> Arrays:
        return {"kv_lengths": jnp.full(self.batch, self.time)}

    def _tokens(self) -> str:
        return f"decoding from {super()._tokens()} keys"

    def visible_pairs(self) -> float:
        return self.time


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
    "D1": SoftmaxStep(8, 32768, 8, 32, 128, 128),
    "D2": SoftmaxStep(1, 131072, 2, 16, 256, 256),
    "D3": SoftmaxStep(2, 2048, 8, 32, 128, 128),
    "D4": PagedSoftmaxStep(8, 32768, 8, 32, 128, 128, page_size=64),
    "D4-p16": PagedSoftmaxStep(8, 32768, 8, 32, 128, 128, page_size=16),
}
