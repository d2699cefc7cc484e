"""`dot_product_attention`: the signature and the meaning of `jax.nn`'s, on our implementations."""

from typing import Any, Literal, TypedDict, Unpack, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import Tracer
from jaxtyping import Array, Bool, Float, Int

from pallas_attn.core import checks, dispatch
from pallas_attn.softmax import api, implementations
from pallas_attn.softmax.mask import Band, SegmentIds


class _Keywords(TypedDict, total=False):
    """The keywords that do not change the result's type, for the overloads."""

    scale: float | Array | None
    is_causal: bool
    query_seq_lengths: Array | None
    key_value_seq_lengths: Array | None
    local_window_size: int | tuple[int, int] | None
    implementation: str | None
    interpret: bool
    precision: jax.lax.Precision | str | None


@overload
def dot_product_attention(
    query: Array,
    key: Array,
    value: Array,
    bias: Array | None = None,
    mask: Array | None = None,
    *,
    return_residual: Literal[False] = False,
    **options: Unpack[_Keywords],
) -> Array: ...
@overload
def dot_product_attention(
    query: Array,
    key: Array,
    value: Array,
    bias: Array | None = None,
    mask: Array | None = None,
    *,
    return_residual: Literal[True],
    **options: Unpack[_Keywords],
) -> tuple[Array, Array]: ...
@overload
def dot_product_attention(
    query: Array,
    key: Array,
    value: Array,
    bias: Array | None = None,
    mask: Array | None = None,
    *,
    return_residual: bool,
    **options: Unpack[_Keywords],
) -> Array | tuple[Array, Array]: ...
def dot_product_attention(
    query: Float[Array, "*batch queries heads K"],
    key: Float[Array, "*batch keys key_heads K"],
    value: Float[Array, "*batch keys key_heads V"],
    bias: Float[Array, "#batch #heads #queries #keys"] | None = None,
    mask: Bool[Array, "#batch #heads #queries #keys"] | None = None,
    *,
    scale: float | jax.Array | None = None,
    is_causal: bool = False,
    query_seq_lengths: Int[Array, " batch"] | None = None,
    key_value_seq_lengths: Int[Array, " batch"] | None = None,
    local_window_size: int | tuple[int, int] | None = None,
    implementation: str | None = None,
    return_residual: bool = False,
    interpret: bool = False,
    precision: jax.lax.Precision | str | None = None,
) -> Array | tuple[Array, Array]:
    """Stands in for `jax.nn.dot_product_attention`. Unlike in `flash_attention`, query `i` stands at key `i`.

    A query that sees no key gives 0, and not the mean of the values. Lengths and windows must lie in their ranges.

    Args:
      query: queries, with or without the batch axis, as are `key` and `value`.
      key: keys. Query head `h` reads key head `h // (heads / key_heads)`.
      value: values.
      bias: is added to the logits.
      mask: False hides a key from a query.
      scale: multiplies `q.k`. None is `K ** -0.5`. A traced one goes into `query`, which rounds it again.
      is_causal: hides the keys after a query's own index.
      query_seq_lengths: the queries from there on have output 0.
      key_value_seq_lengths: hides the keys from there on.
      local_window_size: `(left, right)` keeps the keys from `i - left` to `i + right`. An int is both.
      implementation: as in `flash_attention`.
      return_residual: also returns each row's log-sum-exp, in the inputs' dtype and with no gradient.
      interpret: runs the named kernels in Pallas's CPU interpreter.
      precision: for float32 inputs, as in `gated_delta_rule`.

    Returns:
      The output, with the leading axes of `query`, or `(output, residual)`.
    """
    q, k, v = (_with_four_axes(name, x) for name, x in {"query": query, "key": key, "value": value}.items())
    inputs, layout = api.checked_arrays({"query": q, "key": k, "value": v}, _as_bias(bias), _as_array(mask))
    batch, queries, _, key_dim = q.shape
    keys = k.shape[1]
    kv_lengths = api.checked_lengths("key_value_seq_lengths", _as_array(key_value_seq_lengths), batch, keys)
    query_lengths = api.checked_lengths("query_seq_lengths", _as_array(query_seq_lengths), batch, queries)
    layout = layout._replace(kv_lengths=kv_lengths, segment_ids=_padding_as_ids(query_lengths, queries, keys))
    left, right = (None, None) if local_window_size is None else _checked_window(local_window_size)
    band = Band(left, 0 if checks.flag("is_causal", is_causal) else right, top_left=True)
    q, scale = _with_static_scale(inputs.q, scale)
    inputs = inputs._replace(q=q)
    logits = api.checked_logits(scale, None, key_dim, is_biased=bias is not None)
    return_residual = checks.flag("return_residual", return_residual)

    call = implementations.Call(inputs, layout, band, logits, needs_lse=return_residual)
    tables = implementations.fastest_first(implementations.IMPLEMENTATIONS, call)
    request = dispatch.Request(implementation, interpret, precision)
    chosen = dispatch.choose_for_each_pass("dot_product_attention", tables, call, request, inputs)
    out, lse, _ = api.attend(chosen, band, logits, None, api.Wanted(return_residual), inputs, layout)

    def like_query(result: jax.Array) -> jax.Array:
        return result[(0,) * (4 - _as_array(query).ndim)]

    if lse is None:
        return like_query(out)
    return like_query(out), like_query(lax.stop_gradient(lse).astype(out.dtype))


def _as_array(value: Any) -> Any:
    """`jax.nn` takes lists and Python scalars for arrays. Known values stay in NumPy, where they can be checked."""
    if not isinstance(value, list | tuple | int | float | np.generic):
        return value
    is_traced = any(isinstance(leaf, Tracer) for leaf in jax.tree.leaves(value))
    return jnp.asarray(value) if is_traced else np.asarray(value)


def _with_four_axes(name: str, value: object) -> jax.Array:
    array = checks.as_array(name, _as_array(value))
    return jnp.expand_dims(array, range(4 - array.ndim))


def _as_bias(value: object) -> jax.Array | None:
    """`jax.nn` adds a bias of any dtype."""
    if value is None:
        return None
    bias = checks.as_array("bias", _as_array(value))
    return bias if bias.dtype in checks.FLOATS else bias.astype(jnp.float32)


def _with_static_scale(q: jax.Array, scale: Any) -> tuple[jax.Array, Any]:
    """Turns an array's value into a number, or else moves it into q."""
    if not isinstance(scale, jax.Array | np.ndarray):
        return q, scale
    if scale.size != 1:
        raise ValueError(f"scale must be one number, got shape {list(scale.shape)}; multiply it into query")
    if not isinstance(scale, Tracer):
        return q, scale.item()
    # The power of two next to the default stays static, so that q and its gradient keep their range in float16.
    static = 2.0 ** -(q.shape[3].bit_length() // 2)
    return (q.astype(jnp.float32) * (scale.reshape(()).astype(jnp.float32) / static)).astype(q.dtype), static


def _padding_as_ids(query_lengths: jax.Array | None, queries: int, keys: int) -> SegmentIds | None:
    if query_lengths is None:
        return None
    is_real = jnp.arange(queries, dtype=jnp.int32)[None] < query_lengths[:, None]
    return SegmentIds(is_real.astype(jnp.int32), jnp.ones((query_lengths.shape[0], keys), jnp.int32))


def _checked_window(size: object) -> tuple[int, int]:
    return api.checked_sides("local_window_size", size if isinstance(size, tuple | list) else (size, size))
