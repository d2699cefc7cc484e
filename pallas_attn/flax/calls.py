"""The records of a call to a layer: its arrays and their axes, its context on one device, and a draft."""

from typing import Generic, NamedTuple, Protocol, TypeAlias, TypedDict, TypeVar

import jax

from pallas_attn.core.backend import Backend
from pallas_attn.flax.heads import HeadShare

Projected: TypeAlias = dict[str, jax.Array]  # [batch, time, heads, ...] from each projection, by its name


class _Cache(Protocol):
    @property
    def last_id(self) -> jax.Array: ...


Cache = TypeVar("Cache", bound=_Cache)


class Draft(NamedTuple, Generic[Cache]):
    """What `draft` hands to `accept`. Pass it on whole: its fields are internal."""

    cache: Cache  # as it was before the draft
    tokens: Projected
    slots: jax.Array | None


jax.export.register_namedtuple_serialization(Draft, serialized_name="pallas_attn.flax.Draft")


class Operands(NamedTuple):
    """The arrays of a call other than its cache. Each kind of call has some of them."""

    x: jax.Array | None = None
    segment_ids: jax.Array | None = None
    positions: jax.Array | None = None
    slots: jax.Array | None = None  # a fork's targets
    sources: jax.Array | None = None
    counts: jax.Array | None = None
    draft: Projected | None = None


AXES = {
    "x": "batch time features",
    "segment_ids": "batch time",
    "positions": "batch time",
    "slots": "batch",
    "sources": "batch",
    "counts": "batch",
}


class Choice(TypedDict, total=False):
    """The keywords that choose an op's implementation."""

    implementation: str | None
    interpret: bool


class Context(NamedTuple):
    """All that a subclass learns of a call on one device, beside its input and its cache."""

    segment_ids: jax.Array | None
    positions: jax.Array | None  # the caller's own
    slots: jax.Array | None  # distinct and within the pool, or negative
    sequence_axis: str | None
    share: HeadShare
    decoding: Backend | None  # set if the call has a cache, and the kernels in decoding/ can run
