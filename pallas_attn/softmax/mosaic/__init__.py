"""Softmax attention in Pallas kernels that Mosaic GPU compiles, for Hopper.

As in FlashAttention-3 (Shah et al., arXiv:2407.08608), a producer warpgroup loads by TMA while consumer warpgroups
multiply by wgmma, and a consumer takes one tile's softmax while another tile's product runs.
"""

from pallas_attn.softmax import passes
from pallas_attn.softmax.algebra import Inputs, Options
from pallas_attn.softmax.mask import Layout
from pallas_attn.softmax.mosaic import backward, forward, merge
from pallas_attn.softmax.work import Kernels

KERNELS = Kernels(
    attend=forward.attend,
    merge=merge.merge,
    query_gradients=backward.query_gradients,
    key_gradients=backward.key_gradients,
    bias_gradient=None,
    blocks_per_core=1,  # one block's rings fill the shared memory
)


def run(inputs: Inputs, layout: Layout, options: Options) -> passes.Outputs:
    return passes.run(KERNELS, inputs, layout, options)
