"""Join the profiler's allocations to the places that made them.

The profiler keeps its events until it stops. So a long recording is cut into segments, and each is
handed to the ledgers and forgotten. Traces inside one another share one recording.
"""

from __future__ import annotations

import bisect
import contextlib
import itertools
import os
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import FrameType

from closure_probe.capture import collector
from closure_probe.compat import torch_calls, torch_profiler
from closure_probe.compat.torch_forms import Forms
from closure_probe.compat.torch_profiler import Operator, Segment
from closure_probe.step import holders, tracers
from closure_probe.step.blocks import Event, total
from closure_probe.step.census import Census
from closure_probe.step.clock import Clock
from closure_probe.step.follower import Follower, stack
from closure_probe.step.ledger import Ledger
from closure_probe.step.origins import Origins
from closure_probe.step.places import Place, statement_at
from closure_probe.step.silence import Counters

_SEGMENT_NS, _SEGMENT_PLACES = 50_000_000, 2000
_FRAMES_TO_FOLD = 100

_OTHER_PROFILER = "Another profiler was running, and torch allows only one."
_INSIDE_OPERATOR = "This trace began inside another, and inside an operator or a backward pass."
_OTHER_THREAD = "The trace ended on another thread than it began on, so its last moments are lost."
_FORKED = "The trace began in the parent of this process."
_DISPLACED = (
    "Python's trace function was taken away, as by a debugger or a RecursionError, "
    "so later memory has the wrong line."
)

_lock = threading.RLock()
_current: _Recording | None = None
_thread_state = threading.local()


@contextlib.contextmanager
def recorded(ledger: Ledger, own_file: str | None = None) -> Iterator[None]:
    """Enter this thread's allocations in `ledger`, or else note there why that cannot be done."""
    global _current
    with _lock:
        if _current is None and not torch_profiler.is_profiling():
            _current = _Recording()
        recording = _current
    if recording is None or not recording.is_ours:
        ledger.gaps.add(_OTHER_PROFILER)
        yield
    elif not recording.may_fold(sys._getframe()):
        ledger.gaps.add(_INSIDE_OPERATOR)
        yield
    else:
        recording.follower.own_files.update(filter(None, [own_file]))
        recording.add(ledger)
        try:
            yield
        finally:
            recording.remove(ledger)


class _Recording:
    """One thread's profiler and follower. Only that thread can stop them."""

    def __init__(self) -> None:
        self.follower = Follower(self)
        self._owner = os.getpid(), threading.get_ident()
        self._tracer, self._is_following = tracers.best_for(self.follower), False
        self._ledgers: dict[Ledger, Counters] = {}
        self._origins, self._forms, self._visits = Origins(), Forms(), itertools.count()
        self._marks: list[int] = []
        self._segment: object = None
        self._is_held = False
        self._base = {(id(each), id(each.f_code)) for each in stack(sys._getframe())}
        """The frames below the trace. An operator that they are in is not being recorded."""
        self._base_pass = torch_calls.backward_pass()
        _thread_state.token = token = _Token()
        self._at_thread_end = weakref.finalize(token, self._end_with_thread)
        self._at_thread_end.atexit = False

    @property
    def is_ours(self) -> bool:
        return self._owner == (os.getpid(), threading.get_ident())

    def may_fold(self, frame: FrameType) -> bool:
        """Whether the profiler can be stopped here."""
        if self._segment is None:
            return True
        if torch_calls.backward_pass() != self._base_pass:
            return False
        frames = list(stack(frame))
        callers = [each.f_code for each in frames if (id(each), id(each.f_code)) not in self._base]
        has_room = len(frames) + _FRAMES_TO_FOLD < sys.getrecursionlimit()
        return has_room and not torch_calls.may_be_in_operator(callers)

    def add(self, ledger: Ledger) -> None:
        counters = Counters()
        with self._paused():
            self._ledgers[ledger] = counters

    def remove(self, ledger: Ledger) -> None:
        if self.is_ours and ledger in self._ledgers:
            with self._paused(leaving=ledger):
                failed = traceback.walk_tb(sys.exc_info()[2])
                self._take_census([*stack(sys._getframe()), *(frame for frame, _ in failed)])
                self._settle(ledger)
            return
        with _lock:
            if self._ledgers.pop(ledger, None):
                ledger.gaps.add(_OTHER_THREAD)
                if not self._ledgers:
                    self.follower.dismiss()
                    self._tracer.wake()

    def _settle(self, ledger: Ledger) -> None:
        counters = self._ledgers.pop(ledger)
        ledger.module_findings.update(self.follower.modules.findings)
        ledger.vocabularies |= self.follower.modules.vocabularies
        ledger.owners.update((id(each), each) for each in self.follower.owners)
        for line, graph in list(ledger.kept_graphs.items()):
            if self._origins.are_awaited(line, graph.sequences):
                ledger.awaited.add(ledger.kept_graphs.pop(line).holder)
        if not ledger.gaps:
            ledger.gaps.update(counters.gaps(ledger.accounts, is_suspicious=ledger.has_unreported))

    def _end_with_thread(self) -> None:
        if self.is_ours:
            self._is_following = False  # Python has dropped its trace function already
            self._tracer.stop()
            with self._paused():
                for ledger in list(self._ledgers):
                    self._settle(ledger)

    @contextlib.contextmanager
    def _paused(self, leaving: Ledger | None = None) -> Iterator[None]:
        """Stop everything, and afterwards go on if there is a ledger.

        The collector is paused too, since what it freed would go unseen.
        """
        with collector.paused():
            try:
                is_whole = not self._is_following or self._tracer.stop()
                self._is_following, last = False, self.follower.place
                events = self._end_segment()
                if not is_whole and any(
                    e.allocation.size > 0 and e.running is last for e in events
                ):
                    self._add_gap(_DISPLACED)
                yield
            finally:
                if leaving:
                    self._ledgers.pop(leaving, None)  # also after an interruption
                if self._ledgers:
                    self._begin_segment()
                    self._is_following, self.follower.is_dismissed = True, False
                    self._tracer.start()
                else:
                    self._retire()

    def _retire(self) -> None:
        global _current
        self._at_thread_end.detach()
        if _current is self:
            _current = None

    def _add_gap(self, reason: str) -> None:
        for ledger in list(self._ledgers):
            ledger.gaps.add(reason)

    def on_pulse(self, frame: FrameType) -> None:
        if self.follower.is_dismissed:
            if self.may_fold(frame):
                with self._paused():
                    pass
        elif self._segment is None:
            self._take_trail()
        elif self._is_full() and self.may_fold(frame):
            self._fold()
        else:
            self._mark()

    def on_milestone(self, frame: FrameType, *, is_last_chance: bool) -> None:
        if self._segment is None or self.follower.is_dismissed or not self.may_fold(frame):
            return
        self._fold()
        accounts = [each for ledger in list(self._ledgers) for each in ledger.accounts.values()]
        news = (total(b for b in each.live.values() if not b.is_counted) for each in accounts)
        if is_last_chance or any(n * 20 > a.peak for n, a in zip(news, accounts, strict=True)):
            self._take_census(stack(frame))

    def _take_census(self, frames: Iterable[FrameType]) -> None:
        follower, ledgers = self.follower, list(self._ledgers)
        if not any(account.live for ledger in ledgers for account in ledger.accounts.values()):
            return
        with contextlib.suppress(MemoryError), collector.paused():
            roots = holders.variables_of(follower.users_among(frames))
            census = Census(roots, follower.owners, follower.is_users)
            census.enter(ledgers, self._origins)

    def on_other_profiler(self) -> None:
        self._end_segment()
        self._add_gap(_OTHER_PROFILER)

    def hold(self, frame: FrameType) -> None:
        """Stop the profiler until `release`, if that can be done here."""
        if self.is_ours and self._segment is not None and self.may_fold(frame):
            with collector.paused():
                self._end_segment()
            self._is_held = True

    def release(self) -> None:
        if self.is_ours and self._is_held:
            self._is_held = False
            self._begin_segment()

    def disown(self) -> None:
        """Leave a forked process untraced."""
        self._add_gap(_FORKED)
        self._ledgers.clear()
        if self._is_following:
            self._tracer.stop()
        self._retire()

    def _is_full(self) -> bool:
        """A fold goes through all live blocks, so where there are many it comes less often."""
        live = sum(len(a.live) for ledger in list(self._ledgers) for a in ledger.accounts.values())
        patience = 1 + live // (4 * _SEGMENT_PLACES)
        is_old = time.perf_counter_ns() - self._marks[0] > _SEGMENT_NS * patience
        return is_old or len(self.follower.trail) > _SEGMENT_PLACES * patience

    def _fold(self) -> None:
        with collector.paused():
            self._end_segment()
            self._begin_segment()

    def _begin_segment(self) -> None:
        if torch_profiler.is_profiling():
            self._add_gap(_OTHER_PROFILER)
            return
        self._segment = torch_profiler.start()
        self._mark()

    def _mark(self) -> None:
        """Read our clock and the profiler's at one moment, a few times over."""
        marker, now = torch_profiler.marker(), time.perf_counter_ns
        for _ in range(Clock.READINGS):
            self._marks.append(now())
            with marker:
                pass

    def _end_segment(self) -> list[Event]:
        if self._segment is None:
            return []
        self._mark()
        started, marks, self._segment, self._marks = self._segment, self._marks, None, []
        handed, trail = self.follower.handed, self._take_trail()
        segment = torch_profiler.stop(
            started, self._forms, knows_other_threads=self._origins.has_other_threads
        )
        clock = Clock(marks, [op.time_ns for op in segment.operators if op.sequence is None])
        times = [place.time_ns for place in trail]

        def place_at(profilers_ns: int) -> Place:
            return trail[max(bisect.bisect(times, clock(profilers_ns)) - 1, 0)]

        self._origins.extend(trail)
        for maker in segment.makers:
            self._origins.add_maker(maker, place_at(maker.time_ns))
        passes_before = self._origins.backward_passes
        events = list(self._events(segment, clock, place_at))
        self._origins.trim()
        busy = {
            *map(place_at, segment.busy_times),
            *(event.running for event in events if event.allocation.size > 0),
        }
        self.follower.plain.learn(trail, busy)
        self._tracer.review()
        steps, self.follower.optimizer_steps = self.follower.optimizer_steps, 0
        with _lock:
            for ledger in self._ledgers:
                ledger.enter(events, handed, times[-1])
                ledger.backward_passes += self._origins.backward_passes - passes_before
                ledger.optimizer_steps += steps
                ledger.has_unreported |= segment.has_unreported
        return events

    def _take_trail(self) -> Sequence[Place]:
        trail = self.follower.take_trail()
        statements = {line: statement_at(*line) for line in {place.line for place in trail}}
        runs = itertools.groupby(trail, lambda p: (p.filename, statements[p.line], p.call))
        for _, (first, *others) in runs:
            first.visit = next(self._visits) if first.visit < 0 else first.visit
            for place in others:
                place.visit = first.visit
        self.follower.place.visit = trail[-1].visit
        return trail

    def _events(
        self, segment: Segment, clock: Clock, place_at: Callable[[int], Place]
    ) -> Iterator[Event]:
        forward_places: dict[Operator | None, Place] = {}
        place = None
        for node in segment.operators:
            if node.sequence is None:
                continue
            # A node that only accumulates a gradient goes with the one before it.
            place = self._origins.of(node.sequence, node.thread) if node.sequence >= 0 else place
            if place:
                forward_places[node] = place
                if node.sequence >= 0 and node.thread is None:
                    self._origins.add_consumed(node.sequence, place)
                if (call := place.call and (place.call.outermost or place.call)) is not None:
                    call.backward_ns = call.backward_ns or clock(node.time_ns)
        for allocation in segment.allocations:
            operator = allocation.operator
            is_backward = operator is not None and operator.sequence is not None
            running = place_at((allocation if is_backward else operator or allocation).time_ns)
            where = forward_places.get(operator) or running
            yield Event(clock(allocation.time_ns), allocation, where, is_backward, running)


class _Token:
    """Something that goes when its thread ends."""


def _before_fork() -> None:
    """A child that inherits a running profiler collects events for as long as it lives."""
    if _current:
        _current.hold(sys._getframe())


def _after_fork_in_parent() -> None:
    if _current:
        _current.release()


def _after_fork_in_child() -> None:
    global _lock
    _lock = threading.RLock()
    if _current:
        _current.disown()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork,
        after_in_parent=_after_fork_in_parent,
        after_in_child=_after_fork_in_child,
    )
