"""The convolution from a state of zeros, on Pallas's Triton back end.

A program walks along a stretch of tokens for some channels, with the last inputs in its registers, so each array is
read once. It starts a few tokens early to fill them, and in the backward pass ends a few late.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.experimental.pallas.triton as pltriton
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_attn.common.arrays import ceil_div, keep, power_of_two, unravel
from pallas_attn.common.segments import Documents
from pallas_attn.common.triton import Ref, Schedule, block, inside, launch, load_rows
from pallas_attn.conv.taps import Inputs, Options, activate, activation_gradient

_STRETCH = 128  # tokens whose results a program stores
_TOGETHER = 4  # tokens loaded before any is used, to keep loads in flight


def _programs(x: Any) -> tuple[int, int, int, int]:
    """The grid of rows, stretches and sets of channels, and the channels in a set."""
    width = min(power_of_two(x.shape[2]), 512)
    return x.shape[0], ceil_div(x.shape[1], _STRETCH), ceil_div(x.shape[2], width), width


class _Walk:
    """One program's tokens and channels."""

    def __init__(self, inputs: Inputs, reaches: Ref) -> None:
        *grid, self.width = _programs(inputs.x)
        self.row, self.stretch, part = unravel(pl.program_id(0), *grid)
        self.x, self.reaches, self.channels = inputs.x, reaches, block(part, self.width)
        self.start, self.time, self.held = self.stretch * _STRETCH, inputs.x.shape[1], inputs.weight.shape[0] - 1
        self.exists = inside(self.channels, inputs.x.shape[2])
        taps = (inputs.weight.at[0 * part + self.held - lag, self.channels] for lag in range(self.held + 1))
        self.weights = [load_rows(tap, self.exists) for tap in taps]  # by lag
        self.bias = load_rows(inputs.bias.at[self.channels], self.exists)

    def zeros(self, count: int) -> list[jax.Array]:
        return [jnp.zeros(self.width, jnp.float32)] * count

    def _view(self, ref: Ref, token: jax.Array) -> Ref:
        return ref.at[self.row, jnp.clip(token, 0, self.time - 1), self.channels]

    def owns(self, token: jax.Array) -> jax.Array:
        return (token >= self.start) & (token < jnp.minimum(self.start + _STRETCH, self.time))

    def store(self, ref: Ref, token: jax.Array, vector: jax.Array) -> None:
        pltriton.store(self._view(ref, token), vector.astype(ref.dtype), mask=self.exists & self.owns(token))

    def summed(self, window: list[jax.Array]) -> jax.Array:
        return sum((weight * x for weight, x in zip(self.weights, window, strict=True)), self.bias)

    def seen(self, reach: jax.Array, by_lag: list[jax.Array]) -> list[jax.Array]:
        return by_lag if self.reaches is None else [keep(reach > lag, vector) for lag, vector in enumerate(by_lag)]

    def run(self, step: Callable[..., Any], carry: Any, late: int, *others: Ref) -> Any:
        """Calls `step(carry, token, reach, window, *others at the token)`. A window is the inputs seen, by lag."""

        def load(token: jax.Array) -> tuple[Any, ...]:
            reach = jnp.int32(1) if self.reaches is None else self.reaches[self.row, jnp.clip(token, 0, self.time - 1)]
            reach = keep((token >= 0) & (token < self.time), reach, 0)
            vectors = (load_rows(self._view(ref, token), self.exists & (reach > 0)) for ref in (self.x, *others))
            return token, reach, *vectors

        def advance(index: jax.Array, both: Any) -> Any:
            (last, carry), first = both, self.start - self.held + index * _TOGETHER
            for token, reach, *vectors in [load(first + offset) for offset in range(_TOGETHER)]:
                x, *rest = (vector.astype(jnp.float32) for vector in vectors)
                carry, last = step(carry, token, reach, self.seen(reach, [x, *last]), *rest), [x, *last][:-1]
            return last, carry

        steps = ceil_div(self.held + min(_STRETCH, self.time) + late, _TOGETHER)
        return lax.fori_loop(0, steps, advance, (self.zeros(self.held), carry))[1]


def _forward_kernel(options: Options, arrays: tuple[Inputs, Ref], y: Ref) -> None:
    walk = _Walk(*arrays)

    def step(carry: None, token: jax.Array, reach: jax.Array, window: list[jax.Array]) -> None:
        walk.store(y, token, keep(reach > 0, activate(options, walk.summed(window))))

    walk.run(step, None, 0)


def _backward_kernel(options: Options, arrays: tuple[Inputs, Ref, Ref], results: tuple[Ref, Ref]) -> None:
    walk, (d_x, parameters) = _Walk(*arrays[:2]), results

    def step(carry: Any, token: jax.Array, reach: jax.Array, window: list[jax.Array], d_y: jax.Array) -> Any:
        """`pending` is dx so far for the last inputs, by lag. `sums` is each tap's gradient, then the bias's."""
        (pending, sums), d_summed = carry, activation_gradient(options, walk.summed(window), d_y)
        added = walk.seen(reach, [weight * d_summed for weight in walk.weights])
        *pending, done = map(jnp.add, added, [*walk.zeros(1), *pending])
        real = walk.reaches is None or walk.reaches[walk.row, jnp.clip(token - walk.held, 0, walk.time - 1)] > 0
        walk.store(d_x, token - walk.held, jnp.where(real, done, 0.0))
        owned = keep(walk.owns(token), d_summed)
        return pending, list(map(jnp.add, sums, [*(owned * x for x in reversed(window)), owned]))

    _, sums = walk.run(step, (walk.zeros(walk.held), walk.zeros(walk.held + 2)), walk.held, arrays[2])
    for index, total in enumerate(sums):
        view = parameters.at[walk.row, walk.stretch, 0 * walk.row + index, walk.channels]
        pltriton.store(view, total, mask=walk.exists)


def _reaches(documents: Documents) -> jax.Array | None:
    """How many tokens each one sees, itself included: 0 for padding."""
    if documents.begin is None:
        return None
    return keep(documents.real, jnp.arange(documents.begin.shape[1], dtype=jnp.int32)[None] - documents.begin + 1, 0)


def _launch(kernel: Callable[..., None], name: str, arrays: Any, results: Any, options: Options) -> Any:
    rows, stretches, parts, _ = _programs(arrays[0].x)
    grid = (rows * stretches * parts,)
    return launch(functools.partial(kernel, options), name, arrays, results, grid, Schedule(), options.backend)


def forward(inputs: Inputs, documents: Documents, options: Options) -> tuple[jax.Array, None]:
    y = jax.ShapeDtypeStruct(inputs.x.shape, inputs.x.dtype)
    return _launch(_forward_kernel, "conv_forward", (inputs, _reaches(documents)), y, options), None


def backward(inputs: Inputs, documents: Documents, residuals: None, d_y: jax.Array, options: Options) -> Inputs:
    (taps, channels), d_x = inputs.weight.shape, jax.ShapeDtypeStruct(d_y.shape, d_y.dtype)
    parts = jax.ShapeDtypeStruct((*_programs(d_y)[:2], taps + 1, channels), jnp.float32)
    d_x, parts = _launch(_backward_kernel, "conv_backward", (inputs, _reaches(documents), d_y), (d_x, parts), options)
    sums = parts.sum((0, 1))
    return Inputs(d_x, sums[:-1], sums[-1])
