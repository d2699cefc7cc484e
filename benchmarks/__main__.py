"""Times cases on this GPU beside the peers that are installed, and writes JSON and a chart.

Cases compile side by side, each in processes of its own, and take turns on the GPU. Each result is checked against the
reference, and then timed. If OUT.json exists, the new figures are merged into it.
"""

import argparse
import os
import pathlib
import sys

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax

from benchmarks import report, stand_in, workers
from benchmarks.cases import CASES
from benchmarks.peers import PEERS
from benchmarks.record import Record

# A full run times the default on every case, and these beside it.
_IN_A_FULL_RUN = {
    "triton": "G2 G4 G8 K1 L2 L3 L6 L7 S1 S6 D7",
    "triton@80": "G2 G4 G8 K1 L2 L3 L6 S1 S4",
    "triton@89": "G2 G4 G8 K1 L2 L3 L6 S1 S4",
    "jax_triton": "G2 L2 S6",
    "xla": "G1 S14 C1",
    "fla": "G1 G2 G3 G4 G5 G8 K1 K2 K3 R1 N1 L1 L2 L7",
    "fla@80": "G2 G4 G8 K1 L2",
    "flashqla": "G1 G2 G4 G4-g0 G11",
    "cudnn_frontend": "G1 K2 K5",
    "cudnn": "S1 S2 S3 S4 S5 S7 S9 S10 D1 D3",
    "torch": "S6 S8 D2",
    "fa2": "S1 S4",
    "fa3": "S1 S4 S11 D1 D1-fp8 D5 D6 D7 D8",
    "fa3_jax": "S1",
    "tokamax": "S1 S13",
    "flex": "S12 S12-range",
}


def _usual_contenders(label: str, libraries: list[str]) -> list[str]:
    usual = [name for name, labels in _IN_A_FULL_RUN.items() if label in labels.split()]
    return ["default", *(name for name in usual if stand_in.split(name)[0] in libraries)]


def main() -> int:
    libraries = [*workers.OURS, *(name for name, peer in PEERS.items() if peer.is_installed)]
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"all by default: {' '.join(CASES)}")
    parser.add_argument(
        "--contenders",
        nargs="+",
        metavar="NAME",
        choices=[*libraries, *(f"{name}@{card}" for name in libraries for card in stand_in.CARDS)],
        help=f"the manual's by default: {' '.join(libraries)}. NAME@80 runs with sm_80's instructions and configs",
    )
    parser.add_argument(
        "--out",
        type=pathlib.Path,
        default=pathlib.Path("benchmark"),
        help="writes OUT.json, OUT.png and OUT-lengths.png",
    )
    parser.add_argument("--resume", action="store_true", help="skips what OUT.json holds from the same code")
    arguments = parser.parse_args()
    if unknown := [label for label in arguments.cases if label not in CASES]:
        parser.error(f"there is no case {unknown[0]!r}; choose from {' '.join(CASES)}")
    if jax.default_backend() != "gpu":
        parser.error(f"the benchmark needs a GPU, and JAX runs on {jax.default_backend()} here")
    try:
        record = Record(pathlib.Path(f"{arguments.out}.json"), jax.devices()[0].device_kind)
    except ValueError as error:
        parser.error(f"{error}; choose another --out")

    labels, jobs, has_failed = arguments.cases or list(CASES), [], False
    for label in labels:
        names = arguments.contenders or _usual_contenders(label, libraries)
        names = [name for name in names if not (arguments.resume and record.is_current(label, CASES[label], name))]
        jobs += workers.jobs(label, CASES[label], names)
    for job, figures in workers.run(jobs):
        if figures:
            record.add(job.label, job.case, figures)
        has_failed |= not figures or any("failed" in one for one in figures.values())

    cases = record.results["cases"]
    results = record.results | {"cases": {label: cases[label] for label in labels if label in cases}}
    print(f"{results['card']}, microseconds, forward / forward + backward\n\n{report.table(results)}")
    report.save_charts(results, arguments.out)
    return has_failed


if __name__ == "__main__":
    sys.exit(main())
