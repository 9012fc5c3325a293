"""The hook through which `repair` and `leave` alter a pickle, in measuring and in packing."""

from __future__ import annotations

import types
from collections.abc import Callable
from typing import Any

from closure_probe.capture.objects.pickling import PROTOCOL

Reduce = Callable[[Any], Any]


class Changes:
    """How a pickle differs from the plain one. This base class changes nothing.

    No subclass may modify the objects that it is asked about.
    """

    def __init__(self) -> None:
        self.twins: dict[int, Any] = {}
        """By `id`, what to write in place of a built-in container. Reducers never see those."""

    def concerns(self, cls: type) -> bool:
        """Whether `reduce` may change how an instance of `cls` is pickled."""
        return False

    def may_change(self, cls: type) -> bool:
        """The same for a pickle that is to be sent, which need not see all that measuring must."""
        return self.concerns(cls)

    def reduce(self, obj: Any, plainly: Reduce) -> tuple[Any, ...] | None:
        """The reduction to use for `obj`, or None to keep its own, which is `plainly(obj)`."""
        return None

    def swapping(self, pickler_class: Any) -> Any:
        """`pickler_class`, or a subclass that writes each of `twins` in place of its original.

        The subclass gives the twin as the original's persistent id. That runs Python for every
        object, so it is used only where there are twins.
        """
        if not (twins := self.twins):
            return pickler_class
        members = {"persistent_id": staticmethod(lambda obj: twins.get(id(obj)))}
        return type("SwappingPickler", (pickler_class,), members)


def plain_reduction(
    obj: Any, override: Reduce, dispatch_table: Any, protocol: int = PROTOCOL
) -> Any:
    """Reduce `obj` as a pickler with that `reducer_override` and table would: a tuple or a name."""
    cls = type(obj)
    if (reduced := override(obj)) is not NotImplemented:
        return reduced
    if cls in dispatch_table:
        return dispatch_table[cls](obj)
    if cls is types.FunctionType or issubclass(cls, type):
        return obj.__qualname__
    return obj.__reduce_ex__(protocol)
