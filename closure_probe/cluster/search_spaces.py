"""Walk a `param_space`, to replace each value that Tune passes on without looking inside it."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

from closure_probe import paths
from closure_probe.advice.submissions import HEAVY_CONFIG_BYTES
from closure_probe.capture.sizing.counter import pickled_size
from closure_probe.compat import ray_tune
from closure_probe.compat.names import is_a
from closure_probe.paths import Path
from closure_probe.worker.labels import LOOK_INSIDE, Keys, replaced

_PLAIN = (int, float, bool, type(None))
_SECTIONS = (dict, list, tuple)
_MOST_KEYS = 256  # a longer dict is data, and no section of a config


def rewritten(
    space: Any,
    for_value: Callable[[Path, Any], Any],
    for_sampler: Callable[[Path, Any], Any] = lambda path, sampler: sampler,
    root: Path = paths.PARAM_SPACE,
) -> Any:
    """A search space with substitutes in it. `space` itself stays as it is.

    Args:
        for_value: Gives that of each constant, and of each option of a `choice` or `grid_search`.
        for_sampler: Gives that of the function in each `sample_from`.
    """

    def replace(keys: Keys, value: Any) -> Any:
        if not keys or (keys[-1] == "grid_search" and type(value) in (list, tuple)):
            return LOOK_INSIDE
        if is_plain(value):
            return value
        path = _path_to(keys, space, root)
        if not is_domain(value):
            return (
                LOOK_INSIDE if has_search(value) or _is_section(value) else for_value(path, value)
            )
        domain = copy.copy(value)
        if ray_tune.is_choice(domain):
            path /= paths.attribute("categories")
            domain.categories = rewritten(list(domain.categories), for_value, for_sampler, path)
        elif ray_tune.stays_on_driver(domain):
            domain.func = for_sampler(path, domain.func)
        return domain

    return replaced(space, replace)


def _path_to(keys: Keys, section: Any, path: Path) -> Path:
    for key in keys:
        path /= paths.nth_value([*section].index(key)) if paths.is_secret(key) else paths.item(key)
        section = section[key]
    return path


def uncopied(space: dict[Any, Any]) -> Any:
    """A search space whose deep copy has the very values that `space` has."""
    return rewritten(space, lambda _, value: _Uncopied(value))


class _Uncopied:
    def __init__(self, value: object) -> None:
        self._value = value

    def __deepcopy__(self, memo: object) -> object:
        return self._value


def is_plain(value: Any) -> bool:
    return type(value) in _PLAIN or (type(value) is str and len(value) < HEAVY_CONFIG_BYTES)


def is_domain(value: object) -> bool:
    return is_a(value, "ray.tune.search.sample.Domain")


def has_search(value: Any) -> bool:
    """Whether a container has something inside that Tune is to choose."""
    if not isinstance(value, dict) and type(value) not in _SECTIONS:
        return is_domain(value)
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
