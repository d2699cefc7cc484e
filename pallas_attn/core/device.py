"""The device that a call is being traced for."""

import dataclasses
import re

import jax

# Hopper and the large Blackwells, whose tensor cores read operands from shared memory. mma.sync takes registers.
WGMMA_CAPABILITIES = range(90, 120)

# An abstract device may carry nothing but its name. The first pattern that matches counts, as workstation cards
# reuse each other's numbers: "Quadro RTX 5000", "RTX 5000 Ada" and "RTX PRO 5000" are three generations.
_CAPABILITY_BY_NAME = {
    r"\bV100": 70,
    r"\b(T4G?|Quadro RTX|TITAN RTX|RTX 20[678]0)\b": 75,
    r"\b(Ada|L2|L20|L4|L40[SG]?|RTX 40[5-9]0D?)\b": 89,
    r"\b(A100|A800|A30)[A-Z]*\b": 80,
    r"\b(A2|A10[GM]?|A16|A40|RTX ?A\d+|RTX 30[5-9]0|RTX 2050)\b": 86,
    r"\bOrin\b": 87,
    r"\b(G?H[128]00|H20)[A-Z]*\b": 90,
    r"\bG?B[12]00\b": 100,
    r"\bG?B300\b": 103,
    r"\bVR200\b": 107,
    r"\bThor\b": 110,
    r"\b(RTX PRO|RTX 50[5-9]0D?)\b": 120,
    r"\bGB10\b": 121,
}


@dataclasses.dataclass(frozen=True)
class Device:
    """What the choice of an implementation and of its config depends on."""

    kind: str
    is_gpu: bool = False
    capability: int = 0  # 90 for sm_90; 0 unless this is a known NVIDIA GPU
    cores: int = 132  # streaming multiprocessors; the interpreters take an H100's

    def __str__(self) -> str:
        return f"{self.kind} (sm_{self.capability})" if self.capability else self.kind


def committed_device(arrays: object) -> jax.Device | None:
    """Where the first array that is tied to its devices lies. A tracer does not know."""
    for leaf in jax.tree.leaves(arrays):
        if isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer) and leaf.committed:
            return next(iter(leaf.sharding.addressable_devices), None)
    return None


def abstract_device_of(arrays: object) -> jax.sharding.AbstractDevice | None:
    tracers = (leaf for leaf in jax.tree.leaves(arrays) if isinstance(leaf, jax.core.Tracer))
    meshes = jax.sharding.get_abstract_mesh(), *(jax.typeof(tracer).sharding.mesh for tracer in tracers)
    return next((mesh.abstract_device for mesh in meshes if mesh.abstract_device is not None), None)


def current_device(arrays: object = ()) -> Device:
    """The device of the abstract mesh or of the arrays' mesh, else the one they are committed to, else the default."""
    default = committed_device(arrays) or jax.config.jax_default_device
    device = jax.local_devices(backend=default)[0] if default is None or isinstance(default, str) else default
    abstract = abstract_device_of(arrays)
    if abstract is not None and abstract.device_kind != device.device_kind:
        device = abstract
    return describe(device)


def describe(device: jax.Device | jax.sharding.AbstractDevice) -> Device:
    kind = device.device_kind
    if device.platform not in ("gpu", "cuda", "rocm"):
        return Device(kind)
    stated = re.fullmatch(r"(\d+)\.(\d)", str(getattr(device, "compute_capability", "")))
    named = (number for pattern, number in _CAPABILITY_BY_NAME.items() if re.search(pattern, kind))
    capability = int("".join(stated.groups())) if stated else next(named, 0)
    cores = getattr(device, "core_count", None) or getattr(device, "num_cores", None)
    return Device(kind, True, capability, cores or Device.cores)
