"""`unpicklable`: locks, files, generators and the like."""

from __future__ import annotations

import io
import types
from collections.abc import Iterator

from closure_probe import paths
from closure_probe.capture.entries import Capture, Entry
from closure_probe.tree import Finding


def find(capture: Capture) -> Iterator[Finding]:
    graph = capture.graph
    for vertex, reason in graph.failures.items():
        entry, obj = capture.owner(vertex), graph.objects[vertex]
        subject = "It" if entry.vertex == vertex else f"A {type(obj).__name__} inside it"
        message = f"{subject} cannot be pickled: {paths.shorten(reason, 200)}"
        if vertex == graph.too_deep:
            fix = "Keep the items in a flat list, and link them by index."
        else:
            fix = _fix(obj, _replaceable(entry))
        yield Finding("unpicklable", entry.path, message, fix)


def _replaceable(entry: Entry) -> Entry:
    """The user made the queue or the event, not the lock inside it."""
    concurrency = ("threading", "queue", "asyncio", "concurrent", "multiprocessing")
    while entry.parent and str(type(entry.parent.value).__module__).startswith(concurrency):
        entry = entry.parent
    return entry


def _fix(obj: object, entry: Entry) -> str:
    if type(obj) is types.GeneratorType:
        return f"Keep a list at {entry.path}, or make the generator inside the trainable."
    if issubclass(type(obj), io.IOBase):
        return f"Keep the file's name at {entry.path}, and open it inside the trainable."
    return f"Set {entry.path} to None before submitting, and create it inside the trainable."
