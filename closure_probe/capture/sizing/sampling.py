"""Choose the objects that are worth *opening*, which is to look at their parts in Python.

Opening an object costs about a hundred times what pickling it does. So sampling opens objects
breadth first, for as long as a fixed allowance lasts. That covers the top of a capture, whatever
its shape. Code and *notable* objects, such as tensors and modules, are opened wherever they are
met, because findings are about them. All else is left to the C pickler. Where that meets something
heavy, notable or unpicklable, `unsampled` has it opened too.
"""

from __future__ import annotations

import functools
import heapq
import itertools
import math
import types
from collections.abc import Iterable
from typing import Any

from closure_probe.capture.sizing.counter import Omit
from closure_probe.capture.sizing.layout import ATOM_SIZES, LEAF_SIZES, LONG, Layout, lay_out
from closure_probe.capture.sizing.reducer import Reducer
from closure_probe.compat import ray_store
from closure_probe.compat.names import loaded_class

ALLOWANCE = 600
"""About how many objects of plain data are opened in a capture that is not small."""

_REFERENCE_COST = 0.1
_CONTAINERS = frozenset({dict, list, tuple, set, frozenset})
_CODE = (type, types.FunctionType, types.MethodType, types.CellType, types.CodeType)
_TORCH = ("Tensor", "nn.Module", "TypedStorage", "UntypedStorage", "device")
# An object's reduction wraps its members in tuples and dicts, which are opened along with it.
_INNER_LEVELS, _INNER_LEVELS_OF_NOTABLES, _MOST_INNER_PARTS = 2, 3, 128

_Turn = tuple[int, int, int, Any]
"""Depth, position, a tie-breaker and the object. In this order, a level's containers take turns."""


def notable_classes() -> tuple[type, ...]:
    """The classes whose every instance is opened, however light, since a finding may need it."""
    torch = (loaded_class(f"torch.{name}") for name in _TORCH)
    cached_function = type(functools.cache(len))
    return types.ModuleType, cached_function, *filter(None, (*torch, ray_store.ref_class()))


class Sample:
    """The objects that are opened so far."""

    def __init__(self, reducer: Reducer, omit: Omit | None, deepest: int | None) -> None:
        """Nesting below `deepest` raises `RecursionError`. With None, every object is opened."""
        self.reducer, self.omit = reducer, omit
        self.layouts: dict[int, Layout] = {}
        """By `id` of the object."""
        self._deepest = deepest
        self._notable = notable_classes()
        self._always = (*self._notable, *_CODE)
        self._leaves: set[int] = set()
        self._order = itertools.count()

    def layout_of(self, obj: object) -> Layout | None:
        """The layout of `obj`, or None if it is left to the C pickler."""
        if self._deepest is None:
            return lay_out(obj, self.reducer, self.omit, longest=math.inf)
        return self.layouts.get(id(obj))

    def open(self, starts: Iterable[object], allowance: float) -> None:
        """Open `starts`, and then what they lead to until `allowance` is spent."""
        waiting: list[_Turn] = []
        for start in starts:
            allowance -= self._open_one(start, 0, waiting)
        while waiting and allowance > 0:
            depth, _, _, obj = heapq.heappop(waiting)
            allowance -= self._open_one(obj, depth, waiting)

    def _open_one(self, start: object, depth: int, waiting: list[_Turn]) -> float:
        """Open `start` and the parts that go with it, and queue its other parts in `waiting`.

        The parts that go with an object are the tuples and dicts that wrap its members, and any
        code or notable object. With a notable object goes all that it holds, a few levels down.

        Returns how much of the allowance was used. A notable object is free, and so are its holder
        and the parts that go with it.
        """
        layouts, always, cost = self.layouts, self._always, 0.0
        pending = [(start, depth, 0, False)]
        while pending:
            obj, depth, inner_levels, in_notable = pending.pop()
            if id(obj) in layouts or not is_openable(obj):
                continue
            if depth > (self._deepest or 0):
                raise RecursionError
            layout = layouts[id(obj)] = lay_out(obj, self.reducer, self.omit, LONG)
            for row in layout.rows:
                if all(self._has_notable(pick) for pick in row.picks.values()):
                    for position in range(row.length):  # each would be opened in the end
                        row.pick(position)
            is_free = in_notable
            if issubclass(type(obj), always):
                inner_levels, in_notable, is_free = _INNER_LEVELS_OF_NOTABLES, True, True
            elif type(obj) not in _CONTAINERS:
                inner_levels, in_notable = _INNER_LEVELS, False
            parts, known_leaves = [*layout.before, *layout.later_parts()], len(self._leaves)
            if layout.rows or len(parts) > _MOST_INNER_PARTS:
                inner_levels = 0
            for rank, part in enumerate(parts):
                cls = type(part)
                if cls in LEAF_SIZES:
                    self._leaves.add(id(part))
                elif cls in ATOM_SIZES or id(part) in layouts:
                    continue
                elif issubclass(cls, always) or (inner_levels and _is_inner(part, in_notable)):
                    pending.append((part, depth + 1, inner_levels - 1, in_notable))
                else:
                    heapq.heappush(waiting, (depth + 1, rank, next(self._order), part))
            if not is_free and not self._has_notable(parts):
                cost += 1 + len(self._leaves) - known_leaves + len(parts) * _REFERENCE_COST
        return cost

    def _has_notable(self, parts: list[Any]) -> bool:
        return any(issubclass(cls, self._notable) for cls in set(map(type, parts)))


def _is_inner(part: Any, in_notable: bool) -> bool:
    """Whether `part` may go with its holder. A large container is data, and waits for its turn."""
    return len(part) <= _MOST_INNER_PARTS if type(part) in _CONTAINERS else in_notable


def is_openable(obj: Any) -> bool:
    """Whether `obj` has a layout. Atoms, leaves and the empty tuple have none."""
    cls = type(obj)
    return not (cls in ATOM_SIZES or cls in LEAF_SIZES or (cls is tuple and not obj))
