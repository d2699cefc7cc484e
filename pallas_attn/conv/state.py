"""The convolution's state. It reaches only a few tokens at each end, so those are done apart from all the rest."""

from typing import Any

import jax
import jax.numpy as jnp

from pallas_attn.common.arrays import keep, put_along_time, take_along_time
from pallas_attn.common.segments import Documents
from pallas_attn.conv import xla
from pallas_attn.conv.taps import Inputs, Options


def _ends(x: jax.Array, documents: Documents) -> tuple[jax.Array, jax.Array]:
    """[batch, 1]: each row's first real token, and the place after its last. Both are 0 if it has none."""
    real = jnp.ones(x.shape[:2], bool) if documents.real is None else documents.real
    after = keep(real, jnp.broadcast_to(jnp.arange(1, x.shape[1] + 1, dtype=jnp.int32), real.shape), 0)
    return real.argmax(1, keepdims=True).astype(jnp.int32), after.max(1, keepdims=True)


def with_initial(y: jax.Array, inputs: Inputs, state: jax.Array, documents: Documents, options: Options) -> jax.Array:
    """Takes the outputs again for the tokens that see the state."""
    held = state.shape[1]
    places = _ends(y, documents)[0] + jnp.arange(min(held, y.shape[1]), dtype=jnp.int32)[None]
    x, near = jax.tree.map(lambda array: take_along_time(array, places), (inputs.x, documents))
    joined = inputs._replace(x=jnp.concatenate([state, keep(near.real, x)], 1))
    again = xla.run(joined, Documents(), options)[:, held:]
    if near.real is not None:  # padding and later documents were right already
        places = keep(near.real & (near.begin < 0), places, y.shape[1])
    return put_along_time(y, places, again)


def final(x: jax.Array, state: jax.Array, documents: Documents) -> jax.Array:
    """The last inputs up to each row's last real token, of its own document."""
    (first, after), held = _ends(x, documents), state.shape[1]
    places: Any = after - held + jnp.arange(held, dtype=jnp.int32)[None]
    own = take_along_time(x, places)
    if documents.real is not None and documents.begin is not None:
        begin = take_along_time(documents.begin, after - 1)
        own = keep(take_along_time(documents.real, places) & (places >= begin), own)
        state = keep(begin < 0, state)
    return jnp.where((places >= first)[..., None], own, take_along_time(state, places - first + held))
