"""Reads a text's documents, and packs their tokens into rows."""

import json
import pathlib
import re
from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np

NO_TARGET = -1


class Batch(NamedTuple):
    """Each is [rows, length]."""

    tokens: jax.Array | np.ndarray
    segment_ids: jax.Array | np.ndarray  # one id for each document, and 0 for padding
    targets: jax.Array | np.ndarray  # the document's next token


def read_documents(path: pathlib.Path) -> list[str]:
    """A .jsonl file has an object with a "text" on each line. In any other file, blank lines separate documents."""
    if path.suffix.lower() in (".json", ".csv", ".tsv", ".parquet"):
        raise ValueError(f'{path} must be plain text, or a .jsonl file with a "text" on each line; convert it')
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text; save it as that: {error}") from error
    if "\0" in text:
        raise ValueError(f"{path} has NUL bytes, so it is not UTF-8 text; save it as that")
    is_json = path.suffix.lower() in (".jsonl", ".ndjson")
    documents = list(_texts(path, text)) if is_json else [part.strip("\n") for part in re.split(r"\n\s*\n", text)]
    if not (documents := [document for document in documents if document.strip()]):
        raise ValueError(f"{path} has no text")
    return documents


def _texts(path: pathlib.Path, text: str) -> Iterator[str]:
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip():
            try:
                record = json.loads(line)
            except ValueError as error:
                raise ValueError(f"{path}, line {number}, is not valid JSON: {error}") from error
            if not isinstance(record, dict) or not isinstance(record.get("text"), str):
                raise ValueError(f'{path}, line {number}, must be an object whose "text" is a string')
            check_unicode(record["text"], f"{path}, line {number},")
            yield record["text"]


def check_unicode(text: str, subject: str) -> None:
    """A string can hold half of a UTF-16 pair, or a stray byte from the command line. No tokenizer takes those."""
    if stray := re.search("[\ud800-\udfff]", text):
        raise ValueError(f"{subject} is not valid Unicode, as its character {stray.start() + 1} is {stray[0]!a}")


def count_batches(documents: list[np.ndarray], rows: int, length: int) -> int:
    """In one pass over the documents."""
    return -(-sum(len(document) - 1 for document in documents) // (rows * length))


def batches(documents: list[np.ndarray], rows: int, length: int, seed: int) -> Iterator[Batch]:
    """Passes over the documents without end, each time in another order. Each has at least two tokens.

    A document that passes the end of a row goes on in the next, so only a pass's last batch has padding.
    """
    random = np.random.default_rng(seed)
    size = count_batches(documents, rows, length) * rows * length
    while True:
        tokens, segment_ids = np.zeros((2, size), np.int32)
        targets = np.full(size, NO_TARGET, np.int32)
        start = 0
        for number, index in enumerate(random.permutation(len(documents)), 1):
            document = documents[index]
            span = slice(start, start := start + len(document) - 1)
            tokens[span], segment_ids[span], targets[span] = document[:-1], number, document[1:]
        yield from map(Batch, *(array.reshape(-1, rows, length) for array in (tokens, segment_ids, targets)))
