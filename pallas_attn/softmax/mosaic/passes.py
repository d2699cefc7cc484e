"""The `mosaic` implementation: the passes of `softmax/passes.py`, on the Hopper kernels."""

from pallas_attn.softmax import passes
from pallas_attn.softmax.algebra import Inputs, Options, Outputs
from pallas_attn.softmax.mask import Layout
from pallas_attn.softmax.mosaic import backward, forward, merge

KERNELS = passes.Kernels(
    attend=forward.attend,
    merge=merge.merge,
    query_gradients=backward.query_gradients,
    key_gradients=backward.key_gradients,
    bias_gradient=None,
    blocks_per_core=1,  # one block's buffers fill an SM's shared memory
)


def run(inputs: Inputs, layout: Layout, options: Options) -> Outputs:
    return passes.run(KERNELS, inputs, layout, options)
