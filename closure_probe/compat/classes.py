"""Other libraries' classes, without importing them: no object has a class that is not loaded."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any, TypeVar

T = TypeVar("T")


def loaded_class(name: str) -> Any:
    """The class with an importable name such as ``"torch.nn.Module"``, or None."""
    module, _, class_name = name.rpartition(".")
    return getattr(sys.modules.get(module), class_name, None)


def by_loaded_class(by_name: Mapping[str, T]) -> dict[type, T]:
    """A table that goes by importable names, for those of its classes that are loaded."""
    return {cls: value for name, value in by_name.items() if (cls := loaded_class(name))}


def is_a(obj: object, name: str) -> bool:
    """Whether `obj` is an instance of the class with that importable name.

    Unlike `isinstance`, this never runs a `__class__` property.
    """
    cls = loaded_class(name)
    return cls is not None and issubclass(type(obj), cls)
