"""Fine-tunes all weights of a model from Hugging Face on a text, over all devices, and saves it for transformers."""

import functools
import itertools
import math
import pathlib
import signal
import sys
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
import optax
import tqdm
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from examples import commands
from examples.documents import NO_TARGET, Batch, batches, count_batches, read_documents
from examples.model import saving
from examples.model.files import Files
from examples.model.language_model import LanguageModel

_LOGITS_AT_ONCE = 512  # positions of each row
_TEXTS_AT_ONCE = 256  # A tokenizer's results take over 40 times the memory of their text.


def loss_of(model: LanguageModel, batch: Batch) -> jax.Array:
    """The mean cross-entropy. All the logits would be larger than the model, so they are formed a part at a time."""
    x = model(jnp.asarray(batch.tokens), jnp.asarray(batch.segment_ids))

    @jax.checkpoint
    def at_one_position(x_and_targets: tuple[jax.Array, jax.Array]) -> jax.Array:
        x, targets = x_and_targets
        losses = optax.softmax_cross_entropy_with_integer_labels(model.logits(x), jnp.maximum(targets, 0))
        return jnp.where(targets == NO_TARGET, 0, losses).sum()

    losses = jax.lax.map(at_one_position, (x.swapaxes(0, 1), batch.targets.T), batch_size=_LOGITS_AT_ONCE)
    return losses.sum() / (batch.targets != NO_TARGET).sum(dtype=jnp.float32)


def takes_weight_decay(model: LanguageModel) -> LanguageModel:
    """True for the projections' matrices. Norms, biases, the gates' rates, convolutions and embeddings are left out."""

    def decays(path: jax.tree_util.KeyPath, array: jax.Array) -> bool:
        name = jax.tree_util.keystr(path)
        return array.ndim > 1 and not any(word in name for word in ("norm", "bias", "conv", "embed_tokens"))

    return jax.tree.map_with_path(decays, model)


def adamw(model: LanguageModel, rate: float, steps: int, weight_decay: float) -> optax.GradientTransformation:
    """The rate rises over the first twentieth of the steps, and then falls along a cosine."""
    warmup = steps // 20
    schedule = optax.warmup_cosine_decay_schedule(rate / 10, rate, warmup, steps, rate / 10)
    mask = takes_weight_decay(model)
    rule = optax.adamw(schedule, b2=0.95, weight_decay=weight_decay, mask=lambda _: mask)
    return optax.chain(optax.clip_by_global_norm(1.0), rule)


def split_over(mesh: Mesh, array: jax.Array) -> NamedSharding:
    """FSDP: each device holds a part of every matrix, and of the optimiser's moments for it."""
    divisible = (axis for axis, size in enumerate(array.shape) if array.ndim > 1 and size % mesh.size == 0)
    axis = next(divisible, None)
    return NamedSharding(mesh, PartitionSpec() if axis is None else PartitionSpec(*[None] * axis, "data"))


def step(
    optimizer: optax.GradientTransformation, model: LanguageModel, state: optax.OptState, batch: Batch
) -> tuple[LanguageModel, optax.OptState, jax.Array]:
    loss, gradients = jax.value_and_grad(loss_of)(model, batch)
    updates, state = optimizer.update(gradients, state, model)
    # The loss comes from the old weights, so the gradient's norm shows whether the new ones are finite.
    loss = jnp.where(jnp.isfinite(optax.tree.norm(gradients)), loss, jnp.nan)
    return optax.apply_updates(model, updates), state, loss


def train(
    model: LanguageModel, optimizer: optax.GradientTransformation, data: Iterator[Batch], steps: int
) -> LanguageModel:
    mesh = jax.make_mesh((jax.device_count(),), ("data",), (AxisType.Auto,))
    shapes = model, jax.eval_shape(optimizer.init, model)
    model_split, state_split = jax.tree.map(functools.partial(split_over, mesh), shapes)
    model = jax.device_put(model, model_split)
    with jax.set_mesh(mesh):
        state = jax.jit(optimizer.init, out_shardings=state_split)(model)
        splits = model_split, state_split, None
        update = jax.jit(functools.partial(step, optimizer), out_shardings=splits, donate_argnums=(0, 1))
        with tqdm.tqdm(itertools.islice(data, steps), "training", steps, unit="step") as progress:
            for number, batch in enumerate(progress, 1):
                model, state, loss = update(model, state, jax.device_put(batch, PartitionSpec("data")))
                if not math.isfinite(loss):
                    raise FloatingPointError(f"Step {number}'s loss or gradient is not finite; lower --learning-rate")
                progress.set_postfix(loss=f"{float(loss):.4f}", refresh=False)
    return model


def tokenize(files: Files, texts: list[str]) -> list[np.ndarray]:
    """Each document ends with the token that ends a text, so that the model learns to stop."""
    end, documents = files.tokenizer.eos_token_id, []
    for start in range(0, len(texts), _TEXTS_AT_ONCE):
        for tokens in files.tokenizer(texts[start : start + _TEXTS_AT_ONCE], verbose=False)["input_ids"]:
            documents.append(np.array(tokens if end is None or tokens[-1:] == [end] else [*tokens, end], np.int32))
    if not (documents := [tokens for tokens in documents if len(tokens) > 1]):
        raise ValueError("No document has two tokens, so there is nothing to predict")
    return documents


def main(arguments: list[str] | None = None) -> None:
    parser = commands.parser_with_model("finetune", __doc__)
    help_text = 'UTF-8 text with blank lines between documents, or a .jsonl file with a "text" on each line'
    parser.add_argument("text", type=pathlib.Path, help=help_text)
    parser.add_argument("out", type=pathlib.Path, help="a new or empty folder")
    parser.add_argument("--steps", type=commands.positive, help="one pass over the text by default")
    parser.add_argument("--rows", type=commands.positive, default=1, help="in a step, for each device: 1 by default")
    length = 2048 if jax.default_backend() == "gpu" else 256
    parser.add_argument("--length", type=commands.positive, default=length, help=f"tokens in a row: {length}")
    parser.add_argument("--learning-rate", type=commands.non_negative, default=2e-5, help="AdamW's peak: 2e-5")
    parser.add_argument("--weight-decay", type=commands.non_negative, default=0.01, help="0.01 by default")
    options = parser.parse_args(arguments)

    commands.keep_compiled_programs()
    with commands.errors_as_messages(parser):
        out = options.out.resolve()
        texts = read_documents(options.text)
        saving.check_destination(out)
        files = commands.open_files(options.model)
        documents = tokenize(files, texts)
        with jax.default_device("cpu"):  # The whole model may not fit one GPU.
            model = LanguageModel(files, options.dtype, jnp.float32)
            saving.check_model(model, files, out)
        model.check_tokens(max(int(document.max()) for document in documents))

        rows = options.rows * jax.device_count()
        steps = options.steps or count_batches(documents, rows, options.length)
        size = f"{len(documents)} documents of {sum(map(len, documents))} tokens in all"
        print(f"{size}; {steps} steps of {rows} × {options.length} tokens", file=sys.stderr)
        optimizer = adamw(model, options.learning_rate, steps, options.weight_decay)
        model = train(model, optimizer, batches(documents, rows, options.length, options.seed), steps)
        saving.save(model, files, out)
        print(f"Saved {options.out}", file=sys.stderr)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # A scheduler's stop then cleans up as Ctrl-C does.
    main()
