"""Softmax attention in Pallas kernels that Triton compiles."""

from pallas_attn.softmax import passes
from pallas_attn.softmax.algebra import Inputs, Options
from pallas_attn.softmax.mask import Layout
from pallas_attn.softmax.triton import backward, bias, forward, merge
from pallas_attn.softmax.work import Kernels

KERNELS = Kernels(
    attend=forward.attend,
    merge=merge.merge,
    query_gradients=backward.query_gradients,
    key_gradients=backward.key_gradients,
    bias_gradient=bias.gradient,
    blocks_per_core=3,  # one block alone keeps too few loads in flight
)


def run(inputs: Inputs, layout: Layout, options: Options) -> passes.Outputs:
    return passes.run(KERNELS, inputs, layout, options)
