"""What is rebuilt, sent along and left behind, for one submission."""

from __future__ import annotations

import collections
import functools
import operator
import sys
import types
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from closure_probe import paths
from closure_probe.capture.naming.entries import Capture, Entry
from closure_probe.capture.naming.ownership import Ownership
from closure_probe.capture.objects.authors import is_users_module
from closure_probe.capture.objects.importable import Workers, package_of
from closure_probe.capture.objects.members import Member
from closure_probe.capture.objects.wrappers import is_class
from closure_probe.capture.sizing import loading
from closure_probe.capture.sizing.changes import Changes, Reduce
from closure_probe.compat.picklers import by_value
from closure_probe.display import printable
from closure_probe.errors import UnpicklableCaptureError, describe_error
from closure_probe.repair import references
from closure_probe.repair.deferred import Deferred, main_of, placeholder
from closure_probe.repair.rebuilders import Rebuilders
from closure_probe.repair.sources import Sources, imported_by

_MOST_ROUNDS = 12


class Plan(Changes):
    """The changes to one pickle.

    Rebuilding goes by class, as pickle meets each object. Leaving goes by path, and so needs a
    capture: `settle` looks, decides, and looks again until the rest pickles.
    """

    def __init__(self, workers: Workers, *, repairs: bool) -> None:
        super().__init__()
        self.cut: set[str] = set()
        """The paths that `leave` named."""
        self.matched: set[str] = set()
        """The patterns that named any."""
        self.left_behind: list[str] = []
        self.rebuilt: list[str] = []
        self._rebuilders = Rebuilders() if repairs else None
        self._sources = Sources(workers)
        self._sourceless: set[str] = set()
        self._placeholders: dict[int, Deferred] = {}
        self._weak: dict[int, tuple[Any, object]] = {}
        self._swaps: dict[int, list[references.Swap]] = collections.defaultdict(list)
        self._classes: set[type] = {types.BuiltinMethodType}
        self._alive: list[object] = []  # ids are keys, so none may be reused

    @property
    def changes_anything(self) -> bool:
        return bool(self.rebuilt or self.left_behind)

    def concerns(self, cls: type) -> bool:
        return cls in self._classes or bool(self._rebuilders and self._rebuilders.cover(cls))

    def reduce(self, obj: Any, plainly: Reduce) -> tuple[Any, ...] | None:
        # Loading a built-in method would look it up on the placeholder.
        subject = obj.__self__ if type(obj) is types.BuiltinMethodType else obj
        if left := self._placeholders.get(id(obj)) or self._placeholders.get(id(subject)):
            return left.reduction
        reduction = self._rebuilders.reduce(obj) if self._rebuilders else None
        if id(obj) in self._weak:
            reduction = weakref.ref, (self._weak[id(obj)][1],)
        if reduction is None and self._sourceless and (module := self._sourceless_module(obj)):
            with by_value(module):
                reduction = plainly(obj)
        swaps = self._swaps.get(id(obj), [])
        if type(obj) is types.FunctionType:
            swaps = swaps + self._swaps.get(id(obj.__globals__), [])
        if swaps:
            reduction = reduction or plainly(obj)
        if not isinstance(reduction, tuple):
            return None
        for swap in swaps:
            reduction = references.in_reduction(reduction, swap)
        return reduction

    def with_sources(self, obj: object) -> object:
        """What loads as `obj`, after it has made the modules that are sent along importable."""
        if not (sources := {name: (*each,) for name, each in self._sources.by_module.items()}):
            return obj
        return Deferred(operator.getitem, (Deferred(main_of("importer"), sources), obj), 1)

    def settle(self, look: Callable[[], Capture], patterns: Sequence[str]) -> Capture:
        """Complete the plan, and return the capture that `look` then makes with it."""
        capture = look()
        if self._leave_named(capture, patterns):
            capture = self._again(capture, look)
        if self._rebuilders:
            for _ in range(_MOST_ROUNDS):
                if not (
                    self._send_modules(capture)
                    or self._keep_weak(capture)
                    or self._leave_broken(capture)
                ):
                    break
                capture = self._again(capture, look)
            self._name_rebuilt(capture, self._rebuilders)
            for cls, error in self._rebuilders.faults.items():
                cause = f"The repair for {cls.__name__} raised {describe_error(error)}"
                raise UnpicklableCaptureError(printable(cause)) from error
        return capture

    def _again(self, capture: Capture, look: Callable[[], Capture]) -> Capture:
        capture.close()
        if self._rebuilders:
            self._rebuilders.met.clear()
        return look()

    def _leave_named(self, capture: Capture, patterns: Sequence[str]) -> bool:
        for reference in references.matching(capture, patterns, self.matched):
            self._cut(*reference)
        return bool(self.cut)

    def _cut(self, path: str, holder: Entry, member: Member) -> None:
        anchor, key = references.locate(holder, member)
        swap = references.Swap(key, member.value, placeholder(path, member.value, by_request=True))
        if anchor == id(holder.value) and type(holder.value) in references.CONTAINERS:
            self.twins[anchor] = references.in_container(self.twins.get(anchor, holder.value), swap)
        else:
            self._swaps[anchor].append(swap)
        self._classes |= {type(holder.value), types.CellType, types.MethodType, functools.partial}
        self._alive.append(holder.value)
        self.cut.add(path)
        self.left_behind.append(path)

    def _send_modules(self, capture: Capture) -> bool:
        """Return whether that changes the pickle, as a module without a source does."""
        graph, known = capture.graph, len(self._sourceless)
        for module in set(loading.imports(graph).values()) - {"__main__"}:
            if not self._sources.add(module) and capture.workers.find(module) is False:
                self._sourceless.add(module)
        for _, function in graph.of_type(types.FunctionType):
            if graph.by_value(function) and is_users_module(function.__module__):
                for module in imported_by(
                    function.__code__, function.__globals__.get("__package__")
                ):
                    self._sources.add(module)
        self._classes.add(types.ModuleType)
        return len(self._sourceless) > known

    def _sourceless_module(self, obj: Any) -> types.ModuleType | None:
        """The module of a function, class or module that has to travel by value."""
        if type(obj) is types.FunctionType or is_class(obj):
            name = obj.__module__
        else:
            name = obj.__name__ if type(obj) is types.ModuleType else None
        return sys.modules.get(name) if name in self._sourceless else None

    def _keep_weak(self, capture: Capture) -> bool:
        """Rebuild the weak references whose targets travel too. Return whether there are new ones.

        Any other would arrive dead.
        """
        graph, known = capture.graph, len(self._weak)
        for ref in (graph.objects[vertex] for vertex in graph.failures):
            if type(ref) is weakref.ref and ref.__callback__ is None:
                target = ref()
                if target is None or id(target) in graph.vertices:
                    self._weak[id(ref)] = ref, set() if target is None else target  # that set dies
                    self._classes.add(weakref.ref)
        return len(self._weak) > known

    def _leave_broken(self, capture: Capture) -> bool:
        graph = capture.graph
        broken = [vertex for vertex in graph.failures if vertex != graph.too_deep]
        broken += (each.vertex for each in loading.unloadables(graph, capture.workers))
        ownership = Ownership(capture)
        earlier, known = set(self.left_behind), len(self._placeholders)
        for vertex in broken:
            entry = ownership.held_by_user(capture.owner(vertex))
            is_retried = entry.path in earlier
            # A part that is made anew for each pickle cannot be told by its `id`, and is back.
            while entry.parent and (entry.path in earlier or not _can_be_left(entry)):
                entry = entry.parent
            if entry is not capture.root and id(entry.value) not in self._placeholders:
                left = placeholder(entry.path, entry.value, by_request=False)
                self._placeholders[id(entry.value)] = left
                self._classes.add(type(entry.value))
                self._alive.append(entry.value)
                if is_retried:
                    kept = (p for p in self.left_behind if not paths.is_within(p, entry.path))
                    self.left_behind = list(kept)
                self.left_behind.append(entry.path)
        return len(self._placeholders) > known

    def _name_rebuilt(self, capture: Capture, rebuilders: Rebuilders) -> None:
        ownership = Ownership(capture)
        for obj in (*rebuilders.met.values(), *(ref for ref, _ in self._weak.values())):
            entry = capture.entry_of(obj)
            if issubclass(type(obj), types.ModuleType):
                self.rebuilt.append(obj.__name__)
            elif entry is None:
                self.rebuilt.append(f"each {type(obj).__name__} among the smaller items")
            else:
                self.rebuilt.append(ownership.held_by_user(entry).path)
        sent = {*map(package_of, self._sources.by_module), *self._sourceless}
        self.rebuilt = [*dict.fromkeys(self.rebuilt), *(f"module {name}" for name in sorted(sent))]


def _can_be_left(entry: Entry) -> bool:
    return type(entry.value) not in references.CONTAINERS
