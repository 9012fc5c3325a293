"""Reach a storage's memory, and make a storage over borrowed memory. This travels to workers.

`torch_tensors.STORAGES` lists its private names.
"""

from __future__ import annotations

import contextlib
import ctypes
import struct
import sys
from collections.abc import Callable
from typing import Any

_SAMPLE_BYTES = 1234  # a size that no other field is likely to equal
_WORD = struct.calcsize("P")
_MOST_WORDS = 12  # no more than the smallest `StorageImpl`, so that nothing beyond it is read


def untyped(storage: Any) -> Any:
    return getattr(storage, "_untyped_storage", storage)


def typed(storage: Any, dtype: Any) -> Any:
    """The wrapper that torch's functions for rebuilding a tensor take."""
    return sys.modules["torch"].TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)


def host_memory(storage: Any) -> memoryview:
    """A storage's bytes: in place on the CPU, and one copy from any other device."""
    on_host = untyped(storage).cpu()
    if not on_host.nbytes():
        return memoryview(bytearray())
    array: Any = (ctypes.c_ubyte * on_host.nbytes()).from_address(on_host.data_ptr())
    array.owner = on_host
    return memoryview(array).cast("B")


def growth_enabler() -> Callable[[Any], None] | None:
    """A function that makes a CPU storage resizable, or None if this torch is not as we expect.

    `torch.frombuffer` gives a storage that refuses `resize_`, and no Python call changes that. It
    lacks only two fields of its C++ `StorageImpl`: the flag `resizable_` and the pointer
    `allocator_`. With both copied from an ordinary storage, resizing allocates new memory, copies
    the data there, and releases the borrowed memory.

    Where those fields lie differs between releases of torch. So they are found by comparing
    storages, and tried on a tiny one before any user's.
    """
    with contextlib.suppress(AttributeError, RuntimeError, ValueError):
        enable = _enabler()
        if _is_proved(enable):
            return enable
    return None


def storage_over(memory: Any) -> Any:
    """A storage that borrows `memory`, and cannot grow."""
    torch = sys.modules["torch"]
    return torch.frombuffer(memory, dtype=torch.uint8).untyped_storage()


def _enabler() -> Callable[[Any], None]:
    """Find the two fields, which follow the size. Raises `ValueError` unless each has one place."""
    ordinary = sys.modules["torch"].UntypedStorage(_SAMPLE_BYTES, device="cpu")
    borrowing = storage_over(bytearray(_SAMPLE_BYTES))
    own, lacking = _words(ordinary), _words(borrowing)
    size = own[:].index(_SAMPLE_BYTES)
    [pointer] = (at for at in range(size + 2, _MOST_WORDS) if own[at] and not lacking[at])
    [flag] = (at for at in range((size + 1) * _WORD, (size + 2) * _WORD) if _is_flag(ordinary, at))
    allocator = own[pointer]

    def enable(storage: Any) -> None:
        _words(storage)[pointer] = allocator
        _byte(storage, flag).value = 1

    return enable


def _is_flag(ordinary: Any, offset: int) -> bool:
    """Whether `resizable()` reads that byte. Comparing would not do, as padding holds anything."""
    byte = _byte(ordinary, offset)
    if byte.value != 1:
        return False
    byte.value = 0
    is_read = not ordinary.resizable()
    byte.value = 1
    return is_read


def _is_proved(enable: Callable[[Any], None]) -> bool:
    memory = bytearray(b"abc")
    storage = storage_over(memory)
    enable(storage)
    storage.resize_(_SAMPLE_BYTES)
    memory[:] = b"xyz"
    return bool(
        storage.nbytes() == _SAMPLE_BYTES and ctypes.string_at(storage.data_ptr(), 3) == b"abc"
    )


def _words(storage: Any) -> Any:
    return (ctypes.c_size_t * _MOST_WORDS).from_address(storage._cdata)


def _byte(storage: Any, offset: int) -> Any:
    return ctypes.c_ubyte.from_address(storage._cdata + offset)
