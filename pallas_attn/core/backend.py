"""How one call runs: what compiles it, for which device, and how precisely."""

import dataclasses
import enum

import jax
from jax import lax

from pallas_attn.core.device import Device


class Compiler(enum.Enum):
    """What turns an implementation into machine code."""

    XLA = "xla"
    CUDNN = "cudnn"
    MOSAIC = "mosaic"
    TRITON = "triton"
    JAX_TRITON = "jax_triton"

    @property
    def is_pallas(self) -> bool:
        """Whether it compiles kernels of ours, which XLA can neither look into nor split over a mesh."""
        return self not in (Compiler.XLA, Compiler.CUDNN)

    @property
    def has_interpreter(self) -> bool:
        return self.is_pallas


@dataclasses.dataclass(frozen=True)
class Backend:
    """This record is hashable, so that it can be a static argument. `name` is for messages, and decides nothing."""

    name: str
    compiler: Compiler
    device: Device
    interpret: bool
    precision: lax.Precision
    op: str = "pallas_attn"  # the public function, which also names its residuals for `jax.checkpoint`
    is_default: bool = False  # whether the caller left the choice to the op
    names_residuals: bool = True  # whether a checkpoint policy may save them
    # `jax.debug_nans` is not part of the key under which JAX keeps a trace, and this record is.
    debugs_nans: bool = dataclasses.field(default_factory=lambda: bool(jax.debug_nans.value))

    @property
    def residual_name(self) -> str | None:
        return self.op if self.names_residuals else None
