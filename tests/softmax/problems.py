"""Inputs for softmax attention's tests."""

import numpy as np

import pallas_attn as pa
from pallas_attn.core.arrays import ceil_div
from pallas_attn.testing.draws import Draw, Sizes
from tests.support.running import on, over, widened

tiled_implementations = over("xla", "triton", "mosaic")
# For a test that would add little in Mosaic's interpreter.
tiled_implementations_quickly = over("xla", "triton", "mosaic on a GPU")


def problem(queries, keys=None, *, key_dim=64, value_dim=None, seed=0, **sizes):
    """N(0, 1) values."""
    sizes = Sizes(time=keys or queries, key_dim=key_dim, value_dim=value_dim or key_dim, **sizes)
    return Draw(seed).attention_tokens(sizes, queries)


def shapes(batch, queries, keys, heads, key_heads, key_dim, value_dim=None, dtype="bfloat16"):
    """`problem` at a size that is only compiled."""
    return Sizes(batch, keys, key_heads, heads, key_dim, value_dim or key_dim, dtype).of_attention(queries)


def in_pages(inputs, lengths, page_size, reach=None):
    """The same call on shuffled pools. The last row shares the first one's first page, which changes `inputs`.

    Every key that is not needed is NaN, and every entry that is not needed lies outside the pool.
    """
    batch, keys = inputs["k"].shape[:2]
    pages = keys // page_size
    table = np.random.default_rng(0).permutation(batch * pages + 2)[2:].reshape(batch, pages).astype(np.int32)
    table[-1, 0] = table[0, 0]
    first = np.maximum(lengths - (reach or keys), 0)
    pools = {}
    for name in "kv":
        inputs[name][-1, :page_size] = inputs[name][0, :page_size]
        pools[name] = np.full((batch * pages + 2, page_size, *inputs[name].shape[2:]), np.nan, inputs[name].dtype)
        for row in range(batch):
            needed = np.arange(first[row], lengths[row])
            pools[name][table[row, needed // page_size], needed % page_size] = inputs[name][row, needed]
    entry = np.arange(pages)
    table[entry < first[:, None] // page_size] = -1
    table[entry >= ceil_div(lengths[:, None], page_size)] = 2**30
    return inputs | pools | {"page_table": table, "kv_lengths": lengths}


def assert_matches_rows(implementation, inputs, lengths, page_size, **options):
    lengths = np.int32(lengths)
    options |= {"causal": True, "return_lse": True}
    reach = options["window"] - 1 + inputs["q"].shape[1] if "window" in options else None
    paged = in_pages(inputs, lengths, page_size, reach)
    want = pa.flash_attention(**widened(inputs), kv_lengths=lengths, **options, implementation="reference")
    pa.testing.assert_close(on(implementation, pa.flash_attention, **options)(**paged), want)
