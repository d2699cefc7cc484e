"""Saves a model as a copy of the files that it came from, in which only the weights' values differ."""

import json
import pathlib
import shutil
import tempfile
from collections.abc import Iterator

import numpy as np
from flax import nnx

from examples.model.files import Files
from examples.model.language_model import LanguageModel

_SCRATCH_PREFIX = ".saving."
Weights = Iterator[tuple[str, np.ndarray]]


def check_destination(out: pathlib.Path) -> None:
    """This and `check_model` raise now where `save` would, so that no training is lost."""
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise FileExistsError(f"{out} exists already; name a new or empty folder")
    if out.is_mount() or out == pathlib.Path.cwd():
        kind = "a mount point" if out.is_mount() else "the working directory"
        raise FileExistsError(f"{out} is {kind}, which cannot be replaced at once; name a folder inside it")
    out.parent.mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryDirectory(prefix=_SCRATCH_PREFIX, dir=out.parent).cleanup()


def check_model(model: LanguageModel, files: Files, out: pathlib.Path) -> None:
    if unsaved := files.names_read - {name for name, _ in _weights(model, files)}:
        raise ValueError(f"{files.model} has weights under other names than its model_type gives them: {min(unsaved)}")
    needed, free = sum(path.stat().st_size for path in files.to_copy.values()), shutil.disk_usage(out.parent).free
    if needed > free:
        raise OSError(f"The model takes {needed / 1e9:.2f} GB, and {out.parent} has only {free / 1e9:.2f} GB free")


def save(model: LanguageModel, files: Files, out: pathlib.Path) -> None:
    """The folder is written under another name and then renamed, so `out` is whole or absent."""
    with tempfile.TemporaryDirectory(prefix=_SCRATCH_PREFIX, dir=out.parent) as scratch:
        folder = pathlib.Path(scratch, "model")
        for name, path in files.to_copy.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, folder / name)
        _overwrite(_weights(model, files), files, folder)
        try:
            if out.is_dir():
                shutil.copymode(out, folder)
            folder.replace(out)
        except OSError as error:
            kept = folder.replace(tempfile.mkdtemp(prefix="finetuned.", dir=out.parent))
            raise OSError(f"{out} could not be replaced ({error.strerror}), so the model is in {kept}") from error


def _overwrite(weights: Weights, files: Files, folder: pathlib.Path) -> None:
    """Writes each weight over its old bytes. So what the model does not hold, such as a vision tower, is kept."""
    offsets = {shard: _offsets_in(folder / shard) for shard in files.shards}
    for name, array in weights:
        stored = files.stored[name]
        old = stored.read()
        with np.errstate(over="ignore"):
            rounded = array.reshape(old.shape).astype(old.dtype, copy=False)
        if not np.isfinite(rounded).all():
            raise FloatingPointError(f"{stored.name} is not finite in {rounded.dtype}; lower --learning-rate")
        with (folder / stored.shard).open("r+b") as file:
            file.seek(offsets[stored.shard][stored.name])
            file.write(rounded.tobytes())


def _offsets_in(shard: pathlib.Path) -> dict[str, int]:
    """A safetensors file holds the length of its header in 8 bytes, the header in JSON, and then the weights."""
    with shard.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        header.pop("__metadata__", None)
        return {name: file.tell() + entry["data_offsets"][0] for name, entry in header.items()}


def _weights(model: LanguageModel, files: Files) -> Weights:
    """The model's weights, in those forms that the files have."""
    for module in _outside_mixers(model), _of_mixers(model, files):
        yield from ((name, array) for name, array in module if files.has(name))


def _outside_mixers(model: LanguageModel) -> Weights:
    for path, parameter in nnx.to_flat_state(nnx.state(model, nnx.Not(nnx.PathContains("mixer")))):
        name = ".".join(map(str, path if path[0] == "lm_head" else ("model", *path)))
        yield from _forms_of(name, np.asarray(parameter[...]))
    if model.lm_head is None:
        yield "lm_head.weight", np.asarray(model.embed_tokens.weight[...])


def _forms_of(name: str, array: np.ndarray) -> Weights:
    """A parameter in each form that files may have: whole, expert by expert, and with the gate's rows apart."""
    yield name, array
    if array.ndim == 3:
        experts, projection = name.rsplit(".", 1)
        for index, one in enumerate(array):
            yield from _forms_of(f"{experts}.{index}.{projection}.weight", one)
    elif ".gate_up_proj." in name:
        for half, rows in zip((".gate_proj.", ".up_proj."), np.split(array, 2), strict=True):
            yield name.replace(".gate_up_proj.", half), rows


def _of_mixers(model: LanguageModel, files: Files) -> Weights:
    """`to_hf` has the names of transformers' modules. Files may lack "forget_gate.", and split the convolution."""
    for index, block in enumerate(model.layers):
        module = f"model.layers.{index}.{block.mixer_name}"
        for name, array in block.mixer.to_hf(files.config, layer_index=index).items():
            yield f"{module}.{name}", array
            if name.startswith("forget_gate."):
                yield f"{module}.{name.removeprefix('forget_gate.')}", array
            parts = [f"{module}.{part}_{name}" for part in "qkv"]
            if name == "conv1d.weight" and files.has(parts[0]):
                ends = np.cumsum([len(files.weight(part)) for part in parts])
                yield from zip(parts, np.split(array, ends[:-1]), strict=True)
