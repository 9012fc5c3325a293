"""Get between a program and a library: at each call of a function, and at a module's import."""

from __future__ import annotations

import contextlib
import functools
import importlib.abc
import inspect
import sys
import types
from collections.abc import Callable, Collection, Iterator
from importlib.machinery import ModuleSpec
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
    """Send each call of `target` to `handler` during the block, by whatever name it is called.

    Rebinding `tune.run` would miss each module that ran `from ray.tune import run` earlier, Tune's
    own among them. So the function object stays, and its code is exchanged.
    """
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


@contextlib.contextmanager
def on_import(names: Collection[str], act: Callable[[str], None]) -> Iterator[None]:
    """Call `act` for each of `names` that is loaded already, or as soon as it is.

    A script may set environment variables that Ray, NumPy or CUDA read once, on import. If we
    imported any of them first, that would change what the script computes.
    """
    finder = _Finder({name for name in names if name not in sys.modules}, act)
    loaded = [name for name in names if sys.modules.get(name)]
    finders = sys.meta_path  # the attribute is gone while the interpreter shuts down
    finders.insert(0, finder)
    try:
        for name in loaded:
            act(name)
        yield
    finally:
        finder.awaited.clear()
        with contextlib.suppress(ValueError):
            finders.remove(finder)


class _Finder(importlib.abc.MetaPathFinder):
    def __init__(self, awaited: set[str], act: Callable[[str], None]) -> None:
        self.awaited = awaited
        self._act = act

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name not in self.awaited:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]  # one of these may be ours too
        others = (finder for finder in later if hasattr(finder, "find_spec"))
        spec = next(filter(None, (other.find_spec(name, path, target) for other in others)), None)
        if spec and spec.loader:
            spec.loader = _NotifyingLoader(spec, self._loaded)
        return spec

    def _loaded(self, name: str) -> None:
        if name in self.awaited:
            self.awaited.remove(name)
            self._act(name)


class _NotifyingLoader(importlib.abc.Loader):
    def __init__(self, spec: ModuleSpec, loaded: Callable[[str], None]) -> None:
        self._spec, self._loaded = spec, loaded
        self._loader: Any = spec.loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: types.ModuleType) -> None:
        module.__loader__ = self._spec.loader = self._loader
        self._loader.exec_module(module)
        self._loaded(self._spec.name)
