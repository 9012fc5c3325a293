"""Data that is already in Ray's object store, and which captured objects repeat it."""

from __future__ import annotations

import contextlib
import pickle
import re
from collections.abc import Iterator
from typing import Any

from closure_probe.capture.entries import Capture
from closure_probe.capture.walker import walk
from closure_probe.capture.wrappers import layers
from closure_probe.compat import ray_store, ray_tune, torch_tensors

_SMALLEST_BUFFER = 1024
# The magic number that `torch.save` starts with. In a pickle, an opcode and a length precede it.
_SAVED_STORAGE = re.compile(re.escape(b"\x80\x02\x8a\nl\xfc\x9cF\xf9 j\xa8P\x19"))


def parameters(trainable: object) -> dict[str, Any]:
    """What was given to `tune.with_parameters`, by keyword."""
    wrappers = filter(ray_tune.is_wrapper, layers(trainable))
    return {k: v for each in wrappers for k, v in ray_tune.stored_parameters(each).items()}


def repeated_vertices(capture: Capture, stored: Any) -> set[int]:
    """The vertices whose data is also in `stored`, a ref or a value that is yet to be put."""
    if not ray_store.is_ref(stored):
        shared = walk(stored, fold=False).vertices.keys() & capture.graph.vertices.keys()
        return {capture.graph.vertices[key] for key in shared}
    data = ray_store.local_bytes(stored)
    if data is None:
        return set()
    return set(_equal_buffers(capture, data)) | set(_equal_containers(capture, data))


def _equal_buffers(capture: Capture, data: memoryview) -> Iterator[int]:
    stream, buffers = ray_store.pickled_parts(data)
    saved = list(_saved_storages(stream))
    for vertex, obj in enumerate(capture.graph.objects):
        if type(obj) is pickle.PickleBuffer and memoryview(obj).nbytes >= _SMALLEST_BUFFER:
            if any(_equal(obj.raw(), buffer) for buffer in buffers):
                yield vertex
        elif torch_tensors.is_storage(obj) and torch_tensors.untyped(obj).device.type == "cpu":
            own = torch_tensors.host_memory(obj)
            # A saved storage ends with its data, after a header of a few hundred bytes.
            ends = (blob[-len(own) :] for blob in saved if 0 < len(blob) - len(own) < 512)
            if len(own) >= _SMALLEST_BUFFER and any(_equal(own, end) for end in (*ends, *buffers)):
                yield vertex


def _saved_storages(stream: memoryview) -> Iterator[memoryview]:
    position = 0
    while match := _SAVED_STORAGE.search(stream, position):
        start, position = match.span()
        for opcode, width in ((pickle.BINBYTES, 4), (pickle.BINBYTES8, 8)):
            if stream[start - width - 1] == opcode[0]:
                length = int.from_bytes(stream[start - width : start], "little")
                yield stream[start : start + length]
                position = max(position, start + length)
                break


def _equal_containers(capture: Capture, data: memoryview) -> Iterator[int]:
    """The vertices whose whole pickle is `data`.

    Data without buffers is known only where it was stored by itself.
    """
    for entry in capture.of_kind("container", "frame", "text", "bytes"):
        if entry.folded_bytes or entry.kind != "container":
            similar = len(data) / 2 <= entry.bytes <= len(data) * 4
            with contextlib.suppress(pickle.PicklingError, TypeError):
                if similar and _equal(memoryview(ray_store.as_stored(entry.value)), data):
                    yield entry.vertex


def _equal(first: memoryview, second: memoryview) -> bool:
    if len(first) != len(second):
        return False
    words = len(first) // 8 * 8  # eight times faster than byte by byte
    return first[:words].cast("Q") == second[:words].cast("Q") and first[words:] == second[words:]
