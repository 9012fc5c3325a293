"""Give the objects of a graph the paths that a user would type.

Much of a pickle has no such path: argument tuples, cells, a module's `_modules`. Those parts get no
entry, and their bytes go to the nearest object that has one.
"""

from __future__ import annotations

import collections
import functools
import itertools
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from closure_probe import paths
from closure_probe.capture.objects import variables
from closure_probe.capture.objects.describers import Describers, Description
from closure_probe.capture.objects.importable import Workers, package_of
from closure_probe.capture.objects.members import Columns, Item, View, members
from closure_probe.capture.objects.variables import Binding, Member
from closure_probe.capture.objects.wrappers import is_class, is_code, layers, name_of
from closure_probe.capture.sizing.graph import Graph, subtree_sums
from closure_probe.capture.sizing.reducer import NOTHING
from closure_probe.capture.sizing.retained import Dominators
from closure_probe.paths import Path

MOST_ALIASES = 20

_LEAVES = (str, bytes, bytearray)


class Entry:
    """A live object under its shortest path."""

    __slots__ = (
        *("_path", "aliases", "bytes", "children", "description", "folded_bytes"),
        *("folded_shared_bytes", "member", "own_bytes", "parent", "value", "vertex"),
    )

    def __init__(
        self,
        vertex: int,
        member: Member,
        parent: Entry | None,
        description: Description,
        path: Path | None,
    ) -> None:
        """`path` is given for a variable. Any other entry builds its path from its parent's."""
        self.vertex = vertex
        self.value = member.value
        self.member = member
        self.parent = parent
        self.description = description
        self.children: list[Entry] = []
        self.aliases: list[tuple[Entry, Member]] = []
        """Its other holders, each with the member through which it holds this object."""
        self.bytes = self.own_bytes = self.folded_bytes = self.folded_shared_bytes = 0
        self._path = path

    @property
    def kind(self) -> str:
        return self.description.kind

    @property
    def path(self) -> Path:
        """What a user would type to reach it. Few entries are shown, so it is built on demand."""
        if self._path is None:
            unbuilt = itertools.takewhile(lambda entry: entry._path is None, self.lineage())
            for entry in reversed(list(unbuilt)):
                assert entry.parent is not None
                entry._path = entry.parent.path / entry.member.path
        assert self._path is not None
        return self._path

    @property
    def also_at(self) -> list[Path]:
        others = (holder.path / member.path for holder, member in self.aliases)
        return [path for path in dict.fromkeys(others) if path != self.path]

    @property
    def scope(self) -> str:
        """A function's name in its variables' paths, as `load` in `load:rows`.

        A lambda goes by the variable that holds it.
        """
        name = name_of(layers(self.value)[-1])
        is_held_lambda = name == "lambda" and self.member.path.root
        return str(self.path._replace(scope="")) if is_held_lambda else name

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
        root_path: Path | None = None,
        workers: Workers | None = None,
        is_cut: Callable[[object, Member], bool] | None = None,
    ) -> None:
        """`is_cut(holder, member)` says whether a live member was left out of the pickle."""
        self.graph = graph
        self.workers = workers or Workers()
        self.describers = Describers()
        self.entries: list[Entry] = []
        self.variables: list[tuple[Entry, Member]] = []
        """Every variable as (its entry, its member), even if its value is not in the graph."""
        self._is_cut = is_cut
        self._by_vertex: dict[int, Entry] = {}
        self._view = SampledView(graph)
        self._dominators = Dominators(graph)
        self._variable_names = VariableNames()
        self._bindings: set[tuple[int, Binding]] = set()

        root = graph.objects[0]
        self.root = self._add(0, Member(root_path or _root_path(root), root), None)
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
        """The entry that is charged for `obj`, or None if `obj` was not sampled."""
        vertex = self.graph.vertices.get(id(obj))
        return None if vertex is None else self._owners[vertex]

    def of_kind(self, *kinds: str) -> list[Entry]:
        return [entry for entry in self.entries if entry.description.kind in kinds]

    def path_of_variable(self, member: Member) -> Path:
        """The path that a report has for a variable, or would have if its value were sampled."""
        entry = self.entry_of(member.value)
        if entry is None or entry.value is not member.value:
            return self._variable_names.unique(member.path)
        return entry.path if entry.member is member else member.path

    def retained_bytes(self, entry: Entry) -> int:
        """The bytes that the pickle would lose if the reference at `entry.path` went."""
        references = self._global_readers.get(entry.member.binding, 1)
        return self._dominators.retained_bytes(entry.vertex, references)

    @functools.cached_property
    def _global_readers(self) -> dict[Binding | None, int]:
        """How many functions read each global.

        Each function is pickled with its own reference to a global, but deleting the global
        removes them all.
        """
        return collections.Counter(
            binding
            for _, function in self.graph.of_type(types.FunctionType)
            if self.graph.by_value(function)
            for _, _, binding in variables.bindings(function)
            if binding.kind == "global"
        )

    def _name_all(self) -> None:
        """Make an entry for everything that has a name.

        The search is breadth first, which finds the shortest paths. An object that only borrows its
        members, as an optimizer does, is searched last, so that weights go by their model's paths.
        """
        waiting = collections.deque([self.root])
        borrowers: collections.deque[Entry] = collections.deque()
        while waiting or borrowers:
            holder = (waiting or borrowers).popleft()
            for member in self._members(holder):
                if member.path.root:
                    self.variables.append((holder, member))
                vertex = self.graph.vertices.get(id(member.value))
                if vertex is None or self._is_repeat(vertex, member):
                    continue
                if self._is_cut and self._is_cut(holder.value, member):
                    continue
                entry = self._by_vertex.get(vertex)
                if entry is None:
                    entry = self._add(vertex, member, holder)
                    if type(entry.value) not in _LEAVES:
                        (borrowers if entry.description.borrows else waiting).append(entry)
                elif len(entry.aliases) < MOST_ALIASES:
                    entry.aliases.append((holder, member))

    def _is_repeat(self, vertex: int, member: Member) -> bool:
        """Whether this variable was met before, as when two functions read one global."""
        if member.binding is None:
            return False
        known = len(self._bindings)
        self._bindings.add((vertex, member.binding))
        return len(self._bindings) == known

    def _add(self, vertex: int, member: Member, parent: Entry | None) -> Entry:
        path = self._variable_names.unique(member.path) if member.path.root else None
        entry = Entry(vertex, member, parent, self.describers.describe(member.value), path)
        self.entries.append(entry)
        self._by_vertex[vertex] = entry
        if parent is not None:
            parent.children.append(entry)
        return entry

    def _members(self, entry: Entry) -> Iterator[Member]:
        obj, view, is_root = entry.value, self._view, entry is self.root
        if entry.vertex in self.graph.failures and not is_root:
            return
        if is_code(obj) or is_class(obj):
            if is_root:
                yield from variables.of_trainable(obj, view.sees_into)
            else:
                yield from members(obj, view, scope=entry.scope)
            return
        yield from members(obj, view, entry.description)
        if is_root:
            yield from variables.of_trainable(obj, view.sees_into)
        yield from variables.class_member(type(obj), view.sees_into)

    def _charge(self) -> list[Entry]:
        """Add each vertex's bytes to its nearest entry, and return that entry for each vertex."""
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


class VariableNames:
    """Tells apart different variables that are spelled alike: `load:rows`, then `load:rows#2`."""

    def __init__(self) -> None:
        self._counts: collections.Counter[Path] = collections.Counter()

    def unique(self, path: Path) -> Path:
        self._counts[path] += 1
        if self._counts[path] == 1:
            return path
        return paths.variable(f"{path._replace(scope='')}#{self._counts[path]}", path.scope)


def _root_path(root: Any) -> Path:
    if is_code(root) or is_class(root):
        return paths.variable(name_of(layers(root)[-1]) or "obj")
    is_data = package_of(type(root).__module__) in ("builtins", "collections", "numpy")
    return paths.variable("obj") if is_data else paths.SELF


# The members that a report can name: those that are vertices of the graph.

NOTABLE_BYTES = 1024


class SampledView(View):
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        weights = graph.sizes.copy()
        for vertex in graph.failures:
            weights[vertex] += NOTABLE_BYTES
        self._weights = subtree_sums(weights, graph.parents)

    def pick(self, container: object, columns: Columns) -> Iterable[Item]:
        """The container's items that are vertices. No Python code runs for the others."""
        if (long := self._graph.long_rows.get(id(container))) is not None:
            picked = ((position, *long.picks[position]) for position in sorted(long.picks))
            return (row for row in picked if len(row) == 1 + len(columns))
        copies, is_vertex = list(map(list, columns)), self._graph.vertices.__contains__
        positions = {
            position
            for column in copies
            for position in itertools.compress(itertools.count(), map(is_vertex, map(id, column)))
        }
        return [(n, *(column[n] for column in copies)) for n in sorted(positions)]

    def sees_into(self, code: Any) -> bool:
        return self._graph.by_value(code)

    def reduction_of(self, obj: object) -> tuple[Any, ...]:
        return self._graph.reductions.get(id(obj), NOTHING)

    def is_notable(self, value: object) -> bool:
        """Whether `value` is heavy or unpicklable."""
        vertex = self._graph.vertices.get(id(value))
        return vertex is not None and self._weights[vertex] >= NOTABLE_BYTES
