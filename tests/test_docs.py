"""The manual's examples and the self-check run."""

import pathlib
import re
import subprocess
import sys

import jax
import pytest

import pallas_attn as pa

ROOT = pathlib.Path(__file__).parent.parent
EXAMPLES = [
    pytest.param(code, id=f"{page.name}-{index}", marks=[pytest.mark.flax] * ("flax" in code))
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    for index, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
]


@pytest.mark.parametrize("code", EXAMPLES)
def test_example(code):
    if "flax" in code:
        pytest.importorskip("flax", reason="needs the flax extra")
    with jax.numpy_dtype_promotion("standard"):
        exec(code, {"__name__": "example"})


def test_the_self_check_passes_every_op(monkeypatch):
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", str(jax.config.read("jax_disable_most_optimizations")))
    report = subprocess.run([sys.executable, "-m", "pallas_attn"], cwd=ROOT, capture_output=True, text=True, check=True)
    passed = re.findall(r"^(\w+) +(?:xla|triton|mosaic|cudnn) .* ok$", report.stdout, re.MULTILINE)
    assert len(passed) == len(set(passed) & set(pa.__all__)) == 7
    variants = re.findall(r"^\w+, (channel gates|page table) .* ok$", report.stdout, re.MULTILINE)
    assert variants == ["channel gates", "channel gates", "page table"]


def test_importing_loads_no_kernel_back_end_flax_or_torch():
    heavy = "experimental.pallas|^(flax|torch|triton|jax_triton)$"
    code = f"import re, sys, pallas_attn; print([name for name in sys.modules if re.search({heavy!r}, name)])"
    report = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True, check=True)
    assert (report.stdout, report.stderr) == ("[]\n", "")


def test_importing_sets_no_environment_variable(monkeypatch):
    monkeypatch.delenv("PJRT_NPROC")
    code = "import os, jax; before = dict(os.environ); import pallas_attn; assert dict(os.environ) == before"
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)
