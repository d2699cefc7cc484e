"""The gated delta rule on Triton: `algebra.py`'s functions, inside three kernels."""

import functools
from typing import NamedTuple

import jax

from pallas_attn.chunked.packing import Documents
from pallas_attn.chunked.recurrence import in_chunks, on_kernels
from pallas_attn.chunked.triton import scan
from pallas_attn.chunked.triton.chunk import Packing, head_major
from pallas_attn.chunked.triton.scan import Scan, run_scan
from pallas_attn.core.arrays import keep, power_of_two
from pallas_attn.core.autodiff import Passes
from pallas_attn.core.matmul import Matmul
from pallas_attn.delta import algebra
from pallas_attn.delta.algebra import Inputs, Options, Solved, with_l2norm_applied
from pallas_attn.delta.triton import gradients, solve
from pallas_attn.delta.triton.config import Config, choose

Outputs = tuple[jax.Array, jax.Array | None]


class _Prepared(NamedTuple):
    config: Config
    g: jax.Array  # head-major, as is beta
    beta: jax.Array
    operands: scan.Operands


def _prepare(inputs: Inputs, documents: Documents, options: Options) -> _Prepared:
    config = choose(inputs.k, inputs.v, options.scale, options.backend)
    packing = Packing.of(documents, config.chunk)
    g = head_major(inputs.g, config.chunk)
    beta = head_major(inputs.beta, config.chunk)
    solved = solve.solve(solve.Operands(inputs.q, inputs.k, g, beta, packing), config)
    operands = scan.Operands(solved, (inputs.q, inputs.k), inputs.v, packing, inputs.initial_state)
    return _Prepared(config, g, beta, operands)


def _forward(inputs: Inputs, documents: Documents, options: Options) -> tuple[Outputs, None]:
    """Nothing is kept: the backward pass solves the chunks again, for a twentieth of its time."""
    prepared = _prepare(inputs, documents, options)
    outputs = Scan("delta_outputs", functools.partial(algebra.chunk_forward, scale=options.scale))
    results = run_scan(outputs, prepared.operands, prepared.config, final=options.return_state)
    return (results.tiles, results.final), None


def _new_values_step(
    dot: Matmul, solved: Solved, q: jax.Array, k: jax.Array, v: jax.Array, state: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """W and S': the forward recurrence as the backward pass needs it."""
    v_new = algebra.new_values(dot, solved, k, v, state)
    return v_new, algebra.next_state(dot, solved, k, v_new, state)


def _backward(inputs: Inputs, documents: Documents, saved: None, cotangents: Outputs, options: Options) -> Inputs:
    # The barrier keeps XLA from sharing the forward pass's solve, whose results would then be held until now.
    inputs, (d_out, d_final) = jax.lax.optimization_barrier((inputs, cotangents))
    config, g, beta, operands = _prepare(inputs, documents, options)
    new_values = Scan("delta_new_values", _new_values_step, stores_states=True)
    onwards = run_scan(new_values, operands, config, final=False)
    cotangent_operands = operands._replace(values=d_out, initial=d_final)
    step_back = functools.partial(algebra.chunk_backward, scale=options.scale)
    state_gradients = Scan("delta_state_gradients", step_back, reverse=True, stores_states=True)
    back = run_scan(state_gradients, cotangent_operands, config, final=inputs.initial_state is not None)
    found = gradients.gradients(
        gradients.Operands(
            q=inputs.q,
            k=inputs.k,
            v_new=onwards.tiles,
            dv=back.tiles,
            d_out=d_out,
            states=onwards.states,
            d_states=back.states,
            g=g,
            beta=beta,
            packing=operands.packing,
        ),
        config,
    )
    return Inputs(found.dq, found.dk, back.tiles, found.dg, found.d_beta, back.final)


def _run_chunks(inputs: Inputs, documents: Documents, options: Options) -> Outputs:
    inputs = inputs._replace(beta=keep(documents.real, inputs.beta))
    inputs, options = with_l2norm_applied(inputs, documents.real, options)
    return on_kernels(Passes(_forward, _backward), power_of_two, inputs, documents, options)


def run(inputs: Inputs, segment_ids: jax.Array | None, options: Options) -> Outputs:
    return in_chunks(_run_chunks, inputs, segment_ids, options)
