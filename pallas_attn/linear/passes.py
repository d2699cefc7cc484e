"""Linear attention's forward and backward passes on either language's scan.

With f(readers, writers, values) the scan, and F the same scan in reverse:

    out = f(q, k, v)        dq = f(dO, v, k)        dk = F(v, dO, q)        dv = F(k, q, dO)

So without a decay, no state is stored for any chunk. With one, dg needs each chunk's S and dS' side by side. The scan
for dv then stores dS', and the scan for dq, which holds S, gives dk and dg too: see `algebra.decayed_gradients`.

Normalising divides dO by the divisor, and gives v one more entry of 1 and dO one of -dO.out. The two terms of
`dO.v - dO.out` then nearly cancel wherever v has a mean, so the scans on that path are `precise`. The scan for dv takes
dO.out from a saved output. But dO.out is also `q . u`, where u is dq without that entry, so a scan for dq that holds
all of K can find it, and then no output is saved.
"""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from pallas_attn.chunked.packing import CHUNK, Documents
from pallas_attn.chunked.recurrence import in_chunks, on_kernels
from pallas_attn.core.arrays import ceil_div, chunked, resize, sum_groups
from pallas_attn.core.autodiff import Passes
from pallas_attn.linear import split
from pallas_attn.linear.algebra import Inputs, Options, State, state_or_zeros
from pallas_attn.linear.operands import Kernel, Operands, Results, Scan, Side, Stored, Sums
from pallas_attn.linear.split import Call

Outputs = tuple[jax.Array, State]
_NO_STATE = State(None, None)


class _Saved(NamedTuple):
    """What a normalised call keeps."""

    reciprocals: jax.Array | None = None
    out: jax.Array | None = None
    remainder: jax.Array | None = None


def _shape(*shape: int, dtype: DTypeLike = jnp.float32) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, dtype)


def _transposed(state: jax.Array | None) -> jax.Array | None:
    return None if state is None else state.mT


@dataclasses.dataclass(frozen=True)
class _Problem:
    """What all the scans of one call share."""

    kernel: Kernel
    inputs: Inputs
    documents: Documents
    options: Options
    saved: _Saved

    @property
    def initial(self) -> State:
        return self.inputs.initial_state or _NO_STATE

    @property
    def scale(self) -> float:
        """Every scan applies it last, so that no operand in float16 holds it. A scale of 0 is in `queries`."""
        return self.options.scale or 1.0

    def queries(self, dots: jax.Array | None = None) -> Side:
        scale = jnp.float32(0) if self.options.scale == 0 else self.saved.reciprocals
        return Side(scale, extra=None if dots is None else -dots)

    @property
    def finds_dots(self) -> bool:
        widest = max(self.inputs.k.shape[3], self.inputs.v.shape[3])
        return self.options.normalize and self.inputs.g is None and widest <= self.kernel.widest_to_find_dots

    @property
    def rescales(self) -> bool:
        """Loss scaling puts float16 cotangents near the end of their range. A normalised call has float32's."""
        return self.inputs.v.dtype == jnp.float16 and not self.options.normalize

    def scan(self, name: str, *, features_are_values: bool, reverse: bool = False) -> Scan:
        options = self.options
        forgets = self.inputs.g is not None or self.documents.begin is not None
        has_factors = self.documents.real is not None or options.normalize or options.scale == 0
        return Scan(
            name,
            options.backend,
            self.scale,
            key_dim=self.inputs.k.shape[3],
            maps_readers_and_writers=options.elu and not features_are_values,
            maps_values=options.elu and features_are_values,
            decays=self.inputs.g is not None,
            forgets=forgets,
            weighs_writes=forgets or has_factors or options.elu,
            reverse=reverse,
            precise=options.normalize and self.inputs.v.dtype == jnp.float16,  # which lacks the range
            rescales_scores=self.rescales and features_are_values,
            rescales_state=self.rescales and reverse,
        )

    def run(self, scan: Scan, operands: Operands, wanted: Results, queries: Side) -> Results:
        """The queries are the readers of a forward scan, and the writers of a reverse one."""
        call = Call(self.kernel, scan, operands, self.inputs.g, self.documents)
        call = call._replace(writers=queries) if scan.reverse else call._replace(readers=queries)
        return (split.causal if self.options.causal else split.non_causal)(call, wanted)

    def tokens_like(self, array: jax.Array) -> jax.ShapeDtypeStruct:
        """A result with that array's time and dim, for each of the output's heads."""
        batch, time, _, dim = array.shape
        return _shape(batch, time, self.inputs.heads, dim, dtype=array.dtype)

    @property
    def per_query(self) -> jax.ShapeDtypeStruct:
        return _shape(*self.inputs.q.shape[:2], self.inputs.heads)

    def states(self, heads: int) -> tuple[jax.ShapeDtypeStruct, jax.ShapeDtypeStruct]:
        """The shapes of a state and of its key sum."""
        key_dim, value_dim = (self.kernel.padded_dim(x.shape[3]) for x in (self.inputs.k, self.inputs.v))
        shape = len(self.inputs.k), self.documents.spans, heads, key_dim
        return _shape(*shape, value_dim), _shape(*shape)


def _forward(
    kernel: Kernel, inputs: Inputs, documents: Documents, options: Options, *, is_differentiated: bool = True
) -> tuple[Outputs, _Saved]:
    problem = _Problem(kernel, inputs, documents, options, _Saved())
    scan = problem.scan("linear_out", features_are_values=False)
    wanted = Results(_shape(*problem.per_query.shape, inputs.v.shape[3], dtype=inputs.v.dtype))
    if options.normalize:
        scan = dataclasses.replace(scan, sums=Sums.DIVISOR)
    if options.normalize and is_differentiated:
        wanted = wanted._replace(reciprocals=problem.per_query)
    saves_out = options.normalize and is_differentiated and not problem.finds_dots
    if saves_out:
        scan = dataclasses.replace(scan, precise=True)
        wanted = wanted._replace(remainder=wanted.out if inputs.v.dtype.itemsize == 2 else None)
    if options.return_state:
        state, sums = problem.states(inputs.v.shape[2])
        wanted = wanted._replace(state=state, sums=sums if options.normalize else None)
    operands = Operands(inputs.q, inputs.k, inputs.v, state=problem.initial.kv, sums=problem.initial.k_sum)
    results = problem.run(scan, operands, wanted, problem.queries())
    saved = _Saved(results.reciprocals, results.out if saves_out else None, results.remainder)
    return (results.out, State(results.state, results.sums)), saved


def _infer(kernel: Kernel, inputs: Inputs, documents: Documents, options: Options) -> Outputs:
    outputs, _ = _forward(kernel, inputs, documents, options, is_differentiated=False)
    return outputs


def _value_gradient(problem: _Problem, d_out: jax.Array, d_final: State, dots: jax.Array | None) -> Results:
    """dv and the initial state's gradient. From a saved output also dO.out, and with a decay each chunk's dS'."""
    inputs, saved = problem.inputs, problem.saved
    batch, time, heads = problem.per_query.shape
    state, sums = problem.states(heads)
    *_, key_dim, value_dim = state.shape
    scan = problem.scan("linear_dv", features_are_values=False, reverse=True)
    operands = Operands(
        inputs.k, inputs.q, d_out, saved_out=saved.out, saved_remainder=saved.remainder, state=d_final.kv
    )
    wanted = Results(
        problem.tokens_like(inputs.v),
        state=None if problem.initial.kv is None else state,
        dots=None if saved.out is None else problem.per_query,
    )
    if inputs.g is None:
        return problem.run(scan, operands, wanted, problem.queries(dots))

    chunks = batch, heads, ceil_div(time, CHUNK)
    states = _shape(*chunks, value_dim, key_dim, dtype=jnp.float32 if scan.precise else inputs.v.dtype)
    stored = Stored(states, units=_shape(*chunks, value_dim) if scan.rescales_state else None)
    if d_final.k_sum is None:
        return problem.run(scan, operands, wanted._replace(stored=stored), problem.queries())

    # The key sum's gradient cancels the part of dS' that comes from a mean in v, so both need the bits.
    scan = dataclasses.replace(scan, sums=Sums.SHARES, precise=True)
    length = key_dim * ceil_div(value_dim, problem.kernel.tiling(scan, operands).columns)
    operands = operands._replace(sums=resize(d_final.k_sum, {3: length}))
    stored = stored._replace(sums=_shape(*chunks, length))
    wanted = wanted._replace(sums=_shape(*sums.shape[:3], length), stored=stored)
    results = problem.run(scan, operands, wanted, problem.queries())
    assert results.stored is not None
    d_sums, stored_sums = (chunked(x, key_dim, axis=3).sum(3) for x in (results.sums, results.stored.sums))
    return results._replace(sums=d_sums, stored=results.stored._replace(sums=stored_sums))


def _query_gradient(problem: _Problem, d_out: jax.Array, of_v: Results) -> Results:
    """dq. With a decay also dk and dg, and dO.out if no output was saved."""
    inputs, options = problem.inputs, problem.options
    scan = problem.scan("linear_dq" if inputs.g is None else "linear_gradients", features_are_values=True)
    if options.normalize:
        scan = dataclasses.replace(scan, sums=Sums.EXTRA, precise=True, finds_dots=problem.finds_dots)
    needs_queries = options.elu or scan.finds_dots or scan.decays
    operands = Operands(
        d_out,
        inputs.v,
        inputs.k,
        primal=inputs.q if needs_queries else None,
        state=_transposed(problem.initial.kv),
        sums=problem.initial.k_sum,
        stored=of_v.stored,
    )
    wanted = Results(problem.tokens_like(inputs.q), dots=problem.per_query if scan.finds_dots else None)
    if scan.decays:
        wanted = wanted._replace(dk=wanted.out, dg=problem.per_query)
    return problem.run(scan, operands, wanted, problem.queries(of_v.dots))


def _key_gradient(problem: _Problem, d_out: jax.Array, d_final: State, dots: jax.Array | None) -> Results:
    """dk and the initial key sum's gradient, without a decay."""
    inputs, options = problem.inputs, problem.options
    scan = problem.scan("linear_dk", features_are_values=True, reverse=True)
    primal = inputs.k if options.elu else None
    operands = Operands(inputs.v, d_out, inputs.q, primal, state=_transposed(d_final.kv), sums=d_final.k_sum)
    wanted = Results(problem.tokens_like(inputs.k))
    if options.normalize:
        _, sums = problem.states(inputs.heads)
        scan = dataclasses.replace(scan, sums=Sums.EXTRA)
        wanted = wanted._replace(sums=sums)
    return problem.run(scan, operands, wanted, problem.queries(dots))


def _backward(
    kernel: Kernel, inputs: Inputs, documents: Documents, saved: _Saved, cotangents: Outputs, options: Options
) -> Inputs:
    problem = _Problem(kernel, inputs, documents, options, saved)
    d_out, d_final = cotangents
    group = inputs.heads // inputs.v.shape[2]
    # Each query head carries its own part of the state's gradient, and takes an equal share of the final one.
    d_final = jax.tree.map(lambda x: x / (group * problem.scale), d_final)
    if d_final.k_sum is None:
        d_final = d_final._replace(k_sum=jax.tree.map(jnp.zeros_like, problem.initial.k_sum))

    if problem.finds_dots:
        of_q = _query_gradient(problem, d_out, Results())
        # The scan for dv has no use for dO.out, but with it the scans for dv and dk share one array of scales.
        of_v = _value_gradient(problem, d_out, d_final, of_q.dots)
    else:
        of_v = _value_gradient(problem, d_out, d_final, None)
        of_q = _query_gradient(problem, d_out, of_v)
    if inputs.g is None:
        of_k = _key_gradient(problem, d_out, d_final, of_q.dots if problem.finds_dots else of_v.dots)
        dk, d_sums, dg = of_k.out, of_k.sums, None
    else:
        dk, d_sums, dg = of_q.dk, of_v.sums, chunked(of_q.dg, group, axis=2).sum(3)

    d_initial = jax.tree.map(lambda x: problem.scale * chunked(x, group, axis=2).sum(3), State(of_v.state, d_sums))
    return Inputs(
        q=sum_groups(of_q.out, inputs.q.shape[2]),
        k=sum_groups(dk, inputs.k.shape[2]),
        v=sum_groups(of_v.out, inputs.v.shape[2]),
        g=dg,
        initial_state=None if inputs.initial_state is None else d_initial,
    )


def run(kernel: Kernel, inputs: Inputs, segment_ids: jax.Array | None, options: Options) -> Outputs:
    """Linear attention on one language's kernel."""
    passes = Passes(
        forward=functools.partial(_forward, kernel),
        backward=functools.partial(_backward, kernel),
        infer=functools.partial(_infer, kernel),
    )
    if inputs.initial_state is None and options.normalize:  # a kernel needs no array for a `kv` of zeros
        inputs = inputs._replace(initial_state=state_or_zeros(inputs, options)._replace(kv=None))
    run_chunks = functools.partial(
        on_kernels, passes, kernel.padded_dim, key_padding=options.key_padding, pads_tokens=kernel.pads_tokens
    )
    return in_chunks(run_chunks, inputs, segment_ids, options)
