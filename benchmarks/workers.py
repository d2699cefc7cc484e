"""Runs each case in processes of its own: one for all that is JAX, and one for each peer in torch."""

import collections
import contextlib
import multiprocessing
import os
import sys
import traceback
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from typing import Any, NamedTuple

import tqdm

from benchmarks import contenders, stand_in, turns
from benchmarks.cases import Case
from benchmarks.peers import PEERS, start_tuning

OURS = "default", "mosaic", "triton", "jax_triton", "xla"


class Job(NamedTuple):
    """The contenders that one process times on one case."""

    label: str
    case: Case
    names: list[str]


def jobs(label: str, case: Case, names: list[str]) -> list[Job]:
    """Leaves out the peers that do not take the case. Standing in for a card changes a whole process."""
    groups = collections.defaultdict(list)
    for name in names:
        library, card = stand_in.split(name)
        if library in OURS or PEERS[library].takes(case):
            groups[card, library if library in PEERS and PEERS[library].is_torch else "jax"].append(name)
    return [Job(label, case, group) for group in groups.values()]


@contextlib.contextmanager
def _recording_failure(figures: dict[str, Any], label: str, name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        print(f"{name} failed on {label}:\n{traceback.format_exc()}", file=sys.stderr)
        figures[name] = {"failed": f"{type(error).__name__}: {error}"[:300]}


def _work(job: Job) -> dict[str, Any]:
    if card := stand_in.split(job.names[0])[1]:
        stand_in.stand_in_for(card)
    figures: dict[str, Any] = {}
    ready = {}
    problem = contenders.Problem(job.case)
    for name in job.names:
        with _recording_failure(figures, job.label, name):
            ready[name] = contenders.prepare(problem, stand_in.split(name)[0])
    with turns.alone_on_the_gpu():
        start_tuning()
        for name, contender in ready.items():
            with _recording_failure(figures, job.label, name):
                figures[name] = contenders.measure(contender)
    return figures


def _in_a_process(job: Job) -> dict[str, Any]:
    """Gives no figures if the case's own arrays or reference fail, as on a full GPU, so that earlier figures stay."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])
    with ProcessPoolExecutor(1, context) as process:
        try:
            return process.submit(_work, job).result()
        except BrokenProcessPool:
            return {name: {"failed": "its process died"} for name in job.names}
        except Exception as error:
            print(f"{job.label} could not be set up:\n{''.join(traceback.format_exception(error))}", file=sys.stderr)
            return {}


def run(all_jobs: list[Job]) -> Iterator[tuple[Job, dict[str, Any]]]:
    """Yields each job with its contenders' figures, as soon as it has them."""
    threads = ThreadPoolExecutor(os.cpu_count())
    started = {threads.submit(_in_a_process, job): job for job in all_jobs}
    try:
        for finished in tqdm.tqdm(as_completed(started), "compiling, checking and timing", len(started)):
            yield started[finished], finished.result()
    finally:
        threads.shutdown(cancel_futures=True)
