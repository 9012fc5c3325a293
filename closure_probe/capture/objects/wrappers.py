"""See through the layers between a trainable and the code that the user wrote."""

from __future__ import annotations

import functools
import inspect
import types
from collections.abc import Mapping
from typing import Any

from closure_probe.compat import ray_remote, ray_tune

MARK = "__closure_probe__"
"""The attribute in which `probe` leaves its settings on a function or class."""


def is_class(obj: object) -> bool:
    """Whether `obj` is a class. Unlike `isinstance`, this never runs a `__class__` property."""
    return issubclass(type(obj), type)


def is_code(obj: object) -> bool:
    """Whether `obj` is a function, a bound method or a `partial`."""
    cls = type(obj)
    return cls in (types.FunctionType, types.MethodType) or issubclass(cls, functools.partial)


def layers(obj: Any) -> list[Any]:
    """`obj`, what it wraps, what that wraps, and so on."""
    found = [obj]
    while (inner := _wrapped(found[-1])) is not None and not any(inner is seen for seen in found):
        found.append(inner)
    return found


def _wrapped(obj: Any) -> Any:
    if type(obj) is types.MethodType:
        return obj.__func__
    if issubclass(type(obj), functools.partial):
        return obj.func
    if ray_tune.is_wrapper(obj):
        return ray_tune.wrapped(obj)
    if type(obj) is types.FunctionType:
        return vars(obj).get("__wrapped__")
    if ray_remote.is_remote(obj):
        return ray_remote.body(obj)
    if is_class(obj):
        return ray_remote.class_behind(obj)
    return None


def is_forwarder(obj: object) -> bool:
    """Whether `obj` is the function that `probe` returns, which only passes its arguments on."""
    return type(obj) is types.FunctionType and obj.__code__.co_name == "closure_probe_forward"


def carrier(values: Mapping[str, object]) -> functools.partial[dict[str, Any]]:
    """Wrap values in a `partial`, so that reports call each by its key. Calling it returns them."""
    return functools.partial(lambda **given: given, **values)


def call_method(obj: object) -> types.FunctionType | None:
    """The `__call__` that a callable object's class defines in Python."""
    method = None if is_class(obj) else inspect.getattr_static(type(obj), "__call__", None)
    return method if type(method) is types.FunctionType else None


def parameter_names(function: Any) -> tuple[str, ...]:
    """The names of a Python function's or class's positional parameters. Built-ins give none."""
    if is_class(function):
        return parameter_names(inspect.getattr_static(function, "__init__"))[1:]
    if type(function) is not types.FunctionType:
        return ()
    return function.__code__.co_varnames[: function.__code__.co_argcount]


def name_of(obj: Any) -> str:
    """What the user calls a function, class or other object: `train`, `Learner.fit`, `dict`."""
    if type(obj) is types.FunctionType or is_class(obj):
        name: str = obj.__qualname__.rpartition("<locals>.")[2]
        return name.replace("<lambda>", "lambda")
    return type(obj).__name__


def file_of(obj: Any) -> str | None:
    """The source file of what `obj` wraps, or of a class's first method."""
    inner = layers(obj)[-1]
    candidates = vars(inner).values() if is_class(inner) else [call_method(inner) or inner]
    return next((c.__code__.co_filename for c in candidates if type(c) is types.FunctionType), None)


def stored_parameters(trainable: object) -> dict[str, Any]:
    """What was given to `tune.with_parameters`, by keyword."""
    wrappers = filter(ray_tune.is_wrapper, layers(trainable))
    return {k: v for wrapper in wrappers for k, v in ray_tune.stored_parameters(wrapper).items()}
