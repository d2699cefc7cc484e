"""Times cases on this GPU beside the peers that are installed, and writes JSON and a chart.

Each library compiles each case in a process of its own, side by side. When all are done they take turns on the
GPU: each result is checked against the reference, and then timed.
"""

import argparse
import contextlib
import importlib.metadata
import json
import multiprocessing
import os
import pathlib
import sys
import traceback
from collections.abc import Iterator
from multiprocessing.connection import Connection
from typing import Any

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax
import tqdm

from benchmarks import contenders, report
from benchmarks.cases import CASES
from benchmarks.peers import PEERS

OURS = "default", "mosaic", "triton", "xla"


@contextlib.contextmanager
def _recording_failure(figures: dict[str, Any], label: str, name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        print(f"{name} failed on {label}:\n{traceback.format_exc()}", file=sys.stderr)
        figures[name] = {"failed": f"{type(error).__name__}: {error}"[:300]}


def _work(label: str, names: list[str], parent: Connection) -> None:
    problem, ready = contenders.Problem(CASES[label]), {}
    figures: dict[str, Any] = {}
    for name in names:
        with _recording_failure(figures, label, name):
            ready[name] = contenders.prepare(problem, name)
    parent.send("compiled")
    parent.recv()
    for name, contender in ready.items():
        with _recording_failure(figures, label, name):
            figures[name] = contenders.measure(contender)
    parent.send(figures)


def _run(labels: list[str], names: list[str]) -> dict[str, Any]:
    context, workers = multiprocessing.get_context("spawn"), []
    for label in labels:
        peers = [[name] for name in names if name in PEERS and PEERS[name].takes(CASES[label])]
        for group in filter(None, [[name for name in names if name in OURS], *peers]):
            pipe, other_end = context.Pipe()
            process = context.Process(target=_work, args=(label, group, other_end), daemon=True)
            process.start()
            other_end.close()
            workers.append((label, group, pipe, process))
    for *_, pipe, _ in tqdm.tqdm(workers, "compiling"):
        with contextlib.suppress(EOFError):  # a dead worker is reported below
            pipe.recv()
    cases: dict[str, Any] = {label: {"shape": CASES[label].describe(), "contenders": {}} for label in labels}
    for label, group, pipe, process in tqdm.tqdm(workers, "checking and timing"):
        try:
            pipe.send("go")
            cases[label]["contenders"] |= pipe.recv()
        except (EOFError, ConnectionError):
            cases[label]["contenders"] |= {name: {"failed": "its process died"} for name in group}
        process.kill()  # frees its memory for the next
        process.join()
    return cases


def _versions() -> dict[str, str]:
    versions = {}
    for name in "jax", "torch", "triton", *(peer.distribution for peer in PEERS.values()):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return versions


def main() -> int:
    installed = [name for name, peer in PEERS.items() if peer.is_installed]
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("cases", nargs="+", choices=list(CASES), metavar="CASE", help=" ".join(CASES))
    parser.add_argument(
        "--contenders", nargs="+", choices=[*OURS, *installed], default=["default", "triton", "xla", *installed]
    )
    parser.add_argument(
        "--out", type=pathlib.Path, default=pathlib.Path("benchmark"), help="writes OUT.json and OUT.png"
    )
    arguments = parser.parse_args()
    if jax.default_backend() != "gpu":
        parser.error(f"the benchmark needs a GPU, and JAX runs on {jax.default_backend()} here")

    arguments.out.parent.mkdir(parents=True, exist_ok=True)
    results = {"card": jax.devices()[0].device_kind, "versions": _versions(), "unit": "microseconds"}
    results["cases"] = _run(arguments.cases, arguments.contenders)
    pathlib.Path(f"{arguments.out}.json").write_text(json.dumps(results, indent=1) + "\n")
    print(f"{results['card']}, microseconds, forward / forward + backward\n\n{report.table(results)}")
    report.chart(results, pathlib.Path(f"{arguments.out}.png"))
    return any("failed" in figures for case in results["cases"].values() for figures in case["contenders"].values())


if __name__ == "__main__":
    sys.exit(main())
