"""What the user's code reads of the objects that it captures, found in its bytecode.

Advice to drop something must never break the program. So wherever the code does something that we
cannot follow, the answer is that it may read everything.
"""

from __future__ import annotations

import collections
import functools
import types
from collections.abc import Container, Hashable, Iterable, Iterator
from typing import Any, NamedTuple

from closure_probe.bytecode import Escapes, attributes_read, attributes_spelled
from closure_probe.capture.naming.entries import Capture, Entry
from closure_probe.capture.naming.ownership import is_librarys
from closure_probe.capture.objects.authors import is_users_module
from closure_probe.capture.objects.variables import Member, bindings
from closure_probe.capture.objects.wrappers import (
    call_method,
    is_class,
    is_forwarder,
    layers,
    parameter_names,
)
from closure_probe.compat import ray_tune

HOOKS = frozenset(
    {"__getattr__", "__getattribute__", "__setattr__", "__delattr__", "__del__"}
    | {"__getstate__", "__setstate__", "__reduce__", "__reduce_ex__"}
    | {"__getnewargs__", "__getnewargs_ex__"}
)


def method_reads(method: Any) -> set[str]:
    """The names that a method reads through its first parameter."""
    parameters = parameter_names(method)
    if not parameters:
        raise Escapes("one of its methods takes it through *args, or is not Python")
    return attributes_read(method.__code__, parameters[0])


def with_methods(cls: type, names: Iterable[str]) -> set[str]:
    """`names`, and all attributes that the methods and properties among them read in turn."""
    bases = [base for base in cls.__mro__ if base is not object]
    if hooks := [hook for base in bases for hook in HOOKS.intersection(vars(base))]:
        raise Escapes(f"its class defines {min(hooks)}")
    read: set[str] = set()
    pending = list(names)
    while pending:
        name = pending.pop()
        if name not in read:
            read.add(name)
            if name != "__class__" and name in vars(object):
                raise Escapes(f"its {name} is used")  # `__reduce__` reads everything
            for base in bases:  # not only the first definition: `super()` reaches the others
                for method in _code_behind(vars(base).get(name)):
                    pending.extend(method_reads(method))
    return read


def _code_behind(member: Any) -> Iterator[Any]:
    cls = type(member)
    if cls is types.FunctionType:
        yield member
    elif cls is property:
        yield from filter(None, (member.fget, member.fset, member.fdel))
    elif cls is functools.cached_property:
        yield member.func
    elif cls not in (staticmethod, classmethod, types.MemberDescriptorType) and any(
        hasattr(cls, hook) for hook in ("__get__", "__set__")
    ):
        raise Escapes(f"a {cls.__name__} stands for one of its attributes")


# The functions in a capture that get hold of one object, and what they read from it.


class Reader(NamedTuple):
    function: Any
    """None where the object is only called."""
    names: set[str]
    is_method: bool = False


def readers_of(
    capture: Capture, holder: Entry, among: Container[int] | None = None
) -> list[Reader]:
    """All that refers to `holder`, or only what does so `among` some vertices.

    Raises:
        Escapes: A reference cannot be followed.
    """
    graph, obj = capture.graph, holder.value
    among = range(len(graph.sizes)) if among is None else among
    readers = [_caller(obj)] if holder is capture.root else []
    references: set[Hashable] = set()
    for vertex, method in graph.of_type(types.MethodType):
        if method.__self__ is obj and vertex in among:
            references.add(vertex)
            function = next(layer for layer in layers(method.__func__) if not is_forwarder(layer))
            readers.append(Reader(function, method_reads(function), is_method=True))
    for vertex, function in graph.of_type(types.FunctionType):
        if vertex not in among or not graph.by_value(function):
            continue
        for name, value, binding in bindings(function):
            if value is obj:
                # Functions share one cell, but each has its own reference to a global.
                references.add(binding if binding.kind == "cell" else (vertex, name))
                if ray_tune.is_wrapper(function) or is_forwarder(function):
                    readers.append(_caller(obj))
                else:
                    readers.append(Reader(function, attributes_read(function.__code__, name)))
    if len(references) != sum(referrer in among for referrer in graph.holders(holder.vertex)):
        raise Escapes("another object holds it too")
    return readers


def read_by(readers: Iterable[Reader]) -> set[str]:
    return {name for reader in readers for name in reader.names}


def _caller(obj: object) -> Reader:
    if call_method(obj) is None:
        raise Escapes("what it is used for does not show")
    return Reader(None, {"__call__"})


# Whether code is seen to use an object, judged by the names that it spells.
#
# The code above proves that an attribute is unread, and often cannot. This only looks for a sign
# of use, so that we do not advise leaving behind what a worker will need.

_NOT_RUN = HOOKS | {"__init__", "__new__", "__init_subclass__", "__repr__", "__dir__"}


class Uses:
    def __init__(self, capture: Capture) -> None:
        code = layers(capture.root.value)[-1]
        classes = {type(entry.value) for entry in capture.entries}
        own = [cls for cls in classes if is_users_module(cls.__module__)]
        self._methods: dict[str, list[Any]] = collections.defaultdict(list)
        for base in {base for cls in own for base in cls.__mro__}:
            for name, member in vars(base).items():
                self._methods[name] += functions_behind(member)

        starts = [code, *(member.value for _, member in capture.variables if _is_variable(member))]
        if is_class(code):
            starts += (member for base in code.__mro__ for member in vars(base).values())
        starts = [f for start in starts for f in functions_behind(start) if _is_users(f)]
        # Without code of the user's to start from, any method may be the one that is called.
        has_entry = is_class(code) or any(map(_is_users, functions_behind(code)))
        for cls in own:
            names = _called_by_others(cls) if has_entry else dir(cls)
            starts += (f for name in names if name not in _NOT_RUN for f in self._methods[name])
        self._names = self._spelled_from(starts)

    def has(self, entry: Entry) -> bool:
        """Whether there is a path to `entry` of which the code may take every step."""
        pending = [entry]
        for current in pending:
            if current.parent is None:
                return True
            for holder, member in ((current.parent, current.member), *current.aliases):
                if holder not in pending and self._may_take(holder, member):
                    pending.append(holder)
        return False

    def _may_take(self, holder: Entry, member: Member) -> bool:
        """A library's object is taken to use all of its parts, and a container all of its items."""
        if member.path.root or (is_librarys(holder) and holder.kind != "module"):
            return True
        kind, name = member.path.steps[0]
        return kind != "attribute" or name in self._names

    def _spelled_from(self, functions: Iterable[Any]) -> set[str]:
        names, seen, pending = set[str](), set[Any](), list(functions)
        for function in pending:
            if function in seen:
                continue
            seen.add(function)
            for name in attributes_spelled(function.__code__):
                if name not in names:
                    names.add(name)
                    pending += self._methods.get(name, ())
            helpers = (f for _, value, _ in bindings(function) for f in functions_behind(value))
            pending += filter(_is_users, helpers)
        return names


def _called_by_others(cls: type) -> Iterator[str]:
    """The methods that Python or a library calls, such as `__len__` and `training_step`."""
    inherited = {name for b in cls.__mro__ if not is_users_module(b.__module__) for name in vars(b)}
    for base in (base for base in cls.__mro__ if is_users_module(base.__module__)):
        yield from (name for name in vars(base) if name.endswith("__") or name in inherited)


def functions_behind(member: Any) -> list[Any]:
    if type(member) is property:
        found = [member.fget]
    elif type(member) in (staticmethod, classmethod):
        found = layers(member.__func__)
    else:
        found = layers(member.func if type(member) is functools.cached_property else member)
    return [candidate for candidate in found if type(candidate) is types.FunctionType]


def _is_variable(member: Member) -> bool:
    return member.binding is not None and member.binding.kind not in ("attribute", "class")


def _is_users(function: types.FunctionType) -> bool:
    return is_users_module(function.__globals__.get("__name__"))
