"""The memory behind a NumPy array, which can be far less than the array shows."""

from __future__ import annotations

import ctypes
from typing import Any


def extent(array: Any) -> tuple[int, int]:
    """The first address that a non-empty array reaches, and the one after its last."""
    first = array.__array_interface__["data"][0]
    reaches = [(size - 1) * step for size, step in zip(array.shape, array.strides, strict=True)]
    below, above = (sum(pick(reach, 0) for reach in reaches) for pick in (min, max))
    return first + below, first + above + array.itemsize


def is_expanded(array: Any) -> bool:
    """Whether an array's `nbytes` is at least twice its memory, as in windows and broadcasts."""
    if not array.size or array.flags.forc:
        return False
    start, end = extent(array)
    return bool(array.nbytes >= 2 * (end - start))


def memory_behind(array: Any) -> tuple[memoryview, int]:
    """A view of the bytes in an array's `extent`, and the offset of its first element in them."""
    start, end = extent(array)
    memory: Any = (ctypes.c_ubyte * (end - start)).from_address(start)
    memory.owner = array
    return memoryview(memory).cast("B"), array.__array_interface__["data"][0] - start
