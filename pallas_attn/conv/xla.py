"""The convolution in plain JAX, which XLA fuses."""

import jax

from pallas_attn.conv import ragged
from pallas_attn.conv.algebra import Inputs, Options, shifted_sum
from pallas_attn.conv.state import with_state
from pallas_attn.core.sequences import Sequences


def run(
    inputs: Inputs, state: jax.Array | None, segment_ids: jax.Array | None, options: Options
) -> tuple[jax.Array, jax.Array]:
    return with_state(shifted_sum, inputs, state, segment_ids, options)


def run_ragged(
    inputs: Inputs, pool: jax.Array | None, sequences: Sequences, options: Options
) -> tuple[jax.Array, jax.Array | None]:
    def convolve(initial: jax.Array | None) -> tuple[jax.Array, jax.Array | None]:
        y = shifted_sum(inputs, ragged.as_documents(sequences), options)
        if initial is None:
            return y, None
        ends = ragged.Ends.of(sequences, held=initial.shape[1])
        head, tail = ragged.take_tokens(inputs.x, ends.head), ragged.take_tokens(inputs.x, ends.tail)
        of_heads, final = ragged.convolve_ends(ends, options, inputs._replace(x=head), tail, initial)
        return y.at[0, ends.head].set(of_heads, mode="drop"), final

    return ragged.in_slots(convolve, pool, sequences)
