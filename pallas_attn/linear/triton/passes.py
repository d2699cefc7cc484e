"""Linear attention on Triton: chooses one of the two kernels for each scan of `linear/passes.py`."""

import functools

import jax

from pallas_attn.linear import passes
from pallas_attn.linear.scan import Layout, Scan, ScanInputs, ScanKernel, ScanOutputs, Tiling
from pallas_attn.linear.triton import gradients
from pallas_attn.linear.triton import scan as plain_scan


def _launch(scan: Scan, arrays: ScanInputs, factors: jax.Array, layout: Layout, wanted: ScanOutputs) -> ScanOutputs:
    launch = plain_scan.launch_scan if arrays.d_states is None else gradients.launch_gradients
    return launch(scan, arrays, factors, layout, wanted)


def _tiling(scan: Scan, arrays: ScanInputs) -> Tiling:
    config = (plain_scan if arrays.d_states is None else gradients).choose_config(scan, arrays)
    return Tiling(config.chunk, config.columns)


_KERNEL = ScanKernel(_launch, _tiling, padded_dim=lambda dim: dim, takes_chunk_states=lambda *_: True, sums_groups=True)

run = functools.partial(passes.run, _KERNEL)
run_ragged = functools.partial(passes.run_ragged, _KERNEL)
