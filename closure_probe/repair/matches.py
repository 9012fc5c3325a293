"""Find every reference that a pattern of `leave` names, on the live objects.

A report samples long containers, and lists a shared object once. This search does neither. It goes
wherever a pattern could still match, so its cost follows the pattern and not the whole capture.
"""

from __future__ import annotations

import collections
import gc
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from closure_probe import paths
from closure_probe.capture.naming.entries import NOTABLE_BYTES, Capture
from closure_probe.capture.objects.members import (
    ATOMS,
    CONTAINERS,
    Columns,
    Item,
    View,
    members,
    rows_of,
)
from closure_probe.capture.objects.variables import Binding, Member
from closure_probe.capture.objects.wrappers import is_class, is_code, layers, name_of
from closure_probe.capture.sizing.counter import pickled_size
from closure_probe.capture.sizing.reducer import NOTHING, Reducer
from closure_probe.paths import Path, Patterns, Progress

Rebuild = Callable[[Any], tuple[Any, ...] | None]

_TEXTS: frozenset[type] = frozenset({str, bytes, bytearray})
_PLAIN_LEVELS = 4


class Visit(NamedTuple):
    """An object that the search has reached, under one of its names."""

    value: Any
    path: Path
    progress: Progress
    made_by: tuple[tuple[object, tuple[Any, ...]], ...] = ()
    """The objects on the way whose reductions it is a part of, each with that reduction.

    `__getstate__` may make a new copy each time, so only those very reductions have this object.
    """


class Match(NamedTuple):
    holder: Any
    member: Member
    visit: Visit
    patterns: list[str]


class PatternSearch:
    def __init__(self, capture: Capture, code: Iterable[Any], rebuild: Rebuild | None) -> None:
        """`code` is the pickle's functions and classes.

        `rebuild` gives a repaired object's reduction.
        """
        self._capture, self._rebuild = capture, rebuild
        self._variables = [(holder.value, member) for holder, member in capture.variables]
        self._variables += self._variables_of_unsampled(code)
        self._variables = [pair for pair in self._variables if _has_path(pair[1].value)]
        self._names = [capture.path_of_variable(member) for _, member in self._variables]

    def matches(self, given: Sequence[str]) -> Iterator[Match]:
        """The outermost references whose paths match, nearest first."""
        patterns, root = Patterns(given), self._capture.root
        view = _WholeView(self._rebuild, skips_plain_data=not patterns.may_end_at_item)
        pending: collections.deque[Visit] = collections.deque()
        if not (is_code(root.value) or is_class(root.value)):  # code has only variables
            pending.append(Visit(root.value, root.path, patterns.after(frozenset(), root.path)))
        seen: dict[tuple[int, Progress], object] = {}  # it keeps them alive, since ids are keys

        def follow(holder: Any, member: Member, visit: Visit) -> Iterator[Match]:
            if (found := patterns.matched(visit.progress)) and _can_be_named(member):
                yield Match(holder, member, visit, found)
            elif type(visit.value) not in _TEXTS and (id(visit.value), visit.progress) not in seen:
                seen[id(visit.value), visit.progress] = visit.value
                pending.append(visit)

        for (holder, member), name in zip(self._variables, self._names, strict=True):
            if progress := patterns.after(frozenset(), name):
                yield from follow(holder, member, Visit(member.value, name, progress))
        while pending:
            above = pending.popleft()
            if not above.progress:
                continue
            for member in self._members(above.value, view):
                progress = patterns.after(above.progress, member.path)
                if progress and _has_path(member.value):
                    made_by = above.made_by
                    if member.path.steps and member.path.steps[0].kind == "pickled":
                        made_by += ((above.value, view.reduction_of(above.value)),)
                    visit = Visit(member.value, above.path / member.path, progress, made_by)
                    yield from follow(above.value, member, visit)

    def _members(self, obj: Any, view: View) -> Iterable[Member]:
        """The attributes and items of `obj`.

        Variables are left out: the search starts from all of them.
        """
        if type(obj) in CONTAINERS:
            return members(obj, view)
        if is_code(obj):
            return ()
        found = members(obj, view, self._capture.describers.describe(obj))
        return (member for member in found if not member.path.root)

    def _variables_of_unsampled(self, code: Iterable[Any]) -> Iterator[tuple[Any, Member]]:
        view = _WholeView(self._rebuild, skips_plain_data=False)
        unsampled = [obj for obj in code if id(obj) not in self._capture.graph.vertices]
        wrapped = {id(layer) for outer in unsampled for layer in layers(outer)[1:]}
        for outer in unsampled:
            if is_class(outer) and view.sees_into(outer):
                yield (
                    outer,
                    Member(paths.variable(name_of(outer)), outer, Binding("class", id(outer))),
                )
            elif is_code(outer) and id(outer) not in wrapped:
                yield from zip(itertools.repeat(outer), members(outer, view))


class _WholeView(View):
    """All that is in the pickle, whether or not a report has sampled it."""

    def __init__(self, rebuild: Rebuild | None, *, skips_plain_data: bool) -> None:
        self._reducer, self._rebuild = Reducer(), rebuild
        self._skips_plain_data = skips_plain_data
        self._reductions: dict[int, tuple[Any, ...]] = {}

    def pick(self, container: object, columns: Columns) -> Iterable[Item]:
        plain = ATOMS | _TEXTS if self._skips_plain_data else ATOMS
        values = list(itertools.chain(*columns))
        levels = _PLAIN_LEVELS if self._skips_plain_data else 1
        return () if _has_only(values, plain, levels) else rows_of(columns)

    def sees_into(self, code: Any) -> bool:
        try:
            reduction = self._reducer.reduce(code)
        except Exception:
            return False
        return not isinstance(reduction, str) and reduction[2] is not None

    def reduction_of(self, obj: object) -> tuple[Any, ...]:
        if id(obj) not in self._reductions:
            try:
                self._reductions[id(obj)] = self._reduce(obj)
            except Exception:  # measuring has reported that
                self._reductions[id(obj)] = NOTHING
        return self._reductions[id(obj)]

    def _reduce(self, obj: object) -> tuple[Any, ...]:
        if rebuilt := self._rebuild and self._rebuild(obj):
            return (*rebuilt, None)[:3]
        if is_code(obj) or is_class(obj) or self._reducer.blank_for(obj):
            return NOTHING
        reduction = self._reducer.reduce(obj)
        return NOTHING if isinstance(reduction, str) else reduction[:3]

    def is_notable(self, value: Any) -> bool:
        return type(value) not in _TEXTS or len(value) >= NOTABLE_BYTES


def _has_only(values: list[Any], classes: frozenset[type], levels: int) -> bool:
    """Whether `values` are all of those classes, or containers of them. It runs at C's speed."""
    for _ in range(levels):
        present = set(map(type, values))
        if not present <= classes | CONTAINERS:
            return False
        if present <= classes:
            return True
        values = gc.get_referents(*dict(zip(map(id, values), values, strict=True)).values())
    return False


def _has_path(value: object) -> bool:
    return type(value) not in ATOMS and not (type(value) is tuple and not value)


def _can_be_named(member: Member) -> bool:
    """Whether a report could show a path for `member`.

    It shows none for small parts of a reduction.
    """
    if not any(step.kind in ("pickled", "nth") for step in member.path.steps):
        return True
    size = pickled_size(member.value)
    return size is None or size >= NOTABLE_BYTES
