"""The self-check: `python -m pallas_attn` runs each op forward and backward on the device present."""

import argparse
import functools
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import pallas_attn
from pallas_attn.common import errors
from pallas_attn.common.device import current_device

_DTYPE = jnp.bfloat16
_LIMIT = 2 * errors.limit_for(_DTYPE)  # the limit of the gates' gradients, which are the least exact results


def _problems(time: int, heads: int, dim: int) -> Iterator[tuple[Callable[..., Any], dict[str, Any]]]:
    random = np.random.default_rng(0)
    q, k, v = (
        (size * random.standard_normal((1, time, heads, dim))).astype(_DTYPE) for size in (dim**-0.5, dim**-0.5, 1)
    )
    g, beta = (size * random.random((1, time, heads), np.float32) for size in (-0.02, 1))
    yield pallas_attn.gated_delta_rule, {"q": q, "k": k, "v": v, "g": g, "beta": beta}
    yield pallas_attn.gated_delta_states, {"k": k, "w": q, "u": v, "g": g}
    yield pallas_attn.linear_attention, {"q": q, "k": k, "v": v}
    yield pallas_attn.flash_attention, {"q": q * _DTYPE(dim**0.5), "k": k * _DTYPE(dim**0.5), "v": v}
    yield (
        pallas_attn.causal_conv1d,
        {"x": v.reshape(1, time, -1), "weight": random.random((4, heads * dim), np.float32)},
    )
    token = {name: x[:, :1] for name, x in {"q": q, "k": k, "v": v, "g": g, "beta": beta}.items()}
    yield pallas_attn.gated_delta_rule_step, token | {"state": random.standard_normal((1, heads, dim, dim), np.float32)}


def _results(op: Callable[..., Any], inputs: dict[str, Any], noise: Any) -> Any:
    if "state" in inputs:  # the decoding step has no backward pass
        return op(**inputs)
    outputs, pull = jax.vjp(lambda inputs: op(**inputs), inputs)
    return outputs, pull(jax.tree.map(lambda out, given: given.astype(out.dtype), outputs, noise))


def _check(op: Callable[..., Any], inputs: dict[str, Any]) -> bool:
    random, outputs = np.random.default_rng(1), jax.eval_shape(lambda inputs: op(**inputs), inputs)
    noise = jax.tree.map(lambda out: random.standard_normal(out.shape).astype(_DTYPE), outputs)
    arguments, run = jax.device_put((inputs, noise)), jax.jit(_results, static_argnums=0)
    got = jax.block_until_ready(run(op, *arguments))
    start = time.perf_counter()
    jax.block_until_ready(run(op, *arguments))
    seconds = time.perf_counter() - start
    widened = jax.tree.map(lambda array: array.astype(np.float32), inputs)
    want = run(functools.partial(op, implementation="reference"), widened, noise)
    pairs = list(zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True))
    error = np.max([errors.measure(*pair).rms for pair in pairs])
    faults = [fault for pair in pairs if (fault := errors.mismatch(*pair, _LIMIT))]
    chosen = pallas_attn.explain(op, **inputs).chosen
    verdict = f"FAILED: {faults[0]}" if faults else "ok"
    print(f"{op.__name__:<24}{chosen:<16}{error:<10.1e}{seconds * 1e3:>9.2f} ms  {verdict}", flush=True)
    return not faults


def _main() -> int:
    argparse.ArgumentParser(prog="python -m pallas_attn", description=__doc__).parse_args()
    device = current_device()
    sizes = (2048, 8, 128) if device.is_gpu else (256, 2, 64)
    print(f"jax {jax.__version__} on {device}: bfloat16, {sizes[0]} tokens, {sizes[1]} heads of {sizes[2]}")
    print("Errors are relative RMS against the float32 reference, the worst of all outputs and gradients.\n")
    print(f"{'op':<24}{'implementation':<16}{'error':<10}{'fwd + bwd':>12}")
    results = [_check(op, inputs) for op, inputs in _problems(*sizes)]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(_main())
