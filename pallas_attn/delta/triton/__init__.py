"""The gated delta rule on Pallas's Triton back end: `chunk.py`'s functions, inside three kernels."""

from typing import Any

import jax

from pallas_attn.common.arrays import power_of_two
from pallas_attn.common.segments import Documents
from pallas_attn.common.triton import Marks, head_major
from pallas_attn.delta.chunk import Inputs, Options, advance, retreat
from pallas_attn.delta.triton import config as configs
from pallas_attn.delta.triton import gradients, scan, solve


def padded_dim(head_dim: int) -> int:
    return power_of_two(head_dim)


def folds_l2norm(k: jax.Array) -> bool:
    return False


def _prepare(inputs: Inputs, documents: Documents, options: Options) -> tuple[configs.Config, Any, scan.Operands]:
    q, k, v, g, beta, states = inputs
    config = configs.choose(k, v, options.scale, options.backend)
    marks = Marks.of(documents, config.chunk)
    gates = (head_major(g, config.chunk), head_major(beta, config.chunk))
    return config, gates, scan.Operands(q, k, v, solve.solve(q, k, *gates, marks, config), marks, states)


def forward(inputs: Inputs, documents: Documents, options: Options) -> tuple[Any, None]:
    """Nothing is kept: the backward pass solves the chunks again, for a twentieth of its time."""
    config, _, operands = _prepare(inputs, documents, options)
    out, _, final = scan.scan(advance, operands, config, history=False, final=options.return_state)
    return (out, final), None


def backward(inputs: Inputs, documents: Documents, saved: None, cotangents: Any, options: Options) -> Inputs:
    # The barrier keeps XLA from sharing the forward pass's solve, whose results would then be held until now.
    inputs, (d_out, d_final) = jax.lax.optimization_barrier((inputs, cotangents))
    config, (g, beta), operands = _prepare(inputs, documents, options)
    residuals, states, _ = scan.scan(scan.recompute, operands, config, history=True, final=False)
    operands = operands._replace(values=d_out, initial=d_final)
    dv, d_states, d_initial = scan.scan(retreat, operands, config, history=True, final=inputs.states is not None)
    dq, dk, dg, d_beta = gradients.gradients(
        gradients.Operands(inputs.q, inputs.k, residuals, dv, d_out, states, d_states, g, beta, operands.marks), config
    )
    return Inputs(dq, dk, dv, dg, d_beta, d_initial)
