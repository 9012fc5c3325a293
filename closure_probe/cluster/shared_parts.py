"""Find the objects that several values of one config share, as a model and its optimizer do.

Ray pickles a trial's config whole, so those objects arrive once. We pack each value apart, so that
a trial fetches only the options that it was given. Shared objects therefore go into *parts* of
their own: one part for each set of values that reach the same objects. A value's pickle refers to a
shared object by its part and position, and a trial loads each part that it needs once.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import threading
import weakref
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from closure_probe.capture.objects.wrappers import is_class
from closure_probe.capture.sizing.counter import DryPickler
from closure_probe.capture.sizing.reducer import NOTHING, Changes, Reduce, Reducer
from closure_probe.compat import ray_core
from closure_probe.compat.names import is_a
from closure_probe.repair.rebuilders import Rebuilders
from closure_probe.shipping import Deferred

Objects = dict[int, Any]
"""By `id`."""

Owners = frozenset[str]
"""The paths of the values that reach an object."""


class _PastFailures(Changes):
    """Has a pickler visit all that could travel under `repair`, and never fail."""

    def __init__(self) -> None:
        super().__init__()
        self._rebuilders = Rebuilders()

    def concerns(self, cls: type) -> bool:
        return True

    def reduce(self, obj: Any, plainly: Reduce) -> tuple[Any, ...] | None:
        if is_class(obj):
            return None if obj is NOTHING[0] else NOTHING
        if type(obj) is weakref.ref:
            return list, ([obj()],)
        try:
            reduction = self._rebuilders.reduce(obj) or plainly(obj)
        except Exception:
            return NOTHING
        return reduction if isinstance(reduction, tuple) else NOTHING


def objects_in(value: object) -> Objects:
    """All that `value` holds and that could change, other than through a class."""
    pickler = DryPickler(Reducer(_PastFailures()), lambda piece: None)
    with ray_core.dry_run(), contextlib.suppress(RecursionError):  # measuring will report that
        pickler.dump(value)
    return {key: obj for key, obj in pickler.written().items() if _can_change(type(obj), obj)}


def objects_in_each(values: Mapping[str, Any]) -> dict[str, Objects]:
    """`objects_in` for each value. One that has a part of a scripted module has all of it."""
    held = {path: objects_in(value) for path, value in values.items()}
    if len(held) < 2:
        return held
    scripts = [
        o
        for objects in held.values()
        for o in objects.values()
        if is_a(o, "torch.jit.ScriptModule")
    ]
    seen: set[int] = set()
    for script in scripts:
        if id(script) not in seen:
            whole = objects_in(script)
            seen.update(family := whole.keys() & map(id, scripts))
            for objects in held.values():
                if not family.isdisjoint(objects):
                    objects.update(whole)
    return held


def _can_change(cls: Any, obj: Any) -> bool:
    """What is hashed by its contents, as a text or a dtype is, does not change. Tensors are not."""
    return cls.__hash__ in (None, object.__hash__) or is_a(obj, "torch.Tensor")


def owners_of_shared(by_path: Mapping[str, Objects]) -> dict[int, Owners]:
    """By `id`, the owners of each object that has several, and whose identity matters."""
    owners = collections.defaultdict(list)
    for path, objects in by_path.items():
        for key in objects:
            owners[key].append(path)
    reducer = Reducer()
    return {
        key: frozenset(paths)
        for key, paths in owners.items()
        if len(paths) > 1 and not _is_imported(by_path[paths[0]][key], reducer)
    }


def share_anything(first: Objects, second: Objects) -> bool:
    reducer = Reducer()
    return not all(_is_imported(first[key], reducer) for key in first if key in second)


def _is_imported(obj: Any, reducer: Reducer) -> bool:
    """Whether every process has its own one `obj`, as with a class, a module or `torch.float32`."""
    if type(obj) in (dict, list, set) or is_a(obj, "torch.Tensor") or is_a(obj, "torch.nn.Module"):
        return False
    if is_class(obj) or is_a(obj, "types.ModuleType") or is_a(obj, "logging.Logger"):
        return True
    with ray_core.dry_run(), contextlib.suppress(Exception):
        return isinstance(reducer.reduce(obj), str)
    return False


def connected(paths: Collection[str], owners: Collection[Owners]) -> list[list[str]]:
    """Split `paths` into groups that share nothing with each other."""
    group_of = {path: {path} for path in paths}
    for owner in owners:
        merged = set().union(*(group_of[path] for path in owner))
        group_of.update(dict.fromkeys(merged, merged))
    groups = collections.defaultdict(list)
    for path in paths:
        groups[id(group_of[path])].append(path)
    return list(groups.values())


class Parts:
    """The parts of one group of values. A part gains an object when a pickle first refers to it."""

    def __init__(self, shared: Objects, owners: Mapping[int, Owners]) -> None:
        self._unpacked: dict[Owners, list[Any]] = {}
        self._references = {key: _Reference(self, obj, owners[key]) for key, obj in shared.items()}

    def references_from(self, inside: Owners) -> Objects:
        """What the pickle of a value or part has in place of each object that more values share."""
        return {
            key: reference
            for key, reference in self._references.items()
            if reference.owners > inside
        }

    def add(self, obj: object, owners: Owners) -> int:
        (part := self._unpacked.setdefault(owners, [])).append(obj)
        return len(part) - 1

    def complete_ones(self) -> Iterator[tuple[Owners, list[Any]]]:
        """Yield each part for packing. One with fewer owners is first, as it may add to others."""
        while self._unpacked:
            owners = min(self._unpacked, key=len)
            yield owners, self._unpacked.pop(owners)


class _Reference:
    """Loads as a shared object, which it gets from the trial that is loading its config."""

    def __init__(self, parts: Parts, obj: object, owners: Owners) -> None:
        self.owners = owners
        self._position = functools.cache(lambda: parts.add(obj, owners))

    def __reduce__(self) -> tuple[Any, ...]:
        get = Deferred(getattr, Deferred(threading.current_thread), "closure_probe_get_shared")
        return get, (name_of_part(self.owners), self._position())


def name_of_part(owners: Owners) -> str:
    return " & ".join(sorted(owners))
