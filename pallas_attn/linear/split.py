"""Splits a long sequence over the SMs when a call has too few heads to fill the GPU, and runs non-causal calls.

Each part of the sequence changes the state as S -> decay * S + B, where `decay` is the product of the part's gates.

1. A scan without queries computes B for all parts in parallel, each from a state of zeros.
2. XLA composes those into each part's initial state. Every earlier part is included, however much it has decayed.
3. The full scan runs all parts in parallel, each from its initial state.

A non-causal call takes the same three steps, but every part starts from the sum of all the Bs, and only reads it.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pallas_attn.chunked.packing import CHUNK
from pallas_attn.chunked.ragged import RaggedBatch
from pallas_attn.core.arrays import ceil_div, chunked
from pallas_attn.linear.scan import (
    Factor,
    Layout,
    Normalizer,
    Scan,
    ScanInputs,
    ScanKernel,
    ScanOutputs,
    TokenFactors,
    chunk_factors,
    in_token_order,
)

_SHORTEST_PART = 8  # chunks
_FEWEST_PARTS = 3  # each part is scanned twice, so two would gain nothing
_SMALLEST_GROUP = 8  # heads; each part stores a dq and a dk, which XLA adds


def count_parts(column_blocks: int, chunks: int, cores: int) -> int:
    """How many parts fill the GPU, given the number of blocks of 64 value columns over all rows and heads."""
    parts = min(cores // column_blocks, chunks // _SHORTEST_PART)
    return parts if parts >= _FEWEST_PARTS else 1


def count_group_parts(blocks: int, group: int, cores: int) -> int:
    """Into how many parts the gradient kernels cut a group of heads, which is 1 if `blocks` already fill the GPU."""
    divisors = (parts for parts in range(1, group // _SMALLEST_GROUP + 1) if group % parts == 0)
    return max((parts for parts in divisors if blocks * parts <= 2 * cores), default=1)


class ScanCall(NamedTuple):
    """A scan over whole rows, with all that it reads."""

    kernel: ScanKernel
    scan: Scan
    arrays: ScanInputs
    g: jax.Array | None
    layout: Layout
    of_queries: TokenFactors = TokenFactors()
    of_keys: TokenFactors = TokenFactors()


def _count_states(scan: Scan, *sources: jax.Array | None, keys: jax.Array | None) -> int:
    """How many heads a scan needs for these arrays."""
    if scan.group > 1 and keys is not None:
        return keys.shape[2] // scan.group
    return max(x.shape[2] for x in sources if x is not None)


class _Split(NamedTuple):
    """A call whose rows are cut into equal parts. The kernels take each part as a span, like a document."""

    call: ScanCall
    parts: int
    tokens: int  # in a part

    @staticmethod
    def of(call: ScanCall) -> "_Split":
        arrays, layout = call.arrays, call.layout
        batch, time, _, _ = arrays.queries_or_keys.shape
        if isinstance(layout, RaggedBatch) or arrays.chunk_states is not None:
            return _Split(call, 1, time)
        heads = _count_states(call.scan, arrays.queries, arrays.keys, arrays.values, arrays.state, keys=arrays.keys)
        chunks = ceil_div(time, CHUNK)
        value_dim = (arrays.state if arrays.values is None else arrays.values).shape[-1]
        parts = count_parts(batch * heads * ceil_div(value_dim, 64), chunks, call.scan.backend.device.cores)
        tokens = CHUNK * ceil_div(chunks, parts)
        bounds = np.minimum(np.arange(ceil_div(time, tokens) + 1, dtype=np.int32) * tokens, chunks * CHUNK)
        if len(bounds) > 2:
            call = call._replace(layout=layout._replace(bounds=jnp.asarray(np.tile(bounds, (batch, 1)))))
        return _Split(call, len(bounds) - 1, tokens)

    @property
    def without_queries(self) -> ScanInputs:
        return ScanInputs(None, self.call.arrays.keys, self.call.arrays.values)

    @property
    def scan_without_queries(self) -> Scan:
        return dataclasses.replace(self.call.scan, name="linear_states", computes_delta=False)

    def factors(self, arrays: ScanInputs) -> jax.Array:
        """`chunk_factors`, in the size of chunk that the kernel chooses for these arrays."""
        call = self.call
        scan = self.scan_without_queries if arrays.queries is None else call.scan
        size = call.kernel.tiling(scan, arrays).tokens
        return chunk_factors(scan, call.g, call.of_queries, call.of_keys, call.layout, arrays.queries_or_keys, size)

    def launch(self, scan: Scan, arrays: ScanInputs, factors: jax.Array, wanted: ScanOutputs) -> ScanOutputs:
        """`wanted` has the shapes of an unsplit call's results, but a final state comes back for each part."""

        def for_each_part(state: jax.ShapeDtypeStruct | None) -> jax.ShapeDtypeStruct | None:
            return None if state is None else state.update(shape=(state.shape[0], self.parts, *state.shape[2:]))

        def by_token(partial_sums: jax.Array) -> jax.Array:
            scalars = jax.lax.collapse(partial_sums.sum(3), 2).swapaxes(1, 2)
            return in_token_order(self.call.layout, scalars, arrays.queries_or_keys.shape[1])

        if self.parts > 1:
            wanted = wanted._replace(state=for_each_part(wanted.state), k_sum=for_each_part(wanted.k_sum))
        results = self.call.kernel.launch(scan, arrays, factors, self.call.layout, wanted)
        reciprocals, delta, dg = jax.tree.map(by_token, (results.reciprocals, results.delta, results.dg))
        return results._replace(reciprocals=reciprocals, delta=delta, dg=dg)

    def local_states(self, factors: jax.Array, delta: jax.ShapeDtypeStruct | None = None) -> ScanOutputs:
        """Step 1: each part's B. The query heads that share a state are scanned only once."""
        call, arrays = self.call, self.without_queries
        given = call.arrays
        sources = given.keys, given.values, given.state, given.k_sum, factors.swapaxes(1, 2)
        leading = len(given.values), 1, _count_states(call.scan, *sources, keys=given.keys)
        dims = (call.kernel.padded_dim(x.shape[3]) for x in (given.keys, given.values))
        wanted = ScanOutputs(state=jax.ShapeDtypeStruct((*leading, *dims), jnp.float32), delta=delta)
        if given.k_sum is not None:
            batch, _, heads, length = given.k_sum.shape
            wanted = wanted._replace(k_sum=jax.ShapeDtypeStruct((*leading, length), jnp.float32))
            arrays = arrays._replace(k_sum=jnp.zeros((batch, self.parts, heads, length), jnp.float32))
        if delta is not None or call.scan.normalizer is Normalizer.FOR_DV:
            arrays = arrays._replace(saved_out=given.saved_out, saved_out_lo=given.saved_out_lo)
        return self.launch(self.scan_without_queries, arrays, factors, wanted)

    def initial_states(
        self, factors: jax.Array, initial: jax.Array | None, local: jax.Array | None
    ) -> jax.Array | None:
        """Step 2: the state that enters each part is the sum over earlier parts p of (the decay since p) * B_p."""
        if local is None:
            return None
        order = slice(None, None, -1 if self.call.scan.reverse else 1)
        heads = local.shape[2]
        chunks = self.tokens // factors.shape[4]
        decay_chunk = factors[:, :: ceil_div(factors.shape[1], heads), :, Factor.DECAY_CHUNK, 0]
        decay_chunk = jnp.pad(
            decay_chunk, ((0, 0), (0, 0), (0, self.parts * chunks - decay_chunk.shape[2])), constant_values=1
        )
        decays = chunked(decay_chunk, chunks, axis=2).prod(-1)[..., order]
        first = jnp.zeros_like(local[:, :1]) if initial is None else jnp.repeat(initial, heads // initial.shape[2], 2)
        sources = jnp.concatenate([first, local[:, order][:, :-1]], 1)  # source p enters part p
        part, source, between = np.indices((self.parts,) * 3)
        weights = jnp.where((source <= between) & (between < part), decays[:, :, None, None], 1.0).prod(-1)
        weights = jnp.tril(weights)
        weights = jnp.repeat(weights, heads // weights.shape[1], 1)
        return jnp.einsum("bhps,bsh...->bph...", weights, sources, precision="highest")[:, order]


def causal(call: ScanCall, wanted: ScanOutputs) -> ScanOutputs:
    """Runs a causal scan, in parts if that fills the GPU better."""
    split = _Split.of(call)
    factors = split.factors(call.arrays)
    if split.parts == 1:
        return split.launch(call.scan, call.arrays, factors, wanted)
    local_factors = split.factors(split.without_queries)  # XLA merges this with `factors` where they are equal
    local = split.local_states(local_factors)
    arrays = call.arrays._replace(
        state=split.initial_states(local_factors, call.arrays.state, local.state),
        k_sum=split.initial_states(local_factors, call.arrays.k_sum, local.k_sum),
    )
    results = split.launch(call.scan, arrays, factors, wanted)
    last = np.s_[:, :1] if call.scan.reverse else np.s_[:, -1:]
    state, k_sum = jax.tree.map(lambda x: x[last], (results.state, results.k_sum))
    return results._replace(state=state, k_sum=k_sum)


def _total(initial: jax.Array | None, local: jax.Array | None) -> jax.Array | None:
    if local is None:
        return None
    total = local.sum(1, keepdims=True)
    return total if initial is None else total + jnp.repeat(initial, total.shape[2] // initial.shape[2], 2)


def non_causal(call: ScanCall, wanted: ScanOutputs) -> ScanOutputs:
    """Sums all keys and values into one state, and then lets every query read that state."""
    summing = _Split.of(call._replace(arrays=call.arrays._replace(queries=None), of_queries=TokenFactors()))
    # delta belongs to the tokens of dO, which the first launch visits in a reverse scan, and the second otherwise.
    keys_delta, queries_delta = (wanted.delta, None) if call.scan.reverse else (None, wanted.delta)
    local = summing.local_states(summing.factors(summing.without_queries), keys_delta)
    state = _total(call.arrays.state, local.state)
    k_sum = _total(call.arrays.k_sum, local.k_sum)

    arrays = ScanInputs(call.arrays.queries, None, None, call.arrays.primal, state=state, k_sum=k_sum)
    reading = _Split.of(call._replace(arrays=arrays, of_keys=TokenFactors()))
    each_state, each_k_sum = jax.tree.map(lambda x: jnp.repeat(x, reading.parts, 1), (state, k_sum))
    arrays = arrays._replace(state=each_state, k_sum=each_k_sum)
    of_queries = wanted._replace(state=None, k_sum=None, delta=queries_delta)
    results = reading.launch(call.scan, arrays, reading.factors(arrays), of_queries)
    return results._replace(
        state=None if wanted.state is None else state,
        k_sum=None if wanted.k_sum is None else k_sum,
        delta=local.delta if call.scan.reverse else results.delta,
    )
