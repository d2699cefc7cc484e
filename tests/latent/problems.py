"""Calls of `latent_attention`. Whatever no query may read is NaN."""

import jax
import numpy as np

from tests.support.running import Draw


def problem(queries, lengths, *, keys, heads=3, dim=48, dtype="bfloat16"):
    """`queries` is a count for each row of a batch, or a ragged batch's (tokens, cu_seqlens)."""
    draw = Draw()
    latents = draw.normal(len(lengths), keys, dim)
    latents[np.arange(keys) >= np.array(lengths)[:, None]] = np.nan
    arrays = {"latents": latents.astype(dtype), "kv_lengths": np.int32(lengths)}
    if isinstance(queries, int):
        return arrays | {"q": draw.normal(len(lengths), queries, heads, dim).astype(dtype)}
    tokens, boundaries = queries
    q = draw.normal(1, tokens, heads, dim)
    q[:, boundaries[-1] :] = np.nan
    return arrays | {"q": q.astype(dtype), "cu_seqlens": np.int32(boundaries)}


def cut_as_q(tokens, boundaries, *, dim=48, **sizes):
    """A ragged batch with no cache."""
    arrays = problem((tokens, boundaries), [boundaries[-1]], keys=tokens, dim=dim, **sizes)
    return {name: array for name, array in arrays.items() if name != "kv_lengths"}


def in_pages(arrays, page_size):
    """The same call from shuffled pages. Entries past a length lie outside the pool."""
    sequences, keys, dim = arrays["latents"].shape
    pages = arrays["latents"].reshape(-1, page_size, dim)
    places = Draw().random.permutation(len(pages)).astype(np.int32)
    table = places.reshape(sequences, -1).copy()
    table[np.arange(0, keys, page_size) >= arrays["kv_lengths"][:, None]] = -1
    return arrays | {"latents": pages[np.argsort(places)], "page_table": table}


def shapes(batch, queries, heads, keys, *, dim=576, dtype="bfloat16", page_size=None, sequences=None):
    rows = sequences or batch
    arrays = {
        "q": jax.ShapeDtypeStruct((batch, queries, heads, dim), dtype),
        "latents": jax.ShapeDtypeStruct((rows * keys // (page_size or keys), page_size or keys, dim), dtype),
        "kv_lengths": jax.ShapeDtypeStruct((rows,), "int32"),
    }
    if page_size:
        arrays["page_table"] = jax.ShapeDtypeStruct((rows, keys // page_size), "int32")
    if sequences:
        arrays["cu_seqlens"] = jax.ShapeDtypeStruct((sequences + 1,), "int32")
    return arrays
