"""Other libraries' kernels, as functions of our input arrays' names."""

import dataclasses
import importlib.util
import os
from collections.abc import Callable
from typing import Any

from benchmarks.cases import Case, Delta, Linear


@dataclasses.dataclass(frozen=True)
class Peer:
    module: str
    distribution: str
    takes: Callable[[Case], bool]
    load: Callable[[Case], Callable[..., Any]]

    @property
    def is_installed(self) -> bool:
        return importlib.util.find_spec(self.module) is not None


def _fla(case: Case) -> Callable[..., Any]:
    os.environ["FLA_FLASH_QLA"] = "0"  # else FLA hands some shapes on to FlashQLA
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule
    from fla.ops.linear_attn import chunk_linear_attn

    if isinstance(case, Linear):
        return lambda q, k, v: chunk_linear_attn(q, k, v, normalize=False)[0]
    return lambda q, k, v, g, beta: chunk_gated_delta_rule(q, k, v, g, beta)[0]


def _flash_qla(case: Case) -> Callable[..., Any]:
    from flash_qla import chunk_gated_delta_rule

    return lambda q, k, v, g, beta: chunk_gated_delta_rule(q, k, v, g, beta)[0]


def _is_plain_delta(case: Case) -> bool:
    return isinstance(case, Delta) and not case.packed


def _is_plain_linear(case: Case) -> bool:
    return isinstance(case, Linear) and case.trains and not case.normalize


PEERS = {
    "fla": Peer("fla", "fla-core", lambda case: _is_plain_delta(case) or _is_plain_linear(case), _fla),
    "flashqla": Peer(
        "flash_qla",
        "flash-qla",
        lambda case: _is_plain_delta(case) and case.key_dim == case.value_dim == 128,
        _flash_qla,
    ),
}
