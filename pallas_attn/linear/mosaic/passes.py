"""Linear attention on Mosaic GPU: chooses one of the four Hopper kernels for each scan of `linear/passes.py`."""

import functools

import jax

from pallas_attn.chunked.packing import CHUNK
from pallas_attn.gpu.mosaic.idioms import WIDTH
from pallas_attn.linear import passes
from pallas_attn.linear.mosaic import gradients, group_gradients, normalize, pairs, pipeline
from pallas_attn.linear.mosaic import scan as plain_scan
from pallas_attn.linear.scan import Layout, Scan, ScanInputs, ScanKernel, ScanOutputs, Tiling


def _launch(scan: Scan, arrays: ScanInputs, factors: jax.Array, layout: Layout, wanted: ScanOutputs) -> ScanOutputs:
    if arrays.chunk_states is not None:
        return group_gradients.launch_gradients(scan, arrays, factors, layout, wanted)
    if arrays.d_states is not None:
        return pipeline.launch_scan(gradients.KERNEL, scan, arrays, factors, layout, wanted)
    if scan.computes_delta:
        return pipeline.launch_scan(normalize.KERNEL, scan, arrays, factors, layout, wanted)
    return pipeline.launch_scan(plain_scan.KERNEL, scan, arrays, factors, layout, wanted)


_KERNEL = ScanKernel(
    _launch,
    tiling=lambda scan, arrays: Tiling(CHUNK, WIDTH),
    padded_dim=pipeline.padded_dim,
    takes_chunk_states=group_gradients.takes,
    sums_groups=False,
    max_dim_for_pairs=pairs.MAX_VALUE_DIM,
    max_dim_for_delta=normalize.MAX_HEAD_DIM,
)

run = functools.partial(passes.run, _KERNEL)
run_ragged = functools.partial(passes.run_ragged, _KERNEL)
