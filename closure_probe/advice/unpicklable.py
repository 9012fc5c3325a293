"""`unpicklable`: locks, files, generators and the like."""

from __future__ import annotations

import io
import types
from collections.abc import Iterator

from closure_probe import paths
from closure_probe.advice.leaving import leave_line
from closure_probe.capture.entries import Capture, Entry
from closure_probe.capture.ownership import Ownership
from closure_probe.tree import Finding


def find(capture: Capture) -> Iterator[Finding]:
    graph = capture.graph
    ownership = Ownership(capture) if graph.failures else None
    for vertex, reason in graph.failures.items():
        entry, obj = capture.owner(vertex), graph.objects[vertex]
        subject = "It" if entry.vertex == vertex else f"A {type(obj).__name__} inside it"
        message = f"{subject} cannot be pickled: {paths.shorten(reason, 200)}"
        if ownership is None or vertex == graph.too_deep:
            fix = "Keep the items in a flat list, and link them by index."
        else:
            fix = _fix(obj, ownership.held_by_user(entry))
        yield Finding("unpicklable", entry.path, message, fix)


def _fix(obj: object, entry: Entry) -> str:
    if type(obj) is types.GeneratorType:
        by_hand = f"Keep a list at {entry.path}, or make the generator inside the trainable."
    elif issubclass(type(obj), io.IOBase) and entry.value is obj:
        by_hand = f"Keep the file's name at {entry.path}, and open it inside the trainable."
    else:
        by_hand = f"Set {entry.path} to None before submitting, and create it inside the trainable."
    if entry.parent is None or entry.path.startswith("param_space"):
        return by_hand
    return f"{by_hand} If trials never use it, pass {leave_line(entry)} or repair=True instead."
