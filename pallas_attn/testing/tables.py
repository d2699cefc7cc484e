"""Reads each op's table of implementations, so that the checks cover a new row without being told of it."""

import pallas_attn
from pallas_attn.conv import implementations as conv
from pallas_attn.core.backend import Compiler
from pallas_attn.core.device import current_device
from pallas_attn.delta import implementations as delta
from pallas_attn.delta_states import implementations as delta_states
from pallas_attn.delta_step import implementations as delta_step
from pallas_attn.latent import implementations as latent
from pallas_attn.linear import implementations as linear
from pallas_attn.softmax import implementations as softmax
from pallas_attn.testing.problems import Problem

REFERENCE = "reference"  # the row with which all others are compared
_TABLES = {
    "causal_conv1d": conv,
    "flash_attention": softmax,
    "gated_delta_rule": delta,
    "gated_delta_rule_step": delta_step,
    "gated_delta_states": delta_states,
    "latent_attention": latent,
    "linear_attention": linear,
}


def _compilers(problem: Problem) -> dict[str, Compiler]:
    return {row.name: row.compiler for row in _TABLES[problem.op.__name__].IMPLEMENTATIONS}


def compiler_of(problem: Problem) -> Compiler:
    """The compiler of the implementation that the problem's options name."""
    return _compilers(problem)[problem.options["implementation"]]


def implementations_for(problem: Problem) -> list[Problem]:
    """The problem on each implementation that can run it here, in the table's order.

    A CPU runs Triton's kernels in their interpreter. It leaves out Mosaic's, whose interpreter takes minutes.
    """
    is_gpu = current_device().is_gpu
    found = []
    for name, compiler in _compilers(problem).items():
        options = problem.options | {"implementation": name, "interpret": compiler is Compiler.TRITON and not is_gpu}
        if name != REFERENCE and pallas_attn.explain(problem.op, **problem.arrays, **problem.layout, **options).chosen:
            found.append(problem._replace(options=options))
    return found
