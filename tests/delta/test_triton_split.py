"""The Triton kernels' split of a long sequence into parts, at a length that the interpreter can run."""

import jax
import numpy as np
import pytest

import pallas_attn as pa
from pallas_attn.chunked.triton import configs
from tests.delta.problems import problem, with_channel_gates
from tests.support.running import assert_matches, ids_from, on, over


@pytest.fixture(autouse=True)
def parts_of_two_chunks(monkeypatch):
    monkeypatch.setattr(configs.Config, "part_chunks", property(lambda config: 2))
    yield
    jax.clear_caches()


@over("triton")
@pytest.mark.parametrize("gate", ["heads", "channels"])
def test_the_parts_give_the_whole(implementation, gate):
    """One head never decays, so it needs each part's matrix. The other forgets within a part."""
    inputs = problem(330, heads=2, key_dim=16, value_dim=16, states=())
    inputs["g"] *= np.float32([0, 20])
    inputs = with_channel_gates(inputs) if gate == "channels" else inputs
    options = {"segment_ids": ids_from([(1, 280), (0, 5), (2, 45)]), "return_state": True}
    assert "_chain" in str(jax.make_jaxpr(on(implementation, pa.gated_delta_rule, **options))(**inputs))
    assert_matches(implementation, pa.gated_delta_rule, inputs, **options)


@over("triton")
def test_a_huge_state_outlasts_gates_that_forget(implementation):
    """A lost state would give an error of 1. The limit follows the state's peak, as docs/numerics.md says."""
    inputs = problem(330, key_dim=16, value_dim=16, states=())
    inputs["g"][:] = -0.25
    inputs["initial_state"] *= 1e30
    got, want = (on(name, pa.gated_delta_rule)(**inputs) for name in (implementation, "reference"))
    for tokens in np.s_[128:136], np.s_[256:264]:
        pa.testing.assert_close(got[:, tokens], want[:, tokens], limit=3e-2)
