"""What recording gives to analysis: each allocation or free, with the place that caused it."""

from __future__ import annotations

from typing import NamedTuple

from closure_probe.compat.torch_events import MemoryRecord
from closure_probe.step.recording.places import Place


class Event(NamedTuple):
    time_ns: int
    record: MemoryRecord
    place: Place
    """The place to charge. In a backward pass, that is where forward made the autograd node."""
    is_backward: bool
    running: Place
    """Where the thread was, which in a backward pass is not `place`."""
