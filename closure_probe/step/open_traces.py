"""Record one thread's allocations for as long as any trace is open.

The profiler keeps all its events until it stops. So a long recording is cut into segments, and each
is flushed: its events go into the allocation logs and are then dropped. Traces inside one another
share one recording, and each has a log of its own.

A log may ask to be followed only in windows. While no log wants to be followed, the recording
*rests*: a timer and the optimizers' steps then take the follower's place, and call `_check`.
"""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Iterator
from types import FrameType

from closure_probe.capture.sizing import collector
from closure_probe.compat import interrupts, torch_calls, torch_profiler, torch_sessions
from closure_probe.compat.interrupts import stack
from closure_probe.paths import Path
from closure_probe.step.analysis import census, holders, still_needed
from closure_probe.step.analysis.allocation_log import AllocationLog, DeviceLog
from closure_probe.step.analysis.allocations import total
from closure_probe.step.analysis.variable_scan import VariableScan
from closure_probe.step.between_windows import Lookout
from closure_probe.step.out_of_memory import is_out_of_memory
from closure_probe.step.recording import counters, tracers
from closure_probe.step.recording.follower import Follower, identity
from closure_probe.step.recording.places import Event
from closure_probe.step.recording.segments import Segments
from closure_probe.step.recording.windows import Windows

_SEGMENT_NS, _SEGMENT_PLACES = 50_000_000, 2000
_FRAMES_TO_FLUSH = 100
_WORK_OF_A_FLUSH, _WORK_OF_A_CENSUS = 100, 10_000
_CHECK_SECONDS = 0.04

_OTHER_PROFILER = "Another profiler was running, and torch allows only one."
_INSIDE_OPERATOR = "This trace began inside another, and inside an operator or a backward pass."
_OTHER_THREAD = (
    "The trace ended on another thread than it began on, so its last allocations are lost."
)
_REPLAYED = "A CUDA graph was replayed, and torch reports none of the memory that it uses."
_FORKED = "The trace began in the parent of this process."
_DISPLACED = (
    "Python's trace function was taken away, as by a debugger or a RecursionError, "
    "so later memory has the wrong line."
)

_lock = threading.RLock()
_current: _Recording | None = None
_thread_state = threading.local()


@contextlib.contextmanager
def recorded(log: AllocationLog, own_file: str | None = None) -> Iterator[None]:
    """Enter this thread's allocations in `log`. Where that cannot be done, `log` gets a gap."""
    recording = _join_or_start()
    if isinstance(recording, str):
        log.gaps.add(recording)
        yield
        return
    recording.follower.own_files.update(filter(None, [own_file]))
    recording.add(log)
    try:
        yield
    finally:
        recording.remove(log)


def _join_or_start() -> _Recording | str:
    """This thread's recording, or the reason that it can have none."""
    global _current
    if lost := torch_profiler.TRACING.why_lost():
        return f"{lost}."
    with _lock:
        if _current is None and not torch_profiler.is_profiling():
            _current = _Recording()
        recording = _current
    if recording is None or not recording.is_ours:
        return _OTHER_PROFILER
    return recording if recording.may_flush(sys._getframe()) else _INSIDE_OPERATOR


class _Recording:
    """One thread's profiler and follower. Only that thread can stop them."""

    def __init__(self) -> None:
        self.follower = Follower(self)
        self._owner = os.getpid(), threading.get_ident()
        self._tracer, self._is_following = tracers.best_for(self.follower), False
        self._logs: dict[AllocationLog, Lookout] = {}
        self._until_rested: contextlib.ExitStack | None = None
        self._is_counting, self._next_check = False, 0.0
        """Whether it rests with no profiler, as the GPUs' counters tell enough."""
        self._segments, self._is_held = Segments(), False
        self._base = set(map(identity, stack(sys._getframe())))
        """The frames below the trace. An operator that they are in is not being recorded."""
        self._base_pass = torch_calls.backward_pass()
        self._until_retired = contextlib.ExitStack()
        self._until_retired.enter_context(self._segments.rivals.watched(self._give_way))
        _thread_state.token = token = _ThreadMarker()
        self._at_thread_end = weakref.finalize(token, self._end_with_thread)
        self._at_thread_end.atexit = False

    @property
    def is_ours(self) -> bool:
        return self._owner == (os.getpid(), threading.get_ident())

    @property
    def _device_logs(self) -> list[DeviceLog]:
        return [device_log for log in list(self._logs) for device_log in log.devices.values()]

    @property
    def _windows(self) -> list[Windows]:
        return [log.windows for log in list(self._logs) if log.windows]

    @property
    def _is_wanted(self) -> bool:
        """Whether any log wants the thread to be followed now."""
        return any(not log.windows or log.windows.is_open for log in list(self._logs))

    def may_flush(self, frame: FrameType) -> bool:
        """Whether the profiler can be stopped or started here."""
        if not (self._segments.is_open or self._until_rested):
            return True
        if torch_calls.backward_pass() != self._base_pass:
            return False
        frames = list(stack(frame))
        callers = [frame.f_code for frame in frames if identity(frame) not in self._base]
        has_room = len(frames) + _FRAMES_TO_FLUSH < sys.getrecursionlimit()
        return has_room and not torch_calls.may_be_in_operator(callers)

    def add(self, log: AllocationLog) -> None:
        lookout = Lookout(log)
        if log.windows:
            self._until_retired.enter_context(torch_calls.after_optimizer_steps(self._on_step))
        with self._paused():
            self._logs[log] = lookout

    def remove(self, log: AllocationLog) -> None:
        if self.is_ours and log in self._logs:
            has_failed, was_followed = is_out_of_memory(sys.exc_info()[1]), self._is_following
            with self._paused(leaving=log):
                if was_followed or has_failed:
                    self._logs[log].catch_up()
                    failed = dict(traceback.walk_tb(sys.exc_info()[2]))
                    self._scan_variables(
                        _lines(sys._getframe()) | failed, has_failed=has_failed, is_last=True
                    )
                self._settle(log)
            return
        with _lock:
            if self._logs.pop(log, None):
                log.gaps.add(_OTHER_THREAD)
                if not self._logs:
                    self.follower.dismiss()
                    self._tracer.wake()

    def _settle(self, log: AllocationLog) -> None:
        at_start = self._logs.pop(log).counters
        log.end_ns = time.perf_counter_ns()
        log.models.update(self.follower.modules.facts)
        log.owners.update((id(owner), owner) for owner in self.follower.owners)
        for line, graph in list(log.kept_graphs.items()):
            if self._segments.origins.are_awaited(line, graph.sequences):
                log.awaited.add(log.kept_graphs.pop(line).holder)
        if not log.gaps:
            log.gaps.update(at_start.gaps(log.devices, is_suspicious=log.has_unreported))

    def _end_with_thread(self) -> None:
        if self.is_ours:
            self._is_following = False  # Python has dropped its trace function already
            self._tracer.stop()
            with self._paused():
                for log in list(self._logs):
                    self._settle(log)

    @contextlib.contextmanager
    def _paused(self, leaving: AllocationLog | None = None) -> Iterator[None]:
        """Stop the profiler and the follower for the block. Restart them if a trace is still open.

        The garbage collector is paused too, since what it freed would go unseen.
        """
        with collector.paused():
            was_resting = bool(self._until_rested)
            try:
                is_whole = not self._is_following or self._tracer.stop()
                self._is_following, last = False, self.follower.place
                made = (event for event in self._end_segment() if event.record.size > 0)
                if not is_whole and any(event.running is last for event in made):
                    self._add_gap(_DISPLACED)
                self._stop_resting()
                yield
            finally:
                if leaving:
                    self._logs.pop(leaving, None)  # also after an interruption
                if self._is_wanted:
                    self._follow(was_resting)
                elif self._logs:
                    self._rest()
                else:
                    self._retire()

    def _follow(self, was_resting: bool) -> None:
        for lookout in self._logs.values():
            lookout.catch_up()
        if was_resting:
            self.follower.start_afresh()
        self._begin_segment()
        self._is_following, self.follower.is_dismissed = True, False
        self._tracer.start()

    def _rest(self) -> None:
        self._until_rested = until_rested = contextlib.ExitStack()
        self._begin_segment()
        until_rested.enter_context(counters.before_resets(self._read_counters))
        until_rested.enter_context(interrupts.every(_CHECK_SECONDS, self._check))

    def _stop_resting(self) -> None:
        until_rested, self._until_rested = self._until_rested, None
        if until_rested:
            until_rested.close()

    def _on_step(self, _optimizer: object) -> None:
        if self.is_ours:
            for windows in self._windows:
                windows.on_step()
            if self._until_rested and (self._is_wanted or time.monotonic() > self._next_check):
                self._check(sys._getframe(2))

    def _check(self, frame: FrameType) -> None:
        """While resting, bring the logs up to date, and follow again if they want that."""
        # The timer can interrupt anything, even this module while it starts or stops a segment.
        is_in_here = any(caller.f_globals is globals() for caller in stack(frame))
        if is_in_here or self._is_held or self._segments.rivals.is_open:
            return
        if not (self._until_rested and self.may_flush(frame)):
            return
        if time.monotonic() > self._next_check:
            self._flush()
            for lookout in self._logs.values():
                lookout.check()
            self._next_check = time.monotonic() + _CHECK_SECONDS / 2
        if self._is_wanted:
            with self._paused():
                pass

    def _read_counters(self) -> None:
        if self._is_counting:
            for lookout in list(self._logs.values()):
                lookout.enter(None)

    def _retire(self) -> None:
        global _current
        self._at_thread_end.detach()
        self._until_retired.close()
        if _current is self:
            _current = None

    def _add_gap(self, reason: str) -> None:
        for log in list(self._logs):
            log.gaps.add(reason)

    def on_pulse(self, frame: FrameType) -> None:
        if self.follower.is_dismissed:
            if self.may_flush(frame):
                with self._paused():
                    pass
        elif not self._segments.is_open:
            self.follower.take_trail()
        elif self._is_full() and self.may_flush(frame):
            self._flush()
            if not self._is_wanted:
                with self._paused():
                    self._scan_variables(_lines(frame), is_last=True)
        else:
            self._segments.mark()

    def on_milestone(self, frame: FrameType, *, is_last_chance: bool) -> None:
        if not self._segments.is_open or self.follower.is_dismissed or not self.may_flush(frame):
            return
        self._flush()
        if self._segments.rivals.is_open:
            return
        if is_last_chance or any(map(_has_news, self._device_logs)):
            self._scan_variables(_lines(frame))

    def _scan_variables(
        self,
        lines: dict[FrameType, int],
        *,
        has_failed: bool = False,
        is_last: bool = False,
    ) -> None:
        """Find what holds the tensors, given some frames and the line that each is on.

        `is_last` says that a trace or a window is ending. If a user's object breaks this, only
        names are lost.
        """
        if not (has_failed or any(device_log.live for device_log in self._device_logs)):
            return
        users = list(self.follower.users_among(lines))
        variables = functools.partial(holders.paths_by_id, list(lines), users)
        with contextlib.suppress(Exception), collector.paused(), torch_calls.unobserved():
            named = self._search_down({frame: lines[frame] for frame in users}, has_failed)
            for log in self._logs:
                census.find_keepers(log, variables)
                if has_failed or (is_last and log.has_paused and _is_much_unfollowed(log)):
                    census.find_stocks(log, named, variables())
                    if log.windows:
                        log.windows.on_work(_WORK_OF_A_CENSUS)

    def _search_down(self, lines: dict[FrameType, int], has_failed: bool) -> dict[int, Path]:
        """Enter a scan of these frames' variables in the logs. Return its paths, by address."""
        roots, unread = holders.variables_of(lines), holders.unread_names(lines)
        scan = VariableScan(roots, self.follower.owners, self.follower.is_users, unread)
        scan.enter(list(self._logs), self._segments.origins)
        if has_failed and not (self._segments.rivals.is_open or torch_profiler.is_profiling()):
            for log in self._logs:
                log.still_needed = still_needed.by_device(scan.owners, scan.roles)
        return {torch_calls.address_of(tensor): path for tensor, path in scan.tensors}

    def _give_way(self) -> bool:
        """Stop for a profiler that is starting on this thread. One on another can run beside us."""
        if not (self.is_ours and self._segments.is_open):
            return False
        with collector.paused():
            self._end_segment()
        self._add_gap(_OTHER_PROFILER)
        return True

    def on_replay(self) -> None:
        self._add_gap(_REPLAYED)

    def hold(self, frame: FrameType) -> None:
        """Stop the profiler until `release`, if that can be done here."""
        if self.is_ours and self._segments.is_open and self.may_flush(frame):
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
        self._logs.clear()
        if self._is_following:
            self._tracer.stop()
        self._stop_resting()
        self._retire()

    def _is_full(self) -> bool:
        """Whether to flush.

        A flush reads all live allocations, so it is rarer where there are many.
        """
        live = sum(len(device_log.live) for device_log in self._device_logs)
        patience = 1 + live // (4 * _SEGMENT_PLACES)
        is_old = self._segments.age_ns > _SEGMENT_NS * patience
        return is_old or len(self.follower.trail.places) > _SEGMENT_PLACES * patience

    def _flush(self) -> None:
        if self._segments.rivals.is_open:
            return  # it would cost the other thread's profiler its record of the GPU
        with collector.paused():
            self._end_segment()
            self._begin_segment()

    def _begin_segment(self) -> None:
        is_resting = bool(self._until_rested)
        if is_resting and all(lookout.can_do_with_counters() for lookout in self._logs.values()):
            self._is_counting = True
        elif not self._segments.begin(is_bare=is_resting):
            self._add_gap(_OTHER_PROFILER)

    def _end_segment(self) -> list[Event]:
        if self._is_counting or (self._segments.is_open and self._segments.is_bare):
            segment = None if self._is_counting else self._segments.end_bare()
            self._is_counting = False
            for lookout in list(self._logs.values()):
                lookout.enter(segment)
        if not self._segments.is_open:
            return []
        follower = self.follower
        trail = follower.take_trail()
        joined = self._segments.end(trail.places)
        follower.place.visit = trail.places[-1].visit
        follower.plain.learn(trail.places, joined.busy)
        self._tracer.review()
        with _lock:
            for log in self._logs:
                log.enter(joined.events, trail.handed, trail.places[-1].time_ns)
                log.enter_places(trail.places)
                log.backward_passes += joined.backward_passes
                log.optimizer_steps += trail.optimizer_steps
                log.scaler_steps += trail.scaler_steps
                log.has_unreported |= joined.has_unreported
        for windows in self._windows:
            windows.on_work(len(trail.places) + len(joined.events) + _WORK_OF_A_FLUSH)
        return joined.events


def _lines(frame: FrameType) -> dict[FrameType, int]:
    return {caller: caller.f_lineno or 0 for caller in stack(frame)}


def _has_news(device_log: DeviceLog) -> bool:
    """Whether enough has been allocated since the last variable scan to be worth another."""
    news = total(allocation for allocation in device_log.live.values() if not allocation.is_scanned)
    return news > max(device_log.level / 8, device_log.peak / 20)


def _is_much_unfollowed(log: AllocationLog) -> bool:
    main = log.devices.get(log.main_device)
    return bool(main and main.level - total(main.live.values()) > max(main.level / 10, 2**20))


class _ThreadMarker:
    """Is kept in thread-local storage, so that it is freed when its thread ends."""


def _before_fork() -> None:
    """Stop the profiler. A child that inherited it would collect events for as long as it lives."""
    if _current:
        _current.hold(sys._getframe())


def _after_fork_in_parent() -> None:
    if _current:
        _current.release()


def _after_fork_in_child() -> None:
    global _lock
    _lock = threading.RLock()
    torch_sessions.reset_after_fork()
    if _current:
        _current.disown()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork,
        after_in_parent=_after_fork_in_parent,
        after_in_child=_after_fork_in_child,
    )
