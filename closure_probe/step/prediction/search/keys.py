"""One key of a search space, with the values that it can take."""

from __future__ import annotations

import numbers
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

Values = dict[str, Any]
"""A number for each key, by its name. For an option that is no number, that is its position."""


@dataclass(frozen=True, eq=False)
class Key:
    path: tuple[Any, ...]
    kind: Literal["whole", "real", "other"]
    values: tuple[Any, ...]
    """All of them, or for a range its two ends. Numbers are in rising order."""
    draws: tuple[Any, ...] = ()
    """For a range, a sample of it as Tune would draw it."""
    options: tuple[Any, ...] = ()
    """For the kind "other", what each position stands for."""

    @classmethod
    def among(cls, path: tuple[Any, ...], options: list[Any]) -> Key:
        if all(map(_is_number, options)):
            is_whole = all(isinstance(n, numbers.Integral) and n > 0 for n in options)  # type: ignore[operator]
            values = sorted({*map(int, options)} if is_whole else {*options})
            return cls(path, "whole" if is_whole else "real", tuple(values))
        return cls(path, "other", tuple(range(len(options))), options=tuple(options))

    @property
    def name(self) -> str:
        return "/".join(map(str, self.path))

    @property
    def low(self) -> Any:
        return self.values[0]

    @property
    def high(self) -> Any:
        return self.values[-1]

    def actual(self, value: Any) -> Any:
        """What the trainable gets for `value`."""
        return self.options[value] if self.kind == "other" else value

    def spelled(self, value: Any) -> str:
        actual = self.actual(value)
        if _is_number(actual):
            return f"{actual:,}" if self.kind == "whole" else f"{actual:g}"
        is_plain = actual is None or type(actual) in (str, bool, tuple, list)
        return str(actual if is_plain else getattr(actual, "__name__", f"option {value}"))

    def value_in(self, config: Mapping[str, Any]) -> Any:
        """This key's value in a config, which may be nested, or flat with names such as "a/b"."""
        found: Any = config
        try:
            for step in [self.name] if self.name in config else self.path:
                found = found[step]
        except (LookupError, TypeError):
            raise KeyError(f"The config lacks {self.name}, which changes the need.") from None
        if self.kind != "other":
            if not _is_number(found):
                raise TypeError(f"{self.name} must be a number, not {found!r}.")
            return found
        for position, option in enumerate(self.options):
            if option is found or (option == found) is True:
                return position
        known = ", ".join(map(self.spelled, self.values))
        raise ValueError(f"{self.name} must be one of the options that were run: {known}.")


def _is_number(value: object) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)
