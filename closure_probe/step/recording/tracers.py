"""The two ways in which Python can tell a `Follower` of its thread's calls, lines and returns."""

from __future__ import annotations

import inspect
import sys
import threading
from collections.abc import Callable
from threading import get_ident
from types import CodeType, FrameType
from typing import Any, Protocol

from closure_probe.compat import torch_calls
from closure_probe.compat.interrupts import free_tool, monitoring, stack
from closure_probe.step.recording.follower import Follower, identity, is_comprehension
from closure_probe.step.recording.places import Kind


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
    if (tool := free_tool()) is not None:
        return Monitor(follower, tool)
    return TraceFunction(follower)


# Follow a thread with `sys.monitoring`, which can switch off a single line for good.
#
# Its events come from every thread, so each callback checks which thread it is on.

if monitoring:
    _events, _DISABLE = monitoring.events, monitoring.DISABLE
    _EVERYWHERE = _events.PY_START | _events.PY_THROW | _events.PY_UNWIND
    _FRAMES = _events.PY_RESUME | _events.PY_RETURN | _events.PY_YIELD
    _LINES = _events.LINE | _events.JUMP


class Monitor:
    def __init__(self, follower: Follower, tool: int) -> None:
        self._follower, self._plain = follower, follower.plain
        self._tool, self._thread = tool, get_ident()
        self._followed: dict[int, tuple[CodeType, Kind]] = {}
        self._loops: dict[tuple[int, int], int] = {}
        """The line of each jump, by code and offset, that stays within its line."""
        self._callbacks: dict[int, Any] = {
            _events.PY_START: self._on_start,
            _events.PY_RESUME: self._on_start,
            _events.PY_THROW: self._on_throw,
            _events.LINE: self._on_line,
            _events.JUMP: self._on_jump,
            _events.PY_RETURN: self._on_return,
            _events.PY_YIELD: self._on_return,
            _events.PY_UNWIND: self._on_unwind,
        }

    def start(self) -> None:
        monitoring.use_tool_id(self._tool, "closure_probe")
        for event, callback in self._callbacks.items():
            torch_calls.never_compile(callback.__code__)
            monitoring.register_callback(self._tool, event, callback)
        self._follower.catch_up(sys._getframe())
        for frame in self._follower.users_among(stack(sys._getframe())):
            self._follow(frame.f_code, Kind.USERS)
        monitoring.restart_events()  # what an earlier trace switched off
        monitoring.set_events(self._tool, _EVERYWHERE)

    def stop(self) -> bool:
        monitoring.set_events(self._tool, 0)
        for code, _ in self._followed.values():
            monitoring.set_local_events(self._tool, code, 0)
        for event in self._callbacks:
            monitoring.register_callback(self._tool, event, None)
        monitoring.free_tool_id(self._tool)
        self._followed.clear()
        self._loops.clear()
        return True

    def review(self) -> None:
        """Do nothing: each callback looks up what is plain as it runs."""

    def wake(self) -> None:
        for lines in list(self._plain.lines.values()):
            lines.clear()
        monitoring.restart_events()

    def _follow(self, code: CodeType, kind: Kind) -> None:
        self._followed[id(code)] = code, kind
        monitoring.set_local_events(
            self._tool, code, _FRAMES | _LINES if kind.has_lines else _FRAMES
        )

    def _on_start(self, code: CodeType, _offset: int) -> Any:
        if self._plain.is_function(code):
            return _DISABLE
        frame = sys._getframe(1)
        if get_ident() != self._thread:
            is_wanted = self._follower.is_dismissed or self._follower.kind_of(frame).is_followed
            return None if is_wanted else _DISABLE
        if id(code) not in self._followed:
            if not (kind := self._follower.meet(frame)).is_followed:
                return _DISABLE
            self._follow(code, kind)
        self._follower.on_call(frame, self._followed[id(code)][1])
        return None

    def _on_throw(self, code: CodeType, _offset: int, _error: BaseException) -> None:
        if self._is_followed_here(code):
            self._follower.on_call(sys._getframe(1), self._followed[id(code)][1])

    def _on_line(self, code: CodeType, lineno: int) -> Any:
        if lineno in self._plain.lines[code.co_filename]:
            return _DISABLE
        if get_ident() == self._thread and (known := self._followed.get(id(code))):
            self._follower.on_line(sys._getframe(1), known[1])
        return None

    def _on_jump(self, code: CodeType, source: int, target: int) -> Any:
        """Report each pass of a one-line loop, which gives no line event but needs flushes too."""
        if (key := (id(code), source)) not in self._loops:
            ends = (source, target)
            lines = {line for a, b, line in code.co_lines() if any(a <= end < b for end in ends)}
            if target > source or len(lines) > 1:
                return _DISABLE
            self._loops[key] = lines.pop() or 0
        if self._loops[key] in self._plain.loops[code.co_filename]:
            return _DISABLE
        if get_ident() == self._thread and (known := self._followed.get(id(code))):
            self._follower.on_line(sys._getframe(1), known[1])
        return None

    def _on_return(self, code: CodeType, _offset: int, result: object) -> Any:
        if self._is_followed_here(code):
            self._follower.on_return(sys._getframe(1), result)
        return _DISABLE if self._plain.is_function(code) else None

    def _on_unwind(self, code: CodeType, _offset: int, _error: BaseException) -> None:
        if self._is_followed_here(code):
            self._follower.on_return(sys._getframe(1), None)

    def _is_followed_here(self, code: CodeType) -> bool:
        is_followed = id(code) in self._followed and not self._plain.is_function(code)
        return is_followed and get_ident() == self._thread


# Follow a thread with `sys.settrace`.
#
# A thread has only one trace function, so that of a debugger or of coverage is paused meanwhile.

Callback = Callable[[FrameType, str, Any], Any]

_CALLS_BETWEEN_DEPTH_CHECKS = 48
_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


class TraceFunction:
    """A tracer that uses `sys.settrace`.

    Python drops a trace function that raises, as any does at the recursion limit. So this tracer
    removes itself half-way to that limit, and a `_Bookmark` brings it back when the deep frame
    ends.
    """

    def __init__(self, follower: Follower) -> None:
        self._follower, self._thread = follower, threading.get_ident()
        self._skipped: dict[int, CodeType] = {}
        self._followed: dict[int, tuple[CodeType, Kind | None, Callback]] = {}
        """Each code's kind, or None if it is plain, and the callback for its frames."""
        self._displaced: dict[tuple[int, int], Any] = {}
        self._outer: Any = None
        self._own: Callback | None = None
        self._too_deep = 0

    def start(self) -> None:
        here = sys._getframe()
        self._too_deep = (sum(1 for _ in stack(here)) + sys.getrecursionlimit()) // 2
        self._skipped.clear()  # more files may be the user's now
        self._outer, self._own = sys.gettrace(), self._call_callback()
        for frame in self._follower.users_among(stack(here)):
            self._displaced[identity(frame)] = frame.f_trace
            frame.f_trace = self._frame_callback(frame.f_code, Kind.USERS, is_plain=False)
        self._follower.catch_up(here)
        sys.settrace(self._own)

    def stop(self) -> bool:
        current, own, self._own = sys.gettrace(), self._own, None
        if current is own or current is None:  # else a debugger has begun, and goes on
            sys.settrace(self._outer)
            for frame in stack(sys._getframe()):
                frame.f_trace = self._displaced.get(identity(frame))
        self._displaced.clear()
        return current is own

    def review(self) -> None:
        for key, (code, _, _) in list(self._followed.items()):
            if self._follower.plain.is_function(code):
                del self._followed[key]

    def wake(self) -> None:
        self._skipped.clear()
        self._followed.clear()
        for lines in list(self._follower.plain.lines.values()):
            lines.clear()

    def _call_callback(self) -> Callback:
        """Make the callback for every call in the thread: a closure, as a method is slower."""
        skipped, countdown = self._skipped, 0

        def on_call(frame: FrameType, _event: str, _arg: None) -> Any:
            nonlocal countdown
            if countdown:
                countdown -= 1
            else:
                countdown = _CALLS_BETWEEN_DEPTH_CHECKS
                if self._is_deep() and not frame.f_code.co_flags & _RESUMABLE:
                    sys.settrace(None)
                    return _Bookmark(self._come_back)
            return None if id(frame.f_code) in skipped else self._enter(frame)

        torch_calls.never_compile(on_call.__code__)
        return on_call

    def _is_deep(self) -> bool:
        try:
            sys._getframe(self._too_deep)
        except ValueError:
            return False
        return True

    def _come_back(self) -> None:
        if self._own and threading.get_ident() == self._thread and sys.gettrace() is None:
            self._follower.catch_up(sys._getframe())
            sys.settrace(self._own)

    def _enter(self, frame: FrameType) -> Callback | None:
        if not (known := self._followed.get(id(frame.f_code)) or self._meet(frame)):
            return None
        _, kind, callback = known
        if kind is not None:
            frame.f_trace_lines = kind.has_lines
            self._follower.on_call(frame, kind)
        return callback

    def _meet(self, frame: FrameType) -> tuple[CodeType, Kind | None, Callback] | None:
        code, kind, plain = frame.f_code, self._follower.meet(frame), self._follower.plain
        is_plain = plain.is_function(code)
        is_done = is_plain and (kind is Kind.LIBRARY or plain.has_run_every_line(code))
        if kind is Kind.UNFOLLOWED or is_done:
            self._skipped[id(code)] = code
            return None
        callback = self._frame_callback(code, kind, is_plain=is_plain)
        self._followed[id(code)] = code, None if is_plain else kind, callback
        return self._followed[id(code)]

    def _frame_callback(self, code: CodeType, kind: Kind, *, is_plain: bool) -> Callback:
        follower = self._follower
        by_file = follower.plain.loops if is_comprehension(code) else follower.plain.lines
        plain_lines = by_file[code.co_filename]

        def on_event(frame: FrameType, event: str, result: object) -> None:
            if event == "line":
                if frame.f_lineno not in plain_lines and self._own:
                    follower.on_line(frame, kind)
            elif event == "return" and not is_plain and self._own:
                follower.on_return(frame, result)

        torch_calls.never_compile(on_event.__code__)
        return on_event


class _Bookmark:
    """A frame's trace callback that does nothing, and calls `on_gone` when the frame is freed."""

    def __init__(self, on_gone: Callable[[], None]) -> None:
        self._on_gone = on_gone

    def __call__(self, *_: object) -> None:
        return None

    def __del__(self) -> None:
        self._on_gone()
