"""Runs the thorough checks, and prints a report that can be pasted anywhere."""

import collections
import concurrent.futures
import functools
import multiprocessing
import os
from collections.abc import Callable
from typing import Any, NamedTuple

from pallas_attn.testing import sizes, tables, trials
from pallas_attn.testing.problems import Problem

_MOST_PROCESSES = 16
_LONG = 8192  # tokens: the usual length, of which ten times is tried


def _processes(jobs: int, **environment: str) -> concurrent.futures.ProcessPoolExecutor:
    """Compiling dominates every check, so they run side by side."""
    count = min(os.cpu_count() or 1, _MOST_PROCESSES, jobs)
    start = functools.partial(_set_environment, environment)
    return concurrent.futures.ProcessPoolExecutor(count, multiprocessing.get_context("spawn"), start)


def _set_environment(variables: dict[str, str]) -> None:
    os.environ.update(variables)


def report_trials(seeds: range) -> bool:
    outcomes = []
    with _processes(len(seeds)) as pool:
        for future in concurrent.futures.as_completed([pool.submit(trials.run, seed) for seed in seeds]):
            outcome = future.result()
            outcomes.append(outcome)
            print(f"\nFAILED, seed {outcome.seed}, {outcome.failure}" if outcome.failure else ".", end="", flush=True)
    print(f"\n{'op':<24}{'implementation':<16}passed, of seeds {seeds.start} to {seeds.stop - 1}")
    tried = collections.Counter((outcome.op, outcome.implementation) for outcome in outcomes)
    passed = collections.Counter((outcome.op, outcome.implementation) for outcome in outcomes if not outcome.failure)
    for op, implementation in sorted(tried):
        print(f"{op:<24}{implementation:<16}{passed[op, implementation]} of {tried[op, implementation]}")
    return passed == tried


class _SizeCheck(NamedTuple):
    """`run(problem, other, turn)` raises if it fails. A check of growth returns its factors."""

    problem: Problem
    title: str
    run: Callable[[Problem, Any, sizes.Turn], tuple[float, float] | None]
    other: object


def _report(turn: sizes.Turn, check: _SizeCheck) -> bool:
    problem, title, run, other = check
    try:
        factors = run(problem, other, turn)
        verdict = "ok" if factors is None else "ok: time x {:.1f}, memory x {:.1f}".format(*factors)
    except Exception as error:
        is_too_large = "RESOURCE_EXHAUSTED" in str(error) and "memory" in str(error).lower()
        verdict = "skipped: out of memory" if is_too_large else f"FAILED: {type(error).__name__}: {error}"[:500]
    print(f"{problem.op.__name__:<24}{problem.options['implementation']:<16}{title:<36}{verdict}", flush=True)
    return not verdict.startswith("FAILED")


def _on_our_kernels(problem: Problem) -> list[Problem]:
    return [choice for choice in tables.implementations_for(problem) if tables.compiler_of(choice).is_pallas]


def _huge_checks() -> list[_SizeCheck]:
    return [
        _SizeCheck(choice, title + gates, sizes.assert_last_row_of_a_huge_batch, batch)
        for title, (batch, time) in sizes.HUGE.items()
        for gates, problems in (("", sizes.typical), (", channel gates", sizes.with_channel_gates))
        for problem in problems(time, heads=1).values()
        for choice in _on_our_kernels(problem)
    ]


def _growth_checks() -> list[_SizeCheck]:
    long = sizes.typical(10 * _LONG, heads=8)
    return [
        _SizeCheck(short, "ten times the length", sizes.growth, short._replace(arrays=long[name].arrays))
        for name, problem in sizes.typical(_LONG, heads=8).items()
        if name != "step"
        for short in _on_our_kernels(problem)
    ]


def _report_in_turns(checks: list[_SizeCheck], **environment: str) -> list[bool]:
    with multiprocessing.get_context("spawn").Manager() as manager, _processes(len(checks), **environment) as pool:
        return list(pool.map(functools.partial(_report, manager.Lock()), checks))


def report_sizes() -> bool:
    """A huge call may fill the GPU's memory, so its process takes the allocator that frees it at once."""
    huge = _report_in_turns(_huge_checks(), XLA_PYTHON_CLIENT_ALLOCATOR="platform")
    return all(huge + _report_in_turns(_growth_checks()))
