"""Notes on where what is sent differs from the pickle that was measured."""

from __future__ import annotations

from collections.abc import Iterator

from closure_probe.advice.situation import Situation
from closure_probe.capture.naming.entries import Capture
from closure_probe.compat import torch_tensors


def find(capture: Capture, situation: Situation) -> Iterator[str]:
    classes = {type(entry.value): entry for entry in reversed(capture.entries)}
    if situation.route.pickler == "multiprocessing":
        if any(map(torch_tensors.is_storage, capture.graph.objects)):
            yield "Its tensors go through shared memory, so only a handle is counted for each."
        if entry := next((e for cls, e in classes.items() if _is_inherited_only(cls)), None):
            yield f"{entry.path} can be given to a process as it starts, but not to a pool's task."
    if entry := next((e for cls, e in classes.items() if hasattr(cls, "__dask_graph__")), None):
        yield (
            f"{entry.path} is a Dask collection, and its graph is measured as it stands. Dask "
            "optimizes a graph before it sends it, so what it sends can differ."
        )


def _is_inherited_only(cls: type) -> bool:
    return cls.__module__ in ("multiprocessing.queues", "multiprocessing.synchronize")
