"""Why each worker gets its own copy of something heavy, where others share theirs."""

from __future__ import annotations

import collections
import sys
from collections.abc import Sequence

from closure_probe.capture.naming import shared_memory
from closure_probe.capture.naming.entries import Capture, Entry
from closure_probe.capture.naming.shared_memory import Sharing
from closure_probe.compat import torch_storages, torch_tensors
from closure_probe.display import shorten

_PYTHON = "is made of Python objects, and only arrays and tensors can be shared"
_MOST_NAMED = 3


def why_unshared(capture: Capture, culprits: Sequence[Entry], sharing: Sharing) -> str:
    """A sentence for each reason that applies to some of the `culprits`."""
    if not culprits:
        return ""
    if sys.platform != "linux":
        return "Memory is shared only on Linux."
    if sharing is shared_memory.never:
        return "Each takes a copy, as it does under copy_on_write=False."
    graph, reasons = (
        capture.graph,
        {culprit: collections.Counter[str | None]() for culprit in culprits},
    )
    unsampled = set(graph.remainders)
    within: dict[Entry | None, Entry] = {culprit: culprit for culprit in culprits}
    for entry in capture.entries:
        if entry.parent in within:
            within.setdefault(entry, within[entry.parent])
    for vertex, obj in enumerate(graph.objects):
        if (culprit := within.get(capture.owner(vertex))) and vertex not in unsampled:
            reason, size = _reason(obj, sharing, capture, vertex)
            reasons[culprit][reason] += size
            reasons[culprit][_PYTHON] += graph.sizes[vertex] - size
    named = collections.defaultdict(list)
    for culprit, counts in reasons.items():
        del counts[None]
        for reason, _ in counts.most_common(1):
            named[reason].append(shorten(str(culprit.path), 56))
    return " ".join(
        f"{'Each of ' if len(paths) > 1 else ''}{', '.join(paths[:_MOST_NAMED])} {reason}."
        for reason, paths in named.items()
    )


def _reason(obj: object, sharing: Sharing, capture: Capture, vertex: int) -> tuple[str | None, int]:
    """Why the memory of an array or a storage is not shared, if so, and its size."""
    if torch_tensors.is_storage(obj) and (raw := torch_storages.untyped(obj)).device.type != "cpu":
        return "is on a GPU, where each worker needs its own copy", raw.nbytes()
    if not (size := shared_memory.mappable_bytes(obj)):
        return None, 0
    if shared_memory.is_copied_in(capture.graph, vertex):
        return "is copied by its library as it is loaded", size
    if sharing(obj):
        return None, size
    if sharing is shared_memory.by_ray:
        return "holds tensors or scattered arrays, which Ray's own store does not share", size
    smallest = "1 KiB" if sharing is shared_memory.under_share else "64 KiB"
    return f"holds arrays or tensors that are under {smallest} each", size
