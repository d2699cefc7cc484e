"""Saves a model beside the files that it came from, with their names, shards and dtypes."""

import json
import pathlib
import shutil
import tempfile
from collections.abc import Iterator

import numpy as np
from flax import nnx
from safetensors.numpy import save_file

from examples.model.files import Files
from examples.model.language_model import LanguageModel

_COPIED = (
    "config.json",
    "generation_config.json",
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
)


def check_destination(out: pathlib.Path) -> None:
    """Raises now if `save` would, so that no training is lost."""
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise FileExistsError(f"{out} exists already; name a new or empty folder")
    if out.is_mount():
        raise FileExistsError(f"{out} is a mount point, which cannot be replaced at once; name a folder inside it")
    out.parent.mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryDirectory(dir=out.parent).cleanup()


def save(model: LanguageModel, files: Files, out: pathlib.Path) -> None:
    """The folder is written under another name and then renamed, so `out` is whole or absent."""
    with tempfile.TemporaryDirectory(prefix=f".{out.name}.", dir=out.parent) as scratch:
        folder = pathlib.Path(scratch, out.name)
        folder.mkdir()
        for name in _COPIED:
            if path := files.find(name):
                shutil.copyfile(path, folder / name)
        files.tokenizer.save_pretrained(folder)
        _write_weights(_shards(model, files), folder)
        folder.replace(out)


def _spellings(name: str, array: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
    """A parameter in each form that files may have: whole, expert by expert, and with the gate's rows apart."""
    yield name, array
    if array.ndim == 3:
        experts, projection = name.rsplit(".", 1)
        for index, one in enumerate(array):
            yield from _spellings(f"{experts}.{index}.{projection}.weight", one)
    elif ".gate_up_proj." in name:
        for half, rows in zip((".gate_proj.", ".up_proj."), np.split(array, 2), strict=True):
            yield name.replace(".gate_up_proj.", half), rows


def _own_weights(model: LanguageModel) -> dict[str, np.ndarray]:
    """All weights outside the mixers."""
    weights: dict[str, np.ndarray] = {}
    for path, parameter in nnx.to_flat_state(nnx.state(model, nnx.Not(nnx.PathContains("mixer")))):
        name = ".".join(map(str, path if path[0] == "lm_head" else ("model", *path)))
        weights.update(_spellings(name, np.asarray(parameter[...])))
    return {"lm_head.weight": weights["model.embed_tokens.weight"]} | weights


def _shards(model: LanguageModel, files: Files) -> dict[str, dict[str, np.ndarray]]:
    """Each file's weights by their stored names. What the model does not hold, such as a vision tower, is copied."""
    shards: dict[str, dict[str, np.ndarray]] = {}
    left = dict(files.stored)
    for index, block in enumerate(model.layers):
        # `to_hf` may join weights that the files kept apart, so its weights replace the whole module.
        prefix = f"model.layers.{index}.{block.mixer_name}."
        old = {name.removeprefix(prefix): left.pop(name) for name in files.stored if name.startswith(prefix)}
        shard, stored_name, _ = output = old.get("o_proj.weight") or old["out_proj.weight"]
        dtype = output.read().dtype
        for name, array in block.mixer.to_hf(files.config, layer_index=index).items():
            array = array.astype(dtype) if array.squeeze().ndim > 1 else array  # The gates' vectors need their float32.
            shards.setdefault(shard, {})[f"{stored_name.rsplit('.', 2)[0]}.{name}"] = array
    own = _own_weights(model)
    for name, stored in left.items():
        original = stored.read()
        shards.setdefault(stored.shard, {})[stored.name] = own.get(name, original).astype(original.dtype, copy=False)
    return shards


def _write_weights(shards: dict[str, dict[str, np.ndarray]], folder: pathlib.Path) -> None:
    weight_map: dict[str, str] = {}
    for number, weights in enumerate(shards.values(), 1):
        shard = "model.safetensors" if len(shards) == 1 else f"model-{number:05}-of-{len(shards):05}.safetensors"
        save_file({name: np.ascontiguousarray(x) for name, x in weights.items()}, folder / shard, {"format": "pt"})
        weight_map |= dict.fromkeys(weights, shard)
    if len(shards) > 1:
        size = sum(array.nbytes for weights in shards.values() for array in weights.values())
        index = {"metadata": {"total_size": size}, "weight_map": weight_map}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
