"""Imports run one way, only the documented names are public, and the kernels' back ends are leaves."""

import ast
import pathlib
import sys

import jax
import pytest

import pallas_attn as pa
from tests.sharding.problems import problem_of
from tests.support.compiling import targeting

ROOT = pathlib.Path(__file__).parent.parent
IMPLEMENTATIONS = {"reference", "xla", "triton", "mosaic", "cudnn", "jax_triton"}


def imports():
    """(importer, imported), as the parts of their names after the package's."""
    for path in (ROOT / "pallas_attn").glob("*/**/*.py"):
        importer = path.relative_to(ROOT).with_suffix("").parts[1:]
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("pallas_attn"):
                yield from ((importer, (*node.module.split(".")[1:], name.name)) for name in node.names)


def test_imports_run_one_way():
    pairs = list(imports())
    assert len(pairs) > 100
    for importer, imported in pairs:
        assert imported[0] in ("common", importer[0]) or importer[0] in ("flax", "stress"), (importer, imported)
        own, other = IMPLEMENTATIONS.intersection(importer), IMPLEMENTATIONS.intersection(imported)
        assert not own or (other <= own and "api" not in imported), (importer, imported)


def test_the_public_names_are_the_documented_ones():
    page = (ROOT / "docs/api.md").read_text()
    assert [name for name in pa.__all__ if name not in page] == []
    assert {name for name, value in vars(pa).items() if callable(value)} == set(pa.__all__) - {"testing"}


@pytest.mark.filterwarnings("ignore:.* falls back to 'xla'")
@pytest.mark.parametrize("name", ["delta", "linear", "softmax", "conv", "step", "states"])
def test_every_op_goes_on_without_the_triton_back_end(name, monkeypatch):
    for module in "jax.experimental.pallas.triton", "jax_triton":
        monkeypatch.setitem(sys.modules, module, None)
    op, inputs, _, _ = problem_of(name)
    with targeting(80):
        assert "pallas_call" not in str(jax.make_jaxpr(lambda inputs: op(**inputs))(inputs))
