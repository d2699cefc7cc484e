"""Runs each library on each case in a process of its own."""

import contextlib
import multiprocessing
import sys
import traceback
from collections.abc import Iterator
from multiprocessing.connection import Connection
from typing import Any

import tqdm

from benchmarks import contenders
from benchmarks.cases import Case
from benchmarks.floors import floors
from benchmarks.peers import PEERS, forget_tuning

OURS = "default", "mosaic", "triton", "xla"


@contextlib.contextmanager
def _recording_failure(figures: dict[str, Any], label: str, name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        print(f"{name} failed on {label}:\n{traceback.format_exc()}", file=sys.stderr)
        figures[name] = {"failed": f"{type(error).__name__}: {error}"[:300]}


def _work(label: str, case: Case, names: list[str], parent: Connection) -> None:
    problem, ready = contenders.Problem(case), {}
    figures: dict[str, Any] = {}
    for name in names:
        with _recording_failure(figures, label, name):
            ready[name] = contenders.prepare(problem, name)
    parent.send("compiled")
    parent.recv()
    forget_tuning()
    for name, contender in ready.items():
        with _recording_failure(figures, label, name):
            figures[name] = contenders.measure(contender)
    parent.send(figures)


def run(problems: dict[str, Case], names: list[str]) -> dict[str, Any]:
    context, workers = multiprocessing.get_context("spawn"), []
    for label, case in problems.items():
        peers = [[name] for name in names if name in PEERS and PEERS[name].takes(case)]
        for group in filter(None, [[name for name in names if name in OURS], *peers]):
            pipe, other_end = context.Pipe()
            process = context.Process(target=_work, args=(label, case, group, other_end), daemon=True)
            process.start()
            other_end.close()
            workers.append((label, group, pipe, process))
    for *_, pipe, _ in tqdm.tqdm(workers, "compiling"):
        with contextlib.suppress(EOFError):  # a dead worker is reported below
            pipe.recv()
    cases: dict[str, Any] = {
        label: {"shape": case.describe(), "floor": floors(case), "contenders": {}} for label, case in problems.items()
    }
    for label, group, pipe, process in tqdm.tqdm(workers, "checking and timing"):
        try:
            pipe.send("go")
            cases[label]["contenders"] |= pipe.recv()
        except (EOFError, ConnectionError):
            cases[label]["contenders"] |= {name: {"failed": "its process died"} for name in group}
        process.kill()  # frees its memory for the next
        process.join()
    return cases
