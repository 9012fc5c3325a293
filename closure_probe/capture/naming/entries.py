"""Give the objects of a graph the paths that a user would type.

Much of a pickle is glue that nobody types: argument tuples, cells, a module's `_modules`. Glue
gets no entry, and its bytes go to the nearest object that has one.
"""

from __future__ import annotations

import collections
import functools
import itertools
import types
from collections.abc import Container, Hashable, Iterator
from typing import Any

from closure_probe import paths
from closure_probe.capture.objects import variables
from closure_probe.capture.objects.describers import Describers, Description
from closure_probe.capture.objects.importable import Workers
from closure_probe.capture.objects.members import DataMembers, Member
from closure_probe.capture.objects.wrappers import is_class, layers, name_of
from closure_probe.capture.sizing.dominators import Dominators
from closure_probe.capture.sizing.graph import Graph

MOST_ALIASES = 20

_LEAVES = (str, bytes, bytearray)


class Entry:
    """A live object under its shortest path."""

    __slots__ = (
        *("_path", "aliases", "bytes", "children", "description", "folded_bytes"),
        *("folded_shared_bytes", "member", "own_bytes", "parent", "value", "vertex"),
    )

    def __init__(
        self, vertex: int, member: Member, parent: Entry | None, description: Description
    ) -> None:
        self.vertex = vertex
        self.value = member.value
        self.member = member
        self.parent = parent
        self.description = description
        self.children: list[Entry] = []
        self.aliases: list[tuple[Entry, Member]] = []
        self.bytes = self.own_bytes = self.folded_bytes = self.folded_shared_bytes = 0
        self._path: str | None = None

    @property
    def kind(self) -> str:
        return self.description.kind

    @property
    def path(self) -> str:
        """What a user would type to reach it.

        It is built on demand, since most entries are never shown.
        """
        if self._path is None:
            unbuilt = itertools.takewhile(lambda entry: entry._path is None, self.lineage())
            for entry in reversed(list(unbuilt)):
                above = entry.parent.path if entry.parent else ""
                entry._path = entry.member.step(above, entry.member.key)
        assert self._path is not None
        return self._path

    @property
    def also_at(self) -> list[str]:
        others = (member.step(holder.path, member.key) for holder, member in self.aliases)
        return [path for path in dict.fromkeys(others) if path != self.path]

    def lineage(self) -> Iterator[Entry]:
        """This entry, its parent, and so on up to the root."""
        entry: Entry | None = self
        while entry is not None:
            yield entry
            entry = entry.parent


class Capture:
    """A weighed graph and its entries, which are listed parents first."""

    def __init__(
        self,
        graph: Graph,
        root_path: str | None = None,
        workers: Workers | None = None,
        cut: Container[str] = (),
    ) -> None:
        """`cut` has the paths of references that the live objects have, and the pickle lacks."""
        self.graph = graph
        self._cut = cut
        self.workers = workers or Workers()
        self.entries: list[Entry] = []
        self._by_vertex: dict[int, Entry] = {}
        self._describers = Describers()
        self._data = DataMembers(graph)
        self._dominators = Dominators(graph)
        self._variable_counts: collections.Counter[str] = collections.Counter()
        self._former_counts: collections.Counter[str] = collections.Counter()
        self.renamed: dict[str, str] = {}
        """For each path that release 0.1.0 began differently, how it begins now."""
        self._bindings: set[tuple[int, Hashable]] = set()

        root = graph.objects[0]
        self.root = self._add(0, Member(root, paths.variable, root_path or _root_path(root)), None)
        self._name_all()
        self._owners = self._charge()

    def close(self) -> None:
        """Let go of the user's objects now, not at the next collection: one may be a gigabyte."""
        for entry in self.entries:
            entry.children.clear()
            entry.aliases.clear()

    def owner(self, vertex: int) -> Entry:
        """The entry that is charged for `vertex`."""
        return self._owners[vertex]

    def entry_of(self, obj: object) -> Entry | None:
        """The entry that is charged for `obj`, or None if that is in a tail."""
        vertex = self.graph.vertices.get(id(obj))
        return None if vertex is None else self._owners[vertex]

    def of_kind(self, *kinds: str) -> list[Entry]:
        return [entry for entry in self.entries if entry.description.kind in kinds]

    def retained_bytes(self, entry: Entry) -> int:
        """What would go with the reference at `entry.path`."""
        references = self._global_readers.get(entry.member.binding, 1)
        return self._dominators.retained_bytes(entry.vertex, references)

    @functools.cached_property
    def _global_readers(self) -> dict[Hashable, int]:
        """How many functions read each global.

        Each function is pickled with its own reference to a global, but they go together.
        """
        return collections.Counter(
            binding
            for _, function in self.graph.of_type(types.FunctionType)
            if self.graph.by_value(function)
            for _, _, binding in variables.bindings(function)
            if type(binding) is tuple
        )

    def _name_all(self) -> None:
        """Make an entry for everything that has a name.

        The search is breadth first, which finds the shortest paths. An object that only borrows its
        members, as an optimizer does, waits for everyone else.
        """
        waiting = collections.deque([self.root])
        borrowers: collections.deque[Entry] = collections.deque()
        while waiting or borrowers:
            holder = (waiting or borrowers).popleft()
            for member in self._members(holder):
                vertex = self.graph.vertices.get(id(member.value))
                if vertex is None or self._is_repeat(vertex, member):
                    continue
                if self._cut and member.step(holder.path, member.key) in self._cut:
                    continue
                entry = self._by_vertex.get(vertex)
                if entry is None:
                    entry = self._add(vertex, member, holder)
                    if type(entry.value) not in _LEAVES:
                        (borrowers if entry.description.borrows else waiting).append(entry)
                elif len(entry.aliases) < MOST_ALIASES:
                    entry.aliases.append((holder, member))

    def _is_repeat(self, vertex: int, member: Member) -> bool:
        if member.binding is None:
            return False
        known = len(self._bindings)
        self._bindings.add((vertex, member.binding))
        return len(self._bindings) == known

    def _add(self, vertex: int, member: Member, parent: Entry | None) -> Entry:
        if member.step is paths.variable:
            former = _numbered(member.former_key or member.key, self._former_counts)
            member = member._replace(key=_numbered(member.key, self._variable_counts))
            if former != member.key:
                self.renamed[former] = member.key
        entry = Entry(vertex, member, parent, self._describers.describe(member.value))
        if entry.description.former_member:
            self.renamed[entry.path + entry.description.former_member] = entry.path
        self.entries.append(entry)
        self._by_vertex[vertex] = entry
        if parent is not None:
            parent.children.append(entry)
        return entry

    def _members(self, entry: Entry) -> Iterator[Member]:
        obj, graph = entry.value, self.graph
        if entry.vertex in graph.failures and entry is not self.root:
            return
        if variables.is_code(obj) or is_class(obj):
            if entry is self.root:
                yield from variables.of_trainable(obj, graph)
            elif is_class(obj):
                yield from variables.of_class(obj, graph)
            else:
                yield from variables.of_function(obj, graph, f"{_function_name(entry)}:")
            return
        if entry.description.members is None:
            yield from self._data.of(obj)
        else:
            for text, value in entry.description.members.items():
                yield Member(value, paths.suffix if text[:1] in ".[" else paths.variable, text)
        for cells in entry.description.cells:
            yield from self._data.of_cells(cells.values, cells.suffix)
        if entry is self.root:
            yield from variables.of_trainable(obj, graph)
        yield from variables.class_member(type(obj), graph)

    def _charge(self) -> list[Entry]:
        graph = self.graph
        owners: list[Entry] = []
        for vertex, size in enumerate(graph.sizes):
            owner = self._by_vertex.get(vertex) or owners[graph.parents[vertex]]
            owners.append(owner)
            owner.own_bytes += size
        for remainder in graph.remainders:
            if owners[remainder].description.shares is None:
                owners[remainder].own_bytes -= graph.sizes[remainder]
                owners[remainder].folded_bytes += graph.sizes[remainder]
                if remainder in graph.other_holders:
                    owners[remainder].folded_shared_bytes += graph.sizes[remainder]
        for entry in reversed(self.entries):
            entry.bytes += entry.own_bytes + entry.folded_bytes
            if entry.parent is not None:
                entry.parent.bytes += entry.bytes
        return owners


def _numbered(name: str, counts: collections.Counter[str]) -> str:
    counts[name] += 1
    return name if counts[name] == 1 else f"{name}#{counts[name]}"


def _root_path(root: Any) -> str:
    if variables.is_code(root) or is_class(root):
        return name_of(layers(root)[-1])
    is_data = str(type(root).__module__).partition(".")[0] in ("builtins", "collections", "numpy")
    return "obj" if is_data else "self"


def _function_name(entry: Entry) -> str:
    """A lambda goes by the variable that holds it."""
    name = name_of(layers(entry.value)[-1])
    if name == "lambda" and entry.member.step is paths.variable:
        return str(entry.member.key).rpartition(":")[2]
    return name
