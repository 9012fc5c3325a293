"""Act when the program imports a module, and not before.

A script may set environment variables that Ray, NumPy or CUDA read once, on import. Importing any
of them first would change what it computes.
"""

from __future__ import annotations

import contextlib
import importlib.abc
import sys
from collections.abc import Callable, Collection, Iterator
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


@contextlib.contextmanager
def on_import(names: Collection[str], act: Callable[[str], None]) -> Iterator[None]:
    """Call `act` for each of `names` that is loaded already, or as soon as it is."""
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

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self._spec.loader = self._loader
        self._loader.exec_module(module)
        self._loaded(self._spec.name)
