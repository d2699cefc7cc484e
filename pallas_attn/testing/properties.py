"""What must hold for any call. Each function raises `AssertionError` if it does not."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

import pallas_attn
from pallas_attn.core.arrays import Tree
from pallas_attn.testing import assert_close
from pallas_attn.testing.errors import RATE_LIMIT, RATE_WINDOW, RateSums, limit_for, rate_sums, worst_rate_error
from pallas_attn.testing.problems import TOKENS, CallDraw, Keywords, Problem, Results
from pallas_attn.testing.tables import REFERENCE, compiler_of
from pallas_attn.testing.trained import as_in_trained_models, float32_dq_limit, state_peaks

Outputs = TypeVar("Outputs")
_OfCotangents = Callable[[Results], tuple[Results, Keywords]]  # to the results and the gradients

REPEATS = 20
# Among the thousands of channels in a call, some have a few sums that all lie near 0 by chance. The RMS of this many is
# a steady measure of their size.
_RATE_WINDOWS = 32
_NEARLY_LARGEST_FLOAT16 = 60000


class Arguments(NamedTuple):
    """What the function from `with_gradients` takes."""

    arrays: Keywords
    layout: Keywords
    cotangents: Results


def pull_back(function: Callable[[Tree], Outputs], arrays: Tree, cotangents: object) -> tuple[Outputs, Tree]:
    """The results too, so that no part of the forward pass is dropped, and the arrays' gradients.

    `cotangents` is a pytree like the results, or a function that makes one from them.
    """
    results, pull = jax.vjp(function, arrays)
    if callable(cotangents):
        cotangents = cotangents(results)
    (gradients,) = pull(jax.tree.map(lambda result, given: given.astype(result.dtype), results, cotangents))
    return results, gradients


def with_gradients(problem: Problem) -> jax.stages.Wrapped:
    """(arrays, layout, cotangents) -> the results and the arrays' gradients, if the call has any."""

    def run(arrays: Keywords, layout: Keywords, cotangents: Results) -> tuple[Results, Keywords]:
        if not problem.has_gradients:
            return problem.call(arrays, layout), {}
        return pull_back(lambda arrays: problem.call(arrays, layout), arrays, cotangents)

    return jax.jit(run)


def _cotangents_like(results: Results, random: np.random.Generator) -> Results:
    return jax.tree.map(lambda x: random.standard_normal(x.shape, np.float32).astype(jnp.bfloat16), results)


def arguments_of(problem: Problem, random: np.random.Generator) -> Arguments:
    """On the device, with cotangents that every dtype holds exactly."""
    results = jax.eval_shape(problem.call, problem.arrays, problem.layout)
    return jax.device_put(Arguments(problem.arrays, problem.layout, _cotangents_like(results, random)))


def _reference_for(problem: Problem, arguments: Arguments) -> _OfCotangents:
    reference = problem._replace(options=problem.options | {"implementation": REFERENCE, "interpret": False})
    widened = jax.tree.map(lambda x: x.astype(jnp.float32), arguments.arrays)
    return functools.partial(with_gradients(reference), widened, arguments.layout)


def reference_results(problem: Problem, arguments: Arguments) -> tuple[Results, Keywords]:
    return _reference_for(problem, arguments)(arguments.cotangents)


def assert_results_close(
    got: tuple[Results, Keywords], want: tuple[Results, Keywords], dtype: DTypeLike, slack: float = 1
) -> None:
    """Compares (results, gradients). In 16 bits the gates' gradients, which are long sums, get twice the limit."""
    got_results, got_gradients = got
    wanted_results, wanted_gradients = want
    limit = slack * limit_for(dtype)
    assert_close(got_results, wanted_results, limit=limit)
    for name, gradient in wanted_gradients.items():
        allowance = 2 if name in ("g", "beta") and jnp.dtype(dtype).itemsize == 2 else 1
        assert_close({f"d{name}": got_gradients[name]}, {f"d{name}": gradient}, limit=allowance * limit)


def assert_rate_gradient_close(samples: Sequence[RateSums]) -> None:
    """Compares by `sum(g dg)`, in which the small dg of a strong gate counts."""
    error = worst_rate_error(samples)
    if not error <= RATE_LIMIT:
        raise AssertionError(f"sum(g dg) over {RATE_WINDOW} tokens is off by {error:.2e} (limit {RATE_LIMIT:.1e})")


def assert_repeatable(run: Callable[[], object], times: int = REPEATS) -> None:
    """A race in a kernel shows as bits that differ from run to run."""
    same = jax.jit(lambda *results: jnp.stack(jax.tree.leaves(jax.tree.map(jnp.array_equal, *results))).all())
    first = run()
    if not all(same(first, run()) for _ in range(times - 1)):
        raise AssertionError(f"{times} runs did not give the same bits")


def matches(problem: Problem, draw: CallDraw) -> None:
    """The results and all gradients are the reference's, and our kernels give the same bits on every run."""
    arguments = arguments_of(problem, draw.random)
    run = functools.partial(with_gradients(problem), arguments.arrays, arguments.layout)
    reference = _reference_for(problem, arguments)
    assert_results_close(run(arguments.cotangents), reference(arguments.cotangents), draw.sizes.dtype)

    def rate_sums_under(cotangents: Results) -> RateSums:
        _, got = run(cotangents)
        _, want = reference(cotangents)
        return rate_sums(problem.arrays["g"], got["g"], want["g"])

    if problem.op in (pallas_attn.gated_delta_rule, pallas_attn.linear_attention) and "g" in problem.arrays:
        samples = [rate_sums_under(arguments.cotangents)]
        while sum(len(sample.want) for sample in samples) < _RATE_WINDOWS:
            samples.append(rate_sums_under(jax.device_put(_cotangents_like(arguments.cotangents, draw.random))))
        assert_rate_gradient_close(samples)
    if draw.large and compiler_of(problem).is_pallas:
        assert_repeatable(lambda: run(arguments.cotangents))


def matches_as_trained(problem: Problem, draw: CallDraw) -> None:
    """The results and all gradients are the reference's for inputs with means, huge channels or a huge first token."""
    problem = as_in_trained_models(problem, draw)
    arguments = arguments_of(problem, draw.random)
    (results, gradients), want = with_gradients(problem)(*arguments), reference_results(problem, arguments)
    slack = 1.0
    if problem.op is pallas_attn.gated_delta_rule:
        # docs/numerics.md states its limits in terms of the state's size. A huge token's own dbeta may cancel, so it
        # counts only in the RMS error.
        slack = float(state_peaks(problem.arrays, problem.layout.get("segment_ids")).max())
        d_beta, wanted = gradients["beta"], want[1]["beta"]
        assert_close(d_beta.ravel(), wanted.ravel(), limit=2 * slack * limit_for(draw.sizes.dtype))
        gradients["beta"] = d_beta.at[:, 0].set(wanted[:, 0])
    if problem.op is pallas_attn.flash_attention and problem.tokens.dtype == jnp.float32:
        assert_close({"dq": gradients["q"]}, {"dq": want[1]["q"]}, limit=float32_dq_limit(problem.arrays["k"].shape[1]))
        gradients["q"] = want[1]["q"]
    assert_results_close((results, gradients), want, draw.sizes.dtype, slack)


def scales(problem: Problem, draw: CallDraw) -> None:
    """In float16, the gradients stay right under the largest loss scale at which they and the cotangents fit."""
    arguments = arguments_of(problem, draw.random)
    results, gradients = reference_results(problem, arguments)
    largest = max(float(np.abs(x).max()) for x in jax.tree.leaves(jax.device_get((gradients, arguments.cotangents))))
    loss_scale = 2.0 ** np.floor(np.log2(_NEARLY_LARGEST_FLOAT16 / largest))
    cotangents, gradients = jax.tree.map(lambda x: x * float(loss_scale), (arguments.cotangents, gradients))
    got = with_gradients(problem)(arguments.arrays, arguments.layout, cotangents)
    assert_results_close(got, (results, gradients), draw.sizes.dtype)


def sums(problem: Problem, draw: CallDraw) -> None:
    """Under a constant cotangent the terms of a long sum are alike, and 16 bits would soon stop adding them."""
    arguments = arguments_of(problem, draw.random)
    arguments = arguments._replace(cotangents=jax.tree.map(lambda x: jnp.full_like(x, 2**-8), arguments.cotangents))
    got = with_gradients(problem)(*arguments)
    assert_results_close(got, reference_results(problem, arguments), draw.sizes.dtype)


def _run(problem: Problem) -> Results:
    return jax.device_get(jax.jit(problem.call)(problem.arrays, problem.layout))


def _output(problem: Problem, results: Results) -> np.ndarray:
    """The result that has a row for each token."""
    return jax.tree.leaves(results)[problem.op is pallas_attn.gated_delta_states]


def _during(problem: Problem, tokens: slice) -> Problem:
    def cut(keywords: Keywords) -> Keywords:
        return {name: x[:, tokens] if name in TOKENS else x for name, x in keywords.items()}

    return problem._replace(arrays=cut(problem.arrays), layout=cut(problem.layout))


def _cut(problem: Problem, draw: CallDraw) -> int:
    """A place between two tokens of a document, and between two chunks if the op is given its chunks."""
    ids = problem.layout.get("segment_ids", np.ones(problem.tokens.shape[:2]))[0]
    places = 1 + np.flatnonzero((ids[1:] == ids[:-1]) & (ids[1:] != 0))
    return int(draw.pick(*places[places % problem.options.get("chunk_size", 1) == 0]))


def splits(problem: Problem, draw: CallDraw) -> None:
    """Two calls equal one, if the second is handed the first one's state, or its keys and values."""
    cut = _cut(problem, draw)
    whole = _run(problem)
    first = _run(_during(problem, np.s_[:cut]))
    later = _during(problem, np.s_[cut:])
    if problem.op is pallas_attn.flash_attention:
        later.arrays.update(k=problem.arrays["k"], v=problem.arrays["v"])
        later.layout.update({name: (later.layout[name], ids) for name, ids in problem.layout.items()})
    else:
        later.arrays["state" if "state" in later.arrays else "initial_state"] = first[-1]
    second = _run(later)
    joined = np.concatenate([_output(problem, first), _output(problem, second)], 1)
    assert_close(joined, _output(problem, whole), dtype=draw.sizes.dtype)
    if problem.op is not pallas_attn.flash_attention:
        assert_close(second[-1], whole[-1], dtype=draw.sizes.dtype)


def is_causal(problem: Problem, draw: CallDraw) -> None:
    """Other tokens from some place on change no bit before it, and do change what follows."""
    cut = _cut(problem, draw)
    run = jax.jit(problem.call)
    changed = {
        name: np.concatenate([x[:, :cut], (x[:, cut:].astype(np.float32) / 2).astype(x.dtype)], 1)
        for name, x in problem.arrays.items()
        if name in TOKENS
    }
    before = np.asarray(_output(problem, run(problem.arrays, problem.layout)))
    after = np.asarray(_output(problem, run(problem.arrays | changed, problem.layout)))
    if not np.array_equal(before[:, :cut], after[:, :cut]):
        raise AssertionError(f"the tokens from {cut} on changed an earlier output")
    if before[:, cut:].any() and np.array_equal(before[:, cut:], after[:, cut:]):
        raise AssertionError(f"the tokens from {cut} on changed no output")


def packs(problem: Problem, draw: CallDraw) -> None:
    """A packed document equals that document alone."""
    problem.arrays.pop("initial_state", None)
    ids = problem.layout["segment_ids"][0]
    places = np.flatnonzero(ids == draw.pick(*ids[ids != 0]))
    tokens = np.s_[places[0] : places[-1] + 1]
    alone = _during(problem, tokens)
    if ids[tokens].all():
        alone.layout.clear()
    assert_close(_output(problem, _run(problem))[:, tokens], _output(alone, _run(alone)), dtype=draw.sizes.dtype)


def maps(problem: Problem, draw: CallDraw) -> None:
    """`vmap` over some arguments, of the results and the gradients, equals a loop."""
    shared = arguments_of(problem, draw.random)
    given = shared.arrays | shared.layout
    mapped = {draw.pick(*sorted(shared.arrays)), *draw.some(**given)}
    other = jax.tree.map(lambda x: x * 0.5 if jnp.issubdtype(x.dtype, jnp.floating) else x[::-1], given)
    examples = [{name: source[name] for name in mapped} for source in (given, other)]

    def run(example: Keywords, shared: Arguments) -> tuple[Results, Keywords]:
        arrays = {name: example.get(name, x) for name, x in shared.arrays.items()}
        layout = {name: example.get(name, x) for name, x in shared.layout.items()}
        return with_gradients(problem)(arrays, layout, shared.cotangents)

    stacked = jax.tree.map(lambda *pair: jnp.stack(pair), *examples)
    together = jax.device_get(jax.jit(jax.vmap(run, (0, None)))(stacked, shared))
    alone = jax.jit(run)
    for index, example in enumerate(examples):
        got = jax.tree.map(lambda x, index=index: x[index], together)
        assert_results_close(got, alone(example, shared), draw.sizes.dtype)


def keeps_states_apart(problem: Problem, draw: CallDraw) -> None:
    """With `cu_seqlens`, an empty sequence's state comes back unchanged, and a later sequence equals itself alone."""
    time = problem.tokens.shape[1]
    cuts = np.sort(draw.random.integers(time, size=2))
    boundaries = np.array([0, 0, cuts[0], cuts[0], cuts[1], time, time], np.int32)
    row = Problem(problem.op, jax.tree.map(lambda x: x[:1], problem.arrays), {}, problem.options)
    row.arrays.pop("initial_state", None)
    _, state = jax.eval_shape(row.call, row.arrays, {})
    states = jax.tree.map(lambda x: 1 + draw.sigmoid(len(boundaries) - 1, *x.shape[1:]), state)

    def some(states: Results, sequences: slice | np.ndarray) -> Results:
        return jax.tree.map(lambda x: x[sequences], states)

    out, finals = _run(row._replace(arrays=row.arrays | {"initial_state": states}, layout={"cu_seqlens": boundaries}))
    is_empty = np.diff(boundaries) == 0
    assert_close(some(finals, is_empty), some(states, is_empty), limit=0)
    alone = _during(row, np.s_[cuts[1] :])
    alone.arrays["initial_state"] = some(states, np.s_[4:5])
    assert_close((out[:, cuts[1] :], some(finals, np.s_[4:5])), _run(alone), dtype=draw.sizes.dtype)


def _assert_confined(problem: Problem, draw: CallDraw, place: tuple[int, int], others: tuple[slice, slice]) -> None:
    """A NaN or an infinity in one array, at the (row, token) `place`, changes nothing of the tokens in `others`."""
    name = draw.pick(*sorted(problem.arrays.keys() & set(TOKENS)))
    spoiled = problem.arrays[name].copy()
    spoiled[place] = draw.pick(np.nan, np.inf)
    arguments = arguments_of(problem, draw.random)
    run = with_gradients(problem)

    def of_others(arrays: Keywords) -> Keywords:
        results, gradients = jax.device_get(run(arrays, arguments.layout, arguments.cotangents))
        of_tokens = {f"d{name}": x for name, x in gradients.items() if name in TOKENS}
        return {name: x[others] for name, x in ({"out": _output(problem, results)} | of_tokens).items()}

    assert_close(of_others(arguments.arrays | {name: spoiled}), of_others(arguments.arrays), dtype=draw.sizes.dtype)


def isolates_rows(problem: Problem, draw: CallDraw) -> None:
    """A NaN in the first row of a batch reaches neither the outputs nor the gradients of the others."""
    _assert_confined(problem, draw, (0, 0), np.s_[1:, :])


def isolates_sequences(problem: Problem, draw: CallDraw) -> None:
    """With `cu_seqlens`, a NaN in one sequence does not reach its neighbour, in either direction."""
    time = problem.tokens.shape[1]
    cut = int(draw.random.integers(1, time))
    row = {name: x[:1] for name, x in problem.arrays.items() if name in TOKENS}
    options = problem.options | {"return_state": draw.chance(0.5)}
    problem = Problem(problem.op, row, {"cu_seqlens": np.array([0, cut, time], np.int32)}, options)
    _assert_confined(problem, draw, (0, cut - 1), np.s_[:, cut:])
    _assert_confined(problem, draw, (0, cut), np.s_[:, :cut])


PROPERTIES = {
    check.__name__: check
    for check in (
        matches,
        splits,
        is_causal,
        packs,
        maps,
        keeps_states_apart,
        scales,
        sums,
        matches_as_trained,
        isolates_rows,
        isolates_sequences,
    )
}
