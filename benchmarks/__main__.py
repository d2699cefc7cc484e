"""Times cases on this GPU beside the peers that are installed, and writes JSON and a chart.

Each library compiles each case in a process of its own, side by side. When all are done they take turns on the
GPU: each result is checked against the reference, and then timed.
"""

import argparse
import contextlib
import importlib.metadata
import json
import os
import pathlib
import sys

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax

from benchmarks import report, workers
from benchmarks.cases import CASES
from benchmarks.peers import PEERS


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
        "--contenders", nargs="+", choices=[*workers.OURS, *installed], default=["default", "triton", "xla", *installed]
    )
    parser.add_argument(
        "--out", type=pathlib.Path, default=pathlib.Path("benchmark"), help="writes OUT.json and OUT.png"
    )
    arguments = parser.parse_args()
    if jax.default_backend() != "gpu":
        parser.error(f"the benchmark needs a GPU, and JAX runs on {jax.default_backend()} here")

    arguments.out.parent.mkdir(parents=True, exist_ok=True)
    results = {"card": jax.devices()[0].device_kind, "versions": _versions(), "unit": "microseconds"}
    results["cases"] = workers.run({label: CASES[label] for label in arguments.cases}, arguments.contenders)
    pathlib.Path(f"{arguments.out}.json").write_text(json.dumps(results, indent=1) + "\n")
    print(f"{results['card']}, microseconds, forward / forward + backward\n\n{report.table(results)}")
    report.chart(results).savefig(f"{arguments.out}.png", dpi=110)
    return any("failed" in figures for case in results["cases"].values() for figures in case["contenders"].values())


if __name__ == "__main__":
    sys.exit(main())
