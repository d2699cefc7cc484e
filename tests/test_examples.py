"""The examples and the notebooks, at a small size."""

import json
import os
import pathlib
import socket
import subprocess
import sys

import jax
import numpy as np
import pytest

import pallas_attn as pa
from tests.support.running import ON_GPU

for name in "flax", "optax", "tqdm":
    pytest.importorskip(name, reason="needs the examples extra")

from flax import nnx  # noqa: E402

from examples import hybrid  # noqa: E402

pytestmark = pytest.mark.flax
ROOT = pathlib.Path(__file__).parent.parent
SMALL = "hybrid.train(hybrid.Hybrid(32, rngs=nnx.Rngs(0)), 4, rows=4, time=32, mesh=hybrid.mesh_of(2, 2))[1]"


@pytest.fixture(autouse=True)
def as_users_run():
    with jax.numpy_dtype_promotion("standard"), jax.default_matmul_precision("highest"):
        yield


def losses_on(implementation, **options):
    model = hybrid.Hybrid(32, implementation=implementation, **options, rngs=nnx.Rngs(0))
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


def test_smollm_agrees_with_transformers():
    torch, transformers = (pytest.importorskip(name, reason="needs torch") for name in ("torch", "transformers"))
    from examples import smollm

    tokenizer = transformers.AutoTokenizer.from_pretrained(smollm.MODEL)
    prompts = [
        tokenizer.encode(smollm.chat_prompt(text)) for text in ("What is the capital of France?", "Count to ten.")
    ]
    tokens, logits = smollm.generate(smollm.load(), prompts, 7)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(smollm.MODEL, dtype=torch.float32).requires_grad_(False)
    for prompt, row, row_logits in zip(prompts, tokens.tolist(), logits, strict=True):
        want = theirs(torch.tensor([prompt + row[:-1]])).logits[0, len(prompt) - 1 :].numpy()
        pa.testing.assert_close(row_logits, want, limit=1e-4)
        assert row == want.argmax(-1).tolist()
    assert "Paris" in tokenizer.decode(tokens[0])


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_notebook(path, monkeypatch):
    nbclient, nbformat = (pytest.importorskip(name, reason="needs nbclient") for name in ("nbclient", "nbformat"))
    monkeypatch.setenv("XLA_FLAGS", os.environ["XLA_FLAGS"].replace("device_count=8", "device_count=1"))
    monkeypatch.setenv("STEPS", "10")
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
    notebook = nbformat.read(path, as_version=4)
    assert any("image/png" in output.get("data", ()) for cell in notebook.cells for output in cell.get("outputs", ()))
    nbclient.execute(notebook, cwd=path.parent, timeout=500)
