"""The pickle inside a compressed file or a `torch.save` archive."""

from __future__ import annotations

import bz2
import contextlib
import gzip
import lzma
import os
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, BinaryIO, NamedTuple, cast

from closure_probe.capture.pickles.opcodes import Malformed
from closure_probe.sizes import format_size

MOST_UNPACKED_BYTES = 2**32

_CHUNK_BYTES = 2**20
_OPENERS: dict[bytes, Callable[[Any], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ": lzma.open,
}
_ZLIB, _ZIP = (b"x\x01", b"x^", b"x\x9c", b"x\xda"), b"PK"
_DAMAGE = (EOFError, OSError, RuntimeError, lzma.LZMAError, zipfile.BadZipFile, zlib.error)


class FileContents(NamedTuple):
    pickled: BinaryIO
    storages: dict[str, int]
    """The size of each of an archive's storages, by its key."""
    total_bytes: int


@contextlib.contextmanager
def opened(file: BinaryIO) -> Iterator[FileContents]:
    """Yield the pickle in `file`, unpacked into a temporary file if it is compressed or archived.

    Of an archive's storages, only the sizes are read.
    """
    with contextlib.ExitStack() as temporaries:
        try:
            if (chunks := _unpacking(file)) is not None:
                file = _copied(chunks, temporaries)
            contents = FileContents(file, {}, file.seek(0, os.SEEK_END))
            if _start(file).startswith(_ZIP):
                contents = _in_archive(contents, temporaries)
        except _DAMAGE as error:
            raise Malformed(f"could not be unpacked: {error}") from None
        contents.pickled.seek(0)
        yield contents


def _start(file: BinaryIO) -> bytes:
    file.seek(0)
    start = file.read(8)
    file.seek(0)
    return start


def _unpacking(file: BinaryIO) -> Iterator[bytes] | None:
    start = _start(file)
    if start.startswith(_ZLIB):  # joblib's default
        return _inflated(file)
    return next(
        (_chunks(open_(file)) for m, open_ in _OPENERS.items() if start.startswith(m)), None
    )


def _chunks(stream: Any) -> Iterator[bytes]:
    return iter(lambda: stream.read(_CHUNK_BYTES), b"")


def _inflated(file: BinaryIO) -> Iterator[bytes]:
    inflater = zlib.decompressobj()
    while not inflater.eof:
        data = inflater.unconsumed_tail or file.read(_CHUNK_BYTES)
        if not (chunk := inflater.decompress(data, _CHUNK_BYTES)) and not data:
            raise EOFError("it is truncated")
        yield chunk


def _copied(chunks: Iterable[bytes], temporaries: contextlib.ExitStack) -> BinaryIO:
    copy = cast(BinaryIO, temporaries.enter_context(tempfile.TemporaryFile()))  # noqa: SIM115
    for chunk in chunks:
        if copy.tell() + len(chunk) > MOST_UNPACKED_BYTES:
            limit = format_size(MOST_UNPACKED_BYTES)
            raise Malformed(f"unpacks to more than the limit of {limit}. Unpack it first")
        copy.write(chunk)
    return copy


def _in_archive(outer: FileContents, temporaries: contextlib.ExitStack) -> FileContents:
    archive = zipfile.ZipFile(outer.pickled)
    sizes = {member.filename: member.file_size for member in archive.infolist()}
    name = next((n for n in sizes if n.endswith("/data.pkl") and n.count("/") == 1), None)
    if name is None:
        raise Malformed("is a zip archive, and not one that torch.save wrote")
    folder = name.removesuffix(".pkl") + "/"
    storages = {n.removeprefix(folder): size for n, size in sizes.items() if n.startswith(folder)}
    pickled = _copied(_chunks(archive.open(name)), temporaries)
    return FileContents(pickled, storages, max(outer.total_bytes, sum(sizes.values())))
