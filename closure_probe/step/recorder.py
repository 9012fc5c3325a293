"""Join the profiler's allocations to the places that made them.

The profiler keeps its events until it stops. So a long recording is cut into segments, and each is
handed to the ledgers and forgotten. Traces inside one another share one recording.
"""

from __future__ import annotations

import bisect
import contextlib
import statistics
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence

from closure_probe.capture import collector
from closure_probe.compat import torch_profiler
from closure_probe.compat.torch_profiler import Allocation, Operator
from closure_probe.step.follower import Follower, Trail
from closure_probe.step.ledger import Event, Ledger
from closure_probe.step.places import Place
from closure_probe.step.silence import Counters

_SEGMENT_NS = 2 * 10**9
_REMEMBERED_NODES = 20_000

_OTHER_PROFILER = "Another profiler was running, and torch allows only one."
_INSIDE_OPERATOR = "This trace began inside another, and inside an operator or a backward pass."

_lock = threading.Lock()
_current: _Recording | None = None


@contextlib.contextmanager
def recorded(ledger: Ledger, own_file: str | None = None) -> Iterator[None]:
    """Enter this thread's allocations in `ledger`, or else note there why that cannot be done."""
    global _current
    with _lock:
        is_first = _current is None and not torch_profiler.is_profiling()
        if is_first:
            _current = _Recording()
        recording = _current
    if recording is None or recording.thread != threading.get_ident():
        ledger.gaps.add(_OTHER_PROFILER)
        yield
    elif not is_first and not recording.follower.is_outside_operators(sys._getframe()):
        ledger.gaps.add(_INSIDE_OPERATOR)
        yield
    else:
        recording.follower.own_files.update(filter(None, [own_file]))
        try:
            with recording.feeding(ledger):
                yield
        finally:
            if is_first:
                _current = None


class _Recording:
    def __init__(self) -> None:
        self.thread = threading.get_ident()
        self.follower = Follower(self._pulse, self._step_aside)
        self._ledgers: list[Ledger] = []
        self._origins = _Origins()
        self._marks: list[int] = []
        self._segment: object = None

    @contextlib.contextmanager
    def feeding(self, ledger: Ledger) -> Iterator[None]:
        """Between two segments the collector is paused, since what it freed would go unseen."""
        counters = Counters()
        try:
            with collector.paused():
                if self._ledgers:
                    self.follower.stop()
                self._end_segment()
                self._ledgers.append(ledger)
                self._resume()
            yield
        finally:
            with collector.paused():
                self.follower.stop()
                self._end_segment()
                self._ledgers.remove(ledger)
                ledger.module_findings.update(self.follower.modules.findings)
                if not ledger.gaps:
                    ledger.gaps.update(
                        counters.gaps(ledger.accounts, is_suspicious=ledger.has_unreported)
                    )
                if self._ledgers:
                    self._resume()

    def _resume(self) -> None:
        self._begin_segment()
        self.follower.start()

    def _begin_segment(self) -> None:
        if torch_profiler.is_profiling():
            self._step_aside()
            return
        self._segment = torch_profiler.start()
        self._mark()

    def _step_aside(self) -> None:
        self._end_segment()
        for ledger in self._ledgers:
            ledger.gaps.add(_OTHER_PROFILER)

    def _pulse(self, may_restart: Callable[[], bool]) -> None:
        if self._segment is None:
            self.follower.take_trail()
        elif time.perf_counter_ns() - self._marks[0] > _SEGMENT_NS and may_restart():
            with collector.paused():
                self._end_segment()
                self._begin_segment()
        else:
            self._mark()

    def _mark(self) -> None:
        """Read our clock and the profiler's at one moment, a few times over."""
        marker, now = torch_profiler.marker(), time.perf_counter_ns
        for _ in range(_Clock.READINGS):
            self._marks.append(now())
            with marker:
                pass

    def _end_segment(self) -> None:
        if self._segment is None:
            return
        self._mark()
        started, self._segment = self._segment, None
        segment = torch_profiler.stop(started, knows_other_threads=self._origins.has_other_threads)
        marks, self._marks = self._marks, []
        clock = _Clock(marks, [op.time_ns for op in segment.operators if op.sequence is None])
        trail = self.follower.take_trail()
        self._origins.extend(trail)
        for maker in segment.makers:
            self._origins.add_maker(maker, trail.places[trail.step_at(clock(maker.time_ns))])
        events = list(self._events(segment.operators, segment.allocations, clock, trail))
        self._origins.trim()
        for ledger in self._ledgers:
            ledger.enter(events, trail)
            ledger.has_unreported |= segment.has_unreported

    def _events(
        self, operators: list[Operator], allocations: list[Allocation], clock: _Clock, trail: Trail
    ) -> Iterator[Event]:
        forward_places: dict[Operator | None, Place] = {}
        place = None
        for node in operators:
            if node.sequence is None:
                continue
            # A node that only accumulates a gradient goes with the one before it.
            place = self._origins.of(node.sequence, node.thread) if node.sequence >= 0 else place
            if place:
                forward_places[node] = place
                if (call := place.call and (place.call.outermost or place.call)) is not None:
                    call.backward_ns = call.backward_ns or clock(node.time_ns)
        for allocation in allocations:
            operator = allocation.operator
            is_backward = operator is not None and operator.sequence is not None
            moment = clock((allocation if is_backward else operator or allocation).time_ns)
            step = trail.step_at(moment)
            where = forward_places.get(operator) or trail.places[step]
            yield Event(clock(allocation.time_ns), allocation, where, is_backward, step)


class _Clock:
    """From the profiler's time to ours, by the nearest readings of both.

    An interruption can only make a reading late, so the least delayed of several is the true one.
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


class _Origins:
    """Where recent autograd nodes were made.

    Each thread numbers its own. A GPU's thread makes some in a backward pass with `create_graph`,
    and those go to the line that asked for that pass, as they do on the CPU.
    """

    def __init__(self) -> None:
        self._spans: list[tuple[int, int, Place]] = []
        self._by_thread: dict[int | None, list[tuple[int, Place]]] = {}

    @property
    def has_other_threads(self) -> bool:
        return bool(self._by_thread)

    def add_maker(self, maker: Operator, place: Place) -> None:
        starts = self._by_thread.setdefault(maker.thread, [])
        if not starts or starts[-1][1] is not place:
            starts.append((maker.sequence or 0, place))

    def extend(self, trail: Trail) -> None:
        spans = zip(trail.sequences, trail.sequences[1:], trail.places, strict=False)
        self._spans += (span for span in spans if span[0] != span[1])

    def trim(self) -> None:
        del self._spans[:-_REMEMBERED_NODES]
        for starts in self._by_thread.values():
            del starts[:-_REMEMBERED_NODES]

    def of(self, sequence: int, thread: int | None) -> Place | None:
        if thread is not None:
            starts = self._by_thread.get(thread, [])
            position = bisect.bisect(starts, sequence, key=lambda start: start[0]) - 1
            return starts[position][1] if position >= 0 else None
        position = bisect.bisect(self._spans, sequence, key=lambda span: span[0]) - 1
        is_known = position >= 0 and sequence < self._spans[position][1]
        return self._spans[position][2] if is_known else None
