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

from closure_probe.errors import ClosureProbeError

Handler = Callable[..., Any]
"""Takes the original function, then the arguments of the call."""


def _detour(*args: Any, _closure_probe_handler: Handler, **kwargs: Any) -> Any:
    return _closure_probe_handler(*args, **kwargs)


@contextlib.contextmanager
def intercepted(target: Any, handler: Handler) -> Iterator[None]:
    function = inspect.unwrap(target)
    if type(function) is not types.FunctionType or function.__closure__:
        raise ClosureProbeError(
            f"Ray's {getattr(target, '__name__', 'entry point')} has been replaced by something "
            "that closure_probe cannot intercept. measure() and closure_budget still work."
        )
    code, defaults = function.__code__, function.__kwdefaults__
    original = types.FunctionType(code, function.__globals__, None, function.__defaults__)
    original.__kwdefaults__ = defaults

    vars(function)["__signature__"] = inspect.signature(function)
    bound = functools.partial(handler, original)
    function.__kwdefaults__ = {**(defaults or {}), "_closure_probe_handler": bound}
    function.__code__ = _detour.__code__
    try:
        yield
    finally:
        function.__code__ = code
        function.__kwdefaults__ = defaults
        del vars(function)["__signature__"]
