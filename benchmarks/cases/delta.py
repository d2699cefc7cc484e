"""The gated delta rule's cases, with either gate."""

import dataclasses
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

import pallas_attn
from benchmarks.cases.base import Arrays, Case, Draw, OnAutomaticMesh, bytes_in, uneven_boundaries


@dataclasses.dataclass(frozen=True)
class Delta(Case):
    """A packed case also has a state in and out."""

    decays: bool = True
    l2norm: bool = False

    def inputs(self) -> Arrays:
        draw, gates = Draw(self), (self.batch, self.time, self.many)
        inputs = {name: draw.tokens(self.few, self.key_dim, unit=True) for name in "qk"}
        inputs["v"] = draw.tokens(self.many, self.value_dim)
        inputs["g"] = jax.nn.log_sigmoid(draw.normal(*gates)) / 16 * float(self.decays)
        inputs["beta"] = jax.nn.sigmoid(draw.normal(*gates))
        if self.packed:
            inputs["initial_state"] = draw.normal(self.batch, self.many, self.key_dim, self.value_dim)
        return inputs

    def call(self, inputs: Arrays, **options: Any) -> Any:
        arguments: dict[str, Any] = inputs | options
        return pallas_attn.gated_delta_rule(**arguments, qk_l2norm=self.l2norm, return_state=self.packed)

    def _options(self) -> list[str]:
        return ["no decay" * (not self.decays), "l2norm" * self.l2norm, "a state in and out" * self.packed]


@dataclasses.dataclass(frozen=True)
class DeltaOverDevices(Delta):
    """With `sequence_axis` on a mesh of one GPU, which does each device's work and sends nothing."""

    def call(self, inputs: Arrays, **options: Any) -> Any:
        mesh = jax.make_mesh((1,), ("time",), (jax.sharding.AxisType.Auto,))
        along_time = jax.sharding.PartitionSpec(None, "time")
        on_each_device = super().call

        def call(inputs: Arrays) -> Any:
            return on_each_device(inputs, sequence_axis="time", **options)

        return jax.shard_map(call, mesh=mesh, in_specs=along_time, out_specs=along_time)(inputs)

    def _options(self) -> list[str]:
        return [*super()._options(), "`sequence_axis` on a mesh of one GPU"]


@dataclasses.dataclass(frozen=True)
class DeltaOnAutomaticMesh(OnAutomaticMesh, Delta):
    """The delta rule there."""


@dataclasses.dataclass(frozen=True)
class DeltaWithChannelGates(Delta):
    """Kimi Delta Attention: each key channel has its own decay."""

    def inputs(self) -> Arrays:
        gates = Draw(self, seed=50).normal(self.batch, self.time, self.many, self.key_dim)
        return super().inputs() | {"g": jax.nn.log_sigmoid(gates) / 16}

    def _options(self) -> list[str]:
        return ["a gate for each channel", *super()._options()]


@dataclasses.dataclass(frozen=True)
class DeltaWithSpreadGates(DeltaWithChannelGates):
    """As in trained models, some channels remember for a thousand tokens and others for less than one.

    No gate is below -5, which is the range of the kernels in cuDNN's front end.
    """

    def inputs(self) -> Arrays:
        rates = jnp.geomspace(1e-3, 5, self.key_dim)[None, None, None]
        logits = Draw(self, seed=50).normal(self.batch, self.time, self.many, self.key_dim)
        return super().inputs() | {"g": -rates * jax.nn.sigmoid(logits)}

    def _options(self) -> list[str]:
        return [*super()._options(), "gates spread from -0.001 to -5"]


@dataclasses.dataclass(frozen=True)
class DeltaRagged(Delta):
    """A prefill of sequences that lie end to end, each with a state in and out."""

    sequences: int = 48
    trains: ClassVar[bool] = False

    def inputs(self) -> Arrays:
        states = Draw(self, seed=60).normal(self.sequences, self.many, self.key_dim, self.value_dim)
        return super().inputs() | {"initial_state": states}

    def layout(self) -> Arrays:
        return {"cu_seqlens": jnp.asarray(uneven_boundaries(self.sequences, self.time))}

    def call(self, inputs: Arrays, **options: Any) -> Any:
        arguments: dict[str, Any] = inputs | options
        return pallas_attn.gated_delta_rule(**arguments, qk_l2norm=self.l2norm, return_state=True)

    def sample(self, array: jax.Array) -> jax.Array:
        """The last group of heads of every sequence."""
        if array.ndim == 1:
            return array
        return super().sample(array) if array.shape[1] == self.time else array[:, -(self.many // self.few) :]

    def _options(self) -> list[str]:
        return [*super()._options(), f"{self.sequences} sequences by `cu_seqlens`, each with a state in and out"]


@dataclasses.dataclass(frozen=True)
class DeltaRaggedWithChannelGates(DeltaRagged, DeltaWithChannelGates):
    """The same in Kimi Delta Attention."""


@dataclasses.dataclass(frozen=True)
class DeltaStep(Delta):
    """One token of decoding, with l2norm."""

    trains: ClassVar[bool] = False
    donates: ClassVar[str | None] = "state"

    def inputs(self) -> Arrays:
        return super().inputs() | {"state": Draw(self, 50).normal(self.batch, self.many, self.key_dim, self.value_dim)}

    def call(self, inputs: Arrays, **options: Any) -> Any:
        arguments: dict[str, Any] = inputs | options
        return pallas_attn.gated_delta_rule_step(**arguments, qk_l2norm=True)

    def _options(self) -> list[str]:
        return ["a decoding step in place"]


@dataclasses.dataclass(frozen=True)
class DeltaDraft(DeltaStep):
    """The outputs of draft tokens, none of which the state keeps."""

    def layout(self) -> Arrays:
        return {"commit": jnp.zeros(self.batch, jnp.int32)}

    def _options(self) -> list[str]:
        return ["a step that verifies draft tokens"]

    def moved_bytes(self) -> dict[str, int]:
        return {"forward": bytes_in(jax.eval_shape(self.inputs))}  # It reads its cache, and writes next to nothing.


CASES: dict[str, Case] = {
    "G1": Delta(1, 8192, 32, 32, 128, 128),
    "G2": Delta(4, 4096, 16, 32, 128, 128),
    "G2-auto": DeltaOnAutomaticMesh(4, 4096, 16, 32, 128, 128),
    "G3": Delta(1, 8192, 36, 36, 256, 256),
    "G4": Delta(1, 32768, 2, 8, 128, 128),
    "G4-g0": Delta(1, 32768, 2, 8, 128, 128, decays=False),
    "G5": Delta(8, 4096, 80, 80, 64, 128),
    "G6": Delta(4, 4096, 16, 32, 128, 128, packed=True, l2norm=True),
    "G7": Delta(4, 4099, 16, 32, 128, 128),
    "G8": Delta(4, 4096, 32, 32, 96, 192, l2norm=True),
    "G9": DeltaOverDevices(4, 4096, 16, 32, 128, 128),
    "G10": DeltaRagged(1, 16384, 16, 32, 128, 128, l2norm=True),
    "G11": Delta(2, 6003, 16, 64, 128, 128, l2norm=True),
    "K1": DeltaWithChannelGates(4, 4096, 32, 32, 128, 128, l2norm=True),
    "K2": DeltaWithChannelGates(4, 4096, 32, 32, 128, 128),
    "K3": DeltaWithChannelGates(1, 32768, 4, 4, 128, 128),
    "K4": DeltaRaggedWithChannelGates(1, 16384, 16, 32, 128, 128, l2norm=True),
    "K5": DeltaWithSpreadGates(4, 4096, 32, 32, 128, 128),
    "R1": DeltaStep(128, 1, 16, 32, 128, 128),
    "R2": DeltaDraft(128, 4, 16, 32, 128, 128),
    **{f"T{2**power}": Delta(1, 2**power, 2, 8, 128, 128) for power in range(9, 18)},
}
