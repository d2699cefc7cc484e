"""The formulas of multi-head latent attention (MLA), which DeepSeek-V2 introduced.

A token's keys and values are linear in one short vector c, its latent. Head h has the key [c W_k[h], k_rope], whose
last part carries RoPE and is shared by all heads, and the value c W_v[h]. Both matrices can be moved to the query:

    q . k = [q_nope W_k[h]^T, q_rope] . [c, k_rope]             sum_j P_j v_j = (sum_j P_j c_j) W_v[h]

So a cache holds only L = [c, k_rope] for each token. The op is what remains between the two matrices: attention with
one key head, whose values are the first V columns of its keys.

    S = Q L^T        P = softmax(scale S)        O = P L[:, :V]

All heads read the same L, so a sequence's queries and heads are *folded* into the rows of one matrix Q: row
`token * heads + head`, as q already lies in memory. The online softmax is that of `softmax/algebra.py`.
"""

import dataclasses
from typing import NamedTuple

from jaxtyping import Array, Float, Int

from pallas_attn.core.backend import Backend
from pallas_attn.softmax.algebra import Logits


class Inputs(NamedTuple):
    q: Float[Array, "batch queries heads D"]
    latents: Float[Array, "rows keys D"]  # or a pool, [pages, page_size, D]


class Layout(NamedTuple):
    """Where each sequence's queries and latents lie. Without `cu_seqlens`, a sequence is a row of the batch."""

    kv_lengths: Int[Array, " sequences"] | None = None
    page_table: Int[Array, "sequences pages"] | None = None
    cu_seqlens: Int[Array, " sequences+1"] | None = None


@dataclasses.dataclass(frozen=True)
class Options:
    """The static part of a call."""

    backend: Backend
    logits: Logits
    value_dim: int
    causal: bool
