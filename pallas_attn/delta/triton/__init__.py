"""The gated delta rule on Pallas's Triton back end: `chunk.py`'s functions, inside three kernels."""

from typing import Any

import jax

from pallas_attn.common.arrays import power_of_two
from pallas_attn.common.segments import Documents
from pallas_attn.common.triton import Marks
from pallas_attn.delta.chunk import Inputs, Options, retreat
from pallas_attn.delta.triton import config as configs
from pallas_attn.delta.triton import gradients, scan, solve


def padded_dim(head_dim: int) -> int:
    return power_of_two(head_dim)


def folds_l2norm(k: jax.Array) -> bool:
    return False


def forward(inputs: Inputs, documents: Documents, options: Options) -> tuple[Any, solve.Solved]:
    q, k, v, g, beta, states = inputs
    config = configs.choose(k, v, options.scale, options.backend)
    marks = Marks.of(documents, config.chunk)
    solved = solve.solve(k, g, beta, marks, config)
    operands = scan.Operands(q, k, v, solved, marks, states)
    out, _, final = scan.scan(scan.outputs, operands, config, history=False, final=options.return_state)
    return (out, final), solved


def backward(
    inputs: Inputs, documents: Documents, solved: solve.Solved, cotangents: Any, options: Options
) -> Inputs:
    (q, k, v, _, _, initial), (d_out, d_final) = inputs, cotangents
    config = configs.choose(k, v, options.scale, options.backend)
    marks = Marks.of(documents, config.chunk)
    operands = scan.Operands(q, k, v, solved, marks, initial)
    residuals, states, _ = scan.scan(scan.residuals, operands, config, history=True, final=False)
    operands = operands._replace(values=d_out, initial=d_final)
    dv, d_states, d_initial = scan.scan(retreat, operands, config, history=True, final=initial is not None)
    dq, dk, dg, d_beta = gradients.gradients(
        gradients.Operands(q, k, residuals, dv, d_out, states, d_states, solved, marks), config
    )
    return Inputs(dq, dk, dv, dg, d_beta, d_initial)
