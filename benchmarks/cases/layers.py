"""The cases of the convolution and of whole layers."""

import abc
import dataclasses
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

import pallas_attn
from benchmarks.cases.base import Arrays, Case, Draw, bytes_in


@dataclasses.dataclass(frozen=True)
class Convolution(Case):
    """Four taps and SiLU, on the channels of `many` heads."""

    def inputs(self) -> Arrays:
        draw, channels = Draw(self), self.many * self.key_dim
        return {"x": draw.tokens(1, channels)[:, :, 0], "weight": draw.normal(4, channels) / 2}

    def call(self, inputs: Arrays, **options: Any) -> Any:
        arguments: dict[str, Any] = inputs | options
        return pallas_attn.causal_conv1d(**arguments)

    def sample(self, array: jax.Array) -> jax.Array:
        return array[..., -self.key_dim :]

    def _heads(self) -> str:
        return f"a convolution of {self.many * self.key_dim} channels"


@dataclasses.dataclass(frozen=True)
class DeltaLayer(Case):
    """A whole `GatedDeltaNet`. Its parameters are inputs, by their paths."""

    features: int = 2048

    def _layer(self, **options: Any) -> Any:
        from flax import nnx

        from pallas_attn.flax import GatedDeltaNet

        sizes = self.many, self.features, self.many * self.value_dim, None, self.few
        return GatedDeltaNet(*sizes, key_dim=self.key_dim, param_dtype=self.dtype, **options, rngs=nnx.Rngs(0))

    @staticmethod
    def _name(path: tuple[Any, ...]) -> str:
        return jax.tree_util.keystr(path[:-1], simple=True, separator=".")

    def inputs(self) -> Arrays:
        parameters = {self._name(path): value for path, value in jax.tree.leaves_with_path(self._layer())}
        return parameters | {"x": Draw(self).tokens(1, self.features)[:, :, 0]}

    def call(self, inputs: Arrays, **options: Any) -> Any:
        return jax.tree.map_with_path(lambda path, _: inputs[self._name(path)], self._layer(**options))(inputs["x"])

    def sample(self, array: jax.Array) -> jax.Array:
        return array  # every parameter's gradient depends on the whole batch

    def _tokens(self) -> str:
        return f"one GatedDeltaNet, {super()._tokens()}"

    def flops(self) -> dict[str, float]:
        weights = sum(x.size for name, x in jax.eval_shape(self.inputs).items() if name != "x")
        projections = 2 * self.batch * self.time * weights
        return {"forward": projections, "training": 3 * projections}


@dataclasses.dataclass(frozen=True)
class LayersStep(Case):
    """One cached token through a stack of residual layers, as many as keep their weights out of L2."""

    features: int = 2048
    layers: int = 12
    trains: ClassVar[bool] = False
    donates: ClassVar[str | None] = "caches"

    @abc.abstractmethod
    def _layer(self, **options: Any) -> Any:
        """One of the layers."""

    @abc.abstractmethod
    def _cache(self, layer: Any) -> Any:
        """Its cache, apart from the floats, which are drawn."""

    def inputs(self) -> dict[str, Any]:
        draw = Draw(self)
        layer = jax.eval_shape(self._layer)

        def drawn(x: jax.Array, scale: float = 1.0) -> jax.Array:
            return (scale * draw.normal(*x.shape)).astype(x.dtype) if jnp.issubdtype(x.dtype, jnp.floating) else x

        def parameters() -> list[jax.Array]:
            return [drawn(x, self.features**-0.5 if self.features in x.shape else 0.5) for x in jax.tree.leaves(layer)]

        return {
            "x": draw.normal(self.batch, 1, self.features).astype(self.dtype),
            "parameters": [parameters() for _ in range(self.layers)],
            "caches": [jax.tree.map(drawn, self._cache(layer)) for _ in range(self.layers)],
        }

    def call(self, inputs: dict[str, Any], **options: Any) -> Any:
        structure = jax.tree.structure(jax.eval_shape(lambda: self._layer(**options)))
        x = inputs["x"]
        caches = []
        for parameters, cache in zip(inputs["parameters"], inputs["caches"], strict=True):
            y, cache = jax.tree.unflatten(structure, parameters)(x, cache=cache)
            x += y
            caches.append(cache)
        return x, caches

    def sample(self, array: jax.Array) -> jax.Array:
        return array


@dataclasses.dataclass(frozen=True)
class DeltaLayersStep(LayersStep):
    def _layer(self, **options: Any) -> Any:
        from flax import nnx

        from pallas_attn.flax import GatedDeltaNet

        sizes = self.many, self.features, self.many * self.value_dim, None, self.few
        return GatedDeltaNet(*sizes, key_dim=self.key_dim, param_dtype=self.dtype, **options, rngs=nnx.Rngs(0))

    def _cache(self, layer: Any) -> Any:
        cache = layer.init_cache(self.batch)
        return cache._replace(last_id=cache.last_id + 1)  # A row whose id is 0 would count as empty.

    def _tokens(self) -> str:
        return f"one token through {self.layers} GatedDeltaNet layers, batch {self.batch}"


@dataclasses.dataclass(frozen=True)
class AttentionLayersStep(LayersStep):
    """With Qwen3-Next's gate, norms and RoPE. The caches hold `time` tokens, and have room for those that are timed."""

    def _layer(self, **options: Any) -> Any:
        from flax import nnx

        from pallas_attn.flax import Attention

        sizes = self.many, self.features, self.many * self.key_dim, None, self.few
        options |= {"rope_dim": self.key_dim // 4, "normalize_qk": True, "use_output_gate": True}
        return Attention(*sizes, param_dtype=self.dtype, **options, rngs=nnx.Rngs(0))

    def _cache(self, layer: Any) -> Any:
        cache = layer.init_cache(self.batch, self.time + 48)
        return cache._replace(is_token=~cache.is_token, length=cache.length + self.time, last_id=cache.last_id + 1)

    def _tokens(self) -> str:
        return f"one token through {self.layers} Attention layers, {super()._tokens()} keys"

    def moved_bytes(self) -> dict[str, int]:
        return {"forward": bytes_in(jax.eval_shape(self.inputs))}  # It reads its cache, and writes next to nothing.


@dataclasses.dataclass(frozen=True)
class ServersStep(LayersStep):
    """A new prompt, and one token for each of the pool's other `batch - 1` rows, through one layer."""

    layers: int = 1
    prompt: int = 2048
    in_two_calls: bool = False  # a prefill and a decoding step, in place of one ragged batch

    def inputs(self) -> dict[str, Any]:
        x = Draw(self, seed=1).normal(1, self.prompt + self.batch - 1, self.features)
        return super().inputs() | {"x": x.astype(self.dtype)}

    def layout(self) -> Arrays:
        """The rows' ids and lengths are among these, so that every timed call does the same work."""
        rows = jnp.arange(self.batch, dtype=jnp.int32)
        slots = rows[::-1]
        cu_seqlens = jnp.pad(self.prompt + rows, (1, 0))
        last_id = (rows != slots[0]).astype(jnp.int32)
        return {"slots": slots, "cu_seqlens": cu_seqlens, "last_id": last_id, "length": self.time * last_id}

    def call(self, inputs: dict[str, Any], **options: Any) -> Any:
        slots, cu_seqlens, *of_rows = (options.pop(name) for name in ("slots", "cu_seqlens", "last_id", "length"))
        structure = jax.tree.structure(jax.eval_shape(lambda: self._layer(**options)))
        layer, (pool,), x = jax.tree.unflatten(structure, *inputs["parameters"]), inputs["caches"], inputs["x"]
        fields = dict(zip(("last_id", "length"), of_rows, strict=True))
        pool = pool._replace(**{name: array for name, array in fields.items() if name in pool._fields})
        if not self.in_two_calls and options.get("implementation") != "reference":
            y, pool = layer(x, cache=pool, slots=slots, cu_seqlens=cu_seqlens)
            return y, [pool]
        prefilled, pool = layer(x[:, : self.prompt], cache=pool, slots=slots[:1])
        decoded, pool = layer(x[0, self.prompt :, None], cache=pool, slots=slots[1:])
        return (prefilled, decoded) if self.in_two_calls else jnp.concatenate([prefilled, decoded[None, :, 0]], 1), [
            pool
        ]

    def flops(self) -> dict[str, float]:
        inputs = jax.eval_shape(self.inputs)
        return {"forward": 2 * inputs["x"].shape[1] * sum(x.size for x in jax.tree.leaves(inputs["parameters"]))}

    def _options(self) -> list[str]:
        return ["as two calls" if self.in_two_calls else "as one ragged batch"]


@dataclasses.dataclass(frozen=True)
class DeltaServersStep(ServersStep, DeltaLayersStep):
    def _tokens(self) -> str:
        return f"a prompt of {self.prompt} and {self.batch - 1} single tokens through one GatedDeltaNet"


@dataclasses.dataclass(frozen=True)
class AttentionServersStep(ServersStep, AttentionLayersStep):
    def _tokens(self) -> str:
        return f"a prompt of {self.prompt} and {self.batch - 1} tokens with {self.time} keys each through one Attention"


CASES: dict[str, Case] = {
    "C1": Convolution(4, 4096, 64, 64, 128, 128),
    "N1": DeltaLayer(4, 4096, 16, 32, 128, 128),
    "N2": DeltaLayersStep(1, 1, 16, 32, 128, 128),
    "N2-b64": DeltaLayersStep(64, 1, 16, 32, 128, 128),
    "N3": AttentionLayersStep(1, 2000, 2, 16, 256, 256),
    "N6": DeltaServersStep(128, 1, 16, 32, 128, 128),
    "N6-two": DeltaServersStep(128, 1, 16, 32, 128, 128, in_two_calls=True),
    "N7": AttentionServersStep(128, 2000, 2, 16, 256, 256),
    "N7-two": AttentionServersStep(128, 2000, 2, 16, 256, 256, in_two_calls=True),
}
