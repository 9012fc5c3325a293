"""Replace one reference in a pickle, and none of the object's others.

`self.best` may be the same object as `self.model`, or a short text that pickle also uses as a name.
So leaving it behind is a change to its holder: to the holder's reduction, or to a built-in
container's twin. Either is copied as far as it changes.
"""

from __future__ import annotations

import ast
import collections
import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from closure_probe import paths
from closure_probe.capture.naming.entries import Capture, Entry
from closure_probe.capture.objects.members import Member

CONTAINERS = (dict, list, tuple, set, frozenset)

_GLUE = (dict, collections.OrderedDict, list, tuple)
_GLUE_LEVELS = 5
_LONGEST_GLUE = 10_000


class Swap(NamedTuple):
    key: Any
    """What the holder calls the reference, where it has a word for it."""
    old: Any
    new: Any


def matching(
    capture: Capture, patterns: Sequence[str], matched: set[str]
) -> Iterator[tuple[str, Entry, Member]]:
    """The outermost references whose paths match, each with its holder.

    `matched` gains the patterns that match anything, outermost or not.
    """
    matchers = {pattern: paths.matcher(pattern) for pattern in patterns}
    gone: set[Entry] = set()
    for entry in capture.entries[1:] if patterns else ():
        stays = False
        for path, holder, member in _ways_to(entry):
            hits = {pattern for pattern, matches in matchers.items() if matches(path)}
            matched |= hits
            is_cut = hits and member.binding != id(member.value)  # a class is not a reference
            if holder not in gone and is_cut:
                yield path, holder, member
            stays |= holder not in gone and not is_cut
        if not stays:
            gone.add(entry)


def _ways_to(entry: Entry) -> Iterator[tuple[str, Entry, Member]]:
    """Each named reference to an entry, with its holder."""
    assert entry.parent is not None
    yield entry.path, entry.parent, entry.member
    for holder, member in entry.aliases:
        yield member.step(holder.path, member.key), holder, member


def locate(holder: Entry, member: Member) -> tuple[int, Any]:
    """The `id` of what has a named reference, and the key under which it has it.

    A variable is held by its cell, its module's globals, its function, class or `partial`.
    """
    if type(member.binding) is tuple:
        anchor, name = member.binding
        return anchor, name.removeprefix(".")
    if type(member.binding) is int:
        return member.binding, None
    if member.step is paths.suffix and member.key.startswith("["):
        with contextlib.suppress(ValueError, SyntaxError):
            return id(holder.value), ast.literal_eval(member.key[1:-1])
    if member.step is paths.attribute and member.key in getattr(type(holder.value), "_fields", ()):
        return id(holder.value), 1 + type(holder.value)._fields.index(member.key)  # after the class
    is_text = member.step is paths.suffix
    return id(holder.value), member.key.removeprefix(".") if is_text else member.key


def in_container(container: Any, swap: Swap) -> Any:
    """A copy of a built-in container with the swap made."""
    if type(container) in (set, frozenset):
        return type(container)(swap.new if each is swap.old else each for each in container)
    keys = [key for key, value in _items(container) if value is swap.old]
    named = [key for key in keys if _is_named(key, swap)]
    return _replaced(container, (named or keys)[:1], swap.new) if keys else container


def in_reduction(reduction: tuple[Any, ...], swap: Swap) -> tuple[Any, ...]:
    """A copy of a reduction with the swap made."""
    function, args, state, items, pairs, setter = (*reduction, None, None, None, None)[:6]
    items, pairs = items and list(items), pairs and dict(pairs)
    parts = args, state, items, pairs
    if route := _route(parts, swap):
        args, state, items, pairs = _replaced(parts, route, swap.new)
    items = None if items is None else iter(items)
    return function, args, state, items, None if pairs is None else iter(pairs.items()), setter


def _route(parts: tuple[Any, ...], swap: Swap) -> list[Any]:
    """The keys that lead to the nearest reference with the swap's key, or else to the nearest."""
    nearest: list[Any] = []
    pending: list[tuple[Any, list[Any]]] = [(parts, [])]
    for container, route in pending:
        for key, value in _items(container):
            if value is swap.old:
                if _is_named(key, swap):
                    return [*route, key]
                nearest = nearest or [*route, key]
            elif len(route) < _GLUE_LEVELS and _is_glue(value, is_top=not route):
                pending.append((value, [*route, key]))
    return nearest


def _is_glue(value: Any, *, is_top: bool) -> bool:
    return type(value) in _GLUE and (is_top or len(value) <= _LONGEST_GLUE)


def _is_named(key: Any, swap: Swap) -> bool:
    """A module files its numbered layers under texts."""
    return paths.is_literal(key) and key in (swap.key, str(swap.key))


def _items(container: Any) -> list[tuple[Any, Any]]:
    return list(container.items() if isinstance(container, dict) else enumerate(container))


def _replaced(container: Any, route: list[Any], new: Any) -> Any:
    key, *rest = route
    copy = list(container) if type(container) is tuple else container.copy()
    copy[key] = _replaced(container[key], rest, new) if rest else new
    return tuple(copy) if type(container) is tuple else copy
