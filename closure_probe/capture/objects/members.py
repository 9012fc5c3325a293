"""The members of data objects, as a user would reach them."""

from __future__ import annotations

import collections
import contextlib
import itertools
import types
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from closure_probe import paths
from closure_probe.capture.sizing.graph import Graph, subtree_sums
from closure_probe.capture.sizing.reducer import PROTOCOL

_NOTABLE_BYTES = 1024
_SCALARS = frozenset({str, bytes, int, float, bool, type(None)})


class Member(NamedTuple):
    value: Any
    step: paths.Step
    key: Any
    binding: Hashable | None = None
    """Equal among members that are one variable, such as a global that two functions read."""
    is_foreign: bool = False
    """Whether it is a variable of an installed library's function."""
    former_key: str | None = None
    """What release 0.1.0 called a variable, if that was something else."""


class DataMembers:
    """Lists the items and attributes of objects.

    Only what is in the pickle counts: an attribute that `__getstate__` drops is no member.
    """

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        weights = graph.sizes.copy()
        for vertex in graph.failures:
            weights[vertex] += _NOTABLE_BYTES
        self._weights = subtree_sums(weights, graph.parents)

    def is_notable(self, value: object) -> bool:
        """Whether `value` is heavy or unpicklable, and so worth an awkward path."""
        vertex = self._graph.vertices.get(id(value))
        return vertex is not None and self._weights[vertex] >= _NOTABLE_BYTES

    def of(self, obj: Any) -> Iterator[Member]:
        cls = type(obj)
        reduction = self._graph.reductions.get(id(obj))
        if reduction is None or not _has_own_reducer(cls):
            yield from self._items(obj)
        if reduction is not None:
            yield from self._reduced(obj, reduction)

    def of_cells(self, values: Any, suffix: Callable[[int], str]) -> Iterator[Member]:
        """The cells of an object array that hold more than a number or a text."""
        if not _SCALARS.issuperset(map(type, values)):
            for position, value in self._visited(values):
                if type(value) not in _SCALARS:
                    yield Member(value, paths.suffix, suffix(position))

    def _items(self, obj: Any) -> Iterator[Member]:
        """A container's items, read through its built-in base class, which no user can change."""
        cls = type(obj)
        if (row := self._graph.long_rows.get(id(obj))) is not None:
            picks = [(position, *row.picks[position]) for position in sorted(row.picks)]
            picks = [pick for pick in picks if len(pick) > 1]
        else:
            picks = None
        if issubclass(cls, dict):
            yield from self._dict_items(self._dict_picks(obj) if picks is None else picks)
        elif issubclass(cls, tuple) and type(names := getattr(cls, "_fields", None)) is tuple:
            for name, value in zip(names, tuple.__iter__(obj), strict=False):
                yield Member(value, paths.attribute, name)
        elif base := _base(cls, list, tuple, collections.deque, set, frozenset):
            is_set = base in (set, frozenset)
            for position, value in picks or self._visited(list(base.__iter__(obj))):
                if not is_set or self.is_notable(value):
                    yield Member(value, paths.nth if is_set else paths.item, position)

    def _dict_picks(self, obj: Any) -> list[tuple[Any, ...]]:
        """The position, key and value of each item whose key or value is a vertex."""
        is_ordered = issubclass(type(obj), collections.OrderedDict)
        base: Any = collections.OrderedDict if is_ordered else dict
        keys, values = map(list, (base.keys(obj), base.values(obj)))
        positions = {position for column in (keys, values) for position, _ in self._visited(column)}
        return [(position, keys[position], values[position]) for position in sorted(positions)]

    def _dict_items(self, picks: list[tuple[Any, ...]]) -> Iterator[Member]:
        for position, key, value in picks:
            if id(value) not in self._graph.vertices:
                continue
            if paths.is_literal(key):
                yield Member(value, paths.item, key)
            else:
                yield Member(value, paths.nth_value, position)
        for position, key, _ in picks:
            if self.is_notable(key):
                yield Member(key, paths.nth, position)

    def _visited(self, values: Sequence[Any]) -> Iterable[tuple[int, Any]]:
        """The values that are vertices, with their positions.

        No Python code runs for the others.
        """
        visited = map(self._graph.vertices.__contains__, map(id, values))
        return itertools.compress(enumerate(values), visited)

    def _reduced(self, obj: Any, reduction: tuple[Any, ...]) -> Iterator[Member]:
        """Name what `obj` hands to pickle: by attribute where it is one, else by where it is."""
        live = attributes(obj)
        names = {id(value): name for name, value in reversed(live.items())}
        for name, value, where in _handed_over(type(obj), reduction):
            if name in live and live[name] is value:
                yield Member(value, paths.attribute, name)
            elif id(value) in names:
                yield Member(value, paths.attribute, names[id(value)])
            elif self.is_notable(value):
                yield Member(value, paths.suffix, where)


def _handed_over(cls: type, reduction: tuple[Any, ...]) -> Iterator[tuple[Any, Any, str]]:
    """Each part of a reduction, with its name if it has one, and the way to it."""
    _, args, state, *_ = reduction
    reduce = f".__reduce_ex__({PROTOCOL})"
    if _has_own_reducer(cls) or not issubclass(cls, (dict, list, tuple, set, frozenset)):
        for position, value in enumerate(args):
            if value is not cls:
                yield None, value, f"{reduce}[1][{position}]"
    source = ".__getstate__()" if _defines(cls, "__getstate__") else f"{reduce}[2]"
    is_short_tuple = type(state) is tuple and len(state) <= 64
    parts = [(f"{source}[{n}]", part) for n, part in enumerate(state)] if is_short_tuple else None
    for where, part in parts or [(source, state)]:
        yield from _split(part, where)


def _split(state: Any, where: str) -> Iterator[tuple[Any, Any, str]]:
    is_short_dict = type(state) is dict and len(state) <= 10_000
    pairs = list(state.copy().items()) if is_short_dict else []  # another thread may add to it
    if is_short_dict and all(type(name) is str for name, _ in pairs):
        for position, (name, value) in enumerate(pairs):
            fits = paths.is_literal(name)
            yield name, value, paths.item(where, name) if fits else paths.nth_value(where, position)
    else:
        yield None, state, where


def _base(cls: type, *candidates: type) -> Any:
    return next((base for base in candidates if issubclass(cls, base)), None)


def _defines(cls: type, method: str) -> bool:
    return any(
        type(vars(base).get(method)) is types.FunctionType
        for base in cls.__mro__
        if base.__module__ != "collections"
    )


def _has_own_reducer(cls: type) -> bool:
    return _defines(cls, "__reduce__") or _defines(cls, "__reduce_ex__")


def pickles_its_own_way(cls: type) -> bool:
    """Whether a class has Python code for being pickled."""
    return _has_own_reducer(cls) or _defines(cls, "__getstate__")


def loads_its_own_way(cls: type) -> bool:
    """Whether loading an instance runs Python code that the class chose."""
    return _has_own_reducer(cls) or _defines(cls, "__setstate__")


def attributes(obj: object) -> dict[str, Any]:
    """The contents of `__dict__` and `__slots__`, read without running the user's code."""
    found: dict[str, Any] = {}
    for base in type(obj).__mro__:
        if "__slots__" in vars(base):
            for name, slot in vars(base).items():
                if type(slot) is types.MemberDescriptorType:
                    with contextlib.suppress(AttributeError):
                        found[name] = slot.__get__(obj)
    with contextlib.suppress(Exception):
        found.update(object.__getattribute__(obj, "__dict__"))
    return found
