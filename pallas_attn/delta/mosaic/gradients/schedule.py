"""What the gradient kernel's warpgroups share: its arrays, its buffers, and the order of its jobs."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_attn.core.arrays import ceil_div, unravel
from pallas_attn.delta.algebra import Options
from pallas_attn.gpu.mosaic.launch import share_of
from pallas_attn.gpu.mosaic.ring import Ring
from pallas_attn.gpu.refs import Ref


class Slices(NamedTuple):
    """What is streamed, 64 columns of V at a time."""

    v_new: Ref
    dv: Ref
    d_out: Ref
    d_states: Ref  # dS'^T: [batch, heads, chunks, V, K]


class Head(NamedTuple):
    """What is loaded once for each chunk and head. dq and dk leave in the places of q and k."""

    q: Ref
    k: Ref
    scales: Ref
    packing: Ref


class Arrays(NamedTuple):
    slices: Slices
    head: Head
    checkpoints: Ref  # S^T: [batch, heads, checkpoints, V, K]
    documents: Ref  # `checkpoints.document_of_each_chunk`


class Results(NamedTuple):
    dq: Ref  # [batch, time, groups, K]
    dk: Ref
    dg: Ref  # [key blocks, batch, time in whole chunks, heads]: each block of K has a share
    d_beta: Ref


class Shares(NamedTuple):
    """What `queries` and `keys` hand to `pairs`: the gradients of the logs of the decays."""

    query_reads: Ref
    key_reads: Ref
    writes: Ref  # without beta
    states: Ref  # to be summed


class Buffers(NamedTuple):
    slices: Ring[Slices]
    heads: Ring[Head]
    state: Ref  # S^T: [slices, 64, key columns]
    query_weights: Ref  # the gradient of K Q^T
    key_weights: Ref  # the gradient of K K^T
    pair_logs: Ref  # the gradient of log D^T
    shares: Ref  # the `Shares` of each slot of `heads`
    state_ready: Ref  # a slice of S is loaded or rebuilt
    head_cleared: Ref  # the padding of q and k is 0
    weights_ready: Ref
    shares_ready: Ref
    operands_read: Ref  # q, k and the weights may be overwritten


class Job(NamedTuple):
    """One step of a block: a chunk of a head, for some columns of K."""

    step: jax.Array
    row: jax.Array
    chunk: jax.Array
    group: jax.Array
    member: jax.Array
    key_block: jax.Array
    head: jax.Array


@dataclasses.dataclass(frozen=True)
class Schedule:
    """A worker is `members` neighbouring blocks, which take the heads that share q and k, side by side.

    An item is the chunks between two checkpoints, for one group of heads and one block of K. Workers take the items in
    turn, in the order of time, so that only the last ones can be short.
    """

    options: Options
    batch: int
    chunks: int
    interval: int  # the chunks from one checkpoint to the next
    groups: int
    members: int
    key_blocks: int
    key_columns: int
    slices: int

    @property
    def _sequences(self) -> int:
        return self.batch * self.groups * self.key_blocks

    @property
    def _intervals(self) -> int:
        return ceil_div(self.chunks, self.interval)

    @property
    def workers(self) -> int:
        return min(self.options.backend.device.cores // self.members, self._sequences * self._intervals)

    def _worker(self) -> jax.Array:
        return lax.div(lax.axis_index("block"), self.members)

    def _items(self, intervals: int) -> jax.Array:
        """How many of this worker's items lie in the first intervals."""
        return share_of(intervals * self._sequences, self._worker(), self.workers)

    def steps(self) -> jax.Array:
        whole = self._items(self.chunks // self.interval)
        return whole * self.interval + (self._items(self._intervals) - whole) * (self.chunks % self.interval)

    def job(self, step: jax.Array) -> Job:
        turn, offset = lax.div(step, self.interval), lax.rem(step, self.interval)
        if short := self.chunks % self.interval:
            whole = self._items(self.chunks // self.interval)
            beyond = step - whole * self.interval
            turn = jnp.where(beyond < 0, turn, whole + lax.div(beyond, short))
            offset = jnp.where(beyond < 0, offset, lax.rem(beyond, short))
        item = self._worker() + turn * self.workers
        interval_index, row, group, key_block = unravel(item, self._intervals, self.batch, self.groups, self.key_blocks)
        member = lax.rem(lax.axis_index("block"), self.members)
        chunk = interval_index * self.interval + offset
        return Job(step, row, chunk, group, member, key_block, group * self.members + member)

    def has_checkpoint(self, documents: Ref | None, row: jax.Array, chunk: jax.Array) -> jax.Array:
        """Whether a chunk's state is loaded, and not rebuilt. The one past the end needs none rebuilt either."""
        is_loaded = (lax.rem(chunk, self.interval) == 0) | (chunk == self.chunks)
        if documents is None:
            return is_loaded
        before, own = jnp.maximum(chunk - 1, 0), jnp.minimum(chunk, self.chunks - 1)
        return is_loaded | (documents[row, before] != documents[row, own])
