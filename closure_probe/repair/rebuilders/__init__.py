"""Rebuilders say how a worker can make an object anew. There is one module for each library.

Each module's `REBUILDERS` is keyed by a class's importable name, so that no library is imported. A
rebuilder returns a reduction, or None to leave the object to pickle. If it raises, the object
counts as unpicklable, and so is left behind.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from closure_probe.capture.sizing import loading
from closure_probe.compat.classes import by_loaded_class
from closure_probe.repair.rebuilders import python_objects, torch_objects, tqdm_objects
from closure_probe.repair.rebuilders.python_objects import Rebuilder

Repair = Callable[[Any], tuple[Callable[..., Any], tuple[Any, ...]] | None]

_BUILT_IN = {**python_objects.REBUILDERS, **torch_objects.REBUILDERS, **tqdm_objects.REBUILDERS}
_registered: dict[type, Repair] = {}


def register_repair(cls: type, repair: Repair) -> None:
    """Have `repair=True` rebuild instances of `cls`, and of its subclasses, in the worker.

    `repair` takes an instance, and returns `(function, args)`: the worker calls the one with the
    other. It returns None for an instance that can travel as it is.
    """
    if not isinstance(cls, type) or not callable(repair):
        raise TypeError(
            "register_repair takes a class, and a function from its instances to (function, args)."
        )
    _registered[cls] = repair


class Rebuilders:
    """The rebuilders for one submission. The nearest class that has one wins."""

    def __init__(self) -> None:
        self.met: dict[int, Any] = {}
        """By `id`, what has been rebuilt."""
        self.faults: dict[type, Exception] = {}
        """What went wrong in users' own repairs."""
        self._by_class = by_loaded_class(_BUILT_IN) | python_objects.for_unnamed_classes()
        self._by_class |= torch_objects.for_unnamed_classes()
        for cls, repair in _registered.items():
            self._by_class[cls] = functools.partial(self._apply_users, repair)
        self._resolved: dict[type, Rebuilder | None] = {}
        self._answers: dict[int, tuple[object, tuple[Any, ...]]] = {}

    def cover(self, cls: type) -> Rebuilder | None:
        """The rebuilder for instances of `cls`, if there is one."""
        if cls not in self._resolved:
            nearest = next((self._by_class[b] for b in cls.__mro__ if b in self._by_class), None)
            if nearest is None and loading.trips_over_getattr(cls):
                nearest = python_objects.rebuild_wrapper
            self._resolved[cls] = nearest
        return self._resolved[cls]

    def reduce(self, obj: Any) -> tuple[Any, ...] | None:
        """An object is asked about in each pass, and the first answer stands for all."""
        if id(obj) not in self._answers:
            rebuilder = self.cover(type(obj))
            if rebuilder is None or (reduction := rebuilder(obj)) is None:
                return None
            self._answers[id(obj)] = obj, reduction
        self.met[id(obj)] = obj
        return self._answers[id(obj)][1]

    def _apply_users(self, repair: Repair, obj: object) -> tuple[Any, ...] | None:
        """What a user's repair returns. A fault in it is noted, since measuring would hide it."""
        try:
            answer = repair(obj)
            if answer is not None and not (callable(answer[0]) and type(answer[1]) is tuple):
                raise TypeError("it must return (function, args) or None")
        except Exception as error:
            self.faults[type(obj)] = error
            raise
        return None if answer is None else (answer[0], answer[1])
