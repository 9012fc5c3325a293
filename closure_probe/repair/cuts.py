"""The references that `leave` takes out of a pickle, each with the placeholder in its place."""

from __future__ import annotations

import collections
import functools
import types
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

from closure_probe import paths
from closure_probe.capture.objects.members import CONTAINERS, columns_of
from closure_probe.capture.objects.variables import Member
from closure_probe.capture.sizing.reducer import Reduce
from closure_probe.paths import Path, Step
from closure_probe.repair.matches import Match, PatternSearch
from closure_probe.repair.placeholders import BY_REQUEST, placeholder


class Cuts:
    def __init__(self) -> None:
        self.matched: set[str] = set()
        """The patterns that named anything."""
        self.twins: dict[int, Any] = {}
        """By `id`, the copy to pickle in place of a built-in container."""
        self.classes: set[type] = set()
        """Those of the other holders."""
        self._paths: dict[int, Path] = {}  # by the `id` of each placeholder
        self._references: set[Hashable] = set()
        self._swaps: dict[int, list[Swap]] = collections.defaultdict(list)
        self._reductions: dict[int, tuple[Any, ...]] = {}
        self._tried: set[int] = set()
        self._made: set[int] = set()
        self._matches: list[Match] = []  # ids are keys, so none may be reused

    def __bool__(self) -> bool:
        return bool(self._paths)

    @property
    def paths(self) -> list[Path]:
        """Where the worker will have a placeholder."""
        missed = self._tried - self._made
        return [path for key, path in self._paths.items() if key not in missed]

    @property
    def out_of_reach(self) -> list[Path]:
        """What a pattern named and we could not cut, since its holder's reduction hides it."""
        missed = self._tried - self._made
        return [path for key, path in self._paths.items() if key in missed]

    def add_all(self, search: PatternSearch, patterns: Sequence[str]) -> None:
        containers = {}
        for match in search.matches(patterns):
            self.matched.update(match.patterns)
            if self._add(match) and type(match.holder) in CONTAINERS:
                containers[id(match.holder)] = match.holder
        for key, container in containers.items():
            self.twins[key] = in_container(container, self._swaps[key])
        if self:  # a pattern may name only what goes with another's match
            self.matched.update(
                [p for p in patterns if p not in self.matched and any(search.matches([p]))]
            )

    def has(self, holder: object, member: Member) -> bool:
        """Whether `member` is a reference that is cut, or the placeholder for one."""
        return id(member.value) in self._paths or member.reference_in(holder) in self._references

    def applied(self, obj: Any, reduction: Any, plainly: Reduce) -> Any:
        """Make the cuts in the reduction of `obj`.

        `reduction` is a repair's, or None for the plain one.
        """
        due = self._swaps.get(id(obj), [])
        if type(obj) is types.FunctionType:
            due = due + self._swaps.get(id(obj.__globals__), [])
        if not due and id(obj) not in self._reductions:
            return reduction
        if not isinstance(reduction := reduction or plainly(obj), tuple):
            return None
        if searched := self._reductions.get(id(obj)):
            reduction = (*searched, *reduction[3:])
        reduction, made = in_reduction(reduction, due)
        self._tried.update(_placeholders(due))
        self._made.update(_placeholders(made))
        return reduction

    def _add(self, match: Match) -> bool:
        holder, member, visit, _ = match
        binding, reference = member.binding, member.reference_in(holder)
        if reference in self._references or (binding and binding.kind == "class"):
            return False
        left = placeholder(visit.path, member.value, BY_REQUEST)
        swap = Swap(_step(holder, member), member.value, left)
        self._swaps[binding.owner if binding else id(holder)].append(swap)
        self._reductions.update((id(maker), reduction) for maker, reduction in visit.made_by)
        self.classes.update(type(maker) for maker, _ in visit.made_by)
        self.classes |= {type(holder), types.CellType, types.MethodType, functools.partial}
        self._paths[id(left)] = visit.path
        self._references.add(reference)
        self._matches.append(match)
        return True


def _placeholders(some: Iterable[Swap]) -> Iterable[int]:
    return (id(swap.new) for swap in some)


def _step(holder: Any, member: Member) -> Step:
    """The step by which the holder's reduction has `member`."""
    if member.binding or not member.path.steps:
        return Step("attribute", member.binding and member.binding.name)
    step = member.path.steps[-1]
    is_field = issubclass(type(holder), tuple) and step.kind == "attribute"
    if is_field and step.key in (fields := getattr(type(holder), "_fields", ())):
        return Step("item", 1 + fields.index(step.key))  # the class comes first
    return step


# Replace one reference to an object in a pickle, and leave its other references alone.
#
# `self.best` may be the same object as `self.model`, or a short text that pickle also uses as a
# name. So leaving `self.best` behind is a change to `self`: to its reduction, or for a built-in
# container to a copy of it. Only the containers on the way to the reference are copied.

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
