"""`flash_attention`: checks its arguments, chooses an implementation and runs it."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from pallas_attn.common import checks, dispatch, sharding
from pallas_attn.common.arrays import keep
from pallas_attn.softmax import cudnn, decoding, local, ring
from pallas_attn.softmax.mask import Band, Layout
from pallas_attn.softmax.tile import Inputs, Logits, Options

# The fields of `Inputs` and of `Layout`, by the names that the caller knows.
_AXES = {
    "q": "batch queries heads K",
    "k": "batch keys key_heads K",
    "v": "batch keys key_heads V",
    "bias": "#batch #heads queries keys",
    "sinks": "heads",
    "kv_lengths": "batch",
    "segment_ids[0]": "batch queries",
    "segment_ids[1]": "batch keys",
    "mask": "#batch #heads queries keys",
}


def flash_attention(
    q: Float[Array, "batch queries heads K"],
    k: Float[Array, "batch keys key_heads K"],
    v: Float[Array, "batch keys key_heads V"],
    *,
    causal: bool = False,
    window: int | tuple[int, int] | None = None,
    scale: float | None = None,
    segment_ids: Int[Array, "batch keys"] | tuple[Int[Array, "batch queries"], Int[Array, "batch keys"]] | None = None,
    kv_lengths: Int[Array, " batch"] | None = None,
    mask: Bool[Array, "#batch #heads #queries #keys"] | None = None,
    bias: Float[Array, "#batch #heads #queries #keys"] | None = None,
    soft_cap: float | None = None,
    sinks: Float[Array, " heads"] | None = None,
    return_lse: bool = False,
    sequence_axis: str | None = None,
    implementation: str | None = None,
    interpret: bool = False,
    precision: jax.lax.Precision | str | None = None,
) -> Any:
    """Softmax attention, in memory linear in the length. A logit is `soft_cap tanh(scale q.k / soft_cap) + bias`.

    The last query stands at the last key: query `i` has the position `i + n - queries`, where `n` is the row's
    length. A query that sees no key has output 0, an lse of -inf and no gradient.

    Args:
      q: queries, in bfloat16, float16 or float32, as are `k` and `v`. Query head `h` reads key head
        `h // (heads / key_heads)`.
      k: keys.
      v: values.
      causal: hides the keys after a query's position.
      window: an int hides the keys up to `position - window`, with or without `causal`. A pair `(left, right)`
        keeps those from `position - left` to `position + right`.
      scale: multiplies `q.k`. None is `K ** -0.5`.
      segment_ids: a query sees only keys with its own id. One array serves both sides, or a pair gives the
        queries' and the keys'. Id 0 is padding: its output and gradients are 0, and its lse is -inf.
      kv_lengths: each row's `n`. Keys from there on are never seen, and may hold anything. A row whose traced
        length is negative or more than `keys` gives NaN.
      mask: False hides a key from a query.
      bias: is added to the logits, and has a gradient.
      soft_cap: bounds the logits, before the bias.
      sinks: one more logit for each head, unscaled, with no value. It counts in the lse.
      return_lse: also returns each row's log-sum-exp, `[batch, queries, heads]` in float32, which has a gradient.
      sequence_axis: inside `jax.shard_map`, the mesh axis over which time is split in equal, consecutive parts. The
        result is the unsplit call's, and there is no `mask`, `bias` or `kv_lengths`.
      implementation: "cudnn", "mosaic", "triton", "xla" or "reference". None takes the first that can run here,
        and tries our kernels first for decoding.
      interpret: runs the named kernels in Pallas's CPU interpreter.
      precision: for float32 inputs, as in `gated_delta_rule`.

    Returns:
      The output, `[batch, queries, heads, V]` in v's dtype, or `(output, lse)`.
    """
    inputs, dense = checked_arrays({"q": q, "k": k, "v": v}, bias, mask)
    (batch, queries, heads, key_dim), keys = inputs.q.shape, inputs.k.shape[1]
    if sinks is not None:
        inputs = inputs._replace(sinks=checks.float32("sinks", sinks, heads=heads))
    lengths = checked_lengths("kv_lengths", kv_lengths, batch, keys)
    layout = Layout(lengths, *_checked_ids(segment_ids, batch, queries, keys), dense)
    left, right = (None, None) if window is None else _checked_window(window)
    band = Band(left, 0 if checks.flag("causal", causal) else right)
    if soft_cap is not None and (soft_cap := checks.number("soft_cap", soft_cap)) <= 0:
        raise ValueError(f"soft_cap must be positive, or None for no cap, got {soft_cap}")
    logits = Logits(checks.scale(scale, key_dim), soft_cap, is_biased=bias is not None)
    return_lse = checks.flag("return_lse", return_lse)
    if checks.sequence_axis(sequence_axis) is not None:
        for name, value in {"mask": mask, "bias": bias, "kv_lengths": kv_lengths}.items():
            if value is not None:
                raise ValueError(f"{name} cannot be given with sequence_axis; hide keys with segment_ids instead")
    order = order_for(inputs, layout, band, logits, needs_lse=return_lse or sequence_axis is not None)
    backend = dispatch.choose("flash_attention", order, implementation, interpret, precision)
    return attend(Options(backend, band, logits, sequence_axis), return_lse, inputs, layout)


def checked_arrays(tokens: dict[str, Any], bias: Any, mask: Any) -> tuple[Inputs, jax.Array | None]:
    """`tokens` holds q, k and v, by the names that the caller knows. Returns the inputs and the dense mask."""
    (q_name, q), (k_name, k), (v_name, v) = tokens.items()
    q = checks.floating(q_name, q, batch=None, queries=None, heads=None, K=None)
    batch, queries, heads, key_dim = q.shape
    k = checks.floating(k_name, k, batch=batch, keys=None, key_heads=None, K=key_dim)
    v = checks.floating(v_name, v, batch=batch, keys=k.shape[1], key_heads=k.shape[2], V=None)
    checks.same_dtype(**{q_name: q, k_name: k, v_name: v})
    checks.grouped(q_name, heads, k_name, k.shape[2])
    axes = {"batch": batch, "heads": heads, "queries": queries, "keys": k.shape[1]}
    if bias is not None:
        bias = checks.floating("bias", checks.broadcasting("bias", bias, **axes), **dict.fromkeys(axes))
    if mask is not None and (mask := checks.broadcasting("mask", mask, **axes)).dtype != bool:
        raise TypeError(f"mask must be boolean, got {mask.dtype}; pass mask != 0, or an additive mask as bias")
    return Inputs(q, k, v, bias, None), mask


def checked_lengths(name: str, lengths: Any, batch: int, most: int) -> jax.Array | None:
    if lengths is None:
        return None
    checked = checks.integer(name, lengths, batch=batch)
    if isinstance(lengths, np.ndarray) and not 0 <= lengths.min() <= lengths.max() <= most:
        raise ValueError(f"{name} must lie from 0 to {most}, got {lengths}")
    return checked


def _checked_ids(segment_ids: Any, batch: int, queries: int, keys: int) -> tuple[jax.Array | None, jax.Array | None]:
    if segment_ids is None:
        return None, None
    if isinstance(segment_ids, tuple | list) and len(segment_ids) == 2:
        query_ids = checks.ids("segment_ids[0]", segment_ids[0], batch=batch, queries=queries)
        key_ids = checks.ids("segment_ids[1]", segment_ids[1], batch=batch, keys=keys)
    elif queries == keys:
        query_ids = key_ids = checks.ids("segment_ids", segment_ids, batch=batch, time=keys)
    else:
        raise ValueError(f"segment_ids must be a pair, (query ids, key ids), for {queries} queries and {keys} keys")
    return query_ids, key_ids


def _checked_window(window: Any) -> tuple[int, int | None]:
    if isinstance(window, tuple | list):
        return checked_sides("window", window)
    return checks.count("window", window) - 1, None


def checked_sides(name: str, sides: Any) -> tuple[int, int]:
    if len(sides) != 2:
        raise ValueError(f"{name} must be an int or a pair (left, right), got {sides!r}")
    return checks.count(f"{name}[0]", sides[0], least=0), checks.count(f"{name}[1]", sides[1], least=0)


def order_for(
    inputs: Inputs, layout: Layout, band: Band, logits: Logits, needs_lse: bool
) -> dict[str, dispatch.Refusal]:
    """The implementations, fastest first."""
    q, k, v = inputs[:3]
    refusals: dict[str, dispatch.Refusal] = {
        "cudnn": functools.partial(cudnn.refusal, inputs, layout, band, logits, needs_lse),
        "mosaic": functools.partial(_mosaic_refusal, inputs, layout),
        "triton": dispatch.triton_refusal(k.shape[3], v.shape[3]),
    }
    names = list(refusals)
    if decoding.has_few_rows(q, k):
        mosaic_copies_cache = k.shape[1] % 8 or k.shape[3] % 64 or v.shape[3] % 64  # to pad it
        names = ["triton", "mosaic", "cudnn"] if mosaic_copies_cache else ["mosaic", "triton", "cudnn"]
    return {name: refusals[name] for name in names} | {"xla": dispatch.accepts_all, "reference": dispatch.accepts_all}


def _mosaic_refusal(inputs: Inputs, layout: Layout, backend: dispatch.Backend) -> str | None:
    if inputs.bias is not None or layout.dense is not None:
        return "it takes no dense mask or bias"
    return dispatch.mosaic_refusal(inputs.v.dtype, inputs.k.shape[3], inputs.v.shape[3])(backend)


@functools.partial(jax.jit, static_argnums=(0, 1))
def attend(options: Options, return_lse: bool, inputs: Inputs, layout: Layout) -> Any:
    def on_shards(**arrays: Any) -> tuple[jax.Array, Any]:
        leaves = [arrays[name] for name in _AXES]
        inputs, layout = Inputs(*leaves[:5]), Layout(*leaves[5:])
        if options.backend.name == "cudnn":
            return cudnn.run(*inputs[:3], band=options.band, scale=options.logits.scale), None
        if options.sequence_axis is None:
            out, lse = local.attend(options, inputs, layout)
        else:
            own = sharding.varying_like((inputs, layout), jax.lax.axis_index(options.sequence_axis))
            out, lse = ring.run(options, *own)
        return out, lse if layout.query_ids is None else keep(layout.query_ids != 0, lse, -jnp.inf)

    arrays: dict[str, Any] = dict(zip(_AXES, (*inputs, *layout), strict=False))
    out, lse = sharding.run_op(
        on_shards, options.backend, arrays, _AXES, ("batch queries heads V", "batch queries heads")
    )
    return (out, lse) if return_lse else out
