"""Find what keeps an object alive, by going up through the garbage collector's referrers.

A search down from variables has to stop somewhere, and sees only what it knows how to open. Going
up has neither limit, but each step reads the whole heap. So all searches take their steps together,
and callers ask about only a few objects.
"""

from __future__ import annotations

import enum
import gc
import sys
import types
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from closure_probe import paths
from closure_probe.capture.objects.members import View, members
from closure_probe.compat.names import is_a
from closure_probe.paths import Path

_MOST_STEPS, _WIDEST_STEP = 80, 200
_TENSOR, _UNTELLING = "torch.Tensor", ("builtins", "collections", "functools", "torch")


class Held(enum.Enum):
    BY_VARIABLE = enum.auto()
    BY_TRACEBACK = enum.auto()
    """A variable holds an exception, whose traceback keeps the variables of finished calls."""
    BY_CYCLE = enum.auto()
    """No variable reaches it. It stays only until the collector runs."""
    BY_UNKNOWN = enum.auto()
    """The way up ends at a reference that the collector does not see, as in another thread."""


class Holder(NamedTuple):
    how: Held
    path: Path = Path()
    """As much of the way from a variable as can be typed. For a cycle, the class of a member."""

    def __str__(self) -> str:
        is_cycle = self.how is Held.BY_CYCLE
        return f"a reference cycle through {self.path}" if is_cycle else str(self.path)


def holders_of(targets: list[Any], variables: Mapping[int, Path]) -> list[Holder | None]:
    """The holder of each target, or None where no Python object refers to it.

    `variables` has the running frames' variables by the `id` of their values, since the collector
    does not see those. The caller must hold the targets in no other container than this list.
    """
    heap, wanted = _Heap(targets, variables), [id(target) for target in targets]
    for _ in range(_MOST_STEPS):
        ancestries = [heap.ancestry(target) for target in wanted]
        unsolved = [ancestry for ancestry in ancestries if not heap.has_variable(ancestry)]
        if not (tops := {key for keys in unsolved for key in keys} - heap.above.keys()):
            break
        heap.climb(sorted(tops)[:_WIDEST_STEP])
    return [heap.holder_of(target) for target in wanted]


class _Heap:
    """The part of the heap that lies above some objects. Only `_objects` refers to any of it."""

    def __init__(self, targets: list[Any], variables: Mapping[int, Path]) -> None:
        self._objects = {id(target): target for target in targets}
        self._variables, self._ours = dict(variables), {id(targets), id(self._objects)}
        self.above: dict[int, list[int]] = {}
        """For each object that was climbed from, a referrer for each reference to it."""

    def climb(self, keys: Sequence[int]) -> None:
        wanted, children = set(keys), tuple(self._objects[key] for key in keys)
        self.above.update({key: [] for key in keys})
        for parent in gc.get_referrers(*children):
            if parent is children or id(parent) in self._ours or _is_our_frame(parent):
                continue
            for child in filter(wanted.__contains__, map(id, gc.get_referents(parent))):
                self.above[child].append(id(parent))
            self._objects[id(parent)] = parent
            if type(parent) is dict and "__builtins__" in parent:
                self._add_globals(parent)

    def _add_globals(self, namespace: dict[str, Any]) -> None:
        module = str(namespace.get("__name__", "__main__"))
        for name, value in list(namespace.items()):
            if id(value) in self._objects and type(name) is str:
                qualified = paths.variable(module) / paths.attribute(name)
                path = paths.variable(name) if module == "__main__" else qualified
                self._variables.setdefault(id(value), path)

    def ancestry(self, target: int) -> dict[int, int | None]:
        """`target` and all that is known above it, nearest first, each with the one below it."""
        below: dict[int, int | None] = {target: None}
        pending = [target]
        for key in pending:
            for parent in self.above.get(key, ()):
                if parent not in below:
                    below[parent] = key
                    pending.append(parent)
        return below

    def has_variable(self, ancestry: Mapping[int, object]) -> bool:
        return not self._variables.keys().isdisjoint(ancestry)

    def holder_of(self, target: int) -> Holder | None:
        below = self.ancestry(target)
        if key := next((key for key in below if key in self._variables), None):
            start, chain = self._variables[key], []
            while key:
                chain.append(self._objects[key])
                key = below[key]
            return _spelled(start, chain)
        cycle = self._cycle_above(target) if all(map(self._is_accounted_for, below)) else []
        if not cycle:
            return Holder(Held.BY_UNKNOWN) if len(below) > 1 else None
        # The user's own class says more than a list or a bound method does.
        classes = [type(self._objects[key]) for key in cycle]
        best = min(classes, key=lambda cls: cls.__module__.partition(".")[0] in _UNTELLING)
        return Holder(Held.BY_CYCLE, paths.variable(best.__name__))

    def _is_accounted_for(self, key: int) -> bool:
        """Whether we have seen every reference to an object, which is the collector's own test.

        Native code, another thread's frame and a frozen heap all hold references unseen. Torch
        holds one to each tensor that it still uses.
        """
        if key not in self.above:
            return False
        ours = 2  # `_objects`, and the argument
        seen = len(self.above[key]) + ours
        return sys.getrefcount(self._objects[key]) <= seen or is_a(self._objects[key], _TENSOR)

    def _cycle_above(self, target: int) -> list[int]:
        way = [target]
        while parents := self.above[way[-1]]:
            if parents[0] in way:
                return way[way.index(parents[0]) :]
            way.append(parents[0])
        return []


def _is_our_frame(obj: object) -> bool:
    return type(obj) is types.FrameType and obj.f_globals is globals()


def _spelled(path: Path, chain: list[Any]) -> Holder:
    """The holder for a chain of references, which begins with the value of the variable `path`."""
    positions, at = {id(link): position for position, link in enumerate(chain)}, 0
    for position, link in enumerate(chain):
        # A function's variable has a path of its own. That helps where the way cannot be typed,
        # but would hide the list that the function is in.
        is_in_container = any(step.kind == "item" for step in path.steps)
        if position == at or (position > at and type(link) is types.FunctionType):
            # One step of a path may pass several links, such as an object's `__dict__`.
            steps = ((positions.get(id(m.value), 0), m.path) for m in members(link, View()))
            farthest, step = max(steps, key=lambda pair: pair[0], default=(0, path))
            if farthest > position and (not is_in_container if step.root else position == at):
                at, path = farthest, path / step
    has_traceback = any(type(link) is types.TracebackType for link in chain)
    return Holder(Held.BY_TRACEBACK if has_traceback else Held.BY_VARIABLE, path)
