"""How much of each entry the workers on a node will share. That depends on how it travels."""

from __future__ import annotations

import collections
import sys
import types
from collections.abc import Callable
from typing import Any

from closure_probe.capture.naming.entries import Capture, Entry
from closure_probe.capture.objects import arrays, polars_frames
from closure_probe.capture.objects.importable import package_of
from closure_probe.capture.sizing.graph import Graph
from closure_probe.capture.sizing.skeleton import TINY_BYTES
from closure_probe.compat import torch_storages, torch_tensors
from closure_probe.compat.names import loaded_class
from closure_probe.worker.parcel import SMALL_BYTES

Sharing = Callable[[Any], int]
"""From one object to the bytes of its own memory that workers share."""

_KEEP_THEIR_BUFFERS = (
    "builtins",
    "collections",
    "functools",
    "numpy",
    "pandas",
    "pyarrow",
    "torch",
)


def when_offloaded(obj: Any) -> int:
    return size if (size := mappable_bytes(obj)) >= SMALL_BYTES else 0


def under_share(obj: Any) -> int:
    return size if (size := mappable_bytes(obj)) >= TINY_BYTES else 0


def by_ray(obj: Any) -> int:
    """Ray's store shares contiguous arrays and Arrow buffers, and no tensor."""
    is_scattered = type(obj) is loaded_class("numpy.ndarray") and not obj.flags.forc
    return 0 if is_scattered or torch_tensors.is_storage(obj) else mappable_bytes(obj)


def never(obj: Any) -> int:
    return 0


def shared_bytes(capture: Capture, sharing: Sharing) -> collections.Counter[Entry]:
    """The bytes that workers will share of each entry, with its children.

    Unsampled items are taken to be shared in the same proportion as the sampled ones.
    """
    graph, shared = capture.graph, collections.Counter[Entry]()
    if sys.platform != "linux":
        return shared
    for vertex, obj in enumerate(graph.objects):
        if (size := sharing(obj)) and not is_copied_in(graph, vertex):
            shared[capture.owner(vertex)] += size
    if sharing in (when_offloaded, under_share):
        for entry in capture.of_kind("frame"):
            if polars_frames.is_shareable(entry.value):
                shared[entry] = entry.bytes
    for entry in reversed(capture.entries):
        if amount := shared.get(entry):
            opened = max(entry.bytes - entry.folded_bytes, 1)
            shared[entry] = min(amount + entry.folded_bytes * amount // opened, entry.bytes)
            if entry.parent is not None:
                shared[entry.parent] += shared[entry]
    return shared


def mappable_bytes(obj: Any) -> int:
    cls = type(obj)
    if cls in (str, tuple, dict, list):
        return 0
    if cls is loaded_class("numpy.ndarray"):
        is_mapped = not obj.dtype.hasobject and not arrays.is_expanded(obj)
        return int(obj.nbytes) if is_mapped and (obj.flags.forc or obj.dtype.isnative) else 0
    if cls is loaded_class("pyarrow.Buffer"):
        return int(obj.size)
    if torch_tensors.is_storage(obj) and (raw := torch_storages.untyped(obj)).device.type == "cpu":
        return int(raw.nbytes())
    return 0


def is_copied_in(graph: Graph, vertex: int) -> bool:
    """Whether a compiled `__setstate__` loads the buffer, and so copies it, as in sklearn."""
    while vertex:
        vertex = graph.parents[vertex]
        cls = type(graph.objects[vertex])
        loader = next(
            (vars(b)["__setstate__"] for b in cls.__mro__ if "__setstate__" in vars(b)), None
        )
        is_compiled = loader is not None and type(loader) is not types.FunctionType
        if is_compiled and package_of(cls.__module__) not in _KEEP_THEIR_BUFFERS:
            return True
    return False
