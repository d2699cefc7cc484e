"""The JSON file of results, to which each run adds the figures that it took."""

import datetime
import functools
import hashlib
import importlib.metadata
import json
import pathlib
from typing import Any

import pallas_attn
from benchmarks import stand_in
from benchmarks.cases import Case
from benchmarks.peers import PEERS


@functools.cache
def source_of(name: str) -> str:
    """The code that a contender runs: a peer's release, or ours with a hash of its source."""
    library, _ = stand_in.split(name)
    if library in PEERS:
        return f"{PEERS[library].distribution} {importlib.metadata.version(PEERS[library].distribution)}"
    source = b"".join(path.read_bytes() for path in sorted(pathlib.Path(pallas_attn.__file__).parent.rglob("*.py")))
    return f"pallas-attn {pallas_attn.__version__} ({hashlib.sha256(source).hexdigest()[:8]})"


class Record:
    """Each case holds its `contenders`' figures, and under `taken` the source and the time of the run behind each."""

    def __init__(self, path: pathlib.Path, card: str) -> None:
        self.path, self.run = path, datetime.datetime.now(datetime.UTC).isoformat(timespec="minutes")
        self.results: dict[str, Any] = {"card": card, "unit": "microseconds", "versions": {}, "cases": {}}
        if path.exists():
            self.results = json.loads(path.read_text())
        if self.results["card"] != card:
            raise ValueError(f"{path} was timed on {self.results['card']}, and this GPU is {card}")
        installed = {found.name: found.version for found in importlib.metadata.distributions()}
        self.versions = {
            name: installed[name] for name in ("jax", "torch", "triton", "jax-triton") if name in installed
        }

    def is_current(self, label: str, case: Case, name: str) -> bool:
        """Whether the contender has figures for this shape, from the code that is installed now."""
        entry = self.results["cases"].get(label, {})
        if entry.get("shape") != case.describe() or "failed" in entry["contenders"].get(name, {"failed": ""}):
            return False
        return bool(entry["taken"][name]["source"] == source_of(name))

    def add(self, label: str, case: Case, figures: dict[str, Any]) -> None:
        """Replaces these contenders' figures, and writes the file, so that a run that is cut short keeps its part."""
        cases = self.results["cases"]
        if cases.get(label, {}).get("shape") != case.describe():
            cases[label] = {"shape": case.describe(), "floor": case.floors(), "contenders": {}, "taken": {}}
        cases[label]["contenders"] |= figures
        cases[label]["taken"] |= {name: {"source": source_of(name), "run": self.run} for name in figures}
        self.results["versions"] |= self.versions
        self.path.parent.mkdir(parents=True, exist_ok=True)
        unfinished = self.path.with_suffix(".part")
        unfinished.write_text(json.dumps(self.results, indent=1) + "\n")
        unfinished.replace(self.path)
