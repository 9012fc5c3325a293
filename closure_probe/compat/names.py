"""Find other libraries' functions and classes by name, and check that private ones have not moved.

A private name is written as ``"ray.actor:ActorClass._remote"``. Before the colon, ``|`` separates
the modules where different releases keep it. An instance attribute cannot be looked up without an
instance, so it is written as ``"module:function@pattern"``: the code of that function must use a
name or a text that matches the pattern.
"""

from __future__ import annotations

import contextlib
import importlib
import inspect
import re
import sys
import warnings
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, TypeVar

ORIGINAL_CODE = "closure_probe_code"
"""The attribute in which a function keeps its own code while we intercept it."""


class Feature(NamedTuple):
    """Something that we do without when one of its private `names` has moved."""

    task: str
    """What follows "closure_probe cannot" in the warning."""
    names: tuple[str, ...]

    def why_lost(self) -> str | None:
        """The reason that it cannot work, as a sentence without its full stop. None if it can."""
        if moved := missing(self.names):
            return f"closure_probe cannot {self.task}, because {have_moved(moved)}"
        return None

    def works(self) -> bool:
        """Whether all of its names are in place. If not, a warning says what is lost."""
        if reason := self.why_lost():
            warnings.warn(f"{reason}. Everything else still works.", RuntimeWarning, stacklevel=1)
        return not reason


def have_moved(moved: list[str]) -> str:
    package = re.split(r"\W", moved[0])[0]
    library = "Python" if package in sys.stdlib_module_names else package.replace("ray", "Ray")
    return f"this {library} has moved or replaced {', '.join(moved)}"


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
    function = inspect.unwrap(function)
    code = getattr(function, ORIGINAL_CODE, function.__code__)
    return [
        word for word in (*code.co_names, *code.co_varnames, *code.co_consts) if type(word) is str
    ]


# Other libraries' classes, without importing them: no object has a class that is not loaded.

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
