"""The two ways in which Python can tell a `Follower` what its thread does."""

from __future__ import annotations

import sys
from typing import Protocol

from closure_probe.step.recording.follower import Follower
from closure_probe.step.recording.tracers.trace_function import TraceFunction


class Tracer(Protocol):
    def start(self) -> None: ...

    def stop(self) -> bool:
        """Put back what was there. False if the thread was not followed to the end."""

    def review(self) -> None:
        """Take note of what the follower has newly found to be plain."""

    def wake(self) -> None:
        """From another thread: have the followed one report whatever it does next."""


def best_for(follower: Follower) -> Tracer:
    """Monitoring where there is any: it is quicker, and debuggers and coverage go on beside it."""
    if sys.version_info >= (3, 12):
        from closure_probe.step.recording.tracers import monitor

        if (tool := monitor.free_tool()) is not None:
            return monitor.Monitor(follower, tool)
    return TraceFunction(follower)
