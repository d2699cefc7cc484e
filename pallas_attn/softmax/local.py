"""Runs the chosen implementation on one device's arrays."""

import jax

from pallas_attn.common import dispatch
from pallas_attn.common.autodiff import run_kernels
from pallas_attn.softmax import passes, reference, xla
from pallas_attn.softmax.mask import Layout
from pallas_attn.softmax.tile import Inputs, Options


def attend(options: Options, inputs: Inputs, layout: Layout) -> tuple[jax.Array, jax.Array]:
    """The output and the lse."""
    if options.backend.name in dispatch.KERNELS:
        return run_kernels(passes, options, inputs, layout)
    return (xla if options.backend.name == "xla" else reference).run(inputs, layout, options)
