"""Forks rows of a paged KV cache. The user has filled the targets' page tables, and the fork copies pages to match.

Only the entries that a later query can see take part. All others may be stale, and may name other requests' pages.
"""

from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_attn.core import checks
from pallas_attn.core.arrays import ceil_div, keep, round_up
from pallas_attn.core.pools import put_rows, take_rows
from pallas_attn.decode.algebra import is_page
from pallas_attn.flax.cache import rows
from pallas_attn.flax.key_cache import SomeTokenCache, TokenCache, capacity_of, pages_of, stored_arrays

_TOKENS_PER_STEP = 2048  # One step of the copy holds this many keys, or one page for each fork if that is more.

_Pools: TypeAlias = dict[str, jax.Array]


class _Plan(NamedTuple):
    """All fields are [forks, entries]."""

    source_pages: jax.Array
    target_pages: jax.Array
    is_copied: jax.Array
    is_missing: jax.Array  # The entry is needed, and one of the two rows has no page there.
    is_contested: jax.Array  # The target would write to a page that another row of the call needs.


def _table(cache: TokenCache) -> jax.Array:
    return cache._asdict()["page_table"]


def _needed_entries(cache: TokenCache, length: jax.Array, window: int | None) -> tuple[jax.Array, jax.Array]:
    """The entries that hold keys for the next query, and those among them that the row is bound to write to."""
    capacity, (_, page_size) = capacity_of(cache), pages_of(cache)
    starts = page_size * jnp.arange(_table(cache).shape[1], dtype=jnp.int32)[None]
    length = length[:, None]
    if window is None or window > capacity:
        is_needed = starts < length
        return is_needed, is_needed & (length < starts + page_size)
    # In a ring, the next query sees the `visible` indices before its own. The last page always counts as needed.
    visible = jnp.clip(length, 0, max(window - 1, 1))
    is_next = (length % capacity - starts >= 0) & (length % capacity - starts < page_size)
    is_half_full = is_next & (length % page_size != 0)
    age_of_newest = jnp.where(is_half_full, 0, (length - starts - page_size) % capacity)
    is_needed = age_of_newest < visible
    # If the ring is barely larger than the window, it returns to each page before that page has left the window.
    returns_to_all = (length >= capacity) & (capacity - page_size < window - 1)
    return is_needed, is_needed & (is_next | returns_to_all)


def _plan(cache: TokenCache, sources: jax.Array, targets: jax.Array, window: int | None) -> _Plan:
    """`targets` is -1 for each skipped pair."""
    pages, _ = pages_of(cache)
    source_pages, target_pages = take_rows(_table(cache), sources), take_rows(_table(cache), targets)
    length = keep(take_rows(cache.last_id, sources) != 0, take_rows(cache.length, sources), 0)
    is_needed, is_unfinished = _needed_entries(cache, length, window)
    is_needed &= (targets >= 0)[:, None]
    is_forked = is_needed & (sources != targets)[:, None]
    is_copied = is_forked & (source_pages != target_pages)
    is_written = is_copied | (is_forked & is_unfinished)

    # Each row leaves a claim on the pages that it uses, and a write is safe if all claims on its page are equal. A copy
    # of a full page claims with that page's number, and a target that will go on writing with a number of its own.
    # A row that only reads claims with -1, unless it is a source that this call overwrites after reading it.
    is_target = sources[:, None] == targets[None]
    is_overwritten = is_target.any(1, keepdims=True) & is_copied[is_target.argmax(1)]
    is_kept = is_needed & ~(is_copied & is_overwritten)
    of_writers = jnp.where(is_unfinished, -2 - jnp.arange(len(sources), dtype=jnp.int32)[:, None], source_pages)
    claims = jnp.concatenate([of_writers, jnp.full_like(of_writers, -1)])
    claimed = jnp.concatenate([keep(is_written, target_pages, -1), keep(is_kept, source_pages, -1)])
    lowest = jax.ops.segment_min(claims.ravel(), claimed.ravel(), pages)
    highest = jax.ops.segment_max(claims.ravel(), claimed.ravel(), pages)
    return _Plan(
        source_pages,
        target_pages,
        is_copied,
        is_missing=is_forked & ~(is_page(source_pages, pages) & is_page(target_pages, pages)),
        is_contested=is_written & (take_rows(lowest, target_pages) != take_rows(highest, target_pages)),
    )


def check_table(cache: TokenCache, sources: object, targets: object, window: int | None) -> None:
    """Raises for a NumPy page table that `fork` would answer with NaN, if all that decides it is known by now."""
    known = _table(cache), cache.length, cache.last_id, sources, targets
    if not isinstance(_table(cache), np.ndarray) or checks.is_traced(known):
        return
    with jax.ensure_compile_time_eval():
        table, length, last_id, sources, targets = (jnp.asarray(np.asarray(array), jnp.int32) for array in known)
        targets, is_valid = rows.valid_pairs(sources, targets, len(last_id))
        targets = keep(is_valid, targets, -1)
        plan = _plan(cache._replace(page_table=table, length=length, last_id=last_id), sources, targets, window)
        plan, pairs = jax.device_get((plan, jnp.stack([sources, targets], 1)))
    for pair, entry in np.argwhere(plan.is_missing | plan.is_contested)[:1]:
        source, target = pairs[pair]
        if plan.is_missing[pair, entry]:
            problem = f"both must be pages from 0 to {pages_of(cache)[0] - 1}"
        else:
            problem = f"row {target} would write to a page that another row needs, so give it a free page there"
        pages = f"{plan.source_pages[pair, entry]} and {plan.target_pages[pair, entry]}"
        raise ValueError(
            f"cache.page_table has {pages} at entry {entry} of the source {source} and the target {target}; {problem}"
        )


def fork(cache: SomeTokenCache, sources: jax.Array, targets: jax.Array, window: int | None) -> SomeTokenCache:
    targets, is_valid = rows.valid_pairs(sources, targets, len(cache.last_id))
    plan = _plan(cache, sources, keep(is_valid, targets, -1), window)
    is_valid &= ~(plan.is_missing | plan.is_contested).any(1)
    is_copied = plan.is_copied & is_valid[:, None]
    pages = keep(is_copied, plan.source_pages, -1), keep(is_copied, plan.target_pages, -1)
    pools = _copy_pages(stored_arrays(cache), *pages)
    return rows.copy(cache, sources, targets, is_valid, but=(*pools, "page_table"))._replace(**pools)


def _copy_pages(pools: _Pools, source_pages: jax.Array, target_pages: jax.Array) -> _Pools:
    """Copies a few entries of all forks in each step, and skips the entries that no fork copies. -1 is no page.

    Each entry is read for all forks before it is written, so two rows can swap their contents.
    """
    forks, entries = source_pages.shape
    step_entries = max(1, _TOKENS_PER_STEP // (forks * jax.tree.leaves(pools)[0].shape[1]))

    def copied(pools: _Pools, sources: jax.Array, targets: jax.Array) -> _Pools:
        return put_rows(pools, targets, take_rows(pools, sources))

    if entries <= step_entries:
        return copied(pools, source_pages, target_pages)
    is_used = (target_pages >= 0).any(0)
    (used,) = jnp.nonzero(is_used, size=round_up(entries, step_entries), fill_value=entries)
    used = used.reshape(-1, step_entries)

    def step(index: jax.Array, pools: _Pools) -> _Pools:
        sources, targets = (
            jnp.take(pages, used[index], 1, mode="fill", fill_value=-1) for pages in (source_pages, target_pages)
        )
        return copied(pools, sources, targets)

    return lax.fori_loop(0, ceil_div(is_used.sum(), step_entries), step, pools)
