"""Small kernels that hold, between them, all that the translator prints."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

from pallas_attn.gpu.triton.idioms import load, store

_random = np.random.default_rng(0)
X, Y = _random.standard_normal((2, 16, 32), np.float32)
I, J = _random.integers(-99, 99, (2, 16, 32), np.int32) | 1  # noqa: E741
SHIFTS = _random.integers(0, 31, (16, 32), np.int32)
TALL = _random.standard_normal((64, 16), np.float32)
CUBE = _random.standard_normal((5, 6, 7, 8), np.float32)
PLACES = np.int32([4, 0, 3, 3])


class Case(NamedTuple):
    kernel: Callable
    inputs: tuple
    output: jax.ShapeDtypeStruct
    grid: tuple = ()
    aliases: dict | None = None

    def call(self, **options):
        aliases = self.aliases or {}
        return pl.pallas_call(self.kernel, self.output, grid=self.grid, input_output_aliases=aliases, **options)


def of_refs(function, *inputs, shape, dtype="float32"):
    def kernel(*refs):
        refs[-1][...] = function(*refs[:-1])

    return Case(kernel, inputs, jax.ShapeDtypeStruct(shape, dtype))


def of_values(function, *inputs):
    output = jax.eval_shape(function, *inputs)
    return of_refs(lambda *refs: function(*(ref[...] for ref in refs)), *inputs, shape=output.shape, dtype=output.dtype)


def _product(x, y, contracted=((1,), (0,)), precision="highest"):
    return lax.dot_general(x, y, (contracted, ((), ())), precision, jnp.float32)


_BINARY = "add", "sub", "mul", "div", "rem", "max", "min"
_COMPARISONS = "eq", "ne", "lt", "le", "gt", "ge"
_UNARY = "exp", "exp2", "expm1", "tanh", "logistic", "floor", "ceil", "neg", "abs", "square"
_UNARY += "stop_gradient", "optimization_barrier"
_OF_POSITIVES = "log", "log1p", "sqrt", "rsqrt", "sin", "cos"
_SHIFTS = "shift_left", "shift_right_arithmetic", "shift_right_logical"

EXPRESSIONS = {
    **{name: of_values(getattr(lax, name), X, Y) for name in _BINARY},
    **{f"{name} of integers": of_values(getattr(lax, name), I, J) for name in _BINARY},
    **{name: of_values(getattr(lax, name), I // 16, J // 16) for name in _COMPARISONS},
    **{name: of_values(getattr(lax, name), X) for name in _UNARY},
    **{name: of_values(getattr(lax, name), np.abs(X)) for name in _OF_POSITIVES},
    **{name: of_values(getattr(lax, name), I, SHIFTS) for name in _SHIFTS},
    "logic": of_values(lambda i, j: ((i & j) | (~i ^ 5)) + (~(i > 0) ^ (j > 0)).astype(i.dtype), I, J),
    "sign": of_values(lambda i: lax.sign(i // 16), I),
    "floor division": of_values(lambda i, j: i // j + i % j, I, J),
    "integer_pow": of_values(lambda x: x**3, X),
    "clamp": of_values(lambda x: lax.clamp(-0.5, x, 0.25), X),
    "add_any": of_values(lambda x: jax.grad(lambda x: jnp.sum(x * x))(x), X),
    "float16": of_values(lambda x, y: jnp.maximum(x / y, jnp.exp(x)), *np.float16([X, Y])),
    "casts": of_values(lambda x: (9 * x).astype(jnp.int32).astype(bool).astype(jnp.float16), X),
    "bitcast": of_values(lambda x: lax.bitcast_convert_type(x, jnp.int32), X),
    "infinities": of_values(lambda x: jnp.where(x > 0, -jnp.inf, jnp.where(x < -1, jnp.nan, 1e-30)), X),
    "broadcasts": of_values(lambda x, y: x[:, None] + y[None] * jnp.full((16, 32), 2.0), X[:, 0], Y[0]),
    "iota": of_values(lambda x: x + lax.broadcasted_iota(x.dtype, x.shape, 0) * lax.iota(x.dtype, 32)[None], X),
    "reshape": of_values(lambda x: x.reshape(4, 8, 16).transpose(2, 0, 1), X),
    "squeeze": of_values(lambda x, y: x.squeeze(0) + y.reshape(()).reshape(1), X[:1], Y[:1, :1]),
    "reductions": of_values(lambda x: x.sum(0)[None] + x.max(1, keepdims=True) + x.min(), X),
    "cumsum": of_values(lambda x: lax.cumsum(x, 1) + lax.cumsum(x, 0, reverse=True), X),
    "product": of_values(lambda x, y: _product(x, y.T), X, Y),
    "product of rows": of_values(lambda x, y: _product(x, y, ((1,), (1,))), X, Y),
    "product of columns": of_values(lambda x, y: _product(x, y, ((0,), (0,)), None), *np.float16([X, Y])),
    "calls": of_values(lambda x: jax.jit(jax.nn.relu)(x) + jax.nn.silu(x), X),
}


def _rows(ref, start, size=16):
    return ref[pl.ds(start, size), :]


def _nested_loops(x, bounds):
    def outer(i, total):
        return lax.fori_loop(0, i, lambda j, total: total + _rows(x, i + j), total)

    return lax.fori_loop(bounds[1], bounds[0], outer, jnp.zeros((16, 16)))


def _exchange(x):
    first, second = lax.fori_loop(0, 3, lambda _, pair: (pair[1], pair[0] + pair[1]), (x, 2 * x))
    return first - 3 * second


def _transposed_in_a_loop(x):
    def add(i, total):
        tile = load(x.at[pl.ds(32 * i, 32), :], mask=(lax.iota(jnp.int32, 32) < 20)[:, None], other=0.0)
        return total + _product(tile.T, tile)

    return lax.fori_loop(0, 2, add, jnp.zeros((16, 16)))


def _grid(out):
    row, column, plane = map(pl.program_id, range(3))
    out[row, column, plane] = 100 * row + 10 * column + plane


def _masked(x, out):
    rows = pl.ds(16 * pl.program_id(0), 16)
    index = rows.start + lax.iota(jnp.int32, 16)[:, None]
    store(out.at[rows, :], load(x.at[rows, :], mask=index < 37, other=-1.0), mask=index < 40)


def _flags(places, out):
    index = pl.program_id(0)
    out[index] = False
    store(out.at[index], places[index] > 0, mask=index < 3)


def _in_place(x, out):
    @pl.when(pl.program_id(0) == 1)
    def _():
        out[pl.ds(16, 16), :] = 2 * _rows(x, 16)


def _switch(x, out):
    index = pl.program_id(0)
    out[index] = lax.switch(index - 1, [jnp.negative, jnp.abs, lambda x: x + 1], x[...])


def _shaped(*shape, dtype="float32"):
    return jax.ShapeDtypeStruct(shape, dtype)


STATEMENTS = {
    "a static loop": of_values(lambda x: lax.fori_loop(2, 5, lambda i, x: x * i.astype(x.dtype) + 1, x), X),
    "carries that change places": of_values(_exchange, X),
    "traced and empty loops": of_refs(_nested_loops, TALL, PLACES, shape=(16, 16)),
    "a loop that runs backwards": of_refs(_nested_loops, TALL, np.int32([1, 3]), shape=(16, 16)),
    "a transposed operand": of_refs(_transposed_in_a_loop, TALL, shape=(16, 16)),
    "cond": of_values(
        lambda x: lax.cond(x.sum() > 0, lambda: x, lambda: -x) + lax.cond(x.max() < 0, abs, jnp.exp, x), X
    ),
    "switch": Case(_switch, (X,), _shaped(5, 16, 32), grid=(5,)),
    "when, in place": Case(_in_place, (TALL,), _shaped(64, 16), grid=(2,), aliases={0: 0}),
    "a grid": Case(_grid, (), _shaped(2, 3, 5, dtype="int32"), grid=(2, 3, 5)),
    "masks": Case(_masked, (TALL[:40],), _shaped(40, 16), grid=(3,)),
    "scalars and slices": of_refs(lambda x, at: x[at[0], 1:5, 6, pl.ds(at[2], 4)], CUBE, PLACES, shape=(4, 4)),
    "a view of a view": of_refs(lambda x, at: x.at[1:4, 2].at[at[1] + 1, 2:][1:3], CUBE, PLACES, shape=(2, 8)),
    "a masked flag": Case(_flags, (PLACES,), _shaped(4, dtype="bool"), grid=(4,)),
    "a stride": of_refs(lambda x: x[pl.ds(1, 16, 3), :], TALL, shape=(16, 16)),
    "vectors of indices": of_refs(lambda x, at: x[:2, at[...], at[...] + 1, :], CUBE, PLACES, shape=(2, 4, 8)),
    "a tile of indices": of_refs(lambda x, at: x[at[...][:, None], 1, 2, at[:2][None]], CUBE, PLACES, shape=(4, 2)),
    "a vector and a scalar apart": of_refs(lambda x, at: x[at[...], :2, at[2], :], CUBE, PLACES, shape=(4, 2, 8)),
}
CASES = EXPRESSIONS | STATEMENTS
