"""Walk a `param_space`, to replace each value that Tune passes on without looking inside it."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from closure_probe import paths
from closure_probe.advice.submissions import HEAVY_CONFIG_BYTES
from closure_probe.capture.sizing.counter import pickled_size
from closure_probe.compat import ray_tune
from closure_probe.compat.classes import is_a
from closure_probe.paths import Path

_PLAIN = (int, float, bool, type(None))
_SECTIONS = (dict, list, tuple)
_MOST_KEYS = 256  # a longer dict is data, and no section of a config


class Rewriter(NamedTuple):
    """Copies a search space. Each function gives the substitute for what is at a path."""

    for_value: Callable[[Path, Any], Any]
    """For each constant, and each option of a `choice` or `grid_search`."""
    for_sampler: Callable[[Path, Any], Any]
    """For the function in each `sample_from`."""

    def section(self, section: Any, path: Path = paths.PARAM_SPACE) -> Any:
        if not isinstance(section, dict):
            return type(section)(self._each(section, path))
        new = section.copy()
        for position, (key, value) in enumerate(section.items()):
            step = paths.nth_value(position) if paths.is_secret(key) else paths.item(key)
            is_grid = key == "grid_search" and type(value) in (list, tuple)
            new[key] = (self._each if is_grid else self._one)(value, path / step)
        return new

    def _each(self, values: Iterable[Any], path: Path) -> list[Any]:
        return [self._one(value, path / paths.item(n)) for n, value in enumerate(values)]

    def _one(self, value: Any, path: Path) -> Any:
        if is_plain(value):
            return value
        if _is_domain(value):
            return self._domain(value, path)
        if has_search(value) or _is_section(value):
            return self.section(value, path)
        return self.for_value(path, value)

    def _domain(self, domain: Any, path: Path) -> Any:
        new = copy.copy(domain)
        if ray_tune.is_choice(domain):
            new.categories = self._each(domain.categories, path / paths.attribute("categories"))
        elif ray_tune.stays_on_driver(domain):
            new.func = self.for_sampler(path, domain.func)
        return new


def uncopied(space: dict[Any, Any]) -> Any:
    """A search space whose deep copy has the very values that `space` has."""
    return Rewriter(lambda _, value: _Uncopied(value), lambda _, sampler: sampler).section(space)


class _Uncopied:
    def __init__(self, value: object) -> None:
        self._value = value

    def __deepcopy__(self, memo: object) -> object:
        return self._value


def is_plain(value: Any) -> bool:
    return type(value) in _PLAIN or (type(value) is str and len(value) < HEAVY_CONFIG_BYTES)


def _is_domain(value: object) -> bool:
    return is_a(value, "ray.tune.search.sample.Domain")


def has_search(value: Any) -> bool:
    """Whether a container has something inside that Tune is to choose."""
    if not isinstance(value, dict) and type(value) not in _SECTIONS:
        return _is_domain(value)
    if isinstance(value, dict) and "grid_search" in value:
        return True
    items = value.values() if isinstance(value, dict) else value
    return not set(map(type, items)) <= {*_PLAIN, str} and any(map(has_search, items))


def _is_section(value: Any) -> bool:
    """Whether to move only the heavy values in a dict, because the rest of it is light."""
    if type(value) is not dict or len(value) > _MOST_KEYS:
        return False
    sizes = (pickled_size(item) or 0 for item in value.values() if type(item) not in _PLAIN)
    return sum(size for size in sizes if size < HEAVY_CONFIG_BYTES) < HEAVY_CONFIG_BYTES
