"""Data that is already in Ray's object store, and which captured objects repeat it."""

from __future__ import annotations

import bisect
import collections
import contextlib
import pickle
import re
from collections.abc import Hashable, Iterator
from typing import Any

from closure_probe.capture.naming.entries import Capture, Entry
from closure_probe.capture.sizing.batches import BatchWeigher
from closure_probe.capture.sizing.graph import subtree_sums
from closure_probe.capture.sizing.reducer import Reducer
from closure_probe.compat import ray_core, ray_store, torch_tensors

_SMALLEST_BUFFER = 1024
# The magic number that `torch.save` starts with. In a pickle, an opcode and a length precede it.
_SAVED_STORAGE = re.compile(re.escape(b"\x80\x02\x8a\nl\xfc\x9cF\xf9 j\xa8P\x19"))


class Repeats:
    """Finds the captured objects that repeat a stored one. Each search is linear in that one."""

    def __init__(self, capture: Capture, heavy_bytes: int) -> None:
        self._graph = graph = capture.graph
        self.weights = subtree_sums(graph.sizes, graph.parents)
        """The bytes of each vertex with all that is below it."""
        self._remainders: dict[int, list[int]] = collections.defaultdict(list)
        for remainder in graph.remainders:
            self._remainders[graph.parents[remainder]].append(remainder)
        self._buffers: dict[Hashable, list[tuple[int, memoryview]]] = collections.defaultdict(list)
        for vertex, obj in enumerate(graph.objects):
            if (memory := _memory_of(obj)) is not None and len(memory) >= _SMALLEST_BUFFER:
                self._buffers[_fingerprint(memory)].append((vertex, memory))
        self._lengths = sorted({len(each[0][1]) for each in self._buffers.values()})
        plain = capture.of_kind("container", "frame", "text", "bytes")
        self._plain = [
            entry
            for entry in plain
            if entry.bytes >= heavy_bytes and (entry.folded_bytes or entry.kind != "container")
        ]
        self._stored_forms: dict[Entry, bytes] = {}

    def vertices_in(self, stored: Any) -> set[int]:
        """The vertices whose data is also in `stored`, a ref or a value that is yet to be put."""
        if not ray_store.is_ref(stored):
            weigher = BatchWeigher(Reducer(), self._graph.objects, stops_at_notables=False)
            with ray_core.dry_run(), contextlib.suppress(RecursionError):
                return set(weigher.referred_to([weigher.weigh([stored])]))
        elif (data := ray_store.local_bytes(stored)) is not None:
            buffers = set(self._equal_buffers(data))
            return {*buffers, *self._remainders_like(buffers), *self._equal_wholes(data)}
        return set()

    def _equal_buffers(self, data: memoryview) -> Iterator[int]:
        stream, buffers = ray_store.pickled_parts(data)
        for blob in _saved_storages(stream):
            # A saved storage ends with its data, after a header of a few hundred bytes.
            first, last = (bisect.bisect(self._lengths, len(blob) - n) for n in (512, 1))
            buffers += (blob[-length:] for length in self._lengths[first:last])
        for buffer in buffers:
            alike = self._buffers.get(_fingerprint(buffer), ())
            yield from (vertex for vertex, memory in alike if _equal(memory, buffer))

    def _remainders_like(self, buffers: set[int]) -> Iterator[int]:
        """The tails of the containers whose opened items consist of `buffers`, as a sample does."""
        graph = self._graph
        matched: collections.Counter[int] = collections.Counter()
        for vertex in buffers:
            holder = vertex
            while holder:
                holder = graph.parents[holder]
                matched[holder] += graph.sizes[vertex]
        for holder, size in matched.items():
            remainders = self._remainders.get(holder, [])
            opened = self.weights[holder] - sum(graph.sizes[remainder] for remainder in remainders)
            if size >= opened * 0.8:
                yield from remainders

    def _equal_wholes(self, data: memoryview) -> Iterator[int]:
        """The vertices whose whole pickle is `data`. Data without buffers shows only so."""
        for entry in self._plain:
            if len(data) / 2 <= entry.bytes <= len(data) * 4:
                if entry not in self._stored_forms:
                    self._stored_forms[entry] = b""
                    with contextlib.suppress(pickle.PicklingError, TypeError):
                        self._stored_forms[entry] = ray_store.as_stored(entry.value)
                if _equal(memoryview(self._stored_forms[entry]), data):
                    yield entry.vertex


def _memory_of(obj: Any) -> memoryview | None:
    if type(obj) is pickle.PickleBuffer:
        return obj.raw()
    if torch_tensors.is_storage(obj) and torch_tensors.untyped(obj).device.type == "cpu":
        return torch_tensors.host_memory(obj)
    return None


def _fingerprint(memory: memoryview) -> Hashable:
    return len(memory), bytes(memory[:64]), bytes(memory[-64:])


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


def _equal(first: memoryview, second: memoryview) -> bool:
    if len(first) != len(second):
        return False
    words = len(first) // 8 * 8  # eight times faster than byte by byte
    return first[:words].cast("Q") == second[:words].cast("Q") and first[words:] == second[words:]
