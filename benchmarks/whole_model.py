"""Case N4: the examples' model in the shape of Qwen3.5-2B, with random weights.

It times a decoded token, a prefill and a training step, and how long `python -m examples.generate` takes to print its
first token. It needs the examples extra, and 4 GB of disk.
"""

import argparse
import functools
import json
import math
import os
import pathlib
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import tokenizers
from flax import nnx
from safetensors.numpy import save_file

from benchmarks import timing, turns
from examples import finetune
from examples.documents import batches
from examples.model import decoding
from examples.model.files import Files
from examples.model.language_model import LanguageModel
from pallas_attn.flax import Attention, GatedDeltaNet
from pallas_attn.testing import assert_close

CONFIG: dict[str, Any] = {
    "model_type": "qwen3_5_text",
    "num_hidden_layers": 24,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "vocab_size": 248320,
    "tie_word_embeddings": True,
}
TOKENS = 4096  # of the prompt, and of each row in training
ROWS = 4
# On `xla`, the training step has so many matrix products that XLA's autotuner takes minutes.
_CUBLAS_ALONE: jax.stages.CompilerOptions = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}
Figures = dict[str, Any]


def write_model(folder: pathlib.Path) -> None:
    features, hidden = CONFIG["hidden_size"], CONFIG["intermediate_size"]
    rngs = nnx.Rngs(0)
    delta = GatedDeltaNet(16, features, 16 * 128, key_dim=128, param_dtype=jnp.bfloat16, rngs=rngs)
    options: dict[str, Any] = {"rope_dim": 64, "normalize_qk": True, "use_output_gate": True}
    attention = Attention(8, features, 8 * 256, None, 2, **options, param_dtype=jnp.bfloat16, rngs=rngs)
    mixers = {"linear_attn": delta.to_hf(CONFIG, layer_index=0), "self_attn": attention.to_hf(CONFIG, layer_index=3)}
    pool = (0.02 * np.random.default_rng(0).standard_normal(1048573, np.float32)).astype(jnp.bfloat16)

    def drawn(*shape: int) -> np.ndarray:
        return np.tile(pool, math.prod(shape) // len(pool) + 1)[: math.prod(shape)].reshape(shape)

    block = {f"mlp.{name}_proj.weight": drawn(hidden, features) for name in ("gate", "up")}
    block |= {"mlp.down_proj.weight": drawn(features, hidden)}
    block |= {f"{name}_layernorm.weight": drawn(features) for name in ("input", "post_attention")}
    weights = {"embed_tokens.weight": drawn(CONFIG["vocab_size"], features), "norm.weight": drawn(features)}
    for index in range(CONFIG["num_hidden_layers"]):
        kind = "self_attn" if index % 4 == 3 else "linear_attn"
        own = block | {f"{kind}.{name}": weight for name, weight in mixers[kind].items()}
        weights |= {f"layers.{index}.{name}": weight for name, weight in own.items()}
    save_file(weights, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(CONFIG))
    words = ["w", *(f"w{number}" for number in range(2, CONFIG["vocab_size"])), "<|endoftext|>"]
    vocabulary = {word: token for token, word in enumerate(words)}
    tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [])).save(str(folder / "tokenizer.json"))


def _timed(call: Callable[[], object], calls: int = 10) -> Figures:
    def call_and_wait(calls: int) -> None:
        for _ in range(calls):
            result = call()
        jax.block_until_ready(result)

    return timing.measure(call_and_wait, timing.profile_jax, calls=calls)


def _profile_from_idle(work: Callable[[], object]) -> list[tuple[str, float]]:
    """The profile holds all the calls that `work` queues, and none that was queued before."""

    def work_and_wait() -> None:
        work()
        jax.block_until_ready(jax.live_arrays())

    jax.block_until_ready(jax.live_arrays())
    return timing.profile_jax(work_and_wait)


def inference(folder: pathlib.Path) -> dict[str, Figures]:
    """A token's wall clock includes reading it on the host, as the example does."""
    with turns.sharing_the_gpu():
        model = LanguageModel(Files(str(folder)), jnp.bfloat16)
        prompts = [np.random.default_rng(0).integers(CONFIG["vocab_size"], size=TOKENS).tolist()]
        steps = decoding.steps(model, prompts, 1000, chunk=decoding.GPU_CHUNK, at_once=decoding.GPU_AT_ONCE)
        first = next(steps)
        # The first decoded token must have the logits that a longer prefill gives.
        longer = next(decoding.steps(model, [prompts[0] + [first.tokens.item()]], 1, chunk=decoding.GPU_CHUNK))
        assert_close(next(steps).logits, longer.logits, limit=0.1)

    def read_tokens(count: int) -> None:
        """The next call is always queued, so this returns with the device just as busy as it found it."""
        for _ in range(count):
            next(steps).tokens.item()

    with turns.alone_on_the_gpu():
        token = timing.measure(read_tokens, _profile_from_idle, calls=48)
        return {
            "token": token,
            "prefill": _timed(lambda: next(decoding.steps(model, prompts, 1, chunk=decoding.GPU_CHUNK))),
        }


def training(folder: pathlib.Path, implementation: str | None) -> Figures:
    """The step of `examples.finetune`, with AdamW on float32 weights. It takes the GPU's memory only to be timed."""
    with jax.default_device("cpu"):
        model = LanguageModel(Files(str(folder)), jnp.bfloat16, jnp.float32, implementation=implementation)
    random = np.random.default_rng(0)
    lengths = random.lognormal(0, 1, 16)
    lengths *= ROWS * TOKENS / lengths.sum()
    documents = [random.integers(CONFIG["vocab_size"], size=int(length) + 1) for length in lengths]
    batch = next(batches(documents, ROWS, TOKENS, 0))
    optimizer = finetune.adamw(model, 2e-5, 100, 0.01)
    shapes = jax.eval_shape(lambda model: (model, optimizer.init(model), batch), model)
    initial_state = jax.jit(optimizer.init).lower(shapes[0]).compile()
    lowered = jax.jit(functools.partial(finetune.step, optimizer), donate_argnums=(0, 1)).lower(*shapes)
    with turns.sharing_the_gpu():
        update = lowered.compile(_CUBLAS_ALONE if implementation == "xla" else None)

    with turns.alone_on_the_gpu():
        model, batch = jax.device_put((model, batch), jax.devices()[0])
        state, losses = initial_state(model), []

        def step() -> jax.Array:
            nonlocal model, state
            model, state, loss = update(model, state, batch)
            losses.append(loss)
            return loss

        return _timed(step, calls=1) | {"first_loss": round(losses[0].item(), 3)}


def first_token(folder: pathlib.Path) -> Figures:
    """Seconds from the command's start to its first output, with an empty compilation cache and then a full one."""
    seconds = {}
    with tempfile.TemporaryDirectory() as cache, turns.sharing_the_gpu():
        for run in "first", "second":
            command = [sys.executable, "-m", "examples.generate", str(folder), "w", "--tokens", "1"]
            start = time.perf_counter()
            environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": cache}
            with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) as process:
                assert process.stdout is not None
                if not process.stdout.read(1):
                    raise RuntimeError("examples.generate printed nothing")
                seconds[run] = round(time.perf_counter() - start, 1)
                process.communicate()
    return seconds


PARTS: dict[str, Callable[[pathlib.Path], Figures]] = {
    "first token": first_token,
    "inference": inference,
    "training": functools.partial(training, implementation=None),
    "training on xla": functools.partial(training, implementation="xla"),
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.whole_model", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--out", type=pathlib.Path, default=pathlib.Path("model.json"), help="is updated if it exists")
    arguments = parser.parse_args()
    results = json.loads(arguments.out.read_text()) if arguments.out.exists() else {}
    with tempfile.TemporaryDirectory() as folder:
        write_model(pathlib.Path(folder))
        for part in arguments.parts:
            results[part] = PARTS[part](pathlib.Path(folder)) | {"card": jax.devices()[0].device_kind}
            arguments.out.write_text(json.dumps(results, indent=1) + "\n")
            print(part, results[part], flush=True)


if __name__ == "__main__":
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    main()
