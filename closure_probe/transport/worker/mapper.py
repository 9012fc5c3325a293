"""Copy-on-write views of shared memory, on Linux.

A shared mapping cannot be made private in place, so its file is mapped a second time. The file is
usually deleted by then, and can be reached only through a process that still has it open.
"""

from __future__ import annotations

import collections
import contextlib
import ctypes
import mmap
import os
import sys
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

_ALIGNMENT = 64  # what torch's own allocator gives; some kernels round differently with less
_MOST_MAPPINGS = 30_000  # Linux allows a process 65,530 by default


class _File(NamedTuple):
    device: int
    inode: int
    path: bytes


class _SharedRange(NamedTuple):
    start: int
    end: int
    file_offset: int
    file: _File


class _CannotMap(Exception):
    """Its message follows "because"."""


class PrivateMapper:
    """Makes copy-on-write mappings, each of which lasts as long as something refers to it.

    The driver has told the user what workers will share. So if much had to be copied, this says why
    when it is closed, once in each process.
    """

    def __init__(self, pids: Sequence[int]) -> None:
        self._pids = pids
        self._libc = _libc() if pids and sys.platform == "linux" else None
        self._ranges = _shared_ranges() if self._libc else []
        self._descriptors: dict[_File, int | None] = {}
        self._left = _MOST_MAPPINGS
        self._unmapped: collections.Counter[str] = collections.Counter()

    def __enter__(self) -> PrivateMapper:
        return self

    def __exit__(self, *exc_info: object) -> None:
        for descriptor in self._descriptors.values():
            if descriptor is not None:
                os.close(descriptor)
        if (size := self._unmapped.total()) >= 2**20 and "closure_probe_copied" not in vars(sys):
            vars(sys)["closure_probe_copied"] = True
            print(
                f"closure_probe: this worker has its own copy of {size / 2**20:,.1f} MiB that it "
                f"was meant to share, because {self._unmapped.most_common()[0][0]}.",
                file=sys.stderr,
            )

    def map(self, shared: memoryview, alignment: int = _ALIGNMENT) -> memoryview | None:
        """A writable view of `shared` whose writes stay private, or None if it cannot be mapped."""
        try:
            return self._mapped(self._libc, shared, alignment) if self._libc else None
        except _CannotMap as reason:
            self._unmapped[str(reason)] += shared.nbytes
            return None

    def _mapped(self, libc: Any, shared: memoryview, alignment: int) -> memoryview:
        address, size = address_of(shared), shared.nbytes
        found = next((r for r in self._ranges if r.start <= address <= r.end - size), None)
        if found is None:
            raise _CannotMap("the data did not come from the object store's memory")
        if address % alignment:
            raise _CannotMap(f"the data does not start at a multiple of {alignment} bytes")
        if not self._left:
            raise _CannotMap(f"it is in more than {_MOST_MAPPINGS:,} pieces")
        if found.file not in self._descriptors:
            self._descriptors[found.file] = _reopen(found.file, self._pids)
        if (descriptor := self._descriptors[found.file]) is None:
            raise _CannotMap(
                "it cannot open the object store's file, as when Ray's raylet runs in another "
                "container or as another user"
            )

        lead = address % mmap.PAGESIZE
        offset = found.file_offset + address - found.start - lead
        access = mmap.PROT_READ | mmap.PROT_WRITE
        start = libc.mmap(None, lead + size, access, mmap.MAP_PRIVATE, descriptor, offset)
        if start == ctypes.c_void_p(-1).value:
            raise _CannotMap(
                f"Linux refused the mapping ({os.strerror(ctypes.get_errno())}), as it does if "
                "the object store is in huge pages"
            )
        self._left -= 1
        private = (ctypes.c_ubyte * size).from_address(start + lead)
        # Unwritten pages still show the file. If `shared` went, its owner could reuse them.
        private.source = shared  # type: ignore[attr-defined]
        weakref.finalize(private, libc.munmap, start, lead + size).atexit = False
        return memoryview(private).cast("B")


def address_of(buffer: Any) -> int:
    """Where a buffer's memory begins. `ctypes.addressof` refuses a read-only one."""
    view = (ctypes.c_void_p * 16)()  # room for a `Py_buffer`, which begins with the address
    get, release = ctypes.pythonapi["PyObject_GetBuffer"], ctypes.pythonapi["PyBuffer_Release"]
    get(ctypes.py_object(buffer), view, 0)
    address = view[0] or 0
    release.restype = None
    release(view)
    return int(address)


def _libc() -> Any:
    """The C library, for its `mmap`.

    Python's would keep a descriptor open for each mapping, and run out of them.
    """
    libc = ctypes.CDLL(None, use_errno=True)
    pointer, size, integer = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    libc.mmap.argtypes = (pointer, size, integer, integer, integer, ctypes.c_long)
    libc.mmap.restype = pointer
    libc.munmap.argtypes = (pointer, size)
    return libc


def _shared_ranges() -> list[_SharedRange]:
    ranges = []
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/maps").read_bytes().splitlines():
            span, permissions, offset, device, inode, *path = line.split(maxsplit=5)
            if permissions.endswith(b"s"):
                start, end = (int(address, 16) for address in span.split(b"-"))
                number = os.makedev(*(int(part, 16) for part in device.split(b":")))
                file = _File(number, int(inode), b"".join(path))
                ranges.append(_SharedRange(start, end, int(offset, 16), file))
    return ranges


def _reopen(file: _File, pids: Sequence[int]) -> int | None:
    """Open `file` read-only through the first of `pids` that has it open."""
    for pid in pids:
        with contextlib.suppress(OSError):
            for link in Path(f"/proc/{pid}/fd").iterdir():
                with contextlib.suppress(OSError):  # descriptors come and go
                    if _leads_to(link, file):
                        descriptor = os.open(link, os.O_RDONLY | os.O_NONBLOCK)
                        if _leads_to(Path(f"/proc/self/fd/{descriptor}"), file):
                            return descriptor
                        os.close(descriptor)
    return None


def _leads_to(link: Path, file: _File) -> bool:
    """On btrfs and overlayfs, `stat` and a mapping give one file different device numbers."""
    status = link.stat()
    is_alike = status.st_dev == file.device or bytes(link.readlink()) == file.path
    return status.st_ino == file.inode and is_alike
