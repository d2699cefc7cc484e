"""`flash_attention`: checks its arguments, chooses an implementation and runs it."""

import functools
from collections.abc import Sequence
from typing import Literal, NamedTuple, TypedDict, Unpack, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from pallas_attn.core import checks, dispatch, sharding
from pallas_attn.core.arrays import ceil_div, keep, keep_or_nan
from pallas_attn.core.autodiff import by_pass
from pallas_attn.core.backend import Backend
from pallas_attn.core.collectives import SequenceAxis, varying_like
from pallas_attn.core.dispatch import EachPass
from pallas_attn.core.sequences import checked_cu_seqlens
from pallas_attn.softmax import implementations, paging, ring_attention
from pallas_attn.softmax.algebra import Inputs, Logits, Options, Outputs
from pallas_attn.softmax.implementations import Attention, Call
from pallas_attn.softmax.mask import Band, KeyRange, Layout, Mask, SegmentIds, count_keys

# The axes of the fields of `Inputs` and of `Layout`.
_AXES = {
    "q": "batch queries heads K",
    "k": "batch keys key_heads K",
    "v": "batch keys key_heads V",
    "bias": "#batch #heads queries keys",
    "sinks": "heads",
    "kv_lengths": "batch",
    "segment_ids.queries": "batch queries",
    "segment_ids.keys": "batch keys",
    "mask": "#batch #heads queries keys",
    "page_table": "batch entries",
    "key_range.start": "batch queries",
    "key_range.stop": "batch queries",
}
# Any row may read any page, so a pool stays whole on the devices that split the batch.
_PAGED_AXES = {"k": "pages page_size key_heads K", "v": "pages page_size key_heads V"}
_RAGGED_AXES = {
    "k": "sequences keys key_heads K",
    "v": "sequences keys key_heads V",
    "cu_seqlens": "boundaries",
    "kv_lengths": "sequences",
    "segment_ids.keys": "sequences keys",
    "page_table": "sequences entries",
}
_RESULT_AXES = Outputs._make(["batch queries heads V", "batch queries heads", "batch queries heads"])

_LARGEST_SCALE = 1e38
_MOST_KEYS = 2**31


class Wanted(NamedTuple):
    """What a call returns beside the output."""

    lse: bool
    max_logit: bool = False


class _Keywords(TypedDict, total=False):
    """The keywords that do not change the result's type, for the overloads."""

    causal: bool
    window: int | tuple[int, int] | None
    scale: float | None
    key_range: tuple[Array, Array] | None
    segment_ids: Array | tuple[Array, Array] | None
    cu_seqlens: Array | Sequence[int] | None
    kv_lengths: Array | None
    page_table: Array | None
    mask: Array | None
    bias: Array | None
    soft_cap: float | None
    sinks: Array | None
    sequence_axis: SequenceAxis | None
    implementation: str | None
    interpret: bool
    precision: jax.lax.Precision | str | None


@overload
def flash_attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    return_lse: Literal[False] = False,
    return_max_logit: Literal[False] = False,
    **options: Unpack[_Keywords],
) -> Array: ...
@overload
def flash_attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    return_lse: Literal[True],
    return_max_logit: Literal[False] = False,
    **options: Unpack[_Keywords],
) -> tuple[Array, Array]: ...
@overload
def flash_attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    return_lse: Literal[False] = False,
    return_max_logit: Literal[True],
    **options: Unpack[_Keywords],
) -> tuple[Array, Array]: ...
@overload
def flash_attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    return_lse: Literal[True],
    return_max_logit: Literal[True],
    **options: Unpack[_Keywords],
) -> tuple[Array, Array, Array]: ...
@overload
def flash_attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    return_lse: bool = False,
    return_max_logit: bool = False,
    **options: Unpack[_Keywords],
) -> Array | tuple[Array, ...]: ...
def flash_attention(
    q: Float[Array, "batch queries heads K"],
    k: Float[Array, "batch keys key_heads K"] | Float[Array, "pool page_size key_heads K"],
    v: Float[Array, "batch keys key_heads V"] | Float[Array, "pool page_size key_heads V"],
    *,
    causal: bool = False,
    window: int | tuple[int, int] | None = None,
    scale: float | None = None,
    segment_ids: Int[Array, "batch keys"] | tuple[Int[Array, "batch queries"], Int[Array, "batch keys"]] | None = None,
    key_range: tuple[Int[Array, "batch queries"], Int[Array, "batch queries"]] | None = None,
    cu_seqlens: Int[Array, " sequences+1"] | Sequence[int] | None = None,
    kv_lengths: Int[Array, " batch"] | None = None,
    page_table: Int[Array, "batch pages"] | None = None,
    mask: Bool[Array, "#batch #heads #queries #keys"] | None = None,
    bias: Float[Array, "#batch #heads #queries #keys"] | None = None,
    soft_cap: float | None = None,
    sinks: Float[Array, " heads"] | None = None,
    return_lse: bool = False,
    return_max_logit: bool = False,
    sequence_axis: SequenceAxis | None = None,
    implementation: str | None = None,
    interpret: bool = False,
    precision: jax.lax.Precision | str | None = None,
) -> Array | tuple[Array, ...]:
    """Softmax attention, in memory linear in the length. A logit is `soft_cap tanh(scale q.k / soft_cap) + bias`.

    The last query stands at the last key: query `i` has the position `i + n - queries`, where `n` is the row's
    length. A query that sees no key has output 0, an lse of -inf and no gradient.

    Args:
      q: queries, in bfloat16, float16 or float32. Query head `h` reads key head `h // (heads / key_heads)`.
      k: keys, in q's dtype, or in float8_e4m3fn beside a 16-bit q.
      v: values, in k's dtype.
      causal: hides the keys after a query's position.
      window: an int hides the keys up to `position - window`, with or without `causal`. A pair `(left, right)`
        keeps those from `position - left` to `position + right`.
      scale: multiplies `q.k`. None is `K ** -0.5`.
      segment_ids: a query sees only keys with its own id. One array serves both sides, or a pair gives the
        queries' and the keys'. Id 0 is padding: its output and gradients are 0, and its lse is -inf.
      key_range: `(start, stop)`. A query sees only the keys `start <= j < stop`, and none if the range is empty.
      cu_seqlens: makes the one row a ragged batch, in which sequence `n` is the queries from `cu_seqlens[n]` to
        `cu_seqlens[n + 1]`, and later ones are padding. Without `kv_lengths`, `k` and `v` are cut as `q` is. With
        them, `kv_lengths`, `page_table`, the keys' ids and unpaged `k` and `v` have a row for each sequence. Keys
        are always counted along their own row. Traced boundaries that are not sound give NaN.
      kv_lengths: each row's `n`. Keys from there on are never seen, and may hold anything. A row whose traced
        length is negative or more than `keys` gives NaN.
      page_table: makes `k` and `v` pools, in which key `t` of row `b` is `k[page_table[b, t // page_size],
        t % page_size]`, so `keys` is `pages * page_size`. It needs `kv_lengths`. Entries and keys past the length, or
        before every query's window or range, may hold anything. A row with another traced entry outside the pool
        gives NaN. The kernels then have no gradient.
      mask: False hides a key from a query.
      bias: is added to the logits, and has a gradient.
      soft_cap: bounds the logits, before the bias.
      sinks: one more logit for each head, unscaled, with no value. It counts in the lse.
      return_lse: also returns each row's log-sum-exp, `[batch, queries, heads]` in float32, which has a gradient.
      return_max_logit: also returns each head's largest visible logit, `[batch, heads]` in float32, which has no
        gradient. Sinks do not count, and it is -inf where nothing is visible.
      sequence_axis: inside `jax.shard_map`, the mesh axis over which time is split in equal, consecutive parts, or a
        tuple of axes with the major one first. On an explicit mesh, split the arrays instead. The result is the
        unsplit call's, and there is no `mask`, `bias`, `cu_seqlens`, `kv_lengths` or `page_table`.
      implementation: "mosaic", "cudnn", "triton", "xla" or "reference". None takes the first that can run here,
        but in decoding our kernels. A call that is differentiated prefers our kernels to cuDNN, whose dq is wrong when
        the keys and values have a mean. `explain` names the choice for both passes.
      interpret: runs the named kernels in Pallas's CPU interpreter.
      precision: for float32 inputs, as in `gated_delta_rule`. Six bfloat16 products may stand for the three.

    Returns:
      The output, `[batch, queries, heads, V]` in q's dtype, or a tuple of it, the lse and the largest logit, as asked.
    """
    inputs, layout = checked_arrays({"q": q, "k": k, "v": v}, bias, mask, page_table, cu_seqlens, kv_lengths)
    if sinks is not None:
        inputs = inputs._replace(sinks=checks.float32("sinks", sinks, heads=inputs.q.shape[2]))
    layout = layout._replace(
        segment_ids=_checked_ids(segment_ids, inputs, layout), key_range=_checked_key_range(key_range, inputs.q)
    )
    left, right = (None, None) if window is None else checked_window(window)
    band = Band(left, 0 if checks.flag("causal", causal) else right)
    logits = checked_logits(scale, soft_cap, inputs.q.shape[3], is_biased=bias is not None)
    wanted = Wanted(checks.flag("return_lse", return_lse), checks.flag("return_max_logit", return_max_logit))
    manual_axis = checks.sequence_axis(sequence_axis)
    tokens = (inputs.q, inputs.k, inputs.v) if page_table is None else inputs.q
    time_axis = sharding.explicit_time_axis(manual_axis, (tokens, layout.segment_ids, layout.key_range)) or manual_axis
    if time_axis is not None:
        _check_ring(mask=mask, bias=bias, page_table=page_table, kv_lengths=kv_lengths, cu_seqlens=cu_seqlens)
    if page_table is not None:
        check_pages(page_table, kv_lengths, inputs.k, reach_of_rows(inputs.q, band, cu_seqlens, key_range))

    call = Call(inputs, layout, band, logits, wanted.lse or time_axis is not None, wanted.max_logit)
    tables = implementations.fastest_first(implementations.IMPLEMENTATIONS, call)
    request = dispatch.Request(implementation, interpret, precision)
    chosen = dispatch.choose_for_each_pass("flash_attention", tables, call, request, inputs)
    out, lse, max_logits = attend(chosen, band, logits, time_axis, wanted, inputs, layout)
    extras = [] if lse is None else [lse]
    if max_logits is not None:
        extras.append(_largest_of_queries(max_logits, manual_axis))
    return (out, *extras) if extras else out


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3, 4))
def attend(
    chosen: EachPass[tuple[Attention, Backend]],
    band: Band,
    logits: Logits,
    sequence_axis: SequenceAxis | None,
    wanted: Wanted,
    inputs: Inputs,
    layout: Layout,
) -> Outputs:
    """Runs a checked call on the implementation that was chosen for its pass. What is not wanted is None."""

    def run_on(choice: tuple[Attention, Backend], inputs: Inputs) -> Outputs:
        implementation, backend = choice
        options = Options(backend, band, logits, sequence_axis, wanted.max_logit)
        outputs = _attend_on_shards(implementation, options, inputs, layout)
        return outputs if wanted.lse else outputs._replace(lse=None)

    infer = functools.partial(run_on, chosen.inference)
    train = functools.partial(run_on, chosen.training)
    return infer(inputs) if chosen.inference == chosen.training else by_pass(infer, train, inputs)


def _attend_on_shards(implementation: Attention, options: Options, inputs: Inputs, layout: Layout) -> Outputs:
    def on_shards(arrays: tuple[Inputs, Layout]) -> Outputs:
        inputs, layout = arrays
        mask = Mask.between(inputs.q, inputs.k, options.band, layout)
        if layout.page_table is not None:
            layout = layout._replace(kv_lengths=paging.lengths_of_valid_rows(mask, inputs.k))
        if options.sequence_axis is None:
            outputs = implementation.run(inputs, layout, options)
        else:
            inputs, layout = varying_like(arrays, lax.axis_index(options.sequence_axis))
            outputs = ring_attention.run(implementation, options, inputs, layout)
        if outputs.lse is None:
            return outputs
        return outputs._replace(lse=keep(mask.real_queries, outputs.lse, -jnp.inf))

    axes = _AXES | ({} if layout.cu_seqlens is None else _RAGGED_AXES)
    axes |= {} if layout.page_table is None else _PAGED_AXES
    is_ring = options.sequence_axis is not None
    return sharding.run_op(on_shards, options.backend, (inputs, layout), axes, _RESULT_AXES, splits_time=is_ring)


@functools.partial(jax.jit, static_argnums=1)
def _largest_of_queries(max_logits: jax.Array, manual_axis: SequenceAxis | None) -> jax.Array:
    """NaN is counted apart, as a maximum over many entries or over devices may skip it."""
    max_logits = lax.stop_gradient(max_logits)
    found = max_logits.max(1), jnp.isnan(max_logits).any(1).astype(jnp.int32)
    largest, has_nan = found if manual_axis is None else lax.pmax(found, manual_axis)
    return keep_or_nan(has_nan == 0, largest)


def checked_arrays(
    tokens: dict[str, jax.Array],
    bias: object,
    mask: object,
    page_table: object = None,
    cu_seqlens: object = None,
    kv_lengths: object = None,
) -> tuple[Inputs, Layout]:
    """`tokens` holds q, k and v, by the names that the caller knows. The layout has the other arguments."""
    q_name, k_name, v_name = tokens
    q = checks.floating(q_name, tokens[q_name], batch=None, queries=None, heads=None, K=None)
    batch, queries, heads, key_dim = q.shape
    boundaries = None if cu_seqlens is None else checked_cu_seqlens(cu_seqlens, batch, queries)
    if page_table is not None and kv_lengths is None:
        raise ValueError("page_table needs kv_lengths, to tell how many keys each row's pages hold")
    rows = {"batch": batch} if boundaries is None or kv_lengths is None else {"sequences": len(boundaries) - 1}
    table = None if page_table is None else checks.integer("page_table", page_table, **rows, pages=None)
    leading = rows | {"keys": None} if table is None else {"pool": None, "page_size": None}
    k = _checked_keys(k_name, tokens[k_name], **leading, key_heads=None, K=key_dim)
    key_heads = k.shape[2]
    like_k = dict(zip(leading, k.shape[:2], strict=True))
    v = _checked_keys(v_name, tokens[v_name], **like_k, key_heads=key_heads, V=None)
    if not k.dtype == v.dtype == jnp.float8_e4m3fn:
        checks.same_dtype(**{q_name: q, k_name: k, v_name: v})
    elif q.dtype == jnp.float32:
        raise TypeError(f"{q_name} must be bfloat16 or float16 beside float8_e4m3fn keys, got float32; cast it")
    checks.grouped(q_name, heads, k_name, key_heads)
    keys = count_keys(k, table)
    if boundaries is not None and kv_lengths is None and keys != queries:
        raise ValueError(
            f"cu_seqlens without kv_lengths cuts {k_name} as it cuts {q_name}, but there are {keys} keys and {queries} "
            "queries; pass a cache for each sequence, with kv_lengths"
        )
    axes = {"batch": batch, "heads": heads, "queries": queries, "keys": keys}
    (count,) = rows.values()
    lengths = checked_lengths("kv_lengths", kv_lengths, count, keys)
    layout = Layout(lengths, mask=_checked_mask(mask, axes), page_table=table, cu_seqlens=boundaries)
    return Inputs(q, k, v, _checked_bias(bias, axes)), layout


def _checked_keys(name: str, value: object, **axes: int | None) -> jax.Array:
    array = checks.shaped(name, value, **axes)
    if array.dtype not in (*checks.FLOATS, jnp.float8_e4m3fn):
        wanted = "bfloat16, float16, float32 or float8_e4m3fn"
        raise TypeError(f"{name} must be {wanted}, got {array.dtype}; cast it with astype")
    return array


def _check_ring(**arguments: object) -> None:
    for name, value in arguments.items():
        if value is not None:
            advice = "pass each device's own keys" if name == "page_table" else "hide keys with segment_ids"
            raise ValueError(f"{name} cannot be given with sequence_axis or with split time; {advice} instead")


def reach_of_rows(q: jax.Array, band: Band, cu_seqlens: object, key_range: object) -> int | np.ndarray | None:
    """How many of its last keys each row is sure to need. None is all of them."""
    if key_range is not None or checks.is_traced(cu_seqlens):
        return 0
    queries = q.shape[1] if cu_seqlens is None else np.diff(np.asarray(cu_seqlens, np.int64))
    left = _MOST_KEYS if band.left is None else min(band.left, _MOST_KEYS)
    return left + queries if cu_seqlens is None else np.where(queries > 0, left + queries, 0)


def check_pages(table: object, lengths: object, pool: jax.Array, reach: int | np.ndarray | None) -> None:
    """If the table and the lengths are known, each row's last `reach` keys must have pages."""
    if not (isinstance(table, np.ndarray) and isinstance(lengths, np.ndarray)):
        return
    pool_size, page_size, _, _ = pool.shape
    first_keys = np.maximum(lengths.astype(np.int64) - (_MOST_KEYS if reach is None else reach), 0)
    for row, (first_key, length) in enumerate(zip(first_keys.tolist(), lengths.tolist(), strict=True)):
        needed = table[row, first_key // page_size : ceil_div(length, page_size)]
        outside = needed[(needed < 0) | (needed >= pool_size)]
        if outside.size and first_key < length:
            raise ValueError(
                f"page_table[{row}] must name pages from 0 to {pool_size - 1} for the row's keys {first_key} to "
                f"{length - 1}, got {outside[0]}"
            )


def _checked_key_range(key_range: object, q: jax.Array) -> KeyRange | None:
    if key_range is None:
        return None
    if not (isinstance(key_range, tuple | list) and len(key_range) == 2):
        got = f"{len(key_range)} items" if isinstance(key_range, tuple | list) else type(key_range).__name__
        raise TypeError(f"key_range must be a pair (start, stop) of [batch, queries] arrays, got {got}")
    axes = {"batch": q.shape[0], "queries": q.shape[1]}
    return KeyRange(*(checks.integer(f"key_range[{index}]", edge, **axes) for index, edge in enumerate(key_range)))


def _checked_bias(bias: object, axes: dict[str, int]) -> jax.Array | None:
    if bias is None:
        return None
    return checks.floating("bias", checks.broadcasting("bias", bias, **axes), **dict.fromkeys(axes))


def _checked_mask(mask: object, axes: dict[str, int]) -> jax.Array | None:
    if mask is None:
        return None
    checked = checks.broadcasting("mask", mask, **axes)
    if checked.dtype != bool:
        raise TypeError(f"mask must be boolean, got {checked.dtype}; pass mask != 0, or an additive mask as bias")
    return checked


def checked_lengths(name: str, lengths: object, batch: int, most: int) -> jax.Array | None:
    if lengths is None:
        return None
    checked = checks.integer(name, lengths, batch=batch)
    if isinstance(lengths, np.ndarray) and not 0 <= lengths.min() <= lengths.max() <= most:
        raise ValueError(f"{name} must lie from 0 to {most}, got {lengths}")
    return checked


def _checked_ids(segment_ids: object, inputs: Inputs, layout: Layout) -> SegmentIds | None:
    if segment_ids is None:
        return None
    batch, queries, _, _ = inputs.q.shape
    keys = count_keys(inputs.k, layout.page_table)
    rows = batch if layout.kv_lengths is None else layout.kv_lengths.shape[0]
    if isinstance(segment_ids, tuple | list) and len(segment_ids) == 2:
        query_ids, key_ids = segment_ids
        return SegmentIds(
            queries=checks.ids("segment_ids[0]", query_ids, batch=batch, queries=queries),
            keys=checks.ids("segment_ids[1]", key_ids, batch=rows, keys=keys),
        )
    if queries != keys or rows != batch:
        raise ValueError(f"segment_ids must be a pair, (query ids, key ids), for {queries} queries and {keys} keys")
    ids = checks.ids("segment_ids", segment_ids, batch=batch, time=keys)
    return SegmentIds(ids, ids)


def checked_logits(scale: object, soft_cap: object, key_dim: int, *, is_biased: bool) -> Logits:
    """The cap is brought within the range in which float32 holds it, its reciprocal and `scale / soft_cap`."""
    scale = checks.scale(scale, key_dim)
    if abs(scale) > _LARGEST_SCALE:
        raise ValueError(f"scale must lie within ±{_LARGEST_SCALE}, as logits are float32, got {scale}")
    cap = checked_cap(soft_cap)
    # tanh(x) rounds to x below 2^-12, so such a cap changes no logit unless it or its product is above 2^88.
    if cap is None or cap > 2.0**100 * min(abs(scale), 1):
        return Logits(scale, None, is_biased)
    least = max(2.0**-100, abs(scale) * 2.0**-126)  # logits so small are all as good as 0
    return Logits(scale, max(cap, least), is_biased)


def checked_cap(soft_cap: object) -> float | None:
    if soft_cap is None:
        return None
    cap = checks.number("soft_cap", soft_cap)
    if cap <= 0:
        raise ValueError(f"soft_cap must be positive, or None for no cap, got {cap}")
    return cap


def checked_window(window: object) -> tuple[int, int | None]:
    if isinstance(window, tuple | list):
        return checked_sides("window", window)
    return checks.count("window", window) - 1, None


def checked_sides(name: str, sides: Sequence[object]) -> tuple[int, int]:
    if len(sides) != 2:
        raise ValueError(f"{name} must be an int or a pair (left, right), got {sides!r}")
    left, right = sides
    return checks.count(f"{name}[0]", left, least=0), checks.count(f"{name}[1]", right, least=0)
