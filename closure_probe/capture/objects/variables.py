"""The members of functions and classes: the variables that their code can see.

The trainable's own variables go by their bare names. Those of any other function carry that
function's name, as in `batches:sequences`.
"""

from __future__ import annotations

import contextlib
import dis
import functools
import re
import types
from collections.abc import Hashable, Iterator
from typing import Any

from closure_probe import paths
from closure_probe.capture.objects.authors import is_users_module
from closure_probe.capture.objects.members import Member
from closure_probe.capture.objects.wrappers import (
    MARK,
    call_method,
    is_class,
    layers,
    name_of,
    parameter_names,
)
from closure_probe.capture.sizing.graph import Graph
from closure_probe.compat import ray_tune

_WRAPPER_NAME = re.compile(r"_?(wrap\w*|inner|decorat\w+)")
_BOOKKEEPING = ("__wrapped__", "__module__", "__doc__", "__slotnames__", "__annotations__", MARK)


def is_code(obj: object) -> bool:
    cls = type(obj)
    return cls in (types.FunctionType, types.MethodType) or issubclass(cls, functools.partial)


def of_trainable(root: Any, graph: Graph) -> Iterator[Member]:
    """The variables of a function, method or class that is measured."""
    innermost = layers(root)[-1]
    if is_code(root) or (ray_tune.is_wrapper(root) and not is_class(innermost)):
        yield from of_function(root, graph, scope="")
    elif is_class(root):
        yield from _of_trainable_class(root, graph)
    elif method := call_method(root):
        yield from _variables(method, graph, scope="")


def of_function(obj: Any, graph: Graph, scope: str) -> Iterator[Member]:
    """The variables of `obj` and of all that it wraps. `scope` goes before the innermost's."""
    stack = layers(obj)
    method = None if is_code(stack[-1]) else call_method(stack[-1])
    parameters = list(parameter_names(method or stack[-1]))

    def argument(value: Any, layer: Any, fallback: str) -> Member:
        name = parameters.pop(0) if parameters else fallback
        return Member(value, paths.variable, scope + name, (id(layer), name))

    if method:
        yield argument(stack[-1], stack[-1], "self")
        yield from _variables(method, graph, scope)
    elif not is_code(stack[-1]) and len(stack) > 1:
        yield Member(stack[-1], paths.variable, scope + name_of(stack[-1]))

    inner = None
    for layer in reversed(stack):
        if type(layer) is types.MethodType:
            yield argument(layer.__self__, layer, "self")
        elif issubclass(type(layer), functools.partial):
            for position, value in enumerate(layer.args):
                yield argument(value, layer, f"args[{position}]")
            for name, value in layer.keywords.items():
                yield Member(value, paths.variable, scope + name, (id(layer), name))
        elif type(layer) is types.FunctionType and not ray_tune.is_wrapper(layer):
            former = scope if inner is None else f"{layer.__code__.co_name}:"
            own_scope = former if inner is None else scope or f"{name_of(stack[-1])}:"
            if inner is None and scope and (decorated := _decorated(layer)):
                own_scope = f"{name_of(decorated)}:"
            members = _variables(layer, graph, own_scope, former)
            yield from (member for member in members if member.value is not inner)
        inner = layer


def _decorated(function: types.FunctionType) -> Any:
    """The function inside a decorator's wrapper that does without `functools.wraps`, or None."""
    if not _WRAPPER_NAME.fullmatch(function.__name__):
        return None
    cells = (value for _, value, binding in bindings(function) if type(binding) is int)
    inside = [value for value in cells if type(value) is types.FunctionType]
    return layers(inside[0])[-1] if len(inside) == 1 else None


def _variables(
    function: types.FunctionType, graph: Graph, scope: str, former_scope: str | None = None
) -> Iterator[Member]:
    if not graph.by_value(function):
        return
    is_foreign = not is_users_module(function.__globals__.get("__name__"))
    for name, value, binding in bindings(function):
        former = None if former_scope in (None, scope) else f"{former_scope}{name}"
        yield Member(value, paths.variable, scope + name, binding, is_foreign, former)
    for name, value in vars(function).copy().items():
        if name not in _BOOKKEEPING:
            path = paths.attribute(name_of(function), name)
            yield Member(value, paths.variable, path, (id(function), f".{name}"), is_foreign)


def bindings(function: types.FunctionType) -> Iterator[tuple[str, Any, Hashable]]:
    """The cells, globals and default arguments of `function`, each with its identity."""
    code = function.__code__
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # the variable is not assigned yet
            yield name, cell.cell_contents, id(cell)
    for name in global_names(code):
        if name in function.__globals__:
            yield name, function.__globals__[name], (id(function.__globals__), name)
    names = reversed(parameter_names(function))
    defaults = dict(zip(names, reversed(function.__defaults__ or ()), strict=False))
    for name, value in {**defaults, **(function.__kwdefaults__ or {})}.items():
        yield name, value, (id(function), name)


def nested_code(code: types.CodeType) -> Iterator[types.CodeType]:
    """`code`, and the functions and comprehensions inside it."""
    yield code
    for constant in code.co_consts:
        if type(constant) is types.CodeType:
            yield from nested_code(constant)


@functools.lru_cache(maxsize=1024)
def global_names(code: types.CodeType) -> tuple[str, ...]:
    steps = (step for part in nested_code(code) for step in dis.get_instructions(part))
    return tuple(dict.fromkeys(step.argval for step in steps if step.opname.endswith("_GLOBAL")))


def of_class(cls: type, graph: Graph) -> Iterator[Member]:
    if graph.by_value(cls):
        for name, value in _class_attributes(cls):
            yield Member(value, paths.attribute, name, (id(cls), name))
        for base in cls.__bases__:
            yield from class_member(base, graph)


def class_member(cls: type, graph: Graph) -> Iterator[Member]:
    """A class as a member of its instances and subclasses, where it travels with them."""
    if graph.by_value(cls):
        yield Member(cls, paths.variable, name_of(cls), id(cls))


def _of_trainable_class(cls: type, graph: Graph) -> Iterator[Member]:
    """The attributes of a class trainable and of its bases, as it reads them through `self`."""
    visible: set[str] = set()
    for base in cls.__mro__:
        if graph.by_value(base) and len(layers(base)) == 1:
            for name, value in _class_attributes(base):
                path = paths.attribute(name_of(base) if name in visible else "self", name)
                visible.add(name)
                yield Member(value, paths.variable, path, (id(base), name))


def _class_attributes(cls: type) -> Iterator[tuple[str, Any]]:
    for name, value in vars(cls).copy().items():
        if type(value) in (staticmethod, classmethod):
            yield name, value.__func__
        elif type(value) is property:
            yield name, value.fget
        elif name not in _BOOKKEEPING:
            yield name, value
