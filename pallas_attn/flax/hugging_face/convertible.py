"""`from_hf` and `to_hf`, which every layer inherits. Both follow one `Description`, in opposite directions."""

import warnings
from collections.abc import Callable, Collection, Mapping
from typing import Self

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from pallas_attn.flax.hugging_face.config import Config
from pallas_attn.flax.hugging_face.weights import Description, StateDict, common_dtype, to_parameters

# These arguments of the constructors say how a layer computes, and not what.
_EXECUTION = "dtype", "param_dtype", "implementation", "interpret"


class Convertible(nnx.Module):
    """A layer whose weights Hugging Face's models have too. A subclass sets `_describe`."""

    @classmethod
    def _describe(cls, config: Config, layer_index: int | None, weight_names: Collection[str], /) -> Description:
        """`weight_names` choose between layouts that the config leaves open. `to_hf` passes none."""
        raise ValueError(f"No family of models in transformers has a layer that computes what {cls.__name__} does")

    @classmethod
    def from_hf(
        cls,
        config: Config,
        state_dict: StateDict,
        *,
        layer_index: int | None = None,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike | None = None,
        implementation: str | None = None,
        interpret: bool = False,
    ) -> Self:
        """The layer that computes what one module of a Hugging Face model does. docs/models.md lists the families.

        Args:
          config: the model's config, as a mapping. An option that the layer cannot honour is an error.
          state_dict: that module's weights, by their names within it, such as `q_proj.weight`. They may be NumPy,
            JAX or torch arrays.
          layer_index: is checked against the config's layer types, and is needed if the model's layers of this class
            differ from each other.
          dtype: as in the constructor.
          param_dtype: None keeps each weight's own.
          implementation: as in the constructor.
          interpret: as in the constructor.
        """
        if not isinstance(state_dict, Mapping):
            raise TypeError(f"state_dict must be a mapping, got {type(state_dict).__name__}; pass module.state_dict()")
        description = _warned(cls._describe(config, layer_index, state_dict.keys()))
        values = to_parameters(description, state_dict)
        in_float32 = {path for weight in description.weights.values() if weight.always_float32 for path in weight.rows}

        layer_dtype = values["out.kernel"].dtype if param_dtype is None else param_dtype
        layer = cls._abstract(
            description, dtype=dtype, param_dtype=layer_dtype, implementation=implementation, interpret=interpret
        )
        for keys, parameter in nnx.to_flat_state(nnx.variables(layer)):
            path = ".".join(map(str, keys))
            stored_dtype = jnp.float32 if path in in_float32 else param_dtype
            # On a CPU, `jnp.asarray` would share the caller's memory, which torch updates in place.
            parameter.set_value(jnp.array(values[path].reshape(parameter.shape), stored_dtype))
        return layer

    def to_hf(self, config: Config, *, layer_index: int | None = None) -> dict[str, np.ndarray]:
        """The inverse of `from_hf`: the `state_dict` with which transformers' module computes what this layer does.

        Each `nnx.LoRA` is merged into the weight that it wraps. A weight has the common dtype of its parameters,
        LoRA's included. It is an error if the config describes a layer with other sizes or options than this one.
        """
        description = _warned(self._describe(config, layer_index, ()))
        described = self._abstract(description)
        ours, theirs = self._settings(), described._settings()
        for name in sorted(ours.keys() & theirs.keys()):
            _check_same(name, ours[name], theirs[name])
        parameters = _parameters(self, described, prefix="")
        return {name: weight.join(parameters) for name, weight in description.weights.items()}

    @classmethod
    def _abstract(cls, description: Description, **options: object) -> Self:
        """The described layer, with shapes in place of its parameters."""
        construct: Callable[..., Self] = cls
        return nnx.eval_shape(lambda: construct(**description.arguments, **options, rngs=nnx.Rngs(0)))

    def _settings(self) -> dict[str, object]:
        """All that decides the layer's output beside its parts. A subclass gives each setting one spelling."""
        return {name: value for name, value in _plain_attributes(self).items() if name not in _EXECUTION}


def _warned(description: Description) -> Description:
    for message in dict.fromkeys(description.warnings):
        warnings.warn(message, stacklevel=3)  # at the caller of `from_hf` or `to_hf`
    return description


def _is_part(value: object) -> bool:
    return isinstance(value, nnx.Module | nnx.Variable)


def _plain_attributes(module: nnx.Module) -> dict[str, object]:
    return {name: value for name, value in vars(module).items() if not (name.startswith("_") or _is_part(value))}


def _check_same(name: str, ours: object, theirs: object) -> None:
    if ours != theirs:
        raise ValueError(
            f"config describes a layer whose {name} is {theirs}, and this layer's is {ours}, so transformers would "
            "compute something else; pass the config and the layer_index that fit this layer"
        )


def _parameters(module: nnx.Module, described: nnx.Module, prefix: str) -> dict[str, np.ndarray]:
    """The module's parameters by their paths. It must have the same parts as the described one, but for LoRA."""
    if isinstance(module, nnx.LoRA) and type(module).__call__ is nnx.LoRA.__call__ and module.base_module is not None:
        assert isinstance(module.base_module, nnx.Module)
        parameters = _parameters(module.base_module, described, prefix)
        kernel, a, b = parameters[f"{prefix}kernel"], np.asarray(module.lora_a[...]), np.asarray(module.lora_b[...])
        # W' = W + A B
        merged = kernel.astype(np.float32) + (a.astype(np.float32) @ b.astype(np.float32)).reshape(kernel.shape)
        return parameters | {f"{prefix}kernel": merged.astype(common_dtype(kernel, a, b))}
    if type(module) is not type(described):
        raise TypeError(
            f"The layer's {prefix[:-1]} is a {type(module).__name__}, which to_hf cannot turn into weights; it takes a "
            f"{type(described).__name__}, which nnx.LoRA may wrap"
        )
    if prefix:
        for name, value in _plain_attributes(described).items():
            if value is not None:
                _check_same(prefix + name, getattr(module, name), value)
    parameters = {}
    for name, theirs in vars(described).items():
        ours = getattr(module, name)
        _check_same(prefix + name, *("present" if _is_part(part) else "absent" for part in (ours, theirs)))
        if isinstance(theirs, nnx.Module):
            parameters |= _parameters(ours, theirs, f"{prefix}{name}.")
        elif isinstance(theirs, nnx.Variable):
            _check_same(f"shape of {prefix}{name}", list(ours.shape), list(theirs.shape))
            parameters[prefix + name] = np.asarray(ours[...])
    return parameters
