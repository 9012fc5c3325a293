"""The references that `leave` takes out of a pickle, each with the placeholder in its place."""

from __future__ import annotations

import collections
import functools
import types
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

from closure_probe.capture.objects.members import CONTAINERS
from closure_probe.capture.objects.references import Member
from closure_probe.capture.sizing.changes import Reduce
from closure_probe.paths import Path, Step
from closure_probe.repair import swaps
from closure_probe.repair.deferred import BY_REQUEST, placeholder
from closure_probe.repair.matches import Match, PatternSearch
from closure_probe.repair.swaps import Swap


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
            self.twins[key] = swaps.in_container(container, self._swaps[key])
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
        reduction, made = swaps.in_reduction(reduction, due)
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
