"""Find objects that pickle without an error, and then fail to load in a worker."""

from __future__ import annotations

import copyreg
import enum
import inspect
import itertools
import sys
import types
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from closure_probe.capture.objects.importable import Workers, goes_by_name
from closure_probe.capture.sizing.graph import Graph

_MOST_LOOKUPS = 100


class Cause(enum.Enum):
    MODULE = enum.auto()
    """It is pickled by name, and workers lack its module."""
    SCRIPT = enum.auto()
    """It is pickled by its name in `__main__`."""
    GETATTR = enum.auto()
    """Its `__getattr__` fails before it has been filled in."""
    EXCEPTION = enum.auto()
    """It is an exception that cannot be made from its `args`."""


class Unloadable(NamedTuple):
    vertex: int
    cause: Cause
    module: str | None = None


def unloadables(graph: Graph, workers: Workers) -> Iterator[Unloadable]:
    """The vertices of `graph` that `workers` are certain to fail to load, each with the cause."""
    found = {}
    by_name = {} if workers.import_script else imports(graph)
    for vertex, module in by_name.items():
        if module == "__main__":
            if not goes_by_name(graph.objects[vertex]):
                yield Unloadable(vertex, Cause.SCRIPT, module)
            continue
        if module not in found:
            found[module] = workers.find(module)
        if found[module] is False:
            yield Unloadable(vertex, Cause.MODULE, module)
    trips: dict[type, bool] = {}
    for key, reduction in graph.reductions.items():
        vertex = graph.vertices[key]
        obj = graph.objects[vertex]
        if (cls := type(obj)) not in trips:
            trips[cls] = trips_over_getattr(cls)
        if trips[cls] and has_plain_state(reduction):
            yield Unloadable(vertex, Cause.GETATTR)
        elif reduction[0] is cls and refuses_own_args(obj):
            yield Unloadable(vertex, Cause.EXCEPTION)


def imports(graph: Graph) -> dict[int, str]:
    """The vertices that loading imports, each with its module."""
    modules = {
        vertex: module.__name__
        for vertex, module in graph.of_type(types.ModuleType)
        if len(graph.reductions.get(id(module), ((), ()))[1]) == 1  # by value it has contents too
    }
    return modules | graph.imported


def has_plain_state(reduction: tuple[Any, ...]) -> bool:
    """Whether a reduction makes a blank instance, and leaves it to pickle to fill that in."""
    function, _, state, _, _, setter = (*reduction, None, None, None, None)[:6]
    is_blank = function is vars(copyreg)["__newobj__"]
    return is_blank and state is not None and setter is None


def trips_over_getattr(cls: type) -> bool:
    """Whether unpickling fails as it looks up `__setstate__` on a blank instance of `cls`.

    That happens to a wrapper whose `__getattr__` forwards to `self.inner`: the blank instance has
    no `inner` yet, so the lookup recurses. It also happens if `__getattr__` answers every name.
    """
    defined = {name for base in cls.__mro__ for name in vars(base)}
    if "__getattr__" not in defined or not defined.isdisjoint({"__setstate__", "__del__"}):
        return False
    try:
        base: Any = next(kind for kind in (dict, list, object) if issubclass(cls, kind))
        blank = base.__new__(cls)
    except TypeError:
        return False
    with ThreadPoolExecutor(1) as thread:  # a new thread has no profiler for ours to displace
        return thread.submit(_lookup_fails, blank).result()


class _Endless(BaseException):
    """Gets past a `__getattr__` that catches `RecursionError` and tries again, as torch's do."""


def _lookup_fails(blank: object) -> bool:
    lookups = itertools.count()

    def count(frame: types.FrameType, event: str, arg: object) -> None:
        is_lookup = event == "call" and frame.f_code.co_name == "__getattr__"
        is_on_blank = is_lookup and any(value is blank for value in frame.f_locals.values())
        if is_on_blank and next(lookups) > _MOST_LOOKUPS:
            raise _Endless

    sys.setprofile(count)
    try:
        return not callable(getattr(blank, "__setstate__", callable))
    except (Exception, _Endless):
        return True


def refuses_own_args(obj: Any) -> bool:
    """Whether `obj` is an exception that cannot be made from its `args`, as pickle would try."""
    cls = type(obj)
    if not issubclass(cls, BaseException) or type(cls.__init__) is not types.FunctionType:
        return False
    if type(cls.__reduce__) is not types.MethodDescriptorType:  # it is not one of Python's own
        return False
    try:
        inspect.signature(cls.__init__).bind(obj, *obj.__reduce__()[1])
    except TypeError:
        return True
    return False
