"""Tell which frees were the work of Python's garbage collector."""

from __future__ import annotations

import bisect
import contextlib
import gc
import time
from collections.abc import Iterable, Iterator
from typing import Any

from closure_probe.compat import torch_calls
from closure_probe.step.recording.events import Event


class Collections:
    def __init__(self) -> None:
        self._times: list[int] = []
        """The start and the end of each collection, in turn."""

    @contextlib.contextmanager
    def watched(self) -> Iterator[None]:
        def note(phase: str, _: Any) -> None:
            if (phase == "start") == (len(self._times) % 2 == 0):
                self._times.append(time.perf_counter_ns())

        torch_calls.never_compile(note.__code__)
        gc.callbacks.append(note)
        try:
            yield
        finally:
            gc.callbacks.remove(note)

    def mark(self, events: Iterable[Event]) -> None:
        """Mark the frees that came during a collection, and forget those collections."""
        times, self._times = self._times, []
        if not times:
            return
        for event in events:
            if event.record.size < 0 and bisect.bisect(times, event.time_ns) % 2:
                event.record.is_collected = event.record.operator is None
