"""One clock for every library: the time that the GPU spends in a call's kernels and copies."""

import collections
import pathlib
import tempfile
import time
from collections.abc import Callable

import jax

CALLS = 10


def measure(call_and_wait: Callable[[int], object]) -> dict:
    """Microseconds for one call: `time` summed over its `kernels`, and the `wall` clock of queued calls."""
    call_and_wait(3)
    start = time.perf_counter()
    call_and_wait(2 * CALLS)
    wall = (time.perf_counter() - start) / (2 * CALLS) * 1e6

    kernels: dict[str, float] = collections.defaultdict(float)
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = options.host_tracer_level = 0
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            call_and_wait(CALLS)
        profile = jax.profiler.ProfileData.from_file(str(next(pathlib.Path(folder).rglob("*.xplane.pb"))))
    for plane in profile.planes:
        for line in plane.lines if plane.name.startswith("/device:GPU") else ():
            for event in line.events if line.name.startswith("Stream") else ():
                kernels[event.name[:60]] += event.duration_ns / CALLS / 1e3
    if not kernels:
        raise RuntimeError("The profiler saw no GPU activity: is CUPTI installed, and no other profiler running?")
    shares = {name: round(share, 1) for name, share in sorted(kernels.items(), key=lambda item: -item[1])}
    return {"time": round(sum(kernels.values()), 1), "wall": round(wall, 1), "kernels": shares}
