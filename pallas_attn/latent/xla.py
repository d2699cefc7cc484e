"""Latent attention in plain JAX: softmax's loop over tiles, with the latents as its one head of keys and of values."""

import jax

from pallas_attn.latent.algebra import Inputs, Layout, Options
from pallas_attn.softmax import algebra, mask, xla


def run(inputs: Inputs, layout: Layout, options: Options) -> tuple[jax.Array, jax.Array]:
    """All columns serve as values, and the output is cut afterwards. To cut the cache would be to copy it."""
    head = inputs.latents[:, :, None]
    band = mask.Band(right=0 if options.causal else None)
    out, lse, _ = xla.run(
        algebra.Inputs(inputs.q, head, head),
        mask.Layout(**layout._asdict()),
        algebra.Options(options.backend, band, options.logits),
    )
    return out[..., : options.value_dim], lse
