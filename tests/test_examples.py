"""The examples and the notebooks, at a small size."""

import json
import os
import pathlib
import re
import socket
import subprocess
import sys

import jax
import numpy as np
import pytest

from tests.support.running import ON_GPU

for name in "flax", "optax", "tqdm":
    pytest.importorskip(name, reason="needs the examples extra")

from flax import nnx  # noqa: E402

from examples import hybrid, serve  # noqa: E402

pytestmark = pytest.mark.flax
ROOT = pathlib.Path(__file__).parent.parent
MODEL = "hybrid.Hybrid(32, recurrent_blocks=1, rngs=nnx.Rngs(0))"
SMALL = f"hybrid.train({MODEL}, 4, rows=4, time=32, mesh=hybrid.mesh_of(2, 2))[1]"


@pytest.fixture(autouse=True)
def as_users_run():
    with jax.numpy_dtype_promotion("standard"), jax.default_matmul_precision("highest"):
        yield


def losses_on(implementation, **options):
    model = hybrid.Hybrid(32, recurrent_blocks=1, implementation=implementation, **options, rngs=nnx.Rngs(0))
    return hybrid.train(model, 4, rows=4, time=32)[1]


@pytest.fixture(scope="module")
def losses_on_xla():
    with jax.numpy_dtype_promotion("standard"), jax.default_matmul_precision("highest"):
        return losses_on("xla")


def test_the_loss_on_the_kernels_follows_the_one_on_xla(losses_on_xla):
    np.testing.assert_allclose(losses_on("triton", interpret=not ON_GPU), losses_on_xla, rtol=1e-3)


def test_two_processes_train_as_one_does(losses_on_xla):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    code = (
        f"import sys, jax; address = '{address}'\n"
        "jax.distributed.initialize(address, 2, int(sys.argv[1]), coordinator_bind_address=address)\n"
        f"from flax import nnx; from examples import hybrid; print({SMALL})"
    )
    flags = os.environ["XLA_FLAGS"].replace("device_count=8", "device_count=2")
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "XLA_FLAGS": flags, "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
    options = {"cwd": ROOT, "env": environment, "stdout": subprocess.PIPE, "text": True}
    processes = [subprocess.Popen([sys.executable, "-c", code, str(index)], **options) for index in range(2)]
    try:
        for process in processes:
            losses = json.loads(process.communicate(timeout=400)[0].splitlines()[-1])
            np.testing.assert_allclose(losses, losses_on_xla, rtol=1e-3)
    finally:
        for process in processes:
            process.kill()


def test_serving_gives_the_tokens_of_plain_decoding():
    """Too few pages for three requests at once, and a prefix that ends inside a page."""
    model = hybrid.Hybrid(32, recurrent_blocks=1, rngs=nnx.Rngs(0))
    prefix, requests = serve.draw_requests(np.random.default_rng(0), 7)
    server = serve.Server(model, prefix, pages=11)
    assert server.serve(requests) == [serve.decode_plainly(model, prefix, request) for request in requests]
    assert {1, 2} < {event.gained for event in server.events}  # some guesses were right, and some wrong
    with pytest.raises(ValueError, match="has a capacity of 64"):
        server.serve([serve.Request([1], 60)])


def test_the_examples_use_only_public_names():
    source = "".join(path.read_text() for path in ROOT.glob("examples/**/*.py"))
    assert set(re.findall(r"(?:from|import) (pallas_attn\S*)", source)) == {"pallas_attn", "pallas_attn.flax"}
    assert not re.findall(r"(?<!self)\._(?!replace\b)[a-z]", source)


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_notebook(path, monkeypatch):
    nbclient, nbformat = (pytest.importorskip(name, reason="needs nbclient") for name in ("nbclient", "nbformat"))
    monkeypatch.setenv("XLA_FLAGS", os.environ["XLA_FLAGS"].replace("device_count=8", "device_count=1"))
    monkeypatch.setenv("STEPS", "10")
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
    notebook = nbformat.read(path, as_version=4)
    assert any("image/png" in output.get("data", ()) for cell in notebook.cells for output in cell.get("outputs", ()))
    nbclient.execute(notebook, cwd=path.parent, timeout=500)
