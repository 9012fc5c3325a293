"""The settings that `probe` leaves on a trainable, and how they are found behind wrappers."""

from __future__ import annotations

import dataclasses
import inspect
import types
from collections.abc import Iterator
from typing import Any

from closure_probe.capture.objects.wrappers import MARK, is_class, is_code, layers
from closure_probe.settings import Settings


def mark(code: Any, settings: Settings) -> None:
    """Leave `settings` on `code`, as plain values that a worker can load without this package."""
    assign = setattr if is_class(code) else object.__setattr__
    assign(code, MARK, dataclasses.astuple(settings))


def settings_of(code: Any) -> Settings | None:
    """The settings of the outermost probe on `code`, or None if it has none."""
    for holder in _holders(code):
        if type(values := inspect.getattr_static(holder, MARK, None)) is tuple:
            return Settings(*values)
    return None


def _holders(code: Any) -> Iterator[Any]:
    """Everything that could carry a probe of `code`, from the outside in."""
    stack = layers(code)
    yield from stack
    yield inspect.getattr_static(type(stack[-1]), "__call__", None)
    yield from (layer.__self__ for layer in stack if type(layer) is types.MethodType)
    if is_class(stack[-1]):
        members = (member for base in stack[-1].__mro__ for member in vars(base).values())
        yield from filter(is_code, members)
