"""`module-global`: code that travels by name gets its globals from a fresh import."""

from __future__ import annotations

import itertools
import sys
import types
from collections.abc import Iterator
from typing import Any

from closure_probe.advice.situation import Situation
from closure_probe.capture.naming.entries import Capture
from closure_probe.capture.objects.authors import is_users_module
from closure_probe.capture.objects.module_state import changed_since_import
from closure_probe.capture.objects.variables import global_names
from closure_probe.capture.objects.wrappers import call_method, is_class, layers
from closure_probe.capture.sizing.counter import pickled_size
from closure_probe.sizes import format_size
from closure_probe.tree import Finding

_HEAVY_BYTES = 10**6
_SAMPLE = 1000


def find(capture: Capture, situation: Situation) -> Iterator[Finding]:
    functions = [f for f in _entry_points(capture) if _goes_by_name(f, capture)]
    if not functions:
        return
    scope = functions[0].__globals__
    changed = changed_since_import(sys.modules[scope["__name__"]])
    module, route = scope["__name__"], situation.route
    for name in _data_read_by(functions):
        size = _about_the_size(scope[name])
        if name in changed:
            message = "It has changed since the import, and workers will not see that: they import"
        elif size >= _HEAVY_BYTES:
            message = f"Each worker builds its {format_size(size)} anew, as it imports"
        else:
            continue
        yield Finding(
            "module-global",
            f"{module}.{name}",
            f"{message} {module} to get the {route.code}.",
            f"Make {name} a parameter, and pass the value with {route.argument}.",
            size if size >= _HEAVY_BYTES else 0,
        )


def _about_the_size(value: Any) -> int:
    """Estimate a long container from its first items. Ray never pickles it, so nor should we."""
    if type(value) in (list, tuple, set, dict) and len(value) > _SAMPLE:
        first = list(itertools.islice(value.items() if type(value) is dict else value, _SAMPLE))
        return (pickled_size(first) or 0) * len(value) // _SAMPLE
    return pickled_size(value) or 0


def _entry_points(capture: Capture) -> list[types.FunctionType]:
    code = layers(capture.root.value)[-1]
    candidates = vars(code).values() if is_class(code) else [call_method(code) or code]
    return [candidate for candidate in candidates if type(candidate) is types.FunctionType]


def _goes_by_name(function: types.FunctionType, capture: Capture) -> bool:
    module = function.__globals__.get("__name__")
    is_own = module in sys.modules and module != "__main__" and is_users_module(module)
    return (
        is_own and "<locals>" not in function.__qualname__ and not capture.graph.by_value(function)
    )


def _data_read_by(functions: list[types.FunctionType]) -> Iterator[str]:
    """The globals other than code that `functions` read, and their helpers in the same module."""
    scope, seen = functions[0].__globals__, set()
    for function in (pending := functions.copy()):
        for name in global_names(function.__code__):
            if name in scope and name not in seen:
                seen.add(name)
                value = layers(scope[name])[-1]
                if type(value) is types.FunctionType:
                    if value.__globals__ is scope:
                        pending.append(value)
                elif not is_class(value) and not issubclass(type(value), types.ModuleType):
                    yield name
