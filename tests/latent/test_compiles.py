"""Every config compiles to machine code for every GPU, with none present."""

import pytest

import pallas_attn as pa
from tests.latent.problems import shapes
from tests.support.compiling import TARGETS, assert_mosaic_compiles_cleanly, compile_for, launches_in, needs_mosaic

pytestmark = pytest.mark.compiles


def program(implementation, arrays, value_dim=512):
    options = {"value_dim": value_dim, "scale": 0.07, "implementation": implementation}
    return lambda arrays: pa.latent_attention(**arrays, **options), arrays


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.triton
def test_triton(target, dtype):
    """With the most rows that a program takes, and with each key gathered from its page."""
    compile_for(target, "triton", *program("triton", shapes(32, 1, 128, 8192, dtype=dtype, page_size=8)))


@needs_mosaic
def test_mosaic_on_a_ragged_batch_in_small_pages(capfd, monkeypatch):
    arrays = shapes(1, 301, 20, 4800, dim=328, dtype="float16", page_size=48, sequences=32)
    assert_mosaic_compiles_cleanly(capfd, monkeypatch, *program("mosaic", arrays, value_dim=264))


@needs_mosaic
@pytest.mark.whole_program
def test_mosaic_decodes_in_three_launches_and_copies_no_cache(capfd, monkeypatch):
    compiled = assert_mosaic_compiles_cleanly(capfd, monkeypatch, *program("mosaic", shapes(32, 1, 128, 8191)))
    assert compiled.get_compiled_memory_stats().temp_size_in_bytes < 2**24
    assert len(launches_in(compiled)) == 3
