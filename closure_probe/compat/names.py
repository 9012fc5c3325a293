"""Find what a name such as ``"ray.actor:ActorClass._remote"`` stands for.

Before the colon, ``|`` separates the modules where different releases keep it. A name that ends in
``@pattern`` is that of a function whose code must use a name or a text that matches. That is how an
instance attribute is checked without an instance.
"""

from __future__ import annotations

import contextlib
import importlib
import inspect
import re
from collections.abc import Iterable
from typing import Any


def resolve(name: str) -> Any:
    """The object behind `name`. Raises `ImportError` or `AttributeError` if it has moved."""
    modules, _, rest = name.partition(":")
    path, _, used = rest.partition("@")
    found = _import_first(modules.split("|"))
    for part in path.split("."):
        found = inspect.getattr_static(found, part)  # a property may start Ray
    if used and not any(map(re.compile(used).fullmatch, _words(found))):
        raise AttributeError(used)
    return found


def missing(names: Iterable[str]) -> list[str]:
    """Those of `names` that have moved."""
    gone = []
    for name in names:
        try:
            resolve(name)
        except (ImportError, AttributeError):
            gone.append(name)
    return gone


def _import_first(modules: list[str]) -> Any:
    for module in modules[:-1]:
        with contextlib.suppress(ImportError):
            return importlib.import_module(module)
    return importlib.import_module(modules[-1])


def _words(function: Any) -> list[str]:
    code = inspect.unwrap(function).__code__
    return [word for word in (*code.co_names, *code.co_consts) if type(word) is str]
