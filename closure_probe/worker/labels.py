"""The label that stands for a value in a config, and the walk that exchanges things in a config.

Tune saves labels in its files, which any process may read.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from closure_probe.shipping import shipped

Keys = tuple[Any, ...]
"""The keys and indices that lead from a config to something in it."""

LOOK_INSIDE = object()


class MovedByClosureProbe:
    def __init__(self, path: str, what: str) -> None:
        self.closure_probe_path, self.what = path, what

    def __repr__(self) -> str:
        return f"<{self.closure_probe_path}: {self.what}>"

    def __eq__(self, other: object) -> bool:
        return is_label(other) and repr(other) == repr(self)

    def __bool__(self) -> bool:
        """Restarting a trial, Tune takes any true object here for a placeholder of its own."""
        return False

    def __hash__(self) -> int:
        return hash(self.closure_probe_path)

    def __reduce__(self) -> tuple[Any, ...]:
        return shipped(MovedByClosureProbe), (self.closure_probe_path, self.what), vars(self)


def is_label(value: object) -> bool:
    """It goes by the class's name, since a label that was loaded has a class of its own."""
    return type(value).__name__ == MovedByClosureProbe.__name__


def replaced(config: Any, replace: Callable[[Keys, Any], Any], keys: Keys = ()) -> Any:
    """`config` with things replaced. It is copied only as far as anything in it changes.

    `replace` returns what is to stand at some keys, or `LOOK_INSIDE`. We then go on into a dict, a
    list or a tuple, and keep anything else.
    """
    if (new := replace(keys, config)) is not LOOK_INSIDE:
        return new
    is_dict = isinstance(config, dict)
    if not is_dict and type(config) not in (list, tuple):
        return config
    changes = {}
    for key, old in dict.items(config) if is_dict else enumerate(config):
        if (new := replaced(old, replace, (*keys, key))) is not old:
            changes[key] = new
    if not changes:
        return config
    if not is_dict:
        return type(config)(changes.get(index, old) for index, old in enumerate(config))
    copy = type(config)(config) if type(config).__module__.startswith("ray.") else config.copy()
    copy.update(changes)
    return copy


def labels_replaced(config: Any, value_of: Callable[[Any], Any]) -> Any:
    return replaced(config, lambda _, item: value_of(item) if is_label(item) else LOOK_INSIDE)


def labels_in(config: Any) -> list[Any]:
    found: list[Any] = []
    labels_replaced(config, found.append)
    return found
