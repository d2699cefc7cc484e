"""Runs the scan over a whole call: in parts where one row has too few heads to fill the GPU, and non-causally.

A part maps the state that enters it to `decay * S + B`. A scan with no readers gives B, and a weighted prefix sum
gives each part its true start.
"""

import dataclasses
import importlib
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pallas_attn.common.arrays import ceil_div, chunked, unchunked
from pallas_attn.common.segments import CHUNK, Documents
from pallas_attn.linear.scan import Operands, Results, Row, Scan, Side, make_table

_SHORTEST_PART = 8  # chunks
_FEWEST_PARTS = 3  # each part is scanned twice, so two would gain nothing


def kernels_of(name: str) -> ModuleType:
    return importlib.import_module(f"pallas_attn.linear.{name}")


def count_parts(slices: int, chunks: int, cores: int) -> int:
    """`slices` is how many independent sets of 64 value columns there are."""
    parts = min(cores // slices, chunks // _SHORTEST_PART)
    return parts if parts >= _FEWEST_PARTS else 1


class Call(NamedTuple):
    """A scan with everything but its states."""

    scan: Scan
    operands: Operands
    g: jax.Array | None
    documents: Documents
    readers: Side = Side()
    writers: Side = Side()


class _Parts(NamedTuple):
    """A call whose rows are cut into equal parts."""

    call: Call
    table: jax.Array
    number: int
    tokens: int  # in a part

    @staticmethod
    def of(call: Call) -> "_Parts":
        scan, operands, g, documents, readers, writers = call
        tiles = jax.tree.leaves(operands[:3])
        (batch, time), heads = tiles[0].shape[:2], max(tile.shape[2] for tile in tiles)
        size = kernels_of(scan.backend.name).chunk_size(scan, tiles[0])
        table = make_table(scan, g, readers, writers, documents, (batch, time), size)
        chunks = ceil_div(time, CHUNK)
        if documents.bounds is not None:
            return _Parts(call, table, 1, time)
        value_dim = (operands.state if operands.values is None else operands.values).shape[-1]
        parts = count_parts(batch * heads * ceil_div(value_dim, 64), chunks, scan.backend.device.cores)
        tokens = CHUNK * ceil_div(chunks, parts)
        bounds = np.minimum(np.arange(ceil_div(time, tokens) + 1, dtype=np.int32) * tokens, chunks * CHUNK)
        if len(bounds) > 2:
            call = call._replace(documents=documents._replace(bounds=jnp.asarray(np.tile(bounds, (batch, 1)))))
        return _Parts(call, table, len(bounds) - 1, tokens)

    def run(self, wanted: Results, **changes: Any) -> Results:
        """`wanted` has the shapes of an unsplit call's results. The states come back with one entry a part."""
        scan, operands, _, documents, *_ = self.call
        if self.number > 1:
            states = jax.tree.map(lambda x: x.update(shape=(x.shape[0], self.number, *x.shape[2:])), wanted[3:])
            wanted = Results(*wanted[:3], *states)
        if wanted.reciprocals is not None:
            batch, time, heads = wanted.reciprocals.shape
            shape = batch, heads, self.table.shape[2], self.table.shape[4]
            wanted = wanted._replace(reciprocals=wanted.reciprocals.update(shape=shape))
        results = kernels_of(scan.backend.name).scan(scan, operands._replace(**changes), self.table, documents, wanted)
        if wanted.reciprocals is None:
            return results
        return results._replace(reciprocals=unchunked(results.reciprocals, time, axis=2).swapaxes(1, 2))

    def written(self) -> Results:
        """B for each part. Query heads that would write the same state are scanned once."""
        _, writers, values, _, initial, sums = self.call.operands
        heads = max(self.table.shape[1], *(x.shape[2] for x in (writers, values, initial, sums) if x is not None))
        state = jax.ShapeDtypeStruct((len(values), 1, heads, writers.shape[3], values.shape[3]), jnp.float32)
        wanted = Results(
            state=state, sums=None if sums is None else state.update(shape=(*state.shape[:3], sums.shape[3]))
        )
        zeros = None if sums is None else jnp.zeros((len(sums), self.number, *sums.shape[2:]), jnp.float32)
        folding = self._replace(call=self.call._replace(scan=dataclasses.replace(self.call.scan, name="linear_states")))
        return folding.run(wanted, readers=None, slopes=None, state=None, sums=zeros)

    def starts(self, initial: jax.Array | None, written: jax.Array) -> jax.Array:
        """The state that enters each part: sum over earlier parts p of (the decay between) * B_p."""
        order, heads = slice(None, None, -1 if self.call.scan.reverse else 1), written.shape[2]
        chunks = self.tokens // self.table.shape[4]
        across = self.table[..., Row.ACROSS, 0]
        across = jnp.pad(across, ((0, 0), (0, 0), (0, self.number * chunks - across.shape[2])), constant_values=1)
        decays = chunked(across, chunks, axis=2).prod(-1)[..., order]
        first = jnp.zeros_like(written[:, :1]) if initial is None else jnp.repeat(initial, heads // initial.shape[2], 2)
        sources = jnp.concatenate([first, written[:, order][:, :-1]], 1)  # source p enters part p
        part, source, between = np.indices((self.number,) * 3)
        weights = jnp.where((source <= between) & (between < part), decays[:, :, None, None], 1.0).prod(-1)
        weights = jnp.tril(weights)
        weights = jnp.repeat(weights, heads // weights.shape[1], 1)
        return jnp.einsum("bhps,bsh...->bph...", weights, sources, precision="highest")[:, order]


def _combined(combine: Callable[[Any, jax.Array], jax.Array], call: Call, written: Results) -> dict[str, Any]:
    """`combine(initial, written)` for the state, and for the sums if there are any."""
    names = [name for name in ("state", "sums") if getattr(written, name) is not None]
    return {name: combine(getattr(call.operands, name), getattr(written, name)) for name in names}


def causal(call: Call, wanted: Results) -> Results:
    parts = _Parts.of(call)
    if parts.number == 1:
        return parts.run(wanted)
    written = parts.written()
    results = parts.run(wanted, **_combined(parts.starts, call, written))
    last = np.s_[:, :1] if call.scan.reverse else np.s_[:, -1:]
    return Results(*results[:3], *jax.tree.map(lambda x: x[last], results[3:]))


def non_causal(call: Call, wanted: Results) -> Results:
    """All writers, and then all readers."""
    writing = _Parts.of(call._replace(operands=call.operands._replace(readers=None), readers=Side()))
    written = writing.written()

    def total(initial: jax.Array | None, new: jax.Array) -> jax.Array:
        new = new.sum(1, keepdims=True)
        return new if initial is None else new + jnp.repeat(initial, new.shape[2] // initial.shape[2], 2)

    final = _combined(total, call, written)
    operands = call.operands._replace(writers=None, values=None, **final)
    reading = _Parts.of(call._replace(operands=operands, writers=Side()))
    results = reading.run(Results(*wanted[:3]), **jax.tree.map(lambda x: jnp.repeat(x, reading.number, 1), final))
    return results._replace(**{name: x for name, x in final.items() if getattr(wanted, name) is not None})
