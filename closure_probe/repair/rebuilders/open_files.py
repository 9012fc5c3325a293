"""What is open for reading: the file that it reads, and the call that opens that again.

A class that only holds such a file, as `ZipFile` and `TarFile` do, needs no entry here.
"""

from __future__ import annotations

import contextlib
import functools
import io
import os
import pickle
import stat
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from closure_probe.compat import python_internals
from closure_probe.compat.names import loaded_class
from closure_probe.repair.rebuilders.rule import Rule
from closure_probe.shipping import shipped
from closure_probe.worker import files

_DESCRIPTORS = "/proc/self/fd"
_WRITABLE = "it is open for writing"
_DELETED = "its file was deleted, or has no name"


class _Source(NamedTuple):
    path: str
    opener: functools.partial[Any]
    position: int | None = None


def _path_of(descriptor: int, name: Any = None) -> str:
    """Linux knows the path even after a rename or a `chdir`. Elsewhere the file's `name` serves."""
    held = os.fstat(descriptor)
    if not stat.S_ISREG(held.st_mode):
        raise pickle.PicklingError("it reads from a pipe or a device")
    for path in (f"{_DESCRIPTORS}/{descriptor}", name):
        with contextlib.suppress(OSError, TypeError):
            if os.path.samestat(held, os.stat(path := os.path.realpath(os.fsdecode(path)))):
                return path
    raise pickle.PicklingError(_DELETED)


def _stream(file: Any) -> _Source:
    if file.writable():
        raise pickle.PicklingError(_WRITABLE)
    cls = type(file)
    if cls is io.TextIOWrapper:
        path, opener, _ = _stream(file.buffer)
        text = {"encoding": file.encoding, "errors": file.errors}
        text["newline"] = python_internals.newline_of(file)
        return _Source(path, functools.partial(opener.func, path, "rt", **text), file.tell())
    if cls in (io.FileIO, io.BufferedReader) and type(getattr(file, "raw", file)) is io.FileIO:
        opener = functools.partial(open, buffering=0 if cls is io.FileIO else -1)
    elif cls.__module__ in ("gzip", "bz2", "lzma") and python_internals.owns_its_file(file):
        opener = functools.partial(sys.modules[cls.__module__].open)
    else:
        raise pickle.PicklingError("it reads from another object, and not from a file by name")
    path = _path_of(file.fileno(), getattr(file, "name", None))
    return _Source(path, functools.partial(opener, path, "rb"), file.tell())


def _npz(archive: Any) -> _Source:
    path, load = _stream(archive.zip.fp).path, sys.modules["numpy"].load
    options = {"allow_pickle": archive.allow_pickle, **(archive.pickle_kwargs or {})}
    return _Source(path, functools.partial(load, path, **options))


def _hdf5(part: Any) -> _Source:
    file = part.file
    if file.mode != "r" or file.swmr_mode:
        raise pickle.PicklingError(_WRITABLE)
    if file.driver != "sec2" or part.name is None:
        raise pickle.PicklingError(_DELETED)
    path = _path_of(file.id.get_vfd_handle(), file.filename)
    name = None if type(part) is type(file) else part.name
    return _Source(path, functools.partial(files.open_hdf5, path, name))


def _lmdb(environment: Any) -> _Source:
    flags, given = environment.flags(), os.path.abspath(environment.path())
    if not flags["readonly"]:
        raise pickle.PicklingError(_WRITABLE)
    options = {name: flags[name] for name in ("subdir", "readonly", "readahead", "lock")}
    options |= {"max_readers": environment.max_readers(), "max_dbs": 128}
    path = os.path.realpath(os.path.join(given, "data.mdb") if flags["subdir"] else given)
    if os.path.isdir(_DESCRIPTORS) and path not in _open_files().values():
        raise pickle.PicklingError(_DELETED)
    return _Source(path, functools.partial(files.open_lmdb, given, **options))


def _parquet(file: Any) -> _Source:
    """It does not say where it reads from. That is the one open file with its metadata."""
    cls, found = loaded_class("pyarrow.parquet.ParquetFile"), set()
    for descriptor, path in _open_files().items():
        with contextlib.suppress(OSError, ValueError):
            if os.pread(descriptor, 4, 0) == b"PAR1":  # closing any other could release a lock
                other = cls(path)
                if other.metadata.equals(file.metadata) and other.schema_arrow == file.schema_arrow:
                    found.add(path)
    if len(found) != 1:
        raise pickle.PicklingError("the file that it reads cannot be told")
    return _Source(path := found.pop(), functools.partial(cls, path))


def _open_files() -> dict[int, str]:
    paths = {int(link.name): os.path.realpath(link) for link in Path(_DESCRIPTORS).iterdir()}
    return {descriptor: path for descriptor, path in paths.items() if os.path.isfile(path)}


def _mapping(pages: Any) -> tuple[Any, ...]:
    """It does not say what it maps either, but Linux does."""
    import numpy

    if (array := numpy.frombuffer(pages, "u1")).flags.writeable:
        raise pickle.PicklingError(_WRITABLE)
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        span, _, offset, _, _, *name = line.split(maxsplit=5)
        start, end = (int(address, 16) for address in span.split(b"-"))
        if start <= array.ctypes.data < end and name and os.path.isfile(name[0]):
            path, skipped = os.fsdecode(name[0]), int(offset, 16) + array.ctypes.data - start
            recipe = path, _fingerprint(path), len(pages), skipped, pages.tell()
            return shipped(files.ReopenedMap), recipe
    raise pickle.PicklingError(_DELETED)


def _fingerprint(path: str) -> str:
    now = os.stat(path)
    return _fingerprint_while(path, now.st_ino, now.st_size, now.st_ctime_ns)


@functools.lru_cache(256)
def _fingerprint_while(path: str, *unchanged: int) -> str:
    return files.fingerprint(path)


def _rule(class_name: str, find: Callable[[Any], _Source]) -> Rule:
    def reduce(obj: object) -> tuple[Any, ...]:
        path, opener, position = find(obj)
        return shipped(files.Reopened), (class_name, path, _fingerprint(path), opener, position)

    # A subclass may have state that opening the file would not bring back.
    return Rule(first=reduce, applies=lambda obj: type(obj) is loaded_class(class_name))


_STREAMS = ("io.FileIO", "io.BufferedReader", "io.TextIOWrapper")
_COMPRESSED = ("gzip.GzipFile", "bz2.BZ2File", "lzma.LZMAFile")
_FINDERS: dict[str, Callable[[Any], _Source]] = {
    **dict.fromkeys((*_STREAMS, *_COMPRESSED), _stream),
    **dict.fromkeys(("h5py.File", "h5py.Group", "h5py.Dataset"), _hdf5),
    "lmdb.Environment": _lmdb,
    "numpy.lib.npyio.NpzFile": _npz,
    "pyarrow.parquet.ParquetFile": _parquet,
}
RULES: dict[str, Rule] = {
    **{name: _rule(name, find) for name, find in _FINDERS.items()},
    "mmap.mmap": Rule(first=_mapping, applies=lambda obj: type(obj) is loaded_class("mmap.mmap")),
}
