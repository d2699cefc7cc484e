"""The least time that an H100 could take for a case, in microseconds."""

import functools

import jax

from benchmarks.cases import DOCUMENT, AttentionLayersStep, Case, DeltaDraft, DeltaLayer, Softmax

BYTES_PER_MICROSECOND = 3.0e6  # of a plain copy
FLOPS_PER_MICROSECOND = 790e6  # of a large bfloat16 matrix product


def _bytes(tree: object) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def _pairs(case: Softmax) -> float:
    """How many logits of one head are visible."""
    if case.packed:
        return (case.time // DOCUMENT * DOCUMENT**2 + (case.time % DOCUMENT) ** 2) / 2
    hidden = 0 if case.window is None else (case.time - case.window) ** 2
    return (case.time**2 - hidden) / (2 if case.causal else 1)


def floors(case: Case) -> dict[str, float]:
    """Each array moved once in each pass that needs it, or the matmuls if they take longer."""
    inputs = jax.eval_shape(case.inputs)
    outputs = jax.eval_shape(functools.partial(case.call, implementation="xla"), inputs, **case.layout())
    moved = {"forward": _bytes((inputs, outputs)), "training": 3 * _bytes(inputs) + 2 * _bytes(outputs)}
    if isinstance(case, AttentionLayersStep | DeltaDraft):  # these read their caches, and write next to nothing
        moved["forward"] = _bytes(inputs)
    flops = {"forward": 0.0, "training": 0.0}
    if isinstance(case, Softmax) and case.trains:
        per_channel = 2 * case.batch * case.many * _pairs(case)
        per_channel *= 6 if case.dtype == "float32" else 1  # three TF32 products, at half the rate
        flops["forward"] = per_channel * (case.key_dim + case.value_dim)
        flops["training"] = per_channel * (4 * case.key_dim + 3 * case.value_dim)
    elif isinstance(case, DeltaLayer):
        projections = 2 * case.batch * case.time * sum(x.size for name, x in inputs.items() if name != "x")
        flops = {"forward": projections, "training": 3 * projections}
    passes = ["forward", "training"] if case.trains else ["forward"]
    return {
        which: round(max(moved[which] / BYTES_PER_MICROSECOND, flops[which] / FLOPS_PER_MICROSECOND), 1)
        for which in passes
    }
