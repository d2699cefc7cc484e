"""Linear attention with a gate for each key channel, which is GLA. `kda/` runs it, as KDA with no beta."""

import functools
from collections.abc import Callable
from typing import TypeAlias

import jax
import jax.numpy as jnp

from pallas_attn.chunked.ragged import RaggedBatch
from pallas_attn.chunked.recurrence import Runs, on_own_rows
from pallas_attn.core.arrays import keep
from pallas_attn.kda import algebra as kda
from pallas_attn.kda import xla
from pallas_attn.linear.algebra import Inputs, Options, State, elu_plus_one, elu_slope, normalized

_Layout: TypeAlias = jax.Array | RaggedBatch | None  # segment ids, or the table that takes their place
_KdaRun: TypeAlias = Callable[..., tuple[jax.Array, jax.Array | None]]


def _run(
    run: Callable[[kda.Inputs], tuple[jax.Array, jax.Array | None]], inputs: Inputs
) -> tuple[jax.Array, jax.Array | None]:
    """`kda/` has a state for each head of the output, so query heads that share a state each carry a copy of it."""
    assert inputs.g is not None
    group = inputs.heads // inputs.v.shape[2]
    initial = None if inputs.initial_state is None else inputs.initial_state.kv
    initial = None if initial is None else jnp.repeat(initial, group, 2)
    out, final = run(kda.Inputs(inputs.q, inputs.k, inputs.v, inputs.g, beta=None, initial_state=initial))
    return out, None if final is None else final[:, :, ::group]


def _features(x: jax.Array, segment_ids: jax.Array | None) -> jax.Array:
    return elu_plus_one(keep(None if segment_ids is None else segment_ids != 0, x))


def _runs(
    adapter: Callable[..., tuple[jax.Array, State]], run: _KdaRun, run_ragged: _KdaRun
) -> Runs[Inputs, Options, State]:
    def ragged(inputs: Inputs, sequences: RaggedBatch, options: Options) -> tuple[jax.Array, State]:
        """Query heads that share a state need copies of it, which must be of their own rows and not of a whole pool."""
        run = functools.partial(adapter, run_ragged, options=options)
        if sequences.slots is None or inputs.heads == inputs.v.shape[2]:
            return run(inputs, sequences)
        return on_own_rows(run, inputs, sequences)

    return Runs(functools.partial(adapter, run), ragged)


def _with_features_first(run: _KdaRun, inputs: Inputs, layout: _Layout, options: Options) -> tuple[jax.Array, State]:
    if options.elu:
        places = jnp.arange(inputs.k.shape[1], dtype=jnp.int32)
        ids = layout.segment_ids(places) if isinstance(layout, RaggedBatch) else layout
        q, k = (_features(x, ids).astype(x.dtype) for x in (inputs.q, inputs.k))
        inputs = inputs._replace(q=q, k=k)
    out, final = _run(lambda inputs: run(inputs, layout, options, l2norm=False), inputs)
    return out, State(final, k_sum=None)


def on_mosaic() -> Runs[Inputs, Options, State]:
    from pallas_attn.kda.mosaic import passes

    return _runs(_with_features_first, passes.run, passes.run_ragged)


def _with_feature_map(run: _KdaRun, inputs: Inputs, layout: _Layout, options: Options) -> tuple[jax.Array, State]:
    feature_map = kda.FeatureMap(elu_plus_one, elu_slope, options.key_padding) if options.elu else None
    out, final = _run(lambda inputs: run(inputs, layout, options, l2norm=False, feature_map=feature_map), inputs)
    return out, State(final, k_sum=None)


def on_triton() -> Runs[Inputs, Options, State]:
    from pallas_attn.kda import triton

    return _runs(_with_feature_map, triton.run, triton.run_ragged)


def on_xla() -> Runs[Inputs, Options, State]:
    return Runs(_run_in_plain_jax)


def _run_in_plain_jax(inputs: Inputs, segment_ids: jax.Array | None, options: Options) -> tuple[jax.Array, State]:
    if options.elu:
        inputs = inputs._replace(q=_features(inputs.q, segment_ids), k=_features(inputs.k, segment_ids))
    # The normalised gradient is a small difference of large terms, which one TF32 product cannot hold.
    run = functools.partial(xla.run, segment_ids=segment_ids, options=options, l2norm=False, precise=options.normalize)
    if not options.normalize:
        out, final = _run(run, inputs)
        return out, State(final, k_sum=None)

    # The key sum is one more column of the state, whose values are all 1. Its output is the divisor.
    initial = inputs.initial_state
    if initial is not None:
        assert initial.kv is not None and initial.k_sum is not None
        initial = State(jnp.concatenate([initial.kv, initial.k_sum[..., None]], -1), k_sum=None)
    v = jnp.pad(inputs.v, ((0, 0), (0, 0), (0, 0), (0, 1)), constant_values=1)
    out, final = _run(run, inputs._replace(v=v, initial_state=initial))
    assert final is not None
    out = jax.vmap(jax.vmap(normalized))(out[..., :-1], out[..., -1])
    return out.astype(v.dtype), State(final[..., :-1], k_sum=final[..., -1])
