"""Join the profiler's allocations to the places that made them, one segment at a time."""

from __future__ import annotations

import bisect
import collections
import itertools
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from closure_probe.compat import torch_profiler, torch_sessions
from closure_probe.compat.torch_events import Forms, Operator
from closure_probe.compat.torch_profiler import BareSegment, Segment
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
        self.rivals = torch_sessions.Rivals()
        self._marks: list[int] = []
        self._open: object = None
        self.is_bare = False
        """Whether the open segment has only allocations, as between windows."""

    @property
    def is_open(self) -> bool:
        return self._open is not None

    @property
    def age_ns(self) -> int:
        return time.perf_counter_ns() - self._marks[0]

    def begin(self, *, is_bare: bool = False) -> bool:
        """Start the profiler, or return False if another one is in the way."""
        with torch_sessions.lock:
            if self.rivals.is_open or torch_profiler.is_profiling():
                return False
            self.rivals.took_session, self._open = False, torch_profiler.start(is_bare=is_bare)
        self.is_bare = is_bare
        if not is_bare:
            self.mark()
        return True

    def end_bare(self) -> BareSegment:
        opened, self._open = self._open, None
        return torch_profiler.stop_bare(opened, self.rivals)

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


# Find the place in the forward pass that made an autograd node.
#
# Torch gives each new node the next sequence number of its thread. Each `Place` notes the counter
# as it begins, so a node's number tells its place. That is how memory that a backward pass
# allocates is charged to a line of the forward pass.

_REMEMBERED_NODES, _REMEMBERED_PASSES = 20_000, 256


class Origins:
    """Where recent autograd nodes were made.

    Each thread numbers its own nodes. With `create_graph`, a GPU's autograd thread makes nodes
    during a backward pass. Those go to the line that started that pass, as they do on the CPU.
    """

    def __init__(self) -> None:
        self._spans: list[tuple[int, int, Place]] = []
        self._by_thread: dict[int | None, list[tuple[int, Place]]] = {}
        self.backward_passes = self._last_consumed = 0
        self._consumed: dict[tuple[str, int], dict[int, int]] = {}
        """By line and then by backward pass, the latest of the line's nodes that the pass ran."""

    @property
    def has_other_threads(self) -> bool:
        return bool(self._by_thread)

    def add_maker(self, maker: Operator, place: Place) -> None:
        """Note that another thread made nodes, from `maker`'s number on, during `place`."""
        starts = self._by_thread.setdefault(maker.thread, [])
        if not starts or starts[-1][1] is not place:
            starts.append((maker.sequence or 0, place))

    def extend(self, trail: Sequence[Place]) -> None:
        """Note which sequence numbers were given out at each place of a trail."""
        for place, following in itertools.pairwise(trail):
            if place.sequence != following.sequence:
                place.makes_graph = True
                self._spans.append((place.sequence, following.sequence, place))

    def add_consumed(self, sequence: int, origin: Place) -> None:
        """Note that a backward pass ran a node.

        A pass goes from later nodes to earlier ones, so a number that does not fall starts a new
        pass.
        """
        self.backward_passes += sequence >= self._last_consumed
        self._last_consumed = sequence
        passes = self._consumed.setdefault(origin.line, {})
        passes.setdefault(self.backward_passes, sequence)
        if len(passes) > _REMEMBERED_PASSES:
            del passes[next(iter(passes))]

    def are_awaited(self, line: tuple[str, int], sequences: Sequence[int]) -> bool:
        """Whether a single backward pass ran most of these nodes, which `line` made.

        If so, the program kept their graphs on purpose, as when it sums losses before `backward()`.
        """
        latest = sorted(self._consumed.get(line, {}).values())
        passes = collections.Counter(bisect.bisect_left(latest, sequence) for sequence in sequences)
        del passes[len(latest)]  # no pass has run these
        return max(passes.values(), default=0) * 2 > len(sequences)

    def trim(self) -> None:
        del self._spans[:-_REMEMBERED_NODES]
        for starts in self._by_thread.values():
            del starts[:-_REMEMBERED_NODES]

    def of(self, sequence: int, thread: int | None) -> Place | None:
        """The place that made a node, if it is remembered. `thread` is None for the traced one."""
        if thread is not None:
            starts = self._by_thread.get(thread, [])
            position = bisect.bisect(starts, sequence, key=lambda start: start[0]) - 1
            return starts[position][1] if position >= 0 else None
        position = bisect.bisect(self._spans, sequence, key=lambda span: span[0]) - 1
        is_known = position >= 0 and sequence < self._spans[position][1]
        return self._spans[position][2] if is_known else None
