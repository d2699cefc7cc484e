"""A gate for each key channel on Triton: `algebra.py`'s functions, inside three kernels."""

from typing import NamedTuple

import jax

from pallas_attn.chunked.packing import Documents, over_documents
from pallas_attn.chunked.recurrence import on_kernels
from pallas_attn.chunked.triton import scan
from pallas_attn.chunked.triton.channels import Channels, Config, choose
from pallas_attn.chunked.triton.chunk import head_major
from pallas_attn.chunked.triton.scan import Scan, run_scan
from pallas_attn.core.arrays import keep, power_of_two, resize
from pallas_attn.core.autodiff import Passes
from pallas_attn.delta.algebra import Inputs, Options, with_l2norm_applied
from pallas_attn.delta.channels import algebra
from pallas_attn.delta.channels.triton import gradients, solve

Outputs = tuple[jax.Array, jax.Array | None]

_OUTPUTS = Scan("channels_outputs", algebra.chunk_forward)
_NEW_VALUES = Scan("channels_new_values", algebra.chunk_new_values, stores_states=True)
_STATE_GRADIENTS = Scan("channels_state_gradients", algebra.chunk_backward, reverse=True, stores_states=True)


class _Prepared(NamedTuple):
    config: Config
    tokens: solve.Operands
    operands: scan.Operands


def _prepare(inputs: Inputs, documents: Documents, options: Options, *, is_backward: bool) -> _Prepared:
    config = choose(inputs, options.backend, is_backward=is_backward)
    tokens = solve.Operands(Channels.of(inputs, documents, config), head_major(inputs.beta, config.chunk))
    solved = solve.solve(tokens, config, options.scale)
    return _Prepared(config, tokens, scan.Operands(solved, (), inputs.v, tokens.channels.packing, inputs.initial_state))


def _forward(inputs: Inputs, documents: Documents, options: Options) -> tuple[Outputs, None]:
    """Nothing is kept: the solve's results are larger than q, k and v together, so the backward pass solves again."""
    prepared = _prepare(inputs, documents, options, is_backward=False)
    results = run_scan(_OUTPUTS, prepared.operands, prepared.config, final=options.return_state)
    return (results.tiles, results.final), None


def _backward(inputs: Inputs, documents: Documents, saved: None, cotangents: Outputs, options: Options) -> Inputs:
    # The barrier keeps XLA from sharing the forward pass's solve, whose results would then be held until now.
    inputs, (d_out, d_final) = jax.lax.optimization_barrier((inputs, cotangents))
    config, tokens, operands = _prepare(inputs, documents, options, is_backward=True)
    onwards = run_scan(_NEW_VALUES, operands, config, final=False)
    cotangent_operands = operands._replace(values=d_out, initial=d_final)
    back = run_scan(_STATE_GRADIENTS, cotangent_operands, config, final=inputs.initial_state is not None)
    found = gradients.gradients(
        gradients.Operands(
            tokens.channels,
            tokens.beta,
            v_new=onwards.tiles,
            dv=back.tiles,
            d_out=d_out,
            states=onwards.states,
            d_states=back.states,
        ),
        config,
        options.scale,
    )
    return Inputs(found.dq, found.dk, back.tiles, found.dg, found.d_beta, back.final)


def run(inputs: Inputs, segment_ids: jax.Array | None, options: Options) -> Outputs:
    def run_chunks(tokens: Inputs, documents: Documents) -> Outputs:
        tokens = tokens._replace(
            g=resize(tokens.g, {3: power_of_two(tokens.g.shape[3])}),
            beta=keep(documents.real, tokens.beta),
            initial_state=inputs.initial_state,
        )
        tokens, kernel_options = with_l2norm_applied(tokens, documents.real, options)
        return on_kernels(Passes(_forward, _backward), power_of_two, tokens, documents, kernel_options)

    return over_documents(run_chunks, inputs._replace(initial_state=None), segment_ids, options.max_segments)
