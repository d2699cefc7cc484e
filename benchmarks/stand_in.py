"""Runs a Python program on a Hopper GPU with the matrix instructions and the configs of an older card.

Triton then emits mma.sync in place of wgmma, for our kernels and for any peer's, as it does on an A100, an L40S or an
RTX card. The SMs, the caches and the memory stay Hopper's. So this shows that a card's configs give right results, and
how they rank, but not how long that card takes.

    python -m benchmarks.stand_in 80 -m pallas_attn --thorough
"""

import argparse
import dataclasses
import os
import runpy
import sys
from typing import Any

CARDS = 80, 86, 89, 120  # the compute capabilities whose tensor cores take mma.sync
_HOPPER = 90
_VARIABLE = "PALLAS_ATTN_STANDS_IN_FOR"


def split(name: str) -> tuple[str, int | None]:
    """A contender's library and the card that it stands in for: the name "triton@80" gives "triton" and 80."""
    library, _, card = name.partition("@")
    return library, int(card) if card else None


def stand_in_for(capability: int) -> None:
    """Changes the whole process, and must come before its first kernel is traced."""
    os.environ["DISABLE_MMA_V3"] = "1"
    from pallas_attn.core import device
    from pallas_attn.gpu.triton.compilers import import_jax_triton

    real = device.describe

    def describe(found: Any) -> device.Device:
        return dataclasses.replace(real(found), kind=f"{found.device_kind} standing in", capability=capability)

    device.describe = describe  # type: ignore[assignment]

    if import_jax_triton() is None:
        import jax_triton

        call = jax_triton.triton_call
        # Machine code for the other card would not load here.
        jax_triton.triton_call = lambda *arrays, **options: call(*arrays, **options | {"compute_capability": _HOPPER})


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.stand_in", description=__doc__)
    parser.add_argument("capability", type=int, choices=CARDS)
    parser.add_argument("-m", dest="is_module", action="store_true", help="the program is a module, and not a script")
    parser.add_argument("program")
    parser.add_argument("arguments", nargs=argparse.REMAINDER)
    options = parser.parse_args()
    os.environ[_VARIABLE] = str(options.capability)
    stand_in_for(options.capability)
    sys.argv = [options.program, *options.arguments]
    (runpy.run_module if options.is_module else runpy.run_path)(options.program, run_name="__main__")


if __name__ == "__main__":
    main()
elif __name__ == "__mp_main__":  # in a process that a module has spawned, as the self-check does
    stand_in_for(int(os.environ[_VARIABLE]))
