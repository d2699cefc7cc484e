"""The records that describe one call of a layer: its arrays, its context on one device, and a draft."""

from collections.abc import Sequence
from typing import Any, Generic, NamedTuple, Protocol, TypeAlias, TypedDict, TypeVar

import jax

from pallas_attn.core.backend import Backend
from pallas_attn.core.collectives import SequenceAxis
from pallas_attn.core.dispatch import Implementation
from pallas_attn.core.sequences import Sequences
from pallas_attn.delta_step.algebra import MOST_TOKENS
from pallas_attn.flax.parallel.heads import LocalHeads

MOST_DRAFT_TOKENS = MOST_TOKENS  # All layers of a hybrid model take the same draft, so the delta rule's limit holds.

Projected: TypeAlias = dict[str, jax.Array]  # each projection's result, [batch, time, heads, ...], by its name
Boundaries: TypeAlias = jax.Array | Sequence[int]  # `cu_seqlens`, as a user may pass it
Table: TypeAlias = Sequence[Implementation[Any, Any]]  # an op's implementations


class _Cache(Protocol):
    @property
    def last_id(self) -> jax.Array: ...


Cache = TypeVar("Cache", bound=_Cache)


class Draft(NamedTuple, Generic[Cache]):
    """What `draft` returns for `accept`. Pass it on whole, as its fields are internal."""

    cache: Cache  # as it was before the draft
    tokens: Projected
    slots: jax.Array | None


jax.export.register_namedtuple_serialization(Draft, serialized_name="pallas_attn.flax.Draft")


class CallArrays(NamedTuple):
    """The arrays of a call other than its cache. Each of a layer's methods fills in some of them."""

    x: jax.Array | None = None
    segment_ids: jax.Array | None = None
    positions: jax.Array | None = None
    slots: jax.Array | None = None  # also a fork's targets
    sources: jax.Array | None = None
    counts: jax.Array | None = None
    draft: Projected | None = None
    cu_seqlens: Any = None  # `Boundaries`, and an array once it is checked
    mask: jax.Array | None = None
    bias: jax.Array | None = None
    key_range: tuple[jax.Array, jax.Array] | None = None


AXES = {
    "x": "batch time features",
    "segment_ids": "batch time",
    "positions": "batch time",
    "slots": "batch",
    "sources": "batch",
    "counts": "batch",
    "cu_seqlens": "boundaries",
    "mask": "#batch #heads #time #keys",
    "bias": "#batch #heads #time #keys",
    "key_range": "batch time",
}


class Choice(TypedDict, total=False):
    """The keywords that choose an op's implementation."""

    implementation: str | None
    interpret: bool


class Context(NamedTuple):
    """Everything that a layer's subclass needs to know of a call on one device, beside its input and its cache."""

    segment_ids: jax.Array | None
    positions: jax.Array | None  # those that the user passed
    slots: jax.Array | None  # distinct and within the pool, or negative
    sequence_axis: SequenceAxis | None
    heads: LocalHeads
    choice: Choice  # for the layer's main op
    decode_backend: Backend | None  # is set if the call has a cache and the kernels of `pallas_attn.decode` can run
    sequences: Sequences | None  # is set for a ragged batch, which has no segment ids and no sequence axis
    logit_options: dict[str, Any]  # those of `mask`, `bias` and `key_range` that the user passed
    sown: dict[str, jax.Array]  # The subclass may put arrays of [batch, heads] here, which the call then sows.

    @property
    def packing(self) -> dict[str, Any]:
        """The keywords that tell an op how the tokens divide into sequences."""
        if self.sequences is not None:
            return {"cu_seqlens": self.sequences.boundaries}
        return {"segment_ids": self.segment_ids, "sequence_axis": self.sequence_axis}

    @property
    def in_pool(self) -> dict[str, Any]:
        """Beside `packing`, the keywords with which an op updates a ragged call's rows of its `initial_state`."""
        assert self.sequences is not None
        return {"slots": self.slots, "has_initial_state": self.sequences.has_initial_state, "return_state": True}

    def choice_in(self, table: Table) -> Choice:
        """The choice for another op that the layer calls. One that lacks the named implementation picks its own."""
        return self.choice if any(row.name == self.choice["implementation"] for row in table) else {}
