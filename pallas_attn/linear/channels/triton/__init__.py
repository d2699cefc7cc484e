"""A gate for each key channel on Triton: `algebra.py`'s functions, inside three kernels.

Each head of the output carries a state, so query heads that share one each carry a copy.
"""

import jax
import jax.numpy as jnp

from pallas_attn.chunked.packing import Documents, over_documents
from pallas_attn.chunked.recurrence import on_kernels
from pallas_attn.chunked.triton import scan
from pallas_attn.chunked.triton.channels import Channels, choose
from pallas_attn.chunked.triton.scan import Scan, run_scan
from pallas_attn.core.arrays import power_of_two, resize, sum_groups
from pallas_attn.core.autodiff import Passes
from pallas_attn.core.matmul import Matmul
from pallas_attn.linear.algebra import Inputs, Options, State
from pallas_attn.linear.channels import algebra
from pallas_attn.linear.channels.algebra import Prepared
from pallas_attn.linear.channels.triton import gradients
from pallas_attn.linear.channels.triton.prepare import prepare

Outputs = tuple[jax.Array, State]


def _output_step(dot: Matmul, prepared: Prepared, v: jax.Array, state: jax.Array) -> tuple[jax.Array, jax.Array]:
    return algebra.outputs(dot, prepared, v, state), algebra.next_state(dot, prepared, v, state)


def _state_step(dot: Matmul, prepared: Prepared, v: jax.Array, state: jax.Array) -> tuple[None, jax.Array]:
    return None, algebra.next_state(dot, prepared, v, state)


_OUTPUTS = Scan("gla_outputs", _output_step)
_STATES = Scan("gla_states", _state_step, stores_tiles=False, stores_states=True)
_STATE_GRADIENTS = Scan("gla_state_gradients", algebra.chunk_backward, reverse=True, stores_states=True)


def _initial(inputs: Inputs) -> jax.Array | None:
    return None if inputs.initial_state is None else inputs.initial_state.kv


def _forward(inputs: Inputs, documents: Documents, options: Options) -> tuple[Outputs, None]:
    """Nothing is kept: the prepared chunks are larger than q and k, so the backward pass prepares them again."""
    config = choose(inputs, options.backend, is_backward=False)
    channels = Channels.of(inputs, documents, config)
    operands = scan.Operands(prepare(channels, config, options), (), inputs.v, channels.packing, _initial(inputs))
    results = run_scan(_OUTPUTS, operands, config, final=options.return_state)
    return (results.tiles, State(results.final, None)), None


def _backward(inputs: Inputs, documents: Documents, saved: None, cotangents: Outputs, options: Options) -> Inputs:
    # The barrier keeps XLA from sharing the forward pass's chunks, which would then be held until now.
    inputs, (d_out, d_final) = jax.lax.optimization_barrier((inputs, cotangents))
    config = choose(inputs, options.backend, is_backward=True)
    channels = Channels.of(inputs, documents, config)
    operands = scan.Operands(prepare(channels, config, options), (), inputs.v, channels.packing, _initial(inputs))
    onwards = run_scan(_STATES, operands, config, final=False)
    has_state = inputs.initial_state is not None
    back = run_scan(_STATE_GRADIENTS, operands._replace(values=d_out, initial=d_final.kv), config, final=has_state)
    found = gradients.gradients(
        gradients.Operands(channels, inputs.v, d_out, states=onwards.states, d_states=back.states), config, options
    )
    value_heads = inputs.v.shape[2]
    return Inputs(
        q=sum_groups(found.dq, inputs.q.shape[2]),
        k=sum_groups(found.dk, inputs.k.shape[2]),
        v=sum_groups(back.tiles, value_heads),
        g=sum_groups(found.dg, value_heads),
        initial_state=State(back.final, None) if has_state else None,
    )


def run(inputs: Inputs, segment_ids: jax.Array | None, options: Options) -> Outputs:
    group = inputs.heads // inputs.v.shape[2]
    initial = jax.tree.map(lambda kv: jnp.repeat(kv, group, 2), inputs.initial_state)

    def run_chunks(tokens: Inputs, documents: Documents) -> Outputs:
        assert tokens.g is not None
        tokens = tokens._replace(g=resize(tokens.g, {3: power_of_two(tokens.g.shape[3])}), initial_state=initial)
        passes = Passes(_forward, _backward)
        return on_kernels(passes, power_of_two, tokens, documents, options, key_padding=options.key_padding)

    out, final = over_documents(run_chunks, inputs._replace(initial_state=None), segment_ids, options.max_segments)
    return out, jax.tree.map(lambda kv: kv[:, :, ::group], final)
