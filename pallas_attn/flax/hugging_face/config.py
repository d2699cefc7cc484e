"""Typed access to a model's config. Each error names the key, what it was and what would do."""

import numbers
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from pallas_attn.core import checks

Config: TypeAlias = Mapping[str, Any]  # a parsed config.json


class ConfigReader:
    """Reads a config, and collects the warnings that `from_hf` and `to_hf` then give.

    A missing key takes its value from `defaults`. A default may be a function of this reader, for a size that follows
    from other sizes. Such a default also replaces a null, as it does in transformers.
    """

    def __init__(self, config: Config, defaults: Config) -> None:
        self.stated = config
        self.defaults = defaults
        self.warnings: list[str] = []

    def get(self, name: str) -> Any:
        default = self.defaults.get(name)
        if callable(default):
            return default(self) if self.stated.get(name) is None else self.stated[name]
        return self.stated.get(name, default)

    def overridden(self, values: Config) -> "ConfigReader":
        """A reader in which these values replace the stated ones. It adds to this reader's warnings."""
        reader = ConfigReader({**self.stated, **values}, self.defaults)
        reader.warnings = self.warnings
        return reader

    def _required(self, name: str) -> Any:
        if (value := self.get(name)) is None:
            raise ValueError(f"config lacks {name}" + (", which is null" if name in self.stated else ""))
        return value

    def count(self, name: str, least: int = 1) -> int:
        value = self._required(name)
        if isinstance(value, bool) or not isinstance(value, numbers.Integral):
            raise TypeError(f"config's {name} must be an integer, with no quotes or decimal point, got {value!r}")
        return checks.count(f"config's {name}", value, least)

    def optional_count(self, name: str) -> int | None:
        return None if self.get(name) is None else self.count(name)

    def number(self, name: str) -> float:
        return positive_number(name, self._required(name))

    def optional_number(self, name: str) -> float | None:
        return None if self.get(name) is None else self.number(name)

    def flag(self, name: str) -> bool:
        self.require_one_of(name, True, False)
        return bool(self.get(name))

    def switch(self, name: str, otherwise: bool) -> bool:
        """A flag that only some families read, which list it in their defaults. For the others it is `otherwise`."""
        return self.flag(name) if name in self.defaults else otherwise

    def section(self, name: str) -> Config:
        """A nested mapping, which is empty if the key is missing or null."""
        value = self.get(name)
        if not isinstance(value, Mapping | None):
            raise TypeError(f"config's {name} must be a mapping or null, got {value!r}")
        return value or {}

    def sequence(self, name: str, item_type: type) -> Sequence[Any]:
        """A list, which is empty if the key is missing or null."""
        value = self.get(name) or []
        if not isinstance(value, list | tuple) or not all(isinstance(item, item_type) for item in value):
            raise TypeError(f"config's {name} must be a list of {item_type.__name__}, got {value!r}")
        return value

    def require_one_of(self, name: str, *supported: object) -> None:
        """Refuses an option that the layer cannot honour. A missing or null option always passes."""
        if self.get(name) not in (None, *supported):
            wanted = " or ".join(map(repr, supported)) or "None"
            raise ValueError(f"config's {name} must be {wanted}, got {self.get(name)!r}")

    def of_another_family(self, name: str, owner: str) -> ValueError:
        """The error for a key which shows that the weights were trained as another family's."""
        return ValueError(
            f"config's {name}={self.get(name)!r} belongs to model_type={owner!r}, and not to "
            f"{self.get('model_type')!r}; state the model's own model_type, or remove {name}"
        )

    def warn_if_ignored(self, *names: str) -> None:
        """Warns of each option that is switched on although transformers never reads it for this family."""
        for name in names:
            if name not in self.defaults and self.get(name):
                self.warnings.append(
                    f"config's {name}={self.get(name)!r} is ignored, as transformers ignores it for this model_type"
                )


def positive_number(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"config's {name} must be a number, with no quotes, got {value!r}")
    if (number := checks.number(f"config's {name}", value)) <= 0:
        raise ValueError(f"config's {name} must be positive, got {value}")
    return number
