"""The forward and backward passes of the delta rule, KDA and GLA on Triton.

    pass       kernel                  order                      writes
    forward    solve                   parallel over chunks       T, P and the decays
               scan.OUTPUTS            chunk by chunk             O; if differentiated, also V_new
    backward   scan.STATES             chunk by chunk             each chunk's S
               scan.STATE_GRADIENTS    chunk by chunk, reversed   dv, and each chunk's dS'
               gradients.py            parallel over chunks       dq, dk, dg and dbeta

The forward pass keeps the solved chunks, and V_new in place of v. It does not keep the chunks' states, which are as
large as those two together: given V_new, one product a chunk rebuilds them. `split.py` runs the scans of a long
sequence with few heads in parallel parts.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from pallas_attn.chunked.gates import has_channel_gate
from pallas_attn.chunked.packing import Documents, in_place
from pallas_attn.chunked.ragged import RaggedBatch
from pallas_attn.chunked.recurrence import CommonInputs, CommonOptions, on_kernels
from pallas_attn.chunked.triton import configs, scan, split
from pallas_attn.chunked.triton.configs import Config
from pallas_attn.chunked.triton.gradients import GradientInputs, gradients
from pallas_attn.chunked.triton.layout import Layout
from pallas_attn.chunked.triton.program import Algebra, Program, Tokens, for_each_chunk, if_it_has_work
from pallas_attn.chunked.triton.scan import Scan, ScanInputs, ScanResults
from pallas_attn.core.arrays import resize, round_up, sum_groups
from pallas_attn.core.autodiff import NOT_SAVED, PassAxes, Passes
from pallas_attn.core.matmul import float32_matmul, kernel_matmul
from pallas_attn.core.sharding import expected_share
from pallas_attn.gpu.triton.launch import launch

Outputs: TypeAlias = tuple[jax.Array, jax.Array | None]

_ALIGNMENT = 8  # head dims are padded to a multiple of this, so that every row of a tile loads as 16-byte vectors


class GatedInputs(CommonInputs, Protocol):
    @property
    def g(self) -> jax.Array: ...
    @property
    def beta(self) -> jax.Array | None: ...


Inputs = TypeVar("Inputs", bound=GatedInputs)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Plan:
    algebra_of: Callable[[Config], Algebra]
    l2norm: bool
    # Rows times heads, on one device. The count of parts follows from it, and shapes a residual. So it is fixed before
    # XLA splits a call over an automatic mesh, and cannot go by the size of a shard.
    sequences: int


class _Call(NamedTuple):
    """All of a call that has no gradient."""

    packing: Documents | RaggedBatch
    plan: _Plan


class _Residuals(NamedTuple):
    solved: Any
    v_new: jax.Array | None  # None for GLA, where it is v
    entering: jax.Array | None  # the state that enters each part of a split row


def _count_heads(inputs: GatedInputs) -> int:
    return max(inputs.q.shape[2], inputs.v.shape[2])


def _prepare(inputs: GatedInputs, call: _Call, options: CommonOptions, is_training: bool) -> tuple[Algebra, Tokens]:
    _, time, _, key_dim = inputs.k.shape
    dot = kernel_matmul(options.backend, inputs.k.dtype)
    if is_training and dot.dtype == jnp.float16 and has_channel_gate(inputs.g):
        # A gradient behind a strong gate is as small as the decayed q and k, which only float32's range can hold.
        dot = float32_matmul(options.backend, jnp.float16, precise=True)
    config = Config(
        options.backend,
        dot,
        time,
        _count_heads(inputs),
        key_dim,
        value_dim=inputs.v.shape[3],
        has_channel_gate=has_channel_gate(inputs.g),
        has_beta=inputs.beta is not None,
        l2norm=call.plan.l2norm,
        sequences=None if isinstance(call.packing, RaggedBatch) else call.plan.sequences,
    )
    algebra, layout = call.plan.algebra_of(config), Layout.of(call.packing, time, config.chunk)
    return algebra, Tokens(inputs.q, inputs.k, inputs.g, inputs.beta, layout, algebra.tables)


def _solve(algebra: Algebra, tokens: Tokens) -> Any:
    """All of each chunk that depends on neither the values nor the state. A program takes one chunk of one head."""
    config, batch, chunks = algebra.config, len(tokens.k), tokens.layout.chunks

    def kernel(tokens: Tokens, solved: Any) -> None:
        chunk = tokens.layout.chunk(pl.program_id(2), pl.program_id(1))
        program = Program(config, tokens, solved, chunk, head=pl.program_id(0))
        if_it_has_work(chunk, lambda: algebra.solve(program))

    wanted, grid = for_each_chunk(algebra.shapes.solved, batch, config.heads, chunks), (config.heads, chunks, batch)
    return launch(kernel, f"{algebra.name}_solve", tokens, wanted, grid, configs.solve(config).launch, config.backend)


def _scan(which: Scan, algebra: Algebra, inputs: ScanInputs, **wanted: bool) -> tuple[ScanResults, jax.Array | None]:
    """The `wanted` results, and `_Residuals.entering`."""
    shapes = scan.wanted_results(algebra, inputs, **wanted)
    if algebra.config.parts == 1:
        return scan.scan(which, algebra, inputs, shapes), None
    return split.scan(which, algebra, inputs, shapes)


def _forward(
    inputs: GatedInputs, call: _Call, options: CommonOptions, *, is_training: bool = True
) -> tuple[Outputs, _Residuals]:
    algebra, tokens = _prepare(inputs, call, options, is_training)
    solved = _solve(algebra, tokens)
    scan_inputs = ScanInputs(inputs.initial_state, inputs.v, tokens, solved)
    keeps_v_new = is_training and inputs.beta is not None
    found, entering = _scan(
        scan.OUTPUTS, algebra, scan_inputs, tiles=True, v_new=keeps_v_new, final=options.return_state
    )
    return (found.tiles, found.final), _Residuals(solved, found.v_new, entering)


def _infer(inputs: GatedInputs, call: _Call, options: CommonOptions) -> Outputs:
    """With no residuals, it can plan for the shard that it has."""
    plan = dataclasses.replace(call.plan, sequences=len(inputs.k) * _count_heads(inputs))
    outputs, _ = _forward(inputs, call._replace(plan=plan), options, is_training=False)
    return outputs


def _needed_inputs(inputs: Inputs) -> Inputs:
    """V_new replaces v, unless it is v."""
    return inputs if inputs.beta is None else inputs._replace(v=NOT_SAVED)


def _backward(
    inputs: Inputs, call: _Call, residuals: _Residuals, cotangents: Outputs, options: CommonOptions
) -> Inputs:
    # Without the barrier, XLA could rebuild the states during the forward pass, and hold them until now.
    (solved, v_new, entering), (d_out, d_final) = jax.lax.optimization_barrier((residuals, cotangents))
    v_new = inputs.v if v_new is None else v_new
    algebra, tokens = _prepare(inputs._replace(v=v_new), call, options, is_training=True)

    rebuild = ScanInputs(inputs.initial_state if entering is None else entering, v_new, tokens, solved)
    scan_states = scan.scan if entering is None else split.scan_again
    states = scan_states(scan.STATES, algebra, rebuild, scan.wanted_results(algebra, rebuild, states=True)).states

    reverse, has_state = ScanInputs(d_final, d_out, tokens, solved), inputs.initial_state is not None
    back, _ = _scan(scan.STATE_GRADIENTS, algebra, reverse, tiles=True, states=True, final=has_state)

    dv = None if inputs.beta is None else back.tiles
    found = gradients(algebra, GradientInputs(tokens, solved, v_new, dv, d_out, states, back.states))
    dv = sum_groups(back.tiles, v_new.shape[2])  # only GLA's query heads can share a v
    return inputs._replace(q=found.dq, k=found.dk, v=dv, g=found.dg, beta=found.d_beta, initial_state=back.final)


def run(
    algebra_of: Callable[[Config], Algebra],
    inputs: GatedInputs,
    layout: jax.Array | RaggedBatch | None,
    options: CommonOptions,
    *,
    l2norm: bool,
    key_padding: float = 0.0,
) -> Outputs:
    """The output and the final state, differentiably. `layout` is a ragged batch, or segment ids for one state a row.

    If the key dim needs padding, q and k are padded with `key_padding`.
    """
    packing = layout if isinstance(layout, RaggedBatch) else Documents() if layout is None else in_place(layout)
    padded_dim = functools.partial(round_up, step=_ALIGNMENT)
    if has_channel_gate(inputs.g):
        inputs = inputs._replace(g=resize(inputs.g, {3: padded_dim(inputs.g.shape[3])}))
    plan = _Plan(algebra_of, l2norm, expected_share(len(inputs.k) * _count_heads(inputs), inputs))
    axes = PassAxes(residuals=_Residuals._make(["batch heads", "batch time heads", "batch parts heads"]))
    passes: Any = Passes(_forward, _backward, _infer, _needed_inputs, axes=axes)
    return on_kernels(passes, padded_dim, inputs, _Call(packing, plan), options, key_padding=key_padding)
