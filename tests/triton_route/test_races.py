"""Triton's pipeliner must never let a copy overwrite a tile that a wgmma still reads.

`assembling.recording` checks that in every kernel that goes through jax-triton. JAX's own back end has the same
pipeliner.
"""

import jax
import pytest

import pallas_attn as pa
from tests.delta.problems import shapes as delta_shapes
from tests.linear.problems import shapes as linear_shapes
from tests.support.compiling import assemble_for, needs_jax_triton, with_gradients

pytestmark = [pytest.mark.compiles, needs_jax_triton]


@pytest.mark.parametrize(
    ("op", "inputs", "module"),
    [
        (pa.gated_delta_rule, delta_shapes(8, 192, 32, 32, 64, 128), "chunked"),
        (pa.linear_attention, linear_shapes(8, 192, 32, 32, 64, 128, "bfloat16", True), "linear"),
    ],
    ids=["delta", "linear"],
)
def test_the_sums_over_v_race_unless_they_are_waited_for(monkeypatch, op, inputs, module):
    def assemble():
        jax.clear_caches()
        return assemble_for(90, with_gradients(lambda inputs: op(**inputs, implementation="jax_triton")), inputs)

    monkeypatch.setenv("TRITON_ALWAYS_COMPILE", "1")
    with monkeypatch.context() as patch, pytest.raises(AssertionError, match="gradients has a race"):
        patch.setattr(f"pallas_attn.{module}.triton.gradients.waited_for", lambda backend, total: total)
        assemble()
    assert any(report.name.endswith("gradients") for report in assemble())
