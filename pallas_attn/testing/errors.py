"""Measures how far a result is from a more precise one."""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

_LIMITS = {"bfloat16": 1e-2, "float16": 2e-3, "float32": 2e-5, "float64": 1e-12}
ROW_ALLOWANCE = 4  # the worst of many rows lies this far above their RMS
RATE_LIMIT = 5e-2  # of sum(g dg) over each window of tokens
RATE_WINDOW = 512


def limit_for(dtype: DTypeLike) -> float:
    name = jnp.dtype(dtype).name
    if name not in _LIMITS:
        raise TypeError(f"There is no error limit for {name}; pass limit=, or a dtype among {', '.join(_LIMITS)}")
    return _LIMITS[name]


class Error(NamedTuple):
    rms: float  # relative to the RMS of the wanted values
    worst_row: float
    where: tuple[int, ...]  # the worst row's index


def measure(got: ArrayLike, want: ArrayLike) -> Error:
    """The error between finite arrays, taken in float64."""
    got, want = (np.atleast_1d(np.asarray(array).astype(np.float64)) for array in (got, want))
    distance = np.linalg.norm(got - want, axis=-1)
    size = np.linalg.norm(want, axis=-1)
    typical = max(float(np.sqrt(np.mean(size**2))), 1e-150)  # a wanted 0 must be met exactly
    rows = distance / np.maximum(size, typical)
    where = tuple(map(int, np.unravel_index(np.argmax(rows), np.shape(rows))))
    return Error(rms=float(np.sqrt(np.mean(distance**2))) / typical, worst_row=float(np.max(rows)), where=where)


class RateSums(NamedTuple):
    """`sum(g dg)`, which trains a decay's rate. Each field has a row for each window of tokens in a batch."""

    got: np.ndarray
    want: np.ndarray
    term_norms: np.ndarray  # of the terms that `want` sums


def rate_sums(g: ArrayLike, got: ArrayLike, want: ArrayLike) -> RateSums:
    """From two dg. There is a column for each head, and with channel gates one for each of its channels as well."""
    g = np.asarray(g).astype(np.float64)
    g = np.where(np.isfinite(g), g, 0)  # the gradient of -inf is 0

    def terms_of(dg: ArrayLike) -> np.ndarray:
        terms = g * np.asarray(dg)
        has_channels = terms.ndim == 4
        return np.concatenate([terms, terms.sum(3, keepdims=True)], 3) if has_channels else terms

    def by_window(terms: np.ndarray) -> np.ndarray:
        windows = np.split(terms, range(RATE_WINDOW, terms.shape[1], RATE_WINDOW), axis=1)
        return np.concatenate([window.sum(1) for window in windows])

    wanted_terms = terms_of(want)
    return RateSums(by_window(terms_of(got)), by_window(wanted_terms), np.sqrt(by_window(wanted_terms**2)))


def worst_rate_error(samples: Sequence[RateSums]) -> float:
    """Over any window of any of the samples, which come from one call under different cotangents.

    Terms of both signs may sum to nearly 0 by chance. So a window is measured against the largest of its own sum, the
    RMS of its column's sums, and the norm of its terms.
    """
    got, want, term_norms = (np.concatenate(field) for field in zip(*samples, strict=True))
    typical = np.sqrt(np.mean(want**2, axis=0))
    size = np.maximum(np.maximum(np.abs(want), typical), term_norms)
    return float(np.max(np.abs(got - want) / np.maximum(size, 1e-150)))


def mismatch(got: ArrayLike, want: ArrayLike, limit: float) -> str | None:
    """What is wrong with `got`, or None."""
    got, want = (np.asarray(array).astype(np.float64) for array in (got, want))
    if got.shape != want.shape:
        return f"got has shape {got.shape}, and want has {want.shape}"
    if not got.size:
        return None
    finite = np.isfinite(got) & np.isfinite(want)
    if (unequal := ~finite & (got != want)).any():
        where = tuple(map(int, np.argwhere(unequal)[0]))
        return f"{unequal.sum()} values are not finite, first at {where}: got {got[where]}, want {want[where]}"
    error = measure(np.where(finite, got, 0), np.where(finite, want, 0))
    if error.rms <= limit and error.worst_row <= ROW_ALLOWANCE * limit:
        return None
    return (
        f"relative RMS error {error.rms:.2e} (limit {limit:.1e}); the worst row, at {error.where}, "
        f"is off by {error.worst_row:.2e} (limit {ROW_ALLOWANCE * limit:.1e})"
    )
