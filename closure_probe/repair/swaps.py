"""Replace one reference to an object in a pickle, and leave its other references alone.

`self.best` may be the same object as `self.model`, or a short text that pickle also uses as a name.
So leaving `self.best` behind is a change to `self`: to its reduction, or for a built-in container
to a copy of it. Only the containers on the way to the reference are copied.
"""

from __future__ import annotations

import collections
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from closure_probe import paths
from closure_probe.capture.objects.members import columns_of
from closure_probe.paths import Step

_NESTING = (dict, collections.OrderedDict, list, tuple)
"""What a reduction wraps an object's members in."""
_DEEPEST, _LONG = 5, 10_000

KeyPath = tuple[Any, ...]
"""The keys that lead to a value through nested containers."""


class Swap(NamedTuple):
    step: Step
    """How the holder refers to `old`."""
    old: Any
    new: Any


def in_container(container: Any, swaps: Iterable[Swap]) -> Any:
    """A copy of a built-in container with the swaps made."""
    columns = list(map(list, columns_of(container)))
    is_dict = type(container) is dict
    positions = {k: n for n, k in enumerate(columns[0]) if paths.is_literal(k)} if is_dict else {}
    for (kind, key), _, new in swaps:
        position = positions[key] if is_dict and kind == "item" else key
        columns[0 if kind == "nth" else -1][position] = new
    return dict(zip(*columns, strict=True)) if is_dict else type(container)(columns[0])


def in_reduction(
    reduction: tuple[Any, ...], swaps: Sequence[Swap]
) -> tuple[tuple[Any, ...], list[Swap]]:
    """Return a copy of a reduction with the swaps made, and the swaps whose objects it had."""
    function, args, state, items, pairs, setter = (*reduction, None, None, None, None)[:6]
    parts = args, state, items and list(items), pairs and dict(pairs)
    placed = _routes(parts, swaps)
    args, state, items, pairs = _replaced(parts, {route: s.new for route, s in placed.items()})
    items, pairs = None if items is None else iter(items), pairs and iter(pairs.items())
    return (function, args, state, items, pairs or None, setter), list(placed.values())


def _routes(parts: tuple[Any, ...], swaps: Sequence[Swap]) -> dict[KeyPath, Swap]:
    """Find where each swap goes: the nearest reference under its key, or else under any key."""
    # A module files its numbered layers under texts.
    unplaced = {(id(swap.old), str(swap.step.key)): swap for swap in swaps}
    others: dict[int, collections.deque[KeyPath]] = {id(s.old): collections.deque() for s in swaps}
    unseen, placed = set(others), {}
    pending: list[tuple[Any, KeyPath]] = [(parts, ())]
    for container, route in pending:
        if not unplaced:
            break
        if len(container) > _LONG and len(route) > 1 and not unseen:
            continue
        for key, value in _items(container):
            if id(value) in others:
                unseen.discard(id(value))
                name = str(key) if paths.is_literal(key) else ""
                if swap := unplaced.pop((id(value), name), None):
                    placed[(*route, key)] = swap
                else:
                    others[id(value)].append((*route, key))
            elif type(value) in _NESTING and len(route) < _DEEPEST:
                pending.append((value, (*route, key)))
    for swap in unplaced.values():
        if nearest := others[id(swap.old)]:
            placed[nearest.popleft()] = swap
    return placed


def _items(container: Any) -> list[tuple[Any, Any]]:
    return list(container.items() if isinstance(container, dict) else enumerate(container))


def _replaced(container: Any, changes: dict[KeyPath, Any]) -> Any:
    """A copy of `container` that has each of the new values at the end of its route."""
    if () in changes:
        return changes[()]
    by_key: dict[Any, dict[KeyPath, Any]] = collections.defaultdict(dict)
    for (key, *rest), new in changes.items():
        by_key[key][tuple(rest)] = new
    copy = list(container) if type(container) is tuple else container.copy()
    for key, below in by_key.items():
        copy[key] = _replaced(container[key], below)
    return tuple(copy) if type(container) is tuple else copy
