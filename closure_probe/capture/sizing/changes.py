"""The seam through which a pickle can differ from the plain one, in measuring and in packing."""

from __future__ import annotations

import types
from collections.abc import Callable
from typing import Any

Reduce = Callable[[Any], Any]


class Changes:
    """This base changes nothing. No subclass may touch the objects that it is asked about."""

    def __init__(self) -> None:
        self.twins: dict[int, Any] = {}
        """By `id`, what to write in place of a built-in container. Pickle asks no reducer there."""

    def concerns(self, cls: type) -> bool:
        """Whether `reduce` may have something to say about an instance of `cls`."""
        return False

    def reduce(self, obj: Any, plainly: Reduce) -> tuple[Any, ...] | None:
        """The reduction to use for `obj`, or None for its own, which `plainly` would give."""
        return None

    def swapping(self, pickler_class: Any) -> Any:
        """`pickler_class`, or a subclass that writes twins as their originals' persistent ids.

        That runs Python for every object, so it is left out where there are no twins.
        """
        if not (twins := self.twins):
            return pickler_class
        members = {"persistent_id": staticmethod(lambda obj: twins.get(id(obj)))}
        return type("SwappingPickler", (pickler_class,), members)


def plain_reduction(obj: Any, override: Reduce, dispatch_table: Any, protocol: int) -> Any:
    """What a pickler with that `reducer_override` and table makes of `obj`: a tuple or a name."""
    cls = type(obj)
    if (reduced := override(obj)) is not NotImplemented:
        return reduced
    if cls in dispatch_table:
        return dispatch_table[cls](obj)
    if cls is types.FunctionType or issubclass(cls, type):
        return obj.__qualname__
    return obj.__reduce_ex__(protocol)
