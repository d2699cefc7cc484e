"""The Triton expression for each JAX primitive that computes one value from others."""

from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from pallas_attn.gpu.triton.translator.source import Value, along, aval_of, cannot_print, type_of

_INFIX = {
    "add": "+", "add_any": "+", "sub": "-", "mul": "*", "rem": "%", "and": "&", "or": "|", "xor": "^",
    "eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">=", "shift_left": "<<",
}  # fmt: skip
_LIBDEVICE = ("exp", "exp2", "expm1", "log", "log1p", "rsqrt", "sqrt", "tanh", "sin", "cos", "floor", "ceil")
# On both compilers, a reduction by max or min skips NaN. Our kernels take one only to scale the same data, which
# carries the NaN on.
_REDUCTIONS = {"reduce_sum": "tl.sum", "reduce_max": "tl.max", "reduce_min": "tl.min"}
# The operands fill the numbered places, and the equation's parameters the named ones.
_TEMPLATES = {
    **{name: f"{{0}} {sign} {{1}}" for name, sign in _INFIX.items()},
    **{name: f"libdevice.{name}({{0}}.to(tl.float32))" for name in _LIBDEVICE},
    "logistic": "1 / (1 + libdevice.exp(-{0}.to(tl.float32)))",
    "neg": "-{0}",
    "not": "~{0}",
    "abs": "tl.abs({0})",
    "sign": "({0} > 0).to(tl.int32) - ({0} < 0).to(tl.int32)",
    "square": "{0} * {0}",
    "max": "tl.maximum({0}, {1}, tl.PropagateNan.ALL)",
    "min": "tl.minimum({0}, {1}, tl.PropagateNan.ALL)",
    "clamp": "tl.minimum(tl.maximum({1}, {0}, tl.PropagateNan.ALL), {2}, tl.PropagateNan.ALL)",
    "cumsum": "tl.cumsum({0}, {axis}, {reverse})",
    "transpose": "tl.permute({0}, {permutation})",
    "convert_element_type": "{0}",
    "stop_gradient": "{0}",
    "optimization_barrier": "{0}",
}
_PRECISIONS = {
    lax.Precision.DEFAULT: "tf32",
    lax.Precision.HIGH: "tf32",  # as JAX's own back end reads it
    lax.Precision.HIGHEST: "ieee",
    lax.DotAlgorithmPreset.TF32_TF32_F32: "tf32",
    lax.DotAlgorithmPreset.TF32_TF32_F32_X3: "tf32x3",
    lax.DotAlgorithmPreset.BF16_BF16_F32_X3: "bf16x3",
    lax.DotAlgorithmPreset.BF16_BF16_F32_X6: "bf16x6",
}


def result_shape(eqn: JaxprEqn) -> tuple[int, ...]:
    return aval_of(eqn.outvars[0]).shape


def _dtype(eqn: JaxprEqn) -> np.dtype:
    return aval_of(eqn.outvars[0]).dtype


def _div(eqn: JaxprEqn, x: Value, y: Value) -> str:
    """Both languages round a quotient of integers towards 0."""
    return f"{x} / {y}" if jnp.issubdtype(_dtype(eqn), jnp.floating) else f"{x} // {y}"


def _integer_pow(eqn: JaxprEqn, x: Value) -> str:
    power = eqn.params["y"]
    if power < 1:
        raise cannot_print(f"integer_pow with the exponent {power}")
    return " * ".join([str(x)] * power)


def _shift_right(eqn: JaxprEqn, x: Value, by: Value) -> str:
    """Triton takes the kind of shift from the operands' type."""
    sign = "u" if eqn.primitive.name == "shift_right_logical" else ""
    as_type = f".to(tl.{sign}int{8 * _dtype(eqn).itemsize})"
    return f"{x}{as_type} >> {by}{as_type}"


def _bitcast(eqn: JaxprEqn, x: Value) -> str:
    if x.shape != result_shape(eqn):
        raise cannot_print("bitcast_convert_type between types of two widths")
    return f"{x}.to({type_of(_dtype(eqn))}, bitcast=True)"


def _select(eqn: JaxprEqn, which: Value, *cases: Value) -> str:
    if len(cases) != 2:
        raise cannot_print(f"select_n among {len(cases)} cases")
    if_false, if_true = cases
    return f"tl.where({which}.to(tl.int1), {if_true}, {if_false})"


def _broadcast(eqn: JaxprEqn, x: Value) -> str:
    shape = result_shape(eqn)
    trailing = range(len(shape) - len(x.shape), len(shape))
    axes = eqn.params.get("broadcast_dimensions", trailing)
    return f"tl.broadcast_to({along(x, axes, len(shape))}, {shape})" if shape else str(x)


def _reshape(eqn: JaxprEqn, x: Value) -> str:
    if eqn.primitive.name == "reshape" and eqn.params["dimensions"] is not None:
        raise cannot_print("reshape with dimensions")
    shape = result_shape(eqn)
    if not shape:
        return f"tl.sum({x})" if x.shape else str(x)
    return f"tl.reshape({x}, {shape})" if x.shape else f"tl.broadcast_to({x}, {shape})"


def _iota(eqn: JaxprEqn) -> str:
    shape = result_shape(eqn)
    axis = eqn.params["dimension"]
    return f"tl.broadcast_to({along(f'tl.arange(0, {shape[axis]})', [axis], len(shape))}, {shape})"


def _reduce(eqn: JaxprEqn, x: Value) -> str:
    text = str(x)
    for axis in sorted(eqn.params["axes"], reverse=True):
        text = f"{_REDUCTIONS[eqn.primitive.name]}({text}, {axis})"
    return text


def _inline_ptx(text: str, constraints: str, operands: list[str], dtype: str, pack: int = 1) -> str:
    return f"tl.inline_asm_elementwise({text!r}, {constraints!r}, [{', '.join(operands)}], {dtype}, True, {pack})"


def _inline_asm(eqn: JaxprEqn, *operands: Value) -> str:
    if len(eqn.outvars) != 1:
        raise cannot_print("elementwise_inline_asm with several results")
    texts = [str(operand) for operand in operands]
    return _inline_ptx(eqn.params["asm"], eqn.params["constraints"], texts, type_of(_dtype(eqn)), eqn.params["pack"])


def _dot(eqn: JaxprEqn, x: Value, y: Value) -> str:
    contracted, batched = eqn.params["dimension_numbers"]
    if any(batched) or (len(x.shape), len(y.shape)) != (2, 2) or len(contracted[0]) != 1:
        raise cannot_print(f"dot_general other than a product of two matrices, here of {x.shape} and {y.shape}")
    left = f"tl.trans({x})" if tuple(contracted[0]) == (0,) else str(x)
    right = f"tl.trans({y})" if tuple(contracted[1]) == (1,) else str(y)
    if aval_of(eqn.invars[0]).dtype != jnp.float32:
        return f"tl.dot({left}, {right})"
    asked = eqn.params["precision"] or lax.Precision.DEFAULT
    asked = max(asked, key=lambda precision: precision.value) if isinstance(asked, tuple) else asked
    if asked not in _PRECISIONS:
        raise cannot_print(f"dot_general with the precision {asked}")
    if _PRECISIONS[asked] == "tf32":  # the tensor cores would truncate, which biases a sum
        left, right = (_inline_ptx("cvt.rna.tf32.f32 $0, $1;", "=r,r", [tile], "tl.float32") for tile in (left, right))
    return f"tl.dot({left}, {right}, input_precision={_PRECISIONS[asked]!r})"


_RULES: dict[str, Callable[..., str]] = {
    "div": _div,
    "integer_pow": _integer_pow,
    "shift_right_arithmetic": _shift_right,
    "shift_right_logical": _shift_right,
    "bitcast_convert_type": _bitcast,
    "select_n": _select,
    "broadcast_in_dim": _broadcast,
    "broadcast_to": _broadcast,  # which Pallas applies to indices
    "reshape": _reshape,
    "squeeze": _reshape,
    "iota": _iota,
    "elementwise_inline_asm": _inline_asm,
    "elementwise_inline_asm_p": _inline_asm,  # its name before jax 0.12
    "dot_general": _dot,
    **dict.fromkeys(_REDUCTIONS, _reduce),
}
PRIMITIVES = frozenset([*_TEMPLATES, *_RULES])


def expression(eqn: JaxprEqn, operands: Sequence[Value]) -> str:
    """It ends in a cast, as Triton widens the results of many operations on narrow types and JAX does not."""
    name = eqn.primitive.name
    if name not in PRIMITIVES:
        raise cannot_print(f"the primitive {name}")
    if name in _LIBDEVICE and _dtype(eqn) == jnp.float64:
        raise cannot_print(f"{name} in float64")
    if any(size & (size - 1) for size in result_shape(eqn)):
        raise cannot_print(f"{name} with the shape {result_shape(eqn)}, as every size must be a power of two")
    text = _RULES[name](eqn, *operands) if name in _RULES else _TEMPLATES[name].format(*operands, **eqn.params)
    return f"({text}).to({type_of(_dtype(eqn))})"
