"""What `Attention` does to q and k between their projections and the op: an RMS norm, and RoPE."""

import dataclasses

import jax
import jax.numpy as jnp

from pallas_attn.flax import rope
from pallas_attn.flax.calls import Projected
from pallas_attn.flax.heads import HeadShare
from pallas_attn.flax.parts import AllHeadsNorm, HeadNorm


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class QueryKey:
    norms: dict[str, HeadNorm | AllHeadsNorm]  # of "query" and of "key", if they have them
    turning: rope.Rope | None = dataclasses.field(metadata={"static": True})
    share: HeadShare = dataclasses.field(metadata={"static": True})

    def __call__(self, projected: Projected, positions: jax.Array) -> tuple[jax.Array, jax.Array]:
        return self._turned("query", projected["query"], positions), self._turned("key", projected["key"], positions)

    def _turned(self, name: str, x: jax.Array, positions: jax.Array) -> jax.Array:
        wide = x.astype(jnp.float32)
        norm = self.norms.get(name)
        if isinstance(norm, AllHeadsNorm):
            wide = norm(wide, self.share.axes if name == "query" else self.share.key_axes)
        elif norm is not None:
            wide = norm(wide)
        if self.turning is not None:
            wide = rope.rotated(wide, positions, self.turning)
        return wide.astype(x.dtype)
