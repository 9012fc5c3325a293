"""Describers say what an object is and what it holds. Each library has a table of them.

A table is keyed by a class's importable name, so that no library is imported.
"""

from __future__ import annotations

import logging

from closure_probe.capture.objects.describers import (
    data_objects,
    model_objects,
    python_objects,
    torch_objects,
)
from closure_probe.capture.objects.describers.description import Describer, Description, Share
from closure_probe.compat.names import by_loaded_class
from closure_probe.display import printable
from closure_probe.errors import describe_error
from closure_probe.paths import Path

__all__ = ["Describers", "Description", "Share", "register_describer"]

_BUILT_IN: dict[str, Describer] = {
    **python_objects.DESCRIBERS,
    **data_objects.NUMPY,
    **data_objects.PANDAS,
    **data_objects.SCIPY,
    **data_objects.ARROW,
    **torch_objects.DESCRIBERS,
    **data_objects.POLARS,
    **model_objects.HUGGING_FACE,
    **model_objects.MODELS,
}
_registered: dict[type, Describer] = {}

logger = logging.getLogger("closure_probe")


def register_describer(cls: type, describer: Describer) -> None:
    """Have reports describe instances of `cls`, and of its subclasses, with `describer`."""
    if not isinstance(cls, type) or not callable(describer):
        raise TypeError(
            "register_describer takes a class, and a function from its instances to a Description."
        )
    _registered[cls] = describer


class Describers:
    """The describers for one measurement. The nearest class that has one wins."""

    def __init__(self) -> None:
        self._by_class = by_loaded_class(_BUILT_IN) | _registered
        self._resolved: dict[type, Describer] = {}
        self._failed: set[type] = set()

    def describe(self, obj: object) -> Description:
        """What `obj`'s describer says, or a plain description if that fails."""
        cls = type(obj)
        if cls not in self._resolved:
            nearest = next(base for base in cls.__mro__ if base in self._by_class)
            self._resolved[cls] = self._by_class[nearest]
        try:
            return _checked(self._resolved[cls](obj))
        except Exception as error:
            if cls not in self._failed:
                self._failed.add(cls)
                cause = printable(f"{cls.__name__}: its describer raised {describe_error(error)}")
                logger.warning("closure_probe left out the description of %s", cause)
            return Description("object", f"its describer raised {type(error).__name__}")


def _checked(description: Description) -> Description:
    """`description`, if a report can be made of it. Otherwise `TypeError` says why not."""
    if not isinstance(description, Description):
        raise TypeError("it returned no Description")
    keys = () if description.members is None else description.members.keys()
    members = [key for key in keys if not isinstance(key, Path)]
    texts = description.kind, description.summary, description.type_name or "", *members
    if not all(isinstance(text, str) for text in texts):
        raise TypeError("the kind, the summary and the keys of the members must be texts")
    return description
