"""`already-passed`: data that went to the object store, yet is captured as well."""

from __future__ import annotations

import collections
from collections.abc import Iterator

from closure_probe import paths
from closure_probe.advice.situation import Situation
from closure_probe.advice.stored_data import CapturedData, StoredObject
from closure_probe.advice.tips import Tip
from closure_probe.advice.weight import heavy_bytes
from closure_probe.capture.naming.entries import Capture, Entry
from closure_probe.capture.naming.ownership import is_typed
from closure_probe.capture.objects.wrappers import stored_parameters
from closure_probe.compat import ray_store


def find(capture: Capture, situation: Situation) -> Iterator[Tip]:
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
