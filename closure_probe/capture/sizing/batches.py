"""Weigh unsampled objects at the C pickler's speed, and learn which opened ones they refer to.

The pickler's memo is filled with the opened objects beforehand, so each costs only a reference and
is not followed. Pickle has no hook for such a reference. But it writes the number of the memo slot,
and we choose those numbers: each ends in a byte pattern that a regular expression finds in the
output. Random data imitates a reference to a given object about once in 10^12 bytes.
"""

from __future__ import annotations

import pickle
import re
import sys
import types
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from closure_probe.capture.objects.importable import is_surely_found
from closure_probe.capture.objects.wrappers import is_class
from closure_probe.capture.sizing.counter import DryPickler, Omit, length_of
from closure_probe.capture.sizing.reducer import NOTHING, Reducer
from closure_probe.capture.sizing.sampling import notable_classes
from closure_probe.compat.classes import is_a

_NOTABLE_BUFFER_BYTES = 2**19
_WRAPPING_BYTES = 16  # PROTO, FRAME, EMPTY_LIST, MEMOIZE, MARK, APPENDS, STOP
_BUFFER_OPCODE_BYTES = 9

_FIRST_MARKED_SLOT = 0xF7 << 24
_MARKED_REFERENCE = re.compile(b"\xf7(?<=%b(...)\xf7)" % pickle.LONG_BINGET, re.DOTALL)
_SHORT_TEXT, _MANY_USES_OF_A_TEXT, _MANY_USES = 64, 32, 2000


@dataclass
class Weight:
    """What pickling one batch of objects has shown."""

    bytes: int = 0
    is_notable: bool = False
    """Whether the batch has something that must be opened, however little it weighs."""
    slots: set[Any] = field(default_factory=set)


class BatchWeigher:
    """Weighs one batch of objects after another. An object in several is charged to the first."""

    def __init__(
        self,
        reducer: Reducer,
        opened: Sequence[object],
        short_slots: Container[int] = (),
        omit: Omit | None = None,
        *,
        stops_at_notables: bool = True,
    ) -> None:
        """`short_slots` are the positions in `opened` to which a reference takes two bytes."""
        self._reading = reading = _Reading(reducer, omit)
        self._opened_count = len(opened)
        stop = reading.stops_at if stops_at_notables else omit
        self._pickler = DryPickler(reducer, reading.add_output, stop, reading.add_buffer)
        memo: dict[int, tuple[int, object]] = {id(NOTHING[0]): (0, NOTHING[0])}
        for position, obj in enumerate(opened):
            if not _is_common(obj):
                memo[id(obj)] = _FIRST_MARKED_SLOT + position, obj
            else:
                memo[id(obj)] = 0 if position in short_slots else 256, obj
        self._pickler.remember(memo)

    def weigh(self, batch: list[Any]) -> Weight:
        """Weigh the items of `batch`, and empty it, since the memo would keep it alive.

        Raises:
            RecursionError: The items are nested too deeply. Any other failure makes them notable.
        """
        weight = self._reading.weight = Weight(-_WRAPPING_BYTES)
        try:
            self._pickler.dump(batch)
        except RecursionError:
            raise
        except Exception:
            weight.is_notable = True
        batch.clear()
        weight.bytes = max(weight.bytes, 0)
        return weight

    def referred_to(self, weights: Iterable[Weight]) -> list[int]:
        """The positions in `opened` of the objects that those batches refer to, if not common."""
        slots = set().union(*(weight.slots for weight in weights))
        positions = (int.from_bytes(slot, "little") for slot in slots)
        return sorted(position for position in positions if position < self._opened_count)


class _Reading:
    """The pickler's callbacks, kept apart from `BatchWeigher` so that no cycle holds its memo."""

    def __init__(self, reducer: Reducer, omit: Omit | None) -> None:
        self.weight = Weight()
        self._reducer, self._omit = reducer, omit
        self._notable = notable_classes()
        self._importable: dict[str, bool] = {}

    def add_output(self, piece: Any) -> None:
        self.weight.bytes += (length := length_of(piece))
        if length < _NOTABLE_BUFFER_BYTES:
            self.weight.slots.update(_MARKED_REFERENCE.findall(piece))
        else:
            self.weight.is_notable = True

    def add_buffer(self, buffer: pickle.PickleBuffer) -> bool:
        """Count a buffer, and keep it out of the output."""
        length = memoryview(buffer).nbytes
        self.weight.bytes += length + _BUFFER_OPCODE_BYTES
        self.weight.is_notable |= length >= _NOTABLE_BUFFER_BYTES
        return False

    def stops_at(self, obj: Any) -> bool:
        """Whether to leave `obj` out, because it is omitted, or is notable and will be opened."""
        if issubclass(type(obj), self._notable) or self._may_be_unloadable(obj):
            self.weight.is_notable = True
            return True
        return bool(self._omit and self._omit(obj))

    def _may_be_unloadable(self, obj: Any) -> bool:
        if not (type(obj) is types.FunctionType or is_class(obj)):
            return False
        module = str(obj.__module__)
        if module not in self._importable:
            self._importable[module] = is_surely_found(module)
        return not self._importable[module] and self._reducer.override(obj) is NotImplemented


def _is_common(obj: Any) -> bool:
    """Whether `obj` is a class or the like, or built-in data that is in very wide use.

    References to those say nothing about what is shared, and there can be millions.
    """
    if type(obj) is str and len(obj) < _SHORT_TEXT:
        return sys.getrefcount(obj) > _MANY_USES_OF_A_TEXT
    if type(obj) in (str, bytes, tuple, list, dict):
        return sys.getrefcount(obj) > _MANY_USES
    return is_class(obj) or type(obj) is types.BuiltinFunctionType or is_a(obj, "numpy.dtype")
