"""The C pickler, writing to nowhere: the exact length of a pickle, with no copy of its data."""

from __future__ import annotations

import math
import pickle
import types
from collections.abc import Callable
from typing import Any

from closure_probe.capture.sizing import reductions
from closure_probe.capture.sizing.reducer import NOTHING, Reducer, is_ordinary
from closure_probe.compat import ray_core
from closure_probe.compat.names import loaded_class
from closure_probe.compat.picklers import PROTOCOL, new_pickler, plain_pickler

Omit = Callable[[Any], bool]
"""Picks objects that are to weigh nothing."""

_SMALL_ARRAY_BYTES = 2**16


class DryPickler:
    """Pickles as Ray would, and shows each piece of the output to `read` in place of keeping it.

    The pickler's file is a list, because appending to one runs no Python. Through plain data the
    pickler therefore keeps the interpreter lock, as it does in `dumps`, and no other thread can
    change a dict under it. The list is emptied whenever Python runs anyway.
    """

    def __init__(
        self,
        reducer: Reducer,
        read: Callable[[Any], object],
        omit: Omit | None = None,
        buffer_callback: Callable[[pickle.PickleBuffer], bool] | None = None,
    ) -> None:
        written: list[Any] = []
        ordinary: set[type] = set()
        array, changes = loaded_class("numpy.ndarray"), reducer.changes
        if array and (changes.concerns(array) or reducer.protocol != PROTOCOL):
            array = None

        def drain() -> None:
            for piece in written:
                read(piece)
            written.clear()

        def override(obj: Any) -> Any:
            """Runs for every object other than built-in data, so common cases return early."""
            if written:
                drain()
            cls = type(obj)
            if cls in ordinary and not isinstance(obj, types.FunctionType):
                return NotImplemented
            if cls is array and obj.nbytes < _SMALL_ARRAY_BYTES:
                return NotImplemented
            if omit and omit(obj):
                return NOTHING
            reduced = reducer.override(obj)
            if reduced is NotImplemented and is_ordinary(cls) and not changes.concerns(cls):
                ordinary.add(cls)
            return reduced

        self._drain = drain
        self._pickler = new_pickler(
            written.append, override, buffer_callback, twins=changes.twins, base=pickle.Pickler
        )
        self._pickler.dispatch_table = reducer.dispatch_table

    def remember(self, memo: dict[int, tuple[int, object]]) -> None:
        """Count objects as written already. `memo` has the slot and the object for each `id`."""
        self._pickler.memo = memo

    def written(self) -> dict[int, Any]:
        """By `id`, each object that has been pickled, other than numbers and None."""
        return {key: obj for key, (_, obj) in self._pickler.memo.copy().items()}

    def dump(self, obj: object) -> None:
        """Pickle `obj`. What an earlier call wrote is only referred to."""
        try:
            self._pickler.dump(obj)
        finally:
            self._drain()


def length_of(piece: Any) -> int:
    return len(piece) if type(piece) is bytes else memoryview(piece).nbytes


def count(obj: object, reducer: Reducer, omit: Omit | None = None) -> int:
    """The length of Ray's pickle of `obj`. Raises what pickling raises."""
    lengths: list[int] = []
    DryPickler(reducer, lambda piece: lengths.append(length_of(piece)), omit).dump(obj)
    return sum(lengths)


def pickled_size(obj: object) -> int | None:
    """The length of Ray's pickle of `obj`, or None if it cannot be pickled."""
    try:
        with ray_core.dry_run():
            return count(obj, Reducer())
    except Exception:
        return plain_size(obj)


def has_users_pickling_code(obj: object) -> bool:
    """Whether pickling `obj` would run the user's `__getstate__` or the like. This runs none."""
    record = reductions.Reductions(closed_with=reductions.as_nothing)
    with record.applied():
        pickled_size(obj)
    return bool(record.guessed)


def plain_size(obj: object, most_bytes: float = math.inf) -> int | None:
    """`pickled_size` from Ray's own pickler, which copies data. It stops once past `most_bytes`."""
    length = 0

    def write(piece: Any) -> None:
        nonlocal length
        length += length_of(piece)
        if length > most_bytes:
            raise OverflowError

    try:
        replay(obj, write)
    except Exception:
        return length if length > most_bytes else None
    return length


def replay(
    obj: object,
    write: Callable[[Any], object],
    reduce: Callable[[Any], Any] = lambda obj: None,
    buffer_callback: Callable[[pickle.PickleBuffer], object] | None = None,
) -> None:
    """Pickle `obj` with its real data, though only to look at. `reduce` is asked first."""
    record, plain = reductions.current_or_closed(), plain_pickler()

    def override(part: Any) -> Any:
        reduced = reduce(part) or plain.reducer_override(part)
        return record.of(part, plain.dispatch_table) if reduced is NotImplemented else reduced

    with ray_core.dry_run():
        new_pickler(write, override, buffer_callback).dump(obj)
