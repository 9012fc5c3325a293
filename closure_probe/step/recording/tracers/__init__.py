"""The two ways in which Python can tell a `Follower` of its thread's calls, lines and returns.

`best_for`, below, chooses between `monitor` (`sys.monitoring`) and `trace_function`
(`sys.settrace`).
"""

from __future__ import annotations

import sys
from typing import Protocol

from closure_probe.step.recording.follower import Follower
from closure_probe.step.recording.tracers.trace_function import TraceFunction


class LineTracer(Protocol):
    def start(self) -> None: ...

    def stop(self) -> bool:
        """Restore any earlier tracer. Return False if the thread was not followed to the end."""

    def review(self) -> None:
        """Stop following the code that the follower has newly found to be plain."""

    def wake(self) -> None:
        """From another thread: make the followed thread report its next call or line."""


def best_for(follower: Follower) -> LineTracer:
    """Prefer `sys.monitoring`: it is quicker, and debuggers and coverage go on beside it."""
    if sys.version_info >= (3, 12):
        from closure_probe.step.recording.tracers import monitor

        if (tool := monitor.free_tool()) is not None:
            return monitor.Monitor(follower, tool)
    return TraceFunction(follower)
