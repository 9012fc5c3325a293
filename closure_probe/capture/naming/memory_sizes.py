"""The size of captured objects in memory: pympler's figure, plus the storage of tensors."""

from __future__ import annotations

import gc
import sys
import types
from typing import Any

from closure_probe.capture.naming.entries import Capture, Entry
from closure_probe.capture.objects.describers.torch_objects import storages_of
from closure_probe.capture.objects.wrappers import is_class, is_code
from closure_probe.compat import torch_tensors
from closure_probe.compat.classes import is_a


def memory_sizes(capture: Capture) -> dict[Entry, int]:
    """The memory of each entry and its children, with every object and storage counted once."""
    meter = _Meter({id(entry.value) for entry in capture.entries})
    sizes = {entry: meter.take(entry.value) for entry in capture.entries}
    for entry in reversed(capture.entries):
        if entry.parent is not None:
            sizes[entry.parent] += sizes[entry]
    return sizes


class _Meter:
    def __init__(self, named: set[int]) -> None:
        from pympler.asizeof import flatsize  # it imports NumPy, so only when asked for

        self._flatsize = flatsize
        self._seen = named
        self._storages: set[int] = set()

    def take(self, start: object) -> int:
        """The bytes of `start`, and of all below it that has no entry and is not yet counted."""
        total, pending = 0, [start]
        while pending:
            obj = pending.pop()
            total += self._size(obj)
            for held in _held(obj):
                if id(held) not in self._seen and not _is_program(held):
                    self._seen.add(id(held))
                    pending.append(held)
        return total

    def _size(self, obj: Any) -> int:
        cls = type(obj)
        if is_a(obj, "torch.Tensor"):
            return object.__sizeof__(obj) + sum(map(self._storage_size, storages_of(obj)))
        if is_a(obj, "numpy.ndarray"):
            return sys.getsizeof(obj)  # pympler would charge a view for its base's data
        if type(getattr(cls, "__sizeof__", None)) is types.FunctionType:
            return object.__sizeof__(obj)  # such a figure includes what is counted below
        try:
            return int(self._flatsize(obj, align=8))
        except Exception:  # pympler reads attributes, and the user's `__getattr__` may raise
            return object.__sizeof__(obj)

    def _storage_size(self, storage: Any) -> int:
        identity = torch_tensors.identity(storage)
        if identity in self._storages:
            return 0
        self._storages.add(identity)
        return int(storage.nbytes())


def _held(obj: Any) -> list[Any]:
    if _is_program(obj):
        return []
    held = gc.get_referents(obj)
    if issubclass(type(obj), dict):
        held.extend(dict.keys(obj))  # the collector skips keys that are all text
    elif is_a(obj, "numpy.ndarray"):
        held.append(obj.base)
        if obj.dtype == object:
            held.extend(obj.flat)
    elif is_a(obj, "torch.Tensor") and obj.is_leaf:
        held.append(obj.grad)
    return held


def _is_program(obj: object) -> bool:
    """Whether `obj` is a function, a class, a module or a frame.

    Those lead to everything in the process, and what code captures has entries of its own.
    """
    return is_code(obj) or is_class(obj) or type(obj) in (types.ModuleType, types.FrameType)
