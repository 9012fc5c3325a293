"""Copy-on-write views of shared memory, on Linux.

A shared mapping cannot be made private in place, so its file is mapped a second time. The file is
usually deleted by then, and can be reached only through a process that still has it open.
"""

from __future__ import annotations

import _thread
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

_MOST_MAPPINGS = 30_000  # Linux allows a process 65,530 by default
_MAP_FAILED = ctypes.c_void_p(-1).value
_CLOSE_ON_EXEC = 1  # MFD_CLOEXEC, which some builds of Python lack, as they do `os.memfd_create`
_NO_TOKEN = "this system cannot tell it when its forked children are done with the data"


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

    has_told = False

    def __init__(self, pids: Sequence[int]) -> None:
        self._pids = pids
        self._libc = _libc() if pids and sys.platform == "linux" else None
        self._ranges = _shared_ranges() if self._libc else []
        self._descriptors: dict[_File, int | None] = {}
        self._left = _MOST_MAPPINGS
        self._hold: _Hold | None = None
        self._unmapped: collections.Counter[str] = collections.Counter()

    def __enter__(self) -> PrivateMapper:
        return self

    def __exit__(self, *exc_info: object) -> None:
        for descriptor in self._descriptors.values():
            if descriptor is not None:
                os.close(descriptor)
        if (size := self._unmapped.total()) >= 2**20 and not PrivateMapper.has_told:
            PrivateMapper.has_told = True
            print(
                f"closure_probe: this worker has its own copy of {size / 2**20:,.1f} MiB that it "
                f"was meant to share, because {self._unmapped.most_common()[0][0]}.",
                file=sys.stderr,
            )

    def map(self, shared: memoryview, alignment: int) -> memoryview | None:
        """A writable view of `shared` whose writes stay private, or None if it cannot be mapped."""
        try:
            return self._mapped(self._libc, shared, alignment) if self._libc else None
        except _CannotMap as reason:
            self.note_copy(shared.nbytes, str(reason))
            return None

    def note_copy(self, size: int, reason: str) -> None:
        """Count bytes that had to be copied. The `reason` follows "because"."""
        self._unmapped[reason] += size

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

        self._hold = self._hold or _Hold(libc)
        lead = address % mmap.PAGESIZE
        offset = found.file_offset + address - found.start - lead
        access = mmap.PROT_READ | mmap.PROT_WRITE
        start = libc.mmap(None, lead + size, access, mmap.MAP_PRIVATE, descriptor, offset)
        if start == _MAP_FAILED:
            raise _CannotMap(
                f"Linux refused the mapping ({os.strerror(ctypes.get_errno())}), as it does if "
                "the object store is in huge pages"
            )
        self._left -= 1
        private = (ctypes.c_ubyte * size).from_address(start + lead)
        self._hold.sources.append(shared)
        private.hold = self._hold  # type: ignore[attr-defined]
        weakref.finalize(private, libc.munmap, start, lead + size).atexit = False
        return memoryview(private).cast("B")


class _Hold:
    """Keeps the store's buffers until no process has a mapping of them.

    A mapping's unwritten pages still show the file, and Ray reuses those pages once its buffer is
    freed. A forked child inherits the mappings, and shares its parent's connection to the store. So
    neither may free the buffers while the other could read.

    A child never frees them, because they have one reference that Python does not know of. The
    parent gives that reference up once no process has the *token*: one mapped page of an empty,
    locked file. It is inherited with the other mappings, and Linux keeps the lock until the last
    process has unmapped it, ended or called `exec`.
    """

    def __init__(self, libc: Any) -> None:
        token, lock = _new_token(libc)
        self.sources: list[memoryview] = []
        ctypes.pythonapi["Py_IncRef"](ctypes.py_object(self.sources))
        weakref.finalize(self, _let_go, libc, token, lock, self.sources, os.getpid()).atexit = False


def _new_token(libc: Any) -> tuple[int, int]:
    """The token's address, and a descriptor that can be locked once no process has the token."""
    import fcntl

    try:
        with open(libc.memfd_create(b"closure_probe", _CLOSE_ON_EXEC), "rb") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            lock = os.open(f"/proc/self/fd/{file.fileno()}", os.O_RDONLY)
            token = libc.mmap(None, 1, mmap.PROT_READ, mmap.MAP_SHARED, file.fileno(), 0)
    except (AttributeError, OSError, ValueError):
        raise _CannotMap(_NO_TOKEN) from None
    if _can_lock(lock):
        libc.munmap(token, 1)
        os.close(lock)
        raise _CannotMap(_NO_TOKEN)
    return token, lock


def _can_lock(descriptor: int) -> bool:
    import fcntl

    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _let_go(libc: Any, token: int, lock: int, sources: list[memoryview], owner: int) -> None:
    """Called when this process has no mapping left."""
    import fcntl

    def release() -> None:
        fcntl.flock(lock, fcntl.LOCK_EX)
        os.close(lock)
        sources.clear()
        ctypes.pythonapi["Py_DecRef"](ctypes.py_object(sources))

    libc.munmap(token, 1)
    if os.getpid() != owner:
        return
    if _can_lock(lock):
        release()
    else:  # the collector calls this anywhere, even while `threading` holds one of its locks
        _thread.start_new_thread(release, ())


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
