"""Rotary position embeddings (RoPE): their frequencies, the scalings of those for long texts, and the rotation."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pallas_attn.core import checks
from pallas_attn.decode.algebra import Rope, cos_and_sin, phase_steps, rotate_pairs

_ORIGINAL_LENGTH = "original_max_position_embeddings"
# For each kind of scaling, the keys that it needs and those that it may have.
_SCALINGS = {
    "default": ((), ()),
    "linear": (("factor",), ()),
    "llama3": (("factor", "low_freq_factor", "high_freq_factor", _ORIGINAL_LENGTH), ()),
    "yarn": (
        ("factor", _ORIGINAL_LENGTH),
        ("attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate"),
    ),
    "proportional": ((), ("factor", "partial_rotary_factor")),
    "longrope": (("short_factor", "long_factor", _ORIGINAL_LENGTH), ("factor", "attention_factor")),
}


class LongRope(NamedTuple):
    """The second set of frequencies of "longrope", for the documents that have more tokens than `original_length`."""

    frequencies: tuple[float, ...]
    original_length: int


def checked(base: float | None, dim: int | None, head_dim: int) -> tuple[float | None, int]:
    if base is None:
        if dim is not None:
            raise ValueError(f"rope_dim={dim!r} needs a rope_base")
        return None, 0
    base = checks.number("rope_base", base)
    dim = checks.count("rope_dim", head_dim if dim is None else dim, 1, head_dim)
    if base <= 0 or dim % 2:
        raise ValueError(f"RoPE needs a positive rope_base and an even rope_dim, got {base} and {dim}")
    return base, dim


def plain(base: float, dim: int) -> Rope:
    half = dim // 2
    return Rope(tuple((base ** (-np.arange(half) / half)).tolist()))


def given(frequencies: Sequence[float] | np.ndarray | jax.Array, head_dim: int) -> Rope:
    if isinstance(frequencies, jax.core.Tracer):
        raise TypeError("rope_frequencies is static, so compute it with NumPy")
    values = np.asarray(frequencies, np.float64)
    if values.ndim != 1 or not 1 <= len(values) <= head_dim // 2 or not np.isfinite(values).all():
        raise ValueError(f"rope_frequencies must hold 1 to {head_dim // 2} finite numbers, got {values}")
    return Rope(tuple(values.tolist()))


def scaled(base: float, dim: int, scaling: Mapping[str, Any]) -> Rope:
    """Every scaling divides the low frequencies by `factor`. They differ in which high ones they leave alone."""
    kind, settings = _checked_scaling(scaling)
    if kind == "default":
        return plain(base, dim)
    if kind == "longrope":
        raise ValueError("rope_type='longrope' is supported by Attention alone")
    frequencies = np.array(plain(base, dim).frequencies)
    if kind == "proportional":  # The later pairs stand still, and the others keep the frequencies of the whole dim.
        frequencies[int(settings.get("partial_rotary_factor", 1) * dim // 2) :] = 0
    slowed_share = np.ones_like(frequencies)
    amplitude = 1.0
    if kind == "llama3":
        turns = settings[_ORIGINAL_LENGTH] * frequencies / (2 * math.pi)  # of each wave, over the original length
        slowed_share = 1 - _ramp(turns, settings["low_freq_factor"], settings["high_freq_factor"])
    elif kind == "yarn":
        slowed_share = _yarn_share(base, dim, settings)
        amplitude = _yarn_amplitude(settings)
    mixed = frequencies * (1 - slowed_share) + frequencies / settings.get("factor", 1) * slowed_share
    return Rope(tuple(mixed.tolist()), amplitude)


def short_and_long(base: float, dim: int, scaling: Mapping[str, Any]) -> tuple[Rope, LongRope | None]:
    """`scaled`, and also "longrope", which has one divisor of each frequency for short documents and one for long."""
    kind, settings = _checked_scaling(scaling)
    if kind != "longrope":
        return scaled(base, dim, scaling), None

    def divided_by(name: str) -> tuple[float, ...]:
        if len(settings[name]) != dim // 2:
            raise ValueError(
                f"RoPE's {name} must have {dim // 2} numbers, one for each pair, got {len(settings[name])}"
            )
        return tuple(np.divide(plain(base, dim).frequencies, settings[name]).tolist())

    length = checks.count(f"RoPE's {_ORIGINAL_LENGTH}", int(settings[_ORIGINAL_LENGTH]), least=2)
    amplitude = settings.get("attention_factor", math.sqrt(1 + math.log(max(settings.get("factor", 1), 1), length)))
    short, long = divided_by("short_factor"), divided_by("long_factor")
    return Rope(short, amplitude), None if long == short else LongRope(long, length)


def _checked_scaling(scaling: Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
    if not isinstance(scaling, Mapping):
        raise TypeError(f"rope_scaling must be a mapping with a rope_type, got {scaling!r}")
    kind = scaling.get("rope_type")
    if kind not in _SCALINGS:
        raise ValueError(f"rope_type={kind!r} is not supported; those that are: {', '.join(map(repr, _SCALINGS))}")
    needed, optional = _SCALINGS[kind]
    stated = {name: value for name, value in scaling.items() if name != "rope_type" and value is not None}
    if missing := [name for name in needed if name not in stated]:
        raise ValueError(f"RoPE's {kind!r} scaling needs {', '.join(missing)}")
    if unknown := sorted(stated.keys() - {*needed, *optional}):
        raise ValueError(f"RoPE's {kind!r} scaling has no setting {', '.join(unknown)}")
    settings: dict[str, Any] = {
        name: _checked_setting(name, value, name in (*needed, "factor")) for name, value in stated.items()
    }
    if settings.get("partial_rotary_factor", 1) > 1:
        raise ValueError(f"RoPE's partial_rotary_factor must be at most 1, got {settings['partial_rotary_factor']}")
    if kind == "llama3" and settings["high_freq_factor"] < settings["low_freq_factor"]:
        raise ValueError(f"RoPE's high_freq_factor must be at least its low_freq_factor, got {dict(scaling)}")
    return kind, settings


def _checked_setting(name: str, value: object, refuses_zero: bool) -> float | list[float]:
    def positive(value: object) -> float:
        number = checks.number(name, value)
        if number < 0 or (number == 0 and refuses_zero):
            raise ValueError(f"RoPE's {name} must be positive, got {value}")
        return number

    if name not in ("short_factor", "long_factor"):
        return checks.flag(name, value) if name == "truncate" else positive(value)
    if not isinstance(value, list | tuple | np.ndarray):
        raise TypeError(f"RoPE's {name} must be a list with a number for each pair of dims, got {value!r}")
    return [positive(item) for item in value]


def _ramp(x: np.ndarray, start: float, stop: float) -> np.ndarray:
    """0 up to `start`, 1 from `stop` on, and a straight line between."""
    return np.clip((x - start) / ((stop - start) or 1e-3), 0, 1)


def _yarn_share(base: float, dim: int, settings: Mapping[str, float]) -> np.ndarray:
    """0 for pairs that turn over `beta_fast` times in the original length, 1 under `beta_slow`, and a ramp between."""

    def index_of(turns: float) -> float:
        return dim / 2 * math.log(settings[_ORIGINAL_LENGTH] / (2 * math.pi * turns), base)

    start = index_of(settings.get("beta_fast") or 32)
    stop = index_of(settings.get("beta_slow") or 1)
    if settings.get("truncate", True):
        start, stop = math.floor(start), math.ceil(stop)
    return _ramp(np.arange(dim // 2), max(start, 0), min(stop, dim - 1))


def _yarn_amplitude(settings: Mapping[str, float]) -> float:
    if "attention_factor" in settings:
        return settings["attention_factor"]
    growth = 0.1 * math.log(max(settings["factor"], 1))
    if settings.get("mscale") and settings.get("mscale_all_dim"):
        return (1 + growth * settings["mscale"]) / (1 + growth * settings["mscale_all_dim"])
    return 1 + growth


def checked_sections(sections: Sequence[int] | None) -> tuple[int, ...] | None:
    if sections is None:
        return None
    if not isinstance(sections, list | tuple) or len(sections) != 3:
        raise ValueError(f"rope_sections must count the pairs for the time, the height and the width, got {sections!r}")
    return tuple(checks.count("rope_sections", count, least=0) for count in sections)


def positions_by_pair(positions: jax.Array, sections: Sequence[int], pairs: int) -> jax.Array:
    """Deals a token's time, height and width, [batch, time, 3], to the pairs in turn, as Qwen3.5 does.

    Once the height or the width has had its section of the pairs, its further turns go to the time.
    """
    turn, coordinate = np.divmod(np.arange(pairs), 3)
    coordinate = np.where(turn < np.take(sections, coordinate), coordinate, 0)[None, None]
    time, height, width = jnp.split(positions, 3, 2)
    return jnp.where(coordinate == 0, time, jnp.where(coordinate == 1, height, width))


def rotate(x: jax.Array, positions: jax.Array, rope: Rope) -> jax.Array:
    """Rotates float32 [batch, time, heads, dim] by its positions, [batch, time] or [batch, time, pairs]."""
    half = len(rope.frequencies)
    steps = jax.tree.map(lambda vector: vector[None, None, None], phase_steps(rope))
    cos, sin = cos_and_sin(jnp.atleast_3d(positions)[:, :, None], steps, rope.amplitude)
    first, second, rest = jnp.split(x, [half, 2 * half], 3)
    return jnp.concatenate([*rotate_pairs(first, second, cos, sin), rest], 3)
