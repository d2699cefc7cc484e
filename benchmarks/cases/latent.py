"""Latent attention's cases."""

import dataclasses
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

import pallas_attn
from benchmarks.cases.base import Arrays, Case, Draw

SCALE = 192**-0.5  # DeepSeek's, whose expanded keys have 128 + 64 dims


@dataclasses.dataclass(frozen=True)
class LatentStep(Case):
    """One query of `many` heads on a full cache of `time` latents. With a page size, they lie in shuffled pages."""

    page_size: int | None = None
    trains: ClassVar[bool] = False

    def inputs(self) -> Arrays:
        draw = Draw(self)
        latents = draw.normal(self.batch, self.time, self.key_dim).astype(self.dtype)
        q = draw.normal(self.batch, 1, self.many, self.key_dim).astype(self.dtype)
        return {"q": q, "latents": latents.reshape(-1, self.page_size or self.time, self.key_dim)}

    def layout(self) -> Arrays:
        lengths = {"kv_lengths": jnp.full(self.batch, self.time)}
        if self.page_size is None:
            return lengths
        pages = np.random.default_rng(0).permutation(self.batch * self.time // self.page_size)
        return lengths | {"page_table": jnp.asarray(pages.reshape(self.batch, -1), jnp.int32)}

    def call(self, inputs: Arrays, **options: Any) -> Any:
        arguments: dict[str, Any] = inputs | options
        return pallas_attn.latent_attention(**arguments, value_dim=self.value_dim, scale=SCALE)

    def sample(self, array: jax.Array) -> jax.Array:
        """The last row, with all its heads. A pool stays whole."""
        return array if self.page_size and array.ndim == 3 else array[-1:]

    def flops(self) -> dict[str, float]:
        return {"forward": 2.0 * self.batch * self.time * self.many * (self.key_dim + self.value_dim)}

    def _tokens(self) -> str:
        return f"decoding from {super()._tokens()} latents of {self.value_dim} + {self.key_dim - self.value_dim}"

    def _heads(self) -> str:
        return f"{self.many} heads"

    def _options(self) -> list[str]:
        return [f"shuffled pages of {self.page_size}" if self.page_size else ""]


CASES: dict[str, Case] = {
    "D7": LatentStep(32, 8192, 1, 32, 576, 512),
    "D7-p64": LatentStep(32, 8192, 1, 32, 576, 512, page_size=64),
    "D8": LatentStep(32, 8192, 1, 128, 576, 512),
}
