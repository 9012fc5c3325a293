"""Weigh the long tail of a container at the C pickler's speed, without visiting its items."""

from __future__ import annotations

import pickle
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

from closure_probe.capture.counter import CountingSink
from closure_probe.capture.reducer import PROTOCOL

HEAD = 256
"""This many items of every container are visited one by one."""

CHUNK = 1000

_HEAVY_CHUNK_BYTES = 2**19
_WRAPPING_BYTES = 15  # PROTO, FRAME, MARK, TUPLE, MEMOIZE, STOP


class Tail(NamedTuple):
    """The items of one container that were weighed together."""

    chunks: Sequence[Sequence[object]]
    memoized: Sequence[object]
    """What their `Scale` started with."""


def is_safe() -> bool:
    """Before Python 3.12, only the recursion limit keeps the C pickler within its stack."""
    return sys.version_info >= (3, 12) or sys.getrecursionlimit() <= 10_000


class _PlainPickler(pickle.Pickler):
    """The C pickler handles numbers, text and built-in containers without asking this hook."""

    classes: frozenset[object] = frozenset()

    def reducer_override(self, obj: object) -> Any:
        if type(obj) in self.classes:
            return NotImplemented
        raise pickle.PicklingError


class Scale:
    """Weighs the chunks of one container, counting what they share once."""

    def __init__(self, memoized: Sequence[object]) -> None:
        """`memoized` fills the first memo slots, since references to those are shorter.

        Instances of the classes among them count as plain data.
        """
        self._sink = CountingSink()
        self._pickler = _PlainPickler(self._sink, PROTOCOL)
        memo: Any = {id(obj): (slot, obj) for slot, obj in enumerate(memoized)}
        self._pickler.memo = memo
        self._pickler.classes = frozenset(obj for obj in memoized if issubclass(type(obj), type))

    def weigh(self, chunk: Sequence[object]) -> int | None:
        """The bytes of `chunk`'s items, or None if any is heavy or more than plain data."""
        self._sink.length, self._sink.capacity = 0, _HEAVY_CHUNK_BYTES
        try:
            self._pickler.dump(tuple(chunk))
        except Exception:  # the walk visits these items, and reports any real failure
            return None
        return max(self._sink.length - _WRAPPING_BYTES, 0)
