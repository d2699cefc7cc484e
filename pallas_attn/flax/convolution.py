"""The short causal convolution that recurrent layers apply before their op, with and without a cache."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.typing import DTypeLike

from pallas_attn.conv import implementations
from pallas_attn.conv.api import causal_conv1d
from pallas_attn.core.arrays import keep, take_along_time
from pallas_attn.core.autodiff import DECODING_STEP, without_gradient
from pallas_attn.core.pools import put_rows, take_rows
from pallas_attn.decode import convolutions as kernel
from pallas_attn.decode.convolutions import Results, StateUpdate
from pallas_attn.flax.calls import MOST_DRAFT_TOKENS, Context, Projected
from pallas_attn.flax.parts import Part


class Convolution(Part):
    """`causal_conv1d` with SiLU, on [batch, time, heads, dim]. Its state is its last `taps - 1` inputs."""

    def __init__(
        self, sizes: dict[str, int], param_dtype: DTypeLike, rngs: nnx.Rngs, *, use_bias: bool = False
    ) -> None:
        """`sizes` gives the name and the size of each of the kernel's axes: the taps, the heads and the dim."""
        self.axes = ("kernel", " ".join(sizes)), ("bias", " ".join(list(sizes)[1:]))
        bound = sizes["taps"] ** -0.5
        self.kernel = nnx.Param(jax.random.uniform(rngs.params(), tuple(sizes.values()), param_dtype, -bound, bound))
        self.bias = nnx.Param(jnp.zeros(self.kernel.shape[1:], param_dtype)) if use_bias else None

    def init_state(self, batch: int, dtype: DTypeLike) -> jax.Array:
        taps, heads, dim = self.kernel.shape[-3:]  # A stack of layers has more axes in front.
        return jnp.zeros((batch, taps - 1, heads, dim), dtype)

    @property
    def flat_bias(self) -> jax.Array | None:
        return None if self.bias is None else self.bias[...].ravel()

    def _convolve(self, x: jax.Array, context: Context, **states: Any) -> Any:
        return causal_conv1d(
            lax.collapse(x, 2),
            lax.collapse(self.kernel[...], 1),
            bias=self.flat_bias,
            **states,
            **context.packing,
            **context.choice_in(implementations.IMPLEMENTATIONS),
        )

    def __call__(self, x: jax.Array, context: Context) -> jax.Array:
        return self._convolve(x, context).reshape(x.shape)

    def on_sequences(self, x: jax.Array, pool: jax.Array, context: Context) -> Results:
        """The output for a ragged batch, and the pool of states after it."""
        y, flat = self._convolve(x, context, initial_state=lax.collapse(pool, 2), **context.in_pool)
        return Results(flat.reshape(pool.shape), y.reshape(x.shape))

    def with_state(self, x: jax.Array, pool: jax.Array, update: StateUpdate, context: Context) -> Results:
        """The output, and the pool of states after these tokens."""
        initial = keep(update.continues, take_rows(pool, update.slots))
        y, final = self._convolve(x, context, initial_state=lax.collapse(initial, 2).astype(x.dtype), return_state=True)
        if update.commit is not None:
            last_inputs = update.commit[:, None] + jnp.arange(initial.shape[1], dtype=jnp.int32)[None]
            final = take_along_time(jnp.concatenate([initial, x.astype(initial.dtype)], 1), last_inputs)
        y = y.reshape(x.shape)
        return Results(put_rows(pool, update.slots, final.reshape(initial.shape).astype(pool.dtype)), y)


def convolve_with_states(
    convolutions: Mapping[str, Convolution],
    projected: Projected,
    states: Mapping[str, jax.Array],
    update: StateUpdate,
    context: Context,
    *,
    needs_gradient: bool,
) -> dict[str, Results]:
    """`Convolution.with_state` for each convolution, on the projection and the state that have its name.

    A few tokens go through all convolutions in one kernel, unless a gradient may be needed, which that kernel lacks.
    """
    most_tokens = MOST_DRAFT_TOKENS if context.segment_ids is None else 1
    fits_kernel = all(projected[name].shape[1] <= most_tokens and states[name].shape[1] > 0 for name in convolutions)
    is_split = context.sequence_axis is not None or context.heads.replicates_keys
    if context.decode_backend is None or needs_gradient or is_split or not fits_kernel:
        return {
            name: convolution.with_state(projected[name], states[name], update, context)
            for name, convolution in convolutions.items()
        }
    inputs = [
        kernel.Inputs(
            state=lax.collapse(states[name], 2),
            x=lax.collapse(projected[name], 2),
            weight=lax.collapse(convolution.kernel[...], 1),
            bias=convolution.flat_bias,
        )
        for name, convolution in convolutions.items()
    ]
    results = without_gradient(
        DECODING_STEP, kernel.run, kernel.Options(context.decode_backend), inputs, update, context.segment_ids
    )
    return {
        name: Results(y=result.y.reshape(projected[name].shape), state=result.state.reshape(states[name].shape))
        for name, result in zip(convolutions, results, strict=True)
    }
