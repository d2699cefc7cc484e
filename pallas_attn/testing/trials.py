"""A trial is one property of one random call, on one implementation. Its seed decides all three."""

import traceback
from typing import NamedTuple

from pallas_attn.core.backend import Compiler
from pallas_attn.core.device import current_device
from pallas_attn.testing.problems import LONG_SUMS, OPS, VARIANTS, CallDraw
from pallas_attn.testing.properties import PROPERTIES
from pallas_attn.testing.tables import compiler_of, implementations_for

_ONLY = {
    "packs": ("delta", "linear", "softmax", "convolution"),
    "keeps_states_apart": ("delta", "linear"),
    "scales": ("delta", "linear", "softmax", "convolution", "states"),
    "isolates_sequences": ("delta", "linear"),
    "sums": tuple(LONG_SUMS),
}
KINDS = [(op, name) for name in PROPERTIES for op in _ONLY.get(name, OPS)]
KINDS += [(variant, "matches") for variant in VARIANTS]
KINDS += [(op, "matches") for op in ("delta", "linear", "softmax")] * 3  # these have the most options
KINDS += [(op, "matches_as_trained") for op in ("delta", "linear", "softmax", "delta_with_channel_gates")]
KINDS += [(op, "matches") for op in ("latent", "softmax_with_ranges", "recurrence_on_a_pool")] * 2


class Outcome(NamedTuple):
    seed: int
    op: str
    implementation: str
    failure: str | None


def run(seed: int) -> Outcome:
    op, name = KINDS[seed % len(KINDS)]
    draw = CallDraw(
        seed,
        large=current_device().is_gpu,
        ordered=name in ("splits", "is_causal", "packs", "keeps_states_apart", "isolates_sequences"),
        packed=name == "packs",
        dtype={"scales": "float16", "sums": "bfloat16"}.get(name),
        least_batch=2 if name == "isolates_rows" else 1,
    )
    choices = implementations_for((LONG_SUMS if name == "sums" else OPS | VARIANTS)[op](draw))
    if name == "sums" and not draw.large:  # an interpreter would take minutes
        choices = choices[-1:]
    # cuDNN declines the second call of a split, which has more keys than queries, and its range in float16 is its own.
    if name in ("splits", "scales"):
        choices = [choice for choice in choices if compiler_of(choice) is not Compiler.CUDNN]
    problem = draw.pick(*choices, *choices[:-1], choices[0])  # the faster ones more often
    failure = None
    try:
        PROPERTIES[name](problem, draw)
    except Exception as error:
        failure = f"{name}: {problem}\n{''.join(traceback.format_exception_only(error))[:2000]}"
    return Outcome(seed, problem.op.__name__, problem.options["implementation"], failure)
