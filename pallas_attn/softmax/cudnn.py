"""cuDNN's attention, through `jax.nn`."""

import concurrent.futures
import functools

import jax

from pallas_attn.core.autodiff import with_named_residuals
from pallas_attn.core.refusals import Refusal, Unavailable, Unsupported
from pallas_attn.softmax.algebra import Inputs, Options, Outputs
from pallas_attn.softmax.mask import Band, Layout


def run(inputs: Inputs, layout: Layout, options: Options) -> Outputs:
    name, scale = options.backend.residual_name, options.logits.scale
    return Outputs(_attend(inputs.q, inputs.k, inputs.v, band=options.band, scale=scale, name=name), lse=None)


@functools.partial(jax.jit, static_argnames=("band", "scale", "name"))
def _attend(q: jax.Array, k: jax.Array, v: jax.Array, *, band: Band, scale: float, name: str | None) -> jax.Array:
    # Without `is_causal`, a left window would see the future.
    window = None if band.left is None or band.left >= k.shape[1] - 1 else (band.left, 0)
    attend = functools.partial(
        jax.nn.dot_product_attention,
        scale=scale,
        is_causal=band.right == 0,
        local_window_size=window,
        implementation="cudnn",
    )
    return _mapped_axis_first(with_named_residuals(name, attend, *map(_mapped_axis_first, (q, k, v))))


def _mapped_axis_first(array: jax.Array) -> jax.Array:
    """cuDNN's wrapper can be mapped only over a first axis, which is where `vmap` of a reshape puts it."""
    return array.reshape(1, *array.shape).reshape(array.shape)


@functools.cache
def failure_to_compile(q: jax.ShapeDtypeStruct, k: jax.ShapeDtypeStruct, band: Band) -> Refusal | None:
    """cuDNN tells what it refuses only when a program is compiled, which would be too late to choose another.

    Its wrapper raises `NotImplementedError` for a shape that it does not take, and it and XLA raise `RuntimeError` for
    what the library lacks. Any other error means that we called it wrongly, and is left to surface.
    """

    def train(q: jax.Array, k: jax.Array, v: jax.Array) -> object:
        out, pull = jax.vjp(functools.partial(_attend, band=band, scale=1.0, name=None), q, k, v)
        return out, pull(out)

    try:
        with concurrent.futures.ThreadPoolExecutor(1) as pool:  # a new thread is outside the caller's trace and mesh
            pool.submit(lambda: jax.jit(train).lower(q, k, k).compile()).result()
    except NotImplementedError as error:
        return Unsupported(f"it does not take this shape, forward and backward: {str(error).strip()[:200]}")
    except RuntimeError as error:
        return Unavailable(f"it needs a cuDNN that compiles this call: {str(error).strip()[:200]}")
    return None
