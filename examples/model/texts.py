"""Continues each of several texts until it ends, with the tokens that it would get alone."""

import copy
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
from jax.typing import DTypeLike

from examples.model import decoding
from examples.model.files import Files
from examples.model.language_model import LanguageModel


def rope_stages(files: Files) -> list[tuple[Files, int]]:
    """Each config that a growing text needs in turn, with the most tokens that it reads.

    Most models have one. But Phi's RoPE changes its factors once a text passes its original length, and cached keys
    cannot follow. So such a text is prefilled again there, as in transformers.
    """
    rope = getattr(files.settings, "rope_parameters", None) or {}
    if rope.get("short_factor") == rope.get("long_factor"):
        return [(files, sys.maxsize)]

    def always_with(factors: list[float]) -> Files:
        config = copy.deepcopy(files.config)
        (config.get("rope_scaling") or config["rope_parameters"]).update(short_factor=factors, long_factor=factors)
        return files.with_config(config)

    short, long = always_with(rope["short_factor"]), always_with(rope["long_factor"])
    return [(short, rope["original_max_position_embeddings"]), (long, sys.maxsize)]


class Texts:
    """Each text starts as a prompt, and ends before a stop token or after `count` more tokens."""

    def __init__(self, prompts: list[list[int]], count: int, stop_tokens: set[int]) -> None:
        self.tokens = [list(prompt) for prompt in prompts]
        self.ends = [len(prompt) + count for prompt in prompts]
        self.stop_tokens = stop_tokens

    def continued(self, files: Files, dtype: DTypeLike, *, seed: int, **options: Any) -> Iterator[dict[int, int]]:
        """Each step's new tokens, by the index of their text. `options` go to `decoding.steps`."""
        for stage, (stage_files, longest) in enumerate(rope_stages(files)):
            if rows := [row for row in range(len(self.tokens)) if self._left(row, longest) > 0]:
                yield from self._decoded(LanguageModel(stage_files, dtype), rows, longest, seed=seed ^ stage, **options)

    def _left(self, row: int, longest: int) -> int:
        """How many more tokens a text takes from a model that reads at most `longest`."""
        return min(self.ends[row], longest + 1) - len(self.tokens[row])

    def _decoded(self, model: LanguageModel, rows: list[int], longest: int, **options: Any) -> Iterator[dict[int, int]]:
        count = max(self._left(row, longest) for row in rows)
        for step in decoding.steps(model, [list(self.tokens[row]) for row in rows], count, **options):
            added = {}
            for row, token in zip(rows, np.asarray(step.tokens)[:, 0].tolist(), strict=True):
                if self._left(row, longest) <= 0:
                    continue
                if token < 0:
                    raise FloatingPointError("The model's logits are not finite; check its weights")
                if token in self.stop_tokens:
                    self.ends[row] = len(self.tokens[row])
                else:
                    self.tokens[row].append(token)
                    added[row] = token
            if not added:
                return
            yield added
