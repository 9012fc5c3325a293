"""What is rebuilt, sent along and left behind, for one submission."""

from __future__ import annotations

import collections
import functools
import sys
import types
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from closure_probe.bytecode import modules_imported
from closure_probe.capture.naming.entries import Capture, Entry
from closure_probe.capture.naming.ownership import Ownership
from closure_probe.capture.objects.authors import is_users_module
from closure_probe.capture.objects.importable import Workers, goes_by_name
from closure_probe.capture.objects.members import CONTAINERS
from closure_probe.capture.objects.wrappers import is_class, is_code
from closure_probe.capture.sizing import loading
from closure_probe.capture.sizing.reducer import Changes, Reduce
from closure_probe.compat import ray_core
from closure_probe.compat.names import is_a
from closure_probe.compat.picklers import by_value
from closure_probe.display import printable
from closure_probe.errors import UnpicklableCaptureError, describe_error
from closure_probe.paths import Path
from closure_probe.repair.cuts import Cuts
from closure_probe.repair.matches import PatternSearch
from closure_probe.repair.placeholders import UNPICKLABLE, placeholder
from closure_probe.repair.rebuilders import Rebuilders
from closure_probe.repair.sources import Sources
from closure_probe.shipping import Deferred, after
from closure_probe.worker.importer import add_modules

_MOST_ROUNDS = 20
_MOST_NOTES_OF_A_KIND = 8


class RepairPlan(Changes):
    """How one pickle differs from the plain one. Measuring and packing follow the same plan.

    Rebuilding goes by class, as pickle meets each object. Leaving behind goes by path, and so needs
    a measurement first: `settle` measures, adds to the plan, and measures again until all of it
    pickles.
    """

    def __init__(self, workers: Workers, *, repairs: bool, leave: Sequence[str]) -> None:
        super().__init__()
        self.cuts = Cuts()
        self.twins = self.cuts.twins
        self.rebuilt: list[str] = []
        self.notes: list[str] = []
        """How rebuilt objects differ by design."""
        self.is_wanted = repairs or bool(leave)
        """Whether the user has asked for any change."""
        self._patterns = leave
        self._rebuilders = Rebuilders() if repairs else None
        self._sources = Sources(workers)
        self._sourceless: set[str] = set()
        self._broken: list[Path] = []
        self._placeholders: dict[int, Deferred] = {}
        self._weak: dict[int, tuple[Any, tuple[Any, ...]]] = {}
        self._targets_met: dict[int, bool] = {}
        """By `id` of each weak reference's target that is not in the graph, whether it travels."""
        self._code: dict[int, Any] = {}
        """By `id`, the functions and classes in the pickle. A graph has only a sample of them."""
        self._classes: set[type] = {types.BuiltinMethodType, types.MethodType, functools.partial}
        self.left: list[object] = []
        """The objects that have placeholders. Holding them keeps their ids from being reused."""

    @property
    def left_behind(self) -> list[str]:
        return [*map(str, self.cuts.paths), *map(str, self._broken)]

    @property
    def is_needed(self) -> bool:
        """Whether the plain pickle is known not to do."""
        return bool(self.rebuilt or self.cuts or self._broken)

    @property
    def sends_modules(self) -> bool:
        return bool(self._sources.by_module)

    @property
    def changes_anything(self) -> bool:
        """Whether it is needed, or sends the user's modules in case a worker lacks them."""
        return self.is_needed or self.sends_modules

    @property
    def has_users_repairs(self) -> bool:
        return bool(self._rebuilders and self._rebuilders.has_users_repairs)

    def concerns(self, cls: type) -> bool:
        is_known = cls in self._classes or cls in self.cuts.classes
        return is_known or bool(self._rebuilders and self._rebuilders.cover(cls))

    def may_change(self, cls: type) -> bool:
        if self.cuts or self._placeholders or self._sourceless or self._weak:
            return self.concerns(cls) or issubclass(cls, (type, types.FunctionType))
        if cls is types.FunctionType:  # a compiled one fails to pickle, and so gets a new plan
            return bool(self.rebuilt)
        return bool(self._rebuilders and self._rebuilders.cover(cls))

    def reduce(self, obj: Any, plainly: Reduce) -> tuple[Any, ...] | None:
        # Loading a built-in method would look it up on the placeholder.
        subject = obj.__self__ if type(obj) is types.BuiltinMethodType else obj
        if left := self._placeholders.get(id(obj)) or self._placeholders.get(id(subject)):
            return left.reduction
        if is_code(obj) or is_class(obj):
            self._code[id(obj)] = obj
        if id(obj) in self._targets_met:
            self._targets_met[id(obj)] = True
        reduction = self._rebuilders.reduce(obj) if self._rebuilders else None
        if id(obj) in self._weak:
            reduction = self._weak[id(obj)][1]
        if reduction is None and self._sourceless and (module := self._sourceless_module(obj)):
            with by_value(module):
                reduction = plainly(obj)
        reduction = self.cuts.applied(obj, reduction, plainly)
        return reduction if isinstance(reduction, tuple) else None

    def with_sources(self, obj: object) -> object:
        """Wrap `obj` so that loading it first makes the modules that we send along importable."""
        if not self.sends_modules:
            return obj
        return after(Deferred(add_modules, *self._sources.as_plain_data()), obj)

    def settle(self, look: Callable[[], Capture]) -> Capture:
        """Complete the plan, and return the last capture. `look` measures under the plan so far."""
        capture = look()
        if self._patterns:
            rebuild = self._rebuilders.reduce if self._rebuilders else None
            with ray_core.dry_run():
                self.cuts.add_all(
                    PatternSearch(capture, self._code.values(), rebuild), self._patterns
                )
            if self.cuts:
                capture = self._again(capture, look)
        if self._rebuilders:
            if self._rebuilders.reconsider():
                capture = self._again(capture, look)
            for _ in range(_MOST_ROUNDS):
                broken = (capture.graph.objects[vertex] for vertex in capture.graph.failures)
                if not (
                    self._send_modules(capture)
                    or self._rebuilders.look_inside(broken)
                    or self._leave_broken(capture, spares_weak=True)
                    or self._keep_weak(capture)
                    or self._leave_broken(capture, spares_weak=False)
                ):
                    break
                capture = self._again(capture, look)
            self._name_rebuilt(capture, self._rebuilders)
            for cls, error in self._rebuilders.faults.items():
                cause = f"The repair for {cls.__name__} raised {describe_error(error)}"
                raise UnpicklableCaptureError(printable(cause)) from error
        return capture

    def renew(self) -> bool:
        """Forget the state that objects had, to pickle them again. Say if the plan still holds.

        What `leave` names, and whether a weak reference's target travels, only a search can tell.
        """
        self._code.clear()
        if self._patterns or self._weak:
            return False
        return not self._rebuilders or self._rebuilders.renew()

    @property
    def rebuilt_classes(self) -> set[type]:
        return set(map(type, self._rebuilders.met.values())) if self._rebuilders else set()

    def _again(self, capture: Capture, look: Callable[[], Capture]) -> Capture:
        capture.close()
        self._code.clear()
        if self._rebuilders:
            self._rebuilders.met.clear()
        return look()

    def _send_modules(self, capture: Capture) -> bool:
        """Collect the sources of the modules that workers lack. Return whether to measure again.

        That is needed for a module without a source, whose code then goes into the pickle.
        """
        graph, known = capture.graph, len(self._sourceless)
        for module in set(loading.imports(graph).values()) - {"__main__"}:
            if not self._sources.add(module) and capture.workers.find(module) is False:
                self._sourceless.add(module)
        for function in [code for code in self._code.values() if type(code) is types.FunctionType]:
            is_by_value = graph.by_value(function) or not goes_by_name(function)
            if is_by_value and is_users_module(function.__module__):
                package = function.__globals__.get("__package__")
                for module in modules_imported(function.__code__, package):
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
        """Rebuild each weak reference whose target travels too. Any other would arrive dead.

        Return whether to measure again. Only another pass shows whether an unsampled target
        travels.
        """
        graph, known = capture.graph, len(self._weak) + len(self._targets_met)
        for ref in filter(_is_plain_weak, (graph.objects[vertex] for vertex in graph.failures)):
            if id(target := ref()) in self._placeholders:
                continue
            if target is None or id(target) in graph.vertices or self._targets_met.get(id(target)):
                assert self._rebuilders is not None
                self._weak[id(ref)] = ref, self._rebuilders.reduce_weak(ref)
                self._classes.add(weakref.ref)
            else:
                self._targets_met[id(target)] = False
                self._classes.add(type(target))
        return len(self._weak) + len(self._targets_met) > known

    def _leave_broken(self, capture: Capture, *, spares_weak: bool) -> bool:
        """Give a placeholder to each object that fails to pickle or load. Say if any is new."""
        graph = capture.graph
        broken = [vertex for vertex in graph.failures if vertex != graph.too_deep]
        broken += (unloadable.vertex for unloadable in loading.unloadables(graph, capture.workers))
        if spares_weak:  # their turn comes once it is known which targets travel
            broken = [vertex for vertex in broken if not _is_plain_weak(graph.objects[vertex])]
        ownership = Ownership(capture)
        known = len(self._placeholders)
        for vertex in broken:
            entry = ownership.held_by_user(capture.owner(vertex))
            while entry.parent and type(entry.value) in CONTAINERS:
                entry = entry.parent
            if entry is not capture.root and id(entry.value) not in self._placeholders:
                left = placeholder(
                    entry.path, entry.value, self._reason(graph.objects[vertex], entry)
                )
                self._placeholders[id(entry.value)] = left
                self._classes.add(type(entry.value))
                self.left.append(entry.value)
                self._broken.append(entry.path)
        if is_new := len(self._placeholders) > known:
            self._weak.clear()  # their targets may have gone with it
            self._targets_met.clear()
        return is_new

    def _reason(self, part: object, entry: Entry) -> str:
        """Why `entry` is left behind, given the `part` of it that cannot travel."""
        if _is_plain_weak(part) and part is entry.value:
            return "the object that it refers to does not travel"
        _, reason = (self._rebuilders and self._rebuilders.refusals.get(id(part))) or (None, "")
        if reason and part is not entry.value:
            return f"of its {type(part).__name__}: {reason}"
        return reason or UNPICKLABLE

    def _name_rebuilt(self, capture: Capture, rebuilders: Rebuilders) -> None:
        """Fill in `rebuilt` and `notes`."""
        ownership, differing = Ownership(capture), collections.defaultdict(list)
        for obj in (*rebuilders.met.values(), *(ref for ref, _ in self._weak.values())):
            name = _name(obj, capture, ownership)
            if id(obj) in self._weak or rebuilders.reduce(obj):  # otherwise pickle does it all
                self.rebuilt.append(name)
            if difference := rebuilders.difference(obj, capture.graph):
                differing[difference].append(name)
        for module, difference in self._sources.differences():
            differing[difference].append(f"module {module}")
        sent = {*self._sources.missing, *self._sourceless}
        self.rebuilt = [*dict.fromkeys(self.rebuilt), *(f"module {name}" for name in sorted(sent))]
        for difference, names in differing.items():
            for name in list(dict.fromkeys(names))[:_MOST_NOTES_OF_A_KIND]:
                self.notes.append(f"In a worker, {name} {difference}.")
            if (more := len(set(names)) - _MOST_NOTES_OF_A_KIND) > 0:
                self.notes[-1] += f" That is also true of {more:,} more."


def _name(obj: Any, capture: Capture, ownership: Ownership) -> str:
    """What the user calls a rebuilt object. The parts of a scripted module go by its name."""
    if issubclass(type(obj), types.ModuleType):
        return str(obj.__name__)
    if (entry := capture.entry_of(obj)) is None:
        return f"each {type(obj).__name__} among the smaller items"
    scripts = [
        ancestor for ancestor in entry.lineage() if is_a(ancestor.value, "torch.jit.ScriptModule")
    ]
    return str((scripts[-1] if scripts else ownership.held_by_user(entry)).path)


def _is_plain_weak(obj: Any) -> bool:
    return type(obj) is weakref.ref and obj.__callback__ is None
