"""Join the profiler's allocations to the places that made them, one segment at a time."""

from __future__ import annotations

import bisect
import contextlib
import gc
import itertools
import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from closure_probe.compat import torch_calls, torch_profiler, torch_sessions
from closure_probe.compat.torch_events import Forms, Operator
from closure_probe.compat.torch_profiler import Segment
from closure_probe.step.recording.origins import Origins
from closure_probe.step.recording.places import Event, Place, statement_at

_visits = itertools.count()


class Joined(NamedTuple):
    events: list[Event]
    busy: set[Place]
    """Where an operator ran."""
    backward_passes: int
    has_unreported: bool


class Segments:
    """Starts and stops the profiler, and keeps what one segment has to tell the next."""

    def __init__(self) -> None:
        self.origins, self._forms = Origins(), Forms()
        self.rivals, self.collections = torch_sessions.Rivals(), Collections()
        self._marks: list[int] = []
        self._open: object = None

    @property
    def is_open(self) -> bool:
        return self._open is not None

    @property
    def age_ns(self) -> int:
        return time.perf_counter_ns() - self._marks[0]

    def begin(self) -> bool:
        """Start the profiler, or return False if another one is in the way."""
        with torch_sessions.lock:
            if self.rivals.is_open or torch_profiler.is_profiling():
                return False
            self.rivals.took_session, self._open = False, torch_profiler.start()
        self.mark()
        return True

    def mark(self) -> None:
        """Leave a few markers and note when, to match the profiler's clock to ours."""
        marker, now = torch_profiler.marker(), time.perf_counter_ns
        for _ in range(Clock.READINGS):
            self._marks.append(now())
            with marker:
                pass

    def end(self, trail: Sequence[Place]) -> Joined:
        self.mark()
        opened, marks, self._open, self._marks = self._open, self._marks, None, []
        origins, passes_before = self.origins, self.origins.backward_passes
        segment = torch_profiler.stop(
            opened, self._forms, self.rivals, knows_other_threads=origins.has_other_threads
        )
        clock = Clock(marks, [op.time_ns for op in segment.operators if op.sequence is None])
        times = [place.time_ns for place in trail]

        def place_at(profilers_ns: int) -> Place:
            return trail[max(bisect.bisect(times, clock(profilers_ns)) - 1, 0)]

        _number_visits(trail)
        origins.extend(trail)
        for maker in segment.makers:
            origins.add_maker(maker, place_at(maker.time_ns))
        events = list(_events(segment, self._forward_places(segment, clock), clock, place_at))
        self.collections.mark(events)
        origins.trim()
        busy = set(map(place_at, segment.busy_times))
        busy.update(event.running for event in events if event.record.size > 0)
        return Joined(events, busy, origins.backward_passes - passes_before, segment.has_unreported)

    def _forward_places(self, segment: Segment, clock: Clock) -> dict[Operator | None, Place]:
        """Where each node that a backward pass ran was made."""
        found: dict[Operator | None, Place] = {}
        place = None
        for node in segment.operators:
            if node.sequence is None:
                continue
            # A node that only accumulates a gradient goes with the one before it.
            place = self.origins.of(node.sequence, node.thread) if node.sequence >= 0 else place
            if place:
                found[node] = place
                if node.sequence >= 0 and node.thread is None:
                    self.origins.add_consumed(node.sequence, place)
                if call := place.call and place.call.root:
                    call.backward_ns = call.backward_ns or clock(node.time_ns)
        return found


def _events(
    segment: Segment,
    forward_places: dict[Operator | None, Place],
    clock: Clock,
    place_at: Callable[[int], Place],
) -> Iterator[Event]:
    for record in segment.records:
        operator = record.operator
        is_backward = operator is not None and operator.sequence is not None
        running = place_at((record if is_backward else operator or record).time_ns)
        where = forward_places.get(operator) or running
        yield Event(clock(record.time_ns), record, where, is_backward, running)


def _number_visits(trail: Sequence[Place]) -> None:
    """Give consecutive places in one statement one `visit` number.

    The first may have it already.
    """
    statements = {line: statement_at(*line) for line in {place.line for place in trail}}
    runs = itertools.groupby(trail, lambda p: (p.filename, statements[p.line], p.call))
    for _, (first, *others) in runs:
        first.visit = next(_visits) if first.visit < 0 else first.visit
        for place in others:
            place.visit = first.visit


# Convert the profiler's timestamps to those of `time.perf_counter_ns`.


class Clock:
    """Converts a profiler time, using the offset between the two clocks that was read near it.

    Both clocks are read `READINGS` times in a row, ours first. An interruption can only make the
    profiler's reading late, so the smallest offset of each group is the true one.
    """

    READINGS = 4

    def __init__(self, ours: Sequence[int], theirs: Sequence[int]) -> None:
        offsets = [their - our for their, our in zip(theirs, ours, strict=True)]
        starts = range(0, len(offsets), self.READINGS)
        best = [min(offsets[start : start + self.READINGS]) for start in starts]
        self._offsets = [
            statistics.median_low(best[max(n - 2, 0) : n + 3]) for n in range(len(best))
        ]
        self._times = theirs[:: self.READINGS]

    def __call__(self, time_ns: int) -> int:
        return time_ns - self._offsets[max(bisect.bisect(self._times, time_ns) - 1, 0)]


# Tell which frees were the work of Python's garbage collector.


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
