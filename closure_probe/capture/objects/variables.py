"""References from one object to another, and those that functions and classes hold."""

from __future__ import annotations

import contextlib
import functools
import re
import types
from collections.abc import Callable, Hashable, Iterator
from typing import Any, Literal, NamedTuple

from closure_probe import paths
from closure_probe.bytecode import global_names
from closure_probe.capture.objects.authors import is_users_module
from closure_probe.capture.objects.wrappers import (
    MARK,
    call_method,
    is_class,
    is_code,
    layers,
    name_of,
    parameter_names,
)
from closure_probe.compat import ray_tune
from closure_probe.paths import Path

# One reference from an object to another, with the path that leads along it.


class Binding(NamedTuple):
    """Where a variable is stored. Two functions that read one global have equal bindings."""

    kind: Literal["cell", "global", "argument", "attribute", "class"]
    """A "class" binding is no variable, but the link from an instance or subclass to its class."""
    owner: int
    """The `id` of the cell, the module's globals, the function, the `partial` or the class."""
    name: str | None = None


class Member(NamedTuple):
    """Something that an object holds."""

    path: Path
    """Relative to the holder, except that a variable's path has a root of its own."""
    value: Any
    binding: Binding | None = None
    function: Any = None
    """The function that it is a variable of, if any."""

    @property
    def is_foreign(self) -> bool:
        """Whether it is a variable of a library's function."""
        function = self.function
        return function is not None and not is_users_module(function.__globals__.get("__name__"))

    def reference_in(self, holder: object) -> Hashable:
        """A key for this reference that is the same by whichever path `holder` was reached."""
        return self.binding or (id(holder), self.path)


# The members of functions and classes: the variables that their code can see.
#
# The trainable's own variables go by their bare names. Those of any other function carry that
# function's name, as in `batches:sequences`.

SeesInto = Callable[[Any], bool]
"""Whether the variables of a function or class count. A pickle lacks those of imported code."""

_WRAPPER_NAME = re.compile(r"_?(wrap\w*|inner|decorat\w+)")
_BOOKKEEPING = ("__wrapped__", "__module__", "__doc__", "__slotnames__", "__annotations__", MARK)


def of_trainable(root: Any, sees_into: SeesInto) -> Iterator[Member]:
    """The variables of a function, method or class that is measured."""
    innermost = layers(root)[-1]
    if is_code(root) or (ray_tune.is_wrapper(root) and not is_class(innermost)):
        yield from of_function(root, sees_into, scope="")
    elif is_class(root):
        yield from _of_trainable_class(root, sees_into)
    elif (method := call_method(root)) and sees_into(method):
        yield from _own_variables(method, scope="")


def of_function(obj: Any, sees_into: SeesInto, scope: str | None = None) -> Iterator[Member]:
    """The variables of `obj` and of all that it wraps. `scope` defaults to the innermost name."""
    stack = layers(obj)
    scope = name_of(stack[-1]) if scope is None else scope
    method = None if is_code(stack[-1]) else call_method(stack[-1])
    parameters = list(parameter_names(method or stack[-1]))

    def argument(name: str, value: Any, layer: Any) -> Member:
        return Member(paths.variable(name, scope), value, Binding("argument", id(layer), name))

    def next_name(fallback: str) -> str:
        return parameters.pop(0) if parameters else fallback

    if method:
        yield argument(next_name("self"), stack[-1], stack[-1])
        yield from _own_variables(method, scope) if sees_into(method) else ()
    elif not is_code(stack[-1]) and len(stack) > 1:
        yield Member(paths.variable(name_of(stack[-1]), scope), stack[-1])

    inner = None
    for layer in reversed(stack):
        if type(layer) is types.MethodType:
            yield argument(next_name("self"), layer.__self__, layer)
        elif issubclass(type(layer), functools.partial):
            for position, value in enumerate(layer.args):
                yield argument(next_name(f"args[{position}]"), value, layer)
            for name, value in layer.keywords.items():
                yield argument(name, value, layer)
        elif type(layer) is types.FunctionType and not ray_tune.is_wrapper(layer):
            # A decorator's variables go by the name of the function that it decorates.
            own_scope = scope if inner is None else scope or name_of(stack[-1])
            if inner is None and scope and (decorated := _decorated(layer)):
                own_scope = name_of(decorated)
            found = _own_variables(layer, own_scope) if sees_into(layer) else ()
            yield from (member for member in found if member.value is not inner)
        inner = layer


def _decorated(function: types.FunctionType) -> Any:
    """The function inside a decorator's wrapper that does not use `functools.wraps`, or None."""
    if not _WRAPPER_NAME.fullmatch(function.__name__):
        return None
    cells = (value for _, value, binding in bindings(function) if binding.kind == "cell")
    inside = [value for value in cells if type(value) is types.FunctionType]
    return layers(inside[0])[-1] if len(inside) == 1 else None


def _own_variables(function: types.FunctionType, scope: str) -> Iterator[Member]:
    for name, value, binding in bindings(function):
        yield Member(paths.variable(name, scope), value, binding, function)
    for name, value in vars(function).copy().items():
        if name not in _BOOKKEEPING:
            path = paths.variable(name_of(function)) / paths.attribute(name)
            yield Member(path, value, Binding("attribute", id(function), name), function)


def bindings(function: types.FunctionType) -> Iterator[tuple[str, Any, Binding]]:
    """The cells, globals and default arguments of `function`, each with where it is stored."""
    code, namespace = function.__code__, function.__globals__
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # the variable is not assigned yet
            yield name, cell.cell_contents, Binding("cell", id(cell))
    for name in global_names(code):
        if name in namespace:
            yield name, namespace[name], Binding("global", id(namespace), name)
    names = reversed(parameter_names(function))
    defaults = dict(zip(names, reversed(function.__defaults__ or ()), strict=False))
    for name, value in {**defaults, **(function.__kwdefaults__ or {})}.items():
        yield name, value, Binding("argument", id(function), name)


def of_class(cls: type, sees_into: SeesInto) -> Iterator[Member]:
    if sees_into(cls):
        for name, value in _class_attributes(cls):
            yield Member(paths.attribute(name), value, Binding("attribute", id(cls), name))
        for base in cls.__bases__:
            yield from class_member(base, sees_into)


def class_member(cls: type, sees_into: SeesInto) -> Iterator[Member]:
    """Yield `cls` as a member of an instance or subclass, if `sees_into` accepts it."""
    if sees_into(cls):
        yield Member(paths.variable(name_of(cls)), cls, Binding("class", id(cls)))


def _of_trainable_class(cls: type, sees_into: SeesInto) -> Iterator[Member]:
    """The attributes of a class trainable and of its bases, as it reads them through `self`."""
    visible: set[str] = set()
    for base in cls.__mro__:
        if sees_into(base) and len(layers(base)) == 1:
            for name, value in _class_attributes(base):
                holder = paths.variable(name_of(base)) if name in visible else paths.SELF
                visible.add(name)
                binding = Binding("attribute", id(base), name)
                yield Member(holder / paths.attribute(name), value, binding)


def _class_attributes(cls: type) -> Iterator[tuple[str, Any]]:
    for name, value in namespace_of(cls).items():
        if type(value) in (staticmethod, classmethod):
            yield name, value.__func__
        elif type(value) is property:
            yield name, value.fget
        elif name not in _BOOKKEEPING:
            yield name, value


def of_module(module: types.ModuleType) -> dict[str, Any]:
    """A module's globals, without Python's own."""
    return {name: value for name, value in namespace_of(module).items() if is_plain_name(name)}


def is_plain_name(name: object) -> bool:
    return type(name) is str and name.isidentifier() and not name.startswith("__")


def namespace_of(holder: Any) -> dict[str, Any]:
    """The `__dict__` of a class or a module. Asked in the usual way, a lazy module would import."""
    base: Any = type if is_class(holder) else object
    return dict(base.__getattribute__(holder, "__dict__"))
