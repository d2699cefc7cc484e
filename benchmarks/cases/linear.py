"""Linear attention's cases."""

import dataclasses
from typing import Any, ClassVar

import jax

import pallas_attn
from benchmarks.cases.base import Arrays, Case, Draw


@dataclasses.dataclass(frozen=True)
class Linear(Case):
    normalize: bool = False  # with elu+1
    decays: bool = False

    def inputs(self) -> Arrays:
        draw = Draw(self)
        q, k = (draw.tokens(heads, self.key_dim, unit=True) for heads in (self.many, self.few))
        inputs = {"q": q, "k": k, "v": draw.tokens(self.few, self.value_dim)}
        if self.decays:
            inputs["g"] = jax.nn.log_sigmoid(draw.normal(self.batch, self.time, self.few)) / 16
        return inputs

    def call(self, inputs: Arrays, **options: Any) -> Any:
        arguments: dict[str, Any] = inputs | options | {"feature_map": "elu+1" if self.normalize else None}
        return pallas_attn.linear_attention(**arguments, normalize=self.normalize)

    def _options(self) -> list[str]:
        return ["elu+1, normalised" * self.normalize, "a gate for each head" * self.decays]


@dataclasses.dataclass(frozen=True)
class LinearWithChannelGates(Linear):
    """Gated linear attention (GLA): each key channel has its own decay."""

    def inputs(self) -> Arrays:
        gates = Draw(self, seed=50).normal(self.batch, self.time, self.few, self.key_dim)
        return super().inputs() | {"g": jax.nn.log_sigmoid(gates) / 16}

    def _options(self) -> list[str]:
        return [*super()._options(), "a gate for each channel"]


@dataclasses.dataclass(frozen=True)
class LinearStep(Linear):
    """One token of decoding, with a state in and out."""

    trains: ClassVar[bool] = False

    def inputs(self) -> Arrays:
        return super().inputs() | {"kv": Draw(self, seed=50).normal(self.batch, self.few, self.key_dim, self.value_dim)}

    def call(self, inputs: Arrays, **options: Any) -> Any:
        tokens, state = {name: inputs[name] for name in "qkv"}, pallas_attn.LinearState(inputs["kv"])
        return super().call(tokens, initial_state=state, return_state=True, **options)

    def _options(self) -> list[str]:
        return [*super()._options(), "a decoding step"]


@dataclasses.dataclass(frozen=True)
class Mamba2(Linear):
    """The heads of v and of the gate share q and k in groups."""

    def inputs(self) -> Arrays:
        draw = Draw(self)
        q, k = (draw.tokens(self.few, self.key_dim, unit=True) for _ in range(2))
        g = jax.nn.log_sigmoid(draw.normal(self.batch, self.time, self.many)) / 16
        return {"q": q, "k": k, "v": draw.tokens(self.many, self.value_dim), "g": g}

    def _options(self) -> list[str]:
        return ["Mamba-2"]


CASES: dict[str, Case] = {
    "L1": Linear(8, 4096, 32, 32, 256, 256, "float16"),
    "L2": Linear(4, 4096, 32, 32, 128, 128),
    "L3": Linear(4, 4096, 32, 32, 128, 128, normalize=True),
    "L4": Linear(1, 65536, 4, 4, 128, 128),
    "L5": LinearStep(128, 1, 32, 32, 128, 128),
    "L6": Linear(4, 4096, 32, 32, 128, 128, decays=True),
    "L7": LinearWithChannelGates(4, 4096, 32, 32, 128, 128),
    "L8": Mamba2(4, 4096, 8, 128, 128, 64, decays=True),
}
