"""Find what a name such as ``"ray.actor:ActorClass._remote"`` stands for.

A name that ends in ``@pattern`` is that of a function which must use an attribute that matches.
That is how an instance attribute is checked without an instance.
"""

from __future__ import annotations

import importlib
import inspect
import re
from collections.abc import Iterable
from typing import Any


def resolve(name: str) -> Any:
    """Raise `ImportError` or `AttributeError` if it has moved."""
    module, _, rest = name.partition(":")
    path, _, used = rest.partition("@")
    found: Any = importlib.import_module(module)
    for part in path.split("."):
        found = inspect.getattr_static(found, part)  # a property may start Ray
    if used and not any(map(re.compile(used).fullmatch, inspect.unwrap(found).__code__.co_names)):
        raise AttributeError(used)
    return found


def missing(names: Iterable[str]) -> list[str]:
    gone = []
    for name in names:
        try:
            resolve(name)
        except (ImportError, AttributeError):
            gone.append(name)
    return gone
