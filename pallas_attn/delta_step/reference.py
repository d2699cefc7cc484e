"""The step's definition, which is the gated delta rule's."""

import jax
import jax.numpy as jnp

from pallas_attn.delta import algebra as rule
from pallas_attn.delta import reference
from pallas_attn.delta_step.algebra import Options, Pool, Tokens
from pallas_attn.delta_step.pool import in_slots


def run(tokens: Tokens, pool: Pool, options: Options) -> tuple[jax.Array, jax.Array]:
    rule_options = rule.Options(
        backend=options.backend, scale=options.scale, return_state=True, max_segments=None, l2norm=options.l2norm
    )

    def step(states: jax.Array) -> tuple[jax.Array, jax.Array]:
        inputs = rule.Inputs(**tokens._asdict(), initial_state=states[:, None])
        out, final = reference.run(inputs, None, rule_options)
        if pool.commit is not None:  # the state skips the other tokens, as it does padding
            is_kept = jnp.arange(tokens.v.shape[1], dtype=jnp.int32)[None] < pool.commit[:, None]
            _, final = reference.run(inputs, is_kept.astype(jnp.int32), rule_options)
        assert final is not None
        return out, final[:, 0]

    def uncorrected_step(states: jax.Array) -> tuple[jax.Array, jax.Array]:
        q, k, v, g, beta = (x.astype(jnp.float32) for x in tokens)
        q, k = (jnp.repeat(x, v.shape[2] // x.shape[2], 2)[..., None] for x in (q, k))
        kept, outs = states, []
        for t in range(v.shape[1]):
            # S = exp(g) S + beta k v^T        out = scale q^T S
            gate = g[:, t, :, None, None]
            states = jnp.where(gate == -jnp.inf, 0, jnp.exp(gate) * states)
            states += beta[:, t, :, None, None] * k[:, t] * v[:, t, :, None]
            outs.append(options.scale * jnp.sum(q[:, t] * states, 2))
            kept = states if pool.commit is None else jnp.where(t < pool.commit[:, None, None, None], states, kept)
        return jnp.stack(outs, 1).astype(tokens.v.dtype), kept

    return in_slots(step if options.corrects else uncorrected_step, pool)
