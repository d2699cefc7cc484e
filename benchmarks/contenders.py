"""Compiles, checks and times one library on one case."""

import functools
import importlib
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks import timing, turns
from benchmarks.cases.base import Arrays, Case, Draw
from benchmarks.cases.softmax import Float8SoftmaxStep, Softmax
from benchmarks.peers import PEERS
from pallas_attn.testing import errors
from pallas_attn.testing.properties import pull_back


def _forward(call: Callable[..., Any], inputs: Arrays, layout: Arrays, cotangents: Any) -> Any:
    return call(inputs, **layout)


def _training(call: Callable[..., Any], inputs: Arrays, layout: Arrays, cotangents: Any) -> Any:
    return pull_back(functools.partial(call, **layout), inputs, cotangents)


PASSES = {"forward": _forward, "training": _training}
_NO_AUTOTUNER: jax.stages.CompilerOptions = {"xla_gpu_autotune_level": 0}


def _compile_timed(lowered: jax.stages.Lowered) -> jax.stages.Compiled:
    """XLA's autotuner is slow when many processes run it at once, so it is kept for matrix products that are timed."""
    if "dot_general" not in lowered.as_text():
        return lowered.compile(_NO_AUTOTUNER)
    with turns.sharing_the_gpu():
        return lowered.compile()


def _compile(function: Callable[..., Any], *shapes: Any, is_timed: bool = False) -> Any:
    lowered = jax.jit(function).lower(*shapes)
    return _compile_timed(lowered) if is_timed else lowered.compile(_NO_AUTOTUNER)


def _widened(array: jax.Array) -> jax.Array:
    return array.astype(jnp.float32) if jnp.issubdtype(array.dtype, jnp.floating) else array


def _arguments(case: Case) -> tuple[Arrays, Arrays, Any]:
    inputs, layout, draw = case.inputs(), case.layout(), Draw(case, seed=100)
    outputs = jax.eval_shape(functools.partial(case.call, implementation="xla"), inputs, **layout)
    return inputs, layout, jax.tree.map(lambda out: draw.normal(*out.shape).astype(out.dtype), outputs)


class Problem:
    """A case's arrays and its reference. Making one only compiles: the GPU's memory is taken in `run`."""

    def __init__(self, case: Case) -> None:
        self.case, self.draw = case, _compile(functools.partial(_arguments, case))
        self.passes = list(PASSES) if case.trains else ["forward"]
        self.shapes = jax.eval_shape(functools.partial(_arguments, case))
        self._reference = _compile(self._run_reference, self.shapes)

    def _run_reference(self, arguments: Any) -> Any:
        inputs, layout, cotangents = jax.tree.map(self.case.sample, arguments)
        inputs, cotangents = jax.tree.map(_widened, (inputs, cotangents))
        reference = functools.partial(self.case.call, implementation="reference")
        return _training(reference, inputs, layout, cotangents) if self.case.trains else (reference(inputs, **layout),)

    @functools.cached_property
    def arguments(self) -> Any:
        return self.draw()

    @functools.cached_property
    def wanted(self) -> Any:
        return self._reference(self.arguments)

    def check(self, which: str, results: Any, slack: float = 1) -> float:
        """The largest relative RMS error of any result. Past the limit of the gates' gradients, it raises."""
        wanted = jax.tree.leaves(self.wanted if which == "training" else self.wanted[0])
        pairs = zip(jax.tree.leaves(results), wanted, strict=True)
        found = [errors.measure(self.case.sample(got), want).rms for got, want in pairs]
        if not all(error <= 2 * slack * errors.limit_for(self.case.dtype) for error in found):
            raise AssertionError(f"The {which} pass is wrong: relative RMS errors {found}")
        return max(found)


class InJax:
    def __init__(self, problem: Problem, call: Callable[..., Any]) -> None:
        self.problem, self.compiled, self.seconds = problem, {}, {}
        for which in problem.passes:
            start = time.perf_counter()
            self.compiled[which] = _compile(functools.partial(PASSES[which], call), *problem.shapes, is_timed=True)
            self.seconds[which] = time.perf_counter() - start

    def run(self, which: str, calls: int) -> Any:
        for _ in range(calls):
            results = self.compiled[which](*self.problem.arguments)
        return jax.block_until_ready(results)

    def results(self, which: str) -> Any:
        return self.run(which, 1)


class InPlace(InJax):
    """A forward pass that is given its state back each time, so that the state can be donated."""

    def __init__(self, problem: Problem, call: Callable[..., Any]) -> None:
        self.problem, self.name = problem, str(problem.case.donates)
        self.state: Any = None
        start = time.perf_counter()
        step = jax.jit(lambda state, rest, layout: call(rest | {self.name: state}, **layout), donate_argnums=0)
        inputs, layout, _ = problem.shapes
        self.step = _compile_timed(step.lower(inputs[self.name], inputs, layout))
        self.seconds = {"forward": time.perf_counter() - start}

    def run(self, which: str, calls: int) -> Any:
        inputs, layout, _ = self.problem.arguments
        for _ in range(calls):
            _, self.state = results = self.step(self.state, inputs, layout)
        return jax.block_until_ready(results)

    def results(self, which: str) -> Any:
        self.state = jax.tree.map(jnp.copy, self.problem.arguments[0][self.name])
        return jax.tree.map(jnp.copy, self.run(which, 1))


class InTorch:
    def __init__(self, problem: Problem, call: Callable[..., Any], passes: list[str]) -> None:
        import torch

        self.problem, self.call, self.seconds = problem, call, {}
        # A first call compiles and tunes. Its small random inputs keep every recurrence finite.
        self.tensors = jax.tree.map(
            lambda x: torch.rand(x.shape, device="cuda").mul_(-0.01).to(getattr(torch, x.dtype.name)),
            problem.shapes[::2],
        )
        for which in passes:
            start = time.perf_counter()
            self.run(which, 1)
            self.seconds[which] = time.perf_counter() - start
        del self.tensors
        torch.cuda.empty_cache()

    @functools.cached_property
    def tensors(self) -> Any:
        import torch

        return jax.tree.map(torch.from_dlpack, jax.block_until_ready(self.problem.arguments[::2]))

    def run(self, which: str, calls: int) -> Any:
        import torch

        inputs, cotangent = self.tensors
        inputs = {name: tensor.detach().requires_grad_(which == "training") for name, tensor in inputs.items()}
        for _ in range(calls):
            results = self.call(**inputs)
            if which == "training":
                results = results, torch.autograd.grad(results, list(inputs.values()), cotangent)
        torch.cuda.synchronize()
        return results

    def results(self, which: str) -> Any:
        return jax.tree.map(lambda tensor: jnp.from_dlpack(tensor.detach().contiguous()), self.run(which, 1))


def prepare(problem: Problem, name: str) -> InJax | InTorch:
    if name in PEERS:
        peer = PEERS[name]
        if peer.is_torch:
            # The import takes seconds, so it runs outside the lock. Opening the GPU here would disturb a timing.
            importlib.import_module("torch")
            with turns.sharing_the_gpu():
                return InTorch(problem, peer.load(problem.case), problem.passes if peer.trains else ["forward"])
        call = peer.load(problem.case)
        return InJax(problem, lambda inputs, **layout: call(**inputs))
    kind = InJax if problem.case.donates is None else InPlace
    return kind(problem, functools.partial(problem.case.call, implementation=None if name == "default" else name))


def measure(contender: InJax | InTorch) -> dict[str, Any]:
    figures, profiler = {}, timing.profile_torch if isinstance(contender, InTorch) else timing.profile_jax
    case = contender.problem.case
    rounds = 3 if isinstance(case, Softmax) and case.trains else 1  # at the power limit, the GPU's clock wanders
    # FlashAttention-3 rounds the weights to 8 bits as well, where our kernels keep 16.
    slack = 2 if isinstance(contender, InTorch) and isinstance(case, Float8SoftmaxStep) else 1
    for which in contender.seconds:
        error = contender.problem.check(which, contender.results(which), slack)
        figures[which] = timing.measure(functools.partial(contender.run, which), profiler, rounds)
        figures[which] |= {"error": float(f"{error:.2g}"), "compile_seconds": round(contender.seconds[which], 1)}
    return figures
