"""Compare objects' data in full. Samples suggest what may be a copy, and this decides."""

from __future__ import annotations

import collections
import hashlib
import pickle
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

from closure_probe.capture.sizing import reductions
from closure_probe.capture.sizing.counter import replay
from closure_probe.compat import torch_tensors
from closure_probe.compat.classes import is_a

_PIECE_BYTES = 2**16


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

    def reduce(part: Any) -> Any:
        if is_a(part, "torch.Tensor") and not part.is_cpu:
            raise pickle.PicklingError("it is on another device")
        if not torch_tensors.is_storage(part):
            return None
        # Not over the memoryview itself: see `buffer_over`. We keep only its `raw()`.
        memory = pickle.PickleBuffer(torch_tensors.host_memory(part).obj)
        return tuple, (getattr(part, "dtype", None), memory)

    buffers: list[pickle.PickleBuffer] = []
    rest = hashlib.blake2b()
    try:
        with reductions.current_or_closed().without_guesses():
            replay(obj, rest.update, reduce, buffers.append)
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
    """Compare with `startswith`, which is `memcmp`. Two views' own `==` goes item by item."""
    pieces = (slice(start, start + _PIECE_BYTES) for start in range(0, len(first), _PIECE_BYTES))
    return len(first) == len(second) and all(
        bytes(first[piece]).startswith(second[piece]) for piece in pieces
    )


def _fingerprint(memory: memoryview) -> Hashable:
    middle = len(memory) // 2
    return len(memory), bytes(memory[:64]), bytes(memory[middle : middle + 64]), bytes(memory[-64:])
