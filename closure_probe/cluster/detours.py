"""Intercept every call of a function, under whatever name it was imported.

Rebinding `tune.run` would miss each module that ran `from ray.tune import run` earlier, Tune's own
among them. So the function object stays, and its code is exchanged.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import types
from collections.abc import Callable, Iterator
from typing import Any

from closure_probe.compat.names import ORIGINAL_CODE

Handler = Callable[..., Any]
"""Takes the original function, then the arguments of the call."""


def _detour(*args: Any, _closure_probe_handler: Handler, **kwargs: Any) -> Any:
    return _closure_probe_handler(*args, **kwargs)


def is_interceptable(target: Any) -> bool:
    """Whether `target` is a plain function without a closure.

    Code can be exchanged only for code with as many free variables.
    """
    function = inspect.unwrap(target)
    return type(function) is types.FunctionType and not function.__closure__


@contextlib.contextmanager
def intercepted(target: Any, handler: Handler) -> Iterator[None]:
    """Send each call of `target` to `handler` during the block."""
    function = inspect.unwrap(target)
    code, defaults = function.__code__, function.__kwdefaults__
    original = types.FunctionType(code, function.__globals__, None, function.__defaults__)
    original.__kwdefaults__ = defaults

    vars(function).update({"__signature__": inspect.signature(function), ORIGINAL_CODE: code})
    bound = functools.partial(handler, original)
    function.__kwdefaults__ = {**(defaults or {}), "_closure_probe_handler": bound}
    function.__code__ = _detour.__code__
    try:
        yield
    finally:
        function.__code__ = code
        function.__kwdefaults__ = defaults
        del vars(function)["__signature__"], vars(function)[ORIGINAL_CODE]
