"""Opens a model's files, in a folder or on the Hugging Face hub."""

import contextlib
import copy
import functools
import json
import os
import pathlib
import re
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from huggingface_hub import hf_hub_download, is_offline_mode, snapshot_download
from huggingface_hub.errors import (
    EntryNotFoundError,
    HFValidationError,
    LocalEntryNotFoundError,
    StrictDataclassError,
)
from safetensors import SafetensorError, safe_open

from examples.model.families import FAMILIES, Family

# Without torch, importing transformers announces that "models won't be available", which is untrue of ours.
os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")

# Each pattern maps stored names to the one name that this model has for a weight. The text model's weights may have no
# prefix, if it was saved without its head, or a longer one, if it was saved inside a multimodal model.
_RENAMED = {
    r"^((model|language_model)\.)*(?=(embed_tokens|layers|norm)\.)": "model.",
    r"^((model|language_model)\.)*(?=lm_head\.)": "",
    # OLMo-Hybrid
    r"\.attention_layer_norm\.": ".input_layernorm.",
    r"\.feedforward_layer_norm\.": ".post_attention_layernorm.",
    # Mixtral, Kimi Linear and Qwen
    r"\.block_sparse_moe\.": ".mlp.",
    r"\.w1\.": ".gate_proj.",
    r"\.w2\.": ".down_proj.",
    r"\.w3\.": ".up_proj.",
    r"\.shared_expert\.": ".shared_experts.",
    # Granite 4
    r"\.mlp\.router(\.layer)?\.": ".mlp.gate.",
    r"\.mlp\.input_linear\.weight": ".mlp.experts.gate_up_proj",
    r"\.mlp\.output_linear\.weight": ".mlp.experts.down_proj",
    r"\.shared_mlp\.input_linear\.": ".mlp.shared_experts.gate_up_proj.",
    r"\.shared_mlp\.output_linear\.": ".mlp.shared_experts.down_proj.",
}

# The files that describe a model. Weights in other formats would be stale after training, so a copy leaves them out.
_DESCRIPTIONS = (
    *("*.json", "*.py", "*.jinja", "additional_chat_templates/*.jinja"),
    *("*.model", "*.tiktoken", "merges.txt", "vocab.txt", "LICENSE*", "NOTICE*"),
)
_INDEX = "model.safetensors.index.json"


class StoredWeight(NamedTuple):
    shard: str  # the name of its file
    name: str  # as that file has it
    file: Any  # safetensors' handle

    def read(self) -> np.ndarray:
        dtype = self.file.get_slice(self.name).get_dtype()
        if dtype.startswith("F8"):  # NumPy has no name for these.
            raise TypeError(f"{self.name} is quantised to {dtype}; take a model that is not")
        return self.file.get_tensor(self.name)


def _untagged(found: dict[str, Any]) -> dict[str, Any] | float:
    """JSON has no infinity, so transformers writes {"__float__": "Infinity"}."""
    return float(found["__float__"]) if found.keys() == {"__float__"} else found


class Files:
    """`model` is a folder, or a name on the hub."""

    def __init__(self, model: str) -> None:
        self.model = model
        self._hub_is_unreachable = False
        self.names_read: set[str] = set()

    def find(self, name: str) -> pathlib.Path | None:
        if pathlib.Path(self.model).is_dir():
            path = pathlib.Path(self.model, name)
            return path if path.exists() else None
        try:
            return pathlib.Path(hf_hub_download(self.model, name))
        except LocalEntryNotFoundError:  # A cached model must still load, and it may never have had this file.
            self._hub_is_unreachable = True
            return None
        except EntryNotFoundError:
            return None
        except HFValidationError as error:
            raise FileNotFoundError(f"{self.model} is neither a folder nor a name on the hub") from error

    def _missing(self, name: str) -> FileNotFoundError:
        if not self._hub_is_unreachable:
            return FileNotFoundError(f"{self.model} has no {name}")
        cause = "offline mode (HF_HUB_OFFLINE) forbids a download" if is_offline_mode() else "the hub cannot be reached"
        return FileNotFoundError(f"{self.model} is not a folder, its {name} is not in the cache, and {cause}")

    def path(self, name: str) -> pathlib.Path:
        if (path := self.find(name)) is None:
            raise self._missing(name)
        return path

    def json(self, name: str) -> dict[str, Any]:
        path = self.path(name)
        try:
            content = json.loads(path.read_bytes(), object_hook=_untagged)
        except ValueError as error:
            raise ValueError(f"{path} is not valid JSON: {error}") from error
        if not isinstance(content, dict):
            raise ValueError(f"{path} must hold a JSON object, got a {type(content).__name__}")
        return content

    @functools.cached_property
    def config(self) -> dict[str, Any]:
        """The text model's config. A multimodal model nests it, and may state a few of its keys at the top level."""
        whole = self.json("config.json")
        text = whole.get("text_config") or whole
        if not isinstance(text, dict):
            raise ValueError(f"config's text_config must be a JSON object, got {text!r}")
        shared = "model_type", "tie_word_embeddings", "quantization_config", "eos_token_id"
        config = text | {name: whole[name] for name in shared if whole.get(name) and not text.get(name)}
        text_type = f"{config.get('model_type')}_text"
        return config | {"model_type": text_type} if text_type in FAMILIES else config

    @property
    def family(self) -> Family:
        model_type = self.config.get("model_type")
        if not isinstance(model_type, str) or model_type not in FAMILIES:
            raise ValueError(f"model_type must be one of {', '.join(FAMILIES)}, got {model_type!r}")
        return FAMILIES[model_type]

    def with_config(self, config: dict[str, Any]) -> Self:
        """The same files, whose layers are built by another config."""
        other = copy.copy(self)
        other.config = config
        return other

    def _as_transformers_reads(self, config: dict[str, Any]) -> Any:
        from transformers import AutoConfig

        try:
            return AutoConfig.for_model(**copy.deepcopy(config) | {"name_or_path": self.model})
        except (StrictDataclassError, KeyError, ZeroDivisionError) as error:
            cause = "one of its sizes is 0" if isinstance(error, ZeroDivisionError) else error
            raise ValueError(f"{self.path('config.json')} is not valid: {cause}") from error

    @functools.cached_property
    def settings(self) -> Any:
        """The config as transformers reads it: checked, with the family's defaults and with old keys renamed."""
        _ = self.family
        if self.config.get("quantization_config"):
            raise ValueError(f"{self.model} is quantised, as its quantization_config says; take one that is not")
        return self._as_transformers_reads(self.config)

    @functools.cached_property
    def outer_settings(self) -> Any:
        """The same for a multimodal model's whole config, which picks the tokenizer and may tie the embeddings."""
        from transformers import CONFIG_MAPPING

        settings, whole = self.settings, self.json("config.json")
        is_multimodal = whole.get("text_config") and whole.get("model_type") in CONFIG_MAPPING
        return self._as_transformers_reads(whole) if is_multimodal else settings

    @functools.cached_property
    def tokenizer(self) -> Any:
        """transformers' tokenizer, with the chat template. It pads or truncates only in a call that asks for it."""
        from transformers import AutoTokenizer

        path = self.path("tokenizer.json")  # Without this file, transformers may build a tokenizer with no vocabulary.
        for name in "tokenizer.json", "tokenizer_config.json":
            if self.find(name):
                self.json(name)  # transformers does not say which file has a syntax error.
        settings = self.outer_settings
        try:
            tokenizer = AutoTokenizer.from_pretrained(self.model, config=settings, trust_remote_code=False)
        except Exception as error:  # The tokenizers library raises this class itself.
            raise ValueError(f"The tokenizer of {path} does not load: {error!r}") from error
        if not tokenizer.chat_template and self.find("chat_template.json"):  # where older multimodal models keep it
            tokenizer.chat_template = self.json("chat_template.json").get("chat_template")
        return tokenizer

    @functools.cached_property
    def stop_tokens(self) -> set[int]:
        settings = self.json("generation_config.json") if self.find("generation_config.json") else {}
        stated = settings.get("eos_token_id", self.config.get("eos_token_id"))
        tokens = stated if isinstance(stated, list) else [] if stated is None else [stated]
        if any(type(token) is not int for token in tokens):
            raise ValueError(f"{self.model}'s eos_token_id must be an integer or a list of them, got {stated!r}")
        return set(tokens)

    @functools.cached_property
    def shards(self) -> list[str]:
        if self.find("model.safetensors"):
            return ["model.safetensors"]
        if not self.find(_INDEX):
            raise self._missing(f"model.safetensors or {_INDEX}")
        if not isinstance(weight_map := self.json(_INDEX).get("weight_map"), dict):
            raise ValueError(f"{self.path(_INDEX)} has no weight_map")
        for shard in weight_map.values():
            if not isinstance(shard, str) or pathlib.Path(shard).is_absolute() or ".." in pathlib.Path(shard).parts:
                raise ValueError(f"{self.path(_INDEX)} must name files inside the model's folder, got {shard!r}")
        return sorted(set(weight_map.values()))

    @functools.cached_property
    def to_copy(self) -> dict[str, pathlib.Path]:
        """The files that a copy of this model needs, by their names in its folder."""
        folder = self.path("config.json").parent
        if not pathlib.Path(self.model).is_dir():
            with contextlib.suppress(LocalEntryNotFoundError):  # Offline, the cache has all that loading needed.
                snapshot_download(self.model, allow_patterns=list(_DESCRIPTIONS))
        paths = (path for pattern in _DESCRIPTIONS for path in folder.glob(pattern) if path.is_file())
        found = {str(path.relative_to(folder)): path for path in paths}
        of_other_weights = [name for name in found if name.endswith((".index.json", "adapter_config.json"))]
        weights = self.shards if self.shards == ["model.safetensors"] else [_INDEX, *self.shards]
        kept = {name: path for name, path in found.items() if name not in of_other_weights}
        return kept | {name: self.path(name) for name in weights}

    @functools.cached_property
    def stored(self) -> dict[str, StoredWeight]:
        """Every weight of the files, by this model's name for it."""
        weights: dict[str, StoredWeight] = {}
        for shard in self.shards:
            path = self.path(shard)
            try:
                file = safe_open(path, framework="numpy")
            except SafetensorError as error:
                raise ValueError(f"{path} is damaged, cut short or only a Git LFS pointer: {error}") from error
            for stored_name in file.keys():  # noqa: SIM118 (it is no dictionary)
                if stored_name.endswith("rotary_emb.inv_freq"):  # transformers computes these from the config.
                    continue
                name = stored_name
                for pattern, replacement in _RENAMED.items():
                    name = re.sub(pattern, replacement, name)
                if name in weights and weights[name].name != stored_name:
                    raise ValueError(f"{self.model} has one weight as both {weights[name].name} and {stored_name}")
                weights[name] = StoredWeight(shard, stored_name, file)
        return weights

    def has(self, name: str) -> bool:
        return name in self.stored

    def weight(self, name: str, *shape: int | None) -> np.ndarray:
        """If a shape is given, the weight must have it. None stands for any size."""
        if name not in self.stored:
            raise ValueError(f"{self.model} lacks the weight {name}")
        array = self.stored[name].read()
        if not jnp.issubdtype(array.dtype, jnp.floating):
            raise TypeError(f"{name} is quantised to {array.dtype}; take a model that is not")
        sizes = zip(shape, array.shape, strict=False)
        if shape and (len(shape) != array.ndim or any(wanted not in (None, found) for wanted, found in sizes)):
            wanted = ", ".join("any" if size is None else str(size) for size in shape)
            raise ValueError(f"{name} must have shape [{wanted}] for this config, got {list(array.shape)}")
        self.names_read.add(name)
        return array

    def module(self, name: str) -> dict[str, np.ndarray]:
        """One module's weights, by their names within it."""
        prefix = f"{name}."
        return {full.removeprefix(prefix): self.weight(full) for full in self.stored if full.startswith(prefix)}

    def check_all_read(self, module: str) -> None:
        """A weight that the model has no use for means that it would compute something else than transformers does."""
        if unread := [name for name in self.stored if name.startswith(f"{module}.") and name not in self.names_read]:
            raise ValueError(f"{self.model} has weights that this model cannot place: {', '.join(unread[:5])}")
