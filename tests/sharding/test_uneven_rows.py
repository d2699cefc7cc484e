"""On an automatic mesh, `xla`'s softmax loops over each device's own rows, so the devices agree on nothing."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import pallas_attn as pa
from pallas_attn.softmax import tile_loops
from tests.sharding.problems import IDS, collectives_in
from tests.sharding.test_automatic import HEADS, ROWS, assert_same, automatic, compiled_on, on_cpus
from tests.softmax.problems import in_pages
from tests.softmax.problems import problem as softmax_problem
from tests.support.compiling import with_gradients
from tests.support.running import Draw

pytestmark = on_cpus
LENGTHS = np.int32([50, 19])


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    monkeypatch.setattr(tile_loops, "_LARGEST_TILE", 24)


def attend(implementation, inputs, layout):
    return pa.flash_attention(**inputs, **layout, causal=True, implementation=implementation)


def summed_types(compiled):
    assert collectives_in(compiled.as_text()) <= {"all-reduce"}
    return set(re.findall(r"(\w+)\[", " ".join(re.findall(r"= (.*) all-reduce\(", compiled.as_text()))))


@pytest.mark.parametrize(
    ("layout", "key_heads", "has_bias"),
    [({}, 2, False), ({"segment_ids": IDS}, 2, False), ({"kv_lengths": LENGTHS}, 1, True)],
    ids=["plain", "packed", "shared keys and bias"],
)
def test_only_shared_gradients_are_summed(layout, key_heads, has_bias):
    inputs = softmax_problem(64, batch=2, key_heads=key_heads, heads=4, dtype="float32")
    specs = {"q": HEADS} | dict.fromkeys("kv", HEADS if key_heads == 2 else ROWS)
    if has_bias:
        inputs["bias"], specs["bias"] = Draw().normal(1, 1, 64, 64), P()
    run, reference = (with_gradients(functools.partial(attend, name)) for name in ("xla", "reference"))
    compiled = compiled_on(automatic(data=2, model=2), (specs, ROWS), run, inputs, layout)
    assert summed_types(compiled) == ({"f32"} if has_bias else set())
    assert_same(compiled(inputs, layout), jax.jit(reference)(inputs, layout))


def test_pages():
    arrays = in_pages(softmax_problem(1, 64, batch=2, key_heads=2, heads=4, dtype="float32"), LENGTHS, page_size=16)
    specs = dict.fromkeys(arrays, ROWS) | {"q": HEADS} | dict.fromkeys("kv", P(None, None, "model"))
    compiled = compiled_on(automatic(data=2, model=2), (specs, P()), functools.partial(attend, "xla"), arrays, {})
    assert not summed_types(compiled)
    assert_same(compiled(arrays, {}), attend("reference", arrays, {}))


def test_second_derivatives_of_keys_that_a_split_vmap_shares():
    draw = Draw()
    q, k, ids = draw.normal(2, 2, 64, 2, 16), draw.normal(2, 64, 2, 16), np.stack([IDS, IDS[::-1]])

    def run(implementation, q, k, ids):
        def loss(k):
            def stage(q, ids):
                return attend(implementation, {"q": q, "k": k, "v": k}, {"segment_ids": ids})

            return jnp.square(jax.vmap(stage)(q, ids)).sum()

        return jax.jvp(jax.grad(loss), (k,), (jnp.cos(k),))

    specs = P("stage", *HEADS), HEADS, P("stage", "data")
    compiled = compiled_on(automatic(stage=2, data=2, model=2), specs, functools.partial(run, "xla"), q, k, ids)
    assert summed_types(compiled) == {"f32"}
    assert_same(compiled(q, k, ids), jax.jit(functools.partial(run, "reference"))(q, k, ids))
