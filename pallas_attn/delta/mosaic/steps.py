"""The delta rule's steps for the serial kernel of `common.mosaic.scan`.

They are `chunk.advance`, `chunk.output` and `chunk.retreat`, transposed: tiles are [64 values, tokens], so a
token's vector scales a column. Each starts its next product before it finishes with the last one's result.
"""

import functools

import jax
import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_attn.common.mosaic import idioms
from pallas_attn.common.mosaic.gates import hidden_as_zero
from pallas_attn.common.mosaic.idioms import Ref, finished, load_vector, per_column, transposed
from pallas_attn.common.mosaic.recurrence import Carrier, Recurrence, Scorer, Stage, read_state
from pallas_attn.common.segments import CHUNK
from pallas_attn.delta.chunk import Options
from pallas_attn.delta.mosaic.table import Row


def _scores(options: Options, stage: Stage, scorer: Scorer) -> jax.Array:
    """P = scale * (Q K^T) * D beta"""
    table = stage.table
    scores = idioms.product(stage.queries, transposed(stage.keys))
    reader = load_vector(table.at[Row.SUMMED])
    if options.l2norm:  # as part of D's exponent, a row's scale costs no product
        reader += jnp.log2(load_vector(table.at[Row.QUERY_NORM]))
    decay = jnp.exp2(idioms.spread(reader) - per_column(table.at[Row.SUMMED]))
    return hidden_as_zero(scores * per_column(table.at[Row.SCORE]) * decay, stage.marks)


def _scaled(tile: jax.Array, stage: Stage, row: Row) -> jax.Array:
    return tile * per_column(stage.table.at[row])


def _decayed(state: jax.Array, stage: Stage) -> jax.Array:
    return state * stage.table[Row.ACROSS, 0]


def _values(stage: Stage) -> jax.Array:
    return idioms.zeros(CHUNK) if stage.values is None else idioms.load_tile(transposed(stage.values))


def _output_step(state: jax.Array, stage: Stage, carrier: Carrier) -> jax.Array:
    dtype = stage.keys.dtype

    def read(key_reads: Ref, query_reads: Ref) -> tuple[jax.Array, jax.Array, jax.Array]:
        read_state(state, carrier, (key_reads, stage.keys), (query_reads, stage.queries))
        errors = _values(stage) - _scaled(finished(key_reads, pending=1), stage, Row.READ_KEY)

        def solve(residuals: Ref) -> tuple[jax.Array, jax.Array, jax.Array]:
            # W = T (V - from_start * K S)
            plgpu.wgmma(residuals, errors.astype(dtype), transposed(stage.inverse))
            carried = _scaled(finished(query_reads, pending=1), stage, Row.READ_QUERY)
            return _decayed(state, stage), carried, finished(residuals)

        return idioms.with_accumulators(solve, CHUNK)

    state, carried, residuals = idioms.with_accumulators(read, CHUNK, CHUNK)

    def write(out: Ref, state: Ref) -> None:
        # O = scale * from_start * Q S + P W
        plgpu.wgmma(out, residuals.astype(dtype), transposed(carrier.scores()[0]))
        # S' = across * S + K^T (to_end * beta * W)
        plgpu.wgmma(state, _scaled(residuals, stage, Row.WRITE).astype(dtype), stage.keys)
        carrier.emit(finished(out, pending=1))

    return idioms.updating(write, carried, state)[1]


def _residual_step(state: jax.Array, stage: Stage, carrier: Carrier) -> jax.Array:
    dtype = stage.keys.dtype

    def read(key_reads: Ref) -> jax.Array:
        read_state(state, carrier, (key_reads, stage.keys))
        return _values(stage) - _scaled(finished(key_reads), stage, Row.READ_KEY)

    errors = idioms.with_accumulators(read, CHUNK).astype(dtype)
    residuals, state = idioms.product_beside(errors, transposed(stage.inverse), lambda: _decayed(state, stage))

    def write(state: Ref) -> None:
        plgpu.wgmma(state, _scaled(residuals, stage, Row.WRITE).astype(dtype), stage.keys)
        carrier.emit(residuals)

    return idioms.updating(write, state)[0]


def _gradient_step(d_state: jax.Array, stage: Stage, carrier: Carrier) -> jax.Array:
    dtype = stage.keys.dtype

    def read(key_reads: Ref, from_outputs: Ref) -> tuple[jax.Array, jax.Array]:
        # dW = to_end * beta * K dS' + P^T dO
        read_state(d_state, carrier, (key_reads, stage.keys))
        plgpu.wgmma(from_outputs, transposed(stage.values), carrier.scores()[0])
        d_out = _scaled(_values(stage), stage, Row.READ_QUERY).astype(dtype)
        return d_out, _scaled(finished(key_reads, pending=1), stage, Row.WRITE) + finished(from_outputs)

    d_out, d_residuals = idioms.with_accumulators(read, CHUNK, CHUNK)
    # dV = T^T dW
    dv, d_state = idioms.product_beside(d_residuals.astype(dtype), stage.inverse, lambda: _decayed(d_state, stage))

    def write(d_state: Ref) -> None:
        # dS = across * dS' + Q^T (scale * from_start * dO) - K^T (from_start * dV)
        plgpu.wgmma(d_state, d_out, stage.queries)
        plgpu.wgmma(d_state, _scaled(-dv, stage, Row.READ_KEY).astype(dtype), stage.keys)
        carrier.emit(dv)

    return idioms.updating(write, d_state)[0]


def outputs(options: Options) -> Recurrence:
    """The forward pass, which emits O."""
    return Recurrence("delta_outputs", _output_step, functools.partial(_scores, options))


def residuals() -> Recurrence:
    """The state alone, which emits W. It reads no queries."""
    return Recurrence("delta_residuals", _residual_step)


def state_gradients(options: Options) -> Recurrence:
    """dS in reverse, which takes dO for its values and emits dV."""
    return Recurrence("delta_state_gradients", _gradient_step, functools.partial(_scores, options), reverse=True)
