"""Describes how a module's weights map to a layer's parameters, and converts them in both directions.

The mapping is data, and each of its steps can be undone: split the rows, transpose, add an offset.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax.numpy as jnp
import numpy as np

StateDict: TypeAlias = Mapping[str, Any]  # of NumPy, JAX or torch arrays
_SEPARATE_CONVOLUTIONS = "q_conv1d.weight", "k_conv1d.weight", "v_conv1d.weight"


@dataclasses.dataclass(frozen=True)
class Weight:
    """One of transformers' weights. Its rows are output features, which our parameters have on their last axes."""

    # The parameters that it holds, by paths such as "query.kernel", in order and each with its number of rows.
    rows: Mapping[str, int]
    row_shape: tuple[int, ...] = ()
    # With several groups, the parameters are interleaved: the first group's rows of each, then the second's, and so on.
    groups: int = 1
    offset: float = 0.0  # The parameter is `offset + weight`.
    always_float32: bool = False
    name_in_files: str | None = None  # for a weight that transformers renames as it loads a model
    shape_in_module: tuple[int, ...] | None = None  # if transformers keeps it with more axes of size 1

    @property
    def shape(self) -> tuple[int, ...]:
        return sum(self.rows.values()), *self.row_shape

    def split(self, array: np.ndarray) -> dict[str, np.ndarray]:
        """Returns each parameter as a matrix [inputs, rows], which a reshape turns into the layer's own shape."""
        if self.offset:
            array = self.offset + array.astype(np.float32)
        grouped = array.reshape(self.groups, len(array) // self.groups, -1)
        parts = np.split(grouped, np.cumsum(list(self.rows.values()))[:-1] // self.groups, axis=1)
        return {path: part.reshape(rows, -1).T for (path, rows), part in zip(self.rows.items(), parts, strict=True)}

    def join(self, parameters: Mapping[str, np.ndarray]) -> np.ndarray:
        """The inverse of `split`, from parameters in the layer's own shapes. The result is a new, contiguous array."""
        dtype = common_dtype(*(parameters[path] for path in self.rows))
        parts = [parameters[path].astype(dtype).reshape(-1, rows).T for path, rows in self.rows.items()]
        grouped = np.concatenate([part.reshape(self.groups, len(part) // self.groups, -1) for part in parts], axis=1)
        array = np.ascontiguousarray(grouped.reshape(self.shape_in_module or self.shape))
        return array.astype(np.float32) - self.offset if self.offset else array


def common_dtype(*arrays: np.ndarray) -> np.dtype:
    """The arrays' dtype, or float32 if they have several, which holds them all exactly."""
    return arrays[0].dtype if len({array.dtype for array in arrays}) == 1 else np.dtype(np.float32)


def linear(name: str, rows: Mapping[str, int], inputs: int, has_bias: bool, groups: int = 1) -> dict[str, Weight]:
    """The weights of a `torch.nn.Linear` that holds these of our projections, each with its number of rows."""
    weights = {f"{name}.weight": Weight({f"{ours}.kernel": n for ours, n in rows.items()}, (inputs,), groups)}
    if has_bias:
        weights[f"{name}.bias"] = Weight({f"{ours}.bias": n for ours, n in rows.items()}, (), groups)
    return weights


class Description(NamedTuple):
    """What a config says about one module."""

    name: str  # of the family or the layout, for error messages
    arguments: dict[str, Any]  # of the layer's constructor
    weights: dict[str, Weight]  # by their names in the module's `state_dict()`
    warnings: Sequence[str]


def to_parameters(description: Description, state_dict: StateDict) -> dict[str, np.ndarray]:
    """Checks that `state_dict` has exactly the described weights, and returns the parameters by their paths."""
    # Dtypes are checked first, since a quantised module also has other names and shapes, which would hide the cause.
    arrays = _with_module_names(description, {name: _as_numpy(name, weight) for name, weight in state_dict.items()})
    faults = []
    if missing := sorted(description.weights.keys() - arrays.keys()):
        faults.append(f"lacks {', '.join(missing[:9])}")
    if unknown := sorted(arrays.keys() - description.weights.keys()):
        faults.append(f"has the unknown {', '.join(unknown[:9])}")
    if faults:
        subject = f"state_dict, read as one {description.name} layer with no prefix on its names,"
        raise ValueError(f"{subject} {' and '.join(faults)}")
    parameters: dict[str, np.ndarray] = {}
    for name, weight in description.weights.items():
        array = arrays[name]
        if name.endswith("A_log") and array.shape == (1, 1, *weight.shape, 1):  # as in Kimi Linear's files
            array = array.ravel()
        if array.shape != weight.shape:
            raise ValueError(f"{name} must have shape {list(weight.shape)} for this config, got {list(array.shape)}")
        parameters |= weight.split(array)
    return parameters


def _as_numpy(name: str, weight: Any) -> np.ndarray:
    is_torch = hasattr(weight, "detach")
    if not (is_torch or hasattr(weight, "dtype")):
        weight = np.asarray(weight)
    dtype = str(weight.dtype).removeprefix("torch.")
    if dtype not in ("bfloat16", "float16", "float32", "float64"):
        raise TypeError(f"{name} must hold floats of 16 bits or more, got {dtype}: it is quantised, so dequantise it")
    if is_torch:
        weight = weight.detach().cpu().float().numpy()  # torch cannot hand bfloat16 to NumPy.
    return np.asarray(weight).astype(jnp.dtype("float32" if dtype == "float64" else dtype), copy=False)


def _with_module_names(description: Description, arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Renames and joins the weights of a model's files, as transformers does when it loads them."""
    # Early Llama files also hold RoPE's frequencies, which transformers drops and computes from the config.
    renamed = {name: array for name, array in arrays.items() if name != "rotary_emb.inv_freq"}
    for name, weight in description.weights.items():
        if weight.name_in_files is not None and weight.name_in_files in renamed:
            if name in renamed:
                raise ValueError(f"state_dict has both {name} and {weight.name_in_files}; pass one of them")
            renamed[name] = renamed.pop(weight.name_in_files)
    if "conv1d.weight" not in renamed and all(name in renamed for name in _SEPARATE_CONVOLUTIONS):
        # transformers saves three equal parts even where q, k and v differ in width, so only their order is reliable.
        parts = [renamed.pop(name) for name in _SEPARATE_CONVOLUTIONS]
        if any(part.ndim != 3 or part.shape[1:] != parts[0].shape[1:] for part in parts):
            shapes = [list(part.shape) for part in parts]
            raise ValueError(f"{', '.join(_SEPARATE_CONVOLUTIONS)} must each be [channels, 1, taps], got {shapes}")
        renamed["conv1d.weight"] = np.concatenate(parts)
    return renamed
