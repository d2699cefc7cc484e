"""The causal convolution on Triton, forward and backward.

With w[lag] = weight[-1 - lag], and each sum taken within one document:

    s[t]  = bias + sum over lag of w[lag] x[t - lag]        y[t] = activation(s[t])
    ds[t] = dy[t] activation'(s[t])                         dx[t] = sum over lag of w[lag] ds[t + lag]
    dw[lag] = sum over t of ds[t] x[t - lag]                dbias = sum over t of ds[t]

This is the short convolution before the recurrence in Mamba-2 (Dao and Gu, arXiv:2405.21060) and in the delta layers.

Memory bounds its speed. Each program processes 16 to 256 consecutive tokens of up to 512 channels, and keeps the last
inputs in registers, so each array is read about once. A program first loads the `taps - 1` inputs before its tokens.
In the backward pass it also runs `taps - 1` tokens past its last, because dx[t] needs the ds of later tokens.

Rows of a batch start from a state of zeros, and `state.py` corrects their first outputs. For a ragged batch, the
forward kernel also has a program for each sequence. That one computes the sequence's head, which is the `taps - 1`
tokens that see its state, and then overwrites the state. No other program reads that state, so a pool can be updated in
place. The other programs skip the heads, and so never mask a lag. In the backward pass XLA differentiates the heads.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_attn.chunked.packing import Documents
from pallas_attn.conv import ragged
from pallas_attn.conv.algebra import Inputs, Options, activate, activation_gradient
from pallas_attn.conv.state import with_state
from pallas_attn.core.arrays import ceil_div, keep, power_of_two, shape_of, unravel
from pallas_attn.core.autodiff import Outputs, PassAxes, Passes, run_kernels
from pallas_attn.core.pools import put_rows, take_rows
from pallas_attn.core.sequences import Sequences
from pallas_attn.gpu.refs import Ref, block
from pallas_attn.gpu.triton.idioms import after_barrier, flushed_exp2, inside, load_rows, store
from pallas_attn.gpu.triton.launch import TritonConfig, launch

_WIDTH = 512  # channels for a program, which is 4 for each thread

Carry = TypeVar("Carry")


class _KernelInputs(NamedTuple):
    inputs: Inputs
    context_lengths: Ref  # [batch, time], from `_context_lengths`; None without documents
    d_y: Ref = None


class _Token(NamedTuple):
    place: jax.Array
    context_length: jax.Array  # from `_context_lengths`
    x: jax.Array
    d_y: Ref


class _Gradients(NamedTuple):
    """What the backward pass carries from token to token."""

    d_x: list[jax.Array]  # the unfinished sums of dx for the last `taps - 1` inputs, by lag
    parameters: list[jax.Array]  # each tap's gradient, then the bias's


@dataclasses.dataclass(frozen=True)
class _Config:
    options: Options
    width: int  # channels for a program
    tokens: int  # for a program
    unroll: int  # how many tokens are loaded before any is used, which keeps more loads in flight
    skips_heads: bool = False  # whether something else computes the first `taps - 1` outputs of each document

    def grid(self, x: Ref) -> tuple[int, int, int]:
        """The numbers of rows, of blocks of tokens and of blocks of channels."""
        batch, time, channels = x.shape
        return batch, ceil_div(time, self.tokens), ceil_div(channels, self.width)


def _config(x: jax.Array, options: Options, *, tokens: int, unroll: int) -> _Config:
    if options.backend.interpret:  # in the interpreter, unrolling only lengthens the compilation
        unroll = 2
    return _Config(options, min(power_of_two(x.shape[2]), _WIDTH), tokens, unroll)


def _forward_config(arrays: _KernelInputs, options: Options) -> _Config:
    """Short programs with all their loads in flight are fastest, but the masks of documents leave too few registers."""
    if arrays.context_lengths is not None:
        return _config(arrays.inputs.x, options, tokens=64, unroll=4)
    return _config(arrays.inputs.x, options, tokens=16, unroll=16)


def _backward_config(arrays: _KernelInputs, options: Options) -> _Config:
    """Each program stores a partial sum of dw, so we take the longest programs that still fill the GPU."""
    x = arrays.inputs.x
    config = _config(x, options, tokens=256, unroll=8 if arrays.context_lengths is None else 4)
    while config.tokens > 32 and math.prod(config.grid(x)) < 3 * options.backend.device.cores:
        config = dataclasses.replace(config, tokens=config.tokens // 2)
    return config


class _Program:
    """One program's tokens and channels."""

    def __init__(self, config: _Config, arrays: _KernelInputs, index: jax.Array, overrun: int = 0) -> None:
        inputs = arrays.inputs
        _, self.time, channels = inputs.x.shape
        self.arrays = arrays
        self.config = config
        self.overrun = overrun  # how many tokens it processes past its own
        self.exp2 = jnp.exp2 if config.options.backend.interpret else flushed_exp2
        self.held = inputs.weight.shape[0] - 1
        self.row, self.token_block, part = unravel(index, *config.grid(inputs.x))
        self.channels = block(part, config.width)
        self.start = self.token_block * config.tokens
        self.stop = jnp.minimum(self.start + config.tokens, self.time)
        self.exists = inside(self.channels, channels)
        # The interpreter's masked accesses take no Python int as an index.
        taps = (inputs.weight.at[0 * part + self.held - lag, self.channels] for lag in range(self.held + 1))
        self.weights = [load_rows(tap, self.exists) for tap in taps]  # by lag
        self.bias = load_rows(inputs.bias.at[self.channels], self.exists)

    def zeros(self, count: int) -> list[jax.Array]:
        return [jnp.zeros(self.config.width, jnp.float32)] * count

    def view(self, ref: Ref, index: jax.Array) -> Ref:
        return ref.at[self.row, jnp.clip(index, 0, self.time - 1), self.channels]

    def owns(self, index: jax.Array) -> jax.Array:
        """Whether this program stores the results of that token."""
        return (index >= self.start) & (index < self.stop)

    def store(self, ref: Ref, index: jax.Array, vector: jax.Array) -> None:
        store(self.view(ref, index), vector.astype(ref.dtype), mask=self.exists & self.owns(index))

    def summed(self, window: list[jax.Array]) -> jax.Array:
        return sum((weight * x for weight, x in zip(self.weights, window, strict=True)), self.bias)

    def in_document(self, context_length: jax.Array, by_lag: list[jax.Array]) -> list[jax.Array]:
        """Clears the lags that lie before the token's document. It selects, so that a NaN there is dropped too."""
        is_forward = self.arrays.d_y is None  # The backward pass also adds to the dx of the lags.
        if self.arrays.context_lengths is None or (self.config.skips_heads and is_forward):
            return by_lag
        return [keep(context_length > lag, vector) for lag, vector in enumerate(by_lag)]

    def context_length(self, index: jax.Array) -> jax.Array:
        if self.arrays.context_lengths is None:
            return jnp.int32(1)
        return self.arrays.context_lengths[self.row, jnp.clip(index, 0, self.time - 1)]

    def _load(self, index: jax.Array) -> _Token:
        context_length = self.context_length(index)
        context_length = keep(
            (index >= 0) & (index < jnp.minimum(self.stop + self.overrun, self.time)), context_length, 0
        )

        def vector(ref: Ref) -> jax.Array:
            return load_rows(self.view(ref, index), self.exists & (context_length > 0))

        return _Token(index, context_length, vector(self.arrays.inputs.x), jax.tree.map(vector, self.arrays.d_y))

    def for_each_token(self, step: Callable[[Carry, _Token, list[jax.Array]], Carry], carry: Carry) -> Carry:
        """Calls `step(carry, token, window)` for each token. The window holds the inputs that it sees, by lag."""

        def advance(number: jax.Array, both: tuple[list[jax.Array], Carry]) -> tuple[list[jax.Array], Carry]:
            last, carry = both
            first = self.start + number * self.config.unroll
            for token in [self._load(first + offset) for offset in range(self.config.unroll)]:
                window = [token.x.astype(jnp.float32), *last]
                d_y = jax.tree.map(lambda vector: vector.astype(jnp.float32), token.d_y)
                carry = step(carry, token._replace(d_y=d_y), self.in_document(token.context_length, window))
                last = window[:-1]
            return last, carry

        before = [self._load(self.start - 1 - lag).x.astype(jnp.float32) for lag in range(self.held)]
        steps = ceil_div(min(self.config.tokens, self.time) + self.overrun, self.config.unroll)
        _, carry = lax.fori_loop(0, steps, advance, (before, carry))
        return carry


def _forward_kernel(config: _Config, arrays: _KernelInputs, y: Ref) -> None:
    program = _Program(config, arrays, pl.program_id(0))

    def step(carry: None, token: _Token, window: list[jax.Array]) -> None:
        activated = activate(config.options, program.summed(window), program.exp2)
        program.store(y, token.place, keep(token.context_length > 0, activated))

    program.for_each_token(step, None)


def _backward_kernel(config: _Config, arrays: _KernelInputs, results: tuple[Ref, Ref]) -> None:
    program = _Program(config, arrays, pl.program_id(0), overrun=arrays.inputs.weight.shape[0] - 1)
    d_x, d_parameters = results

    def step(sums: _Gradients, token: _Token, window: list[jax.Array]) -> _Gradients:
        d_summed = activation_gradient(config.options, program.summed(window), token.d_y, program.exp2)
        if config.skips_heads:
            d_summed = keep(token.context_length > program.held, d_summed)
        added = program.in_document(token.context_length, [weight * d_summed for weight in program.weights])
        *pending, done = map(jnp.add, added, [*program.zeros(1), *sums.d_x])
        is_real = arrays.context_lengths is None or program.context_length(token.place - program.held) > 0
        program.store(d_x, token.place - program.held, jnp.where(is_real, done, 0.0))
        owned = keep(program.owns(token.place), d_summed)
        terms = [*(owned * x for x in reversed(window)), owned]
        return _Gradients(pending, list(map(jnp.add, sums.parameters, terms)))

    zeros = _Gradients(program.zeros(program.held), program.zeros(program.held + 2))
    for index, total in enumerate(program.for_each_token(step, zeros).parameters):
        view = d_parameters.at[program.row, program.token_block, 0 * program.row + index, program.channels]
        store(view, total, mask=program.exists)


def _context_lengths(documents: Documents) -> jax.Array | None:
    """How many tokens of its own document each token may see, itself included. It is 0 for padding."""
    if documents.begin is None:
        return None
    place = jnp.arange(documents.begin.shape[1], dtype=jnp.int32)[None]
    return keep(documents.real, place - documents.begin + 1, 0)


def _launch(
    kernel: Callable[..., None], name: str, arrays: _KernelInputs, results: Outputs, config: _Config
) -> Outputs:
    grid = (math.prod(config.grid(arrays.inputs.x)),)
    return launch(
        functools.partial(kernel, config), name, arrays, results, grid, TritonConfig(), config.options.backend
    )


def _forward(inputs: Inputs, documents: Documents, options: Options) -> tuple[jax.Array, None]:
    y: Ref = shape_of(inputs.x)
    arrays = _KernelInputs(inputs, _context_lengths(documents))
    return _launch(_forward_kernel, "conv_forward", arrays, y, _forward_config(arrays, options)), None


def _backward(inputs: Inputs, documents: Documents, residuals: None, d_y: jax.Array, options: Options) -> Inputs:
    arrays = _KernelInputs(inputs, _context_lengths(documents), d_y)
    return _gradients(arrays, _backward_config(arrays, options))


def _gradients(arrays: _KernelInputs, config: _Config) -> Inputs:
    taps, channels = arrays.inputs.weight.shape
    d_y = arrays.d_y
    rows, token_blocks, _ = config.grid(d_y)
    results: tuple[Ref, Ref] = (
        shape_of(d_y),
        jax.ShapeDtypeStruct((rows, token_blocks, taps + 1, channels), jnp.float32),
    )
    d_x, partial_sums = _launch(_backward_kernel, "conv_backward", arrays, results, config)
    sums = partial_sums.sum((0, 1))
    return Inputs(d_x, weight=sums[:-1], bias=sums[-1])


_AXES = PassAxes(Inputs._make(["batch time channels", "taps channels", "channels"]), outputs="batch time channels")
_PASSES = Passes(_forward, _backward, axes=_AXES)


def run(
    inputs: Inputs, state: jax.Array | None, segment_ids: jax.Array | None, options: Options
) -> tuple[jax.Array, jax.Array]:
    batch, time, _ = inputs.x.shape
    if batch == 1 and segment_ids is None and state is not None and state.size:  # One launch then replaces a dozen.
        y, final = run_ragged(inputs, state, Sequences.whole(time), options)
        assert final is not None
        return y, final
    return with_state(functools.partial(run_kernels, _PASSES), inputs, state, segment_ids, options)


# A ragged batch


class _RaggedInputs(NamedTuple):
    pool: Ref  # comes first, so that it has the index of the result that aliases it; None without states
    tokens: _KernelInputs  # whose context length is -1 where the output must be NaN
    boundaries: Ref
    slots: Ref
    has_initial_state: Ref


class _RaggedResults(NamedTuple):
    pool: Ref
    y: Ref


def _convolve_after_heads(program: _Program, y: Ref) -> None:
    def step(carry: None, token: _Token, window: list[jax.Array]) -> None:
        activated = activate(program.config.options, program.summed(window), program.exp2)
        activated = keep(token.context_length >= 0, keep(token.context_length > 0, activated), jnp.nan)
        is_head = (token.context_length > 0) & (token.context_length <= program.held)
        program.store(y, jnp.where(is_head, -1, token.place), activated)

    program.for_each_token(step, None)


def _convolve_head(program: _Program, number: jax.Array, arrays: _RaggedInputs, results: _RaggedResults) -> None:
    """Computes the first outputs of one sequence, and replaces its state."""
    x, held = arrays.tokens.inputs.x, program.held
    start = arrays.boundaries[number]
    slot = number if arrays.slots is None else arrays.slots[number]
    length = keep(slot >= 0, arrays.boundaries[number + 1] - start, 0)
    has_state = arrays.has_initial_state is None or arrays.has_initial_state[number]

    def state_at(pool: Ref, index: int | jax.Array) -> Ref:
        return pool.at[jnp.maximum(slot, 0), jnp.minimum(0 * number + index, held - 1), program.channels]

    def old(index: int | jax.Array) -> jax.Array:
        return load_rows(state_at(arrays.pool, index), program.exists & has_state)

    def token(offset: int | jax.Array) -> jax.Array:
        return load_rows(program.view(x, start + offset), program.exists & (offset >= 0) & (offset < length))

    initial = program.zeros(held) if arrays.pool is None else [old(index).astype(x.dtype) for index in range(held)]
    joined = [vector.astype(jnp.float32) for vector in (*initial, *map(token, range(held)))]
    for offset in range(held):
        summed = program.summed(joined[offset : offset + held + 1][::-1])
        y = activate(program.config.options, summed, program.exp2).astype(x.dtype)
        store(program.view(results.y, start + offset), y, mask=program.exists & (offset < length))
    if arrays.pool is None:
        return

    # The final state is the last `held` entries of the initial state followed by the sequence.
    def final(index: jax.Array) -> jax.Array:
        return jnp.where(index < held, old(index), token(index - held).astype(arrays.pool.dtype))

    for index, vector in enumerate([final(length + index) for index in range(held)]):
        vector = after_barrier(program.config.options.backend, vector)
        store(state_at(results.pool, index), vector, mask=program.exists & (slot >= 0))


def _ragged_kernel(config: _Config, head_programs: int, arrays: _RaggedInputs, results: _RaggedResults) -> None:
    index = pl.program_id(0)
    _, _, parts = config.grid(results.y)

    def head() -> None:
        _convolve_head(_Program(config, arrays.tokens, lax.rem(index, parts)), lax.div(index, parts), arrays, results)

    def rest() -> None:
        _convolve_after_heads(_Program(config, arrays.tokens, index - head_programs), results.y)

    if head_programs:
        pl.when(index < head_programs)(head)
    pl.when(index >= head_programs)(rest)


def _ragged_infer(operands: tuple[Inputs, jax.Array | None], sequences: Sequences, options: Options) -> _RaggedResults:
    inputs, pool = operands
    tokens = _KernelInputs(inputs, keep(sequences.is_sound, sequences.offsets + 1, -1)[None])
    arrays = _RaggedInputs(pool, tokens, sequences.boundaries, sequences.slots, sequences.has_initial_state)
    config = dataclasses.replace(_config(inputs.x, options, **_RAGGED), skips_heads=True)
    _, token_blocks, parts = config.grid(inputs.x)
    head_programs = parts * len(sequences.lengths) if len(inputs.weight) > 1 else 0
    return launch(
        functools.partial(_ragged_kernel, config, head_programs),
        "conv_ragged",
        arrays,
        jax.tree.map(shape_of, _RaggedResults(pool, inputs.x)),
        (head_programs + token_blocks * parts,),
        TritonConfig(),
        options.backend,
        aliases=None if pool is None or sequences.slots is None else {0: 0},
    )


def _ragged_forward(
    operands: tuple[Inputs, jax.Array | None], sequences: Sequences, options: Options
) -> tuple[_RaggedResults, jax.Array | None]:
    """Keeps the initial states. The barrier has them read before the kernel overwrites them."""
    inputs, pool = operands
    initial = ragged.initial_states(pool, sequences)
    if sequences.slots is not None:
        initial, pool = lax.optimization_barrier((initial, pool))
    return _ragged_infer((inputs, pool), sequences, options), initial


def _ragged_backward(
    operands: tuple[Inputs, jax.Array | None],
    sequences: Sequences,
    initial: jax.Array | None,
    cotangents: _RaggedResults,
    options: Options,
) -> tuple[Inputs, jax.Array | None]:
    inputs, _ = operands
    arrays = _KernelInputs(inputs, sequences.offsets[None] + 1, cotangents.y)
    config = dataclasses.replace(_backward_config(arrays, options), skips_heads=initial is not None)
    gradients = _gradients(arrays, config)
    if initial is None:
        return gradients, None

    ends = ragged.Ends.of(sequences, held=initial.shape[1])
    head, tail = ragged.take_tokens(inputs.x, ends.head), ragged.take_tokens(inputs.x, ends.tail)
    _, pull = jax.vjp(functools.partial(ragged.convolve_ends, ends, options), inputs._replace(x=head), tail, initial)
    d_final = take_rows(cotangents.pool, sequences.slots)
    d_head, d_tail, d_initial = pull((ragged.take_tokens(cotangents.y, ends.head), d_final))
    places, terms = jnp.concatenate([ends.head, ends.tail], 1), jnp.concatenate([d_head.x, d_tail], 1)
    d_x = gradients.x.at[0, places].add(terms, mode="drop")
    d_inputs = Inputs(d_x, gradients.weight + d_head.weight, gradients.bias + d_head.bias)
    return d_inputs, put_rows(cotangents.pool, sequences.slots, keep(sequences.has_initial_state, d_initial))


_RAGGED = {"tokens": 16, "unroll": 16}
_RAGGED_PASSES = Passes(
    _ragged_forward,
    _ragged_backward,
    infer=_ragged_infer,
    needed_inputs=lambda operands: (operands[0], None),
    axes=PassAxes(
        inputs=(Inputs._make(["rows time channels", "taps channels", "channels"]), "pool held channels"),
        layout="",
        outputs=_RaggedResults("pool held channels", "rows time channels"),
        residuals="sequences held channels",
    ),
)


def run_ragged(
    inputs: Inputs, pool: jax.Array | None, sequences: Sequences, options: Options
) -> tuple[jax.Array, jax.Array | None]:
    results = run_kernels(_RAGGED_PASSES, (inputs, pool), sequences, options)
    return results.y, results.pool
