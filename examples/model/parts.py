"""The norm, the linear map and the MLP. Each parameter has transformers' name and layout, so saving is a plain walk."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from examples.model.files import Files

ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "silu": jax.nn.silu,
    "swish": jax.nn.silu,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_pytorch_tanh": jax.nn.gelu,
}


def activation_of(files: Files) -> str:
    key = "hidden_activation" if files.family.scaling == "gemma" else "hidden_act"
    if (name := getattr(files.settings, key)) not in ACTIVATIONS:
        raise ValueError(f"config's {key} must be one of {', '.join(ACTIVATIONS)}, got {name!r}")
    return name


def parameter(array: np.ndarray, dtype: DTypeLike) -> nnx.Param[jax.Array]:
    return nnx.Param(jax.device_put(array.astype(dtype, copy=False)))


def times(x: jax.Array, weight: jax.Array) -> jax.Array:
    """Multiplies [..., inputs] by a weight of [outputs, inputs], in x's dtype."""
    return times_in_float32(x, weight).astype(x.dtype) if _is_one_token(x) else _product(x, weight.astype(x.dtype))


def times_in_float32(x: jax.Array, weight: jax.Array) -> jax.Array:
    """`times` without the rounding of its result."""
    weight = weight.astype(x.dtype)
    if _is_one_token(x):
        return (x.astype(jnp.float32) * weight.astype(jnp.float32)[None]).sum(-1)[:, None]
    return _wide_product(x, weight)


def _is_one_token(x: jax.Array) -> bool:
    """A GPU then reads the weight faster in a plain sum, which XLA also fuses with its neighbours."""
    return x.shape[:-1] == (1, 1) and jax.default_backend() == "gpu"


def _product(x: jax.Array, weight: jax.Array, dtype: DTypeLike | None = None) -> jax.Array:
    return jnp.einsum("...i,oi->...o", x, weight, preferred_element_type=dtype)


@jax.custom_jvp
def _wide_product(x: jax.Array, weight: jax.Array) -> jax.Array:
    return _product(x, weight, jnp.float32)


@_wide_product.defjvp
def _narrow_derivative(primals: tuple[jax.Array, ...], tangents: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array]:
    """The gradients multiply in x's dtype. With a float32 cotangent they would take twice as long."""
    return _wide_product(*primals), jax.jvp(_product, primals, tangents)[1].astype(jnp.float32)


def gated(activation: str, gate_and_up: jax.Array) -> jax.Array:
    gate, up = jnp.split(gate_and_up, 2, -1)
    return ACTIVATIONS[activation](gate) * up


def gate_and_up(files: Files, mlp: str, suffix: str, *shape: int | None) -> np.ndarray:
    """The gate's rows and then the up projection's, so that one product gives both. Some files store them so."""
    if files.has(f"{mlp}.gate_up_proj.{suffix}"):
        return files.weight(f"{mlp}.gate_up_proj.{suffix}", *shape)
    gate = files.weight(f"{mlp}.gate_proj.{suffix}", *shape)
    return np.concatenate([gate, files.weight(f"{mlp}.up_proj.{suffix}", *gate.shape)])


class Norm(nnx.Module):
    def __init__(self, files: Files, name: str) -> None:
        self.weight = parameter(files.weight(f"{name}.weight", files.settings.hidden_size), jnp.float32)
        self.offset = files.family.norm_offset
        self.epsilon = files.settings.rms_norm_eps

    def __call__(self, x: jax.Array) -> jax.Array:
        wide = x.astype(jnp.float32)
        inverse_rms = jax.lax.rsqrt(jnp.mean(wide * wide, -1, keepdims=True) + self.epsilon)
        return (wide * inverse_rms * (self.offset + self.weight[...])).astype(x.dtype)


class Linear(nnx.Module):
    def __init__(self, weight: np.ndarray, bias: np.ndarray | None, dtype: DTypeLike) -> None:
        self.weight = parameter(weight, dtype)
        self.bias = None if bias is None else parameter(bias, dtype)

    def __call__(self, x: jax.Array) -> jax.Array:
        y = times(x, self.weight[...])
        return y if self.bias is None else y + self.bias[...].astype(x.dtype)


class Mlp(nnx.Module):
    def __init__(self, files: Files, name: str, dtype: DTypeLike) -> None:
        features = files.settings.hidden_size
        has_bias = getattr(files.settings, "mlp_bias", False) and files.has(f"{name}.down_proj.bias")
        first = gate_and_up(files, name, "weight", None, features)
        second = files.weight(f"{name}.down_proj.weight", features, len(first) // 2)
        self.gate_up_proj = Linear(first, gate_and_up(files, name, "bias") if has_bias else None, dtype)
        self.down_proj = Linear(second, files.weight(f"{name}.down_proj.bias", features) if has_bias else None, dtype)
        self.activation = activation_of(files)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.down_proj(gated(self.activation, self.gate_up_proj(x)))
