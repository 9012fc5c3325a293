"""Compare objects' data in full. Samples suggest what may be a copy, and this decides."""

from __future__ import annotations

import collections
import hashlib
import pickle
import types
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

from closure_probe.capture.objects.pickling import PROTOCOL
from closure_probe.compat import ray_core, torch_tensors
from closure_probe.compat.classes import is_a
from closure_probe.compat.picklers import pickler_class


class Contents(NamedTuple):
    """An object's pickle, with the memory of its arrays and tensors set apart and not copied."""

    buffers: list[memoryview]
    rest: bytes
    """A hash of all else: classes, shapes, and values that are Python objects."""

    def has_buffers_of(self, other: Contents) -> bool:
        """Whether both have equal buffers, in the same order."""
        is_as_long = len(self.buffers) == len(other.buffers)
        return is_as_long and all(map(are_equal, self.buffers, other.buffers))


def contents_of(obj: object) -> Contents | None:
    """None if `obj` cannot be pickled, or has tensors that could only be read by copying them."""

    class Pickler(pickler_class()):  # type: ignore[misc]
        def reducer_override(self, part: Any) -> Any:
            if is_a(part, "torch.Tensor") and not part.is_cpu:
                raise pickle.PicklingError("it is on another device")
            if torch_tensors.is_storage(part):
                # Not over the memoryview itself: see `buffer_over`. We keep only its `raw()`.
                memory = pickle.PickleBuffer(torch_tensors.host_memory(part).obj)
                return tuple, (getattr(part, "dtype", None), memory)
            return super().reducer_override(part)

    buffers: list[pickle.PickleBuffer] = []
    rest = hashlib.blake2b()
    file = types.SimpleNamespace(write=rest.update)
    try:
        with ray_core.dry_run():
            Pickler(file, PROTOCOL, buffer_callback=buffers.append).dump(obj)
    except Exception:
        return None
    return Contents([buffer.raw() for buffer in buffers], rest.digest())


def found_among(wanted: Sequence[memoryview], offered: Iterable[memoryview]) -> set[int]:
    """The positions of the `wanted` buffers that equal any of the `offered`."""
    waiting = collections.defaultdict(list)
    for position, buffer in enumerate(wanted):
        waiting[_fingerprint(buffer)].append(position)
    found = {position for position, buffer in enumerate(wanted) if not len(buffer)}
    for buffer in offered:
        if alike := waiting.get(_fingerprint(buffer)):
            found.update(position for position in alike if are_equal(wanted[position], buffer))
            alike[:] = [position for position in alike if position not in found]
    return found


def are_equal(first: memoryview, second: memoryview) -> bool:
    if len(first) != len(second):
        return False
    words = len(first) // 8 * 8  # eight times faster than byte by byte
    return first[:words].cast("Q") == second[:words].cast("Q") and first[words:] == second[words:]


def _fingerprint(memory: memoryview) -> Hashable:
    middle = len(memory) // 2
    return len(memory), bytes(memory[:64]), bytes(memory[middle : middle + 64]), bytes(memory[-64:])
