"""Follow a thread with `sys.settrace`.

A thread has only one trace function, so that of a debugger or of coverage is paused meanwhile.
"""

from __future__ import annotations

import inspect
import sys
import threading
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any

from closure_probe.compat import torch_calls
from closure_probe.step.recording.follower import Follower, identity, is_comprehension, stack
from closure_probe.step.recording.places import Kind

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
                frame.f_trace = self._displaced.get(identity(frame), frame.f_trace)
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
