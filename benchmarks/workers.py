"""Runs each case in processes of its own: one for all that is JAX, and one for each peer in torch."""

import contextlib
import multiprocessing
import os
import sys
import traceback
from collections.abc import Iterator
from multiprocessing.connection import Connection
from typing import Any

import tqdm

from benchmarks import contenders
from benchmarks.cases import Case
from benchmarks.peers import PEERS, start_tuning

OURS = "default", "mosaic", "triton", "jax_triton", "xla"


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
    start_tuning()
    for name, contender in ready.items():
        with _recording_failure(figures, label, name):
            figures[name] = contenders.measure(contender)
    parent.send(figures)


def run(plan: dict[str, tuple[Case, list[str]]]) -> Iterator[dict[str, Any]]:
    """Times each label's case on its contenders, and yields all figures so far after each process.

    Cases go in batches: with three processes for each core, compiling took ten times as long as alone.
    """
    batches: list[list[tuple[str, list[str]]]] = [[]]
    for label, (case, names) in plan.items():
        names = [name for name in names if name in OURS or PEERS[name].takes(case)]
        in_jax = [name for name in names if name in OURS or not PEERS[name].is_torch]
        jobs = [(label, group) for group in [in_jax, *([name] for name in names if name not in in_jax)] if group]
        if batches[-1] and len(batches[-1]) + len(jobs) > (os.cpu_count() or 1):
            batches.append([])
        batches[-1] += jobs
    cases: dict[str, Any] = {
        label: {"shape": case.describe(), "floor": case.floors(), "contenders": {}} for label, (case, _) in plan.items()
    }
    for batch in batches:
        for label, figures in _side_by_side([(label, plan[label][0], group) for label, group in batch]):
            cases[label]["contenders"] |= figures
            yield cases


def _side_by_side(jobs: list[tuple[str, Case, list[str]]]) -> Iterator[tuple[str, dict[str, Any]]]:
    context, workers = multiprocessing.get_context("spawn"), []
    for label, case, group in jobs:
        pipe, other_end = context.Pipe()
        process = context.Process(target=_work, args=(label, case, group, other_end), daemon=True)
        process.start()
        other_end.close()
        workers.append((label, group, pipe, process))
    for *_, pipe, _ in tqdm.tqdm(workers, "compiling"):
        with contextlib.suppress(EOFError):  # a dead worker is reported below
            pipe.recv()
    for label, group, pipe, process in tqdm.tqdm(workers, "checking and timing"):
        try:
            pipe.send("go")
            figures = pipe.recv()
        except (EOFError, ConnectionError):
            figures = {name: {"failed": "its process died"} for name in group}
        process.kill()  # frees its memory for the next
        process.join()
        yield label, figures
