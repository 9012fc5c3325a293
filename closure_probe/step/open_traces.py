"""Record one thread's allocations for as long as any trace is open.

The profiler keeps all its events until it stops. So a long recording is cut into segments, and each
is flushed: its events go into the allocation logs and are then dropped. Traces inside one another
share one recording, and each has a log of its own.
"""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import threading
import traceback
import weakref
from collections.abc import Iterator
from types import FrameType

from closure_probe.capture.sizing import collector
from closure_probe.compat import torch_calls, torch_profiler, torch_sessions
from closure_probe.paths import Path
from closure_probe.step.analysis import census, holders, still_needed
from closure_probe.step.analysis.allocation_log import AllocationLog, DeviceLog
from closure_probe.step.analysis.allocations import total
from closure_probe.step.analysis.variable_scan import VariableScan
from closure_probe.step.out_of_memory import is_out_of_memory
from closure_probe.step.recording import tracers
from closure_probe.step.recording.follower import Follower, identity, stack
from closure_probe.step.recording.places import Event
from closure_probe.step.recording.segments import Segments
from closure_probe.step.recording.unreported_devices import Counters

_SEGMENT_NS, _SEGMENT_PLACES = 50_000_000, 2000
_FRAMES_TO_FLUSH = 100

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
        self._logs: dict[AllocationLog, Counters] = {}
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

    def may_flush(self, frame: FrameType) -> bool:
        """Whether the profiler can be stopped here."""
        if not self._segments.is_open:
            return True
        if torch_calls.backward_pass() != self._base_pass:
            return False
        frames = list(stack(frame))
        callers = [frame.f_code for frame in frames if identity(frame) not in self._base]
        has_room = len(frames) + _FRAMES_TO_FLUSH < sys.getrecursionlimit()
        return has_room and not torch_calls.may_be_in_operator(callers)

    def add(self, log: AllocationLog) -> None:
        counters = Counters()
        with self._paused():
            self._logs[log] = counters

    def remove(self, log: AllocationLog) -> None:
        if self.is_ours and log in self._logs:
            with self._paused(leaving=log):
                failed = dict(traceback.walk_tb(sys.exc_info()[2]))
                has_failed = is_out_of_memory(sys.exc_info()[1])
                self._scan_variables(_lines(sys._getframe()) | failed, has_failed=has_failed)
                self._settle(log)
            return
        with _lock:
            if self._logs.pop(log, None):
                log.gaps.add(_OTHER_THREAD)
                if not self._logs:
                    self.follower.dismiss()
                    self._tracer.wake()

    def _settle(self, log: AllocationLog) -> None:
        counters = self._logs.pop(log)
        log.models.update(self.follower.modules.facts)
        log.owners.update((id(owner), owner) for owner in self.follower.owners)
        for line, graph in list(log.kept_graphs.items()):
            if self._segments.origins.are_awaited(line, graph.sequences):
                log.awaited.add(log.kept_graphs.pop(line).holder)
        if not log.gaps:
            log.gaps.update(counters.gaps(log.devices, is_suspicious=log.has_unreported))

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
            try:
                is_whole = not self._is_following or self._tracer.stop()
                self._is_following, last = False, self.follower.place
                made = (event for event in self._end_segment() if event.record.size > 0)
                if not is_whole and any(event.running is last for event in made):
                    self._add_gap(_DISPLACED)
                yield
            finally:
                if leaving:
                    self._logs.pop(leaving, None)  # also after an interruption
                if self._logs:
                    self._begin_segment()
                    self._is_following, self.follower.is_dismissed = True, False
                    self._tracer.start()
                else:
                    self._retire()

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

    def _scan_variables(self, lines: dict[FrameType, int], *, has_failed: bool = False) -> None:
        """Find what holds the tensors, given some frames and the line that each is on.

        If a user's object breaks this, only names are lost.
        """
        if not (has_failed or any(device_log.live for device_log in self._device_logs)):
            return
        users = list(self.follower.users_among(lines))
        variables = functools.partial(holders.paths_by_id, list(lines), users)
        with contextlib.suppress(Exception), collector.paused(), torch_calls.unobserved():
            named = self._search_down({frame: lines[frame] for frame in users}, has_failed)
            for log in self._logs:
                census.find_keepers(log, variables)
                if has_failed:
                    census.find_stocks(log, named, variables())

    def _search_down(self, lines: dict[FrameType, int], has_failed: bool) -> dict[int, Path]:
        """Enter a scan of these frames' variables in the logs. Return its paths, by address."""
        roots, unread = holders.variables_of(lines), holders.unread_names(lines)
        scan = VariableScan(roots, self.follower.owners, self.follower.is_users, unread)
        scan.enter(list(self._logs), self._segments.origins)
        if has_failed:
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
        if not self._segments.begin():
            self._add_gap(_OTHER_PROFILER)

    def _end_segment(self) -> list[Event]:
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
                log.backward_passes += joined.backward_passes
                log.optimizer_steps += trail.optimizer_steps
                log.scaler_steps += trail.scaler_steps
                log.has_unreported |= joined.has_unreported
        return joined.events


def _lines(frame: FrameType) -> dict[FrameType, int]:
    return {caller: caller.f_lineno or 0 for caller in stack(frame)}


def _has_news(device_log: DeviceLog) -> bool:
    """Whether enough has been allocated since the last variable scan to be worth another."""
    news = total(allocation for allocation in device_log.live.values() if not allocation.is_scanned)
    return news > max(device_log.level / 8, device_log.peak / 20)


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
