"""Linear attention's forward and backward passes, built from the one scan of `scan.py`, on Triton or on Mosaic.

Each gradient of linear attention is itself a linear attention, with other arrays as the queries, keys and values:

    result    direction    queries    keys    values    state
    out       forward      q          k       v         S
    dq        forward      dO         v       k         S^T
    dv        reverse      k          q       dO        dS
    dk        reverse      v          dO      q         dS^T

So without a gate, no chunk's state is ever stored. With a gate, dg needs each chunk's S and dS' side by side. The scan
for dv then stores dS', and one kernel computes dq, dk and dg. There are two ways for it to get S:

- The forward pass stores S too. The chunks are then independent, and a block can sum dq and dk over a group of heads.
- The kernel is the scan for dq, which holds S. That moves fewer bytes where no heads share q and k.

A normalised output is q^T S / q.z. Its backward pass divides dO by q.z, and gives each v an extra entry of 1 and each
dO an extra entry of -delta, where delta = dO . out. The two terms of `dO . v - delta` nearly cancel wherever v has a
mean, so the scans that lead to them are `precise`. There are two ways to get delta:

- The forward pass saves its output as hi and lo, and the scan for dv multiplies that by dO.
- A scan for dq that holds all of K computes delta from its own result, and no output is saved: `mosaic/normalize.py`.
"""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from pallas_attn.chunked import ragged
from pallas_attn.chunked.decay import floored
from pallas_attn.chunked.packing import CHUNK
from pallas_attn.chunked.ragged import RaggedBatch
from pallas_attn.chunked.recurrence import in_chunks, on_kernels, on_ragged_kernels
from pallas_attn.core.arrays import ceil_div, chunked, resize, shape_of, sum_groups
from pallas_attn.core.autodiff import PassAxes, Passes
from pallas_attn.linear import split
from pallas_attn.linear.algebra import Inputs, Options, State, is_decoding, state_or_zeros
from pallas_attn.linear.scan import (
    ChunkStates,
    Layout,
    Normalizer,
    Scan,
    ScanInputs,
    ScanKernel,
    ScanOutputs,
    TokenFactors,
    begin_of,
    count_layout_chunks,
)

Outputs = tuple[jax.Array, State]
_NO_STATE = State(None, None)


class _Residuals(NamedTuple):
    """What the forward pass saves for the backward pass, beside its inputs. Only a normalised one saves these three."""

    reciprocals: jax.Array | None = None  # 1 / q.z
    out: jax.Array | None = None
    out_lo: jax.Array | None = None
    chunk_states: ChunkStates | None = None


def _shape(*shape: int, dtype: DTypeLike = jnp.float32) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, dtype)


def _with_heads(array: jax.Array, heads: int) -> jax.ShapeDtypeStruct:
    """The shape of an array's gradient before the heads of a group are summed."""
    batch, time, _, dim = array.shape
    return _shape(batch, time, heads, dim, dtype=array.dtype)


def _transposed(state: jax.Array | None) -> jax.Array | None:
    return None if state is None else state.mT


@dataclasses.dataclass(frozen=True)
class _Problem:
    """One call of the op, from which each pass derives its scan."""

    kernel: ScanKernel
    inputs: Inputs
    layout: Layout
    options: Options
    residuals: _Residuals
    saves_states: bool  # whether the forward pass stores S for the backward pass

    @property
    def initial(self) -> State:
        return self.inputs.initial_state or _NO_STATE

    @property
    def scale(self) -> float:
        """The scale that the scans apply, last of all, so that it cannot push a float16 operand out of range.

        The final state's gradient is divided by it, so a scale of 0 goes into `q_factors` instead.
        """
        return self.options.scale or 1.0

    def q_factors(self, delta: jax.Array | None = None) -> TokenFactors:
        """The factors of the tokens of q and dO."""
        scale = jnp.float32(0) if self.options.scale == 0 else self.residuals.reciprocals
        return TokenFactors(scale, extra=None if delta is None else -delta)

    @property
    def dq_computes_delta(self) -> bool:
        widest = max(self.inputs.k.shape[3], self.inputs.v.shape[3])
        return self.options.normalize and self.inputs.g is None and widest <= self.kernel.max_dim_for_delta

    @property
    def pairs_chunks(self) -> bool:
        """Whether S and dS' are stored only once for each pair of chunks.

        With padding or a ragged batch, the kernels have more to compute, and fewer bytes would not make them faster.
        """
        _, time, _, value_dim = self.inputs.v.shape
        has_whole_chunks = time % CHUNK == 0 and not isinstance(self.layout, RaggedBatch) and self.layout.real is None
        return self.saves_states and has_whole_chunks and value_dim <= self.kernel.max_dim_for_pairs

    @property
    def reverse_heads(self) -> int:
        """The heads of a reverse scan. Query heads that share a state each carry a part of dS, unless it sums them."""
        return self.inputs.v.shape[2] if self.kernel.sums_groups else self.inputs.heads

    def scan(self, name: str, *, on_transposed_state: bool, reverse: bool = False) -> Scan:
        """On the transposed state, the scan's values are q or k, and its queries and keys are v and dO."""
        options, is_float16 = self.options, self.inputs.v.dtype == jnp.float16
        time = max(self.inputs.q.shape[1], self.inputs.k.shape[1])
        has_scales = self.q_factors().scale is not None
        has_gates = self.inputs.g is not None
        # In float16, an operand that holds cotangents gets a descale, as a loss scale can push it out of range. So does
        # a gated state, which may be far larger than the outputs that read it through a decay. A normalised call needs
        # none, as it multiplies in float32.
        rescales = is_float16 and not options.normalize
        return Scan(
            name,
            options.backend,
            self.scale,
            key_dim=self.inputs.k.shape[3],
            elu_on_keys=options.elu and not on_transposed_state,
            elu_on_values=options.elu and on_transposed_state,
            has_gates=has_gates,
            decays_state=has_gates or begin_of(self.layout) is not None,
            scales_queries=has_scales and not reverse,
            scales_keys=has_scales and reverse,
            group=self.inputs.heads // self.reverse_heads if reverse else 1,
            is_gradient=reverse or on_transposed_state,
            is_decoding=is_decoding(time, options.max_segments or 1),
            reverse=reverse,
            precise=options.normalize and is_float16,
            rescales_scores=rescales and on_transposed_state,
            rescales_state=rescales and (reverse or has_gates),
            pairs_chunks=self.pairs_chunks,
        )

    def run(self, scan: Scan, arrays: ScanInputs, wanted: ScanOutputs, q_factors: TokenFactors) -> ScanOutputs:
        """The tokens of q and dO are the queries of a forward scan, and the keys of a reverse one."""
        call = split.ScanCall(self.kernel, scan, arrays, self.inputs.g, self.layout)
        call = call._replace(of_keys=q_factors) if scan.reverse else call._replace(of_queries=q_factors)
        return (split.causal if self.options.causal else split.non_causal)(call, wanted)

    @property
    def per_query(self) -> jax.ShapeDtypeStruct:
        return _shape(*self.inputs.q.shape[:2], self.inputs.heads)

    def state_shapes(self, heads: int) -> tuple[jax.ShapeDtypeStruct, jax.ShapeDtypeStruct]:
        """The shapes of a state and of its key sum."""
        key_dim, value_dim = (self.kernel.padded_dim(x.shape[3]) for x in (self.inputs.k, self.inputs.v))
        shape = len(self.inputs.k), self.options.max_segments or 1, heads, key_dim
        return _shape(*shape, value_dim), _shape(*shape)

    def chunk_state_shapes(self, scan: Scan, heads: int, k_sum_length: int | None) -> ChunkStates:
        state, _ = self.state_shapes(heads)
        *_, key_dim, value_dim = state.shape
        batch, time, _, _ = self.inputs.k.shape
        chunks = batch, ceil_div(count_layout_chunks(self.layout, time), 2 if scan.pairs_chunks else 1), heads
        return ChunkStates(
            _shape(*chunks, value_dim, key_dim, dtype=jnp.float32 if scan.precise else self.inputs.v.dtype),
            descale=_shape(*chunks, value_dim) if scan.rescales_state else None,
            k_sum=None if k_sum_length is None else _shape(*chunks, k_sum_length),
        )


def _forward(
    kernel: ScanKernel,
    inputs: Inputs,
    layout: Layout,
    options: Options,
    *,
    is_differentiated: bool = True,
    saves_states: bool = False,
) -> tuple[Outputs, _Residuals]:
    problem = _Problem(kernel, inputs, layout, options, _Residuals(), saves_states)
    scan = problem.scan("linear_out", on_transposed_state=False)
    wanted = ScanOutputs(_shape(*problem.per_query.shape, inputs.v.shape[3], dtype=inputs.v.dtype))
    if options.normalize:
        scan = dataclasses.replace(scan, normalizer=Normalizer.FORWARD)
    if options.normalize and is_differentiated:
        wanted = wanted._replace(reciprocals=problem.per_query)
    saves_out = options.normalize and is_differentiated and not problem.dq_computes_delta
    if saves_out:
        scan = dataclasses.replace(scan, precise=True)
        wanted = wanted._replace(out_lo=wanted.out if inputs.v.dtype.itemsize == 2 else None)
    state, k_sum = problem.state_shapes(inputs.v.shape[2])
    if saves_states:
        stored = problem.chunk_state_shapes(scan, inputs.v.shape[2], k_sum.shape[3] if options.normalize else None)
        wanted = wanted._replace(chunk_states=stored)
    if options.return_state:
        wanted = wanted._replace(state=state, k_sum=k_sum if options.normalize else None)
    arrays = ScanInputs(inputs.q, inputs.k, inputs.v, state=problem.initial.kv, k_sum=problem.initial.k_sum)
    if options.return_state and isinstance(layout, RaggedBatch) and layout.slots is not None:
        results = _update_pool(problem, layout, scan, arrays, wanted)
    else:
        results = problem.run(scan, arrays, wanted, problem.q_factors())
    residuals = _Residuals(
        results.reciprocals, results.out if saves_out else None, results.out_lo, results.chunk_states
    )
    return (results.out, State(results.state, results.k_sum)), residuals


def _update_pool(
    problem: _Problem, sequences: RaggedBatch, scan: Scan, arrays: ScanInputs, wanted: ScanOutputs
) -> ScanOutputs:
    """The forward scan on a pool. Nothing may overwrite a state that another block has yet to read.

    All blocks of a head read its z, so XLA puts the new ones into their rows. All query heads of a group read its S, so
    a second scan without queries then updates that.
    """
    wanted = wanted._replace(state=shape_of(arrays.state))
    if problem.inputs.heads == arrays.state.shape[2]:
        results = problem.run(scan, arrays, wanted, problem.q_factors())
    else:
        out = problem.run(scan, arrays, ScanOutputs(wanted.out), problem.q_factors()).out
        out, pool = jax.lax.optimization_barrier((out, arrays.state))  # with no order, XLA would copy the pool
        scan, arrays = dataclasses.replace(scan, name="linear_states"), arrays._replace(queries=None, state=pool)
        results = problem.run(scan, arrays, wanted._replace(out=None), problem.q_factors())._replace(out=out)
    return results._replace(k_sum=ragged.with_final_states(arrays.k_sum, sequences, results.k_sum))


def _infer(kernel: ScanKernel, inputs: Inputs, layout: Layout, options: Options) -> Outputs:
    outputs, _ = _forward(kernel, inputs, layout, options, is_differentiated=False)
    return outputs


def _scan_for_dv(problem: _Problem, d_out: jax.Array, d_final: State, delta: jax.Array | None) -> ScanOutputs:
    """Computes dv and the initial state's gradient. It adds delta if the output was saved, and dS' under a gate."""
    inputs, saved = problem.inputs, problem.residuals
    heads = problem.reverse_heads
    state, k_sum = problem.state_shapes(heads)
    *_, key_dim, value_dim = state.shape
    scan = problem.scan("linear_dv", on_transposed_state=False, reverse=True)
    arrays = ScanInputs(inputs.k, inputs.q, d_out, saved_out=saved.out, saved_out_lo=saved.out_lo, state=d_final.kv)
    wanted = ScanOutputs(
        _with_heads(inputs.v, heads),
        state=None if problem.initial.kv is None else state,
        delta=None if saved.out is None else problem.per_query,
    )
    if inputs.g is None:
        return problem.run(scan, arrays, wanted, problem.q_factors(delta))

    if d_final.k_sum is None:
        wanted = wanted._replace(chunk_states=problem.chunk_state_shapes(scan, heads, None))
        return problem.run(scan, arrays, wanted, problem.q_factors())

    d_states = problem.chunk_state_shapes(scan, heads, key_dim)
    # In dk, dz cancels the part of dS' that comes from a mean in v, so this scan must be precise too.
    scan = dataclasses.replace(scan, normalizer=Normalizer.FOR_DV, precise=True)
    length = key_dim * ceil_div(value_dim, problem.kernel.tiling(scan, arrays).columns)  # of all partial sums of dz
    arrays = arrays._replace(k_sum=resize(d_final.k_sum, {3: length}))
    d_states = d_states._replace(k_sum=_shape(*d_states.kv.shape[:3], length))
    wanted = wanted._replace(k_sum=_shape(*k_sum.shape[:3], length), chunk_states=d_states)
    results = problem.run(scan, arrays, wanted, problem.q_factors())
    assert results.chunk_states is not None
    of_initial, of_chunks = (chunked(x, key_dim, axis=3).sum(3) for x in (results.k_sum, results.chunk_states.k_sum))
    return results._replace(k_sum=of_initial, chunk_states=results.chunk_states._replace(k_sum=of_chunks))


def _scan_for_dq(problem: _Problem, d_out: jax.Array, of_dv: ScanOutputs) -> ScanOutputs:
    """Computes dq. It adds dk and dg under a gate, and delta if the output was not saved."""
    inputs, options = problem.inputs, problem.options
    scan = problem.scan("linear_dq" if inputs.g is None else "linear_gradients", on_transposed_state=True)
    if options.normalize:
        scan = dataclasses.replace(
            scan, normalizer=Normalizer.FOR_DQ_DK, precise=True, computes_delta=problem.dq_computes_delta
        )
    needs_q = options.elu or scan.computes_delta or scan.has_gates
    arrays = ScanInputs(
        d_out,
        inputs.v,
        inputs.k,
        primal=inputs.q if needs_q else None,
        state=_transposed(problem.initial.kv),
        k_sum=problem.initial.k_sum,
        d_states=of_dv.chunk_states,
        chunk_states=problem.residuals.chunk_states,
    )
    wanted = ScanOutputs(_with_heads(inputs.q, inputs.heads), delta=problem.per_query if scan.computes_delta else None)
    if arrays.chunk_states is not None:
        batch, time, key_heads, _ = inputs.k.shape
        chunks, cores = count_layout_chunks(problem.layout, time), options.backend.device.cores
        parts = split.count_group_parts(batch * chunks * key_heads, inputs.v.shape[2] // key_heads, cores)
        dq, dk = (_with_heads(x, x.shape[2] * parts) for x in (inputs.q, inputs.k))
        wanted = ScanOutputs(dq, dk=dk, dg=problem.per_query)
    elif scan.has_gates:
        wanted = wanted._replace(dk=wanted.out, dg=problem.per_query)
    return problem.run(scan, arrays, wanted, problem.q_factors(of_dv.delta))


def _scan_for_dk(problem: _Problem, d_out: jax.Array, d_final: State, delta: jax.Array | None) -> ScanOutputs:
    """Computes dk and the initial key sum's gradient, for a call without a gate."""
    inputs, options = problem.inputs, problem.options
    scan = problem.scan("linear_dk", on_transposed_state=True, reverse=True)
    primal = inputs.k if options.elu else None
    arrays = ScanInputs(inputs.v, d_out, inputs.q, primal, state=_transposed(d_final.kv), k_sum=d_final.k_sum)
    wanted = ScanOutputs(_with_heads(inputs.k, problem.reverse_heads))
    if options.normalize:
        _, k_sum = problem.state_shapes(problem.reverse_heads)
        # dk = dS v + dz. A mean in v cancels between the two terms, but would not cancel in a rounding error of dS.
        scan = dataclasses.replace(scan, normalizer=Normalizer.FOR_DQ_DK, precise_read=inputs.v.dtype == jnp.bfloat16)
        wanted = wanted._replace(k_sum=k_sum)
    return problem.run(scan, arrays, wanted, problem.q_factors(delta))


def _backward(
    kernel: ScanKernel,
    inputs: Inputs,
    layout: Layout,
    residuals: _Residuals,
    cotangents: Outputs,
    options: Options,
) -> Inputs:
    problem = _Problem(kernel, inputs, layout, options, residuals, saves_states=residuals.chunk_states is not None)
    d_out, d_final = cotangents
    group = problem.reverse_heads // inputs.v.shape[2]
    # Where query heads each carry a partial sum of dS, each starts from an equal part of d_final.
    d_final = jax.tree.map(lambda x: x / (group * problem.scale), d_final)
    if d_final.k_sum is None:
        d_final = d_final._replace(k_sum=jax.tree.map(jnp.zeros_like, problem.initial.k_sum))

    if problem.dq_computes_delta:
        of_dq = _scan_for_dq(problem, d_out, ScanOutputs())
        # The scan for dv does not use delta. Passing it lets XLA build one array of factors for both dv and dk.
        of_dv = _scan_for_dv(problem, d_out, d_final, of_dq.delta)
    else:
        of_dv = _scan_for_dv(problem, d_out, d_final, None)
        of_dq = _scan_for_dq(problem, d_out, of_dv)
    if inputs.g is None:
        of_dk = _scan_for_dk(problem, d_out, d_final, of_dq.delta if problem.dq_computes_delta else of_dv.delta)
        dk, d_k_sum, dg = of_dk.out, of_dk.k_sum, None
    else:
        dk, d_k_sum, dg = of_dq.dk, of_dv.k_sum, sum_groups(of_dq.dg, inputs.g.shape[2])

    d_initial = jax.tree.map(lambda x: problem.scale * chunked(x, group, axis=2).sum(3), State(of_dv.state, d_k_sum))
    return Inputs(
        q=sum_groups(of_dq.out, inputs.q.shape[2]),
        k=sum_groups(dk, inputs.k.shape[2]),
        v=sum_groups(of_dv.out, inputs.v.shape[2]),
        g=dg,
        initial_state=None if inputs.initial_state is None else d_initial,
    )


def _run_chunks(kernel: ScanKernel, inputs: Inputs, layout: Layout, options: Options) -> Outputs:
    # This shapes the residuals, so the whole arrays decide it. A device's shard may have fewer heads in a group.
    saves_states = inputs.g is not None and kernel.takes_chunk_states(inputs, options)
    passes = Passes(
        forward=functools.partial(_forward, kernel, saves_states=saves_states),
        backward=functools.partial(_backward, kernel),
        infer=functools.partial(_infer, kernel),
        axes=PassAxes(),
    )
    if inputs.initial_state is None and options.normalize:  # the kernels need an array for z, but none for a zero S
        inputs = inputs._replace(initial_state=state_or_zeros(inputs, options)._replace(kv=None))
    if isinstance(layout, RaggedBatch):
        dims = kernel.padded_dim(inputs.k.shape[3]), kernel.padded_dim(inputs.v.shape[3])
        return on_ragged_kernels(passes, dims, inputs, layout, lambda sequences: sequences, options)
    return on_kernels(passes, kernel.padded_dim, inputs, layout, options, pads_tokens=False)


def run(kernel: ScanKernel, inputs: Inputs, segment_ids: jax.Array | None, options: Options) -> Outputs:
    """Runs linear attention, differentiably, on one language's scan."""
    return in_chunks(functools.partial(_run_chunks, kernel), inputs, segment_ids, options)


def run_ragged(kernel: ScanKernel, inputs: Inputs, sequences: RaggedBatch, options: Options) -> Outputs:
    """`run` for sequences with states of their own, as `recurrence.RunRagged` says."""
    g = None if inputs.g is None else floored(inputs.g, sequences.real)
    return _run_chunks(kernel, inputs._replace(g=g), sequences, options)
