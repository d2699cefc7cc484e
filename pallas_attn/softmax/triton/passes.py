"""The `triton` implementation: the passes of `softmax/passes.py`, on the Triton kernels."""

from pallas_attn.softmax import passes
from pallas_attn.softmax.algebra import Inputs, Options, Outputs
from pallas_attn.softmax.mask import Layout
from pallas_attn.softmax.triton import backward, forward

KERNELS = passes.Kernels(
    attend=forward.attend,
    merge=forward.merge,
    query_gradients=backward.query_gradients,
    key_gradients=backward.key_gradients,
    bias_gradient=backward.bias_gradient,
    blocks_per_core=3,  # a single block keeps too few loads in flight to saturate memory
)


def run(inputs: Inputs, layout: Layout, options: Options) -> Outputs:
    return passes.run(KERNELS, inputs, layout, options)
