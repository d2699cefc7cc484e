"""Times cases on this GPU beside the peers that are installed, and writes JSON and a chart.

A batch of cases compiles side by side, each in processes of its own. Then they take turns on the GPU: each
result is checked against the reference, and then timed. With no case named, it runs each on its usual contenders.
"""

import argparse
import contextlib
import importlib.metadata
import json
import os
import pathlib
import sys
from typing import Any

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax

from benchmarks import report, workers
from benchmarks.cases import CASES, Case
from benchmarks.peers import PEERS

# A full run times the default on every case, and these beside it.
_IN_A_FULL_RUN = {
    "mosaic": "S1 S2 S3 S4 S5",
    "triton": "G1 G2 G3 G4 G5 K1 L1 L2 L3 L7 S1 S2 S3",
    "jax_triton": "G2 L2 C1",
    "xla": "G1 C1",
    "fla": "G1 G2 G3 G4 G5 G8 K1 K2 R1 N1 L1 L2 L7",
    "flashqla": "G1 G2 G4 G4-g0",
    "cudnn_frontend": "G1 K2",
    "cudnn": "S1 S2 S3 S4 S5 S7 S9 S10 D1 D3",
    "mha": "S1 S2 S3",
    "torch": "S6 S8 D1 D2 D3",
    "flex": "S7",
}


def _plan(labels: list[str], contenders: list[str] | None, peers: list[str]) -> dict[str, tuple[Case, list[str]]]:
    if labels or contenders:
        return {label: (CASES[label], contenders or ["default", "triton", "xla", *peers]) for label in labels or CASES}
    shown = {name: _IN_A_FULL_RUN[name].split() for name in _IN_A_FULL_RUN if name in (*workers.OURS, *peers)}
    return {label: (case, ["default", *(x for x in shown if label in shown[x])]) for label, case in CASES.items()}


def _versions() -> dict[str, str]:
    versions = {}
    for name in "jax", "torch", "triton", "jax-triton", *(peer.distribution for peer in PEERS.values()):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return versions


def main() -> int:
    installed = [name for name, peer in PEERS.items() if peer.is_installed]
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=" ".join(CASES))
    parser.add_argument("--contenders", nargs="+", choices=[*workers.OURS, *installed])
    parser.add_argument(
        "--out",
        type=pathlib.Path,
        default=pathlib.Path("benchmark"),
        help="writes OUT.json, OUT.png and OUT-lengths.png",
    )
    arguments = parser.parse_args()
    if unknown := [label for label in arguments.cases if label not in CASES]:
        parser.error(f"there is no case {unknown[0]!r}; choose from {' '.join(CASES)}")
    if jax.default_backend() != "gpu":
        parser.error(f"the benchmark needs a GPU, and JAX runs on {jax.default_backend()} here")

    arguments.out.parent.mkdir(parents=True, exist_ok=True)
    results: dict[str, Any] = {"card": jax.devices()[0].device_kind, "versions": _versions(), "unit": "microseconds"}
    results["cases"] = {}
    for cases in workers.run(_plan(arguments.cases, arguments.contenders, installed)):  # a run cut short keeps its part
        results["cases"] = cases
        pathlib.Path(f"{arguments.out}.json").write_text(json.dumps(results, indent=1) + "\n")
    print(f"{results['card']}, microseconds, forward / forward + backward\n\n{report.table(results)}")
    report.save_charts(results, arguments.out)
    return any("failed" in figures for case in results["cases"].values() for figures in case["contenders"].values())


if __name__ == "__main__":
    sys.exit(main())
