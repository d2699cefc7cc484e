"""Imports run one way, every op has the same files, and only the documented names are public."""

import ast
import graphlib
import pathlib
import re

import pytest

import pallas_attn as pa

ROOT = pathlib.Path(__file__).parent.parent
OPS = "conv", "delta", "delta_states", "delta_step", "latent", "linear", "softmax"
IMPLEMENTATIONS = {"reference", "xla", "triton", "mosaic", "cudnn", "jax_triton"}
# The folders that each may import beside itself.
BELOW = {
    "core": set(),
    "gpu": {"core"},
    "chunked": {"gpu", "core"},
    "kda": {"chunked", "gpu", "core"},
    **{op: {"chunked", "gpu", "core"} for op in OPS},
    "delta": {"kda", "chunked", "gpu", "core"},
    "linear": {"kda", "chunked", "gpu", "core"},
    "softmax": {"gpu", "core"},
    "latent": {"softmax", "gpu", "core"},
    "delta_step": {"delta", "chunked", "gpu", "core"},
    "decode": {"conv", "gpu", "core"},
    "flax": {"decode", *OPS, "chunked", "core"},
}
MODULES = {
    path.relative_to(ROOT).with_suffix("").parts[1:]: path.read_text()
    for path in (ROOT / "pallas_attn").glob("*/**/*.py")
}


def imports_in(source):
    """The parts, after the package's name, of each of our modules or names that some source imports."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), "imports are absolute"
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names = ((prefix + alias.name).split(".") for alias in node.names)
            yield from (tuple(parts[1:]) for parts in names if parts[0] == "pallas_attn")


def is_allowed(importer, imported):
    if importer[0] == "testing":
        return True
    own, other = IMPLEMENTATIONS.intersection(importer), IMPLEMENTATIONS.intersection(imported)
    if own and imported[:1] != ("gpu",) and (not other <= own or {"api", "implementations"}.intersection(imported)):
        return False
    return bool(imported) and imported[0] in BELOW[importer[0]] | {importer[0]}


def test_imports_run_one_way():
    pairs = [(module, imported) for module, source in MODULES.items() for imported in imports_in(source)]
    assert len(pairs) > 100
    assert [pair for pair in pairs if not is_allowed(*pair)] == []


def test_no_modules_import_each_other_in_a_circle():
    """Imports inside functions count too."""

    def module_of(imported):
        return next((name for name in (imported, imported[:-1]) if name in MODULES), None)

    graph = {module: set(map(module_of, imports_in(source))) for module, source in MODULES.items()}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) >= len(MODULES)


def test_no_function_lives_in_an_init_file_but_the_public_one():
    defined = [
        (module[0], node.name)
        for module, source in MODULES.items()
        for node in ast.walk(ast.parse(source))
        if module[-1] == "__init__" and isinstance(node, ast.FunctionDef | ast.ClassDef)
    ]
    assert defined == [("testing", "assert_close")]


def test_the_changelog_starts_with_this_version():
    assert re.search(r"^## (\S+)", (ROOT / "CHANGELOG.md").read_text(), re.MULTILINE)[1] == pa.__version__


@pytest.mark.parametrize(
    ("importer", "source"),
    [
        (("core", "checks"), "import pallas_attn.delta.api"),
        (("core", "checks"), "from pallas_attn import delta"),
        (("core", "checks"), "import pallas_attn"),
        (("decode", "append"), "from pallas_attn.flax import rope"),
        (("delta", "xla"), "from pallas_attn.delta.triton import scan"),
    ],
)
def test_an_import_against_the_order_is_seen(importer, source):
    (imported,) = imports_in(source)
    assert not is_allowed(importer, imported)


@pytest.mark.parametrize("op", OPS)
def test_every_op_has_the_same_files(op):
    names = {path.name.replace("triton.py", "triton") for path in (ROOT / "pallas_attn" / op).iterdir()}
    assert {"api.py", "implementations.py", "algebra.py", "reference.py", "xla.py", "triton"} <= names


def test_the_public_names_are_the_documented_ones():
    page = (ROOT / "docs/api.md").read_text()
    assert [name for name in pa.__all__ if name not in page] == []
    assert {name for name, value in vars(pa).items() if callable(value)} == set(pa.__all__) - {"testing"}
