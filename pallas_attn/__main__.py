"""The self-check: `python -m pallas_attn` runs each op forward and backward on the device present."""

import argparse
import functools
import os
import sys

import jax
import numpy as np

import pallas_attn
from pallas_attn.core.device import current_device
from pallas_attn.testing import errors, properties, report, sizes
from pallas_attn.testing.problems import Problem

_DRAWS = 200


def _check(title: str, problem: Problem) -> bool:
    arguments = properties.arguments_of(problem, np.random.default_rng(1))
    run = functools.partial(properties.with_gradients(problem), *arguments)
    got = run()
    want = properties.reference_results(problem, arguments)
    seconds = sizes.seconds_for(run, 1)
    error = np.max([measured.rms for measured in map(errors.measure, jax.tree.leaves(got), jax.tree.leaves(want))])
    verdict = "ok"
    try:
        properties.assert_results_close(got, want, problem.tokens.dtype)
    except AssertionError as failure:
        verdict = f"FAILED: {failure}"
    chosen = pallas_attn.explain(problem.op, **problem.arrays, **problem.layout, **problem.options).chosen
    print(f"{title:<33}{chosen:<16}{error:<10.1e}{seconds * 1e3:>9.2f} ms  {verdict}", flush=True)
    return verdict == "ok"


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m pallas_attn", description=__doc__)
    parser.add_argument("--thorough", action="store_true", help="also checks random calls, and huge ones on a GPU")
    parser.add_argument("--draws", type=int, help=f"how many random calls: {_DRAWS} by default")
    parser.add_argument("--seed", type=int, help="the first random call's: 0 by default")
    arguments = parser.parse_args()
    for name, default, least in ("draws", _DRAWS, 1), ("seed", 0, 0):
        if (value := getattr(arguments, name)) is None:
            setattr(arguments, name, default)
        elif not arguments.thorough or value < least:
            parser.error(f"--{name} needs --thorough, and must be at least {least}")
    return arguments


def _main() -> int:
    arguments = _arguments()
    if arguments.thorough:  # its processes share the GPU
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    device = current_device()
    time, heads, dim = (2048, 8, 128) if device.is_gpu else (256, 2, 64)
    print(f"jax {jax.__version__} on {device}: bfloat16, {time} tokens, {heads} heads of {dim}")
    print("Errors are relative RMS against the float32 reference, the worst of all outputs and gradients.\n")
    print(f"{'op':<33}{'implementation':<16}{'error':<10}{'fwd + bwd':>12}")
    results = [_check(problem.op.__name__, problem) for problem in sizes.typical(time, heads, dim).values()]
    for problem in sizes.with_channel_gates(time, heads, dim).values():
        results.append(_check(f"{problem.op.__name__}, channel gates", problem))
    results.append(_check("flash_attention, page table", sizes.in_pages(time, heads, dim)))
    results.append(_check("latent_attention", sizes.on_latents(time, heads, dim)))
    if arguments.thorough:
        print("\nRandom calls. To repeat one, pass its seed and --draws 1.")
        results.append(report.report_trials(range(arguments.seed, arguments.seed + arguments.draws)))
        print(f"\nHuge calls{'.' if device.is_gpu else ' need a GPU, and are skipped.'}")
        results.append(not device.is_gpu or report.report_sizes())
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(_main())
