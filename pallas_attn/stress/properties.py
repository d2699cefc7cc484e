"""What must hold for any call. Each function raises `AssertionError` if it does not."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import pallas_attn
from pallas_attn.common.errors import limit_for
from pallas_attn.stress.problems import TOKENS, Draw, Problem
from pallas_attn.testing import assert_close

REPEATS = 20


def pull_back(function: Callable[[Any], Any], arrays: Any, cotangents: Any) -> tuple[Any, Any]:
    """The results too, so that no part of the forward pass is dropped, and the arrays' gradients."""
    results, pull = jax.vjp(function, arrays)
    return results, pull(jax.tree.map(lambda result, given: given.astype(result.dtype), results, cotangents))[0]


def with_gradients(problem: Problem) -> Callable[..., Any]:
    """(arrays, layout, cotangents) -> the results and the arrays' gradients. The decoding step has none."""

    @jax.jit
    def run(arrays: dict[str, Any], layout: dict[str, Any], cotangents: Any) -> tuple[Any, dict[str, Any]]:
        if problem.op is pallas_attn.gated_delta_rule_step:
            return problem.call(arrays, layout), {}
        return pull_back(lambda arrays: problem.call(arrays, layout), arrays, cotangents)

    return run


def arguments_of(problem: Problem, random: np.random.Generator) -> tuple[Any, ...]:
    """For `with_gradients`, with cotangents that every dtype holds exactly."""
    results = jax.eval_shape(problem.call, problem.arrays, problem.layout)
    cotangents = jax.tree.map(lambda x: random.standard_normal(x.shape, np.float32).astype(jnp.bfloat16), results)
    return jax.device_put((problem.arrays, problem.layout, cotangents))


def reference_results(problem: Problem, arguments: tuple[Any, ...]) -> Any:
    reference = problem._replace(options=problem.options | {"implementation": "reference", "interpret": False})
    return with_gradients(reference)(jax.tree.map(lambda x: x.astype(jnp.float32), arguments[0]), *arguments[1:])


def assert_results_close(got: Any, want: Any, dtype: Any, slack: float = 1) -> None:
    """Compares (results, gradients). In 16 bits the gates' gradients, which are long sums, get twice the limit."""
    limit = slack * limit_for(dtype)
    assert_close(got[0], want[0], limit=limit)
    for name, gradient in want[1].items():
        allowance = 2 if name in ("g", "beta") and jnp.dtype(dtype).itemsize == 2 else 1
        assert_close({f"d{name}": got[1][name]}, {f"d{name}": gradient}, limit=allowance * limit)


def assert_repeatable(run: Callable[[], Any], times: int = REPEATS) -> None:
    """A race in a kernel shows as bits that differ from run to run."""
    same = jax.jit(lambda *results: jnp.stack(jax.tree.leaves(jax.tree.map(jnp.array_equal, *results))).all())
    first = run()
    if not all(same(first, run()) for _ in range(times - 1)):
        raise AssertionError(f"{times} runs did not give the same bits")


def matches(problem: Problem, draw: Draw) -> None:
    """The results and all gradients are the reference's, and our kernels give the same bits on every run."""
    arguments = arguments_of(problem, draw.random)
    run = functools.partial(with_gradients(problem), *arguments)
    assert_results_close(run(), reference_results(problem, arguments), draw.dtype)
    if draw.large and problem.options["implementation"] not in ("cudnn", "xla"):
        assert_repeatable(run)


def _run(problem: Problem) -> Any:
    return jax.device_get(jax.jit(problem.call)(problem.arrays, problem.layout))


def _output(problem: Problem, results: Any) -> np.ndarray:
    """The result that has a row for each token."""
    return jax.tree.leaves(results)[problem.op is pallas_attn.gated_delta_states]


def _during(problem: Problem, tokens: slice) -> Problem:
    arrays, layout = (
        {name: x[:, tokens] if name in TOKENS else x for name, x in part.items()} for part in problem[1:3]
    )
    return problem._replace(arrays=arrays, layout=layout)


def _cut(problem: Problem, draw: Draw) -> int:
    """A place between two tokens of a document, and between two chunks if the op is given its chunks."""
    ids = problem.layout.get("segment_ids", np.ones(problem.tokens.shape[:2]))[0]
    places = 1 + np.flatnonzero((ids[1:] == ids[:-1]) & (ids[1:] != 0))
    return int(draw.pick(*places[places % problem.options.get("chunk_size", 1) == 0]))


def splits(problem: Problem, draw: Draw) -> None:
    """Two calls equal one, if the second is handed the first one's state, or its keys and values."""
    cut, whole = _cut(problem, draw), _run(problem)
    first, later = _run(_during(problem, np.s_[:cut])), _during(problem, np.s_[cut:])
    if problem.op is pallas_attn.flash_attention:
        later.arrays.update(k=problem.arrays["k"], v=problem.arrays["v"])
        later.layout.update({name: (later.layout[name], ids) for name, ids in problem.layout.items()})
    else:
        later.arrays["state" if "state" in later.arrays else "initial_state"] = first[-1]
    second = _run(later)
    joined = np.concatenate([_output(problem, first), _output(problem, second)], 1)
    assert_close(joined, _output(problem, whole), dtype=draw.dtype)
    if problem.op is not pallas_attn.flash_attention:
        assert_close(second[-1], whole[-1], dtype=draw.dtype)


def is_causal(problem: Problem, draw: Draw) -> None:
    """Other tokens from some place on change no bit before it, and do change what follows."""
    cut, run = _cut(problem, draw), jax.jit(problem.call)
    changed = {
        name: np.concatenate([x[:, :cut], (x[:, cut:].astype(np.float32) / 2).astype(x.dtype)], 1)
        for name, x in problem.arrays.items()
        if name in TOKENS
    }
    before, after = (np.asarray(_output(problem, run(problem.arrays | x, problem.layout))) for x in ({}, changed))
    if not np.array_equal(before[:, :cut], after[:, :cut]):
        raise AssertionError(f"the tokens from {cut} on changed an earlier output")
    if before[:, cut:].any() and np.array_equal(before[:, cut:], after[:, cut:]):
        raise AssertionError(f"the tokens from {cut} on changed no output")


def packs(problem: Problem, draw: Draw) -> None:
    """A packed document equals that document alone."""
    problem.arrays.pop("initial_state", None)
    ids = problem.layout["segment_ids"][0]
    places = np.flatnonzero(ids == draw.pick(*ids[ids != 0]))
    tokens = np.s_[places[0] : places[-1] + 1]
    alone = _during(problem, tokens)
    if ids[tokens].all():
        alone.layout.clear()
    assert_close(_output(problem, _run(problem))[:, tokens], _output(alone, _run(alone)), dtype=draw.dtype)


def maps(problem: Problem, draw: Draw) -> None:
    """`vmap` over some arguments, of the results and the gradients, equals a loop."""
    arrays, layout, cotangents = arguments_of(problem, draw.random)
    names = {draw.pick(*sorted(arrays)), *draw.some(**arrays, **layout)}
    other = {
        name: jax.tree.map(lambda x: x * 0.5 if jnp.issubdtype(x.dtype, jnp.floating) else x[::-1], value)
        for name, value in (arrays | layout).items()
    }
    examples = [{name: source[name] for name in names} for source in (arrays | layout, other)]

    def run(example: dict[str, Any], *given: Any) -> Any:
        mixed = ({name: example.get(name, x) for name, x in part.items()} for part in given[:2])
        return with_gradients(problem)(*mixed, given[2])

    stacked, once = jax.tree.map(lambda *pair: jnp.stack(pair), *examples), jax.jit(run)
    together = jax.device_get(jax.jit(jax.vmap(run, (0, None, None, None)))(stacked, arrays, layout, cotangents))
    for index, example in enumerate(examples):
        got = jax.tree.map(lambda x, index=index: x[index], together)
        assert_results_close(got, once(example, arrays, layout, cotangents), draw.dtype)


PROPERTIES = {check.__name__: check for check in (matches, splits, is_causal, packs, maps)}
