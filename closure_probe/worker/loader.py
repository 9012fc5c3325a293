"""Unpickle a parcel's skeleton. If that fails, name the path of the object that was loading."""

from __future__ import annotations

import bisect
import operator
import pickle
import re
import sys
from collections.abc import Iterable
from typing import Any

from closure_probe.shipping import shipped

Landmarks = dict[int, str]
"""The path of each named object, by its slot in pickle's memo."""

_LINE = re.compile(b"[^\n]*\n?")


@shipped
def load(skeleton: Any, buffers: Iterable[Any], landmarks: Landmarks) -> Any:
    """Unpickle as `pickle.loads` would, except that a persistent id loads as itself."""
    unpickler = _Unpickler(_MemoryFile(skeleton), buffers=buffers)
    try:
        return unpickler.load()
    except Exception as error:
        if not landmarks:
            raise
        where = _place(error, unpickler.memo.copy(), landmarks)
        cause = f"{type(error).__name__}: {error}"
        raise RuntimeError(f"This worker failed to load {where}: {cause}") from error


def _place(error: Exception, memo: dict[int, Any], landmarks: Landmarks) -> str:
    """The path of the object that was being loaded when `error` was raised.

    An object that was being filled in is in the memo, and is the first argument of the method that
    failed. An object that was being imported or made would have taken the memo's next slot.
    """
    slot = len(memo)
    if (subject := _subject(error)) is not None:
        slot = next((number for number, obj in memo.items() if obj is subject), slot)
    if slot in landmarks:
        return landmarks[slot]
    slots = sorted(landmarks)
    return f"something at or after {landmarks[slots[max(bisect.bisect(slots, slot) - 1, 0)]]}"


def _subject(error: Exception) -> Any:
    """The object whose `__setstate__` or `__getattr__` failed, or None."""
    called = error.__traceback__ and error.__traceback__.tb_next
    if called is None:
        return None
    code = called.tb_frame.f_code
    if code.co_name not in ("__setstate__", "__getattr__") or not code.co_argcount:
        return None
    return called.tb_frame.f_locals.get(code.co_varnames[0])


class _Unpickler(pickle.Unpickler):
    def persistent_load(self, twin: Any) -> Any:
        return twin


class _MemoryFile:
    """A file over memory. `BytesIO` would copy all of it first."""

    def __init__(self, data: Any) -> None:
        self._rest = memoryview(data).cast("B")

    def read(self, count: int) -> bytes:
        return bytes(self._take(count))

    def readinto(self, buffer: Any) -> int:
        taken = self._take(len(buffer))
        buffer[: len(taken)] = taken
        return len(taken)

    def readline(self) -> bytes:
        line = _LINE.match(self._rest)
        return self.read(line.end() if line else 0)

    def _take(self, count: int) -> memoryview:
        taken, self._rest = self._rest[:count], self._rest[count:]
        return taken


@shipped
def load_by_name_or_value(names: list[str], by_name: Any, by_value: Any) -> Any:
    """Call one of two reductions: the first if this process's script has all those `names`."""
    try:
        operator.attrgetter(*names)(sys.modules["__main__"])
        function, args = by_name
    except AttributeError:
        function, args = by_value
    return function(*args)
