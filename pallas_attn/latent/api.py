"""`latent_attention`: checks its arguments, chooses an implementation and runs it."""

import functools
from typing import Literal, TypedDict, Unpack, overload

import jax
from jaxtyping import Array, Float, Int

from pallas_attn.core import checks, dispatch, sharding
from pallas_attn.core.sequences import checked_cu_seqlens
from pallas_attn.latent import implementations
from pallas_attn.latent.algebra import Inputs, Layout, Options
from pallas_attn.softmax import mask, paging
from pallas_attn.softmax.api import check_pages, checked_lengths, checked_logits, reach_of_rows


class _Keywords(TypedDict, total=False):
    """The optional keywords that do not change the result's type, for the overloads."""

    causal: bool
    kv_lengths: Array | None
    page_table: Array | None
    cu_seqlens: Array | None
    implementation: str | None
    interpret: bool
    precision: jax.lax.Precision | str | None


@overload
def latent_attention(
    q: Array,
    latents: Array,
    *,
    value_dim: int,
    scale: float,
    return_lse: Literal[False] = False,
    **options: Unpack[_Keywords],
) -> Array: ...
@overload
def latent_attention(
    q: Array, latents: Array, *, value_dim: int, scale: float, return_lse: Literal[True], **options: Unpack[_Keywords]
) -> tuple[Array, Array]: ...
@overload
def latent_attention(
    q: Array, latents: Array, *, value_dim: int, scale: float, return_lse: bool, **options: Unpack[_Keywords]
) -> Array | tuple[Array, Array]: ...
def latent_attention(
    q: Float[Array, "batch queries heads D"],
    latents: Float[Array, "sequences keys D"] | Float[Array, "pool page_size D"],
    *,
    value_dim: int,
    scale: float,
    causal: bool = True,
    kv_lengths: Int[Array, " sequences"] | None = None,
    page_table: Int[Array, "sequences pages"] | None = None,
    cu_seqlens: Int[Array, " sequences+1"] | None = None,
    return_lse: bool = False,
    implementation: str | None = None,
    interpret: bool = False,
    precision: jax.lax.Precision | str | None = None,
) -> Array | tuple[Array, Array]:
    """Softmax attention over a compressed cache, as in DeepSeek's MLA, for decoding and for short chunks.

    It equals `flash_attention` with one key head, whose keys are `latents` and whose values are their first
    `value_dim` columns. The kernels read the cache once and in place, and have no gradient. As there, a sequence's
    last query stands at its last key, and a query that sees no key has output 0 and an lse of -inf.

    Args:
      q: queries in the latents' space, in bfloat16, float16 or float32, as are `latents`.
      latents: all heads' keys.
      value_dim: how many of their leading columns are the values.
      scale: multiplies `q . latent`. It has no default, as a model takes it from the width of its expanded heads.
      causal: hides the keys after a query's position.
      kv_lengths: each sequence's number of keys. Later ones are never seen, and may hold anything. A sequence whose
        traced length is negative or more than `keys` gives NaN.
      page_table: makes `latents` a pool, as in `flash_attention`. It needs `kv_lengths`.
      cu_seqlens: makes the one row of `q` a ragged batch, in which sequence `n` has the queries from `cu_seqlens[n]` to
        `cu_seqlens[n + 1]`. Any may be empty, and later queries see no key. Without `kv_lengths`, `latents` is one row
        that is cut as `q` is. Traced boundaries that fall, or do not lie from 0 to `queries`, give NaN.
      return_lse: also returns each row's log-sum-exp, `[batch, queries, heads]` in float32.
      implementation: "mosaic", "triton", "jax_triton", "xla" or "reference". None takes the first that can run here.
      interpret: runs the named kernels in Pallas's CPU interpreter.
      precision: for float32 inputs, as in `flash_attention`.

    Returns:
      The output, `[batch, queries, heads, value_dim]` in q's dtype, or `(output, lse)`.
    """
    inputs, layout = _checked_arrays(q, latents, kv_lengths, page_table, cu_seqlens)
    dim = inputs.q.shape[3]
    value_dim = checks.count("value_dim", value_dim, most=dim)
    logits = checked_logits(checks.number("scale", scale), None, dim, is_biased=False)
    causal = checks.flag("causal", causal)
    return_lse = checks.flag("return_lse", return_lse)

    call = implementations.Call(inputs, layout, value_dim)
    request = dispatch.Request(implementation, interpret, precision)
    chosen, backend = dispatch.choose("latent_attention", implementations.IMPLEMENTATIONS, call, request, inputs)
    out, lse = _attend(chosen, Options(backend, logits, value_dim, causal), return_lse, inputs, layout)
    return out if lse is None else (out, lse)


def _checked_arrays(
    q: object, latents: object, kv_lengths: object, page_table: object, cu_seqlens: object
) -> tuple[Inputs, Layout]:
    q = checks.floating("q", q, batch=None, queries=None, heads=None, D=None)
    batch, queries, _, dim = q.shape
    boundaries = None if cu_seqlens is None else checked_cu_seqlens(cu_seqlens, batch, queries)
    rows = {"batch": batch} if boundaries is None else {"sequences": len(boundaries) - 1}
    table = None if page_table is None else checks.integer("page_table", page_table, **rows, pages=None)
    if table is not None:
        if kv_lengths is None:
            raise ValueError("page_table needs kv_lengths, to tell how many keys each row's pages hold")
        latents = checks.floating("latents", latents, pool=None, page_size=None, D=dim)
    elif boundaries is not None and kv_lengths is None:
        latents = checks.floating("latents", latents, batch=1, queries=queries, D=dim)
    else:
        latents = checks.floating("latents", latents, **rows, keys=None, D=dim)
    checks.same_dtype(q=q, latents=latents)
    (count,) = rows.values()
    lengths = checked_lengths("kv_lengths", kv_lengths, count, mask.count_keys(latents, table))
    if table is not None:
        check_pages(page_table, kv_lengths, latents[:, :, None], reach_of_rows(q, mask.Band(), cu_seqlens, None))
    return Inputs(q, latents), Layout(lengths, table, boundaries)


def _axes(layout: Layout) -> dict[str, str]:
    """The latents have no heads, so they stay whole on the devices that split those. So does a pool over a batch."""
    rows = "batch" if layout.cu_seqlens is None else "sequences"
    return {
        "q": f"{rows} queries heads D",
        "latents": f"{rows} keys D" if layout.page_table is None else "pages page_size D",
        "kv_lengths": rows,
        "page_table": f"{rows} entries",
        "cu_seqlens": "boundaries",
    }


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _attend(
    chosen: implementations.LatentAttention, options: Options, return_lse: bool, inputs: Inputs, layout: Layout
) -> tuple[jax.Array, jax.Array | None]:
    def on_shards(arrays: tuple[Inputs, Layout]) -> tuple[jax.Array, jax.Array]:
        inputs, layout = arrays
        if layout.page_table is not None:
            pool = inputs.latents[:, :, None]
            visible = mask.Mask.between(inputs.q, pool, mask.Band(), mask.Layout(**layout._asdict()))
            layout = layout._replace(kv_lengths=paging.lengths_of_valid_rows(visible, pool))
        return chosen.run(inputs, layout, options)

    axes = _axes(layout)
    result_axes = axes["q"], axes["q"].removesuffix(" D")
    out, lse = sharding.run_op(on_shards, options.backend, (inputs, layout), axes, result_axes)
    return out, lse if return_lse else None
