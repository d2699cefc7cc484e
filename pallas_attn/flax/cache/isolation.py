"""Keeps an inf or a NaN away from the tokens that must not depend on it.

Attention gives a hidden token the weight 0 in a matrix product, and 0 times inf is NaN. So one bad token would reach
the earlier tokens of its draft, and the later documents of its row. From there it would enter the next layer's cache.
The layers therefore replace such values by 0, and afterwards write NaN to the outputs that do depend on them.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_attn.core import collectives
from pallas_attn.core.arrays import Tree, keep, keep_or_nan
from pallas_attn.core.collectives import SequenceAxis
from pallas_attn.flax.documents import document_numbers


def has_non_finite(tree: object, axes: int) -> jax.Array:
    """Whether any array has an inf or a NaN, for each entry of their first `axes` axes."""
    flags = ((~jnp.isfinite(array)).any(tuple(range(axes, array.ndim))) for array in jax.tree.leaves(tree))
    return functools.reduce(jnp.logical_or, flags)


def zero_non_finite(tree: Tree, where: jax.Array) -> tuple[Tree, jax.Array]:
    """Replaces inf and NaN by 0 where the mask, which spans the leading axes, is true. Also says where it did so."""

    def zeroed(array: jax.Array) -> jax.Array:
        return keep(jnp.isfinite(array) | ~jnp.expand_dims(where, range(where.ndim, array.ndim)), array)

    return jax.tree.map(zeroed, tree), where & has_non_finite(tree, where.ndim)


def nan_from_first(is_bad: jax.Array, out: jax.Array) -> jax.Array:
    """NaN for each row's first bad token, and for all tokens after it."""
    return keep_or_nan(jnp.cumsum(is_bad, 1, dtype=jnp.int32) == 0, out)


class PackedRows(NamedTuple):
    """The documents of a call with a cache. Only the last one in each row stays in the cache."""

    documents: jax.Array  # [batch, time over all devices], numbered from 1; 0 is padding
    sequence_axis: SequenceAxis | None

    @staticmethod
    def of(segment_ids: jax.Array, sequence_axis: SequenceAxis | None) -> "PackedRows":
        ids = segment_ids if sequence_axis is None else collectives.gathered(segment_ids, sequence_axis)
        return PackedRows(document_numbers(ids), sequence_axis)

    @property
    def has_several(self) -> jax.Array:
        return self.documents.max(1) > 1

    @property
    def is_earlier(self) -> jax.Array:
        """[batch, time]: whether each token comes before its row's last document."""
        return self._local(self.documents < self.documents.max(1, keepdims=True))

    def nan_from_first(self, is_bad: jax.Array, is_bad_cache: jax.Array, out: jax.Array) -> jax.Array:
        """NaN from each bad token to the end of its document, and for a first document whose cache was bad."""
        if self.sequence_axis is not None:
            is_bad = collectives.gathered(is_bad, self.sequence_axis)
        is_bad = is_bad | (is_bad_cache[:, None] & (self.documents == 1))
        latest_bad_document = lax.cummax(keep(is_bad, self.documents, 0), 1)
        return keep_or_nan(self._local((self.documents == 0) | (self.documents != latest_bad_document)), out)

    def _local(self, array: jax.Array) -> jax.Array:
        if self.sequence_axis is None:
            return array
        time = array.shape[1] // lax.axis_size(self.sequence_axis)
        return lax.dynamic_slice_in_dim(array, lax.axis_index(self.sequence_axis) * time, time, axis=1)
