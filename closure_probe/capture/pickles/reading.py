"""From a file, or an object in Ray's store, to the graph of the pickle in it."""

from __future__ import annotations

import bz2
import contextlib
import gzip
import io
import itertools
import lzma
import os
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, BinaryIO, NamedTuple, cast

from closure_probe.capture.objects.describers import register_describer
from closure_probe.capture.pickles import machine, opcodes, shapes
from closure_probe.capture.pickles.machine import Item, Shadow
from closure_probe.capture.pickles.opcodes import Malformed
from closure_probe.capture.sizing.graph import Graph
from closure_probe.capture.sizing.totals import settle
from closure_probe.compat import ray_store
from closure_probe.errors import FormatError
from closure_probe.sizes import format_size

# From an open file to the graph of the pickle in it.

_DEEPEST = 500  # anything below is charged to its holder at this depth

register_describer(Shadow, shapes.describe)


def graph_of(file: BinaryIO) -> Graph:
    """The graph of a pickle file, whose objects are shadows. Raises `FormatError`."""
    try:
        with opened(file) as (pickled, storages, total):
            reader = opcodes.OpcodeReader(pickled)
            result = machine.play(reader, storages)
            reader.check_ended()
    except opcodes.Malformed as error:
        raise FormatError(f"{file.name} {error}.") from None
    return graph_below(result, total)


def graph_below(root: Any, total: int) -> Graph:
    """The graph of a shadow or plain value, whose sizes add up to `total`."""
    graph = _graph(root if type(root) is Shadow else Shadow(type(root).__name__, 0))
    settle(graph, total)
    return graph


def _graph(root: Shadow) -> Graph:
    """Number the shadows depth first, as the walk of a live object does."""
    graph = Graph()
    pending: list[tuple[Any, int, int]] = [(root, 0, 0)]
    while pending:
        shadow, holder, depth = pending.pop()
        if (vertex := graph.vertices.get(id(shadow))) is not None:
            graph.other_holders[vertex].append(holder)
            continue
        vertex = graph.add(shadow, holder)
        if depth == _DEEPEST:
            graph.sizes[vertex] = shadow.total
            continue
        graph.sizes[vertex] = shadow.size
        if shadow.folded:
            graph.remainders.append(graph.add(object(), vertex))
            graph.sizes[-1] = shadow.folded
        pending += ((held, vertex, depth + 1) for held in reversed(shadow.held()))
    return graph


# From an object in Ray's store to a graph, without unpickling it.
#
# Ray writes an object's outer lists and dicts with msgpack. All else in them goes into one pickled
# list, and leaves its position in that list behind.

# A submission waits for this, so each limit is about half a second's work.
_MOST_OPCODES = 300_000
_MOST_MSGPACK_BYTES = 20 * 10**6
_MOST_ITEMS = 20_000
_FEW = 32


def graph_of_stored(stored: memoryview, total: int) -> Graph | None:
    """The graph of an object's bytes. None if it is no pickle, or has too many parts to list."""
    import msgpack

    try:
        outer, (stream, buffers) = ray_store.outer_part(stored), ray_store.pickled_parts(stored)
        if len(outer) > _MOST_MSGPACK_BYTES:
            return None
        pickled = {}
        if stream:
            reader = opcodes.OpcodeReader(io.BufferedReader(_MemoryFile(stream)))
            played = machine.play(reader, {}, map(len, buffers), most_opcodes=_MOST_OPCODES)
            pickled = dict(played.items)
        value = msgpack.unpackb(
            outer,
            ext_hook=lambda _, position: pickled.get(msgpack.unpackb(position)),
            strict_map_key=False,
        )
        return graph_below(_item(value)[0], total)
    except (opcodes.Malformed, ValueError, RecursionError):
        return None


def shared_by_ray(shadow: Any) -> int:
    """The `Sharing` of such a graph."""
    return shadow.size if type(shadow) is Shadow and shadow.type == machine.BUFFER else 0


def _item(value: Any) -> Item:
    """The shadow of what msgpack loaded. A long container of plain values is not opened."""
    import msgpack

    cls = type(value)
    if cls is Shadow:
        value.owner = None
        return value, 0
    if cls not in (dict, list) or len(value) > _FEW:
        with contextlib.suppress(TypeError):  # there are shadows in it
            size = len(msgpack.packb(value))
            return (Shadow(cls.__name__, size), 0) if size > _FEW * 8 else (value, size)
    if cls not in (dict, list):
        return None, 0
    if len(value) > _MOST_ITEMS:
        raise opcodes.Malformed("has too many objects to list")
    parts = itertools.chain.from_iterable(value.items()) if cls is dict else value
    machine.fill(made := Shadow(cls.__name__, 1), [*map(_item, parts)], in_pairs=cls is dict)
    return made, 0


class _MemoryFile(io.RawIOBase):
    """A file over memory. `BytesIO` would copy all of it first."""

    def __init__(self, data: memoryview) -> None:
        self._data, self._position = data, 0

    def readable(self) -> bool:
        return True

    seekable = readable

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = (0, self._position, len(self._data))[whence] + offset
        return self._position

    def readinto(self, buffer: Any) -> int:
        taken = self._data[self._position : self._position + len(buffer)]
        buffer[: len(taken)] = taken
        self._position += len(taken)
        return len(taken)


# The pickle inside a compressed file or a `torch.save` archive.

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
