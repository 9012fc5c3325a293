"""Find captured data that Ray's object store already has."""

from __future__ import annotations

import bisect
import collections
import contextlib
import functools
import pickle
import re
from collections.abc import Iterator, Sequence
from typing import Any

from closure_probe import paths
from closure_probe.advice.copies import are_equal, contents_of, found_among
from closure_probe.advice.situation import Situation
from closure_probe.advice.tips import Tip, heavy_bytes
from closure_probe.capture.naming.entries import Capture, Entry
from closure_probe.capture.naming.ownership import is_typed
from closure_probe.capture.objects.members import ATOMS, View, columns_of, members
from closure_probe.capture.objects.wrappers import is_class, is_code, stored_parameters
from closure_probe.capture.sizing import reductions
from closure_probe.capture.sizing.graph import subtree_sums
from closure_probe.capture.sizing.reducer import Reducer
from closure_probe.capture.sizing.unsampled import BatchWeigher
from closure_probe.compat import ray_core, ray_store, torch_storages, torch_tensors

# `already-passed`: data that went to the object store, yet is captured as well.


def already_passed(capture: Capture, situation: Situation) -> Iterator[Tip]:
    if capture.root.bytes < heavy_bytes(capture) or situation.route.outlives_process:
        return
    passed = stored_parameters(capture.root.value)
    sources = [(value, "tune.with_parameters", name) for name, value in passed.items()]
    sources += [
        (entry.value, "ray.put", f"ray.get({entry.path})")
        for entry in capture.entries
        if ray_store.is_ref(entry.value)
    ]
    if not sources:
        return
    captured = CapturedData(capture, heavy_bytes(capture))
    reported: set[Entry] = set()
    judged: set[frozenset[int]] = set()
    for value, route, access in sources:
        stored = StoredObject(value, captured)
        vertices = frozenset(stored.suspects)
        if vertices in judged or sum(captured.weights[v] for v in vertices) < heavy_bytes(capture):
            continue
        judged.add(vertices)
        for entry in _repeats(capture, stored):
            if reported.isdisjoint(entry.lineage()):
                reported.add(entry)
                yield Tip(
                    "already-passed",
                    entry,
                    f"The same data went through {route}, so workers get it twice.",
                    f"Read it only through {access}, and set {entry.path} to None "
                    "before submitting.",
                    capture.retained_bytes(entry),
                )


def _repeats(capture: Capture, stored: StoredObject) -> Iterator[Entry]:
    """The outermost heavy entries whose data is all in `stored`."""
    graph, vertices = capture.graph, stored.suspects.copy()
    repeated: collections.Counter[Entry] = collections.Counter()
    for vertex in range(1, len(graph.sizes)):
        if vertex in vertices or graph.parents[vertex] in vertices:
            vertices.add(vertex)
            repeated[capture.owner(vertex)] += graph.sizes[vertex]
    for entry in reversed(capture.entries):
        if entry.parent is not None:
            repeated[entry.parent] += repeated[entry]

    pending = capture.root.children.copy()
    for entry in pending:
        if repeated[entry] < heavy_bytes(capture) or not is_typed(entry):
            continue
        is_suspect = repeated[entry] >= entry.bytes * 0.9 and not _is_namespace(entry, vertices)
        if is_suspect and stored.has_all_of(entry):
            yield entry
        else:
            pending.extend(entry.children)


def _is_namespace(entry: Entry, vertices: set[int]) -> bool:
    """Whether `entry` merely holds the data, as `self` does, and so is not the thing to drop."""
    return entry.kind in ("function", "class") or (
        (entry.kind == "object" or entry.path == paths.SELF) and entry.vertex not in vertices
    )


# Find the captured objects whose data is already in Ray's object store.
#
# A stored object is never unpickled. Its buffers are compared with the captured ones where they
# lie.

_SMALLEST_BUFFER = 1024
# The magic number that `torch.save` starts with. In a pickle, an opcode and a length precede it.
_SAVED_STORAGE = re.compile(re.escape(b"\x80\x02\x8a\nl\xfc\x9cF\xf9 j\xa8P\x19"))
_LENGTH_WIDTHS = ((pickle.BINBYTES, 4), (pickle.BINBYTES8, 8), (pickle.SHORT_BINBYTES, 1))
_SCALARS = ATOMS | {str, bytes}


class CapturedData:
    """The buffers and plain data of a capture, listed once for all stored objects."""

    def __init__(self, capture: Capture, heavy_bytes: int) -> None:
        self.capture, graph = capture, capture.graph
        self.weights = subtree_sums(graph.sizes, graph.parents)
        """The bytes of each vertex with all that is below it."""
        memories = enumerate(map(_memory_of, graph.objects))
        self.buffers = {
            v: memory for v, memory in memories if memory and len(memory) >= _SMALLEST_BUFFER
        }
        self._remainders: dict[int, list[int]] = collections.defaultdict(list)
        for remainder in graph.remainders:
            self._remainders[graph.parents[remainder]].append(remainder)
        self._plain = [
            entry
            for entry in capture.of_kind("container", "frame", "text", "bytes")
            if entry.bytes >= heavy_bytes and (entry.folded_bytes or entry.kind != "container")
        ]
        self._stored_forms: dict[Entry, bytes] = {}

    def remainders_like(self, buffers: set[int]) -> Iterator[int]:
        """The unsampled items of each container whose sampled items are mostly `buffers`."""
        graph = self.capture.graph
        matched: collections.Counter[int] = collections.Counter()
        for vertex in buffers:
            holder = vertex
            while holder:
                holder = graph.parents[holder]
                matched[holder] += graph.sizes[vertex]
        for holder, size in matched.items():
            remainders = self._remainders.get(holder, [])
            sampled = self.weights[holder] - sum(graph.sizes[remainder] for remainder in remainders)
            if size >= sampled * 0.8:
                yield from remainders

    def stored_as(self, data: memoryview) -> Iterator[int]:
        """The vertices whose whole pickle is `data`. That finds data which has no buffers."""
        if reductions.current_or_closed().has_users_code:
            return  # Ray's serializer would run that code again
        for entry in self._plain:
            if len(data) / 2 <= entry.bytes <= len(data) * 4:
                if entry not in self._stored_forms:
                    self._stored_forms[entry] = b""
                    with contextlib.suppress(pickle.PicklingError, TypeError):
                        self._stored_forms[entry] = ray_store.as_stored(entry.value)
                if are_equal(memoryview(self._stored_forms[entry]), data):
                    yield entry.vertex


class StoredObject:
    """What is behind a reference, or a value that `with_parameters` has yet to put."""

    def __init__(self, stored: Any, captured: CapturedData) -> None:
        self._stored, self._capture = stored, captured.capture
        self._data = ray_store.local_bytes(stored) if ray_store.is_ref(stored) else None
        self.wholes: set[int] = set()
        """The vertices that it is known to have with all that they hold."""
        self.suspects: set[int] = set()
        """Those, and the vertices that it seems to have. `has_all_of` decides."""
        if self._data is not None:
            vertices = list(captured.buffers)
            equal = {vertices[n] for n in self._has(list(captured.buffers.values()))}
            self.wholes.update(captured.stored_as(self._data))
            self.suspects.update(equal, captured.remainders_like(equal))
        elif not ray_store.is_ref(stored):
            weigher = BatchWeigher(Reducer(), self._capture.graph.objects, stops_at_notables=False)
            with ray_core.dry_run(), contextlib.suppress(RecursionError):
                self.wholes.update(weigher.referred_to([weigher.weigh([stored])]))
        self.suspects |= self.wholes

    def has_all_of(self, entry: Entry) -> bool:
        """Whether no data is lost if `entry` is dropped. This reads all of it, sampled or not."""
        if entry.vertex in self.wholes:
            return True
        if self._has_python_data(entry.value) or not (contents := contents_of(entry.value)):
            return False
        return len(self._has(contents.buffers)) == len(contents.buffers)

    def _has(self, wanted: Sequence[memoryview]) -> set[int]:
        """The positions of the `wanted` buffers that it has."""
        buffers, saved = self._parts
        lengths = sorted(set(map(len, wanted)) - {0})
        ends = (
            blob[-length:]  # a saved storage ends with its data, after a few hundred bytes
            for blob in saved
            for length in lengths[slice(*(bisect.bisect(lengths, len(blob) - n) for n in (512, 1)))]
        )
        return found_among(wanted, [*buffers, *ends])

    @functools.cached_property
    def _parts(self) -> tuple[list[memoryview], list[memoryview]]:
        """Its buffers, and its storages in the form that `torch.save` gives them."""
        if self._data is None:
            return (contents.buffers if (contents := contents_of(self._stored)) else []), []
        stream, buffers = ray_store.pickled_parts(self._data)
        return buffers, list(saved_storages(stream))

    def _has_python_data(self, obj: object) -> bool:
        """Whether a container in `obj` has numbers or texts, such as labels, that may be its alone.

        A module's lists and dicts are its settings, and not data.
        """
        pending, seen = [obj], {id(obj)}
        for current in pending:
            if self._capture.graph.vertices.get(id(current)) in self.wholes:
                continue
            description = self._capture.describers.describe(current)
            if description.kind in ("module", "tensor") or is_code(current) or is_class(current):
                continue
            columns = columns_of(current)
            if description.cells or (columns and not _SCALARS.isdisjoint(map(type, columns[-1]))):
                return True
            held = {
                id(member.value): member.value for member in members(current, _Data(), description)
            }
            pending += (held[key] for key in held.keys() - seen)
            seen.update(held)
        return False


class _Data(View):
    def sees_into(self, code: Any) -> bool:
        return False


def _memory_of(obj: Any) -> memoryview | None:
    if type(obj) is pickle.PickleBuffer:
        return obj.raw()
    if torch_tensors.is_storage(obj) and torch_storages.untyped(obj).device.type == "cpu":
        return torch_storages.host_memory(obj)
    return None


def saved_storages(stream: memoryview) -> Iterator[memoryview]:
    """The storages in a pickle, in the form that `torch.save` gives them."""
    position = 0
    while match := _SAVED_STORAGE.search(stream, position):
        start, position = match.span()
        for opcode, width in _LENGTH_WIDTHS:
            if stream[start - width - 1] == opcode[0]:
                length = int.from_bytes(stream[start - width : start], "little")
                yield stream[start : start + length]
                position = max(position, start + length)
                break
