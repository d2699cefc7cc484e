"""Linear attention's forward and backward passes on either back end's scan. No state is stored for any chunk.

With f(readers, writers, values) the scan, and F the same scan in reverse:

    out = f(q, k, v)        dq = f(dO, v, k)        dk = F(v, dO, q)        dv = F(k, q, dO)

Normalising divides dO by the divisor, and gives v one more entry of 1 and dO one of -dO.out. The two terms of
`dO.v - dO.out` then nearly cancel wherever v has a mean, so the scans on that path are `precise`.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_attn.common.arrays import chunked, keep, sum_groups
from pallas_attn.common.segments import Documents
from pallas_attn.linear import split
from pallas_attn.linear.chunk import Inputs, Options, elu_plus_one, elu_slope
from pallas_attn.linear.scan import Operands, Results, Scan, Side, Sums
from pallas_attn.linear.split import Call


class Saved(NamedTuple):
    """What a normalised call keeps."""

    out: jax.Array
    remainder: jax.Array | None
    reciprocals: jax.Array


def _shape(*shape: int, dtype: Any = jnp.float32) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, dtype)


def _run(call: Call, wanted: Results, options: Options) -> Results:
    return (split.causal if options.causal else split.non_causal)(call, wanted)


def _scan(name: str, inputs: Inputs, options: Options, *features: str) -> Scan:
    lacks_range = options.normalize and inputs.v.dtype == jnp.float16
    return Scan(
        name, options.backend, features if options.elu else (), decays=inputs.g is not None, precise=lacks_range
    )


def _with_remainder(tiles: jax.ShapeDtypeStruct) -> Results:
    return Results(tiles, tiles if tiles.dtype.itemsize == 2 else None)


def _whole(results: Results | Saved) -> jax.Array:
    out = results.out.astype(jnp.float32)
    return out if results.remainder is None else out + results.remainder.astype(jnp.float32)


def forward(inputs: Inputs, documents: Documents, options: Options, saving: bool = True) -> tuple[Any, Saved | None]:
    q, k, v, g, states, sums = inputs
    scan = _scan("linear_out", inputs, options, "readers", "writers")
    tiles = _shape(*q.shape[:3], v.shape[3], dtype=v.dtype)
    wanted, saving = Results(tiles), saving and options.normalize
    if g is None and documents.real is None and not options.elu:
        scan = dataclasses.replace(scan, weighs_writes=False)
    if options.normalize:
        scan = dataclasses.replace(scan, sums=Sums.DIVISOR, precise=scan.precise or saving)
    if saving:
        wanted = _with_remainder(tiles)._replace(reciprocals=_shape(*q.shape[:3]))
    if options.return_state:
        state = len(k), documents.spans, *k.shape[2:]
        wanted = wanted._replace(state=_shape(*state, v.shape[3]), sums=_shape(*state) if options.normalize else None)
    call = Call(scan, Operands(q, k, v, None, states, sums), g, documents, Side(options.scale))
    results = _run(call, wanted, options)
    return (results.out, results[3:]), Saved(*results[:3]) if saving else None


def infer(inputs: Inputs, documents: Documents, options: Options) -> tuple[Any, None]:
    return forward(inputs, documents, options, saving=False)[0], None


def _transposed(state: jax.Array | None) -> jax.Array | None:
    return None if state is None else state.mT


def _feature_gradient(call: Call, x: jax.Array, heads: int, options: Options, sums: Any = None) -> tuple[Any, Any, Any]:
    """dq or dk; with a decay, also each token's `x . dx` without its own write's part; and the final sums."""
    tiles = _shape(*x.shape[:2], heads, x.shape[3], dtype=x.dtype)
    scan = dataclasses.replace(call.scan, sums=Sums.EXTRA if options.normalize else None)
    if call.g is None:
        scan = dataclasses.replace(scan, precise=scan.precise or (options.normalize and not scan.reverse))
        operands = call.operands._replace(slopes=x if options.elu else None)
        results = _run(call._replace(scan=scan, operands=operands), Results(tiles, sums=sums), options)
        return sum_groups(results.out, x.shape[2]), None, results.sums

    # dg is a running sum of k.dk - q.dq, whose terms cancel. Those of a token's own write are the largest and
    # cancel exactly, so the scan leaves them out. The rest it gives in twice the usual bits.
    scan = dataclasses.replace(scan, strict=True, precise=True)
    results = _run(call._replace(scan=scan), _with_remainder(tiles)._replace(sums=sums), options)
    readers, writers, values, raw = (
        jnp.repeat(keep(call.documents.real, array).astype(jnp.float32), heads // array.shape[2], 2)
        for array in (*call.operands[:3], x)
    )
    features, values = (elu_plus_one(array) if options.elu else array for array in (raw, values))
    own = jnp.sum(readers * writers, -1) + (call.readers.extra * call.writers.extra if options.normalize else 0.0)
    gradient = _whole(results) + (own * call.readers.scale * call.writers.scale)[..., None] * values
    gradient = keep(call.documents.real, gradient * elu_slope(raw) if options.elu else gradient)
    flow = sum_groups(jnp.sum(features * _whole(results), -1, keepdims=True), x.shape[2])[..., 0]
    return sum_groups(gradient, x.shape[2]).astype(x.dtype), flow, results.sums


def _gate_gradient(entering: jax.Array, opened: jax.Array, closed: jax.Array, documents: Documents) -> jax.Array:
    """dg_t is the gradient that flows along every path from before token t to token t or later.

    That is what enters its document with the initial state, plus what earlier writes opened, less what earlier
    reads closed.
    """
    batch, time, _ = opened.shape
    token = jnp.arange(time, dtype=jnp.int32)[None]
    steps = jnp.pad((opened - closed)[:, :-1], ((0, 0), (1, 0), (0, 0)))
    if documents.bounds is not None:
        owner = jnp.sum(token[..., None] >= documents.bounds[:, None, 1:-1], -1, dtype=jnp.int32)
        begins = token == jnp.take_along_axis(documents.bounds, owner, 1)
        entering = jnp.take_along_axis(entering, owner[..., None], 1)
    else:
        begins = jnp.tile(token == 0, (batch, 1)) | (False if documents.begin is None else documents.begin == token)
        entering = keep(token == 0, entering)

    def add(earlier: Any, later: Any) -> Any:
        return earlier[0] | later[0], jnp.where(later[0], later[1], earlier[1] + later[1])

    return lax.associative_scan(add, (begins[..., None], jnp.where(begins[..., None], entering, steps)), axis=1)[1]


def backward(inputs: Inputs, documents: Documents, saved: Saved | None, cotangents: Any, options: Options) -> Inputs:
    (q, k, v, g, states, sums), (d_out, d_final) = inputs, cotangents
    # XLA would skip a caller's cast to 16 bits where we widen again. Terms that cancel must see what the kernels see.
    q, k, v, d_out = lax.optimization_barrier((q, k, v, d_out))
    heads, key_heads = q.shape[2], k.shape[2]
    state_shape, group = (len(k), documents.spans, heads, k.shape[3]), heads // key_heads
    queries = Side(options.scale)
    if saved is not None:
        extra = -jnp.sum(keep(documents.real, d_out).astype(jnp.float32) * _whole(saved), -1)
        queries = Side(options.scale * saved.reciprocals, extra)
    # Each query head carries its own part of the state's gradient, and takes an equal share of the final one.
    d_states, d_sums = jax.tree.map(lambda x: x / group, d_final)
    if sums is not None and d_sums is None:
        d_sums = jnp.zeros_like(sums)

    def onwards(name: str, features: tuple[str, ...], operands: Operands) -> Call:
        return Call(_scan(name, inputs, options, *features), operands, g, documents, readers=queries)

    def back(name: str, features: tuple[str, ...], operands: Operands) -> Call:
        scan = dataclasses.replace(_scan(name, inputs, options, *features), reverse=True)
        return Call(scan, operands, g, documents, writers=queries)

    call = onwards("linear_dq", ("values",), Operands(d_out, v, k, None, _transposed(states), sums))
    dq, closed, _ = _feature_gradient(call, q, heads, options)
    call = back("linear_dk", ("values",), Operands(v, d_out, q, None, _transposed(d_states), d_sums))
    dk, opened, d_sums = _feature_gradient(call, k, heads, options, None if sums is None else _shape(*state_shape))
    call = back("linear_dv", ("readers", "writers"), Operands(k, q, d_out, None, d_states))
    if g is not None and states is not None:  # the initial state's gradient starts dg's running sum
        call = call._replace(scan=dataclasses.replace(call.scan, precise=True))
    tiles = _shape(*v.shape[:2], heads, v.shape[3], dtype=v.dtype)
    results = _run(call, Results(tiles, state=None if states is None else _shape(*state_shape, v.shape[3])), options)

    d_states, d_sums = jax.tree.map(lambda x: chunked(x, group, axis=2).sum(3), (results.state, d_sums))
    dg = None
    if g is not None:
        entering = jnp.zeros((*state_shape[:2], key_heads), jnp.float32)
        for initial, gradient in (states, d_states), (sums, d_sums):
            entering += 0.0 if initial is None else lax.collapse(initial * gradient, 3).sum(3)
        dg = _gate_gradient(entering, opened, sum_groups(closed[..., None], key_heads)[..., 0], documents)
    return Inputs(dq, dk, sum_groups(results.out, key_heads), dg, d_states, d_sums)
