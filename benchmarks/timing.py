"""One measure for every library: the time that the GPU spends in a call's kernels and copies, as CUPTI reports it."""

import collections
import pathlib
import tempfile
import time
from collections.abc import Callable
from typing import Any

import jax

# Runs some work, and gives the name and the microseconds of all that it did on the GPU.
Profiler = Callable[[Callable[[], object]], list[tuple[str, float]]]

# A process that opens the GPU pauses a running kernel, which then seems to take this much longer than the wall clock.
DISTURBED = 1.05


def profile_jax(work: Callable[[], object]) -> list[tuple[str, float]]:
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = options.host_tracer_level = 0
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            work()
        profile = jax.profiler.ProfileData.from_file(str(next(pathlib.Path(folder).rglob("*.xplane.pb"))))
    lines = [line for plane in profile.planes if plane.name.startswith("/device:GPU") for line in plane.lines]
    streams = [line for line in lines if line.name.startswith("Stream")]
    return [(event.name, event.duration_ns / 1e3) for stream in streams for event in stream.events]


def profile_torch(work: Callable[[], object]) -> list[tuple[str, float]]:
    import torch.profiler

    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        work()
    kernels = [event for event in profile.key_averages() if event.device_time_total]
    return [(kernel.key, kernel.device_time_total / kernel.count) for kernel in kernels for _ in range(kernel.count)]


def _wall_clock(call_and_wait: Callable[[int], object], calls: int) -> float:
    start = time.perf_counter()
    call_and_wait(calls)
    return (time.perf_counter() - start) / calls * 1e6


def measure(
    call_and_wait: Callable[[int], object], profiler: Profiler, rounds: int = 1, calls: int = 10
) -> dict[str, Any]:
    """Microseconds for one call: `time` summed over its `kernels`, and the `wall` clock of queued calls.

    The kernels' times are those of the median of `rounds` profiles. One that was disturbed is taken again.
    """
    call_and_wait(3)
    # The first round may still grow the pool of memory.
    wall = min(_wall_clock(call_and_wait, 2 * calls) for _ in range(2))

    def length(events: list[tuple[str, float]]) -> float:
        return sum(microseconds for _, microseconds in events)

    def profile() -> list[tuple[str, float]]:
        events = profiler(lambda: call_and_wait(calls))
        return profiler(lambda: call_and_wait(calls)) if length(events) > DISTURBED * wall * calls else events

    events = sorted((profile() for _ in range(rounds)), key=length)[rounds // 2]
    kernels: dict[str, float] = collections.defaultdict(float)
    for name, microseconds in events:
        kernels[name[:60]] += microseconds / calls
    if not kernels:
        raise RuntimeError("The profiler saw no GPU activity: is CUPTI installed, and no other profiler running?")
    shares = {name: round(share, 1) for name, share in sorted(kernels.items(), key=lambda item: -item[1])}
    total = round(sum(kernels.values()), 1)
    return {"time": total, "wall": round(wall, 1), "kernels": shares, "launches": len(events) / calls}
