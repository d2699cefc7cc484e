"""The backward pass of the gated RMS norm that follows the delta rule, in one pass over its arrays.

With r = rsqrt(mean(x^2) + epsilon) and n = r x for each token and head, and a = activation(gate):

    y = n scale a                 dgate = dy n scale activation'(gate)
    dn = dy scale a               dx = r (dn - n mean(dn n))                dscale = sum over tokens and heads of dy n a

Memory bounds its speed. XLA's forward pass is near that bound, but its backward pass reads everything twice, as it
sums along both axes. Here each program takes some rows, one for each token and head, and stores its share of dscale.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_attn.core.arrays import ceil_div, power_of_two, shape_of
from pallas_attn.core.autodiff import once_differentiable, splittable
from pallas_attn.core.automatic import summed
from pallas_attn.core.backend import Backend
from pallas_attn.core.collectives import varying_like
from pallas_attn.gpu.refs import Ref, block
from pallas_attn.gpu.triton.idioms import inside, load, load_rows, store
from pallas_attn.gpu.triton.launch import TritonConfig, launch

WIDEST = 256  # head dim
_TILE = 2048  # entries
_TILES = 8  # for each program


class Options(NamedTuple):
    backend: Backend
    epsilon: float
    silu: bool  # or else the activation is a sigmoid


class Inputs(NamedTuple):
    """The norm's arrays, or their gradients."""

    x: Ref  # [batch, time, heads, dim], which the kernel sees as [rows, dim]
    gate: Ref
    scale: Ref  # [dim]


def _kernel(options: Options, refs: tuple[Inputs, Ref], gradients: Inputs) -> None:
    inputs, d_y = refs
    row_count, dim = inputs.x.shape
    program = pl.program_id(0)
    columns = block(0 * program, power_of_two(dim))
    is_column = inside(columns, dim)
    height = _TILE // power_of_two(dim)
    scale = load_rows(inputs.scale.at[columns], is_column).astype(jnp.float32)[None]

    def step(index: jax.Array, d_scale: jax.Array) -> jax.Array:
        rows = block(program * _TILES + index, height)
        mask = inside(rows, row_count)[:, None] & is_column[None]
        tiles = [load(ref.at[rows, columns], mask=mask) for ref in (inputs.x, inputs.gate, d_y)]
        x, gate, dy = (tile.astype(jnp.float32) for tile in tiles)
        r = lax.rsqrt(jnp.sum(x * x, 1)[:, None] / dim + options.epsilon)
        n = r * x
        sigmoid = 1 / (1 + jnp.exp(-gate))
        a = gate * sigmoid if options.silu else sigmoid
        slope = sigmoid + a * (1 - sigmoid) if options.silu else a * (1 - sigmoid)
        dn = dy * scale * a
        dx = r * (dn - n * (jnp.sum(dn * n, 1)[:, None] / dim))
        store(gradients.x.at[rows, columns], dx.astype(gradients.x.dtype), mask=mask)
        store(gradients.gate.at[rows, columns], (dy * n * scale * slope).astype(gradients.gate.dtype), mask=mask)
        return d_scale + dy * n * a

    d_scale = lax.fori_loop(0, _TILES, step, jnp.zeros((height, power_of_two(dim)), jnp.float32))
    store(gradients.scale.at[program, columns], jnp.sum(d_scale, 0), mask=is_column)


def _launch(inputs: Inputs, d_y: jax.Array, options: Options) -> Inputs:
    shape = d_y.shape
    x, gate, d_y = (array.reshape(-1, shape[-1]) for array in (inputs.x, inputs.gate, d_y))
    programs = ceil_div(len(x), _TILES * _TILE // power_of_two(shape[-1]))
    results = Inputs(shape_of(x), shape_of(gate), jax.ShapeDtypeStruct((programs, shape[-1]), jnp.float32))
    kernel, arrays = functools.partial(_kernel, options), (Inputs(x, gate, inputs.scale), d_y)
    flat = launch(kernel, "layer_norm_gradients", arrays, results, (programs,), TritonConfig(), options.backend)
    return Inputs(flat.x.reshape(shape), flat.gate.reshape(shape), flat.scale.sum(0))


# The jit lets a model trace the kernel once, and not once for each layer.
@functools.partial(jax.jit, static_argnums=2)
def _gradients(inputs: Inputs, d_y: jax.Array, options: Options) -> Inputs:
    tokens = "batch time heads"
    axes = Inputs._make([tokens, tokens, "dim"])
    return once_differentiable(splittable(_launch, (axes, tokens), summed(axes)), options)(inputs, d_y)


def _forward(inputs: Inputs, options: Options) -> jax.Array:
    x, gate = inputs.x.astype(jnp.float32), inputs.gate.astype(jnp.float32)
    n = x * lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + options.epsilon)
    a = jax.nn.silu(gate) if options.silu else jax.nn.sigmoid(gate)
    return (n * inputs.scale[None, None, None] * a).astype(inputs.x.dtype)


_norm = jax.custom_vjp(_forward, nondiff_argnums=(1,))
_norm.defvjp(
    lambda inputs, options: (_forward(inputs, options), inputs),
    lambda options, inputs, d_y: (_gradients(inputs, d_y, options),),
)


def run(inputs: Inputs, options: Options) -> jax.Array:
    """y in x's dtype, by plain JAX, with the kernel as its gradient. The scale is float32."""
    return _norm(varying_like(inputs, inputs), options)
