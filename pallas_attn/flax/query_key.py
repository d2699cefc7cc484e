"""What `Attention` does to q and k between their projections and the op: an RMS norm, and RoPE."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax

from pallas_attn.core import collectives
from pallas_attn.core.arrays import keep
from pallas_attn.core.collectives import SequenceAxis
from pallas_attn.decode.algebra import Rope
from pallas_attn.flax.calls import Projected
from pallas_attn.flax.documents import TokenLayout, document_numbers
from pallas_attn.flax.parallel.heads import LocalHeads
from pallas_attn.flax.parts import AllHeadsNorm, HeadNorm
from pallas_attn.flax.rope import LongRope, positions_by_pair, rotate


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class QueryKey:
    norms: dict[str, HeadNorm | AllHeadsNorm]  # for "query" and "key", or empty
    rope: Rope | None = dataclasses.field(metadata={"static": True})
    heads: LocalHeads = dataclasses.field(metadata={"static": True})
    long_rope: LongRope | None = dataclasses.field(default=None, metadata={"static": True})
    sections: tuple[int, ...] | None = dataclasses.field(default=None, metadata={"static": True})
    sequence_axis: SequenceAxis | None = dataclasses.field(default=None, metadata={"static": True})
    is_draft: bool = dataclasses.field(default=False, metadata={"static": True})

    def __call__(
        self, projected: Projected, layout: TokenLayout, given: jax.Array | None
    ) -> tuple[jax.Array, jax.Array]:
        """The layout's positions count a document's cached tokens too. `given` are the user's own positions."""
        q, k = (self._normed(name, projected[name].astype(jnp.float32)) for name in ("query", "key"))
        if self.rope is not None:
            q, k = self._rotated(q, k, self.rope, layout, layout.positions if given is None else given)
        return q.astype(projected["query"].dtype), k.astype(projected["key"].dtype)

    def fits_append_kernel(self, given: jax.Array | None) -> bool:
        """That kernel knows our own norms, one set of frequencies, and one position for each token."""
        has_our_norms = all(type(norm) in (HeadNorm, AllHeadsNorm) for norm in self.norms.values())
        return has_our_norms and self.long_rope is None and (given is None or given.ndim == 2)

    def _normed(self, name: str, x: jax.Array) -> jax.Array:
        norm = self.norms.get(name)
        if isinstance(norm, AllHeadsNorm):
            return norm(x, self.heads.axes if name == "query" else self.heads.key_axes)
        return x if norm is None else norm(x)

    def _rotated(
        self, q: jax.Array, k: jax.Array, rope: Rope, layout: TokenLayout, positions: jax.Array
    ) -> list[jax.Array]:
        if positions.ndim == 3:
            assert self.sections is not None
            positions = positions_by_pair(positions, self.sections, len(rope.frequencies))
        if self.long_rope is None:
            return [rotate(x, positions, rope) for x in (q, k)]

        def largest(values: jax.Array) -> jax.Array:
            """A draft's later tokens may be rejected, so there each token goes by its own position."""
            return values if self.is_draft else _largest_in_document(values, layout.documents, self.sequence_axis)

        length = self.long_rope.original_length
        long = rope._replace(frequencies=self.long_rope.frequencies)
        is_long = largest(positions) >= length
        # A document that becomes long in this call has cached keys that the short frequencies rotated. They do not fit
        # its queries any more, and a key of NaN makes the row say so until it is reset.
        has_cached_keys = -largest(-layout.positions) > 0
        is_lost = is_long & has_cached_keys & (-largest(-positions) <= length)
        if layout.documents is not None:
            is_lost &= layout.documents != 0
        is_long = is_long[..., None, None]
        q, k = (jnp.where(is_long, rotate(x, positions, long), rotate(x, positions, rope)) for x in (q, k))
        return [q, keep(~is_lost, k, jnp.nan)]


def _largest_in_document(
    values: jax.Array, documents: jax.Array | None, sequence_axis: SequenceAxis | None
) -> jax.Array:
    """For each token, the largest value among the call's tokens of its document. All three are [batch, time]."""
    time = values.shape[1]
    documents = jnp.ones_like(values) if documents is None else documents
    if sequence_axis is not None:
        values, documents = (collectives.gathered(array, sequence_axis) for array in (values, documents))

    def in_row(values: jax.Array, numbers: jax.Array) -> jax.Array:
        return jax.ops.segment_max(values, numbers, len(values) + 1)[numbers]

    largest = jax.vmap(in_row)(values, document_numbers(documents))
    start = 0 if sequence_axis is None else lax.axis_index(sequence_axis) * time
    return lax.dynamic_slice_in_dim(largest, start, time, axis=1)
